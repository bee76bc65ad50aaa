"""A sparse matrix of ratings and its biases, by operations that need little spare memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import log, stop
from common.hardware import CPU, to_device
from common.kernels.indices import ranges
from common.kernels.sparse import csr

PIECE_ENTRIES = 1 << 20
PRIOR_RATINGS = 10  # a bias is estimated as if this many average ratings were added
BIAS_ROUNDS = 5


@dataclass
class Ratings:
    """In compressed rows. An entry is a rating whatever its value, so 0 does not mean unrated."""

    starts: np.ndarray  # (rows + 1,) where each row's entries begin
    columns: np.ndarray  # (entries,) int32, ascending within a row
    values: np.ndarray  # (entries,) float32
    shape: tuple[int, int]

    @staticmethod
    def build(rows: np.ndarray, columns: np.ndarray, values: np.ndarray, shape: tuple[int, int]) -> "Ratings":
        """Of repeated entries the last is kept. One band of rows is sorted at a time."""
        height, width = shape
        counts = np.zeros(height, np.int64)
        sorted_columns = np.empty(len(rows), np.int32)
        sorted_values = np.empty(len(rows), values.dtype)
        filled = 0
        for low, high in _bands(rows, height):
            stop.check()
            entries = np.flatnonzero((rows >= low) & (rows < high))
            keys = (rows[entries] - low).astype(np.int64) * width + columns[entries]
            order = np.argsort(keys, kind="stable")
            is_last = np.diff(keys[order], append=-1) != 0
            kept = entries[order[is_last]]
            counts[low:high] = np.bincount(rows[kept] - low, minlength=high - low)
            sorted_columns[filled : filled + len(kept)] = columns[kept]
            sorted_values[filled : filled + len(kept)] = values[kept]
            filled += len(kept)
        starts = np.append(0, counts.cumsum())
        return Ratings(starts, sorted_columns[:filled], sorted_values[:filled], shape)

    def counts(self) -> np.ndarray:
        """The number of entries in each row."""
        return np.diff(self.starts)

    def rows(self) -> np.ndarray:
        """The row of each entry."""
        return np.repeat(np.arange(self.shape[0], dtype=np.int32), self.counts())

    def take(self, rows: np.ndarray) -> "Ratings":
        counts = self.starts[rows + 1] - self.starts[rows]
        entries = ranges(self.starts[rows], counts)
        starts = np.append(0, counts.cumsum())
        return Ratings(starts, self.columns[entries], self.values[entries], (len(rows), self.shape[1]))

    def where(self, keep: np.ndarray) -> "Ratings":
        """The entries for which `keep` is true."""
        starts = np.searchsorted(np.flatnonzero(keep), self.starts)
        return Ratings(starts, self.columns[keep], self.values[keep], self.shape)

    def pieces(self) -> Iterator[tuple[int, "Ratings"]]:
        """Views of consecutive rows, with about PIECE_ENTRIES entries each, after the number of their first row."""
        height, width = self.shape
        cuts = np.searchsorted(self.starts, range(0, len(self.values), PIECE_ENTRIES))
        for low, high in pairwise(np.unique([0, *cuts, height])):
            stop.check()
            entries = slice(self.starts[low], self.starts[high])
            starts = self.starts[low : high + 1] - self.starts[low]
            yield low, Ratings(starts, self.columns[entries], self.values[entries], (high - low, width))

    def column_sums(self, term: Callable[["Ratings"], np.ndarray | None] = lambda _: None) -> np.ndarray:
        """For each column, the sum of a term over its entries, or by default their number."""
        sums = np.zeros(self.shape[1])
        for _, piece in self.pieces():
            sums += np.bincount(piece.columns, term(piece), len(sums))
        return sums

    def transposed(self) -> "Ratings":
        return Ratings.build(self.columns, self.rows(), self.values, self.shape[::-1])

    def with_values(self, values: np.ndarray) -> "Ratings":
        return replace(self, values=values.astype(np.float32))

    def rated(self) -> "Ratings":
        """A 1 for each rating."""
        return self.with_values(np.ones_like(self.values))

    def arrays(self) -> list[np.ndarray]:
        return [self.starts, self.columns, self.values]

    def index(self) -> tuple[Tensor, Tensor]:
        """What selects the entries from a dense tensor of this shape."""
        return torch.from_numpy(self.rows()), torch.from_numpy(self.columns)

    def places(self, device: torch.device) -> Tensor:
        """The same for that tensor flattened, which takes a GPU far fewer operations."""
        return to_device(self.rows() * np.int64(self.shape[1]) + self.columns, device)

    def sparse(self) -> Tensor:
        starts, columns, values = map(torch.from_numpy, self.arrays())
        return csr(starts.int(), columns, values, self.shape)

    def times(self, dense: Tensor) -> Tensor:
        """The product with a dense matrix, for which embedding_bag is the quickest CPU kernel."""
        starts, columns, values = map(torch.from_numpy, self.arrays())
        return F.embedding_bag(columns, dense, starts[:-1].int(), mode="sum", per_sample_weights=values)

    def dense(self, device: torch.device = CPU.device) -> Tensor:
        dense = torch.zeros(self.shape, device=device)
        dense.view(-1).index_copy_(0, self.places(device), to_device(self.values, device))
        return dense


class Biases:
    """A rating is about mean + rows[row] + columns[column]. They are fitted by alternating least squares."""

    def __init__(self, ratings: Ratings, rounds: int = BIAS_ROUNDS) -> None:
        self.mean = float(ratings.values.mean(dtype=np.float64))
        squares = ratings.column_sums(lambda piece: (piece.values - np.float64(self.mean)) ** 2)
        self.spread = float(np.sqrt(squares.sum() / len(ratings.values))) or 1.0  # the ratings' standard deviation
        counts = ratings.column_sums()
        self.columns = np.zeros(ratings.shape[1])
        for _ in range(rounds):
            self.columns = ratings.column_sums(self.less_row_biases) / (counts + PRIOR_RATINGS)
        self.rows = np.concatenate([self.of_rows(piece) for _, piece in ratings.pieces()])

    def of_rows(self, ratings: Ratings) -> np.ndarray:
        """The biases of any rows over the same columns."""
        residuals = ratings.values - self.mean - self.columns[ratings.columns]
        return np.bincount(ratings.rows(), residuals, ratings.shape[0]) / (ratings.counts() + PRIOR_RATINGS)

    def less_row_biases(self, ratings: Ratings) -> np.ndarray:
        """Each entry, less the mean and its row's bias."""
        return ratings.values - self.mean - np.repeat(self.of_rows(ratings), ratings.counts())

    def gain(self, changes: np.ndarray, residuals: np.ndarray) -> float:
        """The factor, from 0, by which a model's changes to the biases' predictions fit the residuals best."""
        prior = self.spread**2  # makes it lean to 1 when there are few rows
        return float(max((changes @ residuals + prior) / (changes @ changes + prior), 0))


def in_batches(rows: np.ndarray, width: int, label: str) -> Iterator[np.ndarray]:
    """Batches small enough for a dense array `width` wide."""
    size = int(np.clip(2**22 // width, 16, 1024))
    for start in log.counted(range(0, len(rows), size), label):
        yield rows[start : start + size]


def _bands(rows: np.ndarray, height: int) -> Iterator[tuple[int, int]]:
    """Up to 32 ranges of rows with about equally many entries."""
    sample = np.sort(rows[:: len(rows) // 4096 + 1])
    bands = min(32, len(rows) // 200_000 + 1)
    cuts = sample[:: len(sample) // bands + 1]
    return pairwise(np.unique([0, *cuts, height]).tolist())
