"""The shallow partner of the graph networks: kernel ridge regression on fingerprints and descriptors.

Its kernel mixes the fingerprints' Tanimoto similarity with a Gaussian on summaries of the nodes' features.
A fingerprint lists a graph's substructures. Each is a node with all that lies within some distance, as in Morgan's
method (Rogers and Hahn 2010), and is known by a hash, so no RDKit is needed. One that a graph has n times counts as n
different ones. N graphs, P outputs.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import stop
from common.graphs.arrays import Graphs
from common.graphs.encoder import Encoder

# The fingerprints of some graphs. A dict, since it is stored in checkpoints: the sorted "keys" of the substructures,
# the "places" among those of each graph's, one graph after another, and the "sizes" of the fingerprints.
Library = dict[str, Any]
# A dict, since it is stored in checkpoints: the training graphs' "library" and "descriptors", the "scales" of those,
# the "mix" of the two kernels, and the "weights" and "bias" that give the outputs.
Partner = dict[str, Any]

MAX_GRAPHS = 8000  # whose kernel matrix and its factor take 1 GB
TUNING_GRAPHS = 1500
MIXES = [0.1, 0.5, 0.9]  # the fingerprints' share
RIDGES = [0.01, 0.03, 0.1, 0.3, 1.0, 3.0]
RADIUS = 2
WHOLE_FEATURES = 23  # the first of an atom's `rich` features, which are whole numbers and do not look beyond it
BLOCK_CELLS = 1 << 24


def _mixed(values: np.ndarray) -> np.ndarray:
    values = (values + 1) * np.int64(0x2545F4914F6CDD1D)
    return (values ^ (values >> 29)) * np.int64(0x1B873593CC9E2D51)


def _fingerprints(graphs: Graphs) -> tuple[np.ndarray, np.ndarray]:
    """Each substructure's graph, in rising order, and its key."""
    colours = _mixed(graphs.nodes.astype(np.int64))
    if graphs.header.get("features") == "rich":
        for column in graphs.features[:, :WHOLE_FEATURES].T:
            colours = _mixed(colours + (16 * column).round().astype(np.int64))  # they have been standardised
    first_nodes = graphs.num_nodes.cumsum() - graphs.num_nodes
    ends = graphs.edges[:, :2] + np.repeat(first_nodes, graphs.num_edges)[:, None]
    kinds = _mixed(graphs.edges[:, 2].astype(np.int64))
    by_radius = [colours]
    for _ in range(RADIUS):
        around = np.zeros_like(colours)
        for here, there in (ends.T, ends.T[::-1]):
            np.add.at(around, here, _mixed(colours[there] + kinds))
        colours = _mixed(3 * colours + around)
        by_radius.append(colours)

    keys = np.concatenate(by_radius)
    owners = np.tile(np.repeat(np.arange(len(graphs)), graphs.num_nodes), len(by_radius))
    order = np.lexsort((keys, owners))
    keys = keys[order]
    owners = owners[order]
    numbers = np.arange(len(keys))
    is_first = (np.diff(keys, prepend=0) != 0) | (np.diff(owners, prepend=-1) != 0)
    earlier_copies = numbers - np.maximum.accumulate(numbers * is_first)
    return owners, keys + earlier_copies


def library_of(graphs: Graphs) -> Library:
    owners, keys = _fingerprints(graphs)
    known, places = np.unique(keys, return_inverse=True)
    return {
        "keys": torch.from_numpy(known),
        "places": torch.from_numpy(places).int(),
        "sizes": torch.from_numpy(np.bincount(owners, minlength=len(graphs))).int(),
    }


def _in_blocks(function: Callable[[Graphs], Tensor], graphs: Graphs, library: Library) -> Tensor:
    """function(graphs), for as few graphs at a time as keeps their comparison with the library small."""
    size = max(1, BLOCK_CELLS // max(len(library["keys"]), len(library["sizes"])))
    blocks = np.split(np.arange(len(graphs)), range(size, len(graphs), size))
    return torch.cat([function(graphs[rows]) for rows in blocks])


def nearest_similarity(graphs: Graphs, library: Library) -> np.ndarray:
    return _in_blocks(lambda block: _similarities(block, library).amax(1), graphs, library).numpy()


def _similarities(graphs: Graphs, library: Library) -> Tensor:
    """(graphs, the library's graphs): the substructures that both have, as a share of those that either has."""
    stop.check()
    known = library["keys"].numpy()
    sizes = library["sizes"]
    owners, keys = _fingerprints(graphs)
    places = np.searchsorted(known, keys).clip(max=len(known) - 1)
    found = known[places] == keys
    has_key = torch.zeros(len(known), len(graphs))
    has_key[places[found], owners[found]] = 1
    starts = sizes.cumsum(0, dtype=torch.int32) - sizes
    shared = F.embedding_bag(library["places"], has_key, starts, mode="sum").T
    own_sizes = torch.from_numpy(np.bincount(owners, minlength=len(graphs)))
    return shared / (own_sizes[:, None] + sizes - shared)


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
    return gaussian.mul_(1 - partner["mix"]).add_(_similarities(graphs, partner["library"]), alpha=partner["mix"])


def partner_outputs(partner: Partner, graphs: Graphs, encoder: Encoder) -> Tensor:
    """(N, P), in the network's units."""
    sums = _in_blocks(lambda block: _kernel(partner, block, encoder) @ partner["weights"], graphs, partner["library"])
    return (sums + partner["bias"]).float()


def fit(graphs: Graphs, targets: Tensor, encoder: Encoder) -> Partner:
    """The kernel and the ridge are chosen on a sample, by the errors that are made when each graph is left out."""
    wanted = targets.double()
    outputs = len(encoder["trivial"])
    if outputs > targets.shape[1]:
        wanted = F.one_hot(targets[:, 0].long(), outputs).double()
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

    matrix = _in_blocks(lambda block: _kernel(partner, block, encoder), graphs, partner["library"])
    matrix.diagonal().add_(ridge)
    weights = torch.cholesky_solve(wanted, torch.linalg.cholesky(matrix))
    return partner | {"weights": weights * slopes, "bias": bias}


def _left_out_errors(graphs: Graphs, descriptors: Tensor, wanted: Tensor) -> dict[tuple[float, float], Tensor]:
    """(N, P) for each mix and ridge. One eigendecomposition serves all ridges."""
    library = library_of(graphs)
    tanimoto = _in_blocks(lambda block: _similarities(block, library), graphs, library).double()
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
