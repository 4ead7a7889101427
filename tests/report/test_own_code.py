"""What is said and drawn about functions, scripts, Tuners, conditional settings and PBT."""

import importlib
import os
import random
import re
import shlex
import sys
from pathlib import Path

import pytest
from ray import tune
from support.journals import review_of
from support.running import SPACES
from support.simulation import make_folder, simulate, simulate_confirm

import tuneyard
from tuneyard.cli.main import run
from tuneyard.core.domains import Choice, Computed, Range
from tuneyard.core.process import command
from tuneyard.report import tables
from tuneyard.report.advice import advise
from tuneyard.report.commands import caveats, new_search
from tuneyard.report.page import charts, report_page
from tuneyard.report.progress import time_left
from tuneyard.report.review import Review
from tuneyard.report.steps import NextSteps, edges
from tuneyard.report.verdict import conditions, facts, verdict
from tuneyard.spec.search_spec import NO_LIMIT, PbtSettings
from tuneyard.store.folder import SearchFolder, latest

pytestmark = pytest.mark.usefixtures("no_flushing")

UNIT = Range(low=0, high=1)
CONDITIONAL = {
    "params": {"kind": Choice(values=["a", "b"]), "x": UNIT, "y": UNIT, "z": UNIT},
    "only_if": {"y": {"kind": ["a"]}, "z": {"kind": ["b"]}},
}
QUIET = {"debug": True, "mlflow": "off"}


def conditional(score, count=60):
    generator = random.Random(0)
    configs = [
        {"kind": "ab"[at % 2], "x": generator.random(), "yz"[at % 2]: generator.random()}
        for at in range(count)
    ]
    return review_of([(one, [score(one)]) for one in configs], stop=1, trials=count, **CONDITIONAL)


def test_a_conditional_setting_is_judged_among_the_trials_that_had_it():
    review = conditional(lambda one: one.get("y", 0.5 + 0.01 * one["x"]))
    drawn = charts(review)["importance"].figure
    shares = dict(zip(drawn["layout"]["yaxis"]["ticktext"], drawn["data"][0]["x"], strict=True))
    assert shares["y"] > 0.8 and shares["z"] < 0.02 and sum(shares.values()) == pytest.approx(1)
    assert drawn["data"][0]["text"][0].endswith("from 30 trials")


def test_having_a_setting_is_not_counted_as_its_importance():
    drawn = charts(conditional(lambda one: ("y" in one) + 0.1 * one["x"]))["importance"].figure
    shares = dict(zip(drawn["layout"]["yaxis"]["ticktext"], drawn["data"][0]["x"], strict=True))
    assert shares["kind"] > 0.6 and shares["y"] + shares["z"] < 0.05


def test_each_condition_is_said_once_and_only_if_it_can_hold():
    only_if = {name: {"kind": [kind]} for name, kind in zip("xyzw", "aabc", strict=True)}
    params = {"kind": Choice(values=["a", "b"])} | dict.fromkeys(only_if, Range(low=0, high=1))
    spec = conditional(lambda one: 0, count=1).spec
    said = conditions(spec.model_copy(update={"params": params, "only_if": only_if}))
    assert said == ["x, y are set only if kind is a.", "z is set only if kind is b."]


def test_an_inactive_setting_shows_as_absent(tmp_path):
    review = conditional(lambda one: one.get("y", 2), count=6)
    parallel = charts(review)["parallel"].figure
    _, _, y, z, *_ = parallel["data"][-1]["y"]
    absent = [note for note in parallel["layout"]["annotations"] if note["text"] == "absent"]
    assert y >= 0 > z and [(note["x"], note["y"]) for note in absent] == [(2, z), (3, z)]
    assert "y is set only if kind is a." in report_page(review)

    folder = make_folder(tmp_path / "s", stop=1, trials=4, schedule="random", **CONDITIONAL)
    simulate(folder)
    simulate_confirm(folder, top=4, seeds=2)
    confirmed = Review.read(folder)
    rows = tables.finalists(confirmed.state, confirmed.confirmation).rows
    assert all([cell.text for cell in row.cells[-2:]].count("-") == 1 for row in rows)


def test_a_conditional_setting_has_edges_of_its_own():
    space = CONDITIONAL | {"params": CONDITIONAL["params"] | {"y": Range(low=2, high=4)}}
    trials = [({"kind": "a", "x": 0.5, "y": 2 + at / 5}, [-at]) for at in range(11)]
    trials += [({"kind": "b", "x": 0.5, "z": 0.5}, [-9.5])] * 9
    (edge,) = edges(review_of(trials, **space).state)
    assert (edge.name, edge.wider) == ("y", Range(low=2, high=5))


