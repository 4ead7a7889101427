"""An untidy rewrite of a table prepares to the clean one's arrays, or is refused with its cause."""

import random

import numpy as np
import pandas as pd
import pytest

from tuneyard.core.flags import ReadFlags
from tuneyard.data.reading import read_chunks
from tuneyard.data.table.encoder import TableEncoder
from tuneyard.errors import InputError

AMOUNTS = ["{:.2f}", "R$ {:,.2f}", "{:,.2f} SEK", "₩{:,.2f}", "{:,.2f} zł"]
DURATIONS = [
    str,
    lambda seconds: str(pd.Timedelta(seconds=seconds)),
    lambda seconds: f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}",
    lambda seconds: f"{seconds // 60} min {seconds % 60} s",
]
DATES = ["%Y-%m-%d", "%Y年%m月%d日", "%Y년 %m월 %d일", "%d.%m.%Y", "%d/%m/%Y"]
FLAGS = [["no", "yes"], ["FALSE", "TRUE"], ["nein", "ja"], ["N", "Y"]]


def clean_table(draw):
    n = draw.randint(30, 60)
    return pd.DataFrame(
        {
            "depot": sorted(draw.choices(["east", "north", "west"], k=n)),
            "sent": [
                pd.Timestamp(2023, draw.randint(1, 12), draw.randint(1, 12)) for _ in range(n)
            ],
            "wait": [draw.randint(1, 200_000) for _ in range(n)],
            "insured": draw.choices(FLAGS[0], k=n),
            "worth": [round(draw.uniform(1, 9e3), 2) for _ in range(n)],
            "fee": [round(draw.uniform(1, 9e3), 2) for _ in range(n)],
        }
    )


def rewritten(clean, draw):
    """The rows as text, and the cause for which they must be refused, if any."""
    amount, date, flags = draw.choice(AMOUNTS), draw.choice(DATES), draw.sample(FLAGS, 2)
    marks = draw.choice([{}, str.maketrans(",.", ".,")])

    def money(value):
        return amount.format(value).translate(marks)

    def summary(rows, how):
        return ["Σ", "", "", "", *map(money, rows[["worth", "fee"]].agg(how))]

    duration, subtotals = draw.choice(DURATIONS), draw.random() < 0.5
    rows = [["Parcel"] * 3 + ["Cost"] * 3] * draw.randint(0, 1) + [list(clean)]
    for _, group in clean.groupby("depot"):
        for depot, sent, wait, insured, worth, fee in group.itertuples(index=False):
            flag = draw.choice(flags)[insured == "yes"]
            rows.append([depot, f"{sent:{date}}", duration(wait), flag, money(worth), money(fee)])
        rows += [summary(group, "sum")] * subtotals
    rows += [summary(clean, how) for how in draw.sample(["sum", "mean"], draw.randint(0, 2))]
    return rows, "the day or the month first" if date == "%d/%m/%Y" else None


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed > 3)) for seed in range(20)]
)
@pytest.mark.slow
def test_an_untidy_table_prepares_like_the_clean_one(prepare, tmp_path, seed):
    draw = random.Random(seed)
    clean = clean_table(draw)
    rows, cause = rewritten(clean, draw)
    path = str(tmp_path / draw.choice(["untidy.csv", "untidy.xlsx"]))
    frame = pd.DataFrame(rows)
    (frame.to_csv if path.endswith("csv") else frame.to_excel)(path, index=False, header=False)
    if cause:
        with pytest.raises(InputError, match=cause):
            prepare(path, target="fee")
        return
    folders = [prepare(data, target="fee")[2] for data in (clean, path)]
    expected, got = ({f.name: f.read_bytes() for f in one.glob("*.npy")} for one in folders)
    assert {"train-standard.npy", "train-targets.npy"} <= expected.keys()
    assert got == expected


@pytest.mark.slow
@pytest.mark.parametrize("form", ["frame", "jsonl", "xlsx"])
def test_typed_numbers_keep_their_value_beside_decimal_commas(prepare, sales, save, tmp_path, form):
    encoder = TableEncoder.load(
        prepare(save(sales, sep=";", decimal=","), target="won", features="size")[2]
    )
    frame = pd.DataFrame({"size": ["1.200", 750.5, 3.125, 7, "n/a"]})
    if form != "frame":
        path = tmp_path / f"new.{form}"
        if form == "xlsx":
            frame.to_excel(path, index=False)
        else:
            frame.to_json(path, orient="records", lines=True)
        frame = next(read_chunks(path, ReadFlags())).frame
    np.testing.assert_array_equal(encoder.read(frame)[0][0], [1200, 750.5, 3.125, 7, np.nan])


def test_a_rare_word_among_codes_is_a_level_and_is_named(prepare, sales):
    sales["visitor"] = ["0", "Other", "1", "Other", *["0", "1"] * 198]
    summary = "\n".join(prepare(sales, target="won")[0].summary)
    assert "visitor (3)" in summary and 'line 3: "visitor" has words such as "Other"' in summary


def test_the_century_of_the_training_dates_holds_when_predicting(prepare, sales):
    sales["born"] = [f"3/25/{50 + n % 50}" for n in range(len(sales))]
    encoder = TableEncoder.load(prepare(sales, target="won", features="born")[2])
    [[seconds]], _ = encoder.read(pd.DataFrame({"born": ["3/25/49"]}))
    assert pd.Timestamp(seconds, unit="s") == pd.Timestamp("1949-03-25")
