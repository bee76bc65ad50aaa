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
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import checkpoint, cli, log, ranks
from common.blend import finish_blend
from common.errors import InputError, require
from common.folder import output_path
from common.hardware import Hardware, select_hardware
from common.kernels.dropout import dropout
from common.kernels.masked_mse import masked_mse
from common.kernels.sparse import with_values
from common.kernels.transfers import upload
from common.kernels.wide_linear import KeptGradients, in_memory_order, wide_linear
from common.ratings import answers, scores
from common.ratings.biases import PRIOR_RATINGS
from common.ratings.closing import Tuner, close, tuner_of
from common.ratings.data import Data, load_ratings, stored_ratings
from common.ratings.export import export_onnx
from common.ratings.matrix import Ratings
from common.ratings.network import Network
from common.ratings.predictor import Blend, Predictor
from common.ratings.reading import ROLES, Reader, usable
from common.ratings.recommending import Recommender, Wanted, history_of, listed
from common.ratings.serving import NEW_USER, RatingModel
from common.run import Run
from common.tables import options, serving
from common.tables.options import ReadOptions, Sources
from common.tables.typed import Frame
from common.upstream import deep_recommender, stopping

TRAINER = "train_autoencoder"

# ---------------------------------------------------------------------------------------------- flags and presets

TUNED = {
    "major": "auto",  # size_to_data settles each "auto"
    "hidden_layers": "auto",
    "non_linearity_type": "auto",
    "constrained": "auto",
    "skip_last_layer_nl": True,
    "normalise": True,
    "num_epochs": "auto",
    "batch_size": "auto",
    "optimizer": "adamw",
    "lr": "auto",
    "lr_schedule": "linear",
    "weight_decay": "auto",
    "drop_prob": "auto",
    "hide_prob": 0.3,
    "save_every": "auto",
    "snapshots": False,
    "summary_frequency": 0,
    "min_ratings": "auto",
    "counts": None,
    "blend": True,
    "give_up_below": 0.6,
}
RELEASED = {"counts": False, "blend": False, "give_up_below": 0.0}  # for runs that are older than these flags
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
ALIASES = {
    "--train_data": "--path_to_train_data",
    "--valid_data": "--path_to_eval_data",
    "--output_dir": "--logdir",
    "--checkpoint": "--save_path",
}
MODEL_FLAGS = ["hidden_layers", "non_linearity_type", "constrained", "skip_last_layer_nl", "normalise", "major"]
NO_EFFECT_ON_WEIGHTS = ["summary_frequency", "snapshots", "onnx", "nooutput", "recommend", "round"]
SERVING_FLAGS = ["user", "history", "similar_to", "exclude", "allowed"]
NO_EFFECT_ON_WEIGHTS += SERVING_FLAGS
NO_EFFECT_ON_WEIGHTS += [f"{role}_column" for role in ROLES]  # the data itself is compared


