import shlex

import numpy as np
import pandas as pd
import pytest

from tuneyard.core.flags import ReadFlags
from tuneyard.data.cells import Spelling
from tuneyard.data.columns import ColumnReader
from tuneyard.data.dates import parse_dates
from tuneyard.data.names import yes_no_keys
from tuneyard.data.reading import Table
from tuneyard.errors import InputError


def reader(cells, separator=",", **flags):
    frame = pd.DataFrame({"x": cells})
    Spelling.mark(frame, ReadFlags(**flags))
    return ColumnReader(Table(frame, "t.csv", unit="line", separator=separator))


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1,234.5", "12,34,567", " 7 "], [1234.5, 1234567, 7]),
        (["1.234,5", "1 000", "-0,25", "1,5E+3"], [1234.5, 1000, -0.25, 1500]),
        (["1.234.567", "1.000"], [1234567, 1000]),
        (["$1,200.50", "(3.5)", "−2", "15%", "1'000", "4-"], [1200.5, -3.5, -2, 0.15, 1000, -4]),
        (["1", "NA", "?", "#DIV/0!", "None", "", "inf"], [1, *[np.nan] * 6]),
        (["R$ 1.234,50", "-R$ 3,00", "kr 100,-", "12,5 zł"], [1234.5, -3, 100, 12.5]),
        (["₩1,200.5", "SEK 7", "8 MXN", "1,200円", "(Rs. 4)", "HK$9"], [1200.5, 7, 8, 1200, -4, 9]),
        (["1:02:03", "59:30", "2 days", "1 day, 0:00:01.5"], [3723, 3570, 172800, 86401.5]),
        (
            ["1h 5m", "45m", "2 hrs", "1,5 h", "PT2M", "1 week"],
            [3900, 2700, 7200, 5400, 120, 604800],
        ),
        (["NZD7.25", "-NZD3", "1,200.50czk", "4.10 usd"], [7.25, -3, 1200.5, 4.1]),
        (["23:15", "0:30", "7:00:01"], [83700, 1800, 25201]),
        (["1:05.5", "2:00"], [65.5, 120]),
        (pd.to_timedelta([90, None, -1.5], unit="s"), [90, np.nan, -1.5]),
        (["1", "-1.7976931348623157e308"], [1, np.nan]),
    ],
)
def test_numbers_are_read_as_people_write_them(cells, values):
    np.testing.assert_array_equal(reader(cells).numbers("x").values, values)


def test_a_number_with_two_readings_gets_a_note_and_obeys_the_flag():
    for separator, value in [(",", 1234), (";", 1.234)]:
        column = reader(["1,234"], separator)
        assert column.numbers("x").values == [value]
        assert 't.csv line 1: "1,234"' in column.table.notes[0]
        assert "--decimal" in column.table.notes[0]
    assert reader(["1,234"], decimal="comma").numbers("x").values == [1.234]


def test_a_few_words_among_numbers_are_refused_until_they_are_called_missing():
    cells = [*map(str, range(30)), "refused", "-999.0"]
    assert reader(cells).kind("x") == "number"
    with pytest.raises(InputError, match="t.csv line 31: .*--na_values 'refused'"):
        reader(cells).numbers("x")
    assert np.isnan(reader(cells, na_values="Refused,-999").numbers("x").values).sum() == 2


@pytest.mark.parametrize(
    "cells",
    [
        ["1", "2", "3", "4+"] * 9,
        ["0", "1"] * 100 + ["Other"] * 2,
        ["0", "1", "Other"] + ["1", "0", "NA"] * 3000 + ["Other"] * 2 + ["0"],
        [1, 2.0, 3] * 30 + ["none of these"] * 3,
        ["02134", "10001"],
        ["NA", "EU"],
        ["May", "June"],
        ["PEN001", "CUP002"],
        ["SKU 12", "SKU 13"],
        ["R1", "R2"],
        ["100m", "200m"],
        ["2D", "3D"],
        ["3 years", "1 year"],
        ["2年", "3年"],
        ["RM12", "RM14"],
        ["TRY 1", "TRY 2"],
        ["1960s", "1970s"],
        ["4:30", "16:10"],
        ["2w", "9m", "18m"],
        [f"{n}{unit}" for n in range(1, 15) for unit in "dwmm"],
        ["3 days", "1 week"] * 20 + ["1 year"],
    ],
)
def test_codes_and_words_are_names(cells):
    assert reader(cells).kind("x") == "name"


