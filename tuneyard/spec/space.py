"""What to search: a `SearchSpace`, how it is found by name or path, and checks on its classes."""

import importlib
import inspect
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from tuneyard.core import usercode
from tuneyard.core.extras import naming_extras
from tuneyard.core.family import Metric, ModelFamily, family_of
from tuneyard.core.process import hidden_library
from tuneyard.core.registry import families
from tuneyard.core.script import Script
from tuneyard.errors import FROM_OPTUNA, InputError, TuneyardError, did_you_mean
from tuneyard.spec.policy import Policy
from tuneyard.spec.search_spec import Code, PbtSettings


class SearchSpace:
    """A Trainable or a model, its hyperparameters, and a default for any search flag.

    Args:
        trainable: A `ray.tune.Trainable` class, or a function of the config. Not needed with
            `model`.
        params: Hyperparameters by name: `ray.tune` domains or constants. Or an Optuna
            define-by-run function.
        only_if: Conditions, such as `{"momentum": {"optimizer": "SGD"}}`.
        mutate: The hyperparameters that PBT may change. Default: the ranges of real numbers.
        model: A subclass of `KerasModel` or `TransformerModel`.
        default_point: The settings to try first, or a list of such points.
        metrics: Scores of your own by name, each `fn(truth, predicted)`. For models of tables.
        sample: Flags that hold only while no data is named.
        **flags: Defaults for search flags, such as `metric`, `schedule` or `stop`.
    """

    # No argument sets these. A `StoredSpace` does.
    policy = Policy()
    defaults: Mapping[str, Any] = {}
    """Search flags that hold even where a hyperparameter has taken the name."""
    objects: Mapping[str, Any] = {}
    """The values that JSON cannot hold, by their labels."""
    pbt: PbtSettings | None = None
    resamplers: Mapping[str, Any] = {}
    """The functions among PBT's mutations."""
    warnings: Sequence[str] = ()
    observer: Any = None
    """An `Observer`, which the controller consults."""

    def __init__(
        self,
        trainable: Any = None,
        params: Mapping[str, Any] | Callable[[Any], Any] | None = None,
        *,
        only_if: Mapping[str, Mapping[str, Any]] | None = None,
        mutate: Sequence[str] | None = None,
        model: type | None = None,
        default_point: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        metrics: Mapping[str, Metric] | None = None,
        sample: Mapping[str, Any] | None = None,
        **flags: Any,
    ) -> None:
        self.trainable = trainable
        self.define = params if callable(params) else None
        self.params = {} if callable(params) else dict(params or {})
        self.only_if = dict(only_if or {})
        self.mutate = mutate
        self.model = model
        listed = default_point if isinstance(default_point, Sequence) else [default_point or {}]
        self.default_point, *self.further_points = [dict(point) for point in listed or [{}]]
        self.metrics = dict(metrics or {})
        self.sample = dict(sample or {})
        self.flags = flags


class StoredSpace(SearchSpace):
    """A space that no file defines. Its search keeps it whole, as `code/space.pickle`."""

    name: str
    folder: str
    """Where the modules are that its code imports."""
    objects: dict[str, Any]
    warnings: list[str]
    raises_failures = False
    trial_attributes: Mapping[str, Any] = {}
    """The settings that Ray's trials show to callbacks and among the results."""


SpaceRef = SearchSpace | str | os.PathLike[str]

_OLD_HOOKS = {
    "_setup": "setup",
    "_train": "step",
    "_save": "save_checkpoint",
    "_restore": "load_checkpoint",
}


@dataclass(frozen=True)
class FoundSpace:
    name: str
    space: SearchSpace
    trainable: Any
    file: Path | None
    """The user's file that defines it."""
    description: str | None = None
    """Its module's docstring. None for a space that was given as an object."""

    @property
    def built_in(self) -> bool:
        """Whether it is a module in `search_spaces/`."""
        return self.description is not None and self.file is None

    @property
    def title(self) -> str:
        return (self.description or "").partition("\n")[0]

    @property
    def family(self) -> ModelFamily | None:
        return family_of(self.trainable)

    @property
    def code(self) -> Code:
        model, code = self.space.model, self.trainable
        if isinstance(code, Script):
            return Code(trainable="", kind="script", command=code.words, folder=str(code.folder))
        kind = self.family.name if self.family else "plain" if inspect.isclass(code) else "function"
        if isinstance(self.space, StoredSpace):
            return Code(trainable=usercode.PICKLED, kind=kind, folder=self.space.folder)
        return Code(
            trainable=self._path(self.trainable, "trainable"),
            kind=kind,
            model=self._path(model, "model") if model else None,
            metrics=self._path(self.space.metrics, "metrics") if self.space.metrics else None,
            file=str(self.file) if self.file else None,
        )

    def _path(self, cls: Any, field: str) -> str:
        """A class that a space file makes on the fly is reached through that file's `SPACE`."""
        path = usercode.import_path(cls)
        in_file = self.file and self.description is not None
        return f"{self.name}:SPACE.{field}" if path == usercode.PICKLED and in_file else path


