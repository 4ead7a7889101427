"""The built-in MLP as a learner of `auto`. It trains as in the Keras spaces, by trainer.py."""

from tuneyard.core.domains import Range
from tuneyard.models.keras.files import RECIPE
from tuneyard.models.keras.settings import SETTINGS
from tuneyard.models.table.learner import LearnerKind

_SHAPE = {"layers": [128, 128], "scaling": "embedding"}  # One, so that a worker compiles it once.

MLP = LearnerKind(
    name="mlp",
    settings=SETTINGS,
    ranges={
        **_SHAPE,
        "dropout": Range(low=0.05, high=0.4, step=0.05),
        "weight_decay": Range(low=1e-4, high=0.3, log=True),
        "lr": Range(low=5e-4, high=1e-2, log=True),
        "batch_size": 128,
        "optimizer": "AdamW",
    },
    portfolio={180: {**_SHAPE, "dropout": 0.1, "weight_decay": 1e-2, "lr": 3e-3}},
    seconds=lambda rows, columns, outputs: 8 + rows * 6e-5,  # It is compiled for each fold.
    learner="tuneyard.models.keras.trainer:KerasLearner",
    file=RECIPE,
    libraries=("keras",),
    device_flags=("gpu", "backend"),
)
