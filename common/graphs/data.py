"""From the files that the flags name to the training, validation and test graphs.

`like` is the training data's header, whose columns and features a file follows.
"""

import re
from argparse import Namespace
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
from torch import Tensor

from common import cli, files, folder, log, ranks
from common.errors import InputError
from common.graphs import arrays, records
from common.graphs.arrays import Graph, Graphs, Header, stable_hash
from common.graphs.batches import Encoded
from common.graphs.encoder import Classes, Encoder, carried_over, choose_classes, fit_encoder
from common.graphs.molecules import SUFFIXES, read_smiles
from common.graphs.targets import GraphOptions, find_targets
from common.run import Run
from common.tables import text
from common.tables.checks import as_seen, new_share, only_new, warn_of_markers, warn_of_overlap
from common.tables.columns import name_key
from common.tables.options import pick
from common.tables.table import JSON_LINES
from common.tables.typed import Frame, Source, first_text

SPLITS = ["random", "scaffold", "last"]
DEMO_TRAINING = 800
DEMO_GRAPHS = 1000
FOLLOWED_KEYS = ["features", "columns", "targets", "classes", "decimals"]
GRAPH_KEY = re.compile(rb'"(nodes|features|edges)"\s*:')
SMILES_KEY = re.compile(rb'smiles\w*"\s*:', re.IGNORECASE)
SDF_LINE = re.compile(rb" V[23]000 *\n|\nM  END *\n|\n\$\$\$\$ *\n")

Read = Callable[..., Graphs]  # `read`, or a script's own function in its place


@dataclass
class Loaded:
    """The graphs as they were read, before any are held out."""

    parts: dict[str, Graphs]  # "training", and any "validation" and "test"
    classes: Classes
    seen_rows: Tensor | None  # the keys of the graphs that the starting weights have learnt from
    earlier: Encoder | None  # a warm start's

    def new_share(self) -> float | None:
        """After a warm start on the same targets, the share of the training graphs that are new to it."""
        train = self.parts["training"]
        if not self.earlier or self.earlier["header"]["targets"] != train.header["targets"]:
            return None
        return new_share(train.keys, self.seen_rows)


def load(args: Namespace, run: Run | None, read: Read, others: Mapping[str, Graphs]) -> Loaded:
    """The files that the flags name, or else the demo's. Without a `run` there is no cache or demo.

    `others` are parts that have been read in another way. A file takes the place of one.
    """
    place = run.workspace() if run else None
    earlier = run.earlier_encoders if run else None
    options = replace(pick(GraphOptions, args), by_time=args.split == "last")
    if earlier:  # its weights were made for one way to read molecules
        options = replace(options, features=earlier["header"].get("features") or args.features)
    paths = {"training": args.train_data, "validation": args.valid_data, "test": args.test_data}
    if place and not (args.train_data or others):
        paths["training"], paths["test"] = _write_demo(place)
    parts: dict[str, Graphs] = {}
    for name, path in paths.items():
        cache = place and place / f"cache/{name}.npz"
        if cache and run and run.restarts and not ranks.rank():  # the code that converted it may have been edited
            with files.writing(cache):
                cache.unlink(missing_ok=True)
        if path:
            like = parts["training"].header if parts else None
            graphs = read(path, options, like, cache)
            if not like and path.endswith(".npz"):
                graphs = _with_targets(graphs, args.target, path)
            parts[name] = graphs = usable(graphs, path, like)
            if like:
                warn_of_overlap(name, int(np.isin(graphs.keys, parts["training"].keys).sum()), len(graphs), "graphs")
        elif name in others:
            parts[name] = others[name]

    train = parts["training"]
    _check_labels(train, paths["training"] or "the training data")
    is_other = args.features != train.header.get("features")
    cli.warn_unused(args, "features", is_other, "here: it applies only when molecules are converted for a new model")
    seen_rows, remembered = (run.state.get("seen_rows"), run.memory.get("encoders")) if run else (None, None)
    return Loaded(parts, choose_classes(train, args.task, earlier), seen_rows, remembered)


