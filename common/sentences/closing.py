"""What follows TextNAS's training: its blend with the partner, and the closing scores."""

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from common import log
from common.blend import Assessment, choose_share, finish_blend, first_as_good_as_best
from common.run import Run
from common.sentences import partner, scores
from common.sentences.data import Data
from common.sentences.encoding import Encoded
from common.sentences.partner import Partner

SHARPNESSES = sorted(2 ** np.linspace(-2, 1, 13), key=lambda factor: abs(np.log(factor)))  # 1 is preferred


def logits_by_part(deep: Tensor, shallow: Partner | None, texts: Encoded) -> dict[str, Tensor]:
    """Those of the "blend", given the network's. With a partner, also those of the "network" and the "partner"."""
    if not shallow:
        return {"blend": deep}
    own = partner.partner_logits(shallow, texts)
    for_network, for_partner = shallow["sharpnesses"]
    blend = (for_network * deep).lerp(for_partner * own, shallow["share"])
    return {"blend": blend, "network": deep, "partner": own}


def _blend_with(deep: Tensor, data: Data) -> Partner:
    """Each part's logits are first calibrated by a factor, or the more confident part would dominate the blend."""
    shallow = partner.fit([data.train])
    labels = data.valid.labels
    known = labels >= 0
    if not known.any():
        return shallow | {"sharpnesses": [1.0, 1.0], "share": 0.5}

    def losses(logits: Tensor) -> np.ndarray:
        return F.cross_entropy(logits[known], labels[known], reduction="none").numpy()

    def sharpness(logits: Tensor) -> float:
        return float(SHARPNESSES[first_as_good_as_best(np.array([losses(factor * logits) for factor in SHARPNESSES]))])

    own = partner.partner_logits(shallow, data.valid)
    sharpnesses = [sharpness(deep), sharpness(own)]
    share = choose_share(lambda share: losses((sharpnesses[0] * deep).lerp(sharpnesses[1] * own, share)))
    return shallow | {"sharpnesses": sharpnesses, "share": share}


def close(run: Run, data: Data, batch_size: int, blend: bool, holds_out: bool) -> None:
    """Finish the run. If the validation texts were held out of the training data, the partner ends up with them too."""
    run.save()  # since what follows can take minutes
    model = run.best_model()
    deep = scores.logits_of(model, data.valid, batch_size)
    shallow = None
    if blend and data.train.texts.lengths.sum() <= partner.MAX_TOKENS:
        log.info("partner: logistic regression on words, pairs of words and character n-grams")
        shallow = _blend_with(deep, data)
    elif blend:
        log.info(f"the partner is left out: it takes up to {partner.MAX_TOKENS:,} tokens")
    valid = logits_by_part(deep, shallow, data.valid)
    if shallow and holds_out and len(data.valid):
        shallow |= partner.fit([data.train, data.valid])
    test = logits_by_part(scores.logits_of(model, data.test, batch_size), shallow, data.test)
    if shallow:
        run.final["partner"] = shallow

    name, texts, logits = ("test", data.test, test) if len(data.test) else ("validation", data.valid, valid)
    if len(texts) and run.folder:
        log.info(f"by class, on the {name} data:")
        scores.report_classes(logits["blend"], texts.labels, texts.classes, run.folder / "classes.csv")
    baselines = [scores.baseline(part.labels, data.encoders["counts"]) for part in (data.valid, data.test)]
    valid_scores = _assess(valid, data.valid) if shallow else {"blend": run.best["valid"]}
    finish_blend(run, valid_scores, _assess(test, data.test), baselines)


def _assess(logits: dict[str, Tensor], texts: Encoded) -> Assessment:
    return {name: scores.score(own, texts.labels) for name, own in logits.items()}
