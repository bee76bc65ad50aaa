"""Working out from its first lines how a table was saved: delimiter, quotes, title and header."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any, NamedTuple

from common.errors import InputError
from common.tables.columns import name_key
from common.tables.numbers import MISSING, is_number, numeric_share
from common.tables.options import DELIMITERS, ReadOptions
from common.tables.preamble import Preamble, read_preamble
from common.tables.text import MAX_LINE_BYTES, TextFile
from common.tables.times import looks_like_time

SAMPLE_LINES = 200
MAX_TITLE_ROWS = 30
YEAR = re.compile(r"(18|19|20)\d\d")
VOWPAL_WABBIT = re.compile(rb"\s*[-+\d.]+ (\S+ ){0,2}\|([a-zA-Z_]\w* [^ |]| \w+:[-\d.]+ \w+:)")  # 1 |user age:3
MARKUP = re.compile(rb'\s*(\[\s*[\[{]|\{\s*"|<\?xml|<!doctype|<html)', re.IGNORECASE)


class Row(NamedTuple):
    last_line: int  # a quoted cell may span several
    cells: list[str]


class UsualWidth(NamedTuple):
    cells: int
    rows: int  # that have so many cells


@dataclass
class Dialect:
    delimiter: str
    quotes: bool
    title_lines: int = 0
    lines_before_data: int = 0
    header: list[str] | None = None  # as written
    names: list[str] | None = None  # one per column, "" where it has none
    sample: tuple[list[str], ...] = ()  # the first data rows that have the usual width
    last_title: str = ""  # the line right above the table, if that was guessed to be a title
    quote: str = '"'

    @property
    def separator(self) -> str:
        """The one character between cells after `tidy`."""
        return "\x1f" if self.delimiter == "::" else self.delimiter

    def tidy(self, block: bytes) -> bytes:
        """The lines with exactly one `separator` between two cells."""
        if self.delimiter == "::":
            return block.replace(b"::", self.separator.encode())
        if self.delimiter == " ":
            block = block.replace(b"\t", b" ")
            while b"  " in block:
                block = block.replace(b"  ", b" ")
            return block.replace(b" \n", b"\n").replace(b"\n ", b"\n").lstrip(b" ")
        return block

    def reader(self, block: bytes, strict: bool = True) -> Any:
        """A quote inside quotes is written twice. Some programs put a backslash before it instead."""
        escaped = f"\\{self.quote}".encode()
        if self.quotes and escaped in block:
            doubled = block.replace(escaped, 2 * self.quote.encode())
            block = max(block, doubled, key=self._sound_lines)
        return self._reader(block, strict)

    def _sound_lines(self, block: bytes) -> int:
        """How many can be read before a quote is out of place."""
        reader = self._reader(block, strict=True)
        lines = 0
        with suppress(csv.Error):
            for _ in reader:
                lines = reader.line_num
        return lines

    def _reader(self, block: bytes, strict: bool) -> Any:
        csv.field_size_limit(MAX_LINE_BYTES)
        lines = self.tidy(block).decode().split("\n")[:-1]
        return csv.reader(
            (line + "\n" for line in lines),
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.quotes else csv.QUOTE_NONE,
            quotechar=self.quote,
            skipinitialspace=True,
            strict=strict,
        )

    def swallows_rows(self, cells: list[str]) -> bool:
        """Whether a cell is really several rows between two stray quotes."""
        if self.delimiter in ",; ":  # prose has these of its own
            return False
        per_row = len(cells) - 1
        return any(0 < cell.count(self.separator) == cell.count("\n") * per_row for cell in cells)

    def describe(self) -> str:
        names = {text: name for name, text in DELIMITERS.items()}
        delimiter = names.get(self.delimiter, repr(self.delimiter))
        title = f", below {self.title_lines} lines of title" if self.title_lines else ""
        return f"{delimiter}-separated, {'with' if self.names else 'no'} header{title}"


def sniff(file: TextFile, options: ReadOptions, known: Collection[str]) -> Dialect:
    """`known` holds the keys of column names to expect, which mark a header. An empty sample means no data."""
    preamble = read_preamble(file, options.skip_rows)
    block = _first_lines(file, preamble.lines)
    delimiter = options.delimiter or preamble.delimiter
    if not delimiter:
        _refuse_other_formats(file, block)
        delimiter = _guess_delimiter(block)
    quotes = _guess_quotes(delimiter, block) if options.quotes is None else options.quotes
    dialect = Dialect(delimiter, quotes)
    if preamble.arff_names and re.search(rb"(^|[,\n]) *'", block):
        dialect.quote = "'"
    skipped = preamble.lines
    if _last_comment_is_a_row(preamble, dialect, block, known):
        skipped -= 1
        block = f"{preamble.last_comment}\n".encode() + block
    rows = list(_rows(dialect, block))
    if not rows:
        return dialect

    width = _usual_width(rows).cells
    guesses_title = options.skip_rows is None and not preamble.arff_names
    title_rows = _count_title_rows(rows, width, known) if guesses_title else 0
    dialect.title_lines = skipped
    if title_rows:
        dialect.title_lines += rows[title_rows - 1].last_line
        dialect.last_title = delimiter.join(rows[title_rows - 1].cells)
    dialect.lines_before_data = dialect.title_lines
    body = rows[title_rows:]
    first, *rest = body
    has_header = options.header
    if has_header is None:
        has_header = _is_header(first.cells, [row.cells for row in rest], known)
    if preamble.arff_names:
        dialect.header = preamble.arff_names
    elif has_header:
        dialect.header = first.cells
        dialect.lines_before_data = skipped + first.last_line
        width = _usual_width(rest).cells
        body = rest
    dialect.sample = tuple(row.cells for row in body if len(row.cells) == width)
    if dialect.header and dialect.sample:
        dialect.names = _line_up(dialect.header, dialect.sample)
        if dialect.names is None:
            raise InputError(
                f"{file.path}, line {dialect.lines_before_data}: the header has {len(dialect.header)} names, but the "
                f"rows have {width} cells. Check the quotes, or set --delimiter or --skip_rows"
            )
    return dialect


def _refuse_other_formats(file: TextFile, block: bytes) -> None:
    if MARKUP.match(block):
        raise InputError(f"{file.path} looks like JSON, XML or HTML, not a table; save it as CSV")
    if VOWPAL_WABBIT.match(block):
        wanted = "Save it as CSV, with the label or rating and each feature in a column of its own"
        raise InputError(f"{file.path} looks like Vowpal Wabbit's format, which is not read. {wanted}")


def _last_comment_is_a_row(preamble: Preamble, dialect: Dialect, block: bytes, known: Collection[str]) -> bool:
    """As in `# x,y`: it is as wide as the table, which has no other header. Between spaces, any prose could be."""
    if not preamble.last_comment or dialect.delimiter == " ":
        return False
    comment, *rows = _rows(dialect, f"{preamble.last_comment}\n".encode() + block)
    if not rows or len(comment.cells) == 1 or len(comment.cells) != _usual_width(rows).cells:
        return False
    first, *rest = (row.cells for row in rows)
    return not _is_header(first, rest, known)


def _first_lines(file: TextFile, skip: int) -> bytes:
    """SAMPLE_LINES that are not blank, and the rest of a quoted cell that those end in."""
    every_line = (line for block in file.blocks(1 << 16) for line in block.split(b"\n")[:-1])
    lines = []
    filled = size = quotes = 0
    for line in islice(every_line, skip, None):
        lines.append(line)
        filled += bool(line.strip())
        size += len(line) + 8  # blank lines count too, but a run of them meets TextFile's limit before this one
        quotes += line.count(b'"')
        enough = 50 * SAMPLE_LINES if quotes % 2 else SAMPLE_LINES
        if filled >= enough or size > MAX_LINE_BYTES:
            break
    return b"".join(line + b"\n" for line in lines)


def _rows(dialect: Dialect, block: bytes) -> Iterator[Row]:
    """Those that are not blank."""
    reader = dialect.reader(block, strict=False)
    with suppress(csv.Error):  # the reading proper names the line
        for cells in reader:
            stripped = [cell.strip() for cell in cells]
            if any(stripped):
                yield Row(reader.line_num, stripped)


def _usual_width(rows: Iterable[Row]) -> UsualWidth:
    """The commonest number of cells, or on a tie the larger."""
    counts = Counter(len(row.cells) for row in rows)
    width = max(counts, key=lambda width: (counts[width], width), default=0)
    return UsualWidth(width, counts[width])


def _guess_delimiter(block: bytes) -> str:
    """The one that gives most rows the same width. Spaces also occur inside cells, so they come last."""
    rows: dict[str, list[Row]] = {}
    viable: dict[str, UsualWidth] = {}
    for delimiter in DELIMITERS.values():
        dialect = Dialect(delimiter, _guess_quotes(delimiter, block))
        rows[delimiter] = list(_rows(dialect, block))
        usual = _usual_width(rows[delimiter])
        if usual.cells > 1:
            viable[delimiter] = usual

    def merit(delimiter: str) -> tuple[bool, float]:
        return delimiter != " ", viable[delimiter].rows / len(rows[delimiter])

    rivals = [other for other in viable if other != "," and _has_decimal_commas(rows[other])]
    if rivals and "," in viable:
        # `Customer 4,118` has no decimal comma if it stands under `user,item`.
        words = (row.cells for row in rows[","][:MAX_TITLE_ROWS] if not any(map(is_number, row.cells)))
        has_header = viable[","].cells in map(len, words)
        if not (rivals == [" "] and has_header and viable[","].rows >= viable[" "].rows):
            del viable[","]
    spaces_split_more = " " in viable and "\t" in viable and viable["\t"].cells < viable[" "].cells
    if spaces_split_more and all(map(is_number, _lower_cells(rows[" "]))):
        del viable["\t"]  # numbers lined up with both tabs and spaces
    return max(viable, key=merit, default=",")


def _lower_cells(rows: list[Row]) -> list[str]:
    """The cells of the second half of the rows, which is past any title or header."""
    return [cell for row in rows[len(rows) // 2 :] for cell in row.cells]


def _has_decimal_commas(rows: list[Row]) -> bool:
    with_comma = [cell for cell in _lower_cells(rows) if "," in cell]
    return bool(with_comma) and all(is_number(cell) and not cell.endswith(",") for cell in with_comma)


def _guess_quotes(delimiter: str, block: bytes) -> bool:
    """Comma and semicolon files follow the quoting rules; others often hold bare quotes as text."""
    if delimiter in (",", ";"):
        return True
    quoted = Dialect(delimiter, quotes=True)
    try:
        return not any(map(quoted.swallows_rows, quoted.reader(block)))
    except csv.Error:
        return False


def _count_title_rows(rows: list[Row], width: int, known: Collection[str]) -> int:
    """A row that could be data is left in, to be read or refused with its line number."""
    top = [row.cells for row in rows[:MAX_TITLE_ROWS]]
    for index, cells in enumerate(top):
        fits_as_header = abs(len(cells) - width) <= 1 and not any(map(is_number, cells))
        if fits_as_header and len(_known_names(cells, top, known)) >= 2:
            return index
    for index, cells in enumerate(top):
        filled = [cell for cell in cells if cell]
        is_lone_word = len(filled) == 1 < width and not is_number(filled[0])
        is_wordy = cells[0][:1] in "#%" or not any(map(is_number, filled))
        is_prose = is_wordy and width not in (len(cells), len(filled))
        # R writes a header with no name for the row numbers.
        following = top[min(index + 1, len(top) - 1)]
        is_short_header = len(cells) == width - 1 > 1 and not _is_header(following, top, known)
        if not (is_lone_word or (is_prose and not is_short_header)):
            return index
    return 0


def _known_names(cells: list[str], rows: list[list[str]], known: Collection[str]) -> list[str]:
    """The cells that are expected names. A word that other rows have as well is a value."""
    values = {cell for row in rows if row != cells for cell in row}
    return [cell for cell in cells if cell not in values and name_key(cell) in known and not is_number(cell)]


def _is_header(cells: list[str], body: list[list[str]], known: Collection[str]) -> bool:
    if _is_pandas_numbering(cells) or _names_years(cells, body):
        return True
    aligned = [row[-len(cells) :] for row in body if len(row) >= len(cells)]
    columns = zip(*aligned, strict=True)
    words_above_numbers = (
        name
        for name, column in zip(cells, columns, strict=False)
        if name.lower() not in MISSING and not _holds_quantities([name]) and _holds_quantities(column)
    )
    names = _known_names(cells, body, known)
    if any(map(is_number, cells)):
        mostly_known = len(names) >= max(2, len(cells) / 2)
        return mostly_known or not set(names).isdisjoint(words_above_numbers)
    return bool(names) or any(words_above_numbers)


def _holds_quantities(cells: Sequence[str]) -> bool:
    return numeric_share(cells) > 0.5 or looks_like_time(cells)


def _names_years(cells: list[str], body: list[list[str]]) -> bool:
    """As in `region,2021,2022`: the only numbers are years at even steps, and the rows below have other numbers."""
    numbers = list(filter(is_number, cells))
    if len(numbers) < 2 or len(cells) < 3 or not all(map(YEAR.fullmatch, numbers)):
        return False
    steps = {abs(int(later) - int(year)) for year, later in pairwise(numbers)}
    below = [cell for row in body for cell in row if is_number(cell)]
    return steps in ({1}, {5}, {10}) and not all(map(YEAR.fullmatch, below))


def _is_pandas_numbering(cells: list[str]) -> bool:
    """Pandas numbers the columns that have no names, with or without a blank above its index."""
    counting = [str(number) for number in range(len(cells))]
    with_index = len(cells) > 2 and cells == ["", *counting[:-1]]
    return with_index or (len(cells) > 3 and cells == counting)


def _line_up(header: list[str], sample: tuple[list[str], ...]) -> list[str] | None:
    """A name for each cell of the rows, which may end in a delimiter or start with an unnamed row number."""
    names = ["" if re.fullmatch(r"Unnamed: \d+", name) else name for name in header]
    width = len(sample[0])
    spare_cells = (cell for cells in sample for cell in cells[len(names) :])
    if not any(names[width:]) and not any(spare_cells):
        return (names + [""] * width)[:width]
    firsts = {cells[0] for cells in sample}
    has_row_numbers = len(firsts) == len(sample) and all(map(str.isdigit, firsts))
    if len(names) == width - 1 and has_row_numbers:
        return ["", *names]
    return None
