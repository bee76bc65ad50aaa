"""model.onnx: the network and its fallbacks in one graph, which answers as --predict does under --blend false.

B vectors of N entries. As for the network, a vector is a user over all items, or with --major item the reverse.
"""

import json
import logging
import warnings
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common import files, log
from common.errors import require
from common.ratings.answers import RatingModel
from common.ratings.matrix import PRIOR_RATINGS
from common.ratings.recommender import Recommender
from common.run import Run

MAX_BYTES = 2e9


def _floats(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)


class Served(nn.Module):
    """(B, N) ratings -> (B, N) predictions."""

    def __init__(self, recommender: Recommender) -> None:
        super().__init__()
        self.recommender = recommender
        self.network = recommender.model.eval()
        self.is_trained = torch.from_numpy(recommender.is_trained)
        width = len(self.is_trained)
        if recommender.by_user:  # for a new user
            self.fallbacks = _floats(recommender.fallback(np.full(width, recommender.known.shape[0]), np.arange(width)))
        else:
            self.mixes = torch.zeros(len(recommender.usual_users), width)
            for user in np.flatnonzero(~recommender.is_trained):
                self.mixes[:, user] = recommender.mix_of_tastes(recommender.known.take(np.array([user])))

    def forward(self, x: Tensor, rated: Tensor | None = None) -> Tensor:
        recommender = self.recommender
        rated = (x != 0).float() if rated is None else rated
        y = self.network(x, rated)
        if recommender.by_user:
            y = y.softmax(1) if recommender.implicit else y
            own_bias = ((x - self.fallbacks) * rated).sum(1, keepdim=True) / (
                rated.sum(1, keepdim=True) + PRIOR_RATINGS
            )
            fallbacks = self.fallbacks + self.network.centred * own_bias
        else:
            mean, departures = recommender.tastes(y[:, recommender.usual_users])
            fallbacks = mean + departures @ self.mixes
        return recommender.clip(y.where(self.is_trained, fallbacks))


def export(run: Run) -> None:
    """Write model.onnx. That is an extra, so a run whose model cannot be exported finishes all the same."""
    path = run.workspace() / "model.onnx"
    saved = {name: value for name, value in run.best_checkpoint().items() if name != "partner"}
    try:
        exported = _as_onnx(RatingModel(run.best_model().cpu(), saved, run.args))
    except (RuntimeError, ValueError) as error:
        log.warn(f"there is no {path}: {str(error).strip().splitlines()[0]}")
        return
    with files.atomic(path) as file:
        file.write(exported)
    alone = run.summary.get("network", run.summary)
    part = "test" if alone["test"] else "valid"
    log.info(f"wrote {path}, the network alone. {part}: {log.fields(alone[part])}")


@torch.no_grad()
def _as_onnx(model: RatingModel) -> bytes:
    """It is checked in onnxruntime if that is installed. Items' ids go into the metadata, and users' ids never do."""
    recommender = model.recommender
    served = Served(recommender)
    if sum(tensor.nbytes for tensor in served.state_dict().values()) > MAX_BYTES:
        raise ValueError("the format is limited to 2 GB")
    example = recommender.vectors.take(np.arange(3) % recommender.vectors.shape[0])
    inputs = {"ratings": example.dense()}
    if served.network.centred and not recommender.known.values.all():  # 0 is a rating, and cannot stand for "unrated"
        inputs["rated"] = example.rated().dense()

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program: Any = torch.onnx.export(
            served,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=["predictions"],
            dynamic_shapes=[{0: torch.export.Dim("batch", max=2**31)}] * len(inputs),
            dynamo=True,
            verbose=False,
        )
    if recommender.by_user:
        program.model.metadata_props["columns"] = json.dumps(model.items.ids.tolist())
    exported = program.model_proto.SerializeToString()
    if find_spec("onnxruntime"):  # on another batch size than the export's
        session = require("onnxruntime", "checking model.onnx").InferenceSession(exported)
        (found,) = session.run(None, {name: tensor[:2].numpy() for name, tensor in inputs.items()})
        expected = served(*inputs.values())[:2].detach().numpy()
        if abs(found - expected).max() > 1e-3 * abs(expected).max():
            raise ValueError("it would give other outputs in onnxruntime than the model does")
    return exported
