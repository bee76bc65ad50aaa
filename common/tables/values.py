"""How people spell numbers, missing values, dates, times and categories.

What is known of a column's decimal mark is its `marks`: that mark, and then the other if the column has had that too.
They are stored with the training data's schema, so that 1,234 means the same in every later file.
"""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time
from functools import lru_cache
from itertools import filterfalse, islice

MISSING = {"", "na", "n/a", "#n/a", "#na", "<na>", "nan", "-nan", "null", "none", "nil", "?", "-", ".", "\\n"}
GROUPED = {  # digits in thousands, by decimal mark
    ".": re.compile(r"[+-]?[1-9]\d{0,2}([, '\xa0\u202f]\d{3})+(\.\d*)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}([. '\xa0\u202f]\d{3})+(,\d*)?"),
}
SIGNS = "$€£¥₹%"  # which are read past: 12.5% is 12.5
SIGNED = re.compile(rf"([+-]?)[{SIGNS}]\s?([^{SIGNS}]+)|([^{SIGNS}]+?)\s?[{SIGNS}]")
AFFIXED = re.compile(r"([<>≤≥~=(]*)\s?[+-]?\d[\d.,]*(?:[eE][+-]?\d+)?\s?([^\d\s]{0,8})")  # a bound, or a unit
MIN_MEASUREMENTS = 10  # fewer distinct values, such as 64GB and 128GB, are categories


MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
MOMENT = re.compile(
    r"(?P<date>\d{1,4}[-/.]\d\d?[-/.]\d{1,4}"  # 2024-01-31, 31/1/24
    r"|(?:19|20)\d\d[-/]\d\d"  # 2024-01
    rf"|(?:\d\d?[- /])?{MONTH}[- /](?:\d\d?,? )?\d{{2,4}})"  # 31 Jan 2024, January 31, 2024
    r"(?:[T, ]+(?P<hour>\d\d?)(?P<rest>:\d\d[\d:.]*) ?(?P<half>[AP]M)? ?(?P<zone>Z|UTC|[+-][\d:]+)?)?",
    re.IGNORECASE,
)
TIME = re.compile(
    rf"{MOMENT.pattern}"
    r"|\d{1,4}[-/.]\d\d?[-/.]\d{2,4}\b.*"  # a date with an unusual clock
    r"|\d{8,}([.,]\d*)?"  # 20240131, or a Unix time
    r"|\d([.,]\d+)?e\+?(0?[7-9]|1\d)",  # 1.7e9
    re.IGNORECASE,
)
# Dates that could pass for numbers: 202401, 20240131, and that with the hour, the minute or the second.
COMPACT = re.compile(
    r"((?:19|20)\d\d)(0[1-9]|1[0-2])"
    r"(?:(0[1-9]|[12]\d|3[01])((?:[01]\d|2[0-3])(?:[0-5]\d){0,2})?)?"
    r"(?:\.0)?"
)
CLEAR_FORMS = ["%Y %m %d", "%Y %m", "%d %b %Y", "%d %b %y", "%b %d %Y", "%b %Y", "%b %y"]
FORMS_BY_DAY_FIRST = {True: ["%d %m %Y", "%d %m %y"], False: ["%m %d %Y", "%m %d %y"], None: []}

# What programs write in several ways: a float, as pandas and R write even a whole number; a truth value; and a time.
RESPELLED = re.compile(
    r"(?P<point>-?(0|[1-9]\d*)(\.\d+|,0))|(?P<power>-?\d(\.\d+)?e\+(0\d|1[0-5]))|(?P<truth>true|false)"
    r"|\d{4}-\d\d-\d\d[T ]\d\d:.*",
    re.IGNORECASE,
)


def is_missing(text: str) -> bool:
    return text.lower() in MISSING


def _without_sign(text: str) -> str:
    signed = SIGNED.fullmatch(text)
    return "".join(filter(None, signed.groups())) if signed else text


