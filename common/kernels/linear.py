"""Linear layers for particular shapes on a CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

__all__ = ["LargeLinear", "csr_linear"]

LARGE_PRODUCT = 1e8  # multiplications
CACHED_ROWS = 128


class LargeLinear(nn.Linear):
    """nn.Linear. As a 1 x 1 convolution a large product goes to oneDNN, which unlike MKL uses AVX-512 on AMD too."""

    def forward(self, x: Tensor) -> Tensor:
        is_large = x.dim() == 2 and len(x) * self.weight.numel() >= LARGE_PRODUCT
        if not (is_large and x.is_cpu and torch.backends.cpu.get_cpu_capability() == "AVX512"):
            return super().forward(x)
        image = x[None, :, None].permute(0, 3, 1, 2)
        filters = self.weight[:, :, None, None]
        return F.conv2d(image, filters, self.bias)[0, :, :, 0].T


def csr_linear(x: Tensor, starts: Tensor, columns: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    """F.linear with a weight in compressed sparse rows.

    An output is a weighted sum of a few input columns, which is an embedding bag over the rows of x.T. It is done a
    few rows of x at a time, so that transposing them and reading them again stay within the cache.
    """
    parts = []
    for rows in x.split(CACHED_ROWS):
        table = _transposed(rows)
        parts.append(
            F.embedding_bag(columns, table, starts, mode="sum", per_sample_weights=values, include_last_offset=True)
        )
    return torch.cat(parts, 1).add_(bias[:, None]).T


def _transposed(x: Tensor) -> Tensor:
    """x.T.contiguous(). As the channel shuffle of a single pixel, it gets a vectorised kernel."""
    if x.stride(0) == 1 or not x.is_cpu:
        return x.T.contiguous()
    pixel = x.reshape(1, 1, 1, -1).permute(0, 3, 1, 2)
    return F.channel_shuffle(pixel, len(x)).view(-1, len(x))
