"""Reading a file or folder of texts: which format it has, and which fields are the text, the label and the id."""

import re
import shlex
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from common import log
from common.errors import InputError
from common.sentences.texts import BINARY, BRACKETS, Phrase, Sentence
from common.tables.checks import warn_of_unused
from common.tables.columns import Roles, listed_names, name_key, recurs
from common.tables.options import ReadOptions
from common.tables.table import JSON_LINES, Table
from common.tables.table import SUFFIXES as TABLE_SUFFIXES
from common.tables.text import TextFile, parts
from common.tables.times import order_by_time
from common.tables.typed import Frame, Source, first_text, json_objects
from common.tables.values import category_key, looks_like_time, numeric_share

SUFFIXES = (*TABLE_SUFFIXES, ".jsonl", ".ndjson", ".json")
SAMPLE_LINES = 200

USUAL_NAMES = {  # the likeliest first
    "text": "text sentence phrase review tweet message question comment content body utterance description",
    "label": "label class category sentiment target intent topic tag y",
    "id": "id idx index rowid guid uid docid textid sentenceid phraseid reviewid tweetid messageid questionid "
    "commentid contentid bodyid utteranceid descriptionid",
}
ALL_USUAL_NAMES = " ".join(USUAL_NAMES.values()).split()

JSON_DOCUMENT = re.compile(r'\[|\{|\[\s*[\[{"].*')  # the first line of an array, or of an indented object
TREE = re.compile(r"\([^ ()]+ +(\(|[^ ()]+\)$)|\(\d+$")
NOT_PROSE = re.compile(r'[,;](?! )|^"')  # prose has a space after each comma
CELL_END = re.compile("[,;\t|]")
FIRST_CELL = re.compile(r"^[^ ,;|]+[,;|](?! )")
LAST_CELL = re.compile(r"[,;|][^ ,;|]+$")
WORD_AND_MORE = re.compile(r"[^\W\d]\W*\s\S")
LABEL_PREFIX = "__label__"  # fastText's
TREE_TOKEN = re.compile(r"\([^ ()]*|\)|[^ ()]+")  # an opening bracket with its label, a closing one, or a word
LABEL_AND_COMMA = re.compile(rf"({LABEL_PREFIX}[^\s,]+) ?,")

# A dict, since it is stored in checkpoints. The training data fills it in, and later files follow it. "classes" are its
# labels. A table adds its "names", in "columns" each role's index into them, in "more_text" the columns that are joined
# to the text, and in "typed" the flags that chose them. JSON adds each role's key in "keys". "bare_labels" says whether
# the training lines started with an unmarked label. For "label_rules" see data.py.
Schema = dict[str, Any]
Typed = Mapping[str, str | None]  # the value of --ROLE_column, by role


def is_training(schema: Schema) -> bool:
    """Whether the file being read is the training data, after which the classes are known."""
    return "classes" not in schema


def read(path: Source, args: Namespace, options: ReadOptions, schema: Schema) -> Iterator[Sentence]:
    """The first file that is read, the training data, fills in `schema`, which later files follow.

    A file to predict has `options.keep_empty`, and needs no labels.
    """
    typed = {"text": args.text_column, "label": args.label_column}
    paths = [] if isinstance(path, Frame) else parts(Path(path), SUFFIXES)
    if {"train", "test"} <= {part.name.partition(".")[0] for part in paths}:
        raise InputError(f"{path} holds both training and test files; name each with its own flag")
    first = first_text(path, SUFFIXES, options.encoding)
    form = "table"
    if first and _is_one_column(first, args, options, schema):
        options = replace(options, delimiter="\t", header=True)
    elif first:
        form = args.format or _guess_format(first, args.is_binary, options, schema)
    if form == "table":
        by_time = is_training(schema) and args.split == "last"
        sentences = _read_table(path, options, typed, schema)
        if by_time:
            listed = list(sentences)
            sentences = (listed[row] for row in order_by_time(Table(path, options, schema["names"])))
        yield from sentences
        return
    log.info(f"{path}: read as {form}")
    for part in paths:
        file = TextFile(part, options.encoding)
        if form == "trees":
            yield from read_trees(file)
        elif form == "jsonl":
            yield from _read_json(file, typed, schema)
        elif form == "labelled":
            yield from _read_labelled(file)
        else:
            yield from (Sentence("", line.strip()) for _, line in file.lines())


# -------------------------------------------------------------------------------------------------- guessing the format