@pytest.mark.parametrize(
    "text",
    [
        "2024-03-05 14:30",
        "2024-03-05T15:30:00+01:00",
        "2024/3/5 14:30",
        "05.03.2024 14:30",
        "5/3/24 2:30 PM",
        "5 March 2024 14:30",
        "Mar 5, 2024 2:30 pm",
        "05-Mar-24 14:30",
        "2024年3月5日 14:30",
        "２０２４年０３月０５日(火) 午後2時30分",
        "令和6年3月5日 14時30分00秒",
        "2024년 3월 5일 오후 2시 30분",
        "2024. 3. 5. 14:30",
        "2024-03-05 09:30 EST",
        "Tue, 05 Mar 2024 14:30:00 GMT",
    ],
)
def test_dates_are_read_as_people_write_them(text):
    seconds, _ = parse_dates(pd.Series([text]), "dmy")
    assert seconds == [pd.Timestamp("2024-03-05 14:30Z").timestamp()]


def test_day_or_month_first_is_never_guessed():
    with pytest.raises(InputError, match='t.csv line 2: "01/02/2024".*--date_order dmy'):
        reader(["01/01/2024", "01/02/2024"]).dates("x")
    february = pd.Timestamp("2024-02-01").timestamp()
    assert reader(["01/02/2024"], date_order="dmy").dates("x").values[0] == february
    assert reader(["01/02/2024", "13/02/2024"]).dates("x").values[0] == february
    with pytest.raises(InputError, match='"02/14/2024" in "x" is not a date'):
        reader(["13/02/2024", "15/02/2024", "02/14/2024"]).dates("x")


@pytest.mark.parametrize(
    "cells",
    [
        [*map(str, range(40))] * 5 + ["broken"] * 3,
        ["0.5", "1.5"] * 50 + ["broken"] * 3,
        ["0", "1"] * 50 + ["l"],
    ],
)
def test_stray_words_make_no_category_of_measurements(cells):
    assert reader(cells).kind("x") == "number"


def test_two_digit_years_are_not_cut_in_two():
    def years(*short):
        seconds = reader([f"3/25/{year:02}" for year in short]).dates("x").values
        return pd.to_datetime(seconds, unit="s").year.tolist()

    assert years(48, 69, 70, 99, 3) == [1948, 1969, 1970, 1999, 2003]
    assert years(95, 10, 30, 45) == [1995, 2010, 2030, 2045]


def test_the_suggested_na_values_are_safe_to_paste():
    numbers = [f"{n}.25" for n in range(60)]
    with pytest.raises(InputError, match='"1,5" in "x" is not a number as the others') as error:
        reader([*numbers, "1,5"]).numbers("x")
    assert "--na_values" not in str(error.value)
    with pytest.raises(InputError) as error:
        reader([*numbers, "tbd", "don't know", "1,5"], na_values="tbd").numbers("x")
    assert shlex.split(str(error.value).partition("--na_values")[2])[0] == "tbd,don't know."


@pytest.mark.parametrize(
    ("cells", "noted"),
    [
        (["15%", "20"], True),
        (["$15", "€20"], True),
        (["NOK 15", "SEK 20"], True),
        (["2 days", "3"], True),
        (["15%", "0", "?"], False),
        (["$15", "20", "3 USD"], False),
    ],
)
def test_mixed_units_get_a_note(cells, noted):
    (column := reader(cells)).numbers("x")
    notes = [note for note in column.table.notes if "was read as" not in note]
    assert [note[:29] for note in notes] == ['t.csv line 2: "x" mixes units'] * noted


def test_a_two_digit_year_that_lands_far_ahead_gets_a_note():
    (column := reader(["3/25/24", "3/25/2065", "3/25/65"])).dates("x")
    [note] = column.table.notes
    assert note.startswith('t.csv line 3: "3/25/65" in "x" was read as a date in 2065')


@pytest.mark.parametrize(
    "cells", [["R7.25", "R9.00"], ["1 200 kr", "50 kr"], [f"RM{n}" for n in range(30)], ["2 days"]]
)
def test_decimals_groups_many_values_or_a_word_make_an_amount(cells):
    assert reader(cells).kind("x") == "number"


@pytest.mark.parametrize("keys", ["on true", "0 1 f", "no si sim", "y n t", "n f"])
def test_spellings_that_may_be_different_levels_are_not_merged(keys):
    assert not yes_no_keys(keys.split())


@pytest.mark.parametrize("keys", ["yes no y", "yes no 1 0", "yes no oui non"])
def test_spellings_that_come_in_pairs_are_merged(keys):
    assert set(yes_no_keys(keys.split()).values()) == {"yes", "no"}
