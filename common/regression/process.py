"""The spectral-mixture kernel, and a Gaussian process with it: its marginal likelihood and its posterior.

B data sets of N points and D columns; M mixture components.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint as recomputed

from common import stop

X_SCALE = 0.1  # inputs are standardised and then multiplied by this
BLOCK_VALUES = 1 << 20  # a kernel matrix is built in blocks of rows whose terms stay within the cache
GPU_BLOCK_VALUES = 1 << 26  # a GPU does best with few, large operations
MAX_KEPT_BLOCKS = 16  # beyond this, the backward pass computes each block again instead of keeping it
# Only a user's table has more rows. Training sets must not check for a stop, since all ranks must check equally often.
UNINTERRUPTED_ROWS = 1200
JITTERS = (0, 1e-8, 1e-6, 1e-4, 1e-2)
PREDICTED_TOGETHER = 1000  # rows
LOG_2_PI = math.log(2 * math.pi)
TWO_PI_SQUARED = 2 * math.pi**2


class Kernel(NamedTuple):
    """k(x, x') = prod_d sum_m weights exp(-2 pi^2 var t^2) cos(2 pi mu t), with t = x_d - x'_d. Each is (B, D, M)."""

    var: Tensor
    weights: Tensor
    mu: Tensor | None = None

    def double(self) -> "Kernel":
        """The weights are normalised again in float64, since `matrix` relies on their summing to 1."""
        var, weights, *mu = (field.double() for field in self if field is not None)
        return Kernel(var, weights / weights.sum(2, keepdim=True), *mu)

    def factors(self, a: Tensor, b: Tensor) -> Tensor:
        """(B, rows, D), (B, others, D) -> (B, D, rows, others), the kernel of each column."""
        differences = a.mT[..., None] - b.mT[:, :, None]  # (B, D, rows, others)
        t = differences.flatten(2)[:, :, None]  # (B, D, 1, pairs)
        rates = TWO_PI_SQUARED * self.var[..., None]
        terms = (t.square() * -rates).exp_()  # (B, D, M, pairs)
        if self.mu is not None:
            frequencies = 2 * math.pi * self.mu[..., None]
            terms = terms * (t * frequencies).cos()
        mixed = self.weights[:, :, None] @ terms  # (B, D, 1, pairs)
        return mixed.view_as(differences)

    def between(self, a: Tensor, b: Tensor) -> Tensor:
        """(B, rows, D), (B, others, D) -> (B, rows, others)."""
        result = a.new_empty(*a.shape[:2], b.shape[1])
        size = self._rows_per_block(b)
        for start in range(0, a.shape[1], size):
            rows = slice(start, start + size)
            result[:, rows] = self._block(a[:, rows], b)
        return result

    def matrix(self, x: Tensor) -> Tensor:
        """(B, N, D) -> (B, N, N). It is computed from its lower half, and the weights are taken to sum to 1."""
        n = x.shape[1]
        block = self._block
        if self.var.requires_grad and self.var.numel() * n * n > MAX_KEPT_BLOCKS * _block_values(x):
            block = partial(recomputed, block, use_reentrant=False)
        lower = x.new_zeros(len(x), n, n)
        size = self._rows_per_block(x)
        if x.is_cpu:  # with three blocks, most of the upper half is skipped
            size = min(size, max(16, n // 3))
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
        first, *others = self.factors(a, b).unbind(1)
        return math.prod(others, start=first)  # the backward pass of torch's prod would wait for a GPU

    def _rows_per_block(self, others: Tensor) -> int:
        return max(1, _block_values(others) // (self.var.numel() * others.shape[1]))


def _block_values(x: Tensor) -> int:
    return BLOCK_VALUES if x.is_cpu else GPU_BLOCK_VALUES


def variances_of(lengths: np.ndarray) -> Tensor:
    """The `var` of components exp(-(t / length)^2)."""
    return torch.tensor(1 / (TWO_PI_SQUARED * lengths**2))


def standardiser(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the deviation of each column, such that a constant column becomes exactly 0."""
    varies = np.ptp(values, axis=0) > 0
    mean = np.where(varies, values.mean(0), values[0])
    deviation = np.where(varies, values.std(0), 1)
    return mean, deviation


def cholesky(matrix: Tensor, noise: Tensor | float) -> Tensor:
    """The factor of matrix + diag(noise), or NaN if it has none.

    Rounding may leave the sum indefinite. It is then tried again in float64, with growing jitter.
    """
    for jitter in JITTERS:
        noisy = matrix.to(torch.float64 if jitter else matrix.dtype, copy=True)
        noisy.diagonal(0, -2, -1).add_(noise + jitter)
        factor, failures = torch.linalg.cholesky_ex(noisy)
        if not failures.any():
            return factor.to(matrix.dtype)
    return matrix * math.nan


def nmll(
    kernel: Kernel, x: Tensor, y: Tensor, noise: Tensor | float, free_scale: bool = False, points: Tensor | None = None
) -> Tensor:
    """(B, N, D), (B, N) -> (B,), the negative log marginal likelihood per point. `points` (B, N) marks the real ones.

    With `free_scale`, kernel and noise are multiplied by the amplitude that makes y most likely.
    """
    matrix = kernel.matrix(x)
    if points is None:
        return nmll_by_factor(cholesky(matrix, noise), y, free_scale, y.shape[1])
    # A padded point stands apart from all others, with a value of 0 and a variance of 1. So it adds nothing.
    factor = cholesky(matrix * (points[:, None] & points[..., None]), torch.where(points, noise, 1))
    return nmll_by_factor(factor, y, free_scale, points.sum(1))


def nmll_by_factor(factor: Tensor, y: Tensor, free_scale: bool, count: Tensor | int) -> Tensor:
    whitened = torch.linalg.solve_triangular(factor, y[..., None], upper=False)
    misfit = whitened.square().sum((1, 2)) / count
    if free_scale:  # the best amplitude is the misfit itself
        misfit = 1 + (misfit + 1e-9).log()
    return (misfit + LOG_2_PI) / 2 + factor.diagonal(0, 1, 2).log().sum(1) / count


class Posterior:
    """The posterior for one data set. A is the kernel matrix plus the noise, and alpha is A^-1 y.

    The factor of A is in float64, since a small noise leaves A close to singular.
    """

    def __init__(self, kernel: Kernel, x: Tensor, y: Tensor, noise: Tensor | float) -> None:
        self.kernel = kernel
        self.x = x[None]
        self.factor = cholesky(kernel.matrix(self.x)[0].double(), noise)
        self.alpha = torch.cholesky_solve(y.double()[:, None], self.factor)[:, 0]

    def whitened_squares(self, columns: Tensor) -> Tensor:
        """c^T A^-1 c for each column c."""
        return torch.linalg.solve_triangular(self.factor, columns, upper=False).square().sum(0)

    def __call__(self, x: Tensor) -> np.ndarray:
        """(2, rows): the mean and the variance of the function at each row, without the noise."""
        found = []
        for rows in x.split(PREDICTED_TOGETHER):
            stop.check()
            k = self.kernel.between(rows[None], self.x)[0].double()
            variance = (1 - self.whitened_squares(k.T)).clamp(min=0)
            found.append(torch.stack([k @ self.alpha, variance]))
        return torch.hstack(found).cpu().numpy()
