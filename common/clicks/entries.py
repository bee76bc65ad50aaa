"""Lines of a label and then index:value or field:index:value entries, cut apart by array operations."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from common.errors import InputError
from common.tables.cells import Chunk
from common.tables.text import TextFile

FIELD, INDEX, VALUE = range(3)
QUERY = re.compile(r"(?<!\S)qid:\S*")
DIGITS_AND_GAPS = b"0123456789: \n"
IS_ODD = bytes(code not in DIGITS_AND_GAPS for code in range(256))
IS_DIGIT = np.isin(np.arange(256), list(b"0123456789"))
IN_NAME = np.array([chr(code).isalpha() or chr(code) == "_" or code > 127 for code in range(256)])


def filled_lines(file: TextFile) -> Iterator[tuple[int, str]]:
    """With their numbers, and without comments and query ids."""
    for number, line in file.lines():
        line = line.partition("#")[0]
        if "q" in line:
            line = QUERY.sub("", line)
        line = line.strip()
        if line:
            yield number, line


def _fit_a_number(codes: np.ndarray, places: np.ndarray, pieces: np.ndarray) -> np.ndarray:
    """For each byte that is no digit, whether it stands where a number such as -1.5e-3 may have it."""
    before = codes.take(places - 1)
    own = codes.take(places)
    after = codes.take(places + 1)
    is_sign = np.isin(own, list(b"+-"))
    is_first_sign = is_sign & (before == ord(":")) & (IS_DIGIT[after] | (after == ord(".")))
    is_point = (own == ord(".")) & (IS_DIGIT[before] | IS_DIGIT[after])
    follows_digits = IS_DIGIT[before] | (before == ord("."))
    is_exponent = np.isin(own, list(b"eE")) & follows_digits & (IS_DIGIT[after] | np.isin(after, list(b"+-")))
    is_last_sign = is_sign & np.isin(before, list(b"eE")) & IS_DIGIT[after]
    stages = np.select([is_first_sign, is_point, is_exponent, is_last_sign], [1, 2, 3, 4])
    is_in_order = (np.diff(pieces, prepend=-1) > 0) | (np.diff(stages, prepend=0) > 0)
    return (stages > 0) & is_in_order


@dataclass
class Entries:
    """N lines with E entries. All offsets are into `table.data`, which ends in a spare 0."""

    numbers: np.ndarray  # (N,) of the lines
    label_starts: np.ndarray  # (N,)
    label_ends: np.ndarray
    owners: np.ndarray  # (E,) each entry's line, counted from 0
    table: Chunk  # with a row for each entry, and the columns FIELD, INDEX and VALUE
    zero: int  # the offset of that 0

    @staticmethod
    def of(path: Path, lines: Sequence[tuple[int, str]]) -> "Entries":
        numbers = np.array([number for number, _ in lines])
        data = "\n".join([*(line for _, line in lines), "0"]).encode().replace(b"\t", b" ")
        while b"  " in data:
            data = data.replace(b"  ", b" ")
        codes = np.frombuffer(data, np.uint8)

        # A piece ends at a colon, a space or a line's end. A word is a label of one piece, or an entry of two or three.
        ends = np.flatnonzero((codes <= ord(" ")) | (codes == ord(":"))).astype(np.int32)
        starts = np.append(np.int32(0), ends[:-1] + 1)
        closers = codes.take(ends)
        last_pieces = np.flatnonzero(closers != ord(":"))
        sizes = np.diff(last_pieces, prepend=-1)
        first_words = np.append(0, np.flatnonzero(closers.take(last_pieces) == ord("\n")) + 1)
        has_label = sizes[first_words[:-1]] == 1
        is_label = np.zeros(len(sizes), bool)
        is_label[first_words[:-1]] = has_label
        owners = np.repeat(np.arange(len(lines)), np.diff(first_words) - has_label)
        values = last_pieces[~is_label]
        sizes = sizes[~is_label]

        odd_places = np.flatnonzero(np.frombuffer(data.translate(IS_ODD), bool))
        odd_pieces = np.searchsorted(ends, odd_places)
        is_no_index = starts == ends
        is_no_value = is_no_index.copy()
        is_no_field = is_no_index.copy()
        is_no_index[odd_pieces] = True
        is_no_value[odd_pieces[~_fit_a_number(codes, odd_places, odd_pieces)]] = True
        is_no_field[odd_pieces[~IN_NAME[codes[odd_places]]]] = True
        is_bad = (sizes < 2) | (sizes > 3) | is_no_index.take(values - 1) | is_no_value.take(values)
        is_bad |= (sizes == 3) & is_no_field.take(values - 2, mode="clip")
        if is_bad.any():
            line = numbers[owners[is_bad.argmax()]]
            raise InputError(f"{path}, line {line}: expected a label, then index:value entries")

        pieces = np.stack([values - 2, values - 1, values]).clip(0)
        cell_starts = starts.take(pieces)
        cell_ends = ends.take(pieces)
        cell_ends[FIELD] = np.where(sizes == 3, cell_ends[FIELD], cell_starts[FIELD])
        places = {FIELD: FIELD, INDEX: INDEX, VALUE: VALUE}
        table = Chunk(path, data, cell_ends.T, numbers[owners], places, {}, starts=cell_starts.T)
        labels = last_pieces[first_words[:-1]]
        label_ends = np.where(has_label, ends[labels], starts[labels])
        return Entries(numbers, starts[labels], label_ends, owners, table, zero=len(data) - 1)

    @cached_property
    def counts(self) -> np.ndarray:
        """(N,) the number of entries in each line."""
        return np.bincount(self.owners, minlength=len(self.numbers))

    @cached_property
    def positions(self) -> np.ndarray:
        """(E,) each entry's place in its line, from 0."""
        return np.arange(len(self.owners)) - np.repeat(self.counts.cumsum() - self.counts, self.counts)

    def distinct(self, column: int) -> tuple[list[str], np.ndarray]:
        return self.table.distinct(column) if len(self.owners) else ([], self.owners)

    def text(self, entry: int, column: int) -> str:
        starts, ends = self.table.spans(column)
        return self.table.data[starts[entry] : ends[entry]].decode()

    def values(self) -> np.ndarray:
        return self.table.numbers(VALUE, "so that it is one") if len(self.owners) else np.zeros(0)

    def varies(self, column: int, groups: np.ndarray) -> np.ndarray:
        """For each group of entries, whether it has several spellings in this column."""
        if not len(groups):
            return np.zeros(0, bool)
        packed = self.table.words(column)
        if packed is None:
            packed = np.unique(self.table.texts(column), return_inverse=True)[1][None]
        example = np.zeros((len(packed), groups.max() + 1), packed.dtype)
        example[:, groups] = packed
        differs = (example.take(groups, axis=1) != packed).any(0)
        return np.bincount(groups[differs], minlength=example.shape[1]) > 0
