"""Tables, read in chunks. Text is cut by array operations where a block is clean, and else by the csv module."""

import csv
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common import log
from common.errors import InputError
from common.tables import text
from common.tables.cells import Chunk
from common.tables.checks import check_header
from common.tables.columns import name_key
from common.tables.dialect import SAMPLE_LINES, Dialect, sniff
from common.tables.formats import Workbook, open_parts
from common.tables.matching import match, unmatched_ids
from common.tables.numbers import is_number, may_be_thousands
from common.tables.options import ReadOptions
from common.tables.text import MAX_LINE_BYTES
from common.tables.typed import Frame, Typed

SUFFIXES = (".csv", ".tsv", ".txt", ".dat", ".data")
BLOCK_BYTES = 1 << 22
COMMENT = re.compile(r"#|%( |$)")
TOTAL = re.compile(r"((grand |sub ?)?totals?|sum|summe|gesamt):?", re.IGNORECASE)


class Part(NamedTuple):
    file: text.TextFile | Typed
    form: Dialect


class Parsed(NamedTuple):
    cells: list[str]  # row after row
    line_numbers: list[int]  # of each row
    lines_used: int  # not all, if a quoted cell goes on in the next block


class Table:
    """A file, a folder of parts, a list of those, or a Frame. `known` are column names that mark a header.

    `names` ("" for a column without one) and `sample` are those of the first part. Rows must be equally wide, except
    that with `ragged_after` N, any row of at least N cells is cut or filled to fit. `open_file` may give a TextFile
    that rewrites another layout as a table.
    """

    def __init__(
        self,
        path: str | Path | Frame | list[str],
        options: ReadOptions,
        known: Collection[str] = (),
        suffixes: Collection[str] = SUFFIXES,
        ragged_after: int | None = None,
        open_file: Callable[[Path, str | None], text.TextFile] = text.TextFile,
    ) -> None:
        sources = path if isinstance(path, list) else [path]
        self.path = Path(str(sources[0]))
        self.options = options
        self.ragged_after = ragged_after
        self._parts: list[Part] = []
        keys = {name_key(name) for name in known if name}
        for source in sources:
            for file in open_parts(source, suffixes, options.encoding, open_file):
                form = _form_of(file, options, keys)
                if form.sample:
                    self._parts.append(Part(file, form))
                    keys |= {name_key(name) for name in form.names or () if name}
        if not self._parts:
            raise InputError(f"{path} has no data rows")
        self._known_keys = keys
        first = self._parts[0].form
        self.sample = first.sample
        self.delimiter = first.delimiter
        self.is_typed = isinstance(self._parts[0].file, Typed)
        self.names = first.names or [""] * len(first.sample[0])

    def sample_columns(self) -> list[tuple[str, ...]]:
        """The first cells of each column."""
        return list(zip(*self.sample, strict=True))

    def chunks(
        self,
        schema: Sequence[str],
        required: Sequence[int],
        optional: Sequence[int] = (),
        synonyms: Mapping[int, Collection[str]] | None = None,
        decimals: dict[int, str] | None = None,
    ) -> Iterator[Chunk]:
        """Read the columns that the training data, whose names were `schema`, had at these indices.

        An optional column that a file lacks is absent from its chunks' `places`. `decimals` holds the decimal marks
        that are known, and gains those that are found: give the schema's own for training data, and else a copy.
        """
        megabytes = [0 if isinstance(file, Frame) else file.path.stat().st_size / 1e6 for file, _ in self._parts]
        progress = log.Progress(f"reading {self.path.name}", round(sum(megabytes)), "MB")
        decimals = {} if decimals is None else decimals
        stored = set(decimals)
        self._skipped = 0
        self._blank = 0
        rows = 0
        doubtful: list[Path] = []
        for number, (file, form) in enumerate(self._parts):
            width = len(form.sample[0])
            by_position = self.ragged_after and not (form.names or any(schema))
            if by_position and all(column < width for column in required):
                places = {column: column for column in (*required, *optional) if column < width}
            else:
                places = match(file.path, form, schema, required, optional, synonyms or {})
            own_ids = {}  # they are numbered after the schema's columns
            for name, place in unmatched_ids(form.names or [], schema, places.values()).items():
                own_ids[name] = len(schema) + place
                places[own_ids[name]] = place
            for chunk in self._split(file, form, places, decimals):
                progress.update(sum(megabytes[:number]) + file.position / 1e6)
                rows += len(chunk)
                chunk.decimal = self.options.decimal
                chunk.own_ids = own_ids
                yield chunk
            pointed = [places[column] for column in places if column not in stored and decimals.get(column) == "."]
            if not self.options.decimal and _points_are_doubtful(form, pointed):
                doubtful.append(file.path)
        if doubtful:
            log.warn(f"{doubtful[0]}: the point in numbers like 1.234 is read as decimal. If not, set --decimal ,")
        self._report(rows, decimal_commas=any(marks[0] == "," for marks in decimals.values()))
        if self.options.header is None and not (any(self.names) or self.is_typed):
            check_header(self.path, self._parts[0].form, self._known_keys)

    def _report(self, rows: int, decimal_commas: bool) -> None:
        """Say in the log how the file was read."""
        first = self._parts[0]
        notes = [f"{rows:,} rows"]
        if len(self._parts) > 1:
            notes.append(f"{len(self._parts)} files")
        if isinstance(first.file, Typed):
            notes.append(first.file.kind)
        elif isinstance(first.file, Workbook):
            notes.append(first.form.describe().replace("comma-separated", "a workbook"))
        else:
            notes += filter(None, [first.file.encoding, first.form.describe()])
        if decimal_commas:
            notes.append("decimal commas")
        if self._skipped:
            notes.append(f"skipped {self._skipped} comments or repeated headers")
        if self._blank and self.options.keep_empty:
            notes.append(f"skipped {self._blank:,} blank lines or empty rows at the end")
        log.info(f"{self.path}: {', '.join(notes)}")

    def _blocks(self, file: text.TextFile, form: Dialect) -> Iterator[bytes]:
        """The file without its closing rows: empty ones, and a row of totals."""
        blank = f" \t\n{form.delimiter}".encode()
        last = b""
        for block in file.blocks(BLOCK_BYTES):
            if last and block.replace(b'""', b"").strip(blank):
                yield last
                last = b""
            last += block
        end = len(last)
        start = last.rfind(b"\n", 0, -1) + 1
        while end and not last[start:end].replace(b'""', b"").strip(blank):
            self._blank += 1
            end = start
            start = last.rfind(b"\n", 0, max(end - 1, 0)) + 1
        if _is_total(form, last[start:end], before=last[:start]):
            shown = last[start:end].decode().strip()[:60]
            log.warn(f"{file.path}: left out the last row, {shown!r}, as a row of totals. If it is data, move it up")
            end = start
        yield last[:end]

    def _split(
        self,
        file: text.TextFile | Typed,
        form: Dialect,
        places: dict[int, int],
        decimals: dict[int, str],
    ) -> Iterator[Chunk]:
        if isinstance(file, Typed):
            yield from _typed_chunks(file, places, decimals)
            return
        line = 1  # the number of the next line to read
        unfinished = b""
        for block in self._blocks(file, form):
            if line <= form.lines_before_data:
                *skipped, block = block.split(b"\n", form.lines_before_data + 1 - line)
                line += len(skipped)
            block = unfinished + block
            if not block:
                continue
            data = form.tidy(block)
            ends = _clean_ends(data, form)
            if ends is not None:
                yield Chunk(file.path, data, ends, line + np.arange(len(ends)), places, decimals)
                line += len(ends)
                unfinished = b""
                continue
            parsed = self._parse(file.path, form, block, line)
            if parsed.cells:
                yield Chunk.of_cells(file.path, parsed.cells, parsed.line_numbers, places, decimals)
            line += parsed.lines_used
            unfinished = block.split(b"\n", parsed.lines_used)[-1]
        if unfinished:
            raise InputError(f"{file.path}, line {line}: a quote is never closed. Mend it, or set --quotes false")

    def _parse(self, path: Path, form: Dialect, block: bytes, first_line: int) -> Parsed:
        reader = form.reader(block)
        lines = block.split(b"\n")
        width = len(form.sample[0])
        cells: list[str] = []
        line_numbers = []
        used = 0
        try:
            for row in reader:
                line = first_line + used
                spans_lines = reader.line_num > used + 1
                used = reader.line_num
                if spans_lines and not self.options.quotes and form.swallows_rows(row):
                    raise InputError(f"{path}, line {line}: a quote encloses whole rows. Set --quotes false, or true")
                if not "".join(row).strip():
                    is_blank_line = not lines[line - first_line].strip(b" ")
                    if is_blank_line or not self.options.keep_empty:
                        self._blank += 1
                        continue
                    row = [""] * width
                is_comment = len(row) != width and COMMENT.match(row[0])
                if is_comment or _repeats_header(row, form.header):
                    self._skipped += 1
                    continue
                if len(row) != width and not self._may_be_fitted(row, width):
                    raise InputError(
                        f"{path}, line {line}: {len(row)} cells where other rows have {width}. Mend the line, "
                        f"or set --delimiter or --skip_rows if the file is not {form.describe()}"
                    )
                cells += row if len(row) == width else (row + [""] * width)[:width]
                line_numbers.append(line)
        except csv.Error as error:
            if "unexpected end" not in str(error):
                problem = "a quote is out of place or never closed. Mend it, or set --quotes false"
                raise InputError(f"{path}, line {first_line + used}: {problem}") from error
        return Parsed(cells, line_numbers, used)

    def _may_be_fitted(self, row: list[str], width: int) -> bool:
        """Whether a row of another width may be cut or filled."""
        if self.ragged_after:
            return len(row) >= min(width, self.ragged_after)
        return len(row) > width and not any(map(str.strip, row[width:]))


