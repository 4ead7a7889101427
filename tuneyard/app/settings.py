"""The Launch form's settings, which are flags as text, to and from commands and input boxes."""

import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from tuneyard.app.sources import is_pickle
from tuneyard.core.declaring import checked, fields
from tuneyard.core.domains import Choice, Domain, Range, is_number, show
from tuneyard.core.flags import COMMON_FLAGS, COMMON_GROUPS
from tuneyard.core.registry import families
from tuneyard.core.s3 import is_s3, place
from tuneyard.engine.plan import new_folder
from tuneyard.errors import InputError
from tuneyard.launch.sagemaker.settings import SageMakerFlags
from tuneyard.spec.request import FLAG_PREFIX, spelt
from tuneyard.spec.space import space_names
from tuneyard.spec.tracking import without_password
from tuneyard.store.folder import SearchFolder

Settings = Mapping[str, str]
Problems = dict[str, str]
"""By the setting at fault."""

SPACE, ON, MORE = "space", "on", "more"
"""The settings that are not flags: the space, `sagemaker` to run there, and flags as typed."""
SCRIPT = "script"
"""In the place of a space, and the setting that then holds the program's command."""

FLAGS = fields(*COMMON_GROUPS, SageMakerFlags, *(family.data_flags for family in families()))
_NOT_MORE = {
    "output": "has a box of its own",
    "resume": "is on the Searches page",
    "dry_run": "is the Check button",
    "keep_alive": "needs a terminal",
    "help": "needs a terminal",
}
_SECRET = re.compile(
    r"\bhf_[A-Za-z0-9]{30}|\bA[KS]IA[A-Z0-9]{16}\b"
    r"|(?i:--((hf|hub|aws|auth|session)[\w-]*token|token|[\w-]*(secret|password|access.key))\b)"
)


def arguments(settings: Settings) -> list[str]:
    """What follows the program's name."""
    words = ["sagemaker"] if settings.get(ON) == "sagemaker" else []
    words.append(settings.get(SPACE, "SPACE.py"))
    words += [settings[SCRIPT]] if SCRIPT in settings else []
    # A user's file is not read here, and its hyperparameters may have the names of flags.
    unsure = COMMON_FLAGS if settings.get(SPACE, "").endswith(".py") else ()
    for name, (typed, value) in zip(settings, spelt(settings, unsure).items(), strict=True):
        if name in FLAGS and FLAGS[name].default is False:
            words.append(f"--{typed}")
        elif name not in (SPACE, ON, MORE, SCRIPT):
            # By itself, a value that starts with a dash would be taken for a flag.
            words += [f"--{typed}={value}"] if value.startswith("-") else [f"--{typed}", value]
    try:
        return words + _more(settings)
    except InputError:
        return words  # `own_problems` reports it.


def _more(settings: Settings) -> list[str]:
    try:
        words = shlex.split(settings.get(MORE, ""))
    except ValueError as error:
        raise InputError(f"{error}. Write the flags as in a shell.") from None
    if words and not words[0].startswith("--"):
        raise InputError(f'"{words[0]}" is not a flag. Flags start with --.')
    for word in (word for word in words if word.startswith("-")):
        name = word.lstrip("-").partition("=")[0].replace("-", "_")
        if reason := _NOT_MORE.get(name.removeprefix(FLAG_PREFIX)):
            raise InputError(f"--{name} {reason}. Leave it out here.")
        if name in settings and not settings.get(SPACE, "").endswith(".py"):
            raise InputError(f"--{name} is set above. Give it once.")
    return words


def holds_secret(value: str, secrets: Collection[str]) -> bool:
    """Whether something was typed into an ordinary box that belongs in a masked one."""
    typed = any(secret in value for secret in secrets if len(secret) >= 12)
    return typed or bool(_SECRET.search(value)) or without_password(value) != value


@contextmanager
def reporting(name: str, problems: Problems) -> Iterator[None]:
    """Records an error raised inside as the problem of its flag, or else of the setting `name`."""
    try:
        yield
    except (InputError, OSError, RuntimeError) as error:  # The last is for "~nobody/file".
        problems.setdefault(getattr(error, "flag", None) or name, str(error))


