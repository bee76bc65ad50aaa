"""The shallow partner of the click networks: logistic regression on the fields' values, and on crosses of them.

A group is one field, or a cross of two or three. Each combination of a group's values has a weight, and the group
has one more for the logarithm of how often training has that combination. Numbers also enter as bent lines.
A warm start fits a correction to the earlier partner, in which a weight moves the less, the more rows it has had.
N rows, F fields, G groups.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import hardware, log, stop
from common.clicks.encoder import Encoder, Group, Partner, Plan, widened
from common.clicks.rows import Arrays, Rows, select
from common.clicks.scores import BATCH_ROWS, ranking_losses
from common.kernels.indices import look_up, spaced
from common.run import Run

MAX_CELLS = 40_000_000  # rows times groups. Of a larger log, a sample is learnt
BYTES_PER_CELL = 60
MAX_KEYS = 10_000_000  # that warm starts may pile up
FIELD_PENALTIES = [1.5, 6.0, 24.0, 60.0]
USUAL_PENALTY = 24.0
CROSS_PENALTIES = [4.0, 16.0, 64.0]
USUAL_CROSS_PENALTY = 16.0
SLOPE_PENALTY = 10.0
BENDS = [-1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2]  # in standard deviations
MAX_BENT_COLUMNS = 50
CURVATURE = 0.1  # about that of a row's log loss. It scales the weights, so that few iterations are needed
MOST_CURVATURE = 0.25  # that a row's log loss can have. Each earlier row holds a weight in place by this much
ITERATIONS = 30
LEAST_GAIN = 10  # of a cross. Chance seldom gives so much
MAX_PAIRS = 40
EXTENDED_PAIRS = 10  # the best pairs, to which a third field is tried
MAX_TRIPLES = 20
MAX_CROSSES = MAX_PAIRS + MAX_TRIPLES
MAX_CROSSED_FIELDS = 60
SCREENED_ROWS = 50_000
FEW_ROWS = 100
HELD_SHARE = 0.2
FOLDS = 5
MIXER = np.int64(0x2545F4914F6CDD1D)


def _additive_plan(fields: int, penalty: float) -> Plan:
    return {"groups": [(field,) for field in range(fields)], "penalties": [penalty] * fields}


def in_memory(rows: Rows, most: float = math.inf) -> Arrays:
    chosen = spaced(len(rows), most)
    return {name: rows.arrays[name][chosen] for name in rows.arrays.keys() & {"ids", "dense", "label", "weight"}}


def sample(*parts: Rows) -> Arrays:
    """The parts' new rows, evenly thinned out to as many as time and the job's memory allow."""
    if "is_new" in parts[0].arrays:
        parts = tuple(Rows(part.take(np.flatnonzero(part.arrays["is_new"]))) for part in parts)
    most_cells = min(MAX_CELLS, hardware.spare_memory() / BYTES_PER_CELL)
    cells = sum(map(len, parts)) * (parts[0].arrays["ids"].shape[1] + MAX_CROSSES)
    share = most_cells / max(cells, 1)
    if share < 1:
        log.info(f"the partner learns from {share:.1%} of the rows")
    thinned = [in_memory(part, share * len(part)) for part in parts]
    return {name: np.concatenate([own[name] for own in thinned]) for name in thinned[0]}


def remembered(run: Run, encoder: Encoder) -> Partner | None:
    """A warm start's partner, for the table rows of an `encoder` that has added values to its own."""
    partner = run.memory.get("partner")
    before: Any = run.memory.get("encoders", {})
    if not partner or (before["mean"], before["edges"]) != (encoder["mean"], encoder["edges"]):
        return None
    codes = partner.get("codes", torch.arange(sum(before["sizes"])))
    new_codes = np.arange(len(codes), sum(encoder["sizes"]))
    return partner | {"codes": widened(codes, before, encoder, new_codes)}


def _keys(ids: np.ndarray, groups: Sequence[Group], codes: Tensor | None = None) -> np.ndarray:
    """(N, G): a hash of each combination. Fields share no ids, so groups share no keys."""
    if codes is not None:
        ids = codes.numpy()[ids]
    keys = np.zeros((len(groups), len(ids)), np.int64)
    for place in range(max(map(len, groups))):
        fields = {number: group[place] for number, group in enumerate(groups) if len(group) > place}
        numbers = list(fields)
        keys[numbers] = (keys[numbers] + ids.T[list(fields.values())] + 1) * MIXER
    return keys.T


