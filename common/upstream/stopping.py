"""When trainers validate, and when they give up."""

from collections.abc import Sequence
from itertools import pairwise

from common import ranks

UPSTREAM_WINDOW = 10


def has_stalled(losses: Sequence[float], patience: int) -> bool:
    """Whether `patience` validations have passed without a new best.

    With a patience of 0, upstream's rule applies: ten in a row were each no lower than the one before, the very first
    being compared with 0.
    """
    if patience:
        stalled = len(losses) > patience and min(losses[-patience:]) >= min(losses[:-patience])
    else:
        window = [0, *losses][-UPSTREAM_WINDOW - 1 :]
        stalled = len(losses) >= UPSTREAM_WINDOW and all(now >= before for before, now in pairwise(window))
    return bool(ranks.total(stalled))  # on GPUs, the ranks' losses may differ in the last digit
