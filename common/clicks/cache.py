"""The encoded parts of a click log, kept in the run's folder so that a resume need not read the log again."""

import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from common import checkpoint, files, folder, log, stop
from common.clicks.encoder import Encoder
from common.clicks.rows import Rows, Store
from common.errors import InputError

PART_TITLES = {"train": "training", "valid": "validation", "test": "test"}


@dataclass
class Data:
    encoder: Encoder
    fingerprints: dict[str, str]
    train: Rows
    valid: Rows | None = None
    test: Rows | None = None
    latest: Rows | None = None  # under --split last, the held-out rows and some of the others, to catch up on
    drifts: bool = False  # whether the held-out rows' click rate is unlike the others'


def cached(cache: Path, sources: Iterable[str], settings: object, build: Callable[[dict[str, Store]], Encoder]) -> Data:
    """The data, from the cache if that was made from these very files and settings.

    Otherwise `build` fills the stores train, valid, test and latest. It may use raw as scratch space.
    """
    key = folder.fingerprint(repr((files.stamps(sources), settings)).encode())
    index = cache / "index.pt"
    with suppress(InputError, OSError, ValueError):
        saved = checkpoint.load(index, "clicks")
        if saved["key"] == key:
            data = _open(cache, saved)
            log.info(f"reusing the encoded rows in {cache}")
            return data

    stores = {part: Store(cache / part) for part in (*PART_TITLES, "latest", "raw")}
    with files.writing(cache):
        index.unlink(missing_ok=True)
        for store in stores.values():
            shutil.rmtree(store.path, ignore_errors=True)
    encoder = build(stores)
    shutil.rmtree(stores.pop("raw").path, ignore_errors=True)
    filled = {part: store for part, store in stores.items() if store.layout and len(store.open())}
    saved = {
        "trainer": "clicks",
        "format_version": checkpoint.FORMAT_VERSION,
        "key": key,
        "encoder": encoder,
        "layouts": {part: store.layout for part, store in filled.items()},
        "fingerprints": {part: _seal(store) for part, store in filled.items()},
    }
    checkpoint.save(index, saved)  # last, so that a cache is either whole or is built again
    return _open(cache, saved)


def forget(cache: Path) -> None:
    """Have the cache built again, since the code that built it may have been edited."""
    with files.writing(cache):
        (cache / "index.pt").unlink(missing_ok=True)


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
