"""Scoring a model by RMSE, recall and NDCG."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from common.ratings.matrix import Ratings, in_batches
from common.ratings.recommender import Recommender, evenly
from common.scores import with_errors

VALIDATION_USERS = 5000  # ranking all items is costly, so validation does it for a sample
Scores = dict[str, Any]


def rmse(predicted: np.ndarray | float, ratings: np.ndarray) -> float | None:
    errors = ratings.astype(np.float64) - predicted
    return float(np.mean(errors**2) ** 0.5) if len(ratings) else None


def rating_scores(predicted: np.ndarray, seen: np.ndarray, ratings: np.ndarray) -> Scores:
    return {
        "rmse": rmse(predicted, ratings),
        "rmse_seen": rmse(predicted[seen], ratings[seen]),
        "unseen": int((~seen).sum()),
    }


def ranking_scores(
    recommender: Recommender, held: Ratings, weights: Sequence[float | None], validated: Ratings | None = None
) -> list[Scores]:
    """Mean recall and NDCG for each weight of Recommender.choices. None stands for a ranking by popularity.

    A hit is a held-out item that was rated at or above the mean. Validation takes a sample of the users. A test takes
    all, and gives the `validated` items, which are left out of the recommendations like the known ones.
    """
    known = recommender.known
    liked = held.where(held.values >= recommender.liked_from)
    users = np.flatnonzero((liked.counts()[: known.shape[0]] > 0) & (known.counts() > 0))
    if not validated:
        users = evenly(users, VALIDATION_USERS)
    popularity = torch.from_numpy(recommender.popularity).float()
    by_user = np.zeros((len(weights), 2, known.shape[0]))
    for batch in in_batches(users, known.shape[1], "ranking"):
        profiles = known.take(batch)
        left_out = [profiles, validated.take(batch)] if validated else [profiles]
        outputs = recommender.all_items(batch, profiles, only_to_rank=True)
        choices = recommender.choices(profiles)
        for own, weight in zip(by_user, weights, strict=True):
            scores = popularity.repeat(len(batch), 1) if weight is None else outputs + weight * choices
            best = recommender.best_items(scores, left_out, recommender.cutoff)
            own[:, batch] = recall_and_ndcg(best.numpy(), liked.take(batch))
    return [_means(*own[:, users]) for own in by_user]


def _means(recall: np.ndarray, ndcg: np.ndarray) -> Scores:
    """With their standard errors, and the number of users that they are over."""
    found = with_errors(
        lambda rows: {"recall": float(recall[rows].mean()), "ndcg": float(ndcg[rows].mean())}, len(ndcg)
    )
    found.pop("rows", None)
    return {"recall": None, "ndcg": None} | found | {"users": len(ndcg)}


def recall_and_ndcg(best: np.ndarray, wanted: Ratings) -> tuple[np.ndarray, np.ndarray]:
    users, items = wanted.shape
    is_wanted = np.zeros((users, items + 1), bool)  # the spare column is item -1
    is_wanted[wanted.rows(), wanted.columns] = True
    hits = np.take_along_axis(is_wanted, best, 1)
    discounts = 1 / np.log2(np.arange(best.shape[1]) + 2)
    ideal = discounts.cumsum()[np.minimum(wanted.counts(), len(discounts)) - 1]
    recall = hits.sum(1) / wanted.counts()
    ndcg = hits @ discounts / ideal
    return recall, ndcg


def evaluate(recommender: Recommender, valid: Ratings | None) -> tuple[Scores, float]:
    """The network's scores on validation data, if there is any, and the factor on its output under which they hold.

    For a centred model that factor is fitted by least squares, so that on noisy data it falls back on the biases rather
    than lose to them.
    """
    recommender = recommender.using(recommender.model)  # whose weights have changed
    if not valid:
        return {}, 1.0
    if recommender.implicit:
        scores = ranking_scores(recommender, valid, [0])[0]
        return {name: scores[name] for name in ("recall", "ndcg")}, 1.0
    predicted, seen = recommender.predict(valid.rows(), valid.columns)
    gain = 1.0
    if recommender.model.centred:
        base = recommender.fallback(valid.rows(), valid.columns)
        gain = min(recommender.biases.gain(predicted - base, valid.values - base), 1)
        predicted = base + gain * (predicted - base)
    return rating_scores(recommender.clip(predicted), seen, valid.values), gain
