"""What follows an autoencoder's training: choosing on validation data how it is blended with its partner."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common import closing, log
from common.ratings.data import Data
from common.ratings.matrix import Ratings, in_batches
from common.ratings.partner import MAX_SIDE, Ease, Partner
from common.ratings.recommender import Recommender, evenly
from common.ratings.scores import Scores, ranking_scores, rating_scores, recall_and_ndcg, rmse
from common.run import Run
from common.scores import first_as_good_as_best, with_errors
from common.tables import predictions

STRENGTHS = 10 * 2.5 ** np.arange(9)  # of EASE's penalty
DAMPINGS = [0.0, 0.05, 0.1, 0.15, 0.2, 0.3]  # powers of an item's popularity, by which its probability is divided
USUAL_DAMPING = 0.15
CHOICE_WEIGHTS = [0.0, 0.25, 0.5, 1.0, 2.0]  # of Recommender.choices beside the predicted rating
USUAL_CHOICE_WEIGHT = 1.0
TUNING_USERS = 4000
CANDIDATES = 10  # times the cutoff: so many of a user's items are ranked anew for each blend


def close(run: Run, data: Data, recommender: Recommender) -> None:
    """Finish the run. The demo also leaves its test ratings, as a table to try --predict on."""
    if run.folder and data.test and not run.args.train_data:
        ids = {"user": np.take(data.users, data.test.rows()), "item": np.take(data.items, data.test.columns)}
        predictions.write(run.folder / "demo_test.csv", [ids | {"rating": data.test.values}])
    closing.close(run, _Judge(run, data, recommender.using(run.best_model())))


class _Trial(NamedTuple):
    """A partner's outputs and the network's: at the held-out ratings, or (users, C) at each user's likeliest items."""

    partner: Partner
    deep: Tensor
    shallow: Tensor
    items: Tensor | None = None


class _Tuning:
    """A sample of the validation users, on which the partner and the blend are chosen."""

    def __init__(self, data: Data, recommender: Recommender, exponent: float) -> None:
        self.recommender = recommender
        self.train = data.train
        self.ease = Ease(data.train, data.implicit, exponent)
        self.validated = data.validated()
        self.users = evenly(np.flatnonzero((self.validated.counts() > 0) & (data.train.counts() > 0)), TUNING_USERS)
        self.held = self.validated.take(self.users)

    def choose(self, likely_strength: float) -> Partner:
        trial = self._best_strength(likely_strength)
        share = closing.choose_share(np.array([self._losses(trial, share) for share in closing.SHARES]))
        damping = DAMPINGS[first_as_good_as_best(np.array([self._losses(trial, share, own) for own in DAMPINGS]))]
        return trial.partner | {"share": share, "damping": damping}

    def _best_strength(self, start: float) -> _Trial:
        """Go up the scale while that helps the partner alone, or else down."""
        attempt = self._try_on_interactions if self.ease.implicit else self._try_on_ratings
        best = attempt(start)
        for further in (STRENGTHS[start < STRENGTHS], STRENGTHS[start > STRENGTHS][::-1]):
            for trial in map(attempt, further.tolist()):
                if self._losses(trial, 1).sum() >= self._losses(best, 1).sum():
                    break
                best = trial
            if best.partner["strength"] != start:
                break
        return best

    def _batches(self) -> Iterator[tuple[np.ndarray, Ratings]]:
        for users in in_batches(self.users, self.train.shape[1], "blending"):
            yield users, self.train.take(users)

    def _try_on_ratings(self, strength: float) -> _Trial:
        partner = self.ease.solve(strength)
        at_held = []
        for users, profiles in self._batches():
            outputs = self.recommender.network_outputs(users, profiles), self.ease(profiles, users)
            entries = self.validated.take(users).index()
            at_held.append(torch.stack([own[entries] for own in (*outputs, self.ease.baseline(profiles))]))
        deep, shallow, base = torch.cat(at_held, 1)
        # EASE takes what is unrated for average, and so predicts too small residuals.
        partner["gain"] = self.ease.biases.gain((shallow - base).numpy(), self.held.values - base.numpy())
        return _Trial(partner, deep, base.lerp(shallow, partner["gain"]))

    def _try_on_interactions(self, strength: float) -> _Trial:
        partner = self.ease.solve(strength)
        recommender = self.recommender
        found = []
        for users, profiles in self._batches():
            deep = recommender.network_outputs(users, profiles)
            shallow = self.ease(profiles, users)
            items = recommender.best_items(deep + shallow, [profiles], CANDIDATES * recommender.cutoff)
            found.append([deep.take_along_dim(items.relu(), 1), shallow.take_along_dim(items.relu(), 1), items])
        return _Trial(partner, *map(torch.cat, zip(*found, strict=True)))

    def _losses(self, trial: _Trial, share: float, damping: float = USUAL_DAMPING) -> np.ndarray:
        """Each rating's squared error; or each user's NDCG, negated."""
        outputs = trial.deep.lerp(trial.shallow, share)
        if trial.items is None:
            return (outputs.numpy() - self.held.values) ** 2
        outputs -= damping * self.recommender.log_counts[trial.items]
        order = outputs.masked_fill(trial.items < 0, -torch.inf).argsort(descending=True)
        best = trial.items.gather(1, order[:, : self.recommender.cutoff])
        return -recall_and_ndcg(best.numpy(), self.held)[1]


