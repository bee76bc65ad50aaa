"""Gaussian-process regression without fitting: a network reads a table and returns a spectral-mixture kernel for it.

Liu, Sun, Ramadge and Adams, NeurIPS 2020; "upstream" is their program, AHGP. The network learns from data sets that
this script generates, and a trained one is included. Your table, of numbers and a few categories, is given to --fit.

  python train_gp.py --fit table.csv                     # held-out scores, and which columns matter
  python train_gp.py --fit table.csv --predict new.csv   # predictions with error bars
  python train_gp.py                                     # a demo of training a small network
  python train_gp.py --preset tuned                      # train your own; the same command resumes a stopped run
"""

import shlex
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import checkpoint, cli, log, ranks
from common.errors import InputError
from common.folder import output_path
from common.hardware import Hardware, select_hardware
from common.kernels.dropout import dropout
from common.kernels.lean_parallel import call_each, lean_parallel
from common.kernels.transfers import true_places
from common.rates import one_cycle
from common.regression import answers, shipped
from common.regression.batches import Batches, Piece, rounds
from common.regression.fitted import Method, Regression, require_room
from common.regression.kernel import X_SCALE, Kernel
from common.regression.plot import plot_fit
from common.regression.process import nmll
from common.regression.reading import read_table
from common.regression.scores import Scorer, baseline, headline, is_win
from common.regression.serving import Fitter
from common.regression.sets import SEEDS, DataSet, SetSource, fingerprint, varied_sets, write_demo_table
from common.run import Run
from common.tables import options, serving
from common.tables.options import ReadOptions, Sources
from common.upstream import ahgp, ahgp_flags, ahgp_protocol, ahgp_sets, snapshots, stopping

TRAINER = "train_gp"

# ---------------------------------------------------------------------------------------------- flags and presets

TUNED = {
    "generator": "varied",
    "free_scale": True,
    "num_sets": 1600,
    "subsample_size": 256,
    "num_attentions1": 2,
    "num_attentions2": 2,
    "att1_hidden_dim": 64,
    "hidden_dim_var": [64],
    "hidden_dim_weights": [64],
    "hidden_dim_mu": [64],
    "num_mix": 5,
    "dropout": 0.0,
    "block_dropout": 0.0,
    "input_gain": 10.0,
    "partial_residuals": True,
    "batch_size": 16,
    "lr": 0.002,
    "lr_schedule": "one_cycle",
    "max_epoch": 20,
    "valid_epoch": 1,
    "patience": 1000,
    "display_iter": 0,
    "sample_size": 4,
    "snapshots": False,
    "refine": 25,
    "seasons": True,
    "blend": True,
}
PRESETS: dict[str, dict[str, Any]] = {
    "demo": TUNED | {"att1_hidden_dim": 32, "num_sets": 160, "subsample_size": 64, "max_epoch": 5, "lr": 0.005},
    "tuned": TUNED,
    "upstream": {"seed": 222},
    "paper": {"seed": 222},  # upstream's defaults are the published settings
}
ALIASES = {"--checkpoint": "--test_model", "--gpu_ids": "--gpus", "--model": "--model.name"}
WITHOUT_COSINES = "GpSMDoubleAttNoMu"
WITH_COSINES = "GpSMDoubleAtt"
MAX_SETS = 100_000
RELEASED = {"seasons": False, "blend": False}  # for runs that are older than these flags


