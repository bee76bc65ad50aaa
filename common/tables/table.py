"""Tables, read in chunks. Text is cut by array operations where a block is clean, and else by the csv module."""

import re
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, filterfalse
from pathlib import Path

import numpy as np

from common import log
from common.errors import InputError
from common.tables.cells import Chunk
from common.tables.checks import check_header
from common.tables.columns import listed_names, match, name_key, unmatched_ids
from common.tables.dialect import SAMPLE_LINES, Dialect, own_csv, sniff
from common.tables.options import ReadOptions
from common.tables.text import MAX_LINE_BYTES, WORKBOOK_SUFFIXES, TextFile, is_parquet, partitions, parts
from common.tables.typed import Frame, JsonLines, Parquet, Typed
from common.tables.values import is_number, may_be_thousands
from common.tables.workbook import Workbook

SUFFIXES = (".csv", ".tsv", ".txt", ".dat", ".data")
BLOCK_BYTES = 1 << 22
JSON_LINES = re.compile(
    rb'\s*((#|//|```).*\s+)?(\{\s*\}\s*)*\{\s*"'
)  # even below a remark, so that the message is about JSON
COMMENT = re.compile(r"#|%( |$)")
TOTAL = re.compile(r"((grand |sub ?)?totals?|sum|summe|gesamt):?", re.IGNORECASE)


File = TextFile | Typed


