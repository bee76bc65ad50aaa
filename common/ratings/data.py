"""Training, validation and test ratings, from files or generated for the demo."""

import hashlib
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from common import folder, log
from common.ratings.matrix import Ratings
from common.ratings.reading import Lines, Reader, Schema, confidences, look_like_counts, usable
from common.run import Run
from common.tables.cells import Vocabulary
from common.tables.checks import as_seen, check_ids, only_new, warn_of_markers, warn_of_overlap, warn_of_unknown
from common.tables.options import ReadOptions, pick

DEMO_USERS = 500
DEMO_ITEMS = 300


class Encoders(TypedDict):
    """All that prediction needs besides the weights. The known ratings are the network's input, so they belong."""

    users: list[str]
    items: list[str]
    schema: Schema
    is_trained: Tensor  # for each entry of an input vector, whether training sees it
    seen_rows: Tensor  # a hash of each pair that the network learns from
    known: list[Tensor]  # these two are the arrays of Ratings
    validated: list[Tensor]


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
    seen_rows: Tensor | None = None  # the keys of the pairs that the starting weights have learnt from
    new_share: float = 1.0  # of the known pairs, those that a warm start does not bring along

    @property
    def implicit(self) -> bool:
        """Whether the rows are interactions, without ratings."""
        return self.schema["implicit"]

    def validated(self) -> Ratings:
        """The validation ratings between known users and known items."""
        height, width = self.known.shape
        valid = self.valid or self.known.where(np.zeros_like(self.known.values, bool))
        return replace(valid.where(valid.columns < width).take(np.arange(height)), shape=self.known.shape)

    def keys(self, pairs: Ratings, seed: int = 0) -> np.ndarray:
        """A hash of each pair's two ids, so its side of a split stays the same when the file is reordered or grows."""
        user_hashes = _hashes(self.users, 2 * seed)
        item_hashes = _hashes(self.items, 2 * seed + 1) | np.uint64(1)  # odd, so that a product loses no bits
        keys = np.empty(len(pairs.values), np.uint64)
        for first, piece in pairs.pieces():
            mixed = user_hashes[first + piece.rows()] * item_hashes[piece.columns]
            mixed ^= mixed >> np.uint64(32)
            keys[pairs.starts[first] :][: len(mixed)] = mixed * np.uint64(0x9E3779B97F4A7C15)
        return keys

    def fingerprints(self) -> dict[str, str]:
        marks = {"training": folder.fingerprint(*self.known.arrays(), self.users, self.items)}
        for name, part in (("validation", self.valid), ("test", self.test)):
            if part:
                marks[name] = folder.fingerprint(*part.arrays())
        return marks

    def encoders(self, major: str) -> Encoders:
        counts = self.train.column_sums() if major == "user" else self.train.counts()
        return {
            "users": self.users,
            "items": self.items,
            "schema": self.schema,
            "is_trained": torch.tensor(counts > 0),
            "seen_rows": as_seen(self.keys(self.train), self.seen_rows),
            "known": list(map(torch.from_numpy, self.known.arrays())),
            "validated": list(map(torch.from_numpy, self.validated().arrays())),
        }


