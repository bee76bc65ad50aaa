"""Which column of a click log is what: the label, a weight, numbers, categories, or nothing to learn from.

Labels are the usual spellings of yes and no, or any two values of which one is the positive.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, filterfalse, islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from common import log
from common.clicks import libsvm
from common.errors import InputError
from common.tables.cells import Chunk, Vocabulary
from common.tables.checks import missing_labels, warn_of_unused
from common.tables.columns import ID_NAME, RECBOLE_TYPE, Roles, find_column, name_key, recurs
from common.tables.options import ReadOptions
from common.tables.table import Table
from common.tables.times import TIME_NAMES, are_dates_in_order
from common.tables.typed import Source, first_text
from common.tables.values import (
    MISSING,
    category_key,
    common_affix,
    is_missing,
    is_number,
    looks_like_time,
    numeric_share,
    shown_mark,
    to_number,
)

# A dict, since it is stored in checkpoints. "names" holds the training file's columns. "label", "weight", "time" and
# "yardstick" are an index into them or None, and "ids", "numeric" and "categorical" are lists of indices. "segments"
# are bags of tokens, each made of a list of [index, mod, offset]. "outcomes" are the two labels if they are not
# usual ones, "decimals" holds the decimal marks, and "folded" lists the categorical columns in which case does not
# matter. Stored runs may lack these three.
Schema = dict[str, Any]

LABEL_NAMES = [  # the likeliest first
    "label",
    "click",
    "clicked",
    "isclick",
    "clk",
    "target",
    "y",
    "outcome",
    "converted",
    "conversion",
    "churn",
    "churned",
    "fraud",
    "isfraud",
    "purchased",
    "class",
    "clicks",
    "conversions",
]
WEIGHT_NAMES = ["sampleweight", "exampleweight"]
MEASURE_NAME = re.compile("height|length|width|depth|size|volume|bmi")
ID_NAMES = ["id", "rowid", "index", "impressionid", "requestid", "instanceid"]
CODE_NAME = re.compile(r"(?i:^c\d+$|^field_|(^|[\W_])(id|type|code|cat|category|pos|zip)$)|[a-z](Id|ID)$")
CODE_VALUE = re.compile(r"0\d+|\d{16,}")  # a number would lose these digits
JUMBLE = re.compile(r"[\w-]*([a-z][A-Z]+\d|\d[a-z]+[A-Z]|[A-Z]\d+[a-z])[\w-]*")
WHOLE_NUMBER = re.compile(r"-?\d{1,15}(\.0)?")
LIBSVM_ROLES = {"value": "numeric", "field": "categorical", "entries": "bag"}  # by the start of the column's name
RECBOLE_ROLES = {"token": "categorical", "float": "numeric"}
MAX_COLUMNS = 2000
BAG_ROWS = 1 << 18
SMALL_QUANTITY = 100
FEW_VALUES = 10

LABEL_NUMBER = re.compile(r"([+-]?[01])([.,]0*)?([eE]\+?0+)?")
LABELS = dict.fromkeys(["1", "+1", "true", "t", "yes", "y"], 1.0)
LABELS |= dict.fromkeys(["0", "-1", "false", "f", "no", "n"], 0.0)
NEAR_TIE = 0.9  # above this ratio of the two counts, which label is rarer could change from one day's log to the next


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


def new_schema(names: list[str], **roles: Any) -> Schema:
    single = dict.fromkeys(["label", "weight", "time", "yardstick", "libsvm", "outcomes"])
    return {"names": names, **single, "ids": [], "numeric": [], "categorical": [], "segments": [], **roles}


def _open(
    path: Source | list[str], reading: ReadOptions, known: Iterable[str | None], layout: str | None
) -> Table | libsvm.Lines:
    file = isinstance(path, str) and first_text(path, libsvm.SUFFIXES, reading.encoding)
    if file and (layout or libsvm.recognise(file)):
        return libsvm.Lines(Path(str(path)), reading.encoding, layout)
    return Table(path, reading, [*known, *LABEL_NAMES, *ID_NAMES])


def read(path: Source | list[str], reading: ReadOptions, schema: Schema, is_training: bool = False) -> Iterator[Chunk]:
    """Any file, by the training data's schema. Only the features must be there."""
    features = {*schema["numeric"], *schema["categorical"]}
    for inputs in schema["segments"]:
        features.update(column for column, _, _ in inputs)
    others = [schema[role] for role in ("label", "weight", "yardstick", "time") if schema[role] is not None]
    decimals = schema.setdefault("decimals", {}) if is_training else dict(schema.get("decimals", {}))
    table = _open(path, reading, schema["names"], schema["libsvm"])
    if isinstance(table, libsvm.Lines):
        if not schema["libsvm"]:
            raise InputError(f"{path} has libsvm lines, but the training data is a table")
        return table.chunks(schema["names"])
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
    table = _open(path, reading, (single | listed).values(), typed.libsvm)
    names = table.names
    layout = table.layout if isinstance(table, libsvm.Lines) else None
    if len(names) > MAX_COLUMNS and not layout:
        raise InputError(
            f"{path} has {len(names):,} columns, and the limit is {MAX_COLUMNS:,}. Leave some out of the file"
        )
    chunks = table.chunks(names)
    chunk = next(chunks)

    roles = Roles(names, path, [Counter(chunk.texts(column)) for column in range(len(names))])
    for role, column in single.items():
        roles.by_flag(role, column, may_be_none=role != "label")
    for role, columns in listed.items():
        if columns and columns != "none":
            roles.give(role, _listed_columns(names, columns, f"--{role}", path))
    roles.by_name("weight", WEIGHT_NAMES, _is_numeric)
    if "weight" not in roles:
        _settle_weight(roles)
    roles.by_name("time", TIME_NAMES, looks_like_time)
    roles.by_content("time", roles.free(are_dates_in_order)[:1], may_be_none=True)
    if "label" not in roles:
        roles.by_content("label", _possible_labels(roles, typed.positive_label))
    for free in roles.free():
        name = names[free]
        role = LIBSVM_ROLES[name.partition("_")[0]] if layout else _guess_role(name, any(names), roles.cells[free])
        roles.give(role, [free])
        unit = common_affix(roles.cells[free])
        if unit and role != "numeric":
            problem = f"column {roles.shown([free])} is not read as numbers, because of its {unit!r}"
            log.warn(f"{path}: {problem}. Remove that, or confirm it with --categorical {free + 1}")

    by_role = {role: sorted(columns) for role, columns in roles.columns.items() if columns}
    if not by_role.keys() & {"numeric", "categorical", "bag"}:
        raise InputError(f"{path} has no feature column. Check --delimiter, or set --numeric or --categorical")
    for role, chosen in by_role.items():
        log.info(f"{role}: {roles.shown(chosen)}")
    named_ids = [column for column in by_role.get("ids", []) if names[column]]
    unused = [names[c] for c in named_ids if roles.keys[c] not in ID_NAMES and not roles.keys[c].endswith("id")]
    warn_of_unused(path, unused, "It never repeats, so it is a row id; see --numeric and --categorical")
    outcomes = _choose_outcomes(chain([chunk], chunks), by_role["label"][0], typed.positive_label)
    schema = new_schema(names, libsvm=layout, outcomes=outcomes)
    schema["segments"] = [[[column, BAG_ROWS, 0]] for column in by_role.get("bag", [])]
    schema["folded"] = [column for column in by_role.get("categorical", []) if not _holds_ids(roles, column)]
    schema |= {role: roles.firsts().get(role) for role in single}
    return schema | {role: by_role.get(role, []) for role in ("ids", "numeric", "categorical")}


