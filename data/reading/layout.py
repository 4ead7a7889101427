"""Finds the header of a text file or a sheet: the names of its columns, and where rows begin."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

from tuneyard.data.cells import BLANK_WORDS, BLANKS
from tuneyard.data.dates import looks_like_date
from tuneyard.data.names import fold
from tuneyard.data.numbers import looks_like_number
from tuneyard.data.reading.limits import check_width
from tuneyard.data.reading.source import rows_note
from tuneyard.errors import InputError

HEAD_ROWS = 300


class Record(NamedTuple):
    line: int
    cells: list[str]
    """A blank line has none."""
    span: int = 1
    """How many lines it takes."""


@dataclass(frozen=True)
class Layout:
    columns: dict[int, str]
    """Names by position. A position without a name or any value is not here."""
    width: int
    """The usual number of cells in a row."""
    header: list[str] | None
    """As written, so that it is known when it comes again."""
    start: int
    """The first line of the data."""


def find_layout(
    head: list[Record],
    given: list[str] | None,
    where: str,
    notes: list[str],
    wanted: Sequence[str] = (),
) -> Layout:
    """The layout that a table's first records show. What it skips or assumes goes into `notes`.

    `where` is "train.csv line" or "sales.xlsx row", and `given` is --columns. The `wanted` columns
    settle which of two header rows has the names.
    """
    rows = [record for record in head if "".join(record.cells).strip()]
    if not rows:
        raise InputError(f"{where.rpartition(' ')[0]} is empty.")
    skipped = _count_titles(rows, headed=not given)
    if not given and (two := _two_row_header(rows, skipped, wanted)):
        skipped, joined = two
        notes.append(f"{where} {joined.line} and the next were read as one header.")
        rows = [*rows[:skipped], joined, *rows[skipped + 2 :]]
    if skipped:
        title = " ".join(" ".join(rows[0].cells).split())[:60]
        event = f'skipped as a title ("{title}")'
        notes.append(rows_note(f"{where} {rows[0].line}", skipped, event))
    first, *body = rows[skipped:]
    check_width(f"{where} {first.line}", len(first.cells))
    body = [row for row in body if row.cells != first.cells]
    width = Counter(len(row.cells) for row in [first, *body]).most_common(1)[0][0]
    used = [at for at in range(len(first.cells)) if _is_used(at, [first, *body])]
    after = first.line + first.span
    if not given:
        if clue := _sign_of_data(first, body):
            raise InputError(
                f'{where} {first.line} looks like data, not a header ("{clue[:40]}"). Name the '
                f"{len(used)} columns with --columns A,B,... or, if it is split wrongly, set "
                "--sep.",
                flag="columns",
            )
        names = unique_names([first.cells[at] for at in used], f"{where} {first.line}", notes)
        return Layout(dict(zip(used, names, strict=True)), width, first.cells, after)
    if len(given) == len(first.cells):
        used = list(range(len(given)))
    if len(given) != len(used):
        raise InputError(
            f"--columns names {len(given)} columns, but {where} {first.line} has {len(used)}. "
            "Name them all or, if it is split wrongly, set --sep.",
            flag="columns",
        )
    columns = dict(zip(used, unique_names(given, "--columns", notes), strict=True))
    written = [first.cells[at] for at in used]
    if sorted(map(fold, written)) == sorted(map(fold, given)):
        spelled = {fold(name): name for name in given}
        names = unique_names([spelled[fold(cell)] for cell in written], "--columns", [])
        return Layout(dict(zip(used, names, strict=True)), width, first.cells, after)
    valued = _valued_columns(first, body)
    if valued and not any(is_value(first.cells[at]) or is_gap(first.cells[at]) for at in valued):
        notes.append(f"{where} {first.line} is a header. The names of --columns replace it.")
        return Layout(columns, width, first.cells, after)
    return Layout(columns, width, None, first.line if skipped else head[0].line)


def _filled(record: Record) -> list[int]:
    return [at for at, cell in enumerate(record.cells) if cell.strip()]


def _is_used(at: int, rows: list[Record]) -> bool:
    return any(row.cells[at].strip() for row in rows if at < len(row.cells))


def _two_row_header(
    rows: list[Record], first: int, wanted: Sequence[str]
) -> tuple[int, Record] | None:
    """The position and the names of a header that takes two rows, in or above row `first`."""
    names = set(map(fold, wanted))
    if not names <= set(map(fold, rows[first].cells)):
        for at in range(max(first - 1, 0), min(first + 1, len(rows) - 2)):
            upper, lower, *body = rows[at:]
            # Without numbers below, this may be a legend whose first entry is the wanted name.
            is_header = at < first or bool(_valued_columns(lower, body))
            is_header = is_header and not any(map(is_value, lower.cells))
            if is_header and names <= set(map(fold, _joined(upper, lower).cells)):
                return at, _joined(upper, lower)
    if len(rows) < first + 4 or any(map(is_value, rows[first + 1].cells)):
        return None
    upper, lower, *body = rows[first:]
    valued = _valued_columns(lower, body)
    if lower.cells == upper.cells or sum(not is_gap(lower.cells[at]) for at in valued) < 2:
        return None
    # Now `lower` has words above numbers. So has the data row "Bob, absent, absent".
    if len(set(upper.cells)) < len(upper.cells) or "" in upper.cells[1:]:
        joined = _joined(upper, lower)
        return (first, joined) if names <= set(map(fold, joined.cells)) else None
    others = [cell.strip() for at, cell in enumerate(lower.cells) if at not in valued]
    is_units = all(is_gap(cell) or cell[0] in "([" for cell in others)
    return (first, _joined(upper, lower._replace(cells=[]))) if is_units else None


def _joined(upper: Record, lower: Record) -> Record:
    """The lower names. The upper row fills their gaps, and tells apart those that repeat."""
    counts, group, names = Counter(lower.cells), "", []
    for above, below in zip_longest(upper.cells, lower.cells, fillvalue=""):
        group = above.strip() or group  # A merged cell has its text in its first column only.
        name = below if counts[below] == 1 else f"{group} {below}"
        names.append(name if below.strip() else above)
    return Record(upper.line, names, lower.line + lower.span - upper.line)


def _count_titles(rows: list[Record], headed: bool) -> int:
    """How many rows come before the table: titles, comments and lines such as "Date:, today"."""
    lower = rows[len(rows) // 2 :]
    width = Counter(len(row.cells) for row in lower).most_common(1)[0][0]
    full = max(sum(map(bool, map(str.strip, r.cells))) for r in rows if len(r.cells) == width)
    for count, (row, following) in enumerate(zip(rows, rows[1:], strict=False)):
        filled, narrow = _filled(row), len(row.cells) < width
        apart = following.line > row.line + row.span
        if row.cells[0].startswith(("# ", "sep=")) and (len(row.cells) != width or apart):
            continue
        if not headed:
            is_title = narrow and len(filled) == 1 and full > 1
            is_title = is_title or (apart and len(filled) <= full / 2)
        elif len(filled) >= full:
            is_title = apart and len(row.cells) != width
        else:
            # pandas writes its index under an empty name.
            indexed = filled == list(range(1, full))
            is_title = not indexed and (len(filled) <= full / 2 or apart)
        if not is_title:
            return count
    return len(rows) - 1


def is_value(cell: str) -> bool:
    """Whether it is a number or a date, as a column's name seldom is."""
    return looks_like_number(cell) or looks_like_date(cell)


