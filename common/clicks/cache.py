"""The encoded parts of a click log, kept in the run's folder so that a resume need not read the log again."""

import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common import checkpoint, files, folder, log, migration, ranks, stop
from common.clicks.encoder import Encoder, field_names, prior_logit, row_ids, widened
from common.clicks.rows import Arrays, Batch, Order, Rows, Store
from common.errors import InputError
from common.kernels.indices import look_up
from common.run import Run
from common.tables.checks import warn_of_overlap
from common.tables.text import stamps

PART_TITLES = {"train": "training", "valid": "validation", "test": "test"}
SAMPLE_ROWS = 20_000  # for noticing copies of training rows


@dataclass
class Data:
    encoder: Encoder
    fingerprints: dict[str, str]
    train: Rows
    valid: Rows | None = None
    test: Rows | None = None
    latest: Rows | None = None  # under --split last, the held-out rows and some of the others, to fine-tune on
    drifts: bool = False  # whether the held-out rows' click rate is unlike the others'
    partner_loss: Any = 0  # under --stack, its validation log loss

    @property
    def can_choose(self) -> bool:
        """Whether validation should choose the best weights. After a drift, rows to fine-tune on are no fair judge."""
        return not (self.drifts and self.latest)

    def prior_logit(self) -> float:
        return prior_logit(self.encoder)

    def order(self, batch_size: int, seed: int, shuffle: bool, smallest: int = 1) -> Order:
        """Of the training rows."""
        return Order(len(self.train), batch_size, seed, shuffle, smallest)

    def latest_batches(self, passes: int, size: int, seed: int, device: torch.device) -> Iterator[tuple[float, Batch]]:
        """For fine-tuning. Each comes with the share of the steps that is left."""
        assert self.latest
        if self.drifts:  # there is much to learn
            passes *= 3
        order = Order(len(self.latest), size, seed, shuffle=True, smallest=2)
        log.info(f"fine-tuning: {passes} passes over {len(self.latest):,} rows, the held-out ones among them")
        steps = passes * order.per_pass
        for step in log.counted(range(steps), "fine-tuning", "steps"):
            yield 1 - step / steps, self.latest.batch(order(step), device)

    def copy_weights(
        self,
        model: torch.nn.Module,
        start: Mapping[str, Any],
        tables: Sequence[str],
        leave: tuple[str, ...] = (),
    ) -> None:
        """Start from another run's checkpoint, except for the weights whose names start as in `leave`.

        The rows of the named `tables` are matched by field and value.
        """
        encoder = self.encoder
        before = start.get("encoders", encoder)
        ids = {}
        if encoder["schema"] and before["schema"]:
            if field_names(before) != field_names(encoder):
                raise InputError("the starting weights are for other columns. Give their column flags")
            outcomes = before["schema"].get("outcomes")
            if outcomes and outcomes[::-1] == encoder["schema"].get("outcomes"):
                raise InputError(f"the starting weights predict the other label. Set --positive_label {outcomes[1]!r}")
            ids = dict.fromkeys(tables, (row_ids(encoder), row_ids(before)))
        checkpoint.copy_weights(model, start["model"], ids, leave)

    def origins(self, start: Mapping[str, Any], tables: Sequence[str]) -> dict[str, torch.Tensor]:
        """For `Penalty`, the named `tables` of a warm start, with 0 in the rows that have no earlier counts."""
        if not (start and "earlier_counts" in self.encoder):
            return {}
        is_old = self.encoder["earlier_counts"][:, None] > 0
        weights = {name: table for name, table in start["model"].items() if name in tables}
        return {name: is_old * widened(table, start["encoders"], self.encoder) for name, table in weights.items()}


