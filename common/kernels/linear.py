"""A linear layer for large products on a CPU."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.hardware import cpu_info

LARGE_PRODUCT = 1.5e7  # multiplications. Below it, preparing oneDNN's kernel for a new shape costs more than it saves
FEW_ROWS = 128
ROWS_MULTIPLE = 16  # more rows are filled up to this, so that shapes recur and their kernels are prepared only once


def prefers_onednn(x: Tensor, weight: Tensor) -> bool:
    """The CPU and the shapes decide, and never a timing, so that a resumed run computes the same."""
    if torch.compiler.is_compiling() or x.numel() * len(weight) < LARGE_PRODUCT:
        return False
    is_plain = x.is_cpu and x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_plain and _mkl_is_slow()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear. A large product goes to oneDNN where that is quicker than MKL."""
    if not prefers_onednn(x, weight):
        return F.linear(x, weight, bias)
    rows = x.flatten(0, -2)
    filling = -len(rows) % ROWS_MULTIPLE if len(rows) > FEW_ROWS else 0
    filled = F.pad(rows, (0, 0, 0, filling)) if filling else rows
    y = F.linear(filled.to_mkldnn(), weight, bias).to_dense()
    return (y[:-filling] if filling else y).unflatten(0, x.shape[:-1])


class LargeLinear(nn.Linear):
    """nn.Linear, through `linear`."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


@cache
def _mkl_is_slow() -> bool:
    """It does not use AVX-512 on AMD's processors. With AVX2 alone, it is the quicker of the two."""
    return "AuthenticAMD" in cpu_info() and "avx512f" in cpu_info() and torch.backends.mkldnn.is_available()
