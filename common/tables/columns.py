"""Which column plays which role.

In the training data, `Roles` decides by flag, by usual name, and last by content. In any other file, `match` finds
the training data's columns by name, else by width.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from common import log
from common.errors import InputError

RECBOLE_TYPE = re.compile(r":(token|float)(_seq)?$")  # as in user_id:token
ROW_ID_NAMES = ["id", "index", "idx", "rowid"]
ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uid|guid|uuid|key)$)|[a-z](Id|ID)$")

Test = Callable[[Any], object] | None  # of a column's cells


def name_key(name: str) -> str:
    """What is left of a column's name without case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold()) or name


def recurs(cells: Collection[str]) -> bool:
    """Whether a value stands in more than two rows on average, which a row's id never does. It takes a Counter too."""
    counts = Counter(cells)
    del counts[""]
    return counts.total() > 2 * len(counts)


def listed_names(typed: str | None, names: Collection[str] = ()) -> list[str]:
    """The items of a flag's comma-separated list, unless the whole is one of the columns' `names`."""
    if typed and typed in names:
        return [typed]
    return list(filter(None, map(str.strip, (typed or "").split(","))))


def find_column(names: Sequence[str], column: str, flag: str, source: object) -> int:
    """The index of a column that a flag gives by name, or by number from 1."""
    exact = [index for index, name in enumerate(names) if name == column]
    alike = [index for index, name in enumerate(names) if name_key(name) == name_key(column)]
    matches = exact or alike
    if len(matches) == 1:
        return matches[0]
    numbers = [str(index + 1) for index in range(len(names))]
    if not matches and column in numbers:
        return numbers.index(column)
    listed = ", ".join(name or number for name, number in zip(names, numbers, strict=True))
    raise InputError(f"{flag} {column} is not exactly one column of {source}. Give a number or one of: {listed}")


def _role_key(name: str) -> str:
    return name_key(RECBOLE_TYPE.sub("", name))


class Roles:
    """The roles of a table's columns, as they are decided one after another. A column has at most one role.

    Ask `by_flag` for every role first, then `by_name`, then `by_content`. The last two leave a decided role alone.
    `cells` has a sample of each column, which is what a test of the content is given.
    """

    def __init__(self, names: Sequence[str], source: object, cells: Sequence[Any] = ()) -> None:
        self.cells = cells
        self.names = names  # "" for a column without one
        self.keys = list(map(_role_key, names))
        self.source = source
        self.columns: dict[str, list[int]] = {}  # an empty list means that no column has the role
        self._role_of: dict[int, str] = {}

    def __contains__(self, role: str) -> bool:
        """Whether the role has been decided."""
        return role in self.columns

    def firsts(self) -> dict[str, int]:
        """The first column of each role that has one, in the order in which they were decided."""
        return {role: columns[0] for role, columns in self.columns.items() if columns}

    def free(self, fits: Test = None) -> list[int]:
        """The columns that have no role yet, and whose content `fits`."""
        free = [column for column in range(len(self.names)) if column not in self._role_of]
        return [column for column in free if not fits or fits(self.cells[column])]

    def shown(self, columns: Iterable[int]) -> str:
        """Names for a message. A column without one is shown by its number from 1."""
        return ", ".join(self.names[column] or str(column + 1) for column in columns)

    def give(self, role: str, columns: Iterable[int]) -> None:
        """Add these columns to the role, which then counts as decided even if there are none."""
        own = self.columns.setdefault(role, [])
        for column in columns:
            if column not in self._role_of:
                self._role_of[column] = role
                own.append(column)
            elif self._role_of[column] != role:
                raise InputError(f"the flags give column {self.shown([column])} two roles")

    def by_flag(self, role: str, typed: str | None, flag: str = "", may_be_none: bool = False) -> None:
        """`typed` is the value of `flag`, by default --ROLE_column: a name, a number from 1, or perhaps `none`."""
        if may_be_none and typed == "none":
            self.give(role, [])
        elif typed:
            self.give(role, [find_column(self.names, typed, flag or f"--{role}_column", self.source)])

    def by_name(self, role: str, usual: Iterable[str], fits: Test = None) -> None:
        """Take the free column with the earliest of the `usual` names, if its content `fits`."""
        for key in map(_role_key, usual):
            if role not in self and key and key in self.keys:
                column = self.keys.index(key)
                if column not in self._role_of and (not fits or fits(self.cells[column])):
                    self.give(role, [column])

    def by_content(self, role: str, candidates: Sequence[int], flag: str = "", may_be_none: bool = False) -> None:
        """Take the only candidate. With several, or with none for a role that needs one, ask for the flag."""
        if role in self:
            return
        if len(candidates) == 1 or (may_be_none and not candidates):
            self.give(role, candidates)
            return
        options = self.shown(candidates or range(len(self.names)))
        if may_be_none:
            options += ", or none"
        if len(self.names) == 1:
            options += ". The file has only one column, so check --delimiter too"
        flag = flag or f"--{role}_column"
        raise InputError(f"{self.source}: which column is the {role}? Set {flag} to one of {options}")


