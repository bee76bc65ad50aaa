"""Gaussian-process regression without fitting: a network reads a table and returns a spectral-mixture kernel for it.

Liu, Sun, Ramadge and Adams, NeurIPS 2020; "upstream" is their program, AHGP. The network is trained once, on data
sets that this script generates. Your table, of numbers and a few categories, is only ever given to --fit.

  python train_gp.py                                     # a demo of a small network
  python train_gp.py --preset tuned                      # train; the same command resumes a stopped run
  python train_gp.py --fit table.csv                     # held-out scores, and which columns matter
  python train_gp.py --fit table.csv --predict new.csv   # predictions with error bars
"""

import math
import sys
import time
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as recomputed

from common import checkpoint, cli, config, device, dialect, files, folder, log, pickles, predictions, ranks, schedule
from common import snapshots, stop, tables
from common.cells import MISSING, Chunk, numeric_share
from common.errors import InputError
from common.ops import dropout
from common.run import Run

__all__ = ["Kernel", "KernelNet", "Regression", "main", "model_of"]

TRAINER = "train_gp"

# ---------------------------------------------------------------------------------------------- flags and presets

TUNED = {
    "generator": "varied", "free_scale": True, "num_sets": 1600, "subsample_size": 256, "num_attentions1": 2,
    "num_attentions2": 2, "att1_hidden_dim": 64, "hidden_dim_var": [64], "hidden_dim_weights": [64],
    "hidden_dim_mu": [64], "num_mix": 5, "dropout": 0.0, "block_dropout": 0.0, "input_gain": 10.0,
    "partial_residuals": True, "batch_size": 16, "lr": 0.002, "lr_schedule": "one_cycle", "max_epoch": 20,
    "valid_epoch": 1, "patience": 1000, "display_iter": 0, "sample_size": 4, "snapshots": False,
}  # fmt: skip
PRESETS: dict[str, dict[str, Any]] = {
    "demo": TUNED | {"att1_hidden_dim": 32, "num_sets": 160, "subsample_size": 64, "max_epoch": 5, "lr": 0.005},
    "tuned": TUNED,
    "upstream": {"seed": 222},
    "paper": {"seed": 222},  # its defaults are the published settings
}
ALIASES = {"--checkpoint": "--test_model", "--gpu_ids": "--gpus", "--model": "--model.name"}
MODEL_NAMES, HEADS = ["GpSMDoubleAttNoMu", "GpSMDoubleAtt"], ["var", "mu", "weights"]
CONFIG_KEYS = {  # each is the flag of its last name
    "": "exp_name exp_dir seed use_gpu subsample_size sample_size is_val",
    "dataset.": "data_path",
    "model.": """input_dim num_attentions1 num_attentions2 att1_hidden_dim att2_hidden_dim hidden_dim_var hidden_dim_mu
        hidden_dim_weights num_layer_var num_layer_mu num_layer_weights dropout num_mix epsilon pretrained_model""",
    "train.": """optimizer lr wd momentum warmup_steps max_epoch batch_size shuffle display_iter valid_epoch
        snapshot_epoch is_resume pretrain resume_model""",
    "test.": """test_model file_name num_data repeat add_noise add_noise_level add_label mll_opt train_iter opt_is_lbfgs
        warm_start train_iter_warmstart lr_warmstart is_print is_save save_dir""",
}
CONFIG_FLAGS = config.by_last_name(CONFIG_KEYS)
CONFIG_FLAGS |= {key: key for key in "dataset.name test.data_path test.seed test.epsilon test.lr test.is_no_mu".split()}
CONFIG_FLAGS |= {"model.name": "model", "gpus": "gpu_ids"}
IDLE_KEYS = """runner is_debug dataset.loader_name dataset.epsilon dataset.output_dim model.is_no_mu model.output_dim
    model.att1_intermediate_dim model.att2_intermediate_dim model.lambda_KL model.is_param_dim_diff model.data_dim
    train.lr_decay train.lr_decay_steps train.num_pairs train.num_workers test.num_workers
    test.is_test_data_diff""".split()
NO_EFFECT_ON_WEIGHTS = f"""exp_name pretrain sample_size pretrained_model opt test_data_path test_seed test_epsilon
    test_lr test_is_no_mu {CONFIG_KEYS["test."]} {" ".join(snapshots.NO_EFFECT_ON_WEIGHTS)}""".split()


def build_parser() -> cli.Parser:
    parser = cli.Parser(TRAINER, __doc__, PRESETS, ALIASES)
    parser.usage = f"{cli.program(TRAINER)} [--preset tuned] [--fit TABLE [--predict TABLE]] [flags]"

    parser.reword(train_data=None, valid_data=None, test_data=None, predict="rows to predict from those of --fit")
    parser.reword(predictions_path="where predictions go (default: beside the file)", preset="tuned: the one to train")
    parser.reword(valid_fraction="share of --fit's rows that is held out at a time")
    add = parser.group("start here")
    add("--fit", metavar="TABLE", help="the rows to regress on, with the trained network")
    add("--target", metavar="COLUMN", help="by name, or by number from 1 (default: the last)")
    add("--ignore", metavar="COLUMNS", help="a comma-separated list")
    add("--refine", type=cli.count, default=0, help="steps of marginal likelihood from the network's kernel")
    dialect.add_flags(parser.group)

    add = parser.group("generated data")
    add("--generator", choices=["upstream", "varied"], default="upstream", help="varied: fresh, more like real ones")
    add("--num_sets", type=cli.positive, default=5000, help="data sets in an epoch")
    add("--subsample_size", type=cli.positive, default=5000, help="at most this many are scored")
    add("--epsilon", type=cli.share, default=0.01, help="noise variance in the loss; varied sets bring their own")
    add("--free_scale", **cli.OFF, help="the likelihood takes the best amplitude of the kernel, not 1")

    add = parser.group("model")
    add("--model", choices=MODEL_NAMES, default=MODEL_NAMES[0], help="the second has cosines")
    add("--num_mix", type=cli.positive, default=10, help="mixture components per column")
    add("--att1_hidden_dim", "--att2_hidden_dim", type=cli.positive, default=256, help="width, a multiple of 4")
    add("--num_attentions1", type=cli.count, default=8, help="attention blocks over the points of a column")
    add("--num_attentions2", type=cli.count, default=8, help="attention blocks over the columns")
    for head in HEADS:
        add(f"--hidden_dim_{head}", type=cli.integers(1), default=[256, 128], help=f"hidden widths of the {head} head")
    add("--partial_residuals", **cli.OFF, help="a third input: what the other columns leave unexplained of y")
    add("--dropout", type=cli.fraction, default=0.1, help="in the heads")
    add("--block_dropout", type=cli.fraction, default=0.1, help="in the attention blocks")
    add("--input_gain", type=cli.nonnegative, default=1.0, help="factor on the first weights of x, which is small")

    add = parser.group("training")
    add("--max_epoch", type=cli.positive, default=200, help="epochs")
    add("--batch_size", type=cli.positive, default=64, help="data sets per step, over all devices")
    add("--optimizer", choices=["Adam", "SGD"], default="Adam", help="how gradients become updates")
    add("--lr", type=cli.nonnegative, default=1e-5, help="learning rate")
    add("--wd", type=cli.nonnegative, default=0.0, help="weight decay")
    add("--momentum", type=cli.fraction, default=0.9, help="of SGD")
    add("--lr_schedule", choices=["constant", "one_cycle"], default="constant", help="one_cycle: up to --lr, then to 0")
    add("--warmup_steps", type=cli.count, default=0, help="constant: epochs over which the rate rises")
    add("--shuffle", **cli.OFF, help="take the sets in random order")
    add("--valid_epoch", type=cli.positive, default=5, help="epochs between validations")
    add("--patience", type=cli.count, default=0, help="stop after N validations without a new best; 0: upstream's rule")
    add("--display_iter", type=cli.count, default=1, help="steps between lines about one batch; 0: none")
    add_upstream_flags(parser)
    return parser


