"""Click prediction with a multilayer perceptron: plain, low rank or pruned, on numbers and embedded categories.

"Upstream" is Facebook's Caffe2 ads trainer, of which only the driver and the layers are public. The scores are those
of He et al. 2014, Practical Lessons from Predicting Clicks on Ads at Facebook.

The data is a raw click log: a table with a label, numbers and categories, or libsvm lines.

  python train_ads_mlp.py                           # a demo on a generated log
  python train_ads_mlp.py --train_data clicks.csv   # the same command resumes a stopped run
  python train_ads_mlp.py --predict new.csv

Every flag also works with one dash, as upstream writes them.
"""

import copy
import math
import re
import sys
import warnings
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import checkpoint, cli, files, log, ranks
from common.clicks import answers, columns, hogwild, scores
from common.clicks.cache import Data, forget
from common.clicks.closing import Closing, blended, catch_up_batches
from common.clicks.columns import ColumnFlags
from common.clicks.data import load_log, stored_schema
from common.clicks.demo import write_demo
from common.clicks.encoder import Encoder, copy_weights, encode
from common.clicks.order import Order
from common.clicks.penalties import L2_EMBEDDINGS, L2_LAYERS, add_penalty, penalty_rates
from common.clicks.rows import Arrays, Rows, to_tensors
from common.errors import Diverged, InputError
from common.folder import output_path
from common.hardware import Hardware, select_hardware
from common.kernels import hand_sgd
from common.kernels.lean_parallel import lean_parallel
from common.kernels.linear import csr_linear
from common.kernels.row_embedding import RowEmbedding
from common.kernels.sparse_updates import let_any_optimizer_take_sparse_gradients
from common.kernels.transfers import on_host, upload
from common.run import Run
from common.tables import serving
from common.tables.options import ReadOptions, Sources
from common.tables.predictions import Target
from common.tables.typed import Source
from common.upstream import ads_loader, ads_reports

TRAINER = "train_ads_mlp"

# ---------------------------------------------------------------------------------------------- flags and presets

MODEL_TYPES = {  # the kind of hidden layer; "sparse" types also read the categories, and "debug" types report more
    "mlp": "plain",
    "mlp_decomp": "low rank",
    "mlp_prune": "pruned",
    "sparse_mlp": "plain",
    "debug_sparse_mlp": "plain",
    "debug_sparse_mlp_decomposition": "low rank",
    "debug_sparse_mlp_prune": "pruned",
}
TUNED = {
    "model_type": "sparse_mlp",
    "hidden": [128, 64],
    "sparse_dim": 8,
    "wide": True,
    "batchSize": "auto",  # size_to_data settles each "auto"
    "epochSize": "auto",
    "maxEpoch": "auto",
    "shuffle": True,
    "optimizer": "adagrad",
    "rateOfLearning": 0.06,
    "learnRateDecay": "auto",
    "learnRatePower": 1.0,
    "l2": 16.0,
    "negDownsampleRate": 1.0,
    "min_count": 0,
    "peaks_apart": True,
    "blend": True,
    "catch_up": 1,
}
RELEASED = {"peaks_apart": False, "blend": False, "catch_up": 0}  # for runs that are older than these flags
PRESETS: dict[str, dict[str, Any]] = {
    "demo": TUNED,
    "tuned": TUNED,
    "upstream": {"valid_fraction": 0.0},
    "paper": {},  # upstream published no other settings than its defaults
}
ALIASES = {"--output_dir": "--output", "--forcecuda": "--gpu"}
MODEL_FLAGS = ["model_type", "hidden", "rank", "sparse_dim", "wide", "prune_to"]
NO_EFFECT_ON_WEIGHTS = ["loaderConfig", "numThreads", "net_type", "num_workers", "meta", "meta2json", *columns.FLAGS]
MAX_WORKERS = 256


