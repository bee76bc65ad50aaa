"""Predicting properties of molecules and graphs with LanczosNet, or with any of ten other graph networks.

Each node has a state, which every layer updates from the messages of other nodes. A readout turns the last states into
the graph's prediction. Liao et al., ICLR 2019, arXiv:1901.01484; "upstream" is their program, LanczosNetwork.

The data is a table of SMILES and measurements, an SDF file, a TU folder, JSON Lines, or a file of prepare_graphs.py.

  python train_graph.py                                          # a demo on generated graphs
  python train_graph.py --train_data molecules.csv --model GAT   # the same command resumes a stopped run
  python train_graph.py --predict new.csv
"""

import itertools
import math
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from common import checkpoint, cli, graphs, log, ranks, rates
from common.errors import InputError
from common.hardware import Hardware
from common.kernels.edge_mlp import EdgeMLP
from common.kernels.linear import LargeLinear
from common.run import Run
from common.tables import serving
from common.upstream import lanczos_network

TRAINER = "train_graph"
Graphs = graphs.Graphs
read_graphs = graphs.read  # every file goes through it, so a function of your own can take its place

# ---------------------------------------------------------------------------------------------- flags and presets

TUNED = {
    "features": "stereo",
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
    "tf32": True,
}
PRESETS: dict[str, dict[str, Any]] = {
    "demo": TUNED | {"max_epoch": 15},
    "tuned": TUNED,
    "upstream": {"features": "elements", "valid_fraction": 0.0, "seed": 1234},
    "paper": {"features": "elements", "seed": 1234},  # lanczos_network.PUBLISHED adds to these two
}


def distances(text: str) -> list[int]:
    return cli.integers(0)(text) if text else []


def build_parser() -> lanczos_network.Parser:
    parser = lanczos_network.Parser(TRAINER, __doc__, PRESETS)
    add = parser.group("start here", affects="model")  # so --predict refuses a value other than the trained one
    add("--model", choices=list(MODELS), default="LanczosNet", metavar="NAME", help="The network: %(choices)s.")

    add = parser.group("model", affects="model")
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
    add("--bucket", **cli.OFF, help="When shuffling, batch graphs of similar size, which spares padding.")
    add("--keep", choices=["best", "last"], default="best", help="Keep the weights that validate best, or the last.")
    add("--valid_epoch", type=cli.positive, default=1, help="The number of epochs between validations.")
    add(
        "--patience",
        type=cli.count,
        default=0,
        help="Stop after N validations without a new best. With 0, stop after ten in a row whose loss does not fall.",
    )

    add_network_flags(parser)
    graphs.add_flags(parser)
    return parser


def add_network_flags(parser: lanczos_network.Parser) -> None:
    add = parser.group("LanczosNet and AdaLanczosNet", affects="model")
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

    add = parser.group("ChebyNet, DCNN, GraphSAGE and GAT", affects="model")
    add("--polynomial_order", type=cli.repeats(1), default=5, help="The highest order of ChebyNet's polynomials.")
    add("--diffusion_dist", type=distances, default=[3, 5, 7, 10, 20, 30], help="The lengths of DCNN's random walks.")
    add("--num_sample_neighbors", type=cli.positive, default=40, help="How many neighbours GraphSAGE draws.")
    add("--agg_func", choices=["Mean", "Max", "LSTM"], default="Mean", help="How GraphSAGE combines those neighbours.")
    add("--num_heads", type=cli.integers(1), default=[8], help="GAT's heads for a channel, in all layers or in each.")

    add = parser.group("GGNN, GPNN and MPNN", affects="model")
    add("--num_prop", type=cli.repeats(1), default=15, help="The number of rounds of messages.")
    add("--aggregate_type", choices=["avg", "sum"], default="avg", help="How a node combines its neighbours' messages.")
    add("--update_func", choices=["GRU", "RNN"], default="GRU", help="The recurrent cell of GGNN and GPNN.")
    add("--msg_func", choices=["MLP", "embedding"], default="MLP", help="What makes MPNN's messages along an edge.")
    add("--num_step_set2vec", type=cli.repeats(1), default=10, help="The number of steps in MPNN's readout.")
    add("--num_partition", type=cli.positive, default=3, help="The number of parts that GPNN cuts a graph into.")
    add("--num_prop_cluster", type=cli.repeats(0), default=1, help="The number of steps within those parts in a round.")
    add("--num_prop_cut", type=cli.repeats(0), default=1, help="The number of steps between those parts in a round.")


