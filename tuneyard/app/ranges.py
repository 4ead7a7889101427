"""A hyperparameter's flag, to and from the boxes that the form has for it."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from tuneyard.params import Choice, Domain, Range, is_number, show

Mode = Literal["Default", "Fixed", "Choices", "Range"]

_RANGE = re.compile(r"(log)?(uniform|randint)\(([^,()]*),([^,()]*)\)")


@dataclass(frozen=True)
class Boxes:
    """All as typed. Whether it makes sense is for the planner to say."""

    mode: Mode = "Default"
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
    elif low == high:
        low, high = (max(1, low // 4), high * 2) if isinstance(low, int) else (low / 4, high * 4)
    return Boxes(
        value=show(default),
        choices=", ".join(map(show, values)),
        low=f"{low:g}",
        high=f"{high or 0.3:g}",
        log=domain.log if isinstance(domain, Range) else low > 0,
    )
