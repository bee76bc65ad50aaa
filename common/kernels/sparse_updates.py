"""Optimizers and tables whose gradients are sparse, so that a step touches only the rows of its batch."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim.adam import adam
from torch.optim.optimizer import register_optimizer_step_pre_hook


class RowAdam(optim.Adam):
    """Adam on the rows that a sparse gradient names. Copied out, they go through torch's fused kernel."""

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


@functools.cache
def let_any_optimizer_take_sparse_gradients() -> None:
    """From now on, a torch optimizer that would refuse a sparse gradient, such as Adam, is handed a dense one.

    A model with sparse tables calls this, so that it learns in a plain loop whichever optimizer that has.
    """
    register_optimizer_step_pre_hook(_densify_if_refused)


def _densify_if_refused(optimizer: optim.Optimizer, *_: object) -> None:
    kind = type(optimizer)
    if kind is optim.SparseAdam or not kind.__module__.startswith("torch.optim"):
        return
    for group in optimizer.param_groups:
        if kind in (optim.SGD, optim.Adagrad) and not (group["weight_decay"] or group.get("fused")):
            continue
        for parameter in group["params"]:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
