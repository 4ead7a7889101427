"""What the report says and advises, from made-up journals."""

import random

import pytest
from support.journals import review_of

from tuneyard.core.domains import Choice, Range
from tuneyard.report.advice import advise
from tuneyard.report.hyperparameters import importance
from tuneyard.report.page import charts
from tuneyard.report.steps import edges, widened
from tuneyard.report.tables import beside_baselines, by_validation_set
from tuneyard.report.verdict import facts, verdict

X = {"x": Range(low=0.2, high=0.8)}
EVENLY = [0.2 + 0.05 * step for step in range(13)]


def along(score, xs=EVENLY, **fields):
    trials = [({"x": x}, [score(x), 9], "patience") for x in xs]
    return review_of(trials, **{"params": X} | fields)


def titles(review):
    return [advice.title for advice in advise(review)]


@pytest.mark.parametrize(
    ("mode", "boosting", "said"),
    [
        ("min", 0.5, "Trial 1 wins with val_loss 0.3000, against the boosting baseline's 0.5000."),
        ("min", 0.2, "Trial 1 wins with val_loss 0.3000, but trails the boosting baseline."),
        ("max", 0.2, "Trial 0 wins with val_loss 0.4000, but trails the trivial baseline."),
    ],
)
def test_verdict_sets_the_winner_against_the_strongest_baseline(mode, boosting, said):
    scores = {"trivial": 0.9, "boosting": boosting}
    baselines = {name: {"val": {"val_loss": score}} for name, score in scores.items()}
    trials = [({"x": 0.3}, [0.4]), ({"x": 0.4}, [0.3])]
    review = review_of(trials, exported={"baselines": baselines}, params=X, mode=mode)
    assert verdict(review).sentence == said


@pytest.mark.parametrize(("boosting", "off"), [(0.35, True), (1.0, False)])
def test_a_baseline_is_called_off_the_scale_only_if_its_line_is(boosting, off):
    scores = {"trivial": 0.9, "boosting": boosting}
    baselines = {name: {"val": {"val_loss": score}} for name, score in scores.items()}
    trials = [({"x": 0.3}, [0.31]), ({"x": 0.4}, [0.3])]
    chart = charts(review_of(trials, exported={"baselines": baselines}, params=X))["progress"]
    _, top = chart.figure["layout"]["yaxis"]["range"]
    assert ("off the scale" in chart.note) == (top < 0.9) == off


def test_verdict_admits_a_baseline_that_is_better_on_test_rows_only():
    def remarks(theirs):
        scores = {"val": {"val_loss": 0.5}, "test": {"loss": theirs}}
        exported = {"test": {"loss": 0.4}, "baselines": {"boosting": scores}}
        return verdict(review_of([({"x": 0.3}, [0.3])], exported=exported, params=X)).remarks

    assert "boosting baseline beats the winner: loss 0.3500 against 0.4000" in remarks(0.35)[1]
    assert remarks(0.45) == ["The test loss is 0.4000."]


def test_an_unfinished_search_is_not_said_to_have_a_winner():
    review = review_of([({"x": 0.3}, [0.4], None)], ended=False, params=X)
    assert verdict(review).sentence.startswith("The search was interrupted; trial 0 leads")
    assert titles(review) == ["The search is unfinished"]


def test_a_diverged_trial_does_not_win_on_its_early_scores():
    review = review_of([({"x": 0.3}, [0.4, None], "diverged")], params=X)
    assert verdict(review).sentence == "There is no winner: every trial diverged."


def test_time_and_epochs_add_up():
    trials = [({"x": 0.3}, [1] * 9), ({"x": 0.4}, [2], "pruned"), ({"x": 0.5}, [2] * 3, "pruned")]
    review = review_of(trials, params=X)
    time = charts(review)["time"]
    assert time.note == "13 epochs ran. Pruning 2 trials saved 14 epochs, 52% of the work."
    assert time.figure["data"][0]["x"] == [9, 4, 1.5, 2]
    assert sum(time.figure["data"][0]["x"]) == review.state.seconds
    assert [fact.value for fact in facts(review)][1:3] == ["3", "13"]


def test_scores_per_set_are_kept_apart_from_scores_per_target():
    row = {"val_loss": 2, "val_loss/en": 1, "val_loss/de": 3, "val_rmse": 5}
    row |= {"val_rmse/a": 4, "val_rmse/a/en": 3, "val_rmse/a/de": 5}
    exported = {"baselines": {"trivial": {"val": {"val_loss": 1, "val_loss/de": 7}}}}
    data = {"val": {"en": "en.csv", "de": "de.csv"}}
    review = review_of([({"x": 0.3}, [row])], exported=exported, params=X, data=data)
    sets = by_validation_set(review.state)
    assert sets.headings == ["set", "loss", "rmse/a", "trivial loss"]
    assert [cell.text for cell in sets.rows[1].cells] == ["de", "3.000", "5.000", "7.000"]
    loss, rmse = beside_baselines(review.state).rows
    assert rmse.cells[1].text == "rmse/a" and [c.best for c in loss.cells[2:]] == [False, True]


