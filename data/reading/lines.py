"""Text files: bytes into lines, and the lines of CSV, TSV and their like into a table."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice

import chardet
import numpy as np
import pyarrow as pa
import pyarrow.csv

from tuneyard.core.flags import ReadFlags
from tuneyard.data.names import fold
from tuneyard.data.numbers import looks_like_number
from tuneyard.data.reading.body import Body
from tuneyard.data.reading.layout import HEAD_ROWS, Record, begins_with_data, find_layout
from tuneyard.data.reading.limits import CELL_CHARACTERS, LINE_CHARACTERS, line_too_long
from tuneyard.data.reading.source import Source, Table
from tuneyard.errors import InputError

_BLOCK = 2**22
_SAMPLE = 200_000
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_LATIN = ("cp1250", "cp1252", "cp1254", "cp1257")
_SCRIPTS = ("cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "cp949", "gb18030", "big5")
_WESTERN_BONUS = 1.1
"""cp1252 is by far the commonest, so it wins a near tie."""
_LEAD, _LEAST_CONFIDENCE = 1.5, 0.005
"""Any other guess must be this many times likelier than the next reading, and this likely."""


def find_encoding(source: Source, given: str | None, notes: list[str]) -> str:
    """The file's encoding: `given` by --encoding, else chardet's guess, noted unless UTF-8."""
    with source.open() as stream:
        blocks = iter(lambda: stream.read(_SAMPLE) + stream.readline(_SAMPLE), b"")
        head = next(blocks, b"")
        # ASCII is the same in all of them, so the first other letters are the sample.
        sample = next((block for block in chain([head], blocks) if not block.isascii()), head)
    if not sample.isascii() and b"\0" not in sample:
        # chardet knows prose, so it gets each word once, and no numbers. UTF-16 must stay whole.
        sample = b" ".join(dict.fromkeys(re.findall(rb"[@-\xff]+", sample)))
    # Another script needs two of its letters in a row. A lone "й" may be the "é" of "café".
    candidates = _UNICODE + _LATIN + (_SCRIPTS if re.search(rb"[\x80-\xff]{2}", sample) else ())
    guesses = chardet.detect_all(
        sample, ignore_threshold=True, include_encodings=candidates, compat_names=False
    )
    encoding, confidence = guesses[0]["encoding"], guesses[0]["confidence"]
    if given:
        return _named_encoding(source, given, encoding in ("utf-8", "utf-8-sig"), notes)
    if encoding is None:
        raise not_text(source)
    if encoding in ("ascii", "utf-8", "utf-8-sig"):
        return "utf-8"
    read = partial(sample.decode, errors="replace")
    # Code pages that give the same text are one reading, with the confidence of the best.
    readings = {read(str(one["encoding"])): one["confidence"] for one in reversed(guesses)}
    rival = max((score for text, score in readings.items() if text != read(encoding)), default=0)
    if _WESTERN_BONUS * readings.get(read("cp1252"), -1) >= confidence:
        encoding = "cp1252"
    elif confidence < max(_LEAD * rival, _LEAST_CONFIDENCE):
        raise InputError(
            f"{source.name} is not UTF-8, and its letters do not tell what it is. Save it as "
            "UTF-8, or set --encoding. Excel writes cp1252 in most Western countries, and cp1250 "
            "in Central Europe.",
            flag="encoding",
        )
    word = re.search(r"\w{0,9}[^\0-\x7f\ufeff]\w{0,9}", read(encoding))
    shown = f', which gives "{word[0]}"' if word else ""
    notes.append(f"{source.name} was read as {encoding}{shown}. If that is wrong, set --encoding.")
    return encoding


def _named_encoding(source: Source, given: str, is_utf8: bool, notes: list[str]) -> str:
    """--encoding holds for all of a search's files, of which some may be UTF-8 all the same."""
    try:
        "".encode(given)
    except LookupError:
        raise InputError(
            f'--encoding "{given}" is unknown. Try utf-8 or cp1252.', flag="encoding"
        ) from None
    if is_utf8 and codecs.lookup(given).name.startswith("cp125"):
        notes.append(f"{source.name} is UTF-8, and was read so in spite of --encoding.")
        return "utf-8"
    return given


def not_text(source: Source) -> InputError:
    return InputError(
        f"{source.name} is not a text file. Give it the ending of its format, such as .xlsx, "
        ".parquet, .feather or, for a pickled DataFrame, .pkl. If it is text, set --encoding.",
        flag="encoding",
    )


