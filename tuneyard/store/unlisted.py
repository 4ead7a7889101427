"""Tells Tuneyard's files from a user's in a search of format 1 or 2, which kept no lists of them.

It goes by the names that such a search wrote, and by the times at which it ran.
"""

import json
import math
import re
from contextlib import suppress
from pathlib import Path

from tuneyard.core.manifest import MANIFEST
from tuneyard.core.s3 import Place
from tuneyard.core.script import Script
from tuneyard.core.usercode import source_files
from tuneyard.spec.search_spec import Code
from tuneyard.store import storage
from tuneyard.store.checkpoints import START
from tuneyard.store.journal import segments

_BESIDE_SOURCES = re.compile(r"(model|space)\.pickle|trainable(_globals)?\.txt|elsewhere/.*")


def own_files(search: Place, code: Code, found: storage.Contents) -> set[str]:
    """The paths among `found` that the search would have written: its export, code and start."""
    ours = {f"best/{name}" for name in _exported(search, code)}
    ours |= {name for name in found if name.startswith(f"checkpoints/{START}/")}
    for home in {"code/", "best/code/"} & storage.folders_of(found):
        with storage.on_disk(search / home[:-1]) as copy:
            ours |= {home + name for name in _program(copy.resolve(), code)}
    return ours & found.keys()


def _exported(search: Place, code: Code) -> set[str]:
    """The names in the winner's checkpoints, and those that its family gave an export's files."""
    about, names = {}, {MANIFEST}
    with suppress(OSError, ValueError):
        about = json.loads((search / "best" / MANIFEST).read_bytes())
    if "files" in about:
        return names.union(about["files"])
    trial = about.get("trial", r"\d+")
    part = re.compile(rf"t{trial}[r-][^/]+/(?:best|last)/(.+)")
    names |= {one[1] for one in map(part.match, storage.contents(search / "checkpoints")) if one}
    if code.family and (pattern := code.family.unlisted_export):
        beside_code = (n for n in storage.contents(search / "best") if not n.startswith("code/"))
        names.update(filter(pattern.fullmatch, beside_code))
    return names


def _program(copy: Path, code: Code) -> set[str]:
    """The names in a `code/` that belong to the search's program."""
    found, files = storage.contents(copy), []
    if code.file and (file := copy / Path(code.file).name).is_file():
        files = source_files(file)
    elif code.command:
        words = [word.replace(f"{code.folder}/", f"{copy}/") for word in code.command]
        files = [file.resolve() for file in Script(words, copy).program_files()]
    elif code.folder:  # A pickled space has no first file, only the folder that it came from.
        files = [copy / n for n in found if n.endswith(".py") and Path(code.folder, n).exists()]
    names = {file.relative_to(copy).as_posix() for file in files if file.is_relative_to(copy)}
    return names | set(filter(_BESIDE_SOURCES.fullmatch, found))


def wrote_until(search: Place, by_trials: bool = False) -> float:
    """The latest time of change that the search's own process, or a trial, can have given a file.

    If the search was killed, its trials may have written after the journal's end.
    """
    for segment in reversed(segments(search / "journal")):
        with suppress(ValueError, IndexError, KeyError):
            record = json.loads(segment.read_bytes().splitlines()[-1])
            written = storage.changed_at(segment)
            # A copy's files came in any order. S3 rounds times down to the second.
            was_copied = not -1 < written - record["at"] < 0.25
            if record["type"] != "ended" and by_trials:
                return math.inf
            return written + 60 * was_copied
    return math.inf