def add_upstream_flags(parser: cli.Parser) -> None:
    add = parser.group("upstream's regression protocol")
    add("-t", "--test", **cli.OFF, help="only run it, with --checkpoint or the run's best model")
    add("--test.data_path", dest="test_data_path", default="data/regression_datasets", metavar="DIR", help="of tables")
    add("--file_name", default="housing", metavar="NAME", help="the table is NAME.data")
    add("--num_data", type=cli.positive, default=2000, help="rows that are used")
    add("--repeat", type=cli.positive, default=10, help="random splits, each with a tenth for testing")
    add("--test.seed", dest="test_seed", type=cli.count, default=10, help="of those splits")
    add("--test.epsilon", dest="test_epsilon", type=cli.share, default=0.01, help="noise variance")
    add("--add_noise", **cli.OFF, help="add a column of noise")
    add("--add_noise_level", type=cli.nonnegative, default=0.01, help="its deviation")
    add("--add_label", **cli.OFF, help="add the target as a column")
    add("--mll_opt", **cli.OFF, help="also fit a kernel by marginal likelihood, from a random start")
    add("--train_iter", type=cli.count, default=10, help="its steps")
    add("--test.lr", dest="test_lr", type=cli.nonnegative, default=0.1, help="its rate")
    add("--test.is_no_mu", dest="test_is_no_mu", **cli.ON, help="it has no cosines")
    add("--opt_is_lbfgs", **cli.OFF, help="L-BFGS, not Adam")
    add("--warm_start", **cli.OFF, help="also fit one from the network's kernel")
    add("--train_iter_warmstart", type=cli.count, default=10, help="its steps")
    add("--lr_warmstart", type=cli.nonnegative, default=0.5, help="its rate")
    add("--is_print", **cli.ON, help="a line per split")
    add("--is_save", **cli.ON, help="pickle the results")
    add("--save_dir", default="exp/results/regression", metavar="DIR", help="where")

    add = parser.group("upstream's other flags and keys")
    snapshots.add_flags(add)
    add("-v", "--val", **cli.OFF, help="only score --resume_model, or the run's best model, on the validation sets")
    add("--exp_name", default="train", metavar="NAME", help="part of the run's folder name")
    add("--pretrain", **cli.OFF, help="with --is_resume: start anew from those weights whose names match")
    add("--pretrained_model", metavar="FILE", help="what --fit applies, unless --checkpoint is given")
    add("--is_val", **cli.ON, help="compare with the stored optimised kernels, where the pickles have them")
    add("--sample_size", type=cli.positive, default=32, help="random batches in the closing sample")
    add("--input_dim", type=int, choices=[1], default=1, help="the only value")
    for head in HEADS:
        add(f"--num_layer_{head}", type=cli.positive, help=f"checked against --hidden_dim_{head}")
    add("-opt", dest="opt", **cli.OFF, help="does nothing")


def parse_flags(argv: Sequence[str] | None) -> Namespace:
    parser = build_parser()
    args = parser.parse(argv)
    values = config.read(args.config_file) if args.config_file else {}
    if not args.test:
        values.pop("test.test_model", None)
    stored = values.get("dataset.data_path")
    if stored and not (args.data_path or args.test or args.fit or Path(str(stored)).is_dir()):
        log.warn(f"there is no folder {values.pop('dataset.data_path')}, so the data sets are generated in memory")
    parser.add_config(args, config.as_flags(values, CONFIG_FLAGS, IDLE_KEYS))
    if args.train_data or args.valid_data or args.test_data or (args.predict and not args.fit):
        parser.error("the network learns from generated data. Train with --preset tuned; then use --fit TABLE")
    if (args.predictions_path and not args.predict) or (args.checkpoint and not (args.fit or args.test or args.val)):
        parser.error("say what to apply the model to, with --fit TABLE and --predict TABLE")
    upstream, named_folder = args.config_file or args.data_path, args.output_dir
    demo = args.preset == "demo" or not (args.preset or args.fit or args.test or args.val)
    parser.apply_preset(args, "upstream" if upstream else "demo" if demo else "tuned")
    if upstream and not named_folder:
        name = f"{args.model}_{args.dataset_name}_{args.lr}_{args.exp_name}"
        args.output_dir = str(Path(args.exp_dir or "exp/log_train", name))
    if args.att1_hidden_dim % ATTENTION_HEADS:
        parser.error(f"--att1_hidden_dim must be a multiple of {ATTENTION_HEADS}")
    for head in HEADS:
        if getattr(args, f"num_layer_{head}") not in (None, len(getattr(args, f"hidden_dim_{head}"))):
            parser.error(f"num_layer_{head} must be the length of hidden_dim_{head}")
    snapshots.check_flags(args)
    cli.warn_unused(args, "opt")
    cli.warn_unused(args, "target ignore refine", not args.fit, "without --fit")
    cli.warn_unused(args, "pretrain", args.pretrain and not args.is_resume, "without is_resume")
    return args


# --------------------------------------------------------------------------------------------- Gaussian processes
# B data sets of N points and D columns; M mixture components. Inputs are standardised and then scaled by X_SCALE.

X_SCALE = 0.1
BLOCK_VALUES = 1 << 20  # a kernel matrix is built in blocks of rows whose terms stay within the cache


