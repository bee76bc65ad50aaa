"""train_gp.py --fit beside scikit-learn's GP with a length scale for each column, on nine tables and a series."""

import argparse
import tempfile
import warnings
from pathlib import Path

import numpy as np

from benchmarks.contest import contest

ENTRANTS = ["quality_gp.ours", "quality_gp.scikit_learn"]
Z_95 = 1.96


def split(table: Path, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Each seed holds out another tenth. Of a series, it is the last tenth, fifth or three tenths."""
    rows = np.load(table)
    if rows.shape[1] == 2:
        held = np.arange(len(rows))[-(seed + 1) * len(rows) // 10 :]
    else:
        held = np.array_split(np.random.default_rng(0).permutation(len(rows)), 10)[seed]
    return np.delete(rows, held, 0), rows[held]


def scores(train: np.ndarray, test: np.ndarray, mean: np.ndarray, deviation: np.ndarray) -> dict[str, float]:
    errors = test[:, -1] - mean
    return {
        "rmse": np.square(errors).mean() ** 0.5,
        "coverage": np.mean(abs(errors) <= Z_95 * deviation),
        "mean's error": np.square(test[:, -1] - train[:, -1].mean()).mean() ** 0.5,
    }


def ours(table: Path, _: Path, seed: int) -> dict[str, float]:
    import train_gp
    from common.regression.fitted import METHOD
    from common.regression.forecast import Forecaster

    train, test = split(table, seed)
    method = {name: train_gp.PRESETS["tuned"][name] for name in METHOD}
    parts = Forecaster(train_gp.load().network, train[:, :-1], train[:, -1], **method).predict(test[:, :-1])
    alone = {f"{name} rmse": scores(train, test, *parts[name])["rmse"] for name in parts if name != "blend"}
    return scores(train, test, *parts["blend"]) | alone


def scikit_learn(table: Path, _: Path, seed: int) -> dict[str, float]:
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel
    from sklearn.preprocessing import StandardScaler

    train, test = split(table, seed)
    scaler = StandardScaler().fit(train[:, :-1])
    kernel = ConstantKernel() * RBF(np.ones(train.shape[1] - 1)) + WhiteKernel(0.1)
    with warnings.catch_warnings(action="ignore"):  # that some length scale has reached its bound
        gp = GaussianProcessRegressor(kernel, normalize_y=True).fit(scaler.transform(train[:, :-1]), train[:, -1])
    return scores(train, test, *gp.predict(scaler.transform(test[:, :-1]), return_std=True))


def tables(data: Path) -> dict[str, np.ndarray]:
    """The target is the last column."""
    from sklearn import datasets

    found = {path.stem: np.loadtxt(path) for path in sorted(data.glob("uci/*.data"))}
    made = {
        "diabetes": datasets.load_diabetes(return_X_y=True),
        "Friedman 1": datasets.make_friedman1(500, noise=1, random_state=5),
        "Friedman 2, noiseless": datasets.make_friedman2(500, random_state=5),
        "Friedman 3, noiseless": datasets.make_friedman3(500, random_state=5),
        "linear": datasets.make_regression(500, 20, n_informative=5, noise=10, random_state=5),
    }
    return found | {name: np.column_stack(columns) for name, columns in made.items()}


def mauna_loa() -> np.ndarray:
    """The year and the mean CO2 of each month."""
    from statsmodels.datasets import co2

    monthly = co2.load_pandas().data["co2"].resample("MS").mean().dropna()
    return np.column_stack([monthly.index.year + monthly.index.month / 12, monthly])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder that holds uci/.")
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.npy")
        for name, rows in tables(parser.parse_args().data).items():
            np.save(path, rows)
            own, peer = contest(name, "rmse", ENTRANTS, path, path, also=["coverage"])
            ratios.append(own / peer)
        print(f"over scikit-learn: geometric mean {np.exp(np.log(ratios).mean()):.2f}, at most {max(ratios):.2f}")
        np.save(path, mauna_loa())
        contest("Mauna Loa", "rmse", ENTRANTS, path, path, also=["coverage", "mean's error"])


if __name__ == "__main__":
    main()
