"""What --fit gives: held-out scores with the relevance of each column, or a file of predictions."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common import log
from common.errors import InputError
from common.regression.fitted import Z_95, Method, Network, Regression, merge_copies
from common.regression.process import log_density
from common.regression.reading import Columns, Data, is_id, report_counts
from common.tables import predictions
from common.tables.columns import ID_NAME, name_key
from common.tables.options import ReadOptions, Sources
from common.tables.predictions import Target
from common.tables.table import Table
from common.tables.typed import Source

HELD_OUT_ROWS = 500  # folds are held out in turn until this many rows have been scored
REFINED_CELLS = 15_000  # over all folds, since refining takes seconds for each
LEAST_FOLDS = 3


class Scored(NamedTuple):
    """Rows whose target is known. Each array is (rows,)."""

    y: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray
    trivial: np.ndarray  # the mean of the targets that were fitted


def rmse(y: np.ndarray, predicted: np.ndarray) -> float:
    return float(np.square(y - predicted).mean() ** 0.5)


def report_held_out(model: Network, data: Data, sources: Sources, method: Method) -> Regression:
    """Log the scores on held-out rows, and how much each column matters in the last fold, whose GP is returned."""
    folds = list(_held_out_folds(data, sources))
    if method.refine or method.blend:
        folds = folds[: max(LEAST_FOLDS, REFINED_CELLS // data.x.size)]
    scored: dict[str, list[Scored]] = defaultdict(list)
    for held in log.counted(folds, "fitting", "folds"):
        gp = None  # or two would be in memory
        gp = Regression(model, data.x[~held], data.y[~held], *method)
        for name, (mean, deviation) in gp.predict_parts(data.x[held]).items():
            scored[name].append(Scored(data.y[held], mean, deviation, np.full_like(mean, gp.y_mean)))
    assert gp
    describe(gp, data.columns)
    log.info(f"held out, in {len(folds)} folds:")
    _report_scores(scored["blend"])
    if len(scored["partner"]) == len(folds):
        for name in ("network", "partner"):
            rows = Scored(*np.concatenate(scored[name], axis=1))
            log.info(f"the {name} alone: {log.fields({'rmse': rmse(rows.y, rows.mean)})}")
    groups = data.columns.groups()
    moves = gp.relevance(list(groups.values()))
    log.info("relevance (how far predictions move when the column is shuffled):")
    for move, column in sorted(zip(moves, groups, strict=True), reverse=True):
        log.info(f"  {data.columns.name(column)}: {move:.3g}")
    return gp


def describe(gp: Regression, columns: Columns) -> None:
    """Log the seasons and the partner's share."""
    numeric = list(columns.means)  # which are the first inputs
    for place, period in gp.periods():
        unit = " days" if numeric[place] in columns.day_first else ""
        log.info(f"season: {columns.name(numeric[place])} repeats every {period:.4g}{unit}")
    if "partner" in gp.shares:
        log.info(f"the partner, a GP with one length scale for each column, is {gp.shares['partner']:.0%} of the blend")


def _held_out_folds(data: Data, sources: Sources) -> Iterator[np.ndarray]:
    """For each fold, which rows it holds out. Copies of a row stay together. --split last gives only one fold."""
    places = merge_copies(data.x, data.y).places
    _, first_rows = np.unique(places, return_index=True)
    distinct = len(first_rows)
    if not sources.valid_fraction or distinct < 2:
        raise InputError("nothing can be held out; give --predict TABLE, or more rows and a --valid_fraction above 0")
    size = int(np.clip(round(sources.valid_fraction * distinct), 1, distinct - 1))
    if sources.split == "last":
        latest_first = np.argsort(-first_rows)
        yield np.isin(places, latest_first[:size])
        return
    order = np.random.default_rng(sources.split_seed).permutation(distinct)
    for start in range(0, min(HELD_OUT_ROWS, distinct), size):
        yield np.isin(places, order[start : start + size])


def _report_scores(parts: Sequence[Scored]) -> None:
    rows = Scored(*np.concatenate(parts, axis=1))
    if not len(rows.y):
        return
    scores = {"rows": len(rows.y), "rmse": rmse(rows.y, rows.mean)}
    if rows.deviation.all():
        scores["log_likelihood"] = float(log_density(rows.y, rows.mean, rows.deviation**2).mean())
    covered = abs(rows.y - rows.mean) <= Z_95 * rows.deviation
    scores["coverage"] = float(covered.mean())
    log.scores(scores, "mean", {"rmse": rmse(rows.y, rows.trivial)})


def path_beside(source: str) -> Path:
    """Predictions go beside the file to predict, since one network serves many tables and its folder is not theirs."""
    return Path(source).absolute().with_name(f"{stem_of(source)}.predictions.csv")


def stem_of(source: str | Path) -> str:
    return Path(Path(source).absolute().name.removesuffix(".gz")).stem


def write_predictions(path: Target, gp: Regression, columns: Columns, source: Source, options: ReadOptions) -> None:
    """Predict each row of the file `source`, and score the rows that have a target."""
    table = Table(source, replace(options, keep_empty=True), columns.names)
    used = [*columns.groups(), columns.target]
    used_keys = {name_key(columns.names[column]) for column in used}
    id_names = [name for name in table.names if is_id(name) or ID_NAME.search(name)]
    id_names = [name for name in id_names if name_key(name) not in used_keys]
    names = columns.names + [name for name in id_names if name not in columns.names]  # it may have ids of its own
    id_columns = [names.index(name) for name in id_names]
    header = [*(id_names or ["row"]), "prediction", "std"]
    tally = Counter[str]()
    parts = []
    next_row = 1
    with predictions.writer(path, header) as write:
        optional = [*id_columns, columns.target]
        for chunk in table.chunks(names, sorted(columns.groups()), optional, decimals=dict(columns.decimals)):
            x, y = columns.encode(chunk, tally)
            mean, deviation = gp.predict(x)
            ids: list[Sequence[Any]] = [chunk.texts(column) for column in id_columns]
            if not ids:
                ids = [range(next_row, next_row + len(y))]
            write(zip(*ids, mean, deviation, strict=True))
            next_row += len(y)
            known = ~np.isnan(y)
            trivial = np.full(known.sum(), gp.y_mean)
            parts.append(Scored(y[known], mean[known], deviation[known], trivial))
    report_counts(tally, source)
    _report_scores(parts)
