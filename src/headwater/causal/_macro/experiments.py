"""Data under several interventions: reading them, and the line through their means."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import scipy.linalg
from scipy import stats

from headwater.causal._scm import syntax
from headwater.causal._scm.arithmetic import evaluate
from headwater.causal._scm.problem_files import inside
from headwater.causal._scm.structure import Resolver, to_node
from headwater.causal.measurements import (
    check_independent,
    identifiers,
    picked,
    quoted,
    unit_scale,
    varies,
)
from headwater.core.arrays import Array
from headwater.core.errors import InputError, counted, listing, suggestion
from headwater.core.validation import as_observed, as_real

FEWEST_ROWS, MOST_INTERVENTIONS = 10, 100
_LARGEST = 1e60


def _from_arrays(arrays: Mapping[Any, Any]) -> pd.DataFrame:
    """A stack of images called x gives the columns x_0_0, x_0_1 and so on."""
    parts = []
    for key, given in arrays.items():
        values = np.atleast_1d(as_real(str(key), given))
        names = ["_".join(map(str, (key, *at))) for at in np.ndindex(values.shape[1:])]
        parts.append(pd.DataFrame(values.reshape(len(values), len(names)), columns=names))
    if len(sizes := {len(part) for part in parts}) != 1:
        raise InputError(f"The arrays have {listing(sorted(sizes)) or 'no'} rows. Give them alike.")
    return pd.concat(parts, axis=1)


def image_columns(name: str, columns: Sequence[str]) -> list[str]:
    return list(filter(re.compile(re.escape(name) + r"(_\d+)+").fullmatch, columns))


def as_frame(rows: Any) -> pd.DataFrame:
    """With text for its columns' names: X0, X1, ... if it had none."""
    if isinstance(rows, Mapping):
        rows = _from_arrays(rows)
    if not isinstance(rows, pd.DataFrame):
        rows = pd.DataFrame(as_observed(rows).values)
    unnamed = list(rows.columns) == list(range(rows.shape[1]))
    return rows.rename(columns=lambda name: f"X{name}" if unnamed else str(name))


def _split(data: Any, by: str) -> dict[Any, pd.DataFrame]:
    if not isinstance(data, pd.DataFrame) or by not in data:
        raise InputError(f"by is {by!r}, so the data must be one DataFrame with that column.")
    if missing := int(data[by].isna().sum()):
        raise InputError(
            f"{by!r} is missing in {counted(missing, 'row')}. Name each row's intervention."
        )
    groups = data.groupby(by, sort=False, observed=True)
    return {name: rows.drop(columns=by) for name, rows in groups}


def read_experiments(data: Any, by: str | None, fewest: int = 2) -> dict[str, pd.DataFrame]:
    given = data if by is None else _split(data, by)
    if fewest == 1 and not isinstance(given, Mapping):
        given = {"data": given}
    if not isinstance(given, Mapping):
        raise InputError(
            "The data must map each intervention's name to its table, or be one DataFrame with "
            "by= naming the column of interventions."
        )
    if not fewest <= len(given) <= MOST_INTERVENTIONS:
        raise InputError(
            f"The data hold {counted(len(given), 'intervention')}, where {fewest} to "
            f"{MOST_INTERVENTIONS} are needed. Give each its own table, or its own label."
        )
    frames: dict[str, pd.DataFrame] = {}
    for name, rows in given.items():
        with inside(f"Under {str(name)!r}"):
            if str(name) in frames:
                raise InputError("two interventions have this name. Rename one.")
            frames[str(name)] = frame = as_frame(rows)
            if len(frame) < FEWEST_ROWS:
                raise InputError(
                    f"there are {len(frame)} rows, and at least {FEWEST_ROWS} are needed. Record "
                    "more, or leave it out."
                )
    return frames


def columns_of(frame: pd.DataFrame, names: Sequence[str]) -> Array:
    known = Counter(frame.columns)
    for name in names:
        if known[name] > 1:
            raise InputError(f"Several columns are called {name!r}. Rename them.")
        if name not in known:
            raise InputError(
                f"There is no column {name!r}."
                + (suggestion(str(name), known) or f" There are {quoted(known)}.")
            )
    values = as_observed(frame[list(names)]).values.astype(np.float64)
    for name, size in zip(names, np.abs(values).max(axis=0), strict=True):
        if size and not 1 / _LARGEST < size < _LARGEST:
            raise InputError(
                f"The values of {name!r} reach {size:.2g}, and that must be between "
                f"{1 / _LARGEST:g} and {_LARGEST:g}. Change its units."
            )
    return values


