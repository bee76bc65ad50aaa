"""What the flags say about reading graphs. train_graph.py and prepare_graphs.py share them."""

from collections.abc import Callable
from dataclasses import dataclass

from common.tables import table
from common.tables.options import ReadOptions

FLAGS = ["target", "smiles_column", "features"]
SPLITS = ["random", "scaffold", "last"]
SUFFIXES = (*table.SUFFIXES, ".smi", ".sdf", ".jsonl", ".json")  # of the files that are read from a folder


@dataclass(frozen=True)
class GraphOptions(ReadOptions):
    """What is None is guessed. `cli.pick(GraphOptions, args)` fills these from the flags."""

    target: str | None = None
    smiles_column: str | None = None
    features: str = "rich"


def add_flags(add: Callable[..., object]) -> None:
    add("--target", metavar="COLUMNS", help="What to predict, as a list or `all`. A single target needs no flag.")
    add("--smiles_column", metavar="COLUMN", help="The column of SMILES, by name or number. It is otherwise guessed.")
    add(
        "--features",
        choices=["elements", "rich"],
        default="rich",
        help="What is known of an atom. `elements` are upstream's inputs, and `rich` adds RDKit's properties.",
    )
