"""Getting tensors to a GPU, and asking about them without waiting for it.

A GPU works through a queue. Asking it for a value, or for a size that depends on values, stalls the host until the
queue is empty. So a tensor that is sent there remembers its original, and such questions are put to that.
"""

from typing import Any

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """tensor.to(device), for a tensor that will not be changed on the host."""
    sent: Any = tensor.to(device, non_blocking=device.type == "cuda")
    if tensor.is_cpu and not sent.is_cpu:
        sent.original = tensor, sent._version
    return sent


def on_host(tensor: Tensor) -> Tensor:
    """tensor.cpu(), which is free for a tensor of `upload` that has not been written to."""
    original, version = getattr(tensor, "original", (tensor, None))
    return original if version == tensor._version else tensor.cpu()


def true_places(mask: Tensor) -> tuple[Tensor, ...]:
    """Indices that select what the mask does."""
    return tuple(upload(places, mask.device) for places in on_host(mask).nonzero(as_tuple=True))
