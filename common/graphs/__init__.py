"""Molecules and other graphs. A script needs only the names here.

`load` reads the graphs, and `split_and_encode` makes an `Encoded` of each part. After `prepare(**model.needs())`, its
`batch(rows)` is a dict of padded tensors, which batches.py lists. A model takes a batch, and gives (graphs, outputs).
"""

from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from common import cli, log
from common.graphs import closing
from common.graphs.arrays import Graph, Graphs, report_unusable
from common.graphs.batches import Encoded
from common.graphs.closing import close, evaluate
from common.graphs.data import Loaded, Read, load, read, split_and_encode
from common.graphs.encoder import Encoder, decode
from common.graphs.partner import nearest_similarity
from common.graphs.structure import normalised
from common.graphs.targets import GraphOptions
from common.tables import options
from common.tables.predictions import Block, beside
from common.tables.serving import Model
from common.tables.typed import Source

__all__ = [
    "Encoded",
    "Encoder",
    "Graph",
    "Graphs",
    "Loaded",
    "add_flags",
    "close",
    "evaluate",
    "load",
    "normalised",
    "predictor",
    "read",
    "split_and_encode",
]


def add_reading_flags(group: Callable[..., Callable[..., object]]) -> None:
    """Those that prepare_graphs.py has too. `group` is a parser's function from a title to its add_argument."""
    add = group("start here", affects="nothing")  # the data is compared by its content
    add("--target", metavar="COLUMNS", help="What to predict, as a list or `all`. A single target needs no flag.")
    add("--smiles_column", metavar="COLUMN", help="The column of SMILES, by name or number. It is otherwise guessed.")
    add = group("graphs")
    add(
        "--features",
        choices=["elements", "rich", "stereo"],
        default="stereo",
        help="What is known of an atom. `elements` are upstream's inputs, `rich` adds RDKit's properties, and `stereo` "
        "also its chirality and the shape of its double bond.",
    )
    options.add_flags(group)


def add_flags(parser: cli.Parser) -> None:
    parser.reword(split="What is held out. `scaffold` takes the rarest scaffolds. `last` goes by time, else by row.")
    add_reading_flags(parser.group)
    add = parser.group("graphs")
    add("--task", choices=["regression", "classification"], help="It is guessed from the labels unless given.")
    add(
        "--standardise", **cli.OFF, affects="model", help="Scale the nodes' float features by their mean and deviation."
    )
    add("--num_atom", type=cli.positive, default=70, help="The rows of the embedding under --features elements.")
    add(
        "--merge_twins",
        **cli.ON,
        help="Compute one row for twins, such as a carbon's hydrogens, in LanczosNet and GCN without float features "
        "or --dropout. This is tried on a few graphs first, and is switched off if it changes the results.",
    )
    add(
        "--test.batch_size",
        dest="test_batch_size",
        type=cli.positive,
        default=64,
        affects="nothing",
        help="The number of graphs that are scored at a time.",
    )
    add = parser.group("after training")
    add(
        "--blend",
        **cli.OFF,
        affects="later",
        help="Also fit a kernel model on fingerprints, and predict with a blend of both.",
    )
    add("--trust", **cli.OFF, help="Give predictions their similarity to the training data, and numbers a deviation.")


def predictor(model: Any, saved: Mapping[str, Any], args: Namespace, read: Read) -> Model:
    """A row for each graph. One that could not be read stays empty, with a note. Those with labels are scored.

    `saved` is the model's checkpoint.
    """
    encoder = saved["encoders"]

    def predict(source: Source, given: options.ReadOptions) -> Iterator[Block]:
        flags: Any = vars(given) | {"keep_empty": True, "smiles_column": args.smiles_column}
        graphs = read(source, GraphOptions(**flags), encoder["header"])
        report_unusable(graphs, source, "left empty")
        data = Encoded(graphs, encoder, args)
        data.prepare(**model.needs())
        outputs = closing.by_part(closing.outputs_of(model, data), saved.get("partner"), data)["blend"]

        ids: Block = dict(data.graphs.rows)
        notes = ids.pop("note")
        columns = _columns(outputs, data, saved.get("trust"))
        for name in columns.keys() - {"note"}:
            empty = "" if columns[name].dtype.kind == "U" else np.nan
            columns[name] = np.where(graphs.num_nodes, columns[name], empty)
        yield beside(ids or {"row": range(1, len(data) + 1)}, columns)

        unseen = sum("unseen" in note for note in notes)
        if unseen:
            log.warn(f"{unseen:,} graphs have an atom, node or edge of a kind unseen in training; see the note column")
        overall, by_target = closing.score(outputs, data)
        if overall:
            closing.log_targets(by_target)
            log.scores(overall, "constant", closing.baseline(data))

    return Model(predict, single_name="smiles")


def _columns(outputs: Tensor, data: Encoded, trust: closing.Trust | None) -> Block:
    """Each target's prediction, with the probabilities of any classes. Then the note, and the columns of trust."""
    encoder = data.encoder
    targets = encoder["header"]["targets"]
    suffixes = [f"_{target}" for target in targets] if len(targets) > 1 else [""]
    columns: Block = {}
    for p, decoded in enumerate(decode(outputs, encoder).swapaxes(0, 1)):
        classes = encoder["classes"][p] if encoder["classes"] else []
        columns[f"prediction{suffixes[p]}"] = np.array(classes)[decoded.argmax(1)] if classes else decoded
        for k, name in enumerate(classes):
            columns[f"p{suffixes[p]}_{name}"] = decoded[:, k].astype(np.float32)
    columns["note"] = data.graphs.rows["note"]
    if trust:
        similarity = columns["similarity"] = nearest_similarity(data.graphs, trust["library"])
        for p, scale in enumerate(trust.get("scales", ())):
            columns[f"std{suffixes[p]}"] = closing.strangeness(similarity) * scale * encoder["deviation"][p]
    return columns
