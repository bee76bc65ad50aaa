"""Which pairs of fields a search keeps, and the files that say so."""

import io
import math
from collections.abc import Callable, Sequence
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common import files, log
from common.blend import first_as_good_as_best
from common.clicks.rows import Rows
from common.clicks.scores import ranking_losses
from common.errors import InputError
from common.tables import predictions


class Search(NamedTuple):
    """What a search has found. The arrays go by the pairs (0, 1), (0, 2), ..."""

    gates: np.ndarray
    importance: np.ndarray
    evidence: np.ndarray
    gains: np.ndarray | None  # those of `pair_gains`

    def ranking(self) -> np.ndarray:
        """The pairs, best first. Where fields overlap, which of their pairs a search leans on is partly chance."""
        merits = self.importance if self.gains is None else self.gains
        return np.lexsort((-self.evidence, -merits))


def choose_pairs(search: Search, logits_with: Callable[[np.ndarray], np.ndarray], valid: Rows) -> np.ndarray:
    """Whether to keep each pair. Of the open ones, the best 1, 2, 4 or more stay: the fewest that validate well."""
    ranking = search.ranking()
    candidates = ranking[search.gates[ranking] != 0]
    counts = 2 ** np.arange(len(candidates).bit_length() + 1)
    masks = [np.isin(np.arange(len(ranking)), candidates[:count]) for count in counts]
    losses = np.array([ranking_losses(logits_with(mask), valid.arrays) for mask in masks])
    return masks[first_as_good_as_best(losses)]


def write_pairs(folder: Path, fields: Sequence[str], search: Search, kept: np.ndarray) -> None:
    """comb_mask.npy as upstream has it, and pairs.csv for people."""
    content = io.BytesIO()
    np.save(content, kept)  # given a real file, it can miss a full disk
    with files.atomic(folder / "comb_mask.npy") as file:
        file.write(content.getvalue())
    pairs = list(combinations(fields, 2))
    columns = {"kept": kept, "importance": search.importance, "gate": search.gates, "evidence": search.evidence}
    if search.gains is not None:
        columns["gain"] = search.gains.round(2)
    with predictions.writer(folder / "pairs.csv", ["rank", "field_1", "field_2", *columns]) as write:
        for rank, pair in enumerate(search.ranking(), 1):
            write([[rank, *pairs[pair], *(column[pair] for column in columns.values())]])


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
