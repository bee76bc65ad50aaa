"""Ratings and interactions. A script needs only the names here.

`load` reads and splits a table. A `Recommender` joins a model to the training ratings. Its `vectors` are those, by user
or by item, and `vectors.take(rows)` is a batch. `forward` calls the model on one, for its outputs at some entries.
"""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from common import cli
from common.errors import InputError
from common.hardware import Hardware, select_hardware
from common.ratings.answers import RatingModel
from common.ratings.closing import close
from common.ratings.data import Data, Encoders, load
from common.ratings.export import export
from common.ratings.matrix import Ratings
from common.ratings.recommender import Recommender, forward, is_sparse, sampled_softmax, takes_sparse_batches
from common.ratings.scores import evaluate
from common.tables import options, predictions, serving
from common.tables.text import TextFile

__all__ = [
    "Data",
    "Encoders",
    "RatingModel",
    "Ratings",
    "Recommender",
    "add_flags",
    "close",
    "evaluate",
    "export",
    "forward",
    "is_sparse",
    "load",
    "predictor",
    "sampled_softmax",
    "takes_sparse_batches",
    "train_or_predict",
]

predictor = RatingModel  # a serving.Model that can also `recommend` and list `similar` items


def add_flags(parser: cli.Parser) -> None:
    add = parser.group("start here", affects="nothing")
    add("--recommend", type=cli.positive, metavar="K", help="List the K best new items for each user, or --predict's.")
    add = parser.group("start here")
    add("--min_ratings", type=cli.count, default=5, help="Items with fewer ratings than this are recommended last.")

    add = parser.group("recommending (IDS are separated by commas, or are the lines of a file)", affects="nothing")
    add("--user", metavar="IDS", help="Recommend only for these users.")
    add("--history", metavar="IDS", help="Recommend for one user who has these items. Each may end in =RATING.")
    add("--similar_to", metavar="IDS", help="List the items that are most like each of these, in similar.csv.")
    add("--exclude", metavar="IDS", help="Never list these items.")
    add("--allowed", metavar="IDS", help="List only these items.")
    add("--round", **cli.OFF, help="Round predictions to whole numbers when scoring a file.")

    title = "columns, by name or by number from 1 (each is guessed unless given)"
    add = parser.group(title, affects="nothing")  # the data is compared by its content
    add("--user_column", metavar="COLUMN", help="The column of user ids.")
    add("--item_column", metavar="COLUMN", help="The column of item ids.")
    add("--rating_column", metavar="COLUMN", help="The column of ratings. With `none`, rows are only interactions.")
    add("--time_column", metavar="COLUMN", help="The column by which each user's latest rows are held out, or `none`.")
    add = parser.group(title)
    add("--counts", **cli.OFF, help="Whether the ratings are counts, such as plays. `tuned` guesses it unless given.")

    add = parser.group("machine and reports", affects="nothing")
    add("--cutoff", type=cli.positive, default=10, affects="later", help="Recall and NDCG are over the first N items.")
    add("--onnx", **cli.OFF, help="Write the network as model.onnx. It needs onnx and onnxscript.")

    add = parser.group("model")
    add("--major", affects="model", choices=["user", "item"], default="user", help="What one input vector stands for.")
    add("--blend", **cli.OFF, affects="later", help="Also fit a linear model, and predict with a blend of both.")
    add(
        "--ease_exponent",
        type=cli.share,
        default=0.15,
        help="The partner divides an interaction by this power of its user's count, and of its item's.",
    )
    options.add_flags(parser.group)


def train_or_predict(
    args: Namespace,
    train: Callable[[Namespace], None],
    load_predictor: Callable[[Namespace, Hardware], RatingModel],
    write: Callable[[Namespace, RatingModel], None] | None = None,
) -> None:
    """That of `serving`, with --recommend too. `write` gives --predict's file another layout."""
    write = _write_recommendations if args.recommend else write
    if not write:
        serving.train_or_predict(args, train, load_predictor)
        return
    if args.train_data and not args.checkpoint:
        serving.output_path(args)  # which refuses a bad one before any training
        train(args)
    write(args, load_predictor(args, select_hardware(args)))


def _write_recommendations(args: Namespace, model: RatingModel) -> None:
    """Write the best unrated items of the users that the flags name, or of all. Or write similar items."""
    path = serving.output_path(args, "similar.csv" if args.similar_to else "recommendations.csv")
    listed = partial(_listed, encoding=args.encoding)
    barred = model.barred(listed(args.exclude or ""), listed(args.allowed))
    users = Path(args.predict) if args.predict else listed(args.user)
    if args.similar_to:
        blocks = model.similar_items(listed(args.similar_to), args.recommend, barred)
    elif args.history is None:
        blocks = model.best_items(users, None, args.recommend, barred)
    else:
        blocks = model.best_items(args.user or None, _history(listed(args.history)), args.recommend, barred)
    predictions.write(path, blocks)


def _listed(typed: str | None, encoding: str | None) -> Any:
    """The ids of a flag that was given: the lines of the file that it names, or else its comma-separated parts."""
    if typed is None:
        return None
    is_file = len(typed) < 256 and Path(typed).is_file()
    names = [line for _, line in TextFile(Path(typed), encoding).lines()] if is_file else typed.split(",")
    return [name.strip() for name in names if name.strip()]


def _history(entries: list[str]) -> dict[str, float | None]:
    """The items of --history, each of which may end in =RATING."""
    history: dict[str, float | None] = {}
    for entry in entries:
        item, equals, rating = entry.rpartition("=")
        try:
            history[item if equals else entry] = float(rating) if equals else None
        except ValueError:
            raise InputError(f"--history: {entry!r} is not ITEM or ITEM=RATING") from None
    return history
