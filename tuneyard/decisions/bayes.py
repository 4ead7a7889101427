"""A Gaussian process as a sampler, and what it learns from earlier searches."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy import optimize, special
from scipy.stats import qmc
from threadpoolctl import ThreadpoolController

from tuneyard.core.domains import Choice, active, identity
from tuneyard.core.family import Config
from tuneyard.decisions.cube import Cube
from tuneyard.decisions.gaussian_process import GaussianProcess
from tuneyard.decisions.objective import Objective, Standing
from tuneyard.decisions.samplers import RandomSampler, grid, trial_seed
from tuneyard.decisions.standings import places, standings
from tuneyard.decisions.state import SearchState
from tuneyard.decisions.trial import Trial
from tuneyard.errors import InputError
from tuneyard.spec.search_spec import Lesson, SearchSpec

STARTUP_TRIALS = 5
"""Results that it waits for, and one more for each earlier search. Until then, it spreads out."""
MOST_LESSONS = 8

_CENTRAL_TRIALS, _CENTRAL_SHARE = 12, 0.75
"""So many of those first trials keep to this share of each range, around its middle, since people
set a range around what they expect to work."""
_MOST_POINTS = 100
"""A process is fitted to at most this many trials, so a suggestion's cost stays bounded."""
_WORTHWHILE = 0.15
"""The least gain that it seeks, in deviations of the costs. A near copy of the best trial gains
next to nothing, yet costs the most epochs, since ASHA lets it run to the end."""
_TRUST = 3
"""How many results it takes to move an earlier search's weight halfway from an equal share."""
_FADING = 8
"""The results after which the earlier searches count half. At full weight, they would keep the
search at their own best settings."""

Surface = Callable[[np.ndarray], np.ndarray]
"""Gives a number for each row of features."""

_THREADS = ThreadpoolController()


class BayesSampler(RandomSampler):
    """Fits a Gaussian process to the trials, and maximises the expected improvement."""

    description = "chosen by a Gaussian process"

    def __init__(self, state: SearchState) -> None:
        super().__init__(state)
        self._cube = Cube(self._spec)
        self._widest = Cube(self._spec.widest) if self._spec.former else self._cube
        """The process is fitted in this cube, so that trials from before a steering teach it."""

    def candidates(self, number: int) -> Iterator[Config]:
        spec, seed = self._spec, trial_seed(self._spec.seed, number)
        turns = list(grid({name: spec.params[name] for name in spec.crossed}))
        steers = self._cube.axes and not (spec.crossed and number < len(turns))
        chosen = map(self._cube.config, self._points(number, seed) if steers else ())
        for config in itertools.chain(chosen, super().candidates(number)):
            if identity(active(config, spec.only_if)) not in self._used:
                yield config
        if spec.policy.repeats_configs:
            yield from super().candidates(number)

    def _points(self, number: int, seed: int) -> Iterator[np.ndarray]:
        spec, generator = self._spec, np.random.default_rng(seed)
        seen = [trial for trial in self._state.trials.values() if trial.ending or trial.can_win]
        turn = max(0, number - sum(point is not None for point in self._listed))
        if turn < len(spec.lessons):
            yield from _filled(self._cube.points(spec.lessons[turn].configs[:1]), generator)
        if len(seen) < STARTUP_TRIALS + len(spec.lessons):
            yield self._spread(number)
            return
        # More threads would only take the workers' cores.
        with _THREADS.limit(limits=1):
            known = _lesson(seen, standings(self._state.objective, seen, seed))
            found = self._suggest(known, generator)
        yield from found

    def _spread(self, number: int) -> np.ndarray:
        """A point of the search's Sobol sequence."""
        axes, params = self._cube.axes, self._spec.params
        point = qmc.Sobol(len(axes), rng=self._spec.seed).random_base2(number.bit_length())[number]
        central = [number < _CENTRAL_TRIALS and not isinstance(params[one], Choice) for one in axes]
        return np.where(central, 0.5 + _CENTRAL_SHARE * (point - 0.5), point)

    def _suggest(self, known: Lesson, generator: np.random.Generator) -> np.ndarray:
        """Points, the most promising first."""
        cube, points = self._cube, self._cube.points(known.configs)
        features, costs = self._features(known.configs), np.array(known.costs)
        prior = self._prior(features, costs)
        process = GaussianProcess(features, costs - prior(features))
        if running := [one.config for one in self._state.trials.values() if not one.ending]:
            process.expect(self._features(running[-_MOST_POINTS:]))
        steered = cube is not self._widest

        def features_of(points: np.ndarray) -> np.ndarray:
            return self._features(map(cube.config, points)) if steered else cube.features(points)

        # The best trial may lie outside the space now. What is to be beaten lies inside it.
        inside = features_of(_filled(points, generator)) if steered else process.features
        goal = (process.predict(inside)[0] + prior(inside)).min() - _WORTHWHILE

        def ordered(points: np.ndarray) -> np.ndarray:
            features = features_of(points)
            gains = process.improvement(features, goal - prior(features))
            return points[np.argsort(-gains, kind="stable")]

        def near(centres: np.ndarray, count: int, reach: float) -> np.ndarray:
            chosen = _filled(generator.choice(centres, count), generator)
            moved = generator.random(chosen.shape) < 0.6
            return (chosen + moved * generator.normal(0, reach, chosen.shape)).clip(0, 1)

        leaders = [points[:5], *(cube.points(one.configs[:2]) for one in self._spec.lessons)]
        anywhere = generator.random((200, len(cube.axes)))
        found = ordered(np.vstack([anywhere, near(np.vstack(leaders), 200, 0.15)]))
        for reach in (0.15, 0.04):
            found = ordered(np.vstack([found[:8], near(found[:8], 120, reach)]))
        return found

    def _features(self, configs: Iterable[Config]) -> np.ndarray:
        return self._widest.features(self._widest.points(configs))

    @cached_property
    def _earlier(self) -> list[GaussianProcess]:
        return [
            GaussianProcess(self._features(lesson.configs), np.array(lesson.costs))
            for lesson in self._spec.lessons
        ]

    def _prior(self, features: np.ndarray, costs: np.ndarray) -> Surface:
        """The earlier searches' processes, each weighted by how well it explains this one."""
        if not (earlier := self._earlier):
            return lambda features: np.zeros(len(features))

        def opinions(features: np.ndarray) -> np.ndarray:
            return np.transpose([process.predict(features)[0] for process in earlier])

        centre = (known := opinions(features)).mean(axis=0)
        pull = np.sqrt(_TRUST) * np.eye(len(earlier))
        weights, _ = optimize.nnls(np.vstack([known - centre, pull]), [*costs, *pull.mean(axis=1)])
        weights *= _FADING / (_FADING + len(costs))
        return lambda features: (opinions(features) - centre) @ weights


