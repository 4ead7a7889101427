import numpy as np
import pandas as pd
import pytest

from tuneyard.core.flags import TextFlags
from tuneyard.data.reading import Table
from tuneyard.data.targets import Answers
from tuneyard.data.text.columns import Columns
from tuneyard.data.text.examples import find_labels, guess_kind, read_examples
from tuneyard.data.text.sources import Rows
from tuneyard.data.text.targets import Classes, Number, Tags
from tuneyard.data.text.task import Task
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
    names = find_labels(rows(values))
    decoded = Classes(names=["label"], labels=names).decode(np.eye(len(names)))
    assert repr(decoded["prediction"].tolist()) == repr(predicted)


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (["1", "3", "8"], "classes"),
        (["1", "2.5"], "number"),
        (["1,5", "2,25"], "number"),
        (list(range(77)) * 5, "classes"),
        (list(range(-1, 77)) * 5, "classes"),
        (list(range(0, 300, 7)) * 5, "number"),
    ],
)
def test_the_task_follows_from_the_labels(values, kind):
    assert guess_kind(rows(values)) == kind


def tag_f1(names, truth, predicted, lengths):
    target, sentences = Tags(names=["tags"], labels=names), np.cumsum(lengths)[:-1]
    cells = pd.Series(np.split(np.array(names)[truth], sentences))
    answers = Answers(target.answers(cells, np.arange(len(cells))).get)
    return target.scores(answers, np.eye(len(names))[predicted])["f1"]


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
    assert tag_f1(names, truth, predicted, lengths) == pytest.approx(f1)


def test_correlations_agree_with_scipy():
    from scipy import stats

    truth, predicted = np.array([1.0, 2, 2, 5, 9]), np.array([3.0, 1, 4, 4, 30])
    scores = Number(names=["y"]).scores(Answers({"targets": truth}.get), predicted[:, None])
    assert scores["pearson"] == pytest.approx(stats.pearsonr(truth, predicted).statistic)
    assert scores["spearman"] == pytest.approx(stats.spearmanr(truth, predicted).statistic)


@pytest.mark.parametrize(
    ("written", "listed", "kept"),
    [
        (["0", "1", "?", "NA"], None, ["0", "1"]),
        (["yes", "neutral", "-", "N/A", "None"], None, ["yes", "neutral", "None"]),
        (["yes", "neutral", "-", "N/A"], "yes,neutral,N/A", ["yes", "neutral", "N/A"]),
        (["+", "-", ""], None, ["+", "-"]),
        (["0", "-1", "1", "2"], None, ["0", "1", "2"]),
        (["3.0", "2.0", "-1.0", "1.0", "0.0"], None, ["3", "2", "1", "0"]),
        (["0", "-1", "1"], "0,1", ["0", "1"]),
        (["1", "-1", "0"], "no,yes", ["yes", "no"]),
    ],
)
def test_gaps_are_told_from_labels_as_in_tables(written, listed, kept):
    train = read(written, labels=listed).sources.train
    assert train.labels() == kept
    assert f"({len(written) - len(kept)}) are left out" in train.table.notes[-1]


def read(written, **flags):
    pd.DataFrame({"text": "a b", "label": written}).to_csv("a.csv", index=False)
    return read_examples(TextFlags(data="a.csv", **flags), tags=False)


@pytest.mark.parametrize(
    ("written", "listed", "warned"),
    [
        (["-1", "0", "1"], None, True),
        (["-1", "1", "2", "3"], None, True),
        (["-1", "1"], None, False),
        (["-2", "-1", "0", "1", "2"], None, False),
        (["-1", "0", "1", "2"], "-1,0,1,2", False),
    ],
)
def test_minus_one_that_may_be_a_grade_stays_a_label(written, listed, warned):
    examples = read(written, labels=listed)
    assert examples.labels == examples.sources.train.labels() == written
    assert ["--na_values=-1" in note for note in examples.sources.train.table.notes] == (
        [True] * warned
    )


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        ("refund", "refund."),
        ("refund", "Refund"),
        ("refund", " refund "),
        ("late parcel", "late  parcel"),
        ("d\u00e9lai", "de\u0301lai"),
        ("\ud658\ubd88", "\u1112\u116a\u11ab\u1107\u116e\u11af"),
    ],
)
def test_two_spellings_are_one_label_with_a_note(usual, odd):
    pd.DataFrame({"text": "a b", "label": [odd, " Other "]}).to_csv("b.csv")
    examples = read([odd, usual, usual, "other"], val={"val": "b.csv"})
    assert sorted(examples.labels) == sorted([usual, "other"])
    assert examples.sources.train.labels() == [usual] * 3 + ["other"]
    assert examples.sources.val["val"].labels() == [usual, "other"]
    (note,) = set(examples.sources.train.table.notes)
    assert note.startswith("a.csv line 2") and "are one label" in note


def test_listed_labels_may_differ_only_in_case():
    assert read(["a", "A", "a"], labels="A,a").sources.train.labels() == ["a", "A", "a"]


def test_tags_are_cleaned_too_but_none_is_a_gap(tmp_path):
    (tmp_path / "a.conll").write_text("go\tVB\nnow\tRB\n!\t.\n\ngo\tVB\nsee\tvb\nx\tNA\n")
    examples = read_examples(TextFlags(data="a.conll"), tags=True)
    assert examples.sources.train.labels() == ["VB", "RB", ".", "VB", "VB", "NA"]
    (note,) = examples.sources.train.table.notes
    assert note.startswith('a.conll line 6: "VB" and "vb"')


def test_integer_tags_take_the_listed_names(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"tokens": ["in", "New", "York"], "tags": [0, 2, 1]}\n' * 2)
    examples = read_examples(TextFlags(data="a.jsonl", labels="O,I-LOC,B-LOC"), tags=True)
    assert examples.sources.train.labels() == ["O", "B-LOC", "I-LOC"] * 2
    assert "0 = O, 1 = I-LOC, 2 = B-LOC" in examples.sources.train.table.notes[0]


def test_a_column_of_identifiers_is_refused_as_labels():
    with pytest.raises(InputError, match="10,001 different labels"):
        find_labels(rows([f"t{n}" for n in range(10_001)]))


def test_a_damaged_task_file_says_so(tmp_path):
    (tmp_path / "text_task.json").write_text("{")
    with pytest.raises(InputError, match="damaged"):
        Task.read(tmp_path)


@pytest.mark.parametrize("prefixes", ["BI", "BIES"])
def test_entity_f1_equals_seqevals_on_any_sequence_of_tags(prefixes):
    from seqeval.metrics import f1_score

    random = np.random.default_rng(0)
    names = ["O", *(f"{prefix}-{kind}" for prefix in prefixes for kind in ("PER", "LOC"))]
    for _ in range(30):
        lengths = random.integers(1, 7, size=12)
        truth, other = random.integers(len(names), size=(2, lengths.sum()))
        guess = np.where(random.random(len(truth)) < 0.7, truth, other)
        tags = [
            [[*x] for x in np.split(np.array(names)[one], lengths.cumsum()[:-1])]
            for one in (truth, guess)
        ]
        assert tag_f1(names, truth, guess, lengths) == pytest.approx(f1_score(*tags))
