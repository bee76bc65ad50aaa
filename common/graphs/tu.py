"""Folders of the TU collection: NAME_graph_indicator.txt, NAME_A.txt, and any labels and attributes."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from common import log
from common.errors import InputError
from common.graphs.arrays import Graph
from common.graphs.targets import Record
from common.tables.text import TextFile

MAX_DEGREE = 50  # as a node's label


def _numbers(index: Path, part: str, rows: int | None = None) -> Any:
    """The table in NAME_part.txt, or None if there is no such file."""
    path = index.with_name(index.name.replace("graph_indicator", part))
    if not path.exists():
        return None
    with suppress(ValueError), warnings.catch_warnings(action="ignore"):  # that the file is empty
        lines = (line.replace(",", " ") for _, line in TextFile(path).lines())
        table = np.loadtxt(lines, ndmin=2)
        if table.size and np.isfinite(table).all() and rows in (None, len(table)):
            return table
    raise InputError(f"{path}: expected {rows or 'equal'} rows of numbers")


def _read_edges(index: Path, graph_of_node: np.ndarray) -> np.ndarray:
    """(edges, 2) nodes, counted from 0 over all graphs."""
    pairs = _numbers(index, "A")
    nodes = len(graph_of_node)
    if pairs is None or pairs.shape[1] != 2 or pairs.min() < 1 or pairs.max() > nodes:
        raise InputError(f"{index.parent}: the _A.txt file must list pairs of nodes from 1 to {nodes}")
    pairs = pairs.astype(int) - 1
    in_order = graph_of_node[0] == 0 and np.isin(np.diff(graph_of_node), (0, 1)).all()
    joins_two = graph_of_node[pairs[:, 0]] != graph_of_node[pairs[:, 1]]
    if not in_order or joins_two.any():
        raise InputError(f"{index}: graphs must be numbered 1, 2, ... in order, and no edge may join two of them")
    return pairs


def _kinds(labels: np.ndarray, all_columns: bool) -> list[str]:
    """Each combination of labels is a kind."""
    rows = labels if all_columns else labels[:, :1]
    return [",".join(f"{label:g}" for label in row) for row in rows.tolist()]


def tu_records(index: Path, all_columns: bool = True) -> Iterator[Record]:
    """`index` is NAME_graph_indicator.txt. Nodes without a label get their degree as one."""
    graph_of_node = _numbers(index, "graph_indicator")[:, 0].astype(int) - 1
    pairs = _read_edges(index, graph_of_node)
    num_nodes = len(graph_of_node)
    num_graphs = graph_of_node[-1] + 1
    node_labels = _numbers(index, "node_labels", num_nodes)
    edge_labels = _numbers(index, "edge_labels", len(pairs))
    features = _numbers(index, "node_attributes", num_nodes)
    classes = _numbers(index, "graph_labels", num_graphs)
    attributes = _numbers(index, "graph_attributes", num_graphs)
    if node_labels is None:
        degrees = np.bincount(pairs[:, 0], minlength=num_nodes)
        node_labels = degrees.clip(max=MAX_DEGREE)[:, None]

    first_nodes = np.searchsorted(graph_of_node, np.arange(num_graphs + 1))
    graph_of_edge = graph_of_node[pairs[:, 0]]
    edge_counts = np.bincount(graph_of_edge, minlength=num_graphs)
    edges_by_graph = np.split(np.argsort(graph_of_edge, kind="stable"), edge_counts.cumsum()[:-1])
    for g, own_edges in enumerate(log.counted(edges_by_graph, "converting", "graphs")):
        own_nodes = slice(first_nodes[g], first_nodes[g + 1])
        ends = (pairs[own_edges] - first_nodes[g]).tolist()
        kinds = ["edge"] * len(ends)
        if edge_labels is not None:
            kinds = _kinds(edge_labels[own_edges], all_columns)
        graph = Graph(
            ids={"graph": str(g + 1)},
            nodes=_kinds(node_labels[own_nodes], all_columns),
            edges=[(i, j, kind) for (i, j), kind in zip(ends, kinds, strict=True)],
            features=None if features is None else features[own_nodes],
        )
        values = {}
        if classes is not None:
            values["class"] = f"{classes[g, 0]:g}"
        if attributes is not None:
            values |= {f"attribute_{number}": str(value) for number, value in enumerate(attributes[g], 1)}
        yield Record(g + 1, graph, values)
