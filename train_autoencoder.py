"""Deep autoencoder for ratings: predicts how a user would rate an item, and recommends items.

A user is a vector over all items (or an item a vector over all users), and the network fills in its gaps.
Kuchaiev and Ginsburg 2017, arXiv:1708.01715; "upstream" is NVIDIA's DeepRecommender.

The data is a table of user, item and rating. Without a rating column, each row is just an interaction.

  python train_autoencoder.py                            # a demo on generated ratings
  python train_autoencoder.py --train_data ratings.csv   # the same command resumes a stopped run
  python train_autoencoder.py --predict pairs.csv
  python train_autoencoder.py --recommend 10
"""

import contextlib
import functools
import hashlib
import importlib.util
import io
import json
import logging
import math
import re
import sys
import warnings
from argparse import Namespace
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import checkpoint, cli, device, dialect, files, folder, log, ops, predictions, ranks, stop
from common.cells import Vocabulary, is_number, looks_like_time
from common.errors import InputError, require
from common.run import Run
from common.tables import SUFFIXES, Table, find_column

__all__ = ["Autoencoder", "main"]

TRAINER = "train_autoencoder"

# ---------------------------------------------------------------------------------------------- flags and presets

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {  # in place, which spares a (B, N) array
    "selu": F.selu_, "relu": F.relu_, "relu6": lambda x: F.relu6(x, inplace=True), "sigmoid": torch.sigmoid_,
    "tanh": torch.tanh_, "elu": F.elu_, "lrelu": F.leaky_relu_, "swish": F.silu, "none": lambda x: x,
}  # fmt: skip
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "momentum": functools.partial(torch.optim.SGD, momentum=0.9, fused=True),
    "adam": functools.partial(torch.optim.Adam, fused=True),
    "adamw": functools.partial(torch.optim.AdamW, fused=True),
    "adagrad": torch.optim.Adagrad,
    "rmsprop": functools.partial(torch.optim.RMSprop, momentum=0.9),
}
TUNED = {
    "non_linearity_type": "relu", "skip_last_layer_nl": True, "normalise": True, "hide_prob": 0.3, "drop_prob": 0.3,
    "optimizer": "adamw", "lr": 0.003, "lr_schedule": "linear", "save_every": 1, "snapshots": False,
    "summary_frequency": 0,
    **dict.fromkeys(["major", "hidden_layers", "batch_size", "weight_decay", "num_epochs"], "auto"),  # size_to_data
}  # fmt: skip
PAPER = {"hidden_layers": [512, 512, 1024], "drop_prob": 0.8, "lr": 0.005, "batch_size": 128, "aug_step": 1}
PRESETS: dict[str, dict[str, Any]] = {
    "demo": TUNED | {"hidden_layers": [128]},
    "tuned": TUNED,
    "upstream": {"valid_fraction": 0.0, "output_dir": "logs"},
    "paper": PAPER | {"num_epochs": 102, "summary_frequency": 1000},
}
ALIASES = {
    "--train_data": "--path_to_train_data", "--valid_data": "--path_to_eval_data", "--output_dir": "--logdir",
    "--checkpoint": "--save_path",
}  # fmt: skip
MODEL_FLAGS = ["hidden_layers", "non_linearity_type", "constrained", "skip_last_layer_nl", "normalise", "major"]
NO_EFFECT_ON_WEIGHTS = """user_column item_column rating_column time_column summary_frequency snapshots onnx nooutput
    recommend round""".split()


def build_parser() -> cli.Parser:
    parser = cli.Parser(TRAINER, __doc__, PRESETS, ALIASES)
    add = parser.group("start here")
    add("--recommend", type=cli.positive, metavar="K", help="the K best unrated items per user (of --predict, or all)")
    add("--min_ratings", type=cli.count, default=5, help="items with fewer ratings are recommended last")

    add = parser.group("columns, by name or by number from 1 (each is guessed unless given)")
    add("--user_column", metavar="COLUMN", help="user ids")
    add("--item_column", metavar="COLUMN", help="item ids")
    add("--rating_column", metavar="COLUMN", help="ratings; none: learn only which items go together")
    add("--time_column", metavar="COLUMN", help="orders the rows for --split last; none: the file's order")
    dialect.add_flags(parser.group)

    add = parser.group("model")
    add("--hidden_layers", type=cli.integers(1), default=[1024, 512, 512, 128], help="encoder widths")
    add("--non_linearity_type", choices=list(ACTIVATIONS), default="selu", help="activation")
    add("--constrained", **cli.OFF, help="the decoder shares the encoder's matrices")
    add("--skip_last_layer_nl", **cli.OFF, help="the output layer is linear")
    add("--major", choices=["user", "item"], default="user", help="what one input vector stands for")
    add("--normalise", **cli.OFF, help="learn what biases leave over, from vectors scaled by their length")

    add = parser.group("training")
    add("--num_epochs", type=cli.positive, default=50, help="passes over the data")
    add("--batch_size", type=cli.positive, default=64, help="vectors per step, over all devices")
    add("--optimizer", choices=list(OPTIMIZERS), default="momentum", help="momentum is SGD with momentum 0.9")
    add("--lr", type=cli.nonnegative, default=1e-5, help="learning rate")
    add("--lr_schedule", choices=["halving", "linear"], default="halving", help="halving acts on momentum only")
    add("--weight_decay", type=cli.nonnegative, default=0.0, help="added to the gradient; decoupled under adamw")
    add("--drop_prob", type=cli.fraction, default=0.0, help="dropout on the code")
    add("--hide_prob", type=cli.fraction, default=0.0, help="share of ratings hidden from the input to be predicted")
    add("--aug_step", type=int, default=-1, help="re-feeding updates after each batch; 0 or less: none")
    add("--noise_prob", type=cli.fraction, default=0.0, help="dropout on the re-fed vector")

    add = parser.group("outputs and other modes")
    add("--save_every", type=cli.positive, default=3, help="epochs between validations")
    add("--snapshots", **cli.ON, help="write model.epoch_N at each validation")
    add("--summary_frequency", type=cli.count, default=100, help="batches between lines of loss and norms; 0: none")
    add("--onnx", **cli.GUESSED, help="write model.onnx (default: if onnxscript is installed)")
    add("--nooutput", **cli.OFF, help="write no files, but for the trace of --profile")
    add("--path_to_predictions", metavar="FILE", help="only print the RMSE of a predictions file in upstream's layout")
    add("--round", **cli.OFF, help="round predictions to whole numbers when scoring a file")
    add("--benchmark", type=cli.positive, nargs="?", const=5, help="only time N steps (5) on upstream's random batch")
    return parser


def parse_flags(argv: Sequence[str] | None) -> Namespace:
    parser = build_parser()
    args = parser.parse(argv)
    applying = args.predict or args.recommend or args.checkpoint or args.predictions_path
    if args.benchmark:
        parser.apply_preset(args, "paper")
    elif (args.typed.get("train_data") or args.typed.get("valid_data") or "").startswith("--path_to"):
        parser.apply_preset(args, "upstream")
    else:
        parser.apply_preset(args, parser.implied_by_data(args, args.recommend))
    if (args.test_data or (args.valid_data and not applying)) and not args.train_data:
        parser.error("validation and test data need --train_data; --predict FILE scores a trained model")
    if applying and not (args.predict or args.recommend):  # upstream predicts its evaluation data
        if not (args.valid_data and (args.checkpoint or args.preset == "upstream")):
            parser.error("say what to apply the model to, with --predict FILE or --recommend K")
        args.predict = args.valid_data
        args.checkpoint = args.checkpoint or ("autorec.pt" if Path("autorec.pt").exists() else args.output_dir)
    if args.nooutput and (applying or args.onnx or args.tensorboard):
        parser.error("--nooutput contradicts the flags that ask for a file")
    cli.warn_unused(args, "noise_prob", args.noise_prob > 0 >= args.aug_step, "without --aug_step")
    for module in ("onnx", "onnxscript") if args.onnx else ():
        require(module, "--onnx", "onnx onnxscript")
    return args


