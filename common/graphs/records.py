"""The formats in which each graph comes with named values: SDF files, JSON Lines, and the TU collection.

A TU folder has NAME_graph_indicator.txt, NAME_A.txt, and any labels and attributes.
"""

import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common import log, stop
from common.errors import InputError
from common.graphs.arrays import Graph, Graphs, Header
from common.graphs.molecules import chemistry, molecule_graph, without_rdkits_log
from common.graphs.targets import ID_NAMES, GraphOptions, choose_targets, read_labels
from common.shielded import shielded
from common.tables.cells import Chunk
from common.tables.columns import name_key
from common.tables.text import TextFile
from common.tables.typed import json_objects

SDF_END = "$$$$"
SDF_PROPERTY = re.compile(r"^>[^<\n]*<([^>\n]+)>.*\n(.*)", re.MULTILINE)  # its name, and its value on the next line
STRUCTURE_KEYS = ["nodes", "features", "edges"]
MAX_DEGREE = 50  # as a node's label
SAMPLE_RECORDS = 2000  # by which the targets are chosen


class Record(NamedTuple):
    """A graph from a format that gives it named values."""

    line: int
    graph: Graph
    values: dict[str, str]
    value_lines: Mapping[str, int] = {}  # where they differ from `line`


def graphs_of_records(path: Path, records: Iterable[Record], options: GraphOptions, header: Header) -> Graphs:
    """The records' values become ids and labels."""
    described = []

    def noting_values() -> Iterator[Graph]:  # one at a time, since a Graph takes far more memory than its arrays
        for record in records:
            described.append(record._replace(graph=Graph({})))
            ids = {name: value for name, value in record.values.items() if name_key(name) in ID_NAMES}
            yield record.graph._replace(ids={**ids, **record.graph.ids})

    graphs = Graphs.of(noting_values(), header)
    names = dict.fromkeys(name for record in described for name in record.values)
    first = described[:SAMPLE_RECORDS]
    sample = {name: [record.values.get(name, "") for record in first] for name in names}

    columns = {}
    for name in choose_targets(sample, options.target, header, path):  # as a table, so that numbers are read alike
        cells = [record.values.get(name, "").replace("\0", "") for record in described]
        lines = [record.value_lines.get(name, record.line) for record in described]
        chunk = Chunk.of_cells(path, cells, lines)
        chunk.decimal = options.decimal
        columns[name] = ([chunk], 0)
    graphs.labels = read_labels(columns, len(graphs), header)
    return graphs


def sdf_records(file: TextFile, header: Header) -> Iterator[Record]:
    for record in shielded(_sdf_records(file, header)):
        stop.check()
        yield record


def _sdf_records(file: TextFile, header: Header) -> Iterator[Record]:
    """The properties are read here, so that a record which RDKit rejects keeps its name and place."""
    block: list[str] = []
    first_line = 1
    lines = chain(file.lines(), [(0, SDF_END)])  # the last record may lack its end
    for number, line in lines:
        if line.strip() != SDF_END:
            block.append(line)
        elif "".join(block).strip():
            text = "\n".join(block) + "\n"
            with without_rdkits_log():
                graph = molecule_graph(chemistry().MolFromMolBlock(text), {}, header)
            ids = {"title": block[0].strip(), "smiles": graph.key}
            properties = list(SDF_PROPERTY.finditer(text))
            values = {found[1]: found[2].strip() for found in properties}
            value_lines = {found[1]: first_line + text.count("\n", 0, found.end()) for found in properties}
            yield Record(first_line, graph._replace(ids=ids), values, value_lines)
            block = []
            first_line = number + 1


def json_records(file: TextFile) -> Iterator[Record]:
    widths = set()
    for number, content in json_objects(file):
        try:
            graph = _json_graph(content)
            if graph.nodes:
                widths.add(0 if graph.features is None else graph.features.shape[1])
            if len(widths) > 1:
                raise ValueError("all graphs need the same number of features")
            values = _json_values(content)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError) as error:
            problem = f"not a graph of nodes or features, and edges: {error}"
            raise InputError(f"{file.path}, line {number}: {problem}") from None
        yield Record(number, graph, values)


def _json_graph(content: Mapping[str, Any]) -> Graph:
    features = None
    if content.get("features"):
        features = np.asarray_chkfinite(content["features"], np.float32)
    kinds = content["nodes"] if "nodes" in content else [""] * len(content["features"])
    nodes = [str(kind) for kind in kinds]
    listed = content.get("edges", ())
    edges = [(i, j, str(kind[0]) if kind else "edge") for i, j, *kind in listed]
    if "edge_index" in content or any(len(edge) > 3 for edge in listed):
        raise ValueError("edges must be a list of [node, node] or [node, node, kind]")
    if features is not None and (features.ndim != 2 or len(features) != len(nodes)):
        raise ValueError("features need a row of numbers for each node")
    for i, j, _ in edges:
        if not all(type(end) is int and 0 <= end < len(nodes) for end in (i, j)):
            raise ValueError(f"an edge must join two nodes, numbered from 0 to {len(nodes) - 1}")
    return Graph({}, nodes=nodes, edges=edges, features=features)


def _json_values(content: Mapping[str, Any]) -> dict[str, str]:
    """Single values by their key, and then the items of other lists as key_1, key_2 and so on."""
    values = {key: str(value) for key, value in content.items() if isinstance(value, str | int | float)}
    for key, items in content.items():
        if isinstance(items, list) and key not in STRUCTURE_KEYS:
            values |= {f"{key}_{number}": str(item) for number, item in enumerate(items, 1) if item is not None}
    "".join([*values, *values.values()]).encode()  # raises for half a surrogate pair, which could not be written
    return values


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


def _kinds(labels: np.ndarray) -> list[str]:
    """Each combination of labels is a kind."""
    return [",".join(f"{label:g}" for label in row) for row in labels.tolist()]


def tu_records(index: Path) -> Iterator[Record]:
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
        kinds = ["edge"] * len(ends) if edge_labels is None else _kinds(edge_labels[own_edges])
        graph = Graph(
            ids={"graph": str(g + 1)},
            nodes=_kinds(node_labels[own_nodes]),
            edges=[(i, j, kind) for (i, j), kind in zip(ends, kinds, strict=True)],
            features=None if features is None else features[own_nodes],
        )
        values = {}
        if classes is not None:
            values["class"] = f"{classes[g, 0]:g}"
        if attributes is not None:
            values |= {f"attribute_{number}": str(value) for number, value in enumerate(attributes[g], 1)}
        yield Record(g + 1, graph, values)
