from collections import namedtuple

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, root_mean_squared_error

from tuneyard.core.flags import ReadFlags
from tuneyard.data.cells import Spelling
from tuneyard.data.reading import read_table
from tuneyard.data.table.encoder import VERSION, TableEncoder, Unusable
from tuneyard.errors import InputError

Encoded = namedtuple("Encoded", "numbers categories oddities")


def encode(encoder, frame, scaling, unusable=None):
    raws, oddities = encoder.read(frame, unusable)
    return Encoded(encoder.numbers(raws, scaling), encoder.categories(raws), oddities)


@pytest.fixture
def whole(prepare, save, sales):
    """Prepares so that the training rows are the frame's rows, in order."""
    return lambda frame, **flags: prepare(frame, val={"val": save(frame, "val.csv")}, **flags)[1]


@pytest.mark.parametrize("scaling", ["standard", "quantile"])
def test_strings_and_typed_frames_encode_as_in_training(whole, save, sales, scaling):
    data = whole(sales, target="won")
    german = save(sales, "de.csv", sep=";", decimal=",", date_format="%d.%m.%Y")
    for frame in (
        sales,
        sales.iloc[:, ::-1].rename(columns=str.upper).assign(extra=1).set_axis([5] * 400),
        sales.astype({"region": "category", "spend": "Float64", "size": object}),
        pd.read_csv(save(sales)),  # The region NA is now NaN, and the shop 007 is 7.
        read_table(german, ReadFlags()).frame,
    ):
        numbers, categories, oddities = encode(data.encoder, frame, scaling)
        np.testing.assert_array_equal(numbers, data.train.numbers(scaling), strict=True)
        np.testing.assert_array_equal(categories, data.train.categories, strict=True)
        assert not oddities


def test_a_two_way_cell_follows_the_flag_then_its_file_then_training(prepare, save, sales):
    german = save(sales, "de.csv", sep=";", decimal=",", date_format="%d/%m/%Y")
    encoder = prepare(german, target="won", features="size,spend,day")[1].encoder

    def numbers(size, spend, day, **flags):
        row = pd.DataFrame({"size": [size], "spend": [spend], "day": [day]})
        frame = read_table(save(row, "row.csv"), ReadFlags(**flags)).frame
        return encode(encoder, frame, "standard").numbers.tolist()

    expected = numbers("50", "1234", "2023-02-01")
    assert numbers("50", "1.234", "01/02/2023") == expected
    assert numbers("50.0", "1,234", "2023-02-01") == expected
    assert numbers("50", "1,234", "02/01/2023", decimal="point", date_order="mdy") == expected


def test_odd_cells_are_counted_and_still_encode(whole, sales):
    encoder = whole(sales, target="won").encoder
    odd = sales[:3].assign(region=["Mars", "Moon", " eu"], size=["1e300", "lots", ""])
    encoded = encode(encoder, odd, "standard")
    assert np.isfinite(encoded.numbers).all()
    assert encoded.oddities == {
        'unseen categories in "region"': 2,
        'values of "size" far outside the training range': 1,
        'cells of "size" that are not numbers, taken as missing': 1,
        'missing values of "size", which had none in training': 1,
    }
    assert encode(encoder, sales[:0], "standard").numbers.shape == (0, encoder.n_numbers)
    with pytest.raises(InputError, match='no column "size". Did you mean "sise"'):
        encode(encoder, sales.rename(columns={"size": "sise"}), "standard")


@pytest.mark.parametrize("labels", [["007", "b"], [2, 10], [False, True]])
def test_labels_keep_their_names_and_types(whole, sales, labels):
    sales["won"] = [labels[won == "Yes"] for won in sales["won"]]
    data = whole(sales, target="won")
    logits = np.log(np.array([[0.8, 0.2], [0.2, 0.8]]))[data.train.targets] + 3
    decoded = data.encoder.target.decode(logits, sales.index)
    pd.testing.assert_series_equal(decoded["prediction"], sales["won"], check_names=False)
    np.testing.assert_allclose(decoded["confidence"], 0.8)


def test_scores_and_predictions_are_in_original_units(whole, sales):
    data = whole(sales, target="revenue,size")
    outputs = np.random.default_rng(0).normal(size=(400, 2))
    scores, decoded = (
        data.encoder.target.scores(data.train, outputs),
        data.encoder.target.decode(outputs),
    )
    rmse = root_mean_squared_error(sales["revenue"], decoded["prediction_revenue"])
    assert scores["rmse/revenue"] == pytest.approx(rmse)
    assert data.encoder.target.scores(data.train, outputs * 0)["loss"] == pytest.approx(1)
    assert np.isnan(list(data.encoder.target.scores(data.train, outputs * np.nan).values())).all()


