"""One column at a time: its ranks, its autocorrelation time, and whether it looks Gaussian."""

import numpy as np
from scipy.special import ndtri
from scipy.stats import rankdata

from headwater.core.arrays import Array, autocorrelation, standardise


def ranks(values: Array) -> Array:
    """Each column's ranks from 1, with ties averaged."""
    return rankdata(values, axis=0)


def ranked(values: Array) -> Array:
    """Each column's ranks, with mean 0 and variance 1."""
    return standardise(ranks(values))


def normal_scores(values: Array, offset: float = 0.0) -> Array:
    """Each column's ranks as quantiles of the standard normal; `offset` ½ takes the midpoints."""
    return ndtri((ranks(values) - offset) / (len(values) + 1 - 2 * offset))


# Far in the tail of χ² with two degrees of freedom, because ICA seeks out non-Gaussian directions.
_GAUSSIAN_LIMIT = 25.0
# A pure tone never decorrelates, so it has almost no independent rows, yet is plainly not Gaussian.
_FEWEST_EFFECTIVE_ROWS = 500

# For a standard normal y, the variances of exp(-y²/2) and of y exp(-y²/2), less the parts that lie
# along 1, y and y², which standardising fixes.
_TAILS_VARIANCE = 3**-0.5 - 9 / 16
_SKEW_VARIANCE = 3**-1.5 - 1 / 8


def autocorrelation_time(correlation: Array, lags: int | None = None) -> Array:
    """How many rows are worth one independent row: Bartlett's sum, for each column.

    `correlation` is that of the averaged quantity at lags 0, 1, 2 and so on. For a product of
    independent series, it is the product of theirs. By default a tenth of the lags count.
    """
    return 1 + 2 * correlation[1 : lags or len(correlation) // 10].sum(axis=0)


def looks_gaussian(sources: Array) -> Array:
    """For each standardised column, whether its tails and its skew pass a χ² test as Gaussian."""
    rows = len(sources)
    bell = np.exp(-(sources**2) / 2)
    tails = bell.mean(axis=0) - 2**-0.5
    skew = (sources * bell).mean(axis=0)
    statistic = tails**2 / _TAILS_VARIANCE + skew**2 / _SKEW_VARIANCE
    # For a Gaussian process, these contrasts decorrelate at least as fast as the cube of it.
    correlations = (np.abs(autocorrelation(source[:, None])[:, 0]) for source in sources.T)
    times = [autocorrelation_time(rho * rho * rho) for rho in correlations]
    effective = np.maximum(rows / np.array(times), min(rows, _FEWEST_EFFECTIVE_ROWS))
    return statistic * effective < _GAUSSIAN_LIMIT
