"""Several searches side by side: their results, what differed, and whether they compare."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from tuneyard.core.domains import identity, show
from tuneyard.core.flags import LIMITS, SearchFlags
from tuneyard.report.curves import best_so_far, staircase, time_unit
from tuneyard.report.evidence import on_ranked_metric
from tuneyard.report.plotting import Chart, axis, escape, figure, page_of_charts
from tuneyard.report.review import Review
from tuneyard.report.scales import score_axis, score_limit
from tuneyard.report.tables import Cell, Row, Table
from tuneyard.report.terminal import duration, number
from tuneyard.report.verdict import winning_settings
from tuneyard.report.written import named_text_scores, text_scores
from tuneyard.spec.search_spec import SearchSpec
from tuneyard.store.results import best, data_name, exported_score

_SET_UP = (*SearchFlags.model_fields, *LIMITS, "cpu", "gpu", "concurrency")
_SPLIT = {"dataset_size": None, "val_size": 0.1, "test_size": 0.1, "cv": 1}
"""The flags that size the parts of the data, with their defaults."""


def _set_up(spec: SearchSpec) -> dict[str, str]:
    flags = {"space": spec.space} | spec.data | {name: spec.flag(name) for name in _SET_UP}
    flags |= {"found_split": None, "split": spec.split} if spec.data else {}
    shown = {name: show(value) for name, value in flags.items() if value not in (None, [], {})}
    return shown | {f"{name} searched": str(domain) for name, domain in spec.in_use.items()}


def _basis(review: Review) -> dict[str, Any]:
    """What two searches must share for their scores to compare. None is not known."""
    spec, data = review.spec, review.spec.data
    given = bool(data.get("val"))
    by_time = spec.split.startswith("time:")
    seeded = data and (data.get("dataset_size") or not (given or by_time))
    sizes = _SPLIT | {name: data[name] for name in _SPLIT if data.get(name) is not None}
    rule = [spec.split, spec.found_split.copies]
    weights = None if data.get("plain_scores") else data.get("sample_weight") or None
    winner = review.state.winner
    return {
        "data": [spec.fingerprint, data.get("target"), data.get("positive"), weights],
        "task": "val_rmse" in winner.best_metrics if winner and data else None,
        "split": sizes | {"seed": spec.seed if seeded else None, "rule": rule},
        "metric": [spec.metric, spec.mode],
    }


class Comparison:
    def __init__(self, reviews: Sequence[Review]) -> None:
        names = [review.folder.path.name for review in reviews]
        if len(set(names)) < len(names):
            names = [str(review.folder) for review in reviews]
        self.reviews, self._first = dict(zip(names, reviews, strict=True)), reviews[0]
        bases = _aligned([*map(_basis, reviews)])
        known = {n: {identity(one) for one in row if one is not None} for n, row in bases.items()}
        self.obstacles = [name for name, values in known.items() if len(values) > 1]
        """Which of the data, the task, the split and the metric differ."""
        set_ups = _aligned([_set_up(review.spec) for review in reviews])
        self.differences = {name: row for name, row in set_ups.items() if len(set(row)) > 1}
        family, models = self._first.spec.code.family, {"model_name_or_path", "preprocessor"}
        self._tokens_differ = bool(family and family.writes and models & self.differences.keys())

    @property
    def verdict(self) -> str:
        if self.obstacles:
            differ = " and ".join(f"the {name}" for name in self.obstacles)
            return f"These scores cannot be compared: the searches differ in {differ}."
        exported = {name: exported_score(review.state) for name, review in self.reviews.items()}
        metric, cost, said = self._first.spec.metric, self._first.objective.cost, ""
        if self._tokens_differ:
            said = "A loss per token does not compare between pretrained models. "
            texts = {name: text_scores(one.state, "chrf") for name, one in self.reviews.items()}
            metric, exported = "chrf", {name: one[1] for name, one in texts.items() if one}
        scores = {name: score for name, score in exported.items() if score is not None}
        if not scores:
            return f"{said}None of these searches has a {'chrf' if said else 'score'} yet."
        top = max(scores.values()) if self._tokens_differ else min(scores.values(), key=cost)
        leaders = [name for name, score in scores.items() if score == top]
        has = "has" if len(leaders) == 1 else "share"
        said += f"{' and '.join(leaders)} {has} the best {metric}, {number(top)}."
        for name, review in self.reviews.items():
            if (winner := review.state.winner) and winner.excess:
                said += f" The winner of {name} is outside its limits."
        if not self._first.spec.fingerprint:
            said += " Your own code reads the data, so make sure that all used the same rows."
        return said

    def tables(self) -> dict[str, Table]:
        """The tables by their titles."""
        reviews, tables = self.reviews.values(), {}
        found = {
            "Results": _aligned([*map(_results, reviews)]),
            "The winners' settings": _aligned([winning_settings(one.state) for one in reviews]),
            "What differed in the set-up": self.differences,
        }
        for title, values in found.items():
            rows = [Row([Cell(n), *(Cell(one or "-") for one in row)]) for n, row in values.items()]
            tables[title] = Table(["", *self.reviews], rows, words=range(len(reviews) + 1))
        return {title: table for title, table in tables.items() if table.rows}

    def chart(self) -> Chart:
        title, first, named = "Best score against time", self._first, self.reviews
        others = [name for name, review in named.items() if review.spec.metric != first.spec.metric]
        curves = {n: best_so_far(r) for n, r in named.items() if r.ranked and n not in others}
        if not curves:
            return Chart(title, "No trial has a score yet.")
        unit, unit_name = time_unit(max(named[name].state.seconds for name in curves))
        traces = [
            staircase(named[name], unit) | {"name": escape(name, 60), "showlegend": True}
            for name in curves
        ]
        scores = [[*steps.values()] for steps in curves.values()]
        shown = [*(own[-1] for own in scores), score_limit(first.objective, sum(scores, []))]
        note = "Each search's best single trial, by its running time."
        note += f" Left out for another metric: {', '.join(others)}." * bool(others)
        layout = {"xaxis": axis(unit_name), "yaxis": score_axis(first.spec, shown)}
        return Chart(title, note, figure(traces, 360, **layout), wide=True)

    def page(self) -> str:
        charts = {"progress": self.chart()}
        return page_of_charts("Comparison", "comparison.html", charts, comparison=self)

    def as_json(self) -> dict[str, Any]:
        return {
            "comparable": not self.obstacles,
            "differ_in": self.obstacles,
            "verdict": self.verdict,
            "differences": self.differences,
            "searches": [*map(_as_json, self.reviews.values())],
        }


def _aligned(columns: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    return {name: [one.get(name) for one in columns] for column in columns for name in column}


def _results(review: Review) -> dict[str, str]:
    state, spec = review.state, review.spec
    found = {"state": review.status, "space": spec.space}
    if source := data_name(spec):
        found["data"] = source
    found |= {"trials": f"{len(state.trials):,}", "time": duration(state.seconds)}
    if winner := state.winner:
        blend = state.ensemble
        found["winner"] = f"an ensemble of {len(blend.members)}" if blend else winner.name
        found["winner"] += ", outside the limits" * bool(winner.excess)
        found |= {name: number(winner.best_metrics.get(name)) for name in state.objective.metrics}
    names = {"val": spec.metric, "test": f"test {spec.metric.removeprefix('val_')}"}
    scores = {name: on_ranked_metric(state, split) for split, name in names.items()}
    for name, scored in (scores | named_text_scores(state)).items():
        if scored:
            found[name] = number(scored[0])
            found |= {f"{name}, {one} baseline": number(x) for one, x in scored[1].items()}
    return found


def _as_json(review: Review) -> dict[str, Any]:
    state, spec, winner = review.state, review.spec, best(review.state)
    return {
        "folder": str(review.folder.path),
        "state": review.status,
        "space": spec.space,
        "metric": spec.metric,
        "mode": spec.mode,
        "trials": len(state.trials),
        "seconds": state.seconds,
        "score": exported_score(state),
        "best": winner and asdict(winner),
        "ensemble": state.ensemble and state.ensemble.model_dump(),
        "baselines": state.exported.baselines if state.exported else {},
        "best_so_far": [*best_so_far(review).items()],
    }
