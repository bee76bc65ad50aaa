"""train_ads_mlp.py and train_autofis.py beside LightGBM and logistic regression, on samples of Criteo's log."""

import argparse
import tempfile
import time
from itertools import product
from pathlib import Path
from typing import NamedTuple

import lightgbm
import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder

import train_ads_mlp
import train_autofis
from benchmarks.runs import ours
from benchmarks.splits import write_criteo

__all__ = ["main"]


class Log(NamedTuple):
    labels: np.ndarray
    numbers: np.ndarray
    words: np.ndarray


def read(path: Path) -> Log:
    cells = np.array([line.split("\t") for line in path.read_text().splitlines()])
    counts = cells[:, 1:14]
    numbers = np.where(counts == "", "nan", counts).astype(float)
    return Log(cells[:, 0].astype(int), numbers, cells[:, 14:])


def report(name: str, labels: np.ndarray, probabilities: np.ndarray, started: float) -> None:
    scores = f"auc={roc_auc_score(labels, probabilities):.4f} logloss={log_loss(labels, probabilities):.4f}"
    print(f"{name}: {scores}, {time.perf_counter() - started:.0f} s")


def gradient_boosting(train: Log, test: Log, cut: int) -> None:
    started = time.perf_counter()
    codes = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan, min_frequency=10)
    codes.fit(train.words[:cut])
    x = np.hstack([train.numbers, codes.transform(train.words)])
    test_x = np.hstack([test.numbers, codes.transform(test.words)])
    settings = {"objective": "binary", "learning_rate": 0.03, "verbose": -1, "early_stopping_round": 50}
    fitting = lightgbm.Dataset(x[:cut], train.labels[:cut], categorical_feature=list(range(13, 39)))
    held = fitting.create_valid(x[cut:], train.labels[cut:])
    trees = lightgbm.train(settings, fitting, 2000, [held])
    report("LightGBM", test.labels, np.asarray(trees.predict(test_x)), started)


def as_categories(log: Log) -> np.ndarray:
    buckets = np.floor(np.log2(log.numbers.clip(-1) + 2))
    return np.hstack([buckets.astype(str), log.words])


def logistic_regression(train: Log, test: Log, cut: int) -> None:
    started = time.perf_counter()
    x = as_categories(train)
    one_hot = OneHotEncoder(handle_unknown="ignore").fit(x[:cut])
    fitting = one_hot.transform(x[:cut])
    held = one_hot.transform(x[cut:])
    models = [LogisticRegression(C=c, max_iter=500) for c in (0.01, 0.03, 0.06, 0.1, 0.3)]
    for model in models:
        model.fit(fitting, train.labels[:cut])
    best = min(models, key=lambda model: log_loss(train.labels[cut:], model.predict_proba(held)))
    probabilities = best.predict_proba(one_hot.transform(as_categories(test)))[:, 1]
    report(f"logistic regression, C={best.C}", test.labels, probabilities, started)


def peers(train_path: Path, test_path: Path) -> None:
    """Like ours, each is fitted on the first nine tenths and tuned on the last."""
    train = read(train_path)
    test = read(test_path)
    cut = len(train.labels) * 9 // 10
    gradient_boosting(train, test, cut)
    logistic_regression(train, test, cut)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds criteo/ and criteo-samples/")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        train, test = write_criteo(parser.parse_args().data, folder)
        for trainer, variant in ((train_ads_mlp, "--prune_to 0.05"), (train_autofis, "--dense_adam")):
            for flags, seed in product(["", variant], range(3)):
                ours(trainer.main, folder, f"--seed {seed} {flags}", train=train, test=test)
        peers(train, test)


if __name__ == "__main__":
    main()
