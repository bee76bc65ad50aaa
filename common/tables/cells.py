"""Rows of a table, held as offsets into their bytes. Python only ever touches a column's distinct values."""

import math
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from common.errors import InputError
from common.tables import words
from common.tables.decimals import has_two_readings, marks_with, shown_mark
from common.tables.numbers import MISSING, SIGNS, affix, is_number, to_number
from common.tables.times import to_seconds


@dataclass
class Chunk:
    """Consecutive rows of one file. Columns are numbered as in the training data's schema."""

    path: Path
    data: bytes
    ends: np.ndarray  # (rows, width) the offset of the delimiter after each cell
    lines: np.ndarray  # (rows,) line numbers, for messages
    places: dict[int, int]  # where each of the schema's columns stands in this file, if it has it
    decimals: dict[int, str]  # each column's marks so far, as decimals.py describes them. A file's chunks share it
    decimal: str | None = None  # the mark that --decimal gives
    own_ids: dict[str, int] = field(default_factory=dict)  # the id columns that only this file has, by name
    numeric: Collection[int] | None = None  # in a typed table, the places of numbers, whose mark is always a point
    starts: np.ndarray | None = None  # (rows, width), unless each cell starts right after the one before

    def __post_init__(self) -> None:
        self.data += bytes(8 * words.MAX_WORDS + 8)  # so that no word reads past the end
        self.windows = np.ndarray(len(self.data) - 7, "<u8", self.data, strides=(1,))  # the 8 bytes at every offset

    @staticmethod
    def of_cells(
        path: Path,
        cells: list[str],
        lines: list[int],
        places: dict[int, int],
        marks: dict[int, str],
    ) -> "Chunk":
        """From cells that are already apart, row after row."""
        data = ("\0".join(cells) + "\0").encode()
        ends = np.flatnonzero(np.frombuffer(data, np.uint8) == 0)
        return Chunk(path, data, ends.reshape(len(lines), -1), np.array(lines), places, marks)

    @property
    def is_typed(self) -> bool:
        return self.numeric is not None

    @cached_property
    def _starts(self) -> np.ndarray:
        if self.starts is not None:
            return self.starts
        return np.append(0, self.ends.ravel()[:-1] + 1).reshape(self.ends.shape)

    @cached_property
    def _spans(self) -> tuple[np.ndarray, np.ndarray]:
        """By column, since that is how they are read."""
        return np.ascontiguousarray(self._starts.T, np.int32), np.ascontiguousarray(self.ends.T, np.int32)

    def spans(self, column: int) -> tuple[np.ndarray, np.ndarray]:
        """Where the cells start and end."""
        starts, ends = self._spans
        return starts[self.places[column]], ends[self.places[column]]

    @cached_property
    def bounds(self) -> np.ndarray:
        """(width + 1, rows): the offsets before the first cell and after each. Only released scripts use it."""
        starts, ends = self._spans
        return np.concatenate([starts[:1] - 1, ends])

    @cached_property
    def first_words(self) -> np.ndarray:
        """(width, rows). Read in one sweep, where a sweep per column would miss the cache at every row."""
        return np.ascontiguousarray(self.windows[self._starts].T)

    def __len__(self) -> int:
        return len(self.lines)

    def words(self, column: int) -> np.ndarray | None:
        """The cells as 64-bit numbers (words, rows), filled with zeros; None if one is too long for that to pay."""
        place = self.places[column]
        starts, ends = self.spans(column)
        lengths = ends - starts
        size = max(1, (int(lengths.max()) + 7) // 8)
        if size > words.MAX_WORDS:
            return None
        parts = []
        for k in range(size):
            word = self.windows[starts + 8 * k] if k else self.first_words[place]
            parts.append(word & words.MASKS.take(lengths - 8 * k, mode="clip"))
        return np.stack(parts)

    def distinct(self, column: int) -> tuple[list[str], np.ndarray]:
        """The column's spellings by first appearance, stripped of spaces, and each row's index among them."""
        packed = self.words(column)
        if packed is not None:
            packed, index = words.distinct(packed)
            return words.decode(packed), index
        spans = np.transpose(self.spans(column)).tolist()
        spellings = [self.data[start:end].decode().strip() for start, end in spans]
        return spellings, np.arange(len(self))

    def texts(self, column: int) -> list[str]:
        spellings, index = self.distinct(column)
        return [spellings[which] for which in index.tolist()]

    def carried(self) -> dict[str, list[str]]:
        """The cells of this file's own id columns, which a file of predictions repeats."""
        return {name: self.texts(column) for name, column in self.own_ids.items()}

    def numbers(self, column: int, remedy: str = "or leave the cell empty") -> np.ndarray:
        """float64, NaN where missing."""
        spellings, index = self.distinct(column)
        written = "".join(spellings)
        given = "." if self.places[column] in (self.numeric or ()) else self.decimal
        known = given or self.decimals.get(column, ".")
        if known[0] == "." and "_" not in written:
            with suppress(ValueError):  # numpy reads plain numbers much faster
                plain = np.array([text or "nan" for text in spellings], np.float64)
                if not np.isinf(plain).any():
                    if "." in written:
                        self.decimals.setdefault(column, ".")
                    return plain.take(index)
        decimal = given or self._decimal_mark(column, spellings, index)
        values = [to_number(text, decimal or ".") for text in spellings]
        if None in values:
            which = values.index(None)
            extra = affix(spellings[which])
            cause = f", because of its {extra!r}" if extra else ""
            raise self.spelling_error(
                column, spellings, index, which, f"is not a finite number{cause}. Mend it, {remedy}"
            )
        self._refuse_mixed_signs(column, spellings, index)
        if decimal:
            earlier = self.decimals.get(column, "")
            self.decimals[column] = marks_with(decimal, written + earlier if earlier[:1] == decimal else written)
        return np.array(values).take(index)

    def _decimal_mark(self, column: int, spellings: Sequence[str], index: np.ndarray) -> str:
        """The one that these rows show, else the earlier one, else "". 1,234 is never read in two ways."""
        earlier = self.decimals.get(column, "")
        decimal = shown_mark(spellings) or earlier[:1]
        if decimal and earlier[:1] in ("", decimal):
            return decimal
        for which, text in enumerate(spellings):
            if set(text) & set(earlier or ",") and has_two_readings(text):
                readings = f"{to_number(text, '.'):g} or {to_number(text, ','):g}"
                conflict = ", since earlier rows had the other decimal mark" if earlier else ""
                problem = f"could mean {readings}{conflict}. Say which with --decimal . or --decimal ,"
                raise self.spelling_error(column, spellings, index, which, problem)
        return decimal

    def _refuse_mixed_signs(self, column: int, spellings: Sequence[str], index: np.ndarray) -> None:
        """$5 and €5 are on different scales, and so may 5% and 0.05 be."""
        written = "".join(spellings)
        signs = [sign for sign in SIGNS if sign in written]
        if len(signs) > 1 or signs == ["%"]:
            for which, text in enumerate(spellings):
                if signs[0] not in text and is_number(text) and to_number(text, ".") != 0:
                    problem = f"lacks the {signs[0]} that other cells have. Give the whole column one unit"
                    raise self.spelling_error(column, spellings, index, which, problem)

    def times(self, column: int, day_first: bool | None = None) -> np.ndarray:
        """Numbers as they are, or dates as seconds. None may be missing."""
        with suppress(InputError):
            numbers = self.numbers(column)
            if not np.isnan(numbers).any():
                return numbers
        return self.dates(column, day_first, "or set --time_column none", may_be_missing=False)

    def dates(self, column: int, day_first: bool | None, remedy: str, may_be_missing: bool = True) -> np.ndarray:
        """Seconds, NaN where missing. `day_first` comes from `is_day_first`."""
        spellings, index = self.distinct(column)
        missing = MISSING if may_be_missing else ()
        seconds = [math.nan if text.lower() in missing else to_seconds(text, day_first) for text in spellings]
        if None in seconds:
            not_dates = [which for which, value in enumerate(seconds) if value is None]
            not_numbers = (which for which in not_dates if not is_number(spellings[which]))
            order = "" if day_first is None else f" with the {'day' if day_first else 'month'} first (--day_first)"
            problem = f"is no time{order}. Give all as numbers or like 2024-01-31 09:30, {remedy}"
            raise self.spelling_error(column, spellings, index, next(not_numbers, not_dates[0]), problem)
        return np.array(seconds).take(index)

    def error(self, row: int, column: int, problem: str) -> InputError:
        place = f", column {self.places[column] + 1}" if self.ends.shape[1] > 1 else ""
        unit = "row" if self.is_typed else "line"
        return InputError(f"{self.path}, {unit} {self.lines[row]}{place}: {problem}")

    def spelling_error(
        self,
        column: int,
        spellings: Sequence[str],
        index: np.ndarray,
        which: int,
        problem: str,
    ) -> InputError:
        """The error for the first row that has the spelling number `which` of `distinct`."""
        row = int(np.argmax(index == which))
        return self.error(row, column, f"{spellings[which][:40]!r} {problem}")


def is_day_first(chunks: Iterable[Chunk], column: int) -> bool | None:
    """How a column has its dates that end in the year, or None if it has no such. It is read until a date shows it."""
    doubt = None
    for chunk in chunks:
        if column not in chunk.places:
            continue
        spellings, index = chunk.distinct(column)
        for which, text in enumerate(spellings):
            if is_number(text) or to_seconds(text) is not None:
                return None
            if_day_first = to_seconds(text, day_first=True)
            if_month_first = to_seconds(text, day_first=False)
            if (if_day_first is None) != (if_month_first is None):
                return if_month_first is None
            if if_day_first is not None and not doubt:
                problem = "may have the day or the month first, and no date shows which. Set --day_first true or false"
                doubt = chunk.spelling_error(column, spellings, index, which, problem)
    if doubt:
        raise doubt
    return None
