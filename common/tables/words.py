"""Short cells as 64-bit words, so that their distinct values are found without touching each cell from Python.

An array of words is (words in the longest cell, cells), and is filled up with zero bytes.
"""

from itertools import count

import numpy as np

MASKS = np.array([(1 << 8 * length) - 1 for length in range(9)], np.uint64)  # keep the first 0 to 8 bytes of a word
MAX_WORDS = 8  # longer cells are not worth comparing as words
GOLDEN_RATIO = 0x9E3779B97F4A7C15  # Knuth's multiplier for hashing


def distinct(words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct cells by first appearance, and each cell's index among them."""
    first = _first_occurrences(words)
    firsts = np.flatnonzero(first == np.arange(len(first)))
    index = np.empty(len(first), np.intp)
    index[firsts] = np.arange(len(firsts))
    return words[:, firsts], index.take(first)


def decode(words: np.ndarray) -> list[str]:
    """The cells as text, stripped of spaces."""
    spellings = np.ascontiguousarray(words.T).view(f"S{8 * len(words)}")
    return list(map(str.strip, map(bytes.decode, spellings.ravel().tolist())))


def _first_occurrences(words: np.ndarray) -> np.ndarray:
    """For each cell, the first equal cell.

    This is a hash table in array operations, several times faster than sorting. Matches are verified, and cells that
    met a different one in their slot go round again.
    """
    pending = np.arange(words.shape[1])
    for attempt in count(1):
        bits = len(pending).bit_length() + 1
        slots = _hash(words, bits, attempt)
        owners = np.empty(1 << bits, np.int32)
        owners[slots[::-1]] = np.arange(len(pending) - 1, -1, -1, dtype=np.int32)  # the last write wins
        owner = owners.take(slots).astype(np.intp)
        if attempt == 1:
            first = owner
        else:
            first[pending] = pending[owner]
        differs = (words.take(owner, axis=1) != words).any(axis=0)
        unsettled = np.flatnonzero(differs)
        if not len(unsettled):
            break
        pending = pending[unsettled]
        words = words[:, unsettled]
    return first


def _hash(words: np.ndarray, bits: int, attempt: int) -> np.ndarray:
    multiplier = np.uint64(pow(GOLDEN_RATIO, attempt, 1 << 64))
    mixed = words[0] * multiplier
    for word in words[1:]:
        mixed = (mixed ^ (mixed >> np.uint64(29)) ^ word) * multiplier
    return (mixed >> np.uint64(64 - bits)).view(np.int64)
