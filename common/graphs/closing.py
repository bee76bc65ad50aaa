"""Judging a graph network: its scores, its blend with the partner, and how far to trust its predictions."""

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor, nn

from common import closing, log
from common.closing import SHARES
from common.graphs import partner as ridge
from common.graphs.batches import Encoded
from common.graphs.encoder import decode
from common.graphs.partner import Library, Partner
from common.run import Run
from common.scores import auc, with_errors
from common.tables import predictions

Scores = dict[str, float]

MAX_TARGETS_SHOWN = 30
LEAST_PROBABILITY = 1e-15  # which keeps the log loss finite
CALIBRATIONS = [0.25, 0.35, 0.5, 0.7, 1.0]  # factors on a classifier's logits
MAX_TRUSTED_GRAPHS = 100_000
LEAST_LABELS = 19  # fewer cannot show where 95% of the errors end
Z_95 = 1.959964


class Trust(TypedDict):
    library: Library  # of the training graphs
    scales: NotRequired[list[float]]  # for regression, each target's std at a strangeness of 1, in its deviations


@torch.no_grad()
def outputs_of(model: nn.Module, data: Encoded) -> Tensor:
    """(graphs, outputs), with NaN for a graph without nodes. The model is left in eval mode."""
    model.eval()
    device = next(model.parameters()).device
    outputs = torch.full((len(data), len(data.encoder["trivial"])), np.nan)
    pieces = list(data.pieces(np.arange(len(data)), data.args.test_batch_size))
    for rows in log.counted(pieces, "scoring"):
        outputs[rows] = model(data.batch(rows, device)).cpu()
    return outputs


def by_part(deep: Tensor, partner: Partner | None, data: Encoded) -> dict[str, Tensor]:
    """The outputs of the "blend", given the network's. With a partner, also the "network"'s and the "partner"'s."""
    return closing.outputs_by_part(deep, partner, lambda own: ridge.partner_outputs(own, data.graphs, data.encoder))


def score_target(predicted: np.ndarray, labels: np.ndarray) -> Scores:
    """`predicted` is (labels,) values, or (labels, classes) probabilities."""
    if predicted.ndim == 1:
        errors = predicted - labels
        mse = np.square(errors).mean()
        return {"mae": abs(errors).mean(), "mse": mse, "rmse": mse**0.5}
    of_true_class = predicted[np.arange(len(labels)), labels.astype(int)]
    scores = {
        "accuracy": (predicted.argmax(1) == labels).mean(),
        "logloss": -np.log(of_true_class.clip(LEAST_PROBABILITY)).mean(),
    }
    if predicted.shape[1] == 2:
        area = auc(predicted[:, 1], labels, 1 - labels)
        if area is not None:
            scores["auc"] = area
    return scores


def score(outputs: Tensor, data: Encoded, rows: Any = ...) -> tuple[Scores, dict[str, Scores]]:
    """The scores over all labels that are there, and each target's. The overall AUC is the mean of the targets'."""
    predicted = decode(outputs[rows], data.encoder)
    labels = data.graphs.labels[rows]
    known = ~np.isnan(labels) & (data.graphs.num_nodes[rows] > 0)[:, None]
    by_target = {}
    for p, target in enumerate(data.encoder["header"]["targets"]):
        own = known[:, p]
        if own.any():
            by_target[target] = {"labels": int(own.sum()), **score_target(predicted[own, p], labels[own, p])}
    overall = score_target(predicted[known], labels[known]) if by_target else {}
    overall.pop("auc", None)
    areas = [scores["auc"] for scores in by_target.values() if "auc" in scores]
    if areas:
        overall["auc"] = sum(areas) / len(areas)
    return {name: float(value) for name, value in overall.items()}, by_target


def evaluate(model: nn.Module, data: Encoded | None) -> Scores:
    """Without data there are no scores."""
    return score(outputs_of(model, data), data)[0] if data else {}


def baseline(data: Encoded) -> Scores:
    """The scores of always predicting the training data's mean, or its shares of the classes."""
    outputs = torch.tensor(data.encoder["trivial"]).expand(len(data), -1)
    return score(outputs, data)[0]


def log_targets(by_target: dict[str, Scores]) -> None:
    if len(by_target) > 1:
        for target in list(by_target)[:MAX_TARGETS_SHOWN]:
            log.info(f"  {target}: {log.fields(by_target[target])}")


def strangeness(similarity: np.ndarray) -> np.ndarray:
    """The error is taken to be three times as large with nothing in common as with everything."""
    return 1.5 - similarity


def close(run: Run, data: dict[str, Encoded]) -> None:
    """Finish the run. If the validation graphs come out of the training data, the partner ends up with them too."""
    closing.close(run, _Judge(run, data))


