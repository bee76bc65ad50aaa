"""Convolution, pooling, attention, a GRU and batch norm for texts of unequal length, given their real tokens only.

Each gives what torch's own operation gives at the real tokens of a batch that is padded with zeros.
B texts, T real tokens in the batch, C channels. Every activation is (T, C), text after text.
"""

from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from common.hardware import to_device
from common.kernels.gru import in_both_directions
from common.kernels.indices import ranges
from common.kernels.linear import linear


class Layout:
    """Where a batch's tokens stand. It is worked out on the host from the texts' `lengths`, once for all layers.

    The texts count as padded up to `limit`. Batch norm sees that padding only with `padding_in_norm`.
    """

    def __init__(self, lengths: Tensor, limit: int, padding_in_norm: bool, device: torch.device) -> None:
        self.device = device
        self.limit = limit
        self._lengths = lengths.cpu().numpy().astype(np.int64)
        self._text = np.repeat(np.arange(len(lengths)), self._lengths)
        self._place = ranges(np.zeros_like(self._lengths), self._lengths)
        self._remaining = self._lengths[self._text] - 1 - self._place  # how many tokens follow in the text
        self._neighbours: dict[tuple[int, int], Tensor] = {}
        self.lengths = to_device(self._lengths, device)  # (B,)
        self.text, self.place = to_device(np.stack([self._text, self._place]), device)  # (T,) each
        self.padding = len(lengths) * limit - len(self._text) if padding_in_norm else 0

    def neighbours(self, width: int, dilation: int = 1) -> Tensor:
        """(T, width) the tokens of a window around each token. T stands for all that is outside its text."""
        if (width, dilation) not in self._neighbours:
            offsets = np.arange(width) * dilation
            offsets -= offsets[-1] // 2
            is_inside = (-offsets <= self._place[:, None]) & (offsets <= self._remaining[:, None])
            tokens = np.arange(len(self._text))[:, None] + offsets
            self._neighbours[width, dilation] = to_device(np.where(is_inside, tokens, len(tokens)), self.device)
        return self._neighbours[width, dilation]

    @cached_property
    def shared_rows(self) -> tuple[Tensor, Tensor]:
        """For attention, short texts share R rows that are as long as the longest text.

        These are each token's slot in those rows (T,), and which slots belong to one text (R, 1, longest, longest).
        """
        longest = self._lengths.max()
        starts = []
        end = 0
        for length in self._lengths.tolist():
            room = -end % longest  # left in this row
            if length > room:
                end += room
            starts.append(end)
            end += length
        slots = np.array(starts)[self._text] + self._place
        texts = np.full(end + -end % longest, -1)
        texts[slots] = self._text
        owners = to_device(texts.reshape(-1, 1, 1, longest), self.device)
        return to_device(slots, self.device), owners == owners.mT

    @cached_property
    def recurrent_steps(self) -> tuple[Tensor, list[int]]:
        """The tokens (2, T) as a recurrent layer takes them, forwards and backwards, and their number in each step."""
        steps = np.stack([self._place, self._remaining])
        keys = steps * (self._lengths.max() + 1) - self._lengths[self._text]  # the longest text is first in a step
        return to_device(keys.argsort(kind="stable"), self.device), np.bincount(self._place).tolist()


def _windows(x: Tensor, tokens: Tensor) -> Tensor:
    """(T, C), and (T, width) from Layout.neighbours -> (T, width, C)."""
    with_zeros = F.pad(x, (0, 0, 0, 1))
    return with_zeros.index_select(0, tokens.flatten()).unflatten(0, tokens.shape)


def convolve(conv: nn.Conv1d, x: Tensor, layout: Layout) -> Tensor:
    """`conv` with padding="same", as a linear layer on each token's neighbours."""
    width = conv.kernel_size[0]
    windows = _windows(x, layout.neighbours(width, conv.dilation[0])) if width > 1 else x[:, None]
    if conv.groups > 1:
        return F.conv1d(windows.mT, conv.weight, conv.bias, groups=conv.groups)[..., 0]
    return linear(windows.flatten(1), conv.weight.mT.flatten(1), conv.bias)


class AveragePool(nn.Module):
    """nn.AvgPool1d over each token and its two neighbours.

    CUDA's own has a wrong backward pass for activations that are stored token by token, as these are.
    """

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        return _windows(x, layout.neighbours(3)).sum(1) / 3


class MaxPool(nn.Module):
    """nn.MaxPool1d over each token and its two neighbours."""

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        before, own, after = layout.neighbours(3).T
        before = before.where(layout.place > 0, own)  # past the ends of a padded text there is nothing, not even a 0
        after = after.where(layout.place < layout.limit - 1, own)
        return _windows(x, torch.stack([before, own, after], 1)).max(1).values


def attend(qkv: Tensor, layout: Layout, heads: int, dropout_rate: float = 0.0) -> Tensor:
    """(T, 3 C) queries, keys and values side by side -> (T, C): scaled dot-product attention within each text."""
    slots, together = layout.shared_rows
    rows, _, longest, _ = together.shape
    packed = qkv.new_zeros(rows * longest, qkv.shape[1]).index_copy_(0, slots, qkv)
    packed = packed.view(rows, longest, 3, heads, -1)
    q, k, v = packed.permute(2, 0, 3, 1, 4)  # (R, heads, longest, C / heads) each
    attended = F.scaled_dot_product_attention(q, k, v, together, dropout_rate)
    return attended.transpose(1, 2).reshape(rows * longest, -1).index_select(0, slots)


def summed_gru(gru: nn.GRU, x: Tensor, layout: Layout) -> Tensor:
    """(T, C) -> (T, C): the sum of the two directions of a bidirectional `gru` that is as wide as its input."""
    orders, sizes = layout.recurrent_steps
    if x.is_cpu and gru.num_layers == 1 and gru.bias:
        both_ways = x.index_select(0, orders.flatten()).view(2, *x.shape)
        states = in_both_directions(gru, both_ways, sizes)
    else:
        gru.flatten_parameters()
        in_order = x.index_select(0, orders[0]).to(gru.all_weights[0][0])
        with torch.autocast(x.device.type, enabled=False):  # under autocast, cuDNN would compute in float16
            packed, _ = gru(PackedSequence(in_order, torch.tensor(sizes)))
        states = packed.data.view(len(x), 2, -1).transpose(0, 1)  # (2, T, C)
        orders = orders[:1].expand(2, -1)  # torch gives both directions in the forward order
    return states.new_zeros(x.shape).index_add_(0, orders.flatten(), states.flatten(0, 1))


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
