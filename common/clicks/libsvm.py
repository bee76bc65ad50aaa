"""libsvm, libfm and libffm lines, read as if they were a table whose first column is the label.

A line is a label and then index:value or field:index:value entries. `Entries` cuts them apart by array operations.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

import numpy as np

from common import log
from common.errors import InputError
from common.tables import table
from common.tables.cells import Chunk
from common.tables.text import TextFile, parts

FIELD, INDEX, VALUE = range(3)
QUERY = re.compile(r"(?<!\S)qid:\S*")
PIECE = r"[^\0- :]+"  # a label or a value, which is checked when it is read
JOINED = rf"[\w\x80-\U0010ffff]+:\d+:{PIECE}|\d+:{PIECE}"  # an entry
LINE = re.compile(rf"(?:{JOINED}|{PIECE})(?:[\0- ]+(?:{JOINED}))*+", re.ASCII)

LAYOUTS = ["fields", "positions", "indices", "bag"]
SUFFIXES = (*table.SUFFIXES, ".libsvm", ".libfm", ".libffm", ".svm", ".ffm")
ENTRY = re.compile(r"(?<!\S)(?:(\w+):)?(\d+):([-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?)(?!\S)")
MAX_INDICES = 200  # more distinct indices than this are a bag, not columns
SAMPLE_LINES = 20_000
CHUNK_LINES = 10_000  # the encoder's sums depend on it in their last digit, and so do the fingerprints of stored runs


def _filled_lines(file: TextFile) -> Iterator[tuple[int, str]]:
    """With their numbers, and without comments and query ids."""
    for number, line in file.lines():
        line = line.partition("#")[0]
        if "q" in line:
            line = QUERY.sub("", line)
        line = line.strip()
        if line:
            yield number, line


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
        for number, line in lines:
            if not LINE.fullmatch(line):
                raise InputError(f"{path}, line {number}: expected a label, then index:value entries")
        numbers = np.array([number for number, _ in lines])
        data = "\n".join([*(line for _, line in lines), "0"]).encode()
        codes = np.frombuffer(data, np.uint8)

        # A piece ends at a colon, a space or a line's end. A label is one piece, and an entry is two or three.
        ends = np.flatnonzero((codes <= ord(" ")) | (codes == ord(":"))).astype(np.int32)
        starts = np.append(np.int32(0), ends[:-1] + 1)
        closers = codes.take(ends)
        goes_on = closers == ord(":")
        values = np.flatnonzero(goes_on[:-1] & ~goes_on[1:]) + 1
        last_pieces = np.flatnonzero(closers == ord("\n"))
        owners = np.searchsorted(last_pieces, values)

        pieces = np.stack([values - 2, values - 1, values])
        cell_starts = starts.take(pieces)
        cell_ends = ends.take(pieces)
        cell_ends[FIELD] = np.where(goes_on[pieces[FIELD]], cell_ends[FIELD], cell_starts[FIELD])
        table = Chunk(path, data, cell_ends.T, numbers[owners], starts=cell_starts.T)
        table.decimal = "."
        labels = np.append(0, last_pieces[:-1] + 1)
        label_ends = np.where(goes_on[labels], starts[labels], ends[labels])  # a line may lack its label
        return Entries(numbers, starts[labels], label_ends, owners, table, zero=len(data) - 1)

    @cached_property
    def counts(self) -> np.ndarray:
        """(N,) the number of entries in each line."""
        return np.bincount(self.owners, minlength=len(self.numbers))

    @cached_property
    def positions(self) -> np.ndarray:
        """(E,) each entry's place in its line, from 0."""
        return np.arange(len(self.owners)) - np.repeat(self.counts.cumsum() - self.counts, self.counts)

    def values(self) -> np.ndarray:
        values = self.table.numbers(VALUE, "so that it is one")
        self.table.refuse(np.isnan(values), VALUE, "expected a label, then index:value entries")
        return values


class LinesChunk(Chunk):
    """It keeps its entries, from which a bag is made."""

    entries: Entries


def recognise(file: TextFile) -> bool:
    """Whether the first line is a label, or none, and then only index:value entries."""
    for _, line in islice(_filled_lines(file), 200):
        if not re.fullmatch(r"[+-]?\d", line):  # a lone label is a row of zeros, and tells nothing
            words = line.split()
            return all(map(ENTRY.fullmatch, words[1:] or words)) and not re.search("[,;]", words[0])
    return False


