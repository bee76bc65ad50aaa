"""All that turns a file into a network's inputs, and its outputs into labels. It is fitted on the training graphs."""

from dataclasses import replace
from typing import TypedDict

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from common.errors import InputError
from common.graphs.arrays import ELEMENTS, Graphs, Header, numbered
from common.tables.cells import Vocabulary
from common.tables.columns import name_key

MAX_CLASSES = 10_000
MAX_GRADES = 11  # as from 0 to 10
MAX_FEATURE = 12  # in deviations
Classes = list[list[str]] | None  # the class names of each target, or None for regression


class Encoder(TypedDict):
    header: Header  # the training data's
    classes: Classes
    node_kinds: list[str]  # the rows of the embedding
    seen: list[str]  # those among them that training has met
    edge_kinds: list[str]  # the kinds that have a channel
    feature_mean: list[float]  # what is subtracted from a node's float features
    feature_scale: list[float]  # and the factor on the rest
    mean: list[float]  # these two standardise each target
    deviation: list[float]
    trivial: list[float]  # the outputs of the baseline, which ignores the graph
    seen_rows: Tensor  # a hash of each graph that the network learns from
    merges_twins: bool  # false if the network has turned out to tell them apart


def atom_names(num_atom: int) -> list[str]:
    """The rows of upstream's embedding. Those beyond the elements are named by their numbers."""
    spare = [str(number) for number in range(len(ELEMENTS), num_atom)]
    return ELEMENTS[:num_atom] + spare


def _class_name(value: float) -> str:
    return f"{value:.15g}"


def _may_be_grades(values: np.ndarray, graphs: int) -> bool:
    """Whether the distinct labels are a few whole numbers that recur."""
    return 2 < len(values) <= min(MAX_GRADES, graphs / 2) and not (values % 1).any()


def choose_classes(train: Graphs, task: str | None, earlier: Encoder | None) -> Classes:
    """Without a `task`, it is classification if every target is text or has two values.

    Grades could be either, unless there is the `earlier` encoder of a resumed run or of starting weights.
    """
    named = train.header["classes"]
    values = [np.unique(column[~np.isnan(column)]) for column in train.labels.T]
    for target, found in zip(train.header["targets"], values, strict=True):
        if not len(found):
            raise InputError(f"the training data has no value for {target}; leave it out with --target")
    if any(len(found) == 2 for found in values):  # beside other assays, one without a hit is still of two classes
        values = [np.arange(2.0) if set(found) <= {0, 1} else found for found in values]
    may_guess = "scale" not in train.header  # upstream's pickles are for regression
    targets = list(zip(named, values, strict=True))
    if not task and may_guess and all(names or len(found) == 2 for names, found in targets):
        task = "classification"
    if not task and may_guess and len(values) == 1 and _may_be_grades(values[0], len(train)):
        if not earlier:
            problem = f"the labels are the whole numbers {values[0][0]:g} to {values[0][-1]:g}, which could be classes"
            raise InputError(f"{problem}. Set --task classification or --task regression")
        task = "classification" if earlier["classes"] else "regression"
    if task != "classification":
        if any(named):
            raise InputError("regression needs numbers, but a target has classes; choose some with --target")
        return None

    classes = [names or list(map(_class_name, found)) for names, found in targets]
    all_binary = all(len(names) == 2 for names in classes)
    one_of_many = len(classes) == 1 and 2 < len(classes[0]) <= MAX_CLASSES
    if not (all_binary or one_of_many):
        raise InputError("classification takes one target of 2 to 10,000 classes, or several of 2; see --target")
    return classes


def fit_encoder(train: Graphs, classes: Classes, num_atom: int, standardise: bool, seen_rows: Tensor) -> Encoder:
    """Upstream's pickled data brings the scale of its labels, and every atom then counts as seen."""
    header = train.header
    kinds = atom_names(num_atom) if header.get("features") == "elements" else header["node_kinds"]
    seen = sorted({header["node_kinds"][kind] for kind in np.unique(train.nodes)})

    features = train.features.astype(float)
    centre = features.mean(0)
    if standardise:
        spread = np.maximum(features.std(0), np.ptp(features, axis=0) / 8)  # a rare 0/1 feature must not become huge
        scale = 1 / np.where(spread > 1e-9, spread, np.inf)  # a constant feature is left out
    else:
        centre = np.copysign(0.0, centre)  # the sign of a zero counts in the data's fingerprint
        scale = np.ones_like(centre)

    labels = np.ma.masked_invalid(_labels_of(train, header, classes))
    own_mean = labels.mean(0).filled(0)
    mean, deviation = (0, 1) if classes else header.get("scale", (own_mean, labels.std(0).filled(1)))
    mean, deviation, _ = np.broadcast_arrays(mean, deviation, own_mean)
    deviation = np.where(deviation > 1e-12 * abs(mean), deviation, 1)  # a constant target has only rounding errors
    trivial = _class_logits(labels, len(classes[0])) if classes else (own_mean - mean) / deviation
    return Encoder(
        header=header,
        classes=classes,
        node_kinds=[] if kinds == [""] else kinds,
        seen=kinds if "scale" in header else seen,
        edge_kinds=header["edge_kinds"] or ["edge"],
        feature_mean=centre.tolist(),
        feature_scale=scale.tolist(),
        mean=mean.tolist(),
        deviation=deviation.tolist(),
        trivial=trivial.tolist(),
        seen_rows=seen_rows,
        merges_twins=True,
    )


