"""The shallow partner of TextNAS: logistic regression on TF-IDF of words, pairs of words and character n-grams.

A feature is known by a hash. With a pretrained encoder, the mean of a text's vectors is an input too, and the
logits are averaged with those of kernel ridge regression on these means. A warm start is drawn to the earlier weights,
where a cold one is drawn to 0.
N texts, W distinct words, F features, C classes.
"""

import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import hardware, log, stop
from common.checkpoint import Memory
from common.closing import Blending
from common.kernels.indices import look_up, ranges, spaced
from common.run import Run
from common.sentences.encoding import Encoded
from common.sentences.texts import ngrams

MAX_TOKENS = 6_000_000  # which take about a minute. Of more, a sample is learnt
BYTES_PER_TOKEN = 250
BYTES_PER_WEIGHT = 100  # with L-BFGS's history, and the result of each round
MAX_WEIGHTS = 10_000_000  # features times classes
MAX_FEATURES = 500_000
GRAM_SIZES = (2, 3, 4, 5)
WORDS_NORM = 1.0  # the length of each part of a text's input
GRAMS_NORM = 1.3
MEAN_NORM = 1.4
PENALTY = 1.0  # over the number of classes, since among many each has few texts to go by
PRIOR_TEXTS = 2  # of the usual classes, which are added to those of a feature
TELLING_POWER = 0.4
ROUNDS = 3  # of L-BFGS. A stop loses at most one
ITERATIONS = 15  # in a round
MAX_ANCHORS = 8000  # texts, whose kernel matrix takes 256 MB
LEAST_ANCHORED = 1 / 3  # of the texts. A kernel on fewer adds nothing to a regression on all
RIDGE = 0.1
MIXER = np.int64(0x2545F4914F6CDD1D)


class Features(TypedDict):
    keys: Tensor  # sorted
    rarity: Tensor  # the factor on each


class Partner(Features, Blending):
    weights: Tensor  # (F, C)
    centre: Tensor  # of the mean vectors
    slopes: Tensor  # (width, C), on their directions from it
    bias: Tensor
    anchors: NotRequired[Tensor]  # for the kernel, the training texts' directions
    votes: NotRequired[Tensor]  # (anchors, C)


@dataclass(frozen=True)
class Bags:
    """A sparse matrix. Its entries are in the order of their rows."""

    size: int  # the number of rows
    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray

    @cached_property
    def _starts(self) -> Tensor:
        return torch.from_numpy(np.searchsorted(self.rows, np.arange(self.size)))

    def times(self, table: Tensor) -> Tensor:
        columns, values = map(torch.from_numpy, (self.columns, self.values))
        return F.embedding_bag(columns, table, self._starts, mode="sum", per_sample_weights=values)

    def transposed(self, columns: int) -> "Bags":
        stop.check()
        order = np.argsort(self.columns, kind="stable")
        return Bags(columns, self.columns[order], self.rows[order], self.values[order])

    def with_values(self, values: np.ndarray) -> "Bags":
        return replace(self, values=values.astype(np.float32))

    def squares(self) -> np.ndarray:
        return np.bincount(self.rows, self.values**2, self.size)

    def scaled(self, squares: np.ndarray, norm: float) -> "Bags":
        return self.with_values(self.values * norm / np.sqrt(squares[self.rows] + 1e-12))


class Counted(NamedTuple):
    """A text's n-grams are those of its words. They are kept by word, which saves most of the work."""

    terms: Bags  # (N, keys): words and pairs
    words: Bags  # (N, W)
    grams: Bags  # (W, keys)


def _hashes(texts: Iterable[str]) -> np.ndarray:
    return np.array([zlib.crc32(text.encode(errors="replace")) for text in texts], np.int64)


