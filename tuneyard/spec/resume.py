"""Sets up a resumed search: finds its code, and checks that its code and data are the same."""

import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from tuneyard.core.family import Prepared
from tuneyard.core.manifest import FORMAT
from tuneyard.core.s3 import Place, local_copy, place
from tuneyard.core.usercode import PICKLED_SPACE, import_from_copy, source_files
from tuneyard.errors import InputError
from tuneyard.spec.formats import unpickle_space
from tuneyard.spec.new import Setup, choices, library_versions, prepare_data, refuse_unregistered
from tuneyard.spec.resolve import resolve
from tuneyard.spec.search_spec import SearchSpec
from tuneyard.spec.space import FoundSpace, SearchSpace, find_space, import_user_file
from tuneyard.spec.tracking import resumed_uri, without_password


class Folder(Protocol):
    """Where a search is, with its copies of the user's code and of the weights it began from."""

    path: Place
    code: Place
    start: Place

    def saved_models(self) -> Iterator[list[Place]]: ...


def resumed_setup(
    old: SearchSpec,
    folder: Folder,
    found: FoundSpace | None,
    flags: Mapping[str, Any],
    scratch: Path,
) -> Setup:
    warnings: list[str] = []
    found = found or _stored_space(old, folder)
    space_file = _space_file(folder, old, found, warnings)
    named = found
    if not found and space_file:
        module = import_user_file(space_file, old.chosen_backend)
        if old.has_functions and hasattr(module, "SPACE"):
            found = find_space(space_file, old.chosen_backend)
    if old.has_functions and not found:
        raise _defined_elsewhere(old, folder)
    trainable = found.trainable if found else old.code.load(scratch)
    # With no space at hand there is no edit to heed, as with a built-in one.
    unedited = FoundSpace(old.space, SearchSpace(), trainable, None, description="")
    resolved, family = resolve(named or unedited, flags, old), unedited.family
    if resolved.command.output and place(resolved.command.output) != folder.path:
        raise InputError("A resumed search stays in its folder. Leave out --output.")
    if family:
        family.rank_backends(old.backend, None, (), False)  # It refuses one that is not installed.
    uri = resumed_uri(resolved.given.flags.get("mlflow"), old.mlflow)
    refuse_unregistered(resolved.given, uri)
    spec = resolved.spec.changed(
        format=FORMAT,
        mlflow=without_password(uri) if uri else "off",
        data=resolved.spec.data | choices(old.data.get("choices", ()), resolved.spec.params),
        code=named.code if named else old.code,
    )
    start = local_copy(folder.start) if old.restore else None
    prepared = prepare_data(family, spec, scratch, start)
    if prepared and not _is_same_data(prepared, old, folder):
        raise InputError(
            f"The data has changed since {folder} began, or this version of Tuneyard reads it more "
            "correctly, so old and new trials could not be compared. Name the original with "
            "--data, or start a new search; --restore carries a network's weights over."
        )
    if prepared:
        kept = old.warnings or prepared.warnings  # Formats 1 and 2 stored none.
        spec = spec.changed(data=spec.data | prepared.settled, warnings=kept)
    for name, now in library_versions().items():
        if old.versions.get(name, now) != now:
            warnings.append(
                f"{name} was {old.versions[name]} and is now {now}; numbers may differ."
            )
    return Setup(
        spec=spec,
        found=found,
        trainable=trainable,
        command=resolved.command,
        family=family,
        prepared=prepared,
        tracking_uri=uri,
        space_file=space_file,
        warnings=warnings,
    )


def _is_same_data(prepared: Prepared, old: SearchSpec, folder: Folder) -> bool:
    if (prepared.fingerprint, prepared.rows) != (old.fingerprint, old.rows):
        return False
    return not prepared.is_read_as_before or prepared.is_read_as_before(folder.saved_models())


def _stored_space(old: SearchSpec, folder: Folder) -> FoundSpace | None:
    """The search's own, if it has one, so that it can go on without the script that began it."""
    if old.code.command and not Path(str(old.code.folder)).is_dir():
        raise InputError(
            f"The script ran in {old.code.folder}, which is gone. In its new folder, give the "
            "whole script command again, with --resume."
        )
    if not old.code.stored:
        return None
    import_from_copy(Path(str(old.code.folder)), local_copy(folder.code))
    return find_space(read_stored_space(old, folder))


def read_stored_space(old: SearchSpec, folder: Folder) -> Any:
    if old.code.folder and old.code.folder not in sys.path:
        sys.path.append(old.code.folder)
    try:
        space = unpickle_space((folder.code / PICKLED_SPACE).read_bytes())
        space.policy = old.policy
        return space
    except Exception as error:
        raise InputError(
            f"The code of {folder} cannot be loaded ({error!r}). It needs the Python version and "
            f"the modules that its script had, in {old.code.folder}."
        ) from None


def _defined_elsewhere(old: SearchSpec, folder: Folder) -> InputError:
    return InputError(
        f"{old.space} was defined in a notebook or script. Define it again there, and call "
        f"tuneyard.search(space, resume={str(folder)!r})."
    )


def _space_file(
    folder: Folder, old: SearchSpec, found: FoundSpace | None, warnings: list[str]
) -> Path | None:
    """The file that the user names; else the original while it is unchanged; else our copy."""
    code = local_copy(folder.code)
    if found:
        moved = {"file", "folder"}
        same = found.code.model_dump(exclude=moved) == old.code.model_dump(exclude=moved)
        if not same or (found.file is None and found.name != old.space):
            other = "with other code" if found.name == old.space else f'not of "{found.name}"'
            raise InputError(
                f'{folder} is a search of "{old.space}", {other}. Resume it with its own space, or '
                "start a new search."
            )
        return found.file
    if old.code.pickled:
        raise _defined_elsewhere(old, folder)
    if old.code.file is None:
        return None
    file = Path(old.code.file)
    if not _matches_copy(file, code):
        if file.is_file():
            warnings.append(
                f"{file.name} has changed. The search goes on with its own copy in code/; name "
                "the file before --resume to use it as it is now."
            )
        file = code / file.name
        if not file.is_file():
            raise InputError(
                f"{folder.code / file.name} is missing. Name the space file before --resume."
            )
    return file


def _matches_copy(file: Path, code: Path) -> bool:
    def contents(main: Path) -> dict[Path, bytes]:
        return {path.relative_to(main.parent): path.read_bytes() for path in source_files(main)}

    copy = code / file.name
    return file.is_file() and copy.is_file() and contents(file) == contents(copy)
