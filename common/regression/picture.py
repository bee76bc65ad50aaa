"""A picture of a fit with its 95% interval: over time or the only input, or else each row against its prediction."""

import importlib.util
from pathlib import Path
from typing import Any

import numpy as np

from common import files, log
from common.errors import WriteError
from common.regression.fitted import Z_95, Regression
from common.regression.reading import SECONDS_PER_DAY, Rows
from common.regression.series import Fits

CURVE_POINTS = 1000
ROWS_SHOWN = 300
SERIES_SHOWN = 6
BEYOND = 0.1  # how far the curve goes past the last row, as a share of the table's span


def draw(path: Path, fits: Fits, data: Rows, new: Rows | None) -> None:
    """`new` are the rows that were predicted. This does nothing without matplotlib."""
    if not (fits and importlib.util.find_spec("matplotlib")):
        return
    from matplotlib.figure import Figure

    shown = list(fits)[:SERIES_SHOWN]
    figure = Figure(figsize=(8, 2.5 + 2 * len(shown)), layout="constrained")
    for name, axes in zip(shown, figure.subplots(len(shown), squeeze=False).flat, strict=True):
        own = data.take(data.series == name)
        if data.columns.place_of_time() is not None or data.x.shape[1] == len(data.columns.means) == 1:
            _draw_curve(axes, fits[name], own, new.x[new.series == name] if new else own.x[:0])
        else:
            _draw_left_out(axes, fits[name], data.columns.name(data.columns.target))
        axes.set_title(name)
        for label in (axes.xaxis.label, axes.yaxis.label, axes.title):
            label.set_parse_math(False)  # a name may hold dollar signs
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    try:
        with files.atomic(path) as file:
            figure.savefig(file, format="png", dpi=120)
    except WriteError as error:
        log.warn(f"there is no plot: {error}")
    else:
        log.info(f"wrote {path}")


def _draw_curve(axes: Any, gp: Regression, data: Rows, new_x: np.ndarray) -> None:
    columns = data.columns
    place = columns.place_of_time() or 0
    column = list(columns.means)[place]
    x = np.vstack([data.x, new_x])
    if x.shape[1] == 1:  # otherwise the other inputs are known only at the rows
        x = np.linspace(x.min(), max(x.max(), data.x.max() + BEYOND * np.ptp(data.x)), CURVE_POINTS)[:, None]
    x = x[x[:, place].argsort()]
    mean, deviation = gp.predict(x)["blend"]

    given = data.x[:, place]
    along = x[:, place]
    if column in columns.day_first:
        given, along = ((days * SECONDS_PER_DAY).astype("datetime64[s]") for days in (given, along))
    axes.fill_between(along, mean - Z_95 * deviation, mean + Z_95 * deviation, alpha=0.3, label="95% interval")
    axes.plot(along, mean, linewidth=1, label="prediction")
    axes.plot(given, data.y, "k.", markersize=2, label="rows")
    axes.set(xlabel=columns.name(column), ylabel=columns.name(columns.target))


def _draw_left_out(axes: Any, gp: Regression, target: str) -> None:
    actual = gp.y_mean + gp.y_deviation * gp.targets[:ROWS_SHOWN]
    mean = actual - gp.y_deviation * gp.errors[:ROWS_SHOWN]
    deviation = gp.amplitude * gp.deviations[:ROWS_SHOWN]
    label = "each row from the others, with its 95% interval"
    axes.errorbar(actual, mean, Z_95 * deviation, fmt=".", ecolor="lightsteelblue", label=label)
    ends = [actual.min(), actual.max()]
    axes.plot(ends, ends, "k--", linewidth=1, label="exact")
    axes.set(xlabel=target, ylabel=f"predicted {target}")
