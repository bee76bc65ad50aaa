"""Writing predictions: CSV that is safe in a spreadsheet, verbatim tab-separated text, Parquet, or arrays."""

import csv
import gzip
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from common import files, log
from common.errors import InputError, require

FORMULA = re.compile(r"[=@\t\r]|[+-](?!\d*\.?\d+([eE][+-]?\d+)?$)")  # a signed number is no formula
Rows = Iterable[Sequence[object]]


class Collected:
    """Stands in for a file. A missing number is NaN, and missing text is empty."""

    def __init__(self) -> None:
        self.header: Sequence[str] = ()
        self.rows: list[Sequence[object]] = []

    def columns(self) -> dict[str, np.ndarray]:
        return dict(zip(self.header, _arrays(self.rows, len(self.header)), strict=True))


Target = Path | Collected
Write = Callable[[Rows], None]


def _arrays(rows: Sequence[Sequence[Any]], width: int) -> list[np.ndarray]:
    arrays = []
    for cells in zip(*rows, strict=True) if rows else [()] * width:
        if not cells or cells[0] is None or isinstance(cells[0], str):
            arrays.append(np.array([str(cell or "") for cell in cells], object))
        else:
            arrays.append(np.array(cells))
    return arrays


def _is_empty(cell: object) -> bool:
    return cell is None or cell != cell  # only NaN differs from itself


def _defused(cell: object) -> object:
    if _is_empty(cell):
        return None
    return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell


def _verbatim(cell: object) -> str:
    """Only a cell that would break its row is quoted."""
    text = "" if _is_empty(cell) else str(cell)
    return '"' + text.replace('"', '""') + '"' if re.search("[\t\r\n]", text) else text


def writer(path: Target, header: Sequence[str] | None) -> AbstractContextManager[Write]:
    """Gives a function that appends rows. Missing text is None, and a missing number NaN."""
    if isinstance(path, Collected):
        path.header = header or ()
        return nullcontext(path.rows.extend)
    if path.suffix.lower() == ".xlsx":
        raise InputError(f"{path}: workbooks are not written. Name a .csv file, which any spreadsheet opens")
    if header and path.suffix.lower() == ".parquet":
        return _parquet_writer(path, header)
    return _text_writer(path, header)


@contextmanager
def _parquet_writer(path: Path, header: Sequence[str]) -> Iterator[Write]:
    """The first rows decide the columns' types."""
    arrow = require("pyarrow", "writing Parquet")
    parquet = require("pyarrow.parquet", "writing Parquet", "pyarrow")
    output: Any = None

    def write_table(rows: Sequence[Sequence[object]]) -> None:
        nonlocal output
        arrays = _arrays(rows, len(header))
        columns = [arrow.array(own, "string" if own.dtype == object else None, from_pandas=True) for own in arrays]
        table = arrow.table(columns, list(header))
        output = output or cleanup.enter_context(parquet.ParquetWriter(file, table.schema))
        output.write_table(table.cast(output.schema))

    def write(rows: Rows) -> None:
        listed = list(rows)
        if listed:
            write_table(listed)

    with files.atomic(path) as file, ExitStack() as cleanup:
        yield write
        if not output:
            write_table([])
    log.info(f"wrote {path}")


@contextmanager
def _text_writer(path: Path, header: Sequence[str] | None) -> Iterator[Write]:
    """Without a header, the file is tab-separated."""
    tabs = header is None or ".tsv" in map(str.lower, path.suffixes)

    def write(rows: Rows) -> None:
        text = io.StringIO()
        if tabs:
            text.writelines("\t".join(map(_verbatim, row)) + "\n" for row in rows)
        else:
            csv.writer(text, lineterminator="\n").writerows(map(_defused, row) for row in rows)
        content = text.getvalue().encode()
        if path.suffix.lower() == ".gz":
            content = gzip.compress(content, 3, mtime=0)
        file.write(content)

    with files.atomic(path) as file:
        write([header] if header else [])
        yield write
    log.info(f"wrote {path}")
