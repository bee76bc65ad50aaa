"""The files that say which pairs of fields a search has kept."""

import io
import math
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path

import numpy as np

from common import files, log
from common.errors import InputError
from common.tables import predictions

__all__ = ["read_comb_mask", "write_pairs"]


def write_pairs(
    folder: Path,
    fields: Sequence[str],
    gates: np.ndarray,
    importance: np.ndarray,
    evidence: np.ndarray,
) -> None:
    """comb_mask.npy as upstream has it, and pairs.csv for people. The arrays go by the pairs (0, 1), (0, 2), ..."""
    kept = (gates != 0).astype(np.int64)
    content = io.BytesIO()
    np.save(content, kept)  # given a real file, it can miss a full disk
    with files.atomic(folder / "comb_mask.npy") as file:
        file.write(content.getvalue())
    pairs = list(combinations(fields, 2))
    ranking = np.lexsort((-evidence, -importance))
    header = ["rank", "field_1", "field_2", "kept", "importance", "gate", "evidence"]
    with predictions.writer(folder / "pairs.csv", header) as write:
        for rank, pair in enumerate(ranking, 1):
            write([[rank, *pairs[pair], kept[pair], importance[pair], gates[pair], evidence[pair]]])


def read_comb_mask(path: Path, fields: int) -> list[int]:
    try:
        mask = np.asarray(np.load(path, allow_pickle=False)).ravel()
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"cannot read the pairs for stage 1 from {path}. Run stage 0, or set --comb_mask") from error
    pairs = math.comb(fields, 2)
    if len(mask) != pairs or not set(mask.tolist()) <= {0, 1}:
        raise InputError(f"{path} must hold a 0 or 1 for each of the {pairs} pairs of {fields} fields")
    log.info(f"pairs from {path}")
    return mask.astype(int).tolist()
