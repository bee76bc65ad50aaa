"""Which column says when a row is from. That is what --split last goes by, in every trainer."""

from collections.abc import Collection, Mapping, Sequence
from itertools import islice

import numpy as np

from common import log
from common.tables.cells import is_day_first
from common.tables.columns import name_key
from common.tables.table import Table
from common.tables.values import holds_dates, looks_like_time, numeric_share, to_seconds

TIME_NAMES = [  # the likeliest first
    "timestamp",
    "time",
    "datetime",
    "date",
    "ds",
    "ts",
    "hour",
    "clicktime",
    "eventtime",
    "createdat",
    "ratedat",
    "unixreviewtime",
    "day",
    "week",
    "month",
    "quarter",
    "year",
]
# Any numbers under these names are times. Small hours, days and months come round again, so they give no order.
COUNTING_NAMES = ["t", "time", "timestamp", "date", "ds", "year", "period", "step"]
CHECKED_DATES = 1000


def are_dates_in_order(cells: Collection[str]) -> bool:
    """Rising or falling, as the times of a log are, and dates of birth are not."""
    dates = list(islice(cells, CHECKED_DATES))
    if not holds_dates(dates):
        return False
    for day_first in (True, False):
        steps = np.diff(np.array([to_seconds(date, day_first) for date in dates], float))
        if (steps >= 0).all() or (steps <= 0).all():
            return True
    return False


def find_time(names: Sequence[str], cells: Mapping[int, Sequence[str]]) -> int | None:
    """Of the columns in `cells`: one with a time's name and values, else the first of dates, else one that counts."""
    named = [column for name in TIME_NAMES for column in cells if name_key(names[column]) == name]
    found = [column for column in named if looks_like_time(cells[column])]
    found += [column for column, own in cells.items() if holds_dates(own)]
    for column in cells:
        if name_key(names[column]) in COUNTING_NAMES and numeric_share(cells[column]) == 1:
            found.append(column)
    return found[0] if found else None


def order_by_time(table: Table) -> np.ndarray:
    """The numbers of the table's rows, from the earliest on. Without a time column, that is their own order."""
    column = find_time(table.names, dict(enumerate(table.cells)))
    if column is None:
        return np.arange(sum(map(len, table.chunks(table.names))))
    log.info(f"--split last goes by column {table.names[column] or column + 1}")
    chunks = list(table.chunks(table.names, [column]))
    day_first = is_day_first(chunks, column) if table.options.day_first is None else table.options.day_first
    times = [chunk.times(column, day_first, remedy="or set --split random") for chunk in chunks]
    return np.concatenate(times).argsort(kind="stable")
