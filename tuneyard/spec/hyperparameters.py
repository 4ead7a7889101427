"""Settles what is searched, from the space, the flags and the data."""

import ast
import itertools
from collections import ChainMap
from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

from pydantic import TypeAdapter, ValidationError
from ray import tune
from ray.tune.search import sample

from tuneyard.core import domains
from tuneyard.core.domains import Choice, Computed, Domain, Normal, Range, choice, to_json
from tuneyard.core.family import Config, ModelFamily
from tuneyard.errors import InputError, about_flag, did_you_mean
from tuneyard.spec.functions import explore
from tuneyard.spec.space import SearchSpace


class Labelled(domains.Labelled):
    """Stored spaces are pickles that name it by this module."""


def from_ray(name: str, value: Any) -> Domain:
    """One entry of a space's `params`: a `ray.tune` domain, a `grid_search` or a constant."""
    if isinstance(value, Choice | Range | Normal | Computed):
        return value
    if holds_draws(value) and len(points(value)) > 1:
        raise InputError(
            f"{name} has a grid and a range in one value. Give each its own name, with only_if "
            "if need be, or use tune.choice in the place of tune.grid_search."
        )
    if isinstance(value, sample.Function) or holds_draws(value):
        return Computed()
    if not isinstance(value, sample.Float | sample.Integer):
        listed = value.categories if isinstance(value, sample.Categorical) else [value]
        if not (values := points({"grid_search": listed})):
            raise InputError(f"{name} lists no values. Give it at least one.")
        return choice(to_json(name, values))
    sampler, step = value.get_sampler(), None
    if isinstance(sampler, sample.Quantized):
        sampler, step = sampler.sampler, sampler.q
    if isinstance(sampler, sample.Normal):
        return Normal(mean=sampler.mean, sd=sampler.sd, step=step)
    integer, log = isinstance(value, sample.Integer), isinstance(sampler, sample.LogUniform)
    # Ray leaves out the upper end of randint, and of qrandint only when its step is 1.
    high = value.upper - 1 if integer and step in (None, 1) else value.upper
    domain = Range(low=value.lower, high=high, log=log, integer=integer, step=step)
    if domain.high < domain.low or (log and value.lower <= 0):
        raise InputError(f"{name} has an empty range. Give the lower end first, above 0 for log.")
    return domain


def holds_function(value: Any) -> bool:
    """Whether it is a `sample_from`, or has one inside."""
    return holds_draws([value], sample.Function)


def holds_draws(value: Any, kind: type = sample.Domain) -> bool:
    """Whether there is a `ray.tune` domain inside a list, or inside a listed value."""
    inner = value.categories if isinstance(value, sample.Categorical) else value
    inner = list(inner.values()) if isinstance(inner, Mapping) else inner
    items = inner if isinstance(inner, list | tuple) else []
    return any(isinstance(item, kind) or holds_draws(item, kind) for item in items)


def points(value: Any) -> list[Any]:
    """The value once for each point of the grids inside it."""
    if isinstance(value, Mapping) and set(value) == {"grid_search"}:
        return [each for one in value["grid_search"] for each in points(one)]
    if isinstance(value, Mapping):
        return [dict(zip(value, point, strict=True)) for point in points(list(value.values()))]
    if isinstance(value, list | tuple):
        return [list(point) for point in itertools.product(*map(points, value))]
    return [value]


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
    if domains.is_number(value) and takes_lists:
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
                f'--{name} cannot read "{text}". Check its commas and brackets, and quote text.',
                syntax="Write a value, a list such as '[1,2]', or a range such as "
                "'loguniform(1e-5,1e-2)'.",
            ) from None
        return text


def _literal(node: ast.expr) -> Any:
    if isinstance(node, ast.List | ast.Tuple):
        return [_joined_words(item) or _literal(item) for item in node.elts]
    if isinstance(node, ast.Name):
        return _WORDS.get(node.id, node.id)
    return ast.literal_eval(node)


def _joined_words(node: ast.expr) -> str | None:
    """A listed value such as `linear+means`, which Python reads as a sum."""
    text = ast.unparse(node).replace(" + ", "+")
    return text if "+" in text and all(map(str.isidentifier, text.split("+"))) else None


