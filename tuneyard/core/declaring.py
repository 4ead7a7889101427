"""How a flag is declared, listed and checked. `flags.py` has the declarations."""

import difflib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, TypeVar, cast, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from tuneyard.errors import InputError, did_you_mean

_ITEM = re.compile(r',\s*(?:"([^"]+)"\s*(?=,|$)|([^,]*))')


def split_commas(value: Any) -> Any:
    """A list from `A,B`. An item in double quotes may hold commas."""
    if hasattr(value, "iloc"):
        raise ValueError("it takes the names of columns, not their values")
    if isinstance(value, str | int):  # A DataFrame's columns may have numbers for names.
        return [quoted or bare.strip() for quoted, bare in _ITEM.findall(f",{value}")]
    return [str(part) for part in value] if isinstance(value, list | tuple) else value


def _join_commas(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


def as_typed(names: Iterable[str]) -> str:
    """The text that `split_commas` reads as these names."""
    return ",".join(f'"{name}"' if "," in name and '"' not in name else name for name in names)


def tidy(number: float) -> float:
    """The number, as an int if it is whole, so that it is shown without ".0"."""
    return int(number) if number == int(number) else number


Names = Annotated[list[str], BeforeValidator(split_commas)]
Joined = Annotated[str, BeforeValidator(_join_commas)]


@dataclass(frozen=True)
class Flag:
    """What is declared of a flag, besides its type."""

    default: Any
    help: str
    label: str = ""
    """The title of its box in a form, where its name would not do."""
    unset: str = ""
    """What leaving it out means, where the default would not say."""
    limit: bool = False
    """Whether it ends a search, which a resume can extend by raising it."""
    file: bool = False
    """Whether it names rows, which may have moved by the time of a resume."""
    needs: str = ""
    """The attribute that the `ModelFamily` must have for it to mean anything."""
    not_with: Literal["debug", "pbt", None] = None
    """The way of running under which it would have no effect."""
    harmless: Any = None
    """A value that asks for nothing, and so conflicts with nothing. For numbers, the largest."""
    choices: tuple[str, ...] = ()
    """Its values, if its type lists them all."""

    @property
    def shown_default(self) -> str:
        if self.unset or self.default in (None, "") or self.default is False:
            return self.unset
        return "none" if self.default == [] else str(self.default)

    def asks_for_something(self, value: Any) -> bool:
        if isinstance(self.harmless, int):
            return (value or 0) > self.harmless
        return bool(value) and value != self.harmless


def flag(default: Any, help: str, label: str = "", unset: str = "", **rules: Any) -> Any:
    """Declares a field of `Flags`. `rules` are the rest of `Flag`, or pydantic's, such as `gt`."""
    own = {name: rules.pop(name) for name in Flag.__annotations__ if name in rules}
    declared: Any = Flag(default, help, label, unset, **own)
    return Field(default, json_schema_extra={"flag": declared}, **rules)


class Flags(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        validate_by_name=True,
        coerce_numbers_to_str=True,
    )


Model = TypeVar("Model", bound=BaseModel)


def fields(*groups: type[BaseModel]) -> dict[str, Flag]:
    """The flags of these groups, by the name that the user types. Other fields are left out."""
    found = {}
    for group in groups:
        for name, field in group.model_fields.items():
            if isinstance(field.json_schema_extra, dict):
                declared = cast(Flag, field.json_schema_extra["flag"])
                found[field.alias or name] = replace(declared, choices=_choices(field.annotation))
    return found


def _choices(annotation: Any) -> tuple[str, ...]:
    kinds = [kind for kind in get_args(annotation) if kind is not type(None)]
    if get_origin(annotation) is Literal:
        return tuple(kinds)
    return _choices(kinds[0]) if len(kinds) == 1 else ()


def label(name: str, declared: Flag | None) -> str:
    return (declared and declared.label) or name.replace("_", " ").capitalize()


def checked(group: type[Model], values: Mapping[str, Any]) -> Model:
    """Validates values as flags, and words any complaint for the person who typed them."""
    known = fields(group)
    for name, value in values.items():
        if name not in known:
            raise unknown_flag(name, known)
        if isinstance(value, bool) and not isinstance(known[name].default, bool):
            raise InputError(f"--{name} needs a value. {known[name].help}")
    try:
        return group.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        name, given = str(problem["loc"][0]), str(problem["input"])
        rule = problem["msg"].replace("Input should", "It should").split(", unable to")[0]
        choices = re.findall(r"'(\w+)'", rule)
        fix = did_you_mean(given, choices) if problem["type"] == "literal_error" else f"{rule}."
        raise InputError(f'--{name} cannot be "{given}". {fix}') from None


def unknown_flag(name: str, valid: Iterable[str]) -> InputError:
    close = difflib.get_close_matches(name, list(valid), n=1)
    fix = f"Did you mean --{close[0]}?" if close else "--help lists the flags."
    return InputError(f"There is no flag --{name} here. {fix}", name)
