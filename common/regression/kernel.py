"""The spectral-mixture kernel, and the scale of its inputs.

B data sets of N points and D columns; M mixture components.
"""

import math
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint as recomputed

from common import stop
from common.kernels.gaussians import gaussians

X_SCALE = 0.1  # inputs are standardised and then multiplied by this
BLOCK_VALUES = 1 << 20  # a kernel matrix is built in blocks of rows whose terms stay within the cache
MAX_KEPT_BLOCKS = 16  # beyond this, the backward pass computes each block again instead of keeping it
# Only a user's table has more rows. Training sets must not check for a stop, since all ranks must check equally often.
UNINTERRUPTED_ROWS = 1200


class Kernel(NamedTuple):
    """k(x, x') = prod_d sum_m weights exp(-2 pi^2 var t^2) cos(2 pi mu t), with t = x_d - x'_d. Each is (B, D, M)."""

    var: Tensor
    weights: Tensor
    mu: Tensor | None = None

    def to(self, dtype: torch.dtype) -> "Kernel":
        """The weights are normalised again in the new type, since `matrix` relies on their summing to 1."""
        if dtype == self.var.dtype:
            return self
        weights = self.weights.to(dtype)
        mu = None if self.mu is None else self.mu.to(dtype)
        return Kernel(self.var.to(dtype), weights / weights.sum(2, keepdim=True), mu)

    def factors(self, a: Tensor, b: Tensor) -> Tensor:
        """(B, rows, D), (B, others, D) -> (B, D, rows, others), the kernel of each column."""
        differences = a.mT[..., None] - b.mT[:, :, None]  # (B, D, rows, others)
        t = differences.flatten(2)[:, :, None]  # (B, D, 1, pairs)
        terms = gaussians(t.square(), 2 * math.pi**2 * self.var[..., None])  # (B, D, M, pairs)
        if self.mu is not None:
            frequencies = 2 * math.pi * self.mu[..., None]
            terms = terms * (t * frequencies).cos()
        mixed = self.weights[:, :, None] @ terms  # (B, D, 1, pairs)
        return mixed.view(*self.var.shape[:2], a.shape[1], b.shape[1])

    def between(self, a: Tensor, b: Tensor) -> Tensor:
        """(B, rows, D), (B, others, D) -> (B, rows, others)."""
        result = a.new_empty(*a.shape[:2], b.shape[1])
        size = self._rows_per_block(b.shape[1])
        for start in range(0, a.shape[1], size):
            rows = slice(start, start + size)
            result[:, rows] = self._block(a[:, rows], b)
        return result

    def matrix(self, x: Tensor) -> Tensor:
        """(B, N, D) -> (B, N, N). It is computed from its lower half, and the weights are taken to sum to 1."""
        n = x.shape[1]
        block = self._block
        if self.var.requires_grad and self.var.numel() * n * n > MAX_KEPT_BLOCKS * BLOCK_VALUES:
            block = partial(recomputed, self._block, use_reentrant=False)
        lower = x.new_zeros(len(x), n, n)
        size = min(self._rows_per_block(n), max(16, n // 3))  # with three blocks, most of the upper half is skipped
        for start in range(0, n, size):
            if n > UNINTERRUPTED_ROWS:
                stop.check()
            end = start + size
            lower[:, start:end, :end] = block(x[:, start:end], x[:, :end])
        lower = lower.tril(-1)
        matrix = lower + lower.mT
        matrix.diagonal(0, 1, 2).add_(1)
        return matrix

    def _block(self, a: Tensor, b: Tensor) -> Tensor:
        factors = self.factors(a, b)
        if factors.is_cpu or not factors.requires_grad:
            return factors.prod(1)
        return reduce(torch.mul, factors.unbind(1))  # the backward pass of prod waits for the GPU, to look for zeros

    def _rows_per_block(self, others: int) -> int:
        return max(1, BLOCK_VALUES // (self.var.numel() * others))


def variances_of(lengths: np.ndarray) -> np.ndarray:
    """The `var` of components exp(-(t / length)^2)."""
    return 1 / (2 * math.pi**2 * lengths**2)


def standardiser(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the deviation of each column, such that a constant column becomes exactly 0."""
    varies = np.ptp(values, axis=0) > 0
    mean = np.where(varies, values.mean(0), values[0])
    deviation = np.where(varies, values.std(0), 1)
    return mean, deviation
