"""Delimited files, read in chunks: by array operations where a block is clean, by the csv module where it is not."""

import csv
from argparse import Namespace
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from common import dialect, log, text
from common.cells import Chunk, may_be_thousands
from common.dialect import Dialect, name_key
from common.errors import InputError

__all__ = ["SUFFIXES", "Table", "find_column"]

SUFFIXES = (".csv", ".tsv", ".txt", ".dat", ".data")
BLOCK_BYTES = 1 << 22


class Table:
    """A file, a folder of parts, or a list of those. `known` are column names that mark a header.

    `names` ("" for a column without one) and `sample` are those of the first part. Rows must be equally wide, except
    that with `ragged_after` N, any row of at least N cells is cut or filled to fit.
    """

    def __init__(
        self,
        path: str | Path | list[str],
        args: Namespace,
        known: Collection[str] = (),
        suffixes: Collection[str] = SUFFIXES,
        ragged_after: int | None = None,
    ) -> None:
        paths = [*map(Path, path)] if isinstance(path, list) else [Path(path)]
        self.path, self.decimal, self.ragged_after = paths[0], args.decimal, ragged_after
        self._quotes_asked_for = bool(args.quotes)
        keys = {name_key(name) for name in known if name}
        self._parts: list[tuple[text.TextFile, Dialect]] = []
        for part in (part for path in paths for part in text.parts(path, suffixes)):
            file = text.TextFile(part, args.encoding)
            if (form := dialect.sniff(file, args, keys)).sample:
                self._parts.append((file, form))
                keys |= {name_key(name) for name in form.names or () if name}
        if not self._parts:
            raise InputError(f"{path} has no data rows")
        first = self._parts[0][1]
        self.sample, self.delimiter = first.sample, first.delimiter
        self.names = first.names or [""] * len(first.sample[0])

    def chunks(
        self,
        schema: Sequence[str],
        required: Sequence[int],
        optional: Sequence[int] = (),
        synonyms: Mapping[int, Collection[str]] | None = None,
    ) -> Iterator[Chunk]:
        """Read the columns that the training data, whose names were `schema`, had at these indices.

        An optional column that a file lacks is absent from its chunks' `places`.
        """
        sizes = [file.path.stat().st_size / 1e6 for file, _ in self._parts]
        progress = log.Progress(f"reading {self.path.name}", round(sum(sizes)), "MB")
        self._skipped = rows = 0
        doubtful: list[Path] = []
        for number, (file, form) in enumerate(self._parts):
            places = {column: column for column in (*required, *optional) if column < len(form.sample[0])}
            if form.names or any(schema) or not self.ragged_after or not places.keys() >= set(required):
                places = _match(file.path, form, schema, required, optional, synonyms or {})
            decimals = dict.fromkeys(places, self.decimal) if self.decimal else {}
            for chunk in self._split(file, form, places, decimals):
                progress.update(sum(sizes[:number]) + file.position / 1e6)
                rows += len(chunk)
                yield chunk
            if _points_are_doubtful(form, [at for column, at in places.items() if column not in decimals]):
                doubtful.append(file.path)
        if doubtful:
            log.warn(f"{doubtful[0]}: the point in numbers like 1.234 is read as decimal. If not, set --decimal ,")
        file, form = self._parts[0]
        notes = [f"{rows:,} rows", f"{len(sizes)} files" * (len(sizes) > 1), file.encoding, form.describe()]
        notes += ["decimal commas" * ("," in decimals.values())]
        notes += [f"skipped {self._skipped} comments or repeated headers" * (self._skipped > 0)]
        log.info(f"{self.path}: {', '.join(filter(None, notes))}")

    def _split(
        self, file: text.TextFile, form: Dialect, places: dict[int, int], decimals: dict[int, str]
    ) -> Iterator[Chunk]:
        line, unfinished = 1, b""
        for block in file.blocks(BLOCK_BYTES):
            if (skip := form.lines_before_data + 1 - line) > 0:
                *skipped, block = block.split(b"\n", skip)
                line += len(skipped)
            block = unfinished + block
            if not block:
                continue
            data = form.tidy(block)
            if (ends := _clean_ends(data, form)) is not None:
                yield Chunk(file.path, data, ends, line + np.arange(len(ends)), places, decimals)
                line, unfinished = line + len(ends), b""
            else:
                cells, numbers, used = self._parse(file.path, form, block, line)
                if cells:
                    yield Chunk.of_cells(file.path, cells, numbers, places, decimals)
                line, unfinished = line + used, block.split(b"\n", used)[-1]
        if unfinished:
            raise InputError(f"{file.path}, line {line}: a quote is never closed. Mend it, or set --quotes false")

    def _parse(self, path: Path, form: Dialect, block: bytes, line: int) -> tuple[list[str], list[int], int]:
        """All cells, each row's line number, and the lines used: a quoted cell may go on in the next block."""
        reader, width = form.reader(block), len(form.sample[0])
        cells: list[str] = []
        numbers, used = [], 0
        try:
            for row in reader:
                number, used = line + used, reader.line_num
                if line + used > number + 1 and not self._quotes_asked_for and form.swallows_rows(row):
                    raise InputError(f"{path}, line {number}: a quote encloses whole rows. Set --quotes false, or true")
                if not "".join(row).strip():
                    continue
                if form.header and row[0].strip() == form.header[0] and [c.strip() for c in row] == form.header:
                    self._skipped += 1
                    continue
                if len(row) != width:
                    if row[0].startswith("#"):
                        self._skipped += 1
                        continue
                    if len(row) < min(width, self.ragged_after or width) or (
                        any(map(str.strip, row[width:])) and not self.ragged_after
                    ):
                        raise InputError(
                            f"{path}, line {number}: {len(row)} cells where other rows have {width}. Mend the line, "
                            f"or set --delimiter or --skip_rows if the file is not {form.describe()}"
                        )
                    row = (row + [""] * width)[:width]
                cells += row
                numbers.append(number)
        except csv.Error as error:
            if "unexpected end" not in str(error):
                problem = "a quote is out of place or never closed. Mend it, or set --quotes false"
                raise InputError(f"{path}, line {line + used}: {problem}") from error
        return cells, numbers, used