def cached(run: Run, sources: Iterable[str], settings: object, build: Callable[[dict[str, Store]], Encoder]) -> Data:
    """The data, from the cache if that was made from these very files and settings.

    Otherwise `build` fills the stores train, valid, test and latest. It may use raw as scratch space.
    """
    key = folder.fingerprint(repr((stamps(sources), settings, migration.FORMAT_VERSION)).encode())
    cache = run.workspace() / "cache"
    index = cache / "index.pt"
    is_stale = run.restarts and not ranks.rank()  # the code that built it may have been edited
    with suppress(InputError, OSError, ValueError):
        saved = checkpoint.load(index, "clicks")
        if saved["key"] == key and not is_stale:
            data = _open(cache, saved)
            log.info(f"reusing the encoded rows in {cache}")
            return data

    stores = {part: Store(cache / part) for part in (*PART_TITLES, "latest", "raw")}
    with files.writing(cache):
        index.unlink(missing_ok=True)
        (cache / "hints.pt").unlink(missing_ok=True)
        for store in stores.values():
            shutil.rmtree(store.path, ignore_errors=True)
    encoder = build(stores)
    shutil.rmtree(stores.pop("raw").path, ignore_errors=True)
    filled = {part: store for part, store in stores.items() if store.layout and len(store.open())}
    saved = {
        "trainer": "clicks",
        "format_version": migration.FORMAT_VERSION,
        "key": key,
        "encoder": encoder,
        "layouts": {part: store.layout for part, store in filled.items()},
        "fingerprints": {part: _seal(store) for part, store in filled.items()},
    }
    checkpoint.save(index, saved)  # last, so that a cache is either whole or is built again
    return _open(cache, saved)


def _seal(store: Store) -> str:
    """Sync the files, and return their fingerprint."""
    checksums = []
    for name in store.layout:
        checksum = 0
        with files.writing(store.path), (store.path / name).open("rb") as file:
            os.fsync(file.fileno())
            while block := file.read(1 << 22):
                stop.check()
                checksum = zlib.crc32(block, checksum)
        checksums.append(checksum)
    return folder.fingerprint(np.array(checksums))


def _open(cache: Path, saved: Mapping[str, Any]) -> Data:
    parts = {part: Store(cache / part, layout).open() for part, layout in saved["layouts"].items()}
    log.info(f"rows: {log.fields({part: len(rows) for part, rows in parts.items() if part in PART_TITLES})}")
    if "valid" in parts and np.ptp(parts["valid"].arrays["label"]) == 0:
        log.warn("the validation rows have only one class, so they cannot choose a model well; see --split")
    fingerprints = {PART_TITLES[part]: mark for part, mark in saved["fingerprints"].items() if part in PART_TITLES}
    return Data(
        saved["encoder"], fingerprints, parts["train"], parts.get("valid"), parts.get("test"), parts.get("latest")
    )


def row_hashes(batch: Arrays) -> np.ndarray:
    """One number for each row, from its label and its inputs."""
    words = np.column_stack([batch["label"].view(np.int32), batch["ids"], batch["dense"].view(np.int32)])
    factors = np.random.default_rng(0).integers(1 << 62, size=words.shape[1:]) | 1
    hashes = words @ factors
    for name in batch:
        if name.startswith("keys"):
            np.add.at(hashes, batch[name.replace("keys", "rows")], (batch[name] + 1) ** 3 * factors[0])
    return hashes


def _sample(store: Store) -> np.ndarray:
    rows = store.open()
    return row_hashes(rows.take(np.arange(0, len(rows), len(rows) // SAMPLE_ROWS + 1)))


def check_overlap(part: str, other: Store, train: Store) -> None:
    """Warn if the part's rows are in the training data clearly more often than training rows repeat each other."""
    theirs = _sample(other)
    ours = _sample(train)
    wanted, places = np.unique(np.concatenate([theirs, ours]), return_inverse=True)
    counts = np.zeros(len(wanted), np.int64)
    for _, block in train.blocks():
        matches, is_match = look_up(wanted, row_hashes(block))
        counts += np.bincount(matches[is_match], minlength=len(wanted))
    shared = int(np.count_nonzero(counts[places[: len(theirs)]]))
    by_chance = np.mean(counts[places[len(theirs) :]] > 1)
    deviation = np.sqrt(by_chance * (1 - by_chance) * (1 / len(theirs) + 2 / len(ours)))
    if shared / len(theirs) > by_chance + 3 * deviation + 0.01:
        is_whole = len(theirs) == len(other.open())
        warn_of_overlap(part, shared, len(theirs), "rows" if is_whole else "rows in a sample")
