"""Finding seasons in a periodogram, and giving a kernel components that repeat with them.

Within this file a column runs from 0 to 1, so a frequency is the number of cycles in the table.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from common.regression.process import Kernel, variances_of

LEAST_VALUES = 20  # distinct ones, in a column
LEAST_CYCLES = 3
MAX_CYCLES = 20_000
MAX_SEASONS = 3
HARMONICS = 4
OVERSAMPLING = 8  # of the periodogram's frequencies, and of the grid that the rows are put on
SURPRISE = 9  # white noise gives a peak as high with a chance of about exp(-9)

Season = tuple[int, np.ndarray]  # a column, and the frequencies of the season and its harmonics in the column's unit


def find_seasons(x: np.ndarray, y: np.ndarray) -> list[Season]:
    """The strongest first. Each is looked for in what a smooth trend and the earlier ones leave unexplained."""
    spans = np.ptp(x, axis=0)
    unit = (x - x.min(0)) / np.where(spans > 0, spans, 1)
    limits = list(map(_most_cycles, unit.T))
    explained = np.column_stack([np.ones(len(y)), unit, unit**2, unit**3])
    seasons: list[Season] = []
    while len(seasons) < MAX_SEASONS and 2 * explained.shape[1] < len(y):
        residuals = _unexplained(y, explained)
        peaks = [peak for column, most in enumerate(limits) for peak in _peaks(unit, column, residuals, most)]
        if not peaks or residuals.std() < 1e-6 * y.std():
            break
        _, column, cycles = max(peaks)
        multiples = np.arange(1, HARMONICS + 1)
        multiples = multiples[multiples * cycles <= limits[column] + 1]
        cycles = _sharpened(unit[:, column], residuals, explained, cycles, multiples)
        explained = np.column_stack([explained, _waves(unit[:, column], cycles * multiples)])
        seasons.append((column, cycles * multiples / spans[column]))
    return seasons


def _unexplained(y: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """The residuals of a least-squares fit."""
    return y - terms @ np.linalg.lstsq(terms, y, rcond=None)[0]


def _most_cycles(t: np.ndarray) -> float:
    """Faster waves would fall between the rows."""
    gaps = np.diff(np.unique(t))
    return min(0.5 / np.median(gaps), MAX_CYCLES) if len(gaps) >= LEAST_VALUES else 0.0


def _peaks(
    unit: np.ndarray, column: int, residuals: np.ndarray, most_cycles: float
) -> Iterator[tuple[float, int, float]]:
    """The power, the column and the cycles of the highest peak of each octave, if it stands out from its neighbours.

    A trend gives all slow waves much power.
    """
    if most_cycles <= LEAST_CYCLES:
        return
    cells = 2 ** math.ceil(math.log2(2 * most_cycles * OVERSAMPLING))
    gridded = np.bincount((unit[:, column] * cells).round().astype(int), residuals)
    power = np.abs(np.fft.rfft(gridded, cells * OVERSAMPLING)) ** 2
    power = power[: int(most_cycles * OVERSAMPLING) + 1]
    needed = math.log(most_cycles * unit.shape[1]) + SURPRISE  # as a multiple of the usual power
    low = LEAST_CYCLES * OVERSAMPLING
    while low < len(power):
        place = low + int(power[low : 2 * low].argmax())
        around = power[place // 2 : 2 * place]
        usual = max(np.median(around), residuals @ residuals)  # the second is that of white noise
        if power[place] == around.max() > needed * usual:
            yield power[place], column, place / OVERSAMPLING
        low *= 2


def _waves(t: np.ndarray, cycles: np.ndarray) -> np.ndarray:
    angles = 2 * math.pi * np.outer(t, cycles)
    return np.hstack([np.sin(angles), np.cos(angles)])


def _sharpened(
    t: np.ndarray, residuals: np.ndarray, explained: np.ndarray, cycles: float, multiples: np.ndarray
) -> float:
    """The nearby frequency that fits best, so that a forecast stays in phase."""
    basis, _ = np.linalg.qr(explained)

    def misfit(candidate: float) -> float:
        waves = _waves(t, candidate * multiples)
        waves -= basis @ (basis.T @ waves)  # the trend has taken up a little of them
        return np.square(_unexplained(residuals, waves)).sum()

    return float(min(cycles + np.linspace(-1, 1, 41) / OVERSAMPLING, key=misfit))


def with_seasons(kernel: Kernel, seasons: list[Season], x: Tensor) -> Kernel:
    """The kernel with a component for each harmonic, and two for a trend: a curve, and what is nearly a line."""
    added = []  # each has a column, a frequency, a weight, and a length scale as a multiple of the column's span
    for column in sorted(dict(seasons)):
        added += [(column, 0.0, 0.3, 1), (column, 0.0, 100.0, 15)]
    for column, frequencies in seasons:
        added += [(column, frequency, 0.2 / k**2, 2) for k, frequency in enumerate(frequencies, 1)]
    columns, frequencies, weights, lengths = np.transpose(added)
    is_own = np.arange(x.shape[1])[:, None] == columns  # (D, components)
    spans = np.ptp(x.cpu().numpy(), axis=0).clip(min=1e-6)

    def extended(old: Tensor, new: np.ndarray | Tensor) -> Tensor:
        return torch.cat([old, torch.as_tensor(new).to(old)[None]], 2)

    var = extended(kernel.var, variances_of(np.outer(spans, lengths)))
    mu = extended(torch.zeros_like(kernel.var) if kernel.mu is None else kernel.mu, is_own * frequencies)
    return Kernel(var, extended(kernel.weights, is_own * weights), mu).double()  # which normalises the weights
