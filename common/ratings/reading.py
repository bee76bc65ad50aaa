"""Tables of user, item, rating and time, as arrays of numbers.

Of the layouts without a row for each rating, Netflix's blocks are read, and matrices and adjacency lists are refused.
Counts of plays or purchases say how sure an interaction is, and not how much it was liked.
"""

import re
from argparse import Namespace
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common import log
from common.errors import InputError
from common.tables.cells import Chunk, Vocabulary, is_day_first
from common.tables.checks import missing_marker, warn_of_unused
from common.tables.columns import Roles, name_key, recurs
from common.tables.options import ReadOptions
from common.tables.table import Table
from common.tables.text import TextFile
from common.tables.times import TIME_NAMES
from common.tables.typed import Source
from common.tables.values import is_missing, is_number, looks_like_time, numeric_share, to_number

USUAL_NAMES = {  # the likeliest first
    "user": "userid user uid customerid customer visitorid reviewerid memberid sessionid userkey username",
    "item": "itemid item iid movieid movie productid product bookid isbn asin artistid songid trackid jokeid animeid "
    "businessid gameid articleid filmid film sku stockcode productcode itemcode",
    "rating": "rating ratings score stars overall bookrating rate grade label liked",
    "time": " ".join(TIME_NAMES),
}
ROLES = list(USUAL_NAMES)
ROW_NUMBER_NAMES = ["id", "index", "rownames"]
TIME_NAME = re.compile(r"(?i:(^|[\W_])(time|date|timestamp|ts)($|[\W_]))|[a-z](Time|Date)$")
MAX_RATING = 1e15  # its square must fit float32

# A dict, since it is stored in checkpoints. "names" holds the training file's columns, each role has an index into
# them or None, "implicit" says whether the rows are interactions without ratings, and "decimals" holds the marks.
# Interactions that came with counts have a "count_scale".
Schema = dict[str, Any]

FILM_LINE = re.compile(rb"^(\d+):\n", re.MULTILINE)
NETFLIX_HEADERS = [b"user,item\n", b"user,date,item\n", b"user,rating,date,item\n"]  # probe, qualifying and training
WANTED = "Save one row for each rating or interaction, as user,item,rating or user,item"
MIN_MATRIX_ITEMS = 5

LIKES = "true t yes y like liked up thumbsup upvote positive good"
DISLIKES = "false f no n dislike disliked down thumbsdown downvote negative bad"
VERDICTS = dict.fromkeys(LIKES.split(), 1.0) | dict.fromkeys(DISLIKES.split(), 0.0)
COUNT_WORDS = ("count", "counts", "plays", "quantity", "qty", "clicks", "views", "listens", "purchases")
LARGEST_SCALE = 10  # of stars


class Lines(NamedTuple):
    """A file's rows in order. An empty id is -1, and a missing rating NaN."""

    users: np.ndarray
    items: np.ndarray
    ratings: np.ndarray | None
    times: np.ndarray | None = None

    def have_ids(self) -> np.ndarray:
        return (self.users >= 0) & (self.items >= 0)

    def take(self, rows: np.ndarray) -> "Lines":
        return Lines._make(None if column is None else column[rows] for column in self)