def build_parser() -> cli.Parser:
    parser = cli.Parser(TRAINER, __doc__, PRESETS, ALIASES)
    add = parser.group("start here")
    add("--recommend", type=cli.positive, metavar="K", help="List the K best new items for each user, or --predict's.")
    add("--min_ratings", type=cli.count, default=5, help="Items with fewer ratings than this are recommended last.")

    add = parser.group("recommending (IDS are separated by commas, or are the lines of a file)")
    add("--user", metavar="IDS", help="Recommend only for these users.")
    add("--history", metavar="IDS", help="Recommend for one user who has these items. Each may end in =RATING.")
    add("--similar_to", metavar="IDS", help="List the items that are most like each of these, in similar.csv.")
    add("--exclude", metavar="IDS", help="Never list these items.")
    add("--allowed", metavar="IDS", help="List only these items.")

    add = parser.group("columns, by name or by number from 1 (each is guessed unless given)")
    add("--user_column", metavar="COLUMN", help="The column of user ids.")
    add("--item_column", metavar="COLUMN", help="The column of item ids.")
    add("--rating_column", metavar="COLUMN", help="The column of ratings. With `none`, rows are only interactions.")
    add("--time_column", metavar="COLUMN", help="The column that --split last sorts by. `none` keeps the file's order.")
    add("--counts", **cli.OFF, help="Whether the ratings are counts, such as plays. `tuned` guesses it unless given.")
    options.add_flags(parser.group)

    add = parser.group("model")
    add("--hidden_layers", type=cli.integers(1), default=[1024, 512, 512, 128], help="The encoder's layer widths.")
    add("--non_linearity_type", choices=list(ACTIVATIONS), default="selu", help="The activation function.")
    add("--constrained", **cli.OFF, help="Make the decoder share the encoder's matrices.")
    add("--skip_last_layer_nl", **cli.OFF, help="Leave the activation function off the output layer.")
    add("--major", choices=["user", "item"], default="user", help="What one input vector stands for.")
    add("--normalise", **cli.OFF, help="Subtract the user and item biases, and scale each vector by its length.")
    add("--blend", **cli.OFF, help="Also fit EASE, a linear model, and predict with a blend of both.")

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
    add("--hide_prob", type=cli.fraction, default=0.0, help="The share of ratings to hide from the input and predict.")
    add(
        "--aug_step",
        type=cli.repeats(-10_000),
        default=-1,
        help="How often to train on a batch's own output. Below 1 means never.",
    )
    add(
        "--give_up_below",
        type=cli.fraction,
        default=0.0,
        help="With --blend on interactions, stop if after 30%% of the epochs the NDCG is below X times the partner's.",
    )
    add("--noise_prob", type=cli.fraction, default=0.0, help="The dropout rate on an output that is fed back in.")

    add = parser.group("outputs and other modes")
    add("--save_every", type=cli.positive, default=3, help="The number of epochs between validations.")
    add("--snapshots", **cli.ON, help="Write model.epoch_N at each validation.")
    add("--summary_frequency", type=cli.count, default=100, help="Log the norms every N batches. 0 means never.")
    add("--onnx", **cli.GUESSED, help="Write model.onnx. Unless given, it is written if onnxscript is installed.")
    add("--nooutput", **cli.OFF, help="Write no files, except for the trace of --profile.")
    add("--path_to_predictions", metavar="FILE", help="Only print the RMSE of predictions in upstream's layout.")
    add("--round", **cli.OFF, help="Round predictions to whole numbers when scoring a file.")
    add("--benchmark", type=cli.positive, nargs="?", const=5, help="Only time N steps, or 5, on a random batch.")
    return parser


def parse_flags(argv: Sequence[str] | None) -> Namespace:
    parser = build_parser()
    args = parser.parse(argv)
    if args.typed.keys() & SERVING_FLAGS:
        args.recommend = args.recommend or 10
    if sum(map(bool, [args.predict, args.user or args.history, args.similar_to])) > 1:
        parser.error("give only one of --predict, --similar_to, and --user or --history")
    applying = args.predict or args.recommend or args.checkpoint or args.predictions_path
    data_flag = args.typed.get("train_data") or args.typed.get("valid_data") or ""
    if args.benchmark:
        parser.apply_preset(args, "paper")
    elif data_flag.startswith("--path_to"):
        parser.apply_preset(args, "upstream")
    else:
        parser.apply_preset(args, parser.implied_by_data(args, args.recommend))
    if not args.train_data and (args.test_data or (args.valid_data and not applying)):
        parser.error("validation and test data need --train_data; --predict FILE scores a trained model")
    if applying and not (args.predict or args.recommend):  # upstream predicts its evaluation data
        if not (args.valid_data and (args.checkpoint or args.preset == "upstream")):
            parser.error("say what to apply the model to, with --predict FILE or --recommend K")
        args.predict = args.valid_data
        if not args.checkpoint:
            args.checkpoint = "autorec.pt" if Path("autorec.pt").exists() else args.output_dir
    if args.nooutput and (applying or args.onnx or args.tensorboard):
        parser.error("--nooutput contradicts the flags that ask for a file")
    cli.warn_unused(args, "noise_prob", args.noise_prob and args.aug_step <= 0, "without --aug_step")
    if args.onnx:
        require("onnx", "--onnx", "onnx onnxscript")
        require("onnxscript", "--onnx", "onnx onnxscript")
    return args