def parse_flags(argv: Sequence[str] | None) -> Namespace:
    parser = build_parser()
    args = parser.resolve(argv)
    if "hidden_dim" in args.typed and len(args.hidden_dim) > 1 and "num_layer" not in args.typed:
        args.num_layer = len(args.hidden_dim)
    for name in ("hidden_dim", "num_heads"):
        numbers = getattr(args, name)
        if numbers != "auto" and 1 < len(numbers) < args.num_layer:
            parser.error(f"--{name} needs one number, or one for each of the {args.num_layer} layers")
    if issubclass(MODELS[args.model], GGNN) and "num_layer" in args.typed and args.num_layer != 1:
        parser.error(f"{args.model} has one layer, which it applies --num_prop times")
    if args.model in ("GGNN", "GPNN") and args.msg_func != "MLP":
        parser.error(f"{args.model} takes only --msg_func MLP")
    if len(set(args.short_diffusion_dist)) < len(args.short_diffusion_dist):
        parser.error("--short_diffusion_dist repeats a distance")
    if args.model == "GraphSAGE" and args.num_layer < 2:
        parser.error("GraphSAGE runs one layer fewer than --num_layer, as upstream, so give at least 2")
    if "patience" in args.typed and args.keep == "last":
        parser.error("--patience stops some epochs after the best weights, so it contradicts --keep last")
    return args


def size_to_data(args: Namespace, loaded: graphs.Loaded) -> None:
    """Settle the flags that a preset leaves at `auto`. Nothing changes one after this."""
    train = loaded.parts["training"]
    classifies = bool(loaded.classes)
    features = train.header.get("features")  # which only molecules have
    if features in ("rich", "stereo"):  # which include a weight and a charge
        args.standardise = True
    # A classifier memorises similar molecules, so a random split would give it too large a share of the blend.
    has_many_scaffolds = features and len(np.unique(train.scaffolds)) >= max(100, len(train) / 5)
    cli.settle(args, split="scaffold" if classifies and has_many_scaffolds else "random")

    is_large = len(train) >= 5000
    width = 128 if is_large else 64
    if args.model == "GAT":  # whose width is that of one head
        width //= 8
    usual_epochs = 18 if classifies else 60  # classes are soon learnt by heart
    most_epochs = int(np.clip(1000 * usual_epochs / len(train), usual_epochs, 100))  # a tiny set needs its steps too
    epochs = int(np.clip(6e6 / len(train.nodes), 5, most_epochs))  # about 6 million nodes in all
    new_share = loaded.new_share()
    if new_share is not None:  # so a night's cost follows its new graphs
        epochs = max(2, round(new_share * min(epochs, usual_epochs)))
    rate = 0.001 if classifies and not is_large else 0.002
    # A small validation set would pick the best epoch by chance. After one cycle, the last weights are a safer choice.
    keeps_last = not is_large and args.lr_schedule == "one_cycle" and "patience" not in args.typed
    cli.settle(args, hidden_dim=[width], batch_size=64 if is_large else 32, max_epoch=epochs)
    cli.settle(args, lr=rate, bucket=len(train) >= 500, keep="last" if keeps_last else "best")


# ---------------------------------------------------------------------------------------------------------- model
# B graphs in a batch, padded to n nodes; h the nodes' states, of width d; t the number of a layer; K eigenpairs.
# C channels: one for all edges together, and one for each kind of edge. batch["L"] has their operators, (B, C, n, n).
# An operator's padded rows and columns are 0 and the readout is masked, so padding never reaches a prediction.

Batch = dict[str, Any]  # common/graphs/batches.py lists its tensors
Needs = dict[str, Any]  # the arguments of graphs.Encoded.prepare
Layer = TypeVar("Layer", bound=nn.Module)
EPSILON = torch.finfo(torch.float32).eps
BREAKDOWN = 1e-4  # the length of a Lanczos vector below which the iteration has ended


def with_xavier(layer: Layer) -> Layer:
    """The layer with upstream's starting weights: Xavier's for the matrices, and 0 for the biases."""
    for parameter in layer.parameters():
        if parameter.dim() > 1:
            nn.init.xavier_uniform_(parameter)
        else:
            nn.init.zeros_(parameter)
    return layer


def mlp(*widths: int, xavier: bool = True) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    network = nn.Sequential(*layers[:-1])
    return with_xavier(network) if xavier else network


def powers(matrix: Tensor, exponents: Sequence[int]) -> list[Tensor]:
    """The matrix powers, by rising exponent."""
    return [torch.linalg.matrix_power(matrix, exponent) for exponent in sorted(exponents)]


def apply_operators(operators: Tensor, h: Tensor) -> Tensor:
    """(B, n, m, n), (B, n, d) -> (B, n, m d): each operator times h, side by side, in one product."""
    return torch.einsum("bimj,bjd->bimd", operators, h).flatten(2)


