"""An MLP of each edge's two ends, summed at the node that receives it.

B graphs padded to n nodes, C channels, d the width of a node's state.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.kernels.transfers import on_host, true_places, upload


def edge_mlp(mlps: Any, weights: Tensor, h: Tensor) -> Tensor:
    """(B, C, n, n), (B, n, d) -> (B, C, n, d): at node i, the sum over j of weights[c, i, j] * mlps[c]([h_j, h_i]).

    Of a linear layer, a ReLU and another linear layer, only the ReLU needs doing for each edge. The two layers are
    done for each node. Any other MLP is called on the edges.
    """
    if not all(map(_is_linear_relu_linear, mlps)):
        return torch.stack([_on_edges(mlp, weights[:, c], h) for c, mlp in enumerate(mlps)], 1)
    _, n, d = h.shape
    firsts = [mlp[0] for mlp in mlps]
    lasts = [mlp[2] for mlp in mlps]
    sent = [F.linear(h, layer.weight[:, :d], layer.bias) for layer in firsts]
    as_sender = torch.stack(sent, 1).flatten(0, 2)  # (B C n, hidden)
    received = [F.linear(h, layer.weight[:, d:]) for layer in firsts]
    as_receiver = torch.stack(received, 1).flatten(0, 2)

    rows = weights.flatten(0, 2)  # (B C n, n)
    receiver, column = upload(on_host(weights).flatten(0, 2).nonzero(), h.device).T
    sender = receiver - receiver % n + column
    hidden = (as_receiver.index_select(0, receiver) + as_sender.index_select(0, sender)).relu_()
    weighted = hidden * rows[receiver, column, None]
    sums = weighted.new_zeros(as_receiver.shape).index_add_(0, receiver, weighted)

    by_channel = zip(sums.view(*weights.shape[:3], -1).unbind(1), lasts, strict=True)
    outputs = torch.stack([F.linear(own_sums, layer.weight) for own_sums, layer in by_channel], 1)
    biases = torch.stack([layer.bias for layer in lasts])
    return outputs + weights.sum(3, keepdim=True) * biases[:, None]


def _is_linear_relu_linear(mlp: nn.Module) -> bool:
    if type(mlp) is not nn.Sequential:
        return False
    return list(map(type, mlp)) == [nn.Linear, nn.ReLU, nn.Linear] and mlp[2].bias is not None


def _on_edges(mlp: nn.Module, weights: Tensor, h: Tensor) -> Tensor:
    """One channel: (B, n, n), (B, n, d) -> (B, n, d)."""
    n = h.shape[1]
    states = h.flatten(0, 1)
    graph, i, j = true_places(weights)
    receiver = graph * n + i
    ends = [states.index_select(0, graph * n + j), states.index_select(0, receiver)]
    weighted = mlp(torch.cat(ends, 1)) * weights[graph, i, j, None]
    sums = weighted.new_zeros(len(states), weighted.shape[1])
    return sums.index_add(0, receiver, weighted).unflatten(0, h.shape[:2])
