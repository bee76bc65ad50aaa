"""The mean squared error of two large dense arrays, without the temporaries that autograd would make."""

from typing import Any

import torch
from torch import Tensor

from common import ranks


def masked_mse(y: Tensor, target: Tensor, unit: Tensor) -> Tensor:
    """((y - target) / unit)[target != 0].square().mean(). Under torchrun, it is this rank's part of the whole mean."""
    return _MaskedMSE.apply(y, target, unit)


class _MaskedMSE(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, target: Tensor, unit: Tensor) -> Tensor:
        error = y - target
        count = torch.count_nonzero(target)
        if not count.is_cpu or count < target.numel():  # a GPU is not asked
            error *= target != 0
        ctx.entries = ranks.summed(count).double().clamp(min=1)
        ctx.save_for_backward(error, unit)
        squares = torch.linalg.vector_norm(error, dim=1).square().sum()
        return squares / ctx.entries.to(squares.dtype) / unit**2

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        error, unit = ctx.saved_tensors
        return error.mul_(2 / ctx.entries).div_(unit**2 / gradient), None, None
