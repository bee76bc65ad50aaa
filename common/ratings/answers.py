"""The files that a trained model writes: a prediction for each row, or each user's best items."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from common import log
from common.ratings.counts import confidences
from common.ratings.data import stored_ratings
from common.ratings.matrix import Ratings
from common.ratings.predictor import Predicted, Predictor, in_batches
from common.ratings.reading import Lines, Reader
from common.ratings.scores import rating_scores, rmse
from common.tables import predictions
from common.tables.vocabulary import Vocabulary

__all__ = ["Asked", "predict_pairs", "read_audience", "read_pairs", "write_predictions", "write_recommendations"]

Encoders = Mapping[str, Any]


@dataclass
class Asked:
    """The rows of a file to predict, and the text of their ids. The empty id, -1, is the last."""

    lines: Lines
    user_ids: np.ndarray
    item_ids: np.ndarray
    carried: dict[str, list[str]]  # the file's other id columns


@dataclass
class Audience:
    """Whom to recommend to."""

    ids: list[str]  # of all users, known and new
    asked: np.ndarray  # the users to serve, in order
    numbers: np.ndarray  # each user's number in training, or -1 if training did not see these ratings
    profiles: Ratings
    left_out: Ratings  # items not to recommend, besides those in the profiles


def read_pairs(path: str, reader: Reader, encoders: Encoders) -> Asked:
    users = Vocabulary(encoders["users"])
    items = Vocabulary(encoders["items"])
    schema = encoders["schema"]
    reader = replace(reader, options=replace(reader.options, keep_empty=True))
    carried: dict[str, list[str]] = {}
    lines = reader.read(reader.open(path, schema), schema, users, items, carried=carried)
    in_every_part = {name: cells for name, cells in carried.items() if len(cells) == len(lines.users)}
    return Asked(lines, np.array([*users.ids(), ""], object), np.array([*items.ids(), ""], object), in_every_part)


def predict_pairs(predictor: Predictor, lines: Lines, rounded: bool) -> Predicted:
    """A prediction for each row. Rows with a rating are scored too, `rounded` to whole numbers if asked."""
    whole = lines.have_ids()
    values, seen = predictor.predict(lines.users.clip(0), lines.items.clip(0))
    values = predictor.clip(values)
    seen &= whole
    log.info(f"{len(seen):,} rows: {(whole & ~seen).sum():,} with an unseen id, {(~whole).sum():,} with an empty one")
    if not seen.any():
        log.warn("no row has a known user and item. Are the columns swapped, or the ids spelled another way?")
    if lines.ratings is not None and not predictor.model.implicit:
        scored = whole & ~np.isnan(lines.ratings)
        truth = lines.ratings[scored]
        guesses = np.rint(values[scored]) if rounded else values[scored]
        if scored.any():
            baseline = {"rmse": rmse(predictor.biases.mean, truth)}
            log.scores(rating_scores(guesses, seen[scored], truth), "mean rating", baseline)
    return Predicted(values, seen)


def write_predictions(path: Path, asked: Asked, predicted: Predicted, encoders: Encoders) -> None:
    header = [_header(encoders, "user"), _header(encoders, "item"), "prediction", "note", *asked.carried]
    with predictions.writer(path, header) as write:
        for rows in in_batches(np.arange(len(predicted.values)), 1, "writing"):
            lines = asked.lines.take(rows)
            whole = lines.have_ids()
            values = np.where(whole, _as_text(predicted.values[rows]), "")
            notes = np.where(whole, "unseen user or item: fallback", "empty id")
            notes[predicted.seen[rows]] = ""
            carried = [cells[rows[0] : rows[-1] + 1] for cells in asked.carried.values()]
            write(zip(asked.user_ids[lines.users], asked.item_ids[lines.items], values, notes, *carried, strict=True))


def write_recommendations(
    path: Path,
    predictor: Predictor,
    encoders: Encoders,
    audience: Audience,
    *,
    count: int,
    choice_weight: float,
    min_ratings: int,
) -> None:
    items = encoders["items"]

    def rows_for(users: np.ndarray) -> Iterator[tuple[str, int, str, str]]:
        profiles = audience.profiles.take(users)
        outputs = predictor.all_items(audience.numbers[users], profiles)
        scores = outputs + choice_weight * predictor.choices(profiles)
        best = predictor.best_items(scores, [profiles, audience.left_out.take(users)], count, min_ratings)
        values = outputs.gather(1, best.clamp(min=0))
        values = values.exp() if predictor.model.implicit else predictor.clip(values)
        for user, own_items, own_values in zip(users, best.tolist(), _as_text(values.numpy()), strict=True):
            for place, item in enumerate(own_items):
                if item >= 0:
                    yield audience.ids[user], place + 1, items[item], own_values[place]

    header = [_header(encoders, "user"), "rank", _header(encoders, "item"), "prediction"]
    with predictions.writer(path, header) as write:
        for users in in_batches(audience.asked, len(items), "recommending"):
            write(rows_for(users))


def read_audience(path: str | None, reader: Reader, encoders: Encoders) -> Audience:
    """Every known user, or those in the file, who may bring ratings. An item without a rating is only left out."""
    known = stored_ratings(encoders, "known")
    validated = stored_ratings(encoders, "validated")
    known_users, known_items = known.shape
    if not path:
        everyone = np.arange(known_users)
        return Audience(encoders["users"], everyone, everyone, known, validated)

    users = Vocabulary(encoders["users"])
    lines = _read_users(path, reader, encoders, users)
    named = lines.users[lines.users >= 0]
    _, firsts = np.unique(named, return_index=True)
    asked = named[np.sort(firsts)]
    new = (asked >= known_users).sum()
    skipped = ((lines.users < 0) | (lines.items >= known_items)).sum()
    log.info(f"{len(asked):,} users, {new:,} of them new; skipped {skipped:,} rows with an unknown item or no user")

    lines = lines.take(lines.have_ids() & (lines.items < known_items))
    values = np.full(len(lines.users), np.nan, np.float32) if lines.ratings is None else lines.ratings
    if encoders["schema"]["implicit"]:
        given = confidences(lines.ratings, encoders["schema"].get("count_scale"), len(values))
        values = np.where(values <= 0, np.nan, np.nan_to_num(given, nan=1)).astype(np.float32)
    has_value = ~np.isnan(values)
    log.info(f"they bring {has_value.sum():,} ratings, and {(~has_value).sum():,} items that are only to be left out")
    brought = lines.take(has_value)
    numbers = np.arange(len(users))
    numbers[known_users:] = -1
    numbers[brought.users] = -1
    profiles = _joined(known, brought, values[has_value], len(users))
    return Audience(users.ids(), asked, numbers, profiles, _joined(validated, lines, values, len(users)))


def _read_users(path: str, reader: Reader, encoders: Encoders, users: Vocabulary) -> Lines:
    schema = encoders["schema"]
    table = reader.open(path, schema)
    guessed_spaces = table.delimiter == " " and not reader.options.delimiter
    if guessed_spaces and any(" " in user for user in encoders["users"]):  # then it is a list of names
        by_tabs = replace(reader, options=replace(reader.options, delimiter="\t"))
        table = by_tabs.open(path, schema)
    return reader.read(table, schema, users, Vocabulary(encoders["items"]), needs_items=False)


def _joined(old: Ratings, new: Lines, values: np.ndarray, height: int) -> Ratings:
    return Ratings.build(
        rows=np.concatenate([old.rows(), new.users]),
        columns=np.concatenate([old.columns, new.items]),
        values=np.concatenate([old.values, values]),
        shape=(height, old.shape[1]),
    )


def _header(encoders: Encoders, role: str) -> str:
    schema = encoders["schema"]
    return schema["names"][schema[role]] or role


def _as_text(values: np.ndarray) -> np.ndarray:
    """With no more digits than float32 has."""
    return values.astype(np.float32).astype(str)
