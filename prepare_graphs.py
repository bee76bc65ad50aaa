"""Turn molecules or graphs into one .npz file, from which train_graph.py trains with only torch and numpy.

It reads tables of SMILES and SDF files (both through RDKit), folders of the TU collection, and JSON Lines.

  python prepare_graphs.py molecules.csv molecules.npz
  python prepare_graphs.py qm8.csv qm8.npz --target all --test_fraction 0.1 --split scaffold   # also qm8.test.npz
"""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from common import cli, log, stop
from common.errors import InputError
from common.graphs import add_reading_flags, arrays, data
from common.graphs.targets import GraphOptions
from common.tables.options import pick


def build_parser() -> argparse.ArgumentParser:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout, allow_abbrev=False)
    add = parser.add_argument
    add("source", type=Path, help="A table of SMILES, an SDF or JSON Lines file, or a TU folder.")
    add("output", type=Path, help="The .npz file to write.")
    add("--valid_fraction", type=cli.fraction, default=0, help="The share that goes to NAME.valid.npz.")
    add("--test_fraction", type=cli.fraction, default=0, help="The share that goes to NAME.test.npz.")
    add("--split", choices=data.SPLITS, default="random", help="How those shares are chosen. The default is random.")
    add("--split_seed", type=cli.count, default=0, help="The seed of the split. The default is 0.")
    add_reading_flags(lambda title, **_: parser.add_argument_group(title).add_argument)
    return parser


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    if args.output.suffix != ".npz" or args.valid_fraction + args.test_fraction >= 1:
        raise InputError("the output must end in .npz, and the two fractions must leave something to train on")
    options = replace(pick(GraphOptions, args), by_time=args.split == "last")
    rest = data.convert(args.source, options)
    arrays.report_unusable(rest, args.source, "kept as empty rows")

    # Each share is of the graphs that are left by then.
    shares = {"test": args.test_fraction, "valid": args.valid_fraction / (1 - args.test_fraction)}
    outputs = {}
    for part, share in shares.items():
        held = data.held_out(rest, args.split, share, seed=(args.split_seed, part))
        if held.any():
            outputs[args.output.with_suffix(f".{part}.npz")] = rest[held]
            rest = rest[~held]
        elif share:
            raise InputError(f"--{part}_fraction is too small to hold a graph or scaffold of {args.source}")
    outputs[args.output] = rest

    for path, graphs in outputs.items():
        stop.check()
        arrays.save_npz(path, graphs)
        log.info(f"wrote {path}: {len(graphs):,} graphs, {len(graphs.nodes):,} nodes, {graphs.labels.shape[1]} targets")


if __name__ == "__main__":
    sys.exit(main())
