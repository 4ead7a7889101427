"""Prepares a table: from the data flags to arrays on disk, a summary and warnings."""

import hashlib
import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from tuneyard.core.family import Prepared
from tuneyard.core.flags import TableFlags
from tuneyard.data.columns import ColumnReader
from tuneyard.data.labels import check_class_flags, positive_class
from tuneyard.data.leaks import choose_split, found_flags
from tuneyard.data.metrics import merge_sets
from tuneyard.data.names import fold, listed
from tuneyard.data.reading import Table, content_hash, read_table
from tuneyard.data.reading.layout import JOINED
from tuneyard.data.reading.source import ACCENTS, Format2Note
from tuneyard.data.reading.summaries import SKIPPED
from tuneyard.data.splits import Rule, Split, fold_splits, split_rule, split_table
from tuneyard.data.table import targets as labels
from tuneyard.data.table.encoder import TableEncoder
from tuneyard.data.table.features import NATIVE, SCALINGS
from tuneyard.data.table.folds import fold_folder
from tuneyard.data.table.leaks import extra_splits, labelled
from tuneyard.data.table.roles import Roles, describe, fit_roles, read_raws
from tuneyard.data.table.rows import RawRows, RawSplit, write_split
from tuneyard.data.table.targets import ClassTarget, NumberTargets, Target
from tuneyard.data.table.warnings import table_warnings
from tuneyard.errors import InputError, did_you_mean

SAMPLE = "sample:weather"
SMALL, FOLDS = 50_000, 5
"""`auto` gives a table of up to so many rows so many folds."""
_DROPPED, _UNWANTED, _WEIGHS = "--drop", "not in --features", "weighs the rows"


def prepare_table(
    flags: TableFlags, seed: int, folder: Path, restore: Path | None = None, auto: bool = False
) -> Prepared:
    """Fills the empty `folder` for `Folds`. With `restore`, its encoder is used as it is.

    `auto` adds the inputs that trees take, and gives a small table folds.
    """
    split_rule(flags.split)
    _refuse_combinations(flags, restore)
    restored = TableEncoder.load(restore) if restore else None
    wanted = flags.target or (restored.target.names if restored else [])
    table = read_table(flags.data or SAMPLE, flags, wanted)
    rows = _read_rows(table, flags, restored)
    columns, left_out = _candidates(table, flags, rows.names)
    reader, notes, rule = rows.reader, table.notes, Rule.given(rows.reader.table, flags)
    splits, found = _splits(rows, flags, rule, seed, auto), None

    @lru_cache(1)
    def roles_of(split: Split) -> Roles:
        return _roles(reader, columns, split, flags, restored, left_out)

    if flags.split == "auto" and not flags.val:
        unused = [name for name, reason in left_out.items() if reason != _WEIGHS]
        seen = labelled(reader, roles_of(splits[0]), rows.values, unused)
        found, rule = choose_split(seen, seed, flags.found_split)
        if rule.column or rule.copies:
            splits = _splits(rows, flags, rule, seed, auto)
    target = _target(rows, flags, splits[-1].train)
    extra = extra_splits(reader, splits, rule, found, seed) if found and not restored else {}
    about = flags.model_dump(include={"class_weight", "sample_weight"}) | {
        "folds": len(splits),
        "extra": list(extra),
        "by_time": rule.kind == "time",
        "finds_threshold": flags.threshold == "best",
        "weighs_scores": rows.weights is not None and not flags.plain_scores,
        "prior": None if flags.plain_scores else _prior(rows, splits[0]),
    }
    # The last fold comes last, since the summary speaks of it.
    planned = [(folder / name, *pair) for name, pair in extra.items()]
    planned += [(fold_folder(folder, at), split, rule.keys) for at, split in enumerate(splits)]
    for home, split, units in planned:
        roles = roles_of(split)
        inputs, na_values = roles.features, reader.na_values
        encoder = TableEncoder(inputs=inputs, target=target, na_values=na_values)
        if isinstance(target, NumberTargets) and not len(split.val) and not flags.val:
            encoder.target = target.floored(rows.values[split.train])
        train = _raw_rows(roles.raws, rows.values, target, rows.weights, units, split.train)
        val = {"val": replace(train, positions=split.val)} if len(split.val) else {}
        val |= {
            n: _other_file(p, flags, encoder, train, notes) for n, p in (flags.val or {}).items()
        }
        test = replace(train, positions=split.test) if len(split.test) else None
        if flags.test and val:
            test = _other_file(flags.test, flags, encoder, train, notes)
        raw = RawSplit(encoder, train, val, test)
        write_split(home, raw, [*SCALINGS, *[NATIVE] * auto], about)

    left_out |= roles.left_out
    counts, division = _division(raw, splits, chosen=not flags.cv)
    summary = [
        f"{table.name}: {division}",
        _describe_target(encoder.target, inferred=not flags.task and not restored),
        *describe(encoder.inputs, left_out),
        *dict.fromkeys(notes),
    ]
    trained = ["loss", "mean_accuracy"] if encoder.task == "classification" else ["loss"]
    validated = merge_sets(dict.fromkeys(raw.val, dict.fromkeys(encoder.target.metrics, 0.0)))
    return Prepared(
        fingerprint=_fingerprint(flags, notes, encoder.target, left_out),
        rows=counts,
        metrics=[*trained, *validated, *["threshold"] * (flags.threshold == "best")],
        # The plain loss would prefer the epochs that have learnt least from the weights.
        metric="val_balanced_accuracy" if flags.class_weight else "val_loss",
        summary=summary,
        warnings=[*(found.findings if found else []), *table_warnings(raw, found is not None)],
        settled=({"cv": len(splits)} if auto else {}) | found_flags(found),
        wants_refit=found is not None and rule.kind == "time",
        needs_own_model=encoder.array is not None,
    )


