"""AutoFIS: a DeepFM click model that learns which pairs of fields matter.

Stage 0 searches: each pair has a gate, which the gRDA optimizer drives to exactly 0 unless the pair is of use. Stage 1
trains a fresh model on the pairs that are left. Liu et al., KDD 2020, arXiv:2003.11235; "upstream" is PaddleRec's.

The data is a raw click log: a table with a label, numbers and categories, or libsvm lines.

  python train_autofis.py                           # a demo on a generated log
  python train_autofis.py --train_data clicks.csv   # both stages; the same command resumes a stopped run
  python train_autofis.py --predict new.csv
"""

import io
import math
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.adam import adam

from common import checkpoint, cli, click_columns, click_io, click_scores, click_training, clicks, config, device, files
from common import log, predictions, ranks, text
from common.click_rows import Arrays, Data, Encoder, Rows, Store, cached, held_out, select
from common.errors import InputError
from common.run import Run
from common.tables import Table

__all__ = ["GRDA", "AutoFIS", "main"]

TRAINER = "train_autofis"

# ---------------------------------------------------------------------------------------------- flags and presets

TUNED = {
    "embedding_size": 8, "width": 64, "depth": 2, "hidden_norm": False, "pair_scale": False, "pair_eps": 0.1,
    "learning_rate": 0.02, "gamma": 0.5, "l2": 16.0, "gate_noise": 0.0,
    "print_interval": 0, "validations": 10, "snapshots": False,
    **dict.fromkeys(["train_batch_size", "epochs", "threshold"], "auto"),  # see size_to_data
}  # fmt: skip
PRESETS: dict[str, dict[str, Any]] = {
    "demo": TUNED,
    "tuned": TUNED,
    "upstream": {"valid_fraction": 0.0, "output_dir": "output_model_autofis", "stage": "0", "seed": 12345},
    "paper": {"seed": 12345},  # the defaults are the settings for the full Criteo log
}
ALIASES = {"--output_dir": "--model_save_path", "--init_from": "--model_init_path", "--tensorboard": "--use_visual"}
# The keys of upstream's config file. Each is the flag of its last name.
CONFIG_KEYS = {
    "": "stage last_epoch",
    "runner.": """train_data_dir test_data_dir train_batch_size infer_batch_size epochs print_interval model_save_path
        infer_load_path model_init_path infer_start_epoch infer_end_epoch use_gpu use_visual use_fleet use_xpu""",
    "hyper_parameters.": "num_inputs input_size embedding_size width depth grad_c grad_mu",
    "hyper_parameters.optimizer.": "learning_rate gamma",
}
IDLE_KEYS = """runner.use_auc runner.use_npu runner.num_workers runner.train_reader_path runner.infer_reader_path
    hyper_parameters.pairs hyper_parameters.n_col hyper_parameters.optimizer.class""".split()
MODEL_FLAGS = ["embedding_size", "width", "depth", "hidden_norm", "pair_scale", "pair_eps"]
NO_EFFECT_ON_WEIGHTS = """config_yaml opt train_data_dir test_data_dir stage last_epoch comb_mask print_interval
    snapshots infer_batch_size infer_load_path infer_start_epoch infer_end_epoch use_gpu use_fleet""".split()


