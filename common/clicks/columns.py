"""Which column of a click log is what: the label, a weight, numbers, categories, or nothing to learn from."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common import log
from common.clicks import libsvm
from common.clicks.outcomes import choose_outcomes, usual_label
from common.errors import InputError
from common.tables.cells import Chunk
from common.tables.checks import warn_of_unused
from common.tables.columns import RECBOLE_TYPE, Roles, find_column, name_key
from common.tables.formats import is_only_a_table
from common.tables.numbers import MISSING, common_affix, is_number, numeric_share
from common.tables.options import ReadOptions
from common.tables.table import Table
from common.tables.times import looks_like_time
from common.tables.typed import Source

# A dict, since it is stored in checkpoints. "names" holds the training file's columns. "label", "weight", "time" and
# "yardstick" are an index into them or None, and "ids", "numeric" and "categorical" are lists of indices. "segments"
# are bags of tokens, each made of a list of [index, mod, offset]. "outcomes" are the two labels if they are not
# usual ones, and "decimals" holds the decimal marks. Stored runs may lack these two.
Schema = dict[str, Any]

LABEL_NAMES = [
    "label",
    "click",
    "clicked",
    "isclick",
    "clk",
    "target",
    "y",
    "class",
    "outcome",
    "converted",
    "conversion",
    "churn",
    "churned",
    "fraud",
    "isfraud",
    "purchased",
]
WEIGHT_NAMES = ["sampleweight", "exampleweight", "weight"]
TIME_NAMES = ["timestamp", "time", "datetime", "date", "hour", "clicktime", "eventtime", "ts"]
ID_NAMES = ["id", "rowid", "index", "impressionid", "requestid", "instanceid"]
CODE_NAME = re.compile(r"(?i:^c\d+$|^field_|(^|[\W_])(id|type|code|cat|category|pos|zip)$)|[a-z](Id|ID)$")
CODE_VALUE = re.compile(r"0\d+|\d{16,}")  # a number would lose these digits
WHOLE_NUMBER = re.compile(r"-?\d{1,15}(\.0)?")
LIBSVM_ROLES = {"value": "numeric", "field": "categorical", "entries": "bag"}  # by the start of the column's name
RECBOLE_ROLES = {"token": "categorical", "float": "numeric"}
BAG_ROWS = 1 << 18
SMALL_QUANTITY = 100


@dataclass(frozen=True)
class ColumnFlags:
    """What is None is guessed. `pick(ColumnFlags, args)` fills these."""

    label_column: str | None = None
    weight_column: str | None = None
    time_column: str | None = None
    numeric: str | None = None
    categorical: str | None = None
    ignore: str | None = None
    libsvm: str | None = None
    positive_label: str | None = None


class Cells(NamedTuple):
    spellings: list[str]  # distinct
    rows: np.ndarray  # each row's index among them


def new_schema(names: list[str], **roles: Any) -> Schema:
    single = dict.fromkeys(["label", "weight", "time", "yardstick", "libsvm", "outcomes"])
    return {"names": names, **single, "ids": [], "numeric": [], "categorical": [], "segments": [], **roles}


def _open(path: Source | list[str], reading: ReadOptions, known: list[str], layout: str | None) -> Table | libsvm.Lines:
    is_text = isinstance(path, str) and not is_only_a_table(path, libsvm.SUFFIXES)
    if is_text and (layout or libsvm.recognise(Path(str(path)), reading.encoding)):
        return libsvm.Lines(Path(str(path)), reading.encoding, layout)
    return Table(path, reading, known + LABEL_NAMES + ID_NAMES)


def read(path: Source | list[str], reading: ReadOptions, schema: Schema, is_training: bool = False) -> Iterator[Chunk]:
    """Any file, by the training data's schema. Only the features must be there."""
    features = {*schema["numeric"], *schema["categorical"]}
    for inputs in schema["segments"]:
        features.update(column for column, _, _ in inputs)
    others = [schema[role] for role in ("label", "weight", "yardstick", "time") if schema[role] is not None]
    table = _open(path, reading, schema["names"], schema["libsvm"])
    if isinstance(table, libsvm.Lines) and not schema["libsvm"]:
        raise InputError(f"{path} has libsvm lines, but the training data is a table")
    decimals = schema.setdefault("decimals", {}) if is_training else dict(schema.get("decimals", {}))
    synonyms = {schema["label"]: LABEL_NAMES}
    return table.chunks(schema["names"], sorted(features), others + schema["ids"], synonyms, decimals)


