"""Entropies of single variables, and a test of independence."""

from typing import NamedTuple

import numpy as np
from scipy import special

from headwater.core.arrays import Array, autocorrelation
from headwater.core.stats.marginals import autocorrelation_time, ranks

GAUSSIAN_ENTROPY = (1 + np.log(2 * np.pi)) / 2  # at unit variance
# The deviation of the noise that `negentropy` adds, and the width of its histogram's cells.
_BLUR = 0.3
_CELL = _BLUR / 4
_KERNEL = np.exp(-((np.arange(-18, 19) * _CELL / _BLUR) ** 2) / 2)
_KERNEL /= _KERNEL.sum()
# HSIC's heat kernel as a cosine series. The next term would have under 1% of the first's weight.
_FREQUENCIES = np.arange(1, 9)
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
    mass, cell = _blurred(values), ((values - values.min()) / _CELL).astype(np.intp)
    return np.diff(np.convolve(np.log(mass), _KERNEL, "valid"))[cell] / (_CELL * len(values))


def entropy(values: Array) -> float:
    """Differential entropy from the spacings of values without ties (Ebrahimi et al., 1994)."""
    ordered, rows = np.sort(values), len(values)
    reach, at = max(round(rows**0.4), 1), np.arange(rows)
    low, high = np.maximum(at - reach, 0), np.minimum(at + reach, rows - 1)
    spacing = np.maximum(ordered[high] - ordered[low], 1e-12 * np.ptp(values) + 1e-300)
    return float(np.log(spacing * rows / (high - low)).mean())


def joint_autocorrelation_time(*series: Array) -> float:
    """How many rows are worth one independent row, for the mean of the series' product.

    This is Bartlett's sum of autocorrelations, as far as they stay above 0. It is 1 unless
    neighbouring rows are alike in every series, by four standard errors.
    """
    rows, shared = len(series[0]), np.ones(len(series[0]))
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


class RankFeatures(NamedTuple):
    """Each column's centred features, and the traces of three powers of their covariance."""

    values: Array  # (columns, features, rows)
    traces: Array  # (columns, 3)

    @classmethod
    def of(cls, columns: Array) -> "RankFeatures":
        # Tied values have half ranks, so the cosines are tabulated at every half step.
        angles = np.linspace(0, np.pi, 2 * len(columns), endpoint=False)
        waves = (np.cos(_FREQUENCIES[:, None] * angles) * _DAMPING[:, None]).astype(np.float32)
        half_steps = (2 * ranks(columns) - 1).T.astype(np.intp)
        values = np.stack([waves.take(places, axis=1) for places in half_steps])
        values -= values.mean(axis=2, keepdims=True)
        covariances = (values @ values.transpose(0, 2, 1)).astype(float) / len(columns)
        spectrum = np.linalg.eigvalsh(covariances)
        traces = np.column_stack([(spectrum**k).sum(axis=1) for k in (1, 2, 3)])
        return cls(values, np.maximum(traces, 1e-30))

    def among(self, columns: Array | list[int]) -> "RankFeatures":
        return RankFeatures(self.values[columns], self.traces[columns])

    def against(self, other: "RankFeatures") -> HsicTest:
        count, size, rows = self.values.shape
        cross = self.values.reshape(-1, rows) @ other.values.reshape(-1, rows).T
        cross = cross.reshape(count, size, -1, size).astype(float) / rows
        mean, square, cube = self.traces.T[:, :, None] * other.traces.T[:, None, :]
        excess = rows * (cross**2).sum(axis=(1, 3)) - mean
        freedom = square**3 / cube**2
        p_value = special.chdtrc(freedom, np.maximum(freedom + excess * square / cube, 0))
        return HsicTest(np.maximum(excess, 0) / (rows * np.sqrt(square)), p_value)


def hsic(first: Array, second: Array) -> HsicTest:
    """Test each column of `first` against each of `second` (Gretton et al., 2008).

    The kernel is a heat kernel on ranks, cut off where its spectrum has died away, so the cost is
    linear in the rows. The null distribution is a χ² with the statistic's first three moments.
    """
    return RankFeatures.of(first).against(RankFeatures.of(second))
