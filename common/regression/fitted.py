"""A Gaussian process for one table, with the network's kernel and with error bars that are calibrated on the table."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import stop
from common.closing import SHARES, choose_share
from common.hardware import Hardware
from common.regression.process import TWO_PI_SQUARED, X_SCALE, Kernel, Posterior, cholesky, standardiser
from common.regression.seasons import find_seasons, with_seasons

METHOD = ["refine", "seasons", "blend"]  # the flags that are a Regression's last arguments
NETWORK_ROWS = 256  # the sample that the network reads, at a cost that is quadratic in the rows
TUNING_ROWS = 1200  # the sample for the noise, the calibration and --refine, whose costs are cubic
BYTES_PER_PAIR = 40  # of rows, at the peak of a fit
STARTING_NOISE = 0.02
SEASONAL_STARTING_NOISE = 1e-4  # since nearly all of such a kernel's amplitude is its trend's
PARTNER_STEPS = 40
MAX_DEVIATIONS = 1e6  # inputs that lie further out are clipped, so that their squares fit in float32
PROBE_VALUES = 4e6  # `relevance` takes as many rows as give about this many kernel factors
Z_95 = 1.959964  # 95% of a normal distribution lies within this many deviations


class Part(Posterior):
    """One of the GPs that a Regression blends. `counts` has the number of copies of each row.

    Its kernel and noise are first improved by so many `steps`. With none, only the noise is chosen.
    """

    share = 1.0  # of the blend
    scale = 1.0  # of its deviations, beside the network's

    def __init__(self, kernel: Kernel, x: Tensor, y: Tensor, counts: Tensor, noise: float, steps: int) -> None:
        sample = x[:TUNING_ROWS], y[:TUNING_ROWS], counts[:TUNING_ROWS]
        if steps and y.any():
            kernel, noise = _refined(kernel, *sample, noise, steps)
        else:
            noise = _best_noise(kernel, *sample)
        super().__init__(kernel, x, y, noise / counts)
        self.noise = noise

        # How the rows of the sample are predicted when each is left out in turn.
        counts = counts[:TUNING_ROWS]
        unit_vectors = torch.eye(len(x), len(counts), dtype=torch.float64, device=x.device)
        precision = self.whitened_squares(unit_vectors)  # the diagonal of A^-1
        variances = 1 / precision + noise * (1 - 1 / counts)  # with the noise of one copy, not of their mean
        self.errors = (self.alpha[:TUNING_ROWS] / precision).cpu().numpy()
        self.deviations = variances.sqrt().cpu().numpy()

    def moves(self, groups: Iterable[list[int]]) -> np.ndarray:
        """(groups, probes): how the prediction for a row changes when a group of inputs is taken from another."""
        count = int(np.clip(PROBE_VALUES / self.x.numel(), 10, 200))
        probes = self.x[:, :count]
        own = self.kernel.factors(probes, self.x)[0]  # (D, probes, N)
        swapped = self.kernel.factors(probes.roll(1, 1), self.x)[0]
        moves = []
        for group in groups:
            mixed = own.clone()
            mixed[group] = swapped[group]
            moves.append((mixed.prod(0) - own.prod(0)).double() @ self.alpha)
        return torch.stack(moves).cpu().numpy()


class Regression:
    """A GP for one table, in the table's units. `x` is (rows, inputs) and `y` is (rows,).

    The network gives the kernel, which may gain `seasons` and be improved by `refine` steps. With `blend`, a GP with
    a plain kernel is its partner. Leave-one-out errors, which have a closed form, give the partner's share and the
    width of the error bars, so that those hold whatever the kernel is.
    """

    def __init__(
        self, model: Any, x: np.ndarray, y: np.ndarray, refine: int = 0, seasons: bool = False, blend: bool = False
    ) -> None:
        self.device = next(model.parameters()).device
        Hardware(self.device).require_memory(BYTES_PER_PAIR * len(y) ** 2, f"a GP of {len(y):,} rows", "Give a sample")
        is_precise = refine or seasons or blend
        self.dtype = torch.float64 if is_precise else torch.float32
        self.x_mean, self.x_deviation = standardiser(x)
        self.y_mean, self.y_deviation = map(float, standardiser(y))
        rows, places = merge_copies(x, (y - self.y_mean) / self.y_deviation)
        order = np.random.default_rng(0).permutation(len(rows))  # so that the first rows are a fair sample
        self.targets = rows[order, -1]  # standardised

        inputs = self.scaled(rows[order, :-1])
        targets = inputs.new_tensor(self.targets)
        counts = inputs.new_tensor(np.bincount(places)[order])
        kernel = model.kernel(inputs[:NETWORK_ROWS].float(), targets[:NETWORK_ROWS].float())
        if is_precise:
            kernel = kernel.double()

        self.seasons = find_seasons(inputs.cpu().numpy(), self.targets) if seasons else []
        noise = STARTING_NOISE
        if self.seasons:
            kernel = with_seasons(kernel, self.seasons, inputs)
            noise = SEASONAL_STARTING_NOISE
        self.parts = {"network": Part(kernel, inputs, targets, counts, noise, refine)}
        if blend and not self.seasons:  # the partner would fit a series well, and forecast it badly
            self.parts["partner"] = Part(plain_kernel(inputs), inputs, targets, counts, noise, PARTNER_STEPS)
            _choose_shares(*self.parts.values())

        # The amplitude is the factor under which 95% of the left-out rows fall in their 95% intervals. It also takes
        # a deviation to the table's units.
        self.errors = self._blended(lambda part: part.errors)
        self.deviations = self._blended(lambda part: part.scale * part.deviations)
        ratios = abs(self.errors) / self.deviations.clip(min=1e-300)
        level = min(1, 0.95 * (1 + 1 / len(ratios)))  # corrected for the size of the sample
        self.amplitude = self.y_deviation * np.quantile(ratios, level) / Z_95
        if refine or blend:  # the kernel has seen the left-out rows, so their errors are a little too small
            self.amplitude *= 1 + min(2 * x.shape[1] / len(rows), 0.5)

    def scaled(self, x: np.ndarray) -> Tensor:
        """Inputs in the table's units -> inputs of the kernel."""
        standardised = (x - self.x_mean) / self.x_deviation
        clipped = standardised.clip(-MAX_DEVIATIONS, MAX_DEVIATIONS)
        return torch.tensor(clipped * X_SCALE).to(self.device, self.dtype)

    def periods(self) -> list[tuple[int, float]]:
        """The input and the period of each season, in the table's units."""
        return [(column, self.x_deviation[column] / X_SCALE / frequencies[0]) for column, frequencies in self.seasons]

    def _blended(self, of_part: Callable[[Part], np.ndarray]) -> Any:
        return sum(part.share * of_part(part) for part in self.parts.values())

    def predict(self, x: np.ndarray) -> dict[str, np.ndarray]:
        """For the "blend" and each of its parts, (2, rows): the mean and the standard deviation, noise included."""
        found: dict[str, Any] = {}
        for name, part in self.parts.items():
            mean, variance = part(self.scaled(x))
            deviation = self.amplitude * part.scale * np.sqrt(variance + part.noise)
            found[name] = np.array([self.y_mean + self.y_deviation * mean, deviation])
        found["blend"] = sum(part.share * found[name] for name, part in self.parts.items())
        return found

    def relevance(self, groups: Iterable[list[int]]) -> np.ndarray:
        """How far predictions move, as a root mean square, when a group of inputs is taken from another row."""
        return self.y_deviation * rms(self._blended(lambda part: part.moves(groups)))


