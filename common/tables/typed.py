"""Tables whose cells are already apart and typed: Parquet, JSON Lines, workbooks, and rows held in memory."""

import csv
import io
import json
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime, time
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from common import log
from common.errors import InputError, require
from common.tables.text import TextFile, parts

BATCH_CELLS = 500_000
LARGEST_WHOLE = 1e16
JSON_SAMPLE = 10_000  # objects, whose keys become the columns
PANDAS_INDEX = re.compile(r"__index_level_\d+__|Unnamed: \d+")

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")


def spell(value: Any) -> str:
    """The text that a clean CSV file would hold, so that a table gives one model in every format.

    What is missing is empty. A whole number has no point, so that the id 7 of a column with gaps is still 7.
    """
    if isinstance(value, bytes):  # as older programs write text in Parquet
        value = value.decode(errors="backslashreplace")
    if isinstance(value, str):
        return value.replace("\0", " ")
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[us]").item()
    if value is None or type(value).__name__ in ("NAType", "NaTType"):  # pandas has these two of its own
        return ""
    if isinstance(value, float | np.floating):
        if np.isnan(value):
            return ""
        return str(int(value)) if value.is_integer() and abs(float(value)) < LARGEST_WHOLE else str(value)
    if isinstance(value, datetime) and value.time() == time() and not value.tzinfo:
        return str(value.date())
    if hasattr(value, "to_list"):  # as polars gives a list
        value = value.to_list()
    if isinstance(value, list | tuple | np.ndarray):
        return "|".join(map(spell, value))
    if isinstance(value, Mapping):
        return json.dumps(value, default=str)
    return str(value)


def spell_all(column: Any) -> list[str]:
    if str(getattr(column, "dtype", "")).lower() == "float32":  # as a Python float, its 0.1 would be 0.10000000149
        column = np.asarray(column, np.float32)
    return list(map(spell, column))


class Typed:
    """A column without a name has "" in `names`. `numeric` are the places of those that hold numbers, and not text."""

    kind: str
    path: Path
    names: list[str]
    numeric: set[int]
    position = 0  # about how many bytes of the file have been read

    def batches(self) -> Iterator[bytes]:
        """Whole rows, in which every cell ends in a zero byte."""
        raise NotImplementedError


def _column_names(names: Iterable[object]) -> list[str]:
    return ["" if PANDAS_INDEX.fullmatch(name) else name.strip() for name in map(str, names)]


def _packed(cells: Iterator[str]) -> bytes:
    return "\0".join([*cells, ""]).encode(errors="replace")


def _holds_floats(column: Any) -> bool:
    return any(isinstance(value, float | np.floating) and value == value for value in column)


class Frame(Typed):
    """A mapping of names to columns, a DataFrame, a list of dicts, an array of rows, or one column as a list."""

    kind = "in memory"
    path = Path("rows")

    def __init__(self, rows: Any, single_name: str | None = None) -> None:
        names, self.columns = _columns_of(rows, single_name)
        for name, column in zip(names or [], self.columns, strict=False):
            if isinstance(column, str | bytes | Mapping) or not hasattr(column, "__len__"):
                raise InputError(f"the column {name} must be a sequence; for one row, give [{{name: value, ...}}]")
        lengths = set(map(len, self.columns))
        if len(lengths) > 1:
            raise InputError(f"the columns must be equally long, but have from {min(lengths)} to {max(lengths)} rows")
        self.names = _column_names(names or [""] * len(self.columns))
        self.numeric = {place for place, column in enumerate(self.columns) if _holds_floats(islice(column, 1000))}
        self._data = _packed(chain.from_iterable(zip(*map(spell_all, self.columns), strict=True)))

    def __str__(self) -> str:
        return str(self.path)

    def batches(self) -> Iterator[bytes]:
        yield self._data

    def with_column(self, name: str, values: Any) -> "Frame":
        frame = Frame(dict(enumerate([*self.columns, values])))
        if any(self.names):
            frame.names = [*self.names, name]
        return frame


Source = str | Frame  # a path, or rows


