"""What scores have in common across the kinds of data."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from common import log

Scores = Mapping[str, Any]  # by metric. One that is undefined, like the AUC of one class, is None
NO_SCORES: Scores = {}
HIGHER_IS_BETTER = dict.fromkeys(["accuracy", "auc", "f1", "macro_f1", "ndcg", "r2", "recall"], True)
HIGHER_IS_BETTER |= dict.fromkeys(["logloss", "loss", "mae", "mse", "ne", "nmll", "rmse"], False)


def is_better(score: float, other: float, higher_is_better: bool) -> bool:
    return score > other if higher_is_better else score < other


def report_scores(summary: Scores, metric: str, higher_is_better: bool | None, baseline_name: str) -> None:
    """The closing lines for a summary.json."""
    for part, baseline_key in (("valid", "baseline_valid"), ("test", "baseline")):
        scores = summary[part]
        baseline = summary[baseline_key]
        if not scores:
            continue
        title = f"{part}: "
        if "partner" in summary:
            for name in ("network", "partner"):
                log.info(f"{part}, the {name} alone: {log.fields(summary[name][part])}")
            title = f"{part}, their blend, of which the partner is {summary['partner_share']:.0%}: "
        log.scores(scores, baseline_name, baseline, title)
        if higher_is_better is None or None in (scores.get(metric), baseline.get(metric)):
            continue
        if not is_better(scores[metric], baseline[metric], higher_is_better):
            log.warn(f"the model's {part} {metric} is no better than the baseline's")
    if summary.get("partner_share") == 1:
        log.info("the network has no share, so an edit to it has no effect on the predictions; see --blend false")


def first_as_good_as_best(losses: np.ndarray) -> int:
    """(candidates, rows) -> the first candidate whose summed loss is within one standard error of the lowest."""
    excess = losses - losses[losses.sum(1).argmin()]
    is_as_good = excess.sum(1) <= np.sqrt(np.square(excess).sum(1))
    return int(is_as_good.argmax())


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