def _counted(lengths: list[int] | np.ndarray, columns: np.ndarray) -> Bags:
    """Each row takes the next `lengths` of the `columns`. An entry that occurs n times gets the value 1 + log n."""
    stop.check()
    rows = np.repeat(np.arange(len(lengths)), lengths)
    distinct, numbers = np.unique(columns, return_inverse=True)
    width = max(len(distinct), 1)
    cells, counts = np.unique(rows * width + numbers, return_counts=True)
    return Bags(len(lengths), cells // width, distinct[cells % width], 1 + np.log(counts, dtype=np.float32))


def _count(parts: Sequence[Encoded], chosen: Any = ...) -> Counted:
    """Of the `chosen` texts. The parts are of one file, so they share its words and tokens."""
    words = parts[0].texts.words
    starts = np.concatenate([part.texts.starts for part in parts])[chosen]
    lengths = np.concatenate([part.texts.lengths for part in parts])[chosen]
    places = ranges(starts, lengths)
    tokens = parts[0].texts.tokens[places].astype(np.int64)

    singles = _hashes(words)[tokens]
    starts_text = places == starts.repeat(lengths)
    pairs = np.where(starts_text, -1, np.roll(singles, 1)) * MIXER + singles
    terms = _counted(2 * lengths, np.column_stack([singles, pairs]).ravel())

    each_grams = [ngrams(word, GRAM_SIZES, "  ") for word in words]
    gram_keys = ~_hashes(chain.from_iterable(each_grams))  # negative, unlike those of words
    return Counted(terms, _counted(lengths, tokens), _counted(list(map(len, each_grams)), gram_keys))


def _mean_vectors(texts: Encoded) -> Tensor:
    """(N, width), where the width is 0 without a pretrained encoder."""
    if texts.vectors is None:
        return torch.zeros(len(texts), 0)
    every_token = torch.arange(len(texts.vectors))
    return F.embedding_bag(every_token, texts.vectors, torch.from_numpy(texts.vector_starts)).float()


def _choose_features(counted: Counted, most: int) -> Features:
    """The commonest of those that occur twice, with their inverse document frequencies."""
    terms, words, grams = counted
    texts_of_word = np.bincount(words.columns, minlength=grams.size)
    keys, numbers = np.unique(np.concatenate([terms.columns, grams.columns]), return_inverse=True)
    texts = np.bincount(numbers, np.concatenate([np.ones(len(terms.rows)), texts_of_word[grams.rows]]))
    most = min(most, max(1, (texts > 1).sum()))
    kept = np.sort(np.argsort(-texts, kind="stable")[:most])
    rarity = 1 + np.log((1 + terms.size) / (1 + texts[kept].clip(max=terms.size)))
    return {"keys": torch.from_numpy(keys[kept]), "rarity": torch.from_numpy(rarity).float()}


def _weighted(counted: Counted, features: Features) -> Counted:
    """TF-IDF, with the numbers of the features for columns."""

    def numbered(bags: Bags) -> Bags:
        stop.check()
        places, known = look_up(features["keys"], bags.columns)
        values = bags.values * features["rarity"].numpy()[places]
        return Bags(bags.size, bags.rows[known], places[known], values[known])

    terms = numbered(counted.terms)
    grams = numbered(counted.grams)
    words = counted.words
    gram_squares = np.bincount(words.rows, words.values**2 * grams.squares()[words.columns], words.size)
    return Counted(terms.scaled(terms.squares(), WORDS_NORM), words.scaled(gram_squares, GRAMS_NORM), grams)


def _transposed(inputs: Counted, features: int) -> Counted:
    terms, words, grams = inputs
    return Counted(terms.transposed(features), words.transposed(grams.size), grams.transposed(features))


def _sums_by_feature(transposed: Counted, by_text: Tensor) -> Tensor:
    """(N, C) -> (F, C). Autograd would find the same, but would sort all the entries again at each iteration."""
    return transposed.terms.times(by_text) + transposed.grams.times(transposed.words.times(by_text))


def _telling(inputs: Counted, targets: Tensor, features: int) -> Tensor:
    """A factor for each feature, by how far its classes differ from those of all texts (Wang and Manning 2012)."""
    presences = Counted(*(bags.with_values(np.ones(len(bags.rows))) for bags in inputs))
    counts = _sums_by_feature(_transposed(presences, features), targets)
    usual = F.normalize(counts.sum(0) + 1, 1, 0)
    shares = F.normalize(counts + PRIOR_TEXTS * usual, 1)
    divergences = (shares * (shares / usual).log()).sum(1).clamp(min=0)
    return (divergences / (divergences.mean() + 1e-12) + 0.2) ** TELLING_POWER


def _logits(inputs: Counted, means: Tensor, partner: Partner) -> Tensor:
    by_word = inputs.grams.times(partner["weights"])  # (W, C)
    of_features = inputs.terms.times(partner["weights"]) + inputs.words.times(by_word)
    directions = MEAN_NORM * F.normalize(means - partner["centre"])
    return of_features + directions @ partner["slopes"] + partner["bias"]


def _kernel(means: Tensor, partner: Partner) -> Tensor:
    """(N, anchors): a Gaussian on the directions of the mean vectors."""
    return (F.normalize(means - partner["centre"]) @ partner["anchors"].T - 1).exp()


def partner_logits(partner: Partner, texts: Encoded) -> Tensor:
    """(N, C)."""
    means = _mean_vectors(texts)
    logits = _logits(_weighted(_count([texts]), partner), means, partner)
    if "anchors" not in partner:
        return logits
    return (logits + torch.cat([_kernel(block, partner) @ partner["votes"] for block in means.split(1024)])) / 2


def _remembered(memory: Memory[Any, Partner], classes: Sequence[str], width: int) -> Partner | None:
    """A warm start's partner, if it is for the same task, with weights of 0 for any further classes."""
    partner = memory.get("partner")
    before = memory["encoders"]["classes"] if partner else []
    if not partner or before != classes[: len(before)] or len(partner["centre"]) != width:
        return None
    widened = partner.copy()
    for name in ("weights", "slopes", "bias", "votes"):
        if name in partner:
            widened[name] = F.pad(partner[name], (0, len(classes) - len(before)))
    return widened


def _extended(earlier: Partner, features: Features, most: int) -> Partner:
    """With those of the features that are new to it, as far as there is room."""
    new = np.flatnonzero(~np.isin(features["keys"], earlier["keys"]))
    new = new[features["rarity"].numpy()[new].argsort(kind="stable")][: max(0, most - len(earlier["keys"]))]
    keys, order = torch.cat([earlier["keys"], features["keys"][new]]).sort()
    rarity = torch.cat([earlier["rarity"], features["rarity"][new]])[order]
    return earlier | {"keys": keys, "rarity": rarity, "weights": F.pad(earlier["weights"], (0, 0, 0, len(new)))[order]}


def fit(parts: Sequence[Encoded], run: Run) -> Partner:
    """Learn from the texts of all these parts of one file."""
    tokens = sum(part.texts.lengths.sum() for part in parts)
    share = min(MAX_TOKENS, hardware.spare_memory() / BYTES_PER_TOKEN) / tokens
    if share < 1:
        log.info(f"the partner learns from {share:.1%} of the texts")
    texts = sum(map(len, parts))
    chosen = spaced(texts, math.ceil(share * texts))
    counted = _count(parts, chosen)
    means = torch.cat([_mean_vectors(part) for part in parts])[chosen]
    targets = torch.cat([part.targets() for part in parts])[chosen]

    name = f"the partner of {len(parts)} parts"
    earlier = _remembered(run.memory, parts[0].classes, means.shape[1])
    start = run.once(name, partial(_starting_point, counted, means, targets, earlier))
    inputs = _weighted(counted, start)
    transposed = _transposed(inputs, len(start["keys"]))
    partner = start
    for number in range(ROUNDS):
        next_round = partial(_logistic_regression, start, inputs, transposed, means, targets, partner)
        partner = run.once(f"{name}, round {number}", next_round)
    return _with_anchors(partner, means, targets) if means.shape[1] else partner


def _starting_point(counted: Counted, means: Tensor, targets: Tensor, earlier: Partner | None) -> Partner:
    """The features, with the `earlier` weights or with 0."""
    classes = targets.shape[1]
    most_weights = int(min(MAX_WEIGHTS, hardware.spare_memory() / BYTES_PER_WEIGHT))
    most_features = min(MAX_FEATURES, most_weights // classes)
    features = _choose_features(counted, most_features)
    features["rarity"] *= _telling(_weighted(counted, features), targets, len(features["keys"]))
    if earlier:
        return _extended(earlier, features, most_features)
    weights = torch.zeros(len(features["keys"]), classes)
    slopes = torch.zeros(means.shape[1], classes)
    return Partner(**features, weights=weights, centre=means.mean(0), slopes=slopes, bias=torch.zeros(classes))


def _logistic_regression(
    start: Partner, inputs: Counted, transposed: Counted, means: Tensor, targets: Tensor, so_far: Partner
) -> Partner:
    """One more round. The penalty is on the distance from the weights of the `start`."""
    free = weights, slopes, bias = so_far["weights"].clone(), so_far["slopes"].clone(), so_far["bias"].clone()
    partner = start | {"weights": weights, "slopes": slopes, "bias": bias}
    optimizer = torch.optim.LBFGS(free, max_iter=ITERATIONS, history_size=5, line_search_fn="strong_wolfe")
    directions = MEAN_NORM * F.normalize(means - start["centre"])
    penalty = PENALTY / len(bias)

    is_absent = (targets.sum(0) == 0) & start["weights"].any(0)  # a class that only earlier days had must not fade
    handicaps = torch.where(is_absent, -1e4, 0)

    def closure() -> Tensor:
        stop.check()
        logits = _logits(inputs, means, partner) + handicaps
        errors = logits.softmax(1) * targets.sum(1, keepdim=True) - targets  # 0 for a text of no class
        weight_moves = weights - start["weights"]
        slope_moves = slopes - start["slopes"]
        weights.grad = _sums_by_feature(transposed, errors).add_(weight_moves, alpha=penalty)
        slopes.grad = directions.T @ errors + penalty * slope_moves
        bias.grad = errors.sum(0)
        distance = weight_moves.square().sum() + slope_moves.square().sum()
        return F.cross_entropy(logits, targets, reduction="sum") + penalty / 2 * distance

    optimizer.step(closure)
    return partner


def _with_anchors(partner: Partner, means: Tensor, targets: Tensor) -> Partner:
    """The texts, or a sample of them, join any earlier anchors, with votes that make up for those ones' errors.

    There is no kernel if the sample would be too thin, or if a warm start leaves no room for it.
    """
    most = min(MAX_ANCHORS, (hardware.spare_memory() / 12) ** 0.5)
    chosen = spaced(len(means), most)
    partner = partner.copy()
    anchors = partner.pop("anchors", means[:0])
    votes = partner.pop("votes", targets[:0])
    if len(chosen) < LEAST_ANCHORED * len(means) or len(anchors) + len(chosen) > most:
        return partner
    means = means[chosen]
    targets = targets[chosen]
    directions = F.normalize(means - partner["centre"])
    to_logits = 1.5 + 2 * np.log(targets.shape[1])  # the lead that a sure answer needs grows with the classes
    errors = to_logits * targets - _kernel(means, partner | {"anchors": anchors}) @ votes
    matrix = _kernel(means, partner | {"anchors": directions}) + RIDGE * torch.eye(len(means))
    own_votes = torch.linalg.solve(matrix, errors)
    return partner | {"anchors": torch.cat([anchors, directions]), "votes": torch.cat([votes, own_votes])}
