"""Click logs. A script needs only the names here.

`load` reads and encodes a log. `data.train.batch(rows, device)` is then a dict of tensors: "dense" (B, D) numbers,
"ids" (B, F) table rows, "label" (B,), "weight" (B,), and under --stack "hints" (B, 2 F + 1), which are what the partner
makes of the fields. A model takes such a batch, and gives (B,) logits.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from common import cli, log
from common.clicks import columns, libsvm, scores
from common.clicks.cache import Data
from common.clicks.closing import close, logits_by_part
from common.clicks.data import load
from common.clicks.encoder import Encoder, count_unknown, encode, report_unknown
from common.clicks.hogwild import start_workers
from common.clicks.pairs import write_pairs
from common.clicks.partner import pair_gains
from common.clicks.penalties import Penalty
from common.clicks.rows import Arrays, Order, Rows, as_rows
from common.clicks.scores import Tally, evaluate, row_losses, table
from common.clicks.stack import stacked
from common.tables import options
from common.tables.options import ReadOptions
from common.tables.predictions import Block, beside
from common.tables.serving import Model
from common.tables.typed import Source

__all__ = [
    "Data",
    "Encoder",
    "Order",
    "Penalty",
    "Rows",
    "Tally",
    "add_flags",
    "close",
    "evaluate",
    "load",
    "pair_gains",
    "predictor",
    "row_losses",
    "stacked",
    "start_workers",
    "write_pairs",
]

Read = Callable[[Source, ReadOptions], Iterable[tuple[Block, Arrays]]]  # gives id columns, each with their rows


def add_flags(parser: cli.Parser) -> None:
    parser.set_defaults(split="last")  # logs are in time order
    title = "columns, by name or by number from 1 (each is guessed unless given)"
    add = parser.group(title, affects="nothing")  # the data is compared by its content
    add("--label_column", metavar="COLUMN", help="The column of labels, which has two values.")
    add("--positive_label", metavar="LABEL", help="The label whose chance is predicted: 1, yes, or else the rarer.")
    add("--weight_column", metavar="COLUMN", help="The column with a weight for each row, or `none`.")
    add("--time_column", metavar="COLUMN", help="The column that --split last sorts by, or `none`. It is no feature.")
    add("--numeric", metavar="COLUMNS", help="The quantities, as a comma-separated list. Ranges such as I1-I13 work.")
    add("--categorical", metavar="COLUMNS", help="The columns of categories, as such a list.")
    add("--ignore", metavar="COLUMNS", help="The columns to leave out, as such a list.")
    add("--libsvm", choices=libsvm.LAYOUTS, help="What part of libsvm lines becomes a column.")
    add = parser.group(title)
    add("--min_count", type=cli.count, default=2, help="Rarer values count as unknown. 0 means 1, or 2 in a large log.")
    add("--buckets", type=cli.count, help="Also cut each number into N quantiles. Unless given, 4 to 64 by the rows.")
    add("--peaks_apart", **cli.OFF, help="Give a very common number its own bucket, apart from the quantiles.")
    add = parser.group("model", affects="model")
    add("--stack", **cli.OFF, help="Fit the partner first, and give the network its effects in place of embeddings.")
    add = parser.group("after training")
    add(
        "--blend",
        **cli.OFF,
        affects="later",
        help="Also fit logistic regression on crossed fields, and predict with a blend of both.",
    )
    add("--usual_share", type=cli.share, default=0.9, help="The partner's share, unless validation shows a better one.")
    add("--catch_up", type=cli.repeats(0), default=0, help="Under --split last, fine-tune for N epochs at the end.")
    options.add_flags(parser.group)


def predictor(model: nn.Module, saved: Mapping[str, Any], rate: float = 1.0, read: Read | None = None) -> Model:
    """A click probability for each row, after its id columns or else its number. Rows with labels are scored.

    `saved` is the model's checkpoint, and `rate` the share of non-clicks that its data kept.
    """
    encoder = saved["encoders"]
    read = read or reader(encoder)

    def predict(source: Source, reading: ReadOptions) -> Iterator[Block]:
        id_names = None
        tables = []
        done = 0
        for ids, batch in read(source, reading):
            logits = logits_by_part(model, encoder, saved.get("partner"), as_rows(batch))["blend"]
            id_names = list(ids) if id_names is None else id_names  # a later part of a folder may lack some
            shown = {name: ids.get(name, [""] * len(logits)) for name in id_names}
            numbers = range(done + 1, done + len(logits) + 1)
            chances = scores.probabilities(logits.numpy(), rate).astype(np.float32)
            yield beside(shown or {"row": numbers}, {"prediction": chances})
            tables.append(table(logits, batch)[:, ~np.isnan(batch["label"])])
            done += len(logits)
        labelled = np.concatenate(tables, axis=1)
        if labelled.size:
            rows = {"label": labelled[scores.LABEL], "weight": labelled[scores.WEIGHT]}
            log.scores(scores.score(labelled, rate), "constant", scores.baseline(rows, encoder, rate))

    return Model(predict)


def reader(encoder: Encoder) -> Read:
    """For new files of a raw log, with or without labels."""
    encode_chunk = encode(encoder)
    schema = encoder["schema"]

    def read(source: Source, reading: ReadOptions) -> Iterator[tuple[Block, Arrays]]:
        unknown: Any = 0
        done = 0
        for chunk in columns.read(source, replace(reading, keep_empty=True), schema):
            batch = encode_chunk(chunk)
            unknown += count_unknown(batch, encoder)
            id_columns = [column for column in schema["ids"] if column in chunk.places and schema["names"][column]]
            ids = {schema["names"][column]: chunk.texts(column) for column in id_columns}
            if chunk.own_ids and not ids:
                ids["row"] = [str(done + row + 1) for row in range(len(chunk))]
            done += len(chunk)
            yield ids | chunk.carried(), batch
        report_unknown(source, unknown, done, encoder)

    return read
