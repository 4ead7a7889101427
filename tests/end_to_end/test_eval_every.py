"""Scores, rungs and checkpoints inside an epoch."""

import faulthandler
import json
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.running import WALK, mlflow_runs, status

import tuneyard
from tuneyard import InputError
from tuneyard.cli.main import run
from tuneyard.decisions.schedulers import rungs
from tuneyard.engine import worker
from tuneyard.engine.plan import plan_new, plan_resume
from tuneyard.report.commands import new_search
from tuneyard.report.review import Review
from tuneyard.spec.space import find_space
from tuneyard.store.folder import SearchFolder

pytestmark = pytest.mark.slow

OWN_SPACE = """
from tuneyard import SearchSpace
from tuneyard.trainables.transformer import TransformerTrainable

SPACE = SearchSpace(TransformerTrainable, schedule="asha", trials=1, stop=3, {})
"""


@pytest.fixture
def flags(reviews_csv, tiny_model):
    """There are 160 training rows."""
    columns = {"first_sequence": "text", "label": "label"}
    return {"data": reviews_csv, "model_name_or_path": tiny_model, "mlflow": "off", **columns}


@pytest.fixture
def plan(flags, tmp_path_factory):
    def planned(space="text", **given):
        return plan_new(find_space(space), flags | given, tmp_path_factory.mktemp("scratch"))

    return planned


def true_rungs(spec):
    return [spec.true_epoch(rung) for rung in rungs(spec)]


def epochs(trial):
    return [row["epoch"] for row in trial["history"]]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"stop": 6}, [2, 6]),
        ({"stop": 1, "eval_every": 14}, [0.333, 1]),
        ({"stop": 1, "eval_every": 50, "grace_period": "0.1"}, [0.25, 0.75]),
        ({"stop": 3, "eval_every": 50, "grace_period": "1"}, [1, 3]),
    ],
)
def test_the_first_rung_is_the_users_or_else_a_share_of_the_trial(
    plan, monkeypatch, given, expected
):
    monkeypatch.setattr(type(find_space("text").family), "first_rung", 1 / 3)
    assert true_rungs(plan(**given).spec) == expected


def test_a_space_file_keeps_its_own_first_rung_and_otherwise_gets_the_usual(plan):
    Path("usual.py").write_text(OWN_SPACE.format(""))
    Path("own.py").write_text(OWN_SPACE.format("grace_period=0.5"))
    usual = plan("usual.py", eval_every=40, stop=12).spec
    assert usual.grace_period == 12 * usual.code.family.first_rung
    assert true_rungs(plan("usual.py").spec) == [1, 3]
    assert true_rungs(plan("own.py", eval_every=40).spec) == [0.5, 1.5]


def test_the_data_sets_the_default_and_zero_turns_it_off(plan, monkeypatch):
    family = type(find_space("text").family)
    prepare = family.prepare

    def long_epochs(*arguments):
        return replace(prepare(*arguments), eval_every=40)

    monkeypatch.setattr(family, "prepare", long_epochs)
    monkeypatch.setitem(find_space("text").space.flags, "grace_period", 1.25)
    assert plan().spec.evaluations == 4
    off = plan(eval_every=0).spec
    assert (off.evaluations, off.grace_period) == (1, 2)


def test_settings_that_need_a_divided_epoch_are_not_ignored(plan, tmp_path):
    with pytest.raises(InputError, match="0.5 ends inside an epoch.*below the 160 training rows"):
        plan(grace_period=0.5)
    with pytest.raises(InputError, match="Give a whole number.$"):
        plan_new(find_space(WALK), {"grace_period": 0.5}, tmp_path)
    assert "--eval_every 160 has no effect" in plan(eval_every=160).warnings[0]


