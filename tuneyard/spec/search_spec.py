"""The validated description of one search, as `spec.json` holds it."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from tuneyard.core.domains import Domain, is_fixed
from tuneyard.core.family import ModelFamily
from tuneyard.core.flags import RunFlags, SearchFlags
from tuneyard.core.manifest import FORMAT
from tuneyard.core.registry import family_named
from tuneyard.core.usercode import PICKLED


class Code(BaseModel):
    """The classes that a search trains."""

    model_config = ConfigDict(frozen=True)
    trainable: str
    kind: str = "plain"
    """The name of its model family, or `plain` for a user's own Trainable."""
    model: str | None = None
    file: str | None = None
    """Where the user's space file was. `code/` holds a copy, under the same name."""

    @property
    def family(self) -> ModelFamily | None:
        return family_named(self.kind)

    @property
    def pickled(self) -> bool:
        """Whether it was defined in a notebook or a script, and so has no import path."""
        return PICKLED in (self.trainable, self.model)


class SearchSpec(SearchFlags, RunFlags):
    """Every flag, settled, with the hyperparameters and the identity of the data."""

    format: int = FORMAT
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
