"""The file of predictions."""

from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from common import log
from common.graphs.batches import Encoded
from common.graphs.encoder import Encoder, decode
from common.tables import predictions

__all__ = ["prediction_columns", "write_predictions"]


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


def write_predictions(path: Path, outputs: Tensor, data: Encoded) -> None:
    """A row for each of the input's. One that could not be read stays empty, with a note."""
    ids: dict[str, Any] = {name: cells for name, cells in data.graphs.rows.items() if name != "note"}
    if not ids:
        ids["row"] = range(1, len(data) + 1)
    columns = prediction_columns(outputs, data.encoder)
    has_nodes = data.graphs.num_nodes > 0
    answers = []
    for values in columns.values():
        answers.append(value if shown else None for value, shown in zip(values, has_nodes, strict=True))
    with predictions.writer(path, [*ids, *columns, "note"]) as write:
        write(zip(*ids.values(), *answers, data.notes, strict=True))
    unseen = sum("unseen" in note for note in data.notes)
    if unseen:
        log.warn(f"{unseen:,} graphs have an atom, node or edge of a kind unseen in training; see the note column")
