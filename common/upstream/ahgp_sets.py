"""AHGP's data sets: its generator, and its folders of pickles."""

from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common import log
from common.errors import InputError
from common.regression.kernel import X_SCALE, Kernel, standardiser, variances_of
from common.regression.sets import FUNCTIONS, IRRELEVANT_LENGTH, SEEN, DataSet, draw_function
from common.upstream import pickles

COMPONENTS = 10
NOISE = 0.01
IRRELEVANT_SHARE = 0.25  # of the columns
UNREAD = [  # what the pickles hold besides the arrays
    "easydict.EasyDict",
    "collections.OrderedDict",
    "torch._utils._rebuild_tensor_v2",
    "torch.storage._load_from_bytes",
]


def generate(seed: int, count: int, columns: tuple[int, int] = (2, 15), points: int = 30) -> Iterator[DataSet]:
    """Upstream's generator, draw for draw. `columns` has the fewest and the most, and `points` is the mean number."""
    random = np.random.RandomState(seed)
    fewest, most = columns
    widths = random.randint(fewest, most + 1, count)
    heights = random.poisson(points, count)
    shapes = list(zip(heights, widths, strict=True))
    for n, d in log.counted(shapes, "generating", "sets"):
        inputs = [2 * random.rand(n, d) - 1 for _ in FUNCTIONS]
        kernel = _draw_kernel(random, d)
        mean, deviation = standardiser(inputs[0])
        made: DataSet = {}
        for x, keys in zip(inputs, FUNCTIONS, strict=True):
            scaled = torch.tensor((x - mean) / deviation * X_SCALE)
            made |= draw_function(kernel, scaled[None], NOISE, random, keys)
        yield {key: value[0] for key, value in made.items()}


def _draw_kernel(random: np.random.RandomState, d: int) -> Kernel:
    weights = random.dirichlet(np.ones(COMPONENTS), d)
    lengths = 0.05 * 30 ** random.rand(COMPONENTS, d).T  # log-uniform from 0.05 to 1.5
    choices = random.multinomial(1, [1 - IRRELEVANT_SHARE, IRRELEVANT_SHARE], d)
    lengths[choices[:, 1] == 1] = IRRELEVANT_LENGTH
    return Kernel(torch.tensor(variances_of(lengths))[None], torch.tensor(weights)[None])


def read(folder: str, split: str, most: int | None) -> list[DataSet]:
    """The first sets of a split, or with None all of them. Only the test split may be absent."""
    paths = sorted(Path(folder).glob(f"*_{split}_*.p"))
    if not paths and split != "test":
        raise InputError(f"{folder} has no files named like synthetic_{split}_0000000.p")
    sets = []
    for path in islice(log.counted(paths, f"reading {split}", "sets"), most):
        stored = pickles.load(path, UNREAD)
        try:
            arrays = _arrays_of(stored)
        except (KeyError, ValueError, TypeError) as error:
            raise InputError(f"{path} is not one of upstream's data sets: {error!r}") from error
        sets.append({key: torch.tensor(value) for key, value in arrays.items()})
    return sets


def _arrays_of(stored: Mapping[str, Any]) -> dict[str, np.ndarray]:
    arrays = {key: np.asarray_chkfinite(stored[key], np.float32) for key in ("X", "X_2", "f", "f_2")}
    for keys in FUNCTIONS:
        generating = stored[keys.nmll]
        optimised = stored.get(keys.optimised, generating)
        arrays[keys.nmll] = np.array(generating, np.float32).reshape(())
        arrays[keys.optimised] = np.array(optimised, np.float32).reshape(())
    n, d = arrays[SEEN.x].shape
    for keys in FUNCTIONS:
        arrays[keys.x] = arrays[keys.x].reshape(n, d)
        arrays[keys.f] = arrays[keys.f].reshape(n)
    if not n * d:
        raise ValueError("it is empty")
    return arrays
