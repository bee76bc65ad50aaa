"""Graphs as a network takes them: in batches of dense tensors, padded to the largest graph.

B graphs padded to n nodes, E kinds of edge, C = E + 1 channels, d float features, K eigenpairs, S sampled neighbours.
"""

import sys
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from common import stop
from common.errors import InputError
from common.graphs.arrays import Graphs
from common.graphs.data import Eigenpairs, Part
from common.graphs.encoder import Encoder, labels_of, sizes_of
from common.graphs.operators import normalised
from common.graphs.spectra import k_means, leading_eigenpairs
from common.graphs.twins import find_twins
from common.hardware import CPU
from common.kernels.checks import are_close, trial_copy
from common.kernels.transfers import upload

MAX_CELLS = 1 << 21  # of one B x n x n operator; a larger batch is computed in pieces
SMALL_GRAPH = 40  # up to this many nodes, padding costs less than another piece would
SOLVED_TOGETHER = 512  # graphs in one call for their eigenpairs
MATRICES_PER_CHANNEL = 6  # roughly, of n x n, that any network holds for one graph
TRIAL_GRAPHS = 8
MAX_FEATURE = 12  # in deviations

# Every tensor has a row for each graph, so DataParallel can split a batch. A batch always has
#   adjacency (B, E, n, n)   1 where there is an edge of that kind
#   real (B, n)              False at the padding
#   atoms (B, n)             each node's kind, or -1 for a kind unseen in training
#   features (B, n, d)
# and also what `Needs` asks for. A forward pass adds what its layers share to a copy.
Batch = dict[str, Any]


@dataclass(frozen=True)
class Needs:
    """What a network needs besides the nodes and edges. The comments name what a batch then has."""

    eigenpairs: int = 0  # eigenvalues (B, K) and eigenvectors (B, n, K)
    twins: bool = False  # twin (B, n), each node's group of twins; this needs eigenpairs
    parts: int = 0  # partition (B, n), each node's part in a spectral clustering
    whole_eigenspaces: bool = False  # for the eigenpairs or the partition; see leading_eigenpairs
    neighbours: int = 0  # neighbours (B, n, S, C), drawn at random
    start: bool = False  # start (B, n), a random vector
    matrices: int = 0  # roughly how many more of n x n its layers hold for one graph, for the check of memory


class Padded(NamedTuple):
    adjacency: Tensor
    real: Tensor
    places: Tensor  # of the real nodes among all the nodes


