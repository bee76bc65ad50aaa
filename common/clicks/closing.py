"""What follows a click network's training: its blend with the partner, and the worth of each field."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from common import checkpoint, closing, log
from common.clicks import partner as logistic
from common.clicks import scores
from common.clicks.cache import Data
from common.clicks.encoder import Encoder, Partner, field_names
from common.clicks.rows import Arrays, Rows, as_rows
from common.closing import SHARES, choose_share, outputs_by_part
from common.run import Run
from common.scores import Scores
from common.tables import predictions

SHUFFLED_ROWS = 20_000
SHUFFLED_CELLS = 20_000_000  # over all fields, so that a wide log gets fewer rows


def logits_by_part(model: nn.Module, encoder: Encoder, partner: Partner | None, rows: Rows) -> dict[str, Tensor]:
    """Those of the "blend" are served. A stacked network takes its hints from the partner, or else the encoder's."""
    if "partner" in encoder:
        rows = Rows(rows.arrays, partial(logistic.hints, partner or encoder["partner"]))
    return outputs_by_part(scores.logits_of(model, rows), partner, partial(logistic.partner_logits, rows=rows.arrays))


def close(
    run: Run,
    data: Data,
    fine_tune: Callable[[Any], None] | None,
    rate: float = 1.0,
    export: Callable[[Any], None] | None = None,
) -> None:
    """Finish the run. `fine_tune` trains the best model on the latest rows, and `export` then writes files of it."""
    judge = _Judge(run, run.best_model(), data, fine_tune, rate)
    closing.close(run, judge, export and partial(export, judge.model))


@dataclass(frozen=True)
class _Judge:
    run: Run
    model: nn.Module
    data: Data
    fine_tune: Callable[[Any], None] | None
    rate: float

    def fit_partner(self) -> Partner | None:
        data = self.data
        partner = data.encoder.get("partner")
        if not partner and not 0 < data.train.arrays["ids"].size <= logistic.MAX_CELLS:
            log.info(f"the partner is left out: it takes logs of 1 to {logistic.MAX_CELLS:,} rows times fields")
            return None
        partner = partner or logistic.choose_and_fit(logistic.in_memory(data.train))
        losses = np.zeros((len(SHARES), 0))
        if data.valid and not data.drifts:  # after a drift, validation says little of the fine-tuned models
            deep = scores.logits_of(self.model, data.valid)
            shallow = logistic.partner_logits(partner, data.valid.arrays)
            losses = np.array([scores.ranking_losses(deep.lerp(shallow, share), data.valid.arrays) for share in SHARES])
        return partner | {"share": choose_share(losses, self.run.args.usual_share)}

    def scores(self, part: str, partner: Partner | None) -> dict[str, Scores]:
        return self._scores_of(getattr(self.data, part), partner)

    def _scores_of(self, rows: Rows | None, partner: Partner | None) -> dict[str, Scores]:
        if not rows:
            return {}
        encoder = self.data.encoder
        logits = logits_by_part(self.model, encoder, partner, rows)
        found = {name: scores.score(scores.table(own, rows.arrays), self.rate) for name, own in logits.items()}
        return found | {"baseline": scores.baseline(rows.arrays, encoder, self.rate)}

    def complete(self, partner: Partner | None) -> dict[str, Any]:
        data = self.data
        final: dict[str, Any] = {"partner": partner} if partner else {}
        if self.run.folder:
            _write_fields(self.run.folder / "fields.csv", self.model, partner, data)
        if data.valid and data.latest and self.fine_tune:
            self.fine_tune(self.model.train())
            final["model"] = checkpoint.snapshot(self.model)
            is_kept = data.encoder["is_kept_back"].numpy()
            if partner:
                train = logistic.in_memory(data.train)
                learnt = {name: np.concatenate([train[name], data.valid.arrays[name][~is_kept]]) for name in train}
                final["partner"] = logistic.fit(learnt, partner) | {"share": partner["share"]}
                if "partner" in data.encoder:  # best.pt needs only one, also for the network alone
                    final["encoders"] = {**self.run.encoders, "partner": final["partner"] | {"share": 0.0}}
            log.info(f"the final validation scores are on the {is_kept.sum():,} held-out rows that were kept back")
            final["valid"] = self._scores_of(as_rows(data.valid.take(np.flatnonzero(is_kept))), final.get("partner"))
        return final


def _write_fields(path: Path, model: nn.Module, partner: Partner | None, data: Data) -> None:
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
        logits = logits_by_part(model, data.encoder, partner, as_rows(batch))["blend"]
        return scores.ranking_losses(logits, batch).sum() / max(batch["weight"].sum(), 1e-30)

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
