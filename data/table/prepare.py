"""Prepares a table: from the data flags to arrays on disk, a summary and warnings."""

import hashlib
import json
import re
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tuneyard.core.family import Prepared
from tuneyard.core.flags import FoundSplit, TableFlags
from tuneyard.core.frames import is_frame_name
from tuneyard.data.columns import ColumnReader
from tuneyard.data.drift import Columns
from tuneyard.data.leaks import Labelled, choose_split, entity_keys, found_flags, is_telling
from tuneyard.data.names import listed
from tuneyard.data.reading import content_hash, read_table
from tuneyard.data.reference import Reference, keep_val_inputs
from tuneyard.data.scoring import epoch_metrics
from tuneyard.data.splits import Rule, Split, group_parts, split_rule
from tuneyard.data.table import examples
from tuneyard.data.table.encoder import TableEncoder, is_read_as_before
from tuneyard.data.table.features import NATIVE, SCALINGS, Array, Category, Date, Text, as_numbers
from tuneyard.data.table.folds import ALL_ROWS, NEW_ENTITIES, RAW_SAMPLE, fold_folder
from tuneyard.data.table.roles import Roles, describe, fit_roles, read_raws
from tuneyard.data.table.rows import RawRows, RawSplit, write_split
from tuneyard.data.table.warnings import table_warnings
from tuneyard.data.targets import ClassTarget, NumberTargets, Target
from tuneyard.errors import InputError, about_flag

SAMPLE = "sample:weather"
_MOST_COLUMNS, _COLUMNS_PER_SPLIT = 400, 20
_TIMED_ROWS = 1000
_NEW_SHARE = 0.2


def prepare_table(
    flags: TableFlags, seed: int, folder: Path, restore: Path | None = None, auto: bool = False
) -> Prepared:
    """Fills the empty `folder` for `Folds`. With `restore`, its inputs are encoded as they were.

    `auto` adds the inputs that trees take, and gives a small table folds.
    """
    split_rule(flags.split)
    _refuse_combinations(flags, restore)
    restored = TableEncoder.load(restore) if restore else None
    wanted = flags.target or (restored.target.names if restored else [])
    table = read_table(flags.data or SAMPLE, flags, wanted)
    rows = examples.read_examples(table, flags, restored)
    columns, left_out = examples.candidates(table, flags, rows.names)
    reader, notes, rule = rows.reader, table.notes, Rule.given(rows.reader.table, flags)
    splits, found = examples.split_examples(rows, flags, rule, seed, auto), None
    rich = auto and not flags.plain_inputs

    @lru_cache(1)
    def roles_of(split: Split) -> Roles:
        return _roles(reader, columns, split, flags, restored, left_out, rich, len(splits))

    if flags.split == "auto" and not flags.val:
        unused = [name for name, reason in left_out.items() if reason != examples.WEIGHS]
        seen = _labelled(reader, roles_of(splits[0]), rows.values, unused)
        found, rule = choose_split(seen, seed, flags.found_split)
        if rule.column or rule.copies:
            splits = examples.split_examples(rows, flags, rule, seed, auto)
    target = examples.fit_target(rows, flags, splits[-1].train)
    extra = _extra_splits(reader, splits, rule, found, seed) if found and not restored else {}
    about = flags.model_dump(include={"class_weight", "sample_weight"}) | {
        "folds": len(splits),
        "extra": list(extra),
        "by_time": rule.kind == "time",
        "finds_threshold": flags.threshold == "best",
        "weighs_scores": rows.weights is not None and not flags.plain_scores,
        "prior": None if flags.plain_scores else examples.log_prior(rows, splits[0]),
    }
    # The last fold comes last, since the summary speaks of it.
    planned = [(folder / name, *pair) for name, pair in extra.items()]
    planned += [(fold_folder(folder, at), split, rule.keys) for at, split in enumerate(splits)]
    targets = examples.standardised(rows.values, target)
    for home, split, units in planned:
        roles = roles_of(split)
        inputs, na_values = roles.features, reader.na_values
        encoder = TableEncoder(inputs=inputs, target=target, na_values=na_values)
        if isinstance(target, NumberTargets) and not len(split.val) and not flags.val:
            encoder.target = target.floored(rows.values[split.train])
        train = RawRows(roles.raws, rows.values, targets, rows.weights, units, split.train)
        val = {"val": replace(train, positions=split.val)} if len(split.val) else {}
        for name, path in (flags.val or {}).items():
            with about_flag("val"):
                val[name] = _other_file(path, flags, encoder, train, notes)
        test = replace(train, positions=split.test) if len(split.test) else None
        if flags.test and val:
            with about_flag("test"):
                test = _other_file(flags.test, flags, encoder, train, notes)
        raw = RawSplit(encoder, train, val, test)
        write_split(home, raw, [*SCALINGS, *[NATIVE] * auto], about)

    every = extra[ALL_ROWS][0].train if ALL_ROWS in extra else np.union1d(split.train, split.val)
    pooled = {"val": replace(train, positions=np.concatenate([one.val for one in splits]))}
    whole = RawSplit(encoder, replace(train, positions=every), val if flags.val else pooled, None)
    _write_reference(folder, flags, found.rule if found else flags.split, whole)
    if auto:
        timed = np.resize(splits[-1].train, _TIMED_ROWS)
        reader.table.frame.iloc[timed].reset_index(drop=True).to_pickle(folder / RAW_SAMPLE)
    left_out |= roles.left_out
    counts, division = _division(raw, splits, chosen=not flags.cv)
    summary = [
        f"{table.name}: {division}",
        _describe_target(encoder.target, inferred=not flags.task and not restored),
        *describe(encoder.inputs, left_out),
        *dict.fromkeys(notes),
    ]
    return Prepared(
        fingerprint=_fingerprint(flags),
        values_hash=raw.values_hash(),
        is_read_as_before=partial(is_read_as_before, folder),
        rows=counts,
        metrics=epoch_metrics(encoder.target, raw.val, flags.threshold == "best"),
        # The plain loss would prefer the epochs that have learnt least from the weights.
        metric="val_balanced_accuracy" if flags.class_weight else "val_loss",
        summary=summary,
        warnings=[*(found.findings if found else []), *table_warnings(raw, found is not None)],
        settled=({"cv": len(splits), "plain_inputs": not rich} if auto else {})
        | found_flags(found),
        wants_refit=found is not None and rule.kind == "time",
        needs_own_model=encoder.array is not None,
    )


