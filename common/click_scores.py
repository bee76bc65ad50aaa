"""Scores of click probabilities (He et al. 2014), from logits. `rate` is the share of non-clicks that the data kept."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from common import log
from common.click_rows import Arrays, Encoder, Rows

__all__ = ["Logits", "Tally", "baseline", "evaluate", "prior_logit", "probabilities", "score", "side_by_side", "table"]

Logits = Callable[[Arrays], np.ndarray]
Scores = dict[str, float | None]
BINS, REACH = 1 << 14, 16.0  # a running AUC counts logits in -16..16 in this many bins


def probabilities(logits: np.ndarray, rate: float = 1.0) -> np.ndarray:
    """For the traffic as it was before non-clicks were thinned out."""
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64) - math.log(rate)))


def table(logits: np.ndarray, batch: Arrays) -> np.ndarray:
    """What scoring needs of each row: (4, rows) of logit, label, weight and the yardstick's probability."""
    return np.stack([logits, batch["label"], batch["weight"], batch.get("yardstick", np.full_like(logits, np.nan))])


def _sums(rows: np.ndarray, rate: float) -> tuple[np.ndarray, np.ndarray]:
    """Weighted sums of 1, label, probability, loss and the yardstick's loss; and each row's weight."""
    logits, labels, weights, yardstick = rows.astype(np.float64)
    weights = np.where(labels, weights, weights / rate)
    loss = np.logaddexp(0, (1 - 2 * labels) * (logits + math.log(rate)))
    rival = -np.log(np.where(labels, yardstick, 1 - yardstick).clip(1e-15))
    terms = (np.ones_like(loss), labels, probabilities(logits, rate), loss, rival)
    return np.array([(weights * term).sum() for term in terms]), weights


def _scores(sums: np.ndarray, clicks: np.ndarray, others: np.ndarray) -> Scores:
    """`clicks` and `others` are the weight of each class per score, in ascending order; ties count half."""

    def ratio(a: float, b: float) -> float | None:
        return float(a / b) if b else None

    total, clicked, expected, loss, rival = sums
    entropy = -sum(part * math.log(part / total) for part in (clicked, total - clicked) if part > 0)
    auc = ratio((clicks * (others.cumsum() - others / 2)).sum(), clicks.sum() * others.sum())
    scores = {"auc": auc, "logloss": ratio(loss, total), "ne": ratio(loss, entropy)}
    scores |= {"calibration": ratio(expected, clicked), "ctr": ratio(clicked, total)}
    return scores if np.isnan(rival) else scores | {"prod_ne": ratio(rival, entropy)}


def score(rows: np.ndarray, rate: float = 1.0) -> Scores:
    """Exact scores of a `table`. One that is undefined, like the AUC of one class, is None."""
    sums, weights = _sums(rows, rate)
    ranks = np.unique(rows[0], return_inverse=True)[1]
    return _scores(sums, np.bincount(ranks, weights * rows[1]), np.bincount(ranks, weights * (1 - rows[1])))


def evaluate(logits_of: Logits, rows: Rows, rate: float = 1.0, batch_size: int = 2000) -> Scores:
    batches = (rows.take(slice(at, at + batch_size)) for at in log.counted(range(0, len(rows), batch_size), "scoring"))
    return score(np.concatenate([table(logits_of(batch), batch) for batch in batches], axis=1), rate)


def prior_logit(encoder: Encoder) -> float:
    others, clicks = encoder["clicks"]
    return math.log(clicks / others)


def baseline(rows: Rows | None, encoder: Encoder, rate: float = 1.0) -> Scores:
    """The scores of always predicting the training data's click rate."""
    if rows is None:
        return {}
    scores = score(table(np.full(len(rows), prior_logit(encoder), np.float32), rows.arrays), rate)
    return {name: scores[name] for name in ("auc", "logloss")}


def side_by_side(train: Scores, valid: Scores, names: list[str]) -> Scores:
    return {f"{part}_{name}": own.get(name) for name in names for part, own in (("train", train), ("valid", valid))}


class Tally:
    """Running scores over an epoch, and over the latest `window` rows, in bounded memory. All is kept in `state`,
    as tensors, so that it can be part of a checkpoint."""

    def __init__(self, state: dict[str, Any], rate: float = 1.0, window: int = 0) -> None:
        self.state, self.rate, self.window = state, rate, window
        if not state:
            state.update(pending=[], latest=torch.zeros(4, 0))
            self.reset()

    def reset(self) -> None:
        shapes = {"sums": (5,), "plain": (2,), "counts": (2, BINS)}
        self.state |= {name: torch.zeros(shape).double() for name, shape in shapes.items()}

    def add(self, rows: np.ndarray, batches: int = 1) -> None:
        """A `table` is only put by, since scoring a hundred batches at once costs little more than scoring one."""
        self.state["pending"].append(torch.from_numpy(rows))
        if len(self.state["pending"]) * batches >= 100:
            self._absorb()

    def _absorb(self) -> None:
        if self.state["pending"]:
            rows = np.concatenate([part.numpy() for part in self.state["pending"]], axis=1)
            sums, weights = _sums(rows, self.rate)
            bins = ((np.nan_to_num(rows[0]).clip(-REACH, REACH) / REACH + 1) / 2 * (BINS - 1)).astype(int)
            counts = np.bincount(bins + BINS * rows[1].astype(int), weights, 2 * BINS).reshape(2, BINS)
            self.state["sums"].numpy()[:] += sums
            self.state["plain"].numpy()[:] += rows.shape[1], _sums(rows, 1)[0][3] if self.rate < 1 else sums[3]
            self.state["counts"].numpy()[:] += counts
            if self.window:
                self.state["latest"] = torch.tensor(np.append(self.state["latest"].numpy(), rows, 1)[:, -self.window :])
            self.state["pending"] = []

    def scores(self) -> Scores:
        self._absorb()
        others, clicks = self.state["counts"].numpy()
        return _scores(self.state["sums"].numpy(), clicks, others)

    def rows(self) -> int:
        self._absorb()
        return int(self.state["plain"][0])

    def loss(self) -> float:
        """The mean of what training minimises: weight times log loss, without regard to thinning."""
        return 1 / max(self.rows(), 1) * float(self.state["plain"][1])

    def latest(self) -> Scores:
        self._absorb()
        return score(self.state["latest"].numpy(), self.rate) if self.window else {}
