"""The values that a hyperparameter may take, in a form that JSON can hold."""

import json
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, model_validator

from tuneyard.errors import InputError

IMPORT = "$import"
"""The key under which a class or function is stored, by its import path."""
OBJECT = "$object"
"""The key under which any other object in a stored space is stored, by a label."""

PENDING = {"$pending": True}
"""Stands in a config for a value that the space's own function is yet to compute."""


class Choice(BaseModel, frozen=True):
    """Listed values. A fixed hyperparameter is a choice of one."""

    kind: Literal["choice"] = "choice"
    values: list[Any]

    def __contains__(self, value: Any) -> bool:
        return value in self.values

    def __str__(self) -> str:
        return " | ".join(show(value) for value in self.values)


class Range(BaseModel, frozen=True):
    """Numbers from `low` to `high`, both included, rounded to multiples of `step` if it is set."""

    kind: Literal["range"] = "range"
    low: float
    high: float
    log: bool = False
    integer: bool = False
    step: float | None = None

    @model_validator(mode="before")
    @classmethod
    def _ends_on_multiples(cls, fields: Any) -> Any:
        """Ray draws only multiples of the step, so 1 to 10 in steps of 3 is 3 to 9."""
        if isinstance(fields, dict) and fields.get("integer") and (step := fields.get("step")):
            low, high = math.ceil(fields["low"] / step), math.floor(fields["high"] / step)
            return fields | {"low": low * step, "high": high * step}
        return fields

    def __contains__(self, value: Any) -> bool:
        return is_number(value) and self.low <= value <= self.high

    def __str__(self) -> str:
        scale = " (log)" if self.log else ""
        steps = f" in steps of {self.step:g}" if self.integer and (self.step or 1) > 1 else ""
        return f"{self.low:g} to {self.high:g}{steps}{scale}"


class Normal(BaseModel, frozen=True):
    """Normally distributed numbers, rounded to multiples of `step` if it is set."""

    kind: Literal["normal"] = "normal"
    mean: float
    sd: float
    step: float | None = None

    def __contains__(self, value: Any) -> bool:
        return is_number(value)

    def __str__(self) -> str:
        return f"normal({self.mean:g}, {self.sd:g})"


class Computed(BaseModel, frozen=True):
    """Whatever a function of the space returns, as under `tune.sample_from`."""

    kind: Literal["computed"] = "computed"

    def __contains__(self, value: Any) -> bool:
        return True

    def __str__(self) -> str:
        return "computed by a function"


Domain = Annotated[Choice | Range | Normal | Computed, Field(discriminator="kind")]

Conditions = dict[str, dict[str, list[Any]]]
"""For each conditional hyperparameter: the others that it depends on, and their values."""

Complete = Callable[[dict[str, Any], int], dict[str, Any]]
"""Computes a config's `PENDING` values, given a seed."""


class NotedConfig(dict[str, Any]):
    """A config, with what the space's function has noted of it besides."""

    attributes: dict[str, Any] | None = None

    def note(self, attributes: Mapping[str, Any]) -> None:
        self.attributes = json.loads(json.dumps(attributes, default=str)) or None


@dataclass(frozen=True)
class Labelled:
    """Stands for an object that travels beside the config."""

    label: str


