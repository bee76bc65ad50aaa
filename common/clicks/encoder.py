"""From the cells of a click log to a model's inputs: they are parsed, and then go through the encoder.

That is fitted on the training rows alone. A field is a categorical column or a bucketed number. Its first
two table rows stand for an unknown (or rare) value and for a missing one.
"""

import math
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor

from common import log
from common.clicks import columns
from common.clicks.columns import Schema, labels
from common.clicks.libsvm import INDEX, VALUE, LinesChunk
from common.clicks.rows import Arrays
from common.closing import Blending
from common.tables.cells import Chunk, Vocabulary
from common.tables.checks import warn_of_unknown
from common.tables.values import plain

UNKNOWN, ABSENT, FIRST_VALUE = range(3)
SMALL_LOG = 200_000  # rows. Below this, a value that occurs once is worth its table row
SAMPLE_ROWS = 100_000  # for quantiles
MAX_DEVIATIONS = 8  # a wild value must not decide a prediction

MAX_NUMBER = 1e100
MAX_TOKEN_VALUE = 1e30


Group = tuple[int, ...]  # one field, or a cross of two or three


class Plan(TypedDict):
    """What is chosen about the partner before it is fitted."""

    groups: list[Group]
    penalties: list[float]
    codes: NotRequired[Tensor]  # after a warm start, the number that each table row has in the keys


class Partner(Plan, Blending):
    keys: Tensor  # of the groups' combinations of values, sorted
    effects: Tensor  # what each of those adds to the logit
    counts: Tensor  # how often training has had each
    count_slopes: Tensor  # each group's factor on the logarithm of that
    mean_effects: Tensor  # of each group
    slopes: Tensor  # of the numbers' bent lines
    bias: float


class Encoder(TypedDict, total=False):
    """Upstream's files hold ids already. Their encoder has no schema, but the number of `fields`."""

    schema: Any  # the columns' roles as a Schema, or None
    fields: int
    log: bool  # whether numbers are squashed by a logarithm
    mean: list[float]  # these two then standardise them
    deviation: list[float]
    values: list[list[str]]  # the known values of each categorical column
    edges: list[list[float]]  # the bucket edges of each numeric column
    sizes: list[int]  # the number of table rows of each field
    counts: Tensor  # how often training has each table row
    earlier_counts: Tensor  # after a warm start, how often earlier runs had each, less the rows that are used again
    clicks: list[float]  # the weight of the training rows without and with a click
    seen_rows: Tensor  # a hash of each row that the network learns from
    span: int  # how many rows go into one such hash
    is_kept_back: Tensor  # which of the held-out rows it never learns from
    partner: Partner  # under --stack, the one whose effects the network reads


class Fitted(NamedTuple):
    encoder: Encoder
    table_rows: list[np.ndarray]  # for each categorical column, the table row of each code


def _squash(numbers: np.ndarray, logarithm: bool) -> np.ndarray:
    return np.copysign(np.log1p(abs(numbers)), numbers) if logarithm else numbers


