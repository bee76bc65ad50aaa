"""What a trained model is asked: predictions for pairs, each user's best items, and the items most like a given one."""

from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from os import PathLike
from typing import Any

import numpy as np

from common import log
from common.errors import InputError
from common.ratings.closing import USUAL_CHOICE_WEIGHT
from common.ratings.matrix import Ratings, in_batches
from common.ratings.reading import Lines, Reader, confidences
from common.ratings.recommender import Recommender
from common.ratings.scores import rating_scores, rmse
from common.tables import serving
from common.tables.cells import Vocabulary
from common.tables.checks import warn_of_unknown
from common.tables.options import ReadOptions, pick
from common.tables.predictions import Block, beside
from common.tables.typed import Frame, Source, spell

NEW_USER = "(new user)"  # the id under which a history without a user is served
NOTES = np.array(["empty id", "unseen user or item: fallback", ""], object)
PRIOR_FANS = 5  # added to each item's, so that two items with one fan in common do not pass for twins
BLOCK_ROWS = 10_000


class KnownIds:
    """The users or the items of training, with the `header` of their column."""

    def __init__(self, ids: Sequence[str], header: str) -> None:
        self.ids = np.array(ids, object)
        self.header = header
        self._vocabulary = Vocabulary(ids, grow=False)

    def numbers(self, distinct: Sequence[str]) -> np.ndarray:
        """New ids, and the empty one, are numbered on from the known ones."""
        numbers = self._vocabulary.numbers(distinct)
        is_new = (numbers < 0) | (numbers == len(self.ids))
        numbers[is_new] = len(self.ids) + np.arange(is_new.sum())
        return numbers

    def translate(self, codes: np.ndarray, ids: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """A file's own numbers for its `ids` -> training's numbers, and the ids. The empty id stays -1."""
        return np.append(self.numbers(ids), -1)[codes], np.array([*ids, ""], object)[codes]


class RatingModel(serving.Model):
    """What train_autoencoder's `load` returns. `saved` is the model's checkpoint."""

    def __init__(self, model: Any, saved: Mapping[str, Any], args: Namespace) -> None:
        super().__init__(self._predictions)
        encoders = saved["encoders"]
        self.args = args
        self.schema = schema = encoders["schema"]
        self.users = KnownIds(encoders["users"], schema["names"][schema["user"]] or "user")
        self.items = KnownIds(encoders["items"], schema["names"][schema["item"]] or "item")

        def stored(name: str) -> Ratings:
            starts, columns, values = map(np.asarray, encoders[name])
            return Ratings(starts, columns, values, (len(self.users.ids), len(self.items.ids)))

        self.known = stored("known")
        self.validated = stored("validated")
        self.recommender = Recommender(model, args, self.known, encoders).blended_with(saved.get("partner"))
        self.choice_weight = saved.get("choice_weight", USUAL_CHOICE_WEIGHT)  # an unfinished run has none

    def read(self, source: Source, reading: ReadOptions, needs_items: bool) -> tuple[Lines, Any, Any, Block]:
        """The rows, with training's numbers for their ids; their users' and items' ids; and the other id columns."""
        reader = Reader(self.args, replace(reading, keep_empty=needs_items))
        table = reader.open(source, self.schema)
        may_list_names = not needs_items and table.delimiter == " " and not reading.delimiter
        if may_list_names and any(" " in name for name in self.users.ids):
            return self.read(source, replace(reading, delimiter="\t"), needs_items)
        users = Vocabulary()
        items = Vocabulary()
        carried: dict[str, list[str]] = {}
        lines = reader.read(table, self.schema, users, items, needs_items=needs_items, carried=carried)
        user_numbers, user_ids = self.users.translate(lines.users, users.ids)
        item_numbers, item_ids = self.items.translate(lines.items, items.ids)
        whole_columns = {name: cells for name, cells in carried.items() if len(cells) == len(user_ids)}
        return Lines(user_numbers, item_numbers, lines.ratings), user_ids, item_ids, whole_columns

    def predict_lines(self, lines: Lines) -> tuple[np.ndarray, np.ndarray]:
        """A prediction for each row, and whether its ids were seen in training. Rows with a rating are scored too."""
        whole = lines.have_ids()
        values, seen = self.recommender.predict(lines.users.clip(0), lines.items.clip(0))
        values = np.where(whole, self.recommender.clip(values), np.nan)
        seen &= whole
        unseen = (whole & ~seen).sum()
        log.info(f"{len(seen):,} rows: {unseen:,} with an unseen id, {(~whole).sum():,} with an empty one")
        unknown = {self.users.header: np.sum(lines.users >= len(self.users.ids))}
        unknown[self.items.header] = np.sum(lines.items >= len(self.items.ids))
        warn_of_unknown("the pairs", unknown, len(seen))
        if lines.ratings is not None and not self.recommender.implicit:
            scored = whole & ~np.isnan(lines.ratings)
            truth = lines.ratings[scored]
            guesses = np.rint(values[scored]) if self.args.round else values[scored]
            if scored.any():
                trivial = self.recommender.fallback(lines.users[scored], lines.items[scored])
                baseline = {"rmse": rmse(self.recommender.clip(trivial), truth)}
                log.scores(rating_scores(guesses, seen[scored], truth), "biases", baseline)
        return values, seen

    def _predictions(self, source: Source, reading: ReadOptions) -> Iterator[Block]:
        lines, users, items, carried = self.read(source, reading, needs_items=True)
        values, seen = self.predict_lines(lines)
        answers = {"prediction": values.astype(np.float32), "note": NOTES[lines.have_ids().astype(int) + seen]}
        columns = beside({self.users.header: users, self.items.header: items}, answers)
        return in_blocks(columns | beside(carried, columns))

    def recommend(
        self, user: Any = None, k: int = 10, *, history: Any = None, exclude: Any = (), allowed: Any = None
    ) -> serving.Answer:
        """The `k` best items of a user, of a list of users, or of those in a table, who may bring ratings.

        `history` is one user's items, or maps them to ratings. It adds to what training knows of that user.
        """
        if user is None and history is None:
            raise InputError("say whom to recommend for, with a user or a history")
        return self._collect(lambda: self.best_items(user, history, _checked(k), self.barred(exclude, allowed)))

    def similar(self, item: Any, k: int = 10, *, exclude: Any = (), allowed: Any = None) -> serving.Answer:
        """The `k` items that are most like an item, or like each of a list."""
        return self._collect(lambda: self.similar_items(item, _checked(k), self.barred(exclude, allowed)))

    def best_items(self, user: Any, history: Any, k: int, barred: np.ndarray) -> Iterator[Block]:
        """The blocks of `recommend`. Without a user or a history, they are for every known user."""
        recommender = self.recommender
        ids, numbers, all_profiles, left_out = self._audience(user, history)
        for users in in_batches(np.arange(len(ids)), len(barred), "recommending"):
            profiles = all_profiles.take(users)
            outputs = recommender.all_items(numbers[users], profiles)
            scores = outputs + self.choice_weight * recommender.choices(profiles)
            best = recommender.best_items(scores, [profiles, left_out.take(users)], k, barred).numpy()
            rows, places = np.nonzero(best >= 0)
            items = best[rows, places]
            values = outputs[rows, items]
            values = values.exp() if recommender.implicit else recommender.clip(values)
            yield {
                self.users.header: ids[users[rows]],
                "rank": places + 1,
                self.items.header: self.items.ids[items],
                "prediction": values.float().numpy(),
            }

    def similar_items(self, given: Any, k: int, barred: np.ndarray) -> Iterator[Block]:
        """The block of `similar`, by the cosine between the sets of users who liked each item."""
        liked, fans = self._likes
        lengths = np.sqrt(fans.counts() + PRIOR_FANS)
        rows = []
        for name in _ids(given):
            number = self.items.numbers([name])
            if number >= len(barred):
                raise InputError(f"the training data has no item {name!r}")
            shared = liked.take(fans.take(number).columns).column_sums()  # fans in common with each item
            cosines = (shared / (lengths * lengths[number]) * ~barred).astype(np.float32)
            cosines[number] = 0
            others = np.flatnonzero(cosines)
            best = others[np.argsort(-cosines[others], kind="stable")[:k]]
            rows += [(name, rank, self.items.ids[other], cosines[other]) for rank, other in enumerate(best, 1)]
        header = ["similar_to", "rank", self.items.header, "similarity"]
        yield {name: [row[place] for row in rows] for place, name in enumerate(header)}

    @cached_property
    def _likes(self) -> tuple[Ratings, Ratings]:
        """By user, and by item."""
        liked = self.known.where(self.known.values >= self.recommender.liked_from)
        return liked, liked.transposed()

    def barred(self, exclude: Any, allowed: Any) -> np.ndarray:
        """A mask of the items that must not be listed."""
        barred = np.full(len(self.items.ids), allowed is not None)
        if allowed is not None:
            allowed = _ids(allowed)
            barred[self._known_items(allowed, "allowed")] = False
            if allowed and barred.all():
                raise InputError(f"the model knows none of the allowed items, such as {allowed[0]!r}")
        barred[self._known_items(_ids(exclude), "excluded")] = True
        return barred

    def _known_items(self, names: list[str], what: str) -> np.ndarray:
        numbers = self.items.numbers(names)
        is_new = numbers >= len(self.items.ids)
        if is_new.any():
            first = names[is_new.argmax()]
            log.warn(f"the model does not know {is_new.sum():,} of the {what} items, such as {first!r}")
        return numbers[~is_new]

    def _as_table(self, user: Any, history: Any) -> Source:
        """An item of a history that has no rating counts as one that was liked best."""
        if isinstance(user, PathLike):
            return serving.as_source(user)
        if history is None:
            return Frame(user if _is_several(user) else [user], self.users.header)
        if _is_several(user):
            raise InputError("a history is one user's. For several, give a table of user, item and rating")
        if not isinstance(history, Mapping):
            history = dict.fromkeys(_ids(history))
        if history and self.items.numbers(_ids(history)).min() >= len(self.items.ids):
            log.warn("the model knows no item of the history")
        history = history or {None: None}  # a row without an item still names the user
        users = [NEW_USER if user is None else user] * len(history)
        columns = {self.users.header: users, self.items.header: list(history)}
        if self.schema["rating"] is not None:
            unrated = None if self.recommender.implicit else self.known.values.max()
            header = self.schema["names"][self.schema["rating"]] or "rating"
            columns[header] = [unrated if rating is None else rating for rating in history.values()]
        return Frame(columns)

    def _audience(self, user: Any, history: Any) -> tuple[np.ndarray, np.ndarray, Ratings, Ratings]:
        """Whom to recommend to: their ids, their numbers, their ratings, and further items to leave out for each.

        The number is -1 if training did not see these ratings. An item that comes without a rating is only left out.
        """
        known_users, known_items = self.known.shape
        if user is None and history is None:
            return self.users.ids, np.arange(known_users), self.known, self.validated
        lines, user_ids, *_ = self.read(self._as_table(user, history), pick(ReadOptions, self.args), needs_items=False)
        ids = {number: name for number, name in zip(lines.users.tolist(), user_ids, strict=True) if name}
        if not ids:
            raise InputError("no row names a user to recommend for")
        numbers = np.array(list(ids))
        is_new = numbers >= known_users
        skipped = ((lines.users < 0) | (lines.items >= known_items)).sum()
        new = is_new.sum()
        log.info(f"{len(ids):,} users, {new:,} of them new; skipped {skipped:,} rows with an unknown item or no user")

        lines = lines.take(lines.have_ids() & (lines.items < known_items))
        order = np.argsort(numbers)
        rows = order[np.searchsorted(numbers[order], lines.users)]  # of the audience
        values = np.full(len(rows), np.nan, np.float32) if lines.ratings is None else lines.ratings
        if self.recommender.implicit:  # only a rating of 0 or less says that there was no interaction
            values = np.where(values <= 0, np.nan, np.nan_to_num(confidences(lines, self.schema), nan=1))
        rated = ~np.isnan(values)
        log.info(f"they bring {rated.sum():,} ratings, and {(~rated).sum():,} items that are only to be left out")

        def joined(old: Ratings, brought: Any) -> Ratings:
            own = old.take(numbers[~is_new])
            return Ratings.build(
                rows=np.append(np.flatnonzero(~is_new)[own.rows()], rows[brought]),
                columns=np.append(own.columns, lines.items[brought]),
                values=np.append(own.values, values[brought]),
                shape=(len(ids), known_items),
            )

        is_changed = is_new | np.isin(numbers, lines.users[rated])
        names = np.array(list(ids.values()), object)
        return names, np.where(is_changed, -1, numbers), joined(self.known, rated), joined(self.validated, ~rated)


def in_blocks(columns: Block) -> Iterator[Block]:
    """Long columns, a few rows at a time."""
    for start in log.counted(range(0, len(columns["prediction"]), BLOCK_ROWS), "writing"):
        yield {name: cells[start : start + BLOCK_ROWS] for name, cells in columns.items()}


def _is_several(ids: Any) -> bool:
    is_single = isinstance(ids, str) or getattr(ids, "ndim", None) == 0
    return (isinstance(ids, Iterable) or hasattr(ids, "columns")) and not is_single


def _ids(ids: Any) -> list[str]:
    return [spell(one).strip() for one in (ids if _is_several(ids) else [ids])]


def _checked(k: int) -> int:
    if not isinstance(k, Integral) or k < 1:
        raise InputError(f"k must be a whole number above 0, not {k!r}")
    return k
