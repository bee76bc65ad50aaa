"""How a run ends: the shallow partner is fitted, validation chooses its share of the blend, and each part is scored."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from common.run import Run
from common.scores import Scores, first_as_good_as_best

# A dict, since it is stored in best.pt. Beside its own weights it has its "share" of the blend, and the "sharpnesses",
# factors that calibrate the network's outputs and its own, so that the more confident part does not dominate.
Partner = dict[str, Any]
# The first that validates within one standard error of the best is taken. So with few rows the share leans to a half.
SHARES = sorted((tenths / 10 for tenths in range(11)), key=lambda share: abs(share - 0.5))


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


def close(run: Run, judge: Judge, export: Callable[[], None] | None = None) -> None:
    """Finish the run. A stop on the way leaves it unfinished, and all of this is done again on the resume.

    `export` writes the script's own files, once `run.best_checkpoint()` is final.
    """
    run.save()  # since what follows can take minutes
    partner = judge.fit_partner() if run.args.blend else None
    if partner:
        blends = [{"sharpnesses": [1.0, 1.0]} | partner | {"share": share} for share in SHARES]
        partner = blends[first_as_good_as_best(np.array(list(map(judge.losses, blends))))]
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


def outputs_by_part(deep: Tensor, partner: Partner | None, apply: Callable[[Partner], Tensor]) -> dict[str, Tensor]:
    """Given the network's outputs, and how to get a partner's, those of each part that `Judge.scores` names."""
    if not partner:
        return {"blend": deep}
    shallow = apply(partner)
    for_network, for_partner = partner["sharpnesses"]
    blend = (for_network * deep).lerp(for_partner * shallow, partner["share"])
    return {"blend": blend, "network": deep, "partner": shallow}
