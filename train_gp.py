"""Gaussian-process regression: a network reads a table and returns a spectral-mixture kernel, which --fit refines.

Liu, Sun, Ramadge and Adams, NeurIPS 2020; "upstream" is their program, AHGP. The network learns from data sets that
this script generates, and a trained one is included. Your table, of numbers and categories, is given to --fit.

  python train_gp.py --fit table.csv                     # held-out scores, and which columns matter
  python train_gp.py --fit table.csv --predict new.csv   # predictions with error bars
  python train_gp.py                                     # a demo of training a small network
  python train_gp.py --preset tuned                      # train your own; the same command resumes a stopped run
"""

import itertools
import shlex
import sys
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from common import checkpoint, cli, log, ranks, rates, regression
from common.hardware import Hardware, select_hardware
from common.kernels.dropout import dropout
from common.kernels.linear import LargeLinear
from common.run import Run
from common.tables import serving
from common.upstream import ahgp, ahgp_protocol, snapshots

TRAINER = "train_gp"

# ---------------------------------------------------------------------------------------------- flags and presets

TUNED = {
    "generator": "varied",  # this flag and the next three come from regression.add_flags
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
    "display_iter": 0,  # this flag and the next two come from ahgp.Parser
    "sample_size": 4,
    "snapshots": False,
    "refine": 25,  # this flag and the next two are those of --fit
    "seasons": True,
    "blend": True,
}
PRESETS: dict[str, dict[str, Any]] = {
    "demo": TUNED | {"att1_hidden_dim": 32, "num_sets": 160, "subsample_size": 64, "max_epoch": 5, "lr": 0.005},
    "tuned": TUNED,
    "upstream": {"seed": 222},
    "paper": {"seed": 222},  # upstream's defaults are the published settings
}
WITHOUT_COSINES = "GpSMDoubleAttNoMu"
WITH_COSINES = "GpSMDoubleAtt"
MAX_SETS = 100_000


def build_parser() -> ahgp.Parser:
    parser = ahgp.Parser(TRAINER, __doc__, PRESETS)
    regression.add_flags(parser)  # those of --fit, and of the generated data
    add = parser.group("model", affects="model")  # so --fit refuses a value other than the trained one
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
    add = parser.group("model")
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
    add("--compile", **cli.OFF, affects="nothing", help="Use torch.compile, which pays only in long runs on a GPU.")
    return parser


def parse_flags(argv: Sequence[str] | None) -> Namespace:
    parser = build_parser()
    args = parser.resolve(argv)
    if args.train_data or args.valid_data or args.test_data or (args.predict and not args.fit):
        parser.error("the network learns from generated data. Train with --preset tuned; then use --fit TABLE")
    if (args.predictions_path and not args.predict) or (args.checkpoint and not args.applies):
        parser.error("say what to apply the model to, with --fit TABLE and --predict TABLE")
    if args.fit and not (args.forcecuda or "gpu_ids" in args.typed):  # a fit is thousands of small steps, each awaited
        args.forcecpu = True
    is_named = args.checkpoint or args.typed.keys() & {"output_dir", "preset"} or args.preset != "tuned"
    if args.applies and not is_named:
        log.info("this is the network that comes with flat-trainers; --output_dir names a run of your own")
        args.checkpoint = regression.NETWORK
    if args.att1_hidden_dim % ATTENTION_HEADS:
        parser.error(f"--att1_hidden_dim must be a multiple of {ATTENTION_HEADS}")
    if args.generator == "varied" and max(args.batch_size, args.subsample_size) > MAX_SETS:
        parser.error(
            f"--batch_size and --subsample_size are limited to {MAX_SETS:,} data sets, which are held in memory"
        )
    return args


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
        self.linear_layer = LargeLinear(inputs, outputs, bias)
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
        attended = F.scaled_dot_product_attention(q, k, v, mask, rate)
        both = torch.cat([z.view(by_head), attended.transpose(1, 2)], 2)
        mixed = self.final_linear(both.flatten(2)).relu()
        return self.layer_norm(z + dropout(mixed, rate))


