"""Check tables of samples, and keep a few extreme rows from deciding a score."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from headwater.core.arrays import Array
from headwater.core.errors import InputError, counted, listing, warn
from headwater.core.validation import Data, as_table

R = TypeVar("R")

_RATIO = 5.0  # how many times as far from the median an outlier is as the values before it
_FEW = 25  # the most outliers in a column that no gap sets apart
_NEGLIGIBLE = 0.01  # a change of a score that is not worth leaving rows out for


def paired(a: ArrayLike, b: ArrayLike, names: tuple[str, str] = ("a", "b")) -> tuple[Array, Array]:
    """Two tables of the same rows, neither of them constant."""
    a = as_table(names[0], a, fewest=10)
    b = as_table(names[1], b, fewest=10)
    if len(a) != len(b):
        raise InputError(
            f"{names[0]} has {len(a):,} rows and {names[1]} has {len(b):,}. They must describe the "
            "same samples, one a row, in the same order."
        )
    for name, table in zip(names, (a, b), strict=True):
        if not np.ptp(table, axis=0).any():
            raise InputError(f"Every column of {name} is constant, so there is nothing to compare.")
    return a, b


def column_names(table: Data) -> list[str] | None:
    """A data frame's column names as text, unless they only number the columns from 0."""
    names = [str(name) for name in getattr(table, "columns", ())]
    return None if names == [str(k) for k in range(len(names))] else names


def as_frame(table: Data) -> Data:
    """Polars and Arrow tables, and arrays of text, as pandas has them. Others stay as they are."""
    if hasattr(table, "to_pandas"):
        return table.to_pandas()
    if isinstance(table, pd.Series) or getattr(getattr(table, "dtype", 0), "kind", "f") in "USO":
        return pd.DataFrame(np.asarray(table)).infer_objects()
    return table


def _outlying(column: Array, ratio: float) -> Array:
    """Values far beyond the rest, in distance from the median. Zero distances are not counted.

    A limit in standard or median absolute deviations would also take blinks, spikes and sparse
    codes, which fill the range up to their peaks.
    """
    distance = np.abs(column - np.median(column))
    ordered = np.sort(distance[distance > 0])[::-1]
    count = len(ordered)
    if count < 8:
        return np.zeros(len(column), bool)
    few = max(count // 20, 1)
    third = count // 3
    gaps = ordered[:third] / ordered[1 : third + 1]
    repeated = (ordered[:third] == ordered[0]) & (gaps > 4 * ratio)  # a code for missing values
    cuts = np.flatnonzero(repeated | ((gaps > ratio) & (np.arange(third) < few)))
    beyond = cuts[-1] + 1 if len(cuts) else 0
    return distance > ratio * ordered[beyond + (0 if beyond > few else min(few, _FEW))]


def outlying_cells(table: Array, ratio: float = _RATIO) -> Array:
    """A mask of the table's outliers. No column's units or offset changes it."""
    return np.array([_outlying(column, ratio) for column in np.ascontiguousarray(table.T)]).T


def outlying_rows(*tables: Array, ratio: float = _RATIO) -> Array:
    """A mask of the rows that hold an outlier in any of the tables.

    Rows that another table marks with a sparse column, such as a rare class, are no outliers.
    """
    of_each = [outlying_cells(table, ratio).any(axis=1) for table in tables]
    rows = np.any(of_each, axis=0)
    for table, flagged in zip(tables, of_each, strict=True):
        others = rows & ~flagged
        if others.any():
            events = table != np.median(table, axis=0)
            explained = 2 * events[others].sum(axis=0) > events.sum(axis=0)
            rows &= flagged | ~events[:, explained].any(axis=1)
    return rows


def robust_score(
    score: Callable[[Array], R], outliers: Array, figures: Callable[[R], Any] = np.asarray
) -> R:
    """`score(mask)` of all the rows; or, with a warning, of the rest if outliers matter."""
    whole = score(np.ones_like(outliers))
    if not outliers.any():
        return whole
    rows = (
        f"{counted(outliers.sum(), 'row')} ({listing(np.flatnonzero(outliers), 6)}, "
        "counting from 0)"
    )
    if outliers.mean() > 0.5 or (~outliers).sum() < 5:
        warn(
            f"{rows} hold extreme values, which may decide the result, and are too many to leave "
            "out. Check for codes of missing values, or transform the columns."
        )
        return whole
    rest = score(~outliers)
    before = np.ravel(figures(whole))
    after = np.ravel(figures(rest))
    change = ""
    if before.shape == after.shape:
        if np.allclose(before, after, rtol=0, atol=_NEGLIGIBLE):
            return whole
        worst = np.nan_to_num(np.abs(before - after)).argmax()
        change = f" With them, a score of {after[worst]:.3f} would be {before[worst]:.3f}."
    warn(
        f"Extreme values in {rows} would decide the result, so those rows were left out.{change} "
        "Check for codes of missing values, such as -9999."
    )
    return rest
