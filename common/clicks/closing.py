"""What follows a click network's training: its blend with the partner, and the worth of each field and each pair."""

import copy
import io
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common import checkpoint, closing, files, log
from common.clicks import partner as logistic
from common.clicks import scores
from common.clicks.cache import Data
from common.clicks.encoder import field_names
from common.clicks.rows import Arrays, Rows, as_rows
from common.closing import Partner, outputs_by_part
from common.run import Run
from common.scores import Scores, first_as_good_as_best
from common.tables import predictions

SHUFFLED_ROWS = 20_000
SHUFFLED_CELLS = 20_000_000  # over all fields, so that a wide log gets fewer rows


def blended(model: nn.Module, partner: Partner | None, batch: Arrays) -> Tensor:
    """The logits that are served."""
    return _by_part(model, partner, as_rows(batch))["blend"]


def _by_part(model: nn.Module, partner: Partner | None, rows: Rows) -> dict[str, Tensor]:
    if partner and partner.get("gives hints"):
        rows = Rows(rows.arrays, partial(logistic.hints, partner))
    return outputs_by_part(scores.logits_of(model, rows), partner, partial(logistic.partner_logits, rows=rows.arrays))


def close(
    run: Run,
    data: Data,
    catch_up: Callable[[Any], None] | None,
    rate: float = 1.0,
    export: Callable[[Any], None] | None = None,
) -> None:
    """Finish the run. `catch_up` trains the best model on the latest rows, and `export` then writes files of it."""
    judge = _Judge(run.folder, run.best_model(), data, catch_up, rate)
    closing.close(run, judge, export and partial(export, judge.model), run.args.usual_share)


@dataclass
class _Judge:
    folder: Path | None
    model: nn.Module
    data: Data
    catch_up: Callable[[Any], None] | None
    rate: float

    def fit_partner(self) -> Partner | None:
        data = self.data
        partner = copy.copy(data.encoder.get("partner"))
        if not partner and not 0 < data.train.arrays["ids"].size <= logistic.MAX_CELLS:
            log.info(f"the partner is left out: it takes logs of 1 to {logistic.MAX_CELLS:,} rows times fields")
            return None
        partner = partner or logistic.choose_and_fit(logistic.in_memory(data.train))
        if data.valid:
            self.deep = scores.logits_of(self.model, data.valid)
            self.shallow = logistic.partner_logits(partner, data.valid.arrays)
        return partner

    def losses(self, partner: Partner) -> np.ndarray:
        if not self.data.valid or self.data.drifts:  # after a drift, validation says little of the caught-up models
            return np.zeros(0)
        return scores.ranking_losses(self.deep.lerp(self.shallow, partner["share"]), self.data.valid.arrays)

    def scores(self, part: str, partner: Partner | None) -> dict[str, Scores]:
        rows = getattr(self.data, part)
        if not rows:
            return {}
        logits = _by_part(self.model, partner, rows)
        return {name: scores.score(scores.table(own, rows.arrays), self.rate) for name, own in logits.items()}

    def complete(self, partner: Partner | None) -> dict[str, Any]:
        data = self.data
        final: dict[str, Any] = {"partner": partner} if partner else {}
        if self.folder:
            _write_fields(self.folder / "fields.csv", partial(blended, self.model, partner), data)
        if data.valid and data.latest and self.catch_up:
            self.catch_up(self.model.train())
            final["model"] = checkpoint.snapshot(self.model)
            is_kept = data.encoder["kept back"].numpy()
            if partner:
                train = logistic.in_memory(data.train)
                learnt = {name: np.concatenate([train[name], data.valid.arrays[name][~is_kept]]) for name in train}
                final["partner"] = logistic.fit(learnt, partner)
                if "partner" in data.encoder:  # best.pt needs only one, also for the network alone
                    final["encoders"] = data.encoder | {"partner": final["partner"] | {"share": 0.0}}
            log.info(f"the final validation scores are on the {is_kept.sum():,} held-out rows that were kept back")
            self.data = replace(data, valid=as_rows(data.valid.take(np.flatnonzero(is_kept))))
            final["valid"] = self.scores("valid", final.get("partner"))
        return final

    def baseline(self, part: str) -> Scores:
        rows = getattr(self.data, part)
        return scores.baseline(rows.arrays, self.data.encoder, self.rate) if rows else {}


def _write_fields(path: Path, logits_of: Callable[[Arrays], Tensor], data: Data) -> None:
    """For each column, by how much the validation log loss rises when its values are shuffled among the rows."""
    if not data.valid:
        return
    random = np.random.default_rng(0)
    columns = _inputs_by_column(data)
    size = int(np.clip(SHUFFLED_CELLS / max(len(columns), 1) ** 2, 20, SHUFFLED_ROWS))
    chosen = np.sort(random.permutation(len(data.valid))[:size])
    rows = data.valid.take(chosen)
    others = data.valid.take(random.permutation(chosen))

    def loss(batch: Arrays) -> float:
        return scores.ranking_losses(logits_of(batch), batch).sum() / max(batch["weight"].sum(), 1e-30)

    before = loss(rows)
    rises = {}
    for name, inputs in log.counted(list(columns.items()), "weighing", "fields"):
        shuffled = dict(rows)
        for array, place in inputs.items():
            shuffled[array] = rows[array].copy()
            shuffled[array][:, place] = others[array][:, place]
        rises[name] = loss(shuffled) - before
    total = sum(max(rise, 0) for rise in rises.values()) or 1
    names = sorted(rises, key=rises.__getitem__, reverse=True)
    table: predictions.Block = {"rank": range(1, len(names) + 1), "field": names}
    table["loss_increase"] = [round(rises[name], 6) for name in names]
    table["share"] = [round(max(rises[name], 0) / total, 4) for name in names]
    predictions.write(path, [table])


def _inputs_by_column(data: Data) -> dict[str, dict[str, int]]:
    """A column's places in a batch's arrays. A number is in both, since it is also cut into buckets."""
    schema = data.encoder["schema"]
    columns = {name: {"ids": place} for place, name in enumerate(field_names(data.encoder))}
    for place, column in enumerate(schema["numeric"] if schema else []):
        columns.setdefault(schema["names"][column] or str(column + 1), {})["dense"] = place
    return columns


def end_search(folder: Path, model: Any, evidence: Tensor, data: Data, validates: bool) -> list[int]:
    """Write the files of an AutoFIS model's search, and return a 1 for each pair (0, 1), (0, 2), ... that is kept.

    `evidence` is gRDA's sum for each pair. With `validates`, validation has the last word on the open gates.
    """
    found = {"importance": model.importance(), "gate": model.mask[0], "evidence": evidence.abs()}
    columns = {name: values.detach().cpu().numpy() for name, values in found.items()}
    # Where fields overlap, which of their pairs a search leans on is partly chance. No seed affects the gains.
    gains = logistic.pair_gains(data.train) if validates else None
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
        losses.append(scores.ranking_losses(scores.logits_of(trial, valid), valid.arrays))
    return masks[first_as_good_as_best(np.array(losses))]
