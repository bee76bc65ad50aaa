"""The autoencoder's shallow partner: EASE (Steck 2019), a linear autoencoder with a zero diagonal, in closed form.

With X (U users, I items) and P = (X^T X + penalty)^-1, a user x scores x - x P / diag(P). With fewer users than items,
Woodbury's identity gives the same from the inverse of the smaller X X^T + penalty. B users in a batch.
"""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import stop
from common.ratings.biases import PRIOR_RATINGS, fit_biases
from common.ratings.matrix import Ratings

MAX_SIDE = 15_000  # users or items, whichever are fewer. The inverse then takes 450 MB in best.pt
MAX_PRODUCTS = 3e11  # ratings times that side
BLOCK_VALUES = 1 << 22
ITEM_EXPONENT = 0.15  # interactions are scaled down by these powers of their item's and their user's count
USER_EXPONENT = 0.15
FLOOR = 0.02  # of a user's best score, below which the logarithm flattens


def fits(ratings: Ratings) -> bool:
    side = min(ratings.shape)
    return side <= MAX_SIDE and side * len(ratings.values) <= MAX_PRODUCTS


def _times(sparse: Ratings, dense: Tensor) -> Tensor:
    columns = torch.from_numpy(sparse.columns).long()
    starts = torch.from_numpy(sparse.starts[:-1])
    return F.embedding_bag(columns, dense, starts, mode="sum", per_sample_weights=torch.from_numpy(sparse.values))


def _dense(sparse: Ratings) -> Tensor:
    zeros = torch.zeros(sparse.shape)
    return zeros.index_put_(sparse.index(zeros.device), torch.from_numpy(sparse.values))


def _bands(height: int, width: int) -> list[np.ndarray]:
    """Rows, as many at a time as can be held densely."""
    return np.array_split(np.arange(height), min(height, math.ceil(height * width / BLOCK_VALUES)))


class Ease:
    """On the ratings that are `known`. Call `solve`, or give it the `stored` result of that."""

    def __init__(self, known: Ratings, implicit: bool, stored: dict[str, Any] | None = None) -> None:
        self.implicit = implicit
        self.item_scales = known.column_sums().clip(1) ** -ITEM_EXPONENT
        self.biases = fit_biases(known)
        self.by_users = known.shape[0] < known.shape[1]
        self.x = self._inputs(known)
        self.transposed = self.x.transposed()
        # A dict, since it goes into best.pt: the "inverse" times its "penalty" in float16, P's "diagonal" times that
        # penalty, and the "gain" on predicted residuals.
        self.stored = stored or {}
        self.inverse = stored["inverse"].float() if stored else torch.zeros(0)

    def _user_biases(self, profiles: Ratings) -> np.ndarray:
        residuals = profiles.values - self.biases.mean - self.biases.columns[profiles.columns]
        return np.bincount(profiles.rows(), residuals, profiles.shape[0]) / (profiles.counts() + PRIOR_RATINGS)

    def _inputs(self, profiles: Ratings) -> Ratings:
        """Scaled interactions, or the ratings' residuals after the biases."""
        users = profiles.rows()
        if self.implicit:
            sums = np.bincount(users, profiles.values)[users]
            user_scales = profiles.counts()[users] ** (1 - USER_EXPONENT) / sums  # a user's confidences average 1
            values = profiles.values * user_scales * self.item_scales[profiles.columns]
        else:
            expected = self.biases.mean + self.biases.columns[profiles.columns] + self._user_biases(profiles)[users]
            values = (profiles.values - expected) / self.biases.spread
        return replace(profiles, values=values.astype(np.float32))

    @cached_property
    def _gram(self) -> Tensor:
        side = self.x if self.by_users else self.transposed
        gram = torch.empty(side.shape[0], side.shape[0])
        for rows in _bands(*side.shape):
            stop.check()
            gram[rows] = _times(side, _dense(side.take(rows)).T.contiguous()).T
        return gram

    def solve(self, strength: float, gain: float = 1.0) -> None:
        """The penalty is `strength` times the mean square of X's entries."""
        stop.check()
        penalty = strength * max(float(np.square(self.x.values).mean()), 1e-6)
        matrix = self._gram / penalty
        matrix.diagonal().add_(1)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(matrix)).T.half().contiguous()  # its entries are up to 1
        self.inverse = inverse.float()
        diagonal = self.inverse.diagonal().clone()
        if self.by_users:
            leverages = []
            for items in _bands(*self.transposed.shape):
                own = self.transposed.take(items)
                products = _times(own, self.inverse)[own.index(inverse.device)].numpy() * own.values
                leverages.append(np.bincount(own.rows(), products, len(items)))
            diagonal = torch.from_numpy(1 - np.concatenate(leverages) / penalty).float()
        self.stored = {"inverse": inverse, "penalty": penalty, "diagonal": diagonal.clamp(min=1e-3), "gain": gain}

    def _reconstruct(self, x: Ratings, users: np.ndarray | None = None) -> Tensor:
        dense = _dense(x)  # (B, I)
        if self.by_users and users is not None and (users >= 0).all():  # for rows of X, the inverse has the answer
            leftover = _times(self.transposed, self.inverse[users].T.contiguous()).T
        elif self.by_users:
            overlaps = _times(self.x, dense.T.contiguous())  # (U, B)
            near = overlaps.any(1)  # for one user, most others share no item
            weights = (self.inverse[near].T @ overlaps[near]) if near.float().mean() < 0.3 else self.inverse @ overlaps
            leftover = dense - _times(self.transposed, weights).T / self.stored["penalty"]
        else:
            leftover = _times(x, self.inverse)
        return dense.addcdiv_(leftover, self.stored["diagonal"], value=-1)

    def baseline(self, profiles: Ratings) -> Tensor:
        """(B, I): the ratings that the biases alone predict."""
        return torch.from_numpy(self.biases.mean + self._user_biases(profiles)[:, None] + self.biases.columns).float()

    def __call__(self, profiles: Ratings, users: np.ndarray | None = None) -> Tensor:
        """(B, I) predicted ratings, or for interactions, logits. `users` are as Predictor.all_items takes them."""
        scores = self._reconstruct(self._inputs(profiles), users)
        if not self.implicit:
            return self.baseline(profiles) + self.stored["gain"] * self.biases.spread * scores
        scores = scores.clamp_(min=0).div_(torch.from_numpy(self.item_scales).float())
        return scores.add_(FLOOR * scores.amax(1, keepdim=True) + 1e-12).log_()