def _is_one_column(file: TextFile, args: Namespace, options: ReadOptions, schema: Schema) -> bool:
    """Whether a later file's header is only the text's name, so that the spaces and commas below it are text."""
    layout_is_given = options.delimiter or options.skip_rows or options.header is False
    if is_training(schema) or layout_is_given or args.format not in (None, "table"):
        return False
    names = {*USUAL_NAMES["text"].split(), name_key(args.text_column or "text")}
    if schema.get("names"):
        names.add(name_key(schema["names"][schema["columns"]["text"]]))
    names.discard("")  # a training table without a header
    filled = _filled_lines(file)
    first = CELL_END.split(next(filled, ""))
    second = CELL_END.split(next(filled, ""))
    is_title = len(second) > 1 and not names.isdisjoint(map(name_key, second))  # of a table that has its own header
    return len(first) == 1 and name_key(first[0]) in names and not is_title


def _guess_format(file: TextFile, is_binary: bool, options: ReadOptions, schema: Schema) -> str:
    path = file.path
    needs_labels = not options.keep_empty
    sample = list(islice(_filled_lines(file), SAMPLE_LINES))
    if not sample:
        raise InputError(f"{path} is empty")
    first = sample[0]
    if JSON_DOCUMENT.fullmatch(first):
        raise InputError(f"{path} is JSON, but not one object a line")
    if TREE.match(first):
        return "trees"
    if JSON_LINES.match(file.start()):
        return "jsonl"
    if any(word.startswith(LABEL_PREFIX) for word in first.split()):
        return "labelled"
    known_labels = set(BINARY if is_binary else schema.get("classes", ()))
    if options.delimiter or _is_table(path, sample, schema, None if needs_labels else known_labels):
        return "table"

    first_words = {line.split()[0] for line in sample}
    if is_training(schema) and len(first_words) > max(10, 0.8 * len(sample)):
        raise InputError(f"{path}: its lines do not seem to start with labels. If they do, set --format labelled")
    schema.setdefault("bare_labels", is_training(schema))
    if needs_labels or (schema["bare_labels"] and first_words <= known_labels):
        return "labelled"
    return "lines"


def _filled_lines(file: TextFile) -> Iterator[str]:
    return (line.strip(" ") for _, line in file.lines() if line.strip())


def _is_table(path: Path, sample: list[str], schema: Schema, classes: set[str] | None) -> bool:
    """The `classes` are given for a file to predict, which need not have labels."""
    if _is_header(sample[0], schema) or all("\t" in line for line in sample):
        return True
    if any(suffix.lower() in (".csv", ".tsv") for suffix in path.suffixes):
        return classes is None or any(map(NOT_PROSE.search, sample))
    return _holds_labels(FIRST_CELL, sample, classes) or _holds_labels(LAST_CELL, sample, classes)


def _is_header(line: str, schema: Schema) -> bool:
    """Whether the line has a known column name and no more words than cells, or has several and is no prose."""
    cells = {name_key(cell) for cell in CELL_END.split(line) if cell}
    trained_on = map(name_key, schema.get("names", []))
    known = cells & {*ALL_USUAL_NAMES, *trained_on}
    if len(known) > 1 and ("\t" in line or "|" in line or NOT_PROSE.search(line)):
        return True
    return bool(known) and len(line.split()) <= len(cells)


def _holds_labels(cell: re.Pattern[str], sample: list[str], classes: set[str] | None) -> bool:
    """Whether every line has such a cell, and most are `classes`, or without those, repeat as labels do."""
    found = [own.group().strip(",;|") for own in map(cell.search, sample) if own]
    if len(found) < len(sample):
        return False
    if classes is None:
        return len(set(found)) <= max(2, len(sample) / 2)
    known = set(map(category_key, classes))
    return sum(category_key(label) in known for label in found) > len(found) / 2


# --------------------------------------------------------------------------------------------- trees and labelled lines


def read_trees(file: TextFile) -> Iterator[Sentence]:
    """Nodes such as (3 (2 It) (4 works)). Only a plain space separates: some words hold a no-break space."""
    leaves: list[str] = []
    phrases: list[Phrase] = []
    unclosed: list[tuple[int, str, int]] = []  # each node's first word, label and line number
    for number, line in file.lines():
        for token in TREE_TOKEN.findall(line.strip(" \t")):
            if token.startswith("(") and token != "(":
                unclosed.append((len(leaves), token[1:], number))
            elif unclosed and token not in ("(", ")"):
                leaves.append(BRACKETS.get(token, token))
            elif unclosed and token == ")" and unclosed[-1][0] < len(leaves):
                first_word, label, _ = unclosed.pop()
                phrases.append((first_word, len(leaves) - first_word, label))
                if not unclosed:
                    yield Sentence(label, " ".join(leaves), leaves=leaves, phrases=phrases)
                    leaves = []
                    phrases = []
            else:
                raise InputError(
                    f"{file.path}, line {number}: expected (label word) or (label (...) ...) at {token[:40]!r}"
                )
    if unclosed:
        raise InputError(f"{file.path}, line {unclosed[0][2]}: a bracket is never closed")


