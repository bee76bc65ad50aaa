"""Working out from its first lines how a table was saved: delimiter, quotes, title and header."""

import importlib.util
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice, pairwise
from operator import countOf
from statistics import multimode
from typing import Any

from common.errors import InputError
from common.tables.columns import name_key
from common.tables.options import DELIMITERS, ReadOptions
from common.tables.text import MAX_LINE_BYTES, START_SIZE, TextFile
from common.tables.values import affix, holds_dates, is_missing, is_number, looks_like_time, numeric_share

SAMPLE_LINES = 200
MAX_TITLE_ROWS = 30
LEAST_ROWS_BELOW = 5
YEAR = re.compile(r"(18|19|20)\d\d")
VOWPAL_WABBIT = re.compile(rb"\s*[-+\d.]+ (\S+ ){0,2}\|([a-zA-Z_]\w* [^ |]| \w+:[-\d.]+ \w+:)")  # 1 |user age:3
MARKUP = re.compile(rb'\s*(\[\s*[\[{]|\{\s*"|<\?xml|<!doctype|<html)', re.IGNORECASE)
ODD_SPACE = re.compile(r"[^\S\0-~]")  # beyond ASCII

EXCEL_HINT = re.compile(r'"?sep=([\t -~])"?')
COMMENT = re.compile(r"[#%]+( |$)")  # with the space, since #1 and #tag can be data
DECLARATION = re.compile(r"""@(relation|attribute|data)\b\s*('[^']*'|"[^"]*"|[^\s{]*)""", re.IGNORECASE)


Rows = list[list[str]]

# The limit on a cell's length belongs to the module behind `csv`. This copy of it has a limit of its own, so that the
# program's stays as it is, in every thread.
_spec: Any = importlib.util.find_spec("_csv")
own_csv = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(own_csv)
own_csv.field_size_limit(MAX_LINE_BYTES)


