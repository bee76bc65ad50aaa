"""Counts of plays or purchases, which say how sure an interaction is and not how much it was liked."""

import numpy as np

from common.tables.columns import name_key

COUNT_WORDS = ("count", "counts", "plays", "quantity", "qty", "clicks", "views", "listens", "purchases")
LARGEST_SCALE = 10  # of stars


def look_like_counts(name: str, values: np.ndarray) -> bool:
    """Whole numbers with a long tail, or in a column with a name such as playcount."""
    sample = values[:: len(values) // 100_000 + 1]
    if sample.min() < 0 or (sample % 1).any() or (sample == 1).all():
        return False
    has_long_tail = sample.max() > max(LARGEST_SCALE, 10 * np.median(sample)) and sample.mean() > np.median(sample)
    return bool(has_long_tail) or name_key(name).endswith(COUNT_WORDS)


def confidences(counts: np.ndarray | None, scale: float | None, rows: int) -> np.ndarray:
    """The values of interactions. `scale` is the schema's "count_scale", under which those of training average 1."""
    if counts is None or not scale:
        return np.broadcast_to(np.float32(1), rows)
    return (np.log1p(counts.clip(0)) / scale).astype(np.float32)
