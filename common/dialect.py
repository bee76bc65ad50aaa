"""Working out from its first lines how a table was saved: delimiter, quotes, title and header."""

import codecs
import csv
import re
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from common import cli
from common.cells import MISSING, is_number, numeric_share
from common.errors import InputError
from common.text import MAX_LINE_BYTES, TextFile

__all__ = ["FLAGS", "Dialect", "add_flags", "name_key", "sniff"]

DELIMITERS = {"tab": "\t", "::": "::", "semicolon": ";", "comma": ",", "pipe": "|", "space": " "}
FLAGS = ["delimiter", "header", "skip_rows", "quotes", "decimal", "encoding"]
SAMPLE_LINES = 200
MAX_TITLE_ROWS = 30
Row = tuple[int, list[str]]  # the number of lines read when the row ended, and its cells


def add_flags(group: Callable[[str], Callable[..., object]]) -> None:
    """`group` is a parser's function from a title to its add_argument."""
    add = group("reading tables (each is guessed unless given)")
    add("--delimiter", type=_delimiter, help=f"{', '.join(DELIMITERS)}, or one character")
    add("--header", **cli.GUESSED, help="whether the first row names the columns")
    add("--skip_rows", type=cli.count, help="lines of title above the table")
    add("--quotes", **cli.GUESSED, help='whether " encloses a cell, or is ordinary text')
    add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark, . or ,")
    add("--encoding", type=_encoding, help="such as utf-8, utf-16 or shift_jis")


def _delimiter(text: str) -> str:
    delimiter = DELIMITERS.get(text, "\t" if text == r"\t" else text)
    if delimiter != "::" and not re.fullmatch(r"[\1-\t\x1c-!#-~]", delimiter):
        raise ValueError(text)
    return delimiter


def _encoding(text: str) -> str:
    try:
        "a".encode(text)
    except LookupError:
        raise ValueError(text) from None
    return codecs.lookup(text).name


