"""A linear layer whose weight is mostly 0, in compressed sparse rows (CSR), for inference."""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CACHED_ROWS = 128


class Compressed(nn.Module):
    """An output is a weighted sum of a few input columns, which is an embedding bag over the rows of x.T."""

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
        parts = []
        for rows in x.split(CACHED_ROWS):  # so that transposing them and reading them again stay within the cache
            table = _transposed(rows)
            sums = F.embedding_bag(self.columns, table, self.starts[:-1], mode="sum", per_sample_weights=self.values)
            parts.append(sums)
        return torch.cat(parts, 1).add_(self.b[:, None]).T


def _transposed(x: Tensor) -> Tensor:
    """x.T.contiguous(). As the channel shuffle of a single pixel, it gets a vectorised kernel."""
    if x.stride(0) == 1 or not x.is_cpu:
        return x.T.contiguous()
    pixel = x.reshape(1, 1, 1, -1).permute(0, 3, 1, 2)
    return F.channel_shuffle(pixel, len(x)).view(-1, len(x))
