"""Charts of a search's course: learning curves, best score by time, time spent, finalists."""

import math
import statistics
from collections import defaultdict

from tuneyard.core.evaluation import LEVEL
from tuneyard.decisions.records import Row
from tuneyard.decisions.state import SearchState
from tuneyard.decisions.trial import Trial
from tuneyard.report import plotting as plot
from tuneyard.report.confirmation import Confirmation
from tuneyard.report.plotting import ACCENT, ALARM, LEADER, MUTED, SERIES, SOFT, Chart, Trace
from tuneyard.report.review import Review
from tuneyard.report.scales import log_ticks, score_axis, score_limit
from tuneyard.report.terminal import counted, duration, number
from tuneyard.report.verdict import evaluations_run, evaluations_saved, pruned_trials
from tuneyard.spec.search_spec import SearchSpec

_POINTS = 40_000
"""Of all curves together. Beyond that, long curves are thinned."""

Curve = list[tuple[float, float]]
Curves = dict[Trial, Curve]


def _curve(spec: SearchSpec, trial: Trial, most: int, start: int = 1) -> Curve:
    """About `most` of a trial's scores by epoch. The first, the best and the last are kept."""
    step = math.ceil((trial.epoch - start + 1) / most)
    return [
        (spec.true_epoch(at), score)
        for at, row in enumerate(trial.history[start - 1 :], start)
        if (score := row.get(spec.metric)) is not None
        and (at % step == 0 or at in (start, trial.best_epoch, trial.epoch))
    ]


