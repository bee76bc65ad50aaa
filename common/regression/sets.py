"""The generated data sets that the network learns from, how they are stacked into tensors, and their scores.

A data set is a dict of tensors. It has (N, D) inputs "X", a function's (N,) values "f" there, the (1,) variance of
their "noise", and their "nmll" under the kernel that generated them. Upstream's pickles add the NMLL under an
"optimised" kernel. A set that is scored has a second function from the same kernel, which the network is not shown.
Its keys end in "_2".
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from common import log
from common.hardware import to_device
from common.kernels.padding import padded
from common.regression.process import X_SCALE, Kernel, cholesky, nmll, nmll_by_factor, standardiser, variances_of

DataSet = dict[str, Tensor]
Sets = list[DataSet]
SEEDS = {"train": 123, "dev": 456, "test": 789}
FUNCTIONS = ("", "_2")  # how the keys of each function end
IRRELEVANT_LENGTH = 1000  # a length scale so long that the function does not depend on the column
SETS_PER_SHAPE = 4
COMPONENTS = 3  # in the mixture of each column of a varied set
SETS_PER_PIECE = 8  # on a CPU, so that the activations of a piece stay within the cache
GPU_SETS_PER_PIECE = 64
WIN_MARGIN = 0.01


class Data(NamedTuple):
    train: Sets
    dev: Sets
    test: Sets
    batch: Callable[[int], Sets]  # a step's sets follow from its number, so a resume needs no state
    per_epoch: int
    fingerprints: dict[str, str]  # generated sets follow from the flags, and have none


def draw_function(kernel: Kernel, x: Tensor, noise: Any, random: Any, ending: str, free_scale: bool = False) -> DataSet:
    """For B data sets at once: the inputs (B, N, D), a standardised draw at them (B, N), and its NMLL (B,)."""
    factor = cholesky(kernel.matrix(x).double(), noise)
    white = random.standard_normal((*x.shape[:2], 1))
    f = (factor @ torch.from_numpy(white))[..., 0]
    deviation = f.std(1, correction=0, keepdim=True).clamp(min=1e-12)
    f = (f - f.mean(1, keepdim=True)) / deviation
    drawn = {"X": x, "f": f, "nmll": nmll_by_factor(factor, f, free_scale, f.shape[1])}
    return {key + ending: value.float() for key, value in drawn.items()}


def varied_sets(seed: list[int], count: int, free_scale: bool, endings: Sequence[str] = FUNCTIONS) -> Sets:
    """Sets of 20 to 200 points and 1 to 20 columns, from smooth to rough, and from exact to mostly noise.

    A few sets in a row have the same shape, so that they can be computed together.
    """
    random = np.random.default_rng(seed)
    sets: Sets = []
    while len(sets) < count:
        size = min(SETS_PER_SHAPE, count - len(sets))
        n = int(20 * 10 ** random.random())
        d = int(21 ** random.random() ** 0.7)
        inputs = [_varied_inputs(random, len(endings) * n, d) for _ in range(size)]
        x = torch.from_numpy(np.array(inputs, np.float32))
        kernel = _varied_kernel(random, size, d)
        log_noise = random.uniform(-3.3, -0.3, (size, 1))
        noise = torch.tensor(10**log_noise).float()
        made = {"noise": noise}
        for own_x, ending in zip(x.split(n, 1), endings, strict=True):
            made |= draw_function(kernel, own_x, noise, random, ending, free_scale)
        for k in range(size):
            sets.append({key: value[k] for key, value in made.items()})
    return sets


def _varied_inputs(random: np.random.Generator, n: int, d: int) -> np.ndarray:
    """(n, d) columns as tables have them: correlated, and normal, bounded, skewed, or of a few levels."""
    independent = random.standard_normal((n, d))
    shared = random.standard_normal((n, 2))
    loadings = random.normal(0, random.random(), (2, d))
    normal = independent + shared @ loadings
    normal /= normal.std(0)
    levels = np.round(normal * random.uniform(0.4, 2, d) + random.random(d))
    kinds = random.integers(0, 4, d)
    skewed = np.exp(normal * random.random(d))
    x = np.choose(kinds, [normal, np.tanh(normal), skewed, levels])
    mean, deviation = standardiser(x)
    return (x - mean) / deviation * X_SCALE


def _varied_kernel(random: np.random.Generator, size: int, d: int) -> Kernel:
    """Length scales are log-normal, with a part for the set, one for the column and one for the component."""
    by_set = random.normal(0, 0.5, (size, 1, 1))
    by_column = random.normal(0, 0.7, (size, d, 1))
    by_component = random.normal(0, 1, (size, d, COMPONENTS))
    typical = 0.15 * d**0.5 * np.exp(by_set + by_column)
    lengths = typical * np.exp(by_component)

    chances = random.random((size, d))
    irrelevant = chances < random.uniform(0, 0.6, (size, 1))
    irrelevant &= ~irrelevant.all(1, keepdims=True)  # some column must matter
    lengths[irrelevant] = IRRELEVANT_LENGTH

    weights = random.dirichlet(np.ones(COMPONENTS), (size, d))
    weights *= lengths.clip(max=1)  # the rough components are the weak ones
    weights /= weights.sum(2, keepdims=True)
    return Kernel(variances_of(lengths).float(), torch.tensor(weights).float())


def pieces(sets: Sets, device: torch.device) -> Iterator[DataSet]:
    """B sets at a time, stacked and padded with zeros. "place" has each set's place in `sets`.

    The (B, D) "columns" say which columns are real. The others leave a kernel as it is. On a CPU, a piece's sets have
    equally many points. A GPU does better with few, large pieces, and there the (B, N) "points" say which are real.
    """
    is_cpu = device.type == "cpu"
    size = SETS_PER_PIECE if is_cpu else GPU_SETS_PER_PIECE
    groups = defaultdict(list)
    for place, one in enumerate(sets):
        n, d = one["X"].shape
        marks = {"columns": torch.ones(d, dtype=torch.bool), "place": torch.tensor(place)}
        if not is_cpu:
            marks["points"] = torch.ones(n, dtype=torch.bool)
        groups[n if is_cpu else 0].append(one | marks)
    for group in groups.values():
        for start in range(0, len(group), size):
            chosen = group[start : start + size]
            yield {key: to_device(padded([one[key] for one in chosen]), device) for key in chosen[0]}


def is_win(found: Tensor, reference: Tensor) -> Tensor:
    """For each set, whether the NMLL that was found is about as low as the reference, or lower."""
    return found < reference + WIN_MARGIN


@torch.no_grad()
def scores_by_set(model: nn.Module, sets: Sets, free_scale: bool) -> dict[str, Tensor]:
    """Each is (sets,), with the model put in eval mode.

    `nmll` is under the predicted kernel, `orig` under the generating one, and `reference` under the optimised one if
    there is one, else again the generating one. `wins` is against the reference, and `orig_wins` against `orig`. Names
    that end in _2 are the same for the second function.
    """
    model.eval()
    device = next(model.parameters()).device
    parts = defaultdict(list)
    for piece in log.counted(list(pieces(sets, device)), "scoring"):
        points = piece.get("points")
        kernel = Kernel(**model(piece["X"], piece["f"], piece["columns"], points))
        for ending in FUNCTIONS:
            found = nmll(kernel, piece["X" + ending], piece["f" + ending], piece["noise"], free_scale, points)
            generating = piece["nmll" + ending]
            reference = piece.get("optimised" + ending, generating)
            by_set = {
                "nmll": found,
                "orig": generating,
                "reference": reference,
                "wins": is_win(found, reference),
                "orig_wins": is_win(found, generating),
            }
            for name, values in by_set.items():
                parts[name + ending].append(values.double())
    return {name: torch.cat(own).cpu() for name, own in parts.items()}


def evaluate(model: nn.Module, sets: Sets, free_scale: bool) -> dict[str, float]:
    """The means of `scores_by_set`."""
    return {name: values.mean().item() for name, values in scores_by_set(model, sets, free_scale).items()}
