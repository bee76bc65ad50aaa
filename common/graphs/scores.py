"""Applying a network to a file's graphs, and scoring its outputs and the baseline's."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from common import log
from common.graphs.batches import Encoded
from common.graphs.encoder import decode, sizes_of
from common.scores import auc
from common.tables import predictions

Scores = dict[str, float]
MAX_TARGETS_SHOWN = 30
LEAST_PROBABILITY = 1e-15  # which keeps the log loss finite


class Scored(NamedTuple):
    overall: Scores  # over all the labels that are there
    by_target: dict[str, Scores]


@torch.no_grad()
def outputs_of(model: nn.Module, data: Encoded, batch_size: int) -> Tensor:
    """(graphs, outputs), with NaN for a graph without nodes. The model is left in eval mode."""
    model.eval()
    device = next(model.parameters()).device
    outputs = torch.full((len(data), sizes_of(data.encoder).outputs), math.nan)
    pieces = list(data.pieces(np.arange(len(data)), batch_size))
    for rows in log.counted(pieces, "scoring"):
        outputs[rows] = model(data.batch(rows, device=device)).cpu()
    return outputs


def score_target(predicted: np.ndarray, labels: np.ndarray) -> Scores:
    """`predicted` is (labels,) values, or (labels, classes) probabilities."""
    if predicted.ndim == 1:
        errors = predicted - labels
        mse = np.square(errors).mean()
        return {"mae": abs(errors).mean(), "mse": mse, "rmse": mse**0.5}
    of_true_class = predicted[np.arange(len(labels)), labels.astype(int)]
    scores = {
        "accuracy": (predicted.argmax(1) == labels).mean(),
        "logloss": -np.log(of_true_class.clip(LEAST_PROBABILITY)).mean(),
    }
    if predicted.shape[1] == 2:
        area = auc(predicted[:, 1], labels, 1 - labels)
        if area is not None:
            scores["auc"] = area
    return scores


def score(outputs: Tensor, data: Encoded) -> Scored:
    """The overall AUC is the mean of the targets'. Without labels there are no scores."""
    predicted = decode(outputs, data.encoder)
    labels = data.graphs.labels
    known = ~np.isnan(labels) & (data.graphs.num_nodes > 0)[:, None]
    if not known.any():
        return Scored({}, {})
    by_target = {}
    for p, target in enumerate(data.encoder["header"]["targets"]):
        rows = known[:, p]
        if rows.any():
            by_target[target] = {"labels": int(rows.sum()), **score_target(predicted[rows, p], labels[rows, p])}
    overall = score_target(predicted[known], labels[known])
    overall.pop("auc", None)
    areas = [np.float64(scores["auc"]) for scores in by_target.values() if "auc" in scores]
    if areas:
        overall["auc"] = sum(areas) / len(areas)
    return Scored({name: float(value) for name, value in overall.items()}, by_target)


def evaluate(model: nn.Module, data: Encoded | None, batch_size: int) -> Scored:
    """Without data there are no scores."""
    if not data:
        return Scored({}, {})
    return score(outputs_of(model, data, batch_size), data)


def baseline(data: Encoded | None) -> Scores:
    """The scores of always predicting the training data's mean, or its shares of the classes."""
    if not data:
        return {}
    outputs = torch.tensor(data.encoder["trivial"]).expand(len(data), -1)
    return score(outputs, data).overall


def report_targets(by_target: Mapping[str, Scores], path: Path | None = None) -> None:
    """Log each target's scores if there are several, and write them all to `path`."""
    if len(by_target) > 1:
        for target in list(by_target)[:MAX_TARGETS_SHOWN]:
            log.info(f"  {target}: {log.fields(by_target[target])}")
    if path and by_target:
        names = dict.fromkeys(name for scores in by_target.values() for name in scores)
        with predictions.writer(path, ["target", *names]) as write:
            write([target, *map(scores.get, names)] for target, scores in by_target.items())


def report(outputs: Tensor, data: Encoded) -> None:
    """Log the scores beside the baseline's, if the file has labels."""
    scored = score(outputs, data)
    if scored.overall:
        report_targets(scored.by_target)
        log.scores(scored.overall, "constant", baseline(data))
