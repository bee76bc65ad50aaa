"""From the cells of a click log to arrays, before anything has been fitted."""

import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from common.clicks.columns import Schema
from common.clicks.entries import INDEX, VALUE
from common.clicks.libsvm import BagChunk
from common.clicks.outcomes import labels
from common.clicks.rows import Arrays
from common.tables.cells import Chunk
from common.tables.vocabulary import Vocabulary

MAX_NUMBER = 1e100
MAX_TOKEN_VALUE = 1e30


class Token(NamedTuple):
    key: int
    value: float


def parse(
    chunk: Chunk,
    schema: Schema,
    vocabularies: list[Vocabulary],
    with_times: bool = False,
    day_first: bool | None = None,
) -> Arrays:
    """A batch that has `numbers` as they stand, and categories as their `codes` in the vocabularies."""
    size = len(chunk)
    block: Arrays = {"label": np.full(size, np.nan, np.float32), "weight": np.ones(size, np.float32)}
    if schema["label"] in chunk.places:
        block["label"] = labels(chunk, schema["label"], schema.get("outcomes"))
    labelled = ~np.isnan(block["label"])
    if schema["weight"] in chunk.places:
        block["weight"] = _bounded(chunk, schema["weight"], labelled, 1e12, "a weight from 0 to 1e12")
    if schema["yardstick"] in chunk.places:
        block["yardstick"] = _bounded(chunk, schema["yardstick"], labelled, 1, "a probability")
    if with_times and schema["time"] in chunk.places:
        block["time"] = chunk.times(schema["time"], day_first)

    numbers = np.empty((len(schema["numeric"]), size))
    for place, column in enumerate(schema["numeric"]):
        numbers[place] = chunk.numbers(column, "or train with the column under --categorical")
    codes = np.empty((len(vocabularies), size), np.int32)
    for place, column in enumerate(schema["categorical"]):
        codes[place] = vocabularies[place].encode(chunk, column)
    block["numbers"] = numbers.T.clip(-MAX_NUMBER, MAX_NUMBER)
    block["codes"] = codes.T

    for segment, inputs in enumerate(schema["segments"]):
        parts = [_bag(chunk, column, mod, offset) for column, mod, offset in inputs]
        rows, keys, values = _in_order(*map(np.concatenate, zip(*parts, strict=True)))
        block[f"rows{segment}"] = rows.astype(np.int64)
        block[f"keys{segment}"] = keys.astype(np.int64)
        block[f"values{segment}"] = values.astype(np.float32)
    return block


def _bounded(chunk: Chunk, column: int, labelled: np.ndarray, most: float, wanted: str) -> np.ndarray:
    """A column whose values must be from 0 to `most` wherever there is a label."""
    values = chunk.numbers(column)
    within = (values >= 0) & (values <= most)
    bad = np.flatnonzero(labelled & ~within)
    if len(bad):
        raise chunk.error(bad[0], column, f"expected {wanted}. Mend it, or give the column another role")
    return values.astype(np.float32)


def _bag(chunk: Chunk, column: int, mod: int, offset: int) -> tuple[np.ndarray, ...]:
    """The row, the key and the value of each token."""
    if not isinstance(chunk, BagChunk):
        return tuple(np.array(list(_entries(chunk, column, mod, offset)), np.float64).reshape(-1, 3).T)
    entries = chunk.entries
    values = entries.values()
    is_huge = abs(values) >= MAX_TOKEN_VALUE
    if is_huge.any():
        raise entries.table.error(int(is_huge.argmax()), VALUE, f"values are limited to {MAX_TOKEN_VALUE:g}")
    indices, which = entries.distinct(INDEX)
    keys = np.array([offset + int(index) % mod for index in indices], np.int64)
    return entries.owners, keys.take(which), values


def _in_order(rows: np.ndarray, keys: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, ...]:
    """By row, key and value. They mostly are so already, which a stable sort makes use of."""
    cells = rows * (keys.max(initial=0) + 1.0) + keys
    order = np.argsort(cells + 1j * values, kind="stable")  # complex numbers sort by one part, and then by the other
    return rows[order], keys[order], values[order]


def _entries(chunk: Chunk, column: int, mod: int, offset: int) -> Iterator[tuple[int, int, float]]:
    """Row, key and value of each token in cells such as `shoes|12345:0.5`."""
    spellings, index = chunk.distinct(column)
    tokens = []
    for which, cell in enumerate(spellings):
        try:
            tokens.append([_token(text.strip(), mod, offset) for text in cell.split("|") if text.strip()])
        except ValueError:
            raise chunk.spelling_error(column, spellings, index, which, "is not id or id:number, joined by |") from None
    for row, which in enumerate(index.tolist()):
        for key, value in tokens[which]:
            yield row, key, value


def _token(text: str, mod: int, offset: int) -> Token:
    name, colon, written = text.partition(":")
    number = int(name) if name.isascii() and name.isdigit() else zlib.crc32(name.encode())
    value = float(written) if colon else 1.0
    if not abs(value) < MAX_TOKEN_VALUE:  # which NaN is not either
        raise ValueError(text)
    return Token(offset + number % mod, value)