def _check_labels(train: Graphs, source: str) -> None:
    _, group_of = np.unique(train.keys, return_inverse=True)
    lowest = np.full((len(train), train.labels.shape[1]), np.nan)
    np.fmin.at(lowest, group_of, train.labels)
    conflicts = len(set(group_of[(train.labels > lowest[group_of]).any(1)]))
    if conflicts:
        log.info(f"{source}: {conflicts:,} graphs have copies with other labels; all copies are kept")
    for name, labels in zip(train.header["targets"], train.labels.T, strict=True):
        warn_of_markers(source, name, labels)


def split_and_encode(loaded: Loaded, args: Namespace) -> dict[str, Encoded]:
    """Hold out the "validation" graphs unless there are some, fit the encoder to the others, and encode each part."""
    parts = loaded.parts
    classes = loaded.classes
    train = parts["training"]
    if args.split == "scaffold" and not train.header.get("features"):
        raise InputError("--split scaffold is for molecules")
    if "validation" not in parts and args.valid_fraction:
        held = held_out(train, args.split, args.valid_fraction, args.split_seed)
        held = only_new(held, train.keys, loaded.seen_rows)
        if held.any():
            parts = {name: replace(graphs, eigenpairs=()) for name, graphs in parts.items()}  # all are then computed
            parts |= {"training": train[~held], "validation": train[held]}

    sizes = {name: len(graphs) for name, graphs in parts.items()}
    log.info(f"graphs: {log.fields(sizes)}")
    targets = ", ".join(train.header["targets"])
    log.info(f"classifying {targets} into {', '.join(classes[0][:20])}" if classes else f"regression on {targets}")
    seen_rows = as_seen(parts["training"].keys, loaded.seen_rows)
    encoder = fit_encoder(parts["training"], classes, args.num_atom, args.standardise, seen_rows)
    encoder = carried_over(encoder, loaded.earlier)
    return {name: Encoded(graphs, encoder, args) for name, graphs in parts.items()}


def convert(path: Path | Frame, options: GraphOptions, like: Header | None = None) -> Graphs:
    """A TU folder, JSON Lines, an SDF file or a table of SMILES, whichever the content shows."""
    header = {key: like[key] for key in FOLLOWED_KEYS if like and key in like}
    indices = [] if isinstance(path, Frame) else sorted(path.glob("*_graph_indicator.txt"))
    if indices:
        header["source"] = "TU"
        return records.graphs_of_records(indices[0], records.tu_records(indices[0]), options, header)

    first = first_text(path, SUFFIXES, options.encoding)
    start = first.start() if first else b""
    is_table_of_smiles = SMILES_KEY.search(start) and not GRAPH_KEY.search(start)
    if JSON_LINES.match(start) and not is_table_of_smiles:
        records_of = records.json_records
    else:
        header = {"features": options.features, **header, "node_kinds": arrays.ELEMENTS, "edge_kinds": arrays.BONDS}
        if not SDF_LINE.search(start):
            return read_smiles(path, options, header)
        records_of = partial(records.sdf_records, header=header)
    source = Path(str(path))
    opened = [text.TextFile(part, options.encoding) for part in text.parts(source, SUFFIXES)]
    return records.graphs_of_records(source, chain.from_iterable(map(records_of, opened)), options, header)


def read(path: Source, options: GraphOptions, like: Header | None = None, cache: Path | None = None) -> Graphs:
    """A prepared file as it is. Any other is converted, and only once if there is a `cache` file to keep it in."""
    if isinstance(path, Frame):
        return convert(path, options, like)
    if path.endswith(".npz"):
        return arrays.load_npz(Path(path))
    followed = like and like | {"key": None}  # the training file may change, as long as its header does not
    key = folder.fingerprint(repr((text.stamps([path]), options, followed)).encode())
    if cache:
        with suppress(InputError):  # it is missing or damaged
            saved = arrays.load_npz(cache)
            if saved.header.get("key") == key:
                log.info(f"{path}: reusing {cache}")
                return saved
    graphs = convert(Path(path), options, like)
    graphs.header = {"format_version": arrays.FORMAT_VERSION, **graphs.header, "key": key}
    if cache:
        arrays.save_npz(cache, graphs)
    return graphs


