"""What --fit gives: held-out scores with the relevance of each column, or predictions."""

from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from common import log
from common.errors import InputError
from common.hardware import Hardware, select_hardware
from common.regression import picture
from common.regression.fitted import METHOD, Z_95, merge_copies, rms
from common.regression.process import LOG_2_PI
from common.regression.reading import Columns, Rows, is_id, read_table, report_counts
from common.regression.series import MIN_ROWS, Fits, fit_each, predict_each, rows_by_series
from common.tables import predictions, serving
from common.tables.columns import ID_NAME, name_key
from common.tables.options import ReadOptions, pick
from common.tables.table import Table
from common.tables.typed import Frame, Source

NETWORK = Path(__file__).with_name("network.pt")  # the best.pt of `--preset tuned`; see `make network`
HELD_OUT_ROWS = 500  # folds are held out in turn until this many rows have been scored
REFINED_CELLS = 15_000  # over all folds, since refining takes seconds for each
LEAST_FOLDS = 3
SERIES_LISTED = 20


@dataclass
class Fitter:
    """What train_gp's `load` returns."""

    network: nn.Module
    args: Namespace

    def fit(self, rows: Any, target: Any = None, *, ignore: Any = (), series: Any = (), **flags: Any) -> serving.Model:
        """A model whose `predict` gives a "prediction" and a "std".

        `target` is a column's name, or its values, and is otherwise guessed. `ignore` and `series` list columns.
        `flags` are refine, seasons and blend, and those for reading a file.
        """
        source = serving.as_source(rows)
        if hasattr(target, "__len__") and not isinstance(target, str):
            if not isinstance(source, Frame):
                raise InputError("with a file, the target is the name of one of its columns")
            source = source.with_column("the target", target)
            target = len(source.names)
        method = {name: flags.pop(name, getattr(self.args, name)) for name in METHOD}
        listed = [names if isinstance(names, str) else ",".join(names) for names in (ignore, series)]
        with serving.quietly():
            data = read_table(source, ReadOptions(**flags), target and str(target), *listed)
            model = predictor(_fit(self.network, data, method), data.columns)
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
    data = read_table(args.fit, reading, args.target, args.ignore, args.series)
    predicted: list[Rows] = []
    if args.predict:
        fits = _fit(network, data, method)
        _describe(fits, data.columns)
        predictions.write(path, predictor(fits, data.columns, predicted.append).blocks(args.predict, reading))
        picture_path = _beside(path, "fit.png")
    else:
        fits = _report_held_out(network, data, _held_out_folds(data, args), method)
        picture_path = Path(_beside(args.fit, "fit.png").name)
    if args.plot:
        picture.draw(picture_path, fits, data, predicted[0] if predicted else None)


def _fit(network: nn.Module, data: Rows, method: dict[str, Any]) -> Fits:
    return fit_each(network, data.x, data.y, data.series, method)


def _beside(source: str | Path, ending: str) -> Path:
    """From table.csv or table.csv.gz to table.ENDING."""
    path = Path(source).absolute()
    stem = Path(path.name.removesuffix(".gz")).stem
    return path.parent / f"{stem}.{ending}"


def predictor(fits: Fits, columns: Columns, on_rows: Callable[[Rows], None] = lambda _: None) -> serving.Model:
    """A prediction and its deviation for each row, after its id columns or else its number. Targets are scored."""
    required = sorted([*columns.groups(), *columns.series])
    used_keys = {name_key(columns.names[column]) for column in [*required, columns.target]}
    of_series = [column for column in required if columns.series and column in (*columns.series, columns.time)]

    def predict(source: Source, reading: ReadOptions) -> Iterator[predictions.Block]:
        table = Table(source, replace(reading, keep_empty=True), columns.names)
        id_names = [name for name in table.names if is_id(name) or ID_NAME.search(name)]
        id_names = [name for name in id_names if name_key(name) not in used_keys]
        names = columns.names + [name for name in id_names if name not in columns.names]  # it may have ids of its own
        id_columns = list(map(names.index, id_names))
        tally = Counter[str]()
        scored = []
        done = 0
        for chunk in table.chunks(names, required, [*id_columns, columns.target], decimals=dict(columns.decimals)):
            rows = columns.encode([chunk], tally)
            found = predict_each(fits, rows.x, rows.series)
            mean, deviation = found["blend"]
            answers: predictions.Block = {"prediction": mean, "std": deviation}
            if columns.series:
                answers["note"] = np.where(np.isnan(mean), f"--fit has under {MIN_ROWS} rows of this series", "")
                tally["rows are of a series that has no fit, and stay empty"] += np.isnan(mean).sum()
            ids: predictions.Block = {names[c] or str(c + 1): chunk.texts(c) for c in [*id_columns, *of_series]}
            yield predictions.beside(ids or {"row": range(done + 1, done + len(mean) + 1)}, answers)
            done += len(mean)
            scored.append(_errors(rows.y, found, "blend"))
            on_rows(rows)
        report_counts(tally, source)
        _report_scores(np.hstack(scored))

    return serving.Model(predict)


