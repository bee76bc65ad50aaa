"""Which column of a click log is what: the label, a weight, numbers, categories, or nothing to learn from."""

import re
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from common import cli, dialect, libsvm, log
from common.cells import MISSING, Chunk, is_number, looks_like_time, numeric_share
from common.errors import InputError
from common.tables import Table, find_column

__all__ = ["FLAGS", "Schema", "add_flags", "choose", "labels", "new_schema", "read"]

# "names": the training file's columns. "label", "weight", "time", "yardstick": an index or None. "ids", "numeric",
# "categorical": lists of indices. "segments": lists of [index, mod, offset] for cells with several tokens.
Schema = dict[str, Any]
FLAGS = ["label_column", "weight_column", "time_column", "numeric", "categorical", "ignore", "libsvm"]
USUAL_NAMES = {
    "label": "label click clicked isclick clk target y class outcome converted conversion".split(),
    "weight": "sampleweight exampleweight weight".split(),
    "time": "timestamp time datetime date hour clicktime eventtime ts".split(),
    "ids": "id rowid index impressionid requestid instanceid".split(),
}
CODE_NAME = re.compile(r"(?i:^c\d+$|^field_|(^|[\W_])(id|type|code|cat|category|pos|zip)$)|[a-z](Id|ID)$")
LABELS = dict.fromkeys("1 +1 1.0 true t yes y".split(), 1.0) | dict.fromkeys("0 -1 0.0 -1.0 false f no n".split(), 0.0)


def add_flags(parser: cli.Parser) -> None:
    add = parser.group("columns, by name or by number from 1 (each is guessed unless given)")
    add("--label_column", metavar="COLUMN", help="0/1, -1/1, true/false or yes/no")
    add("--weight_column", metavar="COLUMN", help="a weight per row, or none")
    add("--time_column", metavar="COLUMN", help="orders the rows for --split last and is no feature; or none")
    add("--numeric", metavar="COLUMNS", help="a comma-separated list, which may hold ranges such as 2-14 or I1-I13")
    add("--categorical", metavar="COLUMNS", help="likewise")
    add("--ignore", metavar="COLUMNS", help="likewise")
    add("--libsvm", choices=libsvm.LAYOUTS, help="what becomes a column of libsvm lines")
    add("--min_count", type=cli.positive, default=2, help="values that are rarer in training count as unknown")
    add("--buckets", type=cli.count, help="a number is also a category: one of N quantiles (default: 4 to 64, by rows)")
    dialect.add_flags(parser.group)


def new_schema(names: list[str], **roles: Any) -> Schema:
    nothing = dict.fromkeys(["label", "weight", "time", "yardstick", "libsvm"])
    return {"names": names, **nothing, "ids": [], "numeric": [], "categorical": [], "segments": [], **roles}


def _open(path: str | list[str], args: Namespace, known: list[str], layout: str | None) -> Table | libsvm.Lines:
    if isinstance(path, str) and (layout or libsvm.recognise(Path(path), args)):
        return libsvm.Lines(Path(path), args, layout)
    return Table(path, args, [*known, *USUAL_NAMES["label"], *USUAL_NAMES["ids"]])


def read(path: str | list[str], args: Namespace, schema: Schema) -> Iterator[Chunk]:
    """Any file, by the training data's schema. Only the features must be there."""
    features = schema["numeric"] + schema["categorical"] + [part[0] for parts in schema["segments"] for part in parts]
    others = [schema[role] for role in ("label", "weight", "yardstick", "time") if schema[role] is not None]
    table = _open(path, args, schema["names"], schema["libsvm"])
    if isinstance(table, libsvm.Lines) and not schema["libsvm"]:
        raise InputError(f"{path} has libsvm lines, but the training data is a table")
    synonyms = {schema["label"]: USUAL_NAMES["label"]}
    return table.chunks(schema["names"], sorted(set(features)), others + schema["ids"], synonyms)


def _label(text: str) -> float | None:
    if text.lower() in MISSING:
        return np.nan
    number = re.fullmatch(r"([+-]?[01])([.,]0*)?([eE]\+?0+)?", text)
    return LABELS.get(number[1] if number else text.lower())


def labels(chunk: Chunk, column: int) -> np.ndarray:
    """1, 0, or NaN where missing."""
    spellings, index = chunk.distinct(column)
    values = [_label(text) for text in spellings]
    if None in values:
        problem = "is not 0/1, -1/1, true/false or yes/no. Mend it, or set --label_column"
        raise chunk.spelling_error(column, spellings, index, values.index(None), problem)
    negative = [text.startswith("-1") for text, value in zip(spellings, values, strict=True) if value == 0]
    if any(negative) and not all(negative):
        which = next(k for k, text in enumerate(spellings) if text.startswith("-1"))
        raise chunk.spelling_error(column, spellings, index, which, "stands beside 0. Leave an unknown label empty")
    return np.array(values, np.float32).take(index)


