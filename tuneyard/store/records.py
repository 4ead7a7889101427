"""The lines of the journal."""

import time
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

Row = dict[str, int | float | None]
"""One epoch's metrics and its `epoch`. A non-finite number is None."""

Ending = Literal["stop", "done", "patience", "time_budget", "pruned", "diverged", "failed"]
Part = Literal["last", "best"]


class Checkpoint(BaseModel):
    name: str
    epoch: int
    checksums: dict[Part, str]


class _Record(BaseModel):
    at: float = Field(default_factory=time.time)


class Started(_Record):
    """A process took the folder, to start or to resume."""

    type: Literal["started"] = "started"
    notices: list[str] = []
    """Ways in which this run differs from what was asked, such as absent GPUs."""
    reopened: list[int] = []
    """Ended trials that go on: their limit was raised, or their fault may have been mended."""


class Issued(_Record):
    """A trial went to a worker, for the first time or again."""

    type: Literal["issued"] = "issued"
    trial: int
    config: dict[str, Any]
    seed: int


class Committed(_Record):
    """Some epochs, the checkpoint that follows them and the trial's fate: all or nothing."""

    type: Literal["committed"] = "committed"
    trial: int
    rows: list[Row]
    seconds: float = 0
    """Spent inside those epochs."""
    checkpoint: Checkpoint | None = None
    ending: Ending | None = None
    error: str | None = None


class Rewound(_Record):
    """The epochs after `epoch` have no usable checkpoint and will run again."""

    type: Literal["rewound"] = "rewound"
    trial: int
    epoch: int


class Exported(_Record):
    """`best/` holds this trial at this epoch."""

    type: Literal["exported"] = "exported"
    trial: int
    epoch: int
    test: dict[str, float | None] | None = None
    baselines: dict[str, dict[str, dict[str, float | None]]] = {}
    """Scores by baseline, then by `val` or `test`, then by metric."""


class Ended(_Record):
    """The search is over. Without this line last, it is running or was interrupted."""

    type: Literal["ended"] = "ended"
    error: str | None = None


Record = Annotated[
    Started | Issued | Committed | Rewound | Exported | Ended,
    Field(discriminator="type"),
]
