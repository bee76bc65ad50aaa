"""Writing columns to a file: CSV that is safe in a spreadsheet, verbatim tab-separated text, or Parquet."""

import csv
import gzip
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from common import files, log
from common.errors import InputError, require

FORMULA = re.compile(r"[=@\t\r]|[+-](?!\d*\.?\d+([eE][+-]?\d+)?$)")  # a signed number is no formula
# Some rows, as a list or an array for each column's name. Missing text is None, and a missing number NaN.
Block = dict[str, Any]


def beside(given: Block, answers: Block) -> Block:
    """An input's own columns, then the answers. An input column with an answer's name gets `input_` before it."""
    return {f"input_{name}" if name in answers else name: cells for name, cells in given.items()} | answers


def as_array(cells: Sequence[Any]) -> np.ndarray:
    """Missing text becomes empty."""
    if len(cells) and cells[0] is not None and not isinstance(cells[0], str):
        return np.array(cells)
    return np.array([str(cell or "") for cell in cells], object)


def check_format(path: Path) -> None:
    if path.suffix.lower() == ".xlsx":
        raise InputError(f"{path}: workbooks are not written. Name a .csv file, which any spreadsheet opens")
    if path.suffix.lower() == ".parquet":
        require("pyarrow", "writing Parquet")


def write(path: Path, blocks: Iterable[Block], header: bool = True) -> None:
    """There must be a first block, even if it has no rows. Without a header, the file is tab-separated."""
    with files.atomic(path) as file:
        if header and path.suffix.lower() == ".parquet":
            _write_parquet(file, iter(blocks))
        else:
            as_text = _as_csv if header and ".tsv" not in map(str.lower, path.suffixes) else _as_tsv
            for number, block in enumerate(blocks):
                titles = [list(block)] if header and not number else []
                content = as_text(chain(titles, zip(*block.values(), strict=True))).encode()
                file.write(gzip.compress(content, 3, mtime=0) if path.suffix.lower() == ".gz" else content)
    log.info(f"wrote {path}")


def _is_empty(cell: object) -> bool:
    return cell is None or cell != cell  # only NaN differs from itself


def _as_csv(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_defused, row) for row in rows)
    return text.getvalue()


def _defused(cell: object) -> object:
    if _is_empty(cell):
        return None
    return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell


def _as_tsv(rows: Iterable[Iterable[object]]) -> str:
    return "".join("\t".join(map(_verbatim, row)) + "\n" for row in rows)


def _verbatim(cell: object) -> str:
    """Only a cell that would break its row is quoted."""
    text = "" if _is_empty(cell) else str(cell)
    return '"' + text.replace('"', '""') + '"' if re.search("[\t\r\n]", text) else text


def _write_parquet(file: BinaryIO, blocks: Iterator[Block]) -> None:
    """The first block decides the columns' types."""
    arrow = require("pyarrow", "writing Parquet")
    parquet = require("pyarrow.parquet", "writing Parquet", "pyarrow")

    def as_table(block: Block) -> Any:
        arrays = map(as_array, block.values())
        columns = [arrow.array(own, "string" if own.dtype == object else None, from_pandas=True) for own in arrays]
        return arrow.table(columns, list(block))

    first = as_table(next(blocks))
    with parquet.ParquetWriter(file, first.schema) as output:
        for table in chain([first], map(as_table, blocks)):
            output.write_table(table.cast(first.schema))
