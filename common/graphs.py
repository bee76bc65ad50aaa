"""Graphs with labels as flat arrays, and the .npz file that holds them. docs/graph.md describes the format."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common import files, folder, log, ops, tables
from common.errors import InputError

__all__ = [
    "BONDS", "ELEMENTS", "FLAGS", "FORMAT_VERSION", "MAX_NODES", "SPLITS", "Graph", "Graphs", "add_flags",
    "find_targets", "held_out", "load", "report_unusable", "save",
]  # fmt: skip

FORMAT_VERSION = 1
MAX_NODES, MAX_EDGE_KINDS = 2000, 64  # the operators are dense
ELEMENTS = """C N O S F Si P Cl Br Mg Na Ca Fe As Al I B V K Tl Yb Sb Sn Ag Pd Co Se Ti Zn H Li Ge Cu Au Ni Cd In Mn Zr
    Cr Pt Hg Pb other""".split()
BONDS = ["single", "double", "triple", "aromatic", "conjugated", "ring"]
ARRAYS = ["num_nodes", "num_edges", "keys", "scaffolds", "labels", "nodes", "features", "edges"]
FLAGS, SPLITS = ["target", "smiles_column", "features"], ["random", "scaffold", "last"]


def add_flags(add: Callable[..., object]) -> None:
    add("--target", metavar="COLUMNS", help="a comma-separated list of what to predict, or all (default: the only one)")
    add("--smiles_column", metavar="COLUMN", help="by name, or by number from 1 (default: guessed)")
    add("--features", choices=["elements", "rich"], default="rich", help="of molecules; elements are upstream's")


def find_targets(names: Sequence[str], typed: str, source: object) -> list[int]:
    listed = [typed] if typed in names else [name.strip() for name in typed.split(",")]
    if numbered := [name for name in listed if name.isdigit() and name not in names]:
        raise InputError(f"--target {numbered[0]} is not a name in {source}. Give some of: {', '.join(names)}")
    return list(dict.fromkeys(tables.find_column(names, name, "--target", source) for name in listed))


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

    header: dict[str, Any]  # node_kinds, edge_kinds, targets, classes, and how the source was read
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
    def of(graphs: Iterable[Graph], header: dict[str, Any]) -> "Graphs":
        """Kinds that `header` does not list yet are added to it."""
        kinds = [{name: k for k, name in enumerate(header.get(key, ()))} for key in ("node_kinds", "edge_kinds")]
        ids, sizes, labels, nodes, features, edges = [], [], [], [], [], []
        for graph in graphs:
            if len(graph.nodes) > MAX_NODES or not (graph.nodes or graph.note):
                note = f"more than {MAX_NODES} nodes" if graph.nodes else "no nodes"
                graph = Graph(graph.ids, graph.labels, note=note)
            pairs = {(min(i, j), max(i, j), kinds[1].setdefault(c, len(kinds[1]))) for i, j, c in graph.edges if i != j}
            nodes.append(np.array([kinds[0].setdefault(kind, len(kinds[0])) for kind in graph.nodes], np.int32))
            edges.append(np.array(sorted(pairs), np.int32).reshape(-1, 3))
            features += [] if graph.features is None else [np.asarray(graph.features, np.float32)]
            values = graph.features is None or features[-1].tobytes()
            key = graph.key or (list(graph.nodes), sorted(graph.edges), values)
            sizes.append((len(graph.nodes), len(pairs), _hash(key), _hash(graph.scaffold or key)))
            ids.append({**graph.ids, "note": graph.note})
            labels.append(graph.labels)
        if len(kinds[1]) > MAX_EDGE_KINDS:
            raise InputError(f"the graphs have {len(kinds[1])} kinds of edge, and the limit is {MAX_EDGE_KINDS}")
        if not ids:
            raise InputError("there is no graph in the file")
        header |= {"node_kinds": list(kinds[0]), "edge_kinds": list(kinds[1])}
        rows = {name: [row.get(name, "") for row in ids] for name in ids[0]}
        all_nodes = np.concatenate(nodes)
        all_features = np.concatenate(features) if features else np.zeros((len(all_nodes), 0), np.float32)
        num_nodes, num_edges, keys, scaffolds = np.array(sizes, np.int64).T
        arrays = np.array(labels, np.float64), all_nodes, all_features, np.concatenate(edges)
        return Graphs(header, rows, num_nodes, num_edges, keys, scaffolds, *arrays)

    def __len__(self) -> int:
        return len(self.num_nodes)

    @cached_property
    def starts(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each graph's first node and first edge stand."""
        return self.num_nodes.cumsum() - self.num_nodes, self.num_edges.cumsum() - self.num_edges

    def places(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where the nodes and the edges of the chosen graphs stand."""
        nodes, edges = (starts[chosen] for starts in self.starts)
        return ops.ranges(nodes, self.num_nodes[chosen]), ops.ranges(edges, self.num_edges[chosen])

    def __getitem__(self, chosen: np.ndarray) -> "Graphs":
        nodes, edges = self.places(chosen := np.arange(len(self))[chosen])
        arrays = {name: getattr(self, name)[chosen] for name in ARRAYS[:5]}
        arrays |= {"nodes": self.nodes[nodes], "features": self.features[nodes], "edges": self.edges[edges]}
        return replace(self, rows={k: [cells[g] for g in chosen] for k, cells in self.rows.items()}, **arrays)

    def fingerprint(self) -> str:
        return folder.fingerprint(self.num_nodes, self.num_edges, self.labels, self.nodes, self.features, self.edges)


def _hash(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest())


def report_unusable(graphs: Graphs, source: object, fate: str) -> None:
    if len(rows := np.flatnonzero(graphs.num_nodes == 0)):
        first = ", ".join(cells[rows[0]][:60] for cells in graphs.rows.values() if cells[rows[0]])
        log.warn(f"{source}: {len(rows):,} of {len(graphs):,} graphs {fate}, first number {rows[0] + 1} ({first})")


def held_out(graphs: Graphs, split: str, fraction: float, seed: object) -> np.ndarray:
    """Copies of a molecule stay together. At random a molecule keeps its side in any file; by scaffold the rarest
    scaffolds are held out, as in MoleculeNet; `last` goes by first appearance."""
    marks = graphs.scaffolds if split == "scaffold" else graphs.keys
    groups, firsts, group, sizes = np.unique(marks, return_index=True, return_inverse=True, return_counts=True)
    draws = np.array([_hash((seed, mark)) / 2**56 for mark in groups.tolist()])
    if split == "random":
        held = draws < fraction
    else:
        order, held = np.lexsort((draws, sizes) if split == "scaffold" else (-firsts,)), np.zeros(len(groups), bool)
        held[order[sizes[order].cumsum() <= round(fraction * len(graphs))]] = True
    return held[group] & (not held.all())


def save(path: Path, graphs: Graphs) -> None:
    texts = {"header": {"format_version": FORMAT_VERSION} | graphs.header, "rows": graphs.rows}
    arrays: dict[str, Any] = {name: np.frombuffer(json.dumps(text).encode(), np.uint8) for name, text in texts.items()}
    with files.atomic(path) as file:
        np.savez_compressed(file, **arrays, **{name: getattr(graphs, name) for name in ARRAYS})


def load(path: Path) -> Graphs:
    try:
        with np.load(path, allow_pickle=False) as file:
            header, rows = (json.loads(file[name].tobytes()) for name in ("header", "rows"))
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


def _is_sound(g: Graphs) -> bool:
    per_graph = {len(g.rows["note"]), *map(len, g.rows.values()), len(g.num_edges), len(g.keys), len(g.scaffolds)}
    ends_inside = (g.edges[:, :2] < np.repeat(g.num_nodes, g.num_edges)[:, None]).all()
    return bool(
        per_graph == {len(g)}
        and all(array.dtype.kind == "i" and (array >= 0).all() for array in (g.num_nodes, g.nodes, g.edges))
        and g.labels.shape == (len(g), len(g.header["targets"])) == (len(g), len(g.header["classes"]))
        and g.num_nodes.sum() == len(g.nodes) == len(g.features)
        and g.num_nodes.max() <= MAX_NODES
        and (g.features.ndim == 2 and np.isfinite(g.features).all() and not np.isinf(g.labels).any())
        and (g.nodes < len(g.header["node_kinds"])).all()
        and (ends_inside and (g.edges[:, 2] < len(g.header["edge_kinds"])).all())
    )
