"""Graphs with labels: one at a time as a `Graph`, and a whole file's as flat arrays, which an .npz file holds.

docs/graph.md describes that file.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common import files, folder, log
from common.errors import InputError
from common.kernels.indices import ranges

FORMAT_VERSION = 1
PER_GRAPH = ["num_nodes", "num_edges", "keys", "scaffolds", "labels"]
ARRAYS = [*PER_GRAPH, "nodes", "features", "edges"]
MAX_NODES = 2000  # since the operators are dense
MAX_EDGE_KINDS = 64
HASH_BITS = 56
_SYMBOLS = """C N O S F Si P Cl Br Mg Na Ca Fe As Al I B V K Tl Yb Sb Sn Ag Pd Co Se Ti Zn H Li Ge Cu Au Ni Cd In Mn Zr
    Cr Pt Hg Pb other"""
ELEMENTS = _SYMBOLS.split()
BONDS = ["single", "double", "triple", "aromatic", "conjugated", "ring"]

# A dict, since it is stored in files. It lists the "node_kinds", the "edge_kinds", the "targets", and for each target
# its "classes" or None. Molecules also have "features", and a table of them has the "columns" that were read.
# "decimals" has the decimal marks of the targets. Upstream's pickles also bring the "scale" of their labels, as a mean
# and a deviation, and may name the "metric" that chooses the best model.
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
    eigenpairs: Sequence[Any] = ()  # each graph's values (K,) and vectors (nodes, K), where upstream's files hold them

    @staticmethod
    def of(graphs: Iterable[Graph], header: Header) -> "Graphs":
        """Kinds that `header` does not list yet are added to it."""
        node_kinds = numbered(header.get("node_kinds", ()))
        edge_kinds = numbered(header.get("edge_kinds", ()))
        ids = []
        keys = []
        scaffolds = []
        labels = []
        nodes = []
        features = []
        edges = []
        for graph in map(_emptied_if_unusable, graphs):
            kinds = [node_kinds.setdefault(kind, len(node_kinds)) for kind in graph.nodes]
            nodes.append(np.array(kinds, np.int32))
            edges.append(_distinct_edges(graph, edge_kinds))
            feature_bytes: object = True  # without features; another value would move graphs across the random split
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
            num_nodes=np.fromiter(map(len, nodes), np.int64),
            num_edges=np.fromiter(map(len, edges), np.int64),
            keys=np.array(keys, np.int64),
            scaffolds=np.array(scaffolds, np.int64),
            labels=np.array(labels, np.float64),
            nodes=all_nodes,
            features=np.concatenate(features or [no_features]),
            edges=np.concatenate(edges),
        )

    def __len__(self) -> int:
        return len(self.num_nodes)

    def __getitem__(self, chosen: np.ndarray | slice) -> "Graphs":
        """The graphs that a slice, an array of numbers or a mask chooses."""
        chosen = np.arange(len(self))[chosen]
        nodes = _places(self.num_nodes, chosen)
        return Graphs(
            header=self.header,
            rows={name: [cells[g] for g in chosen] for name, cells in self.rows.items()},
            **{name: getattr(self, name)[chosen] for name in PER_GRAPH},
            nodes=self.nodes[nodes],
            features=self.features[nodes],
            edges=self.edges[_places(self.num_edges, chosen)],
        )

    def joined(self, other: "Graphs") -> "Graphs":
        """These graphs and then the others, which must number their kinds alike."""
        arrays: Any = {name: np.concatenate([getattr(self, name), getattr(other, name)]) for name in ARRAYS}
        return Graphs(self.header, {"note": self.rows["note"] + other.rows["note"]}, **arrays)

    def fingerprint(self) -> str:
        return folder.fingerprint(self.num_nodes, self.num_edges, self.labels, self.nodes, self.features, self.edges)


def numbered(names: Iterable[str]) -> dict[str, int]:
    return {name: number for number, name in enumerate(names)}


def _places(counts: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Where the chosen graphs' nodes or edges stand, given how many each graph has."""
    starts = counts.cumsum() - counts
    return ranges(starts[chosen], counts[chosen])


def _emptied_if_unusable(graph: Graph) -> Graph:
    if len(graph.nodes) > MAX_NODES:
        return Graph(graph.ids, graph.labels, note=f"too large: more than {MAX_NODES} nodes")
    if not (graph.nodes or graph.note):
        return Graph(graph.ids, graph.labels, note="no nodes")
    return graph


def _distinct_edges(graph: Graph, kinds: dict[str, int]) -> np.ndarray:
    """(edges, 3), sorted, each in one direction only, and without self-loops."""
    edges = set()
    for i, j, kind in graph.edges:
        if i != j:
            number = kinds.setdefault(kind, len(kinds))
            edges.add((min(i, j), max(i, j), number))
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


def save_npz(path: Path, graphs: Graphs) -> None:
    header = {"format_version": FORMAT_VERSION} | graphs.header
    arrays = {name: getattr(graphs, name) for name in ARRAYS}
    with files.atomic(path) as file:
        np.savez_compressed(file, header=_as_json(header), rows=_as_json(graphs.rows), **arrays)


def _as_json(value: object) -> np.ndarray:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def load_npz(path: Path) -> Graphs:
    try:
        with np.load(path, allow_pickle=False) as file:
            header = json.loads(file["header"].tobytes())
            rows = json.loads(file["rows"].tobytes())
            if header["format_version"] > FORMAT_VERSION:
                raise InputError(f"{path} has format {header['format_version']}, which needs a newer release")
            graphs = Graphs(header, rows, **{name: file[name] for name in ARRAYS})
        if not _is_sound(graphs):
            raise ValueError("its arrays do not fit together")
    except (InputError, MemoryError):
        raise
    except Exception as error:  # broken bytes surface as almost any type
        raise InputError(f"cannot read {path} as a file of prepare_graphs.py: {error}") from error
    return graphs


def _is_sound(graphs: Graphs) -> bool:
    """Whether the shapes agree, and the values are in range."""
    per_graph = [getattr(graphs, name) for name in PER_GRAPH]
    per_graph += [graphs.rows["note"], *graphs.rows.values()]
    targets = len(graphs.header["targets"])
    whole_numbers = [graphs.num_nodes, graphs.nodes, graphs.edges]
    size_of_own_graph = np.repeat(graphs.num_nodes, graphs.num_edges)  # for each edge
    return bool(
        set(map(len, per_graph)) == {len(graphs)}
        and graphs.labels.shape == (len(graphs), targets)
        and len(graphs.header["classes"]) == targets
        and graphs.num_nodes.sum() == len(graphs.nodes) == len(graphs.features)
        and graphs.features.ndim == 2
        and all(array.dtype.kind == "i" and (array >= 0).all() for array in whole_numbers)
        and graphs.num_nodes.max() <= MAX_NODES
        and np.isfinite(graphs.features).all()
        and not np.isinf(graphs.labels).any()
        and (graphs.nodes < len(graphs.header["node_kinds"])).all()
        and (graphs.edges[:, :2] < size_of_own_graph[:, None]).all()
        and (graphs.edges[:, 2] < len(graphs.header["edge_kinds"])).all()
    )
