"""Predicting properties of molecules and graphs with LanczosNet, or with any of ten other graph networks.

Each node has a state, which every layer updates from the messages of other nodes. A readout turns the last states into
the graph's prediction. Liao et al., ICLR 2019, arXiv:1901.01484; "upstream" is their program, LanczosNetwork.

The data is a table of SMILES and measurements, an SDF file, a TU folder, JSON Lines, or a file of prepare_graphs.py.

  python train_graph.py                                          # a demo on generated graphs
  python train_graph.py --train_data molecules.csv --model GAT   # the same command resumes a stopped run
  python train_graph.py --predict new.csv
"""

import math
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import checkpoint, cli, log, ranks
from common.errors import InputError
from common.folder import output_path
from common.graphs import scores
from common.graphs.answers import write_predictions
from common.graphs.arrays import Graphs, report_unusable
from common.graphs.batches import Batch, Encoded, Needs
from common.graphs.closing import close, outputs_by_part
from common.graphs.data import Part, describe, forget, hold_out, read_parts, write_demo
from common.graphs.encoder import Encoder, Sizes, choose_classes, fit_encoder, sizes_of
from common.graphs.operators import EPSILON, apply_operators, channel_operators, normalised, powers, row_normalised
from common.graphs.options import SPLITS, GraphOptions, add_flags
from common.graphs.partner import Partner
from common.graphs.reading import read_graphs, usable
from common.graphs.spectra import lanczos
from common.graphs.splits import epoch_batches, has_many_scaffolds
from common.graphs.trust import Trust
from common.graphs.twins import merge_twins
from common.hardware import Hardware, select_hardware
from common.kernels.edge_mlp import edge_mlp
from common.kernels.lean_parallel import lean_parallel
from common.kernels.linear import LargeLinear
from common.kernels.rare_channels import RareChannels
from common.kernels.transfers import on_host, upload
from common.rates import one_cycle
from common.run import Run
from common.tables import options, serving
from common.tables.options import ReadOptions
from common.tables.predictions import Target
from common.tables.typed import Source
from common.upstream import lanczos_network, snapshots, stopping

TRAINER = "train_graph"

# ---------------------------------------------------------------------------------------------- flags and presets

TUNED = {
    "features": "rich",
    "standardise": True,
    "input_dim": 32,
    "hidden_dim": "auto",  # size_to_data settles each "auto"
    "num_layer": 4,
    "residual": True,
    "readout": "pooled",
    "short_diffusion_dist": [0],
    "long_diffusion_dist": [2, 4, 8],
    "whole_eigenspaces": True,
    "spectral_filter_width": 32,
    "diffusion_dist": [2, 4, 8],
    "polynomial_order": 3,
    "num_heads": [2],
    "num_prop": 4,
    "num_step_set2vec": 3,
    "num_sample_neighbors": 10,
    "max_epoch": "auto",
    "batch_size": "auto",
    "bucket": "auto",
    "loss": "L1",
    "optimizer": "AdamW",
    "lr": "auto",
    "wd": 0.05,
    "lr_schedule": "one_cycle",
    "patience": 1000,
    "display_iter": 0,
    "snapshots": False,
    "split": "auto",
    "keep": "auto",
    "blend": True,
    "trust": True,
}
RELEASED = {"keep": "best", "blend": False, "trust": False}  # for runs that are older than these flags
PRESETS: dict[str, dict[str, Any]] = {
    "demo": TUNED | {"max_epoch": 15},
    "tuned": TUNED,
    "upstream": {"features": "elements", "valid_fraction": 0.0, "seed": 1234},
    "paper": {"features": "elements", "seed": 1234},
}
PUBLISHED: dict[str, dict[str, Any]] = {  # what `upstream` and `paper` also set for single networks
    "AdaLanczosNet": {"short_diffusion_dist": [1, 2, 3], "long_diffusion_dist": [5, 7, 10, 20, 30]},
    "GCNFP": {"num_layer": 3},
    "GAT": {"hidden_dim": [16]},
    "GGNN": {"num_layer": 1, "num_prop": 15},
    "GPNN": {"num_layer": 1, "num_prop": 10},
    "MPNN": {"num_layer": 1, "num_prop": 7},
    "LanczosNetGeneral": {"batch_size": 10, "valid_epoch": 100},
}
ALIASES = {"--checkpoint": "--test_model", "--gpu_ids": "--gpus", "--model": "--model.name"}
OWN_FLAGS = {  # flags that shape only some networks, and those networks
    "short_diffusion_dist long_diffusion_dist num_eig_vec": "LanczosNet LanczosNetGeneral AdaLanczosNet",
    "spectral_filter_kind spectral_filter_width": "LanczosNet LanczosNetGeneral AdaLanczosNet",
    "use_reorthogonalization": "AdaLanczosNet",
    "polynomial_order": "ChebyNet",
    "diffusion_dist": "DCNN",
    "agg_func num_sample_neighbors": "GraphSAGE",
    "num_heads": "GAT",
    "num_prop msg_func aggregate_type": "GGNN GPNN MPNN",
    "update_func": "GGNN GPNN",
    "num_partition num_prop_cluster num_prop_cut": "GPNN",
    "num_step_set2vec": "MPNN",
}
NO_EFFECT_ON_WEIGHTS = [*snapshots.NO_EFFECT_ON_WEIGHTS, "meta_data_path", "test_batch_size", "smiles_column", "target"]


def distances(text: str) -> list[int]:
    return cli.integers(0)(text) if text else []


def build_parser() -> cli.Parser:
    parser = cli.Parser(TRAINER, __doc__, PRESETS, ALIASES, SPLITS)
    parser.reword(split="What is held out. `scaffold` takes the rarest scaffolds, and `last` the end of the file.")
    add = parser.group("start here")
    add_flags(add)
    add("--model", choices=list(MODELS), default="LanczosNet", metavar="NAME", help="The network: %(choices)s.")

    add = parser.group("graphs")
    add("--task", choices=["regression", "classification"], help="It is guessed from the labels unless given.")
    add("--standardise", **cli.OFF, help="Scale the nodes' float features by their mean and deviation in training.")
    options.add_flags(parser.group)

    add = parser.group("model")
    add(
        "--blend",
        **cli.OFF,
        help="Also fit a kernel model on fingerprints, and predict with the best blend of the two.",
    )
    add("--trust", **cli.OFF, help="Give predictions their similarity to the training data, and numbers a deviation.")
    add("--input_dim", type=cli.positive, default=64, help="The width of the embedding of atoms or node labels.")
    add(
        "--hidden_dim",
        type=cli.integers(1),
        default=[128],
        help="The width of all layers, or a list with one for each. In GAT it is the width of one head.",
    )
    add("--num_layer", type=cli.repeats(1), default=7, help="The number of layers. GGNN, GPNN and MPNN use --num_prop.")
    add("--dropout", type=cli.fraction, default=0.0, help="The dropout rate after each layer or round.")
    add("--residual", **cli.OFF, help="Use residual layers with LayerNorm. GAT, GGNN, GPNN and MPNN have none.")
    add(
        "--readout",
        choices=["gated", "pooled"],
        default="gated",
        help="`gated` averages the nodes' gated outputs. `pooled` is an MLP on their sum and maximum. MPNN ignores it.",
    )

    add_training_flags(parser)
    add_network_flags(parser)
    lanczos_network.add_flags(parser.group("upstream's other flags and keys"))
    return parser


