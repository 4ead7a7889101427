"""A search as the app sees it: its folder, and the process that an app may have started for it."""

import functools
import math
from contextlib import suppress
from dataclasses import dataclass

from tuneyard.app.processes import Launch, error_in, launch_of, launches, reaching
from tuneyard.core.domains import Choice, is_number
from tuneyard.core.s3 import S3Path, place
from tuneyard.errors import TuneyardError
from tuneyard.report.page import charts
from tuneyard.report.plotting import Chart
from tuneyard.report.review import Review
from tuneyard.search.samplers import planned_trials
from tuneyard.store.folder import SearchFolder, searches
from tuneyard.store.results import search_status


@dataclass(frozen=True)
class Pulse:
    """Cheap to take, and different whenever there is something new to show."""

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
        with reaching(name):
            if not folder.exists():
                return Pulse(name, alive=alive)
            running, holder = folder.is_running(), folder.holder()
            dashboard = holder.dashboard if holder else None
            return Pulse(name, folder.changed_at(), running, alive, dashboard)
    except (OSError, TuneyardError) as error:
        return Pulse(name, alive=alive, problem=str(error))


@functools.lru_cache(maxsize=24)
def _review(taken: Pulse) -> Review:
    with reaching(taken.folder):
        return Review.read(SearchFolder(place(taken.folder)))


@functools.lru_cache(maxsize=2)
def plots(taken: Pulse) -> dict[str, Chart]:
    return charts(_review(taken))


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
    def word(self) -> str:
        """Its name in a command, which must not look like a flag."""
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
        status = search_status(state, self.review.running)
        return "confirming" if status == "running" and state.confirming else status

    @property
    def refusal(self) -> str | None:
        """The error that ended the app's last command, unless the journal tells that story."""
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
        if not isinstance(self.folder.path, S3Path):
            return False
        if self.launch and self.launch.arguments[0] == "sagemaker":
            return True
        with suppress(OSError, TuneyardError), reaching(self.pulse.folder):
            return self.folder.on_sagemaker()
        return False

    @property
    def in_a_job(self) -> bool:
        """Whether its latest run is a job's. A job's search is confirmed on this machine."""
        if self.launch and self.pulse.alive:
            return self.launch.arguments[0] == "sagemaker"
        return self.on_sagemaker and not (self.review and self.review.state.confirming)


def known() -> list[SearchFolder]:
    """Those started from this working folder, the latest first. Those with no folder yet lead."""
    found = searches()
    paths = {str(folder.path) for folder in found}
    waiting = [
        launch
        for launch in sorted(launches(), key=lambda launch: -launch.at)
        # One that began and is gone was deleted by its owner.
        if launch.folder not in paths
        and (launch.is_alive() or "://" in launch.folder or error_in(launch.output()))
    ]
    return [SearchFolder(place(launch.folder)) for launch in waiting] + found


def resume(search: Search) -> list[str]:
    return ["sagemaker"] * search.in_a_job + ["--resume", search.word]


def extend(search: Search) -> list[str]:
    return ["sagemaker"] * search.on_sagemaker + ["--resume", search.word]


def limits(review: Review) -> dict[str, tuple[int, int]]:
    """The limits that can be raised, each as it is and as the form proposes it."""
    spec, found = review.spec, {}
    if spec.trials:
        begun = len(review.state.trials)
        found["trials"] = (spec.trials, max(spec.trials, 2 * begun))
    # A transformer's learning rate has decayed to zero by the last epoch.
    if spec.code.kind != "transformer" and spec.checkpoint_at_end:
        exhausted = planned_trials(spec) < (spec.trials or math.inf)
        found["stop"] = (spec.stop, 2 * spec.stop if exhausted else spec.stop)
    if spec.time_budget:
        budget = math.ceil(spec.time_budget)
        found["time_budget"] = (budget, max(budget, math.ceil(2 * review.state.seconds)))
    return found


def listed_values(review: Review) -> dict[str, str]:
    """A grid grows by more values. These are the present ones, as a flag lists them."""
    spec = review.spec

    def spelled(value: object) -> str | None:
        if isinstance(value, list):
            return str(value).replace(" ", "")
        return repr(value) if is_number(value) or isinstance(value, str) else None

    found = {
        name: [spelled(value) for value in domain.values]
        for name, domain in spec.params.items()
        if spec.sampler == "grid" and isinstance(domain, Choice) and name in spec.searched
    }
    return {name: ", ".join(map(str, values)) for name, values in found.items() if all(values)}
