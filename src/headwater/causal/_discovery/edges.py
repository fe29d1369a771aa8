"""The effects along a fitted graph, and how far to trust each one."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import stats

from headwater.causal._discovery.linear import LinearSearch
from headwater.causal._discovery.orders import Graph
from headwater.causal.measurements import is_coarse
from headwater.core.arrays import Array, standardise
from headwater.core.stats.marginals import looks_gaussian
from headwater.measure.independence import RankFeatures, dithered

CONFIDENCE_LIMIT = 0.8
_DEPENDENCE_LEVEL, _DEPENDENCE_LIMIT, _SIZE_LIMIT = 0.005, 0.001, 0.04
_MOST_ROWS_TESTED = 20_000
_WILD, _MOST_WILD = 6.0, 5


@dataclass(frozen=True)
class Edge:
    """One direct effect, in the units of the two columns.

    Attributes
    ----------
    cause, effect : str
    weight, stderr : float
        The standard error takes the graph as given.
    confidence : float or None
        The share of bootstrap refits that have this edge in this direction, if there were any.
    verdict : "supported", "ambiguous", "dependent" or "required"
    reason : str
        It explains any doubt.
    """

    cause: str
    effect: str
    weight: float
    stderr: float
    confidence: float | None
    verdict: Literal["supported", "ambiguous", "dependent", "required"]
    reason: str


@dataclass(frozen=True, eq=False)
class Effects:
    weights: Array
    stderr: Array
    residuals: Array


def _with_errors(
    search: LinearSearch, child: int, parents: list[int]
) -> tuple[Array, Array, Array]:
    """The larger of the usual error and White's, which a few wild rows cannot shrink."""
    weights, residual = search.regress(child, parents)
    influence = np.linalg.solve(search.cov[parents][:, parents], search.columns[parents])
    variance = np.maximum(
        influence**2 @ residual**2, (influence**2).sum(axis=1) * (residual**2).mean()
    )
    return weights, np.sqrt(variance / search.rows / (search.rows - len(parents) - 1)), residual


def estimate(search: LinearSearch, graph: Graph) -> Effects:
    """Least squares, less the edges that lose most of their evidence under the robust error."""
    weights, stderr = np.zeros((2, search.count, search.count))
    residuals = np.empty_like(search.data)
    for child, chosen in enumerate(graph.parents):
        parents = list(chosen)
        while True:
            found, errors, residuals[:, child] = _with_errors(search, child, parents)
            evidence = np.where(search.rules.required[child, parents], np.inf, found / errors) ** 2
            if not parents or evidence.min() > search.threshold / 2:
                break
            del parents[evidence.argmin()]
        weights[child, parents], stderr[child, parents] = found, errors
    return Effects(weights, stderr, residuals)


def dependent_noise(data: Array, residuals: Array, mask: Array, rng: np.random.Generator) -> Array:
    """[i, j]: whether i's residual depends on j's, or on j where that is its parent."""
    if len(data) > _MOST_ROWS_TESTED:
        rows = rng.choice(len(data), _MOST_ROWS_TESTED, replace=False)
        data, residuals = data[rows], residuals[rows]
    # The more of a residual's variance lies in its tails, the more a leak upsets its bulk.
    bulk = stats.iqr(standardise(residuals), axis=0, scale="normal")
    count, noise = len(mask), dithered(residuals, rng, np.clip(0.9 - 0.7 * bulk, 0.15, 0.6))
    tested = np.hstack([~np.eye(count, dtype=bool), mask])
    others = np.hstack([noise, data])
    level = _DEPENDENCE_LEVEL / max(count * (count - 1) / 2 + mask.sum(), 1)
    size, p_value = np.zeros(tested.shape), np.ones(tested.shape)
    noises, causes = RankFeatures.of(noise), RankFeatures.of(data)
    size[:, :count], p_value[:, :count] = noises.against(noises)
    for child in np.flatnonzero(mask.any(axis=1)):
        at = child, count + np.flatnonzero(mask[child])
        size[at], p_value[at] = (
            x[0] for x in noises.among([child]).against(causes.among(mask[child]))
        )
    found = (p_value < level) & (size > _DEPENDENCE_LIMIT)
    # A hidden cause mostly ties the sizes of two noises, which a narrow test sees much sooner.
    sizes = standardise(np.exp(-(others**2) / 4))
    tied = np.abs(sizes[:, :count].T @ sizes) / len(data)
    found |= tied > max(stats.norm.isf(level / 2) * 1.1 / np.sqrt(len(data)), _SIZE_LIMIT)
    found &= tested
    return found[:, :count] | found[:, count:]


