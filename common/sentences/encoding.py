"""The vocabulary, and texts as batches of its row numbers."""

from argparse import Namespace
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from common.hardware import to_device
from common.sentences.pretrained import Pretrained
from common.sentences.texts import BINARY, Texts, ngrams

PAD = 0  # the first two rows of the vocabulary
UNKNOWN = 1
UNSEEN_LABEL = -1  # in place of a class number: training did not have this label
NO_LABEL = -2
MAX_NGRAMS = 30_000
MIN_WORDS_PER_NGRAM = 3
NGRAMS_PER_WORD = 23
NGRAM_SIZES = (4, 3, 5)  # in this order, since a long word keeps only its first n-grams
GRADES = ["0", "1", "2", "3", "4"]  # the treebank's labels, from very negative to very positive
POSITIVE_CHANCES = [0.02, 0.15, 0.5, 0.85, 0.98]  # what each grade stands for under --graded


def _subwords(word: str) -> list[str]:
    """Each starts with a space, which no word does, so that both can share one vocabulary."""
    return [f" {gram}" for gram in ngrams(word, NGRAM_SIZES, "<>")]


def build_vocabulary(counts: Counter[str], min_count: int, subwords: bool) -> list[str]:
    """The two special rows, the words in alphabetical order, and then the n-grams that most words share."""
    words = sorted(word for word, uses in counts.items() if uses >= min_count)
    shared = Counter(gram for word in sorted(counts) if subwords for gram in _subwords(word))
    grams = [gram for gram, uses in shared.most_common(MAX_NGRAMS) if uses >= MIN_WORDS_PER_NGRAM]
    return ["<pad>", "<unknown>", *words, *grams]


def vocabulary_rows(vocabulary: Sequence[str]) -> dict[str, int]:
    return {piece: row for row, piece in enumerate(vocabulary) if row > UNKNOWN}


class Encoded:
    """N texts as rows of the embedding table, and their labels as class numbers, or with `graded` as grades."""

    def __init__(
        self,
        texts: Texts,
        args: Namespace,
        rows: Mapping[str, int],
        classes: Sequence[str],
        pretrained: Pretrained | None,
        graded: bool = False,
    ) -> None:
        self.texts = texts
        self.classes = classes
        self.graded = graded
        self.lengths = texts.lengths.clip(max=args.max_input_length)
        self.vectors = pretrained.vectors(texts, self.lengths) if pretrained else None
        self.vector_starts = self.lengths.cumsum() - self.lengths

        # For each word, its row and then those of its n-grams. The last row is for the padding.
        self.pieces = np.full((len(texts.words) + 1, 1 + NGRAMS_PER_WORD * args.subwords), PAD, np.int32)
        for index, word in enumerate(texts.words):
            own = [rows.get(word, UNKNOWN)]
            if args.subwords:
                own += [rows[gram] for gram in _subwords(word) if gram in rows][:NGRAMS_PER_WORD]
            self.pieces[index, : len(own)] = own

        numbers = {name: number for number, name in enumerate(GRADES if graded else classes)}
        numbers[""] = NO_LABEL
        if args.is_binary and not graded:
            numbers |= {grade: numbers[name] for grade, name in BINARY.items()}
        self.labels = torch.tensor([numbers.get(label, UNSEEN_LABEL) for label in texts.labels]).long()

    def __len__(self) -> int:
        return len(self.texts)

    def batch(self, rows: np.ndarray, device: torch.device) -> dict[str, Tensor]:
        lengths = self.lengths[rows, None]  # (B, 1)
        places = np.arange(lengths.max())
        words = self.texts.tokens.take(self.texts.starts[rows, None] + places, mode="clip")  # (B, longest)
        words[places >= lengths] = -1
        batch = {"ids": torch.from_numpy(self.pieces.take(words, axis=0)), "targets": self.targets(rows)}
        if self.vectors is not None:
            tokens = self.vector_starts[rows, None] + places
            batch["vectors"] = self.vectors[tokens.clip(max=len(self.vectors) - 1)]
        batch = {name: to_device(tensor, device) for name, tensor in batch.items()}
        return batch | {"lengths": torch.from_numpy(self.lengths[rows])}

    def targets(self, rows: np.ndarray | slice = slice(None)) -> Tensor:
        """(rows, classes) probabilities. A text whose label is no class has none."""
        if self.graded:
            unused = [0] * (len(self.classes) - 2)  # --class_num may ask for more than two
            return torch.tensor([[1 - chance, chance, *unused] for chance in POSITIVE_CHANCES])[self.labels[rows]]
        return (self.labels[rows, None] == torch.arange(len(self.classes))).float()

    def has_known_word(self, row: int) -> bool:
        """Punctuation does not count."""
        tokens = self.texts.tokens_of(row)[: self.lengths[row]]
        known = (self.texts.words[token] for token in tokens if self.pieces[token, 0] != UNKNOWN)
        return any(character.isalnum() for word in known for character in word)
