"""What an export remembers of its search's rows, for `evaluate`. It holds none of them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import BaseModel

from tuneyard.core.flags import ReadFlags, SourceFlags
from tuneyard.data.decisions import Decision
from tuneyard.data.drift import Columns, Profile
from tuneyard.data.scoring import Outputs, Scorer
from tuneyard.errors import InputError

FILE = "reference.json"
_KEPT_FLAGS = {*ReadFlags.model_fields, "task", "sample_weight"}
_MOST_ROWS = 10_000
"""The profiles are those of a sample of the training rows."""


class Reference(BaseModel):
    """Preparing the data begins it, and the export completes it."""

    flags: dict[str, Any] = {}
    """The data flags that bear on new rows: how they are read, weighed and grouped."""
    units: int = 0
    """How many independent rows the profiles rest on."""
    profiles: list[Profile] = []
    spread: float | None = None
    """The unit of a text model's loss on numbers."""
    constant: list[float] | None = None
    """The outputs that the trivial baseline gives every row."""
    decision: dict[str, Any] = {}
    """Its calibration and threshold."""

    @classmethod
    def fit(
        cls,
        flags: SourceFlags,
        split: str,
        units: np.ndarray,
        columns: Callable[[np.ndarray], Columns],
    ) -> Self:
        """`units` has a key for each training row, and `columns` gives those at some positions."""
        rows = np.random.default_rng(0).permutation(len(units))[:_MOST_ROWS]
        kept = flags.model_dump(include=_KEPT_FLAGS, exclude_none=True) | {"split": split}
        if flags.plain_scores:
            kept.pop("sample_weight", None)
        profiles = [Profile.fit(*key, values, units[rows]) for key, values in columns(rows).items()]
        return cls(flags=kept, units=len(np.unique(units[rows])), profiles=profiles)

    def completed(self, scorer: Scorer, trivial: Outputs) -> Self:
        val, test = trivial
        decision = scorer.tuned(val).model_dump(include=set(Decision.model_fields))
        constant = (val if test is None else test)[-1].tolist()
        return self.model_copy(update={"constant": constant, "decision": decision})

    def save(self, folder: Path) -> None:
        (folder / FILE).write_text(self.model_dump_json(exclude_defaults=True), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Empty for an export of an earlier release."""
        if not (file := folder / FILE).is_file():
            return cls()
        try:
            return cls.model_validate_json(file.read_bytes())
        except ValueError as error:
            raise InputError(f"{file} is damaged. Restore it from a copy.") from error
