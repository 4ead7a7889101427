"""Refuses an `--output` that would replace part of a search, a model or its data."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from tuneyard.core.flags import ReadFlags
from tuneyard.core.manifest import MANIFEST
from tuneyard.core.registry import family_named
from tuneyard.core.s3 import Place, place
from tuneyard.errors import InputError, TuneyardError
from tuneyard.store.folder import OWN_NAMES, SPEC


def check_output(output: Place) -> None:
    """Raises if the file is part of any search or export, or the data of a search around it."""
    for path in _spellings(output):
        for folder in path.parents:
            inside = str(path).removeprefix(str(folder)).lstrip("/")
            if _is_of_search(folder, inside) or _is_of_export(folder, inside):
                raise InputError(
                    f"--output {output} would change the search or the model in {folder}. Name "
                    "a file elsewhere."
                )
            _check_not_data_of(folder, output)


def check_predictions_output(output: Place, data: Place, model: Place) -> None:
    """Also keeps the input, and what the model was trained on."""
    if _same_file(data, output):
        raise InputError("--output is the input file. Name a new one.")
    check_output(output)
    _check_not_data_of(model, output)
    _check_not_data_of(model.parent, output)
    # An export that was copied away no longer says where its data is.
    inputs = _stored(model / MANIFEST).get("inputs")
    if inputs and not _stored(model.parent / SPEC) and _holds_unpredicted_rows(output, inputs):
        raise InputError(f"--output {output} holds data, not predictions. Name a new file.")


def _spellings(output: Place) -> set[Place]:
    """As it was typed, with its folder's links followed, and with its own followed too."""
    if not isinstance(output, Path):
        return {output}
    return {
        Path(os.path.normpath(output.absolute())),
        place(output.parent) / output.name,
        place(output),
    }


def _stored(file: Place) -> dict[str, Any]:
    """A spec or a manifest. Empty if it is absent, out of reach, or another program's file."""
    with suppress(OSError, TuneyardError, ValueError, TypeError):
        if file.is_file() and "format" in (content := dict(json.loads(file.read_bytes()))):
            return content if {"space", "kind"} & content.keys() else {}
    return {}


def _is_of_search(folder: Place, inside: str) -> bool:
    top = inside.partition("/")[0].casefold()
    return (top in OWN_NAMES - {"best"} or top.startswith(".")) and bool(_stored(folder / SPEC))


def _is_of_export(folder: Place, inside: str) -> bool:
    if not (manifest := _stored(folder / MANIFEST)):
        return False
    # A new members.json or adapter_config.json would change how the model is loaded.
    if inside.casefold().endswith(".json") and "predict" not in inside.casefold():
        return True
    # The user's own code may have saved a table. A built-in model has none.
    saved = [] if family_named(manifest["kind"]) else [inside]
    return inside in manifest.get("files", saved) and (folder / inside).exists()


def _check_not_data_of(search: Place, output: Place) -> None:
    flags = _stored(search / SPEC).get("data") or {}
    names = [flags.get("data"), flags.get("test"), *(flags.get("val") or {}).values()]
    for name in filter(None, names):
        is_data = False
        with suppress(OSError, TuneyardError):
            # It may be a folder with a file for each split.
            is_data = any(_same_file(place(name), x) for x in (output, output.parent))
        if is_data and output.exists():
            raise InputError(
                f"--output {output} is what {search} was trained or scored on. Name a new file."
            )


def _holds_unpredicted_rows(file: Place, inputs: list[str]) -> bool:
    from tuneyard.data.reading import read_chunks

    with suppress(InputError):
        names = next(read_chunks(str(file), ReadFlags(), inputs)).frame.columns
        return set(inputs) <= set(names) and not names.str.startswith("prediction").any()
    return False


def _same_file(first: Place, second: Place) -> bool:
    if isinstance(first, Path) and isinstance(second, Path):
        return first.exists() and second.exists() and first.samefile(second)
    return first == second
