"""Rows of a table, held as offsets into their bytes. Python only ever touches a column's distinct values."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from common.errors import InputError
from common.tables import words
from common.tables.numbers import GROUPED, is_number, to_number, to_seconds

__all__ = ["Chunk"]


@dataclass
class Chunk:
    """Consecutive rows of one file. Columns are numbered as in the training data's schema."""

    path: Path
    data: bytes
    ends: np.ndarray  # (rows, width) the offset of the delimiter after each cell
    lines: np.ndarray  # (rows,) line numbers, for messages
    places: dict[int, int]  # where each of the schema's columns stands in this file, if it has it
    decimals: dict[int, str]  # the decimal marks found so far, shared by the chunks of a file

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

    @cached_property
    def bounds(self) -> np.ndarray:
        """(width + 1, rows): a cell lies between two delimiters. By column, since that is how they are read."""
        bounds = np.empty((self.ends.shape[1] + 1, len(self)), np.int32)
        bounds[0, 0] = -1
        bounds[0, 1:] = self.ends[:-1, -1]  # the end of the row before
        bounds[1:] = self.ends.T
        return bounds

    @cached_property
    def first_words(self) -> np.ndarray:
        """(width, rows). Read in one sweep, where a sweep per column would miss the cache at every row."""
        starts = np.append(0, self.ends.ravel()[:-1] + 1)
        return self.windows[starts].reshape(self.ends.shape).T.copy()

    def __len__(self) -> int:
        return len(self.lines)

    def words(self, column: int) -> np.ndarray | None:
        """The cells as 64-bit numbers (words, rows), filled with zeros; None if one is too long for that to pay."""
        place = self.places[column]
        starts = self.bounds[place].astype(np.intp) + 1
        lengths = self.bounds[place + 1] - starts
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
        place = self.places[column]
        spans = self.bounds[place : place + 2].T.tolist()
        spellings = [self.data[before + 1 : end].decode().strip() for before, end in spans]
        return spellings, np.arange(len(self))

    def texts(self, column: int) -> list[str]:
        spellings, index = self.distinct(column)
        return [spellings[which] for which in index.tolist()]

    def numbers(self, column: int, remedy: str = "or leave the cell empty") -> np.ndarray:
        """float64, NaN where missing."""
        spellings, index = self.distinct(column)
        if self.decimals.get(column) != "," and "_" not in "".join(spellings):
            with suppress(ValueError):  # numpy reads plain numbers much faster
                plain = np.array([text or "nan" for text in spellings], np.float64)
                if not np.isinf(plain).any():
                    return plain.take(index)
        if column not in self.decimals:
            self._decide_decimal_mark(column, spellings, index)
        decimal = self.decimals.get(column, ".")
        values = [to_number(text, decimal) for text in spellings]
        if None in values:
            problem = f"is not a finite number. Mend it, {remedy}"
            raise self.spelling_error(column, spellings, index, values.index(None), problem)
        return np.array(values).take(index)

    def _decide_decimal_mark(self, column: int, spellings: Sequence[str], index: np.ndarray) -> None:
        """A value that only one mark can read, such as 3,5, decides. 1,234 alone does not."""
        if any(map(_needs_decimal_comma, spellings)):
            self.decimals[column] = ","
            return
        if any(map(_needs_decimal_point, spellings)):
            self.decimals[column] = "."
            return
        for which, text in enumerate(spellings):
            with_point = to_number(text, ".")
            if "," in text and with_point is not None:
                with_comma = to_number(text, ",")
                if with_comma is not None:
                    problem = f"could mean {with_point:g} or {with_comma:g}. Say which with --decimal . or --decimal ,"
                    raise self.spelling_error(column, spellings, index, which, problem)
                self.decimals[column] = "."
                return

    def times(self, column: int) -> np.ndarray:
        """Numbers as they are, or ISO dates as seconds."""
        with suppress(InputError):
            numbers = self.numbers(column)
            if not np.isnan(numbers).any():
                return numbers
        spellings, index = self.distinct(column)
        seconds = [to_seconds(text) for text in spellings]
        if None in seconds:
            not_dates = [which for which, value in enumerate(seconds) if value is None]
            not_numbers = (which for which in not_dates if not is_number(spellings[which]))
            problem = "is no time. Give all as numbers or like 2024-01-31 09:30, or set --time_column none"
            raise self.spelling_error(column, spellings, index, next(not_numbers, not_dates[0]), problem)
        return np.array(seconds).take(index)

    def error(self, row: int, column: int, problem: str) -> InputError:
        return InputError(f"{self.path}, line {self.lines[row]}, column {self.places[column] + 1}: {problem}")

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


def _needs_decimal_comma(text: str) -> bool:
    return to_number(text, ".") is None and to_number(text, ",") is not None


def _needs_decimal_point(text: str) -> bool:
    return "." in text and is_number(text) and not GROUPED[","].fullmatch(text)
