"""Applying a classifier to texts, and scoring it: accuracy, macro-F1, the loss, and a table by class."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import log
from common.sentences.encoding import NO_LABEL, UNSEEN_LABEL, Encoded
from common.tables import predictions

BASELINE_NAME = "commonest class"
CLASSES_SHOWN = 30
CONFUSIONS_SHOWN = 5


@torch.no_grad()
def logits_of(model: nn.Module, texts: Encoded, batch_size: int) -> Tensor:
    """(N, classes), on the CPU. An empty text gets NaN. The model is left in eval mode."""
    model.eval()
    device = next(model.parameters()).device
    logits = torch.full((len(texts), len(texts.classes)), math.nan)
    filled = np.flatnonzero(texts.texts.lengths)
    for start in log.counted(range(0, len(filled), batch_size), "scoring"):
        rows = filled[start : start + batch_size]
        logits[rows] = model(*(tensor.to(device) for tensor in texts.inputs(rows))).cpu()
    return logits


def evaluate(model: nn.Module, texts: Encoded, batch_size: int) -> dict[str, float]:
    """The scores on texts of which none is empty. A model that has diverged gets an accuracy of NaN."""
    logits = logits_of(model, texts, batch_size)
    if not logits.isfinite().all():
        return {"accuracy": math.nan}
    return score(logits, texts.labels)


def score(logits: Tensor, labels: Tensor) -> dict[str, float]:
    """A label that training never saw counts as a mistake, and is left out of the loss.

    Macro-F1 is over the classes that occur or are predicted. Without any label there are no scores.
    """
    scored = _can_be_scored(logits, labels)
    if not scored.any():
        return {}
    logits = logits[scored]
    labels = labels[scored]
    scores = {
        "accuracy": (logits.argmax(1) == labels).double().mean(),
        "macro_f1": _by_class(logits, labels).f1.nanmean(),
    }
    seen = labels != UNSEEN_LABEL
    if seen.any():
        scores["loss"] = F.cross_entropy(logits[seen].double(), labels[seen])
    return {name: float(value) for name, value in scores.items()}


def baseline(labels: Tensor, counts: Sequence[int]) -> dict[str, float]:
    """The scores of always predicting the commonest class. `counts` are the classes' sizes in the training data."""
    logits = torch.tensor(counts).add(0.5).log()  # smoothed, so that an absent class has a finite loss
    return score(logits.expand(len(labels), -1), labels)


def _can_be_scored(logits: Tensor, labels: Tensor) -> Tensor:
    return (labels != NO_LABEL) & ~logits[:, 0].isnan()


class _ByClass(NamedTuple):
    """The columns of the table by class, each (classes,). A score that is not defined is NaN."""

    texts: Tensor
    predicted: Tensor
    precision: Tensor
    recall: Tensor
    f1: Tensor


def _by_class(logits: Tensor, labels: Tensor) -> _ByClass:
    classes = logits.shape[1]
    guesses = logits.argmax(1)
    actual = labels[labels != UNSEEN_LABEL].bincount(minlength=classes)
    guessed = guesses.bincount(minlength=classes)
    right = labels[guesses == labels].bincount(minlength=classes)
    return _ByClass(
        texts=actual,
        predicted=guessed,
        precision=right / guessed,
        recall=right / actual,
        f1=2 * right / (actual + guessed),
    )


def report_classes(logits: Tensor, labels: Tensor, classes: Sequence[str], path: Path | None = None) -> None:
    """Log the table by class, and write it if there is a `path`."""
    scored = _can_be_scored(logits, labels)
    columns = _by_class(logits[scored], labels[scored])._asdict()
    table = []
    for index, name in enumerate(classes):
        cells = {title: _rounded(column[index].item()) for title, column in columns.items()}
        table.append([name, *cells.values()])
        if index < CLASSES_SHOWN:
            log.info(f"  {name}: {log.fields(cells)}")
    _report_confusions(logits[scored].argmax(1), labels[scored], classes)
    unseen = int((labels == UNSEEN_LABEL).sum())
    if unseen:
        log.warn(f"{unseen:,} texts have a label that training never saw, and count as mistakes")
    if path:
        with predictions.writer(path, ["class", *columns]) as write:
            write(table)


def _report_confusions(guesses: Tensor, labels: Tensor, classes: Sequence[str]) -> None:
    wrong = (guesses != labels) & (labels != UNSEEN_LABEL)
    pairs = Counter(zip(labels[wrong].tolist(), guesses[wrong].tolist(), strict=True))
    if pairs:
        log.info("most often confused:")
    for (label, guess), count in pairs.most_common(CONFUSIONS_SHOWN):
        log.info(f"  {classes[label]} was taken for {classes[guess]}: {count:,} texts")


def _rounded(value: float) -> float | None:
    return None if math.isnan(value) else round(value, 4)