def macro_inputs(key: str, given: Any, columns: Sequence[str]) -> list[str]:
    """The columns that one entry of τ reads."""
    if isinstance(given, Mapping):
        return list(given)
    if isinstance(given, str) and given in columns:
        return [given]
    original = dict(zip(identifiers(columns), columns, strict=True))
    node = Resolver(original).resolve(to_node(given, key), f"tau.{key}")
    return [original[name] for name in syntax.names_in(node)]


def macro_values(key: str, given: Any, frame: pd.DataFrame) -> Array:
    """One entry of τ: a column's name, weights for columns, an expression or a function."""
    known = list(frame.columns)
    if not (names := macro_inputs(key, given, known)):
        raise InputError(f"tau.{key} uses no column. Give it in terms of the micro variables.")
    values = columns_of(frame, names)
    if isinstance(given, Mapping):
        return values @ as_real(f"tau.{key}", list(given.values()))
    if isinstance(given, str) and given in known:
        return values[:, 0]
    usable = dict(zip(known, identifiers(known), strict=True))
    inputs = {usable[name]: column for name, column in zip(names, values.T, strict=True)}
    node = Resolver(inputs).resolve(to_node(given, key), f"tau.{key}")
    with np.errstate(all="ignore"):
        return as_real(key, np.broadcast_to(evaluate(node, inputs), len(frame)))


@dataclass(frozen=True, eq=False)
class Line:
    """effects = intercept + causes @ slope, fitted to several interventions."""

    slope: Array  # (causes, effects)
    intercept: Array
    covariance: Array  # of a column of the slope, for each unit of the residuals' variance
    moved: int  # how many directions of the causes the interventions move
    leverage: Array  # of each intervention's mean; at 1, the line has to pass through it


def fit_line(causes: Sequence[Array], effects: Sequence[Array], names: Sequence[str]) -> Line:
    """Slopes from the interventions' means where those move, and from within them elsewhere.

    The first kind is an instrumental-variable estimate, which hidden common causes do not bias.
    """
    pooled, sizes = np.vstack(causes), np.array([len(part) for part in causes])
    if len(pooled) < len(names) + len(sizes) + FEWEST_ROWS:
        raise InputError(
            f"Too few rows: {len(pooled):,} for {counted(len(names), 'cause')}, where at least "
            f"{len(names) + len(sizes) + FEWEST_ROWS:,} are needed. Record more, or use fewer."
        )
    if not (live := varies(pooled)).all():
        raise InputError(
            f"No effect can be seen of {quoted(picked(names, ~live))}, which "
            "no intervention or noise ever changes. Leave that out."
        )
    x, scale = unit_scale(pooled)
    check_independent(x, names)
    y, owner = np.vstack(effects), np.repeat(np.arange(len(sizes)), sizes)
    means = np.add.reduceat(x, np.cumsum(sizes) - sizes) / sizes[:, None]
    share, axes = scipy.linalg.eigh((means.T * sizes) @ means, x.T @ x)
    # Chance gives the means a spread of up to this, and an instrument must be well beyond it.
    chance = (np.sqrt(len(sizes) - 1) + np.sqrt(len(names)) + 2) ** 2
    strong = share * (len(x) - len(sizes)) > 2 * chance * (1 - share)
    instruments = np.where(strong, means[owner] @ axes, (x - means[owner]) @ axes)
    influence = np.linalg.solve(instruments.T @ x, instruments.T) / scale[:, None]
    slope = influence @ (y - y.mean(axis=0))
    spanned = np.linalg.qr(np.sqrt(sizes)[:, None] * np.c_[sizes > 0, means @ axes[:, strong]])[0]
    return Line(
        slope,
        y.mean(axis=0) - pooled.mean(axis=0) @ slope,
        influence @ influence.T,
        int(strong.sum()),
        (spanned**2).sum(axis=1),
    )


def usual_deviation(parts: Iterable[Array]) -> float:
    """The lower median among the interventions where a variable varies, so that no one sets it."""
    deviations = [part.std() for part in parts if varies(part)]
    return float(np.quantile(deviations, 0.5, method="lower")) if deviations else 0.0


def critical(tests: int, rows: int, level: float = 0.01) -> float:
    """The size that no more than `level` of sets of so many t statistics reach by chance."""
    return float(stats.t.isf(level / 2 / max(tests, 1), max(rows - 1, 1)))
