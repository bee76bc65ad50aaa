"""The inner products of chosen pairs of embeddings, from one batched matrix product each way."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def pair_products(e: Tensor, pairs: Tensor) -> Tensor:
    """(B, F, K) embeddings -> (B, P), which is (e[:, i] * e[:, j]).sum(2). `pairs` holds i * F + j, with i < j."""
    return _PairProducts.apply(e, pairs)


class _PairProducts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, e: Tensor, pairs: Tensor) -> Tensor:
        ctx.save_for_backward(e, pairs)
        every_pair = (e @ e.mT).flatten(1)
        return every_pair.gather(1, pairs.expand(len(e), -1))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        e, pairs = ctx.saved_tensors
        rows, fields, _ = e.shape
        mirrored = pairs % fields * fields + pairs // fields
        numbers = torch.arange(len(pairs), device=pairs.device)
        pair_at = pairs.new_full((fields * fields,), len(pairs))  # a place without a pair reads a column of zeros
        pair_at[pairs] = numbers
        pair_at[mirrored] = numbers
        padded = F.pad(gradient.to(e.dtype), (0, 1))
        symmetric = padded.gather(1, pair_at.expand(rows, -1)).view(rows, fields, fields)
        return symmetric.mT @ e, None  # transposed, it reaches a much faster kernel
