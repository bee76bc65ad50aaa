"""The mean rating, and how far each user and item departs from it."""

import math
from typing import NamedTuple

import numpy as np

from common.ratings.matrix import Ratings

PRIOR_RATINGS = 10  # a bias or a length is estimated as if this many average ratings were added
ROUNDS = 5


class Biases(NamedTuple):
    """A rating is about mean + rows[row] + columns[column]."""

    mean: float
    spread: float  # the ratings' standard deviation
    rows: np.ndarray
    columns: np.ndarray


def fit_biases(ratings: Ratings) -> Biases:
    """By alternating least squares."""
    mean = float(ratings.values.mean(dtype=np.float64))
    squares = ratings.column_sums(lambda piece: (piece.values - np.float64(mean)) ** 2)
    spread = math.sqrt(squares.sum() / len(ratings.values)) or 1.0
    counts = ratings.column_sums()
    columns = np.zeros(ratings.shape[1])

    def row_biases(piece: Ratings) -> np.ndarray:
        residuals = piece.values - mean - columns[piece.columns]
        sums = np.bincount(piece.rows(), residuals, piece.shape[0])
        return sums / (piece.counts() + PRIOR_RATINGS)

    def less_row_biases(piece: Ratings) -> np.ndarray:
        return piece.values - mean - np.repeat(row_biases(piece), piece.counts())

    for _ in range(ROUNDS):
        columns = ratings.column_sums(less_row_biases) / (counts + PRIOR_RATINGS)
    rows = np.concatenate([row_biases(piece) for piece in ratings.pieces()])
    return Biases(mean, spread, rows, columns)
