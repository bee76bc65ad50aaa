"""libsvm, libfm and libffm lines, read as if they were a table whose first column is the label."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path

import numpy as np

from common import log
from common.clicks.entries import FIELD, INDEX, VALUE, Entries, filled_lines
from common.errors import InputError
from common.tables import table, text
from common.tables.cells import Chunk

LAYOUTS = ["fields", "positions", "indices", "bag"]
SUFFIXES = (*table.SUFFIXES, ".libsvm", ".libfm", ".libffm", ".svm", ".ffm")
ENTRY = re.compile(r"(?<!\S)(?:(\w+):)?(\d+):([-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?)(?!\S)")
MAX_INDICES = 200  # more distinct indices than this are a bag, not columns
SAMPLE_LINES = 20_000
CHUNK_LINES = 10_000  # the encoder's sums depend on it in their last digit, and so do the fingerprints of stored runs
CACHED_LINES = 1000  # whose arrays fit in the processor's cache


@dataclass
class BagChunk(Chunk):
    """Its one feature is a bag, whose entries are already apart."""

    entries: Entries = field(kw_only=True)


def _first_file(path: Path, encoding: str | None) -> text.TextFile:
    return text.TextFile(text.parts(path, SUFFIXES)[0], encoding)


def _words(line: str) -> list[str]:
    """Without a closing comment."""
    return line.partition("#")[0].split()


def recognise(path: Path, encoding: str | None) -> bool:
    """Whether the first line is a label, or none, and then only index:value entries."""
    start = next(_first_file(path, encoding).blocks(1 << 16), b"").decode()
    lines = filter(None, map(_words, start.split("\n")[:200]))
    for words in lines:
        if re.fullmatch(r"[+-]?\d", " ".join(words)):  # a label alone is a row of zeros, and tells nothing
            continue
        entries = [word for word in words[1:] or words if not word.startswith("qid:")]
        return bool(entries) and all(map(ENTRY.fullmatch, entries)) and not re.search("[,;]", words[0])
    return False


class Lines:
    """Has what the click reader needs of a Table. The `layout` says what becomes a column:

    fields     each field of field:index:value entries
    positions  each place in lines that all have the same number of entries
    indices    each index, which is 0 where it is absent
    bag        one column of all entries

    Under the first two, a column whose index never varies holds the values, and any other holds the indices.
    """

    def __init__(self, path: Path, encoding: str | None, layout: str | None = None) -> None:
        self.path = path
        self.encoding = encoding
        self._is_guessed = not layout
        if not layout:
            lines = chain.from_iterable(map(filled_lines, self._files()))
            sample = list(islice(lines, SAMPLE_LINES))
            layout = _guess_layout(Entries.of(path, sample)) if sample else "indices"
        self.layout = layout

    def _files(self) -> list[text.TextFile]:
        return [text.TextFile(path, self.encoding) for path in text.parts(self.path, SUFFIXES)]

    def _batches(self, size: int) -> Iterator[Entries]:
        for file in self._files():
            lines = filled_lines(file)
            while batch := list(islice(lines, size)):
                yield Entries.of(file.path, batch)

    @cached_property
    def names(self) -> list[str]:
        """From all lines, since a field may first appear late. So may so many indices that the layout becomes a bag."""
        if self.layout == "bag":
            return ["label", "entries"]
        an_index: dict[str, str] = {}
        varying = set()
        for entries in self._batches(CACHED_LINES):
            keys, which = self._keys(entries)
            examples = np.zeros(len(keys), int)
            examples[which] = np.arange(len(which))
            for key, example, varies in zip(keys, examples, entries.varies(INDEX, which), strict=True):
                index = entries.text(example, INDEX)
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
        return entries.distinct(FIELD if self.layout == "fields" else INDEX)

    def chunks(
        self,
        schema: Sequence[str],
        required: Sequence[int],
        optional: Sequence[int] = (),
        synonyms: Mapping[int, Collection[str]] | None = None,
        decimals: dict[int, str] | None = None,
    ) -> Iterator[Chunk]:
        rows = 0
        self._left_out = 0
        for entries in self._batches(CHUNK_LINES):
            places = {column: column for column in (*required, *optional)}
            if (entries.label_starts == entries.label_ends).all():
                places.pop(0, None)
            starts, ends = self._spans(entries, schema)
            table = entries.table
            make = partial(BagChunk, entries=entries) if self.layout == "bag" else Chunk
            yield make(table.path, table.data, ends, entries.numbers, places, {}, starts=starts)
            rows += len(entries.numbers)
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
    fields, which = entries.distinct(FIELD)
    repeats_a_field = not np.diff(np.sort(entries.owners * len(fields) + which)).all()
    if "" not in fields and not repeats_a_field:
        is_normalised = not entries.varies(VALUE, entries.owners).any() and entries.counts.max() > 1  # to a length of 1
        return "fields" if is_normalised or _are_columns(entries, which) else "bag"
    if not np.ptp(entries.counts) and _are_columns(entries, entries.positions):
        return "positions"
    return "indices" if len(set(entries.distinct(INDEX)[0])) <= MAX_INDICES else "bag"
