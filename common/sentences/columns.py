"""The formats with named fields, tables and JSON Lines: which field is the text, which the label and which the id."""

import json
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from common import log
from common.errors import InputError
from common.sentences.lines import NumberedLines, Sentence
from common.tables.columns import Roles, name_key
from common.tables.options import ReadOptions
from common.tables.table import Table

__all__ = ["ALL_USUAL_NAMES", "USUAL_NAMES", "Schema", "is_training", "read_json", "read_table"]

USUAL_NAMES = {  # the likeliest first
    "text": "text sentence phrase review tweet message question comment content body utterance description",
    "label": "label class category sentiment target intent topic tag y",
    "id": "id idx index rowid guid uid docid textid sentenceid phraseid reviewid tweetid messageid questionid "
    "commentid contentid bodyid utteranceid descriptionid",
}
ROLES = list(USUAL_NAMES)
ALL_USUAL_NAMES = list(chain.from_iterable(map(str.split, USUAL_NAMES.values())))

# A dict, since it is stored in checkpoints. The training data fills it in, and later files follow it. "format" is that
# data's format and "classes" its labels. A table adds its "names", and in "columns" each role's index into them. JSON
# adds each role's key in "keys". "bare_labels" says whether the training lines started with an unmarked label.
Schema = dict[str, Any]
Typed = Mapping[str, str | None]  # the value of --ROLE_column, by role


def is_training(schema: Schema) -> bool:
    """Whether the file being read is the training data, after which the classes are known."""
    return "classes" not in schema


def _decided(roles: Roles) -> dict[str, int]:
    """The column of each role that has one so far."""
    columns = {role: roles.column(role) for role in ROLES}
    return {role: column for role, column in columns.items() if column is not None}


def read_table(path: str, options: ReadOptions, typed: Typed, schema: Schema) -> Iterator[Sentence]:
    """By the training table's columns, unless there was none, or a header or a flag says otherwise."""
    typed_names = [name for name in typed.values() if name]
    table = Table(path, options, [*ALL_USUAL_NAMES, *schema.get("names", []), *typed_names])
    if not typed_names and _fits(table, schema):
        names = schema["names"]
        columns = schema["columns"]
    else:
        columns = _choose_columns(table, typed, needs_label=is_training(schema))
        if options.header is None and _has_unusual_header(table, columns):
            table = Table(path, options, known=table.sample[0])
        names = table.names
        if is_training(schema):
            schema.update(names=names, columns=columns)
        shown = {role: names[column] or column + 1 for role, column in columns.items()}
        log.info(f"columns: {log.fields(shown)}")

    optional = [columns[role] for role in ("label", "id") if role in columns]
    synonyms = {}
    if "label" in columns:
        synonyms[columns["label"]] = USUAL_NAMES["label"].split()
    for chunk in table.chunks(names, [columns["text"]], optional, synonyms):
        cells = {role: chunk.texts(column) for role, column in columns.items() if column in chunk.places}
        for row, text in enumerate(cells["text"]):
            label = cells["label"][row] if "label" in cells else ""
            ids = {}
            if "id" in cells:
                ids[names[columns["id"]]] = cells["id"][row]
            yield Sentence(label, text, ids)


def _fits(table: Table, schema: Schema) -> bool:
    """Whether the training data was a table, and this one has its text column or no header at all."""
    if not schema.get("names"):
        return False
    text_name = schema["names"][schema["columns"]["text"]]
    return not any(table.names) or name_key(text_name) in map(name_key, table.names)


def _choose_columns(table: Table, typed: Typed, needs_label: bool) -> dict[str, int]:
    """By flag, then by name. Failing those, the text is the longest column, and the label the only one that repeats."""
    roles = Roles(table.names, table.path)
    roles.by_flag("text", typed.get("text"))
    try:
        roles.by_flag("label", typed.get("label"))
    except InputError:
        if needs_label:
            raise
        roles.give("label", [])  # a file to predict need not have the label
    for role, usual in USUAL_NAMES.items():
        roles.by_name(role, usual.split())
    named = _decided(roles)

    cells = table.sample_columns()

    def candidates() -> list[int]:
        return [column for column in roles.free() if any(cells[column])]

    longest_first = sorted(candidates(), key=lambda column: -len("".join(cells[column])))
    roles.by_content("text", longest_first[:1])
    if needs_label:
        repeating = [column for column in candidates() if len(set(cells[column])) < len(table.sample)]
        roles.by_content("label", repeating or candidates())
    return named | _decided(roles)  # so the log lists the guessed columns last


def _has_unusual_header(table: Table, columns: Mapping[str, int]) -> bool:
    """A first label that never recurs, beside a very short text, is a column's name."""
    if any(table.names) or "label" not in columns:
        return False
    labels = [row[columns["label"]] for row in table.sample]
    labels_recur = len(labels) > 10 * len(set(labels))
    first_text = table.sample[0][columns["text"]]
    return labels_recur and labels.count(labels[0]) == 1 and len(first_text.split()) < 3


def read_json(path: Path, lines: NumberedLines, typed: Typed, schema: Schema) -> Iterator[Sentence]:
    """The first object decides which keys are read."""
    keys: dict[str, str] = {}
    for number, line in lines:
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(f"{path}, line {number}: expected one JSON object a line")
        if not keys:
            keys = _choose_keys(path, list(record), typed, schema)
            schema.setdefault("keys", keys)
        cells = {}
        for role, key in keys.items():
            value = record.get(key)
            if isinstance(value, list) and len(value) == 1:
                value = value[0]
            if isinstance(value, list | dict):
                raise InputError(f"{path}, line {number}: the {role} must be one value")
            cells[role] = _as_text(value)
        ids = {keys["id"]: cells["id"]} if "id" in keys else {}
        yield Sentence(cells.get("label", ""), cells["text"], ids)


def _as_text(value: object) -> str:
    if value is None:
        return ""
    return str(value).strip().encode(errors="replace").decode()  # JSON can hold half of a surrogate pair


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
    keys = {role: roles.names[column] for role, column in _decided(roles).items()}
    required = ["text", "label"] if is_training(schema) else ["text"]
    for role in required:
        if role not in keys:
            raise InputError(f"{path}: which key is the {role}? Set --{role}_column to one of {', '.join(present)}")
    return keys
