"""What follows an autoencoder's training: validation chooses its blend with the partner, and each part is scored."""

from collections.abc import Callable, Iterable
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from common import log
from common.blend import Assessment, choose_share
from common.ratings import partner, scores
from common.ratings.data import Data
from common.ratings.matrix import Ratings
from common.ratings.partner import Ease
from common.ratings.predictor import Blend, Predictor, evenly, in_batches

STRENGTHS = 10 * 2.5 ** np.arange(9)  # of EASE's penalty
DAMPINGS = [0.0, 0.1, 0.15, 0.2, 0.3]  # powers of an item's popularity, by which its probability is divided
USUAL_DAMPING = 0.15
TUNING_USERS = 4000


class Closing(NamedTuple):
    valid: Assessment
    test: Assessment
    baselines: list[dict[str, Any]]
    choice_weight: float
    partner: dict[str, Any] | None  # for best.pt


def tuner_of(predictor: Predictor, data: Data, min_ratings: int) -> "Tuner | None":
    """None if there is nothing to tune on, or no room for the partner."""
    return Tuner(predictor, data.valid, min_ratings) if data.valid and partner.fits(data.known) else None


def close(
    make: Callable[[Ratings], Predictor],
    data: Data,
    best_valid: scores.Scores,
    min_ratings: int,
    with_partner: bool,
    tuner: "Tuner | None",
) -> Closing:
    """`make` gives the best network's predictor, reading these ratings."""
    if with_partner and not partner.fits(data.known):
        log.info(f"the partner is left out: it takes up to {partner.MAX_SIDE:,} users or items, and fewer if dense")
        with_partner = False
    strength = _likely_strength(data.train)
    gain = 1.0
    blend = Blend(None)
    valid = {"blend": scores.Assessed({}, {})}
    test = {"blend": scores.Assessed({}, {})}
    if data.valid:
        held = data.valid
        predictor = make(data.train)
        if tuner:
            strength = tuner.best.strength
            gain = tuner.best.stored["gain"]
            blend = tuner.choose_blend(predictor)
        valid = _each_part(predictor, blend, lambda: scores.assess_valid(predictor, held, best_valid, min_ratings))
    choice_weight = valid["blend"].choice_weight
    stored = None
    if with_partner:  # now with the held-out ratings too
        ease = Ease(data.known, data.implicit)
        ease.solve(strength, gain)
        blend = blend._replace(partner=ease)
        stored = ease.stored | {"share": blend.share, "damping": blend.damping}
        log.info(f"partner: EASE with a penalty of {strength:g}")
    if data.test:
        final = make(data.known)
        test = _each_part(final, blend, lambda: scores.assess_test(final, data, choice_weight, min_ratings))
    parts = ["blend", "network", "partner"]
    return Closing(
        valid={part: valid.get(part, valid["blend"]).scores for part in parts},
        test={part: test.get(part, test["blend"]).scores for part in parts},
        baselines=[valid["blend"].baseline, test["blend"].baseline],
        choice_weight=choice_weight,
        partner=stored,
    )


def _each_part(predictor: Predictor, blend: Blend, assess: Callable[[], scores.Assessed]) -> dict[str, scores.Assessed]:
    blends = {"blend": blend}
    if blend.partner:
        blends |= {"network": Blend(None), "partner": blend._replace(share=1.0)}
    found = {}
    for name, own in blends.items():
        predictor.blend = own
        found[name] = assess()
    return found


def _likely_strength(train: Ratings) -> float:
    """Where the search starts. The best penalty grows with the number of ratings that an item has."""
    per_item = len(train.values) / train.shape[1]
    return float(STRENGTHS[abs(np.log(STRENGTHS / (30 * per_item**0.5))).argmin()])


class _Trial(NamedTuple):
    loss: float
    strength: float
    stored: dict[str, Any]
    outputs: list[Any]  # for each batch of users