class GraphNet(nn.Module):
    """What all networks share: the inputs and the readout. A network adds `build` and `propagate`."""

    embedding_name = "embedding"  # parameters have upstream's names, and these two differ between its networks
    head_name = "output_func.0"

    def __init__(self, args: Namespace, encoder: graphs.Encoder) -> None:
        super().__init__()
        self.args = args
        self.node_kinds = len(encoder["node_kinds"])  # 0 if the nodes have only float features
        self.features = len(encoder["feature_mean"])
        self.channels = len(encoder["edge_kinds"]) + 1
        self.outputs = len(encoder["trivial"])
        inputs = self.features
        if self.node_kinds:
            width = self.node_kinds if isinstance(self, AdaLanczosNet) else args.input_dim  # as upstream
            self.add_module(self.embedding_name, nn.Embedding(self.node_kinds, width))
            inputs += width
        self.build_readout(self.build(inputs))

    def needs(self) -> Needs:
        """What a batch must have besides the nodes and edges."""
        twins_are_equal = not (self.args.dropout or self.features)
        return {"twins": twins_are_equal and type(self) in MERGE_TWINS}

    def build(self, inputs: int) -> int:
        """Make the layers, and return the width of their output."""
        raise NotImplementedError

    def build_readout(self, width: int) -> None:
        if self.args.readout == "pooled":
            self.pooled = mlp(2 * width, 2 * max(width, 64), self.outputs)
            return
        self.att_func: nn.Module = mlp(width, 1)
        parent, index = self.head_name.split(".")
        if not hasattr(self, parent):
            self.add_module(parent, nn.Module())
        self.get_submodule(parent).add_module(index, with_xavier(nn.Linear(width, self.outputs)))

    def forward(self, batch: Batch) -> Tensor:
        """A batch -> (B, outputs)."""
        batch = dict(batch)  # a copy, to which the layers add what they share
        x = batch["features"]
        if self.node_kinds:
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
        if self.args.readout == "pooled":
            total = (h * counts).sum(1) / (10 * nodes).sqrt()  # between a mean, which loses the size, and a sum
            largest = h.masked_fill(counts == 0, -1e4).amax(1)
            return self.pooled(torch.cat([total, largest], 1))
        gates = self.att_func(h).sigmoid() * counts
        outputs = self.get_submodule(self.head_name)(h)
        return (gates * outputs).sum(1) / nodes

    def per_layer(self, numbers: list[int]) -> list[int]:
        """A flag gives one number for all layers, or one for each."""
        layers = self.args.num_layer
        return (numbers * layers)[:layers]

    def drop(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.args.dropout, self.training)


class GCN(GraphNet):
    """The first family: a layer joins its m messages and applies one linear map.

    A message is an operator times h, so a network can be as little as its `operators` and `count_messages`.
    """

    def count_messages(self) -> int:
        return self.channels

    def operators(self, x: Tensor, batch: Batch) -> list[Tensor]:
        """Each is (B, n, n), and is the same in every layer."""
        return list(batch["L"].unbind(1))

    def build(self, inputs: int) -> int:
        self.head_name = f"filter.{self.args.num_layer}"
        widths = self.per_layer(self.args.hidden_dim)
        if isinstance(self, GraphSAGE):  # upstream never runs its last layer
            widths.pop()
        self.input_widths = widths if self.args.residual else [inputs, *widths[:-1]]
        self.filter = nn.ModuleDict()
        for t, d in enumerate(self.input_widths):
            self.filter[str(t)] = with_xavier(LargeLinear(self.count_messages() * d, widths[t]))
        if self.args.residual:
            if len(set(widths)) > 1:
                raise InputError("--residual needs layers of one width; give one --hidden_dim, or --residual false")
            self.input_func = mlp(inputs, d)
            self.mixers = nn.ModuleList(with_xavier(LargeLinear(d, d)) for _ in widths)
            self.norms = nn.ModuleList(nn.LayerNorm(d) for _ in range(len(widths) + 1))
        return widths[-1]

    def propagate(self, h: Tensor, batch: Batch) -> Tensor:
        operators = torch.stack(self.operators(h, batch), 2)  # (B, n, m, n)
        layers = range(len(self.input_widths))
        if not self.args.residual:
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
        return self.channels + self.args.polynomial_order

    def operators(self, x: Tensor, batch: Batch) -> list[Tensor]:
        identity = batch["real"].diag_embed().to(x)
        laplacian = -graphs.normalised(batch["adjacency"].sum(1))
        terms = [identity, laplacian]
        while len(terms) <= self.args.polynomial_order:
            terms.append(2 * laplacian @ terms[-1] - terms[-2])
        return [*batch["L"][:, 1:].unbind(1), *terms[1:], identity]


