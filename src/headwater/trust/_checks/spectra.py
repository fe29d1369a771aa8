"""Which pairs of sources their lagged covariances cannot tell apart."""

from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

from headwater.core.arrays import Array

_BLOCKS = 32


def spectral_gap(sources: Array, lags: Sequence[int]) -> Array:
    """[i, j]: the largest difference of their autocorrelations, in standard errors over blocks."""
    gap = np.zeros((sources.shape[1],) * 2)
    for lag in (lag for lag in lags if lag < len(sources) - _BLOCKS):
        products = sources[lag:] * sources[:-lag]
        energies = (sources[lag:] ** 2 + sources[:-lag] ** 2) / 2
        sums, sizes = (
            np.array([block.sum(axis=0) for block in np.array_split(part, _BLOCKS)])
            for part in (products, energies)
        )
        total = sizes.sum(axis=0) + 1e-300
        correlation = sums.sum(axis=0) / total
        variance = (((sums - correlation * sizes) / total) ** 2).sum(axis=0)
        error = np.sqrt(variance[:, None] + variance) + 1e-12
        gap = np.maximum(gap, np.abs(correlation[:, None] - correlation) / error)
    return gap


def chance_gap(lags: int, d: int, alpha: float) -> float:
    """What equal spectra can show. The fit seeks the widest gap, which may double its square."""
    return float(-np.sqrt(2) * stdtrit(_BLOCKS - 1, alpha / (lags * max(d * (d - 1), 1))))
