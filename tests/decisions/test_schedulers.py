"""What every scheduler promises, and that ASHA decides as Ray's does."""

import json
import math
import random
from types import SimpleNamespace

import pytest
from ray.tune.schedulers import ASHAScheduler
from support.simulation import make_folder, make_spec, outcome, simulate

from tuneyard.core.registry import SCHEDULERS
from tuneyard.decisions.records import Committed, Issued
from tuneyard.decisions.schedulers import Asha, rungs
from tuneyard.decisions.state import SearchState
from tuneyard.decisions.trial import Trial

pytestmark = pytest.mark.usefixtures("no_flushing")


@pytest.mark.slow
@pytest.mark.parametrize("schedule", SCHEDULERS)
def test_decisions_survive_a_kill_after_every_commit(schedule, tmp_path):
    unbroken, broken = (make_folder(tmp_path / name, schedule=schedule, trials=6) for name in "ab")
    simulate(unbroken)
    while not broken.read_state().ended:
        simulate(broken, reports=1)
    assert outcome(broken) == outcome(unbroken)


@pytest.mark.parametrize("schedule", SCHEDULERS)
def test_trials_stop_early_at_rungs_only_and_one_reaches_the_end(schedule, tmp_path):
    folder = make_folder(tmp_path / "s", schedule=schedule)
    simulate(folder, workers=3)
    state = folder.read_state()
    assert all(one.epoch in [*rungs(state.spec), 9] for one in state.trials.values())
    assert any(trial.ending == "stop" for trial in state.trials.values())


@pytest.mark.parametrize("schedule", SCHEDULERS)
def test_higher_stop_moves_no_rung(schedule):
    short, long = (list(rungs(make_spec(schedule=schedule, stop=stop))) for stop in (9, 90))
    assert long[: len(short)] == short


@pytest.mark.parametrize("factor", [2, 3, 4])
def test_asha_decides_as_rays_does_also_on_ties(factor):
    ours = Asha(SearchState(make_spec(reduction_factor=factor)))
    rays = ASHAScheduler("epoch", "cost", "min", max_t=10**6, reduction_factor=factor)
    chance, stops = random.Random(0), 0
    for number in range(200):
        stub, history, decision = SimpleNamespace(trial_id=number), [], "continue"
        rays.on_trial_add(None, stub)
        while decision == "continue" and len(history) < 9:
            history.append({"epoch": len(history) + 1, "val_loss": chance.randrange(12) / 10})
            decision = ours.decide(Trial(number, {}, 0, 0, history=history))
            result = {"epoch": len(history), "cost": min(row["val_loss"] for row in history)}
            assert decision == rays.on_trial_result(None, stub, result).lower()
        stops += decision == "stop"
    assert 50 < stops < 200


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("stride", [1, 7, 100])
def test_asha_on_latest_results_and_a_clock_of_steps_decides_as_rays_does(stride):
    policy = {"clock": "step", "stop_at": {"step": 2000}, "nan_ends": False}
    state = SearchState(make_spec(rank="last", policy=policy, stop=10**9))
    rays = ASHAScheduler("step", "val_loss", "min", max_t=2000, reduction_factor=3)
    ours, chance, stops = Asha(state), random.Random(stride), 0
    for number in range(150):
        stub, length = SimpleNamespace(trial_id=number), chance.randint(1, 9)
        rays.on_trial_add(None, stub)
        state.apply(Issued(trial=number, config={}, seed=0))
        for epoch in range(1, length + 1):
            loss = chance.choice([math.nan, math.inf, None, *range(20)])
            result = {"step": epoch * stride} | ({} if loss is None else {"val_loss": loss})
            odd = {"val_loss": json.dumps(loss)} if isinstance(loss, float) else {}
            row = {"epoch": epoch} | result | dict.fromkeys(odd)
            commit = Committed(trial=number, rows=[row], reports={epoch: odd})
            decision = ours.decide(state.trials[number].after(state.objective, commit))
            assert decision == rays.on_trial_result(None, stub, result).lower()
            if decision == "stop":
                commit.ending, stops = "pruned", stops + 1
            elif epoch == length:
                commit.ending, commit.returned = "done", {}
            state.apply(commit)
            if commit.ending:
                rays.on_trial_complete(None, stub, result)
                break
        if number % 10 == 0:
            ours = Asha(state)  # As after a resume.
    assert 30 < stops < 140
