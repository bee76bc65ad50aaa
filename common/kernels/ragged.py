"""Convolution, pooling and attention over texts of unequal length, computed on their real tokens only.

Each gives what torch's own operation gives at the real tokens of a batch that is padded with zeros.
B texts, L the length limit, T real tokens in the batch, C channels. Every activation is (T, C), text after text.
"""

from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.kernels.linear import linear
from common.kernels.transfers import on_host, true_places, upload

REACH = 3  # the widest convolution sees this many tokens on either side


class Timeline(NamedTuple):
    """The tokens as a recurrent network meets them, with the longest text first at each step."""

    orders: Tensor  # (2, T), forwards and backwards
    sizes: list[int]  # how many texts are still going at each step


class Shelves(NamedTuple):
    """For attention, short texts share R rows that are as long as the longest text."""

    slots: Tensor  # (T,) each token's place in those rows
    together: Tensor  # (R, 1, longest, longest) which places belong to one text


class Layout:
    """Where a batch's tokens stand. What an operation needs is worked out once, when the first one asks.

    `real` is (B, longest), and true at the tokens. With `padded`, batch norm counts the other places up to `limit`.
    The layout is for `device`, by default that of `real`. Sizes come from the host, so that no GPU is waited for.
    """

    def __init__(self, real: Tensor, limit: int, padded: bool, device: torch.device | None = None) -> None:
        device = device or real.device
        real = on_host(real)
        self.real = upload(real, device)
        self.limit = limit
        self.lengths = upload(real.sum(1), device)  # (B,)
        self.text, self.place = true_places(self.real)  # (T,) each: a token's text, and its place in that
        self.padding = len(real) * limit - len(self.text) if padded else 0

    @cached_property
    def _window(self) -> Tensor:
        size = len(self.text)
        offsets = torch.arange(-REACH, REACH + 1, device=self.text.device)
        places = self.place[:, None] + offsets
        inside = (places >= 0) & (places < self.lengths[self.text, None])
        tokens = torch.arange(size, device=offsets.device)
        return torch.where(inside, tokens[:, None] + offsets, size)

    def neighbours(self, width: int) -> Tensor:
        """(T, width): the tokens around each token. Outside its text that is T, the index of a row of zeros."""
        half = width // 2
        return self._window[:, REACH - half : REACH + half + 1]

    @cached_property
    def rivals(self) -> Tensor:
        """(T, 3) for max pooling, where padding competes as 0, but nothing does beyond the ends of the L places."""
        left, own, right = self.neighbours(3).T
        left = left.where(self.place > 0, own)
        right = right.where(self.place < self.limit - 1, own)
        return torch.stack([left, own, right], 1)

    @cached_property
    def timeline(self) -> Timeline:
        rank_by_length = self.lengths.argsort(descending=True, stable=True).argsort()  # (B,)
        places_from_end = self.lengths[self.text] - 1 - self.place
        steps = torch.stack([self.place, places_from_end])  # (2, T)
        orders = (steps * len(self.lengths) + rank_by_length[self.text]).argsort()
        sizes = on_host(self.real).sum(0)
        return Timeline(orders, sizes[sizes > 0].tolist())

    @cached_property
    def shelves(self) -> Shelves:
        lengths = on_host(self.lengths).tolist()
        width = max(lengths)
        starts = []
        end = 0
        for length in lengths:
            room = -end % width  # left in this row
            if length > room:
                end += room
            starts.append(end)
            end += length
        end += -end % width
        slots = upload(torch.tensor(starts), self.text.device)[self.text] + self.place
        owners = self.text.new_full((end,), -1).index_copy_(0, slots, self.text)
        owners = owners.view(-1, 1, width)  # (R, 1, longest)
        return Shelves(slots, owners[..., None] == owners[..., None, :])


def _gather(x: Tensor, neighbours: Tensor) -> Tensor:
    """(T, C), (T, width) -> (T, width, C)."""
    with_zeros = F.pad(x, (0, 0, 0, 1))
    return with_zeros.index_select(0, neighbours.flatten()).view(*neighbours.shape, -1)


def convolve(conv: nn.Conv1d, x: Tensor, layout: Layout) -> Tensor:
    """`conv` with padding="same". One that is wider than 7, of even width, dilated or grouped takes the plain way."""
    width = conv.kernel_size[0]
    if width > 2 * REACH + 1 or width % 2 == 0 or conv.dilation != (1,) or conv.groups != 1:
        padded = x.new_zeros(*layout.real.shape, x.shape[1])  # (B, longest, C)
        padded[layout.text, layout.place] = x
        y = F.conv1d(padded.mT, conv.weight, conv.bias, padding="same", dilation=conv.dilation, groups=conv.groups)
        return y.mT[layout.text, layout.place]
    if width > 1:
        x = _gather(x, layout.neighbours(width)).flatten(1)  # (T, width * C)
    return linear(x, conv.weight.mT.flatten(1), conv.bias)


def average_pool(x: Tensor, layout: Layout) -> Tensor:
    """F.avg_pool1d(x, 3, stride=1, padding=1)."""
    return _gather(x, layout.neighbours(3)).sum(1) / 3


def max_pool(x: Tensor, layout: Layout) -> Tensor:
    """F.max_pool1d(x, 3, stride=1, padding=1). Here too, a tie gives the gradient to the leftmost."""
    image = _gather(x, layout.rivals)[None].permute(0, 3, 1, 2)  # (1, C, T, 3), stored channels last
    return F.max_pool2d(image, (1, 3))[0, :, :, 0].T


def attend(qkv: Tensor, layout: Layout, heads: int, dropout_rate: float = 0.0) -> Tensor:
    """(T, 3 C) queries, keys and values side by side -> (T, C): scaled dot-product attention within each text."""
    slots, together = layout.shelves
    rows, _, longest, _ = together.shape
    channels = qkv.shape[1] // 3
    shelved = qkv.new_zeros(rows * longest, 3 * channels).index_copy_(0, slots, qkv)
    shelved = shelved.view(rows, longest, 3, heads, channels // heads)
    q, k, v = shelved.permute(2, 0, 3, 1, 4)  # (R, heads, longest, C / heads) each
    attended = F.scaled_dot_product_attention(q, k, v, together, dropout_rate)
    return attended.transpose(1, 2).reshape(-1, channels).index_select(0, slots)
