"""Improving a kernel and its noise on one table, by L-BFGS on the marginal likelihood. All of it is in float64."""

import math

import numpy as np
import torch
from torch import Tensor

from common import stop
from common.regression.kernel import X_SCALE, Kernel, variances_of
from common.regression.process import cholesky

PRIOR_DEVIATION = 2.0  # of each logarithm from its start. Without a prior, a small table is overfitted
NOISE_FLOOR = 1e-11  # relative to the kernel's amplitude. Below it, rounding errors take over
LOG_RANGE = (-30, 20)
TERMS_PER_STEP = 12e6  # of the kernel, which bounds the time that a step takes
BLOCK_ROWS = 600
LEAST_BLOCK_ROWS = 150


def plain_kernel(x: Tensor) -> Kernel:
    """One length scale for each column: the usual kernel of other libraries."""
    columns = x.shape[1]
    lengths = np.full((1, columns, 1), X_SCALE * math.sqrt(2 * columns))
    var = x.new_tensor(variances_of(lengths))
    return Kernel(var, torch.ones_like(var))


@torch.enable_grad()
def refined(start: Kernel, x: Tensor, y: Tensor, counts: Tensor, noise: float, steps: int) -> tuple[Kernel, float]:
    """The kernel and the noise after at most so many steps. The rows are in random order. Frequencies stay."""
    origins = [start.var.log(), start.weights.clamp(min=1e-12).log()]
    log_var, logits = (origin.clone().requires_grad_() for origin in origins)
    log_noise = x.new_tensor(math.log(noise), requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [log_var, logits, log_noise],
        max_iter=steps,
        tolerance_change=1e-3,
        line_search_fn="strong_wolfe",
    )

    def current() -> tuple[Kernel, Tensor]:
        kernel = Kernel(log_var.clamp(*LOG_RANGE).exp(), logits.softmax(2), start.mu)
        return kernel, log_noise.clamp(max=5).exp() + NOISE_FLOOR

    def closure() -> Tensor:
        stop.check()
        optimizer.zero_grad()
        distance = (log_var - origins[0]).square().sum() + (logits - origins[1]).square().sum()
        penalty = distance / (2 * PRIOR_DEVIATION**2)
        penalty.backward()
        loss = penalty.detach()
        for rows in _blocks(start, len(y)):
            kernel, noise = current()
            matrix = _matrix(kernel, x[rows]) + torch.diag(noise / counts[rows])
            loss = loss + _backward_likelihood(matrix, y[rows])
        return loss

    optimizer.step(closure)
    with torch.no_grad():
        kernel, found_noise = current()
    return kernel, float(found_noise)


def _blocks(kernel: Kernel, rows: int) -> list[slice]:
    """Blocks of rows that are taken to be independent, which costs much less than all pairs would."""
    terms = 1 if _is_plain(kernel) else kernel.var.numel()  # for a pair of rows
    affordable = max(LEAST_BLOCK_ROWS, TERMS_PER_STEP / (terms * rows))
    count = math.ceil(rows / min(BLOCK_ROWS, affordable))
    return [slice(first, None, count) for first in range(count)]


def _is_plain(kernel: Kernel) -> bool:
    return kernel.var.shape[2] == 1 and kernel.mu is None


def _matrix(kernel: Kernel, x: Tensor) -> Tensor:
    """The matrix of a plain kernel takes only one product."""
    if not _is_plain(kernel):
        return kernel.matrix(x[None])[0]
    z = x * (2 * math.pi**2 * kernel.var.flatten()).sqrt()
    squares = z.square().sum(1)
    return (2 * z @ z.T - squares - squares[:, None]).clamp(min=-60).exp()


def _backward_likelihood(matrix: Tensor, y: Tensor) -> Tensor:
    """The negative log likelihood at the best amplitude. Its gradient has a closed form, quicker than autograd's."""
    factor = cholesky(matrix.detach(), 0.0)
    alpha = torch.cholesky_solve(y[:, None], factor)[:, 0]
    amplitude = y @ alpha / len(y) + 1e-30
    gradient = torch.cholesky_inverse(factor) - torch.outer(alpha, alpha) / amplitude
    matrix.backward(gradient / 2)
    return len(y) * amplitude.log() / 2 + factor.diagonal().log().sum()
