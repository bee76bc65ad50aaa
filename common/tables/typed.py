"""Tables whose cells are already apart and typed: Parquet, JSON Lines, and rows that a program holds in memory."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from common import log
from common.errors import InputError, require
from common.tables.spelling import spell, spell_all
from common.tables.text import TextFile

BATCH_CELLS = 500_000
JSON_OBJECT = re.compile(rb'\s*\{\s*"')
JSON_SAMPLE = 10_000  # objects, whose keys become the columns
PANDAS_INDEX = re.compile(r"__index_level_\d+__|Unnamed: \d+")


class Typed:
    """`names` is None if the columns have none. `numeric` are the places of those that hold numbers, and not text."""

    kind: str
    path: Path
    names: list[str] | None
    width: int
    numeric: set[int]
    position = 0  # about how many bytes of the file have been read

    def batches(self) -> Iterator[bytes]:
        """Whole rows, in which every cell ends in a zero byte."""
        raise NotImplementedError

    def _set_names(self, names: Sequence[object]) -> None:
        self.names = ["" if PANDAS_INDEX.fullmatch(str(name)) else str(name).strip() for name in names]
        self.width = len(names)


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
        self.names = None
        self.width = len(self.columns)
        if names:
            self._set_names(names)
        self.numeric = {place for place, column in enumerate(self.columns) if _holds_floats(islice(column, 1000))}
        self._data = _packed(chain.from_iterable(zip(*map(spell_all, self.columns), strict=True)))

    def __str__(self) -> str:
        return str(self.path)

    def batches(self) -> Iterator[bytes]:
        yield self._data

    def with_column(self, name: str, values: Any) -> "Frame":
        names = self.names or [f"x{number}" for number in range(1, self.width + 1)]
        frame = Frame(dict(zip([*names, name], [*self.columns, values], strict=True)))
        frame.names = self.names and frame.names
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


def json_objects(path: Path, lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, dict[str, Any]]]:
    """The object on each line that is not blank, with the line's number."""
    for number, line in lines:
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(f"{path}, line {number}: expected one JSON object a line")
        yield number, record


class JsonLines(Typed):
    """An object a line. A key that an object lacks is a missing value."""

    kind = "JSON Lines"

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        self._encoding = encoding
        sample = list(islice(self._records(), JSON_SAMPLE))
        self._keys = list(dict.fromkeys(chain.from_iterable(sample)))
        self._set_names(self._keys)
        self.numeric = {place for place, key in enumerate(self._keys) if _holds_floats(row.get(key) for row in sample)}

    def _records(self) -> Iterator[dict[str, Any]]:
        file = TextFile(self.path, self._encoding)
        for _, record in json_objects(self.path, file.lines()):
            self.position = file.position
            yield record

    def batches(self) -> Iterator[bytes]:
        records = self._records()
        late_keys: set[str] = set()
        while batch := list(islice(records, BATCH_CELLS // max(self.width, 10) + 1)):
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
        self._set_names([*names, *partitions])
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
                for batch in file.iter_batches(BATCH_CELLS // self.width + 1, [group], use_threads=False):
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
