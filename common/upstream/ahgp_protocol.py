"""AHGP's ways of testing a trained network: -v on the dev sets, and -t, its regression protocol.

That protocol has random splits of a table, a fixed noise, and kernels fitted by steps to compare with.
"""

import math
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import log
from common.errors import InputError
from common.regression.answers import log_likelihood
from common.regression.fitted import rms
from common.regression.process import X_SCALE, Kernel, Posterior, nmll, standardiser
from common.regression.reading import MAX_ROWS, numbers
from common.regression.sets import SEEDS, evaluate, varied_sets
from common.tables.options import ReadOptions, pick
from common.tables.table import Table
from common.upstream import ahgp, pickles

TEST_SHARE = 0.1
NAVAL_COLUMNS = 18
BASELINE_COMPONENTS = 10
LOG_PARAMETER_RANGE = (-20, 20)
LEAST_OPTIMISED_NOISE = math.exp(-11.5)  # about 1e-5


def run(args: Namespace, model: Any, settings: Mapping[str, Any]) -> None:
    """Do -t or -v. The dev sets are those of the network's own run, unless flags say otherwise."""
    if not args.test:
        args.data_path = args.data_path or settings.get("data_path")
        if args.data_path or args.generator == "upstream":
            dev = ahgp.load_sets(args, "dev")
        else:
            dev = varied_sets([SEEDS["dev"]], args.subsample_size, args.free_scale)
        log.info(f"Avg. Validation {ahgp.scores_line(evaluate(model, dev, args.free_scale))}")
        return

    results = defaultdict(list)
    for train, test in splits(args):
        for key, value in _score_split(model, train, test, args, settings.get("free_scale", False)):
            results[key].append(float(value))
        if args.is_print:
            log.info(log.fields({key: values[-1] for key, values in results.items()}))

    for key, values in results.items():
        ranked = sorted(values, reverse=key.startswith("ll"))  # the only score of which more is better
        summary = {"mean": np.mean(values), "std": np.std(values), "best": ranked[0], "worst": ranked[-1]}
        log.info(f"{key}: {log.fields(summary)}")
    if args.is_save:
        optimizer = "lbfgs" if args.opt_is_lbfgs else "Adam"
        path = Path(args.save_dir, f"{args.file_name}{args.num_data}{args.add_noise}_{optimizer}_results.p")
        pickles.save(path, {key: np.array(values) for key, values in results.items()})
        log.info(f"wrote {path}")


def splits(args: Namespace) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Upstream's training rows and test rows, draw for draw. The target is the last column."""
    table = Table(Path(args.test_data_path, f"{args.file_name}.data"), pick(ReadOptions, args))
    parts = [[numbers(chunk, column) for column in chunk.places] for chunk in table.chunks(table.names)]
    rows = np.hstack(parts).T
    used = min(len(rows), args.num_data)
    if np.isnan(rows).any() or rows.shape[1] < 2 or not 2 <= used <= MAX_ROWS:
        raise InputError(f"{table.path}: the protocol takes 2 to {MAX_ROWS:,} rows of numbers; --fit takes gaps too")
    if args.file_name == "naval" and rows.shape[1] == NAVAL_COLUMNS:
        log.info("naval has two targets, so the first is left out of the inputs")
        rows = np.delete(rows, -2, 1)

    random = np.random.RandomState(args.test_seed % 2**32)
    rows = random.permutation(rows)[:used]
    if args.add_noise:
        rows = np.insert(rows, -1, random.randn(used) * args.add_noise_level, 1)
    if args.add_label:
        rows = np.column_stack([rows, rows[:, -1]])
    tested = math.ceil(TEST_SHARE * used)
    for _ in range(args.repeat):
        shuffled = random.permutation(rows)
        yield shuffled[tested:], shuffled[:tested]


def _score_split(
    model: Any, train: np.ndarray, test: np.ndarray, args: Namespace, free_scale: bool
) -> Iterator[tuple[str, Any]]:
    """Each method's results, under upstream's names. The RMSE and `ll` are in the table's units.

    `free_scale` says whether the network was trained with that flag.
    """
    center, deviation = standardiser(train)

    def scaled(rows: np.ndarray) -> tuple[Tensor, Tensor]:
        standardised = torch.tensor((rows - center) / deviation).to(next(model.parameters()))
        return standardised[:, :-1] * X_SCALE, standardised[:, -1]

    x, y = scaled(train)
    test_x, test_y = scaled(test)
    noise = args.test_epsilon
    for name, kernel, seconds in _kernels(model, x, y, args):
        is_free = free_scale and name == "ai"
        posterior = Posterior(kernel, x, y, noise)
        mean, variance = posterior(test_x)
        amplitude = float(posterior.alpha @ y.double()) / len(y) if is_free else 1
        errors = test_y.cpu().numpy() - mean
        yield f"rmse_{name}", rms(errors) * deviation[-1]
        yield f"time_{name}", seconds
        yield f"ll_{name}", log_likelihood(errors, (variance + noise) * amplitude) - math.log(deviation[-1])
        yield "nmll_ai" if name == "ai" else f"nmll_{name}_train", nmll(kernel, x[None], y[None], noise, is_free)
        yield f"nmll_{name}_test", nmll(kernel, test_x[None], test_y[None], noise, is_free)


def _kernels(model: Any, x: Tensor, y: Tensor, args: Namespace) -> Iterator[tuple[str, Kernel, float]]:
    """Each method's name, its kernel, and the seconds that it took."""
    started = time.perf_counter()
    predicted = model.kernel(x, y)
    network_seconds = time.perf_counter() - started
    yield "ai", predicted, network_seconds  # for amortized inference

    if args.warm_start:
        warmed, seconds = _optimise(predicted, x, y, args, args.train_iter_warmstart, args.lr_warmstart)
        yield "warm", warmed, network_seconds + seconds

    if args.mll_opt:
        fields = 2 if args.test_is_no_mu else 3  # var, weights and perhaps mu
        generator = torch.Generator().manual_seed(0)
        draws = torch.randn(fields, 1, BASELINE_COMPONENTS, x.shape[1], generator=generator)
        start = Kernel(*draws.mT.exp().to(x))
        yield "opt", *_optimise(start, x, y, args, args.train_iter, args.test_lr)


def _optimise(start: Kernel, x: Tensor, y: Tensor, args: Namespace, steps: int, rate: float) -> tuple[Kernel, float]:
    """The kernel after steps on the NMLL, in the logarithms of its parameters, and the seconds that they took."""
    started = time.perf_counter()
    logs = torch.stack([field for field in start if field is not None]).clamp(min=1e-8).log().requires_grad_()
    optimizer: Any = torch.optim.Adam([logs], rate)
    if args.opt_is_lbfgs:
        optimizer = torch.optim.LBFGS([logs], rate, max_iter=10, tolerance_grad=2e-4)
    noise = max(args.test_epsilon, LEAST_OPTIMISED_NOISE)

    def kernel_of(logs: Tensor) -> Kernel:
        log_var, logits, *log_mu = logs.clamp(*LOG_PARAMETER_RANGE)
        return Kernel(log_var.exp(), logits.softmax(2), *map(torch.exp, log_mu))

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = nmll(kernel_of(logs), x[None], y[None], noise)[0]
        loss.backward()
        return loss

    for _ in log.counted(range(steps), "optimising", "steps"):
        optimizer.step(closure)
    return kernel_of(logs.detach()), time.perf_counter() - started
