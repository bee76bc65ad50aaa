"""AutoFIS: a DeepFM click model that learns which pairs of fields matter.

Stage 0 searches: each pair has a gate, which the gRDA optimizer drives to exactly 0 unless the pair is of use. Stage 1
trains a fresh model on the pairs that are left. Liu et al., KDD 2020, arXiv:2003.11235; "upstream" is PaddleRec's.

The data is a raw click log: a table with a label, numbers and categories, or libsvm lines. On your own data, a
logistic regression is fitted after the network. The predictions blend the two, and both end by learning from
the held-out rows. To get the network alone and as its curves show it, add --blend false --catch_up 0.

  python train_autofis.py                           # a demo on a generated log
  python train_autofis.py --train_data clicks.csv   # both stages; the same command resumes a stopped run
  python train_autofis.py --predict new.csv
"""

import copy
import math
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from common import cli, clicks, log, ranks, rates
from common.errors import InputError
from common.hardware import Hardware
from common.kernels.linear import LargeLinear
from common.kernels.rows import RowAdam
from common.run import Run
from common.scores import first_as_good_as_best
from common.tables import serving
from common.upstream import paddle_rec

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
    "tf32": True,
    "min_count": 0,  # this flag and the next four come from clicks.add_flags
    "usual_share": "auto",
    "peaks_apart": True,
    "blend": True,
    "catch_up": 1,
}
PRESETS: dict[str, dict[str, Any]] = {
    "demo": TUNED,
    "tuned": TUNED,
    "upstream": {"valid_fraction": 0.0, "output_dir": "output_model_autofis", "stage": "0", "seed": 12345},
    "paper": {"seed": 12345, "shuffle": False, "dense_adam": True},  # the other defaults are for the full Criteo log
}
LEAST_VALUES = {"train_batch_size": 2, "pair_eps": 1e-30, "gate_rate": 1e-30}
OPEN_THRESHOLD = 0.5
MAX_FIELDS = 1_000


def build_parser() -> paddle_rec.Parser:
    parser = paddle_rec.Parser(TRAINER, __doc__, PRESETS)
    add = parser.group("the search for pairs")
    add(
        "--threshold",
        type=cli.factor,
        default=0.0,
        help="gRDA's threshold at the end of the search. A higher one keeps fewer pairs. With 0, --grad_c sets it.",
    )
    add("--grad_c", type=cli.factor, default=0.0005, help="The c in the threshold at step t, c rate^(0.5+mu) t^mu.")
    add("--grad_mu", type=cli.fraction, default=0.8, help="This is mu in that threshold.")
    add("--gate_rate", type=cli.factor, default=1.0, help="The learning rate of the gates.")
    add("--gate_noise", type=cli.factor, default=0.1, help="gRDA's sums start at random within this of 0.")
    add("--validate_pairs", **cli.OFF, help="Of the open gates, keep only as many as validation finds useful.")

    add = parser.group("model", affects="model")  # so --predict refuses a value other than the trained one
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
    add("--dense_adam", **cli.OFF, help="Move all table rows at every step, as upstream does, not only the batch's.")
    add("--shuffle", **cli.ON, help="Take the rows in random order.")
    add("--validations", type=cli.count, default=0, help="Validate N times in a stage. 0 means after each epoch.")

    clicks.add_flags(parser)
    return parser


def parse_flags(argv: Sequence[str] | None) -> Namespace:
    args = build_parser().resolve(argv)
    if "grad_c" in args.typed and "threshold" not in args.typed:
        args.threshold = 0.0
    if args.typed.keys() & {"grad_c", "threshold"} and "validate_pairs" not in args.typed:
        args.validate_pairs = False
    for name, least in LEAST_VALUES.items():
        if name in args.typed and getattr(args, name) < least:
            raise InputError(f"{args.typed[name]} must be at least {least}")
    return args


