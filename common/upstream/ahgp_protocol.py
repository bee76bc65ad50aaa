"""AHGP's regression protocol: random splits of a table, a fixed noise, and kernels fitted by steps to compare with."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from common import cli, log
from common.errors import InputError
from common.regression.answers import rmse
from common.regression.fitted import Network
from common.regression.kernel import X_SCALE, Kernel, standardiser
from common.regression.process import Posterior, log_density, nmll, optimise
from common.regression.reading import MAX_ROWS, numbers
from common.tables.options import ReadOptions
from common.tables.table import Table
from common.upstream import pickles

TEST_SHARE = 0.1
NAVAL_COLUMNS = 18
BASELINE_COMPONENTS = 10


def add_flags(group: Callable[[str], Callable[..., None]]) -> None:
    add = group("upstream's regression protocol")
    add("-t", "--test", **cli.OFF, help="Only run the protocol, with --checkpoint or the run's best model.")
    add(
        "--test.data_path",
        dest="test_data_path",
        default="data/regression_datasets",
        metavar="DIR",
        help="The folder that holds the tables.",
    )
    add("--file_name", default="housing", metavar="NAME", help="The table is the file NAME.data in that folder.")
    add("--num_data", type=cli.positive, default=2000, help="At most this many rows are used.")
    add("--repeat", type=cli.positive, default=10, help="The number of random splits. Each tests on a tenth.")
    add("--test.seed", dest="test_seed", type=cli.count, default=10, help="The seed of those splits.")
    add("--test.epsilon", dest="test_epsilon", type=cli.share, default=0.01, help="The noise variance.")
    add("--add_noise", **cli.OFF, help="Add a column of noise to the inputs.")
    add("--add_noise_level", type=cli.factor, default=0.01, help="The standard deviation of that column.")
    add("--add_label", **cli.OFF, help="Add the target to the inputs.")
    add("--mll_opt", **cli.OFF, help="Also fit a baseline kernel by marginal likelihood, from a random start.")
    add("--train_iter", type=cli.count, default=10, help="The number of steps that fit the baseline.")
    add("--test.lr", dest="test_lr", type=cli.factor, default=0.1, help="The learning rate of the baseline.")
    add("--test.is_no_mu", dest="test_is_no_mu", **cli.ON, help="Leave the cosines out of the baseline.")
    add("--opt_is_lbfgs", **cli.OFF, help="Fit the baseline and the warm start with L-BFGS, and not with Adam.")
    add("--warm_start", **cli.OFF, help="Also fit a kernel by marginal likelihood, starting from the network's.")
    add("--train_iter_warmstart", type=cli.count, default=10, help="The number of steps of the warm start.")
    add("--lr_warmstart", type=cli.factor, default=0.5, help="The learning rate of the warm start.")
    add("--is_print", **cli.ON, help="Log a line for each split.")
    add("--is_save", **cli.ON, help="Write the results as a pickle.")
    add("--save_dir", default="exp/results/regression", metavar="DIR", help="The folder for that pickle.")


@dataclass(frozen=True)
class Protocol:
    """`cli.pick(Protocol, args)` fills these from the flags above."""

    test_data_path: str
    file_name: str
    num_data: int
    repeat: int
    test_seed: int
    test_epsilon: float
    add_noise: bool
    add_noise_level: float
    add_label: bool
    mll_opt: bool
    train_iter: int
    test_lr: float
    test_is_no_mu: bool
    opt_is_lbfgs: bool
    warm_start: bool
    train_iter_warmstart: int
    lr_warmstart: float
    is_print: bool
    is_save: bool
    save_dir: str


class Rows(NamedTuple):
    x: Tensor  # (N, D), scaled for the kernel
    y: Tensor  # (N,), standardised


class Method(NamedTuple):
    name: str  # "ai" is upstream's name for the network: amortized inference
    kernel: Kernel
    seconds: float
    free_scale: bool = False


def run(model: Network, protocol: Protocol, options: ReadOptions, free_scale: bool) -> None:
    """`free_scale` says whether the network was trained with that flag."""
    weight = next(model.parameters())
    results = defaultdict(list)
    for train_rows, test_rows in splits(protocol, options):
        mean, deviation = standardiser(train_rows)
        train = _as_rows((train_rows - mean) / deviation, like=weight)
        test = _as_rows((test_rows - mean) / deviation, like=weight)
        for method in _methods(model, train, protocol, free_scale):
            scores = _score(method, train, test, protocol.test_epsilon, y_deviation=deviation[-1])
            for key, value in scores.items():
                results[key].append(float(value))
        if protocol.is_print:
            log.info(log.fields({key: values[-1] for key, values in results.items()}))
    _report(results)
    if protocol.is_save:
        _save(results, protocol)


def splits(protocol: Protocol, options: ReadOptions) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Upstream's training rows and test rows, draw for draw. The target is the last column."""
    rows = _read(protocol, options)
    random = np.random.RandomState(protocol.test_seed % 2**32)
    rows = rows[random.permutation(len(rows))[: protocol.num_data]]
    inputs = [rows[:, :-1]]
    target = rows[:, -1]
    if protocol.add_noise:
        inputs.append(random.randn(len(rows)) * protocol.add_noise_level)
    if protocol.add_label:
        inputs.append(target)
    rows = np.column_stack([*inputs, target])
    tested = math.ceil(TEST_SHARE * len(rows))
    for _ in range(protocol.repeat):
        shuffled = rows[random.permutation(len(rows))]
        yield shuffled[tested:], shuffled[:tested]


