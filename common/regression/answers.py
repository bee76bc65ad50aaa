"""What --fit gives: held-out scores with the relevance of each column, or predictions, and a picture of the fit."""

import importlib.util
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from common import files, log
from common.errors import InputError, WriteError
from common.hardware import Hardware, select_hardware
from common.regression.fitted import METHOD, Z_95, Regression, merge_copies, rms
from common.regression.forecast import Forecaster
from common.regression.process import LOG_2_PI
from common.regression.reading import SECONDS_PER_DAY, Columns, Rows, is_id, read_table, report_counts
from common.tables import predictions, serving
from common.tables.columns import ID_NAME, name_key
from common.tables.options import ReadOptions, pick
from common.tables.table import Table
from common.tables.typed import Frame, Source

NETWORK = Path(__file__).with_name("network.pt")  # the best.pt of `--preset tuned`; see `make network`
HELD_OUT_ROWS = 500  # folds are held out in turn until this many rows have been scored
REFINED_CELLS = 15_000  # over all folds, since refining takes seconds for each
LEAST_FOLDS = 3
CURVE_POINTS = 1000
ROWS_SHOWN = 300
BEYOND = 0.1  # how far the curve goes past the last row, as a share of the table's span


@dataclass
class Fitter:
    """What train_gp's `load` returns."""

    network: nn.Module
    args: Namespace

    def fit(self, rows: Any, target: Any = None, *, ignore: Any = (), **flags: Any) -> serving.Model:
        """A model whose `predict` gives a "prediction" and a "std".

        `target` is a column's name, or its values, and otherwise the last column. `ignore` lists columns to leave out.
        `flags` are refine, seasons and blend, and those for reading a file.
        """
        source = serving.as_source(rows)
        if hasattr(target, "__len__") and not isinstance(target, str):
            if not isinstance(source, Frame):
                raise InputError("with a file, the target is the name of one of its columns")
            source = source.with_column("the target", target)
            target = len(source.names)
        method = [flags.pop(name, getattr(self.args, name)) for name in METHOD]
        ignored = ignore if isinstance(ignore, str) else ",".join(ignore)
        with serving.quietly():
            columns, x, y = read_table(source, ReadOptions(**flags), target and str(target), ignored)
            model = predictor(Forecaster(self.network, x, y, *method), columns)
        model.encoding = flags.get("encoding")
        return model


def fit_table(args: Namespace, load_predictor: Callable[[Namespace, Hardware], Fitter]) -> None:
    """--fit: predict the rows of --predict, or else report on held-out rows. Then draw the fit."""
    if args.predict:
        # They go beside the file to predict, since one network serves many tables and its folder is not theirs.
        path = serving.output_path(args, _beside(args.predict, "predictions.csv"))
    network = load_predictor(args, select_hardware(args)).network
    method = {name: getattr(args, name) for name in METHOD}
    log.info(log.fields(method))
    reading = pick(ReadOptions, args)
    data = read_table(args.fit, reading, args.target, args.ignore)
    if args.predict:
        gp: Regression = Forecaster(network, data.x, data.y, **method)
        noise_std = gp.amplitude * gp.parts["network"].noise ** 0.5
        log.info(f"noise_std={noise_std:.5g}")
        _describe(gp, data.columns)
        predictions.write(path, predictor(gp, data.columns).blocks(args.predict, reading))
        picture = _beside(path, "fit.png")
    else:
        gp = _report_held_out(network, data, _held_out_folds(data, args), method)
        picture = Path(_beside(args.fit, "fit.png").name)
    if args.plot:
        _plot_fit(picture, gp, data)


def _beside(source: str | Path, ending: str) -> Path:
    """From table.csv or table.csv.gz to table.ENDING."""
    path = Path(source).absolute()
    stem = Path(path.name.removesuffix(".gz")).stem
    return path.parent / f"{stem}.{ending}"


def predictor(gp: Regression, columns: Columns) -> serving.Model:
    """A prediction and its deviation for each row, after its id columns or else its number. Targets are scored."""
    inputs = sorted(columns.groups())
    used_keys = {name_key(columns.names[column]) for column in [*inputs, columns.target]}

    def predict(source: Source, reading: ReadOptions) -> Iterator[predictions.Block]:
        table = Table(source, replace(reading, keep_empty=True), columns.names)
        id_names = [name for name in table.names if is_id(name) or ID_NAME.search(name)]
        id_names = [name for name in id_names if name_key(name) not in used_keys]
        names = columns.names + [name for name in id_names if name not in columns.names]  # it may have ids of its own
        id_columns = list(map(names.index, id_names))
        tally = Counter[str]()
        scored = []
        done = 0
        for chunk in table.chunks(names, inputs, [*id_columns, columns.target], decimals=dict(columns.decimals)):
            x, y = columns.encode(chunk, tally)
            mean, deviation = gp.predict(x)["blend"]
            ids: predictions.Block = {names[column]: chunk.texts(column) for column in id_columns}
            numbers = range(done + 1, done + len(y) + 1)
            yield (ids or {"row": numbers}) | {"prediction": mean, "std": deviation}
            done += len(y)
            scored.append(np.array([y - mean, deviation, y - gp.y_mean])[:, ~np.isnan(y)])
        report_counts(tally, source)
        _report_scores(*np.hstack(scored))

    return serving.Model(predict)