@pytest.mark.parametrize(
    ("domain", "values", "places"),
    [
        (Computed(), [1, 1000, 10], [0, 1, 0.333]),
        (Computed(), [[1], {"$object": "net"}, None], [0, 0.5, 1]),
        (Range(low=0.1, high=1, log=True), [-1, 1, 3], [0, 0.5, 1]),
        (Choice(values=[1, 2]), [1, 2, 5], [0, 0.25, 1]),
        (Choice(values=["a", "b"]), ["a", "c", "b"], [0, 1, 0.5]),
    ],
)
def test_values_that_no_domain_holds_are_placed_by_those_seen(domain, values, places):
    trials = [({"v": value, "x": at / 12}, [at]) for at, value in enumerate(values * 4)]
    drawn = charts(review_of(trials, params={"v": domain, "x": UNIT}))
    lines = [trace["y"] for trace in drawn["parallel"].figure["data"]]
    assert [lines[-1][0], lines[-3][0], lines[-2][0]] == places
    assert drawn["importance"].figure


def test_no_limit_is_ever_spelled_out():
    trials = [({"x": 0.1}, [3, 2, 1], "done"), ({"x": 0.2}, [4], "pruned")]
    fields = {"params": {"x": UNIT}, "stop": NO_LIMIT, "time_budget": 1}
    review = review_of(trials, trials=NO_LIMIT, **fields)
    said = str([facts(review), advise(review), charts(review)["time"].note])
    assert "saved about 2 epochs" in said and not re.search("000,?000|999,?999", said)
    assert time_left(review.state, 0.25, 1, {}) == 0.75

    fields |= {"schedule": "random", "time_budget": None}
    longest = review_of([trials[0], ({"x": 0.2}, [4] * 5, None)], ended=False, trials=2, **fields)
    assert time_left(longest.state, 0, 1, {}) == 0


@pytest.fixture
def evolved(tmp_path):
    pbt = PbtSettings(mutations={"x": UNIT}, quantile=0.5)
    fields = {"params": {"x": UNIT}, "trials": 4, "grace_period": 2, "stop": 8}
    folder = make_folder(tmp_path / "s", schedule="pbt", pbt=pbt, **fields)
    assert (
        simulate(folder, lambda task, epoch: task.trial.config["x"] / epoch - task.trial.number)
        == 4 * 8
    )
    return Review.read(folder)


def test_inherited_epochs_count_and_are_drawn_once(evolved):
    found = {fact.name: fact for fact in facts(evolved)}
    assert (found["epochs"].value, found["trials"].detail) == ("32", "4 finished, 6 replaced")
    assert evolved.timeline.most_at_once == 1
    drawn = charts(evolved)
    assert drawn["time"].note.startswith("32 epochs ran") and "pruned" not in str(drawn["curves"])
    bundles = [trace for trace in drawn["curves"].figure["data"] if "customdata" in trace]
    points = [point for one in bundles for point in zip(one["customdata"], one["x"], strict=True)]
    for trial in evolved.ranked[1:]:
        own = [epoch for number, epoch in points if number == trial.number and epoch]
        assert own == list(range(trial.inherited or 1, trial.epoch + 1))


def test_the_report_follows_the_winners_ancestry(evolved):
    state = evolved.state
    line = state.ancestry(state.winner)
    assert len(line) > 2
    rows = tables.ancestry(state).rows
    assert [row.cells[0].text for row in rows] == [str(trial.number) for trial in line]
    assert rows[-1].cells[1].text == f"{state.winner.inherited + 1} to 8"
    (steps,) = charts(evolved)["ancestry"].figure["data"]
    assert steps["x"][::2] == [trial.inherited for trial in line]
    values = [trial.config["x"] for trial in line]
    places = [(value - min(values)) / (max(values) - min(values)) for value in values]
    assert steps["y"][::2] == pytest.approx(places)
    assert f"went on from trials {line[0].number}" in verdict(evolved).remarks[-1]
    assert [step.title for step in advise(evolved)] == ["The winner was still improving"]


def paste(line, **names):
    """Runs a line that was printed or reported, in this process."""
    if line.startswith("tuneyard.search("):
        return eval(f"{line[:-1]}, debug=True)", {"tuneyard": tuneyard, **names})
    words = shlex.split(line)
    if words[0] == "cd":
        os.chdir(words[1])
        words = words[3:]
    words = words[len(shlex.split(command())) :]
    assert run(words + ([] if words[0] in ("logs", "status") else ["--debug"])) == 0, line
    return None


