"""What users would pick for a table with a yes-or-no label. Each is tuned on a random tenth of the training rows."""

from pathlib import Path
from typing import Any, NamedTuple

import catboost
import lightgbm
import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.preprocessing import OneHotEncoder

LABELS = ["ACTION", "y", "Churn", 0]  # in Amazon's, the bank's, Telco's and Criteo's files


class Parts(NamedTuple):
    x: Any  # the training rows, and then the test rows
    y: np.ndarray
    categories: list[str]
    fitting: np.ndarray  # masks over the rows
    valid: np.ndarray
    test: np.ndarray

    def scores(self, chances: Any) -> dict[str, float]:
        return {"auc": roc_auc_score(self.y[self.test], chances), "logloss": log_loss(self.y[self.test], chances)}


def read(train: Path, test: Path, seed: int) -> Parts:
    options: dict[str, Any] = {"sep": "\t", "header": None} if train.suffix == ".tsv" else {"na_values": [" "]}
    frames = [pd.read_csv(path, **options) for path in (train, test)]
    x = pd.concat(frames, ignore_index=True)
    label = next(name for name in LABELS if name in x)
    y = x.pop(label).isin([1, "yes", "Yes"]).to_numpy(int)
    x.columns = x.columns.astype(str)
    categories = list(x) if label == "ACTION" else list(x.select_dtypes(exclude="number"))  # Amazon's are all ids
    x[categories] = x[categories].fillna("").astype(str)
    is_test = np.arange(len(x)) >= len(frames[0])
    is_valid = (np.random.default_rng(seed).random(len(x)) < 0.1) & ~is_test
    return Parts(x, y, categories, ~is_test & ~is_valid, is_valid, is_test)


def cat_boost(train: Path, test: Path, seed: int) -> dict[str, float]:
    x, y, categories, fitting, valid, tested = parts = read(train, test, seed)
    model = catboost.CatBoostClassifier(random_seed=seed, verbose=0, allow_writing_files=False)
    model.fit(x[fitting], y[fitting], categories, eval_set=(x[valid], y[valid]), early_stopping_rounds=50)
    return parts.scores(model.predict_proba(x[tested])[:, 1])


def light_gbm(train: Path, test: Path, seed: int) -> dict[str, float]:
    x, y, categories, fitting, valid, tested = parts = read(train, test, seed)
    x[categories] = x[categories].astype("category")
    settings = {"objective": "binary", "learning_rate": 0.03, "verbose": -1, "early_stopping_round": 50, "seed": seed}
    rows = lightgbm.Dataset(x[fitting], y[fitting])
    trees = lightgbm.train(settings, rows, 2000, [rows.create_valid(x[valid], y[valid])])
    return parts.scores(trees.predict(x[tested]))


def logistic_regression(train: Path, test: Path, seed: int) -> dict[str, float]:
    """On one-hot values, with each number cut into its deciles."""
    x, y, categories, fitting, valid, tested = parts = read(train, test, seed)
    for name in x.columns.difference(categories):
        deciles = x[name][fitting].quantile(np.arange(1, 10) / 10).unique()
        x[name] = np.searchsorted(deciles, x[name].fillna(np.inf)) + 100 * x[name].isna()
    one_hot = OneHotEncoder(handle_unknown="ignore").fit(x[fitting]).transform(x)
    models = [LogisticRegression(C=c, max_iter=500).fit(one_hot[fitting], y[fitting]) for c in (0.03, 0.1, 0.3, 1, 3)]
    best = min(models, key=lambda model: log_loss(y[valid], model.predict_proba(one_hot[valid])))
    return parts.scores(best.predict_proba(one_hot[tested])[:, 1])