def _call(name: str, text: str, node: ast.Call) -> Any:
    function = ast.unparse(node.func).removeprefix("tune.")
    if function not in _FUNCTIONS:
        raise InputError(
            f'--{name} has no range "{function}". {did_you_mean(function, _FUNCTIONS)}'
        )
    arguments = [_literal(argument) for argument in node.args]
    listed = function in ("choice", "grid_search")
    if node.keywords or not (listed or all(map(domains.is_number, arguments))):
        raise ValueError(text)
    if listed and not (len(arguments) == 1 and isinstance(arguments[0], list)):
        arguments = [arguments]
    try:
        return getattr(tune, function)(*arguments)
    except (TypeError, ValueError, AssertionError, ZeroDivisionError) as error:
        raise InputError(f'--{name} cannot be "{text}": {error}') from None


def declared(space: SearchSpace, family: ModelFamily | None) -> dict[str, Domain]:
    """The space's own hyperparameters."""
    if space.define:
        return {name: _valid(name, one, family) for name, one in explore(space.define).items()}
    if slashed := [name for name in space.params if "/" in str(name)]:
        raise InputError(f'Rename "{slashed[0]}": a slash marks a setting inside a nested dict.')
    given = domains.flatten(space.params)
    params = {name: _valid(name, from_ray(name, value), family) for name, value in given.items()}
    for name in grids(space) if space.policy.repeats_configs else ():
        params[name] = Choice(values=to_json(name, points(given[name])))  # With any repeats.
    return params


def typed(
    values: Mapping[str, Any], known: Mapping[str, Domain], family: ModelFamily | None
) -> dict[str, Domain]:
    """Those given as flags, read in the light of the values that each has otherwise."""
    found, of_family = {}, family.defaults if family else {}
    for name, value in values.items():
        usual = _examples(known[name]) if name in known else [of_family.get(name)]
        with about_flag(name):
            found[name] = _valid(name, _like(name, value, usual, family), family)
    return found


def _like(name: str, value: Any, usual: list[Any], family: ModelFamily | None) -> Domain:
    """A flag's value, as a domain of the same type as the `usual` values."""
    if value is True and not any(isinstance(example, bool) for example in usual):
        raise InputError(f"--{name} needs a value.")
    usual = usual or [None]  # Nothing is known of a computed one's values.
    texts = all(isinstance(example, str) for example in usual)
    if texts and isinstance(value, str) and not value.endswith(("]", ")")) and "," not in value:
        domain: Domain = Choice(values=[value])  # Even one that looks like a number.
    else:
        domain = from_flag(name, value, any(isinstance(example, list) for example in usual))
    domain = _named_classes(name, domain, usual, family)
    if all(isinstance(example, bool) for example in usual):
        domain = choice([_switch(name, example) for example in _examples(domain)])
    if all(map(domains.is_number, usual)) and not all(map(domains.is_number, _examples(domain))):
        raise InputError(f'--{name} takes numbers, not "{value}".')
    return domain


def _switch(name: str, value: Any) -> bool:
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise InputError(f'--{name} takes true or false, not "{value}".') from None


def _named_classes(
    name: str, domain: Domain, usual: list[Any], family: ModelFamily | None
) -> Domain:
    """Where a space lists classes, a flag picks among them by name."""
    classes = {one[domains.IMPORT].rpartition(":")[2]: one for one in usual if _is_import(one)}
    if not classes or not isinstance(domain, Choice):
        return domain
    for value in domain.values:
        if isinstance(value, str) and value not in classes and not family:
            raise InputError(f'--{name} has no "{value}". {did_you_mean(value, classes)}')
    return choice([classes.get(v, v) if isinstance(v, str) else v for v in domain.values])


def _is_import(value: Any) -> bool:
    return isinstance(value, dict) and domains.IMPORT in value


def _examples(domain: Domain) -> list[Any]:
    if isinstance(domain, Choice):
        return domain.values
    if isinstance(domain, Computed):
        return []
    if isinstance(domain, Normal):
        return [domain.mean - 4 * domain.sd, domain.mean + 4 * domain.sd]
    middle = (domain.low + domain.high) / 2
    return [domain.low, domain.high] + ([] if domain.integer or domain.step else [middle * 1.0001])


