"""Encoding a click log, in chunks, by an encoder that is fitted on its training rows.

A field is a categorical column or a bucketed number. Its first two table rows stand for an unknown (or rare) value and
for a missing one.
"""

import zlib
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common import click_columns, dialect, log
from common.cells import Chunk, Vocabulary
from common.click_columns import Schema
from common.click_rows import Arrays, Data, Encoder, Store, cached, held_out, select
from common.errors import InputError

__all__ = ["encode", "field_names", "load", "row_ids"]

UNKNOWN, ABSENT = 0, 1
SAMPLE_ROWS = 100_000  # for quantiles
FORMAT_FLAGS = [*dialect.FLAGS, "valid_fraction", "split", "split_seed"]


def load(cache: Path, args: Namespace, given: Schema | None = None) -> Data:
    """Encode --train_data, --valid_data and --test_data. A `given` schema also means plainly standardised numbers."""
    paths = {"train": args.train_data, "valid": args.valid_data, "test": args.test_data}

    def build(stores: dict[str, Store]) -> Encoder:
        schema = given or click_columns.choose(args.train_data, args)
        vocabularies = [Vocabulary() for _ in schema["categorical"]]
        timed = args.split == "last" and args.valid_fraction and not args.valid_data
        for block in _labelled(args.train_data, args, schema, lambda chunk: _parse(chunk, schema, vocabularies, timed)):
            stores["raw"].append(block)
        is_held = held_out(stores["raw"], args, bool(args.valid_data))
        encoder, renumbered = _fit(stores["raw"], is_held, vocabularies, schema, args, logarithm=not given)
        vocabularies.clear()  # they hold every rare value too
        counts = np.zeros(sum(encoder["sizes"]), np.int64)
        for numbers, block in stores["raw"].blocks():
            held, block = is_held(numbers, block), _transform(block, encoder, renumbered)
            np.add.at(counts, block["ids"][~held].ravel(), 1)
            stores["train"].append(select(block, ~held))
            stores["valid"].append(select(block, held))
        for part in ("valid", "test"):
            for block in _labelled(paths[part], args, schema, encode(encoder)) if paths[part] else ():
                stores[part].append(block)
        return encoder | {"counts": torch.from_numpy(counts)}

    sources = [path for named in paths.values() if named for path in ([named] if isinstance(named, str) else named)]
    flags = [getattr(args, name) for name in (*FORMAT_FLAGS, *click_columns.FLAGS, "min_count", "buckets")]
    return cached(cache, sources, (paths, flags, given), build)


def _labelled(path: Any, args: Namespace, schema: Schema, parse: Callable[[Chunk], Arrays]) -> Iterator[Arrays]:
    kept = skipped = 0
    for chunk in click_columns.read(path, args, schema):
        if schema["label"] not in chunk.places:
            raise InputError(f"{chunk.path} has no label column; --predict takes files without one")
        block = parse(chunk)
        keep = ~np.isnan(block["label"])
        kept, skipped = kept + keep.sum(), skipped + (~keep).sum()
        yield block if keep.all() and not schema["segments"] else select(block, keep)
    if not kept:
        raise InputError(f"{path}: no row has a label")
    if skipped:
        log.warn(f"{path}: skipped {skipped:,} rows without a label")