class Tuner:
    """Scores settings on a sample of the validation users, whose outputs it keeps."""

    def __init__(self, predictor: Predictor, valid: Ratings, min_ratings: int) -> None:
        self.predictor = predictor
        self.min_ratings = min_ratings
        self.implicit = predictor.model.implicit
        known = predictor.known
        self.valid = valid.where(valid.columns < known.shape[1])
        users = np.flatnonzero((self.valid.counts()[: known.shape[0]] > 0) & (known.counts() > 0))
        most = min(TUNING_USERS, (1 << 27) // known.shape[1])
        self.batches = list(in_batches(evenly(users, most), known.shape[1], "blending"))
        self.users = sum(map(len, self.batches))
        self.ratings = np.concatenate([[], *(self.valid.take(users).values for users in self.batches)])

    @cached_property
    def ease(self) -> Ease:
        return Ease(self.predictor.known, self.implicit)

    def partner_ndcg(self) -> float:
        return -self.best.loss / self.users

    def _held(self, outputs: Iterable[Any]) -> np.ndarray:
        """The outputs at the validation ratings."""
        wanted = map(self.valid.take, self.batches)
        picked = [own[part.rows(), part.columns].numpy() for own, part in zip(outputs, wanted, strict=True)]
        return np.concatenate([[], *picked])

    def _losses(self, outputs: Iterable[Any]) -> np.ndarray:
        """Each user's NDCG, negated; or each rating's squared error."""
        if not self.implicit:
            return (self._held(outputs) - self.ratings) ** 2
        losses = [np.zeros(0)]
        for own, users in zip(outputs, self.batches, strict=True):
            best = self.predictor.best_items(own, [self.predictor.known.take(users)], scores.TOP, self.min_ratings)
            losses.append(-scores.recall_and_ndcg(best.numpy(), self.valid.take(users))[1])
        return np.concatenate(losses)

    def _try(self, strength: float) -> _Trial:
        self.ease.solve(strength)
        profiles = [self.predictor.known.take(users) for users in self.batches]
        outputs = list(map(self.ease, profiles, self.batches))
        if self.implicit:
            damped = (self.predictor.damped(own, USUAL_DAMPING) for own in outputs)
            return _Trial(self._losses(damped).sum(), strength, self.ease.stored, outputs)
        # EASE takes what is unrated for average, and so predicts residuals that are too small.
        bases = list(map(self.ease.baseline, profiles))
        base = self._held(bases)
        change = self._held(outputs) - base
        prior = self.ease.biases.spread**2  # makes the gain lean to 1 when there are few rows
        gain = float(max(0, (change @ (self.ratings - base) + prior) / (change @ change + prior)))
        outputs = [own.lerp(output, gain) for own, output in zip(bases, outputs, strict=True)]
        return _Trial(self._losses(outputs).sum(), strength, self.ease.stored | {"gain": gain}, outputs)

    @cached_property
    def best(self) -> _Trial:
        """The search for the penalty goes up the scale while that helps, or else down."""
        start = _likely_strength(self.predictor.known)
        best = self._try(start)
        upwards = [strength for strength in STRENGTHS.tolist() if strength > start]
        downwards = [strength for strength in STRENGTHS[::-1].tolist() if strength < start]
        for further in (upwards, downwards):
            for trial in map(self._try, further):
                if trial.loss >= best.loss:
                    break
                best = trial
            if best.strength != start:
                break
        self.ease = Ease(self.predictor.known, self.implicit, best.stored)
        return best

    def choose_blend(self, predictor: Predictor) -> Blend:
        """With the network of this predictor. The kept outputs are used up."""
        shallow = self.best.outputs
        deep = [predictor.all_items(users, predictor.known.take(users), only_to_rank=True) for users in self.batches]

        @cache
        def losses(share: float, damping: float) -> np.ndarray:
            mixed = (own.lerp(other, share) for own, other in zip(deep, shallow, strict=True))
            return self._losses(predictor.damped(own, damping) for own in mixed)

        dampings = DAMPINGS if self.implicit else [0.0]
        share = choose_share(lambda share: losses(share, USUAL_DAMPING if self.implicit else 0.0))
        damping = min(dampings, key=lambda damping: losses(share, damping).sum())
        deep.clear()  # both lists are large, and would outlive this call
        shallow.clear()
        return Blend(self.ease, share, damping)
