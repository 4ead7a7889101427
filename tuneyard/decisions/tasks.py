"""What the controller and a worker send each other."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from tuneyard.decisions.records import Checkpoint, Committed, Exported, Key
from tuneyard.decisions.trial import Trial


class Rungs(BaseModel):
    """The times on the scheduler's clock at which a trial is to be judged, the earliest first."""

    times: list[float] = []
    every: float | None = None
    """If it is set, each rung is followed by another, this long after it was reached."""

    def take(self, time: float | None) -> bool:
        """Whether an epoch at this time is judged. It then uses up one rung."""
        if time is None or not self.times or time < self.times[0]:
            return False
        self.times = [time + self.every] if self.every else self.times[1:]
        return True


class Rival(BaseModel):
    """A trial that may join the winner in an ensemble."""

    trial: int
    config: dict[str, Any]
    seed: int
    best_epoch: int
    checkpoint: Checkpoint

    @classmethod
    def of(cls, trial: Trial) -> Self:
        same: dict[str, Any] = {"config": trial.config, "seed": trial.seed}
        return cls(
            trial=trial.number,
            best_epoch=trial.best_epoch,
            checkpoint=trial.checkpoints[-1],
            **same,
        )


class TrialTask(BaseModel):
    """One piece of work for a worker: to train a trial from where it stands, or to export it."""

    task: Literal["train", "export"]
    trial: Trial
    """A copy, which the worker takes further."""
    is_new: bool = False
    """Whether no worker has had the trial before."""
    rungs: Rungs = Rungs()
    deadline: float | None = None
    """The time, in seconds since 1970, at which the search's budget runs out."""
    rivals: list[Rival] = []

    model_config = ConfigDict(ser_json_inf_nan="constants")

    @property
    def key(self) -> Key:
        return self.trial.key

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self.trial.checkpoints[-1] if self.trial.checkpoints else None


class TaskResult(BaseModel):
    """The outcome of one step of a worker. Besides `notices`, exactly one field is set."""

    epochs: Committed | None = None
    exported: Exported | None = None
    damaged: Checkpoint | None = None
    lost: str | None = None
    """Why the trial is to go on from its last checkpoint: its process was killed from outside."""
    fatal: str | None = None
    """Why the search cannot go on, through no fault of this trial."""
    halt: str | None = None
    """Why no trial can start. Those that are running may finish."""
    notices: list[str] = []
    """The warnings that Tuneyard's models logged during the step."""
