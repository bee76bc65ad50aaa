"""Which pairs of fields a search keeps, and the files that say so."""

import copy
import io
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import files, log
from common.clicks.cache import Data
from common.clicks.encoder import field_names
from common.clicks.partner import pair_gains
from common.clicks.rows import Rows
from common.clicks.scores import logits_of, ranking_losses
from common.scores import first_as_good_as_best
from common.tables import predictions


def end_search(folder: Path, model: Any, evidence: Tensor, data: Data, validates: bool) -> list[int]:
    """Write the files of an AutoFIS model's search, and return a 1 for each pair (0, 1), (0, 2), ... that is kept.

    `evidence` is gRDA's sum for each pair. With `validates`, validation has the last word on the open gates.
    """
    found = {"importance": model.importance(), "gate": model.mask[0], "evidence": evidence.abs()}
    columns = {name: values.detach().cpu().numpy() for name, values in found.items()}
    # Where fields overlap, which of their pairs a search leans on is partly chance. No seed affects the gains.
    gains = pair_gains(data.train) if validates else None
    merits = columns["importance"] if gains is None else gains
    ranking = np.lexsort((-columns["evidence"], -merits))
    kept = (columns["gate"] != 0).astype(np.int64)
    if validates and data.valid:
        kept = _fewest_that_validate(model, ranking[kept[ranking] == 1], data.valid)

    content = io.BytesIO()
    np.save(content, kept)  # given a real file, it can miss a full disk
    with files.atomic(folder / "comb_mask.npy") as file:
        file.write(content.getvalue())
    names = np.array(list(combinations(field_names(data.encoder), 2)), object).reshape(-1, 2)
    columns = {"field_1": names[:, 0], "field_2": names[:, 1], "kept": kept} | columns
    if gains is not None:
        columns["gain"] = gains.round(2)
    ranked = {name: column[ranking] for name, column in columns.items()}
    predictions.write(folder / "pairs.csv", [{"rank": range(1, len(kept) + 1)} | ranked])

    log.info(f"the search kept {kept.sum()} of {len(kept)} pairs")
    if not kept.any():
        log.warn("the search kept none of the pairs; pairs.csv shows which came closest")
    elif kept.all() and not validates:
        log.warn("the search kept all of the pairs; raise --threshold to close some")
    return kept.tolist()


def _fewest_that_validate(model: Any, candidates: np.ndarray, valid: Rows) -> np.ndarray:
    """A mask with the first 1, 2, 4 or more of the candidates."""
    counts = 2 ** np.arange(len(candidates).bit_length() + 1)
    masks = [np.bincount(candidates[:count], minlength=len(model.pairs)) for count in counts]
    losses = []
    for mask in masks:
        trial = copy.deepcopy(model)
        trial.mask.data *= torch.from_numpy(mask).to(model.mask)
        losses.append(ranking_losses(logits_of(trial, valid), valid.arrays))
    return masks[first_as_good_as_best(np.array(losses))]
