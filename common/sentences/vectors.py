"""Pretrained word vectors, in the text format of GloVe, word2vec and fastText."""

import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common import log
from common.errors import InputError
from common.sentences.encoding import UNKNOWN
from common.tables.text import TextFile
from common.tables.values import is_number

COUNT_AND_WIDTH = re.compile(r"\d+ \d+")  # word2vec's first line


class Vectors(NamedTuple):
    width: int
    by_row: dict[int, np.ndarray]  # of the vocabulary


def read_vectors(path: Path, vocabulary: Sequence[str], lowercase: bool) -> Vectors:
    """The file is streamed, and only the vocabulary's words are kept.

    A repeated word's last line wins. With `lowercase` the first spelling does, since these files put common ones first.
    """
    rows = {}
    for index, piece in enumerate(vocabulary):
        if index > UNKNOWN and not piece.startswith(" "):  # as n-grams do
            rows[piece] = index
    width = 0
    skipped = 0
    vectors: dict[int, np.ndarray] = {}
    for number, raw in TextFile(path, "latin-1").lines():  # as bytes, since word2vec cuts long words inside a letter
        line = raw.encode("latin-1").decode("utf-8-sig", errors="replace").rstrip(" ")
        if not line:
            continue
        if number == 1 and COUNT_AND_WIDTH.fullmatch(line):
            width = int(line.split()[1])
            continue
        width = width or _count_numbers(line)
        spaces = line.count(" ")  # most lines are never split, which saves most of the time
        if not 0 < width <= spaces:
            raise _bad_line(path, number, width)
        word = line[: line.find(" ")]
        if spaces > width or "\N{REPLACEMENT CHARACTER}" in word:
            skipped += 1
            continue
        row = rows.get(word.lower() if lowercase else word)
        if row is None or (lowercase and row in vectors):
            continue
        numbers = line[len(word) + 1 :].split(" ")
        try:
            vectors[row] = np.asarray_chkfinite(numbers, np.float32)
        except ValueError:
            raise _bad_line(path, number, width) from None
    if skipped:
        log.info(f"{path}: skipped {skipped:,} entries that are phrases or are not UTF-8")
    if not vectors:
        raise InputError(f"{path} has no vector for any word of the data")
    share = len(vectors) / len(rows)
    log.info(f"{path}: {width}-wide vectors for {len(vectors):,} of {len(rows):,} words ({share:.1%})")
    return Vectors(width, vectors)


def _count_numbers(line: str) -> int:
    """Those at its end. The first word is never one of them."""
    return len(list(takewhile(is_number, reversed(line.split(" ")[1:]))))


def _bad_line(path: Path, number: int, width: int) -> InputError:
    return InputError(f"{path}, line {number}: expected a word and {width or 'its'} numbers, as text")