def _parse(chunk: Chunk, schema: Schema, vocabularies: list[Vocabulary], timed: bool = False) -> Arrays:
    """Numbers as they stand, and categories as their numbers in the vocabularies."""
    block: Arrays = {"label": np.full(len(chunk), np.nan, np.float32), "weight": np.ones(len(chunk), np.float32)}
    if schema["label"] in chunk.places:
        block["label"] = click_columns.labels(chunk, schema["label"])
    for role, most, wanted in (("weight", 1e12, "a weight from 0 to 1e12"), ("yardstick", 1, "a probability")):
        if schema[role] in chunk.places:
            block[role] = chunk.numbers(schema[role])
            if len(bad := np.flatnonzero(~((block[role] >= 0) & (block[role] <= most)) & ~np.isnan(block["label"]))):
                raise chunk.error(bad[0], schema[role], f"expected {wanted}. Mend it, or give the column another role")
            block[role] = block[role].astype(np.float32)
    if timed and schema["time"] in chunk.places:
        block["time"] = chunk.times(schema["time"])
    numbers = [chunk.numbers(column, "or train with the column under --categorical") for column in schema["numeric"]]
    codes = [words.encode(chunk, column) for words, column in zip(vocabularies, schema["categorical"], strict=True)]
    block["numbers"] = np.array(numbers, np.float64).reshape(len(numbers), len(chunk)).T.clip(-1e100, 1e100)
    block["codes"] = np.array(codes, np.int32).reshape(len(codes), len(chunk)).T
    for number, inputs in enumerate(schema["segments"]):
        entries = sorted(entry for part in inputs for entry in _tokens(chunk, *part))
        rows, keys, values = np.array(entries, np.float64).reshape(-1, 3).T
        block[f"rows{number}"], block[f"keys{number}"] = rows.astype(np.int64), keys.astype(np.int64)
        block[f"values{number}"] = values.astype(np.float32)
    return block


def _tokens(chunk: Chunk, column: int, mod: int, offset: int) -> Iterator[tuple[int, int, float]]:
    """Row, key and value of each token `id` or `id:value` in cells such as `shoes|12345:0.5`."""
    spellings, index = chunk.distinct(column)
    parsed: list[list[tuple[int, float]]] = [[] for _ in spellings]
    for which, cell in enumerate(spellings):
        for name, colon, value in (token.strip().partition(":") for token in cell.split("|") if token.strip()):
            try:
                number = int(name) if name.isascii() and name.isdigit() else zlib.crc32(name.encode())
                parsed[which].append((offset + number % mod, float(value) if colon else 1.0))
                if not abs(parsed[which][-1][1]) < 1e30:
                    raise ValueError(value)
            except ValueError:
                problem = "is not id or id:number, joined by |"
                raise chunk.spelling_error(column, spellings, index, which, problem) from None
    return ((row, key, value) for row, which in enumerate(index.tolist()) for key, value in parsed[which])


def _squash(numbers: np.ndarray, logarithm: bool) -> np.ndarray:
    return np.copysign(np.log1p(abs(numbers)), numbers) if logarithm else numbers


def _fit(
    raw: Store,
    is_held: Callable[..., np.ndarray],
    words: list[Vocabulary],
    schema: Schema,
    args: Namespace,
    logarithm: bool,
) -> tuple[Encoder, list[np.ndarray]]:
    """The encoder, from training rows alone; and per categorical column, the table row of each vocabulary number."""
    counts = [np.zeros(len(vocabulary) + 1, np.int64) for vocabulary in words]
    stride = len(raw.open()) // SAMPLE_ROWS + 1
    samples, clicks, sums, origin = [], np.zeros(2), np.zeros((3, len(schema["numeric"]))), None
    for numbers, block in raw.blocks():
        training = ~is_held(numbers, block)
        for tally, codes in zip(counts, block["codes"][training].T, strict=True):
            np.add.at(tally, codes, 1)  # a missing value is -1, the last
        samples.append(block["numbers"][training][::stride].copy())
        clicks += np.bincount(block["label"][training].astype(int), block["weight"][training], 2)
        values = _squash(block["numbers"], logarithm)
        origin = np.nan_to_num(np.fmin.reduce(values)) if origin is None else origin  # keeps the sums of squares small
        values = values[training] - origin
        sums += (~np.isnan(values)).sum(0), np.nansum(values, 0), np.nansum(values**2, 0)
    if not clicks.all():
        raise InputError(f"{args.train_data}: the training rows have only one class. Check --label_column and --split")
    mean, square = sums[1:] / np.maximum(sums[0], 1)
    deviation = np.sqrt(np.maximum(square - mean**2, 0))
    encoder: Encoder = {"schema": schema, "log": logarithm, "mean": (origin + mean).tolist(), "clicks": clicks.tolist()}
    encoder |= {"deviation": np.where(deviation > 1e-7 * abs(mean), deviation, 1).tolist(), "values": [], "edges": []}
    renumbered = []
    for vocabulary, tally in zip(words, counts, strict=True):
        common, ids = np.flatnonzero(tally[:-1] >= args.min_count), vocabulary.ids()
        encoder["values"].append([ids[number] for number in common.tolist()])
        renumbered.append(np.full(len(tally), UNKNOWN, np.int32))
        renumbered[-1][common], renumbered[-1][-1] = 2 + np.arange(len(common)), ABSENT
    buckets = int(np.clip(len(raw.open()) ** (1 / 3) / 4, 4, 64)) if args.buckets is None else args.buckets
    for column in np.concatenate(samples).T if buckets and logarithm else ():
        encoder["edges"].append(_edges(column[~np.isnan(column)], buckets))
    encoder["sizes"] = [2 + len(values) for values in encoder["values"]] + [3 + len(e) for e in encoder["edges"]]
    return encoder, renumbered


