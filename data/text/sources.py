"""Reads the files, folder or hub data set that a search's flags name, and finds their columns."""

import contextlib
import io
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tuneyard.core.flags import TextFlags
from tuneyard.core.s3 import local_folder
from tuneyard.data.cells import Spelling
from tuneyard.data.names import fold
from tuneyard.data.reading import Table, read_table
from tuneyard.data.reading.source import locate
from tuneyard.data.text.columns import Columns, choose_columns, lists_of, matching_columns, texts_of
from tuneyard.data.text.conll import read_sentences, where_word
from tuneyard.data.text.multilabel import gathered, holds_lists, switch_columns
from tuneyard.data.text.pretrained import first_line
from tuneyard.data.text.task import Task, val_stem
from tuneyard.errors import InputError

VAL_SPLITS = ("val", "dev")


@dataclass(frozen=True)
class Dataset:
    splits: dict[str, Table]
    class_names: dict[str, list[str]] = field(default_factory=dict)
    """For the columns that list their classes, those in order. The cells hold the names."""
    revisions: dict[str, str] = field(default_factory=dict)
    """The commit that was read, if it is on the Hugging Face Hub, by flag."""


def read_dataset(name: str, flags: TextFlags, tags: bool = False) -> Dataset:
    """`name` is a folder, or else a name on the hub that `flags` choose."""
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


def _read_files(paths: list[str], flags: TextFlags, tags: bool) -> Table:
    """The files of one split, as one table."""
    first, *others = tables = [_read_file(path, flags, tags) for path in paths]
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
    try:
        from modelscope_hub import HubApi
    except ImportError as error:
        raise InputError(
            "--hub modelscope needs its client: pip install modelscope-hub, "
            "or install Tuneyard with the modelscope extra.",
            flag="hub",
        ) from error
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


def _table(rows: Any, name: str, flags: TextFlags) -> Table:
    frame = rows.with_format("arrow")[:].to_pandas()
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


@dataclass(frozen=True)
class Rows:
    table: Table
    columns: Columns
    tags: bool
    units: np.ndarray | None = None
    """Once they are split: a key for each row, shared by those that were kept together."""

    def __len__(self) -> int:
        return len(self.table.frame)

    def take(self, positions: np.ndarray) -> "Rows":
        units = None if self.units is None else self.units[positions]
        return replace(self, table=self.table.take(positions), units=units)

    def without(self, gaps: np.ndarray, what: str) -> "Rows":
        """Leaves out the rows that have no `what`, with a note."""
        if gaps.all():
            names = " and ".join(f'"{name}"' for name in [*self.columns.inputs, self.columns.label])
            raise InputError(
                f"No row of {self.table.name} has {names} filled in. Check the columns."
            )
        if gaps.any():
            self.table.notes.append(
                f"{self.table.where(int(gaps.argmax()))} has no {what}. "
                f"Such rows ({gaps.sum():,}) are left out."
            )
        return self.take(np.flatnonzero(~gaps))

    @property
    def label_cells(self) -> pd.Series:
        return self.table.frame[self.columns.label]

    def with_labels(self, labels: Any) -> "Rows":
        frame = self.table.frame.assign(**{self.columns.label: labels})
        return replace(self, table=replace(self.table, frame=frame))

    def cells(self, column: str) -> list:
        """Texts, or for tags lists of them."""
        cells = self.table.frame[column]
        return lists_of(cells) if self.tags else texts_of(cells, self.table.where)

    def inputs(self) -> list[list]:
        return [self.cells(column) for column in self.columns.inputs]

    def labels(self) -> list[str]:
        """One for each row, or for tags each word, as written."""
        cells = self.cells(self.columns.label)
        return [tag for tags in cells for tag in tags] if self.tags else cells

    def where_label(self, position: int) -> str:
        if not self.tags:
            return self.table.where(position)
        ends = np.cumsum([0, *map(len, self.cells(self.columns.label))])
        row = int(np.searchsorted(ends, position, "right")) - 1
        return where_word(self.table, row, position - ends[row])


@dataclass(frozen=True)
class Sources:
    train: Rows
    val: dict[str, Rows]
    test: Rows | None
    class_names: list[str] = field(default_factory=list)
    """The label names in order, if the data set lists them."""
    revisions: dict[str, str] = field(default_factory=dict)

    def stems(self) -> dict[str, Rows]:
        """Each part, by the name that its files have."""
        val = {val_stem(number): rows for number, rows in enumerate(self.val.values())}
        return {"train": self.train} | val | ({"test": self.test} if self.test else {})

    def notes(self) -> list[str]:
        return [note for rows in self.stems().values() for note in rows.table.notes]

    def map(self, change: Callable[[Rows], Rows]) -> "Sources":
        train, val = change(self.train), {name: change(rows) for name, rows in self.val.items()}
        return replace(self, train=train, val=val, test=change(self.test) if self.test else None)


