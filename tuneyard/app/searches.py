"""A search as the app sees it: its folder, and the process that an app may have started for it."""

import functools
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tuneyard.app.processes import using_secrets
from tuneyard.core.s3 import place
from tuneyard.decisions.samplers import trial_limit
from tuneyard.decisions.state import SearchState
from tuneyard.errors import InputError, TuneyardError
from tuneyard.report.commands import domain_text, is_space_file
from tuneyard.report.page import charts
from tuneyard.report.plotting import Chart
from tuneyard.report.review import Review, failures
from tuneyard.report.steps import NextSteps
from tuneyard.service.launches import Launch, error_in, launch_of, launched_here
from tuneyard.spec.request import prefixed, spelt
from tuneyard.spec.resolve import resolve
from tuneyard.spec.search_spec import SearchSpec
from tuneyard.spec.space import FoundSpace, SearchSpace
from tuneyard.store.folder import SearchFolder, searches
from tuneyard.store.removal import sizes
from tuneyard.store.results import data_name, exported_score, population

_LISTED = 4096


@dataclass(frozen=True)
class Pulse:
    """A search's latest change. It is cheap to read, so pages poll it and key caches by it."""

    folder: str
    changed_at: float | None = None
    """None while there is no search in the folder."""
    running: bool = False
    alive: bool = False
    """Whether the process that an app started still runs."""
    dashboard: str | None = None
    problem: str | None = None


def pulse(folder: SearchFolder) -> Pulse:
    name, launch = str(folder.path), launch_of(folder)
    alive = bool(launch and launch.is_alive())
    try:
        with using_secrets(name):
            if not folder.exists():
                return Pulse(name, alive=alive)
            running, holder = folder.is_running(), folder.holder()
            dashboard = holder.dashboard if holder else None
            return Pulse(name, folder.changed_at(), running, alive, dashboard)
    except (OSError, TuneyardError) as error:
        return Pulse(name, alive=alive, problem=str(error))


@functools.lru_cache(maxsize=24)
def _review(taken: Pulse) -> Review:
    with using_secrets(taken.folder):
        return Review.read(SearchFolder(place(taken.folder)))


@functools.lru_cache(maxsize=2)
def plots(taken: Pulse) -> dict[str, Chart]:
    return charts(_review(taken))


@functools.lru_cache(maxsize=_LISTED)
def bytes_in(taken: Pulse) -> int:
    with suppress(OSError), using_secrets(taken.folder):
        return sizes(SearchFolder(place(taken.folder))).total()
    return 0


@dataclass(frozen=True)
class Search:
    folder: SearchFolder
    pulse: Pulse
    launch: Launch | None
    review: Review | None
    problem: str | None
    """Why the folder cannot be read."""

    @classmethod
    def read(cls, folder: SearchFolder) -> "Search":
        taken, launch = pulse(folder), launch_of(folder)
        try:
            review = None if taken.changed_at is None else _review(taken)
        except (OSError, TuneyardError) as error:
            return cls(folder, taken, launch, None, str(error))
        return cls(folder, taken, launch, review, taken.problem)

    @property
    def argument(self) -> str:
        """Its folder as a command's argument, which must not look like a flag."""
        return f"./{self.folder}" if str(self.folder).startswith("-") else str(self.folder)

    @property
    def busy(self) -> bool:
        return self.pulse.running or self.pulse.alive

    @property
    def status(self) -> str:
        if self.review is None:
            waiting = "starting" if self.pulse.alive else "not started"
            return "unreadable" if self.problem else waiting
        state = self.review.state
        begun_at = state.runs[-1].at if state.runs else 0
        if self.pulse.alive and self.launch and begun_at < self.launch.at:
            return "starting"
        status = self.review.status
        return "confirming" if status == "running" and state.confirming else status

    @property
    def refusal(self) -> str | None:
        """The error that ended the app's last command, unless the journal has it or is newer."""
        if not self.launch or self.pulse.alive:
            return None
        error = error_in(self.launch.output())
        if not error or self.review is None:
            return error
        state = self.review.state
        failed_in_it = state.ended and state.ended.error and state.last_at > self.launch.at
        overtaken = state.last_at > self.launch.log.stat().st_mtime
        return None if failed_in_it or overtaken else error

    @property
    def on_sagemaker(self) -> bool:
        if self.launch and self.launch.arguments[0] == "sagemaker":
            return True
        with suppress(OSError, TuneyardError), using_secrets(self.pulse.folder):
            return self.folder.on_sagemaker()
        return False

    @property
    def in_a_job(self) -> bool:
        """Whether its latest run is a job's. A job's search is confirmed on this machine."""
        if self.launch and self.pulse.alive:
            return self.launch.arguments[0] == "sagemaker"
        return self.on_sagemaker and not (self.review and self.review.state.confirming)


