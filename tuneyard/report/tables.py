"""A search's tables as rows of plain cells. The terminal, the report and the app draw them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tuneyard.core.domains import is_number
from tuneyard.core.evaluation import LEVEL, StoredScores
from tuneyard.decisions.state import SearchState
from tuneyard.decisions.trial import Trial
from tuneyard.report.confirmation import Confirmation
from tuneyard.report.evidence import span
from tuneyard.report.review import has_metric, lineage, shown_status
from tuneyard.report.terminal import ago, shown_score
from tuneyard.spec.search_spec import SearchSpec, known_mode
from tuneyard.store.listing import Entry
from tuneyard.store.results import best as best_of
from tuneyard.store.results import exported_scores, standings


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
    caption: str | None = None


_ABSENT = Cell("-", "")


def _score(value: float | None, best: bool = False, metric: str = "") -> Cell:
    return Cell(shown_score(metric, value), "" if value is None else value, best)


def _settings(spec: SearchSpec, config: Mapping[str, object], names: Iterable[str]) -> list[Cell]:
    return [_setting(spec, n, config[n]) if n in config else _ABSENT for n in names]


def _setting(spec: SearchSpec, name: str, value: Any) -> Cell:
    return Cell(spec.show(name, value), value if is_number(value) else None)


def searches(entries: Iterable[Entry]) -> Table:
    rows = []
    for entry in entries:
        score = f"{entry.metric} {shown_score(entry.metric, entry.score)}"
        texts = [entry.folder, entry.owner or "-", entry.state, entry.progress]
        texts += ["-" if entry.score is None else score, ago(entry.changed_at)]
        rows.append(Row([*map(Cell, texts)], entry.state))
    return Table(["search", "owner", "state", "trials", "best", "changed"], rows, (0, 1, 2, 4, 5))


def leaderboard(state: SearchState, running: bool, limit: int | None = None) -> Table:
    """With a `limit`, it is for a terminal: the first trials, and only the essential columns."""
    spec, trials = state.spec, standings(state)[:limit]
    best = state.trials[state.winner.number] if state.winner else None
    metrics = _leaderboard_metrics(state, best, essential=bool(limit))
    digits = 1 if any(trial.seconds >= 10 for trial in state.trials.values()) else 2
    # Each family's settings have columns that are empty for the others, too many for a terminal.
    folded = bool(limit and spec.only_if and len(spec.searched) > 8)
    named = [name for name in spec.searched if not (folded and name in spec.only_if)]
    rows = []
    for rank, trial in enumerate(trials, 1):
        status = shown_status(state, trial, running)
        scores = trial.best_metrics | {spec.metric: trial.best_score} if trial.can_win else {}
        parent = Cell(str(trial.parent), trial.parent) if trial.inherited else _ABSENT
        epoch = spec.true_epoch(trial.best_epoch) if trial.can_win else ""
        cells = [
            Cell(str(rank), rank) if trial.can_win else _ABSENT,
            Cell(str(trial.number)),
            Cell(f"{status}, outside" if trial.excess and trial.can_win else status),
            *(_score(scores.get(name), metric=name) for name in metrics),
            *_settings(spec, trial.config, named),
            *([Cell(_conditional(spec, trial.config))] if folded else []),
            *([parent] if spec.pbt else []),
            Cell(f"{epoch or '-'} of {spec.true_epoch(trial.epoch)}", epoch),
            Cell(f"{trial.seconds:,.{digits}f}", round(trial.seconds, 3)),
        ]
        rows.append(Row(cells, "winner" if trial is best else status))
    headings = ["rank", "trial", "state", *metrics, *named]
    headings += ["settings"] if folded else []
    headings += ["copy of"] if spec.pbt else []
    headings += ["best epoch" if spec.rank == "best" else "epoch", "seconds"]
    if not limit:
        return Table(headings, rows, words=(2,))
    narrow = [Row(row.cells[1:-1], row.style) for row in rows]  # Without the rank and the seconds.
    words = (0, 1, 2 + len(metrics) + len(named)) if folded else (0, 1)
    more = len(state.trials) - len(rows)
    return Table(headings[1:-1], narrow, words, f"and {more} more" if more else None)


def _leaderboard_metrics(state: SearchState, best: Trial | None, essential: bool) -> list[str]:
    """Those that rank, a few more that the winner reported, and what the model costs."""
    spec, ranked = state.spec, state.objective.metrics
    reported = best.best_metrics if best else {}
    held_out = [name for name in reported if name.startswith("val_")] or list(reported)
    skipped = {*ranked, *_means_over_targets(spec, held_out)}
    others = [name for name in held_out if name not in skipped and "/" not in name]
    room = 0 if essential and has_metric(spec) else 2 if len(spec.searched) < 6 else 1
    costs = [name for name in ("parameters", "rows_per_second") if name in reported]
    return [*dict.fromkeys([*ranked, *others[:room], *(costs if spec.code.family else ())])]


def _conditional(spec: SearchSpec, config: Mapping[str, Any]) -> str:
    """The first few of the searched settings that only some trials have."""
    names = [name for name in spec.searched if name in spec.only_if and name in config]
    return spec.show_config(config, names[:2]) + ", ..." * (len(names) > 2)


def pareto(state: SearchState) -> Table | None:
    """The front, with the checkpoint of each trial that keeps one."""
    if not (state.spec.further_objectives and (front := state.front())):
        return None
    metrics, winner = state.objective.metrics, state.winner
    kept = {one.key: one.checkpoints[-1].name for one in state.kept() if one.checkpoints}
    rows = []
    for trial in front:
        scores = [_score(trial.best_metrics.get(name), metric=name) for name in metrics]
        cells = [Cell(str(trial.number)), *scores, Cell(kept.get(trial.key, "not kept"))]
        rows.append(Row(cells, "winner" if winner and trial.number == winner.number else ""))
    return Table(["trial", *metrics, "in checkpoints/"], rows, words=(0, len(metrics) + 1))


def ancestry(state: SearchState) -> Table | None:
    """Under PBT: each trial that trained the winner's weights, with its score as it handed over."""
    spec, line = state.spec, lineage(state)
    if not (spec.pbt and line):
        return None
    rows = []
    for trial, epochs in line:
        trained = f"{epochs[0]} to {epochs[-1]}" if epochs[1:] else str(epochs[0])
        score = _score(line[-1][0].history[epochs[-1] - 1].get(spec.metric))
        settings = _settings(spec, trial.config, spec.pbt.mutations)
        cells = [Cell(str(trial.number)), Cell(trained), score, *settings]
        rows.append(Row(cells, "winner" if trial is state.winner else ""))
    return Table(["trial", "epochs", spec.metric, *spec.pbt.mutations], rows, words=(0, 1))


