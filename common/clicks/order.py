"""Which rows are in which batch."""

import math

import numpy as np

WINDOW_ROWS = 1 << 20


class Order:
    """The rows of any batch, as a function of its number, in memory that does not grow with the data.

    A pass shuffles runs of one batch's length, and then the rows within each window of about a million. So a batch
    mixes rows from all over the log, yet only one window of a mapped file has to be in memory at a time. A last batch
    of fewer than `smallest` rows is left out.
    """

    def __init__(self, rows: int, batch_size: int, seed: int, shuffle: bool, smallest: int = 1) -> None:
        self.rows = rows
        self.size = batch_size
        self.seed = seed
        self.shuffle = shuffle
        whole_batches, left_over = divmod(rows, batch_size)
        self.per_pass = whole_batches + (left_over >= smallest)
        self._per_window = math.ceil(WINDOW_ROWS / batch_size)
        self._window_at: tuple[int, int] | None = None  # the pass and the window that `_window` holds
        self._window = np.zeros(0)

    def size_of(self, step: int) -> int:
        rows_before = step % self.per_pass * self.size
        return min(self.size, self.rows - rows_before)

    def __getitem__(self, step: int) -> np.ndarray | slice:
        lap, batch = divmod(step, self.per_pass)
        if not self.shuffle:
            return slice(batch * self.size, (batch + 1) * self.size)
        window, batch = divmod(batch, self._per_window)
        if self._window_at != (lap, window):
            self._window_at = lap, window
            self._window = self._shuffled_window(lap, window)
        return self._window[batch * self.size : (batch + 1) * self.size]

    def _shuffled_window(self, lap: int, window: int) -> np.ndarray:
        whole_runs = self.rows // self.size
        runs = np.random.default_rng([self.seed, lap]).permutation(whole_runs)
        runs = np.append(runs, whole_runs)  # the short one is last
        own = runs[window * self._per_window : (window + 1) * self._per_window]
        rows = own[:, None] * self.size + np.arange(min(self.size, self.rows))
        return np.random.default_rng([self.seed, lap, window + 1]).permutation(rows[rows < self.rows])
