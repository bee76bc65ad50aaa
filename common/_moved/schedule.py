"""Moved to common.rates and common.upstream.stopping. Each script now makes its own optimizer."""

from argparse import Namespace
from collections.abc import Sequence

import torch

from common.rates import one_cycle
from common.run import Run
from common.upstream import stopping

__all__ = ["note_validation", "one_cycle", "optimizer", "validation_is_due"]


def optimizer(model: torch.nn.Module, args: Namespace) -> torch.optim.Optimizer:
    options = {"momentum": args.momentum} if args.optimizer == "SGD" else {}
    kind = getattr(torch.optim, args.optimizer)
    return kind(model.parameters(), weight_decay=args.wd, fused=True, **options)


def validation_is_due(run: Run, per_epoch: int) -> bool:
    before_training = run.args.lr_schedule != "one_cycle"
    return stopping.validation_is_due(run, per_epoch, run.args.valid_epoch, before_training)


def note_validation(run: Run, losses: Sequence[float]) -> None:
    run.state["validated"] = run.step
    if stopping.has_stalled(losses, run.args.patience):
        stopping.end_early(run)
