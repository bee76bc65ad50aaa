"""A linear layer whose weight is mostly 0, in compressed sparse rows (CSR), for inference."""

import warnings

import torch
from torch import Tensor, nn

from common.kernels.sparse import csr


class Compressed(nn.Module):
    values: Tensor
    starts: Tensor
    columns: Tensor
    b: Tensor

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        with warnings.catch_warnings(action="ignore"):  # that the layout is in beta
            w = weight.detach().to_sparse_csr()
        self.register_buffer("values", w.values().clone())
        self.register_buffer("starts", w.crow_indices().clone())
        self.register_buffer("columns", w.col_indices().clone())
        self.register_buffer("b", bias.detach().clone())

    def forward(self, x: Tensor) -> Tensor:
        weight = csr(self.starts, self.columns, self.values, (len(self.b), x.shape[1]))
        return torch.addmm(self.b[:, None], weight, x.T).T
