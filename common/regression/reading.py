"""From the table of --fit to arrays: which column is the target, and how the others become inputs."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from common import log
from common.errors import InputError
from common.regression.series import MIN_ROWS, find_keys, rows_by_series
from common.tables.cells import Chunk, Vocabulary, cells_of, is_day_first
from common.tables.checks import warn_of_markers
from common.tables.columns import ID_NAME, Roles, find_column, listed_names, name_key, recurs
from common.tables.options import ReadOptions
from common.tables.table import Table
from common.tables.times import TIME_NAMES, find_time
from common.tables.typed import Source
from common.tables.values import category_key, common_affix, holds_dates, is_missing, numeric_share

MAX_ROWS = 10_000  # of one fit
MAX_TABLE_ROWS = 200_000
MAX_INPUTS = 200
MAX_COLUMNS = 2_000  # with those that are constant or ignored
FEW_VALUES = 10
SECONDS_PER_DAY = 86_400
ID_NAMES = ["id", "index", "rowid"]
SERIES_NAMES = ["series", "store", "shop", "item", "product", "sku", "station", "sensor", "site"]
TARGET_NAMES = ["target", "y"]
ODD_TIME = re.compile(r"\d{1,4}([-/]|[- ]?[QMW])\d\d?")  # such as 1-01 or 2024Q1, which get a message
FREE_TEXT = "text that seldom repeats, so left out"
CONSTANT = "constant, so left out"


@dataclass
class Columns:
    """How the columns of the --fit table become inputs. A file to predict is read the same way."""

    names: list[str]
    target: int
    means: dict[int, float] = field(default_factory=dict)  # of numeric columns, to fill in their missing cells
    categories: dict[int, Vocabulary] = field(default_factory=dict)  # of text columns, which give an input for each
    day_first: dict[int, bool | None] = field(default_factory=dict)  # of the numeric columns that hold dates
    series: dict[int, Vocabulary] = field(default_factory=dict)  # the columns that name a row's series
    time: int | None = None
    decimals: dict[int, str] = field(default_factory=dict)  # as Table.chunks takes them

    def name(self, column: int) -> str:
        return self.names[column] or f"column {column + 1}"

    def groups(self) -> dict[int, list[int]]:
        """The inputs that each column gives."""
        groups = {column: [place] for place, column in enumerate(self.means)}
        start = len(groups)
        for column, known in self.categories.items():
            groups[column] = list(range(start, start + len(known.ids)))
            start += len(known.ids)
        return groups

    def place_of_time(self) -> int | None:
        """Among the inputs."""
        return list(self.means).index(self.time) if self.time in self.means else None

    def values(self, chunk: Chunk, column: int) -> np.ndarray:
        """Those of a numeric column. A date counts in days."""
        if column in self.day_first:
            return chunk.dates(column, self.day_first[column], "or see --ignore") / SECONDS_PER_DAY
        return numbers(chunk, column)

    def series_of(self, chunk: Chunk) -> list[str]:
        """The name of each row's series, which is "" in a table without series."""
        parts = [map(known.spelling, chunk.texts(column)) for column, known in self.series.items()]
        return [", ".join(own) or "(none)" for own in zip(*parts, strict=True)] or [""] * len(chunk)

    def encode(self, chunks: Sequence[Chunk], tally: Counter[str]) -> "Rows":
        """The targets are NaN where there is none. `tally` counts the cells that needed a fallback."""
        inputs = []
        for column, mean in self.means.items():
            values = np.concatenate([self.values(chunk, column) for chunk in chunks])
            missing = np.isnan(values)
            inputs.append(np.where(missing, mean, values))
            tally["missing cells were filled in with their column's mean"] += missing.sum()
        for column, known in self.categories.items():
            cells = cells_of(chunks, column)
            matches = np.arange(len(known.ids))[:, None] == known.numbers(cells)  # (categories, rows)
            inputs.extend(matches)
            unmatched = ~matches.any(0)
            tally["cells have a category that --fit has not, and match none"] += unmatched.sum()
        y = np.concatenate([numbers(chunk, self.target) for chunk in chunks])
        series = [name for chunk in chunks for name in self.series_of(chunk)]
        return Rows(self, np.array(inputs, float).T, y, np.array(series, object))


