"""RMSE of predicted ratings, and recall and NDCG of recommendations."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from common import log
from common.ratings.data import Data
from common.ratings.matrix import Ratings
from common.ratings.predictor import Predictor, evenly, in_batches

TOP = 10  # recall and NDCG are taken over this many recommendations
CHOICE_WEIGHTS = [0.0, 0.25, 0.5, 1.0, 2.0]  # of Predictor.choices beside the predicted rating; validation picks one
DEFAULT_CHOICE_WEIGHT = 1.0
VALIDATION_USERS = 5000  # ranking all items is costly, so validation does it for a sample
Scores = dict[str, Any]


class Ranked(NamedTuple):
    by_weight: list[Scores]
    popularity: Scores


class Assessed(NamedTuple):
    scores: Scores
    baseline: Scores
    choice_weight: float = DEFAULT_CHOICE_WEIGHT


def rmse(predicted: np.ndarray | float, ratings: np.ndarray) -> float | None:
    errors = ratings.astype(np.float64) - predicted
    return math.sqrt(np.mean(errors**2)) if len(ratings) else None


def rating_scores(predicted: np.ndarray, seen: np.ndarray, ratings: np.ndarray) -> Scores:
    return {
        "rmse": rmse(predicted, ratings),
        "rmse_seen": rmse(predicted[seen], ratings[seen]),
        "unseen": int((~seen).sum()),
    }


def ranking_scores(
    predictor: Predictor,
    held: Ratings,
    weights: Sequence[float],
    min_ratings: int,
    validated: Ratings | None = None,
    with_baseline: bool = True,
) -> Ranked:
    """Mean recall and NDCG for each choice weight. A hit is a held-out item that was rated at or above the mean.

    Validation takes a sample of the users. A test takes all, and gives the `validated` items, which are left out of the
    recommendations like the known ones.
    """
    known = predictor.known
    liked = held.where(held.values >= predictor.liked_from)
    users = np.flatnonzero((liked.counts()[: known.shape[0]] > 0) & (known.counts() > 0))
    if not validated:
        users = evenly(users, VALIDATION_USERS)
    popularity = torch.from_numpy(predictor.popularity).float()
    totals = np.zeros((len(weights) + 1, 2))
    for batch in in_batches(users, known.shape[1], "ranking"):
        profiles = known.take(batch)
        wanted = liked.take(batch)
        left_out = [profiles, validated.take(batch)] if validated else [profiles]
        outputs = predictor.all_items(batch, profiles, only_to_rank=True)
        choices = predictor.choices(profiles)
        for total, weight in zip(totals, [*weights, None] if with_baseline else weights, strict=False):
            if weight is None:
                scores = popularity.repeat(len(batch), 1)
            else:
                scores = outputs if predictor.model.implicit else outputs + weight * choices
            best = predictor.best_items(scores, left_out, TOP, min_ratings)
            total += np.sum(recall_and_ndcg(best.numpy(), wanted), 1)
    means = (totals / len(users)).tolist() if len(users) else [[None, None]] * len(totals)
    *by_weight, by_popularity = ({"recall": recall, "ndcg": ndcg} for recall, ndcg in means)
    return Ranked(by_weight, by_popularity)


def recall_and_ndcg(best: np.ndarray, wanted: Ratings) -> tuple[np.ndarray, np.ndarray]:
    users, items = wanted.shape
    is_wanted = np.zeros((users, items + 1), bool)  # the spare column is item -1
    is_wanted[wanted.rows(), wanted.columns] = True
    hits = np.take_along_axis(is_wanted, best, 1)
    discounts = 1 / np.log2(np.arange(TOP) + 2)
    ideal = discounts.cumsum()[np.minimum(wanted.counts(), TOP) - 1]
    recall = hits.sum(1) / wanted.counts()
    ndcg = hits @ discounts[: hits.shape[1]] / ideal
    return recall, ndcg


def evaluate(predictor: Predictor, valid: Ratings, min_ratings: int) -> Scores:
    """Scores on validation data.

    A centred model's gain is fitted here, by least squares, so that on noisy data it falls back on the biases rather
    than lose to them.
    """
    model = predictor.model
    if model.implicit:
        return ranking_scores(predictor, valid, [0], min_ratings, with_baseline=False).by_weight[0]
    model.gain.fill_(1)
    predicted, seen = predictor.predict(valid.rows(), valid.columns)
    if model.centred:
        base = predictor.fallback(valid.rows(), valid.columns)
        change = predicted - base
        prior = predictor.biases.spread**2  # makes the gain lean to 1 when there are few rows
        gain = (change @ (valid.values - base) + prior) / (change @ change + prior)
        gain = np.clip(gain, 0, 1)
        model.gain.fill_(gain)
        predicted = base + gain * change
    return rating_scores(predictor.clip(predicted), seen, valid.values)


def assess_valid(predictor: Predictor, valid: Ratings, scores: Scores, min_ratings: int) -> Assessed:
    """Add recall and NDCG to the best model's validation `scores`, under the choice weight that ranks best."""
    implicit = predictor.model.implicit
    weights = [DEFAULT_CHOICE_WEIGHT] if implicit else CHOICE_WEIGHTS
    ranked = ranking_scores(predictor, valid, weights, min_ratings)
    ndcgs = [own["ndcg"] or 0 for own in ranked.by_weight]
    best = int(np.argmax(ndcgs))
    weight = weights[best] if ndcgs[best] else DEFAULT_CHOICE_WEIGHT
    baseline = ranked.popularity
    if not implicit:
        baseline = {"rmse": rmse(predictor.biases.mean, valid.values), **baseline}
        if predictor.blend.partner:
            predicted, seen = predictor.predict(valid.rows(), valid.columns)
            scores = rating_scores(predictor.clip(predicted), seen, valid.values)
        if scores["unseen"] > len(valid.values) / 2:
            log.warn("most validation ratings have a user or item that training lacks, and say little of the model")
    return Assessed(scores | ranked.by_weight[best], baseline, weight)


def assess_test(predictor: Predictor, data: Data, choice_weight: float, min_ratings: int) -> Assessed:
    test = data.test
    if not test:
        return Assessed({}, {})
    ranked = ranking_scores(predictor, test, [choice_weight], min_ratings, data.validated())
    scores = ranked.by_weight[0]
    baseline = ranked.popularity
    if not data.implicit:
        predicted, seen = predictor.predict(test.rows(), test.columns)
        scores = rating_scores(predictor.clip(predicted), seen, test.values) | scores
        baseline = {"rmse": rmse(predictor.biases.mean, test.values), **baseline}
    return Assessed(scores, baseline, choice_weight)
