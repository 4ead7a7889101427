"""Small trees and networks on folds, with an ensemble, logging each epoch that begins."""

from counted_keras import Counted
from ray import tune

from tuneyard import SearchSpace
from tuneyard.trainables.auto import AutoTrainable


class CountedAuto(Counted, AutoTrainable):
    model_family = AutoTrainable.model_family


SPACE = SearchSpace(
    trainable=CountedAuto,
    params={
        "family": tune.choice(["lightgbm", "forest", "mlp"]),
        "eta": tune.loguniform(0.1, 0.5),
        "bagging_fraction": 0.7,
        "feature_fraction": 0.7,
        "max_leaf_nodes": tune.randint(16, 128),
        "lr": tune.loguniform(3e-3, 3e-2),
        "layers": [16],
        "dropout": 0.1,
        "log": "",
        "pause": 0.0,
    },
    only_if={
        "eta": {"family": "lightgbm"},
        "max_leaf_nodes": {"family": "forest"},
        "lr": {"family": "mlp"},
    },
    default_point=[
        {"family": "lightgbm", "eta": 0.3},
        {"family": "mlp", "lr": 0.01},
        {"family": "forest", "max_leaf_nodes": 64},
    ],
    schedule="asha",
    cv=2,
    ensemble=3,
    dashboard=False,
)
