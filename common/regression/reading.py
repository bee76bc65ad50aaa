"""From the table of --fit to arrays: which column is the target, and how the others become inputs."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from common import log
from common.errors import InputError
from common.tables.cells import Chunk, Vocabulary, cells_of, is_day_first
from common.tables.columns import Roles, find_column, listed_names, name_key
from common.tables.options import ReadOptions
from common.tables.table import Table
from common.tables.typed import Source
from common.tables.values import MOMENT, common_affix, is_missing, is_number, numeric_share

MAX_ROWS = 10_000
MIN_ROWS = 3
MAX_INPUTS = 200
MAX_COLUMNS = 2_000  # with those that are constant or ignored
FEW_VALUES = 10
SECONDS_PER_DAY = 86_400
ID_NAMES = ["id", "index", "rowid"]
ODD_TIME = re.compile(r"\d{1,4}([-/]|[- ]?[QMW])\d\d?")  # such as 1-01 or 2024Q1, which get a message
FREE_TEXT = "text that seldom repeats, so left out"
CONSTANT = "constant, so left out"


@dataclass
class Columns:
    """How the columns of the --fit table become inputs. A file to predict is read the same way."""

    names: list[str]
    target: int
    means: dict[int, float] = field(default_factory=dict)  # of numeric columns, to fill in their missing cells
    categories: dict[int, list[str]] = field(default_factory=dict)  # of text columns, which give an input for each
    day_first: dict[int, bool | None] = field(default_factory=dict)  # of the numeric columns that hold dates
    decimals: dict[int, str] = field(default_factory=dict)  # as Table.chunks takes them

    def name(self, column: int) -> str:
        return self.names[column] or f"column {column + 1}"

    def groups(self) -> dict[int, list[int]]:
        """The inputs that each column gives."""
        groups = {column: [place] for place, column in enumerate(self.means)}
        start = len(groups)
        for column, values in self.categories.items():
            groups[column] = list(range(start, start + len(values)))
            start += len(values)
        return groups

    def values(self, chunk: Chunk, column: int) -> np.ndarray:
        """Those of a numeric column. A date counts in days."""
        if column in self.day_first:
            return chunk.dates(column, self.day_first[column], "or see --ignore") / SECONDS_PER_DAY
        return numbers(chunk, column)

    def encode(self, chunk: Chunk, tally: Counter[str]) -> tuple[np.ndarray, np.ndarray]:
        """The inputs, and the targets with NaN where there is none. `tally` counts the cells that needed a fallback."""
        inputs = []
        for column, mean in self.means.items():
            values = self.values(chunk, column)
            missing = np.isnan(values)
            inputs.append(np.where(missing, mean, values))
            tally["missing cells were filled in with their column's mean"] += missing.sum()
        for column, known in self.categories.items():
            codes = Vocabulary(known, grow=False).encode(chunk, column)
            matches = np.arange(len(known))[:, None] == codes  # (categories, rows)
            inputs.extend(matches)
            unmatched = ~matches.any(0)
            tally["cells have a category that --fit has not, and match none"] += unmatched.sum()
        return np.array(inputs, float).T, numbers(chunk, self.target)


class Rows(NamedTuple):
    columns: Columns
    x: np.ndarray  # (rows, inputs)
    y: np.ndarray  # (rows,)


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


def read_table(path: Source, options: ReadOptions, target: str | None = None, ignore: str | None = None) -> Rows:
    """The rows that have a target. `target` and `ignore` are the values of the flags of those names."""
    table = Table(path, options, [*ID_NAMES, target, ignore])
    if len(table.names) > MAX_COLUMNS:
        problem = f"has {len(table.names):,} columns, and the limit is {MAX_COLUMNS:,}"
        raise InputError(f"{path} {problem}. Save it with the target and at most {MAX_INPUTS} inputs")
    chunks = []
    for chunk in table.chunks(table.names):
        chunks.append(chunk)
        if sum(map(len, chunks)) > MAX_ROWS:
            raise InputError(f"{table.path} has more than {MAX_ROWS:,} rows, the limit of an exact GP; give a sample")
    columns = _choose_columns(table, chunks, target, listed_names(ignore))
    columns.decimals = chunks[0].decimals  # which all the chunks share

    tally = Counter[str]()
    encoded = [columns.encode(chunk, tally) for chunk in chunks]
    x, y = map(np.concatenate, zip(*encoded, strict=True))
    known = ~np.isnan(y)
    tally["rows without a target were skipped"] = (~known).sum()
    report_counts(tally, path)
    if known.sum() < MIN_ROWS:
        raise InputError(f"{path} needs at least {MIN_ROWS} rows with a target")
    if not np.ptp(y[known]):
        log.warn("the target is constant, so every prediction is that value, with a deviation of 0")
    return Rows(columns, x[known], y[known])


def _choose_columns(table: Table, chunks: list[Chunk], target: str | None, ignored: list[str]) -> Columns:
    """Decide, and log, how each column is treated. Each role is named as the log calls it."""
    names = table.names
    cells = [cells_of(chunks, column) for column in range(len(names))]
    left_out = {find_column(names, name, "--ignore", table.path) for name in ignored}
    roles = Roles(names, table.path)
    roles.by_flag("target", target, "--target")
    if "target" not in roles:
        not_blank = [column for column in roles.free() if names[column] or any(cells[column])]
        usable = [column for column in not_blank if column not in left_out and not is_id(names[column])]
        usable = [column for column in usable if not _holds_dates(cells[column])] or usable
        roles.give("target", [max(usable, default=0)])

    columns = Columns(names, roles.columns["target"][0])
    for column in roles.free():
        has_content = not all(map(is_missing, cells[column]))
        is_unnamed_index = any(names) and not names[column] and has_content  # as pandas and R write it
        if is_id(names[column]) or is_unnamed_index:
            role = "row ids"
        elif column in left_out:
            role = "ignored"
        else:
            role = _add_input(columns, chunks, column, table.options.day_first) if has_content else CONSTANT
        roles.give(role, [column])

    for role, own in roles.columns.items():
        say = log.warn if role == FREE_TEXT else log.info
        say(f"{role}: {', '.join(map(columns.name, own))}")
    inputs = sum(map(len, columns.groups().values()))
    if not 0 < inputs <= MAX_INPUTS:
        problem = f"{table.path} gives {inputs:,} inputs, but must give 1 to {MAX_INPUTS}"
        for column, values in columns.categories.items():
            problem += f"; {columns.name(column)} gives {len(values):,}, one for each of its values"
        raise InputError(f"{problem}. Check the columns above, and see --ignore and --delimiter")
    return columns


def _add_input(columns: Columns, chunks: list[Chunk], column: int, day_first: bool | None) -> str:
    """Add the column to `columns` if something can be learnt from it, and return its role."""
    cells = cells_of(chunks, column)
    distinct = sorted(set(map(Vocabulary().spelling, cells)))
    if len(distinct) == 1:
        return CONSTANT
    has_few_values = len(distinct) <= FEW_VALUES
    # Few values may be categories such as 2, 4 and `more`, so they need a larger share of numbers.
    is_numeric = numeric_share(cells) > (0.9 if has_few_values else 0.5)
    if _holds_dates(distinct) or (len(distinct) > len(cells) / 2 and all(map(ODD_TIME.fullmatch, cells))):
        role = "dates"
        columns.day_first[column] = is_day_first(chunks, column) if day_first is None else day_first
    elif is_numeric or common_affix(cells):  # measurements such as `12 kg` are refused with their line, not left out
        role = "numbers"
    elif has_few_values or len(distinct) <= len(cells) / 2:
        columns.categories[column] = distinct
        return "categories"
    else:
        return FREE_TEXT
    values = np.concatenate([columns.values(chunk, column) for chunk in chunks])
    if np.nanmin(values) == np.nanmax(values):
        return CONSTANT
    columns.means[column] = float(np.nanmean(values))
    return role


def _holds_dates(cells: list[str]) -> bool:
    present = [cell for cell in cells if not is_missing(cell)]
    dates = [cell for cell in present if MOMENT.fullmatch(cell) and not is_number(cell)]
    return len(dates) > len(present) / 2