def build_parser() -> cli.Parser:
    parser = cli.Parser(TRAINER, __doc__, PRESETS, ALIASES)
    parser.usage = f"{cli.program(TRAINER)} [--preset tuned] [--fit TABLE [--predict TABLE]] [flags]"
    parser.reword(
        train_data=None,
        valid_data=None,
        test_data=None,
        predict="Predict the rows of this file from those of --fit.",
        predictions_path="Write the predictions here, and not beside the file of --predict.",
        preset="A set of defaults. `tuned` is the one to train; without a preset, a demo runs.",
        valid_fraction="The share of --fit's rows that is held out at a time.",
        split="Which of --fit's rows are held out. `last` takes the end of the file.",
        init_from="Start a new run from these weights.",
    )
    add = parser.group("start here")
    add("--fit", metavar="TABLE", help="Fit a Gaussian process to this table, with the trained network's kernel.")
    add("--target", metavar="COLUMN", help="The column to predict, by name or number from 1. By default, the last.")
    add("--ignore", metavar="COLUMNS", help="The columns to leave out, separated by commas.")
    add("--refine", type=cli.count, default=0, help="Improve the network's kernel by N steps on the likelihood.")
    add("--seasons", **cli.OFF, help="Look for columns along which the target repeats, so as to forecast it.")
    add("--blend", **cli.OFF, help="Blend with a GP that has one length scale for each column.")
    add("--plot", **cli.ON, help="With matplotlib, draw the fit beside the predictions, or else as TABLE.fit.png here.")
    options.add_flags(parser.group)

    add = parser.group("generated data")
    add(
        "--generator",
        choices=["upstream", "varied"],
        default="upstream",
        help="`varied` draws new data sets for every step, and makes them more like real tables.",
    )
    add("--num_sets", type=cli.positive, default=5000, help="The number of data sets in an epoch.")
    add("--subsample_size", type=cli.positive, default=5000, help="At most this many data sets are scored.")
    add("--epsilon", type=cli.share, default=0.01, help="The noise variance in the loss. Varied sets have their own.")
    add("--free_scale", **cli.OFF, help="Give the kernel its best amplitude in the likelihood, and not 1.")

    add = parser.group("model")
    add(
        "--model",
        choices=[WITHOUT_COSINES, WITH_COSINES],
        default=WITHOUT_COSINES,
        help=f"The kernel of {WITH_COSINES} has cosines, so it can be periodic.",
    )
    add("--num_mix", type=cli.positive, default=10, help="The number of mixture components for each column.")
    add("--att1_hidden_dim", "--att2_hidden_dim", type=cli.positive, default=256, help="The width, a multiple of 4.")
    add(
        "--num_attentions1",
        type=cli.repeats(0),
        default=8,
        help="The number of attention blocks over a column's points.",
    )
    add("--num_attentions2", type=cli.repeats(0), default=8, help="The number of attention blocks over the columns.")
    for head in HEADS:
        add(f"--hidden_dim_{head}", type=cli.integers(1), default=[256, 128], help=f"The {head} head's hidden widths.")
    add("--partial_residuals", **cli.OFF, help="Also show the network what the other columns leave unexplained.")
    add("--dropout", type=cli.fraction, default=0.1, help="The dropout rate in the heads.")
    add("--block_dropout", type=cli.fraction, default=0.1, help="The dropout rate in the attention blocks.")
    add("--input_gain", type=cli.factor, default=1.0, help="A factor on the starting weights that read x.")

    add = parser.group("training")
    add("--max_epoch", type=cli.positive, default=200, help="The number of epochs.")
    add("--batch_size", type=cli.positive, default=64, help="The number of data sets in a step, over all devices.")
    add("--optimizer", choices=["Adam", "SGD"], default="Adam", help="The optimizer that updates the weights.")
    add("--lr", type=cli.factor, default=1e-5, help="The learning rate.")
    add("--wd", type=cli.factor, default=0.0, help="The weight decay.")
    add("--momentum", type=cli.fraction, default=0.9, help="The momentum of SGD.")
    add(
        "--lr_schedule",
        choices=["constant", "one_cycle"],
        default="constant",
        help="`one_cycle` raises the rate to --lr, and then lowers it to 0.",
    )
    add("--warmup_steps", type=cli.count, default=0, help="The number of epochs over which a constant rate rises.")
    add("--shuffle", **cli.OFF, help="Take the data sets in a new random order in each epoch.")
    add("--valid_epoch", type=cli.positive, default=5, help="The number of epochs between validations.")
    add("--patience", type=cli.count, default=0, help="Stop after N validations with no gain. 0 is upstream's rule.")
    add("--display_iter", type=cli.count, default=1, help="Log a batch's loss every N steps. 0 means never.")
    ahgp_flags.add_flags(parser)
    return parser


