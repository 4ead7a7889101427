"""Plans a confirmation: the search's own code and data split, and a shortlist to train again."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import cloudpickle

from tuneyard.core.family import Prepared
from tuneyard.core.flags import CommandFlags
from tuneyard.core.process import command
from tuneyard.core.usercode import PICKLED, PICKLED_MODEL, PICKLED_TRAINABLE, source_files
from tuneyard.errors import InputError
from tuneyard.search.records import Shortlist
from tuneyard.search.selection import SEEDS, TOP, shortlist
from tuneyard.search.state import SearchState
from tuneyard.spec.resume import plan_resume
from tuneyard.spec.search_spec import SearchSpec
from tuneyard.spec.space import FoundSpace, is_built_in
from tuneyard.store.folder import SearchFolder
from tuneyard.store.results import search_status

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


def plan_confirm(
    folder: SearchFolder,
    top: int | None,
    seeds: int | None,
    flags: Mapping[str, Any],
    scratch: Path,
) -> Plan:
    folder.check_idle()
    state = folder.read_state()
    status, spec = search_status(state, running=False), state.spec
    if status != "finished" and not state.confirming:
        raise InputError(
            f"{folder} {'has failed' if status == 'failed' else 'was interrupted'}, so its "
            f"finalists are not known yet. Finish it first:\n  {command('--resume', folder)}"
        )
    if PICKLED in (spec.code.trainable, spec.code.model):
        raise InputError(
            f"{spec.space} was defined in a notebook or script, so confirm cannot load it. To "
            "confirm a search, start it from a space file."
        )
    listed, warnings = settle_shortlist(state, top, seeds)
    plan = plan_resume(folder, None, flags, scratch)
    return replace(plan, shortlist=listed, warnings=plan.warnings + warnings)


def settle_shortlist(
    state: SearchState, top: int | None, seeds: int | None
) -> tuple[Shortlist, list[str]]:
    """A flag left out stays as it last was. Neither falls below a finished confirmation's."""
    last, finished = state.shortlist, state.confirmed and state.confirmed.shortlist
    sizes = {
        "top": top or (last.top if last else TOP),
        "seeds": seeds or (last.seeds if last else SEEDS),
    }
    warnings = []
    for name, size in sizes.items():
        if size < (had := getattr(finished, name, 0)):
            sizes[name] = had
            warnings.append(f"--{name} stays at {had}: repeats that have been judged still count.")
    return shortlist(state, **sizes), warnings
