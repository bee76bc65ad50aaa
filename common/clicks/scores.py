"""Scores of click probabilities (He et al. 2014), from logits. `rate` is the share of non-clicks that the data kept."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from common import log
from common.clicks.encoder import Encoder, prior_logit
from common.clicks.rows import Arrays, Batch, Rows
from common.scores import Scores, auc

LOGIT, LABEL, WEIGHT, YARDSTICK = range(4)  # the rows of a `table`
BINS = 1 << 14  # a running AUC counts the logits in this many bins,
REACH = 16.0  # from minus this to plus this
PENDING_BATCHES = 100
BATCH_ROWS = 2000


class Sums(NamedTuple):
    """Over rows, each with its weight."""

    rows: float
    clicks: float
    expected_clicks: float
    loss: float
    yardstick_loss: float


def probabilities(logits: np.ndarray, rate: float = 1.0) -> np.ndarray:
    """For the traffic as it was before non-clicks were thinned out."""
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64) - math.log(rate)))


def table(logits: Tensor, batch: Arrays | Batch) -> np.ndarray:
    """What scoring needs of some rows: (4, rows) of logit, label, weight and the yardstick's probability."""
    yardstick = batch.get("yardstick", np.full(len(logits), np.nan, np.float32))
    return np.stack([logits, batch["label"], batch["weight"], yardstick])


def _weights(rows: np.ndarray, rate: float) -> np.ndarray:
    """A non-click also stands for those that were thinned out."""
    weights = rows[WEIGHT].astype(np.float64)
    return np.where(rows[LABEL], weights, weights / rate)


def _sums(rows: np.ndarray, rate: float) -> Sums:
    logits, labels, _, yardstick = rows.astype(np.float64)
    weights = _weights(rows, rate)
    loss = np.logaddexp(0, (1 - 2 * labels) * (logits + math.log(rate)))
    yardstick_loss = -np.log(np.where(labels, yardstick, 1 - yardstick).clip(1e-15))
    return Sums(
        rows=weights.sum(),
        clicks=(weights * labels).sum(),
        expected_clicks=(weights * probabilities(logits, rate)).sum(),
        loss=(weights * loss).sum(),
        yardstick_loss=(weights * yardstick_loss).sum(),
    )


def _ratio(a: float, b: float) -> float | None:
    return float(a / b) if b else None


def _scores(sums: Sums, area: float | None) -> Scores:
    classes = [sums.clicks, sums.rows - sums.clicks]
    entropy = -sum(size * math.log(size / sums.rows) for size in classes if size > 0)
    scores = {
        "auc": area,
        "logloss": _ratio(sums.loss, sums.rows),
        "ne": _ratio(sums.loss, entropy),
        "calibration": _ratio(sums.expected_clicks, sums.clicks),
        "ctr": _ratio(sums.clicks, sums.rows),
    }
    if not np.isnan(sums.yardstick_loss):
        scores["prod_ne"] = _ratio(sums.yardstick_loss, entropy)
    return scores


def score(rows: np.ndarray, rate: float = 1.0) -> Scores:
    """Exact scores of a `table`. One that is undefined, like the AUC of one class, is None."""
    weights = _weights(rows, rate)
    area = auc(rows[LOGIT], weights * rows[LABEL], weights * (1 - rows[LABEL]))
    return _scores(_sums(rows, rate), area)


@torch.no_grad()
def logits_of(model: nn.Module, rows: Rows, batch_size: int = BATCH_ROWS) -> Tensor:
    """(rows,), on the CPU. The model is left in eval mode."""
    model.eval()
    device = next(model.parameters()).device
    parts = []
    for start in log.counted(range(0, len(rows), batch_size), "scoring"):
        numbers = np.arange(start, min(start + batch_size, len(rows)))
        parts.append(model(rows.batch(numbers, device)).cpu())
    return torch.cat(parts)


