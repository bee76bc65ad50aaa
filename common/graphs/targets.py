"""Which of a file's columns or properties are targets, and their cells as labels."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common.errors import InputError
from common.graphs.arrays import Graph, Graphs, Header
from common.tables.cells import Chunk
from common.tables.columns import find_column, name_key
from common.tables.numbers import numeric_share

__all__ = ["ID_NAMES", "Record", "choose_targets", "find_targets", "graphs_of_records", "read_labels"]

ID_NAMES = ["id", "name", "title", "molid", "moleculeid", "compoundid", "cid", "index"]
SAMPLE_RECORDS = 2000  # by which the targets are chosen


class Record(NamedTuple):
    """A graph from a format that gives it named values."""

    line: int
    graph: Graph
    values: dict[str, str]


def find_targets(names: Sequence[str], typed: str, source: object) -> list[int]:
    """The places in `names` of what --target lists."""
    listed = [typed]
    if typed not in names:  # a name may have a comma in it
        listed = [name.strip() for name in typed.split(",")]
    for name in listed:
        if name.isdigit() and name not in names:
            raise InputError(f"--target {name} is not a name in {source}. Give some of: {', '.join(names)}")
    places = [find_column(names, name, "--target", source) for name in listed]
    return list(dict.fromkeys(places))


def _is_text(cells: Sequence[str]) -> bool:
    """Assays often have cells such as >100 among their numbers."""
    return numeric_share(cells) < 0.5


def choose_targets(columns: Mapping[str, Sequence[str]], typed: str | None, header: Header, path: Path) -> list[str]:
    """Those of the training data, those of --target, or the only candidate: numbers, or text with a few values."""
    names = list(columns)
    if "targets" in header:
        known = set(map(name_key, header["targets"]))
        return [name for name in names if name_key(name) in known]
    if typed is not None and typed != "all":
        return [names[place] for place in find_targets(names, typed, path)]

    free = {name: cells for name, cells in columns.items() if name_key(name) not in ID_NAMES}
    candidates = []
    for name, cells in free.items():
        has_two_values = len(set(cells) - {""}) == 2
        if (has_two_values or not _is_text(cells)) and (any(cells) or typed):
            candidates.append(name)
    if not candidates:  # then classes will do
        candidates = [name for name, cells in free.items() if 1 < len(set(cells)) <= len(cells) / 2]
    if len(candidates) > 1 and not typed:
        raise InputError(f"{path} has several possible targets. Set --target all, or some of: {', '.join(candidates)}")
    return candidates


def read_labels(chunks: Sequence[Chunk], columns: Mapping[str, int], header: Header) -> np.ndarray:
    """(rows, targets). The targets and their classes are put in `header`, in place of the training data's.

    A column of text becomes classes, as does one that the training data had as classes.
    """
    known_keys = map(name_key, header.get("targets", ()))
    had_classes = dict(zip(known_keys, header.get("classes", ()), strict=True))
    if header.get("source") == "TU":  # whose classes are written as numbers
        had_classes["class"] = True
    header["targets"] = list(columns)
    header["classes"] = []
    labels = np.full((sum(map(len, chunks)), len(columns)), np.nan)
    for place, (name, column) in enumerate(columns.items()):
        cells = []
        for chunk in chunks:
            cells += chunk.texts(column) if column in chunk.places else [""] * len(chunk)
        classes = None
        if had_classes.get(name_key(name), _is_text(cells)):
            classes = sorted(set(cells) - {""})
            numbers = {cell: number for number, cell in enumerate(classes)}
            labels[:, place] = [numbers.get(cell, np.nan) for cell in cells]
        else:
            labels[:, place] = np.concatenate([_numbers(chunk, column) for chunk in chunks])
        header["classes"].append(classes)
    return labels


def _numbers(chunk: Chunk, column: int) -> np.ndarray:
    if column not in chunk.places:
        return np.full(len(chunk), np.nan)
    return chunk.numbers(column)


def graphs_of_records(path: Path, records: Iterable[Record], typed: str | None, header: Header) -> Graphs:
    """The records' values become ids and labels. `typed` is the value of --target."""
    lines = []
    properties = []

    def noting_values() -> Iterator[Graph]:  # one at a time, since a Graph takes far more memory than its arrays
        for record in records:
            lines.append(record.line)
            properties.append(record.values)
            ids = {name: value for name, value in record.values.items() if name_key(name) in ID_NAMES}
            yield record.graph._replace(ids={**ids, **record.graph.ids})

    graphs = Graphs.of(noting_values(), header)
    names = dict.fromkeys(name for values in properties for name in values)
    sample = {}
    for name in names:
        sample[name] = [values.get(name, "") for values in properties[:SAMPLE_RECORDS]]
    targets = choose_targets(sample, typed, header, path)

    # As a table, so that numbers are read as in any other. A last, empty column keeps it from having none.
    cells = []
    for values in properties:
        cells += [values.get(name, "").replace("\0", "") for name in [*targets, ""]]
    columns = {name: column for column, name in enumerate(targets)}
    places = {column: column for column in columns.values()}
    graphs.labels = read_labels([Chunk.of_cells(path, cells, lines, places, {})], columns, header)
    return graphs
