"""Profiles of the training rows' columns, and how far new rows have drifted from them.

A profile is the share of the rows that have each of a few traits, such as being above a cut or
holding a word. Exports are published, so every cut and name stands for several rows.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from pydantic import BaseModel

Kind = Literal["number", "date", "length", "mean", "name", "labels", "words"]
Columns = dict[tuple[str, Kind], Any]
"""Some rows' values, by column and kind: floats, names, or for the last two kinds sets of names."""

_CUTS, _NAMES, _FEWEST_ROWS = 10, 30, 5
_READ_CHARACTERS = 2000
_FALSE_ALARMS = 0.01
"""At most this share of the files from the training rows' source have any column named."""
_LEAST_SHIFT = 0.2
"""Cohen's h. It is the step from 50% of the rows to 60%, or from 1% to 4%."""
_ABOVE = {
    "number": "are above {}",
    "date": "are after {}",
    "length": "have over {} characters",
    "mean": "have a mean above {}",
}
_HAVE = {"name": 'are "{}"', "labels": 'have "{}"', "words": 'contain "{}"'}


def of_texts(column: str, texts: Sequence[str]) -> Columns:
    lengths = np.fromiter(map(len, texts), float, len(texts))
    words = [set(text[:_READ_CHARACTERS].casefold().split()) for text in texts]
    return {(column, "length"): lengths, (column, "words"): words}


class Drift(BaseModel):
    """A column's greatest shift: a trait, and the share of the rows that have it and had it."""

    column: str
    trait: str
    share: float
    training_share: float
    text: str


class Profile(BaseModel):
    """The traits of one column, and the share of the training rows that have each."""

    column: str
    kind: Kind
    cuts: list[float] = []
    mean: float | None = None
    names: list[str] = []
    is_closed: bool = False
    """Whether nearly all rows have one of `names`, so that having none of them is a trait."""
    shares: list[float] = []

    @classmethod
    def fit(cls, column: str, kind: Kind, values: Any, units: np.ndarray) -> Self:
        """Rows with one key in `units` count once towards a name."""
        found = cls(column=column, kind=kind)
        if kind in _HAVE:
            sets = zip(values, strict=True) if kind == "name" else values
            pairs = {(unit, x) for unit, xs in zip(units.tolist(), sets, strict=True) for x in xs}
            counts = Counter(name for _, name in pairs if name is not None)
            common = sorted(counts, key=lambda name: (-counts[name], name))[:_NAMES]
            found.names = [name for name in common if counts[name] >= _FEWEST_ROWS]
            found.is_closed = kind == "name" and bool(found.traits(values).sum() > 0.9 * len(units))
        elif len(known := np.sort(values[~np.isnan(values)])) >= 2 * _FEWEST_ROWS:
            found.cuts, found.mean = _cuts(known), float(known.mean())
        found.shares = found.traits(values).mean(axis=0).round(5).tolist()
        return found

    @property
    def key(self) -> tuple[str, Kind]:
        """Its key in `Columns`."""
        return self.column, self.kind

    def traits(self, values: Any) -> np.ndarray:
        """Whether each row has each trait."""
        if self.kind in _ABOVE:
            return np.column_stack([values[:, None] > self.cuts, np.isnan(values)])
        if self.kind == "name":
            codes = pd.Index(self.names, object).get_indexer(values)
            return codes[:, None] == [*range(len(self.names)), *[-1] * self.is_closed]
        rows = [[name in row for name in self.names] for row in values]
        return np.array(rows, bool).reshape(len(values), len(self.names))

    def drift(self, values: Any, at: int, share: float) -> Drift:
        """Words the shift of the trait `at`, which `share` of the new rows have."""
        if self.kind in _ABOVE:
            traits = [_ABOVE[self.kind].format(self._shown(cut, 12)) for cut in self.cuts]
            traits.append("are missing")
        else:
            traits = [_HAVE[self.kind].format(x) if x else "are missing" for x in self.names]
            traits.append("have a new or rare value")
        was = self.shares[at]
        text = (
            f'"{self.column}": {share:.1%} of the rows {traits[at]}, against {was:.1%} in training.'
        )
        if self.mean is not None and at < len(self.cuts) and not np.isnan(values).all():
            means = self._shown(self.mean, 4), self._shown(np.nanmean(values), 4)
            text += " The mean went from {} to {}.".format(*means)
        return Drift(
            column=self.column, trait=traits[at], share=share, training_share=was, text=text
        )

    def _shown(self, value: float, digits: int) -> str:
        if self.kind == "date":
            return str(np.datetime64(round(value), "s"))[:10]
        return f"{float(f'{value:.{digits}g}'):,.12g}"


def _cuts(ordered: np.ndarray) -> list[float]:
    """The rounded means of equal parts of the values, where several rows lie on either side."""
    count = min(_CUTS, len(ordered) // _FEWEST_ROWS)
    means = np.unique([part.mean() for part in np.array_split(ordered, count)])
    step = np.median(np.diff(means)) if len(means) > 1 else 1
    cuts = np.unique(means.round(int(np.clip(1 - np.log10(step) // 1, -15, 15))))
    below, first = np.unique(ordered.searchsorted(cuts, "right"), return_index=True)
    return cuts[first[np.minimum(below, len(ordered) - below) >= _FEWEST_ROWS]].tolist()


def drifted(profiles: Iterable[Profile], trained: int, columns: Columns, units: int) -> list[Drift]:
    """The columns that have shifted by more than a little and more than chance, the most first.

    `trained` and `units` count the independent rows on each side. Each trait gets Fisher's exact
    test, with Bonferroni's correction over the traits of all columns.
    """
    from scipy.stats import hypergeom

    profiles = [one for one in profiles if one.key in columns]
    limit = _FALSE_ALARMS / 2 / max(1, sum(len(one.shares) for one in profiles))
    found = []
    for profile in profiles:
        now, was = profile.traits(columns[profile.key]).mean(axis=0), np.array(profile.shares)
        shifts = 2 * np.abs(np.arcsin(now**0.5) - np.arcsin(was**0.5))
        for at in np.flatnonzero(shifts >= _LEAST_SHIFT).tolist():
            have = round(now[at] * units)
            both = trained + units, have + round(was[at] * trained), units
            if min(hypergeom.cdf(have, *both), hypergeom.sf(have - 1, *both)) < limit:
                found.append((shifts[at], profile, at, float(now[at])))
    greatest: dict[str, Drift] = {}
    for _, profile, at, share in sorted(found, key=lambda one: -one[0]):
        if profile.column not in greatest:
            greatest[profile.column] = profile.drift(columns[profile.key], at, share)
    return list(greatest.values())
