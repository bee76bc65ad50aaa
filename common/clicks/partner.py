"""The shallow partner of the click networks: logistic regression on the fields' values, and on crosses of them.

A group is one field, or a cross of two or three. Each combination of a group's values has a weight, and the group
has one more for the logarithm of how often training has that combination. Numbers also enter as bent lines.
N rows, F fields, G groups.
"""

import math
from collections.abc import Sequence
from itertools import combinations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import log, stop
from common.clicks.encoder import Group, Partner, Plan
from common.clicks.rows import Arrays, Rows, select
from common.clicks.scores import BATCH_ROWS, ranking_losses

MAX_CELLS = 8_000_000  # rows times columns, which takes a few minutes
FIELD_PENALTIES = [1.5, 6.0, 24.0, 60.0]
USUAL_PENALTY = 24.0
CROSS_PENALTIES = [4.0, 16.0, 64.0]
SLOPE_PENALTY = 10.0
BENDS = [-1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2]  # in standard deviations
MAX_BENT_COLUMNS = 50
CURVATURE = 0.1  # about that of a row's log loss. It scales the weights, so that few iterations are needed
ITERATIONS = 30
LEAST_GAIN = 10  # of a cross. Chance seldom gives so much
MAX_PAIRS = 40
EXTENDED_PAIRS = 10  # the best pairs, to which a third field is tried
MAX_TRIPLES = 20
MAX_CROSSED_FIELDS = 60
SCREENED_ROWS = 50_000
FEW_ROWS = 100
HELD_SHARE = 0.2
FOLDS = 5
MIXER = np.int64(0x2545F4914F6CDD1D)


def _additive_plan(fields: int, penalty: float) -> Plan:
    return {"groups": [(field,) for field in range(fields)], "penalties": [penalty] * fields}


def in_memory(rows: Rows, every: int = 1) -> Arrays:
    names = rows.arrays.keys() & {"ids", "dense", "label", "weight"}
    return {name: np.array(rows.arrays[name][::every]) for name in names}


def _keys(ids: np.ndarray, groups: Sequence[Group]) -> np.ndarray:
    """(N, G): a hash of each combination. Fields share no ids, so groups share no keys."""
    keys = np.zeros((len(groups), len(ids)), np.int64)
    for own, group in zip(keys, groups, strict=True):
        for field in group:
            own[:] = (own + ids[:, field] + 1) * MIXER
    return keys.T


def _bent(rows: Arrays) -> np.ndarray:
    numbers = rows.get("dense", np.zeros((len(rows["ids"]), 0), np.float32))
    bends = BENDS if numbers.shape[1] <= MAX_BENT_COLUMNS else []
    return np.hstack([numbers, *(np.maximum(numbers - bend, 0) for bend in bends)])


def _effects(partner: Partner, rows: Arrays) -> tuple[np.ndarray, np.ndarray]:
    """(N, G) of the groups, and the (N,) logits. A combination that training did not have adds nothing."""
    known = partner["keys"].numpy()
    keys = _keys(rows["ids"], partner["groups"])
    places = np.searchsorted(known, keys).clip(max=len(known) - 1)
    effects = partner["effects"].numpy()[places] * (known[places] == keys)
    lines = (_bent(rows) * partner["slopes"].numpy()).sum(1)
    return effects, effects.sum(1, dtype=np.float64) + lines + partner["bias"]


def partner_logits(partner: Partner, rows: Arrays) -> Tensor:
    logits = []
    for start in range(0, len(rows["ids"]), BATCH_ROWS):
        batch = {name: rows[name][start : start + BATCH_ROWS] for name in rows.keys() & {"ids", "dense"}}
        logits.append(_effects(partner, batch)[1])
    return torch.from_numpy(np.concatenate(logits)).float()


