"""Reads a hyperparameter's values from a space's `params` or from a flag."""

import ast
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.search import sample

from tuneyard.errors import InputError, did_you_mean
from tuneyard.params import IMPORT, Choice, Domain, Normal, Range, choice, is_number


def to_json(name: str, value: Any) -> Any:
    """A constant as it is stored: tuples become lists, and classes their import path."""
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
    if isinstance(value, sample.Domain):
        raise InputError(
            f"{name} has a ray.tune domain inside a list. Give each its own name in params, and "
            "make the list in setup()."
        )
    path = getattr(value, "__qualname__", "<")
    if callable(value) and "<" not in path and value.__module__ != "__main__":
        return {IMPORT: f"{value.__module__}:{path}"}
    raise InputError(
        f"{name} holds {value!r}, which cannot be stored with the search. Use numbers, text, "
        "lists, or a class or function that a module defines; build anything else in setup()."
    )


def from_ray(name: str, value: Any) -> Domain:
    """One entry of a space's `params`: a `ray.tune` domain, a `grid_search` or a constant."""
    if isinstance(value, Mapping) and set(value) == {"grid_search"}:
        value = sample.Categorical(value["grid_search"])
    if isinstance(value, sample.Categorical):
        if not value.categories:
            raise InputError(f"{name} lists no values. Give it at least one.")
        return choice(to_json(name, value.categories))
    if isinstance(value, sample.Function):
        raise InputError(
            f"{name} uses tune.sample_from. A function cannot be stored with the search or drawn "
            "again on resume. Search its inputs instead, and compute the value in setup()."
        )
    if not isinstance(value, sample.Float | sample.Integer):
        return Choice(values=[to_json(name, value)])
    sampler, step = value.get_sampler(), None
    if isinstance(sampler, sample.Quantized):
        sampler, step = sampler.sampler, sampler.q
    if isinstance(sampler, sample.Normal):
        return Normal(mean=sampler.mean, sd=sampler.sd, step=step)
    integer, log = isinstance(value, sample.Integer), isinstance(sampler, sample.LogUniform)
    # Ray leaves out the upper end of randint, and of qrandint only when its step is 1.
    high = value.upper - 1 if integer and step in (None, 1) else value.upper
    if high < value.lower or (log and value.lower <= 0):
        raise InputError(f"{name} has an empty range. Give the lower end first, above 0 for log.")
    return Range(low=value.lower, high=high, log=log, integer=integer, step=step)


_FUNCTIONS = (
    *("choice", "grid_search", "uniform", "loguniform", "quniform", "qloguniform"),
    *("randint", "lograndint", "qrandint", "qlograndint", "randn", "qrandn"),
)
_WORDS = {"true": True, "false": False, "null": None}


def from_flag(name: str, value: Any, takes_lists: bool) -> Domain:
    """A flag's value: one value fixes, a list gives choices, `loguniform(a,b)` gives a range."""
    if isinstance(value, str):
        value = _parse(name, value)
    if hasattr(value, "tolist") or isinstance(value, range):
        value = list(value) if isinstance(value, range) else value.tolist()
    if is_number(value) and takes_lists:
        value = [value]
    if isinstance(value, list | tuple):
        nested = bool(value) and all(isinstance(item, list | tuple) for item in value)
        if nested or not takes_lists:
            value = {"grid_search": value}
    return from_ray(f"--{name}", value)


def _parse(name: str, text: str) -> Any:
    try:
        node = ast.parse(text.strip(), mode="eval").body
        if isinstance(node, ast.Call):
            return _call(name, text, node)
        return _literal(node)
    except (SyntaxError, ValueError):
        if text.lstrip().startswith("[") or "(" in text:
            raise InputError(
                f'--{name} cannot read "{text}". Write a value, a list such as '
                "'[1,2]', or a range such as 'loguniform(1e-5,1e-2)'."
            ) from None
        return text


def _literal(node: ast.expr) -> Any:
    if isinstance(node, ast.List | ast.Tuple):
        return [_literal(item) for item in node.elts]
    if isinstance(node, ast.Name):
        return _WORDS.get(node.id, node.id)
    return ast.literal_eval(node)


def _call(name: str, text: str, node: ast.Call) -> Any:
    function = ast.unparse(node.func).removeprefix("tune.")
    if function not in _FUNCTIONS:
        raise InputError(
            f'--{name} has no range "{function}". {did_you_mean(function, _FUNCTIONS)}'
        )
    arguments = [_literal(argument) for argument in node.args]
    listed = function in ("choice", "grid_search")
    if node.keywords or not (listed or all(is_number(argument) for argument in arguments)):
        raise ValueError(text)
    if listed and not (len(arguments) == 1 and isinstance(arguments[0], list)):
        arguments = [arguments]
    try:
        return getattr(tune, function)(*arguments)
    except (TypeError, ValueError, AssertionError, ZeroDivisionError) as error:
        raise InputError(f'--{name} cannot be "{text}": {error}') from None
