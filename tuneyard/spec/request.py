"""Sorts the flags that a user gave by what they set."""

import hashlib
import os
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tuneyard.core.family import family_of
from tuneyard.core.flags import (
    ALIASES,
    CommandFlags,
    RunFlags,
    SearchFlags,
    checked,
    fields,
    unknown_flag,
)
from tuneyard.core.registry import SAMPLERS, SCHEDULERS
from tuneyard.core.s3 import is_s3
from tuneyard.core.scratch import cache_folder
from tuneyard.core.usercode import name_of
from tuneyard.errors import InputError, did_you_mean

PATH_FLAGS = ("data", "val", "test")
NEWER_FLAGS = (
    *("backend", "debug", "ensemble", "refit", "cv", "val_size", "test_size"),
    *("class_weight", "sample_weight", "threshold"),
    *("constraint", "warm_start", "target_score", "plateau", "tensorboard", "register", "rank"),
)
"""A hyperparameter of such a name keeps it, as its space may be older than the flag."""
_NOT_WITH_DEBUG = ("address", "distributed", "epoch_timeout", "keep_alive", "dashboard")
_NAME_OR_PATH_FLAGS = ("model_name_or_path", "preprocessor", "dataset_name")


@dataclass
class Request:
    """Each group holds only the flags that were given, validated."""

    search: dict[str, Any] = field(default_factory=dict)
    run: dict[str, Any] = field(default_factory=dict)
    command: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    params: dict[str, Any] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return [*self.search, *self.run, *self.data, *self.params]


def sort_flags(flags: Mapping[str, Any], trainable: Any, params: Collection[str]) -> Request:
    """`params` are the space's hyperparameters. A flag of the same name comes before them."""
    request = Request()
    family = family_of(trainable)
    params = [*params, *(family.defaults if family else ())]
    groups: list[tuple[Any, dict[str, Any]]] = [
        (SearchFlags, request.search),
        (RunFlags, request.run),
        (CommandFlags, request.command),
    ]
    groups += [(family.data_flags, request.data)] if family else []
    homes = dict.fromkeys(params, request.params)
    homes |= {name: given for model, given in groups for name in fields(model)}
    homes |= {"epochs": request.search}
    homes |= {name: request.params for name in NEWER_FLAGS if name in params}
    listable = family.listable if family else ()
    homes |= {n: request.params for n in listable if n in params or _lists(flags.get(n))}

    for typed, value in flags.items():
        if value is None or typed == "set":
            continue
        name = typed if typed in homes else typed.replace("-", "_")
        name = name if name in homes and name != "epochs" else ALIASES.get(name, name)
        if name not in homes:
            raise unknown_flag(typed, [*homes, "set"])
        if name in homes[name]:
            raise InputError(f"--{name} is given twice, under two names. Give it once.")
        homes[name][name] = os.fspath(value) if isinstance(value, os.PathLike) else value
    for name, value in assignments(flags.get("set")).items():
        if name not in (*params, *listable):
            raise InputError(f'There is no hyperparameter "{name}". {did_you_mean(name, params)}')
        request.params[name] = value

    for name in request.params.keys() & listable:
        assert family
        request.params[name] = _each_checked(family.data_flags, name, request.params[name])
    _locate_files(request.data)
    for model, given in groups:
        valid = checked(model, given).model_dump(exclude_unset=True)
        given.clear()
        given.update(valid)
    if earlier := request.search.get("warm_start"):
        request.search["warm_start"] = [*dict.fromkeys(map(locate, earlier))]
    for name, known in {"schedule": SCHEDULERS, "sampler": SAMPLERS}.items():
        if (value := request.search.get(name)) is not None and value not in known:
            raise InputError(f'--{name} cannot be "{value}". {did_you_mean(value, known)}')
    run, name = request.run, name_of(trainable)
    spans = run.get("distributed") or run.get("num_nodes", 1) > 1
    if spans and not (family and family.spans_nodes):
        raise InputError(
            f"--{'distributed' if run.get('distributed') else 'num_nodes'} spreads one transformer "
            f"trial over several nodes, which {name} cannot do. Leave it out: with --address, "
            "different trials still use every node."
        )
    if "backend" in request.search and not (family and family.backends):
        raise InputError(
            f"--backend chooses what runs a Keras model, and {name} trains none. Leave it out."
        )
    blending = [
        flag
        for flag, off in (("ensemble", 1), ("refit", False))
        if request.search.get(flag, off) != off
    ]
    if blending and not (family and family.blends):
        raise InputError(f"--{blending[0]} is for models of tables, and {name} trains none.")
    if run.get("register_as") and not family:
        raise InputError(f"--register needs a model that predicts, and {name} is your own code.")
    if request.command.get("debug"):
        _check_debug(run | request.command)
    return request


