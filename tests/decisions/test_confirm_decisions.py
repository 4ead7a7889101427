"""Confirmation through the real controller, with a pretend worker."""

import random
import shutil

import pytest
from support.running import status
from support.simulation import (
    checkpoint_names,
    make_folder,
    outcome,
    simulate,
    simulate_confirm,
)

from tuneyard.cli.main import run
from tuneyard.core.domains import Choice
from tuneyard.core.s3 import place
from tuneyard.engine.plan import plan_resume
from tuneyard.errors import SearchFailed
from tuneyard.report.confirmation import read_confirmation
from tuneyard.spec.search_spec import Code
from tuneyard.store.results import Results

pytestmark = pytest.mark.usefixtures("no_flushing")

STOP = 3
VALUES = [0.9, 0.1, 0.3, 0.5, 0.7]


def lucky(task, epoch):
    """The loss is x, but in the search x = 0.3, which is trial 2, has the luck to win."""
    luck = -0.25 if task.trial.config["x"] == 0.3 and not task.trial.repeat else 0
    return (
        task.trial.config["x"] + luck + 0.01 * random.Random(task.trial.seed).random() + 1 / epoch
    )


def searched(path, score=lucky, **fields):
    grid = {"schedule": "grid", "sampler": "grid", "trials": None, "stop": STOP, "keep": 1}
    space = {"params": {"x": Choice(values=VALUES)}, "default_point": {"x": 0.9}}
    folder = make_folder(path, **grid | space | fields)
    simulate(folder, score)
    return folder


@pytest.fixture
def folder(tmp_path):
    return searched(tmp_path / "s")


def change(folder, **fields):
    folder.write_spec(folder.read_spec().model_copy(update=fields))


def extend(folder, value):
    change(folder, params={"x": Choice(values=[*VALUES, value])})
    return simulate(folder, lucky)


def found(folder):
    return read_confirmation(folder.read_state())


def exported(folder):
    assert (folder.best / "weights").read_text() == str(folder.read_state().export.key)
    return folder.read_state().export.trial


def result(folder):
    return status(folder.path), checkpoint_names(folder), (folder.best / "weights").read_text()


def test_truly_best_setting_takes_the_lucky_winners_place_and_keeps_it(folder, capsys):
    before = status(folder.path)
    assert before["best"]["trial"] == 2
    assert simulate_confirm(folder, lucky) == 4 * 5 * STOP
    after, state = status(folder.path), folder.read_state()
    assert after["trials"] == before["trials"]
    assert [one["trial"] for one in after["confirmation"]["finalists"]] == [1, 2, 3, 0]
    assert after["best"]["trial"] == exported(folder) == Results(folder.path, state).best.trial == 1
    assert after["best"]["metrics"]["val_loss"] == min(found(folder).leader.scores)
    assert found(folder).gain.interval[0] < 0.8 < found(folder).gain.interval[1] < 0.82
    seeds = [trial.seed for trial in [*state.trials.values(), *state.repeats.values()]]
    assert len(set(seeds)) == 5 + 20
    assert len(checkpoint_names(folder)) == 1 + 4

    settled = result(folder)
    assert simulate(folder, lucky) == simulate_confirm(folder, lucky) == 0
    assert result(folder) == settled
    assert run(["status", "s"]) == 0
    said = capsys.readouterr().out
    assert "Trial 1 is really ahead of trials 2, 3 and 0" in said
    assert "Winner: trial 1 repeat" in said


def test_winner_that_is_confirmed_keeps_its_weights_and_a_higher_score_may_be_better(tmp_path):
    folder = searched(tmp_path / "s", mode="max", default_point={"x": 0.1})
    before = folder.read_state().export
    simulate_confirm(folder, lucky)
    assert folder.read_state().export == before
    assert found(folder).leader.config == {"x": 0.9}
    assert found(folder).gain.mean == pytest.approx(0.8, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 3])
def test_killed_confirmation_equals_an_unbroken_one(tmp_path, workers):
    unbroken, broken = (searched(tmp_path / name) for name in "ab")
    epochs, chance = simulate_confirm(unbroken, lucky), random.Random(0)
    again = simulate_confirm(broken, lucky, reports=3)
    assert status(broken.path)["state"] == "interrupted"
    assert (found(broken).complete, found(broken).leader, exported(broken)) == (False, None, 2)
    while not broken.read_state().ended:
        again += simulate_confirm(broken, lucky, reports=chance.randrange(4), workers=workers)
    assert (again, result(broken)) == (epochs, result(unbroken))