def build_parser() -> cli.Parser:
    parser = cli.Parser(TRAINER, __doc__, PRESETS, ALIASES)
    parser.set_defaults(split="last")  # logs are in time order
    click_columns.add_flags(parser)

    add = parser.group("the search")
    add("--threshold", type=cli.nonnegative, default=0.0, help="gRDA's at the end; higher keeps fewer; 0: by --grad_c")
    add("--grad_c", type=cli.nonnegative, default=0.0005, help="c in the threshold c rate^(0.5+mu) t^mu of step t")
    add("--grad_mu", type=cli.fraction, default=0.8, help="mu")
    add("--gate_rate", type=cli.nonnegative, default=1.0, help="gRDA's learning rate")
    add("--gate_noise", type=cli.nonnegative, default=0.1, help="gRDA's sums start within this of 0")
    add("--stage", choices=["0", "1", "both"], default="both", help="search, retrain, or one after the other")
    add("--comb_mask", metavar="FILE", help="pairs for --stage 1 (default: comb_mask.npy of the run, else from here)")

    add = parser.group("model")
    add("--embedding_size", type=cli.positive, default=40, help="width of the embeddings")
    add("--width", type=cli.positive, default=700, help="of the hidden layers")
    add("--depth", type=cli.count, default=5, help="hidden layers; 0 is AutoFM, with one bias in their place")
    add("--hidden_norm", **cli.ON, help="batch norm after each hidden layer")
    add("--pair_scale", **cli.ON, help="the pairs' batch norm has scale and shift; the authors' has none")
    add("--pair_eps", type=cli.nonnegative, default=1e-5, help="added to a pair's variance, which keeps weak ones weak")

    add = parser.group("training")
    add("--epochs", type=cli.positive, default=1, help="passes over the data, per stage")
    add("--train_batch_size", type=cli.positive, default=2000, help="rows per step, over all devices")
    add("--learning_rate", type=cli.nonnegative, default=0.001, help="Adam's rate")
    add("--gamma", type=cli.nonnegative, default=0.7, help="factor on that rate after each fifth of a stage")
    add("--l2", type=cli.nonnegative, default=0.0, help="strength of the L2 penalty, against the summed loss")
    add("--dense_adam", **cli.OFF, help="move all table rows at every step, as upstream does, not just the batch's")
    add("--shuffle", **cli.ON, help="take the rows in random order")
    add("--validations", type=cli.count, default=0, help="per stage, evenly spaced; 0: after each epoch")
    add("--print_interval", type=cli.count, default=50, help="batches between lines of scores and costs; 0: none")
    add("--snapshots", **cli.ON, help="write stage<S>/<epoch>/model.pt after each epoch")

    add = parser.group("upstream's other flags and keys")
    add("-m", "--config_yaml", metavar="FILE", help="upstream's config file; needs PyYAML")
    add("-o", "--opt", nargs="+", metavar="KEY=VALUE", help="override its dotted keys")
    add("--train_data_dir", metavar="DIR", help="folder of *x.txt (ids) and *y.txt (labels)")
    add("--test_data_dir", metavar="DIR", help="likewise")
    add("--num_inputs", type=cli.positive, help="fields in those files (default: as found)")
    add("--input_size", type=cli.positive, help="number of ids (default: the largest in the data, plus 1)")
    add("--last_epoch", type=int, default=-1, help="a new run starts after this epoch")
    add("--infer", **cli.OFF, help="only score the epochs' snapshots on the test data")
    add("--infer_load_path", metavar="DIR", help="their run's folder (default: --output_dir)")
    add("--infer_start_epoch", type=cli.count, default=0, help="the first to score")
    add("--infer_end_epoch", type=cli.count, default=10, help="the first not to score")
    add("--infer_batch_size", type=cli.positive, default=2000, help="rows per batch in evaluation")
    add("--use_gpu", **cli.ON, help="false means --forcecpu")
    add("--use_xpu", **cli.OFF, help="refused")
    add("--use_fleet", **cli.OFF, help="train on several ranks, which starting it with torchrun does")
    return parser


def config_as_flags(args: Namespace) -> list[str]:
    """The keys of -m and -o. Data folders are relative to the config file."""
    values, base = config.read(args.config_yaml) if args.config_yaml else {}, Path(args.config_yaml or "").parent
    values |= {key: value for key, _, value in (option.partition("=") for option in args.opt or ())}
    values |= {key: base / str(value) for key, value in values.items() if key.endswith("_dir") and value}
    return config.as_flags(values, config.by_last_name(CONFIG_KEYS), IDLE_KEYS)


def parse_flags(argv: Sequence[str] | None) -> Namespace:
    parser = build_parser()
    args = parser.parse(argv)
    parser.add_config(args, config_as_flags(args))
    if args.train_data:  # a log on the command line replaces the config's folders
        args.train_data_dir = args.test_data_dir = None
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
    if args.train_batch_size == 1 or args.last_epoch < -1 or not args.gate_rate:
        parser.error("--train_batch_size starts at 2 for batch norm, --last_epoch at -1, and --gate_rate above 0")
    if args.init_from and Path(args.init_from).is_dir():
        args.init_from = str(Path(args.init_from, "model.pt"))
    args.forcecpu |= not (args.use_gpu or args.forcecuda)
    cli.warn_unused(args, "comb_mask", args.stage != "1", "without --stage 1")
    return args


