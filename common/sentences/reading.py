"""Reading a file or folder of texts in any format, and guessing which format it has.

The formats without columns are read here: sentiment trees, and lines that start with their label.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from common import log
from common.errors import InputError
from common.sentences.columns import ALL_USUAL_NAMES, USUAL_NAMES, Schema, Typed, is_training, read_json, read_table
from common.sentences.labels import BINARY
from common.sentences.texts import Phrase, Sentence
from common.sentences.tokens import BRACKETS
from common.tables import table
from common.tables.columns import name_key
from common.tables.options import ReadOptions
from common.tables.text import TextFile, parts
from common.tables.typed import Frame, Source, first_text

FORMATS = ["trees", "table", "jsonl", "labelled", "lines"]
SUFFIXES = (*table.SUFFIXES, ".jsonl", ".ndjson", ".json")
SAMPLE_LINES = 200

JSON_DOCUMENT = re.compile(r'\[|\{|\[\s*[\[{"].*')  # the first line of an array, or of an indented object
JSON_OBJECT = re.compile(r'\{\s*"')
TREE = re.compile(r"\([^ ()]+ +(\(|[^ ()]+\)$)|\(\d+$")
NOT_PROSE = re.compile(r'[,;](?! )|^"')  # prose has a space after each comma
CELL_END = re.compile("[,;\t|]")
FIRST_CELL = re.compile(r"^[^ ,;|]+[,;|](?! )")
LAST_CELL = re.compile(r"[,;|][^ ,;|]+$")

LABEL_PREFIX = "__label__"  # fastText's
TREE_TOKEN = re.compile(r"\([^ ()]*|\)|[^ ()]+")  # an opening bracket with its label, a closing one, or a word

LABEL_AND_COMMA = re.compile(rf"({LABEL_PREFIX}[^\s,]+) ?,")


@dataclass(frozen=True)
class Reader:
    options: ReadOptions
    typed: Typed
    format: str | None = None  # guessed unless given
    is_binary: bool = False  # then the files' labels are 0 to 4, whatever the classes are

    def read(self, path: Source, schema: Schema, needs_labels: bool = True) -> Iterator[Sentence]:
        """The first file that is read, the training data, fills in `schema`, which later files follow."""
        options = replace(self.options, keep_empty=not needs_labels)
        paths = [] if isinstance(path, Frame) else parts(Path(path), SUFFIXES)
        if {"train", "test"} <= {part.name.partition(".")[0] for part in paths}:
            raise InputError(f"{path} holds both training and test files; name each with its own flag")
        first = first_text(path, SUFFIXES, options.encoding)
        form = "table"
        if first and self._is_one_column(first, schema):
            options = replace(options, delimiter="\t", header=True)
        elif first:
            form = self.format or self._guess_format(first, schema, needs_labels)
        schema.setdefault("format", form)
        if form == "table":
            yield from read_table(path, options, self.typed, schema)
            return
        log.info(f"{path}: read as {form}")
        for part in paths:
            file = TextFile(part, options.encoding)
            if form == "trees":
                yield from read_trees(file)
            elif form == "jsonl":
                yield from read_json(file, self.typed, schema)
            elif form == "labelled":
                yield from _read_labelled(file)
            else:
                yield from (Sentence("", line.strip()) for _, line in file.lines())

    def _is_one_column(self, file: TextFile, schema: Schema) -> bool:
        """Whether a later file's header is only the text's name, so that the spaces and commas below it are text."""
        options = self.options
        layout_is_given = options.delimiter or options.skip_rows or options.header is False
        if is_training(schema) or layout_is_given or self.format not in (None, "table"):
            return False
        names = {*USUAL_NAMES["text"].split(), name_key(self.typed.get("text") or "text")}
        if schema.get("names"):
            names.add(name_key(schema["names"][schema["columns"]["text"]]))
        names.discard("")  # a training table without a header
        filled = (line for _, line in file.lines() if line.strip())
        first = CELL_END.split(next(filled, ""))
        second = CELL_END.split(next(filled, ""))
        is_title = len(second) > 1 and not names.isdisjoint(map(name_key, second))  # of a table that has its own header
        return len(first) == 1 and name_key(first[0]) in names and not is_title

    def _guess_format(self, file: TextFile, schema: Schema, needs_labels: bool) -> str:
        path = file.path
        filled = (line.strip(" ") for _, line in file.lines() if line.strip())
        sample = list(islice(filled, SAMPLE_LINES))
        if not sample:
            raise InputError(f"{path} is empty")
        first = sample[0]
        if JSON_DOCUMENT.fullmatch(first):
            raise InputError(f"{path} is JSON, but not one object a line")
        if TREE.match(first):
            return "trees"
        if JSON_OBJECT.match(first):
            return "jsonl"
        if any(word.startswith(LABEL_PREFIX) for word in first.split()):
            return "labelled"
        if self.options.delimiter or _is_table(path, sample, schema, needs_labels):
            return "table"

        first_words = {line.split()[0] for line in sample}
        if is_training(schema) and len(first_words) > max(10, 0.8 * len(sample)):
            raise InputError(f"{path}: its lines do not seem to start with labels. If they do, set --format labelled")
        schema.setdefault("bare_labels", is_training(schema))
        known_labels = BINARY if self.is_binary else schema.get("classes", ())
        if needs_labels or (schema["bare_labels"] and first_words <= set(known_labels)):
            return "labelled"
        return "lines"


def _is_table(path: Path, sample: list[str], schema: Schema, needs_labels: bool) -> bool:
    if _is_header(sample[0], schema) or all("\t" in line for line in sample):
        return True
    if any(suffix.lower() in (".csv", ".tsv") for suffix in path.suffixes):
        return needs_labels or any(map(NOT_PROSE.search, sample))
    return _holds_labels(FIRST_CELL, sample) or _holds_labels(LAST_CELL, sample)


def _is_header(line: str, schema: Schema) -> bool:
    """Whether the line has several known column names, or has one and no more words than cells."""
    cells = {name_key(cell) for cell in CELL_END.split(line) if cell}
    trained_on = map(name_key, schema.get("names", []))
    known = cells & {*ALL_USUAL_NAMES, *trained_on}
    if len(known) == 1:
        return len(line.split()) <= len(cells)
    return len(known) > 1


def _holds_labels(cell: re.Pattern[str], sample: list[str]) -> bool:
    """Whether every line has such a cell, and its values repeat as labels do."""
    found = [cell.search(line) for line in sample]
    values = {own.group() for own in found if own}
    return all(found) and len(values) <= max(2, len(sample) / 2)


class _OpenNode(NamedTuple):
    first_word: int
    label: str
    line_number: int


def read_trees(file: TextFile) -> Iterator[Sentence]:
    """Nodes such as (3 (2 It) (4 works)). Only a plain space separates: some words hold a no-break space."""
    leaves: list[str] = []
    phrases: list[Phrase] = []
    unclosed: list[_OpenNode] = []
    for number, line in file.lines():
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
                raise InputError(
                    f"{file.path}, line {number}: expected (label word) or (label (...) ...) at {token[:40]!r}"
                )
    if unclosed:
        raise InputError(f"{file.path}, line {unclosed[0].line_number}: a bracket is never closed")


def _read_labelled(file: TextFile) -> Iterator[Sentence]:
    """The first word is the label, unless the file marks its labels with fastText's prefix."""
    has_commas = _commas_end_labels(line for _, line in islice(file.lines(), SAMPLE_LINES))
    marks_labels = False
    for number, line in file.lines():
        if has_commas:
            line = LABEL_AND_COMMA.sub(r"\1 ", line)
        words = line.split()
        if not words:
            continue
        marked = [word for word in words if word.startswith(LABEL_PREFIX)]
        if len(marked) > 1:
            raise InputError(f"{file.path}, line {number}: {len(marked)} labels, but a text can have only one")
        if marked:
            marks_labels = True
            words.remove(marked[0])
            label = marked[0].removeprefix(LABEL_PREFIX)
        elif marks_labels:
            label = ""
        else:
            label = words.pop(0)
        yield Sentence(label, " ".join(words))


def _commas_end_labels(sample: Iterable[str]) -> bool:
    """As in `__label__pos,the film`, which a CSV writer makes. `__label__1, text` has the right classes as it is."""
    marked = [word for line in sample for word in line.split() if word.startswith(LABEL_PREFIX)]
    with_text = [word for word in marked if word.partition(",")[2]]
    return all("," in word for word in marked) and len(with_text) > len(marked) / 2
