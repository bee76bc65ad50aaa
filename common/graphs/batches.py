"""Graphs as a network takes them: in batches of dense tensors, padded to the largest graph.

B graphs padded to n nodes, E kinds of edge, C = E + 1 channels, d float features, K eigenpairs, S sampled neighbours.
Every tensor of a batch has a row for each graph, so DataParallel can split it. A batch always has

    counts (B, n)            how many nodes a row stands for: 1, or more if twins are merged, or 0 at the padding
    real (B, n)              False at the padding
    adjacency (B, E, n, n)   1 where there is an edge of that kind, times the count of the row that it leads to
    L (B, C, n, n)           all kinds of edge summed, and then each kind, with self-loops and normalised
    atoms (B, n)             each node's kind, or -1 for a kind unseen in training
    features (B, n, d)
    targets (B, P)           standardised, and NaN where a label is missing

and also what `Encoded.prepare` was asked for.
"""

import copy
import zlib
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import edits, log
from common.graphs import structure
from common.graphs.arrays import Graphs
from common.graphs.encoder import Encoder, encode
from common.hardware import CPU, to_device
from common.kernels.padding import padded

MAX_CELLS = 1 << 21  # of one B x n x n operator; a larger batch is computed in pieces
SMALL_GRAPH = 40  # up to this many nodes, padding costs less than another piece would
MATRICES_PER_CHANNEL = 6  # roughly, of n x n, that any network holds for one graph
CHECKED_GRAPHS = 16
ROUNDING = 1e-6
POOL = 32  # batches whose graphs are sorted by size together: enough to spare the padding, few enough to mix anew


