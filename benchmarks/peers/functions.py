"""Trivial training functions under one Tuner or the other: TUNER TRIALS REPORTS."""

import sys

from ray import tune

which, trials, reports = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])


def train(config):
    for step in range(1, reports + 1):
        tune.report({"loss": (config["x"] - 0.3) ** 2 + 1 / step})


if which.startswith("tuneyard"):
    from tuneyard import Tuner
else:
    Tuner = tune.Tuner

config = tune.TuneConfig(
    metric="loss", mode="min", num_samples=trials, reuse_actors=which.endswith("-reusing")
)
results = Tuner(train, param_space={"x": tune.uniform(0, 1)}, tune_config=config).fit()
assert [result.metrics["training_iteration"] for result in results] == [reports] * trials