@pytest.mark.slow
def test_more_seeds_and_finalists_run_only_the_new_work_and_fewer_change_nothing(tmp_path):
    whole, grown = (searched(tmp_path / name) for name in "ab")
    simulate_confirm(whole, lucky, top=4, seeds=4)
    assert simulate_confirm(grown, lucky, top=1, seeds=2) == 2 * 2 * STOP
    assert simulate_confirm(grown, lucky, top=4) == 3 * 2 * STOP
    assert simulate_confirm(grown, lucky, seeds=4) == 5 * 2 * STOP
    assert simulate_confirm(grown, lucky, top=1, seeds=2) == 0
    assert result(grown) == result(whole)


def test_larger_confirmation_that_is_given_up_leaves_the_winner_and_can_be_lowered(folder):
    simulate_confirm(folder, lucky, seeds=2)
    simulate_confirm(folder, lucky, seeds=100, reports=5)
    assert exported(folder) == 1
    assert simulate_confirm(folder, lucky, seeds=2) == 0
    assert (found(folder).complete, exported(folder)) == (True, 1)


@pytest.mark.slow
def test_repeats_are_not_pruned_and_change_no_later_rung_or_suggestion(tmp_path):
    plain, confirmed = (make_folder(tmp_path / name, sampler="tpe", trials=10) for name in "ab")
    for folder in (plain, confirmed):
        simulate(folder)
    assert simulate_confirm(confirmed, lambda task, epoch: task.trial.number - 5.0) == 3 * 5 * 9
    for folder in (plain, confirmed):
        change(folder, trials=16)
        simulate(folder)
    assert outcome(confirmed)[0] == outcome(plain)[0]


def test_time_budget_neither_limits_a_confirmation_nor_is_spent_by_it(folder):
    seconds = folder.read_state().seconds
    change(folder, time_budget=seconds / 2)

    def score(task, epoch):
        assert task.deadline is None
        return lucky(task, epoch)

    assert simulate_confirm(folder, score) == 4 * 5 * STOP
    assert folder.read_state().seconds == seconds


@pytest.mark.parametrize(("fault", "epochs", "then"), [("diverges", 0, 2), ("raises", STOP, 1)])
def test_lost_repeat_counts_against_its_setting_until_a_failed_one_is_made_good(
    folder, fault, epochs, then
):
    def score(task, epoch):
        if (task.key, epoch) != ("1r2", 2):
            return lucky(task, epoch)
        if fault == "raises":
            raise ValueError("it fell over")
        return None

    simulate_confirm(folder, score)
    assert [(one.trial, one.lost) for one in found(folder).finalists][::3] == [(2, 0), (1, 1)]
    assert "1 of trial 1's 5 repeats diverged or failed" in " ".join(found(folder).verdict())
    assert exported(folder) == 2
    simulate_confirm(folder, score)
    assert (exported(folder), found(folder).finalists[-1].lost) == (2, 1)
    assert (simulate_confirm(folder, lucky), exported(folder)) == (epochs, then)


def test_winner_stays_if_every_repeat_diverges(folder):
    simulate_confirm(folder, lambda task, epoch: None)
    assert (found(folder).leader, exported(folder)) == (None, 2)
    assert "Every repeat diverged" in found(folder).verdict()[0]


def test_fault_that_fails_every_finalist_stops_the_confirmation_and_is_not_held_against_them(
    folder,
):
    def broken(task, epoch):
        raise ValueError("a file is gone")

    with pytest.raises(SearchFailed, match="a file is gone"):
        simulate_confirm(folder, broken)
    assert len(folder.read_state().repeats) == 4
    simulate_confirm(folder, lucky)
    assert [len(finalist.scores) for finalist in found(folder).finalists] == [5] * 4


