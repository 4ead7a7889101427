"""The problems that samplers are scored on: test functions, LCBench, and tabulated searches.

A third of each family is set aside. Choose a sampler's settings on the others alone.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import onnxruntime
from scipy import optimize
from workloads import TABULATED, public

from tuneyard.core.domains import Choice, Range, identity
from tuneyard.store.folder import SearchFolder


@dataclass
class Problem:
    params: dict
    curve: Callable[[dict], tuple[np.ndarray, np.ndarray]]
    """A config's loss after each epoch, and its seconds by then. NaN: it has diverged."""
    best: float
    median: float
    """The loss of the median random config. Regret is 0 at `best`, and 1 here."""
    stop: int
    grace_period: int
    only_if: dict = field(default_factory=dict)
    noise: float = 0
    """The deviation of what a trial reports from its loss."""


def _hartmann(scales, centres):
    def loss(x):
        distances = (np.array(scales) * (x - np.array(centres) / 1e4) ** 2).sum(axis=1)
        return -np.exp(-distances) @ [1, 1.2, 3, 3.2]

    return loss


def _ackley(x):
    return -20 * np.exp(-0.2 * np.sqrt(np.mean(x**2))) - np.exp(np.cos(2 * np.pi * x).mean())


def _branin(x):
    valley = x[1] - 5.1 * (x[0] / 2 / np.pi) ** 2 + 5 * x[0] / np.pi - 6
    return valley**2 + 10 * (1 - 1 / 8 / np.pi) * np.cos(x[0])


def _camel(x):
    a, b = x
    return (4 - 2.1 * a**2 + a**4 / 3) * a**2 + a * b + 4 * (b**2 - 1) * b**2


def _levy(x):
    w = (x + 3) / 4
    inner = (w[:-1] - 1) ** 2 @ (1 + 10 * np.sin(np.pi * w[:-1] + 1) ** 2)
    return (
        np.sin(np.pi * w[0]) ** 2 + inner + (w[-1] - 1) ** 2 * (1 + np.sin(2 * np.pi * w[-1]) ** 2)
    )


# fmt: off
_hartmann3 = _hartmann(
    [[3, 10, 30], [0.1, 10, 35], [3, 10, 30], [0.1, 10, 35]],
    [[3689, 1170, 2673], [4699, 4387, 7470], [1091, 8732, 5547], [381, 5743, 8828]],
)
_hartmann6 = _hartmann(
    [[10, 3, 17, 3.5, 1.7, 8], [0.05, 10, 17, 0.1, 8, 14],
     [3, 3.5, 1.7, 10, 17, 8], [17, 8, 0.05, 10, 0.1, 14]],
    [[1312, 1696, 5569, 124, 8283, 5886], [2329, 4135, 8307, 3736, 1004, 9991],
     [2348, 1451, 3522, 2883, 3047, 6650], [4047, 8828, 8732, 5743, 1091, 381]],
)
# fmt: on
FUNCTIONS = {
    "ackley": (_ackley, [(-5, 10), (-10, 4)] * 2, [0] * 4),
    "bowl": (lambda x: x @ x, [(-3, 7), (-7, 3), (-2, 8), (-6, 4), (-4, 6)], [0] * 5),
    "branin": (_branin, [(-5, 10), (0, 15)], [np.pi, 2.275]),
    "camel": (_camel, [(-1.5, 2.5), (-2, 1.5)], [0.0898, -0.7126]),
    "hartmann6": (_hartmann6, [(0, 1)] * 6, [0.20169, 0.15001, 0.47687, 0.27533, 0.31165, 0.6573]),
    "rosenbrock": (optimize.rosen, [(-2, 2)] * 4, [1] * 4),
    "hartmann3": (_hartmann3, [(0, 1)] * 3, [0.11461, 0.55565, 0.85255]),
    "levy": (_levy, [(-10, 6), (-4, 10), (-10, 5), (-5, 10), (-3, 10)], [1] * 5),
    "styblinski": (lambda x: sum(x**4 - 16 * x**2 + 5 * x), [(-5, 5)] * 4, [-2.90353] * 4),
}
"""Each has its bounds, and where it is least. That is never the middle of the bounds."""
TRAITS = [
    "plain",
    "idle",
    "whole",
    "categorical",
    "conditional",
    "noisy",
    "diverging",
    "misleading",
]


def function(trait, name):
    """A test function as the last of 27 epochs, with one trait of real searches."""
    loss, bounds, least = FUNCTIONS[name]
    (low, high), epochs = np.transpose(bounds), np.arange(1, 28)
    optimum, names = (least - low) / (high - low), [f"x{at}" for at in range(len(low))]
    drawn = np.random.default_rng(0).random((1000, len(low)))
    best = loss(np.array(least, float))
    scale = np.median([loss(low + point * (high - low)) for point in drawn]) - best
    params, only_if = dict.fromkeys(names, Range(low=0, high=1)), {}
    coarse, offsets = names[::2], {"a": 0.3, "b": 0, "c": 0.1}
    levels = {one: np.arange(at % 0.125, 1, 0.125) for one, at in zip(names, optimum, strict=True)}
    if trait == "idle":
        params |= {f"idle{at}": Range(low=0, high=1) for at in range(4)}
    elif trait == "whole":
        params |= dict.fromkeys(coarse, Range(low=0, high=7, integer=True))
    elif trait == "categorical":
        params |= {"x0": Choice(values=list("36041752")), "kind": Choice(values=list(offsets))}
    elif trait == "conditional":  # Each kind has its own copy of half the settings.
        only_if = {one + kind: {"kind": [kind]} for kind in offsets for one in coarse}
        params = {"kind": Choice(values=list(offsets))} | dict.fromkeys(
            [*names[1::2], *only_if], Range(low=0, high=1)
        )

    def place(config, name):
        value = config.get(name, config.get(name + config.get("kind", "")))
        return levels[name][int(value)] if isinstance(value, int | str) else value

    def curve(config):
        point = np.array([place(config, one) for one in names])
        final = (loss(low + point * (high - low)) - best) / scale + offsets[config.get("kind", "b")]
        # The first setting acts as a learning rate, which rises towards its roomier side.
        rate = (point[0] - optimum[0]) * np.sign(0.5 - optimum[0])
        behind = 2 * (1 - rate) if trait == "misleading" else 0.5 + final
        losses = final + behind * (1 / epochs - 1 / epochs[-1])
        if trait == "diverging" and rate > 0.1:
            losses[int(rate < 0.3) :] = np.nan
        return losses, epochs * 2 ** (2 * point[1])

    return Problem(params, curve, 0, 1, len(epochs), 1, only_if, 0.05 * (trait == "noisy"))


