"""The encoder that turns parsed click rows into a model's inputs. It is fitted on the training rows alone.

A field is a categorical column or a bucketed number. Its first two table rows stand for an unknown (or rare) value and
for a missing one.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from common.clicks.columns import Schema
from common.clicks.parsing import parse
from common.clicks.rows import Arrays
from common.tables.cells import Chunk, Vocabulary

# A dict, since it is stored in checkpoints:
#   schema           the columns' roles, or None for upstream's files of ids
#   log              whether numbers are squashed by a logarithm; `mean` and `deviation` then standardise them
#   values, edges    the known values of each categorical column, and the bucket edges of each numeric one
#   sizes, counts    the number of table rows of each field, and how often training has each row
#   clicks           the weight of the training rows without and with a click
Encoder = dict[str, Any]

UNKNOWN, ABSENT, FIRST_VALUE = range(3)
SMALL_LOG = 200_000  # rows. Below this, a value that occurs once is worth its table row
SAMPLE_ROWS = 100_000  # for quantiles
MAX_DEVIATIONS = 8  # a wild value must not decide a prediction


class Fitted(NamedTuple):
    encoder: Encoder
    table_rows: list[np.ndarray]  # for each categorical column, the table row of each code


def _squash(numbers: np.ndarray, logarithm: bool) -> np.ndarray:
    return np.copysign(np.log1p(abs(numbers)), numbers) if logarithm else numbers


class _Moments:
    """The mean and deviation of each column, over blocks of rows with NaN for what is missing."""

    def __init__(self, columns: int) -> None:
        self.origin: Any = None  # near the values, which keeps the sums of squares small
        self.counts = np.zeros(columns)
        self.sums = np.zeros(columns)
        self.squares = np.zeros(columns)

    def add(self, values: np.ndarray, counted: np.ndarray) -> None:
        if self.origin is None:
            self.origin = np.nan_to_num(np.fmin.reduce(values))
        values = values[counted] - self.origin
        self.counts += (~np.isnan(values)).sum(0)
        self.sums += np.nansum(values, 0)
        self.squares += np.nansum(values**2, 0)

    def mean_and_deviation(self) -> tuple[list[float], list[float]]:
        """A constant column has a deviation of 1."""
        counts = np.maximum(self.counts, 1)
        mean = self.sums / counts
        deviation = np.sqrt(np.maximum(self.squares / counts - mean**2, 0))
        deviation = np.where(deviation > 1e-7 * abs(mean), deviation, 1)
        return (self.origin + mean).tolist(), deviation.tolist()


def fit(
    blocks: Iterable[tuple[Arrays, np.ndarray]],
    rows: int,
    schema: Schema,
    vocabularies: list[Vocabulary],
    *,
    min_count: int,
    buckets: int | None,
    logarithm: bool,
    peaks_apart: bool = False,
    knows_held_values: bool = False,
) -> Fitted:
    """`blocks` are the `rows` parsed rows, each block with a mask of those that are for training.

    With `knows_held_values`, a category that only the held-out rows have gets a table row too, for catching up on them.
    """
    tallies = [np.zeros(len(vocabulary) + 1, np.int64) for vocabulary in vocabularies]
    moments = _Moments(len(schema["numeric"]))
    clicks = np.zeros(2)
    samples = []
    for block, is_training in blocks:
        counted = block["codes"] if knows_held_values else block["codes"][is_training]
        for tally, codes in zip(tallies, counted.T, strict=True):
            np.add.at(tally, codes, 1)  # a missing value is -1, the last
        samples.append(block["numbers"][is_training][:: rows // SAMPLE_ROWS + 1].copy())
        clicks += np.bincount(block["label"][is_training].astype(int), block["weight"][is_training], 2)
        moments.add(_squash(block["numbers"], logarithm), is_training)

    min_count = min_count or (1 if rows < SMALL_LOG else 2)
    values = []
    table_rows = []
    for vocabulary, tally in zip(vocabularies, tallies, strict=True):
        common = np.flatnonzero(tally[:-1] >= min_count)
        ids = vocabulary.ids()
        values.append([ids[code] for code in common.tolist()])
        table_rows.append(_table_rows(len(ids), common))
    if buckets is None:
        buckets = int(np.clip(rows ** (1 / 3) / 4, 4, 64))
    edges = []
    if buckets and logarithm:
        edges = [_edges(column[~np.isnan(column)], buckets, peaks_apart) for column in np.concatenate(samples).T]
    sizes = [FIRST_VALUE + len(own) for own in values]
    sizes += [FIRST_VALUE + len(own) + 1 for own in edges]
    mean, deviation = moments.mean_and_deviation()
    encoder = {
        "schema": schema,
        "log": logarithm,
        "mean": mean,
        "deviation": deviation,
        "clicks": clicks.tolist(),
        "values": values,
        "edges": edges,
        "sizes": sizes,
    }
    return Fitted(encoder, table_rows)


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
    vocabularies = [Vocabulary(values, grow=False) for values in encoder["values"]]
    # Such a vocabulary has one more code than values, which all unseen values share.
    table_rows = [_table_rows(len(values) + 1, np.arange(len(values))) for values in encoder["values"]]
    fitted = Fitted(encoder, table_rows)
    return lambda chunk: transform(parse(chunk, encoder["schema"], vocabularies), fitted)


def field_names(encoder: Encoder) -> list[str]:
    schema = encoder["schema"]
    if not schema:
        return [str(field) for field in range(encoder["fields"])]
    columns = schema["categorical"] + schema["numeric"][: len(encoder["edges"])]
    return [schema["names"][column] or str(column + 1) for column in columns]


def prior_logit(encoder: Encoder) -> float:
    """The log-odds of a click in the training data."""
    others, clicks = encoder["clicks"]
    return math.log(clicks / others)


def row_ids(encoder: Encoder) -> list[tuple[str, str | int]]:
    """The field and the value that each table row stands for. A bucket goes by its row in the field."""
    buckets = [range(FIRST_VALUE, FIRST_VALUE + len(edges) + 1) for edges in encoder["edges"]]
    ids: list[tuple[str, str | int]] = []
    for name, values in zip(field_names(encoder), encoder["values"] + buckets, strict=True):
        ids += [(name, value) for value in (UNKNOWN, ABSENT, *values)]
    return ids
