"""The Caffe2 ads trainer's flags, its data (a loader config in JSON, or one random batch) and its rule of pruning."""

import json
import math
import re
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common import cli, clicks, ranks
from common.clicks.cache import Data
from common.clicks.columns import Schema, new_schema
from common.clicks.rows import Arrays, Rows
from common.errors import InputError
from common.run import Run
from common.tables.options import ReadOptions, pick
from common.tables.table import Table
from common.upstream.parser import UpstreamParser

KEY_TYPES: dict[str, Any] = {
    "train": str | list,
    "eval": str | list,
    "delimiter": str,
    "label": str,
    "weight": str,
    "prod_pred": str,
    "denseFeatureNames": list,
    "sparseSegments": list,
    "skipSparse": bool,
}
ROLE_KEYS = {"label": "label", "weight": "weight", "yardstick": "prod_pred"}
MAX_KEY = 2**40
RANDOM_KEYS = 100
MAX_WORKERS = 256
GRADIENT_ROUND = 100  # steps between two prunings
ALIASES = {"--output_dir": "--output", "--forcecuda": "--gpu"}


class Parser(UpstreamParser):
    """With upstream's flags and aliases."""

    reporting_flags = ("last_n_stats",)

    def __init__(self, trainer: str, doc: str | None, presets: Mapping[str, Any]) -> None:
        super().__init__(trainer, doc, presets, ALIASES)
        add = self.group("upstream's other flags")
        add("--negDownsampleRate", type=cli.share, default=0.1, help="The share of non-clicks that the data has kept.")
        add("--prune_thres", type=cli.factor, default=1e-5, help="The prune types drop weights with less gradient.")
        add("--compress_lb", type=cli.fraction, default=0.05, help="The density at which the prune types stop pruning.")
        add("--last_n_stats", type=cli.count, default=0, help="Also score the latest N training rows. 0 means do not.")
        add("--benchmark", **cli.OFF, help="Train on one random batch. No files are written unless --output is given.")
        add("--input_dim", type=cli.positive, default=1500, help="The width of that random batch.")
        add = self.group("upstream's other flags", affects="nothing")
        add(
            "--loaderConfig",
            metavar="FILE",
            help="A JSON file that names the data, its numbers and its segments.",
        )
        add("--numThreads", type=cli.positive, default=1, help="Train with this many processes that share the weights.")
        add("--net_type", choices=["simple", "dag", "async_scheduling"], help="The last two use --num_workers threads.")
        add("--num_workers", type=cli.positive, default=4, help="The number of threads under those two net types.")
        add("--meta", help="This is accepted, and does nothing.")
        add("--meta2json", help="This is accepted, and does nothing.")

    def resolve(self, argv: Sequence[str] | None) -> Namespace:
        """The flags over their preset, which is `upstream` if they name the data in its ways. One dash works too."""
        words = sys.argv[1:] if argv is None else argv
        args = self.parse([re.sub(r"^(-[A-Za-z]\w+(=.*)?)$", r"-\1", word) for word in words])
        if sum(map(bool, (args.train_data, args.loaderConfig, args.benchmark))) > 1:
            self.error("give only one of --train_data, --loaderConfig and --benchmark")
        if args.preset == "upstream" and not (args.train_data or args.loaderConfig or args.predict):
            args.benchmark = True
        self.apply_preset(args, "upstream" if args.loaderConfig or args.benchmark else None)
        if args.preset == "upstream" and not ("output_dir" in args.typed or args.predict):
            args.output_dir = None
        if args.train_data and "negDownsampleRate" not in args.typed:
            args.negDownsampleRate = 1.0
        if args.net_type in ("dag", "async_scheduling") and not args.threads:
            args.threads = min(args.num_workers, cli.MAX_THREADS)
        args.train_data = args.train_data or args.loaderConfig  # which names the real files
        self.check_data_flags(args)
        if args.numThreads > 1:
            if args.forcecuda or args.numThreads > MAX_WORKERS or ranks.count() > 1:
                self.error(f"--numThreads is for up to {MAX_WORKERS} processes on a CPU, without --gpu or torchrun")
            args.forcecpu = True
        cli.warn_unused(args, "meta meta2json")
        cli.warn_unused(args, "input_dim", not args.benchmark, "without --benchmark")
        cli.warn_unused(args, "num_workers", args.net_type in (None, "simple"), "with this --net_type")
        if args.model_type.startswith("debug"):
            self.turn_reports_on(args)
        is_low_rank = "decomp" in args.model_type
        if is_low_rank and args.prune_to:
            self.error("--prune_to does not go with low-rank layers")
        cli.warn_unused(args, "rank", not is_low_rank, "without low-rank layers")
        by_gradient = "prune" in args.model_type and not args.prune_to
        cli.warn_unused(args, "prune_thres compress_lb", not by_gradient, "unless upstream's rule prunes")
        return args