def _bent(rows: Arrays) -> np.ndarray:
    numbers = rows.get("dense", np.zeros((len(rows["ids"]), 0), np.float32))
    bends = BENDS if numbers.shape[1] <= MAX_BENT_COLUMNS else []
    return np.hstack([numbers, *(np.maximum(numbers - bend, 0) for bend in bends)])


def _effects(partner: Partner, rows: Arrays) -> tuple[np.ndarray, np.ndarray]:
    """(N, G) of the groups, and the (N,) logits. A combination that training did not have adds nothing."""
    places, is_known = look_up(partner["keys"], _keys(rows["ids"], partner["groups"], partner.get("codes")))
    effects = partner["effects"].numpy()[places] * is_known
    lines = (_bent(rows) * partner["slopes"].numpy()).sum(1)
    return effects, effects.sum(1, dtype=np.float64) + lines + partner["bias"]


def partner_logits(partner: Partner, rows: Arrays) -> Tensor:
    logits = []
    for start in range(0, len(rows["ids"]), BATCH_ROWS):
        stop.check()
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


def unseen_hints(rows: Arrays, plan: Plan, earlier: Partner | None) -> np.ndarray:
    """The `hints` for training rows, each from a partner that has not learnt that row (Wolpert 1992)."""
    folds = np.random.default_rng(1).permutation(len(rows["ids"])) % FOLDS
    found = np.zeros((len(folds), 2 * rows["ids"].shape[1] + 1), np.float32)
    for fold in range(FOLDS):
        partner = fit(select(rows, folds != fold), plan, earlier)
        found[folds == fold] = hints(partner, select(rows, folds == fold))
    return found


def _combinations(
    ids: np.ndarray, groups: Sequence[Group], codes: Tensor | None
) -> tuple[np.ndarray, Tensor, np.ndarray, Tensor]:
    """Those that occur, group after group: their keys, counts and groups. And (G, N) each row's places among them."""
    if codes is not None:  # once, and not again for each group
        ids = codes.numpy()[ids]
    places = np.empty((len(groups), len(ids)), np.int32)
    keys: list[np.ndarray] = []
    counts = []
    for own, group in zip(places, groups, strict=True):
        stop.check()
        distinct, inverse, repeats = np.unique(_keys(ids, [group])[:, 0], return_inverse=True, return_counts=True)
        own[:] = inverse + sum(map(len, keys))
        keys.append(distinct)
        counts.append(torch.from_numpy(repeats).float())
    group_of = np.arange(len(groups), dtype=np.int32).repeat(list(map(len, keys)))
    return np.concatenate(keys), torch.cat(counts), group_of, torch.from_numpy(places)


def _at(values: Tensor, places: Tensor) -> Tensor:
    """values[places], without widening the places to 64 bits."""
    return values.index_select(0, places.flatten()).view_as(places)


def fit(rows: Arrays, plan: Plan, earlier: Partner | None = None) -> Partner:
    """With an `earlier` partner, the plan's groups must begin with its own."""
    if earlier and not len(rows["ids"]):
        return earlier
    groups = plan["groups"]
    known, counts, group_of, places = _combinations(rows["ids"], groups, earlier["codes"] if earlier else None)
    penalties = torch.tensor(plan["penalties"])[group_of]

    totals = counts
    offsets = torch.zeros(len(rows["ids"]))
    old_rows = 0.0
    if earlier:
        old_places, is_old = map(torch.from_numpy, look_up(earlier["keys"], known))
        old_counts = earlier["counts"][old_places] * is_old
        old_slopes = F.pad(earlier["count_slopes"], (0, len(groups) - len(earlier["groups"])))
        old_rows = float(earlier["counts"].sum()) / len(earlier["groups"])  # a row counts once in each group
        totals = counts + old_counts
        rises = old_slopes[group_of] * (totals.log() - old_counts.log1p())
        offsets = partner_logits(earlier, rows) + _at(rises, places).sum(0)
        penalties = penalties + MOST_CURVATURE * old_counts

    # log(count) is log1p of the count among the other rows, which is what a new row will meet.
    numbers = torch.cat([_at(totals.log(), places), torch.from_numpy(_bent(rows).T)]).T  # (N, G + lines)
    centre = numbers.mean(0)
    numbers -= centre
    inertia = old_rows / len(numbers)
    weights, slopes, bias = _logistic_regression(places, counts, penalties, numbers, rows, offsets, inertia)
    of_counts, of_lines = slopes.tensor_split([len(groups)])
    effects = weights + of_counts[group_of] * totals.log1p()
    if earlier:
        old_effects = earlier["effects"][old_places] * is_old
        growth = totals.log1p() - old_counts.log1p()
        effects += old_effects + old_slopes[group_of] * growth
    keys, order = torch.from_numpy(known).sort()
    partner = Partner(
        groups=groups,
        penalties=plan["penalties"],
        keys=keys,
        effects=effects[order],
        counts=totals[order],
        count_slopes=of_counts.clone(),
        mean_effects=_at(effects, places).mean(1),
        slopes=of_lines.clone(),
        bias=float(bias - centre @ slopes),
    )
    return _on_top_of(earlier, partner) if earlier else partner


