"""train_ads_mlp.py and train_autofis.py beside LightGBM and logistic regression, on samples of Criteo's log."""

import argparse
import tempfile
import time
from pathlib import Path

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


def read(path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Labels, numbers and categories."""
    cells = np.array([line.split("\t") for line in path.read_text().splitlines()])
    return cells[:, 0].astype(int), np.where(cells[:, 1:14] == "", "nan", cells[:, 1:14]).astype(float), cells[:, 14:]


def report(name: str, labels: np.ndarray, probabilities: np.ndarray, started: float) -> None:
    scores = f"auc={roc_auc_score(labels, probabilities):.4f} logloss={log_loss(labels, probabilities):.4f}"
    print(f"{name}: {scores}, {time.perf_counter() - started:.0f} s")


def peers(train: Path, test: Path) -> None:
    """Like ours, each is fitted on the first nine tenths and tuned on the last."""
    (y, numbers, words), (test_y, test_numbers, test_words) = read(train), read(test)
    cut, started = len(y) * 9 // 10, time.perf_counter()
    codes = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan, min_frequency=10).fit(words[:cut])
    x, test_x = np.hstack([numbers, codes.transform(words)]), np.hstack([test_numbers, codes.transform(test_words)])
    settings = {"objective": "binary", "learning_rate": 0.03, "verbose": -1, "early_stopping_round": 50}
    fitting = lightgbm.Dataset(x[:cut], y[:cut], categorical_feature=list(range(13, 39)))
    trees = lightgbm.train(settings, fitting, 2000, [fitting.create_valid(x[cut:], y[cut:])])
    report("LightGBM", test_y, np.asarray(trees.predict(test_x)), started)

    started = time.perf_counter()
    x, test_x = (
        np.hstack([np.floor(np.log2(n.clip(-1) + 2)).astype(str), w])
        for n, w in ((numbers, words), (test_numbers, test_words))
    )
    one_hot = OneHotEncoder(handle_unknown="ignore").fit(x[:cut])
    fitted, held = one_hot.transform(x[:cut]), one_hot.transform(x[cut:])
    models = [LogisticRegression(C=c, max_iter=500).fit(fitted, y[:cut]) for c in (0.01, 0.03, 0.06, 0.1, 0.3)]
    best = min(models, key=lambda model: log_loss(y[cut:], model.predict_proba(held)))
    report(f"logistic regression, C={best.C}", test_y, best.predict_proba(one_hot.transform(test_x))[:, 1], started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds criteo/ and criteo-samples/")
    with tempfile.TemporaryDirectory() as name:
        train, test = write_criteo(parser.parse_args().data, folder := Path(name))
        for trainer, variant in ((train_ads_mlp, "--prune_to 0.05"), (train_autofis, "--dense_adam")):
            for flags in (f"--seed {seed} {more}" for more in ("", variant) for seed in range(3)):
                ours(trainer.main, folder, flags, train=train, test=test)
        peers(train, test)


if __name__ == "__main__":
    main()