def _holds_ids(roles: Roles, column: int) -> bool:
    """By its name, or since some values are a jumble such as aZ3x, whose case tells them apart."""
    first_values = islice(roles.cells[column], 1000)
    return bool(ID_NAME.search(roles.names[column])) or any(map(JUMBLE.fullmatch, first_values))


def vocabularies(schema: Schema, values: Sequence[Sequence[str]] = (), grow: bool = True) -> list[Vocabulary]:
    """One for each categorical column, which starts with that column's `values`."""
    columns = zip_longest(schema["categorical"], values, fillvalue=())
    return [Vocabulary(own, grow, folded=column in schema.get("folded", ())) for column, own in columns]


def _listed_columns(names: list[str], typed: str, flag: str, path: str) -> Iterator[int]:
    """Those of a list such as price,2-14,I1-I13."""
    for part in typed.split(","):
        is_range = part not in names and part.count("-") == 1
        ends = part.split("-") if is_range else [part]
        columns = [find_column(names, end.strip(), flag, path) for end in ends]
        yield from range(min(columns), max(columns) + 1)


def _is_numeric(cells: Counter[str]) -> bool:
    return numeric_share(cells) > 0.9


def _is_binary(cells: Counter[str]) -> bool:
    """A few other values among many labels are mistakes, to be reported with their line."""
    counts = Counter(map(_label_key, filterfalse(is_missing, cells.elements())))
    return sum(count for _, count in counts.most_common(2)) > 0.99 * counts.total()