class Lines:
    """Stands in for a Table. The `layout` says what becomes a column:

    fields     each field of field:index:value entries
    positions  each place in lines that all have the same number of entries
    indices    each index, which is 0 where it is absent
    bag        one column of all entries

    Under the first two, a column whose index never varies holds the values, and any other holds the indices.
    """

    def __init__(self, path: Path, encoding: str | None, layout: str | None = None) -> None:
        self.path = path
        self._files = [TextFile(part, encoding) for part in parts(path, SUFFIXES)]
        self._is_guessed = not layout
        if not layout:
            lines = chain.from_iterable(map(_filled_lines, self._files))
            sample = list(islice(lines, SAMPLE_LINES))
            layout = _guess_layout(Entries.of(path, sample)) if sample else "indices"
        self.layout = layout

    def _batches(self) -> Iterator[Entries]:
        for file in self._files:
            lines = _filled_lines(file)
            while batch := list(islice(lines, CHUNK_LINES)):
                yield Entries.of(file.path, batch)

    @cached_property
    def names(self) -> list[str]:
        """From all lines, since a field may first appear late. So may so many indices that the layout becomes a bag."""
        if self.layout == "bag":
            return ["label", "entries"]
        an_index: dict[str, str] = {}
        varying = set()
        for entries in self._batches():
            keys, which = self._keys(entries)
            indices, codes = entries.table.distinct(INDEX)
            examples = np.zeros(len(keys), int)
            examples[which] = codes
            for key, example, varies in zip(keys, examples, _varies(codes, which), strict=True):
                if an_index.setdefault(key, indices[example]) != indices[example] or varies:
                    varying.add(key)
            if self._is_guessed and self.layout == "indices" and len(an_index) > MAX_INDICES:
                self.layout = "bag"
                return ["label", "entries"]
        keys = sorted(an_index, key=lambda key: (len(key), key))
        return ["label", *(f"field_{key}" if key in varying else f"value_{key}" for key in keys)]

    def _keys(self, entries: Entries) -> tuple[list[str], np.ndarray]:
        """What names the columns, and each entry's place among those."""
        if self.layout == "positions":
            return [str(place + 1) for place in range(entries.counts.max())], entries.positions
        return entries.table.distinct(FIELD if self.layout == "fields" else INDEX)

    def chunks(self, schema: Sequence[str]) -> Iterator[Chunk]:
        """`schema` holds the training data's `names`."""
        rows = 0
        self._left_out = 0
        for entries in self._batches():
            entries.values()  # which checks them, though a column may hold only the indices
            starts, ends = self._spans(entries, schema)
            chunk = LinesChunk(entries.table.path, entries.table.data, ends, entries.numbers, starts)
            chunk.entries = entries
            if (entries.label_starts == entries.label_ends).all():
                del chunk.places[0]
            yield chunk
            rows += len(chunk)
        log.info(f"{self.path}: {rows:,} libsvm lines, read by {self.layout}")
        if self._left_out:
            problem = f"left out {self._left_out:,} entries of an unknown or repeated column"
            log.warn(f"{self.path}: {problem}; see --libsvm bag")

    def _spans(self, entries: Entries, schema: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """(lines, columns): where the cells start and end. A bag's cell stays empty."""
        starts = np.full((len(entries.numbers), len(schema)), entries.zero, np.int32)
        absent_length = 1 if self.layout == "indices" else 0  # an absent cell is that spare 0, or else is empty
        ends = starts + absent_length
        starts[:, 0] = entries.label_starts
        ends[:, 0] = entries.label_ends
        if self.layout == "bag":
            return starts, ends
        is_uneven = entries.counts != len(schema) - 1
        if self.layout == "positions" and is_uneven.any():
            place = f"{entries.table.path}, line {entries.numbers[is_uneven.argmax()]}"
            raise InputError(f"{place}: not {len(schema) - 1} entries; train with --libsvm bag")

        keys, which = self._keys(entries)
        places = {name.partition("_")[2]: place for place, name in enumerate(schema) if place}
        columns = np.array([places.get(key, 0) for key in keys], int).take(which)  # 0 if it is unknown
        places_in_table = entries.owners * len(schema) + columns
        _, from_end = np.unique(places_in_table[::-1], return_index=True)  # of repeats, the last stays
        kept = len(columns) - 1 - from_end
        kept = kept[columns[kept] > 0]
        self._left_out += len(columns) - len(kept)
        is_value = np.array([name.startswith("value") for name in schema]).take(columns)
        of_index, of_value = entries.table.spans(INDEX), entries.table.spans(VALUE)
        for cells, index, value in zip((starts, ends), of_index, of_value, strict=True):
            cells[entries.owners[kept], columns[kept]] = np.where(is_value, value, index)[kept]
        return starts, ends


def _varies(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """For each group of entries, whether it has several values."""
    examples = np.zeros(groups.max(initial=-1) + 1)
    examples[groups] = values
    return np.bincount(groups, examples[groups] != values) > 0


def _are_columns(entries: Entries, groups: np.ndarray) -> bool:
    """Whether in each group, either the values or the indices say it all."""
    has_values = np.bincount(groups, entries.values() != 1) > 0
    _, indices = entries.table.distinct(INDEX)
    return not (_varies(indices, groups) & has_values).any()


def _guess_layout(entries: Entries) -> str:
    fields, which = entries.table.distinct(FIELD)
    repeats_a_field = not np.diff(np.sort(entries.owners * len(fields) + which)).all()
    if "" not in fields and not repeats_a_field:
        # Lines that are scaled to a length of 1 have one value throughout.
        is_normalised = not _varies(entries.values(), entries.owners).any() and entries.counts.max() > 1
        return "fields" if is_normalised or _are_columns(entries, which) else "bag"
    if not np.ptp(entries.counts) and _are_columns(entries, entries.positions):
        return "positions"
    return "indices" if len(set(entries.table.distinct(INDEX)[0])) <= MAX_INDICES else "bag"