@pytest.mark.parametrize("point", [None, {}])
def test_equal_constant_scores_tie_in_the_leaderboards_order_with_no_default(tmp_path, point):
    folder = searched(tmp_path / "s", lambda task, epoch: 0.1, default_point=point)
    simulate_confirm(folder, lambda task, epoch: 0.1)
    confirmation = found(folder)
    assert [one.trial for one in [confirmation.leader, *confirmation.tied]] == [0, 1, 2]
    assert (confirmation.default, confirmation.gain) == (None, None)
    assert "No score changed with the seed" in confirmation.verdict()[-1]


@pytest.mark.parametrize(
    ("value", "winner", "said", "repeats", "then"),
    [
        (0.8, 1, None, 0, 1),
        (0.2, 1, "include trial 5. Trial 1 stays the winner", 5, 1),
        (0.0, 5, "include trial 5. Trial 5 tops the leaderboard, and is the winner", 5, 5),
    ],
)
def test_extension_that_changes_the_finalists(folder, value, winner, said, repeats, then):
    simulate_confirm(folder, lucky)
    assert (extend(folder, value), exported(folder)) == (STOP, winner)
    assert said in found(folder).outdated if said else found(folder).outdated is None
    assert simulate_confirm(folder, lucky) == repeats * STOP
    assert (exported(folder), found(folder).outdated) == (then, None)


def test_resume_finishes_an_unfinished_confirmation_and_an_extension_sets_it_aside(folder):
    change(folder, code=Code(trainable="ray.tune:Trainable"), mlflow="off")
    simulate_confirm(folder, lucky, reports=3)
    assert plan_resume(folder, None, {"cpu": 2}, folder.path).shortlist.trials == [2, 1, 3, 0]
    assert plan_resume(folder, None, {"x": [*VALUES, 0.8]}, folder.path).shortlist is None
    assert (extend(folder, 0.8), found(folder).done) == (STOP, 1)
    assert simulate_confirm(folder, lucky) == 4 * 5 * STOP - 5


def test_higher_stop_outdates_the_repeats_that_it_would_have_lengthened(folder):
    simulate_confirm(folder, lucky)
    change(folder, stop=5)
    assert (simulate(folder, lucky), exported(folder)) == (2, 2)
    assert "--stop has since been raised to 5" in found(folder).outdated
    assert simulate_confirm(folder, lucky) == 4 * 5 * 5
    assert (exported(folder), folder.read_state().export.epoch) == (1, 5)


@pytest.mark.slow
def test_killed_confirmation_goes_on_in_a_folder_on_s3(bucket):
    folder = make_folder(place(f"{bucket}/s"), trials=2, stop=1)

    def turned(task, epoch):
        return -task.trial.number if task.trial.repeat else task.trial.number

    with folder.lock():
        simulate(folder, turned)
        simulate_confirm(folder, turned, seeds=2, reports=1)
        assert simulate_confirm(folder, turned) == 3
    assert (folder.best / "weights").read_bytes() == b"1r1"
    assert checkpoint_names(folder) == ["t0-e1", "t0r1-e1", "t1-e1", "t1r1-e1"]


def test_plain_resume_restores_a_confirmed_winner_that_was_lost(folder):
    simulate_confirm(folder, lucky)
    before, winner = result(folder), folder.read_state().winner
    shutil.rmtree(folder.best)
    folder.checkpoints.remove(winner.checkpoints[-1].name)
    assert simulate(folder, lucky) == STOP
    assert result(folder) == before


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--seeds", "1"], "greater than or equal to 2"),
        (["--top", "0"], "greater than 0"),
        (["--seed", "3"], "Did you mean --seeds?"),
        ([], "Finish it first"),
    ],
)
def test_bad_request_is_refused_and_changes_nothing(tmp_path, capsys, flags, said):
    folder = make_folder(tmp_path / "s")
    simulate(folder, reports=3)
    before = sorted(folder.path.rglob("*"))
    assert run(["confirm", "s", *flags]) == 2
    assert said in capsys.readouterr().err
    assert sorted(folder.path.rglob("*")) == before


def test_running_search_is_refused_and_names_its_holder(folder, capsys):
    with folder.lock():
        folder.announce("127.0.0.1:1")
        assert folder.holder().dashboard == "127.0.0.1:1"
        assert run(["confirm", "s"]) == 2
    assert "Another process is running s" in capsys.readouterr().err
    assert folder.holder() is None
