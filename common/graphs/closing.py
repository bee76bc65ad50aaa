"""What follows a graph network's training: its blend with the partner, the error bars, and the closing scores."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from common import log
from common.blend import Assessment, choose_share, finish_blend
from common.graphs import partner, scores, trust
from common.graphs.batches import Encoded
from common.graphs.partner import Partner
from common.run import Run

SHARPNESSES = [0.25, 0.35, 0.5, 0.7, 1.0]


def outputs_by_part(deep: Tensor, shallow: Partner | None, data: Encoded) -> dict[str, Tensor]:
    """Those of the "blend", given the network's. With a partner, also those of the "network" and the "partner"."""
    if not shallow:
        return {"blend": deep}
    own = partner.partner_outputs(shallow, data.graphs, data.encoder)
    blend = (shallow["sharpness"] * deep).lerp(own, shallow["share"])
    return {"blend": blend, "network": deep, "partner": own}


def _blend_with(deep: Tensor, shallow: Partner, valid: Encoded) -> Partner:
    """A classifier's logits are first scaled down, since on a small set it ends up too sure of itself."""

    def losses(outputs: Tensor) -> np.ndarray:
        return partner.label_losses(outputs, valid.targets, valid.encoder).numpy()

    sharpness = 1.0
    if valid.encoder["classes"]:
        sharpness = min(SHARPNESSES, key=lambda factor: losses(factor * deep).sum())
    own = partner.partner_outputs(shallow, valid.graphs, valid.encoder)
    share = choose_share(lambda share: losses((sharpness * deep).lerp(own, share)))
    return shallow | {"sharpness": sharpness, "share": share}


def close(
    run: Run, parts: Mapping[str, Encoded], batch_size: int, blend: bool, with_trust: bool, holds_out: bool
) -> None:
    """Finish the run. If the validation graphs come out of the training data, the partner ends up with them too."""
    train = parts["training"]
    valid = parts.get("validation")
    test = parts.get("test")
    model = run.best_model()
    shallow = None
    if blend and len(train) <= partner.MAX_GRAPHS:
        log.info("partner: kernel ridge regression on fingerprints and descriptors")
        shallow = partner.fit(train.graphs, train.targets, train.encoder) | {"sharpness": 1.0, "share": 0.5}
    elif blend:
        log.info(f"the partner is left out: it takes up to {partner.MAX_GRAPHS:,} graphs")

    of_valid = {}
    if valid:
        deep = scores.outputs_of(model, valid, batch_size)
        if shallow:
            shallow = _blend_with(deep, shallow, valid)
        of_valid = outputs_by_part(deep, shallow, valid)
    trusted = None
    if with_trust and len(train) <= trust.MAX_GRAPHS:
        trusted = trust.fit_trust(train.graphs, valid, of_valid.get("blend"))
    elif with_trust:
        log.info(f"predictions get no similarity or deviation: those take up to {trust.MAX_GRAPHS:,} graphs")
    if shallow and valid and holds_out:
        every_graph = train.graphs.joined(valid.graphs)
        shallow |= partner.fit(every_graph, torch.cat([train.targets, valid.targets]), train.encoder)
        if trusted:
            trusted["library"] = shallow["library"]
    of_test = outputs_by_part(scores.outputs_of(model, test, batch_size), shallow, test) if test else {}

    shown = test or valid
    if shown:
        by_target = scores.score((of_test or of_valid)["blend"], shown).by_target
        scores.report_targets(by_target, run.workspace() / "targets.csv")
    test_scores = _assess(of_test, test)
    if trusted and test:
        test_scores["blend"] |= trust.coverage(trusted, test, of_test["blend"])
    if shallow:
        run.final["partner"] = shallow
    if trusted:
        run.final["trust"] = trusted
    valid_scores = _assess(of_valid, valid) if shallow else {"blend": run.best["valid"]}
    finish_blend(run, valid_scores, test_scores, [scores.baseline(valid), scores.baseline(test)])


def _assess(outputs: Mapping[str, Tensor], data: Encoded | None) -> Assessment:
    if not data:
        return {"blend": {}, "network": {}, "partner": {}}
    return {name: scores.score(own, data).overall for name, own in outputs.items()}
