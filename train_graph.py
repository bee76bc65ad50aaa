"""Predicting properties of molecules and graphs with LanczosNet, or with any of ten other graph networks.

Liao et al., ICLR 2019, arXiv:1901.01484; "upstream" is their program, LanczosNetwork.

The data is a table of SMILES and measurements, an SDF file, a TU folder, JSON Lines, or a file of prepare_graphs.py.

  python train_graph.py                                          # a demo on generated graphs
  python train_graph.py --train_data molecules.csv --model GAT   # the same command resumes a stopped run
  python train_graph.py --predict new.csv
"""

import importlib
import math
import sys
import zlib
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import checkpoint, cli, config, device, dialect, files, folder, graphs, log, pickles, predictions, ranks
from common import schedule, snapshots, stop
from common.errors import InputError
from common.graphs import Graph, Graphs
from common.run import Run

__all__ = ["main"]

TRAINER = "train_graph"

# ---------------------------------------------------------------------------------------------- flags and presets

PUBLISHED: dict[str, dict[str, Any]] = {  # where a network's published settings differ from the flags' defaults
    "LanczosNet": {},
    "AdaLanczosNet": {"short_diffusion_dist": [1, 2, 3], "long_diffusion_dist": [5, 7, 10, 20, 30]},
    "GCN": {}, "GCNFP": {"num_layer": 3}, "ChebyNet": {}, "DCNN": {}, "GraphSAGE": {}, "GAT": {"hidden_dim": [16]},
    "GGNN": {"num_layer": 1, "num_prop": 15}, "GPNN": {"num_layer": 1, "num_prop": 10},
    "MPNN": {"num_layer": 1, "num_prop": 7}, "LanczosNetGeneral": {"batch_size": 10, "valid_epoch": 100},
}  # fmt: skip
TUNED = {
    "features": "rich", "standardise": True, "input_dim": 32, "num_layer": 4, "residual": True, "readout": "pooled",
    "short_diffusion_dist": [0], "long_diffusion_dist": [2, 4, 8], "whole_eigenspaces": True, "num_eig_vec": 20,
    "spectral_filter_width": 32, "diffusion_dist": [2, 4, 8], "polynomial_order": 3, "num_heads": [2], "num_prop": 4,
    "num_step_set2vec": 3, "num_sample_neighbors": 10, "loss": "L1", "optimizer": "AdamW", "lr": 0.002, "wd": 0.05,
    "lr_schedule": "one_cycle", "patience": 1000, "display_iter": 0, "snapshots": False,
    **dict.fromkeys(["hidden_dim", "batch_size", "bucket", "max_epoch"], "auto"),  # see size_to_data
}  # fmt: skip
PRESETS: dict[str, dict[str, Any]] = {
    "demo": TUNED | {"max_epoch": 15},
    "tuned": TUNED,
    "upstream": {"features": "elements", "valid_fraction": 0.0, "seed": 1234},
    "paper": {"features": "elements", "seed": 1234},
}
ALIASES = {"--checkpoint": "--test_model", "--gpu_ids": "--gpus", "--model": "--model.name"}
OWN_FLAGS = {  # and the networks that they shape
    "short_diffusion_dist long_diffusion_dist num_eig_vec spectral_filter_kind": "LanczosNet AdaLanczosNet",
    "spectral_filter_width": "LanczosNet AdaLanczosNet", "use_reorthogonalization": "AdaLanczosNet",
    "polynomial_order": "ChebyNet", "diffusion_dist": "DCNN", "agg_func num_sample_neighbors": "GraphSAGE",
    "num_heads": "GAT", "num_prop msg_func aggregate_type": "GGNN GPNN MPNN", "update_func": "GGNN GPNN",
    "num_partition num_prop_cluster num_prop_cut": "GPNN", "num_step_set2vec": "MPNN",
}  # fmt: skip
MODEL_FLAGS = " ".join(["input_dim hidden_dim num_layer dropout", *OWN_FLAGS]).split()
CONFIG_KEYS = {  # each is the flag of its last name
    "": "exp_dir use_gpu seed",
    "dataset.": "loader_name data_path meta_data_path num_atom num_bond_type num_edge_type node_emb_dim graph_emb_dim",
    "model.": " ".join([*MODEL_FLAGS, "output_dim loss"]),
    "train.": """optimizer lr wd momentum lr_decay lr_decay_steps max_epoch shuffle valid_epoch display_iter
        snapshot_epoch is_resume resume_model""",
    "test.": "test_model",
}
CONFIG_FLAGS = config.by_last_name(CONFIG_KEYS)
CONFIG_FLAGS |= {"model.name": "model", "train.batch_size": "batch_size", "gpus": "gpu_ids"}
CONFIG_FLAGS |= {key: key for key in ("dataset.name", "test.batch_size")}
IDLE_KEYS = "exp_name runner model.output_func model.use_power_iteration_cap train.num_workers test.num_workers".split()
NO_EFFECT_ON_WEIGHTS = [*snapshots.NO_EFFECT_ON_WEIGHTS, "meta_data_path", "test_batch_size", "smiles_column", "target"]


def distances(text: str) -> list[int]:
    return cli.integers(0)(text) if text else []


def build_parser() -> cli.Parser:
    parser = cli.Parser(TRAINER, __doc__, PRESETS, ALIASES, graphs.SPLITS)

    graphs.add_flags(add := parser.group("start here"))
    add("--model", choices=list(PUBLISHED), default="LanczosNet", metavar="NAME", help=", ".join(PUBLISHED))

    add = parser.group("graphs")
    add("--task", choices=["regression", "classification"], help="default: classes if targets are text or two-valued")
    add("--standardise", **cli.OFF, help="scale the node features by the training data's")
    dialect.add_flags(parser.group)

    add = parser.group("model")
    add("--input_dim", type=cli.positive, default=64, help="width of the embedding of atoms or node labels")
    add("--hidden_dim", type=cli.integers(1), default=[128], help="one width, or one per layer; GAT's is per head")
    add("--num_layer", type=cli.positive, default=7, help="layers; GGNN, GPNN and MPNN have --num_prop rounds instead")
    add("--dropout", type=cli.fraction, default=0.0, help="after each layer or round")
    add("--residual", **cli.OFF, help="layers add to a normalised state (not in GAT, GGNN, GPNN and MPNN)")
    add("--readout", choices=["gated", "pooled"], default="gated", help="pooled: an MLP on sum and maximum (not MPNN)")

    add = parser.group("single networks")
    add("--short_diffusion_dist", type=distances, default=[], help="Lanczos: powers of the operator")
    add("--long_diffusion_dist", type=distances, default=[1, 2, 3, 5, 7, 10, 20, 30], help="Lanczos: of its spectrum")
    add("--num_eig_vec", type=cli.positive, default=20, help="Lanczos: eigenpairs, or steps of the iteration")
    add("--whole_eigenspaces", **cli.OFF, help="LanczosNet: drop eigenvalues that tie with one beyond that cut")
    add("--spectral_filter_kind", default="MLP", metavar="KIND", help="Lanczos: MLP, or any other word for none")
    add("--spectral_filter_width", type=cli.positive, help="Lanczos: of that MLP (default 128; AdaLanczosNet 4096)")
    add("--use_reorthogonalization", **cli.ON, help="AdaLanczosNet: keep the Lanczos vectors orthogonal")
    add("--polynomial_order", type=cli.positive, default=5, help="ChebyNet")
    add("--diffusion_dist", type=distances, default=[3, 5, 7, 10, 20, 30], help="DCNN: lengths of random walks")
    add("--num_sample_neighbors", type=cli.positive, default=40, help="GraphSAGE")
    add("--agg_func", choices=["Mean", "Max", "LSTM"], default="Mean", help="GraphSAGE")
    add("--num_heads", type=cli.integers(1), default=[8], help="GAT: per channel; one number, or one per layer")
    add("--num_prop", type=cli.positive, default=15, help="GGNN, GPNN, MPNN: rounds")
    add("--aggregate_type", choices=["avg", "sum"], default="avg", help="GGNN, GPNN, MPNN")
    add("--update_func", choices=["GRU", "RNN"], default="GRU", help="GGNN, GPNN")
    add("--msg_func", choices=["MLP", "embedding"], default="MLP", help="MPNN")
    add("--num_step_set2vec", type=cli.positive, default=10, help="MPNN: steps of its readout")
    add("--num_partition", type=cli.positive, default=3, help="GPNN: parts")
    add("--num_prop_cluster", type=cli.count, default=1, help="GPNN: steps within the parts, per round")
    add("--num_prop_cut", type=cli.count, default=1, help="GPNN: steps between them")

    add = parser.group("training")
    add("--max_epoch", type=cli.positive, default=200, help="passes over the data")
    add("--batch_size", "--train.batch_size", type=cli.positive, default=64, help="graphs per step, over all devices")
    add("--loss", choices=["MSE", "L1"], default="MSE", help="for regression, on standardised labels")
    add("--optimizer", choices=["Adam", "AdamW", "SGD"], default="Adam", help="how gradients become updates")
    add("--lr", type=cli.nonnegative, default=1e-4, help="learning rate")
    add("--wd", type=cli.nonnegative, default=0.0, help="weight decay")
    add("--momentum", type=cli.fraction, default=0.9, help="of SGD")
    add("--lr_schedule", choices=["steps", "one_cycle"], default="steps", help="one_cycle: up to --lr, then down to 0")
    add("--lr_decay", type=cli.nonnegative, default=0.1, help="steps: the factor on the rate")
    add("--lr_decay_steps", type=distances, default=[10000], help="steps: the epochs at which it applies")
    add("--shuffle", **cli.ON, help="take the graphs in random order")
    add("--bucket", **cli.ON, help="when shuffling, batch graphs of similar size, which spares padding")
    add("--valid_epoch", type=cli.positive, default=1, help="epochs between validations")
    add("--patience", type=cli.count, default=0, help="stop after N validations without a new best; 0: upstream's rule")
    add("--display_iter", type=cli.count, default=100, help="steps between lines about one batch; 0: none")

    add = parser.group("upstream's other flags and keys")
    snapshots.add_flags(add)
    add("-t", "--test", **cli.OFF, help="only score --checkpoint, or the run's best model, on the test data")
    add("--meta_data_path", metavar="FILE", help="QM8_meta.p, with the labels' mean and deviation")
    add("--loader_name", choices=["QM8Data", "GraphData"], default="QM8Data", help="atom ids, or float features")
    add("--test.batch_size", dest="test_batch_size", type=cli.positive, default=64, help="graphs per evaluation batch")
    add("--num_atom", type=cli.positive, default=70, help="rows of the embedding, for molecules")
    for name in ("output_dim", "num_bond_type", "num_edge_type", "node_emb_dim", "graph_emb_dim"):
        add(f"--{name}", type=cli.positive, help="checked against the data")
    return parser


