"""Several series in one table: which columns tell them apart, and a GP for each, with its own scale and noise."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from common import log
from common.hardware import CPU
from common.regression.forecast import Forecaster

MIN_ROWS = 3
USUAL_LENGTH = 10  # shorter series do better in one fit
MAX_KEYS = 3
MAX_CANDIDATES = 12
BYTES_PER_PAIR = 16  # of a series' rows, once it is fitted

Fits = dict[str, Forecaster]  # by the series' name, which is "" in a table without series


def find_keys(times: Sequence[object], candidates: Mapping[int, Sequence[int]]) -> list[int]:
    """The fewest of the candidate columns within whose values a time does not repeat, if it does in the table."""

    def has_each_time_once(names: Sequence[object]) -> bool:
        return len(set(zip(names, times, strict=True))) >= 0.95 * len(times)

    if has_each_time_once([""] * len(times)):
        return []
    coarsest_first = sorted(candidates, key=lambda column: len(set(candidates[column])))[:MAX_CANDIDATES]
    for count in range(1, MAX_KEYS + 1):
        for keys in combinations(coarsest_first, count):
            names = list(zip(*map(candidates.get, keys), strict=True))
            if has_each_time_once(names) and np.median(list(Counter(names).values())) >= USUAL_LENGTH:
                return sorted(keys)
    return []


def rows_by_series(series: np.ndarray) -> dict[str, list[int]]:
    rows = defaultdict(list)
    for row, name in enumerate(series.tolist()):
        rows[name].append(row)
    return rows


def fit_each(network: Any, x: np.ndarray, y: np.ndarray, series: np.ndarray, method: Mapping[str, Any]) -> Fits:
    """One of several series that has too few rows gets no fit."""
    groups = [(name, rows) for name, rows in rows_by_series(series).items() if len(rows) >= MIN_ROWS or not name]
    pairs = sum(len(rows) ** 2 for _, rows in groups)
    CPU.require_memory(BYTES_PER_PAIR * pairs, f"a GP of {len(y):,} rows", "Give a sample")
    return {name: Forecaster(network, x[rows], y[rows], **method) for name, rows in log.counted(groups, "fitting")}


def predict_each(fits: Fits, x: np.ndarray, series: np.ndarray) -> dict[str, np.ndarray]:
    """As Regression.predict, and the "baseline", which is the series' mean. They are NaN where there is no such fit."""
    found: dict[str, np.ndarray] = defaultdict(lambda: np.full((2, len(x)), np.nan))
    for name, rows in log.counted(list(rows_by_series(series).items()), "predicting"):
        if name in fits:
            for part, answers in fits[name].predict(x[rows]).items():
                found[part][:, rows] = answers
            found["baseline"][:, rows] = fits[name].y_mean
    return found
