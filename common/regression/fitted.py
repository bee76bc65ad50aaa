"""A Gaussian process for one table, with the network's kernel and with error bars that are calibrated on the table."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from common.blend import choose_share
from common.hardware import Hardware
from common.regression.kernel import X_SCALE, Kernel, standardiser
from common.regression.process import Posterior
from common.regression.refining import plain_kernel, refined
from common.regression.seasons import find_seasons, with_seasons

NETWORK_ROWS = 256  # the sample that the network reads, at a cost that is quadratic in the rows
TUNING_ROWS = 1200  # the sample for the noise, the calibration and --refine, whose costs are cubic
BYTES_PER_PAIR = 40  # of rows, at the peak of a fit
STARTING_NOISE = 0.02
SEASONAL_STARTING_NOISE = 1e-4  # since nearly all of such a kernel's amplitude is its trend's
PARTNER_STEPS = 40
MAX_DEVIATIONS = 1e6  # inputs that lie further out are clipped, so that their squares fit in float32
PROBE_VALUES = 4e6  # `relevance` takes as many rows as give about this many kernel factors
Z_95 = 1.959964  # 95% of a normal distribution lies within this many deviations


class Network(Protocol):
    """What is needed of the script's KernelNet."""

    def kernel(self, x: Tensor, y: Tensor) -> Kernel: ...

    def parameters(self) -> Iterator[nn.Parameter]: ...


class Method(NamedTuple):
    """What a Regression does beyond taking the network's kernel. These are its last arguments."""

    refine: int = 0
    seasons: bool = False
    blend: bool = False


class Part(NamedTuple):
    """One of the GPs that a Regression blends."""

    posterior: Posterior
    noise: float


class LeftOut(NamedTuple):
    """How rows are predicted when each is left out in turn."""

    errors: Tensor
    deviations: Tensor

    def scale(self) -> float:
        return float((self.errors / self.deviations).square().mean().sqrt())


