"""AutoFIS: a DeepFM click model that learns which pairs of fields matter.

Stage 0 searches: each pair has a gate, which the gRDA optimizer drives to exactly 0 unless the pair is of use. Stage 1
trains a fresh model on the pairs that are left. Liu et al., KDD 2020, arXiv:2003.11235; "upstream" is PaddleRec's.

The data is a raw click log: a table with a label, numbers and categories, or libsvm lines.

  python train_autofis.py                           # a demo on a generated log
  python train_autofis.py --train_data clicks.csv   # both stages; the same command resumes a stopped run
  python train_autofis.py --predict new.csv
"""

import copy
import math
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import checkpoint, cli, log, ranks
from common.clicks import answers, columns, scores
from common.clicks.cache import Data, forget
from common.clicks.closing import Closing, blended, catch_up_batches
from common.clicks.columns import ColumnFlags
from common.clicks.data import load_log, stored_schema
from common.clicks.demo import write_demo
from common.clicks.encoder import Encoder, copy_weights, encode, field_names
from common.clicks.order import Order
from common.clicks.pairs import Search, choose_pairs, read_comb_mask, write_pairs
from common.clicks.partner import pair_gains
from common.clicks.penalties import L2_EMBEDDINGS, L2_LAYERS, add_penalty, penalty_rates
from common.clicks.rows import Arrays, Rows
from common.errors import InputError
from common.folder import output_path
from common.hardware import Hardware, select_hardware
from common.kernels.lean_parallel import lean_parallel
from common.kernels.linear import LargeLinear
from common.kernels.pair_products import pair_products
from common.kernels.row_embedding import RowEmbedding
from common.kernels.sparse_updates import RowAdam, let_any_optimizer_take_sparse_gradients
from common.kernels.transfers import upload
from common.run import Run
from common.tables import serving
from common.tables.options import ReadOptions, Sources
from common.tables.predictions import Target
from common.tables.typed import Source
from common.upstream import paddle_rec
from common.upstream.paddle_rec import IdShape

TRAINER = "train_autofis"

# ---------------------------------------------------------------------------------------------- flags and presets

TUNED = {
    "threshold": "auto",  # size_to_data settles each "auto"
    "validate_pairs": True,
    "gate_noise": 0.0,
    "embedding_size": 8,
    "width": 64,
    "depth": 2,
    "hidden_norm": False,
    "pair_scale": False,
    "pair_eps": 0.1,
    "epochs": "auto",
    "train_batch_size": "auto",
    "learning_rate": 0.02,
    "gamma": 0.5,
    "l2": 16.0,
    "validations": 10,
    "print_interval": 0,
    "snapshots": False,
    "min_count": 0,
    "peaks_apart": True,
    "blend": True,
    "catch_up": 1,
}
RELEASED = {
    "validate_pairs": False,
    "peaks_apart": False,
    "blend": False,
    "catch_up": 0,
}  # for runs that are older than these flags
PRESETS: dict[str, dict[str, Any]] = {
    "demo": TUNED,
    "tuned": TUNED,
    "upstream": {"valid_fraction": 0.0, "output_dir": "output_model_autofis", "stage": "0", "seed": 12345},
    "paper": {"seed": 12345},  # the defaults are the settings for the full Criteo log
}
ALIASES = {"--output_dir": "--model_save_path", "--init_from": "--model_init_path", "--tensorboard": "--use_visual"}
MODEL_FLAGS = ["embedding_size", "width", "depth", "hidden_norm", "pair_scale", "pair_eps"]
NO_EFFECT_ON_WEIGHTS = [
    "config_yaml",
    "opt",
    "train_data_dir",
    "test_data_dir",
    "stage",
    "last_epoch",
    "comb_mask",
    "print_interval",
    "snapshots",
    "infer_batch_size",
    "infer_load_path",
    "infer_start_epoch",
    "infer_end_epoch",
    "use_gpu",
    "use_fleet",
    *columns.FLAGS,  # the data itself is compared
]
LEAST_VALUES = {"train_batch_size": 2, "pair_eps": 1e-30, "gate_rate": 1e-30, "last_epoch": -1}
OPEN_THRESHOLD = 0.5
MAX_FIELDS = 1_000