def _from_arrow(column: Any) -> Any:
    if str(getattr(column, "type", "")) == "float":  # of 32 bits, which numpy keeps
        return column.to_numpy()
    return column.to_pylist() if hasattr(column, "to_pylist") else list(column)


def _columns_of(rows: Any, single_name: str | None) -> tuple[list[Any] | None, list[Any]]:
    if hasattr(rows, "column_names"):  # Arrow's table, whose `columns` are not names
        rows = {name: _from_arrow(rows[name]) for name in rows.column_names}
    if isinstance(rows, Mapping) or hasattr(rows, "columns"):
        names = list(getattr(rows, "columns", rows))
        if len(set(names)) < len(names):
            raise InputError("two columns have the same name; rename one")
        are_numbered = names == list(range(len(names)))  # as pandas does without a header
        return None if are_numbered else names, [rows[name] for name in names]
    if not hasattr(rows, "__len__"):
        raise InputError(f"expected a path, a mapping of columns, a frame or a list, but got {type(rows).__name__}")
    first = next(iter(rows), None)
    if isinstance(first, Mapping):
        names = list(dict.fromkeys(chain.from_iterable(rows)))
        return names, [[row.get(name) for row in rows] for name in names]
    if isinstance(first, list | tuple | np.ndarray):
        if any(np.ndim(row) != 1 or len(row) != len(first) for row in rows):
            raise InputError("the rows must be equally long lists of values")
        return None, list(zip(*rows, strict=True))
    return [single_name] if single_name else None, [rows]


def json_objects(file: TextFile) -> Iterator[tuple[int, dict[str, Any]]]:
    """The object on each line that is not blank, with the line's number."""
    for number, line in file.lines():
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(f"{file.path}, line {number}: expected one JSON object a line")
        yield number, record


