"""DeepRecommender's own files and reports: its predictions file, its bare weights, and its lines of norms."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import log
from common.errors import InputError
from common.ratings.answers import Asked
from common.ratings.matrix import Ratings
from common.ratings.predictor import in_batches
from common.ratings.reading import Lines
from common.ratings.scores import rmse
from common.run import Run
from common.tables import predictions
from common.tables.options import ReadOptions
from common.tables.table import Table


def settings_of(weights: Mapping[str, Tensor], path: str) -> dict[str, Any]:
    """What the shapes in one of upstream's files say about the model."""
    if "spread" in weights or "encode_w.0" not in weights:
        raise InputError(f"{path} is not in upstream's layout; use the run's best.pt")
    names = (f"encode_w.{k}" for k in range(len(weights)))
    widths = [len(weights[name]) for name in names if name in weights]
    return {"hidden_layers": widths, "constrained": "decode_w.0" not in weights}


def in_its_order(lines: Lines) -> Lines:
    """Users by first appearance, then items by column. Of a repeated pair, the last is kept."""
    _, first, index = np.unique(lines.users, return_index=True, return_inverse=True)
    rows = np.arange(len(index))
    shape = len(rows), int(lines.items.max()) + 1
    return lines.take(Ratings.build(first[index], lines.items, rows, shape).values)


def write_predictions(path: Path, asked: Asked, predicted: np.ndarray) -> None:
    """User, item, prediction and rating, separated by tabs."""
    with predictions.writer(path, None) as write:
        for rows in in_batches(np.arange(len(predicted)), 1, "writing"):
            lines = asked.lines.take(rows)
            truth = np.ones(len(rows)) if lines.ratings is None else lines.ratings
            users, items = asked.ids_of(lines)
            write(zip(users, items, predicted[rows].tolist(), truth, strict=True))


def score_predictions(path: str, options: ReadOptions, rounded: bool) -> None:
    """Print the RMSE of a file in the layout of `write_predictions`."""
    chunks = Table(path, options).chunks([""] * 4, range(4))
    parts = [[chunk.numbers(2), chunk.numbers(3)] for chunk in chunks]
    predicted, ratings = np.concatenate(parts, axis=1)
    lacking = np.isnan(predicted - ratings)
    if lacking.any():
        raise InputError(f"{path}: row {lacking.argmax() + 1} lacks a prediction or a rating")
    log.info(f"RMSE: {rmse(np.rint(predicted) if rounded else predicted, ratings):.6f}")


def report_norms(run: Run, position: Mapping[str, int], loss: Mapping[str, float]) -> None:
    """The recent loss, and the norm of each parameter and of its gradient, under upstream's names."""
    shown = []
    events = {"Training_RMSE": loss.get("train_rmse")}
    for name, parameter in run.model.named_parameters():
        label = name.capitalize().replace("_w", "_W").replace(".", "_")
        norm = float(torch.linalg.vector_norm(parameter.detach()))
        gradient = 0.0 if parameter.grad is None else float(torch.linalg.vector_norm(parameter.grad))
        events[f"Variables/FrobNorm/{label}"] = norm
        events[f"Gradients/FrobNorm/{label}"] = gradient
        shown.append(f"{label}={norm:.4g}/{gradient:.4g}")
    log.info(f"{log.fields({**position, **loss})} norm/gradient: {' '.join(shown)}")
    run.metrics.add_events(run.step + 1, events)
