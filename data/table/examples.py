"""A table's labelled rows: which columns and rows count, their target, and how they are split."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from tuneyard.core.flags import TableFlags
from tuneyard.data.columns import ColumnReader
from tuneyard.data.labels import clean_labels
from tuneyard.data.names import are_integers, distinct_names, fold, label_key, listed, rejoined
from tuneyard.data.numbers import looks_like_number
from tuneyard.data.reading import Table
from tuneyard.data.reading.source import CLASSES
from tuneyard.data.splits import Rule, Split, fold_splits, split_rule, split_table
from tuneyard.data.table.encoder import TableEncoder
from tuneyard.data.targets import ClassTarget, NumberTargets, TableTarget, check_class_flags
from tuneyard.errors import InputError, about_flag, did_you_mean

SMALL, FOLDS = 50_000, 5
"""`auto` gives a table of up to so many rows so many folds."""
DROPPED, UNWANTED, WEIGHS = "--drop", "not in --features", "weighs the rows"
_FEW_CLASSES = 10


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
    with about_flag("target"):
        names = _target_names(table, flags, restored)
        candidates(table, flags, names)  # A mistyped column is refused before any is read.
        task = restored.task if restored else flags.task or _infer_task(reader, names)
        target: TableTarget | None = restored.target if restored else None
        if task == "classification" and len(names) > 1:
            raise InputError("Several targets must be numbers. Name one --target to classify.")
        if task == "classification" and not target:
            target = _find_classes(reader, names[0])
    check_class_flags(flags, names[0], target)
    reader, values, weights = read_targets(reader, flags, target, names)
    return Examples(reader, names, target, values, weights)


def split_examples(
    rows: Examples, flags: TableFlags, rule: Rule, seed: int, auto: bool
) -> list[Split]:
    """One split, or the folds."""
    table, classes, target = rows.reader.table, rows.classes, rows.target
    split = split_table(table, flags, rule, seed, classes, flags.val_size, flags.test_size)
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
        values = _read_classes(reader, target)
    else:
        values = _read_numbers(reader, names)
    missing = values < 0 if values.ndim == 1 else np.isnan(values).any(axis=1)
    if missing.all():
        raise InputError(f"No row of {reader.table.name} has a value for the target.")
    if missing.any():
        reader.table.note(np.flatnonzero(missing), "dropped, no target")
        kept = np.flatnonzero(~missing)
        reader, values = ColumnReader(reader.table.take(kept), reader.na_values), values[kept]
    weights = _read_weights(reader, flags)
    if weights is None or weights.all() or flags.plain_scores:
        return reader, values, weights
    if not len(kept := np.flatnonzero(weights)):
        raise InputError(
            f'Every weight of {reader.table.name}, in "{flags.sample_weight}", is zero. Check it.'
        )
    reader.table.note(np.flatnonzero(weights == 0), "dropped, weight 0")
    return ColumnReader(reader.table.take(kept), reader.na_values), values[kept], weights[kept]


def read_held_out(
    reader: ColumnReader, flags: TableFlags, target: TableTarget, weighs: bool = True
) -> tuple[ColumnReader, np.ndarray, np.ndarray | None]:
    """As `read_targets`, for a file besides --data. It need not have the weights."""
    table = reader.table
    if flags.sample_weight and not (weighs and fold(flags.sample_weight) in map(fold, table.frame)):
        table.notes.append(f"The rows of {table.name} all weigh the same.")
        flags = flags.model_copy(update={"sample_weight": None})
    return read_targets(reader, flags, target, target.names)


def standardised(values: np.ndarray, target: TableTarget) -> np.ndarray:
    return target.standardise(values) if isinstance(target, NumberTargets) else values


def _infer_task(reader: ColumnReader, names: list[str]) -> str:
    """Names, and up to ten different whole numbers, are classes."""
    if len(names) > 1:
        return "regression"
    kind = reader.kind(names[0])
    if kind == "date":
        raise InputError(
            f'The target "{names[0]}" holds dates. Predict a number, such as the days until then.'
        )
    if kind == "name":
        return "classification"
    # Notes on how the numbers were read would be false of classes.
    quiet = ColumnReader(replace(reader.table, notes=[]), reader.na_values)
    values = quiet.numbers(names[0]).values
    values = values[~np.isnan(values)]
    distinct = np.unique(values)
    few = len(distinct) <= min(_FEW_CLASSES, len(values) / 2)
    return "classification" if few and (distinct % 1 == 0).all() else "regression"


def _read_numbers(reader: ColumnReader, names: list[str]) -> np.ndarray:
    """float64 [n, targets], with NaN for the missing."""
    columns = [reader.table.column(name) for name in names]
    for column in columns:
        cells = reader.table.frame[column]
        numeric = (isinstance(cell, bool) or looks_like_number(str(cell)) for cell in cells[:100])
        if reader.kind(column) != "number" and not any(numeric):
            fix = "Several targets must all be numbers" if len(names) > 1 else ""
            raise InputError(
                f'The target "{column}" of {reader.table.name} does not hold numbers '
                f'("{cells.iloc[0]}"). {fix or "To predict it, use --task classification"}.',
                flag="target",
            )
    return np.column_stack([reader.numbers(column).values for column in columns])


def _find_classes(reader: ColumnReader, name: str) -> ClassTarget:
    """The labels in order, each in its commonest spelling, or as an integer or a boolean."""
    cleaned = _cleaned(reader, name)
    labels = sorted(set(cleaned.values()) - {""}, key=label_key)
    table, rows, count = reader.table, len(reader.table.frame), len(labels)
    if count < 2:
        raise InputError(
            f'The target "{name}" has {"one value" if count else "no values"} in {table.name}, '
            "so there is nothing to learn. Name another with --target."
        )
    if count > CLASSES or count > max(20, rows / 2):
        fix = "Use --task regression"
        if reader.kind(name) != "number":
            first = table.frame[name].iloc[0]
            fix = f'Values such as "{first}" are not numbers either. Make them so'
        raise InputError(
            f'The target "{name}" has {count:,} different values in {rows:,} rows: too many for '
            f"classes (at most {CLASSES:,}, with two rows each on average). "
            f"{fix}, or name another --target."
        )
    keys = list(map(label_key, labels))
    if keys == ["false", "true"]:
        return ClassTarget(names=[name], labels=[False, True])
    if are_integers(keys):
        return ClassTarget(names=[name], labels=sorted(map(int, keys)))
    return ClassTarget(names=[name], labels=labels)


def _cleaned(reader: ColumnReader, column: str, known: list[str] | None = None) -> dict[str, str]:
    table = reader.table
    codes, texts = distinct_names(table.frame[column])
    counts = dict(zip(texts, np.bincount(codes), strict=True))

    def where(text: str) -> str:
        return table.where(int((codes == texts.index(text)).argmax()))

    return clean_labels(counts, column, table.notes, reader.na_values, known, where)


def _read_classes(reader: ColumnReader, target: ClassTarget) -> np.ndarray:
    """Each row's class index, or -1 where the label is missing."""
    table = reader.table
    column = table.column(target.names[0])
    codes, texts = distinct_names(table.frame[column])
    labels = [str(label) for label in target.labels]
    cleaned = _cleaned(reader, column, labels)
    for code, text in enumerate(texts):
        if text not in cleaned:
            raise InputError(
                f'{table.where(int((codes == code).argmax()))}: the label "{text}" is not among '
                f'the training labels of "{column}". {did_you_mean(text, labels)} '
                "Correct it, or skip such rows with --na_values."
            )
    indices = {label: index for index, label in enumerate(labels)} | {"": -1}
    return np.array([indices[cleaned[text]] for text in texts], dtype=np.int32)[codes]


