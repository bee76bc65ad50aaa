"""Which rows are in which batch. It follows from the seed and the step, so a resume needs no state."""

import math

import numpy as np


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
