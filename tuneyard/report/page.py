"""Writes `report.html`, from the search folder alone."""

import re
import shlex
import time
from pathlib import Path

from tuneyard.core.registry import families
from tuneyard.core.s3 import Place
from tuneyard.decisions.samplers import sampler_of
from tuneyard.decisions.schedulers import scheduler_of
from tuneyard.decisions.state import SearchState
from tuneyard.decisions.trial import Trial
from tuneyard.report import tables
from tuneyard.report.advice import advise
from tuneyard.report.commands import caveats, new_search
from tuneyard.report.curves import (
    best_over_time,
    finalist_intervals,
    learning_curves,
    pareto_front,
    time_spent,
)
from tuneyard.report.hyperparameters import importance, parallel_coordinates, settings_over_time
from tuneyard.report.plotting import Chart, offline_page, render
from tuneyard.report.predictions import prediction_charts
from tuneyard.report.review import Review
from tuneyard.report.verdict import conditions, facts, pinned_revisions, ranking, verdict
from tuneyard.spec.search_spec import SearchSpec
from tuneyard.store import storage
from tuneyard.store.folder import SearchFolder

_MOST_ERRORS = 5


def write_report(folder: SearchFolder) -> Place:
    """For a search in any state. It needs neither the lock, the data nor a framework."""
    storage.write_file(folder.report, report_page(Review.read(folder)))
    return folder.report


def report_page(review: Review) -> str:
    state, drawn = review.state, charts(review)
    settings = state.winner.config if state.winner else {}
    body = render(
        "report.html",
        review=review,
        about=_about(review),
        verdict=verdict(review),
        settings={
            name: state.spec.show(name, value) for name, value in settings.items() if value != ""
        },
        facts=facts(review),
        errors=_errors(review),
        notices=state.runs[-1].notices if state.runs else [],
        charts=drawn,
        finalists=review.confirmation and tables.finalists(state, review.confirmation),
        leaderboard=tables.leaderboard(state, review.running),
        pareto=tables.pareto(state),
        ranking=ranking(review.spec),
        conditions=conditions(review.spec),
        ancestry=tables.ancestry(state),
        baselines=tables.beside_baselines(state),
        sets=tables.by_validation_set(state),
        advice=advise(review),
        reproduce=new_search(review, "again"),
        caveats=caveats(review),
        method=describe_method(state),
        revisions=pinned_revisions(review.spec),
        versions=_versions(review.spec),
        pieces=re.compile(r"(?= --)").split,  # A command wraps between flags.
    )
    figures = {name: chart.figure for name, chart in drawn.items() if chart.figure}
    return offline_page(f"{review.folder.path.name} · Tuneyard", body, figures)


def charts(review: Review) -> dict[str, Chart]:
    """By name, in the order of the page. Those that do not apply are absent."""
    confirmation = review.confirmation
    return {
        **({"finalists": finalist_intervals(review, confirmation)} if confirmation else {}),
        **({"pareto": pareto_front(review)} if len(review.objective.metrics) > 1 else {}),
        "curves": learning_curves(review),
        "progress": best_over_time(review),
        **({"ancestry": settings_over_time(review)} if review.spec.pbt else {}),
        "parallel": parallel_coordinates(review),
        "importance": importance(review),
        "time": time_spent(review),
        **prediction_charts(review),
    }


def describe_method(state: SearchState) -> str:
    """The sampler and the scheduler, in their own words."""
    scheduler = scheduler_of(state)
    unnamed = "weak ones may be pruned" if scheduler.rungs else "none is pruned"
    schedule = (scheduler.description or unnamed).replace(", ...", " and so on")
    return f"Trials {sampler_of(state).description}; {schedule}."


def _about(review: Review) -> list[str]:
    spec = review.spec
    kind = "Tuner of" if spec.code.stored else "space"
    about = [shlex.join(spec.code.command) if spec.code.command else f"{kind} {spec.space}"]
    if source := spec.data.get("dataset_name") or spec.data.get("data"):
        rows = f", {spec.rows['train_rows']:,} training rows" if spec.rows else ""
        about.append(f"{Path(source).name}{rows}")
    if model := spec.data.get("model_name_or_path"):
        about.append(Path(model).name)
    if review.state.runs:
        about.append(time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(review.state.runs[0].at)))
    return about


def _errors(review: Review) -> list[tuple[str, str]]:
    """A title and the full text of the search's error, and of the trials' distinct ones."""
    state = review.state
    by_cause: dict[str, list[Trial]] = {}
    for trial in state.trials.values():
        if trial.ending == "failed" and trial.error:
            by_cause.setdefault(trial.error.strip().rpartition("\n")[2], []).append(trial)
    errors = []
    if state.ended and state.ended.error:
        errors.append(("Why it failed", state.ended.error))
    for cause, (first, *others) in list(by_cause.items())[:_MOST_ERRORS]:
        more = f" and {len(others):,} more" if others else ""
        errors.append((f"Trial {first.number}{more} failed: {cause[:200]}", first.error or ""))
    return errors


def _versions(spec: SearchSpec) -> list[str]:
    """Leaves out the libraries that only other families need. A user's own code may use any."""
    family, unused = spec.code.family, set[str]()
    if family:
        for other in families():
            unused.update(*map(other.libraries, other.backends or [None]))
        unused -= set(family.libraries(spec.chosen_backend))
    return [f"{name} {version}" for name, version in spec.versions.items() if name not in unused]