def choose_again(path: str, reading: ReadOptions, typed: ColumnFlags, stored: Schema | None) -> Schema:
    """A resumed run keeps its roles, though a later release may guess better, unless the file has other columns."""
    if stored:
        table = _open(path, reading, stored["names"], stored["libsvm"])
        if stored["libsvm"] or table.names == stored["names"]:
            return stored | {"decimals": {}}
    return choose(path, reading, typed)


def choose(path: str, reading: ReadOptions, typed: ColumnFlags) -> Schema:
    """Roles come from flags, then from the usual names, then from the values in the first 4 MB."""
    single = {"label": typed.label_column, "weight": typed.weight_column, "time": typed.time_column}
    listed = {"numeric": typed.numeric, "categorical": typed.categorical, "ignore": typed.ignore}
    typed_names = ",".join(filter(None, (single | listed).values())).split(",")
    table = _open(path, reading, [name for name in typed_names if not name.isdigit()], typed.libsvm)
    names = table.names
    layout = table.layout if isinstance(table, libsvm.Lines) else None
    chunks = table.chunks(names, range(len(names)))
    chunk = next(chunks)
    cells = [Cells(*chunk.distinct(column)) for column in range(len(names))]

    roles = Roles(names, path)
    for role, column in single.items():
        roles.by_flag(role, column, may_be_none=role != "label")
    for role, columns in listed.items():
        if columns and columns != "none":
            roles.give(role, _listed_columns(names, columns, f"--{role}", path))
    roles.by_name("label", LABEL_NAMES, lambda column: roles.keys[column] == "label" or _is_binary(cells[column]))
    roles.by_name("weight", WEIGHT_NAMES, lambda column: numeric_share(cells[column].spellings) > 0.9)
    roles.by_name("time", TIME_NAMES, lambda column: looks_like_time(cells[column].spellings))
    if "label" not in roles:
        roles.by_content("label", _possible_labels(roles, cells, typed.positive_label))
    guessed = roles.free()
    for free in guessed:
        if layout:
            roles.give(LIBSVM_ROLES[names[free].partition("_")[0]], [free])
        else:
            roles.give(_guess_role(names[free], any(names), cells[free]), [free])

    by_role = {role: sorted(columns) for role, columns in roles.columns.items() if columns}
    if not by_role.keys() & {"numeric", "categorical", "bag"}:
        raise InputError(f"{path} has no feature column. Check --delimiter, or set --numeric or --categorical")
    for role, chosen in by_role.items():
        log.info(f"{role}: {roles.shown(chosen)}")
    _check_features(roles, cells, guessed)
    outcomes = choose_outcomes(chain([chunk], chunks), roles.columns["label"][0], typed.positive_label)
    schema = new_schema(names, libsvm=layout, outcomes=outcomes)
    schema["segments"] = [[[column, BAG_ROWS, 0]] for column in by_role.get("bag", [])]
    schema |= {role: roles.column(role) for role in single}
    return schema | {role: by_role.get(role, []) for role in ("ids", "numeric", "categorical")}


def _listed_columns(names: list[str], typed: str, flag: str, path: str) -> Iterator[int]:
    """Those of a list such as price,2-14,I1-I13."""
    for part in typed.split(","):
        is_range = part not in names and part.count("-") == 1
        ends = part.split("-") if is_range else [part]
        columns = [find_column(names, end.strip(), flag, path) for end in ends]
        yield from range(min(columns), max(columns) + 1)


def _is_binary(cells: Cells) -> bool:
    """A few other values among many labels are mistakes, to be reported with their line."""
    counts: Counter[object] = Counter()
    for text, count in zip(cells.spellings[:100], np.bincount(cells.rows).tolist(), strict=False):
        usual = usual_label(text)
        if text.lower() in MISSING:
            counts["missing"] += count
        else:
            counts[text.casefold().rstrip(".") if usual is None else usual] += count
    labelled = len(cells.rows) - counts.pop("missing", 0)
    return sum(count for _, count in counts.most_common(2)) > 0.99 * labelled