def _held_out_folds(data: Rows, args: Namespace) -> list[np.ndarray]:
    """For each fold, which rows it holds out. Copies of a row stay together. --split last gives only one fold."""
    _, series = np.unique(data.series, return_inverse=True)
    _, places = merge_copies(np.column_stack([series, data.x]), data.y)
    _, first_rows = np.unique(places, return_index=True)
    distinct = len(first_rows)
    if not args.valid_fraction or distinct < 2:
        raise InputError("nothing can be held out; give --predict TABLE, or more rows and a --valid_fraction above 0")
    size = int(np.clip(round(args.valid_fraction * distinct), 1, distinct - 1))
    if args.split == "last":
        place = data.columns.place_of_time()
        times = first_rows if place is None else data.x[first_rows, place]
        return [np.isin(places, times.argsort(kind="stable")[-size:])]
    order = np.random.default_rng(args.split_seed).permutation(distinct)
    starts = range(0, min(HELD_OUT_ROWS, distinct), size)
    if args.refine or args.blend:
        starts = starts[: max(LEAST_FOLDS, REFINED_CELLS // data.x.size)]
    return [np.isin(places, order[start : start + size]) for start in starts]


def _report_held_out(network: nn.Module, data: Rows, folds: list[np.ndarray], method: dict[str, Any]) -> Fits:
    """Log the scores on held-out rows, and how much each column matters in the last fold, whose fits are returned."""
    errors: dict[str, np.ndarray] = defaultdict(lambda: np.full((3, len(data.y)), np.nan))
    for held in log.counted(folds, "fitting", "folds"):
        fits: Fits = {}  # or two folds' would be in memory
        fits = _fit(network, data.take(~held), method)
        found = predict_each(fits, data.x[held], data.series[held])
        for part in found.keys() - {"baseline"}:
            errors[part][:, held] = _errors(data.y[held], found, part)
    _describe(fits, data.columns)
    log.info(f"held out, in {len(folds)} folds:")
    _report_scores(errors["blend"])
    is_scored = ~np.isnan(errors["blend"][0])
    has_partner = not np.isnan(errors["partner"][0, is_scored]).any()
    if has_partner:
        for part in ("network", "partner"):
            log.info(f"the {part} alone: rmse={rms(errors[part][0, is_scored]):.5g}")
    if data.columns.series:
        for name, rows in islice(rows_by_series(data.series).items(), SERIES_LISTED):
            log.info(f"  {name}: {log.fields(_scores(errors['blend'][:, rows]))}")

    groups = data.columns.groups()
    by_series = [gp.relevance(groups.values()) for gp in fits.values()]
    moves = rms(np.column_stack(by_series)) if by_series else np.zeros(len(groups))
    log.info("relevance (how far predictions move when the column is shuffled):")
    for move, column in sorted(zip(moves, groups, strict=True), reverse=True):
        log.info(f"  {data.columns.name(column)}: {move:.3g}")
    return fits


def _describe(fits: Fits, columns: Columns) -> None:
    """Log the noise, the seasons and the partner's share."""
    if columns.series:
        log.info(f"fitted {len(fits):,} series, each on its own (see --series)")
        return
    gp = fits[""]
    log.info(f"noise_std={gp.amplitude * gp.parts['network'].noise ** 0.5:.5g}")
    for place, period in gp.periods():
        column = list(columns.means)[place]  # the numeric columns are the first inputs
        unit = " days" if column in columns.day_first else ""
        log.info(f"season: {columns.name(column)} repeats every {period:.4g}{unit}")
    if partner := gp.parts.get("partner"):
        log.info(f"the partner, a GP with one length scale for each column, is {partner.share:.0%} of the blend")


def _errors(y: np.ndarray, found: dict[str, np.ndarray], part: str) -> np.ndarray:
    """(3, rows): the part's errors, its deviations, and the baseline's errors. A row that is not scored has NaN."""
    mean, deviation = found[part]
    return np.array([y - mean, deviation, y - found["baseline"][0]])


def _scores(table: np.ndarray) -> dict[str, float]:
    errors, deviations, _ = table[:, ~np.isnan(table[0])]
    if not len(errors):
        return {}
    scores = {"rows": len(errors), "rmse": rms(errors)}
    if deviations.all():
        scores["log_likelihood"] = log_likelihood(errors, deviations**2)
    return scores | {"coverage": np.mean(abs(errors) <= Z_95 * deviations)}


def _report_scores(table: np.ndarray) -> None:
    if scores := _scores(table):
        log.scores(scores, "mean", {"rmse": rms(table[2, ~np.isnan(table[0])])})


def log_likelihood(errors: np.ndarray, variances: np.ndarray) -> float:
    """The mean log density of the errors, under normal distributions."""
    return -np.mean(errors**2 / variances + np.log(variances) + LOG_2_PI) / 2
