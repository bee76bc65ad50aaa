"""The door by which every table enters: which files a source has, and in which format each is."""

import csv
import io
import re
import warnings
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from common import log
from common.errors import InputError, require
from common.tables import text
from common.tables.spelling import spell
from common.tables.text import TextFile
from common.tables.typed import Frame, JsonLines, Parquet, Typed

JSON_LINES = re.compile(rb'\s*((#|//|```).*\s+)?\{\s*"')  # even below a remark, so that the message is about JSON
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")


class Workbook(TextFile):
    """The first sheet that has cells, as CSV. People give sheets titles and totals, just as they do text files."""

    _content: bytes | None = None

    def blocks(self, size: int) -> Iterator[bytes]:
        if self._content is None:
            self._content = self._as_csv()
        stream = io.BytesIO(self._content)
        while block := stream.read(size):
            yield block + stream.readline()

    def _as_csv(self) -> bytes:
        rows = self._rows()
        filled = {place for row in rows for place, cell in enumerate(row) if cell}
        places = range(min(filled, default=0), max(filled, default=0) + 1)
        stream = io.StringIO()
        writer = csv.writer(stream, lineterminator="\n")
        writer.writerows([row[place] if place < len(row) else "" for place in places] for row in rows)
        return stream.getvalue().encode()

    def _rows(self) -> list[list[str]]:
        """A formula gives the value that was saved with it."""
        openpyxl = require("openpyxl", "reading a workbook")
        rows: list[list[str]] = []
        try:
            with self.path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # of styles that it lacks
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
                for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
                    sheet.reset_dimensions()  # some programs write a wrong size
                    rows = [list(map(spell, row)) for row in sheet.iter_rows(values_only=True)]
                    if any(map(any, rows)):
                        break
        except Exception as error:  # broken bytes surface from the zip and XML readers as almost any type
            raise InputError(f"{self.path}: cannot read it as a workbook; save it again. {error}") from error
        if len(book.worksheets) > 1 and rows:
            log.warn(f"{self.path}: of its sheets only {sheet.title!r} is read. To read another, move it to the front")
        return rows


def _is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def _is_workbook(path: Path) -> bool:
    return path.suffix.lower() in WORKBOOK_SUFFIXES


def is_only_a_table(source: str | Path | Frame, suffixes: Collection[str]) -> bool:
    """Whether it is not text, so that a kind of data need not look for its own formats in it."""
    if isinstance(source, Frame):
        return True
    first = text.parts(Path(source), suffixes)[0]
    return _is_workbook(first) or _is_parquet(first)


def open_parts(
    source: str | Path | Frame,
    suffixes: Collection[str],
    encoding: str | None,
    open_text: Callable[[Path, str | None], TextFile],
) -> Iterator[TextFile | Typed]:
    if isinstance(source, Frame):
        yield source
        return
    for path in text.parts(Path(source), suffixes):
        if _is_workbook(path):
            yield Workbook(path)
        elif _is_parquet(path):
            yield Parquet(path, Path(source))
        elif JSON_LINES.match(next(TextFile(path, encoding).blocks(1 << 12), b"")):
            yield JsonLines(path, encoding)
        else:
            yield open_text(path, encoding)