class _Judge:
    def __init__(self, run: Run, data: Data, recommender: Recommender) -> None:
        self.run = run
        self.data = data
        self.recommender = recommender

    def fit_partner(self) -> Partner | None:
        data = self.data
        if not (data.implicit or min(data.known.shape) <= MAX_SIDE):
            log.info(f"the partner is left out: with over {MAX_SIDE:,} users and items, it adds nothing to ratings")
            return None
        per_item = len(data.train.values) / data.train.shape[1]  # the best penalty grows with this
        likely_strength = float(STRENGTHS[abs(np.log(STRENGTHS / (30 * per_item**0.5))).argmin()])
        tuning = _Tuning(data, self.recommender, self.run.args.ease_exponent)
        if len(tuning.users):
            return tuning.choose(likely_strength)
        return tuning.ease.solve(likely_strength) | {"share": 0.5}

    def scores(self, part: str, served: Mapping[str, Any]) -> dict[str, Scores]:
        data = self.data
        held = getattr(data, part)
        if not held:
            return {}
        network = self.recommender
        validated = None
        weights = [USUAL_CHOICE_WEIGHT] if data.implicit else CHOICE_WEIGHTS
        if part == "test":  # the held-out ratings have joined the network's input
            network = Recommender(network.model, self.run.args, data.known, self.run.encoders)
            validated = data.validated()
            weights = [served["choice_weight"]]
        partner = served.get("partner")
        blend = network.blended_with(partner)
        found = {}
        for name, ranked in ranking_scores(blend, held, weights, validated).items():
            found[name] = max(ranked, key=lambda own: own["ndcg"] or 0) | {"rows": len(held.values)}
        if data.implicit:
            return found

        trivial = network.clip(network.fallback(held.rows(), held.columns))
        errors: dict[str, Scores] = {"baseline": {"rmse": rmse(trivial, held.values)}}
        errors["blend"] = _rating_scores(blend, held)
        if partner:
            errors["network"] = _rating_scores(network, held)
            errors["partner"] = _rating_scores(network.blended_with(partner | {"share": 1.0}), held)
        if part == "valid" and errors["blend"].get("unseen", 0) > len(held.values) / 2:
            log.warn("most validation ratings have a user or item that training lacks, and say little of the model")
        return {name: errors[name] | found[name] for name in found}

    def complete(self, partner: Partner | None) -> dict[str, Any]:
        data = self.data
        final: dict[str, Any] = {"choice_weight": self._choice_weight(partner)}
        if not partner:
            return final
        log.info(f"partner: EASE with a penalty of {partner['strength']:g}")
        if data.known is not data.train:
            solved = Ease(data.known, data.implicit, partner["exponent"]).solve(partner["strength"])
            partner = solved | {"gain": partner["gain"], "share": partner["share"], "damping": partner["damping"]}
        return final | {"partner": partner}

    def _choice_weight(self, partner: Partner | None) -> float:
        if self.data.implicit or not self.data.valid:
            return USUAL_CHOICE_WEIGHT
        ranked = ranking_scores(self.recommender.blended_with(partner), self.data.valid, CHOICE_WEIGHTS)
        gains = [own["ndcg"] or 0 for own in ranked["blend"]]
        return CHOICE_WEIGHTS[np.argmax(gains)] if any(gains) else USUAL_CHOICE_WEIGHT


def _rating_scores(recommender: Recommender, held: Ratings) -> Scores:
    predicted, seen = recommender.predict(held.rows(), held.columns)
    predicted = recommender.clip(predicted)
    return with_errors(lambda rows: rating_scores(predicted[rows], seen[rows], held.values[rows]), len(seen))
