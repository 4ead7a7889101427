"""Several objectives, limits and goals, through the real worker in this process."""

import json
import shlex
import shutil
import tempfile
from functools import partial
from pathlib import Path

import pytest
from ray import tune
from support.running import status
from support.simulation import checkpoint_names, make_spec

import tuneyard
from tuneyard.cli.main import run
from tuneyard.decisions.records import Checkpoint, Committed, Issued
from tuneyard.decisions.schedulers import scheduler_of
from tuneyard.decisions.selection import shortlist, tally
from tuneyard.decisions.state import FRONT_KEPT, SearchState
from tuneyard.report.commands import new_search
from tuneyard.report.review import Review
from tuneyard.store.folder import SearchFolder

pytestmark = pytest.mark.usefixtures("no_flushing")

SOURCE = """
from ray import tune
from tuneyard import SearchSpace

class Growing(tune.Trainable):
    def step(self):
        size = self.config["width"] * (self.iteration + 1)
        return {"gain": size / (size + 10) - self.config["waste"], "size": size}

    def save_checkpoint(self, folder):
        open(f"{folder}/epoch", "w").write(str(self.iteration))

    def load_checkpoint(self, folder): ...

PARAMS = {"width": tune.choice([1, 2, 3, 5]), "waste": tune.choice([0.0, 0.3])}
SPACE = SearchSpace(Growing, PARAMS, metric="gain", mode="max", stop=4, mlflow="off", keep=1)
"""


@pytest.fixture
def search():
    Path("growing.py").write_text(SOURCE)
    return partial(tuneyard.search, "growing.py", debug=True, output="s")


def settings(folder, numbers):
    return [tuple(status(folder)["trials"][number]["config"].values()) for number in numbers]


def test_front_is_listed_drawn_and_kept_and_its_best_on_the_first_metric_is_exported(
    search, capsys
):
    best = search(metric="gain,size", mode=["max", "min"]).best
    front = status("s")["pareto"]
    assert settings("s", front) == [(5, 0), (3, 0), (2, 0), (1, 0)] and best.trial == front[0]
    assert len(checkpoint_names(SearchFolder.find("s"))) == 4
    said = capsys.readouterr().out
    assert "the highest gain, traded against the lowest size" in said and "Pareto front" in said
    assert '"pareto":{"data"' in Path("s/report.html").read_text()
    again = shlex.split(new_search(Review.read(SearchFolder.find("s")), "again"))
    assert {"gain,size", "max,min"} < set(again)
    tuneyard.search(resume="s", metric="gain,size", mode="max,min", debug=True)
    with pytest.raises(tuneyard.InputError, match="conflicts with the search's metric, gain,size"):
        tuneyard.search(resume="s", metric="gain")


def test_limit_picks_the_best_epoch_within_it_and_exports_those_weights(search):
    best = search(constraint="size <= 9", checkpoint_freq=1).best
    assert (best.config["width"], best.epoch, best.metrics["size"]) == (3, 3, 9)
    assert Path("s/best/epoch").read_text() == "3" and status("s")["pareto"] is None
    # A worker that takes up the trial again still knows that the later epochs are outside.
    assert tuneyard.search(resume="s", stop=6, debug=True).best == best
    assert Path("s/best/epoch").read_text() == "3"
    state = SearchFolder.find("s").read_state()
    assert all(not state.trials[n].excess for n in shortlist(state, top=8, seeds=2).trials)