def is_gap(cell: str) -> bool:
    return fold(cell) in BLANKS or fold(cell) in BLANK_WORDS


def _is_valued(body: list[Record], at: int) -> bool:
    """Whether this column holds numbers or dates."""
    cells = [row.cells[at] for row in body[:50] if at < len(row.cells)]
    cells = [cell for cell in cells if not is_gap(cell)]
    return sum(map(is_value, cells)) > 0.8 * len(cells)


def _valued_columns(first: Record, body: list[Record]) -> list[int]:
    return [at for at in range(len(first.cells)) if _is_valued(body, at)]


def _sign_of_data(first: Record, body: list[Record]) -> str | None:
    """A cell that shows the first row to be data like the rest."""
    above = []
    for at, cell in enumerate(first.cells):
        if not is_gap(cell) and (not body or _is_valued(body, at)):
            if not is_value(cell):
                return None
            above.append(cell.strip())
    if above:
        return None if _counts_up(above) else above[0]
    for at in _filled(first):
        cell = first.cells[at]
        again = sum(row.cells[at : at + 1] == [cell] for row in body)
        if again > 1 or len(cell.split()) > 20:
            return cell.strip()
    return None


def begins_with_data(rows: list[Record]) -> bool:
    """Whether the first of these rows is no header. Neither is a lone row with a number."""
    first, *body = rows
    return bool(_sign_of_data(first, body)) if body else any(map(is_value, first.cells))


def _counts_up(cells: list[str]) -> bool:
    """Names such as 0, 1, 2, as pandas writes them, or a run of years."""
    if len(cells) < 3 or not (cells[0] == "0" or (len(cells[0]) == 4 and cells[0].isdecimal())):
        return False
    return cells == [str(int(cells[0]) + step) for step in range(len(cells))]


def unique_names(written: Sequence[object], where: str, notes: list[str]) -> list[str]:
    """Column names without padding. One that is empty or taken gets a number."""
    check_width(where, len(written))
    names: dict[str, None] = {}
    for position, cell in enumerate(written, 1):
        plain = " ".join(str(cell).split()) or f"unnamed_{position}"
        name, number = plain, 1
        while name in names:
            number += 1
            name = f"{plain}_{number}"
        if name != plain:
            notes.append(f'{where}: column {position} is a second "{plain}". It is now "{name}".')
        names[name] = None
    return list(names)