class DCNN(GCN):
    """Adds random walks of several lengths."""

    def count_messages(self) -> int:
        return self.channels + len(self.args.diffusion_dist)

    def operators(self, x: Tensor, batch: Batch) -> list[Tensor]:
        walk = F.normalize(batch["adjacency"].sum(1), p=1, dim=2)
        longer_walks = powers(walk, self.args.diffusion_dist)
        return [walk, *batch["L"][:, 1:].unbind(1), *longer_walks]


class GraphSAGE(GCN):
    """Combines S neighbours that are drawn for each node and channel."""

    def needs(self) -> Needs:
        return {"neighbours": self.args.num_sample_neighbors}

    def build(self, inputs: int) -> int:
        width = super().build(inputs)
        if self.args.agg_func == "LSTM":
            self.agg_func = nn.ModuleList(with_xavier(nn.LSTMCell(d, d)) for d in self.input_widths)
        return width

    def operators(self, x: Tensor, batch: Batch) -> list[Tensor]:
        """The mean of a sample is an operator too: how often each node was drawn."""
        drawn = batch["neighbours"].permute(0, 3, 1, 2)  # (B, C, n, S)
        shares = torch.zeros_like(batch["L"]).scatter_(3, drawn, 1 / drawn.shape[3], reduce="add")
        return list(shares.unbind(1))

    def layer(self, t: int, h: Tensor, operators: Tensor, batch: Batch) -> Tensor:
        if self.args.agg_func == "Mean":
            messages = apply_operators(operators, h)
        else:
            messages = self.combine(t, h, batch["neighbours"]).view(*h.shape[:2], -1)
        return F.normalize(self.filter[str(t)](messages).relu(), dim=2)

    def combine(self, t: int, h: Tensor, neighbours: Tensor) -> Tensor:
        """(B, n, d), (B, n, S, C) -> (B n C, d), by the maximum or by an LSTM."""
        drawn = h.take_along_dim(neighbours.flatten(1)[..., None], 1).unflatten(1, neighbours.shape[1:])
        drawn = drawn.movedim(2, 0).flatten(1, 3)  # (S, B n C, d)
        if self.args.agg_func == "Max":
            return drawn.amax(0)
        state: Any = None
        for rows in drawn:
            state = self.agg_func[t](rows, state)
        return state[0]


class LanczosNet(GCN):
    """Adds R long-range operators V diag(u) V^T, where each layer has its own map from eigenvalues' powers to u.

    Twins, such as the hydrogens of a carbon, have equal states in every layer, so they share one row of the batch.
    After an edit that tells them apart, such as a mean over rows that ignores batch["counts"], the run notices the
    difference and gives each its own row.
    """

    def needs(self) -> Needs:
        args = self.args
        return super().needs() | {
            "eigenpairs": args.num_eig_vec,
            "whole_eigenspaces": args.whole_eigenspaces,
            "matrices": args.num_layer * (self.channels + 2 * len(args.long_diffusion_dist)),
        }

    def count_messages(self) -> int:
        return self.channels + len(self.args.short_diffusion_dist) + len(self.args.long_diffusion_dist)

    def filter_widths(self) -> tuple[int, int]:
        """The outer and the hidden width of the spectral filter."""
        return len(self.args.long_diffusion_dist), self.args.spectral_filter_width or 128

    def build(self, inputs: int) -> int:
        width = super().build(inputs)
        outer, hidden = self.filter_widths()
        is_learnt = outer and self.args.spectral_filter_kind == "MLP"
        self.spectral_filter = nn.ModuleList()
        for _ in self.input_widths:
            self.spectral_filter.append(mlp(outer, hidden, hidden, hidden, outer) if is_learnt else nn.Identity())
        return width

    def operators(self, x: Tensor, batch: Batch) -> list[Tensor]:
        if self.args.long_diffusion_dist:
            self.add_spectrum(x, batch)
        return powers(batch["L"][:, 0], self.args.short_diffusion_dist) + super().operators(x, batch)

    def add_spectrum(self, x: Tensor, batch: Batch) -> None:
        values = batch["eigenvalues"]
        batch["powers"] = torch.stack([values**exponent for exponent in self.args.long_diffusion_dist], 2)

    def long_range(self, t: int, batch: Batch) -> Tensor:
        """The R operators, (B, n, R, n)."""
        v = batch["eigenvectors"]  # (B, n, K)
        u = self.spectral_filter[t](batch["powers"])  # (B, K, R)
        senders = v * batch["counts"][..., None]
        return torch.einsum("bik,bkr,bjk->birj", v, u, senders)

    def layer(self, t: int, h: Tensor, operators: Tensor, batch: Batch) -> Tensor:
        if self.args.long_diffusion_dist:
            short_range, of_channels = operators.tensor_split([len(self.args.short_diffusion_dist)], 2)
            operators = torch.cat([short_range, self.long_range(t, batch), of_channels], 2)
        return super().layer(t, h, operators, batch)


