"""Finds the header in the first rows of a text file or a sheet."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tuneyard.data import limits
from tuneyard.data.cells.dates import looks_like_date
from tuneyard.data.cells.names import fold
from tuneyard.data.cells.numbers import looks_like_number
from tuneyard.data.cells.spelling import BLANK_WORDS, BLANKS
from tuneyard.data.reading.records import Record
from tuneyard.errors import InputError

HEAD_ROWS = 300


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
    head: list[Record], given: list[str] | None, where: str, notes: list[str]
) -> Layout:
    """`where` is "train.csv line" or "sales.xlsx row"; `given` is --columns."""
    rows = [record for record in head if _filled(record)]
    if not rows:
        raise InputError(f"{where.rpartition(' ')[0]} is empty.")
    skipped = _count_titles(rows, headed=not given)
    if skipped:
        more = f" and {skipped - 1} more" if skipped > 1 else ""
        title = " ".join(" ".join(rows[0].cells).split())[:60]
        notes.append(f'{where} {rows[0].line}{more}: skipped as a title ("{title}").')
    first, *body = rows[skipped:]
    if len(first.cells) > limits.COLUMNS:
        raise too_wide(f"{where} {first.line}", len(first.cells))
    body = [row for row in body if row.cells != first.cells]
    width = Counter(len(row.cells) for row in [first, *body]).most_common(1)[0][0]
    used = sorted(
        {at for row in [first, *body] for at in _filled(row) if at < max(len(first.cells), 1)}
    )
    after = first.line + first.span
    if not given:
        if clue := _sign_of_data(first, body):
            raise InputError(
                f'{where} {first.line} looks like data, not a header ("{clue[:40]}"). Name the '
                f"{len(used)} columns with --columns A,B,... or, if it is split wrongly, set --sep."
            )
        names = unique_names([first.cells[at] for at in used], f"{where} {first.line}", notes)
        return Layout(dict(zip(used, names, strict=True)), width, first.cells, after)
    if len(given) == len(first.cells):
        used = list(range(len(given)))
    if len(given) != len(used):
        raise InputError(
            f"--columns names {len(given)} columns, but {where} {first.line} has {len(used)}. "
            "Name them all or, if it is split wrongly, set --sep."
        )
    columns = dict(zip(used, unique_names(given, "--columns", notes), strict=True))
    written = [first.cells[at] for at in used]
    if sorted(map(fold, written)) == sorted(map(fold, given)):
        spelled = {fold(name): name for name in given}
        names = unique_names([spelled[fold(cell)] for cell in written], "--columns", [])
        return Layout(dict(zip(used, names, strict=True)), width, first.cells, after)
    valued = _valued_columns(first, body)
    if valued and not any(_is_value(first.cells[at]) or _is_gap(first.cells[at]) for at in valued):
        notes.append(f"{where} {first.line} is a header. The names of --columns replace it.")
        return Layout(columns, width, first.cells, after)
    return Layout(columns, width, None, first.line)


def _filled(record: Record) -> list[int]:
    return [at for at, cell in enumerate(record.cells) if cell.strip()]


def _count_titles(rows: list[Record], headed: bool) -> int:
    """How many rows come before the table: titles, comments and lines such as "Date:, today"."""
    lower = rows[len(rows) // 2 :]
    width = Counter(len(row.cells) for row in lower).most_common(1)[0][0]
    full = max(len(_filled(row)) for row in rows if len(row.cells) == width)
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


def _is_value(cell: str) -> bool:
    return looks_like_number(cell) or looks_like_date(cell)


def _is_gap(cell: str) -> bool:
    return fold(cell) in BLANKS or fold(cell) in BLANK_WORDS


def _column(body: list[Record], at: int) -> list[str]:
    return [row.cells[at] for row in body[:50] if at < len(row.cells)]


def _valued_columns(first: Record, body: list[Record]) -> list[int]:
    """The positions below which there are numbers or dates."""
    valued = []
    for at in range(len(first.cells)):
        cells = [cell for cell in _column(body, at) if not _is_gap(cell)]
        if cells and sum(map(_is_value, cells)) > 0.8 * len(cells):
            valued.append(at)
    return valued


def _sign_of_data(first: Record, body: list[Record]) -> str | None:
    """A cell that shows the first row to be data like the rest."""
    valued = _valued_columns(first, body) if body else range(len(first.cells))
    above = [first.cells[at].strip() for at in valued if not _is_gap(first.cells[at])]
    if above:
        return above[0] if all(map(_is_value, above)) and not _counts_up(above) else None
    for at in _filled(first):
        cell = first.cells[at]
        again = sum(row.cells[at : at + 1] == [cell] for row in body)
        if again > 1 or len(cell.split()) > 20:
            return cell.strip()
    return None


def _counts_up(cells: list[str]) -> bool:
    """Names such as 0, 1, 2, as pandas writes them, or a run of years."""
    if len(cells) < 3 or not (cells[0] == "0" or (len(cells[0]) == 4 and cells[0].isdecimal())):
        return False
    return cells == [str(int(cells[0]) + step) for step in range(len(cells))]


def unique_names(written: Sequence[object], where: str, notes: list[str]) -> list[str]:
    """Column names without padding. One that is empty or taken gets a number."""
    if len(written) > limits.COLUMNS:
        raise too_wide(where, len(written))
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


def too_wide(where: str, count: int) -> InputError:
    return InputError(
        f"{where} has {count:,} columns; the limit is {limits.COLUMNS:,}. Keep fewer of them."
    )
