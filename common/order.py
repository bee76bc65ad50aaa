"""Which rows are in which batch. It follows from the seed and the step, so a resume needs no state."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader


class Shuffled:
    """Call it with a step for that step's row numbers. Each epoch is another permutation."""

    def __init__(self, rows: int, batch_size: int, seed: int) -> None:
        self.rows = rows
        self.batch_size = batch_size
        self.seed = seed
        self.per_epoch = math.ceil(rows / batch_size)
        self._epoch = -1

    def __call__(self, step: int) -> np.ndarray:
        epoch, batch = divmod(step, self.per_epoch)
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = np.random.default_rng([self.seed, epoch]).permutation(self.rows)
        return self._order[batch * self.batch_size : (batch + 1) * self.batch_size]


class Loaded:
    """Call it with a step for that step's batch of a DataLoader. After a resume it reads the epoch from its start."""

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        self.loader = loader
        self.seed = seed
        self._next = -1  # the step whose batch the iterator gives next
        self._iterator: Iterator[Any] = iter(())

    def __call__(self, step: int) -> Any:
        epoch_start = step - step % len(self.loader)
        if step != self._next:
            self._next = epoch_start
        while self._next <= step:
            with torch.random.fork_rng([]):  # the loader's draws, to shuffle and to augment, follow from the step
                seed = int(np.random.SeedSequence([self.seed, self._next]).generate_state(1)[0])
                for generator in filter(None, [torch.default_generator, self.loader.generator]):
                    generator.manual_seed(seed)
                if self._next == epoch_start:
                    self._iterator = iter(self.loader)
                batch = next(self._iterator)
            self._next += 1
        return batch