class Table:
    """A file, a folder of parts, a list of those, or a Frame.

    `known` are column names that mark a header, or the values of flags that name columns.
    `names` ("" for a column without one), `sample` and `cells` are those of the first part. Rows must be equally
    wide, except that with `ragged_after` N, any row of at least N cells is cut or filled to fit. `open_file` may give a
    TextFile that rewrites another layout as a table.
    """

    def __init__(
        self,
        path: str | Path | Frame | list[str],
        options: ReadOptions,
        known: Iterable[str | None] = (),
        suffixes: Collection[str] = SUFFIXES,
        ragged_after: int | None = None,
        open_file: Callable[[Path, str | None], TextFile] = TextFile,
    ) -> None:
        sources = path if isinstance(path, list) else [path]
        self.path = Path(str(sources[0]))
        self.options = options
        self.ragged_after = ragged_after
        self._parts: list[tuple[File, Dialect]] = []
        self._known_keys = set()
        for typed in filter(None, known):
            self._known_keys |= {name_key(name) for name in [typed, *listed_names(typed)] if not name.isdigit()}
        for source in sources:
            if isinstance(source, Frame):
                self._add(source)
                continue
            for part, values in partitions(parts(Path(source), suffixes), Path(source)).items():
                if part.suffix.lower() in WORKBOOK_SUFFIXES:
                    self._add(Workbook(part, options.sheet))
                elif part.suffix == ".parquet" or is_parquet(part):
                    self._add(Parquet(part, values))
                elif JSON_LINES.match(TextFile(part, options.encoding).start()):
                    self._add(JsonLines(TextFile(part, options.encoding)))
                else:
                    self._add(open_file(part, options.encoding))
        if not self._parts:
            raise InputError(f"{path} has no data rows")
        _, form = self._parts[0]
        self.names = form.names
        self.delimiter = form.delimiter
        self.sample = form.sample
        self.cells = list(zip(*form.sample, strict=True))  # the sample by column

    def _add(self, file: File) -> None:
        if isinstance(file, Typed):
            width = len(file.names)
            *cells, _ = next(file.batches(), b"").split(b"\0", SAMPLE_LINES * width)
            texts = [cell.decode().strip() for cell in cells]
            rows = tuple(texts[start : start + width] for start in range(0, len(texts), width or 1))
            form = Dialect(names=file.names, sample=rows)
        else:
            options = replace(self.options, delimiter=",", quotes=True) if isinstance(file, Workbook) else self.options
            form = sniff(file, options, self._known_keys)
        if form.sample:
            self._parts.append((file, form))
            self._known_keys.update(map(name_key, filter(None, form.names)))

    def chunks(
        self,
        schema: Sequence[str],
        required: Sequence[int] | None = None,
        optional: Sequence[int] = (),
        synonyms: Mapping[int, Collection[str]] | None = None,
        decimals: dict[int, str] | None = None,
    ) -> Iterator[Chunk]:
        """Read the columns that the training data, whose names were `schema`, had at these indices, by default all.

        An optional column that a file lacks is absent from its chunks' `places`. `decimals` holds the decimal marks
        that are known, and gains those that are found: give the schema's own for training data, and else a copy.
        """
        megabytes = [0 if isinstance(file, Frame) else file.path.stat().st_size / 1e6 for file, _ in self._parts]
        progress = log.Progress(f"reading {self.path.name}", round(sum(megabytes)), "MB")
        required = range(len(schema)) if required is None else required
        decimals = {} if decimals is None else decimals
        stored = set(decimals)
        self._skipped = 0
        self._blank = 0
        rows = 0
        doubtful: list[Path] = []
        for number, (file, form) in enumerate(self._parts):
            width = len(form.names)
            by_position = self.ragged_after and not any([*form.names, *schema])
            if by_position and all(column < width for column in required):
                places = {column: column for column in (*required, *optional) if column < width}
            else:
                ends_in_delimiter = not any(row[-1] for row in form.sample)
                places = match(file.path, form.names, ends_in_delimiter, schema, required, optional, synonyms or {})
            own_ids = {}  # they are numbered after the schema's columns
            for name, place in unmatched_ids(form.names, schema, places.values()).items():
                own_ids[name] = len(schema) + place
                places[own_ids[name]] = place
            for chunk in _typed_chunks(file) if isinstance(file, Typed) else self._text_chunks(file, form):
                progress.update(sum(megabytes[:number]) + file.position / 1e6)
                rows += len(chunk)
                chunk.places = places
                chunk.decimals = decimals
                chunk.decimal = self.options.decimal
                chunk.own_ids = own_ids
                yield chunk
            # Spreadsheets save with semicolons where the decimal mark is a comma, so a point there may mark thousands.
            if form.delimiter == ";" and not self.options.decimal:
                cells = list(zip(*form.sample, strict=True))
                pointed = [column for column in places if column not in stored and decimals.get(column) == "."]
                doubtful += [file.path for column in pointed if may_be_thousands(cells[places[column]])]
        if doubtful:
            log.warn(f"{doubtful[0]}: the point in numbers like 1.234 is read as decimal. If not, set --decimal ,")
        self._report(rows, decimal_commas=any(marks[0] == "," for marks in decimals.values()))

    def _report(self, rows: int, decimal_commas: bool) -> None:
        """Say in the log how the file was read, and warn if it may have a header after all."""
        file, form = self._parts[0]
        notes = [f"{rows:,} rows"]
        if len(self._parts) > 1:
            notes.append(f"{len(self._parts)} files")
        if isinstance(file, Typed):
            notes.append(file.kind)
        elif isinstance(file, Workbook):
            notes.append(form.describe().replace("comma-separated", "a workbook"))
        else:
            notes += filter(None, [self.options.encoding and file.encoding, form.describe()])
        if decimal_commas:
            notes.append("decimal commas")
        if self._skipped:
            notes.append(f"skipped {self._skipped} comments or repeated headers")
        if self._blank and self.options.keep_empty:
            notes.append(f"skipped {self._blank:,} blank lines or empty rows at the end")
        log.info(f"{self.path}: {', '.join(notes)}")
        if self.options.header is None and not (any(self.names) or isinstance(file, Typed)):
            check_header(self.path, form, self._known_keys)

    def _blocks(self, file: TextFile, form: Dialect) -> Iterator[bytes]:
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

    def _text_chunks(self, file: TextFile, form: Dialect) -> Iterator[Chunk]:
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
            if ends is None:
                used = yield from self._parse(file.path, form, block, line)
                unfinished = block.split(b"\n", used)[-1]
            else:
                used = len(ends)
                unfinished = b""
                yield Chunk(file.path, data, ends, line + np.arange(used))
            line += used
        if unfinished:
            raise InputError(f"{file.path}, line {line}: a quote is never closed. Mend it, or set --quotes false")

    def _parse(self, path: Path, form: Dialect, block: bytes, first_line: int) -> Generator[Chunk, None, int]:
        """Returns the number of lines used: not all, if a quoted cell goes on in the next block."""
        reader = form.reader(block)
        lines = block.split(b"\n")
        width = len(form.names)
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
                if is_comment or list(map(str.strip, row)) == form.header:
                    self._skipped += 1
                    continue
                if len(row) != width:
                    if self.ragged_after:
                        may_be_fitted = len(row) >= min(width, self.ragged_after)
                    else:
                        may_be_fitted = len(row) > width and not any(map(str.strip, row[width:]))
                    if not may_be_fitted:
                        raise InputError(
                            f"{path}, line {line}: {len(row)} cells where other rows have {width}. Mend the line, "
                            f"or set --delimiter or --skip_rows if the file is not {form.describe()}"
                        )
                    row = (row + [""] * width)[:width]
                cells += row
                line_numbers.append(line)
        except own_csv.Error as error:
            if "unexpected end" not in str(error):
                problem = "a quote is out of place or never closed. Mend it, or set --quotes false"
                raise InputError(f"{path}, line {first_line + used}: {problem}") from error
        if cells:
            yield Chunk.of_cells(path, cells, line_numbers)
        return used


