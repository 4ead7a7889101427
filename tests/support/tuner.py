"""A small `tuneyard.Tuner` search, for the tests of Tuner."""

import tempfile
from pathlib import Path

from ray import tune

import tuneyard


def curve(config):
    """Best at its second epoch."""
    for step, extra in enumerate([2, -config["x"] * 3, 1]):
        if config["x"] == config.get("fails"):
            raise ValueError("bad x")
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "step").write_text(str(step))
            metrics = {"loss": config["x"] + extra, "epoch": step, "tag": "t", "deep": {"n": step}}
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))


def fit(function=curve, space=None, run=None, flags=None, **tune_config):
    return tuneyard.Tuner(
        function,
        param_space={"x": tune.grid_search([1, 2, 3, 4, 5])} if space is None else space,
        tune_config=tune.TuneConfig(**{"metric": "loss", "mode": "min"} | tune_config),
        run_config=tune.RunConfig(**{"name": "s", "storage_path": str(Path.cwd())} | (run or {})),
        **{"mlflow": "off", "debug": True} | (flags or {}),
    ).fit()


def step_of(checkpoint):
    with checkpoint.as_directory() as folder:
        return Path(folder, "step").read_text()


class AfterTrials(tune.Stopper):
    def __init__(self, count):
        self.count, self.seen = count, set()

    def __call__(self, trial_id, result):
        self.seen.add(trial_id)
        return False

    def stop_all(self):
        return len(self.seen) == self.count
