"""The shallow partner of the graph networks: kernel ridge regression on fingerprints and descriptors.

Its kernel mixes the fingerprints' Tanimoto similarity with a Gaussian on summaries of the nodes' features.
A fingerprint lists a graph's substructures. Each is a node with all that lies within some distance, as in Morgan's
method (Rogers and Hahn 2010), and is known by a hash, so no RDKit is needed. One that a graph has n times counts as n
different ones. N graphs, P outputs.
"""

from collections.abc import Iterator
from typing import NotRequired, TypedDict

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import stop
from common.closing import Blending
from common.graphs.arrays import Graphs
from common.graphs.encoder import Encoder

MAX_GRAPHS = 8000  # whose kernel matrix and its factor take 1 GB
TUNING_GRAPHS = 1500
MIXES = [0.1, 0.5, 0.9]  # the fingerprints' share
RIDGES = [0.01, 0.03, 0.1, 0.3, 1.0, 3.0]
RADIUS = 2
WHOLE_FEATURES = 23  # the first of an atom's `rich` features, which are whole numbers and do not look beyond it
BLOCK_CELLS = 1 << 24


class Library(TypedDict):
    """The fingerprints of some graphs."""

    keys: Tensor  # of the substructures, sorted
    places: Tensor  # among those, of each graph's, one graph after another
    sizes: Tensor  # of the fingerprints


class Kernel(TypedDict):
    library: Library  # these two are the training graphs'
    descriptors: Tensor
    scales: Tensor  # the factors on descriptors
    mix: float  # the fingerprints' share of the kernel


class Partner(Kernel, Blending):
    weights: Tensor
    bias: Tensor
    # For regression, the errors on a sample of the training graphs when each is left out, and their similarity to
    # the nearest other one.
    left_out: NotRequired[tuple[Tensor, Tensor]]


def _mixed(values: np.ndarray) -> np.ndarray:
    values = (values + 1) * np.int64(0x2545F4914F6CDD1D)
    return (values ^ (values >> 29)) * np.int64(0x1B873593CC9E2D51)


def _fingerprints(graphs: Graphs) -> tuple[np.ndarray, np.ndarray]:
    """Each substructure's graph, in rising order, and its key."""
    colours = _mixed(graphs.nodes)
    if graphs.header.get("features") in ("rich", "stereo"):
        for column in graphs.features[:, :WHOLE_FEATURES].T:
            colours = _mixed(colours + (16 * column).round().astype(np.int64))  # they have been standardised
    first_nodes = graphs.num_nodes.cumsum() - graphs.num_nodes
    ends = graphs.edges[:, :2] + np.repeat(first_nodes, graphs.num_edges)[:, None]
    kinds = _mixed(graphs.edges[:, 2:])
    by_radius = [colours]
    for _ in range(RADIUS):
        around = np.zeros_like(colours)
        np.add.at(around, ends, _mixed(colours[np.fliplr(ends)] + kinds))
        colours = _mixed(3 * colours + around)
        by_radius.append(colours)

    keys = np.stack(by_radius, 1).ravel()
    owners = np.repeat(np.arange(len(graphs)), graphs.num_nodes * len(by_radius))
    keys = keys[np.lexsort((keys, owners))]
    numbers = np.arange(len(keys))
    is_first = (np.diff(keys, prepend=0) != 0) | (np.diff(owners, prepend=-1) != 0)
    earlier_copies = numbers - np.maximum.accumulate(numbers * is_first)
    return owners, keys + earlier_copies


def library_of(graphs: Graphs) -> Library:
    known, places = np.unique(_fingerprints(graphs)[1], return_inverse=True)
    sizes = graphs.num_nodes * (RADIUS + 1)  # a node has a substructure of each radius
    return {"keys": torch.tensor(known), "places": torch.tensor(places).int(), "sizes": torch.tensor(sizes).int()}


