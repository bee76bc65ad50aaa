"""The architecture files that NNI's search writes for TextNAS."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from common.errors import InputError

# A layer's operation, the layer that it reads, and the layers that are added to its output. This is a plain tuple,
# since architectures are stored in checkpoints and are compared by their repr.
Choice = tuple[int, int, Sequence[int]]
STEM = -1  # what the first layer reads
OPERATIONS = range(8)
WINDOWS = {None: (1, 5), False: (1,), True: (5,)}  # by --multi_path: how many earlier layers a layer may choose from


def read(path: str, multi_path: bool | None) -> list[Choice]:
    """A file fits a window of 1 or of 5 earlier layers. Where it fits both, `multi_path` decides, as upstream."""
    problem = ""
    for window in WINDOWS[multi_path]:
        try:
            return _parse(json.loads(Path(path).read_bytes()), window)
        except KeyError as error:
            problem = f"the key {error} is missing"
        except (OSError, ValueError, TypeError, RecursionError) as error:
            problem = str(error)
            if multi_path is not None:
                problem += " under this --multi_path"
    raise InputError(f"{path} is not a usable architecture: {problem}")


def _parse(content: Mapping[str, Any], window: int) -> list[Choice]:
    """The first layer has one key, and each later one has three.

    Keys count on from the first layer's, which is LayerChoice1 unless NNI had built another model before.
    """
    first = min(int(re.sub(r"\D", "", key) or 1) for key in content)
    layers: list[Choice] = [(_one(content, f"LayerChoice{first}", OPERATIONS), STEM, [])]
    depth = (len(content) + 4) // 3  # rounded up, so that a missing key is noticed
    for layer in range(1, depth):
        last_key = first + 3 * layer
        operation = _one(content, f"LayerChoice{last_key - 1}", OPERATIONS)
        source = _one(content, f"InputChoice{last_key - 2}", range(max(0, layer - window), layer))
        skips = _several(content, f"InputChoice{last_key}", range(layer))
        layers.append((operation, source, skips))
    return layers


def _one(content: Mapping[str, Any], key: str, candidates: range) -> int:
    picked = _picked(key, content[key], candidates)
    if picked is None or len(picked) != 1:
        raise ValueError(f"{key} must choose one of {candidates[0]} to {candidates[-1]}")
    return picked[0]


def _several(content: Mapping[str, Any], key: str, candidates: range) -> list[int]:
    picked = _picked(key, content[key], candidates)
    if picked is None:
        raise ValueError(f"{key} must choose among {candidates[0]} to {candidates[-1]}")
    return sorted(set(picked))


def _picked(key: str, value: Any, candidates: range) -> list[int] | None:
    """A value is a mask over the candidates, or indices into them, or their names. None if it is none of those."""
    if isinstance(value, dict):
        value = value.get("_idx")
    items = value if isinstance(value, list) else [value]
    is_mask = items and all(isinstance(item, bool | float) for item in items)
    if is_mask:
        if len(items) != len(candidates) or not set(items) <= {0, 1}:
            return None
        return [number for number, item in zip(candidates, items, strict=True) if item]
    prefix = "layer_" if key.startswith("Input") else ""
    meanings: dict[Any, int] = dict(enumerate(candidates))
    meanings |= {f"{prefix}{number}": number for number in candidates}
    if all(isinstance(item, int | str) and item in meanings for item in items):
        return [meanings[item] for item in items]
    return None
