"""From the data flags to arrays on disk, with every check on the way."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from tuneyard.data.cells.kinds import ColumnReader
from tuneyard.data.cells.names import fold, listed
from tuneyard.data.metrics import merge_sets
from tuneyard.data.reading import Table, content_hash, read_table
from tuneyard.data.splits import Split, split_rule, split_table
from tuneyard.data.table import labels
from tuneyard.data.table.arrays import RawRows, write_arrays
from tuneyard.data.table.checks import data_warnings
from tuneyard.data.table.encoder import TableEncoder
from tuneyard.data.table.roles import Roles, describe, fit_roles, read_raws
from tuneyard.data.table.targets import ClassTarget, NumberTargets, Target
from tuneyard.errors import InputError, did_you_mean
from tuneyard.flags import TableFlags
from tuneyard.hooks import Prepared

SAMPLE = "sample:weather"


def prepare_table(
    flags: TableFlags, seed: int, folder: Path, restore: Path | None = None
) -> Prepared:
    """Fills the empty `folder` for `TableData`. With `restore`, its encoder is used as it is."""
    split_rule(flags.split)
    restored = TableEncoder.load(restore) if restore else None
    fingerprint = _fingerprint(flags)
    table = read_table(flags.data or SAMPLE, flags)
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
        fingerprint=fingerprint,
        rows=counts,
        metrics=[*trained, *validated],
        metric="val_loss",
        summary=summary,
        warnings=data_warnings(encoder, train, held | ({"test": test} if test else {})),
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
    table = read_table(path, flags)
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
    """The columns that a flag names. One name that holds commas arrives in pieces."""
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
    reasons = dict.fromkeys(unwanted, "not in --features")
    reasons |= {column: "derived" for column in table.derived if column not in wanted}
    reasons |= dict.fromkeys(dropped, "--drop") | dict.fromkeys(group, "groups the split")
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


def _fingerprint(flags: TableFlags) -> str:
    val = {name: content_hash(path) for name, path in (flags.val or {}).items()}
    hashes = [content_hash(flags.data or SAMPLE), val, flags.test and content_hash(flags.test)]
    return hashlib.sha256(json.dumps(hashes).encode()).hexdigest()