def name_key(name: str) -> str:
    """What is left of a column's name without case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold()) or name


@dataclass
class Dialect:
    delimiter: str
    quotes: bool
    title_lines: int = 0
    lines_before_data: int = 0
    header: list[str] | None = None  # as written
    names: list[str] | None = None  # one per column, "" where it has none
    sample: tuple[list[str], ...] = ()  # the first data rows that have the usual width

    @property
    def separator(self) -> str:
        """The one character between cells after `tidy`."""
        return "\x1f" if self.delimiter == "::" else self.delimiter

    def tidy(self, block: bytes) -> bytes:
        if self.delimiter == " ":
            block = block.replace(b"\t", b" ")
            while b"  " in block:
                block = block.replace(b"  ", b" ")
            return block.replace(b" \n", b"\n").replace(b"\n ", b"\n").lstrip(b" ")
        return block.replace(b"::", b"\x1f") if self.delimiter == "::" else block

    def reader(self, block: bytes, strict: bool = True) -> Any:
        csv.field_size_limit(MAX_LINE_BYTES)
        lines = (line + "\n" for line in self.tidy(block).decode().split("\n")[:-1])
        quoting: Any = csv.QUOTE_MINIMAL if self.quotes else csv.QUOTE_NONE
        return csv.reader(lines, delimiter=self.separator, quoting=quoting, skipinitialspace=True, strict=strict)

    def swallows_rows(self, cells: list[str]) -> bool:
        """Whether a cell is really several rows between two stray quotes. Prose has commas and spaces of its own."""
        counts = ((cell.count(self.separator), cell.count("\n")) for cell in cells if self.delimiter not in ",; ")
        return any(0 < separators == lines * (len(cells) - 1) for separators, lines in counts)

    def describe(self) -> str:
        delimiter = next((name for name, text in DELIMITERS.items() if text == self.delimiter), repr(self.delimiter))
        title = f", below {self.title_lines} lines of title" if self.title_lines else ""
        return f"{delimiter}-separated, {'with' if self.names else 'no'} header{title}"


def sniff(file: TextFile, args: Namespace, known: Collection[str]) -> Dialect:
    """`known` holds the keys of column names to expect, which mark a header. An empty sample means no data."""
    lines = _first_lines(file, args.skip_rows or 0)
    skipped, delimiter = args.skip_rows or 0, args.delimiter
    if lines and (hint := re.fullmatch(rb'"?sep=([\t -~])"?', lines[0])):  # Excel's
        lines, skipped, delimiter = lines[1:], skipped + 1, delimiter or hint[1].decode()
    block = b"".join(line + b"\n" for line in lines)
    if re.match(rb'\s*(\[\s*[\[{]|\{\s*"|<\?xml|<!doctype|<html)', block, re.IGNORECASE) and not delimiter:
        raise InputError(f"{file.path} looks like JSON, XML or HTML, not a table; save it as CSV")
    delimiter = delimiter or _guess_delimiter(block)
    dialect = Dialect(delimiter, _guess_quotes(delimiter, block) if args.quotes is None else args.quotes)
    rows = list(_rows(dialect, block))
    if not rows:
        return dialect
    width = _usual_width(rows)[0]
    start = 0 if args.skip_rows is not None else _table_start(rows, width, known)
    if start:
        dialect.title_lines = rows[start - 1][0]
    dialect.lines_before_data = dialect.title_lines = dialect.title_lines + skipped
    body = [cells for _, cells in rows[start:]]
    if _is_header(body[0], body[1:], known) if args.header is None else args.header:
        dialect.header, dialect.lines_before_data = body.pop(0), skipped + rows[start][0]
        width = _usual_width(rows[start + 1 :])[0] if body else width
    dialect.sample = tuple(cells for cells in body if len(cells) == width)
    if dialect.header and dialect.sample:
        dialect.names = _names(dialect.header, dialect.sample)
        if dialect.names is None:
            raise InputError(
                f"{file.path}, line {dialect.lines_before_data}: the header has {len(dialect.header)} names, but the "
                f"rows have {width} cells. Check the quotes, or set --delimiter or --skip_rows"
            )
    return dialect


def _first_lines(file: TextFile, skip: int) -> list[bytes]:
    """SAMPLE_LINES that are not blank, and the rest of a quoted cell that those end in."""
    lines, filled, size, quotes = [], 0, 0, 0
    for line in islice((line for block in file.blocks(1 << 16) for line in block.split(b"\n")[:-1]), skip, None):
        lines.append(line)
        filled, size, quotes = filled + bool(line.strip()), size + len(line) + 16, quotes + line.count(b'"')
        if filled >= SAMPLE_LINES * (50 if quotes % 2 else 1) or size > MAX_LINE_BYTES:
            break
    return lines


def _rows(dialect: Dialect, block: bytes) -> Iterator[Row]:
    reader = dialect.reader(block, strict=False)
    with suppress(csv.Error):  # the reading proper names the line
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield reader.line_num, stripped


def _usual_width(rows: Iterable[Row]) -> tuple[int, int]:
    """The commonest number of cells (the larger, on a tie), and how many rows have it."""
    widths = Counter(len(cells) for _, cells in rows)
    return max(widths.items(), key=lambda item: item[::-1], default=(0, 0))


def _guess_delimiter(block: bytes) -> str:
    """The one that gives most rows the same width. Spaces also occur inside cells, so they come last."""
    rows = {text: list(_rows(Dialect(text, _guess_quotes(text, block)), block)) for text in DELIMITERS.values()}
    viable = {text: usual for text in rows if (usual := _usual_width(rows[text]))[0] > 1}

    def last_cells(delimiter: str) -> list[str]:
        return [cell for _, cells in rows[delimiter][len(rows[delimiter]) // 2 :] for cell in cells]

    for other in viable.keys() - {","}:
        holders = [cell for cell in last_cells(other) if "," in cell]
        if holders and all(is_number(cell) and not cell.endswith(",") for cell in holders):
            viable.pop(",", None)  # decimal commas
    if " " in viable and viable.get("\t", viable[" "])[0] < viable[" "][0] and all(map(is_number, last_cells(" "))):
        del viable["\t"]  # numbers lined up with both tabs and spaces
    return max(viable, key=lambda text: (text != " ", viable[text][1] / len(rows[text])), default=",")


def _guess_quotes(delimiter: str, block: bytes) -> bool:
    """Comma and semicolon files follow the quoting rules; others often hold bare quotes as text."""
    quoted = Dialect(delimiter, True)
    try:
        return delimiter in (",", ";") or not any(map(quoted.swallows_rows, quoted.reader(block)))
    except csv.Error:
        return False


def _table_start(rows: list[Row], width: int, known: Collection[str]) -> int:
    """How many rows are a title. One that could be data is left in, to be read or refused with its line number."""
    top = [cells for _, cells in rows[:MAX_TITLE_ROWS]]
    named = [
        abs(len(cells) - width) <= 1 and not any(map(is_number, cells)) and len(_known(cells, top, known)) >= 2
        for cells in top
    ]
    if True in named:
        return named.index(True)
    for index, cells in enumerate(top):
        filled = [cell for cell in cells if cell]
        lone = len(filled) == 1 < width and not is_number(filled[0])
        prose = len(cells) != width and (cells[0][:1] in "#%" or not any(map(is_number, filled)))
        unnamed_first = len(cells) == width - 1 > 1 and not _is_header(top[min(index + 1, len(top) - 1)], top, known)
        if not (lone or (prose and not unnamed_first and len(filled) != width)):
            return index
    return 0


def _known(cells: list[str], rows: list[list[str]], known: Collection[str]) -> list[str]:
    """The cells that are expected names. A word that other rows have as well is a value."""
    values = {cell for row in rows if row != cells for cell in row}
    return [cell for cell in cells if cell not in values and name_key(cell) in known and not is_number(cell)]


def _is_header(cells: list[str], body: list[list[str]], known: Collection[str]) -> bool:
    counting = [*map(str, range(len(cells)))]
    if (len(cells) > 2 and cells == ["", *counting[:-1]]) or (len(cells) > 3 and cells == counting):
        return True  # pandas' names for columns that have none, with or without its index
    columns = zip(*(row[-len(cells) :] for row in body if len(row) >= len(cells)), strict=True)
    above_numbers = (
        name
        for name, column in zip(cells, columns, strict=False)
        if name.lower() not in MISSING and not is_number(name) and numeric_share(column) > 0.5
    )
    names = _known(cells, body, known)
    if any(map(is_number, cells)):
        return len(names) >= max(2, len(cells) / 2) or not set(names).isdisjoint(above_numbers)
    return bool(names) or any(above_numbers)


def _names(header: list[str], sample: tuple[list[str], ...]) -> list[str] | None:
    """Line the header up with the rows, which may end in a delimiter or start with an unnamed row number."""
    names, width = ["" if re.fullmatch(r"Unnamed: \d+", name) else name for name in header], len(sample[0])
    if not any(names[width:]) and not any(cell for cells in sample for cell in cells[len(names) :]):
        return (names + [""] * width)[:width]
    firsts = {cells[0] for cells in sample}
    if len(names) == width - 1 and len(firsts) == len(sample) and all(map(str.isdigit, firsts)):
        return ["", *names]
    return None