def _edges(values: np.ndarray, buckets: int) -> list[float]:
    """The upper ends of all buckets but the last."""
    if len(distinct := np.unique(values)) <= buckets:
        return distinct[:-1].tolist()
    edges = np.unique(np.quantile(values, np.arange(1, buckets) / buckets, method="lower"))
    return edges[edges < distinct[-1]].tolist()


def _transform(block: Arrays, encoder: Encoder, renumbered: list[np.ndarray]) -> Arrays:
    numbers, codes = block["numbers"], block["codes"]
    fields = [table[np.minimum(column, len(table) - 2)] for table, column in zip(renumbered, codes.T, strict=True)]
    for edges, column in zip(encoder["edges"], numbers.T, strict=False):
        fields.append(np.where(np.isnan(column), ABSENT, 2 + np.searchsorted(edges, column)))
    offsets = np.cumsum([0, *encoder["sizes"]], dtype=np.int32)[:-1]
    dense = np.nan_to_num((_squash(numbers, encoder["log"]) - encoder["mean"]) / encoder["deviation"])
    limit = 8 if encoder["log"] else 1e30  # a wild value must not decide a prediction
    return {name: array for name, array in block.items() if name not in ("numbers", "codes", "time")} | {
        "dense": dense.clip(-limit, limit).astype(np.float32, order="C"),
        "ids": np.ascontiguousarray(np.array(fields, np.int32).reshape(len(fields), len(codes)).T + offsets),
    }


def encode(encoder: Encoder) -> Callable[[Chunk], Arrays]:
    """A function from the chunks of `click_columns.read` to batches, for files other than the training data."""
    vocabularies = [Vocabulary(values, grow=False) for values in encoder["values"]]
    renumbered = [np.array([*range(2, len(values) + 2), UNKNOWN, ABSENT], np.int32) for values in encoder["values"]]
    return lambda chunk: _transform(_parse(chunk, encoder["schema"], vocabularies), encoder, renumbered)


def field_names(encoder: Encoder) -> list[str]:
    schema = encoder["schema"]
    columns = schema["categorical"] + schema["numeric"][: len(encoder["edges"])]
    return [schema["names"][column] or str(column + 1) for column in columns]


def row_ids(encoder: Encoder) -> list[tuple[str, str | int]]:
    """What each table row stands for, by which --init_from matches rows."""
    values = encoder["values"] + [range(2, 3 + len(edges)) for edges in encoder["edges"]]
    return [(name, v) for name, own in zip(field_names(encoder), values, strict=True) for v in (UNKNOWN, ABSENT, *own)]