def parse_flags(argv: Sequence[str] | None) -> Namespace:
    parser = build_parser()
    args = parser.parse(argv)
    if args.config_file:
        ahgp_flags.add_config(parser, args)
    applying = args.fit or args.test or args.val
    if args.train_data or args.valid_data or args.test_data or (args.predict and not args.fit):
        parser.error("the network learns from generated data. Train with --preset tuned; then use --fit TABLE")
    if (args.predictions_path and not args.predict) or (args.checkpoint and not applying):
        parser.error("say what to apply the model to, with --fit TABLE and --predict TABLE")

    if args.config_file or args.data_path:
        named_folder = args.output_dir
        parser.apply_preset(args, "upstream")
        args.output_dir = named_folder or ahgp_flags.run_folder(args)
    elif args.preset == "demo" or not (args.preset or applying):
        parser.apply_preset(args, "demo")
    else:
        parser.apply_preset(args, "tuned")

    if args.att1_hidden_dim % ATTENTION_HEADS:
        parser.error(f"--att1_hidden_dim must be a multiple of {ATTENTION_HEADS}")
    if args.generator == "varied" and max(args.batch_size, args.subsample_size) > MAX_SETS:
        parser.error(
            f"--batch_size and --subsample_size are limited to {MAX_SETS:,} data sets, which are held in memory"
        )
    ahgp_flags.check_flags(parser, args)
    cli.warn_unused(args, "target ignore plot", not args.fit, "without --fit")
    cli.warn_unused(args, "pretrain", args.pretrain and not args.is_resume, "without is_resume")
    return args


@dataclass(frozen=True)
class Recipe:
    """The flags that the step and the loop use. `cli.pick` fills each field from the flag of its name."""

    preset: str
    seed: int
    max_epoch: int
    batch_size: int
    optimizer: str
    lr: float
    lr_schedule: str
    warmup_steps: int
    wd: float
    momentum: float
    epsilon: float
    free_scale: bool
    valid_epoch: int
    patience: int
    display_iter: int
    snapshot_epoch: int
    subsample_size: int
    sample_size: int


# ---------------------------------------------------------------------------------------------------------- model
# B data sets of N points and D columns; M mixture components.
# S sequences of L rows and H channels: first a sequence is the points of one column, then the columns of one set.

ATTENTION_HEADS = 4
HEADS = ["var", "mu", "weights"]  # each gives the field of its name in a Kernel
MAX_LOGIT = 10