def _has_two_values(cells: Counter[str]) -> bool:
    first_spellings = islice(cells, FEW_VALUES)
    return len({_label_key(cell) for cell in first_spellings if not is_missing(cell)}) == 2


def _settle_weight(roles: Roles) -> None:
    """A column that is just called weight may be a person's or a parcel's. Those of rows begin at 1 or below."""
    named = [column for column in roles.free() if roles.keys[column] == "weight" and _is_numeric(roles.cells[column])]
    if not named:
        return
    cells = list(roles.cells[named[0]])
    mark = shown_mark(cells) or "."
    least = np.nanmin(np.array([to_number(cell, mark) for cell in cells], float))
    is_of_rows = 0 <= least <= 1 and not any(map(MEASURE_NAME.search, roles.keys))
    roles.give("weight", named[:1] if is_of_rows else [])
    reading = "each row's weight, and no feature" if is_of_rows else "a feature, and not the rows' weights"
    log.warn(f"{roles.source}: {roles.shown(named[:1])} is read as {reading}. See --weight_column and --numeric")


def _possible_labels(roles: Roles, positive: str | None) -> list[int]:
    """By their names, else by their place at either end. If those do not have two values, no other stands in."""
    cells = roles.cells
    named = [column for name in LABEL_NAMES for column in roles.free() if roles.keys[column] == name]
    if named and not _is_binary(cells[named[0]]):
        raise _not_a_label(roles, named[0])
    if named:
        return named[:1]

    two_valued = roles.free(_has_two_values)
    if with_positive := [column for column in two_valued if positive in cells[column]]:
        return with_positive
    has_header = any(roles.names)
    others = [c for c in roles.free(any) if _guess_role(roles.names[c], has_header, cells[c]) != "ids"] or [0]
    first = others[0]
    last = others[-1]
    usual = [column for column in two_valued if None not in map(_usual_label, cells[column])]
    if not has_header:
        return [end for kind in (usual, two_valued) for end in (first, last) if end in kind][:1]
    if last in two_valued:
        return sorted({first, last}) if first in usual else [last]
    if 1 < len(cells[last]) <= FEW_VALUES and not _is_numeric(cells[last]):  # classes, in the label's likeliest place
        raise _not_a_label(roles, last)
    return usual if first in usual else []


def _not_a_label(roles: Roles, column: int) -> InputError:
    values = [cell for cell, _ in roles.cells[column].most_common() if not is_missing(cell)]
    problem = f"{roles.shown([column])} has {len(values):,} values ({', '.join(values[:4])[:60]}), but a label has two"
    remedy = "Give it two, or set --label_column"
    if _is_numeric(roles.cells[column]):
        remedy += (
            ". If it holds counts: a row must be one impression. Write each row of such a report twice, with the "
            "label 1 and its clicks as sample_weight, and with the label 0 and its other impressions"
        )
    return InputError(f"{roles.source}: {problem}. {remedy}")


def _guess_role(name: str, has_header: bool, cells: Counter[str]) -> str:
    spellings = list(cells)
    is_unnamed = has_header and not name
    if is_unnamed and spellings == [""]:
        return "ignore"
    if is_unnamed or name_key(name) in ID_NAMES:
        return "categorical" if name and recurs(cells) else "ids"
    declared = RECBOLE_TYPE.search(name)
    if declared and not declared[2]:  # a sequence is guessed like any other text
        return RECBOLE_ROLES[declared[1]]
    whole = list(filter(WHOLE_NUMBER.fullmatch, spellings))
    is_text_or_code = not _is_numeric(cells) or CODE_NAME.search(name)
    never_repeats = len(cells) == cells.total() >= 50
    if never_repeats:
        counts_up = len(whole) == len(spellings) and (np.diff(np.array(whole, float)) > 0).all()
        if counts_up or is_text_or_code:
            return "ids"
    if is_text_or_code or any(map(CODE_VALUE.fullmatch, spellings)):
        return "categorical"
    has_fractions = any(map(is_number, set(spellings) - set(whole)))
    if has_fractions or re.fullmatch(r"I\d+", name):  # Criteo's name for a count
        return "numeric"
    counts = Counter({int(float(text)): cells[text] for text in whole})
    return "categorical" if _values_stand_alone(counts) else "numeric"


