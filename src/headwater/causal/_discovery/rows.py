"""What the rows are: independent samples, members of groups, or steps in time.

Neighbouring rows are alike in a time series, but also in a table that is sorted, designed or
listed by group. The tests here tell those apart, and fit what groups, trends and seasons add.
"""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.polynomial.legendre import legvander
from scipy import ndimage, optimize, stats

from headwater.causal._discovery.columns import FEWEST_ROWS
from headwater.core.arrays import Array, autocorrelation, standardise
from headwater.core.errors import InputError
from headwater.core.stats.marginals import normal_scores, ranks

MOST_LAGS = 10
# The chance of finding a time series, a trend or a season among independent rows.
_LEVEL = 1e-3
# The least correlation between neighbouring rows that matters.
_LEAST_CORRELATION = 0.1
# The tests of order need no more rows than this.
MOST_ROWS_TESTED = 40_000
# Enough sine waves for any weekly pattern, any monthly one, and the outline of a daily one.
_MOST_WAVES = 16
# Numbers cannot show by their values that they are times, since doses step evenly too.
_TIME_NAME = re.compile(
    r"(?i)(?<![a-z])(?:t|ts|(?:time)?stamp|time|date|year|yr|quarter|month|week|day|hour|minute"
    r"|second|period|wave|step|tick)s?(?![a-z])"
)
# Even steps above this are seconds since 1970, whatever their name.
_LEAST_UNIX_TIME = 1e8


class Clock(NamedTuple):
    """The columns that order the rows."""

    names: list[str]
    times: Array  # NaN where missing
    panel: str | None = None  # where times repeat, the column that tells the series apart


def _regularity(times: Array) -> float:
    """The share of steps between different times that are of the usual length."""
    steps = np.diff(np.unique(times[~np.isnan(times)]))
    if len(steps) < FEWEST_ROWS:
        return 0.0
    return float(np.mean(np.abs(steps / np.median(steps) - 1) < 0.15))  # months differ by a tenth


def _seconds(moments: pd.Series) -> Array:
    return (moments - moments.min()).dt.total_seconds().to_numpy(float, na_value=np.nan)


def _dates(cells: pd.Series) -> Array | None:
    """A column of dates or times of day as seconds, or None if it is something else."""
    if isinstance(cells.dtype, pd.PeriodDtype):
        return _seconds(cells.dt.to_timestamp())
    if cells.dtype.kind in "mM":
        return _seconds(cells)
    if cells.dtype.kind != "O" or cells.nunique() <= FEWEST_ROWS:  # a few dates are a category
        return None
    text = cells.astype("string").str.strip()
    if re.fullmatch(r"\d+:\d\d:\d\d(\.\d+)?", text.dropna().iloc[0]):
        return _seconds(pd.to_timedelta(text, errors="coerce"))
    if not re.search(r"\d[-/:Q]\d|\d\.\d+\.\d|[A-Za-z]{3}\W+\d", text.dropna().iloc[0]):
        return None
    readings = []
    for options in ({"format": "ISO8601"}, {}, {"dayfirst": True}):
        moments = pd.to_datetime(text, errors="coerce", utc=True, **{"format": "mixed", **options})
        if moments.count() >= 0.9 * cells.count():
            readings.append(_seconds(moments))
            if "format" in options:
                break
    # Of 01/02/2020 and its like, the right reading is the one that steps evenly through the rows.
    return min(readings, key=lambda times: np.nanmean(np.abs(np.diff(times))), default=None)


def _is_unique(times: Array, *labels: Array) -> bool:
    """Whether hardly a time repeats within a series. Clocks that go back in autumn repeat a few."""
    return bool(pd.DataFrame(dict(enumerate([times, *labels]))).duplicated().mean() < 0.01)


