"""Scoring a classifier, alone in validation and with its partner as the run closes: accuracy, macro-F1 and the loss."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import closing, log
from common.closing import SHARES, outputs_by_part
from common.run import Run
from common.scores import Scores, first_as_good_as_best, with_errors
from common.sentences.data import CLASSES_SHOWN, Data
from common.sentences.encoding import UNSEEN_LABEL, Encoded
from common.sentences.partner import Partner, fit, partner_logits
from common.tables import predictions

CONFUSIONS_SHOWN = 5
CALIBRATIONS = sorted(2 ** np.linspace(-2, 1, 13), key=lambda factor: abs(np.log(factor)))  # 1 is preferred
USUAL_SHARE = 0.7  # above a half, since only the partner will learn from the held-out texts too


@torch.no_grad()
def logits_by_part(
    model: nn.Module, texts: Encoded, batch_size: int, partner: Partner | None = None
) -> dict[str, Tensor]:
    """(N, classes) on the CPU, for the "blend" and any parts of it. An empty text gets NaN."""
    model.eval()
    device = next(model.parameters()).device
    logits = torch.full((len(texts), len(texts.classes)), math.nan)
    filled = np.flatnonzero(texts.lengths)
    for start in log.counted(range(0, len(filled), batch_size), "scoring"):
        rows = filled[start : start + batch_size]
        batch = texts.batch(rows, device)
        logits[rows] = model(batch["ids"], batch.get("vectors"), batch["lengths"]).cpu()
    return outputs_by_part(logits, partner, partial(partner_logits, texts=texts))


def evaluate(model: nn.Module, texts: Encoded, batch_size: int) -> Scores:
    """The model is left in eval mode."""
    return score(logits_by_part(model, texts, batch_size)["blend"], texts.labels)


def score(logits: Tensor, labels: Tensor) -> Scores:
    """A label that training never saw counts as a mistake, and is left out of the loss.

    Macro-F1 is over the classes that occur or are predicted. Without any text there are no scores.
    """
    if not len(labels):
        return {}
    if not logits.isfinite().all():  # the model has diverged
        return {"accuracy": math.nan, "loss": math.nan}
    scores = {
        "accuracy": (logits.argmax(1) == labels).double().mean().item(),
        "macro_f1": _by_class(logits, labels)["f1"].nanmean().item(),
    }
    loss = F.cross_entropy(logits.double(), labels, ignore_index=UNSEEN_LABEL).item()
    return scores | {"loss": loss if (labels != UNSEEN_LABEL).any() else None}


def baseline(labels: Tensor, counts: Sequence[int]) -> Scores:
    """The scores of always predicting the commonest class. `counts` are the classes' sizes in the training data."""
    logits = torch.tensor(counts).add(0.5).log()  # smoothed, so that an absent class has a finite loss
    return score(logits.expand(len(labels), -1), labels)


def _by_class(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """The columns of the table by class, each (classes,). A score that is not defined is NaN."""
    classes = logits.shape[1]
    guesses = logits.argmax(1)
    actual = labels[labels != UNSEEN_LABEL].bincount(minlength=classes)
    guessed = guesses.bincount(minlength=classes)
    right = labels[guesses == labels].bincount(minlength=classes)
    return {
        "texts": actual,
        "predicted": guessed,
        "precision": right / guessed,
        "recall": right / actual,
        "f1": 2 * right / (actual + guessed),
    }


def report_classes(logits: Tensor, labels: Tensor, classes: Sequence[str]) -> predictions.Block:
    """Log the table by class and the commonest confusions. Returns that table."""
    table = {}
    for title, column in _by_class(logits, labels).items():
        table[title] = [None if math.isnan(value) else round(value, 4) for value in column.tolist()]
    for index, name in enumerate(classes[:CLASSES_SHOWN]):
        log.info(f"  {name}: {log.fields({title: cells[index] for title, cells in table.items()})}")

    pairs = zip(labels.tolist(), logits.argmax(1).tolist(), strict=True)
    confusions = Counter((label, guess) for label, guess in pairs if label not in (guess, UNSEEN_LABEL))
    if confusions:
        log.info("most often confused:")
    for (label, guess), count in confusions.most_common(CONFUSIONS_SHOWN):
        log.info(f"  {classes[label]} was taken for {classes[guess]}: {count:,} texts")
    unseen = int((labels == UNSEEN_LABEL).sum())
    if unseen:
        log.warn(f"{unseen:,} texts have a label that training never saw, and count as mistakes")
    return {"class": classes, **table}


def close(run: Run, data: Data) -> None:
    """Finish the run. If the validation texts were held out of the training data, the partner ends up with them too."""
    closing.close(run, _Judge(run, data))


class _Judge:
    def __init__(self, run: Run, data: Data) -> None:
        self.run = run
        self.data = data
        self.logits = partial(logits_by_part, run.best_model(), batch_size=run.args.eval_batch_size)

    def fit_partner(self) -> Partner | None:
        data = self.data
        log.info("partner: logistic regression on words, pairs of words and character n-grams")
        partner = fit([data.train], self.run)
        deep = self.logits(data.valid)["blend"]
        shallow = partner_logits(partner, data.valid)
        for_network, for_partner = calibration = [self._calibration(deep), self._calibration(shallow)]
        losses = [self._losses((for_network * deep).lerp(for_partner * shallow, share)) for share in SHARES]
        return partner | {"calibration": calibration, "share": closing.choose_share(np.array(losses), USUAL_SHARE)}

    def _calibration(self, logits: Tensor) -> float:
        losses = np.array([self._losses(factor * logits) for factor in CALIBRATIONS])
        return float(CALIBRATIONS[first_as_good_as_best(losses)])

    def _losses(self, logits: Tensor) -> np.ndarray:
        return F.cross_entropy(logits, self.data.valid.labels, ignore_index=UNSEEN_LABEL, reduction="none").numpy()

    def scores(self, part: str, served: Mapping[str, Any]) -> dict[str, Scores]:
        """The last part that the user has is also reported by class."""
        texts = getattr(self.data, part)
        logits = self.logits(texts, partner=served.get("partner"))
        if texts and texts is (self.data.test or self.data.valid):
            log.info(f"by class, on the {part} data:")
            table = report_classes(logits["blend"], texts.labels, texts.classes)
            predictions.write(self.run.workspace() / "classes.csv", [table])
        found = {name: score(own, texts.labels) for name, own in logits.items()}
        found["blend"] = with_errors(lambda rows: score(logits["blend"][rows], texts.labels[rows]), len(texts))
        return found | {"baseline": baseline(texts.labels, self.data.encoders["counts"])}

    def complete(self, partner: Partner | None) -> dict[str, Any]:
        if partner and self.data.valid and not self.run.args.valid_data:
            partner = partner | fit([self.data.train, self.data.valid], self.run)
        return {"partner": partner} if partner else {}