def _write_reference(folder: Path, flags: TableFlags, rule: str, whole: RawSplit) -> None:
    """`whole` has all the rows that train any fold or refit, and all those that validate."""
    encoder, train, val = whole.encoder, whole.train, whole.val.values()

    def trained(at: np.ndarray) -> Columns:
        rows = train.positions[at]
        inputs = encoder.profiled([raw[rows] for raw in train.columns])
        return inputs | encoder.target.profiled(train.values[rows])

    def validated(at: np.ndarray) -> Columns:
        each = (
            [x.columns[column][x.positions] for x in val] for column in range(len(train.columns))
        )
        return encoder.profiled([np.concatenate(parts)[at] for parts in each])

    Reference.fit(flags, rule, train.units[train.positions], trained).save(folder)
    if isinstance(encoder.target, NumberTargets):
        keep_val_inputs(folder, sum(len(one.positions) for one in val), validated)


def _refuse_combinations(flags: TableFlags, restore: Path | None) -> None:
    folds = (flags.cv or 1) > 1
    if folds and (flags.val or flags.val_size):
        other = "--val" if flags.val else "--val_size"
        flag, clash = "cv", f"--cv validates on every row in turn, so it takes no {other}."
    elif folds and restore:
        flag, clash = "cv", "--cv would validate on rows that the weights of --restore have seen."
    elif flags.val and flags.val_size:
        flag, clash = "val", "--val and --val_size both give the validation rows."
    elif flags.test and flags.test_size:
        flag, clash = "test", "--test and --test_size both give the test rows."
    else:
        return
    raise InputError(f"{clash} Leave out one of them.", flag=flag)


def _roles(
    reader: ColumnReader,
    columns: list[str],
    split: Split,
    flags: TableFlags,
    restored: TableEncoder | None,
    left_out: dict[str, str],
    rich: bool,
    folds: int,
) -> Roles:
    if restored:
        used = {reader.table.column(name) for name in restored.features}
        unused = {c: "not in the restored model" for c in columns if c not in used}
        return Roles(restored.inputs, read_raws(reader, restored.inputs), unused)
    roles = fit_roles(reader, columns, split.train, bool(flags.features), rich, folds)
    if not roles.features:
        reasons = "".join(f" {line}." for line in describe([], left_out | roles.left_out))
        raise InputError(
            f"{reader.table.name} has no column to learn from.{reasons} "
            "Name some with --features; for free text, use auto or the text space.",
            flag="features",
        )
    return roles


