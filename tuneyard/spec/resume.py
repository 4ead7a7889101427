"""Makes the spec of a resumed search, and refuses whatever would make it another search."""

import io
import pickle
import pkgutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from tuneyard.core.domains import Choice, Computed, Domain, choice
from tuneyard.core.family import ModelFamily, family_of
from tuneyard.core.flags import CommandFlags
from tuneyard.core.manifest import FORMAT
from tuneyard.core.s3 import Place, local_copy, place
from tuneyard.core.usercode import PICKLED_SPACE, import_from_copy, source_files
from tuneyard.errors import InputError
from tuneyard.spec import hyperparameters
from tuneyard.spec.new import Setup, choices, library_versions, prepare_data, refuse_conflicts
from tuneyard.spec.request import PATH_FLAGS, Request, sort_flags
from tuneyard.spec.search_spec import SearchSpec
from tuneyard.spec.space import FoundSpace, find_space, import_user_file
from tuneyard.spec.tracking import resumed_uri, without_password


class Folder(Protocol):
    """Where a search is, with its copies of the user's code and of the weights it began from."""

    path: Place
    code: Place
    start: Place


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
    family = family_of(trainable)

    given = sort_flags(flags, trainable, old.params)
    command = CommandFlags(**given.command)
    if command.output and place(command.output) != folder.path:
        raise InputError("A resumed search stays in its folder. Leave out --output.")
    edits = _edits(named, old) if named and not named.built_in else Request()
    search, run = edits.search | given.search, edits.run | given.run
    backend = _same_backend(old, search.pop("backend", "auto"), family)
    params = edits.params | hyperparameters.typed(given.params, old.params, family)
    uri = resumed_uri(given.run.get("mlflow"), old.mlflow)
    data = _same_data_flags(old, edits.data | given.data, family) if family else {}
    params = extended_params(old, params, family)
    data |= choices(data.get("choices", ()), params)
    data |= family.format1_flags if family and old.format == 1 else {}
    spec = old.model_copy(
        update={
            **run,
            "format": FORMAT,
            **extended_limits(old, search),
            "params": params,
            "mlflow": without_password(uri) if uri else "off",
            "data": data,
            "backend": backend,
            "typed": list(dict.fromkeys([*old.typed, *given.names])),
            "code": named.code if named else old.code,
        }
    )
    refuse_conflicts(spec, given)
    start = local_copy(folder.start) if old.restore else None
    prepared = prepare_data(family, data, spec.seed, scratch, start)
    if prepared and (prepared.fingerprint, prepared.rows) != (old.fingerprint, old.rows):
        raise InputError(
            f"The data has changed since {folder} began, or this version of Tuneyard reads it more "
            "correctly, so old and new trials could not be compared. Name the original with "
            "--data, or start a new search; --restore carries a network's weights over."
        )
    if prepared:
        kept = old.warnings or prepared.warnings  # Formats 1 and 2 stored none.
        spec = spec.model_copy(update={"data": data | prepared.settled, "warnings": kept})
    for name, now in library_versions().items():
        if old.versions.get(name, now) != now:
            warnings.append(
                f"{name} was {old.versions[name]} and is now {now}; numbers may differ."
            )
    return Setup(
        spec=spec,
        found=found,
        trainable=trainable,
        command=command,
        family=family,
        prepared=prepared,
        tracking_uri=uri,
        space_file=space_file,
        warnings=warnings,
    )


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


