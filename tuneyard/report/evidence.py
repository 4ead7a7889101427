"""What the held-out rows show of the export: its test score, and how the baselines compare."""

from tuneyard.core.evaluation import LEVEL
from tuneyard.decisions.state import SearchState
from tuneyard.report.terminal import counted, number
from tuneyard.report.written import text_scores
from tuneyard.spec.search_spec import SearchSpec, known_mode

_ROWS = {"val": "validation", "test": "test"}
_IN_WORDS = {
    "nearest prompt": "Copying the response of the nearest training prompt",
    "untuned model": "The untuned model",
}


def on_ranked_metric(state: SearchState, split: str) -> tuple[float, dict[str, float]] | None:
    """The exported score on the `val` or `test` rows, and each baseline's, the strongest first."""
    metric, winner, export = state.spec.metric, state.winner, state.export
    if not (winner and export) or (split == "test" and not metric.startswith("val_")):
        return None
    name = metric if split == "val" else metric.removeprefix("val_")
    ours = winner.best_score if split == "val" else (export.test or {}).get(name)
    if blend := export.ensemble:
        ours = (blend.metrics if split == "val" else blend.test or {}).get(name)
    scores = {one: splits.get(split, {}).get(name) for one, splits in export.baselines.items()}
    theirs = [(baseline, score) for baseline, score in scores.items() if score is not None]
    theirs.sort(key=lambda named: state.objective.cost(named[1]))
    return None if ours is None else (ours, dict(theirs))


def span(interval: tuple[float, float] | None) -> str:
    return " to ".join(map(number, interval or ())) or "-"


def within(interval: tuple[float, float] | None) -> str:
    """The brackets that follow a score, if it has an interval."""
    return f" ({LEVEL:.0%} interval {span(interval)})" if interval else ""


def _judged_metric(state: SearchState) -> str:
    """The ranked metric as the test rows name it, or else the loss."""
    name, known = state.spec.metric.removeprefix("val_"), state.export and state.export.test
    names = [name, name.partition("/")[0]] if state.spec.metric.startswith("val_") else []
    return next((one for one in names if not known or one in known), "loss")


def _lead(state: SearchState, baseline: str, split: str, metric: str) -> tuple[float, float] | None:
    """The interval of the export's lead. Positive is better, whatever the mode."""
    leads = state.export.leads if state.export else {}
    if (ends := leads.get(baseline, {}).get(split, {}).get(metric)) is None:
        return None
    is_ranked = state.spec.metric.partition("/")[0] == f"val_{metric}".partition("/")[0]
    mode = state.spec.mode if is_ranked else known_mode(f"val_{metric}")
    return ends if mode == "max" else (-ends[1], -ends[0])


def _is_ahead(state: SearchState, baseline: str, split: str, metric: str) -> bool:
    return (_lead(state, baseline, split, metric) or (0, 0))[0] > 0


def _deciding_rows(state: SearchState) -> tuple[str, str]:
    """The test rows if there are any, else the validation rows: as a key, and in words."""
    split = "test" if state.export and state.export.test else "val"
    return split, counted(state.spec.rows.get(f"{split}_rows") or 0, f"{_ROWS[split]} row")


def guessing(state: SearchState) -> list[str]:
    """A sentence if the export is not shown to beat the baseline that ignores its inputs.

    A rare class can leave accuracy where it was, so a lead in the loss counts too. So does a wide
    lead on the validation rows, which are often many more, unless the test rows speak against it.
    """
    if not ((export := state.export) and "trivial" in export.leads) or export.has_learnt:
        return []
    split, rows = _deciding_rows(state)
    for metric in {_judged_metric(state), "loss"}:
        contradicted = (_lead(state, "trivial", "test", metric) or (0, 0))[1] < 0
        if any(_is_ahead(state, "trivial", one, metric) for one in _ROWS) and not contradicted:
            return []
    ours, theirs = on_ranked_metric(state, split) or (None, {})
    scores = f": {state.spec.metric.removeprefix('val_')} {number(ours)} against the trivial "
    scores += f"baseline's {number(theirs.get('trivial'))}"
    if ours is not None and state.objective.improves(ours, theirs.get("trivial", ours)):
        scores += ", a lead that may be luck"
    return [f"No better than guessing, as far as {rows} can tell{scores * bool(theirs)}."]


def against_baselines(state: SearchState) -> str:
    """The clause that follows the winner's validation score, on the strongest baseline."""
    ours, baselines = on_ranked_metric(state, "val") or (0, {})
    if not baselines:
        return ""
    name, theirs = next(iter(baselines.items()))
    if not state.objective.improves(ours, theirs):
        return f", but {'only matches' if ours == theirs else 'trails'} the {name} baseline"
    if unbeaten := _write_as_well(state):
        name, chrf, other = unbeaten[0]
        verb = "only matches" if chrf == other else "trails"
        return f", but its chrf of {number(chrf)} {verb} the {name} baseline's {number(other)}"
    split, metric = _deciding_rows(state)[0], _judged_metric(state)
    is_clear = _is_ahead(state, name, split, metric) and not guessing(state)
    relation = "ahead of" if is_clear else "against"
    return f", {relation} the {name} baseline's {number(theirs)}"