def test_when_no_trial_is_within_the_limits_the_nearest_is_named(search, capsys):
    limits = ["--constraint", "size<=0.5", "--constraint", "gain>=0"]
    assert run(["growing.py", *limits, "--debug", "--output", "s"]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert "No trial is within size<=0.5 and gain>=0. The nearest is trial 0, with size 1" in said


def test_target_score_ends_the_search_at_that_epoch_and_a_higher_one_goes_on(search, capsys):
    best = search(target_score=0.37).best
    assert (best.config["width"], best.epoch, len(status("s")["trials"])) == (2, 3, 3)
    assert "--target_score ended the search" in capsys.readouterr().out
    tuneyard.search(resume="s", debug=True)
    assert len(status("s")["trials"][2]["history"]) == 3
    tuneyard.search(resume="s", target_score=0.99, debug=True)
    assert [len(trial["history"]) for trial in status("s")["trials"]] == [4] * 8
    assert status("s")["goal_met"] is None


def test_plateau_ends_the_search_after_so_many_trials_with_no_gain(search, capsys):
    search(plateau=3, width=[5, 1, 2])
    assert (len(status("s")["trials"]), status("s")["goal_met"]) == (4, "plateau")
    said = capsys.readouterr().out
    assert "--plateau ended the search" in said and "--plateau 6" in said


def test_warm_start_is_copied_in_and_stays_off_the_leaderboard(search):
    earlier = search(output="earlier").best
    search(warm_start="earlier", trials=2, waste=[0.0, 0.3, 0.6])
    shutil.rmtree("earlier")
    tuneyard.search(resume="s", trials=4, debug=True)
    assert len(status("s")["trials"]) == 4
    assert earlier.config in [trial["config"] for trial in status("s")["trials"][:2]]
    assert json.loads(Path("s/spec.json").read_text())["sampler"] == "bayes"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"metric": "gain,size"}, 'lower or a higher "gain"'),
        ({"metric": "gain", "mode": "max,min"}, "give each one mode"),
        ({"metric": "gain,gain", "mode": "max,min"}, "each metric once"),
        ({"mode": "max,mn"}, '--mode cannot be "mn"'),
        ({"constraint": "size"}, "Write NAME<=X"),
        ({"constraint": "size<5"}, "Write NAME<=X"),
        ({"constraint": "size<=nan"}, "Write NAME<=X"),
        ({"warm_start": "nowhere"}, "nowhere"),
        ({"warm_start": "nowhere", "sampler": "tpe"}, "tpe cannot use --warm_start"),
        ({"plateau": 2, "schedule": "pbt", "waste": "uniform(0,1)"}, "cannot use --plateau"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_made(search, flags, message):
    with pytest.raises(tuneyard.InputError, match=message):
        search(**flags)
    assert not Path("s").exists()


def test_a_limit_on_what_the_code_does_not_report_fails_with_its_name(search):
    with pytest.raises(tuneyard.SearchFailed, match='no number named "sise". Did you mean'):
        search(constraint="sise<=3")


def test_a_function_that_saves_for_itself_exports_its_best_checkpoint_within_the_limit():
    def train(config):
        for size in (3, 2, 1, 4):
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "size").write_text(str(size))
                saved = tune.Checkpoint.from_directory(folder)
                tune.report({"loss": -size, "size": size}, checkpoint=saved)

    space = tuneyard.SearchSpace(train, metric="loss", constraint="size<=2")
    tuneyard.search(space, mlflow="off", debug=True, output="s")
    assert Path("s/best/size").read_text() == "2"


def ended(state, number, repeat=None, **row):
    state.apply(Issued(trial=number, repeat=repeat, config={}, seed=0))
    saved = Checkpoint(name=str(number), epoch=1, checksums={})
    state.apply(
        Committed(
            trial=number, repeat=repeat, rows=[{"epoch": 1} | row], checkpoint=saved, ending="stop"
        )
    )


def test_a_tie_on_the_first_metric_goes_to_the_trial_on_the_front():
    state = SearchState(make_spec(further_objectives={"size": "min"}))
    for number, size in enumerate([9, 3]):
        ended(state, number, val_loss=1, size=size)
    assert state.front() == [state.winner] and state.winner.number == 1


def test_a_repeat_outside_the_limits_is_lost():
    state = SearchState(make_spec(constraint=["size<=5"]))
    for number, (loss, size) in enumerate([(2, 5), (1, 6)]):
        ended(state, number, val_loss=loss, size=5)
        ended(state, number, repeat=1, val_loss=loss, size=size)
    finalists = tally(state, shortlist(state, top=2, seeds=1))
    assert [(one.trial, one.lost) for one in finalists] == [(0, 0), (1, 1)]


def test_a_warm_start_ranks_the_earlier_trials_within_the_new_limits(search):
    search(metric="gain,size", mode="max,min", stop=1, output="earlier")
    search(warm_start="earlier", constraint="size<=2", trials=2)
    assert SearchFolder.find("s").read_spec().lessons[0].configs[0] == {"width": 2, "waste": 0}


def test_a_long_front_keeps_a_bounded_number_of_checkpoints_and_both_its_ends():
    state = SearchState(make_spec(further_objectives={"size": "min"}, keep=1))
    for number in range(100):
        ended(state, number, val_loss=(at := number * 37 % 100), size=-at)
    kept = sorted(trial.best_score for trial in state.kept())
    assert len(state.front()) == 100 and len(kept) == FRONT_KEPT
    assert (kept[0], kept[-1]) == (0, 99)
    assert max(after - before for before, after in zip(kept, kept[1:], strict=False)) <= 12


@pytest.mark.parametrize(
    ("row", "decision"),
    [
        ({"val_loss": 9, "size": 1}, "continue"),
        ({"val_loss": 9, "size": 6}, "stop"),
        ({"val_loss": 0, "size": 6}, "continue"),
        ({"val_loss": 0, "size": 11}, "stop"),
    ],
)
def test_asha_spares_the_smallest_and_stops_what_is_outside_the_limits(row, decision):
    state = SearchState(make_spec(further_objectives={"size": "min"}, constraint=["size<=10"]))
    for number in range(3):
        ended(state, number, val_loss=1 + number, size=5)
    state.apply(Issued(trial=3, config={}, seed=0))
    trial = state.trials[3].after(state.objective, Committed(trial=3, rows=[{"epoch": 1} | row]))
    assert scheduler_of(state).decide(trial) == decision
