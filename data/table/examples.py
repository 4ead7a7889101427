"""A table's labelled rows: which columns and rows count, their target, and how they are split."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from tuneyard.core.flags import TableFlags
from tuneyard.data.columns import ColumnReader
from tuneyard.data.names import fold, listed
from tuneyard.data.reading import Table
from tuneyard.data.splits import Rule, Split, fold_splits, split_rule, split_table
from tuneyard.data.table import targets as labels
from tuneyard.data.table.encoder import TableEncoder
from tuneyard.data.table.targets import TableTarget
from tuneyard.data.targets import ClassTarget, NumberTargets, check_class_flags
from tuneyard.errors import InputError, did_you_mean

SMALL, FOLDS = 50_000, 5
"""`auto` gives a table of up to so many rows so many folds."""
DROPPED, UNWANTED, WEIGHS = "--drop", "not in --features", "weighs the rows"


@dataclass(frozen=True)
class Examples:
    """The rows of --data that have a target, and a weight above 0."""

    reader: ColumnReader
    names: list[str]
    target: TableTarget | None
    """None for numbers, whose scale is fitted once the rows are split."""
    values: np.ndarray
    weights: np.ndarray | None

    @property
    def classes(self) -> np.ndarray | None:
        return self.values if isinstance(self.target, ClassTarget) else None


def read_examples(table: Table, flags: TableFlags, restored: TableEncoder | None) -> Examples:
    na_values = restored.na_values if restored else ()
    reader = ColumnReader(table, na_values)
    if restored:
        _refuse_conflicts(table, flags, restored)
    names = _target_names(table, flags, restored)
    candidates(table, flags, names)  # A mistyped column is refused before any is read.
    task = restored.task if restored else flags.task or labels.infer_task(reader, names)
    target: TableTarget | None = restored.target if restored else None
    if task == "classification" and len(names) > 1:
        raise InputError(
            "Several targets must be numbers. Name one --target to classify.", flag="target"
        )
    if task == "classification" and not target:
        target = labels.find_classes(reader, names[0])
    check_class_flags(flags, names[0], target)
    reader, values, weights = read_targets(reader, flags, target, names)
    return Examples(reader, names, target, values, weights)


def split_examples(
    rows: Examples, flags: TableFlags, rule: Rule, seed: int, auto: bool
) -> list[Split]:
    """One split, or the folds."""
    classes, target = rows.classes, rows.target
    split = split_table(
        rows.reader.table, flags, rule, seed, classes, flags.val_size, flags.test_size
    )
    untested, rarest, fewest = np.union1d(split.train, split.val), None, np.inf
    if isinstance(target, ClassTarget):
        counts = np.bincount(rows.values[untested], minlength=target.n_outputs)
        rarest, fewest = target.labels[counts.argmin()], counts.min()
    if flags.cv and flags.cv > 1:
        if fewest < flags.cv:
            raise InputError(
                f'The class "{rarest}" has {fewest} rows outside the test rows, too few for '
                f"{flags.cv} folds. Lower --cv, or merge it with another.",
                flag="cv",
            )
        return fold_splits(rule, seed, classes, split, flags.cv)
    if auto and not (flags.cv or flags.val or flags.val_size) and len(untested) <= SMALL:
        with suppress(InputError):  # Too few rows, groups or moments.
            if fewest >= FOLDS:
                return fold_splits(rule, seed, classes, split, FOLDS)
    return [split]


def fit_target(rows: Examples, flags: TableFlags, train: np.ndarray) -> TableTarget:
    """All folds share a number's scale, which is the unit of their loss."""
    target = rows.target or _fit_numbers(rows.names, rows.values[train])
    return target.configured(flags, rows.values[train] if rows.classes is None else rows.classes)


def log_prior(rows: Examples, split: Split) -> list[float] | None:
    """The log of each class's share of the rows that do not test."""
    if not isinstance(rows.target, ClassTarget):
        return None
    known = np.union1d(split.train, split.val)
    weights = None if rows.weights is None else rows.weights[known] / rows.weights[known].mean()
    return rows.target.log_prior(rows.values[known], weights).tolist()


def _fit_numbers(names: list[str], values: np.ndarray) -> NumberTargets:
    for name, column in zip(names, values.T, strict=True):
        if np.ptp(column) == 0:
            raise InputError(
                f'The target "{name}" is {column[0]:g} in every training row, so there is '
                "nothing to learn. Name another with --target, or use more rows.",
                flag="target",
            )
    means, deviations = values.mean(axis=0).tolist(), values.std(axis=0).tolist()
    return NumberTargets(names=names, means=means, deviations=deviations)


def read_targets(
    reader: ColumnReader, flags: TableFlags, target: TableTarget | None, names: list[str]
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


def _read_weights(reader: ColumnReader, flags: TableFlags) -> np.ndarray | None:
    if not flags.sample_weight:
        return None
    column = reader.table.column(flags.sample_weight)
    if reader.kind(column) != "number":
        raise InputError(
            f'--sample_weight needs numbers, and "{column}" has others. Check it.',
            flag="sample_weight",
        )
    weights = reader.numbers(column).values
    if (bad := ~(weights >= 0)).any():
        problem = "negative" if weights[bad.argmax()] < 0 else "missing"
        raise InputError(
            f'{reader.table.where(int(bad.argmax()))}: the weight in "{column}" is {problem}. '
            "Give every row a weight of 0 or more."
        )
    return weights


def _target_names(table: Table, flags: TableFlags, restored: TableEncoder | None) -> list[str]:
    usual = ["y"] if table.arrays and "y" in table.frame else None
    if not (given := flags.target or (restored.target.names if restored else usual)):
        raise InputError(
            f"Name the column of {table.name} to predict with --target. "
            f"{did_you_mean('', table.frame.columns)}",
            flag="target",
        )
    names = list(dict.fromkeys(_resolve(table, given)))
    if wide := set(names) & set(table.arrays):
        raise InputError(
            f'The target "{wide.pop()}" has several values in each row. Save one-hot labels as '
            "y.argmax(axis=1), and several numbers as an array each, named in --target.",
            flag="target",
        )
    return names


def _resolve(table: Table, names: list[str] | None) -> list[str]:
    """The columns that a flag names. A name with commas in it was split, and is rejoined."""
    names = [name for name in names or () if name]
    whole = fold(",".join(names)).replace(" ", "")
    joined = [c for c in table.frame if "," in c and fold(c).replace(" ", "") == whole]
    return joined[:1] or [table.column(name) for name in names]


def candidates(
    table: Table, flags: TableFlags, targets: list[str]
) -> tuple[list[str], dict[str, str]]:
    """The columns that may be features, in the file's order, and why the others may not."""
    wanted, dropped = _resolve(table, flags.features), _resolve(table, flags.drop)
    kind, name = split_rule(flags.split)
    group = [table.column(name)] if name and kind == "group" else []
    if both := [column for column in wanted if column in targets + group]:
        role = "the target" if both[0] in targets else "the group of --split"
        raise InputError(
            f'"{both[0]}" is {role}, so it cannot be in --features. Take it out.', flag="features"
        )
    unwanted = set(table.frame) - set(wanted) if wanted else set()
    reasons = dict.fromkeys(unwanted, UNWANTED)
    reasons |= {column: "derived" for column in table.derived if column not in wanted}
    reasons |= dict.fromkeys(dropped, DROPPED) | dict.fromkeys(group, "groups the split")
    if flags.sample_weight:
        reasons[table.column(flags.sample_weight)] = WEIGHS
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
