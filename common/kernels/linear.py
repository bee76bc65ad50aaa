"""A linear layer for large products on a CPU."""

from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from common.hardware import BFLOAT16_ON_CPU

LARGE_PRODUCT = 2e7  # multiplications. Below it, preparing oneDNN's kernel for a new shape costs more than it saves


def prefers_onednn(x: Tensor, weight: Tensor) -> bool:
    """The CPU and the shapes decide, and never a timing, so that a resumed run computes the same."""
    is_large = x.numel() * len(weight) >= LARGE_PRODUCT
    if not (is_large and x.is_cpu and x.dtype == weight.dtype == torch.float32 and _has_onednn()):
        return False
    return BFLOAT16_ON_CPU.get() or _mkl_is_slow()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear. A large product goes to oneDNN where that is quicker than MKL, and under --amp is in bfloat16."""
    if not prefers_onednn(x, weight):
        return F.linear(x, weight, bias)
    dtype = torch.bfloat16 if BFLOAT16_ON_CPU.get() else x.dtype
    y = _Product.apply(x.to(dtype), weight.to(dtype)).float()
    return y if bias is None else y + bias


class LargeLinear(nn.Linear):
    """nn.Linear, through `linear`."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


@cache
def _has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


@cache
def _mkl_is_slow() -> bool:
    """It does not use AVX-512 on AMD's processors. With AVX2 alone, it is the quicker of the two."""
    details = Path("/proc/cpuinfo")
    is_amd = details.exists() and "AuthenticAMD" in details.read_text()
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _times_transposed(a: Tensor, b: Tensor) -> Tensor:
    """a @ b.T, without gradients."""
    return torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _times_transposed(x, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        dy = dy.contiguous()
        dx = d_weight = None
        if ctx.needs_input_grad[0]:
            dx = _times_transposed(dy, weight.T)
        if ctx.needs_input_grad[1]:
            d_weight = _times_transposed(dy.flatten(0, -2).T, x.flatten(0, -2).T)
        return dx, d_weight
