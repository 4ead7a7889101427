"""Reads the flags of one source: checks each by itself, and sets the hyperparameters apart."""

import hashlib
import os
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tuneyard.core.declaring import Flags, checked, fields, unknown_flag
from tuneyard.core.family import ModelFamily, family_of
from tuneyard.core.flags import COMMON_GROUPS, FILE_FLAGS
from tuneyard.core.frames import is_frame_name, set_aside
from tuneyard.core.registry import SAMPLERS, SCHEDULERS
from tuneyard.core.s3 import is_s3
from tuneyard.core.scratch import cache_folder
from tuneyard.core.usercode import name_of
from tuneyard.errors import InputError, about_flag, did_you_mean

FLAG_PREFIX = "tuneyard_"
"""`--tuneyard_seed` is always the flag, while `--seed` may be a hyperparameter of the space."""
RESERVED = ("resume", "output", "dry_run")
"""They say where and whether anything runs, so no hyperparameter takes their names."""
ALIASES = {
    "epochs": "stop",
    "learning_rate": "lr",
    "per_device_train_batch_size": "batch_size",
}
_NAME_OR_PATH_FLAGS = ("model_name_or_path", "preprocessor", "dataset_name")
_REGISTERED = {"schedule": SCHEDULERS, "sampler": SAMPLERS}
_LACKING = {
    "spans_nodes": "spreads one transformer trial over several nodes, which {} cannot do. Leave it "
    "out: with --address, different trials still use every node.",
    "backends": "chooses what runs a Keras model, and {} trains none. Leave it out.",
    "first_rung": "is for transformers, and {} trains none. Leave it out.",
    "blends": "is for models of tables, and {} trains none.",
    "predictor_class": "needs a model that predicts, and {} is your own code.",
}
"""Why a flag is refused, by what it `needs`."""


@dataclass
class Request:
    """What one source, such as the command line or a space, has set."""

    flags: dict[str, Any] = field(default_factory=dict)
    """Checked, by the names of their fields."""
    params: dict[str, Any] = field(default_factory=dict)
    """Hyperparameters, as they were given."""
    frames: dict[str, Any] = field(default_factory=dict)
    """DataFrames, by the names that stand for them in `flags`."""


def among(flags: Mapping[str, Any], *groups: type[Flags]) -> dict[str, Any]:
    """Those of the flags that belong to these groups, in the order of their declarations."""
    return {name: flags[name] for group in groups for name in group.model_fields if name in flags}


def flag_groups(family: ModelFamily | None) -> tuple[type[Flags], ...]:
    return (*COMMON_GROUPS, family.data_flags) if family else COMMON_GROUPS


