"""The Launch form's settings, which are flags as text, to and from commands and input boxes."""

import math
import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

from tuneyard.app.sources import is_pickle
from tuneyard.core.declaring import checked, fields
from tuneyard.core.domains import Choice, Domain, Range, is_number, show
from tuneyard.core.flags import COMMON_FLAGS, COMMON_GROUPS
from tuneyard.core.registry import families
from tuneyard.core.s3 import is_s3, place
from tuneyard.core.script import OWN_PLACEHOLDERS, Script
from tuneyard.engine.plan import new_folder
from tuneyard.errors import InputError
from tuneyard.launch.sagemaker.settings import SageMakerFlags
from tuneyard.spec.request import FLAG_PREFIX, RESERVED
from tuneyard.spec.script import parse_command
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
LAUNCH_SETTINGS = {SPACE, ON, MORE, SCRIPT, *SageMakerFlags.model_fields}
"""Those that say what to start and where, and are no flags of a search."""
_TAKEN = {*FLAGS, *LAUNCH_SETTINGS, "command", "epochs", "help", "model", "set", "token"}
_NOT_MORE = {
    "output": "has a box of its own",
    "resume": "is on the Searches page",
    "dry_run": "is the Check button",
    "detach": "is what the app does anyway",
    "keep_alive": "needs a terminal",
    "help": "needs a terminal",
}
_SECRET = re.compile(
    r"\bhf_[A-Za-z0-9]{30}|\bA[KS]IA[A-Z0-9]{16}\b"
    r"|(?i:--((hf|hub|aws|auth|session)[\w-]*token|token|[\w-]*(secret(.key)?|password|access.key))"
    r"(=|\s+(?!-))[^\s{])"  # The whole flag, and a value that is no placeholder.
)


def placeholders(command: str) -> dict[str, str]:
    """A script's hyperparameters, by their settings. `{mode}` is one's if `mode` is a flag too."""
    names = [name for name in _names_in(command) if name not in OWN_PLACEHOLDERS]
    return {f"{{{name}}}" if name in _TAKEN else name: name for name in names}


def _names_in(command: str) -> list[str]:
    return Script([command], Path()).placeholders


def arguments(settings: Settings) -> list[str]:
    """What follows the program's name."""
    words = ["sagemaker"] if settings.get(ON) == "sagemaker" else []
    words.append(settings.get(SPACE, "SPACE.py"))
    words += [settings[SCRIPT]] if SCRIPT in settings else []
    for name, value in settings.items():
        typed = FLAG_PREFIX + name if _is_shadowed(name, settings) else name
        if name in FLAGS and FLAGS[name].default is False:
            words.append(f"--{typed}")
        elif name.startswith("{"):
            words += ["--set", f"{name.strip('{}')}={value}"]
        elif name not in (SPACE, ON, MORE, SCRIPT):
            # By itself, a value that starts with a dash would be taken for a flag.
            words += [f"--{typed}={value}"] if value.startswith("-") else [f"--{typed}", value]
    with suppress(InputError):  # `own_problems` reports it.
        words += _more(settings)
    return words


def _is_shadowed(name: str, settings: Settings) -> bool:
    """Whether a hyperparameter may have this flag's name. A user's file is not read to find out."""
    taken = settings.get(SPACE, "").endswith(".py") or name in _names_in(settings.get(SCRIPT, ""))
    return taken and name in COMMON_FLAGS and name not in RESERVED


def _more(settings: Settings) -> list[str]:
    try:
        words = shlex.split(settings.get(MORE, ""))
    except ValueError as error:
        raise InputError(f"{error}. Write the flags as in a shell.") from None
    if words and not words[0].startswith("--"):
        raise InputError(f'"{words[0]}" is not a flag. Flags start with --.')
    return words


def in_more(settings: Settings) -> set[str]:
    """The settings that "More flags" gives, however each is spelt there."""
    words: list[str] = []
    with suppress(InputError):
        words = _more(settings)
    found, own = set(), {name: key for key, name in placeholders(settings.get(SCRIPT, "")).items()}
    for before, word in pairwise(["", *words]):
        name = word.removeprefix("--set=").lstrip("-").partition("=")[0].replace("-", "_")
        if name in own and (word.startswith("-") or before == "--set"):
            found.add(own[name])
        elif word.startswith("-") and not (name in settings and _is_shadowed(name, settings)):
            found.add(name.removeprefix(FLAG_PREFIX))
    return found


def holds_secret(value: str, secrets: Collection[str]) -> bool:
    """Whether something was typed into an ordinary box that belongs in a masked one."""
    typed = any(secret in value for secret in secrets if len(secret) >= 12)
    return typed or bool(_SECRET.search(value)) or without_password(value) != value


@contextmanager
def reporting(name: str, problems: Problems) -> Iterator[None]:
    """Records an error raised inside as the problem of its flag, or else of the setting `name`."""
    try:
        yield
    except InputError as error:
        problems.setdefault(error.flag or name, error.message)
    except (OSError, RuntimeError) as error:  # The last is for "~nobody/file".
        problems.setdefault(name, str(error))


def own_problems(settings: Settings) -> Problems:
    """What only a form can get wrong. The planner judges the rest."""
    problems: Problems = {}
    with reporting(MORE, problems):
        _more(settings)
    for name in sorted(in_more(settings)):
        if name in _NOT_MORE:
            problems[MORE] = f"--{name} {_NOT_MORE[name]}. Leave it out here."
        elif name in settings:
            problems[MORE] = f"--{name} is set above. Give it once."
    space = settings.get(SPACE, "")
    if space == SCRIPT:
        if settings.get(SCRIPT, "-").startswith("-"):
            problems[SCRIPT] = "Give the command that trains once."
        with reporting(SCRIPT, problems):
            parse_command(settings.get(SCRIPT))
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
    whole: bool = False
    """Whether a range is of whole numbers."""

    def check_range(self) -> None:
        """The planner would speak of `uniform(...)`, which was not typed."""
        try:
            low, high = map(int if self.whole else float, (self.low, self.high))
        except ValueError:
            raise InputError(f"Give a {'whole ' * self.whole}number for each end.") from None
        if not -math.inf < low <= high < math.inf:
            raise InputError("Give the lower end first, then the higher.")
        if self.log and low <= 0:
            raise InputError("A log scale begins above 0. Raise the lower end, or untick “log”.")


def as_flag(boxes: Boxes) -> str:
    """Empty for the default."""
    if boxes.mode == "Choices":
        return f"[{boxes.choices.replace(', ', ',')}]"
    if boxes.mode == "Range":
        # Ray's randint leaves out its upper end, which the form includes.
        name, high = ("randint", _moved(boxes.high, 1)) if boxes.whole else ("uniform", boxes.high)
        return f"{'log' if boxes.log else ''}{name}({boxes.low},{high})"
    return boxes.value if boxes.mode == "Fixed" else ""


def from_flag(text: str, suggested: Boxes, lists: bool) -> Boxes:
    """`lists`: whether one value is itself a list. `suggested` fills the other modes' boxes."""
    if match := _RANGE.fullmatch(text):
        log, name, low, high = match.groups()
        high = _moved(high, -1) if name == "randint" else high
        whole = suggested.whole or name == "randint"
        return replace(suggested, mode="Range", low=low, high=high, log=bool(log), whole=whole)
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
        whole=isinstance(default, int),
    )