def build_parser() -> cli.Parser:
    parser = cli.Parser(TRAINER, __doc__, PRESETS, ALIASES)
    parser.set_defaults(split="last")  # logs are in time order
    columns.add_flags(parser)

    add = parser.group("model")
    add(
        "--model_type",
        choices=list(MODEL_TYPES),
        default="mlp",
        metavar="TYPE",
        help=f"One of {', '.join(MODEL_TYPES)}. Only the sparse types read the categories.",
    )
    add("--hidden", type=cli.integers(1), default=[128, 64, 32], help="The hidden layers' widths, such as 128-64-32.")
    add("--sparse_dim", type=cli.positive, default=16, help="The width of the embeddings.")
    add("--wide", **cli.OFF, help="Also give each category a weight that is added straight to the logit.")
    add("--rank", type=cli.positive, default=5, help="The inner width of low-rank layers.")
    add("--prune_to", type=cli.fraction, default=0.0, metavar="DENSITY", help="Prune to this density. 0 means do not.")
    add("--prune_thres", type=cli.nonnegative, default=1e-5, help="The prune types drop weights with less gradient.")
    add("--compress_lb", type=cli.fraction, default=0.05, help="The density at which the prune types stop pruning.")

    add = parser.group("training")
    add("--batchSize", type=cli.positive, default=100, help="The number of rows in a step, over all devices.")
    add("--epochSize", type=cli.positive, default=1_000_000, help="The rows in an epoch, which need not be one pass.")
    add("--maxEpoch", type=cli.positive, help="The number of epochs. With none, the run is one pass over the data.")
    add("--shuffle", **cli.OFF, help="Take the rows in random order.")
    add("--optimizer", choices=["sgd", "adagrad"], default="sgd", help="The optimizer.")
    add(
        "--rateOfLearning",
        type=cli.factor,
        default=0.02,
        help="The learning rate at step t is r (1 + d t)^-p. This is r.",
    )
    add("--learnRateDecay", type=cli.factor, default=1e-6, help="This is d in that learning rate.")
    add("--learnRatePower", type=cli.factor, default=0.5, help="This is p in that learning rate.")
    add("--l2", type=cli.factor, default=0.0, help="The strength of the L2 penalty, against the summed loss.")
    add("--blend", **cli.OFF, help="Also fit logistic regression on crossed fields, and predict with a blend of both.")
    add(
        "--catch_up", type=cli.repeats(0), default=0, help="Under --split last, end with N passes with the latest rows."
    )
    add("--numThreads", type=cli.positive, default=1, help="Train with this many processes that share the weights.")

    add = parser.group("upstream's other flags")
    add("--negDownsampleRate", type=cli.share, default=0.1, help="The share of non-clicks that the data has kept.")
    add("--last_n_stats", type=cli.count, default=0, help="Also score the latest N training rows. 0 means do not.")
    add("--loaderConfig", metavar="FILE", help="A JSON file that names the data, its numbers and its hashed segments.")
    add("--benchmark", **cli.OFF, help="Train on one random batch. No files are written unless --output is given.")
    add("--input_dim", type=cli.positive, default=1500, help="The width of that random batch.")
    add("--net_type", choices=["simple", "dag", "async_scheduling"], help="The last two use --num_workers threads.")
    add("--num_workers", type=cli.positive, default=4, help="The number of threads under those two net types.")
    add("--meta", help="This is accepted, and does nothing.")
    add("--meta2json", help="This is accepted, and does nothing.")
    return parser


def parse_flags(argv: Sequence[str] | None) -> Namespace:
    parser = build_parser()
    words = sys.argv[1:] if argv is None else argv
    args = parser.parse([re.sub(r"^(-[A-Za-z]\w+(=.*)?)$", r"-\1", word) for word in words])  # -name is --name
    if sum(map(bool, (args.train_data, args.loaderConfig, args.benchmark))) > 1:
        parser.error("give only one of --train_data, --loaderConfig and --benchmark")
    if args.preset == "upstream" and not (args.train_data or args.loaderConfig or args.predict):
        args.benchmark = True
    named_folder = args.output_dir
    parser.apply_preset(args, "upstream" if args.loaderConfig or args.benchmark else parser.implied_by_data(args))
    if args.preset == "upstream" and not (named_folder or args.predict):
        args.output_dir = None
    if args.train_data and "negDownsampleRate" not in args.typed:
        args.negDownsampleRate = 1.0
    if args.net_type in ("dag", "async_scheduling") and not args.threads:
        args.threads = min(args.num_workers, cli.MAX_THREADS)
    parser.check_data_flags(args, args.loaderConfig)
    if args.numThreads > 1:
        if args.forcecuda or args.numThreads > MAX_WORKERS or ranks.count() > 1:
            parser.error(f"--numThreads is for up to {MAX_WORKERS} processes on a CPU, without --gpu or torchrun")
        args.forcecpu = True
    kind = MODEL_TYPES[args.model_type]
    if kind == "low rank" and args.prune_to:
        parser.error("--prune_to does not go with low-rank layers")
    cli.warn_unused(args, "meta meta2json")
    cli.warn_unused(args, "input_dim", not args.benchmark, "without --benchmark")
    cli.warn_unused(args, "num_workers", args.net_type in (None, "simple"), "with this --net_type")
    cli.warn_unused(args, "rank", kind != "low rank", "without low-rank layers")
    cli.warn_unused(args, "prune_thres compress_lb", kind != "pruned" or args.prune_to, "unless upstream's rule prunes")
    return args


