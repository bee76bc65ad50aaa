"""An embedding table whose sparse gradient has each row once. On a GPU, merging repeats later would stall the host."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.kernels.transfers import on_host, upload


class RowEmbedding(nn.Embedding):
    def forward(self, ids: Tensor, are_distinct: bool = False) -> Tensor:
        """With `are_distinct`, the ids are a rising vector, as torch.unique gives them."""
        if ids.is_cpu or not self.sparse or self.padding_idx is not None or self.max_norm:
            return super().forward(ids)
        if are_distinct:
            return _Rows.apply(self.weight, ids)
        distinct, places = on_host(ids).unique(return_inverse=True)
        rows = _Rows.apply(self.weight, upload(distinct, ids.device))
        return F.embedding(upload(places, ids.device), rows)


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.shape = table.shape
        return table.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        indices = ctx.saved_tensors[0].long()[None]
        values = gradient.contiguous()
        return torch.sparse_coo_tensor(indices, values, ctx.shape, check_invariants=False, is_coalesced=True), None
