"""The format number, and the file in which a checkpoint or an export describes itself."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from tuneyard.core.s3 import Place
from tuneyard.errors import InputError

FORMAT = 3
"""The format in which search folders and exports are written. docs/folder.md describes it."""

MANIFEST = "tuneyard.json"
"""The file in a checkpoint or in `best/` that says which trial and settings it holds."""

ORIGIN = ".tuneyard.search"
"""In the export of a trial, its search's ID and place, a line each. It is never published."""

UNLISTED_EXPORT = re.compile(
    r"(tuneyard|config|hyperparameters|text_task|vocab|added_tokens)\.json"
    r"|(tokenizer|tokenizer_config|special_tokens_map|generation_config)\.json"
    r"|(vocab|merges)\.txt|(spiece|spm|sentencepiece\.bpe|tokenizer)\.model|bpe\.codes"
    r"|chat_template\.jinja|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    r"|(modeling|configuration|tokenization)_\w+\.py|code/.*\.(py|pickle)"
)
"""A text model's files, in an export from before the manifest listed them."""


def exported_files(best: Path) -> list[str] | None:
    """The export's files, without any that a user has put there.

    None if the manifest lists none and the user's code chose their names.
    """
    manifest = json.loads((best / MANIFEST).read_bytes())
    found = sorted(path.relative_to(best).as_posix() for path in best.rglob("*") if path.is_file())
    if "files" in manifest:
        return sorted({MANIFEST, *manifest["files"]}.intersection(found))
    if manifest.get("kind") in ("plain", "function", "script"):
        return None
    return [name for name in found if UNLISTED_EXPORT.fullmatch(name)]


def read_manifest(file: Place, if_damaged: str) -> dict[str, Any]:
    """`if_damaged` is the fix to suggest."""
    with suppress(ValueError, KeyError, TypeError):
        manifest = json.loads(file.read_bytes())
        if manifest["format"] > FORMAT:
            raise InputError(f"{file.parent} is from a newer Tuneyard. Upgrade Tuneyard.")
        if isinstance(manifest["kind"], str):
            return manifest
    raise InputError(f"{file} is damaged. {if_damaged}")
