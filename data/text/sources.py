"""The tables that a search's flags point to, each with its columns."""

import contextlib
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tuneyard.core.flags import TextFlags
from tuneyard.core.s3 import local_folder
from tuneyard.data.cells import Spelling, fold, label_gaps, label_key
from tuneyard.data.reading import Table, read_table
from tuneyard.data.text.columns import Columns, choose_columns, lists_of, matching_columns, texts_of
from tuneyard.data.text.conll import read_sentences, where_word
from tuneyard.data.text.pretrained import first_line, quiet_hub
from tuneyard.data.text.task import Task
from tuneyard.errors import InputError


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


VAL_SPLITS = ("val", "dev")


@dataclass(frozen=True)
class Rows:
    table: Table
    columns: Columns
    tags: bool

    def __len__(self) -> int:
        return len(self.table.frame)

    def take(self, positions: np.ndarray) -> "Rows":
        return replace(self, table=self.table.take(positions))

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

    def all(self) -> list[Rows]:
        return [self.train, *self.held_out()]

    def held_out(self) -> list[Rows]:
        return [*self.val.values(), *([self.test] if self.test else [])]


def read_sources(flags: TextFlags, tags: bool, restored: Task | None) -> Sources:
    """The usable rows. What was left out is in each table's notes."""
    dataset = _read_training(flags, tags)
    splits = dataset.splits
    if "train" not in splits and len(splits) > 1:
        raise InputError(f'The data set has no "train" split. It has: {", ".join(splits)}.')
    train = splits["train"] if "train" in splits else splits.pop(next(iter(splits)))
    columns = _training_columns(train, flags, tags, restored)
    renamed = [flags.val_first_sequence, flags.val_second_sequence, flags.val_label]

    class_names = dataset.class_names.get(columns.label, [])
    listed = flags.labels or (restored.labels if restored else class_names)
    no_label = _no_label(Rows(train, columns, tags), listed)

    def held_out(table: Table, is_val: bool) -> Rows:
        # A test file has the training file's names, or else those of the validation files.
        wanted = set(map(fold, [*columns.inputs, columns.label]))
        own = not is_val and wanted <= set(map(fold, table.frame.columns))
        names = [None, None, None] if own else renamed
        found = matching_columns(table, columns, list(names), tags)
        return _usable(Rows(table, found, tags), no_label)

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
    return Sources(
        _usable(Rows(train, columns, tags), no_label),
        {name: held_out(table, is_val=True) for name, table in tables.items()},
        test,
        class_names,
    )


def _read_training(flags: TextFlags, tags: bool) -> Dataset:
    if flags.dataset_name and flags.data:
        raise InputError("Give --data or --dataset_name, not both.")
    if flags.dataset_name:
        return read_dataset(local_folder(flags.dataset_name), flags)
    if not flags.data:
        kind = "a CoNLL or JSONL file of tagged words" if tags else "a file of labelled texts"
        raise InputError(f"Give --data, {kind}, or --dataset_name.")
    if Path(folder := local_folder(flags.data)).expanduser().is_dir():
        return read_dataset(folder, flags)
    if flags.subset_name:
        raise InputError("--subset_name needs --dataset_name.")
    return Dataset({"train": _read_file(flags.data, flags, tags)}, {})


def _read_file(path: str, flags: TextFlags, tags: bool, set_name: str | None = None) -> Table:
    table = read_sentences(path, flags) if tags else read_table(path, flags)
    # One file per language often means one file name for all.
    return replace(table, name=f"{table.name} ({set_name})") if set_name else table


def _training_columns(table: Table, flags: TextFlags, tags: bool, restored: Task | None) -> Columns:
    first, second, label = flags.first_sequence, flags.second_sequence, flags.label
    if restored and not first and not second and set(restored.inputs) <= set(table.frame.columns):
        first, second = restored.inputs[0], next(iter(restored.inputs[1:]), None)
    if restored and not label and restored.label in table.frame.columns:
        label = restored.label
    return choose_columns(table, first, second, label, tags)


def _has_labels(table: Table, column: str, tags: bool) -> bool:
    if column not in table.frame.columns:
        return False
    labels = Rows(table, Columns([], column), tags).labels()
    # Scores that are withheld are all -1 or all 0.
    return len(set(labels)) > 1


def _no_label(train: Rows, listed: list[str]) -> frozenset[str]:
    """The keys that mean a missing label, in every file. A label that is listed never does."""
    said = Spelling.of(train.table.frame).na_values
    keys = set(map(label_key, set(train.labels()))).difference(said)
    return label_gaps(keys).difference(map(label_key, listed)).union(said, [""])


def _usable(rows: Rows, no_label: frozenset[str]) -> Rows:
    """Without the rows that have no text or no label."""
    if rows.tags:
        _check_sentences(rows)
        gaps = {"words": np.array([not words for words in rows.inputs()[0]])}
    else:
        blank = [pd.Series(texts, dtype="str").str.strip() == "" for texts in rows.inputs()]
        labels = pd.Series(rows.labels(), dtype="str")
        missing = [label for label in labels.unique() if label_key(label) in no_label]
        spelled = ", ".join(f'"{label}"' for label in missing if label.strip())
        what = f"label (--labels can make one of {spelled})" if spelled else "label"
        gaps = {"text": np.all(blank, axis=0), what: labels.isin(missing).to_numpy()}
    for what, gap in gaps.items():
        if gap.any():
            rows.table.notes.append(
                f"{rows.table.where(int(gap.argmax()))} has no {what}. "
                f"Such rows ({gap.sum():,}) are left out."
            )
    kept = np.flatnonzero(~np.any(list(gaps.values()), axis=0))
    if not len(kept):
        names = " and ".join(f'"{name}"' for name in [*rows.columns.inputs, rows.columns.label])
        raise InputError(f"No row of {rows.table.name} has {names} filled in. Check the columns.")
    return rows.take(kept)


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
            "columns with --first_sequence and --label, or for CoNLL with --columns tags,tokens."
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