def _refuse_combinations(flags: TableFlags, restore: Path | None) -> None:
    folds = (flags.cv or 1) > 1
    clashes = {
        "--cv validates on every row in turn, so it takes no --val.": folds and flags.val,
        "--cv validates on every row in turn, so it takes no --val_size.": folds and flags.val_size,
        "--cv would validate on rows that the weights of --restore have seen.": folds and restore,
        "--val and --val_size both give the validation rows.": flags.val and flags.val_size,
        "--test and --test_size both give the test rows.": flags.test and flags.test_size,
    }
    for clash in filter(clashes.get, clashes):
        raise InputError(f"{clash} Leave out one of them.")


@dataclass(frozen=True)
class _Labelled:
    """The rows of --data that have a target, and a weight above 0."""

    reader: ColumnReader
    names: list[str]
    target: Target | None
    """None for numbers, whose scale is fitted once the rows are split."""
    values: np.ndarray
    weights: np.ndarray | None

    @property
    def classes(self) -> np.ndarray | None:
        return self.values if isinstance(self.target, ClassTarget) else None


def _read_rows(table: Table, flags: TableFlags, restored: TableEncoder | None) -> _Labelled:
    na_values = restored.na_values if restored else ()
    reader = ColumnReader(table, na_values)
    if restored:
        _refuse_conflicts(table, flags, restored)
    names = _target_names(table, flags, restored)
    _candidates(table, flags, names)  # A mistyped column is refused before any is read.
    task = restored.task if restored else flags.task or labels.infer_task(reader, names)
    target: Target | None = restored.target if restored else None
    if task == "classification" and len(names) > 1:
        raise InputError("Several targets must be numbers. Name one --target to classify.")
    if task == "classification" and not target:
        target = labels.find_classes(reader, names[0])
    n_classes = len(target.labels) if isinstance(target, ClassTarget) else 0
    check_class_flags(flags, names[0], "classes", n_classes)
    reader, values, weights = _read_targets(reader, flags, target, names)
    return _Labelled(reader, names, target, values, weights)


def _splits(rows: _Labelled, flags: TableFlags, rule: Rule, seed: int, auto: bool) -> list[Split]:
    """One split, or the folds."""
    classes, target = rows.classes, rows.target
    split = split_table(
        rows.reader.table, flags, rule, seed, classes, flags.val_size, flags.test_size
    )
    untested = np.union1d(split.train, split.val)
    is_class = isinstance(target, ClassTarget)
    counts = (
        np.bincount(rows.values[untested], minlength=target.n_outputs)
        if target and is_class
        else None
    )
    if flags.cv and flags.cv > 1:
        if isinstance(target, ClassTarget) and counts is not None and counts.min() < flags.cv:
            raise InputError(
                f'The class "{target.labels[counts.argmin()]}" has {counts.min()} rows outside the '
                f"test rows, too few for {flags.cv} folds. Lower --cv, or merge it with another."
            )
        return fold_splits(rule, seed, classes, split, flags.cv)
    if auto and not (flags.cv or flags.val or flags.val_size) and len(untested) <= SMALL:
        with suppress(InputError):  # Too few rows, groups or moments.
            if counts is None or counts.min() >= FOLDS:
                return fold_splits(rule, seed, classes, split, FOLDS)
    return [split]


def _target(rows: _Labelled, flags: TableFlags, train: np.ndarray) -> Target:
    """All folds share a number's scale, which is the unit of their loss."""
    target = rows.target or _fit_numbers(rows.names, rows.values[train])
    if isinstance(target, NumberTargets):
        return target if flags.plain_scores else target.floored(rows.values[train])
    threshold = None if flags.threshold == "best" else flags.threshold or target.threshold
    # A restored model's threshold is about its own positive class.
    keeps = target.threshold and not (flags.threshold or flags.positive)
    positive = target.positive if keeps else positive_class(target.labels, rows.values, flags)
    return ClassTarget(
        names=target.names, labels=target.labels, positive=positive, threshold=threshold
    )


