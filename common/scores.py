"""What scores have in common across the kinds of data."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from common import log

Scores = Mapping[str, Any]  # by metric. One that is undefined, like the AUC of one class, is None
NO_SCORES: Scores = {}
RESAMPLES = 100
RESAMPLED_ROWS = 3000
HIGHER_IS_BETTER = dict.fromkeys(["accuracy", "auc", "f1", "macro_f1", "ndcg", "r2", "recall"], True)
HIGHER_IS_BETTER |= dict.fromkeys(["logloss", "loss", "mae", "mse", "ne", "nmll", "rmse"], False)


def is_better(score: float, other: float, higher_is_better: bool) -> bool:
    return score > other if higher_is_better else score < other


def with_errors(score: Callable[[np.ndarray], Scores], rows: int) -> dict[str, Any]:
    """The `score` of all rows, with their number, and with each metric's standard error under its name and "_se".

    `score` takes row numbers. The errors come from the bootstrap (Efron 1979), on samples of a bounded size.
    """
    found = dict(score(np.arange(rows))) if rows else {}
    metrics = [name for name, value in found.items() if isinstance(value, float)]
    if not metrics:
        return found
    size = min(rows, RESAMPLED_ROWS)
    samples = list(map(score, np.random.default_rng(0).integers(rows, size=(RESAMPLES, size))))
    for name in metrics:
        values = [sample[name] for sample in samples if sample.get(name) is not None]
        found[f"{name}_se"] = float(np.std(values or 0) * (size / rows) ** 0.5)
    return found | {"rows": rows}


def report_scores(summary: Scores, metric: str, higher_is_better: bool | None, baseline_name: str) -> None:
    """The closing tables for a summary.json."""
    for part, title, baseline_key in (("valid", "validation", "baseline_valid"), ("test", "test", "baseline")):
        scores = summary[part]
        baseline = summary[baseline_key]
        if not scores:
            continue
        models = {"what --predict gives": scores}
        if "partner" in summary:
            share = summary["partner_share"]
            models[f"the network alone ({1 - share:.0%} of that)"] = summary["network"][part]
            models[f"the partner alone ({share:.0%} of that)"] = summary["partner"][part]
        if baseline:
            models[f"baseline ({baseline_name})"] = baseline
        log.info(*_table(f"{title}, {scores['rows']:,} rows" if "rows" in scores else title, models))
        if higher_is_better is None or None in (scores.get(metric), baseline.get(metric)):
            continue
        doubt = scores.get(f"{metric}_se", 0)
        at_best = scores[metric] + doubt if higher_is_better else scores[metric] - doubt
        if not is_better(at_best, baseline[metric], higher_is_better):
            log.warn(f"the model's {title} {metric} is no better than the baseline's")
    if summary.get("partner_share") == 1:
        log.info("the network has no share, so an edit to it has no effect on the predictions; see --blend false")


def _table(title: str, models: Mapping[str, Scores]) -> list[str]:
    """A line for each model. The first has the standard errors."""
    first, *_ = models.values()
    metrics = [name for name, value in first.items() if isinstance(value, float) and not name.endswith("_se")]
    rows = [[title, *metrics]]
    for name, scores in models.items():
        cells = [f"  {name}"]
        for metric in metrics:
            error = f" +-{scores[f'{metric}_se']:.2g}" if scores is first and f"{metric}_se" in scores else ""
            cells.append("" if scores.get(metric) is None else f"{scores[metric]:.4g}{error}")
        rows.append(cells)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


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