def parse_flags(argv: Sequence[str] | None) -> Namespace:
    parser = build_parser()
    args = parser.parse(argv)
    values = config.read(args.config_file) if args.config_file else {}
    if values.get("model.name") == "MPNN" and values.pop("model.update_func", "GRU") != "GRU":
        log.warn("model.update_func does nothing in MPNN")
    if not args.test and not args.predict:
        values.pop("test.test_model", None)
    parser.add_config(args, config.as_flags(values, CONFIG_FLAGS, IDLE_KEYS))
    upstream = args.config_file or args.data_path
    args.data_path, named_folder = None if args.train_data else args.data_path, args.output_dir
    parser.apply_preset(args, "upstream" if upstream else parser.implied_by_data(args, args.test))
    if upstream and not named_folder:
        args.output_dir = str(Path(args.exp_dir or "exp", f"{args.model}_{args.dataset_name}"))
    published = PUBLISHED[args.model] if args.preset in ("upstream", "paper") else {}
    implied = {"num_layer": len(args.hidden_dim)} if "hidden_dim" in args.typed and len(args.hidden_dim) > 1 else {}
    vars(args).update({name: value for name, value in (published | implied).items() if name not in args.typed})
    if not args.test:
        parser.check_data_flags(args, args.data_path)
    if upstream and not (args.train_data or args.data_path or args.test or args.predict):
        parser.error("there is no training data: give --train_data or dataset.data_path")
    check_model_flags(parser, args)
    snapshots.check_flags(args)
    return args


def check_model_flags(parser: cli.Parser, args: Namespace) -> None:
    recurrent = issubclass(MODELS[args.model], RecurrentNet)
    for name in ("hidden_dim", "num_heads"):
        if getattr(args, name) != "auto" and 1 < len(getattr(args, name)) < args.num_layer:
            parser.error(f"--{name} needs one number, or one for each of the {args.num_layer} layers")
    if recurrent and "num_layer" in args.typed and args.num_layer != 1:
        parser.error(f"{args.model} has one layer, which it applies --num_prop times")
    if args.model in ("GGNN", "GPNN") and args.msg_func != "MLP":
        parser.error(f"{args.model} takes only --msg_func MLP")
    if len(set(args.short_diffusion_dist)) < len(args.short_diffusion_dist):
        parser.error("--short_diffusion_dist repeats a distance")
    if args.model == "GraphSAGE" and args.num_layer < 2:
        parser.error("GraphSAGE runs one layer fewer than --num_layer, as upstream, so give at least 2")
    if not args.config_file:
        for names, models in OWN_FLAGS.items():
            cli.warn_unused(args, names, args.model.removesuffix("General") not in models.split(), f"in {args.model}")
    cli.warn_unused(args, "lr_decay lr_decay_steps", args.lr_schedule != "steps", "without --lr_schedule steps")