def _filled(points: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    return np.where(np.isnan(points), generator.random(points.shape), points)


def _lesson(trials: Sequence[Trial], standing: Sequence[Standing]) -> Lesson:
    """The trials, best first, with costs that need no scale.

    Those are the normal scores of their ranks, so a diverged trial or a huge loss is merely last.
    The better half is spaced as its scores are, which shows the shape of an optimum.
    Of too many trials, half are the best, and the others are spread over the rest.
    """
    costs, (excesses, scores) = special.ndtri(places(standing)), np.transpose(standing)
    if (within := excesses == 0).any():
        good = within & (scores <= np.median(scores[within]))
        given, wanted = (np.quantile(values[good], [0, 1]) for values in (scores, costs))
        costs[good] = np.interp(scores[good], given, wanted)
    order, half = np.argsort(costs, kind="stable"), _MOST_POINTS // 2
    if len(order) > _MOST_POINTS:
        order = order[[*range(half), *np.linspace(half, len(order) - 1, half).astype(int)]]
    return Lesson(configs=[trials[at].config for at in order], costs=costs[order].round(4).tolist())


def lesson_from(folder: str, earlier: SearchState, spec: SearchSpec) -> Lesson:
    """What a new search with this spec can use of an earlier one.

    Its trials are ranked by the new metrics and limits, if it reported those.
    """
    ended = [trial for trial in earlier.trials.values() if trial.ending and not trial.inherited]
    scored, names = earlier.ranked(ended), list(Cube(spec).axes)
    shared = [name for name in earlier.spec.searched if name in names]
    kinds = {one.code.family.data_flags for one in (spec, earlier.spec) if one.code.family}
    problem = None
    if len(kinds) > 1:
        problem = "the two searches read different kinds of data, such as tables and text"
    elif len(scored) < 2:
        problem = "fewer than two of its trials have ended with a score"
    elif not shared:
        theirs, ours = (", ".join(one) or "nothing" for one in (earlier.spec.searched, names))
        problem = f"it varied {theirs}, and this search varies {ours}"
    elif not any(t.config[n] in spec.params[n] for t in ended for n in shared if n in t.config):
        problem = f"all its values of {', '.join(shared)} lie outside this search's"
    if problem:
        text = f"--warm_start cannot learn from {folder}: {problem}. Leave it out."
        raise InputError(text, flag="warm_start")
    objective = Objective(spec)
    if not scored[0].best_metrics.keys() >= set(objective.metrics):
        objective = earlier.objective
    rescored = [replace(trial) for trial in ended]
    for trial in rescored:
        trial.rescore(objective)
    lesson = _lesson(ended, standings(objective, rescored, 0))
    lesson.configs = [{name: one[name] for name in names if name in one} for one in lesson.configs]
    return lesson