def _held_out_folds(data: Rows, args: Namespace) -> list[np.ndarray]:
    """For each fold, which rows it holds out. Copies of a row stay together. --split last gives only one fold."""
    _, places = merge_copies(data.x, data.y)
    _, first_rows = np.unique(places, return_index=True)
    distinct = len(first_rows)
    if not args.valid_fraction or distinct < 2:
        raise InputError("nothing can be held out; give --predict TABLE, or more rows and a --valid_fraction above 0")
    size = int(np.clip(round(args.valid_fraction * distinct), 1, distinct - 1))
    if args.split == "last":
        return [np.isin(places, first_rows.argsort()[-size:])]
    order = np.random.default_rng(args.split_seed).permutation(distinct)
    starts = range(0, min(HELD_OUT_ROWS, distinct), size)
    if args.refine or args.blend:
        starts = starts[: max(LEAST_FOLDS, REFINED_CELLS // data.x.size)]
    return [np.isin(places, order[start : start + size]) for start in starts]


def _report_held_out(network: nn.Module, data: Rows, folds: list[np.ndarray], method: dict[str, Any]) -> Regression:
    """Log the scores on held-out rows, and how much each column matters in the last fold, whose GP is returned."""
    columns, x, y = data
    scored = defaultdict(list)
    for held in log.counted(folds, "fitting", "folds"):
        gp: Any = None  # or two would be in memory
        gp = Forecaster(network, x[~held], y[~held], **method)
        for name, (mean, deviation) in gp.predict(x[held]).items():
            scored[name].append([y[held] - mean, deviation, y[held] - gp.y_mean])
    _describe(gp, columns)
    log.info(f"held out, in {len(folds)} folds:")
    _report_scores(*np.hstack(scored["blend"]))
    if len(scored["partner"]) == len(folds):
        for name in gp.parts:
            errors = np.hstack(scored[name])[0]
            log.info(f"the {name} alone: rmse={rms(errors):.5g}")
    groups = columns.groups()
    moves = gp.relevance(groups.values())
    log.info("relevance (how far predictions move when the column is shuffled):")
    for move, column in sorted(zip(moves, groups, strict=True), reverse=True):
        log.info(f"  {columns.name(column)}: {move:.3g}")
    return gp


def _describe(gp: Regression, columns: Columns) -> None:
    """Log the seasons and the partner's share."""
    for place, period in gp.periods():
        column = list(columns.means)[place]  # the numeric columns are the first inputs
        unit = " days" if column in columns.day_first else ""
        log.info(f"season: {columns.name(column)} repeats every {period:.4g}{unit}")
    if partner := gp.parts.get("partner"):
        log.info(f"the partner, a GP with one length scale for each column, is {partner.share:.0%} of the blend")


def _report_scores(errors: np.ndarray, deviations: np.ndarray, baseline_errors: np.ndarray) -> None:
    """Each is (rows,). The baseline predicts the mean of the targets that were fitted."""
    if not len(errors):
        return
    scores = {"rows": len(errors), "rmse": rms(errors)}
    if deviations.all():
        scores["log_likelihood"] = log_likelihood(errors, deviations**2)
    scores["coverage"] = np.mean(abs(errors) <= Z_95 * deviations)
    log.scores(scores, "mean", {"rmse": rms(baseline_errors)})


def log_likelihood(errors: np.ndarray, variances: np.ndarray) -> float:
    """The mean log density of the errors, under normal distributions."""
    return -np.mean(errors**2 / variances + np.log(variances) + LOG_2_PI) / 2


def _plot_fit(path: Path, gp: Regression, data: Rows) -> None:
    """A picture of the fit with its 95% interval. This does nothing without matplotlib."""
    if not importlib.util.find_spec("matplotlib"):
        return
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.add_subplot()
    target = data.columns.name(data.columns.target)
    if data.x.shape[1] == 1 and data.columns.means:
        _draw_curve(axes, gp, data, target)
    else:
        _draw_left_out(axes, gp, target)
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


def _draw_curve(axes: Any, gp: Regression, data: Rows, target: str) -> None:
    columns, x, y = data
    (column,) = columns.means
    given = x[:, 0]
    grid = np.linspace(given.min(), given.max() + BEYOND * np.ptp(given), CURVE_POINTS)
    mean, deviation = gp.predict(grid[:, None])["blend"]
    if column in columns.day_first:
        given, grid = ((days * SECONDS_PER_DAY).astype("datetime64[s]") for days in (given, grid))
    axes.fill_between(grid, mean - Z_95 * deviation, mean + Z_95 * deviation, alpha=0.3, label="95% interval")
    axes.plot(grid, mean, linewidth=1, label="prediction")
    axes.plot(given, y, "k.", markersize=2, label="rows")
    axes.set(xlabel=columns.name(column), ylabel=target)


def _draw_left_out(axes: Any, gp: Regression, target: str) -> None:
    actual = gp.y_mean + gp.y_deviation * gp.targets[:ROWS_SHOWN]
    mean = actual - gp.y_deviation * gp.errors[:ROWS_SHOWN]
    deviation = gp.amplitude * gp.deviations[:ROWS_SHOWN]
    label = "each row from the others, with its 95% interval"
    axes.errorbar(actual, mean, Z_95 * deviation, fmt=".", ecolor="lightsteelblue", label=label)
    ends = [actual.min(), actual.max()]
    axes.plot(ends, ends, "k--", linewidth=1, label="exact")
    axes.set(xlabel=target, ylabel=f"predicted {target}")
