"""What the controller and a worker send each other."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from tuneyard.decisions.records import Checkpoint, Committed, Exported, Key
from tuneyard.decisions.trial import Trial


class Rungs(BaseModel):
    """The times on the scheduler's clock at which it decides on a trial, the earliest first."""

    times: list[float] = []
    every: float | None = None
    """If it is set, each rung is followed by another, this long after it was reached."""

    def take(self, time: float | None) -> bool:
        """Whether an epoch at this time has reached a rung. It then uses that rung up."""
        if time is None or not self.times or time < self.times[0]:
            return False
        self.times = [time + self.every] if self.every else self.times[1:]
        return True


class TrialTask(BaseModel):
    """One piece of work for a worker: to train a trial from where it stands, or to export it."""

    task: Literal["train", "export"]
    trial: Trial
    """A copy, which the worker takes further."""
    is_new: bool = False
    """Whether no worker has had the trial before."""
    rungs: Rungs = Rungs()
    deadline: float | None = None
    """The time, in seconds since 1970, at which the budget runs out. A worker commits then."""
    candidates: list[Trial] = []
    """For an export: the trials that may join this one in an ensemble."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    @property
    def key(self) -> Key:
        return self.trial.key

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self.trial.checkpoints[-1] if self.trial.checkpoints else None


class TaskResult(BaseModel):
    """The outcome of one step of a worker. Of the first six fields, exactly one is set."""

    epochs: Committed | None = None
    exported: Exported | None = None
    damaged: Checkpoint | None = None
    lost: str | None = None
    """Why the trial is to go on from its last checkpoint: its process was killed from outside."""
    fatal: str | None = None
    """Why the search cannot go on, through no fault of this trial."""
    halt: str | None = None
    """Why no trial can start. Those that are running may finish."""
    can_pause: bool = False
    """Whether another worker could go on from these epochs' checkpoint."""
    notices: list[str] = []
    """The warnings that Tuneyard's models logged during the step."""