@dataclass
class Dialect:
    delimiter: str = ""
    quotes: bool = True
    title_lines: int = 0
    lines_before_data: int = 0
    header: Sequence[str] = ()  # as written
    names: list[str] = field(default_factory=list)  # one per column, "" where it has none
    sample: tuple[list[str], ...] = ()  # the first data rows that have the usual width
    last_title: str = ""  # the line right above the table, if that was guessed to be a title
    last_comment: str = ""  # the same if it is a comment. It may be a header, as numpy writes them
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
        with suppress(own_csv.Error):
            for _ in reader:
                lines = reader.line_num
        return lines

    def _reader(self, block: bytes, strict: bool) -> Any:
        lines = self.tidy(block).decode().split("\n")[:-1]
        return own_csv.reader(
            (line + "\n" for line in lines),
            delimiter=self.separator,
            quoting=own_csv.QUOTE_MINIMAL if self.quotes else own_csv.QUOTE_NONE,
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
        return f"{delimiter}-separated, {'with' if any(self.names) else 'no'} header{title}"


def sniff(file: TextFile, options: ReadOptions, known: Collection[str]) -> Dialect:
    """`known` holds the keys of column names to expect, which mark a header. An empty sample means no data."""
    dialect = _read_preamble(file, options.skip_rows)
    is_arff = bool(dialect.header)
    block = _first_lines(file, dialect.title_lines)
    dialect.delimiter = options.delimiter or dialect.delimiter or _guess_delimiter(file, block)
    dialect.quotes = _guess_quotes(dialect.delimiter, block) if options.quotes is None else options.quotes
    if is_arff and re.search(rb"(^|[,\n]) *'", block):
        dialect.quote = "'"
    with_comment = f"{dialect.last_comment}\n".encode() + block
    if _last_comment_is_a_row(dialect, with_comment, known):
        dialect.title_lines -= 1
        block = with_comment
    numbered = _rows(dialect, block)
    rows = list(numbered.values())
    if not rows:
        return dialect

    last_lines = [dialect.title_lines + line for line in numbered]
    width = _usual_width(rows)
    title_rows = _count_title_rows(rows, width, known) if options.skip_rows is None and not is_arff else 0
    if title_rows:
        dialect.title_lines = last_lines[title_rows - 1]
        dialect.last_title = dialect.delimiter.join(rows[title_rows - 1])
    dialect.lines_before_data = dialect.title_lines
    body = rows[title_rows:]
    has_header = _is_header(body[0], body[1:], known) if options.header is None else options.header
    if has_header and not is_arff:
        dialect.header = body.pop(0)
        dialect.lines_before_data = last_lines[title_rows]
        width = _usual_width(body)
        if options.header is None and len(body) > LEAST_ROWS_BELOW and _is_second_header(body[0], body[1:]):
            problem = f"{dialect.delimiter.join(body[0])[:60]!r} looks like units, or like a second row of the header"
            remedy = "Leave only one row of names, or if this is data, set --header true"
            raise InputError(f"{file.path}, line {last_lines[title_rows + 1]}: {problem}. {remedy}")
    dialect.sample = tuple(cells for cells in body if len(cells) == width)
    dialect.names = _line_up(file, dialect, width) if dialect.header and body else [""] * width
    return dialect


def _lines(file: TextFile) -> Iterator[bytes]:
    for block in file.blocks(START_SIZE):
        yield from block.split(b"\n")[:-1]


def _read_preamble(file: TextFile, skip_rows: int | None) -> Dialect:
    """What the lines above a table say: comments, Excel's sep= line, and ARFF's declarations, which give the header.

    A given number of rows to skip is believed, so comments below them are not looked for.
    """
    found = Dialect(title_lines=skip_rows or 0)
    in_arff = False
    arff_names: list[str] = []
    for number, line in islice(enumerate(map(bytes.decode, _lines(file)), 1), skip_rows, None):
        hint = EXCEL_HINT.fullmatch(line)
        if hint:
            return Dialect(hint[1], title_lines=number)
        if skip_rows is not None:
            break
        line = line.strip(" ")
        declared = DECLARATION.match(line.strip())
        keyword = declared[1].lower() if declared else ""
        in_arff = in_arff or keyword == "relation"
        if in_arff and keyword == "data":
            return Dialect(",", title_lines=number, header=arff_names)
        if in_arff and declared and keyword == "attribute":
            arff_names.append(declared[2].strip("'\""))
        elif COMMENT.match(line):
            found.title_lines = number
            found.last_comment = line
        elif line.strip() and not (in_arff or line.startswith("%")):
            break
    return found


def _last_comment_is_a_row(dialect: Dialect, with_comment: bytes, known: Collection[str]) -> bool:
    """As in `# x,y`: it is as wide as the table, which has no other header. Between spaces, any prose could be."""
    if not dialect.last_comment or dialect.delimiter == " ":
        return False
    comment, *rows = _rows(dialect, with_comment).values()
    return 1 < len(comment) == _usual_width(rows) and not _is_header(rows[0], rows[1:], known)


def _first_lines(file: TextFile, skip: int) -> bytes:
    """SAMPLE_LINES that are not blank, and the rest of a quoted cell that those end in."""
    lines = []
    filled = size = quotes = 0
    for line in islice(_lines(file), skip, None):
        lines.append(line)
        filled += bool(line.strip())
        size += len(line) + 8  # blank lines count too, but a run of them meets TextFile's limit before this one
        quotes += line.count(b'"')
        enough = 50 * SAMPLE_LINES if quotes % 2 else SAMPLE_LINES
        if filled >= enough or size > MAX_LINE_BYTES:
            break
    return b"".join(line + b"\n" for line in lines)


def _rows(dialect: Dialect, block: bytes) -> dict[int, list[str]]:
    """Those that are not blank, by the number of their last line, since a quoted cell may span several."""
    reader = dialect.reader(block, strict=False)
    rows = {}
    with suppress(own_csv.Error):  # the reading proper names the line
        for cells in reader:
            stripped = list(map(str.strip, cells))
            if any(stripped):
                rows[reader.line_num] = stripped
    return rows


def _usual_width(rows: Rows) -> int:
    """The commonest number of cells, or on a tie the larger."""
    return max(multimode(map(len, rows)), default=0)


def _guess_delimiter(file: TextFile, block: bytes) -> str:
    """The one that gives most rows the same width. Spaces also occur inside cells, so they come last."""
    if MARKUP.match(block):
        raise InputError(f"{file.path} looks like JSON, XML or HTML, not a table; save it as CSV")
    if VOWPAL_WABBIT.match(block):
        wanted = "Save it as CSV, with the label or rating and each feature in a column of its own"
        raise InputError(f"{file.path} looks like Vowpal Wabbit's format, which is not read. {wanted}")
    rows: dict[str, Rows] = {}
    widths = {}
    viable = {}  # how many rows have the usual width
    for delimiter in DELIMITERS.values():
        dialect = Dialect(delimiter, _guess_quotes(delimiter, block))
        rows[delimiter] = list(_rows(dialect, block).values())
        widths[delimiter] = _usual_width(rows[delimiter])
        if widths[delimiter] > 1:
            viable[delimiter] = countOf(map(len, rows[delimiter]), widths[delimiter])

    def merit(delimiter: str) -> tuple[bool, float]:
        return delimiter != " ", viable[delimiter] / len(rows[delimiter])

    rivals = [other for other in viable if other != "," and _has_decimal_commas(rows[other])]
    if rivals and "," in viable:
        # `Customer 4,118` has no decimal comma if it stands under `user,item`.
        words = filter(_is_wordy, rows[","][:MAX_TITLE_ROWS])
        has_header = widths[","] in map(len, words)
        if not (rivals == [" "] and has_header and viable[","] >= viable[" "]):
            del viable[","]
    if 1 < widths["\t"] < widths[" "] and all(map(is_number, _lower_cells(rows[" "]))):
        del viable["\t"]  # numbers lined up with both tabs and spaces
    if "\t" in viable and _starts_with_spaced_numbers(rows["\t"]):
        if viable.get(" ", 0) < viable.pop("\t"):
            problem = "spaces separate the numbers, but a tab sets off text with spaces of its own"
            raise InputError(f"{file.path}: {problem}. Quote that text, or for two cells set --delimiter tab")
        return " "
    if not viable:
        _refuse_odd_spaces(file, rows[","])
    return max(viable, key=merit, default=",")


def _starts_with_spaced_numbers(rows: Rows) -> bool:
    """Whether there are two cells, and the first is the same count of several numbers in every row but a header."""
    firsts = [row[0].split() for row in rows]
    is_even = len(set(map(len, firsts))) == 1 and set(map(len, rows)) == {2}
    return is_even and len(firsts[0]) > 2 and not is_number(rows[-1][0]) and numeric_share(_lower_cells(firsts)) == 1


def _refuse_odd_spaces(file: TextFile, rows: Rows) -> None:
    """Text that was copied from a web page has no-break spaces, which make a table look like one column."""
    gaps = [ODD_SPACE.findall(cell) for cell in _lower_cells(rows)]
    if gaps and all(gaps) and not is_number(rows[-1][0]):
        name = unicodedata.name(gaps[0][0], "control character").lower()
        raise InputError(f"{file.path}: its cells are separated by the {name}. Replace that with a comma or a space")


def _is_wordy(cells: list[str]) -> bool:
    return not any(map(is_number, cells))


def _lower_cells(rows: Rows) -> list[str]:
    """The cells of the second half of the rows, which is past any title or header."""
    return [cell for row in rows[len(rows) // 2 :] for cell in row]


def _has_decimal_commas(rows: Rows) -> bool:
    with_comma = [cell for cell in _lower_cells(rows) if "," in cell]
    return bool(with_comma) and all(is_number(cell) and not cell.endswith(",") for cell in with_comma)


def _guess_quotes(delimiter: str, block: bytes) -> bool:
    """Comma and semicolon files follow the quoting rules; others often hold bare quotes as text."""
    if delimiter in (",", ";"):
        return True
    quoted = Dialect(delimiter, quotes=True)
    try:
        return not any(map(quoted.swallows_rows, quoted.reader(block)))
    except own_csv.Error:
        return False


def _count_title_rows(rows: Rows, width: int, known: Collection[str]) -> int:
    """A row that could be data is left in, to be read or refused with its line number."""
    top = rows[:MAX_TITLE_ROWS]
    for index, cells in enumerate(top):
        fits_as_header = abs(len(cells) - width) <= 1 and _is_wordy(cells)
        if fits_as_header and len(_known_names(cells, top, known)) >= 2:
            return index
    for index, cells in enumerate(top):
        filled = list(filter(None, cells))
        is_lone_word = len(filled) == 1 < width and _is_wordy(cells)
        may_be_prose = cells[0][:1] in "#%" or _is_wordy(cells)
        is_prose = may_be_prose and width not in (len(cells), len(filled))
        # R writes a header with no name for the row numbers.
        following = top[min(index + 1, len(top) - 1)]
        is_short_header = len(cells) == width - 1 > 1 and not _is_header(following, top, known)
        if not (is_lone_word or (is_prose and not is_short_header)):
            return index
    return 0


def _known_names(cells: list[str], rows: Rows, known: Collection[str]) -> list[str]:
    """The cells that are expected names. A word that other rows have as well is a value."""
    values = {cell for row in rows if row != cells for cell in row}
    return [cell for cell in cells if cell not in values and name_key(cell) in known and not is_number(cell)]


def _is_header(cells: list[str], body: Rows, known: Collection[str]) -> bool:
    if _is_pandas_numbering(cells) or _names_years(cells, body):
        return True
    aligned = [row[-len(cells) :] for row in body if len(row) >= len(cells)]
    columns = zip(*aligned, strict=True)
    words_above_numbers = (
        name
        for name, column in zip(cells, columns, strict=False)
        if not is_missing(name) and not _holds_quantities([name]) and _holds_quantities(column)
    )
    names = _known_names(cells, body, known)
    if _is_wordy(cells):
        return bool(names) or any(words_above_numbers)
    mostly_known = len(names) >= max(2, len(cells) / 2)
    return mostly_known or not set(names).isdisjoint(words_above_numbers)


def _is_second_header(cells: list[str], body: Rows) -> bool:
    """Whether the row has no number or date, but a word where all the rows below have one."""
    if any(_holds_quantities([cell]) or affix(cell) for cell in cells):
        return False
    columns = zip(*(row for row in body[2:] if len(row) == len(cells)), strict=True)  # a header may have further rows
    below_words = [column for cell, column in zip(cells, columns, strict=False) if not is_missing(cell)]
    return any(numeric_share(column) == 1 or holds_dates(column) for column in below_words)


def _holds_quantities(cells: Sequence[str]) -> bool:
    return numeric_share(cells) > 0.5 or looks_like_time(cells)


def _names_years(cells: list[str], body: Rows) -> bool:
    """As in `region,2021,2022`: the only numbers are years at even steps, and the rows below have other numbers."""
    numbers = list(filter(is_number, cells))
    if len(numbers) < 2 or len(cells) < 3 or not all(map(YEAR.fullmatch, numbers)):
        return False
    steps = {abs(int(later) - int(year)) for year, later in pairwise(numbers)}
    below = filter(is_number, chain.from_iterable(body))
    return steps in ({1}, {5}, {10}) and not all(map(YEAR.fullmatch, below))


def _is_pandas_numbering(cells: list[str]) -> bool:
    """Pandas numbers the columns that have no names, with or without a blank above its index."""
    counting = list(map(str, range(len(cells))))
    with_index = len(cells) > 2 and cells == ["", *counting[:-1]]
    return with_index or (len(cells) > 3 and cells == counting)


def _line_up(file: TextFile, dialect: Dialect, width: int) -> list[str]:
    """A name for each cell of the rows, which may end in a delimiter or start with an unnamed row number."""
    names = ["" if re.fullmatch(r"Unnamed: \d+", name) else name for name in dialect.header]
    sample = dialect.sample
    spare_cells = (cell for cells in sample for cell in cells[len(names) :])
    if not any(names[width:]) and not any(spare_cells):
        return (names + [""] * width)[:width]
    firsts = {cells[0] for cells in sample}
    has_row_numbers = len(firsts) == len(sample) and all(map(str.isdigit, firsts))
    if len(names) == width - 1 and has_row_numbers:
        return ["", *names]
    raise InputError(
        f"{file.path}, line {dialect.lines_before_data}: the header has {len(names)} names, but the "
        f"rows have {width} cells. Check the quotes, or set --delimiter or --skip_rows"
    )
