"""The report's tables as rows of plain cells, and the finalists' intervals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tuneyard.core.domains import is_number, show
from tuneyard.report.plotting import (
    ACCENT,
    LEADER,
    MUTED,
    SOFT,
    Chart,
    Trace,
    axis,
    figure,
    rows_axis,
)
from tuneyard.report.review import Confirmation, Review
from tuneyard.report.terminal import number
from tuneyard.search.selection import LEVEL
from tuneyard.store.results import standings, trial_status

_LOWER_IS_BETTER = ("loss", "rmse", "mae")
_OTHER_METRICS = 2


@dataclass(frozen=True)
class Cell:
    text: str
    value: float | str | None = None
    """What it sorts by, if not by its text. An empty string sorts last."""
    best: bool = False


@dataclass(frozen=True)
class Row:
    cells: list[Cell]
    style: str = ""
    """`winner`, or a trial's state."""


@dataclass(frozen=True)
class Table:
    headings: list[str]
    rows: list[Row]
    words: Sequence[int] = (0,)
    """The columns that hold words, not numbers."""


def _score(value: float | None, best: bool = False) -> Cell:
    return Cell("–", "") if value is None else Cell(number(value), value, best)


def leaderboard(review: Review) -> Table:
    state, spec = review.state, review.spec
    reported = review.champion.best_metrics if review.champion else {}
    held_out = [name for name in reported if name.startswith("val_")] or list(reported)
    skipped = {spec.metric, *_means_over_targets(review, held_out)}
    others = [name for name in held_out if name not in skipped and "/" not in name]
    metrics = [spec.metric, *others[: _OTHER_METRICS if len(spec.searched) < 6 else 1]]
    digits = 1 if any(trial.seconds >= 10 for trial in state.trials.values()) else 2
    rows = []
    for rank, trial in enumerate(standings(state), 1):
        status = trial_status(state, trial, review.running)
        scores = trial.best_metrics if trial.can_win else {}
        values = [trial.config[name] for name in spec.searched]
        cells = [
            Cell(str(rank), rank) if trial.can_win else Cell("–", ""),
            Cell(str(trial.number)),
            Cell(status),
            *(_score(scores.get(name)) for name in metrics),
            *(Cell(show(value), value if is_number(value) else None) for value in values),
            Cell(f"{trial.best_epoch} of {trial.epoch}", trial.best_epoch)
            if trial.can_win
            else Cell(f"– of {trial.epoch}", ""),
            Cell(f"{trial.seconds:,.{digits}f}", round(trial.seconds, 3)),
        ]
        rows.append(Row(cells, "winner" if trial is review.champion else status))
    headings = ["rank", "trial", "state", *metrics, *spec.searched, "best epoch", "seconds"]
    return Table(headings, rows, words=(2,))


def validation_sets(review: Review) -> list[str]:
    """Their names, if there are several."""
    sets = list(review.spec.data.get("val") or ())
    return sets if len(sets) > 1 else []


def _means_over_targets(review: Review, names: list[str]) -> set[str]:
    """They mix different units, and so say little."""
    split = [name.partition("/") for name in names]
    sets = validation_sets(review)
    return {family for family, _, part in split if part and part not in sets}


def beside_baselines(review: Review) -> Table | None:
    """Each of the winner's scores, on validation and on test rows, beside each baseline's."""
    winner, export = review.state.winner, review.state.export
    if not (winner and export and export.baselines):
        return None
    models = {"winner": {"val": winner.best_metrics, "test": export.test or {}}} | export.baselines
    by_set = tuple(f"/{name}" for name in validation_sets(review))
    names = [name for name in models["winner"]["val"] if name.startswith("val_")]
    names = [name for name in names if not name.endswith(by_set)]
    means = _means_over_targets(review, names) - {review.spec.metric}
    splits = {"val": "validation"} | ({"test": "test"} if export.test else {})
    rows = []
    for split, title in splits.items():
        for at, name in enumerate(name for name in names if name not in means):
            short = name.removeprefix("val_")
            key = name if split == "val" else short
            scores = [model.get(split, {}).get(key) for model in models.values()]
            cells = [Cell("" if at else title), Cell(short), *_marked(short, scores)]
            rows.append(Row(cells))
    return Table(["", "", *models], rows, words=(0, 1))


def _marked(metric: str, scores: list[float | None]) -> list[Cell]:
    pick = min if metric.partition("/")[0] in _LOWER_IS_BETTER else max
    best = pick((score for score in scores if score is not None), default=None)
    return [_score(score, score == best) for score in scores]


