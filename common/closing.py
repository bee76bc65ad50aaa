"""How a run ends: the shallow partner is fitted, validation chooses its share of the blend, and each part is scored."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypedDict, TypeVar

import numpy as np
from torch import Tensor

from common.run import Run
from common.scores import Scores, first_as_good_as_best

SHARES = [tenths / 10 for tenths in range(11)]


class Blending(TypedDict, total=False):
    """What every partner has beside its own weights. Like all records in a checkpoint, it is a dict of plain values."""

    share: float  # of the blend
    calibration: list[float]  # factors on the network's outputs and on its own, so that neither is too confident


Partner = TypeVar("Partner", bound=Blending)


class Judge(Protocol[Partner]):
    """What each kind of data tells `close` about the best network. A `part` is "valid" or "test"."""

    def fit_partner(self) -> Partner | None:
        """On the training rows, with the share that validation prefers. None if the data can have none."""

    def scores(self, part: str, served: Mapping[str, Any]) -> Mapping[str, Scores]:
        """Those of the "blend" and the "baseline", and with a partner of the "network" and the "partner".

        `served` is what `complete` returns, or for validation just the "partner". Empty without such rows.
        """

    def complete(self, partner: Partner | None) -> dict[str, Any]:
        """Once validation is over, learn from the held-out rows too. Returns what best.pt gains or has replaced."""


def close(run: Run, judge: Judge[Any], export: Callable[[], None] | None = None) -> None:
    """Finish the run. A stop on the way leaves it unfinished, and the resume goes on from there.

    `export` writes the script's own files, once `run.best_checkpoint()` is final.
    """
    run.save()  # since what follows can take minutes
    partner = run.once("partner", judge.fit_partner) if run.args.blend else None
    valid = run.once("validation scores", lambda: judge.scores("valid", {"partner": partner}))
    final = run.once("final", lambda: judge.complete(partner))
    test = run.once("test scores", lambda: judge.scores("test", final))

    parts: dict[str, Any] = {}
    if partner:
        parts = {name: {"valid": valid.get(name, {}), "test": test.get(name, {})} for name in ("network", "partner")}
        parts["partner_share"] = partner["share"]
    run.final = final | {"valid": dict(valid.get("blend", {}))}
    run.pieces = {}
    run.save()
    if export:
        export()
    run.finish(run.final["valid"], test.get("blend", {}), valid.get("baseline", {}), test.get("baseline", {}), parts)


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
    blending: Blending = partner
    for_network, for_partner = blending.get("calibration", [1, 1])
    blend = (for_network * deep).lerp(for_partner * shallow, partner["share"])
    return {"blend": blend, "network": deep, "partner": shallow}
