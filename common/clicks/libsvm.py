"""libsvm, libfm and libffm lines, read as if they were a table whose first column is the label."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from common import log
from common.errors import InputError
from common.tables import table, text
from common.tables.cells import Chunk

__all__ = ["LAYOUTS", "SUFFIXES", "Lines", "recognise"]

LAYOUTS = ["fields", "positions", "indices", "bag"]
SUFFIXES = (*table.SUFFIXES, ".libsvm", ".libfm", ".libffm", ".svm", ".ffm")
ENTRY = re.compile(r"(?<!\S)(?:(\w+):)?(\d+):([-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?)(?!\S)")
MAX_INDICES = 200  # more distinct indices than this are a bag, not columns
SAMPLE_LINES = 20_000
CHUNK_LINES = 10_000

Entry = tuple[str, str, str]  # ENTRY's groups: field, index and value. There are too many to make an object of each


class Line(NamedTuple):
    number: int
    label: str
    entries: list[Entry]


class Column(NamedTuple):
    place: int
    holds_values: bool  # and not indices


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


def _read_lines(file: text.TextFile) -> Iterator[Line]:
    for number, line in file.lines():
        words = [word for word in _words(line) if not word.startswith("qid:")]
        if not words:
            continue
        label = "" if ":" in words[0] else words.pop(0)
        entries = ENTRY.findall(" ".join(words))
        if len(entries) < len(words):
            raise InputError(f"{file.path}, line {number}: expected a label, then index:value entries")
        yield Line(number, label, entries)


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
            sample = islice(self._every_line(), SAMPLE_LINES)
            layout = _guess_layout([line.entries for line in sample])
        self.layout = layout

    def _every_line(self) -> Iterator[Line]:
        for path in text.parts(self.path, SUFFIXES):
            yield from _read_lines(text.TextFile(path, self.encoding))

    @cached_property
    def names(self) -> list[str]:
        """From all lines, since a field may first appear late. So may so many indices that the layout becomes a bag."""
        if self.layout == "bag":
            return ["label", "entries"]
        first_indices: dict[str, str] = {}
        varying = set()
        for line in self._every_line():
            for key, (_, index, _) in zip(self._keys(line), line.entries, strict=True):
                if first_indices.setdefault(key, index) != index:
                    varying.add(key)
            if self._is_guessed and self.layout == "indices" and len(first_indices) > MAX_INDICES:
                self.layout = "bag"
                return ["label", "entries"]
        keys = sorted(first_indices, key=lambda key: (len(key), key))
        return ["label", *(f"field_{key}" if key in varying else f"value_{key}" for key in keys)]

    def _keys(self, line: Line) -> list[str]:
        """What names the column of each entry."""
        if self.layout == "fields":
            return [field for field, _, _ in line.entries]
        if self.layout == "positions":
            return [str(place + 1) for place in range(len(line.entries))]
        return [index for _, index, _ in line.entries]

    def chunks(
        self,
        schema: Sequence[str],
        required: Sequence[int],
        optional: Sequence[int] = (),
        synonyms: Mapping[int, Collection[str]] | None = None,
        decimals: dict[int, str] | None = None,
    ) -> Iterator[Chunk]:
        columns = {}
        for place, name in enumerate(schema[1:], 1):
            kind, _, key = name.partition("_")
            columns[key] = Column(place, holds_values=kind == "value")
        rows = 0
        self._left_out = 0
        for path in text.parts(self.path, SUFFIXES):
            lines = _read_lines(text.TextFile(path, self.encoding))
            while batch := list(islice(lines, CHUNK_LINES)):
                cells = [cell for line in batch for cell in self._cells(path, line, columns)]
                places = {column: column for column in (*required, *optional)}
                if not any(line.label for line in batch):
                    places.pop(0, None)
                yield Chunk.of_cells(path, cells, [line.number for line in batch], places, {})
                rows += len(batch)
        log.info(f"{self.path}: {rows:,} libsvm lines, read by {self.layout}")
        if self._left_out:
            problem = f"left out {self._left_out:,} entries of an unknown or repeated column"
            log.warn(f"{self.path}: {problem}; see --libsvm bag")

    def _cells(self, path: Path, line: Line, columns: Mapping[str, Column]) -> list[str]:
        if self.layout == "bag":
            return [line.label, "|".join(f"{index}:{value}" for _, index, value in line.entries)]
        if self.layout == "positions" and len(line.entries) != len(columns):
            raise InputError(f"{path}, line {line.number}: not {len(columns)} entries; train with --libsvm bag")
        absent = "0" if self.layout == "indices" else ""
        row = [line.label] + [absent] * len(columns)
        filled = set()
        for key, (_, index, value) in zip(self._keys(line), line.entries, strict=True):
            if key in columns and key not in filled:
                column = columns[key]
                row[column.place] = value if column.holds_values else index
                filled.add(key)
        self._left_out += len(line.entries) - len(filled)
        return row


def _is_one_column(entries: Sequence[Entry]) -> bool:
    """Either the values or the indices say it all."""
    indices = {index for _, index, _ in entries}
    values = {float(value) for _, _, value in entries}
    return len(indices) == 1 or values == {1}


def _repeats_a_field(entries: Sequence[Entry]) -> bool:
    return len({field for field, _, _ in entries}) < len(entries)


def _guess_layout(rows: list[list[Entry]]) -> str:
    by_field = defaultdict(list)
    for field, index, value in chain(*rows):
        by_field[field].append((field, index, value))
    if "" not in by_field and not any(map(_repeats_a_field, rows)):
        is_normalised = all(len({value for _, _, value in entries}) <= 1 for entries in rows)  # to a length of 1
        is_normalised = is_normalised and any(len(entries) > 1 for entries in rows)
        return "fields" if is_normalised or all(map(_is_one_column, by_field.values())) else "bag"
    equally_long = len(set(map(len, rows))) == 1
    if equally_long and all(map(_is_one_column, zip(*rows, strict=True))):
        return "positions"
    indices = {index for _, index, _ in chain(*rows)}
    return "indices" if len(indices) <= MAX_INDICES else "bag"
