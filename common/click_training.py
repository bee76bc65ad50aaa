"""Training on encoded click rows: the order of batches, and the care of tables with a row per value."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import checkpoint, clicks
from common.click_rows import Encoder
from common.errors import InputError

__all__ = ["L2_EMBEDDINGS", "L2_LAYERS", "Order", "add_penalty", "copy_weights", "penalty_rates"]

WINDOW_ROWS = 1 << 20
L2_EMBEDDINGS, L2_LAYERS = 2.0, 0.3  # --l2 is for linear weights; these are its factors for the other kinds


class Order:
    """The rows of any batch, as a function of its number, in memory that does not grow with the data.

    A pass shuffles runs of one batch's length, and then the rows within each window of about a million. So a batch
    mixes rows from all over the log, yet only one window of a mapped file has to be in memory at a time.
    """

    def __init__(self, rows: int, batch_size: int, seed: int, shuffle: bool, smallest: int = 1) -> None:
        self.rows, self.size, self.seed, self.shuffle = rows, batch_size, seed, shuffle
        self.per_pass = rows // batch_size + (rows % batch_size >= smallest)
        self._per_window = math.ceil(WINDOW_ROWS / batch_size)
        self._window: tuple[tuple[int, int], np.ndarray] = ((-1, -1), np.zeros(0))

    def size_of(self, step: int) -> int:
        return min(self.size, self.rows - step % self.per_pass * self.size)

    def __getitem__(self, step: int) -> np.ndarray | slice:
        lap, batch = divmod(step, self.per_pass)
        if not self.shuffle:
            return slice(batch * self.size, (batch + 1) * self.size)
        window, batch = divmod(batch, self._per_window)
        if self._window[0] != (lap, window):
            whole = self.rows // self.size
            runs = np.append(np.random.default_rng([self.seed, lap]).permutation(whole), whole)  # the short one is last
            rows = runs[window * self._per_window :][: self._per_window, None] * self.size + np.arange(self.size)
            random = np.random.default_rng([self.seed, lap, window + 1])
            self._window = (lap, window), random.permutation(rows[rows < self.rows])
        return self._window[1][batch * self.size : (batch + 1) * self.size]


def penalty_rates(counts: Tensor, rows: int, batch_size: int) -> Tensor:
    """(table rows, 1). Only the rows of a batch are updated, so each takes the share of an L2 penalty that it missed
    while absent. On average that is the gradient of w^2 / 2, set against the loss summed over all `rows`: a prior
    that tames rare values, and fades as the data grows."""
    in_batch = 1 - (1 - counts.double().clamp(1, rows) / rows) ** batch_size
    return (1 / (rows * in_batch)).float()[:, None]


@torch.no_grad()
def add_penalty(table: Tensor, rates: Tensor, share: float = 1.0) -> None:
    """To the table's gradient."""
    if table.grad is not None and table.grad.is_sparse:
        table.grad = table.grad.coalesce()
        rows = table.grad.indices()[0]
        table.grad.values().addcmul_(table.index_select(0, rows), rates.index_select(0, rows), value=share)
    elif table.grad is not None:
        table.grad.addcmul_(table, rates, value=share)


def copy_weights(
    model: torch.nn.Module,
    encoder: Encoder,
    source: Mapping[str, Any],
    tables: Sequence[str],
    leave: tuple[str, ...] = (),
) -> None:
    """Start from another run's checkpoint, but for names that start as in `leave`. The rows of the named tables are
    matched by field and value."""
    before, ids = source.get("encoders", encoder), {}
    if encoder["schema"] and before["schema"]:
        if clicks.field_names(before) != clicks.field_names(encoder):
            raise InputError("the starting weights are for other columns. Give their column flags")
        ids = dict.fromkeys(tables, (clicks.row_ids(encoder), clicks.row_ids(before)))
    checkpoint.copy_weights(model, source["model"], ids, leave)