def text_blocks(source: Source, encoding: str) -> Iterator[str]:
    """The file's text, some megabytes at a time. A block ends with a line, unless that is huge."""
    line = 1
    with io.TextIOWrapper(source.open(), encoding, errors="surrogateescape") as stream:
        while text := stream.read(_BLOCK):
            if len(text) > 4000 * text.count("\n") > 0:
                # Each block costs time for each column, so a wide table gets fewer blocks.
                text += stream.read(7 * _BLOCK)
            text += stream.readline(LINE_CHARACTERS + 1)
            if not text.isascii() and (fault := re.search("[\udc80-\udcff]", text)):
                line += text.count("\n", 0, fault.start())
                raise InputError(
                    f"{source.name} line {line} is not valid {encoding.upper()}. "
                    "Save the file as UTF-8, or name its encoding with --encoding.",
                    flag="encoding",
                )
            line += text.count("\n")
            # A byte-order mark in the middle comes from joining files; Ctrl-Z from DOS.
            yield text.replace("\n\ufeff", "\n").removeprefix("\ufeff").removesuffix("\x1a")


def line_blocks(source: Source, encoding: str) -> Iterator[list[str]]:
    """The file's lines, some megabytes at a time, without their endings."""
    count = 0
    for text in text_blocks(source, encoding):
        lines = text.removesuffix("\n").split("\n")
        count += len(lines)
        if len(lines[-1]) > LINE_CHARACTERS:
            raise line_too_long(source, count)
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
                cells, span = lines[at].split(self.separator) if lines[at] else [], 1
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
        raise InputError(
            f"--sep must be one character, such as ';' or tab. It is {text!r}.", flag="sep"
        )
    return separator


def find_separator(lines: list[str], n_columns: int | None, n_wanted: int) -> str:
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
        # R quotes the names of its columns, and gives that of the row names none.
        from_r = lines[0].startswith('"') and widths[0] == width - 1
        share = (count + from_r) / len(widths)
        is_few = len(widths) < 4 and not from_r
        if separator == " " and (share < 1 or best != NO_SEPARATOR or is_few):
            continue
        # A lone name above prose with some commas is a file with one column.
        body = widths[next(i for i, found in enumerate(widths) if found > 1) :]
        lone = widths[0] == 1 and n_wanted < 2
        if lone and (count < 2 or count < 0.9 * len(body)):
            continue
        is_prose = all(line.count(separator) == line.count(f"{separator} ") for line in lines)
        if lone and width == 2 != n_columns and is_prose:
            continue
        if (score := (width == n_columns, share)) > best_score:
            best, best_score = separator, score
    return best


def read_delimited(source: Source, flags: ReadFlags) -> Iterator[Table]:
    notes: list[str] = []
    where = f"{source.name} line"
    blocks = line_blocks(source, find_encoding(source, flags.encoding, notes))
    hint = "".join(notes)
    lines = next(blocks, [])
    if flags.sep:
        separator = given_separator(flags.sep)
    else:
        n_columns = len(flags.columns or ()) or None
        separator = find_separator(lines[:HEAD_ROWS], n_columns, len(source.wanted))
    head = list(islice(Splitter(separator).records(lines, 1), HEAD_ROWS))
    if not flags.columns and _has_row_names(head, lines, separator):
        head[0].cells.insert(0, "")
        notes.append(f"{where} 1 is one cell short, so the first column was read as row names.")
    layout = find_layout(head, flags.columns, where, notes, source.wanted)
    # A blank line is an empty row of one column, unless every line is followed by one.
    spaced = len(head) % 2 == 0 and not any(record.cells for record in head[1::2])
    body = Body(layout, where, flags.ragged, source.predicting, layout.width == 1 and not spaced)
    splitter = Splitter(separator, layout.width)
    rows = [record.cells for record in head if record.line >= layout.start]
    padded = all(cell.startswith(" ") for cells in rows for cell in cells[1:] if cell)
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
        frame, numbers = body.with_empty_rows(frame, numbers)
        yield Table(frame, source.name, notes, numbers, "line", separator, hint=hint)
        if following is None:
            return
        notes, lines, first = [], lines[used:] + following, first + used


def _has_row_names(head: list[Record], lines: list[str], separator: str) -> bool:
    """Whether the header has no cell for a first column of row names, as R writes a table.

    A stray separator in each row looks the same, so the row names must be quoted or many.
    """
    rows = [record for record in head if record.cells]
    if len(rows) < 2 or rows[0].line > 1:
        return False
    header, *body = (record.cells for record in rows)
    names = [cells[0] for cells in body]
    if {len(cells) for cells in body} != {len(header) + 1} or len(set(names)) < len(names):
        return False
    if not any(cells[-1].strip() for cells in body) or not begins_with_data(rows[1:]):
        return False
    if all(lines[record.line - 1].startswith('"') for record in rows):
        return True
    if len(body) < 10 or len(header) < 2 or fold(header[0]) in ("", "id", "index", "no", "name"):
        return False
    # Between commas, 1,12,50 may be a number and a price.
    has_points = separator != "," or any("." in cell for cells in body for cell in cells)
    are_counted = names == [str(number + 1) for number in range(len(names))]
    return (are_counted and has_points) or not any(map(looks_like_number, names))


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