def _read(protocol: Protocol, options: ReadOptions) -> np.ndarray:
    table = Table(Path(protocol.test_data_path, f"{protocol.file_name}.data"), options)
    parts = []
    for chunk in table.chunks(table.names):
        parts.append(np.stack([numbers(chunk, column) for column in chunk.places], 1))
    rows = np.concatenate(parts)
    used = min(len(rows), protocol.num_data)
    if np.isnan(rows).any() or rows.shape[1] < 2 or not 2 <= used <= MAX_ROWS:
        raise InputError(f"{table.path}: the protocol takes 2 to {MAX_ROWS:,} rows of numbers; --fit takes gaps too")
    if protocol.file_name == "naval" and rows.shape[1] == NAVAL_COLUMNS:
        log.info("naval has two targets, so the first is left out of the inputs")
        rows = np.delete(rows, -2, 1)
    return rows


def _as_rows(standardised: np.ndarray, like: Tensor) -> Rows:
    rows = torch.tensor(standardised).to(like)
    return Rows(rows[:, :-1] * X_SCALE, rows[:, -1])


def _methods(model: Network, train: Rows, protocol: Protocol, free_scale: bool) -> Iterator[Method]:
    def fit(start: Kernel, steps: int, rate: float) -> Kernel:
        noise = protocol.test_epsilon
        return optimise(start, train.x, train.y, noise, steps=steps, rate=rate, lbfgs=protocol.opt_is_lbfgs)

    started = time.perf_counter()
    predicted = model.kernel(train.x, train.y)
    network_seconds = time.perf_counter() - started
    yield Method("ai", predicted, network_seconds, free_scale)

    if protocol.warm_start:
        started = time.perf_counter()
        warmed = fit(predicted, protocol.train_iter_warmstart, protocol.lr_warmstart)
        yield Method("warm", warmed, network_seconds + time.perf_counter() - started)

    if protocol.mll_opt:
        fields = 2 if protocol.test_is_no_mu else 3  # var, weights and perhaps mu
        generator = torch.Generator().manual_seed(0)
        draws = torch.randn(fields, 1, BASELINE_COMPONENTS, train.x.shape[1], generator=generator)
        started = time.perf_counter()
        start = Kernel(*draws.mT.exp().to(train.x))
        fitted = fit(start, protocol.train_iter, protocol.test_lr)
        yield Method("opt", fitted, time.perf_counter() - started)


def _score(method: Method, train: Rows, test: Rows, noise: float, y_deviation: float) -> dict[str, float]:
    """One method's results on one split, under upstream's names. The RMSE and `ll` are in the table's units."""
    posterior = Posterior(method.kernel, train.x, train.y, noise)
    mean, variance = (part.cpu().numpy() for part in posterior(test.x))
    variance = variance + noise
    if method.free_scale:
        amplitude = float(posterior.alpha @ train.y.double()) / len(train.y)
        variance = variance * amplitude
    actual = test.y.cpu().numpy()

    def nmll_of(rows: Rows) -> float:
        return nmll(method.kernel, rows.x[None], rows.y[None], noise, method.free_scale).item()

    name = method.name
    train_key = "nmll_ai" if name == "ai" else f"nmll_{name}_train"
    return {
        f"rmse_{name}": rmse(actual, mean) * y_deviation,
        f"time_{name}": method.seconds,
        f"ll_{name}": log_density(actual, mean, variance).mean() - math.log(y_deviation),
        train_key: nmll_of(train),
        f"nmll_{name}_test": nmll_of(test),
    }


def _report(results: Mapping[str, list[float]]) -> None:
    for key, values in results.items():
        summary = {"mean": np.mean(values), "std": np.std(values)}
        if key.startswith("ll"):  # the only score of which more is better
            extremes = {"best": max(values), "worst": min(values)}
        else:
            extremes = {"best": min(values), "worst": max(values)}
        log.info(f"{key}: {log.fields(summary | extremes)}")


def _save(results: Mapping[str, list[float]], protocol: Protocol) -> None:
    optimizer = "lbfgs" if protocol.opt_is_lbfgs else "Adam"
    name = f"{protocol.file_name}{protocol.num_data}{protocol.add_noise}_{optimizer}_results.p"
    path = Path(protocol.save_dir, name)
    pickles.save(path, {key: np.array(values) for key, values in results.items()})
    log.info(f"wrote {path}")