def add_network_flags(parser: cli.Parser) -> None:
    add = parser.group("LanczosNet and AdaLanczosNet")
    add("--short_diffusion_dist", type=distances, default=[], help="The powers of the operator that are applied.")
    add(
        "--long_diffusion_dist",
        type=distances,
        default=[1, 2, 3, 5, 7, 10, 20, 30],
        help="The powers of the operator's eigenvalues that the spectral filter takes.",
    )
    add("--num_eig_vec", type=cli.positive, default=20, help="The number of eigenpairs, or of Lanczos steps.")
    add("--whole_eigenspaces", **cli.OFF, help="Also drop the eigenvalues that tie with the first one left out.")
    add("--spectral_filter_kind", default="MLP", metavar="KIND", help="MLP learns the filter. Other words mean none.")
    add("--spectral_filter_width", type=cli.positive, help="That MLP's width. If unset, 128 (AdaLanczosNet: 4096).")
    add("--use_reorthogonalization", **cli.ON, help="Keep the Lanczos vectors of AdaLanczosNet orthogonal.")

    add = parser.group("ChebyNet, DCNN, GraphSAGE and GAT")
    add("--polynomial_order", type=cli.repeats(1), default=5, help="The highest order of ChebyNet's polynomials.")
    add("--diffusion_dist", type=distances, default=[3, 5, 7, 10, 20, 30], help="The lengths of DCNN's random walks.")
    add("--num_sample_neighbors", type=cli.positive, default=40, help="How many neighbours GraphSAGE draws.")
    add("--agg_func", choices=["Mean", "Max", "LSTM"], default="Mean", help="How GraphSAGE combines those neighbours.")
    add("--num_heads", type=cli.integers(1), default=[8], help="GAT's heads for a channel, in all layers or in each.")

    add = parser.group("GGNN, GPNN and MPNN")
    add("--num_prop", type=cli.repeats(1), default=15, help="The number of rounds of messages.")
    add("--aggregate_type", choices=["avg", "sum"], default="avg", help="How a node combines its neighbours' messages.")
    add("--update_func", choices=["GRU", "RNN"], default="GRU", help="The recurrent cell of GGNN and GPNN.")
    add("--msg_func", choices=["MLP", "embedding"], default="MLP", help="What makes MPNN's messages along an edge.")
    add("--num_step_set2vec", type=cli.repeats(1), default=10, help="The number of steps in MPNN's readout.")
    add("--num_partition", type=cli.positive, default=3, help="The number of parts that GPNN cuts a graph into.")
    add("--num_prop_cluster", type=cli.repeats(0), default=1, help="The number of steps within those parts in a round.")
    add("--num_prop_cut", type=cli.repeats(0), default=1, help="The number of steps between those parts in a round.")


def add_training_flags(parser: cli.Parser) -> None:
    add = parser.group("training")
    add("--max_epoch", type=cli.positive, default=200, help="The number of passes over the data.")
    add(
        "--batch_size",
        "--train.batch_size",
        type=cli.positive,
        default=64,
        help="The number of graphs in a step, over all devices.",
    )
    add("--loss", choices=["MSE", "L1"], default="MSE", help="The loss for regression, on standardised labels.")
    add("--optimizer", choices=["Adam", "AdamW", "SGD"], default="Adam", help="The optimizer.")
    add("--lr", type=cli.factor, default=1e-4, help="The learning rate.")
    add("--wd", type=cli.factor, default=0.0, help="The weight decay, which AdamW decouples.")
    add("--momentum", type=cli.fraction, default=0.9, help="The momentum of SGD.")
    add(
        "--lr_schedule",
        choices=["steps", "one_cycle"],
        default="steps",
        help="`steps` lowers the rate at set epochs. `one_cycle` raises it to --lr, and then lowers it to 0.",
    )
    add("--lr_decay", type=cli.factor, default=0.1, help="The factor by which `steps` lowers the rate.")
    add("--lr_decay_steps", type=distances, default=[10000], help="The epochs at which `steps` lowers the rate.")
    add("--shuffle", **cli.ON, help="Take the graphs in random order.")
    add("--bucket", **cli.ON, help="When shuffling, batch graphs of similar size, which spares padding.")
    add("--keep", choices=["best", "last"], default="best", help="Keep the weights that validate best, or the last.")
    add("--valid_epoch", type=cli.positive, default=1, help="The number of epochs between validations.")
    add(
        "--patience",
        type=cli.count,
        default=0,
        help="Stop after N validations without a new best. With 0, stop after ten in a row whose loss does not fall.",
    )
    add("--display_iter", type=cli.count, default=100, help="Log one batch's loss every N steps. 0 means never.")


def parse_flags(argv: Sequence[str] | None) -> Namespace:
    parser = build_parser()
    args = parser.parse(argv)
    if args.config_file:
        parser.add_config(args, lanczos_network.config_as_flags(args.config_file, args.test or args.predict))
    as_upstream = args.config_file or args.data_path
    if args.train_data:
        args.data_path = None
    if as_upstream and not args.output_dir:
        args.output_dir = str(Path(args.exp_dir or "exp", f"{args.model}_{args.dataset_name}"))
    parser.apply_preset(args, "upstream" if as_upstream else parser.implied_by_data(args, args.test))

    implied: dict[str, Any] = {}
    if args.preset in ("upstream", "paper"):
        implied |= PUBLISHED.get(args.model, {})
    if "hidden_dim" in args.typed and len(args.hidden_dim) > 1:
        implied["num_layer"] = len(args.hidden_dim)
    for name in implied.keys() - args.typed.keys():
        setattr(args, name, implied[name])

    if not args.test:
        parser.check_data_flags(args, args.data_path)
    if as_upstream and not (args.train_data or args.data_path or args.test or args.predict):
        parser.error("there is no training data: give --train_data or dataset.data_path")
    check_model_flags(parser, args)
    cli.warn_unused(args, "lr_decay lr_decay_steps", args.lr_schedule != "steps", "without --lr_schedule steps")
    snapshots.check_flags(args)
    return args


def check_model_flags(parser: cli.Parser, args: Namespace) -> None:
    for name in ("hidden_dim", "num_heads"):
        numbers = getattr(args, name)
        if numbers != "auto" and 1 < len(numbers) < args.num_layer:
            parser.error(f"--{name} needs one number, or one for each of the {args.num_layer} layers")
    if issubclass(MODELS[args.model], RecurrentNet) and "num_layer" in args.typed and args.num_layer != 1:
        parser.error(f"{args.model} has one layer, which it applies --num_prop times")
    if args.model in ("GGNN", "GPNN") and args.msg_func != "MLP":
        parser.error(f"{args.model} takes only --msg_func MLP")
    if len(set(args.short_diffusion_dist)) < len(args.short_diffusion_dist):
        parser.error("--short_diffusion_dist repeats a distance")
    if args.model == "GraphSAGE" and args.num_layer < 2:
        parser.error("GraphSAGE runs one layer fewer than --num_layer, as upstream, so give at least 2")
    if not args.config_file:  # upstream's configs have keys that their network ignores
        for names, models in OWN_FLAGS.items():
            cli.warn_unused(args, names, args.model not in models.split(), f"in {args.model}")