def find_clock(frame: pd.DataFrame, series: Array, given: str | None) -> Clock | None:
    """The time column: the one given, a column of dates, or even steps under a name for time."""
    candidates = []
    for name in frame.columns if given is None else [given]:
        times = _dates(frame[name])
        if times is not None:
            candidates.append((Clock([name], times), True))
        elif frame[name].dtype.kind in "iuf" and (
            given or _TIME_NAME.search(name) or frame[name].min() > _LEAST_UNIX_TIME
        ):
            times = frame[name].to_numpy(float, na_value=np.nan)
            candidates.append((Clock([name], times), given is not None))
    if given is not None and not candidates:
        raise InputError(f"time is {given!r}, which holds neither dates nor numbers.")
    parts = {name.casefold(): name for name in frame.columns}
    if given is None and {"year", "month"} <= parts.keys():
        names = [parts[part] for part in ("year", "month", "day", "hour") if part in parts]
        units = frame[names].rename(columns=str.casefold).apply(pd.to_numeric, errors="coerce")
        moments = pd.to_datetime(pd.DataFrame({"day": 1, **units}), errors="coerce")
        candidates.insert(0, (Clock(names, _seconds(moments)), False))
    panels = [
        name
        for name in (frame.columns if candidates else ())
        if not _TIME_NAME.search(name) and frame[name].nunique() <= len(frame) / FEWEST_ROWS
    ]
    for clock, _ in candidates:
        if _regularity(clock.times) > 0.5:
            if _is_unique(clock.times, series):
                return clock
            for name in panels:
                if _is_unique(clock.times, series, frame[name].to_numpy()):
                    return clock._replace(panel=name)
    # Dates that are uneven, or that repeat, still put the rows in order.
    return next((clock for clock, surely_time in candidates if surely_time), None)


def even_ticks(times: Array, series: Array) -> Array | None:
    """Each time as a count of the usual step, or None if the times make no evenly spaced series."""
    if _regularity(times) <= 0.5 or not _is_unique(times, series):
        return None
    moments, place = np.unique(times, return_inverse=True)
    steps = np.diff(moments)
    return np.r_[0, np.maximum(np.rint(steps / np.median(steps)), 1).cumsum()][place]


def is_counter(cells: pd.Series) -> bool:
    """Whether a column numbers the rows, upwards or downwards, perhaps with gaps or restarts."""
    if cells.dtype.kind not in "iuf":
        return False
    steps = np.diff(cells.to_numpy(float, na_value=np.nan))
    return bool(max(np.mean(steps == 1), np.mean(steps == -1)) > 0.95)


