"""What the form offers as data and models: local files, their first rows, and names on the Hub."""

import hashlib
import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np

from tuneyard.core.declaring import checked
from tuneyard.core.extras import lacking
from tuneyard.core.flags import TextFlags
from tuneyard.data.reading import Table, read_chunks
from tuneyard.data.reading.source import PACKED_ENDINGS, locate
from tuneyard.data.text.conll import read_sentences
from tuneyard.data.text.datasets import read_dataset
from tuneyard.store import storage

_PICKLES = (".p", ".pkl", ".pickle")
_ENDINGS = (
    *(".csv", ".tsv", ".xlsx", ".parquet", ".pq", ".feather", ".json", ".jsonl", ".ndjson"),
    *(".conll", ".conllu", *_PICKLES),
)
_NOT_DATA = ("results", "mlartifacts", "node_modules", "__pycache__", "build", "venv")
_SHOWN_ROWS = 5
_HUB_SECONDS = 3.0
UPLOAD_MB = 200
"""Streamlit holds an upload in memory."""


def _nearby() -> Iterator[tuple[Path, list[str]]]:
    """The working folder and two levels below it, within bounds: it may be a home folder."""
    for parent, folders, files in islice(os.walk("."), 300):
        deep = len(Path(parent).parts) >= 2
        folders[:] = sorted(f for f in folders if not (deep or f[0] == "." or f in _NOT_DATA))
        yield Path(parent), sorted(name for name in files if name.isprintable())


def _ending(name: str) -> str:
    path = Path(name.lower())
    return Path(path.stem).suffix if path.suffix in PACKED_ENDINGS else path.suffix


def local_files() -> list[str]:
    found = (
        str(parent / name)
        for parent, files in _nearby()
        for name in files
        if _ending(name) in _ENDINGS and "config.json" not in files
    )
    return list(islice(found, 200))


def keep_upload(name: str, content: bytes) -> str:
    """Its path. The folder is named for the content, so no upload replaces another's."""
    plain = re.sub(r"[^\w.-]", "_", re.split(r"[/\\]", name)[-1])[-60:].lstrip(".-") or "data"
    file = Path("uploads", hashlib.sha256(content).hexdigest()[:16], plain)
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        storage.write_file(file, content)
    return str(file)


def local_models() -> list[str]:
    return [f"./{parent}" for parent, files in _nearby() if "config.json" in files]


def is_pickle(name: str) -> bool:
    return _ending(Path(name).name) in _PICKLES


def is_harmless(name: str) -> bool:
    """Whether it can be read unasked: that runs no code and contacts no one."""
    if "://" in name or is_pickle(name):
        return False
    # A folder is read by `datasets`, which follows the addresses that it finds there.
    return not os.path.isdir(os.path.expanduser(name))  # noqa: PTH111, PTH112 (Never raises.)


def changed_at(name: str) -> float:
    return locate(name).path.stat().st_mtime


def first_rows(settings: Mapping[str, str], tags: bool = False) -> Table:
    """Of `data` or `dataset_name`, as the search would read them."""
    flags = checked(TextFlags, settings)
    name = settings.get("dataset_name") or settings["data"]
    if "dataset_name" in settings or Path(name).expanduser().is_dir():
        splits = read_dataset(name, flags).splits
        table = splits.get("train") or next(iter(splits.values()))
    else:
        table = read_sentences(name, flags) if tags else next(read_chunks(name, flags))
    return table.take(np.arange(min(_SHOWN_ROWS, len(table.frame))))


def search_hub(kind: Literal["models", "datasets"], words: str) -> list[str] | None:
    """The most downloaded names that match. None if the Hub does not answer at once."""
    if lacking("text", only=["huggingface-hub"]):
        return None
    from huggingface_hub import constants, utils

    found: list[list[str]] = []

    def ask() -> None:
        # Not `HfApi.list_models`, which has no time limit. Offline, the session refuses.
        with suppress(Exception):
            endpoint = os.environ.get("HF_ENDPOINT", constants.ENDPOINT).rstrip("/")
            query = {"search": words, "sort": "downloads", "limit": "20"}
            url = f"{endpoint}/api/{kind}"
            answer = utils.get_session().get(url, params=query, timeout=_HUB_SECONDS)
            found.append([str(entry["id"]) for entry in answer.raise_for_status().json()])

    # In a thread, since no timeout covers the look-up of a host's name.
    asking = threading.Thread(target=ask, daemon=True)
    asking.start()
    asking.join(_HUB_SECONDS)
    return found[0] if found else None
