"""Making and finding many indices at once."""

import numpy as np
from torch import Tensor


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`counts[k]` numbers from each `starts[k]` on, in one array."""
    places_in_result = counts.cumsum() - counts
    return np.arange(counts.sum()) + np.repeat(starts - places_in_result, counts)


def spaced(count: int, most: float) -> np.ndarray:
    """The numbers below `count`, or an evenly spaced sample of the `most` that there is room for."""
    return np.linspace(0, count - 1, int(min(count, most))).astype(int)


def look_up(known: np.ndarray | Tensor, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The keys' places among the `known` ones, which are sorted, and which keys are there. Others get some place."""
    known = np.asarray(known)
    order = keys.argsort(axis=None)  # in order, each search finds most of its path in the cache
    sorted_places = np.searchsorted(known, keys.take(order)).clip(max=len(known) - 1)
    places = np.empty(keys.shape, np.int64)
    places.put(order, sorted_places)
    return places, known[places] == keys
