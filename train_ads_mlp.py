"""Click prediction with a multilayer perceptron: plain, low rank or pruned, on numbers and embedded categories.

"Upstream" is Facebook's Caffe2 ads trainer, of which only the driver and the layers are public. The scores are those
of He et al. 2014, Practical Lessons from Predicting Clicks on Ads at Facebook.

The data is a raw click log: a table with a label, numbers and categories, or libsvm lines. On your own data, a
logistic regression is fitted after the network. The predictions blend the two, and both end by learning from
the held-out rows. To get the network alone and as its curves show it, add --blend false --catch_up 0.

  python train_ads_mlp.py                           # a demo on a generated log
  python train_ads_mlp.py --train_data clicks.csv   # the same command resumes a stopped run
  python train_ads_mlp.py --predict new.csv

Every flag also works with one dash, as upstream writes them.
"""

import copy
import math
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from common import checkpoint, cli, clicks, log, ranks, rates
from common.errors import InputError
from common.hardware import Hardware
from common.kernels.compressed import Compressed
from common.kernels.linear import linear
from common.kernels.rows import RowAdagrad
from common.run import Run
from common.tables import serving
from common.upstream import ads_trainer
from common.upstream.ads_reports import Reports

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
    "model_type": "auto",  # size_to_data settles each "auto"
    "hidden": [128, 64],
    "sparse_dim": 8,
    "wide": True,
    "batchSize": "auto",
    "epochSize": "auto",
    "maxEpoch": "auto",
    "shuffle": True,
    "optimizer": "auto",
    "rateOfLearning": "auto",
    "learnRateDecay": "auto",
    "learnRatePower": 1.0,
    "l2": "auto",
    "negDownsampleRate": 1.0,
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
    "upstream": {"valid_fraction": 0.0},
    "paper": {},  # upstream published no other settings than its defaults
}


def build_parser() -> ads_trainer.Parser:
    parser = ads_trainer.Parser(TRAINER, __doc__, PRESETS)
    add = parser.group("model", affects="model")  # so --predict refuses a value other than the trained one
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

    add = parser.group("training")
    add("--batchSize", type=cli.positive, default=100, help="The number of rows in a step, over all devices.")
    add("--epochSize", type=cli.positive, default=1_000_000, help="The rows in an epoch, which need not be one pass.")
    add("--maxEpoch", type=cli.positive, help="The number of epochs. With none, the run is one pass over the data.")
    add("--shuffle", **cli.OFF, help="Take the rows in random order.")
    add("--optimizer", choices=["sgd", "adagrad", "adamw"], default="sgd", help="The optimizer.")
    add("--rateOfLearning", type=cli.factor, default=0.02, help="The rate at step t is r (1 + d t)^-p. This is r.")
    add("--learnRateDecay", type=cli.factor, default=1e-6, help="This is d in that learning rate.")
    add("--learnRatePower", type=cli.factor, default=0.5, help="This is p in that learning rate.")
    add("--l2", type=cli.factor, default=0.0, help="The strength of the L2 penalty, against the summed loss.")

    clicks.add_flags(parser)
    return parser


