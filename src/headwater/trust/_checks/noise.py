"""Noise in a component: how much there could be, and how much there is evidence of."""

import numpy as np
from scipy import fft, stats
from scipy.special import gammaincinv

from headwater.core.arrays import Array

_GRID, _STEP, _HIGHEST = 8192, 0.005, 64.0
_POINTS = 9.0  # how many independent values a patch's overlapping ones are worth
# A source rises out of its floor if this share of it is in patches that many times as loud.
_LEAST_RISING, _RISE = 0.02, 5.0
_LEVEL = 1.2  # the most that a level floor varies, beyond what steady noise does
_UNEVEN, _FEWEST_BANDS = 3.0, 0.25  # how much the channels' noise may differ, in a share of bands


def gaussian_part(sources: Array, alpha: float) -> Array:
    """An upper limit on the share of each standardised column that is added Gaussian noise.

    Noise of variance v multiplies the characteristic function by exp(-v t² / 2), so wherever that
    function is measurably above 0, it bounds v.
    """
    cells = np.round(sources.T / _STEP).astype(np.int64) % _GRID
    histograms = np.array([np.bincount(own, minlength=_GRID) for own in cells]) / len(sources)
    t = 2 * np.pi * fft.rfftfreq(_GRID, _STEP)
    used = (t > 0) & (t < _HIGHEST)
    # Chance must stay under this at every frequency, since a single peak would set the bound.
    margin = np.sqrt(np.log(100 * _HIGHEST / alpha) / len(sources))
    least = np.maximum(np.abs(fft.rfft(histograms))[:, used] - margin, 1e-300)
    bounds = np.where(least > 1e-300, -2 * np.log(least) / t[used] ** 2, 1.0)
    return bounds.min(axis=1).clip(0, 1)


def sensor_noise(energies: Array, gains: Array) -> Array:
    """Each source's share of sensor noise, as far as the pauses show it.

    `energies` are those of the sources' patches, (times, bands, sources). Each row of `gains` is
    how much the unmixing amplifies noise that is equally strong in every channel, in some unit.
    The evidence is that some source rises out of a floor that stays level, and that at many
    frequencies all the sources' floors are in proportion to their gains.
    """
    energies = energies[energies.sum(axis=(1, 2)) > 1e-6 * energies.sum() / len(energies)]
    levels = np.array([0.1, 0.4])
    usual = gammaincinv(_POINTS, levels) / _POINTS  # the same quantiles of steady noise
    floor, above = np.quantile(energies, levels, axis=0) / usual[:, None, None] + 1e-30
    rising = (energies * (energies > _RISE * above)).sum(axis=(0, 1)) > _LEAST_RISING
    if not (rising & (np.median(above / floor, axis=0) < _LEVEL)).any():
        return np.zeros(energies.shape[2])
    implied = floor / gains[:, None]
    even = (implied.max(axis=2) < _UNEVEN * implied.min(axis=2)).any(axis=0)
    if even.mean() < _FEWEST_BANDS:
        return np.zeros(energies.shape[2])
    # Where a source never pauses, the noise is taken to be as in the other bands.
    floor[~even] = np.minimum(floor[~even], np.median(floor[even], axis=0))
    return len(energies) * floor.sum(axis=0)


def noise_dimensions(channels: Array, alpha: float) -> int:
    """How many of the weakest principal directions are equally strong, as white noise's are."""
    strengths = np.linalg.eigvalsh(np.atleast_2d(np.cov(channels.T)))
    strengths = strengths[strengths > 1e-10 * strengths[-1]]
    for count in range(len(strengths) - 1, 1, -1):  # Bartlett's test of sphericity
        logs = np.log(strengths[:count])
        statistic = len(channels) * count * (np.log(strengths[:count].mean()) - logs.mean())
        if statistic < stats.chi2.isf(alpha / len(strengths), (count + 2) * (count - 1) / 2):
            return count
    return 0
