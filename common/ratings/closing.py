"""What follows an autoencoder's training: choosing on validation data how it is blended with its partner."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from common import closing, hardware, log
from common.ratings.data import Data
from common.ratings.graph_filter import Filter, Settings
from common.ratings.matrix import Ratings, in_batches
from common.ratings.partner import MAX_SIDE, Ease, fits
from common.ratings.recommender import Blend, Recommender, evenly
from common.ratings.scores import Scores, ranking_scores, rating_scores, recall_and_ndcg, rmse
from common.run import Run
from common.scores import with_errors
from common.tables import predictions

STRENGTHS = 10 * 2.5 ** np.arange(9)  # of EASE's penalty
# The filter's exponent, and the reach that goes with it. Sparse data needs the first ones, and dense data the last.
REACHES = {0.4: 3, 0.3: 6, 0.2: 16, 0.15: 40, 0.1: 100}
USUAL_FILTER = Settings(exponent=0.3, reach=6, damping=0.0)
DAMPINGS = [0.0, 0.1, 0.15, 0.2, 0.3]  # powers of an item's popularity, by which its probability is divided
USUAL_DAMPING = 0.15
CHOICE_WEIGHTS = [0.0, 0.25, 0.5, 1.0, 2.0]  # of Recommender.choices beside the predicted rating
USUAL_CHOICE_WEIGHT = 1.0
MAX_IMPLICIT_SIDE = 8000
TUNING_USERS = 4000
TUNING_BYTES = 1 << 30
BYTES_PER_OUTPUT = 16  # the network's, a trial's and the best trial's


def close(run: Run, data: Data, recommender: Recommender) -> None:
    """Finish the run. The demo also leaves its test ratings, as a table to try --predict on."""
    if run.folder and data.test and not run.args.train_data:
        ids = {"user": np.take(data.users, data.test.rows()), "item": np.take(data.items, data.test.columns)}
        predictions.write(run.folder / "demo_test.csv", [ids | {"rating": data.test.values}])
    closing.close(run, _Judge(run, data, recommender.using(run.best_model())))


def _takes_ease(data: Data) -> bool:
    """On few users or items it is the better partner for interactions too. The filter's cost grows more slowly."""
    return fits(data.known) and not (data.implicit and min(data.known.shape) > MAX_IMPLICIT_SIDE)


class _Trial(NamedTuple):
    loss: float
    partner: Any
    outputs: list[Tensor]  # for each batch of users


class _Tuning:
    """A sample of the validation users, on which the partner and the blend are chosen."""

    def __init__(self, data: Data, recommender: Recommender) -> None:
        self.data = data
        self.recommender = recommender
        validated = data.validated()
        items = data.train.shape[1]
        users = np.flatnonzero((validated.counts() > 0) & (data.train.counts() > 0))
        users = evenly(
            users, min(TUNING_USERS, int(min(TUNING_BYTES, hardware.spare_memory()) / BYTES_PER_OUTPUT / items))
        )
        self.batches = list(in_batches(users, items, "blending"))
        self.profiles = list(map(data.train.take, self.batches))
        self.held = list(map(validated.take, self.batches))
        self.ratings = validated.take(users).values

    def choose(self, likely_strength: float) -> Any:
        _, partner, shallow = self._best_ease(likely_strength) if _takes_ease(self.data) else self._best_filter()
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
            best = self.recommender.best_items(
                self.recommender.damped(own, damping), [profiles], self.recommender.cutoff
            )
            losses.append(-recall_and_ndcg(best.numpy(), held)[1])
        return np.concatenate(losses)

    def _best_ease(self, likely_strength: float) -> _Trial:
        ease = Ease(self.data.train, self.data.implicit)

        def attempt(strength: float) -> _Trial:
            partner = ease.solve(strength)
            outputs = list(map(ease, self.profiles, self.batches))
            if not ease.implicit:  # EASE takes what is unrated for average, and so predicts too small residuals
                bases = list(map(ease.baseline, self.profiles))
                base = self._at_held(bases)
                partner["gain"] = gain = ease.biases.gain(self._at_held(outputs) - base, self.ratings - base)
                outputs = [own.lerp(output, gain) for own, output in zip(bases, outputs, strict=True)]
            return _Trial(self._losses(outputs).sum(), partner, outputs)

        return _walk(attempt(likely_strength), "strength", STRENGTHS.tolist(), attempt)

    def _best_filter(self) -> _Trial:
        def attempt(exponent: float) -> _Trial:
            settings = Settings(exponent=exponent, reach=REACHES[exponent], damping=0.0)
            outputs = list(map(Filter(self.data.train, settings), self.profiles))
            return _Trial(self._losses(outputs).sum(), settings, outputs)

        return _walk(attempt(USUAL_FILTER["exponent"]), "exponent", list(REACHES), attempt)