def size_to_data(args: Namespace, rows: int, inherited: Mapping[str, Any]) -> None:
    """Settle the flags that a preset leaves at `auto`: many passes over a small log, and one over a large one."""
    cli.settle(args, inherited, train_batch_size=int(np.clip(rows // 64, 32, 256 if rows < 2_000_000 else 2000)))
    cli.settle(args, inherited, epochs=int(np.clip(round(1_000_000 / rows), 1, 10)))
    # The threshold must outgrow the gates' start of 0.6, and then what a useless pair adds up over the run: a mean
    # gradient of the order of 1 / sqrt(rows) at every step.
    steps = args.epochs * rows / args.train_batch_size
    cli.settle(args, inherited, threshold=round(1 + 0.2 * args.gate_rate * steps / math.sqrt(rows), 3))


# ----------------------------------------------------------------------------------------------------------- data


def read_ids(path: Path, args: Namespace, fields: int | None, size: int | None) -> Iterator[np.ndarray]:
    """Blocks of an x file, (rows, fields)."""
    table = Table(path, Namespace(**vars(args) | {"delimiter": " ", "header": False, "skip_rows": 0}))
    size = size or 2**31 - 1
    if len(table.names) != (fields or len(table.names)):
        raise InputError(f"{path} has {len(table.names)} ids in a line, not {fields}; check num_inputs")
    for chunk in table.chunks(table.names, range(len(table.names))):
        ids = np.stack([chunk.numbers(column, "so that it is an id") for column in chunk.places], 1)
        for row, column in np.argwhere(~((ids >= 0) & (ids < size) & (ids % 1 == 0)))[:1]:
            raise chunk.error(row, column, f"an id must be a whole number from 0 to below input_size, {size}")
        yield ids.astype(np.int32)


def read_encoded(source: str, args: Namespace, fields: int | None, size: int | None) -> Iterator[Arrays]:
    """Upstream's files: a folder of *x.txt, or one such file, each with the *y.txt of its stem if there is one."""
    paths = text.parts(Path(source), ["x.txt", "y.txt"])
    for x_path in [path for path in paths if "y.txt" not in path.name] or paths:
        y_path, labels, done = x_path.with_name("y.txt".join(x_path.name.rsplit("x.txt", 1))), None, 0
        if y_path != x_path and y_path.exists():
            table = Table(y_path, Namespace(**vars(args) | {"header": False, "skip_rows": 0}))
            labels = np.concatenate([click_columns.labels(chunk, 0) for chunk in table.chunks([""], [0])])
        for ids in read_ids(x_path, args, fields, size):
            label = np.full(len(ids), np.nan, np.float32) if labels is None else labels[done : done + len(ids)]
            done, fields = done + len(ids), ids.shape[1]
            if len(label) == len(ids):
                yield {"label": label, "weight": np.ones(len(ids), np.float32), "ids": ids}
        if labels is not None and len(labels) != done:
            raise InputError(f"{x_path} has {done:,} rows, but {y_path} has {len(labels):,} labels")


def load_encoded(cache: Path, args: Namespace) -> Data:
    sources = {"raw": args.train_data_dir, "valid": args.valid_data, "test": args.test_data or args.test_data_dir}

    def build(stores: dict[str, Store]) -> Encoder:
        fields, size = args.num_inputs, args.input_size or 0
        for part, source in sources.items():
            for block in read_encoded(source, args, fields, args.input_size) if source else ():
                if np.isnan(block["label"]).any():
                    raise InputError(f"{source}: every row of an x file needs a label in the y file of the same stem")
                fields, size = block["ids"].shape[1], max(size, int(block["ids"].max()) + 1)
                stores[part].append(block)
        device.require_memory(torch.device("cpu"), 16 * size * args.embedding_size, "the table", "Check input_size")
        is_held = held_out(stores["raw"], args, bool(args.valid_data))
        counts, classes = np.zeros(size, np.int64), np.zeros(2)
        for numbers, block in stores["raw"].blocks():
            held = is_held(numbers, block)
            stores["train"].append(select(block, ~held))
            stores["valid"].append(select(block, held))
            np.add.at(counts, block["ids"][~held].ravel(), 1)
            classes += np.bincount(block["label"][~held].astype(int), minlength=2)
        # The rows are ids already, so there is no schema; a class that never occurs counts as half a row.
        encoder = {"schema": None, "fields": fields, "sizes": [size], "counts": torch.from_numpy(counts)}
        return encoder | {"clicks": classes.clip(0.5).tolist()}

    flags = [getattr(args, name) for name in ("num_inputs", "input_size", "valid_fraction", "split", "split_seed")]
    return cached(cache, filter(None, sources.values()), (sources, flags), build)


def load_data(args: Namespace, folder: Path) -> Data:
    if args.train_data_dir:
        return load_encoded(folder / "cache", args)
    if not args.train_data:
        click_io.use_demo_data(args, folder)
    data = clicks.load(folder / "cache", args)
    if data.encoder["schema"]["segments"] or not data.encoder["sizes"]:
        raise InputError("AutoFIS needs fields with one value each: use --buckets above 0, or --libsvm indices")
    if len(data.train) < 2:
        raise InputError("batch norm needs at least two training rows")
    return data


# ---------------------------------------------------------------------------------------------------------- model
# B rows in a batch, F fields, K the width of an embedding, P pairs of fields.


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
        mean, variance = torch.zeros_like(self._mean), torch.zeros_like(self._mean)
        y = F.batch_norm(x, mean, variance, self.weight, self.bias, training=True, momentum=1.0, eps=self.eps)
        self._mean.lerp_(mean, 0.1)
        self._variance.lerp_(variance * (len(x) - 1) / len(x), 0.1)
        return y

    def spread(self) -> Tensor:
        """The deviation of each output."""
        return (self._variance / (self._variance + self.eps)).sqrt() * (1 if self.weight is None else self.weight.abs())


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu or len(x) * self.weight.numel() < 1e8 or torch.backends.cpu.get_cpu_capability() != "AVX512":
            return super().forward(x)
        # As a 1 x 1 convolution a large product goes to oneDNN, which unlike MKL uses AVX-512 on AMD cores too.
        return F.conv2d(x[None, :, None].permute(0, 3, 1, 2), self.weight[:, :, None, None], self.bias)[0, :, :, 0].T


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
        self.w_embeddings = nn.Embedding(input_size, 1, sparse=sparse, _weight=torch.empty(input_size, 1))
        table = torch.empty(input_size, embedding_size)
        self.v_embeddings = nn.Embedding(input_size, embedding_size, sparse=sparse, _weight=table)
        widths = [fields * embedding_size] + [width] * depth
        self.linear = nn.ModuleList(Linear(a, b) for a, b in zip(widths, [*widths[1:], 1], strict=True) if depth)
        self.bias = None if depth else nn.Parameter(torch.zeros(1))
        self.bn = nn.ModuleList(BatchNorm(width, affine=True) if hidden_norm else nn.Identity() for _ in range(depth))
        first, second = torch.triu_indices(fields, fields, 1, device="cpu")
        pairs = (first * fields + second)[slice(None) if comb_mask is None else np.flatnonzero(comb_mask)]
        self.register_buffer("pairs", pairs, persistent=False)  # places in the flattened (F, F) products
        self.bn2 = BatchNorm(len(pairs), pair_scale, pair_eps)
        self.mask = nn.Parameter(torch.empty(1, len(pairs)).uniform_(0.599, 0.601))
        for name, parameter in self.named_parameters():
            if name.startswith(("linear", "w_", "v_")):
                (nn.init.zeros_ if name.endswith("bias") else nn.init.xavier_uniform_)(parameter)

    def forward(self, ids: Tensor) -> Tensor:
        """(B, F) ids -> (B,) logits."""
        # Each distinct id is looked up once, so the tables' sparse gradients have no repeats to be summed.
        distinct, places = torch.unique(ids.flatten(), return_inverse=True)
        w, e = (table(distinct).index_select(0, places) for table in (self.w_embeddings, self.v_embeddings))
        logits, e = w.view(ids.shape).sum(1), e.unflatten(0, ids.shape)  # (B,), (B, F, K)
        if len(self.pairs):
            products = PairProducts.apply(e, self.pairs)  # (B, P)
            logits = logits + self.bn2(products) @ self.mask[0]
        if self.bias is not None:
            return logits + self.bias
        h, (*hidden, output) = e.flatten(1), self.linear
        for linear, norm in zip(hidden, self.bn, strict=True):
            h = norm(linear(h)).relu_()
        return logits + output(h)[:, 0]

    def importance(self) -> Tensor:
        """(P,) the deviation that each pair adds to the logit. A gate alone misleads: a scale can make up for it."""
        return (self.mask[0].abs() * self.bn2.spread()).detach().cpu()


class PairProducts(torch.autograd.Function):
    """The inner products of chosen pairs of embeddings, from one batched matrix product each way."""

    @staticmethod
    def forward(ctx: Any, e: Tensor, pairs: Tensor) -> Tensor:
        ctx.save_for_backward(e, pairs)
        return (e @ e.mT).flatten(1).gather(1, pairs.expand(len(e), -1))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        e, pairs = ctx.saved_tensors
        rows, fields = e.shape[:2]
        pair_at = pairs.new_full((fields * fields,), len(pairs))  # a place without a pair reads a column of zeros
        pair_at[pairs] = pair_at[pairs % fields * fields + pairs // fields] = torch.arange(len(pairs)).to(pairs)
        symmetric = F.pad(gradient.to(e.dtype), (0, 1)).gather(1, pair_at.expand(rows, -1))
        return symmetric.view(rows, fields, fields).mT @ e, None  # transposed, it reaches a much faster kernel


class RowAdam(torch.optim.Adam):
    """Adam on the rows that a sparse gradient names. Copied out, they go through torch's fused kernel."""

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        group = self.param_groups[0]
        settings = {name: group[name] for name in ("lr", "eps", "weight_decay", "amsgrad", "maximize", "fused")}
        settings["beta1"], settings["beta2"] = group["betas"]
        for table in group["params"]:
            state, gradient = self.state[table], table.grad.coalesce()
            if not state:
                state.update(step=table.new_zeros(()), mean=torch.zeros_like(table), square=torch.zeros_like(table))
            rows, wholes = gradient.indices()[0], (table, state["mean"], state["square"])
            weights, mean, square = parts = [whole.index_select(0, rows) for whole in wholes]
            adam([weights], [gradient.values()], [mean], [square], [], [state["step"]], **settings)
            for whole, part in zip(wholes, parts, strict=True):
                whole.index_copy_(0, rows, part)


class GRDA(torch.optim.Optimizer):
    """Generalised regularised dual averaging (Chao and Cheng 2019). A gate is its summed updates, shrunk by a
    threshold that grows with the steps, so it is exactly 0 while the evidence for it is weak, and can reopen."""

    def __init__(self, parameters: Iterable[Tensor], lr: float, c: float, mu: float, noise: float = 0.1) -> None:
        super().__init__(parameters, {"lr": lr, "c": c, "mu": mu})
        for gates in self.param_groups[0]["params"]:
            self.state[gates] = {"t": 0, "accumulator": torch.empty_like(gates).uniform_(-noise, noise)}

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        group = self.param_groups[0]
        for gates in (gates for gates in group["params"] if gates.grad is not None):
            state = self.state[gates]
            state["t"] += 1
            if state["t"] == 1:
                state["accumulator"] += gates
            state["accumulator"] -= group["lr"] * gates.grad
            threshold = group["c"] * group["lr"] ** (0.5 + group["mu"]) * state["t"] ** group["mu"]
            gates.copy_(F.softshrink(state["accumulator"], threshold))


def field_names(encoder: Encoder) -> list[str]:
    return clicks.field_names(encoder) if encoder["schema"] else [str(field) for field in range(encoder["fields"])]


def build_model(settings: Mapping[str, Any], encoder: Encoder) -> AutoFIS:
    options = {name: settings[name] for name in MODEL_FLAGS}
    shape = len(field_names(encoder)), sum(encoder["sizes"])
    return AutoFIS(*shape, **options, comb_mask=encoder["comb_mask"], sparse=not settings["dense_adam"])


# ----------------------------------------------------------------------------------------------------- evaluation


def logits_of(model: AutoFIS) -> click_scores.Logits:
    model.eval()
    return torch.no_grad()(lambda arrays: model(torch.from_numpy(arrays["ids"]).to(model.mask.device)).cpu().numpy())


def evaluate(model: AutoFIS, rows: Rows | None, args: Namespace) -> dict[str, Any]:
    return click_scores.evaluate(logits_of(model), rows, batch_size=args.infer_batch_size) if rows else {}


def write_pairs(folder: Path, model: AutoFIS, evidence: Tensor, encoder: Encoder) -> None:
    """The search's result: comb_mask.npy as upstream has it, and pairs.csv for people. `evidence` is gRDA's sum."""
    names, gates, importance = field_names(encoder), model.mask.detach().cpu().numpy()[0], model.importance().numpy()
    np.save(content := io.BytesIO(), (gates != 0).astype(np.int64))  # given a real file, it can miss a full disk
    with files.atomic(folder / "comb_mask.npy") as file:
        file.write(content.getvalue())
    pairs = [(names[place // len(names)], names[place % len(names)]) for place in model.pairs.tolist()]
    sums, header = evidence.abs().cpu().numpy()[0], "rank field_1 field_2 kept importance gate evidence".split()
    with predictions.writer(folder / "pairs.csv", header) as write:
        ranked = enumerate(np.lexsort((-sums, -importance)), 1)
        write((rank, *pairs[p], int(gates[p] != 0), importance[p], gates[p], sums[p]) for rank, p in ranked)


# ------------------------------------------------------------------------------------------------------- training

TABLES = ["w_embeddings.weight", "v_embeddings.weight"]
OWN_FILES = ["comb_mask.npy", "pairs.csv", "stage0", "stage1"]


def learning_rate(args: Namespace, step: int, steps: int) -> float:
    """Upstream decays five times an epoch, which stalls a run of several. Here the five are spread over the stage."""
    return args.learning_rate * args.gamma ** ((step + 1) // max(1, steps // 5))


def threshold_constant(args: Namespace, steps: int) -> float:
    """gRDA's c. The threshold must outgrow the starting gates however short the run, so it is given for the end."""
    return args.threshold / (args.gate_rate ** (0.5 + args.grad_mu) * steps**args.grad_mu) or args.grad_c


class Learner:
    """The model and optimizers of one stage."""

    def __init__(self, model: AutoFIS, data: Data, args: Namespace, stage: int) -> None:
        self.model, self.net, self.args, self.stage = model, device.parallel(model, args), args, stage
        self.order = click_training.Order(len(data.train), args.train_batch_size, args.seed, args.shuffle, smallest=2)
        self.steps, self.device = args.epochs * self.order.per_pass, model.mask.device
        others = dict(model.named_parameters())
        self.tables, gates = [others.pop(name) for name in TABLES], others.pop("mask")
        matrices = [others.pop(f"linear.{k}.weight") for k in range(len(model.linear))]
        matrices += [gates] if stage else []
        decay = args.l2 * click_training.L2_LAYERS / len(data.train)
        groups: list[dict[str, Any]] = [{"params": matrices, "weight_decay": decay}, {"params": [*others.values()]}]
        for_tables = torch.optim.Adam if args.dense_adam else RowAdam
        self.adams = [torch.optim.Adam(groups, fused=True), for_tables(self.tables, fused=True)]
        self.optimizers: list[torch.optim.Optimizer] = [*self.adams]
        if stage == 0:
            c = threshold_constant(args, self.steps)
            self.optimizers.append(GRDA([gates], args.gate_rate, c, args.grad_mu, args.gate_noise))
        batch_size = len(data.train) if args.dense_adam else args.train_batch_size
        rates = args.l2 * click_training.penalty_rates(data.encoder["counts"], len(data.train), batch_size)
        self.penalties = [(rates * factor).to(self.device) for factor in (1, click_training.L2_EMBEDDINGS) if args.l2]

    def step(self, arrays: Arrays, rate: float) -> tuple[float, np.ndarray]:
        """One update. Returns the loss and the logits from before it."""
        own = (torch.from_numpy(ranks.share(arrays[name])).to(self.device) for name in ("ids", "label", "weight"))
        (ids, labels, weights), rows = own, len(arrays["ids"])
        with device.autocast(self.device, self.args):
            logits = self.net.train()(ids).float()
        loss = F.binary_cross_entropy_with_logits(logits, labels, weights, reduction="sum") / rows
        self.model.zero_grad()
        loss.backward()
        ranks.sum_gradients(self.model.parameters())
        ranks.copy_buffers(self.model)
        for table, rates in zip(self.tables, self.penalties, strict=False):
            click_training.add_penalty(table, rates)
        for group in (group for optimizer in self.adams for group in optimizer.param_groups):
            group["lr"] = rate
        for optimizer in self.optimizers:
            optimizer.step()
        return ranks.total(loss.item()), ranks.joined(logits, rows).numpy()


def new_learner(args: Namespace, data: Data, where: torch.device, stage: int) -> Learner:
    fields, size = len(field_names(data.encoder)), sum(data.encoder["sizes"])
    batch_bytes = 16 * args.train_batch_size * (fields**2 + 2 * args.depth * args.width)
    remedy = "Lower --embedding_size, --width or --train_batch_size, or raise --min_count"
    model = device.build(lambda: build_model(vars(args), data.encoder), where, remedy, batch_bytes)
    if args.l2:  # start at the click rate, or the penalised weights would have to carry it
        bias = model.get_parameter(f"linear.{args.depth}.bias" if args.depth else "bias")
        nn.init.constant_(bias, click_scores.prior_logit(data.encoder))
    log.info(f"stage {stage}: {fields} fields, {size:,} ids, {len(model.pairs)} pairs")
    return Learner(model, data, args, stage)


def read_comb_mask(args: Namespace, encoder: Encoder) -> list[int]:
    own, fields = Path(args.output_dir, "comb_mask.npy"), len(field_names(encoder))
    path = Path(args.comb_mask or (own if own.exists() else "comb_mask.npy"))
    try:
        mask = np.asarray(np.load(path, allow_pickle=False)).ravel()
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"cannot read the pairs for stage 1 from {path}. Run stage 0, or set --comb_mask") from error
    if len(mask) != math.comb(fields, 2) or not set(mask.tolist()) <= {0, 1}:
        raise InputError(f"{path} must hold a 0 or 1 for each of the {math.comb(fields, 2)} pairs of {fields} fields")
    log.info(f"pairs from {path}")
    return mask.astype(int).tolist()


def copy_weights(learner: Learner, encoder: Encoder, source: Mapping[str, Any]) -> None:
    """A search may start from a finished model's tables and layers, but then has all pairs open."""
    before = source.get("encoders", encoder)
    if learner.stage and before["comb_mask"] != encoder["comb_mask"]:
        raise InputError("the starting weights are of stage 0 or of other pairs, which stage 1 cannot take")
    leave = ("mask", "bn2.") if before["stage"] > learner.stage else ()
    click_training.copy_weights(learner.model, encoder, source, TABLES, leave)


def train(args: Namespace) -> None:
    with Run(args, TRAINER, __file__, OWN_FILES) as run:
        where, source, state = device.select(args), run.starting_weights(), run.state
        data = load_data(args, run.workspace())
        size_to_data(args, len(data.train), run.saved_settings)
        if not run.resuming:
            state.update(stage=int(args.stage == "1"), validated=0, tally={})
            state["comb_mask"] = read_comb_mask(args, data.encoder) if state["stage"] else None
        data.encoder |= {"stage": state["stage"], "comb_mask": state["comb_mask"]}
        learner = new_learner(args, data, where, state["stage"])
        if source:
            copy_weights(learner, data.encoder, source)
        skipped = min(args.last_epoch + 1, args.epochs - 1) * learner.order.per_pass
        state.setdefault("start", -skipped)  # the run's step at which the stage began
        retraining_ahead = state["stage"] == 0 and args.stage != "0"
        run.begin(
            learner.model,
            learner.optimizers,
            steps=state["start"] + learner.steps * (1 + retraining_ahead),
            encoders=data.encoder,
            data=data.fingerprints,
            columns="stage epoch lr train_logloss valid_logloss train_auc valid_auc pairs".split(),
            may_change=NO_EFFECT_ON_WEIGHTS + click_columns.FLAGS,
        )
        if not run.finished:
            log.settings(args, "epochs", "train_batch_size", "threshold")
            train_epochs(run, learner, data)
            if retraining_ahead:
                learner = start_retraining(run, learner, data)  # which frees the search's tables
                train_epochs(run, learner, data)
            finish(run, data)
        run.report("logloss", "constant")


def train_epochs(run: Run, learner: Learner, data: Data) -> None:
    """Those of one stage."""
    args, state, per_pass = run.args, run.state, learner.order.per_pass
    tally, costs = click_scores.Tally(state["tally"]), np.zeros(3)
    period = math.ceil(learner.steps / args.validations) if args.validations else per_pass
    while True:
        step = run.step - state["start"]
        if step > state["validated"] and run.step and (step % period == 0 or step == learner.steps):
            validate(run, learner, data, tally)
            state["validated"] = step
        if step == learner.steps:
            return
        with run.training_step(learner.order.size_of(step)):
            began, rate = time.perf_counter(), learning_rate(args, step, learner.steps)
            arrays, read = data.train.take(learner.order[step]), time.perf_counter()
            loss, logits = learner.step(arrays, rate)
            run.require_finite(loss)
            tally.add(click_scores.table(logits, arrays))
            costs += 1, read - began, time.perf_counter() - began
        if args.print_interval and step % per_pass % args.print_interval == 0:
            line = {"epoch": step // per_pass, "batch": step % per_pass, "lr": rate, "loss": loss}
            line |= {name: value for name, value in tally.scores().items() if name in ("auc", "logloss")}
            line |= {"avg_reader_cost": costs[1] / costs[0], "avg_batch_cost": costs[2] / costs[0]}
            log.info(log.fields(line | {"ips": round(len(logits) * costs[0] / costs[2])}))
            costs[:] = 0
        if args.snapshots and (step + 1) % per_pass == 0:
            path = Path(args.output_dir, f"stage{learner.stage}", str(step // per_pass), "model.pt")
            checkpoint.save(path, run.latest(learner.model))


def validate(run: Run, learner: Learner, data: Data, tally: click_scores.Tally) -> None:
    step, model = run.step - run.state["start"], learner.model
    valid, trained = evaluate(model, data.valid, run.args), tally.scores()
    run.keep_if_best(valid, "logloss")
    row: dict[str, Any] = {"stage": learner.stage, "epoch": (step - 1) // learner.order.per_pass}
    row["lr"] = learning_rate(run.args, step - 1, learner.steps)
    row |= click_scores.side_by_side(trained, valid, ["logloss", "auc"]) | {"pairs": int(model.mask.count_nonzero())}
    run.record(row)
    tally.reset()
    if learner.stage == 0 and step == learner.steps:
        evidence = learner.optimizers[-1].state[model.mask]["accumulator"]
        write_pairs(Path(run.args.output_dir), model, evidence, data.encoder)
        log.info(f"the search kept {row['pairs']} of {len(model.pairs)} pairs")
        if row["pairs"] in (0, len(model.pairs)):
            advice = "raise --threshold to close some" if row["pairs"] else "pairs.csv shows which came closest"
            log.warn(f"the search kept {'all' if row['pairs'] else 'none'} of the pairs; {advice}")


def start_retraining(run: Run, search: Learner, data: Data) -> Learner:
    """Swap a fresh model into the run. Nothing here can be interrupted, so no checkpoint mixes the stages."""
    args = run.args
    kept = read_comb_mask(args, data.encoder) if args.stage == "1" else (search.model.mask[0] != 0).int().tolist()
    data.encoder |= {"stage": 1, "comb_mask": kept}
    torch.manual_seed(args.seed + 1)  # the same fresh model on every rank
    learner = new_learner(args, data, search.device, 1)
    run.model, run.optimizers, run.best = learner.model, learner.optimizers, {}
    run.state.update(stage=1, comb_mask=kept, start=run.step, validated=0)
    return learner


def finish(run: Run, data: Data) -> None:
    test = evaluate(run.best_model(), data.test, run.args)
    run.save()
    baselines = (click_scores.baseline(rows, data.encoder) for rows in (data.valid, data.test))
    run.finish(run.best["valid"], test, *baselines)


# ----------------------------------------------------------------------------------------------------- prediction


def load_model(saved: Mapping[str, Any], args: Namespace, where: torch.device) -> AutoFIS:
    if "encoders" not in saved:
        raise InputError("these weights come without the columns of any data; use a run's best.pt")
    cli.refuse_other_model(args, saved["settings"], MODEL_FLAGS)
    model = build_model(saved["settings"], saved["encoders"])
    model.load_state_dict(saved["model"])
    log.info(f"stage {saved['encoders']['stage']}, {len(model.pairs)} pairs")
    return model.to(where)


def read_blocks(path: str, encoder: Encoder, args: Namespace) -> Iterator[click_io.Block]:
    if encoder["schema"]:
        return click_io.read_blocks(path, encoder, args)
    return (({}, block) for block in read_encoded(path, args, encoder["fields"], encoder["sizes"][0]))


def predict(args: Namespace) -> None:
    where, saved = device.select(args), checkpoint.load_trained(args, TRAINER)
    model, encoder = load_model(saved, args, where), saved["encoders"]
    click_io.predict(args, encoder, read_blocks(args.predict, encoder, args), logits_of(model))


def infer(args: Namespace) -> None:
    """Upstream's evaluation: the scores of each epoch's snapshot."""
    where, source = device.select(args), args.test_data or args.test_data_dir
    folder = Path(args.infer_load_path or args.output_dir, "stage0" if args.stage == "0" else "stage1")
    epochs = sorted(int(path.parent.name) for path in folder.glob("*/model.pt") if path.parent.name.isdigit())
    epochs = [epoch for epoch in epochs if args.infer_start_epoch <= epoch < args.infer_end_epoch]
    if not (source and epochs):
        raise InputError(f"--infer needs test data, and in {folder} the epochs of a run with --snapshots")
    for epoch in epochs:
        saved = checkpoint.load(folder / str(epoch) / "model.pt", TRAINER)
        logits = logits_of(load_model(saved, args, where))
        blocks = (block for _, block in read_blocks(source, saved["encoders"], args))
        rows = np.concatenate([click_scores.table(click_io.block_logits(logits, block), block) for block in blocks], 1)
        if np.isnan(rows[1]).all():
            raise InputError(f"{source} has no labels to score by")
        log.info(log.fields({"epoch": epoch, **click_scores.score(rows[:, ~np.isnan(rows[1])])}))


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_flags(argv)
    if args.infer:
        return infer(args)
    if not args.predict or (args.train_data and not args.checkpoint):
        train(args)
    if args.predict:
        predict(args)


if __name__ == "__main__":
    sys.exit(main())
