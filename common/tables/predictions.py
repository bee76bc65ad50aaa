"""Writing predictions: CSV that is safe to open in a spreadsheet, or verbatim tab-separated text."""

import csv
import gzip
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from common import files, log

__all__ = ["writer"]

FORMULA = re.compile(r"[=@\t\r]|[+-](?!\d*\.?\d+([eE][+-]?\d+)?$)")  # a signed number is no formula
Rows = Iterable[Sequence[object]]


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


@contextmanager
def writer(path: Path, header: Sequence[str] | None) -> Iterator[Callable[[Rows], None]]:
    """Yield a function that appends rows. None and NaN become empty cells. Without a header, tabs separate."""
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
