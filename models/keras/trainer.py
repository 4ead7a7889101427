"""Trains Keras models on a prepared table."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from tuneyard.data.fit import confusion, residuals
from tuneyard.data.metrics import merge_sets
from tuneyard.data.table.arrays import Rows, TableData
from tuneyard.hooks import Config, Fit, Progress, Scores, Workplace
from tuneyard.models.keras import files, settings
from tuneyard.models.keras.cache import EpochCache, free_dropped_functions
from tuneyard.models.keras.epoch import CompiledEpoch, shuffled, suits_xla
from tuneyard.models.keras.framework import as_tensor
from tuneyard.models.keras.hardware import claim_devices
from tuneyard.models.keras.mirrored import MirroredStep, mirror_on
from tuneyard.models.keras.model import KerasModel
from tuneyard.models.keras.network import Inputs, built_in_network, column_scaling, named_inputs
from tuneyard.models.keras.steps import BuiltInStep, OwnStep, Step
from tuneyard.models.trainer import Trainer


class KerasTrainer(Trainer):
    """The built-in MLP, or the workplace's `KerasModel`."""

    _epoch: CompiledEpoch

    def __init__(self, workplace: Workplace, devices: Sequence[str] = ()) -> None:
        """`devices` are those that share each batch, if not the workplace's GPUs."""
        super().__init__(workplace)
        gpus = claim_devices(workplace.gpus, workplace.threads)
        devices = devices or gpus
        self._strategy = mirror_on(devices) if len(devices) > 1 else None
        self._data = TableData(workplace.data)
        self._encoder = self._data.encoder
        self._model = None if workplace.model is KerasModel else workplace.model
        self._targets = as_tensor(self._data.train.targets)
        self._inputs: dict[str, Inputs] = {}
        self._cache = EpochCache()

    def start(self, config: Config, seed: int, epochs: int) -> None:
        self._config, self._seed = settings.complete(config), seed
        self._scaling = column_scaling(self._config)
        if self._scaling not in self._inputs:
            arrays = self._arrays(self._data.train)
            self._inputs[self._scaling] = {name: as_tensor(x) for name, x in arrays.items()}
        vars(self).pop("_epoch", None)
        self._epoch = self._built_in_epoch() if self._model is None else self._own_epoch()

    def train_epoch(self, epoch: int, progress: Progress | None = None) -> Scores:
        order = shuffled(len(self._data.train.targets), self._seed, epoch)
        scores = self._epoch.train(
            self._inputs[self._scaling], self._targets, order, self._config["batch_size"]
        )
        by_set = {name: self._score(rows) for name, rows in self._data.val.items()}
        return scores | merge_sets(by_set)

    def save(self, folder: Path) -> None:
        self.write_weights(self.snapshot(), folder)
        files.write_arrays(folder / files.STATE, [v.numpy() for v in self._other_state()])

    def load(self, folder: Path) -> None:
        self.load_weights(folder)
        files.read_into(self._other_state(), folder / files.STATE)

    def snapshot(self) -> list[np.ndarray]:
        return [weight.numpy() for weight in self._epoch.step.network.weights]

    def write_weights(self, snapshot: list[np.ndarray], folder: Path) -> None:
        files.write_arrays(folder / files.WEIGHTS, snapshot)
        self._encoder.save(folder)

    def load_weights(self, folder: Path) -> None:
        files.read_into(self._epoch.step.network.weights, folder / files.WEIGHTS)

    def test(self) -> Scores | None:
        return None if self._data.test is None else self._score(self._data.test)

    def val_fit(self) -> Fit | None:
        sets, target = self._data.val.values(), self._encoder.target
        truth = np.concatenate([rows.targets for rows in sets])
        outputs = np.concatenate([self._epoch.forward(self._arrays(rows)) for rows in sets])
        if target.task == "classification":
            return confusion(truth, outputs, target.labels)
        truth, outputs = (self._encoder.decode(each).to_numpy() for each in (truth, outputs))
        return residuals(truth, outputs, target.names)

    def export(self, folder: Path) -> None:
        self.write_weights(self.snapshot(), folder)
        name = None if self._model is None else self._model.__name__
        files.Recipe(self._config, self._seed, name).save(folder)
        if self._model is None:
            stock = built_in_network(self._encoder, self._config, self._seed)
            files.read_into(stock.weights, folder / files.WEIGHTS)
            stock.as_one_model(self._encoder).save(folder / files.MODEL)

    def _built_in_epoch(self) -> CompiledEpoch:
        config = self._config
        step = self._placed(lambda: BuiltInStep(self._encoder, config, self._seed))
        n_batches = len(self._data.train.targets) // config["batch_size"]
        # XLA compiles for one device.
        xla = self._strategy is None and suits_xla(step.network.n_weights, n_batches)
        key = (
            tuple(config["layers"]),
            config["scaling"] == "embedding",
            config["optimizer"],
            # The rates are variables, but at 0 their work is left out of the trace.
            config["dropout"] > 0,
            config["weight_decay"] > 0,
            # A user's optimizer may turn its learning rate into constants.
            None if isinstance(config["optimizer"], str) else config["lr"],
            xla,
        )
        epoch = self._cache.get(key, variant=config["batch_size"] if xla else None)
        if epoch is None:
            epoch = CompiledEpoch(step, self._encoder, xla)
            self._cache.put(key, epoch)
        else:
            for kept, new in zip(epoch.step.variables, step.variables, strict=True):
                kept.assign(new)
        return epoch

    def _own_epoch(self) -> CompiledEpoch:
        # `build` may turn any setting or random draw into a constant, so its trace is not reused.
        model = self._model
        assert model is not None
        free_dropped_functions()
        step = self._placed(lambda: OwnStep(model, self._encoder, self._config, self._seed))
        return CompiledEpoch(step, self._encoder, xla=False)

    def _placed(self, make: Callable[[], Step]) -> Step:
        if self._strategy is None:
            return make()
        with self._strategy.scope():
            step = make()
        return MirroredStep(step, self._strategy)

    def _other_state(self) -> list:
        weights = {id(weight.value) for weight in self._epoch.step.network.weights}
        return [variable for variable in self._epoch.variables if id(variable) not in weights]

    def _arrays(self, rows: Rows) -> Inputs:
        return named_inputs(rows.numbers(self._scaling), rows.categories)

    def _score(self, rows: Rows) -> Scores:
        return self._encoder.scores(rows, self._epoch.forward(self._arrays(rows)))
