"""Numbering the ids in a column."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import count, repeat

import numpy as np

from common.tables import words
from common.tables.cells import Chunk
from common.tables.spelling import respellings


class Vocabulary:
    """Numbers text ids from 0 by first appearance. The empty id is -1.

    An id not met before takes the next number. If the vocabulary may not `grow`, all such ids share that number.
    """

    def __init__(self, ids: Iterable[str] = (), grow: bool = True) -> None:
        self.grow = grow
        self._numbers = defaultdict(None, zip(["", *ids], count(-1), strict=False))
        self._numbers.default_factory = count(len(self)).__next__
        self._respellings = respellings(self._numbers)
        # Spellings of up to 8 bytes are also kept as sorted words, which are searched without Python. No UTF-8
        # text gives the last word, so every search ends inside the array.
        self._short_keys = words.MASKS[-1:]
        self._short_numbers = np.zeros(1, np.int32)

    def __len__(self) -> int:
        return len(self._numbers) - 1

    def ids(self) -> list[str]:
        return list(self._numbers)[1:]

    def encode(self, chunk: Chunk, column: int) -> np.ndarray:
        """An int32 number per row."""
        packed = chunk.words(column)
        respelled = self._respellings if chunk.is_typed else {}
        if packed is None or len(packed) > 1 or respelled:
            ids, index = chunk.distinct(column)
            ids = list(map(respelled.get, ids, ids))
            return self._look_up(ids).take(index)
        packed, index = words.distinct(packed)
        return self._look_up_short(packed[0]).take(index)

    def _look_up(self, ids: Sequence[str]) -> np.ndarray:
        if self.grow:
            return np.fromiter(map(self._numbers.__getitem__, ids), np.int32, len(ids))
        return np.fromiter(map(self._numbers.get, ids, repeat(len(self))), np.int32, len(ids))

    def _look_up_short(self, keys: np.ndarray) -> np.ndarray:
        order = np.argsort(keys)  # a search is much faster for keys in order
        places = np.empty(len(keys), np.intp)
        places[order] = np.searchsorted(self._short_keys, keys[order])
        numbers = self._short_numbers[places]
        is_new = self._short_keys[places] != keys
        numbers[is_new] = self._look_up(words.decode(keys[None, is_new]))

        worth_keeping = is_new & (numbers < len(self))
        added = order[worth_keeping[order]]
        self._short_keys = np.insert(self._short_keys, places[added], keys[added])
        self._short_numbers = np.insert(self._short_numbers, places[added], numbers[added])
        return numbers
