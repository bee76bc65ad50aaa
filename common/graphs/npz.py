"""The .npz file of prepared graphs. docs/graph.md describes the format."""

import json
from collections.abc import Sized
from pathlib import Path

import numpy as np

from common import files
from common.errors import InputError
from common.graphs.arrays import MAX_NODES, Graphs

FORMAT_VERSION = 1
ARRAYS = ["num_nodes", "num_edges", "keys", "scaffolds", "labels", "nodes", "features", "edges"]


def save(path: Path, graphs: Graphs) -> None:
    header = {"format_version": FORMAT_VERSION} | graphs.header
    arrays = {name: getattr(graphs, name) for name in ARRAYS}
    with files.atomic(path) as file:
        np.savez_compressed(file, header=_as_json(header), rows=_as_json(graphs.rows), **arrays)


def _as_json(value: object) -> np.ndarray:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def load(path: Path) -> Graphs:
    try:
        with np.load(path, allow_pickle=False) as file:
            header = json.loads(file["header"].tobytes())
            rows = json.loads(file["rows"].tobytes())
            if header["format_version"] > FORMAT_VERSION:
                raise InputError(f"{path} has format {header['format_version']}, which needs a newer release")
            graphs = Graphs(header, rows, **{name: file[name] for name in ARRAYS})
        if not (_shapes_agree(graphs) and _values_are_in_range(graphs)):
            raise ValueError("its arrays do not fit together")
    except (InputError, MemoryError):
        raise
    except Exception as error:  # broken bytes surface as almost any type
        raise InputError(f"cannot read {path} as a file of prepare_graphs.py: {error}") from error
    return graphs


def _shapes_agree(graphs: Graphs) -> bool:
    per_graph: list[Sized] = [graphs.num_edges, graphs.keys, graphs.scaffolds]
    per_graph += [graphs.rows["note"], *graphs.rows.values()]
    targets = len(graphs.header["targets"])
    return (
        all(len(values) == len(graphs) for values in per_graph)
        and graphs.labels.shape == (len(graphs), targets)
        and len(graphs.header["classes"]) == targets
        and graphs.num_nodes.sum() == len(graphs.nodes) == len(graphs.features)
        and graphs.features.ndim == 2
    )


def _values_are_in_range(graphs: Graphs) -> bool:
    whole_numbers = [graphs.num_nodes, graphs.nodes, graphs.edges]
    size_of_own_graph = np.repeat(graphs.num_nodes, graphs.num_edges)  # for each edge
    return bool(
        all(array.dtype.kind == "i" and (array >= 0).all() for array in whole_numbers)
        and graphs.num_nodes.max() <= MAX_NODES
        and np.isfinite(graphs.features).all()
        and not np.isinf(graphs.labels).any()
        and (graphs.nodes < len(graphs.header["node_kinds"])).all()
        and (graphs.edges[:, :2] < size_of_own_graph[:, None]).all()
        and (graphs.edges[:, 2] < len(graphs.header["edge_kinds"])).all()
    )