def _form_of(file: text.TextFile | Typed, options: ReadOptions, known: Collection[str]) -> Dialect:
    if isinstance(file, Workbook):
        return sniff(file, replace(options, delimiter=",", quotes=True), known)
    if not isinstance(file, Typed):
        return sniff(file, options, known)
    *cells, _ = next(file.batches(), b"").split(b"\0", SAMPLE_LINES * file.width)
    texts = [cell.decode().strip() for cell in cells]
    rows = tuple(texts[start : start + file.width] for start in range(0, len(texts), file.width or 1))
    return Dialect("\0", quotes=False, names=file.names, sample=rows)


def _typed_chunks(file: Typed, places: dict[int, int], decimals: dict[int, str]) -> Iterator[Chunk]:
    """They end where those of a plain CSV file would, since the first decides the roles of the columns."""
    room = BLOCK_BYTES - sum(len(name) + 1 for name in file.names or ())
    rest = b""
    row = 1
    for batch in chain(file.batches(), [b""]):
        rest += batch
        while len(rest) >= room or (rest and not batch):
            cell_ends = np.flatnonzero(np.frombuffer(rest, np.uint8)[: room + MAX_LINE_BYTES] == 0)
            ends = cell_ends[: len(cell_ends) // file.width * file.width].reshape(-1, file.width)
            ends = ends[: np.searchsorted(ends[:, -1], room - 1) + 1]
            if not len(ends):
                raise InputError(f"{file.path}, row {row}: longer than the limit of {MAX_LINE_BYTES >> 20} MB")
            size = ends[-1, -1] + 1
            yield Chunk(
                file.path, rest[:size], ends, row + np.arange(len(ends)), places, decimals, numeric=file.numeric
            )
            rest = rest[size:]
            row += len(ends)
            room = BLOCK_BYTES


def _is_total(form: Dialect, line: bytes, before: bytes) -> bool:
    """Whether a row has a word such as Total, which no earlier row has, and otherwise only numbers."""
    cells = [cell.strip() for row in form.reader(line, strict=False) for cell in row if cell.strip()]
    words = [cell for cell in cells if not is_number(cell)]
    if len(words) != 1 or len(cells) < 2 or not TOTAL.fullmatch(words[0]):
        return False
    as_cell = rf'(^|[\n"{re.escape(form.delimiter)}]){words[0]}[\n"{re.escape(form.delimiter)}]'
    in_header = form.header.count(words[0]) if form.header else 0
    return len(re.findall(as_cell.encode(), before)) <= in_header


def _repeats_header(row: list[str], header: list[str] | None) -> bool:
    if not header or row[0].strip() != header[0]:  # which settles it quickly for nearly all rows
        return False
    return [cell.strip() for cell in row] == header


def _clean_ends(data: bytes, form: Dialect) -> np.ndarray | None:
    """Where the cells end, (rows, width), if the block has only plain rows of the usual width."""
    if form.quotes and form.quote.encode() in data:
        return None
    if form.header and f"{form.separator.join(form.header)}\n".encode() in data:
        return None
    width = len(form.sample[0])
    codes = np.frombuffer(data, np.uint8)
    is_line_end = codes == ord("\n")
    ends = np.flatnonzero(is_line_end | (codes == ord(form.separator)))
    row_ends = ends[width - 1 :: width]
    if len(ends) != width * np.count_nonzero(is_line_end) or not is_line_end[row_ends].all():
        return None
    has_blank_row = (np.diff(row_ends, prepend=-1) == width).any()
    return None if has_blank_row else ends.reshape(-1, width)


def _points_are_doubtful(form: Dialect, places: list[int]) -> bool:
    """Spreadsheets save with semicolons where the decimal mark is a comma, so a point there may mark thousands."""
    if form.delimiter != ";":
        return False
    return any(may_be_thousands([cells[place] for cells in form.sample]) for place in places)
