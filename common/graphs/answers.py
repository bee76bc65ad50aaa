"""The file of predictions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from common import log
from common.graphs.batches import Encoded
from common.graphs.encoder import Encoder, decode
from common.graphs.trust import Trust, trust_columns
from common.tables import predictions
from common.tables.predictions import Target


def prediction_columns(outputs: Tensor, encoder: Encoder) -> dict[str, np.ndarray]:
    """For each target its prediction, and for classes also the probability of each."""
    targets = encoder["header"]["targets"]
    decoded = decode(outputs, encoder)
    columns = {}
    for p, target in enumerate(targets):
        suffix = f"_{target}" if len(targets) > 1 else ""
        if not encoder["classes"]:
            columns[f"prediction{suffix}"] = decoded[:, p]
            continue
        classes = encoder["classes"][p]
        columns[f"prediction{suffix}"] = np.array(classes)[decoded[:, p].argmax(1)]
        for k, name in enumerate(classes):
            columns[f"p{suffix}_{name}"] = decoded[:, p, k].astype(np.float32)
    return columns


def write_predictions(path: Target, outputs: Tensor, data: Encoded, trust: Trust | None = None) -> None:
    """A row for each of the input's. One that could not be read stays empty, with a note."""
    ids: dict[str, Any] = {name: cells for name, cells in data.graphs.rows.items() if name != "note"}
    if not ids:
        ids["row"] = range(1, len(data) + 1)
    has_nodes = data.graphs.num_nodes > 0

    def shown(columns: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        return [np.where(has_nodes, values, "" if values.dtype.kind == "U" else np.nan) for values in columns.values()]

    answers = prediction_columns(outputs, data.encoder)
    doubts = trust_columns(trust, data) if trust else {}
    with predictions.writer(path, [*ids, *answers, "note", *doubts]) as write:
        write(zip(*ids.values(), *shown(answers), data.notes, *shown(doubts), strict=True))
    unseen = sum("unseen" in note for note in data.notes)
    if unseen:
        log.warn(f"{unseen:,} graphs have an atom, node or edge of a kind unseen in training; see the note column")