def hints(partner: Partner, rows: Arrays) -> np.ndarray:
    """(N, 2 F + 1) inputs for a stacked network: each field's effect, that of its crosses, and half of the logit.

    Their meaning does not depend on which crosses there are, so a warm start can choose others.
    """
    effects, logits = _effects(partner, rows)
    fields = rows["ids"].shape[1]
    of_crosses = np.zeros((len(effects), fields))
    effects = effects - partner["mean_effects"].numpy()
    for place, group in enumerate(partner["groups"][fields:], fields):
        of_crosses[:, group] += effects[:, place, None]
    return np.column_stack([effects[:, :fields], of_crosses, logits / 2]).astype(np.float32)


def unseen_hints(rows: Arrays, plan: Plan) -> np.ndarray:
    """The `hints` for training rows, each from a partner that has not learnt that row (Wolpert 1992)."""
    folds = np.random.default_rng(1).permutation(len(rows["ids"])) % FOLDS
    found = np.zeros((len(folds), 2 * rows["ids"].shape[1] + 1), np.float32)
    for fold in range(FOLDS):
        partner = fit(select(rows, folds != fold), plan)
        found[folds == fold] = hints(partner, select(rows, folds == fold))
    return found


def fit(rows: Arrays, plan: Plan) -> Partner:
    stop.check()
    groups = plan["groups"]
    keys = _keys(rows["ids"], groups)
    known, inverse, repeats = np.unique(keys, return_inverse=True, return_counts=True)
    places = torch.from_numpy(inverse.reshape(keys.shape))  # (N, G)
    counts = torch.from_numpy(repeats).float()
    group_of = np.zeros(len(known), int)
    group_of[places.numpy()] = np.arange(len(groups))

    # log(count) is log1p of the count among the other rows, which is what a new row will meet.
    numbers = torch.cat([counts.log()[places], torch.from_numpy(_bent(rows))], 1)
    centre = numbers.mean(0)
    penalties = torch.tensor(plan["penalties"])[group_of]
    weights, slopes, bias = _logistic_regression(places, counts, penalties, numbers - centre, rows)
    of_counts, of_lines = slopes.tensor_split([len(groups)])
    effects = weights + of_counts[group_of] * counts.log1p()
    return Partner(
        groups=groups,
        penalties=plan["penalties"],
        keys=torch.from_numpy(known),
        effects=effects,
        mean_effects=effects[places].mean(0),
        slopes=of_lines.clone(),
        bias=float(bias - centre @ slopes),
    )


def _logistic_regression(
    places: Tensor,
    counts: Tensor,
    penalties: Tensor,
    numbers: Tensor,
    rows: Arrays,
) -> tuple[Tensor, Tensor, Tensor]:
    """The weights of the combinations, the slopes of the numbers, and the bias."""
    labels = torch.from_numpy(rows["label"])
    row_weights = torch.from_numpy(rows["weight"] / max(rows["weight"].mean(), 1e-30))
    scales = (penalties + CURVATURE * counts).rsqrt()
    values, vectors = torch.linalg.eigh(CURVATURE * numbers.double().T @ numbers.double())
    whitening = (vectors * (values + SLOPE_PENALTY).rsqrt()).float()
    bias_scale = 1 / math.sqrt(CURVATURE * len(labels))
    free = [torch.zeros(size) for size in (len(counts), numbers.shape[1], ())]
    optimizer = torch.optim.LBFGS(free, max_iter=ITERATIONS, history_size=8, line_search_fn="strong_wolfe")
    entries = places.flatten()

    def unscaled() -> tuple[Tensor, Tensor, Tensor]:
        return free[0] * scales, whitening @ free[1], free[2] * bias_scale

    def closure() -> Tensor:
        """Without autograd: on a machine with a GPU, no hogwild worker can be forked after a backward pass."""
        weights, slopes, bias = unscaled()
        logits = weights.index_select(0, entries).view_as(places).sum(1) + numbers @ slopes + bias
        errors = row_weights * (logits.sigmoid() - labels)
        of_weights = (penalties * weights).index_add_(0, entries, errors[:, None].expand_as(places).flatten())
        free[0].grad = scales * of_weights
        free[1].grad = (errors @ numbers + SLOPE_PENALTY * slopes) @ whitening
        free[2].grad = bias_scale * errors.sum()
        loss = F.binary_cross_entropy_with_logits(logits, labels, row_weights, reduction="sum")
        return loss + (penalties @ weights.square() + SLOPE_PENALTY * slopes @ slopes) / 2

    optimizer.step(closure)
    return unscaled()


