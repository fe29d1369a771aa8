"""A user's table as typed columns. The values decide each column's type, and its name does not."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from headwater.causal._scm.refusals import check_limit
from headwater.causal.measurements import quoted
from headwater.core.arrays import Array
from headwater.core.errors import InputError, counted, listing, suggestion
from headwater.core.validation import Data, as_observed, check_finite, is_missing, missing_code

# Text with more states than this is names or remarks, and no category.
MOST_STATES = 50
# What a condition needs, and a category's states on average.
FEWEST_ROWS = 10
# Rows needed beyond the number of columns.
SPARE_ROWS = 20
# Numbers with no more values than this are categories.
_FEW_VALUES = 5
# Among more different numbers than this, a word is a typing error, and no state such as "5more".
_MOST_NUMBERED_STATES = 20
# A misreading lies this many robust deviations from the median, ...
_WILD_DISTANCE = 6.0
# ... and this many times as far out as the next value.
_WILD_GAP = 1.8
# More different values than this, on one side, are a tail and not misreadings.
_MOST_WILD = 5

State = str | float


class Column(NamedTuple):
    values: Array  # NaN where missing; for a category, the number of its state
    states: tuple[State, ...] = ()  # empty for a numeric column

    def as_numbers(self) -> Array | None:
        """In its own units. Text with two states is 0 or 1, and with more has no units."""
        if self.states and not isinstance(self.states[0], str):
            return np.array(self.states)[self.values.astype(np.intp)]
        return self.values if len(self.states) <= 2 else None

    def taking(self, rows: Array) -> "Column":
        """Those rows, which must be complete, without the states that none of them has."""
        if not self.states:
            return Column(self.values[rows])
        seen, values = np.unique(self.values[rows], return_inverse=True)
        return Column(values.astype(float), tuple(self.states[int(code)] for code in seen))


def as_frame(data: Data) -> pd.DataFrame:
    """With text for names, and with an index of dates as a column."""
    if not isinstance(data, pd.DataFrame):
        plain = isinstance(data, np.ndarray) and data.ndim == 2 and not np.ma.is_masked(data)
        if plain and data.dtype.kind == "f":  # it may have missing values
            data = pd.DataFrame(data)
        else:
            observed = as_observed(data)
            data = pd.DataFrame(observed.usable_values(), columns=observed.names)
    unnamed = list(data.columns) == list(range(data.shape[1]))
    frame = data.rename(columns=lambda name: f"X{name}" if unnamed else str(name))
    repeated = frame.columns[frame.columns.duplicated(keep=False)].unique()
    if len(repeated):
        raise InputError(f"Several columns are called {quoted(repeated)}. Rename them.")
    if isinstance(frame.index, pd.DatetimeIndex | pd.PeriodIndex):
        frame = frame.assign(**{str(frame.index.name or "(index)"): frame.index})
    return frame.reset_index(drop=True)


def as_label(value: Hashable) -> str:
    """2, 2.0 and '2' name the same condition or state."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value).strip()


def column_name(key: Hashable, names: Sequence[str], option: str) -> str:
    """The column that an option gives by its name or its position."""
    if str(key) in names:
        return str(key)
    if isinstance(key, int | np.integer) and not isinstance(key, bool) and 0 <= key < len(names):
        return names[int(key)]
    raise InputError(
        f"{option} names {key!r}, which is not a column. The columns are {quoted(names)}."
        + suggestion(str(key), names)
    )


def take_labels(frame: pd.DataFrame, given: Data, option: str) -> tuple[Array, tuple[str, ...]]:
    """Each row's label as a number, and the labels. A column that holds them leaves the frame."""
    if np.ndim(given) == 0:
        labels = frame.pop(column_name(given, frame.columns, option))
    elif np.shape(given) == (len(frame),):
        labels = pd.Series(np.asarray(given))
    else:
        raise InputError(
            f"{option} has shape {np.shape(given)}; it must be a column's name, or a label for "
            f"each of the {len(frame):,} rows."
        )
    if labels.isna().any():
        raise InputError(
            f"{option} is missing in {counted(labels.isna().sum(), 'row')}. Give each row a label."
        )
    codes, distinct = pd.factorize(labels.map(as_label).astype(object))
    return codes, tuple(distinct)


