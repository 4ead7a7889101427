"""Reads a program's metrics from what it prints. A number is read whole, or not at all."""

import io
import json
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

from tuneyard.core.domains import flatten
from tuneyard.engine.faults import TrialFault

_NUMBER = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf)"
_PAIR = re.compile(
    r"""(?<![\w./@-])(?P<name>[a-z_][\w./@-]*+)"""
    r"""(?:(?P<plain>=)|['"]?\s?[:=]\s*+['"]?(?:np\.float\d+\(|tensor\()?)"""
    rf"(?>(?P<number>{_NUMBER}))"
    # What shows that the number goes on: 12MB, 1.2.3, 1,234, 45/50, 12:30, 3-4, or 1 234.
    r"(?P<rest>\w|[.,/:'’+*^-]\d|(?<=\d)(?<!\d{4})(?<!\.\d)(?<!\.\d\d)(?<!\.\d{3})\s\d{3}(?!\S*[/=]|\d))?",
    re.IGNORECASE,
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

    `NAME=NUMBER` and JSON are the plain forms. Once the metric has come in one of them, no other
    form is read: a library's progress bar, or "test loss: 0.1" in prose, is then no report.
    """

    def __init__(self, metric: str) -> None:
        self._metric, self._plain_only = metric, False
        self._plain: dict[str, Any] = {}
        self._loose: dict[str, Any] = {}
        self._warned: set[str] = set()

    def read(self, line: str) -> dict[str, Any] | None:
        """The epoch that this line ends, if it ends one."""
        with suppress(ValueError):
            if isinstance(parsed := json.loads(line, object_pairs_hook=_each_once), dict):
                return self._add(flatten(parsed), {})
        pairs = list(_PAIR.finditer(line))
        self._plain_only |= any(one["plain"] and one["name"] == self._metric for one in pairs)
        plain = self._numbers([one for one in pairs if one["plain"]], line)
        loose = [one for one in pairs if not (one["plain"] or self._plain_only)]
        return self._add(plain, self._numbers(loose, line))

    def _add(self, plain: dict[str, Any], loose: dict[str, Any]) -> dict[str, Any] | None:
        self._plain_only |= self._metric in plain
        self._plain |= plain
        self._loose |= loose
        if self._metric not in plain and self._metric not in loose:
            return None
        epoch = self._plain if self._plain_only else self._loose | self._plain
        self._plain, self._loose = {}, {}
        return epoch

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
                logging.getLogger(__name__).warning(problem.partition(" The line")[0])
                print(problem)
        return {name: float(found.pop()) for name, found in values.items() if len(found) == 1}


def _each_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An object that repeats a name is read as any other line is, which notices that."""
    if len(dict(pairs)) < len(pairs):
        raise ValueError
    return dict(pairs)


def _about(line: str, problem: str, fix: str) -> str:
    shown = line if len(line) <= 500 else f"{line[:250]} ... {line[-250:]}"
    return f"On a line of the command's, {problem}, so it is not read. {fix}. The line:\n{shown}"
