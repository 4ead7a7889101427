"""Writes `report.html`, from the search folder alone."""

import re
import shlex
import time
from pathlib import Path

from tuneyard.core.registry import families
from tuneyard.decisions.samplers import sampler_of
from tuneyard.decisions.schedulers import scheduler_of
from tuneyard.decisions.state import SearchState
from tuneyard.decisions.trial import Trial
from tuneyard.report import curves, tables, verdict, written
from tuneyard.report.advice import advise
from tuneyard.report.commands import Commands, caveats, new_search
from tuneyard.report.hyperparameters import importance, parallel_coordinates, settings_over_time
from tuneyard.report.plotting import Chart, page_of_charts
from tuneyard.report.predictions import prediction_charts
from tuneyard.report.review import Review, failures, notices, steered
from tuneyard.report.steps import NextSteps
from tuneyard.spec.search_spec import SearchSpec
from tuneyard.store import storage
from tuneyard.store.folder import SearchFolder
from tuneyard.store.results import data_name

_MOST_ERRORS = 5


def write_report(folder: SearchFolder) -> None:
    """Works on a search in any state, and needs neither the lock, the data nor a framework."""
    storage.write_file(folder.report, report_page(Review.read(folder)))


def report_page(review: Review) -> str:
    state, commands = review.state, Commands(review.spec, review.folder, portable=True)
    return page_of_charts(
        review.folder.path.name,
        "report.html",
        charts(review),
        review=review,
        about=_about(review),
        verdict=verdict.verdict(review),
        settings=verdict.winning_settings(state),
        facts=verdict.facts(review),
        errors=_errors(review),
        notices=notices(state),
        steered=steered(state),
        finalists=review.confirmation and tables.finalists(state, review.confirmation),
        leaderboard=tables.leaderboard(state, review.running),
        pareto=tables.pareto(state),
        exports=[commands.export(one.key) for one in NextSteps(state, review.folder).exportable],
        ranking=verdict.ranking(review.spec),
        conditions=verdict.conditions(review.spec),
        ancestry=tables.ancestry(state),
        baselines=tables.beside_baselines(state),
        sets=tables.by_validation_set(state),
        written=written,
        advice=advise(review),
        reproduce=new_search(review, "again"),
        caveats=caveats(review),
        method=describe_method(state),
        revisions=verdict.pinned_revisions(review.spec),
        versions=_versions(review.spec),
        pieces=re.compile(r"(?= --)").split,  # A command wraps between flags.
    )


def charts(review: Review) -> dict[str, Chart]:
    """The charts by name, in the order of the page. Those that do not apply are absent."""
    confirmation = review.confirmation
    return {
        **({"finalists": curves.finalist_intervals(review, confirmation)} if confirmation else {}),
        **({"pareto": curves.pareto_front(review)} if len(review.objective.metrics) > 1 else {}),
        "curves": curves.learning_curves(review),
        "progress": curves.best_over_time(review),
        **({"ancestry": settings_over_time(review)} if review.spec.pbt else {}),
        "parallel": parallel_coordinates(review),
        "importance": importance(review),
        "time": curves.time_spent(review),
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
    kind = "trainable" if spec.code.stored else "space"
    about = [shlex.join(spec.code.command) if spec.code.command else f"{kind} {spec.space}"]
    if source := data_name(spec):
        rows = f", {spec.rows['train_rows']:,} training rows" if spec.rows else ""
        about.append(f"{source}{rows}")
    if model := spec.data.get("model_name_or_path"):
        about.append(Path(model).name)
    if review.state.runs:
        about.append(time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(review.state.runs[0].at)))
    return about


def _errors(review: Review) -> list[tuple[str, str]]:
    """A title and the full text of the search's error, and of the trials' distinct ones."""
    state = review.state
    by_cause: dict[str, list[Trial]] = {}
    for trial in failures(state):
        if trial.error:
            by_cause.setdefault(trial.error.strip().rpartition("\n")[2], []).append(trial)
    errors = []
    if state.ended and state.ended.error:
        errors.append(("Why it failed", state.ended.error))
    for cause, (first, *others) in list(by_cause.items())[:_MOST_ERRORS]:
        more = f" and {len(others):,} more" if others else ""
        errors.append((f"Trial {first.number}{more} failed: {cause[:200]}", first.error or ""))
    return errors


def _versions(spec: SearchSpec) -> list[str]:
    """The libraries' versions, less those that only other families need."""
    family, unused = spec.code.family, set[str]()
    if family:
        for other in families():
            unused.update(*map(other.libraries, other.backends or [None]))
        unused -= set(family.libraries(spec.chosen_backend))
    return [f"{name} {version}" for name, version in spec.versions.items() if name not in unused]