class AdaLanczosNet(LanczosNet):
    """Learns the graph's weights from the node vectors, and filters the result of K Lanczos steps on them."""

    def needs(self) -> Needs:
        return {"start": True, "matrices": super().needs()["matrices"]}

    def filter_widths(self) -> tuple[int, int]:
        outer = self.args.num_eig_vec**2 * len(self.args.long_diffusion_dist)
        return outer, self.args.spectral_filter_width or 4096

    def add_spectrum(self, x: Tensor, batch: Batch) -> None:
        args = self.args
        real = batch["real"]
        pairs = real[:, None] & real[..., None]
        x = x.double()  # the iteration ends on a threshold, which rounding errors must not decide
        squares = x.square().sum(2)
        squared_distances = (squares[:, None] + squares[..., None] - 2 * x @ x.mT) * pairs
        bandwidth = squared_distances.sum((1, 2)) / pairs.sum((1, 2))
        bandwidth = bandwidth.clamp(min=1e-6)[:, None, None]
        kernel = (-squared_distances / bandwidth).exp()
        operator = graphs.normalised(kernel * batch["L"][:, 0].sign())
        start = batch["start"].double()
        tridiagonal, basis = lanczos(operator, start, real.sum(1), args.num_eig_vec, args.use_reorthogonalization)
        batch["powers"] = torch.stack(powers(tridiagonal, args.long_diffusion_dist), 2).float()
        batch["basis"] = basis.float()

    def long_range(self, t: int, batch: Batch) -> Tensor:
        basis = batch["basis"]  # (B, n, K)
        y = batch["powers"]  # (B, K, R, K)
        if self.args.spectral_filter_kind == "MLP":
            k = self.args.num_eig_vec
            y = self.spectral_filter[t](y.flatten(1))
            y = y.view(len(y), k, k, -1).mT  # upstream reads the output in another order than the input
            y = (y + y.transpose(1, 3)) / 2
        return torch.einsum("bik,bkrl,bjl->birj", basis, y, basis)


def lanczos(operator: Tensor, start: Tensor, sizes: Tensor, steps: int, reorthogonalise: bool) -> tuple[Tensor, Tensor]:
    """The tridiagonal matrix (B, K, K) and the basis (B, n, K), both 0 from where a graph's iteration has ended.

    `start` is (B, n), and `sizes` are the graphs' numbers of nodes.
    """
    basis = [F.normalize(start)[..., None]]  # each (B, n, 1)
    alphas = []  # the diagonal, each (B, 1, 1)
    betas: list[Tensor] = []  # what is beside it
    for j in range(steps):
        z = operator @ basis[j]
        alphas.append(basis[j].mT @ z)
        z = z - alphas[j] * basis[j]
        if j:
            z = z - betas[j - 1] * basis[j - 1]
        if j and reorthogonalise:
            for _ in range(2):  # the second pass removes the rounding errors of the first
                earlier = torch.cat(basis[:j], 2)
                z = z - earlier @ (earlier.mT @ z)
        beta = z.norm(dim=1, keepdim=True)
        goes_on = (beta >= BREAKDOWN) & (j + 1 < sizes[:, None, None])
        betas.append(beta * goes_on)
        basis.append(z / (beta + EPSILON) * goes_on)

    above = torch.cat(betas, 2)[:, 0, :-1].diag_embed(1)
    tridiagonal = torch.cat(alphas, 2)[:, 0].diag_embed() + above + above.mT
    return tridiagonal, torch.cat(basis[:-1], 2)