def baseline_standing(state: SearchState) -> list[str]:
    """Sentences on whether the export beats the strongest baseline by more than luck."""
    _, baselines = on_ranked_metric(state, "val") or (0, {})
    if guessing(state):
        return []
    (split, rows), metric, said = _deciding_rows(state), _judged_metric(state), []
    kind = f"{LEVEL:.0%} interval" if split == "test" else "as these rows chose it, a wide interval"
    if (name := next(iter(baselines), "")) and (lead := _lead(state, name, split, metric)):
        detail = f"lead in {metric}: {kind} {span(lead)}"
        said.append(f"On the {rows}, it is {how_far(lead)} the {name} baseline ({detail}).")
    _, ours, baselines = text_scores(state, "chrf") or ("", 0, {})
    if (theirs := baselines.get(name := "nearest prompt")) is not None and state.export:
        lead = state.export.leads.get(name, {}).get(split, {}).get("chrf")
        how, detail = (how_far(lead), f" (lead: {kind} {span(lead)})") if lead else ("against", "")
        scores = f"{number(ours)}, {how} the {name} baseline's {number(theirs)}"
        said.append(f"Its answers have a chrf of {scores}{detail}.")
    return said


def how_far(lead: tuple[float, float]) -> str:
    return "ahead of" if lead[0] > 0 else "behind" if lead[1] < 0 else "too close to tell from"


def _write_as_well(state: SearchState) -> list[tuple[str, float, float]]:
    """Each baseline whose chrF is as high as the export's, as (name, the export's, its own)."""
    _, ours, baselines = text_scores(state, "chrf") or ("", 0, {})
    return [(name, ours, theirs) for name, theirs in baselines.items() if theirs >= ours]


def tested(state: SearchState) -> tuple[str, float | None, tuple[float, float] | None] | None:
    """The export's test score: its metric, its value and its interval."""
    if not ((export := state.export) and export.test):
        return None
    metric, blend = _judged_metric(state), export.ensemble
    score = ((blend.test if blend else export.test) or {}).get(metric)
    return metric, score, export.intervals.get("ensemble" if blend else "winner", {}).get(metric)


def expected_scores(state: SearchState) -> list[str]:
    """Sentences on what to expect of new rows."""
    if not (export := state.export):
        return []
    said, entity = [], state.spec.found_split.entity
    if score := tested(state):
        which = f' for a known "{entity}"' if entity else ""
        said.append(f"The test {score[0]}{which} is {number(score[1])}{within(score[2])}.")
    if new := export.new_entities:
        metric = judged if (judged := _judged_metric(state)) in new else "loss"
        interval = within(export.intervals.get("new_entities", {}).get(metric))
        said.append(f'For a new "{entity}", the {metric} is {number(new.get(metric))}{interval}.')
    return said


def baselines_that_win(state: SearchState) -> list[str]:
    """A sentence for each baseline that the winner does not beat, and then what to try."""
    if guessing(state):
        return [
            "Check that the columns are the right ones, or add rows, before you search further."
        ]
    said, unbeaten, metric = [], [], state.spec.metric.removeprefix("val_")
    for split, rows in _ROWS.items():
        ours, baselines = on_ranked_metric(state, split) or (0, {})
        for name, theirs in baselines.items():
            by_luck = split == "test" and (_lead(state, name, split, metric) or (0, 0))[1] > 0
            wins = state.objective.improves(theirs, ours) and not by_luck
            if wins or (split == "val" and theirs == ours):
                unbeaten.append((split, name))
                verb = "matches" if theirs == ours else "beats"
                scores = f"{metric} {number(theirs)} against {number(ours)}"
                said.append(f"On the {rows} rows, the {name} baseline {verb} the winner: {scores}.")
    for name, ours, theirs in _write_as_well(state):
        unbeaten.append(("texts", name))
        how = "as well as" if theirs == ours else "better than"
        scores = f"chrf {number(theirs)} against {number(ours)}"
        said.append(f"{_IN_WORDS.get(name, name)} answers {how} the winner: {scores}.")
    return [*said, _what_to_try(state.spec, unbeaten)] if said else []


def _what_to_try(spec: SearchSpec, unbeaten: list[tuple[str, str]]) -> str:
    """`unbeaten` lists the baselines that did as well or better, as (split, name)."""
    if all(split == "test" for split, _ in unbeaten):
        return (
            "The winner was picked on the validation rows, so its lead there may be luck. Try "
            f"{'another --seed' if spec.pbt else 'confirm'}, or a new search with more validation "
            "rows (--val)."
        )
    if ("val", "trivial") in unbeaten:
        return (
            "The trivial baseline ignores its inputs, so the model has learned nothing. Check "
            "that the columns are the right ones, then try a new search with other learning "
            "rates or more epochs (--stop)."
        )
    if ("val", "untuned model") in unbeaten:
        return "Tuning has not helped. Try a new search with lower learning rates, or more rows."
    family = spec.code.family
    model = family.alternatives if family else "wider ranges"
    then = "a model of its kind suits this data better"
    if family and family.writes:
        then = "read the report's sample answers: chrf counts shared letters, not meaning"
    return (
        f"Try a new search with more epochs (--stop), more training rows or {model}. If the "
        f"baseline stays ahead, {then}."
    )
