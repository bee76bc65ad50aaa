"""Rows of a table, held as offsets into their bytes, and the numbering of a column's ids.

Python only ever touches a column's distinct values. To find those, short cells are taken as 64-bit words. An array of
words is (words in the longest cell, cells), and is filled up with zero bytes.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from itertools import count, filterfalse
from pathlib import Path

import numpy as np

from common.errors import InputError
from common.tables.values import (
    MISSING,
    SIGNS,
    affix,
    category_key,
    holds_dates,
    is_number,
    plain,
    shown_mark,
    to_number,
    to_seconds,
)

MASKS = np.array([(1 << 8 * length) - 1 for length in range(9)], np.uint64)  # keep the first 0 to 8 bytes of a word
MAX_WORDS = 8  # longer cells are not worth comparing as words


class Chunk:
    """Consecutive rows of one file. Columns are numbered as in the training data's schema.

    `ends` (rows, width) has the offset of the delimiter after each cell, and `lines` (rows,) the line numbers, for
    messages. `starts` is needed unless each cell starts right after the one before.
    """

    decimal: str | None = None  # the mark that --decimal gives
    is_typed = False
    numeric: Collection[int] = ()  # in a typed table, the places of numbers, whose mark is always a point

    def __init__(
        self, path: Path, data: bytes, ends: np.ndarray, lines: np.ndarray, starts: np.ndarray | None = None
    ) -> None:
        self.path = path
        self.data = data + bytes(8 * MAX_WORDS + 8)  # so that no word reads past the end
        self.lines = lines
        self.places = dict(enumerate(range(ends.shape[1])))  # where the schema's columns stand, if the file has them
        self.decimals: dict[int, str] = {}  # each column's marks so far, as in values.py. A file's chunks share it
        self.own_ids: dict[str, int] = {}  # the id columns that only this file has, by name
        if starts is None:
            starts = np.append(0, ends.ravel()[:-1] + 1).reshape(ends.shape)
        self._windows = np.ndarray(len(self.data) - 7, "<u8", self.data, strides=(1,))  # the 8 bytes at every offset
        # These two are (width, rows), since they are read by column.
        self._starts = np.ascontiguousarray(starts.T, np.int32)
        self._ends = np.ascontiguousarray(ends.T, np.int32)

    @staticmethod
    def of_cells(path: Path, cells: list[str], lines: list[int]) -> "Chunk":
        """From cells that are already apart, row after row."""
        data = ("\0".join(cells) + "\0").encode()
        ends = np.flatnonzero(np.frombuffer(data, np.uint8) == 0)
        return Chunk(path, data, ends.reshape(len(lines), -1), np.array(lines))

    def spans(self, column: int) -> tuple[np.ndarray, np.ndarray]:
        """Where the cells start and end."""
        place = self.places[column]
        return self._starts[place], self._ends[place]

    def __len__(self) -> int:
        return len(self.lines)

    def distinct(self, column: int) -> tuple[list[str], np.ndarray]:
        """The column's spellings by first appearance, stripped of spaces, and each row's index among them.

        The cells of a column that the file lacks are empty.
        """
        if column not in self.places:
            return [""], np.zeros(len(self), int)
        starts, ends = self.spans(column)
        lengths = ends - starts
        offsets = np.arange(0, lengths.max(initial=1), 8)[:, None]  # of each word in its cell
        if len(offsets) > MAX_WORDS:
            cells = [self.data[start:end].decode().strip() for start, end in zip(starts, ends, strict=True)]
            numbers = dict(zip(dict.fromkeys(cells), count()))
            return list(numbers), np.array([numbers[cell] for cell in cells])
        words = self._windows[starts + offsets] & MASKS.take(lengths - offsets, mode="clip")
        words, index = _distinct(words)
        return _decode(words), index

    def texts(self, column: int) -> list[str]:
        spellings, index = self.distinct(column)
        return [spellings[which] for which in index.tolist()]

    def carried(self) -> dict[str, list[str]]:
        """The cells of this file's own id columns, which a file of predictions repeats."""
        return {name: self.texts(column) for name, column in self.own_ids.items()}

    def numbers(self, column: int, remedy: str = "or leave the cell empty") -> np.ndarray:
        """float64, NaN where missing, as all are in a column that the file lacks."""
        if column not in self.places:
            return np.full(len(self), np.nan)
        spellings, index = self.distinct(column)
        written = "".join(spellings)
        given = "." if self.places[column] in self.numeric else self.decimal
        known = given or self.decimals.get(column, ".")
        if known[0] == "." and "_" not in written:
            with suppress(ValueError):  # numpy reads plain numbers much faster
                numbers = np.array([text or "nan" for text in spellings], np.float64)
                if not np.isinf(numbers).any():
                    if "." in written:
                        self.decimals.setdefault(column, ".")
                    return numbers.take(index)
        decimal = given or self._decimal_mark(column, spellings)
        values = [to_number(text, decimal or ".") for text in spellings]
        if None in values:
            text = spellings[values.index(None)]
            cause = f", because of its {affix(text)!r}" if affix(text) else ""
            raise self.cell_error(column, text, f"is not a finite number{cause}. Mend it, {remedy}")
        # $5 and €5 are on different scales, and so may 5% and 0.05 be.
        signs = [sign for sign in SIGNS if sign in written]
        if len(signs) > 1 or signs == ["%"]:
            for text, value in zip(spellings, values, strict=True):
                if signs[0] not in text and is_number(text) and value != 0:
                    problem = f"lacks the {signs[0]} that other cells have. Give the whole column one unit"
                    raise self.cell_error(column, text, problem)
        if decimal:
            other = "," if decimal == "." else "."
            had_both = self.decimals.get(column) == decimal + other
            self.decimals[column] = decimal + other if had_both or other in written else decimal
        return np.array(values).take(index)

    def _decimal_mark(self, column: int, spellings: Sequence[str]) -> str:
        """The one that these rows show, else the earlier one, else "". 1,234 is never read in two ways."""
        earlier = self.decimals.get(column, "")
        decimal = shown_mark(spellings) or earlier[:1]
        if decimal and earlier[:1] in ("", decimal):
            return decimal
        for text in spellings:
            if set(text) & set(earlier or ",") and is_number(text):
                with_point = to_number(text, ".")
                with_comma = to_number(text, ",")
                if with_point != with_comma and None not in (with_point, with_comma):
                    conflict = ", since earlier rows had the other decimal mark" if earlier else ""
                    problem = f"could mean {with_point:g} or {with_comma:g}{conflict}"
                    raise self.cell_error(column, text, f"{problem}. Say which with --decimal . or --decimal ,")
        return decimal

    def times(
        self,
        column: int,
        day_first: bool | None = None,
        may_be_missing: bool = False,
        remedy: str = "or set --time_column none",
    ) -> np.ndarray:
        """Numbers as they are, or dates as seconds."""
        with suppress(InputError):
            numbers = self.numbers(column)
            is_whole = may_be_missing or not np.isnan(numbers).any()
            if is_whole and not holds_dates(f"{number:.16g}" for number in numbers):
                return numbers
        return self.dates(column, day_first, remedy, may_be_missing)

    def dates(self, column: int, day_first: bool | None, remedy: str, may_be_missing: bool = True) -> np.ndarray:
        """Seconds, NaN where missing. `day_first` comes from `is_day_first`."""
        spellings, index = self.distinct(column)
        missing = MISSING if may_be_missing else ()
        seconds = [math.nan if text.lower() in missing else to_seconds(text, day_first) for text in spellings]
        if None in seconds:
            not_dates = [text for text, value in zip(spellings, seconds, strict=True) if value is None]
            not_numbers = filterfalse(is_number, not_dates)
            order = "" if day_first is None else f" with the {'day' if day_first else 'month'} first (--day_first)"
            problem = f"is no time{order}. Give all as numbers or like 2024-01-31 09:30, {remedy}"
            raise self.cell_error(column, next(not_numbers, not_dates[0]), problem)
        return np.array(seconds).take(index)

    def error(self, row: int, column: int, problem: str) -> InputError:
        place = f", column {self.places[column] + 1}" if len(self._ends) > 1 else ""
        unit = "row" if self.is_typed else "line"
        return InputError(f"{self.path}, {unit} {self.lines[row]}{place}: {problem}")

    def refuse(self, is_bad: np.ndarray, column: int, problem: str) -> None:
        """Raise the error for the first bad row, if there is one."""
        if is_bad.any():
            raise self.error(int(is_bad.argmax()), column, problem)

    def cell_error(self, column: int, text: str, problem: str) -> InputError:
        """The error for the first cell that has this text."""
        return self.error(self.texts(column).index(text), column, f"{text[:40]!r} {problem}")


