"""CSV, TSV and their like."""

import io
import re
from collections.abc import Iterator
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.csv

from tuneyard.data.reading.body import Body
from tuneyard.data.reading.decoding import find_encoding, line_blocks
from tuneyard.data.reading.layout import HEAD_ROWS, find_layout
from tuneyard.data.reading.records import Record, Splitter, find_separator, given_separator
from tuneyard.data.reading.source import Source
from tuneyard.data.reading.table import Table
from tuneyard.flags import ReadFlags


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
        if (plain := _plain_columns(lines, separator, body.width)) and not body.awaits_end:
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