def prefixed(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags, spelt so that no hyperparameter can take their names."""
    return spelt(flags, [name for name in flags if name != "set" and FLAG_PREFIX not in name])


def spelt(flags: Mapping[str, Any], params: Collection[str]) -> dict[str, Any]:
    """The flags as they are typed for a space with these hyperparameters."""
    taken = set(params).difference(RESERVED)
    return {FLAG_PREFIX + name if name in taken else name: flags[name] for name in flags}


def sort_flags(flags: Mapping[str, Any], trainable: Any, params: Collection[str]) -> Request:
    """`params` are the space's hyperparameters. Each keeps its name, even if a flag has it too."""
    request, family = Request(), family_of(trainable)
    params = [*params, *(family.defaults if family else ())]
    listable = family.listable if family else ()
    groups = {name: group for group in flag_groups(family) for name in fields(group)}
    values: dict[tuple[str, bool], Any] = {}
    for typed, value in flags.items():
        name, is_param = _meaning(typed, params, groups)
        if name in listable:
            is_param = name in params or _lists(value)
        if value is None or name == "set":
            continue
        if not (is_param or name in groups):
            raise unknown_flag(name, [*params, *groups, "epochs", "set"])
        if (name, is_param) in values:
            raise InputError(f"--{name} is given twice, under two names. Give it once.")
        values[name, is_param] = value
    for name, value in assignments(flags.get("set")).items():
        if name not in (*params, *listable):
            raise InputError(f'There is no hyperparameter "{name}". {did_you_mean(name, params)}')
        if (name, True) in values and name in (*groups, "epochs") and name not in listable:
            fix = f"For the flag, give --{FLAG_PREFIX}{name}."
            raise InputError(f"--{name} and --set both give the hyperparameter. {fix}", name)
        values[name, True] = value

    for (name, is_param), value in values.items():
        with about_flag(name):
            if not is_param:
                if name in FILE_FLAGS and not isinstance(value, str):
                    value = set_aside(name, value, request.frames)
                request.flags |= _checked_flag(groups[name], name, value, trainable)
            elif name in listable:
                each = (_checked_flag(groups[name], name, one, trainable) for one in _listed(value))
                request.params[name] = [one[name] for one in each]
            else:
                request.params[name] = os.fspath(value) if isinstance(value, os.PathLike) else value
    return request


def _meaning(typed: str, params: Collection[str], flags: Collection[str]) -> tuple[str, bool]:
    """The name that was meant, and whether it is a hyperparameter's."""
    for name in (typed, typed.replace("-", "_")):
        if name in params and name not in RESERVED:
            return name, True
    if name.removeprefix(FLAG_PREFIX) not in RESERVED:  # Those have one spelling.
        name = name.removeprefix(FLAG_PREFIX)
    name = name if name in params and name != "epochs" else ALIASES.get(name, name)
    return name, name in params and name not in flags


def _checked_flag(group: type[Flags], name: str, value: Any, trainable: Any) -> dict[str, Any]:
    """The flag by the name of its field, if its value is valid and this trainable can use it."""
    valid = checked(group, {name: _located(name, value)}).model_dump(exclude_unset=True)
    if name == "warm_start":
        valid[name] = [*dict.fromkeys(map(locate, valid[name]))]
    if name in _REGISTERED and value not in _REGISTERED[name]:
        raise InputError(f'--{name} cannot be "{value}". {did_you_mean(value, _REGISTERED[name])}')
    declared, [settled] = fields(group)[name], valid.values()
    able = not declared.needs or getattr(family_of(trainable), declared.needs, None)
    if not able and declared.asks_for_something(settled):
        raise InputError(f"--{name} {_LACKING[declared.needs].format(name_of(trainable))}")
    return valid


def _lists(value: Any) -> bool:
    if isinstance(value, str):
        return ("," in value or value.startswith("[")) and not Path(locate(value)).exists()
    return isinstance(value, list | tuple)


def _listed(given: Any) -> list[Any]:
    """Hub names and paths are no Python literals, and are typed without quotes."""
    if not isinstance(given, str):
        return list(given) if _lists(given) else [given]
    parts = given.strip("[]").split(",") if _lists(given) else [given]
    return [part.strip(" '\"") for part in parts]


def assignments(given: Any) -> Mapping[str, Any]:
    if isinstance(given, Mapping):
        return given
    assigned = {}
    for item in [given] if isinstance(given, str) else given or []:
        name, equals, value = str(item).partition("=")
        if not equals:
            raise InputError(f'--set takes name=value, not "{name}".')
        assigned[name.strip()] = value
    return assigned


def _located(name: str, value: Any) -> Any:
    """A flag's value with its paths made absolute, so that the search resumes from any folder."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if name in _NAME_OR_PATH_FLAGS and isinstance(value, str):
        return locate(value) if Path(locate(value)).exists() else value
    if name not in FILE_FLAGS or isinstance(value, bool):
        return value
    parts = value.values() if isinstance(value, Mapping) else value
    if isinstance(value, Mapping | tuple) and any(hasattr(part, "shape") for part in parts):
        value = _saved(value)
    if name == "val" and isinstance(value, str | Mapping):
        files = _named_files(value) if isinstance(value, str) else value
        return {part: locate(os.fspath(path)) for part, path in files.items()}
    if not isinstance(value, str):
        raise InputError(
            f"--{name} takes a file or a pandas DataFrame, not a {type(value).__name__}."
        )
    return locate(value)


def _saved(arrays: Mapping[str, Any] | tuple[Any, ...]) -> str:
    """Arrays from Python become an npz file named for its content, where a resume finds them."""
    import numpy as np

    if not isinstance(arrays, Mapping) and len(arrays) != 2:
        raise InputError("Give arrays as a pair (x, y), or as a dict by name.")
    named = arrays if isinstance(arrays, Mapping) else dict(zip("xy", arrays, strict=True))
    (folder := cache_folder() / "arrays").mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
        plain: dict[str, Any] = {name: np.asarray(array) for name, array in named.items()}
        np.savez(file, **{n: x.astype(str) if x.dtype == object else x for n, x in plain.items()})
        file.seek(0)
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return str(Path(file.name).replace(folder / f"{digest[:16]}.npz"))


def locate(path: str) -> str:
    if path.startswith("sample:") or "://" in path or is_frame_name(path):
        return path
    try:
        return str(Path(path).expanduser().absolute())
    except RuntimeError:
        raise InputError(f"{path} names a home directory that is not known here.") from None


def _named_files(text: str) -> dict[str, str]:
    one_object = is_s3(text) and "," not in text  # Its key may hold "=", as in year=2024/.
    if one_object or Path(locate(text)).exists() or not ("=" in text or "," in text):
        return {"val": text}
    files: dict[str, str] = {}
    for part in text.split(","):
        name, _, path = part.strip().partition("=") if "=" in part else ("", "", part.strip())
        name = name or Path(path).stem
        if name in files:
            raise InputError(f'--val has two sets named "{name}". Name each: en=a.csv,de=b.csv.')
        files[name] = path
    return files
