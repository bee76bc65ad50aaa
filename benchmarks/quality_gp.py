"""train_gp.py beside scikit-learn's ARD kernel and GPyTorch's spectral mixture, on four UCI tables and a noisy one."""

import argparse
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gpytorch
import numpy as np
import torch
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel

import train_gp as trainer
from benchmarks.runs import ours
from common import checkpoint

__all__ = ["main"]

Result = tuple[np.ndarray, np.ndarray, float]  # mean, deviation, and seconds to get the kernel
SPLITS = 3


def amortized(model: trainer.KernelNet, refine: int, x: np.ndarray, y: np.ndarray, new: np.ndarray) -> Result:
    gp = trainer.Regression(model, x, y, refine)
    return *gp.predict(new), gp.kernel_seconds


def ard(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> Result:
    started, kernel = time.perf_counter(), ConstantKernel() * RBF(np.ones(x.shape[1])) + WhiteKernel(0.1)
    with warnings.catch_warnings(action="ignore"):  # that some length scale has reached its bound
        gp = GaussianProcessRegressor(kernel).fit(x, y)
    seconds = time.perf_counter() - started
    mean, deviation = gp.predict(new, return_std=True)
    return mean, deviation, seconds


def spectral_mixture(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> Result:
    """Four components, started at low frequencies, and 50 steps of Adam."""
    torch.manual_seed(0)
    torch.set_flush_denormal(True)  # or its tiny kernel values slow it down
    inputs, targets, started = torch.tensor(x).float(), torch.tensor(y).float(), time.perf_counter()
    gp = gpytorch.models.ExactGP(inputs, targets, gpytorch.likelihoods.GaussianLikelihood())
    gp.kernel = gpytorch.kernels.SpectralMixtureKernel(4, ard_num_dims=x.shape[1])
    gp.kernel.initialize(mixture_weights=torch.full((4,), 0.25), mixture_means=0.05 * torch.rand(4, 1, x.shape[1]))
    gp.kernel.initialize(mixture_scales=0.02 + 0.1 * torch.rand(4, 1, x.shape[1]))
    gp.forward = lambda rows: gpytorch.distributions.MultivariateNormal(torch.zeros(len(rows)), gp.kernel(rows))
    likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(gp.likelihood, gp)
    optimizer = torch.optim.Adam(gp.parameters(), 0.1)
    with gpytorch.settings.max_cholesky_size(2000):
        for _ in range(50):
            optimizer.zero_grad()
            (-likelihood(gp(inputs), targets)).backward()
            optimizer.step()
        seconds, answer = time.perf_counter() - started, gp.likelihood(gp.eval()(torch.tensor(new).float()))
        return answer.mean.detach().numpy(), answer.stddev.detach().numpy(), seconds


def assess(method: Callable[..., Result], rows: np.ndarray) -> str:
    """RMSE, coverage, and seconds for the kernel and in all, over splits that each hold out another tenth."""
    order, started = np.random.default_rng(0).permutation(len(rows)), time.perf_counter()
    errors, inside, kernel_times = [], [], []
    for held in np.array_split(order, 10)[:SPLITS]:
        mean, deviation = trainer.standardiser(np.delete(rows, held, 0))
        train, test = (np.delete(rows, held, 0) - mean) / deviation, (rows[held] - mean) / deviation
        guess, spread, seconds = method(train[:, :-1], train[:, -1], test[:, :-1])
        errors.append(np.square(guess - test[:, -1]).mean() ** 0.5 * deviation[-1])
        inside.append((abs(guess - test[:, -1]) <= trainer.Z_95 * spread).mean())
        kernel_times.append(seconds)
    times = f"kernel {np.mean(kernel_times):.3f} s, all {(time.perf_counter() - started) / SPLITS:.2f} s"
    return f"rmse={np.mean(errors):.3f} coverage={np.mean(inside):.3f}, {times}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds uci/")
    parser.add_argument("--checkpoint", type=Path, help="a trained network (default: train the tuned one)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = args.checkpoint or ours(trainer.main, Path(folder), "--preset tuned") / "best.pt"
        model = trainer.model_of(checkpoint.load(path, trainer.TRAINER)["model"])
    tables = {path.stem: np.loadtxt(path) for path in sorted(args.data.glob("uci/*.data"))}
    noisy = tables["concrete with noise"] = tables["concrete"].copy()
    noisy[:, -1] += np.random.default_rng(0).normal(0, noisy[:, -1].std(), len(noisy))
    methods = {"ours": partial(amortized, model, 0), "ours --refine 20": partial(amortized, model, 20)}
    peers = {"scikit-learn": ard, "GPyTorch": spectral_mixture}
    for table, rows in tables.items():
        for name, method in (methods if rows is noisy else methods | peers).items():
            print(f"{table}, {name}: {assess(method, rows)}", flush=True)


if __name__ == "__main__":
    main()
