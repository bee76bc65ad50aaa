"""What follows a click network's training: its blend with the partner, and the worth of each field."""

from collections.abc import Callable, Mapping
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
from common.scores import Scores, with_errors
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
    judge = _Judge(run, data, fine_tune, rate)
    closing.close(run, judge, (lambda: export(_network(run, run.final))) if export else None)


def _network(run: Run, served: Mapping[str, Any]) -> nn.Module:
    """A copy with the weights that are served: the fine-tuned ones, or else the best."""
    model = run.best_model()
    if "model" in served:
        model.load_state_dict(served["model"])
    return model


@dataclass(frozen=True)
class _Judge:
    run: Run
    data: Data
    fine_tune: Callable[[Any], None] | None
    rate: float

    def fit_partner(self) -> Partner | None:
        data = self.data
        if not data.train.arrays["ids"].size:
            log.info("the partner is left out, since the log has no fields")
            return None
        partner = data.encoder.get("partner")  # under --stack it has been fitted already
        if not partner:
            earlier = logistic.remembered(self.run, data.encoder)
            partner = logistic.choose_and_fit(logistic.sample(data.train), earlier, self.run.once)
        losses = np.zeros((len(SHARES), 0))
        if data.valid and not data.drifts:  # after a drift, validation says little of the fine-tuned models
            deep = scores.logits_of(self.run.best_model(), data.valid)
            shallow = logistic.partner_logits(partner, data.valid.arrays)
            losses = np.array([scores.ranking_losses(deep.lerp(shallow, share), data.valid.arrays) for share in SHARES])
        return partner | {"share": choose_share(losses, self.run.args.usual_share)}

    def scores(self, part: str, served: Mapping[str, Any]) -> dict[str, Scores]:
        rows = getattr(self.data, part)
        if not rows:
            return {}
        encoder = self.data.encoder
        logits = logits_by_part(_network(self.run, served), encoder, served.get("partner"), rows)
        tables = {name: scores.table(own, rows.arrays) for name, own in logits.items()}
        found = {name: scores.score(table, self.rate) for name, table in tables.items() if name != "blend"}
        found["blend"] = with_errors(lambda chosen: scores.score(tables["blend"][:, chosen], self.rate), len(rows))
        return found | {"baseline": scores.baseline(rows.arrays, encoder, self.rate)}

    def complete(self, partner: Partner | None) -> dict[str, Any]:
        data = self.data
        final: dict[str, Any] = {"partner": partner} if partner else {}
        if self.run.folder:
            path = self.run.folder / "fields.csv"
            self.run.once("fields", lambda: _write_fields(path, self.run.best_model(), partner, data))
        if data.valid and data.latest and self.fine_tune:
            final["model"] = self.run.once("fine-tuning", self._fine_tuned)
            if partner:
                held = as_rows(data.valid.take(np.flatnonzero(~data.encoder["is_kept_back"].numpy())))
                learnt = logistic.sample(data.train, held)
                earlier = logistic.remembered(self.run, data.encoder)
                final["partner"] = logistic.fit(learnt, partner, earlier) | {"share": partner["share"]}
                if "partner" in data.encoder:  # best.pt needs only one, also for the network alone
                    final["encoders"] = {**self.run.encoders, "partner": final["partner"] | {"share": 0.0}}
        return final

    def _fine_tuned(self) -> dict[str, Tensor]:
        assert self.fine_tune
        model = self.run.best_model().train()
        self.fine_tune(model)
        return checkpoint.snapshot(model)


def _write_fields(path: Path, model: nn.Module, partner: Partner | None, data: Data) -> None:
    """For each column, by how much the validation log loss rises when it takes the values of random training rows."""
    if not data.valid:
        return
    random = np.random.default_rng(0)
    columns = _inputs_by_column(data)
    size = int(np.clip(SHUFFLED_CELLS / max(len(columns), 1) ** 2, 20, SHUFFLED_ROWS))
    chosen = np.sort(random.permutation(len(data.valid))[:size])
    rows = data.valid.take(chosen)
    others = data.train.take(random.integers(len(data.train), size=len(chosen)))  # the last rows may all be alike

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