def mean_of_points(values: Tensor, points: Tensor | None) -> Tensor:
    """(B, N, ...) -> (B, 1, ...), over the `points` (B, N) that are real, or else over all."""
    if points is None:
        return values.mean(1, keepdim=True)
    return torch.einsum("bn,bn...->b...", F.normalize(points.to(values), p=1), values)[:, None]


def partial_residuals(x: Tensor, y: Tensor, points: Tensor | None) -> Tensor:
    """(B, N, D): y less what an additive ridge regression puts down to the other columns, at unit variance.

    The network reads each column alone, and in y itself a weak column's effect drowns in those of the strong ones.
    """
    z = x.double() / regression.X_SCALE
    smooth_size = (z.square() + 1).sqrt() - 1
    wave = (2 * z).sin() / 4
    terms = torch.stack([z, z.tanh() / 2, smooth_size, wave], 3)  # (B, N, D, 4)
    terms = terms - mean_of_points(terms, points)
    if points is not None:
        terms = terms * points[..., None, None]
    design = terms.flatten(2)
    ridge = torch.eye(design.shape[2], dtype=z.dtype, device=z.device)
    slopes, _ = torch.linalg.solve_ex(design.mT @ design + ridge, design.mT @ y.double()[..., None])
    slopes = slopes.view(len(x), 1, *terms.shape[2:])
    effects = (terms * slopes).sum(3)  # (B, N, D)
    residuals = y[..., None] - effects.sum(2, keepdim=True) + effects
    centred = residuals - mean_of_points(residuals, points)
    deviations = mean_of_points(centred.square(), points).sqrt().clamp(min=1e-6)
    return (residuals / deviations).to(x)