def own_problems(settings: Settings) -> Problems:
    """What only a form can get wrong. The planner judges the rest."""
    problems: Problems = {}
    with reporting(MORE, problems):
        _more(settings)
    space = settings.get(SPACE, "")
    if space == SCRIPT:
        if settings.get(SCRIPT, "-").startswith("-"):
            problems[SCRIPT] = "Give the command that trains once."
    elif space not in space_names() and (not space.endswith(".py") or space.startswith("-")):
        problems[SPACE] = "Name the .py file that defines SPACE."
    if settings.get(ON) == "sagemaker":
        if "output" in settings and not is_s3(settings["output"]):
            problems["output"] = "A job keeps its search on S3. Give s3://..., or leave it empty."
        if not {"output", "bucket"} & settings.keys():
            problems["bucket"] = "Name the S3 bucket that will hold the search."
        for name in settings.keys() & SageMakerFlags.model_fields.keys():
            with reporting(name, problems):
                checked(SageMakerFlags, {name: settings[name]})
    return problems


def code_it_runs(settings: Settings) -> list[str]:
    """A link may come from anyone, so the form says what its buttons would trust."""
    words = [part for word in arguments(settings) for part in re.split("[=,]", word)]
    files = [word for word in words if word.endswith(".py") or is_pickle(word)]
    remote = any(word.replace("-", "_").endswith("trust_remote_code") for word in words)
    named = [file for file in files if SPACE in settings or file != "SPACE.py"]
    named = [settings[SCRIPT]] if SCRIPT in settings else named
    return named + (["the pretrained model"] if remote else [])


def destination(settings: Settings) -> SearchFolder:
    """The new search's folder."""
    if output := settings.get("output"):
        return SearchFolder(place(output))
    folder = new_folder(Path(settings[SPACE]).stem, None)
    if settings.get(ON) != "sagemaker":
        return folder
    bucket = settings["bucket"].removeprefix("s3://").strip("/")
    name = settings.get("job_name", folder.path.name)
    return SearchFolder(place(f"s3://{bucket}/tuneyard/{name}"))


_RANGE = re.compile(r"(log)?(uniform|randint)\(([^,()]*),([^,()]*)\)")


@dataclass
class Boxes:
    """One hyperparameter's input boxes, as typed and not yet checked."""

    mode: Literal["Default", "Fixed", "Choices", "Range"] = "Default"
    value: str = ""
    choices: str = ""
    low: str = ""
    high: str = ""
    log: bool = False


def as_flag(boxes: Boxes, whole: bool) -> str:
    """`whole`: whether the hyperparameter takes whole numbers only. Empty for the default."""
    if boxes.mode == "Choices":
        return f"[{boxes.choices.replace(', ', ',')}]"
    if boxes.mode == "Range":
        # Ray's randint leaves out its upper end, which the form includes.
        name, high = ("randint", _moved(boxes.high, 1)) if whole else ("uniform", boxes.high)
        return f"{'log' if boxes.log else ''}{name}({boxes.low},{high})"
    return boxes.value if boxes.mode == "Fixed" else ""


def from_flag(text: str, suggested: Boxes, lists: bool) -> Boxes:
    """`lists`: whether one value is itself a list. `suggested` fills the other modes' boxes."""
    if match := _RANGE.fullmatch(text):
        log, name, low, high = match.groups()
        high = _moved(high, -1) if name == "randint" else high
        return replace(suggested, mode="Range", low=low, high=high, log=bool(log))
    if text.startswith("[[" if lists else "[") and text.endswith("]"):
        return replace(suggested, mode="Choices", choices=text[1:-1])
    return replace(suggested, mode="Fixed", value=text) if text else suggested


def _moved(number: str, by: int) -> str:
    return str(int(number) + by) if re.fullmatch(r"\s*-?[0-9]{1,18}\s*", number) else number


def suggest(domain: Domain, default: Any) -> Boxes:
    """What each mode starts from: the space's own values."""
    values = domain.values if isinstance(domain, Choice) else [default]
    ends = [value for value in values if is_number(value)] or [0]
    low, high = min(ends), max(ends)
    if isinstance(domain, Range):
        low, high = domain.low, domain.high
        values = [low, high] if default in (low, high) else [low, default, high]
    elif low == high and isinstance(low, int):
        low, high = max(1, low // 4), high * 2 or 16
    elif low == high:
        low, high = low / 4, high * 4
    return Boxes(
        value=show(default),
        choices=", ".join(map(show, values)),
        low=f"{low:g}",
        high=f"{high or 0.3:g}",
        log=domain.log if isinstance(domain, Range) else low > 0,
    )
