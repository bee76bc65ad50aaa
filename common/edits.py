"""Checking that an edit takes effect: the shortcuts that assume something of the model, and a run's first update."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils import get_total_norm
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from common import log
from common.errors import InputError

TOLERANCE = 1e-3  # of the plain result's size. Rounding stays far below it


def shortcut_agrees(name: str, model: nn.Module, quick: Callable[[], Tensor], plain: Callable[[], Tensor]) -> bool:
    """Whether the quick way gives the plain way's outputs and, in training, its gradients. If not, the log says so."""
    expected = _try_out(model, plain)
    try:
        found = _try_out(model, quick)
        is_same = all(map(_is_close, found, expected))
    except (RuntimeError, TypeError, ValueError, IndexError):
        is_same = False
    if not is_same:
        log.info(f"{name} is switched off, since this model would not give the same results with it")
    return is_same


def _try_out(model: nn.Module, compute: Callable[[], Tensor]) -> list[list[Tensor]]:
    """The outputs, and then any gradients. The random state and the model's buffers end as they began."""
    buffers = {buffer: buffer.clone() for buffer in model.buffers() if model.training}
    gpus = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    try:
        with torch.random.fork_rng(list(gpus)), torch.set_grad_enabled(model.training):
            y = compute()
            if not y.requires_grad:
                return [[y]]
            direction = torch.arange(y.numel()).sin().to(y).view_as(y)
            learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
            return [[y.detach()], list(torch.autograd.grad(y, learning, direction, materialize_grads=True))]
    finally:
        for buffer, before in buffers.items():
            buffer.data.copy_(before)


def _is_close(found: list[Tensor], expected: list[Tensor]) -> bool:
    differences = list(map(torch.sub, found, expected))
    return bool(get_total_norm(differences) <= TOLERANCE * get_total_norm(expected))


def check_first_update(model: torch.nn.Module, optimizers: Sequence[Optimizer | LRScheduler]) -> None:
    """Look for two slips in an edit that would not show otherwise."""
    groups = [group for own in optimizers if isinstance(own, Optimizer) for group in own.param_groups]
    is_scheduled = any("initial_lr" in group for group in groups)  # a scheduler leaves this mark
    if is_scheduled and not any(isinstance(own, LRScheduler) for own in optimizers):
        raise InputError("a resume would start the scheduler again. Give run.begin the list [optimizer, scheduler]")
    trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad and weight.numel()}
    unused = [name for name, weight in trainable.items() if weight.grad is None]
    if 0 < len(unused) < len(trainable):  # if none has a gradient, the loop has cleared them
        log.warn(f"these parameters got no gradient, so they do not learn: {', '.join(unused[:8])}")