LCBENCH = {
    "batch_size": Range(low=16, high=512, log=True, integer=True),
    "learning_rate": Range(low=1e-4, high=0.1, log=True),
    "momentum": Range(low=0.1, high=0.99),
    "weight_decay": Range(low=1e-5, high=0.1),
    "num_layers": Range(low=1, high=5, integer=True),
    "max_units": Range(low=64, high=1024, log=True, integer=True),
    "max_dropout": Range(low=0, high=1),
}
SPANS = {
    "lcbench": [(0, 1)] * 7,
    "widened": [(-0.5, 1.5)] * 7,
    "shifted": [(-0.25, 0.75), (0.25, 1.25)] * 3 + [(-0.25, 0.75)],
}
"""The ranges searched, as shares of LCBench's. Past an end, the surrogate is mirrored."""


@cache
def _surrogate():
    """YAHPO Gym's (Pfisterer et al. 2022) of LCBench (Zimmer et al. 2021), Apache-2.0."""
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(public("lcbench/model.onnx"), options)


def lcbench(family, table):
    logs, whole = np.transpose([(one.log, one.integer) for one in LCBENCH.values()])

    def warped(values):
        return np.where(logs, np.log(np.maximum(values, 1e-9)), values)

    low, high = warped(np.transpose([(one.low, one.high) for one in LCBENCH.values()]))

    def settings(shares):
        values = low + shares * (high - low)
        values = np.where(logs, np.exp(values), values)
        return np.where(whole, values.round(), values)

    def predict(shares, epochs):
        rows = np.column_stack([epochs, settings(1 - abs(1 - abs(shares)))])
        given = {"x_cat": np.full((len(rows), 1), int(table), "int32"), "x_cont": np.float32(rows)}
        seconds, accuracy = _surrogate().run(None, given)[0][:, :2].T.astype(float)
        return -accuracy, seconds

    def curve(config):
        shares = (warped([config[name] for name in LCBENCH]) - low) / (high - low)
        return predict(np.tile(shares, (52, 1)), np.arange(1, 53))

    ends = settings(np.transpose(SPANS[family])).T
    params = {
        name: one.model_copy(update={"low": float(a), "high": float(b)})
        for (name, one), (a, b) in zip(LCBENCH.items(), ends, strict=True)
    }
    best = optimize.differential_evolution(
        lambda points: predict(points[1:].T, points[0].round())[0],
        [(1, 52), *SPANS[family]],
        **{"rng": 0, "tol": 0, "maxiter": 150, "polish": False},
        **{"vectorized": True, "updating": "deferred"},
    )
    drawn = settings(np.random.default_rng(0).uniform(*np.transpose(SPANS[family]), (500, 7)))
    median = np.median([curve(dict(zip(LCBENCH, one, strict=True)))[0].min() for one in drawn])
    return Problem(params, curve, best.fun, median, 52, 2)


def tabulated(learner, rows):
    state = SearchFolder.find(str(TABULATED / f"{learner}-{rows}")).read_state()
    spec, curves = state.spec, {}
    for trial in state.trials.values():
        losses = np.array([state.objective.costs(row)[0] for row in trial.history])
        seconds = np.linspace(0, trial.seconds, trial.epoch + 1)[1:]
        curves[identity(trial.config)] = np.where(losses < math.inf, losses, np.nan), seconds
    scores = [state.standing(trial)[1] for trial in state.ranked()]
    rung = {"lightgbm": 10, "mlp": 8, "bert": 3 if rows == "wnut17" else 2}[learner]
    return Problem(
        spec.params,
        lambda one: curves[identity(one)],
        scores[0],
        np.median(scores),
        spec.stop,
        rung,
    )


def _in_turn(names, count, turn):
    return [names[(turn * count + at) % len(names)] for at in range(count)]


_TABLES = ["concrete", "credit_g", "online_shoppers"], ["hr_analytics", "students_dropout"]
FAMILIES = {
    **{
        trait: (function, _in_turn([*FUNCTIONS][:6], 4, at), _in_turn([*FUNCTIONS][6:], 2, at))
        for at, trait in enumerate(TRAITS)
    },
    **{
        family: (lcbench, _in_turn(range(1, 25), 4, at), _in_turn(range(25, 36), 2, at))
        for at, family in enumerate(SPANS)
    },
    "lightgbm": (tabulated, *_TABLES),
    "mlp": (tabulated, *_TABLES),
    "bert": (tabulated, ["banking77", "wnut17"], ["nusax"]),
}
"""What makes each family's problems, those for development, and those set aside."""


@cache
def problem(family, name):
    return FAMILIES[family][0](family, name)