def with_conditions(data: Data, by: Hashable) -> tuple[pd.DataFrame, Array, tuple[str, ...]]:
    """One table, each row's condition, and the conditions' names."""
    if not isinstance(data, Mapping):
        frame = as_frame(data)
        if by is None:
            return frame, np.zeros(len(frame), np.intp), ("",)
        return frame, *take_labels(frame, by, "by")
    if by is not None or not data or any(np.ndim(rows) != 2 for rows in data.values()):
        raise InputError(
            "A mapping must give each condition's table, and then by= is not needed. If it "
            "holds columns, pass pandas.DataFrame(data)."
        )
    tables = {as_label(label): as_frame(rows) for label, rows in data.items()}
    first, *_ = tables
    for label, rows in tables.items():
        unshared = sorted(set(rows.columns) ^ set(tables[first].columns))
        if unshared:
            raise InputError(
                f"Only one of {first!r} and {label!r} has {quoted(unshared)}. Give every "
                "condition the same columns."
            )
    condition = np.repeat(np.arange(len(tables)), [len(rows) for rows in tables.values()])
    return pd.concat(tables.values(), ignore_index=True), condition, tuple(tables)


def _category(cells: pd.Series) -> Column | str:
    """Spellings that differ only in case are one state, which takes the commonest of them."""
    words = cells.dropna().map(as_label).astype(object)
    words = words[words != ""]
    spelling = {word.casefold(): word for word in words.value_counts(ascending=True).index}
    if len(spelling) > min(MOST_STATES, max(len(words) // FEWEST_ROWS, 2)):
        return "text"
    merged = words.map(lambda word: spelling[word.casefold()]).reindex(cells.index)
    codes, states = pd.factorize(merged, sort=True)
    return Column(np.where(codes < 0, np.nan, codes), tuple(states))


def read_column(cells: pd.Series, notes: list[str]) -> Column | str:
    """A column as numbers or as a category, or else why it is left out. It adds to `notes`."""
    if cells.dtype.kind in "mM":
        return "time"
    if cells.dtype.kind == "c":
        raise InputError(f"Column {cells.name!r} holds complex numbers. Pass a real part.")
    if cells.count() < len(cells) / 2:
        return "mostly missing" if cells.count() else "empty"
    numbers = cells
    if cells.dtype.kind == "O":
        numbers = pd.to_numeric(cells.astype(object), errors="coerce")
        unread = cells[numbers.isna()].dropna().map(as_label).astype(object)
        words = unread[~unread.map(is_missing).astype(bool)]
        if 0 < len(words) < numbers.count() and numbers.nunique() > _MOST_NUMBERED_STATES:
            raise InputError(
                f"{words.iloc[0]!r:.40} at row {words.index[0]}, column {cells.name!r} is not a "
                "number. Correct it, make it missing, or leave the column out."
            )
        if len(words) or isinstance(cells.dtype, pd.CategoricalDtype):
            return _category(cells)
    values = numbers.to_numpy(np.float64, na_value=np.nan, copy=True)
    known = ~np.isnan(values)
    check_finite(values[:, None], lambda row, _: f"row {row}, column {cells.name!r}", known)
    while (code := missing_code(values)) is not None:
        notes.append(
            f"In {cells.name!r}, {code:g} was taken as a code for missing, in "
            f"{counted((values == code).sum(), 'row')}."
        )
        values[values == code] = np.nan
    known = ~np.isnan(values)
    levels = np.unique(values[known])
    if len(levels) > _FEW_VALUES:
        return Column(values)
    return Column(np.where(known, np.searchsorted(levels, values), np.nan), tuple(levels.tolist()))


def check_size(rows: int, count: int, most_columns: int) -> None:
    if rows < count + SPARE_ROWS:
        advice = " If each row is a variable, transpose the data." if count > 2 * rows else ""
        raise InputError(
            f"Too few rows: {counted(rows, 'sample')} of {counted(count, 'variable')}, where "
            f"at least {count + SPARE_ROWS:,} are needed. Record more samples, or use fewer "
            f"columns.{advice}"
        )
    check_limit("There are", count, "columns", most_columns, "Choose fewer.")


def numeric_frame(data: Data, most_columns: int) -> pd.DataFrame:
    """For the models that take only complete numbers."""
    observed = as_observed(data)
    names = data.columns if isinstance(data, pd.DataFrame) else observed.names
    frame = as_frame(pd.DataFrame(observed.usable_values().astype(np.float64), columns=names))
    check_size(len(frame), frame.shape[1], most_columns)
    return frame


def complete_rows(columns: Mapping[str, Column], notes: list[str]) -> Array:
    """A mask of the rows without missing values. It adds to `notes`."""
    gaps = {name: np.isnan(column.values) for name, column in columns.items()}
    complete = ~np.any(list(gaps.values()), axis=0)
    if complete.all():
        return complete
    counts = Counter({name: int(gap.sum()) for name, gap in gaps.items()})
    worst = listing((f"{name!r} ({count:,})" for name, count in counts.most_common() if count), 6)
    text = f"{complete.sum():,} of {len(complete):,} rows are complete"
    if complete.sum() < len(columns) + SPARE_ROWS:
        raise InputError(
            f"Only {text}, where at least {len(columns) + SPARE_ROWS} are needed. Values are "
            f"missing in {worst}: leave out those with most."
        )
    notes.append(f"{text}, and only those are used. Values are missing in {worst}.")
    differing = []
    for name, (values, _) in columns.items():
        kept = values[complete]
        lost = values[~complete & ~gaps[name]]
        error = np.nanstd(values) * np.sqrt(1 / len(kept) + 1 / max(len(lost), 1))
        if len(lost) > FEWEST_ROWS and abs(kept.mean() - lost.mean()) > 4 * error:
            differing.append(name)
    if differing:
        notes.append(
            f"The rows with missing values differ from the rest in {quoted(differing)}, so leaving "
            "them out can bias effects and make false edges."
        )
    return complete


def _beyond_a_gap(values: Array) -> Array:
    """A mask of the few values, at either end, that a wide gap parts from all the rest."""
    low, middle, high = np.quantile(values, [0.25, 0.5, 0.75])
    deviation = (high - low) / 1.349  # as it would be for a Gaussian
    beyond = np.zeros(len(values), bool)
    for distance in (values - middle, middle - values) if deviation else ():
        ends = np.unique(distance)[-_MOST_WILD - 1 :]
        after_gap = (ends[1:] > _WILD_GAP * ends[:-1]) & (ends[1:] > _WILD_DISTANCE * deviation)
        for start in ends[1:][after_gap]:
            if (distance >= start).sum() <= max(_MOST_WILD, len(values) / 100):
                beyond |= distance >= start
    return beyond


def misreadings(values: Array, condition: Array) -> Array:
    """A mask of the few values that are far from all the rest, and not usual for their condition.

    A long tail has gaps too, so in a column with one, only values of the wrong sign count.
    """
    wild = _beyond_a_gap(values)
    rest = values[~wild]
    if wild.any() and np.mean((rest - rest.mean()) ** 4) > 9 * rest.var() ** 2:
        wild &= ((values < 0) != (np.median(rest) < 0)) & (np.abs(values) > 5 * np.ptp(rest))
    usual = np.bincount(condition, wild) > np.bincount(condition) / 2
    return wild & ~usual[condition]
