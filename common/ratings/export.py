"""model.onnx: the network, its partner and the fallbacks in one graph, which answers as --predict does.

B vectors of N entries. As for the network, a vector is a user over all items, or with --major item the reverse.
"""

import json
import logging
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common import files, log
from common.errors import require
from common.ratings.answers import RatingModel
from common.ratings.matrix import BIAS_ROUNDS, PRIOR_RATINGS, Biases
from common.ratings.partner import FLOOR, USER_EXPONENT, Ease
from common.ratings.recommender import Recommender

MAX_BYTES = 2e9
BYTES_PER_RATING = 20  # in the partner


def _floats(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)


def _own_bias(residuals: Tensor, rated: Tensor) -> Tensor:
    return (residuals * rated).sum(1, keepdim=True) / (rated.sum(1, keepdim=True) + PRIOR_RATINGS)


class DenseEase(nn.Module):
    """What Ease computes from sparse batches of users, from dense ones of either kind."""

    def __init__(self, ease: Ease, by_user: bool) -> None:
        super().__init__()
        self.ease = ease
        self.by_user = by_user
        self.inverse = nn.Buffer(ease.stored["inverse"])
        entries = ease.x if by_user else ease.transposed
        self.rows, self.columns = (index.long() for index in entries.index())
        self.values = _floats(entries.values)
        biases = ease.biases
        self.means = _floats(biases.mean + (biases.columns if by_user else biases.rows))
        # An item's bias was fitted to the users' biases of the round before the last.
        self.earlier_means = self.means if by_user else _floats(biases.mean + Biases(ease.known, BIAS_ROUNDS - 1).rows)

    def forward(self, x: Tensor, rated: Tensor) -> Tensor:
        ease = self.ease
        if not ease.implicit:
            base = self.means + _own_bias(x - self.earlier_means, rated)
            scores = self._reconstruct((x - base) * rated / ease.biases.spread)
            return base + ease.stored["gain"] * ease.biases.spread * scores
        item_scales = _floats(ease.item_scales)
        user_scales = rated.sum(1, keepdim=True) ** (1 - USER_EXPONENT) / x.sum(1, keepdim=True).clamp(min=1e-12)
        scores = self._reconstruct(x * user_scales * item_scales).clamp(min=0) / item_scales
        return (scores + FLOOR * scores.amax(1, keepdim=True) + 1e-12).log()

    def _reconstruct(self, x: Tensor) -> Tensor:
        penalty = self.ease.stored["penalty"]
        inverse = self.inverse.float()
        if self.by_user == self.ease.by_users:  # the inverse is that of the other side, so Woodbury's identity applies
            overlaps = self._times(x, self.columns, self.rows, len(inverse))
            leftover = x - self._times(overlaps @ inverse, self.rows, self.columns, x.shape[1]) / penalty
        else:
            leftover = x @ inverse
        if self.by_user:
            return x - leftover / self.ease.stored["diagonal"]
        return x - leftover / (1 - (x * leftover).sum(1, keepdim=True) / penalty).clamp(min=1e-3)

    def _times(self, x: Tensor, sources: Tensor, targets: Tensor, width: int) -> Tensor:
        """A product with the known entries, as a sparse matrix."""
        terms = x.index_select(1, sources) * self.values
        return x.new_zeros(x.shape[0], width).scatter_add(1, targets.expand_as(terms), terms)


class Served(nn.Module):
    """(B, N) ratings -> (B, N) predictions."""

    def __init__(self, recommender: Recommender) -> None:
        super().__init__()
        self.recommender = recommender
        self.network = recommender.model.eval()
        self.partner = DenseEase(recommender.partner, recommender.by_user) if recommender.partner else None
        self.learned = torch.from_numpy(recommender.learned)
        width = len(self.learned)
        if recommender.by_user:  # for a new user
            self.fallbacks = _floats(recommender.fallback(np.full(width, recommender.known.shape[0]), np.arange(width)))
        else:
            self.mixes = torch.zeros(len(recommender.usual_users), width)
            for user in np.flatnonzero(~recommender.learned):
                self.mixes[:, user] = recommender.mix_of_tastes(recommender.known.take(np.array([user])))

    def forward(self, x: Tensor, rated: Tensor | None = None) -> Tensor:
        recommender = self.recommender
        rated = (x != 0).float() if rated is None else rated
        y = self.network(x, rated)
        if not recommender.by_user:
            mean, departures = recommender.tastes(y[:, recommender.usual_users])
            y = y.where(self.learned, mean + departures @ self.mixes)
        if self.partner:
            fallbacks = self.partner(x, rated)
            y = y.lerp(fallbacks, recommender.share)
            if recommender.implicit:
                return recommender.damped(y, recommender.damping).softmax(1)
        elif recommender.by_user:
            y = y.softmax(1) if recommender.implicit else y
            fallbacks = self.fallbacks + self.network.centred * _own_bias(x - self.fallbacks, rated)
        return recommender.clip(y.where(self.learned, fallbacks) if recommender.by_user else y)


@torch.no_grad()
def write_onnx(path: Path, model: RatingModel) -> None:
    """The columns' ids go into the metadata. The file is checked in onnxruntime if that is installed."""
    if not find_spec("onnxscript"):
        log.info("model.onnx is skipped; it needs: pip install onnx onnxscript")
        return
    recommender = model.recommender
    served = Served(recommender)
    size = sum(tensor.nbytes for tensor in served.state_dict().values())
    if size + bool(served.partner) * BYTES_PER_RATING * len(recommender.known.values) > MAX_BYTES:
        log.warn("model.onnx is skipped: the format is limited to 2 GB")
        return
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
            dynamic_shapes=[{0: torch.export.Dim("batch")}] * len(inputs),
            dynamo=True,
            verbose=False,
        )
    columns = model.items if recommender.by_user else model.users
    program.model.metadata_props["columns"] = json.dumps(columns.ids.tolist())
    exported = program.model_proto.SerializeToString()
    if find_spec("onnxruntime"):  # on another batch size than the export's
        session = require("onnxruntime", "checking model.onnx").InferenceSession(exported)
        (found,) = session.run(None, {name: tensor[:2].numpy() for name, tensor in inputs.items()})
        expected = served(*inputs.values())[:2].detach().numpy()
        if abs(found - expected).max() > 1e-3 * abs(expected).max():
            log.warn("model.onnx gives other outputs in onnxruntime than the model does")
    with files.atomic(path) as file:
        file.write(exported)
    log.info(f"wrote {path}")
