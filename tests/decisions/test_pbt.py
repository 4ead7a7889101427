"""Population-based training."""

from pathlib import Path

import pytest
from ray import tune
from support.running import SPACES, WALK, status
from support.simulation import checkpoint_names, make_folder, outcome, simulate

import tuneyard
from tuneyard.cli.main import run
from tuneyard.core.domains import Choice, Range
from tuneyard.engine.plan import plan_search
from tuneyard.spec.search_spec import PbtSettings
from tuneyard.store.folder import SearchFolder

pytestmark = pytest.mark.usefixtures("no_flushing")


def population(path, **fields):
    pbt = PbtSettings(mutations={"x": Range(low=0, high=1)})
    return make_folder(
        path, **{"schedule": "pbt", "pbt": pbt, "trials": 8, "grace_period": 2} | fields
    )


def test_result_does_not_depend_on_how_many_run_at_once(tmp_path):
    alone, together = population(tmp_path / "a"), population(tmp_path / "b")
    assert simulate(alone) == simulate(together, workers=5) == 8 * 9
    assert outcome(alone) == outcome(together)


def test_asynchronous_rounds_replace_the_weak_and_survive_a_kill_after_every_commit(tmp_path):
    pbt = PbtSettings(mutations={"x": Range(low=0, high=1)}, synchronous=False)
    unbroken, broken = (
        population(tmp_path / name, pbt=pbt, trials=4, grace_period=3) for name in "ab"
    )
    simulate(unbroken)
    while not broken.read_state().ended:
        simulate(broken, reports=1)
    assert outcome(broken) == outcome(unbroken)
    assert checkpoint_names(broken) == checkpoint_names(unbroken)
    trials = unbroken.read_state().trials.values()
    assert [trial.epoch for trial in trials if not trial.replaced_by] == [9] * 4
    assert len(trials) > 4


def test_range_and_not_the_start_value_says_whether_a_setting_is_whole(tmp_path):
    mutations = {"x": Range(low=0, high=2), "n": Range(low=1, high=99, integer=True)}
    params = {"x": Choice(values=[1]), "n": Choice(values=[12.0])}
    folder = population(
        tmp_path / "s",
        pbt=PbtSettings(mutations=mutations, resample=0),
        params=params,
        policy={"repeats_configs": True},
    )
    simulate(folder)
    copy = folder.read_state().trials[8].config
    assert copy["x"] in (0.8, 1.2) and repr(copy["n"]) in ("10", "14")


def test_weak_trials_give_way_to_perturbed_copies_of_strong_ones(tmp_path):
    folder, most = population(tmp_path / "s", stop=30), []

    def score(task, epoch):
        most.append(len(checkpoint_names(folder)))
        return abs(task.trial.config["x"] - 0.3)

    simulate(folder, score)
    state = folder.read_state()
    copies = [trial for trial in state.trials.values() if trial.parent is not None]
    assert len(copies) == 2 * 14 and max(most) <= 2 * 8 + 3
    for copy in copies:
        parent = state.trials[copy.parent]
        assert copy.history[: copy.inherited] == parent.history[: copy.inherited]
        assert copy.config["width"] == parent.config["width"] and 0 <= copy.config["x"] <= 1
        assert copy.best_epoch > copy.inherited
    errors = [
        sum(t.best_score for t in state.trials.values() if test(t)) for test in (_first, _last)
    ]
    assert errors[1] < errors[0] / 2


def _first(trial):
    return trial.parent is None


def _last(trial):
    return trial.ending == "stop"


@pytest.mark.slow
@pytest.mark.parametrize("space", [WALK, SPACES / "walk_function.py"])
def test_copy_goes_on_from_its_parents_weights(space, capsys):
    flags = {"schedule": "pbt", "trials": 4, "grace_period": 6, "stop": 12, "debug": True}
    tuneyard.search(space, **flags, lr="uniform(0.01,0.3)", output="s")
    (copy,) = [trial for trial in status("s")["trials"] if trial["parent"] is not None]
    losses = [row["val_loss"] for row in copy["history"]]
    assert (copy["inherited"], len(losses)) == (6, 12) and losses[
        6
    ] < 0.3  # From scratch, over 0.49.
    assert run(["confirm", "s"]) == 2 and "PBT" in capsys.readouterr().err


@pytest.mark.slow
def test_higher_stop_continues_the_whole_population_as_one_run_would():
    flags = {"schedule": "pbt", "trials": 5, "debug": True}
    tuneyard.search(WALK, **flags, stop=14, output="whole")
    tuneyard.search(WALK, **flags, stop=8, output="s")
    with pytest.raises(tuneyard.InputError, match="keeps its size"):
        tuneyard.search(resume="s", trials=6)
    tuneyard.search(resume="s", stop=14, debug=True)
    assert status("s")["trials"] == status("whole")["trials"]


def test_function_without_checkpoints_is_told_what_pbt_needs():
    def train(config):
        while True:
            tune.report({"loss": 1})

    space = tuneyard.SearchSpace(train, {"x": tune.uniform(0, 1)}, metric="loss", mlflow="off")
    with pytest.raises(tuneyard.SearchFailed, match="saved none"):
        tuneyard.search(space, schedule="pbt", debug=True)


def test_settings_that_may_be_shapes_are_never_changed(tmp_path, shop_files):
    def mutations(space, **flags):
        scratch = tmp_path / str(len(list(tmp_path.iterdir())))
        scratch.mkdir()
        return set(plan_search(space, flags | {"schedule": "pbt"}, scratch).spec.pbt.mutations)

    table = {"data": shop_files["data"], "target": "rent"}
    assert mutations("table", **table) == {"lr", "batch_size", "dropout", "weight_decay"}
    params = {"lr": tune.uniform(0, 1), "width": tune.randint(1, 9), "rows": tune.choice([1, 2])}
    assert mutations(tuneyard.SearchSpace(len, params, metric="loss")) == {"lr"}
    assert mutations(tuneyard.SearchSpace(len, params, metric="loss", mutate=["rows"])) == {"rows"}
    keras = tuneyard.SearchSpace(tuneyard.KerasTrainable, {"layers": [8]}, mutate=["layers"])
    with pytest.raises(tuneyard.InputError, match="cannot change layers"):
        mutations(keras, **table)
    with pytest.raises(tuneyard.InputError, match="cannot train under PBT"):
        mutations("text")


@pytest.mark.slow
def test_keras_copy_trains_at_its_own_rate(shop_files, ray_cluster):
    flags = {"target": "rent", "drop": "band", "layers": [8], "batch_size": 64, "optimizer": "SGD"}
    flags |= {"schedule": "pbt", "trials": 2, "stop": 30, "grace_period": 2, "patience": 0}
    tuneyard.search("a", **shop_files, **flags, lr=[1e-12, 0.01], mlflow="off", output="s")
    state = SearchFolder.find("s").read_state()
    copies = [trial for trial in state.trials.values() if trial.parent is not None]
    for copy in copies:
        before, after = (row["val_loss"] for row in copy.history[copy.inherited - 1 :][:2])
        assert (after == pytest.approx(before, rel=1e-5)) == (copy.config["lr"] == 1e-12)
    assert len({copy.config["lr"] for copy in copies}) == 2 and Path("s/best/model.keras").exists()