def space_names() -> list[str]:
    modules = pkgutil.iter_modules(importlib.import_module("tuneyard.search_spaces").__path__)
    return sorted(module.name for module in modules if not module.name.startswith("_"))


def find_space(reference: SpaceRef, backend: str | None = None) -> FoundSpace:
    if isinstance(reference, StoredSpace):
        return FoundSpace(reference.name, reference, _checked_trainable(reference), None)
    if isinstance(reference, SearchSpace):
        trainable = _checked_trainable(reference)
        own = reference.model or trainable
        return FoundSpace(usercode.name_of(own), reference, trainable, _own_file(own))
    if not isinstance(reference, str | os.PathLike):
        hint = f"\n{FROM_OPTUNA}" if inspect.isfunction(reference) else ""
        raise InputError(
            f"{reference!r} is not a space. Give a name, a .py file, or "
            f"tuneyard.SearchSpace(trainable=..., params={{...}}, metric=...).{hint}"
        )
    name = os.fspath(reference)
    if name in space_names():
        module, file = importlib.import_module(f"tuneyard.search_spaces.{name}"), None
    elif name.endswith(".py"):
        file = Path(name).expanduser().resolve()
        if not file.is_file():
            others = (path.name for path in file.parent.glob("*.py"))
            raise InputError(f"{name} does not exist. {did_you_mean(file.name, others)}")
        module, name = import_user_file(file, backend), file.stem
    else:
        raise InputError(f'There is no space "{name}". {did_you_mean(name, space_names())}')
    space = getattr(module, "SPACE", None)
    if not isinstance(space, SearchSpace):
        raise InputError(
            f"{reference} defines no SPACE. Add: SPACE = tuneyard.SearchSpace(trainable=..., "
            'params={...}, metric="...", mode="min")'
        )
    return FoundSpace(name, space, _checked_trainable(space), file, module.__doc__ or "")


def import_user_file(file: Path, backend: str | None) -> ModuleType:
    for family in families():
        family.use_backend(backend)
    try:
        with naming_extras(file.name):
            return usercode.import_space_file(file)
    except TuneyardError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if Path(frame.filename).is_relative_to(file.parent)]
        where = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
        problem = "".join(traceback.format_exception_only(error)).strip()
        raise InputError(
            f"{file.name} cannot be imported{where}:\n{problem}{hidden_library(problem)}"
        ) from error


def _own_file(cls: Any) -> Path | None:
    """The class's file, if it is a user's loose module, which the search should keep a copy of."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    if not file or Path(file).stem != cls.__module__:
        return None
    return None if usercode.is_installed(Path(file)) else Path(file).resolve()


def _checked_trainable(space: SearchSpace) -> Any:
    from ray import tune

    trainable = space.trainable
    if space.model is not None:
        bases = space.model.__mro__ if inspect.isclass(space.model) else ()
        known = {one.model_base: one.trainable for one in families() if one.model_base}
        if not (paths := [path for base, path in known.items() if base in bases]):
            names = " or ".join(base.__name__ for base in known)
            raise InputError(f"model={space.model!r} must be a subclass of {names}.")
        usual = pkgutil.resolve_name(paths[0])
        trainable = trainable or usual
        if not (inspect.isclass(trainable) and issubclass(trainable, usual)):
            raise InputError(f"{space.model.__name__} runs in {usual.__name__}. Omit trainable=.")
    if isinstance(trainable, Script) or _takes_config(trainable):
        return trainable
    if not (inspect.isclass(trainable) and issubclass(trainable, tune.Trainable)):
        raise InputError(
            f"trainable={trainable!r} must be a subclass of ray.tune.Trainable, or a function "
            "that takes the config alone. tune.with_parameters gives it further arguments."
        )

    def defines(hook: str) -> bool:
        return getattr(trainable, hook) is not getattr(tune.Trainable, hook)

    name = trainable.__name__
    old = [f"{a} to {b}" for a, b in _OLD_HOOKS.items() if hasattr(trainable, a) and not defines(b)]
    if old:
        raise InputError(f"{name} uses Ray's old hook names. Rename {', '.join(old)}.")
    if not defines("step"):
        raise InputError(f"{name} has no step(). Add one that runs an epoch and returns metrics.")
    if defines("save_checkpoint") != defines("load_checkpoint") and space.policy.loads_checkpoints:
        raise InputError(f"{name} needs both save_checkpoint and load_checkpoint, or neither.")
    return trainable


def _takes_config(code: Any) -> bool:
    try:
        inspect.signature(code).bind({})
    except (TypeError, ValueError):
        return False
    return not inspect.isclass(code)