def by_validation_set(review: Review) -> Table | None:
    """The winner on each validation set, with the baselines on the ranked metric."""
    winner, sets, export = review.state.winner, validation_sets(review), review.state.export
    if not (winner and sets):
        return None
    ours, ending = winner.best_metrics, f"/{sets[0]}"
    metrics = [name.removesuffix(ending) for name in ours if name.endswith(ending)]
    metrics = [name for name in metrics if all(f"{name}/{each}" in ours for each in sets)]
    if not metrics:
        return None
    metrics.sort(key=lambda name: not f"{review.spec.metric}/".startswith(f"{name}/"))
    columns: list[tuple[str, Mapping[str, float | None], str]] = [
        (name.removeprefix("val_"), ours, name) for name in metrics
    ]
    for name, splits in export.baselines.items() if export else ():
        columns.append((f"{name} {columns[0][0]}", splits["val"], metrics[0]))

    def row(title: str, suffix: str, style: str = "") -> Row:
        scores = (_score(source.get(name + suffix)) for _, source, name in columns)
        return Row([Cell(title), *scores], style)

    rows = [*(row(name, f"/{name}") for name in sets), row("mean", "", "total")]
    return Table(["set", *(heading for heading, *_ in columns)], rows)


def finalists(review: Review) -> Table | None:
    if (confirmation := review.confirmation) is None:
        return None
    rows, spec, leader = [], review.spec, confirmation.leader
    for finalist in confirmation.finalists:
        standing = "leader" if finalist is leader else "tied" if finalist.tied else "behind"
        lost = f", {finalist.lost} lost" if finalist.lost else ""
        cells = [
            Cell(f"{finalist.trial}{' (default)' if finalist.is_default else ''}"),
            Cell(standing if leader else "–"),
            _score(finalist.mean),
            Cell(" to ".join(map(number, finalist.interval or ())) or "–"),
            Cell(f"{len(finalist.scores)}{lost}"),
            _score(review.state.trials[finalist.trial].best_score),
            *(Cell(show(finalist.config[name])) for name in spec.searched),
        ]
        rows.append(Row(cells, "winner" if finalist is leader else ""))
    headings = ["trial", "standing", f"mean {spec.metric}", "interval", "seeds", "in the search"]
    return Table([*headings, *spec.searched], rows, words=(0, 1))


def finalist_intervals(review: Review, confirmation: Confirmation) -> Chart:
    finalists, title = confirmation.finalists, "Finalists on fresh seeds"
    if not any(finalist.scores for finalist in finalists):
        return Chart(title, "No repeat has a score.")
    rows = list(range(len(finalists)))
    searched: Trace = {
        "name": "in the search",
        "x": [review.state.trials[finalist.trial].best_score for finalist in finalists],
        "y": [row - 0.25 for row in rows],
        "marker": {"color": SOFT, "size": 7, "symbol": "diamond-open"},
        "hovertemplate": "In the search: %{x:.4g}<extra></extra>",
    }
    repeats: Trace = {
        "name": "one fresh seed",
        "x": [score for finalist in finalists for score in finalist.scores],
        "y": [row - 0.25 for row in rows for _ in finalists[row].scores],
        "marker": {"color": MUTED, "size": 6},
        "hovertemplate": "One seed: %{x:.4g}<extra></extra>",
    }
    means: list[Trace] = []
    for row, finalist in enumerate(finalists):
        if finalist.mean is None:
            continue
        colour = LEADER if finalist is confirmation.leader else ACCENT
        low, high = finalist.interval or (finalist.mean, finalist.mean)
        spread = {"array": [high - finalist.mean], "arrayminus": [finalist.mean - low]}
        means.append(
            {
                "name": f"mean and {LEVEL:.0%} interval" if confirmation.complete else "mean",
                "showlegend": not means,
                "x": [finalist.mean],
                "y": [row],
                "marker": {"color": colour, "size": 10},
                "error_x": spread | {"color": colour, "thickness": 2, "width": 0},
                "hovertemplate": "Mean: %{x:.4g}<extra></extra>",
            }
        )
    names = [f"trial {f.trial}{' (default)' if f.is_default else ''}" for f in finalists]
    better = "lower" if review.spec.mode == "min" else "higher"
    drawn = figure(
        [trace | {"type": "scatter", "mode": "markers"} for trace in (*means, repeats, searched)],
        90 + 40 * len(finalists),
        xaxis=axis(review.spec.metric),
        yaxis=rows_axis(names),
    )
    return Chart(
        title,
        f"Each setting retrained and scored on validation data; {better} is better.",
        drawn,
        wide=True,
    )
