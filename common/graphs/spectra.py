"""Eigenpairs of graph operators, the Lanczos iteration, and spectral partitions.

B graphs of n nodes, K eigenpairs or steps.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from common.graphs.operators import EPSILON, row_normalised

TIE = 1e-6  # eigenvalues that are closer in size count as equal
BREAKDOWN = 1e-4  # the length of a Lanczos vector below which the iteration has ended
K_MEANS_ROUNDS = 10


def leading_eigenpairs(operator: Tensor, kept: int, whole_spaces: bool) -> tuple[Tensor, Tensor]:
    """The eigenvalues (B, K) by falling size, and their vectors (B, n, K).

    A cut between equal eigenvalues keeps a part of their space that depends on the order of the atoms, so
    `whole_spaces` drops that part too.
    """
    values, vectors = torch.linalg.eigh(operator)
    sizes, order = values.abs().sort(dim=1, descending=True, stable=True)
    values = values.gather(1, order)
    vectors = vectors.gather(2, order[:, None].expand_as(vectors))
    if whole_spaces and values.shape[1] > kept:
        above_cut = sizes > sizes[:, kept, None] + TIE
        vectors = vectors * above_cut[:, None]
    return values[:, :kept], vectors[..., :kept]


def lanczos(operator: Tensor, start: Tensor, sizes: Tensor, steps: int, reorthogonalise: bool) -> tuple[Tensor, Tensor]:
    """The tridiagonal matrix (B, K, K) and the basis (B, n, K), both 0 from where a graph's iteration has ended.

    `start` is (B, n), and `sizes` are the graphs' numbers of nodes.
    """
    basis = [F.normalize(start)[..., None]]  # each (B, n, 1)
    alphas = []  # the diagonal, each (B, 1, 1)
    betas: list[Tensor] = []  # what is beside it
    for j in range(min(steps, start.shape[1])):
        z = operator @ basis[j]
        alphas.append(basis[j].mT @ z)
        z = z - alphas[j] * basis[j]
        if j:
            z = z - betas[j - 1] * basis[j - 1]
        if j and reorthogonalise:
            for _ in range(2):  # the second pass removes the rounding errors of the first
                earlier = torch.cat(basis[:j], 2)
                z = z - earlier @ (earlier.mT @ z)
        beta = z.norm(dim=1, keepdim=True)
        goes_on = (beta >= BREAKDOWN) & (j + 1 < sizes[:, None, None])
        betas.append(beta * goes_on)
        basis.append(z / (beta + EPSILON) * goes_on)

    above = torch.cat(betas, 2)[:, 0, :-1].diag_embed(1)
    tridiagonal = torch.cat(alphas, 2)[:, 0].diag_embed() + above + above.mT
    missing = steps - len(alphas)
    tridiagonal = F.pad(tridiagonal, (0, missing, 0, missing))
    return tridiagonal, F.pad(torch.cat(basis[:-1], 2), (0, missing))


def k_means(points: Tensor, seed: int) -> Tensor:
    """(B, n, k) -> (B, n) the numbers of k parts. Each further centre starts as far as can be from the others."""
    graphs, n, parts = points.shape
    if n <= parts:
        return torch.arange(n).expand(graphs, -1)
    centres = points[:, [seed % n]]
    while centres.shape[1] < parts:
        farthest = torch.cdist(points, centres).amin(2).argmax(1)
        centre = points.take_along_dim(farthest[:, None, None], 1)
        centres = torch.cat([centres, centre], 1)
    for _ in range(K_MEANS_ROUNDS):
        nearest = torch.cdist(points, centres).argmin(2)
        members = F.one_hot(nearest, parts).to(points).mT  # (B, k, n)
        centres = row_normalised(members) @ points
    return nearest