def choose_and_fit(rows: Arrays) -> Partner:
    fields = rows["ids"].shape[1]
    partner = fit(rows, _choose_plan(rows) if len(rows["ids"]) >= FEW_ROWS else _additive_plan(fields, USUAL_PENALTY))
    log.info(f"partner: logistic regression on the fields and {len(partner['groups']) - fields} crosses of them")
    return partner


def _choose_plan(rows: Arrays) -> Plan:
    """The fields' penalty, and then that of the crosses, or none.

    A random part of the rows decides, which is larger than the validation data and has not drifted.
    """
    is_held = np.random.default_rng(0).random(len(rows["ids"])) < HELD_SHARE
    train = select(rows, ~is_held)
    valid = select(rows, is_held)

    def loss(partner: Partner) -> float:
        return ranking_losses(partner_logits(partner, valid), valid).sum()

    trials = {penalty: fit(train, _additive_plan(rows["ids"].shape[1], penalty)) for penalty in FIELD_PENALTIES}
    best = additive = min(trials.values(), key=loss)
    crosses = _promising_crosses(train, trials[USUAL_PENALTY])
    for penalty in CROSS_PENALTIES if crosses else []:
        plan = Plan(groups=additive["groups"] + crosses, penalties=additive["penalties"] + [penalty] * len(crosses))
        best = min(best, fit(train, plan), key=loss)
    return best


def _gains(rows: Arrays, additive: Partner, groups: Sequence[Group]) -> np.ndarray:
    """For each group, how much more than by chance the errors of the `additive` model agree within its combinations."""
    rows = {name: array[:: len(array) // SCREENED_ROWS + 1] for name, array in rows.items()}
    chances = partner_logits(additive, rows).sigmoid().numpy()
    errors = rows["label"] - chances
    gains = []
    for group in groups:
        _, cells = np.unique(_keys(rows["ids"], [group])[:, 0], return_inverse=True)
        agreement = np.bincount(cells, errors) ** 2 - np.bincount(cells, errors**2)
        gains.append((agreement / (np.bincount(cells, chances * (1 - chances)) + 3)).sum())
    return np.array(gains)


def _promising_crosses(train: Arrays, additive: Partner) -> list[Group]:
    fields = range(min(train["ids"].shape[1], MAX_CROSSED_FIELDS))

    def best(groups: Sequence[Group], most: int) -> list[Group]:
        stop.check()
        gains = _gains(train, additive, groups)
        return [groups[place] for place in np.argsort(-gains, kind="stable")[:most] if gains[place] > LEAST_GAIN]

    pairs = best(list(combinations(fields, 2)), MAX_PAIRS)
    extended = [{*pair, third} for pair in pairs[:EXTENDED_PAIRS] for third in fields if third not in pair]
    triples = {tuple(sorted(triple)) for triple in extended}
    return pairs + best(sorted(triples), MAX_TRIPLES)


def pair_gains(train: Rows) -> np.ndarray | None:
    """The gains of the pairs (0, 1), (0, 2), ..., which depend on no seed. None if there are too many fields."""
    fields = range(train.arrays["ids"].shape[1])
    if len(fields) > MAX_CROSSED_FIELDS:
        return None
    rows = in_memory(train, every=len(train) // SCREENED_ROWS + 1)
    additive = fit(rows, _additive_plan(len(fields), USUAL_PENALTY))
    return _gains(rows, additive, list(combinations(fields, 2)))