class KernelNet(nn.Module):
    """Upstream's networks, with their parameter names."""

    def __init__(self, args: Namespace) -> None:
        super().__init__()
        width = args.att1_hidden_dim
        self.rate = args.dropout
        self.heads = [name for name in HEADS if name != "mu" or args.model == WITH_COSINES]
        self.residuals = args.partial_residuals
        self.input_projection = Linear(3 if self.residuals else 2, width, bias=False)
        self.self_attentions1 = nn.ModuleList(Block(width, args.block_dropout) for _ in range(args.num_attentions1))
        self.self_attentions2 = nn.ModuleList(Block(width, args.block_dropout) for _ in range(args.num_attentions2))
        for name in self.heads:
            shapes = itertools.pairwise([width, *getattr(args, f"hidden_dim_{name}"), args.num_mix])
            layers = nn.ModuleList(Linear(inputs, outputs) for inputs, outputs in shapes)
            self.add_module(f"filter_{name}", layers)

    def forward(self, x: Tensor, y: Tensor, columns: Tensor, points: Tensor | None = None) -> dict[str, Tensor]:
        """(B, N, D), (B, N) -> the fields of a Kernel, each (B, D, M).

        `columns` (B, D) and any `points` (B, N) say which are real, and which only padding.
        """
        inputs = [x, y[..., None].expand_as(x)]
        if self.residuals:
            inputs.append(partial_residuals(x, y, points))
        sequences = torch.stack(inputs, 3).transpose(1, 2).flatten(0, 1)  # (B D, N, 2 or 3)
        # A CPU skips the columns that are only padding. A GPU would have to wait for their number.
        computed = columns.flatten().nonzero()[:, 0] if x.is_cpu else torch.arange(len(sequences), device=x.device)
        real = None if points is None else points.index_select(0, computed // x.shape[2])  # (S, N)
        z = self.input_projection(sequences.index_select(0, computed))
        for block in self.self_attentions1:
            z = block(z, real)

        summaries = mean_of_points(z, real)[:, 0]  # (S, H)
        z = summaries.new_zeros(len(sequences), z.shape[2]).index_copy(0, computed, summaries)
        z = z.unflatten(0, columns.shape)  # (B, D, H)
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
    def kernel(self, x: Tensor, y: Tensor) -> regression.Kernel:
        """The kernel for one data set, (N, D) and (N,). It is computed in eval mode, and the mode is then restored."""
        modes = {module: module.training for module in self.modules()}
        self.eval()
        try:
            every_column = torch.ones_like(x[:1], dtype=torch.bool)
            return regression.Kernel(**self(x[None], y[None], every_column))
        finally:
            for module, training in modes.items():
                module.training = training


def build_model(args: Namespace) -> KernelNet:
    model = KernelNet(args)
    # x is scaled down for the kernel, so at first the network would hardly notice it.
    model.input_projection.linear_layer.weight.data[:, 0] *= args.input_gain
    return model


# ----------------------------------------------------------------------------------------------------------- step

MAX_GRADIENT_NORM = 1.0


def build_optimizer(model: KernelNet, args: Namespace) -> Optimizer:
    if args.optimizer == "SGD":
        return torch.optim.SGD(model.parameters(), momentum=args.momentum, weight_decay=args.wd, fused=True)
    return torch.optim.Adam(model.parameters(), weight_decay=args.wd, fused=True)


def learning_rate(args: Namespace, step: int, per_epoch: int) -> float:
    if args.lr_schedule == "one_cycle":
        return args.lr * rates.one_cycle(step, args.max_epoch * per_epoch)
    return args.lr * rates.warm_up(step // per_epoch, args.warmup_steps)  # upstream's name says steps, but means epochs


def compute_loss(kernel: regression.Kernel, piece: dict[str, Tensor], free_scale: bool) -> Tensor:
    """(B,), a loss for each data set: the negative log marginal likelihood per point, under the predicted kernel."""
    return regression.nmll(kernel, piece["X"], piece["f"], piece["noise"], free_scale, piece.get("points"))


def train_step(
    model: KernelNet, optimizer: Optimizer, batch: list[dict[str, Tensor]], args: Namespace, hardware: Hardware
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """One update. Returns each set's loss, the gradient's norm, and figures whose means go into metrics.csv."""
    own = ranks.share(batch)  # all of it, unless torchrun has started several processes
    own_losses = torch.zeros(len(own), dtype=torch.float64, device=hardware.device)
    optimizer.zero_grad()
    for piece in regression.pieces(own, hardware.device):  # on a GPU, usually only one
        fields = hardware.forward(model, piece["X"], piece["f"], piece["columns"], piece.get("points"))
        loss = compute_loss(regression.Kernel(**fields), piece, args.free_scale)
        (loss.sum() / len(batch)).backward()
        own_losses[piece["place"]] = loss.detach().double()
    ranks.sum_gradients(model.parameters())
    grad_norm = nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM)
    optimizer.step()
    losses = ranks.joined(own_losses, len(batch))
    figures = {"train_nmll": losses.mean()}
    return losses, grad_norm, figures


# ----------------------------------------------------------------------------------------------------------- loop


def train(args: Namespace) -> None:
    with Run(args, TRAINER, __file__, snapshots.FILES) as run:
        reports = ahgp.Reports(run) if args.upstream_reports else None
        start = reports.starting_weights() if reports else run.starting_weights()
        model = run.hardware.build(partial(build_model, args), "Lower --att1_hidden_dim")
        if start:
            is_partial = args.is_resume and args.pretrain
            checkpoint.copy_weights(
                model, ahgp.pretrained(model, start["model"], args) if is_partial else start["model"]
            )
        del start  # it may be several times as large as the model
        optimizer = build_optimizer(model, args)
        data = ahgp.load(args) if args.data_path or args.generator == "upstream" else regression.load(args)

        is_constant = args.lr_schedule == "constant"
        may_change = ["refine", "seasons", "blend"]  # the run only keeps these for --fit
        if is_constant:  # one cycle depends on the run's length
            may_change.append("max_epoch")
        steps = args.max_epoch * data.per_epoch
        # If the folder holds a run, this restores its weights, optimizer, random state and run.step.
        run.begin(model, [optimizer], steps=steps, encoders={}, data=data.fingerprints, may_change=may_change)
        demo_table = Path(args.output_dir, "demo_table.csv") if args.preset == "demo" else None

        if not run.finished:
            learner: Any = torch.compile(model, dynamic=True) if args.compile else model
            for epoch in run.stretches(itertools.count(0, data.per_epoch)):  # epoch 0 has no steps
                model.train()
                for batch in run.batches(data.batch):  # it times and counts steps, saves, and stops on a signal
                    rate = learning_rate(args, run.step, data.per_epoch)
                    rates.set_rate(optimizer, rate)
                    losses, grad_norm, figures = train_step(learner, optimizer, batch, args, run.hardware)
                    run.note(**figures)
                    if reports:
                        reports.after_step(losses, epoch, batch, grad_norm, rate)
                # Upstream validates the untrained model, and then before every --valid_epoch-th epoch.
                is_due = (epoch + 1) % args.valid_epoch == 0 if epoch else is_constant
                valid = validate(run, model, data, epoch) if is_due or run.step == run.steps else None
                if reports:
                    reports.after_epoch(epoch, valid)
            if reports:
                reports.after_training(data)
            regression.close(run, data, demo_table)
        run.report("nmll", "white noise", [f"--fit {shlex.quote(str(demo_table or 'TABLE'))}"])


def validate(run: Run, model: KernelNet, data: regression.Data, epoch: int) -> dict[str, float]:
    """Keep the model if it is the best, record a row, and stop if --patience has run out. Returns the scores."""
    scores = regression.evaluate(model, data.dev, run.args.free_scale)
    run.keep_if_best(regression.headline(scores), "nmll")
    rate = learning_rate(run.args, max(0, run.step - 1), data.per_epoch)
    row = {"epoch": epoch, "lr": rate, "train_nmll": None, **run.means()}  # the untrained model has no means
    row |= {f"valid_{name}": scores[name] for name in ("nmll", "wins", "nmll_2")}
    run.record(row)
    run.end_if_stalled(run.args.patience)
    return scores


# ----------------------------------------------------------------------------------------------------- prediction


def load_network(args: Namespace, hardware: Hardware) -> tuple[KernelNet, dict[str, Any]]:
    """And the settings of its run. Flags that were not typed, such as the model's and --refine, get those values."""
    saved = serving.load_trained(args, TRAINER, __file__, train_with="--preset tuned")
    if "settings" not in saved:  # as in upstream's files
        cli.inherit(args, ahgp.settings_of(saved["model"]))
        if args.fit and not (args.refine or args.seasons or args.blend):
            log.info("this network's run has no settings for --fit; --refine 25 --seasons --blend usually does better")
    model = build_model(args)
    checkpoint.copy_weights(model, saved["model"])
    return model.to(hardware.device).eval(), saved.get("settings", {})


def load_predictor(args: Namespace, hardware: Hardware) -> regression.Fitter:
    model, _ = load_network(args, hardware)
    return regression.Fitter(model, args)


def load(path: str | Path | None = None, device: str = "cpu") -> regression.Fitter:
    """The network of a run's folder or a checkpoint, or else the included one. Its `fit` takes a table."""
    return serving.load(build_parser(), load_predictor, path or regression.NETWORK, device)


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_flags(argv)
    if args.fit:
        regression.fit_table(args, load_predictor)
    elif args.test or args.val:
        ahgp_protocol.run(args, *load_network(args, select_hardware(args)))
    else:
        train(args)


if __name__ == "__main__":
    sys.exit(main())
