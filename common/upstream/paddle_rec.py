"""PaddleRec's side of AutoFIS: its config file, its files of encoded ids, and its lines about batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from common import log
from common.clicks import columns
from common.clicks.cache import Data, cached
from common.clicks.data import held_out
from common.clicks.encoder import Encoder
from common.clicks.rows import Arrays, Store, select
from common.clicks.scores import Tally
from common.errors import InputError
from common.hardware import CPU
from common.tables import text
from common.tables.options import ReadOptions, Sources
from common.tables.table import Table
from common.tables.typed import Frame, Source
from common.upstream import config

CONFIG_KEYS = {  # by section; each key is the flag of its last name
    "": "stage last_epoch",
    "runner.": """train_data_dir test_data_dir train_batch_size infer_batch_size epochs print_interval model_save_path
        infer_load_path model_init_path infer_start_epoch infer_end_epoch use_gpu use_visual use_fleet use_xpu""",
    "hyper_parameters.": "num_inputs input_size embedding_size width depth grad_c grad_mu",
    "hyper_parameters.optimizer.": "learning_rate gamma",
}
IDLE_KEYS = [
    "runner.use_auc",
    "runner.use_npu",
    "runner.num_workers",
    "runner.train_reader_path",
    "runner.infer_reader_path",
    "hyper_parameters.pairs",
    "hyper_parameters.n_col",
    "hyper_parameters.optimizer.class",
]
MAX_IDS = 2**31 - 1


def config_as_flags(path: str | None, overrides: Sequence[str]) -> list[str]:
    """The keys of a config file and of KEY=VALUE overrides. Data folders are relative to the config file."""
    values = config.read(path) if path else {}
    for override in overrides:
        key, _, value = override.partition("=")
        values[key] = value
    for key, folder in values.items():
        if key.endswith("_dir") and folder:
            values[key] = Path(path or "").parent / str(folder)
    return config.as_flags(values, config.by_last_name(CONFIG_KEYS), IDLE_KEYS)


@dataclass(frozen=True)
class IdShape:
    """What is None is taken from the files."""

    num_inputs: int | None  # the ids in a line
    input_size: int | None  # every id is below this


def read_ids(source: Source, reading: ReadOptions, shape: IdShape) -> Iterator[Arrays]:
    """A folder of *x.txt, or one such file, each with the labels in the *y.txt of its stem if there is one."""
    reading = replace(reading, header=False, skip_rows=0)
    if isinstance(source, Frame):
        for ids in _read_x(source, reading, shape):
            yield {"label": np.full(len(ids), np.nan, np.float32), "weight": np.ones(len(ids), np.float32), "ids": ids}
        return
    paths = text.parts(Path(source), ["x.txt", "y.txt"])
    x_paths = [path for path in paths if "y.txt" not in path.name]
    for x_path in x_paths or paths:
        y_path = x_path.with_name("y.txt".join(x_path.name.rsplit("x.txt", 1)))
        labels = _read_labels(y_path, reading) if y_path != x_path and y_path.exists() else None
        done = 0
        for ids in _read_x(x_path, reading, shape):
            size, fields = ids.shape
            own_labels = np.full(size, np.nan, np.float32) if labels is None else labels[done : done + size]
            if len(own_labels) == size:
                yield {"label": own_labels, "weight": np.ones(size, np.float32), "ids": ids}
            done += size
            shape = replace(shape, num_inputs=fields)
        if labels is not None and len(labels) != done:
            raise InputError(f"{x_path} has {done:,} rows, but {y_path} has {len(labels):,} labels")


def _read_labels(path: Path, reading: ReadOptions) -> np.ndarray:
    chunks = Table(path, reading).chunks([""], [0])
    return np.concatenate([columns.labels(chunk, 0) for chunk in chunks])


def _read_x(path: Path | Frame, reading: ReadOptions, shape: IdShape) -> Iterator[np.ndarray]:
    """Blocks of (rows, fields)."""
    table = Table(path, replace(reading, delimiter=" "))
    fields = len(table.names)
    limit = shape.input_size or MAX_IDS
    if shape.num_inputs not in (None, fields):
        raise InputError(f"{path} has {fields} ids in a line, not {shape.num_inputs}; check num_inputs")
    for chunk in table.chunks(table.names, range(fields)):
        ids = np.stack([chunk.numbers(column, "so that it is an id") for column in range(fields)], 1)
        is_id = (ids >= 0) & (ids < limit) & (ids % 1 == 0)
        if not is_id.all():
            row, column = np.argwhere(~is_id)[0]
            raise chunk.error(row, column, f"an id must be a whole number from 0 to below input_size, {limit}")
        yield ids.astype(np.int32)


def load_ids(cache: Path, sources: Sources, reading: ReadOptions, shape: IdShape, embedding_size: int) -> Data:
    paths = {"raw": sources.train_data, "valid": sources.valid_data, "test": sources.test_data}

    def build(stores: dict[str, Store]) -> Encoder:
        fields = shape.num_inputs
        size = shape.input_size or 0
        for part, source in paths.items():
            if not source:
                continue
            for block in read_ids(source, reading, replace(shape, num_inputs=fields)):
                if np.isnan(block["label"]).any():
                    raise InputError(f"{source}: every row of an x file needs a label in the y file of the same stem")
                fields = block["ids"].shape[1]
                size = max(size, int(block["ids"].max()) + 1)
                stores[part].append(block)
        CPU.require_memory(16 * size * embedding_size, "the table", "Check input_size")

        is_held = held_out(stores["raw"].open(), sources)
        counts = np.zeros(size, np.int64)
        classes = np.zeros(2)
        for numbers, block in stores["raw"].blocks():
            held = is_held(numbers, block)
            stores["train"].append(select(block, ~held))
            stores["valid"].append(select(block, held))
            np.add.at(counts, block["ids"][~held].ravel(), 1)
            classes += np.bincount(block["label"][~held].astype(int), minlength=2)
        return {
            "schema": None,  # the rows are ids already
            "fields": fields,
            "sizes": [size],
            "counts": torch.from_numpy(counts),
            "clicks": classes.clip(0.5).tolist(),  # a class that never occurs counts as half a row
        }

    flags = [shape.num_inputs, shape.input_size, sources.valid_fraction, sources.split, sources.split_seed]
    return cached(cache, filter(None, paths.values()), (paths, flags, reading), build)


class BatchLog:
    """Upstream's line about the batches since its last one."""

    def __init__(self) -> None:
        self._clear()

    def _clear(self) -> None:
        self.batches = 0
        self.reading_seconds = 0.0
        self.seconds = 0.0

    def add(self, reading_seconds: float, seconds: float) -> None:
        self.batches += 1
        self.reading_seconds += reading_seconds
        self.seconds += seconds

    def write(self, start: dict[str, float], tally: Tally, batch_size: int) -> None:
        scores = tally.scores()
        costs = {
            "auc": scores["auc"],
            "logloss": scores["logloss"],
            "avg_reader_cost": self.reading_seconds / self.batches,
            "avg_batch_cost": self.seconds / self.batches,
            "ips": round(batch_size * self.batches / self.seconds),
        }
        log.info(log.fields(start | costs))
        self._clear()
