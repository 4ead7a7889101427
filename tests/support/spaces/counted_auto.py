"""Every learner, small, on folds, with an ensemble, logging each epoch that begins."""

from counted_keras import Counted
from ray import tune

from tuneyard import SearchSpace
from tuneyard.trainables.auto import AutoTrainable


class CountedAuto(Counted, AutoTrainable):
    model_family = AutoTrainable.model_family


SPACE = SearchSpace(
    trainable=CountedAuto,
    params={
        "family": tune.choice(["lightgbm", "forest", "mlp", "linear", "kernel"]),
        "eta": tune.loguniform(0.1, 0.5),
        "bagging_fraction": 0.7,
        "feature_fraction": 0.7,
        "max_leaf_nodes": tune.randint(16, 128),
        "lr": tune.loguniform(3e-3, 3e-2),
        "layers": [16],
        "dropout": 0.1,
        "derived": tune.choice(["none", "linear+means+pairs+arithmetic"]),
        "knots": tune.randint(2, 9),
        "bandwidth": tune.loguniform(0.5, 4),
        "log": "",
        "pause": 0.0,
    },
    only_if={
        "eta": {"family": "lightgbm"},
        "max_leaf_nodes": {"family": "forest"},
        "lr": {"family": "mlp"},
        "derived": {"family": ["lightgbm", "forest"]},
        "knots": {"family": "linear"},
        "bandwidth": {"family": "kernel"},
    },
    default_point=[
        {"family": "lightgbm", "eta": 0.3, "derived": "linear+means+pairs+arithmetic"},
        {"family": "mlp", "lr": 0.01},
        {"family": "forest", "max_leaf_nodes": 64},
        {"family": "linear", "knots": 4},
        {"family": "kernel", "bandwidth": 1},
    ],
    schedule="asha",
    cv=2,
    ensemble=3,
    dashboard=False,
)
