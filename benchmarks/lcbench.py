"""Searches of LCBench's surrogate on a simulated clock: by Tuneyard's controller, or by Optuna.

The surrogate is YAHPO Gym's (Pfisterer et al. 2022) of LCBench (Zimmer et al. 2021), Apache-2.0.
"""

import heapq
from functools import cache
from unittest import mock

import numpy as np
import onnxruntime
from scipy.optimize import differential_evolution
from workloads import public

from tuneyard.core.domains import Range
from tuneyard.search.controller import Controller
from tuneyard.search.records import Checkpoint, Committed
from tuneyard.search.selection import BestTrial
from tuneyard.search.state import SearchState
from tuneyard.search.tasks import TaskResult
from tuneyard.spec.search_spec import Code, SearchSpec

STOP, GRACE_PERIOD = 52, 2
PARAMS = {
    "batch_size": Range(low=16, high=512, log=True, integer=True),
    "learning_rate": Range(low=1e-4, high=0.1, log=True),
    "momentum": Range(low=0.1, high=0.99),
    "weight_decay": Range(low=1e-5, high=0.1),
    "num_layers": Range(low=1, high=5, integer=True),
    "max_units": Range(low=64, high=1024, log=True, integer=True),
    "max_dropout": Range(low=0, high=1),
}


@cache
def _surrogate():
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(public("lcbench/model.onnx"), options)


def _predict(table, rows):
    """The seconds so far and the accuracy, for rows of an epoch and the settings."""
    given = {"x_cat": np.full((len(rows), 1), table, "int32"), "x_cont": np.float32(rows)}
    return _surrogate().run(None, given)[0][:, :2].astype(float)


def curve(table, config):
    settings = [config[name] for name in PARAMS]
    return _predict(table, [[epoch, *settings] for epoch in range(1, STOP + 1)])


@cache
def scale(table):
    """The best accuracy that a global optimiser finds, and that of the median random setting."""
    axes = [Range(low=1, high=STOP, integer=True), *PARAMS.values()]

    def rows(points):
        spans = [np.geomspace if one.log else np.linspace for one in axes]
        values = [
            np.interp(column, np.linspace(0, 1, 99), span(one.low, one.high, 99))
            for one, span, column in zip(axes, spans, points, strict=True)
        ]
        return np.where([one.integer for one in axes], np.round(values).T, np.transpose(values))

    best = differential_evolution(
        lambda points: -_predict(table, rows(points))[:, 1],
        [(0, 1)] * len(axes),
        **{"rng": 0, "tol": 0, "maxiter": 150, "polish": False},
        **{"vectorized": True, "updating": "deferred"},
    )
    drawn = rows(np.random.default_rng(0).random((len(axes), 500)))[:, 1:]
    scores = [curve(table, dict(zip(PARAMS, one, strict=True)))[:, 1].max() for one in drawn]
    return -best.fun, np.median(scores)


def regrets(search, table, workers, epochs):
    """The regret after each epoch that the workers finish, whichever trial it belongs to."""
    running, accuracies = [], []

    def train(number, epoch, points):
        spent = points[epoch - 1, 0] - (points[epoch - 2, 0] if epoch > 1 else 0)
        heapq.heappush(running, (search.now + max(spent, 0.01), number, epoch, points))

    while len(accuracies) < epochs:
        while len(running) < workers:
            number, config = search.ask()
            train(number, 1, curve(table, config))
        search.now, number, epoch, points = heapq.heappop(running)
        accuracies.append(points[epoch - 1, 1])
        if search.tell(number, epoch, accuracies[-1]):
            train(number, epoch + 1, points)
    best, median = scale(table)
    return (best - np.maximum.accumulate(accuracies)) / (best - median)


class Tuneyard:
    """The real controller, sampler and ASHA. Nothing is written."""

    now = 0.0

    def __init__(self, sampler, seed, **fields):
        fields |= {"id": "0", "space": "lcbench", "code": Code(trainable=""), "params": PARAMS}
        fields |= {"metric": "accuracy", "mode": "max", "sampler": sampler, "seed": seed}
        spec = SearchSpec(schedule="asha", stop=STOP, grace_period=GRACE_PERIOD, **fields)
        self.state = SearchState(spec)
        self._controller = Controller(
            self.state, mock.Mock(), BestTrial(), print, clock=lambda: self.now
        )
        self._controller.begin([])

    def ask(self):
        task = self._controller.next_task()
        return task.trial, task.config

    def tell(self, number, epoch, accuracy):
        commit = Committed(
            trial=number,
            rows=[{"epoch": epoch, "accuracy": accuracy}],
            checkpoint=Checkpoint(name=f"{number}/{epoch}", epoch=epoch, checksums={}),
            ending="stop" if epoch == STOP else None,
        )
        return self._controller.receive(number, TaskResult(epochs=commit))


class Optuna:
    """A study with its defaults, and its successive halving at the same rungs."""

    now = 0.0

    def __init__(self, sampler, seed):
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._study = optuna.create_study(
            direction="maximize",
            sampler=getattr(optuna.samplers, sampler)(seed=seed),
            pruner=optuna.pruners.SuccessiveHalvingPruner(GRACE_PERIOD, reduction_factor=3),
        )
        self._trials, self._pruned = {}, optuna.trial.TrialState.PRUNED

    def ask(self):
        trial = self._study.ask()
        self._trials[trial.number] = trial
        for name, one in PARAMS.items():
            if one.integer:
                trial.suggest_int(name, int(one.low), int(one.high), log=one.log)
            else:
                trial.suggest_float(name, one.low, one.high, log=one.log)
        return trial.number, trial.params

    def tell(self, number, epoch, accuracy):
        trial = self._trials[number]
        trial.report(accuracy, epoch)
        if epoch == STOP:
            self._study.tell(trial, accuracy)
        elif trial.should_prune():
            self._study.tell(trial, state=self._pruned)
        else:
            return True
        return False
