"""For `doctor`: a tiny network, trained by the compiled epoch and by Keras's own `fit`."""

from pathlib import Path

import numpy as np
import pandas as pd

from tuneyard.core.family import WorkerContext
from tuneyard.core.flags import TableFlags
from tuneyard.data.table.prepare import prepare_table
from tuneyard.data.table.rows import TableData
from tuneyard.models.agreement import PathRun, run_path
from tuneyard.models.keras.network import built_in_network
from tuneyard.models.keras.settings import SETTINGS
from tuneyard.models.keras.trainer import KerasLearner, shuffled_batches

_ROWS, _BATCH = 8000, 128
_CONFIG = SETTINGS.complete({"layers": [32, 32], "batch_size": _BATCH})


def train_on_both_paths(folder: Path, gpus: float) -> tuple[PathRun, PathRun]:
    data = _prepared(folder)
    val = data.val["val"]
    learner = KerasLearner(WorkerContext(folder, gpus=gpus), data)
    learner.start(_CONFIG, seed=0, epochs=2)
    fast = run_path("one compiled epoch", learner.train_epoch, lambda: learner.outputs(val))

    model = built_in_network(data.encoder, _CONFIG, seed=0).body
    model.compile("adam", "mse")
    order = shuffled_batches(len(data.train), _BATCH, seed=0, epoch=1).ravel()
    x, y = data.train.numbers("standard")[order], data.train.targets[order]

    def fit(epoch: int) -> None:
        model.fit(x, y, _BATCH, shuffle=False, verbose=0)

    val_x = np.array(val.numbers("standard"))
    return fast, run_path("fit", fit, lambda: model.predict_on_batch(val_x))


def _prepared(folder: Path) -> TableData:
    x = np.random.default_rng(0).normal(size=(_ROWS, 4))
    table = pd.DataFrame(x).add_prefix("x").assign(y=x[:, 0] + np.abs(x[:, 1]))
    table.to_parquet(file := folder / "rows.parquet")
    prepare_table(TableFlags(data=str(file), target=["y"]), 0, folder)
    return TableData.read(folder)
