"""The shallow partner of TextNAS: logistic regression on TF-IDF of words, pairs of words and character n-grams.

A feature is known by a hash. With a pretrained encoder, the mean of a text's vectors is an input too, and on few
texts the logits are averaged with those of kernel ridge regression on these means.
N texts, W distinct words, F features, C classes.
"""

import zlib
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import stop
from common.closing import Blending
from common.kernels.ranges import ranges
from common.sentences.encoding import Encoded
from common.sentences.texts import ngrams

MAX_TOKENS = 6_000_000  # which take a few minutes
MAX_WEIGHTS = 10_000_000  # features times classes
MAX_FEATURES = 500_000
GRAM_SIZES = (2, 3, 4, 5)
WORDS_NORM = 1.0  # the length of each part of a text's input
GRAMS_NORM = 1.3
MEAN_NORM = 1.4
PENALTY = 1.0  # over the number of classes, since among many each has few texts to go by
PRIOR_TEXTS = 2  # of the usual classes, which are added to those of a feature
TELLING_POWER = 0.4
ITERATIONS = 40
MAX_ANCHORS = 8000  # texts, whose kernel matrix takes 256 MB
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


class Bags(NamedTuple):
    """A sparse matrix. Its entries are in the order of their rows."""

    size: int  # the number of rows
    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray

    def times(self, table: Tensor) -> Tensor:
        starts = torch.from_numpy(np.searchsorted(self.rows, np.arange(self.size)))
        values = torch.from_numpy(self.values).float()
        return F.embedding_bag(torch.from_numpy(self.columns), table, starts, mode="sum", per_sample_weights=values)

    def transposed(self, columns: int) -> "Bags":
        order = np.argsort(self.columns, kind="stable")
        return Bags(columns, self.columns[order], self.rows[order], self.values[order])

    def squares(self) -> np.ndarray:
        return np.bincount(self.rows, self.values**2, self.size)

    def scaled(self, squares: np.ndarray, norm: float) -> "Bags":
        return self._replace(values=self.values * norm / np.sqrt(squares[self.rows] + 1e-12))


class Counted(NamedTuple):
    """A text's n-grams are those of its words. They are kept by word, which saves most of the work."""

    terms: Bags  # (N, keys): words and pairs
    words: Bags  # (N, W)
    grams: Bags  # (W, keys)


def _hashes(texts: Iterable[str]) -> np.ndarray:
    return np.array([zlib.crc32(text.encode(errors="replace")) for text in texts], np.int64)


def _counted(lengths: list[int] | np.ndarray, columns: np.ndarray) -> Bags:
    """Each row takes the next `lengths` of the `columns`. An entry that occurs n times gets the value 1 + log n."""
    rows = np.repeat(np.arange(len(lengths)), lengths)
    distinct, numbers = np.unique(columns, return_inverse=True)
    width = max(len(distinct), 1)
    cells, counts = np.unique(rows * width + numbers, return_counts=True)
    return Bags(len(lengths), cells // width, distinct[cells % width], 1 + np.log(counts))


def _count(parts: Sequence[Encoded]) -> Counted:
    """The parts are of one file, so they share its words and tokens."""
    words = parts[0].texts.words
    starts = np.concatenate([part.texts.starts for part in parts])
    lengths = np.concatenate([part.texts.lengths for part in parts])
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


def _choose_features(counted: Counted, classes: int) -> Features:
    """The commonest of those that occur twice, with their inverse document frequencies."""
    terms, words, grams = counted
    texts_of_word = np.bincount(words.columns, minlength=grams.size)
    keys, numbers = np.unique(np.concatenate([terms.columns, grams.columns]), return_inverse=True)
    texts = np.bincount(numbers, np.concatenate([np.ones(len(terms.rows)), texts_of_word[grams.rows]]))
    most = min(MAX_FEATURES, MAX_WEIGHTS // classes, max(1, (texts > 1).sum()))
    kept = np.sort(np.argsort(-texts, kind="stable")[:most])
    rarity = 1 + np.log((1 + terms.size) / (1 + texts[kept].clip(max=terms.size)))
    return {"keys": torch.from_numpy(keys[kept]), "rarity": torch.from_numpy(rarity).float()}


def _weighted(counted: Counted, features: Features) -> Counted:
    """TF-IDF, with the numbers of the features for columns."""
    keys = features["keys"].numpy()

    def look_up(bags: Bags) -> Bags:
        places = np.searchsorted(keys, bags.columns).clip(max=len(keys) - 1)
        known = keys[places] == bags.columns
        values = bags.values * features["rarity"].numpy()[places]
        return Bags(bags.size, bags.rows[known], places[known], values[known])

    terms = look_up(counted.terms)
    grams = look_up(counted.grams)
    words = counted.words
    gram_squares = np.bincount(words.rows, words.values**2 * grams.squares()[words.columns], words.size)
    return Counted(terms.scaled(terms.squares(), WORDS_NORM), words.scaled(gram_squares, GRAMS_NORM), grams)


def _telling(inputs: Counted, targets: Tensor, features: int) -> Tensor:
    """A factor for each feature, by how far its classes differ from those of all texts (Wang and Manning 2012)."""
    terms, words, grams = (bags._replace(values=np.ones(len(bags.rows))) for bags in inputs)
    by_word = words.transposed(grams.size).times(targets)
    counts = terms.transposed(features).times(targets) + grams.transposed(features).times(by_word)  # (F, C)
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


def fit(parts: Sequence[Encoded]) -> Partner:
    """Learn from the texts of all these parts of one file."""
    classes = len(parts[0].classes)
    counted = _count(parts)
    means = torch.cat([_mean_vectors(part) for part in parts])
    targets = torch.cat([part.targets() for part in parts])
    features = _choose_features(counted, classes)
    features["rarity"] *= _telling(_weighted(counted, features), targets, len(features["keys"]))
    inputs = _weighted(counted, features)
    weights = torch.zeros(len(features["keys"]), classes, requires_grad=True)
    slopes = torch.zeros(means.shape[1], classes, requires_grad=True)
    bias = torch.zeros(classes, requires_grad=True)
    partner = Partner(**features, weights=weights, centre=means.mean(0), slopes=slopes, bias=bias)
    free = [weights, slopes, bias]
    optimizer = torch.optim.LBFGS(free, max_iter=ITERATIONS, history_size=5, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        stop.check()
        loss = F.cross_entropy(_logits(inputs, means, partner), targets, reduction="sum")
        loss = loss + PENALTY / (2 * classes) * (weights.square().sum() + slopes.square().sum())
        optimizer.zero_grad()
        loss.backward()
        return loss

    optimizer.step(closure)
    if means.shape[1] and len(means) <= MAX_ANCHORS:
        partner["anchors"] = F.normalize(means - partner["centre"])
        matrix = _kernel(means, partner) + RIDGE * torch.eye(len(means))
        to_logits = 1.5 + 2 * np.log(classes)  # the lead that a sure answer needs grows with the classes
        partner["votes"] = torch.linalg.solve(matrix, to_logits * targets)
    return partner | {"weights": weights.detach(), "slopes": slopes.detach(), "bias": bias.detach()}
