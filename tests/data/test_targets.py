"""The contract of `Target`, over every kind. To test a new one, add a line to `CASES`."""

import numpy as np
import pandas as pd
import pytest

from tuneyard.core.flags import SourceFlags
from tuneyard.data.decisions import Tuning
from tuneyard.data.scoring import Scorer, epoch_metrics
from tuneyard.data.targets import Answers, ClassTarget, NumberTargets, Target
from tuneyard.data.text.responses import Replies, Responses
from tuneyard.data.text.targets import Classes, Number, SeveralLabels, Tags, TextTarget
from tuneyard.data.text.task import TARGETS, Task
from tuneyard.errors import InputError

ROWS = 120
_RANDOM = np.random.default_rng(0)
NUMBERS, CLASSES = _RANDOM.normal(size=(ROWS, 2)), _RANDOM.integers(3, size=ROWS)
NAMES, TAGS = np.array(["a", "b", "c"]), ["O", "B-X", "I-X"]

CASES = {
    "number": (NumberTargets(names=["y"], means=[5], deviations=[2]), NUMBERS[:, :1]),
    "numbers": (NumberTargets(names=["y", "z"], means=[5, 0], deviations=[2, 1]), NUMBERS),
    "two classes": (ClassTarget(names=["y"], labels=[False, True]), CLASSES % 2),
    "classes": (ClassTarget(names=["y"], labels=[*NAMES]), CLASSES),
    "text number": (Number(names=["y"]), NUMBERS[:, 0] + 9),
    "text classes": (Classes(names=["y"], labels=[*NAMES]), NAMES[CLASSES]),
    "several labels": (
        SeveralLabels(names=["y"], labels=[*NAMES], threshold=0.5),
        [[*NAMES[:count]] for count in CLASSES],
    ),
    "tags": (Tags(names=["y"], labels=TAGS), [TAGS[: count + 1] for count in CLASSES]),
}
"""Each target with its truth, or for text with its label column."""


class Case:
    def __init__(self, target, given):
        arrays = {"targets": given, "units": np.arange(ROWS)}
        if isinstance(target, TextTarget):
            arrays = target.answers(pd.Series(given), np.arange(ROWS))
        self.answers, self.truth = Answers(arrays.get), arrays["targets"]
        self.target = target.configured(SourceFlags(), self.truth)
        self.trivial = np.tile(self.target.constant(self.truth), (len(self.truth), 1))
        if target.task == "classification":
            right = np.eye(target.n_outputs)[self.truth]
        else:
            right = self.truth.reshape(self.trivial.shape)
        right = right if target.task == "regression" else 8 * right - 4
        self.good = right + np.random.default_rng(1).normal(0, 0.1, right.shape)
        """The outputs of a model that has learnt nearly all."""

    def scorer(self):
        """With two validation sets. All the rows test too."""
        is_first = self.answers.array("units") < 50
        val = {"a": self.answers.take(is_first), "b": self.answers.take(~is_first)}
        prior = self.target.log_prior(self.truth) if self.target.has_probabilities else None
        return Scorer(
            self.target, Tuning(prior, False, False, "val_loss"), val, self.answers, False
        )


@pytest.fixture(params=CASES)
def case(request):
    return Case(*CASES[request.param])


@pytest.fixture(params=[name for name, (one, _) in CASES.items() if isinstance(one, TextTarget)])
def text_case(request):
    return Case(*CASES[request.param])


def test_every_kind_has_a_case():
    def kinds(base):
        return {base}.union(*map(kinds, base.__subclasses__()))

    written = {Responses, Replies}  # They have no logits. text/test_responses.py has their tests.
    assert {type(one) for one, _ in CASES.values()} | written == kinds(Target) - {
        Target,
        TextTarget,
    }


def test_scores_have_the_promised_names_and_are_nan_after_divergence(case):
    target, scores = case.target, case.target.scores(case.answers, case.good)
    assert list(scores) == target.metrics and np.isfinite([*scores.values()]).all()
    assert scores["loss"] == target.loss(case.truth, case.good)
    diverged = case.scorer().val_scores(case.good * np.nan)
    assert np.isnan([*diverged.values()]).all() and case.scorer().fit(case.good * np.nan) is None
    promised = [name for name in epoch_metrics(target, "ab", False) if name.startswith("val_")]
    assert list(diverged) == list(case.scorer().val_scores(case.good)) == promised


def test_the_trivial_guess_is_the_best_constant(case):
    least = case.target.loss(case.truth, case.trivial)
    for step in np.eye(case.target.n_outputs) * 0.2:
        assert case.target.loss(case.truth, case.trivial + step) > least


def test_a_model_that_has_learnt_is_judged_ahead_of_the_trivial_guess(case):
    ours, trivial = {"winner": (case.good, case.good)}, {"trivial": (case.trivial, case.trivial)}
    found = case.scorer().evaluate(ours, trivial)
    low, high = found.intervals["winner"]["loss"]
    assert low < found.test["loss"] < high < found.baselines["trivial"]["test"]["loss"]
    assert found.leads["trivial"]["test"]["loss"][1] < 0


def test_tuning_returns_a_copy_and_calibrates_whatever_has_probabilities(case):
    before, timid = case.target.model_copy(), case.good / 4
    tuned = case.scorer().tuned(timid)
    assert case.target == before
    is_better = tuned.loss(case.truth, timid) < before.loss(case.truth, timid)
    assert is_better == before.has_probabilities


def test_a_blend_averages_the_predictions(case):
    natural = case.target.natural
    blend = natural(case.target.blend([case.good, case.trivial], [3, 1]))
    np.testing.assert_allclose(blend, 0.75 * natural(case.good) + 0.25 * natural(case.trivial))


def test_predictions_keep_the_index_and_give_probabilities_or_refuse(case):
    target, index = case.target, pd.Index([7, 7, 2])
    plain = target.decode(case.good[:3], index)
    assert plain.index.equals(index) and plain.columns[0].startswith("prediction")
    assert plain.notna().all(axis=None)
    assert target.decode(case.good[:0]).columns.equals(plain.columns)
    if not target.has_probabilities:
        with pytest.raises(InputError, match="gives probabilities"):
            target.decode(case.good, probabilities=True)
        return
    every = target.decode(case.good[:3], index, probabilities=True)
    pd.testing.assert_frame_equal(every[plain.columns], plain)
    np.testing.assert_array_equal(every.filter(like="probability_"), target.natural(case.good[:3]))


def test_a_text_target_predicts_its_own_labels_and_describes_them(text_case):
    target, truth = text_case.target, text_case.truth
    predicted = target.decode(text_case.good)["prediction"]
    cells = predicted.map(lambda tag: [tag]) if target.per_word else predicted
    np.testing.assert_allclose(target.encode(cells), truth, atol=0.5)
    assert target.ranked.removeprefix("val_") in target.metrics
    assert target.describe(truth, guessed=False).endswith(".")


def test_a_text_target_comes_back_from_its_task_file(text_case, tmp_path):
    tuned = text_case.scorer().tuned(text_case.good)
    (kind,) = (kind for kind, target in TARGETS.items() if type(tuned) is target)
    Task(
        **{"kind": kind, "inputs": ["text"], "label": "y", "labels": getattr(tuned, "labels", [])},
        **{"base_model": "", "max_length": 8, "pad_id": 0, "pad_left": False, "vocabulary": 9},
        **{"trust_remote_code": False} | tuned.stored(),
    ).write(tmp_path)
    assert Task.read(tmp_path).target == tuned
