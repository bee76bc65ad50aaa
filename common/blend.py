"""Blending a network with its shallow partner: the choice of their shares, and the summary of both."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from common.run import Run

Assessment = dict[str, dict[str, Any]]  # the scores of the "blend", and with a partner of "network" and "partner"
SHARES = sorted(np.arange(11) / 10, key=lambda share: abs(share - 0.5))


def choose_share(losses_at: Callable[[float], np.ndarray]) -> float:
    """The partner's share, given a function from a share to the loss of each validation row.

    It is the nearest to a half of those within one standard error of the best. So with few rows it leans to a half.
    """
    return float(SHARES[first_as_good_as_best(np.array([losses_at(share) for share in SHARES]))])


def first_as_good_as_best(losses: np.ndarray) -> int:
    """(candidates, rows) -> the first candidate whose summed loss is within one standard error of the lowest."""
    excess = losses - losses[losses.sum(1).argmin()]
    is_as_good = excess.sum(1) <= np.sqrt(np.square(excess).sum(1))
    return int(is_as_good.argmax())


def finish_blend(run: Run, valid: Assessment, test: Assessment, baselines: Sequence[Mapping[str, Any]]) -> None:
    """Save and finish a run whose partner, if it has one, is in `run.final`. The baselines are for the two parts."""
    parts: dict[str, Any] = {}
    if "partner" in run.final:
        parts = {name: {"valid": valid[name], "test": test[name]} for name in ("network", "partner")}
        parts["partner_share"] = run.final["partner"]["share"]
        run.final["valid"] = valid["blend"]
    run.save()
    run.finish(valid["blend"], test["blend"], baselines[0], baselines[1], parts)
