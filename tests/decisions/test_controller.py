import random
from contextlib import closing

import pytest
from support.simulation import (
    begun,
    bowl,
    checkpoint_names,
    make_folder,
    outcome,
    simulate,
    stretch,
)

from tuneyard.core.domains import Choice
from tuneyard.decisions.controller import RETRIES, Controller
from tuneyard.decisions.sources import SampledTrials
from tuneyard.decisions.tasks import TaskResult
from tuneyard.errors import SearchFailed
from tuneyard.store.writing import FolderStore

GRID = {"x": Choice(values=[0.1, 0.3, 0.9]), "width": Choice(values=[[1], [2]])}
SCHEDULES = {
    "grid": {"schedule": "grid", "sampler": "grid", "trials": None, "params": GRID},
    "asha": {},
    "tpe": {"sampler": "tpe", "trials": 14},
}


pytestmark = pytest.mark.usefixtures("no_flushing")


def change(folder, **fields):
    folder.write_spec(folder.read_spec().model_copy(update=fields))


@pytest.mark.slow
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_resumed_search_equals_unbroken_search(tmp_path, schedule):
    unbroken, broken = (make_folder(tmp_path / name, **SCHEDULES[schedule]) for name in "ab")
    epochs, again, chance = simulate(unbroken), 0, random.Random(0)
    while not broken.read_state().ended:
        again += simulate(broken, reports=chance.randrange(4))
    assert len(broken.read_state().runs) > 10
    assert outcome(broken) == outcome(unbroken)
    assert checkpoint_names(broken) == checkpoint_names(unbroken)
    assert again == epochs


@pytest.mark.slow
def test_twelve_trials_extended_to_24_equal_24_at_once(tmp_path):
    whole = make_folder(tmp_path / "whole", sampler="tpe", trials=24)
    extended = make_folder(tmp_path / "extended", sampler="tpe", trials=12)
    epochs = simulate(extended)
    change(extended, trials=24)
    assert epochs + simulate(extended) == simulate(whole)
    assert outcome(extended) == outcome(whole)


def test_added_grid_values_take_the_next_numbers(tmp_path):
    folder = make_folder(tmp_path / "s", **SCHEDULES["grid"])
    simulate(folder)
    before, _ = outcome(folder)
    change(folder, params=GRID | {"x": Choice(values=[0.1, 0.3, 0.9, 0.5])})
    assert simulate(folder) == 2 * 9
    after, _ = outcome(folder)
    assert after[:6] == before
    assert [config["x"] for _, config, *_ in after[6:]] == [0.5, 0.5]


def test_higher_stop_continues_the_kept_trials_only(tmp_path):
    folder = make_folder(tmp_path / "s", **SCHEDULES["grid"], keep=2)
    simulate(folder)
    kept = {trial.number for trial in folder.read_state().ranked()[:2]}
    change(folder, stop=14)
    assert simulate(folder, reports=1) + simulate(folder) == 2 * 5
    assert {t.number for t in folder.read_state().trials.values() if t.epoch == 14} == kept
    assert simulate(folder) == 0


def test_asha_prunes_at_rungs_and_never_the_best(tmp_path):
    folder = make_folder(tmp_path / "s", trials=60)
    simulate(folder, workers=3)
    state = folder.read_state()
    assert {t.epoch for t in state.trials.values() if t.ending == "pruned"} == {1, 3}
    assert state.winner.ending == "stop"
    assert abs(state.winner.config["x"] - 0.3) < 0.2


def test_trials_rank_by_their_best_epoch_and_a_diverged_one_never_wins(tmp_path):
    def score(task, epoch):
        curves = {0.1: [0.5, 0.2, 0.9], 0.3: [0.4, 0.3, 0.25], 0.9: [0.01, None]}
        return curves[task.trial.config["x"]][epoch - 1]

    folder = make_folder(tmp_path / "s", **SCHEDULES["grid"], stop=3)
    simulate(folder, score)
    assert outcome(folder)[1] == (0, 2)
    assert folder.read_state().trials[5].ending == "diverged"


def test_search_in_which_everything_diverges_fails(tmp_path):
    with pytest.raises(SearchFailed, match="diverged"):
        simulate(make_folder(tmp_path / "s"), lambda task, epoch: None)


def test_disk_holds_the_kept_trials_and_two_checkpoints_of_each_running_one(tmp_path):
    folder, most = make_folder(tmp_path / "s", trials=40, keep=2), []

    def score(task, epoch):
        most.append(len(checkpoint_names(folder)))
        return bowl(task, epoch)

    simulate(folder, score, workers=2)
    assert 2 + 2 <= max(most) <= 2 + 2 * 2
    best = folder.read_state().ranked()[:2]
    assert checkpoint_names(folder) == sorted(f"t{t.number}-e{t.epoch}" for t in best)