class Kernel(NamedTuple):
    """k(x, x') = prod_d sum_m weights exp(-2 pi^2 var t^2) cos(2 pi mu t), with t = x_d - x'_d. Each is (B, D, M)."""

    var: Tensor
    weights: Tensor
    mu: Tensor | None = None

    def factors(self, a: Tensor, b: Tensor) -> Tensor:
        """(B, rows, D), (B, others, D) -> (B, D, rows, others), the kernel of each column."""
        t = (a.mT[..., None] - b.mT[:, :, None]).flatten(2)[:, :, None]  # (B, D, 1, pairs)
        exponents = t.square() * (-2 * math.pi**2 * self.var[..., None])
        exponents.detach().clamp_(min=-60)  # tinier terms are slow. Autograd need not know: their gradient is 0 too
        terms = exponents.exp_()
        if self.mu is not None:
            terms = terms * (t * (2 * math.pi * self.mu[..., None])).cos()
        return (self.weights[:, :, None] @ terms).view(*self.var.shape[:2], a.shape[1], b.shape[1])

    def _block(self, a: Tensor, b: Tensor) -> Tensor:
        return self.factors(a, b).prod(1)

    def _rows_per_block(self, others: int) -> int:
        return max(1, BLOCK_VALUES // (self.var.numel() * others))

    def between(self, a: Tensor, b: Tensor) -> Tensor:
        """(B, rows, others)."""
        result, size = a.new_empty(*a.shape[:2], b.shape[1]), self._rows_per_block(b.shape[1])
        for start in range(0, a.shape[1], size):
            result[:, start : start + size] = self._block(a[:, start : start + size], b)
        return result

    def matrix(self, x: Tensor) -> Tensor:
        """(B, N, N), from its lower half. For large N the backward pass computes each block again, not to keep it."""
        n, block = x.shape[1], self._block
        if self.var.requires_grad and self.var.numel() * n * n > 16 * BLOCK_VALUES:
            block = partial(recomputed, self._block, use_reentrant=False)
        lower, size = x.new_zeros(len(x), n, n), min(self._rows_per_block(n), max(16, n // 3))
        for start in range(0, n, size):
            if n > TUNING_ROWS:  # a user's table; in training, the ranks must all make the same checks
                stop.check()
            lower[:, start : start + size, : start + size] = block(x[:, start : start + size], x[:, : start + size])
        lower = lower.tril(-1)
        return lower + lower.mT + torch.eye(n, dtype=x.dtype, device=x.device)


def cholesky(matrix: Tensor, noise: Tensor | float) -> Tensor:
    """Of matrix + diag(noise). If rounding has left that indefinite, again in float64 and with growing jitter."""
    noise = torch.as_tensor(noise, dtype=matrix.dtype, device=matrix.device)
    for jitter in (0, 1e-8, 1e-6, 1e-4, 1e-2):
        noisy = matrix.to(torch.float64 if jitter else matrix.dtype, copy=True)
        noisy.diagonal(0, -2, -1).add_(noise + jitter)
        factor, failures = torch.linalg.cholesky_ex(noisy)
        if not failures.any():
            return factor.to(matrix.dtype)
    return matrix * math.nan


def nmll(kernel: Kernel, x: Tensor, y: Tensor, noise: Tensor | float, free_scale: bool = False) -> Tensor:
    """(B,) negative log marginal likelihood per point."""
    return nmll_by_factor(cholesky(kernel.matrix(x), noise), y, free_scale)


def nmll_by_factor(factor: Tensor, y: Tensor, free_scale: bool) -> Tensor:
    misfit = torch.linalg.solve_triangular(factor, y[..., None], upper=False).square().mean((1, 2))
    misfit = 1 + (misfit + 1e-9).log() if free_scale else misfit  # at the best amplitude, which is `misfit` itself
    return (misfit + math.log(2 * math.pi)) / 2 + factor.diagonal(0, 1, 2).log().mean(1)


class Posterior:
    """For one data set. The factor is in float64, since a small noise leaves the matrix close to singular."""

    def __init__(self, kernel: Kernel, x: Tensor, y: Tensor, noise: Tensor | float) -> None:
        self.kernel, self.x, self.factor = kernel, x, cholesky(kernel.matrix(x[None])[0].double(), noise)
        self.alpha = torch.cholesky_solve(y.double()[:, None], self.factor)[:, 0]

    def whitened_squares(self, columns: Tensor) -> Tensor:
        """c^T A^-1 c for each column c."""
        return torch.linalg.solve_triangular(self.factor, columns, upper=False).square().sum(0)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Mean and variance of the function, without noise."""
        means, variances = [], []
        for part in x.split(1000):
            stop.check()
            k = self.kernel.between(part[None], self.x[None])[0].double()
            means.append(k @ self.alpha)
            variances.append((1 - self.whitened_squares(k.T)).clamp(min=0))
        return torch.cat(means), torch.cat(variances)


def optimise(
    start: Kernel, x: Tensor, y: Tensor, noise: float, steps: int, rate: float, lbfgs: bool = False, free: bool = False
) -> tuple[Kernel, float]:
    """Steps on one data set's NMLL, in the logarithms of the parameters. `free` also frees noise and amplitude, and
    adds a unit normal prior around the start, without which a small table is overfitted."""
    logs = [p.detach().clamp(min=1e-8).log().contiguous().requires_grad_() for p in start if p is not None]
    origins, log_noise = [p.detach().clone() for p in logs], x.new_tensor(math.log(noise), requires_grad=free)
    options: dict[str, Any] = {"max_iter": 10, "tolerance_grad": 2e-4} if lbfgs else {}
    optimizer = (torch.optim.LBFGS if lbfgs else torch.optim.Adam)([*logs, *[log_noise] * free], rate, **options)

    def current() -> tuple[Kernel, Tensor]:
        var, weights, *mu = (p.clamp(-20, 20) for p in logs)
        return Kernel(var.exp(), weights.softmax(2), *(p.exp() for p in mu)), log_noise.clamp(-11.5, 5).exp()

    @torch.enable_grad()
    def closure() -> Any:
        optimizer.zero_grad()
        kernel, variance = current()
        prior = sum((p - origin).square().sum() for p, origin in zip(logs, origins, strict=True)) / 2 if free else 0
        (loss := nmll(kernel, x[None], y[None], variance, free)[0] + prior / len(y)).backward()
        return loss

    for _ in log.counted(range(steps), "optimising", "steps"):
        optimizer.step(closure)
    with torch.no_grad():
        kernel, variance = current()
    return kernel, float(variance)


def standardiser(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mean and deviation by column. A constant column becomes exactly 0."""
    varies = np.ptp(values, axis=0) > 0
    return np.where(varies, values.mean(0), values[0]), np.where(varies, values.std(0), 1)


# ----------------------------------------------------------------------------------------------------------- data

# A data set has upstream's keys: X and X_2 (N, D); f and f_2 (N,), two functions from one kernel; nmll and nmll_test,
# their NMLL under that kernel; and perhaps nmll_opt_sm and nmll_opt_sm_test, under a fitted one, or its own noise.
DataSet = dict[str, Tensor]
Batch = dict[str, Tensor]
SEEDS = {"train": 123, "dev": 456, "test": 789}
FUNCTIONS = [("X", "f", "nmll"), ("X_2", "f_2", "nmll_test")]
SETS_PER_SHAPE = 4
UNREAD = """easydict.EasyDict collections.OrderedDict torch._utils._rebuild_tensor_v2
    torch.storage._load_from_bytes""".split()


def draw_function(kernel: Kernel, x: Tensor, noise: Tensor | float, random: Any, free_scale: bool) -> list[Tensor]:
    """`x`, (B, N) standardised draws at it, and (B,) their NMLL."""
    factor = cholesky(kernel.matrix(x).double(), noise)
    f = (factor @ torch.from_numpy(random.standard_normal((*x.shape[:2], 1))))[..., 0]
    f = (f - f.mean(1, keepdim=True)) / f.std(1, correction=0, keepdim=True).clamp(min=1e-12)
    return [part.float() for part in (x, f, nmll_by_factor(factor, f, free_scale))]


def upstream_sets(seed: int, count: int, columns: tuple[int, int] = (2, 15), points: int = 30) -> Iterator[DataSet]:
    """Upstream's generator, draw for draw."""
    random = np.random.RandomState(seed)
    shapes = zip(random.randint(columns[0], columns[1] + 1, count), random.poisson(points, count), strict=True)
    for d, n in log.counted(list(shapes), "generating", "sets"):
        inputs = [2 * random.rand(n, d) - 1 for _ in range(2)]
        weights, lengths = random.dirichlet(np.ones(10), d), 0.05 * 30 ** random.rand(10, d).T
        lengths[random.multinomial(1, [0.75, 0.25], d)[:, 1] == 1] = 1000  # an irrelevant column
        kernel = Kernel(torch.tensor(1 / (2 * math.pi**2 * lengths**2))[None], torch.tensor(weights)[None])
        (mean, deviation), made = standardiser(inputs[0]), DataSet()
        for x, keys in zip(inputs, FUNCTIONS, strict=True):
            scaled = torch.tensor((x - mean) / deviation * X_SCALE)[None]
            made |= zip(keys, draw_function(kernel, scaled, 0.01, random, False), strict=True)
        yield {key: value[0] for key, value in made.items()}


def varied_inputs(random: np.random.Generator, n: int, d: int) -> np.ndarray:
    """(n, d) columns as tables have them: correlated, and normal, uniform, skewed, or of a few levels."""
    z = random.standard_normal((n, d)) + random.standard_normal((n, 2)) @ random.normal(0, random.random(), (2, d))
    z /= z.std(0)
    levels = np.round(z * random.uniform(0.4, 2, d) + random.random(d))
    x = np.choose(random.integers(0, 4, d), [z, np.tanh(z), np.exp(z * random.random(d)), levels])
    mean, deviation = standardiser(x)
    return (x - mean) / deviation * X_SCALE


def varied_sets(seed: Sequence[int], count: int, free_scale: bool, parts: int = 2) -> Iterator[DataSet]:
    """Sets of 20 to 200 points and 1 to 20 columns, from smooth to rough, from exact to mostly noise. A few in a row
    have one shape, so that they can be computed together."""
    random = np.random.default_rng(seed)
    for start in range(0, count, SETS_PER_SHAPE):
        size = min(SETS_PER_SHAPE, count - start)
        n, d = int(20 * 10 ** random.random()), int(21 ** random.random() ** 0.7)
        x = np.array([varied_inputs(random, parts * n, d) for _ in range(size)], np.float32)
        typical = 0.15 * d**0.5 * np.exp(random.normal(0, 0.5, (size, 1, 1)) + random.normal(0, 0.7, (size, d, 1)))
        lengths = typical * np.exp(random.normal(0, 1, (size, d, 3)))
        irrelevant = random.random((size, d)) < random.uniform(0, 0.6, (size, 1))
        lengths[irrelevant & ~irrelevant.all(1, keepdims=True)] = 1000
        weights = random.dirichlet(np.ones(3), (size, d)) * lengths.clip(max=1)  # the rough parts are the weak ones
        parameters = 1 / (2 * math.pi**2 * lengths**2), weights / weights.sum(2, keepdims=True)
        kernel = Kernel(*(torch.tensor(p, dtype=torch.float32) for p in parameters))
        made = {"noise": torch.tensor(10 ** random.uniform(-3.3, -0.3, (size, 1)), dtype=torch.float32)}
        for own, keys in zip(torch.from_numpy(x).split(n, 1), FUNCTIONS, strict=False):
            made |= zip(keys, draw_function(kernel, own, made["noise"], random, free_scale), strict=True)
        yield from ({key: value[k] for key, value in made.items()} for k in range(size))


def stored_sets(place: Path, split: str) -> Iterator[DataSet]:
    for path in log.counted(sorted(place.glob(f"*_{split}_*.p")), f"reading {split}", "sets"):
        stored = pickles.load(path, UNREAD)
        try:
            found = {key: np.asarray_chkfinite(stored[key], np.float32) for key in ("X", "X_2", "f", "f_2")}
            for part in ("", "_test"):
                for key in (f"nmll{part}", f"nmll_opt_sm{part}"):
                    found[key] = np.array(stored.get(key, stored[f"nmll{part}"]), np.float32).reshape(())
            n, d = found["X"].shape
            found |= {key: found[key].reshape(shape) for key, shape in (("X_2", (n, d)), ("f", n), ("f_2", n))}
            if not n * d:
                raise ValueError("it is empty")
        except (KeyError, ValueError, TypeError) as error:
            raise InputError(f"{path} is not one of upstream's data sets: {error!r}") from error
        yield {key: torch.tensor(value) for key, value in found.items()}


def load_sets(args: Namespace, split: str) -> list[DataSet]:
    """For `varied`, the training sets are only a sample to score: training draws its own."""
    most = None if split == "train" and (args.data_path or args.generator == "upstream") else args.subsample_size
    if args.data_path:
        sets = list(islice(stored_sets(Path(args.data_path), split), most))
        if not sets and split != "test":
            raise InputError(f"{args.data_path} has no files named like synthetic_{split}_0000000.p")
        return sets
    if args.generator == "upstream":
        return list(islice(upstream_sets(SEEDS[split], args.num_sets), most))
    return list(varied_sets([SEEDS[split]], args.subsample_size, args.free_scale))


def pieces(sets: Sequence[DataSet], where: torch.device) -> Iterator[tuple[list[int], Batch]]:
    """Sets with equally many points, and their places in `sets`. A column of zeros, with which D is filled up, leaves
    a kernel as it is; so the points need no mask, and the network computes on `columns` only."""
    groups: dict[int, list[int]] = defaultdict(list)
    for place, one in enumerate(sets):
        groups[len(one["f"])].append(place)
    for places in (group[start : start + 8] for group in groups.values() for start in range(0, len(group), 8)):
        own, widths = [sets[place] for place in places], [sets[place]["X"].shape[1] for place in places]
        batch = {"columns": torch.arange(max(widths)) < torch.tensor(widths)[:, None]}
        for key in own[0]:
            if key.startswith("X"):
                batch[key] = nn.utils.rnn.pad_sequence([one[key].T for one in own], batch_first=True).mT
            else:
                batch[key] = torch.stack([one[key] for one in own])
        yield places, {key: tensor.to(where) for key, tensor in batch.items()}


def write_demo_table(path: Path) -> None:
    random = np.random.default_rng(0)
    dose, hours, room = random.random((3, 300)).round(3)
    effect = (10 * np.sin(5 * dose) + 8 * hours**2 + random.normal(0, 1, 300)).round(2)
    rows = zip(dose, hours, room, effect, strict=True)
    files.write_text(path, "dose,hours,room,effect\n" + "".join(",".join(map(str, row)) + "\n" for row in rows))


# ---------------------------------------------------------------------------------------------------------- model
# S sequences of L rows and H channels: first a sequence is the points of one column, then the columns of one set.

ATTENTION_HEADS = 4


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__()
        self.linear_layer = nn.Linear(inputs, outputs, bias)
        nn.init.xavier_uniform_(self.linear_layer.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear_layer(x)


class Block(nn.Module):
    def __init__(self, width: int, dropout_rate: float) -> None:
        super().__init__()
        self.key, self.value, self.query = (Linear(width, width, bias=False) for _ in range(3))
        self.final_linear, self.layer_norm, self.rate = Linear(2 * width, width), nn.LayerNorm(width), dropout_rate

    def forward(self, z: Tensor, real: Tensor | None = None) -> Tensor:
        """(S, L, H) -> (S, L, H). Only the `real` (S, L) rows are attended to."""
        rate, mask = self.rate * self.training, None if real is None else real[:, None, None]
        by_head = (*z.shape[:2], ATTENTION_HEADS, -1)
        q, k, v = (part(z).view(by_head).transpose(1, 2) for part in (self.query, self.key, self.value))
        if rate and z.is_cpu and mask is None:  # torch's fused CPU kernel has no dropout
            heads = dropout((q @ k.mT).div_(q.shape[3] ** 0.5).softmax(3), rate) @ v
        else:
            heads = F.scaled_dot_product_attention(q, k, v, mask, rate)
        mixed = self.final_linear(torch.cat([z.view(by_head), heads.transpose(1, 2)], 2).flatten(2))
        return self.layer_norm(z + dropout(mixed.relu(), rate))


def partial_residuals(x: Tensor, y: Tensor) -> Tensor:
    """(B, N, D): y less what an additive ridge regression puts down to the other columns, standardised. The network
    reads each column alone, and in y itself a weak column's effect drowns in those of the strong ones."""
    z = x.double() / X_SCALE
    terms = torch.stack([z, z.tanh() / 2, (z.square() + 1).sqrt() - 1, (2 * z).sin() / 4], 3)
    terms = terms - terms.mean(1, keepdim=True)
    flat = terms.flatten(2)
    slopes = torch.linalg.solve(flat.mT @ flat + torch.eye(flat.shape[2]).to(z), flat.mT @ y.double()[..., None])
    effects = (terms * slopes.view(len(x), 1, *terms.shape[2:])).sum(3)
    left = y[..., None] - effects.sum(2, keepdim=True) + effects
    return (left / left.std(1, correction=0, keepdim=True).clamp(min=1e-6)).to(x)


class KernelNet(nn.Module):
    """Upstream's networks, with their parameter names. `heads` has the hidden widths of var, weights and perhaps mu."""

    def __init__(
        self,
        width: int,
        blocks: Sequence[int],
        heads: Mapping[str, Sequence[int]],
        mixtures: int,
        dropouts: Sequence[float] = (0.0, 0.0),
        residuals: bool = False,
    ) -> None:
        super().__init__()
        self.heads, self.rate = [name for name in HEADS if name in heads], dropouts[1]
        self.input_projection, self.residuals = Linear(2 + residuals, width, bias=False), residuals
        self.self_attentions1 = nn.ModuleList(Block(width, dropouts[0]) for _ in range(blocks[0]))
        self.self_attentions2 = nn.ModuleList(Block(width, dropouts[0]) for _ in range(blocks[1]))
        for name in self.heads:
            shapes = pairwise([width, *heads[name], mixtures])
            self.add_module(f"filter_{name}", nn.ModuleList(Linear(*shape) for shape in shapes))

    def forward(self, x: Tensor, y: Tensor, columns: Tensor) -> dict[str, Tensor]:
        """(B, N, D), (B, N), and (B, D) which columns are real -> the fields of a Kernel."""
        inputs = [x, y[..., None].expand_as(x), *([partial_residuals(x, y)] if self.residuals else [])]
        z = self.input_projection(torch.stack(inputs, 3).transpose(1, 2)[columns])
        for block in self.self_attentions1:
            z = block(z)
        z = z.new_zeros(*columns.shape, z.shape[2]).index_put((columns,), z.mean(1))
        for block in self.self_attentions2:
            z = block(z, columns)
        outputs = {}
        for name in self.heads:
            h, (*hidden, last) = z, getattr(self, f"filter_{name}")
            for layer in hidden:
                h = dropout(layer(h).relu(), self.rate * self.training)
            h = last(h).to(x.dtype).clamp(-10, 10)
            outputs[name] = h.softmax(2) if name == "weights" else h.exp()
        return outputs

    @torch.no_grad()
    def kernel(self, x: Tensor, y: Tensor) -> Kernel:
        """For one data set, (N, D) and (N,)."""
        return Kernel(**self.eval()(x[None], y[None], torch.ones_like(x[:1], dtype=torch.bool)))


def build_model(args: Namespace) -> KernelNet:
    heads = {name: getattr(args, f"hidden_dim_{name}") for name in HEADS if name != "mu" or "NoMu" not in args.model}
    blocks, dropouts = (args.num_attentions1, args.num_attentions2), (args.block_dropout, args.dropout)
    return KernelNet(args.att1_hidden_dim, blocks, heads, args.num_mix, dropouts, args.partial_residuals)


def model_of(weights: Mapping[str, Tensor]) -> KernelNet:
    """The shapes tell the whole architecture, so even upstream's snapshots need no config."""

    def widths(prefix: str, suffix: str = ".linear_layer.weight") -> list[int]:
        return [len(tensor) for name, tensor in weights.items() if name.startswith(prefix) and name.endswith(suffix)]

    if not (widths("input_projection") and widths("filter_var")):
        raise InputError("those weights are another kind of model's")
    heads = {name: widths(f"filter_{name}")[:-1] for name in HEADS if widths(f"filter_{name}")}
    blocks = [len(widths(f"self_attentions{k}", "layer_norm.bias")) for k in (1, 2)]
    width, inputs = weights["input_projection.linear_layer.weight"].shape
    model = KernelNet(width, blocks, heads, widths("filter_var")[-1], residuals=inputs == 3)
    checkpoint.copy_weights(model, weights)
    return model


# ----------------------------------------------------------------------------------------------------- evaluation

WIN_MARGIN = 0.01  # a set is won if its NMLL is below the reference's plus this


def reference_label(sets: Sequence[DataSet], args: Namespace) -> str:
    """Upstream's generator stores copies as the optimised values, which must not be called that."""
    return "opt" if args.is_val and any(one.get("nmll_opt_sm", one["nmll"]) != one["nmll"] for one in sets) else "orig"


@torch.no_grad()
def evaluate(model: KernelNet, sets: Sequence[DataSet], args: Namespace) -> dict[str, float]:
    """Means over the sets of the NMLL under the predicted kernel, under the reference, and of wins; and, as *_2, of
    the same for the second function, which the network has not seen."""
    sums, optimised = Counter[str](), reference_label(sets, args) == "opt"
    for _, batch in log.counted([*pieces(sets, next(model.parameters()).device)], "scoring"):
        kernel = Kernel(**model.eval()(batch["X"], batch["f"], batch["columns"]))
        noise = batch.get("noise", args.epsilon)
        for part, stored in (("", ""), ("_2", "_test")):
            found = nmll(kernel, batch[f"X{part}"], batch[f"f{part}"], noise, args.free_scale)
            own, rival = batch[f"nmll{stored}"], batch[f"nmll{'_opt_sm' * optimised}{stored}"]
            values = {"nmll": found, "orig": own, "reference": rival, "wins": found < rival + WIN_MARGIN}
            values["orig_wins"] = found < own + WIN_MARGIN
            sums.update({name + part: float(v.double().sum()) for name, v in values.items()})
    return {name: total / len(sets) for name, total in sums.items()}


def brief(scores: Mapping[str, float]) -> dict[str, float]:
    return {name: scores[name] for name in ("nmll", "reference", "wins", "nmll_2", "wins_2") if scores}


def validation_line(scores: Mapping[str, float], label: str) -> str:
    halves = (
        f"NMLL{name} = {scores[f'nmll{part}']:.4f}, NMLL{name}_{label} = {scores[f'reference{part}']:.4f}, "
        f"Win_pct{name} = {scores[f'wins{part}']:.2%}"
        for name, part in (("", ""), ("_test", "_2"))
    )
    return f"Loss = {scores['nmll']:.4f}, {', '.join(halves)}"


def baseline(sets: Sequence[DataSet]) -> dict[str, float]:
    """White noise of variance 1."""
    losses = [float(one["f"].square().mean() + math.log(2 * math.pi)) / 2 for one in sets]
    return {"nmll": sum(losses) / len(losses)} if losses else {}


# ------------------------------------------------------------------------------------------------------- training

OWN_FILES = snapshots.FILES
VALIDATION_STATS = {  # the names in train_stats.p
    "val_loss": "nmll", "nmll_loss_val": "nmll", "nmll_loss_orig_val": "orig", "win_pct_val": "orig_wins",
    "nmll_loss_test_val": "nmll_2", "nmll_loss_test_orig_val": "orig_2", "win_pct_val_test": "orig_wins_2",
}  # fmt: skip


def learning_rate(args: Namespace, step: int, per_epoch: int) -> float:
    if args.lr_schedule == "one_cycle":
        return args.lr * schedule.one_cycle(step, args.max_epoch * per_epoch)
    return args.lr * min(1, (step // per_epoch + 1) / (args.warmup_steps or 1))


class Learner:
    def __init__(self, model: KernelNet, sets: Sequence[DataSet], args: Namespace) -> None:
        self.model, self.net, self.sets, self.args = model, device.parallel(model, args), sets, args
        self.fresh, self.device = args.generator == "varied" and not args.data_path, next(model.parameters()).device
        self.per_epoch = math.ceil((args.num_sets if self.fresh else len(sets)) / args.batch_size)
        self.optimizer = schedule.optimizer(model, args)

    def size_of(self, step: int) -> int:
        left = len(self.sets) - step % self.per_epoch * self.args.batch_size
        return self.args.batch_size if self.fresh else min(self.args.batch_size, left)

    def batch(self, step: int) -> list[DataSet]:
        args, (epoch, number), order = self.args, divmod(step, self.per_epoch), np.arange(len(self.sets))
        if self.fresh:
            return list(varied_sets([args.seed, step, 1], args.batch_size, args.free_scale, parts=1))
        order = np.random.default_rng([args.seed, epoch]).permutation(order) if args.shuffle else order
        return [self.sets[k] for k in order[number * args.batch_size :][: args.batch_size]]

    def step(self, sets: Sequence[DataSet], rate: float) -> dict[str, float]:
        """One update. Each piece is finished before the next, so its activations are still in the cache."""
        losses, stored = torch.zeros(len(ranks.share(sets))).double(), torch.stack([one["nmll"] for one in sets])
        self.optimizer.zero_grad()
        for places, batch in pieces(ranks.share(sets), self.device):
            with device.autocast(self.device, self.args):
                kernel = Kernel(**self.net.train()(batch["X"], batch["f"], batch["columns"]))
            own = nmll(kernel, batch["X"], batch["f"], batch.get("noise", self.args.epsilon), self.args.free_scale)
            (own.sum() / len(sets)).backward()
            losses[places] = own.detach().cpu().double()
        ranks.sum_gradients(self.model.parameters())
        losses = ranks.joined(losses, len(sets))
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        stats = {"train_loss": losses, "nmll_loss_train_orig": stored, "win_pct_train": losses < stored + WIN_MARGIN}
        return {name: float(values.double().mean()) for name, values in (stats | {"grad_norm": norm}).items()}


def new_model(args: Namespace, where: torch.device, run: Run) -> KernelNet:
    model, source = device.build(lambda: build_model(args), where, "Lower --att1_hidden_dim"), run.starting_weights()
    model.input_projection.linear_layer.weight.data[:, 0] *= args.input_gain
    if args.is_resume and args.pretrain and not run.resuming:
        own, source = model.state_dict(), checkpoint.load(Path(args.resume_model), TRAINER)
        fitting = {name: w for name, w in source["model"].items() if name in own and own[name].shape == w.shape}
        if not fitting:
            raise InputError(f"no weight of {args.resume_model} fits this model")
        log.info(f"pretrain skipped: {', '.join(sorted({*own, *source['model']} - fitting.keys())) or 'nothing'}")
        source = {"model": own | fitting}
    elif args.is_resume:
        source = snapshots.resume(run, args.resume_model)
    if source:
        checkpoint.copy_weights(model, source["model"])
    return model


def train(args: Namespace) -> None:
    with Run(args, TRAINER, __file__, OWN_FILES) as run:
        model, sets = new_model(args, device.select(args), run), {split: load_sets(args, split) for split in SEEDS}
        learner = Learner(model, sets["train"], args)
        arrays = {split: [one[key].numpy() for one in sets[split] for key in "Xf"] for split in sets if args.data_path}
        run.begin(
            model,
            [learner.optimizer],
            steps=run.state.get("stopped_at", args.max_epoch * learner.per_epoch),
            encoders={},
            data={split: folder.fingerprint(*own) for split, own in arrays.items()},
            columns="epoch lr train_nmll valid_nmll valid_wins valid_nmll_2".split(),
            may_change=NO_EFFECT_ON_WEIGHTS + ["max_epoch"] * (args.lr_schedule == "constant"),
        )
        if not run.finished:
            snapshots.save_config(run, CONFIG_FLAGS)
            train_epochs(run, learner, sets["dev"])
            finish(run, learner, sets)
        table = Path(args.output_dir, "demo_table.csv") if args.preset == "demo" else "TABLE"
        run.report("nmll", "white noise", [f"--fit {table}"])


def train_epochs(run: Run, learner: Learner, dev: Sequence[DataSet]) -> None:
    args, stats = run.args, run.state.setdefault("stats", {})
    while True:
        if schedule.validation_is_due(run, learner.per_epoch):
            validate(run, learner, dev)
        if run.step == run.steps:
            return
        epoch = run.step // learner.per_epoch
        for step in range(run.step, (epoch + 1) * learner.per_epoch):
            with run.training_step(learner.size_of(step)):
                row = learner.step(learner.batch(step), rate := learning_rate(args, step, learner.per_epoch))
                run.require_finite(row["train_loss"] + row["grad_norm"])
                for name, value in row.items():
                    stats.setdefault(name, []).append(value)
            run.metrics.add_events(run.step, row)
            if args.display_iter and run.step % args.display_iter == 0:
                loss, stored, wins, norm = row.values()
                line = f"Loss @ epoch {epoch + 1:04d} iteration {run.step:08d} = {loss:.4f}, NMLL = {loss:.4f}"
                line += f", NMLL_orig = {stored:.4f}, Win_pct = {wins:.2%}"
                log.info(f"{line}, Grad_norm = {norm:.4f}, LR = {rate:.2e}")
        if (epoch + 1) % args.snapshot_epoch == 0:
            snapshots.save(run, f"{epoch + 1:07d}", epoch + 1)


def validate(run: Run, learner: Learner, dev: Sequence[DataSet]) -> None:
    args, stats, epoch = run.args, run.state["stats"], run.step // learner.per_epoch
    scores, recent = evaluate(learner.model, dev, args), stats.get("train_loss", [])[run.state.get("validated", 0) :]
    run.keep_if_best(brief(scores), "nmll")
    row = {"epoch": epoch, "lr": learning_rate(args, max(0, run.step - 1), learner.per_epoch)}
    row |= {"train_nmll": sum(recent) / len(recent)} if recent else {}
    row |= {f"valid_{name}": scores[name] for name in ("nmll", "wins", "nmll_2")}
    run.record(row, {name: scores[key] for name, key in VALIDATION_STATS.items()})
    if args.display_iter:
        log.info(f"{'-' * 80}\nAvg. Validation {validation_line(scores, reference_label(dev, args))}\n{'-' * 80}")
        log.info(f"Current Best Validation Loss = {run.best['valid']['nmll']:.4f}")
    for name, key in VALIDATION_STATS.items():
        stats.setdefault(name, []).append(scores[key])
    schedule.note_validation(run, stats["val_loss"])
    if run.best["step"] == run.step:
        snapshots.save(run, "best", epoch)
    if "stopped_at" in run.state:
        snapshots.save(run, "last", epoch)


def finish(run: Run, learner: Learner, sets: Mapping[str, Sequence[DataSet]]) -> None:
    args, stats, random = run.args, dict(run.state["stats"]), np.random.default_rng(run.args.seed)
    for split, short in (("train", "tr"), ("dev", "dev")):
        own, drawn = sets[split], random.permutation(len(sets[split]))[: args.sample_size * args.batch_size]
        scores = sample = evaluate(learner.model, own[: args.subsample_size], args)
        log.info(f"last weights on {split}: {validation_line(scores, reference_label(own, args))}")
        if min(len(drawn), args.subsample_size) < len(own):
            sample = evaluate(learner.model, [own[k] for k in drawn], args)
        stats |= {f"win_count_{short}": [sample["wins"]], f"nmll_loss_sample_{short}": [sample["nmll"]]}
    test = brief(evaluate(run.best_model(), sets["test"], args))
    run.save()
    snapshots.save(run, "final", run.step // learner.per_epoch)
    stats |= {"nmll_loss_train": stats["train_loss"], "best_val_loss": [min(stats["val_loss"])]}
    snapshots.save_stats(run, defaultdict(list, stats))
    if args.preset == "demo":
        write_demo_table(Path(args.output_dir, "demo_table.csv"))
    run.finish(run.best["valid"], test, baseline(sets["dev"]), baseline(sets["test"]))


# ----------------------------------------------------------------------------------------------------- prediction

MAX_ROWS, MAX_INPUTS, MAX_CATEGORIES = 10_000, 200, 10
NETWORK_ROWS, TUNING_ROWS = 256, 1200  # samples: for the network, whose cost is quadratic, and for what is cubic
ID_NAMES = ["id", "index", "rowid"]
Z_95 = 1.959964


class Regression:
    """A GP for one table, in the table's units. The network gives the kernel. Leave-one-out errors, which have a
    closed form, then give the noise and the width of the error bars, so that those hold whatever the kernel is."""

    def __init__(self, model: KernelNet, x: np.ndarray, y: np.ndarray, refine: int = 0) -> None:
        self.device, (self.x_mean, self.x_deviation) = next(model.parameters()).device, standardiser(x)
        self.y_mean, self.y_deviation = map(float, standardiser(y))
        rows, copies, _ = merge_copies(x, (y - self.y_mean) / self.y_deviation)
        order, started = np.random.default_rng(0).permutation(len(rows)), time.perf_counter()
        inputs, targets, counts = self.scaled(rows[order, :-1]), *map(self.tensor, (rows[order, -1], copies[order]))
        kernel = model.kernel(inputs[:NETWORK_ROWS], targets[:NETWORK_ROWS])
        self.kernel_seconds = time.perf_counter() - started
        sample = inputs[:TUNING_ROWS], targets[:TUNING_ROWS]
        self.noise = best_noise(kernel, *sample, counts[:TUNING_ROWS])
        if refine:
            kernel, self.noise = optimise(kernel, *sample, self.noise, refine, 0.1, free=True)
        self.posterior = Posterior(kernel, inputs, targets, self.noise / counts)
        self.amplitude = self.calibrate(counts[:TUNING_ROWS])

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, dtype=torch.float32, device=self.device)

    def scaled(self, x: np.ndarray) -> Tensor:
        return self.tensor(((x - self.x_mean) / self.x_deviation).clip(-1e6, 1e6) * X_SCALE)

    def calibrate(self, counts: Tensor) -> float:
        """The factor on all deviations under which 95% of the left-out rows fall in their 95% intervals."""
        posterior, n = self.posterior, len(counts)
        precision = posterior.whitened_squares(torch.eye(len(posterior.x), n, dtype=torch.float64, device=self.device))
        errors = (posterior.alpha[:n] / precision).abs() / (1 / precision + self.noise * (1 - 1 / counts)).sqrt()
        return float(errors.quantile(min(1, 0.95 * (n + 1) / n))) / Z_95

    def predict(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Mean and standard deviation, noise included."""
        mean, variance = (part.cpu().numpy() for part in self.posterior(self.scaled(x)))
        return self.y_mean + self.y_deviation * mean, self.y_deviation * self.amplitude * np.sqrt(variance + self.noise)

    def relevance(self, groups: Sequence[Sequence[int]]) -> list[float]:
        """How far predictions move, as a root mean square, when a group of inputs is taken from another row."""
        kernel, x, alpha = self.posterior.kernel, self.posterior.x[None], self.posterior.alpha
        probes, moves = x[:, : int(np.clip(4e6 / x.numel(), 10, 200))], []
        own, swapped = (kernel.factors(rows, x)[0] for rows in (probes, probes.roll(1, 1)))
        for group in groups:
            mixed = own.index_copy(0, torch.tensor(group, device=self.device), swapped[group])
            moves.append((mixed.prod(0) - own.prod(0)).double() @ alpha)
        return [self.y_deviation * float(move.square().mean().sqrt()) for move in moves]


def merge_copies(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sorted rows with the target last, the number of copies of each, and where each given row went. Copies count as
    one row with less noise, or each would predict the others and hide the errors. But where the same inputs also have
    other targets, equal rows are separate observations."""
    order = np.lexsort((rows := np.column_stack([x, y])).T[::-1])
    group = np.unique(rows[order, :-1], axis=0, return_inverse=True)[1].ravel()
    repeats = np.append(False, group[1:] == group[:-1])
    varied = np.bincount(group, repeats & (np.diff(y[order], prepend=0) != 0)) > 0
    merged = np.cumsum(kept := ~repeats | varied[group]) - 1
    return rows[order[kept]], np.bincount(merged), merged[np.argsort(order)]


def best_noise(kernel: Kernel, x: Tensor, y: Tensor, counts: Tensor) -> float:
    """The noise variance with the smallest leave-one-out error. One eigendecomposition serves all candidates."""
    roots, candidates = counts.double().sqrt(), torch.logspace(2, -5, 29, dtype=torch.float64, device=x.device)
    values, vectors = torch.linalg.eigh(kernel.matrix(x[None])[0].double() * roots * roots[:, None])
    inverses = 1 / (values.clamp(min=0)[:, None] + candidates)  # (N, candidates)
    errors = vectors @ (inverses * (vectors.T @ (y * roots))[:, None]) / (vectors.square() @ inverses)
    return float(candidates[errors.square().sum(0).argmin()])


@dataclass
class Columns:
    """How the columns of the --fit table become inputs. A file to predict is read the same way."""

    names: list[str]
    target: int
    means: dict[int, float]  # of numeric columns, which fill in their missing cells
    categories: dict[int, list[str]]  # of text columns: an input for each

    def name(self, column: int) -> str:
        return self.names[column] or f"column {column + 1}"

    def groups(self) -> dict[int, list[int]]:
        """The inputs that each column gives."""
        sizes = dict.fromkeys(self.means, 1) | {column: len(values) for column, values in self.categories.items()}
        spans = pairwise([0, *accumulate(sizes.values())])
        return {column: [*range(*span)] for column, span in zip(sizes, spans, strict=True)}

    def encode(self, chunk: Chunk, tally: Counter[str]) -> tuple[np.ndarray, np.ndarray]:
        """Inputs, and targets with NaN where there is none."""
        inputs = []
        for column, mean in self.means.items():
            inputs.append(np.where(missing := np.isnan(values := numbers(chunk, column)), mean, values))
            tally["missing cells were filled in with their column's mean"] += int(missing.sum())
        for column, known in self.categories.items():
            inputs += [*(matches := np.array(known, object)[:, None] == np.array(chunk.texts(column), object))]
            tally["cells have a category that --fit has not, and match none"] += int((~matches.any(0)).sum())
        y = numbers(chunk, self.target) if self.target in chunk.places else np.full(len(chunk), np.nan)
        return np.array(inputs, float).T, y


def numbers(chunk: Chunk, column: int) -> np.ndarray:
    values = chunk.numbers(column, "or see --ignore and --target")
    if (abs(values) > 1e100).any():
        raise chunk.error(int(np.nanargmax(abs(values))), column, "is above the limit of 1e100; rescale the column")
    return values


def read_rows(table: tables.Table) -> list[Chunk]:
    chunks, rows = [], 0
    for chunk in table.chunks(table.names, range(len(table.names))):
        if (rows := rows + len(chunk)) > MAX_ROWS:
            raise InputError(f"{table.path} has more than {MAX_ROWS:,} rows, the limit of an exact GP; give a sample")
        chunks.append(chunk)
    return chunks


def choose_columns(table: tables.Table, chunks: Sequence[Chunk], args: Namespace) -> Columns:
    """Decide, and log, how each column is treated."""
    names, ignored = table.names, [part.strip() for part in (args.ignore or "").split(",") if part.strip()]
    cells = [[cell for chunk in chunks for cell in chunk.texts(column)] for column in range(len(names))]
    left_out = {tables.find_column(names, name, "--ignore", table.path) for name in ignored}
    usable = [c for c, name in enumerate(names) if (name or any(cells[c])) and dialect.name_key(name) not in ID_NAMES]
    last = max(set(usable) - left_out, default=0)
    target = tables.find_column(names, args.target, "--target", table.path) if args.target else last
    columns, treatments = Columns(names, target, {}, {}), defaultdict(list, {"target": [target]})
    for c in (c for c in range(len(names)) if c != target):
        present, distinct = any(cell.lower() not in MISSING for cell in cells[c]), sorted(set(cells[c]))
        is_numeric = numeric_share(cells[c]) > (0.9 if len(distinct) <= MAX_CATEGORIES else 0.5)
        values = np.concatenate([numbers(chunk, c) for chunk in chunks]) if is_numeric and c not in left_out else None
        if dialect.name_key(names[c]) in ID_NAMES or (any(names) and not names[c] and present):
            treatment = "row ids"
        elif c in left_out:
            treatment = "ignored"
        elif len(distinct) == 1 or not present or (values is not None and np.nanmin(values) == np.nanmax(values)):
            treatment = "constant, so left out"
        elif values is not None:
            treatment, columns.means[c] = "numbers", float(np.nanmean(values))
        elif len(distinct) <= MAX_CATEGORIES:
            treatment, columns.categories[c] = "categories", distinct
        else:
            treatment = f"text of more than {MAX_CATEGORIES} values, so left out"
        treatments[treatment].append(c)
    for treatment, own in treatments.items():
        (log.warn if treatment.startswith("text") else log.info)(f"{treatment}: {', '.join(map(columns.name, own))}")
    if not 0 < sum(map(len, columns.groups().values())) <= MAX_INPUTS:
        raise InputError(f"{table.path} must give 1 to {MAX_INPUTS} inputs. Check the columns above, and see --ignore")
    return columns


def report_counts(tally: Counter[str], path: str) -> None:
    for what, count in (+tally).items():
        log.warn(f"{path}: {count:,} {what}")


def read_table(args: Namespace) -> tuple[Columns, np.ndarray, np.ndarray]:
    table = tables.Table(args.fit, args, [*ID_NAMES, args.target or "", *(args.ignore or "").split(",")])
    chunks, tally = read_rows(table), Counter[str]()
    columns = choose_columns(table, chunks, args)
    x, y = map(np.concatenate, zip(*(columns.encode(chunk, tally) for chunk in chunks), strict=True))
    tally["rows without a target were skipped"] = int(np.isnan(y).sum())
    report_counts(tally, args.fit)
    if (known := ~np.isnan(y)).sum() < 3:
        raise InputError(f"{args.fit} needs at least 3 rows with a target")
    if not np.ptp(y[known]):
        log.warn("the target is constant, so every prediction is that value, with a deviation of 0")
    return columns, x[known], y[known]


def report_scores(y: np.ndarray, mean: np.ndarray, deviation: np.ndarray, trivial: np.ndarray | float) -> None:
    scores = {"rows": len(y), "rmse": float(np.square(y - mean).mean() ** 0.5)}
    if deviation.all():
        scores["log_likelihood"] = float(log_density(y, mean, deviation**2).mean())
    scores["coverage"] = float((abs(y - mean) <= Z_95 * deviation).mean())
    log.scores(scores, "mean", {"rmse": float(np.square(y - trivial).mean() ** 0.5)})


def log_density(y: Any, mean: Any, variance: Any) -> np.ndarray:
    return -(np.square(y - mean) / variance + np.log(2 * math.pi * variance)) / 2


def held_out_folds(x: np.ndarray, y: np.ndarray, args: Namespace) -> Iterator[np.ndarray]:
    """Shares of --valid_fraction in turn, until 500 rows or all have been held out. Copies of a row stay together."""
    first = np.unique(row := merge_copies(x, y)[2], return_index=True)[1]
    random = np.random.default_rng(args.split_seed)
    order = random.permutation(len(first)) if args.split == "random" else np.argsort(-first)
    if not args.valid_fraction or len(first) < 2:
        raise InputError("nothing can be held out; give --predict TABLE, or more rows and a --valid_fraction above 0")
    size = int(np.clip(round(args.valid_fraction * len(order)), 1, len(order) - 1))
    for start in range(0, min(500, len(order)) if args.split == "random" else 1, size):
        yield np.isin(row, order[start : start + size])


def assess(model: KernelNet, columns: Columns, x: np.ndarray, y: np.ndarray, args: Namespace) -> None:
    results, groups, folds = [], columns.groups(), list(held_out_folds(x, y, args))
    for held in folds:
        gp = Regression(model, x[~held], y[~held], args.refine)
        results.append((y[held], *gp.predict(x[held]), np.full(held.sum(), gp.y_mean)))
        moves = gp.relevance([*groups.values()]) if held is folds[-1] else []
        del gp  # or two would be in memory
    log.info(f"held out, in {len(folds)} folds:")
    report_scores(*map(np.concatenate, zip(*results, strict=True)))
    log.info("relevance (how far predictions move when the column is shuffled):")
    for move, column in sorted(zip(moves, groups, strict=True), reverse=True):
        log.info(f"  {columns.name(column)}: {move:.3g}")


def predict(gp: Regression, columns: Columns, args: Namespace, path: Path) -> None:
    table, tally, scored, done = tables.Table(args.predict, args, columns.names), Counter[str](), [], 0
    ids = [name for name in table.names if dialect.name_key(name) in ID_NAMES]
    names = columns.names + [name for name in ids if name not in columns.names]  # this file may have ids of its own
    optional = [*map(names.index, ids), columns.target]
    with predictions.writer(path, [*(ids or ["row"]), "prediction", "std"]) as write:
        for chunk in table.chunks(names, sorted(columns.groups()), optional):
            x, y = columns.encode(chunk, tally)
            mean, deviation = gp.predict(x)
            own: list[Any] = [chunk.texts(names.index(name)) for name in ids] or [range(done + 1, done + len(y) + 1)]
            write(zip(*own, mean, deviation, strict=True))
            scored.append(np.stack([y, mean, deviation])[:, ~np.isnan(y)])
            done += len(y)
    report_counts(tally, args.predict)
    if (rows := np.concatenate(scored, 1)).size:
        report_scores(rows[0], rows[1], rows[2], gp.y_mean)


def predictions_path(args: Namespace) -> Path:
    """Beside the file to predict, since one network serves many tables and its folder is not theirs."""
    source = Path(args.predict).absolute()
    name = f"{Path(source.name.removesuffix('.gz')).stem}.predictions.csv"
    args.predictions_path = args.predictions_path or source.with_name(name)
    return predictions.output_path(Namespace(**vars(args) | {"train_data": args.fit}))


def fit(model: KernelNet, args: Namespace) -> None:
    path, (columns, x, y) = args.predict and predictions_path(args), read_table(args)
    where = next(model.parameters()).device
    device.require_memory(where, 28 * len(y) ** 2, f"a GP of {len(y):,} rows", "Give a sample")
    if not path:
        return assess(model, columns, x, y, args)
    gp = Regression(model, x, y, args.refine)
    noise = gp.y_deviation * gp.amplitude * gp.noise**0.5
    log.info(log.fields({"noise_std": noise, "kernel_seconds": gp.kernel_seconds}))
    predict(gp, columns, args, path)


# ------------------------------------------------------------------------------- upstream's regression protocol


def protocol_splits(args: Namespace) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Upstream's training and test rows, with the target last."""
    table = tables.Table(Path(args.test_data_path, f"{args.file_name}.data"), args)
    chunks, random = table.chunks(table.names, range(len(table.names))), np.random.RandomState(args.test_seed % 2**32)
    rows = np.concatenate([np.stack([numbers(chunk, c) for c in chunk.places], 1) for chunk in chunks])
    if np.isnan(rows).any() or min(rows.shape) < 2 or not 1 < min(len(rows), args.num_data) <= MAX_ROWS:
        raise InputError(f"{table.path}: the protocol takes 2 to {MAX_ROWS:,} rows of numbers; --fit takes gaps too")
    if args.file_name == "naval" and rows.shape[1] == 18:
        log.info("naval has two targets, so the first is left out of the inputs")
        rows = np.delete(rows, -2, 1)
    rows = rows[random.permutation(len(rows))[: args.num_data]]
    noise = [random.randn(len(rows)) * args.add_noise_level] if args.add_noise else []
    rows = np.column_stack([rows[:, :-1], *noise, *[rows[:, -1]] * (1 + args.add_label)])
    for _ in range(args.repeat):
        test, train = np.split(rows[random.permutation(len(rows))], [math.ceil(0.1 * len(rows))])
        yield train, test


def protocol_kernels(model: KernelNet, x: Tensor, y: Tensor, args: Namespace) -> Iterator[tuple[str, Kernel, float]]:
    """Each method's name, kernel and seconds."""
    started, options = time.perf_counter(), {"noise": args.test_epsilon, "lbfgs": args.opt_is_lbfgs}
    kernel, seconds = model.kernel(x, y), time.perf_counter() - started
    yield "ai", kernel, seconds
    if args.warm_start:
        started = time.perf_counter() - seconds
        warmed = optimise(kernel, x, y, steps=args.train_iter_warmstart, rate=args.lr_warmstart, **options)[0]
        yield "warm", warmed, time.perf_counter() - started
    if args.mll_opt:
        draws = torch.randn(3 - args.test_is_no_mu, 1, 10, x.shape[1], generator=torch.Generator().manual_seed(0))
        started, start = time.perf_counter(), Kernel(*draws.mT.exp().to(x))
        fitted = optimise(start, x, y, steps=args.train_iter, rate=args.test_lr, **options)[0]
        yield "opt", fitted, time.perf_counter() - started


def run_protocol(model: KernelNet, args: Namespace, free_scale: bool) -> None:
    results, noise = defaultdict(list), args.test_epsilon
    for split in protocol_splits(args):
        mean, deviation = standardiser(split[0])
        train, test = (torch.tensor((rows - mean) / deviation).to(next(model.parameters())) for rows in split)
        (x, y), (test_x, test_y) = ((rows[:, :-1] * X_SCALE, rows[:, -1]) for rows in (train, test))
        for name, kernel, seconds in protocol_kernels(model, x, y, args):
            posterior, free = Posterior(kernel, x, y, noise), free_scale and name == "ai"
            guess, variance, actual = (part.cpu().numpy() for part in (*posterior(test_x), test_y))
            variance = (variance + noise) * (float(posterior.alpha @ y.double()) / len(y) if free else 1)
            row = {f"rmse_{name}": np.square(guess - actual).mean() ** 0.5 * deviation[-1], f"time_{name}": seconds}
            row[f"ll_{name}"] = log_density(actual, guess, variance).mean() - math.log(deviation[-1])
            for key, (a, b) in {"" if name == "ai" else "_train": (x, y), "_test": (test_x, test_y)}.items():
                row[f"nmll_{name}{key}"] = nmll(kernel, a[None], b[None], noise, free).item()
            for key, value in row.items():
                results[key].append(float(value))
        if args.is_print:
            log.info(log.fields({key: values[-1] for key, values in results.items()}))
    for key, values in results.items():
        best, worst = (max, min) if key.startswith("ll") else (min, max)
        summary = {"mean": np.mean(values), "std": np.std(values), "best": best(values), "worst": worst(values)}
        log.info(f"{key}: {log.fields(summary)}")
    if args.is_save:
        name = f"{args.file_name}{args.num_data}{args.add_noise}_{'lbfgs' if args.opt_is_lbfgs else 'Adam'}_results.p"
        pickles.save(Path(args.save_dir, name), {key: np.array(values) for key, values in results.items()})
        log.info(f"wrote {Path(args.save_dir, name)}")


@torch.no_grad()
def apply(args: Namespace) -> None:
    named = args.resume_model if args.val and args.resume_model not in (None, "None") else args.pretrained_model
    args.checkpoint = args.checkpoint or named
    where, saved = device.select(args), checkpoint.load_trained(args, TRAINER, "--preset tuned")
    model, settings = model_of(saved["model"]).to(where), saved.get("settings", {})
    if args.fit:
        fit(model, args)
    elif args.test:
        run_protocol(model, args, settings.get("free_scale", False))
    else:
        names = "generator free_scale num_sets subsample_size epsilon data_path".split()
        vars(args).update({name: settings[name] for name in names if name in settings and name not in args.typed})
        dev = load_sets(args, "dev")
        log.info(f"Avg. Validation {validation_line(evaluate(model, dev, args), reference_label(dev, args))}")


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_flags(argv)
    (apply if args.fit or args.test or args.val else train)(args)


if __name__ == "__main__":
    sys.exit(main())
