"""Applying (X^T X / penalty + 1)^-1 without forming it, as graph filters do (Shen et al. 2021; Park et al. 2024).

A Chebyshev polynomial of X^T X stands in for the inverse, so it takes only sparse products. B users, I items.
"""

from typing import TypedDict

import numpy as np
import torch
from numpy.polynomial import Chebyshev
from torch import Tensor

from common import stop
from common.ratings.matrix import Ratings

MAX_ENTRIES = 2_000_000  # of X. Beyond them, it is a sample of the users
PRODUCTS = 3_500_000  # entries times the degree, which the time for a user follows
LEAST_DEGREE = 4
POWER_ITERATIONS = 30
USERS_AT_ONCE = 32  # so that the products' rows stay in the cache
PROBES = 128


class Series(TypedDict):
    largest: float  # eigenvalue of X^T X
    coefficients: list[float]  # of the Chebyshev polynomials on the interval from 0 to that


class Polynomial:
    def __init__(self, x: Ratings) -> None:
        is_taken = np.random.default_rng(0).random(x.shape[0]) < MAX_ENTRIES / len(x.values)
        self.by_user = x.take(np.flatnonzero(is_taken))
        self.by_item = self.by_user.transposed()

    def _gram_times(self, x: Tensor) -> Tensor:
        """(I, B) -> (I, B): from items to their users, and back."""
        stop.check()
        return self.by_item.times(self.by_user.times(x))

    def series(self, penalty: float) -> Series:
        """A smaller penalty needs a higher degree. If that would be too slow, the penalty is raised."""
        vector = torch.ones(self.by_user.shape[1], 1)
        for _ in range(POWER_ITERATIONS):
            vector = self._gram_times(vector / vector.norm())
        largest = 1.01 * float(vector.norm())  # with a margin, since the polynomial soars beyond it

        affordable = max(PRODUCTS // len(self.by_user.values), LEAST_DEGREE)
        ratio = min(largest / penalty, (affordable / 1.25) ** 2)
        degree = min(int(2 * ratio**0.5) + 1, affordable)
        exact = Chebyshev.interpolate(lambda share: 1 / (ratio * share + 1), 10 * degree, [0, 1])
        return Series(largest=largest, coefficients=exact.coef[: degree + 1].tolist())

    def __call__(self, x: Tensor, series: Series) -> Tensor:
        """(B, I) -> (B, I)."""
        return torch.cat([self._apply(block.T.contiguous(), series).T for block in x.split(USERS_AT_ONCE)])

    def _apply(self, x: Tensor, series: Series) -> Tensor:
        """(I, B) -> (I, B), by Chebyshev's recurrence."""
        first, second, *others = series["coefficients"]
        before = x
        term = self._gram_times(x).mul_(2 / series["largest"]).sub_(x)
        total = (first * before).add_(term, alpha=second)
        for coefficient in others:
            following = self._gram_times(term).mul_(4 / series["largest"]).sub_(term, alpha=2).sub_(before)
            before, term = term, following
            total.add_(term, alpha=coefficient)
        return total

    def diagonal(self, series: Series) -> Tensor:
        """(I,), estimated from random signs (Bekas et al. 2007)."""
        signs = np.random.default_rng(0).choice([-1, 1], (PROBES, self.by_user.shape[1]))
        probes = torch.from_numpy(signs).float()
        return (probes * self(probes, series)).mean(0)
