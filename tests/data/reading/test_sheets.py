import datetime

import openpyxl
import pytest

from tuneyard.core.flags import ReadFlags
from tuneyard.data.columns import ColumnReader
from tuneyard.data.reading import read_table
from tuneyard.errors import InputError


def rows(table):
    return table.frame.to_numpy().tolist()


@pytest.fixture
def book():
    book = openpyxl.Workbook()
    book.active.append(["team", "badge", "hours"])
    for number, team in enumerate(["red", None, None, "blue", None]):
        book.active.append([team, 907 * number + 12, 7.5 - number * number])
    return book


@pytest.fixture
def read(book, tmp_path):
    def read(*wanted):
        book.save(tmp_path / "t.xlsx")
        return read_table(tmp_path / "t.xlsx", ReadFlags(), wanted)

    return read


def test_a_workbook_gives_its_table_not_its_cover_unless_a_sheet_is_named(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Annual report"])
    for title in ("2023", "2024"):
        sheet = book.create_sheet(title)
        for row in (["year", "n"], [title, 1], [title, 2]):
            sheet.append(row)
    book.save(path := tmp_path / "t.xlsx")
    first = read_table(path, ReadFlags())
    assert rows(first) == [["2023", 1], ["2023", 2]] and "--sheet" in first.notes[0]
    assert rows(read_table(path, ReadFlags(sheet="2024")))[0] == ["2024", 1]
    with pytest.raises(InputError, match='no sheet "2O24". Did you mean "2024"'):
        read_table(path, ReadFlags(sheet="2O24"))


def test_the_sheet_with_the_wanted_column_is_read(book, read):
    legend = book.create_sheet("Legend", 0)
    for row in [["field", "meaning"], ["hours", "worked"], *[[f"f{n}", f"m{n}"] for n in range(9)]]:
        legend.append(row)
    assert list(read("hours").frame) == ["team", "badge", "hours"]
    with pytest.raises(InputError, match=r'"Legend" was read. For another \(Sheet\), set --sheet'):
        read().column("hours")


def test_a_merged_cell_holds_its_value_in_each_row(book, read):
    book.active.merge_cells("A2:A4")
    table = read()
    assert table.frame["team"].tolist() == ["red", "red", "red", "blue", ""]
    assert "row 2: a merged cell" in table.notes[0]


@pytest.mark.parametrize(
    ("number_format", "shown"),
    [("0000", ["0012", "0919", "1826"]), ("00\\-000", ["00-012", "00-919", "01-826"])],
)
def test_a_number_format_keeps_a_code(book, read, number_format, shown):
    for cell in book.active["B"]:
        cell.number_format = number_format
    table = read()
    assert table.frame["badge"].tolist()[:3] == shown
    assert ColumnReader(table).kind("badge") == "name"


def test_formulas_without_saved_values_are_named(book, read):
    for cell in book.active["C"][1:]:
        cell.value = f"=B{cell.row}*2"
    message = 't.xlsx cell C2: the formulas in "hours" have no saved values'
    assert read("badge").notes[0].startswith(message)
    with pytest.raises(InputError, match=message):
        read("hours")


def test_times_and_durations_are_seconds(book, read):
    book.active["C2"], book.active["C3"] = datetime.time(1, 2, 3), datetime.timedelta(hours=26)
    book.active.delete_rows(4, 3)
    assert ColumnReader(read()).numbers("hours").values.tolist() == [3723, 93600]


@pytest.mark.parametrize("number_format", ["00", "000"])
def test_a_padded_quantity_is_a_number(book, read, number_format):
    book.active["B2"] = 7
    for cell in book.active["B"]:
        cell.number_format = number_format
    assert read().frame["badge"].tolist()[:2] == [7, 919]