def _read_labelled(file: TextFile) -> Iterator[Sentence]:
    """The first word is the label, unless the file marks its labels with fastText's prefix."""
    has_commas = _commas_end_labels(file)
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


def _commas_end_labels(file: TextFile) -> bool:
    """As in `__label__pos,the film`, which a CSV writer makes. `__label__1, text` has the right classes as it is."""
    sample = " ".join(islice(_filled_lines(file), SAMPLE_LINES))
    marked = [word for word in sample.split() if word.startswith(LABEL_PREFIX)]
    with_text = [word for word in marked if word.partition(",")[2]]
    return all("," in word for word in marked) and len(with_text) > len(marked) / 2


# ------------------------------------------------------------------------------------------------ tables and JSON Lines


def _read_table(path: Source, options: ReadOptions, typed: Typed, schema: Schema) -> Iterator[Sentence]:
    """By the training table's columns, unless there was none, or a header or a new flag says otherwise."""
    table = Table(path, options, [*ALL_USUAL_NAMES, *schema.get("names", []), *typed.values()])
    if options.header is None and _has_other_names(table, schema):
        table = Table(path, options, known=table.sample[0])
    has_new_flags = any(typed.values()) and typed != schema.get("typed")
    layout = schema
    if has_new_flags or not _fits(table, schema):
        layout = _choose_columns(table, typed, needs_label=is_training(schema))
        if options.header is None and _has_unusual_header(table, layout["columns"]):
            table = Table(path, options, known=table.sample[0])
        layout["names"] = table.names
        shown = {role: table.names[column] or column + 1 for role, column in layout["columns"].items()}
        log.info(f"columns: {log.fields(shown)}")
        if is_training(schema):
            schema.update(layout, typed=typed)

    names = layout["names"]
    columns = layout["columns"]
    text_columns = [columns["text"], *layout["more_text"]]
    optional = [columns[role] for role in ("label", "id") if role in columns]
    synonyms = {columns.get("label"): USUAL_NAMES["label"].split()}
    for chunk in table.chunks(names, text_columns, optional, synonyms):
        pieces = zip(*map(chunk.texts, text_columns), strict=True)
        labels = chunk.texts(columns.get("label"))
        ids = chunk.carried()
        if columns.get("id") in chunk.places:
            ids = {names[columns["id"]]: chunk.texts(columns["id"])} | ids
        for row, own_pieces in enumerate(pieces):
            own_ids = {name: cells[row] for name, cells in ids.items()}
            yield Sentence(labels[row], " ".join(filter(None, own_pieces)), own_ids)


def _has_other_names(table: Table, schema: Schema) -> bool:
    """After a training table with a header, single words above prose are a header, unless one of them is a class."""
    if any(table.names) or not any(schema.get("names", [])):
        return False
    are_words = all(cell.isidentifier() and cell not in schema["classes"] for cell in table.sample[0])
    return are_words and len(table.names) > 1 and any(_is_prose(cells[1:]) for cells in table.cells)


def _fits(table: Table, schema: Schema) -> bool:
    """Whether the training data was a table, and this one can be matched to it, by name or else by width."""
    if not schema.get("names"):
        return False
    keys = set(map(name_key, table.names))
    text_name = schema["names"][schema["columns"]["text"]]
    if not any(table.names) or name_key(text_name) in keys:
        return True
    same_width = len(table.names) == len(schema["names"])
    return same_width and keys.isdisjoint([*ALL_USUAL_NAMES, *map(name_key, schema["names"])])


