"""A table's part in `--split auto`: what the probe sees, and the export's own splits."""

from typing import Any

import numpy as np
import pandas as pd

from tuneyard.core.flags import FoundSplit
from tuneyard.data.columns import ColumnReader
from tuneyard.data.leaks import Labelled, entity_keys, is_telling
from tuneyard.data.splits import Rule, Split, group_parts
from tuneyard.data.table.features import Array, Category, Date
from tuneyard.data.table.folds import ALL_ROWS, NEW_ENTITIES
from tuneyard.data.table.roles import Roles

_MOST_COLUMNS, _COLUMNS_PER_SPLIT = 400, 20
_NEW_SHARE = 0.2


def labelled(
    reader: ColumnReader, roles: Roles, targets: np.ndarray, unused: list[str]
) -> Labelled:
    def probe(sample: np.ndarray, without: str) -> tuple[Any, np.ndarray]:
        from sklearn.ensemble import ExtraTreesRegressor

        inputs = zip(roles.features, roles.raws, strict=True)
        matrix = np.column_stack([raw[sample] * (one.name != without) for one, raw in inputs])
        ranks = pd.DataFrame(matrix[:, :: 1 + matrix.shape[1] // _MOST_COLUMNS]).rank().fillna(0)
        width = min(ranks.shape[1], max(_COLUMNS_PER_SPLIT, ranks.shape[1] // 5))
        return ExtraTreesRegressor(12, max_features=width, random_state=0), ranks.to_numpy()

    features = [
        reader.table.column(feature.name)
        for feature in roles.features
        if isinstance(feature, Date)
        or (isinstance(feature, Category) and feature.embedded)
        or (is_telling(feature.name) and not isinstance(feature, Array))
    ]
    ignored = [
        name for name, reason in roles.left_out.items() if reason not in ("constant", "empty")
    ]
    return Labelled(reader, roles.raws, targets, probe, [*ignored, *unused], features)


def extra_splits(
    reader: ColumnReader, splits: list[Split], rule: Rule, found: FoundSplit, seed: int
) -> dict[str, tuple[Split, np.ndarray]]:
    """Each with the keys of its units. They validate on nothing."""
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