def to_number(text: str, decimal: str) -> float | None:
    """NaN for a missing value, and None for what is no finite number."""
    if is_missing(text):
        return math.nan
    if "_" in text:  # Python would read 1_0 as 10
        return None
    text = _without_sign(text)
    if GROUPED[decimal].fullmatch(text):
        text = re.sub(rf"[^\d+\-{decimal}]", "", text)
    try:
        value = float(text.replace(decimal, ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def is_number(text: str) -> bool:
    """With either decimal mark."""
    return not is_missing(text) and any(to_number(text, mark) is not None for mark in ".,")


def numeric_share(cells: Iterable[str]) -> float:
    """The share of numbers among the first cells that are not missing, or NaN without any.

    Callers take a column with a few words among its numbers for numeric, so that those are reported with their line.
    """
    present = filterfalse(is_missing, cells)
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


def common_affix(cells: Iterable[str]) -> str:
    """The commonest affix of a column of measurements that have a few such, or else ""."""
    distinct = list(filterfalse(is_missing, dict.fromkeys(islice(cells, 1000))))
    affixes = Counter(filter(None, map(affix, distinct)))
    measurements = affixes.total() + sum(map(is_number, distinct))
    if 0 < len(affixes) <= 4 and measurements > max(MIN_MEASUREMENTS, 0.9 * len(distinct)):
        return affixes.most_common()[0][0]
    return ""


def shown_mark(spellings: Sequence[str]) -> str:
    """A value that only one decimal mark can read, such as 3,5, decides. 1,234 alone does not, and gives none."""
    if any(to_number(text, ".") is None and is_number(text) for text in spellings):
        return ","
    for text in filter(is_number, spellings):
        is_decimal_point = "." in text and not GROUPED[","].fullmatch(_without_sign(text))
        if is_decimal_point or to_number(text, ",") is None:
            return "."
    return ""


def looks_like_time(cells: Iterable[str]) -> bool:
    """Whether most cells are dates, or numbers as large as 20240131 and Unix times."""
    filled = list(filter(None, cells))
    times = list(filter(TIME.fullmatch, filled))
    return len(times) > len(filled) / 2 or holds_dates(filled)


def holds_dates(cells: Iterable[str]) -> bool:
    """Whether most cells are written as dates. Numbers such as 20240131 are dates only if all cells are such."""
    present = list(islice(filterfalse(is_missing, cells), 1000))
    if present and all(map(COMPACT.fullmatch, present)):
        return True
    dates = filterfalse(is_number, filter(MOMENT.fullmatch, present))
    return len(list(dates)) > len(present) / 2


def to_seconds(text: str, day_first: bool | None = None) -> float | None:
    """None for what is no date. 01/02/2024 has two readings, so it is one only if `day_first` is given."""
    if compact := COMPACT.fullmatch(text):
        year, month, day_of_month, clock = compact.groups()
        text = f"{year}-{month}-{day_of_month or '01'}T{clock or '00'}"
    with suppress(ValueError):
        return _seconds(text)
    parts = MOMENT.fullmatch(text)
    day = parts and _day(parts["date"], day_first)
    if not (parts and day):
        return None
    hour = int(parts["hour"] or 0)
    if parts["half"]:
        hour = hour % 12 + (12 if parts["half"].upper() == "PM" else 0)
    zone = (parts["zone"] or "").upper().replace("UTC", "Z")
    with suppress(ValueError):
        return _seconds(f"{day}T{hour:02}{parts['rest'] or ''}{zone}")
    return None


def _seconds(iso: str) -> float:
    moment = datetime.fromisoformat(iso.replace("/", "-").replace(" UTC", "Z"))
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


@lru_cache(maxsize=1 << 16)  # strptime is slow, and a log has few distinct days
def _day(text: str, day_first: bool | None) -> date | None:
    words = re.findall(r"\d+|(?<![a-z])[a-z]{3}", text.lower())  # a month goes by its first three letters
    for form in CLEAR_FORMS + FORMS_BY_DAY_FIRST[day_first]:
        with suppress(ValueError):
            return datetime.strptime(" ".join(words), form).date()
    return None


def spell_moment(moment: datetime) -> str:
    if moment.tzinfo:
        return str(moment.astimezone(UTC))
    return str(moment.date() if moment.time() == time() else moment)


def plain(text: str) -> str:
    """One spelling for all that programs write for a value: 7 for 7.0, but not for 007, and True for TRUE."""
    found = RESPELLED.fullmatch(text)
    if not found:
        return text
    if found["point"]:
        return text.rstrip("0").rstrip(".,")
    if found["power"]:
        return plain(str(float(text)))
    with suppress(ValueError, OverflowError):
        return text.capitalize() if found["truth"] else spell_moment(datetime.fromisoformat(text))
    return text


def category_key(text: str) -> str:
    """Equal for two spellings of one label or category: Good and good., or 2 and 2.0. A letter keeps its case."""
    text = plain(unicodedata.normalize("NFKC", text))
    return text if len(text) < 2 else text.casefold().removesuffix(".")
