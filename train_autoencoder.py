"""Deep autoencoder for ratings: predicts how a user would rate an item, and recommends items.

A user is a vector over all items (or an item a vector over all users), and the network fills in its gaps.
Kuchaiev and Ginsburg 2017, arXiv:1708.01715; "upstream" is NVIDIA's DeepRecommender.

The data is a table of user, item and rating. Without a rating column, each row is just an interaction.

  python train_autoencoder.py                            # a demo on generated ratings
  python train_autoencoder.py --train_data ratings.csv   # the same command resumes a stopped run
  python train_autoencoder.py --predict pairs.csv
  python train_autoencoder.py --recommend 10
"""

import math
import shlex
import sys
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from common import checkpoint, cli, log, ranks, rates, ratings
from common.errors import InputError
from common.hardware import Hardware, to_device
from common.kernels.dropout import dropout
from common.kernels.wide_linear import backward_into_kept, wide_linear, wide_optimizer
from common.order import Shuffled
from common.run import Run
from common.tables import serving
from common.upstream import deep_recommender

TRAINER = "train_autoencoder"

# ---------------------------------------------------------------------------------------------- flags and presets

TUNED = {
    "hidden_layers": "auto",  # size_to_data settles each "auto"
    "non_linearity_type": "auto",
    "constrained": "auto",
    "skip_last_layer_nl": True,
    "normalise": True,
    "cosine": "auto",
    "num_epochs": "auto",
    "batch_size": "auto",
    "optimizer": "adamw",
    "lr": "auto",
    "lr_schedule": "linear",
    "weight_decay": "auto",
    "drop_prob": "auto",
    "hide_prob": "auto",
    "negatives": "auto",
    "save_every": "auto",
    "tf32": True,
    "split": "latest",  # each user's latest rows, or without a time column random ones
    "major": "auto",  # this flag and the next four come from ratings.add_flags
    "min_ratings": "auto",
    "counts": None,
    "ease_exponent": "auto",
    "blend": True,
    "snapshots": False,  # these two come from deep_recommender.Parser
    "summary_frequency": 0,
}
PRESETS: dict[str, dict[str, Any]] = {
    "demo": TUNED | {"hidden_layers": [128]},
    "tuned": TUNED,
    "upstream": {"valid_fraction": 0.0, "output_dir": "logs"},
    "paper": {
        "hidden_layers": [512, 512, 1024],
        "num_epochs": 102,
        "batch_size": 128,
        "lr": 0.005,
        "drop_prob": 0.8,
        "aug_step": 1,
        "summary_frequency": 1000,
    },
}


def build_parser() -> deep_recommender.Parser:
    parser = deep_recommender.Parser(TRAINER, __doc__, PRESETS)
    add = parser.group("model", affects="model")  # so --predict refuses a value other than the trained one
    add("--hidden_layers", type=cli.integers(1), default=[1024, 512, 512, 128], help="The encoder's layer widths.")
    add("--non_linearity_type", choices=list(ACTIVATIONS), default="selu", help="The activation function.")
    add("--constrained", **cli.OFF, help="Make the decoder share the encoder's matrices.")
    add("--skip_last_layer_nl", **cli.OFF, help="Leave the activation function off the output layer.")
    add("--normalise", **cli.OFF, help="Subtract the user and item biases, and scale each vector by its length.")
    add(
        "--cosine",
        type=cli.factor,
        default=0.0,
        help="Make the last layer's products cosines, times X. 0 means do not.",
    )

    add = parser.group("training")
    add("--num_epochs", type=cli.positive, default=50, help="The number of passes over the data.")
    add("--batch_size", type=cli.positive, default=64, help="The number of vectors in a step, over all devices.")
    add("--optimizer", choices=list(OPTIMIZERS), default="momentum", help="`momentum` is SGD with a momentum of 0.9.")
    add("--lr", type=cli.factor, default=1e-5, help="The learning rate.")
    add(
        "--lr_schedule",
        choices=["halving", "linear"],
        default="halving",
        help="`linear` lowers the rate to 0. `halving` halves it at five set epochs, under --optimizer momentum only.",
    )
    add("--weight_decay", type=cli.factor, default=0.0, help="The weight decay, which adamw decouples.")
    add("--drop_prob", type=cli.fraction, default=0.0, help="The dropout rate between encoder and decoder.")
    add("--negatives", type=cli.count, default=0, help="On a CPU, sample N items for the softmax. 0 means all.")
    add("--hide_prob", type=cli.fraction, default=0.0, help="The share of ratings to hide from the input and predict.")
    add(
        "--aug_step",
        type=cli.repeats(-10_000),
        default=-1,
        help="How often to train on a batch's own output. Below 1 means never.",
    )
    add("--noise_prob", type=cli.fraction, default=0.0, help="The dropout rate on an output that is fed back in.")
    add("--save_every", type=cli.positive, default=3, help="The number of epochs between validations.")
    add(
        "--sparse",
        **cli.ON,
        affects="nothing",
        help="On a CPU, give the model sparse batches and compute only the outputs that are needed. This is tried on "
        "a few vectors first, and is switched off if it changes the results.",
    )

    ratings.add_flags(parser)
    return parser


