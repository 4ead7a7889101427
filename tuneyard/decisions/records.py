"""The lines of the journal."""

import time
import uuid
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, model_validator

from tuneyard.core.domains import Domain
from tuneyard.core.evaluation import Evaluation

Row = dict[str, int | float | None]
"""One epoch's metrics and its `epoch`. A non-finite number is None."""

Report = dict[str, Any]
"""What a row cannot hold of a result: its texts, or under some policies all of it.

A number that is not finite is the text "NaN", "Infinity" or "-Infinity".
"""
RETURNED = 0
"""Stands for an epoch, among a trial's reports, for what its code returned."""
PICKLE = "$pickle"
"""The key under which a report holds any other value that JSON cannot, pickled and in base64."""

JACKKNIFE = "jackknife"
"""The key under which a repeat of a built-in model reports `Trainer.val_jackknife`, as JSON."""

OWN_EPOCH = "reported_epoch"
"""Where results are kept whole: the name in a row of the `epoch` that the code reported itself."""

Ending = Literal["stop", "done", "patience", "time_budget", "pruned", "diverged", "failed"]
Part = Literal["last", "best", "files", "notes"]
"""A checkpoint holds the code's last state and its best weights, a copy of the trial's folder, and
what its adapter needs to go on. Any of them may be missing."""

Key = int | str
"""A trial's number, or "3r2" for the second repeat of trial 3."""


def key(trial: int, repeat: int | None) -> Key:
    return trial if repeat is None else f"{trial}r{repeat}"


class Checkpoint(BaseModel):
    name: str
    epoch: int
    checksums: dict[Part, str]
    best: tuple[int, float] | None = None
    """The epoch and score of its `best` part, if the code did not save the trial's best epoch."""
    retained: bool | None = None
    """Whether the policy keeps it for the user. None if it was written under no such policy."""


class Names(BaseModel):
    """What a trial is called: by its own code, and among the search's files."""

    id: str
    name: str
    folder: str
    """Its path in the search folder."""


class Shortlist(BaseModel):
    """What a confirmation trains: each of these trials' settings, `seeds` times."""

    top: int
    seeds: int
    trials: list[int]
    """The `top` best in the leaderboard's order, then the default point if it is not among them."""

    @property
    def repeats(self) -> dict[Key, tuple[int, int]]:
        """Each one's trial and number, round by round, so that the finalists advance together."""
        rounds = range(1, self.seeds + 1)
        return {key(trial, repeat): (trial, repeat) for repeat in rounds for trial in self.trials}


class Finalist(BaseModel):
    """One setting's repeats, on validation rows."""

    trial: int
    config: dict[str, Any]
    is_default: bool
    scores: list[float]
    """The ranked metric at each repeat's best epoch."""
    lost: int = 0
    """How many repeats diverged or failed, and so have no score."""
    mean: float | None = None
    interval: tuple[float, float] | None = None
    tied: bool = False
    """Whether it is a rival that the repeats cannot tell from the leader."""


class Gain(BaseModel):
    """By how much the leader beats another finalist. Positive is better, whatever the mode."""

    mean: float
    interval: tuple[float, float] | None = None

    @property
    def is_clear(self) -> bool:
        return self.interval is not None and self.interval[0] > 0


class _Record(BaseModel):
    at: float = Field(default_factory=time.time)


class TrialRecord(_Record):
    """A line about one trial."""

    trial: int
    repeat: int | None = None
    """Set, from 1, if this is about a confirmation's repeat of the trial's settings."""

    @property
    def key(self) -> Key:
        return key(self.trial, self.repeat)


class Started(_Record):
    """A process took the folder, to start or to resume."""

    type: Literal["started"] = "started"
    notices: list[str] = []
    """Ways in which this run differs from what was asked, such as absent GPUs."""
    reopened: list[Key] = []
    """Ended trials that go on because their limit was raised, and failed ones that start afresh."""
    retried: list[Key] | None = None
    """Failed trials that go on from their checkpoints."""
    shortlist: Shortlist | None = None
    """Set if this run is a confirmation."""
    spent: float | None = None
    """The seconds of the time budget that reading the data and starting Ray have taken."""


class Issued(TrialRecord):
    """A trial went to a worker, for the first time or again."""

    type: Literal["issued"] = "issued"
    config: dict[str, Any]
    seed: int
    names: Names | None = None
    attributes: dict[str, Any] | None = None