def learning_curves(review: Review) -> Chart:
    spec, title, winner = review.spec, "Learning curves", review.best_trial
    trials = [trial for trial in review.state.trials.values() if trial.best_score is not None]
    if not trials:
        return Chart(title, "No trial has a score yet.")
    crowded = evaluations_run(review.state) > _POINTS
    most = max(12, _POINTS // len(trials)) if crowded else _POINTS
    # A copy's curve branches off its parent's. Only the winner's is drawn from the start.
    curves = {
        t: _curve(spec, t, 2000) if t is winner else _curve(spec, t, most, t.inherited or 1)
        for t in trials
    }
    cut = "replaced" if spec.pbt else "pruned"
    others = [trial for trial in trials if trial is not winner]
    pruned = [trial for trial in others if trial.ending == "pruned"]
    broken = [trial for trial in others if not trial.can_win]
    rest = [trial for trial in others if trial.can_win and trial.ending != "pruned"]
    groups = [
        (cut, pruned, MUTED, "x-thin"),
        ("diverged or failed", broken, ALARM, "x-thin"),
        (f"not {cut}" if pruned else "other trials", rest, ACCENT, "circle"),
    ]
    traces = []
    for name, group, colour, symbol in groups:
        if group:
            traces += _bundle(spec, name, {trial: curves[trial] for trial in group}, colour, symbol)
    if winner:
        traces += _winner_curve(spec, winner, curves[winner])

    objective = review.objective
    bests = [trial.best_score for trial in trials if trial.best_score is not None]
    lasts = [points[-1][1] for points in curves.values()]
    every = sorted((score for points in curves.values() for _, score in points), key=objective.cost)
    shown = [
        min(bests, key=objective.cost),
        score_limit(objective, bests),
        score_limit(objective, lasts),
        min(every[9 * len(every) // 10], score_limit(objective, every), key=objective.cost),
    ]
    if winner:  # Enough of its curve to see the shape.
        own = sorted((score for _, score in curves[winner]), key=objective.cost)
        shown.append(score_limit(objective, own) if len(own) > 8 else own[-1])
    beyond = sum(objective.cost(best) > max(map(objective.cost, shown)) for best in bests)
    note = f"A cross marks where a trial was {cut}. " if pruned else ""
    if beyond:
        note += f"{counted(beyond, 'trial')} never came within this range; double-click to see all."
    note = note or "Drag to zoom; double-click to see all."
    longest = spec.true_epoch(max(trial.epoch for trial in trials))
    epochs = plot.axis("epoch", **({"dtick": 1} if longest <= 12 and spec.evaluations == 1 else {}))
    if pruned and not spec.pbt and longest > 20:  # Or their curves would be too short to see.
        epochs = plot.axis("epoch (log scale)", **log_ticks(spec.true_epoch(1), longest, most=9))
    figure = plot.figure(traces, 340, xaxis=epochs, yaxis=score_axis(spec, shown))
    return Chart(title, note.strip(), figure)


def _bundle(spec: SearchSpec, name: str, curves: Curves, colour: str, symbol: str) -> list[Trace]:
    """Many curves as one trace with gaps, which draws far faster than a trace each."""
    points = [point for curve in curves.values() for point in [*curve, (None, None)]]
    numbers = [trial.number for trial, curve in curves.items() for _ in range(len(curve) + 1)]
    width, opacity = (1, 0.6) if len(curves) < 100 else (0.5, 0.45)
    tip, style = "Trial %{customdata}, epoch %{x}: %{y:.4g}", {"color": colour, "width": width}
    lines = plot.line(points, tip, style, customdata=numbers, opacity=opacity, showlegend=False)
    marker: Trace = {"color": colour, "symbol": symbol, "size": 4}
    if symbol == "x-thin":
        marker |= {"line": {"color": SOFT if colour == MUTED else colour, "width": 1.2}, "size": 6}
    lasts = [curve[-1] for curve in curves.values()]
    tips = [plot.hover(spec, trial) for trial in curves]
    opacity = 1 if len(curves) < 200 else 0.5
    ends = plot.dots(lasts, tips, marker, name=f"{name} ({len(curves):,})", opacity=opacity)
    return [trace | {"legendgroup": name} for trace in (lines, ends)]


def _winner_curve(spec: SearchSpec, trial: Trial, points: Curve) -> list[Trace]:
    name = f"trial {trial.number}" + (" and its ancestors" if trial.inherited else "")
    tip = f"Trial {trial.number}, epoch %{{x}}: %{{y:.4g}}"
    curve = plot.line(points, tip, {"color": LEADER, "width": 2.2}, name=name, legendrank=1)
    marker = {"color": LEADER, "size": 10, "line": {"color": "white", "width": 1.5}}
    best = (spec.true_epoch(trial.best_epoch), trial.best_score)
    peak = plot.dots([best], [plot.hover(spec, trial)], marker, showlegend=False)
    return [trace | {"legendgroup": "winner"} for trace in (curve, peak)]


def time_unit(seconds: float) -> tuple[int, str]:
    units = [(7200, 3600, "hours"), (180, 60, "minutes"), (0, 1, "seconds")]
    return next((size, name) for least, size, name in units if seconds >= least)


def best_so_far(review: Review) -> dict[float, float]:
    """Each new best score, by the search's running seconds."""
    steps, best, objective = dict[float, float](), None, review.objective
    returned = any(objective.metric in (trial.returned or ()) for trial in review.ranked)

    def candidates(trial: Trial) -> list[tuple[float, Row]]:
        """Its epochs that could have won. One fold is no rival of a returned mean."""
        if review.spec.rank == "best" and not returned:
            return [*zip(trial.times, trial.history, strict=True)][trial.inherited :]
        counts = review.state.standing(trial) >= review.state.standing(review.ranked[0])
        row = {**trial.best_metrics, "epoch": trial.best_epoch}  # With no metric, length ranks.
        return [(trial.times[trial.best_epoch - 1], row)] if counts else []

    for at, _, score in sorted(
        (at, objective.cost(score), score)
        for trial in review.ranked
        for at, row in candidates(trial)
        if (score := objective.score(row)) is not None
        and objective.excess(row) <= review.ranked[0].excess
    ):
        if objective.improves(score, best):
            steps[review.timeline.clock[at]] = best = score
    return steps


def staircase(review: Review, unit: int, tip: str | None = None, **style: str) -> Trace:
    """The best score so far, up to the search's end, against time in units of so many seconds."""
    steps = [*best_so_far(review).items(), (review.state.seconds, review.ranked[0].best_score)]
    points = [(at / unit, score) for at, score in steps]
    return plot.line(points, tip, {"width": 2.2, "shape": "hv", **style})


def best_over_time(review: Review) -> Chart:
    spec, state, title = review.spec, review.state, "Best score against time"
    if not review.ranked:
        return Chart(title, "No trial has a score yet.")
    (unit, unit_name), clock = time_unit(state.seconds), review.timeline.clock
    stairs = staircase(review, unit, "Best so far: %{y:.4g}", color=LEADER)
    stairs |= {"name": "best so far", "legendrank": 1}
    bests = [trial.best_score or 0 for trial in review.ranked]
    points = [(clock[t.times[t.best_epoch - 1]] / unit, t.best_score) for t in review.ranked]
    marker = {"color": MUTED, "size": 6 if len(bests) < 200 else 4}
    tips = [plot.hover(spec, trial) for trial in review.ranked]
    trials = plot.dots(points, tips, marker, name="each trial's best")
    scores = bests if len(bests) > 2 else [*bests, *best_so_far(review).values()]
    shown = [bests[0], score_limit(review.objective, scores)]
    lines, far = _baselines(review, shown, (stairs["x"][0], stairs["x"][-1]))
    note = " ".join(far) or "Running time, without the pauses between runs."
    layout: Trace = {"xaxis": plot.axis(unit_name), "yaxis": score_axis(spec, shown)}
    if moments := [clock[line.at] / unit for line in state.steering if line.stop != "search"]:
        mark = {"type": "line", "yref": "paper", "y0": 0, "y1": 1}
        style = {"color": ACCENT, "width": 1, "dash": "dot"}
        layout["shapes"] = [mark | {"x0": at, "x1": at, "line": style} for at in moments]
        note += " An upright line marks each time that it was steered."
    return Chart(title, note, plot.figure([trials, *lines, stairs], 340, **layout))


def _baselines(
    review: Review, shown: list[float], span: tuple[float, float]
) -> tuple[list[Trace], list[str]]:
    """The baselines' lines, and a sentence on each that is too far off. Others join `shown`."""
    spec, exported = review.spec, review.state.exported
    baselines = exported.baselines if exported else {}
    scores = {name: splits["val"].get(spec.metric) for name, splits in baselines.items()}
    shown += [score for name, score in scores.items() if name != "trivial" and score is not None]
    costs = sorted(map(review.objective.cost, shown))
    lines, far = [], []
    for at, (name, score) in enumerate(scores.items()):
        if score is None:
            continue
        if off := review.objective.cost(score) - costs[0] > 4 * (costs[-1] - costs[0]) > 0:
            far.append(f"The {name} baseline, {number(score)}, is off the scale.")
        else:
            shown.append(score)
        style = {"color": (SOFT, SERIES[1])[at % 2], "width": 1.5, "dash": "dash"}
        points, tip = [(end, score) for end in span], f"{plot.escape(name)}: %{{y:.4g}}"
        lines.append(plot.line(points, tip, style, name=plot.escape(name), showlegend=not off))
    return lines, far


def pareto_front(review: Review) -> Chart:
    """The first metric against the next objective, or else against the first limit."""
    spec, across = review.spec, review.objective.metrics[1]
    title = "The Pareto front" if spec.further_objectives else f"The score against {across}"
    if not (shown := [one for one in review.ranked if one.best_metrics.get(across) is not None]):
        return Chart(title, "No trial has a score yet.")
    front = [trial for trial in review.state.front() if trial in shown]
    groups = [
        ("other trials", [t for t in shown if not (t.excess or t in front)], MUTED, "circle"),
        ("outside the limits", [trial for trial in shown if trial.excess], MUTED, "x"),
        ("the front", front * bool(spec.further_objectives), ACCENT, "circle"),
        ("the winner", [trial for trial in shown if trial is review.best_trial], LEADER, "star"),
    ]
    traces = []
    for name, trials, colour, symbol in groups:
        if trials:
            points = [(trial.best_metrics[across], trial.best_score) for trial in trials]
            tips = [plot.hover(spec, trial) for trial in trials]
            marker = {"color": colour, "symbol": symbol, "size": 13 if symbol == "star" else 8}
            traces.append(plot.dots(points, tips, marker, name=name))
    bounds = [limit.bound for limit in review.objective.limits if limit.metric == across]
    rule = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "line": {"color": SOFT, "width": 1}}
    values = [trial.best_metrics[across] or 0 for trial in shown] + bounds
    low, high = min(values), max(values)
    scores = [trial.best_score or 0 for trial in shown]
    held = [min(scores, key=review.objective.cost), score_limit(review.objective, scores)]
    xaxis = plot.axis(across, **(log_ticks(low, high) if high > 20 * low > 0 else {}))
    yaxis = score_axis(spec, held + [trial.best_score or 0 for trial in front + shown[:1]])
    shapes = [rule | {"x0": bound, "x1": bound} for bound in bounds]
    note = "Each trial at its best epoch." + " The line is the limit." * bool(bounds)
    note += " No trial beats one of the front in every objective." * bool(spec.further_objectives)
    return Chart(title, note, plot.figure(traces, 340, xaxis=xaxis, yaxis=yaxis, shapes=shapes))


def time_spent(review: Review) -> Chart:
    state, timeline, title = review.state, review.timeline, "Where the time went"
    training: dict[str | None, float] = defaultdict(float)
    for trial in state.trials.values():
        training[trial.ending] += trial.seconds
    pruned, broken = training["pruned"], training["diverged"] + training["failed"]
    total, exporting = sum(training.values()), timeline.exporting
    cut = "replaced" if state.spec.pbt else "pruned"
    parts = [
        (f"training, not {cut}" if pruned else "training", total - pruned - broken, ACCENT),
        (f"training, {cut}", pruned, ACCENT),
        ("training, diverged or failed", broken, ALARM),
        ("starting up, saving", timeline.occupied - total, MUTED),
        ("export, test, baselines" if state.spec.code.family else "export", exporting, MUTED),
        ("confirmation", state.confirming_seconds, SERIES[1]),
    ]
    parts = [part for part in parts if part[1] > 1e-3]
    if not (parts and any(trial.epoch for trial in state.trials.values())):
        return Chart(title, "No epoch has been recorded.")
    names, seconds, colours = map(list, zip(*parts, strict=True))
    texts = [f"{each:.1f} s" if each < 9.95 else duration(each) for each in seconds]
    summed = f" Times are summed over {timeline.most_at_once} workers."
    note = _pruning(state) + (summed if timeline.most_at_once > 1 else "")
    return Chart(title, note, plot.bars(names, seconds, texts, colours))


def _pruning(state: SearchState) -> str:
    spec, trials = state.spec, list(state.trials.values())
    ran, saved, pruned = evaluations_run(state), evaluations_saved(state), pruned_trials(state)
    start = f"{counted(spec.true_epoch(ran), 'epoch')} ran"
    most = counted(spec.true_epoch(saved), "epoch")
    if spec.pbt:
        return f"{start}. Those that a copy inherited count once."
    if not pruned:
        return f"{start}, and no trial was pruned."
    start += f". Pruning {counted(len(pruned), 'trial')} saved"
    whole = [trial.epoch for trial in trials if trial.ending in ("stop", "patience", "done")]
    if spec.limited and all(length == spec.last_evaluation for length in whole):
        return f"{start} {most}, {saved / (ran + saved):.0%} of the work."
    usual = statistics.mean(whole or [max(trial.epoch for trial in trials)])
    likely = spec.true_epoch(round(sum(max(0, usual - trial.epoch) for trial in pruned)))
    if not spec.limited:
        return f"{start} about {counted(likely, 'epoch')}, if they had run as long as the others."
    return f"{start} up to {most}, or about {likely:,} if they had ended as early as the others."


def finalist_intervals(review: Review, confirmation: Confirmation) -> Chart:
    finalists, title = confirmation.finalists, "Finalists on fresh seeds"
    if not any(finalist.scores for finalist in finalists):
        return Chart(title, "No repeat has a score.")
    traces: list[Trace] = []
    name = f"mean and {LEVEL:.0%} interval" if confirmation.complete else "mean"
    for row, finalist in enumerate(finalists):
        if (mean := finalist.mean) is None:
            continue
        colour = LEADER if finalist is confirmation.leader else ACCENT
        point = plot.dots([(mean, row)], "Mean: %{x:.4g}", {"color": colour, "size": 10}, name=name)
        (low, high), rounded = finalist.interval or (mean, mean), point["x"][0]
        spread = {"array": [high - rounded], "arrayminus": [rounded - low]}
        bar = spread | {"color": colour, "thickness": 2, "width": 0}
        traces.append(point | {"showlegend": not traces, "error_x": bar})
    above = [(row - 0.25, finalist) for row, finalist in enumerate(finalists)]
    repeats = [(score, y) for y, finalist in above for score in finalist.scores]
    searched = [(review.state.trials[finalist.trial].best_score, y) for y, finalist in above]
    dot, diamond = {"color": MUTED, "size": 6}, {"color": SOFT, "size": 7, "symbol": "diamond-open"}
    traces.append(plot.dots(repeats, "One seed: %{x:.4g}", dot, name="one fresh seed"))
    traces.append(plot.dots(searched, "In the search: %{x:.4g}", diamond, name="in the search"))
    names = [f"trial {f.trial}{' (default)' if f.is_default else ''}" for f in finalists]
    better = "lower" if review.spec.mode == "min" else "higher"
    axes = {"xaxis": plot.axis(review.spec.metric), "yaxis": plot.named_axis(names)}
    note = f"Each setting retrained and scored on validation data; {better} is better."
    return Chart(title, note, plot.figure(traces, 90 + 40 * len(finalists), **axes), wide=True)
