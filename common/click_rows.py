"""Encoded click rows: in batches, and in a cache on disk from which those are read.

A row is `label`, `weight` and `yardstick`; `dense` (D,), its standardised numbers; `ids` (F,), a table row per field;
and for each segment s a run of `keys{s}` and `values{s}` that ends at `ends{s}`.
"""

import math
import os
import shutil
import zlib
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from common import checkpoint, files, folder, log, ops, stop
from common.errors import InputError

__all__ = ["Arrays", "Data", "Encoder", "Rows", "Store", "cached", "held_out", "select"]

Arrays = dict[str, np.ndarray]
Encoder = dict[str, Any]  # plain values, for the checkpoint: schema, values, edges, log, mean, deviation, sizes, counts


class Rows:
    """Encoded rows, in memory or mapped from disk."""

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays

    def __len__(self) -> int:
        return len(self.arrays["label"])

    def take(self, rows: np.ndarray | slice) -> Arrays:
        """Copies of the given rows, and a segment's entries with `rows{s}`, the row of the batch that each is in."""
        batch: Arrays = {}
        for name, array in self.arrays.items():
            if name.startswith("ends"):
                numbers = np.arange(*rows.indices(len(array))) if isinstance(rows, slice) else rows
                starts = np.where(numbers > 0, array[numbers - 1], 0)
                counts = array[numbers] - starts
                entries = ops.ranges(starts, counts)
                batch |= {kind + name[4:]: self.arrays[kind + name[4:]][entries] for kind in ("keys", "values")}
                batch[f"rows{name[4:]}"] = np.repeat(np.arange(len(numbers)), counts)
            elif not name.startswith(("keys", "values")):
                batch[name] = array[rows].copy() if isinstance(rows, slice) else array.take(rows, axis=0)
        return batch


def select(block: Arrays, keep: np.ndarray) -> Arrays:
    """The kept rows of a batch, in the form that a Store takes."""
    kept = {}
    for name, array in block.items():
        if name.startswith("rows"):
            kept[f"ends{name[4:]}"] = np.bincount(array, minlength=len(keep))[keep].cumsum()
            kept |= {kind + name[4:]: block[kind + name[4:]][keep[array]] for kind in ("keys", "values")}
        elif not name.startswith(("keys", "values")):
            kept[name] = array[keep]
    return kept


class Store:
    """Named arrays that grow on disk. Plain writes, because a full disk kills a process that writes to a mapping."""

    def __init__(self, path: Path, layout: dict[str, list[Any]] | None = None) -> None:
        self.path, self.layout = path, layout or {}  # name: [dtype, shape]

    def append(self, arrays: Arrays) -> None:
        with files.writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            for name, array in arrays.items():
                if name.startswith("ends") and (keys := f"keys{name[4:]}") in self.layout:
                    array = array + self.layout[keys][1][0]  # after the entries already stored
                _, shape = self.layout.setdefault(name, [array.dtype.str, [0, *array.shape[1:]]])
                shape[0] += len(array)
                with (self.path / name).open("ab") as file:
                    file.write(array.tobytes())

    def open(self) -> Rows:
        arrays = {}
        for name, (kind, shape) in self.layout.items():
            mapped = np.memmap(self.path / name, kind, "r", shape=tuple(shape)) if all(shape) else np.zeros(shape, kind)
            arrays[name] = np.asarray(mapped)
        return Rows(arrays)

    def blocks(self) -> Iterator[tuple[np.ndarray, Arrays]]:
        """Row numbers and rows, mapped afresh each time so that the pages already read are let go."""
        total = len(self.open())
        size = max(1, 2**21 // sum(math.prod(shape[1:]) for _, shape in self.layout.values()))
        for start in log.counted(range(0, total, size), "encoding", "blocks"):
            yield np.arange(start, min(start + size, total)), self.open().take(slice(start, start + size))


@dataclass
class Data:
    encoder: Encoder
    fingerprints: dict[str, str]
    train: Rows
    valid: Rows | None = None
    test: Rows | None = None


def cached(cache: Path, sources: Iterable[str], settings: object, build: Callable[[dict[str, Store]], Encoder]) -> Data:
    """The parts train, valid and test, which `build` fills unless the cache was made from these very files."""
    key, index = folder.fingerprint(repr((files.stamps(sources), settings)).encode()), cache / "index.pt"
    stores = {part: Store(cache / part) for part in ("train", "valid", "test", "raw")}
    with suppress(InputError, OSError, ValueError):
        if (saved := checkpoint.load(index, "clicks"))["key"] == key:
            data = _open(cache, saved)
            log.info(f"reusing the encoded rows in {cache}")
            return data
    with files.writing(cache):
        index.unlink(missing_ok=True)
        for store in stores.values():
            shutil.rmtree(store.path, ignore_errors=True)
    encoder = build(stores)
    shutil.rmtree(stores.pop("raw").path, ignore_errors=True)
    filled = {part: store for part, store in stores.items() if store.layout and len(store.open())}
    saved = {"trainer": "clicks", "format_version": checkpoint.FORMAT_VERSION, "key": key, "encoder": encoder}
    saved["layouts"] = {part: store.layout for part, store in filled.items()}
    saved["fingerprints"] = {part: _seal(store) for part, store in filled.items()}
    checkpoint.save(index, saved)  # last, so that a cache is either whole or is built again
    return _open(cache, saved)


def _seal(store: Store) -> str:
    """Sync the files, and return their fingerprint."""
    sums = []
    for name in store.layout:
        with files.writing(store.path), (store.path / name).open("rb") as file:
            os.fsync(file.fileno())
            sums.append(0)
            while block := file.read(1 << 22):
                stop.check()
                sums[-1] = zlib.crc32(block, sums[-1])
    return folder.fingerprint(np.array(sums))


def _open(cache: Path, saved: Mapping[str, Any]) -> Data:
    parts = {part: Store(cache / part, layout).open() for part, layout in saved["layouts"].items()}
    log.info(f"rows: {log.fields({part: len(rows) for part, rows in parts.items()})}")
    if "valid" in parts and np.ptp(parts["valid"].arrays["label"]) == 0:
        log.warn("the validation rows have only one class, so they cannot choose a model well; see --split")
    titles = {"train": "training", "valid": "validation", "test": "test"}
    return Data(saved["encoder"], {titles[part]: mark for part, mark in saved["fingerprints"].items()}, **parts)


def held_out(raw: Store, args: Namespace, has_valid_data: bool) -> Callable[[np.ndarray, Arrays], np.ndarray]:
    """A test for whether rows, given by number and content, are for validation."""
    rows = raw.open()
    wanted = 0 if has_valid_data else min(round(args.valid_fraction * len(rows)), len(rows) - 1)
    if not wanted:
        return lambda numbers, _: np.zeros(len(numbers), bool)
    if args.split == "random":

        def drawn(numbers: np.ndarray, _: Arrays) -> np.ndarray:
            random = np.random.Generator(np.random.PCG64(args.split_seed).advance(int(numbers[0])))
            return (random.random(len(numbers)) < args.valid_fraction) & (numbers > 0)

        return drawn
    if "time" not in rows.arrays:
        return lambda numbers, _: numbers >= len(rows) - wanted
    sample = np.arange(0, len(rows), len(rows) // 1_000_000 + 1)
    first = sample[np.argsort(rows.arrays["time"][sample], kind="stable")[-max(1, wanted * len(sample) // len(rows))]]
    time = rows.arrays["time"][first]
    return lambda numbers, block: (block["time"] > time) | ((block["time"] == time) & (numbers >= first))