def to_json(name: str, value: Any) -> Any:
    """A constant as it is stored: tuples become lists, and classes their import path."""
    if isinstance(value, Labelled):
        return {OBJECT: value.label}
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: to_json(name, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(name, item) for item in value]
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return to_json(name, value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        raise InputError(f"{name} cannot be {value}. Give a finite number.")
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(Path(value).absolute())
    path = getattr(value, "__qualname__", "<")
    if callable(value) and "<" not in path and value.__module__ != "__main__":
        return {IMPORT: f"{value.__module__}:{path}"}
    raise InputError(
        f"{name} holds {value!r}, which cannot be stored with the search. Use numbers, text, "
        "lists, or a class or function that a module defines; build anything else in setup()."
    )


def active(config: Mapping[str, Any], only_if: Conditions) -> dict[str, Any]:
    """The config without the settings whose condition does not hold."""

    def holds(name: str) -> bool:
        needs = only_if.get(name, {}).items()
        return name in config and all(holds(other) and config[other] in one for other, one in needs)

    return {name: value for name, value in config.items() if holds(name)}


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def agrees(one: float | None, other: float | None) -> bool:
    """Whether two numbers are the same but for rounding, to two decimals or more."""
    if one is None or other is None:
        return False
    both_ways = (one, other), (other, one)
    rounded = (round(a, places) == b for a, b in both_ways for places in range(2, 7))
    return math.isclose(one, other, rel_tol=1e-4) or any(rounded)


def is_fixed(domain: Domain) -> bool:
    return isinstance(domain, Choice) and len(domain.values) == 1


def identity(value: Any) -> str:
    """Equal for equal settings, so that none is run twice."""
    return json.dumps(value, sort_keys=True)


def choice(values: list[Any]) -> Choice:
    return Choice(values=list({identity(value): value for value in values}.values()))


def hull(one: Domain, other: Domain) -> Domain:
    """A domain that holds the values of both."""
    one, other = sorted((one, other), key=lambda domain: isinstance(domain, Choice))
    if isinstance(one, Choice) and isinstance(other, Choice):
        return choice(one.values + other.values)
    ends = [value for each in (one, other) for value in outermost(each)]
    if not (isinstance(one, Range) and all(map(is_number, ends))):
        return one
    log = (one.log or isinstance(other, Range) and other.log) and min(ends) > 0
    whole = one.integer and getattr(other, "integer", all(end % 1 == 0 for end in ends))
    return Range(low=min(ends), high=max(ends), log=log, integer=whole)


def outermost(domain: Domain) -> list[Any]:
    """Every listed value, or both ends of a range."""
    if isinstance(domain, Range):
        return [int(end) if domain.integer else end for end in (domain.low, domain.high)]
    if isinstance(domain, Computed):
        return []
    return domain.values if isinstance(domain, Choice) else [domain.mean]


def show(value: Any) -> str:
    """A stored value, short enough for a table cell."""
    if isinstance(value, float):
        return f"{value:.3g}"
    if isinstance(value, list):
        return "[" + ",".join(show(item) for item in value) + "]"
    if isinstance(value, dict) and IMPORT in value:
        return value[IMPORT].replace(":", ".").rpartition(".")[2]
    return str(value[OBJECT] if isinstance(value, dict) and OBJECT in value else value)


def show_condition(needs: Mapping[str, list[Any]] | None) -> str:
    """What follows a hyperparameter's values in a listing. Empty if it has no condition."""
    parts = [f"{name} is {' or '.join(map(show, one))}" for name, one in (needs or {}).items()]
    return f", only if {' and '.join(parts)}" if parts else ""


def flatten(params: Mapping[str, Any]) -> dict[str, Any]:
    """Nested settings under names such as `optimizer/lr`, as Ray spells them."""
    flat: dict[str, Any] = {}
    for name, value in params.items():
        named = isinstance(value, Mapping) and value and all(isinstance(key, str) for key in value)
        if named and set(value) != {"grid_search"}:
            flat |= {f"{name}/{key}": item for key, item in flatten(value).items()}
        else:
            flat[name] = value
    return flat


def unflatten(config: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for name, value in config.items():
        *parents, leaf = name.split("/")
        level = nested
        for parent in parents:
            level = level.setdefault(parent, {})
        level[leaf] = value
    return nested


def extremes(params: Mapping[str, Domain]) -> list[dict[str, Any]]:
    """A few configs that between them hold every listed value and both ends of every range."""
    listed = {name: values for name, domain in params.items() if (values := outermost(domain))}
    count = max(map(len, listed.values()), default=1)
    return [{name: each[at % len(each)] for name, each in listed.items()} for at in range(count)]
