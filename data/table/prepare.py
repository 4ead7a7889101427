"""Prepares a table: from the data flags to arrays on disk, a summary and warnings."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from tuneyard.core.family import Prepared
from tuneyard.core.flags import TableFlags
from tuneyard.data.cells import fold, listed
from tuneyard.data.columns import ColumnReader
from tuneyard.data.metrics import merge_sets
from tuneyard.data.reading import Table, content_hash, read_table
from tuneyard.data.reading.layout import JOINED
from tuneyard.data.reading.source import ACCENTS, Format2Note
from tuneyard.data.reading.summaries import SKIPPED
from tuneyard.data.splits import Split, split_rule, split_table
from tuneyard.data.table import targets as labels
from tuneyard.data.table.encoder import RawRows, TableEncoder, write_arrays
from tuneyard.data.table.features import Category, Roles, describe, fit_roles, read_raws
from tuneyard.data.table.targets import ClassTarget, NumberTargets, Target
from tuneyard.errors import InputError, did_you_mean

SAMPLE = "sample:weather"
_DROPPED, _UNWANTED = "--drop", "not in --features"


def prepare_table(
    flags: TableFlags, seed: int, folder: Path, restore: Path | None = None
) -> Prepared:
    """Fills the empty `folder` for `TableData`. With `restore`, its encoder is used as it is."""
    split_rule(flags.split)
    restored = TableEncoder.load(restore) if restore else None
    wanted = flags.target or (restored.target.names if restored else [])
    table = read_table(flags.data or SAMPLE, flags, wanted)
    encoder, rows, split, left_out = _learn(table, flags, seed, restored)
    notes = table.notes
    train = replace(rows, positions=split.train)
    val = {
        name: _other_file(path, flags, encoder, notes) for name, path in (flags.val or {}).items()
    }
    val = val or {"val": replace(rows, positions=split.val)}
    test = replace(rows, positions=split.test) if len(split.test) else None
    if flags.test:
        test = _other_file(flags.test, flags, encoder, notes)
    write_arrays(folder, encoder, train, val, test)

    held = {f'"{name}" validation' if len(val) > 1 else "validation": val[name] for name in val}
    counts = {
        "train_rows": len(train.positions),
        "val_rows": sum(len(part.positions) for part in val.values()),
        "test_rows": len(test.positions) if test else 0,
    }
    summary = [
        "{}: {:,} training, {:,} validation and {:,} test rows ({})".format(
            table.name, *counts.values(), split.description
        ),
        _describe_target(encoder.target, inferred=not flags.task and not restored),
        *describe(encoder.inputs, left_out),
        *dict.fromkeys(notes),
    ]
    trained = ["loss", "mean_accuracy"] if encoder.task == "classification" else ["loss"]
    validated = merge_sets(dict.fromkeys(val, dict.fromkeys(encoder.target.metrics, 0.0)))
    return Prepared(
        fingerprint=_fingerprint(flags, notes, encoder.target, left_out),
        rows=counts,
        metrics=[*trained, *validated],
        metric="val_loss",
        summary=summary,
        warnings=_warnings(encoder, train, held | ({"test": test} if test else {})),
    )


def _learn(
    table: Table, flags: TableFlags, seed: int, restored: TableEncoder | None
) -> tuple[TableEncoder, RawRows, Split, dict[str, str]]:
    """Reads the targets, splits the rows that have them, and fits on the training rows."""
    na_values = restored.na_values if restored else ()
    reader = ColumnReader(table, na_values)
    if restored:
        _refuse_conflicts(table, flags, restored)
    names = _target_names(table, flags.target or (restored.target.names if restored else None))
    columns, left_out = _candidates(table, flags, names)
    task = restored.task if restored else flags.task or labels.infer_task(reader, names)
    target: Target | None = restored.target if restored else None
    if task == "classification" and len(names) > 1:
        raise InputError("Several targets must be numbers. Name one --target to classify.")
    if task == "classification" and not target:
        target = labels.find_classes(reader, names[0])
    values = _read_targets(reader, target, names)
    if len(kept := labels.labelled_rows(table, values)) < len(values):
        reader, values = ColumnReader(table.take(kept), na_values), values[kept]
    split = split_table(reader.table, flags, seed, values if values.ndim == 1 else None)
    target = target or _fit_numbers(names, values[split.train])
    if restored:
        roles = Roles(restored.inputs, read_raws(reader, restored.inputs))
        used = {table.column(name) for name in restored.features}
        roles.left_out = {c: "not in the restored model" for c in columns if c not in used}
    else:
        roles = fit_roles(reader, columns, split.train, named=bool(flags.features))
    left_out |= roles.left_out
    if not roles.features:
        reasons = "".join(f" {line}." for line in describe([], left_out))
        raise InputError(
            f"{table.name} has no column to learn from.{reasons} "
            "Name some with --features; for free text, use the text space."
        )
    encoder = restored or TableEncoder(
        inputs=roles.features, target=target, na_values=reader.na_values
    )
    return encoder, _raw_rows(roles.raws, values, target, np.arange(len(values))), split, left_out


def _other_file(path: str, flags: TableFlags, encoder: TableEncoder, notes: list[str]) -> RawRows:
    table = read_table(path, flags, encoder.target.names)
    if len(flags.val or ()) > 1:  # Their files often have one name, in different folders.
        table = replace(table, name=path)
    reader = ColumnReader(table, encoder.na_values)
    values = _read_targets(reader, encoder.target, encoder.target.names)
    kept = labels.labelled_rows(table, values)
    rows = _raw_rows(read_raws(reader, encoder.inputs), values, encoder.target, kept)
    notes += table.notes
    return rows


def _read_targets(reader: ColumnReader, target: Target | None, names: list[str]) -> np.ndarray:
    if isinstance(target, ClassTarget):
        return labels.read_classes(reader, target)
    return labels.read_numbers(reader, names)


def _raw_rows(
    columns: list[np.ndarray], values: np.ndarray, target: Target, positions: np.ndarray
) -> RawRows:
    standardised = target.standardise(values) if isinstance(target, NumberTargets) else values
    return RawRows(columns, standardised, positions)


def _fit_numbers(names: list[str], values: np.ndarray) -> NumberTargets:
    for name, column in zip(names, values.T, strict=True):
        if np.ptp(column) == 0:
            raise InputError(
                f'The target "{name}" is {column[0]:g} in every training row, so there is '
                "nothing to learn. Name another with --target, or use more rows."
            )
    return NumberTargets.fit(names, values)


def _target_names(table: Table, given: list[str] | None) -> list[str]:
    if not given:
        raise InputError(
            f"Name the column of {table.name} to predict with --target. "
            f"{did_you_mean('', table.frame.columns)}"
        )
    return list(dict.fromkeys(_resolve(table, given)))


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


_LEAK_ROWS = 20_000
"""About how many rows are checked for a feature that leaks the target."""
_BINS = 256


def _warnings(encoder: TableEncoder, train: RawRows, held: Mapping[str, RawRows]) -> list[str]:
    """`held` has the validation and test rows, keyed by what messages call them."""
    return [
        *_leaks(encoder, train),
        *_duplicates(train, held),
        *_unseen_categories(encoder, held),
        *_rare_classes(encoder, train, held),
    ]


def _leaks(encoder: TableEncoder, train: RawRows) -> list[str]:
    rows = train.positions[:: max(1, len(train.positions) // _LEAK_ROWS)]
    if len(rows) < 30:
        return []
    targets = train.targets[rows].reshape(len(rows), -1)
    is_class = isinstance(encoder.target, ClassTarget)
    warnings = []
    for feature, column in zip(encoder.inputs, train.columns, strict=True):
        values, is_category = column[rows], isinstance(feature, Category)
        groups = values if is_category else _bins(values)
        if np.count_nonzero(np.bincount(groups)) > len(rows) / 5:
            continue
        for name, target in zip(encoder.target.names, targets.T, strict=True):
            if is_class:
                leaks = _explained_classes(groups, target) > 0.97
            else:
                leaks = _explained_variance(groups, target) > 0.995
                leaks = leaks or (not is_category and _correlation(values, target) > 0.998)
            if leaks:
                warnings.append(
                    f'"{feature.name}" alone all but gives "{name}" away. If it is not known when '
                    "you predict, add it to --drop."
                )
    return warnings


def _bins(values: np.ndarray) -> np.ndarray:
    """Bins of about equal size. A common value, such as 0 or NaN, has one to itself."""
    steps = np.sort(values)[:: max(12, len(values) // _BINS)]
    edges, repeats = np.unique(steps, return_counts=True)
    return edges.searchsorted(values, "right") + edges[repeats > 1].searchsorted(values)


def _explained_classes(groups: np.ndarray, classes: np.ndarray) -> float:
    """The share of the majority guess's errors that knowing the group removes."""
    width = int(classes.max()) + 1
    pairs, counts = np.unique(groups.astype(np.int64) * width + classes, return_counts=True)
    right = np.zeros(groups.max() + 1, dtype=np.int64)
    np.maximum.at(right, pairs // width, counts)
    errors = len(classes) - np.bincount(classes).max()
    return float(1 - (len(classes) - right.sum()) / errors) if errors >= 10 else 0.0


def _explained_variance(groups: np.ndarray, target: np.ndarray) -> float:
    means = np.bincount(groups, target) / np.bincount(groups).clip(1)
    return float(1 - np.var(target - means[groups]) / np.var(target)) if np.ptp(target) else 0.0


def _correlation(values: np.ndarray, target: np.ndarray) -> float:
    known = ~np.isnan(values)
    if known.mean() < 0.5:
        return 0.0
    with np.errstate(all="ignore"):
        return abs(float(np.corrcoef(values[known], target[known])[0, 1]))


def _duplicates(train: RawRows, held: Mapping[str, RawRows]) -> list[str]:
    known = np.sort(_row_hashes(train))
    warnings = []
    for what, rows in held.items():
        hashes = _row_hashes(rows)
        found = known[known.searchsorted(hashes).clip(max=len(known) - 1)]
        if count := int((found == hashes).sum()):
            warnings.append(
                f"{count:,} of the {len(hashes):,} {what} rows repeat a training row, which "
                "flatters their score. If they are copies, remove them or use --split group:COL."
            )
    return warnings


def _row_hashes(rows: RawRows) -> np.ndarray:
    hashes = np.zeros(len(rows.positions), dtype=np.uint64)
    for column in [*rows.columns, *rows.targets.reshape(len(rows.targets), -1).T]:
        values = column[rows.positions].astype(np.float64)
        hashes ^= np.where(np.isnan(values), np.inf, values).view(np.uint64)
        hashes ^= hashes >> np.uint64(32)
        hashes *= np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(29)
    return hashes


def _unseen_categories(encoder: TableEncoder, held: Mapping[str, RawRows]) -> list[str]:
    return [
        f'Most {what} rows have a "{feature.name}" that is rare or absent in the training rows.'
        for what, rows in held.items()
        for feature, column in zip(encoder.inputs, rows.columns, strict=True)
        if isinstance(feature, Category) and (column[rows.positions] == 0).mean() > 0.5
    ]


def _rare_classes(encoder: TableEncoder, train: RawRows, held: Mapping[str, RawRows]) -> list[str]:
    if not isinstance(encoder.target, ClassTarget):
        return []
    warnings = [
        f"The {what} rows all have one class, so their scores say little."
        for what, rows in held.items()
        if np.ptp(rows.targets[rows.positions]) == 0
    ]
    counts = np.bincount(train.targets[train.positions], minlength=encoder.n_outputs)
    if rare := [f"{encoder.target.labels[i]} ({counts[i]})" for i in np.flatnonzero(counts < 5)]:
        warnings.append(f"Some classes have too few training rows to learn: {listed(rare, 10)}.")
    return warnings