def size_to_data(args: Namespace, train: Graphs, classifies: bool, inherited: Mapping[str, Any]) -> None:
    """Settle the flags that a preset leaves at `auto`."""
    is_large = len(train) >= 5000
    width = 128 if is_large else 64
    if args.model == "GAT":  # whose width is that of one head
        width //= 8
    most_epochs = 100
    if classifies:  # classes are soon learnt by heart, but a tiny set needs its steps too
        most_epochs = int(np.clip(30_000 / len(train), 30, 100))
    epochs = int(np.clip(6e6 / len(train.nodes), 5, most_epochs))  # about 6 million nodes in all
    cli.settle(args, inherited, lr=0.001 if classifies and not is_large else 0.002)
    # A small validation set would pick the best epoch by chance. After one cycle, the last weights are a safer choice.
    keeps_last = not is_large and args.lr_schedule == "one_cycle"
    cli.settle(args, inherited, keep="last" if keeps_last else "best")
    cli.settle(args, inherited, hidden_dim=[width], batch_size=64 if is_large else 32)
    cli.settle(args, inherited, bucket=len(train) >= 500, max_epoch=epochs)


@dataclass(frozen=True)
class Data:
    encoder: Encoder
    parts: dict[str, Encoded]  # "training", and any "validation" and "test"
    metric: str  # which chooses the best model


def load_data(args: Namespace, cache: Path | None, inherited: Mapping[str, Any]) -> Data:
    """Read, split and encode what the flags name, and settle the flags on it. A resumed run gives `inherited`."""
    if cache and args.restart and not ranks.rank():
        forget(cache)
    reading = cli.pick(GraphOptions, args)
    pickled = cli.pick(lanczos_network.PickledData, args)
    parts = read_parts(read_graphs, cli.pick(options.Sources, args), reading, cache, pickled.read)
    classes = choose_classes(parts["training"].graphs, args.task, may_guess=not args.data_path)
    features = parts["training"].graphs.header.get("features")
    cli.warn_unused(args, "features", args.features != features, "here: it applies only when molecules are converted")
    if features == "rich":  # which include a weight and a charge
        args.standardise = True

    # A classifier memorises similar molecules, so a random split would give it too large a share of the blend.
    by_scaffold = classes and has_many_scaffolds(parts["training"].graphs)
    cli.settle(args, inherited, split="scaffold" if by_scaffold else "random")
    parts = hold_out(parts, cli.pick(options.Sources, args))
    train = parts["training"].graphs
    size_to_data(args, train, bool(classes), inherited)
    encoder = fit_encoder(train, classes, args.num_atom, args.standardise, pickled.label_scale())
    cli.pick(lanczos_network.DeclaredWidths, args).check(encoder)
    describe(parts, classes)
    encoded = {name: encode(args, part, encoder) for name, part in parts.items()}
    metric = "mse" if args.data_path and args.loader_name == "GraphData" else "mae"
    return Data(encoder, encoded, "logloss" if classes else metric)


def encode(args: Namespace, part: Part, encoder: Encoder) -> Encoded:
    """The graphs, with the inputs that the flags' network needs."""
    needs = MODELS[args.model].needs(cli.pick(Architecture, args), sizes_of(encoder))
    return Encoded(part, encoder, needs, args.seed, args.standardise)


@dataclass(frozen=True)
class Architecture:
    """The flags that shape a network. `cli.pick` fills each field from the flag of its name."""

    input_dim: int
    hidden_dim: list[int]
    num_layer: int
    dropout: float
    residual: bool
    readout: str
    short_diffusion_dist: list[int]
    long_diffusion_dist: list[int]
    num_eig_vec: int
    whole_eigenspaces: bool
    spectral_filter_kind: str
    spectral_filter_width: int | None
    use_reorthogonalization: bool
    polynomial_order: int
    diffusion_dist: list[int]
    num_sample_neighbors: int
    agg_func: str
    num_heads: list[int]
    num_prop: int
    aggregate_type: str
    update_func: str
    msg_func: str
    num_step_set2vec: int
    num_partition: int
    num_prop_cluster: int
    num_prop_cut: int


@dataclass(frozen=True)
class Recipe:
    """The flags that the step and the loop use."""

    seed: int
    max_epoch: int
    batch_size: int
    test_batch_size: int
    loss: str
    optimizer: str
    lr: float
    wd: float
    momentum: float
    lr_schedule: str
    lr_decay: float
    lr_decay_steps: list[int]
    shuffle: bool
    bucket: bool
    keep: str
    valid_epoch: int
    patience: int
    display_iter: int
    snapshot_epoch: int


# ---------------------------------------------------------------------------------------------------------- model
# B graphs in a batch, padded to n nodes; h the nodes' states, of width d; t the number of a layer; K eigenpairs.
# C channels: one for all edges together, and one for each kind of edge. batch["L"] has their operators, (B, C, n, n).
# An operator's padded rows and columns are 0 and the readout is masked, so padding never reaches a prediction.


