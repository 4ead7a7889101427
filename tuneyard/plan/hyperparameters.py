"""Settles what is searched, from the space, the flags and the data."""

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from tuneyard.errors import InputError, did_you_mean
from tuneyard.hooks import Config
from tuneyard.params import (
    IMPORT,
    Choice,
    Domain,
    Normal,
    choice,
    flatten,
    is_fixed,
    is_number,
)
from tuneyard.plan.catalog import is_built_in
from tuneyard.plan.domains import from_flag, from_ray, to_json
from tuneyard.space import SearchSpace


def declared(space: SearchSpace, trainable: type) -> dict[str, Domain]:
    """The space's own hyperparameters."""
    if slashed := [name for name in space.params if "/" in str(name)]:
        raise InputError(f'Rename "{slashed[0]}": a slash marks a setting inside a nested dict.')
    return {
        name: _valid(name, from_ray(name, value), trainable)
        for name, value in flatten(space.params).items()
    }


def typed(
    values: Mapping[str, Any], known: Mapping[str, Domain], trainable: Any
) -> dict[str, Domain]:
    """Those given as flags, read in the light of the values that each has otherwise."""
    domains = {}
    for name, value in values.items():
        usual = _examples(known[name]) if name in known else [trainable._settings.DEFAULTS[name]]
        if value is True and not any(isinstance(example, bool) for example in usual):
            raise InputError(f"--{name} needs a value.")
        texts = all(isinstance(example, str) for example in usual)
        if texts and isinstance(value, str) and not value.endswith(("]", ")")) and "," not in value:
            domain: Domain = Choice(values=[value])  # Even one that looks like a number.
        else:
            domain = from_flag(name, value, any(isinstance(example, list) for example in usual))
        domain = _named_classes(name, domain, usual, trainable)
        if all(isinstance(example, bool) for example in usual):
            domain = choice([_switch(name, example) for example in _examples(domain)])
        if all(map(is_number, usual)) and not all(map(is_number, _examples(domain))):
            raise InputError(f'--{name} takes numbers, not "{value}".')
        domains[name] = _valid(name, domain, trainable)
    return domains


def _switch(name: str, value: Any) -> bool:
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise InputError(f'--{name} takes true or false, not "{value}".') from None


def _named_classes(name: str, domain: Domain, usual: list[Any], trainable: Any) -> Domain:
    """Where a space lists classes, a flag picks among them by name."""
    classes = {
        value[IMPORT].rpartition(":")[2]: value
        for value in usual
        if isinstance(value, dict) and IMPORT in value
    }
    if not classes or not isinstance(domain, Choice):
        return domain
    for value in domain.values:
        if isinstance(value, str) and value not in classes and not is_built_in(trainable):
            raise InputError(f'--{name} has no "{value}". {did_you_mean(value, classes)}')
    return choice([classes.get(v, v) if isinstance(v, str) else v for v in domain.values])


def _examples(domain: Domain) -> list[Any]:
    if isinstance(domain, Choice):
        return domain.values
    if isinstance(domain, Normal):
        return [domain.mean - 4 * domain.sd, domain.mean + 4 * domain.sd]
    middle = (domain.low + domain.high) / 2
    return [domain.low, domain.high] + ([] if domain.integer or domain.step else [middle * 1.0001])


def _valid(name: str, domain: Domain, trainable: Any) -> Domain:
    """The domain with its values in normal form, if a built-in Trainable knows the name."""
    if not is_built_in(trainable) or name not in trainable._settings.DEFAULTS:
        return domain
    values = [_normal(name, value, trainable) for value in _examples(domain)]
    return choice(values) if isinstance(domain, Choice) else domain


def _normal(name: str, value: Any, trainable: Any) -> Any:
    known = is_built_in(trainable) and name in trainable._settings.DEFAULTS
    if not known or (isinstance(value, dict) and IMPORT in value):
        return value
    return trainable._settings.check(name, value)


def defaults(space: SearchSpace, trainable: type, params: Mapping[str, Domain]) -> Config:
    """The space's default for each hyperparameter that has one."""
    point = {}
    for name, value in flatten(space.default_point).items():
        if name not in params:
            hint = did_you_mean(name, params)
            raise InputError(f'default_point has "{name}", which params lacks. {hint}')
        point[name] = _normal(name, to_json(name, value), trainable)
    return point


def default_point(params: Mapping[str, Domain], usual: Config) -> Config | None:
    """Trial 0: the defaults, with what the flags fix. None if the flags rule a default out."""
    point = {}
    for name, domain in params.items():
        if isinstance(domain, Choice) and is_fixed(domain):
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
        if not isinstance(domain, Choice) and (name in flagged or name not in usual):
            raise InputError(
                f"A grid cannot cover the range of {name}. List values, as in --{name} '[1,2]', "
                "or use --schedule random or asha."
            )
        grid[name] = domain if isinstance(domain, Choice) else Choice(values=[usual[name]])
    return grid
