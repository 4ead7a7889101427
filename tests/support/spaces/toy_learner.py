"""A whole learner of `auto` in one file: ridge regression, solved in one epoch."""

import numpy as np

from tuneyard.core.domains import Choice, Range
from tuneyard.models.settings import POSITIVE, Settings, switch
from tuneyard.models.table.learner import Learner, LearnerKind


def inputs(rows):
    return np.pad(rows.numbers("standard"), [(0, 0), (0, 1)], constant_values=1)


class RidgeLearner(Learner):
    @classmethod
    def open(cls, folder, encoder, model):
        weights = np.load(folder / RIDGE.file)
        return lambda rows: inputs(rows) @ weights

    def start(self, config, seed, epochs):
        settings = RIDGE.settings.values(config)
        self.penalty = settings["penalty"] if settings["penalised"] else 0

    def train_epoch(self, epoch, progress=None):
        x, y = inputs(self.data.train), self.data.train.targets
        self.weights = np.linalg.pinv(x.T @ x + self.penalty * np.eye(x.shape[1])) @ x.T @ y
        return self.training_scores(y, x @ self.weights) | {"done": True}

    def outputs(self, rows):
        return inputs(rows) @ self.weights

    def snapshot(self):
        return self.weights

    def write_weights(self, snapshot, folder):
        np.save(folder / RIDGE.file, snapshot)

    def load_weights(self, folder):
        self.weights = np.load(folder / RIDGE.file)


RIDGE = LearnerKind(
    name="ridge",
    settings=Settings(penalised=(True, switch), penalty=(1.0, POSITIVE)),
    ranges={
        "penalised": Choice(values=[True, False]),
        "penalty": Range(low=0.01, high=100, log=True),
    },
    only_if={"penalty": {"penalised": True}},
    portfolio={15: {"penalised": True, "penalty": 0.1}},
    learner=RidgeLearner,
    file="ridge.npy",
)
