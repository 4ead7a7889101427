"""Commands that run a search again or take it further, from any working folder."""

import json
import keyword
import pkgutil
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tuneyard.search_spaces
from tuneyard.core.domains import IMPORT, Choice, Domain, Normal, Range, identity, is_number
from tuneyard.core.flags import CommandFlags, RunFlags, SearchFlags, fields
from tuneyard.core.manifest import MANIFEST
from tuneyard.core.process import command
from tuneyard.decisions.schedulers import rungs
from tuneyard.report.review import Review
from tuneyard.spec.search_spec import SearchSpec
from tuneyard.store.folder import SearchFolder

Params = Mapping[str, Domain]


def pasteable(*words: object) -> str:
    """A report is read long after, from anywhere, so a program's path is made absolute."""
    start = [
        str(Path(word).absolute()) if "/" in word or word.endswith(".py") else word
        for word in shlex.split(command())
    ]
    return shlex.join([*start, *map(str, words)])


def needs_python(spec: SearchSpec, folder: SearchFolder) -> bool:
    """Whether only a process that has the `SearchSpace` object can take the search further."""
    if spec.code.stored or spec.code.command or _is_built_in(spec):
        return False
    return spec.code.pickled or (spec.has_functions and not _defines_space(spec, folder))


def can_confirm(spec: SearchSpec, folder: SearchFolder) -> bool:
    return not (spec.pbt or needs_python(spec, folder))


def is_space_file(spec: SearchSpec, folder: SearchFolder) -> bool:
    """Whether `code.file` was named as the space. It may only be where the trainable is."""
    return Path(spec.code.file or "").stem == spec.space and _defines_space(spec, folder)


def _defines_space(spec: SearchSpec, folder: SearchFolder) -> bool:
    if spec.code.file is None:
        return False
    file = Path(spec.code.file)
    source = folder.code / file.name if isinstance(folder.code, Path) else file
    return not source.is_file() or bool(re.search(rb"\bSPACE\b", source.read_bytes()))


def _is_built_in(spec: SearchSpec) -> bool:
    names = (module.name for module in pkgutil.iter_modules(tuneyard.search_spaces.__path__))
    return not (spec.code.file or spec.code.pickled) and spec.space in names


def resumed(review: Review, params: Params | None = None, **flags: Any) -> str:
    if needs_python(review.spec, review.folder):
        return python_call({"resume": str(review.folder.path), **flags}, params or {})
    more = _words(review.spec, flags, params or {})
    return pasteable(*launcher(review, extending=bool(more)), "--resume", review.folder.path, *more)


def launcher(review: Review, extending: bool = False) -> list[str]:
    """A SageMaker search resumes in a new job, but its confirmation resumes on this machine."""
    in_a_job = review.on_sagemaker and (extending or not review.state.confirming)
    return ["sagemaker"] if in_a_job else []


def new_search(
    review: Review, suffix: str, params: Params | None = None, **changes: Any
) -> str | None:
    """A new search like this one, but for these flags and hyperparameters.

    None for a `Tuner`'s, which only its script can start.
    """
    spec = review.spec
    if spec.code.stored:
        return None
    flags = _flags(review) | changes
    if spec.address or "://" in str(review.folder.path):  # Every node has to reach the new folder.
        flags["output"] = f"{review.folder.path}-{suffix}"
    if script := spec.code.command:
        words = _words(spec, flags, spec.params | dict(params or {}))
        line = pasteable("script", shlex.join(script), *words)
        return f"cd {shlex.quote(str(spec.code.folder))} && {line}"
    typed = {name: spec.params[name] for name in spec.typed if name in spec.params}
    params = typed | dict(params or {})
    space = _space(review)
    return pasteable(space, *_words(spec, flags, params)) if space else python_call(flags, params)


def caveats(review: Review) -> list[str]:
    """Why `new_search` may not give the very same numbers."""
    spec, timeline, said = review.spec, review.timeline, []
    if spec.code.stored:
        said.append(f"Run the code that made the Tuner again, from {spec.code.folder}.")
    elif spec.code.command:
        said.append("The same search, in a new folder. It runs the program as it is then.")
    elif not _space(review):
        said.append("In Python, where space is the SearchSpace that you gave.")
    if not review.state.has_time:
        said.append("The time budget ended this search, so another run may end at another trial.")
    if timeline.most_at_once > 1 and _adaptive(spec):
        said.append(
            "Trials ran side by side, so another run may draw or prune them differently. "
            "--concurrency 1 makes them repeatable."
        )
    if timeline.extended:
        said.append(
            "This search was extended. In one run, its trials may be drawn or pruned differently."
        )
    if spec.data.get("revisions"):
        said.append("A new search takes the hub's latest revisions, not the pinned ones.")
    if review.on_sagemaker:
        said.append("It ran on SageMaker; this command runs where you paste it.")
    if review.confirmation:
        said.append("The confirmation is a separate command.")
    return said


def _adaptive(spec: SearchSpec) -> bool:
    """Whether results steer the search, so that the order in which trials end matters."""
    prunes = bool(rungs(spec)) and not spec.pbt  # PBT's trials wait for each other.
    return prunes or spec.sampler not in ("grid", "random")


