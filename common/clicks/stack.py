"""--stack: the partner is fitted before the network, and its effects are inputs of that (Wolpert 1992).

A training row's inputs come from a partner that has not learnt that row. So the layers get no embeddings, with which
they would undo that precaution.
"""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from common import checkpoint, migration
from common.clicks import partner as logistic
from common.clicks.cache import Data
from common.clicks.rows import Rows
from common.clicks.scores import score, table
from common.errors import InputError
from common.run import Run


def stacked(data: Data, run: Run) -> Data:
    """The same data, with "hints" in its batches and with the partner in its encoder."""
    if not (data.encoder["schema"] and data.encoder["sizes"] and len(data.train) >= logistic.FOLDS):
        raise InputError(f"--stack needs a raw log with fields, and {logistic.FOLDS} training rows. Drop the flag")
    fitted = _fit_once(data, run)
    partner = fitted["partner"] | {"share": 0.0}  # it gets a share as the run closes
    parts = {name: Rows(getattr(data, name).arrays | {"hints": own.numpy()}) for name, own in fitted["hints"].items()}
    data = replace(data, encoder=data.encoder | {"partner": partner}, train=parts["train"], latest=parts.get("latest"))
    if not data.valid:
        return data
    logits = logistic.partner_logits(partner, data.valid.arrays)
    loss = score(table(logits, data.valid.arrays))["logloss"]
    return replace(data, valid=Rows(data.valid.arrays, partial(logistic.hints, partner)), partner_loss=loss)


def _fit_once(data: Data, run: Run) -> dict[str, Any]:
    """The partner, and the hints of the rows that the network learns from. They are kept with the encoded rows."""
    path = run.workspace() / "cache/hints.pt"
    with suppress(InputError):
        return checkpoint.load(path, "clicks")
    earlier = logistic.remembered(run, data.encoder)
    partner = logistic.choose_and_fit(logistic.sample(data.train), earlier)
    learnt_from = {name: rows for name in ("train", "latest") if (rows := getattr(data, name))}
    hints = {
        name: logistic.unseen_hints(logistic.in_memory(rows), partner, earlier) for name, rows in learnt_from.items()
    }
    fitted = {"partner": partner, "hints": {name: torch.from_numpy(own) for name, own in hints.items()}}
    checkpoint.save(path, fitted | {"trainer": "clicks", "format_version": migration.FORMAT_VERSION})
    return fitted