class Linear(nn.Module):
    """nn.Linear with upstream's parameter names and starting weights."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__()
        self.linear_layer = nn.Linear(inputs, outputs, bias)
        nn.init.xavier_uniform_(self.linear_layer.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear_layer(x)


class Block(nn.Module):
    """Self-attention, a linear layer over its input and its result, and a residual connection."""

    def __init__(self, width: int, dropout_rate: float) -> None:
        super().__init__()
        self.rate = dropout_rate
        self.key = Linear(width, width, bias=False)
        self.value = Linear(width, width, bias=False)
        self.query = Linear(width, width, bias=False)
        self.final_linear = Linear(2 * width, width)
        self.layer_norm = nn.LayerNorm(width)

    def forward(self, z: Tensor, real: Tensor | None = None) -> Tensor:
        """(S, L, H) -> (S, L, H). Only the `real` (S, L) rows are attended to."""
        rate = self.rate if self.training else 0.0
        mask = None if real is None else real[:, None, None]
        by_head = (*z.shape[:2], ATTENTION_HEADS, -1)
        q = self.query(z).view(by_head).transpose(1, 2)  # (S, heads, L, H / heads)
        k = self.key(z).view(by_head).transpose(1, 2)
        v = self.value(z).view(by_head).transpose(1, 2)
        if rate and z.is_cpu and mask is None:  # torch's fused CPU kernel has no dropout
            logits = (q @ k.mT).div_(q.shape[3] ** 0.5)
            attended = dropout(logits.softmax(3), rate) @ v
        else:
            attended = F.scaled_dot_product_attention(q, k, v, mask, rate)
        both = torch.cat([z.view(by_head), attended.transpose(1, 2)], 2)
        mixed = self.final_linear(both.flatten(2)).relu()
        return self.layer_norm(z + dropout(mixed, rate))


def partial_residuals(x: Tensor, y: Tensor) -> Tensor:
    """(B, N, D): y less what an additive ridge regression puts down to the other columns, at unit variance.

    The network reads each column alone, and in y itself a weak column's effect drowns in those of the strong ones.
    """
    z = x.double() / X_SCALE
    smooth_size = (z.square() + 1).sqrt() - 1
    wave = (2 * z).sin() / 4
    terms = torch.stack([z, z.tanh() / 2, smooth_size, wave], 3)  # (B, N, D, 4)
    terms = terms - terms.mean(1, keepdim=True)
    design = terms.flatten(2)
    ridge = torch.eye(design.shape[2], dtype=z.dtype, device=z.device)
    slopes, _ = torch.linalg.solve_ex(design.mT @ design + ridge, design.mT @ y.double()[..., None])
    slopes = slopes.view(len(x), 1, *terms.shape[2:])
    effects = (terms * slopes).sum(3)  # (B, N, D)
    residuals = y[..., None] - effects.sum(2, keepdim=True) + effects
    deviations = residuals.std(1, correction=0, keepdim=True).clamp(min=1e-6)
    return (residuals / deviations).to(x)


class KernelNet(nn.Module):
    """Upstream's networks, with their parameter names.

    `blocks` has the numbers of blocks over the points and over the columns. `heads` has the hidden widths of var,
    weights and perhaps mu. `dropouts` has the rates in the blocks and in the heads.
    """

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
        over_points, over_columns = blocks
        block_rate, self.rate = dropouts
        self.heads = [name for name in HEADS if name in heads]
        self.residuals = residuals
        self.input_projection = Linear(3 if residuals else 2, width, bias=False)
        self.self_attentions1 = nn.ModuleList(Block(width, block_rate) for _ in range(over_points))
        self.self_attentions2 = nn.ModuleList(Block(width, block_rate) for _ in range(over_columns))
        for name in self.heads:
            shapes = pairwise([width, *heads[name], mixtures])
            layers = nn.ModuleList(Linear(inputs, outputs) for inputs, outputs in shapes)
            self.add_module(f"filter_{name}", layers)

    def forward(self, x: Tensor, y: Tensor, columns: Tensor) -> dict[str, Tensor]:
        """(B, N, D), (B, N), and (B, D) which columns are real -> the fields of a Kernel, each (B, D, M)."""
        inputs = [x, y[..., None].expand_as(x)]
        if self.residuals:
            inputs.append(partial_residuals(x, y))
        real = true_places(columns)
        points = torch.stack(inputs, 3).transpose(1, 2)[real]  # (real columns, N, 2 or 3)
        z = self.input_projection(points)
        for block in self.self_attentions1:
            z = block(z)

        summaries = z.mean(1)  # (real columns, H)
        z = z.new_zeros(*columns.shape, z.shape[2]).index_put(real, summaries)  # (B, D, H)
        for block in self.self_attentions2:
            z = block(z, columns)

        outputs = {}
        for name in self.heads:
            *hidden_layers, last_layer = getattr(self, f"filter_{name}")
            h = z
            for layer in hidden_layers:
                h = dropout(layer(h).relu(), self.rate, self.training)
            logits = last_layer(h).to(x.dtype).clamp(-MAX_LOGIT, MAX_LOGIT)
            outputs[name] = logits.softmax(2) if name == "weights" else logits.exp()
        return outputs

    @torch.no_grad()
    def kernel(self, x: Tensor, y: Tensor) -> Kernel:
        """The kernel for one data set, (N, D) and (N,). It is computed in eval mode, and the mode is then restored."""
        modes = {module: module.training for module in self.modules()}
        self.eval()
        try:
            every_column = torch.ones_like(x[:1], dtype=torch.bool)
            return Kernel(**self(x[None], y[None], every_column))
        finally:
            for module, training in modes.items():
                module.training = training


def build_model(settings: Mapping[str, Any]) -> KernelNet:
    """`settings` are the flags, either as typed or as a checkpoint has stored them."""
    heads = {name: settings[f"hidden_dim_{name}"] for name in HEADS}
    if settings["model"] == WITHOUT_COSINES:
        del heads["mu"]
    return KernelNet(
        settings["att1_hidden_dim"],
        blocks=(settings["num_attentions1"], settings["num_attentions2"]),
        heads=heads,
        mixtures=settings["num_mix"],
        dropouts=(settings["block_dropout"], settings["dropout"]),
        residuals=settings["partial_residuals"],
    )


def new_model(settings: Mapping[str, Any], hardware: Hardware) -> KernelNet:
    model = hardware.build(partial(build_model, settings), "Lower --att1_hidden_dim")
    with torch.no_grad():  # x is scaled down for the kernel, so at first the network would hardly notice it
        model.input_projection.linear_layer.weight[:, 0] *= settings["input_gain"]
    return model


def model_of(weights: Mapping[str, Tensor]) -> KernelNet:
    """A network in eval mode, sized by the shapes of its weights. This is for upstream's files, which lack settings."""

    def widths(prefix: str, suffix: str = ".linear_layer.weight") -> list[int]:
        names = [name for name in weights if name.startswith(f"{prefix}.") and name.endswith(suffix)]
        return [len(weights[name]) for name in names]

    layers = {name: widths(f"filter_{name}") for name in HEADS}
    if not (widths("input_projection") and layers["var"]):
        raise InputError("those weights are another kind of model's")
    heads = {name: own[:-1] for name, own in layers.items() if own}
    blocks = [len(widths(name, ".layer_norm.bias")) for name in ("self_attentions1", "self_attentions2")]
    width, inputs = weights["input_projection.linear_layer.weight"].shape
    model = KernelNet(width, blocks, heads, mixtures=layers["var"][-1], residuals=inputs == 3)
    checkpoint.copy_weights(model, weights)
    return model.eval()