def load(args: Namespace, run: Run | None = None) -> Data:
    """The data that the flags name, or without any, the demo's. Call it after `run.starting_weights`."""
    reader = Reader(args, pick(ReadOptions, args))
    holds_out = args.valid_fraction and not args.valid_data
    by_time = holds_out and args.split != "random"
    source = args.train_data or "demo"
    if args.train_data:
        users = Vocabulary()
        items = Vocabulary()
        table = reader.open(source)
        schema = reader.choose_columns(table)
        lines = reader.read(table, schema, users, items, is_training=True, with_times=by_time)
        lines = usable(lines, source, implicit=schema["rating"] is None)
        has_counts = args.counts
        if has_counts is None and run and run.earlier_encoders:  # their weights were made for one reading
            has_counts = "count_scale" in run.earlier_encoders["schema"]
        if lines.ratings is not None and has_counts is None and not args.rating_column:  # a named column is believed
            has_counts = look_like_counts(schema["names"][schema["rating"]], lines.ratings)
        if has_counts and lines.ratings is not None:
            lines = usable(lines, source, implicit=True)
            schema["count_scale"] = float(np.log1p(np.asarray(lines.ratings)).mean(dtype=np.float64))
            log.info("the ratings are counts, so the rows are interactions, with counts as confidence (see --counts)")
        elif lines.ratings is not None:
            warn_of_markers(source, schema["names"][schema["rating"]] or "the rating", lines.ratings)
        check_ids(source, "user", len(users.ids), len(lines.users))
        check_ids(source, "item", len(items.ids), len(lines.users))
    else:
        users = Vocabulary(f"user{number}" for number in range(DEMO_USERS))
        items = Vocabulary(f"item{number}" for number in range(DEMO_ITEMS))
        schema = {"names": ["user", "item", "rating"], "user": 0, "item": 1, "rating": 2, "time": None}
        lines, demo_test = _demo_lines()
    implicit = lines.ratings is None or bool((lines.ratings == 1).all())
    if implicit and lines.ratings is not None:
        log.info("every rating is 1, so the rows count as interactions")
    implicit = schema["implicit"] = implicit or "count_scale" in schema

    earlier = _earlier_lines(run.memory.get("encoders") if run else None, implicit, users, items)
    shape = len(users.ids), len(items.ids)
    held = _held_last(lines, shape, args.valid_fraction) if holds_out and args.split == "last" else None
    known = _to_ratings(lines, shape, source, schema)
    times = None
    if args.split == "latest" and lines.times is not None:
        times = Ratings.build(lines.users, lines.items, lines.times, shape).values
    del lines  # before the split needs its memory
    if earlier:
        pairs = np.append(earlier.users, known.rows()), np.append(earlier.items, known.columns)

        def joined(old: Any, own: np.ndarray) -> Ratings:
            return Ratings.build(*pairs, np.append(np.full(len(earlier.users), old, own.dtype), own), shape)

        held = None if held is None else joined(False, held).values
        times = None if times is None else joined(np.nan, times).values
        known = joined(earlier.ratings, known.values)
    data = Data(users.ids.copy(), items.ids.copy(), schema, known=known, train=known)  # other files add new ids
    if earlier:
        data.new_share = 1 - len(earlier.users) / len(known.values)
    if run and run.earlier_encoders:  # so that an id keeps its weights and its hash when 3 has become 3.0
        data.seen_rows = run.state.get("seen_rows")
        for side, ids in (("users", data.users), ("items", data.items)):
            ids[:] = map(Vocabulary(run.earlier_encoders[side], grow=False).spelling, ids)
    if times is not None:
        held = _held_latest(known, times, data.keys(known, args.split_seed), args.valid_fraction)
    elif holds_out and held is None:
        held = data.keys(known, args.split_seed) < args.valid_fraction * 2.0**64
    if held is not None and data.seen_rows is not None:
        held = only_new(held, data.keys(known), data.seen_rows)
    if held is not None and held.any() and not held.all():
        data.train = known.where(~held)
        data.valid = known.where(held)

    def read_part(name: str, path: str) -> Ratings:
        lines = reader.read(reader.open(path, schema), schema, users, items)
        unknown = {"user": np.sum(lines.users >= shape[0]), "item": np.sum(lines.items >= shape[1])}
        warn_of_unknown(path, unknown, len(lines.users))
        part = _to_ratings(usable(lines, path, implicit), (len(users.ids), len(items.ids)), path, schema)
        warn_of_overlap(name, _shared_pairs(part, known), len(part.values), "pairs of user and item")
        return part

    if args.valid_data:
        data.valid = read_part("validation", args.valid_data)
    if args.test_data:
        data.test = read_part("test", args.test_data)
    if not args.train_data:
        data.test = _to_ratings(demo_test, shape, source, schema)
    parts = {"train": data.train, "valid": data.valid, "test": data.test}
    sizes = {name: len(part.values) for name, part in parts.items() if part}
    kind = "interactions" if implicit else "ratings"
    log.info(f"{len(data.users):,} users, {len(data.items):,} items; {kind}: {log.fields(sizes)}")
    return data


def _earlier_lines(encoders: Encoders | None, implicit: bool, users: Vocabulary, items: Vocabulary) -> Lines | None:
    """All that a warm start knows, if that is of the same kind. The vocabularies gain its ids."""
    if not encoders or encoders["schema"]["implicit"] != implicit:
        return None
    starts, columns, values = (array.numpy() for array in encoders["known"])
    rows = users.numbers(encoders["users"]).repeat(np.diff(starts))
    return Lines(rows, items.numbers(encoders["items"])[columns], values)


def _to_ratings(lines: Lines, shape: tuple[int, int], source: object, schema: Schema) -> Ratings:
    values = confidences(lines, schema) if schema["implicit"] else np.asarray(lines.ratings)
    ratings = Ratings.build(lines.users, lines.items, values, shape)
    repeats = len(values) - len(ratings.values)
    if repeats:
        log.info(f"{source}: {repeats:,} rows repeat a user and item; the last of each is kept")
    return ratings


def _shared_pairs(part: Ratings, known: Ratings) -> int:
    # A number for each pair. They rise, so a search finds each one's copies.
    wanted, keys = (own.rows().astype(np.int64) * part.shape[1] + own.columns for own in (part, known))
    copies = np.searchsorted(keys, wanted, "right") - np.searchsorted(keys, wanted)
    return copies.sum()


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


def _held_latest(known: Ratings, times: np.ndarray, keys: np.ndarray, fraction: float) -> np.ndarray:
    """For each pair, whether it is among its user's latest. The `keys` break ties, and round each user's share."""
    held = np.zeros(len(times), bool)
    for first, piece in known.pieces():
        entries = known.starts[first] + np.arange(len(piece.values))
        users = piece.rows()
        latest_first = entries[np.lexsort((keys[entries], -times[entries], users))]  # NaN sorts last
        is_dated = ~np.isnan(times[entries])
        shares = fraction * np.bincount(users, is_dated)[users]
        ranks = np.arange(len(users)) - piece.starts[users]
        draws = keys[entries][piece.starts[users]] % 1000 / 1000
        held[latest_first] = ranks + 1 <= shares + draws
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
