"""An L2 penalty for tables of which each batch updates only a few rows."""

import math
from collections.abc import Mapping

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

    After a warm start, the `origins` of the tables take the place of 0, and hold a row the more firmly, the more often
    it was learnt before (Kirkpatrick et al. 2017). So a night's rows add to the earlier ones, and do not replace them.
    """

    def __init__(
        self,
        strength: float,
        data: Data,
        batch_size: int,
        device: torch.device,
        origins: Mapping[str, Tensor] | None = None,
    ) -> None:
        rows = len(data.train)
        self.strength = strength
        self.steps_per_pass = math.ceil(rows / batch_size)
        frequency = data.encoder["counts"].double().clamp(1, rows) / rows
        chance_in_batch = 1 - (1 - frequency) ** batch_size
        self.row_rates = (1 / (rows * chance_in_batch)).float()[:, None].to(device)
        self.origins = {name: table.to(device) for name, table in (origins or {}).items()}
        if origins:
            click_rate = 1 / (1 + math.exp(-data.prior_logit()))
            curvature = click_rate * (1 - click_rate)  # of one row's log loss
            self.inertia = curvature * data.encoder["earlier_counts"][:, None].to(device)
        self.layer_decay = strength * L2_LAYERS / rows  # the weight decay of a layer's matrix

    @torch.no_grad()
    def add_to_layers(self, layers: nn.Module, share: float) -> None:
        """For an optimizer that cannot apply the `layer_decay` itself."""
        for weight in layers.parameters():
            if weight.dim() == 2 and weight.grad is not None:
                weight.grad.add_(weight, alpha=share * self.layer_decay)

    @torch.no_grad()
    def add_to_table(self, model: nn.Module, name: str, ids: Tensor, linear_columns: int, share: float = 1.0) -> None:
        """Add `share` of it to the gradient of the batch's rows, `ids`. The last columns may be linear weights."""
        table = model.get_parameter(name)
        if table.grad is None:
            return
        if table.grad.is_sparse:
            rows, gradients, leaders = listed_rows(table)
            is_pulled = leaders == torch.arange(len(rows), device=rows.device)  # a row is pulled once
        else:
            rows = torch.arange(len(table), device=table.device)
            gradients = table.grad
            is_pulled = table.new_zeros(len(table)).index_fill_(0, ids.flatten().long(), 1)

        distances = table.index_select(0, rows)
        strengths = table.new_full(table.shape[1:], L2_EMBEDDINGS * self.strength)
        strengths[len(strengths) - linear_columns :] = self.strength
        if name in self.origins:
            distances -= self.origins[name].index_select(0, rows)
            strengths = strengths + self.inertia.index_select(0, rows)
        rates = self.row_rates.index_select(0, rows) * is_pulled[:, None]
        gradients.addcmul_(distances, rates * strengths, value=share)