def _walk(best: _Trial, setting: str, scale: Sequence[float], attempt: Callable[[float], _Trial]) -> _Trial:
    """Go up the setting's scale while that helps, or else down."""
    start = best.partner[setting]
    place = scale.index(start)
    for further in (scale[place + 1 :], scale[:place][::-1]):
        for trial in map(attempt, further):
            if trial.loss >= best.loss:
                break
            best = trial
        if best.partner[setting] != start:
            break
    return best


class _Judge:
    def __init__(self, run: Run, data: Data, recommender: Recommender) -> None:
        self.run = run
        self.data = data
        self.recommender = recommender

    def fit_partner(self) -> Any:
        data = self.data
        if not (data.implicit or fits(data.known)):
            log.info(f"the partner is left out: it takes up to {MAX_SIDE:,} users or items, memory permitting")
            return None
        per_item = len(data.train.values) / data.train.shape[1]  # the best penalty grows with this
        likely_strength = float(STRENGTHS[abs(np.log(STRENGTHS / (30 * per_item**0.5))).argmin()])
        if data.valid:
            return _Tuning(data, self.recommender).choose(likely_strength)
        partner = Ease(data.train, data.implicit).solve(likely_strength) if _takes_ease(data) else USUAL_FILTER
        return partner | {"share": 0.5}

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
        judged = {"blend": network.blended_with(served.get("partner"))}
        if blend := judged["blend"].blend:
            judged["partner"] = network.using(network.model, Blend(blend.partner, 1.0, blend.damping))
            judged["network"] = network
        found = {}
        for name, recommender in judged.items():
            ranked = ranking_scores(recommender, held, [*weights, None] if name == "blend" else weights, validated)
            if name == "blend":
                found["baseline"] = ranked.pop()
            found[name] = max(ranked, key=lambda own: own["ndcg"] or 0) | {"rows": len(held.values)}
            if not recommender.implicit:
                found[name] = _rating_scores(recommender, held) | found[name]
                trivial = recommender.clip(recommender.fallback(held.rows(), held.columns))
                found["baseline"] = {"rmse": rmse(trivial, held.values)} | found["baseline"]
        if part == "valid" and found["blend"].get("unseen", 0) > len(held.values) / 2:
            log.warn("most validation ratings have a user or item that training lacks, and say little of the model")
        return found

    def complete(self, partner: Any) -> dict[str, Any]:
        data = self.data
        final: dict[str, Any] = {"choice_weight": self._choice_weight(partner)}
        if partner and "reach" in partner:
            log.info(f"partner: a graph filter, reach={partner['reach']:g} exponent={partner['exponent']:g}")
        elif partner:
            log.info(f"partner: EASE with a penalty of {partner['strength']:g}")
            if data.known is not data.train:
                solved = Ease(data.known, data.implicit).solve(partner["strength"])
                partner = solved | {name: partner[name] for name in ("gain", "share", "damping")}
        if partner:
            final["partner"] = partner
        return final

    def _choice_weight(self, partner: Any) -> float:
        if self.data.implicit or not self.data.valid:
            return USUAL_CHOICE_WEIGHT
        ranked = ranking_scores(self.recommender.blended_with(partner), self.data.valid, CHOICE_WEIGHTS)
        gains = [own["ndcg"] or 0 for own in ranked]
        return CHOICE_WEIGHTS[np.argmax(gains)] if any(gains) else USUAL_CHOICE_WEIGHT


def _rating_scores(recommender: Recommender, held: Ratings) -> Scores:
    predicted, seen = recommender.predict(held.rows(), held.columns)
    predicted = recommender.clip(predicted)
    return with_errors(lambda rows: rating_scores(predicted[rows], seen[rows], held.values[rows]), len(seen))
