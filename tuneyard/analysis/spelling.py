"""Turns a search's stored settings back into flags, as `plan/` reads them."""

import json
import keyword
from typing import Any

from tuneyard.flags import CommandFlags, RunFlags, SearchFlags, TableFlags, TextFlags
from tuneyard.params import IMPORT, Choice, Domain, Normal, is_number

_TAKEN = {"epochs", "help", "model", "set"}.union(
    *(flags.model_fields for flags in (SearchFlags, RunFlags, CommandFlags, TableFlags, TextFlags))
)


def flag_words(name: str, value: Any) -> list[str]:
    if name == "val":
        sole = list(value) == ["val"]
        text = value["val"] if sole else ",".join(f"{key}={path}" for key, path in value.items())
    elif isinstance(value, list):
        text = ",".join(value)
    elif isinstance(value, bool):
        text = str(value).lower()
    else:
        text = _numeral(value) if is_number(value) else value
    return _joined(name, text)


def param_words(name: str, domain: Domain) -> list[str]:
    if name in _TAKEN or not name.isidentifier():
        return ["--set", f"{name}={domain_text(domain)}"]
    return _joined(name, domain_text(domain))


def _joined(name: str, text: str) -> list[str]:
    return [f"--{name}={text}"] if text.startswith("-") else [f"--{name}", text]


def domain_text(domain: Domain) -> str:
    if isinstance(domain, Choice):
        return _choice_text(domain.values)
    if isinstance(domain, Normal):
        function, ends = "randn", [domain.mean, domain.sd]
    elif domain.integer:
        # Ray leaves out the upper end, unless it takes steps of more than 1.
        function = "lograndint" if domain.log else "randint"
        ends = [domain.low, domain.high + (domain.step in (None, 1))]
    else:
        function, ends = "loguniform" if domain.log else "uniform", [domain.low, domain.high]
    arguments = ",".join(map(_numeral, [*ends, domain.step] if domain.step else ends))
    return f"{'q' if domain.step else ''}{function}({arguments})"


def _choice_text(values: list[Any]) -> str:
    listed = _literal(values)
    if len({isinstance(value, list) for value in values}) > 1:
        return f"choice({listed})"
    alone = len(values) == 1 and listed[1] not in '["{'
    return listed[1:-1] if alone else listed


def _literal(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_literal, value))}]"
    if isinstance(value, dict) and IMPORT in value:
        value = value[IMPORT].rpartition(":")[2]  # A flag picks a class by its name.
    if not isinstance(value, str):
        return repr(value)
    reserved = keyword.iskeyword(value) or value in ("true", "false", "null")
    bare = value.isascii() and value.isidentifier() and not reserved
    return value if bare else json.dumps(value, ensure_ascii=False)


def _numeral(value: float) -> str:
    return repr(value).removesuffix(".0")
