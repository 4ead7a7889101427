"""Several searches side by side: their results, what differed, and whether they compare."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from tuneyard.core.domains import identity, show
from tuneyard.core.flags import LIMITS, SearchFlags
from tuneyard.report.curves import best_so_far, staircase, time_unit
from tuneyard.report.evidence import on_ranked_metric
from tuneyard.report.plotting import Chart, axis, escape, figure, page_of_charts
from tuneyard.report.review import Review, data_name
from tuneyard.report.scales import score_axis, score_limit
from tuneyard.report.tables import Cell, Row, Table
from tuneyard.report.terminal import duration, number
from tuneyard.report.verdict import exported_score, winning_settings
from tuneyard.spec.search_spec import SearchSpec
from tuneyard.store.results import best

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
    split = {
        name: usual if data.get(name) is None else data[name] for name, usual in _SPLIT.items()
    }
    weights = None if data.get("plain_scores") else data.get("sample_weight") or None
    winner = review.state.winner
    return {
        "data": [spec.fingerprint, data.get("target"), data.get("positive"), weights],
        "task": "val_rmse" in winner.best_metrics if winner and data else None,
        "split": split
        | {"seed": spec.seed if seeded else None, "rule": [spec.split, spec.found_split.copies]},
        "metric": [spec.metric, spec.mode],
    }


@dataclass(frozen=True)
class Comparison:
    reviews: Sequence[Review]

    @cached_property
    def names(self) -> list[str]:
        short = [review.folder.path.name for review in self.reviews]
        return short if len(set(short)) == len(short) else [str(r.folder) for r in self.reviews]

    @cached_property
    def obstacles(self) -> list[str]:
        """Which of the data, the task, the split and the metric differ."""
        bases = [*map(_basis, self.reviews)]
        known = {n: {identity(one[n]) for one in bases if one[n] is not None} for n in bases[0]}
        return [name for name, values in known.items() if len(values) > 1]

    @cached_property
    def differences(self) -> dict[str, list[str | None]]:
        rows = _aligned([_set_up(review.spec) for review in self.reviews])
        return {name: values for name, values in rows.items() if len(set(values)) > 1}

    @property
    def verdict(self) -> str:
        if self.obstacles:
            differ = " and ".join(f"the {name}" for name in self.obstacles)
            return f"These scores cannot be compared: the searches differ in {differ}."
        scores = {
            name: score
            for name, review in zip(self.names, self.reviews, strict=True)
            if (score := exported_score(review.state)) is not None
        }
        if not scores:
            return "None of these searches has a score yet."
        first = self.reviews[0]
        top = min(scores.values(), key=first.objective.cost)
        leaders = [name for name, score in scores.items() if score == top]
        has = "has" if len(leaders) == 1 else "share"
        said = f"{' and '.join(leaders)} {has} the best {first.spec.metric}, {number(top)}."
        for name, review in zip(self.names, self.reviews, strict=True):
            if (winner := review.state.winner) and winner.excess:
                said += f" The winner of {name} is outside its limits."
        if not first.spec.fingerprint:
            said += " Your own code reads the data, so make sure that all used the same rows."
        return said

    def tables(self) -> dict[str, Table]:
        """The tables by their titles."""
        configs = [winning_settings(review.state) for review in self.reviews]
        found = {
            "Results": _aligned([*map(_results, self.reviews)]),
            "The winners' settings": _aligned(configs),
            "What differed in the set-up": self.differences,
        }
        return {
            title: Table(
                ["", *self.names],
                [Row([Cell(n), *(Cell(one or "-") for one in row)]) for n, row in rows.items()],
                words=range(len(self.names) + 1),
            )
            for title, rows in found.items()
            if rows
        }

    def chart(self) -> Chart:
        title, first = "Best score against time", self.reviews[0]
        named = dict(zip(self.names, self.reviews, strict=True))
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
            "searches": [*map(_as_json, self.reviews)],
        }


def _aligned(columns: Sequence[Mapping[str, str]]) -> dict[str, list[str | None]]:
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
    for split, name in {"val": spec.metric, "test": f"test {spec.metric}"}.items():
        if scored := on_ranked_metric(state, split):
            found[name := name.replace("test val_", "test ")] = number(scored[0])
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
