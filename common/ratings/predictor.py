"""From a trained autoencoder to predicted ratings and best items, also for ids that it has not seen."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common import log, stop
from common.hardware import Hardware
from common.kernels.checks import do_the_same
from common.kernels.top import top_k
from common.ratings.biases import fit_biases
from common.ratings.matrix import Ratings
from common.ratings.network import Network, trial_batch
from common.ratings.partner import Ease


class Predicted(NamedTuple):
    values: np.ndarray
    seen: np.ndarray  # which of them come from the network, and not from the fallback


class Blend(NamedTuple):
    partner: Ease | None
    share: float = 0.5  # the partner's
    damping: float = 0.0  # for interactions, the power of an item's popularity by which its probability is divided

    @staticmethod
    def of(stored: dict[str, Any] | None, known: Ratings, implicit: bool) -> "Blend":
        """From best.pt's "partner"."""
        return Blend(Ease(known, implicit, stored), stored["share"], stored["damping"]) if stored else Blend(None)


class Tastes(NamedTuple):
    mean: Tensor  # (items,) the mean prediction
    departures: Tensor  # (items, S) of a sample of S users from it


def in_batches(rows: np.ndarray, width: int, label: str) -> Iterator[np.ndarray]:
    """Batches small enough for a dense array `width` wide."""
    size = int(np.clip(2**22 // width, 16, 1024))
    for start in log.counted(range(0, len(rows), size), label):
        yield rows[start : start + size]


def evenly(values: np.ndarray, most: int) -> np.ndarray:
    """An evenly spaced sample."""
    if len(values) <= most:
        return values
    return values[np.linspace(0, len(values) - 1, most).astype(int)]


def _look_up(values: np.ndarray, numbers: np.ndarray, default: float = 0.0) -> np.ndarray:
    """values[numbers], with the default for ids beyond the known ones."""
    return np.append(values, default)[np.minimum(numbers, len(values))]


class Predictor:
    """A model with the ratings that it reads, by user. `learned` marks the columns that training has seen."""

    def __init__(self, model: Any, major: str, known: Ratings, learned: np.ndarray | None = None) -> None:
        self.model = model
        self.blend = Blend(None)
        self.device = model.spread.device
        self.by_user = major == "user"
        self.known = known
        self.vectors = known if self.by_user else known.transposed()
        self.network = Network(model, self.vectors.shape[1], Hardware(self.device))
        self.learned = self.vectors.column_sums() > 0 if learned is None else learned
        self.biases = fit_biases(self.vectors)
        self.liked_from = -math.inf if model.implicit else min(self.biases.mean, known.values.max())
        self.item_counts = known.column_sums()
        self.item_sums = known.column_sums(lambda piece: piece.values)
        self.popularity = known.column_sums(lambda piece: piece.values >= self.liked_from)
        self.lowest = known.values.min() if model.centred else -math.inf
        self.highest = known.values.max() if model.centred else math.inf

    def clip(self, values: Any) -> Any:
        """To the range of the training ratings. Upstream's network is left unclipped, as it is there."""
        return values.clip(self.lowest, self.highest)

    def fallback(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """The prediction without the network, for ids that it does not know."""
        biases = self.biases
        if self.model.implicit:
            return _look_up(self.item_counts / self.item_counts.sum(), items)
        if self.model.centred:
            rows, columns = (users, items) if self.by_user else (items, users)
            return biases.mean + _look_up(biases.rows, rows) + _look_up(biases.columns, columns)
        item_means = self.item_sums / np.maximum(self.item_counts, 1)
        return _look_up(np.where(self.item_counts, item_means, biases.mean), items, biases.mean)

    @torch.no_grad()
    def predict(self, users: np.ndarray, items: np.ndarray) -> Predicted:
        """Unclipped predictions for pairs."""
        self.model.eval()
        rows, columns = (users, items) if self.by_user else (items, users)
        seen = _look_up(self.vectors.counts() > 0, rows, False) & _look_up(self.learned, columns, False)
        values = self.fallback(users, items)
        if self.blend.partner:
            seen = _look_up(self.known.counts() > 0, users, False) & (items < self.known.shape[1])
            values[seen] = self._blended_at(users[seen], items[seen])
            return Predicted(values, seen)
        values[seen] = self._outputs_at(rows[seen], columns[seen])
        if self.by_user:
            return Predicted(values, seen)
        # Users whose ratings were all held out have no trained column.
        untrained = np.flatnonzero(~self.learned & (self.known.counts() > 0))
        asked = np.flatnonzero(np.isin(users, untrained) & (items < self.known.shape[1]))
        asked = asked[np.argsort(users[asked], kind="stable")]
        user_starts = np.flatnonzero(np.diff(users[asked])) + 1
        for own in filter(len, np.split(asked, user_starts)):
            profile = self.known.take(users[own[:1]])
            values[own] = self._blend_of_known_users(profile).numpy()[items[own]]
            seen[own] = True
        return Predicted(values, seen)

    def _blended_at(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        distinct, places = np.unique(users, return_inverse=True)
        order = np.argsort(places, kind="stable")
        starts = np.searchsorted(places[order], np.arange(len(distinct) + 1))
        values = np.empty(len(users), np.float32)
        for batch in in_batches(np.arange(len(distinct)), self.known.shape[1], "predicting"):
            outputs = self.all_items(distinct[batch], self.known.take(distinct[batch])).numpy()
            own = order[starts[batch[0]] : starts[batch[-1] + 1]]
            values[own] = outputs[places[own] - batch[0], items[own]]
        return np.exp(values) if self.model.implicit else values

    def _outputs_at(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        height, width = self.vectors.shape
        pairs, index = np.unique(rows.astype(np.int64) * width + columns, return_inverse=True)
        wanted = Ratings(
            starts=np.searchsorted(pairs, np.arange(height + 1) * width),
            columns=(pairs % width).astype(np.int32),
            values=np.ones(len(pairs), np.float32),
            shape=(height, width),
        )
        is_dense = self.model.implicit or not self.network.is_sparse
        parts = [np.zeros(0, np.float32)]
        for batch in in_batches(np.flatnonzero(wanted.counts()), width if is_dense else 1, "predicting"):
            outputs = self.network(self.vectors.take(batch), wanted.take(batch))
            parts.append(outputs.wanted.cpu().numpy())
        values = np.concatenate(parts)[index]
        return np.exp(values) if self.model.implicit else values

    @torch.no_grad()
    def all_items(self, users: np.ndarray, profiles: Ratings, only_to_rank: bool = False) -> Tensor:
        """(users, items) outputs, given each user's ratings. User -1 is new, or has ratings that training had not.

        Logits become log-probabilities, unless they are `only_to_rank`.
        """
        partner, share, damping = self.blend
        if not partner:
            y = self._network_outputs(users, profiles)
        elif share == 1:
            y = partner(profiles, users)
        elif self.model.implicit:
            y = self._network_outputs(users, profiles).lerp_(partner(profiles, users), share)
        else:
            y = partner(profiles, users)
            is_trained = torch.from_numpy(self.learned if self.by_user else self.item_counts > 0)
            y = torch.where(is_trained, self._network_outputs(users, profiles).lerp(y, share), y)
        if damping:
            y = self.damped(y, damping)
        if partner and self.model.implicit:  # EASE says nothing of a user without items
            y[torch.from_numpy(profiles.counts() == 0)] = torch.from_numpy(self.item_counts).float().log1p()
        return y.log_softmax(1) if self.model.implicit and not only_to_rank else y

    def damped(self, logits: Tensor, damping: float) -> Tensor:
        return logits - damping * torch.from_numpy(self.item_counts).float().clamp(min=1).log()

    def _network_outputs(self, users: np.ndarray, profiles: Ratings) -> Tensor:
        self.model.eval()
        if self.by_user:
            return self.model(*self.network.inputs(profiles)).cpu()
        y = self._columns_of(users.clip(0)).T.contiguous()
        for row in np.flatnonzero((users < 0) | ~self.learned[users]):
            y[row] = self._blend_of_known_users(profiles.take(np.array([row])))
        return y

    def _item_inputs(self) -> Iterator[tuple[Tensor, Tensor]]:
        items, users = self.vectors.shape
        for batch in in_batches(np.arange(items), users, "encoding items"):
            yield self.network.inputs(self.vectors.take(batch))

    def _columns_of(self, users: np.ndarray) -> Tensor:
        """With item vectors, (items, users) outputs."""
        columns = torch.from_numpy(users).to(self.device)
        if self._item_states:
            return self.model.output(*self._item_states, columns).cpu()
        return torch.cat([self.model(x, rated)[:, columns] for x, rated in self._item_inputs()]).cpu()

    @cached_property
    def _item_states(self) -> tuple[Tensor, Tensor] | None:
        """The model's `hidden` for all items, so that users need only its `output`. None if `forward` does more."""
        model = self.model
        x, rated = self.network.inputs(trial_batch(self.vectors.shape[1]))
        if not do_the_same(lambda: model(x, rated), lambda: model.output(*model.hidden(x, rated))):
            return None
        codes, biases = zip(*(model.hidden(x, rated) for x, rated in self._item_inputs()), strict=True)
        return torch.cat(codes), torch.cat(biases)

    @cached_property
    def _known_tastes(self) -> Tastes:
        users = evenly(np.flatnonzero(self.learned), 256)
        y = self._columns_of(users).double()
        departures = (y - y.mean(1, keepdim=True)) / math.sqrt(len(users))
        return Tastes(y.mean(1), departures)

    def _blend_of_known_users(self, profile: Ratings) -> Tensor:
        """Item vectors have no column for a new user, so fit a ridge regression on the columns of known ones."""
        stop.check()
        tastes = self._known_tastes
        rated = tastes.departures[profile.columns]
        residuals = torch.from_numpy(profile.values) - tastes.mean[profile.columns]
        ridge = self.biases.spread**2 / 2 * torch.eye(rated.shape[1])
        shares = torch.linalg.solve(rated.T @ rated + ridge, rated.T @ residuals)
        return tastes.mean + tastes.departures @ shares

    @cached_property
    def _choice_patterns(self) -> Tensor:
        """(items, 16): the leading singular vectors of who rated what (PureSVD, Cremonesi et al. 2010)."""
        sample = self.known.take(evenly(np.arange(self.known.shape[0]), 8000))
        weights = sample.counts()[sample.rows()] ** -0.5
        rated = sample.sparse(torch.from_numpy(weights).float()).to_sparse_coo()
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            _, _, patterns = torch.svd_lowrank(rated, min(24, *rated.shape), niter=3)
        return patterns[:, :16]

    def choices(self, profiles: Ratings) -> Tensor:
        """(users, items): the log of how well an item fits a user's other picks, in rating units.

        A predicted rating says how much a user would like an item, but not whether they would pick it. A user with no
        picks gets everyone's.
        """
        if self.model.implicit:
            return torch.zeros(())  # picking is what the network itself has learned
        patterns = self._choice_patterns
        everyone = torch.from_numpy(self.popularity / self.popularity.sum()).float()
        taste = profiles.rated() @ patterns + everyone @ patterns
        fit = (taste @ patterns.T).clamp(min=0)
        floor = fit.amax(1, keepdim=True) / 50
        return self.biases.spread * (fit + floor + 1e-12).log()

    def best_items(
        self, scores: Tensor, rated: Sequence[Ratings], k: int, min_ratings: int, barred: Tensor | None = None
    ) -> Tensor:
        """(users, k) items, best first, without the `rated`; -1 where none is left. Rarely rated items come last.

        It may overwrite `scores`.
        """
        if min_ratings:
            counts = self.item_counts * self.learned if self.by_user else self.item_counts
            shortfall = torch.from_numpy(np.maximum(min_ratings - counts, 0)).float()
            span = scores.amax(1, keepdim=True) - scores.amin(1, keepdim=True)
            scores = scores - shortfall * 2 * span
        for part in rated:
            scores[part.index(scores.device)] = -math.inf
        if barred is not None:
            scores[:, barred] = -math.inf
        values, items = top_k(scores, min(k, scores.shape[1]))
        return items.masked_fill(values == -math.inf, -1)