class Reader:
    def __init__(self, args: Namespace, options: ReadOptions) -> None:
        self.options = options
        self.typed = {role: getattr(args, f"{role}_column") for role in ROLES}
        self.needs_every_time = args.split == "last"
        self.as_upstream = args.preset == "upstream"  # it reads only .txt files, and ignores all after the third column

    def open(self, path: Source, schema: Schema | None = None) -> Table:
        known = [*" ".join(USUAL_NAMES.values()).split(), *self.typed.values()]
        if schema:
            known += schema["names"]
        if self.as_upstream:
            return Table(path, self.options, known, [".txt"], ragged_after=3)
        return Table(path, self.options, known, open_file=_open_ratings)

    def choose_columns(self, table: Table) -> Schema:
        """Roles come from flags, then from the usual names, then from the order user, item, rating, time."""
        roles = Roles(table.names, table.path, table.cells)
        for role in ROLES:
            roles.by_flag(role, self.typed[role], may_be_none=role in ("rating", "time"))
        for role, usual in USUAL_NAMES.items():
            roles.by_name(role, usual.split(), looks_like_time if role == "time" else None)

        cells = table.cells
        has_header = any(table.names)

        def is_row_number(column: int) -> bool:
            return roles.keys[column] in ROW_NUMBER_NAMES and len(cells) > 3 and not recurs(cells[column])

        def candidates() -> list[int]:
            named = [column for column in roles.free(any) if table.names[column] or not has_header]
            return [column for column in named if not is_row_number(column)]

        by_order = [role for role in ("user", "item") if role not in roles]
        if "item" in by_order and "rating" not in roles and not self.as_upstream:
            _refuse_matrix(table.path, cells)
        roles.by_content("user", candidates()[:1])
        roles.by_content("item", candidates()[:1])
        times = [c for c in candidates() if looks_like_time(cells[c]) or TIME_NAME.search(table.names[c])]
        roles.by_content("time", times[:1], may_be_none=True)
        others = [c for c in candidates() if c not in times and not roles.keys[c].endswith("id")]
        ratings = [c for c in others if any(map(is_number, cells[c])) or _holds_verdicts(cells[c])]
        if has_header and ratings and ratings != others[:1]:  # only the next column is the rating by its place
            ratings = others
        roles.by_content("rating", ratings if has_header else ratings[:1], may_be_none=True)

        shown = {role: roles.shown(roles.columns[role]) or "none" for role in ROLES}
        log.info(f"columns: {log.fields(shown)}")
        if not (self.as_upstream or all(self.typed[role] for role in [*by_order, "rating"])):
            flags = " or ".join(f"--{role}_column" for role in [*by_order, "rating"])
            warn_of_unused(table.path, [roles.shown([column]) for column in candidates()], f"Check {flags}")
        return {"names": table.names, "decimals": {}} | dict.fromkeys(ROLES) | roles.firsts()

    def read(
        self,
        table: Table,
        schema: Schema,
        users: Vocabulary,
        items: Vocabulary,
        *,
        is_training: bool = False,
        with_times: bool = False,
        needs_items: bool = True,
        carried: dict[str, list[str]] | None = None,
    ) -> Lines:
        """Any file, by the training data's schema. The vocabularies gain its new ids, and `carried` its id columns."""
        columns = {role: schema[role] for role in ROLES if schema[role] is not None}
        required = [columns["user"], columns["item"]] if needs_items else [columns["user"]]
        optional = [column for column in columns.values() if column not in required]
        synonyms = {columns[role]: [self.typed[role] or "", *USUAL_NAMES[role].split()] for role in columns}
        day_first = self.options.day_first
        if with_times and day_first is None and "time" in columns:
            day_first = is_day_first(table.chunks(schema["names"], required, optional, synonyms), columns["time"])
        decimals = schema["decimals"] if is_training else dict(schema.get("decimals", {}))  # the demo has none
        # These grow in place, where a list of chunks would need the memory twice to be joined.
        user_numbers = array("i")
        item_numbers = array("i")
        ratings = array("f")
        times = array("d")
        for chunk in table.chunks(schema["names"], required, optional, synonyms, decimals):
            user_numbers.frombytes(users.encode(chunk, schema["user"]).tobytes())
            item_numbers.frombytes(items.encode(chunk, schema["item"]).tobytes())
            if _has_ratings(table, chunk, schema["rating"], is_training):
                values = _ratings(chunk, schema["rating"])
                limit = f"ratings are limited to {MAX_RATING:g}. Scale them down"
                chunk.refuse(abs(values) > MAX_RATING, schema["rating"], limit)
                ratings.frombytes(values.astype(np.float32).tobytes())
            if with_times and schema["time"] in chunk.places:
                times.frombytes(chunk.times(schema["time"], day_first, not self.needs_every_time).tobytes())
            if carried is not None:
                for name, own in chunk.carried().items():
                    carried.setdefault(name, []).extend(own)
        if not {len(ratings), len(times)} <= {0, len(user_numbers)}:
            raise InputError(f"{table.path}: some of its files lack the rating or time column that others have")
        if "rating" in columns and not ratings and len(table.names) > 2:
            log.warn(f"{table.path}: no column was taken for the rating. If it has one, name it with --rating_column")
        return Lines(
            users=np.asarray(user_numbers),
            items=np.asarray(item_numbers),
            ratings=np.asarray(ratings) if ratings else None,
            times=np.asarray(times) if times else None,
        )


def _holds_verdicts(cells: Sequence[str]) -> bool:
    return sum(name_key(cell) in VERDICTS for cell in cells) > len(cells) / 4


