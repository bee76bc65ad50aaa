"""What scores have in common across the kinds of data."""

import numpy as np

HIGHER_IS_BETTER = {"accuracy", "auc", "ndcg", "recall"}


def is_better(metric: str, score: float, other: float) -> bool:
    return score > other if metric in HIGHER_IS_BETTER else score < other


def auc(scores: np.ndarray, positives: np.ndarray, negatives: np.ndarray) -> float | None:
    """The chance that a positive outscores a negative, with ties as half. None if a class is absent.

    `positives` and `negatives` are each class's weight at each score. For plain labels they are y and 1 - y.
    """
    _, ranks = np.unique(scores, return_inverse=True)
    positives = np.bincount(ranks, positives)
    negatives = np.bincount(ranks, negatives)
    beaten = negatives.cumsum() - negatives / 2
    pairs = positives.sum() * negatives.sum()
    return float((positives * beaten).sum() / pairs) if pairs else None
