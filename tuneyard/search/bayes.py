"""A Gaussian process as a sampler, and what it learns from earlier searches."""

import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy import optimize, special
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel
from threadpoolctl import ThreadpoolController

from tuneyard.core.domains import active, identity
from tuneyard.core.family import Config
from tuneyard.errors import InputError
from tuneyard.search.cube import Cube
from tuneyard.search.objective import Objective
from tuneyard.search.samplers import RandomSampler, grid, places, ranks, trial_seed
from tuneyard.search.state import SearchState, Trial
from tuneyard.spec.search_spec import Lesson, SearchSpec

STARTUP_TRIALS = 5
"""Results that it waits for, unless it has a warm start. Until then, it draws at random."""
MOST_LESSONS = 8

_MOST_POINTS = 100
"""A process sees no more trials than these, so a suggestion costs no more as they pile up."""
_FITTING_STEPS = 8
_CERTAIN = 1e-4
"""The least noise that leaves the covariance matrix safe to invert."""
_OPTIMISM, _BOLDNESS = 1, 3
"""In deviations, how much better than average an unexplored region is taken to be, and the factor
on its uncertainty. A poor guess is pruned after a few epochs, but a near copy of the best trial
runs to the end, so exploring is cheap."""
_WARM_BOLDNESS = 8
"""The earlier searches already keep it from the worst regions, and would hold it at their best."""
_TRUST = 3
"""How many results it takes to move an earlier search's weight halfway from an equal share."""

Surface = Callable[[np.ndarray], np.ndarray]
"""Gives a number for each row of features."""

_THREADS = ThreadpoolController()


class BayesSampler(RandomSampler):
    """Fits the normal scores of the trials' ranks, and maximises the expected improvement.

    Each trial counts with its best score so far, whichever rung it has reached. Ranks need no
    scale, and have a last place for the trials that diverged.
    """

    description = "chosen by a Gaussian process"

    def __init__(self, state: SearchState) -> None:
        super().__init__(state)
        self._cube = Cube(self._spec)

    def candidates(self, number: int) -> Iterator[Config]:
        spec, seed = self._spec, trial_seed(self._spec.seed, number)
        turns = list(grid({name: spec.params[name] for name in spec.crossed}))
        steers = self._cube.axes and not (spec.crossed and number < len(turns))
        chosen = map(self._cube.config, self._points(number, seed) if steers else ())
        for config in itertools.chain(chosen, super().candidates(number)):
            if identity(active(config, spec.only_if)) not in self._used:
                yield config
        if spec.tuner:  # It runs all its trials, as Ray does, also once the space is used up.
            yield from super().candidates(number)

    def _points(self, number: int, seed: int) -> Iterator[np.ndarray]:
        spec, generator = self._spec, np.random.default_rng(seed)
        seen: list[Trial] = []
        running: list[Trial] = []
        for trial in self._state.trials.values():
            (seen if trial.ending or trial.epoch > spec.grace_period else running).append(trial)
        turn = max(0, number - sum(point is not None for point in self._listed))
        if spec.lessons and (turn < len(spec.lessons) or not seen):
            place, which = divmod(turn, len(spec.lessons))
            best = self._cube.points(spec.lessons[which].configs[place : place + 1])
            yield from _filled(best, generator)
        if len(seen) >= (1 if spec.lessons else STARTUP_TRIALS):
            # More threads would only take the workers' cores.
            with _THREADS.limit(limits=1):
                found = self._suggest(
                    _lesson(seen, ranks(self._state, seen, seed)), running, generator
                )
            yield from found

    def _suggest(
        self, known: Lesson, running: list[Trial], generator: np.random.Generator
    ) -> np.ndarray:
        """Points, the most promising first."""
        cube, points = self._cube, self._cube.points(known.configs)
        features, costs = cube.features(points), np.array(known.costs) + _OPTIMISM
        prior = self._prior(features, costs)
        process = _fitted(features, residuals := costs - prior(features))
        signal, noise = process.kernel_.k1, np.full(len(costs), process.kernel_.k2.noise_level)
        if running:
            # They are taken to score just as expected, which leaves nothing to learn beside them.
            pending = cube.features(cube.points(one.config for one in running[-_MOST_POINTS:]))
            residuals = np.append(residuals, process.predict(pending))
            features = np.vstack([features, pending])
            noise = np.append(noise, np.full(len(pending), _CERTAIN))
        process = GaussianProcessRegressor(signal, alpha=noise, optimizer=None)
        process.fit(features, residuals)
        best = (process.predict(features) + prior(features)).min()
        boldness = _WARM_BOLDNESS if self._spec.lessons else _BOLDNESS

        def ordered(points: np.ndarray) -> np.ndarray:
            features = cube.features(points)
            mean, spread = process.predict(features, return_std=True)
            spread = boldness * spread.clip(1e-9)
            z = (best - mean - prior(features)) / spread
            improvement = spread * (z * special.ndtr(z) + np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi))
            return points[np.argsort(-improvement, kind="stable")]

        def near(centres: np.ndarray, count: int, reach: float) -> np.ndarray:
            chosen = _filled(generator.choice(centres, count), generator)
            moved = generator.random(chosen.shape) < 0.6
            return (chosen + moved * generator.normal(0, reach, chosen.shape)).clip(0, 1)

        leaders = [points[:5], *(cube.points(one.configs[:2]) for one in self._spec.lessons)]
        anywhere = generator.random((200, len(cube.axes)))
        found = ordered(np.vstack([anywhere, near(np.vstack(leaders), 300, 0.15)]))
        for reach in (0.2, 0.08):
            found = ordered(np.vstack([found[:8], near(found[:8], 150, reach)]))
        return found

    @cached_property
    def _earlier(self) -> list[GaussianProcessRegressor]:
        cube = self._cube
        return [
            _fitted(cube.features(cube.points(lesson.configs)), np.array(lesson.costs))
            for lesson in self._spec.lessons
        ]

    def _prior(self, features: np.ndarray, costs: np.ndarray) -> Surface:
        """The earlier searches' processes, each weighted by how well it explains this one."""
        if not (earlier := self._earlier):
            return lambda features: np.zeros(len(features))

        def opinions(features: np.ndarray) -> np.ndarray:
            return np.transpose([process.predict(features) for process in earlier])

        centre = (known := opinions(features)).mean(axis=0)
        pull = np.sqrt(_TRUST) * np.eye(len(earlier))
        weights, _ = optimize.nnls(np.vstack([known - centre, pull]), [*costs, *pull.mean(axis=1)])
        return lambda features: (opinions(features) - centre) @ weights