def _lists(value: Any) -> bool:
    if isinstance(value, str):
        return ("," in value or value.startswith("[")) and not Path(value).expanduser().exists()
    return isinstance(value, list | tuple)


def _each_checked(flags: Any, name: str, given: Any) -> list[Any]:
    """Hub names and paths are no Python literals, and are typed without quotes."""
    if isinstance(given, str):
        parts = given.strip("[]").split(",") if _lists(given) else [given]
        given = [part.strip(" '\"") for part in parts]
    values = []
    for value in given if _lists(given) else [given]:
        one = {name: os.fspath(value) if isinstance(value, os.PathLike) else value}
        _locate_files(one)
        values.append(getattr(checked(flags, one), name))
    return values


def _check_debug(given: Mapping[str, Any]) -> None:
    useless = [name for name in _NOT_WITH_DEBUG if given.get(name) not in (None, False, "local")]
    useless += [name for name in ("concurrency", "num_nodes", "gpu") if given.get(name, 0) > 1]
    if useless:
        raise InputError(
            f"--debug runs one trial at a time, in this process and on one device, so "
            f"--{useless[0]} {given[useless[0]]} would have no effect. Leave out one of them."
        )


def assignments(given: Any) -> Mapping[str, Any]:
    if isinstance(given, Mapping):
        return given
    pairs = [
        str(item).partition("=") for item in ([given] if isinstance(given, str) else given or [])
    ]
    for name, equals, _ in pairs:
        if not equals:
            raise InputError(f'--set takes name=value, not "{name}".')
    return {name.strip(): value for name, _, value in pairs}


def _locate_files(data: dict[str, Any]) -> None:
    """Makes paths absolute, so that the search resumes from any working folder."""
    for name in PATH_FLAGS:
        if _holds_arrays(data.get(name)):
            data[name] = _saved(data[name])
    for name in ("data", "test"):
        if isinstance(data.get(name), str):
            data[name] = locate(data[name])
        elif name in data and not isinstance(data[name], bool):
            raise InputError(f"--{name} takes a file. Save a DataFrame with to_parquet() first.")
    if isinstance(data.get("val"), str):
        data["val"] = _named_files(data["val"])
    if isinstance(data.get("val"), Mapping):
        data["val"] = {name: locate(os.fspath(path)) for name, path in data["val"].items()}
    for name in _NAME_OR_PATH_FLAGS:
        if isinstance(data.get(name), str) and Path(data[name]).expanduser().exists():
            data[name] = locate(data[name])


def _holds_arrays(given: Any) -> bool:
    parts = given.values() if isinstance(given, Mapping) else given
    return isinstance(given, Mapping | tuple) and any(hasattr(part, "shape") for part in parts)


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
    if path.startswith("sample:") or "://" in path:
        return path
    return str(Path(path).expanduser().absolute())


def _named_files(text: str) -> dict[str, str]:
    one_object = is_s3(text) and "," not in text  # Its key may hold "=", as in year=2024/.
    if one_object or Path(text).expanduser().exists() or not ("=" in text or "," in text):
        return {"val": text}
    files: dict[str, str] = {}
    for part in text.split(","):
        name, _, path = part.strip().partition("=") if "=" in part else ("", "", part.strip())
        name = name or Path(path).stem
        if name in files:
            raise InputError(f'--val has two sets named "{name}". Name each: en=a.csv,de=b.csv.')
        files[name] = path
    return files
