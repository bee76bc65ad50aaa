"""Array operations that torch and numpy lack, or do slowly on a CPU."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = ["dropout", "ranges"]


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`counts[k]` numbers from each `starts[k]` on, in one array."""
    return np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)


def dropout(x: Tensor, rate: float) -> Tensor:
    """Torch's CPU dropout makes a random draw per value. Here one of 64 bits serves four, which is much faster."""
    if not (rate and x.is_cpu):
        return F.dropout(x, rate) if rate else x
    draws = torch.empty(x.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
    kept = draws[: x.numel()].view(x.shape).to(x.dtype).ge_((rate - 0.5) * 2**16)
    return x * kept.div_(1 - rate)
