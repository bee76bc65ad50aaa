"""When trainers validate, and when they give up."""

from collections.abc import Sequence
from itertools import pairwise

from common import log, ranks
from common.run import Run

UPSTREAM_WINDOW = 10


def validation_is_due(run: Run, per_epoch: int, valid_epoch: int, before_training: bool) -> bool:
    """Before every `valid_epoch`-th epoch and at the end, unless `run.state["validated"]` says that it is done."""
    epoch = run.step // per_epoch
    if run.state.get("validated", -1) >= epoch * per_epoch:
        return False
    if run.step == run.steps:
        return True
    return (epoch + 1) % valid_epoch == 0 if epoch else before_training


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


def end_early(run: Run) -> None:
    """Make this step the run's last. A resume finds it in `run.state["stopped_at"]`."""
    if run.step < run.steps:
        log.info("stopping early: the validation score no longer improves")
        run.steps = run.step
        run.state["stopped_at"] = run.step


def end_if_best_is_old(run: Run, steps: int) -> None:
    if ranks.total(run.step - run.best["step"] >= steps):
        end_early(run)