def _similarities(graphs: Graphs, library: Library) -> Iterator[tuple[Graphs, Tensor]]:
    """A block of graphs at a time, and for each of them and of the library's, the share of substructures in common."""
    known = library["keys"].numpy()
    sizes = library["sizes"]
    starts = sizes.cumsum(0, dtype=torch.int32) - sizes
    size = max(1, BLOCK_CELLS // max(len(known), len(sizes)))
    for first in range(0, len(graphs), size):
        stop.check()
        block = graphs[first : first + size]
        owners, keys = _fingerprints(block)
        places = np.searchsorted(known, keys).clip(max=len(known) - 1)
        found = known[places] == keys
        has_key = torch.zeros(len(known), len(block))
        has_key[places[found], owners[found]] = 1
        shared = F.embedding_bag(library["places"], has_key, starts, mode="sum").T
        either = torch.from_numpy(block.num_nodes)[:, None] * (RADIUS + 1) + sizes - shared
        yield block, shared / either


def nearest_similarity(graphs: Graphs, library: Library, skip: int = 0) -> np.ndarray:
    """For the library's own graphs, `skip` the nearest one."""
    nearest = min(skip + 1, len(library["sizes"]))
    return np.concatenate([tanimoto.topk(nearest).values[:, -1] for _, tanimoto in _similarities(graphs, library)])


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
    summaries = [torch.segment_reduce(values, way, lengths=sizes) for way in ("mean", "max", "min")]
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


def _kernel(kernel: Kernel, graphs: Graphs, encoder: Encoder) -> Iterator[Tensor]:
    """Its rows for these graphs, in blocks."""
    for block, tanimoto in _similarities(graphs, kernel["library"]):
        gaussian = _gaussian(_descriptors(block, encoder) * kernel["scales"], kernel["descriptors"])
        yield gaussian.lerp_(tanimoto.double(), kernel["mix"])


def partner_outputs(partner: Partner, graphs: Graphs, encoder: Encoder) -> Tensor:
    """(N, P), in the network's units."""
    sums = torch.cat([rows @ partner["weights"] for rows in _kernel(partner, graphs, encoder)])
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
    descriptors = (descriptors * scales).float()

    sample = np.random.default_rng(0).permutation(len(graphs))[:TUNING_GRAPHS]
    errors = _left_out_errors(graphs[sample], descriptors[sample], wanted[sample])
    mix, ridge = min(errors, key=lambda choice: float(errors[choice].square().sum()))
    slopes, bias = torch.ones(()), means
    if encoder["classes"]:
        slopes, bias = _to_logits(wanted[sample] - errors[mix, ridge], targets[sample], encoder)

    kernel = Kernel(library=library_of(graphs), descriptors=descriptors, scales=scales, mix=mix)
    matrix = torch.cat(list(_kernel(kernel, graphs, encoder)))
    matrix.diagonal().add_(ridge)
    factor = torch.linalg.cholesky(matrix)
    weights = torch.cholesky_solve(wanted, factor)
    partner = Partner(**kernel, weights=weights * slopes, bias=bias)
    if not encoder["classes"]:
        unit_vectors = torch.from_numpy(np.arange(len(graphs))[:, None] == sample).double()
        precisions = torch.linalg.solve_triangular(factor, unit_vectors, upper=False).square().sum(0)
        sizes = (weights[sample] / precisions[:, None]).abs().masked_fill(targets[sample].isnan(), np.nan)
        partner["left_out"] = sizes, torch.from_numpy(nearest_similarity(graphs[sample], kernel["library"], skip=1))
    return partner


def _left_out_errors(graphs: Graphs, descriptors: Tensor, wanted: Tensor) -> dict[tuple[float, float], Tensor]:
    """(N, P) for each mix and ridge. One eigendecomposition serves all ridges."""
    tanimoto = torch.cat([rows for _, rows in _similarities(graphs, library_of(graphs))]).double()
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
    changes = trivial.new_zeros(2, len(trivial), requires_grad=True)
    optimizer = torch.optim.LBFGS([changes], line_search_fn="strong_wolfe")

    def line() -> tuple[Tensor, Tensor]:
        log_slopes, shifts = changes
        return 4 * log_slopes.exp(), trivial + shifts  # a chance near a half moves its logit four times as far

    def closure() -> Tensor:
        slopes, bias = line()
        loss = label_losses(slopes * left_out + bias, targets, encoder).sum() + changes.square().sum()
        optimizer.zero_grad()
        loss.backward()
        return loss

    optimizer.step(closure)
    with torch.no_grad():
        return line()
