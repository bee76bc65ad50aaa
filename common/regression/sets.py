"""The generated data sets that the network learns from, and the demo's table.

A data set is a dict with upstream's keys. It holds two functions that were drawn from one kernel, each under the keys
that SEEN and UNSEEN name. The network is shown only the first. A set may also have a `noise` variance of its own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common import files, folder
from common.regression.kernel import X_SCALE, Kernel, standardiser, variances_of
from common.regression.process import cholesky, nmll_by_factor

DataSet = dict[str, Tensor]
SEEDS = {"train": 123, "dev": 456, "test": 789}
IRRELEVANT_LENGTH = 1000  # a length scale so long that the function does not depend on the column
SETS_PER_SHAPE = 4
COMPONENTS = 3  # in the mixture of each column of a varied set
DEMO_ROWS = 300


class Keys(NamedTuple):
    """Where a data set keeps one of its functions."""

    x: str  # (N, D) inputs
    f: str  # (N,) values
    nmll: str  # their NMLL under the kernel that generated them
    optimised: str  # their NMLL under a fitted kernel, which only upstream's pickles have


SEEN = Keys("X", "f", "nmll", "nmll_opt_sm")
UNSEEN = Keys("X_2", "f_2", "nmll_test", "nmll_opt_sm_test")
FUNCTIONS = (SEEN, UNSEEN)


@dataclass(frozen=True)
class SetSource:
    """Where the data sets come from. `cli.pick(SetSource, args)` fills these from the flags."""

    data_path: str | None
    generator: str
    num_sets: int
    subsample_size: int
    free_scale: bool

    @property
    def is_fresh(self) -> bool:
        """Whether each training step draws new sets."""
        return self.generator == "varied" and not self.data_path


def fingerprint(sets: Sequence[DataSet]) -> str:
    arrays = []
    for one in sets:
        arrays += [one[SEEN.x].numpy(), one[SEEN.f].numpy()]
    return folder.fingerprint(*arrays)


def draw_function(
    kernel: Kernel,
    x: Tensor,
    noise: Tensor | float,
    random: Any,
    keys: Keys,
    free_scale: bool = False,
) -> dict[str, Tensor]:
    """For B data sets at once: the inputs (B, N, D), a standardised draw at them (B, N), and its NMLL (B,)."""
    factor = cholesky(kernel.matrix(x).double(), noise)
    white = random.standard_normal((*x.shape[:2], 1))
    f = (factor @ torch.from_numpy(white))[..., 0]
    deviation = f.std(1, correction=0, keepdim=True).clamp(min=1e-12)
    f = (f - f.mean(1, keepdim=True)) / deviation
    return {
        keys.x: x.float(),
        keys.f: f.float(),
        keys.nmll: nmll_by_factor(factor, f, free_scale).float(),
    }


def varied_sets(
    seed: Sequence[int],
    count: int,
    free_scale: bool,
    functions: Sequence[Keys] = FUNCTIONS,
) -> Iterator[DataSet]:
    """Sets of 20 to 200 points and 1 to 20 columns, from smooth to rough, and from exact to mostly noise.

    A few sets in a row have the same shape, so that they can be computed together.
    """
    random = np.random.default_rng(seed)
    for start in range(0, count, SETS_PER_SHAPE):
        size = min(SETS_PER_SHAPE, count - start)
        n = int(20 * 10 ** random.random())
        d = int(21 ** random.random() ** 0.7)
        inputs = [_varied_inputs(random, len(functions) * n, d) for _ in range(size)]
        x = torch.from_numpy(np.array(inputs, np.float32))
        kernel = _varied_kernel(random, size, d)
        log_noise = random.uniform(-3.3, -0.3, (size, 1))
        noise = torch.tensor(10**log_noise, dtype=torch.float32)
        made = {"noise": noise}
        for own_x, keys in zip(x.split(n, 1), functions, strict=True):
            made |= draw_function(kernel, own_x, noise, random, keys, free_scale)
        for k in range(size):
            yield {key: value[k] for key, value in made.items()}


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
    weights = weights * lengths.clip(max=1)  # the rough components are the weak ones
    weights = weights / weights.sum(2, keepdims=True)
    return Kernel(
        torch.tensor(variances_of(lengths), dtype=torch.float32),
        torch.tensor(weights, dtype=torch.float32),
    )


def write_demo_table(path: Path) -> None:
    """A table to try --fit on. The effect depends on the dose and the hours, but not on the room."""
    random = np.random.default_rng(0)
    dose, hours, room = random.random((3, DEMO_ROWS)).round(3)
    noise = random.normal(0, 1, DEMO_ROWS)
    effect = 10 * np.sin(5 * dose) + 8 * hours**2 + noise
    lines = ["dose,hours,room,effect"]
    for row in zip(dose, hours, room, effect.round(2), strict=True):
        lines.append(",".join(map(str, row)))
    files.write_text(path, "\n".join(lines) + "\n")
