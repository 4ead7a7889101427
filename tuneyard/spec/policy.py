"""How a search treats its trials, where no flag has a say. The defaults are Tuneyard's own."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel


class Retention(BaseModel):
    """Which of its checkpoints a trial keeps for the user, besides those that a resume needs."""

    count: int | None = None
    """How many, besides the latest. None is all."""
    metric: str | None = None
    """What picks them. None picks the latest."""
    mode: str = "max"
    every: int = 0
    """A class is saved for the user after every so many epochs. A function saves by itself."""
    at_end: bool = True


class Policy(BaseModel):
    # Which trials run.
    points: list[dict[str, Any]] = []
    """Settings to try first, in the place of a default point."""
    repeats_configs: bool = False
    """Whether a config may run twice, and a grid once for each draw of the other settings."""
    searcher: str | None = None
    """What draws the trials in the place of the sampler, for the plan and the report."""
    most_unfinished: int | None = None
    """No trial begins while so many are running or paused."""

    # When a trial ends, and how it ranks.
    clock: str = "epoch"
    """The counter that the scheduler goes by."""
    stop_at: dict[str, float] = {}
    """A trial ends once any of these metrics has reached its value."""
    required: list[str] | None = None
    """A report that lacks one of these stops the search, and may lack any other metric.

    With None, a report that lacks a ranked metric fails its trial.
    """
    nan_ends: bool = True
    """Whether a score or a loss that is not finite ends a trial as diverged."""
    ranks_all: bool = False
    """Whether a trial ranks by its score however it ended, also if it failed."""

    # Failures.
    max_failures: int = 0
    """How often a trial that fails is tried again. -1 is no limit."""
    lost_worker_fails: bool = False
    """Whether a worker's death counts as a failure, unless its whole node was lost."""
    gives_up: Literal["first", "any", "never"] = "first"
    """The search stops when its first trials have all failed, when any has, or never."""

    # What is kept.
    retention: Retention | None = None
    loads_checkpoints: bool = True
    """Whether the code can go on from what it saves. If not, an interrupted trial starts again."""
    whole_results: bool = False
    """Whether each result is kept whole, with the counters and times that Ray adds to it."""
    reads_prose: bool = True
    """Whether a script may print `name: value`. Format 2 read only `name=value` and JSON."""
    shortest_stretch: float = 2.0
    """Seconds of training between two commits, at least."""

    # What a trial's code finds around it.
    reuses_workers: bool = True
    hides_gpus: bool = True
    """Whether a trial that has reserved no GPU sees none."""
    sets_threads: bool = True
    """Whether `OMP_NUM_THREADS` is set to the trial's CPUs even if the user has set it."""
    seeds_epochs: bool = True
    """Whether a class's global generators are seeded before each epoch, or only before `setup`."""
    enters_folder: bool = True
    """Whether the trial's folder is its working folder."""
    output_files: tuple[str, str] | None = None
    """Files in the trial's folder that get a copy of its standard output and error."""
    experiment: str | None = None
    """The search's name, if not that of its space."""

    def epochs(self, row: Mapping[str, Any]) -> float:
        """The count of epochs at this row. In Ray's results, the code may keep its own."""
        return row.get("training_iteration", row["epoch"]) if self.whole_results else row["epoch"]