def usable(graphs: Graphs, path: str, like: Header | None = None) -> Graphs:
    """The graphs that have nodes and a label."""
    own_targets = set(map(name_key, graphs.header["targets"]))
    if like and own_targets.isdisjoint(map(name_key, like["targets"])):
        raise InputError(f"{path} has none of the training data's targets: {', '.join(like['targets'][:8])}")
    arrays.report_unusable(graphs, path, "skipped")
    has_nodes = graphs.num_nodes > 0
    has_label = ~np.isnan(graphs.labels).all(1)
    if not (has_nodes & has_label).any():
        raise InputError(f"{path} has no graph with a label. Check --target; --predict takes files without labels")
    unlabelled = np.count_nonzero(has_nodes & ~has_label)
    if unlabelled:
        log.warn(f"{path}: skipped {unlabelled:,} graphs without a label")
    return graphs[has_nodes & has_label]


def _with_targets(graphs: Graphs, typed: str | None, path: str) -> Graphs:
    """--target also chooses among the targets of a prepared file."""
    if typed is None or typed == "all":
        return graphs
    chosen = find_targets(graphs.header["targets"], typed, path)
    header = dict(graphs.header)
    for key in ("targets", "classes"):
        header[key] = [header[key][place] for place in chosen]
    return replace(graphs, header=header, labels=graphs.labels[:, chosen])


def held_out(graphs: Graphs, split: str, fraction: float, seed: object) -> np.ndarray:
    """A mask over the graphs. Copies of a molecule stay together, and something is always left to train on.

    At `random`, a molecule keeps its side in any file. By `scaffold`, the rarest scaffolds are held out, as in
    MoleculeNet. `last` goes by first appearance.
    """
    marks = graphs.scaffolds if split == "scaffold" else graphs.keys
    groups, firsts, group_of, sizes = np.unique(marks, return_index=True, return_inverse=True, return_counts=True)
    draws = np.array([stable_hash((seed, mark)) / 2**arrays.HASH_BITS for mark in groups.tolist()])
    if split == "random":
        held = draws < fraction
    else:
        order = np.lexsort((draws, sizes)) if split == "scaffold" else np.argsort(-firsts)
        fits = sizes[order].cumsum() <= round(fraction * len(graphs))
        held = np.zeros(len(groups), bool)
        held[order[fits]] = True
    return held[group_of] & ~held.all()


def _write_demo(place: Path) -> tuple[str, str]:
    """Write the demo's training file and test file, and return their paths."""
    random = np.random.default_rng(0)
    listed = (_demo_graph(random, number) for number in range(DEMO_GRAPHS))
    graphs = Graphs.of(listed, {"targets": ["contacts"], "classes": [None]})
    training = place / "demo_train.npz"
    test = place / "demo_test.npz"
    arrays.save_npz(training, graphs[:DEMO_TRAINING])
    arrays.save_npz(test, graphs[DEMO_TRAINING:])
    return str(training), str(test)


def _demo_graph(random: np.random.Generator, number: int) -> Graph:
    """A random tree with a few more edges. The label counts the edges between N and O, which takes messages to see."""
    size = int(random.integers(5, 14))
    nodes = random.choice(["C", "N", "O"], size).tolist()
    later_ends = [*range(1, size), size - 1, size - 2]
    pairs = {(int(random.integers(j)), j) for j in later_ends}
    contacts = sum({nodes[i], nodes[j]} == {"N", "O"} for i, j in pairs)
    label = 10 * contacts / size + random.normal(0, 0.1)
    edges = [(i, j, "edge") for i, j in pairs]
    return Graph({"id": str(number)}, [label], nodes, edges)