def load(args: Namespace, run: Run) -> Data:
    """The data of --benchmark or --loaderConfig. The config's files and delimiter stand in for flags that are unset."""
    if args.benchmark:
        return _random_batch(args.batchSize, args.input_dim, "sparse" in args.model_type, args.seed)
    path = Path(args.loaderConfig)
    try:
        config = {key: value for key, value in json.loads(path.read_bytes()).items() if value is not None}
        for key, value in config.items():
            if key not in KEY_TYPES or not isinstance(value, KEY_TYPES[key]):
                raise ValueError(f"{key!r} is unknown or has the wrong type; the keys are {', '.join(KEY_TYPES)}")
        named = {
            "train_data": _files(config["train"], path.parent),
            "valid_data": args.valid_data or _files(config.get("eval"), path.parent),
            "delimiter": args.delimiter or config.get("delimiter", ","),
            "header": True,
        }
        flags = Namespace(**vars(args) | named)
        if not (flags.train_data and len(flags.delimiter) == 1 and flags.delimiter.isascii()):
            raise ValueError("it needs a file under 'train', and a delimiter of one character")
        schema = _schema(config, Table(flags.train_data, pick(ReadOptions, flags)).names, path)
    except KeyError as error:
        raise InputError(f"{path}: the key {error} is missing") from error
    except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is not a usable loader config: {error}") from error
    return clicks.load(flags, run, schema)


def _files(names: str | list[str] | None, folder: Path) -> list[str] | None:
    if not names:
        return None
    if isinstance(names, str):
        names = [names]
    return [str(folder / name) for name in names]


def _schema(config: Mapping[str, Any], names: list[str], path: Path) -> Schema:
    def find(name: str) -> int:
        if name not in names:
            raise InputError(f"{path}: the training data has no column {name!r}, only {', '.join(names)}")
        return names.index(name)

    segments = []
    listed = [] if config.get("skipSparse") else config.get("sparseSegments", [])
    for segment in listed:
        inputs = []
        end = 0
        for part in segment["inputs"]:
            mod = part["mod"]
            offset = part.get("offset", end)
            are_whole = isinstance(mod, int) and isinstance(offset, int)
            if not (are_whole and mod > 0 and 0 <= offset < MAX_KEY - mod):
                raise ValueError("mod must be a whole number from 1, and offset from 0")
            inputs.append([find(part["name"]), mod, offset])
            end = offset + mod
        if inputs:
            segments.append(inputs)
    named = {"label": "label", **config}
    roles = {role: find(named[key]) for role, key in ROLE_KEYS.items() if key in named}
    numeric = [find(name) for name in config.get("denseFeatureNames", [])]
    return new_schema(names, numeric=numeric, segments=segments, **roles)


def _random_batch(rows: int, width: int, with_segment: bool, seed: int) -> Data:
    """Upstream's fake data: one batch, with nothing to learn but the batch itself."""
    random = np.random.default_rng(seed)
    arrays: Arrays = {
        "label": random.integers(0, 2, rows).astype(np.float32),
        "weight": np.ones(rows, np.float32),
        "dense": random.standard_normal((rows, width), np.float32),
        "ids": np.zeros((rows, 0), np.int32),
    }
    schema = new_schema([], numeric=list(range(width)))
    if with_segment:
        schema["segments"] = [[[0, RANDOM_KEYS, 0]]]
        arrays["ends0"] = np.arange(rows) + 1
        arrays["keys0"] = random.integers(0, RANDOM_KEYS, rows)
        arrays["values0"] = np.ones(rows, np.float32)
    encoder = clicks.Encoder(schema=schema, sizes=[], values=[], edges=[], clicks=[1, 1], counts=torch.zeros(0))
    return Data(encoder, {}, Rows(arrays))


@torch.no_grad()
def prune_by_gradient(model: Any, args: Namespace, step: int) -> None:
    """The prune types' rule: after each round, drop the weights whose summed gradient is small but not 0."""
    if step % args.numThreads:  # only one hogwild worker prunes
        return
    for layer in model.pruned_layers():
        if layer.w.grad is None or layer.spare(args.compress_lb) <= 0:
            continue
        layer.count += 1
        if layer.count % GRADIENT_ROUND:
            layer.ag_dw += layer.w.grad
        else:
            layer.prune(layer.ag_dw.abs().masked_fill(layer.ag_dw == 0, math.inf), args.prune_thres, args.compress_lb)
            layer.ag_dw.zero_()
