"""Reading a file or folder of texts in any format, and guessing which format it has."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from common import log
from common.errors import InputError
from common.sentences.columns import ALL_USUAL_NAMES, USUAL_NAMES, Schema, is_training, read_json, read_table
from common.sentences.labels import BINARY
from common.sentences.lines import LABEL_PREFIX, Sentence, read_labelled, read_trees
from common.tables import table, text
from common.tables.columns import name_key
from common.tables.formats import is_only_a_table
from common.tables.options import ReadOptions
from common.tables.typed import Frame, Source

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


@dataclass(frozen=True)
class Reader:
    options: ReadOptions
    typed: Mapping[str, str | None]  # the value of --ROLE_column, by role
    format: str | None = None  # guessed unless given
    is_binary: bool = False  # then the files' labels are 0 to 4, whatever the classes are

    def read(self, path: Source, schema: Schema, needs_labels: bool = True) -> Iterator[Sentence]:
        """The first file that is read, the training data, fills in `schema`, which later files follow."""
        options = replace(self.options, keep_empty=not needs_labels)
        parts = [] if isinstance(path, Frame) else text.parts(Path(path), SUFFIXES)
        stems = {part.name.partition(".")[0] for part in parts}
        if {"train", "test"} <= stems:
            raise InputError(f"{path} holds both training and test files; name each with its own flag")
        if is_only_a_table(path, SUFFIXES):
            schema.setdefault("format", "table")
            yield from read_table(path, options, self.typed, schema)
            return
        if self._is_one_column(parts[0], schema):
            whole_lines = replace(options, delimiter="\t", header=True)
            yield from read_table(path, whole_lines, self.typed, schema)
            return
        form = self.format or self._guess_format(parts[0], schema, needs_labels)
        schema.setdefault("format", form)
        if form == "table":
            yield from read_table(path, options, self.typed, schema)
            return
        log.info(f"{path}: read as {form}")
        for part in parts:
            lines = text.TextFile(part, self.options.encoding).lines()
            if form == "trees":
                yield from read_trees(part, lines)
            elif form == "jsonl":
                yield from read_json(part, lines, self.typed, schema)
            elif form == "labelled":
                yield from read_labelled(part, lines)
            else:
                yield from (Sentence("", line.strip()) for _, line in lines)

    def _is_one_column(self, path: Path, schema: Schema) -> bool:
        """Whether a later file's header is only the text's name, so that the spaces and commas below it are text."""
        options = self.options
        layout_is_given = options.delimiter or options.skip_rows or options.header is False
        if is_training(schema) or layout_is_given or self.format not in (None, "table"):
            return False
        names = {*USUAL_NAMES["text"].split(), name_key(self.typed.get("text") or "text")}
        if schema.get("names"):
            names.add(name_key(schema["names"][schema["columns"]["text"]]))
        names.discard("")  # a training table without a header
        filled = (line for _, line in text.TextFile(path, options.encoding).lines() if line.strip())
        first = CELL_END.split(next(filled, ""))
        second = CELL_END.split(next(filled, ""))
        is_title = len(second) > 1 and not names.isdisjoint(map(name_key, second))  # of a table that has its own header
        return len(first) == 1 and name_key(first[0]) in names and not is_title

    def _guess_format(self, path: Path, schema: Schema, needs_labels: bool) -> str:
        lines = text.TextFile(path, self.options.encoding).lines()
        filled = (line.strip(" ") for _, line in lines if line.strip())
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
    values = set()
    for line in sample:
        found = cell.search(line)
        if not found:
            return False
        values.add(found.group())
    return len(values) <= max(2, len(sample) / 2)