def size_to_data(args: Namespace, rows: int, inherited: Mapping[str, Any]) -> None:
    """Settle the flags that a preset leaves at `auto`: many passes over a small log, and two over a large one."""
    largest_batch = 256 if rows < 2_000_000 else 1024
    cli.settle(args, inherited, batchSize=int(np.clip(rows // 64, 32, largest_batch)))
    passes = np.clip(2_000_000 / rows, 2, 30)
    steps = math.ceil(passes * rows / args.batchSize)
    epochs = 20
    cli.settle(args, inherited, epochSize=args.batchSize * math.ceil(steps / epochs), maxEpoch=epochs)
    cli.settle(args, inherited, learnRateDecay=round(10 / steps, 9))


def load_data(args: Namespace, folder: Path, stored: columns.Schema | None = None) -> Data:
    """The data that the flags name. They are pointed at any files that the demo or a loader config gives."""
    if args.benchmark:
        return ads_loader.random_batch(args.batchSize, args.input_dim, "sparse" in args.model_type, args.seed)
    if args.restart and not ranks.rank():
        forget(folder / "cache")
    schema = None
    if args.loaderConfig:
        reading = cli.pick(ReadOptions, args)
        loader = ads_loader.read_loader_config(Path(args.loaderConfig), cli.pick(Sources, args), reading)
        vars(args).update(**vars(loader.sources), delimiter=loader.reading.delimiter, header=loader.reading.header)
        schema = loader.schema
    elif not args.train_data:
        args.train_data, args.test_data = write_demo(folder)
    return load_log(
        folder / "cache",
        cli.pick(Sources, args),
        cli.pick(ReadOptions, args),
        cli.pick(ColumnFlags, args),
        min_count=args.min_count,
        buckets=args.buckets,
        peaks_apart=args.peaks_apart,
        catches_up=args.catch_up > 0,
        given=schema,
        stored=stored,
    )


@dataclass(frozen=True)
class Recipe:
    """The flags that the step and the loop use. `cli.pick` fills each field from the flag of its name."""

    preset: str
    seed: int
    model_type: str
    batchSize: int
    epochSize: int
    maxEpoch: int | None
    shuffle: bool
    optimizer: str
    rateOfLearning: float
    learnRateDecay: float
    learnRatePower: float
    l2: float
    blend: bool
    catch_up: int
    prune_to: float
    prune_thres: float
    compress_lb: float
    numThreads: int
    negDownsampleRate: float
    last_n_stats: int
    benchmark: bool


# ---------------------------------------------------------------------------------------------------------- model
# B rows in a batch, D numeric columns, F fields with one id each, K the width of an embedding.

Batch = Mapping[str, Tensor]
GRADIENT_ROUND = 100  # steps between two prunings by upstream's rule


def uniform(rows: int, width: int, inputs: int) -> nn.Parameter:
    """A matrix with variance 1 / inputs."""
    bound = math.sqrt(3 / inputs)
    return nn.Parameter(torch.empty(rows, width).uniform_(-bound, bound))


class Plain(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.w = uniform(outputs, inputs, inputs)
        self.b = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.w, self.b)


class LowRank(nn.Module):
    def __init__(self, inputs: int, outputs: int, rank: int) -> None:
        super().__init__()
        self.u = uniform(outputs, rank, rank)
        self.v = uniform(inputs, rank, inputs)
        self.b = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x @ self.v, self.u, self.b)


class Pruned(Plain):
    """The mask is part of the forward pass, so pruned weights get no gradient, whatever other workers write."""

    mask: Tensor
    ag_dw: Tensor
    count: Tensor

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.register_buffer("mask", torch.ones(outputs, inputs))
        self.register_buffer("ag_dw", torch.zeros(outputs, inputs))  # the gradient, summed since the last round
        self.register_buffer("count", torch.tensor(0))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.w * self.mask, self.b)

    def density(self) -> float:
        return int(self.mask.count_nonzero()) / self.mask.numel()

    def spare(self, density: float) -> int:
        """How many more weights may go before the layer is down to this density."""
        return int(self.mask.count_nonzero()) - math.ceil(round(density * self.mask.numel(), 6))

    @torch.no_grad()
    def prune(self, merits: Tensor, threshold: float, floor: float) -> None:
        """Drop the live weights whose merit is below the threshold, lowest first, down to a density of `floor`."""
        merits = merits.masked_fill(self.mask == 0, math.inf).flatten()
        count = min(self.spare(floor), int((merits < threshold).sum()))
        dropped = merits.topk(max(0, count), largest=False).indices
        for tensor in (self.mask, self.w, self.w.grad):
            if tensor is not None:
                tensor.view(-1)[dropped] = 0

    def prune_by_magnitude(self, density: float) -> None:
        if self.density() > density:
            self.prune(self.w.detach().abs(), math.inf, density)

    def prune_by_gradient(self, threshold: float, floor: float) -> None:
        """Upstream's rule: after each round, drop the weights whose summed gradient is small but not 0."""
        if self.w.grad is None or self.spare(floor) <= 0:
            return
        self.count += 1
        if self.count % GRADIENT_ROUND:
            self.ag_dw += self.w.grad
        else:
            self.prune(self.ag_dw.abs().masked_fill(self.ag_dw == 0, math.inf), threshold, floor)
            self.ag_dw.zero_()


class Compressed(nn.Module):
    """A pruned layer in compressed sparse rows (CSR), for inference."""

    values: Tensor
    starts: Tensor
    columns: Tensor
    b: Tensor

    def __init__(self, layer: Pruned) -> None:
        super().__init__()
        with warnings.catch_warnings(action="ignore"):  # that the layout is in beta
            w = (layer.w * layer.mask).detach().to_sparse_csr()
        self.register_buffer("values", w.values().clone())
        self.register_buffer("starts", w.crow_indices().clone())
        self.register_buffer("columns", w.col_indices().clone())
        self.register_buffer("b", layer.b.detach().clone())

    def forward(self, x: Tensor) -> Tensor:
        return csr_linear(x, self.starts, self.columns, self.values, self.b)


class Segment(nn.Module):
    """Embeds a bag of keys per row, as the sum of their values times their table rows."""

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.empty(size, width).uniform_(-0.05, 0.05))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, keys: Tensor, values: Tensor) -> Tensor:
        """(B, longest bag) each, filled up with value 0 -> (B, K)."""
        present = on_host(values) != 0
        sizes = present.sum(1)
        starts = upload(sizes.cumsum(0) - sizes, values.device)
        places = present.nonzero(as_tuple=True)
        weights = values[places]
        sums = F.embedding_bag(keys[places], self.table, starts, mode="sum", sparse=True, per_sample_weights=weights)
        return sums + self.bias


