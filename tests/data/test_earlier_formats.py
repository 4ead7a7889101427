"""A search of format 1 or 2 prepares its data as it did, so that its new trials compare.

Each test takes the data flags that a released search is resumed with, and gives them other rows.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tuneyard.core.family import WorkerContext
from tuneyard.core.flags import TableFlags, TextFlags
from tuneyard.data.table.folds import Folds
from tuneyard.data.table.prepare import prepare_table
from tuneyard.data.text.examples import read_examples
from tuneyard.data.text.prepare import prepare_text
from tuneyard.data.text.task import TextData
from tuneyard.models.transformer.family import TransformerFamily
from tuneyard.spec.search_spec import SearchSpec

RELEASES = Path(__file__).parents[1] / "releases"
ROWS = pd.DataFrame(
    {
        "text": [f"the film was {number}" for number in range(100)],
        "x": np.arange(100) % 17,
        "amount": np.arange(100) / 8,
        "label": ["fraud", "ok", "ok", "ok"] * 25,
        "weight": [0, 1, 2, 3, 4] * 20,
    }
)


def resumed_flags(search):
    stored = json.loads((RELEASES / search / "spec.json").read_text())
    flags = SearchSpec.model_validate(stored).data
    return flags | (TransformerFamily.format1_flags if search == "format1/text" else {})


@pytest.fixture
def table(tmp_path):
    def prepare(**flags):
        ROWS.to_csv(path := tmp_path / "rows.csv", index=False)
        own = {"data": str(path), "features": "x", "drop": None, "split": "random", "cv": None}
        flags = TableFlags(**resumed_flags("format2/auto") | own | flags)
        return prepare_table(flags, 0, tmp_path), Folds(WorkerContext(tmp_path))

    return prepare


def text_flags(search, folder, rows=ROWS, **flags):
    rows.to_csv(path := folder / "rows.csv", index=False)
    model = str(RELEASES / "format1/inputs/tiny-bert")
    own = {"data": str(path), "first_sequence": "text", "model_name_or_path": model, "choices": {}}
    return TextFlags(**resumed_flags(search) | own | {"label": "label"} | flags)


@pytest.fixture
def text(tmp_path):
    def prepare(search, **flags):
        prepare_text(text_flags(search, tmp_path, **flags), 0, tmp_path)
        return TextData.read(tmp_path)

    return prepare


def test_a_tables_number_may_be_predicted_below_zero(table):
    assert table(target="amount")[1].target.natural(np.array([[-9.0]])) < 0


def test_a_tables_second_class_is_positive_and_is_not_calibrated(table):
    _, folds = table(target="label")
    assert folds.target.labels[folds.target.positive] == "ok"
    assert folds.tuned(np.eye(2)[folds.truth]) == folds.target


def test_weights_drop_no_row_and_leave_the_scores_alone(table):
    prepared, folds = table(target="amount", sample_weight="weight")
    assert sum(prepared.rows.values()) == len(ROWS)
    loss = folds.val_scores(0 * folds.truth)["val_loss"]
    assert loss == pytest.approx(np.square(folds.truth).mean())


def test_the_weights_of_a_test_file_are_not_read(table, tmp_path):
    ROWS.assign(weight=np.nan).to_csv(test := tmp_path / "test.csv", index=False)
    prepared, _ = table(target="amount", sample_weight="weight", test=str(test))
    assert prepared.rows["test_rows"] == len(ROWS)


@pytest.mark.parametrize("labels", [["a", "b", "a,b"], ["['a']", "['b']", "['a', 'b']"]])
def test_in_format_1_a_cell_that_lists_labels_is_one_class(tmp_path, labels):
    rows = ROWS[:99].assign(label=labels * 33)
    examples = read_examples(text_flags("format1/text", tmp_path, rows), tags=False)
    assert (examples.kind, set(examples.labels)) == ("classes", set(labels))


@pytest.mark.slow
def test_in_format_1_classes_keep_the_pooler_and_are_not_smoothed(text):
    training = text("format1/text").training
    assert not training.resets_pooler and training.label_smoothing == 0


@pytest.mark.slow
def test_in_format_1_a_number_keeps_dropout_and_has_no_floor(text):
    data = text("format1/text", label="amount")
    assert data.training.dropout and not data.task.never_negative


@pytest.mark.slow
def test_in_format_2_classes_are_not_calibrated_nor_smoothed_under_a_fixed_threshold(text):
    data = text("format2/text", threshold=0.9)
    assert data.training.label_smoothing == 0 and data.task.labels[data.task.positive] == "ok"
    logits = np.eye(2)[data.val["val"].answers.targets]
    assert data.scorer("val_accuracy").tuned(logits) == data.target
