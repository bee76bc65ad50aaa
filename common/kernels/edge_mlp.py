"""An MLP of each edge's two ends, summed at the node that receives it.

B graphs padded to n nodes, d the width of a node's state.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn


class EdgeMLP(nn.Sequential):
    """Two linear layers, which are done for each node, around a ReLU, which alone is done for each edge."""

    def __init__(self, d: int, hidden: int) -> None:
        super().__init__(nn.Linear(2 * d, hidden), nn.ReLU(), nn.Linear(hidden, d))

    def forward(self, h: Tensor, weights: Tensor) -> Tensor:  # type: ignore[override]
        """(B, n, d), (B, n, n) -> (B, n, d): at node i, the sum over j of weights[i, j] * mlp([h_j, h_i])."""
        _, n, d = h.shape
        layers: Any = self
        first, activation, last = layers
        states = h.flatten(0, 1)  # (B n, d)
        as_sender = F.linear(states, first.weight[:, :d], first.bias)
        as_receiver = F.linear(states, first.weight[:, d:])

        rows = weights.flatten(0, 1)  # (B n, n)
        receiver, column = rows.nonzero().T
        sender = receiver - receiver % n + column
        hidden = activation(as_receiver.index_select(0, receiver) + as_sender.index_select(0, sender))
        weighted = hidden * rows[receiver, column, None]
        sums = weighted.new_zeros(as_receiver.shape).index_add_(0, receiver, weighted)
        return F.linear(sums, last.weight).view_as(h) + weights.sum(2, keepdim=True) * last.bias