class Rows(NamedTuple):
    columns: Columns
    x: np.ndarray  # (rows, inputs)
    y: np.ndarray  # (rows,)
    series: np.ndarray  # (rows,) names

    def take(self, rows: np.ndarray) -> "Rows":
        return Rows(self.columns, self.x[rows], self.y[rows], self.series[rows])


def is_id(name: str) -> bool:
    return name_key(name) in ID_NAMES


def numbers(chunk: Chunk, column: int) -> np.ndarray:
    values = chunk.numbers(column, "or see --ignore and --target")
    chunk.refuse(abs(values) > 1e100, column, "is above the limit of 1e100; rescale the column")
    return values


def report_counts(tally: Counter[str], path: object) -> None:
    for what, count in tally.items():
        if count:
            log.warn(f"{path}: {count:,} {what}")


def read_table(
    path: Source, options: ReadOptions, target: str | None = None, ignore: str | None = None, series: str | None = None
) -> Rows:
    """The rows that have a target. The last three arguments are the values of the flags of those names."""
    table = Table(path, options, [*ID_NAMES, target, ignore, series])
    if len(table.names) > MAX_COLUMNS:
        problem = f"has {len(table.names):,} columns, and the limit is {MAX_COLUMNS:,}"
        raise InputError(f"{path} {problem}. Save it with the target and at most {MAX_INPUTS} inputs")
    chunks = []
    for chunk in table.chunks(table.names):
        chunks.append(chunk)
        if sum(map(len, chunks)) > MAX_TABLE_ROWS:
            raise InputError(f"{path} has more than {MAX_TABLE_ROWS:,} rows, the limit for all series; give a sample")
    columns = _choose_columns(table, chunks, target, ignore, series)
    columns.decimals = chunks[0].decimals  # which all the chunks share

    tally = Counter[str]()
    data = columns.encode(chunks, tally)
    known = ~np.isnan(data.y)
    tally["rows without a target were skipped"] = (~known).sum()
    report_counts(tally, path)
    data = data.take(known)
    targets = [data.y[rows] for rows in rows_by_series(data.series).values()]
    longest = max(map(len, targets), default=0)
    if longest > MAX_ROWS:
        problem = f"has more than {MAX_ROWS:,} rows in one series, the limit of an exact GP"
        raise InputError(f"{path} {problem}. Give a sample, or see --series")
    if longest < MIN_ROWS:
        raise InputError(f"{path} needs at least {MIN_ROWS} rows with a target")
    if not np.ptp(data.y):
        log.warn("the target is constant, so every prediction is that value, with a deviation of 0")
    warn_of_markers(path, columns.name(columns.target), *targets)
    return data


def _choose_columns(
    table: Table, chunks: list[Chunk], target: str | None, ignore: str | None, series: str | None
) -> Columns:
    """Decide, and log, how each column is treated. Each role is named as the log calls it."""
    names = table.names
    cells = [cells_of(chunks, column) for column in range(len(names))]
    roles = Roles(names, table.path, cells)
    roles.by_flag("target", target, "--target")
    for name in listed_names(series, names):
        roles.by_flag("series", name, "--series", may_be_none=True)
    left_out = {find_column(names, name, "--ignore", table.path) for name in listed_names(ignore)}
    roles.give("ignored", [column for column in roles.free() if column in left_out])
    for column in roles.free(lambda own: not all(map(is_missing, own))):
        is_unnamed_index = any(names) and not names[column]  # as pandas and R write it
        if is_unnamed_index or (is_id(names[column]) and not recurs(cells[column])):
            roles.give("row ids", [column])
    if "target" not in roles:
        roles.by_content("target", _possible_targets(roles), "--target")

    columns = Columns(names, roles.columns["target"][0])
    columns.time = find_time(names, {column: cells[column] for column in roles.free()})
    if "series" not in roles:
        roles.give("series", _series_columns(roles, columns.time))
    columns.series = {column: _vocabulary(names[column], cells[column]) for column in roles.columns.get("series", [])}
    series_names = [name for chunk in chunks for name in columns.series_of(chunk)]
    for column in roles.free():
        roles.give(_add_input(columns, chunks, column, series_names, table.options.day_first), [column])

    for role, own in roles.columns.items():
        say = log.warn if role == FREE_TEXT else log.info
        if own:
            say(f"{role}: {', '.join(map(columns.name, own))}")
    inputs = sum(map(len, columns.groups().values()))
    if not 0 < inputs <= MAX_INPUTS:
        problem = f"{table.path} gives {inputs:,} inputs, but must give 1 to {MAX_INPUTS}"
        for column, known in columns.categories.items():
            problem += f"; {columns.name(column)} gives {len(known.ids):,}, one for each of its values"
        raise InputError(f"{problem}. Check the columns above, and see --ignore and --delimiter")
    return columns


