"""Noticing test rows that are copies of training rows, in logs whose rows also repeat by chance."""

import numpy as np

from common.clicks.rows import Arrays, Store
from common.tables.checks import warn_of_overlap

SAMPLE_ROWS = 20_000


def _hashes(batch: Arrays) -> np.ndarray:
    """One number for each row, from its label and its inputs."""
    words = np.column_stack([batch["label"].view(np.int32), batch["ids"], batch["dense"].view(np.int32)])
    factors = np.random.default_rng(0).integers(1 << 62, size=words.shape[1:]) | 1
    hashes = words @ factors
    for name in batch:
        if name.startswith("keys"):
            np.add.at(hashes, batch[name.replace("keys", "rows")], (batch[name] + 1) ** 3 * factors[0])
    return hashes


def _sample(store: Store) -> np.ndarray:
    rows = store.open()
    return _hashes(rows.take(np.arange(0, len(rows), len(rows) // SAMPLE_ROWS + 1)))


def check_overlap(part: str, other: Store, train: Store) -> None:
    """Warn if the part's rows are in the training data clearly more often than training rows repeat each other."""
    theirs = _sample(other)
    ours = _sample(train)
    wanted, places = np.unique(np.concatenate([theirs, ours]), return_inverse=True)
    counts = np.zeros(len(wanted), np.int64)
    for _, block in train.blocks():
        hashes = _hashes(block)
        nearest = np.searchsorted(wanted, hashes).clip(max=len(wanted) - 1)
        counts += np.bincount(nearest[wanted[nearest] == hashes], minlength=len(wanted))
    shared = int(np.count_nonzero(counts[places[: len(theirs)]]))
    by_chance = np.mean(counts[places[len(theirs) :]] > 1)
    deviation = np.sqrt(by_chance * (1 - by_chance) * (1 / len(theirs) + 2 / len(ours)))
    if shared / len(theirs) > by_chance + 3 * deviation + 0.01:
        is_whole = len(theirs) == len(other.open())
        warn_of_overlap(part, shared, len(theirs), "rows" if is_whole else "rows in a sample")