class AdsMLP(nn.Module):
    """`fields` are the numbers of table rows of the categorical fields, and `segments` those of the hashed bags."""

    def __init__(
        self,
        dense: int,
        hidden: Sequence[int],
        kind: str = "plain",
        *,
        fields: Sequence[int] = (),
        segments: Sequence[int] = (),
        sparse_dim: int = 16,
        rank: int = 5,
        wide: bool = False,
    ) -> None:
        super().__init__()
        self.wide = wide and bool(fields)
        layer_kinds: dict[str, Any] = {"plain": Plain, "pruned": Pruned, "low rank": partial(LowRank, rank=rank)}
        widths = [dense + (len(fields) + len(segments)) * sparse_dim, *hidden]
        self.fc = nn.ModuleList(layer_kinds[kind](inputs, outputs) for inputs, outputs in pairwise(widths))
        self.fc.append(Plain(widths[-1], 2))
        self.seg = nn.ModuleList(Segment(size, sparse_dim) for size in segments)
        self.fields = None
        if fields:  # the wide weight is the table's last column, so that one look-up and one update serve both
            self.fields = RowEmbedding(sum(fields), sparse_dim + self.wide, sparse=True)
            nn.init.normal_(self.fields.weight, std=0.01)
        let_any_optimizer_take_sparse_gradients()

    def forward(self, batch: Batch) -> Tensor:
        """(B,) logits. Every tensor of the batch has a row per example, so DataParallel can split it."""
        inputs = [batch["dense"]]
        if self.fields:
            embedded = self.fields(batch["ids"])  # (B, F, K)
            if self.wide:
                wide_logits = embedded[..., -1].sum(1)
                embedded = embedded[..., :-1]
            inputs.append(embedded.flatten(1))
        for number, segment in enumerate(self.seg):
            inputs.append(segment(batch[f"keys{number}"], batch[f"values{number}"]))
        x = torch.cat(inputs, 1) if len(inputs) > 1 else inputs[0]
        *hidden, output = self.fc
        for layer in hidden:
            x = layer(x).relu_()
        logits = output(x).diff()[:, 0]  # softmax(z)[1] = sigmoid(z1 - z0)
        return logits + wide_logits if self.wide else logits

    def pruned_layers(self) -> list[Pruned]:
        return [layer for layer in self.fc if isinstance(layer, Pruned)]


