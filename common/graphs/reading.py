"""Any supported file as graphs. `like` is the training data's header, whose columns and features a file follows."""

import re
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from common import folder, log
from common.errors import InputError
from common.graphs import npz
from common.graphs.arrays import BONDS, ELEMENTS, Graphs, Header, report_unusable
from common.graphs.options import FLAGS, SUFFIXES, GraphOptions
from common.graphs.records import json_records, sdf_records, tu_records
from common.graphs.smiles import read_smiles
from common.graphs.targets import graphs_of_records
from common.tables.columns import name_key
from common.tables.options import FLAGS as TABLE_FLAGS
from common.tables.text import TextFile, parts, stamps
from common.tables.typed import Frame, Source, first_text

FOLLOWED_KEYS = ["features", "columns", "targets", "classes", "decimals"]
JSON_OBJECT = re.compile(rb'\s*\{\s*"')
GRAPH_KEY = re.compile(rb'"(nodes|features|edges)"\s*:')
SMILES_KEY = re.compile(rb'smiles\w*"\s*:', re.IGNORECASE)
SDF_LINE = re.compile(rb" V[23]000 *\n|\nM  END *\n|\n\$\$\$\$ *\n")


def convert(path: Path | Frame, options: GraphOptions, like: Header | None = None) -> Graphs:
    """A TU folder, JSON Lines, an SDF file or a table of SMILES, whichever the content shows."""
    header = {key: like[key] for key in FOLLOWED_KEYS if like and key in like}
    indices = [] if isinstance(path, Frame) else sorted(path.glob("*_graph_indicator.txt"))
    if indices:
        header["source"] = "TU"
        return graphs_of_records(indices[0], tu_records(indices[0]), options, header)

    first = first_text(path, SUFFIXES, options.encoding)
    start = first.start() if first else b""
    is_table_of_smiles = SMILES_KEY.search(start) and not GRAPH_KEY.search(start)
    if JSON_OBJECT.match(start) and not is_table_of_smiles:
        read = json_records
    else:
        header = {"features": options.features, **header, "node_kinds": ELEMENTS, "edge_kinds": BONDS}
        if not SDF_LINE.search(start):
            return read_smiles(path, options, header)
        read = partial(sdf_records, header=header)
    source = Path(str(path))
    opened = [TextFile(part, options.encoding) for part in parts(source, SUFFIXES)]
    return graphs_of_records(source, chain.from_iterable(map(read, opened)), options, header)


def read_graphs(path: Source, options: GraphOptions, like: Header | None = None, cache: Path | None = None) -> Graphs:
    """A prepared file as it is. Any other is converted, and only once if there is a `cache` file to keep it in."""
    if isinstance(path, Frame):
        return convert(path, options, like)
    if path.endswith(".npz"):
        return npz.load(Path(path))
    key = _cache_key(path, options, like)
    if cache:
        with suppress(InputError):  # it is missing or damaged
            saved = npz.load(cache)
            if saved.header.get("key") == key:
                log.info(f"{path}: reusing {cache}")
                return saved
    graphs = convert(Path(path), options, like)
    graphs.header = {"format_version": npz.FORMAT_VERSION, **graphs.header, "key": key}
    if cache:
        npz.save(cache, graphs)
    return graphs


def _cache_key(path: str, options: GraphOptions, like: Header | None) -> str:
    flags = [getattr(options, name) for name in [*FLAGS, *TABLE_FLAGS]]
    if like:
        like = like | {"key": None}  # the training file may change, as long as its header does not
    return folder.fingerprint(repr((stamps([path]), flags, like)).encode())


def usable(graphs: Graphs, path: str, like: Header | None = None) -> Graphs:
    """The graphs that have nodes and a label."""
    own_targets = set(map(name_key, graphs.header["targets"]))
    if like and own_targets.isdisjoint(map(name_key, like["targets"])):
        raise InputError(f"{path} has none of the training data's targets: {', '.join(like['targets'][:8])}")
    report_unusable(graphs, path, "skipped")
    has_nodes = graphs.num_nodes > 0
    has_label = ~np.isnan(graphs.labels).all(1)
    if not (has_nodes & has_label).any():
        raise InputError(f"{path} has no graph with a label. Check --target; --predict takes files without labels")
    unlabelled = np.count_nonzero(has_nodes & ~has_label)
    if unlabelled:
        log.warn(f"{path}: skipped {unlabelled:,} graphs without a label")
    return graphs[has_nodes & has_label]