def size_to_data(args: Namespace, data: clicks.Data) -> None:
    """Settle the flags that a preset leaves at `auto`. Nothing changes one after this.

    A small log gets many passes, and a large one two.
    """
    rows = len(data.train)
    largest_batch = 256 if rows < 2_000_000 else 1024
    if args.stack:  # the network then has the partner in it
        cli.settle(args, model_type="mlp", optimizer="adamw", rateOfLearning=0.01, l2=0.0, usual_share=0.5)
    cli.settle(args, model_type="sparse_mlp", optimizer="adagrad", rateOfLearning=0.06, l2=16.0, usual_share=0.9)
    cli.settle(args, batchSize=int(np.clip(rows // 64, 32, largest_batch)))
    passes = np.clip(2_000_000 / rows, 2, 20 if args.optimizer == "adamw" else 30)
    steps = math.ceil(passes * rows / args.batchSize)
    epochs = 20
    epoch_size = args.batchSize * math.ceil(steps / epochs)
    cli.settle(args, epochSize=epoch_size, maxEpoch=epochs, learnRateDecay=round(10 / steps, 9))

    has_categories = data.encoder["schema"]["segments"] or (data.encoder["values"] and not args.stack)
    if has_categories and "sparse" not in args.model_type:
        log.warn(f"{args.model_type} reads only the numeric columns; the sparse types read the categories too")


# ---------------------------------------------------------------------------------------------------------- model
# B rows in a batch, D numeric columns, F fields with one id each, K the width of an embedding.

Batch = Mapping[str, Tensor]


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
        return linear(x, self.w, self.b)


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
        self.register_buffer("ag_dw", torch.zeros(outputs, inputs))  # summed gradients, for upstream's rule
        self.register_buffer("count", torch.tensor(0))  # of its steps

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.w * self.mask, self.b)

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
        if self.w.requires_grad and self.density() > density:
            self.prune(self.w.detach().abs(), math.inf, density)


class Segment(nn.Module):
    """Embeds a bag of keys per row, as the sum of their values times their table rows."""

    def __init__(self, size: int, width: int, sparse: bool = False) -> None:
        super().__init__()
        self.sparse = sparse
        self.table = nn.Parameter(torch.empty(size, width).uniform_(-0.05, 0.05))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, keys: Tensor, values: Tensor) -> Tensor:
        """(B, longest bag) each, filled up with value 0 -> (B, K)."""
        starts = None
        if keys.is_cpu:  # leave out the filling. A GPU would have to wait for the number of keys that are left
            present = values != 0
            sizes = present.sum(1)
            starts = sizes.cumsum(0) - sizes
            keys = keys[present]
            values = values[present]
        sums = F.embedding_bag(keys, self.table, starts, mode="sum", sparse=self.sparse, per_sample_weights=values)
        return sums + self.bias


class AdsMLP(nn.Module):
    """`fields` are the numbers of table rows of the categorical fields, and `segments` those of the hashed bags.

    `hints` is the number of further inputs, from the partner.
    With `sparse`, the tables' gradients hold only a batch's rows. That is quicker, but Adam refuses such.
    """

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
        hints: int = 0,
        sparse: bool = False,
    ) -> None:
        super().__init__()
        self.hints = hints
        self.activation = F.silu if hints else F.relu_  # a smooth one keeps closer to the partner's logit
        self.wide = wide and bool(fields)
        layer_kinds: dict[str, Any] = {"plain": Plain, "pruned": Pruned, "low rank": partial(LowRank, rank=rank)}
        widths = [dense + hints + (len(fields) + len(segments)) * sparse_dim, *hidden]
        self.fc = nn.ModuleList(layer_kinds[kind](inputs, outputs) for inputs, outputs in pairwise(widths))
        self.fc.append(Plain(widths[-1], 2))
        self.seg = nn.ModuleList(Segment(size, sparse_dim, sparse) for size in segments)
        self.fields = None
        if fields:  # the wide weight is the table's last column, so that one look-up and one update serve both
            self.fields = nn.Embedding(sum(fields), sparse_dim + self.wide, sparse=sparse)
            nn.init.normal_(self.fields.weight, std=0.01)

    def forward(self, batch: Batch) -> Tensor:
        """(B,) logits. Every tensor of the batch has a row per example, so DataParallel can split it."""
        inputs = [batch["dense"]]
        if self.hints:
            inputs.append(batch["hints"])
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
            x = self.activation(layer(x))
        logits = output(x).diff()[:, 0]  # softmax(z)[1] = sigmoid(z1 - z0)
        return logits + wide_logits if self.wide else logits

    def pruned_layers(self) -> list[Pruned]:
        return [layer for layer in self.fc if isinstance(layer, Pruned)]


