"""Gaussian-process regression. A script needs only the names here.

The network learns from generated data sets, each a dict of tensors. `pieces` stacks them: "X" (B, N, D) inputs, "f"
(B, N) values, "columns" (B, D) which columns are real, on a GPU "points" (B, N) which points are, and "noise" (B, 1).
A model takes the first four, and gives the fields of a Kernel. `fit_table` and `Fitter` apply it to a user's table.
"""

import math
from argparse import Namespace
from pathlib import Path

import numpy as np

from common import cli
from common.regression.answers import NETWORK, Fitter, fit_table, predictor
from common.regression.process import LOG_2_PI, X_SCALE, Kernel, nmll
from common.regression.sets import SEEDS, Data, Sets, evaluate, pieces, scores_by_set, varied_sets
from common.run import Run
from common.scores import Scores, with_errors
from common.tables import options, predictions

__all__ = [
    "NETWORK",
    "X_SCALE",
    "Data",
    "Fitter",
    "Kernel",
    "add_flags",
    "close",
    "evaluate",
    "fit_table",
    "headline",
    "load",
    "nmll",
    "pieces",
    "predictor",
]

HEADLINE = ["nmll", "reference", "wins", "nmll_2", "wins_2"]
DEMO_ROWS = 300


def add_flags(parser: cli.Parser) -> None:
    parser.usage = f"{cli.program(parser.prog)} [--preset tuned] [--fit TABLE [--predict TABLE]] [flags]"
    parser.reword(
        train_data=None,
        valid_data=None,
        test_data=None,
        output_dir=f"The run's folder, by default runs/{parser.prog}. With --fit, that of the network to apply.",
        checkpoint="Apply this network, and not the included one.",
        predict="Predict the rows of this file from those of --fit.",
        predictions_path="Write the predictions here, and not beside the file of --predict.",
        preset="A set of defaults. `tuned` is the one to train; without a preset, a demo runs.",
        valid_fraction="The share of --fit's rows that is held out at a time.",
        split="Which of --fit's rows are held out. `last` goes by time, else by row.",
        init_from="Start a new run from these weights.",
    )
    add = parser.group("start here", affects="nothing")
    add("--fit", metavar="TABLE", help="Fit a Gaussian process to this table, with the trained network's kernel.")
    add("--plot", **cli.ON, help="With matplotlib, draw the fit beside the predictions, or else as TABLE.fit.png here.")
    add("--target", metavar="COLUMN", help="The column to predict, by name or number. By default y, or the last.")
    add("--ignore", metavar="COLUMNS", help="The columns to leave out, separated by commas.")
    add("--series", metavar="COLUMNS", help="The columns that name a row's series, or `none`. Each gets its own fit.")
    parser.affects.update(valid_fraction="nothing", split="nothing", split_seed="nothing")  # they too are a table's
    add = parser.group("start here")
    add("--refine", type=cli.count, default=0, help="Improve the network's kernel by N steps on the likelihood.")
    add("--seasons", **cli.OFF, help="Look for seasons, and check forecasts on the end of the table.")
    add("--blend", **cli.OFF, help="Blend with a GP that has one length scale for each column.")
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


def load(args: Namespace) -> Data:
    """Varied sets. Each step draws its own, so the training sets that are kept are only there to be scored."""

    def batch(step: int) -> Sets:
        seed = [args.seed, step, 1]  # the 1 keeps these apart from the sets that are scored
        return varied_sets(seed, args.batch_size, args.free_scale, endings=[""])

    train, dev, test = (varied_sets([seed], args.subsample_size, args.free_scale) for seed in SEEDS.values())
    return Data(train, dev, test, batch, math.ceil(args.num_sets / args.batch_size), {})


def headline(scores: Scores) -> Scores:
    """Those of `evaluate`'s scores that go into summary.json."""
    return {name: scores[name] for name in HEADLINE if name in scores}


def close(run: Run, data: Data, demo_table: Path | None) -> None:
    """Finish the run. It has no partner, since that is fitted to each table."""
    valid = _closing_scores(run, data.dev)
    test = _closing_scores(run, data.test)
    run.save()
    if demo_table:
        _write_demo_table(demo_table)
    run.finish(valid, test, _baseline(data.dev), _baseline(data.test))


def _closing_scores(run: Run, sets: Sets) -> Scores:
    by_set = headline(scores_by_set(run.best_model(), sets, run.args.free_scale))
    return with_errors(lambda rows: {name: values[rows].mean().item() for name, values in by_set.items()}, len(sets))


def _baseline(sets: Sets) -> Scores:
    """The NMLL under white noise of variance 1."""
    losses = [float(one["f"].square().mean() + LOG_2_PI) / 2 for one in sets]
    return {"nmll": sum(losses) / len(losses)} if sets else {}


def _write_demo_table(path: Path) -> None:
    """A table to try --fit on. The effect depends on the dose and the hours, but not on the room."""
    random = np.random.default_rng(0)
    dose, hours, room = random.random((3, DEMO_ROWS)).round(3)
    effect = 10 * np.sin(5 * dose) + 8 * hours**2 + random.normal(0, 1, DEMO_ROWS)
    predictions.write(path, [{"dose": dose, "hours": hours, "room": room, "effect": effect.round(2)}])