def _space(review: Review) -> str | None:
    """Its name on the command line. None if it was given to `tuneyard.search` as an object."""
    spec = review.spec
    if not is_space_file(spec, review.folder):
        return spec.space if _is_built_in(spec) else None
    file = Path(str(spec.code.file))
    # The original may read files that lie beside it, but only the copy is sure to be as it was.
    copy = review.folder.code
    if not isinstance(copy, Path):
        return str(file)
    kept = {path.relative_to(copy): path.read_bytes() for path in copy.rglob("*.py")}
    originals = {name: file.parent / name for name in kept}
    same = all(
        path.is_file() and path.read_bytes() == kept[name] for name, path in originals.items()
    )
    return str(file if same else copy / file.name)


def _flags(review: Review) -> dict[str, Any]:
    """What the user typed, which with the space's own values gives this spec."""
    spec, names = review.spec, set(review.spec.typed)
    sample_named = "data" in names and str(spec.data.get("data")).startswith("sample:")
    if spec.data and (spec.code.file or sample_named):
        # A space file's paths may be relative. And naming the data turns the space's `sample`
        # flags off, so those must be given too.
        names |= {*spec.data, "schedule", "stop", "patience", "grace_period", "metric"}
    names |= {"schedule", "sampler", "trials"} if names & {"schedule", "sampler"} else set()
    names |= {"mode"} if "metric" in names else set()
    names &= _flag_names(spec)  # `spec.data` also holds what is no flag, such as `revisions`.
    own = (*SearchFlags.model_fields, *RunFlags.model_fields)
    values = spec.data | {name: spec.flag(name) for name in own}
    flags = {
        name: value for name, value in values.items() if name in names and value not in (None, [])
    }
    if spec.restore and (review.folder.start / MANIFEST).is_file():
        flags["restore"] = str(review.folder.start)
    if _adaptive(spec) and review.timeline.most_at_once == 1 and len(review.state.trials) > 1:
        flags["concurrency"] = 1  # A larger machine would run more at once, and decide otherwise.
    return flags


def _flag_names(spec: SearchSpec) -> set[str]:
    data = fields(spec.code.family.data_flags) if spec.code.family else {}
    return {*fields(SearchFlags), *fields(RunFlags), *fields(CommandFlags), *data}


def _words(spec: SearchSpec, flags: Mapping[str, Any], params: Params) -> list[str]:
    words = [word for item in flags.items() for word in _flag_words(*item)]
    taken = {"command", "epochs", "help", "model", "set", *_flag_names(spec)}
    for name, domain in params.items():
        text = domain_text(domain, spec.spellings.get(name, {}))
        usable = name.isidentifier() and name not in taken
        words += _joined(name, text) if usable else ["--set", f"{name}={text}"]
    return words


def python_call(flags: Mapping[str, Any], params: Params) -> str:
    settings = {name: domain_text(domain) for name, domain in params.items()}
    arguments = {**flags, **({"set": settings} if settings else {})}
    given = "".join(f", {name}={value!r}" for name, value in arguments.items())
    return f"tuneyard.search(space{given})"


def _flag_words(name: str, value: Any) -> list[str]:
    if name == "val":
        sole = list(value) == ["val"]
        text = value["val"] if sole else ",".join(f"{key}={path}" for key, path in value.items())
    elif isinstance(value, list):
        text = ",".join(value)
    elif isinstance(value, bool):
        text = str(value).lower()
    else:
        text = _numeral(value) if is_number(value) else value
    return _joined(name, text)


def _joined(name: str, text: str) -> list[str]:
    return [f"--{name}={text}"] if text.startswith("-") else [f"--{name}", text]


def domain_text(domain: Domain, spellings: Mapping[str, str] = {}) -> str:
    """As a flag takes it. `spellings` are those in which a script's values were typed."""
    if isinstance(domain, Choice):
        return _choice_text(domain.values, spellings)
    assert isinstance(domain, Normal | Range)  # No flag gives a computed one.
    if isinstance(domain, Normal):
        function, ends = "randn", [domain.mean, domain.sd]
    elif domain.integer:
        # Ray leaves out the upper end, unless it takes steps of more than 1.
        function = "lograndint" if domain.log else "randint"
        ends = [domain.low, domain.high + (domain.step in (None, 1))]
    else:
        function, ends = "loguniform" if domain.log else "uniform", [domain.low, domain.high]
    arguments = ",".join(map(_numeral, [*ends, domain.step] if domain.step else ends))
    return f"{'q' if domain.step else ''}{function}({arguments})"


def _choice_text(values: list[Any], spellings: Mapping[str, str]) -> str:
    listed = f"[{','.join(spellings.get(identity(one)) or _literal(one) for one in values)}]"
    if len({isinstance(value, list) for value in values}) > 1:
        return f"choice({listed})"
    alone = len(values) == 1 and listed[1] not in '["{'
    return listed[1:-1] if alone else listed


def _literal(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_literal, value))}]"
    if isinstance(value, dict) and IMPORT in value:
        value = value[IMPORT].rpartition(":")[2]  # A flag picks a class by its name.
    if not isinstance(value, str):
        return repr(value)
    reserved = keyword.iskeyword(value) or value in ("true", "false", "null")
    bare = value.isascii() and value.isidentifier() and not reserved
    return value if bare else json.dumps(value, ensure_ascii=False)


def _numeral(value: float) -> str:
    return repr(value).removesuffix(".0")