def size_to_data(args: Namespace, data: Data, inherited: Mapping[str, Any]) -> None:
    """Settle the flags that a preset leaves at `auto`."""
    users, items = data.train.shape
    weights = max(15_000_000, len(data.train.values) * 3 // 4)  # so that memory follows the data
    # Item vectors predict better, unless there are so many users that the layers would have to be thin.
    too_many_users = users > max(items, min(weights / (3 * 128), 10 * items))
    cli.settle(args, inherited, major="user" if data.implicit or too_many_users else "item")

    vectors, width = (users, items) if args.major == "user" else (items, users)
    hidden = int(np.clip(weights // (3 * width), 32, 384))
    largest_batch = np.clip(2**24 // width, 32, 1024)
    batch_size = int(np.clip(math.ceil(vectors / 24), 4, largest_batch))
    cli.settle(args, inherited, hidden_layers=[hidden], batch_size=batch_size)

    per_epoch = math.ceil(vectors / args.batch_size)
    if data.implicit:  # a linear network with tied weights ranks better, and learns in fewer epochs
        cli.settle(args, inherited, non_linearity_type="none", constrained=True, lr=0.012, drop_prob=0.1)
        cli.settle(args, inherited, num_epochs=max(10, 240 // per_epoch), min_ratings=0, save_every=2)
    epochs = int(np.clip(3e8 / len(data.train.values), 12, 30))  # fewer where each has very many steps
    cli.settle(args, inherited, non_linearity_type="relu", constrained=False, lr=0.003, drop_prob=0.3)
    cli.settle(args, inherited, num_epochs=max(epochs, 360 // per_epoch), min_ratings=5, save_every=1)
    # Weights fade over the same number of epochs, however many steps an epoch has.
    decay = (18 if data.implicit else 36) / max(per_epoch, 24)
    cli.settle(args, inherited, weight_decay=round(decay, 5) if args.optimizer == "adamw" else 0.0)


def check_against_data(args: Namespace, data: Data) -> None:
    if data.implicit and args.major == "item":
        raise InputError("data without ratings is ranked per user, so it needs --major user")
    if data.implicit and args.aug_step > 0:
        log.warn("--aug_step does nothing on data without ratings")
        args.aug_step = 0
    if not (args.normalise or data.implicit or data.train.values.all()):
        log.warn("ratings of 0 count in the loss, but as inputs they look unrated; --normalise tells them apart")


def reader_of(args: Namespace) -> Reader:
    typed = {role: getattr(args, f"{role}_column") for role in ROLES}
    return Reader(cli.pick(ReadOptions, args), typed, as_upstream=args.preset == "upstream", counts=args.counts)


def load_data(args: Namespace) -> Data:
    """The data that the flags name, or without any, the demo's."""
    return load_ratings(cli.pick(Sources, args), reader_of(args))


@dataclass(frozen=True)
class Recipe:
    """The flags that the step and the loop use. `cli.pick` fills each field from the flag of its name."""

    seed: int
    major: str
    num_epochs: int
    batch_size: int
    optimizer: str
    lr: float
    lr_schedule: str
    weight_decay: float
    hide_prob: float
    aug_step: int
    noise_prob: float
    min_ratings: int
    save_every: int
    snapshots: bool
    summary_frequency: int
    onnx: bool | None
    blend: bool
    give_up_below: float


# ---------------------------------------------------------------------------------------------------------- model
# B vectors in a batch, N entries in a vector (items, or users with --major item), H the first hidden width.

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {  # in place, which spares a (B, N) array
    "selu": F.selu_,
    "relu": F.relu_,
    "relu6": partial(F.relu6, inplace=True),
    "sigmoid": torch.sigmoid_,
    "tanh": torch.tanh_,
    "elu": F.elu_,
    "lrelu": F.leaky_relu_,
    "swish": F.silu,
    "none": lambda x: x,
}


def matrix(inputs: int, outputs: int, by_column: bool = False) -> nn.Parameter:
    """(outputs, inputs). Stored column by column, a wide input layer holds the weights of one entry side by side."""
    weight = torch.empty(inputs, outputs).T if by_column else torch.empty(outputs, inputs)
    return nn.Parameter(nn.init.xavier_uniform_(weight))


class Autoencoder(nn.Module):
    """Upstream's network, with its parameter names, over vectors of `width` entries.

    `normalise` scales the first layer by a vector's length. Unless the data is `implicit`, the network is then also
    centred: it learns only the residuals of the biases, and has a second input that tells an average rating from none.
    """

    column_means: Tensor
    spread: Tensor
    gain: Tensor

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
        implicit: bool = False,
    ) -> None:
        super().__init__()
        self.activation = non_linearity_type
        self.drop_prob = drop_prob
        self.linear_output = skip_last_layer_nl
        self.normalise = normalise
        self.implicit = implicit
        self.centred = normalise and not implicit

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
        if self.centred:
            self.rated_w = matrix(width, hidden_layers[0], by_column=True)
            self.register_buffer("column_means", torch.zeros(width))
        self.register_buffer("spread", torch.tensor(1.0), persistent=normalise)
        self.register_buffer("gain", torch.tensor(1.0), persistent=self.centred)  # validation fits it

    def forward(self, x: Tensor, rated: Tensor | None = None, at: Tensor | None = None) -> Tensor:
        """(B, N) ratings, 0 where unrated -> (B, N) predictions. `rated` is 1 at the ratings, by default x != 0.

        For speed, the trainer passes sparse tensors, and asks only for the outputs `at` some places. If an edit does
        not work on those, the trainer notices and passes dense ones.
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
            h = activate(self.linear(h, self.encode_w[k]) + self.encode_b[k])
        h = dropout(h, self.drop_prob, self.training)
        for k in range(depth - 1):
            weight, tied = self.decoder_weight(k)
            h = activate(self.linear(h, weight, tied) + self.decode_b[k])
        return h, bias

    def first_layer(self, x: Tensor, rated: Tensor) -> tuple[Tensor, Tensor]:
        if self.centred and x.is_sparse_csr:
            residuals = x.values() - self.column_means[x.col_indices()]
            x = with_values(x, residuals / self.spread)
        elif self.centred:
            x = (x - self.column_means) * rated / self.spread
        h = self.linear(x, self.encode_w[0])
        bias = h.new_zeros(x.shape[0], 1)
        if not self.normalise:
            return h, bias
        ones = torch.ones(x.shape[1], 1, dtype=x.dtype, device=x.device)  # a product sums rows in either layout
        length = rated @ ones + PRIOR_RATINGS
        if self.centred:
            h = h + self.linear(rated, self.rated_w)
            bias = self.spread * (x @ ones) / length
        return h * length.rsqrt(), bias

    def output(self, h: Tensor, bias: Tensor, at: Tensor | None = None) -> Tensor:
        """All outputs (B, N); those at the entries of a sparse `at` (entries,); or those of the columns `at` (B, C)."""
        weight, tied = self.decoder_weight(len(self.decode_b) - 1)
        columns = at.col_indices() if at is not None and at.is_sparse_csr else at

        def per_output(values: Tensor) -> Tensor:
            return values if columns is None else values.index_select(0, columns)  # its backward is deterministic

        if at is None:
            y = self.linear(h, weight, tied)
        elif at.is_sparse_csr:
            y = self.linear(h, weight, tied, at)
            bias = bias[:, 0].repeat_interleave(at.crow_indices().diff())
        else:
            y = h @ per_output(weight.T if tied else weight).T
        y += per_output(self.decode_b[-1])
        if not self.linear_output:
            y = ACTIVATIONS[self.activation](y)
        if not self.centred:
            return y
        if not self.training:
            y = self.gain * y
        return per_output(self.column_means) + bias + self.spread * y

    def decoder_weight(self, k: int) -> tuple[Tensor, bool]:
        """The matrix of a decoder layer, and whether it is the encoder's, to be transposed."""
        if len(self.decode_w):
            return self.decode_w[k], False
        return self.encode_w[len(self.encode_b) - 1 - k], True

    def linear(self, x: Tensor, weight: Tensor, transposed: bool = False, at: Tensor | None = None) -> Tensor:
        if self.training or x.is_sparse_csr or at is not None:
            return wide_linear(x, weight, transposed, at)
        return x @ (weight if transposed else weight.T)

    def clear_gradients(self) -> None:
        """Another name for zero_grad."""
        self.zero_grad()


def build_model(settings: Mapping[str, Any], width: int, implicit: bool) -> Autoencoder:
    """`settings` are the flags, either as typed or as a checkpoint has stored them."""
    return Autoencoder(
        width,
        settings["hidden_layers"],
        settings["non_linearity_type"],
        constrained=settings["constrained"],
        skip_last_layer_nl=settings["skip_last_layer_nl"],
        drop_prob=settings["drop_prob"],
        normalise=settings["normalise"],
        implicit=implicit,
    )


def new_model(settings: Mapping[str, Any], width: int, implicit: bool, hardware: Hardware) -> Autoencoder:
    log.info(log.fields({name: settings[name] for name in MODEL_FLAGS}))
    values_per_vector = sum(settings["hidden_layers"])
    if implicit or settings["aug_step"] > 0 or hardware.device.type != "cpu":  # then batches are dense
        values_per_vector += width
    batch_bytes = 6 * 4 * settings["batch_size"] * values_per_vector  # six copies, in float32
    make = partial(build_model, settings, width, implicit)
    return hardware.build(make, "Lower --hidden_layers or --batch_size", batch_bytes)


def copy_weights(model: Autoencoder, source: Mapping[str, Any], column_ids: list[str], major: str) -> None:
    """Columns are matched by id. A bare state dict has no ids, so it must have been trained on the same data."""
    settings = source.get("settings", {})
    if settings.get("major", major) != major or ("spread" in source["model"]) != model.normalise:
        raise InputError("those weights are another kind of model's. Give their --preset and model flags")
    if settings.get("non_linearity_type", model.activation) != model.activation:
        log.warn(f"the starting weights were trained with --non_linearity_type {settings['non_linearity_type']}")
    old_ids = source.get("encoders", {}).get("items" if major == "user" else "users", column_ids)
    last = len(model.decode_b) - 1
    inputs = ["encode_w.0", "rated_w"]
    outputs = [f"decode_w.{last}", f"decode_b.{last}"]
    ids = dict.fromkeys(inputs + outputs, (column_ids, old_ids))
    checkpoint.copy_weights(model, source["model"], ids, leave=("column_means", "spread", "gain"), by_column=inputs)


# ----------------------------------------------------------------------------------------------------------- step

OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "momentum": partial(torch.optim.SGD, momentum=0.9, fused=True),
    "adam": partial(torch.optim.Adam, fused=True),
    "adamw": partial(torch.optim.AdamW, fused=True),
    "adagrad": torch.optim.Adagrad,
    "rmsprop": partial(torch.optim.RMSprop, momentum=0.9),
}
HALVING_EPOCHS = (24, 36, 48, 66, 72)


def learning_rate(recipe: Recipe, step: int, per_epoch: int) -> float:
    if recipe.lr_schedule == "linear":
        return recipe.lr * (1 - step / (per_epoch * recipe.num_epochs))
    if recipe.optimizer != "momentum":
        return recipe.lr
    halvings = sum(step // per_epoch >= epoch for epoch in HALVING_EPOCHS)
    return recipe.lr / 2**halvings


def compute_loss(outputs: Tensor, ratings: Tensor, implicit: bool) -> Tensor:
    """Summed over the ratings that are to be predicted. Both tensors are (ratings,)."""
    if implicit:  # an output is the log-probability of an item that the user picked, and a rating its weight
        return -(outputs * ratings).sum()
    return ((outputs - ratings) ** 2).sum()


class Stepped(NamedTuple):
    loss: Tensor  # still on the device
    outputs: Tensor  # (B, N) from before the update, if they are to be fed back in


class Learner:
    """A model, its optimizer, and the two kinds of update."""

    def __init__(self, model: Autoencoder, recipe: Recipe, hardware: Hardware) -> None:
        self.model = model
        self.recipe = recipe
        self.hardware = hardware
        self.network = Network(model, len(model.decode_b[-1]), hardware)
        if hardware.device.type == "cpu" and not self.network.is_sparse:
            log.info("the model's forward needs dense batches, so training is slower than with sparse ones")
        self.kept_gradients = KeptGradients(model.parameters())
        make = partial(OPTIMIZERS[recipe.optimizer], lr=recipe.lr, weight_decay=recipe.weight_decay)
        self.optimizer = in_memory_order(make, model.parameters())

    def step(self, batch: Ratings) -> Stepped:
        """One update on the rated entries."""
        given = wanted = batch
        if self.recipe.hide_prob:
            hidden = (torch.rand(len(batch.values)) < self.recipe.hide_prob).numpy()
            given = batch.where(~hidden)
            wanted = batch.where(hidden)
        with self.hardware.autocast():
            outputs = self.network(given, wanted, keep_all=self.recipe.aug_step > 0)
        ratings = upload(torch.from_numpy(wanted.values), self.hardware.device)
        count = max(ranks.total(len(ratings)), 1)
        loss = compute_loss(outputs.wanted, ratings, self.model.implicit) / count
        self.update(loss / self.model.spread**2)  # so a centred model learns alike on any rating scale
        return Stepped(ranks.summed(loss), outputs.everything)

    def refeed(self, x: Tensor) -> Stepped:
        """One update towards reproducing dense vectors, at their entries that are not 0."""
        x = dropout(x, self.recipe.noise_prob)
        with self.hardware.autocast():
            y = self.network.parallel(x).float()
        loss = masked_mse(y, x, unit=self.model.spread)
        self.update(loss)
        return Stepped(ranks.summed(loss), y.detach())

    def update(self, loss: Tensor) -> None:
        self.model.zero_grad()
        with self.kept_gradients:
            loss.backward()
        ranks.sum_gradients(self.model.parameters())
        self.optimizer.step()


# ----------------------------------------------------------------------------------------------------------- loop

OWN_FILES = ["model.epoch_*", "model.last", "model.onnx", "demo_test.csv", "recommendations.csv", "similar.csv"]
TRIAL_SHARE = 0.3  # of the epochs
LEAST_TRIAL_USERS = 1000  # with fewer, the scores are noisy and a run is short anyway


def train_epochs(run: Run, learner: Learner, predictor: Predictor, valid: Ratings | None, tuner: Tuner | None) -> None:
    recipe = learner.recipe
    vectors = predictor.vectors
    losses = run.state.setdefault("losses", [])  # of this epoch's batches so far
    for epoch in range(run.state.setdefault("epoch", 0), recipe.num_epochs):
        if tuner and not losses and is_far_behind(run, recipe, tuner, epoch):
            log.info("the network is far behind its partner; --give_up_below 0 would train it to the end")
            stopping.end_early(run)
        if "stopped_at" in run.state:
            return
        order = np.random.default_rng([recipe.seed, epoch]).permutation(vectors.shape[0])
        batches = np.split(order, range(recipe.batch_size, len(order), recipe.batch_size))
        learner.model.train()
        for index in range(len(losses), len(batches)):
            run.stop_if_asked()
            run.save_if_due()
            rows = batches[index]
            with run.timed(len(rows)):
                learner.optimizer.param_groups[0]["lr"] = learning_rate(recipe, run.step, len(batches))
                stepped = learner.step(vectors.take(ranks.share(rows)))
                run.note_loss(stepped.loss, losses)
                if recipe.summary_frequency and index % recipe.summary_frequency == 0:
                    run.read_losses()
                    recent = mean_loss(losses[-recipe.summary_frequency :], learner.model.implicit)
                    deep_recommender.report_norms(run, {"epoch": epoch, "batch": index}, recent)
                for _ in range(recipe.aug_step):
                    stepped = learner.refeed(stepped.outputs)
                    run.note_loss(stepped.loss)
            run.step += 1
        run.read_losses()
        validate(run, learner, predictor, valid, epoch)
        losses.clear()
        run.state["epoch"] = epoch + 1


def is_far_behind(run: Run, recipe: Recipe, tuner: Tuner, epoch: int) -> bool:
    """Whether the network, judged once before this epoch, would get next to no share of the blend."""
    is_judged_now = epoch == math.ceil(TRIAL_SHARE * recipe.num_epochs)
    can_be_judged = tuner.implicit and tuner.users >= LEAST_TRIAL_USERS
    if not (recipe.give_up_below and is_judged_now and can_be_judged):
        return False
    is_behind = run.best["valid"]["ndcg"] < recipe.give_up_below * tuner.partner_ndcg()
    return bool(ranks.total(is_behind))  # all ranks must agree


def mean_loss(losses: Sequence[float], implicit: bool) -> dict[str, float]:
    mean = sum(losses) / len(losses)
    if implicit:
        return {"train_loss": mean}
    return {"train_rmse": math.sqrt(max(mean, 0))}


def validate(run: Run, learner: Learner, predictor: Predictor, valid: Ratings | None, epoch: int) -> None:
    model = learner.model
    recipe = learner.recipe
    found = {}
    if epoch % recipe.save_every == 0 or epoch == recipe.num_epochs - 1:
        if valid:
            found = scores.evaluate(predictor, valid, recipe.min_ratings)
        run.keep_if_best(found, "ndcg" if model.implicit else "rmse")
        if recipe.snapshots and run.folder:
            checkpoint.save(run.folder / f"model.epoch_{epoch}", checkpoint.snapshot(model))
    row = {"epoch": epoch, "lr": learner.optimizer.param_groups[0]["lr"]}
    row |= mean_loss(run.state["losses"], model.implicit)
    row |= {f"valid_{name}": found.get(name) for name in ("rmse", "recall", "ndcg")}
    upstreams_events = {"Training_RMSE_per_epoch": row.get("train_rmse"), "EVALUATION_RMSE": found.get("rmse")}
    events = row if model.implicit else upstreams_events
    run.record(row, events | {"Epoch_time": run.seconds})


def finish(run: Run, recipe: Recipe, data: Data, learned: np.ndarray, tuner: Tuner | None) -> None:
    run.save()  # since what follows can take minutes
    best = run.best_model()
    make_predictor = partial(Predictor, best, recipe.major, learned=learned)
    closing = close(make_predictor, data, run.best["valid"], recipe.min_ratings, recipe.blend, tuner)
    run.best["choice_weight"] = closing.choice_weight
    if closing.partner:
        run.final["partner"] = closing.partner
    if run.folder:
        checkpoint.save(run.folder / "model.last", checkpoint.snapshot(run.model))
        (run.folder / "model.onnx").unlink(missing_ok=True)  # of the run before it was extended
        if recipe.onnx is not False:
            export_onnx(run.folder / "model.onnx", best, data, recipe.major)
        if data.is_demo:
            data.write_test(run.folder / "demo_test.csv")
    finish_blend(run, closing.valid, closing.test, closing.baselines)


def train(args: Namespace) -> None:
    folder = Path(args.output_dir)
    with Run(args, TRAINER, __file__, OWN_FILES, write=not args.nooutput) as run:
        run.inherit(NO_EFFECT_ON_WEIGHTS, RELEASED)
        hardware = select_hardware(args)
        upstreams_start = folder / "model"
        source = run.starting_weights(upstreams_start if upstreams_start.is_file() else None)
        if "encoders" in source and "counts" not in args.typed:  # it must stay the same kind of model
            args.counts = "count_scale" in source["encoders"]["schema"]
        data = load_data(args)
        source_shapes = {name: value for name, value in source.get("settings", {}).items() if name in MODEL_FLAGS}
        size_to_data(args, data, run.saved_settings or source_shapes)
        check_against_data(args, data)
        recipe = cli.pick(Recipe, args)

        column_ids = data.column_ids(args.major)
        model = new_model(vars(args), len(column_ids), data.implicit, hardware)
        predictor = Predictor(model, args.major, data.train)
        learner = Learner(model, recipe, hardware)
        if model.centred:
            biases = predictor.biases
            model.column_means.copy_(torch.from_numpy(biases.mean + biases.columns))
            model.spread.fill_(biases.spread)
        if source:
            copy_weights(model, source, column_ids, args.major)
        del source  # it may be as large as the model

        may_change = list(NO_EFFECT_ON_WEIGHTS)
        if args.lr_schedule != "linear":  # a linear schedule depends on the run's length
            may_change.append("num_epochs")
        if not data.implicit:  # on implicit data it affects which model is best
            may_change.append("min_ratings")
        measures = ["train_loss", "valid_recall", "valid_ndcg"] if data.implicit else ["train_rmse", "valid_rmse"]
        per_epoch = math.ceil(predictor.vectors.shape[0] / args.batch_size)
        run.begin(
            model,
            [learner.optimizer],
            steps=run.state.get("stopped_at", args.num_epochs * per_epoch),
            encoders=data.encoders(predictor.learned),
            data=data.fingerprints(),
            columns=["epoch", "lr", *measures],
            may_change=may_change,
        )
        if not run.finished:
            log.settings(args, "num_epochs", "batch_size", "weight_decay")
            tuner = tuner_of(predictor, data, recipe.min_ratings) if recipe.blend else None
            train_epochs(run, learner, predictor, data.valid, tuner)
            finish(run, recipe, data, predictor.learned, tuner)
        elif args.onnx and not (folder / "model.onnx").exists():
            export_onnx(folder / "model.onnx", run.best_model(), data, args.major)

        example = folder / "demo_test.csv" if data.is_demo else "FILE"
        next_flags = [f"--predict {shlex.quote(str(example))}", "--recommend 10"]
        if data.implicit:
            run.report("ndcg", "popularity", next_flags)
        else:
            run.report("rmse", "mean rating; popularity", next_flags)


def benchmark(args: Namespace, width: int = 197_951) -> None:
    """Upstream's benchmark: updates on one dense random batch. It writes no files."""
    hardware = select_hardware(args)
    if "auto" in vars(args).values():
        raise InputError("--benchmark has no data to size a model by; use --preset paper or upstream")
    if "batch_size" not in args.typed:
        args.batch_size = 256
    with Run(args, TRAINER, __file__, write=False) as run:
        model = new_model(vars(args), width, False, hardware)
        learner = Learner(model, cli.pick(Recipe, args), hardware)
        x = torch.randn(args.batch_size, width).to(hardware.device)
        run.begin(model, [learner.optimizer], steps=args.benchmark + 1, encoders={}, data={}, columns=[])
        while run.step < run.steps:  # the first is not timed
            run.stop_if_asked()
            with run.timed(len(x)):
                loss = run.require_finite(learner.refeed(x).loss.item())
            log.info(log.fields({"step": run.step, "loss": loss}))
            run.step += 1
        run.finish({}, {}, {}, {})
        log.info(log.fields({name: run.summary[name] for name in ("seconds_per_step", "examples_per_second")}))


# ----------------------------------------------------------------------------------------------------- prediction


def complete_bare_weights(weights: Mapping[str, Tensor], args: Namespace) -> dict[str, Any]:
    """Upstream's files hold no ids and no settings: take these from the training data, the shapes and the flags."""
    settings = vars(build_parser().parse_args([]))
    settings |= {name: getattr(args, name) for name in args.typed}
    settings |= deep_recommender.settings_of(weights, args.checkpoint)
    if not args.train_data:
        raise InputError(f"{args.checkpoint} holds no ids; add --path_to_train_data with the data it was trained on")
    data = load_ratings(Sources(args.train_data), reader_of(args))
    learned = np.ones(len(data.column_ids(settings["major"])), bool)
    return {"model": weights, "settings": settings, "encoders": data.encoders(learned)}


def load_model(args: Namespace, hardware: Hardware) -> Recommender:
    saved = checkpoint.load_trained(args, TRAINER)
    if "encoders" not in saved:
        saved = complete_bare_weights(saved["model"], args)
    settings = saved["settings"]
    encoders = saved["encoders"]
    cli.refuse_other_model(args, settings, MODEL_FLAGS)
    learned = encoders["learned"].numpy()
    model = build_model(settings, len(learned), encoders["schema"]["implicit"])
    checkpoint.copy_weights(model, saved["model"])
    known = stored_ratings(encoders, "known")
    predictor = Predictor(model.to(hardware.device), settings["major"], known, learned)
    predictor.blend = Blend.of(saved.get("partner"), known, model.implicit)
    min_ratings = settings["min_ratings"] if args.min_ratings == "auto" else args.min_ratings
    return Recommender(predictor, encoders, saved.get("choice_weight", scores.DEFAULT_CHOICE_WEIGHT), min_ratings)


def predict(args: Namespace) -> None:
    """Write a prediction for each row of --predict. Under upstream's flags, the file has upstream's layout."""
    as_upstream = args.preset == "upstream" and args.predict == args.valid_data
    if as_upstream and not args.predictions_path:
        args.predictions_path = "out.txt"
    path = output_path(args)
    loaded = load_model(args, select_hardware(args))
    asked = loaded.catalogue.read_pairs(args.predict, reader_of(args))
    if as_upstream:
        asked.lines = deep_recommender.in_its_order(usable(asked.lines, args.predict, loaded.predictor.model.implicit))
    predicted = answers.predict_pairs(loaded.predictor, asked.lines, rounded=args.round)
    if as_upstream:
        deep_recommender.write_predictions(path, asked, predicted.values)
    else:
        answers.write_predictions(path, asked, predicted, loaded.catalogue)


def recommend(args: Namespace) -> None:
    """Write the best unrated items of the users that the flags name, or of all. Or write similar items."""
    path = output_path(args, "similar.csv" if args.similar_to else "recommendations.csv")
    loaded = load_model(args, select_hardware(args))
    allowed = None if args.allowed is None else listed(args.allowed)
    wanted = Wanted(args.recommend, listed(args.exclude or ""), allowed)
    if args.similar_to:
        loaded.write_similar(path, listed(args.similar_to), wanted)
        return
    users = args.predict
    if args.history is not None:
        users = loaded.rows_of(args.user or NEW_USER, history_of(args.history))
    elif args.user is not None:
        users = Frame(listed(args.user), loaded.catalogue.header("user"))
    asked = loaded.catalogue.read_users(users, reader_of(args)) if users else None
    loaded.write(path, asked, wanted)


def load(path: serving.Location, device: str = "cpu") -> RatingModel:
    """The trained model of a run's folder or a checkpoint. It has `predict`, `recommend` and `similar`."""
    args = build_parser().for_model(path)
    with serving.loading(device) as hardware:
        return RatingModel(load_model(args, hardware))


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_flags(argv)
    if args.path_to_predictions:
        deep_recommender.score_predictions(args.path_to_predictions, cli.pick(ReadOptions, args), args.round)
        return
    if args.benchmark:
        benchmark(args)
        return
    applying = args.predict or args.recommend
    if not applying or (args.train_data and not args.checkpoint):
        train(args)
    if args.recommend:
        recommend(args)
    elif args.predict:
        predict(args)


if __name__ == "__main__":
    sys.exit(main())
