"""Batch norm over real tokens, as if the padding were there."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Normalised(NamedTuple):
    tokens: Tensor  # (T, C)
    padding_value: Tensor | float  # what the padding has become, where that can matter to a later batch norm


def padded_batch_norm(bn: Any, x: Tensor, padding: int, value: Tensor | float = 0.0) -> Normalised:
    """The nn.BatchNorm1d `bn` on the (T, C) rows of `x` and on `padding` more rows that all hold `value`.

    Since those rows are alike, their part of the statistics is known without making them.
    """
    if not bn.training or (not padding and len(x) > 1):  # torch refuses to train on a single row
        return Normalised(bn(x), 0.0)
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
    return Normalised(torch.addcmul(bn.bias, centred, scale), bn.bias + centred_value * scale)