def _possible_targets(roles: Roles) -> list[int]:
    """By name, or else the last column that is neither an id nor dates. Beside an x, a y may be a coordinate."""
    not_blank = [column for column in roles.free() if roles.names[column] or any(roles.cells[column])]
    usable = [column for column in not_blank if not ID_NAME.search(roles.names[column])] or not_blank
    not_dates = [column for column in usable if not holds_dates(roles.cells[column])]
    last = (not_dates or usable)[-1:]
    named = [column for name in TARGET_NAMES for column in usable if roles.keys[column] == name][:1]
    is_doubtful = named and roles.keys[named[0]] == "y" and "x" in roles.keys
    return sorted({*named, *last}) if is_doubtful else named or last


def _series_columns(roles: Roles, time: int | None) -> list[int]:
    """Text and ids may name a series, and beside dates so may any whole numbers. A time may take several columns."""
    times = [column for column in roles.free() if column == time or roles.keys[column] in TIME_NAMES]
    if not times:
        return []
    has_dates = time is not None and holds_dates(roles.cells[time])
    candidates = {}
    for column in roles.free(recurs):
        name = roles.names[column]
        cells = roles.cells[column]
        is_id_name = ID_NAME.search(name) or roles.keys[column] in SERIES_NAMES
        is_code = has_dates and all(map(str.isdigit, cells))
        if column not in times and (is_id_name or is_code or numeric_share(cells) < 0.5):
            candidates[column] = _vocabulary(name, cells).numbers(cells).tolist()
    moments = list(zip(*(roles.cells[column] for column in times), strict=True))
    return find_keys(moments, candidates)


def _vocabulary(name: str, cells: list[str]) -> Vocabulary:
    """Each value in its first spelling by the alphabet, so that the rows' order does not matter. Ids stay exact."""
    is_folded = not ID_NAME.search(name)
    distinct = set(map(Vocabulary(folded=is_folded).spelling, sorted(set(cells))))
    return Vocabulary(sorted(distinct, key=category_key if is_folded else str), grow=False, folded=is_folded)


def _add_input(columns: Columns, chunks: list[Chunk], column: int, series: list[str], day_first: bool | None) -> str:
    """Add the column to `columns` if something can be learnt from it, and return its role."""
    cells = cells_of(chunks, column)
    known = _vocabulary(columns.names[column], cells)
    distinct = known.ids
    pairs = set(zip(series, known.numbers(cells), strict=True))
    is_constant_in_each_series = len(pairs) == len(set(series))
    if is_constant_in_each_series or all(map(is_missing, distinct)):
        return CONSTANT
    has_few_values = len(distinct) <= FEW_VALUES
    # Few values may be categories such as 2, 4 and `more`, so they need a larger share of numbers.
    is_numeric = numeric_share(cells) > (0.9 if has_few_values else 0.5) and not is_id(columns.names[column])
    if holds_dates(distinct) or (len(distinct) > len(cells) / 2 and all(map(ODD_TIME.fullmatch, cells))):
        role = "dates"
        columns.day_first[column] = is_day_first(chunks, column) if day_first is None else day_first
    elif is_numeric or common_affix(cells):  # measurements such as `12 kg` are refused with their line, not left out
        role = "numbers"
    elif has_few_values or len(distinct) <= len(cells) / 2:
        columns.categories[column] = known
        return "categories"
    else:
        return FREE_TEXT
    values = np.concatenate([columns.values(chunk, column) for chunk in chunks])
    if np.nanmin(values) == np.nanmax(values):
        return CONSTANT
    columns.means[column] = float(np.nanmean(values))
    return role
