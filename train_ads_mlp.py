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
import json
import math
import multiprocessing
import os
import re
import signal
import sys
import time
import warnings
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import pairwise
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import checkpoint, cli, click_columns, click_io, click_scores, click_training, clicks, device, files, log
from common import ranks, stop
from common.click_rows import Arrays, Data, Encoder, Rows
from common.errors import Diverged, Failure, InputError
from common.run import Run
from common.tables import Table

__all__ = ["AdsMLP", "main"]

TRAINER = "train_ads_mlp"

# ---------------------------------------------------------------------------------------------- flags and presets

MODEL_TYPES = {  # the kind of hidden layer; "sparse" types also read the categories, and "debug" types report more
    "mlp": "plain", "mlp_decomp": "low rank", "mlp_prune": "pruned", "sparse_mlp": "plain", "debug_sparse_mlp": "plain",
    "debug_sparse_mlp_decomposition": "low rank", "debug_sparse_mlp_prune": "pruned",
}  # fmt: skip
TUNED = {
    "model_type": "sparse_mlp", "hidden": [128, 64], "sparse_dim": 8, "wide": True, "optimizer": "adagrad",
    "rateOfLearning": 0.06, "learnRatePower": 1.0, "l2": 16.0, "shuffle": True, "negDownsampleRate": 1.0,
    **dict.fromkeys(["batchSize", "epochSize", "maxEpoch", "learnRateDecay"], "auto"),  # see size_to_data
}  # fmt: skip
PRESETS: dict[str, dict[str, Any]] = {
    "demo": TUNED,
    "tuned": TUNED,
    "upstream": {"valid_fraction": 0.0},
    "paper": {},  # upstream published no other settings than its defaults
}
ALIASES = {"--output_dir": "--output", "--forcecuda": "--gpu"}
MODEL_FLAGS = ["model_type", "hidden", "rank", "sparse_dim", "wide", "prune_to"]
NO_EFFECT_ON_WEIGHTS = "loaderConfig numThreads net_type num_workers meta meta2json".split() + click_columns.FLAGS


def build_parser() -> cli.Parser:
    parser = cli.Parser(TRAINER, __doc__, PRESETS, ALIASES)
    parser.set_defaults(split="last")  # logs are in time order
    click_columns.add_flags(parser)

    add = parser.group("model")
    add("--model_type", choices=list(MODEL_TYPES), default="mlp", metavar="TYPE", help=", ".join(MODEL_TYPES))
    add("--hidden", type=cli.integers(1), default=[128, 64, 32], help="hidden widths, such as 128-64-32")
    add("--sparse_dim", type=cli.positive, default=16, help="width of the embeddings")
    add("--wide", **cli.OFF, help="each category also adds a weight of its own to the logit")
    add("--rank", type=cli.positive, default=5, help="inner width of low-rank layers")
    add("--prune_to", type=cli.fraction, default=0.0, metavar="DENSITY", help="prune by magnitude to this; 0: do not")
    add("--prune_thres", type=cli.nonnegative, default=1e-5, help="upstream's rule: prune below this summed gradient")
    add("--compress_lb", type=cli.fraction, default=0.05, help="the density at which upstream's rule stops")

    add = parser.group("training")
    add("--batchSize", type=cli.positive, default=100, help="rows per step")
    add("--epochSize", type=cli.positive, default=1_000_000, help="rows between reports; an epoch is not a pass")
    add("--maxEpoch", type=cli.positive, help="epochs, over which the data repeats (default: one pass)")
    add("--shuffle", **cli.OFF, help="take the rows in random order")
    add("--optimizer", choices=["sgd", "adagrad"], default="sgd", help="how gradients become updates")
    add("--rateOfLearning", type=cli.nonnegative, default=0.02, help="r in the rate r (1 + d t)^-p of update t")
    add("--learnRateDecay", type=cli.nonnegative, default=1e-6, help="d")
    add("--learnRatePower", type=cli.nonnegative, default=0.5, help="p")
    add("--l2", type=cli.nonnegative, default=0.0, help="strength of the L2 penalty, against the summed loss")
    add("--numThreads", type=cli.positive, default=1, help="above 1: that many processes update without locks")

    add = parser.group("upstream's other flags")
    add("--negDownsampleRate", type=cli.share, default=0.1, help="share of non-clicks kept in the data")
    add("--last_n_stats", type=cli.count, default=0, help="also score the latest N training rows; 0: do not")
    add("--loaderConfig", metavar="FILE", help="JSON that names the files, numeric columns and hashed segments")
    add("--benchmark", **cli.OFF, help="train on upstream's one random batch; no files unless --output is given")
    add("--input_dim", type=cli.positive, default=1500, help="width of that batch")
    add("--net_type", choices=["simple", "dag", "async_scheduling"], help="the last two set --threads to --num_workers")
    add("--num_workers", type=cli.positive, default=4, help="see --net_type")
    add("--meta", help="does nothing")
    add("--meta2json", help="does nothing")
    return parser


