"""Several processes under torchrun. Each takes its share of every batch, and all apply the summed gradient.

This is the exchange that DistributedDataParallel makes, as one call after the backward passes. Its hooks would miss
gradients made outside autograd, and cannot take sparse ones over NCCL. With one process nothing here does anything.
"""

import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

NO_GRADIENT = -2  # these two stand in for the number of rows in a gradient
DENSE = -1
LARGE = 1_000_000  # values, which take longer to copy than another message takes to start


@contextmanager
def launched() -> Iterator[None]:
    several = int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ
    if several:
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
    if count() == 1:
        return batch
    if isinstance(batch, dict):
        return {name: share(rows) for name, rows in batch.items()}
    return batch[rank() :: count()]


def reseed(seed: int, step: int) -> None:
    """Dropout must differ between the ranks, yet only rank 0's random state is saved. So it follows from the step."""
    if count() > 1:
        seeds = np.random.SeedSequence([seed, step, rank()])
        torch.manual_seed(int(seeds.generate_state(1)[0]))


def total(value: Any) -> Any:
    """The sum of every rank's number or tensor. A tensor stays on its device, so nothing waits for that."""
    if isinstance(value, Tensor):
        value = value.detach()
    if count() == 1:
        return value
    summed = torch.as_tensor(value, dtype=torch.float64).clone()
    dist.all_reduce(summed)
    return summed if isinstance(value, Tensor) else summed.item()


def wait() -> None:
    """Wait until all ranks have come here."""
    total(0)


def joined(own: Tensor, rows: int) -> Tensor:
    """A value for each row of the whole batch, from those for each rank's `share`."""
    own = own.detach()
    if count() == 1:
        return own
    whole = own.new_zeros(rows)
    share(whole).copy_(own)
    dist.all_reduce(whole)
    return whole


def sum_gradients(parameters: Iterable[Tensor], tables: Collection[Tensor] = ()) -> None:
    """Dense gradients travel whole, and sparse ones as their rows. One that a rank lacks counts as 0.

    `tables` are parameters whose gradients are dense, but 0 in most rows. Those travel as rows too.
    """
    if count() == 1:
        return
    parameters = list(parameters)
    tables = set(tables)  # in which tensors are found by identity
    own_rows = [_rows_of(parameter, parameter in tables) for parameter in parameters]
    sizes = np.full((count(), len(parameters)), NO_GRADIENT)
    for place, (parameter, rows) in enumerate(zip(parameters, own_rows, strict=True)):
        if parameter.grad is not None:
            sizes[rank(), place] = DENSE if rows is None else len(rows.numbers)
    dist.all_reduce(torch.from_numpy(sizes), dist.ReduceOp.MAX)

    dense = []
    for parameter, rows, of_ranks in zip(parameters, own_rows, sizes.T.tolist(), strict=True):
        if max(of_ranks) > DENSE:
            _sum_rows(parameter, rows, of_ranks, stays_dense=parameter in tables)
        elif max(of_ranks) == DENSE:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            dense.append(parameter.grad)
    _exchange(dense, dist.all_reduce)


class _Rows(NamedTuple):
    numbers: Tensor
    values: Tensor


def _rows_of(parameter: Tensor, is_table: bool) -> _Rows | None:
    gradient = parameter.grad
    if gradient is None:
        return None
    if gradient.is_sparse:
        gradient = gradient.coalesce()
        return _Rows(gradient.indices()[0], gradient.values())
    if is_table:
        numbers = gradient.amax(1).logical_or(gradient.amin(1)).nonzero()[:, 0]  # far quicker than any(1)
        return _Rows(numbers, gradient.index_select(0, numbers))
    return None


def _sum_rows(table: Tensor, own: _Rows | None, sizes: list[int], stays_dense: bool) -> None:
    """One message holds the rows, and in a last column the bits of their numbers."""
    message = table.new_zeros(max(*sizes, 1), table[0].numel() + 1, dtype=torch.float32)
    if own:
        message[: len(own.numbers), :-1] = own.values.flatten(1)
        message.view(torch.int32)[: len(own.numbers), -1] = own.numbers
    messages = [torch.empty_like(message) for _ in sizes]
    dist.all_gather(messages, message)
    joined = torch.cat([own[: max(size, 0)] for own, size in zip(messages, sizes, strict=True)])
    numbers = joined.view(torch.int32)[:, -1].long()
    values = joined[:, :-1].contiguous().view(-1, *table.shape[1:]).to(table)
    if stays_dense:
        cleared = torch.zeros_like(table) if table.grad is None else table.grad.index_fill_(0, numbers, 0)
        table.grad = cleared.index_add_(0, numbers, values)
    else:
        table.grad = torch.sparse_coo_tensor(numbers[None], values, table.shape, check_invariants=False)


def copy_buffers(model: torch.nn.Module) -> None:
    """Rank 0's batch-norm statistics become everyone's, as under DataParallel."""
    if count() > 1:
        statistics = [buffer for buffer in model.buffers() if buffer.is_floating_point()]
        _exchange(statistics, lambda flat: dist.broadcast(flat, 0))


@torch.no_grad()
def _exchange(tensors: list[Tensor], collective: Callable[[Tensor], object]) -> None:
    """Apply an in-place collective to each large tensor where it lies, and to all the others in one message."""
    small = []
    for tensor in tensors:
        flat = tensor.as_strided([tensor.numel()], [1])  # a view, even of a matrix that is stored column by column
        if len(flat) < LARGE:
            small.append(flat)
        else:
            collective(flat)
    if small:
        message = torch.cat(small)
        collective(message)
        for flat, part in zip(small, message.split(list(map(len, small))), strict=True):
            flat.copy_(part)
