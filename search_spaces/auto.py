"""The best model for any table: trees and networks compete, and the best are blended."""

from ray import tune

from tuneyard import SearchSpace
from tuneyard.trainables.auto import AutoTrainable

TREES = {
    "eta": tune.loguniform(0.03, 0.15),
    "num_leaves": tune.lograndint(4, 257),
    "min_data_in_leaf": tune.lograndint(1, 101),
    "feature_fraction": tune.quniform(0.3, 1, 0.1),
    "bagging_fraction": tune.choice([0.7, 1.0]),
    "lambda_l2": tune.loguniform(0.01, 30),
    "max_bin": tune.choice([255, 1023]),
    "extra_trees": tune.choice([False, True]),
}
FOREST = {"max_features": tune.quniform(0.3, 1, 0.1), "max_leaf_nodes": tune.lograndint(64, 1025)}
MLP = {
    "layers": [128, 128],  # One shape, so that each worker compiles it once.
    "scaling": "embedding",
    "dropout": tune.quniform(0.05, 0.4, 0.05),
    "weight_decay": tune.loguniform(1e-4, 0.3),
    "lr": tune.loguniform(5e-4, 1e-2),
    "batch_size": 128,
    "optimizer": "AdamW",
}
FAMILIES = {"lightgbm": TREES, "forest": FOREST, "mlp": MLP}


def trees(*values: float) -> dict[str, object]:
    return {"family": "lightgbm", **dict(zip(TREES, values, strict=True))}


def mlp(*values: object) -> dict[str, object]:
    return {"family": "mlp", **dict(zip(MLP, values, strict=False))}


SPACE = SearchSpace(
    trainable=AutoTrainable,
    params={"family": tune.choice(list(FAMILIES)), **TREES, **FOREST, **MLP},
    only_if={name: {"family": family} for family, names in FAMILIES.items() for name in names},
    default_point=[
        trees(0.1, 31, 20, 1.0, 1.0, 0.01, 255, False),
        trees(0.1, 8, 5, 0.5, 1.0, 1, 1023, False),
        trees(0.05, 64, 5, 0.6, 1.0, 5, 1023, False),
        trees(0.1, 96, 3, 0.8, 1.0, 1, 255, True),
        trees(0.04, 24, 10, 0.4, 0.7, 3, 1023, False),
        trees(0.05, 256, 1, 0.5, 0.7, 5, 255, False),
        trees(0.15, 16, 10, 1.0, 0.7, 10, 1023, True),
        mlp([128, 128], "embedding", 0.1, 1e-2, 3e-3),
        trees(0.1, 256, 1, 1.0, 1.0, 0.01, 255, True),
        {"family": "forest", "max_features": 0.7, "max_leaf_nodes": 1024},
    ],
    schedule="asha",
    sampler="bayes",
    trials=200,
    time_budget=300,
    stop=150,
    grace_period=5,
    patience=6,
    ensemble=5,
    gpu=0,
    sample={
        "data": "sample:weather",
        "target": ["temp"],
        "drop": ["dewp"],  # With humid, dewp gives temp by formula.
        "split": "group:date",  # Neighbouring hours are near copies of each other.
    },
)
