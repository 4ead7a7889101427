"""Text files: bytes into lines, and the lines of CSV, TSV and their like into a table."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.csv

from tuneyard.core.flags import ReadFlags
from tuneyard.data.reading.layout import HEAD_ROWS, Body, Record, find_layout
from tuneyard.data.reading.source import CELL_CHARACTERS, LINE_CHARACTERS, Source, Table
from tuneyard.errors import InputError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_BLOCK = 2**22
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x19]")


def find_encoding(source: Source, given: str | None, notes: list[str]) -> str:
    """An encoding that decodes the whole file, so that no late line fails a stream halfway."""
    with source.open() as stream:
        head = stream.read(4096)
    known = given or _marked(head)
    if not known and len(_CONTROL.findall(head)) > len(head) / 50:
        raise InputError(
            f"{source.name} is not a text file. Give it the ending of its format, such as "
            ".xlsx, .parquet, .feather or, for a pickled DataFrame, .pkl."
        )
    try:
        "".encode(known or "utf-8")
    except LookupError:
        raise InputError(f'--encoding "{given}" is unknown. Try utf-8 or cp1252.') from None
    fault = _first_fault(source, known or "utf-8")
    if fault is None:
        return known or "utf-8"
    line, block = fault
    if not known and (guess := _legacy(source, block)):
        notes.append(
            f"{source.name} line {line} is not UTF-8, so the file was read as {guess}. "
            "If its letters look wrong, set --encoding."
        )
        return guess
    raise InputError(
        f"{source.name} line {line} is not valid {known or 'UTF-8, unlike other lines'}. "
        "Save the file as UTF-8, or name its encoding with --encoding."
    )


def _marked(head: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 5 and min(even, odd) < len(head) / 100:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _first_fault(source: Source, encoding: str) -> tuple[int, bytes] | None:
    """The first line that does not decode, and the bytes around it."""
    decoder = codecs.getincrementaldecoder(encoding)()
    line, size = 1, 0
    with source.open() as stream:
        while True:
            block = stream.read(_BLOCK)
            source.check_size(size := size + len(block))
            try:
                decoder.decode(block, final=not block)
            except UnicodeError as error:
                return line + block.count(b"\n", 0, getattr(error, "start", 0)), block
            if not block:
                return None
            line += block.count(b"\n")


def _legacy(source: Source, block: bytes) -> str | None:
    """The older encoding of a file that is not UTF-8; None if it is UTF-8 with some damage."""
    text = block.decode("utf-8", "replace")
    if len(re.findall("[^\0-\x7f\ufffd]", text)) >= text.count("\ufffd"):
        return None
    candidates = ["cp1252", "latin-1"]
    # Western languages have an accent here and there. Other scripts have whole words of them.
    if len(b"".join(re.findall(rb"[\x80-\xff]{3,}", block))) * 2 > text.count("\ufffd"):
        from charset_normalizer import from_bytes

        if best := from_bytes(block[: block.rfind(b"\n") + 1] or block).best():
            candidates.insert(0, best.encoding)
    return next(name for name in candidates if _first_fault(source, name) is None)


def line_blocks(source: Source, encoding: str) -> Iterator[list[str]]:
    """The file's lines, some megabytes at a time, without their endings."""
    with io.TextIOWrapper(source.open(), encoding=encoding) as stream:
        count = 0
        while text := stream.read(_BLOCK):
            text += stream.readline(LINE_CHARACTERS + 1)
            # A byte-order mark in the middle comes from joining files; Ctrl-Z from DOS.
            text = text.replace("\n\ufeff", "\n").removeprefix("\ufeff").removesuffix("\x1a")
            lines = text.removesuffix("\n").split("\n")
            count += len(lines)
            if len(lines[-1]) > LINE_CHARACTERS:
                raise InputError(
                    f"{source.name} line {count} is longer than the limit of "
                    f"{LINE_CHARACTERS:,} characters. Check that the file is a table."
                )
            yield lines


NO_SEPARATOR = "\x1f"
"""Stands in for the separator of a file with one column."""
_NAMES = {"\\t": "\t", "tab": "\t", "space": " ", "comma": ",", "semicolon": ";", "pipe": "|"}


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
                if size > 2 * CELL_CHARACTERS:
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


def read_delimited(source: Source, flags: ReadFlags) -> Iterator[Table]:
    notes: list[str] = []
    where = f"{source.name} line"
    blocks = line_blocks(source, find_encoding(source, flags.encoding, notes))
    lines = next(blocks, [])
    if flags.sep:
        separator = given_separator(flags.sep)
    else:
        separator = find_separator(lines[:HEAD_ROWS], len(flags.columns or ()) or None)
    head = list(islice(Splitter(separator).records(lines, 1), HEAD_ROWS))
    layout = find_layout(head, flags.columns, where, notes)
    body, splitter = Body(layout, where, flags.ragged), Splitter(separator, layout.width)
    padded = all(
        cell.startswith(" ")
        for record in head
        if record.line >= layout.start
        for cell in record.cells[1:]
        if cell
    )
    lines, first = lines[layout.start - 1 :], layout.start
    while True:
        following = next(blocks, None)
        if (plain := _plain_columns(lines, separator, body.width)) and not body.footnotes:
            columns, numbers, used = plain, np.arange(first, first + len(lines)), len(lines)
        else:
            records = list(splitter.records(lines, first, last=following is None))
            mark = re.escape(separator) + ("" if padded else "(?! )")
            doubtful = [r.line for r in records if _may_be_rows(r, lines, first, mark)]
            body.count("lines that look like rows were read as one, as quotes join them", doubtful)
            columns, numbers = body.square(records)
            used = sum(record.span for record in records)
        frame, numbers = body.tidy(columns, numbers)
        if padded:  # The separator is really ", ".
            for name in frame.columns[1:]:
                frame[name] = frame[name].str.removeprefix(" ")
        if following is None:
            frame, numbers = body.without_footer(frame, numbers)
            notes += body.notes()
        yield Table(frame, source.name, notes, numbers, "line", separator)
        if following is None:
            return
        notes, lines, first = [], lines[used:] + following, first + used


def _may_be_rows(record: Record, lines: list[str], first: int, mark: str) -> bool:
    """Whether a record of several lines may be rows between two stray quotes.

    It may if its first and last lines each have a row's separators, which `mark` matches.
    """
    if record.span == 1:
        return False
    ends = lines[record.line - first], lines[record.line - first + record.span - 1]
    if len(record.cells) == 2:
        mark += "(?!$)"  # As in "Dear Sir,".
    return all(len(re.findall(mark, line)) >= len(record.cells) - 1 for line in ends)


def _plain_columns(lines: list[str], separator: str, width: int) -> list[pa.Array] | None:
    """The fast path, for lines that have no quotes and the right number of cells."""
    text = "\n".join(lines)
    if '"' in text or "" in lines:
        return None
    names = [str(position) for position in range(width)]
    try:
        table = pyarrow.csv.read_csv(
            io.BytesIO(text.encode()),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=2**26),
            pyarrow.csv.ParseOptions(delimiter=separator, quote_char=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    return [column.combine_chunks() for column in table.columns]
