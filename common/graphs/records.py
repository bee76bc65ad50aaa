"""SDF files and JSON Lines, in which each graph comes with named values."""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import InputError
from common.graphs.arrays import Graph, Header
from common.graphs.molecules import chemistry, molecule_graph
from common.graphs.targets import Record
from common.tables.text import TextFile

SDF_END = "$$$$"
SDF_PROPERTY = re.compile(r"^>[^<\n]*<([^>\n]+)>.*\n(.*)", re.MULTILINE)  # its name, and its value on the next line
STRUCTURE_KEYS = ["nodes", "features", "edges"]


def sdf_records(path: Path, encoding: str | None, header: Header) -> Iterator[Record]:
    """The properties are read here, so that a record which RDKit rejects keeps its name and place."""
    chem = chemistry()
    block: list[str] = []
    first_line = 1
    lines = chain(TextFile(path, encoding).lines(), [(0, SDF_END)])  # the last record may lack its end
    for number, line in lines:
        if line.strip() != SDF_END:
            block.append(line)
        elif "".join(block).strip():
            text = "\n".join(block) + "\n"
            graph = molecule_graph(chem, chem.MolFromMolBlock(text), {}, header)
            ids = {"title": block[0].strip(), "smiles": graph.key}
            properties = list(SDF_PROPERTY.finditer(text))
            values = {found[1]: found[2].strip() for found in properties}
            value_lines = {found[1]: first_line + text.count("\n", 0, found.end()) for found in properties}
            yield Record(first_line, graph._replace(ids=ids), values, value_lines)
            block = []
            first_line = number + 1


def json_records(path: Path, encoding: str | None) -> Iterator[Record]:
    widths = set()
    for number, line in TextFile(path, encoding).lines():
        if not line.strip():
            continue
        try:
            content = json.loads(line)
            graph = _json_graph(content)
            if graph.nodes:
                widths.add(0 if graph.features is None else graph.features.shape[1])
            if len(widths) > 1:
                raise ValueError("all graphs need the same number of features")
            values = _json_values(content)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError) as error:
            problem = f"not a graph of nodes or features, and edges: {error}"
            raise InputError(f"{path}, line {number}: {problem}") from None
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
