"""The formats without columns: sentiment trees, and lines that start with their label."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from common.errors import InputError
from common.sentences.tokens import BRACKETS

LABEL_PREFIX = "__label__"  # fastText's
TREE_TOKEN = re.compile(r"\([^ ()]*|\)|[^ ()]+")  # an opening bracket with its label, a closing one, or a word

LABEL_AND_COMMA = re.compile(rf"({LABEL_PREFIX}[^\s,]+) ?,")
SAMPLE_LINES = 200

NumberedLines = Iterable[tuple[int, str]]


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


class _OpenNode(NamedTuple):
    first_word: int
    label: str
    line_number: int


def read_trees(path: Path, lines: NumberedLines) -> Iterator[Sentence]:
    """Nodes such as (3 (2 It) (4 works)). Only a plain space separates: some words hold a no-break space."""
    leaves: list[str] = []
    phrases: list[Phrase] = []
    unclosed: list[_OpenNode] = []
    for number, line in lines:
        for token in TREE_TOKEN.findall(line.strip(" \t")):
            if token.startswith("(") and token != "(":
                unclosed.append(_OpenNode(len(leaves), token[1:], number))
            elif unclosed and token not in ("(", ")"):
                leaves.append(BRACKETS.get(token, token))
            elif unclosed and token == ")" and unclosed[-1].first_word < len(leaves):
                node = unclosed.pop()
                phrases.append(Phrase(node.first_word, len(leaves) - node.first_word, node.label))
                if not unclosed:
                    yield Sentence(node.label, " ".join(leaves), leaves=leaves, phrases=phrases)
                    leaves = []
                    phrases = []
            else:
                raise InputError(f"{path}, line {number}: expected (label word) or (label (...) ...) at {token[:40]!r}")
    if unclosed:
        raise InputError(f"{path}, line {unclosed[0].line_number}: a bracket is never closed")


def read_labelled(path: Path, lines: NumberedLines) -> Iterator[Sentence]:
    """The first word is the label, unless the file marks its labels with fastText's prefix."""
    lines = iter(lines)
    sample = list(islice(lines, SAMPLE_LINES))
    has_commas = _commas_end_labels([line for _, line in sample])
    marks_labels = False
    for number, line in chain(sample, lines):
        if has_commas:
            line = LABEL_AND_COMMA.sub(r"\1 ", line)
        words = line.split()
        if not words:
            continue
        marked = [word for word in words if word.startswith(LABEL_PREFIX)]
        if len(marked) > 1:
            raise InputError(f"{path}, line {number}: {len(marked)} labels, but a text can have only one")
        if marked:
            marks_labels = True
            words.remove(marked[0])
            label = marked[0].removeprefix(LABEL_PREFIX)
        elif marks_labels:
            label = ""
        else:
            label = words.pop(0)
        yield Sentence(label, " ".join(words))


def _commas_end_labels(sample: Sequence[str]) -> bool:
    """As in `__label__pos,the film`, which a CSV writer makes. `__label__1, text` has the right classes as it is."""
    marked = [word for line in sample for word in line.split() if word.startswith(LABEL_PREFIX)]
    with_text = [word for word in marked if word.partition(",")[2]]
    return all("," in word for word in marked) and len(with_text) > len(marked) / 2