class _Judge:
    def __init__(self, run: Run, data: dict[str, Encoded]) -> None:
        self.run = run
        self.train = data["training"]
        names = {"valid": "validation", "test": "test"}
        self.parts = {part: data[name] for part, name in names.items() if name in data}
        model = run.best_model()
        self.deep = {part: outputs_of(model, own) for part, own in self.parts.items()}

    def fit_partner(self) -> Partner | None:
        train = self.train
        log.info("partner: kernel ridge regression on fingerprints and descriptors")
        partner = ridge.fit(train.graphs, train.targets, train.encoder, self.run.memory)
        if "valid" not in self.parts:
            return partner | {"share": 0.5}
        deep = self.deep["valid"]
        shallow = ridge.partner_outputs(partner, self.parts["valid"].graphs, train.encoder)
        factors = CALIBRATIONS if train.encoder["classes"] else [1.0]  # on a small set it ends up too sure of itself
        factor = min(factors, key=lambda own: self._losses(own * deep).sum())
        losses = np.array([self._losses((factor * deep).lerp(shallow, share)) for share in SHARES])
        return partner | {"calibration": [factor, 1.0], "share": closing.choose_share(losses)}

    def _losses(self, outputs: Tensor) -> np.ndarray:
        """For each validation graph, in the terms of the main score."""
        encoder = self.train.encoder
        targets = self.parts["valid"].targets
        if self.train.metric != "mae":
            return ridge.label_losses(outputs, targets, encoder).numpy()
        return np.nansum((outputs - targets).abs().numpy() * encoder["deviation"], 1)

    def scores(self, part: str, served: Mapping[str, Any]) -> dict[str, Scores]:
        """The last part that the user has is also reported by target."""
        if part not in self.parts:
            return {}
        data = self.parts[part]
        outputs = by_part(self.deep[part], served.get("partner"), data)
        found = {name: score(own, data)[0] for name, own in outputs.items() if name != "blend"}
        found["blend"] = with_errors(lambda rows: score(outputs["blend"], data, rows)[0], len(data))
        if part == list(self.parts)[-1]:
            self._write_targets(score(outputs["blend"], data)[1])
        if "scales" in served.get("trust", {}):
            trust = served["trust"]
            margins = Z_95 * np.array(trust["scales"]) - _relative_errors(outputs["blend"], data, trust)
            margins = margins[~np.isnan(margins)]
            if len(margins):
                found["blend"]["coverage"] = float(np.mean(margins >= 0))
        return found | {"baseline": baseline(data)}

    def complete(self, partner: Partner | None) -> dict[str, Any]:
        args = self.run.args
        train = self.train
        valid = self.parts.get("valid")
        trust = None
        if args.trust and len(train) > MAX_TRUSTED_GRAPHS:
            log.info(f"predictions get no similarity or deviation: those take up to {MAX_TRUSTED_GRAPHS:,} graphs")
        elif args.trust:
            trust = self._fit_trust(partner)
        if partner and valid and args.valid_fraction and not args.valid_data:
            every_graph = train.graphs.joined(valid.graphs)
            every_target = torch.cat([train.targets, valid.targets])
            partner = partner | ridge.fit(every_graph, every_target, train.encoder, self.run.memory)
            if trust:  # a warm start's partner knows more graphs, and that of a large set fewer
                libraries = partner["library"], ridge.library_of(every_graph)
                trust["library"] = max(libraries, key=lambda own: len(own["sizes"]))
        return {name: value for name, value in {"partner": partner, "trust": trust}.items() if value}

    def _fit_trust(self, partner: Partner | None) -> Trust:
        trust = Trust(library=ridge.library_of(self.train.graphs))
        valid = self.parts.get("valid")
        if not valid or self.train.encoder["classes"]:
            return trust
        outputs = by_part(self.deep["valid"], partner, valid)
        errors = _relative_errors(outputs["blend"], valid, trust)
        if partner and self.run.args.split == "random":  # a hundred validation labels say little of the largest 5%
            of_blend, of_partner = ((outputs[name] - valid.targets).abs().nanmean() for name in ("blend", "partner"))
            sizes, similarity = map(np.asarray, partner["left_out"])
            gain = float(of_blend / (of_partner + 1e-30))
            errors = np.vstack([errors, gain * sizes / strangeness(similarity)[:, None]])
        return trust | {"scales": list(map(_conformal_scale, errors.T))}

    def _write_targets(self, by_target: dict[str, Scores]) -> None:
        log_targets(by_target)
        rows = [{"target": target, **scores} for target, scores in by_target.items()]
        if rows:
            table = {name: [row.get(name) for row in rows] for name in max(rows, key=len)}  # some may lack an AUC
            predictions.write(self.run.workspace() / "targets.csv", [table])


def _relative_errors(outputs: Tensor, data: Encoded, trust: Trust) -> np.ndarray:
    similarity = ridge.nearest_similarity(data.graphs, trust["library"])
    return (outputs - data.targets).abs().numpy() / strangeness(similarity)[:, None]


def _conformal_scale(errors: np.ndarray) -> float:
    """The deviation at which 95% of the errors lie within 1.96 of it (split conformal prediction)."""
    known = np.sort(errors[~np.isnan(errors)])
    place = int(np.ceil(0.95 * (len(known) + 1))) - 1
    return float(known[place]) / Z_95 if len(known) >= LEAST_LABELS else np.nan
