"""A seeded table, written in a seeded mix of untidy forms, must give its values back."""

import csv
import gzip
import io
import json
import random

import numpy as np
import openpyxl
import pandas as pd
import pytest

from tuneyard.core.flags import ReadFlags
from tuneyard.data.columns import ColumnReader
from tuneyard.data.names import name_keys
from tuneyard.data.reading import read_table

CITIES = ["Zürich", "São Paulo", "NA", "None", "Rome, Italy", 'the "big" one', "a;b|c"]
DATES = ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%d %b %Y", "%B %d, %Y", "%Y/%m/%d"]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "latin-1", "cp1252"]


def clean_table(draw):
    n = draw.randint(8, 40)
    columns = {
        "city": [draw.choice(CITIES) for _ in range(n)],
        "unit price": [round(draw.uniform(-5e3, 5e6), 2) for _ in range(n)],
        "count": [draw.randint(0, 99_999) for _ in range(n)],
        "day": [pd.Timestamp(2023, draw.randint(1, 12), draw.randint(1, 28)) for _ in range(n)],
    }
    columns["day"][0] = pd.Timestamp(2023, 1, 25)  # It settles which comes first.
    for name in ("unit price", "day"):
        columns[name][draw.randrange(1, n)] = None
    return dict(draw.sample(list(columns.items()), 4))


def spelled(table, draw):
    """The header and the rows, as text."""
    group, mark = draw.choice(["_.", "_,", ",.", ".,", " ,", "'."])
    marks = str.maketrans({",": group.strip("_"), ".": mark})
    gap, date = draw.choice(["", "?", "NA", "n/a", "NULL", "#N/A", "-"]), draw.choice(DATES)
    pad = draw.choice(["{}", "{}", " {}", "{}  "]).format
    spell = {
        "city": lambda city: draw.choice([city, city.upper()]),
        "unit price": lambda price: f"{price:,.2f}".translate(marks),
        "count": lambda count: f"{count:,}".translate(marks),
        "day": lambda day: day.strftime(date),
    }
    columns = [
        [pad(gap if value is None else spell[name](value)) for value in values]
        for name, values in table.items()
    ]
    case = draw.choice([str, str.upper, str.title])
    return [pad(case(name)) for name in table], [list(row) for row in zip(*columns, strict=True)]


def laid_out(header, rows, draw):
    rows = [header, *rows]
    if draw.random() < 0.4:
        rows.insert(draw.randint(2, len(rows)), header)
    if draw.random() < 0.4:
        at = draw.randint(0, 4)
        rows = [[*row[:at], "", *row[at:]] for row in rows]
    width = len(rows[0])
    for _ in range(draw.choice([0, 0, 3])):
        rows.insert(draw.randint(0, len(rows)), draw.choice([[], [""] * width]))
    titles = [["Sales, by city"], ["Exported", "2024-01-31"], []][: draw.randint(0, 3)]
    if draw.random() < 0.5:
        titles = [title + [""] * (width - len(title)) for title in titles]
    return titles + rows


def write_delimited(table, draw, folder):
    text = io.StringIO()
    csv.writer(
        text,
        delimiter=draw.choice(",;\t|"),
        lineterminator=draw.choice(["\n", "\r\n", "\r"]),
        quoting=draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ).writerows(laid_out(*spelled(table, draw), draw))
    content = text.getvalue().encode(draw.choice(ENCODINGS))
    path = folder / draw.choice(["t.csv", "t.tsv", "t.txt", "t.csv.gz"])
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def write_sheet(table, draw, folder):
    native = list(table), [list(row) for row in zip(*table.values(), strict=True)]
    book = openpyxl.Workbook()
    for row in laid_out(*draw.choice([native, spelled(table, draw)]), draw):
        book.active.append([None if cell == "" else cell for cell in row])
    book.save(folder / "t.xlsx")
    return folder / "t.xlsx"


def write_json(table, draw, folder):
    header, rows = spelled(table, draw)
    records = [dict(zip(header, row, strict=True)) for row in rows]
    frame = pd.DataFrame(table)
    forms = [
        json.dumps(records, indent=1),
        json.dumps({"rows": records}),
        "\r\n".join(map(json.dumps, records)),
        *(frame.to_json(orient=o, date_format="iso") for o in ("columns", "index", "split")),
    ]
    path = folder / draw.choice(["t.json", "t.jsonl"])
    path.write_text(draw.choice(forms), encoding=draw.choice(ENCODINGS))
    return path


def write_binary(table, draw, folder):
    ending = draw.choice(["parquet", "feather", "pickle"])
    getattr(pd.DataFrame(table), f"to_{ending}")(folder / f"t.{ending}")
    return folder / f"t.{ending}"


@pytest.mark.parametrize(
    ("write", "seed"),
    [
        (write, seed)
        for write, n in [
            (write_delimited, 40),
            (write_sheet, 8),
            (write_json, 12),
            (write_binary, 6),
        ]
        for seed in range(n)
    ],
)
@pytest.mark.slow
def test_a_table_in_any_form_reads_back_equal_to_the_clean_one(tmp_path, write, seed):
    draw = random.Random(seed)
    clean = clean_table(draw)
    table = read_table(write(clean, draw, tmp_path), ReadFlags())
    assert [table.column(name) for name in clean] == list(table.frame)
    reader = ColumnReader(table)
    for name in ("unit price", "count"):
        assert reader.kind(table.column(name)) == "number"
        values = reader.numbers(table.column(name)).values
        np.testing.assert_allclose(values, np.array(clean[name], dtype=float), rtol=1e-12)
    assert reader.kind(table.column("day")) == "date"
    seconds = [day.timestamp() if day else np.nan for day in clean["day"]]
    np.testing.assert_array_equal(reader.dates(table.column("day")).values, seconds)
    codes, keys = name_keys(table.frame[table.column("city")])
    assert [keys[code] for code in codes] == [city.lower() for city in clean["city"]]
