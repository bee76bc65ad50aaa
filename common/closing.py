"""How a run ends: the shallow partner is fitted, validation chooses its share of the blend, and each part is scored."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from common.run import Run
from common.scores import Scores, first_as_good_as_best

# A dict, since it is stored in best.pt. Beside its own weights it has its "share" of the blend, and any "sharpnesses",
# factors that calibrate the network's outputs and its own, so that the more confident part does not dominate.
Partner = dict[str, Any]
SHARES = [tenths / 10 for tenths in range(11)]


class Judge(Protocol):
    """What each kind of data tells `close` about the best network. A `part` is "valid" or "test"."""

    def fit_partner(self) -> Partner | None:
        """On the training rows, with "sharpnesses" if it needs any. None if the data is too large for one."""

    def losses(self, partner: Partner) -> np.ndarray:
        """Each validation row's, under this blend. There are none if validation cannot tell."""

    def scores(self, part: str, partner: Partner | None) -> Mapping[str, Scores]:
        """Those of the "blend", and with a partner of the "network" and the "partner". Empty without such rows."""

    def complete(self, partner: Partner | None) -> dict[str, Any]:
        """Once validation is over, learn from the held-out rows too. Returns what best.pt gains or has replaced.

        If it keeps some of them back, the new `scores` on those are under "valid".
        """

    def baseline(self, part: str) -> Scores:
        """The trivial predictor's scores."""


def close(run: Run, judge: Judge, export: Callable[[], None] | None = None, usual_share: float = 0.5) -> None:
    """Finish the run. A stop on the way leaves it unfinished, and all of this is done again on the resume.

    `export` writes the script's own files, once `run.best_checkpoint()` is final.
    """
    run.save()  # since what follows can take minutes
    partner = judge.fit_partner() if run.args.blend else None
    if partner:
        losses = np.array([judge.losses(partner | {"share": share}) for share in SHARES])
        partner["share"] = choose_share(losses, usual_share)
    valid = judge.scores("valid", partner)
    final = judge.complete(partner)
    valid = final.pop("valid", valid)
    test = judge.scores("test", final.get("partner"))
    baselines = judge.baseline("valid"), judge.baseline("test")

    parts: dict[str, Any] = {}
    if partner:
        parts = {name: {"valid": valid.get(name, {}), "test": test.get(name, {})} for name in ("network", "partner")}
        parts["partner_share"] = partner["share"]
    run.final = final | {"valid": dict(valid.get("blend", {}))}
    run.save()
    if export:
        export()
    run.finish(run.final["valid"], test.get("blend", {}), *baselines, parts)


def choose_share(losses: np.ndarray, usual: float = 0.5) -> float:
    """(SHARES, rows) -> the share nearest to the `usual` one that is within one standard error of the best.

    If one part alone is better than the other by two standard errors, it is the other that must earn its share.
    """
    lead = losses[0] - losses[-1]  # the partner's
    if abs(lead.sum()) > 2 * np.linalg.norm(lead):
        usual = float(lead.sum() > 0)
    order = np.argsort([abs(share - usual) for share in SHARES], kind="stable")
    return SHARES[order[first_as_good_as_best(losses[order])]]


def outputs_by_part(deep: Tensor, partner: Partner | None, apply: Callable[[Partner], Tensor]) -> dict[str, Tensor]:
    """Given the network's outputs, and how to get a partner's, those of each part that `Judge.scores` names."""
    if not partner:
        return {"blend": deep}
    shallow = apply(partner)
    for_network, for_partner = partner.get("sharpnesses", (1, 1))
    blend = (for_network * deep).lerp(for_partner * shallow, partner["share"])
    return {"blend": blend, "network": deep, "partner": shallow}
