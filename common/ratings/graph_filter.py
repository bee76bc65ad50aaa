"""The autoencoder's partner for many interactions: a low-pass filter on the graph of items (Shen et al. 2021).

R is the interactions, each scaled down by a power of its user's and its item's count, and G is R^T R over its largest
eigenvalue. A user x scores x kG / (kG + 1), as in a ridge regression of the items on each other. A Chebyshev polynomial
stands in for that (Park et al. 2024), so it takes only sparse products, and nothing is stored. B users, I items.
"""

import numpy as np
import torch
from numpy.polynomial import Chebyshev
from torch import Tensor

from common import stop
from common.closing import Blending
from common.ratings.matrix import Ratings
from common.ratings.partner import as_logits, sparse_times

POWER_ITERATIONS = 30
USERS_AT_ONCE = 64  # so that the products' rows stay in the cache


class Settings(Blending):
    exponent: float  # the power of the counts
    reach: float  # k
    damping: float  # the power of an item's popularity by which its probability is divided


class Filter:
    def __init__(self, known: Ratings, settings: Settings) -> None:
        self.item_scales = known.column_sums().clip(1) ** -settings["exponent"]
        user_scales = known.counts().clip(1) ** -settings["exponent"]
        inputs = self._inputs(known)
        self.by_user = inputs.with_values(inputs.values * user_scales[known.rows()])
        self.by_item = self.by_user.transposed()

        vector = torch.ones(known.shape[1], 1)
        for _ in range(POWER_ITERATIONS):
            vector = self._spread(vector / vector.norm())
        self.largest = 1.01 * float(vector.norm())  # with a margin, since the polynomial soars beyond it

        reach = settings["reach"]
        degree = int(2 * reach**0.5) + 1
        self.coefficients = Chebyshev.interpolate(lambda g: reach * g / (reach * g + 1), degree, [0, 1]).coef

    def _inputs(self, profiles: Ratings) -> Ratings:
        users = profiles.rows()
        confidences = profiles.values * profiles.counts()[users] / np.bincount(users, profiles.values)[users]
        return profiles.with_values(confidences * self.item_scales[profiles.columns])

    def _spread(self, x: Tensor) -> Tensor:
        """(I, B) -> (I, B): from items to their users, and back."""
        stop.check()
        return sparse_times(self.by_item, sparse_times(self.by_user, x))

    def _filtered(self, x: Tensor) -> Tensor:
        """(I, B) -> (I, B), by Chebyshev's recurrence on 2 G - 1."""
        before = x
        term = self._spread(x).mul_(2 / self.largest).sub_(x)
        total = self.coefficients[0] * before + self.coefficients[1] * term
        for coefficient in self.coefficients[2:]:
            following = self._spread(term).mul_(4 / self.largest).sub_(term, alpha=2).sub_(before)
            before, term = term, following
            total.add_(term, alpha=coefficient)
        return total

    def __call__(self, profiles: Ratings, users: np.ndarray | None = None) -> Tensor:
        """(B, I) logits."""
        blocks = self._inputs(profiles).dense().split(USERS_AT_ONCE)
        scores = torch.cat([self._filtered(block.T.contiguous()).T for block in blocks])
        return as_logits(scores, self.item_scales)
