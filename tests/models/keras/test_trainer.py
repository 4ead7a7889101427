import gc
import math
import shutil
import weakref
from collections import Counter

import numpy as np
import pytest

from tuneyard.errors import InputError
from tuneyard.models.keras.settings import OPTIMIZERS, SETTINGS

pytestmark = pytest.mark.slow

# On the test tables, the first batch size is small enough for XLA and the second is not.
XLA, GRAPH = 16, 100
BASE = {"layers": [8], "batch_size": GRAPH, "dropout": 0.2, "weight_decay": 0.1}
CHANGES = [
    {"layers": [8, 4]},
    {"lr": 0.01},
    {"batch_size": 64},
    {"batch_size": XLA},
    {"optimizer": "Adagrad"},
    {"dropout": 0.5},
    {"dropout": 0},
    {"weight_decay": 0.5},
    {"weight_decay": 0},
    {"scaling": "quantile"},
    {"scaling": "embedding"},
    {"average_weights": True},
]


@pytest.mark.parametrize(
    ("table", "batch_size", "xla"),
    [("amounts", XLA, True), ("amounts", 5000, False), ("sizes", XLA, True), ("sizes", 99, False)],
)
def test_compiled_epoch_matches_train_on_batch(request, keras, new_trainer, table, batch_size, xla):
    from tuneyard.data.table.rows import TableData
    from tuneyard.models.keras.network import built_in_network
    from tuneyard.models.keras.trainer import input_arrays, shuffled_batches

    class DenseAdam(keras.optimizers.Adam):
        """Stock Adam treats an embedding's sparse gradient differently from the same one dense."""

        def update_step(self, gradient, variable, learning_rate):
            if keras.backend.backend() == "tensorflow":
                gradient = request.getfixturevalue("tf").convert_to_tensor(gradient)
            super().update_step(gradient, variable, learning_rate)

    folder = request.getfixturevalue(table)
    data, trainer = TableData.read(folder), new_trainer(folder)
    config = SETTINGS.complete({"layers": [8, 8], "batch_size": batch_size, "weight_decay": 0.1})
    trainer.start(config, 3, 1)
    network = built_in_network(data.encoder, config, 3)
    plain = network.as_one_model(data.encoder)
    logits_loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    loss, metrics = (logits_loss, ["accuracy"]) if table == "sizes" else ("mse", None)
    plain.compile(DenseAdam(config["lr"], weight_decay=0.1), loss, metrics=metrics)
    inputs = input_arrays(data.train, "standard")
    n_rows = len(data.train.targets)
    order = shuffled_batches(n_rows, batch_size, 3, 1).ravel()[:n_rows]
    assert n_rows % batch_size and sorted(order) == list(range(n_rows))
    on_xla = xla or keras.backend.backend() == "jax"
    assert (
        trainer.learners[0]._runner.uses_xla(trainer.learners[0]._epoch.step, n_rows // batch_size)
        == on_xla
    )

    means = Counter()
    for start in range(0, len(order), batch_size):
        rows = order[start : start + batch_size]
        batch = {name: x[rows] for name, x in inputs.items()}
        plain.reset_metrics()
        logs = plain.train_on_batch(batch, data.train.targets[rows], return_dict=True)
        means.update({name: value * len(rows) / len(order) for name, value in logs.items()})
    scores = trainer.train_epoch(1)

    assert scores["loss"] == pytest.approx(means["loss"], rel=1e-5)
    assert scores.get("mean_accuracy") == pytest.approx(means.get("accuracy"))
    assert {type(score) for score in scores.values()} == {float}
    for ours, theirs in zip(trainer.learners[0].snapshot(), network.weights, strict=True):
        np.testing.assert_allclose(ours, theirs.numpy(), atol=1e-5)


@pytest.fixture(scope="module")
def used_trainer(new_trainer, sizes):
    return new_trainer(sizes)


def test_every_setting_is_covered_by_the_reuse_test():
    assert {name for change in CHANGES for name in change} == set(SETTINGS.defaults)


@pytest.mark.parametrize("change", CHANGES, ids=str)
def test_reused_trainer_equals_new_trainer(new_trainer, used_trainer, sizes, history, change):
    before = history(used_trainer, BASE, seed=1)
    reused = history(used_trainer, BASE | change, seed=1)
    assert reused == history(new_trainer(sizes), BASE | change, seed=1)
    assert reused != before


def test_one_trace_serves_other_seeds_rates_and_batch_sizes(new_trainer, amounts, history):
    trainer = new_trainer(amounts)
    history(trainer, BASE | {"batch_size": XLA})
    first = trainer.learners[0]._epoch
    other = BASE | {"batch_size": XLA - 1, "lr": 0.01, "dropout": 0.4, "weight_decay": 0.3}
    assert history(trainer, other, seed=5) == history(new_trainer(amounts), other, seed=5)
    assert trainer.learners[0]._epoch is first


def test_full_cache_frees_its_epochs(new_trainer, amounts, history, monkeypatch):
    monkeypatch.setattr("tuneyard.models.keras.trainer.MAX_PROGRAMS", 1)
    trainer = new_trainer(amounts)
    history(trainer, {"layers": [3], "batch_size": XLA})
    run = trainer.learners[0]._epoch._run
    kept = [
        weakref.ref(each) for each in (getattr(run, "graph", run), trainer.learners[0]._epoch.step)
    ]
    del run
    trainer.start({"layers": []}, 0, 1)
    gc.collect()
    assert [each() for each in kept] == [None, None]


@pytest.mark.parametrize("averaged", [False, True])
def test_loaded_trial_continues_exactly(
    new_trainer, used_trainer, sizes, history, tmp_path, averaged
):
    history(used_trainer, config := BASE | {"average_weights": averaged})
    used_trainer.save(tmp_path)
    resumed = new_trainer(sizes)
    resumed.start(config, 0, 3)
    resumed.load(tmp_path)
    assert resumed.train_epoch(3) == used_trainer.train_epoch(3)


def test_averaging_scores_the_running_mean_and_changes_no_step(used_trainer):
    config, weights = BASE | {"batch_size": 5000, "lr": 0.1}, {}  # One step an epoch.
    for averaged in (False, True):
        used_trainer.start(config | {"average_weights": averaged}, 0, 3)
        weights[averaged] = [
            (used_trainer.train_epoch(epoch), used_trainer.learners[0].snapshot())[1]
            for epoch in (1, 2, 3)
        ]
    for *steps, mean in zip(*weights[False], weights[True][-1], strict=True):
        expected = np.average(steps, axis=0, weights=[1, 9, 45])
        np.testing.assert_allclose(mean, expected, atol=1e-5)


@pytest.mark.parametrize("wrong", [False, True])
def test_a_scan_that_differs_from_eager_steps_is_not_used(
    keras, new_trainer, sizes, history, caplog, wrong
):
    if keras.backend.backend() != "jax":
        pytest.skip("JAX only")
    config = BASE | {"batch_size": 300, "average_weights": True}
    expected, trainer = history(new_trainer(sizes), config), new_trainer(sizes)
    trainer.start(config, 0, 2)
    epoch, runner = trainer.learners[0]._epoch, trainer.learners[0]._runner
    runner.trusts_scan, run = False, epoch._run  # As on a card.
    if wrong:
        epoch._run = lambda *given: run(*given[:-1], given[-1][[0] * len(given[-1])])
    losses = [trainer.train_epoch(number)["val_loss"] for number in (1, 2)]
    assert losses == pytest.approx([scores["val_loss"] for scores in expected], rel=1e-5)
    assert runner.trusts_scan != wrong
    assert sum("differed from eager steps" in said for said in caplog.messages) == wrong


def test_a_worker_uses_the_epoch_that_another_compiled(keras, sizes, history, tmp_path):
    if keras.backend.backend() != "jax":
        pytest.skip("JAX only")
    import jax
    from jax.experimental.compilation_cache.compilation_cache import reset_cache

    from tuneyard.core.family import WorkerContext
    from tuneyard.models.keras.trainer import KerasTrainer

    def run():
        scores = history(KerasTrainer(WorkerContext(sizes, cache=tmp_path)), BASE)
        return scores, {file: file.stat().st_mtime_ns for file in tmp_path.glob("*epoch*-cache")}

    reset_cache()
    try:
        first = run()
        assert len(first[1]) == 1 and run() == first
    finally:
        jax.config.update("jax_compilation_cache_dir", None)
        reset_cache()


def test_loading_weights_keeps_the_fresh_optimizer(used_trainer, history, tmp_path):
    history(used_trainer, BASE)
    used_trainer.save(tmp_path / "checkpoint")
    used_trainer.export(tmp_path / "export")
    trained = used_trainer.learners[0].snapshot()
    for folder in ("checkpoint", "export"):
        used_trainer.start(BASE, 9, 1)
        used_trainer.load_weights(tmp_path / folder)
        np.testing.assert_equal(used_trainer.learners[0].snapshot(), trained)
        assert used_trainer.learners[0]._epoch.step.optimizers[0].iterations.numpy() == 0


def test_snapshot_is_not_changed_by_later_epochs(used_trainer, history):
    history(used_trainer, BASE)
    snapshot = used_trainer.snapshot()
    copy = [array.copy() for array in snapshot]
    used_trainer.train_epoch(3)
    np.testing.assert_equal(snapshot, copy)


def test_weights_of_another_shape_are_refused(used_trainer, tmp_path):
    used_trainer.start(BASE | {"layers": [8, 4]}, 0, 1)
    used_trainer.write_weights(used_trainer.snapshot(), tmp_path)
    used_trainer.start(BASE, 0, 1)
    with pytest.raises(InputError, match="does not fit this model"):
        used_trainer.load_weights(tmp_path)


def test_diverged_trial_scores_nan_and_the_next_is_sound(new_trainer, amounts, history):
    trainer = new_trainer(amounts)
    config = {"layers": [8], "optimizer": "SGD"}
    assert math.isnan(history(trainer, config | {"lr": 1e9})[-1]["val_loss"])
    assert math.isfinite(history(trainer, config)[-1]["val_loss"])


def test_every_optimizer_learns_with_weight_decay(new_trainer, amounts, history):
    trainer = new_trainer(amounts)
    for name in OPTIMIZERS:
        config = {"layers": [], "optimizer": name, "lr": 0.01, "weight_decay": 0.01}
        first, second = history(trainer, config)
        assert second["val_loss"] < first["val_loss"], name


def test_optimizer_class_trains_like_its_name(keras, used_trainer, history):
    by_class = history(used_trainer, BASE | {"optimizer": keras.optimizers.Adam})
    assert by_class == history(used_trainer, BASE)


def test_prepared_rows_are_shared_with_their_file_not_copied(keras, amounts, tmp_path):
    from tuneyard.data.table.rows import TableData
    from tuneyard.engine.cluster import this_machine
    from tuneyard.models.keras.backend import runner_class

    if this_machine().gpus:
        pytest.skip("Rows are copied to the GPU.")
    shutil.copytree(amounts, tmp_path / "data")
    tensor = runner_class()(0, 1).resident(
        TableData.read(tmp_path / "data").train.numbers("standard")
    )
    np.load(tmp_path / "data" / "train-standard.npy", mmap_mode="r+")[0, 0] = 42
    assert np.asarray(tensor)[0, 0] == 42