@pytest.mark.parametrize(
    ("damaged", "said"), [(["t0-e4"], "falls back to epoch 3"), (["t0-e3", "t0-e4"], "runs again")]
)
def test_damaged_checkpoint_falls_back_and_says_so(tmp_path, damaged, said):
    unbroken, broken, warnings = make_folder(tmp_path / "a"), make_folder(tmp_path / "b"), []
    simulate(unbroken)
    simulate(broken, reports=4)
    for name in damaged:
        (broken.checkpoints.folder / name / "last/weights").write_text("rot")
    simulate(broken, warnings=warnings)
    assert said in warnings[-1]
    assert outcome(broken) == outcome(unbroken)


def test_winner_with_a_damaged_checkpoint_is_run_again_past_rungs_that_have_since_risen(tmp_path):
    def late_bloomer(task, epoch):
        return (5 if epoch < 9 else 0) if task.trial.number == 0 else bowl(task, epoch)

    folder = make_folder(tmp_path / "s")
    simulate(folder, late_bloomer)
    before = outcome(folder)
    (folder.checkpoints.folder / "t0-e9/best/weights").unlink()
    (folder.best / "tuneyard.json").unlink()
    assert simulate(folder, late_bloomer) == 9
    assert outcome(folder) == before


def test_trial_that_fails_past_its_old_limit_stops_the_search_and_stays_the_winner(tmp_path):
    folder = make_folder(tmp_path / "s", keep=1)
    simulate(folder)
    before = outcome(folder)[1], checkpoint_names(folder)
    change(folder, stop=12)
    with begun(folder) as controller:
        with pytest.raises(SearchFailed, match="past its old limit"):
            controller.lose(controller.next_task().key, "it hung", retry=False)
        assert (outcome(folder)[1], checkpoint_names(folder)) == before


def test_trial_outlives_any_number_of_lost_nodes(tmp_path):
    with begun(make_folder(tmp_path / "s")) as controller:
        for _ in range(2 * RETRIES):
            assert controller.next_task().key == 0
            controller.lose(0, "its node left", retry=True, with_node=True)
        assert controller.state.trials[0].ending is None


def test_trial_that_keeps_losing_its_worker_fails(tmp_path):
    with begun(make_folder(tmp_path / "s")) as controller:
        for _ in range(RETRIES + 1):
            assert controller.next_task().key == 0
            controller.lose(0, "killed", retry=True)
        assert controller.state.trials[0].ending == "failed"
        assert controller.next_task().key == 1


def test_notice_from_several_workers_is_shown_once(tmp_path):
    shown = []
    with begun(make_folder(tmp_path / "s"), warn=shown.append) as controller:
        for notices in (["no bf16"], ["no bf16", "eager"]):
            controller.receive(controller.next_task().key, TaskResult(notices=notices))
        assert shown == ["no bf16", "eager"]


@pytest.mark.slow
def test_export_has_more_of_the_budget_left_for_an_ensemble_and_more_still_for_a_refit(tmp_path):
    def left_at_export(name, **fields):
        rows, now = {"train_rows": 800, "test_rows": 100}, 1000
        folder = make_folder(tmp_path / name, time_budget=200, trials=99, rows=rows, **fields)
        with closing(FolderStore(folder)) as store:
            state = folder.read_state()
            controller = Controller(state, store, SampledTrials(state), print, clock=lambda: now)
            controller.begin([])
            while (task := controller.next_task()).task == "train":
                while task.trial.number in controller.running:
                    result = stretch(folder, task, state.trials[task.trial.number].epoch, bowl, 9)
                    now += len(result.epochs.rows)
                    result.epochs.seconds = len(result.epochs.rows)
                    controller.receive(task.trial.number, result)
        return task.deadline - now

    assert left_at_export("plain") <= 0
    assert (
        10 < left_at_export("blend", ensemble=3) < left_at_export("refit", ensemble=3, refit=True)
    )


@pytest.mark.parametrize(("ensemble", "start", "spent"), [(3, 7, 7), (3, 90, 20), (1, 7, 0)])
def test_start_counts_against_the_budget_of_an_ensemble_up_to_a_fifth(
    tmp_path, ensemble, start, spent
):
    folder = make_folder(tmp_path / "s", time_budget=100, ensemble=ensemble)
    with closing(FolderStore(folder)) as store:
        state = folder.read_state()
        controller = Controller(state, store, SampledTrials(state), print, clock=lambda: 1000)
        controller.begin([], planned_at=1000 - start)
        assert controller.next_task().deadline == 1100 - spent - state.closing_seconds
    assert folder.read_state().seconds == spent
