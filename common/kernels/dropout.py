"""Dropout with few random draws."""

import torch
import torch.nn.functional as F
from torch import Tensor


def dropout(x: Tensor, rate: float, training: bool = True) -> Tensor:
    """F.dropout. On a CPU that makes a random draw for each value; here one of 64 bits serves four."""
    if not (rate and training):
        return x
    if not x.is_cpu:
        return F.dropout(x, rate)
    wide_draws = torch.empty(x.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
    draws = wide_draws.view(torch.int16)[: x.numel()].view(x.shape)
    kept = draws.to(x.dtype).ge_((rate - 0.5) * 2**16)
    return x * kept.div_(1 - rate)
