"""Plain signs of what a component is, from its time course, its map and any EOG or ECG channel.

Each is a logistic function of one or two measurements. Its strength is a rule of thumb, and has
not been calibrated on labelled data.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from headwater.core.arrays import Array, cross_correlation, standardise
from headwater.core.stats.filtering import mean_power
from headwater.trust.rhythm import beats

_FRONTAL = re.compile(r"(?<![a-z])(?:fp|af)[\dz]|(?<![a-z])f[78](?!\d)", re.IGNORECASE)
_STANDARD = re.compile(r"(?<![a-z])(?:c[34z]|p[34z]|o[12z])(?!\d)", re.IGNORECASE)
_PEAKS, _FEWEST_CHANNELS = 0.02, 8
_CLOCKWORK = 0.01  # a stimulator's intervals vary by less than this share, and a heart's by more


class Sign(NamedTuple):
    label: str
    strength: float  # from 0 to 1
    evidence: str
    direct: bool = False  # it counts beside ICLabel too, which cannot see it
    unless_brain: bool = False  # evoked responses and periodic discharges show it too
    share: float = 1.0  # the most of the component that can be of this kind


def _above(value: float, level: float, width: float) -> float:
    return float(expit((value - level) / width))


def _moment(values: Array, order: int) -> float:
    z = standardise(values[:, None])[:, 0]
    return float(np.mean(z**2 * z ** (order - 2)))  # higher powers are far slower


class _Spectrum:
    def __init__(self, source: Array, rate: float) -> None:
        self.hertz, self.power = mean_power(source, rate, min(len(source), max(round(2 * rate), 2)))

    def share(self, low: float, high: float) -> float:
        inside = (self.hertz >= low) & (self.hertz <= high)
        return float(self.power[inside].sum() / (self.power.sum() + 1e-300))

    def slope(self, low: float, high: float) -> float:
        """Of log power on log frequency; NaN if the recording lacks that band."""
        inside = (self.hertz >= low) & (self.hertz <= high) & (self.power > 1e-4 * self.power.max())
        if inside.sum() < 8 or self.hertz[inside][-1] < 3 * low:
            return np.nan
        return float(np.polyfit(np.log(self.hertz[inside]), np.log(self.power[inside]), 1)[0])


def _at_peaks(source: Array, channel: Array) -> float:
    """The correlation where the source is largest. Elsewhere an EOG channel is mostly brain."""
    size = np.abs(centred := source - np.median(source))
    peaks = size >= np.quantile(size, 1 - _PEAKS)
    a, b = centred[peaks], (channel - np.median(channel))[peaks]
    return float(a @ b / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-300))


def _eye(
    source: Array, slow: float, strongest: str, names: list[str], eog: Mapping[str, Array]
) -> Iterator[Sign]:
    skew, rhythm = abs(_moment(source, 3)), _above(slow, 0.55, 0.06)
    named = any(map(_STANDARD.search, names))
    place = 1.0 if _FRONTAL.search(strongest) else 0.3 if named else 0.7
    blinks = rhythm * _above(skew, 2, 0.4)
    shape = f"slow, one-sided peaks (skew {skew:.1f}, {slow:.0%} under 8 Hz), most in {strongest}"
    yield Sign("eye", 0.95 * place * blinks, f"It has {shape}.")
    for name, channel in eog.items():
        whole, peaks = (
            cross_correlation(source[:, None], channel[:, None]).item(),
            _at_peaks(source, channel),
        )
        strength = max(_above(abs(whole), 0.75, 0.04), blinks * _above(abs(peaks), 0.55, 0.05))
        said = f"It follows {name} (r = {whole:+.2f}, and {peaks:+.2f} at its own peaks)."
        yield Sign("eye", 0.98 * strength * rhythm, said, direct=True)


def _heart(source: Array, rate: float, slow: float, ecg: Mapping[str, Array]) -> Iterator[Sign]:
    peaks = beats(source)
    if peaks is not None and 35 <= (pulse := 60 * rate / np.median(gaps := np.diff(peaks))) <= 200:
        sharp = 1 - _above(slow, 0.85, 0.03)  # blinks can be regular too
        if np.diff(np.quantile(gaps, [0.1, 0.9])).item() > max(1, _CLOCKWORK * np.median(gaps)):
            said = f"It beats {pulse:.0f} times a minute."
            yield Sign("heart", 0.95 * sharp, said, direct=True, unless_brain=True)
    for name, channel in ecg.items():
        r = cross_correlation(source[:, None], channel[:, None]).item()
        said = f"It follows {name} (r = {r:+.2f})."
        yield Sign("heart", 0.98 * _above(abs(r), 0.5, 0.05), said, direct=True)


def signs(
    source: Array,
    strongest: str,
    rate: float,
    names: list[str],
    eog: Mapping[str, Array],
    ecg: Mapping[str, Array],
) -> Iterator[Sign]:
    """Of a high-passed source, which shows most in the channel `strongest` of `names`."""
    spectrum = _Spectrum(source, rate)
    slow, slope = spectrum.share(0, 8), spectrum.slope(7, 45)
    yield from _eye(source, slow, strongest, names, eog)
    yield from _heart(source, rate, slow, ecg)
    hum, mains = max((spectrum.share(hertz - 1, hertz + 1), hertz) for hertz in (50, 60))
    said = f"{hum:.0%} of its power is at {mains} Hz."
    yield Sign("line", 0.99 * _above(hum, 0.6, 0.07), said, direct=True, share=hum)
    # White noise has a flat spectrum too, but does not come in bursts.
    bursts = _above(_moment(np.diff(source), 4) - 3, 1.5, 0.5)
    if np.isfinite(slope):
        said = f"Its spectrum does not fall from 7 to 45 Hz (slope {slope:+.1f})."
        yield Sign("muscle", (0.45 + 0.5 * bursts) * _above(slope, -0.1, 0.15), said)
    alpha = spectrum.share(7.5, 13)
    said = f"{alpha:.0%} of its power is in the alpha band."
    yield Sign(
        "brain",
        0.85 * _above(alpha, 0.25, 0.04) * (1 - _above(np.nan_to_num(slope, nan=-2), -0.8, 0.2)),
        said,
    )


def channel_signs(patterns: Array, names: list[str]) -> list[Sign]:
    """For each row's map. Where most lie in one channel, the sensors are just far apart."""
    shares = patterns**2 / (patterns**2).sum(axis=1, keepdims=True)
    odd = len(names) >= _FEWEST_CHANNELS and np.quantile(shares.max(axis=1), 0.7) < 0.8
    return [
        Sign(
            "channel",
            0.9 * odd * _above(own.max(), 0.88, 0.025),
            f"{own.max():.0%} of its map is in {names[own.argmax()]} alone.",
        )
        for own in shares
    ]