def _labelled(
    reader: ColumnReader, roles: Roles, targets: np.ndarray, unused: list[str]
) -> Labelled:
    """The rows, as `--split auto` looks at them."""

    def probe(sample: np.ndarray, without: str) -> tuple[Any, np.ndarray]:
        from sklearn.ensemble import ExtraTreesRegressor

        inputs = zip(roles.features, roles.raws, strict=True)
        columns = [as_numbers(raw[sample]) * (one.name != without) for one, raw in inputs]
        matrix = np.column_stack(columns)
        ranks = pd.DataFrame(matrix[:, :: 1 + matrix.shape[1] // _MOST_COLUMNS]).rank().fillna(0)
        width = min(ranks.shape[1], max(_COLUMNS_PER_SPLIT, ranks.shape[1] // 5))
        return ExtraTreesRegressor(12, max_features=width, random_state=0), ranks.to_numpy()

    features = [
        reader.table.column(feature.name)
        for feature in roles.features
        if isinstance(feature, Date)
        or (isinstance(feature, Category) and feature.embedded)
        or (is_telling(feature.name) and not isinstance(feature, Array | Text))
    ]
    uninformative = ("constant", "empty")
    ignored = [name for name, reason in roles.left_out.items() if reason not in uninformative]
    # Rows that share a text may be one case, as those that share an ID may.
    ignored += [f.name for f in roles.features if isinstance(f, Text) and f.name not in features]
    return Labelled(reader, roles.raws, targets, probe, [*ignored, *unused], features)


def _extra_splits(
    reader: ColumnReader, splits: list[Split], rule: Rule, found: FoundSplit, seed: int
) -> dict[str, tuple[Split, np.ndarray]]:
    """The export's own splits, each with the keys of its units. They validate on nothing."""
    last, extra = splits[-1], {}
    every, none = np.union1d(last.train, np.union1d(last.val, last.test)), last.test[:0]
    if rule.kind == "time" and len(last.test):
        extra[ALL_ROWS] = Split(every, none, none, ""), rule.keys
    if found.entity:
        keys = entity_keys(reader, found.entity)
        new = every[group_parts(keys[every], [_NEW_SHARE], seed) == 1]
        train, test = np.setdiff1d(every, new), new
        if rule.kind == "time":
            train, test = np.intersect1d(train, last.train), np.setdiff1d(test, last.train)
        if len(train) > 1 and len(test):
            extra[NEW_ENTITIES] = Split(train, none, test, ""), keys
    return extra


def _division(last: RawSplit, splits: list[Split], chosen: bool) -> tuple[dict[str, int], str]:
    """The rows that train, validate and test: as counts, and in words."""
    train, val = len(last.train.positions), sum(len(rows.positions) for rows in last.val.values())
    test, how = len(last.test.positions) if last.test else 0, splits[0].description
    words = f"{train:,} training, {val:,} validation and {test:,} test rows ({how})"
    if len(splits) > 1:
        train, val = train + val, sum(len(split.val) for split in splits)
        how = re.sub(r"[\d.]+(/[\d.]+)+ ", "", how, count=1)
        words = f"{train:,} rows in {len(splits)} folds, and {test:,} test rows ({how})"
        words += ". Folds were chosen as the table is small; --cv 1 uses one split" * chosen
    return {"train_rows": train, "val_rows": val, "test_rows": test}, words


def _other_file(
    path: str, flags: TableFlags, encoder: TableEncoder, train: RawRows, notes: list[str]
) -> RawRows:
    table, target = read_table(path, flags, encoder.target.names), encoder.target
    # The files of several sets often have one name, in different folders.
    if len(flags.val or ()) > 1 and not is_frame_name(table.name):
        table = replace(table, name=path)
    unscored = flags.plain_scores and path == flags.test
    reader = ColumnReader(table, encoder.na_values)
    reader, values, weights = examples.read_held_out(reader, flags, target, weighs=not unscored)
    if weights is None and train.weights is not None:
        weights = np.full(len(values), train.weights.mean())
    raws, every = read_raws(reader, encoder.inputs), np.arange(len(values))
    notes += table.notes
    return RawRows(raws, values, examples.standardised(values, target), weights, every, every)


def _describe_target(target: Target, inferred: bool) -> str:
    what: str = target.task
    if isinstance(target, ClassTarget):
        what = f"{len(target.labels):,} classes: {listed(list(map(str, target.labels)), 10)}"
        if len(target.labels) == 2:
            what += f"; {target.labels[target.positive]} is positive"
        if inferred and type(target.labels[0]) is int and len(target.labels) > 2:
            what += "; for a number, add --task regression"
    return f"Target: {', '.join(target.names)} ({what})"


def _fingerprint(flags: TableFlags) -> str:
    """A hash of the files' bytes."""
    val = {name: content_hash(path) for name, path in (flags.val or {}).items()}
    hashes = [content_hash(flags.data or SAMPLE), val, flags.test and content_hash(flags.test)]
    return hashlib.sha256(json.dumps(hashes).encode()).hexdigest()
