"""Any table: a Keras MLP's shape, regularisation and number encoding, under ASHA."""

from ray import tune

from tuneyard import SearchSpace
from tuneyard.trainables.keras import KerasTrainable

DEPTHS = (1, 2, 3, 4)
WIDTHS = (64, 128, 256)

SPACE = SearchSpace(
    trainable=KerasTrainable,
    params={
        "layers": tune.choice([[width] * depth for depth in DEPTHS for width in WIDTHS]),
        "scaling": tune.choice(["standard", "quantile", "embedding"]),
        "dropout": tune.quniform(0, 0.5, 0.05),
        "weight_decay": tune.loguniform(1e-5, 0.3),
        "lr": tune.loguniform(2e-4, 1e-2),
        "batch_size": tune.choice([64, 128, 256, 512]),
        "optimizer": "AdamW",
    },
    default_point={
        "layers": [128, 128],
        "scaling": "quantile",
        "dropout": 0.1,
        "weight_decay": 1e-3,
        "lr": 1e-3,
        "batch_size": 128,
    },
    schedule="asha",
    sampler="bayes",
    trials=100,
    time_budget=300,
    stop=200,
    grace_period=8,
    patience=20,
    sample={
        "data": "sample:weather",
        "target": ["temp"],
        "drop": ["dewp"],  # With humid, dewp gives temp by formula.
        "split": "group:date",  # Neighbouring hours are near copies of each other.
    },
)