def printed_steps(capsys, folder="s"):
    capsys.readouterr()
    assert run(["status", folder]) == 0
    lines = capsys.readouterr().out.partition("Next:\n")[2].splitlines()
    steps = zip(lines[::2], lines[1::2], strict=True)
    return {purpose.strip(" #"): line.strip() for purpose, line in steps if ".html" not in line}


def read(folder="s"):
    return Review.read(SearchFolder.find(folder))


def outcome(review):
    return [(trial.config, trial.history) for trial in review.state.trials.values()]


@pytest.mark.slow
def test_a_script_search_is_run_again_and_widened_from_any_folder(tmp_path, capsys):
    Path("it's.py").write_text(
        "import sys\nrate, stop = map(float, sys.argv[1:3])\nprint('tried', rate)\n"
        "assert rate != 0.2\nprint(f'loss={stop - rate}')"
    )
    script = shlex.join([sys.executable, "-S", "it's.py", "{rate}", "{stop}", "--{command}"])
    flags = ["--rate", "[0.1,0.2,0.3,0.4]", "--stop", "3", "--set", "command=a b", "--debug"]
    assert run(["script", script, *flags, "--metric=loss", "--mlflow=off", "--output=s"]) == 0
    paste(printed_steps(capsys)["see what trial 1 printed"])
    assert "tried 0.2" in capsys.readouterr().out

    review = read()
    os.chdir(tmp_path / "s")
    paste(new_search(review, "again"))
    assert latest().path != review.folder.path and outcome(Review.read(latest())) == outcome(review)
    for step in advise(review):
        paste(step.command)
    assert read().state.winner.config["rate"] == 0.5 and read().confirmation.complete
    assert "000,000" not in capsys.readouterr().out


def test_a_pbt_search_is_run_again_and_is_not_sent_to_confirm(capsys):
    tuneyard.search(SPACES / "walk_function.py", schedule="pbt", trials=3, output="s", **QUIET)
    assert re.search(r"replaced at epoch 4 by a copy of trial \d", capsys.readouterr().out)
    assert list(printed_steps(capsys)) == ["every trial's history"]
    paste(new_search(read(), "again"))
    assert outcome(Review.read(latest())) == outcome(read())


@pytest.mark.slow
def test_a_tuners_search_is_taken_further_from_the_command_line(capsys):
    def table(config):  # Named like a built-in space.
        return {"loss": -config["net"]["width"] - config["rate"]}

    space = {"net": {"width": tune.grid_search([1, 2, 3])}, "rate": 0.5, "shape": (1, 2)}
    config = tune.TuneConfig(metric="loss", mode="min")
    tuneyard.Tuner(table, param_space=space, tune_config=config, output="s", **QUIET).fit()
    assert new_search(read(), "again") is None and "started this search" in caveats(read())[0]
    assert not NextSteps(read().state, read().folder).used_up
    assert "started this search" in report_page(read())
    paste(advise(read())[0].command)
    assert read().state.winner.config["net/width"] == 4
    for line in printed_steps(capsys).values():
        paste(line)
    assert len(read().state.trials) == 12 and read().confirmation.complete


@pytest.mark.slow
def test_a_space_with_functions_that_has_no_file_goes_on_in_python(tmp_path, monkeypatch, capsys):
    (tmp_path / "climb.py").write_text("def climb(config):\n    return -config['x']")
    monkeypatch.syspath_prepend(tmp_path)
    from climb import climb  # Named like its file, which is no space file.

    def define(trial):
        trial.suggest_int("x", 1, 6)

    space = tuneyard.SearchSpace(climb, define, metric="loss", mlflow="off")
    tuneyard.search(space, trials=4, output="s", debug=True)
    steps = printed_steps(capsys)
    assert list(steps) == ["search further", "every trial's history"]
    paste(steps["search further"], space=space)
    assert [(step.title, step.command) for step in advise(read())] == [
        ("No setting is left to try", None),
        ("The winner sits at a range's edge", None),
    ]
    assert len(paste(new_search(read(), "again"), space=space).dataframe()) == 6


def test_a_failed_function_goes_on_with_its_mended_code(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    Path("fragile.py").write_text("def train(config):\n    return 1 / 0")
    import fragile

    with pytest.raises(tuneyard.SearchFailed):
        tuneyard.search(tuneyard.SearchSpace(fragile.train, metric="loss"), output="s", **QUIET)
    go_on, see_why = advise(read())
    paste(see_why.command)
    Path("fragile.py").write_text("def train(config):\n    return 0.25")
    mended = tuneyard.SearchSpace(importlib.reload(fragile).train, metric="loss")
    assert paste(go_on.command, space=mended).best.metrics == {"loss": 0.25}