def _typed_chunks(file: Typed) -> Iterator[Chunk]:
    """They end where those of a plain CSV file would, since the first decides the roles of the columns."""
    width = len(file.names)
    room = BLOCK_BYTES - sum(len(name) + 1 for name in file.names if any(file.names))
    rest = b""
    row = 1
    for batch in chain(file.batches(), [b""]):
        rest += batch
        while len(rest) >= room or (rest and not batch):
            cell_ends = np.flatnonzero(np.frombuffer(rest, np.uint8)[: room + MAX_LINE_BYTES] == 0)
            ends = cell_ends[: len(cell_ends) // width * width].reshape(-1, width)
            ends = ends[: np.searchsorted(ends[:, -1], room - 1) + 1]
            if not len(ends):
                raise InputError(f"{file.path}, row {row}: longer than the limit of {MAX_LINE_BYTES >> 20} MB")
            size = ends[-1, -1] + 1
            chunk = Chunk(file.path, rest[:size], ends, row + np.arange(len(ends)))
            chunk.is_typed = True
            chunk.numeric = file.numeric
            yield chunk
            rest = rest[size:]
            row += len(ends)
            room = BLOCK_BYTES


def _is_total(form: Dialect, line: bytes, before: bytes) -> bool:
    """Whether a row has a word such as Total, which no earlier row has, and otherwise only numbers."""
    cells = [cell.strip() for row in form.reader(line, strict=False) for cell in row if cell.strip()]
    words = list(set(filterfalse(is_number, cells)))  # in a workbook, the word may fill several merged cells
    if len(words) != 1 or len(cells) < 2 or not TOTAL.fullmatch(words[0]):
        return False
    as_cell = rf'(^|[\n"{re.escape(form.delimiter)}]){words[0]}[\n"{re.escape(form.delimiter)}]'
    return len(re.findall(as_cell.encode(), before)) <= form.header.count(words[0])


def _clean_ends(data: bytes, form: Dialect) -> np.ndarray | None:
    """Where the cells end, (rows, width), if the block has only plain rows of the usual width."""
    if form.quotes and form.quote.encode() in data:
        return None
    if form.header and f"{form.separator.join(form.header)}\n".encode() in data:
        return None
    width = len(form.names)
    codes = np.frombuffer(data, np.uint8)
    is_line_end = codes == ord("\n")
    ends = np.flatnonzero(is_line_end | (codes == ord(form.separator)))
    row_ends = ends[width - 1 :: width]
    if len(ends) != width * np.count_nonzero(is_line_end) or not is_line_end[row_ends].all():
        return None
    has_blank_row = (np.diff(row_ends, prepend=-1) == width).any()
    return None if has_blank_row else ends.reshape(-1, width)
