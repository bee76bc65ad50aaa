"""The shallow partner of the graph networks: kernel ridge regression on fingerprints and descriptors.

Its kernel mixes the fingerprints' Tanimoto similarity with a Gaussian on summaries of the nodes' features.
N graphs, P outputs.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import stop
from common.graphs.arrays import Graphs
from common.graphs.encoder import Encoder, sizes_of
from common.graphs.fingerprints import library_of, similarities

# A dict, since it is stored in checkpoints: the training graphs' "library" and "descriptors", the "scales" of those,
# the "mix" of the two kernels, and the "weights" and "bias" that give the outputs.
Partner = dict[str, Any]

MAX_GRAPHS = 8000  # whose kernel matrix and its factor take 1 GB
TUNING_GRAPHS = 1500
MIXES = [0.1, 0.5, 0.9]  # the fingerprints' share
RIDGES = [0.01, 0.03, 0.1, 0.3, 1.0, 3.0]
BLOCK_GRAPHS = 2000


def label_losses(outputs: Tensor, targets: Tensor, encoder: Encoder) -> Tensor:
    """(N,), each summed over the labels that are there."""
    classes = encoder["classes"]
    filled = targets.nan_to_num().to(outputs)
    if not classes:
        losses = (outputs - filled).square()
    elif len(classes[0]) == 2:
        losses = F.binary_cross_entropy_with_logits(outputs, filled, reduction="none")
    else:
        losses = F.cross_entropy(outputs, filled[:, 0].long(), reduction="none")[:, None]
    return (losses * ~targets.isnan()).sum(1)


def _descriptors(graphs: Graphs, encoder: Encoder) -> Tensor:
    """The mean, the maximum and the minimum over each graph's nodes, and the logarithm of their number."""
    kinds = graphs.nodes[:, None] == np.arange(min(len(encoder["node_kinds"]), 100))
    values = torch.from_numpy(np.hstack([graphs.features, kinds], dtype=np.float32))
    sizes = torch.from_numpy(graphs.num_nodes)
    owners = torch.repeat_interleave(sizes)[:, None].expand_as(values)
    empty = torch.zeros(len(graphs), values.shape[1])
    summaries = [empty.scatter_reduce(0, owners, values, way, include_self=False) for way in ("mean", "amax", "amin")]
    return torch.cat([*summaries, sizes[:, None].log1p()], 1).double()


def _scales(descriptors: Tensor, wanted: Tensor) -> Tensor:
    """They standardise, favour the descriptors that go with the labels, and make the mean squared distance 1."""
    centred = descriptors - descriptors.mean(0)
    deviations = centred.square().mean(0).sqrt()
    spreads = deviations.maximum((descriptors.amax(0) - descriptors.amin(0)) / 8)  # so a rare one is not huge
    correlations = F.normalize(centred, dim=0).T @ F.normalize(wanted, dim=0)
    relevance = correlations.square().mean(1)
    scales = (relevance / (relevance.mean() + 1e-12) + 1).sqrt() / spreads
    scales[spreads < 1e-6] = 0
    return scales / (2 * (deviations * scales).square().sum() + 1e-12).sqrt()


def _gaussian(a: Tensor, b: Tensor) -> Tensor:
    return torch.cdist(a.double(), b.double()).square_().mul_(-0.5).exp_()


def _kernel(partner: Partner, graphs: Graphs, encoder: Encoder) -> Tensor:
    gaussian = _gaussian(_descriptors(graphs, encoder) * partner["scales"], partner["descriptors"])
    return gaussian.mul_(1 - partner["mix"]).add_(similarities(graphs, partner["library"]), alpha=partner["mix"])


def partner_outputs(partner: Partner, graphs: Graphs, encoder: Encoder) -> Tensor:
    """(N, P), in the network's units."""
    blocks = np.split(np.arange(len(graphs)), range(BLOCK_GRAPHS, len(graphs), BLOCK_GRAPHS))
    sums = torch.cat([_kernel(partner, graphs[rows], encoder) @ partner["weights"] for rows in blocks])
    return (sums + partner["bias"]).float()


def fit(graphs: Graphs, targets: Tensor, encoder: Encoder) -> Partner:
    """The kernel and the ridge are chosen on a sample, by the errors that are made when each graph is left out."""
    wanted = targets.double()
    if sizes_of(encoder).outputs > targets.shape[1]:
        wanted = F.one_hot(targets[:, 0].long(), sizes_of(encoder).outputs).double()
    means = wanted.nanmean(0).nan_to_num()
    wanted = (wanted - means).nan_to_num()  # a missing label counts as the mean
    descriptors = _descriptors(graphs, encoder)
    scales = _scales(descriptors, wanted)
    partner: Partner = {"library": library_of(graphs), "descriptors": (descriptors * scales).float(), "scales": scales}

    sample = np.random.default_rng(0).permutation(len(graphs))[:TUNING_GRAPHS]
    errors = _left_out_errors(graphs[sample], partner["descriptors"][sample], wanted[sample])
    partner["mix"], ridge = min(errors, key=lambda choice: float(errors[choice].square().sum()))
    slopes, bias = torch.ones(()), means
    if encoder["classes"]:
        left_out = wanted[sample] - errors[partner["mix"], ridge]
        slopes, bias = _to_logits(left_out, targets[sample], encoder)

    matrix = _kernel(partner, graphs, encoder)
    matrix.diagonal().add_(ridge)
    weights = torch.cholesky_solve(wanted, torch.linalg.cholesky(matrix))
    return partner | {"weights": weights * slopes, "bias": bias}


def _left_out_errors(graphs: Graphs, descriptors: Tensor, wanted: Tensor) -> dict[tuple[float, float], Tensor]:
    """(N, P) for each mix and ridge. One eigendecomposition serves all ridges."""
    tanimoto = similarities(graphs, library_of(graphs)).double()
    gaussian = _gaussian(descriptors, descriptors)
    errors = {}
    for mix in MIXES:
        stop.check()
        values, vectors = torch.linalg.eigh(gaussian.lerp(tanimoto, mix))
        for ridge in RIDGES:
            inverses = 1 / (values[:, None] + ridge)
            errors[mix, ridge] = vectors @ (inverses * (vectors.T @ wanted)) / (vectors.square() @ inverses)
    return errors


def _to_logits(left_out: Tensor, targets: Tensor, encoder: Encoder) -> tuple[Tensor, Tensor]:
    """The slopes and biases that turn the regression's values into logits (Platt 1999)."""
    trivial = torch.tensor(encoder["trivial"], dtype=torch.float64)
    log_slopes = torch.zeros_like(trivial, requires_grad=True)
    shifts = torch.zeros_like(trivial, requires_grad=True)
    optimizer = torch.optim.LBFGS([log_slopes, shifts], line_search_fn="strong_wolfe")

    def line() -> tuple[Tensor, Tensor]:
        return 4 * log_slopes.exp(), trivial + shifts  # a chance near a half moves its logit four times as far

    def closure() -> Tensor:
        slopes, bias = line()
        loss = label_losses(slopes * left_out + bias, targets, encoder).sum()
        loss = loss + log_slopes.square().sum() + shifts.square().sum()
        optimizer.zero_grad()
        loss.backward()
        return loss

    optimizer.step(closure)
    with torch.no_grad():
        return line()
