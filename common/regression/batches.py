"""Which data sets a training step takes, and how sets are stacked into tensors."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from common.kernels.transfers import upload
from common.regression.sets import SEEN, UNSEEN, DataSet, SetSource, varied_sets

SETS_PER_PIECE = {"cpu": 8, "cuda": 32}


@dataclass(frozen=True)
class Batches:
    """The sets of each step follow from its number, so a resume needs no state."""

    sets: Sequence[DataSet]  # not used if the source is fresh
    source: SetSource
    batch_size: int
    seed: int
    shuffle: bool

    @property
    def per_epoch(self) -> int:
        count = self.source.num_sets if self.source.is_fresh else len(self.sets)
        return math.ceil(count / self.batch_size)

    def size_at(self, step: int) -> int:
        if self.source.is_fresh:
            return self.batch_size
        taken = step % self.per_epoch * self.batch_size
        return min(self.batch_size, len(self.sets) - taken)

    def at(self, step: int) -> list[DataSet]:
        if self.source.is_fresh:
            seed = [self.seed, step, 1]  # the 1 keeps these apart from the sets that are scored
            return list(varied_sets(seed, self.batch_size, self.source.free_scale, [SEEN]))
        epoch, index = divmod(step, self.per_epoch)
        order = np.arange(len(self.sets))
        if self.shuffle:
            order = np.random.default_rng([self.seed, epoch]).permutation(order)
        start = index * self.batch_size
        return [self.sets[k] for k in order[start : start + self.batch_size]]


class Piece(NamedTuple):
    """B data sets that have equally many points, so that the points need no mask."""

    places: list[int]  # in the list that the sets came from
    columns: Tensor  # (B, D), which columns are real. The others are zeros, which leave a kernel as it is
    stacked: dict[str, Tensor]  # each entry of the sets, with B in front


def pieces(sets: Sequence[DataSet], device: torch.device) -> Iterator[Piece]:
    places_by_length: dict[int, list[int]] = defaultdict(list)
    for place, one in enumerate(sets):
        places_by_length[len(one["f"])].append(place)
    size = SETS_PER_PIECE[device.type]
    for group in places_by_length.values():
        for start in range(0, len(group), size):
            yield _stack(sets, group[start : start + size], device)


def rounds(sets: Sequence[DataSet], device: torch.device) -> Iterator[list[Piece]]:
    """The pieces that share a backward pass. On a CPU each has its own, while its activations are in the cache."""
    if device.type == "cpu":
        yield from ([piece] for piece in pieces(sets, device))
    elif sets:
        yield list(pieces(sets, device))


def _stack(sets: Sequence[DataSet], places: list[int], device: torch.device) -> Piece:
    own = [sets[place] for place in places]
    widths = [one["X"].shape[1] for one in own]
    columns = torch.arange(max(widths)) < torch.tensor(widths)[:, None]
    stacked = {}
    for key in own[0]:
        if key in (SEEN.x, UNSEEN.x):
            by_column = [one[key].T for one in own]
            tensor = pad_sequence(by_column, batch_first=True).mT
        else:
            tensor = torch.stack([one[key] for one in own])
        stacked[key] = upload(tensor, device)
    return Piece(places, upload(columns, device), stacked)