def parse_flags(argv: Sequence[str] | None) -> Namespace:
    parser, words = build_parser(), sys.argv[1:] if argv is None else argv
    args = parser.parse([f"-{word}" if re.fullmatch(r"-[A-Za-z]\w+(=.*)?", word) else word for word in words])
    if sum(map(bool, (args.train_data, args.loaderConfig, args.benchmark))) > 1:
        parser.error("give only one of --train_data, --loaderConfig and --benchmark")
    args.benchmark |= args.preset == "upstream" and not (args.train_data or args.loaderConfig or args.predict)
    upstream, named_folder = args.loaderConfig or args.benchmark, args.output_dir
    parser.apply_preset(args, "upstream" if upstream else parser.implied_by_data(args))
    if args.preset == "upstream" and not (named_folder or args.predict):
        args.output_dir = None
    if args.train_data and "negDownsampleRate" not in args.typed:
        args.negDownsampleRate = 1.0
    if args.net_type in ("dag", "async_scheduling") and not args.threads:
        args.threads = min(args.num_workers, 1024)
    parser.check_data_flags(args, args.loaderConfig)
    if args.numThreads > 1 and (args.forcecuda or args.numThreads > 256 or ranks.count() > 1):
        parser.error("--numThreads is for up to 256 processes on a CPU, and goes with neither --gpu nor torchrun")
    if (kind := MODEL_TYPES[args.model_type]) == "low rank" and args.prune_to:
        parser.error("--prune_to does not go with low-rank layers")
    args.forcecpu |= args.numThreads > 1
    cli.warn_unused(args, "meta meta2json")
    cli.warn_unused(args, "input_dim", not args.benchmark, "without --benchmark")
    cli.warn_unused(args, "num_workers", args.net_type in (None, "simple"), "with this --net_type")
    cli.warn_unused(args, "rank", kind != "low rank", "without low-rank layers")
    cli.warn_unused(args, "prune_thres compress_lb", kind != "pruned" or args.prune_to, "unless upstream's rule prunes")
    return args