def mlp(*widths: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


class GraphNet(nn.Module):
    """What all networks share: inputs, readout and initialisation. A network adds `build` and `propagate`."""

    embedding_name = "embedding"  # parameters have upstream's names, and these two differ between its networks
    head_name = "output_func.0"

    def __init__(self, arch: Architecture, sizes: Sizes) -> None:
        super().__init__()
        self.arch = arch
        self.sizes = sizes
        self.channels = sizes.channels
        inputs = sizes.features
        if sizes.node_kinds:
            self.add_module(self.embedding_name, nn.Embedding(sizes.node_kinds, arch.input_dim))
            inputs += arch.input_dim
        self.build_readout(self.build(inputs))
        for name, parameter in self.named_parameters():
            if "embedding" in name or name.startswith(("msg_func", "edge_func", "norms")):
                continue  # these keep torch's initialisation
            if parameter.dim() > 1:
                nn.init.xavier_uniform_(parameter)
            elif "bias" in name:
                nn.init.zeros_(parameter)

    @classmethod
    def needs(cls, arch: Architecture, sizes: Sizes) -> Needs:
        """What a batch must have besides the nodes and edges."""
        return Needs()

    def build(self, inputs: int) -> int:
        """Make the layers, and return the width of their output."""
        raise NotImplementedError

    def build_readout(self, width: int) -> None:
        if self.arch.readout == "pooled":
            self.pooled = mlp(2 * width, 2 * max(width, 64), self.sizes.outputs)
            return
        self.att_func: nn.Module = mlp(width, 1)
        parent, index = self.head_name.split(".")
        if not hasattr(self, parent):
            self.add_module(parent, nn.Module())
        self.get_submodule(parent).add_module(index, nn.Linear(width, self.sizes.outputs))

    def forward(self, batch: Batch) -> Tensor:
        """A batch, as common/graphs/batches.py describes it -> (B, outputs)."""
        batch = merge_twins(batch)  # a new dict, to which the layers add what they share
        batch["L"] = channel_operators(batch["adjacency"], batch["real"])
        x = batch["features"]
        if self.sizes.node_kinds:
            atoms = batch["atoms"]
            embedded = self.get_submodule(self.embedding_name)(atoms.clamp(min=0))
            is_known = atoms[..., None] >= 0  # a kind unseen in training gets a vector of zeros
            x = torch.cat([embedded * is_known, x], 2)
        h = self.propagate(x, batch)
        return self.read_out(h, batch["counts"][..., None])

    def propagate(self, h: Tensor, batch: Batch) -> Tensor:
        """(B, n, inputs) -> (B, n, d)."""
        raise NotImplementedError

    def read_out(self, h: Tensor, counts: Tensor) -> Tensor:
        """(B, n, d), and (B, n, 1) how many nodes each row stands for -> (B, outputs)."""
        nodes = counts.sum(1)
        if self.arch.readout == "pooled":
            total = (h * counts).sum(1) / (10 * nodes).sqrt()  # between a mean, which loses the size, and a sum
            largest = h.masked_fill(counts == 0, -1e4).amax(1)
            return self.pooled(torch.cat([total, largest], 1))
        gates = self.att_func(h).sigmoid() * counts
        outputs = self.get_submodule(self.head_name)(h)
        return (gates * outputs).sum(1) / nodes

    def per_layer(self, numbers: list[int]) -> list[int]:
        """A flag gives one number for all layers, or one for each."""
        layers = self.arch.num_layer
        return (numbers * layers)[:layers]

    def drop(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.arch.dropout, self.training)


class GCN(GraphNet):
    """The first family: a layer joins its m messages and applies one linear map.

    A message is an operator times h, so a network can be as little as its `operators` and `count_messages`.
    """

    def count_messages(self) -> int:
        return self.channels

    def operators(self, x: Tensor, batch: Batch) -> list[Tensor]:
        """Each is (B, n, n), and is the same in every layer."""
        return list(batch["L"].unbind(1))

    def widths(self) -> list[int]:
        return self.per_layer(self.arch.hidden_dim)

    def build(self, inputs: int) -> int:
        self.head_name = f"filter.{self.arch.num_layer}"
        widths = self.widths()
        self.input_widths = widths if self.arch.residual else [inputs, *widths[:-1]]
        self.filter = nn.ModuleDict()
        for t, d in enumerate(self.input_widths):
            self.filter[str(t)] = LargeLinear(self.count_messages() * d, widths[t])
        if self.arch.residual:
            if len(set(widths)) > 1:
                raise InputError("--residual needs layers of one width; give one --hidden_dim, or --residual false")
            self.input_func = mlp(inputs, d)
            self.mixers = nn.ModuleList(LargeLinear(d, d) for _ in widths)
            self.norms = nn.ModuleList(nn.LayerNorm(d) for _ in range(len(widths) + 1))
        return widths[-1]

    def propagate(self, h: Tensor, batch: Batch) -> Tensor:
        operators = torch.stack(self.operators(h, batch), 2)  # (B, n, m, n)
        layers = range(len(self.input_widths))
        if not self.arch.residual:
            for t in layers:
                h = self.drop(self.layer(t, h, operators, batch))
            return h
        h = self.input_func(h)
        for t in layers:
            update = self.layer(t, self.norms[t](h), operators, batch)
            h = h + self.mixers[t](self.drop(update))
        return self.norms[-1](h)

    def layer(self, t: int, h: Tensor, operators: Tensor, batch: Batch) -> Tensor:
        messages = apply_operators(operators, h)  # (B, n, m d)
        return self.filter[str(t)](messages).relu()


class GCNFP(GCN):
    """Sums the neighbours' states, without normalising."""

    def operators(self, x: Tensor, batch: Batch) -> list[Tensor]:
        return list(batch["L"].sign().unbind(1))


class ChebyNet(GCN):
    """Adds the Chebyshev polynomials of the graph's scaled Laplacian."""

    def count_messages(self) -> int:
        return self.channels + self.arch.polynomial_order

    def operators(self, x: Tensor, batch: Batch) -> list[Tensor]:
        identity = batch["real"].diag_embed().to(x)
        laplacian = -normalised(batch["adjacency"].sum(1))
        terms = [identity, laplacian]
        while len(terms) <= self.arch.polynomial_order:
            terms.append(2 * laplacian @ terms[-1] - terms[-2])
        return [*batch["L"][:, 1:].unbind(1), *terms[1:], identity]


class DCNN(GCN):
    """Adds random walks of several lengths."""

    def count_messages(self) -> int:
        return self.channels + len(self.arch.diffusion_dist)

    def operators(self, x: Tensor, batch: Batch) -> list[Tensor]:
        walk = row_normalised(batch["adjacency"].sum(1))
        longer_walks = powers(walk, self.arch.diffusion_dist)
        return [walk, *batch["L"][:, 1:].unbind(1), *longer_walks]


class GraphSAGE(GCN):
    """Combines S neighbours that are drawn for each node and channel."""

    @classmethod
    def needs(cls, arch: Architecture, sizes: Sizes) -> Needs:
        return Needs(neighbours=arch.num_sample_neighbors)

    def widths(self) -> list[int]:
        return super().widths()[:-1]  # upstream never runs its last layer

    def build(self, inputs: int) -> int:
        width = super().build(inputs)
        if self.arch.agg_func == "LSTM":
            self.agg_func = nn.ModuleList(nn.LSTMCell(d, d) for d in self.input_widths)
        return width

    def operators(self, x: Tensor, batch: Batch) -> list[Tensor]:
        """The mean of a sample is an operator too: how often each node was drawn."""
        drawn = batch["neighbours"].permute(0, 3, 1, 2)  # (B, C, n, S)
        shares = torch.zeros_like(batch["L"]).scatter_(3, drawn, 1 / drawn.shape[3], reduce="add")
        return list(shares.unbind(1))

    def layer(self, t: int, h: Tensor, operators: Tensor, batch: Batch) -> Tensor:
        if self.arch.agg_func == "Mean":
            messages = apply_operators(operators, h)
        else:
            messages = self.combine(t, h, batch["neighbours"]).view(*h.shape[:2], -1)
        h = self.filter[str(t)](messages).relu()
        return h / (h.norm(dim=2, keepdim=True) + EPSILON)

    def combine(self, t: int, h: Tensor, neighbours: Tensor) -> Tensor:
        """(B, n, d), (B, n, S, C) -> (B n C, d), by the maximum or by an LSTM."""
        graphs, n, d = h.shape
        offsets = n * torch.arange(graphs, device=h.device).view(-1, 1, 1, 1)
        places = (neighbours + offsets).movedim(2, 0)
        drawn = h.flatten(0, 1).index_select(0, places.flatten())
        drawn = drawn.view(len(places), -1, d)  # (S, B n C, d)
        if self.arch.agg_func == "Max":
            return drawn.amax(0)
        state: Any = None
        for rows in drawn:
            state = self.agg_func[t](rows, state)
        return state[0]


class LanczosNet(GCN):
    """Adds R long-range operators V diag(u) V^T, where each layer has its own map from eigenvalues' powers to u."""

    @classmethod
    def needs(cls, arch: Architecture, sizes: Sizes) -> Needs:
        return Needs(
            eigenpairs=arch.num_eig_vec,
            whole_eigenspaces=arch.whole_eigenspaces,
            # Twins, such as a carbon's hydrogens, share a row, unless a trial shows that an edit tells them apart.
            twins=cls is LanczosNet and not (arch.dropout or sizes.features),
            matrices=arch.num_layer * (sizes.channels + 2 * len(arch.long_diffusion_dist)),
        )

    def count_messages(self) -> int:
        return self.channels + len(self.arch.short_diffusion_dist) + len(self.arch.long_diffusion_dist)

    def filter_widths(self) -> tuple[int, int]:
        """The outer and the hidden width of the spectral filter."""
        return len(self.arch.long_diffusion_dist), self.arch.spectral_filter_width or 128

    def build(self, inputs: int) -> int:
        width = super().build(inputs)
        outer, hidden = self.filter_widths()
        is_learnt = outer and self.arch.spectral_filter_kind == "MLP"
        self.spectral_filter = nn.ModuleList()
        for _ in self.input_widths:
            self.spectral_filter.append(mlp(outer, hidden, hidden, hidden, outer) if is_learnt else nn.Identity())
        return width

    def operators(self, x: Tensor, batch: Batch) -> list[Tensor]:
        if self.arch.long_diffusion_dist:
            self.add_spectrum(x, batch)
        all_linear = all(type(layer) in (nn.Linear, LargeLinear) for layer in self.filter.values())
        batch["rare"] = RareChannels(batch["L"], batch["real"], enabled=all_linear)
        return powers(batch["L"][:, 0], self.arch.short_diffusion_dist) + batch["rare"].operators

    def add_spectrum(self, x: Tensor, batch: Batch) -> None:
        """A batch repeats many eigenvalues, so each is filtered once."""
        distinct, which = on_host(batch["eigenvalues"]).unique(return_inverse=True)
        exponents = torch.tensor(self.arch.long_diffusion_dist, dtype=x.dtype)
        batch["which"] = upload(which, x.device)
        batch["powers"] = upload(distinct[:, None] ** exponents, x.device)

    def long_range(self, t: int, batch: Batch) -> Tensor:
        """The R operators, (B, n, R, n)."""
        v = batch["eigenvectors"]  # (B, n, K)
        u = F.embedding(batch["which"], self.spectral_filter[t](batch["powers"]))  # (B, K, R)
        senders = (v * batch["counts"][..., None]).mT
        scaled = v[:, :, None] * u.mT[:, None]  # (B, n, R, K)
        return apply_operators(scaled, senders).unflatten(2, (-1, v.shape[1]))

    def layer(self, t: int, h: Tensor, operators: Tensor, batch: Batch) -> Tensor:
        if self.arch.long_diffusion_dist:
            short_range, of_channels = operators.tensor_split([len(self.arch.short_diffusion_dist)], 2)
            operators = torch.cat([short_range, self.long_range(t, batch), of_channels], 2)
        messages = apply_operators(operators, h)
        return batch["rare"].linear(self.filter[str(t)], messages, h).relu()


class AdaLanczosNet(LanczosNet):
    """Learns the graph's weights from the node vectors, and filters the result of K Lanczos steps on them."""

    def __init__(self, arch: Architecture, sizes: Sizes) -> None:
        super().__init__(replace(arch, input_dim=sizes.node_kinds), sizes)  # a square embedding, as upstream

    @classmethod
    def needs(cls, arch: Architecture, sizes: Sizes) -> Needs:
        return Needs(start=True, matrices=super().needs(arch, sizes).matrices)

    def filter_widths(self) -> tuple[int, int]:
        outer = self.arch.num_eig_vec**2 * len(self.arch.long_diffusion_dist)
        return outer, self.arch.spectral_filter_width or 4096

    def add_spectrum(self, x: Tensor, batch: Batch) -> None:
        arch = self.arch
        real = batch["real"]
        pairs = real[:, None] & real[..., None]
        x = x.double()  # the iteration ends on a threshold, which rounding errors must not decide
        squares = x.square().sum(2)
        squared_distances = (squares[:, None] + squares[..., None] - 2 * x @ x.mT) * pairs
        bandwidth = squared_distances.sum((1, 2)) / pairs.sum((1, 2))
        bandwidth = bandwidth.clamp(min=1e-6)[:, None, None]
        kernel = (-squared_distances / bandwidth).exp()
        operator = normalised(kernel * batch["L"][:, 0].sign())
        start = batch["start"].double()
        tridiagonal, basis = lanczos(operator, start, real.sum(1), arch.num_eig_vec, arch.use_reorthogonalization)
        batch["powers"] = torch.stack(powers(tridiagonal, arch.long_diffusion_dist), 2).float()
        batch["basis"] = basis.float()

    def long_range(self, t: int, batch: Batch) -> Tensor:
        basis = batch["basis"]  # (B, n, K)
        y = batch["powers"]  # (B, K, R, K)
        if self.arch.spectral_filter_kind == "MLP":
            k = self.arch.num_eig_vec
            y = self.spectral_filter[t](y.flatten(1))
            y = y.view(len(y), k, k, -1).mT  # upstream reads the output in another order than the input
            y = (y + y.transpose(1, 3)) / 2
        return torch.einsum("bik,bkrl,bjl->birj", basis, y, basis)


class RecurrentNet(GraphNet):
    """The second family: in every round, one recurrent cell updates each node from the messages of all channels."""

    def build(self, inputs: int) -> int:
        d = self.arch.hidden_dim[0]
        self.input_func = mlp(inputs, d)
        self.update_func = self.cell(self.channels * d, d)
        self.build_messages(d)
        return d

    def cell(self, inputs: int, d: int) -> nn.Module:
        if self.arch.update_func == "RNN" and not isinstance(self, MPNN):
            return nn.RNNCell(inputs, d, nonlinearity="relu")
        return nn.GRUCell(inputs, d)

    def build_messages(self, d: int) -> None:
        raise NotImplementedError

    def messages(self, h: Tensor, links: Tensor) -> Tensor:
        """(B, n, d), and (B, C, n, n) the weight of each neighbour -> (B, C, n, d)."""
        raise NotImplementedError

    def aggregator(self, links: Tensor) -> Tensor:
        if self.arch.aggregate_type == "avg":
            return links / (links.sum(-1, keepdim=True) + EPSILON)
        return links

    def links(self, batch: Batch) -> Tensor:
        return self.aggregator(batch["L"].sign())

    def before_round(self, h: Tensor, batch: Batch) -> Tensor:
        return h

    def propagate(self, h: Tensor, batch: Batch) -> Tensor:
        h = self.input_func(h)
        links = self.links(batch)
        for _ in range(self.arch.num_prop):
            h = self.before_round(h, batch)
            messages = self.messages(h, links).transpose(1, 2).flatten(2)  # (B, n, C d)
            h = self.drop(update_nodes(self.update_func, messages, h))
        return h


def update_nodes(cell: nn.Module, messages: Tensor, h: Tensor) -> Tensor:
    return cell(messages.flatten(0, 1), h.flatten(0, 1)).view_as(h)


class GGNN(RecurrentNet):
    """A message is an MLP of the sender's state."""

    def build_messages(self, d: int) -> None:
        self.msg_func = nn.ModuleList(mlp(d, 128, d) for _ in range(self.channels))

    def messages(self, h: Tensor, links: Tensor) -> Tensor:
        return links @ torch.stack([message(h) for message in self.msg_func], 1)


class GPNN(GGNN):
    """Before each round, also propagates within the parts of a partition, and across its cuts."""

    @classmethod
    def needs(cls, arch: Architecture, sizes: Sizes) -> Needs:
        return Needs(parts=arch.num_partition, whole_eigenspaces=arch.whole_eigenspaces)

    def build_messages(self, d: int) -> None:
        super().build_messages(d)
        self.update_func_partition = self.cell(d, d)
        self.state_func = mlp(3 * d, 512, d)

    def propagate(self, h: Tensor, batch: Batch) -> Tensor:
        same_part = batch["partition"][:, None] == batch["partition"][..., None]
        linked = batch["adjacency"].amax(1)
        loops = batch["real"].diag_embed()
        batch["within"] = self.aggregator(normalised(linked * same_part + loops))
        batch["across"] = self.aggregator(normalised(linked * ~same_part + loops))
        return super().propagate(h, batch)

    def spread(self, h: Tensor, links: Tensor, steps: int) -> Tensor:
        for _ in range(steps):
            h = update_nodes(self.update_func_partition, links @ self.msg_func[0](h), h)
        return h

    def before_round(self, h: Tensor, batch: Batch) -> Tensor:
        within = self.spread(h, batch["within"], self.arch.num_prop_cluster)
        across = self.spread(h, batch["across"], self.arch.num_prop_cut)
        return self.state_func(torch.cat([h, within, across], 2))


class MPNN(RecurrentNet):
    """A message is an MLP of an edge's two ends, or the sender's state times a matrix for the kind of edge."""

    embedding_name = "node_embedding"

    def build_messages(self, d: int) -> None:
        if self.arch.msg_func == "MLP":
            self.edge_func = nn.ModuleList(mlp(2 * d, 64, d) for _ in range(self.channels))
        else:
            self.edge_embedding = nn.Embedding(self.channels, d * d)

    def links(self, batch: Batch) -> Tensor:
        """They are made on the host, where edge_mlp can then list the edges without waiting for a GPU."""
        operators = channel_operators(on_host(batch["adjacency"]), on_host(batch["real"]))
        return upload(self.aggregator(operators.sign()), batch["L"].device)

    def messages(self, h: Tensor, links: Tensor) -> Tensor:
        if self.arch.msg_func == "MLP":
            return edge_mlp(self.edge_func, links, h)
        d = h.shape[2]
        return links @ h[:, None] @ self.edge_embedding.weight.view(-1, d, d)

    def build_readout(self, width: int) -> None:
        self.att_func = Set2Set(width, self.arch.num_step_set2vec)
        self.output_func = mlp(2 * width, self.sizes.outputs)

    def read_out(self, h: Tensor, counts: Tensor) -> Tensor:
        return self.output_func(self.att_func(h, counts > 0))


class Set2Set(nn.Module):
    """An LSTM that attends to the nodes at each of its steps."""

    def __init__(self, d: int, steps: int) -> None:
        super().__init__()
        self.steps = steps
        self.W_1 = nn.Parameter(torch.empty(d, d))
        self.W_2 = nn.Parameter(torch.empty(d, 1))
        gates = ["forget_gate", "input_gate", "output_gate", "memory_gate"]
        self.LSTM = nn.ModuleDict({name: mlp(2 * d, d) for name in gates})

    def forward(self, h: Tensor, real: Tensor) -> Tensor:
        """(B, n, d), (B, n, 1) -> (B, 2 d)."""
        summary = h.new_zeros(len(h), 2 * h.shape[2])
        memory = h.new_zeros(())
        for _ in range(self.steps):
            forget, admit, show, new = (gate(summary) for gate in self.LSTM.values())
            memory = forget.sigmoid() * memory + admit.sigmoid() * new.tanh()
            query = show.sigmoid() * memory.tanh()
            projected = (query @ self.W_1)[:, None]
            logits = (projected + h).tanh() @ self.W_2  # (B, n, 1)
            attention = logits.masked_fill(~real, -math.inf).softmax(1)
            summary = torch.cat([query, (attention * h).sum(1)], 1)
        return summary


class GAT(GraphNet):
    """The third family: attention over the neighbours.

    Head k of channel c has parameters of its own, as upstream names them, but a layer computes its H heads together.
    """

    @classmethod
    def needs(cls, arch: Architecture, sizes: Sizes) -> Needs:
        return Needs(matrices=3 * arch.num_layer * sizes.channels * max(arch.num_heads))

    def build(self, inputs: int) -> int:
        self.heads = self.per_layer(self.arch.num_heads)
        self.filter = nn.ModuleList()
        self.att_net_1 = nn.ModuleList()
        self.att_net_2 = nn.ModuleList()
        for t, d in enumerate(self.per_layer(self.arch.hidden_dim)):
            self.filter.append(self.linear_per_head(t, inputs, d, bias=False))
            self.att_net_1.append(self.linear_per_head(t, d, 1))
            self.att_net_2.append(self.linear_per_head(t, d, 1))
            for name in self.names("bias_{k}_{c}_{t}", t):
                self.register_parameter(name, nn.Parameter(torch.zeros(d)))
            inputs = self.channels * self.heads[t] * d
        return d

    def linear_per_head(self, t: int, inputs: int, outputs: int, bias: bool = True) -> nn.ModuleList:
        by_channel = nn.ModuleList()
        for _ in range(self.channels):
            by_channel.append(nn.ModuleList(nn.Linear(inputs, outputs, bias) for _ in range(self.heads[t])))
        return by_channel

    def names(self, pattern: str, t: int) -> list[str]:
        return [pattern.format(t=t, c=c, k=k) for c, k in np.ndindex(self.channels, self.heads[t])]

    def stacked(self, pattern: str, t: int) -> Tensor:
        """One parameter of all H heads."""
        return torch.stack(attrgetter(*self.names(pattern, t))(self))

    def project(self, t: int, h: Tensor) -> Tensor:
        """(B, n, inputs) -> (B, H, n, d)."""
        weights = self.stacked("filter.{t}.{c}.{k}.weight", t)  # (H, d, inputs)
        heads = len(weights)
        if self.training and self.arch.dropout:  # each head drops other inputs
            return self.drop(h[:, None].expand(-1, heads, -1, -1)) @ weights.mT
        z = F.linear(h, weights.flatten(0, 1))
        return z.unflatten(2, (heads, -1)).transpose(1, 2).contiguous()

    def score(self, net: str, t: int, z: Tensor) -> Tensor:
        """(B, H, n, d) -> (B, H, n)."""
        products = z * self.stacked(net + ".{t}.{c}.{k}.weight", t)
        return products.sum(3) + self.stacked(net + ".{t}.{c}.{k}.bias", t)

    def propagate(self, h: Tensor, batch: Batch) -> Tensor:
        unlinked = (batch["L"] == 0)[:, :, None]  # (B, C, 1, n, n)
        for t in range(len(self.heads)):
            z = self.project(t, h)
            as_receiver = self.score("att_net_1", t, z)
            as_sender = self.score("att_net_2", t, z)
            logits = F.leaky_relu(as_receiver[..., None] + as_sender[:, :, None], 0.2)
            logits = logits.unflatten(1, (self.channels, -1)).masked_fill(unlinked, -1e9)
            attention = logits.softmax(4).flatten(1, 2)  # (B, H, n, n)
            z = self.drop(attention) @ self.drop(z)
            z = z + self.stacked("bias_{k}_{c}_{t}", t)[:, None]
            if t + 1 < len(self.heads):  # the heads are joined between layers, and averaged after the last
                h = F.elu(z).transpose(1, 2).flatten(2)
        return z.mean(1)


NETWORKS = [LanczosNet, AdaLanczosNet, GCN, GCNFP, ChebyNet, DCNN, GraphSAGE, GAT, GGNN, GPNN, MPNN]
MODELS: dict[str, type[GraphNet]] = {network.__name__: network for network in NETWORKS}  # the choices of --model
MODELS["LanczosNetGeneral"] = LanczosNet


def build_model(settings: Mapping[str, Any], encoder: Encoder) -> GraphNet:
    """`settings` are the flags, either as typed or as a checkpoint has stored them."""
    arch = cli.pick(Architecture, Namespace(**settings))
    return MODELS[settings["model"]](arch, sizes_of(encoder))


def new_model(settings: Mapping[str, Any], encoder: Encoder, hardware: Hardware) -> GraphNet:
    name = settings["model"]
    if name == "GraphSAGE":
        name += f", of whose {settings['num_layer']} layers {settings['num_layer'] - 1} run, as upstream"
    log.info(f"network: {name}")
    remedy = "Lower --hidden_dim, --spectral_filter_width or --num_eig_vec"
    return hardware.build(lambda: build_model(settings, encoder), remedy)


def copy_weights(model: GraphNet, encoder: Encoder, source: Mapping[str, Any]) -> None:
    """The rows of the embedding are matched by the kinds' names."""
    old = source.get("encoders", encoder)
    if old["edge_kinds"] != encoder["edge_kinds"]:
        raise InputError(f"those weights are for other kinds of edge: {', '.join(old['edge_kinds'])}")
    ids = {f"{model.embedding_name}.weight": (encoder["node_kinds"], old["node_kinds"])}
    last = model.arch.num_layer - 1
    never_run = (f"filter.{last}.", f"agg_func.{last}.") if isinstance(model, GraphSAGE) else ()
    checkpoint.copy_weights(model, source["model"], ids, leave=never_run)


# ----------------------------------------------------------------------------------------------------------- step


def learning_rate(recipe: Recipe, step: int, per_epoch: int) -> float:
    if recipe.lr_schedule == "one_cycle":
        return recipe.lr * one_cycle(step, recipe.max_epoch * per_epoch)
    decays = sum(step // per_epoch >= epoch for epoch in recipe.lr_decay_steps)
    return recipe.lr * recipe.lr_decay**decays


def compute_loss(outputs: Tensor, targets: Tensor, classes: list[list[str]] | None, regression_loss: str) -> Tensor:
    """Summed over the labels that are there. `targets` is (B, targets), with NaN where a label is missing."""
    known = ~targets.isnan()
    targets = targets.nan_to_num()
    if classes and len(classes[0]) == 2:
        losses = F.binary_cross_entropy_with_logits(outputs, targets, reduction="none")
    elif classes:
        losses = F.cross_entropy(outputs, targets[:, 0].long(), reduction="none")[:, None]
    elif regression_loss == "L1":
        losses = F.l1_loss(outputs, targets, reduction="none")
    else:
        losses = F.mse_loss(outputs, targets, reduction="none")
    return (known * losses).sum()


class Learner:
    """A model, its optimizer, and the graphs that it learns from."""

    def __init__(self, model: GraphNet, train: Encoded, recipe: Recipe, hardware: Hardware) -> None:
        self.model = model
        self.net = lean_parallel(model, hardware)
        self.train = train
        self.recipe = recipe
        self.hardware = hardware
        self.per_epoch = math.ceil(len(train) / recipe.batch_size)
        momentum = {"momentum": recipe.momentum} if recipe.optimizer == "SGD" else {}
        kind = getattr(torch.optim, recipe.optimizer)
        self.optimizer = kind(model.parameters(), weight_decay=recipe.wd, fused=True, **momentum)

    def step(self, rows: np.ndarray, rate: float, epoch: int) -> float:
        """One update on these graphs. Returns the mean loss over their labels."""
        device = self.hardware.device
        labels = max(1, int((~self.train.targets[rows].isnan()).sum()))
        total = torch.zeros((), dtype=torch.float64, device=device)
        self.optimizer.zero_grad()
        for piece in self.train.pieces(ranks.share(rows)):  # only one, unless the graphs are large
            batch = self.train.batch(piece, draw=epoch + 1, device=device)
            targets = upload(self.train.targets[piece], device)
            with self.hardware.autocast():
                outputs = self.net(batch).float()
            loss = compute_loss(outputs, targets, self.train.encoder["classes"], self.recipe.loss) / labels
            loss.backward()
            total += loss.detach()
        ranks.sum_gradients(self.model.parameters())
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        return ranks.total(total.item())


# ----------------------------------------------------------------------------------------------------------- loop

OWN_FILES = [*snapshots.FILES, "targets.csv"]


def train_epochs(run: Run, learner: Learner, data: Data) -> None:
    recipe = learner.recipe
    per_epoch = learner.per_epoch
    losses = run.state.setdefault("train_loss", [])  # of every step
    before_training = recipe.lr_schedule != "one_cycle"  # upstream also validates the untrained model
    while True:
        if stopping.validation_is_due(run, per_epoch, recipe.valid_epoch, before_training):
            validate(run, learner, data)  # which may end the run early
        if run.step == run.steps:
            return
        epoch, done = divmod(run.step, per_epoch)
        seed = [recipe.seed, epoch]
        batches = epoch_batches(learner.train.sizes, recipe.batch_size, seed, recipe.shuffle, recipe.bucket)
        learner.model.train()
        for rows in batches[done:]:
            run.stop_if_asked()
            run.save_if_due()
            with run.timed(len(rows)):
                loss = learner.step(rows, learning_rate(recipe, run.step, per_epoch), epoch)
                losses.append(run.require_finite(loss))
            run.step += 1
            run.metrics.add_events(run.step, {"train_loss": loss})
            if recipe.display_iter and run.step % recipe.display_iter == 0:
                log.info(f"Loss @ epoch {epoch + 1:04d} iteration {run.step:08d} = {loss:.6g}")
        if (epoch + 1) % recipe.snapshot_epoch == 0:
            snapshots.save(run, f"{epoch + 1:07d}", epoch + 1)


def validate(run: Run, learner: Learner, data: Data) -> None:
    recipe = learner.recipe
    found = scores.evaluate(learner.model, data.parts.get("validation"), recipe.test_batch_size).overall
    if recipe.keep == "last":
        run.best = {}
    run.keep_if_best(found, data.metric)

    epoch = run.step // learner.per_epoch
    row = {"epoch": epoch, "lr": learning_rate(recipe, max(0, run.step - 1), learner.per_epoch)}
    recent = run.state["train_loss"][run.state.get("validated", 0) :]
    if recent:
        row["train_loss"] = sum(recent) / len(recent)
    row |= {f"valid_{name}": value for name, value in found.items()}
    run.record(row, {"val_loss": found.get(data.metric)})

    history = run.state.setdefault("val_loss", [])
    if found:
        history.append(found[data.metric])
    run.state["validated"] = run.step
    if stopping.has_stalled(history, recipe.patience):
        stopping.end_early(run)
    if run.best["step"] == run.step:
        snapshots.save(run, "best", epoch + 1)


def finish(run: Run, learner: Learner, data: Data, blend: bool, trust: bool, holds_out: bool) -> None:
    run.save()  # since what follows can take minutes
    snapshots.save(run, "last", run.step // learner.per_epoch + 1)
    lanczos_network.save_stats(run)
    close(run, data.parts, learner.recipe.test_batch_size, blend, trust, holds_out)


def train(args: Namespace) -> None:
    with Run(args, TRAINER, __file__, OWN_FILES) as run:
        run.inherit(NO_EFFECT_ON_WEIGHTS, RELEASED)
        hardware = select_hardware(args)
        resumed = snapshots.resume(run, args.resume_model) if args.is_resume else {}
        lanczos_network.refuse_unrepaired(resumed, args.model)
        source = resumed or run.starting_weights()
        run.refuse_changed_file("meta_data_path")
        if not (args.train_data or args.data_path):
            args.train_data, args.test_data = write_demo(run.workspace())
        data = load_data(args, run.workspace() / "cache", run.saved_settings)
        model = new_model(vars(args), data.encoder, hardware)
        for part in data.parts.values():
            part.check_twins(model)
        learner = Learner(model, data.parts["training"], cli.pick(Recipe, args), hardware)
        if source:
            copy_weights(model, data.encoder, source)

        may_change = list(NO_EFFECT_ON_WEIGHTS)
        if args.lr_schedule == "steps":  # one cycle depends on the run's length
            may_change.append("max_epoch")
        measures = ["valid_mae", "valid_rmse", "valid_mse"]
        if data.encoder["classes"]:
            measures = ["valid_logloss", "valid_auc", "valid_accuracy"]
        run.begin(
            model,
            [learner.optimizer],
            steps=run.state.get("stopped_at", args.max_epoch * learner.per_epoch),
            encoders=data.encoder,
            data={name: part.graphs.fingerprint() for name, part in data.parts.items()},
            columns=["epoch", "lr", "train_loss", *measures],
            may_change=may_change,
        )
        if not run.finished:
            snapshots.save_config(run, lanczos_network.CONFIG_FLAGS)
            log.settings(args, "hidden_dim", "max_epoch", "batch_size")
            train_epochs(run, learner, data)
            finish(run, learner, data, args.blend, args.trust, cli.pick(options.Sources, args).holds_out)
        run.report(data.metric, "constant")


# ----------------------------------------------------------------------------------------------------- prediction

MODEL_FLAGS = ["model", "standardise", *(field.name for field in fields(Architecture))]


@dataclass(frozen=True)
class Predictor:
    """A trained network, with all that it needs for new graphs."""

    model: GraphNet
    encoder: Encoder
    flags: Namespace  # with the model's own settings
    partner: Partner | None
    trust: Trust | None

    def outputs(self, part: Part) -> tuple[Tensor, Encoded]:
        data = encode(self.flags, part, self.encoder)
        data.check_twins(self.model)
        deep = scores.outputs_of(self.model, data, self.flags.test_batch_size)
        return outputs_by_part(deep, self.partner, data)["blend"], data

    def write_predictions(self, path: Target, source: Source, given: ReadOptions) -> None:
        """Write a prediction for each graph of `source`, and score them if it has labels."""
        reading = replace(cli.pick(GraphOptions, self.flags), **asdict(given))
        reading = replace(reading, keep_empty=True)
        graphs = read_graphs(source, reading, self.encoder["header"])
        report_unusable(graphs, source, "left empty")
        outputs, data = self.outputs(Part(graphs))
        write_predictions(path, outputs, data, self.trust)
        scores.report(outputs, data)


def load_model(args: Namespace, hardware: Hardware) -> Predictor:
    """The flags take the model's own settings."""
    saved = checkpoint.load_trained(args, TRAINER)
    lanczos_network.refuse_unrepaired(saved, args.model)
    if "encoders" in saved:
        cli.refuse_other_model(args, saved["settings"], MODEL_FLAGS)
        for name in [*MODEL_FLAGS, "seed"]:
            setattr(args, name, saved["settings"][name])
        encoder = saved["encoders"]
    elif args.data_path or args.train_data:
        encoder = load_data(args, None, {}).encoder
    else:
        raise InputError("upstream's snapshots hold neither settings nor the labels' scale: give their config with -c")
    model = build_model(vars(args), encoder)
    copy_weights(model, encoder, saved)
    return Predictor(model.to(hardware.device).eval(), encoder, args, saved.get("partner"), saved.get("trust"))


def predict(args: Namespace) -> None:
    predictor = load_model(args, select_hardware(args))
    predictor.write_predictions(output_path(args), args.predict, cli.pick(ReadOptions, args))


def test(args: Namespace) -> None:
    """Upstream's -t: only score the test data."""
    predictor = load_model(args, select_hardware(args))
    encoder = predictor.encoder
    part: Part | None
    if args.test_data:
        graphs = read_graphs(args.test_data, cli.pick(GraphOptions, args), encoder["header"])
        part = Part(usable(graphs, args.test_data, encoder["header"]))
    else:
        part = cli.pick(lanczos_network.PickledData, args).read("test")
    if not part:
        raise InputError("-t needs --test_data, or test files in dataset.data_path")
    scores.report(*predictor.outputs(part))


def load(path: serving.Location, device: str = "cpu") -> serving.Model:
    """The trained model of a run's folder or a checkpoint. Its `predict` also takes a list of SMILES."""
    args = build_parser().for_model(path)
    with serving.loading(device) as hardware:
        return serving.Model(load_model(args, hardware).write_predictions, single_name="smiles")


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_flags(argv)
    if args.test:
        test(args)
        return
    if not args.predict or (args.train_data and not args.checkpoint):
        train(args)
    if args.predict:
        predict(args)


if __name__ == "__main__":
    sys.exit(main())
