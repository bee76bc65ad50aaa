"""Splitting texts into words, and keeping them with their labels as arrays."""

import hashlib
import re
import sys
import unicodedata
import zlib
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import count
from typing import NamedTuple

import numpy as np

from common.kernels.indices import ranges

BRACKETS = {"{": "-LCB-", "}": "-RCB-", "(": "-LRB-", ")": "-RRB-"}  # as the treebank writes them
# Thai and Lao, Burmese, Khmer, kana, and two blocks of Chinese characters.
UNSPACED_SCRIPTS = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
MAX_WORD_LENGTH = 30  # the rest of a word has no n-grams
BINARY = {"0": "0", "1": "0", "2": "", "3": "1", "4": "1", "": ""}  # the class of each grade. "" is no label


@cache
def _token_pattern() -> re.Pattern[str]:
    """Words as the treebank has them: does n't, it 's, well-made, 3.5. Scripts without spaces go by characters."""
    characters = map(chr, range(0x300, 0x10000))
    marks = "".join(c for c in characters if unicodedata.category(c).startswith("M"))  # accents and vowel signs
    letter = rf"(?:[^\W{UNSPACED_SCRIPTS}]|[{marks}])"
    clitics = r"n't\b|'(?:s|re|ve|ll|d|m)\b"
    words = rf"\d+(?:[.,]\d+)+|{letter}+?(?=n't\b)|{letter}+(?:-{letter}+)*"
    return re.compile(rf"{clitics}|{words}|\.\.\.|--|\S[{marks}]*", re.IGNORECASE)


def tokenise(raw: str) -> list[str]:
    text = unicodedata.normalize("NFKC", raw).replace("\u2019", "'")
    text = re.sub(r"<br ?/?>", " ", text)
    return [BRACKETS.get(token, token) for token in _token_pattern().findall(text)]


def ngrams(word: str, sizes: Iterable[int], around: str) -> list[str]:
    """Its character n-grams. The two characters `around` it mark its start and its end."""
    marked = word[:MAX_WORD_LENGTH].join(around)
    return [marked[start : start + size] for size in sizes for start in range(len(marked) - size + 1)]


Phrase = tuple[int, int, str]  # a node of a tree: its first word, its length and its label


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
    keys: np.ndarray  # a hash of those words that depends on no flag
    from_trees: bool

    @staticmethod
    def of(sentences: Iterable[Sentence], lowercase: bool, split_seed: int = 0, phrases: bool = False) -> "Texts":
        """With `phrases`, each node of a tree is an example too."""
        numbers: dict[str, int] = defaultdict(count().__next__)  # a new word gets the next number
        tokens = array("i")
        starts = array("q")
        lengths = array("q")
        draws = array("d")
        keys = array("q")
        labels = []
        whole = []
        from_trees = False
        for sentence in sentences:
            from_trees = bool(sentence.leaves)
            words = sentence.leaves or tokenise(sentence.text)
            if lowercase:
                words = [word.lower() for word in words]
            digest = hashlib.blake2b(f"{split_seed} {' '.join(words)}".encode(), digest_size=6).digest()
            draw = int.from_bytes(digest) / 2**48
            key = zlib.crc32(" ".join(words).lower().encode())
            examples = [(0, len(words), sentence.label)]
            if phrases:
                examples += sentence.phrases
            for place, (first_word, length, label) in enumerate(examples):
                starts.append(len(tokens) + first_word)
                lengths.append(length)
                labels.append(_tidy(label))
                whole.append(place == 0)
                draws.append(draw)
                keys.append(key)
            tokens.extend(map(numbers.__getitem__, words))
        return Texts(
            words=list(numbers),
            tokens=np.array(tokens),
            starts=np.array(starts),
            lengths=np.array(lengths),
            labels=np.array(labels, object),
            whole=np.array(whole, bool),
            draws=np.array(draws),
            keys=np.array(keys),
            from_trees=from_trees,
        )

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: np.ndarray | slice) -> "Texts":
        return replace(
            self,
            starts=self.starts[rows],
            lengths=self.lengths[rows],
            labels=self.labels[rows],
            whole=self.whole[rows],
            draws=self.draws[rows],
            keys=self.keys[rows],
        )

    def tokens_of(self, row: int) -> np.ndarray:
        return self.tokens[self.starts[row] :][: self.lengths[row]]

    def word_counts(self) -> Counter[str]:
        """How often each word occurs in the examples. A token counts once for every phrase that it is in."""
        counts = np.bincount(self.tokens[ranges(self.starts, self.lengths)])
        return Counter({self.words[word]: int(counts[word]) for word in counts.nonzero()[0]})

    def without_repeats(self, limit: int) -> "Texts":
        """The first of the examples that have the same label and the same first `limit` tokens."""
        first_rows: dict[tuple[bytes, str], int] = {}
        for row, label in enumerate(self.labels):  # a sentence comes before its tree's root
            first_rows.setdefault((self.tokens_of(row)[:limit].tobytes(), label), row)
        return self[np.array(list(first_rows.values()))]


def _tidy(label: str) -> str:
    if label[:1].isdigit():
        label = label.removesuffix(".0")  # pandas writes whole numbers so in a column with gaps
    return sys.intern(label)  # one string for all examples of a class
