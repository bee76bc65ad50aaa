"""Several processes under torchrun. Each takes its share of every batch, and all apply the summed gradient.

This is the exchange that DistributedDataParallel makes, as one call after the backward passes. Its hooks would miss
gradients made outside autograd, and cannot take sparse ones over NCCL. With one process nothing here does anything.
"""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

__all__ = ["copy_buffers", "count", "joined", "launched", "rank", "share", "sum_gradients", "total", "wait"]


@contextmanager
def launched() -> Iterator[None]:
    if several := int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ:
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, timeout=timedelta(days=1))  # the others wait while rank 0 builds a cache
    try:
        yield
    finally:
        if several:
            time.sleep(0.2)  # gloo's threads need the GIL to drop their last tensors, and closing it holds the GIL
            dist.destroy_process_group()


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def share(batch: Any) -> Any:
    """This rank's rows, of which there may be none. Divide a summed loss by the size of the whole batch."""
    return batch[rank() :: count()] if count() > 1 else batch


def total(value: float) -> float:
    if count() > 1:
        dist.all_reduce(summed := torch.tensor(float(value), dtype=torch.float64))
        return summed.item()
    return value


def wait() -> None:
    """Until all ranks have come here."""
    total(0)


def joined(own: Tensor, rows: int) -> Tensor:
    """On the CPU, a value for each row of the whole batch, from those for each rank's `share`."""
    if count() == 1:
        return own.detach().cpu()
    whole = torch.zeros(rows, dtype=own.dtype)
    share(whole).copy_(own.detach())
    dist.all_reduce(whole)
    return whole


def sum_gradients(parameters: Iterable[Tensor]) -> None:
    """Dense gradients travel as one array, and sparse ones as their rows. A missing one counts as 0."""
    if count() == 1:
        return
    listed = list(parameters)
    kinds = torch.tensor([0 if p.grad is None else 1 + p.grad.is_sparse for p in listed])  # none, dense or sparse
    dist.all_reduce(kinds, dist.ReduceOp.MAX)
    dense, sparse = ([p for p, found in zip(listed, kinds.tolist(), strict=True) if found == kind] for kind in (1, 2))
    for p in dense:
        p.grad = torch.zeros_like(p) if p.grad is None else p.grad
    _exchange([p.grad for p in dense if p.grad is not None], dist.all_reduce)
    for p in sparse:
        own, parts = None if p.grad is None else p.grad.coalesce().cpu(), [None] * count()
        dist.all_gather_object(parts, None if own is None else (own.indices(), own.values()))
        rows, values = zip(*filter(None, parts), strict=True)
        summed = torch.sparse_coo_tensor(torch.cat(rows, 1), torch.cat(values), p.shape, check_invariants=False)
        p.grad = summed.to(p.device)


def copy_buffers(model: torch.nn.Module) -> None:
    """Rank 0's batch-norm statistics become everyone's, as under DataParallel."""
    if count() > 1:
        _exchange([b for b in model.buffers() if b.is_floating_point()], lambda flat: dist.broadcast(flat, 0))


@torch.no_grad()
def _exchange(tensors: list[Tensor], collective: Any) -> None:
    if tensors:
        collective(flat := torch.cat([tensor.flatten() for tensor in tensors]))
        for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(part.view(tensor.shape))