def _filled(points: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    return np.where(np.isnan(points), generator.random(points.shape), points)


def _fitted(features: np.ndarray, costs: np.ndarray) -> GaussianProcessRegressor:
    """Each feature has its own length scale, drawn towards a usual one by a log-normal prior."""

    def likeliest(loss: Callable[..., Any], usual: np.ndarray, bounds: Any) -> tuple[Any, float]:
        def with_prior(logs: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = loss(logs)
            return value + ((logs - usual) ** 2).sum() / 2, gradient + logs - usual

        limits = {"maxfun": _FITTING_STEPS, "maxiter": _FITTING_STEPS}
        found = optimize.minimize(with_prior, usual, jac=True, bounds=bounds, options=limits)
        return found.x, found.fun

    kernel = ConstantKernel() * Matern(np.full(features.shape[1], 0.8), nu=2.5) + WhiteKernel(0.1)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return GaussianProcessRegressor(kernel, optimizer=likeliest).fit(features, costs)


def _lesson(trials: Sequence[Trial], ranked: Sequence[float]) -> Lesson:
    """Best first. Of too many, half are the best, and the others are spread over the rest."""
    costs = special.ndtri(ranked)
    order, half = np.argsort(costs, kind="stable"), _MOST_POINTS // 2
    if len(order) > _MOST_POINTS:
        order = order[[*range(half), *np.linspace(half, len(order) - 1, half).astype(int)]]
    return Lesson(configs=[trials[at].config for at in order], costs=costs[order].round(4).tolist())


def lesson_from(folder: str, earlier: SearchState, spec: SearchSpec) -> Lesson:
    """What a new search with this spec can use of an earlier one.

    Its trials are ranked by the new first metric and limits, if it reported those.
    """
    ended = [trial for trial in earlier.trials.values() if trial.ending and not trial.inherited]
    scored, names = earlier.ranked(ended), list(Cube(spec).axes)
    shared = [name for name in earlier.spec.searched if name in names]
    kinds = {
        one.code.family.data_kind == "table" for one in (spec, earlier.spec) if one.code.family
    }
    problem = None
    if len(kinds) > 1:
        problem = "one of the two searches trains models of tables, and the other of text"
    elif len(scored) < 2:
        problem = "fewer than two of its trials have ended with a score"
    elif not shared:
        theirs, ours = (", ".join(one) or "nothing" for one in (earlier.spec.searched, names))
        problem = f"it varied {theirs}, and this search varies {ours}"
    elif not any(t.config[n] in spec.params[n] for t in ended for n in shared if n in t.config):
        problem = f"all its values of {', '.join(shared)} lie outside this search's"
    if problem:
        raise InputError(f"--warm_start cannot learn from {folder}: {problem}. Leave it out.")
    objective = Objective(spec)
    if not scored[0].best_metrics.keys() >= set(objective.metrics):
        objective = earlier.objective
    standings = [min(map(objective.standing, t.history * t.can_win or [{}])) for t in ended]
    lesson = _lesson(ended, places(standings))
    lesson.configs = [{name: one[name] for name in names if name in one} for one in lesson.configs]
    return lesson
