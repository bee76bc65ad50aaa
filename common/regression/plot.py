"""A picture of a fit with its 95% interval."""

import importlib.util
from pathlib import Path
from typing import Any

import numpy as np

from common import files, log
from common.errors import WriteError
from common.regression.fitted import Z_95, Regression
from common.regression.reading import SECONDS_PER_DAY, Data

CURVE_POINTS = 1000
ROWS_SHOWN = 300
BEYOND = 0.1  # how far the curve goes past the last row, as a share of the table's span


def plot_fit(path: Path, gp: Regression, data: Data) -> None:
    """Does nothing without matplotlib."""
    if not importlib.util.find_spec("matplotlib"):
        return
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.add_subplot()
    if data.x.shape[1] == 1 and data.columns.means:
        _draw_curve(axes, gp, data)
    else:
        _draw_left_out(axes, gp, data.columns.name(data.columns.target))
    axes.legend()
    for label in (axes.xaxis.label, axes.yaxis.label):
        label.set_parse_math(False)  # a column's name may hold dollar signs
    try:
        with files.atomic(path) as file:
            figure.savefig(file, format="png", dpi=120)
    except WriteError as error:
        log.warn(f"there is no plot: {error}")
    else:
        log.info(f"wrote {path}")


def _draw_curve(axes: Any, gp: Regression, data: Data) -> None:
    columns = data.columns
    (column,) = columns.means
    given = data.x[:, 0]
    grid = np.linspace(given.min(), given.max() + BEYOND * np.ptp(given), CURVE_POINTS)
    mean, deviation = gp.predict(grid[:, None])
    if column in columns.day_first:
        given, grid = ((days * SECONDS_PER_DAY).astype("datetime64[s]") for days in (given, grid))
    axes.fill_between(grid, mean - Z_95 * deviation, mean + Z_95 * deviation, alpha=0.3, label="95% interval")
    axes.plot(grid, mean, linewidth=1, label="prediction")
    axes.plot(given, data.y, "k.", markersize=2, label="rows")
    axes.set(xlabel=columns.name(column), ylabel=columns.name(columns.target))


def _draw_left_out(axes: Any, gp: Regression, target: str) -> None:
    actual, mean, deviation = (values[:ROWS_SHOWN] for values in gp.left_out())
    label = "each row from the others, with its 95% interval"
    axes.errorbar(actual, mean, Z_95 * deviation, fmt=".", ecolor="lightsteelblue", label=label)
    ends = [actual.min(), actual.max()]
    axes.plot(ends, ends, "k--", linewidth=1, label="exact")
    axes.set(xlabel=target, ylabel=f"predicted {target}")