def _prior(rows: _Labelled, split: Split) -> list[float] | None:
    """The log of each class's share of the rows that do not test."""
    if not isinstance(rows.target, ClassTarget):
        return None
    known = np.union1d(split.train, split.val)
    weights = None if rows.weights is None else rows.weights[known] / rows.weights[known].mean()
    counts = np.bincount(rows.values[known], weights, rows.target.n_outputs).clip(0.5)
    return np.log(counts / counts.sum()).tolist()


def _roles(
    reader: ColumnReader,
    columns: list[str],
    split: Split,
    flags: TableFlags,
    restored: TableEncoder | None,
    left_out: dict[str, str],
) -> Roles:
    if restored:
        used = {reader.table.column(name) for name in restored.features}
        unused = {c: "not in the restored model" for c in columns if c not in used}
        return Roles(restored.inputs, read_raws(reader, restored.inputs), unused)
    roles = fit_roles(reader, columns, split.train, named=bool(flags.features))
    if not roles.features:
        reasons = "".join(f" {line}." for line in describe([], left_out | roles.left_out))
        raise InputError(
            f"{reader.table.name} has no column to learn from.{reasons} "
            "Name some with --features; for free text, use the text space."
        )
    return roles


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
    if len(flags.val or ()) > 1:  # Their files often have one name, in different folders.
        table = replace(table, name=path)
    unscored = flags.plain_scores and path == flags.test
    if train.weights is not None and (
        unscored or fold(flags.sample_weight or "") not in map(fold, table.frame)
    ):
        table.notes.append(f"The rows of {table.name} all weigh the same.")
        flags = flags.model_copy(update={"sample_weight": None})
    reader, values, weights = _read_targets(
        ColumnReader(table, encoder.na_values), flags, target, target.names
    )
    if weights is None and train.weights is not None:
        weights = np.full(len(values), train.weights.mean())
    every = np.arange(len(values))
    rows = _raw_rows(read_raws(reader, encoder.inputs), values, target, weights, every, every)
    notes += table.notes
    return rows


def _read_weights(reader: ColumnReader, flags: TableFlags) -> np.ndarray | None:
    if not flags.sample_weight:
        return None
    column = reader.table.column(flags.sample_weight)
    if reader.kind(column) != "number":
        raise InputError(f'--sample_weight needs numbers, and "{column}" has others. Check it.')
    weights = reader.numbers(column).values
    if (bad := ~(weights >= 0)).any():
        problem = "negative" if weights[bad.argmax()] < 0 else "missing"
        raise InputError(
            f'{reader.table.where(int(bad.argmax()))}: the weight in "{column}" is {problem}. '
            "Give every row a weight of 0 or more."
        )
    return weights


def _read_targets(
    reader: ColumnReader, flags: TableFlags, target: Target | None, names: list[str]
) -> tuple[ColumnReader, np.ndarray, np.ndarray | None]:
    """A reader of the rows that have a target and a weight above 0, and those two."""
    if isinstance(target, ClassTarget):
        values = labels.read_classes(reader, target)
    else:
        values = labels.read_numbers(reader, names)
    if len(kept := labels.labelled_rows(reader.table, values)) < len(values):
        reader, values = ColumnReader(reader.table.take(kept), reader.na_values), values[kept]
    weights = _read_weights(reader, flags)
    if weights is None or weights.all() or flags.plain_scores:
        return reader, values, weights
    if not len(kept := np.flatnonzero(weights)):
        raise InputError(
            f'Every row of {reader.table.name} has 0 in "{flags.sample_weight}". Check it.'
        )
    reader.table.note(np.flatnonzero(weights == 0), "dropped, weight 0")
    return ColumnReader(reader.table.take(kept), reader.na_values), values[kept], weights[kept]


def _raw_rows(
    columns: list[np.ndarray],
    values: np.ndarray,
    target: Target,
    weights: np.ndarray | None,
    units: np.ndarray,
    positions: np.ndarray,
) -> RawRows:
    standardised = target.standardise(values) if isinstance(target, NumberTargets) else values
    return RawRows(columns, values, standardised, weights, units, positions)


def _fit_numbers(names: list[str], values: np.ndarray) -> NumberTargets:
    for name, column in zip(names, values.T, strict=True):
        if np.ptp(column) == 0:
            raise InputError(
                f'The target "{name}" is {column[0]:g} in every training row, so there is '
                "nothing to learn. Name another with --target, or use more rows."
            )
    return NumberTargets.fit(names, values)


