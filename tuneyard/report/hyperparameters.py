"""How the hyperparameters bear on the score: parallel coordinates, and importance."""

import bisect
import importlib
import math
from typing import Any

from tuneyard.core.domains import identity, show
from tuneyard.report.plotting import (
    ACCENT,
    INK,
    LEADER,
    MUTED,
    SOFT,
    Chart,
    Scale,
    Trace,
    bars,
    escape,
    figure,
    hover,
    score_limit,
)
from tuneyard.report.review import Review
from tuneyard.report.terminal import number
from tuneyard.search.state import SearchState, Trial
from tuneyard.spec.search_spec import SearchSpec

_LEAST_TRIALS, _TRIALS_PER_SETTING, _ROUGH_BELOW = 10, 3, 40

Ticks = list[tuple[float, str]]


def parallel_coordinates(review: Review) -> Chart:
    """One line for each trial, through its settings to its score.

    They are ordinary lines. Plotly's `parcoords` needs WebGL, which remote desktops often lack,
    and has neither log axes nor hover text.
    """
    spec, ranked, title = review.spec, review.ranked, "Settings and scores"
    if not spec.searched:
        return Chart(title, "Every hyperparameter is fixed, so there is nothing to compare.")
    if len(ranked) < 2 or review.best_trial is None:
        return Chart(title, "It takes two trials with a score to compare settings.")
    scales = {
        name: Scale(spec.params[name], [trial.config[name] for trial in ranked])
        for name in spec.searched
    }
    scores = [trial.best_score or 0 for trial in ranked]
    best, worst = scores[0], score_limit(review.objective, scores)

    def places(trial: Trial) -> list[float]:
        merit = ((trial.best_score or 0) - worst) / (best - worst) if best != worst else 1
        settings = [scale.place(trial.config[name]) for name, scale in scales.items()]
        return [round(place, 3) for place in (*settings, max(0, merit))]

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
            traces.append(
                {
                    "mode": "lines",
                    "name": name,
                    "legendgroup": name,
                    "showlegend": at == 0,
                    "x": [*range(len(scales) + 1), None] * len(share),
                    "y": [place for trial in share for place in (*places(trial), None)],
                    "line": {"color": colour, "width": width},
                    "opacity": opacity,
                }
                | _hovering(review, share, len(scales))
            )

    axes = [[(r.place(value), show(value)) for value in r.ticks()] for r in scales.values()]
    cut = ("≥ " if spec.mode == "min" else "≤ ") if worst != scores[-1] else ""
    marks = [(0.0, cut + number(worst)), (0.5, number((best + worst) / 2))] if best != worst else []
    names = [*(escape(name, 22) for name in scales), f"<b>{escape(spec.metric, 22)}</b>"]
    layout = _frame(names, [*axes, [*marks, (1.0, number(best))]])
    note = "Parallel coordinates: one line for each trial, with the best score at the top right."
    return Chart(title, note, figure(traces, 380, **layout), wide=True)


def _hovering(review: Review, trials: list[Trial], settings: int) -> dict[str, Any]:
    """Only at the score axis: elsewhere many lines share a point."""
    texts = [text for t in trials for text in [*[""] * settings, hover(review.spec, t), ""]]
    return {"hovertext": texts, "hoverinfo": "text"}


def _frame(names: list[str], ticks: list[Ticks]) -> dict[str, Any]:
    last = len(names) - 1
    room = max(8, min(24, 130 // len(names)))
    labels = [
        {
            "x": at,
            "y": place,
            "text": escape(text, room),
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
    widest = max(min(len(text), room) for _, text in ticks[0])
    return {
        "xaxis": {
            "tickvals": list(range(len(names))),
            "ticktext": names,
            "tickfont": {"color": INK},
            "range": [-0.01, last + 0.01],
            "showgrid": False,
            "fixedrange": True,
        },
        "yaxis": {"visible": False, "range": [-0.04, 1.04], "fixedrange": True},
        "margin": {"l": max(48, 14 + 7 * widest), "r": 84, "t": 8, "b": 8},
        "legend": {
            "orientation": "h",
            "traceorder": "reversed",
            "x": 0,
            "y": 1.02,
            "yanchor": "bottom",
        },
        "annotations": labels,
        "shapes": [rule | {"x0": at, "x1": at} for at in range(len(names))],
    }


def preload(state: SearchState) -> None:
    """Imports scikit-learn for fANOVA, which takes a second, if there are trials enough for it."""
    if len(state.trials) >= _LEAST_TRIALS:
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
    varied = [name for name in spec.searched if len({identity(t.config[name]) for t in ended}) > 1]
    needed = max(_LEAST_TRIALS, _TRIALS_PER_SETTING * len(spec.searched))
    if len(spec.searched) < 2:
        return _left_out("it compares two or more hyperparameters")
    if scored < needed:
        return _left_out(
            f"with {len(spec.searched)} hyperparameters it needs {needed} scored trials, and "
            f"there {'is' if scored == 1 else 'are'} {scored}"
        )
    if len(varied) < 2:
        return _left_out("the trials differ in one setting only")
    if costs[0] == costs[-1]:
        return _left_out("every trial has the same score")
    # Trials that tie share a rank, or their order would count.
    ranks = [(bisect.bisect_left(costs, c) + bisect.bisect_right(costs, c)) / 2 for c in costs]
    shares = _shares(spec, ended, ranks, varied)
    rough = " With so few, it is only a hint." if scored < _ROUGH_BELOW else ""
    return Chart(
        "Importance",
        f"Each setting's share in explaining how the {len(ended):,} trials rank (fANOVA).{rough}",
        bars(
            [escape(name, 28) for name in shares],
            list(shares.values()),
            [f"{share:.0%}" for share in shares.values()],
        ),
    )


def _left_out(reason: str) -> Chart:
    return Chart("Importance", f"Importance is left out: {reason}.")


def _shares(
    spec: SearchSpec, trials: list[Trial], ranks: list[float], names: list[str]
) -> dict[str, float]:
    """They add up to 1, and the largest comes first."""
    import optuna

    from tuneyard.search.tpe import coordinate, distribution

    within = {name: distribution(spec.params[name]) for name in names}
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler())
    study.add_trials(
        optuna.trial.create_trial(
            value=rank,
            params={n: coordinate(spec.params[n], within[n], trial.config[n]) for n in names},
            distributions=within,
        )
        for rank, trial in zip(ranks, trials, strict=True)
    )
    # Its time grows with the leaves, which by default grow with the trials.
    evaluator = optuna.importance.FanovaImportanceEvaluator(n_trees=16, max_depth=5, seed=0)
    shares = optuna.importance.get_param_importances(study, evaluator=evaluator, params=names)
    return {name: float(share) for name, share in shares.items()}
