"""The formats with named fields, tables and JSON Lines: which field is the text, which the label and which the id."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from common import log
from common.errors import InputError
from common.sentences.texts import Sentence
from common.tables.checks import warn_of_unused
from common.tables.columns import Roles, listed_names, name_key
from common.tables.options import ReadOptions
from common.tables.table import Table
from common.tables.text import TextFile
from common.tables.typed import Source, json_objects
from common.tables.values import looks_like_time

USUAL_NAMES = {  # the likeliest first
    "text": "text sentence phrase review tweet message question comment content body utterance description",
    "label": "label class category sentiment target intent topic tag y",
    "id": "id idx index rowid guid uid docid textid sentenceid phraseid reviewid tweetid messageid questionid "
    "commentid contentid bodyid utteranceid descriptionid",
}
WORD_AND_MORE = re.compile(r"[^\W\d]\W*\s\S")
ALL_USUAL_NAMES = list(chain.from_iterable(map(str.split, USUAL_NAMES.values())))

# A dict, since it is stored in checkpoints. The training data fills it in, and later files follow it. "format" is that
# data's format and "classes" its labels. A table adds its "names", in "columns" each role's index into them, in
# "more_text" the columns that are joined to the text, and in "typed" the flags that chose them. JSON adds each role's
# key in "keys". "bare_labels" says whether the training lines started with an unmarked label. For "label_rules" see
# labels.py.
Schema = dict[str, Any]
Typed = Mapping[str, str | None]  # the value of --ROLE_column, by role


def is_training(schema: Schema) -> bool:
    """Whether the file being read is the training data, after which the classes are known."""
    return "classes" not in schema


def read_table(path: Source, options: ReadOptions, typed: Typed, schema: Schema) -> Iterator[Sentence]:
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
            schema.update(layout, typed=dict(typed))
    return _sentences(table, layout)


def _sentences(table: Table, layout: Schema) -> Iterator[Sentence]:
    names = layout["names"]
    columns = layout["columns"]
    text_columns = [columns["text"], *layout.get("more_text", [])]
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
    for name in listed_names(typed.get("text"), table.names):
        roles.by_flag("text", name)
    try:
        roles.by_flag("label", typed.get("label"))
    except InputError:
        if needs_label:
            raise
        roles.give("label", [])  # a file to predict need not have the label
    for role, usual in USUAL_NAMES.items():
        roles.by_name(role, usual.split())

    if needs_label:
        longest_first = sorted(roles.free(any), key=lambda column: -len("".join(table.cells[column])))
        roles.by_content("text", longest_first[:1])
        # A spreadsheet makes a nearly empty column of the few texts that spill over.
        filled = roles.free(lambda cells: cells.count("") <= 0.9 * len(cells)) or roles.free(any)
        repeating = [column for column in filled if len(set(table.cells[column])) < len(table.sample)]
        roles.by_content("label", repeating or filled)
        if not typed.get("text"):
            unused = roles.free(_is_prose)
            every = roles.shown(sorted([*roles.columns["text"], *unused])).replace(", ", ",")
            remedy = f"To join it to the text, set --text_column {shlex.quote(every)}"
            warn_of_unused(table.path, [roles.shown([column]) for column in unused], remedy)
    else:
        roles.by_content("text", roles.free(_is_prose) or roles.free(any))
    return {"columns": roles.firsts(), "more_text": roles.columns["text"][1:]}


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


def read_json(file: TextFile, typed: Typed, schema: Schema) -> Iterator[Sentence]:
    """The first object decides which keys are read."""
    keys: dict[str, str] = {}
    for number, record in json_objects(file):
        if not keys:
            keys = _choose_keys(file.path, list(record), typed, schema)
            schema.setdefault("keys", keys)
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
