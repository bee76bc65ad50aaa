"""Many ranges at once."""

import numpy as np


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`counts[k]` numbers from each `starts[k]` on, in one array."""
    places_in_result = counts.cumsum() - counts
    return np.arange(counts.sum()) + np.repeat(starts - places_in_result, counts)