def test_the_class_loss_is_cross_entropy(whole, sales):
    data = whole(sales, target="region")
    probabilities = np.random.default_rng(0).dirichlet([1, 1, 1], size=400)
    loss = data.encoder.target.scores(data.train, np.log(probabilities) + 900)["loss"]
    assert loss == pytest.approx(log_loss(data.train.targets, probabilities))


def test_an_encoder_of_the_first_format_still_loads(tmp_path):
    (tmp_path / "encoder.json").write_text(
        """{"version": 1, "na_values": ["-1"], "inputs": [
        {"kind": "number", "name": "x", "has_gaps": true, "decimal": "point", "scale": {"median": 2,
         "bend": null, "mean": 1, "deviation": 2, "knots": [0, 9], "normal": [-1, 1]}},
        {"kind": "category", "name": "c", "levels": ["b", "a"], "embedded": true}],
        "target": {"task": "regression", "names": ["y"], "means": [10], "deviations": [5]}}"""
    )
    encoder = TableEncoder.load(tmp_path)
    encoded = encode(encoder, pd.DataFrame({"x": [7, -1], "c": ["A", "z"]}), "standard")
    assert encoded.numbers.tolist() == [[2, 0], [0, 1]]
    assert encoded.categories.tolist() == [[2], [0]]
    assert encoder.target.decode(np.array([[2.0]]))["prediction"].tolist() == [20]


@pytest.mark.parametrize(
    ("text", "message"), [(f'{{"version": {VERSION + 1}}}', "Upgrade"), ("{", "damaged")]
)
def test_an_encoder_that_cannot_be_used_says_why(tmp_path, text, message):
    (tmp_path / "encoder.json").write_text(text)
    with pytest.raises(InputError, match=message):
        TableEncoder.load(tmp_path)


def test_a_number_whose_reading_is_assumed_is_counted(whole, sales):
    encoder = whole(sales, target="won", features="spend").encoder
    oddities = encode(encoder, pd.DataFrame({"spend": ["1,234", "12"]}), "standard").oddities
    assert oddities == {'values of "spend" read as --decimal point, as in training': 1}


SPELLINGS = [("No", "Yes"), (0, 1), (False, True), ("n", "Y"), ("FALSCH", "WAHR"), ("0.0", "1.0")]


@pytest.mark.parametrize("trained", SPELLINGS[:4])
def test_a_yes_no_column_encodes_the_same_in_each_spelling(prepare, save, sales, trained):
    def spelled(words):
        return sales.assign(won=[words[won == "Yes"] for won in sales["won"]])

    val = {"val": save(spelled(("off", "on")), "val.csv")}
    data = prepare(spelled(trained), target="revenue", val=val)[1]
    expected = data.train.numbers("standard")
    np.testing.assert_array_equal(data.val["val"].numbers("standard"), expected)
    for words in SPELLINGS:
        numbers, _, oddities = encode(data.encoder, spelled(words), "standard")
        np.testing.assert_array_equal(numbers, expected)
        assert not oddities


@pytest.mark.parametrize(
    ("column", "cell", "cause"),
    [
        ("size", "large", "cannot be read as a number"),
        ("day", "week 12", "cannot be read as a date"),
        ("region", "Europe", "are not among the training values"),
        ("shop", "S-7", "are not among the training values"),
    ],
)
def test_a_mostly_unusable_column_is_refused_by_name(whole, sales, column, cell, cause):
    encoder, rows = whole(sales, target="won").encoder, sales[:12].astype({column: "str"})
    rows.loc[:6, column] = cell
    with pytest.raises(InputError, match=f'7 of the 12 values of "{column}".*"{cell}", {cause}'):
        encode(encoder, rows, "standard")
    encode(encoder, rows.assign(**{column: ""}), "standard")
    in_file = Unusable()
    for chunk in (rows, sales):
        encode(encoder, chunk, "standard", in_file)
    in_file.refuse()


def test_new_values_are_welcome_in_a_column_of_mostly_rare_ones(whole, sales):
    sales["shop"] = [f"s{n % 30 if n < 200 else n}" for n in range(400)]
    encoded = encode(whole(sales, target="won").encoder, sales.assign(shop="new"), "standard")
    assert encoded.oddities == {'unseen or rare categories in "shop"': 400}


@pytest.mark.parametrize(
    ("trained", "short", "full"),
    [("{}:10:00", "13:20", "13:20:00"), ("{}:10", "13:20", "13:20:00"), ("1{}:10", "13:20", "800")],
)
def test_a_clock_is_read_as_in_training(whole, sales, trained, short, full):
    sales["size"] = [trained.format(n % 24) for n in range(400)]
    encoder = whole(sales, target="won", features="size").encoder
    cells = pd.Series([short, full], dtype="str")
    seconds = encoder.inputs[0].read(cells, Spelling())[0]
    assert seconds[0] == seconds[1]
