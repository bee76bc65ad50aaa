"""The few largest values of very long rows."""

import torch
from torch import Tensor

BLOCK = 64
LONG_ROW = 4096


def top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """x.topk(k) of a matrix, though ties may fall otherwise. The k largest lie in the k blocks of largest maxima."""
    rows, width = x.shape
    if width < max(LONG_ROW, 4 * k * BLOCK):
        return x.topk(k)
    whole = width - width % BLOCK
    maxima = x[:, :whole].unflatten(1, (-1, BLOCK)).amax(2)
    blocks = maxima.topk(k).indices  # (rows, k)
    in_blocks = (blocks[..., None] * BLOCK + torch.arange(BLOCK, device=x.device)).flatten(1)
    places = torch.cat([in_blocks, torch.arange(whole, width, device=x.device).expand(rows, -1)], 1)
    values, chosen = x.gather(1, places).topk(k)
    return values, places.gather(1, chosen)