def cells_of(chunks: Iterable[Chunk], column: int) -> list[str]:
    """A whole column."""
    return [cell for chunk in chunks for cell in chunk.texts(column)]


def is_day_first(chunks: Iterable[Chunk], column: int) -> bool | None:
    """How a column has its dates that end in the year, or None if it has no such. It is read until a date shows it."""
    doubt = None
    for chunk in chunks:
        spellings, _ = chunk.distinct(column)
        for text in spellings:
            if is_number(text) or to_seconds(text) is not None:
                return None
            if_day_first = to_seconds(text, day_first=True)
            if_month_first = to_seconds(text, day_first=False)
            if (if_day_first is None) != (if_month_first is None):
                return if_month_first is None
            if if_day_first is not None and not doubt:
                problem = "may have the day or the month first, and no date shows which. Set --day_first true or false"
                doubt = chunk.cell_error(column, text, problem)
    if doubt:
        raise doubt
    return None


class Vocabulary(dict[str, int]):
    """Numbers text ids from 0 by first appearance. The empty id is -1, and 3.0 is the id 3 or the other way round.

    An id not met before takes the next number. If the vocabulary may not `grow`, all such ids share that number.
    Categories are `folded`: LYON is then Lyon.
    """

    def __init__(self, ids: Iterable[str] = (), grow: bool = True, folded: bool = False) -> None:
        self.grow = grow
        self.key = category_key if folded else plain
        self.ids = list(ids)  # as they were first spelled
        super().__init__(zip(map(self.key, self.ids), count()))
        self.update(zip(["", *self.ids], count(-1)))

    def __missing__(self, text: str) -> int:
        spelling = self.key(text)
        if not self.grow:
            return self.get(spelling, len(self.ids))
        is_code = "." in spelling and is_number(text)  # since one file may have both 1.1 and 1.10
        number = self.setdefault(text if is_code else spelling, len(self.ids))
        if number == len(self.ids):
            self.ids.append(text)
        return number

    def spelling(self, text: str) -> str:
        """That of the known id, if there is one."""
        number = self[text]
        return self.ids[number] if 0 <= number < len(self.ids) else text

    def encode(self, chunk: Chunk, column: int) -> np.ndarray:
        """An int32 number per row. The ids of a column that the file lacks are empty."""
        ids, index = chunk.distinct(column)
        return self.numbers(ids).take(index)

    def numbers(self, ids: Sequence[str]) -> np.ndarray:
        return np.fromiter(map(self.__getitem__, ids), np.int32, len(ids))


def _distinct(words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct cells by first appearance, and each cell's index among them."""
    _, index = np.unique(words[0], return_inverse=True)
    for word in words[1:]:  # which tells apart the cells that have been equal so far
        _, codes = np.unique(word, return_inverse=True)
        _, index = np.unique(index * len(index) + codes, return_inverse=True)
    firsts = np.full(index.max(initial=-1) + 1, len(index))
    np.minimum.at(firsts, index, np.arange(len(index)))  # unique's own return_index takes a much slower sort
    order = firsts.argsort()
    return words[:, firsts[order]], order.argsort()[index]


def _decode(words: np.ndarray) -> list[str]:
    """The cells as text, stripped of spaces."""
    spellings = np.ascontiguousarray(words.T).view(f"S{8 * len(words)}")
    return list(map(str.strip, map(bytes.decode, spellings.ravel().tolist())))
