"""Scoring a model by RMSE, recall and NDCG, and choosing on validation data how it is blended with its partner."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common import closing, log
from common.closing import Partner
from common.ratings.data import Data
from common.ratings.matrix import Ratings, in_batches
from common.ratings.partner import MAX_SIDE, Ease, fits
from common.ratings.recommender import Recommender, evenly
from common.run import Run
from common.tables import predictions

TOP = 10  # recall and NDCG are taken over this many recommendations
VALIDATION_USERS = 5000  # ranking all items is costly, so validation does it for a sample
STRENGTHS = 10 * 2.5 ** np.arange(9)  # of EASE's penalty
DAMPINGS = [0.0, 0.1, 0.15, 0.2, 0.3]  # powers of an item's popularity, by which its probability is divided
USUAL_DAMPING = 0.15
CHOICE_WEIGHTS = [0.0, 0.25, 0.5, 1.0, 2.0]  # of Recommender.choices beside the predicted rating
USUAL_CHOICE_WEIGHT = 1.0
TUNING_USERS = 4000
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
    totals = np.zeros((len(weights), 2))
    for batch in in_batches(users, known.shape[1], "ranking"):
        profiles = known.take(batch)
        left_out = [profiles, validated.take(batch)] if validated else [profiles]
        outputs = recommender.all_items(batch, profiles, only_to_rank=True)
        choices = recommender.choices(profiles)
        for total, weight in zip(totals, weights, strict=True):
            scores = popularity.repeat(len(batch), 1) if weight is None else outputs + weight * choices
            best = recommender.best_items(scores, left_out, TOP)
            total += np.sum(recall_and_ndcg(best.numpy(), liked.take(batch)), 1)
    means = (totals / len(users)).tolist() if len(users) else [[None, None]] * len(totals)
    return [{"recall": recall, "ndcg": ndcg} for recall, ndcg in means]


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


class Trial(NamedTuple):
    loss: float
    partner: Partner
    outputs: list[Tensor]  # for each batch of users


class Judge:
    """It tunes on a sample of the validation `users`, whose outputs it keeps. Its `recommender` reads `data.train`."""

    def __init__(self, run: Run, model: Any, data: Data, encoders: Mapping[str, Any]) -> None:
        self.run = run
        self.recommender = Recommender(model, run.args, data.train, encoders["learned"])
        self.data = data
        self.validated = data.validated()
        items = data.train.shape[1]
        users = np.flatnonzero((self.validated.counts() > 0) & (data.train.counts() > 0))
        self.users = evenly(users, min(TUNING_USERS, (1 << 27) // items))
        self.batches = list(in_batches(self.users, items, "blending"))
        self.profiles = list(map(data.train.take, self.batches))
        self.held = list(map(self.validated.take, self.batches))
        self.ratings = self.validated.take(self.users).values
        per_item = len(data.train.values) / items  # the best penalty grows with this
        self.likely_strength = float(STRENGTHS[abs(np.log(STRENGTHS / (30 * per_item**0.5))).argmin()])
        self.both_outputs: list[tuple[Tensor, Tensor]] = []  # the network's and the partner's, for each batch
        self.choice_weight = USUAL_CHOICE_WEIGHT
        self.baselines: dict[str, Scores] = {}

    def _at_held(self, outputs: Iterable[Tensor]) -> np.ndarray:
        return np.concatenate([[], *(own[held.index()] for own, held in zip(outputs, self.held, strict=True))])

    def _losses(self, outputs: Iterable[Tensor], damping: float = USUAL_DAMPING) -> np.ndarray:
        """Each user's NDCG, negated; or each rating's squared error."""
        if not self.data.implicit:
            return (self._at_held(outputs) - self.ratings) ** 2
        losses = [np.zeros(0)]
        for own, profiles, held in zip(outputs, self.profiles, self.held, strict=True):
            best = self.recommender.best_items(self.recommender.damped(own, damping), [profiles], TOP)
            losses.append(-recall_and_ndcg(best.numpy(), held)[1])
        return np.concatenate(losses)

    def _try(self, ease: Ease, strength: float) -> Trial:
        ease.solve(strength)
        outputs = list(map(ease, self.profiles, self.batches))
        if not ease.implicit:  # EASE takes what is unrated for average, and so predicts residuals that are too small
            bases = list(map(ease.baseline, self.profiles))
            base = self._at_held(bases)
            gain = ease.stored["gain"] = ease.biases.gain(self._at_held(outputs) - base, self.ratings - base)
            outputs = [own.lerp(output, gain) for own, output in zip(bases, outputs, strict=True)]
        return Trial(self._losses(outputs).sum(), ease.stored, outputs)

    @cached_property
    def _best(self) -> Trial:
        """The search for the penalty goes up the scale while that helps, or else down."""
        ease = Ease(self.data.train, self.data.implicit)
        start = self.likely_strength
        best = self._try(ease, start)
        for further in (STRENGTHS[start < STRENGTHS], STRENGTHS[start > STRENGTHS][::-1]):
            for strength in further.tolist():
                trial = self._try(ease, strength)
                if trial.loss >= best.loss:
                    break
                best = trial
            if best.partner["strength"] != start:
                break
        return best

    def is_behind(self, ndcg: float, factor: float) -> bool:
        """On interactions, whether a network's NDCG is below `factor` times the partner's."""
        is_behind = fits(self.data.known) and ndcg < factor * -self._best.loss / len(self.users)
        if is_behind:
            log.info("the network is far behind its partner; --give_up_below 0 would train it to the end")
        return is_behind

    def has_given_up(self) -> bool:
        """Such a network gets no share, since validation could prefer one only by chance."""
        return "stopped_at" in self.run.state

    def fit_partner(self) -> Partner | None:
        if not fits(self.data.known):
            log.info(f"the partner is left out: it takes up to {MAX_SIDE:,} users or items, and fewer if dense")
            return None
        if not self.data.valid:
            return {"strength": self.likely_strength, "gain": 1.0, "damping": 0.0}
        _, partner, outputs = self._best
        del self._best  # its outputs are large, and `scores` frees them
        for users, profiles, shallow in zip(self.batches, self.profiles, outputs, strict=True):
            deep = shallow if self.has_given_up() else self.recommender.all_items(users, profiles, only_to_rank=True)
            self.both_outputs.append((deep, shallow))
        return partner | {"damping": 0.0}

    def losses(self, partner: Partner, damping: float = USUAL_DAMPING) -> np.ndarray:
        return self._losses((deep.lerp(shallow, partner["share"]) for deep, shallow in self.both_outputs), damping)

    def scores(self, part: str, partner: Partner | None) -> dict[str, Scores]:
        """On validation data, this also chooses the blend's damping and the weight of the users' choices."""
        if not getattr(self.data, part):
            return {}
        if part == "test":  # the held-out ratings now join the network's input
            model = self.recommender.model
            self.recommender = Recommender(model, self.run.args, self.data.known, self.run.encoders["learned"])
        elif partner and self.data.implicit:
            partner["damping"] = min(DAMPINGS, key=lambda damping: self.losses(partner, damping).sum())
        self.both_outputs.clear()
        self.recommender.blend_with(partner)
        found = {"blend": self._assess(part, is_served=True)}
        if partner:
            self.recommender.share = 1
            found["partner"] = self._assess(part)
            self.recommender.partner = None
            found["network"] = self._assess(part)
        return found

    def _assess(self, part: str, is_served: bool = False) -> Scores:
        recommender = self.recommender
        held = getattr(self.data, part)
        is_test = part == "test"
        weights = [self.choice_weight] if is_test or recommender.implicit else CHOICE_WEIGHTS
        baseline, *ranked = ranking_scores(recommender, held, [None, *weights], self.validated if is_test else None)
        scores = max(ranked, key=lambda own: own["ndcg"] or 0)
        if is_served and scores["ndcg"]:
            self.choice_weight = weights[ranked.index(scores)]
        if not recommender.implicit:
            predicted, seen = recommender.predict(held.rows(), held.columns)
            scores = rating_scores(recommender.clip(predicted), seen, held.values) | scores
            baseline = {"rmse": rmse(recommender.biases.mean, held.values)} | baseline
            if is_served and not is_test and seen.mean() < 0.5:
                log.warn("most validation ratings have a user or item that training lacks, and say little of the model")
        self.baselines[part] = baseline
        return scores

    def complete(self, partner: Partner | None) -> dict[str, Any]:
        final: dict[str, Any] = {"choice_weight": self.choice_weight}
        if partner:
            ease = Ease(self.data.known, self.data.implicit)
            ease.solve(partner["strength"], partner["gain"])
            final["partner"] = partner | ease.stored
            log.info(f"partner: EASE with a penalty of {partner['strength']:g}")
        return final

    def baseline(self, part: str) -> Scores:
        return self.baselines.get(part, {})


def evaluate(judge: Judge) -> Scores:
    """Scores on validation data, if there is any.

    A centred model's gain is fitted here, by least squares, so that on noisy data it falls back on the biases rather
    than lose to them.
    """
    recommender = judge.recommender
    model = recommender.model
    valid = judge.data.valid
    if not valid:
        return {}
    if model.implicit:
        return ranking_scores(recommender, valid, [0])[0]
    model.gain.fill_(1)
    predicted, seen = recommender.predict(valid.rows(), valid.columns)
    if model.centred:
        base = recommender.fallback(valid.rows(), valid.columns)
        gain = min(recommender.biases.gain(predicted - base, valid.values - base), 1)
        model.gain.fill_(gain)
        predicted = base + gain * (predicted - base)
    return rating_scores(recommender.clip(predicted), seen, valid.values)


def close(run: Run, judge: Judge, export: Callable[[], None] | None = None) -> None:
    """Finish the run. The demo also leaves its test ratings, as a table to try --predict on."""
    data = judge.data
    if run.folder and data.test and not run.args.train_data:
        ids = {"user": np.take(data.users, data.test.rows()), "item": np.take(data.items, data.test.columns)}
        predictions.write(run.folder / "demo_test.csv", [ids | {"rating": data.test.values}])
    judge.recommender.model = run.best_model()
    closing.close(run, judge, export, usual_share=1.0 if judge.has_given_up() else 0.5)
