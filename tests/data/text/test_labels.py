import numpy as np
import pandas as pd
import pytest

from tuneyard.core.flags import TextFlags
from tuneyard.data.reading import Table
from tuneyard.data.text.columns import Columns
from tuneyard.data.text.examples import choose_labels, guess_kind, typed_labels
from tuneyard.data.text.scores import score
from tuneyard.data.text.sources import Rows, Sources, read_sources
from tuneyard.data.text.task import Targets, Task
from tuneyard.errors import InputError


def rows(values):
    table = Table(pd.DataFrame({"text": "x", "label": values}), "a.csv")
    return Rows(table, Columns(["text"], "label"), tags=False)


@pytest.mark.parametrize(
    ("values", "predicted"),
    [
        (["10", "2", "7", "7.0"], [2, 7, 10]),
        ([True, False], [False, True]),
        (["返品", "أ", "NA"], ["NA", "أ", "返品"]),
        (["007", "010"], ["007", "010"]),
    ],
)
def test_labels_are_ordered_and_predicted_as_they_were_given(values, predicted):
    names = choose_labels(Sources(rows(values), {}, None), None, "")
    assert repr(typed_labels(names).tolist()) == repr(predicted)


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (["1", "3", "8"], "classes"),
        (["1", "2.5"], "number"),
        (["1,5", "2,25"], "number"),
        (list(range(77)) * 5, "classes"),
        (list(range(0, 300, 7)) * 5, "number"),
    ],
)
def test_the_task_follows_from_the_labels(values, kind):
    assert guess_kind(rows(values)) == kind


def task(kind, names):
    return Task(kind, ["text"], "label", names, "", 32, 0, False, 9, False)


@pytest.mark.parametrize(
    ("names", "truth", "predicted", "lengths", "f1"),
    [
        # One of two entities is cut short, so it is wrong as a whole.
        (["O", "B-P", "I-P"], [1, 2, 0, 1], [1, 0, 0, 1], [4], 0.5),
        # A run of a bare tag is one entity, and ends with its sentence.
        (["O", "PER"], [1, 1, 1, 0], [1, 1, 0, 0], [2, 2], 2 / 3),
        # Other spellings of the same scheme.
        (["o", "b-p", "i-p"], [1, 2, 0, 1], [1, 0, 0, 1], [4], 0.5),
        (["0", "B_P", "I_P"], [1, 2, 0, 1], [1, 0, 0, 1], [4], 0.5),
        # With no O, each word counts.
        (["NOUN", "VERB"], [0, 0, 0, 1], [0, 0, 1, 1], [4], 0.75),
    ],
)
def test_tags_are_scored_by_entity(names, truth, predicted, lengths, f1):
    targets = Targets(np.array(truth), np.array(lengths))
    logits = np.eye(len(names))[predicted]
    assert score(task("tags", names), targets, logits, 1)["f1"] == pytest.approx(f1)


def test_correlations_agree_with_scipy():
    from scipy import stats

    truth, predicted = np.array([1.0, 2, 2, 5, 9]), np.array([3.0, 1, 4, 4, 30])
    scores = score(task("number", []), Targets(truth, np.empty(0)), predicted[:, None], 1)
    assert scores["pearson"] == pytest.approx(stats.pearsonr(truth, predicted).statistic)
    assert scores["spearman"] == pytest.approx(stats.spearmanr(truth, predicted).statistic)


@pytest.mark.parametrize(
    ("written", "listed", "kept"),
    [
        (["0", "1", "?", "NA"], None, ["0", "1"]),
        (["yes", "neutral", "-", "N/A", "None"], None, ["yes", "neutral", "None"]),
        (["yes", "neutral", "-", "N/A"], "yes,neutral,N/A", ["yes", "neutral", "N/A"]),
        (["+", "-", ""], None, ["+", "-"]),
    ],
)
def test_gaps_are_told_from_labels_as_in_tables(tmp_path, written, listed, kept):
    pd.DataFrame({"text": "a b", "label": written}).to_csv(path := tmp_path / "a.csv")
    train = read_sources(TextFlags(data=str(path), labels=listed), False, None).train
    assert train.labels() == kept
    assert f"({len(written) - len(kept)}) are left out" in train.table.notes[0]


def test_a_column_of_identifiers_is_refused_as_labels():
    with pytest.raises(InputError, match="10,001 different labels"):
        choose_labels(Sources(rows([f"t{n}" for n in range(10_001)]), {}, None), None, "")


def test_a_damaged_task_file_says_so(tmp_path):
    (tmp_path / "text_task.json").write_text("{")
    with pytest.raises(InputError, match="damaged"):
        Task.read(tmp_path)
