"""What follows an autoencoder's training: choosing on validation data how it is blended with its partner."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from common import closing, log
from common.ratings.data import Data
from common.ratings.matrix import in_batches
from common.ratings.partner import MAX_SIDE, Ease, Partner, fits
from common.ratings.recommender import Blend, Recommender, evenly
from common.ratings.scores import TOP, Scores, ranking_scores, rating_scores, recall_and_ndcg, rmse
from common.run import Run
from common.tables import predictions

STRENGTHS = 10 * 2.5 ** np.arange(9)  # of EASE's penalty
DAMPINGS = [0.0, 0.1, 0.15, 0.2, 0.3]  # powers of an item's popularity, by which its probability is divided
USUAL_DAMPING = 0.15
CHOICE_WEIGHTS = [0.0, 0.25, 0.5, 1.0, 2.0]  # of Recommender.choices beside the predicted rating
USUAL_CHOICE_WEIGHT = 1.0
TUNING_USERS = 4000


def close(run: Run, data: Data, recommender: Recommender) -> None:
    """Finish the run. The demo also leaves its test ratings, as a table to try --predict on."""
    if run.folder and data.test and not run.args.train_data:
        ids = {"user": np.take(data.users, data.test.rows()), "item": np.take(data.items, data.test.columns)}
        predictions.write(run.folder / "demo_test.csv", [ids | {"rating": data.test.values}])
    closing.close(run, _Judge(run, data, recommender.using(run.best_model())))


class _Trial(NamedTuple):
    loss: float
    partner: Partner
    outputs: list[Tensor]  # for each batch of users


class _Tuning:
    """A sample of the validation users, on which the partner and the blend are chosen."""

    def __init__(self, data: Data, recommender: Recommender) -> None:
        self.data = data
        self.recommender = recommender
        validated = data.validated()
        items = data.train.shape[1]
        users = np.flatnonzero((validated.counts() > 0) & (data.train.counts() > 0))
        users = evenly(users, min(TUNING_USERS, (1 << 27) // items))
        self.batches = list(in_batches(users, items, "blending"))
        self.profiles = list(map(data.train.take, self.batches))
        self.held = list(map(validated.take, self.batches))
        self.ratings = validated.take(users).values

    def choose(self, likely_strength: float) -> Partner:
        _, partner, shallow = self._search(likely_strength)
        batches = zip(self.batches, self.profiles, strict=True)
        deep = [self.recommender.all_items(users, profiles, only_to_rank=True) for users, profiles in batches]

        def losses(share: float, damping: float = USUAL_DAMPING) -> np.ndarray:
            return self._losses((own.lerp(other, share) for own, other in zip(deep, shallow, strict=True)), damping)

        share = closing.choose_share(np.array(list(map(losses, closing.SHARES))))
        damping = min(DAMPINGS, key=lambda own: losses(share, own).sum()) if self.data.implicit else 0.0
        return partner | {"share": share, "damping": damping}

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

    def _try(self, ease: Ease, strength: float) -> _Trial:
        partner = ease.solve(strength)
        outputs = list(map(ease, self.profiles, self.batches))
        if not ease.implicit:  # EASE takes what is unrated for average, and so predicts residuals that are too small
            bases = list(map(ease.baseline, self.profiles))
            base = self._at_held(bases)
            gain = ease.biases.gain(self._at_held(outputs) - base, self.ratings - base)
            outputs = [own.lerp(output, gain) for own, output in zip(bases, outputs, strict=True)]
            partner = partner | {"gain": gain}
        return _Trial(self._losses(outputs).sum(), partner, outputs)

    def _search(self, start: float) -> _Trial:
        """The search for the penalty goes up the scale while that helps, or else down."""
        ease = Ease(self.data.train, self.data.implicit)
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


class _Judge:
    def __init__(self, run: Run, data: Data, recommender: Recommender) -> None:
        self.run = run
        self.data = data
        self.recommender = recommender
        self.weights = [USUAL_CHOICE_WEIGHT] if data.implicit else CHOICE_WEIGHTS  # that are still to choose from

    def fit_partner(self) -> Partner | None:
        data = self.data
        if not fits(data.known):
            log.info(f"the partner is left out: it takes up to {MAX_SIDE:,} users or items, and fewer if dense")
            return None
        per_item = len(data.train.values) / data.train.shape[1]  # the best penalty grows with this
        likely_strength = float(STRENGTHS[abs(np.log(STRENGTHS / (30 * per_item**0.5))).argmin()])
        if data.valid:
            return _Tuning(data, self.recommender).choose(likely_strength)
        return Ease(data.train, data.implicit).solve(likely_strength) | {"share": 0.5}

    def scores(self, part: str, partner: Partner | None) -> dict[str, Scores]:
        held = getattr(self.data, part)
        if not held:
            return {}
        network = self.recommender
        validated = self.data.validated() if part == "test" else None
        judged = {"blend": network.blended_with(partner)}
        if blend := judged["blend"].blend:
            judged["partner"] = network.using(network.model, Blend(blend.partner, 1.0, blend.damping))
            judged["network"] = network
        found = {}
        for name, recommender in judged.items():
            found["baseline"], *ranked = ranking_scores(recommender, held, [None, *self.weights], validated)
            found[name] = max(ranked, key=lambda own: own["ndcg"] or 0)
            if not recommender.implicit:
                predicted, seen = recommender.predict(held.rows(), held.columns)
                found[name] = rating_scores(recommender.clip(predicted), seen, held.values) | found[name]
                found["baseline"] = {"rmse": rmse(recommender.biases.mean, held.values)} | found["baseline"]
        if part == "valid" and found["blend"].get("unseen", 0) > len(held.values) / 2:
            log.warn("most validation ratings have a user or item that training lacks, and say little of the model")
        return found

    def complete(self, partner: Partner | None) -> dict[str, Any]:
        data = self.data
        self.weights = [self._choice_weight(partner)]
        final: dict[str, Any] = {"choice_weight": self.weights[0]}
        if partner and data.known is not data.train:
            solved = Ease(data.known, data.implicit).solve(partner["strength"])
            partner = solved | {"gain": partner["gain"], "share": partner["share"], "damping": partner["damping"]}
        if partner:
            final["partner"] = partner
            log.info(f"partner: EASE with a penalty of {partner['strength']:g}")
        # The held-out ratings now join the network's input.
        self.recommender = Recommender(self.recommender.model, self.run.args, data.known, self.run.encoders)
        return final

    def _choice_weight(self, partner: Partner | None) -> float:
        if self.data.implicit or not self.data.valid:
            return USUAL_CHOICE_WEIGHT
        ranked = ranking_scores(self.recommender.blended_with(partner), self.data.valid, CHOICE_WEIGHTS)
        gains = [own["ndcg"] or 0 for own in ranked]
        return CHOICE_WEIGHTS[np.argmax(gains)] if any(gains) else USUAL_CHOICE_WEIGHT