# ----------------------------------------------------------------------------------------------------------- step

MAX_GRADIENT_NORM = 1.0


def learning_rate(recipe: Recipe, step: int, per_epoch: int) -> float:
    if recipe.lr_schedule == "one_cycle":
        return recipe.lr * one_cycle(step, recipe.max_epoch * per_epoch)
    epoch = step // per_epoch
    warmup_epochs = max(recipe.warmup_steps, 1)  # upstream's name says steps, but it counts epochs
    return recipe.lr * min(1, (epoch + 1) / warmup_epochs)


def compute_loss(kernel: Kernel, x: Tensor, y: Tensor, noise: Tensor | float, free_scale: bool) -> Tensor:
    """(B,), a loss for each data set: the negative log marginal likelihood per point, under the predicted kernel."""
    return nmll(kernel, x, y, noise, free_scale)


class Stepped(NamedTuple):
    loss: float  # the mean over the sets
    reference: float  # their mean NMLL under the kernels that generated them
    wins: float  # the share of sets whose loss is about as low as that, or lower
    grad_norm: float  # before clipping


class Learner:
    """A model, its optimizer, and the update."""

    def __init__(self, model: KernelNet, recipe: Recipe, hardware: Hardware) -> None:
        self.model = model
        self.recipe = recipe
        self.hardware = hardware
        self.net = lean_parallel(model, hardware)
        extras = {"momentum": recipe.momentum} if recipe.optimizer == "SGD" else {}
        make = getattr(torch.optim, recipe.optimizer)
        self.optimizer = make(model.parameters(), weight_decay=recipe.wd, fused=True, **extras)

    def losses(self, pieces: Sequence[Piece]) -> Tensor:
        """One for each set. With several GPUs, each takes whole pieces."""
        calls = [(piece.stacked["X"], piece.stacked["f"], piece.columns) for piece in pieces]
        with self.hardware.autocast():
            outputs = call_each(self.net, calls)
        losses = []
        for piece, (x, y, _), output in zip(pieces, calls, outputs, strict=True):
            noise = piece.stacked.get("noise", self.recipe.epsilon)
            losses.append(compute_loss(Kernel(**output), x, y, noise, self.recipe.free_scale))
        return torch.cat(losses)

    def step(self, sets: Sequence[DataSet], rate: float) -> Stepped:
        """One update."""
        own_sets = ranks.share(sets)
        own_losses = torch.zeros(len(own_sets), dtype=torch.float64)
        self.optimizer.zero_grad()
        for pieces in rounds(own_sets, self.hardware.device):
            loss = self.losses(pieces)
            (loss.sum() / len(sets)).backward()
            places = [place for piece in pieces for place in piece.places]
            own_losses[places] = loss.detach().cpu().double()
        ranks.sum_gradients(self.model.parameters())
        grad_norm = nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRADIENT_NORM)
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()

        losses = ranks.joined(own_losses, len(sets))
        references = torch.stack([one["nmll"] for one in sets])
        return Stepped(
            loss=float(losses.mean()),
            reference=float(references.double().mean()),
            wins=float(is_win(losses, references).double().mean()),
            grad_norm=float(grad_norm),
        )


