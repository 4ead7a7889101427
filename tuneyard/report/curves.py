"""Scores as they developed: each trial's by epoch, and the best so far by time."""

import math
from typing import Any

from tuneyard.report.plotting import (
    ACCENT,
    ALARM,
    LEADER,
    MUTED,
    SERIES,
    SOFT,
    Chart,
    Trace,
    axis,
    escape,
    figure,
    hover,
    log_ticks,
    score_axis,
    score_limit,
    significant,
)
from tuneyard.report.review import Review
from tuneyard.report.terminal import counted, number
from tuneyard.search.objective import objective_of
from tuneyard.search.state import Trial
from tuneyard.spec.search_spec import SearchSpec

_POINTS = 40_000
"""Of all curves together. Beyond that, long curves are thinned."""

Curve = list[tuple[int, float]]


def curve(spec: SearchSpec, trial: Trial, most: int) -> Curve:
    """About `most` of a trial's scores by epoch. The first, the best and the last are kept."""
    step = math.ceil(trial.epoch / most)
    return [
        (epoch, score)
        for epoch, row in enumerate(trial.history, 1)
        if (score := row.get(spec.metric)) is not None
        and (epoch % step == 0 or epoch in (1, trial.best_epoch, trial.epoch))
    ]


def learning_curves(review: Review) -> Chart:
    spec, title, champion = review.spec, "Learning curves", review.champion
    trials = [trial for trial in review.state.trials.values() if trial.best_score is not None]
    if not trials:
        return Chart(title, "No trial has a score yet.")
    crowded = sum(trial.epoch for trial in trials) > _POINTS
    most = max(12, _POINTS // len(trials)) if crowded else _POINTS
    curves = {t.number: curve(spec, t, 2000 if t is champion else most) for t in trials}
    others = [trial for trial in trials if trial is not champion]
    pruned = [trial for trial in others if trial.ending == "pruned"]
    broken = [trial for trial in others if not trial.can_win]
    rest = [trial for trial in others if trial.can_win and trial.ending != "pruned"]
    groups = [
        ("pruned", pruned, MUTED, "x-thin"),
        ("diverged or failed", broken, ALARM, "x-thin"),
        ("not pruned" if pruned else "other trials", rest, ACCENT, "circle"),
    ]
    traces = [
        trace
        for name, group, colour, symbol in groups
        for trace in _bundle(spec, name, group, curves, colour, symbol)
    ]
    if champion:
        traces += _lone(spec, champion, curves[champion.number])

    bests = [trial.best_score for trial in trials if trial.best_score is not None]
    limit = score_limit(spec, bests)
    lasts = [points[-1][1] for points in curves.values()]
    shown = [min(bests, key=objective_of(spec).cost), limit, score_limit(spec, lasts)]
    every = sorted(
        (score for points in curves.values() for _, score in points), key=objective_of(spec).cost
    )
    shown.append(
        min(every[9 * len(every) // 10], score_limit(spec, every), key=objective_of(spec).cost)
    )
    if champion:  # Enough of its descent to see the shape.
        own = sorted((score for _, score in curves[champion.number]), key=objective_of(spec).cost)
        shown.append(score_limit(spec, own) if len(own) > 8 else own[-1])
    beyond = sum(
        objective_of(spec).cost(best) > max(map(objective_of(spec).cost, shown)) for best in bests
    )
    note = "A cross marks where a trial was pruned. " if pruned else ""
    if beyond:
        note += f"{counted(beyond, 'trial')} never came within this range; double-click to see all."
    note = note or "Drag to zoom; double-click to see all."
    layout = {"xaxis": _epoch_axis(trials, bool(pruned)), "yaxis": score_axis(spec, shown)}
    return Chart(title, note.strip(), figure(traces, 340, **layout))


def _epoch_axis(trials: list[Trial], pruned: bool) -> dict[str, Any]:
    """ASHA's rungs are evenly spaced on a log scale. Otherwise most curves would be stubs."""
    longest = max(trial.epoch for trial in trials)
    if pruned and longest > 20:
        return axis("epoch (log scale)", **log_ticks(1, longest, most=9))
    return axis("epoch", **({"dtick": 1} if longest <= 12 else {}))


def _bundle(
    spec: SearchSpec,
    name: str,
    trials: list[Trial],
    curves: dict[int, Curve],
    colour: str,
    symbol: str,
) -> list[Trace]:
    """Many curves as one trace with gaps, which draws far faster than a trace each."""
    if not trials:
        return []
    points = [
        (trial.number, *point)
        for trial in trials
        for point in [*curves[trial.number], (None, None)]
    ]
    lines = {
        "mode": "lines",
        "x": [epoch for _, epoch, _ in points],
        "y": [significant(score) for _, _, score in points],
        "customdata": [trial for trial, _, _ in points],
        "line": {"color": colour, "width": 1 if len(trials) < 100 else 0.5},
        "opacity": 0.6 if len(trials) < 100 else 0.45,
        "hovertemplate": "Trial %{customdata}, epoch %{x}: %{y:.4g}<extra></extra>",
        "showlegend": False,
    }
    cross = {"line": {"color": SOFT if colour == MUTED else colour, "width": 1.2}, "size": 6}
    ends = {
        "mode": "markers",
        "name": f"{name} ({len(trials):,})",
        "x": [curves[trial.number][-1][0] for trial in trials],
        "y": [significant(curves[trial.number][-1][1]) for trial in trials],
        "marker": {"color": colour, "symbol": symbol, "size": 4}
        | (cross if symbol == "x-thin" else {}),
        "opacity": 1 if len(trials) < 200 else 0.5,
        "hovertext": [hover(spec, trial) for trial in trials],
        "hoverinfo": "text",
    }
    return [trace | {"type": "scatter", "legendgroup": name} for trace in (lines, ends)]


def _lone(spec: SearchSpec, trial: Trial, points: Curve) -> list[Trace]:
    line = {
        "mode": "lines",
        "name": f"trial {trial.number}",
        "x": [epoch for epoch, _ in points],
        "y": [significant(score) for _, score in points],
        "line": {"color": LEADER, "width": 2.2},
        "hovertemplate": f"Trial {trial.number}, epoch %{{x}}: %{{y:.4g}}<extra></extra>",
        "legendrank": 1,
    }
    peak = {
        "mode": "markers",
        "x": [trial.best_epoch],
        "y": [trial.best_score],
        "marker": {"color": LEADER, "size": 10, "line": {"color": "white", "width": 1.5}},
        "hovertext": [hover(spec, trial)],
        "hoverinfo": "text",
        "showlegend": False,
    }
    return [trace | {"type": "scatter", "legendgroup": "winner"} for trace in (line, peak)]


def best_over_time(review: Review) -> Chart:
    spec, state, title = review.spec, review.state, "Best score against time"
    if not review.ranked:
        return Chart(title, "No trial has a score yet.")
    units = [(7200, 3600, "hours"), (180, 60, "minutes"), (0, 1, "seconds")]
    unit, unit_name = next((size, name) for least, size, name in units if state.seconds >= least)
    clock = review.timeline.clock
    steps: dict[float, float] = {}
    best = math.inf
    for at, cost in sorted(
        (at, objective_of(spec).cost(score))
        for trial in review.ranked
        for at, row in zip(trial.times, trial.history, strict=True)
        if (score := row.get(spec.metric)) is not None
    ):
        if cost < best:
            steps[clock[at] / unit] = objective_of(spec).cost(best := cost)
    end = state.seconds / unit
    bests = [trial.best_score or 0 for trial in review.ranked]
    dots = {
        "mode": "markers",
        "name": "each trial's best",
        "x": [significant(clock[t.times[t.best_epoch - 1]] / unit) for t in review.ranked],
        "y": list(map(significant, bests)),
        "marker": {"color": MUTED, "size": 6 if len(bests) < 200 else 4},
        "hovertext": [hover(spec, trial) for trial in review.ranked],
        "hoverinfo": "text",
    }
    stairs = {
        "mode": "lines",
        "name": "best so far",
        "x": [*map(significant, steps), end],
        "y": [*map(significant, steps.values()), bests[0]],
        "line": {"color": LEADER, "width": 2.2, "shape": "hv"},
        "hovertemplate": "Best so far: %{y:.4g}<extra></extra>",
        "legendrank": 1,
    }
    shown = [bests[0], score_limit(spec, bests if len(bests) > 2 else [*bests, *steps.values()])]
    lines, far = _baselines(review, shown, (min(steps), end))
    note = " ".join(far) or "Running time, without the pauses between runs."
    traces = [trace | {"type": "scatter"} for trace in (dots, *lines, stairs)]
    xaxis = axis(unit_name)
    return Chart(title, note, figure(traces, 340, xaxis=xaxis, yaxis=score_axis(spec, shown)))


def _baselines(
    review: Review, shown: list[float], span: tuple[float, float]
) -> tuple[list[Trace], list[str]]:
    """Their lines, and a sentence for each that would flatten the plot. Widens `shown`."""
    spec, exported = review.spec, review.state.exported
    best, limit = map(objective_of(spec).cost, shown)
    lines, far = [], []
    for at, (name, splits) in enumerate(exported.baselines.items() if exported else ()):
        if (score := splits["val"].get(spec.metric)) is None:
            continue
        off = (
            name == "trivial"
            and limit > best
            and objective_of(spec).cost(score) > best + 4 * (limit - best)
        )
        if off:
            far.append(f"The {name} baseline, {number(score)}, is off the scale.")
        else:
            shown.append(score)
        lines.append(
            {
                "mode": "lines",
                "name": escape(name),
                "showlegend": not off,
                "x": list(span),
                "y": [score, score],
                "line": {"color": (SOFT, SERIES[1])[at % 2], "width": 1.5, "dash": "dash"},
                "hovertemplate": f"{escape(name)}: %{{y:.4g}}<extra></extra>",
            }
        )
    return lines, far
