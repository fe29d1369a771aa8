"""Entropies of single variables, and a test of independence."""

from typing import NamedTuple

import numpy as np
from scipy import special, stats

from headwater.core.arrays import Array, autocorrelation
from headwater.core.stats.marginals import autocorrelation_time, ranks

GAUSSIAN_ENTROPY = (1 + np.log(2 * np.pi)) / 2  # at unit variance
# The deviation of the noise that `negentropy` adds, and the width of its histogram's cells.
_BLUR = 0.3
_CELL = _BLUR / 4
_KERNEL = np.exp(-((np.arange(-18, 19) * _CELL / _BLUR) ** 2) / 2)
_KERNEL /= _KERNEL.sum()
# HSIC's heat kernel as a cosine series. The next term would have under 1% of the first's weight.
_FREQUENCIES = np.arange(1, 9, dtype=np.float32)[:, None]
_DAMPING = np.exp(-(_FREQUENCIES**2) / 32)


def _blurred(values: Array, cell_size: float = _CELL) -> Array:
    """The masses of a grid from the least value up, once Gaussian noise is added."""
    from headwater.kernels.histograms import linear_bins

    mass = linear_bins(np.ascontiguousarray(values, np.float64), cell_size)
    return np.maximum(np.convolve(mass, _KERNEL), 1e-300)


def negentropy(values: Array, blur: float = _BLUR) -> float:
    """How far standardised values are from Gaussian, in nats, after a little noise is added.

    With the noise it is finite for discrete and bounded distributions, and it still falls whenever
    two independent variables are mixed, which is what makes it a contrast for independence.
    """
    cell = _CELL * blur / _BLUR
    mass = _blurred(values, cell)
    variance = 1 + blur**2 + cell**2 / 6
    return float(GAUSSIAN_ENTROPY + np.log(variance / cell**2) / 2 + mass @ np.log(mass))


def negentropy_gradient(values: Array) -> Array:
    mass = _blurred(values)
    cell = ((values - values.min()) / _CELL).astype(np.intp)
    return np.diff(np.convolve(np.log(mass), _KERNEL, "valid"))[cell] / (_CELL * len(values))


def entropy(values: Array) -> float:
    """Differential entropy from the spacings of values without ties (Ebrahimi et al., 1994)."""
    spread = np.sort(values) + np.linspace(0, 1e-9 * np.ptp(values) + 1e-290, len(values))
    reach = round(len(values) ** 0.4)
    return float(stats.differential_entropy(spread, window_length=reach, method="ebrahimi"))


def joint_autocorrelation_time(*series: Array) -> float:
    """How many rows are worth one independent row, for the mean of the series' product.

    This is Bartlett's sum of autocorrelations, as far as they stay above 0. It is 1 unless
    neighbouring rows are alike in every series, by four standard errors.
    """
    rows = len(series[0])
    shared = np.ones(len(series[0]))
    for values in series:
        centred = values - values.mean()
        least = centred @ centred * min(4 / np.sqrt(rows), 0.6)
        if not np.ptp(values) or centred[1:] @ centred[:-1] <= least:
            return 1.0
        shared *= np.maximum(autocorrelation(values[:, None])[:, 0], 0)
    return float(autocorrelation_time(shared * (np.minimum.accumulate(shared) > 0), rows))


class HsicTest(NamedTuple):
    size: Array  # from 0 to 1, beyond what chance gives
    p_value: Array


def _rank_features(columns: Array) -> tuple[Array, Array]:
    """(columns, features, rows), centred; and the traces of three powers of their covariance."""
    angles = (np.pi * (ranks(columns).T - 0.5) / len(columns)).astype(np.float32)
    features = np.cos(angles[:, None] * _FREQUENCIES) * _DAMPING
    features -= features.mean(axis=2, keepdims=True)
    spectrum = np.linalg.eigvalsh((features @ features.swapaxes(1, 2)).astype(float) / len(columns))
    return features, np.maximum([(spectrum**k).sum(axis=1) for k in (1, 2, 3)], 1e-30)


def hsic(first: Array, second: Array) -> HsicTest:
    """Test each column of `first` against each of `second` (Gretton et al., 2008).

    The kernel is a heat kernel on ranks, cut off where its spectrum has died away, so the cost is
    linear in the rows. The null distribution is a χ² with the statistic's first three moments.
    """
    left, left_traces = _rank_features(first)
    right, right_traces = _rank_features(second)
    cross = np.tensordot(left, right, (2, 2)).astype(float)
    mean, square, cube = left_traces[:, :, None] * right_traces[:, None, :]
    excess = (cross**2).sum(axis=(1, 3)) / len(first) - mean
    freedom = square**3 / cube**2
    p_value = special.chdtrc(freedom, np.maximum(freedom + excess * square / cube, 0))
    return HsicTest(np.maximum(excess, 0) / (len(first) * np.sqrt(square)), p_value)