@dataclass(frozen=True)
class Entry:
    """A search's line in the list. It is small enough to be remembered for every search."""

    status: str
    data: str = ""
    trials: str = ""
    metric: str = ""
    score: float | None = None
    cost: float = math.inf


@functools.lru_cache(maxsize=_LISTED)
def entry(taken: Pulse) -> Entry:
    search = Search.read(SearchFolder(place(taken.folder)))
    if search.review is None:
        return Entry(search.status)
    state, spec = search.review.state, search.review.spec
    ended = sum(trial.ending is not None for trial in population(state))
    trials = f"{ended:,} / {planned:,}" if (planned := trial_limit(state)) else f"{ended:,}"
    found = Entry(search.status, " · ".join(filter(None, [spec.space, data_name(spec)])), trials)
    if (score := exported_score(state)) is None:
        return found
    return replace(found, metric=spec.metric, score=score, cost=state.objective.cost(score))


def known() -> list[SearchFolder]:
    """The searches started from this working folder: those with no folder yet, then the latest."""
    found = searches()
    paths = {str(folder.path) for folder in found}
    waiting = [
        launch
        for launch in sorted(launched_here(), key=lambda launch: -launch.at)
        # One that began and is gone was deleted by its owner.
        if launch.folder not in paths
        and launch.arguments[0] != "export"
        and (launch.is_alive() or "://" in launch.folder or error_in(launch.output()))
    ]
    return [SearchFolder(place(launch.folder)) for launch in waiting] + found


def resume(search: Search) -> list[str]:
    return ["sagemaker"] * search.in_a_job + [*_mended(search), "--resume", search.argument]


def extend(search: Search) -> list[str]:
    return ["sagemaker"] * search.on_sagemaker + ["--resume", search.argument]


def _mended(search: Search) -> list[str]:
    """After a failure, the space file as it is now. Unnamed, the search's copy would run again."""
    if search.review is None:
        return []
    state, file = search.review.state, search.review.spec.code.file
    failed = (state.ended and state.ended.error) or failures(state)
    at_hand = file and Path(file).is_file() and is_space_file(state.spec, search.folder)
    return [str(file)] if failed and at_hand else []


def limits(steps: NextSteps) -> dict[str, tuple[float, float]]:
    """The limits that are worth raising, each as it is and as the form proposes it."""
    found = {name: (steps.spec.flag(name), value) for name, value in steps.raisable.items()}
    if seconds := found.get("time_budget"):
        found["time_budget"] = (math.ceil(seconds[0]), math.ceil(seconds[1]))
    return found


def _resumed(old: SearchSpec, flags: dict[str, str]) -> SearchSpec:
    """The spec after a `--resume` with these flags. It raises what that would."""
    return resolve(
        FoundSpace(old.space, SearchSpace(), old.code.stand_in, None, ""), flags, old
    ).spec


def check_limit(review: Review, name: str, typed: str) -> None:
    """Also raises if the search would end at once."""
    spec, had = _resumed(review.spec, prefixed({name: typed})), review.spec.time_budget or 0
    if name == review.state.goal_met and SearchState(spec, review.records).goal_met == name:
        raise InputError("This is met already, so the search would end at once. Ask for more.")
    if (spec.time_budget or 0) < had:
        raise InputError(f"The seconds count from the start, so give at least {had:g}.")


def check_values(review: Review, name: str, typed: str) -> None:
    _resumed(review.spec, {"set": f"{name}=[{typed}]"})


def listed_values(steps: NextSteps) -> dict[str, str]:
    """The present values of each list that may grow, as they are typed."""
    texts = {name: domain_text(steps.spec.params[name]) for name in steps.growable}
    return {name: text[1:-1] for name, text in texts.items() if text.startswith("[")}


def extension(steps: NextSteps, raised: dict[str, str], grown: dict[str, str]) -> list[str]:
    """The flags for these limits and lists. New values get the trials and time that they need."""
    needed = steps.more_trials | steps.more_time if grown else {}
    flags = {name: value for name, value in needed.items() if name not in steps.raisable} | raised
    typed = spelt(flags, steps.spec.params)
    words = [word for name, value in typed.items() for word in (f"--{name}", str(value))]
    return words + [word for name in grown for word in ("--set", f"{name}=[{grown[name]}]")]
