"""From an autoencoder to predicted ratings and best items, also for ids that it has not seen.

The model's `forward(x, rated)` maps (B, N) ratings to (B, N) outputs. If it is `sparse` and on a CPU, it gets CSR
tensors instead, and may get a third one, `at`, with the places of the outputs that are wanted.
"""

import copy
import math
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import edits, stop
from common.hardware import Hardware, to_device
from common.kernels.indices import spaced
from common.ratings.data import Encoders
from common.ratings.matrix import Biases, Ratings, in_batches
from common.ratings.partner import Ease, Partner

CHECKED_VECTORS = 16
COLUMNS_MULTIPLE = 512  # of a sampled softmax, so that shapes recur and their kernels are prepared only once


def is_sparse(model: Any) -> bool:
    return model.sparse and model.spread.is_cpu


def inputs(model: Any, given: Ratings) -> list[Tensor]:
    """`x` and `rated` for the model."""
    return [part.sparse() if is_sparse(model) else part.dense(model.spread.device) for part in (given, given.rated())]


def forward(
    model: Any, hardware: Hardware, given: Ratings, wanted: Ratings, keep_all: bool = False
) -> tuple[Tensor, Any]:
    """The model's outputs at the entries of `wanted`, from the ratings that are `given`. With `keep_all`, also all.

    On data without ratings, an output is a log-probability.
    """
    x, rated = inputs(model, given)
    if is_sparse(model) and not model.implicit:
        everything = None
        if keep_all:
            with torch.random.fork_rng([]):  # so that both passes have the same dropout
                everything = model(x, rated).detach()
        return model(x, rated, wanted.sparse()), everything
    y = model(x, rated) if is_sparse(model) else hardware.forward(model, x, rated).float()  # CSR has no bfloat16
    if model.implicit:
        if model.training and wanted is not given:  # what the user is known to have need not compete
            y = y.flatten().index_fill(0, given.places(y.device), -1e4).view_as(y)
        y = y.log_softmax(1)
    return y.flatten().index_select(0, wanted.places(y.device)), y.detach()


def sampled_softmax(model: Any, given: Ratings, wanted: Ratings, negatives: int) -> Tensor:
    """Estimates of `forward`'s log-probabilities, from the outputs for only some items (Jean et al. 2015).

    Those are the batch's wanted items, and a random number of `negatives` that stand for all the others.
    """
    picked = np.unique(wanted.columns)
    others = np.delete(np.arange(given.shape[1]), picked)
    negatives += -(len(picked) + negatives) % COLUMNS_MULTIPLE
    drawn = others[torch.randperm(len(others))[:negatives].numpy()]
    columns = np.append(picked, drawn)  # C
    place_of = np.full(given.shape[1], -1)
    place_of[columns] = np.arange(len(columns))

    shifts = torch.zeros(given.shape[0], len(columns))
    shifts[:, len(picked) :] = math.log(max(len(others) / negatives, 1))
    if wanted is not given:  # what the user is known to have need not compete
        known = given.where(place_of[given.columns] >= 0)
        shifts[known.rows(), place_of[known.columns]] = -1e4
    y = (model(*inputs(model, given), torch.from_numpy(columns)) + shifts).log_softmax(1)  # (B, C)
    entries = wanted.rows() * np.int64(len(columns)) + place_of[wanted.columns]
    return y.flatten().index_select(0, torch.from_numpy(entries))


def takes_sparse_batches(model: Any, vectors: Ratings) -> bool:
    """Whether the model, in its present mode, gives from sparse batches what it gives from dense ones."""
    if not is_sparse(model):
        return False
    given = vectors.take(evenly(np.flatnonzero(vectors.counts()), CHECKED_VECTORS))
    parts = given, given.rated()
    some_items = torch.arange(0, vectors.shape[1], 2)
    at, entries = (some_items, (..., some_items)) if model.implicit else (given.sparse(), given.index())
    return edits.shortcut_agrees(
        "--sparse",
        model,
        quick=lambda: model(*map(Ratings.sparse, parts), at),
        plain=lambda: model(*map(Ratings.dense, parts))[entries],
    )


def evenly(values: np.ndarray, most: int) -> np.ndarray:
    """An evenly spaced sample."""
    return values[spaced(len(values), most)]


def _look_up(values: np.ndarray, numbers: np.ndarray, default: float = 0.0) -> np.ndarray:
    """values[numbers], with the default for ids beyond the known ones."""
    return np.append(values, default)[np.minimum(numbers, len(values))]


def _at_pairs(
    rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int], compute: Callable[[np.ndarray, Ratings], Tensor]
) -> np.ndarray:
    """A value for each pair. `compute` gets some distinct rows and their entries, and gives the values at those."""
    height, width = shape
    pairs, index = np.unique(rows.astype(np.int64) * width + columns, return_inverse=True)
    starts = np.searchsorted(pairs, np.arange(height + 1) * width)
    wanted = Ratings(starts, (pairs % width).astype(np.int32), np.ones(len(pairs), np.float32), shape)
    batches = in_batches(np.flatnonzero(wanted.counts()), width, "predicting")
    return np.concatenate([[], *(compute(batch, wanted.take(batch)).cpu() for batch in batches)])[index]


