"""Predicting past the end of a series, where a kernel that fits the rows well may still be far off.

So the later rows are forecast from the earlier ones, by the GP and by two simple rules. Those errors give each of the
three its share, and give the interval its width at each distance.
"""

from functools import cache
from typing import Any

import numpy as np

from common.regression.fitted import TUNING_ROWS, Regression, rms

LEAST_TIMES = 6
ORIGINS = [0.55, 0.7, 0.85]  # the shares of the times that the trial forecasts start from
TREND_SPAN = 1 / 3  # the latest share of the series, which gives the trend
GROWTHS = [0.25, 0.5, 0.75, 1]  # errors grow with one of these powers of the distance. A random walk's is 0.5
TRIAL_STEPS = 8  # of refining. More would not tell the errors' size better
CAUTION = 1.1  # the trials also chose the shares and the growth, so their errors are too small


class Forecaster(Regression):
    """With `seasons`, rows that lie beyond either end of the time column are forecast. Others are the GP's own."""

    def __init__(self, model: Any, x: np.ndarray, y: np.ndarray, refine: int, seasons: bool, blend: bool) -> None:
        super().__init__(model, x, y, refine, seasons, blend)
        self.x = x
        self.y = y
        self.column = self._time_column() if seasons and np.ptp(y) else None
        self._fit = lambda rows: Regression(model, x[rows], y[rows], min(refine, TRIAL_STEPS), seasons)
        self._trials = cache(self._try_forecasts)  # they take three more fits, so they wait for a row that needs them

    def _time_column(self) -> int | None:
        """That of the strongest season, else the only one, else the regularly spaced one with the most values."""
        counts = {}
        for column, values in enumerate(self.x.T):
            gaps = np.diff(np.unique(values))
            if len(gaps) + 1 >= LEAST_TIMES and (self.x.shape[1] == 1 or 3 * gaps.min() >= np.median(gaps)):
                counts[column] = len(gaps)
        longest = max(counts, key=counts.__getitem__, default=None)
        return self.seasons[0][0] if self.seasons else longest

    def predict(self, x: np.ndarray) -> dict[str, np.ndarray]:
        found = super().predict(x)
        if self.column is None:
            return found
        mean, deviation = found["blend"]
        for direction in (1, -1):
            known = direction * self.x[:, self.column]
            wanted = direction * x[:, self.column]
            beyond = wanted > known.max()
            if beyond.any():
                shares, growth, scale = self._trials(direction)
                mean[beyond] = shares @ [mean[beyond], *self._by_rules(self, known, self.y, wanted[beyond])]
                distances = (wanted[beyond] - known.max()) / np.ptp(known)
                deviation[beyond] = np.maximum(scale * distances**growth, deviation[beyond])
        return found

    def _try_forecasts(self, direction: int) -> tuple[np.ndarray, float, float]:
        """The shares of the three forecasts, the power by which errors grow, and the deviation at a distance of 1.

        A distance is a share of the series' span.
        """
        times = direction * self.x[:, self.column]
        order = np.lexsort((self.y, *self.x.T))
        order = np.random.default_rng(0).permutation(order)  # so that a sample does not depend on the file's order
        errors = []
        distances = []
        for origin in np.quantile(np.unique(times), ORIGINS, method="lower"):
            earlier = order[times[order] <= origin]
            later = order[times[order] > origin][:TUNING_ROWS]
            gp = self._fit(earlier[: 2 * TUNING_ROWS])
            by_gp = gp.predict(self.x[later])["blend"][0]
            by_rules = self._by_rules(gp, times[earlier], self.y[earlier], times[later])
            errors.append(self.y[later] - [by_gp, *by_rules])
            distances.append((times[later] - origin) / np.ptp(times))
        sizes = rms(np.hstack(errors)) / self.y_deviation + 1e-12
        shares = sizes**-4 / (sizes**-4).sum()
        spreads = np.hstack(distances) ** np.array(GROWTHS)[:, None]  # (growths, rows)
        scales = rms(shares @ np.hstack(errors) / spreads)
        likeliest = np.argmin(scales * np.exp(np.log(spreads).mean(1)))
        return shares, GROWTHS[likeliest], CAUTION * scales[likeliest]

    def _by_rules(self, gp: Regression, known: np.ndarray, y: np.ndarray, wanted: np.ndarray) -> list[np.ndarray]:
        """The last season repeated, or without one the last value; and the same with the latest trend added."""
        times, places = np.unique(known, return_inverse=True)
        values = np.bincount(places, y) / np.bincount(places)
        periods = [period for column, period in gp.periods() if column == self.column] or [times[-1] - times[-2]]
        period = max(own for own in periods if abs(own / periods[0] - round(own / periods[0])) < 0.03)
        ahead = np.ceil((wanted - times[-1]) / period - 1e-6) * period
        repeated = np.interp(wanted - ahead, times, values)
        span = max(1, round(TREND_SPAN * np.ptp(times) / period)) * period
        latest = times > times[-1] - 0.99 * period
        slope = np.mean(values[latest] - np.interp(times[latest] - span, times, values)) / span
        return [repeated, repeated + slope * ahead]