class Committed(TrialRecord):
    """Some epochs, the checkpoint that follows them and how the trial ended: all or nothing."""

    type: Literal["committed"] = "committed"
    rows: list[Row]
    seconds: float = 0
    """Spent inside those epochs."""
    checkpoint: Checkpoint | None = None
    ending: Ending | None = None
    error: str | None = None
    """Without an ending, the trial is tried again."""
    raised: Any = None
    """The exception itself, if results are kept whole. It is stored as their values are."""
    reports: dict[int, Report] | None = None
    """By epoch, and under `RETURNED` that of what the code returned."""
    returned: Row | None = None
    """Set if the code ended by itself: the numbers that it returned, if any."""

    @model_validator(mode="before")
    @classmethod
    def _from_format2(cls, fields: Any) -> Any:
        """Format 2 has no `reports`, but the last epoch's report as `reported`."""
        if isinstance(fields, dict) and fields.get("reported") and fields["rows"]:
            return fields | {"reports": {fields["rows"][-1]["epoch"]: fields["reported"]}}
        return fields


class Fork(BaseModel):
    """A new trial that takes another's place, and goes on from its parent's checkpoint."""

    trial: int
    replaces: int
    parent: int
    config: dict[str, Any]
    seed: int


class Exchanged(_Record):
    """Ends the round of PBT for which the trials paused when the clock read `epoch`."""

    type: Literal["exchanged"] = "exchanged"
    epoch: int | float
    forks: list[Fork]
    trial: int | None = None
    """Set if the round is this trial's alone, as under asynchronous PBT."""


class Rewound(TrialRecord):
    """The epochs after `epoch` have no usable checkpoint and will run again."""

    type: Literal["rewound"] = "rewound"
    epoch: int


class Confirmed(TrialRecord):
    """A confirmation's result. The winner is now this trial, or this repeat of it."""

    type: Literal["confirmed"] = "confirmed"
    shortlist: Shortlist
    finalists: list[Finalist]
    """The leader first."""
    gain: Gain | None = None
    """Over the default point."""


class Exported(Evaluation, TrialRecord):
    """`best/` holds this trial at this epoch, or an ensemble that beats it."""

    type: Literal["exported"] = "exported"
    epoch: int
    rivals: list[tuple[int, int]] | None = None
    """The other trials that could have joined an ensemble, each with its best epoch."""


class Steered(_Record):
    """A request to change or stop the search. In the journal, it is also the answer."""

    type: Literal["steered"] = "steered"
    request: str = Field(default_factory=lambda: f"{time.time_ns()}-{uuid.uuid4().hex[:8]}")
    """Its name. Requests are answered in the order of their names, and each only once."""
    by: str = ""
    params: dict[str, Domain] = {}
    spellings: dict[str, dict[str, str]] | None = None
    """For a script: how the values in `params` were typed."""
    trials: int | None = Field(default=None, gt=0)
    time_budget: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    concurrency: int | None = Field(default=None, gt=0)
    add: dict[str, Any] | None = None
    """Settings for the next new trial."""
    stop: Literal["search"] | int | None = None
    """What is to stop: the search, or the trial of this number."""
    refused: str | None = None
    """Why it has changed nothing."""
    idle: bool | None = None
    """Set if the search was not running, so that the time since the last line does not count."""

    @property
    def limits(self) -> dict[str, float]:
        return self.model_dump(include={*STEERABLE}, exclude_none=True)

    @property
    def changes_work(self) -> bool:
        """Whether it changes what is trained, and not only how much at once."""
        return bool(self.params or self.add or self.trials or self.time_budget)


STEERABLE = ("trials", "time_budget", "concurrency")


class Waiting(_Record):
    """From now on these unfinished trials have no worker, for want of room."""

    type: Literal["waiting"] = "waiting"
    trials: list[Key]
    search: bool
    """Whether nothing at all has a worker. Until a line says otherwise, no budget is spent."""


class Ended(_Record):
    """The search is over. Without this line last, it is running or was interrupted."""

    type: Literal["ended"] = "ended"
    error: str | None = None


Record = Annotated[
    Started
    | Issued
    | Committed
    | Exchanged
    | Rewound
    | Confirmed
    | Exported
    | Steered
    | Waiting
    | Ended,
    Field(discriminator="type"),
]
