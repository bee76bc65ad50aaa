"""Ratings that are not saved as one row each: Netflix's blocks, which are read, and two layouts that are refused."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from common.errors import InputError
from common.tables.numbers import numeric_share, to_number
from common.tables.text import TextFile

FILM_LINE = re.compile(rb"^(\d+):\n", re.MULTILINE)
NETFLIX_HEADERS = [b"user,item\n", b"user,date,item\n", b"user,rating,date,item\n"]  # probe, qualifying and training
WANTED = "Save one row for each rating or interaction, as user,item,rating or user,item"
MIN_MATRIX_ITEMS = 5


class NetflixBlocks(TextFile):
    """A line such as `17:` names the film of the rows below it. It becomes a last cell of each; no line moves."""

    def blocks(self, size: int) -> Iterator[bytes]:
        film = b""
        for block in super().blocks(size):
            rows, *pieces = FILM_LINE.split(block)
            rewritten = [_with_film(rows, film)]
            for next_film, rows in zip(pieces[::2], pieces[1::2], strict=True):
                commas = min(rows.partition(b"\n")[0].count(b","), 2)
                rewritten.append(b"\n" if film else NETFLIX_HEADERS[commas])
                film = next_film
                rewritten.append(_with_film(rows, film))
            yield b"".join(rewritten)


def _with_film(rows: bytes, film: bytes) -> bytes:
    return re.sub(rb"(?<=[^\n])\n", b",%s\n" % film, rows)


def open_ratings(path: Path, encoding: str | None) -> TextFile:
    file = TextFile(path, encoding)
    start = next(file.blocks(1 << 16), b"")
    if FILM_LINE.match(start):
        return NetflixBlocks(path, encoding)
    lines = [re.split(rb"[\s,]+", line.strip()) for line in start.split(b"\n")[:200] if line.strip()]
    widths = Counter(map(len, lines))
    only_whole_numbers = all(cell.isdigit() for cells in lines for cell in cells)
    is_separated = b"\t\t" not in start and b",," not in start  # so that the widths are not due to empty cells
    if only_whole_numbers and is_separated and len(widths) > 3 and max(widths.values()) < 0.8 * len(lines):
        raise InputError(f"{path} looks like adjacency lists, with all of a user's items on one line. {WANTED}")
    return file


def refuse_matrix(path: Path, columns: Sequence[Sequence[str]]) -> None:
    """In a matrix, all columns after the first have numbers on one scale, where a table has item ids in the second."""
    filled = [cells for cells in columns[1:] if not np.isnan(numeric_share(cells))]
    if len(filled) < MIN_MATRIX_ITEMS or any(numeric_share(cells) < 1 for cells in filled):
        return
    largest = np.array([np.nanmax([abs(to_number(cell, ",") or 0) for cell in cells]) for cells in filled])
    usual = np.median(largest)
    if (largest <= 3 * usual).all() and (largest >= usual / 3).mean() > 0.8:
        problem = "looks like a matrix, with a row for each user and a column for each item"
        raise InputError(f"{path} {problem}. {WANTED}. If it is saved so, set --item_column")