class Encoded:
    """One file's graphs. Call `prepare` with a network's needs before asking for batches."""

    def __init__(self, graphs: Graphs, encoder: Encoder, args: Namespace) -> None:
        self.encoder = encoder
        self.args = args
        self.graphs = graphs = encode(graphs, encoder, args.standardise)
        targets = (graphs.labels - encoder["mean"]) / encoder["deviation"]
        self.targets = torch.tensor(targets, dtype=torch.float32)
        self.metric = "logloss" if encoder["classes"] else encoder["header"].get("metric", "mae")

    def __len__(self) -> int:
        return len(self.graphs)

    def prepare(
        self,
        eigenpairs: int = 0,  # eigenvalues (B, K) and eigenvectors (B, n, K)
        parts: int = 0,  # partition (B, n), each node's part in a spectral clustering
        whole_eigenspaces: bool = False,  # for those two; see structure.leading_eigenpairs
        neighbours: int = 0,  # neighbours (B, n, S, C), drawn at random
        start: bool = False,  # start (B, n), a random vector
        twins: bool = False,  # whether twins have equal states, so that --merge_twins may give them one row
        matrices: int = 0,  # roughly how many more of n x n the layers hold for one graph, for the check of memory
    ) -> None:
        """Compute each graph's inputs. The comments name what a batch then has."""
        graphs = self.graphs
        largest = int(graphs.num_nodes.max(initial=1))
        matrices += MATRICES_PER_CHANNEL * (len(self.encoder["edge_kinds"]) + 1)
        CPU.require_memory(4 * largest**2 * matrices, f"a graph of {largest:,} nodes", "Leave out the largest graphs")
        self.neighbours = neighbours
        self.start = start
        self.sizes = graphs.num_nodes.copy()  # by which they are batched; a group of twins counts once
        self.edges = np.split(graphs.edges, graphs.num_edges.cumsum())
        self.inputs: dict[int, dict[str, Tensor]] = {}
        all_atoms = torch.from_numpy(graphs.nodes).split(self.sizes.tolist())
        all_features = torch.from_numpy(graphs.features).split(self.sizes.tolist())
        kept = min(max(eigenpairs, parts), largest)

        for g in log.counted(np.flatnonzero(self.sizes).tolist(), "preparing", "graphs"):
            atoms = all_atoms[g]
            own = self.inputs[g] = {"atoms": atoms, "features": all_features[g], "counts": torch.ones(len(atoms))}
            if kept or twins:
                adjacency = self._adjacency([g], len(atoms))[0]
            if kept and graphs.eigenpairs and not whole_eigenspaces:
                values, vectors = graphs.eigenpairs[g]
            elif kept:
                values, vectors = structure.leading_eigenpairs(adjacency, kept, whole_eigenspaces)
            if parts:
                own["partition"] = structure.k_means(vectors[:, :parts].double(), self.args.seed)
            if eigenpairs:
                own["eigenvalues"] = values[:kept].float()
                own["eigenvectors"] = vectors[:, :kept].float()
            if twins:
                self._group(g, structure.find_twins(atoms, adjacency, own.get("eigenvectors")))

    def may_merge_twins(self, model: Any, device: torch.device) -> bool:
        """Whether the model gives the same with one row for twins as with one for each, on a few of the graphs."""
        needs = model.needs()
        if not (needs.get("twins") and self.args.merge_twins):
            return True  # there is nothing to tell apart
        sample = copy.copy(self)
        sample.graphs = self.graphs[:: len(self) // CHECKED_GRAPHS + 1]
        rows = next(sample.pieces(np.arange(len(sample))))

        def outputs(twins: bool) -> Tensor:
            sample.prepare(**needs | {"twins": twins})
            return model(sample.batch(rows, device))

        return edits.shortcut_agrees("--merge_twins", model, quick=lambda: outputs(True), plain=lambda: outputs(False))

    def _group(self, g: int, twins: np.ndarray) -> None:
        """Give each group of twins one row."""
        firsts, groups = np.unique(twins, return_inverse=True)
        self.sizes[g] = len(firsts)  # whatever the flag says, so that it does not change the batches
        if self.args.merge_twins and self.encoder["merges_twins"]:
            own = self.inputs[g]
            members = F.one_hot(torch.from_numpy(groups)).T.float()  # (groups, n)
            own |= {"atoms": own["atoms"][firsts], "features": own["features"][firsts], "counts": members.sum(1)}
            if "eigenvectors" in own:  # one that only tells twins apart averages to 0
                vectors = F.normalize(members, p=1) @ own["eigenvectors"]
                is_left = vectors.abs().amax(0) > ROUNDING
                own |= {"eigenvalues": own["eigenvalues"][is_left], "eigenvectors": vectors[:, is_left]}
            edges = self.edges[g]
            self.edges[g] = np.c_[groups[edges[:, :2]], edges[:, 2]]

    def order(self, epoch: int, batch_size: int, shuffle: bool, bucket: bool) -> Callable[[int], np.ndarray]:
        """From a step of this epoch to its graphs' numbers. With `bucket`, a shuffled batch has graphs of like size."""
        random = np.random.default_rng([self.args.seed, epoch])
        order = np.arange(len(self))
        pools = order // (POOL * batch_size)
        if shuffle:
            random.shuffle(order)
        if shuffle and bucket:
            order = order[np.lexsort((self.sizes[order], pools))]
        batches = np.split(order, range(batch_size, len(self), batch_size))
        if shuffle:
            random.shuffle(batches)
        return lambda step: batches[step % len(batches)]

    def pieces(self, rows: np.ndarray, most: int | None = None) -> Iterator[np.ndarray]:
        """The rows by falling size, cut where padding them together would waste most of the work, or memory.

        Graphs without nodes are left out.
        """
        num_nodes = self.graphs.num_nodes
        rows = rows[num_nodes[rows] > 0]
        rows = rows[np.argsort(-num_nodes[rows], kind="stable")]
        while len(rows):
            sizes = num_nodes[rows[:most]]
            n = sizes[0]
            if n > SMALL_GRAPH:
                sizes = sizes[sizes > n // 2]
            count = np.clip(MAX_CELLS // n**2, 1, len(sizes))
            yield rows[:count]
            rows = rows[count:]

    def batch(self, rows: np.ndarray, device: torch.device = CPU.device, draw: int = 0) -> dict[str, Tensor]:
        """Random inputs follow from the seed, the graph and `draw`, which is 0 in evaluation."""
        inputs = [self.inputs[g] | self._random_inputs(g, draw) for g in rows]
        batch = {name: padded([own[name] for own in inputs]) for name in inputs[0]}
        batch["adjacency"] = self._adjacency(rows, batch["counts"].shape[1])
        batch["targets"] = self.targets[rows]
        batch = {name: to_device(tensor, device) for name, tensor in batch.items()}

        real = batch["counts"] > 0
        adjacency = batch["adjacency"] * batch["counts"][:, None, None]
        channels = torch.cat([adjacency.sum(1, keepdim=True), adjacency], 1)
        operators = structure.normalised(channels + real[:, None].diag_embed())
        return batch | {"real": real, "adjacency": adjacency, "L": operators}

    def _adjacency(self, rows: Any, n: int) -> Tensor:
        owner = np.repeat(np.arange(len(rows)), self.graphs.num_edges[rows])
        i, j, kind = np.concatenate([self.edges[g] for g in rows]).T
        adjacency = np.zeros((len(rows), len(self.encoder["edge_kinds"]), n, n), np.float32)
        adjacency[owner, kind, i, j] = 1
        adjacency[owner, kind, j, i] = 1
        return torch.from_numpy(adjacency)

    def _random_inputs(self, g: int, draw: int) -> dict[str, Tensor]:
        drawn = {}
        if self.neighbours or self.start:
            n = self.sizes[g]
            adjacency = self._adjacency([g], n)[0].numpy()
            random = np.random.default_rng([self.args.seed, draw, zlib.crc32(adjacency.tobytes())])
        if self.neighbours:
            drawn["neighbours"] = torch.from_numpy(structure.sample_neighbours(adjacency, random, self.neighbours))
        if self.start:
            drawn["start"] = torch.from_numpy(random.standard_normal(n, np.float32))
        return drawn
