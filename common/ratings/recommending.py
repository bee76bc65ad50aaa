"""Each user's best items, and the items that are most like a given one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from common import log
from common.errors import InputError
from common.ratings.answers import Asked, Catalogue
from common.ratings.data import stored_ratings
from common.ratings.matrix import Ratings
from common.ratings.predictor import Predictor, in_batches
from common.ratings.reading import Lines, confidences
from common.tables import predictions
from common.tables.predictions import Target
from common.tables.text import TextFile
from common.tables.typed import Frame, spell

PRIOR_FANS = 5  # added to each item's, so that two items with one fan in common do not pass for twins


@dataclass
class Audience:
    """Whom to recommend to. Each field has a row for each of them."""

    ids: Sequence[str]
    numbers: np.ndarray  # in training, or -1 if training did not see these ratings
    profiles: Ratings
    left_out: Ratings  # items not to recommend, besides those in the profiles


class Wanted(NamedTuple):
    k: int
    exclude: Sequence[str] = ()
    allowed: Sequence[str] | None = None


def listed(typed: str) -> list[str]:
    """The ids of a flag: the lines of the file that it names, or else its comma-separated parts."""
    is_file = len(typed) < 256 and Path(typed).is_file()
    names = [line for _, line in TextFile(Path(typed)).lines()] if is_file else typed.split(",")
    return [name.strip() for name in names if name.strip()]


def history_of(typed: str) -> dict[str, float | None]:
    """The items of --history, each of which may end in =RATING."""
    history: dict[str, float | None] = {}
    for entry in listed(typed):
        item, equals, rating = entry.rpartition("=")
        try:
            history[item if equals else entry] = float(rating) if equals else None
        except ValueError:
            raise InputError(f"--history: {entry!r} is not ITEM or ITEM=RATING") from None
    return history


class Recommender:
    def __init__(
        self, predictor: Predictor, encoders: Mapping[str, Any], choice_weight: float, min_ratings: int
    ) -> None:
        self.predictor = predictor
        self.catalogue = Catalogue(encoders)
        self.validated = stored_ratings(encoders, "validated")
        self.choice_weight = choice_weight
        self.min_ratings = min_ratings

    def rows_of(self, user: object, history: Mapping[Any, float | None]) -> Frame:
        """One user's history, as a table. An item without a rating counts as one that was liked best."""
        schema = self.catalogue.schema
        known = self.catalogue.items.numbers(map(spell, history), are_typed=True) < len(self.catalogue.items.ids)
        if history and not known.any():
            log.warn("the model knows no item of the history")
        unrated = None if schema["implicit"] else float(self.predictor.known.values.max())
        ratings = [unrated if rating is None else rating for rating in history.values()]
        columns = {"user": [user] * max(len(history), 1), "item": list(history) or [None]}
        if schema["rating"] is not None:
            columns["rating"] = ratings or [None]
        return Frame({self.catalogue.header(role): cells for role, cells in columns.items()})

    def write(self, path: Target, asked: Asked | None, wanted: Wanted) -> None:
        """For the users who are `asked` for, or else for every known user."""
        predictor = self.predictor
        audience = self._audience(asked)
        items = self.catalogue.items.ids
        barred = self._barred(wanted)

        def rows_for(users: np.ndarray) -> Iterator[tuple[str, int, str, float]]:
            profiles = audience.profiles.take(users)
            outputs = predictor.all_items(audience.numbers[users], profiles)
            scores = outputs + self.choice_weight * predictor.choices(profiles)
            rated = [profiles, audience.left_out.take(users)]
            best = predictor.best_items(scores, rated, wanted.k, self.min_ratings, barred)
            values = outputs.gather(1, best.clamp(min=0))
            values = values.exp() if predictor.model.implicit else predictor.clip(values)
            for user, own_items, own_values in zip(users, best.tolist(), values.float().numpy(), strict=True):
                for place, item in enumerate(own_items):
                    if item >= 0:
                        yield audience.ids[user], place + 1, items[item], own_values[place]

        header = [self.catalogue.header("user"), "rank", self.catalogue.header("item"), "prediction"]
        with predictions.writer(path, header) as write:
            for users in in_batches(np.arange(len(audience.ids)), len(items), "recommending"):
                write(rows_for(users))

    def write_similar(self, path: Target, given: Sequence[str], wanted: Wanted) -> None:
        """By the cosine between the sets of users who liked each."""
        items = self.catalogue.items.ids
        barred = self._barred(wanted).numpy()
        liked, fans = self._likes
        lengths = np.sqrt(fans.counts() + PRIOR_FANS)
        rows = []
        for name in given:
            number = self.catalogue.items.numbers([name], are_typed=True)[0]
            if number >= len(items):
                raise InputError(f"the training data has no item {name!r}")
            own_fans = fans.take(np.array([number])).columns
            shared = np.bincount(liked.take(own_fans).columns, minlength=len(items))  # fans in common with each item
            cosines = (shared / (lengths * lengths[number]) * ~barred).astype(np.float32)
            cosines[number] = 0
            others = np.flatnonzero(cosines)
            best = others[np.argsort(-cosines[others], kind="stable")[: wanted.k]]
            rows += [(name, rank, items[other], cosines[other]) for rank, other in enumerate(best, 1)]
        with predictions.writer(path, ["similar_to", "rank", self.catalogue.header("item"), "similarity"]) as write:
            write(rows)

    @cached_property
    def _likes(self) -> tuple[Ratings, Ratings]:
        """By user, and by item."""
        known = self.predictor.known
        liked = known.where(known.values >= self.predictor.liked_from)
        return liked, liked.transposed()

    def _barred(self, wanted: Wanted) -> torch.Tensor:
        """A mask over the items."""
        barred = np.zeros(len(self.catalogue.items.ids), bool)
        if wanted.allowed is not None:
            allowed = self._known(wanted.allowed, "allowed")
            if len(wanted.allowed) and not len(allowed):
                raise InputError(f"the model knows none of the allowed items, such as {wanted.allowed[0]!r}")
            barred[:] = True
            barred[allowed] = False
        barred[self._known(wanted.exclude, "excluded")] = True
        return torch.from_numpy(barred)

    def _known(self, names: Sequence[str], what: str) -> np.ndarray:
        numbers = self.catalogue.items.numbers(names, are_typed=True)
        is_new = numbers >= len(self.catalogue.items.ids)
        if is_new.any():
            first = names[int(is_new.argmax())]
            log.warn(f"the model does not know {is_new.sum():,} of the {what} items, such as {first!r}")
        return numbers[~is_new]

    def _audience(self, asked: Asked | None) -> Audience:
        """An item that a user brings without a rating is only left out."""
        known = self.predictor.known
        known_users, known_items = known.shape
        if not asked:
            return Audience(self.catalogue.users.ids, np.arange(known_users), known, self.validated)
        ids = {number: name for number, name in asked.user_ids.items() if number >= 0}
        numbers = np.array(list(ids), np.int64)
        lines = asked.lines
        new = (numbers >= known_users).sum()
        skipped = ((lines.users < 0) | (lines.items >= known_items)).sum()
        log.info(f"{len(ids):,} users, {new:,} of them new; skipped {skipped:,} rows with an unknown item or no user")

        lines = lines.take(lines.have_ids() & (lines.items < known_items))
        order = np.argsort(numbers)
        lines = lines._replace(users=order[np.searchsorted(numbers[order], lines.users)])  # now rows of the audience
        values = self._values(lines)
        rated = ~np.isnan(values)
        log.info(f"they bring {rated.sum():,} ratings, and {(~rated).sum():,} items that are only to be left out")
        profiles = _joined(known, numbers, lines.take(rated), values[rated])
        left_out = _joined(self.validated, numbers, lines, values)
        numbers[numbers >= known_users] = -1
        numbers[lines.users[rated]] = -1
        return Audience(list(ids.values()), numbers, profiles, left_out)

    def _values(self, lines: Lines) -> np.ndarray:
        """What the model reads for each row, or NaN."""
        schema = self.catalogue.schema
        values = np.full(len(lines.users), np.nan, np.float32) if lines.ratings is None else lines.ratings
        if not schema["implicit"]:
            return values
        given = confidences(lines.ratings, schema.get("count_scale"), len(values))
        return np.where(values <= 0, np.nan, np.nan_to_num(given, nan=1)).astype(np.float32)


def _joined(old: Ratings, numbers: np.ndarray, new: Lines, values: np.ndarray) -> Ratings:
    """A row for each of the users with these `numbers` in training."""
    known = np.flatnonzero(numbers < old.shape[0])
    own = old.take(numbers[known])
    return Ratings.build(
        rows=np.concatenate([known[own.rows()], new.users]),
        columns=np.concatenate([own.columns, new.items]),
        values=np.concatenate([own.values, values]),
        shape=(len(numbers), old.shape[1]),
    )