def fit(
    blocks: Iterable[tuple[Arrays, np.ndarray, np.ndarray]],
    rows: int,
    schema: Schema,
    vocabularies: list[Vocabulary],
    *,
    min_count: int,
    buckets: int | None,
    logarithm: bool,
    peaks_apart: bool = False,
    earlier: Encoder | None = None,
) -> Fitted:
    """`blocks` are the `rows` parsed rows, each block with a mask of those that are for training.

    A second mask adds the held-out rows that are learnt at the end. Their categories get table rows too.
    An `earlier` encoder keeps its values, with which the vocabularies must begin, and its way with numbers.
    """
    tallies = [np.zeros(len(vocabulary.ids) + 1, np.int64) for vocabulary in vocabularies]
    origin: Any = None  # near the numbers, which keeps the sums of squares small
    sums = np.zeros((3, len(schema["numeric"])))  # of each column: how many numbers, their sum, and that of the squares
    clicks = np.zeros(2)
    samples = []
    for block, is_training, is_learnt in blocks:
        for tally, codes in zip(tallies, block["codes"][is_learnt].T, strict=True):
            np.add.at(tally, codes, 1)  # a missing value is -1, the last
        samples.append(block["numbers"][is_training][:: rows // SAMPLE_ROWS + 1].copy())
        clicks += np.bincount(block["label"][is_training].astype(int), block["weight"][is_training], 2)
        numbers = _squash(block["numbers"], logarithm)
        if origin is None:
            origin = np.nan_to_num(np.fmin.reduce(numbers))
        shifted = numbers[is_training] - origin
        sums += [np.nansum(terms, 0) for terms in (~np.isnan(shifted), shifted, shifted**2)]

    min_count = min_count or (1 if rows < SMALL_LOG else 2)
    values = []
    table_rows = []
    for field, (vocabulary, tally) in enumerate(zip(vocabularies, tallies, strict=True)):
        if earlier:
            tally[: len(earlier["values"][field])] = min_count
        common = np.flatnonzero(tally[:-1] >= min_count)
        ids = vocabulary.ids
        values.append([ids[code] for code in common.tolist()])
        table_rows.append(_table_rows(len(ids), common))
    if buckets is None:
        buckets = int(np.clip(rows ** (1 / 3) / 4, 4, 64))
    edges = []
    if earlier:
        edges = earlier["edges"]
    elif buckets and logarithm:
        edges = [_edges(column[~np.isnan(column)], buckets, peaks_apart) for column in np.concatenate(samples).T]
    sizes = [FIRST_VALUE + len(own) for own in values]
    sizes += [FIRST_VALUE + len(own) + 1 for own in edges]
    mean, mean_square = sums[1:] / np.maximum(sums[0], 1)
    deviation = np.sqrt(np.maximum(mean_square - mean**2, 0))
    deviation = np.where(deviation > 1e-7 * abs(mean), deviation, 1)  # a constant column has a deviation of 1
    encoder: Encoder = {
        "schema": schema,
        "log": logarithm,
        "mean": (origin + mean).tolist(),
        "deviation": deviation.tolist(),
        "clicks": clicks.tolist(),
        "values": values,
        "edges": edges,
        "sizes": sizes,
    }
    if earlier:
        encoder |= {"mean": earlier["mean"], "deviation": earlier["deviation"]}
        encoder["clicks"] = (clicks + earlier["clicks"]).tolist()
    return Fitted(encoder, table_rows)


def widened(per_row: Tensor, earlier: Encoder, encoder: Encoder, fill: Any = 0) -> Tensor:
    """A tensor over the `earlier` table rows, with `fill` in the places of the rows that the `encoder` has added."""
    added = np.subtract(encoder["sizes"], earlier["sizes"])
    places = np.cumsum(earlier["sizes"]).repeat(added)
    return torch.from_numpy(np.insert(per_row.numpy(), places, fill, axis=0))


def _table_rows(codes: int, known: np.ndarray) -> np.ndarray:
    """The table row of each code. The last is for -1, a missing value."""
    rows = np.full(codes + 1, UNKNOWN, np.int32)
    rows[known] = FIRST_VALUE + np.arange(len(known))
    rows[-1] = ABSENT
    return rows


def _edges(values: np.ndarray, buckets: int, peaks_apart: bool) -> list[float]:
    """The upper ends of all buckets but the last. With `peaks_apart`, a value that fills a bucket gets its own."""
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) <= buckets:
        return distinct[:-1].tolist()
    is_peak = (counts > len(values) / buckets) & peaks_apart
    peaks = np.flatnonzero(is_peak)
    others = np.repeat(distinct[~is_peak], counts[~is_peak])
    parts = max(buckets - len(peaks), 1)
    quantiles = np.quantile(others, np.arange(1, parts) / parts, method="lower")
    edges = np.unique([*quantiles, *distinct[peaks], *distinct[peaks - 1]])
    return edges[edges < distinct[-1]].tolist()


def transform(block: Arrays, fitted: Fitted) -> Arrays:
    """Parsed rows, with `dense` and `ids` in place of their numbers and codes."""
    encoder = fitted.encoder
    numbers = block["numbers"]
    fields = [rows[codes] for rows, codes in zip(fitted.table_rows, block["codes"].T, strict=True)]
    for edges, column in zip(encoder["edges"], numbers.T, strict=False):
        bucket = FIRST_VALUE + np.searchsorted(edges, column)
        fields.append(np.where(np.isnan(column), ABSENT, bucket))
    offsets = np.cumsum([0, *encoder["sizes"]], dtype=np.int32)[:-1]
    ids = np.array(fields, np.int32).reshape(len(fields), len(numbers)).T + offsets

    standardised = (_squash(numbers, encoder["log"]) - encoder["mean"]) / encoder["deviation"]
    limit = MAX_DEVIATIONS if encoder["log"] else 1e30
    dense = np.nan_to_num(standardised).clip(-limit, limit)
    others = {name: array for name, array in block.items() if name not in ("numbers", "codes", "time")}
    return others | {"dense": dense.astype(np.float32, order="C"), "ids": np.ascontiguousarray(ids)}


def encode(encoder: Encoder) -> Callable[[Chunk], Arrays]:
    """A function from the chunks of `columns.read` to batches, for files other than the training data."""
    vocabularies = columns.vocabularies(encoder["schema"], encoder["values"], grow=False)
    # Such a vocabulary has one more code than values, which all unseen values share.
    table_rows = [_table_rows(len(values) + 1, np.arange(len(values))) for values in encoder["values"]]
    fitted = Fitted(encoder, table_rows)
    return lambda chunk: transform(parse(chunk, encoder["schema"], vocabularies), fitted)


def field_names(encoder: Encoder) -> list[str]:
    schema = encoder["schema"]
    if not schema:
        return [str(field) for field in range(encoder["fields"])]
    fields = schema["categorical"] + schema["numeric"][: len(encoder["edges"])]
    return [schema["names"][column] or str(column + 1) for column in fields]


def count_unknown(batch: Arrays, encoder: Encoder) -> np.ndarray:
    """For each field, how many rows have a value that was rare or unseen in training."""
    return (batch["ids"] == np.cumsum([0, *encoder["sizes"]])[:-1] + UNKNOWN).sum(0)


def report_unknown(source: object, unknown: Any, rows: int, encoder: Encoder) -> None:
    if encoder["values"]:
        share = unknown.sum() / (rows * len(encoder["values"]))
        log.info(f"{source}: {share:.1%} of the categorical cells were rare or unseen in training")
        warn_of_unknown(source, dict(zip(field_names(encoder), unknown, strict=True)), rows)


def prior_logit(encoder: Encoder) -> float:
    """The log-odds of a click in the training data."""
    others, clicks = encoder["clicks"]
    return math.log(clicks / others)


def row_ids(encoder: Encoder) -> list[tuple[str, str | int]]:
    """The field and the value that each table row stands for. A bucket goes by its row in the field."""
    buckets = [range(FIRST_VALUE, FIRST_VALUE + len(edges) + 1) for edges in encoder["edges"]]
    ids: list[tuple[str, str | int]] = []
    categories: list[Any] = [map(plain, values) for values in encoder["values"]]
    for name, values in zip(field_names(encoder), [*categories, *buckets], strict=True):
        ids += [(name, value) for value in (UNKNOWN, ABSENT, *values)]
    return ids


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
    digits = plain(name)
    number = int(digits) if digits.isascii() and digits.isdigit() else zlib.crc32(name.encode())
    value = float(written) if colon else 1.0
    if not abs(value) < MAX_TOKEN_VALUE:  # which NaN is not either
        raise ValueError(text)
    return offset + number % mod, value
