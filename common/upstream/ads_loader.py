"""The ads trainer's own data: a loader config in JSON, or one random batch."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common.clicks.cache import Data
from common.clicks.columns import Schema, new_schema
from common.clicks.rows import Arrays, Rows
from common.errors import InputError
from common.tables.options import ReadOptions, Sources
from common.tables.table import Table

KEY_TYPES: dict[str, Any] = {
    "train": str | list,
    "eval": str | list,
    "delimiter": str,
    "label": str,
    "weight": str,
    "prod_pred": str,
    "denseFeatureNames": list,
    "sparseSegments": list,
    "skipSparse": bool,
}
ROLE_KEYS = {"label": "label", "weight": "weight", "yardstick": "prod_pred"}
MAX_KEY = 2**40
RANDOM_KEYS = 100


class Loader(NamedTuple):
    sources: Sources
    reading: ReadOptions
    schema: Schema


def read_loader_config(path: Path, sources: Sources, reading: ReadOptions) -> Loader:
    """The config's files, delimiter and columns. What the flags have set already is kept."""
    try:
        config = {key: value for key, value in json.loads(path.read_bytes()).items() if value is not None}
        for key, value in config.items():
            if key not in KEY_TYPES or not isinstance(value, KEY_TYPES[key]):
                raise ValueError(f"{key!r} is unknown or has the wrong type; the keys are {', '.join(KEY_TYPES)}")
        sources = replace(
            sources,
            train_data=_files(config["train"], path.parent),
            valid_data=sources.valid_data or _files(config.get("eval"), path.parent),
        )
        delimiter = reading.delimiter or config.get("delimiter", ",")
        if not (sources.train_data and len(delimiter) == 1 and delimiter.isascii()):
            raise ValueError("it needs a file under 'train', and a delimiter of one character")
        reading = replace(reading, delimiter=delimiter, header=True)
        names = Table(sources.train_data, reading).names
        return Loader(sources, reading, _schema(config, names, path))
    except KeyError as error:
        raise InputError(f"{path}: the key {error} is missing") from error
    except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is not a usable loader config: {error}") from error


def _files(names: str | list[str] | None, folder: Path) -> list[str] | None:
    if not names:
        return None
    if isinstance(names, str):
        names = [names]
    return [str(folder / name) for name in names]


def _schema(config: Mapping[str, Any], names: list[str], path: Path) -> Schema:
    def find(name: str) -> int:
        if name not in names:
            raise InputError(f"{path}: the training data has no column {name!r}, only {', '.join(names)}")
        return names.index(name)

    segments = []
    listed = [] if config.get("skipSparse") else config.get("sparseSegments", [])
    for segment in listed:
        inputs = []
        end = 0
        for part in segment["inputs"]:
            mod = part["mod"]
            offset = part.get("offset", end)
            are_whole = isinstance(mod, int) and isinstance(offset, int)
            if not (are_whole and mod > 0 and 0 <= offset < MAX_KEY - mod):
                raise ValueError("mod must be a whole number from 1, and offset from 0")
            inputs.append([find(part["name"]), mod, offset])
            end = offset + mod
        if inputs:
            segments.append(inputs)
    named = {"label": "label", **config}
    roles = {role: find(named[key]) for role, key in ROLE_KEYS.items() if key in named}
    numeric = [find(name) for name in config.get("denseFeatureNames", [])]
    return new_schema(names, numeric=numeric, segments=segments, **roles)


def random_batch(rows: int, width: int, with_segment: bool, seed: int) -> Data:
    """Upstream's fake data: one batch, with nothing to learn but the batch itself."""
    random = np.random.default_rng(seed)
    arrays: Arrays = {
        "label": random.integers(0, 2, rows).astype(np.float32),
        "weight": np.ones(rows, np.float32),
        "dense": random.standard_normal((rows, width), np.float32),
        "ids": np.zeros((rows, 0), np.int32),
    }
    schema = new_schema([], numeric=list(range(width)))
    if with_segment:
        schema["segments"] = [[[0, RANDOM_KEYS, 0]]]
        arrays["ends0"] = np.arange(rows) + 1
        arrays["keys0"] = random.integers(0, RANDOM_KEYS, rows)
        arrays["values0"] = np.ones(rows, np.float32)
    encoder = {"schema": schema, "sizes": [], "values": [], "edges": [], "clicks": [1, 1]}
    return Data(encoder, {}, Rows(arrays))
