"""From the cells of a click log to arrays, before anything has been fitted."""

import zlib
from collections.abc import Iterable

import numpy as np

from common.clicks.columns import Schema, labels
from common.clicks.libsvm import INDEX, VALUE, LinesChunk
from common.clicks.rows import Arrays
from common.tables.cells import Chunk, Vocabulary

MAX_NUMBER = 1e100
MAX_TOKEN_VALUE = 1e30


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
        parts = [_bag(chunk, *one_input) for one_input in inputs]
        rows, keys, values = map(np.concatenate, zip(*parts, strict=True))
        # By row, key and value. They mostly are so already, which a stable sort makes use of.
        cells = rows * (keys.max(initial=0) + 1.0) + keys
        order = np.argsort(cells + 1j * values, kind="stable")  # complex numbers sort by one part, then by the other
        block[f"rows{segment}"] = rows[order].astype(np.int64)
        block[f"keys{segment}"] = keys[order].astype(np.int64)
        block[f"values{segment}"] = values[order].astype(np.float32)
    return block


def _bounded(chunk: Chunk, column: int, labelled: np.ndarray, most: float, wanted: str) -> np.ndarray:
    """A column whose values must be from 0 to `most` wherever there is a label."""
    values = chunk.numbers(column)
    within = (values >= 0) & (values <= most)
    chunk.refuse(labelled & ~within, column, f"expected {wanted}. Mend it, or give the column another role")
    return values.astype(np.float32)


def _bag(chunk: Chunk, column: int, mod: int, offset: int) -> Iterable[np.ndarray]:
    """The row, the key and the value of each token, from libsvm entries or from cells such as `shoes|12345:0.5`."""
    if isinstance(chunk, LinesChunk):
        entries = chunk.entries
        values = entries.values()
        entries.table.refuse(abs(values) >= MAX_TOKEN_VALUE, VALUE, f"values are limited to {MAX_TOKEN_VALUE:g}")
        indices, which = entries.table.distinct(INDEX)
        keys = np.array([offset + int(index) % mod for index in indices], np.int64)
        return entries.owners, keys.take(which), values

    cells = chunk.texts(column)
    tokens = {}
    for cell in dict.fromkeys(cells):
        try:
            tokens[cell] = [_token(text, mod, offset) for text in map(str.strip, cell.split("|")) if text]
        except ValueError:
            raise chunk.cell_error(column, cell, "is not id or id:number, joined by |") from None
    found = [(row, *token) for row, cell in enumerate(cells) for token in tokens[cell]]
    return np.array(found, np.float64).reshape(-1, 3).T


def _token(text: str, mod: int, offset: int) -> tuple[int, float]:
    """Its key and its value."""
    name, colon, written = text.partition(":")
    number = int(name) if name.isascii() and name.isdigit() else zlib.crc32(name.encode())
    value = float(written) if colon else 1.0
    if not abs(value) < MAX_TOKEN_VALUE:  # which NaN is not either
        raise ValueError(text)
    return offset + number % mod, value
