"""What the controller and a worker send each other."""

from typing import Any, Literal

from pydantic import BaseModel

from tuneyard.search.records import Checkpoint, Committed, Exported, TrialRef


class Every(BaseModel):
    """A `range` of epochs, which may be too long to list."""

    start: int
    step: int

    def __contains__(self, epoch: int) -> bool:
        return epoch >= self.start and (epoch - self.start) % self.step == 0


class Rival(BaseModel):
    """A trial that may join the winner in an ensemble."""

    trial: int
    config: dict[str, Any]
    seed: int
    best_epoch: int
    checkpoint: Checkpoint


class TrialTask(TrialRef):
    """One piece of work for a worker: to train a trial from where it stands, or to export it."""

    task: Literal["train", "export"]
    config: dict[str, Any]
    seed: int
    stop: int
    checkpoint: Checkpoint | None = None
    best_epoch: int = 0
    best_score: float | None = None
    excess: dict[int, float] = {}
    """How far outside the limits its best epoch is, and its best saved one, by epoch."""
    inherits: bool = False
    """Whether the checkpoint is its parent's."""
    rungs: list[int] | Every = []
    seconds: float = 0
    """How long the trial has trained so far."""
    deadline: float | None = None
    """The time, in seconds since 1970, at which the search's budget runs out."""
    metrics: dict[str, float | None] = {}
    """For an export: the scores of the best epoch."""
    rivals: list[Rival] = []


class TaskResult(BaseModel):
    """The outcome of one step of a worker. Besides `notices`, exactly one field is set."""

    epochs: Committed | None = None
    exported: Exported | None = None
    damaged: Checkpoint | None = None
    lost: str | None = None
    """Why the trial is to go on from its last checkpoint: its process was killed from outside."""
    fatal: str | None = None
    """Why the search cannot go on, through no fault of this trial."""
    notices: list[str] = []
    """The warnings that Tuneyard's models logged during the step."""
