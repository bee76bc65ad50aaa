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
DIGITS_AND_GAPS = b"0123456789: \n"
IS_ODD = bytes(code not in DIGITS_AND_GAPS for code in range(256))
IN_NAME = np.array([chr(code).isalpha() or chr(code) == "_" or code > 127 for code in range(256)])

LAYOUTS = ["fields", "positions", "indices", "bag"]
SUFFIXES = (*table.SUFFIXES, ".libsvm", ".libfm", ".libffm", ".svm", ".ffm")
ENTRY = re.compile(r"(?<!\S)(?:(\w+):)?(\d+):([-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?)(?!\S)")
MAX_INDICES = 200  # more distinct indices than this are a bag, not columns
SAMPLE_LINES = 20_000
CHUNK_LINES = 10_000  # the encoder's sums depend on it in their last digit, and so do the fingerprints of stored runs
CACHED_LINES = 1000  # whose arrays fit in the processor's cache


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
        is_no_field = is_no_index.copy()
        is_no_index[odd_pieces] = True
        is_no_field[odd_pieces[~IN_NAME[codes[odd_places]]]] = True
        is_bad = (sizes < 2) | (sizes > 3) | is_no_index.take(values - 1)
        is_bad |= (sizes == 3) & is_no_field.take(values - 2, mode="clip")
        if is_bad.any():
            line = numbers[owners[is_bad.argmax()]]
            raise InputError(f"{path}, line {line}: expected a label, then index:value entries")

        pieces = np.stack([values - 2, values - 1, values]).clip(0)
        cell_starts = starts.take(pieces)
        cell_ends = ends.take(pieces)
        cell_ends[FIELD] = np.where(sizes == 3, cell_ends[FIELD], cell_starts[FIELD])
        table = Chunk(path, data, cell_ends.T, numbers[owners], starts=cell_starts.T)
        table.decimal = "."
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

    def values(self) -> np.ndarray:
        values = self.table.numbers(VALUE, "so that it is one")
        self.table.refuse(np.isnan(values), VALUE, "expected a label, then index:value entries")
        return values

    def varies(self, column: int, groups: np.ndarray) -> np.ndarray:
        """For each group of entries, whether it has several spellings in this column."""
        packed = self.table.words(column)
        if packed is None:
            packed = np.unique(self.table.texts(column), return_inverse=True)[1][None]
        example = np.zeros((len(packed), groups.max(initial=-1) + 1), packed.dtype)
        example[:, groups] = packed
        differs = (example.take(groups, axis=1) != packed).any(0)
        return np.bincount(groups[differs], minlength=example.shape[1]) > 0


class LinesChunk(Chunk):
    """It keeps its entries, from which a bag is made."""

    entries: Entries


def recognise(file: TextFile) -> bool:
    """Whether the first line is a label, or none, and then only index:value entries."""
    for line in file.start().decode().split("\n")[:200]:
        words = line.partition("#")[0].split()
        is_lone_label = re.fullmatch(r"[+-]?\d", " ".join(words))  # which is a row of zeros, and tells nothing
        if words and not is_lone_label:
            entries = [word for word in words[1:] or words if not word.startswith("qid:")]
            return bool(entries) and all(map(ENTRY.fullmatch, entries)) and not re.search("[,;]", words[0])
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

    def _batches(self, size: int) -> Iterator[Entries]:
        for file in self._files:
            lines = _filled_lines(file)
            while batch := list(islice(lines, size)):
                yield Entries.of(file.path, batch)

    @cached_property
    def names(self) -> list[str]:
        """From all lines, since a field may first appear late. So may so many indices that the layout becomes a bag."""
        if self.layout == "bag":
            return ["label", "entries"]
        an_index: dict[str, bytes] = {}
        varying = set()
        for entries in self._batches(CACHED_LINES):
            keys, which = self._keys(entries)
            starts, ends = entries.table.spans(INDEX)
            examples = np.zeros(len(keys), int)
            examples[which] = np.arange(len(which))
            for key, example, varies in zip(keys, examples, entries.varies(INDEX, which), strict=True):
                index = entries.table.data[starts[example] : ends[example]]
                if an_index.setdefault(key, index) != index or varies:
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
        for entries in self._batches(CHUNK_LINES):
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
        chosen = np.full(starts.shape, -1)  # the entry of each cell
        chosen[entries.owners[::-1], columns[::-1]] = np.arange(len(columns))[::-1]  # of repeats, the first stays
        chosen[:, 0] = -1
        is_filled = chosen >= 0
        self._left_out += len(columns) - int(is_filled.sum())
        if not len(columns):
            return starts, ends
        holds_values = np.array([name.startswith("value") for name in schema])
        of_index, of_value = entries.table.spans(INDEX), entries.table.spans(VALUE)
        for cells, index, value in zip((starts, ends), of_index, of_value, strict=True):
            np.copyto(cells, np.where(holds_values, value.take(chosen), index.take(chosen)), where=is_filled)
        return starts, ends


def _are_columns(entries: Entries, groups: np.ndarray) -> bool:
    """Whether in each group, either the values or the indices say it all."""
    has_values = np.bincount(groups, entries.values() != 1) > 0
    return not (entries.varies(INDEX, groups) & has_values).any()


def _guess_layout(entries: Entries) -> str:
    fields, which = entries.table.distinct(FIELD)
    repeats_a_field = not np.diff(np.sort(entries.owners * len(fields) + which)).all()
    if "" not in fields and not repeats_a_field:
        is_normalised = not entries.varies(VALUE, entries.owners).any() and entries.counts.max() > 1  # to a length of 1
        return "fields" if is_normalised or _are_columns(entries, which) else "bag"
    if not np.ptp(entries.counts) and _are_columns(entries, entries.positions):
        return "positions"
    return "indices" if len(set(entries.table.distinct(INDEX)[0])) <= MAX_INDICES else "bag"