def rms(values: np.ndarray) -> Any:
    """The root mean square along the last axis."""
    return np.square(values).mean(-1) ** 0.5


def _choose_shares(network: Part, partner: Part) -> None:
    """By the errors on left-out rows. The partner's deviations are scaled to cover as much as the network's do."""
    blends = network.errors + np.outer(SHARES, partner.errors - network.errors)  # (shares, rows)
    partner.share = choose_share(blends**2)
    network.share = 1 - partner.share
    partner.scale = rms(partner.errors / partner.deviations) / (rms(network.errors / network.deviations) or 1)


def merge_copies(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows that are left, sorted and with y as their last column, and the place among them of each given row.

    Copies of a row count as one row with less noise, or each would predict the others and hide the errors. But where
    the same inputs also have other targets, equal rows are separate observations.
    """
    rows = np.column_stack([x, y])
    order = np.lexsort(rows.T[::-1])
    rows = rows[order]
    changes = np.diff(rows, axis=0, prepend=np.nan) != 0  # the cells that differ from the row before
    has_new_inputs = changes[:, :-1].any(1)
    group = has_new_inputs.cumsum()  # rows with the same inputs form a group
    has_several_targets = np.bincount(group, changes[:, -1] & ~has_new_inputs) > 0
    kept = has_new_inputs | has_several_targets[group]
    places = kept.cumsum() - 1
    return rows[kept], places[order.argsort()]


# ------------------------------------------------------------------------------- fitting a part's kernel and noise

PRIOR_DEVIATION = 2.0  # of each logarithm from its start. Without a prior, a small table is overfitted
NOISE_FLOOR = 1e-11  # relative to the kernel's amplitude. Below it, rounding errors take over
LOG_RANGE = (-30, 20)
TERMS_PER_STEP = 12e6  # of the kernel, which bounds the time that a step takes
BLOCK_ROWS = 600
LEAST_BLOCK_ROWS = 150


def plain_kernel(x: Tensor) -> Kernel:
    """One length scale for each column: the usual kernel of other libraries. Each starts at X_SCALE sqrt(2 D)."""
    columns = x.shape[1]
    var = x.new_full((1, columns, 1), 1 / (TWO_PI_SQUARED * X_SCALE**2 * 2 * columns))
    return Kernel(var, torch.ones_like(var))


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


@torch.enable_grad()
def _refined(start: Kernel, x: Tensor, y: Tensor, counts: Tensor, noise: float, steps: int) -> tuple[Kernel, float]:
    """The kernel and the noise after at most so many steps of L-BFGS on the marginal likelihood. Frequencies stay.

    All of it is in float64, and the rows are in random order.
    """
    origins = [start.var.log(), start.weights.clamp(min=1e-12).log()]
    log_var, logits = (origin.clone().requires_grad_() for origin in origins)
    log_noise = x.new_tensor(math.log(noise), requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [log_var, logits, log_noise],
        max_iter=steps,
        tolerance_change=1e-3,
        line_search_fn="strong_wolfe",
    )

    # Blocks of rows are taken to be independent, which costs much less than all pairs would.
    is_plain = start.var.shape[2] == 1 and start.mu is None
    terms = 1 if is_plain else start.var.numel()  # for a pair of rows
    affordable = max(LEAST_BLOCK_ROWS, TERMS_PER_STEP / (terms * len(y)))
    blocks = math.ceil(len(y) / min(BLOCK_ROWS, affordable))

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
        for first in range(blocks):
            rows = slice(first, None, blocks)
            kernel, noise = current()
            matrix = plain_matrix(kernel, x[rows]) if is_plain else kernel.matrix(x[None, rows])[0]
            loss = loss + _backward_likelihood(matrix + torch.diag(noise / counts[rows]), y[rows])
        return loss

    optimizer.step(closure)
    with torch.no_grad():
        kernel, found_noise = current()
    return kernel, float(found_noise)


def plain_matrix(kernel: Kernel, x: Tensor) -> Tensor:
    """The matrix of a plain kernel takes only one product."""
    z = x * (TWO_PI_SQUARED * kernel.var.flatten()).sqrt()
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