def match(
    path: Path,
    names: list[str],
    ends_in_delimiter: bool,
    schema: Sequence[str],
    required: Sequence[int],
    optional: Sequence[int],
    synonyms: Mapping[int, Collection[str]],
) -> dict[int, int]:
    """The place in this file of each wanted column that it has. `schema` holds the training data's names."""
    wanted = [*required, *optional]
    if names == list(schema):
        return {column: column for column in wanted}
    by_name = _match_by_name(names, schema, wanted, synonyms)
    has_required = all(column in by_name for column in required)
    if has_required and (len(by_name) == len(wanted) or any(schema)):
        return by_name

    places = [place for place, name in enumerate(names) if name or not any(names)]
    placings = [places, places[:-1]] if ends_in_delimiter else [places]
    # The file may lack optional columns, the last ones first, and may also lack all those that were never used.
    counts = range(len(optional), -1, -1)
    layouts = [sorted(set(range(len(schema))) - set(optional[kept:])) for kept in counts]
    layouts += [sorted([*required, *optional[:kept]]) for kept in counts]
    unnamed = [column for column in sorted(required) if schema[column] and column not in by_name]
    for used, layout in product(placings, layouts):
        by_width = dict(zip(layout, used, strict=False))
        if len(layout) != len(used) or not by_name.items() <= by_width.items():
            continue
        absent = [name or str(column + 1) for column, name in enumerate(schema) if column not in layout]
        if any(names) and unnamed:
            pairs = ", ".join(f"{names[by_width[column]]} as {schema[column]}" for column in unnamed[:8])
            log.warn(f"{path} has other column names than the training data, and is read by position: {pairs}")
        elif absent and not any(names):
            log.info(f"{path} has no header, and by its width is taken to lack column {', '.join(absent[:8])}")
        return {column: place for column, place in by_width.items() if column in wanted}
    if has_required:
        return by_name
    missing = ", ".join(schema[column] for column in unnamed[:8]) or "columns"
    raise InputError(
        f"{path}: cannot find the training data's {missing} among its {len(names)} columns. "
        f"Give it the same header, or the same {len(schema)} columns"
    )


def unmatched_ids(names: Sequence[str], schema: Sequence[str], places: Collection[int]) -> dict[str, int]:
    """The places, by name, of a file's columns that identify its rows but were not asked for."""
    trained_on = set(map(name_key, schema))
    found = {}
    for place, name in enumerate(names):
        is_new_id = ID_NAME.search(name) and name_key(name) not in trained_on
        if place not in places and (is_new_id or name_key(name) in ROW_ID_NAMES):
            found[name] = place
    return found


def _match_by_name(
    names: Sequence[str],
    schema: Sequence[str],
    wanted: Sequence[int],
    synonyms: Mapping[int, Collection[str]],
) -> dict[int, int]:
    in_both = (set(names) & set(schema)) - {""}

    def key_of(name: str) -> str:
        """A name that both files have matches only itself, which keeps `d` and `D` apart."""
        return f"exactly {name}" if name in in_both else name_key(name)

    keys = list(map(key_of, names))
    schema_keys = list(map(key_of, schema))
    found = {}
    for column in wanted:
        spellings = [schema[column], *synonyms.get(column, ())]
        for key in filter(None, map(key_of, spellings)):
            places = [place for place, other in enumerate(keys) if other == key]
            repeat = schema_keys[:column].count(key)  # the n-th column of a name takes the n-th
            if repeat < len(places):
                found[column] = places[repeat]
                break
    return found
