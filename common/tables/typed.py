"""Tables whose cells are already apart and typed: Parquet, JSON Lines, and rows held in memory."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime, timedelta
from decimal import Decimal
from itertools import chain, islice
from operator import length_hint
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, bfloat16

from common import log
from common.errors import InputError, require
from common.tables.text import WORKBOOK_SUFFIXES, TextFile, is_parquet, parts
from common.tables.values import plain, spell_moment

BATCH_CELLS = 500_000
LARGEST_WHOLE = 1e16
JSON_SAMPLE = 10_000  # objects, whose keys become the columns
MISSING_TYPES = ("NAType", "NaTType", "MaskedConstant")  # of pandas and numpy
PANDAS_INDEX = re.compile(r"__index_level_\d+__|Unnamed: \d+")


def spell(value: Any) -> str:
    """The text that a clean CSV file would hold, so that a table gives one model in every format.

    What is missing is empty. A whole number has no point, so that the id 7 of a column with gaps is still 7.
    """
    if isinstance(value, bytes):  # as older programs write text in Parquet
        value = value.decode(errors="backslashreplace")
    if isinstance(value, str):
        return value.replace("\0", " ").replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, np.datetime64 | np.timedelta64):
        value = value.astype(f"{value.dtype.char}8[us]").item()
    if value is None or type(value).__name__ in MISSING_TYPES:
        return ""
    if isinstance(value, int):
        return str(value)
    if isinstance(value, float | np.floating):
        if np.isnan(value):
            return ""
        return str(int(value)) if value.is_integer() and abs(float(value)) < LARGEST_WHOLE else str(value)
    if isinstance(value, Decimal):
        return "" if value.is_nan() else plain(f"{value:f}")
    if isinstance(value, datetime):  # without the nanoseconds of pandas' own kind
        return spell_moment(datetime.combine(value.date(), value.timetz()))
    if isinstance(value, timedelta):  # as pandas writes it
        return f"{value.days} days {timedelta(0, value.seconds, value.microseconds)!s:0>8}"
    if isinstance(value, Mapping):
        return json.dumps(value, default=str)
    if hasattr(value, "as_py"):  # one of Arrow's values
        return spell(value.as_py())
    if isinstance(value, Tensor | np.ndarray) and not value.ndim:
        return spell(_as_numpy(value)[()])
    return "|".join(spell_all(value)) if hasattr(value, "__len__") else str(value)


def _as_numpy(values: Any) -> Any:
    """A tensor as an array. Anything else stays as it is."""
    if not isinstance(values, Tensor):
        return values
    return (values.float() if values.dtype is bfloat16 else values).numpy(force=True)


def _values(column: Any) -> Any:
    """Those of any library's column. Narrow floats stay numpy's, since Python's would make 0.1 into 0.10000000149."""
    column = _as_numpy(column)
    kind = getattr(column, "dtype", getattr(column, "type", ""))
    if re.search("float|category", str(kind), re.IGNORECASE):
        array = np.asanyarray(column)
        if array.dtype in (np.float16, np.float32):
            return array
    return column.to_pylist() if hasattr(column, "to_pylist") else column


def spell_all(column: Any) -> list[str]:
    return list(map(spell, _values(column)))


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
    return any(isinstance(value, float | np.floating | Decimal) and value == value for value in column)


class Frame(Typed):
    """A mapping of names to columns, a DataFrame, a list of dicts, an array of rows, or one column as a list."""

    kind = "in memory"
    path = Path("rows")

    def __init__(self, rows: Any, single_name: str | None = None) -> None:
        names, columns = _columns_of(rows, single_name)
        for name, column in zip(names or [], columns, strict=False):
            is_sized = hasattr(column, "__len__") and getattr(column, "ndim", True)
            if isinstance(column, str | bytes | Mapping) or not is_sized:
                raise InputError(f"the column {name} must be a sequence; for one row, give [{{name: value, ...}}]")
        self.columns = list(map(_values, columns))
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


