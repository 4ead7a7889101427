"""Reads a `datasets` folder, or a data set from Hugging Face or ModelScope, as tables."""

import contextlib
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from tuneyard.data.cells.spelling import Spelling
from tuneyard.data.reading import Table
from tuneyard.data.text.pretrained import first_line, quiet_hub
from tuneyard.errors import InputError
from tuneyard.flags import TextFlags


@dataclass(frozen=True)
class Dataset:
    splits: dict[str, Table]
    class_names: dict[str, list[str]]
    """For the columns that list their classes, those in order. The cells hold the names."""


def read_dataset(name: str, flags: TextFlags) -> Dataset:
    """`name` is a folder, or else a name on the hub that `flags` choose."""
    folder = Path(name).expanduser()
    is_local = folder.is_dir()
    shown = folder.resolve().name if is_local else name
    if not is_local and flags.hub == "modelscope":
        folder = _download_from_modelscope(name)

    saved = (folder / "dataset_dict.json").exists() or (folder / "state.json").exists()
    if saved and flags.subset_name:
        raise InputError(f"{shown} was saved whole and has no subsets. Leave out --subset_name.")

    try:
        with quiet_datasets() as datasets, quiet_hub():
            if saved:
                loaded = datasets.load_from_disk(str(folder))
            else:
                where = str(folder.absolute()) if folder.is_dir() else name
                loaded = datasets.load_dataset(where, flags.subset_name)
    except Exception as error:  # Each file format and the network have errors of their own.
        reason = " ".join(str(error).split())[:400].rstrip(".")
        raise InputError(
            f'Cannot load the data set "{name}": {reason}. Check the name, --subset_name and --hub.'
        ) from error
    splits = loaded if isinstance(loaded, dict) else {"train": loaded}
    tables = {split: _table(rows, f"{shown} ({split})", flags) for split, rows in splits.items()}
    return Dataset(tables, _class_names(splits.get("train") or next(iter(splits.values()))))


@contextlib.contextmanager
def quiet_datasets() -> Iterator[Any]:
    """Gives the `datasets` module, with its progress bars off meanwhile."""
    import datasets

    bars = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()
    try:
        yield datasets
    finally:
        if bars:
            datasets.enable_progress_bars()


def _download_from_modelscope(name: str) -> Path:
    # Otherwise the client probes an address that the server names.
    os.environ.setdefault("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")
    try:
        from modelscope_hub import HubApi
    except ImportError as error:
        raise InputError(
            "--hub modelscope needs its client: pip install modelscope-hub, "
            "or install Tuneyard with the modelscope extra."
        ) from error
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # Its progress bars have no switch.
            api = HubApi(endpoint=os.environ.get("MODELSCOPE_ENDPOINT"))
            return Path(api.download_repo(name, repo_type="dataset"))
    except Exception as error:
        raise InputError(
            f'Cannot download the data set "{name}" from ModelScope: {first_line(error)}. '
            "Check the name and the connection."
        ) from error


def _class_names(rows: Any) -> dict[str, list[str]]:
    items = {name: getattr(feature, "feature", feature) for name, feature in rows.features.items()}
    return {name: list(item.names) for name, item in items.items() if hasattr(item, "names")}


def _table(rows: Any, name: str, flags: TextFlags) -> Table:
    frame = rows.with_format("arrow")[:].to_pandas()
    for column, names in _class_names(rows).items():
        frame[column] = pd.Series([_named(cell, names) for cell in frame[column]], dtype=object)
    Spelling.mark(frame, flags)
    return Table(frame, name)


def _named(cell: Any, names: list[str]) -> Any:
    if hasattr(cell, "__len__"):
        return [_named(item, names) for item in cell]
    # -1 is the custom for a label that is withheld.
    return None if pd.isna(cell) or cell < 0 else names[int(cell)]
