"""A whole model family in one file: one constant, which moves towards the mean of column y."""

import json
from pathlib import Path

import pandas as pd
from ray import tune

from tuneyard import SearchSpace
from tuneyard.core.family import ModelFamily, Predictor, Prepared, Trainer
from tuneyard.core.flags import SourceFlags
from tuneyard.trainables.base import ModelTrainable


class ConstantTrainer(Trainer):
    def start(self, config, seed, epochs):
        self.rate, self.value = config["rate"], 0.0
        self.y = pd.read_csv(self.worker.data / "rows.csv")["y"]

    def train_epoch(self, epoch, progress=None):
        self.value += self.rate * (self.y.mean() - self.value)
        return {"val_loss": ((self.y - self.value) ** 2).mean()}

    def snapshot(self):
        return self.value

    def write_weights(self, snapshot, folder):
        (folder / "value.json").write_text(json.dumps(snapshot))

    def load_weights(self, folder):
        self.value = json.loads((folder / "value.json").read_text())


class ConstantPredictor(Predictor):
    def predict_chunks(self, path, flags, doubts, probabilities=False):
        yield (frame := pd.read_csv(path)), self.predict(frame)

    def predict(self, frame, doubts=None, probabilities=False):
        value = json.loads((self.folder / "value.json").read_text())
        return pd.DataFrame({"prediction": value}, frame.index)


class Constant(ModelFamily):
    name = "constant"
    trainable = "toy_family:ConstantTrainable"
    trainer = "toy_family:ConstantTrainer"
    predictor = "toy_family:ConstantPredictor"
    data_flags = SourceFlags
    defaults = {"rate": 0.5}

    def prepare(self, flags, seed, folder, restore):
        (folder / "rows.csv").write_text(text := Path(flags.data).read_text())
        return Prepared(text, {"train_rows": text.count("\n") - 1}, ["val_loss"], "val_loss")

    def inputs(self, export):
        return []


class ConstantTrainable(ModelTrainable):
    model_family = Constant()


SPACE = SearchSpace(ConstantTrainable, {"rate": tune.grid_search([0.1, 0.5])}, stop=2, mlflow="off")
