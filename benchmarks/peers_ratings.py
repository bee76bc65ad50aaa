"""What users would pick for interactions and ratings. EASE and ALS are tuned on a random tenth, and fitted again."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import surprise
from implicit.als import AlternatingLeastSquares
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

Scorer = Callable[[np.ndarray], np.ndarray]  # from users to (users, items)


def read(train: Path, test: Path) -> tuple[Any, Any]:
    """Two matrices of ones. Items that only the test file has come last."""
    frames = [pd.read_csv(path).iloc[:, :2] for path in (train, test)]
    both = pd.concat(frames)
    users, items = (pd.factorize(both.iloc[:, column])[0] for column in range(2))
    shape = users.max() + 1, items.max() + 1
    parts = np.split(np.arange(len(both)), [len(frames[0])])
    known, held = (csr_matrix((np.ones(len(rows), np.float32), (users[rows], items[rows])), shape) for rows in parts)
    return known, held


def ranking(scorer: Scorer, known: Any, held: Any, cutoff: int = 10) -> dict[str, float]:
    discounts = 1 / np.log2(np.arange(cutoff) + 2)
    users = np.flatnonzero((held.getnnz(1) > 0) & (known.getnnz(1) > 0))
    recall = ndcg = 0.0
    for batch in np.array_split(users, len(users) // 500 + 1):
        scores = np.where(known[batch].toarray() > 0, -np.inf, scorer(batch))
        top = np.argpartition(-scores, cutoff, 1)[:, :cutoff]
        top = np.take_along_axis(top, np.argsort(-np.take_along_axis(scores, top, 1), 1), 1)
        hits = np.take_along_axis(held[batch].toarray(), top, 1) > 0
        wanted = held[batch].getnnz(1)
        recall += (hits.sum(1) / wanted).sum()
        ndcg += (hits @ discounts / discounts.cumsum()[wanted.clip(max=cutoff) - 1]).sum()
    return {"recall": recall / len(users), "ndcg": ndcg / len(users)}


def tuned(
    fit: Callable[[Any, Any], Scorer], settings: Sequence[Any], train: Path, test: Path, seed: int, cutoff: int = 10
) -> dict[str, float]:
    known, held = read(train, test)
    fitting = known.copy()
    fitting.data *= np.random.default_rng(seed).random(known.nnz) > 0.1
    fitting.eliminate_zeros()
    valid = known - fitting
    best = max(settings, key=lambda setting: ranking(fit(fitting, setting), fitting, valid, cutoff)["ndcg"])
    return ranking(fit(known, best), known, held, cutoff)


def ease(train: Path, test: Path, seed: int) -> dict[str, float]:
    def fit(x: Any, penalty: float) -> Scorer:  # by the users' side, which gives the same scores and is smaller here
        gram = (x @ x.T).toarray() + penalty * np.eye(x.shape[0], dtype=np.float32)
        solved = (x.T @ np.linalg.inv(gram)).T  # (users, items)
        diagonal = 1 - np.asarray(x.multiply(solved).sum(0)).ravel()
        return lambda users: -solved[users] / diagonal

    return tuned(fit, [30, 100, 300], train, test, seed)


def als(train: Path, test: Path, seed: int, cutoff: int = 10) -> dict[str, float]:
    def fit(x: Any, setting: tuple[int, float]) -> Scorer:
        factors, regularization = setting
        with threadpool_limits(1, "blas"):
            model = AlternatingLeastSquares(factors, regularization, alpha=10, random_state=seed)
            model.fit(x, show_progress=False)
        return lambda users: model.user_factors[users] @ model.item_factors.T

    return tuned(fit, [(32, 10), (64, 50), (256, 30)], train, test, seed, cutoff)


def als_at_20(train: Path, test: Path, seed: int) -> dict[str, float]:
    return als(train, test, seed, cutoff=20)


def _surprise(peer: Any, train: Path, test: Path) -> dict[str, float]:
    reader = surprise.Reader(None, "user item rating timestamp", ",", rating_scale=(0.5, 5), skip_lines=1)
    files = surprise.Dataset.load_from_folds([(train, test)], reader)
    ((training, testing),) = surprise.model_selection.PredefinedKFold().split(files)
    return {"rmse": surprise.accuracy.rmse(peer.fit(training).test(testing), verbose=False)}


def neighbours(train: Path, test: Path, seed: int) -> dict[str, float]:
    similarity = {"name": "pearson_baseline", "user_based": False}
    return _surprise(surprise.KNNBaseline(sim_options=similarity, verbose=False), train, test)


def svd(train: Path, test: Path, seed: int) -> dict[str, float]:
    return _surprise(surprise.SVD(random_state=seed), train, test)
