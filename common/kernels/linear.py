"""A linear layer for large products on a CPU."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.hardware import cpu_info

LARGE_PRODUCT = 2e7  # multiplications. Below it, preparing oneDNN's kernel for a new shape costs more than it saves


def prefers_onednn(x: Tensor, weight: Tensor) -> bool:
    """The CPU and the shapes decide, and never a timing, so that a resumed run computes the same."""
    is_large = x.numel() * len(weight) >= LARGE_PRODUCT
    is_plain = x.is_cpu and x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_large and is_plain and _mkl_is_slow()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear. A large product goes to oneDNN where that is quicker than MKL."""
    if prefers_onednn(x, weight):
        return F.linear(x.to_mkldnn(), weight, bias).to_dense()
    return F.linear(x, weight, bias)


class LargeLinear(nn.Linear):
    """nn.Linear, through `linear`."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


@cache
def _mkl_is_slow() -> bool:
    """It does not use AVX-512 on AMD's processors. With AVX2 alone, it is the quicker of the two."""
    return "AuthenticAMD" in cpu_info() and "avx512f" in cpu_info() and torch.backends.mkldnn.is_available()
