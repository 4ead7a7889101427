"""Commands that run a search again or take it further, spelled so that they can be pasted."""

import json
import keyword
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tuneyard.core.declaring import as_typed, fields
from tuneyard.core.domains import IMPORT, Choice, Domain, Normal, Range, identity, is_number
from tuneyard.core.flags import RunFlags, SearchFlags
from tuneyard.core.frames import with_paths
from tuneyard.core.manifest import MANIFEST
from tuneyard.core.process import command
from tuneyard.decisions.records import Key, Shortlist
from tuneyard.decisions.schedulers import rungs
from tuneyard.decisions.selection import SEEDS, TOP
from tuneyard.decisions.trial import Trial
from tuneyard.report.review import Review
from tuneyard.spec.request import flag_groups, spelt
from tuneyard.spec.search_spec import SearchSpec
from tuneyard.spec.space import space_names
from tuneyard.store.folder import SearchFolder

Limits = dict[str, float]
"""Values for some of the flags in `LIMITS`."""


@dataclass(frozen=True)
class Commands:
    """Spells the commands that take one search further."""

    spec: SearchSpec
    folder: SearchFolder
    on_sagemaker: bool = False
    portable: bool = False
    """Whether paths are absolute, as in a report that is read later and from anywhere."""

    @classmethod
    def here(cls, spec: SearchSpec, folder: SearchFolder) -> Self:
        """For this terminal. When S3 is out of reach, that must not hide how to go on."""
        with suppress(OSError):
            return cls(spec, folder, folder.on_sagemaker())
        return cls(spec, folder)

    @property
    def _path(self) -> str:
        return str(self.folder.path if self.portable else self.folder)

    def _line(self, *words: object, in_a_job: bool = False) -> str:
        launcher = ["sagemaker"] if in_a_job and self.on_sagemaker else []
        return (_portable_command if self.portable else command)(*launcher, *words)

    def logs(self, trial: Trial) -> str:
        return self._line("logs", self._path, "--trial", trial.key)

    def confirm(self, top: int, seeds: int) -> str:
        """It runs on this machine, even if the search ran on SageMaker."""
        words = [] if top == TOP else ["--top", top]
        words += [] if seeds == SEEDS else ["--seeds", seeds]
        return self._line("confirm", self._path, *words)

    def export(self, trial: Key, output: object = None) -> str:
        """By default, the model goes beside the search."""
        output = str(output or f"{self._path}-trial{trial}")
        if needs_python(self.spec, self.folder):
            return f"tuneyard.export({self._path!r}, {trial}, {output!r}, space)"
        return self._line("export", self._path, "--trial", trial, "--output", output)

    def resume(self, limits: Limits, params: Mapping[str, Domain] = {}) -> str:
        if needs_python(self.spec, self.folder):
            return _python_call(self.spec, {"resume": self._path, **limits}, params)
        words = _words(self.spec, limits, params)
        return self._line("--resume", self._path, *words, in_a_job=True)

    def steer(self, params: Mapping[str, Domain], limits: Limits) -> str:
        """Steers the stopped search, and resumes it."""
        steer = self._line("steer", self._path, *_words(self.spec, limits, params))
        return f"{steer} && {self.resume({})}"

    def go_on(self, listed: Shortlist | None, mended: bool = False) -> str:
        """Finishes the search, or the confirmation of `listed`.

        With `mended`, it runs the user's code as it is now, and not the search's copy.
        """
        code = self.spec.code
        if not (mended and code.file and Path(code.file).is_file()) or code.stored:
            return self.confirm(listed.top, listed.seeds) if listed else self.resume({})
        if code.pickled or not is_space_file(self.spec, self.folder):
            return _python_call(self.spec, {"resume": self._path}, {})
        return self._line(code.file, "--resume", self._path, in_a_job=not listed)


def _portable_command(*arguments: object) -> str:
    """Like `command`, with the program's path made absolute."""
    start = [
        str(Path(word).absolute()) if "/" in word or word.endswith(".py") else word
        for word in shlex.split(command())
    ]
    return shlex.join([*start, *map(str, arguments)])


def needs_python(spec: SearchSpec, folder: SearchFolder) -> bool:
    """Whether only a process that has the `SearchSpace` object can take the search further."""
    if spec.code.stored or spec.code.command or _is_built_in(spec):
        return False
    return spec.code.pickled or (spec.has_functions and not _defines_space(spec, folder))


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
    return not (spec.code.file or spec.code.pickled) and spec.space in space_names()


