"""A workbook's sheet as CSV. People give sheets titles and totals, just as they do text files."""

import csv
import io
import warnings
import zipfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from common.errors import InputError, require
from common.tables.text import TextFile
from common.tables.typed import spell


class Workbook(TextFile):
    """`sheet` is needed if several have data."""

    def __init__(self, path: Path, sheet: str | None) -> None:
        super().__init__(path)
        self.sheet = sheet

    def blocks(self, size: int) -> Iterator[bytes]:
        stream = io.BytesIO(self._as_csv)
        while block := stream.read(size):
            yield block + stream.readline()

    @cached_property
    def _as_csv(self) -> bytes:
        openpyxl = require("openpyxl", "reading a workbook")
        try:
            with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(self.path) as archive:  # of its styles
                values, formulas = (openpyxl.load_workbook(self.path, data_only=only) for only in (True, False))
                is_uncalculated = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
        except Exception as error:  # broken bytes surface from the zip and XML readers as almost any type
            raise InputError(f"{self.path}: cannot read it as a workbook; save it again. {error}") from error
        sheet = formulas[self._choose_sheet(formulas)]
        results = [values[sheet.title][cell.coordinate] for row in sheet for cell in row if cell.data_type == "f"]
        # A program that cannot calculate saves no result, or 0 for all. An empty text is a result.
        unsaved = [cell for cell in results if cell.value is None and cell.data_type == "n"]
        if is_uncalculated and not any(cell.value for cell in results):
            unsaved = results
        if unsaved:
            problem = f"the formula in {unsaved[0].coordinate} has no saved value"
            raise InputError(f"{self.path}: {problem}. Open the file in a spreadsheet, recalculate it, and save it")

        rows = _cells(values[sheet.title], openpyxl.utils.escape.unescape)
        filled = {place for row in rows for place, cell in enumerate(row) if cell}
        start = min(filled, default=0)
        end = max(filled, default=0) + 1
        stream = io.StringIO()
        csv.writer(stream, lineterminator="\n").writerows(row[start:end] for row in rows)
        return stream.getvalue().encode()

    def _choose_sheet(self, book: Any) -> str:
        if self.sheet in book.sheetnames:
            return str(self.sheet)
        visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        names = [sheet.title for sheet in visible if any(map(any, sheet.values))]
        if len(names) > 1:
            raise InputError(f"{self.path} has several sheets with data. Set --sheet to one of: {', '.join(names)}")
        return [*names, *book.sheetnames][0]


def _cells(sheet: Any, unescape: Any) -> list[list[str]]:
    """Merged cells all have the value that they show, except for a title that has its row to itself."""
    rows = [[spell(unescape(value) if isinstance(value, str) else value) for value in row] for row in sheet.values]
    for area in sorted(sheet.merged_cells.ranges, key=lambda area: area.min_row):
        first_row = rows[area.min_row - 1]
        shown = first_row[area.min_col - 1]
        is_title = area.max_col > area.min_col and sum(map(bool, first_row)) == 1
        if not is_title:
            for row, column in area.cells:
                rows[row - 1][column - 1] = shown
    return rows