def evaluate(model: nn.Module, rows: Rows | None, rate: float = 1.0, batch_size: int = BATCH_ROWS) -> Scores:
    """Without rows there are no scores."""
    return score(table(logits_of(model, rows, batch_size), rows.arrays), rate) if rows else {}


def ranking_losses(outputs: Tensor, batch: Arrays) -> np.ndarray:
    """Each row's weighted log loss, after a shift to the rows' own click rate. So a drift of that decides nothing."""
    logits = outputs.numpy()
    labels = batch["label"]
    weights = batch["weight"]
    shift = 0.0
    for _ in range(20):  # Newton's method, with bounded steps
        chances = probabilities(logits + shift)
        shift += np.clip(weights @ (labels - chances) / (weights @ (chances * (1 - chances)) + 1), -1, 1)
    return weights * np.logaddexp(0, (1 - 2 * labels) * (logits.astype(np.float64) + shift))


def row_losses(model: nn.Module, rows: Rows) -> np.ndarray:
    """The model's `ranking_losses`."""
    return ranking_losses(logits_of(model, rows), rows.arrays)


def baseline(rows: Arrays, encoder: Encoder, rate: float) -> Scores:
    """The scores of always predicting the training data's click rate."""
    logits = torch.full(rows["label"].shape, prior_logit(encoder))
    scores = score(table(logits, rows), rate)
    return {"auc": scores["auc"], "logloss": scores["logloss"]}


class Tally:
    """Running scores over an epoch, and over the latest `window` rows, in bounded memory.

    All is kept in `state`, as tensors, so that it can be part of a checkpoint.
    """

    def __init__(self, state: dict[str, Any], rate: float = 1.0, window: int = 0) -> None:
        self.state = state
        self.rate = rate
        self.window = window
        if not state:
            state.update(pending=[], latest=torch.zeros(4, 0))
            self.reset()

    def reset(self) -> None:
        self.state["sums"] = torch.zeros(len(Sums._fields)).double()
        self.state["examples"] = 0
        self.state["counts"] = torch.zeros(2, BINS).double()  # the weight of each class in each bin

    def add(self, logits: Tensor, batch: Batch) -> None:
        """The rows are only put by, where they are. Scoring a hundred batches costs little more than scoring one."""
        yardstick = batch["yardstick"] if "yardstick" in batch else torch.full_like(logits, math.nan)
        self.add_table(torch.stack([logits, batch["label"], batch["weight"], yardstick]))

    def add_table(self, rows: Tensor) -> None:
        self.state["pending"].append(rows)
        if len(self.state["pending"]) >= PENDING_BATCHES:
            self._absorb()

    def _absorb(self) -> None:
        state = self.state
        if not state["pending"]:
            return
        rows = np.concatenate([part.cpu().numpy() for part in state["pending"]], axis=1)
        state["pending"] = []
        sums = _sums(rows, self.rate)
        logits = np.nan_to_num(rows[LOGIT]).clip(-REACH, REACH)
        bins = ((logits / REACH + 1) / 2 * (BINS - 1)).astype(int)
        counts = np.bincount(bins + BINS * rows[LABEL].astype(int), _weights(rows, self.rate), 2 * BINS)
        state["sums"].numpy()[:] += sums
        state["examples"] += rows.shape[1]
        state["counts"].numpy()[:] += counts.reshape(2, BINS)
        if self.window:
            joined = np.append(state["latest"].numpy(), rows, 1)
            state["latest"] = torch.tensor(joined[:, -self.window :])

    def scores(self) -> Scores:
        """With the number of "examples"."""
        self._absorb()
        others, clicks = self.state["counts"].numpy()
        sums = Sums(*self.state["sums"].numpy())
        return {"examples": self.state["examples"], **_scores(sums, auc(np.arange(BINS), clicks, others))}

    def latest(self) -> Scores:
        self._absorb()
        return score(self.state["latest"].numpy(), self.rate) if self.window else {}
