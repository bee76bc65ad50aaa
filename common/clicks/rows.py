"""Encoded click rows: in files on disk, and in the batches that are read from those.

A row has a `label`, a `weight` and perhaps a `yardstick`; `dense` (D,), its standardised numbers; and `ids` (F,), a
table row for each field. Segment s adds entries, `keys{s}` and `values{s}`. On disk, `ends{s}` says where each row's
entries end. In a batch, `rows{s}` says which row each entry is in. Under --stack, `hints` come from the partner.
Where a warm start's network learns old rows again, `is_new` marks those that are for the partner.
"""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import files, log
from common.hardware import to_device
from common.kernels.indices import ranges

Arrays = dict[str, np.ndarray]
Batch = dict[str, Tensor]
PER_ENTRY = ("keys", "values")
BLOCK_VALUES = 1 << 21
WINDOW_ROWS = 1 << 20


class Rows:
    """Encoded rows, in memory or mapped from disk."""

    def __init__(self, arrays: Arrays, hints: Callable[[Arrays], np.ndarray] | None = None) -> None:
        self.arrays = arrays
        self.hints = hints  # computes them for rows that have none stored

    def __len__(self) -> int:
        return len(self.arrays["label"])

    def take(self, rows: np.ndarray) -> Arrays:
        """Copies of the given rows."""
        batch: Arrays = {}
        for name, array in self.arrays.items():
            if name.startswith("ends"):
                batch |= self._take_segment(name.removeprefix("ends"), rows)
            elif not name.startswith(PER_ENTRY):
                batch[name] = array.take(rows, axis=0)
        return batch

    def batch(self, numbers: np.ndarray, device: torch.device) -> Batch:
        """Every tensor has a row per example: a segment's entries are (B, longest bag), filled up with 0."""
        arrays = self.take(numbers)
        if self.hints:
            arrays["hints"] = self.hints(arrays)
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        segments = [name.removeprefix("rows") for name in arrays if name.startswith("rows")]
        for segment in segments:
            rows = tensors.pop(f"rows{segment}")
            places = torch.arange(len(rows)) - torch.searchsorted(rows, rows)
            longest = int(places.max()) + 1 if len(rows) else 1
            for kind in PER_ENTRY:
                entries = tensors[kind + segment]
                padded = entries.new_zeros(len(numbers), longest)
                tensors[kind + segment] = padded.index_put_((rows, places), entries)
        return {name: to_device(tensor, device) for name, tensor in tensors.items()}

    def _take_segment(self, segment: str, rows: np.ndarray) -> Arrays:
        ends = self.arrays[f"ends{segment}"]
        starts = np.where(rows > 0, ends[rows - 1], 0)
        counts = ends[rows] - starts
        entries = ranges(starts, counts)
        taken = {kind + segment: self.arrays[kind + segment][entries] for kind in PER_ENTRY}
        return taken | {f"rows{segment}": np.repeat(np.arange(len(rows)), counts)}


def select(block: Arrays, keep: np.ndarray) -> Arrays:
    """The kept rows of a batch, in the form that a Store takes."""
    kept = {}
    for name, array in block.items():
        if name.startswith("rows"):
            segment = name.removeprefix("rows")
            counts = np.bincount(array, minlength=len(keep))
            kept[f"ends{segment}"] = counts[keep].cumsum()
            for kind in PER_ENTRY:
                kept[kind + segment] = block[kind + segment][keep[array]]
        elif not name.startswith(PER_ENTRY):
            kept[name] = array[keep]
    return kept


def as_rows(batch: Arrays) -> Rows:
    return Rows(select(batch, np.ones(len(batch["label"]), bool)))


class Store:
    """Named arrays that grow on disk. Plain writes, because a full disk kills a process that writes to a mapping."""

    def __init__(self, path: Path, layout: dict[str, list[Any]] | None = None) -> None:
        self.path = path
        self.layout = layout or {}  # [dtype, shape] by name, as the cache's index stores it

    def append(self, arrays: Arrays) -> None:
        with files.writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            for name, array in arrays.items():
                if name.startswith("ends"):
                    array = array + self._length(name.replace("ends", "keys"))  # after the entries already stored
                shape = [self._length(name) + len(array), *array.shape[1:]]
                self.layout[name] = [array.dtype.str, shape]
                with (self.path / name).open("ab") as file:
                    file.write(array.tobytes())

    def _length(self, name: str) -> int:
        _, shape = self.layout.get(name, ["", [0]])
        return shape[0]

    def open(self) -> Rows:
        arrays = {}
        for name, (dtype, shape) in self.layout.items():
            if all(shape):
                arrays[name] = np.asarray(np.memmap(self.path / name, dtype, "r", shape=tuple(shape)))
            else:  # an empty file cannot be mapped
                arrays[name] = np.zeros(shape, dtype)
        return Rows(arrays)

    def blocks(self) -> Iterator[tuple[np.ndarray, Arrays]]:
        """Row numbers and rows, mapped afresh each time so that the pages already read are let go."""
        total = len(self.open())
        values_per_row = sum(math.prod(shape[1:]) for _, shape in self.layout.values())
        size = max(1, BLOCK_VALUES // values_per_row)
        for start in log.counted(range(0, total, size), "encoding", "blocks"):
            numbers = np.arange(start, min(start + size, total))
            yield numbers, self.open().take(numbers)


class Order:
    """Call it with a step for that step's row numbers. Its memory does not grow with the data.

    A pass shuffles runs of one batch's length, and then the rows within each window of about a million. So a batch
    mixes rows from all over the log, yet only one window of a mapped file has to be in memory at a time. A last batch
    of fewer than `smallest` rows is left out.
    """

    def __init__(self, rows: int, batch_size: int, seed: int, shuffle: bool, smallest: int = 1) -> None:
        self.rows = rows
        self.size = batch_size
        self.seed = seed
        self.shuffle = shuffle
        whole_batches, left_over = divmod(rows, batch_size)
        self.per_pass = whole_batches + (left_over >= smallest)
        self._per_window = math.ceil(WINDOW_ROWS / batch_size)
        self._window_at: tuple[int, int] | None = None  # the pass and the window that `_window` holds
        self._window = np.zeros(0)

    def __call__(self, step: int) -> np.ndarray:
        lap, batch = divmod(step, self.per_pass)
        if not self.shuffle:
            return np.arange(batch * self.size, min((batch + 1) * self.size, self.rows))
        window, batch = divmod(batch, self._per_window)
        if self._window_at != (lap, window):
            self._window_at = lap, window
            self._window = self._shuffled_window(lap, window)
        return self._window[batch * self.size : (batch + 1) * self.size]

    def _shuffled_window(self, lap: int, window: int) -> np.ndarray:
        whole_runs = self.rows // self.size
        runs = np.random.default_rng([self.seed, lap]).permutation(whole_runs)
        runs = np.append(runs, whole_runs)  # the short one is last
        own = runs[window * self._per_window : (window + 1) * self._per_window]
        rows = own[:, None] * self.size + np.arange(min(self.size, self.rows))
        return np.random.default_rng([self.seed, lap, window + 1]).permutation(rows[rows < self.rows])