class Regression:
    """A GP for one table, in the table's units. `x` is (rows, inputs) and `y` is (rows,).

    The network gives the kernel, which may gain `seasons` and be improved by `refine` steps. With `blend`, a GP with
    a plain kernel is its partner. Leave-one-out errors, which have a closed form, give the partner's share and the
    width of the error bars, so that those hold whatever the kernel is.
    """

    def __init__(
        self,
        model: Network,
        x: np.ndarray,
        y: np.ndarray,
        refine: int = 0,
        seasons: bool = False,
        blend: bool = False,
    ) -> None:
        self.device = next(model.parameters()).device
        self.dtype = torch.float64 if refine or seasons or blend else torch.float32
        self.x_mean, self.x_deviation = standardiser(x)
        self.y_mean, self.y_deviation = map(float, standardiser(y))
        merged = merge_copies(x, (y - self.y_mean) / self.y_deviation)
        order = np.random.default_rng(0).permutation(len(merged.y))  # so that the first rows are a fair sample

        started = time.perf_counter()
        inputs = self.scaled(merged.x[order])
        targets = self.tensor(merged.y[order])
        counts = self.tensor(merged.counts[order])
        kernel = model.kernel(inputs[:NETWORK_ROWS].float(), targets[:NETWORK_ROWS].float()).to(self.dtype)
        self.kernel_seconds = time.perf_counter() - started

        self.seasons = find_seasons(inputs.cpu().numpy(), targets.cpu().numpy()) if seasons else []
        if self.seasons:
            kernel = with_seasons(kernel, self.seasons, inputs)
        noise = SEASONAL_STARTING_NOISE if self.seasons else STARTING_NOISE
        self.parts = {"network": _fit_part(kernel, noise, inputs, targets, counts, refine)}
        self.posterior, self.noise = self.parts["network"]
        if blend and not self.seasons:  # the partner would fit a series well, and forecast it badly
            self.parts["partner"] = _fit_part(plain_kernel(inputs), noise, inputs, targets, counts, PARTNER_STEPS)
        self.targets = targets
        self.amplitude = self.calibrate(counts[:TUNING_ROWS])
        if refine or blend:  # the kernel has seen the left-out rows, so their errors are a little too small
            self.amplitude *= 1 + min(2 * inputs.shape[1] / len(inputs), 0.5)

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, dtype=self.dtype, device=self.device)

    def scaled(self, x: np.ndarray) -> Tensor:
        """Inputs in the table's units -> inputs of the kernel."""
        standardised = (x - self.x_mean) / self.x_deviation
        return self.tensor(standardised.clip(-MAX_DEVIATIONS, MAX_DEVIATIONS) * X_SCALE)

    def calibrate(self, counts: Tensor) -> float:
        """Set the parts' shares. Returns the factor under which 95% of the left-out rows fall in their 95% intervals.

        The first rows are left out in turn, and `counts` has the number of copies of each.
        """
        left_out = {name: _leave_out(part, counts) for name, part in self.parts.items()}
        self.shares = {"network": 1.0}
        self.scales = {"network": 1.0}  # of each part's deviations, beside the network's
        if "partner" in left_out:
            deep, shallow = left_out.values()
            share = choose_share(lambda share: deep.errors.lerp(shallow.errors, share).square().cpu().numpy())
            self.shares = {"network": 1 - share, "partner": share}
            self.scales["partner"] = shallow.scale() / (deep.scale() or 1)
        errors = self._blended({name: own.errors for name, own in left_out.items()})
        deviations = self._blended({name: self.scales[name] * own.deviations for name, own in left_out.items()})
        self._left_out = LeftOut(errors, deviations)
        level = min(1, 0.95 * (len(counts) + 1) / len(counts))  # corrected for the size of the sample
        return float((errors.abs() / deviations.clamp(min=1e-300)).quantile(level)) / Z_95

    def _blended(self, by_part: Mapping[str, Any]) -> Any:
        return sum(share * by_part[name] for name, share in self.shares.items())

    def predict(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation at each row, noise included."""
        return self.predict_parts(x)["blend"]

    def predict_parts(self, x: np.ndarray) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """The same for the "blend", and for each of its parts."""
        means = {}
        deviations = {}
        for name, (posterior, noise) in self.parts.items():
            mean, variance = posterior(self.scaled(x))
            means[name] = self.y_mean + self.y_deviation * mean.cpu().numpy()
            scale = self.y_deviation * self.amplitude * self.scales[name]
            deviations[name] = scale * np.sqrt(variance.cpu().numpy() + noise)
        found = {name: (means[name], deviations[name]) for name in self.parts}
        return found | {"blend": (self._blended(means), self._blended(deviations))}

    def left_out(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For a sample of the rows: the target, and its mean and deviation given all other rows."""
        errors, deviations = (self.y_deviation * values.cpu().numpy() for values in self._left_out)
        actual = self.y_mean + self.y_deviation * self.targets[: len(errors)].cpu().numpy()
        return actual, actual - errors, self.amplitude * deviations

    def periods(self) -> list[tuple[int, float]]:
        """The input and the length of each season, in the table's units."""
        return [(column, self.x_deviation[column] / X_SCALE / own[0]) for column, own in self.seasons]

    def relevance(self, groups: Sequence[Sequence[int]]) -> list[float]:
        """How far predictions move, as a root mean square, when a group of inputs is taken from another row."""
        moves = self._blended({name: _moves(part.posterior, groups) for name, part in self.parts.items()})
        return (self.y_deviation * moves.square().mean(1).sqrt()).tolist()


def _fit_part(kernel: Kernel, noise: float, x: Tensor, y: Tensor, counts: Tensor, steps: int) -> Part:
    sample = x[:TUNING_ROWS], y[:TUNING_ROWS], counts[:TUNING_ROWS]
    if steps and y.any():
        kernel, noise = refined(kernel, *sample, noise, steps)
    else:
        noise = _best_noise(kernel, *sample)
    return Part(Posterior(kernel, x, y, noise / counts), noise)


def _leave_out(part: Part, counts: Tensor) -> LeftOut:
    posterior, noise = part
    unit_vectors = torch.eye(len(posterior.x), len(counts), dtype=torch.float64, device=counts.device)
    precision = posterior.whitened_squares(unit_vectors)  # the diagonal of A^-1
    variances = 1 / precision + noise * (1 - 1 / counts)  # with the noise of one copy, not of their mean
    return LeftOut(posterior.alpha[: len(counts)] / precision, variances.sqrt())


def _moves(posterior: Posterior, groups: Sequence[Sequence[int]]) -> Tensor:
    """(groups, probes)."""
    x = posterior.x[None]
    count = int(np.clip(PROBE_VALUES / x.numel(), 10, 200))
    probes = x[:, :count]
    own = posterior.kernel.factors(probes, x)[0]  # (D, probes, N)
    swapped = posterior.kernel.factors(probes.roll(1, 1), x)[0]
    moves = []
    for group in groups:
        mixed = own.index_copy(0, torch.tensor(group, device=x.device), swapped[group])
        moves.append((mixed.prod(0) - own.prod(0)).double() @ posterior.alpha)
    return torch.stack(moves)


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
