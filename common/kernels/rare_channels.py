"""A linear layer over the messages of several channels, when most nodes have no edge in most channels.

B graphs padded to n nodes, C channels, d the width of a node's state.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common.kernels.linear import linear

RARE_SHARE = 0.7  # a channel is rare if it has edges at less than this share of the nodes
FEWEST = 3  # fewer rare channels would not repay the corrections


class RareChannels:
    """The operator of a channel is the identity at each node that has no edge of its kind. So the rare channels can
    share one message, the state itself under the sum of their weights, with a correction at the few other nodes.

    `channels` is (B, C, n, n), and `real` (B, n) is False at the padding. Apply `operators` in place of the channels'
    own, and give the messages to `linear`. On a GPU, or unless `enabled`, nothing is shared.
    """

    def __init__(self, channels: Tensor, real: Tensor, enabled: bool = True) -> None:
        identity = real.diag_embed().to(channels)
        differs = (channels != identity[:, None]).transpose(0, 1)  # (C, B, n, n)
        nodes_with_edges = differs.any(3).sum((1, 2))
        rare = []
        if enabled and channels.is_cpu:
            is_rare = nodes_with_edges < RARE_SHARE * real.sum()
            rare = is_rare.nonzero()[:, 0].tolist()
        self.rare = rare if len(rare) >= FEWEST else []
        self.common = [c for c in range(channels.shape[1]) if c not in self.rare]
        self.operators = [channels[:, c] for c in self.common]
        if not self.rare:
            return
        self.operators.append(identity)

        # The rare operators less the identity, as one sparse matrix with a row for each rare channel and node.
        n = real.shape[1]
        all_nodes = real.numel()
        which, graph, receiver, sender = differs[self.rare].nonzero().T
        channel = torch.tensor(self.rare)[which]
        self.values = channels[graph, channel, receiver, sender] - identity[graph, receiver, sender]
        self.senders = graph * n + sender
        rows, lengths = (which * all_nodes + graph * n + receiver).unique_consecutive(return_counts=True)
        self.receivers = rows % all_nodes
        self.row_starts = lengths.cumsum(0) - lengths
        self.rows_per_channel = nodes_with_edges[self.rare].tolist()

    def linear(self, layer: Any, messages: Tensor, h: Tensor) -> Tensor:
        """What the nn.Linear `layer` would make of all messages, of which the channels' come last.

        `messages` end with those of `operators` instead, and `h` (B, n, d) is the state that they came from.
        """
        if not self.rare:
            return layer(messages)
        of_messages = layer.weight.split(h.shape[2], 1)
        others = len(of_messages) - len(self.common + self.rare)
        of_common = [of_messages[others + c] for c in self.common]
        of_rare = [of_messages[others + c] for c in self.rare]
        weight = torch.cat([*of_messages[:others], *of_common, sum(of_rare[1:], of_rare[0])], 1)
        y = linear(messages, weight, layer.bias)

        states = h.flatten(0, 1)
        values = self.values.to(states)
        sums = F.embedding_bag(self.senders, states, self.row_starts, mode="sum", per_sample_weights=values)
        by_channel = map(F.linear, sums.split(self.rows_per_channel), of_rare)
        corrections = torch.cat(list(by_channel))
        return y.flatten(0, 1).index_add(0, self.receivers, corrections).view_as(y)
