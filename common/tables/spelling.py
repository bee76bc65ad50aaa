"""Typed values as the text that a clean CSV file would hold, so that a table gives one model in every format."""

import json
import re
from collections.abc import Iterable, Mapping
from datetime import datetime, time
from typing import Any

import numpy as np

LARGEST_WHOLE = 1e16
ENDS_IN_POINT_ZERO = re.compile(r"-?\d+\.0")


def spell(value: Any) -> str:
    """What is missing is empty. A whole number has no point, so that the id 7 of a column with gaps is still 7."""
    if isinstance(value, bytes):  # as older programs write text in Parquet
        value = value.decode(errors="backslashreplace")
    if isinstance(value, str):
        return value.replace("\0", " ")
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[us]").item()
    if value is None or type(value).__name__ in ("NAType", "NaTType"):  # pandas has these two of its own
        return ""
    if isinstance(value, float | np.floating):
        if np.isnan(value):
            return ""
        return str(int(value)) if value.is_integer() and abs(float(value)) < LARGEST_WHOLE else str(value)
    if isinstance(value, datetime) and value.time() == time() and not value.tzinfo:
        return str(value.date())
    if hasattr(value, "to_list"):  # as polars gives a list
        value = value.to_list()
    if isinstance(value, list | tuple | np.ndarray):
        return "|".join(map(spell, value))
    if isinstance(value, Mapping):
        return json.dumps(value, default=str)
    return str(value)


def spell_all(column: Any) -> list[str]:
    if str(getattr(column, "dtype", "")).lower() == "float32":  # as a Python float, its 0.1 would be 0.10000000149
        column = np.asarray(column, np.float32)
    return list(map(spell, column))


def respellings(known: Iterable[str]) -> dict[str, str]:
    """The `known` texts that a typed value never gives, such as 7.0 and TRUE, by what it gives in their place."""
    known = set(known)
    found = {}
    for text in sorted(text for text in known if text.endswith(".0") or text.lower() in ("true", "false")):
        spelled = text.removesuffix(".0") if ENDS_IN_POINT_ZERO.fullmatch(text) else text.capitalize()
        if spelled not in known:
            found[spelled] = text
    return found
