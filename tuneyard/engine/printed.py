"""Reads a program's metrics from what it prints. A number is read whole, or not at all."""

import io
import json
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

from tuneyard.core.domains import agrees, flatten, is_number
from tuneyard.engine.faults import TrialFault

_NUMBER = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf)"
_PAIR = re.compile(
    rf"""
    (?<![\w./@-]) (?P<name>[a-z_][\w./@-]*+)
    (?: (?P<plain>=) | ['"]? \s? [:=] \s*+ ['"]? (?:np\.\w+\(|tensor\()? )
    (?>(?P<number>{_NUMBER}))
    (?!_[a-z]|\.(?:pt|pth|ckpt|h5|keras)\b)  # Or it is part of a file's name.
    (?P<rest>                               # The number goes on, as in
        \w | [.,/:'’+*×^-]\d                # 12k, 1.2.3, 1,234, 45/50 or 1:30,
        | \s\d{{3}} (?:[.,]\d|\s\d{{3}}|$)   # or as in 1 234.5.
    )?
    """,
    re.IGNORECASE | re.VERBOSE,
)
_STYLE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x08")


def shown_lines(stream: IO[bytes]) -> Iterator[str]:
    """As a terminal would leave them: of a progress bar, only what it drew last."""
    shown = ""
    # With this `newline`, a piece ends at \r or at \n, and keeps that ending.
    with io.TextIOWrapper(stream, "utf-8", "replace", newline="") as text, suppress(OSError):
        for piece in text:  # A terminal ends with an error.
            shown = _STYLE.sub("", piece).rstrip("\r\n") or shown
            if piece.endswith("\n"):
                yield shown
                shown = ""
    if shown:
        yield shown


class EpochReader:
    """Gathers numbers from line to line, until a line has the ranked metric.

    `NAME=NUMBER` and JSON are the plain forms, and the others are prose. The metric is read in the
    kind of form in which it first comes, so that no epoch counts twice.
    """

    def __init__(self, metric: str, reads_prose: bool = True) -> None:
        self._metric, self._reads_prose = metric, reads_prose
        self._plain: dict[str, Any] = {}
        self._prose: dict[str, Any] = {}
        self._in_prose: dict[float, str] = {}
        """The scores that have come in prose, with their lines."""
        self._warned: set[str] = set()

    def read(self, line: str) -> dict[str, Any] | None:
        """The epoch that this line ends, if it ends one."""
        plain, prose = self._parse(line)
        if self._in_prose and self._metric in plain:
            self._check_is_repeat(plain.pop(self._metric), line)
        self._plain |= plain
        self._prose |= prose
        if self._metric in plain:
            epoch, self._reads_prose = self._plain, False
        elif self._metric in prose:
            epoch, self._in_prose[prose[self._metric]] = self._prose | self._plain, line
        else:
            return None
        self._plain, self._prose = {}, {}
        return epoch

    def _parse(self, line: str) -> tuple[dict[str, Any], dict[str, Any]]:
        """What the line has in a plain form, and what in prose."""
        with suppress(ValueError):
            if isinstance(parsed := json.loads(line, object_pairs_hook=_each_once), dict):
                return flatten(parsed), {}
        pairs = list(_PAIR.finditer(line))
        plain = self._numbers([one for one in pairs if one["plain"]], line)
        prose = [one for one in pairs if not one["plain"]]
        reads = self._reads_prose and (self._in_prose or self._metric not in plain)
        return plain, self._numbers(prose, line) if reads else {}

    def _check_is_repeat(self, score: Any, line: str) -> None:
        if not (is_number(score) and any(agrees(score, had) for had in reversed(self._in_prose))):
            both = f"{next(reversed(self._in_prose.values()))}\n{line}"
            fix = "Print the ones that are no score under another name, or on standard error"
            raise TrialFault(_about(both, f"{self._metric} has come in two forms", fix))

    def _numbers(self, pairs: list[re.Match[str]], line: str) -> dict[str, float]:
        values: dict[str, set[str]] = {}
        for pair in pairs:
            if not pair["rest"]:
                values.setdefault(pair["name"], set()).add(repr(float(pair["number"])))
            elif pair["name"] == self._metric and pair["number"].strip("+-")[0] in "0123456789.":
                fix = "Print a plain number, with a point for decimals and nothing attached"
                raise TrialFault(_about(line, f"{self._metric} is not one number", fix))
        for name in (name for name, found in values.items() if len(found) > 1):
            fix = f"Give each a name of its own, such as train_{name} and val_{name}"
            problem = _about(line, f"{name} has several values", fix)
            if name == self._metric:
                raise TrialFault(problem)
            if name not in self._warned:
                self._warned.add(name)
                logging.getLogger(__name__).warning(problem.partition(" It printed")[0])
                print(problem)
        return {name: float(found.pop()) for name, found in values.items() if len(found) == 1}


def _each_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An object that repeats a name is read as any other line is, which notices that."""
    if len(dict(pairs)) < len(pairs):
        raise ValueError
    return dict(pairs)


def _about(line: str, problem: str, fix: str) -> str:
    shown = line if len(line) <= 500 else f"{line[:250]} ... {line[-250:]}"
    return f"In the command's output, {problem}, so it is not read. {fix}. It printed:\n{shown}"
