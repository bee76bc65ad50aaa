"""Moved to common.clicks.scores."""

from common.clicks.scores import (
    Logits,
    Tally,
    baseline,
    evaluate,
    prior_logit,
    probabilities,
    score,
    side_by_side,
    table,
)

__all__ = ["Logits", "Tally", "baseline", "evaluate", "prior_logit", "probabilities", "score", "side_by_side", "table"]
