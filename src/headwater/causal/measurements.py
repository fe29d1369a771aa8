"""Tables of measurements, checked for what would mislead a causal fit."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from headwater.causal._scm import syntax
from headwater.core.arrays import Array
from headwater.core.errors import InputError, counted, listing, suggestion
from headwater.core.validation import as_observed, check_positive

FEWEST_PAIRED_ROWS, _SPARE_ROWS = 30, 20
# A column that the others predict this closely, as a share of its deviation, has no noise.
_LEAST_NOISE = 1e-6
# The chance that two rows share a value. Twelve equally likely values exceed it.
_MOST_TIES = 0.08
# A point mass has POINT_MASS times the rows of the values beside it, as at a sensor's ceiling.
POINT_MASS, MOST_AT_ONE_VALUE, _LEAST_MASS = 4, 0.02, 10
_MOST_STRAYS, _STRAY = 5, 20.0


def quoted(names: Iterable[str], limit: int = 12) -> str:
    return listing(map(repr, names), limit)


def rounded(value: float, digits: int = 4) -> str:
    """At least so many digits, and no exponent on everyday numbers."""
    return f"{value:,.0f}" if 10**digits - 0.5 <= abs(value) < 1e9 else f"{value:.{digits}g}"


def links(mask: Array, names: Sequence[str], sign: str = "->") -> str:
    """The entries of a mask, which is indexed [effect, cause], in words."""
    return listing(f"{names[j]} {sign} {names[i]}" for j, i in np.argwhere(mask.T).tolist())


def left_out_note(left_out: Mapping[str, str]) -> str:
    """Every column that is not in a model, whatever the reason."""
    named = listing((f"{name!r} ({why})" for name, why in left_out.items()), len(left_out))
    return (
        f"Left out: {named}. A column that is left out may be a hidden cause of the others, and so "
        "make false edges."
    )


def check_probability(name: str, value: Any) -> float:
    if check_positive(name, value) >= 1:
        raise InputError(f"{name} is {value:g}; it is a probability, and must be below 1.")
    return float(value)


def picked(names: Sequence[str], mask: Array) -> list[str]:
    return [name for name, wanted in zip(names, mask, strict=True) if wanted]


def varies(values: Array) -> Array:
    return np.ptp(values, axis=0) > 4 * np.finfo(np.float64).eps * np.abs(values).max(axis=0)


def largest_point_mass(values: Array) -> float:
    """The share of rows in the largest point mass."""
    counts = np.unique(values, return_counts=True)[1]
    beside = np.maximum(np.append(counts[1:], 0), np.append(0, counts[:-1]))
    return float((counts * (counts > POINT_MASS * beside)).max() / len(values))


def has_strays(values: Array) -> bool:
    """Whether a few values lie many times further out than all the rest, as -999 does."""
    far = np.sort(np.abs(values - np.median(values)))[-_MOST_STRAYS - 1 :]
    return bool(far[0] > 0 and (far[1:] > _STRAY * far[:-1]).any())


def is_coarse(values: Array) -> bool:
    """Whether a column is discrete or heavily tied."""
    counts = np.unique(values, return_counts=True)[1]
    tied = counts @ (counts - 1.0) > _MOST_TIES * len(values) * (len(values) - 1)
    return bool(tied) or largest_point_mass(values) > max(
        MOST_AT_ONE_VALUE, _LEAST_MASS / len(values)
    )


def unit_scale(values: Array) -> tuple[Array, Array]:
    """Standardised columns and their deviations, without overflow or underflow in any units."""
    centred = (values - values.mean(axis=0)) * varies(values)
    reach = np.abs(centred).max(axis=0)
    centred /= np.where(reach > 0, reach, 1.0)
    scale = centred.std(axis=0)
    return centred / np.where(scale > 0, scale, 1.0), scale * reach


def check_independent(standard: Array, names: Sequence[str]) -> None:
    _, strength, basis = np.linalg.svd(np.linalg.qr(standard, mode="r"))
    if strength[-1] < _LEAST_NOISE * np.sqrt(len(standard)):
        share = np.abs(basis[-1])
        involved = picked(names, share > 1e-3 * share.max())
        raise InputError(
            f"The columns {quoted(involved)} are collinear: one is a copy or a weighted sum of the "
            f"others to within {_LEAST_NOISE:g} of its spread, so their effects cannot be told "
            "apart. Leave one of them out."
        )


def identifiers(names: Sequence[str]) -> list[str]:
    """Names that equations can use: 'p44/42' becomes p44_42. Those that are fit stay."""
    fit = {n for n in names if syntax.NAME.fullmatch(n) and n not in syntax.KEYWORDS}
    taken, found = {*fit, *syntax.KEYWORDS}, []
    for name in names:
        if name not in fit:
            name = re.sub(r"\W+", "_", name).strip("_")
            name = fresh(name if syntax.NAME.fullmatch(name) else f"X{name}", taken)
        found.append(name)
    return found


def fresh(stem: str, taken: set[str]) -> str:
    """A name that is not taken, and now is."""
    while stem in taken:
        stem += "_"
    taken.add(stem)
    return stem


@dataclass(frozen=True, eq=False)
class Measurements:
    values: Array
    names: tuple[str, ...]

    @classmethod
    def of(cls, X: Any, most_columns: int) -> "Measurements":
        observed = as_observed(X)
        values = observed.usable_values().astype(np.float64)
        rows, count = values.shape
        labels = list(getattr(X, "columns", ()))
        if labels == list(range(len(labels))):
            labels = observed.names or [f"X{k}" for k in range(count)]
        names = tuple(map(str, labels))
        if repeated := [name for name, times in Counter(names).items() if times > 1]:
            raise InputError(f"Several columns are called {quoted(repeated)}. Rename them.")
        cls.check_size(rows, count, most_columns)
        return cls(values, names)

    @staticmethod
    def check_size(rows: int, count: int, most_columns: int) -> None:
        if rows < count + _SPARE_ROWS:
            flipped = " If each row is a variable, transpose the data." * (count > 2 * rows)
            raise InputError(
                f"Too few rows: {counted(rows, 'sample')} of {counted(count, 'variable')}, where "
                f"at least {count + _SPARE_ROWS:,} are needed. Record more samples, or use fewer "
                f"columns.{flipped}"
            )
        if count > most_columns:
            raise InputError(
                f"There are {count:,} columns and the limit is {most_columns}. Choose fewer."
            )

    def position(self, key: Any, place: str) -> int:
        """Of a column given by its name or its position."""
        if isinstance(key, str) and key in self.names:
            return self.names.index(key)
        if isinstance(key, int | np.integer) and not isinstance(key, bool):
            if str(key) in self.names:
                return self.names.index(str(key))
            if 0 <= key < len(self.names):
                return int(key)
        raise InputError(
            f"{place} names {key!r}, which is not a column. The columns are {quoted(self.names)}, "
            f"at positions 0 to {len(self.names) - 1}." + suggestion(str(key), self.names)
        )

    @cached_property
    def standard(self) -> "Standard":
        live = np.flatnonzero(varies(self.values))
        if len(live) < 2:
            raise InputError(
                f"Only {len(live)} of {counted(len(self.names), 'column')} varies, and a causal "
                "model needs at least 2 that do. Choose other columns."
            )
        data, scale = unit_scale(self.values[:, live])
        check_independent(data, [self.names[k] for k in live])
        # Neither key changes with a column's units, sign or place; the second breaks ties.
        odd = np.tanh(data).T @ np.cos(np.arange(len(data)))
        order = np.lexsort((np.abs(odd), np.abs(data).mean(axis=0).round(9)))
        sign = np.where(odd < 0, -1.0, 1.0)
        return Standard((data * sign)[:, order], (scale * sign)[order], live[order])

    def notes(self) -> Iterator[str]:
        live = varies(self.values)
        if still := picked(self.names, ~live):
            yield f"Constant, so no cause or effect can be seen: {quoted(still)}."
        if wild := picked(self.names, live & np.apply_along_axis(has_strays, 0, self.values)):
            yield (
                f"A few values of {quoted(wild)} lie over {_STRAY:g} times further out than the "
                "rest, and can hide or reverse edges. If they are codes for missing, drop them."
            )


@dataclass(frozen=True, eq=False)
class Standard:
    """The columns that vary, in a form that is the same whatever their units and order were."""

    data: Array
    scale: Array  # signed: data * scale is the centred original
    columns: Array  # where each came from

    def placed(self, matrix: Array, count: int) -> Array:
        """A matrix over these columns as one over all `count` original columns."""
        whole = np.zeros((count, count), matrix.dtype)
        whole[np.ix_(self.columns, self.columns)] = matrix
        return whole

    def in_units(self, effects: Array, count: int) -> Array:
        return self.placed(effects * self.scale[:, None] / self.scale, count) + 0.0
