"""Making tensors in compressed sparse rows (CSR)."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor


def csr(starts: Tensor, columns: Tensor, values: Tensor, shape: Sequence[int]) -> Tensor:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the layout is in beta
        return torch.sparse_csr_tensor(starts, columns, values, tuple(shape), check_invariants=False)


def with_values(pattern: Tensor, values: Tensor) -> Tensor:
    """A CSR tensor with these values at the entries of another."""
    return csr(pattern.crow_indices(), pattern.col_indices(), values, pattern.shape)