class Recommender:
    """A model with the ratings that it reads, by user. Without a `partner`, it is the network alone."""

    def __init__(self, model: Any, args: Namespace, known: Ratings, encoders: Encoders) -> None:
        self.model = model
        self.implicit: bool = model.implicit
        self.partner: Ease | None = None
        self.by_user = args.major == "user"
        self.min_ratings = args.min_ratings
        self.cutoff = args.cutoff
        self.known = known
        self.vectors = known if self.by_user else known.transposed()
        self.is_trained = encoders["is_trained"].numpy()
        self.usual_users = evenly(np.flatnonzero(self.is_trained), 256)  # under item vectors, a sample of the columns
        self.biases = Biases(self.vectors)
        self.liked_from = -math.inf if model.implicit else min(self.biases.mean, known.values.max())
        self.item_counts = known.column_sums()
        self.log_counts = torch.from_numpy(self.item_counts).float().clamp(min=1).log()
        self.item_sums = known.column_sums(lambda piece: piece.values)
        self.popularity = known.column_sums(lambda piece: piece.values >= self.liked_from)
        self.extremes = known.values.min(), known.values.max()

    def using(self, model: Any) -> "Recommender":
        """A copy for another model, or for other weights of the same one. It shares what follows from the ratings."""
        other = copy.copy(self)
        other.model = model
        for of_the_model in ("_encoded_items", "_known_tastes"):
            vars(other).pop(of_the_model, None)
        return other

    def blended_with(self, partner: Partner | None) -> "Recommender":
        other = copy.copy(self)
        if partner:
            other.partner = Ease(self.known, self.implicit, partner["exponent"], partner)
        return other

    def clip(self, values: Any) -> Any:
        """To the range of the training ratings. Upstream's network is left unclipped, as it is there."""
        return values.clip(*self.extremes) if self.model.centred else values

    def fallback(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """The prediction without the network, for ids that it does not know."""
        biases = self.biases
        if self.implicit:
            return _look_up(self.item_counts / self.item_counts.sum(), items)
        if self.model.centred:
            rows, columns = (users, items) if self.by_user else (items, users)
            return biases.mean + _look_up(biases.rows, rows) + _look_up(biases.columns, columns)
        item_means = self.item_sums / self.item_counts.clip(1)
        return _look_up(np.where(self.item_counts, item_means, biases.mean), items, biases.mean)

    @torch.no_grad()
    def predict(self, users: np.ndarray, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Unclipped predictions for pairs, and which of them come from the model, and not from the fallback."""
        model = self.model.eval()
        rows, columns = (users, items) if self.by_user else (items, users)
        has_weights = _look_up(self.is_trained, columns, False)
        direct = has_weights & _look_up(self.vectors.counts() > 0, rows, False)
        # Other pairs are looked up among all of their user's outputs.
        indirect = _look_up(self.known.counts() > 0, users, False) & (items < self.known.shape[1])
        if self.partner:
            direct[:] = False
        else:  # under item vectors, users whose ratings were all held out have no trained column
            indirect &= ~(has_weights | self.by_user)

        def from_network(batch: np.ndarray, wanted: Ratings) -> Tensor:
            return forward(model, Hardware(model.spread.device), self.vectors.take(batch), wanted)[0]

        def from_all_items(batch: np.ndarray, wanted: Ratings) -> Tensor:
            return self.all_items(batch, self.known.take(batch))[wanted.index()]

        values = self.fallback(users, items)
        values[direct] = _at_pairs(rows[direct], columns[direct], self.vectors.shape, from_network)
        values[indirect] = _at_pairs(users[indirect], items[indirect], self.known.shape, from_all_items)
        seen = direct | indirect
        if self.implicit:
            values[seen] = np.exp(values[seen])
        return values, seen

    def all_items(self, users: np.ndarray, profiles: Ratings) -> Tensor:
        """(users, items) ratings or log-probabilities. User -1 is new, or has ratings that training had not."""
        partner = self.partner
        if not partner:
            y = self.network_outputs(users, profiles)
        else:
            share = partner.stored["share"]
            shallow = partner(profiles, users)
            deep = self.network_outputs(users, profiles) if share < 1 else shallow
            y = self._blended(deep, shallow, share, profiles)
        return y.log_softmax(1) if self.implicit else y

    def outputs_by_part(self, users: np.ndarray, profiles: Ratings) -> Iterator[tuple[str, Tensor]]:
        """What the "blend" ranks by, and with a partner also the "network" and the "partner" alone."""
        deep = self.network_outputs(users, profiles)
        if self.partner:
            shallow = self.partner(profiles, users)
            yield "blend", self._blended(deep, shallow, self.partner.stored["share"], profiles)
            yield "partner", self._blended(deep, shallow, 1.0, profiles)
        yield "network" if self.partner else "blend", deep

    def _blended(self, deep: Tensor, shallow: Tensor, share: float, profiles: Ratings) -> Tensor:
        assert self.partner
        y = deep.lerp(shallow, share)
        if not self.implicit:
            is_trained = torch.from_numpy(self.is_trained if self.by_user else self.item_counts > 0)
            return torch.where(is_trained, y, shallow)
        y.sub_(self.log_counts, alpha=self.partner.stored["damping"])
        # The partner says nothing of a user without items.
        y[profiles.counts() == 0] = torch.from_numpy(self.item_counts).float().log1p()
        return y

    @torch.no_grad()
    def network_outputs(self, users: np.ndarray, profiles: Ratings) -> Tensor:
        self.model.eval()
        if self.by_user:
            return self.model(*inputs(self.model, profiles)).cpu()
        y = self._columns_of(users.clip(0)).T.contiguous()
        for row in np.flatnonzero((users < 0) | ~self.is_trained[users]):
            mean, departures = self._known_tastes
            y[row] = mean[:, 0] + departures @ self.mix_of_tastes(profiles.take(np.array([row])))
        return y

    def _columns_of(self, users: np.ndarray) -> Tensor:
        """With item vectors, (items, users) outputs."""
        if self._encoded_items:
            at = to_device(users, self.model.spread.device)
            return self.model.output(*self._encoded_items, at).cpu()
        return torch.cat([self.model(*batch)[:, users] for batch in self._item_batches()]).cpu()

    def _item_batches(self) -> Iterator[list[Tensor]]:
        items, width = self.vectors.shape
        for rows in in_batches(np.arange(items), width, "encoding items"):
            yield inputs(self.model, self.vectors.take(rows))

    @cached_property
    def _encoded_items(self) -> list[Tensor] | None:
        """What the model's `hidden` makes of all items, which is the same for any users.

        None if `forward` does more than to hand that to `output`.
        """
        model = self.model
        first = inputs(model, self.vectors.take(np.arange(min(self.vectors.shape[0], CHECKED_VECTORS))))
        at = to_device(self.usual_users, model.spread.device)
        if not edits.shortcut_agrees(
            "encoding each item only once",
            model.eval(),
            quick=lambda: model.output(*model.hidden(*first), at),
            plain=lambda: model(*first)[:, at],
        ):
            return None
        encoded = [model.hidden(*batch) for batch in self._item_batches()]
        return [torch.cat(parts) for parts in zip(*encoded, strict=True)]

    def tastes(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Some items' outputs for the S `usual_users` -> their mean (items, 1), and the departures (items, S)."""
        mean = y.mean(1, keepdim=True)
        return mean, (y - mean) / math.sqrt(len(self.usual_users))

    @cached_property
    def _known_tastes(self) -> tuple[Tensor, Tensor]:
        return self.tastes(self._columns_of(self.usual_users).double())

    def mix_of_tastes(self, profile: Ratings) -> Tensor:
        """(S,). Item vectors have no column for a new user, so fit a ridge regression on the columns of known ones."""
        stop.check()
        mean, departures = self._known_tastes
        rated = departures[profile.columns]
        residuals = torch.from_numpy(profile.values) - mean[profile.columns, 0]
        ridge = self.biases.spread**2 / 2 * torch.eye(rated.shape[1])
        return torch.linalg.solve(rated.T @ rated + ridge, rated.T @ residuals)

    @cached_property
    def _choice_patterns(self) -> Tensor:
        """(items, 16): the leading singular vectors of who rated what (PureSVD, Cremonesi et al. 2010)."""
        sample = self.known.take(spaced(self.known.shape[0], 8000))
        weights = sample.counts()[sample.rows()] ** -0.5
        rated = sample.with_values(weights).sparse().to_sparse_coo()
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            _, _, patterns = torch.svd_lowrank(rated, min(24, *rated.shape), niter=3)
        return patterns[:, :16]

    def choices(self, profiles: Ratings) -> Tensor:
        """(users, items): the log of how well an item fits a user's other picks, in rating units.

        A predicted rating says how much a user would like an item, but not whether they would pick it. A user with no
        picks gets everyone's.
        """
        if self.implicit:
            return torch.zeros(())  # picking is what the network itself has learned
        patterns = self._choice_patterns
        everyone = torch.from_numpy(self.popularity / self.popularity.sum()).float()
        taste = profiles.rated().sparse() @ patterns + everyone @ patterns
        fit = (taste @ patterns.T).clamp(min=0)
        floor = fit.amax(1, keepdim=True) / 50
        return self.biases.spread * (fit + floor + 1e-12).log()

    def best_items(self, scores: Tensor, rated: Sequence[Ratings], k: int, barred: Any = ()) -> Tensor:
        """(users, k) items, best first, without the `rated`; -1 where none is left. Rarely rated items come last.

        It may overwrite `scores`.
        """
        if self.min_ratings:
            counts = self.item_counts * self.is_trained if self.by_user else self.item_counts
            shortfall = torch.from_numpy(self.min_ratings - counts).float().relu()
            span = scores.amax(1, keepdim=True) - scores.amin(1, keepdim=True)
            scores = scores - shortfall * 2 * span
        for part in rated:
            scores[part.index()] = -math.inf
        scores[:, barred] = -math.inf
        values, items = scores.topk(min(k, scores.shape[1]))
        return items.masked_fill(values == -math.inf, -1)