def build_parser() -> cli.Parser:
    parser = cli.Parser(TRAINER, __doc__, PRESETS, ALIASES)
    parser.set_defaults(split="last")  # logs are in time order
    columns.add_flags(parser)

    add = parser.group("the search for pairs")
    add(
        "--threshold",
        type=cli.factor,
        default=0.0,
        help="gRDA's threshold at the end of the search. A higher one keeps fewer pairs. With 0, --grad_c sets it.",
    )
    add(
        "--grad_c",
        type=cli.factor,
        default=0.0005,
        help="The threshold at step t is c rate^(0.5+mu) t^mu. This is c.",
    )
    add("--grad_mu", type=cli.fraction, default=0.8, help="This is mu in that threshold.")
    add("--gate_rate", type=cli.factor, default=1.0, help="The learning rate of the gates.")
    add("--gate_noise", type=cli.factor, default=0.1, help="gRDA's sums start at random within this of 0.")
    add("--validate_pairs", **cli.OFF, help="Of the open gates, keep only as many as validation finds useful.")
    add("--stage", choices=["0", "1", "both"], default="both", help="Search (0), retrain (1), or do both in turn.")
    add(
        "--comb_mask",
        metavar="FILE",
        help="The pairs for --stage 1. Unless given, they come from comb_mask.npy in the run's folder or in this one.",
    )

    add = parser.group("model")
    add("--embedding_size", type=cli.positive, default=40, help="The width of the embeddings.")
    add("--width", type=cli.positive, default=700, help="The width of the hidden layers.")
    add("--depth", type=cli.repeats(0), default=5, help="The number of hidden layers. With 0, the model is AutoFM.")
    add("--hidden_norm", **cli.ON, help="Put a batch norm after each hidden layer.")
    add("--pair_scale", **cli.ON, help="Give the pairs' batch norm a scale and a shift. The authors' has neither.")
    add("--pair_eps", type=cli.factor, default=1e-5, help="That norm's epsilon, which keeps weak pairs weak.")

    add = parser.group("training")
    add("--epochs", type=cli.positive, default=1, help="The number of passes over the data in each stage.")
    add("--train_batch_size", type=cli.positive, default=2000, help="The number of rows in a step, over all devices.")
    add("--learning_rate", type=cli.factor, default=0.001, help="Adam's learning rate.")
    add("--gamma", type=cli.factor, default=0.7, help="The factor on that rate after each fifth of a stage.")
    add("--l2", type=cli.factor, default=0.0, help="The strength of the L2 penalty, against the summed loss.")
    add("--blend", **cli.OFF, help="Also fit logistic regression on crossed fields, and predict with a blend of both.")
    add(
        "--catch_up", type=cli.repeats(0), default=0, help="Under --split last, end with N passes with the latest rows."
    )
    add("--dense_adam", **cli.OFF, help="Move all table rows at every step, as upstream does, not only the batch's.")
    add("--shuffle", **cli.ON, help="Take the rows in random order.")
    add("--validations", type=cli.count, default=0, help="Validate N times in a stage. 0 means after each epoch.")
    add("--print_interval", type=cli.count, default=50, help="Log scores and costs every N batches. 0 means never.")
    add("--snapshots", **cli.ON, help="Write stage<S>/<epoch>/model.pt after each epoch.")

    add = parser.group("upstream's other flags and keys")
    add("-m", "--config_yaml", metavar="FILE", help="Upstream's config file. Reading it needs PyYAML.")
    add("-o", "--opt", nargs="+", metavar="KEY=VALUE", help="Override the config's dotted keys.")
    add("--train_data_dir", metavar="DIR", help="A folder of training ids in *x.txt, with labels in *y.txt.")
    add("--test_data_dir", metavar="DIR", help="Such a folder of test data.")
    add("--num_inputs", type=cli.positive, help="The number of fields in those files. Unless given, it is counted.")
    add("--input_size", type=cli.positive, help="The number of ids. Unless given, it is the largest id plus 1.")
    add("--last_epoch", type=int, default=-1, help="Start a new run after this epoch.")
    add("--infer", **cli.OFF, help="Only score each epoch's snapshot on the test data.")
    add("--infer_load_path", metavar="DIR", help="The folder of those snapshots' run, if it is not --output_dir.")
    add("--infer_start_epoch", type=cli.count, default=0, help="The first epoch to score.")
    add("--infer_end_epoch", type=cli.count, default=10, help="The first epoch not to score.")
    add("--infer_batch_size", type=cli.positive, default=2000, help="The number of rows in a batch when scoring.")
    add("--use_gpu", **cli.ON, help="False means the same as --forcecpu.")
    add("--use_xpu", **cli.OFF, help="This is not supported, and must be false.")
    add("--use_fleet", **cli.OFF, help="Train on several ranks. Starting the script with torchrun does that anyway.")
    return parser


def parse_flags(argv: Sequence[str] | None) -> Namespace:
    parser = build_parser()
    args = parser.parse(argv)
    parser.add_config(args, paddle_rec.config_as_flags(args.config_yaml, args.opt or ()))
    if args.train_data:  # a log on the command line replaces the config's folders
        args.train_data_dir = None
        args.test_data_dir = None
    upstream = args.config_yaml or args.train_data_dir or args.test_data_dir
    parser.apply_preset(args, "upstream" if upstream else parser.implied_by_data(args, args.infer))
    if args.use_xpu:
        parser.error("use_xpu is not supported; set it to false")
    cli.warn_unused(args, "use_fleet", args.use_fleet and ranks.count() == 1, "unless torchrun starts the script")
    if upstream and not (args.train_data or args.train_data_dir or args.infer or args.predict):
        parser.error("there is no training data: give --train_data or runner.train_data_dir")
    parser.check_data_flags(args, args.train_data_dir or args.infer)
    if "grad_c" in args.typed and "threshold" not in args.typed:
        args.threshold = 0.0
    if args.typed.keys() & {"grad_c", "threshold"} and "validate_pairs" not in args.typed:
        args.validate_pairs = False
    for name, least in LEAST_VALUES.items():
        if name in args.typed and getattr(args, name) < least:
            parser.error(f"{args.typed[name]} must be at least {least}")
    if args.init_from and Path(args.init_from).is_dir():
        args.init_from = str(Path(args.init_from, "model.pt"))
    if not (args.use_gpu or args.forcecuda):
        args.forcecpu = True
    cli.warn_unused(args, "comb_mask", args.stage != "1", "without --stage 1")
    return args


