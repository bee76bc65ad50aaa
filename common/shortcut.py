"""Checking a shortcut that assumes something of the whole model, which an edit may have made untrue."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.utils import get_total_norm

from common import log

TOLERANCE = 1e-3  # of the plain result's size. Rounding stays far below it


def agrees(name: str, model: nn.Module, quick: Callable[[], Tensor], plain: Callable[[], Tensor]) -> bool:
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
