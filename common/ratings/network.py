"""Calling an autoencoder on batches of ratings: sparsely where that gives the same result, and densely elsewhere.

The model is a module whose `forward(x, rated)` maps (B, N) ratings to (B, N) outputs. On a CPU it is offered CSR
tensors instead, and a third one, `at`, with the places of the outputs that are wanted.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.hardware import Hardware
from common.kernels.checks import are_close, trial_copy
from common.kernels.transfers import upload
from common.ratings.matrix import Ratings


class Outputs(NamedTuple):
    wanted: Tensor  # (entries,)
    everything: Any  # (B, N) without a gradient, if that was asked for


class Network:
    """`width` is the length N of a vector. On data without ratings, an output is a log-probability."""

    def __init__(self, model: Any, width: int, hardware: Hardware) -> None:
        self.model = model
        self.hardware = hardware
        self.parallel = hardware.parallel(model)
        self.is_sparse = hardware.device.type == "cpu" and _takes_sparse_batches(model, width)

    def inputs(self, given: Ratings) -> tuple[Tensor, Tensor]:
        """`x` and `rated` for the model."""
        if self.is_sparse:
            return given.sparse(), given.rated()
        device = self.hardware.device
        places = given.index(device)
        values = upload(torch.from_numpy(given.values), device)
        zeros = values.new_zeros(given.shape)
        return zeros.index_put(places, values), zeros.index_put(places, torch.ones_like(values))

    def __call__(self, given: Ratings, wanted: Ratings, keep_all: bool = False) -> Outputs:
        """The model's outputs at the entries of `wanted`, from the ratings that are `given`."""
        x, rated = self.inputs(given)
        if self.is_sparse and not self.model.implicit:
            everything = None
            if keep_all:
                with torch.no_grad(), torch.random.fork_rng([]):  # so that both passes have the same dropout
                    everything = self.model(x, rated)
            return Outputs(self.model(x, rated, wanted.sparse()), everything)
        y = self.parallel(x, rated).float()
        if self.model.implicit:
            if self.model.training and wanted is not given:  # what the user is known to have need not compete
                y = y.index_put(given.index(y.device), y.new_full((), -1e4))
            y = y.log_softmax(1)
        return Outputs(y[wanted.index(y.device)], y.detach())


def trial_batch(width: int) -> Ratings:
    """Three vectors of a few made-up ratings."""
    random = np.random.default_rng(0)
    rows = np.arange(12, dtype=np.int32) % 3
    columns = random.integers(width, size=12)
    return Ratings.build(rows, columns, random.uniform(1, 5, 12).astype(np.float32), (3, width))


def _takes_sparse_batches(model: Any, width: int) -> bool:
    """An edited `forward` may fail on CSR tensors, or may need whole vectors to be right."""
    batch = trial_batch(width)
    trial = trial_copy(model)
    x = batch.sparse()
    rated = batch.rated()

    def outputs(*inputs: Tensor) -> Tensor:
        with torch.random.fork_rng([]), torch.enable_grad():
            return trial(*inputs).detach()

    for training in (True, False):
        trial.train(training)
        dense = outputs(x.to_dense(), rated.to_dense())
        try:
            agrees = are_close(outputs(x, rated), dense)
            if not model.implicit:
                agrees &= are_close(outputs(x, rated, x), dense[batch.index(dense.device)])
        except (RuntimeError, TypeError, IndexError, ValueError):
            return False
        if not agrees:
            return False
    return True
