"""How the hyperparameters bear on the score: parallel coordinates, importance, PBT's schedule."""

import bisect
import importlib
import math
import statistics
from contextlib import suppress
from typing import Any

from tuneyard.core.domains import Computed, identity
from tuneyard.decisions.state import SearchState
from tuneyard.decisions.trial import Trial
from tuneyard.report import plotting as plot
from tuneyard.report.plotting import ACCENT, INK, LEADER, LEGEND, MUTED, SOFT, Chart, Trace
from tuneyard.report.review import Review, lineage
from tuneyard.report.scales import Scale, scales_of, score_limit
from tuneyard.report.terminal import number
from tuneyard.spec.search_spec import SearchSpec

_LEAST_TRIALS, _TRIALS_PER_SETTING, _ROUGH_BELOW = 10, 3, 40

_LEAST_WITH_IT = 5
"""Trials that must have had a conditional setting before its importance is judged."""
_ABSENT = -0.14
"""Where a line passes under the axis of a setting that its trial lacks."""
_MOST_PANELS = 6


def parallel_coordinates(review: Review) -> Chart:
    """One line for each trial, through its settings to its score.

    They are ordinary lines. Plotly's `parcoords` needs WebGL, which remote desktops often lack,
    and has neither log axes nor hover text.
    """
    spec, ranked, title = review.spec, review.ranked, "Settings and scores"
    if not spec.searched:
        return Chart(title, "Every hyperparameter is fixed, so there is nothing to compare.")
    scales = scales_of(spec, ranked)
    if len(ranked) < 2 or review.best_trial is None or not scales:
        return Chart(title, "It takes two trials with a score to compare settings.")
    scores = [trial.best_score or 0 for trial in ranked]
    best, worst = scores[0], score_limit(review.objective, scores)

    def path(trial: Trial) -> list[tuple[float | None, float | None]]:
        merit = ((trial.best_score or 0) - worst) / (best - worst) if best != worst else 1
        settings = [
            scale.place(trial.config[name]) if name in trial.config else _ABSENT
            for name, scale in scales.items()
        ]
        return [*enumerate(round(place, 3) for place in (*settings, max(0, merit))), (None, None)]

    others = [trial for trial in ranked if trial is not review.best_trial]
    few = min(max(2, math.ceil(len(ranked) / 10)), 20, len(others))
    faint = max(0.12, min(0.7, 4 / math.sqrt(len(ranked))))
    groups = [
        ("the others", others[few:], MUTED, 1, faint),
        (f"next best {few}", others[:few], ACCENT, 1.3, 0.7),
        (f"trial {review.best_trial.number}", [review.best_trial], LEADER, 2.6, 1),
    ]
    traces: list[Trace] = []
    for name, trials, colour, width, opacity in groups:
        # A trace's lines do not darken where they overlap, so they are split into 12 traces.
        for at, share in enumerate(filter(None, (trials[start::12] for start in range(12)))):
            points = [point for trial in share for point in path(trial)]
            # Tips are only at the score axis: elsewhere many lines share a point.
            tips = [tip for t in share for tip in [*[""] * len(scales), plot.hover(spec, t), ""]]
            trace = plot.line(points, tips, {"color": colour, "width": width}, opacity=opacity)
            traces.append(trace | {"name": name, "legendgroup": name, "showlegend": at == 0})

    axes = []
    for name, scale in scales.items():
        axes.append([(scale.place(value), spec.show(name, value)) for value in scale.ticks()])
        if any(name not in trial.config for trial in ranked):
            axes[-1].append((_ABSENT, "absent"))
    cut = ("≥ " if spec.mode == "min" else "≤ ") if worst != scores[-1] else ""
    marks = [(0.0, cut + number(worst)), (0.5, number((best + worst) / 2))] if best != worst else []
    names = [*(plot.escape(name, 22) for name in scales), f"<b>{plot.escape(spec.metric, 22)}</b>"]
    layout = _frame(names, [*axes, [*marks, (1.0, number(best))]])
    note = "Parallel coordinates: one line for each trial, with the best score at the top right."
    if spec.pbt:
        note += " A copy owes its score to its ancestors' settings too."
    return Chart(title, note, plot.figure(traces, 380, **layout), wide=True)


