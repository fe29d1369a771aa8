"""What the rows are: independent samples, members of groups, or steps in time.

Neighbouring rows are alike in a time series, but also in a table that is sorted, designed or
listed by group. The tests here tell those apart, and fit what groups, trends and seasons add.
"""

import re
from functools import partial

import numpy as np
import pandas as pd
from numpy.polynomial.legendre import legvander
from scipy import ndimage, optimize, stats

from headwater.causal._discovery.columns import FEWEST_ROWS
from headwater.causal.measurements import less_fit
from headwater.core.arrays import Array, autocorrelation, standardise
from headwater.core.errors import InputError
from headwater.core.stats.marginals import normal_scores, ranks
from headwater.measure.independence import joint_autocorrelation_time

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
    if not text.str.contains(r"\d[-/:Q]\d|\d\.\d+\.\d|[A-Za-z]{3}\W+\d").mean() > 0.9:
        return None
    # In 01/02/2020 and its like, the day is the part that passes 12. If neither does, it is the
    # one that makes the steps more regular.
    parts = text.str.extract(r"^(\d\d?)[-/.](\d\d?)[-/.]").astype(float).max()
    options = [False, True] if parts.max() <= 12 else [parts[0] > 12]
    parse = partial(pd.to_datetime, text, errors="coerce", utc=True, format="mixed")
    times = max((_seconds(parse(dayfirst=bool(option))) for option in options), key=_regularity)
    return times if np.isfinite(times).sum() >= 0.9 * cells.count() else None


def _is_series(times: Array, series: Array) -> bool:
    """Whether the times are evenly spaced, and within a series hardly repeat.

    Clocks that go back in autumn repeat a few.
    """
    repeats = pd.DataFrame({"time": times, "series": series}).duplicated().mean()
    return _regularity(times) > 0.5 and repeats < 0.01


def find_clock(frame: pd.DataFrame, series: Array, given: str | None) -> tuple[list[str], Array]:
    """The time's columns and each row's time, or else no column and each row's place.

    It is the column given, or a column of dates, or even steps under a name for time.
    """
    parts = {name.casefold(): name for name in frame.columns}
    if given is None and {"year", "month"} <= parts.keys():
        names = [parts[part] for part in ("year", "month", "day", "hour") if part in parts]
        units = frame[names].rename(columns=str.casefold).apply(pd.to_numeric, errors="coerce")
        times = _seconds(pd.to_datetime(pd.DataFrame({"day": 1, **units}), errors="coerce"))
        if _is_series(times, series):
            return names, times
    clock: tuple[list[str], Array] = [], np.arange(len(frame), dtype=float)
    for name in frame.columns if given is None else [given]:
        cells = frame[name]
        dates = _dates(frame[name])
        if dates is not None and _is_series(dates, series):
            return [name], dates
        if dates is not None:  # dates that are uneven, or that repeat, still put the rows in order
            clock = [name], dates
        elif cells.dtype.kind in "iuf":
            times = cells.to_numpy(float, na_value=np.nan)
            could_be_time = _TIME_NAME.search(name) or cells.min() > _LEAST_UNIX_TIME
            if given or (could_be_time and _is_series(times, series)):
                return [name], times
        elif given:
            raise InputError(f"time is {given!r}, which holds neither dates nor numbers.")
    return clock


def even_ticks(times: Array, series: Array) -> Array | None:
    """Each time as a count of the usual step, or None if the times make no evenly spaced series."""
    if not _is_series(times, series):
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


def unordered_scores(values: Array) -> Array:
    """The normal scores of the columns that do not set the order, less curves in those that do."""
    keys = ordering_columns(values)
    scores = normal_scores(values)
    if not keys.any():
        return scores
    curves = legvander(2 * ranks(values[:, keys]) / len(values) - 1, 5).reshape(len(values), -1)
    design = np.hstack([curves, scores[:, keys], standardise(values[:, keys])])
    rest = less_fit(scores[:, ~keys], design)
    return rest[:, rest.std(axis=0) > 1e-6]