def _possible_labels(roles: Roles, cells: list[Cells], positive: str | None) -> list[int]:
    """The columns with two classes and no gaps. Without a header, the first or last column wins if it is one."""
    free = roles.free()
    usual = [column for column in free if set(map(usual_label, cells[column].spellings[:9])) == {0, 1}]
    two_valued = [column for column in free if len(cells[column].spellings) == 2 and all(cells[column].spellings)]
    with_positive = [column for column in two_valued if positive in cells[column].spellings]
    binary = with_positive or usual or two_valued
    if not binary:
        raise InputError(f"{roles.source}: which column is the label? None has just two values. Set --label_column")
    outer = [column for column in binary if column in (free[0], free[-1])]
    if len(binary) == 1 and not outer and free[-1] in two_valued:
        doubt = f"{roles.shown(binary)} is taken for the label, but {roles.shown(free[-1:])} could be it too"
        log.warn(f"{roles.source}: {doubt}. Check --label_column")
    return outer[:1] if outer and not any(roles.names) else binary


def _check_features(roles: Roles, cells: list[Cells], guessed: list[int]) -> None:
    """Of the columns whose role was `guessed`, those that are probably not what they were taken for."""
    for column in guessed:
        name = roles.shown([column])
        unit = common_affix(cells[column].spellings)
        if unit and column not in roles.columns.get("numeric", []):
            problem = f"column {name} is not read as numbers, because of its {unit!r}"
            log.warn(f"{roles.source}: {problem}. Remove that, or confirm it with --categorical {column + 1}")
    unused = [column for column in roles.columns.get("ids", []) if roles.names[column]]
    unexpected = [roles.names[c] for c in unused if roles.keys[c] not in ID_NAMES and not roles.keys[c].endswith("id")]
    warn_of_unused(roles.source, unexpected, "It never repeats, so it is a row id; see --numeric and --categorical")


def _guess_role(name: str, has_header: bool, cells: Cells) -> str:
    spellings = cells.spellings
    is_unnamed = has_header and not name
    if is_unnamed and spellings == [""]:
        return "ignore"
    if is_unnamed or name_key(name) in ID_NAMES:
        return "ids"
    declared = RECBOLE_TYPE.search(name)
    if declared and not declared[2]:  # a sequence is guessed like any other text
        return RECBOLE_ROLES[declared[1]]
    whole = list(filter(WHOLE_NUMBER.fullmatch, spellings))
    is_text_or_code = not numeric_share(spellings) > 0.9 or CODE_NAME.search(name)
    never_repeats = len(set(spellings)) == len(cells.rows) >= 50
    if never_repeats:
        counts_up = len(whole) == len(spellings) and (np.diff(np.array(whole, float)) > 0).all()
        if counts_up or is_text_or_code:
            return "ids"
    if is_text_or_code or any(map(CODE_VALUE.fullmatch, spellings)):
        return "categorical"
    has_fractions = any(map(is_number, set(spellings) - set(whole)))
    if has_fractions or re.fullmatch(r"I\d+", name):  # Criteo's name for a count
        return "numeric"
    return "categorical" if _values_stand_alone(cells, whole) else "numeric"


def _values_stand_alone(cells: Cells, whole: list[str]) -> bool:
    """Neighbouring values of a quantity are about equally common, the lowest aside. Those of a code are not."""
    by_spelling = dict(zip(cells.spellings, np.bincount(cells.rows).tolist(), strict=True))
    counts = {int(float(text)): by_spelling[text] for text in whole}
    commonest = max(counts, key=counts.__getitem__, default=0)  # which may stand for "none", as 999 often does
    alone = spiky = 0
    for value, count in counts.items():
        neighbours = counts.get(value - 1, 0) + counts.get(value + 1, 0)
        if value > 1 and count > 10 * (1 + neighbours):
            alone += count
        is_round = value % 10 in (0, 5, 9)  # people heap amounts and prices on these
        if value > SMALL_QUANTITY and not is_round and value != commonest and count > 1.5 * (2 + neighbours):
            spiky += count
    rows = sum(counts.values())
    return alone > rows / 2 or (spiky > rows / 8 and len(counts) > SMALL_QUANTITY)
