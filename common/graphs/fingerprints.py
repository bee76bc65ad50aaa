"""Substructure fingerprints of graphs, and their Tanimoto similarity.

A substructure is a node with all that lies within some distance, as in Morgan's method (Rogers and Hahn 2010). It is
known by a hash, so no RDKit is needed. One that a graph has n times counts as n different ones.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import stop
from common.graphs.arrays import Graphs

# The fingerprints of some graphs. A dict, since it is stored in checkpoints: the sorted "keys" of the substructures,
# the "places" among those of each graph's, one graph after another, and the "sizes" of the fingerprints.
Library = dict[str, Any]

RADIUS = 2
WHOLE_FEATURES = 23  # the first of an atom's `rich` features, which are whole numbers and do not look beyond it
BLOCK_CELLS = 1 << 24


class Fingerprints(NamedTuple):
    owners: np.ndarray  # ascending
    keys: np.ndarray


def _mixed(values: np.ndarray) -> np.ndarray:
    values = (values + 1) * np.int64(0x2545F4914F6CDD1D)
    return (values ^ (values >> 29)) * np.int64(0x1B873593CC9E2D51)


def _fingerprints(graphs: Graphs) -> Fingerprints:
    colours = _mixed(graphs.nodes.astype(np.int64))
    if graphs.header.get("features") == "rich":
        for column in graphs.features[:, :WHOLE_FEATURES].T:
            colours = _mixed(colours + (16 * column).round().astype(np.int64))  # they have been standardised
    ends = graphs.edges[:, :2] + np.repeat(graphs.starts.nodes, graphs.num_edges)[:, None]
    kinds = _mixed(graphs.edges[:, 2].astype(np.int64))
    by_radius = [colours]
    for _ in range(RADIUS):
        around = np.zeros_like(colours)
        for here, there in (ends.T, ends.T[::-1]):
            np.add.at(around, here, _mixed(colours[there] + kinds))
        colours = _mixed(3 * colours + around)
        by_radius.append(colours)

    keys = np.concatenate(by_radius)
    owners = np.tile(np.repeat(np.arange(len(graphs)), graphs.num_nodes), len(by_radius))
    order = np.lexsort((keys, owners))
    keys = keys[order]
    owners = owners[order]
    numbers = np.arange(len(keys))
    is_first = (np.diff(keys, prepend=0) != 0) | (np.diff(owners, prepend=-1) != 0)
    earlier_copies = numbers - np.maximum.accumulate(numbers * is_first)
    return Fingerprints(owners, keys + earlier_copies)


def library_of(graphs: Graphs) -> Library:
    owners, keys = _fingerprints(graphs)
    known, places = np.unique(keys, return_inverse=True)
    return {
        "keys": torch.from_numpy(known),
        "places": torch.from_numpy(places).int(),
        "sizes": torch.from_numpy(np.bincount(owners, minlength=len(graphs))).int(),
    }


def similarities(graphs: Graphs, library: Library) -> Tensor:
    """(graphs, the library's graphs): the substructures that both have, as a share of those that either has."""
    return torch.cat([_block(graphs[rows], library) for rows in _blocks(graphs, library)])


def nearest_similarity(graphs: Graphs, library: Library) -> np.ndarray:
    return torch.cat([_block(graphs[rows], library).amax(1) for rows in _blocks(graphs, library)]).numpy()


def _blocks(graphs: Graphs, library: Library) -> list[np.ndarray]:
    size = max(1, BLOCK_CELLS // max(len(library["keys"]), len(library["sizes"])))
    return np.split(np.arange(len(graphs)), range(size, len(graphs), size))


def _block(graphs: Graphs, library: Library) -> Tensor:
    stop.check()
    known = library["keys"].numpy()
    sizes = library["sizes"]
    owners, keys = _fingerprints(graphs)
    places = np.searchsorted(known, keys).clip(max=len(known) - 1)
    found = known[places] == keys
    has_key = torch.zeros(len(known), len(graphs))
    has_key[places[found], owners[found]] = 1
    starts = sizes.cumsum(0, dtype=torch.int32) - sizes
    shared = F.embedding_bag(library["places"], has_key, starts, mode="sum").T
    own_sizes = torch.from_numpy(np.bincount(owners, minlength=len(graphs)))
    return shared / (own_sizes[:, None] + sizes - shared)
