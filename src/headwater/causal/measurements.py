"""Columns of measurements: their names, their scales, and what in them would mislead a fit."""

import re
from collections.abc import Iterable, Sequence
from itertools import compress

import numpy as np

from headwater.causal._scm import syntax
from headwater.core.arrays import Array, standardise
from headwater.core.errors import InputError, listing

# A column that the others predict this closely, as a share of its deviation, has no noise.
_LEAST_NOISE = 1e-6
# The chance that two rows share a value. Twelve equally likely values exceed it.
_MOST_TIES = 0.08
# A point mass, as at a sensor's ceiling, has this many times the rows of the values beside it.
POINT_MASS = 4
# The share of rows in a point mass that is enough to make an effect look like a cause.
MOST_AT_ONE_VALUE = 0.02
# Fewer rows than this share a value by chance.
_LEAST_MASS = 10


def quoted(names: Iterable[str], limit: int = 12) -> str:
    return listing(map(repr, names), limit)


def rounded(value: float, digits: int = 4) -> str:
    """At least so many digits, and no exponent on everyday numbers."""
    return f"{value:,.0f}" if 10**digits - 0.5 <= abs(value) < 1e9 else f"{value:.{digits}g}"


def picked(names: Iterable[str], mask: Iterable[object]) -> list[str]:
    return list(compress(names, mask))


def varies(values: Array) -> Array:
    """For each column, whether its values differ by more than rounding."""
    return np.ptp(values, axis=0) > 4 * np.finfo(np.float64).eps * np.abs(values).max(axis=0)


def largest_point_mass(values: Array) -> float:
    """The share of rows in the largest point mass."""
    counts = np.unique(values, return_counts=True)[1]
    beside = np.maximum(np.append(counts[1:], 0), np.append(0, counts[:-1]))
    return float((counts * (counts > POINT_MASS * beside)).max() / len(values))


def is_coarse(values: Array) -> bool:
    """Whether a column is discrete or heavily tied."""
    counts = np.unique(values, return_counts=True)[1]
    tied = counts @ (counts - 1.0) > _MOST_TIES * len(values) * (len(values) - 1)
    largest_allowed = max(MOST_AT_ONE_VALUE, _LEAST_MASS / len(values))
    return bool(tied) or largest_point_mass(values) > largest_allowed


def unit_scale(values: Array) -> tuple[Array, Array]:
    """Standardised columns and their deviations, without overflow or underflow in any units."""
    centred = (values - values.mean(axis=0)) * varies(values)
    reach = np.abs(centred).max(axis=0)
    centred /= np.where(reach > 0, reach, 1.0)
    scale = centred.std(axis=0)
    return centred / np.where(scale > 0, scale, 1.0), scale * reach


def z_scores(column: Array) -> Array:
    """`standardise` for one column."""
    return standardise(column[:, None])[:, 0]


def less_fit(values: Array, design: Array) -> Array:
    """What least squares on the columns of `design` leaves."""
    return values - design @ np.linalg.lstsq(design, values)[0]


def spectral_radius(matrix: Array) -> float:
    return float(abs(np.linalg.eigvals(matrix)).max(initial=0.0))


def check_independent(standard: Array, names: Sequence[str]) -> None:
    """Refuse standardised columns of which one is a weighted sum of others."""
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
    fit = set(filter(syntax.is_name, names))
    taken = {*fit, *syntax.KEYWORDS}
    usable = []
    for name in names:
        if name not in fit:
            name = re.sub(r"\W+", "_", name).strip("_")
            name = fresh(name if syntax.NAME.fullmatch(name) else f"X{name}", taken)
        usable.append(name)
    return usable


def fresh(stem: str, taken: set[str]) -> str:
    """A name that is not taken, and now is."""
    while stem in taken:
        stem += "_"
    taken.add(stem)
    return stem