def choose(path: str, args: Namespace) -> Schema:
    """Roles come from flags, then from the usual names, then from the values in the first 4 MB."""
    typed_names = ",".join(getattr(args, flag) or "" for flag in FLAGS[:-1]).split(",")
    table = _open(path, args, [name for name in typed_names if not name.isdigit()], args.libsvm)
    names, layout = table.names, getattr(table, "layout", None)
    chunk = next(table.chunks(names, range(len(names))))
    cells = [chunk.distinct(column) for column in range(len(names))]
    roles = _typed_roles(names, path, args)
    keys = [dialect.name_key(name) for name in names]
    for role in ("label", "weight", "time"):
        named = [keys.index(name) for name in USUAL_NAMES[role] if name in keys and keys.index(name) not in roles]
        if role == "label":
            named = [column for column in named if keys[column] == role or _is_binary(*cells[column])]
        else:
            fits = looks_like_time if role == "time" else lambda spellings: numeric_share(spellings) > 0.9
            named = [column for column in named if fits(cells[column][0])]
        if getattr(args, f"{role}_column") is None and named:
            roles[named[0]] = role
    if "label" not in roles.values():
        roles[_guess_label(path, [c for c in range(len(names)) if c not in roles], cells, names)] = "label"
    for column in set(range(len(names))) - roles.keys():
        if layout:
            roles[column] = {"v": "numeric", "f": "categorical", "e": "bag"}[names[column][0]]
        else:
            roles[column] = _guess_role(names[column], any(names), *cells[column])
    by_role = {role: sorted(c for c in roles if roles[c] == role) for role in dict.fromkeys(roles.values())}
    if not by_role.keys() & {"numeric", "categorical", "bag"}:
        raise InputError(f"{path} has no feature column. Check --delimiter, or set --numeric or --categorical")
    for role, columns in by_role.items():
        log.info(f"{role}: {', '.join(names[column] or str(column + 1) for column in columns)}")
    schema = new_schema(names, libsvm=layout, segments=[[[c, 1 << 18, 0]] for c in by_role.get("bag", [])])
    schema |= {role: by_role[role][0] for role in ("label", "weight", "time") if role in by_role}
    return schema | {role: by_role.get(role, []) for role in ("ids", "numeric", "categorical")}


def _typed_roles(names: list[str], path: str, args: Namespace) -> dict[int, str]:
    roles: dict[int, str] = {}
    for flag in FLAGS[:-1]:
        typed, single = getattr(args, flag), flag.endswith("_column")
        for part in [] if typed in (None, "", "none") else [typed] if single else typed.split(","):
            is_range = not single and part not in names and part.count("-") == 1
            parts = part.split("-") if is_range else [part]
            ends = [find_column(names, end.strip(), f"--{flag}", path) for end in parts]
            for column in range(min(ends), max(ends) + 1):
                if roles.setdefault(column, flag.removesuffix("_column")) != flag.removesuffix("_column"):
                    raise InputError(f"the flags give column {names[column] or column + 1} two roles")
    return roles


def _is_binary(spellings: list[str], index: np.ndarray) -> bool:
    """A few other values among many labels are mistakes, to be reported with their line."""
    values = [_label(text) for text in spellings[:100]]
    tallies = list(zip(values, np.bincount(index).tolist(), strict=False))
    labelled, missing = (sum(n for v, n in tallies if v is not None and np.isnan(v) == kind) for kind in (False, True))
    return labelled > 0.99 * (len(index) - missing)


def _guess_label(path: str, free: list[int], cells: list[tuple[list[str], np.ndarray]], names: list[str]) -> int:
    """The only column with two classes and no gaps; or, without a header, the first or last if it is one."""
    binary = [c for c in free if {_label(text) for text in cells[c][0][:9]} == {0, 1}]
    outer = [c for c in binary if c in (free[0], free[-1]) and not any(names)]
    likely = outer[:1] or binary
    if len(likely) != 1:
        found = ", ".join(names[c] or str(c + 1) for c in binary) or "none"
        raise InputError(f"{path}: which column is the label? Set --label_column (all 0/1 or the like: {found})")
    return likely[0]


def _guess_role(name: str, has_header: bool, spellings: list[str], index: np.ndarray) -> str:
    if has_header and not name and spellings == [""]:
        return "ignore"
    if dialect.name_key(name) in USUAL_NAMES["ids"] or (has_header and not name):
        return "ids"
    whole = list(filter(re.compile(r"-?\d{1,15}(\.0)?").fullmatch, spellings))
    numeric = numeric_share(spellings) > 0.9
    if len(set(spellings)) == len(index) >= 50:
        counting = len(whole) == len(index) and (np.diff(np.array(whole, float)) > 0).all()
        if counting or not numeric or CODE_NAME.search(name):
            return "ids"
    if not numeric or CODE_NAME.search(name) or any(map(re.compile(r"0\d+|\d{16,}").fullmatch, spellings)):
        return "categorical"
    if any(map(is_number, set(spellings) - set(whole))) or re.fullmatch(r"I\d+", name):
        return "numeric"
    # Neighbouring values of a quantity are about equally common, the lowest aside. Codes stand alone.
    tallies = dict(zip(spellings, np.bincount(index).tolist(), strict=True))
    counts = {int(float(text)): tallies[text] for text in whole}
    lone = [n for v, n in counts.items() if v > 1 and n > 10 * (1 + counts.get(v - 1, 0) + counts.get(v + 1, 0))]
    return "categorical" if sum(lone) > sum(counts.values()) / 2 else "numeric"
