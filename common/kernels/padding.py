"""Stacking tensors of unequal shapes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def padded(tensors: Sequence[Tensor]) -> Tensor:
    """Stacked, with zeros at the end of each dimension. numpy copies small arrays several times faster than torch."""
    arrays = [tensor.numpy() for tensor in tensors]
    shape = map(max, zip(*(array.shape for array in arrays), strict=True))
    stacked = np.zeros((len(arrays), *shape), arrays[0].dtype)
    for place, array in enumerate(arrays):
        corner = tuple(slice(length) for length in array.shape)
        stacked[place, ...][corner] = array
    return torch.from_numpy(stacked)