def validation_sets(spec: SearchSpec) -> list[str]:
    """The names of the validation sets, if there are several."""
    sets = list(spec.data.get("val") or ())
    return sets if len(sets) > 1 else []


def _means_over_targets(spec: SearchSpec, names: list[str]) -> set[str]:
    """The metrics that average several targets. They mix units, so the tables leave them out."""
    split = [name.partition("/") for name in names]
    sets = validation_sets(spec)
    return {metric for metric, _, part in split if part and part not in sets}


def beside_baselines(state: SearchState) -> Table | None:
    """Each of the winner's scores, on validation and on test rows, beside each baseline's."""
    winner, export = best_of(state), state.export
    if not (winner and export and export.baselines):
        return None
    own: dict[str, StoredScores] = {"val": winner.metrics, "test": export.test or {}}
    models = {"winner": own} | export.baselines
    if export.ensemble:
        models = {"ensemble": exported_scores(state)} | models
    by_set = tuple(f"/{name}" for name in validation_sets(state.spec))
    names = [name for name in models["winner"]["val"] if name.startswith("val_")]
    names += [f"val_{name}" for name in export.test or ()]  # Texts are scored on one split only.
    names = [name for name in dict.fromkeys(names) if not name.endswith(by_set)]
    means = _means_over_targets(state.spec, names) - {state.spec.metric}
    splits = {"val": "validation"} | ({"test": "test"} if export.test else {})
    if export.new_entities:  # The first column has the intervals.
        next(iter(models.values()))["new"] = export.new_entities
        splits["new"] = f"new {state.spec.found_split.entity}"
    intervals = {
        "test": export.intervals.get(next(iter(models))),
        "new": export.intervals.get("new_entities"),
    }
    headings, rows = ["", "", *models], []
    if with_intervals := any(intervals.values()):
        headings.insert(3, f"{LEVEL:.0%} interval")
    for split, title in splits.items():
        shown = [n for n in names if n not in means and (split != "val" or n in winner.metrics)]
        for at, name in enumerate(shown):
            short = name.removeprefix("val_")
            key = name if split == "val" else short
            scores = [model.get(split, {}).get(key) for model in models.values()]
            mode = state.spec.mode if name == state.spec.metric else known_mode(name)
            cells = [Cell("" if at else title), Cell(short), *bold_best(mode, scores)]
            if with_intervals:
                known = intervals.get(split)
                cells.insert(3, Cell(span(known.get(short)) if known else ""))
            rows.append(Row(cells))
    return Table(headings, rows, words=(0, 1))