def build_model(args: Namespace, encoder: clicks.Encoder, sparse: bool = False) -> AdsMLP:
    schema = encoder["schema"]
    fields = encoder["sizes"]
    segments = [max(mod + offset for _, mod, offset in inputs) for inputs in schema["segments"]]
    hints = 2 * len(fields) + 1 if "partner" in encoder else 0
    if "sparse" not in args.model_type:
        fields = segments = []
    if not (schema["numeric"] or fields or segments or hints):
        raise InputError(f"{args.model_type} has no input here: name numeric columns, or use sparse_mlp")
    return AdsMLP(
        len(schema["numeric"]),
        args.hidden,
        "pruned" if args.prune_to else MODEL_TYPES[args.model_type],
        fields=fields,
        segments=segments,
        sparse_dim=args.sparse_dim,
        rank=args.rank,
        wide=args.wide,
        hints=hints,
        sparse=sparse,
    )


def compress(model: AdsMLP, only_where_faster: bool = False) -> AdsMLP:
    """A copy with its pruned layers in CSR form. That form wins when it spares each input many multiplications."""
    result = copy.deepcopy(model)
    for k, layer in enumerate(result.fc):
        if isinstance(layer, Pruned):
            is_faster = layer.density() <= 0.15 and len(layer.b) >= 128
            if is_faster or not only_where_faster:
                result.fc[k] = Compressed(layer.w * layer.mask, layer.b)
    return result


# ----------------------------------------------------------------------------------------------------------- step

PRUNING_START = 0.1  # --prune_to takes effect over this part of the run, and the rest recovers from it
PRUNING_END = 0.6
ADAMW_DECAY = 0.5
PRUNINGS = 200  # over the whole run
PENALTY_RAMP = 4  # passes. At full strength from the start, --l2 shrinks the embeddings to 0 before they can learn


def build_optimizer(model: AdsMLP, args: Namespace) -> Optimizer:
    if args.optimizer == "adagrad":
        return RowAdagrad(model.parameters(), initial_accumulator_value=1e-7)
    if args.optimizer == "adamw":
        return torch.optim.AdamW(model.parameters(), weight_decay=ADAMW_DECAY, fused=True)
    return torch.optim.SGD(model.parameters())


def learning_rate(args: Namespace, step: int) -> float:
    return args.rateOfLearning * rates.power_decay(step, args.learnRateDecay, args.learnRatePower)


