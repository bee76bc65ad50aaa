"""The shallow partner of the graph networks: kernel ridge regression on fingerprints and descriptors.

Its kernel mixes the fingerprints' Tanimoto similarity with a Gaussian on summaries of the nodes' features.
A fingerprint lists a graph's substructures. Each is a node with all that lies within some distance, as in Morgan's
method (Rogers and Hahn 2010), and is known by a hash, so no RDKit is needed. One that a graph has n times counts as n
different ones. N graphs, P outputs.
"""

from collections.abc import Iterator
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import hardware, log, stop
from common.checkpoint import Memory
from common.closing import Blending
from common.graphs.arrays import Graphs
from common.graphs.encoder import Encoder, is_same_task
from common.kernels.indices import look_up, ranges

MAX_GRAPHS = 8000  # of more, a sample is learnt
BYTES_PER_PAIR = 24  # of graphs: the kernel matrix, its factor, and what they are made from
TUNING_GRAPHS = 1500
MIXES = [0.1, 0.5, 0.9]  # the fingerprints' share
RIDGES = [0.01, 0.03, 0.1, 0.3, 1.0, 3.0]
RADIUS = 2
WHOLE_FEATURES = 23  # the first of an atom's `rich` features, which are whole numbers and do not look beyond it
BLOCK_CELLS = 1 << 22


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
    learnt: NotRequired[list[Tensor]]  # for a warm start, the last three parts of its Examples
    # For regression, the errors on a sample of the training graphs when each is left out, and their similarity to
    # the nearest other one.
    left_out: NotRequired[tuple[Tensor, Tensor]]


class Examples(NamedTuple):
    """All that the partner needs of some graphs."""

    keys: np.ndarray  # of their substructures, one graph after another
    sizes: np.ndarray  # of the fingerprints
    names: np.ndarray  # a hash of each graph
    descriptors: np.ndarray
    targets: np.ndarray

    def take(self, rows: np.ndarray) -> "Examples":
        starts = self.sizes.cumsum() - self.sizes
        return Examples(self.keys[ranges(starts[rows], self.sizes[rows])], *(part[rows] for part in self[1:]))


def _mixed(values: np.ndarray) -> np.ndarray:
    values = (values + 1) * np.int64(0x2545F4914F6CDD1D)
    return (values ^ (values >> 29)) * np.int64(0x1B873593CC9E2D51)


def _fingerprints(graphs: Graphs) -> tuple[np.ndarray, np.ndarray]:
    """The keys of the substructures, one graph after another, and how many each graph has."""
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
    return keys + earlier_copies, graphs.num_nodes * len(by_radius)


def _library(keys: np.ndarray, sizes: np.ndarray) -> Library:
    known, places = np.unique(keys, return_inverse=True)
    return {"keys": torch.tensor(known), "places": torch.tensor(places).int(), "sizes": torch.tensor(sizes).int()}


def library_of(graphs: Graphs) -> Library:
    return _library(*_fingerprints(graphs))


