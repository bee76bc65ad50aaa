"""train_gp.py beside scikit-learn's ARD kernel and GPyTorch's spectral mixture, on four UCI tables and a noisy one."""

import argparse
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gpytorch
import numpy as np
import torch
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel

import train_gp as trainer
from benchmarks.runs import ours
from common import checkpoint
from common.regression.answers import rmse
from common.regression.fitted import Z_95
from common.regression.kernel import standardiser

__all__ = ["main"]

SPLITS = 3
COMPONENTS = 4
ADAM_STEPS = 50


class Result(NamedTuple):
    mean: np.ndarray
    deviation: np.ndarray
    kernel_seconds: float


def amortized(model: trainer.KernelNet, refine: int, x: np.ndarray, y: np.ndarray, new: np.ndarray) -> Result:
    gp = trainer.Regression(model, x, y, refine)
    mean, deviation = gp.predict(new)
    return Result(mean, deviation, gp.kernel_seconds)


def ard(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> Result:
    started = time.perf_counter()
    kernel = ConstantKernel() * RBF(np.ones(x.shape[1])) + WhiteKernel(0.1)
    with warnings.catch_warnings(action="ignore"):  # that some length scale has reached its bound
        gp = GaussianProcessRegressor(kernel).fit(x, y)
    seconds = time.perf_counter() - started
    mean, deviation = gp.predict(new, return_std=True)
    return Result(mean, deviation, seconds)


def spectral_mixture(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> Result:
    """The components start at low frequencies."""
    torch.manual_seed(0)
    torch.set_flush_denormal(True)  # or its tiny kernel values slow it down
    inputs = torch.tensor(x).float()
    targets = torch.tensor(y).float()
    started = time.perf_counter()
    gp = gpytorch.models.ExactGP(inputs, targets, gpytorch.likelihoods.GaussianLikelihood())
    gp.kernel = gpytorch.kernels.SpectralMixtureKernel(COMPONENTS, ard_num_dims=x.shape[1])
    shape = (COMPONENTS, 1, x.shape[1])
    gp.kernel.initialize(
        mixture_weights=torch.full((COMPONENTS,), 1 / COMPONENTS),
        mixture_means=0.05 * torch.rand(shape),
        mixture_scales=0.02 + 0.1 * torch.rand(shape),
    )
    gp.forward = lambda rows: gpytorch.distributions.MultivariateNormal(torch.zeros(len(rows)), gp.kernel(rows))
    likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(gp.likelihood, gp)
    optimizer = torch.optim.Adam(gp.parameters(), 0.1)
    with gpytorch.settings.max_cholesky_size(2000):
        for _ in range(ADAM_STEPS):
            optimizer.zero_grad()
            loss = -likelihood(gp(inputs), targets)
            loss.backward()
            optimizer.step()
        seconds = time.perf_counter() - started
        gp.eval()
        answer = gp.likelihood(gp(torch.tensor(new).float()))
        return Result(answer.mean.detach().numpy(), answer.stddev.detach().numpy(), seconds)


def assess(method: Callable[..., Result], rows: np.ndarray) -> str:
    """RMSE, coverage, and seconds for the kernel and in all, over splits that each hold out another tenth."""
    order = np.random.default_rng(0).permutation(len(rows))
    started = time.perf_counter()
    errors = []
    coverages = []
    kernel_times = []
    for held in np.array_split(order, 10)[:SPLITS]:
        kept = np.delete(rows, held, 0)
        mean, deviation = standardiser(kept)
        train = (kept - mean) / deviation
        test = (rows[held] - mean) / deviation
        result = method(train[:, :-1], train[:, -1], test[:, :-1])
        actual = test[:, -1]
        errors.append(rmse(actual, result.mean) * deviation[-1])
        covered = abs(result.mean - actual) <= Z_95 * result.deviation
        coverages.append(covered.mean())
        kernel_times.append(result.kernel_seconds)
    seconds = (time.perf_counter() - started) / SPLITS
    times = f"kernel {np.mean(kernel_times):.3f} s, all {seconds:.2f} s"
    return f"rmse={np.mean(errors):.3f} coverage={np.mean(coverages):.3f}, {times}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder that holds uci/.")
    parser.add_argument("--checkpoint", type=Path, help="A trained network. Without it, the tuned one is trained.")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = args.checkpoint or ours(trainer.main, Path(folder), "--preset tuned") / "best.pt"
        model = trainer.model_of(checkpoint.load(path, trainer.TRAINER)["model"])
    tables = {path.stem: np.loadtxt(path) for path in sorted(args.data.glob("uci/*.data"))}
    noisy = tables["concrete"].copy()
    target = noisy[:, -1]
    target += np.random.default_rng(0).normal(0, target.std(), len(target))
    tables["concrete with noise"] = noisy

    for table, rows in tables.items():
        methods: dict[str, Callable[..., Result]] = {
            "ours": partial(amortized, model, 0),
            "ours --refine 20": partial(amortized, model, 20),
        }
        if rows is not noisy:
            methods |= {"scikit-learn": ard, "GPyTorch": spectral_mixture}
        for name, method in methods.items():
            print(f"{table}, {name}: {assess(method, rows)}", flush=True)


if __name__ == "__main__":
    main()