def _on_top_of(earlier: Partner, own: Partner) -> Partner:
    """Add the earlier slopes, and the combinations that the new rows lack. Past MAX_KEYS, the rarest are forgotten."""
    keys, firsts = np.unique(torch.cat([own["keys"], earlier["keys"]]), return_index=True)
    counts = torch.cat([own["counts"], earlier["counts"]])[firsts]
    effects = torch.cat([own["effects"], earlier["effects"]])[firsts]
    kept = counts.topk(min(len(counts), MAX_KEYS)).indices.sort().values
    own["count_slopes"][: len(earlier["groups"])] += earlier["count_slopes"]
    return own | {
        "codes": earlier["codes"],
        "keys": torch.from_numpy(keys)[kept],
        "effects": effects[kept],
        "counts": counts[kept],
        "slopes": own["slopes"] + earlier["slopes"],
        "bias": own["bias"] + earlier["bias"],
    }


def _principal_axes(numbers: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues and eigenvectors of numbers^T numbers. With fewer rows than columns, only as many are needed."""
    if len(numbers) < numbers.shape[1]:
        _, roots, axes = torch.linalg.svd(numbers.double(), full_matrices=False)
        return roots.square(), axes.T
    return torch.linalg.eigh(sum(block.T @ block for block in map(Tensor.double, numbers.split(SCREENED_ROWS))))


def _logistic_regression(
    places: Tensor,
    counts: Tensor,
    penalties: Tensor,
    numbers: Tensor,
    rows: Arrays,
    offsets: Tensor,
    inertia: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The weights of the combinations, the slopes of the numbers, and the bias, which all add to the `offsets`.

    The slopes are held back as if by earlier rows like these, `inertia` times as many.
    """
    labels = torch.from_numpy(rows["label"])
    row_weights = torch.from_numpy(rows["weight"] / max(rows["weight"].mean(), 1e-30))
    scales = (penalties + CURVATURE * counts).rsqrt()
    values, vectors = _principal_axes(numbers)
    whitening = (vectors * ((1 + inertia) * CURVATURE * values + SLOPE_PENALTY).rsqrt()).float()
    bias_penalty = SLOPE_PENALTY if inertia else 0  # or a few rows without a click would decide it
    bias_scale = 1 / math.sqrt(CURVATURE * len(labels) + bias_penalty)
    free = [torch.zeros(size) for size in (len(counts), len(values), ())]
    optimizer = torch.optim.LBFGS(free, max_iter=ITERATIONS, history_size=8, line_search_fn="strong_wolfe")

    def unscaled() -> tuple[Tensor, Tensor, Tensor]:
        return free[0] * scales, whitening @ free[1], free[2] * bias_scale

    def closure() -> Tensor:
        """Without autograd: on a machine with a GPU, no hogwild worker can be forked after a backward pass."""
        stop.check()
        weights, slopes, bias = unscaled()
        lines = numbers @ slopes
        logits = _at(weights, places).sum(0) + lines + bias + offsets
        pulls = inertia * CURVATURE * lines
        errors = row_weights * (logits.sigmoid() - labels)
        of_weights = (penalties * weights).index_add_(0, places.flatten(), errors.repeat(len(places)))
        free[0].grad = scales * of_weights
        free[1].grad = ((errors + pulls) @ numbers + SLOPE_PENALTY * slopes) @ whitening
        free[2].grad = bias_scale * (errors.sum() + bias_penalty * bias)
        loss = F.binary_cross_entropy_with_logits(logits, labels, row_weights, reduction="sum")
        slope_cost = SLOPE_PENALTY * slopes @ slopes + pulls @ lines
        return loss + (penalties @ weights.square() + slope_cost + bias_penalty * bias**2) / 2

    optimizer.step(closure)
    return unscaled()


Once = Callable[[str, Callable[[], Any]], Any]  # `Run.once`


def choose_and_fit(rows: Arrays, earlier: Partner | None, once: Once = lambda _, compute: compute()) -> Partner:
    fields = rows["ids"].shape[1]
    if len(rows["ids"]) < FEW_ROWS:
        plan = earlier or _additive_plan(fields, USUAL_PENALTY)
    else:
        plan = _extended_plan(rows, earlier) if earlier else _choose_plan(rows, once)
    partner = fit(rows, plan, earlier)
    log.info(f"partner: logistic regression on the fields and {len(partner['groups']) - fields} crosses of them")
    return partner


def _choose_plan(rows: Arrays, once: Once) -> Plan:
    """The fields' penalty, and then that of the crosses, or none.

    A random part of the rows decides, which is larger than the validation data and has not drifted.
    """
    is_held = np.random.default_rng(0).random(len(rows["ids"])) < HELD_SHARE
    train = select(rows, ~is_held)
    valid = select(rows, is_held)
    fields = rows["ids"].shape[1]

    def best_of(plans: list[Plan], name: str) -> Plan:
        losses = [once(f"{name} {number}", partial(_loss, plan, train, valid)) for number, plan in enumerate(plans)]
        return plans[np.argmin(losses)]

    additive = best_of([_additive_plan(fields, penalty) for penalty in FIELD_PENALTIES], "fields' penalty")
    crosses = once("crosses", partial(_promising_crosses, train))
    crossed = [_with_crosses(additive, crosses, penalty) for penalty in CROSS_PENALTIES]
    return best_of([additive, *crossed], "crosses' penalty") if crosses else additive


def _loss(plan: Plan, train: Arrays, valid: Arrays) -> float:
    return float(ranking_losses(partner_logits(fit(train, plan), valid), valid).sum())


def _with_crosses(plan: Plan, crosses: list[Group], penalty: float) -> Plan:
    return Plan(groups=plan["groups"] + crosses, penalties=plan["penalties"] + [penalty] * len(crosses))


def _extended_plan(rows: Arrays, earlier: Partner) -> Plan:
    """The earlier plan, and the pairs on which it errs the most. A night's rows are too few to prove a pair's worth."""
    fields = rows["ids"].shape[1]
    pairs = [pair for pair in combinations(range(min(fields, MAX_CROSSED_FIELDS)), 2) if pair not in earlier["groups"]]
    best = np.argsort(-_gains(rows, earlier, pairs), kind="stable")[: fields + MAX_CROSSES - len(earlier["groups"])]
    return _with_crosses(earlier, [pairs[place] for place in best], USUAL_CROSS_PENALTY)


def _gains(rows: Arrays, additive: Partner, groups: Sequence[Group]) -> np.ndarray:
    """For each group, how much more than by chance the errors of the `additive` model agree within its combinations."""
    rows = {name: array[spaced(len(array), SCREENED_ROWS)] for name, array in rows.items()}
    chances = partner_logits(additive, rows).sigmoid().numpy()
    errors = rows["label"] - chances
    gains = []
    for group in groups:
        stop.check()
        _, cells = np.unique(_keys(rows["ids"], [group])[:, 0], return_inverse=True)
        agreement = np.bincount(cells, errors) ** 2 - np.bincount(cells, errors**2)
        gains.append((agreement / (np.bincount(cells, chances * (1 - chances)) + 3)).sum())
    return np.array(gains)


def _promising_crosses(train: Arrays) -> list[Group]:
    additive = fit(train, _additive_plan(train["ids"].shape[1], USUAL_PENALTY))
    fields = range(min(train["ids"].shape[1], MAX_CROSSED_FIELDS))

    def best(groups: Sequence[Group], most: int) -> list[Group]:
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
    rows = in_memory(train, SCREENED_ROWS)
    additive = fit(rows, _additive_plan(len(fields), USUAL_PENALTY))
    return _gains(rows, additive, list(combinations(fields, 2)))
