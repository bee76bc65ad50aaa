"""An MLP of each edge's two ends, summed at the node that receives it.

B graphs padded to n nodes, C channels, d the width of a node's state.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class EdgeMLPs(nn.ModuleList):
    """For each channel a linear layer, a ReLU and another linear layer.

    Only the ReLU needs doing for each edge. The two layers are done for each node.
    """

    def __init__(self, channels: int, d: int, hidden: int) -> None:
        super().__init__(
            nn.Sequential(nn.Linear(2 * d, hidden), nn.ReLU(), nn.Linear(hidden, d)) for _ in range(channels)
        )

    def forward(self, h: Tensor, weights: Tensor) -> Tensor:
        """(B, n, d), (B, C, n, n) -> (B, C, n, d): at i, the sum over j of weights[c, i, j] * self[c]([h_j, h_i])."""
        _, n, d = h.shape
        firsts, _, lasts = zip(*self, strict=True)
        sent = [F.linear(h, layer.weight[:, :d], layer.bias) for layer in firsts]
        as_sender = torch.stack(sent, 1).flatten(0, 2)  # (B C n, hidden)
        received = [F.linear(h, layer.weight[:, d:]) for layer in firsts]
        as_receiver = torch.stack(received, 1).flatten(0, 2)

        rows = weights.flatten(0, 2)  # (B C n, n)
        receiver, column = rows.nonzero().T
        sender = receiver - receiver % n + column
        hidden = (as_receiver.index_select(0, receiver) + as_sender.index_select(0, sender)).relu_()
        weighted = hidden * rows[receiver, column, None]
        sums = weighted.new_zeros(as_receiver.shape).index_add_(0, receiver, weighted)

        by_channel = zip(sums.view(*weights.shape[:3], -1).unbind(1), lasts, strict=True)
        outputs = torch.stack([F.linear(own_sums, layer.weight) for own_sums, layer in by_channel], 1)
        biases = torch.stack([layer.bias for layer in lasts])
        return outputs + weights.sum(3, keepdim=True) * biases[:, None]
