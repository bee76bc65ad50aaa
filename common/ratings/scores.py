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
    recommender: Recommender, held: Ratings, weights: Sequence[float], validated: Ratings | None = None
) -> dict[str, list[Scores]]:
    """Mean recall and NDCG of each part and of the "baseline", for each weight of Recommender.choices.

    A hit is a held-out item that was rated at or above the mean. Validation takes a sample of the users. A test takes
    all, and gives the `validated` items, which are left out of the recommendations like the known ones.
    """
    known = recommender.known
    liked = held.where(held.values >= recommender.liked_from)
    users = np.flatnonzero((liked.counts()[: known.shape[0]] > 0) & (known.counts() > 0))
    if not validated:
        users = evenly(users, VALIDATION_USERS)
    popularity = torch.from_numpy(recommender.popularity).float()
    parts = ["blend", "network", "partner"] if recommender.partner else ["blend"]
    by_user = {part: np.zeros((len(weights), 2, known.shape[0])) for part in [*parts, "baseline"]}
    for batch in in_batches(users, known.shape[1], "ranking"):
        profiles = known.take(batch)
        left_out = [profiles, validated.take(batch)] if validated else [profiles]
        wanted = liked.take(batch)
        choices = recommender.choices(profiles)
        for part, outputs in recommender.outputs_by_part(batch, profiles):
            for own, weight in zip(by_user[part], weights, strict=True):
                best = recommender.best_items(outputs + weight * choices, left_out, recommender.cutoff)
                own[:, batch] = recall_and_ndcg(best.numpy(), wanted)
        best = recommender.best_items(popularity.repeat(len(batch), 1), left_out, recommender.cutoff)
        by_user["baseline"][..., batch] = recall_and_ndcg(best.numpy(), wanted)
    return {part: [_means(*own[:, users]) for own in by_weight] for part, by_weight in by_user.items()}


def _means(recall: np.ndarray, ndcg: np.ndarray) -> Scores:
    """With their standard errors, and the number of users that they are over."""
    found = with_errors(
        lambda rows: {"recall": float(recall[rows].mean()), "ndcg": float(ndcg[rows].mean())}, len(ndcg)
    )
    found.pop("rows", None)
    return {"recall": None, "ndcg": None} | found | {"users": len(ndcg)}


def recall_and_ndcg(best: np.ndarray, wanted: Ratings) -> tuple[np.ndarray, np.ndarray]:
    users, items = wanted.shape
    width = np.int64(items + 1)  # so that item -1 is nobody's
    hits = np.isin(np.arange(users)[:, None] * width + best, wanted.rows() * width + wanted.columns)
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
        scores = ranking_scores(recommender, valid, [0])["blend"][0]
        return {name: scores[name] for name in ("recall", "ndcg")}, 1.0
    predicted, seen = recommender.predict(valid.rows(), valid.columns)
    gain = 1.0
    if recommender.model.centred:
        base = recommender.fallback(valid.rows(), valid.columns)
        gain = min(recommender.biases.gain(predicted - base, valid.values - base), 1)
        predicted = base + gain * (predicted - base)
    return rating_scores(recommender.clip(predicted), seen, valid.values), gain
