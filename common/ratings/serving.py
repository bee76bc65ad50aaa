"""Predictions and recommendations from Python."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from os import PathLike
from typing import Any

from common.errors import InputError
from common.ratings import answers
from common.ratings.reading import Reader
from common.ratings.recommending import Recommender, Wanted
from common.tables import serving
from common.tables.options import ReadOptions
from common.tables.predictions import Target
from common.tables.typed import Frame, Source, spell

NEW_USER = "(new user)"  # the id under which a history without a user is served


class RatingModel(serving.Model):
    """What train_autoencoder's `load` returns."""

    def __init__(self, recommender: Recommender) -> None:
        super().__init__(self._write_predictions)
        self._recommender = recommender
        self._catalogue = recommender.catalogue

    def _write_predictions(self, target: Target, source: Source, reading: ReadOptions) -> None:
        asked = self._catalogue.read_pairs(source, Reader(reading, {}))
        predicted = answers.predict_pairs(self._recommender.predictor, asked.lines, rounded=False)
        answers.write_predictions(target, asked, predicted, self._catalogue)

    def recommend(
        self,
        user: Any = None,
        k: int = 10,
        *,
        history: Any = None,
        exclude: Any = (),
        allowed: Any = None,
    ) -> serving.Answer:
        """The `k` best items of a user, of a list of users, or of those in a table, who may bring ratings.

        `history` is one user's items, or maps them to ratings. It adds to what training knows of that user.
        """
        wanted = _wanted(k, exclude, allowed)

        def write(target: Target) -> None:
            asked = self._catalogue.read_users(self._users(user, history), Reader(ReadOptions(), {}))
            self._recommender.write(target, asked, wanted)

        return self._collect(write)

    def similar(self, item: Any, k: int = 10, *, exclude: Any = (), allowed: Any = None) -> serving.Answer:
        """The `k` items that are most like an item, or like each of a list."""
        wanted = _wanted(k, exclude, allowed)
        return self._collect(lambda target: self._recommender.write_similar(target, _ids(item), wanted))

    def _users(self, user: Any, history: Any) -> Source:
        if history is not None:
            if _is_several(user):
                raise InputError("a history is one user's. For several, give a table of user, item and rating")
            ratings = history if isinstance(history, Mapping) else dict.fromkeys(_ids(history))
            return self._recommender.rows_of(NEW_USER if user is None else user, ratings)
        if user is None:
            raise InputError("say whom to recommend for, with a user or a history")
        if isinstance(user, PathLike):
            return serving.as_source(user)
        return Frame(user if _is_several(user) else [user], self._catalogue.header("user"))


def _is_several(ids: Any) -> bool:
    return (isinstance(ids, Iterable) or hasattr(ids, "columns")) and not isinstance(ids, str)


def _ids(ids: Any) -> list[str]:
    return [spell(one).strip() for one in (ids if _is_several(ids) else [ids])]


def _wanted(k: int, exclude: Any, allowed: Any) -> Wanted:
    if not isinstance(k, Integral) or k < 1:
        raise InputError(f"k must be a whole number above 0, not {k!r}")
    return Wanted(k, _ids(exclude), None if allowed is None else _ids(allowed))