def size_to_data(args: Namespace, train: Graphs, inherited: Mapping[str, Any]) -> None:
    """Settle the flags that a preset leaves at `auto`: a wider network for more data, and about 6 million nodes."""
    width = 64 if len(train) < 5000 else 128
    cli.settle(args, inherited, hidden_dim=[width // 8 if args.model == "GAT" else width])
    cli.settle(args, inherited, batch_size=32 if len(train) < 5000 else 64, bucket=len(train) >= 500)
    cli.settle(args, inherited, max_epoch=int(np.clip(6e6 / len(train.nodes), 5, 100)))


# ----------------------------------------------------------------------------------------------------------- data
# B graphs in a batch, padded to n nodes; E kinds of edge, and C = E + 1 channels; K eigenpairs; P targets.

Batch = dict[str, Any]  # tensors with a row per graph; a forward pass adds what its layers share
Encoder = dict[str, Any]  # plain values, for the checkpoint: see fit_encoder
MAX_CELLS = 1 << 21  # of one B x n x n operator; a larger batch is computed in pieces


def read_graphs(path: str, args: Namespace, like: Mapping[str, Any] | None, cache: Path | None = None) -> Graphs:
    """A prepared file as it is. Any other goes through prepare_graphs.py, once if there is a `cache`."""
    if path.endswith(".npz"):
        return graphs.load(Path(path))
    flags = [getattr(args, name) for name in (*graphs.FLAGS, *dialect.FLAGS)]
    key = folder.fingerprint(repr((files.stamps([path]), flags, like and {**like, "key": None})).encode())
    with suppress(InputError):
        if cache and (saved := graphs.load(cache)).header.get("key") == key:
            log.info(f"{path}: reusing {cache}")
            return saved
    try:
        converted = importlib.import_module("prepare_graphs").convert(Path(path), args, like)
    except ModuleNotFoundError as error:
        raise InputError(f"reading {path} needs prepare_graphs.py beside this script, or give an .npz") from error
    converted.header = {"format_version": graphs.FORMAT_VERSION} | converted.header | {"key": key}
    if cache:
        graphs.save(cache, converted)
    return converted


def read_preprocessed(args: Namespace, split: str) -> tuple[Graphs, list[Any]] | None:
    """A split of upstream's folder, with labels in their own units, and its stored eigenpairs."""
    atoms, (mean, deviation) = atom_names(args), stored_scale(args)
    made, spectra, shapes = [], [], set()
    for path in log.counted(sorted(Path(args.data_path).glob(f"*_{split}_*.p")), f"reading {split}", "graphs"):
        try:
            stored = pickles.load(path)
            nodes, bonds = np.asarray_chkfinite(stored["node_feat"]), np.asarray(stored["L_multi"])
            n, present = len(nodes), np.ravel(stored.get("label_weight", 1)) != 0
            labels = np.where(present, np.ravel(stored["label"]) * deviation + mean, np.nan).tolist()
            spectra.append((np.array(stored["D_simple"], float), np.array(stored["V_simple"], float).reshape(n, -1)))
            edge_kinds = graphs.BONDS if bonds.shape[2] == 6 else [*map(str, range(bonds.shape[2]))]
            edges = [(i, j, edge_kinds[c]) for i, j, c in np.argwhere(bonds[:n, :n]).tolist()]
            kinds = [atoms[atom] for atom in nodes] if nodes.ndim == 1 else [""] * n
            shapes.add((len(labels), nodes.shape[1:], bonds.shape[2]))
            if len(shapes) > 1:
                raise ValueError("its labels, features or bonds are not as wide as the first file's")
        except (LookupError, ValueError, TypeError) as error:
            raise InputError(f"{path} is not one of upstream's graphs for these settings: {error!r}") from error
        made.append(Graph({"file": path.name}, labels, kinds, edges, nodes if nodes.ndim == 2 else None))
    if not made:
        return None
    header: dict[str, Any] = {"features": "elements", "node_kinds": atoms} if args.loader_name == "QM8Data" else {}
    header |= {"targets": [str(k + 1) for k in range(len(labels))], "classes": [None] * len(labels)}
    return Graphs.of(made, header | {"edge_kinds": edge_kinds}), spectra


def stored_scale(args: Namespace) -> tuple[Any, Any]:
    """The mean and deviation by which upstream's folder has standardised its labels."""
    if args.loader_name == "GraphData":
        return 0.0, 1.0
    path = Path(args.meta_data_path or Path(args.data_path, "QM8_meta.p"))
    if not {"mean", "std"} <= (meta := pickles.load(path)).keys():
        raise InputError(f"{path} has no mean and std")
    return np.ravel(meta["mean"]), np.ravel(meta["std"])


def atom_names(args: Namespace) -> list[str]:
    return (graphs.ELEMENTS + [str(k) for k in range(len(graphs.ELEMENTS), args.num_atom)])[: args.num_atom]


def choose_classes(train: Graphs, args: Namespace) -> list[list[str]] | None:
    """The class names of each target, or None for regression."""
    values, named = [np.unique(column[~np.isnan(column)]) for column in train.labels.T], train.header["classes"]
    if empty := [name for name, found in zip(train.header["targets"], values, strict=True) if not len(found)]:
        raise InputError(f"the training data has no value for {empty[0]}; leave it out with --target")
    if any(len(found) == 2 for found in values):  # beside other assays, one without a hit is still of two classes
        values = [np.arange(2.0) if set(found) <= {0, 1} else found for found in values]
    implied = not args.data_path and all(names or len(found) == 2 for names, found in zip(named, values, strict=True))
    if not (args.task == "classification" or (implied and not args.task)):
        if any(named):
            raise InputError("regression needs numbers, but a target has classes; choose some with --target")
        return None
    classes = [names or [f"{v:.15g}" for v in found] for names, found in zip(named, values, strict=True)]
    if {len(names) for names in classes} != {2} and (len(classes) > 1 or not 2 < len(classes[0]) <= 10_000):
        raise InputError("classification takes one target of 2 to 10,000 classes, or several of 2; see --target")
    return classes


def fit_encoder(train: Graphs, classes: list[list[str]] | None, args: Namespace) -> Encoder:
    """All that turns a file into the network's inputs and its outputs into labels, from the training graphs alone."""
    header, features = train.header, train.features.astype(float)
    kinds = atom_names(args) if header.get("features") == "elements" else header["node_kinds"]
    seen = {header["node_kinds"][kind] for kind in np.unique(train.nodes)}
    encoder: Encoder = {"header": header, "classes": classes, "node_kinds": [] if kinds == [""] else kinds}
    encoder |= {"seen": kinds if args.data_path else sorted(seen), "edge_kinds": header["edge_kinds"] or ["edge"]}
    spread = np.maximum(features.std(0), np.ptp(features, axis=0) / 8)  # a rare 0/1 feature must not become huge
    scale = 1 / np.where(spread > 1e-9, spread, np.inf) if args.standardise else np.ones_like(spread)
    encoder |= {"feature_mean": (features.mean(0) * args.standardise).tolist(), "feature_scale": scale.tolist()}
    labels = np.ma.masked_invalid(class_numbers(train, encoder))
    mean, deviation = stored_scale(args) if args.data_path else (labels.mean(0).filled(0), labels.std(0).filled(1))
    mean, deviation = (np.broadcast_to(x, labels.shape[1]) for x in ((0, 1) if classes else (mean, deviation)))
    encoder |= {"mean": mean.tolist(), "deviation": np.where(deviation > 1e-12 * abs(mean), deviation, 1).tolist()}
    if not classes:
        return encoder | {"trivial": ((labels.mean(0).filled(0) - mean) / encoder["deviation"]).tolist()}
    counts = np.log([np.bincount(y.compressed().astype(int), minlength=len(classes[0])) + 0.5 for y in labels.T])
    return encoder | {"trivial": (counts[0] if len(classes[0]) > 2 else counts[:, 1] - counts[:, 0]).tolist()}


def class_numbers(source: Graphs, encoder: Encoder) -> np.ndarray:
    """(graphs, P) the labels of the training data's targets, found by name; classes as their numbers."""
    targets, own = ([*map(dialect.name_key, header["targets"])] for header in (encoder["header"], source.header))
    if len(set(targets)) < len(targets):  # names that differ only in case or punctuation must match exactly
        targets, own = encoder["header"]["targets"], source.header["targets"]
    labels = np.full((len(source), len(targets)), np.nan)
    for p, name in ((p, name) for p, name in enumerate(targets) if name in own):
        labels[:, p], names = source.labels[:, own.index(name)], source.header["classes"][own.index(name)]
        known = ~np.isnan(labels[:, p])
        if encoder["classes"] or names:
            found = [names[int(value)] if names else f"{value:.15g}" for value in labels[known, p]]
            numbers = {name: k for k, name in enumerate(encoder["classes"][p] if encoder["classes"] else ())}
            if strangers := set(found) - numbers.keys():
                raise InputError(f"{name} has the class {min(strangers)!r}, which the training data does not have")
            labels[known, p] = [numbers[name] for name in found]
    return labels


class Encoded:
    """Graphs as the network takes them. A kind of node unseen in training is -1, and of edge is the first kind."""

    def __init__(self, source: Graphs, encoder: Encoder, args: Namespace, spectra: Sequence[Any] = ()) -> None:
        header, self.args, self.channels = source.header, args, len(encoder["edge_kinds"])
        ours = (encoder["header"].get("features"), len(encoder["feature_mean"]))
        if len(source.nodes) and (header.get("features"), source.features.shape[1]) != ours:
            wanted = f"molecules with --features {ours[0]}" if ours[0] else f"plain graphs of {ours[1]} float features"
            raise InputError(f"the model takes {wanted}, but the file last read holds something else")
        require_memory_for(int(source.num_nodes.max(initial=0)), self.channels + 1, args)
        known = {name: k for k, name in enumerate(encoder["node_kinds"] or [""]) if name in encoder["seen"]}
        nodes = np.array([known.get(name, -1) for name in header["node_kinds"]], np.int64)[source.nodes]
        edges, kinds = source.edges.astype(np.int64), {name: k for k, name in enumerate(encoder["edge_kinds"])}
        edge_kinds = np.array([kinds.get(name, -1) for name in header["edge_kinds"]], np.int64)[edges[:, 2]]
        edges[:, 2], self.notes = edge_kinds.clip(0), list(source.rows["note"])
        for what, counts, found in (("edge", source.num_edges, edge_kinds), ("atom or node", source.num_nodes, nodes)):
            for g in np.unique(np.repeat(np.arange(len(source)), counts)[found < 0]):
                self.notes[g] = f"has a kind of {what} unseen in training"
        mean, scale = (np.array(encoder[name], np.float32) for name in ("feature_mean", "feature_scale"))
        features = (source.features.reshape(len(nodes), len(mean)) - mean) * scale
        features, labels = features.clip(-12, 12) if args.standardise else features, class_numbers(source, encoder)
        self.graphs = replace(source, nodes=nodes, edges=edges, features=features, labels=labels)
        self.targets = torch.tensor((labels - encoder["mean"]) / encoder["deviation"], dtype=torch.float32)
        self.per_node: dict[str, Tensor] = {"atoms": torch.from_numpy(nodes), "features": torch.from_numpy(features)}
        self.sizes = source.num_nodes  # the rows that the network computes for each graph
        if args.model in ("LanczosNet", "LanczosNetGeneral", "GPNN"):
            self.add_spectra(spectra)
        if "eigenvectors" in self.per_node and not (args.dropout or len(mean)):  # which would tell twins apart
            self.add_twins()

    def __len__(self) -> int:
        return len(self.graphs)

    def pieces(self, rows: np.ndarray, most: int = sys.maxsize) -> Iterator[np.ndarray]:
        """The rows by falling size, cut where padding them together would waste most of the work, or memory."""
        rows = rows[np.argsort(-self.graphs.num_nodes[rows], kind="stable")]
        while len(sizes := self.graphs.num_nodes[rows[:most]]) and (n := int(sizes[0])):
            count = min(max(1, MAX_CELLS // n**2), int((sizes > (n // 2 if n > 40 else 0)).sum()))
            yield rows[:count]
            rows = rows[count:]

    def adjacency(self, rows: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
        """(B, E, n, n) of 0 and 1; (B, n) which nodes are real; and those nodes' places in `per_node`."""
        sizes, (nodes, edges) = self.graphs.num_nodes[rows], self.graphs.places(rows)
        owner, (i, j, kind) = np.repeat(np.arange(len(rows)), self.graphs.num_edges[rows]), self.graphs.edges[edges].T
        matrices = np.zeros((len(rows), self.channels, sizes.max(), sizes.max()), np.float32)
        matrices[owner, kind, i, j] = matrices[owner, kind, j, i] = 1
        real = np.arange(sizes.max()) < sizes[:, None]
        return torch.from_numpy(matrices), torch.from_numpy(real), torch.from_numpy(nodes)

    def add_spectra(self, stored: Sequence[Any]) -> None:
        """Each graph's leading eigenpairs, or GPNN's partition by them. Graphs of one size are solved together."""
        args, sizes = self.args, self.graphs.num_nodes
        kept = min(args.num_partition if args.model == "GPNN" else args.num_eig_vec, max(1, sizes.max(initial=0)))
        self.eigenvalues, vectors = torch.zeros(len(self), kept), torch.zeros(sizes.sum(), kept)
        for rows in (rows for size in np.unique(sizes) for rows in self.pieces(np.flatnonzero(sizes == size), 512)):
            stop.check()
            adjacency, real, nodes = self.adjacency(rows)
            if stored and not args.whole_eigenspaces:
                values, own = (torch.tensor(np.array([stored[g][k][..., :kept] for g in rows])) for k in (0, 1))
            else:
                first_channel = normalised(adjacency.sum(1).double() + real.diag_embed())
                values, own = leading_eigenpairs(first_channel, kept, args.whole_eigenspaces)
            self.eigenvalues[rows, : values.shape[1]] = values.float()
            own = k_means(own, args.seed)[..., None] if args.model == "GPNN" else own
            vectors[nodes, : own.shape[2]] = own.flatten(0, 1).float()
        self.per_node |= {"partition": vectors[:, 0]} if args.model == "GPNN" else {"eigenvectors": vectors}

    def add_twins(self) -> None:
        """Number each graph's nodes so that twins share a number. Those are of one kind and have the same edges to the
        same neighbours, like the hydrogens of a carbon, so their states are equal in every layer."""
        g, vectors = self.graphs, self.per_node["eigenvectors"].numpy()
        own, owner = np.arange(len(g.nodes)), np.repeat(np.arange(len(g)), g.num_nodes)
        ends, kinds = g.edges[:, :2] + np.repeat(g.starts[0], g.num_edges)[:, None], g.edges[:, 2:]
        # A node's hash is its graph and kind, plus for each edge a power of the neighbour's random mark, modulo 2^64.
        marks = np.random.default_rng(0).integers(2**63, size=len(own)) | 1  # odd, so that no power is 0
        hashes = (owner << 32) + g.nodes
        np.add.at(hashes, ends, marks[ends[:, ::-1]] ** (2 * kinds + 1))
        _, firsts, group = np.unique(hashes, return_index=True, return_inverse=True)
        # Two twins' difference is an eigenvector of squared length 2. A cut through its eigenspace tells them apart.
        kept_whole = np.square(vectors - vectors[firsts[group]]).sum(1) > 2 - 1e-5
        leader = np.where(kept_whole, firsts[group], own)
        numbers, self.sizes = np.cumsum(leader == own), np.bincount(owner[leader == own], minlength=len(g))
        self.per_node["twin"] = torch.from_numpy(numbers[leader] - numbers[g.starts[0][owner]])

    def batch(self, rows: np.ndarray, draw: int = 0) -> Batch:
        """Every tensor has a row per graph, so DataParallel can split it. Random inputs follow from the seed, the
        graph and `draw`, which is 0 in evaluation."""
        adjacency, real, nodes = self.adjacency(rows)
        batch, n = {"adjacency": adjacency, "real": real}, real.shape[1]
        for name, values in self.per_node.items():
            values = values[nodes, :n] if name == "eigenvectors" else values[nodes]
            batch[name] = values.new_zeros(*real.shape, *values.shape[1:]).index_put_((real,), values)
        if "eigenvectors" in batch:
            batch["eigenvalues"] = self.eigenvalues[rows, :n]
        if self.args.model in ("AdaLanczosNet", "GraphSAGE"):
            drawn, sampling = [], self.args.model == "GraphSAGE"
            for padded, size in zip(adjacency.numpy(), self.graphs.num_nodes[rows], strict=True):
                own, count = padded[:, :size, :size], self.args.num_sample_neighbors
                random = np.random.default_rng([self.args.seed, draw, zlib.crc32(own.tobytes())])
                drawn.append(sample(own, random, count) if sampling else random.standard_normal(size, np.float32))
            name = "neighbours" if sampling else "start"
            batch[name] = nn.utils.rnn.pad_sequence([*map(torch.from_numpy, drawn)], batch_first=True)
        return batch


def require_memory_for(n: int, channels: int, args: Namespace) -> None:
    """A rough count of the n x n matrices that training on one graph holds at a time."""
    per_layer = 3 * channels * max(args.num_heads) if args.model == "GAT" else 0
    per_layer += channels + 2 * len(args.long_diffusion_dist) if "Lanczos" in args.model else 0
    size = 4 * n**2 * (6 * channels + args.num_layer * per_layer)
    device.require_memory(torch.device("cpu"), size, f"a graph of {n:,} nodes", "Leave out the largest graphs")


def leading_eigenpairs(operator: Tensor, kept: int, whole_spaces: bool) -> tuple[Tensor, Tensor]:
    """By falling |eigenvalue|. A cut between equal ones leaves a part of their space that depends on the order of the
    atoms, so `whole_spaces` drops that part too."""
    values, vectors = torch.linalg.eigh(operator)
    sizes, order = values.abs().sort(dim=1, descending=True, stable=True)
    values, vectors = values.gather(1, order), vectors.gather(2, order[:, None].expand_as(vectors))
    if whole_spaces and values.shape[1] > kept:
        vectors = vectors * (sizes > sizes[:, kept, None] + 1e-6)[:, None]
    return values[:, :kept], vectors[..., :kept]


def k_means(points: Tensor, seed: int) -> Tensor:
    """(B, n, k) -> (B, n) numbers of k parts. Each further centre starts as far as can be from the others."""
    centres, (_, n, parts) = points[:, [seed % points.shape[1]]], points.shape
    while centres.shape[1] < parts:
        farthest = torch.cdist(points, centres).amin(2).argmax(1)
        centres = torch.cat([centres, points.take_along_dim(farthest[:, None, None], 1)], 1)
    for _ in range(10):
        members = F.one_hot(torch.cdist(points, centres).argmin(2), parts).to(points).mT
        centres = row_normalised(members) @ points
    return members.argmax(1) if n > parts else torch.arange(n).expand(len(points), -1)


def sample(adjacency: np.ndarray, random: np.random.Generator, count: int) -> np.ndarray:
    """(E, n, n) -> (n, count, C) neighbours or the node itself, without replacement where there are enough."""
    linked = np.concatenate([adjacency.sum(0)[None], adjacency]) + np.eye(adjacency.shape[1]) > 0
    shuffled, degrees = (random.random(linked.shape) - linked).argsort(2), linked.sum(2, keepdims=True)
    picks = np.where(degrees >= count, np.arange(count), random.random((*linked.shape[:2], count)) * degrees)
    return np.take_along_axis(shuffled, picks.astype(int), 2).transpose(1, 2, 0)


@dataclass
class Data:
    encoder: Encoder
    parts: dict[str, Encoded]  # training, and if there are any, validation and test


def usable(source: Graphs, path: str, like: Mapping[str, Any] | None) -> Graphs:
    if like and {*map(dialect.name_key, like["targets"])}.isdisjoint(map(dialect.name_key, source.header["targets"])):
        raise InputError(f"{path} has none of the training data's targets: {', '.join(like['targets'][:8])}")
    graphs.report_unusable(source, path, "skipped")
    if not source.header["targets"] or np.isnan(source.labels[source.num_nodes > 0]).all():
        raise InputError(f"{path} has no graph with a label. Check --target; --predict takes files without labels")
    if (unlabelled := np.isnan(source.labels).all(1) & (source.num_nodes > 0)).any():
        log.warn(f"{path}: skipped {unlabelled.sum():,} graphs without a label")
    return source[(source.num_nodes > 0) & ~unlabelled]


def with_targets(source: Graphs, args: Namespace) -> Graphs:
    """--target also chooses among those of a prepared file."""
    if args.target in (None, "all") or not args.train_data.endswith(".npz"):
        return source
    chosen = graphs.find_targets(source.header["targets"], args.target, args.train_data)
    header = source.header | {key: [source.header[key][p] for p in chosen] for key in ("targets", "classes")}
    return replace(source, header=header, labels=source.labels[:, chosen])


def load_data(args: Namespace, cache: Path | None, inherited: Mapping[str, Any]) -> Data:
    parts, spectra = dict[str, Graphs](), dict[str, Any]()
    paths = args.train_data, args.valid_data, args.test_data
    for part, split, path in zip(("training", "validation", "test"), ("train", "dev", "test"), paths, strict=True):
        if path:
            like = parts["training"].header if parts else None
            source = read_graphs(path, args, like, cache and cache / f"{part}.npz")
            parts[part] = usable(source if like else with_targets(source, args), path, like)
        elif args.data_path and (found := read_preprocessed(args, split)):
            parts[part], spectra[part] = found
        elif not parts:
            raise InputError(f"{args.data_path} has no files named like QM8_preprocess_train_0000000.p")
    train, classes = parts["training"], choose_classes(parts["training"], args)
    if "features" in args.typed and args.features != train.header.get("features"):
        log.warn("--features does nothing here: it applies only when molecules are converted")
    args.standardise |= train.header.get("features") == "rich"  # which include a weight and a charge
    if args.split == "scaffold" and "features" not in train.header:
        raise InputError("--split scaffold is for molecules")
    splitting = args.valid_fraction and "validation" not in parts
    if splitting and (held := graphs.held_out(train, args.split, args.valid_fraction, args.split_seed)).any():
        parts, spectra = parts | {"training": train[~held], "validation": train[held]}, {}
    size_to_data(args, parts["training"], inherited)
    encoder = fit_encoder(parts["training"], classes, args)
    check_declared_widths(args, encoder)
    log.info(f"graphs: {log.fields({part: len(source) for part, source in parts.items()})}")
    kinds = f" into {', '.join(classes[0][:20])}" if classes else ""
    log.info(f"{'classifying' if classes else 'regression on'} {', '.join(train.header['targets'])}{kinds}")
    return Data(encoder, {part: Encoded(own, encoder, args, spectra.get(part, ())) for part, own in parts.items()})


def check_declared_widths(args: Namespace, encoder: Encoder) -> None:
    lists = {"output_dim graph_emb_dim": "mean", "node_emb_dim": "feature_mean"}
    for names, key in (lists | {"num_bond_type num_edge_type": "edge_kinds"}).items():
        if wrong := [name for name in names.split() if getattr(args, name) not in (None, len(encoder[key]))]:
            raise InputError(f"{wrong[0]} is {getattr(args, wrong[0])}, but the data has {len(encoder[key])}")


def use_demo_data(args: Namespace, place: Path) -> None:
    """Random trees with a few more edges. The label counts the edges between N and O, which takes messages to see."""
    random, made = np.random.default_rng(0), []
    for number in range(1000):
        nodes = random.choice(["C", "N", "O"], size := int(random.integers(5, 14))).tolist()
        pairs = {(int(random.integers(j)), j) for j in [*range(1, size), size - 1, size - 2]}
        label = 10 * sum({nodes[i], nodes[j]} == {"N", "O"} for i, j in pairs) / size + random.normal(0, 0.1)
        made.append(Graph({"id": str(number)}, [label], nodes, [(i, j, "edge") for i, j in pairs]))
    args.train_data, args.test_data = str(place / "demo_train.npz"), str(place / "demo_test.npz")
    for path, chosen in ((args.train_data, made[:800]), (args.test_data, made[800:])):
        graphs.save(Path(path), Graphs.of(chosen, {"targets": ["contacts"], "classes": [None]}))


# ---------------------------------------------------------------------------------------------------------- model
# An operator's padded rows and columns are 0 and the readout is masked, so padding never reaches a prediction.

EPSILON = torch.finfo(torch.float32).eps


def normalised(m: Tensor) -> Tensor:
    """D^-1/2 M D^-1/2, with D the row sums. A row of zeros stays so."""
    sums = m.sum(-1)
    scale = sums.where(sums > 0, 1).rsqrt()
    return m * scale[..., None] * scale[..., None, :]


def row_normalised(m: Tensor) -> Tensor:
    return m / m.sum(-1, keepdim=True).clamp(min=EPSILON)


def channels(adjacency: Tensor, real: Tensor) -> Tensor:
    """(B, E, n, n) -> (B, C, n, n): all kinds of edge summed, and then each kind, with self-loops and normalised."""
    return normalised(torch.cat([adjacency.sum(1, keepdim=True), adjacency], 1) + real[:, None].diag_embed())


def merge_twins(batch: Batch) -> Batch:
    """The same graphs with one row for each group of twins. `counts` has their sizes, and `adjacency` then says how
    many neighbours a node has in each group, so it is no longer symmetric."""
    members = (F.one_hot(batch["twin"]) * batch["real"][..., None]).float()  # (B, n, groups)
    first, counts = members.argmax(1), members.sum(1)
    edges = members.mT[:, None] @ batch["adjacency"] @ members[:, None]
    return batch | {
        "counts": counts,
        "real": counts > 0,
        "atoms": batch["atoms"].gather(1, first),
        "features": batch["features"].take_along_dim(first[..., None], 1),
        "adjacency": edges / counts.clamp(min=1)[:, None, :, None],
        "eigenvectors": row_normalised(members.mT) @ batch["eigenvectors"],
    }


def powers(m: Tensor, exponents: Sequence[int]) -> list[Tensor]:
    return [torch.linalg.matrix_power(m, exponent) for exponent in sorted(exponents)]


def mlp(*widths: int) -> nn.Sequential:
    return nn.Sequential(*[part for a, b in pairwise(widths) for part in (nn.Linear(a, b), nn.ReLU())][:-1])


class GraphNet(nn.Module):
    """What all networks share: inputs, readout and initialisation, under upstream's parameter names. `s` holds the
    flags, and `kinds`, `features`, `channels` and `outputs` of the data. A network adds `build` and `propagate`."""

    EMBEDDING, HEAD = "embedding", "output_func.0"

    def __init__(self, s: Namespace) -> None:
        super().__init__()
        self.s = s
        if s.kinds:
            self.add_module(self.EMBEDDING, nn.Embedding(s.kinds, s.input_dim))
        self.add_readout(self.build(s.input_dim * bool(s.kinds) + s.features))
        for name, parameter in self.named_parameters():
            if not name.startswith(("msg_func", "edge_func", "norms")) and "embedding" not in name:
                (nn.init.xavier_uniform_ if parameter.dim() > 1 else nn.init.zeros_)(parameter)

    def build(self, inputs: int) -> int:
        """Make the layers, and return the width of their output."""
        raise NotImplementedError

    def propagate(self, h: Tensor, batch: Batch) -> Tensor:
        """(B, n, inputs) -> (B, n, width)."""
        raise NotImplementedError

    def add_readout(self, width: int) -> None:
        if self.s.readout == "pooled":
            self.pooled = mlp(2 * width, 2 * max(width, 64), self.s.outputs)
        else:
            self.att_func: nn.Module = mlp(width, 1)
            parent, index = self.HEAD.split(".")
            self.add_module(parent, getattr(self, parent, nn.Module()))
            self.get_submodule(parent).add_module(index, nn.Linear(width, self.s.outputs))

    def read_out(self, h: Tensor, counts: Tensor) -> Tensor:
        """(B, n, width), and (B, n, 1) how many nodes each row stands for -> (B, outputs)."""
        if self.s.readout == "pooled":
            sized = (h * counts).sum(1) / (10 * counts.sum(1)).sqrt()  # between a mean, which loses the size, and a sum
            return self.pooled(torch.cat([sized, h.masked_fill(counts == 0, -1e4).amax(1)], 1))
        return (self.att_func(h).sigmoid() * counts * self.get_submodule(self.HEAD)(h)).sum(1) / counts.sum(1)

    def forward(self, batch: Batch) -> Tensor:
        batch = merge_twins(batch) if "twin" in batch else batch | {"counts": batch["real"].float()}
        x, atoms = batch["features"], batch["atoms"]
        if self.s.kinds:  # an unseen kind, -1, has a vector of zeros
            x = torch.cat([self.get_submodule(self.EMBEDDING)(atoms.clamp(min=0)) * (atoms >= 0)[..., None], x], 2)
        batch["L"] = channels(batch["adjacency"], batch["real"])
        return self.read_out(self.propagate(x, batch), batch["counts"][..., None])

    def per_layer(self, numbers: list[int]) -> list[int]:
        return (numbers * self.s.num_layer)[: self.s.num_layer]

    def drop(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.s.dropout, self.training)


class GCN(GraphNet):
    """The first skeleton: a layer joins its m messages and applies one linear map. A message is an operator times H,
    so a network is its list of operators, and one product applies them all."""

    def count_messages(self) -> int:
        return self.s.channels

    def operators(self, x: Tensor, batch: Batch) -> list[Tensor]:
        """Each (B, n, n), and the same in every layer."""
        return [*batch["L"].unbind(1)]

    def messages(self, t: int, h: Tensor, operators: Tensor, batch: Batch) -> Tensor:
        """(B, n, d), (B, n, m, n) -> (B, n, m d)."""
        return apply_operators(operators, h)

    def layer(self, t: int, h: Tensor, operators: Tensor, batch: Batch) -> Tensor:
        return self.filter[str(t)](self.messages(t, h, operators, batch))

    def widths(self) -> list[int]:
        return self.per_layer(self.s.hidden_dim)

    def build(self, inputs: int) -> int:
        self.HEAD, widths = f"filter.{self.s.num_layer}", self.widths()
        if self.s.residual and len(set(widths)) > 1:
            raise InputError("--residual needs layers of one width; give one --hidden_dim, or --residual false")
        self.inputs = widths if self.s.residual else [inputs, *widths[:-1]]
        shapes = enumerate(zip(self.inputs, widths, strict=True))
        self.filter = nn.ModuleDict({str(t): nn.Linear(self.count_messages() * a, b) for t, (a, b) in shapes})
        if self.s.residual:
            self.input_func, self.mixers = mlp(inputs, widths[0]), nn.ModuleList(nn.Linear(d, d) for d in widths)
            self.norms = nn.ModuleList(nn.LayerNorm(widths[0]) for _ in range(len(widths) + 1))
        return widths[-1]

    def propagate(self, h: Tensor, batch: Batch) -> Tensor:
        operators, residual = torch.stack(self.operators(h, batch), 2), self.s.residual
        h = self.input_func(h) if residual else h
        for t in range(len(self.inputs)):
            update = self.drop(self.activation(self.layer(t, self.norms[t](h) if residual else h, operators, batch)))
            h = h + self.mixers[t](update) if residual else update
        return self.norms[-1](h) if residual else h

    def activation(self, h: Tensor) -> Tensor:
        return h.relu()


def apply_operators(operators: Tensor, h: Tensor) -> Tensor:
    """(B, n, m, k), (B, k, d) -> (B, n, m d)."""
    return torch.bmm(operators.flatten(1, 2), h).view(*operators.shape[:2], -1)


class GCNFP(GCN):
    def operators(self, x: Tensor, batch: Batch) -> list[Tensor]:
        return [*batch["L"].sign().unbind(1)]


class ChebyNet(GCN):
    def count_messages(self) -> int:
        return self.s.channels + self.s.polynomial_order

    def operators(self, x: Tensor, batch: Batch) -> list[Tensor]:
        terms = [batch["real"].diag_embed().to(x), -normalised(batch["adjacency"].sum(1))]
        while len(terms) <= self.s.polynomial_order:
            terms.append(2 * terms[1] @ terms[-1] - terms[-2])
        return [*batch["L"][:, 1:].unbind(1), *terms[1:], terms[0]]


class DCNN(GCN):
    def count_messages(self) -> int:
        return self.s.channels + len(self.s.diffusion_dist)

    def operators(self, x: Tensor, batch: Batch) -> list[Tensor]:
        walk = row_normalised(batch["adjacency"].sum(1))
        return [walk, *batch["L"][:, 1:].unbind(1), *powers(walk, self.s.diffusion_dist)]


class GraphSAGE(GCN):
    def widths(self) -> list[int]:
        return super().widths()[:-1]  # upstream never runs its last layer

    def build(self, inputs: int) -> int:
        width = super().build(inputs)
        self.agg_func = nn.ModuleList(nn.LSTMCell(d, d) for d in self.inputs if self.s.agg_func == "LSTM")
        return width

    def operators(self, x: Tensor, batch: Batch) -> list[Tensor]:
        """The mean of a sample is an operator too: how often each node was drawn."""
        drawn = batch["neighbours"].permute(0, 3, 1, 2)
        return [*torch.zeros_like(batch["L"]).scatter_(3, drawn, 1 / drawn.shape[3], reduce="add").unbind(1)]

    def messages(self, t: int, h: Tensor, operators: Tensor, batch: Batch) -> Tensor:
        if self.s.agg_func == "Mean":
            return apply_operators(operators, h)
        size, n, width = h.shape
        places = (batch["neighbours"] + n * torch.arange(size, device=h.device).view(-1, 1, 1, 1)).movedim(2, 0)
        drawn, state = h.flatten(0, 1).index_select(0, places.flatten()).view(len(places), -1, width), None
        if self.s.agg_func == "Max":
            return drawn.amax(0).view(size, n, -1)
        for rows in drawn:
            state = self.agg_func[t](rows, state)
        return state[0].view(size, n, -1)  # type: ignore[index]

    def activation(self, h: Tensor) -> Tensor:
        return (h := h.relu()) / (h.norm(dim=2, keepdim=True) + EPSILON)


class RareChannels:
    """The channel of a kind of edge that few nodes have is the identity at all the others. So such channels can share
    one message, H itself under the sum of their weights, with a correction at those few nodes."""

    FEWEST = 3  # fewer would not repay the corrections

    def __init__(self, every: Tensor, real: Tensor) -> None:
        identity, n, self.channels = real.diag_embed().to(every), real.shape[1], every.shape[1]
        touched = (every != identity[:, None]).transpose(0, 1)  # (C, B, n, n)
        counts = touched.any(3).sum((1, 2))
        rare = (counts < 0.7 * real.sum()).nonzero()[:, 0].tolist() if every.is_cpu else []
        self.rare = rare if len(rare) >= self.FEWEST else []
        self.operators = [m for c, m in enumerate(every.unbind(1)) if c not in self.rare] + [identity] * bool(self.rare)
        if self.rare:
            k, b, i, j = touched[self.rare].nonzero().T
            self.values = every[b, torch.tensor(self.rare)[k], i, j] - identity[b, i, j]
            rows, sizes = (k * real.numel() + b * n + i).unique_consecutive(return_counts=True)
            self.nodes, self.starts, self.senders = rows % real.numel(), sizes.cumsum(0) - sizes, b * n + j
            self.counts = counts[self.rare].tolist()

    def linear(self, layer: Any, joined: Tensor, h: Tensor) -> Tensor:
        """What `layer` would make of all messages, given those of `operators`, which come last."""
        if not self.rare:
            return layer(joined)
        width = h.shape[2]
        before, *own = layer.weight.split([layer.in_features - self.channels * width] + [width] * self.channels, 1)
        rare, common = [own[c] for c in self.rare], [w for c, w in enumerate(own) if c not in self.rare]
        y = F.linear(joined, torch.cat([before, *common, sum(rare[1:], rare[0])], 1), layer.bias)
        sums = F.embedding_bag(self.senders, h.flatten(0, 1), self.starts, mode="sum", per_sample_weights=self.values)
        corrections = torch.cat([F.linear(part, w) for part, w in zip(sums.split(self.counts), rare, strict=True)])
        return y.flatten(0, 1).index_add(0, self.nodes, corrections).view_as(y)


class LanczosNet(GCN):
    """Adds R long-range operators V diag(u) V^T, where each layer has its own map from eigenvalues' powers to u."""

    def count_messages(self) -> int:
        return self.s.channels + len(self.s.short_diffusion_dist) + len(self.s.long_diffusion_dist)

    def filter_shape(self) -> tuple[int, int]:
        return len(self.s.long_diffusion_dist), self.s.spectral_filter_width or 128

    def build(self, inputs: int) -> int:
        width, (size, hidden) = super().build(inputs), self.filter_shape()
        learnt = size and self.s.spectral_filter_kind == "MLP"
        filters = (mlp(size, *[hidden] * 3, size) if learnt else nn.Identity() for _ in self.inputs)
        self.spectral_filter = nn.ModuleList(filters)
        return width

    def operators(self, x: Tensor, batch: Batch) -> list[Tensor]:
        if self.s.long_diffusion_dist:
            self.add_spectrum(x, batch)
        batch["rare"], first = RareChannels(batch["L"], batch["real"]), batch["L"][:, 0]
        return [*powers(first, self.s.short_diffusion_dist), *batch["rare"].operators]

    def layer(self, t: int, h: Tensor, operators: Tensor, batch: Batch) -> Tensor:
        return batch["rare"].linear(self.filter[str(t)], self.messages(t, h, operators, batch), h)

    def add_spectrum(self, x: Tensor, batch: Batch) -> None:
        """A batch repeats many eigenvalues, so each is filtered once."""
        distinct, batch["which"] = batch["eigenvalues"].unique(return_inverse=True)
        batch["powers"] = distinct[:, None] ** x.new_tensor(self.s.long_diffusion_dist)

    def long_range(self, t: int, batch: Batch) -> Tensor:
        """(B, n, R, n)."""
        v, u = batch["eigenvectors"], F.embedding(batch["which"], self.spectral_filter[t](batch["powers"]))  # (B, K, R)
        senders = (v * batch["counts"][..., None]).mT
        return apply_operators(v[:, :, None] * u.mT[:, None], senders).unflatten(2, (-1, v.shape[1]))

    def messages(self, t: int, h: Tensor, operators: Tensor, batch: Batch) -> Tensor:
        if self.s.long_diffusion_dist:
            short, rest = operators.tensor_split([len(self.s.short_diffusion_dist)], 2)
            operators = torch.cat([short, self.long_range(t, batch), rest], 2)
        return apply_operators(operators, h)


class AdaLanczosNet(LanczosNet):
    """Learns the graph's weights from the node vectors, and filters the result of K Lanczos steps on them."""

    def __init__(self, s: Namespace) -> None:
        super().__init__(Namespace(**vars(s) | {"input_dim": s.kinds}))

    def filter_shape(self) -> tuple[int, int]:
        return self.s.num_eig_vec**2 * len(self.s.long_diffusion_dist), self.s.spectral_filter_width or 4096

    def add_spectrum(self, x: Tensor, batch: Batch) -> None:
        """In float64: the iteration ends on a threshold, which rounding errors must not decide."""
        x, pairs = x.double(), batch["real"][:, None] & batch["real"][..., None]
        squares = x.square().sum(2)
        distance = (squares[:, None] + squares[..., None] - 2 * x @ x.mT) * pairs
        bandwidth = (distance.sum((1, 2)) / pairs.sum((1, 2))).clamp(min=1e-6)[:, None, None]
        weights = normalised((-distance / bandwidth).exp() * batch["L"][:, 0].sign())
        start, sizes = batch["start"].double(), batch["real"].sum(1)
        j, q = lanczos(weights, start, sizes, self.s.num_eig_vec, self.s.use_reorthogonalization)
        batch["powers"], batch["Q"] = torch.stack(powers(j, self.s.long_diffusion_dist), 2).float(), q.float()

    def long_range(self, t: int, batch: Batch) -> Tensor:
        q, y = batch["Q"], batch["powers"]  # (B, n, K), (B, K, R, K)
        if self.s.spectral_filter_kind == "MLP":  # upstream reads the output in another order than the input
            y = self.spectral_filter[t](y.flatten(1)).view(len(q), q.shape[2], q.shape[2], -1).mT
            y = (y + y.transpose(1, 3)) / 2
        return torch.einsum("bik,bkrl,bjl->birj", q, y, q)


def lanczos(operator: Tensor, start: Tensor, sizes: Tensor, steps: int, reorthogonalise: bool) -> tuple[Tensor, Tensor]:
    """The tridiagonal J (B, K, K) and the basis Q (B, n, K), both 0 from where a graph's iteration has ended."""
    basis, alphas, betas = [F.normalize(start)[..., None]], [], list[Tensor]()
    for j in range(min(steps, start.shape[1])):
        z = operator @ basis[j]
        alphas.append(basis[j].mT @ z)
        z = z - alphas[j] * basis[j] - (betas[j - 1] * basis[j - 1] if j else 0)
        for _ in range(2 if reorthogonalise and j else 0):
            earlier = torch.cat(basis[:j], 2)
            z = z - earlier @ (earlier.mT @ z)
        beta = z.norm(dim=1, keepdim=True)
        goes_on = (beta >= 1e-4) & (j + 1 < sizes[:, None, None])
        betas.append(beta * goes_on)
        basis.append(z / (beta + EPSILON) * goes_on)
    beside, missing = torch.cat(betas, 2)[:, 0, :-1].diag_embed(1), steps - len(alphas)
    tridiagonal = torch.cat(alphas, 2)[:, 0].diag_embed() + beside + beside.mT
    return F.pad(tridiagonal, (0, missing, 0, missing)), F.pad(torch.cat(basis[:-1], 2), (0, missing))


class RecurrentNet(GraphNet):
    """The second skeleton: in every round one recurrent cell updates each node from the messages of all channels."""

    def build(self, inputs: int) -> int:
        self.width = self.s.hidden_dim[0]
        self.input_func, self.update_func = mlp(inputs, self.width), self.cell(self.s.channels * self.width)
        self.build_messages(self.width)
        return self.width

    def cell(self, inputs: int) -> nn.Module:
        simple = self.s.update_func == "RNN" and not isinstance(self, MPNN)
        return nn.RNNCell(inputs, self.width, nonlinearity="relu") if simple else nn.GRUCell(inputs, self.width)

    def build_messages(self, d: int) -> None:
        raise NotImplementedError

    def messages(self, h: Tensor, batch: Batch) -> Tensor:
        """(B, n, d) -> (B, C, n, d)."""
        raise NotImplementedError

    def aggregator(self, m: Tensor) -> Tensor:
        return m / (m.sum(-1, keepdim=True) + EPSILON) if self.s.aggregate_type == "avg" else m

    def before_round(self, h: Tensor, batch: Batch) -> Tensor:
        return h

    def propagate(self, h: Tensor, batch: Batch) -> Tensor:
        h, batch["A"] = self.input_func(h), self.aggregator(batch["L"].sign())
        for _ in range(self.s.num_prop):
            h = self.before_round(h, batch)
            h = self.drop(update(self.update_func, self.messages(h, batch).transpose(1, 2).flatten(2), h))
        return h


def update(cell: nn.Module, messages: Tensor, h: Tensor) -> Tensor:
    return cell(messages.flatten(0, 1), h.flatten(0, 1)).view_as(h)


class GGNN(RecurrentNet):
    def build_messages(self, d: int) -> None:
        self.msg_func = nn.ModuleList(mlp(d, 128, d) for _ in range(self.s.channels))

    def messages(self, h: Tensor, batch: Batch) -> Tensor:
        return batch["A"] @ torch.stack([message(h) for message in self.msg_func], 1)


class GPNN(GGNN):
    """Before each round, also propagates within the parts of a partition, and across its cuts."""

    def build_messages(self, d: int) -> None:
        super().build_messages(d)
        self.update_func_partition, self.state_func = self.cell(d), mlp(3 * d, 512, d)

    def before_round(self, h: Tensor, batch: Batch) -> Tensor:
        if "partitioned" not in batch:
            inside = batch["partition"][:, None] == batch["partition"][..., None]
            linked, loops = batch["adjacency"].amax(1), batch["real"].diag_embed()
            batch["partitioned"] = [self.aggregator(normalised(linked * kept + loops)) for kept in (inside, ~inside)]
        states = [h]
        for operator, steps in zip(batch["partitioned"], (self.s.num_prop_cluster, self.s.num_prop_cut), strict=True):
            state = h
            for _ in range(steps):
                state = update(self.update_func_partition, operator @ self.msg_func[0](state), state)
            states.append(state)
        return self.state_func(torch.cat(states, 2))


class MPNN(RecurrentNet):
    EMBEDDING = "node_embedding"

    def build_messages(self, d: int) -> None:
        if self.s.msg_func == "MLP":
            self.edge_func: Any = nn.ModuleList(mlp(2 * d, 64, d) for _ in range(self.s.channels))
        else:
            self.edge_embedding = nn.Embedding(self.s.channels, d * d)

    def messages(self, h: Tensor, batch: Batch) -> Tensor:
        a, (_, n, d) = batch["A"], h.shape
        if self.s.msg_func != "MLP":
            return a @ h[:, None] @ self.edge_embedding.weight.view(-1, d, d)
        # Of the MLP on [sender, receiver] only the ReLU needs doing per edge; both linear layers are done per node.
        senders = torch.stack([F.linear(h, f[0].weight[:, :d], f[0].bias) for f in self.edge_func], 1).flatten(0, 2)
        receivers = torch.stack([F.linear(h, f[0].weight[:, d:]) for f in self.edge_func], 1).flatten(0, 2)
        to, sender = a.flatten(0, 2).nonzero().T
        hidden = (receivers.index_select(0, to) + senders.index_select(0, to - to % n + sender)).relu_()
        weighted = hidden * a.flatten(0, 2)[to, sender, None]
        summed = weighted.new_zeros(receivers.shape).index_add_(0, to, weighted).view(*a.shape[:3], -1).unbind(1)
        outputs = torch.stack([F.linear(x, f[2].weight) for x, f in zip(summed, self.edge_func, strict=True)], 1)
        return outputs + a.sum(3, keepdim=True) * torch.stack([f[2].bias for f in self.edge_func])[:, None]

    def add_readout(self, width: int) -> None:
        self.att_func, self.output_func = Set2Set(width, self.s.num_step_set2vec), mlp(2 * width, self.s.outputs)

    def read_out(self, h: Tensor, counts: Tensor) -> Tensor:
        return self.output_func(self.att_func(h, counts > 0))


class Set2Set(nn.Module):
    def __init__(self, d: int, steps: int) -> None:
        super().__init__()
        self.W_1, self.W_2, self.steps = nn.Parameter(torch.empty(d, d)), nn.Parameter(torch.empty(d, 1)), steps
        self.LSTM = nn.ModuleDict({f"{name}_gate": mlp(2 * d, d) for name in ("forget", "input", "output", "memory")})

    def forward(self, h: Tensor, real: Tensor) -> Tensor:
        u, memory = h.new_zeros(len(h), 2 * h.shape[2]), h.new_zeros(())
        for _ in range(self.steps):
            forget, admit, show, new = (gate(u) for gate in self.LSTM.values())
            memory = forget.sigmoid() * memory + admit.sigmoid() * new.tanh()
            query = show.sigmoid() * memory.tanh()
            scores = ((query @ self.W_1)[:, None] + h).tanh() @ self.W_2
            u = torch.cat([query, (scores.masked_fill(~real, -math.inf).softmax(1) * h).sum(1)], 1)
        return u


class GAT(GraphNet):
    """The third skeleton: attention over the neighbours. Each head has parameters of its own, as upstream names
    them, but the H heads of all channels are computed together."""

    def build(self, inputs: int) -> int:
        def per_head(*shape: Any) -> nn.ModuleList:
            return nn.ModuleList(nn.ModuleList(nn.Linear(*shape) for _ in range(heads)) for _ in range(self.s.channels))

        self.heads = self.per_layer(self.s.num_heads)
        self.filter, self.att_net_1, self.att_net_2 = (nn.ModuleList() for _ in range(3))
        for t, (heads, width) in enumerate(zip(self.heads, self.per_layer(self.s.hidden_dim), strict=True)):
            self.filter.append(per_head(inputs, width, False))
            self.att_net_1.append(per_head(width, 1))
            self.att_net_2.append(per_head(width, 1))
            for name in self.names("bias_{k}_{c}_{t}", t):
                self.register_parameter(name, nn.Parameter(torch.zeros(width)))
            inputs = self.s.channels * heads * width
        return width

    def names(self, pattern: str, t: int) -> list[str]:
        return [pattern.format(t=t, c=c, k=k) for c in range(self.s.channels) for k in range(self.heads[t])]

    def stacked(self, pattern: str, t: int) -> Tensor:
        return torch.stack(attrgetter(*self.names(pattern, t))(self))

    def propagate(self, h: Tensor, batch: Batch) -> Tensor:
        apart = (batch["L"] == 0)[:, :, None]  # (B, C, 1, n, n)
        for t in range(len(self.heads)):
            weights = self.stacked("filter.{t}.{c}.{k}.weight", t)  # (H, width, d)
            if self.training and self.s.dropout:  # each head drops other inputs
                z = self.drop(h[:, None].expand(-1, len(weights), -1, -1)) @ weights.mT
            else:
                z = F.linear(h, weights.flatten(0, 1)).unflatten(2, (len(weights), -1)).transpose(1, 2).contiguous()
            own, other = (
                (z * self.stacked(f"{net}.weight", t)).sum(3) + self.stacked(f"{net}.bias", t)
                for net in ("att_net_1.{t}.{c}.{k}", "att_net_2.{t}.{c}.{k}")
            )
            scores = F.leaky_relu(own[..., None] + other[:, :, None], 0.2).unflatten(1, (self.s.channels, -1))
            attention = scores.masked_fill(apart, -1e9).softmax(4).flatten(1, 2)  # (B, H, n, n)
            z = self.drop(attention) @ self.drop(z) + self.stacked("bias_{k}_{c}_{t}", t)[:, None]
            h = F.elu(z).transpose(1, 2).flatten(2) if t + 1 < len(self.heads) else z.mean(1)
        return h


NETWORKS = LanczosNet, AdaLanczosNet, GCN, GCNFP, ChebyNet, DCNN, GraphSAGE, GAT, GGNN, GPNN, MPNN
MODELS: dict[str, type[GraphNet]] = {"LanczosNetGeneral": LanczosNet} | {net.__name__: net for net in NETWORKS}


def build_model(settings: Mapping[str, Any], encoder: Encoder) -> GraphNet:
    sizes = {"kinds": len(encoder["node_kinds"]), "features": len(encoder["feature_mean"])}
    sizes |= {"channels": len(encoder["edge_kinds"]) + 1, "outputs": len(encoder["trivial"])}
    return MODELS[settings["model"]](Namespace(**{**settings, **sizes}))


def copy_weights(model: GraphNet, encoder: Encoder, source: Mapping[str, Any]) -> None:
    """Kinds of node are matched by name. Upstream's GraphSAGE has a layer that it never runs."""
    before, s = source.get("encoders", encoder), model.s
    ids = {f"{model.EMBEDDING}.weight": (encoder["node_kinds"], before["node_kinds"])}
    unused = tuple(f"{name}.{s.num_layer - 1}." for name in ("filter", "agg_func") if s.model == "GraphSAGE")
    if before["edge_kinds"] != encoder["edge_kinds"]:
        raise InputError(f"those weights are for other kinds of edge: {', '.join(before['edge_kinds'])}")
    checkpoint.copy_weights(model, source["model"], ids, unused)


def refuse_unrepaired(saved: Mapping[str, Any], args: Namespace) -> None:
    if saved and "encoders" not in saved and args.model in ("GAT", "AdaLanczosNet"):
        problem = f"upstream's {args.model} has a fault that is repaired here, so its weights would predict wrongly"
        raise InputError(f"{problem}. Train on from them with --init_from")


# ----------------------------------------------------------------------------------------------------- evaluation


@torch.no_grad()
def outputs_of(model: GraphNet, data: Encoded) -> Tensor:
    """(graphs, outputs), NaN for a graph without nodes."""
    outputs, where = torch.full((len(data), model.s.outputs), math.nan), next(model.parameters()).device
    for rows in log.counted([*data.pieces(np.arange(len(data)), data.args.test_batch_size)], "scoring"):
        outputs[rows] = model.eval()({name: tensor.to(where) for name, tensor in data.batch(rows).items()}).cpu()
    return outputs


def decode(outputs: Tensor, encoder: Encoder) -> np.ndarray:
    """(graphs, P) values in the labels' units, or (graphs, P, classes) probabilities."""
    if not encoder["classes"]:
        return outputs.double().numpy() * encoder["deviation"] + encoder["mean"]
    binary = len(encoder["classes"][0]) == 2
    return (F.pad(outputs[..., None], (1, 0)) if binary else outputs[:, None]).double().softmax(2).numpy()


def score_target(predicted: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    if predicted.ndim == 1:
        return {"mae": abs(predicted - labels).mean(), "mse": np.square(predicted - labels).mean()}
    chances = predicted[np.arange(len(labels)), labels.astype(int)]
    scores = {"accuracy": (predicted.argmax(1) == labels).mean(), "logloss": -np.log(chances.clip(1e-15)).mean()}
    others, hits = np.sort(predicted[labels == 0, 1]), predicted[labels == 1, 1]
    if predicted.shape[1] == 2 and len(others) and len(hits):  # ties count half
        scores["auc"] = np.mean([np.searchsorted(others, hits, side) for side in ("left", "right")]) / len(others)
    return scores


def score(outputs: Tensor, data: Encoded, encoder: Encoder) -> tuple[dict[str, float], dict[str, dict[str, Any]]]:
    """Over all labels that are there, and by target. The overall AUC is the mean of the targets'."""
    predicted, labels, by_target = decode(outputs, encoder), data.graphs.labels, {}
    known = ~np.isnan(labels) & (data.graphs.num_nodes > 0)[:, None]
    for p in np.flatnonzero(known.any(0)):
        scores = score_target(predicted[known[:, p], p], labels[known[:, p], p])
        by_target[encoder["header"]["targets"][p]] = {"labels": int(known[:, p].sum()), **scores}
    overall = score_target(predicted[known], labels[known]) if known.any() else {}
    if overall.pop("auc", None) is not None and (aucs := [s["auc"] for s in by_target.values() if "auc" in s]):
        overall["auc"] = sum(aucs) / len(aucs)
    for scores in (scores for scores in (overall, *by_target.values()) if "mse" in scores):
        scores["rmse"] = scores["mse"] ** 0.5
    return {name: float(value) for name, value in overall.items()}, by_target


def evaluate(model: GraphNet, data: Encoded | None, encoder: Encoder) -> dict[str, float]:
    return score(outputs_of(model, data), data, encoder)[0] if data else {}


def baseline(data: Encoded | None, encoder: Encoder) -> dict[str, float]:
    """Always the training data's mean, or its shares of the classes."""
    return score(torch.tensor(encoder["trivial"]).expand(len(data), -1), data, encoder)[0] if data else {}


def report_targets(by_target: Mapping[str, Mapping[str, Any]], path: Path | None = None) -> None:
    for name, scores in list(by_target.items())[:30] if len(by_target) > 1 else ():
        log.info(f"  {name}: {log.fields(scores)}")
    if path:
        names = list(dict.fromkeys(name for scores in by_target.values() for name in scores))
        with predictions.writer(path, ["target", *names]) as write:
            write([target, *map(scores.get, names)] for target, scores in by_target.items())


# ------------------------------------------------------------------------------------------------------- training

OWN_FILES = [*snapshots.FILES, "targets.csv"]
POOL = 32  # batches whose graphs --bucket sorts by size: enough to spare the padding, few enough to mix anew each epoch


def learning_rate(args: Namespace, step: int, per_epoch: int) -> float:
    if args.lr_schedule == "one_cycle":
        return args.lr * schedule.one_cycle(step, args.max_epoch * per_epoch)
    return args.lr * args.lr_decay ** sum(epoch <= step // per_epoch for epoch in args.lr_decay_steps)


def epoch_batches(sizes: np.ndarray, args: Namespace, epoch: int) -> list[np.ndarray]:
    random, pool = np.random.default_rng([args.seed, epoch]), POOL * args.batch_size
    order = random.permutation(len(sizes)) if args.shuffle else np.arange(len(sizes))
    if args.shuffle and args.bucket:
        order = order[np.lexsort((sizes[order], np.arange(len(sizes)) // pool))]
    batches = np.split(order, range(args.batch_size, len(order), args.batch_size))
    return [batches[k] for k in random.permutation(len(batches))] if args.shuffle else batches


class Learner:
    def __init__(self, model: GraphNet, data: Data, args: Namespace) -> None:
        self.model, self.net, self.args = model, device.parallel(model, args), args
        self.train, self.classes = data.parts["training"], data.encoder["classes"]
        self.per_epoch, self.device = math.ceil(len(self.train) / args.batch_size), next(model.parameters()).device
        self.optimizer = schedule.optimizer(model, args)

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """(B, P), with 0 where a label is missing."""
        known, targets = ~targets.isnan(), targets.nan_to_num()
        if not self.classes:
            return known * (F.l1_loss if self.args.loss == "L1" else F.mse_loss)(outputs, targets, reduction="none")
        if len(self.classes[0]) == 2:
            return known * F.binary_cross_entropy_with_logits(outputs, targets, reduction="none")
        return known * F.cross_entropy(outputs, targets[:, 0].long(), reduction="none")[:, None]

    def step(self, rows: np.ndarray, rate: float, epoch: int) -> float:
        """One update. Returns the mean loss over the labels that are there."""
        labels, total = max(1, int((~self.train.targets[rows].isnan()).sum())), 0.0
        self.optimizer.zero_grad()
        for piece in self.train.pieces(ranks.share(rows)):
            batch = {name: tensor.to(self.device) for name, tensor in self.train.batch(piece, epoch + 1).items()}
            with device.autocast(self.device, self.args):
                outputs = self.net(batch).float()
            loss = self.losses(outputs, self.train.targets[piece].to(self.device)).sum() / labels
            loss.backward()
            total += loss.item()
        ranks.sum_gradients(self.model.parameters())
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        return ranks.total(total)


def new_model(args: Namespace, encoder: Encoder, where: torch.device) -> GraphNet:
    note = f", of whose {args.num_layer} layers {args.num_layer - 1} run, as upstream"
    log.info(f"network: {args.model}{note if args.model == 'GraphSAGE' else ''}")
    remedy = "Lower --hidden_dim, --spectral_filter_width or --num_eig_vec"
    return device.build(lambda: build_model(vars(args), encoder), where, remedy)


def choosing_metric(encoder: Encoder, args: Namespace) -> str:
    return "logloss" if encoder["classes"] else "mse" if args.data_path and args.loader_name == "GraphData" else "mae"


def train(args: Namespace) -> None:
    with Run(args, TRAINER, __file__, OWN_FILES) as run:
        where, resumed = device.select(args), snapshots.resume(run, args.resume_model) if args.is_resume else {}
        refuse_unrepaired(resumed, args)
        source = resumed or run.starting_weights()
        if not (args.train_data or args.data_path):
            use_demo_data(args, run.workspace())
        data = load_data(args, run.workspace() / "cache", run.saved_settings)
        learner = Learner(new_model(args, data.encoder, where), data, args)
        if source:
            copy_weights(learner.model, data.encoder, source)
        shown = ["logloss", "auc", "accuracy"] if data.encoder["classes"] else ["mae", "rmse", "mse"]
        run.begin(
            learner.model,
            [learner.optimizer],
            steps=run.state.get("stopped_at", args.max_epoch * learner.per_epoch),
            encoders=data.encoder,
            data={name: part.graphs.fingerprint() for name, part in data.parts.items()},
            columns=["epoch", "lr", "train_loss", *(f"valid_{name}" for name in shown)],
            may_change=NO_EFFECT_ON_WEIGHTS + ["max_epoch"] * (args.lr_schedule == "steps"),
        )
        if not run.finished:
            snapshots.save_config(run, CONFIG_FLAGS)
            log.settings(args, "hidden_dim", "max_epoch", "batch_size")
            train_epochs(run, learner, data)
            finish(run, learner, data)
        run.report(choosing_metric(data.encoder, args), "constant")


def train_epochs(run: Run, learner: Learner, data: Data) -> None:
    args, losses = run.args, run.state.setdefault("train_loss", [])
    while True:
        if schedule.validation_is_due(run, learner.per_epoch):
            validate(run, learner, data)
        if run.step == run.steps:
            return
        epoch, done = divmod(run.step, learner.per_epoch)
        learner.model.train()
        for rows in epoch_batches(learner.train.sizes, args, epoch)[done:]:
            with run.training_step(len(rows)):
                loss = learner.step(rows, learning_rate(args, run.step, learner.per_epoch), epoch)
                losses.append(run.require_finite(loss))
            run.metrics.add_events(run.step, {"train_loss": loss})
            if args.display_iter and run.step % args.display_iter == 0:
                log.info(f"Loss @ epoch {epoch + 1:04d} iteration {run.step:08d} = {loss:.6g}")
        if (epoch + 1) % args.snapshot_epoch == 0:
            snapshots.save(run, f"{epoch + 1:07d}", epoch + 1)


def validate(run: Run, learner: Learner, data: Data) -> None:
    state, epoch, metric = run.state, run.step // learner.per_epoch, choosing_metric(data.encoder, run.args)
    scores = evaluate(learner.model, data.parts.get("validation"), data.encoder)
    run.keep_if_best(scores, metric)
    recent = state["train_loss"][state.get("validated", 0) :]
    row = {"epoch": epoch, "lr": learning_rate(run.args, max(0, run.step - 1), learner.per_epoch)}
    row |= {"train_loss": sum(recent) / len(recent)} if recent else {}
    run.record(row | {f"valid_{name}": value for name, value in scores.items()}, {"val_loss": scores.get(metric)})
    state.setdefault("val_loss", []).extend([scores[metric]] if scores else [])
    schedule.note_validation(run, state["val_loss"])
    if run.best["step"] == run.step:
        snapshots.save(run, "best", epoch + 1)


def finish(run: Run, learner: Learner, data: Data) -> None:
    valid, test, scores = data.parts.get("validation"), data.parts.get("test"), dict[str, float]()
    if scored := test or valid:
        scores, by_target = score(outputs_of(run.best_model(), scored), scored, data.encoder)
        report_targets(by_target, Path(run.args.output_dir, "targets.csv"))
    run.save()
    snapshots.save(run, "last", run.step // learner.per_epoch + 1)
    stats = {name: run.state[name] for name in ("train_loss", "val_loss")}
    snapshots.save_stats(run, stats | {"best_val_loss": sorted(stats["val_loss"])[:1]})
    run.finish(run.best["valid"], scores if test else {}, baseline(valid, data.encoder), baseline(test, data.encoder))


# ----------------------------------------------------------------------------------------------------- prediction


def load_model(args: Namespace) -> tuple[GraphNet, Encoder, Namespace]:
    """The model, its encoder, and the flags with its own settings in them."""
    where, saved = device.select(args), checkpoint.load_trained(args, TRAINER)
    refuse_unrepaired(saved, args)
    if "encoders" in saved:
        own = [*MODEL_FLAGS, "model", "residual", "readout", "whole_eigenspaces", "standardise"]
        cli.refuse_other_model(args, saved["settings"], own)
        encoder = saved["encoders"]
        args = Namespace(**vars(args) | {name: saved["settings"][name] for name in [*own, "seed"]})
    elif args.data_path or args.train_data:
        encoder = load_data(args, None, {}).encoder
    else:
        raise InputError("upstream's snapshots hold neither settings nor the labels' scale: give their config with -c")
    copy_weights(model := build_model(vars(args), encoder), encoder, saved)
    return model.to(where), encoder, args


def report_scores(outputs: Tensor, data: Encoded, encoder: Encoder) -> None:
    scores, by_target = score(outputs, data, encoder)
    if scores:
        report_targets(by_target)
        log.scores(scores, "constant", baseline(data, encoder))


def test(args: Namespace) -> None:
    model, encoder, args = load_model(args)
    if args.test_data:
        source = read_graphs(args.test_data, args, encoder["header"])
        data = Encoded(usable(source, args.test_data, encoder["header"]), encoder, args)
    elif args.data_path and (found := read_preprocessed(args, "test")):
        data = Encoded(found[0], encoder, args, found[1])
    else:
        raise InputError("-t needs --test_data, or test files in dataset.data_path")
    report_scores(outputs_of(model, data), data, encoder)


def prediction_columns(outputs: Tensor, encoder: Encoder) -> dict[str, np.ndarray]:
    targets, classes, columns = encoder["header"]["targets"], encoder["classes"], {}
    for p, values in enumerate(decode(outputs, encoder).swapaxes(0, 1)):
        suffix = f"_{targets[p]}" if len(targets) > 1 else ""
        columns[f"prediction{suffix}"] = np.array(classes[p])[values.argmax(1)] if classes else values
        for k, name in enumerate(classes[p] if classes else ()):
            columns[f"p{suffix}_{name}"] = values[:, k].astype(np.float32)
    return columns


def predict(args: Namespace) -> None:
    (model, encoder, args), path = load_model(args), predictions.output_path(args)
    source = read_graphs(args.predict, args, encoder["header"])
    graphs.report_unusable(source, args.predict, "left empty")
    data = Encoded(source, encoder, args)
    outputs = outputs_of(model, data)
    ids: dict[str, Any] = {name: cells for name, cells in source.rows.items() if name != "note"}
    ids, answers = ids or {"row": range(1, len(data) + 1)}, prediction_columns(outputs, encoder)
    shown = ([v if n else None for v, n in zip(cells, source.num_nodes, strict=True)] for cells in answers.values())
    with predictions.writer(path, [*ids, *answers, "note"]) as write:
        write(zip(*ids.values(), *shown, data.notes, strict=True))
    if unseen := sum("unseen" in note for note in data.notes):
        log.warn(f"{unseen:,} graphs have an atom, node or edge of a kind unseen in training; see the note column")
    report_scores(outputs, data, encoder)


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_flags(argv)
    if args.test:
        return test(args)
    if not args.predict or (args.train_data and not args.checkpoint):
        train(args)
    if args.predict:
        predict(args)


if __name__ == "__main__":
    sys.exit(main())