def _blocks(count: int, library: Library) -> Iterator[np.ndarray]:
    """The numbers of as many graphs at a time as can be compared with the library's."""
    size = max(1, BLOCK_CELLS // max(len(library["keys"]), len(library["sizes"])))
    for first in range(0, count, size):
        stop.check()
        yield np.arange(first, min(first + size, count))


def _similarities(keys: np.ndarray, sizes: np.ndarray, library: Library) -> Tensor:
    """For each of these fingerprints and of the library's, the share of substructures in common."""
    starts = library["sizes"].cumsum(0, dtype=torch.int32) - library["sizes"]
    places, found = look_up(library["keys"], keys)
    has_key = torch.zeros(len(library["keys"]), len(sizes))
    has_key[places[found], np.arange(len(sizes)).repeat(sizes)[found]] = 1
    shared = F.embedding_bag(library["places"], has_key, starts, mode="sum").T
    return shared / (torch.from_numpy(sizes)[:, None] + library["sizes"] - shared)


def _all_similarities(examples: Examples, library: Library) -> Tensor:
    blocks = map(examples.take, _blocks(len(examples.sizes), library))
    return torch.cat([_similarities(block.keys, block.sizes, library) for block in blocks])


def nearest_similarity(graphs: Graphs, library: Library) -> np.ndarray:
    blocks = (graphs[rows] for rows in _blocks(len(graphs), library))
    return np.concatenate([_similarities(*_fingerprints(block), library).amax(1) for block in blocks])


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


def _kernel(kernel: Kernel, examples: Examples) -> Tensor:
    """Its rows for these graphs."""
    tanimoto = _similarities(examples.keys, examples.sizes, kernel["library"])
    gaussian = _gaussian(torch.from_numpy(examples.descriptors) * kernel["scales"], kernel["descriptors"])
    return gaussian.lerp_(tanimoto.double(), kernel["mix"])


def _examples(graphs: Graphs, targets: np.ndarray, encoder: Encoder) -> Examples:
    return Examples(*_fingerprints(graphs), graphs.keys, _descriptors(graphs, encoder).numpy(), targets)


def partner_outputs(partner: Partner, graphs: Graphs, encoder: Encoder) -> Tensor:
    """(N, P), in the network's units."""
    blocks = (
        _examples(graphs[rows], graphs.labels[rows], encoder) for rows in _blocks(len(graphs), partner["library"])
    )
    sums = torch.cat([_kernel(partner, block) @ partner["weights"] for block in blocks])
    return (sums + partner["bias"]).float()


def _to_learn(graphs: Graphs, targets: Tensor, encoder: Encoder, memory: Memory[Encoder, Partner]) -> Examples:
    """These graphs and the others that a warm start has learnt, or as many as time and the job's memory allow."""
    most = min(MAX_GRAPHS, int((hardware.spare_memory() / BYTES_PER_PAIR) ** 0.5))

    def sample(count: int) -> np.ndarray:
        return np.sort(np.random.default_rng(0).permutation(count)[:most])

    rows = sample(len(graphs))
    examples = _examples(graphs[rows], targets[rows].numpy(), encoder)
    earlier = memory.get("partner", {})
    if "learnt" in earlier and is_same_task(encoder, memory["encoders"]):
        library = earlier["library"]
        old = Examples(*map(np.asarray, [library["keys"][library["places"]], library["sizes"], *earlier["learnt"]]))
        old = old.take(np.flatnonzero(~np.isin(old.names, graphs.keys)))
        examples = Examples(*map(np.concatenate, zip(examples, old, strict=True)))
    if len(examples.sizes) >= most:
        log.info(f"the partner learns from a sample of {most:,} graphs")
    return examples.take(sample(len(examples.sizes)))


def fit(graphs: Graphs, targets: Tensor, encoder: Encoder, memory: Memory[Encoder, Partner]) -> Partner:
    """The kernel and the ridge are chosen on a sample, by the errors that are made when each graph is left out."""
    examples = _to_learn(graphs, targets, encoder, memory)
    targets = torch.from_numpy(examples.targets)
    wanted = targets.double()
    outputs = len(encoder["trivial"])
    if outputs > targets.shape[1]:
        wanted = F.one_hot(targets[:, 0].long(), outputs).double()
    means = wanted.nanmean(0).nan_to_num()
    wanted = (wanted - means).nan_to_num()  # a missing label counts as the mean
    descriptors = torch.from_numpy(examples.descriptors)
    scales = _scales(descriptors, wanted)
    descriptors = (descriptors * scales).float()

    sample = np.random.default_rng(0).permutation(len(targets))[:TUNING_GRAPHS]
    errors = _left_out_errors(examples.take(sample), descriptors[sample], wanted[sample])
    mix, ridge = min(errors, key=lambda choice: float(errors[choice].square().sum()))
    slopes, bias = torch.ones(()), means
    if encoder["classes"]:
        slopes, bias = _to_logits(wanted[sample] - errors[mix, ridge], targets[sample], encoder)

    library = _library(examples.keys, examples.sizes)
    kernel = Kernel(library=library, descriptors=descriptors, scales=scales, mix=mix)
    matrix = wanted.new_empty(len(targets), len(targets))
    for rows in _blocks(len(targets), library):
        matrix[rows] = _kernel(kernel, examples.take(rows))
    matrix.diagonal().add_(ridge)
    factor = torch.linalg.cholesky(matrix)
    stop.check()
    weights = torch.cholesky_solve(wanted, factor)
    partner = Partner(**kernel, weights=weights * slopes, bias=bias, learnt=list(map(torch.from_numpy, examples[2:])))
    if not encoder["classes"]:
        unit_vectors = torch.from_numpy(np.arange(len(targets))[:, None] == sample).double()
        precisions = torch.linalg.solve_triangular(factor, unit_vectors, upper=False).square().sum(0)
        sizes = (weights[sample] / precisions[:, None]).abs().masked_fill(targets[sample].isnan(), np.nan)
        nearest_two = _all_similarities(examples.take(sample), library).topk(min(2, len(targets))).values
        partner["left_out"] = sizes, nearest_two[:, -1].clone()  # the nearest one is the graph itself
    return partner


def _left_out_errors(examples: Examples, descriptors: Tensor, wanted: Tensor) -> dict[tuple[float, float], Tensor]:
    """(N, P) for each mix and ridge. One eigendecomposition serves all ridges."""
    tanimoto = _all_similarities(examples, _library(examples.keys, examples.sizes)).double()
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