def _target_names(table: Table, flags: TableFlags, restored: TableEncoder | None) -> list[str]:
    usual = ["y"] if table.arrays and "y" in table.frame else None
    if not (given := flags.target or (restored.target.names if restored else usual)):
        raise InputError(
            f"Name the column of {table.name} to predict with --target. "
            f"{did_you_mean('', table.frame.columns)}"
        )
    names = list(dict.fromkeys(_resolve(table, given)))
    if wide := set(names) & set(table.arrays):
        raise InputError(
            f'The target "{wide.pop()}" has several values in each row. Save one-hot labels as '
            "y.argmax(axis=1), and several numbers as an array each, named in --target."
        )
    return names


def _resolve(table: Table, names: list[str] | None) -> list[str]:
    """The columns that a flag names. A name with commas in it was split, and is rejoined."""
    names = [name for name in names or () if name]
    whole = fold(",".join(names)).replace(" ", "")
    joined = [c for c in table.frame if "," in c and fold(c).replace(" ", "") == whole]
    return joined[:1] or [table.column(name) for name in names]


def _candidates(
    table: Table, flags: TableFlags, targets: list[str]
) -> tuple[list[str], dict[str, str]]:
    """The columns that may be features, in the file's order, and why the others may not."""
    wanted, dropped = _resolve(table, flags.features), _resolve(table, flags.drop)
    kind, name = split_rule(flags.split)
    group = [table.column(name)] if name and kind == "group" else []
    if both := [column for column in wanted if column in targets + group]:
        role = "the target" if both[0] in targets else "the group of --split"
        raise InputError(f'"{both[0]}" is {role}, so it cannot be in --features. Take it out.')
    unwanted = set(table.frame) - set(wanted) if wanted else set()
    reasons = dict.fromkeys(unwanted, _UNWANTED)
    reasons |= {column: "derived" for column in table.derived if column not in wanted}
    reasons |= dict.fromkeys(dropped, _DROPPED) | dict.fromkeys(group, "groups the split")
    if flags.sample_weight:
        reasons[table.column(flags.sample_weight)] = _WEIGHS
    others = [column for column in table.frame if column not in targets]
    return [c for c in others if c not in reasons], {c: reasons[c] for c in others if c in reasons}


def _refuse_conflicts(table: Table, flags: TableFlags, restored: TableEncoder) -> None:
    def refuse(given: str, saved: str) -> None:
        raise InputError(
            f"{given} conflicts with --restore, whose model {saved}. "
            "Leave it out, or start without --restore."
        )

    features = [table.column(name) for name in restored.features]
    if flags.task and flags.task != restored.task:
        refuse(f"--task {flags.task}", f"does {restored.task}")
    targets = restored.target.names
    if flags.target and list(map(fold, _resolve(table, flags.target))) != list(map(fold, targets)):
        refuse(f"--target {','.join(flags.target)}", f"predicts {listed(targets)}")
    # The flags of the first search may have named columns that it then left out.
    if flags.features and set(features) - set(_resolve(table, flags.features)):
        refuse(f"--features {','.join(flags.features)}", f"learns from {listed(features)}")
    if needed := [column for column in _resolve(table, flags.drop) if column in features]:
        refuse(f"--drop {needed[0]}", "learns from it")
    kind, name = split_rule(flags.split)
    if name and kind == "group" and table.column(name) in features:
        refuse(f"--split {flags.split}", f'learns from "{name}"')


def _describe_target(target: Target, inferred: bool) -> str:
    what: str = target.task
    if isinstance(target, ClassTarget):
        what = f"{len(target.labels):,} classes: {listed(list(map(str, target.labels)), 10)}"
        if len(target.labels) == 2:
            what += f"; {target.labels[target.positive]} is positive"
        if inferred and type(target.labels[0]) is int and len(target.labels) > 2:
            what += "; for a number, add --task regression"
    return f"Target: {', '.join(target.names)} ({what})"


def _fingerprint(
    flags: TableFlags, notes: list[str], target: Target, left_out: dict[str, str]
) -> str:
    """The files' hash, with "-2" if format 1 read them otherwise, which stops its searches."""
    val = {name: content_hash(path) for name, path in (flags.val or {}).items()}
    hashes = [content_hash(flags.data or SAMPLE), val, flags.test and content_hash(flags.test)]
    unused = {name for name, reason in left_out.items() if reason in (_DROPPED, _UNWANTED)}
    if not isinstance(target, ClassTarget) or str(target.labels).isascii():
        unused.add(ACCENTS)
    changes = [note for note in notes if isinstance(note, Format2Note)]
    differs = any(note.columns is None or note.columns - unused for note in changes)
    # Skipped rows show in the row counts, which a resume compares, unless the rows are sampled.
    differs |= bool(flags.dataset_size) and any(SKIPPED in n or JOINED in n for n in notes)
    return hashlib.sha256(json.dumps(hashes).encode()).hexdigest() + ("-2" if differs else "")