class JsonLines(Typed):
    """An object a line. A key that an object lacks is a missing value."""

    kind = "JSON Lines"

    def __init__(self, file: TextFile) -> None:
        self.path = file.path
        self._file = file
        sample = list(islice(self._records(), JSON_SAMPLE))
        self._keys = list(dict.fromkeys(chain.from_iterable(sample)))
        self.names = _column_names(self._keys)
        self.numeric = {place for place, key in enumerate(self._keys) if _holds_floats(row.get(key) for row in sample)}

    def _records(self) -> Iterator[dict[str, Any]]:
        for _, record in json_objects(self._file):
            self.position = self._file.position
            yield record

    def batches(self) -> Iterator[bytes]:
        records = self._records()
        late_keys: set[str] = set()
        while batch := list(islice(records, BATCH_CELLS // max(len(self.names), 10) + 1)):
            late_keys.update(*batch)
            yield _packed(spell(record.get(key)) for record in batch for key in self._keys)
        late_keys -= set(self._keys)
        if late_keys:
            shown = ", ".join(sorted(late_keys)[:8])
            log.warn(f"{self.path}: left out {shown}, which the first {JSON_SAMPLE:,} lines lack. Add it to the first")


class Parquet(Typed):
    """One file. Folders such as day=3 between `root` and the file give it further columns."""

    kind = "Parquet"

    def __init__(self, path: Path, root: Path) -> None:
        self.path = path
        self._arrow = require("pyarrow", "reading Parquet")
        self._compute = require("pyarrow.compute", "reading Parquet", "pyarrow")
        with self._opened() as file:
            fields = list(file.schema_arrow)
        names = [field.name for field in fields]
        pairs = [folder.partition("=") for folder in path.relative_to(root).parts[:-1]]
        partitions = {name: unquote(value) for name, _, value in pairs if name not in names}
        self._constants = [value.replace("__HIVE_DEFAULT_PARTITION__", "") for value in partitions.values()]
        self.names = _column_names([*names, *partitions])
        types = self._arrow.types
        self.numeric = {n for n, own in enumerate(fields) if types.is_floating(own.type) or types.is_decimal(own.type)}

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        parquet = require("pyarrow.parquet", "reading Parquet", "pyarrow")
        try:
            with parquet.ParquetFile(self.path) as file:
                yield file
        except (self._arrow.ArrowException, OSError, OverflowError) as error:
            raise InputError(f"{self.path}: cannot read it as Parquet; copy it again. {error}") from error

    def batches(self) -> Iterator[bytes]:
        """A row group at a time is in memory."""
        with self._opened() as file:
            groups = file.num_row_groups
            for group in range(groups):
                self.position = self.path.stat().st_size * group // groups
                for batch in file.iter_batches(BATCH_CELLS // len(self.names) + 1, [group], use_threads=False):
                    columns = [*map(self._spelled, batch.columns), *self._constants]
                    rows = self._compute.binary_join_element_wise(*columns, "", "\0", null_handling="replace")
                    _, offsets, data = rows.buffers()
                    yield data.to_pybytes()[: np.frombuffer(offsets, np.int32)[len(rows)]]

    def _spelled(self, column: Any) -> Any:
        """As `spell` would, but whole numbers and text stay out of Python, and any other value enters it once."""
        arrow = self._arrow
        if arrow.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        kind = column.type
        if arrow.types.is_integer(kind):
            return column.cast("string")
        if arrow.types.is_string(kind) or arrow.types.is_large_string(kind):
            return self._compute.replace_substring(column.cast("string"), "\0", " ")
        if arrow.types.is_timestamp(kind):
            column = column.cast(arrow.timestamp("us", kind.tz and "UTC"), safe=False)
        if not arrow.types.is_primitive(kind) or kind == arrow.float16():
            return arrow.array(spell_all(column.to_pylist()), "string")
        coded = column.dictionary_encode()
        values = coded.dictionary.to_numpy() if arrow.types.is_floating(kind) else coded.dictionary.to_pylist()
        return arrow.array(spell_all(values), "string").take(coded.indices)


class Workbook(TextFile):
    """A sheet as CSV. People give sheets titles and totals, just as they do text files."""

    def __init__(self, path: Path, sheet: str | None) -> None:
        super().__init__(path)
        self.sheet = sheet

    def blocks(self, size: int) -> Iterator[bytes]:
        stream = io.BytesIO(self._as_csv)
        while block := stream.read(size):
            yield block + stream.readline()

    @cached_property
    def _as_csv(self) -> bytes:
        rows = self._rows()
        filled = {place for row in rows for place, cell in enumerate(row) if cell}
        start = min(filled, default=0)
        end = max(filled, default=0) + 1
        stream = io.StringIO()
        writer = csv.writer(stream, lineterminator="\n")
        writer.writerows((row + [""] * end)[start:end] for row in rows)
        return stream.getvalue().encode()

    def _rows(self) -> list[list[str]]:
        """A formula gives the value that was saved with it."""
        openpyxl = require("openpyxl", "reading a workbook")
        sheets = {}
        try:
            with self.path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # of styles that it lacks
                for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                    sheet.reset_dimensions()  # some programs write a wrong size
                    rows = [list(map(spell, row)) for row in sheet.iter_rows(values_only=True)]
                    if any(map(any, rows)) and (sheet.sheet_state == "visible" or sheet.title == self.sheet):
                        sheets[sheet.title] = rows
        except Exception as error:  # broken bytes surface from the zip and XML readers as almost any type
            raise InputError(f"{self.path}: cannot read it as a workbook; save it again. {error}") from error
        if len(sheets) > 1 and self.sheet not in sheets:
            raise InputError(f"{self.path} has several sheets with data. Set --sheet to one of: {', '.join(sheets)}")
        return sheets.get(self.sheet) or next(iter(sheets.values()), [])


def open_typed(path: Path, root: Path, sheet: str | None = None) -> Workbook | Parquet | None:
    """The file, unless it is text. `root` is the file or folder that the user named."""
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        return Workbook(path, sheet)
    with path.open("rb") as file:
        return Parquet(path, root) if file.read(4) == b"PAR1" else None


def first_text(source: str | Path | Frame, suffixes: Collection[str], encoding: str | None) -> TextFile | None:
    """The first file of a source that is text, in which a kind of data may look for its own formats."""
    if isinstance(source, Frame):
        return None
    first = parts(Path(source), suffixes)[0]
    return None if open_typed(first, first) else TextFile(first, encoding)
