"""A search space as a unit cube, in which a regressor can tell near from far."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from tuneyard.core import domains
from tuneyard.core.domains import PENDING, Choice, Computed, Normal, Range
from tuneyard.core.family import Config
from tuneyard.decisions.samplers import snap
from tuneyard.spec.search_spec import SearchSpec

_MOST_CATEGORIES = 16
"""A longer list counts as ordered, since each category costs the regressor a dimension."""
_DEVIATIONS = 3
"""How far from its mean a normal domain is searched."""


class _Listed:
    """Each value has an equal stretch of the axis. Numbers are in order."""

    def __init__(self, domain: Choice) -> None:
        numbers = all(map(domains.is_number, domain.values))
        self._values = sorted(domain.values) if numbers else domain.values
        self._size = len(self._values)
        self._ordered = numbers or not 2 < self._size <= _MOST_CATEGORIES

    def place(self, value: Any) -> float:
        return (self._values.index(value) + 0.5) / self._size if value in self._values else np.nan

    def value(self, place: float) -> Any:
        return self._values[min(int(place * self._size), self._size - 1)]

    def features(self, places: np.ndarray) -> np.ndarray:
        index = np.minimum(np.floor(places * self._size), self._size - 1)[:, None]
        return index / max(self._size - 1, 1) if self._ordered else index == range(self._size)


class _Ranged:
    def __init__(self, domain: Range | Normal) -> None:
        self._domain = domain
        if isinstance(domain, Normal):
            reach = _DEVIATIONS * domain.sd
            domain = Range(low=domain.mean - reach, high=domain.mean + reach, step=domain.step)
        self._step = domain.step or float(domain.integer)
        self._warp: np.ufunc = np.log if domain.log else np.positive
        self._unwarp: np.ufunc = np.exp if domain.log else np.positive
        self._low, self._ends = domain.low, self._warp([domain.low, domain.high])

    def place(self, value: Any) -> float:
        """A value from an earlier search's wider range counts as the nearer end."""
        return self._places(value) if domains.is_number(value) else np.nan

    def value(self, place: float) -> Any:
        return snap(self._domain, float(f"{self._values(place):.12g}"))

    def features(self, places: np.ndarray) -> np.ndarray:
        if self._step:
            places = self._places(np.round(self._values(places) / self._step) * self._step)
        return places[:, None]

    def _places(self, values: Any) -> Any:
        return np.interp(self._warp(np.maximum(values, self._low)), self._ends, [0, 1])

    def _values(self, places: Any) -> Any:
        return self._unwarp(np.interp(places, [0, 1], self._ends))


class Cube:
    """A point has one coordinate for each searched setting. It is NaN where a config has none."""

    def __init__(self, spec: SearchSpec) -> None:
        self._params, self._only_if = spec.params, spec.only_if
        self.axes = {
            name: _Listed(domain) if isinstance(domain, Choice) else _Ranged(domain)
            for name, domain in spec.in_use.items()
            if not (domains.is_fixed(domain) or isinstance(domain, Computed))
        }

    def points(self, configs: Iterable[Config]) -> np.ndarray:
        axes = self.axes.items()
        rows = [[axis.place(one.get(name, PENDING)) for name, axis in axes] for one in configs]
        return np.reshape(rows, (len(rows), len(self.axes)))

    def config(self, point: np.ndarray) -> Config:
        placed = dict(zip(self.axes, point, strict=True))
        return {
            name: self.axes[name].value(placed[name])
            if name in placed
            else (domain.values[0] if isinstance(domain, Choice) else PENDING)
            for name, domain in self._params.items()
        }

    def features(self, points: np.ndarray) -> np.ndarray:
        """Equal for points that give the same config. An inactive setting sits in the middle."""
        placed = dict(zip(self.axes, points.T, strict=True))

        def holds(name: str) -> Any:
            found = True
            for other, values in self._only_if.get(name, {}).items():
                if axis := self.axes.get(other):
                    wanted = axis.features(np.array([axis.place(value) for value in values]))
                    same = np.isclose(axis.features(placed[other])[:, None], wanted)
                    found &= same.all(2).any(1) & holds(other)
                else:
                    found &= any(value in self._params[other] for value in values) & holds(other)
            return found

        active = {name: np.where(holds(name), placed[name], np.nan) for name in self.axes}
        columns = [axis.features(active[name]) for name, axis in self.axes.items()]
        return np.nan_to_num(np.hstack(columns, dtype=float), nan=0.5)