def size_to_data(args: Namespace, data: "Data", inherited: Mapping[str, Any]) -> None:
    """Settle the flags that a preset leaves at `auto`."""
    users, items = data.train.shape
    weights = max(15_000_000, len(data.train.values) * 3 // 4)  # so that memory follows the data
    # Item vectors predict better, unless there are so many users that the layers would have to be thin.
    too_many_users = users > max(items, min(weights / (3 * 128), 10 * items))
    cli.settle(args, inherited, major="user" if data.implicit or too_many_users else "item")
    vectors, width = (users, items) if args.major == "user" else (items, users)
    cli.settle(args, inherited, hidden_layers=[int(np.clip(weights // (3 * width), 32, 384))])
    cli.settle(args, inherited, batch_size=int(np.clip(math.ceil(vectors / 24), 4, np.clip(2**24 // width, 32, 1024))))
    steps = math.ceil(vectors / args.batch_size)
    cli.settle(args, inherited, num_epochs=max(30, 360 // steps))
    # Weights fade over the same number of epochs, however many steps an epoch has.
    cli.settle(args, inherited, weight_decay=round(36 / max(steps, 24), 5) if args.optimizer == "adamw" else 0.0)
    if data.implicit and args.major == "item":
        raise InputError("data without ratings is ranked per user, so it needs --major user")
    if data.implicit and args.aug_step > 0:
        log.warn("--aug_step does nothing on data without ratings")
        args.aug_step = 0


# ----------------------------------------------------------------------------------------------------------- data

COLUMN_NAMES = {
    "user": "userid user uid customerid customer visitorid reviewerid memberid sessionid userkey username".split(),
    "item": """itemid item iid movieid movie productid product bookid isbn asin artistid songid trackid jokeid animeid
        businessid gameid articleid filmid film sku""".split(),
    "rating": "rating ratings score stars overall bookrating rate grade label liked".split(),
    "time": "timestamp time date datetime ts unixreviewtime createdat ratedat eventtime".split(),
}
TIME_NAME = re.compile(r"(?i:(^|[\W_])(time|date|timestamp)($|[\W_]))|[a-z](Time|Date)$")
MAX_RATING = 1e15  # its square must fit float32
# "names": the training file's columns; "user", "item", "rating", "time": an index or None; "implicit"
Schema = dict[str, Any]


class Lines(NamedTuple):
    """A file's rows in order. An empty id is -1, and a missing rating NaN."""

    users: np.ndarray
    items: np.ndarray
    ratings: np.ndarray | None
    times: np.ndarray | None = None

    def where(self, keep: np.ndarray) -> "Lines":
        return self if keep.all() else Lines(*(part if part is None else part[keep] for part in self))  # type: ignore


@dataclass
class Ratings:
    """A sparse matrix in compressed rows. An entry is a rating whatever its value, so 0 is not "unrated"."""

    starts: np.ndarray  # (rows + 1,) where each row's entries begin
    columns: np.ndarray  # (entries,) int32, ascending within a row
    values: np.ndarray  # (entries,) float32
    shape: tuple[int, int]

    @staticmethod
    def build(rows: np.ndarray, columns: np.ndarray, values: np.ndarray, shape: tuple[int, int]) -> "Ratings":
        """Of repeated entries the last is kept. Sorts a band of rows at a time, to need little spare memory."""
        counts = np.zeros(shape[0], np.int64)
        sorted_columns, sorted_values, filled = np.empty(len(rows), np.int32), np.empty(len(rows), values.dtype), 0
        for low, high, entries in bands(rows, shape[0]):
            keys, order = stable_sort((rows[entries] - low).astype(np.int64) * shape[1] + columns[entries])
            kept = entries[order[np.append(keys[1:] != keys[:-1], True)]]
            counts[low:high] = np.bincount(rows[kept] - low, minlength=high - low)
            sorted_columns[filled : filled + len(kept)] = columns[kept]
            sorted_values[filled : filled + len(kept)] = values[kept]
            filled += len(kept)
        return Ratings(np.append(0, counts.cumsum()), sorted_columns[:filled], sorted_values[:filled], shape)

    def counts(self) -> np.ndarray:
        return np.diff(self.starts)

    def rows(self) -> np.ndarray:
        return np.repeat(np.arange(self.shape[0], dtype=np.int32), self.counts())

    def take(self, rows: np.ndarray) -> "Ratings":
        counts = self.starts[rows + 1] - self.starts[rows]
        starts, entries = np.append(0, counts.cumsum()), ops.ranges(self.starts[rows], counts)
        return Ratings(starts, self.columns[entries], self.values[entries], (len(rows), self.shape[1]))

    def where(self, keep: np.ndarray) -> "Ratings":
        if 2 * np.count_nonzero(keep) < len(keep):  # list the rarer kind, which takes less memory
            starts = np.searchsorted(np.flatnonzero(keep), self.starts)
        else:
            starts = self.starts - np.searchsorted(np.flatnonzero(~keep), self.starts)
        return Ratings(starts, self.columns[keep], self.values[keep], self.shape)

    def pieces(self) -> Iterator["Ratings"]:
        """Views of consecutive rows, about a million entries each."""
        cuts = np.unique([0, *np.searchsorted(self.starts, range(0, len(self.values), 1 << 20)), self.shape[0]])
        for low, high in pairwise(cuts):
            stop.check()
            entries = slice(self.starts[low], self.starts[high])
            starts = self.starts[low : high + 1] - self.starts[low]
            yield Ratings(starts, self.columns[entries], self.values[entries], (high - low, self.shape[1]))

    def column_sums(self, term: Callable[["Ratings"], np.ndarray | None] = lambda _: None) -> np.ndarray:
        """Per column, the sum of a term over its entries; by default their number."""
        return sum((np.bincount(p.columns, term(p), self.shape[1]) for p in self.pieces()), np.zeros(self.shape[1]))

    def transposed(self) -> "Ratings":
        return Ratings.build(self.columns, self.rows(), self.values, (self.shape[1], self.shape[0]))

    def sparse(self, values: Tensor | None = None) -> Tensor:
        indices = torch.from_numpy(self.starts.astype(np.int32)), torch.from_numpy(self.columns)
        return csr(*indices, torch.from_numpy(self.values) if values is None else values, self.shape)

    def tensors(self, where: torch.device, dense: bool = False) -> tuple[Tensor, Tensor]:
        """The ratings, and ones at their places: sparse for a CPU, dense for a GPU."""
        x, rated = self.sparse(), self.sparse(torch.ones(len(self.values)))
        return (x, rated) if where.type == "cpu" and not dense else (x.to(where).to_dense(), rated.to(where).to_dense())


def stable_sort(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sorted keys and their positions. Sorting both packed in one number is several times faster than argsort."""
    bits = len(keys).bit_length()
    if keys.max() >> (63 - bits):
        return np.sort(keys), np.argsort(keys, kind="stable")
    packed = np.sort(keys << bits | np.arange(len(keys)))
    return packed >> bits, packed & (1 << bits) - 1


def bands(rows: np.ndarray, height: int) -> Iterator[tuple[int, int, np.ndarray]]:
    """Up to 32 ranges of rows with about equally many entries, each with the positions of those."""
    sample = np.sort(rows[:: len(rows) // 4096 + 1])
    cuts = np.unique([0, *sample[:: len(sample) // min(32, len(rows) // 200_000 + 1) + 1], height]).tolist()
    for low, high in pairwise(cuts):
        stop.check()
        if len(entries := np.flatnonzero((rows >= low) & (rows < high))):
            yield low, high, entries


def csr(starts: Tensor, columns: Tensor, values: Tensor, shape: Sequence[int]) -> Tensor:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the layout is in beta
        return torch.sparse_csr_tensor(starts, columns, values, tuple(shape), check_invariants=False)


@dataclass
class Data:
    """Rows are users and columns items. Validation and test data number their new ids after the known ones."""

    users: list[str]
    items: list[str]
    schema: Schema
    known: Ratings  # all of --train_data
    train: Ratings  # less what is held out
    valid: Ratings | None
    test: Ratings | None

    @property
    def implicit(self) -> bool:
        return self.schema["implicit"]


def choose_columns(table: Table, args: Namespace) -> Schema:
    """Roles come from flags, then from the usual names, then from the order user, item, rating, time."""
    keys, cells = [dialect.name_key(name) for name in table.names], list(zip(*table.sample, strict=True))
    roles: dict[str, int | None] = {}
    for role in COLUMN_NAMES:
        if (typed := getattr(args, f"{role}_column")) is not None:
            absent = typed == "none" and role in ("rating", "time")
            roles[role] = None if absent else find_column(table.names, typed, f"--{role}_column", table.path)
    if len(typed := [column for column in roles.values() if column is not None]) > len(set(typed)):
        raise InputError("the column flags give one column two roles")
    for role, names in COLUMN_NAMES.items():
        usual = [name + suffix for name in names for suffix in ("", "token", "float")]  # RecBole's user_id:token
        if named := [keys.index(name) for name in usual if name in keys and keys.index(name) not in roles.values()]:
            roles.setdefault(role, named[0])
    free = [c for c, key in enumerate(keys) if c not in roles.values() and (key or not any(keys)) and any(cells[c])]
    free = [c for c in free if keys[c] not in ("id", "index", "rownames") or len(keys) <= 3]
    for role in ("user", "item"):
        if role not in roles:
            if not free:
                raise InputError(f"{table.path}: found no {role} column. Set --{role}_column, or --delimiter")
            roles[role] = free.pop(0)
    times = [c for c in free if looks_like_time(cells[c]) or TIME_NAME.search(table.names[c])]
    roles.setdefault("time", times[0] if times else None)
    free = [c for c in free if c not in times and any(map(is_number, cells[c])) and not keys[c].endswith("id")]
    if "rating" not in roles and any(keys) and len(free) > 1:
        options = ", ".join(table.names[c] for c in free)
        raise InputError(f"{table.path}: which is the rating? Set --rating_column to one of {options}, or none")
    roles.setdefault("rating", free[0] if free else None)
    shown = {role: "none" if c is None else table.names[c] or c + 1 for role in COLUMN_NAMES for c in [roles[role]]}
    log.info(f"columns: {log.fields(shown)}")
    return {"names": table.names, **roles}


def open_table(path: str, args: Namespace, schema: Schema | None = None) -> Table:
    known = [name for names in COLUMN_NAMES.values() for name in names] + (schema["names"] if schema else [])
    known += [name for role in COLUMN_NAMES if not (name := getattr(args, f"{role}_column") or "0").isdigit()]
    upstream = args.preset == "upstream"  # reads .txt files only, and ignores all after the third column
    return Table(path, args, known, [".txt"] if upstream else SUFFIXES, ragged_after=3 if upstream else None)


def read_lines(
    table: Table, schema: Schema, users: Vocabulary, items: Vocabulary, args: Namespace, purpose: str = "score"
) -> Lines:
    """To "train" may need the times, and to "recommend" needs no items."""
    typed, timed = vars(args), purpose == "train" and args.split == "last" and not args.valid_data
    roles = {role: schema[role] for role in COLUMN_NAMES if schema[role] is not None}
    required = [roles["user"]] if purpose == "recommend" else [roles["user"], roles["item"]]
    optional = [column for column in roles.values() if column not in required]
    synonyms = {column: [typed.get(f"{role}_column") or "", *COLUMN_NAMES[role]] for role, column in roles.items()}
    # Arrays grow in place, where a list of chunks would need the memory twice to be joined.
    user_numbers, item_numbers, ratings, times = array("i"), array("i"), array("f"), array("d")
    for chunk in table.chunks(schema["names"], required, optional, synonyms):
        for role, vocabulary, numbers in (("user", users, user_numbers), ("item", items, item_numbers)):
            present = roles[role] in chunk.places
            codes = vocabulary.encode(chunk, roles[role]) if present else np.full(len(chunk), -1, np.int32)
            numbers.frombytes(codes.tobytes())
        column = roles.get("rating", -1)
        # Without names, the column where the training data had ratings may hold times.
        cells = [cell for row in table.sample for cell in row[chunk.places.get(column, len(row)) :][:1]]
        if cells and (purpose == "train" or any(table.names) or not looks_like_time(cells)):
            values = chunk.numbers(column)
            if len(huge := np.flatnonzero(abs(values) > MAX_RATING)):
                raise chunk.error(huge[0], column, f"ratings are limited to {MAX_RATING:g}. Scale them down")
            ratings.frombytes(values.astype(np.float32).tobytes())
        if timed and roles.get("time") in chunk.places:
            times.frombytes(chunk.times(roles["time"]).tobytes())
    if not {len(ratings), len(times)} <= {0, len(user_numbers)}:
        raise InputError(f"{table.path}: some of its files lack the rating or time column that others have")
    if "rating" in roles and not ratings and len(table.names) > 2:
        log.warn(f"{table.path}: no column was taken for the rating. If it has one, name it with --rating_column")
    others = (np.asarray(part) if part else None for part in (ratings, times))
    return Lines(np.asarray(user_numbers), np.asarray(item_numbers), *others)


def usable(lines: Lines, source: object, implicit: bool) -> Lines:
    """The rows that have both ids and a rating. For implicit data none is needed, but one of 0 is no interaction."""
    if lines.ratings is None and not implicit:
        raise InputError(f"{source} has no rating column, but the training data has one")
    keep = (lines.users >= 0) & (lines.items >= 0)
    if lines.ratings is not None:
        keep &= lines.ratings > 0 if implicit else ~np.isnan(lines.ratings)
    if not keep.any():
        raise InputError(f"{source}: no row has a user, an item and a rating. For none, set --rating_column none")
    if dropped := len(keep) - np.count_nonzero(keep):
        log.warn(f"{source}: skipped {dropped:,} rows without a user, an item or a rating{' above 0' * implicit}")
    return lines.where(keep)


def to_ratings(lines: Lines, shape: tuple[int, int], source: object, implicit: bool) -> Ratings:
    values = np.broadcast_to(np.float32(1), len(lines.users)) if implicit or lines.ratings is None else lines.ratings
    ratings = Ratings.build(lines.users, lines.items, values, shape)
    if repeats := len(values) - len(ratings.values):
        log.info(f"{source}: {repeats:,} rows repeat a user and item; the last of each is kept")
    return ratings


def id_hashes(ids: Sequence[str], seed: int) -> np.ndarray:
    digests = (hashlib.blake2b(f"{seed} {name}".encode(), digest_size=8).digest() for name in ids)
    return np.frombuffer(b"".join(digests), "<u8")


def held_at_random(known: Ratings, users: list[str], items: list[str], args: Namespace) -> np.ndarray:
    """A pair's fate depends on its two ids alone, so it stays the same when the file is reordered or grows."""
    user_hashes, item_hashes = id_hashes(users, 2 * args.split_seed), id_hashes(items, 2 * args.split_seed + 1)
    held, first = [], 0
    for piece in known.pieces():
        mixed = user_hashes[first + piece.rows()] * (item_hashes[piece.columns] | np.uint64(1))
        mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
        held.append(mixed < args.valid_fraction * 2.0**64)
        first += piece.shape[0]
    return np.concatenate(held)


def held_last(lines: Lines, shape: tuple[int, int], fraction: float) -> np.ndarray:
    row_numbers = Ratings.build(lines.users, lines.items, np.arange(len(lines.users), dtype=np.int32), shape).values
    order = np.argsort(row_numbers) if lines.times is None else np.lexsort((row_numbers, lines.times[row_numbers]))
    held = np.zeros(len(order), bool)
    held[order[len(order) - round(fraction * len(order)) :]] = True
    return held


def demo_lines() -> tuple[Lines, Lines]:
    """Training and test ratings from four hidden tastes. People mostly rate what is popular or what they like."""
    random = np.random.default_rng(0)
    liking = random.normal(size=(500, 4)) @ random.normal(size=(4, 300)) / 2 + random.normal(size=300) / 3
    users, items = np.nonzero(random.logistic(size=liking.shape) < liking / 2 + random.normal(-1.7, 0.8, size=300))
    stars = np.clip(np.round(3 + liking[users, items] + random.normal(0, 0.4, len(users))), 1, 5)
    lines, is_test = Lines(users, items, stars.astype(np.float32)), random.random(len(users)) < 0.1
    return lines.where(~is_test), lines.where(is_test)


def load_data(args: Namespace) -> Data:
    users, items, source = Vocabulary(), Vocabulary(), args.train_data or "demo"
    if args.train_data:
        table = open_table(args.train_data, args)
        schema = choose_columns(table, args)
        lines = usable(read_lines(table, schema, users, items, args, purpose="train"), source, schema["rating"] is None)
    else:
        schema = {"names": ["user", "item", "rating"], "user": 0, "item": 1, "rating": 2, "time": None}
        users, items = Vocabulary(f"user{n}" for n in range(500)), Vocabulary(f"item{n}" for n in range(300))
        lines = demo_lines()[0]
    schema["implicit"] = implicit = lines.ratings is None or bool((lines.ratings == 1).all())
    if implicit and lines.ratings is not None:
        log.info("every rating is 1, so the rows count as interactions")
    shape, user_ids, item_ids = (len(users), len(items)), users.ids(), items.ids()
    splitting = args.valid_fraction and not args.valid_data
    held = held_last(lines, shape, args.valid_fraction) if splitting and args.split == "last" else None
    known = to_ratings(lines, shape, source, implicit)
    del lines
    data = Data(user_ids, item_ids, schema, known, known, None, None)
    if splitting:
        held = held_at_random(known, user_ids, item_ids, args) if held is None else held
        if held.any() and not held.all():
            data.train, data.valid = known.where(~held), known.where(held)
    for part, path in (("valid", args.valid_data), ("test", args.test_data)):
        if path:
            lines = usable(read_lines(open_table(path, args, schema), schema, users, items, args), path, implicit)
            setattr(data, part, to_ratings(lines, (len(users), len(items)), path, implicit))
    if not args.train_data:
        data.test = to_ratings(demo_lines()[1], shape, source, implicit)
    sizes = {part: len(ratings.values) for part in ("train", "valid", "test") if (ratings := getattr(data, part))}
    kind = "interactions" if implicit else "ratings"
    log.info(f"{shape[0]:,} users, {shape[1]:,} items; {kind}: {log.fields(sizes)}")
    return data


def fingerprints(data: Data) -> dict[str, str]:
    parts = {"training": data.known, "validation": data.valid, "test": data.test}
    arrays = {name: [part.starts, part.columns, part.values] for name, part in parts.items() if part}
    ids = {"training": (data.users, data.items)}
    return {name: folder.fingerprint(*own, *ids.get(name, ())) for name, own in arrays.items()}


# ---------------------------------------------------------------------------------------------------------- model
# B vectors in a batch, N entries in a vector (items, or users with --major item), H the first hidden width.

PRIOR_RATINGS = 10  # a bias or a length is estimated as if this many average ratings were added


class Biases(NamedTuple):
    """A rating is about mean + rows[row] + columns[column]."""

    mean: float
    spread: float
    rows: np.ndarray
    columns: np.ndarray


def fit_biases(ratings: Ratings) -> Biases:
    """By alternating least squares."""
    mean = float(ratings.values.mean(dtype=np.float64))
    variance = ratings.column_sums(lambda piece: (piece.values - np.float64(mean)) ** 2).sum() / len(ratings.values)
    columns, counts = np.zeros(ratings.shape[1]), ratings.column_sums()

    def row_biases(piece: Ratings) -> np.ndarray:
        sums = np.bincount(piece.rows(), piece.values - mean - columns[piece.columns], piece.shape[0])
        return sums / (piece.counts() + PRIOR_RATINGS)

    for _ in range(5):
        sums = ratings.column_sums(lambda piece: piece.values - mean - np.repeat(row_biases(piece), piece.counts()))
        columns = sums / (counts + PRIOR_RATINGS)
    return Biases(mean, math.sqrt(variance) or 1.0, np.concatenate([*map(row_biases, ratings.pieces())]), columns)


def with_values(pattern: Tensor, values: Tensor) -> Tensor:
    return csr(pattern.crow_indices(), pattern.col_indices(), values, pattern.shape)


def product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b by the quickest CPU kernel for its shape."""
    if a.is_sparse_csr:
        bags = a.col_indices(), b.detach(), a.crow_indices()
        return F.embedding_bag(*bags, mode="sum", per_sample_weights=a.values(), include_last_offset=True)
    if b.shape[1] > 4096 and b.T.is_contiguous():
        # As a 1 x 1 convolution this goes to oneDNN, which on AMD cores is twice as fast as MKL.
        return F.conv2d(b.T[None, :, None].permute(0, 3, 1, 2), a[:, :, None, None])[0, :, :, 0].detach()
    return a @ b


class KeptLinear(torch.autograd.Function):
    """x @ weight.T on a CPU. `x` may be sparse, and a sparse `at` asks for those outputs only.

    The weight's gradient goes straight into `gradient`, which is kept between steps, since a fresh array costs more
    than the product. It is added, or overwrites if the array's address is in `stale`.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, at: Tensor | None, gradient: Tensor, stale: set[int]) -> Tensor:
        ctx.save_for_backward(x, weight, at)
        ctx.gradient, ctx.stale = gradient, stale
        if at is None:
            return product(x, weight.T)
        return torch.sparse.sampled_addmm(at, x, weight.T, beta=0).values().clone()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, at = ctx.saved_tensors
        dy = dy if at is None else with_values(at, dy.contiguous())
        target, left, right = (ctx.gradient.T, x, dy) if x.is_sparse_csr else (ctx.gradient, dy, x)
        left = left.t().to_sparse_csr() if left.is_sparse_csr else left.T
        target.addmm_(left, right, beta=0 if target.data_ptr() in ctx.stale else 1)
        ctx.stale.discard(target.data_ptr())
        return product(dy, weight) if ctx.needs_input_grad[0] else None, None, None, None, None


class Autoencoder(nn.Module):
    """Upstream's network, with its parameter names, over vectors of `width` entries.

    `normalise` scales the first layer by a vector's length. Unless the data is `implicit`, the network then also
    learns only what the biases leave over, and has a second input that tells an average rating from none.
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
        self.activation, self.drop_prob, self.linear_output = non_linearity_type, drop_prob, skip_last_layer_nl
        self.stale: set[int] = set()
        self.normalise, self.implicit, self.centred = normalise, implicit, normalise and not implicit

        def matrix(outputs: int, inputs: int, by_column: bool = False) -> nn.Parameter:
            # Stored column by column, a wide input layer holds the weights of one entry side by side.
            weight = torch.empty(inputs, outputs).T if by_column else torch.empty(outputs, inputs)
            return nn.Parameter(nn.init.xavier_uniform_(weight))

        layers = list(zip(hidden_layers, [width, *hidden_layers], strict=False))  # (outputs, inputs)
        self.encode_w = nn.ParameterList(matrix(*layer, by_column=k == 0) for k, layer in enumerate(layers))
        self.encode_b = nn.ParameterList(torch.zeros(outputs) for outputs, _ in layers)
        self.decode_w = nn.ParameterList(matrix(*layer[::-1]) for layer in layers[::-1] if not constrained)
        self.decode_b = nn.ParameterList(torch.zeros(inputs) for _, inputs in layers[::-1])
        if self.centred:
            self.rated_w = matrix(*layers[0], by_column=True)
            self.register_buffer("column_means", torch.zeros(width))
        self.register_buffer("spread", torch.tensor(1.0), persistent=normalise)
        self.register_buffer("gain", torch.tensor(1.0), persistent=self.centred)  # trust in the network: `evaluate`

    def forward(self, x: Tensor, rated: Tensor | None = None) -> Tensor:
        """(B, N) ratings, 0 where unrated -> (B, N) predictions. `rated` is 1 at the ratings, by default x != 0."""
        return self.output(*self.hidden(x, (x != 0).to(x.dtype) if rated is None and self.normalise else rated))

    def hidden(self, x: Tensor, rated: Any) -> tuple[Tensor, Tensor]:
        """Dense or sparse vectors -> the input of the last layer (B, H), and each vector's own bias (B, 1)."""
        f, bias = ACTIVATIONS[self.activation], torch.zeros(x.shape[0], 1, device=x.device)
        if self.centred and x.is_sparse_csr:
            x = with_values(x, (x.values() - self.column_means[x.col_indices()]) / self.spread)
        elif self.centred:
            x = (x - self.column_means) * rated / self.spread
        h = self.linear(x, self.encode_w[0])
        if self.normalise:
            ones = torch.ones(x.shape[1], 1, device=x.device)  # a product sums rows in either layout
            length = rated @ ones + PRIOR_RATINGS
            if self.centred:
                h, bias = h + self.linear(rated, self.rated_w), self.spread * (x @ ones) / length
            h = h * length.rsqrt()
        h, depth = f(h + self.encode_b[0]), len(self.encode_b)
        for k in range(1, depth):
            h = f(self.linear(h, self.encode_w[k]) + self.encode_b[k])
        h = ops.dropout(h, self.drop_prob * self.training)
        for k in range(depth - 1):
            h = f(self.linear(h, *self.decoder_weight(k)) + self.decode_b[k])
        return h, bias

    def output(self, h: Tensor, bias: Tensor, at: Tensor | None = None) -> Tensor:
        """All outputs (B, N); those at the entries of a sparse `at` (entries,); or those of the columns `at` (B, C)."""
        (weight, tied), columns = self.decoder_weight(len(self.decode_b) - 1), at

        def per_output(vector: Tensor) -> Tensor:
            return vector if columns is None else vector.index_select(0, columns)  # its backward is deterministic

        if at is None:
            y = self.linear(h, weight, tied)
        elif at.is_sparse_csr:
            y, columns = self.linear(h, weight, tied, at), at.col_indices()
            bias = bias[:, 0].repeat_interleave(at.crow_indices().diff())
        else:
            y = h @ per_output(weight.T if tied else weight).T
        y += per_output(self.decode_b[-1])
        y = y if self.linear_output else ACTIVATIONS[self.activation](y)
        if self.centred:
            y = per_output(self.column_means) + bias + self.spread * (y if self.training else self.gain * y)
        return y

    def decoder_weight(self, k: int) -> tuple[Tensor, bool]:
        """The matrix of a decoder layer, and whether it is the encoder's, to be transposed."""
        return (self.decode_w[k], False) if len(self.decode_w) else (self.encode_w[len(self.encode_b) - 1 - k], True)

    def linear(self, x: Tensor, weight: Tensor, transposed: bool = False, at: Tensor | None = None) -> Tensor:
        if at is None and not x.is_sparse_csr and not (weight.is_cpu and self.training):
            return x @ (weight if transposed else weight.T)
        if torch.is_grad_enabled() and weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        gradient = weight.grad.T if transposed and weight.grad is not None else weight.grad
        return KeptLinear.apply(x, weight.T if transposed else weight, at, gradient, self.stale)

    def clear_gradients(self) -> None:
        """Like zero_grad, but keeps the arrays; and a matrix's on a CPU is only marked, for KeptLinear to overwrite."""
        for parameter in self.parameters():
            if parameter.grad is not None and parameter.is_cpu and parameter.dim() == 2:
                self.stale.add(parameter.grad.data_ptr())
            elif parameter.grad is not None:
                parameter.grad.zero_()


def build_model(settings: Mapping[str, Any], width: int, implicit: bool) -> Autoencoder:
    flags = {name: settings[name] for name in (*MODEL_FLAGS, "drop_prob") if name != "major"}
    return Autoencoder(width, **flags, implicit=implicit)


def run_network(net: nn.Module, given: Ratings, wanted: Ratings, keep_all: bool = False) -> tuple[Tensor, Any]:
    """Outputs at the entries of `wanted` and, with `keep_all`, all of them as a constant (B, N). `net` is the model
    or its DataParallel; off a CPU the batch is dense. Without ratings, an output is a log-probability."""
    model = cast(Autoencoder, getattr(net, "module", net))
    where = model.spread.device
    if net is model and where.type == "cpu":
        hidden = model.hidden(*given.tensors(where))
        if not model.implicit:
            with torch.no_grad():
                everything = model.output(*hidden) if keep_all else None
            return model.output(*hidden, wanted.sparse()), everything
        y = model.output(*hidden)
    else:
        y = net(*given.tensors(where, dense=True)).float()
    if model.implicit:
        if model.training and wanted is not given:  # what the user is known to have need not compete
            y = y.index_put(entries_of(given, where), torch.tensor(-1e4, device=where))
        y = y.log_softmax(1)
    return y[entries_of(wanted, where)], y.detach()


def entries_of(ratings: Ratings, where: torch.device) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(ratings.rows()).to(where), torch.from_numpy(ratings.columns).to(where)


# ----------------------------------------------------------------------------------------------------- evaluation

TOP = 10  # recall and NDCG are taken over this many recommendations
CHOICE_WEIGHTS = [0.0, 0.25, 0.5, 1.0, 2.0]  # of Predictor.choices beside the predicted rating; validation picks one
DEFAULT_CHOICE_WEIGHT = 1.0
VALIDATION_USERS = 5000  # ranking all items is costly, so validation does it for a sample
Scores = dict[str, Any]


class Predictor:
    """A model with the ratings that it reads, by user. `learned` marks the columns that training has seen."""

    def __init__(self, model: Autoencoder, major: str, known: Ratings, learned: np.ndarray | None = None) -> None:
        self.model, self.by_user, self.known = model, major == "user", known
        self.vectors = known if self.by_user else known.transposed()
        self.learned = self.vectors.column_sums() > 0 if learned is None else learned
        self.biases, self.item_counts = fit_biases(self.vectors), known.column_sums()
        self.liked_from = -math.inf if model.implicit else min(self.biases.mean, known.values.max())
        self.popularity = known.column_sums(lambda piece: piece.values >= self.liked_from)
        self.item_sums = known.column_sums(lambda piece: piece.values)
        self.limits = (known.values.min(), known.values.max()) if model.centred else (-math.inf, math.inf)
        self.device = model.spread.device

    def fallback(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """The prediction without the network, for ids that it does not know."""

        def lookup(values: np.ndarray, numbers: np.ndarray, default: float = 0.0) -> np.ndarray:
            return np.append(values, default)[np.minimum(numbers, len(values))]

        if self.model.implicit:
            return lookup(self.item_counts / self.item_counts.sum(), items)
        if self.model.centred:
            rows, columns = (users, items) if self.by_user else (items, users)
            return self.biases.mean + lookup(self.biases.rows, rows) + lookup(self.biases.columns, columns)
        means = np.where(self.item_counts, self.item_sums / np.maximum(self.item_counts, 1), self.biases.mean)
        return lookup(means, items, self.biases.mean)

    @torch.no_grad()
    def predict(self, users: np.ndarray, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Unclipped predictions for pairs, and which of them come from the network."""
        self.model.eval()
        rows, columns = (users, items) if self.by_user else (items, users)
        height, width = self.vectors.shape
        seen = np.append(self.vectors.counts() > 0, False)[np.minimum(rows, height)]
        seen &= np.append(self.learned, False)[np.minimum(columns, width)]
        pairs, index = np.unique(rows[seen].astype(np.int64) * width + columns[seen], return_inverse=True)
        starts = np.searchsorted(pairs, np.arange(height + 1) * width)
        wanted = Ratings(starts, (pairs % width).astype(np.int32), np.ones(len(pairs), np.float32), (height, width))
        outputs = [np.zeros(0, np.float32)]
        dense = self.model.implicit or self.device.type != "cpu"
        for batch in in_batches(np.flatnonzero(wanted.counts()), width if dense else 1, "predicting"):
            outputs.append(run_network(self.model, self.vectors.take(batch), wanted.take(batch))[0].cpu().numpy())
        values = self.fallback(users, items)
        values[seen] = (np.exp if self.model.implicit else np.asarray)(np.concatenate(outputs))[index]
        if not self.by_user and (late := np.flatnonzero(~self.learned & (self.known.counts() > 0))).size:
            # Users whose ratings were all held out have no trained column.
            asked = np.flatnonzero(np.isin(users, late) & (items < height))
            asked = asked[np.argsort(users[asked], kind="stable")]
            for own in filter(len, np.split(asked, np.flatnonzero(np.diff(users[asked])) + 1)):
                blend = self.blend_of_known_users(self.known.take(users[own[:1]]))
                values[own], seen[own] = blend.numpy()[items[own]], True
        return values, seen

    @torch.no_grad()
    def all_items(self, users: np.ndarray, profiles: Ratings) -> Tensor:
        """(users, items) outputs, given each user's ratings. User -1 is new, or has ratings that training had not."""
        self.model.eval()
        if self.by_user:
            y = self.model.output(*self.model.hidden(*profiles.tensors(self.device))).cpu()
            return y.log_softmax(1) if self.model.implicit else y
        y = self.model.output(*self.item_states, torch.from_numpy(users.clip(0)).to(self.device)).T.contiguous().cpu()
        for row in np.flatnonzero((users < 0) | ~self.learned[users]):
            y[row] = self.blend_of_known_users(profiles.take(np.array([row])))
        return y

    @functools.cached_property
    def item_states(self) -> tuple[Tensor, Tensor]:
        batches = in_batches(np.arange(self.vectors.shape[0]), self.vectors.shape[1], "encoding items")
        states = [self.model.hidden(*self.vectors.take(batch).tensors(self.device)) for batch in batches]
        return torch.cat([h for h, _ in states]), torch.cat([bias for _, bias in states])

    @functools.cached_property
    def known_tastes(self) -> tuple[Tensor, Tensor]:
        """The mean prediction per item (items,), and how a sample of S users departs from it (items, S)."""
        users = evenly(np.flatnonzero(self.learned), 256)
        y = self.model.output(*self.item_states, torch.from_numpy(users).to(self.device)).cpu().double()
        return y.mean(1), (y - y.mean(1, keepdim=True)) / math.sqrt(len(users))

    def blend_of_known_users(self, profile: Ratings) -> Tensor:
        """Item vectors have no column for a new user, so fit a ridge regression on the columns of known ones."""
        stop.check()
        mean, tastes = self.known_tastes
        rated, ridge = tastes[profile.columns], self.biases.spread**2 / 2 * torch.eye(tastes.shape[1])
        residuals = torch.from_numpy(profile.values) - mean[profile.columns]
        return mean + tastes @ torch.linalg.solve(rated.T @ rated + ridge, rated.T @ residuals)

    @functools.cached_property
    def choice_patterns(self) -> Tensor:
        """(items, 16): the leading singular vectors of who rated what (PureSVD, Cremonesi et al. 2010)."""
        sample = self.known.take(evenly(np.arange(self.known.shape[0]), 8000))
        rated = sample.sparse(torch.from_numpy(sample.counts()[sample.rows()] ** -0.5).float())
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            return torch.svd_lowrank(rated.to_sparse_coo(), min(24, *rated.shape), niter=3)[2][:, :16]

    def choices(self, profiles: Ratings) -> Tensor:
        """(users, items). A predicted rating says how much a user would like an item, not whether they would pick it.
        This is the log of how well it fits their other picks, or everyone's for a user with none, in rating units."""
        if self.model.implicit:
            return torch.zeros(())  # picking is what the network itself has learned
        everyone = torch.from_numpy(self.popularity / self.popularity.sum()).float()
        patterns = self.choice_patterns
        fit = ((profiles.tensors(patterns.device)[1] @ patterns + everyone @ patterns) @ patterns.T).clamp(min=0)
        return self.biases.spread * (fit + fit.amax(1, keepdim=True) / 50 + 1e-12).log()

    def best_items(self, scores: Tensor, rated: Sequence[Ratings], k: int, min_ratings: int) -> Tensor:
        """(users, k) items, best first, without the `rated`; -1 where none is left. Rarely rated items come last."""
        counts = self.item_counts * (self.learned if self.by_user else 1)
        shortfall = torch.from_numpy(np.maximum(min_ratings - counts, 0)).float()
        scores = scores - shortfall * 2 * (scores.amax(1, keepdim=True) - scores.amin(1, keepdim=True))
        for part in rated:
            scores[entries_of(part, scores.device)] = -math.inf
        best = scores.topk(min(k, scores.shape[1]))
        return best.indices.masked_fill(best.values == -math.inf, -1)


def in_batches(rows: np.ndarray, width: int, label: str) -> Iterator[np.ndarray]:
    """Batches small enough for a dense array `width` wide."""
    size = int(np.clip(2**22 // width, 16, 1024))
    return (rows[start : start + size] for start in log.counted(range(0, len(rows), size), label))


def evenly(values: np.ndarray, most: int) -> np.ndarray:
    return values[np.linspace(0, len(values) - 1, most).astype(int)] if len(values) > most else values


def rmse(predicted: np.ndarray | float, ratings: np.ndarray) -> float | None:
    return math.sqrt(np.mean((ratings.astype(np.float64) - predicted) ** 2)) if len(ratings) else None


def rating_scores(predicted: np.ndarray, seen: np.ndarray, ratings: np.ndarray) -> Scores:
    unseen = {"rmse_seen": rmse(predicted[seen], ratings[seen]), "unseen": int((~seen).sum())}
    return {"rmse": rmse(predicted, ratings), **unseen}


def ranking_scores(
    predictor: Predictor, held: Ratings, weights: Sequence[float], min_ratings: int, rated: Ratings | None = None
) -> list[Scores]:
    """Mean recall and NDCG for each choice weight, and last for popularity alone. A hit is a held-out item that
    the user liked (rated at or above the mean). Validation takes a sample of the users. A test takes all, and gives
    the items that are `rated` in the validation data, to be left out like the known ones."""
    liked, (height, width) = held.where(held.values >= predictor.liked_from), predictor.known.shape
    users = np.flatnonzero((liked.counts()[:height] > 0) & (predictor.known.counts() > 0))
    users = users if rated else evenly(users, VALIDATION_USERS)
    totals, discounts = np.zeros((len(weights) + 1, 2)), 1 / np.log2(np.arange(TOP) + 2)
    for batch in in_batches(users, width, "ranking"):
        profiles, wanted = predictor.known.take(batch), liked.take(batch)
        outputs, ideal = predictor.all_items(batch, profiles), discounts.cumsum()[np.minimum(wanted.counts(), TOP) - 1]
        is_liked = np.zeros((len(batch), wanted.shape[1] + 1), bool)  # the spare column is item -1
        is_liked[wanted.rows(), wanted.columns] = True
        choices, popularity = predictor.choices(profiles), torch.from_numpy(predictor.popularity).float()
        left_out = [profiles, rated.take(batch)] if rated else [profiles]
        for total, weight in zip(totals, [*weights, None], strict=True):
            scores = popularity.expand_as(outputs) if weight is None else outputs + weight * choices
            best = predictor.best_items(scores, left_out, TOP, min_ratings).numpy()
            hits = np.take_along_axis(is_liked, best, 1)
            total += (hits.sum(1) / wanted.counts()).sum(), (hits @ discounts[: hits.shape[1]] / ideal).sum()
    means = (totals / len(users)).tolist() if len(users) else [[None, None]] * len(totals)
    return [{"recall": recall, "ndcg": ndcg} for recall, ndcg in means]


def within(ratings: Ratings | None, shape: tuple[int, int]) -> Ratings:
    """The ratings between known users and known items."""
    if ratings is None:
        return Ratings.build(np.zeros(0, np.int32), np.zeros(0, np.int32), np.zeros(0, np.float32), shape)
    part = ratings.where(ratings.columns < shape[1]).take(np.arange(shape[0]))
    return Ratings(part.starts, part.columns, part.values, shape)


def evaluate(predictor: Predictor, valid: Ratings, args: Namespace) -> Scores:
    """Scores on validation data. A centred model's gain is fitted here, by least squares, so that on noisy data it
    falls back on the biases rather than lose to them."""
    model = predictor.model
    if model.implicit:
        return ranking_scores(predictor, valid, [0], args.min_ratings)[0]
    model.gain.fill_(1)
    predicted, seen = predictor.predict(valid.rows(), valid.columns)
    if model.centred:
        base = predictor.fallback(valid.rows(), valid.columns)
        change, prior = predicted - base, predictor.biases.spread**2  # the prior leans to 1 when there are few rows
        model.gain.fill_(gain := np.clip((change @ (valid.values - base) + prior) / (change @ change + prior), 0, 1))
        predicted = base + gain * change
    return rating_scores(predicted.clip(*predictor.limits), seen, valid.values)


def final_scores(run: Run, model: Autoencoder, data: Data, learned: np.ndarray, args: Namespace) -> list[Scores]:
    """Validation and test scores of the best model, then the baseline's. Chooses the choice weight on the way."""
    valid, test, baseline_valid, baseline_test = dict(run.best["valid"]), {}, {}, {}
    weights = [DEFAULT_CHOICE_WEIGHT]
    if data.valid:
        predictor = Predictor(model, args.major, data.train, learned)
        tried = weights if data.implicit else CHOICE_WEIGHTS
        *ranked, baseline_valid = ranking_scores(predictor, data.valid, tried, args.min_ratings)
        best = max(range(len(tried)), key=lambda k: ranked[k]["ndcg"] or 0)
        valid, weights = valid | ranked[best], [tried[best]] if ranked[best]["ndcg"] else weights
        if not data.implicit:
            if valid["unseen"] > len(data.valid.values) / 2:
                log.warn("most validation ratings have a user or item that training lacks, and say little of the model")
            baseline_valid = {"rmse": rmse(predictor.biases.mean, data.valid.values), **baseline_valid}
    if data.test:
        predictor, rated = Predictor(model, args.major, data.known, learned), within(data.valid, data.known.shape)
        test, baseline_test = ranking_scores(predictor, data.test, weights, args.min_ratings, rated)
        if not data.implicit:
            predicted, seen = predictor.predict(data.test.rows(), data.test.columns)
            test = rating_scores(predicted.clip(*predictor.limits), seen, data.test.values) | test
            baseline_test = {"rmse": rmse(predictor.biases.mean, data.test.values), **baseline_test}
    run.best["choice_weight"] = weights[0]
    return [valid, test, baseline_valid, baseline_test]


# ------------------------------------------------------------------------------------------------------- training

HALVING_EPOCHS = (24, 36, 48, 66, 72)
OWN_FILES = ["model.epoch_*", "model.last", "model.onnx", "demo_test.csv", "recommendations.csv"]


def learning_rate(args: Namespace, step: int, steps_per_epoch: int) -> float:
    if args.lr_schedule == "linear":
        return args.lr * (1 - step / (steps_per_epoch * args.num_epochs))
    halvings = sum(step // steps_per_epoch >= epoch for epoch in HALVING_EPOCHS)
    return args.lr / 2**halvings if args.optimizer == "momentum" else args.lr


def in_memory_order(parameter: Tensor) -> Tensor:
    """A contiguous view of a parameter, with a gradient that lasts. Fused optimizers copy any other at each step."""
    parameter.grad = torch.zeros_like(parameter)
    if parameter.is_contiguous():
        return parameter
    view = parameter.detach().T
    view.grad = parameter.grad.T
    return view


class Learner:
    """A model, its optimizer, and the two kinds of update."""

    def __init__(self, model: Autoencoder, args: Namespace) -> None:
        self.model, self.net, self.args, self.device = model, device.parallel(model, args), args, model.spread.device
        parameters = map(in_memory_order, model.parameters())
        self.optimizer = OPTIMIZERS[args.optimizer](parameters, lr=args.lr, weight_decay=args.weight_decay)

    def step(self, batch: Ratings) -> tuple[float, Tensor]:
        """One update on the rated entries. Returns the loss and, for re-feeding, the outputs from before it."""
        given = wanted = batch
        if self.args.hide_prob:
            hidden = (torch.rand(len(batch.values)) < self.args.hide_prob).numpy()
            given, wanted = batch.where(~hidden), batch.where(hidden)
        with device.autocast(self.device, self.args):
            y, everything = run_network(self.net, given, wanted, keep_all=self.args.aug_step > 0)
        losses = -y if self.model.implicit else (y - torch.from_numpy(wanted.values).to(y)) ** 2
        loss = losses.sum() / max(ranks.total(len(losses)), 1)
        self.update(loss, torch.ones_like(loss))
        return ranks.total(loss.item()), everything

    def refeed(self, x: Tensor) -> tuple[float, Tensor]:
        """One update towards reproducing dense vectors, at their entries that are not 0."""
        x = ops.dropout(x, self.args.noise_prob)
        with device.autocast(self.device, self.args):
            y = self.net(x).float()
        error, count = y.detach() - x, int(torch.count_nonzero(x))
        if count < x.numel():
            error *= x != 0
        # The mean squared error and its gradient at y, without the (B, N) temporaries that autograd would make.
        squares, entries = float(torch.linalg.vector_norm(error, dim=1).square().sum()), max(ranks.total(count), 1)
        self.update(y, error.mul_(2 / entries))
        return ranks.total(squares) / entries, y.detach()

    def update(self, output: Tensor, gradient: Tensor) -> None:
        self.model.clear_gradients()
        output.backward(gradient.div_(self.model.spread**2))  # a centred model learns alike on any rating scale
        ranks.sum_gradients(self.model.parameters())
        self.optimizer.step()


def copy_weights(model: Autoencoder, column_ids: list[str], source: Mapping[str, Any], major: str) -> None:
    """Columns are matched by id. A bare state dict has no ids, so it must have been trained on the same data."""
    settings, last = source.get("settings", {}), len(model.decode_b) - 1
    if settings.get("major", major) != major or ("spread" in source["model"]) != model.normalise:
        raise InputError("those weights are another kind of model's. Give their --preset and model flags")
    if settings.get("non_linearity_type", model.activation) != model.activation:
        log.warn(f"the starting weights were trained with --non_linearity_type {settings['non_linearity_type']}")
    old_ids, inputs = source.get("encoders", {}).get(f"{other(major)}s", column_ids), ["encode_w.0", "rated_w"]
    ids = dict.fromkeys([*inputs, f"decode_w.{last}", f"decode_b.{last}"], (column_ids, old_ids))
    checkpoint.copy_weights(model, source["model"], ids, leave=("column_means", "spread", "gain"), by_column=inputs)


def other(major: str) -> str:
    return "item" if major == "user" else "user"


def new_model(args: Namespace, width: int, implicit: bool, where: torch.device) -> Autoencoder:
    dense = implicit or args.aug_step > 0 or where.type != "cpu"
    batch_bytes = 24 * args.batch_size * (sum(args.hidden_layers) + width * dense)  # six copies
    log.settings(args, *MODEL_FLAGS)
    remedy = "Lower --hidden_layers or --batch_size"
    return device.build(lambda: build_model(vars(args), width, implicit), where, remedy, batch_bytes)


def encoders_of(data: Data, learned: np.ndarray) -> dict[str, Any]:
    """All that prediction needs besides the weights. The known ratings are the network's input, so they belong."""
    stored = {"known": data.known, "validated": within(data.valid, data.known.shape)}
    tensors = {name: [*map(torch.from_numpy, (r.starts, r.columns, r.values))] for name, r in stored.items()}
    return {"users": data.users, "items": data.items, "schema": data.schema, "learned": torch.tensor(learned)} | tensors


def train(args: Namespace) -> None:
    with Run(args, TRAINER, __file__, OWN_FILES, write=not args.nooutput) as run:
        where, start = device.select(args), Path(args.output_dir, "model")  # upstream starts from this file
        source, data = run.starting_weights(start if start.is_file() else None), load_data(args)
        shapes = {name: value for name, value in source.get("settings", {}).items() if name in MODEL_FLAGS}
        size_to_data(args, data, run.saved_settings or shapes)
        if not (args.normalise or data.implicit or data.train.values.all()):
            log.warn("ratings of 0 count in the loss, but as inputs they look unrated; --normalise tells them apart")
        column_ids = data.items if args.major == "user" else data.users
        model = new_model(args, len(column_ids), data.implicit, where)
        predictor, learner = Predictor(model, args.major, data.train), Learner(model, args)
        if model.centred:
            model.column_means.copy_(torch.from_numpy(predictor.biases.mean + predictor.biases.columns))
            model.spread.fill_(predictor.biases.spread)
        if source:
            copy_weights(model, column_ids, source, args.major)
        del source
        metric, measures = ("ndcg", ["train_loss", "valid_recall"]) if data.implicit else ("rmse", ["train_rmse"])
        free = ["num_epochs"] * (args.lr_schedule != "linear") + ["min_ratings"] * (not data.implicit)
        run.begin(
            model,
            [learner.optimizer],
            steps=args.num_epochs * math.ceil(predictor.vectors.shape[0] / args.batch_size),
            encoders=encoders_of(data, predictor.learned),
            data=fingerprints(data),
            columns=["epoch", "lr", *measures, f"valid_{metric}"],
            may_change=NO_EFFECT_ON_WEIGHTS + free,
        )
        if not run.finished:
            log.settings(args, "num_epochs", "batch_size", "weight_decay")
            train_epochs(run, learner, predictor, data.valid)
            finish(run, data, predictor.learned)
        elif args.onnx and not Path(args.output_dir, "model.onnx").exists():
            export_onnx(run.best_model(), data, args)
        example = "FILE" if args.train_data else Path(args.output_dir, "demo_test.csv")
        baseline = "popularity" if data.implicit else "mean rating; popularity"
        run.report(metric, baseline, [f"--predict {example}", "--recommend 10"])


def train_epochs(run: Run, learner: Learner, predictor: Predictor, valid: Ratings | None) -> None:
    args, vectors, losses = run.args, predictor.vectors, run.state.setdefault("losses", [])
    for epoch in range(run.state.setdefault("epoch", 0), args.num_epochs):
        order = np.random.default_rng([args.seed, epoch]).permutation(vectors.shape[0])
        batches = np.split(order, range(args.batch_size, len(order), args.batch_size))
        learner.model.train()
        for index, rows in enumerate(batches[len(losses) :], len(losses)):
            with run.training_step(len(rows)):
                learner.optimizer.param_groups[0]["lr"] = learning_rate(args, run.step, len(batches))
                loss, output = learner.step(vectors.take(ranks.share(rows)))
                losses.append(run.require_finite(loss))
                if args.summary_frequency and index % args.summary_frequency == 0:
                    summarise(run, learner.model, epoch, index, losses[-args.summary_frequency :])
                for _ in range(args.aug_step):
                    loss, output = learner.refeed(output)
                    run.require_finite(loss)
        validate(run, predictor, valid, epoch)
        losses.clear()
        run.state["epoch"] = epoch + 1


def mean_loss(model: Autoencoder, losses: Sequence[float]) -> dict[str, float]:
    mean = sum(losses) / len(losses)
    return {"train_loss": mean} if model.implicit else {"train_rmse": math.sqrt(mean)}


def summarise(run: Run, model: Autoencoder, epoch: int, index: int, losses: Sequence[float]) -> None:
    """The recent loss, and the norm of each parameter and of its gradient, under upstream's names."""
    loss, shown = mean_loss(model, losses), []
    norms: dict[str, float] = {}
    for name, parameter in model.named_parameters():
        label = name.capitalize().replace("_w", "_W").replace(".", "_")
        value, gradient = (float(torch.linalg.vector_norm(t)) for t in (parameter.detach(), parameter.grad))
        norms |= {f"Variables/FrobNorm/{label}": value, f"Gradients/FrobNorm/{label}": gradient}
        shown.append(f"{label}={value:.4g}/{gradient:.4g}")
    log.info(f"{log.fields({'epoch': epoch, 'batch': index, **loss})} norm/gradient: {' '.join(shown)}")
    run.metrics.add_events(run.step + 1, {"Training_RMSE": loss.get("train_rmse"), **norms})


def validate(run: Run, predictor: Predictor, valid: Ratings | None, epoch: int) -> None:
    args, model, scores = run.args, predictor.model, {}
    if epoch % args.save_every == 0 or epoch == args.num_epochs - 1:
        scores = evaluate(predictor, valid, args) if valid else {}
        run.keep_if_best(scores, "ndcg" if model.implicit else "rmse")
        if args.snapshots and run.folder:
            checkpoint.save(run.folder / f"model.epoch_{epoch}", checkpoint.snapshot(model))
    row = {"epoch": epoch, "lr": run.optimizers[0].param_groups[0]["lr"], **mean_loss(model, run.state["losses"])}
    row |= {f"valid_{name}": scores.get(name) for name in ("rmse", "recall", "ndcg")}
    events = {"Training_RMSE_per_epoch": row.get("train_rmse"), "EVALUATION_RMSE": scores.get("rmse")}
    run.record(row, (row if model.implicit else events) | {"Epoch_time": run.seconds})


def finish(run: Run, data: Data, learned: np.ndarray) -> None:
    best = run.best_model()
    scores = final_scores(run, best, data, learned, run.args)
    run.save()
    if run.folder:
        checkpoint.save(run.folder / "model.last", checkpoint.snapshot(run.model))
        (run.folder / "model.onnx").unlink(missing_ok=True)  # of the run before it was extended
        export_onnx(best, data, run.args)
    if run.folder and data.test and not run.args.train_data:
        rows = zip(data.test.rows(), data.test.columns, data.test.values, strict=True)
        with predictions.writer(run.folder / "demo_test.csv", data.schema["names"]) as write:
            write((data.users[user], data.items[item], rating) for user, item, rating in rows)
    run.finish(*scores)


def export_onnx(model: Autoencoder, data: Data, args: Namespace) -> None:
    """One (batch, N) input, with the columns' ids in the metadata. Checked in onnxruntime if that is installed."""
    if args.onnx is False:
        return
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        return log.info("model.onnx is skipped; it needs: pip install onnx onnxscript")
    if sum(parameter.numel() for parameter in model.parameters()) > 500_000_000:
        return log.warn("model.onnx is skipped: the format is limited to 2 GB")
    ids = data.items if args.major == "user" else data.users
    ratings = torch.from_numpy(np.resize(data.known.values[: 3 * len(ids)], (3, len(ids))))
    inputs = {"ratings": ratings}
    if model.centred and not data.known.values.all():  # 0 is a rating here, and cannot stand for "unrated"
        inputs["rated"] = torch.ones_like(ratings)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        batch = [{0: torch.export.Dim("batch")}] * len(inputs)
        names: dict[str, Any] = {"input_names": list(inputs), "output_names": ["predictions"]}
        program: Any = torch.onnx.export(model.cpu(), (*inputs.values(),), dynamic_shapes=batch, dynamo=True, **names)
    program.model.metadata_props["columns"] = json.dumps(ids)
    exported = program.model_proto.SerializeToString()
    if importlib.util.find_spec("onnxruntime"):
        session = require("onnxruntime", "checking model.onnx").InferenceSession(exported)
        result, expected = session.run(None, {k: v[:2].numpy() for k, v in inputs.items()})[0], model(*inputs.values())
        if abs(result - expected[:2].detach().numpy()).max() > 1e-3 * max(1, expected.abs().max().item()):
            log.warn("model.onnx gives other outputs in onnxruntime than the model does")
    with files.atomic(Path(args.output_dir, "model.onnx")) as file:
        file.write(exported)


def benchmark(args: Namespace, where: torch.device, width: int = 197_951) -> None:
    """Upstream's benchmark: updates without re-feeding on one dense random batch. Writes no files."""
    if "auto" in vars(args).values():
        raise InputError("--benchmark has no data to size a model by; use --preset paper or upstream")
    args.batch_size = args.batch_size if "batch_size" in args.typed else 256
    with Run(args, TRAINER, __file__, write=False) as run:
        learner, x = Learner(new_model(args, width, False, where), args), torch.randn(args.batch_size, width).to(where)
        run.begin(learner.model, [learner.optimizer], steps=args.benchmark + 1, encoders={}, data={}, columns=[])
        for _ in range(run.steps):  # the first is not timed
            with run.training_step(len(x)):
                log.info(log.fields({"step": run.step, "loss": run.require_finite(learner.refeed(x)[0])}))
        run.finish({}, {}, {}, {})
        log.info(log.fields({name: run.summary[name] for name in ("seconds_per_step", "examples_per_second")}))


# ----------------------------------------------------------------------------------------------------- prediction


def complete_bare_weights(weights: Mapping[str, Tensor], args: Namespace) -> dict[str, Any]:
    """Upstream's files hold no ids and no settings: take these from the training data, the shapes and the flags."""
    if "spread" in weights or "encode_w.0" not in weights:
        raise InputError(f"{args.checkpoint} is not in upstream's layout; use the run's best.pt")
    if not args.train_data:
        raise InputError(f"{args.checkpoint} holds no ids; add --path_to_train_data with the data it was trained on")
    data = load_data(Namespace(**vars(args) | {"valid_data": None, "test_data": None, "valid_fraction": 0}))
    settings = vars(build_parser().parse_args([])) | {name: getattr(args, name) for name in args.typed}
    layers = [f"encode_w.{k}" for k in range(len(weights))]
    settings["hidden_layers"] = [len(weights[name]) for name in layers if name in weights]
    settings["constrained"] = "decode_w.0" not in weights
    learned = np.ones(data.known.shape[settings["major"] == "user"], bool)
    return {"model": weights, "settings": settings, "encoders": encoders_of(data, learned)}


def load_model(args: Namespace) -> tuple[Predictor, dict[str, Any]]:
    where, saved = device.select(args), checkpoint.load_trained(args, TRAINER)
    saved = saved if "encoders" in saved else complete_bare_weights(saved["model"], args)
    settings, encoders = saved["settings"], saved["encoders"]
    cli.refuse_other_model(args, settings, MODEL_FLAGS)
    model = build_model(settings, len(encoders["learned"]), encoders["schema"]["implicit"])
    checkpoint.copy_weights(model, saved["model"])
    known = stored_ratings(encoders, "known")
    return Predictor(model.to(where), settings["major"], known, encoders["learned"].numpy()), saved


def stored_ratings(encoders: Mapping[str, Any], name: str) -> Ratings:
    starts, columns, values = (tensor.numpy() for tensor in encoders[name])
    return Ratings(starts, columns, values, (len(encoders["users"]), len(encoders["items"])))


def id_headers(schema: Schema) -> list[str]:
    return [schema["names"][schema[role]] or role for role in ("user", "item")]


def predict(args: Namespace) -> None:
    """A prediction for each row of --predict; under upstream's flags, in upstream's layout."""
    upstream = args.preset == "upstream" and args.predict == args.valid_data
    args.predictions_path = args.predictions_path or ("out.txt" if upstream else None)
    path = predictions.output_path(args)
    predictor, saved = load_model(args)
    schema, users, items = saved["encoders"]["schema"], *(Vocabulary(saved["encoders"][k]) for k in ("users", "items"))
    lines = read_lines(open_table(args.predict, args, schema), schema, users, items, args)
    lines = in_upstream_order(usable(lines, args.predict, schema["implicit"])) if upstream else lines
    whole = (lines.users >= 0) & (lines.items >= 0)
    predicted, seen = predictor.predict(lines.users.clip(0), lines.items.clip(0))
    predicted, seen = predicted.clip(*predictor.limits), seen & whole
    log.info(f"{len(seen):,} rows: {(whole & ~seen).sum():,} with an unseen id, {(~whole).sum():,} with an empty one")
    if not seen.any():
        log.warn("no row has a known user and item. Are the columns swapped, or the ids spelled another way?")
    if lines.ratings is not None and not schema["implicit"] and (scored := whole & ~np.isnan(lines.ratings)).any():
        guesses, truth = np.rint(predicted[scored]) if args.round else predicted[scored], lines.ratings[scored]
        baseline = {"rmse": rmse(predictor.biases.mean, truth)}
        log.scores(rating_scores(guesses, seen[scored], truth), "mean rating", baseline)

    user_ids, item_ids = np.array([*users.ids(), ""], object), np.array([*items.ids(), ""], object)
    notes = np.array(["empty id", "unseen user or item: fallback", ""], object)[whole.astype(np.int8) + seen]
    with predictions.writer(path, None if upstream else [*id_headers(schema), "prediction", "note"]) as write:
        for rows in in_batches(np.arange(len(seen)), 1, "writing"):
            ids = user_ids[lines.users[rows]], item_ids[lines.items[rows]]
            if upstream:
                truth = np.ones(len(rows)) if lines.ratings is None else lines.ratings[rows]
                write(zip(*ids, predicted[rows].tolist(), truth, strict=True))
            else:
                write(zip(*ids, np.where(whole[rows], short(predicted[rows]), ""), notes[rows], strict=True))


def short(values: np.ndarray) -> np.ndarray:
    """As text, with no more digits than float32 has."""
    return values.astype(np.float32).astype(str)


def in_upstream_order(lines: Lines) -> Lines:
    """Users by first appearance, then items by column; the last of repeated pairs."""
    _, first, index = np.unique(lines.users, return_index=True, return_inverse=True)
    rows = np.arange(len(index))
    order = Ratings.build(first[index], lines.items, rows, (len(rows), int(lines.items.max()) + 1)).values
    return Lines(lines.users[order], lines.items[order], None if lines.ratings is None else lines.ratings[order])


def recommend(args: Namespace) -> None:
    """The best unrated items of every known user, or of the users in --predict, who may bring further ratings."""
    path = predictions.output_path(args, "recommendations.csv")
    predictor, saved = load_model(args)
    encoders, implicit = saved["encoders"], predictor.model.implicit
    users, items, known = Vocabulary(encoders["users"]), encoders["items"], predictor.known
    asked, profiles, rated = np.arange(len(users)), known, stored_ratings(encoders, "validated")
    numbers = asked
    if args.predict:
        table, schema = open_table(args.predict, args, encoders["schema"]), encoders["schema"]
        if table.delimiter == " " and not args.delimiter and any(" " in user for user in encoders["users"]):
            table = open_table(args.predict, Namespace(**vars(args) | {"delimiter": "\t"}), schema)  # a list of names
        lines = read_lines(table, schema, users, Vocabulary(items), args, purpose="recommend")
        asked, numbers, profiles, rated = add_brought_ratings(lines, known, rated, len(users), implicit)
    weight, user_ids = saved.get("choice_weight", DEFAULT_CHOICE_WEIGHT), users.ids()
    user_header, item_header = id_headers(encoders["schema"])
    with predictions.writer(path, [user_header, "rank", item_header, "prediction"]) as write:
        for batch in in_batches(asked, len(items), "recommending"):
            outputs = predictor.all_items(numbers[batch], profile := profiles.take(batch))
            scores = outputs + weight * predictor.choices(profile)
            best = predictor.best_items(scores, [profile, rated.take(batch)], args.recommend, args.min_ratings)
            values = outputs.gather(1, best.clamp(min=0))
            values = values.exp() if implicit else values.clamp(*predictor.limits)
            write(
                (user_ids[user], rank, items[item], value)
                for user, user_items, user_values in zip(batch, best.tolist(), short(values.numpy()), strict=True)
                for rank, (item, value) in enumerate(zip(user_items, user_values, strict=True), 1)
                if item >= 0
            )


def add_brought_ratings(
    lines: Lines, known: Ratings, rated: Ratings, height: int, implicit: bool
) -> tuple[np.ndarray, np.ndarray, Ratings, Ratings]:
    """The file's users in order; and for all users their number (-1 if training did not see these ratings), their
    ratings, and the other items to leave out. An item that comes without a rating is only left out."""

    def joined(old: Ratings, new: Lines, values: np.ndarray) -> Ratings:
        parts = zip((old.rows(), old.columns, old.values), (new.users, new.items, values), strict=True)
        rows, columns, values = (np.concatenate(part) for part in parts)
        return Ratings.build(rows, columns, values, (height, known.shape[1]))

    users = lines.users[lines.users >= 0]
    asked = users[np.sort(np.unique(users, return_index=True)[1])]
    skipped = int(((lines.users < 0) | (lines.items >= known.shape[1])).sum())
    new = (asked >= known.shape[0]).sum()
    log.info(f"{len(asked):,} users, {new:,} of them new; skipped {skipped:,} rows with an unknown item or no user")
    lines = lines.where((lines.users >= 0) & (lines.items >= 0) & (lines.items < known.shape[1]))
    values = np.full(len(lines.users), np.nan, np.float32) if lines.ratings is None else lines.ratings
    values = np.where(values <= 0, np.nan, 1).astype(np.float32) if implicit else values
    brought = lines.where(has_value := ~np.isnan(values))
    log.info(f"they bring {has_value.sum():,} ratings, and {(~has_value).sum():,} items that are only to be left out")
    numbers = np.where(np.arange(height) < known.shape[0], np.arange(height), -1)
    numbers[brought.users] = -1
    return asked, numbers, joined(known, brought, values[has_value]), joined(rated, lines, values)


def score_predictions_file(args: Namespace) -> None:
    table = Table(args.path_to_predictions, args)
    parts = [(chunk.numbers(2), chunk.numbers(3)) for chunk in table.chunks([""] * 4, [0, 1, 2, 3])]
    predicted, ratings = (np.concatenate(part) for part in zip(*parts, strict=True))
    if (lacking := np.isnan(predicted - ratings)).any():
        raise InputError(f"{table.path}: row {lacking.argmax() + 1} lacks a prediction or a rating")
    log.info(f"RMSE: {rmse(np.rint(predicted) if args.round else predicted, ratings):.6f}")


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_flags(argv)
    if args.path_to_predictions:
        return score_predictions_file(args)
    if args.benchmark:
        return benchmark(args, device.select(args))
    applying = args.predict or args.recommend
    if not applying or (args.train_data and not args.checkpoint):
        train(args)
    if applying:
        (recommend if args.recommend else predict)(args)


if __name__ == "__main__":
    sys.exit(main())
