"""An L2 penalty for tables of which each batch updates only a few rows."""

import math

import torch
from torch import Tensor, nn

from common.clicks.cache import Data
from common.kernels.rows import listed_rows

# --l2 is the strength for linear weights. These are its factors for the other kinds.
L2_EMBEDDINGS = 2.0
L2_LAYERS = 0.3


class Penalty:
    """The gradient of --l2, which is set against the loss summed over all training rows.

    It is a prior that tames rare values, and fades as the data grows. A table's row is pulled only when it is in a
    batch, and then makes up for the steps in which it was absent. On average that is the gradient of w^2 / 2.
    """

    def __init__(self, strength: float, data: Data, batch_size: int, device: torch.device) -> None:
        rows = len(data.train)
        self.steps_per_pass = math.ceil(rows / batch_size)
        frequency = data.encoder["counts"].double().clamp(1, rows) / rows
        chance_in_batch = 1 - (1 - frequency) ** batch_size
        self.row_rates = strength * (1 / (rows * chance_in_batch)).float()[:, None].to(device)
        self.layer_decay = strength * L2_LAYERS / rows  # the weight decay of a layer's matrix

    @torch.no_grad()
    def add_to_layers(self, layers: nn.Module, share: float) -> None:
        """For an optimizer that cannot apply the `layer_decay` itself."""
        for weight in layers.parameters():
            if weight.dim() == 2 and weight.grad is not None:
                weight.grad.add_(weight, alpha=share * self.layer_decay)

    @torch.no_grad()
    def add_to_table(self, table: Tensor, ids: Tensor, linear_columns: int, share: float = 1.0) -> None:
        """Add `share` of it to the gradient of the batch's rows, `ids`. The last columns may be linear weights."""
        if table.grad is None:
            return
        factors = table.new_full(table.shape[1:], L2_EMBEDDINGS)
        factors[len(factors) - linear_columns :] = 1
        if table.grad.is_sparse:
            rows, values, leaders = listed_rows(table)
            is_pulled = leaders == torch.arange(len(rows), device=rows.device)  # a row is pulled once
            weights = table.index_select(0, rows)
            rates = self.row_rates.index_select(0, rows)
        else:
            values, weights, rates = table.grad, table, self.row_rates
            is_pulled = table.new_zeros(len(table)).index_fill_(0, ids.flatten().long(), 1)
        values.addcmul_(weights, rates * is_pulled[:, None] * factors, value=share)
