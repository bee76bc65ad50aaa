"""Training, validation and test ratings, from files or generated for the demo."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common import folder, log
from common.ratings.matrix import Ratings
from common.ratings.reading import USUAL_NAMES, Lines, Reader, Schema, confidences, look_like_counts, usable
from common.tables import predictions
from common.tables.cells import Vocabulary
from common.tables.checks import check_ids, warn_of_overlap
from common.tables.columns import name_key
from common.tables.options import Sources

DEMO_USERS = 500
DEMO_ITEMS = 300


@dataclass
class Data:
    """Rows are users and columns items. Validation and test data number their new ids after the known ones."""

    users: list[str]
    items: list[str]
    schema: Schema
    known: Ratings  # all of --train_data
    train: Ratings  # less what is held out
    valid: Ratings | None = None
    test: Ratings | None = None
    is_demo: bool = False

    @property
    def implicit(self) -> bool:
        """Whether the rows are interactions, without ratings."""
        return self.schema["implicit"]

    def column_ids(self, major: str) -> list[str]:
        """What the entries of an input vector stand for."""
        return self.items if major == "user" else self.users

    def validated(self) -> Ratings:
        """The validation ratings between known users and known items."""
        height, width = self.known.shape
        if self.valid is None:
            return Ratings.empty(self.known.shape)
        part = self.valid.where(self.valid.columns < width).take(np.arange(height))
        return Ratings(part.starts, part.columns, part.values, self.known.shape)

    def fingerprints(self) -> dict[str, str]:
        marks = {"training": folder.fingerprint(*_arrays(self.known), self.users, self.items)}
        for name, part in (("validation", self.valid), ("test", self.test)):
            if part:
                marks[name] = folder.fingerprint(*_arrays(part))
        return marks

    def encoders(self, learned: np.ndarray) -> dict[str, Any]:
        """All that prediction needs besides the weights. The known ratings are the network's input, so they belong."""
        return {
            "users": self.users,
            "items": self.items,
            "schema": self.schema,
            "learned": torch.tensor(learned),
            "known": list(map(torch.from_numpy, _arrays(self.known))),
            "validated": list(map(torch.from_numpy, _arrays(self.validated()))),
        }

    def write_test(self, path: Path) -> None:
        """The demo's test ratings, as a table to try --predict on."""
        test = self.test or Ratings.empty(self.known.shape)
        entries = zip(test.rows(), test.columns, test.values, strict=True)
        with predictions.writer(path, self.schema["names"]) as write:
            write((self.users[user], self.items[item], rating) for user, item, rating in entries)


def _arrays(ratings: Ratings) -> list[np.ndarray]:
    return [ratings.starts, ratings.columns, ratings.values]


def stored_ratings(encoders: Mapping[str, Any], name: str) -> Ratings:
    """The "known" or "validated" ratings of `Data.encoders`."""
    starts, columns, values = (tensor.numpy() for tensor in encoders[name])
    shape = len(encoders["users"]), len(encoders["items"])
    return Ratings(starts, columns, values, shape)


def load_ratings(sources: Sources, reader: Reader) -> Data:
    """Without training data, the demo's."""
    splits_last = sources.holds_out and sources.split == "last"
    source = sources.train_data or "demo"
    if sources.train_data:
        users = Vocabulary()
        items = Vocabulary()
        table = reader.open(source)
        schema = reader.choose_columns(table)
        lines = reader.read(table, schema, users, items, is_training=True, with_times=splits_last)
        lines = usable(lines, source, implicit=schema["rating"] is None)
        if _has_counts(reader, schema, lines):
            lines = usable(lines, source, implicit=True)
            schema["count_scale"] = float(np.log1p(np.asarray(lines.ratings)).mean(dtype=np.float64))
            log.info("the ratings are counts, so the rows are interactions, with counts as confidence (see --counts)")
        check_ids(source, "user", len(users), len(lines.users))
        check_ids(source, "item", len(items), len(lines.users))
    else:
        users = Vocabulary(f"user{number}" for number in range(DEMO_USERS))
        items = Vocabulary(f"item{number}" for number in range(DEMO_ITEMS))
        schema = {"names": ["user", "item", "rating"], "user": 0, "item": 1, "rating": 2, "time": None}
        lines, demo_test = _demo_lines()
    implicit = lines.ratings is None or bool((lines.ratings == 1).all())
    if implicit and lines.ratings is not None:
        log.info("every rating is 1, so the rows count as interactions")
    implicit = schema["implicit"] = implicit or "count_scale" in schema

    shape = len(users), len(items)
    held = _held_last(lines, shape, sources.valid_fraction) if splits_last else None
    known = _to_ratings(lines, shape, source, schema)
    del lines  # before the split needs its memory
    data = Data(users.ids(), items.ids(), schema, known=known, train=known, is_demo=not sources.train_data)
    if sources.holds_out and not splits_last:
        held = _held_at_random(data, sources.valid_fraction, sources.split_seed)
    if held is not None and held.any() and not held.all():
        data.train = known.where(~held)
        data.valid = known.where(held)

    def read_part(name: str, path: str) -> Ratings:
        lines = reader.read(reader.open(path, schema), schema, users, items)
        part = _to_ratings(usable(lines, path, implicit), (len(users), len(items)), path, schema)
        warn_of_overlap(name, _shared_pairs(part, known), len(part.values), "pairs of user and item")
        return part

    if sources.valid_data:
        data.valid = read_part("validation", sources.valid_data)
    if sources.test_data:
        data.test = read_part("test", sources.test_data)
    if data.is_demo:
        data.test = _to_ratings(demo_test, shape, source, schema)
    parts = {"train": data.train, "valid": data.valid, "test": data.test}
    sizes = {name: len(part.values) for name, part in parts.items() if part}
    kind = "interactions" if implicit else "ratings"
    log.info(f"{len(data.users):,} users, {len(data.items):,} items; {kind}: {log.fields(sizes)}")
    return data