def build_model(settings: Mapping[str, Any], encoder: Encoder) -> AdsMLP:
    """`settings` are the flags, either as typed or as a checkpoint has stored them."""
    schema = encoder["schema"]
    fields = []
    segments = []
    if "sparse" in settings["model_type"]:
        fields = encoder["sizes"]
        segments = [max(mod + offset for _, mod, offset in inputs) for inputs in schema["segments"]]
    if not (schema["numeric"] or fields or segments):
        raise InputError(f"{settings['model_type']} has no input here: name numeric columns, or use sparse_mlp")
    return AdsMLP(
        len(schema["numeric"]),
        settings["hidden"],
        "pruned" if settings["prune_to"] else MODEL_TYPES[settings["model_type"]],
        fields=fields,
        segments=segments,
        sparse_dim=settings["sparse_dim"],
        rank=settings["rank"],
        wide=settings["wide"],
    )


def new_model(settings: Mapping[str, Any], encoder: Encoder, hardware: Hardware) -> AdsMLP:
    model = hardware.build(partial(build_model, settings, encoder), "Lower --hidden, --sparse_dim or mod")
    schema = encoder["schema"]
    if "sparse" not in settings["model_type"] and (encoder["values"] or schema["segments"]):
        log.warn(f"{settings['model_type']} reads only the numeric columns; the sparse types read the categories too")
    if settings["wide"]:  # start at the click rate, or the wide weights would all have to carry it
        model.fc[-1].get_parameter("b").data[1] = scores.prior_logit(encoder)
    log.info(f"layers: {ads_reports.describe(model, len(schema['numeric']))}")
    return model


def compress(model: AdsMLP, only_where_faster: bool = False) -> AdsMLP:
    """A copy with its pruned layers in CSR form. That form wins when it spares each input many multiplications."""
    result = copy.deepcopy(model)
    for k, layer in enumerate(result.fc):
        if isinstance(layer, Pruned):
            is_faster = layer.density() <= 0.15 and len(layer.b) >= 128
            if is_faster or not only_where_faster:
                result.fc[k] = Compressed(layer)
    return result


@torch.no_grad()
def logits_of(model: AdsMLP, arrays: Arrays) -> np.ndarray:
    """For scoring and predicting."""
    model.eval()
    batch = to_tensors(arrays, next(model.parameters()).device)
    return model(batch).cpu().numpy()


# ----------------------------------------------------------------------------------------------------------- step

PRUNING_START = 0.1  # --prune_to takes effect over this part of the run, and the rest recovers from it
PRUNING_END = 0.6
PRUNINGS = 200  # over the whole run
PENALTY_RAMP = 4  # passes. At full strength from the start, --l2 shrinks the embeddings to 0 before they can learn


def learning_rate(recipe: Recipe, t: int) -> float:
    return recipe.rateOfLearning * (1 + recipe.learnRateDecay * t) ** -recipe.learnRatePower


def scheduled_density(final: float, progress: float) -> float:
    """The cubic schedule of Zhu and Gupta 2017, which is fast while there is much to spare."""
    done = (progress - PRUNING_START) / (PRUNING_END - PRUNING_START)
    done = min(max(done, 0), 1)
    return final + (1 - final) * (1 - done) ** 3


