"""What the flags say about the data: which files, what is held out, and how a table was saved."""

import codecs
import re
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from common import cli

Picked = TypeVar("Picked")
DELIMITERS = {"tab": "\t", "::": "::", "semicolon": ";", "comma": ",", "pipe": "|", "space": " "}
ONE_CHARACTER = re.compile(r"[\1-\t\x1c-!#-~]")  # any in ASCII but a line end or a quote


@dataclass(frozen=True)
class Sources:
    """The user's files, and what is held out of the training data. `pick(Sources, args)` fills these."""

    train_data: Any  # a path, or in some of upstream's configs a list of paths
    valid_data: Any = None
    test_data: Any = None
    valid_fraction: float = 0.0
    split: str = "random"
    split_seed: int = 0

    @property
    def holds_out(self) -> bool:
        """Whether the validation data comes out of the training data."""
        return bool(self.valid_fraction) and not self.valid_data


@dataclass(frozen=True)
class ReadOptions:
    """What is None is guessed. `pick(ReadOptions, args)` fills these from the flags."""

    delimiter: str | None = None
    header: bool | None = None
    skip_rows: int | None = None
    quotes: bool | None = None
    decimal: str | None = None
    encoding: str | None = None
    day_first: bool | None = None
    sheet: str | None = None
    keep_empty: bool = False  # no flag: in a file to predict, a row of empty cells keeps its place


def pick(kind: type[Picked], args: Namespace) -> Picked:
    """A dataclass whose fields are filled from the flags of the same names. The others keep their defaults."""
    names = [field.name for field in fields(kind)]  # type: ignore[arg-type]
    return kind(**{name: getattr(args, name) for name in names if name in args})


def add_flags(group: Callable[..., Callable[..., object]]) -> None:
    """`group` is a parser's function from a title to its add_argument."""
    add = group("reading tables (the layout is guessed unless given)", affects="nothing")
    add("--delimiter", type=_delimiter, help=f"What separates the cells: {', '.join(DELIMITERS)}, or one character.")
    add("--header", **cli.GUESSED, help="Whether the first row names the columns.")
    add("--skip_rows", type=cli.count, help="The number of title lines above the table.")
    add("--quotes", **cli.GUESSED, help='Whether " encloses a cell. If false, it is ordinary text.')
    add("--decimal", choices=[".", ","], metavar="MARK", help="The decimal mark, a point or a comma.")
    add("--day_first", **cli.GUESSED, help="Whether 01/02/2024 is the first of February. If false, it is in January.")
    add("--sheet", metavar="NAME", help="The sheet to read, in a workbook that has several with data.")
    add = group("reading tables (the layout is guessed unless given)", affects="later")
    add("--encoding", type=_encoding, help="A code page, such as cp1252 or gbk. Without one, text must be Unicode.")


def _delimiter(text: str) -> str:
    text = text.replace(r"\t", "\t")
    if text in DELIMITERS:
        return DELIMITERS[text]
    if not ONE_CHARACTER.fullmatch(text):
        raise ValueError(text)
    return text


def _encoding(text: str) -> str:
    try:
        "a".encode(text)
    except LookupError:
        raise ValueError(text) from None
    return codecs.lookup(text).name
