"""Data under several interventions: reading them, and the line through their means."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import median_low
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import scipy.linalg
from scipy import stats

from headwater.causal._scm import syntax
from headwater.causal._scm.arithmetic import evaluate
from headwater.causal._scm.refusals import check_known
from headwater.causal._scm.structure import Equation, Resolver, to_node
from headwater.causal.measurements import (
    check_independent,
    identifiers,
    picked,
    quoted,
    unit_scale,
    varies,
)
from headwater.core.arrays import Array
from headwater.core.errors import InputError, counted, inside, listing
from headwater.core.pytorch import evaluating
from headwater.core.validation import Data, as_observed, as_real

FEWEST_ROWS = 10
MOST_INTERVENTIONS = 100
_LARGEST = 1e60  # fourth powers of anything up to this stay finite
_LEVEL = 0.01  # the chance of any false finding among the tests of one call

Experiments: TypeAlias = Mapping[str, Data] | pd.DataFrame
Definition = Equation | Mapping[str, float]  # of a macro variable, in terms of columns


def as_frame(rows: Data) -> pd.DataFrame:
    """With text for its columns' names: X0, X1, ... if it had none.

    In a mapping of arrays, a stack of images called x gives the columns x_0_0, x_0_1 and so on.
    """
    if isinstance(rows, Mapping):
        parts = []
        for key, given in rows.items():
            values = np.atleast_1d(as_real(str(key), given))
            names = ["_".join(map(str, (key, *index))) for index in np.ndindex(values.shape[1:])]
            parts.append(pd.DataFrame(values.reshape(len(values), len(names)), columns=names))
        sizes = sorted(set(map(len, parts)))
        if len(sizes) != 1:
            raise InputError(f"The arrays have {listing(sizes) or 'no'} rows. Give them alike.")
        return pd.concat(parts, axis=1)
    if not isinstance(rows, pd.DataFrame):
        rows = pd.DataFrame(as_observed(rows).values)
    return rows.add_prefix("X" if list(rows) == list(range(rows.shape[1])) else "")


def read_experiments(data: Experiments, by: str | None, fewest: int = 2) -> dict[str, pd.DataFrame]:
    """A table for each intervention. If one intervention is enough, its table may stand alone."""
    if by is not None:
        if not isinstance(data, pd.DataFrame) or by not in data:
            raise InputError(f"by is {by!r}, so the data must be one DataFrame with that column.")
        if missing := data[by].isna().sum():
            raise InputError(
                f"{by!r} is missing in {counted(missing, 'row')}. Name each row's intervention."
            )
        groups = data.groupby(by, sort=False, observed=True)
        data = {name: rows.drop(columns=by) for name, rows in groups}
    if not isinstance(data, Mapping):
        if fewest > 1:
            raise InputError(
                "The data must map each intervention's name to its table, or be one DataFrame "
                "with by= naming the column of interventions."
            )
        data = {"data": data}
    if not fewest <= len(data) <= MOST_INTERVENTIONS:
        raise InputError(
            f"The data hold {counted(len(data), 'intervention')}, where {fewest} to "
            f"{MOST_INTERVENTIONS} are needed. Give each its own table, or its own label."
        )
    frames = {}
    for name, rows in zip(map(str, data), data.values(), strict=True):
        with inside(f"Under {name!r}"):
            if name in frames:
                raise InputError("two interventions have this name. Rename one.")
            frames[name] = as_frame(rows)
            if len(frames[name]) < FEWEST_ROWS:
                raise InputError(
                    f"there are {len(frames[name])} rows, and at least {FEWEST_ROWS} are needed. "
                    "Record more, or leave it out."
                )
    return frames


def columns_of(frame: pd.DataFrame, names: list[str]) -> Array:
    check_known(names, dict.fromkeys(frame), "There is no column")
    chosen = frame[names]
    for name in chosen.columns[chosen.columns.duplicated()]:
        raise InputError(f"Several columns are called {name!r}. Rename them.")
    values = as_observed(chosen).values.astype(np.float64)
    for name, size in zip(names, abs(values).max(axis=0), strict=True):
        if size and not 1 / _LARGEST < size < _LARGEST:
            raise InputError(
                f"The values of {name!r} reach {size:.2g}, and that must be between "
                f"{1 / _LARGEST:g} and {_LARGEST:g}. Change its units."
            )
    return values


def read_definition(key: str, given: Definition, columns: list[str]) -> syntax.Node:
    """A column's name, weights, an expression or a function, as an expression in the columns."""
    place = f"tau.{key}"
    if isinstance(given, Mapping):
        node = syntax.weighted_sum(zip(given, as_real(place, list(given.values())), strict=True))
    elif isinstance(given, str) and given in columns:
        node = syntax.name(given)
    else:
        originals = dict(zip(identifiers(columns), map(syntax.name, columns), strict=True))
        node = syntax.substitute(Resolver(originals).resolve(to_node(given, key), place), originals)
    if not syntax.names_in(node):
        raise InputError(f"{place} uses no column. Give it in terms of the micro variables.")
    return node