def compute_loss(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Summed over the rows. All three are (B,)."""
    return F.binary_cross_entropy_with_logits(logits, labels, weights, reduction="sum")


class Learner:
    """A model, its training rows and its optimizer. The same object does the steps in every hogwild worker."""

    def __init__(self, model: AdsMLP, data: Data, recipe: Recipe, hardware: Hardware) -> None:
        self.model = model
        self.net = lean_parallel(model, hardware, tables=[model.fields, *model.seg])
        self.rows = data.train
        self.keeps_last = data.drifts and bool(data.latest)  # the rows that it will catch up on are no fair judge
        self.recipe = recipe
        self.hardware = hardware
        self.order = Order(len(self.rows), recipe.batchSize, recipe.seed, recipe.shuffle)
        self.per_epoch = max(1, recipe.epochSize // recipe.batchSize)
        self.steps = self.order.per_pass
        if recipe.maxEpoch or recipe.benchmark:
            self.steps = self.per_epoch * (recipe.maxEpoch or 1)

        self.parameters = list(model.parameters())
        self.pruned = [layer for layer in model.pruned_layers() if layer.w.requires_grad]
        self.optimizers = []  # plain SGD has no state, and needs none of torch.optim's overhead
        if recipe.optimizer == "adagrad":
            self.optimizers.append(torch.optim.Adagrad(self.parameters, initial_accumulator_value=1e-7))
        self.observer = ads_reports.Observer(model) if recipe.model_type.startswith("debug") else None
        if model.fields and recipe.l2:
            rates = penalty_rates(data.encoder["counts"], len(self.rows), recipe.batchSize)
            factors = torch.full((model.fields.embedding_dim,), L2_EMBEDDINGS)
            if model.wide:
                factors[-1] = 1
            self.table_penalty = (recipe.l2 * rates * factors).to(hardware.device)
        self.shortcut = hand_sgd.HandSGD(model, list(model.fc)) if self.can_skip_autograd() else None

    def can_skip_autograd(self) -> bool:
        """Only upstream's default net and optimizer can, and only while the model, loss and step are unedited."""
        recipe = self.recipe
        is_default = recipe.model_type == "mlp" and recipe.optimizer == "sgd" and not (recipe.prune_to or recipe.l2)
        if not (is_default and self.hardware.device.type == "cpu" and ranks.count() == 1):
            return False
        return hand_sgd.stands_in_for(self.step, list(self.model.fc), self.batch(0))

    def batch(self, number: int) -> Batch:
        return to_tensors(self.rows.take(self.order[number]), self.hardware.device)

    def step(self, batch: Batch, rate: float, number: int = 0, may_prune: bool = True) -> Tensor:
        """Update number `number`. Returns this rank's logits from before it."""
        rows = len(batch["label"])
        batch = {name: ranks.share(tensor) for name, tensor in batch.items()}
        with self.hardware.autocast():
            logits = self.net(batch).float()
        loss = compute_loss(logits, batch["label"], batch["weight"]) / rows
        self.model.zero_grad()
        loss.backward()
        ranks.sum_gradients(self.parameters)
        if self.recipe.l2:
            self.add_penalties(min(1, number / (PENALTY_RAMP * self.order.per_pass)))
        if self.observer:
            self.observer.check(batch, number)
        if may_prune:
            self.prune(number)
        self.update(rate)
        return logits

    def learn_from(self, number: int, may_prune: bool = True) -> np.ndarray:
        """Take a step on the batch of this number, and return its table for scoring."""
        arrays = self.rows.take(self.order[number])
        batch = to_tensors(arrays, self.hardware.device)
        rate = learning_rate(self.recipe, number + 1)
        own = self.shortcut.step(batch, rate) if self.shortcut else self.step(batch, rate, number, may_prune)
        logits = ranks.joined(own, len(arrays["label"])).numpy()
        if not np.isfinite(logits).all():
            raise Diverged(f"the loss is not finite at step {number}")
        return scores.table(logits, arrays)

    @torch.no_grad()
    def add_penalties(self, share: float) -> None:
        if self.model.fields:
            add_penalty(self.model.fields.weight, self.table_penalty, share)
        decay = self.recipe.l2 * L2_LAYERS / len(self.rows)
        for weight in self.model.fc.parameters():
            if weight.dim() == 2 and weight.grad is not None:
                weight.grad.add_(weight, alpha=share * decay)

    def prune(self, number: int) -> None:
        recipe = self.recipe
        own_steps = number // recipe.numThreads  # under hogwild, only the first worker prunes
        period = max(1, self.steps // (PRUNINGS * recipe.numThreads))
        for layer in self.pruned:
            if not recipe.prune_to:
                layer.prune_by_gradient(recipe.prune_thres, recipe.compress_lb)
            elif own_steps % period == 0:
                layer.prune_by_magnitude(scheduled_density(recipe.prune_to, number / self.steps))

    @torch.no_grad()
    def update(self, rate: float) -> None:
        """A table's gradient is sparse, so only the rows of the batch move."""
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = rate
            with torch.sparse.check_sparse_tensor_invariants(False):
                optimizer.step()
        if self.optimizers:
            return
        for parameter in self.parameters:
            gradient = parameter.grad
            if gradient is not None:
                parameter.add_(gradient, alpha=-rate)

    def start_workers(self) -> AbstractContextManager[hogwild.Workers | None]:
        if self.recipe.numThreads == 1:
            return nullcontext()
        self.model.share_memory()
        for optimizer in self.optimizers:
            optimizer.share_memory()
        return hogwild.start_workers(self.learn_from, self.recipe.numThreads)


# ----------------------------------------------------------------------------------------------------------- loop

LOGGED = ["logloss", "auc", "ne", "calibration"]
OWN_FILES = ["net.dot", "sparse.pt", "fields.csv"]


def train_epochs(run: Run, learner: Learner, valid: Rows | None, workers: hogwild.Workers | None) -> None:
    recipe = learner.recipe
    tally = scores.Tally(run.state.setdefault("tally", {}), recipe.negDownsampleRate, recipe.last_n_stats)
    for epoch in range(run.state.setdefault("epoch", 0), math.ceil(learner.steps / learner.per_epoch)):
        first = run.step
        end = min((epoch + 1) * learner.per_epoch, learner.steps)
        learner.model.train()
        while run.step < end:
            run.stop_if_asked()
            run.save_if_due()
            count = min(workers.round_size, run.steps_allowed(), end - run.step) if workers else 1
            steps = range(run.step, run.step + count)
            with run.timed(sum(map(learner.order.size_of, steps)), count):
                table = workers.do(steps) if workers else learner.learn_from(run.step)
                tally.add(table, count)
            run.step += count
        validate(run, learner, tally, valid, end - first)
        tally.reset()
        run.state["epoch"] = epoch + 1


def evaluate(model: AdsMLP, rows: Rows | None, rate: float) -> dict[str, Any]:
    return scores.evaluate(partial(logits_of, model), rows, rate) if rows else {}


def validate(run: Run, learner: Learner, tally: scores.Tally, valid: Rows | None, steps: int) -> None:
    """`steps` are those that this invocation has taken in the epoch."""
    recipe = learner.recipe
    still_pruning = recipe.prune_to and run.step < PRUNING_END * learner.steps
    if recipe.prune_to and not still_pruning:
        for layer in learner.pruned:
            layer.prune_by_magnitude(recipe.prune_to)
    found = evaluate(learner.model, valid, recipe.negDownsampleRate)
    if not still_pruning:  # a model that is too dense must not become the best
        run.keep_if_best({} if learner.keeps_last else found, "logloss")

    trained = tally.scores()
    seconds = run.seconds
    row = {"epoch": run.state["epoch"], "examples": tally.rows()}
    row |= {"lr": learning_rate(recipe, run.step), "loss": tally.loss()}
    row |= scores.side_by_side(trained, found, LOGGED)
    if learner.pruned:
        live = sum(int(layer.mask.count_nonzero()) for layer in learner.pruned)
        row["density"] = live / sum(layer.mask.numel() for layer in learner.pruned)
    run.record(row)

    if recipe.preset in ("upstream", "paper") or recipe.last_n_stats:
        more = scores.side_by_side(trained, found, ["ctr", "prod_ne"])
        more |= {f"last_{name}": value for name, value in tally.latest().items()}
        more |= {f"density_{k}": layer.density() for k, layer in enumerate(learner.pruned)}
        if steps:
            more["examples_per_second"] = round(steps * recipe.batchSize / seconds)
        log.info(f"  {log.fields(more)}")
    if learner.observer:  # it reports on one more pass over the last batch, which updates nothing
        batch = learner.batch(run.step - 1)
        learner.model.eval().zero_grad()
        loss = compute_loss(learner.model(batch), batch["label"], batch["weight"]) / len(batch["label"])
        loss.backward()
        learner.observer.report(batch)


def catch_up(model: AdsMLP, trained: Learner, data: Data, latest: Rows, step: int) -> None:
    """Go on from the best `step`, with the rows that were held out. The learning rate falls to 0."""
    recipe = trained.recipe
    learner = Learner(model.train(), data, recipe, trained.hardware)
    for own, theirs in zip(learner.optimizers, trained.optimizers, strict=True):
        own.load_state_dict(copy.deepcopy(theirs.state_dict()))
    passes = recipe.catch_up
    if data.drifts:  # there is much to learn, which takes longer and an earlier step's rate
        passes *= 3
        step = trained.steps // 5
    rate = learning_rate(recipe, step)
    for left, arrays in catch_up_batches(latest, passes, recipe.batchSize, recipe.seed):
        batch = to_tensors(arrays, learner.hardware.device)
        learner.step(batch, left * rate, step, may_prune=False)


def finish(run: Run, learner: Learner, data: Data) -> None:
    recipe = learner.recipe
    run.save()  # since what follows can take minutes
    best = run.best_model()
    closing = Closing(partial(logits_of, best), data, recipe.negDownsampleRate, with_partner=recipe.blend)
    if run.folder:
        closing.write_fields(run.folder / "fields.csv")
    if data.valid and data.latest:
        catch_up(best, learner, data, data.latest, run.best["step"])
        closing.catch_up()
        run.final["model"] = checkpoint.snapshot(best)
    dense = len(data.encoder["schema"]["numeric"])
    if best.pruned_layers():
        sparse = compress(best)
        arrays = data.train.take(slice(0, recipe.batchSize))
        difference = abs(logits_of(sparse, arrays) - logits_of(best, arrays)).max()
        log.info(f"CSR form: {ads_reports.describe(sparse, dense)}; differs by {difference:.2g}")
        if min(layer.density() for layer in best.pruned_layers()) > 0.99:
            log.warn("almost nothing was pruned. Raise --prune_thres, or use --prune_to DENSITY")
        if run.folder:
            content = run.best_checkpoint() | {"model": checkpoint.snapshot(sparse), "partner": None}
            checkpoint.save(run.folder / "sparse.pt", content)
            log.info("sparse.pt holds the network alone")
    if run.folder:
        files.write_text(run.folder / "net.dot", ads_reports.graphviz(best, dense))
    closing.finish(run)


def train(args: Namespace) -> None:
    with Run(args, TRAINER, __file__, OWN_FILES, write=bool(args.output_dir)) as run:
        run.inherit(NO_EFFECT_ON_WEIGHTS, RELEASED)
        hardware = select_hardware(args)
        source = run.starting_weights()
        data = load_data(args, run.workspace(), stored_schema(run, source))
        size_to_data(args, len(data.train), run.saved_settings)
        recipe = cli.pick(Recipe, args)
        model = new_model(vars(args), data.encoder, hardware)
        if source:
            copy_weights(model, data.encoder, source, ["fields.weight"])
        learner = Learner(model, data, recipe, hardware)

        may_change = list(NO_EFFECT_ON_WEIGHTS)
        if not args.prune_to:  # whose schedule depends on the run's length
            may_change.append("maxEpoch")
        run.begin(
            model,
            learner.optimizers,
            steps=learner.steps,
            encoders=data.encoder,
            data=data.fingerprints,
            columns=["epoch", "examples", "lr", "loss", *scores.side_by_side({}, {}, LOGGED), "density"],
            may_change=may_change,
        )
        if not run.finished:
            log.settings(args, "batchSize", "epochSize", "maxEpoch", "learnRateDecay", "negDownsampleRate")
            with learner.start_workers() as workers:
                train_epochs(run, learner, data.valid, workers)
            finish(run, learner, data)
        run.report("logloss", "constant", [] if args.benchmark else None)


# ----------------------------------------------------------------------------------------------------- prediction


def load_model(args: Namespace, hardware: Hardware) -> tuple[AdsMLP, dict[str, Any]]:
    """The trained model, and the checkpoint that it came from."""
    saved = checkpoint.load_trained(args, TRAINER)
    if "encoders" not in saved or not saved["encoders"]["schema"]["names"]:
        raise InputError("these weights come without the columns of any data; use the best.pt of a run on files")
    cli.refuse_other_model(args, saved["settings"], MODEL_FLAGS)
    model = build_model(saved["settings"], saved["encoders"])
    if any(name.endswith(".starts") for name in saved["model"]):  # sparse.pt, whose tensors have their own lengths
        model = compress(model)
        tensors = model.state_dict(keep_vars=True)
        for name, stored in saved["model"].items():
            tensors[name].data = stored
    else:
        checkpoint.copy_weights(model, saved["model"])
        if hardware.device.type == "cpu" and model.pruned_layers():
            model = compress(model, only_where_faster=True)
    return model.to(hardware.device), saved


def predictor_of(args: Namespace, hardware: Hardware) -> serving.Write:
    """A function that writes a click probability for each row of a source."""
    model, saved = load_model(args, hardware)
    encoder = saved["encoders"]
    encode_chunk = encode(encoder)
    rate = args.negDownsampleRate if "negDownsampleRate" in args.typed else saved["settings"]["negDownsampleRate"]
    compressed = sum(isinstance(layer, Compressed) for layer in model.fc)
    log.info(log.fields({"negDownsampleRate": rate, "layers_in_csr_form": compressed}))
    blend = blended(partial(logits_of, model), saved.get("partner"))

    def write(target: Target, source: Source, reading: ReadOptions) -> None:
        blocks = answers.read_blocks(source, encoder, reading, encode_chunk)
        answers.write_predictions(target, encoder, blocks, blend, rate)

    return write


def predict(args: Namespace) -> None:
    write = predictor_of(args, select_hardware(args))
    write(output_path(args), args.predict, cli.pick(ReadOptions, args))


def load(path: serving.Location, device: str = "cpu") -> serving.Model:
    """The trained model of a run's folder or a checkpoint."""
    args = build_parser().for_model(path)
    with serving.loading(device) as hardware:
        return serving.Model(predictor_of(args, hardware))


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_flags(argv)
    has_data = args.train_data or args.loaderConfig
    if not args.predict or (has_data and not args.checkpoint):
        train(args)
    if args.predict:
        predict(args)


if __name__ == "__main__":
    sys.exit(main())
