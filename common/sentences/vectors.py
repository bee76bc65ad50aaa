"""Pretrained word vectors, in the text format of GloVe, word2vec and fastText."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common import log
from common.errors import InputError
from common.sentences.encoding import UNKNOWN
from common.tables.text import TextFile

__all__ = ["Vectors", "read_vectors"]

COUNT_AND_WIDTH = re.compile(r"\d+ \d+")  # word2vec's first line


class Vectors(NamedTuple):
    width: int
    by_row: dict[int, np.ndarray]  # of the vocabulary


def read_vectors(path: Path, vocabulary: Sequence[str], lowercase: bool) -> Vectors:
    """The file is streamed, and only the vocabulary's words are kept. A word may hold spaces.

    A repeated word's last line wins. With `lowercase` the first spelling does, since these files put common ones first.
    """
    rows = {}
    for index, piece in enumerate(vocabulary):
        if index > UNKNOWN and not piece.startswith(" "):  # as n-grams do
            rows[piece] = index
    width = 0
    vectors: dict[int, np.ndarray] = {}
    for number, line in TextFile(path, "utf-8").lines():
        line = line.rstrip(" ")
        if not line or (number == 1 and COUNT_AND_WIDTH.fullmatch(line)):
            continue
        spaces = line.count(" ")
        width = width or spaces
        if spaces < max(width, 1):
            raise _bad_line(path, number, width)
        word = line[: line.find(" ")]  # most lines are never split, which saves most of the time
        if spaces > width:
            word = line.rsplit(" ", width)[0]
        row = rows.get(word.lower() if lowercase else word)
        if row is None or (lowercase and row in vectors):
            continue
        numbers = line[len(word) + 1 :].split(" ")
        try:
            vectors[row] = np.asarray_chkfinite(numbers, np.float32)
        except ValueError:
            raise _bad_line(path, number, width) from None
    if not vectors:
        raise InputError(f"{path} has no vector for any word of the data")
    share = len(vectors) / len(rows)
    log.info(f"{path}: {width}-wide vectors for {len(vectors):,} of {len(rows):,} words ({share:.1%})")
    return Vectors(width, vectors)


def _bad_line(path: Path, number: int, width: int) -> InputError:
    return InputError(f"{path}, line {number}: expected a word and {width or 'its'} numbers, as text")
