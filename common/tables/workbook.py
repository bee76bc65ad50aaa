"""A workbook's sheet as CSV. People give sheets titles and totals, just as they do text files."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

from common import log
from common.errors import InputError, require
from common.tables.text import TextFile
from common.tables.typed import spell

FORMULA = re.compile(rb"[<:]f[ >]")
RETURN = re.compile("_x000D_\n?")  # as Excel escapes a carriage return
Cells = list[tuple[Any, ...]]


class Workbook(TextFile):
    """`sheet` is needed if several have data. Merged cells all get their value, except for a title across its row."""

    def __init__(self, path: Path, sheet: str | None) -> None:
        super().__init__(path)
        self.sheet = sheet

    def blocks(self, size: int) -> Iterator[bytes]:
        stream = io.BytesIO(self._as_csv)
        while block := stream.read(size):
            yield block + stream.readline()

    @cached_property
    def _as_csv(self) -> bytes:
        load = partial(require("openpyxl", "reading a workbook").load_workbook, io.BytesIO(self.path.read_bytes()))
        try:
            with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(self.path) as archive:  # of its styles
                markup = b"".join(archive.read(name) for name in archive.namelist() if name.endswith(".xml"))
                name, cells = self._choose_sheet(load(read_only=True, data_only=True))
                # Each of these takes another pass over the file.
                if FORMULA.search(markup):
                    self._refuse_unsaved(cells, _cells(load(read_only=True)[name]), b'fullCalcOnLoad="1"' in markup)
                merged = load()[name].merged_cells.ranges if b"mergeCell " in markup else []
        except InputError:
            raise
        except Exception as error:  # broken bytes surface from the zip and XML readers as almost any type
            raise InputError(f"{self.path}: cannot read it as a workbook; save it again. {error}") from error

        rows = [[RETURN.sub("\n", spell(cell.value)) for cell in row] for row in cells]
        for area in merged:
            first_row = rows[area.min_row - 1] if area.min_row <= len(rows) else []
            shown = "".join(first_row[area.min_col - 1 : area.min_col])
            is_title = area.max_col > area.min_col and sum(map(bool, first_row)) == 1
            for row in [] if is_title else rows[area.min_row - 1 : area.max_row]:
                row += [""] * (area.max_col - len(row))
                row[area.min_col - 1 : area.max_col] = [shown] * area.size["columns"]
        filled = {place for row in rows for place, cell in enumerate(row) if cell}
        start = min(filled, default=0)
        end = max(filled, default=0) + 1
        stream = io.StringIO()
        csv.writer(stream, lineterminator="\n").writerows((row + [""] * end)[start:end] for row in rows)
        return stream.getvalue().encode()

    def _choose_sheet(self, book: Any) -> tuple[str, Cells]:
        if self.sheet in book.sheetnames:
            return str(self.sheet), _cells(book[self.sheet])
        sheets = {sheet.title: _cells(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"}
        names = [name for name, cells in sheets.items() if any(cell.value for row in cells for cell in row)]
        if len(names) > 1:
            raise InputError(f"{self.path} has several sheets with data. Set --sheet to one of: {', '.join(names)}")
        name = [*names, *sheets][0]
        if self.sheet:  # which may be meant for another of the command's files
            log.warn(f"{self.path} has no sheet {self.sheet!r}, so its only one with data is read, {name!r}")
        return name, sheets[name]

    def _refuse_unsaved(self, values: Cells, formulas: Cells, is_uncalculated: bool) -> None:
        """A program that cannot calculate saves no result, or 0 for all. An empty text is a result."""
        pairs = zip(chain(*values), chain(*formulas), strict=True)
        results = [cell for cell, formula in pairs if formula.data_type == "f"]
        are_zeros = is_uncalculated and not any(cell.value for cell in results)
        for cell in results:
            if are_zeros or (cell.value is None and cell.data_type == "n"):
                remedy = "Open the file in a spreadsheet, recalculate it, and save it"
                raise InputError(f"{self.path}: the formula in {cell.coordinate} has no saved value. {remedy}")


def _cells(sheet: Any) -> Cells:
    sheet.reset_dimensions()  # some programs write a wrong size
    return list(sheet.iter_rows())