class GGNN(GraphNet):
    """The second family: in every round, one recurrent cell updates each node from the messages of all channels.

    Here a message is an MLP of the sender's state.
    """

    def build(self, inputs: int) -> int:
        d = self.args.hidden_dim[0]
        self.input_func = mlp(inputs, d)
        self.update_func = self.cell(self.channels * d, d)
        self.build_messages(d)
        return d

    def cell(self, inputs: int, d: int) -> nn.Module:
        if self.args.update_func == "RNN" and not isinstance(self, MPNN):
            return with_xavier(nn.RNNCell(inputs, d, nonlinearity="relu"))
        return with_xavier(nn.GRUCell(inputs, d))

    def build_messages(self, d: int) -> None:
        self.msg_func = nn.ModuleList(mlp(d, 128, d, xavier=False) for _ in range(self.channels))

    def messages(self, h: Tensor, links: Tensor) -> Tensor:
        """(B, n, d), and (B, C, n, n) the weight of each neighbour -> (B, C, n, d)."""
        return links @ torch.stack([message(h) for message in self.msg_func], 1)

    def aggregator(self, links: Tensor) -> Tensor:
        return F.normalize(links, p=1, dim=-1) if self.args.aggregate_type == "avg" else links

    def before_round(self, h: Tensor, batch: Batch) -> Tensor:
        return h

    def propagate(self, h: Tensor, batch: Batch) -> Tensor:
        h = self.input_func(h)
        links = self.aggregator(batch["L"].sign())
        for _ in range(self.args.num_prop):
            h = self.before_round(h, batch)
            messages = self.messages(h, links).transpose(1, 2).flatten(2)  # (B, n, C d)
            h = self.drop(update_nodes(self.update_func, messages, h))
        return h


def update_nodes(cell: nn.Module, messages: Tensor, h: Tensor) -> Tensor:
    return cell(messages.flatten(0, 1), h.flatten(0, 1)).view_as(h)


class GPNN(GGNN):
    """Before each round, also propagates within the parts of a partition, and across its cuts."""

    def needs(self) -> Needs:
        return {"parts": self.args.num_partition, "whole_eigenspaces": self.args.whole_eigenspaces}

    def build_messages(self, d: int) -> None:
        super().build_messages(d)
        self.update_func_partition = self.cell(d, d)
        self.state_func = mlp(3 * d, 512, d)

    def propagate(self, h: Tensor, batch: Batch) -> Tensor:
        same_part = batch["partition"][:, None] == batch["partition"][..., None]
        linked = batch["adjacency"].amax(1)
        loops = batch["real"].diag_embed()
        batch["within"] = self.aggregator(graphs.normalised(linked * same_part + loops))
        batch["across"] = self.aggregator(graphs.normalised(linked * ~same_part + loops))
        return super().propagate(h, batch)

    def spread(self, h: Tensor, links: Tensor, steps: int) -> Tensor:
        for _ in range(steps):
            h = update_nodes(self.update_func_partition, links @ self.msg_func[0](h), h)
        return h

    def before_round(self, h: Tensor, batch: Batch) -> Tensor:
        within = self.spread(h, batch["within"], self.args.num_prop_cluster)
        across = self.spread(h, batch["across"], self.args.num_prop_cut)
        return self.state_func(torch.cat([h, within, across], 2))


class MPNN(GGNN):
    """A message is an MLP of an edge's two ends, or the sender's state times a matrix for the kind of edge."""

    embedding_name = "node_embedding"

    def build_messages(self, d: int) -> None:
        if self.args.msg_func == "MLP":
            self.edge_func = nn.ModuleList(EdgeMLP(d, hidden=64) for _ in range(self.channels))
        else:
            self.edge_embedding = nn.Embedding(self.channels, d * d)

    def messages(self, h: Tensor, links: Tensor) -> Tensor:
        if self.args.msg_func == "MLP":
            return torch.stack([message(h, links[:, c]) for c, message in enumerate(self.edge_func)], 1)
        d = h.shape[2]
        return links @ h[:, None] @ self.edge_embedding.weight.view(-1, d, d)

    def build_readout(self, width: int) -> None:
        self.att_func = Set2Set(width, self.args.num_step_set2vec)
        self.output_func = mlp(2 * width, self.outputs)

    def read_out(self, h: Tensor, counts: Tensor) -> Tensor:
        return self.output_func(self.att_func(h, counts > 0))


