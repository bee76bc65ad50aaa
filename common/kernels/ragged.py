"""Convolution, pooling, attention, a GRU and batch norm for texts of unequal length, given their real tokens only.

Each gives what torch's own operation gives at the real tokens of a batch that is padded with zeros.
B texts, T real tokens in the batch, C channels. Every activation is (T, C), text after text.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from common.kernels.linear import linear


class Layout:
    """Where a batch's tokens stand. `real` is (B, longest), and true at the tokens.

    The texts count as padded up to `limit`. Batch norm sees that padding only with `padding_in_norm`.
    """

    def __init__(self, real: Tensor, limit: int, padding_in_norm: bool) -> None:
        self.lengths = real.sum(1)  # (B,)
        self.text, self.place = real.nonzero(as_tuple=True)  # (T,) each: a token's text, and its place in that
        self.remaining = self.lengths[self.text] - 1 - self.place  # (T,) how many tokens follow in the text
        self.reach = min(real.shape[1] + 1, limit)  # the places that a token or its neighbour can have
        self.padding = len(real) * limit - len(self.text) if padding_in_norm else 0


def convolve(conv: nn.Conv1d, x: Tensor, layout: Layout) -> Tensor:
    """`conv` with padding="same", as a linear layer on each token's neighbours."""
    width = conv.kernel_size[0]
    if width > 1:
        offsets = torch.arange(width, device=x.device) * conv.dilation[0]
        offsets = offsets - offsets[-1] // 2
        inside = (-offsets <= layout.place[:, None]) & (offsets <= layout.remaining[:, None])  # (T, width)
        neighbours = torch.arange(len(x), device=x.device)[:, None] + offsets
        with_zeros = F.pad(x, (0, 0, 0, 1))  # its last row stands for all that is outside a text
        x = with_zeros.index_select(0, neighbours.where(inside, len(x)).flatten())
    windows = x.view(len(layout.text), width, -1)  # (T, width, C)
    if conv.groups > 1:
        return F.conv1d(windows.mT, conv.weight, conv.bias, groups=conv.groups)[..., 0]
    return linear(windows.flatten(1), conv.weight.mT.flatten(1), conv.bias)


