"""What the driver and its workers tell each other. All of it travels as JSON."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from tuneyard.s3 import Place, place
from tuneyard.spec import SearchSpec
from tuneyard.store.records import Checkpoint, Committed, Exported, Key, key


class Job(BaseModel):
    """What holds for every trial of one run."""

    spec: SearchSpec
    output: str
    scratch: Path
    """Holds the prepared data in `data/`, and any classes that travel by value."""
    space_file: Path | None
    """The user's space file, or its copy in the search folder."""
    shipment: str | None = None
    """The name by which a node that lacks those files gets them."""
    launched_in: Path = Field(default_factory=Path.cwd)
    gpus: float
    """On each of a trial's `nodes`."""
    nodes: int = 1
    home: str | None = None
    """The user's real home folder, where Ray was started with another."""
    variables: dict[str, str] = {}
    """Where S3 is. Credentials never travel."""

    @property
    def folder(self) -> Place:
        return place(self.output)


class Ticket(BaseModel):
    """One piece of work for a worker: to train a trial from where it stands, or to export it."""

    task: Literal["train", "export"]
    trial: int
    repeat: int | None = None
    config: dict[str, Any]
    seed: int
    checkpoint: Checkpoint | None
    best_epoch: int
    best_score: float | None
    stop: int
    deadline: float | None = None
    """The time, in seconds since 1970, at which the search's budget runs out."""
    metrics: dict[str, float | None] = {}
    """For an export: the scores of the best epoch."""

    @property
    def key(self) -> Key:
        return key(self.trial, self.repeat)


class Report(BaseModel):
    """The outcome of one step of a worker. Besides `notices`, exactly one field is set."""

    epochs: Committed | None = None
    exported: Exported | None = None
    damaged: Checkpoint | None = None
    fatal: str | None = None
    """Why the search cannot go on, through no fault of this trial."""
    notices: list[str] = []
    """The warnings that Tuneyard's models logged during the step."""
