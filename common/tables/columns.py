"""Which column plays which role. Every kind of data decides that here: by flag, by usual name, and last by content."""

import re
from collections.abc import Callable, Iterable, Sequence

from common.errors import InputError

RECBOLE_TYPE = re.compile(r":(token|float)(_seq)?$")  # as in user_id:token


def name_key(name: str) -> str:
    """What is left of a column's name without case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold()) or name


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


class Roles:
    """The roles of a table's columns, as they are decided one after another. A column has at most one role.

    Ask `by_flag` for every role first, then `by_name`, then `by_content`. The last two leave a decided role alone.
    """

    def __init__(self, names: Sequence[str], source: object) -> None:
        self.names = names  # "" for a column without one
        self.keys = [name_key(RECBOLE_TYPE.sub("", name)) for name in names]
        self.source = source
        self.columns: dict[str, list[int]] = {}  # an empty list means that no column has the role
        self._role_of: dict[int, str] = {}

    def __contains__(self, role: str) -> bool:
        """Whether the role has been decided."""
        return role in self.columns

    def column(self, role: str) -> int | None:
        """The column of a role that has at most one."""
        return next(iter(self.columns.get(role, [])), None)

    def free(self) -> list[int]:
        """The columns that have no role yet."""
        return [column for column in range(len(self.names)) if column not in self._role_of]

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

    def by_name(self, role: str, usual: Iterable[str], fits: Callable[[int], bool] = lambda _: True) -> None:
        """Take the free column with the earliest of the `usual` names, if its content `fits`."""
        for key in (name_key(RECBOLE_TYPE.sub("", name)) for name in usual):
            if role not in self and key and key in self.keys:
                column = self.keys.index(key)
                if column not in self._role_of and fits(column):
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
