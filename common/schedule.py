"""The course of a graph or GP run: its optimizer and rate, when it validates, and when it gives up."""

import math
from argparse import Namespace
from collections.abc import Sequence
from itertools import pairwise

import torch

from common import log, ranks
from common.run import Run

__all__ = ["note_validation", "one_cycle", "optimizer", "validation_is_due"]


def optimizer(model: torch.nn.Module, args: Namespace) -> torch.optim.Optimizer:
    options = {"momentum": args.momentum} if args.optimizer == "SGD" else {}
    return getattr(torch.optim, args.optimizer)(model.parameters(), weight_decay=args.wd, fused=True, **options)


def one_cycle(step: int, steps: int) -> float:
    """A factor on the peak rate: up in a line over the first twentieth of the steps, then down to 0 along a cosine."""
    return min((step + 1) / (0.05 * steps + 1), (1 + math.cos(math.pi * step / steps)) / 2)


def validation_is_due(run: Run, per_epoch: int) -> bool:
    """Before every --valid_epoch-th epoch and at the end. Upstream's schedules also validate before the first."""
    epoch = run.step // per_epoch
    due = (epoch + 1) % run.args.valid_epoch == 0 if epoch else run.args.lr_schedule != "one_cycle"
    return (due or run.step == run.steps) and run.state.get("validated", -1) < epoch * per_epoch


def note_validation(run: Run, losses: Sequence[float]) -> None:
    """Ends the run here after --patience validations without a new best. With 0, by upstream's rule: when ten in a
    row were each no lower than the one before, the first being compared with 0."""
    run.state["validated"] = run.step
    if patience := run.args.patience:
        stalled = len(losses) > patience and min(losses[-patience:]) >= min(losses[:-patience])
    else:
        stalled = len(losses) >= 10 and all(now >= before for before, now in pairwise([0, *losses][-11:]))
    if run.step < run.steps and ranks.total(stalled):  # on GPUs, the ranks' losses may differ in the last digit
        log.info("stopping early: the validation score no longer improves")
        run.steps = run.state["stopped_at"] = run.step