def size_to_data(args: Namespace, data: ratings.Data) -> None:
    """Settle the flags that a preset leaves at `auto`, and check the others. Nothing changes one after this."""
    train = data.train
    implicit = data.implicit
    users, items = train.shape
    weights = max(15_000_000, len(train.values) * 3 // 4)  # so that memory follows the data
    # Item vectors predict better, unless there are so many users that the layers would have to be thin.
    too_many_users = users > max(items, min(weights / (3 * 128), 10 * items))
    cli.settle(args, major="user" if implicit or too_many_users else "item")

    vectors, width = (users, items) if args.major == "user" else (items, users)
    hidden = int(np.clip(weights // (3 * width), 32, 256 if implicit else 384))
    largest_batch = np.clip(2**24 // width, 32, 1024)
    batch_size = int(np.clip(math.ceil(vectors / 24), 4, largest_batch))
    cli.settle(args, hidden_layers=[hidden], batch_size=batch_size)
    cli.settle(args, negatives=4000 if implicit and items > 20_000 else 0)
    # On many interactions the partner must be a polynomial of low degree, which does better with a higher exponent.
    cli.settle(args, ease_exponent=0.25 if implicit and len(train.values) > 400_000 else 0.15)

    per_epoch = math.ceil(vectors / args.batch_size)
    if implicit:  # a linear network with tied weights ranks better, and learns in fewer epochs
        cli.settle(args, non_linearity_type="none", constrained=True, cosine=10.0)
        cli.settle(args, lr=0.03, drop_prob=0.0, hide_prob=0.55, min_ratings=0, save_every=2)
        epochs = max(10, 240 // per_epoch)
    else:
        cli.settle(args, non_linearity_type="relu", constrained=False, cosine=0.0)
        cli.settle(args, lr=0.003, drop_prob=0.3, hide_prob=0.3, min_ratings=5, save_every=1)
        epochs = int(np.clip(3e8 / len(train.values), 12, 30))  # fewer where each has very many steps
        epochs = max(epochs, 360 // per_epoch)
    cli.settle(args, num_epochs=max(2, math.ceil(epochs * data.new_share)))  # so a night's cost follows its new rows
    # Weights fade over the same number of epochs, however many steps an epoch has.
    decay = 36 / max(per_epoch, 24)
    cli.settle(args, weight_decay=round(decay, 5) if args.optimizer == "adamw" and not args.cosine else 0.0)

    if implicit and args.major == "item":
        raise InputError("data without ratings is ranked per user, so it needs --major user")
    if implicit and args.aug_step > 0:
        log.warn("--aug_step does nothing on data without ratings")
        args.aug_step = 0
    if not (args.normalise or implicit or train.values.all()):
        log.warn("ratings of 0 count in the loss, but as inputs they look unrated; --normalise tells them apart")


# ---------------------------------------------------------------------------------------------------------- model
# B vectors in a batch, N entries in a vector (items, or users with --major item), H the first hidden width.

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "selu": F.selu,
    "relu": F.relu,
    "relu6": F.relu6,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "elu": F.elu,
    "lrelu": F.leaky_relu,
    "swish": F.silu,
    "none": lambda x: x,
}
PRIOR_RATINGS = 10  # a vector's length and bias are estimated as if this many average ratings were added


def matrix(inputs: int, outputs: int, by_column: bool = False) -> nn.Parameter:
    """(outputs, inputs). Stored column by column, a wide input layer holds the weights of one entry side by side."""
    weight = torch.empty(inputs, outputs).T if by_column else torch.empty(outputs, inputs)
    return nn.Parameter(nn.init.xavier_uniform_(weight))


class Autoencoder(nn.Module):
    """Upstream's network, with its parameter names, over vectors of `width` entries.

    `normalise` scales the first layer by a vector's length. Unless the data is `implicit`, the network is then also
    centred: it learns only the residuals of the biases, and has a second input that tells an average rating from none.
    """

    def __init__(
        self,
        width: int,
        hidden_layers: Sequence[int],
        non_linearity_type: str = "selu",
        *,
        constrained: bool = False,
        skip_last_layer_nl: bool = False,
        drop_prob: float = 0.0,
        normalise: bool = False,
        cosine: float = 0.0,
        implicit: bool = False,
        sparse: bool = False,
    ) -> None:
        super().__init__()
        self.activation = non_linearity_type
        self.drop_prob = drop_prob
        self.linear_output = skip_last_layer_nl
        self.normalise = normalise
        self.cosine = cosine
        self.implicit = implicit
        self.centred = normalise and not implicit
        self.sparse = sparse  # tells common.ratings that it may pass sparse batches

        self.encode_w = nn.ParameterList()
        self.encode_b = nn.ParameterList()
        for k, (inputs, outputs) in enumerate(pairwise([width, *hidden_layers])):
            self.encode_w.append(matrix(inputs, outputs, by_column=k == 0))
            self.encode_b.append(torch.zeros(outputs))
        self.decode_w = nn.ParameterList()
        self.decode_b = nn.ParameterList()
        for inputs, outputs in pairwise([*reversed(hidden_layers), width]):
            if not constrained:
                self.decode_w.append(matrix(inputs, outputs))
            self.decode_b.append(torch.zeros(outputs))
        if cosine:  # the weights' size then only sets how fast they turn, which must not depend on the width
            nn.init.normal_(self.encode_w[0], std=0.1)
        if self.centred:
            self.rated_w = matrix(width, hidden_layers[0], by_column=True)
            self.column_means = nn.Buffer(torch.zeros(width))
        self.spread = nn.Buffer(torch.tensor(1.0), persistent=normalise)
        self.gain = nn.Buffer(torch.tensor(1.0), persistent=self.centred)  # validation fits it

    def forward(self, x: Tensor, rated: Tensor | None = None, at: Tensor | None = None) -> Tensor:
        """(B, N) ratings, 0 where unrated -> (B, N) predictions. `rated` is 1 at the ratings, by default x != 0.

        Under --sparse, `x` and `rated` are CSR tensors, and only the outputs `at` some places are asked for. After an
        edit that needs whole dense batches or all outputs, the run notices the difference and goes without that.
        """
        if rated is None and self.normalise:
            rated = (x != 0).to(x.dtype)
        h, bias = self.hidden(x, rated)
        return self.output(h, bias, at)

    def hidden(self, x: Tensor, rated: Any) -> tuple[Tensor, Tensor]:
        """Dense or sparse vectors -> the input of the last layer (B, H), and each vector's own bias (B, 1)."""
        activate = ACTIVATIONS[self.activation]
        depth = len(self.encode_b)
        h, bias = self.first_layer(x, rated)
        h = activate(h + self.encode_b[0])
        for k in range(1, depth):
            h = activate(wide_linear(h, self.encode_w[k]) + self.encode_b[k])
        h = dropout(h, self.drop_prob, self.training)
        for k in range(depth - 1):
            weight, tied = self.decoder_weight(k)
            h = activate(wide_linear(h, weight, tied) + self.decode_b[k])
        return h, bias

    def first_layer(self, x: Tensor, rated: Tensor) -> tuple[Tensor, Tensor]:
        if self.centred and x.is_sparse_csr:
            x = x.clone()
            x.values().sub_(self.column_means[x.col_indices()]).div_(self.spread)
        elif self.centred:
            x = (x - self.column_means) * rated / self.spread
        h = wide_linear(x, self.encode_w[0])
        bias = h.new_zeros(x.shape[0], 1)
        if not self.normalise:
            return h, bias
        ones = self.spread.new_ones(x.shape[1], 1)  # a product sums rows in either layout
        length = rated @ ones + PRIOR_RATINGS
        if self.centred:
            h = h + wide_linear(rated, self.rated_w)
            bias = self.spread * (x @ ones) / length
        return h * length.rsqrt(), bias

    def output(self, h: Tensor, bias: Tensor, at: Tensor | None = None) -> Tensor:
        """All outputs (B, N); those at the entries of a sparse `at` (entries,); or those of the columns `at` (B, C)."""
        weight, tied = self.decoder_weight(-1)
        entries = at if at is not None and at.is_sparse_csr else None
        columns = at if entries is None else entries.col_indices()

        def per_output(values: Tensor) -> Tensor:
            return values if columns is None else values.index_select(0, columns)  # its backward is deterministic

        # With `cosine`, no item wins by the length of its weights, as popular ones would.
        h = self.cosine * F.normalize(h) if self.cosine else h
        if columns is not None and entries is None:
            rows = per_output(weight.T if tied else weight)  # (C, H)
            y = wide_linear(h, F.normalize(rows) if self.cosine else rows)
        elif self.cosine:
            y = wide_linear(h, weight, tied, entries) / per_output(weight.norm(dim=0 if tied else 1))
        else:
            y = wide_linear(h, weight, tied, entries)
        y = y + per_output(self.decode_b[-1])
        if not self.linear_output:
            y = ACTIVATIONS[self.activation](y)
        if not self.centred:
            return y
        if not self.training:
            y = self.gain * y
        if entries is not None:
            bias = bias[:, 0].repeat_interleave(entries.crow_indices().diff())
        return per_output(self.column_means) + bias + self.spread * y

    def decoder_weight(self, k: int) -> tuple[Tensor, bool]:
        """The matrix of a decoder layer, and whether it is the encoder's, to be transposed."""
        if self.decode_w:
            return self.decode_w[k], False
        return self.encode_w[-1 - k], True


def column_ids(args: Namespace, encoders: ratings.Encoders) -> list[str]:
    """What the entries of a vector stand for."""
    return encoders["items"] if args.major == "user" else encoders["users"]


def build_model(args: Namespace, encoders: ratings.Encoders) -> Autoencoder:
    return Autoencoder(
        len(column_ids(args, encoders)),
        args.hidden_layers,
        args.non_linearity_type,
        constrained=args.constrained,
        skip_last_layer_nl=args.skip_last_layer_nl,
        drop_prob=args.drop_prob,
        normalise=args.normalise,
        cosine=args.cosine,
        implicit=encoders["schema"]["implicit"],
        sparse=args.sparse,
    )


def start_from(start: Mapping[str, Any], model: Autoencoder, encoders: ratings.Encoders, args: Namespace) -> None:
    """Columns are matched by id. A bare state dict has no ids, so it must have been trained on the same data."""
    settings = start.get("settings", {})
    if settings.get("major", args.major) != args.major or ("spread" in start["model"]) != model.normalise:
        raise InputError("those weights are another kind of model's. Give their --preset and model flags")
    if settings.get("non_linearity_type", model.activation) != model.activation:
        log.warn(f"the starting weights were trained with --non_linearity_type {settings['non_linearity_type']}")
    new_and_old = column_ids(args, encoders), column_ids(args, start.get("encoders", encoders))
    last = len(model.decode_b) - 1
    inputs = ["encode_w.0", "rated_w"]
    ids = dict.fromkeys([*inputs, f"decode_w.{last}", f"decode_b.{last}"], new_and_old)
    checkpoint.copy_weights(model, start["model"], ids, leave=("column_means", "spread", "gain"), by_column=inputs)


# ----------------------------------------------------------------------------------------------------------- step

OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "momentum": partial(torch.optim.SGD, momentum=0.9, fused=True),
    "adam": partial(torch.optim.Adam, fused=True),
    "adamw": partial(torch.optim.AdamW, fused=True),
    "adagrad": torch.optim.Adagrad,
    "rmsprop": partial(torch.optim.RMSprop, momentum=0.9),
}
HALVING_EPOCHS = (24, 36, 48, 66, 72)


def build_optimizer(model: Autoencoder, args: Namespace) -> Optimizer:
    make = partial(OPTIMIZERS[args.optimizer], lr=args.lr, weight_decay=args.weight_decay)
    return wide_optimizer(make, model.parameters())


def learning_rate(args: Namespace, step: int, per_epoch: int) -> float:
    if args.lr_schedule == "linear":
        return args.lr * rates.linear_decay(step, per_epoch * args.num_epochs)
    if args.optimizer == "momentum":
        return args.lr * rates.step_decay(step // per_epoch, HALVING_EPOCHS, 0.5)
    return args.lr


def compute_loss(outputs: Tensor, targets: Tensor, implicit: bool) -> Tensor:
    """Summed over the ratings that are to be predicted. Both tensors are (ratings,), or in re-feeding (B, N)."""
    if implicit:  # an output is the log-probability of an item that the user picked, and a target its weight
        return -(outputs * targets).sum()
    return F.mse_loss(outputs, targets, reduction="sum")


def train_step(
    model: Autoencoder, optimizer: Optimizer, batch: ratings.Ratings, args: Namespace, hardware: Hardware
) -> tuple[Tensor, dict[str, Tensor]]:
    """One update on this rank's vectors. Returns what --aug_step feeds back in, and figures for metrics.csv."""
    given = wanted = batch
    if args.hide_prob:
        is_hidden = (torch.rand(len(batch.values)) < args.hide_prob).numpy()
        given = batch.where(~is_hidden)
        wanted = batch.where(is_hidden)
    if args.negatives and model.implicit and ratings.is_sparse(model):
        outputs = everything = ratings.sampled_softmax(model, given, wanted, args.negatives)
    else:
        outputs, everything = ratings.forward(model, hardware, given, wanted, keep_all=args.aug_step > 0)
    targets = to_device(wanted.values, hardware.device)
    loss = compute_loss(outputs, targets, model.implicit) / max(ranks.total(len(targets)), 1)
    update(model, optimizer, loss)
    return everything, {"train_loss": ranks.total(loss)}


def refeed(
    model: Autoencoder, optimizer: Optimizer, x: Tensor, args: Namespace, hardware: Hardware
) -> tuple[Tensor, Tensor]:
    """One update towards reproducing dense vectors, at their entries that are not 0. Returns the outputs and loss."""
    x = dropout(x, args.noise_prob)
    y = hardware.forward(model, x).float()
    count = ranks.total(x.count_nonzero()).clamp(min=1)
    loss = compute_loss(y.where(x != 0, 0), x, model.implicit) / count
    update(model, optimizer, loss)
    return y.detach(), ranks.total(loss)


def update(model: Autoencoder, optimizer: Optimizer, loss: Tensor) -> None:
    model.zero_grad()
    backward_into_kept(loss / model.spread**2)  # so a centred model learns alike on any rating scale
    ranks.sum_gradients(model.parameters())
    optimizer.step()


# ----------------------------------------------------------------------------------------------------------- loop

OWN_FILES = ["model.epoch_*", "model.last", "model.onnx", "demo_test.csv", "recommendations.csv", "similar.csv"]


def set_up(args: Namespace, encoders: ratings.Encoders, hardware: Hardware) -> tuple[Autoencoder, Optimizer]:
    """A new model and its optimizer, unless training would not fit in memory."""
    values_per_vector = sum(args.hidden_layers)
    is_dense = not args.sparse or hardware.device.type != "cpu"
    if is_dense or encoders["schema"]["implicit"] or args.aug_step > 0:  # then every output is computed
        values_per_vector += len(column_ids(args, encoders))
    batch_bytes = 6 * 4 * args.batch_size * values_per_vector  # six copies, in float32
    model = hardware.build(partial(build_model, args, encoders), "Lower --hidden_layers or --batch_size", batch_bytes)
    return model, build_optimizer(model, args)


def train(args: Namespace) -> None:
    with Run(args, TRAINER, __file__, OWN_FILES, write=not args.nooutput) as run:
        hardware = run.hardware
        reports = deep_recommender.Reports(run) if args.upstream_reports else None
        start = reports.starting_weights() if reports else run.starting_weights()
        data = ratings.load(args, run)
        size_to_data(args, data)
        encoders = data.encoders(args.major)
        model, optimizer = set_up(args, encoders, hardware)
        recommender = ratings.Recommender(model, args, data.train, encoders)
        vectors = recommender.vectors  # the training ratings, by user or by item
        if model.centred:
            biases = recommender.biases
            model.column_means.copy_(torch.from_numpy(biases.mean + biases.columns))
            model.spread.fill_(biases.spread)
        if start:
            start_from(start, model, encoders, args)
        del start  # it may be as large as the model
        model.sparse = ratings.takes_sparse_batches(model, vectors)

        order = Shuffled(vectors.shape[0], args.batch_size, args.seed)
        steps = args.num_epochs * order.per_epoch
        may_change = [] if args.lr_schedule == "linear" else ["num_epochs"]  # a linear one depends on the run's length
        if not data.implicit:  # on implicit data it affects which model is best
            may_change.append("min_ratings")
        # If the folder holds a run, this restores its weights, optimizer, random state and run.step.
        run.begin(model, [optimizer], steps=steps, encoders=encoders, data=data.fingerprints(), may_change=may_change)

        for epoch in run.epochs(order.per_epoch):  # an epoch counts as done only after its validation
            model.train()
            for rows in run.batches(order):  # it times and counts steps, saves, and stops on a signal
                batch = vectors.take(ranks.share(rows))
                rates.set_rate(optimizer, learning_rate(args, run.step, order.per_epoch))
                outputs, figures = train_step(model, optimizer, batch, args, hardware)
                run.note(**figures)
                if reports:
                    reports.after_step(figures, epoch, run.step % order.per_epoch)
                for _ in range(args.aug_step):
                    outputs, _ = refeed(model, optimizer, outputs, args, hardware)
            is_due = epoch % args.save_every == 0 or epoch == args.num_epochs - 1
            valid = validate(run, model, recommender, data) if is_due else {}
            record(run, epoch, optimizer.param_groups[0]["lr"], valid, data.implicit)
            if reports:
                reports.after_epoch(epoch, is_due)

        onnx_path = run.workspace() / "model.onnx"
        if not run.finished:
            onnx_path.unlink(missing_ok=True)  # of the run before it was extended
            if reports:
                reports.after_training()
            ratings.close(run, data, recommender)
        if args.onnx and not onnx_path.exists():
            ratings.export(run)
        example = "FILE" if args.train_data else shlex.quote(f"{run.folder}/demo_test.csv")
        next_flags = [f"--predict {example}", "--recommend 10"]
        if data.implicit:
            run.report("ndcg", "popularity", next_flags)
        else:
            run.report("rmse", "biases; popularity", next_flags)


def validate(run: Run, model: Autoencoder, recommender: ratings.Recommender, data: ratings.Data) -> dict[str, Any]:
    """Fit the model's gain, and keep the model if it is the best. Returns its scores."""
    model.gain.fill_(1)
    valid, gain = ratings.evaluate(recommender, data.valid)
    model.gain.fill_(gain)
    run.keep_if_best(valid, "ndcg" if data.implicit else "rmse")
    return valid


def record(run: Run, epoch: int, rate: float, valid: Mapping[str, Any], implicit: bool) -> None:
    row: dict[str, Any] = {"epoch": epoch, "lr": rate} | run.means()
    if implicit:
        row |= {"valid_recall": valid.get("recall"), "valid_ndcg": valid.get("ndcg")}
    else:
        row |= {"train_rmse": math.sqrt(max(row.pop("train_loss"), 0)), "valid_rmse": valid.get("rmse")}
    run.record(row)


# ----------------------------------------------------------------------------------------------------- prediction


def load_predictor(args: Namespace, hardware: Hardware) -> ratings.RatingModel:
    saved = serving.load_trained(args, TRAINER, __file__)
    if "encoders" not in saved:
        saved = deep_recommender.complete(saved, args, build_parser())
    model = build_model(args, saved["encoders"])
    checkpoint.copy_weights(model, saved["model"])
    predictor = ratings.predictor(model.to(hardware.device).eval(), saved, args)
    model.sparse = ratings.takes_sparse_batches(model, predictor.recommender.vectors)
    return predictor


def load(path: str | Path, device: str = "cpu") -> ratings.RatingModel:
    """The trained model of a run's folder or a checkpoint. It has `predict`, `recommend` and `similar`."""
    return serving.load(build_parser(), load_predictor, path, device)


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    args = build_parser().resolve(argv)
    if args.upstreams_mode:  # --benchmark, --path_to_predictions, or predictions in its layout
        deep_recommender.run_mode(Run(args, TRAINER, __file__, write=False), train, load_predictor, set_up, refeed)
    else:
        ratings.train_or_predict(args, train, load_predictor)


if __name__ == "__main__":
    sys.exit(main())
