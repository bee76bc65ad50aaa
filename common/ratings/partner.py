"""The autoencoder's shallow partner: EASE (Steck 2019), a linear autoencoder with a zero diagonal, in closed form.

With X (U users, I items) and P = (X^T X + penalty)^-1, a user x scores x - x P / diag(P). With fewer users than items,
Woodbury's identity gives the same from the inverse of the smaller X X^T + penalty. Where even that would be large, a
polynomial takes the place of the inverse. B users in a batch.
"""

from functools import cached_property
from typing import NotRequired

import numpy as np
import torch
from torch import Tensor

from common import stop
from common.closing import Blending
from common.ratings.matrix import Biases, Ratings, in_batches
from common.ratings.polynomial import Polynomial, Series

MAX_SIDE = 4000  # of the inverse, which then takes a few seconds, and 32 MB in best.pt
FLOOR = 0.02  # of a user's best score, below which the logarithm flattens


class Partner(Blending):
    inverse: NotRequired[Tensor]  # times the penalty, in float16
    series: NotRequired[Series]  # or else its polynomial
    diagonal: Tensor  # P's, times the penalty
    penalty: float
    strength: float  # the penalty, over the mean square of X's entries
    exponent: float  # interactions are scaled down by this power of their item's and their user's count
    gain: float  # the factor on predicted residuals
    damping: float  # for interactions, the power of an item's popularity by which its probability is divided


class Ease:
    """On the ratings that are `known`. Call `solve`, or give it the `stored` result of that."""

    def __init__(self, known: Ratings, implicit: bool, exponent: float, stored: Partner | None = None) -> None:
        self.implicit = implicit
        self.exponent = exponent
        self.item_scales = known.column_sums().clip(1) ** -self.exponent
        self.biases = Biases(known)
        self.by_users = known.shape[0] < known.shape[1]
        self.x = self._inputs(known)
        if stored:
            self.stored = stored
            self.inverse = stored["inverse"].float() if "inverse" in stored else torch.empty(0)

    @cached_property
    def transposed(self) -> Ratings:
        return self.x.transposed()

    @cached_property
    def _polynomial(self) -> Polynomial:
        return Polynomial(self.x)

    def _inputs(self, profiles: Ratings) -> Ratings:
        """Scaled interactions, or the ratings' residuals after the biases."""
        if self.implicit:
            users = profiles.rows()
            sums = np.bincount(users, profiles.values)[users]
            user_scales = profiles.counts()[users] ** (1 - self.exponent) / sums  # a user's confidences average 1
            return profiles.with_values(profiles.values * user_scales * self.item_scales[profiles.columns])
        residuals = self.biases.less_row_biases(profiles) - self.biases.columns[profiles.columns]
        return profiles.with_values(residuals / self.biases.spread)

    @cached_property
    def _gram(self) -> Tensor:
        side = self.x if self.by_users else self.transposed
        height, width = side.shape
        gram = torch.empty(height, height)
        for rows in in_batches(np.arange(height), width, "fitting the partner"):
            gram[rows] = side.times(side.take(rows).dense().T.contiguous()).T
        return gram

    def solve(self, strength: float) -> Partner:
        stop.check()
        penalty = strength * max(float(np.square(self.x.values).mean()), 1e-6)
        partner = Partner(
            diagonal=torch.empty(0), penalty=penalty, strength=strength, exponent=self.exponent, gain=1.0, damping=0.0
        )
        if min(self.x.shape) > MAX_SIDE:
            partner["series"] = self._polynomial.series(penalty)
            diagonal = self._polynomial.diagonal(partner["series"])
        else:
            matrix = self._gram / penalty
            matrix.diagonal().add_(1)
            partner["inverse"] = torch.cholesky_inverse(torch.linalg.cholesky(matrix)).half()  # its entries are up to 1
            self.inverse = matrix.copy_(partner["inverse"])
            diagonal = 1 - self._leverages() / penalty if self.by_users else self.inverse.diagonal()
        partner["diagonal"] = diagonal.clamp(min=1e-3)
        self.stored = partner
        return partner

    def _leverages(self) -> Tensor:
        """The diagonal of X^T inverse X."""
        leverages = []
        for items in in_batches(np.arange(self.x.shape[1]), len(self.inverse), "fitting the partner"):
            own = self.transposed.take(items)
            products = own.times(self.inverse)[own.index()].numpy() * own.values
            leverages.append(np.bincount(own.rows(), products, len(items)))
        return torch.from_numpy(np.concatenate(leverages)).float()

    def _reconstruct(self, x: Ratings, users: np.ndarray | None = None) -> Tensor:
        dense = x.dense()  # (B, I)
        if "series" in self.stored:
            leftover = self._polynomial(dense, self.stored["series"])
        elif self.by_users and users is not None and (users >= 0).all():  # for rows of X, the inverse has the answer
            leftover = self.transposed.times(self.inverse[users].T.contiguous()).T
        elif self.by_users:
            overlaps = self.x.times(dense.T.contiguous())  # (U, B)
            near = overlaps.any(1)  # for one user, most others share no item
            weights = (self.inverse[near].T @ overlaps[near]) if near.float().mean() < 0.3 else self.inverse @ overlaps
            leftover = dense - self.transposed.times(weights).T / self.stored["penalty"]
        else:
            leftover = x.times(self.inverse)
        return dense.addcdiv_(leftover, self.stored["diagonal"], value=-1)

    def baseline(self, profiles: Ratings) -> Tensor:
        """(B, I): the ratings that the biases alone predict."""
        return torch.from_numpy(self.biases.mean + self.biases.of_rows(profiles)[:, None] + self.biases.columns).float()

    def __call__(self, profiles: Ratings, users: np.ndarray | None = None) -> Tensor:
        """(B, I) predicted ratings, or for interactions, logits. `users` are as Recommender.all_items takes them."""
        scores = self._reconstruct(self._inputs(profiles), users)
        if not self.implicit:
            return self.baseline(profiles) + self.stored["gain"] * self.biases.spread * scores
        scores.clamp_(min=0).div_(torch.from_numpy(self.item_scales).float())
        return scores.add_(FLOOR * scores.amax(1, keepdim=True) + 1e-12).log_()
