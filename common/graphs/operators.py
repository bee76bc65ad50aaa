"""Graph operators, as batches of dense matrices. Padded rows and columns are 0, and stay so.

B graphs padded to n nodes, E kinds of edge, C = E + 1 channels, m operators, d the width of a node's state.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

EPSILON = torch.finfo(torch.float32).eps


def normalised(matrix: Tensor) -> Tensor:
    """D^-1/2 M D^-1/2, where D has the row sums of M."""
    sums = matrix.sum(-1)
    scale = sums.where(sums > 0, 1).rsqrt()
    return matrix * scale[..., None] * scale[..., None, :]


def row_normalised(matrix: Tensor) -> Tensor:
    """D^-1 M."""
    return matrix / matrix.sum(-1, keepdim=True).clamp(min=EPSILON)


def channel_operators(adjacency: Tensor, real: Tensor) -> Tensor:
    """(B, E, n, n) -> (B, C, n, n): all kinds of edge summed, and then each kind, with self-loops and normalised."""
    channels = torch.cat([adjacency.sum(1, keepdim=True), adjacency], 1)
    return normalised(channels + real[:, None].diag_embed())


def powers(matrix: Tensor, exponents: Sequence[int]) -> list[Tensor]:
    """The matrix powers, by rising exponent."""
    return [torch.linalg.matrix_power(matrix, exponent) for exponent in sorted(exponents)]


def apply_operators(operators: Tensor, h: Tensor) -> Tensor:
    """(B, n, m, k), (B, k, d) -> (B, n, m d): each operator times h, side by side, in one product."""
    products = torch.bmm(operators.flatten(1, 2), h)
    return products.view(*operators.shape[:2], -1)