def find_column(names: Sequence[str], column: str, flag: str, source: object) -> int:
    """The index of a column that a flag gives by name, or by number from 1."""
    matches = [index for index, name in enumerate(names) if name == column]
    matches = matches or [index for index, name in enumerate(names) if name_key(name) == name_key(column)]
    if len(matches) == 1:
        return matches[0]
    if not matches and column in map(str, range(1, len(names) + 1)):
        return int(column) - 1
    listed = ", ".join(name or str(number) for number, name in enumerate(names, 1))
    raise InputError(f"{flag} {column} is not exactly one column of {source}. Give a number or one of: {listed}")


def _clean_ends(data: bytes, form: Dialect) -> np.ndarray | None:
    """Where the cells end, (rows, width), if the block has only plain rows of the usual width."""
    width, separator = len(form.sample[0]), form.separator.encode()
    if (form.quotes and b'"' in data) or (form.header and separator.join(map(str.encode, form.header)) + b"\n" in data):
        return None
    codes = np.frombuffer(data, np.uint8)
    line_ends = codes == ord("\n")
    ends = np.flatnonzero(line_ends | (codes == separator[0]))
    if len(ends) != width * np.count_nonzero(line_ends) or not line_ends[ends[width - 1 :: width]].all():
        return None
    has_blank_row = (np.diff(ends[width - 1 :: width], prepend=-1) == width).any()
    return None if has_blank_row else ends.reshape(-1, width)


def _points_are_doubtful(form: Dialect, places: list[int]) -> bool:
    """Spreadsheets save with semicolons where the decimal mark is a comma, so a point there may mark thousands."""
    return form.delimiter == ";" and any(may_be_thousands([cells[at] for cells in form.sample]) for at in places)


def _match(
    path: Path,
    form: Dialect,
    schema: Sequence[str],
    required: Sequence[int],
    optional: Sequence[int],
    synonyms: Mapping[int, Collection[str]],
) -> dict[int, int]:
    """Find the schema's columns in a file: by name, else by width."""
    keys, wanted = [name_key(name) for name in form.names or ()], [*required, *optional]
    if (form.names or [""] * len(form.sample[0])) == list(schema):
        return {column: column for column in wanted}
    by_name = {}
    for column in wanted:
        for key in filter(None, map(name_key, [schema[column], *synonyms.get(column, ())])):
            places = [place for place, other in enumerate(keys) if other == key]
            repeat = sum(name_key(name) == key for name in schema[:column])  # the n-th of a name takes the n-th
            if repeat < len(places):
                by_name[column] = places[repeat]
                break
    named = all(column in by_name for column in required)
    if named and (len(by_name) == len(wanted) or any(schema)):
        return by_name

    present = [place for place in range(len(form.sample[0])) if not keys or keys[place]]
    widths = [present, present[:-1]] if not any(row[-1] for row in form.sample) else [present]
    everything = list(range(len(schema)))
    layouts = [[c for c in everything if c not in optional[kept:]] for kept in range(len(optional), -1, -1)]
    layouts += [sorted([*required, *optional[:kept]]) for kept in range(len(optional), -1, -1)]
    for places in widths:
        for layout in layouts:
            by_width = dict(zip(layout, places, strict=False))
            if len(layout) == len(places) and all(by_width.get(c) == place for c, place in by_name.items()):
                if renamed := [c for c in by_width if c in required and c not in by_name and keys and schema[c]]:
                    pairs = ", ".join(f"{form.names[by_width[c]]} as {schema[c]}" for c in renamed[:8] if form.names)
                    log.warn(f"{path} has other column names than the training data, and is read by position: {pairs}")
                if not keys and (absent := [schema[c] or str(c + 1) for c in everything if c not in by_width]):
                    log.info(f"{path} has no header, and by its width is taken to lack column {', '.join(absent[:8])}")
                return {column: place for column, place in by_width.items() if column in wanted}
    if named:
        return by_name
    missing = ", ".join([schema[c] for c in required if schema[c] and c not in by_name][:8]) or "columns"
    raise InputError(
        f"{path}: cannot find the training data's {missing} among its {len(form.sample[0])} columns. "
        f"Give it the same header, or the same {len(schema)} columns"
    )
