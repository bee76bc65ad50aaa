"""Graphs with labels: one at a time as a `Graph`, and a whole file's as flat arrays."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from common import folder, log
from common.errors import InputError
from common.kernels.ranges import ranges

MAX_NODES = 2000  # since the operators are dense
MAX_EDGE_KINDS = 64
HASH_BITS = 56
_SYMBOLS = """C N O S F Si P Cl Br Mg Na Ca Fe As Al I B V K Tl Yb Sb Sn Ag Pd Co Se Ti Zn H Li Ge Cu Au Ni Cd In Mn Zr
    Cr Pt Hg Pb other"""
ELEMENTS = _SYMBOLS.split()
BONDS = ["single", "double", "triple", "aromatic", "conjugated", "ring"]

# A dict, since it is stored in files. It lists the "node_kinds", the "edge_kinds", the "targets", and for each target
# its "classes" or None. Molecules also have "features", and a table of them has the "columns" that were read.
# "decimals" has the decimal marks of the targets.
Header = dict[str, Any]


class Graph(NamedTuple):
    """One input row. With a `note` it could not be read, and has no nodes."""

    ids: Mapping[str, str]
    labels: Sequence[float] = ()
    nodes: Sequence[str] = ()  # each node's kind
    edges: Sequence[tuple[int, int, str]] = ()  # two nodes and a kind
    features: Any = None  # (nodes, d)
    key: str = ""  # equal for copies of one molecule
    scaffold: str = ""
    note: str = ""


class Places(NamedTuple):
    nodes: np.ndarray
    edges: np.ndarray


@dataclass
class Graphs:
    """G graphs, with all their N nodes and M edges one after another."""

    header: Header
    rows: dict[str, list[str]]  # identifying columns, and "note"
    num_nodes: np.ndarray  # (G,)
    num_edges: np.ndarray  # (G,)
    keys: np.ndarray  # (G,) hashes
    scaffolds: np.ndarray  # (G,) hashes
    labels: np.ndarray  # (G, P), NaN where missing; for a target with classes, an index into them
    nodes: np.ndarray  # (N,) indices into node_kinds
    features: np.ndarray  # (N, d), where d may be 0
    edges: np.ndarray  # (M, 3) two nodes, counted within the graph, and an index into edge_kinds

    @staticmethod
    def of(graphs: Iterable[Graph], header: Header) -> "Graphs":
        """Kinds that `header` does not list yet are added to it."""
        node_kinds = _Numbering(header.get("node_kinds", ()))
        edge_kinds = _Numbering(header.get("edge_kinds", ()))
        ids = []
        keys = []
        scaffolds = []
        labels = []
        nodes = []
        features = []
        edges = []
        for graph in map(_emptied_if_unusable, graphs):
            nodes.append(np.array([node_kinds[kind] for kind in graph.nodes], np.int32))
            edges.append(_distinct_edges(graph, edge_kinds))
            feature_bytes: object = True  # without features; the splits of stored runs depend on this value
            if graph.features is not None:
                features.append(np.asarray(graph.features, np.float32))
                feature_bytes = features[-1].tobytes()
            key = graph.key or (list(graph.nodes), sorted(graph.edges), feature_bytes)
            keys.append(stable_hash(key))
            scaffolds.append(stable_hash(graph.scaffold or key))
            ids.append({**graph.ids, "note": graph.note})
            labels.append(graph.labels)
        if len(edge_kinds) > MAX_EDGE_KINDS:
            raise InputError(f"the graphs have {len(edge_kinds)} kinds of edge, and the limit is {MAX_EDGE_KINDS}")
        if not ids:
            raise InputError("there is no graph in the file")

        header["node_kinds"] = list(node_kinds)
        header["edge_kinds"] = list(edge_kinds)
        all_nodes = np.concatenate(nodes)
        no_features = np.zeros((len(all_nodes), 0), np.float32)
        return Graphs(
            header=header,
            rows={name: [row.get(name, "") for row in ids] for name in ids[0]},
            num_nodes=np.array([len(own) for own in nodes], np.int64),
            num_edges=np.array([len(own) for own in edges], np.int64),
            keys=np.array(keys, np.int64),
            scaffolds=np.array(scaffolds, np.int64),
            labels=np.array(labels, np.float64),
            nodes=all_nodes,
            features=np.concatenate(features or [no_features]),
            edges=np.concatenate(edges),
        )

    def __len__(self) -> int:
        return len(self.num_nodes)

    @cached_property
    def starts(self) -> Places:
        """Where each graph's first node and first edge stand."""
        return Places(self.num_nodes.cumsum() - self.num_nodes, self.num_edges.cumsum() - self.num_edges)

    def places(self, chosen: np.ndarray) -> Places:
        """Where the nodes and the edges of the chosen graphs stand."""
        nodes = ranges(self.starts.nodes[chosen], self.num_nodes[chosen])
        edges = ranges(self.starts.edges[chosen], self.num_edges[chosen])
        return Places(nodes, edges)

    def __getitem__(self, chosen: np.ndarray) -> "Graphs":
        """The graphs that an array of numbers or a mask chooses."""
        chosen = np.arange(len(self))[chosen]
        places = self.places(chosen)
        return Graphs(
            header=self.header,
            rows={name: [cells[g] for g in chosen] for name, cells in self.rows.items()},
            num_nodes=self.num_nodes[chosen],
            num_edges=self.num_edges[chosen],
            keys=self.keys[chosen],
            scaffolds=self.scaffolds[chosen],
            labels=self.labels[chosen],
            nodes=self.nodes[places.nodes],
            features=self.features[places.nodes],
            edges=self.edges[places.edges],
        )

    def joined(self, other: "Graphs") -> "Graphs":
        """These graphs and then the others, which must number their kinds alike."""
        names = [name for name, value in vars(self).items() if isinstance(value, np.ndarray)]
        arrays = {name: np.concatenate([getattr(self, name), getattr(other, name)]) for name in names}
        return Graphs(self.header, {"note": self.rows["note"] + other.rows["note"]}, **arrays)

    def fingerprint(self) -> str:
        return folder.fingerprint(self.num_nodes, self.num_edges, self.labels, self.nodes, self.features, self.edges)