def read_sources(flags: TextFlags, tags: bool, restored: Task | None) -> Sources:
    """The rows that have a text. What was left out is in each table's notes."""
    dataset = _read_training(flags, tags)
    splits = dataset.splits
    if "train" not in splits and len(splits) > 1:
        raise InputError(f'The data set has no "train" split. It has: {", ".join(splits)}.')
    train = splits["train"] if "train" in splits else splits.pop(next(iter(splits)))
    train, columns = _training_columns(train, flags, tags, restored)
    renamed = [flags.val_first_sequence, flags.val_second_sequence, flags.val_label]

    def held_out(table: Table, is_val: bool) -> Rows:
        # A test file has the training file's names, or else those of the validation files.
        wanted = set(map(fold, [*columns.inputs, columns.label]))
        table = gathered(table, flags.val_label or columns.label)
        own = not is_val and wanted <= set(map(fold, table.frame.columns))
        found = matching_columns(table, columns, [None, None, None] if own else renamed, tags)
        return Rows(table, found, tags)

    if flags.val:
        tables = {
            name: _read_file(path, flags, tags, name if len(flags.val) > 1 else None)
            for name, path in flags.val.items()
        }
    else:
        tables = {name: table for name, table in splits.items() if name.startswith(VAL_SPLITS)}
    if any(renamed) and not tables and not flags.test:
        raise InputError("--val_first_sequence, --val_second_sequence and --val_label need --val.")
    test = None
    if flags.test:
        test = held_out(_read_file(flags.test, flags, tags), is_val=False)
    elif "test" in splits and _has_labels(splits["test"], columns.label, tags):
        test = held_out(splits["test"], is_val=False)
    elif "test" in splits:
        train.notes.append(f"{splits['test'].name} has no labels, so it is not used.")
    if unused := [n for n in splits if n not in ("train", "test") and not n.startswith(VAL_SPLITS)]:
        train.notes.append(f"These splits are not used: {', '.join(unused)}.")
    val = {name: held_out(table, is_val=True) for name, table in tables.items()}
    class_names = dataset.class_names.get(columns.label, [])
    sources = Sources(Rows(train, columns, tags), val, test, class_names, dataset.revisions)
    return sources.map(_with_text)


def _read_training(flags: TextFlags, tags: bool) -> Dataset:
    if flags.dataset_name and flags.data:
        raise InputError("Give --data or --dataset_name, not both.")
    if flags.dataset_name:
        return read_dataset(local_folder(flags.dataset_name), flags, tags)
    if not flags.data:
        kind = "a CoNLL or JSONL file of tagged words" if tags else "a file of labelled texts"
        raise InputError(f"Give --data, {kind}, or --dataset_name.")
    if Path(folder := local_folder(flags.data)).expanduser().is_dir():
        return read_dataset(folder, flags, tags)
    if flags.subset_name:
        raise InputError("--subset_name needs --dataset_name.", flag="subset_name")
    return Dataset({"train": _read_file(flags.data, flags, tags)}, _parquet_class_names(flags.data))


def _read_file(path: str, flags: TextFlags, tags: bool, set_name: str | None = None) -> Table:
    table = read_sentences(path, flags) if tags else read_table(path, flags)
    if flags.task != "regression":
        _name_classes(table.frame, _parquet_class_names(path))
    # One file per language often means one file name for all.
    return replace(table, name=f"{table.name} ({set_name})") if set_name else table


def _training_columns(
    table: Table, flags: TextFlags, tags: bool, restored: Task | None
) -> tuple[Table, Columns]:
    """Several 0/1 columns of labels become one, so the table is given too."""
    first, second, label = flags.first_sequence, flags.second_sequence, flags.label
    names = set(table.frame.columns)
    if restored and not first and not second and set(restored.inputs) <= names:
        first, second = restored.inputs[0], next(iter(restored.inputs[1:]), None)
    if restored and not label and _has_column(table, restored.label):
        label = restored.label
    try:
        table = gathered(table, label)
        return table, choose_columns(table, first, second, label, tags)
    except InputError as error:
        if label or tags or len(switches := switch_columns(table)) < 2:
            raise
        if flags.task != "multilabel":
            raise InputError(
                f"{error} If each 0/1 column is a label: --task multilabel.", flag="task"
            ) from None
    table = gathered(table, label := ",".join(sorted(switches)))
    return table, replace(choose_columns(table, first, second, label, tags), guessed=True)


def _has_column(table: Table, label: str) -> bool:
    names = set(table.frame.columns)
    return label in names or names.issuperset(label.split(","))


def _has_labels(table: Table, column: str, tags: bool) -> bool:
    if not _has_column(table, column):
        return False
    if (cells := table.frame.get(column)) is None:  # Several 0/1 columns.
        return bool(set(switch_columns(table)) & set(column.split(",")))
    if not tags and holds_lists(cells):
        return cells.map(str).nunique() > 1
    labels = Rows(table, Columns([], column), tags).labels()
    # Scores that are withheld are all -1 or all 0.
    return len(set(labels)) > 1


def _with_text(rows: Rows) -> Rows:
    if rows.tags:
        _check_sentences(rows)
        return rows.without(np.array([not words for words in rows.inputs()[0]]), "words")
    blank = [pd.Series(texts, dtype="str").str.strip() == "" for texts in rows.inputs()]
    return rows.without(np.all(blank, axis=0), "text")


def _check_sentences(rows: Rows) -> None:
    sentences = rows.inputs()[0]
    if len(sentences) > 1 and max(map(len, sentences)) == 1:
        raise InputError(
            f"Each sentence of {rows.table.name} is a single word. Put a whole sentence in each "
            "row, or save the file as .conll, with a blank line only after each sentence."
        )
    distinct = {word for words in sentences for word in words}
    if "O" in distinct and all(word.startswith(("B-", "I-")) for word in distinct - {"O"}):
        raise InputError(
            f'"{rows.columns.inputs[0]}" in {rows.table.name} holds tags, not words. Name the '
            "columns with --first_sequence and --label, or for CoNLL with --columns tags,tokens.",
            flag="first_sequence",
        )
    pairs = zip(sentences, rows.cells(rows.columns.label), strict=True)
    for row, (words, tags) in enumerate(pairs):
        if len(words) != len(tags):
            raise InputError(
                f"{rows.table.where(row)} has {len(words)} words and {len(tags)} tags. "
                "Each word needs one tag."
            )
        if "" in tags:
            raise InputError(
                f"{where_word(rows.table, row, tags.index(''))} has no tag. "
                "Use O for a word outside any entity."
            )