def size_to_data(args: Namespace, data: clicks.Data) -> None:
    """Settle the flags that a preset leaves at `auto`. Nothing changes one after this.

    A small log gets many passes, and a large one a single pass.
    """
    rows = len(data.train)
    cli.settle(args, usual_share=0.5 if args.stack else 0.9)  # a stacked network has the partner in it
    largest_batch = 256 if rows < 2_000_000 else 2000
    cli.settle(args, train_batch_size=int(np.clip(rows // 64, 32, largest_batch)))
    cli.settle(args, epochs=int(np.clip(round(1_000_000 / rows), 1, 10)))
    # The threshold must outgrow the gates' start of 0.6, and then what a useless pair adds up over the run: a mean
    # gradient of the order of 1 / sqrt(rows) at every step.
    steps = args.epochs * rows / args.train_batch_size
    drift = 0.2 * args.gate_rate * steps / math.sqrt(rows)
    # If validation has the last word, the gates need only be thinned out.
    cli.settle(args, threshold=OPEN_THRESHOLD if args.validate_pairs else round(1 + drift, 3))


def count_fields(encoder: clicks.Encoder) -> int:
    """In upstream's files of ids, all fields share one range of table rows."""
    return len(encoder["sizes"]) if encoder["schema"] else encoder["fields"]


def check_data(data: clicks.Data) -> None:
    schema = data.encoder["schema"]
    if schema and schema["segments"]:
        remedy = "Set --libsvm fields if the entries are field:index:value, or else use train_ads_mlp.py"
        raise InputError(f"AutoFIS needs fields with one value each, but these lines are a bag of entries. {remedy}")
    if not data.encoder["sizes"]:
        raise InputError("AutoFIS takes numbers only in buckets: set --buckets above 0")
    if len(data.train) < 2:
        raise InputError("batch norm needs at least two training rows")
    fields = count_fields(data.encoder)
    if fields > MAX_FIELDS:
        problem = f"{fields:,} fields make {math.comb(fields, 2):,} pairs, and the limit is {MAX_FIELDS:,} fields"
        raise InputError(f"{problem}. Leave columns out with --ignore, or use train_ads_mlp.py")


# ---------------------------------------------------------------------------------------------------------- model
# B rows in a batch, F fields, K the width of an embedding, P pairs of fields.

Batch = Mapping[str, Tensor]
TABLES = ["w_embeddings.weight", "v_embeddings.weight"]
# Factors on the pairs of a stacked model. Strong pairs mostly fit noise. But if the search has beaten the partner they
# have something to learn, and --l2 would hold weak ones at 0.
STACKED_PAIRS = 0.2
LEADING_PAIRS = 4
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


def empty_table(rows: int, width: int, sparse: bool) -> nn.Embedding:
    """Without the random draws of nn.Embedding's own start, which are slow for a million rows."""
    return nn.Embedding.from_pretrained(torch.empty(rows, width), freeze=False, sparse=sparse)


class AutoFIS(nn.Module):
    """Upstream's network, with its parameter names. `comb_mask` says which of the pairs (0, 1), (0, 2), ... it has.

    With `stacked_inputs`, the hidden layers read that many numbers and hints, and not the embeddings.
    With `sparse`, the tables' gradients hold only a batch's rows. That is quicker, but Adam refuses such.
    """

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
        stacked_inputs: int = 0,
        pair_factor: float = 1,
        sparse: bool = False,
    ) -> None:
        super().__init__()
        self.w_embeddings = empty_table(input_size, 1, sparse)
        self.v_embeddings = empty_table(input_size, embedding_size, sparse)
        self.stacked = bool(stacked_inputs)
        self.pair_factor = pair_factor
        widths = [stacked_inputs or fields * embedding_size, *[width] * depth, 1] if depth else []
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

    def forward(self, batch: Batch | Tensor) -> Tensor:
        """A batch, or just its (B, F) ids -> (B,) logits."""
        batch = {"ids": batch} if isinstance(batch, Tensor) else batch
        ids = batch["ids"]
        weights = self.w_embeddings(ids)[..., 0]  # (B, F)
        embedded = self.v_embeddings(ids)  # (B, F, K)
        logits = weights.sum(1)
        if len(self.pairs):
            every_pair = (embedded @ embedded.mT).flatten(1)  # (B, F * F)
            products = every_pair.gather(1, self.pairs.expand(len(ids), -1))  # (B, P)
            logits = logits + self.bn2(products) @ self.mask[0] * self.pair_factor
        if self.bias is not None:
            return logits + self.bias
        h = torch.cat([batch["dense"], batch["hints"]], 1) if self.stacked else embedded.flatten(1)
        activation = F.silu if self.stacked else F.relu_  # a smooth one keeps closer to the partner's logit
        *hidden, output = self.linear
        for linear, norm in zip(hidden, self.bn, strict=True):
            h = activation(norm(linear(h)))
        return logits + output(h)[:, 0]

    def importance(self) -> Tensor:
        """(P,) the deviation that each pair adds to the logit. A gate alone misleads: a scale can make up for it."""
        return self.mask[0].abs() * self.bn2.spread()


class Stage(clicks.Encoder):
    """The data's encoder, and what sets the model of one stage apart. A checkpoint holds it as its encoders."""

    stage: int  # 0 searches, and 1 retrains
    comb_mask: list[int] | None  # which of the pairs the model has. None means all
    pair_factor: float  # under --stack
    first_step: int  # the run's step at which the stage began


def build_model(args: Namespace, encoder: Stage, sparse: bool = False) -> AutoFIS:
    fields = count_fields(encoder)
    is_stacked = "partner" in encoder and encoder["stage"]  # beside its crosses, a search would find no pair of use
    return AutoFIS(
        fields,
        sum(encoder["sizes"]),
        args.embedding_size,
        args.width,
        args.depth,
        comb_mask=encoder["comb_mask"],
        hidden_norm=args.hidden_norm,
        pair_scale=args.pair_scale,
        pair_eps=args.pair_eps,
        stacked_inputs=len(encoder["mean"]) + 2 * fields + 1 if is_stacked else 0,
        pair_factor=encoder["pair_factor"] if is_stacked else 1,
        sparse=sparse,
    )


def unlike_layers(before: Stage, encoder: Stage) -> tuple[str, ...]:
    """Under --stack, the hidden layers of the two stages have other inputs, so one cannot start from the other's."""
    return ("linear.",) if "partner" in encoder and before["stage"] != encoder["stage"] else ()


def start_from(start: Mapping[str, Any], model: AutoFIS, encoder: Stage, data: clicks.Data) -> None:
    """A search may start from a finished model's tables and layers, but then has all pairs open."""
    before = start.get("encoders", encoder)
    if encoder["stage"] and before["comb_mask"] != encoder["comb_mask"]:
        raise InputError("the starting weights are of stage 0 or of other pairs, which stage 1 cannot take")
    leave = PAIR_WEIGHTS if before["stage"] > encoder["stage"] else ()
    data.copy_weights(model, start, TABLES, leave + unlike_layers(before, encoder))


def retrain_from(start: Mapping[str, Any], model: AutoFIS, encoder: Stage, data: clicks.Data) -> None:
    """After a search, the model that is kept starts from the same weights. A pair that they lack starts afresh."""
    data.copy_weights(model, start, TABLES, PAIR_WEIGHTS + unlike_layers(start["encoders"], encoder))
    comb_mask = encoder["comb_mask"] or []
    pairs = np.flatnonzero(comb_mask)
    old_pairs = np.flatnonzero(start["encoders"]["comb_mask"] or [1] * len(comb_mask))
    _, places, old_places = np.intersect1d(pairs, old_pairs, return_indices=True)
    for name, tensor in model.state_dict().items():
        if name.startswith(PAIR_WEIGHTS) and name in start["model"]:
            tensor[..., places] = start["model"][name][..., old_places].to(tensor)


# ----------------------------------------------------------------------------------------------------------- step


class GRDA(Optimizer):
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


def build_optimizers(model: AutoFIS, args: Namespace, layer_decay: float, search_steps: int) -> list[Optimizer]:
    """Adam for the layers and for the tables, and in a search gRDA for the gates."""
    others = dict(model.named_parameters())
    tables = [others.pop(name) for name in TABLES]
    gates = others.pop("mask")
    decaying = [others.pop(f"linear.{k}.weight") for k in range(len(model.linear))]
    if not search_steps:  # the gates are ordinary weights now
        decaying.append(gates)
    groups: list[dict[str, Any]] = [{"params": decaying, "weight_decay": layer_decay}, {"params": [*others.values()]}]
    table_adam = torch.optim.Adam if args.dense_adam else RowAdam
    adams: list[Optimizer] = [torch.optim.Adam(groups, fused=True), table_adam(tables, fused=True)]
    if not search_steps:
        return adams
    # The threshold must outgrow the starting gates however short the run, so --threshold gives it for the end.
    c = args.threshold / (args.gate_rate ** (0.5 + args.grad_mu) * search_steps**args.grad_mu)
    return [*adams, GRDA([gates], args.gate_rate, c or args.grad_c, args.grad_mu, args.gate_noise)]


def learning_rate(args: Namespace, step: int, steps: int) -> float:
    """Upstream decays five times an epoch, which stalls a run of several. Here the five are spread over the stage."""
    return args.learning_rate * args.gamma ** ((step + 1) // max(1, steps // 5))


def compute_loss(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Summed over the rows. All three are (B,)."""
    return F.binary_cross_entropy_with_logits(logits, labels, weights, reduction="sum")


def train_step(
    model: AutoFIS,
    optimizers: Sequence[Optimizer],
    batch: Batch,
    args: Namespace,
    hardware: Hardware,
    penalty: clicks.Penalty,
    rate: float,
) -> tuple[Tensor, dict[str, Tensor]]:
    """One update. Returns the batch's logits from before it, and figures whose means go into metrics.csv."""
    rows = len(batch["label"])
    own = ranks.share(batch)  # all of it, unless torchrun has started several processes
    logits = hardware.forward(model, own).float()
    loss = compute_loss(logits, own["label"], own["weight"]) / rows
    model.zero_grad()
    loss.backward()
    ranks.sum_gradients(model.parameters())
    ranks.copy_buffers(model)
    if args.l2:
        penalty.add_to_table(model, "w_embeddings.weight", batch["ids"], linear_columns=1)
        penalty.add_to_table(model, "v_embeddings.weight", batch["ids"], linear_columns=0)
    for optimizer in optimizers:
        if not isinstance(optimizer, GRDA):
            rates.set_rate(optimizer, rate)
        optimizer.step()
    figures = {"loss": ranks.total(loss)}
    return ranks.joined(logits, rows), figures


# ----------------------------------------------------------------------------------------------------------- loop

OWN_FILES = ["comb_mask.npy", "pairs.csv", "fields.csv", "stage0", "stage1"]


@dataclass
class Learner:
    """All that one stage trains with."""

    stage: Stage
    model: AutoFIS
    optimizers: list[Optimizer]  # in a search, the last is gRDA
    penalty: clicks.Penalty
    order: clicks.Order
    steps: int


def set_up(run: Run, data: clicks.Data, stage: Stage, order: clicks.Order) -> Learner:
    args = run.args
    hardware = run.hardware
    fields = count_fields(stage)
    values_per_row = fields**2 + 2 * args.depth * args.width
    batch_bytes = 4 * 4 * args.train_batch_size * values_per_row  # four copies, in float32
    remedy = "Lower --embedding_size, --width or --train_batch_size, or raise --min_count"
    model = hardware.build(partial(build_model, args, stage, sparse=not args.dense_adam), remedy, batch_bytes)
    if args.l2:  # start at the click rate, or the penalised weights would have to carry it
        bias = model.linear[-1].get_parameter("bias") if model.bias is None else model.bias
        bias.data += data.prior_logit()
    log.info(f"stage {stage['stage']}: {fields} fields, {len(model.pairs)} pairs")
    steps = args.epochs * order.per_pass
    penalty = clicks.Penalty(args.l2, data, args.train_batch_size, hardware.device, run.state["origins"])
    optimizers = build_optimizers(model, args, penalty.layer_decay, 0 if stage["stage"] else steps)
    return Learner(stage, model, optimizers, penalty, order, steps)


def train(args: Namespace) -> None:
    with Run(args, TRAINER, __file__, OWN_FILES) as run:
        start = run.starting_weights()
        data = paddle_rec.load(args, run) if args.train_data_dir else clicks.load(args, run)
        check_data(data)
        size_to_data(args, data)
        if args.stack:
            data = clicks.stacked(data, run)
        order = data.order(args.train_batch_size, args.seed, args.shuffle, smallest=2)
        given_pairs = paddle_rec.given_pairs(run, data.encoder) if args.stage == "1" else None

        stage = first_stage(run, data, given_pairs, order.per_pass)
        run.state.setdefault("origins", data.origins(start, TABLES))
        learner = set_up(run, data, stage, order)
        if start:
            start_from(start, learner.model, stage, data)
        if start and args.stage == "both":  # kept in the checkpoint, since the file may be gone when stage 1 begins
            run.state["source"] = {"model": start["model"], "encoders": start.get("encoders", stage)}
        retraining_ahead = stage["stage"] == 0 and args.stage != "0"
        last_step = stage["first_step"] + (2 if retraining_ahead else 1) * learner.steps
        # If the folder holds a run, this restores its weights, optimizer, random state and run.step.
        run.begin(learner.model, learner.optimizers, steps=last_step, encoders=stage, data=data.fingerprints)

        if not run.finished:
            if stage["stage"] == 0:
                train_stage(run, learner, data)
                kept = given_pairs or choose_pairs(run, learner, data)
                if retraining_ahead:
                    learner = begin_retraining(run, learner, data, kept)
            is_retrained = learner.stage["stage"] == 1
            if is_retrained:
                train_stage(run, learner, data)
            clicks.close(run, data, partial(fine_tune, run, learner, data) if is_retrained else None)
        run.report("logloss", baseline_name="constant")


def first_stage(run: Run, data: clicks.Data, given_pairs: list[int] | None, per_pass: int) -> Stage:
    """The stage that a resumed run was in, or else the one that the flags ask for."""
    args = run.args
    if run.resuming:
        earlier = run.earlier_encoders
        own = {name: earlier[name] for name in ("stage", "comb_mask", "pair_factor", "first_step")}
    else:
        skipped_epochs = min(args.last_epoch + 1, args.epochs - 1)
        own = {"stage": int(args.stage == "1"), "comb_mask": given_pairs, "pair_factor": STACKED_PAIRS}
        own["first_step"] = -skipped_epochs * per_pass
    return cast(Stage, {**data.encoder, **own})


def train_stage(run: Run, learner: Learner, data: clicks.Data) -> None:
    args = run.args
    model = learner.model
    first = learner.stage["first_step"]
    tally = clicks.Tally(run.state.setdefault("tally", {}))
    reports = paddle_rec.Reports(run, tally, learner.order.per_pass) if args.upstream_reports else None
    period = math.ceil(learner.steps / args.validations) if args.validations else learner.order.per_pass
    ends = chain(range(first + period, first + learner.steps, period), [first + learner.steps])
    for _ in run.stretches(end for end in ends if end > 0):  # a stretch counts as done only after its validation
        model.train()
        for rows in run.batches(lambda step: learner.order(step - first)):  # it also saves, and stops on a signal
            began = time.perf_counter()
            batch = data.train.batch(rows, run.hardware.device)
            read = time.perf_counter()
            rate = learning_rate(args, run.step - first, learner.steps)
            logits, figures = train_step(model, learner.optimizers, batch, args, run.hardware, learner.penalty, rate)
            tally.add(logits, batch)
            run.note(len(rows), **figures)
            if reports:
                reports.after_step({"lr": rate, **figures}, run.step - first, len(rows), began, read)
        validate(run, learner, data, tally)


def validate(run: Run, learner: Learner, data: clicks.Data, tally: clicks.Tally) -> None:
    """Keep the model if it is the best, and record a row."""
    valid = clicks.evaluate(learner.model, data.valid, batch_size=run.args.infer_batch_size)
    run.keep_if_best(valid if data.can_choose else {}, "logloss")

    last_step = run.step - learner.stage["first_step"] - 1
    row: dict[str, Any] = {"stage": learner.stage["stage"], "epoch": last_step // learner.order.per_pass}
    row["lr"] = learning_rate(run.args, last_step, learner.steps)
    trained = tally.scores()
    for name in ("logloss", "auc"):
        row |= {f"train_{name}": trained[name], f"valid_{name}": valid.get(name)}
    row["pairs"] = int(learner.model.mask.count_nonzero())
    run.record(row | run.means())
    tally.reset()


def choose_pairs(run: Run, search: Learner, data: clicks.Data) -> list[int]:
    """A 1 for each pair that is kept: those whose gates are open, or under --validate_pairs the best of those."""
    validates = run.args.validate_pairs
    model = search.model
    evidence = search.optimizers[-1].state[model.mask]["accumulator"][0]
    found = {"importance": model.importance(), "gate": model.mask[0], "evidence": evidence.abs()}
    columns = {name: values.detach().cpu().numpy() for name, values in found.items()}
    # Where fields overlap, which of their pairs a search leans on is partly chance. No seed affects the gains.
    gains = clicks.pair_gains(data.train) if validates else None
    merits = columns["importance"] if gains is None else gains
    ranking = np.lexsort((-columns["evidence"], -merits))
    kept = (columns["gate"] != 0).astype(np.int64)
    if validates and data.valid:
        kept = fewest_that_validate(model, ranking[kept[ranking] == 1], data.valid)

    if gains is not None:
        columns["gain"] = gains.round(2)
    clicks.write_pairs(run.workspace(), data.encoder, {"kept": kept, **columns}, ranking)
    log.info(f"the search kept {kept.sum()} of {len(kept)} pairs")
    if not kept.any():
        log.warn("the search kept none of the pairs; pairs.csv shows which came closest")
    elif kept.all() and not validates:
        log.warn("the search kept all of the pairs; raise --threshold to close some")
    return kept.tolist()


def fewest_that_validate(model: AutoFIS, candidates: np.ndarray, valid: clicks.Rows) -> np.ndarray:
    """A mask with the first 1, 2, 4 or more of the candidates: the fewest within a standard error of the best."""
    counts = 2 ** np.arange(len(candidates).bit_length() + 1)
    masks = [np.bincount(candidates[:count], minlength=len(model.pairs)) for count in counts]
    losses = []
    for mask in masks:
        trial = copy.deepcopy(model)
        trial.mask.data *= torch.from_numpy(mask).to(model.mask)
        losses.append(clicks.row_losses(trial, valid))
    return masks[first_as_good_as_best(np.array(losses))]


def begin_retraining(run: Run, search: Learner, data: clicks.Data, kept: list[int]) -> Learner:
    """A fresh model with the kept pairs. Nothing here can be interrupted, so no checkpoint mixes the stages."""
    search_leads = run.best["valid"].get("logloss", math.inf) < data.partner_loss
    pair_factor = LEADING_PAIRS if search_leads else STACKED_PAIRS
    stage = search.stage | {"stage": 1, "comb_mask": kept, "pair_factor": pair_factor, "first_step": run.step}
    torch.manual_seed(run.args.seed + 1)  # the same model on every rank
    learner = set_up(run, data, stage, search.order)
    if "source" in run.state:
        retrain_from(run.state.pop("source"), learner.model, stage, data)
    run.switch_to(learner.model, learner.optimizers, stage)
    return learner


def fine_tune(run: Run, learner: Learner, data: clicks.Data, best: AutoFIS) -> None:
    """Train the best model on the latest rows too. The learning rate falls from the best step's to 0.

    If the click rate has drifted there is much to learn, so it starts from an early step's higher rate.
    """
    args = run.args
    optimizers = build_optimizers(best, args, learner.penalty.layer_decay, 0)
    for own, trained in zip(optimizers, learner.optimizers, strict=True):
        own.load_state_dict(copy.deepcopy(trained.state_dict()))
    step = learner.steps // 5 if data.drifts else run.best["step"] - learner.stage["first_step"]
    rate = learning_rate(args, step, learner.steps)
    for left, batch in data.latest_batches(args.catch_up, args.train_batch_size, args.seed, run.hardware.device):
        train_step(best, optimizers, batch, args, run.hardware, learner.penalty, left * rate)


# ----------------------------------------------------------------------------------------------------- prediction


def load_predictor(args: Namespace, hardware: Hardware) -> serving.Model:
    model, saved = serving.load_network(args, hardware, TRAINER, __file__, build_model)
    log.info(f"stage {saved['encoders']['stage']}")
    has_raw_log = saved["encoders"]["schema"]
    return clicks.predictor(model, saved, read=None if has_raw_log else paddle_rec.reader(saved["encoders"]))


def load(path: str | Path, device: str = "cpu") -> serving.Model:
    """The trained model of a run's folder or a checkpoint."""
    return serving.load(build_parser(), load_predictor, path, device)


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_flags(argv)
    if args.infer:
        paddle_rec.infer(args, TRAINER, __file__, build_model)
    else:
        serving.train_or_predict(args, train, load_predictor)


if __name__ == "__main__":
    sys.exit(main())