class _Numbering(dict[str, int]):
    """Names and their numbers. A new name gets the next number."""

    def __init__(self, names: Iterable[str]) -> None:
        super().__init__((name, number) for number, name in enumerate(names))

    def __missing__(self, name: str) -> int:
        self[name] = len(self)
        return self[name]


def _emptied_if_unusable(graph: Graph) -> Graph:
    if len(graph.nodes) > MAX_NODES:
        return Graph(graph.ids, graph.labels, note=f"more than {MAX_NODES} nodes")
    if not (graph.nodes or graph.note):
        return Graph(graph.ids, graph.labels, note="no nodes")
    return graph


def _distinct_edges(graph: Graph, kinds: _Numbering) -> np.ndarray:
    """(edges, 3), sorted, each in one direction only, and without self-loops."""
    edges = set()
    for i, j, kind in graph.edges:
        if i != j:
            edges.add((min(i, j), max(i, j), kinds[kind]))
    return np.array(sorted(edges), np.int32).reshape(-1, 3)


def stable_hash(value: object) -> int:
    """Unlike Python's own hash, it is the same in every process."""
    digest = hashlib.blake2b(repr(value).encode(), digest_size=HASH_BITS // 8).digest()
    return int.from_bytes(digest)


def report_unusable(graphs: Graphs, source: object, fate: str) -> None:
    """Warn of the graphs without nodes. `fate` says what becomes of them."""
    empty = np.flatnonzero(graphs.num_nodes == 0)
    if len(empty):
        first = empty[0]
        shown = ", ".join(cells[first][:60] for cells in graphs.rows.values() if cells[first])
        log.warn(f"{source}: {len(empty):,} of {len(graphs):,} graphs {fate}, first number {first + 1} ({shown})")
