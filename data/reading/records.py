"""Splits lines into cells, telling CSV quotes from the stray quotes of prose."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from tuneyard.data import limits
from tuneyard.errors import InputError

NO_SEPARATOR = "\x1f"
"""Stands in for the separator of a file with one column."""
_NAMES = {"\\t": "\t", "tab": "\t", "space": " ", "comma": ",", "semicolon": ";", "pipe": "|"}


class Record(NamedTuple):
    line: int
    cells: list[str]
    span: int = 1
    """How many lines it takes."""


class Splitter:
    def __init__(self, separator: str, width: int | None = None) -> None:
        """`width` is the number of cells that a row should have, once that is known."""
        self.separator, self.width = separator, width
        mark = re.escape(separator)
        pad = "" if separator == " " else " *+"
        self._cell = re.compile(f'{pad}"((?:[^"]++|"")*+)"{pad}(?={mark}|\\Z)|([^{mark}]*+)')
        self._left_open = re.compile(f'{pad}"(?:[^"]++|"")*+\\Z')
        self._stays_open = re.compile('(?:[^"]++|"")*+\\Z')

    def records(self, lines: list[str], first: int, last: bool = True) -> Iterator[Record]:
        """The records of `lines`. Unless these are the `last`, it stops at one that runs on."""
        at = 0
        while at < len(lines):
            if '"' not in lines[at]:
                cells, span = lines[at].split(self.separator), 1
            elif found := self._quoted(lines, at, last):
                cells, span = found
            else:
                return
            yield Record(first + at, cells, span)
            at += span

    def _quoted(self, lines: list[str], at: int, last: bool) -> tuple[list[str], int] | None:
        alone, left_open = self._split(lines[at])
        cells, end, size = alone, at + 1, 0
        while left_open:
            while end < len(lines) and self._stays_open.match(lines[end]):
                size += len(lines[end]) + 1
                end += 1
                if size > 2 * limits.CELL_CHARACTERS:
                    return alone, 1
            if end == len(lines):
                return (alone, 1) if last else None
            end += 1
            cells, left_open = self._split("\n".join(lines[at:end]))
            if not cells:
                return alone, 1
        if end > at + 1 and self._stray(lines[at:end], cells, alone):
            return alone, 1
        if self.width and len(cells) != self.width and self.separator == "\t":
            # One cell starts with a quote and a later one ends with one.
            plain = lines[at].split("\t")
            if len(plain) == self.width:
                return plain, 1
        return cells, end - at

    def _stray(self, lines: list[str], joined: list[str], alone: list[str]) -> bool:
        """Whether lines that could be one quoted record are better read as rows of their own."""
        if self.width and len(joined) != self.width:
            return len(alone) == self.width
        # Prose has commas and line breaks, but it does not have the same tabs on every line.
        tabs = {line.count("\t") for line in lines}
        return self.separator == "\t" and tabs == {len(joined) - 1} != {0}

    def _split(self, text: str) -> tuple[list[str], bool]:
        """The cells, and whether one opens a quote that a later line might close.

        There are no cells if `text` has several lines and a break falls outside quotes.
        """
        if ' "' not in text and "\n" not in text:
            try:
                return next(csv.reader([text], delimiter=self.separator, strict=True)), False
            except csv.Error:
                pass
        cells, at, left_open = [], 0, False
        while at <= len(text):
            match = self._cell.match(text, at)
            assert match, "the pattern matches the empty string"
            if match[1] is None:
                left_open = left_open or bool(self._left_open.match(text, at))
                if "\n" in match[2] and not left_open:
                    return [], False
            cells.append(match[2] if match[1] is None else match[1].replace('""', '"'))
            at = match.end() + 1
        return cells, left_open


def given_separator(text: str) -> str:
    separator = _NAMES.get(text.lower(), text.strip(" ") or " ")
    if len(separator) != 1 or separator in '"\n\r' or not separator.isascii():
        raise InputError(f"--sep must be one character, such as ';' or tab. It is {text!r}.")
    return separator


def find_separator(lines: list[str], n_columns: int | None) -> str:
    """The separator that gives the most rows one and the same number of cells."""
    if lines and (hint := re.fullmatch('"?sep=([,;|\t])"?', lines[0].strip(" "))):
        return hint[1]
    if n_columns == 1:
        return NO_SEPARATOR
    lines = [line for line in lines if not line.startswith("#")] or lines
    best, best_score = NO_SEPARATOR, (False, 0.0)
    for separator in "\t;|, ":
        records = Splitter(separator).records(lines, 1)
        widths = [len(r.cells) for r in records if "".join(r.cells).strip()]
        split = Counter(width for width in widths if width > 1)
        if not split:
            continue
        width, count = split.most_common(1)[0]
        share = count / len(widths)
        if separator == " " and (share < 1 or best != NO_SEPARATOR or len(widths) < 4):
            continue
        # A lone name above prose with some commas is a file with one column.
        body = widths[next(i for i, found in enumerate(widths) if found > 1) :]
        if widths[0] == 1 and (count < 2 or count < 0.9 * len(body)):
            continue
        if widths[0] == 1 and width == 2 != n_columns and _only_in_prose(separator, lines):
            continue
        if (score := (width == n_columns, share)) > best_score:
            best, best_score = separator, score
    return best


def _only_in_prose(separator: str, lines: list[str]) -> bool:
    return all(line.count(separator) == line.count(f"{separator} ") for line in lines)
