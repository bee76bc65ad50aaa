"""A Gaussian process for one table, with the network's kernel and with error bars that are calibrated on the table."""

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from common.hardware import Hardware
from common.regression.kernel import X_SCALE, Kernel, standardiser
from common.regression.process import Posterior, optimise

__all__ = ["Z_95", "Network", "Regression", "merge_copies", "require_room"]

NETWORK_ROWS = 256  # the sample that the network reads, at a cost that is quadratic in the rows
TUNING_ROWS = 1200  # the sample for the noise, the calibration and --refine, whose costs are cubic
BYTES_PER_PAIR = 28  # of rows, at the peak of a fit
REFINING_RATE = 0.1
MAX_DEVIATIONS = 1e6  # inputs that lie further out are clipped, so that their squares fit in float32
PROBE_VALUES = 4e6  # `relevance` takes as many rows as give about this many kernel factors
Z_95 = 1.959964  # 95% of a normal distribution lies within this many deviations


class Network(Protocol):
    """What is needed of the script's KernelNet."""

    def kernel(self, x: Tensor, y: Tensor) -> Kernel: ...

    def parameters(self) -> Iterator[nn.Parameter]: ...


class Regression:
    """A GP for one table, in the table's units. `x` is (rows, inputs) and `y` is (rows,).

    The network gives the kernel. Leave-one-out errors, which have a closed form, then give the noise and the width of
    the error bars, so that those hold whatever the kernel is.
    """

    def __init__(self, model: Network, x: np.ndarray, y: np.ndarray, refine: int = 0) -> None:
        self.device = next(model.parameters()).device
        self.x_mean, self.x_deviation = standardiser(x)
        self.y_mean, self.y_deviation = map(float, standardiser(y))
        merged = merge_copies(x, (y - self.y_mean) / self.y_deviation)
        order = np.random.default_rng(0).permutation(len(merged.y))  # so that the first rows are a fair sample

        started = time.perf_counter()
        inputs = self.scaled(merged.x[order])
        targets = self.tensor(merged.y[order])
        counts = self.tensor(merged.counts[order])
        kernel = model.kernel(inputs[:NETWORK_ROWS], targets[:NETWORK_ROWS])
        self.kernel_seconds = time.perf_counter() - started

        sample = slice(TUNING_ROWS)
        self.noise = _best_noise(kernel, inputs[sample], targets[sample], counts[sample])
        if refine:
            kernel, self.noise = optimise(
                kernel,
                inputs[sample],
                targets[sample],
                self.noise,
                steps=refine,
                rate=REFINING_RATE,
                free=True,
            )
        self.posterior = Posterior(kernel, inputs, targets, self.noise / counts)
        self.amplitude = self.calibrate(counts[sample])

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, dtype=torch.float32, device=self.device)

    def scaled(self, x: np.ndarray) -> Tensor:
        """Inputs in the table's units -> inputs of the kernel."""
        standardised = (x - self.x_mean) / self.x_deviation
        return self.tensor(standardised.clip(-MAX_DEVIATIONS, MAX_DEVIATIONS) * X_SCALE)

    def calibrate(self, counts: Tensor) -> float:
        """The factor on all deviations under which 95% of the left-out rows fall in their 95% intervals.

        The first rows are left out in turn, and `counts` has the number of copies of each.
        """
        n = len(counts)
        unit_vectors = torch.eye(len(self.posterior.x), n, dtype=torch.float64, device=self.device)
        precision = self.posterior.whitened_squares(unit_vectors)  # the diagonal of A^-1
        errors = (self.posterior.alpha[:n] / precision).abs()
        variances = 1 / precision + self.noise * (1 - 1 / counts)  # with the noise of one copy, not of their mean
        level = min(1, 0.95 * (n + 1) / n)  # corrected for the size of the sample
        return float((errors / variances.sqrt()).quantile(level)) / Z_95

    def predict(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation at each row, noise included."""
        mean, variance = self.posterior(self.scaled(x))
        deviation = np.sqrt(variance.cpu().numpy() + self.noise)
        prediction = self.y_mean + self.y_deviation * mean.cpu().numpy()
        return prediction, self.y_deviation * self.amplitude * deviation

    def relevance(self, groups: Sequence[Sequence[int]]) -> list[float]:
        """How far predictions move, as a root mean square, when a group of inputs is taken from another row."""
        kernel = self.posterior.kernel
        x = self.posterior.x[None]
        count = int(np.clip(PROBE_VALUES / x.numel(), 10, 200))
        probes = x[:, :count]
        own = kernel.factors(probes, x)[0]  # (D, probes, N)
        swapped = kernel.factors(probes.roll(1, 1), x)[0]
        distances = []
        for group in groups:
            mixed = own.index_copy(0, torch.tensor(group, device=self.device), swapped[group])
            moves = (mixed.prod(0) - own.prod(0)).double() @ self.posterior.alpha
            distances.append(self.y_deviation * float(moves.square().mean().sqrt()))
        return distances


def require_room(model: Network, rows: int) -> None:
    """Refuse a table whose Regression would not fit in the memory of the model's device."""
    hardware = Hardware(next(model.parameters()).device)
    hardware.require_memory(BYTES_PER_PAIR * rows**2, f"a GP of {rows:,} rows", "Give a sample")


class Merged(NamedTuple):
    x: np.ndarray  # the rows that are left, sorted
    y: np.ndarray
    counts: np.ndarray  # the number of copies of each
    places: np.ndarray  # where each given row went


def merge_copies(x: np.ndarray, y: np.ndarray) -> Merged:
    """Copies of a row count as one row with less noise, or each would predict the others and hide the errors.

    But where the same inputs also have other targets, equal rows are separate observations.
    """
    rows = np.column_stack([x, y])
    order = np.lexsort(rows.T[::-1])
    _, group = np.unique(rows[order, :-1], axis=0, return_inverse=True)  # rows with the same inputs form a group
    group = group.ravel()
    repeats_inputs = np.append(False, group[1:] == group[:-1])
    changes_target = np.diff(y[order], prepend=0) != 0
    has_several_targets = np.bincount(group, repeats_inputs & changes_target) > 0
    kept = ~repeats_inputs | has_several_targets[group]
    places = np.cumsum(kept) - 1
    left = rows[order[kept]]
    return Merged(left[:, :-1], left[:, -1], np.bincount(places), places[np.argsort(order)])


def _best_noise(kernel: Kernel, x: Tensor, y: Tensor, counts: Tensor) -> float:
    """The noise variance with the smallest leave-one-out error. One eigendecomposition serves all candidates."""
    candidates = torch.logspace(2, -5, 29, dtype=torch.float64, device=x.device)  # four in each factor of 10
    roots = counts.double().sqrt()  # scaled by these, all rows have the same noise
    matrix = kernel.matrix(x[None])[0].double() * roots * roots[:, None]
    values, vectors = torch.linalg.eigh(matrix)
    inverses = 1 / (values.clamp(min=0)[:, None] + candidates)  # (N, candidates)
    rotated = vectors.T @ (y * roots)
    alphas = vectors @ (inverses * rotated[:, None])
    precisions = vectors.square() @ inverses
    errors = alphas / precisions
    return float(candidates[errors.square().sum(0).argmin()])
