"""A search that has been checked whole and is ready to run."""

import pickle
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import cloudpickle

from tuneyard.errors import InputError
from tuneyard.flags import CommandFlags
from tuneyard.hooks import Prepared
from tuneyard.plan.catalog import FoundSpace, is_built_in
from tuneyard.spec import SearchSpec
from tuneyard.store.folder import SearchFolder
from tuneyard.store.records import Shortlist
from tuneyard.usercode import PICKLED, PICKLED_MODEL, PICKLED_TRAINABLE, source_files

_LIBRARIES = (
    *("tuneyard", "ray", "optuna", "numpy", "pandas", "scikit-learn"),
    *("tensorflow", "jax", "keras", "torch", "transformers"),
)


@dataclass(frozen=True)
class Plan:
    spec: SearchSpec
    trainable: Any
    folder: SearchFolder
    command: CommandFlags
    prepared: Prepared | None
    tracking_uri: str | None
    """MLflow's address with its password, which the spec never holds. None if it is off."""
    space_file: Path | None
    earlier: SearchSpec | None = None
    """The folder's spec as it was read, when the search is resumed."""
    start_files: dict[Path, Path] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    shortlist: Shortlist | None = None
    """Set if the run is a confirmation."""
    gpu_backends: list[str] = field(default_factory=list)
    """For a new search: the first of these that can use the GPUs replaces the spec's backend."""

    def write(self) -> None:
        """Creates or updates the search folder. The caller holds its lock."""
        folder = self.folder
        if (folder.read_spec() if folder.exists() else None) != self.earlier:
            raise folder.busy()
        if (file := self.space_file) and file.parent != folder.code:
            sources = {path.relative_to(file.parent): path for path in source_files(file)}
            folder.keep_files(folder.code, sources)
        if self.start_files:
            folder.keep_files(folder.start, self.start_files)
        if self.spec != self.earlier:
            folder.write_spec(self.spec)


def prepare_data(
    trainable: Any, data: dict[str, Any], seed: int, scratch: Path, restore: Path | None
) -> Prepared | None:
    if not is_built_in(trainable):
        return None
    (scratch / "data").mkdir()
    return trainable._prepare(trainable._data_flags(**data), seed, scratch / "data", restore)


def pack_classes(found: FoundSpace, scratch: Path) -> None:
    """Classes from a notebook or a script have no import path, so they travel by value."""
    try:
        if found.code.trainable == PICKLED:
            (scratch / PICKLED_TRAINABLE).write_bytes(cloudpickle.dumps(found.trainable))
        if found.code.model == PICKLED:
            (scratch / PICKLED_MODEL).write_bytes(cloudpickle.dumps(found.space.model))
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(
            f"{found.name} cannot be sent to the workers: {error}. Create that object in setup()."
        ) from None


def library_versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return versions