def test_only_a_winner_at_an_edge_widens_the_range():
    (edge,) = edges(along(lambda x: x).state)
    assert (edge.upper, edge.wider) == (False, Range(low=0.1, high=0.8))
    assert edges(along(lambda x: -x).state)[0].wider == Range(low=0.2, high=0.9)
    assert not edges(along(lambda x: abs(x - 0.5)).state)
    assert not edges(along(lambda x: 1).state)
    assert edges(along(lambda x: x, EVENLY[2:]).state) and not edges(
        along(lambda x: x, EVENLY[3:]).state
    )
    lucky = along(lambda x: -1 if x == 0.2 else abs(x - 0.6))
    assert lucky.best_trial.config == {"x": 0.2} and not edges(lucky.state)


@pytest.mark.parametrize(
    ("domain", "upper", "wider"),
    [
        (Range(low=1e-4, high=1e-2, log=True), True, Range(low=1e-4, high=0.1, log=True)),
        (Range(low=1e-4, high=1e-2, log=True), False, Range(low=1e-5, high=1e-2, log=True)),
        (Range(low=0, high=0.5, step=0.05), True, Range(low=0, high=0.75, step=0.05)),
        (Range(low=0, high=0.5), False, None),
        (Range(low=0, high=1), True, None),
        (Range(low=0.5, high=0.99), True, Range(low=0.5, high=0.995)),
        (Range(low=1, high=5, integer=True), False, None),
        (Choice(values=[64, 128, 256]), True, Choice(values=[64, 128, 256, 512])),
        (Choice(values=[1e-2, 1e-3, 1e-4]), False, Choice(values=[1e-5, 1e-4, 1e-3, 1e-2])),
        (Choice(values=[0.1, 0.2, 0.3]), True, Choice(values=[0.1, 0.2, 0.3, 0.4])),
        (Choice(values=[0, 0.01, 0.1]), False, None),
        (Choice(values=[1, 2, 4]), False, None),
    ],
)
def test_widening_stops_short_of_natural_limits(domain, upper, wider):
    assert widened(domain, upper) == wider


@pytest.mark.parametrize(
    ("scores", "ending", "improving"),
    [([3, 2, 1], "stop", True), ([3, 1, 2], "stop", False), ([3, 2, 1], "done", False)],
)
def test_more_epochs_are_advised_only_if_stop_cut_the_winner_off(scores, ending, improving):
    review = review_of([({"x": 0.5}, scores, ending)], params=X, stop=3)
    assert ("The winner was still improving" in titles(review)) == improving


def drawn_at_random(count, mode="min"):
    draw, sign = random.Random(0), 1 if mode == "min" else -1
    params = {"idle": X["x"], "lr": Range(low=1e-4, high=1, log=True)}
    params |= {"layers": Choice(values=[[1], [2, 2]])}
    trials = []
    for _ in range(count):
        power, layers = draw.uniform(-4, 0), draw.choice([[1], [2, 2]])
        config = {"idle": draw.uniform(0.2, 0.8), "lr": 10**power, "layers": layers}
        trials.append((config, [sign * ((power + 3) ** 2 + 0.1 * len(layers))]))
    return review_of(trials, params=params, mode=mode)


@pytest.mark.parametrize("mode", ["min", "max"])
def test_importance_finds_the_setting_that_decides(mode):
    figure = importance(drawn_at_random(100, mode)).figure
    assert figure["layout"]["yaxis"]["ticktext"][0] == "lr"
    assert figure["data"][0]["x"][0] > 0.6 and sum(figure["data"][0]["x"]) == pytest.approx(1)


def test_importance_credits_a_decisive_choice_that_the_sampler_came_to_prefer():
    draw, params = random.Random(0), X | {"y": X["x"], "kind": Choice(values=["a", "b", "c"])}
    trials = [
        ({"x": draw.uniform(0.2, 0.8), "y": draw.uniform(0.2, 0.8), "kind": kind}, [score])
        for kind in "abab" * 2 + "c" * 22
        for score in [(kind != "c") + draw.gauss(0, 0.1)]
    ]
    figure = importance(review_of(trials, params=params)).figure
    assert figure["layout"]["yaxis"]["ticktext"][0] == "kind"


def test_importance_says_why_it_is_left_out():
    few = importance(drawn_at_random(9))
    assert few.figure is None and "needs 10 scored trials, and there are 9" in few.note
    params = X | {"y": X["x"]}
    flat = importance(review_of([({"x": x, "y": 1 - x}, [1]) for x in EVENLY], params=params))
    assert flat.figure is None and "same score" in flat.note


def test_one_wild_trial_does_not_flatten_the_plots():
    drawn = charts(along(lambda x: 1e9 if x == 0.2 else 5 + x))
    for name in ("curves", "progress"):
        yaxis = drawn[name].figure["layout"]["yaxis"]
        assert "type" not in yaxis and 5 < yaxis["range"][0] < 5.25 < 5.8 < yaxis["range"][1] < 10
