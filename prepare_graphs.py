"""Turn molecules or graphs into one .npz file, from which train_graph.py trains with only torch and numpy.

It reads tables of SMILES and SDF files (both through RDKit), folders of the TU collection, and JSON Lines.

  python prepare_graphs.py molecules.csv molecules.npz
  python prepare_graphs.py qm8.csv qm8.npz --target all --test_fraction 0.1 --split scaffold   # also qm8.test.npz
"""

import argparse
import sys
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from common import cli, log, stop
from common.errors import InputError
from common.graphs import npz, reading
from common.graphs.arrays import Graphs, report_unusable
from common.graphs.options import SPLITS, GraphOptions, add_flags
from common.graphs.splits import held_out
from common.tables import options


def build_parser() -> argparse.ArgumentParser:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout, allow_abbrev=False)
    add = parser.add_argument
    add("source", type=Path, help="A table of SMILES, an SDF or JSON Lines file, or a TU folder.")
    add("output", type=Path, help="The .npz file to write.")
    add_flags(add)
    add("--valid_fraction", type=cli.fraction, default=0, help="The share that goes to NAME.valid.npz.")
    add("--test_fraction", type=cli.fraction, default=0, help="The share that goes to NAME.test.npz.")
    add("--split", choices=SPLITS, default="random", help="How those shares are chosen. The default is random.")
    add("--split_seed", type=cli.count, default=0, help="The seed of the split. The default is 0.")
    options.add_flags(lambda title: parser.add_argument_group(title).add_argument)
    return parser


def convert(path: Path, args: argparse.Namespace, like: Mapping[str, Any] | None = None) -> Graphs:
    """Any supported file. `like` is the header of the training data, whose columns and features it then follows."""
    names = [field.name for field in fields(GraphOptions)]
    given = {name: getattr(args, name) for name in names if hasattr(args, name)}
    return reading.convert(path, GraphOptions(**given), dict(like) if like else None)


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    if args.output.suffix != ".npz" or args.valid_fraction + args.test_fraction >= 1:
        raise InputError("the output must end in .npz, and the two fractions must leave something to train on")
    rest = convert(args.source, args)
    report_unusable(rest, args.source, "kept as empty rows")

    # Each share is of the graphs that are left by then.
    shares = {"test": args.test_fraction, "valid": args.valid_fraction / (1 - args.test_fraction)}
    outputs = {}
    for part, share in shares.items():
        held = held_out(rest, args.split, share, seed=(args.split_seed, part))
        if held.any():
            outputs[args.output.with_suffix(f".{part}.npz")] = rest[held]
            rest = rest[~held]
        elif share:
            raise InputError(f"--{part}_fraction is too small to hold a graph or scaffold of {args.source}")
    outputs[args.output] = rest

    for path, graphs in outputs.items():
        stop.check()
        npz.save(path, graphs)
        log.info(f"wrote {path}: {len(graphs):,} graphs, {len(graphs.nodes):,} nodes, {graphs.labels.shape[1]} targets")


if __name__ == "__main__":
    sys.exit(main())
