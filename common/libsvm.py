"""libsvm, libfm and libffm lines, read as if they were a table whose first column is the label."""

import re
from argparse import Namespace
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path

from common import log, tables, text
from common.cells import Chunk
from common.errors import InputError

__all__ = ["LAYOUTS", "Lines", "recognise"]

LAYOUTS = ["fields", "positions", "indices", "bag"]
SUFFIXES = (*tables.SUFFIXES, ".libsvm", ".libfm", ".libffm", ".svm", ".ffm")
ENTRY = re.compile(r"(?<!\S)(?:(\w+):)?(\d+):([-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?)(?!\S)")
MAX_INDICES = 200  # more distinct indices than this are a bag, not columns
Line = tuple[int, str, list[tuple[str, str, str]]]  # line number, label, and (field, index, value) per entry


def recognise(path: Path, args: Namespace) -> bool:
    """Whether the first line is a label, or none, and then only index:value entries."""
    block = next(text.TextFile(text.parts(path, SUFFIXES)[0], args.encoding).blocks(1 << 16), b"").decode()
    lines = [words for line in block.split("\n")[:200] if (words := line.partition("#")[0].split())]
    words = next((words for words in lines if not re.fullmatch(r"[+-]?[01]", " ".join(words))), [])  # all zeros
    entries = [word for word in words[1:] or words if not word.startswith("qid:")]
    return bool(entries) and all(map(ENTRY.fullmatch, entries)) and not re.search("[,;]", words[0])


class Lines:
    """Has what the click reader needs of a Table. The `layout` says what becomes a column:

    fields     each field of field:index:value entries
    positions  each place in lines that all have the same number of entries
    indices    each index, which is 0 where it is absent
    bag        one column of all entries

    Under the first two, a column whose index never varies holds the values, and any other holds the indices.
    """

    def __init__(self, path: Path, args: Namespace, layout: str | None = None) -> None:
        self.path, self.encoding = path, args.encoding
        top = list(islice(self._lines(text.TextFile(text.parts(path, SUFFIXES)[0], args.encoding)), 20_000))
        self.layout = layout or _guess_layout(top)
        indices: dict[str, set[str]] = {}
        for _, _, entries in top:
            for place, entry in enumerate(entries):
                indices.setdefault(self._key(place, entry), set()).add(entry[1])
        keys = sorted(indices, key=lambda key: (len(key), key))
        self.names = ["label", *(f"{'value' if len(indices[key]) == 1 else 'field'}_{key}" for key in keys)]
        self.names = ["label", "entries"] if self.layout == "bag" else self.names

    def _key(self, place: int, entry: tuple[str, str, str]) -> str:
        return {"fields": entry[0], "positions": str(place + 1)}.get(self.layout, entry[1])

    def _lines(self, file: text.TextFile) -> Iterator[Line]:
        for number, line in file.lines():
            if words := [word for word in line.partition("#")[0].split() if not word.startswith("qid:")]:
                label = "" if ":" in words[0] else words.pop(0)
                if len(entries := ENTRY.findall(" ".join(words))) < len(words):
                    raise InputError(f"{file.path}, line {number}: expected a label, then index:value entries")
                yield number, label, entries

    def chunks(
        self,
        schema: Sequence[str],
        required: Sequence[int],
        optional: Sequence[int] = (),
        synonyms: Mapping[int, Collection[str]] | None = None,
    ) -> Iterator[Chunk]:
        columns = {name.partition("_")[2]: (column, name[0] == "v") for column, name in enumerate(schema) if column}
        rows = unknown = 0
        for path in text.parts(self.path, SUFFIXES):
            lines = self._lines(text.TextFile(path, self.encoding))
            while batch := list(islice(lines, 10_000)):
                cells = []
                for number, label, entries in batch:
                    row = [label] + ["0" if self.layout == "indices" else ""] * len(columns)
                    filled = set()
                    if self.layout == "positions" and len(entries) != len(columns):
                        raise InputError(f"{path}, line {number}: not {len(columns)} entries; train with --libsvm bag")
                    if self.layout == "bag":
                        row[1], entries = "|".join(f"{index}:{value}" for _, index, value in entries), []
                    for place, entry in enumerate(entries):
                        column, is_value = columns.get(self._key(place, entry), (0, False))
                        if column and column not in filled:
                            row[column] = entry[2] if is_value else entry[1]
                            filled.add(column)
                    unknown += len(entries) - len(filled)
                    cells += row
                labelled = any(label for _, label, _ in batch)
                places = {column: column for column in (*required, *optional) if column or labelled}
                yield Chunk.of_cells(path, cells, [number for number, _, _ in batch], places, {})
                rows += len(batch)
        log.info(f"{self.path}: {rows:,} libsvm lines, read by {self.layout}")
        if unknown:
            log.warn(f"{self.path}: left out {unknown:,} entries of an unknown or repeated column; see --libsvm bag")


def _is_one_column(entries: Sequence[tuple[str, str, str]]) -> bool:
    """Either the values or the indices say it all."""
    return len({index for _, index, _ in entries}) == 1 or {float(value) for _, _, value in entries} == {1}


def _guess_layout(lines: list[Line]) -> str:
    rows = [entries for _, _, entries in lines]
    by_field: dict[str, list[tuple[str, str, str]]] = {}
    for entry in chain(*rows):
        by_field.setdefault(entry[0], []).append(entry)
    if "" not in by_field and all(len({entry[0] for entry in entries}) == len(entries) for entries in rows):
        return "fields" if all(map(_is_one_column, by_field.values())) else "bag"
    if len({len(entries) for entries in rows}) == 1 and all(map(_is_one_column, zip(*rows, strict=True))):
        return "positions"
    return "indices" if len({index for entries in rows for _, index, _ in entries}) <= MAX_INDICES else "bag"
