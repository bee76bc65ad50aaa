"""How people spell numbers and missing values."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice

MISSING = {"", "na", "n/a", "#n/a", "#na", "<na>", "nan", "-nan", "null", "none", "nil", "?", "-", ".", "\\n"}
GROUPED = {  # digits in thousands, by decimal mark
    ".": re.compile(r"[+-]?[1-9]\d{0,2}([, '\xa0\u202f]\d{3})+(\.\d*)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}([. '\xa0\u202f]\d{3})+(,\d*)?"),
}
SIGNS = "$€£¥₹%"  # which are read past: 12.5% is 12.5
SIGNED = re.compile(rf"([+-]?)[{SIGNS}]\s?([^{SIGNS}]+)|([^{SIGNS}]+?)\s?[{SIGNS}]")
AFFIXED = re.compile(r"([<>≤≥~=(]*)\s?[+-]?\d[\d.,]*(?:[eE][+-]?\d+)?\s?([^\d\s]{0,8})")  # a bound, or a unit
MIN_MEASUREMENTS = 10  # fewer distinct values, such as 64GB and 128GB, are categories


def without_sign(text: str) -> str:
    signed = SIGNED.fullmatch(text)
    return "".join(filter(None, signed.groups())) if signed else text


def to_number(text: str, decimal: str) -> float | None:
    """NaN for a missing value, and None for what is no finite number."""
    if text.lower() in MISSING:
        return math.nan
    if "_" in text:  # Python would read 1_0 as 10
        return None
    text = without_sign(text)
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


def affix(text: str) -> str:
    """What keeps a cell such as <0.3 or 12 kg from being a number, or "" if it is no such cell."""
    parts = AFFIXED.fullmatch(text)
    return (parts[1] or parts[2]) if parts and not is_number(text) else ""


def common_affix(cells: Sequence[str]) -> str:
    """The commonest affix of a column of measurements that have a few such, or else ""."""
    distinct = [cell for cell in dict.fromkeys(cells[:1000]) if cell.lower() not in MISSING]
    affixes = Counter(filter(None, map(affix, distinct)))
    measurements = affixes.total() + sum(map(is_number, distinct))
    if 0 < len(affixes) <= 4 and measurements > max(MIN_MEASUREMENTS, 0.9 * len(distinct)):
        return max(affixes, key=affixes.__getitem__)
    return ""
