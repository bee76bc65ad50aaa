"""What follows a click network's training: its blend with the partner, the latest rows, and each field's worth."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from common import log
from common.blend import Assessment, choose_share, finish_blend
from common.clicks import partner, scores
from common.clicks.cache import Data
from common.clicks.encoder import field_names
from common.clicks.order import Order
from common.clicks.partner import Partner
from common.clicks.rows import Arrays, Rows
from common.run import Run
from common.tables import predictions

SHUFFLED_ROWS = 20_000
SHUFFLED_CELLS = 20_000_000  # over all fields, so that a wide log gets fewer rows


def blended(network: scores.Logits, shallow: partner.Partner | None) -> scores.Logits:
    if not shallow:
        return network
    share = shallow["share"]
    return lambda rows: (1 - share) * network(rows) + share * partner.partner_logits(shallow, rows)


class Closing:
    """Made from the best `network`, while the validation rows are still unseen. It makes all choices at once."""

    def __init__(self, network: scores.Logits, data: Data, rate: float, with_partner: bool) -> None:
        self.network = network
        self.data = data
        self.rate = rate
        self.partner: Partner | None = None
        if with_partner and 0 < data.train.arrays["ids"].size <= partner.MAX_CELLS:
            self._add_partner()
        elif with_partner:
            log.info(f"the partner is left out: it takes logs of 1 to {partner.MAX_CELLS:,} rows times fields")
        self.valid = self._scores(data.valid)

    def _add_partner(self) -> None:
        data = self.data
        valid = partner.in_memory(data.valid) if data.valid else None
        train = partner.in_memory(data.train)
        self.plan = partner.choose_plan(train)
        fitted = partner.fit(train, self.plan)
        crosses = sum(len(group) > 1 for group in self.plan.groups)
        log.info(f"partner: logistic regression on the fields and {crosses} crosses of them")
        share = 0.5
        if data.valid and valid and not data.drifts:  # after a drift, validation says little of the caught-up models
            deep = scores.all_logits(self.network, data.valid)
            shallow = partner.partner_logits(fitted, valid)
            share = choose_share(lambda share: scores.ranking_losses(deep + share * (shallow - deep), valid))
        self.partner = fitted | {"share": share}

    def _scores(self, rows: Rows | None) -> Assessment:
        models = {"blend": blended(self.network, self.partner)}
        if self.partner:
            models |= {"network": self.network, "partner": partial(partner.partner_logits, self.partner)}
        return {name: scores.evaluate(model, rows, self.rate) if rows else {} for name, model in models.items()}

    def write_fields(self, path: Path) -> None:
        _write_fields(path, blended(self.network, self.partner), self.data)

    def catch_up(self) -> None:
        """Fit the partner again, with the held-out rows too."""
        if self.partner and self.data.valid:
            train = partner.in_memory(self.data.train)
            valid = partner.in_memory(self.data.valid)
            every_row = {name: np.concatenate([train[name], valid[name]]) for name in train}
            self.partner |= partner.fit(every_row, self.plan)

    def finish(self, run: Run) -> None:
        data = self.data
        test = self._scores(data.test)
        if self.partner:
            run.final["partner"] = self.partner
        baselines = [scores.baseline(rows, data.encoder, self.rate) for rows in (data.valid, data.test)]
        finish_blend(run, self.valid, test, baselines)


def catch_up_batches(latest: Rows, passes: int, batch_size: int, seed: int) -> Iterator[tuple[float, Arrays]]:
    """Each with the share of the steps that is left."""
    order = Order(len(latest), batch_size, seed, shuffle=True, smallest=2)
    log.info(f"catching up: {passes} passes over {len(latest):,} rows, the held-out ones among them")
    steps = passes * order.per_pass
    for number in log.counted(range(steps), "catching up", "steps"):
        yield 1 - number / steps, latest.take(order[number])


def _write_fields(path: Path, logits_of: scores.Logits, data: Data) -> None:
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
    with predictions.writer(path, ["rank", "field", "loss_increase", "share"]) as write:
        for rank, name in enumerate(sorted(rises, key=rises.__getitem__, reverse=True), 1):
            write([[rank, name, round(rises[name], 6), round(max(rises[name], 0) / total, 4)]])


def _inputs_by_column(data: Data) -> dict[str, dict[str, int]]:
    """A column's places in a batch's arrays. A number is in both, since it is also cut into buckets."""
    schema = data.encoder["schema"]
    columns = {name: {"ids": place} for place, name in enumerate(field_names(data.encoder))}
    for place, column in enumerate(schema["numeric"] if schema else []):
        columns.setdefault(schema["names"][column] or str(column + 1), {})["dense"] = place
    return columns