def _frame(names: list[str], ticks: list[list[tuple[float, str]]]) -> dict[str, Any]:
    """The layout of parallel coordinates: an upright rule for each name, with its ticks."""
    last = len(names) - 1
    room = max(8, min(24, 130 // len(names)))
    labels = [
        {
            "x": at,
            "y": place,
            "text": plot.escape(text, room),
            "showarrow": False,
            "xanchor": "left" if at == last else "right",
            "xshift": 4 if at == last else -4,
            "font": {"size": 11, "color": INK},
            "bgcolor": "rgba(255,255,255,0.8)",
            "borderpad": 0,
        }
        for at, marks in enumerate(ticks)
        for place, text in marks
    ]
    rule = {"type": "line", "y0": 0, "y1": 1, "line": {"color": SOFT, "width": 1}}
    lowest = min(0, *(place for marks in ticks for place, _ in marks))
    widest = max(min(len(text), room) for _, text in ticks[0])
    return {
        "xaxis": plot.named_axis(names, range=[-0.01, last + 0.01], ticklabelstandoff=4),
        "yaxis": {"visible": False, "range": [lowest - 0.04, 1.04], "fixedrange": True},
        "margin": {"l": max(48, 14 + 7 * widest), "r": 84, "t": 8, "b": 8},
        "legend": LEGEND | {"traceorder": "reversed"},
        "annotations": labels,
        "shapes": [rule | {"x0": at, "x1": at} for at in range(len(names))],
    }


def settings_over_time(review: Review) -> Chart:
    """Under PBT: one panel for each setting that it may change, along the winner's ancestry."""
    spec, ancestors, title = review.spec, lineage(review.state), "The winner's ancestry"
    if not (spec.pbt and ancestors):
        return Chart(title, "No trial has a score yet.")
    configs = [trial.config for trial, _ in ancestors]
    names = [name for name in spec.pbt.mutations if all(name in one for one in configs)]
    names = names[:_MOST_PANELS]
    steps = [(trial, epoch) for trial, own in ancestors for epoch in (own[0] - 1, own[-1])]
    tips = [plot.hover(spec, trial) for trial, _ in steps]
    traces: list[Trace] = []
    layout: dict[str, Any] = {}
    for at, name in enumerate(names):
        # On the scale of its whole domain, a perturbation would hardly show.
        scale = Scale(Computed(), [config[name] for config in configs])
        suffix = str(at + 1) if at else ""
        points = [(epoch, scale.place(trial.config[name])) for trial, epoch in steps]
        style = {"color": LEADER, "width": 2.2}
        traces.append(plot.line(points, tips, style, yaxis=f"y{suffix}", showlegend=False))
        layout[f"yaxis{suffix}"] = plot.axis(name) | {
            "domain": [(len(names) - at - 1) / len(names), (len(names) - at - 0.14) / len(names)],
            "range": [-0.06, 1.06],
            "tickvals": [scale.place(value) for value in scale.ticks()],
            "ticktext": [plot.escape(spec.show(name, value), 16) for value in scale.ticks()],
            "fixedrange": True,
        }
    whole = {"dtick": 1} if steps[-1][1] <= 12 else {}
    layout["xaxis"] = plot.axis("epoch", anchor=traces[-1]["yaxis"] if traces else "y", **whole)
    note = "The settings that trained the winner's weights, epoch by epoch, up to its best."
    drawn = plot.figure(traces, 60 + 140 * len(names), **layout) if traces else None
    return Chart(title, note, drawn, wide=True)


def preload(state: SearchState) -> None:
    """Imports scikit-learn for fANOVA, which takes a second, while the trials still run."""
    if len(state.trials) >= _LEAST_TRIALS and not state.spec.pbt:
        with suppress(Exception):  # Writing the report meets the same error, and words it.
            importlib.import_module("optuna.importance")


def importance(review: Review) -> Chart:
    """Optuna's fANOVA on the trials' ranks, which one wild score cannot upset.

    PED-ANOVA is quicker, but after TPE it misses a decisive category, as most trials share it.
    """
    spec, ended = review.spec, [trial for trial in review.ranked if trial.ending]
    costs = [review.objective.cost(trial.best_score or 0) for trial in ended]
    scored = len(ended)
    # Settings that make training diverge matter most of all, so those trials rank last.
    ended += [trial for trial in review.state.trials.values() if trial.ending == "diverged"]
    costs += [math.inf] * (len(ended) - scored)
    needed = max(_LEAST_TRIALS, _TRIALS_PER_SETTING * len(spec.searched))
    if spec.pbt:
        return _left_out("under PBT, a trial's score is not due to its own settings alone")
    if len(spec.searched) < 2:
        return _left_out("it compares two or more hyperparameters")
    if scored < needed:
        needs = f"with {len(spec.searched)} hyperparameters it needs {needed} scored trials"
        return _left_out(f"{needs}, and there {'is' if scored == 1 else 'are'} {scored}")
    if len(_varied(spec.searched, ended)) < 2:
        return _left_out("the trials differ in one setting only")
    if costs[0] == costs[-1]:
        return _left_out("every trial has the same score")
    # Trials that tie share a rank, or their order would count.
    ranks = [(bisect.bisect_left(costs, c) + bisect.bisect_right(costs, c)) / 2 for c in costs]
    shares = _shares(spec, list(zip(ended, ranks, strict=True)))
    if len(shares) < 2:
        return _left_out("too few trials had each of the conditional settings")
    had = {name: sum(name in trial.config for trial in ended) for name in shares}
    among = {name: f", from {count:,} trials" for name, count in had.items() if count < len(ended)}
    note = f"Each setting's share in explaining how the {len(ended):,} trials rank (fANOVA)."
    note += " A conditional one is judged among the trials that had it." if among else ""
    note += " With so few, it is only a hint." if scored < _ROUGH_BELOW else ""
    texts = [f"{share:.0%}{among.get(name, '')}" for name, share in shares.items()]
    names = [plot.escape(name, 28) for name in shares]
    return Chart("Importance", note, plot.bars(names, [*shares.values()], texts))


def _varied(names: list[str], trials: list[Trial]) -> list[str]:
    return [n for n in names if len({identity(t.config[n]) for t in trials if n in t.config}) > 1]


def _left_out(reason: str) -> Chart:
    return Chart("Importance", f"Importance is left out: {reason}.")


def _shares(spec: SearchSpec, ranked: list[tuple[Trial, float]]) -> dict[str, float]:
    """They add up to 1, and the largest comes first.

    Each setting is judged among the trials that had it, the rarest first. It gets its part of
    their ranks' variance, less what rarer settings have explained already.
    """
    by_trials: dict[frozenset[int], list[str]] = {}
    for name in _varied(spec.searched, [trial for trial, _ in ranked]):
        having = frozenset(at for at, (trial, _) in enumerate(ranked) if name in trial.config)
        by_trials.setdefault(having, []).append(name)
    weights: dict[str, float] = {}
    for having in sorted(by_trials, key=len):
        trials, ranks = map(list, zip(*(ranked[at] for at in sorted(having)), strict=True))
        if len(trials) < _LEAST_WITH_IT or len(set(ranks)) == 1:
            continue
        rarer = [name for some, names in by_trials.items() if some < having for name in names]
        left = len(ranks) * statistics.pvariance(ranks) - sum(weights.get(n, 0) for n in rarer)
        parts = _fanova(spec, trials, ranks)
        weights |= {name: max(0, left) * parts[name] for name in by_trials[having]}
    total = sum(weights.values()) or 1
    return {name: weights[name] / total for name in sorted(weights, key=lambda n: -weights[n])}


def _fanova(spec: SearchSpec, trials: list[Trial], ranks: list[float]) -> dict[str, float]:
    """The shares, which add up to 1, of the settings that all these trials had."""
    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

    common = [name for name in spec.searched if all(name in trial.config for trial in trials)]
    scales, names = scales_of(spec, trials), _varied(common, trials)
    within: dict[str, BaseDistribution] = {}
    for name in names:
        places = [*map(scales[name].place, scales[name].listed)]
        within[name] = CategoricalDistribution(places) if places else FloatDistribution(0, 1)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler())
    for trial, rank in zip(trials, ranks, strict=True):
        params = {name: scales[name].place(trial.config[name]) for name in names}
        study.add_trial(optuna.trial.create_trial(value=rank, params=params, distributions=within))
    # Its time grows with the leaves, which by default grow with the trials.
    evaluator = optuna.importance.FanovaImportanceEvaluator(n_trees=16, max_depth=5, seed=0)
    shares = optuna.importance.get_param_importances(study, evaluator=evaluator, params=names)
    return {name: float(share) for name, share in shares.items()}
