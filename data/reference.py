"""What an export remembers of its search's rows, for drift and intervals. It holds none of them."""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import BaseModel

from tuneyard.core.flags import ReadFlags, SourceFlags
from tuneyard.data.conformal import Conformal, folds_of
from tuneyard.data.decisions import Decision
from tuneyard.data.drift import Columns, Profile
from tuneyard.data.scoring import Outputs, Scorer
from tuneyard.data.targets import NumberTargets
from tuneyard.errors import InputError

FILE = "reference.json"
_KEPT_FLAGS = {*ReadFlags.model_fields, "task", "sample_weight"}
_VAL_INPUTS = "val-inputs.pickle"
_MOST_ROWS, _FEWEST_ROWS, _MOST_CELLS = 10_000, 2000, 1_000_000
"""Profiles and intervals rest on a sample of the rows, which is smaller for a wide table."""

_Take = Callable[[np.ndarray], Columns]
"""Gives the columns of the rows at some positions."""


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
    conformal: list[Conformal] = []
    """For each target that is a number."""

    @classmethod
    def fit(
        cls,
        flags: SourceFlags,
        split: str,
        units: np.ndarray,
        columns: _Take,
    ) -> Self:
        """`units` has a key for each training row, shared by those that are not independent."""
        rows = _sample(len(units), columns)
        kept = flags.model_dump(include=_KEPT_FLAGS, exclude_none=True) | {"split": split}
        if flags.plain_scores:
            kept.pop("sample_weight", None)
        profiles = [Profile.fit(*key, values, units[rows]) for key, values in columns(rows).items()]
        return cls(flags=kept, units=len(np.unique(units[rows])), profiles=profiles)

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


def _sample(count: int, columns: _Take) -> np.ndarray:
    width = len(columns(np.arange(1)))
    size = np.clip(_MOST_CELLS // width, _FEWEST_ROWS, _MOST_ROWS)
    return np.random.default_rng(0).permutation(count)[:size]


def keep_val_inputs(prepared: Path, count: int, inputs: _Take) -> None:
    """Writes a sample of the validation rows' inputs, which the intervals of numbers need."""
    rows = _sample(count, inputs)
    (prepared / _VAL_INPUTS).write_bytes(pickle.dumps((rows, inputs(rows))))


def export_reference(
    prepared: Path, export: Path, scorer: Scorer, exported: Outputs, trivial: Outputs
) -> None:
    """Completes the prepared reference, from the outputs of the export and the trivial baseline."""
    reference, target, val = Reference.load(prepared), scorer.target, exported[0]
    reference.constant = (trivial[0] if trivial[1] is None else trivial[1])[-1].tolist()
    calibrated = scorer.for_new_rows(trivial[0])
    reference.decision = calibrated.model_dump(include=set(Decision.model_fields))
    if isinstance(target, NumberTargets) and np.isfinite(val).all():
        rows, columns = pickle.loads((prepared / _VAL_INPUTS).read_bytes())
        folds = folds_of(scorer.held_out()["val"].units[rows], scorer.by_time)
        predicted = target.natural(val[rows])
        truth = target.unscaled(scorer.truth[rows].reshape(predicted.shape))
        floors = target.never_negative or [False] * target.n_outputs
        reference.conformal = [
            Conformal.fit(reference.profiles, columns, predicted[:, at], truth[:, at], folds, floor)
            for at, floor in enumerate(floors)
        ]
        if scorer.by_time:
            growths = scorer.error_growth(*exported).tolist()
            reference.conformal = [*map(Conformal.for_later_rows, reference.conformal, growths)]
    reference.save(export)
