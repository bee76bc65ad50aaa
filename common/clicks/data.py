"""Loading a click log: parse it, hold out rows for validation, fit the encoder, and encode every part."""

import math
import zlib
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common import files, log
from common.clicks import columns
from common.clicks.cache import PART_TITLES, Data, cached, check_overlap, row_hashes
from common.clicks.columns import ColumnFlags, Schema
from common.clicks.encoder import Encoder, count_unknown, encode, fit, parse, report_unknown, transform, widened
from common.clicks.rows import Arrays, Rows, Store, select
from common.errors import InputError
from common.run import Run
from common.tables.cells import Chunk, Vocabulary, is_day_first
from common.tables.checks import as_seen, is_seen, only_new
from common.tables.options import ReadOptions, Sources, pick
from common.tables.values import plain

TIME_SAMPLE_ROWS = 1_000_000
REPLAYED_ROWS = 300_000  # of the training rows, in fine-tuning; but at least one in MAX_REPLAY_GAP
MAX_REPLAY_GAP = 10
DRIFT_RATIO = 1.25
LEAST_DISTINCT_SHARE = 0.9  # of a log whose rows can be told apart by their own cells
SPAN_OF_REPEATS = 16
FEW_NEW_ROWS = 100

DEMO_FIELDS = ["site", "app", "device", "country", "browser", "banner", "advertiser", "weekday"]
DEMO_PAIRS = [("site", "banner"), ("device", "advertiser"), ("country", "weekday")]
DEMO_VALUES = 12  # of each field
DEMO_ROWS = 25_000
DEMO_TRAINING_ROWS = 20_000


