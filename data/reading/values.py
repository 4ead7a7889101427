"""Turns the Python values of sheets and JSON into columns of one type each."""

import datetime
import json
import re
from collections.abc import Sequence
from typing import Any

import pandas as pd


def cell_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, float) and re.fullmatch(r"-?[1-9][0-9]{0,2}\.[0-9]{3}", str(value)):
        return f"{value}0"  # Among text, 3.125 could be taken for 3125.
    return str(value)


def typed_column(values: Sequence[Any], types: set[type]) -> pd.Series:
    """`types` are those of the whole column, so that every chunk of it gets the same dtype."""
    types = types - {type(None)}
    if types == {list}:
        return pd.Series(values, dtype=object)
    if types == {bool}:
        return pd.Series(values, dtype="boolean")
    if types == {int} and all(abs(value or 0) < 2**63 for value in values):
        return pd.Series(values, dtype="Int64")
    if types in ({float}, {int, float}):
        return pd.Series(values, dtype="float64")
    if types == {datetime.datetime}:
        return pd.Series(values, dtype="datetime64[us]")
    return pd.Series([cell_text(value) for value in values], dtype="str")
