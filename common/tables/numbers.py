"""How people spell numbers, missing values and times."""

import math
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import islice

__all__ = [
    "GROUPED",
    "MISSING",
    "is_number",
    "looks_like_time",
    "may_be_thousands",
    "numeric_share",
    "to_number",
    "to_seconds",
]

MISSING = {"", "na", "n/a", "#n/a", "#na", "<na>", "nan", "-nan", "null", "none", "nil", "?", "-", ".", "\\n"}
GROUPED = {  # digits in thousands, by decimal mark
    ".": re.compile(r"[+-]?[1-9]\d{0,2}([, '\xa0\u202f]\d{3})+(\.\d*)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}([. '\xa0\u202f]\d{3})+(,\d*)?"),
}
TIME = re.compile(
    r"\d{1,4}[-/.]\d\d?[-/.]\d{2,4}\b.*"  # 2024-01-31 09:30
    r"|\d{8,}([.,]\d*)?"  # 20240131, or a Unix time
    r"|\d([.,]\d+)?[eE]\+?(0?[7-9]|1\d)"  # 1.7e9
)


def to_number(text: str, decimal: str) -> float | None:
    """NaN for a missing value, and None for what is no finite number."""
    if text.lower() in MISSING:
        return math.nan
    if "_" in text:  # Python would read 1_0 as 10
        return None
    if GROUPED[decimal].fullmatch(text):
        text = re.sub(rf"[^\d+\-{decimal}]", "", text)
    try:
        value = float(text.replace(decimal, ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def is_number(text: str) -> bool:
    """With either decimal mark."""
    if text.lower() in MISSING:
        return False
    return any(to_number(text, mark) is not None for mark in ".,")


def numeric_share(cells: Sequence[str]) -> float:
    """The share of numbers among the first cells that are not missing, or NaN without any.

    Callers take a column with a few words among its numbers for numeric, so that those are reported with their line.
    """
    present = (cell for cell in cells if cell.lower() not in MISSING)
    sample = list(islice(present, 1000))
    return sum(map(is_number, sample)) / len(sample) if sample else math.nan


def may_be_thousands(cells: Sequence[str]) -> bool:
    """Whether points occur only as in 1.234, and beside numbers that have none."""
    pointed = [cell for cell in cells if "." in cell]
    some_have_none = len(pointed) < sum(map(is_number, cells))
    return bool(pointed) and some_have_none and all(map(GROUPED[","].fullmatch, pointed))


def looks_like_time(cells: Sequence[str]) -> bool:
    """Whether most cells are dates, or numbers as large as 20240131 and Unix times."""
    filled = [cell for cell in cells if cell]
    times = [cell for cell in filled if TIME.fullmatch(cell)]
    return len(times) > len(filled) / 2


def to_seconds(text: str) -> float | None:
    """Only for dates that start with the year, since 01/02/2024 has two readings."""
    try:
        moment = datetime.fromisoformat(text.replace("/", "-").replace(" UTC", "Z"))
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except ValueError:
        return None