def scheduled_density(args: Namespace, step: int, steps: int) -> float:
    """What to prune to at this step: the cubic schedule of Zhu and Gupta 2017, which is fast while much is spare."""
    period = args.numThreads * max(1, steps // (PRUNINGS * args.numThreads))  # so only one hogwild worker prunes
    if step % period or not args.prune_to:
        return 1
    done = np.clip((step / steps - PRUNING_START) / (PRUNING_END - PRUNING_START), 0, 1)
    return args.prune_to + (1 - args.prune_to) * (1 - float(done)) ** 3


def compute_loss(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Summed over the rows. All three are (B,)."""
    return F.binary_cross_entropy_with_logits(logits, labels, weights, reduction="sum")


def train_step(
    model: AdsMLP,
    optimizer: Optimizer,
    batch: Batch,
    args: Namespace,
    hardware: Hardware,
    penalty: clicks.Penalty,
    step: int,
    density: float = 1,
) -> tuple[Tensor, dict[str, Tensor]]:
    """One update. Returns the batch's logits from before it, and figures whose means go into metrics.csv."""
    rows = len(batch["label"])
    own = ranks.share(batch)  # all of it, unless torchrun has started several processes
    logits = hardware.forward(model, own).float()
    loss = compute_loss(logits, own["label"], own["weight"]) / rows
    optimizer.zero_grad()
    loss.backward()
    ranks.sum_gradients(model.parameters())
    if args.l2:
        ramp = min(1, step / (PENALTY_RAMP * penalty.steps_per_pass))
        if penalty.origins:  # a warm start must be held from its first step, or it forgets
            ramp = 1
        penalty.add_to_layers(model.fc, ramp)  # a layer outside these two gets no penalty
        if model.fields:
            penalty.add_to_table(model, "fields.weight", batch["ids"], model.wide, ramp)
    for layer in model.pruned_layers() if density < 1 else []:
        layer.prune_by_magnitude(density)
    optimizer.step()
    figures = {"loss": ranks.total(loss)}
    return ranks.joined(logits, rows), figures


# ----------------------------------------------------------------------------------------------------------- loop

OWN_FILES = ["net.dot", "sparse.pt", "fields.csv"]
LOGGED = ["logloss", "auc", "ne", "calibration"]  # of the scores that `clicks.evaluate` gives


def train(args: Namespace) -> None:
    with Run(args, TRAINER, __file__, OWN_FILES, write=bool(args.output_dir)) as run:
        hardware = run.hardware
        start = run.starting_weights()
        data = ads_trainer.load(args, run) if args.loaderConfig or args.benchmark else clicks.load(args, run)
        size_to_data(args, data)
        if args.stack:
            data = clicks.stacked(data, run)
        make_model = partial(build_model, args, data.encoder, sparse=args.optimizer != "adamw")
        model = hardware.build(make_model, "Lower --hidden, --sparse_dim or mod")
        if args.wide:  # start at the click rate, or the wide weights would all have to carry it
            model.fc[-1].get_parameter("b").data[1] += data.prior_logit()
        if start:
            data.copy_weights(model, start, ["fields.weight"])
        optimizer = build_optimizer(model, args)
        origins = run.state.setdefault("origins", data.origins(start, ["fields.weight"]))
        penalty = clicks.Penalty(args.l2, data, args.batchSize, hardware.device, origins)
        reports = Reports(run, model, optimizer, data) if args.upstream_reports else None

        order = data.order(args.batchSize, args.seed, args.shuffle)
        per_epoch = max(1, args.epochSize // args.batchSize)
        is_one_pass = not (args.maxEpoch or args.benchmark)
        steps = order.per_pass if is_one_pass else per_epoch * (args.maxEpoch or 1)
        may_change = [] if args.prune_to else ["maxEpoch"]  # the schedule of pruning depends on the run's length
        # If the folder holds a run, this restores its weights, optimizer, random state and run.step.
        run.begin(model, [optimizer], steps=steps, encoders=data.encoder, data=data.fingerprints, may_change=may_change)
        tally = clicks.Tally(run.state.setdefault("tally", {}), args.negDownsampleRate, args.last_n_stats)

        def learn(step: int) -> tuple[dict[str, Tensor], Tensor, dict[str, Tensor]]:
            batch = data.train.batch(order(step), hardware.device)
            rates.set_rate(optimizer, learning_rate(args, step + 1))
            density = scheduled_density(args, step, steps)
            logits, figures = train_step(model, optimizer, batch, args, hardware, penalty, step, density)
            if "prune" in args.model_type and not args.prune_to:
                ads_trainer.prune_by_gradient(model, args, step)
            return batch, logits, figures

        def fine_tune(best: AdsMLP) -> None:
            """Train the best model on the latest rows too. The learning rate falls from the best step's to 0.

            If the click rate has drifted there is much to learn, so it starts from an early step's higher rate.
            """
            own_optimizer = build_optimizer(best, args)
            own_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            step = steps // 5 if data.drifts else run.best["step"]
            for left, batch in data.latest_batches(args.catch_up, args.batchSize, args.seed, hardware.device):
                rates.set_rate(own_optimizer, left * learning_rate(args, step))
                train_step(best, own_optimizer, batch, args, hardware, penalty, step)

        if not run.finished:
            with clicks.start_workers(learn, args.numThreads, model, optimizer) as hogwild:
                for epoch in run.epochs(per_epoch):  # an epoch counts as done only after its validation
                    model.train()
                    if hogwild:
                        hogwild.learn(run, order, tally)
                    else:
                        for rows in run.batches(order):  # it times and counts steps, saves, and stops on a signal
                            batch, logits, figures = learn(run.step)
                            tally.add(logits, batch)
                            run.note(len(rows), **figures)
                    valid = validate(run, model, data, tally, epoch)
                    if reports:
                        reports.after_epoch(tally, valid)
                    tally.reset()
            if reports:
                reports.after_training()
            clicks.close(run, data, fine_tune, args.negDownsampleRate, partial(export_pruned, run, data))
        run.report("logloss", baseline_name="constant", next_flags=[] if args.benchmark else None)


def validate(run: Run, model: AdsMLP, data: clicks.Data, tally: clicks.Tally, epoch: int) -> Mapping[str, Any]:
    """Keep the model if it is the best, and record the epoch's row. Returns the validation scores."""
    args = run.args
    pruned = model.pruned_layers()
    still_pruning = args.prune_to and run.step < PRUNING_END * run.steps
    if args.prune_to and not still_pruning:
        for layer in pruned:
            layer.prune_by_magnitude(args.prune_to)
    valid = clicks.evaluate(model, data.valid, args.negDownsampleRate)
    if not still_pruning:  # a model that is too dense must not become the best
        run.keep_if_best(valid if data.can_choose else {}, "logloss")

    trained = tally.scores()
    row = {"epoch": epoch, "examples": trained["examples"], "lr": learning_rate(args, run.step)}
    row |= run.means()
    for name in LOGGED:
        row |= {f"train_{name}": trained[name], f"valid_{name}": valid.get(name)}
    live = sum(int(layer.mask.count_nonzero()) for layer in pruned)
    row["density"] = live / sum(layer.mask.numel() for layer in pruned) if pruned else None
    run.record(row)
    return valid


@torch.no_grad()
def export_pruned(run: Run, data: clicks.Data, best: AdsMLP) -> None:
    """For a pruned model, write sparse.pt, which is best.pt with those layers in CSR form."""
    if not best.pruned_layers():
        return
    compressed = compress(best.eval())
    batch = data.train.batch(np.arange(min(run.args.batchSize, len(data.train))), run.hardware.device)
    difference = (compressed(batch) - best(batch)).abs().max().item()
    densities = [round(layer.density(), 4) for layer in best.pruned_layers()]
    log.info(f"CSR form: the layers' densities are {cli.as_typed(densities)}; it differs by {difference:.2g}")
    if min(densities) > 0.99:
        log.warn("almost nothing was pruned. Raise --prune_thres, or use --prune_to DENSITY")
    if run.folder:
        checkpoint.save(run.folder / "sparse.pt", run.best_checkpoint() | {"model": checkpoint.snapshot(compressed)})


# ----------------------------------------------------------------------------------------------------- prediction


def load_predictor(args: Namespace, hardware: Hardware) -> serving.Model:
    saved = serving.load_trained(args, TRAINER, __file__)
    if "encoders" not in saved or not saved["encoders"]["schema"]["names"]:
        raise InputError("these weights come without the columns of any data; use the best.pt of a run on files")
    model = build_model(args, saved["encoders"])
    if any(name.endswith(".starts") for name in saved["model"]):  # sparse.pt, whose tensors have their own lengths
        model = compress(model)
        for name, tensor in model.state_dict(keep_vars=True).items():
            tensor.data = saved["model"][name]
    else:
        checkpoint.copy_weights(model, saved["model"])
        if hardware.device.type == "cpu" and model.pruned_layers():
            model = compress(model, only_where_faster=True)
    compressed = sum(isinstance(layer, Compressed) for layer in model.fc)
    log.info(f"negDownsampleRate={args.negDownsampleRate:g}; {compressed} pruned layers are applied as sparse matrices")
    return clicks.predictor(model.to(hardware.device), saved, args.negDownsampleRate)


def load(path: str | Path, device: str = "cpu") -> serving.Model:
    """The trained model of a run's folder or a checkpoint."""
    return serving.load(build_parser(), load_predictor, path, device)


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    serving.train_or_predict(build_parser().resolve(argv), train, load_predictor)


if __name__ == "__main__":
    sys.exit(main())