def _has_counts(reader: Reader, schema: Schema, lines: Lines) -> bool:
    """A column that a flag or its own name calls a rating is believed."""
    if lines.ratings is None or reader.counts is not None:
        return lines.ratings is not None and bool(reader.counts)
    name = schema["names"][schema["rating"]]
    is_named_rating = reader.typed.get("rating") or name_key(name) in USUAL_NAMES["rating"].split()
    return not is_named_rating and look_like_counts(name, lines.ratings)


def _to_ratings(lines: Lines, shape: tuple[int, int], source: object, schema: Schema) -> Ratings:
    values = lines.ratings
    if schema["implicit"] or values is None:
        values = confidences(values, schema.get("count_scale"), len(lines.users))
    ratings = Ratings.build(lines.users, lines.items, values, shape)
    repeats = len(values) - len(ratings.values)
    if repeats:
        log.info(f"{source}: {repeats:,} rows repeat a user and item; the last of each is kept")
    return ratings


def _shared_pairs(part: Ratings, known: Ratings) -> int:
    width = part.shape[1]
    pairs = part.rows().astype(np.int64) * width + part.columns
    shared = 0
    first_user = 0
    for piece in known.pieces():
        end = first_user + piece.shape[0]
        own = pairs[part.starts[first_user] : part.starts[end]]
        known_pairs = (first_user + piece.rows().astype(np.int64)) * width + piece.columns
        shared += int(np.isin(own, known_pairs, assume_unique=True).sum())
        first_user = end
    return shared


def _held_at_random(data: Data, fraction: float, seed: int) -> np.ndarray:
    """A pair's fate depends on its two ids alone, so it stays the same when the file is reordered or grows."""
    user_hashes = _hashes(data.users, 2 * seed)
    item_hashes = _hashes(data.items, 2 * seed + 1) | np.uint64(1)  # odd, so that a product loses no bits
    held = []
    first_user = 0
    for piece in data.known.pieces():
        mixed = user_hashes[first_user + piece.rows()] * item_hashes[piece.columns]
        mixed ^= mixed >> np.uint64(32)
        mixed *= np.uint64(0x9E3779B97F4A7C15)
        held.append(mixed < fraction * 2.0**64)
        first_user += piece.shape[0]
    return np.concatenate(held)


def _hashes(ids: Sequence[str], seed: int) -> np.ndarray:
    digests = (hashlib.blake2b(f"{seed} {name}".encode(), digest_size=8).digest() for name in ids)
    return np.frombuffer(b"".join(digests), "<u8")


def _held_last(lines: Lines, shape: tuple[int, int], fraction: float) -> np.ndarray:
    """For each distinct pair, whether it is among the latest: by time, else by row."""
    every_row = np.arange(len(lines.users), dtype=np.int32)
    rows = Ratings.build(lines.users, lines.items, every_row, shape).values
    order = np.argsort(rows) if lines.times is None else np.lexsort((rows, lines.times[rows]))
    first_held = len(order) - round(fraction * len(order))
    held = np.zeros(len(order), bool)
    held[order[first_held:]] = True
    return held


def _demo_lines() -> tuple[Lines, Lines]:
    """Training and test ratings from four hidden tastes. People mostly rate what is popular or what they like."""
    random = np.random.default_rng(0)
    tastes = random.normal(size=(DEMO_USERS, 4)) @ random.normal(size=(4, DEMO_ITEMS))
    liking = tastes / 2 + random.normal(size=DEMO_ITEMS) / 3
    chance = random.logistic(size=liking.shape)
    popularity = random.normal(-1.7, 0.8, size=DEMO_ITEMS)
    users, items = np.nonzero(chance < liking / 2 + popularity)
    stars = 3 + liking[users, items] + random.normal(0, 0.4, len(users))
    lines = Lines(users, items, stars.round().clip(1, 5).astype(np.float32))
    is_test = random.random(len(users)) < 0.1
    return lines.take(~is_test), lines.take(is_test)