def _choose_columns(table: Table, typed: Typed, needs_label: bool) -> Schema:
    """By flag, then by name. Failing those, the text is the longest column, and the label the only one that repeats."""
    roles = Roles(table.names, table.path, table.cells)
    for name in listed_names(typed["text"], table.names):
        roles.by_flag("text", name)
    try:
        roles.by_flag("label", typed["label"])
    except InputError:
        if needs_label:
            raise
        roles.give("label", [])  # a file to predict need not have the label
    roles.by_name("label", ["label"])
    named = [column for column in roles.free() if roles.keys[column] in USUAL_NAMES["label"].split()]
    if needs_label and len(named) > 1:
        roles.by_content("label", named)
    for role, usual in USUAL_NAMES.items():
        roles.by_name(role, usual.split())

    if needs_label:
        longest_first = sorted(roles.free(any), key=lambda column: -len("".join(table.cells[column])))
        roles.by_content("text", longest_first[:1])
        roles.by_content("label", _possible_labels(roles))
        prose = [] if typed["text"] else roles.free(_is_prose)
        every = roles.shown(sorted([*roles.columns["text"], *prose])).replace(", ", ",")
        remedy = f"To join it to the text, set --text_column {shlex.quote(every)}"
        warn_of_unused(table.path, [roles.shown([column]) for column in prose], remedy)
        others = [] if typed["label"] else [column for column in roles.free(recurs) if column not in prose]
        warn_of_unused(table.path, [roles.shown([column]) for column in others], "Check --label_column")
    else:
        roles.by_content("text", roles.free(_is_prose) or roles.free(any))
    return {"columns": roles.firsts(), "more_text": roles.columns["text"][1:]}


def _possible_labels(roles: Roles) -> list[int]:
    """The columns whose values repeat. If the last one's do not, it may still be what the user wants to predict."""
    # A spreadsheet makes a nearly empty column of the few texts that spill over.
    filled = roles.free(lambda cells: cells.count("") <= 0.9 * len(cells)) or roles.free(any)
    repeating = [column for column in filled if len(set(roles.cells[column])) < len(roles.cells[column])]
    last = [column for column in filled[-1:] if column > roles.columns["text"][0]]
    scores = [column for column in last if numeric_share(roles.cells[column]) == 1]
    return sorted({*repeating, *scores}) or filled


def _is_prose(cells: Sequence[str]) -> bool:
    """Whether most cells that are filled differ, and have several words."""
    filled = list(filter(None, cells))
    phrases = set(filter(WORD_AND_MORE.search, filled))
    return len(phrases) > len(filled) / 2 and not looks_like_time(filled)


def _has_unusual_header(table: Table, columns: Mapping[str, int]) -> bool:
    """A first label that never recurs, beside a very short text, is a column's name."""
    if any(table.names) or "label" not in columns:
        return False
    labels = table.cells[columns["label"]]
    labels_recur = len(labels) > 10 * len(set(labels))
    first_text = table.sample[0][columns["text"]]
    return labels_recur and labels.count(labels[0]) == 1 and len(first_text.split()) < 3


def _read_json(file: TextFile, typed: Typed, schema: Schema) -> Iterator[Sentence]:
    """The first object that has keys decides which are read."""
    first = next((record for _, record in json_objects(file) if record), {})
    keys = _choose_keys(file.path, list(first), typed, schema)
    schema.setdefault("keys", keys)
    for number, record in json_objects(file):
        cells = {}
        for role, key in keys.items():
            value = record.get(key)
            if isinstance(value, list) and len(value) == 1:
                value = value[0]
            if isinstance(value, list | dict):
                problem = f"the {role} must be one value, but has several"
                remedy = "A text can have one label: keep one, or join them with _" if role == "label" else "Mend it"
                raise InputError(f"{file.path}, line {number}: {problem}. {remedy}")
            text = "" if value is None else str(value).strip()
            cells[role] = text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair
        ids = {keys["id"]: cells["id"]} if "id" in keys else {}
        yield Sentence(cells.get("label", ""), cells["text"], ids)


def _choose_keys(path: Path, present: list[str], typed: Typed, schema: Schema) -> dict[str, str]:
    """By flag, then as in the training data, then by the usual names."""
    last_of_alike = {name_key(key): key for key in present}  # such as _id and id
    roles = Roles(list(last_of_alike.values()), path)
    for role, name in typed.items():
        if name:
            roles.by_name(role, [name])  # keys have no numbers
            roles.give(role, [])  # if the typed key is absent, no other stands in for it
    for role, usual in USUAL_NAMES.items():
        trained_on = schema.get("keys", {}).get(role, "")
        roles.by_name(role, [trained_on, *usual.split()])
    keys = {role: roles.names[column] for role, column in roles.firsts().items()}
    required = ["text", "label"] if is_training(schema) else ["text"]
    for role in required:
        if role not in keys:
            raise InputError(f"{path}: which key is the {role}? Set --{role}_column to one of {', '.join(present)}")
    return keys