@about_flag("sample_weight")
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


def _target_names(table: Table, flags: TableFlags, restored: TableEncoder | None) -> list[str]:
    usual = ["y"] if table.arrays and "y" in table.frame else None
    if not (given := flags.target or (restored.target.names if restored else usual)):
        raise InputError(
            f"Name the column of {table.name} to predict with --target. "
            f"{did_you_mean('', table.frame.columns)}"
        )
    names = list(dict.fromkeys(_resolve(table, given, "target")))
    if wide := set(names) & set(table.arrays):
        raise InputError(
            f'The target "{wide.pop()}" has several values in each row. Save one-hot labels as '
            "y.argmax(axis=1), and several numbers as an array each, named in --target."
        )
    return names


def _resolve(table: Table, names: list[str] | None, flag: str) -> list[str]:
    """The columns that a flag names."""
    return [table.column(name, flag) for name in rejoined(names or [], table.frame)]


def candidates(
    table: Table, flags: TableFlags, targets: list[str]
) -> tuple[list[str], dict[str, str]]:
    """The columns that may be features, in the file's order, and why the others may not."""
    wanted = _resolve(table, flags.features, "features")
    dropped = _resolve(table, flags.drop, "drop")
    kind, name = split_rule(flags.split)
    group = [table.column(name, "split")] if name and kind == "group" else []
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
        reasons[table.column(flags.sample_weight, "sample_weight")] = WEIGHS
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
    given = _resolve(table, flags.target, "target")
    if flags.target and list(map(fold, given)) != list(map(fold, targets)):
        refuse(f"--target {','.join(flags.target)}", f"predicts {listed(targets)}")
    # The flags of the first search may have named columns that it then left out.
    if flags.features and set(features) - set(_resolve(table, flags.features, "features")):
        refuse(f"--features {','.join(flags.features)}", f"learns from {listed(features)}")
    if needed := [column for column in _resolve(table, flags.drop, "drop") if column in features]:
        refuse(f"--drop {needed[0]}", "learns from it")
    kind, name = split_rule(flags.split)
    if name and kind == "group" and table.column(name, "split") in features:
        refuse(f"--split {flags.split}", f'learns from "{name}"')
