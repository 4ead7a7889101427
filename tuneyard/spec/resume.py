"""Sets up a resumed search: finds its code, and checks that its code and data are the same."""

import filecmp
import io
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from tuneyard.core.family import Prepared
from tuneyard.core.manifest import FORMAT
from tuneyard.core.s3 import Place, local_copy, place
from tuneyard.core.usercode import PICKLED_SPACE, import_from_copy, source_files
from tuneyard.errors import InputError
from tuneyard.spec.formats import SpaceUnpickler
from tuneyard.spec.frames import with_files
from tuneyard.spec.new import choices, library_versions, prepare_data, tracked
from tuneyard.spec.resolve import Setup, resolve
from tuneyard.spec.search_spec import SearchSpec
from tuneyard.spec.space import FoundSpace, SearchSpace, find_space, import_user_file
from tuneyard.spec.tracking import resumed_uri

SCRIPT_COPY = "script"


class Folder(Protocol):
    """Where a search is, with its copies of the user's code, DataFrames and first weights."""

    path: Place
    code: Place
    frames: Place
    start: Place
    inputs: Place

    def saved_models(self) -> Iterator[list[Place]]: ...


def resumed_setup(
    old: SearchSpec,
    folder: Folder,
    found: FoundSpace | None,
    flags: Mapping[str, Any],
    scratch: Path,
) -> Setup:
    warnings: list[str] = []
    old = old if found else _with_script_at_hand(old, folder)
    named = found or _stored_space(old, folder)
    if named:
        _check_same_code(named, old, folder)
    found = named or _unnamed_space(old, folder, scratch, warnings)
    # Unless the space is named there is no edit to heed, as with a built-in one, which has no file.
    setup = resolve(named or replace(found, space=SearchSpace(), file=None), flags, old)
    spec, family = setup.spec, found.family
    if setup.command.output and place(setup.command.output) != folder.path:
        raise InputError("A resumed search stays in its folder. Leave out --output.")
    if family:
        family.rank_backends(old.backend, None, (), False)  # It refuses one that is not installed.
    uri = resumed_uri(setup.given.flags.get("mlflow"), old.mlflow)
    spec = tracked(spec, setup.given, uri).changed(
        format=FORMAT,
        data=spec.data | choices(old.data.get("choices", ()), spec.widest.params),
        code=named.code if named else old.code,
    )
    start = local_copy(folder.start) if old.restore else None
    located, files = with_files(spec, setup.frames, scratch, folder.frames)
    prepared = prepare_data(family, located, scratch, start)
    if prepared and not _is_same_data(prepared, old, folder):
        raise InputError(
            f"The data has changed since {folder} began, or this version of Tuneyard reads it more "
            "correctly, so old and new trials could not be compared. Name the original with "
            "--data and any guessed --encoding, or start a new search; --restore carries a "
            "network's weights over."
        )
    if prepared:
        kept = old.warnings or prepared.warnings  # Formats 1 and 2 stored none.
        data = spec.data | prepared.settled
        spec = spec.changed(data=data, warnings=kept, values_hash=prepared.values_hash)
    for name, now in library_versions().items():
        was = old.versions.get(name, now)
        if was != now:
            warnings.append(f"{name} was {was} and is now {now}; numbers may differ.")
    setup = replace(setup, frame_files=files)
    return replace(
        setup, spec=spec, found=found, prepared=prepared, tracking_uri=uri, warnings=warnings
    )


def _is_same_data(prepared: Prepared, old: SearchSpec, folder: Folder) -> bool:
    if (prepared.fingerprint, prepared.rows) != (old.fingerprint, old.rows):
        return False
    if old.values_hash not in (None, prepared.values_hash):
        return False
    return not prepared.is_read_as_before or prepared.is_read_as_before(folder.saved_models())


def _with_script_at_hand(old: SearchSpec, folder: Folder) -> SearchSpec:
    """A script that was copied for a job runs in that copy wherever the original is missing.

    In a job, the same path may also hold another version. Elsewhere that is the user's edit.
    """
    if not (script := old.code.script):
        return old
    if (folder.inputs / SCRIPT_COPY).is_dir():
        copy = local_copy(folder.inputs / SCRIPT_COPY)
        names = [str(path.relative_to(copy)) for path in copy.rglob("*") if path.is_file()]
        _, changed, missing = filecmp.cmpfiles(copy, script.folder, names, shallow=False)
        if missing or (changed and "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ):
            return old.changed(code=old.code.model_copy(update={"folder": str(copy)}))
    elif not script.folder.is_dir():
        raise InputError(
            f"The script ran in {script.folder}, which is gone. In its new folder, give the "
            "whole script command again, with --resume."
        )
    return old


def _stored_space(old: SearchSpec, folder: Folder) -> FoundSpace | None:
    """The search's own, if it has one, so that it can go on without the script that began it."""
    if not old.code.stored:
        return None
    import_from_copy(Path(str(old.code.folder)), local_copy(folder.code))
    return find_space(read_stored_space(old, folder))


def read_stored_space(old: SearchSpec, folder: Folder) -> Any:
    if old.code.folder and old.code.folder not in sys.path:
        sys.path.append(old.code.folder)
    try:
        space = SpaceUnpickler(io.BytesIO((folder.code / PICKLED_SPACE).read_bytes())).load()
        space.policy = old.policy
        return space
    except Exception as error:
        raise InputError(
            f"The code of {folder} cannot be loaded ({error!r}). It needs the Python version and "
            f"the modules that its script had, in {old.code.folder}."
        ) from None


def _check_same_code(found: FoundSpace, old: SearchSpec, folder: Folder) -> None:
    moved = {"file", "folder"}
    same = found.code.model_dump(exclude=moved) == old.code.model_dump(exclude=moved)
    if not same or (found.file is None and found.name != old.space):
        other = "with other code" if found.name == old.space else f'not of "{found.name}"'
        raise InputError(
            f'{folder} is a search of "{old.space}", {other}. Resume it with its own space, or '
            "start a new search."
        )


def _unnamed_space(
    old: SearchSpec, folder: Folder, scratch: Path, warnings: list[str]
) -> FoundSpace:
    """The search's code. Its space is empty, unless new trials need the space's functions."""
    file = None
    if old.code.file and not old.code.pickled:
        file = _space_file(Path(old.code.file), folder, warnings)
        module = import_user_file(file, old.chosen_backend)
        if old.has_functions and hasattr(module, "SPACE"):
            return replace(find_space(file, old.chosen_backend), file=file)
    if old.code.pickled or old.has_functions:
        raise InputError(
            f"{old.space} was defined in a notebook or script. Define it again there, and call "
            f"tuneyard.search(space, resume={str(folder)!r})."
        )
    return FoundSpace(old.space, SearchSpace(), old.code.load(scratch), file, description="")


def _space_file(original: Path, folder: Folder, warnings: list[str]) -> Path:
    """The original while it is unchanged, or else the search's copy."""
    copy = local_copy(folder.code) / original.name
    if not copy.is_file():
        raise InputError(
            f"{folder.code / copy.name} is missing. Name the space file before --resume."
        )
    if original.is_file():
        if _sources(original) == _sources(copy):
            return original
        warnings.append(
            f"{copy.name} has changed. The search goes on with its own copy in code/; name "
            "the file before --resume to use it as it is now."
        )
    return copy


def _sources(main: Path) -> dict[Path, bytes]:
    return {path.relative_to(main.parent): path.read_bytes() for path in source_files(main)}
