"""Packs the user's program for the workers and for the search folder."""

import pickle
from pathlib import Path
from types import CodeType

import cloudpickle
import ray.cloudpickle

from tuneyard.core import usercode
from tuneyard.core.s3 import local_copy
from tuneyard.core.script import is_settings
from tuneyard.engine.pickling import pickled
from tuneyard.engine.program import copy_sources, imported_sources, script_sources
from tuneyard.errors import InputError
from tuneyard.spec.resolve import Setup
from tuneyard.spec.space import StoredSpace
from tuneyard.store.folder import SearchFolder


def pack(setup: Setup, folder: SearchFolder, scratch: Path, is_named: bool) -> Path | None:
    """Copies the program into the scratch folder, from where the workers take it.

    Code from a notebook or a script has no import path, so it travels by value. Unless a space
    `is_named`, the search's own copy is used.

    Returns:
        What is to become the search's `code/`. None if it came from there.
    """
    code, space, copy = setup.spec.code, setup.found.space, scratch / "code"
    packed, by_value = {}, list[CodeType]()
    if code.trainable == usercode.PICKLED:
        packed[usercode.PICKLED_TRAINABLE] = setup.found.trainable
    if code.model == usercode.PICKLED:
        packed[usercode.PICKLED_MODEL] = space.model
    if code.metrics == usercode.PICKLED:
        packed[usercode.PICKLED_METRICS] = space.metrics
    sources, is_own = _sources(setup, folder, is_named)
    try:
        for name, one in packed.items():
            # A model and its metrics go into the export, which loads without Ray.
            library = ray.cloudpickle if name == usercode.PICKLED_TRAINABLE else cloudpickle
            content = pickled(one, None if is_own else by_value, library=library)
            (scratch / name).write_bytes(content)
        copy_sources(sources, by_value, copy)
        if isinstance(space, StoredSpace):
            (scratch / usercode.PICKLED_OBJECTS).write_bytes(pickled(space.objects))
            (copy / usercode.PICKLED_SPACE).write_bytes(pickled(space, allow_stale=True))
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(
            f"{setup.spec.space} cannot be sent to the workers: {error}. Create that object "
            "inside it."
        ) from None
    return None if is_own else copy


def _sources(setup: Setup, folder: SearchFolder, is_named: bool) -> tuple[dict[Path, Path], bool]:
    """The program's files by their paths in `code/`, and whether they are the search's own."""
    code = setup.spec.code
    if file := setup.space_file:
        sources = {path.relative_to(file.parent): path for path in usercode.source_files(file)}
        return sources, file.parent == folder.code
    if code.stored and not is_named:
        own = local_copy(folder.code)
        return {path.relative_to(own): path for path in own.rglob("*.py")}, True
    if code.stored:
        return imported_sources(Path(str(code.folder))), False
    sources = script_sources(code.script) if code.script else {}
    # A settings file that a resumed search has no copy of may be one that the script writes.
    settings = filter(is_settings, sources) if folder.exists() else ()
    unknown = {name for name in settings if not (folder.code / str(name)).exists()}
    return {name: sources[name] for name in sources.keys() - unknown}, False
