"""When to give up on a run, by its validation losses."""

from collections.abc import Sequence
from itertools import pairwise

from common import ranks

__all__ = ["is_due"]


def is_due(losses: Sequence[float], patience: int = 0) -> bool:
    """After `patience` validations without a new best. With 0, upstream's rule: when ten in a row were each no lower
    than the one before, the first being compared with 0."""
    if patience:
        due = len(losses) > patience and min(losses[-patience:]) >= min(losses[:-patience])
    else:
        due = len(losses) >= 10 and all(now >= before for before, now in pairwise([0, *losses][-11:]))
    return bool(ranks.total(due))  # on GPUs, their losses may differ in the last digit