def _values_stand_alone(counts: Counter[int]) -> bool:
    """Neighbouring values of a quantity are about equally common, the lowest aside. Those of a code are not."""
    commonest = max(counts, key=counts.__getitem__, default=0)  # which may stand for "none", as 999 often does
    alone = spiky = 0
    for value, count in counts.items():
        neighbours = counts[value - 1] + counts[value + 1]
        if value > 1 and count > 10 * (1 + neighbours):
            alone += count
        is_round = value % 10 in (0, 5, 9)  # people heap amounts and prices on these
        if value > SMALL_QUANTITY and not is_round and value != commonest and count > 1.5 * (2 + neighbours):
            spiky += count
    rows = counts.total()
    return alone > rows / 2 or (spiky > rows / 8 and len(counts) > SMALL_QUANTITY)


def _usual_label(text: str) -> float | None:
    """1, 0, NaN where missing, or None for anything else."""
    if is_missing(text):
        return np.nan
    number = LABEL_NUMBER.fullmatch(text)
    return LABELS.get(number[1] if number else text.lower())


def _label_key(text: str) -> str:
    """Equal for two spellings of one label: Good and good, 2 and 2.0, >50K and >50K., yes and 1."""
    usual = _usual_label(text)
    if usual in (0, 1):
        return f"{usual:g}"
    return category_key(text).casefold()


def labels(chunk: Chunk, column: int, outcomes: Sequence[str] | None = None) -> np.ndarray:
    """1, 0, or NaN where missing. `outcomes` are the negative and the positive label, unless they are usual ones."""
    spellings, index = chunk.distinct(column)
    if outcomes:
        known = dict.fromkeys(MISSING, np.nan) | {_label_key(outcomes[0]): 0.0, _label_key(outcomes[1]): 1.0}
        values = [known.get(_label_key(text)) for text in spellings]
        expected = f"{outcomes[0]} or {outcomes[1]}"
    else:
        values = list(map(_usual_label, spellings))
        expected = "0/1, -1/1, true/false or yes/no"
    if None in values:
        problem = f"is not {expected}, and there can be only two labels. Mend it, or set --label_column"
        raise chunk.cell_error(column, spellings[values.index(None)], problem)
    minus_ones = [text for text, value in zip(spellings, values, strict=True) if text.startswith("-1") and value == 0]
    if 0 < len(minus_ones) < values.count(0):
        raise chunk.cell_error(column, minus_ones[0], "stands beside 0. Leave an unknown label empty")
    return np.array(values, np.float32).take(index)


def _choose_outcomes(chunks: Iterable[Chunk], column: int, positive: str | None) -> list[str] | None:
    """The two commonest labels as `labels` takes them. Unless it is given, the positive one is the rarer."""
    spelled: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for chunk in chunks:
        for text, count in Counter(chunk.texts(column)).items():
            counts[spelled.setdefault(_label_key(text), text)] += count
        common = [text for text, _ in counts.most_common(10)]
        missing = missing_labels(common)
        pair = [text for text in common if text not in missing][:2]
        are_usual = set(map(_label_key, pair)) == {"0", "1"}
        if are_usual or len(counts) > 1000:  # reading on would change nothing
            break
    if len(pair) < 2 or (are_usual and _label_key(positive or "1") == "1"):
        log.info("positive label: 1, true or yes")
        return None
    if positive:
        if _label_key(positive) not in map(_label_key, pair):
            raise InputError(f"--positive_label is {positive}, but the labels are {pair[0]} and {pair[1]}")
        pair.sort(key=lambda text: _label_key(text) == _label_key(positive))
    elif counts[pair[1]] > NEAR_TIE * counts[pair[0]]:
        pair.sort(key=_label_key)
    log.info(f"positive label: {pair[1]}, against {pair[0]} (see --positive_label)")
    return pair