@evaluating()
def macro_values(nodes: syntax.Nodes, frame: pd.DataFrame) -> Array:
    """A column for each macro variable."""
    names = syntax.names_in(*nodes.values())
    values = dict(zip(names, columns_of(frame, names).T, strict=True))
    columns = (np.broadcast_to(evaluate(node, values), len(frame)) for node in nodes.values())
    return np.column_stack(list(map(as_real, nodes, columns)))


class Line(NamedTuple):
    """effects = causes @ slope + a constant, fitted to several interventions."""

    slope: Array  # (causes, effects)
    errors: Array  # the standard errors of a column of the slope, if the residuals' deviation is 1
    moved: int  # how many directions of the causes the interventions move
    leverage: Array  # of each intervention's mean; at 1, the line has to pass through it


def fit_line(causes: Sequence[Array], effects: Array, names: Sequence[str]) -> Line:
    """Slopes from the interventions' means where those move, and from within them elsewhere.

    The first kind is an instrumental-variable estimate, which hidden common causes do not bias.
    `causes` has a table for each intervention, and `effects` all their rows in turn.
    """
    pooled = np.vstack(causes)
    sizes = np.array(list(map(len, causes)))
    needed = len(names) + len(sizes) + FEWEST_ROWS
    if len(pooled) < needed:
        raise InputError(
            f"Too few rows: {len(pooled):,} for {counted(len(names), 'cause')}, where at least "
            f"{needed:,} are needed. Record more, or use fewer."
        )
    if constant := picked(names, ~varies(pooled)):
        raise InputError(
            f"No effect can be seen of {quoted(constant)}, which no intervention or noise ever "
            "changes. Leave that out."
        )
    x, scale = unit_scale(pooled)
    check_independent(x, names)
    means = np.add.reduceat(x, sizes.cumsum() - sizes) / sizes[:, None]
    between = means.repeat(sizes, axis=0)
    share, axes = scipy.linalg.eigh(between.T @ between, x.T @ x)
    # Chance spreads the means by up to this, and an instrument must be well beyond it.
    chance = (np.sqrt(len(sizes) - 1) + np.sqrt(len(names)) + 2) ** 2
    strong = share * (len(x) - len(sizes)) > 2 * chance * (1 - share)
    instruments = np.where(strong, between @ axes, (x - between) @ axes)
    influence = np.linalg.solve(instruments.T @ x, instruments.T) / scale[:, None]
    spanned = np.linalg.qr(np.sqrt(sizes)[:, None] * np.c_[sizes > 0, means @ axes[:, strong]]).Q
    return Line(
        influence @ (effects - effects.mean(axis=0)),
        np.linalg.norm(influence, axis=1),
        strong.sum(),
        (spanned**2).sum(axis=1),
    )


def usual_deviation(parts: Iterable[Array]) -> float:
    """The lower median among the interventions where a variable varies, so that no one sets it."""
    return float(median_low([part.std() for part in parts if varies(part)] or [0.0]))


def critical(tests: int, rows: int) -> float:
    """The size that the largest of so many t statistics reaches only rarely by chance."""
    return float(stats.t.isf(_LEVEL / 2 / tests, rows - 1))
