"""What follows from one graph's edges: its normalised operator, eigenpairs, partition, twins and sampled neighbours.

n nodes, E kinds of edge, C = E + 1 channels, S sampled neighbours. An `adjacency` is (E, n, n).
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

TIE = 1e-6  # eigenvalues that are closer in size count as equal
K_MEANS_ROUNDS = 10


def normalised(matrix: Tensor) -> Tensor:
    """D^-1/2 M D^-1/2, where D has the row sums of M. It also takes a batch, whose padded rows and columns stay 0."""
    sums = matrix.sum(-1)
    scale = sums.where(sums > 0, 1).rsqrt()
    return matrix * scale[..., None] * scale[..., None, :]


def leading_eigenpairs(adjacency: Tensor, kept: int, whole_spaces: bool) -> tuple[Tensor, Tensor]:
    """The first channel's eigenvalues (n,) by falling size, and their vectors (n, n), of which `kept` will be used.

    A cut between equal eigenvalues keeps a part of their space that depends on the order of the atoms, so
    `whole_spaces` drops that part too.
    """
    linked = adjacency.sum(0).double()
    values, vectors = torch.linalg.eigh(normalised(linked.fill_diagonal_(1)))
    sizes, order = values.abs().sort(descending=True, stable=True)
    vectors = vectors[:, order]
    if whole_spaces and len(values) > kept:
        vectors *= sizes > sizes[kept] + TIE
    return values[order], vectors


def k_means(points: Tensor, seed: int) -> Tensor:
    """(n, k) -> (n,) the numbers of k parts. Each further centre starts as far as can be from the others."""
    n, parts = points.shape
    if n <= parts:
        return torch.arange(n)
    chosen = [seed % n]
    while len(chosen) < parts:
        farthest = torch.cdist(points, points[chosen]).amin(1).argmax()
        chosen.append(int(farthest))
    centres = points[chosen]
    for _ in range(K_MEANS_ROUNDS):
        nearest = torch.cdist(points, centres).argmin(1)
        members = F.one_hot(nearest, parts).to(points).T  # (k, n)
        centres = F.normalize(members, p=1) @ points
    return nearest


def find_twins(atoms: Tensor, adjacency: Tensor, eigenvectors: Tensor | None) -> np.ndarray:
    """(n,) for each node, the first of its twins.

    Twins are nodes of one kind that have the same edges to the same neighbours, like the hydrogens of a carbon.
    """
    firsts: dict[object, int] = {}
    twins = np.arange(len(atoms))
    edges_of = adjacency.numpy().swapaxes(0, 1)
    for node, kind in enumerate(atoms.tolist()):
        twins[node] = firsts.setdefault((kind, edges_of[node].tobytes()), node)
    if eigenvectors is not None:
        # Two twins' difference is an eigenvector of squared length 2. A cut through its eigenspace tells them apart.
        lengths = (eigenvectors - eigenvectors[twins]).square().sum(1)
        apart = np.flatnonzero(lengths <= 2 - 1e-5)
        twins[apart] = apart
    return twins


def sample_neighbours(adjacency: np.ndarray, random: np.random.Generator, count: int) -> np.ndarray:
    """(n, S, C) neighbours or the node itself, without replacement where there are enough."""
    channels = np.concatenate([adjacency.sum(0)[None], adjacency])
    linked = channels + np.eye(adjacency.shape[1]) > 0  # (C, n, n)
    degrees = linked.sum(2, keepdims=True)
    shuffled = (random.random(linked.shape) - linked).argsort(2)  # the linked nodes come first
    with_replacement = random.random((*linked.shape[:2], count)) * degrees
    picks = np.where(degrees >= count, np.arange(count), with_replacement).astype(int)
    return np.take_along_axis(shuffled, picks, 2).transpose(1, 2, 0)
