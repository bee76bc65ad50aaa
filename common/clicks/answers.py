"""Applying a click model to a file."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from common import log
from common.clicks import columns, scores
from common.clicks.encoder import UNKNOWN, Encoder, encode
from common.clicks.rows import Arrays, Rows, select
from common.tables import predictions
from common.tables.cells import Chunk
from common.tables.options import ReadOptions
from common.tables.predictions import Target
from common.tables.typed import Source

Block = tuple[dict[str, list[str]], Arrays]  # the id columns by name, and the encoded rows
BATCH_ROWS = 2000


def read_blocks(
    path: Source, encoder: Encoder, reading: ReadOptions, encode_chunk: Callable[[Chunk], Arrays] | None = None
) -> Iterator[Block]:
    """A file's rows, with or without labels. A caller may keep `encode(encoder)`, which is slow to make."""
    schema = encoder["schema"]
    encode_chunk = encode_chunk or encode(encoder)
    categorical = len(encoder["values"])
    unknown_rows = np.cumsum([0, *encoder["sizes"]])[:categorical] + UNKNOWN
    cells = unknown = done = 0
    for chunk in columns.read(path, replace(reading, keep_empty=True), schema):
        batch = encode_chunk(chunk)
        categories = batch["ids"][:, :categorical]
        cells += categories.size
        unknown += (categories == unknown_rows).sum()
        id_columns = [column for column in schema["ids"] if column in chunk.places and schema["names"][column]]
        ids = {schema["names"][column]: chunk.texts(column) for column in id_columns}
        if chunk.own_ids and not ids:
            ids["row"] = [str(done + row + 1) for row in range(len(chunk))]
        done += len(chunk)
        yield ids | chunk.carried(), batch
    if cells:
        log.info(f"{unknown / cells:.1%} of the categorical cells were rare or unseen in training")


def block_logits(logits_of: scores.Logits, block: Arrays) -> np.ndarray:
    """For any number of rows, a batch at a time."""
    rows = Rows(select(block, np.ones(len(block["label"]), bool)))
    batches = (rows.take(slice(start, start + BATCH_ROWS)) for start in range(0, len(rows), BATCH_ROWS))
    return np.concatenate([logits_of(batch) for batch in batches])


def write_predictions(
    path: Target,
    encoder: Encoder,
    blocks: Iterator[Block],
    logits_of: scores.Logits,
    rate: float = 1.0,
) -> None:
    """A click probability for each row, after its id columns or else its number. Rows with labels are scored."""
    first_ids, first_batch = next(blocks)
    id_names = list(first_ids)
    tables = []
    done = 0
    with predictions.writer(path, [*(id_names or ["row"]), "prediction"]) as write:
        for ids, batch in chain([(first_ids, first_batch)], blocks):
            logits = block_logits(logits_of, batch)
            size = len(logits)
            shown: list[Sequence[object]] = [ids.get(name, [""] * size) for name in id_names]
            if not shown:
                shown = [range(done + 1, done + size + 1)]
            write(zip(*shown, scores.probabilities(logits, rate).astype(np.float32), strict=True))
            tables.append(scores.table(logits, batch)[:, ~np.isnan(batch["label"])])
            done += size
    labelled = np.concatenate(tables, axis=1)
    if labelled.size:
        rows = Rows({"label": labelled[scores.LABEL], "weight": labelled[scores.WEIGHT]})
        log.scores(scores.score(labelled, rate), "constant", scores.baseline(rows, encoder, rate))
