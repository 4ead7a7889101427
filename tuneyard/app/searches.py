"""A search as the app sees it: its folder, and the process that an app may have started for it."""

import functools
import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tuneyard.app.processes import secrets_of, using_secrets
from tuneyard.core.s3 import Place, place, side_by_side
from tuneyard.decisions.state import SearchState
from tuneyard.errors import InputError, TuneyardError
from tuneyard.report.commands import is_space_file
from tuneyard.report.page import charts
from tuneyard.report.plotting import Chart
from tuneyard.report.review import Review, failures
from tuneyard.report.steps import NextSteps
from tuneyard.service.launches import Launch, error_in, launch_of, launched_here
from tuneyard.spec.request import prefixed
from tuneyard.spec.resolve import resolve
from tuneyard.spec.space import FoundSpace, SearchSpace
from tuneyard.store.folder import SearchFolder
from tuneyard.store.listing import Entry, entries, entry_of
from tuneyard.store.removal import sizes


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


@functools.lru_cache(maxsize=4096)
def _bytes_in(folder: str, changed_at: float) -> int:
    with suppress(OSError), using_secrets(folder):
        return sizes(SearchFolder(place(folder))).total()
    return 0


def bytes_in(listed: list[Entry]) -> dict[str, int]:
    """Each search's size, by its folder. It is measured again only when the search has changed."""

    def measure(entry: Entry) -> int:
        return _bytes_in(entry.folder, entry.changed_at)

    # Typed keys are set for the whole process, so searches that have them are measured alone.
    side_by_side(measure, [entry for entry in listed if not secrets_of(entry.folder)])
    return {entry.folder: measure(entry) for entry in listed}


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
        explained = state.stopped or (state.ended and state.ended.error)
        overtaken = state.last_at > self.launch.log.stat().st_mtime
        return None if overtaken or (explained and state.last_at > self.launch.at) else error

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


def known(where: Place | None = None) -> list[Entry]:
    """What `list` shows. Without a place, launches that have no folder to list come first."""
    found = entries(where)
    names = {entry.folder for entry in found}
    unlisted = [
        _entry(Search.read(folder))
        for launch in sorted([] if where else launched_here(), key=lambda launch: -launch.at)
        if str(folder := SearchFolder(place(launch.folder))) not in names
        and launch.arguments[0] != "export"
        # One that began and is gone was deleted by its owner.
        and (launch.is_alive() or "://" in launch.folder or error_in(launch.output()))
    ]
    return unlisted + found


def _entry(search: Search) -> Entry:
    if search.review:  # On S3, where only the typed keys reach it.
        return entry_of(search.folder, search.review.state, search.pulse.running)
    return Entry(folder=str(search.folder), state=search.status)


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


def check_limit(review: Review, name: str, typed: str) -> None:
    """Raises what a `--resume` with this limit would, and also if the search would end at once."""
    old, had = review.spec, review.spec.time_budget or 0
    found = FoundSpace(old.space, SearchSpace(), old.code.stand_in, None, "")
    spec = resolve(found, prefixed({name: typed}), old).spec
    if name == review.state.goal_met and SearchState(spec, review.records).goal_met == name:
        raise InputError("This is met already, so the search would end at once. Ask for more.")
    if (spec.time_budget or 0) < had:
        raise InputError(f"The seconds count from the start, so give at least {had:g}.")
