"""Whether a column's decimal mark is a point or a comma.

What is known of a column is its `marks`: the decimal mark, and then the other if the column has had that too. They are
stored with the training data's schema, so that 1,234 means the same in every later file.
"""

from collections.abc import Sequence

from common.tables.numbers import GROUPED, is_number, to_number, without_sign

OTHER = {".": ",", ",": "."}


def shown_mark(spellings: Sequence[str]) -> str | None:
    """A value that only one mark can read, such as 3,5, decides. 1,234 alone does not."""
    if any(to_number(text, ".") is None and is_number(text) for text in spellings):
        return ","
    if any(map(_needs_point, spellings)):
        return "."
    return None


def _needs_point(text: str) -> bool:
    if not is_number(text):
        return False
    return to_number(text, ",") is None or ("." in text and not GROUPED[","].fullmatch(without_sign(text)))


def has_two_readings(text: str) -> bool:
    readings = {to_number(text, mark) for mark in ".,"} - {None}
    return len(readings) == 2 and is_number(text)


def marks_with(decimal: str, written: str) -> str:
    """The marks of a column whose cells, joined, are `written`."""
    return decimal + OTHER[decimal] if OTHER[decimal] in written else decimal