class Pool(nn.Module):
    """F.max_pool1d or F.avg_pool1d, over each token and its two neighbours."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        padded = x.new_zeros(len(layout.lengths), layout.reach, x.shape[1])
        padded[layout.text, layout.place] = x
        return self.function(padded.mT, 3, stride=1, padding=1).mT[layout.text, layout.place]


def attend(qkv: Tensor, layout: Layout, heads: int, dropout_rate: float = 0.0) -> Tensor:
    """(T, 3 C) queries, keys and values side by side -> (T, C): scaled dot-product attention within each text.

    Short texts share R rows that are as long as the longest text.
    """
    lengths = layout.lengths.tolist()
    longest = max(lengths)
    starts = []
    end = 0
    for length in lengths:
        room = -end % longest  # left in this row
        if length > room:
            end += room
        starts.append(end)
        end += length
    end += -end % longest
    slots = layout.text.new_tensor(starts)[layout.text] + layout.place  # (T,) each token's place in those rows
    owners = slots.new_full([end], -1).index_copy_(0, slots, layout.text)
    together = owners.view(-1, 1, longest, 1) == owners.view(-1, 1, 1, longest)  # which places belong to one text

    packed = qkv.new_zeros(end, qkv.shape[1]).index_copy_(0, slots, qkv)
    packed = packed.view(len(together), longest, 3, heads, -1)
    q, k, v = packed.permute(2, 0, 3, 1, 4)  # (R, heads, longest, C / heads) each
    attended = F.scaled_dot_product_attention(q, k, v, together, dropout_rate)
    return attended.transpose(1, 2).reshape(end, -1).index_select(0, slots)


def summed_gru(gru: nn.GRU, x: Tensor, layout: Layout) -> Tensor:
    """(T, C) -> (T, C): the sum of the two directions of a bidirectional `gru` that is as wide as its input."""
    rank_by_length = layout.lengths.argsort(descending=True, stable=True).argsort()  # (B,)
    steps = torch.stack([layout.place, layout.remaining])  # (2, T), forwards and backwards
    orders = (steps * len(layout.lengths) + rank_by_length[layout.text]).argsort()  # the longest text first in a step
    sizes = layout.place.bincount().tolist()  # how many texts are still going at each step
    if x.is_cpu and gru.num_layers == 1 and gru.bias:
        both_ways = x.index_select(0, orders.flatten()).view(2, *x.shape)
        states = _in_one_loop(gru, both_ways, sizes)
    else:
        gru.flatten_parameters()
        in_order = x.index_select(0, orders[0]).to(gru.all_weights[0][0])
        with torch.autocast(x.device.type, enabled=False):  # under autocast, cuDNN would compute in float16
            packed, _ = gru(PackedSequence(in_order, torch.tensor(sizes)))
        states = packed.data.view(len(x), 2, -1).transpose(0, 1)  # (2, T, C)
        orders = orders[:1].expand(2, -1)  # torch gives both directions in the forward order
    return states.new_zeros(x.shape).index_add_(0, orders.flatten(), states.flatten(0, 1))


def _in_one_loop(gru: nn.GRU, x: Tensor, sizes: list[int]) -> Tensor:
    """(2, T, C) -> (2, T, C). Torch's GRU, but with both directions in one loop.

    Its own CPU loop also fills a gradient as large as the whole input at every step.
    """
    pairs = zip(*gru.all_weights, strict=True)  # each parameter, forwards and backwards
    w_input, w_hidden, b_input, b_hidden = map(torch.stack, pairs)
    w_hidden = w_hidden.mT.contiguous()
    b_hidden = b_hidden[:, None]
    channels = x.shape[2]
    gates_and_new = [2 * channels, channels]
    projections = torch.stack(list(map(linear, x, w_input, b_input)))  # (2, T, 3 C)
    h = projections.new_zeros(2, sizes[0], channels)
    states = []
    for size, projected in zip(sizes, projections.split(sizes, 1), strict=True):
        if size < h.shape[1]:  # some texts have ended
            h = h[:, :size]
        x_gates, x_new = projected.split(gates_and_new, 2)
        h_gates, h_new = torch.baddbmm(b_hidden, h, w_hidden).split(gates_and_new, 2)
        reset, keep = (x_gates + h_gates).sigmoid().chunk(2, 2)
        candidate = torch.addcmul(x_new, reset, h_new).tanh()
        h = candidate.lerp(h, keep)
        states.append(h)
    return torch.cat(states, 1)


class Norm(nn.Module):
    """Batch norm on the tokens and on the layout's padding, whose rows all hold `value`.

    Since those rows are alike, their part of the statistics is known without making them.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.bn = nn.BatchNorm1d(channels)

    def forward(self, x: Tensor, layout: Layout, value: Tensor | float = 0.0) -> tuple[Tensor, Tensor | float]:
        """The tokens, and what the padding has become, where that can matter to a later batch norm."""
        bn: Any = self.bn
        padding = layout.padding
        if not bn.training or (not padding and len(x) > 1):  # torch refuses to train on a single row
            return bn(x), 0.0
        x = x.to(bn.weight.dtype)
        rows = len(x) + padding
        mean = (x.sum(0) + padding * value) / rows
        centred = x - mean
        centred_value = value - mean
        variance = (centred.square().sum(0) + padding * centred_value.square()) / rows
        with torch.no_grad():
            bn.running_mean.lerp_(mean, bn.momentum)
            bn.running_var.lerp_(variance * rows / max(rows - 1, 1), bn.momentum)
            bn.num_batches_tracked += 1
        scale = bn.weight * (variance + bn.eps).rsqrt()
        return torch.addcmul(bn.bias, centred, scale), bn.bias + centred_value * scale