def test_trials_are_pruned_inside_an_epoch_and_everything_speaks_in_epochs(flags, capsys, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    uri = f"sqlite:///{tmp_path}/mlflow.db"
    flags |= {"schedule": "asha", "sampler": "grid", "lr": [3e-3, 3.0], "batch_size": 4}
    flags |= {"weight_decay": 0, "metric": "val_loss", "mlflow": uri, "tensorboard": True}
    results = tuneyard.search(
        "text", **flags, stop=2, eval_every=40, grace_period=0.5, output="s", debug=True
    )
    said = " ".join(capsys.readouterr().out.split())
    assert "2 epochs each; scored every 40 rows; ASHA prunes after epoch 0.5, 1.5" in said
    assert "trial 1 pruned at epoch 0.5," in said and "trial 0 finished at epoch 2," in said
    best = results.best.epoch
    assert f"Winner: trial 0 at epoch {best}," in said and f" {best} of 2 " in said

    found = status("s")
    whole, pruned = found["trials"]
    assert epochs(whole) == [at / 4 for at in range(1, 9)] and epochs(pruned) == [0.25, 0.5]
    assert min(whole["history"], key=lambda row: row["val_loss"])["epoch"] == best
    assert found["best"]["epoch"] == json.loads(Path("s/best/tuneyard.json").read_text())["epoch"]
    assert list(results.dataframe()["epochs"]) == [2, 0.5]
    assert results.dataframe()["best_epoch"][0] == best
    commits = Review.read(SearchFolder(Path("s"))).records
    assert {len(one.rows) for one in commits if hasattr(one, "rows")} == {1}

    tuneyard.search(resume="s", debug=True)  # A later mirror knows how far the first had come.
    parent, (first, _), client = mlflow_runs(uri, "s")
    assert parent.data.tags["tuneyard.winner"] == f"trial 0, epoch {best}"
    assert first.data.tags["tuneyard.best_epoch"] == str(best)
    points = sorted(
        (p.step, p.value) for p in client.get_metric_history(first.info.run_id, "epoch")
    )
    assert points == [*enumerate(epochs(whole), 1)]
    events = EventAccumulator("s/tensorboard/trial_0").Reload()
    assert [(point.step, point.value) for point in events.Scalars("epoch")] == points


@pytest.mark.parametrize("space", ["text", "tokens"])
def test_a_search_interrupted_inside_an_epoch_equals_the_unbroken_one(
    space, flags, names_conll, tiny_model, monkeypatch, tmp_path
):
    from tuneyard.models.transformer.trainer import TransformerTrainer

    if space == "tokens":
        flags = {"data": names_conll, "model_name_or_path": tiny_model, "mlflow": "off"}
    flags |= {"stop": 2, "trials": 3, "eval_every": 40, "batch_size": 8, "debug": True}
    tuneyard.search(space, **flags, output="unbroken")

    train, trained = TransformerTrainer.train_epoch, []

    def interrupted_once(trainer, evaluation, progress=None):
        trained.append(evaluation)
        scores = train(trainer, evaluation, progress)
        if trained == [1, 2, 3]:
            raise KeyboardInterrupt
        return scores

    monkeypatch.setattr(TransformerTrainer, "train_epoch", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        tuneyard.search(space, **flags, output="broken")
    with pytest.raises(InputError, match="--eval_every 20 conflicts"):
        plan_resume(SearchFolder(tmp_path / "broken"), None, {"eval_every": 20}, tmp_path)
    tuneyard.search(resume="broken", debug=True)
    assert trained[:5] == [1, 2, 3, 3, 4]
    assert status("broken")["trials"] == status("unbroken")["trials"]
    broken, unbroken = (Path(one, "best/model.safetensors") for one in ("broken", "unbroken"))
    assert broken.read_bytes() == unbroken.read_bytes()


def test_patience_checkpoints_and_repeats_count_whole_epochs(flags):
    Path("usual.py").write_text(OWN_SPACE.format(""))
    flags |= {"lr": [1e-30, 2e-30], "trials": 2, "sampler": "grid", "eval_every": 40}
    tuneyard.search("usual.py", **flags, patience=1, checkpoint_freq=1, output="s", debug=True)
    assert epochs(status("s")["trials"][0]) == [0.25, 0.5, 0.75, 1, 1.25]
    review = Review.read(SearchFolder(Path("s").absolute()))
    commits = [one for one in review.records if hasattr(one, "rows") and one.trial == 0]
    assert [len(one.rows) for one in commits] == [4, 1]
    longer = new_search(review, "longer", stop=6)
    assert "--eval_every 40" in longer and "--grace_period" not in longer

    assert run(["confirm", "s", "--top=2", "--seeds=2", "--debug"]) == 0
    assert {one.epoch for one in SearchFolder(Path("s")).read_state().repeats.values()} == {5}


def test_the_stretches_of_an_epoch_share_its_timeout(plan, monkeypatch):
    spec, limits = plan(eval_every=80, epoch_timeout=10).spec, []
    clock = SimpleNamespace(time=time.time, monotonic=iter(range(0, 100, 3)).__next__)
    monkeypatch.setattr(worker, "time", clock)
    monkeypatch.setattr(faulthandler, "dump_traceback_later", lambda at, **_: limits.append(at))
    one = worker.Worker(SimpleNamespace(spec=spec, folder=Path("s")), None, lambda beat: None)
    for evaluation in (1, 2, 3, 4):
        with one._watching(evaluation):
            pass
    assert limits == [10, 7, 10, 7]