def _linked(first: Array, second: Array) -> Array:
    """The Boolean matrix product, through BLAS."""
    return first.astype(np.float32) @ second.astype(np.float32) > 0


def reversible(mask: Array, fixed: Array) -> Array:
    """The edges whose direction follows neither from the `fixed` ones nor from independences.

    This is the pattern of Hoyer et al. (2008): colliders, then the first three of Meek's rules.
    """
    apart = ~(mask | mask.T | np.eye(len(mask), dtype=bool))
    known = mask & (fixed | _linked(mask, apart))
    while True:
        loose = mask & ~known
        forced = _linked(known, known) | _linked(apart, known.T)
        for effect, cause in np.argwhere(loose & ~forced):
            middle = known[effect] & (loose[cause] | loose[:, cause])
            forced[effect, cause] = apart[np.ix_(middle, middle)].any()
        if not (loose & forced).any():
            return loose
        known |= loose & forced


@dataclass(frozen=True, eq=False)
class Doubts:
    """Why edges may be wrong. Each mask is over the edges, but `dependent` is over all pairs.

    A cause with dependent noise may be standing in for a hidden variable, and then the effect's
    other edges are there to correct for it. So all the edges into that effect are `tainted`.
    """

    gaussian: Array
    unequal: Array
    close: Array
    serial: Array
    coarse: Array
    dependent: Array
    tainted: Array
    coarse_columns: Array
    variance_ratio: float  # of the largest noise to the smallest; 1 if they may be equal


def _variance_ratio(residuals: Array, freedom: Array) -> float:
    """The test allows for the tails of the noise, as Bartlett's does not."""
    logs = np.log((residuals**2).sum(axis=0) / freedom)
    weights = freedom / np.maximum(stats.kurtosis(residuals, fisher=False) - 1, 0.5)
    statistic = weights @ (logs - np.average(logs, weights=weights)) ** 2
    return float(np.exp(np.ptp(logs))) if stats.chi2.sf(statistic, len(logs) - 1) < 0.005 else 1.0


def _serial(search: LinearSearch, effects: Effects) -> Array:
    """The edges that chance could give, once the likeness of neighbouring rows is allowed for."""
    noise, own = (
        (columns[1:] * columns[:-1]).mean(axis=0)
        for columns in (standardise(effects.residuals), search.data)
    )
    shared = np.clip(np.outer(noise, own), 0, 1 - 1e-9)
    inflation = (1 + shared) / (1 - shared)  # Bartlett's, for two first-order autoregressions
    return (inflation > 1.2) & (
        effects.weights**2 < search.threshold * inflation * effects.stderr**2
    )


def _nearly_gaussian(noise: Array) -> bool:
    """Whether it looks Gaussian, if only without a few wild rows: those may be mere misreadings."""
    wild = np.abs(noise - np.median(noise)) > _WILD * stats.iqr(noise, scale="normal")
    tried = [noise, noise[~wild]] if 0 < wild.sum() <= _MOST_WILD else [noise]
    return any(looks_gaussian(standardise(values[:, None]))[0] for values in tried)


def doubt(search: LinearSearch, effects: Effects, close: Array, rng: np.random.Generator) -> Doubts:
    rules, mask, ratio = search.rules, effects.weights != 0, 1.0
    told = rules.required | ~rules.allowed.T
    gaussian = unequal = np.zeros_like(mask)
    if rules.units is None:
        normal = np.array([_nearly_gaussian(noise) for noise in effects.residuals.T])
        gaussian = reversible(mask, told | ~np.outer(normal, normal))
    else:
        ratio = _variance_ratio(effects.residuals * rules.units, search.rows - 1 - mask.sum(axis=1))
        unequal = reversible(mask, told) & (ratio > 1)
    coarse = np.array([is_coarse(column) for column in search.columns])
    dependent = dependent_noise(search.data, effects.residuals, mask, rng)
    return Doubts(
        gaussian,
        unequal,
        close & mask,
        _serial(search, effects),
        mask & (coarse[:, None] | (coarse & ~told)),
        dependent,
        mask & (mask @ dependent.any(axis=1))[:, None],
        coarse,
        ratio,
    )