def size_to_data(args: Namespace, rows: int, inherited: Mapping[str, Any]) -> None:
    """Settle the flags that a preset leaves at `auto`: many passes over a small log, and two over a large one."""
    cli.settle(args, inherited, batchSize=int(np.clip(rows // 64, 32, 256 if rows < 2_000_000 else 1024)))
    steps = math.ceil(np.clip(2_000_000 / rows, 2, 30) * rows / args.batchSize)
    cli.settle(args, inherited, epochSize=args.batchSize * math.ceil(steps / 20), maxEpoch=20)
    cli.settle(args, inherited, learnRateDecay=round(10 / steps, 9))


# ----------------------------------------------------------------------------------------------------------- data

LOADER_KEYS = {
    "train": (str, list), "eval": (str, list), "delimiter": str, "label": str, "weight": str, "prod_pred": str,
    "denseFeatureNames": list, "sparseSegments": list, "skipSparse": bool,
}  # fmt: skip


def read_loader_config(args: Namespace) -> click_columns.Schema:
    """Point the data flags at the config's files, and return its columns as a schema."""
    path = Path(args.loaderConfig)
    try:
        config = {key: value for key, value in json.loads(path.read_bytes()).items() if value is not None}
        for key, value in config.items():
            if not isinstance(value, LOADER_KEYS.get(key, ())):  # type: ignore[arg-type]
                raise ValueError(f"{key!r} is unknown or has the wrong type; the keys are {', '.join(LOADER_KEYS)}")
        for key, flag in (("train", "train_data"), ("eval", "valid_data")):
            if names := config[key] if key == "train" else config.get(key):
                listed = [str(path.parent / name) for name in ([names] if isinstance(names, str) else names)]
                setattr(args, flag, getattr(args, flag) or listed)
        args.delimiter, args.header = args.delimiter or config.get("delimiter", ","), True
        if not (args.train_data and len(args.delimiter) == 1 and args.delimiter.isascii()):
            raise ValueError("it needs a file under 'train', and a delimiter of one character")
        return loader_schema(config, Table(args.train_data, args).names, path)
    except KeyError as error:
        raise InputError(f"{path}: the key {error} is missing") from error
    except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is not a usable loader config: {error}") from error


def loader_schema(config: Mapping[str, Any], names: list[str], path: Path) -> click_columns.Schema:
    def find(name: str) -> int:
        if name not in names:
            raise InputError(f"{path}: the training data has no column {name!r}, only {', '.join(names)}")
        return names.index(name)

    segments = []
    for segment in [] if config.get("skipSparse") else config.get("sparseSegments", []):
        inputs, end = [], 0
        for part in segment["inputs"]:
            mod, offset = part["mod"], part.get("offset", end)
            if not (isinstance(mod, int) and isinstance(offset, int) and mod > 0 <= offset < 2**40 - mod):
                raise ValueError("mod must be a whole number from 1, and offset from 0")
            inputs.append([find(part["name"]), mod, offset])
            end = offset + mod
        segments += [inputs] if inputs else []
    keys, named = {"label": "label", "weight": "weight", "yardstick": "prod_pred"}, {"label": "label", **config}
    roles = {role: find(named[key]) for role, key in keys.items() if key in named}
    numeric = [find(name) for name in config.get("denseFeatureNames", [])]
    return click_columns.new_schema(names, numeric=numeric, segments=segments, **roles)


def random_batch(args: Namespace) -> Data:
    """Upstream's fake data: one batch, with nothing to learn but the batch itself."""
    random, size = np.random.default_rng(args.seed), args.batchSize
    arrays: Arrays = {
        "label": random.integers(0, 2, size).astype(np.float32),
        "weight": np.ones(size, np.float32),
        "dense": random.standard_normal((size, args.input_dim), np.float32),
        "ids": np.zeros((size, 0), np.int32),
    }
    schema = click_columns.new_schema([], numeric=[*range(args.input_dim)])
    if "sparse" in args.model_type:
        schema["segments"] = [[[0, 100, 0]]]
        arrays |= {"ends0": np.arange(size) + 1, "keys0": random.integers(0, 100, size), "values0": arrays["weight"]}
    return Data({"schema": schema, "sizes": [], "values": [], "edges": [], "clicks": [1, 1]}, {}, Rows(arrays))


def load_data(args: Namespace, folder: Path) -> Data:
    if args.benchmark:
        return random_batch(args)
    if args.loaderConfig:
        return clicks.load(folder / "cache", args, read_loader_config(args))
    if not args.train_data:
        click_io.use_demo_data(args, folder)
    return clicks.load(folder / "cache", args)


# ---------------------------------------------------------------------------------------------------------- model
# B rows in a batch, D numeric columns, F fields with one id each, K the width of an embedding.

Batch = dict[str, Tensor]


def uniform(outputs: int, inputs: int, fan: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(outputs, inputs).uniform_(-math.sqrt(3 / fan), math.sqrt(3 / fan)))


class Plain(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.w, self.b = uniform(outputs, inputs, inputs), nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.w, self.b)


class LowRank(nn.Module):
    def __init__(self, inputs: int, outputs: int, rank: int) -> None:
        super().__init__()
        self.u, self.v = uniform(outputs, rank, rank), uniform(inputs, rank, inputs)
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

    @torch.no_grad()
    def prune(self, scores: Tensor, threshold: float, floor: float) -> None:
        """Drop the live weights that score below the threshold, lowest first, but not to a density below `floor`."""
        scores = scores.masked_fill(self.mask == 0, math.inf).flatten()
        spare = int(self.mask.count_nonzero()) - math.ceil(round(floor * len(scores), 6))
        dropped = scores.topk(max(0, min(spare, int((scores < threshold).sum()))), largest=False).indices
        for tensor in (self.mask, self.w, self.w.grad):
            if tensor is not None:
                tensor.view(-1)[dropped] = 0

    def prune_by_gradient(self, threshold: float, floor: float) -> None:
        """Upstream's rule: every 100 steps, drop the weights whose summed gradient is small but not 0."""
        if self.w.grad is None or self.mask.count_nonzero() <= math.ceil(round(floor * self.mask.numel(), 6)):
            return
        self.count += 1
        if self.count % 100:
            self.ag_dw += self.w.grad
        else:
            self.prune(self.ag_dw.abs().masked_fill(self.ag_dw == 0, math.inf), threshold, floor)
            self.ag_dw.zero_()


class Compressed(nn.Module):
    """A pruned layer in CSR form, for inference."""

    values: Tensor
    starts: Tensor
    columns: Tensor
    b: Tensor

    def __init__(self, layer: Pruned) -> None:
        super().__init__()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the layout is in beta
            w = (layer.w * layer.mask).detach().to_sparse_csr()
        parts = {"values": w.values(), "starts": w.crow_indices(), "columns": w.col_indices(), "b": layer.b.detach()}
        for name, tensor in parts.items():
            self.register_buffer(name, tensor.clone())

    def forward(self, x: Tensor) -> Tensor:
        """An output is a weighted sum of a few input columns: an embedding bag over the rows of x.T. It is done 128
        rows at a time, so that transposing them and reading them again stay within the cache."""
        options: dict[str, Any] = {"mode": "sum", "per_sample_weights": self.values, "include_last_offset": True}
        parts = [F.embedding_bag(self.columns, transposed(part), self.starts, **options) for part in x.split(128)]
        return torch.cat(parts, 1).add_(self.b[:, None]).T


def transposed(x: Tensor) -> Tensor:
    """x.T.contiguous(). As the channel shuffle of a single pixel, it gets a vectorised kernel."""
    if x.stride(0) == 1 or not x.is_cpu:
        return x.T.contiguous()
    return F.channel_shuffle(x.reshape(1, 1, 1, -1).permute(0, 3, 1, 2), len(x)).view(-1, len(x))


class Segment(nn.Module):
    """Embeds a bag of keys per row, as the sum of their values times their table rows."""

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.empty(size, width).uniform_(-0.05, 0.05))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, keys: Tensor, values: Tensor) -> Tensor:
        """(B, longest bag) each, filled up with value 0 -> (B, K)."""
        present = values != 0
        starts = F.pad(present.sum(1).cumsum(0), (1, 0))[:-1]
        options: dict[str, Any] = {"mode": "sum", "sparse": True, "per_sample_weights": values[present]}
        return F.embedding_bag(keys[present], self.table, starts, **options) + self.bias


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
        widths = [dense + (len(fields) + len(segments)) * sparse_dim, *hidden]
        makers: dict[str, Any] = {"plain": Plain, "pruned": Pruned, "low rank": partial(LowRank, rank=rank)}
        self.fc = nn.ModuleList([*(makers[kind](*shape) for shape in pairwise(widths)), Plain(widths[-1], 2)])
        self.seg = nn.ModuleList(Segment(size, sparse_dim) for size in segments)
        # The wide weight is the table's last column, so that one look-up and one update serve both.
        self.fields = nn.Embedding(sum(fields), sparse_dim + self.wide, sparse=True) if fields else None
        if self.fields:
            nn.init.normal_(self.fields.weight, std=0.01)

    def forward(self, batch: Batch) -> Tensor:
        """(B,) logits. Every tensor of the batch has a row per example, so DataParallel can split it."""
        inputs, wide = [batch["dense"]], None
        if self.fields:
            embedded = self.fields(batch["ids"])  # (B, F, K)
            if self.wide:
                embedded, wide = embedded[..., :-1], embedded[..., -1].sum(1)
            inputs.append(embedded.flatten(1))
        inputs += [segment(batch[f"keys{s}"], batch[f"values{s}"]) for s, segment in enumerate(self.seg)]
        x, (*hidden, output) = torch.cat(inputs, 1) if len(inputs) > 1 else inputs[0], self.fc
        for layer in hidden:
            x = layer(x).relu_()
        logits = output(x).diff()[:, 0]  # softmax(z)[1] = sigmoid(z1 - z0)
        return logits if wide is None else logits + wide

    def pruned_layers(self) -> list[Pruned]:
        return [layer for layer in self.fc if isinstance(layer, Pruned)]


def build_model(settings: Mapping[str, Any], encoder: Encoder) -> AdsMLP:
    sparse, schema = "sparse" in settings["model_type"], encoder["schema"]
    segments = [max(mod + offset for _, mod, offset in inputs) for inputs in schema["segments"]]
    if not (schema["numeric"] or (sparse and (segments or encoder["sizes"]))):
        raise InputError(f"{settings['model_type']} has no input here: name numeric columns, or use sparse_mlp")
    kind = "pruned" if settings["prune_to"] else MODEL_TYPES[settings["model_type"]]
    options = {name: settings[name] for name in ("sparse_dim", "rank", "wide")}
    tables = {"fields": encoder["sizes"], "segments": segments} if sparse else {}
    return AdsMLP(len(schema["numeric"]), settings["hidden"], kind, **tables, **options)


def to_batch(arrays: Arrays, where: torch.device) -> Batch:
    """Tensors, with each segment's entries laid out in a row per example."""
    batch = {name: torch.from_numpy(array) for name, array in arrays.items()}
    for name in [name for name in arrays if name.startswith("rows")]:
        rows, size = batch.pop(name), len(arrays["label"])
        places = torch.arange(len(rows)) - torch.searchsorted(rows, rows)
        for kind in (f"keys{name[4:]}", f"values{name[4:]}"):
            empty = batch[kind].new_zeros(size, int(places.max()) + 1 if len(rows) else 1)
            batch[kind] = empty.index_put_((rows, places), batch[kind])
    return batch if where.type == "cpu" else {name: tensor.to(where) for name, tensor in batch.items()}


def compress(model: AdsMLP, only_where_faster: bool = False) -> AdsMLP:
    """A copy with its pruned layers in CSR form. That form wins when it spares each input many multiplications."""
    result = copy.deepcopy(model)
    for k, layer in enumerate(result.fc):
        if isinstance(layer, Pruned) and (not only_where_faster or (layer.density() <= 0.15 and len(layer.b) >= 128)):
            result.fc[k] = Compressed(layer)
    return result


def describe(model: AdsMLP, dense: int) -> dict[str, str]:
    """A line about each input and layer."""
    nodes = {"dense": f"input {dense}"} if dense else {}
    nodes |= {"fields": f"table {list(model.fields.weight.shape)}"} if model.fields else {}
    nodes |= {f"seg.{s}": f"table {list(segment.get_parameter('table').shape)}" for s, segment in enumerate(model.seg)}
    for k, layer in enumerate(model.fc):
        shapes = [str(list(weight.shape)) for name, weight in layer.named_parameters() if name != "b"]
        detail = f"{len(layer.values):,} non-zeros" if isinstance(layer, Compressed) else " ".join(shapes)
        nodes[f"fc.{k}"] = f"{type(layer).__name__} {detail}"
    return nodes


def graphviz(model: AdsMLP, dense: int) -> str:
    nodes, layers = describe(model, dense), [f"fc.{k}" for k in range(len(model.fc))]
    edges = [(name, "fc.0") for name in nodes if name not in layers] + [*pairwise([*layers, "logit"])]
    lines = [f'"{name}" [shape=box, label="{name}\\n{text}"];' for name, text in nodes.items()]
    lines += [f'"{a}" -> "{b}";' for a, b in edges + [("fields", "logit")] * model.wide]
    return "digraph net {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


# ----------------------------------------------------------------------------------------------------- evaluation


def logits_of(model: AdsMLP, where: torch.device) -> click_scores.Logits:
    return torch.no_grad()(lambda arrays: model(to_batch(arrays, where)).cpu().numpy())


def evaluate(model: AdsMLP, rows: Rows | None, where: torch.device, args: Namespace) -> dict[str, Any]:
    return click_scores.evaluate(logits_of(model, where), rows, args.negDownsampleRate) if rows else {}


class Observer:
    """What the debug types add: a check of every activation and gradient, and statistics. It changes nothing."""

    def __init__(self, model: AdsMLP) -> None:
        self.model = model
        self.seen: dict[str, Tensor] = {}
        for name, module in model.named_modules():
            if isinstance(module, Plain | LowRank | Segment | nn.Embedding):
                module.register_forward_hook(lambda _, __, y, name=name: self.note(name, y))

    def note(self, name: str, output: Tensor) -> None:
        self.seen[name] = output.detach().clone()  # before ReLU overwrites it

    def check(self, batch: Batch, step: int) -> None:
        tensors: dict[str, Any] = {f"the input {name}": tensor for name, tensor in batch.items()}
        tensors |= {f"the output of {name}": y for name, y in self.seen.items()}
        tensors |= {f"the gradient of {name}": p.grad for name, p in self.model.named_parameters()}
        for what, tensor in tensors.items():
            if not (tensor.coalesce().values() if tensor.is_sparse else tensor).isfinite().all():
                raise Diverged(f"{what} is not finite at step {step}")

    def report(self, batch: Batch) -> None:
        """Of one pass over a batch, which updates nothing."""
        self.model.zero_grad()
        F.binary_cross_entropy_with_logits(self.model(batch), batch["label"], batch["weight"]).backward()
        for k, layer in enumerate(self.model.fc):
            y = self.seen[f"fc.{k}"].relu() if k < len(self.model.fc) - 1 else self.seen[f"fc.{k}"]
            weights = [p for name, p in layer.named_parameters() if name != "b"]
            values = {"mean": y.mean(), "deviation": y.std(correction=0), "zeros": (y == 0).float().mean()}
            values["weight_norm"] = torch.cat([p.detach().flatten() for p in weights]).norm()
            values["gradient_norm"] = torch.cat([p.grad.flatten() for p in weights if p.grad is not None]).norm()
            density = layer.density() if isinstance(layer, Pruned) else 1.0
            log.info(f"  fc.{k}: {log.fields({name: float(v) for name, v in values.items()} | {'density': density})}")
        bags = {f"seg.{s}": batch[f"keys{s}"][batch[f"values{s}"] != 0] for s in range(len(self.model.seg))}
        for name, keys in (bags | ({"fields": batch["ids"]} if self.model.fields else {})).items():
            log.info(f"  {name}: entries_per_row={keys.numel() / len(batch['label']):.4g} keys={len(keys.unique())}")


# ------------------------------------------------------------------------------------------------------- training

PRUNING_SPAN = (0.1, 0.6)  # the part of the run over which --prune_to takes effect; the rest recovers from it
PENALTY_RAMP = 4  # passes. At full strength from the start, --l2 shrinks the embeddings to 0 before they can learn
LOGGED = ["logloss", "auc", "ne", "calibration"]
OWN_FILES = ["net.dot", "sparse.pt"]


def learning_rate(args: Namespace, t: int) -> float:
    return args.rateOfLearning * (1 + args.learnRateDecay * t) ** -args.learnRatePower


def scheduled_density(final: float, progress: float) -> float:
    """The cubic schedule of Zhu and Gupta 2017: fast while there is much to spare."""
    start, end = PRUNING_SPAN
    return final + (1 - final) * (1 - min(max((progress - start) / (end - start), 0), 1)) ** 3


def sgd_by_hand(layers: Sequence[tuple[Tensor, Tensor]], batch: Batch, rate: float) -> Tensor:
    """A whole step of the plain dense net, whose layers are so small that autograd's bookkeeping and separate
    gradients take a third of the time. Returns the logits from before the update."""
    inputs = [batch["dense"]]
    for w, b in layers[:-1]:
        inputs.append(F.linear(inputs[-1], w, b).relu_())
    logits = F.linear(inputs[-1], *layers[-1]).diff()[:, 0]
    move = (batch["label"] - logits.sigmoid()) * batch["weight"] * (rate / len(logits))  # -rate x dloss/dlogit
    dy = torch.stack([-move, move], 1)
    for (w, b), x in zip(reversed(layers), reversed(inputs), strict=True):
        dx = dy if x is inputs[0] else (dy @ w).mul_(x.sign())  # through the ReLU that made x
        w.addmm_(dy.T, x)
        b += dy.sum(0)
        dy = dx
    return logits


class Learner:
    """A model, its data and its optimizer. The same object does the steps in every hogwild worker."""

    def __init__(self, model: AdsMLP, data: Data, args: Namespace, where: torch.device) -> None:
        rows = data.train
        self.model, self.net, self.rows, self.args, self.device = model, device.parallel(model, args), rows, args, where
        self.order = click_training.Order(len(rows), args.batchSize, args.seed, args.shuffle)
        self.per_epoch = max(1, args.epochSize // args.batchSize)
        self.steps = self.per_epoch * (args.maxEpoch or 1) if args.maxEpoch or args.benchmark else self.order.per_pass
        self.parameters, self.pruned = list(model.parameters()), model.pruned_layers()
        self.optimizers = []  # plain SGD has no state, and needs none of torch.optim's overhead
        if args.optimizer == "adagrad":
            self.optimizers.append(torch.optim.Adagrad(self.parameters, initial_accumulator_value=1e-7))
        self.observer = Observer(model) if args.model_type.startswith("debug") else None
        simple = args.model_type == "mlp" and not (self.optimizers or self.pruned or args.l2)
        simple &= where.type == "cpu" and ranks.count() == 1
        self.plain_layers = [(layer.w.data, layer.b.data) for layer in cast(list[Plain], model.fc) if simple]
        self.matrices = [p for p in model.fc.parameters() if p.dim() == 2]
        self.decay = args.l2 * click_training.L2_LAYERS / len(rows)
        if model.fields and args.l2:
            rates = click_training.penalty_rates(data.encoder["counts"], len(rows), args.batchSize)
            factors = torch.tensor([click_training.L2_EMBEDDINGS] * args.sparse_dim + [1.0] * model.wide)
            self.penalty = (args.l2 * rates * factors).to(where)

    def step(self, step: int, may_prune: bool = True) -> np.ndarray:
        """One update. Returns the batch's table for scoring, with the logits from before it."""
        arrays, rate = self.rows.take(self.order[step]), learning_rate(self.args, step + 1)
        batch = to_batch(arrays, self.device)
        if self.plain_layers:
            logits = sgd_by_hand(self.plain_layers, batch, rate)
        else:
            logits = self.learn(batch, rate, step, may_prune)
        if not np.isfinite(scored := logits.detach().cpu().numpy()).all():
            raise Diverged(f"the loss is not finite at step {step}")
        return click_scores.table(scored, arrays)

    def learn(self, batch: Batch, rate: float, step: int, may_prune: bool) -> Tensor:
        rows, batch = len(batch["label"]), {name: ranks.share(tensor) for name, tensor in batch.items()}
        with device.autocast(self.device, self.args):
            logits = self.net(batch).float()
        loss = F.binary_cross_entropy_with_logits(logits, batch["label"], batch["weight"], reduction="sum") / rows
        for parameter in self.parameters:
            parameter.grad = None
        loss.backward()
        ranks.sum_gradients(self.parameters)
        if self.args.l2:
            self.add_penalties(min(1, step / (PENALTY_RAMP * self.order.per_pass)))
        if self.observer:
            self.observer.check(batch, step)
        if may_prune:
            self.prune(step)
        self.update(rate)
        return ranks.joined(logits, rows)

    @torch.no_grad()
    def add_penalties(self, share: float) -> None:
        if self.model.fields:
            click_training.add_penalty(self.model.fields.weight, self.penalty, share)
        for matrix in self.matrices:
            cast(Tensor, matrix.grad).add_(matrix, alpha=share * self.decay)

    def prune(self, step: int) -> None:
        for layer in self.pruned:
            if not self.args.prune_to:
                layer.prune_by_gradient(self.args.prune_thres, self.args.compress_lb)
            elif (step // self.args.numThreads) % max(1, self.steps // (200 * self.args.numThreads)) == 0:
                self.prune_by_magnitude(layer, step)

    def prune_by_magnitude(self, layer: Pruned, step: int) -> None:
        if layer.density() > (density := scheduled_density(self.args.prune_to, step / self.steps)):
            layer.prune(layer.w.detach().abs(), math.inf, density)

    @torch.no_grad()
    def update(self, rate: float) -> None:
        """A table's gradient is sparse, so only the rows of the batch move."""
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = rate
            with torch.sparse.check_sparse_tensor_invariants(False):
                optimizer.step()
        for parameter in self.parameters if not self.optimizers else ():
            parameter.add_(cast(Tensor, parameter.grad), alpha=-rate)


def hogwild_worker(learner: Learner, number: int, pipe: Connection, parent_ends: list[Connection]) -> None:
    """Does its share of each range of steps that the parent sends, and ends when the parent does."""
    torch.set_num_threads(1)  # first, or a forked process hangs in its first threaded operation
    parent = os.getppid()
    for end in parent_ends:
        end.close()
    for signal_number in stop.SIGNALS:  # a scheduler signals every process; saving is the parent's job
        signal.signal(signal_number, signal.SIG_IGN)
    with suppress(EOFError, OSError):
        while True:
            steps = pipe.recv()[number :: learner.args.numThreads]
            try:
                pipe.send([learner.step(step, may_prune=number == 0) for step in steps if os.getppid() == parent])
            except Diverged as error:
                pipe.send(error)


@contextmanager
def hogwild_workers(learner: Learner) -> Iterator[list[Connection]]:
    """Pipes to processes that share the weights and the optimizer's sums, and write to them without locks."""
    learner.model.share_memory()
    for optimizer in learner.optimizers:
        optimizer.share_memory()
    context, pipes = multiprocessing.get_context("fork"), []
    with ExitStack() as cleanup:
        for number in range(learner.args.numThreads):
            ours, theirs = context.Pipe()
            pipes.append(ours)
            worker = context.Process(target=hogwild_worker, args=(learner, number, theirs, pipes), daemon=True)
            worker.start()
            theirs.close()
            cleanup.callback(worker.join)
            cleanup.callback(worker.kill)
        yield pipes


def hogwild_steps(pipes: list[Connection], steps: range) -> np.ndarray:
    """Have the workers do these steps. They are idle again on return, so that a checkpoint is of one moment."""
    results: dict[Any, Any] = {}
    try:
        for pipe in pipes:
            pipe.send(steps)
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            results |= {pipe: pipe.recv() for pipe in wait(waiting) if isinstance(pipe, Connection)}
    except (EOFError, OSError):
        raise Failure("a hogwild worker died. Run the same command to go on from the last checkpoint") from None
    for result in results.values():
        if isinstance(result, Diverged):
            raise result
    return np.concatenate([results[pipes[k % len(pipes)]][k // len(pipes)] for k in range(len(steps))], axis=1)


def new_model(args: Namespace, encoder: Encoder, where: torch.device) -> AdsMLP:
    model = device.build(lambda: build_model(vars(args), encoder), where, "Lower --hidden, --sparse_dim or mod")
    if "sparse" not in args.model_type and (encoder["values"] or encoder["schema"]["segments"]):
        log.warn(f"{args.model_type} reads only the numeric columns; the sparse types read the categories too")
    if args.wide:  # start at the click rate, or the wide weights would all have to carry it
        with torch.no_grad():
            model.get_parameter(f"fc.{len(args.hidden)}.b")[1] = click_scores.prior_logit(encoder)
    log.info(f"layers: {'; '.join(map(' '.join, describe(model, len(encoder['schema']['numeric'])).items()))}")
    return model


def train(args: Namespace) -> None:
    with Run(args, TRAINER, __file__, OWN_FILES, write=bool(args.output_dir)) as run:
        where, source = device.select(args), run.starting_weights()
        data = load_data(args, run.workspace())
        size_to_data(args, len(data.train), run.saved_settings)
        model = new_model(args, data.encoder, where)
        if source:
            click_training.copy_weights(model, data.encoder, source, ["fields.weight"])
        learner = Learner(model, data, args, where)
        run.begin(
            model,
            learner.optimizers,
            steps=learner.steps,
            encoders=data.encoder,
            data=data.fingerprints,
            columns=["epoch", "examples", "lr", "loss", *click_scores.side_by_side({}, {}, LOGGED), "density"],
            may_change=NO_EFFECT_ON_WEIGHTS + ["maxEpoch"] * (not args.prune_to),
        )
        if not run.finished:
            log.settings(args, "batchSize", "epochSize", "maxEpoch", "learnRateDecay", "negDownsampleRate")
            with ExitStack() as cleanup:
                pipes = cleanup.enter_context(hogwild_workers(learner)) if args.numThreads > 1 else []
                train_epochs(run, learner, data.valid, pipes)
            finish(run, learner, data)
        run.report("logloss", "constant", [] if args.benchmark else None)


def train_epochs(run: Run, learner: Learner, valid: Rows | None, pipes: list[Connection]) -> None:
    args, span = run.args, 4 * len(pipes)
    tally = click_scores.Tally(run.state.setdefault("tally", {}), args.negDownsampleRate, args.last_n_stats)
    for epoch in range(run.state.setdefault("epoch", 0), math.ceil(learner.steps / learner.per_epoch)):
        first, end = run.step, min((epoch + 1) * learner.per_epoch, learner.steps)
        while run.step < end and not pipes:
            with run.training_step(learner.order.size_of(run.step)):
                tally.add(learner.step(run.step))
        while run.step < end:
            steps, began = range(run.step, min(end, run.step + min(span, run.steps_allowed()))), time.perf_counter()
            with run.training_step(sum(map(learner.order.size_of, steps)), len(steps)):
                tally.add(hogwild_steps(pipes, steps), len(steps))
            # About half a second's worth: long enough to hide the pause between two, short enough to stop promptly.
            span = len(pipes) * math.ceil(0.5 / (time.perf_counter() - began) * len(steps) / len(pipes) + 1e-9)
        validate(run, learner, tally, valid, end - first)


def validate(run: Run, learner: Learner, tally: click_scores.Tally, valid: Rows | None, steps: int) -> None:
    args, model, epoch, seconds = run.args, learner.model, run.state["epoch"], run.seconds
    complete = not args.prune_to or run.step >= PRUNING_SPAN[1] * learner.steps
    for layer in learner.pruned if args.prune_to and complete else ():
        learner.prune_by_magnitude(layer, learner.steps)
    scores = evaluate(model, valid, learner.device, args)
    if complete:  # a model that is still too dense must not become the best
        run.keep_if_best(scores, "logloss")
    trained, masks = tally.scores(), [layer.mask for layer in learner.pruned]
    row = {"epoch": epoch, "examples": tally.rows(), "lr": learning_rate(args, run.step), "loss": tally.loss()}
    row |= click_scores.side_by_side(trained, scores, LOGGED)
    row["density"] = sum(int(m.count_nonzero()) for m in masks) / sum(m.numel() for m in masks) if masks else None
    run.record(row)
    if args.preset in ("upstream", "paper") or args.last_n_stats:
        rest = click_scores.side_by_side(trained, scores, ["ctr", "prod_ne"])
        rest |= {f"last_{k}": value for k, value in tally.latest().items()}
        rest |= {f"density_{k}": layer.density() for k, layer in enumerate(learner.pruned)}
        rest["examples_per_second"] = round(steps * args.batchSize / seconds) if steps else None
        log.info(f"  {log.fields(rest)}")
    if learner.observer:
        learner.observer.report(to_batch(learner.rows.take(learner.order[run.step - 1]), learner.device))
    tally.reset()
    run.state["epoch"] = epoch + 1


def finish(run: Run, learner: Learner, data: Data) -> None:
    args, best = run.args, run.best_model()
    test = evaluate(best, data.test, learner.device, args)
    run.save()
    dense = len(data.encoder["schema"]["numeric"])
    if layers := best.pruned_layers():
        sparse, arrays = compress(best), data.train.take(slice(0, args.batchSize))
        difference = abs(logits_of(sparse, learner.device)(arrays) - logits_of(best, learner.device)(arrays)).max()
        log.info(f"CSR form: {'; '.join(map(' '.join, describe(sparse, dense).items()))}; differs by {difference:.2g}")
        if min(layer.density() for layer in layers) > 0.99:
            log.warn("almost nothing was pruned. Raise --prune_thres, or use --prune_to DENSITY")
        if run.folder:
            checkpoint.save(run.folder / "sparse.pt", run.best_checkpoint() | {"model": checkpoint.snapshot(sparse)})
    if run.folder:
        files.write_text(run.folder / "net.dot", graphviz(best, dense))
    baselines = (click_scores.baseline(rows, data.encoder, args.negDownsampleRate) for rows in (data.valid, data.test))
    run.finish(run.best["valid"], test, *baselines)


# ----------------------------------------------------------------------------------------------------- prediction


def predict(args: Namespace) -> None:
    where, saved = device.select(args), checkpoint.load_trained(args, TRAINER)
    if "encoders" not in saved or not saved["encoders"]["schema"]["names"]:
        raise InputError("these weights come without the columns of any data; use the best.pt of a run on files")
    settings = saved["settings"]
    cli.refuse_other_model(args, settings, MODEL_FLAGS)
    model = build_model(settings, saved["encoders"])
    if any(name.endswith(".starts") for name in saved["model"]):  # sparse.pt
        model = compress(model)
        for name, tensor in saved["model"].items():
            model.state_dict(keep_vars=True)[name].data = tensor
    else:
        model.load_state_dict(saved["model"])
        model = compress(model, only_where_faster=True) if where.type == "cpu" and model.pruned_layers() else model
    rate = args.negDownsampleRate if "negDownsampleRate" in args.typed else settings["negDownsampleRate"]
    compressed = sum(isinstance(layer, Compressed) for layer in model.fc)
    log.info(log.fields({"negDownsampleRate": rate, "layers_in_csr_form": compressed}))
    blocks = click_io.read_blocks(args.predict, saved["encoders"], args)
    click_io.predict(args, saved["encoders"], blocks, logits_of(model.to(where), where), rate)


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_flags(argv)
    if not args.predict or ((args.train_data or args.loaderConfig) and not args.checkpoint):
        train(args)
    if args.predict:
        predict(args)


if __name__ == "__main__":
    sys.exit(main())
