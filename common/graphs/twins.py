"""Computing one row for twins, which spares LanczosNet many of a molecule's hydrogens.

Twins are nodes of one kind that have the same edges to the same neighbours, like the hydrogens of a carbon. Without
float features or dropout, their states are equal in every layer.
"""

from typing import Any

import numpy as np
import torch.nn.functional as F

from common.graphs.arrays import Graphs
from common.graphs.operators import row_normalised
from common.kernels.transfers import on_host


def find_twins(graphs: Graphs, eigenvectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each node its group of twins, counted from 0 within its graph, and for each graph the number of groups."""
    every_node = np.arange(len(graphs.nodes))
    graph_of_node = np.repeat(np.arange(len(graphs)), graphs.num_nodes)
    offsets = np.repeat(graphs.starts.nodes, graphs.num_edges)
    ends = graphs.edges[:, :2] + offsets[:, None]  # (M, 2), counted over all graphs
    edge_kinds = graphs.edges[:, 2:]

    # A node's hash is its graph and kind, plus for each edge a power of the neighbour's random mark, modulo 2^64.
    marks = np.random.default_rng(0).integers(2**63, size=len(every_node)) | 1  # odd, so that no power is 0
    hashes = (graph_of_node << 32) + graphs.nodes
    np.add.at(hashes, ends, marks[ends[:, ::-1]] ** (2 * edge_kinds + 1))
    _, firsts, group = np.unique(hashes, return_index=True, return_inverse=True)
    first_twin = firsts[group]

    # Two twins' difference is an eigenvector of squared length 2. A cut through its eigenspace tells them apart.
    kept_whole = np.square(eigenvectors - eigenvectors[first_twin]).sum(1) > 2 - 1e-5
    leader = np.where(kept_whole, first_twin, every_node)
    is_leader = leader == every_node
    numbers = np.cumsum(is_leader)
    groups = numbers[leader] - numbers[graphs.starts.nodes[graph_of_node]]
    return groups, np.bincount(graph_of_node[is_leader], minlength=len(graphs))


def merge_twins(batch: dict[str, Any]) -> dict[str, Any]:
    """A new batch with one row for each group of twins, and with `counts` (B, n), the nodes that a row stands for.

    `adjacency` then says how many neighbours a node has in each group, so it is no longer symmetric. A batch without
    "twin" keeps its rows.
    """
    if "twin" not in batch:
        return batch | {"counts": batch["real"].float()}
    groups = int(on_host(batch["twin"]).max()) + 1
    members = (F.one_hot(batch["twin"], groups) * batch["real"][..., None]).float()  # (B, n, groups)
    first = members.argmax(1)
    counts = members.sum(1)
    edges = members.mT[:, None] @ batch["adjacency"] @ members[:, None]
    return batch | {
        "counts": counts,
        "real": counts > 0,
        "atoms": batch["atoms"].gather(1, first),
        "features": batch["features"].take_along_dim(first[..., None], 1),
        "adjacency": edges / counts.clamp(min=1)[:, None, :, None],
        "eigenvectors": row_normalised(members.mT) @ batch["eigenvectors"],
    }