def new_search(review: Review, suffix: str, **changes: Any) -> str | None:
    """A new search like this one, but for these flags.

    None if the search stores its space, as only the code that made that can start another.
    """
    spec = review.spec
    if spec.code.stored:
        return None
    flags = _flags(review) | changes
    if spec.address or "://" in str(review.folder.path):  # Every node has to reach the new folder.
        flags["output"] = f"{review.folder.path}-{suffix}"
    if script := spec.code.command:
        words = _words(spec, flags, spec.params)
        line = _portable_command("script", shlex.join(script), *words)
        return f"cd {shlex.quote(str(spec.code.folder))} && {line}"
    params = {name: spec.params[name] for name in spec.typed if name in spec.params}
    if space := _space(review):
        return _portable_command(space, *_words(spec, flags, params))
    return _python_call(spec, flags, params)


def caveats(review: Review) -> list[str]:
    """Why `new_search` may not give the very same numbers."""
    spec, timeline, said = review.spec, review.timeline, []
    if spec.code.stored:
        said.append(f"Run the code that started this search again, from {spec.code.folder}.")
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
    if review.state.steering:
        said.append("This search was steered. The command has its last settings from the start.")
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
    """The space as a command line names it. None if `tuneyard.search` got it as an object."""
    spec = review.spec
    if not is_space_file(spec, review.folder):
        return spec.space if _is_built_in(spec) else None
    file = Path(str(spec.code.file))
    # The original may read files that lie beside it, but only the copy is sure to be as it was.
    copy = review.folder.code
    if not isinstance(copy, Path):
        return str(file)
    for kept in copy.rglob("*.py"):
        original = file.parent / kept.relative_to(copy)
        if not (original.is_file() and original.read_bytes() == kept.read_bytes()):
            return str(copy / file.name)
    return str(file)


def _flags(review: Review) -> dict[str, Any]:
    """What the user typed, which with the space's own values gives this spec."""
    spec, names = review.spec, {*review.spec.typed, *review.spec.typed_flags}
    sample_named = "data" in names and str(spec.data.get("data")).startswith("sample:")
    if spec.data and (spec.code.file or sample_named):
        # A space file's paths may be relative. And naming the data turns the space's `sample`
        # flags off, so those must be given too.
        names |= {*spec.data, "schedule", "stop", "patience", "metric"}
        names |= {"eval_every"} if spec.eval_every else set()
        # The usual first rung is left to move with --stop.
        names |= {"grace_period"} if spec.grace_period != spec.usual_first_rung else set()
    names |= {"schedule", "sampler", "trials"} if names & {"schedule", "sampler"} else set()
    names |= {"mode"} if "metric" in names else set()
    names &= _flag_names(spec)  # `spec.data` also holds what is no flag, such as `revisions`.
    own = (*SearchFlags.model_fields, *RunFlags.model_fields)
    data = with_paths(spec.data, lambda file: review.folder.frames / file)
    values = data | {name: spec.flag(name) for name in own}
    flags = {
        name: value for name, value in values.items() if name in names and value not in (None, [])
    }
    if spec.restore and (review.folder.start / MANIFEST).is_file():
        flags["restore"] = str(review.folder.start)
    if _adaptive(spec) and review.timeline.most_at_once == 1 and len(review.state.trials) > 1:
        flags["concurrency"] = 1  # A larger machine would run more at once, and decide otherwise.
    return flags


def _flag_names(spec: SearchSpec) -> set[str]:
    return set(fields(*flag_groups(spec.code.family)))


def _words(spec: SearchSpec, flags: Mapping[str, Any], params: Mapping[str, Domain]) -> list[str]:
    words = [word for item in spelt(flags, spec.params).items() for word in _flag_words(*item)]
    taken = {"command", "epochs", "help", "model", "set", *_flag_names(spec)}
    for name, domain in params.items():
        text = domain_text(domain, spec.spellings.get(name, {}))
        usable = name.isidentifier() and name not in taken
        words += _flag_words(name, text) if usable else ["--set", f"{name}={text}"]
    return words


def _python_call(spec: SearchSpec, flags: Mapping[str, Any], params: Mapping[str, Domain]) -> str:
    settings = {name: domain_text(domain) for name, domain in params.items()}
    arguments = {**spelt(flags, spec.params), **({"set": settings} if settings else {})}
    given = "".join(f", {name}={value!r}" for name, value in arguments.items())
    return f"tuneyard.search(space{given})"


def _flag_words(name: str, value: Any) -> list[str]:
    if isinstance(value, dict):  # The validation files.
        sole = list(value) == ["val"]
        text = value["val"] if sole else ",".join(f"{key}={path}" for key, path in value.items())
    elif isinstance(value, list):
        text = as_typed(value)
    elif isinstance(value, bool):
        text = str(value).lower()
    else:
        text = _numeral(value) if is_number(value) else value
    return [f"--{name}={text}"] if text.startswith("-") else [f"--{name}", text]


def domain_text(domain: Domain, spellings: Mapping[str, str] = {}) -> str:
    """A domain as a flag takes it. `spellings` are how a script's values were typed."""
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
