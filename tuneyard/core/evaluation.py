"""What is known of an exported model: its scores and their intervals, its members, its costs."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel

Fit = dict[str, Any]
"""A confusion matrix, some residuals or sample answers, as JSON for the report."""

Intervals = dict[str, tuple[float, float]]
"""A confidence interval for each metric."""

LEVEL = 0.95
"""The confidence level of every interval that is shown."""


def _none_unless_finite(score: float | None) -> float | None:
    return score if score is not None and math.isfinite(score) else None


StoredScores = Mapping[str, Annotated[float | None, AfterValidator(_none_unless_finite)]]
"""Scores as JSON can hold them."""


class Member(BaseModel):
    trial: int
    weight: float


class Ensemble(BaseModel):
    """A blend of trials, with its scores on the validation and the test rows."""

    members: list[Member]
    metrics: StoredScores
    test: StoredScores | None = None


class Costs(BaseModel):
    """An export's size in bytes, and how long it took to predict some raw rows."""

    size: int
    rows: int
    seconds: float


class Evaluation(BaseModel):
    """What a model family knows about the model that it has exported. The journal stores it."""

    test: StoredScores | None = None
    """The winner's, also where an ensemble was exported."""
    val: StoredScores | None = None
    """The winner's validation scores that were too slow to compute for each epoch."""
    baselines: dict[str, dict[str, StoredScores]] = {}
    """By baseline, and then by `val` or `test`."""
    fit: Fit | None = None
    """How the model's predictions meet the validation rows, for the report."""
    ensemble: Ensemble | None = None
    refitted: list[int] | None = None
    """The trials in the export that were trained again, with the validation rows."""
    new_entities: StoredScores | None = None
    """The winner's scores on shops, patients or the like that it was trained without."""
    costs: Costs | None = None

    # How far those scores can be trusted. Formats 1 and 2 did not say.
    intervals: dict[str, Intervals] = {}
    """Those of the test scores, by `winner`, `ensemble`, `new_entities` or a baseline's name."""
    leads: dict[str, dict[str, Intervals]] = {}
    """Those of the export's scores less a baseline's, by baseline and then by `val` or `test`."""
    has_learnt: bool = False
    """Whether its predictions follow the held-out targets more closely than chance would."""