class Set2Set(nn.Module):
    """An LSTM that attends to the nodes at each of its steps."""

    def __init__(self, d: int, steps: int) -> None:
        super().__init__()
        self.steps = steps
        self.W_1 = nn.Parameter(nn.init.xavier_uniform_(torch.empty(d, d)))
        self.W_2 = nn.Parameter(nn.init.xavier_uniform_(torch.empty(d, 1)))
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

    def needs(self) -> Needs:
        return {"matrices": 3 * self.args.num_layer * self.channels * max(self.args.num_heads)}

    def build(self, inputs: int) -> int:
        self.heads = self.per_layer(self.args.num_heads)
        self.filter = nn.ModuleList()
        self.att_net_1 = nn.ModuleList()
        self.att_net_2 = nn.ModuleList()
        for t, d in enumerate(self.per_layer(self.args.hidden_dim)):
            self.filter.append(self.linear_per_head(t, inputs, d, bias=False))
            self.att_net_1.append(self.linear_per_head(t, d, 1))
            self.att_net_2.append(self.linear_per_head(t, d, 1))
            for c, k in np.ndindex(self.channels, self.heads[t]):
                self.register_parameter(f"bias_{k}_{c}_{t}", nn.Parameter(torch.zeros(d)))
            inputs = self.channels * self.heads[t] * d
        return d

    def linear_per_head(self, t: int, inputs: int, outputs: int, bias: bool = True) -> nn.ModuleList:
        by_channel = nn.ModuleList()
        for _ in range(self.channels):
            by_channel.append(nn.ModuleList(nn.Linear(inputs, outputs, bias) for _ in range(self.heads[t])))
        return with_xavier(by_channel)

    def stacked(self, pattern: str, t: int) -> Tensor:
        """One parameter of all H heads."""
        names = [pattern.format(t=t, c=c, k=k) for c, k in np.ndindex(self.channels, self.heads[t])]
        return torch.stack(attrgetter(*names)(self))

    def project(self, t: int, h: Tensor) -> Tensor:
        """(B, n, inputs) -> (B, H, n, d)."""
        weights = self.stacked("filter.{t}.{c}.{k}.weight", t)  # (H, d, inputs)
        h = h[:, None]
        if self.training and self.args.dropout:  # each head drops other inputs
            h = self.drop(h.expand(-1, len(weights), -1, -1))
        return torch.einsum("bhni,hdi->bhnd", h, weights).contiguous()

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
MERGE_TWINS = [LanczosNet, GCN]  # the networks that may give twins one row. A subclass must be listed too


def build_model(args: Namespace, encoder: graphs.Encoder) -> GraphNet:
    return MODELS[args.model](args, encoder)


def copy_weights(model: GraphNet, encoder: graphs.Encoder, source: Mapping[str, Any]) -> None:
    """The rows of the embedding are matched by the kinds' names."""
    old = source.get("encoders", encoder)
    if old["edge_kinds"] != encoder["edge_kinds"]:
        raise InputError(f"those weights are for other kinds of edge: {', '.join(old['edge_kinds'])}")
    ids = {f"{model.embedding_name}.weight": (encoder["node_kinds"], old["node_kinds"])}
    last = model.args.num_layer - 1
    never_run = (f"filter.{last}.", f"agg_func.{last}.") if isinstance(model, GraphSAGE) else ()
    checkpoint.copy_weights(model, source["model"], ids, leave=never_run)


# ----------------------------------------------------------------------------------------------------------- step


def build_optimizer(model: GraphNet, args: Namespace) -> Optimizer:
    momentum = {"momentum": args.momentum} if args.optimizer == "SGD" else {}
    kind = getattr(torch.optim, args.optimizer)
    return kind(model.parameters(), weight_decay=args.wd, fused=True, **momentum)


