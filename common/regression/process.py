"""A Gaussian process with a given kernel: its marginal likelihood, its posterior, and fitting the kernel by steps."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import log, stop
from common.kernels.transfers import upload
from common.regression.kernel import Kernel

JITTERS = (0, 1e-8, 1e-6, 1e-4, 1e-2)
PREDICTED_TOGETHER = 1000  # rows
LOG_PARAMETER_RANGE = (-20, 20)
LOG_NOISE_RANGE = (-11.5, 5)  # from about 1e-5 to 150


def cholesky(matrix: Tensor, noise: Tensor | float) -> Tensor:
    """The factor of matrix + diag(noise), or NaN if it has none.

    Rounding may leave the sum indefinite. It is then tried again in float64, with growing jitter.
    """
    noise = upload(torch.as_tensor(noise, dtype=matrix.dtype), matrix.device)
    if matrix.requires_grad and not matrix.is_cpu:
        return _cholesky_without_waiting(matrix, noise)
    for jitter in JITTERS:
        noisy = matrix.to(torch.float64 if jitter else matrix.dtype, copy=True)
        noisy.diagonal(0, -2, -1).add_(noise + jitter)
        factor, failures = torch.linalg.cholesky_ex(noisy)
        if not failures.any():
            return factor.to(matrix.dtype)
    return matrix * math.nan


def _cholesky_without_waiting(matrix: Tensor, noise: Tensor) -> Tensor:
    """For training on a GPU, which tries all the jitters and picks the least that works, unseen by the host."""
    identity = torch.eye(matrix.shape[-1], dtype=torch.float64, device=matrix.device)
    noisy = matrix.double() + noise.expand(matrix.shape[:-1]).diag_embed()
    least = noisy.new_full(matrix.shape[:-2], math.nan)
    for jitter in reversed(JITTERS):
        failures = torch.linalg.cholesky_ex(noisy.detach() + jitter * identity).info
        least = least.masked_fill(failures == 0, jitter)
    factor, _ = torch.linalg.cholesky_ex(noisy + least[..., None, None] * identity)
    return factor.to(matrix.dtype)


def nmll(kernel: Kernel, x: Tensor, y: Tensor, noise: Tensor | float, free_scale: bool = False) -> Tensor:
    """(B, N, D), (B, N) -> (B,), the negative log marginal likelihood per point.

    With `free_scale`, kernel and noise are multiplied by the amplitude that makes y most likely.
    """
    factor = cholesky(kernel.matrix(x), noise)
    return nmll_by_factor(factor, y, free_scale)


def nmll_by_factor(factor: Tensor, y: Tensor, free_scale: bool) -> Tensor:
    whitened = torch.linalg.solve_triangular(factor, y[..., None], upper=False)
    misfit = whitened.square().mean((1, 2))
    if free_scale:  # the best amplitude is the misfit itself
        misfit = 1 + (misfit + 1e-9).log()
    data_term = (misfit + math.log(2 * math.pi)) / 2
    return data_term + factor.diagonal(0, 1, 2).log().mean(1)


def log_density(y: np.ndarray, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """The log density of each y under a normal distribution."""
    misfit = np.square(y - mean) / variance
    return -(misfit + np.log(2 * math.pi * variance)) / 2


class Posterior:
    """The posterior for one data set. A is the kernel matrix plus the noise, and alpha is A^-1 y.

    The factor of A is in float64, since a small noise leaves A close to singular.
    """

    def __init__(self, kernel: Kernel, x: Tensor, y: Tensor, noise: Tensor | float) -> None:
        self.kernel = kernel
        self.x = x
        self.factor = cholesky(kernel.matrix(x[None])[0].double(), noise)
        self.alpha = torch.cholesky_solve(y.double()[:, None], self.factor)[:, 0]

    def whitened_squares(self, columns: Tensor) -> Tensor:
        """c^T A^-1 c for each column c."""
        return torch.linalg.solve_triangular(self.factor, columns, upper=False).square().sum(0)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the variance of the function at each row, without the noise."""
        means = []
        variances = []
        for part in x.split(PREDICTED_TOGETHER):
            stop.check()
            k = self.kernel.between(part[None], self.x[None])[0].double()
            means.append(k @ self.alpha)
            variances.append((1 - self.whitened_squares(k.T)).clamp(min=0))
        return torch.cat(means), torch.cat(variances)


def optimise(
    start: Kernel,
    x: Tensor,
    y: Tensor,
    noise: float,
    *,
    steps: int,
    rate: float,
    lbfgs: bool = False,
) -> Kernel:
    """Upstream's baseline: the kernel after steps on one data set's NMLL, in the logarithms of the parameters."""
    logs = {}
    for name, value in start._asdict().items():
        if value is not None:
            logs[name] = value.detach().clamp(min=1e-8).log().contiguous().requires_grad_()
    optimizer: torch.optim.Optimizer
    if lbfgs:
        optimizer = torch.optim.LBFGS(logs.values(), rate, max_iter=10, tolerance_grad=2e-4)
    else:
        optimizer = torch.optim.Adam(logs.values(), rate)
    bounded_noise = x.new_tensor(math.log(noise)).clamp(*LOG_NOISE_RANGE).exp()

    def current_kernel() -> Kernel:
        fields = {}
        for name, value in logs.items():
            bounded = value.clamp(*LOG_PARAMETER_RANGE)
            fields[name] = bounded.softmax(2) if name == "weights" else bounded.exp()
        return Kernel(**fields)

    @torch.enable_grad()
    def closure() -> Any:
        optimizer.zero_grad()
        loss = nmll(current_kernel(), x[None], y[None], bounded_noise)[0]
        loss.backward()
        return loss

    for _ in log.counted(range(steps), "optimising", "steps"):
        optimizer.step(closure)
    with torch.no_grad():
        return current_kernel()
