"""The vocabulary, and texts as batches of its row numbers."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.sentences.labels import GRADES, grade_targets, to_binary
from common.sentences.texts import Texts
from common.sentences.tokens import ngrams

PAD = 0  # the first two rows of the vocabulary
UNKNOWN = 1
UNSEEN_LABEL = -1  # in place of a class number: training did not have this label
NO_LABEL = -2
MAX_NGRAMS = 30_000
MIN_WORDS_PER_NGRAM = 3
NGRAMS_PER_WORD = 23


@dataclass(frozen=True)
class Encoding:
    """The flags that a model and its input must agree on. `cli.pick` fills each field from the flag of its name."""

    max_input_length: int
    lowercase: bool
    subwords: bool
    is_binary: bool


def build_vocabulary(parts: Iterable[Texts], min_count: int, subwords: bool) -> list[str]:
    """The two special rows, the words in alphabetical order, and then the n-grams that most words share."""
    counts: Counter[str] = Counter()
    for part in parts:
        counts += part.word_counts()
    words = sorted(word for word, uses in counts.items() if uses >= min_count)
    shared: Counter[str] = Counter()
    if subwords:
        for word in sorted(counts):
            shared.update(ngrams(word))
    grams = [gram for gram, uses in shared.most_common(MAX_NGRAMS) if uses >= MIN_WORDS_PER_NGRAM]
    return ["<pad>", "<unknown>", *words, *grams]


class Encoded:
    """Texts as rows of the embedding table, and their labels as class numbers, or with `graded` as grades."""

    def __init__(
        self,
        texts: Texts,
        encoders: Mapping[str, Any],
        encoding: Encoding,
        graded: bool = False,
        rows: Mapping[str, int] | None = None,
    ) -> None:
        """`rows` are the `vocabulary_rows`, for a caller that keeps them."""
        self.texts = texts
        self.classes = encoders["classes"]
        self.graded = graded
        self.limit = encoding.max_input_length
        self.pieces = _pieces(texts.words, rows or vocabulary_rows(encoders["vocabulary"]), encoding.subwords)
        self.vectors: Tensor | None = None  # as Pretrained.vectors gives them
        self._kept = texts.lengths.clip(max=self.limit)
        self._vector_starts = self._kept.cumsum() - self._kept
        if graded:
            self.labels = _numbered(texts.labels, GRADES)
        elif encoding.is_binary:
            self.labels = _numbered(to_binary(texts.labels), self.classes)
        else:
            self.labels = _numbered(texts.labels, self.classes)

    def __len__(self) -> int:
        return len(self.texts)

    def batch(self, rows: np.ndarray) -> Tensor:
        """(B, longest, G): each token's word and then its n-grams, filled up with PAD."""
        starts = self.texts.starts[rows, None]  # (B, 1)
        lengths = self.texts.lengths[rows, None].clip(max=self.limit)
        places = np.arange(lengths.max())
        words = self.texts.tokens.take(starts + places, mode="clip")  # (B, longest)
        words = np.where(places < lengths, words, -1)  # the last row of `pieces` is the padding's
        return torch.from_numpy(self.pieces.take(words, axis=0))

    def inputs(self, rows: np.ndarray) -> list[Tensor]:
        """The arguments of the model: the batch, and any pretrained vectors, (B, longest, width)."""
        if self.vectors is None:
            return [self.batch(rows)]
        places = self._vector_starts[rows, None] + np.arange(self._kept[rows].max())
        return [self.batch(rows), self.vectors[places.clip(max=len(self.vectors) - 1)]]

    def mean_vectors(self) -> Tensor:
        """(N, width), where the width is 0 without pretrained vectors."""
        if self.vectors is None:
            return torch.zeros(len(self), 0)
        every_token = torch.arange(len(self.vectors))
        return F.embedding_bag(every_token, self.vectors, torch.from_numpy(self._vector_starts)).float()

    def targets(self) -> Tensor:
        """(N, classes) probabilities. A text whose label is no class has none."""
        if self.graded:
            return grade_targets(len(self.classes))[self.labels]
        return (self.labels[:, None] == torch.arange(len(self.classes))).float()

    def has_known_word(self) -> np.ndarray:
        """(N,). Punctuation does not count."""
        is_word = np.array([any(map(str.isalnum, word)) for word in self.texts.words], bool)
        is_known = is_word & (self.pieces[:-1, 0] != UNKNOWN)
        known_before = np.append(0, is_known[self.texts.tokens].cumsum())
        return known_before[self.texts.starts + self._kept] > known_before[self.texts.starts]


def vocabulary_rows(vocabulary: Sequence[str]) -> dict[str, int]:
    return {piece: row for row, piece in enumerate(vocabulary) if row > UNKNOWN}


def _pieces(words: Sequence[str], rows: Mapping[str, int], subwords: bool) -> np.ndarray:
    """(words + 1, G): each word's row in the vocabulary, and then those of its n-grams. The last row is all PAD."""
    width = 1 + NGRAMS_PER_WORD if subwords else 1
    pieces = np.full((len(words) + 1, width), PAD, np.int32)
    for index, word in enumerate(words):
        own = [rows.get(word, UNKNOWN)]
        if subwords:
            own += [rows[gram] for gram in ngrams(word) if gram in rows][:NGRAMS_PER_WORD]
        pieces[index, : len(own)] = own
    return pieces


def _numbered(labels: Iterable[str], classes: Sequence[str]) -> Tensor:
    numbers = {name: number for number, name in enumerate(classes)}
    numbers[""] = NO_LABEL
    return torch.tensor([numbers.get(label, UNSEEN_LABEL) for label in labels], dtype=torch.long)
