"""Which of a file's columns or properties are targets, and their cells as labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common.errors import InputError
from common.graphs.arrays import Header, numbered
from common.tables.cells import Chunk, Vocabulary, cells_of
from common.tables.checks import check_classes, missing_labels, warn_of_unused
from common.tables.columns import find_column, listed_names, name_key
from common.tables.options import ReadOptions
from common.tables.values import category_key, common_affix, holds_dates, is_missing, numeric_share

ID_NAMES = ["id", "name", "title", "molid", "moleculeid", "compoundid", "cid", "index"]
LABEL_NAMES = ["label", "class", "target", "y", "activity", "outcome"]

Column = tuple[Sequence[Chunk], int]  # a file's chunks, and the column's number in them


@dataclass(frozen=True)
class GraphOptions(ReadOptions):
    """What the flags say about reading graphs. What is None is guessed."""

    target: str | None = None
    smiles_column: str | None = None
    features: str = "stereo"
    by_time: bool = False  # whether the training table's rows are put in order of time


def find_targets(names: Sequence[str], typed: str, source: object) -> list[int]:
    """The places in `names` of what --target lists."""
    listed = listed_names(typed, names)
    for name in listed:
        if name.isdigit() and name not in names:
            raise InputError(f"--target {name} is not a name in {source}. Give some of: {', '.join(names)}")
    places = [find_column(names, name, "--target", source) for name in listed]
    return list(dict.fromkeys(places))


def _is_text(cells: Sequence[str]) -> bool:
    """Assays often have cells such as >100 among their numbers. Those are then refused with their line."""
    return numeric_share(cells) < 0.5 and not common_affix(cells)


def choose_targets(columns: Mapping[str, Sequence[str]], typed: str | None, header: Header, path: Path) -> list[str]:
    """Those of the training data, those of --target, or the only candidate: numbers, or text with a few values."""
    names = list(columns)
    if "targets" in header:
        known = set(map(name_key, header["targets"]))
        return [name for name in names if name_key(name) in known]
    if typed is not None and typed != "all":
        return [names[place] for place in find_targets(names, typed, path)]

    free = {name: own for name, own in columns.items() if not (name_key(name) in ID_NAMES or holds_dates(own))}
    candidates = []
    for name, cells in free.items():
        has_two_values = len(set(map(category_key, cells)) - {""}) == 2
        if (has_two_values or not _is_text(cells)) and (any(cells) or typed):
            candidates.append(name)
    classes = [name for name, cells in free.items() if name not in candidates and 1 < len(set(cells)) <= len(cells) / 2]
    if not candidates or (not typed and names[-1] in classes):  # the last place is a target's usual one
        candidates += classes
    elif not typed:
        candidates += [name for name in classes if name_key(name) in LABEL_NAMES]
    if len(candidates) > 1 and not typed:
        raise InputError(f"{path} has several possible targets. Set --target all, or some of: {', '.join(candidates)}")
    warn_of_unused(path, [name for name in classes if name not in candidates], "Check --target")
    return candidates


def read_labels(columns: Mapping[str, Column], rows: int, header: Header) -> np.ndarray:
    """(rows, targets). The targets and their classes are put in `header`, in place of the training data's.

    A column of text becomes classes, as does one that the training data had as classes.
    """
    is_training = "targets" not in header
    known_keys = map(name_key, header.get("targets", ()))
    trained_classes = dict(zip(known_keys, header.get("classes", ()), strict=True))
    if header.get("source") == "TU":  # whose classes are written as numbers
        trained_classes["class"] = True
    header.update(targets=list(columns), classes=[], decimals=dict(header.get("decimals", {})))
    labels = np.full((rows, len(columns)), np.nan)
    for place, (name, (chunks, column)) in enumerate(columns.items()):
        cells = cells_of(chunks, column)
        known = trained_classes.get(name_key(name), _is_text(cells))
        if not known:
            labels[:, place] = _numbers(name, chunks, column, header["decimals"])
            header["classes"].append(None)
            continue
        cells = list(map(Vocabulary(known if isinstance(known, list) else (), folded=True).spelling, cells))
        found = set(cells) - {""}
        if isinstance(known, list):
            found = {cell for cell in found if cell in known or not is_missing(cell)}
        else:
            found -= missing_labels(found)
        if is_training and len(found) > 2:
            check_classes(chunks[0].path, found, rows, "--target")
        numbers = numbered(sorted(found))
        labels[:, place] = [numbers.get(cell, np.nan) for cell in cells]
        header["classes"].append(list(numbers))
    return labels


def _numbers(name: str, chunks: Sequence[Chunk], column: int, decimals: dict[str, str]) -> np.ndarray:
    """`decimals` holds the decimal marks that are known, by the targets' keys, and gains this one's."""
    key = name_key(name)
    marks = {column: decimals[key]} if key in decimals else {}
    parts = []
    for chunk in chunks:
        chunk.decimals = marks
        parts.append(chunk.numbers(column, f"or leave that value of {name} empty"))
    if marks:
        decimals[key] = marks[column]
    return np.concatenate(parts)
