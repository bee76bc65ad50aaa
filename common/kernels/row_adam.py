"""Adam for tables with sparse gradients, so that a step touches only the rows of its batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim.adam import adam


class RowAdam(optim.Adam):
    """Adam on the rows that a sparse gradient names. Copied out, they go through torch's fused kernel.

    torch's SparseAdam would train to other weights, since it adds its epsilon before the correction of the bias.
    """

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        for group in self.param_groups:
            for table in group["params"]:
                if table.grad is not None:
                    self._update(table, table.grad.to_sparse(1).coalesce(), group)

    def _update(self, table: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state = self.state[table]
        if not state:
            state.update(step=table.new_zeros(()), mean=torch.zeros_like(table), square=torch.zeros_like(table))
        rows = gradient.indices()[0]
        weights = table.index_select(0, rows)
        mean = state["mean"].index_select(0, rows)
        square = state["square"].index_select(0, rows)
        settings = {name: group[name] for name in ("lr", "eps", "weight_decay", "amsgrad", "maximize", "fused")}
        settings["beta1"], settings["beta2"] = group["betas"]
        adam([weights], [gradient.values()], [mean], [square], [], [state["step"]], **settings)
        table.index_copy_(0, rows, weights)
        state["mean"].index_copy_(0, rows, mean)
        state["square"].index_copy_(0, rows, square)