_FORMAT2_CLASSES = {
    "tuneyard.spec.space:TunerSpace": "tuneyard.spec.space:StoredSpace",
    "tuneyard.spec.search_spec:TunerSettings": "tuneyard.spec.policy:Policy",
    "tuneyard.launch.tuner_results:Callbacks": "tuneyard.launch.tuner.observer:RayObserver",
    "tuneyard.launch.tuner:_Define": "tuneyard.launch.tuner.searchers:Define",
}
"""Where the classes are now that a pickle of format 2 names."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        moved = _FORMAT2_CLASSES.get(f"{module}:{name}")
        return pkgutil.resolve_name(moved) if moved else super().find_class(module, name)


def read_stored_space(old: SearchSpec, folder: Folder) -> Any:
    if old.code.folder and old.code.folder not in sys.path:
        sys.path.append(old.code.folder)
    try:
        space = _Unpickler(io.BytesIO((folder.code / PICKLED_SPACE).read_bytes())).load()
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


def _edits(found: FoundSpace, old: SearchSpec) -> Request:
    """The user's space as it is now, less what flags or the sample overrode at the start."""
    space = found.space
    preset = sort_flags(space.flags, found.trainable, old.params)
    overridden = {*old.typed, *space.sample}
    if overridden & {"schedule", "sampler"}:
        overridden |= {"schedule", "sampler", "trials"}
    if hyperparameters.conditions(space, found.family) != old.only_if:
        raise InputError("The space's only_if has changed. Put it back, or start a new search.")
    if "metric" in overridden:
        overridden.add("mode")
    if old.further_objectives or old.constraint:
        overridden.add("ensemble")
    if old.warm_start:  # Its paths may be relative, and the search has what it needs of them.
        preset.search.pop("warm_start", None)
        overridden |= {"schedule", "sampler"}
    preset.params = {
        name: domain
        for name, domain in hyperparameters.declared(space, found.family).items()
        # A grid or --restore may have fixed what the space leaves open.
        if name not in preset.params
        and not old.restore
        and (old.sampler != "grid" or isinstance(domain, Choice | Computed))
    }
    for group in (preset.search, preset.run, preset.data, preset.params):
        for name in overridden:
            group.pop(name, None)
    return preset


def _conflict(name: str, given: Any, had: Any, fix: str = "") -> InputError:
    return InputError(
        f"--{name} {given} conflicts with the search's {name}, {had}. "
        + (fix or "Keep it as it was, or start a new search.")
    )


def _same_backend(old: SearchSpec, given: str, family: ModelFamily | None) -> str:
    """Checkpoints hold one backend's optimizer and random state."""
    if not (family and family.backends):
        return "auto"
    had = old.chosen_backend or family.backends[0]
    if given not in ("auto", had):
        raise _conflict("backend", given, had)
    return family.rank_backends(had, None, (), False)[0]  # It refuses one that is not installed.


def extended_limits(old: SearchSpec, search: Mapping[str, Any]) -> dict[str, int]:
    limits = {}
    for name, value in search.items():
        had = old.flag(name)
        if name == "trials" and old.pbt and value != had:
            raise _conflict(name, value, had, "PBT's population keeps its size. Raise --stop.")
        if name in ("trials", "stop") and had is not None:
            if value < had:
                raise _conflict(name, value, had, "A search can only be extended.")
            limits[name] = value
        elif name == "trials":
            raise _conflict(name, value, "the whole grid", "List more values to extend a grid.")
        elif value != had:
            raise _conflict(name, value, had)
    return limits


def extended_params(
    old: SearchSpec, given: Mapping[str, Domain], family: ModelFamily | None
) -> dict[str, Domain]:
    params = dict(old.params)
    for name, domain in given.items():
        had = old.params.get(name)
        if domain == had:
            continue
        if had is None:
            raise InputError(f"The search does not set {name}. Start a new search to add it.")
        if not (isinstance(had, Choice) and isinstance(domain, Choice)):
            raise _conflict(name, domain, had)
        if any(value not in domain for value in had.values):
            raise _conflict(name, domain, had, "To extend it, list the old values and the new.")
        params[name] = choice(had.values + domain.values)
        shaped = old.restore and family and name in family.shape
        if shaped and params[name] != had:
            raise _conflict(name, domain, had, "The restored weights have that shape only.")
    return params


def _same_data_flags(
    old: SearchSpec, given: Mapping[str, Any], family: ModelFamily
) -> dict[str, Any]:
    """Files may have moved, since their content is checked. Nothing else may change."""
    for name, value in given.items():
        had = getattr(family.data_flags(**old.data), name)
        if value != had and not (name in PATH_FLAGS and had):
            raise _conflict(name, value, had)
    return old.data | {name: given[name] for name in PATH_FLAGS if name in given}
