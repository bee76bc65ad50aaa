"""Tokenised texts and their labels, as arrays."""

import hashlib
import sys
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

import numpy as np

from common import folder
from common.sentences.tokens import tokenise


class Phrase(NamedTuple):
    """A node of a tree."""

    first_word: int
    length: int
    label: str


class Sentence(NamedTuple):
    """What every format is read as."""

    label: str  # "" if there is none
    text: str
    ids: Mapping[str, str] = {}  # the identifying column's name and cell, if there is one
    leaves: Sequence[str] = ()  # a tree's words; other texts are still to be tokenised
    phrases: Sequence[Phrase] = ()  # the root is the last


@dataclass
class Texts:
    """N examples. Each is a stretch of `tokens`, so that a tree's phrases share its words."""

    words: list[str]  # distinct, in order of first appearance
    tokens: np.ndarray  # indices into words
    starts: np.ndarray  # (N,), like all below
    lengths: np.ndarray
    labels: np.ndarray  # as written
    whole: np.ndarray  # whether the example is a sentence, and not a phrase
    draws: np.ndarray  # from 0 to 1, by the sentence's words: the random split keeps it on one side in any file
    from_trees: bool

    @staticmethod
    def of(
        sentences: Iterable[Sentence],
        *,
        lowercase: bool,
        split_seed: int = 0,
        phrases: bool = False,
    ) -> "Texts":
        """With `phrases`, each node of a tree is an example too."""
        numbers: dict[str, int] = defaultdict(count().__next__)  # a new word gets the next number
        tokens = array("i")
        starts = array("q")
        lengths = array("q")
        draws = array("d")
        labels = []
        whole = []
        from_trees = False
        for sentence in sentences:
            from_trees = bool(sentence.leaves)
            words = sentence.leaves or tokenise(sentence.text)
            if lowercase:
                words = [word.lower() for word in words]
            draw = _draw(words, split_seed)
            examples = [Phrase(0, len(words), sentence.label)]
            if phrases:
                examples += sentence.phrases
            for place, example in enumerate(examples):
                starts.append(len(tokens) + example.first_word)
                lengths.append(example.length)
                labels.append(_tidy(example.label))
                whole.append(place == 0)
                draws.append(draw)
            tokens.extend(map(numbers.__getitem__, words))
        return Texts(
            words=list(numbers),
            tokens=np.array(tokens),
            starts=np.array(starts),
            lengths=np.array(lengths),
            labels=np.array(labels, object),
            whole=np.array(whole, bool),
            draws=np.array(draws),
            from_trees=from_trees,
        )

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: np.ndarray) -> "Texts":
        return replace(
            self,
            starts=self.starts[rows],
            lengths=self.lengths[rows],
            labels=self.labels[rows],
            whole=self.whole[rows],
            draws=self.draws[rows],
        )

    def word_counts(self) -> Counter[str]:
        """How often each word occurs in the examples. A token counts once for every phrase that it is in."""
        size = len(self.tokens) + 1
        opened = np.bincount(self.starts, minlength=size)
        closed = np.bincount(self.starts + self.lengths, minlength=size)
        uses = np.cumsum(opened - closed)[:-1]  # of each token
        counts = np.bincount(self.tokens, uses, len(self.words)).astype(int)
        by_word = zip(self.words, counts.tolist(), strict=True)
        return Counter({word: number for word, number in by_word if number})

    def without_repeats(self, limit: int) -> "Texts":
        """The first of the examples that have the same label and the same first `limit` tokens."""
        starts = self.starts.tolist()
        ends = (self.starts + self.lengths.clip(max=limit)).tolist()
        first_rows: dict[tuple[bytes, str], int] = {}
        for row, label in enumerate(self.labels):
            tokens = self.tokens[starts[row] : ends[row]]
            first_rows.setdefault((tokens.tobytes(), label), row)  # a sentence comes before its tree's root
        return self[np.array(list(first_rows.values()))]

    def fingerprint(self) -> str:
        return folder.fingerprint(self.words, self.tokens, self.starts, self.lengths, self.labels.tolist())


def _draw(words: Iterable[str], seed: int) -> float:
    digest = hashlib.blake2b(f"{seed} {' '.join(words)}".encode(), digest_size=6).digest()
    return int.from_bytes(digest) / 2**48


def _tidy(label: str) -> str:
    if label[:1].isdigit():
        label = label.removesuffix(".0")  # pandas writes whole numbers so in a column with gaps
    return sys.intern(label)  # one string for all examples of a class