def size_to_data(args: Namespace, rows: int, inherited: Mapping[str, Any]) -> None:
    """Settle the flags that a preset leaves at `auto`: many passes over a small log, and one over a large one."""
    largest_batch = 256 if rows < 2_000_000 else 2000
    cli.settle(args, inherited, train_batch_size=int(np.clip(rows // 64, 32, largest_batch)))
    cli.settle(args, inherited, epochs=int(np.clip(round(1_000_000 / rows), 1, 10)))
    # The threshold must outgrow the gates' start of 0.6, and then what a useless pair adds up over the run: a mean
    # gradient of the order of 1 / sqrt(rows) at every step.
    steps = args.epochs * rows / args.train_batch_size
    drift = 0.2 * args.gate_rate * steps / math.sqrt(rows)
    # If validation has the last word, the gates need only be thinned out.
    cli.settle(args, inherited, threshold=OPEN_THRESHOLD if args.validate_pairs else round(1 + drift, 3))


def load_data(args: Namespace, folder: Path, stored: columns.Schema | None = None) -> Data:
    """The data that the flags name. Without any, they are pointed at the demo's files."""
    if not (args.train_data or args.train_data_dir):
        args.train_data, args.test_data = write_demo(folder)
    cache = folder / "cache"
    if args.restart and not ranks.rank():
        forget(cache)
    sources = cli.pick(Sources, args)
    reading = cli.pick(ReadOptions, args)
    if args.train_data_dir:
        sources = replace(sources, train_data=args.train_data_dir, test_data=args.test_data or args.test_data_dir)
        return paddle_rec.load_ids(cache, sources, reading, cli.pick(IdShape, args), args.embedding_size)
    typed = cli.pick(ColumnFlags, args)
    data = load_log(
        cache,
        sources,
        reading,
        typed,
        min_count=args.min_count,
        buckets=args.buckets,
        peaks_apart=args.peaks_apart,
        catches_up=args.catch_up > 0,
        stored=stored,
    )
    if data.encoder["schema"]["segments"]:
        remedy = "Set --libsvm fields if the entries are field:index:value, or else use train_ads_mlp.py"
        raise InputError(f"AutoFIS needs fields with one value each, but these lines are a bag of entries. {remedy}")
    if not data.encoder["sizes"]:
        raise InputError("AutoFIS takes numbers only in buckets: set --buckets above 0")
    if len(data.train) < 2:
        raise InputError("batch norm needs at least two training rows")
    return data


def refuse_too_many_fields(encoder: Encoder) -> None:
    fields = len(field_names(encoder))
    if fields > MAX_FIELDS:
        problem = f"{fields:,} fields make {math.comb(fields, 2):,} pairs, and the limit is {MAX_FIELDS:,} fields"
        raise InputError(f"{problem}. Leave columns out with --ignore, or use train_ads_mlp.py")


def mask_path(args: Namespace) -> Path:
    """For --stage 1, the file that says which pairs to keep."""
    own = Path(args.output_dir, "comb_mask.npy")
    default = own if own.exists() else "comb_mask.npy"
    return Path(args.comb_mask or default)


def given_pairs(args: Namespace, encoder: Encoder) -> list[int]:
    return read_comb_mask(mask_path(args), len(field_names(encoder)))


@dataclass(frozen=True)
class Recipe:
    """The flags that the step and the loop use. `cli.pick` fills each field from the flag of its name."""

    seed: int
    threshold: float
    grad_c: float
    grad_mu: float
    gate_rate: float
    gate_noise: float
    validate_pairs: bool
    epochs: int
    train_batch_size: int
    learning_rate: float
    gamma: float
    l2: float
    blend: bool
    catch_up: int
    dense_adam: bool
    shuffle: bool
    validations: int
    print_interval: int
    snapshots: bool
    infer_batch_size: int


# ---------------------------------------------------------------------------------------------------------- model
# B rows in a batch, F fields, K the width of an embedding, P pairs of fields.

TABLES = ["w_embeddings.weight", "v_embeddings.weight"]
PAIR_WEIGHTS = ("mask", "bn2.")  # how the names start of the tensors that have an entry for each pair


class BatchNorm(nn.Module):
    """As in Paddle, whose running variance is the biased one. Without `affine` it has no scale or shift."""

    _mean: Tensor
    _variance: Tensor

    def __init__(self, width: int, affine: bool, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(width)) if affine else None
        self.bias = nn.Parameter(torch.zeros(width)) if affine else None
        self.register_buffer("_mean", torch.zeros(width))
        self.register_buffer("_variance", torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or len(x) < 2:  # a replica can be left with one row, or none
            return F.batch_norm(x, self._mean, self._variance, self.weight, self.bias, eps=self.eps)
        mean = torch.zeros_like(self._mean)  # with a momentum of 1, these two receive the batch's own statistics
        variance = torch.zeros_like(self._variance)
        y = F.batch_norm(x, mean, variance, self.weight, self.bias, training=True, momentum=1.0, eps=self.eps)
        self._mean.lerp_(mean, 0.1)
        self._variance.lerp_(variance * (len(x) - 1) / len(x), 0.1)
        return y

    def spread(self) -> Tensor:
        """The deviation of each output."""
        unscaled = (self._variance / (self._variance + self.eps)).sqrt()
        return unscaled if self.weight is None else unscaled * self.weight.abs()


def empty_table(rows: int, width: int, sparse: bool) -> RowEmbedding:
    """Without the random draws of nn.Embedding's own start, which are slow for a million rows."""
    return RowEmbedding.from_pretrained(torch.empty(rows, width), freeze=False, sparse=sparse)


class AutoFIS(nn.Module):
    """Upstream's network, with its parameter names. `comb_mask` says which of the pairs (0, 1), (0, 2), ... it has."""

    pairs: Tensor

    def __init__(
        self,
        fields: int,
        input_size: int,
        embedding_size: int = 40,
        width: int = 700,
        depth: int = 5,
        *,
        comb_mask: Sequence[int] | None = None,
        hidden_norm: bool = True,
        pair_scale: bool = True,
        pair_eps: float = 1e-5,
        sparse: bool = True,
    ) -> None:
        super().__init__()
        self.w_embeddings = empty_table(input_size, 1, sparse)
        self.v_embeddings = empty_table(input_size, embedding_size, sparse)
        widths = [fields * embedding_size, *[width] * depth, 1] if depth else []
        layers = [LargeLinear(inputs, outputs) for inputs, outputs in pairwise(widths)]
        self.linear = nn.ModuleList(layers)
        self.bias = None if depth else nn.Parameter(torch.zeros(1))
        self.bn = nn.ModuleList()
        for _ in range(depth):
            self.bn.append(BatchNorm(width, affine=True) if hidden_norm else nn.Identity())

        first, second = torch.triu_indices(fields, fields, 1, device="cpu")
        pairs = first * fields + second  # places in the flattened (F, F) products
        if comb_mask is not None:
            pairs = pairs[np.flatnonzero(comb_mask)]
        self.register_buffer("pairs", pairs, persistent=False)
        self.bn2 = BatchNorm(len(pairs), pair_scale, pair_eps)
        self.mask = nn.Parameter(torch.empty(1, len(pairs)).uniform_(0.599, 0.601))  # the gates

        nn.init.xavier_uniform_(self.w_embeddings.weight)
        nn.init.xavier_uniform_(self.v_embeddings.weight)
        for layer in layers:
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
        let_any_optimizer_take_sparse_gradients()

    def forward(self, ids: Tensor) -> Tensor:
        """(B, F) ids -> (B,) logits."""
        # Each distinct id is looked up once, so the tables' sparse gradients have no repeats to be summed.
        distinct, places = torch.unique(ids.flatten(), return_inverse=True)
        weights = self.w_embeddings(distinct, are_distinct=True).index_select(0, places).view(ids.shape)  # (B, F)
        embedded = (
            self.v_embeddings(distinct, are_distinct=True).index_select(0, places).unflatten(0, ids.shape)
        )  # (B, F, K)
        logits = weights.sum(1)
        if len(self.pairs):
            products = pair_products(embedded, self.pairs)  # (B, P)
            logits = logits + self.bn2(products) @ self.mask[0]
        if self.bias is not None:
            return logits + self.bias
        h = embedded.flatten(1)
        *hidden, output = self.linear
        for linear, norm in zip(hidden, self.bn, strict=True):
            h = norm(linear(h)).relu_()
        return logits + output(h)[:, 0]

    def importance(self) -> Tensor:
        """(P,) the deviation that each pair adds to the logit. A gate alone misleads: a scale can make up for it."""
        return (self.mask[0].abs() * self.bn2.spread()).detach().cpu()


def build_model(settings: Mapping[str, Any], encoder: Encoder) -> AutoFIS:
    """`settings` are the flags, either as typed or as a checkpoint has stored them."""
    return AutoFIS(
        len(field_names(encoder)),
        sum(encoder["sizes"]),
        settings["embedding_size"],
        settings["width"],
        settings["depth"],
        comb_mask=encoder["comb_mask"],
        hidden_norm=settings["hidden_norm"],
        pair_scale=settings["pair_scale"],
        pair_eps=settings["pair_eps"],
        sparse=not settings["dense_adam"],
    )


def new_model(settings: Mapping[str, Any], encoder: Encoder, hardware: Hardware) -> AutoFIS:
    """For the stage and the pairs that the encoder names."""
    fields = len(field_names(encoder))
    values_per_row = fields**2 + 2 * settings["depth"] * settings["width"]
    batch_bytes = 4 * 4 * settings["train_batch_size"] * values_per_row  # four copies, in float32
    remedy = "Lower --embedding_size, --width or --train_batch_size, or raise --min_count"
    model = hardware.build(partial(build_model, settings, encoder), remedy, batch_bytes)
    if settings["l2"]:  # start at the click rate, or the penalised weights would have to carry it
        bias = model.linear[-1].get_parameter("bias") if model.bias is None else model.bias
        nn.init.constant_(bias, scores.prior_logit(encoder))
    log.info(f"stage {encoder['stage']}: {fields} fields, {sum(encoder['sizes']):,} ids, {len(model.pairs)} pairs")
    return model


def start_from(source: Mapping[str, Any], model: AutoFIS, encoder: Encoder) -> None:
    """A search may start from a finished model's tables and layers, but then has all pairs open."""
    before = source.get("encoders", encoder)
    if encoder["stage"] and before["comb_mask"] != encoder["comb_mask"]:
        raise InputError("the starting weights are of stage 0 or of other pairs, which stage 1 cannot take")
    leave = PAIR_WEIGHTS if before["stage"] > encoder["stage"] else ()
    copy_weights(model, encoder, source, TABLES, leave)


def retrain_from(source: Mapping[str, Any], model: AutoFIS, encoder: Encoder) -> None:
    """After a search, the model that is kept starts from the same weights. A pair that they lack starts afresh."""
    copy_weights(model, encoder, source, TABLES, PAIR_WEIGHTS)
    pairs = np.flatnonzero(encoder["comb_mask"])
    old_pairs = np.flatnonzero(source["encoders"]["comb_mask"] or [1] * len(encoder["comb_mask"]))
    _, places, old_places = np.intersect1d(pairs, old_pairs, return_indices=True)
    for name, tensor in model.state_dict().items():
        if name.startswith(PAIR_WEIGHTS) and name in source["model"]:
            tensor[..., places] = source["model"][name][..., old_places].to(tensor)


@torch.no_grad()
def logits_of(model: AutoFIS, arrays: Arrays) -> np.ndarray:
    """For scoring and predicting."""
    model.eval()
    ids = torch.from_numpy(arrays["ids"]).to(model.mask.device)
    return model(ids).cpu().numpy()


# ----------------------------------------------------------------------------------------------------------- step


class GRDA(torch.optim.Optimizer):
    """Generalised regularised dual averaging (Chao and Cheng 2019).

    A gate is its summed updates, shrunk by a threshold that grows with the steps. So it is exactly 0 while the evidence
    for it is weak, and can open again.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, c: float, mu: float, noise: float = 0.1) -> None:
        super().__init__(parameters, {"lr": lr, "c": c, "mu": mu})
        for gates in self.param_groups[0]["params"]:
            self.state[gates] = {"t": 0, "accumulator": torch.empty_like(gates).uniform_(-noise, noise)}

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        group = self.param_groups[0]
        rate = group["lr"]
        mu = group["mu"]
        for gates in group["params"]:
            if gates.grad is None:
                continue
            state = self.state[gates]
            state["t"] += 1
            if state["t"] == 1:
                state["accumulator"] += gates
            state["accumulator"] -= rate * gates.grad
            threshold = group["c"] * rate ** (0.5 + mu) * state["t"] ** mu
            gates.copy_(F.softshrink(state["accumulator"], min(threshold, torch.finfo().max)))


def learning_rate(recipe: Recipe, step: int, steps: int) -> float:
    """Upstream decays five times an epoch, which stalls a run of several. Here the five are spread over the stage."""
    decays = (step + 1) // max(1, steps // 5)
    return recipe.learning_rate * recipe.gamma**decays


def threshold_constant(recipe: Recipe, steps: int) -> float:
    """gRDA's c. The threshold must outgrow the starting gates however short the run, so it is given for the end."""
    if not recipe.threshold:
        return recipe.grad_c
    return recipe.threshold / (recipe.gate_rate ** (0.5 + recipe.grad_mu) * steps**recipe.grad_mu)


def compute_loss(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Summed over the rows. All three are (B,)."""
    return F.binary_cross_entropy_with_logits(logits, labels, weights, reduction="sum")


class Stepped(NamedTuple):
    loss: float
    logits: np.ndarray  # from before the update


class Learner:
    """The model and optimizers of one stage."""

    def __init__(self, model: AutoFIS, data: Data, recipe: Recipe, hardware: Hardware) -> None:
        self.model = model
        self.net = lean_parallel(model, hardware, tables=[model.w_embeddings, model.v_embeddings])
        self.recipe = recipe
        self.hardware = hardware
        self.stage = data.encoder["stage"]
        rows = len(data.train)
        self.order = Order(rows, recipe.train_batch_size, recipe.seed, recipe.shuffle, smallest=2)
        self.steps = recipe.epochs * self.order.per_pass

        others = dict(model.named_parameters())
        self.tables = [others.pop(name) for name in TABLES]
        gates = others.pop("mask")
        decaying = [others.pop(f"linear.{k}.weight") for k in range(len(model.linear))]
        if self.stage == 1:  # the gates are ordinary weights now
            decaying.append(gates)
        groups: list[dict[str, Any]] = [
            {"params": decaying, "weight_decay": recipe.l2 * L2_LAYERS / rows},
            {"params": list(others.values())},
        ]
        table_adam = torch.optim.Adam if recipe.dense_adam else RowAdam
        self.adams = [torch.optim.Adam(groups, fused=True), table_adam(self.tables, fused=True)]
        self.optimizers: list[torch.optim.Optimizer] = list(self.adams)
        if self.stage == 0:
            c = threshold_constant(recipe, self.steps)
            self.grda = GRDA([gates], recipe.gate_rate, c, recipe.grad_mu, recipe.gate_noise)
            self.optimizers.append(self.grda)

        rows_per_update = rows if recipe.dense_adam else recipe.train_batch_size
        rates = recipe.l2 * penalty_rates(data.encoder["counts"], rows, rows_per_update).to(hardware.device)
        self.penalties = [rates, rates * L2_EMBEDDINGS]

    def set_rate(self, rate: float) -> None:
        for adam in self.adams:
            for group in adam.param_groups:
                group["lr"] = rate

    def step(self, arrays: Arrays) -> Stepped:
        rows = len(arrays["ids"])
        batch = {}
        for name in ("ids", "label", "weight"):
            batch[name] = upload(torch.from_numpy(ranks.share(arrays[name])), self.hardware.device)
        self.model.train()
        with self.hardware.autocast():
            logits = self.net(batch["ids"]).float()
        loss = compute_loss(logits, batch["label"], batch["weight"]) / rows
        self.model.zero_grad()
        loss.backward()
        ranks.sum_gradients(self.model.parameters())
        ranks.copy_buffers(self.model)
        if self.recipe.l2:
            for table, rates in zip(self.tables, self.penalties, strict=True):
                add_penalty(table, rates)
        for optimizer in self.optimizers:
            optimizer.step()
        results = torch.cat([loss[None], logits]).detach().cpu()  # together, so as to wait for a GPU only once
        return Stepped(ranks.total(results[0].item()), ranks.joined(results[1:], rows).numpy())


# ----------------------------------------------------------------------------------------------------------- loop

OWN_FILES = ["comb_mask.npy", "pairs.csv", "fields.csv", "stage0", "stage1"]


def train_epochs(run: Run, learner: Learner, data: Data) -> None:
    """Those of one stage. `step` counts from the stage's start, and `run.step` from the run's."""
    recipe = learner.recipe
    per_pass = learner.order.per_pass
    period = math.ceil(learner.steps / recipe.validations) if recipe.validations else per_pass
    tally = scores.Tally(run.state["tally"])
    batch_log = paddle_rec.BatchLog()
    while True:
        step = run.step - run.state["start"]
        is_due = step % period == 0 or step == learner.steps
        if is_due and run.step and step > run.state["validated"]:
            validate(run, learner, data, tally)
            run.state["validated"] = step
        if step == learner.steps:
            return

        run.stop_if_asked()
        run.save_if_due()
        rate = learning_rate(recipe, step, learner.steps)
        with run.timed(learner.order.size_of(step)):
            began = time.perf_counter()
            arrays = data.train.take(learner.order[step])
            reading_seconds = time.perf_counter() - began
            learner.set_rate(rate)
            loss, logits = learner.step(arrays)
            run.require_finite(loss)
            tally.add(scores.table(logits, arrays))
            batch_log.add(reading_seconds, time.perf_counter() - began)
        run.step += 1

        epoch, batch = divmod(step, per_pass)
        if recipe.print_interval and batch % recipe.print_interval == 0:
            batch_log.write({"epoch": epoch, "batch": batch, "lr": rate, "loss": loss}, tally, len(logits))
        if recipe.snapshots and run.folder and batch == per_pass - 1:
            checkpoint.save(run.folder / f"stage{learner.stage}/{epoch}/model.pt", run.latest(learner.model))


def evaluate(model: AutoFIS, rows: Rows | None, batch_size: int) -> dict[str, Any]:
    return scores.evaluate(partial(logits_of, model), rows, batch_size=batch_size) if rows else {}


def validate(run: Run, learner: Learner, data: Data, tally: scores.Tally) -> None:
    step = run.step - run.state["start"]
    found = evaluate(learner.model, data.valid, learner.recipe.infer_batch_size)
    if learner.stage == 0 and step == learner.steps:
        run.state["kept"] = end_search(run.workspace(), learner, data)
    keeps_last = data.drifts and data.latest  # the rows that it will catch up on are no fair judge
    run.keep_if_best({} if keeps_last else found, "logloss")
    row = {
        "stage": learner.stage,
        "epoch": (step - 1) // learner.order.per_pass,
        "lr": learning_rate(learner.recipe, step - 1, learner.steps),
        **scores.side_by_side(tally.scores(), found, ["logloss", "auc"]),
        "pairs": int(learner.model.mask.count_nonzero()),
    }
    run.record(row)
    tally.reset()


def end_search(folder: Path, learner: Learner, data: Data) -> list[int]:
    """Write the search's files, and return a 1 for each pair that is kept."""
    model = learner.model
    validates = learner.recipe.validate_pairs
    search = Search(
        gates=model.mask[0].detach().cpu().numpy(),
        importance=model.importance().numpy(),
        evidence=learner.grda.state[model.mask]["accumulator"][0].abs().cpu().numpy(),
        gains=pair_gains(data.train) if validates else None,
    )
    kept = search.gates != 0
    if validates and data.valid:
        kept = choose_pairs(search, partial(logits_with_pairs, model, data.valid), data.valid)
    write_pairs(folder, field_names(data.encoder), search, kept.astype(np.int64))
    log.info(f"the search kept {kept.sum()} of {len(kept)} pairs")
    if not kept.any():
        log.warn("the search kept none of the pairs; pairs.csv shows which came closest")
    elif kept.all() and not validates:
        log.warn("the search kept all of the pairs; raise --threshold to close some")
    return kept.astype(int).tolist()


def logits_with_pairs(model: AutoFIS, rows: Rows, kept: np.ndarray) -> np.ndarray:
    """With the gates of all other pairs closed."""
    trial = copy.deepcopy(model)
    trial.mask.data *= torch.from_numpy(kept).to(model.mask)
    return scores.all_logits(partial(logits_of, trial), rows)


def catch_up(model: AutoFIS, trained: Learner, data: Data, latest: Rows, step: int) -> None:
    """Go on from the stage's best `step`, with the rows that were held out. The learning rate falls to 0."""
    recipe = trained.recipe
    learner = Learner(model, data, recipe, trained.hardware)
    for own, theirs in zip(learner.optimizers, trained.optimizers, strict=True):
        own.load_state_dict(copy.deepcopy(theirs.state_dict()))
    passes = recipe.catch_up
    if data.drifts:  # there is much to learn, which takes longer and an earlier step's rate
        passes *= 3
        step = trained.steps // 5
    rate = learning_rate(recipe, step, trained.steps)
    for left, arrays in catch_up_batches(latest, passes, recipe.train_batch_size, recipe.seed):
        learner.set_rate(left * rate)
        learner.step(arrays)


def finish(run: Run, learner: Learner, data: Data) -> None:
    run.save()  # since what follows can take minutes
    best = run.best_model()
    closing = Closing(partial(logits_of, best), data, rate=1.0, with_partner=learner.recipe.blend)
    if run.folder:
        closing.write_fields(run.folder / "fields.csv")
    if data.valid and data.latest and learner.stage == 1:
        catch_up(best, learner, data, data.latest, run.best["step"] - run.state["start"])
        closing.catch_up()
        run.final["model"] = checkpoint.snapshot(best)
    closing.finish(run)


def train(args: Namespace) -> None:
    with Run(args, TRAINER, __file__, OWN_FILES) as run:
        run.inherit(NO_EFFECT_ON_WEIGHTS, RELEASED)
        hardware = select_hardware(args)
        source = run.starting_weights()
        data = load_data(args, run.workspace(), stored_schema(run, source))
        size_to_data(args, len(data.train), run.saved_settings)
        recipe = cli.pick(Recipe, args)
        if args.stage == "1":
            run.refuse_changed_file("comb_mask", mask_path(args))
        state = run.state
        if not run.resuming:
            refuse_too_many_fields(data.encoder)
            state.update(stage=0, comb_mask=None, validated=0, tally={})
            if args.stage == "1":
                state.update(stage=1, comb_mask=given_pairs(args, data.encoder))
        data.encoder.update(stage=state["stage"], comb_mask=state["comb_mask"])
        learner = Learner(new_model(vars(args), data.encoder, hardware), data, recipe, hardware)
        if source:
            start_from(source, learner.model, data.encoder)
        if source and args.stage == "both":  # kept in the checkpoint, since the file may be gone when stage 1 begins
            state["source"] = {"model": source["model"], "encoders": source.get("encoders", dict(data.encoder))}

        skipped_epochs = min(args.last_epoch + 1, args.epochs - 1)
        state.setdefault("start", -skipped_epochs * learner.order.per_pass)  # the run's step at which the stage began
        retraining_ahead = state["stage"] == 0 and args.stage != "0"
        stages_left = 2 if retraining_ahead else 1
        run.begin(
            learner.model,
            learner.optimizers,
            steps=state["start"] + stages_left * learner.steps,
            encoders=data.encoder,
            data=data.fingerprints,
            columns=["stage", "epoch", "lr", "train_logloss", "valid_logloss", "train_auc", "valid_auc", "pairs"],
            may_change=NO_EFFECT_ON_WEIGHTS,
        )
        if not run.finished:
            log.settings(args, "epochs", "train_batch_size", "threshold")
            train_epochs(run, learner, data)
            if retraining_ahead:  # nothing here can be interrupted, so no checkpoint mixes the stages
                open_gates = (learner.model.mask[0] != 0).int().tolist()
                kept = given_pairs(args, data.encoder) if args.stage == "1" else state.get("kept", open_gates)
                data.encoder.update(stage=1, comb_mask=kept)
                state.update(stage=1, comb_mask=kept, start=run.step, validated=0)
                torch.manual_seed(args.seed + 1)  # the same fresh model on every rank
                learner = Learner(new_model(vars(args), data.encoder, hardware), data, recipe, hardware)
                if "source" in state:
                    retrain_from(state.pop("source"), learner.model, data.encoder)
                run.model = learner.model
                run.optimizers = learner.optimizers
                run.best = {}
                train_epochs(run, learner, data)
            finish(run, learner, data)
        run.report("logloss", "constant")


# ----------------------------------------------------------------------------------------------------- prediction


def load_model(args: Namespace, saved: Mapping[str, Any], hardware: Hardware) -> AutoFIS:
    if "encoders" not in saved:
        raise InputError("these weights come without the columns of any data; use a run's best.pt")
    cli.refuse_other_model(args, saved["settings"], MODEL_FLAGS)
    model = build_model(saved["settings"], saved["encoders"])
    checkpoint.copy_weights(model, saved["model"])
    log.info(f"stage {saved['encoders']['stage']}, {len(model.pairs)} pairs")
    return model.to(hardware.device)


def reader_of(encoder: Encoder) -> Callable[[Source, ReadOptions], Iterator[answers.Block]]:
    """For files of the training data's kind: a raw log, or upstream's ids."""
    if encoder["schema"]:
        encode_chunk = encode(encoder)
        return lambda source, reading: answers.read_blocks(source, encoder, reading, encode_chunk)
    shape = IdShape(encoder["fields"], sum(encoder["sizes"]))
    return lambda source, reading: (({}, batch) for batch in paddle_rec.read_ids(source, reading, shape))


def predictor_of(args: Namespace, hardware: Hardware) -> serving.Write:
    """A function that writes a click probability for each row of a source."""
    saved = checkpoint.load_trained(args, TRAINER)
    blend = blended(partial(logits_of, load_model(args, saved, hardware)), saved.get("partner"))
    read = reader_of(saved["encoders"])

    def write(target: Target, source: Source, reading: ReadOptions) -> None:
        answers.write_predictions(target, saved["encoders"], read(source, reading), blend)

    return write


def predict(args: Namespace) -> None:
    write = predictor_of(args, select_hardware(args))
    write(output_path(args), args.predict, cli.pick(ReadOptions, args))


def load(path: serving.Location, device: str = "cpu") -> serving.Model:
    """The trained model of a run's folder or a checkpoint."""
    args = build_parser().for_model(path)
    with serving.loading(device) as hardware:
        return serving.Model(predictor_of(args, hardware))


def infer(args: Namespace) -> None:
    """Upstream's evaluation: the scores of each epoch's snapshot."""
    hardware = select_hardware(args)
    source = args.test_data or args.test_data_dir
    folder = Path(args.infer_load_path or args.output_dir, "stage0" if args.stage == "0" else "stage1")
    names = [path.parent.name for path in folder.glob("*/model.pt")]
    epochs = sorted(int(name) for name in names if name.isdigit())
    epochs = [epoch for epoch in epochs if args.infer_start_epoch <= epoch < args.infer_end_epoch]
    if not (source and epochs):
        raise InputError(f"--infer needs test data, and in {folder} the epochs of a run with --snapshots")
    for epoch in epochs:
        saved = checkpoint.load(folder / str(epoch) / "model.pt", TRAINER)
        model = load_model(args, saved, hardware)
        tables = []
        for _, batch in reader_of(saved["encoders"])(source, cli.pick(ReadOptions, args)):
            logits = answers.block_logits(partial(logits_of, model), batch)
            tables.append(scores.table(logits, batch)[:, ~np.isnan(batch["label"])])
        labelled = np.concatenate(tables, axis=1)
        if not labelled.size:
            raise InputError(f"{source} has no labels to score by")
        log.info(log.fields({"epoch": epoch, **scores.score(labelled)}))


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_flags(argv)
    if args.infer:
        infer(args)
        return
    if not args.predict or (args.train_data and not args.checkpoint):
        train(args)
    if args.predict:
        predict(args)


if __name__ == "__main__":
    sys.exit(main())
