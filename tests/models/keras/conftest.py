import numpy as np
import pandas as pd
import pytest

from tuneyard.core.family import WorkerContext
from tuneyard.core.flags import TableFlags
from tuneyard.models.keras.backend import prefer

TRAIN_ROWS = 803


def _frame(rows, seed):
    rng = np.random.default_rng(seed)
    a, b, noise = rng.normal(size=(3, rows))
    shop = rng.permutation(rows) % 80
    amount = 10 * a + 5 * np.abs(b) + 8 * (shop % 2) + 3 * noise
    size = np.select([amount < 3, amount < 13], ["small", "medium"], "large")
    shops = [f"shop{number}" for number in shop]
    return pd.DataFrame({"a": a, "b": b, "shop": shops, "amount": amount, "size": size})


@pytest.fixture(scope="session")
def keras():
    """On TensorFlow, unless test_backends.py has started these tests on JAX."""
    prefer()
    import keras

    return keras


@pytest.fixture(scope="session")
def tf(keras):
    if keras.backend.backend() != "tensorflow":
        pytest.skip("TensorFlow only")
    import tensorflow

    return tensorflow


@pytest.fixture(scope="session")
def val_frame():
    return _frame(150, seed=1)


def _prepare(folder, val_frame, **flags):
    from tuneyard.data.table.prepare import prepare_table

    _frame(TRAIN_ROWS, seed=0).to_parquet(folder / "train.parquet")
    val_frame.to_parquet(folder / "val.parquet")
    files = {"data": str(folder / "train.parquet"), "val": {"val": str(folder / "val.parquet")}}
    (folder / "prepared").mkdir()
    prepare_table(TableFlags(**files, **flags), 0, folder / "prepared")
    return folder / "prepared"


@pytest.fixture(scope="session")
def amounts(tmp_path_factory, val_frame):
    """A prepared regression from two numbers."""
    folder = tmp_path_factory.mktemp("amounts")
    return _prepare(folder, val_frame, target="amount", features="a,b")


@pytest.fixture(scope="session")
def sizes(tmp_path_factory, val_frame):
    """Three classes, prepared from two numbers and a category that is embedded."""
    folder = tmp_path_factory.mktemp("sizes")
    return _prepare(folder, val_frame, target="size", features="a,b,shop")


@pytest.fixture(scope="session")
def new_trainer(keras):
    from tuneyard.models.keras.trainer import KerasTrainer

    return lambda data, model=None: KerasTrainer(WorkerContext(data, model))


@pytest.fixture(scope="session")
def history():
    """Runs a trial and returns its epochs' scores."""

    def run(trainer, config, seed=0, epochs=2):
        trainer.start(config, seed, epochs)
        return [trainer.train_epoch(epoch) for epoch in range(1, epochs + 1)]

    return run
