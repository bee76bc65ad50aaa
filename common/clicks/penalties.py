"""An L2 penalty for tables of which each batch updates only a few rows."""

import torch
from torch import Tensor

# --l2 is the strength for linear weights. These are its factors for the other kinds.
L2_EMBEDDINGS = 2.0
L2_LAYERS = 0.3


def penalty_rates(counts: Tensor, rows: int, batch_size: int) -> Tensor:
    """(table rows, 1): how hard to pull each row towards 0 when it is in a batch, given how often training has it.

    Each row makes up for the steps in which it was absent. On average that is the gradient of w^2 / 2, set against the
    loss summed over all `rows`: a prior that tames rare values, and fades as the data grows.
    """
    frequency = counts.double().clamp(1, rows) / rows
    chance_in_batch = 1 - (1 - frequency) ** batch_size
    return (1 / (rows * chance_in_batch)).float()[:, None]


@torch.no_grad()
def add_penalty(table: Tensor, rates: Tensor, share: float = 1.0) -> None:
    """Add `share` of the penalty to the table's gradient."""
    if table.grad is None:
        return
    if table.grad.is_sparse:
        table.grad = table.grad.coalesce()
        rows = table.grad.indices()[0]
        table.grad.values().addcmul_(table.index_select(0, rows), rates.index_select(0, rows), value=share)
    else:
        table.grad.addcmul_(table, rates, value=share)