class Encoded:
    """One file's graphs, with the training data's numbers for kinds and classes, and with its scales."""

    def __init__(self, part: Part, encoder: Encoder, needs: Needs, seed: int, standardised: bool) -> None:
        self.encoder = encoder
        self.needs = needs
        self.seed = seed
        _check_features(part.graphs, encoder)
        _require_memory(part.graphs, MATRICES_PER_CHANNEL * sizes_of(encoder).channels + needs.matrices)
        self.graphs = _encode(part.graphs, encoder, standardised)
        self.notes = self.graphs.rows["note"]

        targets = (self.graphs.labels - encoder["mean"]) / encoder["deviation"]
        self.targets = torch.tensor(targets, dtype=torch.float32)  # (graphs, P), NaN where a label is missing
        self.sizes = self.graphs.num_nodes  # the rows that the network computes for each graph
        self.per_node = {
            "atoms": torch.from_numpy(self.graphs.nodes),
            "features": torch.from_numpy(self.graphs.features),
        }
        if needs.parts:
            self._add_partition(part.eigenpairs)
        if needs.eigenpairs:
            self._add_eigenpairs(part.eigenpairs)
        if needs.twins:
            groups, self.sizes = find_twins(self.graphs, self.per_node["eigenvectors"].numpy())
            self.per_node["twin"] = torch.from_numpy(groups)

    def __len__(self) -> int:
        return len(self.graphs)

    @torch.no_grad()
    def check_twins(self, model: torch.nn.Module) -> None:
        """Stop merging twins if the model tells them apart, as one with an added dropout layer would."""
        if "twin" not in self.per_node:
            return
        merged_rows = self.graphs.num_nodes - self.sizes
        rows = next(self.pieces(np.argsort(-merged_rows)[:TRIAL_GRAPHS]), None)
        if rows is None:
            return
        merged = self.batch(rows, device=next(model.parameters()).device)
        apart = {name: tensor for name, tensor in merged.items() if name != "twin"}
        trial = trial_copy(model).train()
        with torch.random.fork_rng([]):
            agrees = are_close(trial(merged), trial(apart))
        if not agrees:
            del self.per_node["twin"]

    def pieces(self, rows: np.ndarray, most: int = sys.maxsize) -> Iterator[np.ndarray]:
        """The rows by falling size, cut where padding them together would waste most of the work, or memory.

        Graphs without nodes are left out.
        """
        num_nodes = self.graphs.num_nodes
        rows = rows[num_nodes[rows] > 0]
        rows = rows[np.argsort(-num_nodes[rows], kind="stable")]
        while len(rows):
            sizes = num_nodes[rows[:most]]
            n = int(sizes[0])
            if n > SMALL_GRAPH:
                sizes = sizes[sizes > n // 2]
            count = min(len(sizes), max(1, MAX_CELLS // n**2))
            yield rows[:count]
            rows = rows[count:]

    def batch(self, rows: np.ndarray, draw: int = 0, device: torch.device = CPU.device) -> Batch:
        """Random inputs follow from the seed, the graph and `draw`, which is 0 in evaluation."""
        adjacency, real, places = self._padded(rows)
        n = real.shape[1]
        batch = {"adjacency": adjacency, "real": real}
        for name, of_all_nodes in self.per_node.items():
            values = of_all_nodes[places]
            if name == "eigenvectors":  # a graph has no more than n
                values = values[:, :n]
                batch["eigenvalues"] = self.eigenvalues[rows, :n]
            batch[name] = values.new_zeros(*real.shape, *values.shape[1:])
            batch[name].index_put_((real,), values)
        if self.needs.neighbours or self.needs.start:
            batch |= self._random_inputs(adjacency.numpy(), self.graphs.num_nodes[rows], draw)
        return {name: upload(tensor, device) for name, tensor in batch.items()}

    def _padded(self, rows: np.ndarray) -> Padded:
        sizes = self.graphs.num_nodes[rows]
        n = sizes.max()
        places = self.graphs.places(rows)
        owner = np.repeat(np.arange(len(rows)), self.graphs.num_edges[rows])
        i, j, kind = self.graphs.edges[places.edges].T
        adjacency = np.zeros((len(rows), len(self.encoder["edge_kinds"]), n, n), np.float32)
        adjacency[owner, kind, i, j] = 1
        adjacency[owner, kind, j, i] = 1
        real = np.arange(n) < sizes[:, None]
        return Padded(torch.from_numpy(adjacency), torch.from_numpy(real), torch.from_numpy(places.nodes))

    def _random_inputs(self, adjacency: np.ndarray, sizes: np.ndarray, draw: int) -> Batch:
        neighbours = []
        starts = []
        for padded, size in zip(adjacency, sizes, strict=True):
            own = padded[:, :size, :size]
            random = np.random.default_rng([self.seed, draw, zlib.crc32(own.tobytes())])
            if self.needs.neighbours:
                neighbours.append(torch.from_numpy(_sample(own, random, self.needs.neighbours)))
            if self.needs.start:
                starts.append(torch.from_numpy(random.standard_normal(size, np.float32)))
        drawn = {"neighbours": neighbours, "start": starts}
        return {name: pad_sequence(tensors, batch_first=True) for name, tensors in drawn.items() if tensors}

    def _of_one_size(self) -> Iterator[np.ndarray]:
        """Groups of graphs that need no padding, whose eigenpairs can be computed together."""
        sizes = self.graphs.num_nodes
        for size in np.unique(sizes):
            yield from self.pieces(np.flatnonzero(sizes == size), SOLVED_TOGETHER)

    def _eigenpairs(self, rows: np.ndarray, kept: int, stored: Sequence[Eigenpairs]) -> tuple[Tensor, Tensor]:
        """The leading eigenvalues and eigenvectors of the first channel, for graphs of one size."""
        stop.check()
        if stored and not self.needs.whole_eigenspaces:
            values = np.array([stored[g].values[..., :kept] for g in rows])
            vectors = np.array([stored[g].vectors[..., :kept] for g in rows])
            return torch.tensor(values), torch.tensor(vectors)
        padded = self._padded(rows)
        first_channel = normalised(padded.adjacency.sum(1).double() + padded.real.diag_embed())
        return leading_eigenpairs(first_channel, kept, self.needs.whole_eigenspaces)

    def _add_eigenpairs(self, stored: Sequence[Eigenpairs]) -> None:
        kept = min(self.needs.eigenpairs, self.graphs.num_nodes.max(initial=1))
        self.eigenvalues = torch.zeros(len(self), kept)
        eigenvectors = torch.zeros(len(self.graphs.nodes), kept)
        for rows in self._of_one_size():
            values, vectors = self._eigenpairs(rows, kept, stored)
            nodes = self.graphs.places(rows).nodes
            self.eigenvalues[rows, : values.shape[1]] = values.float()
            eigenvectors[nodes, : vectors.shape[2]] = vectors.flatten(0, 1).float()
        self.per_node["eigenvectors"] = eigenvectors

    def _add_partition(self, stored: Sequence[Eigenpairs]) -> None:
        parts = min(self.needs.parts, self.graphs.num_nodes.max(initial=1))
        partition = torch.zeros(len(self.graphs.nodes))
        for rows in self._of_one_size():
            _, vectors = self._eigenpairs(rows, parts, stored)
            nodes = self.graphs.places(rows).nodes
            partition[nodes] = k_means(vectors, self.seed).flatten().float()
        self.per_node["partition"] = partition


def _check_features(graphs: Graphs, encoder: Encoder) -> None:
    of_molecules = encoder["header"].get("features")
    width = len(encoder["feature_mean"])
    fits = graphs.header.get("features") == of_molecules and graphs.features.shape[1] == width
    if len(graphs.nodes) and not fits:
        wanted = f"plain graphs of {width} float features"
        if of_molecules:
            wanted = f"molecules with --features {of_molecules}"
        raise InputError(f"the model takes {wanted}, but the file last read holds something else")


def _require_memory(graphs: Graphs, matrices: int) -> None:
    n = int(graphs.num_nodes.max(initial=0))
    size = 4 * n**2 * matrices  # in float32
    CPU.require_memory(size, f"a graph of {n:,} nodes", "Leave out the largest graphs")


def _renumbering(names: Sequence[str], numbers: Mapping[str, int]) -> np.ndarray:
    return np.array([numbers.get(name, -1) for name in names], np.int64)


def _encode(graphs: Graphs, encoder: Encoder, standardised: bool) -> Graphs:
    """A kind of node unseen in training becomes -1, and a kind of edge the first kind. Such a graph gets a note."""
    seen = set(encoder["seen"])
    node_numbers = {name: k for k, name in enumerate(encoder["node_kinds"] or [""]) if name in seen}
    edge_numbers = {name: k for k, name in enumerate(encoder["edge_kinds"])}
    nodes = _renumbering(graphs.header["node_kinds"], node_numbers)[graphs.nodes]
    edges = graphs.edges.astype(np.int64)
    edge_kinds = _renumbering(graphs.header["edge_kinds"], edge_numbers)[edges[:, 2]]
    edges[:, 2] = edge_kinds.clip(0)

    notes = list(graphs.rows["note"])
    for what, counts, kinds in (("edge", graphs.num_edges, edge_kinds), ("atom or node", graphs.num_nodes, nodes)):
        owners = np.repeat(np.arange(len(graphs)), counts)
        for g in np.unique(owners[kinds < 0]):
            notes[g] = f"has a kind of {what} unseen in training"

    mean = np.array(encoder["feature_mean"], np.float32)
    scale = np.array(encoder["feature_scale"], np.float32)
    features = (graphs.features.reshape(len(nodes), len(mean)) - mean) * scale
    if standardised:
        features = features.clip(-MAX_FEATURE, MAX_FEATURE)
    rows = graphs.rows | {"note": notes}
    labels = labels_of(graphs, encoder)
    return replace(graphs, rows=rows, nodes=nodes, edges=edges, features=features, labels=labels)


def _sample(adjacency: np.ndarray, random: np.random.Generator, count: int) -> np.ndarray:
    """(E, n, n) -> (n, S, C) neighbours or the node itself, without replacement where there are enough."""
    channels = np.concatenate([adjacency.sum(0)[None], adjacency])
    linked = channels + np.eye(adjacency.shape[1]) > 0  # (C, n, n)
    degrees = linked.sum(2, keepdims=True)
    shuffled = (random.random(linked.shape) - linked).argsort(2)  # the linked nodes come first
    with_replacement = random.random((*linked.shape[:2], count)) * degrees
    picks = np.where(degrees >= count, np.arange(count), with_replacement).astype(int)
    return np.take_along_axis(shuffled, picks, 2).transpose(1, 2, 0)
