"""The validated description of one search, as `spec.json` holds it."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from tuneyard.core.domains import Domain, is_fixed
from tuneyard.core.flags import RunFlags, SearchFlags


class Code(BaseModel):
    """The classes that a search trains."""

    model_config = ConfigDict(frozen=True)
    trainable: str
    kind: str = "plain"
    """What its checkpoints hold: `keras`, `transformer`, or `plain` for a user's Trainable."""
    model: str | None = None
    file: str | None = None
    """Where the user's space file was. `code/` holds a copy, under the same name."""


class SearchSpec(SearchFlags, RunFlags):
    """Every flag, settled, with the hyperparameters and the identity of the data."""

    format: int = 1
    """The oldest that can hold this search, so that older releases open all that they can."""
    id: str
    space: str
    code: Code
    params: dict[str, Domain]
    default_point: dict[str, Any] | None = None
    typed: list[str] = []
    """The flags that the user gave. The space's own values do not count for these."""
    data: dict[str, Any] = {}
    """The data flags. Which there are depends on the Trainable."""
    fingerprint: str | None = None
    rows: dict[str, int] = {}
    versions: dict[str, str] = {}

    @property
    def chosen_backend(self) -> str | None:
        """`auto` remains only where the model has no backend to choose."""
        return None if self.backend == "auto" else self.backend

    @property
    def searched(self) -> list[str]:
        """The hyperparameters that differ between trials."""
        return [name for name, domain in self.params.items() if not is_fixed(domain)]

    @property
    def rungs(self) -> list[int]:
        """The epochs at which ASHA judges trials. A higher `stop` adds rungs and moves none."""
        rungs, epoch = [], self.grace_period
        while self.schedule == "asha" and epoch <= self.stop:
            rungs.append(epoch)
            epoch *= self.reduction_factor
        return rungs

    def cost(self, score: float) -> float:
        """A score, signed so that lower is better."""
        return score if self.mode == "min" else -score