def _columns_of(rows: Any, single_name: str | None) -> tuple[list[Any] | None, list[Any]]:
    rows = _as_numpy(rows)
    if hasattr(rows, "collect_schema"):  # a frame of polars, which may be lazy
        rows = rows.lazy().collect()
    if hasattr(rows, "reset_index") and hasattr(rows, "columns"):  # a named index of pandas is a first column
        taken = [*rows.index.names, *rows.columns]
        rows = rows.reset_index([name for name in rows.index.names if type(name) is str and taken.count(name) == 1])
    fields = getattr(rows, "column_names", None) or (isinstance(rows, np.ndarray) and rows.dtype.names)
    if fields or isinstance(rows, Mapping) or hasattr(rows, "columns"):  # Arrow and record arrays have fields
        names = list(fields or getattr(rows, "columns", rows))
        if len(set(names)) < len(names):
            raise InputError("two columns have the same name; rename one")
        are_numbered = names == list(range(len(names)))  # as pandas does without a header
        return None if are_numbered else names, [rows[name] for name in names]
    if not hasattr(rows, "__len__"):
        raise InputError(f"expected a path, a mapping of columns, a frame or a list, but got {type(rows).__name__}")
    first: Any = next(iter(rows), None)
    if isinstance(first, Mapping):
        names = list(dict.fromkeys(chain.from_iterable(rows)))
        return names, [[row.get(name) for row in rows] for name in names]
    if isinstance(first, list | tuple | np.void) or getattr(first, "ndim", False):
        rows = list(map(_as_numpy, rows))
        if any(isinstance(row, str) or length_hint(row, -1) != len(first) for row in rows):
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
        sample = [record for _, record in islice(json_objects(file), JSON_SAMPLE)]
        self._keys = list(dict.fromkeys(chain.from_iterable(sample)))
        self.names = _column_names(self._keys)
        self.numeric = {place for place, key in enumerate(self._keys) if _holds_floats(row.get(key) for row in sample)}

    def batches(self) -> Iterator[bytes]:
        records = (record for _, record in json_objects(self._file))
        late_keys: set[str] = set()
        while batch := list(islice(records, BATCH_CELLS // max(len(self.names), 10) + 1)):
            self.position = self._file.position
            late_keys.update(*batch)
            yield _packed(spell(record.get(key)) for record in batch for key in self._keys)
        late_keys -= set(self._keys)
        if late_keys:
            shown = ", ".join(sorted(late_keys)[:8])
            log.warn(f"{self.path}: left out {shown}, which the first {JSON_SAMPLE:,} lines lack. Add it to the first")


class Parquet(Typed):
    """One file. `partitions` are further columns, each with one value. A named index of pandas comes first."""

    kind = "Parquet"

    def __init__(self, path: Path, partitions: Mapping[str, str]) -> None:
        self.path = path
        self._arrow = require("pyarrow", "reading Parquet")
        self._compute = require("pyarrow.compute", "reading Parquet", "pyarrow")
        with self._opened() as file:
            schema = file.schema_arrow
            rows = file.metadata.num_rows
        index = (schema.pandas_metadata or {}).get("index_columns", [])
        # An index that counts is not stored, but described. That of a whole table does not fit a part of it.
        counting = {own["name"]: range(own["start"], own["stop"], own["step"]) for own in index if type(own) is dict}
        self._ranges = {name: numbers for name, numbers in counting.items() if name and len(numbers) == rows}
        is_leading = {name: name in index and not PANDAS_INDEX.fullmatch(name) for name in schema.names}
        self._order = sorted(range(len(schema)), key=lambda place: not is_leading[schema.names[place]])
        self._constants = {name: value for name, value in partitions.items() if name not in schema.names}
        fields = [schema.field(place) for place in self._order]
        self.names = _column_names([*self._ranges, *(field.name for field in fields), *self._constants])
        is_number = [
            self._arrow.types.is_floating(own.type) or self._arrow.types.is_decimal(own.type) for own in fields
        ]
        self.numeric = set(np.flatnonzero(is_number) + len(self._ranges))

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        parquet = require("pyarrow.parquet", "reading Parquet", "pyarrow")
        try:
            with parquet.ParquetFile(self.path, coerce_int96_timestamp_unit="us") as file:
                yield file
        except OverflowError as error:
            raise InputError(f"{self.path} has a date outside the years 1 to 9999. Mend it, or make it null") from error
        except (self._arrow.ArrowException, OSError) as error:
            raise InputError(f"{self.path}: cannot read it as Parquet; copy it again. {error}") from error

    def batches(self) -> Iterator[bytes]:
        """A row group at a time is in memory."""
        with self._opened() as file:
            groups = file.num_row_groups
            done = 0
            for group in range(groups):
                self.position = self.path.stat().st_size * group // groups
                for batch in file.iter_batches(BATCH_CELLS // len(self.names) + 1, [group], use_threads=False):
                    columns = [self._arrow.array(numbers[done:][: len(batch)]) for numbers in self._ranges.values()]
                    done += len(batch)
                    columns += [self._column(batch, place) for place in self._order]
                    columns = [*map(self._spelled, columns), *self._constants.values()]
                    rows = self._compute.binary_join_element_wise(*columns, "", "\0", null_handling="replace")
                    _, offsets, data = rows.buffers()
                    yield data.to_pybytes()[: np.frombuffer(offsets, np.int32)[len(rows)]]

    def _column(self, batch: Any, place: int) -> Any:
        """Only pandas can tell what its periods and intervals mean."""
        if "pandas." not in f"{batch.field(place).type} {batch.field(place).metadata}":
            return batch.column(place)
        require("pandas", f"reading the periods or intervals of {self.path}")
        frame = batch.select([place]).to_pandas()
        return self._arrow.array(spell_all(frame.iloc[:, 0] if frame.shape[1] else frame.index), "string")

    def _spelled(self, column: Any) -> Any:
        """As `spell` would, but whole numbers and text stay out of Python, and any other value enters it once."""
        arrow = self._arrow
        if arrow.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        kind = column.type
        if arrow.types.is_integer(kind):
            return column.cast("string")
        if arrow.types.is_string(kind) or arrow.types.is_large_string(kind):
            column = self._compute.replace_substring(column.cast("string"), "\0", " ")
            return self._compute.replace_substring_regex(column, "\r\n?", "\n")
        if arrow.types.is_timestamp(kind):
            column = column.cast(arrow.timestamp("us", kind.tz and "UTC"), safe=False)
        if not arrow.types.is_primitive(kind) or kind == arrow.float16():
            return arrow.array(spell_all(column), "string")
        coded = column.dictionary_encode()
        return arrow.array(spell_all(coded.dictionary), "string").take(coded.indices)


def first_text(source: str | Path | Frame, suffixes: Collection[str], encoding: str | None) -> TextFile | None:
    """The first file of a source that is text, in which a kind of data may look for its own formats."""
    if isinstance(source, Frame):
        return None
    first = parts(Path(source), suffixes)[0]
    return None if is_parquet(first) or first.suffix.lower() in WORKBOOK_SUFFIXES else TextFile(first, encoding)
