"""Searches a problem on a simulated clock: with Tuneyard's controller, or with Optuna."""

import heapq
import itertools

import numpy as np

from tuneyard.core.domains import Choice, active
from tuneyard.decisions.controller import Controller, Store
from tuneyard.decisions.records import Checkpoint, Committed
from tuneyard.decisions.sources import SampledTrials
from tuneyard.decisions.state import SearchState
from tuneyard.decisions.tasks import TaskResult
from tuneyard.spec.search_spec import Code, SearchSpec


def simulate(search, problem, workers, trials, seed):
    """A row for each report: its trial, its epochs, its best score, and the regret of that score.

    A worker reports at each rung, even if nothing is pruned, and when its trial ends.
    """
    running, reports, numbers = [], [], iter(range(trials))

    def train(number, done, losses, scores, seconds):
        epoch = min(len(losses), done * search.reduction_factor or search.grace_period)
        spent = max(seconds[epoch] - seconds[done], 1e-3)
        heapq.heappush(running, (search.now + spent, number, done, epoch, losses, scores, seconds))

    while True:
        for number in itertools.islice(numbers, workers - len(running)):
            losses, seconds = problem.curve(search.ask())
            losses = losses[: np.isfinite(losses).cumprod().sum() + 1]
            scores = losses + np.random.default_rng([seed, number]).normal(0, problem.noise)
            train(number, 0, losses, scores, [0, *seconds])
        if not running:
            return np.array(reports)
        search.now, number, done, epoch, *curve = heapq.heappop(running)
        losses, scores, _ = curve
        regret = (losses[:epoch].min() - problem.best) / (problem.median - problem.best)
        reports.append((number, epoch - done, scores[:epoch].min(), regret))
        if search.tell(number, scores[:epoch], done, ended=epoch == len(losses)):
            train(number, epoch, *curve)


class _NoStore(Store):
    """Nothing is written."""


class Tuneyard:
    """The real controller, sampler and scheduler."""

    now = 0.0

    def __init__(self, problem, sampler, asha, seed, **fields):
        fields = {"grace_period": problem.grace_period, "stop": problem.stop} | fields
        fields |= {"params": problem.params, "only_if": problem.only_if, "metric": "loss"}
        fields |= {"sampler": sampler, "schedule": "asha" if asha else "random", "seed": seed}
        spec = SearchSpec(id="0", space="simulated", code=Code(trainable=""), **fields)
        self.grace_period, self.reduction_factor = spec.grace_period, spec.reduction_factor
        self.state = SearchState(spec)
        self._controller = Controller(
            self.state, _NoStore(), SampledTrials(self.state), print, clock=lambda: self.now
        )
        self._controller.begin([])

    def ask(self):
        return self._controller.next_task().trial.config

    def tell(self, number, scores, done, ended):
        rows = [
            {"epoch": epoch, "loss": score if score == score else None}
            for epoch, score in enumerate(scores[done:].tolist(), done + 1)
        ]
        saved = Checkpoint(name=f"{number}/{len(scores)}", epoch=len(scores), checksums={})
        ending = "diverged" if np.isnan(scores[-1]) else "stop" if ended else None
        commit = Committed(trial=number, rows=rows, checkpoint=saved, ending=ending)
        return self._controller.receive(number, TaskResult(epochs=commit))


class Optuna:
    """A study with its defaults, and its successive halving at the same rungs."""

    now, reduction_factor = 0.0, 3

    def __init__(self, problem, sampler, asha, seed):
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._problem, self.grace_period, self._trials = problem, problem.grace_period, []
        self._states = optuna.trial.TrialState
        halving = optuna.pruners.SuccessiveHalvingPruner(self.grace_period, self.reduction_factor)
        self._study = optuna.create_study(
            sampler=getattr(optuna.samplers, sampler)(seed=seed),
            pruner=halving if asha else optuna.pruners.NopPruner(),
        )

    def ask(self):
        self._trials.append(trial := self._study.ask())
        config = {}
        for name, one in self._problem.params.items():
            if name not in active(config | {name: None}, self._problem.only_if):
                continue
            if isinstance(one, Choice):
                # It is told of the order of a list of numbers, as a careful user would do.
                if type(one.values[-1]) in (int, float):
                    at = trial.suggest_int(name, 0, len(one.values) - 1)
                else:
                    at = trial.suggest_categorical(name, range(len(one.values)))
                config[name] = one.values[at]
            elif one.integer:
                config[name] = trial.suggest_int(name, int(one.low), int(one.high), log=one.log)
            else:
                config[name] = trial.suggest_float(name, one.low, one.high, log=one.log)
        return config

    def tell(self, number, scores, done, ended):
        trial, best = self._trials[number], float(scores.min())
        if np.isnan(best):  # Told that a trial failed, its samplers would learn nothing from it.
            self._study.tell(trial, np.inf)
        elif ended:
            self._study.tell(trial, best)
        else:
            trial.report(best, len(scores))
            if not trial.should_prune():
                return True
            self._study.tell(trial, state=self._states.PRUNED)
        return False
