"""Rows that were split and tokenised ahead of a search, as `datasets` folders.

    NAME/SIZE/train, NAME/SIZE/val    sealed by NAME/SIZE/tuneyard.json
    NAME/test                         sealed by NAME/test/tuneyard.json

`--data NAME/SIZE` trains from those tokens.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tuneyard.core.flags import SourceFlags, TextFlags
from tuneyard.core.manifest import FORMAT, MANIFEST, read_manifest
from tuneyard.core.s3 import Place, download, place
from tuneyard.core.scratch import passing_folder
from tuneyard.data.reading import Table
from tuneyard.data.splits import split_rule
from tuneyard.data.text.columns import Columns
from tuneyard.data.text.datasets import quiet_datasets
from tuneyard.data.text.examples import Examples, read_examples
from tuneyard.data.text.sources import Rows, Sources
from tuneyard.data.text.task import Sequences, Task, tokens_file
from tuneyard.data.text.tokenise import Request, tokenise
from tuneyard.errors import InputError

KIND = "staged"
TEST = "test"
OWN_COLUMNS = ("input_ids", "attention_mask", "token_type_ids", "labels")
OF_TRAINING = ("class_weight", "threshold", "label_smoothing", "positive", "plain_scores")
SETTLED_FLAGS = (
    *(name for name in SourceFlags.model_fields if name not in ("data", *OF_TRAINING)),
    *("dataset_name", "subset_name", "hub", "first_sequence", "second_sequence", "label", "labels"),
    *("val_first_sequence", "val_second_sequence", "val_label"),
)
"""The flags that choose and split rows. Staging has applied them."""

_REMEDY = "Delete it, and stage it again."
# Arrow's lists count their items in 32 bits, so each chunk must stay below that.
_CHUNK_ROWS = 10_000


@dataclass(frozen=True)
class Staged:
    examples: Examples
    tokens: dict[str, Sequences]
    """By the stems of its sources."""
    tokenizer: str
    """Its `tokenizer_identity`."""


def write_staged(
    folder: Path,
    examples: Examples,
    parts: Mapping[str, Rows],
    request: Request,
    identity: Mapping[str, str],
) -> None:
    """Tokenises the test rows into `folder` itself, or other parts into folders inside it."""
    cached, _ = tokenise(request, {name: rows.inputs() for name, rows in parts.items()})
    tokens = {name: Sequences.read(tokens_file(cached, name)) for name in parts}
    columns = examples.sources.train.columns
    with quiet_datasets() as datasets:
        made = {name: _dataset(examples, rows, tokens[name]) for name, rows in parts.items()}
        (made[TEST] if TEST in made else datasets.DatasetDict(made)).save_to_disk(str(folder))
    about = {"task": examples.kind, "inputs": columns.inputs, "label": columns.label}
    cut = {name: part.too_long for name, part in tokens.items()}
    text = manifest_text(identity, **about, labels=examples.labels, truncated=cut)
    (folder / MANIFEST).write_text(text, encoding="utf-8")


def manifest_text(identity: Mapping[str, str], **about: Any) -> str:
    fields = {"format": FORMAT, "kind": KIND, **identity, **about}
    return json.dumps(fields, indent=2, ensure_ascii=False) + "\n"


def staged_manifest(folder: Place) -> dict[str, Any] | None:
    """None unless the folder was staged, and to its end."""
    if not (folder / MANIFEST).is_file():
        return None
    manifest = read_manifest(folder / MANIFEST, "Delete its folder, and stage it again.")
    return manifest if manifest["kind"] == KIND else None


def _dataset(examples: Examples, rows: Rows, tokens: Sequences) -> Any:
    import datasets

    def lists(values: np.ndarray) -> pa.ChunkedArray:
        ends = np.concatenate([[0], np.cumsum(tokens.lengths)])
        chunks = (ends[at : at + _CHUNK_ROWS + 1] for at in range(0, len(tokens), _CHUNK_ROWS))
        return pa.chunked_array(
            pa.ListArray.from_arrays(edges - edges[0], values[edges[0] : edges[-1]])
            for edges in chunks
        )

    columns = dict(zip(examples.sources.train.columns.inputs, rows.inputs(), strict=True))
    columns["input_ids"] = lists(tokens.ids)
    columns["attention_mask"] = lists(np.ones(len(tokens.ids), np.int8))
    if len(tokens.types):
        columns["token_type_ids"] = lists(tokens.types)
    table = pa.table(columns | {"labels": examples.targets(rows)})
    features = datasets.Features.from_arrow_schema(table.schema)
    if examples.labels:
        features["labels"] = datasets.ClassLabel(names=examples.labels)
    return datasets.Dataset(table, datasets.DatasetInfo(features=features))


def read_staged(flags: TextFlags, restored: Task | None) -> Staged | None:
    """None unless --data names the folder of a staged size."""
    # The name is looked at first, since rights to one object on S3 allow no question about others.
    if not flags.data or not Path(flags.data).name.isdecimal():
        return None
    folder = place(flags.data)
    if (about := staged_manifest(folder)) is None:
        return None
    for name in SETTLED_FLAGS:
        # A search of an earlier format has the default of its day.
        given = getattr(flags, name)
        if given != TextFlags.model_fields[name].default and (name, given) != ("split", "random"):
            raise InputError(f"{folder} holds rows that are split already. Leave out --{name}.")
    test = staged_manifest(folder.parent / TEST)
    if test is None or any(test.get(key) != about.get(key) for key in ("rows", "tokenizer")):
        raise InputError(
            f"The test rows of {folder} are not in {folder.parent / TEST}. Stage them again."
        )
    places = {"train": folder / "train", "val": folder / "val", TEST: folder.parent / TEST}
    try:
        cut = about["truncated"] | test["truncated"]
        parts = [_read_part(where, about, cut[name]) for name, where in places.items()]
    except InputError:
        raise  # Such as S3 not answering, which is an OSError too.
    except (OSError, ValueError, LookupError, pa.ArrowException) as error:
        raise InputError(f"{folder.parent} is damaged ({error}). {_REMEDY}") from error
    (train, val, held), tokens = zip(*parts, strict=True)
    train = replace(train, table=replace(train.table, name=f"{folder.parent.name}/{folder.name}"))
    sources = Sources(train, {"val": val}, held)
    examples = Examples(about["task"], about["labels"], sources, description="as staged")
    if restored and (restored.kind, restored.labels) != (examples.kind, examples.labels):
        raise InputError(f"The model of --restore has other labels than {folder}. Leave it out.")
    return Staged(examples, dict(zip(sources.stems(), tokens, strict=True)), about["tokenizer"])


def _read_part(where: Place, about: Mapping[str, Any], too_long: int) -> tuple[Rows, Sequences]:
    with passing_folder() as copy, quiet_datasets() as datasets:
        if not isinstance(where, Path):
            download(where, Path(copy))
        local = where if isinstance(where, Path) else copy
        table = datasets.load_from_disk(str(local), keep_in_memory=True).with_format("arrow")[:]

    def flat(column: str, dtype: type) -> np.ndarray:
        there = column in table.column_names
        return np.array(pc.list_flatten(table[column]).to_numpy() if there else [], dtype)

    lengths = pc.list_value_length(table["input_ids"]).to_numpy().astype(np.int64)
    ids, types = flat("input_ids", np.int32), flat("token_type_ids", np.int8)
    answers, names = table["labels"].to_numpy(), about["labels"]
    frame = pd.DataFrame({name: table[name].to_pandas() for name in about["inputs"]})
    frame[about["label"]] = np.array(names, object)[answers] if names else answers
    rows = Rows(Table(frame, where.name), Columns(about["inputs"], about["label"]), tags=False)
    return rows, Sequences(ids, lengths, too_long, types)


@dataclass(frozen=True)
class Pool:
    examples: Examples
    """Its training rows are those to draw from, and it has no validation rows."""
    test: Rows
    test_origin: str
    flags: TextFlags
    seed: int
    identity: str
    """A hash of all that decides which rows each size gets. It ignores paths."""
    notes: list[str]

    def draw(self, size: int) -> dict[str, Rows]:
        """That many rows, split 90/10 into `train` and `val`. A larger size holds every smaller."""
        rows = self.examples.sources.train
        if size > len(rows):
            raise InputError(
                f"{size:,} is more than the {len(rows):,} rows that {rows.table.name} has to train "
                f"on (its {len(self.test):,} test rows are {self.test_origin})."
            )
        order = np.random.default_rng([self.seed, 3]).permutation(len(rows))
        drawn = Sources(rows.take(np.sort(order[:size])), {}, self.test)
        split = replace(self.examples, sources=drawn).split(self.flags, self.seed)
        split.check_learnable()
        return {"train": split.sources.train, **split.sources.val}


def read_pool(flags: TextFlags, seed: int) -> Pool:
    whole = read_examples(flags.model_copy(update={"one_label": True}), tags=False)
    if whole.kind == "multilabel":
        raise InputError("A design takes one label for each text. For several, run the text space.")
    train, val, test = whole.sources.train, dict(whole.sources.val), whole.sources.test
    if taken := [name for name in train.columns.inputs if name in OWN_COLUMNS]:
        raise InputError(f'The text column of {train.table.name} is "{taken[0]}". Rename it.')
    origin = "from --test" if flags.test else "the data set's own"
    found = None
    if test is None and val:
        name = next(iter(val))
        test, origin = val.pop(name), f'its split "{name}"'
    elif test is None:
        # Given any test rows, a split holds out one tenth alone.
        cut = replace(whole, sources=Sources(train, {}, train)).split(flags, seed)
        train, test, found = cut.sources.train, cut.sources.val["val"], cut.found
        origin = "a tenth, held out since no --test is given"
    notes = whole.sources.notes()
    if val:
        notes.append(f"Each size validates on a tenth of its own rows, not on: {', '.join(val)}.")
    examples = replace(whole, sources=Sources(train, {}, test))
    rule = flags.split
    if found := found or examples.split(flags, seed).found:  # Every size is split alike.
        flags, notes = flags.model_copy(update={"found_split": found}), found.findings + notes
        rule = "auto" if found.copies and found.rule == "random" else found.rule
    identity = _identity(examples, rule, seed)
    return Pool(examples, test, origin, flags, seed, identity, list(dict.fromkeys(notes)))


def _identity(examples: Examples, split: str, seed: int) -> str:
    train = examples.sources.train
    rule, column = split_rule(split)
    keys = train.cells(train.table.column(column)) if column else None
    facts = [examples.fingerprint(), train.columns.inputs, train.columns.label, rule, keys, seed]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]
