"""A sparse matrix of ratings, with operations that need little spare memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from common import stop
from common.kernels.ranges import ranges
from common.kernels.sparse import csr
from common.kernels.transfers import upload

PIECE_ENTRIES = 1 << 20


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
            if not len(entries):
                continue
            keys = (rows[entries] - low).astype(np.int64) * width + columns[entries]
            keys, order = stable_sort(keys)
            is_last = np.append(keys[1:] != keys[:-1], True)
            kept = entries[order[is_last]]
            counts[low:high] = np.bincount(rows[kept] - low, minlength=high - low)
            sorted_columns[filled : filled + len(kept)] = columns[kept]
            sorted_values[filled : filled + len(kept)] = values[kept]
            filled += len(kept)
        starts = np.append(0, counts.cumsum())
        return Ratings(starts, sorted_columns[:filled], sorted_values[:filled], shape)

    @staticmethod
    def empty(shape: tuple[int, int]) -> "Ratings":
        nothing = np.zeros(0, np.int32)
        return Ratings.build(nothing, nothing, np.zeros(0, np.float32), shape)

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
        if 2 * np.count_nonzero(keep) < len(keep):  # list the rarer kind, which takes less memory
            starts = np.searchsorted(np.flatnonzero(keep), self.starts)
        else:
            starts = self.starts - np.searchsorted(np.flatnonzero(~keep), self.starts)
        return Ratings(starts, self.columns[keep], self.values[keep], self.shape)

    def pieces(self) -> Iterator["Ratings"]:
        """Views of consecutive rows, with about PIECE_ENTRIES entries each."""
        height, width = self.shape
        cuts = np.searchsorted(self.starts, range(0, len(self.values), PIECE_ENTRIES))
        for low, high in pairwise(np.unique([0, *cuts, height])):
            stop.check()
            entries = slice(self.starts[low], self.starts[high])
            starts = self.starts[low : high + 1] - self.starts[low]
            yield Ratings(starts, self.columns[entries], self.values[entries], (high - low, width))

    def column_sums(self, term: Callable[["Ratings"], np.ndarray | None] = lambda _: None) -> np.ndarray:
        """For each column, the sum of a term over its entries, or by default their number."""
        sums = np.zeros(self.shape[1])
        for piece in self.pieces():
            sums += np.bincount(piece.columns, term(piece), len(sums))
        return sums

    def transposed(self) -> "Ratings":
        height, width = self.shape
        return Ratings.build(self.columns, self.rows(), self.values, (width, height))

    def sparse(self, values: Tensor | None = None) -> Tensor:
        """A CSR tensor of the ratings, or of other `values` in their places."""
        if values is None:
            values = torch.from_numpy(self.values)
        starts = torch.from_numpy(self.starts.astype(np.int32))
        return csr(starts, torch.from_numpy(self.columns), values, self.shape)

    def rated(self) -> Tensor:
        """A CSR tensor with a 1 for each rating."""
        return self.sparse(torch.ones(len(self.values)))

    def index(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """What selects the entries from a dense tensor of this shape."""
        rows = upload(torch.from_numpy(self.rows()), device)
        columns = upload(torch.from_numpy(self.columns), device)
        return rows, columns


def stable_sort(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sorted keys and their positions. Sorting both packed in one number is several times faster than argsort."""
    bits = len(keys).bit_length()
    if keys.max() >> (63 - bits):  # there is no room for the position
        return np.sort(keys), np.argsort(keys, kind="stable")
    packed = np.sort((keys << bits) | np.arange(len(keys)))
    return packed >> bits, packed & ((1 << bits) - 1)


def _bands(rows: np.ndarray, height: int) -> Iterator[tuple[int, int]]:
    """Up to 32 ranges of rows with about equally many entries."""
    sample = np.sort(rows[:: len(rows) // 4096 + 1])
    bands = min(32, len(rows) // 200_000 + 1)
    cuts = sample[:: len(sample) // bands + 1]
    return pairwise(np.unique([0, *cuts, height]).tolist())
