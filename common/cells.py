"""Rows of a table, held as offsets into their bytes. Python only ever touches a column's distinct values."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from itertools import count, islice, repeat
from pathlib import Path

import numpy as np

from common.errors import InputError

__all__ = ["MISSING", "Chunk", "Vocabulary", "is_number", "looks_like_time", "may_be_thousands", "numeric_share"]

MISSING = {"", "na", "n/a", "#n/a", "#na", "<na>", "nan", "-nan", "null", "none", "nil", "?", "-", ".", "\\n"}
GROUPED = {  # digits in thousands, by decimal mark
    ".": re.compile(r"[+-]?[1-9]\d{0,2}([, '\xa0\u202f]\d{3})+(\.\d*)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}([. '\xa0\u202f]\d{3})+(,\d*)?"),
}
WORD_MASKS = np.array([(1 << 8 * length) - 1 for length in range(9)], np.uint64)
MAX_WORDS = 8  # longer cells are not worth comparing as 64-bit words


def _number(text: str, decimal: str) -> float | None:
    """NaN for a missing value, None for what is no finite number."""
    if text.lower() in MISSING:
        return math.nan
    if GROUPED[decimal].fullmatch(text):
        text = re.sub(rf"[^\d+\-{decimal}]", "", text)
    with suppress(ValueError):
        if "_" not in text and math.isfinite(value := float(text.replace(decimal, ".").replace("\u2212", "-"))):
            return value
    return None


def is_number(text: str) -> bool:
    return text.lower() not in MISSING and any(_number(text, mark) is not None for mark in ".,")


def numeric_share(cells: Sequence[str]) -> float:
    """Of the first cells that are not missing, or NaN without any. Callers take a column with a few words among its
    numbers for numeric, so that those are reported with their line."""
    present = list(islice((cell for cell in cells if cell.lower() not in MISSING), 1000))
    return sum(map(is_number, present)) / len(present) if present else math.nan


def may_be_thousands(cells: Sequence[str]) -> bool:
    """Whether points occur only as in 1.234, and beside numbers that have none."""
    pointed = [cell for cell in cells if "." in cell]
    return 0 < len(pointed) < sum(map(is_number, cells)) and all(map(GROUPED[","].fullmatch, pointed))


def looks_like_time(cells: Sequence[str]) -> bool:
    """Dates, or numbers as large as 20240131 and Unix times."""
    pattern = r"\d{1,4}[-/.]\d\d?[-/.]\d{2,4}\b.*|\d{8,}([.,]\d*)?|\d([.,]\d+)?[eE]\+?(0?[7-9]|1\d)"
    return sum(bool(re.fullmatch(pattern, cell)) for cell in cells) > sum(map(bool, cells)) / 2


def _seconds(text: str) -> float | None:
    """Only dates that start with the year, since 01/02/2024 has two readings."""
    with suppress(ValueError):
        moment = datetime.fromisoformat(text.replace("/", "-").replace(" UTC", "Z"))
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return None


def _first_occurrences(words: np.ndarray) -> np.ndarray:
    """For each column of `words`, the first equal column. A hash table in array operations, several times faster
    than sorting. Matches are verified, and cells that met a different one in their slot go round again."""
    first = pending = np.arange(words.shape[1])
    for attempt in count(1):
        bits = len(pending).bit_length() + 1
        multiplier = np.uint64(pow(0x9E3779B97F4A7C15, attempt, 1 << 64))
        slots = words[0] * multiplier
        for word in words[1:]:
            slots = (slots ^ (slots >> np.uint64(29)) ^ word) * multiplier
        slots = (slots >> np.uint64(64 - bits)).view(np.int64)
        owners = np.empty(1 << bits, np.int32)
        owners[slots[::-1]] = np.arange(len(pending) - 1, -1, -1, dtype=np.int32)  # the last write wins
        owner = owners.take(slots).astype(np.intp)
        if attempt == 1:
            first = owner
        else:
            first[pending] = pending[owner]
        unsettled = np.flatnonzero((words.take(owner, axis=1) != words).any(axis=0))
        if not len(unsettled):
            break
        pending, words = pending[unsettled], words[:, unsettled]
    return first


def _distinct(words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    first = _first_occurrences(words)
    rows = np.flatnonzero(first == np.arange(len(first)))
    index = np.empty(len(first), np.intp)
    index[rows] = np.arange(len(rows))
    return words[:, rows], index.take(first)


def _decode(words: np.ndarray) -> list[str]:
    spellings = np.ascontiguousarray(words.T).view(f"S{8 * len(words)}").ravel().tolist()
    return list(map(str.strip, map(bytes.decode, spellings)))


@dataclass
class Chunk:
    """Columns are numbered as in the schema, and `places` says where each stands in this file."""

    path: Path
    data: bytes
    ends: np.ndarray  # (rows, width) the offset of the delimiter after each cell
    lines: np.ndarray  # (rows,) line numbers, for messages
    places: dict[int, int]
    decimals: dict[int, str]  # decimal marks found so far, shared by the chunks of a file

    def __post_init__(self) -> None:
        self.data += bytes(8 * MAX_WORDS + 8)  # so that no word reads past the end
        self.windows = np.ndarray(len(self.data) - 7, "<u8", self.data, strides=(1,))  # the 8 bytes at every offset

    @staticmethod
    def of_cells(
        path: Path, cells: list[str], lines: list[int], places: dict[int, int], marks: dict[int, str]
    ) -> "Chunk":
        """From cells that are already apart, row after row."""
        data = ("\0".join(cells) + "\0").encode()
        ends = np.flatnonzero(np.frombuffer(data, np.uint8) == 0).reshape(len(lines), -1)
        return Chunk(path, data, ends, np.array(lines), places, marks)

    @cached_property
    def bounds(self) -> np.ndarray:
        """(width + 1, rows): a cell lies between two delimiters. By column, since that is how they are read."""
        bounds = np.empty((self.ends.shape[1] + 1, len(self)), np.int32)
        bounds[0, 0], bounds[0, 1:], bounds[1:] = -1, self.ends[:-1, -1], self.ends.T
        return bounds

    @cached_property
    def first_words(self) -> np.ndarray:
        """(width, rows). Read in one sweep, where a sweep per column would miss the cache at every row."""
        return self.windows[np.append(0, self.ends.ravel()[:-1] + 1)].reshape(self.ends.shape).T.copy()

    def __len__(self) -> int:
        return len(self.lines)

    def error(self, row: int, column: int, problem: str) -> InputError:
        return InputError(f"{self.path}, line {self.lines[row]}, column {self.places[column] + 1}: {problem}")

    def words(self, column: int) -> np.ndarray | None:
        """The cells as 64-bit numbers (words, rows), filled with zeros; None if one is too long for that to pay."""
        place = self.places[column]
        starts = self.bounds[place].astype(np.intp) + 1
        lengths = self.bounds[place + 1] - starts
        if (size := -(-int(lengths.max()) // 8)) > MAX_WORDS:
            return None
        words = [self.first_words[place], *(self.windows[starts + 8 * k] for k in range(1, size))]
        return np.stack([word & WORD_MASKS.take(lengths - 8 * k, mode="clip") for k, word in enumerate(words)])

    def distinct(self, column: int) -> tuple[list[str], np.ndarray]:
        """The column's spellings by first appearance, stripped of spaces, and each row's index among them."""
        if (words := self.words(column)) is not None:
            words, index = _distinct(words)
            return _decode(words), index
        spans = self.bounds[self.places[column] :][:2].T.tolist()
        return [self.data[before + 1 : end].decode().strip() for before, end in spans], np.arange(len(self))

    def texts(self, column: int) -> list[str]:
        spellings, index = self.distinct(column)
        return [spellings[which] for which in index.tolist()]

    def numbers(self, column: int, remedy: str = "or leave the cell empty") -> np.ndarray:
        """float64, NaN where missing."""
        spellings, index = self.distinct(column)
        if self.decimals.get(column) != "," and "_" not in "".join(spellings):
            with suppress(ValueError):
                plain = np.array([text or "nan" for text in spellings], np.float64)
                if not np.isinf(plain).any():
                    return plain.take(index)
        decimal = self._decimal_mark(column, spellings, index)
        values = [_number(text, decimal) for text in spellings]
        if None in values:
            problem = f"is not a finite number. Mend it, {remedy}"
            raise self.spelling_error(column, spellings, index, values.index(None), problem)
        return np.array(values).take(index)

    def _decimal_mark(self, column: int, spellings: Sequence[str], index: np.ndarray) -> str:
        """A value that only one mark can read, such as 3,5, decides. 1,234 alone does not."""
        if column not in self.decimals:
            readings = [(_number(text, "."), _number(text, ",")) for text in spellings]
            if any(point is None and comma is not None for point, comma in readings):
                self.decimals[column] = ","
            elif any("." in text and is_number(text) and not GROUPED[","].fullmatch(text) for text in spellings):
                self.decimals[column] = "."
            for which, (point, comma) in enumerate(readings):
                if column not in self.decimals and "," in spellings[which] and point is not None:
                    if comma is not None:
                        problem = f"could mean {point:g} or {comma:g}. Say which with --decimal . or --decimal ,"
                        raise self.spelling_error(column, spellings, index, which, problem)
                    self.decimals[column] = "."
        return self.decimals.get(column, ".")

    def times(self, column: int) -> np.ndarray:
        """Numbers as they are, or ISO dates as seconds."""
        with suppress(InputError):
            if not np.isnan(numbers := self.numbers(column)).any():
                return numbers
        spellings, index = self.distinct(column)
        seconds = [_seconds(text) for text in spellings]
        if None in seconds:
            wrong = next((text for text in spellings if _seconds(text) is None and not is_number(text)), None)
            which = seconds.index(None) if wrong is None else spellings.index(wrong)
            problem = "is no time. Give all as numbers or like 2024-01-31 09:30, or set --time_column none"
            raise self.spelling_error(column, spellings, index, which, problem)
        return np.array(seconds).take(index)

    def spelling_error(
        self, column: int, spellings: Sequence[str], index: np.ndarray, which: int, problem: str
    ) -> InputError:
        return self.error(int(np.argmax(index == which)), column, f"{spellings[which][:40]!r} {problem}")


class Vocabulary:
    """Numbers text ids from 0 by first appearance. The empty id is -1.

    An id not met before takes the next number; or, unless the vocabulary may `grow`, all such ids share it.
    """

    def __init__(self, ids: Iterable[str] = (), grow: bool = True) -> None:
        self.grow = grow
        self._numbers = defaultdict(None, zip(["", *ids], count(-1), strict=False))
        self._numbers.default_factory = count(len(self)).__next__
        # Spellings of up to 8 bytes are also kept as sorted words, which are searched without Python. No UTF-8
        # text gives the last word, so every search ends inside the array.
        self._short_keys, self._short_numbers = WORD_MASKS[-1:], np.zeros(1, np.int32)

    def __len__(self) -> int:
        return len(self._numbers) - 1

    def ids(self) -> list[str]:
        return list(self._numbers)[1:]

    def encode(self, chunk: Chunk, column: int) -> np.ndarray:
        """An int32 number per row."""
        words = chunk.words(column)
        if words is None or len(words) > 1:
            ids, index = chunk.distinct(column)
            return self._look_up(ids).take(index)
        (keys,), index = _distinct(words)
        order, places = np.argsort(keys), np.empty(len(keys), np.intp)
        places[order] = np.searchsorted(self._short_keys, keys[order])
        numbers, new = self._short_numbers[places], self._short_keys[places] != keys
        numbers[new] = self._look_up(_decode(keys[None, new]))
        added = order[(new & (numbers < len(self)))[order]]
        self._short_keys = np.insert(self._short_keys, places[added], keys[added])
        self._short_numbers = np.insert(self._short_numbers, places[added], numbers[added])
        return numbers.take(index)

    def _look_up(self, ids: Sequence[str]) -> np.ndarray:
        numbers = map(self._numbers.__getitem__, ids) if self.grow else map(self._numbers.get, ids, repeat(len(self)))
        return np.fromiter(numbers, np.int32, len(ids))