def _ratings(chunk: Chunk, column: int) -> np.ndarray:
    """Numbers, or 1 and 0 for words such as like and dislike."""
    spellings, index = chunk.distinct(column)
    verdicts = [np.nan if is_missing(text) else VERDICTS.get(name_key(text)) for text in spellings[: len(VERDICTS)]]
    if None not in verdicts and len(verdicts) == len(spellings):
        return np.array(verdicts).take(index)
    if _holds_verdicts(spellings):
        word = next(text for text in spellings if name_key(text) not in VERDICTS and not is_missing(text))
        raise chunk.cell_error(column, word, "is neither a like nor a dislike. Write all ratings as numbers")
    return chunk.numbers(column, "or set --rating_column")


def _has_ratings(table: Table, chunk: Chunk, column: int, is_training: bool) -> bool:
    if column not in chunk.places or chunk.places[column] >= len(table.names):
        return False
    if is_training or any(table.names):
        return True
    # Without names, the column where the training data had ratings may hold times.
    return not looks_like_time(table.cells[chunk.places[column]])


def usable(lines: Lines, source: object, implicit: bool) -> Lines:
    """The rows that have both ids and a rating. For implicit data none is needed, but one of 0 is no interaction."""
    if lines.ratings is None and not implicit:
        raise InputError(f"{source} has no rating column, but the training data has one")
    keep = lines.have_ids()
    if lines.ratings is not None:
        keep &= lines.ratings > 0 if implicit else ~np.isnan(lines.ratings)
    if not keep.any():
        raise InputError(f"{source}: no row has a user, an item and a rating. For none, set --rating_column none")
    if keep.all():
        return lines
    needed = "a rating above 0" if implicit else "a rating"
    log.warn(f"{source}: skipped {np.count_nonzero(~keep):,} rows without a user, an item or {needed}")
    return lines.take(keep)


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


def _open_ratings(path: Path, encoding: str | None) -> TextFile:
    file = TextFile(path, encoding)
    start = file.start()
    if FILM_LINE.match(start):
        return NetflixBlocks(path, encoding)
    lines = [re.split(rb"[\s,]+", line.strip()) for line in start.split(b"\n")[:200] if line.strip()]
    widths = Counter(map(len, lines))
    only_whole_numbers = all(cell.isdigit() for cells in lines for cell in cells)
    is_separated = b"\t\t" not in start and b",," not in start  # so that the widths are not due to empty cells
    if only_whole_numbers and is_separated and len(widths) > 3 and max(widths.values()) < 0.8 * len(lines):
        raise InputError(f"{path} looks like adjacency lists, with all of a user's items on one line. {WANTED}")
    return file


def _refuse_matrix(path: Path, columns: Sequence[Sequence[str]]) -> None:
    """In a matrix, all columns after the first have numbers on one scale, where a table has item ids in the second."""
    filled = [cells for cells in columns[1:] if not np.isnan(numeric_share(cells))]
    if len(filled) < MIN_MATRIX_ITEMS or any(numeric_share(cells) < 1 for cells in filled):
        return
    largest = np.array([np.nanmax([abs(to_number(cell, ",") or 0) for cell in cells]) for cells in filled])
    usual = np.median(largest)
    if (largest <= 3 * usual).all() and (largest >= usual / 3).mean() > 0.8:
        problem = "looks like a matrix, with a row for each user and a column for each item"
        raise InputError(f"{path} {problem}. {WANTED}. If it is saved so, set --item_column")


def look_like_counts(name: str, values: np.ndarray) -> bool:
    """Whole numbers with a long tail, or in a column with a name such as playcount. One named as ratings has none."""
    sample = values[:: len(values) // 100_000 + 1]
    if name_key(name) in USUAL_NAMES["rating"].split() or sample.min() < 0 or (sample % 1).any() or (sample == 1).all():
        return False
    median = np.median(sample)
    has_long_tail = sample.max() > max(LARGEST_SCALE, 10 * median) and sample.mean() > median
    has_long_tail &= missing_marker(sample) is None
    return bool(has_long_tail) or name_key(name).endswith(COUNT_WORDS)


def confidences(lines: Lines, schema: Schema) -> np.ndarray:
    """The values of interactions. Those of the training data average 1."""
    if lines.ratings is None or "count_scale" not in schema:
        return np.broadcast_to(np.float32(1), len(lines.users))
    return (np.log1p(lines.ratings.clip(0)) / schema["count_scale"]).astype(np.float32)
