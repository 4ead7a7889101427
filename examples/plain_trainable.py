"""A plain Ray Tune Trainable: softmax regression on scikit-learn's digits.

python tune_main.py examples/plain_trainable.py
"""

from pathlib import Path

import numpy as np
from digits import load_split, softmax
from ray import tune

from tuneyard import SearchSpace


class Softmax(tune.Trainable):
    def setup(self, config: dict) -> None:
        self.train_x, self.train_y, self.val_x, self.val_y = load_split()
        self.weights = np.zeros((self.train_x.shape[1], 10))

    def step(self) -> dict:
        lr = self.config["lr"] / (1 + self.config["decay"] * self.iteration)
        # Tuneyard seeds numpy's global generator for each trial and epoch.
        for rows in np.array_split(np.random.permutation(len(self.train_y)), 40):
            error = softmax(self.train_x[rows] @ self.weights) - np.eye(10)[self.train_y[rows]]
            self.weights -= lr * self.train_x[rows].T @ error / len(rows)
        predicted = (self.val_x @ self.weights).argmax(axis=1)
        return {"val_accuracy": (predicted == self.val_y).mean()}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        np.save(Path(checkpoint_dir) / "weights.npy", self.weights)

    def load_checkpoint(self, checkpoint_dir: str) -> None:
        self.weights = np.load(Path(checkpoint_dir) / "weights.npy")


SPACE = SearchSpace(
    trainable=Softmax,
    params={"lr": tune.loguniform(1e-3, 10), "decay": tune.uniform(0, 1)},
    metric="val_accuracy",
    schedule="asha",
    trials=16,
    stop=27,
)