def neighbours_are_alike(scores: Array) -> bool:
    """Whether some column correlates with its own previous row."""
    correlation = autocorrelation(scores)[1]
    chance = stats.norm.isf(_LEVEL / max(len(correlation), 1)) / np.sqrt(len(scores))
    return bool((correlation > max(chance, _LEAST_CORRELATION)).any())


def lagged_dependence(scores: Array, longest: int) -> tuple[float, bool]:
    """The strongest correlation of a row with an earlier one, or 0 if shuffling would give it.

    The rows are shuffled only within short stretches. That leaves no trace in a table that comes in
    batches, but it does in a time series. Also returns whether some correlation differs forwards
    and backwards, which it does only if one column has a lagged effect on another.
    """
    count = scores.shape[1]
    strongest = 0.0
    has_arrow = False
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
            correlation = now.T @ before / len(now)
            chance = limit * np.sqrt(variance / len(now))
            excess = np.abs(correlation - expected)
            strongest = excess[excess > np.maximum(chance, least)].max(initial=strongest)
            has_arrow |= (correlation - correlation.T > np.sqrt(2) * chance).any()
    return min(strongest, 1.0), has_arrow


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
    within = likeness[~boundary].mean(axis=0)
    across = likeness[boundary].mean(axis=0)
    alike = within > _LEAST_CORRELATION
    if not alike.any() or across[alike].mean() > within[alike].mean() / 2:
        return []
    return list(frame.columns[steady])


def less_means(values: Array, labels: Array) -> Array:
    """Each row less the mean of the rows with its label."""
    return values - pd.DataFrame(values).groupby(labels).transform("mean").to_numpy()


def _wave(ticks: Array, frequency: float) -> Array:
    return np.column_stack([np.cos(frequency * ticks), np.sin(frequency * ticks)])


def _has_trend(values: Array, trend: Array) -> bool:
    """Whether a column follows the trend, by a test that allows for its autocorrelation time."""
    rest = less_fit(values, trend)
    times = [joint_autocorrelation_time(column) for column in rest.T]
    statistic = len(rest) * (values - rest).var(axis=0) / (rest.var(axis=0) + 1e-12) / times
    return bool(stats.chi2.sf(statistic.max(), trend.shape[1]) < _LEVEL / len(times))


def _strongest_season(values: Array, ticks: Array) -> float | None:
    """The frequency of the sharpest line in any column's spectrum, if one is beyond chance."""
    # Taking out a first-order autoregression flattens the spectrum that the lines stand on.
    white = values[1:] - autocorrelation(values)[1] * values[:-1]
    later = ticks[1:]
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
        return float(less_fit(white[:, column], _wave(later, frequency)).var())

    bounds = np.pi * (place - 1) / length, np.pi * (place + 1) / length
    options = {"xatol": 1e-3 / length}
    return float(optimize.minimize_scalar(unexplained, bounds=bounds, options=options).x)


def fit_background(values: Array, ticks: Array, series: Array) -> tuple[Array, bool, list[float]]:
    """A cubic trend and sine waves, each taken from every column if any column has it.

    The same terms leave every column, so linear relations among the columns stay as they were.
    Returns what they add to the columns, whether there is a trend, and the periods in steps.
    """
    ticks = ticks - ticks.min()
    centred = less_means(values, series)
    standard = standardise(centred)
    trend = less_means(legvander(2 * ticks / max(ticks.max(), 1) - 1, 3)[:, 1:], series)
    design = trend
    periods = []
    for _ in range(_MOST_WAVES):
        frequency = _strongest_season(less_fit(standard, design), ticks)
        if frequency is None:
            break
        design = np.hstack([design, less_means(_wave(ticks, frequency), series)])
        periods.append(2 * np.pi / frequency)
    waves = design[:, 3:]
    has_trend = _has_trend(less_fit(standard, waves), less_fit(trend, waves))
    rest = less_fit(centred, design if has_trend else waves)
    return centred - rest, has_trend, periods