def _valid(name: str, domain: Domain, family: ModelFamily | None) -> Domain:
    """The domain with its values in normal form, if the family knows the name."""
    values = [_normal(name, value, family) for value in _examples(domain)]
    return choice(values) if isinstance(domain, Choice) else domain


def _normal(name: str, value: Any, family: ModelFamily | None) -> Any:
    if not family or name not in family.defaults or _is_import(value):
        return value
    return family.check(name, value)


def check_declared(name: str, params: Mapping[str, Domain], where: str) -> None:
    if name not in params:
        raise InputError(f'{where} has "{name}", which params lacks. {did_you_mean(name, params)}')


def defaults(
    space: SearchSpace, family: ModelFamily | None, params: Mapping[str, Domain]
) -> Config:
    """The space's default for each hyperparameter that has one: that of its first point with it."""
    points = [space.default_point, *space.further_points]
    return dict(ChainMap(*(_checked_point(point, family, params) for point in points)))


def portfolio(
    space: SearchSpace, family: ModelFamily | None, params: Mapping[str, Domain]
) -> list[Config]:
    """The points that the space lists, less those that the flags rule out."""
    deciding = {other for needs in space.only_if.values() for other in needs}
    given = [space.default_point, *space.further_points] if space.further_points else []
    checked = [_checked_point(point, family, params) for point in given]
    allowed = [one for one in checked if all(one[n] in params[n] for n in one.keys() & deciding)]
    points = filter(None, (default_point(params, point) for point in allowed))
    return list({domains.identity(point): point for point in points}.values())


def _checked_point(
    given: Mapping[str, Any], family: ModelFamily | None, params: Mapping[str, Domain]
) -> Config:
    point = {}
    for name, value in domains.flatten(given).items():
        check_declared(name, params, "default_point")
        point[name] = _normal(name, to_json(name, value), family)
    return point


def default_point(params: Mapping[str, Domain], usual: Config) -> Config | None:
    """Trial 0: the defaults, with what the flags fix. None if the flags rule a default out."""
    point = {}
    for name, domain in params.items():
        if isinstance(domain, Choice) and domains.is_fixed(domain):
            point[name] = domain.values[0]
        elif name in usual:
            if usual[name] not in domain:
                return None
            point[name] = usual[name]
    return point


def as_grid(
    params: Mapping[str, Domain], usual: Config, flagged: Mapping[str, Domain]
) -> dict[str, Domain]:
    """A grid cannot hold a range, so each that no flag sets takes its default."""
    grid: dict[str, Domain] = {}
    for name, domain in params.items():
        listed = isinstance(domain, Choice | Computed)
        if not listed and (name in flagged or name not in usual):
            raise InputError(
                f"A grid cannot cover the range of {name}. List values, or use --schedule random "
                "or asha.",
                name,
                f"A list is written as in --{name} '[1,2]'.",
            )
        grid[name] = domain if listed else Choice(values=[usual[name]])
    return grid


def grids(space: SearchSpace) -> list[str]:
    """The hyperparameters that are a `grid_search`, or have one inside."""
    return [name for name, value in domains.flatten(space.params).items() if len(points(value)) > 1]


def conditions(
    space: SearchSpace, family: ModelFamily | None, searched: Mapping[str, Domain] | None = None
) -> domains.Conditions:
    """The space's `only_if`, checked, with each condition as a list of values.

    The family adds those that follow from the `searched` values.
    """
    params = declared(space, family) if space.only_if else {}
    found = family.conditions(searched or {}) if family else {}
    for name, needs in space.only_if.items():
        if not isinstance(needs, Mapping):
            raise InputError('only_if takes the form {"momentum": {"optimizer": "SGD"}}.')
        check_declared(name, params, "only_if")
        for other, given in needs.items():
            check_declared(other, params, "only_if")
            domain, wanted = params[other], to_json(other, given)
            values = wanted if isinstance(wanted, list) and wanted not in domain else [wanted]
            values = [_normal(other, value, family) for value in values]
            if isinstance(domain, Computed) or any(value not in domain for value in values):
                raise InputError(f"only_if needs {other} to be {given!r}, but it is {domain}.")
            found.setdefault(name, {})[other] = values
    try:
        TopologicalSorter(found).prepare()
    except CycleError as error:
        raise InputError(f"only_if goes round in a circle: {', '.join(error.args[1])}.") from None
    return found
