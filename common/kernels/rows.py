"""Optimizers for tables with sparse gradients, so that a step touches only the rows of its batch.

Torch's own merge the repeats of a row first. On a GPU that waits for the number of distinct rows, so there they stay.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim.adam import adam


def listed_rows(table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The rows that a table's sparse gradient lists, a view of its values, and the entry that leads each one's row."""
    gradient: Any = table.grad
    if table.is_cpu:
        gradient = table.grad = gradient.coalesce()
    rows = gradient._indices()[0]  # torch's documented way to read a tensor with repeats
    leaders = torch.arange(len(rows), device=rows.device)
    if not gradient.is_coalesced():  # of the writes to one place, one wins
        leaders = rows.new_empty(len(table)).scatter_(0, rows, leaders).index_select(0, rows)
    return rows, gradient._values(), leaders


def _update_rows(table: Tensor, states: list[Tensor], update: Callable[..., None]) -> None:
    """Call `update(gradient, weights, *states)` on copies of the rows that have a gradient, and write them back."""
    gradient: Any = table.grad
    if not gradient.is_sparse:
        table.grad = gradient.to_sparse(1)
    rows, values, leaders = listed_rows(table)
    if not table.is_cpu:  # every repeat gets its row's whole gradient, so that all write back the same
        values = torch.zeros_like(values).index_add_(0, leaders, values).index_select(0, leaders)
    wholes = [table, *states]
    parts = [whole.index_select(0, rows) for whole in wholes]
    update(values, *parts)
    for whole, part in zip(wholes, parts, strict=True):
        whole.index_copy_(0, rows, part)


class RowAdam(optim.Adam):
    """Adam on the rows that have a gradient, through torch's fused kernel.

    torch's SparseAdam would train to other weights, since it adds its epsilon before the correction of the bias.
    """

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        for group in self.param_groups:
            for table in group["params"]:
                if table.grad is not None:
                    self._update(table, group)

    def _update(self, table: Tensor, group: dict[str, Any]) -> None:
        state = self.state[table]
        if not state:
            state.update(step=table.new_zeros(()), mean=torch.zeros_like(table), square=torch.zeros_like(table))
        settings = {name: group[name] for name in ("lr", "eps", "weight_decay", "amsgrad", "maximize", "fused")}
        settings["beta1"], settings["beta2"] = group["betas"]

        def update(gradient: Tensor, weights: Tensor, mean: Tensor, square: Tensor) -> None:
            adam([weights], [gradient], [mean], [square], [], [state["step"]], **settings)

        _update_rows(table, [state["mean"], state["square"]], update)


class RowAdagrad(optim.Adagrad):
    """Adagrad without weight decay, which is all that torch's own allows for sparse gradients."""

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        for group in self.param_groups:
            self._update(group)

    def _update(self, group: dict[str, Any]) -> None:
        def update(gradient: Tensor, weights: Tensor, squares: Tensor) -> None:
            squares.addcmul_(gradient, gradient)
            weights.addcdiv_(gradient, squares.sqrt().add_(group["eps"]), value=-group["lr"])

        for parameter in group["params"]:
            squares = self.state[parameter]["sum"]
            if parameter.grad is not None and parameter.grad.is_sparse:
                _update_rows(parameter, [squares], update)
            elif parameter.grad is not None:
                update(parameter.grad, parameter, squares)
