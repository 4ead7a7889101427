"""Reads a file, a `datasets` folder or a hub data set into tables."""

import contextlib
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from tuneyard.core.extras import require
from tuneyard.core.flags import PretrainedFlags
from tuneyard.core.s3 import local_folder
from tuneyard.data.cells import TEXT_TYPES, Spelling
from tuneyard.data.reading import Table, read_table
from tuneyard.data.reading.source import locate
from tuneyard.data.text.conll import read_sentences
from tuneyard.data.text.pretrained import first_line
from tuneyard.errors import InputError


@dataclass(frozen=True)
class Dataset:
    splits: dict[str, Table]
    class_names: dict[str, list[str]] = field(default_factory=dict)
    """For the columns that list their classes, those in order. The cells hold the names."""
    revisions: dict[str, str] = field(default_factory=dict)
    """The commit that was read, if it is on the Hugging Face Hub, by flag."""


def read_dataset(name: str, flags: PretrainedFlags, tags: bool = False) -> Dataset:
    """`name` is a folder, or else a name on the hub that `flags` choose."""
    require("text", "Reading a data set", only=["datasets"])
    from huggingface_hub import resolve_revision
    from huggingface_hub.utils import disable_progress_bars

    folder = Path(name).expanduser()
    is_local = folder.is_dir()
    shown = folder.resolve().name if is_local else name
    if not is_local and flags.hub == "modelscope":
        folder = _download_from_modelscope(name)

    saved = (folder / "dataset_dict.json").exists() or (folder / "state.json").exists()
    if saved and flags.subset_name:
        raise InputError(
            f"{shown} was saved whole and has no subsets. Leave out --subset_name.",
            flag="subset_name",
        )

    revisions = {}
    try:
        with quiet_datasets() as datasets, disable_progress_bars():
            if saved:
                loaded = datasets.load_from_disk(str(folder))
            elif folder.is_dir():
                builder = datasets.load_dataset_builder(str(folder.absolute()), flags.subset_name)
                # Unless a data set card says how to read them, CSV files are read like any other.
                described = builder.info.features or getattr(builder.config, "column_names", None)
                if builder.name == "csv" and not described:
                    files = builder.config.data_files.items()
                    return Dataset({str(s): _read_files(paths, flags, tags) for s, paths in files})
                builder.download_and_prepare()
                loaded = builder.as_dataset()
            else:
                pin = flags.revisions.get("dataset_name")
                commit = resolve_revision(name, repo_type="dataset", revision=pin).resolved
                loaded = datasets.load_dataset(name, flags.subset_name, revision=commit)
                revisions = {"dataset_name": commit}
    except InputError:
        raise
    except Exception as error:  # Each file format and the network have errors of their own.
        reason = " ".join(str(error).split())[:400].rstrip(".")
        raise InputError(
            f'Cannot load the data set "{name}": {reason}. Check the name, --subset_name and '
            "--hub.",
            flag="dataset_name",
        ) from error
    for flag in ("columns", "sep", "encoding", "sheet", "ragged"):
        if getattr(flags, flag) and not (flags.val or flags.test):
            raise InputError(f"--{flag} has no effect on the data set {shown}. Leave it out.")
    splits = loaded if isinstance(loaded, dict) else {"train": loaded}
    tables = {str(s): _table(rows, f"{shown} ({s})", flags) for s, rows in splits.items()}
    train = splits.get("train") or next(iter(splits.values()))
    return Dataset(tables, _class_names(train.features), revisions)


def _read_files(paths: list[str], flags: PretrainedFlags, tags: bool) -> Table:
    """The files of one split, as one table."""
    first, *others = tables = [read_file(path, flags, tags) for path in paths]
    if not others:
        return first
    for other in others:
        if set(other.frame.columns) != set(first.frame.columns):
            raise InputError(
                f"{other.name} has other columns than {first.name}. Name them alike, or take it "
                "out of the folder."
            )
    frame = pd.concat([table.frame for table in tables], ignore_index=True)
    notes = [note for table in tables for note in table.notes]
    return Table(frame, f"{first.name} and {len(others)} more", notes)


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
    require("modelscope", "--hub modelscope", "hub")
    from modelscope_hub import HubApi

    try:
        with contextlib.redirect_stderr(io.StringIO()):  # Its progress bars have no switch.
            api = HubApi(endpoint=os.environ.get("MODELSCOPE_ENDPOINT"))
            return Path(api.download_repo(name, repo_type="dataset"))
    except Exception as error:
        raise InputError(
            f'Cannot download the data set "{name}" from ModelScope: {first_line(error)}. '
            "Check the name and the connection.",
            flag="dataset_name",
        ) from error


def _class_names(features: Any) -> dict[str, list[str]]:
    items = {name: getattr(feature, "feature", feature) for name, feature in features.items()}
    return {name: list(item.names) for name, item in items.items() if hasattr(item, "names")}


def _parquet_class_names(path: str) -> dict[str, list[str]]:
    """Those that `datasets` stores in the Parquet files that it writes. Other files have none."""
    import pyarrow.parquet

    if (source := locate(path)).ending not in (".parquet", ".pq"):
        return {}
    with source.seekable() as stream:
        schema = pyarrow.parquet.read_schema(stream)
    if b"huggingface" not in (schema.metadata or {}):
        return {}
    from datasets import Features

    return _class_names(Features.from_arrow_schema(schema))


def _table(rows: Any, name: str, flags: PretrainedFlags) -> Table:
    frame = rows.with_format("arrow")[:].to_pandas(types_mapper=TEXT_TYPES.get)
    _name_classes(frame, _class_names(rows.features))
    Spelling.mark(frame, flags)
    return Table(frame, name)


def _name_classes(frame: pd.DataFrame, class_names: dict[str, list[str]]) -> None:
    for column in frame.columns.intersection(list(class_names)):
        cells = [_named(cell, class_names[column]) for cell in frame[column]]
        frame[column] = pd.Series(cells, frame.index, object)


def _named(cell: Any, names: list[str]) -> Any:
    if hasattr(cell, "__len__"):
        return [_named(item, names) for item in cell]
    # -1 is the custom for a label that is withheld.
    if pd.isna(cell) or cell < 0:
        return None
    return names[int(cell)] if cell < len(names) else str(cell)


def read_training(flags: PretrainedFlags, tags: bool) -> Dataset:
    if flags.dataset_name and flags.data:
        raise InputError("Give --data or --dataset_name, not both.")
    if flags.dataset_name:
        return read_dataset(local_folder(flags.dataset_name), flags, tags)
    if not flags.data:
        kind = "a CoNLL or JSONL file of tagged words" if tags else "a file of texts and answers"
        raise InputError(f"Give --data, {kind}, or --dataset_name.")
    if Path(folder := local_folder(flags.data)).expanduser().is_dir():
        return read_dataset(folder, flags, tags)
    if flags.subset_name:
        raise InputError("--subset_name needs --dataset_name.", flag="subset_name")
    return Dataset({"train": read_file(flags.data, flags, tags)}, _parquet_class_names(flags.data))


def read_file(path: str, flags: PretrainedFlags, tags: bool, set_name: str | None = None) -> Table:
    table = read_sentences(path, flags) if tags else read_table(path, flags)
    if flags.task != "regression":
        _name_classes(table.frame, _parquet_class_names(path))
    # One file per language often means one file name for all.
    return replace(table, name=f"{table.name} ({set_name})") if set_name else table