# ----------------------------------------------------------------------------------------------------------- loop

DEMO_TABLE = "demo_table.csv"


def load_sets(source: SetSource, split: str) -> list[DataSet]:
    """The "train", "dev" or "test" sets. Where each step draws its own, the training sets are only there to score."""
    if source.is_fresh:
        return list(varied_sets([SEEDS[split]], source.subsample_size, source.free_scale))
    most = None if split == "train" else source.subsample_size
    if source.data_path:
        return ahgp_sets.read(source.data_path, split, most)
    return list(islice(ahgp_sets.generate(SEEDS[split], source.num_sets), most))


def train_epochs(run: Run, learner: Learner, batches: Batches, scorer: Scorer, dev: Sequence[DataSet]) -> None:
    recipe = learner.recipe
    per_epoch = batches.per_epoch
    history = run.state.setdefault("stats", {})  # a list of values for each of upstream's names
    validate_untrained = recipe.lr_schedule != "one_cycle"
    while True:
        if stopping.validation_is_due(run, per_epoch, recipe.valid_epoch, validate_untrained):
            validate(run, learner, scorer, dev, per_epoch)
        if run.step == run.steps:
            return
        epoch = run.step // per_epoch + 1  # from 1
        learner.model.train()
        while run.step < epoch * per_epoch:
            run.stop_if_asked()
            run.save_if_due()
            with run.timed(batches.size_at(run.step)):
                rate = learning_rate(recipe, run.step, per_epoch)
                stepped = learner.step(batches.at(run.step), rate)
                run.require_finite(stepped.loss + stepped.grad_norm)
            run.step += 1
            stats = ahgp.step_stats(**stepped._asdict())
            ahgp.add_stats(history, stats)
            run.metrics.add_events(run.step, stats)
            if recipe.display_iter and run.step % recipe.display_iter == 0:
                ahgp.report_step(epoch, run.step, stats, rate)
        if epoch % recipe.snapshot_epoch == 0:
            snapshots.save(run, f"{epoch:07d}", epoch)


def validate(run: Run, learner: Learner, scorer: Scorer, dev: Sequence[DataSet], per_epoch: int) -> None:
    recipe = learner.recipe
    history = run.state["stats"]
    epoch = run.step // per_epoch
    scores = scorer.evaluate(learner.model, dev)
    run.keep_if_best(headline(scores), "nmll")

    row = {"epoch": epoch, "lr": learning_rate(recipe, max(0, run.step - 1), per_epoch)}
    last_validated = run.state.get("validated", 0)
    recent_losses = history.get("train_loss", [])[last_validated:]
    if recent_losses:
        row["train_nmll"] = sum(recent_losses) / len(recent_losses)
    row |= {f"valid_{name}": scores[name] for name in ("nmll", "wins", "nmll_2")}
    stats = ahgp.validation_stats(scores)
    run.record(row, stats)
    ahgp.add_stats(history, stats)
    if recipe.display_iter:
        ahgp.report_validation(scores, scorer.compares_with_optimised(dev), run.best["valid"]["nmll"])

    run.state["validated"] = run.step
    if stopping.has_stalled(history["val_loss"], recipe.patience):
        stopping.end_early(run)
    if run.best["step"] == run.step:
        snapshots.save(run, "best", epoch)
    if "stopped_at" in run.state:
        snapshots.save(run, "last", epoch)


