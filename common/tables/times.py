"""How people spell dates and times."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, date, datetime
from functools import lru_cache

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
CLEAR_FORMS = ["%Y %m %d", "%Y %m", "%d %b %Y", "%d %b %y", "%b %d %Y", "%b %Y", "%b %y"]
FORMS_BY_DAY_FIRST = {True: ["%d %m %Y", "%d %m %y"], False: ["%m %d %Y", "%m %d %y"], None: []}


def looks_like_time(cells: Sequence[str]) -> bool:
    """Whether most cells are dates, or numbers as large as 20240131 and Unix times."""
    filled = [cell for cell in cells if cell]
    times = [cell for cell in filled if TIME.fullmatch(cell)]
    return len(times) > len(filled) / 2


def to_seconds(text: str, day_first: bool | None = None) -> float | None:
    """None for what is no date. 01/02/2024 has two readings, so it is one only if `day_first` is given."""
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