def carried_over(encoder: Encoder, earlier: Encoder | None) -> Encoder:
    """For a warm start on the same task, with the scales that its weights and its partner were made for."""
    if not earlier or not is_same_task(encoder, earlier):
        return encoder
    return encoder | {
        "seen": sorted({*encoder["seen"], *earlier["seen"]}),
        "feature_mean": earlier["feature_mean"],
        "feature_scale": earlier["feature_scale"],
        "mean": earlier["mean"],
        "deviation": earlier["deviation"],
    }


def is_same_task(one: Encoder, other: Encoder) -> bool:
    def task(own: Encoder) -> list[object]:
        return [own["header"]["targets"], own["classes"], own["node_kinds"], len(own["feature_mean"])]

    return task(one) == task(other)


def _class_logits(labels: np.ma.MaskedArray, classes: int) -> np.ndarray:
    """The outputs that predict the shares of the classes. Half a graph is added to each class."""
    counts = [np.bincount(column.compressed().astype(int), minlength=classes) for column in labels.T]
    logs = np.log(np.array(counts) + 0.5)  # (P, classes)
    return logs[0] if classes > 2 else logs[:, 1] - logs[:, 0]


def encode(graphs: Graphs, encoder: Encoder, standardised: bool) -> Graphs:
    """The graphs with the training data's numbers for kinds and classes, and with their features on its scale.

    A kind of node unseen in training becomes -1, and a kind of edge the first kind. Such a graph gets a note.
    """
    of_molecules = encoder["header"].get("features")
    width = len(encoder["feature_mean"])
    fits = graphs.header.get("features") == of_molecules and graphs.features.shape[1] == width
    if len(graphs.nodes) and not fits:
        wanted = f"plain graphs of {width} float features"
        if of_molecules:
            wanted = f"molecules with --features {of_molecules}"
        raise InputError(f"the model takes {wanted}, but the file last read holds something else")

    seen = set(encoder["seen"])
    node_numbers = {name: k for k, name in enumerate(encoder["node_kinds"] or [""]) if name in seen}
    nodes = _renumbering(graphs.header["node_kinds"], node_numbers)[graphs.nodes]
    edges = graphs.edges.astype(np.int64)
    edge_kinds = _renumbering(graphs.header["edge_kinds"], numbered(encoder["edge_kinds"]))[edges[:, 2]]
    edges[:, 2] = edge_kinds.clip(0)

    notes = list(graphs.rows["note"])
    for what, counts, kinds in (("edge", graphs.num_edges, edge_kinds), ("atom or node", graphs.num_nodes, nodes)):
        owners = np.arange(len(graphs)).repeat(counts)
        for g in owners[kinds < 0]:
            notes[g] = f"has a kind of {what} unseen in training"

    mean = np.array(encoder["feature_mean"], np.float32)
    scale = np.array(encoder["feature_scale"], np.float32)
    features = (graphs.features.reshape(len(nodes), width) - mean) * scale
    if standardised:
        features = features.clip(-MAX_FEATURE, MAX_FEATURE)
    rows = graphs.rows | {"note": notes}
    labels = _labels_of(graphs, encoder["header"], encoder["classes"])
    return replace(graphs, rows=rows, nodes=nodes, edges=edges, features=features, labels=labels)


def _renumbering(names: list[str], numbers: dict[str, int]) -> np.ndarray:
    known = Vocabulary(numbers, grow=False)
    return np.array([numbers.get(known.spelling(name), -1) for name in names], np.int64)


def _labels_of(graphs: Graphs, header: Header, every_class: Classes) -> np.ndarray:
    """(graphs, P) the labels of the training data's targets, found by name. Classes get the training data's numbers."""
    wanted = header["targets"]
    own = graphs.header["targets"]
    if len(set(map(name_key, wanted))) == len(wanted):  # else they differ only in case or punctuation
        wanted = list(map(name_key, wanted))
        own = list(map(name_key, own))
    labels = np.full((len(graphs), len(wanted)), np.nan)
    for p, target in enumerate(wanted):
        if target not in own:
            continue
        labels[:, p] = graphs.labels[:, own.index(target)]
        own_classes = graphs.header["classes"][own.index(target)]
        classes = every_class[p] if every_class else []
        if classes or own_classes:
            known = ~np.isnan(labels[:, p])
            found = [own_classes[int(value)] if own_classes else _class_name(value) for value in labels[known, p]]
            numbers = _renumbering(found, numbered(classes))
            if -1 in numbers:
                stranger = found[numbers.argmin()]
                raise InputError(f"{target} has the class {stranger!r}, which the training data does not have")
            labels[known, p] = numbers
    return labels


def decode(outputs: Tensor, encoder: Encoder) -> np.ndarray:
    """(graphs, P) values in the labels' units, or (graphs, P, classes) probabilities."""
    if not encoder["classes"]:
        return outputs.double().numpy() * encoder["deviation"] + encoder["mean"]
    is_binary = len(encoder["classes"][0]) == 2  # then there is one output a target, and the first class's logit is 0
    logits = F.pad(outputs[..., None], (1, 0)) if is_binary else outputs[:, None]
    return logits.double().softmax(2).numpy()