def load(args: Namespace, run: Run, given: Schema | None = None) -> Data:
    """The log that the flags name, or else the demo's. Call it after `run.starting_weights`.

    A `given` schema is upstream's: no column is guessed then, and numbers are only standardised.
    """
    sources = pick(Sources, args)
    if not sources.train_data:
        demo_train, demo_test = write_demo(run.workspace())
        sources = replace(sources, train_data=demo_train, test_data=demo_test)
    reading = pick(ReadOptions, args)
    typed = pick(ColumnFlags, args)
    stored = _stored_schema(run, typed)
    paths = {"train": sources.train_data, "valid": sources.valid_data, "test": sources.test_data}
    with_times = sources.holds_out and sources.split == "last"
    fine_tunes = with_times and args.catch_up > 0
    encoding = {"min_count": args.min_count, "buckets": args.buckets, "peaks_apart": args.peaks_apart}

    def build(stores: dict[str, Store]) -> Encoder:
        schema = given or columns.choose_again(sources.train_data, reading, typed, stored)
        earlier = _encoder_to_extend(run, schema)
        vocabularies = columns.vocabularies(schema, earlier["values"] if earlier else ())
        day_first = reading.day_first
        if with_times and day_first is None and schema["time"] is not None:
            day_first = is_day_first(columns.read(sources.train_data, reading, schema), schema["time"])
        parse_chunk = partial(
            parse, schema=schema, vocabularies=vocabularies, with_times=with_times, day_first=day_first
        )
        raw = stores["raw"]
        for block in _labelled(sources.train_data, reading, schema, parse_chunk, is_training=True):
            raw.append(block)

        keys, span = _keys(raw, vocabularies, run.earlier_encoders.get("span"))
        seen_rows = run.state.get("seen_rows")
        is_old = is_seen(keys, seen_rows if earlier else None)
        has_partner = "partner" in run.memory  # without one, the new partner must learn the old rows too
        is_used = _rows_to_use(is_old & has_partner)
        is_repeated = is_old & is_used
        is_held = only_new(held_out(raw.open(), sources, is_used), keys, seen_rows)
        is_training = is_used & ~is_held
        is_kept_back = np.full(is_held.sum(), not fine_tunes)
        if run.resuming and len(run.earlier_encoders.get("is_kept_back", ())) == len(is_kept_back):
            is_kept_back = run.earlier_encoders["is_kept_back"].numpy()
        is_learnt = is_used.copy()
        is_learnt[is_held] = ~is_kept_back
        fitted = fit(
            ((block, is_training[numbers], is_learnt[numbers]) for numbers, block in raw.blocks()),
            len(raw.open()),
            schema,
            vocabularies,
            logarithm=not given,
            earlier=earlier,
            **encoding,
        )
        encoder = fitted.encoder
        if not all(encoder["clicks"]):
            problem = "the training rows have only one class. Check --label_column and --split"
            raise InputError(f"{sources.train_data}: {problem}")
        vocabularies.clear()  # they hold every rare value too

        replay_every = min(is_used.sum() // REPLAYED_ROWS + 1, MAX_REPLAY_GAP)
        counts = np.zeros(sum(encoder["sizes"]), np.int64)
        repeats = np.zeros_like(counts)
        marks_new = has_partner and is_repeated.any()
        for numbers, block in raw.blocks():
            held = is_held[numbers]
            block = transform(block, fitted)
            np.add.at(counts, block["ids"][is_training[numbers]].ravel(), 1)
            np.add.at(repeats, block["ids"][is_repeated[numbers]].ravel(), 1)
            if marks_new:
                block["is_new"] = ~is_old[numbers]
            stores["train"].append(select(block, is_training[numbers]))
            stores["valid"].append(select(block, held))
            if fine_tunes:
                is_replayed = held | (numbers % replay_every == 0)
                stores["latest"].append(select(block, is_replayed & is_learnt[numbers]))
        for part in ("valid", "test"):
            if paths[part]:
                for block in _labelled(paths[part], reading, schema, encode(encoder)):
                    stores[part].append(block)
                unknown = sum(count_unknown(block, encoder) for _, block in stores[part].blocks())
                report_unknown(paths[part], unknown, len(stores[part].open()), encoder)
                check_overlap(PART_TITLES[part], stores[part], stores["train"])
        if earlier:
            so_far = widened(earlier["counts"] + earlier.get("earlier_counts", 0), earlier, encoder)
            encoder["earlier_counts"] = (so_far - torch.from_numpy(repeats)).relu()
        return encoder | {
            "counts": torch.from_numpy(counts),
            "seen_rows": as_seen(keys[is_learnt], seen_rows),
            "span": span,
            "is_kept_back": torch.from_numpy(is_kept_back),
        }

    every_path = np.hstack([named for named in paths.values() if named])  # each is a path, or a list of them
    settings = sources, reading, typed, encoding, fine_tunes, args.init_from, given
    data = cached(run, every_path, settings, build)
    if data.valid and with_times:
        data.drifts = _drifts(data.train, data.valid)
    return data


def _drifts(earlier: Rows, latest: Rows) -> bool:
    """Whether the click rate changes by much, and by more than chance. That gets a warning."""
    before, now = (float(rows.arrays["label"].mean(dtype=np.float64)) for rows in (earlier, latest))
    deviation = math.sqrt(before * (1 - before) * (1 / len(earlier) + 1 / len(latest)))
    lower, higher = sorted([now * (1 - before), before * (1 - now)])  # whose ratio is that of the odds
    if higher <= DRIFT_RATIO * lower or abs(now - before) <= 4 * deviation:
        return False
    drift = f"the click rate drifts, from {before:.1%} in the earlier rows to {now:.1%} in the latest"
    log.warn(f"{drift}. Validation on those is for predicting later rows; for a mix of all, set --split random")
    return True


def _stored_schema(run: Run, typed: ColumnFlags) -> Schema | None:
    """That of a resumed run, or of the starting weights, unless a column flag has changed."""
    same_flags = all(run.earlier_settings.get(name) == value for name, value in asdict(typed).items())
    return run.earlier_encoders.get("schema") if same_flags else None


def _encoder_to_extend(run: Run, schema: Schema) -> Encoder | None:
    """A warm start's, if the columns have the same roles."""
    earlier: Any = run.memory.get("encoders", {})
    before = earlier.get("schema")
    is_alike = before and all(before[key] == schema[key] for key in ("names", "numeric", "categorical"))
    return earlier if is_alike else None


def _rows_to_use(is_old: np.ndarray) -> np.ndarray:
    """A mask of the new rows, so that a night's cost follows those. If there are few, it is of all rows."""
    is_new = ~is_old
    if is_new.sum() < FEW_NEW_ROWS:
        return np.ones_like(is_new)
    if is_old.any():
        log.info(f"leaving out {is_old.sum():,} rows that the starting model has learnt")
    return is_new


def _keys(raw: Store, vocabularies: list[Vocabulary], span: int | None) -> tuple[np.ndarray, int]:
    """A hash of each row that is the same in tomorrow's log, and the `span` of rows that went into it.

    Where equal rows are common, a new one must not pass for an old one. So it is known by the rows before it too.
    """
    of_codes = [np.array([zlib.crc32(plain(name).encode()) for name in [*own.ids, ""]]) for own in vocabularies]
    parts = []
    for _, block in raw.blocks():
        ids = block["codes"].astype(np.int64)
        for column, hashes in zip(ids.T, of_codes, strict=True):
            column[:] = hashes[column]
        parts.append(row_hashes(block | {"ids": ids, "dense": np.ascontiguousarray(block["numbers"])}))
    hashes = np.concatenate(parts)
    if not span:
        distinct = np.count_nonzero(np.diff(np.sort(hashes))) + 1
        span = 1 if distinct >= LEAST_DISTINCT_SHARE * len(hashes) else SPAN_OF_REPEATS
    factors = np.random.default_rng(0).integers(1 << 62, size=span) | 1
    return np.convolve(hashes, factors)[: len(hashes)] >> 32, span


def _labelled(
    path: Any,
    reading: ReadOptions,
    schema: Schema,
    convert: Callable[[Chunk], Arrays],
    is_training: bool = False,
) -> Iterator[Arrays]:
    """The rows that have a label, in the form that a Store takes."""
    kept = skipped = 0
    for chunk in columns.read(path, reading, schema, is_training):
        if schema["label"] not in chunk.places:
            raise InputError(f"{chunk.path} has no label column; --predict takes files without one")
        block = convert(chunk)
        keep = ~np.isnan(block["label"])
        kept += keep.sum()
        skipped += (~keep).sum()
        yield block if keep.all() and not schema["segments"] else select(block, keep)
    if not kept:
        raise InputError(f"{path}: no row has a label")
    if skipped:
        log.warn(f"{path}: skipped {skipped:,} rows without a label")


def held_out(rows: Rows, sources: Sources, is_used: Any = ...) -> np.ndarray:
    """A mask of the rows that are for validation, among those that are used."""
    count = len(rows.arrays["label"][is_used])
    wanted = min(round(sources.valid_fraction * count), count - 1)
    is_held = np.zeros(len(rows), bool)
    if not (sources.holds_out and wanted):
        return is_held
    held = np.zeros(count, bool)
    if sources.split == "random":
        held[1:] = np.random.default_rng(sources.split_seed).random(count)[1:] < sources.valid_fraction
    elif "time" not in rows.arrays:
        held[-wanted:] = True
    else:
        times = rows.arrays["time"][is_used]
        sample = np.arange(0, count, count // TIME_SAMPLE_ROWS + 1)
        by_time = sample[np.argsort(times[sample], kind="stable")]
        first_row = by_time[-max(1, wanted * len(sample) // count)]
        held = times > times[first_row]
        held[first_row:] |= times[first_row:] == times[first_row]
    is_held[is_used] = held
    return is_held


def write_demo(folder: Path) -> tuple[str, str]:
    """Write a training and a test file with a planted signal, and return their paths.

    Each column has an effect of its own, and of the 45 pairs of columns only DEMO_PAIRS act together.
    """
    train = folder / "demo_train.csv"
    test = folder / "demo_test.csv"
    if not (train.exists() and test.exists()):
        header = ",".join(["id", "click", "price", "visits", *DEMO_FIELDS]) + "\n"
        lines = _demo_lines()
        files.write_text(train, header + "".join(lines[:DEMO_TRAINING_ROWS]))
        files.write_text(test, header + "".join(lines[DEMO_TRAINING_ROWS:]))
    return str(train), str(test)


def _demo_lines() -> list[str]:
    random = np.random.default_rng(0)
    values = {name: random.integers(0, DEMO_VALUES, DEMO_ROWS) for name in DEMO_FIELDS}
    price = random.lognormal(1, 1, DEMO_ROWS).round(2)
    visits = random.geometric(0.2, DEMO_ROWS)
    logits = -1.2 - 0.6 * np.log(price + 0.1) + 0.5 * np.log(visits)
    logits += sum(random.normal(0, 0.3, DEMO_VALUES)[column] for column in values.values())
    signs = [-1, 1] * (DEMO_VALUES // 2)
    for first, second in DEMO_PAIRS:
        logits += random.permutation(signs)[values[first]] * random.permutation(signs)[values[second]]
    clicks = (random.logistic(size=DEMO_ROWS) < logits).astype(int)
    columns = [range(DEMO_ROWS), clicks, price, visits]
    for name, column in values.items():
        columns.append([f"{name}{value}" for value in column])
    return [",".join(map(str, row)) + "\n" for row in zip(*columns, strict=True)]