def finish(run: Run, learner: Learner, scorer: Scorer, sets: Mapping[str, Sequence[DataSet]], per_epoch: int) -> None:
    recipe = learner.recipe
    sampled = ahgp.score_last_weights(
        learner.model,
        scorer,
        sets,
        most=recipe.subsample_size,
        sample_size=recipe.sample_size * recipe.batch_size,
        seed=recipe.seed,
    )
    test = headline(scorer.evaluate(run.best_model(), sets["test"]))
    run.save()
    snapshots.save(run, "final", run.step // per_epoch)
    ahgp.save_stats(run, run.state["stats"] | sampled)
    if recipe.preset == "demo" and run.folder:
        write_demo_table(run.folder / DEMO_TABLE)
    run.finish(run.best["valid"], test, baseline(sets["dev"]), baseline(sets["test"]))


def train(args: Namespace) -> None:
    with Run(args, TRAINER, __file__, snapshots.FILES) as run:
        run.inherit(ahgp_flags.NO_EFFECT_ON_WEIGHTS, RELEASED)
        hardware = select_hardware(args)
        model = new_model(vars(args), hardware)
        start = run.starting_weights()
        if args.is_resume and args.pretrain and not run.resuming:
            start = {"model": ahgp.matching_weights(model, args.resume_model, TRAINER)}
        elif args.is_resume:
            start = snapshots.resume(run, args.resume_model)
        if start:
            checkpoint.copy_weights(model, start["model"])
        del start  # it may be several times as large as the model

        source = cli.pick(SetSource, args)
        sets = {split: load_sets(source, split) for split in SEEDS}
        batches = Batches(sets["train"], source, args.batch_size, args.seed, args.shuffle)
        learner = Learner(model, cli.pick(Recipe, args), hardware)
        scorer = cli.pick(Scorer, args)

        fingerprints = {}
        if args.data_path:  # generated sets follow from the flags
            fingerprints = {split: fingerprint(own) for split, own in sets.items()}
        may_change = [*ahgp_flags.NO_EFFECT_ON_WEIGHTS, *Method._fields, "plot"]
        if args.lr_schedule == "constant":  # one cycle depends on the run's length
            may_change.append("max_epoch")
        run.begin(
            model,
            [learner.optimizer],
            steps=run.state.get("stopped_at", args.max_epoch * batches.per_epoch),
            encoders={},
            data=fingerprints,
            columns=["epoch", "lr", "train_nmll", "valid_nmll", "valid_wins", "valid_nmll_2"],
            may_change=may_change,
        )
        if not run.finished:
            snapshots.save_config(run, ahgp_flags.CONFIG_FLAGS)
            train_epochs(run, learner, batches, scorer, sets["dev"])
            finish(run, learner, scorer, sets, batches.per_epoch)
        table = Path(args.output_dir, DEMO_TABLE) if args.preset == "demo" else "TABLE"
        run.report("nmll", "white noise", [f"--fit {shlex.quote(str(table))}"])


# ----------------------------------------------------------------------------------------------------- prediction

DEV_SET_FLAGS = ["generator", "free_scale", "num_sets", "subsample_size", "epsilon", "data_path"]


def load_model(args: Namespace, hardware: Hardware) -> tuple[KernelNet, dict[str, Any]]:
    """The trained network in eval mode, and the settings of its run, which are empty for upstream's files."""
    if args.val and args.resume_model not in (None, "None"):  # upstream's configs spell it so
        args.checkpoint = args.checkpoint or args.resume_model
    args.checkpoint = args.checkpoint or args.pretrained_model
    is_named = args.checkpoint or "output_dir" in args.typed or args.preset != "tuned"
    if is_named or Path(args.output_dir, "best.pt").exists():
        saved = checkpoint.load_trained(args, TRAINER, "--preset tuned")
    else:
        saved = shipped.load(TRAINER)
    settings = saved.get("settings", {})
    if settings:
        model = build_model(settings)
        checkpoint.copy_weights(model, saved["model"])
    else:
        model = model_of(saved["model"])
    return model.to(hardware.device).eval(), settings


def method_of(args: Namespace, settings: Mapping[str, Any]) -> Method:
    """Flags that are not typed have the values of the network's run, so that an older network keeps its results."""
    stored = {name: settings[name] for name in Method._fields if name in settings}
    typed = {name: getattr(args, name) for name in Method._fields if name in args.typed}
    method = Method(**(stored | typed))
    log.info(log.fields(method._asdict()))
    if "seasons" not in settings and not typed:
        log.info("this network's run has no such settings; --refine 25 --seasons --blend usually does better")
    return method


def predict(args: Namespace) -> None:
    """Fit the table of --fit, and write a prediction and a standard deviation for each row of --predict."""
    model, settings = load_model(args, select_hardware(args))
    args.predictions_path = args.predictions_path or answers.path_beside(args.predict)
    args.train_data = args.fit  # so that it is protected from being overwritten
    path = output_path(args)
    read_options = cli.pick(ReadOptions, args)
    data = read_table(args.fit, read_options, args.target, args.ignore)
    require_room(model, len(data.y))
    gp = Regression(model, data.x, data.y, *method_of(args, settings))
    noise_std = gp.y_deviation * gp.amplitude * gp.noise**0.5
    log.info(log.fields({"noise_std": noise_std, "kernel_seconds": gp.kernel_seconds}))
    answers.describe(gp, data.columns)
    answers.write_predictions(path, gp, data.columns, args.predict, read_options)
    if args.plot:
        plot_fit(path.with_name(f"{answers.stem_of(path)}.fit.png"), gp, data)


def assess(args: Namespace) -> None:
    """Report how well held-out rows of --fit are predicted, and which columns matter."""
    model, settings = load_model(args, select_hardware(args))
    data = read_table(args.fit, cli.pick(ReadOptions, args), args.target, args.ignore)
    require_room(model, len(data.y))
    gp = answers.report_held_out(model, data, cli.pick(Sources, args), method_of(args, settings))
    if args.plot:
        plot_fit(Path(f"{answers.stem_of(args.fit)}.fit.png"), gp, data)


def run_protocol(args: Namespace) -> None:
    """Upstream's -t."""
    model, settings = load_model(args, select_hardware(args))
    protocol = cli.pick(ahgp_protocol.Protocol, args)
    ahgp_protocol.run(model, protocol, cli.pick(ReadOptions, args), settings.get("free_scale", False))


def score_dev_sets(args: Namespace) -> None:
    """Upstream's -v. The sets are those of the model's own run, unless flags say otherwise."""
    model, settings = load_model(args, select_hardware(args))
    for name in DEV_SET_FLAGS:
        if name in settings and name not in args.typed:
            setattr(args, name, settings[name])
    dev = load_sets(cli.pick(SetSource, args), "dev")
    scorer = cli.pick(Scorer, args)
    line = ahgp.scores_line(scorer.evaluate(model, dev), scorer.compares_with_optimised(dev))
    log.info(f"Avg. Validation {line}")


def load(path: serving.Location | None = None, device: str = "cpu") -> Fitter:
    """The network of a run's folder or a checkpoint, or else the included one. Its `fit` takes a table."""
    args = build_parser().for_model(path or shipped.PATH)
    with serving.loading(device) as hardware:
        model, settings = load_model(args, hardware)
        return Fitter(model, method_of(args, settings))


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_flags(argv)
    if args.predict:
        predict(args)
    elif args.fit:
        assess(args)
    elif args.test:
        run_protocol(args)
    elif args.val:
        score_dev_sets(args)
    else:
        train(args)


if __name__ == "__main__":
    sys.exit(main())