def bold_best(mode: str | None, scores: list[float | None]) -> list[Cell]:
    if not mode:
        return [_score(score) for score in scores]
    pick = min if mode == "min" else max
    best = pick((score for score in scores if score is not None), default=None)
    return [_score(score, score == best) for score in scores]


def by_validation_set(state: SearchState) -> Table | None:
    """The winner on each validation set, with the baselines on the ranked metric."""
    winner, sets, export = best_of(state), validation_sets(state.spec), state.export
    if not (winner and sets):
        return None
    ours, ending = winner.metrics, f"/{sets[0]}"
    metrics = [name.removesuffix(ending) for name in ours if name.endswith(ending)]
    metrics = [name for name in metrics if all(f"{name}/{each}" in ours for each in sets)]
    if not metrics:
        return None
    metrics.sort(key=lambda name: not f"{state.spec.metric}/".startswith(f"{name}/"))
    headings = [name.removeprefix("val_") for name in metrics]
    baselines = export.baselines if export else {}
    rows = []
    for title, suffix in [*((name, f"/{name}") for name in sets), ("mean", "")]:
        scores = [ours.get(name + suffix) for name in metrics]
        scores += [splits["val"].get(metrics[0] + suffix) for splits in baselines.values()]
        rows.append(Row([Cell(title), *map(_score, scores)], "" if suffix else "total"))
    return Table(["set", *headings, *(f"{name} {headings[0]}" for name in baselines)], rows)


def finalists(state: SearchState, confirmation: Confirmation) -> Table:
    rows, spec, leader = [], state.spec, confirmation.leader
    for finalist in confirmation.finalists:
        standing = "leader" if finalist is leader else "tied" if finalist.tied else "behind"
        lost = f", {finalist.lost} lost" if finalist.lost else ""
        cells = [
            Cell(f"{finalist.trial}{' (default)' if finalist.is_default else ''}"),
            Cell(standing if leader else "-"),
            _score(finalist.mean),
            Cell(span(finalist.interval)),
            Cell(f"{len(finalist.scores)}{lost}"),
            _score(state.trials[finalist.trial].best_score),
            *_settings(spec, finalist.config, spec.searched),
        ]
        rows.append(Row(cells, "winner" if finalist is leader else ""))
    scores = [f"mean {spec.metric}", f"{LEVEL:.0%} interval", "seeds", "in the search"]
    return Table(["trial", "standing", *scores, *spec.searched], rows, words=(0, 1))