def ordering_columns(values: Array) -> Array:
    """The columns that set the order of the rows: sorted, or repeating exactly as in a design.

    A sorted column may turn back now and then, which allows for sorting within groups.
    """
    steps = np.diff(values, axis=0)
    against = np.minimum((steps > 0).mean(axis=0), (steps < 0).mean(axis=0))
    is_sorted = against < np.where((steps != 0).mean(axis=0) > 0.3, 0.05, 0.01)
    correlations = autocorrelation(values)[2 : len(values) // 2]
    overlap = 1 - np.arange(2, len(values) // 2)[:, None] / len(values)
    periods = 2 + (correlations / overlap > 0.95).argmax(axis=0)
    repeats = [
        (x[period:] == x[:-period]).all() for x, period in zip(values.T, periods, strict=True)
    ]
    return is_sorted | repeats


def _less_fit(values: Array, design: Array) -> Array:
    return values - design @ np.linalg.lstsq(design, values)[0]


def unordered_scores(values: Array) -> Array:
    """The normal scores of the columns that do not set the order, less curves in those that do."""
    keys, scores = ordering_columns(values), normal_scores(values)
    if not keys.any():
        return scores
    curves = legvander(2 * ranks(values[:, keys]) / len(values) - 1, 5).reshape(len(values), -1)
    design = np.hstack([curves, scores[:, keys], standardise(values[:, keys])])
    rest = _less_fit(scores[:, ~keys], design)
    return rest[:, rest.std(axis=0) > 1e-6]


def neighbours_are_alike(scores: Array) -> bool:
    """Whether some column correlates with its own previous row."""
    correlation = autocorrelation(scores)[1]
    chance = stats.norm.isf(_LEVEL / max(len(correlation), 1)) / np.sqrt(len(scores))
    return bool((correlation > max(chance, _LEAST_CORRELATION)).any())


def lagged_dependence(scores: Array, longest: int) -> float:
    """The strongest correlation of a row with an earlier one, or 0 if shuffling would give it.

    The rows are shuffled only within short stretches. That leaves no trace in a table that comes in
    batches, but it does in a time series.
    """
    count, strongest = scores.shape[1], 0.0
    # A long stretch often spans two batches, so it takes a stronger correlation to count.
    for size, first, last, least in ((12, 1, 3, _LEAST_CORRELATION), (40, 4, MOST_LAGS, 0.25)):
        lags = range(first, min(last, longest) + 1)
        if len(scores) < size or not lags or not count:
            continue
        stretches = scores[: len(scores) // size * size].reshape(-1, size, count)
        flat = standardise((stretches - stretches.mean(axis=1, keepdims=True)).reshape(-1, count))
        stretches = flat.reshape(-1, size, count)
        expected = -flat.T @ flat / len(flat) / (size - 1)
        power = (stretches**2).mean(axis=1)
        variance = power.T @ power / len(power)
        limit = stats.norm.isf(_LEVEL / 2 / len(lags) / count**2)
        for lag in lags:
            now = stretches[:, lag:].reshape(-1, count)
            before = stretches[:, :-lag].reshape(-1, count)
            excess = np.abs(now.T @ before / len(now) - expected)
            clear = excess > np.maximum(limit * np.sqrt(variance / len(now)), least)
            strongest = max(strongest, float(excess[clear].max(initial=0)))
    return min(strongest, 1.0)


def is_reversible(scores: Array, longest: int) -> bool:
    """Whether every lagged correlation is the same forwards and backwards.

    It is for rows in groups, and for series without lagged effects on one another.
    """
    limit = stats.norm.isf(_LEVEL / max(scores.shape[1] ** 2 * longest, 1))
    for lag in range(1, longest + 1):
        now, before = scores[lag:], scores[:-lag]
        forwards, squares, both = now.T @ before, now.T**2 @ before**2, now * before
        variance = squares + squares.T - 2 * both.T @ both  # of the sum of the differences
        if (forwards - forwards.T > limit * np.sqrt(np.abs(variance) + 1e-9)).any():
            return False
    return True


def listed_by(frame: pd.DataFrame) -> list[str]:
    """The columns by which the rows are listed in groups, such as a school or a hull's shape.

    They stay the same through each run of rows, and never return to an earlier run's values. A
    year does that in a time series too, but there the other columns carry on across its changes.
    """
    codes = np.column_stack([pd.factorize(frame[name], sort=True)[0] for name in frame.columns])
    changes = np.diff(codes, axis=0) != 0
    distinct = codes.max(axis=0) + 1
    # Runs must be much longer than shuffled rows would give, and hold two rows on average.
    shuffled = (codes != np.roll(codes, len(codes) // 2, axis=0)).mean(axis=0)
    steady = (changes.mean(axis=0) < 0.55 * shuffled) & (distinct > 1)
    single_runs = steady & (changes.sum(axis=0) < 1.25 * distinct)
    if single_runs.any():
        steady = single_runs
    boundary = changes[:, steady].any(axis=1)
    runs = boundary.sum() + 1
    if runs < 4 or steady.all() or len(np.unique(codes[:, steady], axis=0)) < 0.8 * runs:
        return []
    steps = np.diff(standardise(codes[:, ~steady & (distinct > 1)]), axis=0)
    likeness = 1 - steps**2 / 2  # on average, the correlation between neighbours
    within, across = likeness[~boundary].mean(axis=0), likeness[boundary].mean(axis=0)
    alike = within > _LEAST_CORRELATION
    if not alike.any() or across[alike].mean() > within[alike].mean() / 2:
        return []
    return list(frame.columns[steady])


def less_means(values: Array, labels: Array) -> Array:
    """Each row less the mean of the rows with its label."""
    return values - pd.DataFrame(values).groupby(labels).transform("mean").to_numpy()


def _wave(ticks: Array, frequency: float) -> Array:
    return np.column_stack([np.cos(frequency * ticks), np.sin(frequency * ticks)])


def _prewhitening(values: Array) -> Array:
    """Each column's weight on its previous row, in a first-order autoregression."""
    return np.minimum(autocorrelation(values)[1], 1.0)


def _has_trend(values: Array, trend: Array) -> bool:
    """Whether a column follows the trend, by Cochrane and Orcutt's test for correlated noise."""
    weights = _prewhitening(_less_fit(values, trend))
    for column, weight in zip(values.T, weights, strict=True):
        white = column[1:] - weight * column[:-1]
        left = _less_fit(white, trend[1:] - weight * trend[:-1])
        statistic = len(white) * (white @ white - left @ left) / (white @ white + 1e-300)
        if stats.chi2.sf(statistic, trend.shape[1]) < _LEVEL / len(weights):
            return True
    return False


def _strongest_season(values: Array, ticks: Array) -> float | None:
    """The frequency of the sharpest line in any column's spectrum, if one is beyond chance."""
    white, later = values[1:] - _prewhitening(values) * values[:-1], ticks[1:]
    length = int(later.max()) + 1
    if not 3 * FEWEST_ROWS <= length <= 10 * len(values):
        return None
    grid = np.zeros((length, values.shape[1]))
    np.add.at(grid, later.astype(np.intp), white)
    power = np.abs(np.fft.rfft(grid, 2 * length, axis=0)) ** 2  # at every half of a cycle
    window = 81  # 40 independent values, whose median gives the noise's level nearby
    level = ndimage.median_filter(power, (window, 1), mode="mirror") / np.log(2)
    sharpness = power / (level + 1e-9)
    sharpness[:4] = 0  # under two cycles is a trend
    place, column = np.unravel_index(sharpness.argmax(), sharpness.shape)
    # The level is itself uncertain, by about as much as a mean of 20 values.
    if sharpness[place, column] < stats.f.isf(_LEVEL / power.size, 2, 40):
        return None

    def unexplained(frequency: float) -> float:
        return float(_less_fit(white[:, column], _wave(later, frequency)).var())

    bounds = np.pi * (place - 1) / length, np.pi * (place + 1) / length
    options = {"xatol": 1e-3 / length}
    return float(optimize.minimize_scalar(unexplained, bounds=bounds, options=options).x)


class Background(NamedTuple):
    """What time alone adds to the columns."""

    values: Array
    has_trend: bool
    periods: list[float]  # in steps


def fit_background(values: Array, ticks: Array, series: Array) -> Background:
    """A cubic trend and sine waves, each taken from every column if any column has it.

    The same terms leave every column, so linear relations among the columns stay as they were.
    """
    ticks = ticks - ticks.min()
    centred = less_means(values, series)
    standard = standardise(centred)
    trend = less_means(legvander(2 * ticks / max(ticks.max(), 1) - 1, 3)[:, 1:], series)
    design, periods = trend, []
    for _ in range(_MOST_WAVES):
        frequency = _strongest_season(_less_fit(standard, design), ticks)
        if frequency is None:
            break
        design = np.hstack([design, less_means(_wave(ticks, frequency), series)])
        periods.append(2 * np.pi / frequency)
    waves = design[:, 3:]
    has_trend = _has_trend(_less_fit(standard, waves), _less_fit(trend, waves))
    rest = _less_fit(centred, design if has_trend else waves)
    return Background(centred - rest, has_trend, periods)