def learning_rate(args: Namespace, step: int, per_epoch: int) -> float:
    if args.lr_schedule == "one_cycle":
        return args.lr * rates.one_cycle(step, args.max_epoch * per_epoch)
    return args.lr * rates.step_decay(step // per_epoch, args.lr_decay_steps, args.lr_decay)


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


def train_step(
    model: GraphNet,
    optimizer: Optimizer,
    rows: np.ndarray,
    args: Namespace,
    hardware: Hardware,
    data: graphs.Encoded,
    epoch: int = 1,
) -> dict[str, Tensor]:
    """One update on these rows of `data`. Returns figures whose means go into metrics.csv."""
    labels = max(1, int((~data.targets[rows].isnan()).sum()))
    total = torch.zeros((), device=hardware.device)
    optimizer.zero_grad()
    for piece in data.pieces(ranks.share(rows)):  # only one, unless the graphs are large
        batch = data.batch(piece, hardware.device, draw=epoch)
        outputs = hardware.forward(model, batch).float()
        loss = compute_loss(outputs, batch["targets"], data.encoder["classes"], args.loss) / labels
        loss.backward()
        total += loss.detach()
    ranks.sum_gradients(model.parameters())
    optimizer.step()
    return {"train_loss": ranks.total(total)}


# ----------------------------------------------------------------------------------------------------------- loop

OWN_FILES = ["model_snapshot_*.pth", "train_stats.p", "targets.csv"]


def load_data(args: Namespace, run: Run | None) -> dict[str, graphs.Encoded]:
    """The "training" graphs, and any "validation" and "test" graphs. The flags are then settled."""
    pickled = lanczos_network.read_data_path(args) if args.data_path else {}
    loaded = graphs.load(args, run, read_graphs, pickled)
    size_to_data(args, loaded)
    return graphs.split_and_encode(loaded, args)


def train(args: Namespace) -> None:
    with Run(args, TRAINER, __file__, OWN_FILES) as run:
        hardware = run.hardware
        reports = lanczos_network.Reports(run) if args.upstream_reports else None
        start = reports.starting_weights() if reports else run.starting_weights()
        data = load_data(args, run)
        training = data["training"]
        encoder = training.encoder
        if reports:
            reports.check(encoder)
        remark = f", of whose {args.num_layer} layers {args.num_layer - 1} run, as upstream"
        log.info(f"network: {args.model}{remark if args.model == 'GraphSAGE' else ''}")
        remedy = "Lower --hidden_dim, --spectral_filter_width or --num_eig_vec"
        model = hardware.build(lambda: build_model(args, encoder), remedy)
        if start:
            copy_weights(model, encoder, start)
        optimizer = build_optimizer(model, args)
        encoder["merges_twins"] = training.may_merge_twins(model, hardware.device)
        for part in data.values():
            part.prepare(**model.needs())

        per_epoch = math.ceil(len(training) / args.batch_size)
        may_change = ["merge_twins"]
        if args.lr_schedule == "steps":  # one cycle depends on the run's length
            may_change.append("max_epoch")
        logged = "valid_logloss valid_auc valid_accuracy" if encoder["classes"] else "valid_mae valid_rmse valid_mse"
        run.begin(  # if the folder holds a run, this restores its weights, optimizer, random state and run.step
            model,
            [optimizer],
            steps=args.max_epoch * per_epoch,
            encoders=encoder,
            data={name: part.graphs.fingerprint() for name, part in data.items()},
            columns=["epoch", "lr", "train_loss", *logged.split()],
            may_change=may_change,
        )
        if not run.finished:
            for epoch in run.stretches(itertools.count(0, per_epoch)):  # epoch 0 has no steps
                model.train()
                order = training.order(run.step // per_epoch, args.batch_size, args.shuffle, args.bucket)
                for rows in run.batches(order):  # it times and counts steps, saves, and stops on a signal
                    rates.set_rate(optimizer, learning_rate(args, run.step, per_epoch))
                    figures = train_step(model, optimizer, rows, args, hardware, training, epoch)
                    run.note(**figures)
                    if reports:
                        reports.after_step(figures, epoch)
                # Upstream validates before every valid_epoch-th epoch, and also the untrained model.
                is_due = (epoch + 1) % args.valid_epoch == 0 if epoch else args.lr_schedule != "one_cycle"
                loss = validate(run, model, data, per_epoch) if is_due or run.step == run.steps else None
                if reports:
                    reports.after_epoch(epoch, loss)
            if reports:
                reports.after_training(run.step // per_epoch)
            graphs.close(run, data)
        run.report(training.metric, baseline_name="constant")


def validate(run: Run, model: GraphNet, data: dict[str, graphs.Encoded], per_epoch: int) -> float | None:
    """Keep the model if it is the best, record a row, and stop if --patience has run out. Returns the main score."""
    args = run.args
    metric = data["training"].metric
    valid = graphs.evaluate(model, data.get("validation"))
    run.require_finite(valid.get(metric, 0), f"validation {metric}")
    run.keep_if_best(valid, metric if args.keep == "best" else None)  # without a metric, the last weights are kept

    row = {"epoch": run.step // per_epoch, "lr": learning_rate(args, max(0, run.step - 1), per_epoch)}
    row |= run.means()
    row |= {f"valid_{name}": value for name, value in valid.items()}
    run.record(row)
    run.end_if_stalled(args.patience)
    return valid.get(metric)


# ----------------------------------------------------------------------------------------------------- prediction


def load_predictor(args: Namespace, hardware: Hardware, read: Any = read_graphs) -> serving.Model:
    saved = serving.load_trained(args, TRAINER, __file__)
    if "encoders" not in saved:
        saved = lanczos_network.complete(saved, args, load_data)
    args.seed = saved["settings"]["seed"]  # from which some networks draw inputs
    model = build_model(args, saved["encoders"])
    copy_weights(model, saved["encoders"], saved)
    return graphs.predictor(model.to(hardware.device), saved, args, read)


def load(path: str | Path, device: str = "cpu") -> serving.Model:
    """The trained model of a run's folder or a checkpoint. Its `predict` also takes a list of SMILES."""
    return serving.load(build_parser(), load_predictor, path, device)


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_flags(argv)
    if args.test:
        lanczos_network.test(args, load_predictor, read_graphs)
    else:
        serving.train_or_predict(args, train, load_predictor)


if __name__ == "__main__":
    sys.exit(main())
