"""What marks an artefact, whatever a classifier says: its events, its field and its spectrum."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
from numpy.linalg import lstsq, norm, pinv
from scipy import fft, ndimage, signal, stats

from headwater.core import eeg
from headwater.core.arrays import Array
from headwater.core.stats.filtering import mean_power

MAINS = (50, 60)  # Hz
QRS_BAND = (8.0, 35.0)  # Hz: above the T wave and blinks, and below the mains
BLINK_SECONDS = 0.25  # to either side of its peak
STEADY = 0.75  # the share of a heart's intervals that are like the one before, at least

_BLINK_BAND = 10.0  # Hz: a blink has next to no power above it
_BLINK_WIDTHS = (0.05, 0.6)  # seconds, at half height
_USUAL_BLINK_WIDTH = 0.08  # seconds, which most blinks exceed and epileptic sharp waves do not
_MOST_BLINKS_A_SECOND = 1.0
_MOST_SPIKE = 0.018  # of a blink's energy, above 15 Hz; real blinks had 0.003 and 0.007
_FEWEST_BLINKS = 3  # fewer count only if they are twice as tall, and known to be frontal
_FEWEST_BEATS = 8
_BEAT_INTERVALS = (0.33, 1.7)  # seconds: 180 to 35 beats a minute
_STEP = 0.2  # the most by which a heart's interval changes from one beat to the next, as a share
_CLOCKWORK = 0.01  # a stimulator's intervals vary by less than this share, and a heart's by more
_FEWEST_FOR_A_FIELD = 8  # sensors; with fewer, a dipole fits anything
# How far ahead of the head's centre, in radii, the eyes' field is large: between the FC and F rows
# of electrodes, and back to the ears in MEG.
_FRONT = {"eeg": 0.35, "mag": 0.0, "grad": 0.0}
_FOCAL = 0.8  # of a map's energy, in a fifth of the sensors; a heart's field puts half there


@dataclass(frozen=True)
class Stretches:
    """When the rows of some recordings were taken. No filter or window crosses a break."""

    rate: float
    starts: Array  # the first row of each unbroken stretch
    usable: Array  # a mask of the rows to take evidence from

    def rows(self, seconds: float) -> int:
        return max(round(seconds * self.rate), 1)

    def filtered(self, values: Array, gain: Callable[[Array], Array]) -> Array:
        """With a gain that is a function of frequency, and no shift of phase."""
        parts = []
        for start, stop in pairwise([*self.starts, len(values)]):
            size = fft.next_fast_len(stop - start, real=True)
            padding = [(0, 0)] * (values.ndim - 1) + [(0, size - stop + start)]
            spectrum = fft.dct(np.pad(values[start:stop].T, padding, "symmetric"))
            spectrum *= gain(np.arange(size) * self.rate / (2 * size))
            parts.append(fft.idct(spectrum).T[: stop - start])
        return np.concatenate(parts)

    def band(self, values: Array, low: float, high: float = np.inf) -> Array:
        return self.filtered(values, lambda hertz: below(hertz, high) - below(hertz, low))

    def sample(self, trace: Array) -> Array:
        """Enough of the usable rows for a median."""
        return trace[self.usable][:: len(trace) // 10_000 + 1]

    def noise(self, trace: Array) -> float:
        """The standard deviation between events, from the median absolute deviation."""
        return 1.48 * float(stats.median_abs_deviation(self.sample(trace))) + 1e-300

    def stretch_of(self, rows: Array) -> Array:
        return np.searchsorted(self.starts, rows, "right")

    def windows(self, events: Array, before: float, after: float) -> tuple[Array, Array]:
        """The (events, lags) rows around events, and which of them lie in the event's stretch."""
        wanted = events[:, None] + np.arange(-self.rows(before), self.rows(after) + 1)
        rows = wanted.clip(0, len(self.usable) - 1)
        return rows, (rows == wanted) & (self.stretch_of(rows) == self.stretch_of(events)[:, None])

    def average(self, values: Array, events: Array, before: float, after: float) -> Array:
        """The event-locked average of usable rows, as (lags, ...)."""
        rows, inside = self.windows(events, before, after)
        counted = inside & self.usable[rows]
        lags = zip(rows.T, counted.T, strict=True)
        return np.array([values[at[kept]].sum(axis=0) / max(kept.sum(), 1) for at, kept in lags])

    def near(self, marked: Array | list[int], seconds: float) -> Array:
        """A mask of the rows within so long of those that a mask or indices mark."""
        mask = np.zeros(len(self.usable), bool)
        mask[marked] = True
        return ndimage.maximum_filter1d(mask, 2 * self.rows(seconds) + 1)


def below(hertz: Array, edge: float) -> Array:
    """The gain of a fourth-order Butterworth low-pass that is run both ways."""
    return 1 / (1 + (hertz / edge) ** 8) if edge else np.zeros_like(hertz)


def upright(trace: Array, time: Stretches) -> Array:
    """Centred, with its largest peaks upwards."""
    trace = trace - np.median(time.sample(trace))
    kept = trace[time.usable]
    return trace if (kept * kept) @ kept > 0 else -trace


def find_blinks(trace: Array, time: Stretches, height: float = 4.0) -> Array | None:
    """The rows of a high-passed trace's peaks, if they are tall, smooth and all on one side.

    `height` is in standard deviations of the trace between them.
    """
    slow = upright(time.band(trace, 0, _BLINK_BAND), time)
    least = height * time.noise(slow)
    apart = time.rows(BLINK_SECONDS)
    widths = [time.rate * seconds for seconds in _BLINK_WIDTHS]
    peaks, shapes = signal.find_peaks(
        slow, least, distance=apart, prominence=least, width=widths, wlen=6 * apart
    )
    sure = peaks[time.usable[peaks]]
    if not len(sure) or np.median(shapes["widths"]) < _USUAL_BLINK_WIDTH * time.rate:
        return None
    tall = np.quantile(slow[sure], 0.75)
    peaks = peaks[slow[peaks] > 0.3 * tall]
    sure = sure[slow[sure] > 0.3 * tall]
    opposite = signal.find_peaks(-slow * time.usable, 0.6 * tall, distance=apart)[0]
    too_many = len(sure) > _MOST_BLINKS_A_SECOND * time.usable.sum() / time.rate
    too_few = len(sure) < _FEWEST_BLINKS and tall < 2 * least
    unlike = too_many or too_few or len(sure) < 3 * len(opposite)
    return None if unlike or has_spikes(trace, sure, time) else peaks


def has_spikes(trace: Array, waves: Array, time: Stretches) -> bool:
    """Whether slow waves come with fast ones, as in a spike and wave and not in a blink."""
    fast = time.band(trace, 15, 40)
    during = time.near(waves, BLINK_SECONDS) & time.usable
    excess = np.mean(fast[during] ** 2) - np.mean(fast[time.usable] ** 2)
    return bool(excess >= _MOST_SPIKE * (1 - during.mean()) * np.mean(trace[during] ** 2))


class Beats(NamedTuple):
    rows: Array
    interval: float  # the median, in seconds
    steadiness: float  # the share of intervals that are like the one before


def find_beats(trace: Array, time: Stretches, steadiness: float = STEADY) -> Beats | None:
    """The brief peaks of a high-passed trace, if they come as a heart's do."""
    fast = upright(time.band(trace, *QRS_BAND), time)
    starts = np.arange(0, len(fast), time.rows(_BEAT_INTERVALS[1]))
    tall = np.median(np.maximum.reduceat(fast, starts)[time.usable[starts]])
    if not tall > 3 * time.noise(fast):
        return None
    peaks = signal.find_peaks(fast, 0.55 * tall, distance=time.rows(0.25))[0]
    sure = peaks[time.usable[peaks]]
    gaps = np.diff(sure)[np.diff(time.stretch_of(sure)) == 0]
    if len(gaps) < _FEWEST_BEATS:
        return None
    usual = np.median(gaps)
    steady = float(np.mean(abs(np.diff(np.log(gaps))) < _STEP))
    varied = np.ptp(np.quantile(gaps, [0.1, 0.9])) > max(1, _CLOCKWORK * usual)
    shape = abs(time.average(trace, sure, 0.05, 0.05))
    brief = min(shape[0], shape[-1]) < 0.5 * shape.max()  # blinks can be regular too
    paced = _BEAT_INTERVALS[0] <= usual / time.rate <= _BEAT_INTERVALS[1]
    if steady >= steadiness and varied and brief and paced:
        return Beats(peaks, float(usual / time.rate), steady)
    return None


def has_discharges(trace: Array, time: Stretches) -> bool:
    """Whether its sharp peaks repeat one waveform, as epileptic spikes do and muscle does not."""
    fast = upright(time.band(trace, 5, 45), time)
    peaks = signal.find_peaks(fast * time.usable, 4 * time.noise(fast), distance=time.rows(0.2))[0]
    if len(peaks) < _FEWEST_BEATS:
        return False
    waves = time.band(trace, 2, 45)[time.windows(peaks, 0.1, 0.2)[0]]
    waves /= norm(waves, axis=1, keepdims=True)
    return bool(np.sum(waves.mean(axis=0) ** 2) > 0.5)


class Spectrum:
    """Of one trace, at every hertz."""

    def __init__(self, trace: Array, time: Stretches) -> None:
        trace = trace[time.usable]
        self.hertz, self.power = mean_power(trace, time.rate, min(len(trace), time.rows(1) + 1))
        self._seconds = len(trace) / time.rate

    def share(self, low: float, high: float) -> float:
        inside = (self.hertz >= low) & (self.hertz <= high)
        return float(self.power[inside].sum() / (self.power.sum() + 1e-300))

    def slope(self, low: float, high: float) -> float:
        """Of log power on log frequency; NaN if the recording lacks that band."""
        inside = (self.hertz >= low) & (self.hertz <= high) & (self.power > 1e-4 * self.power.max())
        if inside.sum() < 8 or self.hertz[inside][-1] < 3 * low:
            return np.nan
        return float(np.polyfit(np.log(self.hertz[inside]), np.log(self.power[inside]), 1)[0])

    def rhythms(self) -> Array:
        """A mask of the frequencies from 4 to 30 Hz that stand out of the spectrum as peaks."""
        power = self.power.copy()
        power[:3] = power[:3].max()  # which the high-pass lowered
        floor = ndimage.grey_opening(power, 9, mode="nearest")  # without peaks under 9 Hz wide
        chance = 4 / np.sqrt(self._seconds)
        peaks = (power > (1.5 + chance) * floor) & (self.hertz > 3.5) & (self.hertz < 30.5)
        return ndimage.binary_dilation(peaks)


def sphere_centre(places: Array) -> Array:
    """Of the sphere that fits the places best. If they lie in a plane, it is in that plane."""
    mean = places.mean(axis=0)
    squares = np.square(places - mean).sum(axis=1)
    return mean + lstsq(2 * (places - mean), squares - squares.mean(), rcond=0.1)[0]


def _grid(half_width: float, step: float) -> Array:
    side = np.arange(step / 2 - half_width, half_width, step)
    return np.array(list(product(side, repeat=3)))


class Sensors:
    """Where the fitted channels are, in units of the head's radius, and so what a map can be."""

    def __init__(self, info: "eeg.Info") -> None:
        places = eeg.positions(info)
        kinds = np.array(info.get_channel_types())
        known = np.isfinite(places).all(axis=1)
        # Maps are judged in one type of sensor: the first of these with enough that are placed.
        placed = [kind for kind in ("eeg", "mag", "grad") if (known & (kinds == kind)).sum() >= 4]
        self.kind = placed[0] if placed else ""
        self.picks = np.flatnonzero(known & (kinds == self.kind) if placed else kinds == kinds[0])
        self.directions = None
        if placed:
            outward = places[self.picks] - sphere_centre(places[self.picks])
            self.directions = outward / (norm(outward, axis=1, keepdims=True) + 1e-300)

    def posterior(self) -> Array:
        """The hindmost third of the channels, or all if their places are unknown."""
        if self.directions is None:
            return self.picks
        return self.picks[np.argsort(self.directions[:, 1])[: len(self.picks) // 3]]

    def frontal(self) -> Array:
        """The channels in which a blink can be largest, foremost first."""
        if self.directions is None:
            return np.empty(0, int)
        _, forward, up = self.directions.T
        # Its potential peaks at the frontal pole, and its magnetic field low on either side.
        near = forward > forward.max() - 0.22 if self.kind == "eeg" else up < 0.4
        near &= forward > _FRONT[self.kind]
        return self.picks[near][np.argsort(-forward[near])]

    def could_be_blinks(self, pattern: Array, count: int) -> bool:
        """Whether so many peaks with this map can be blinks, which are largest near the eyes."""
        if self.directions is None:
            return count >= _FEWEST_BLINKS
        values = pattern[self.picks]
        behind = self.directions[:, 1] < _FRONT[self.kind] - 0.3
        if self.kind == "eeg" and behind.any():  # free of the reference
            values = values - np.median(values[behind])
        sizes = abs(values)
        at_eyes = sizes[np.isin(self.picks, self.frontal())].max(initial=0)
        # Their neighbours may be a little larger. A mere gradient is as large at the back.
        return at_eyes > max(0.75 * sizes.max(), 1.2 * sizes[behind].max(initial=0))

    def _unexplained(self, values: Array, places: Array) -> float:
        """The share of a map that the best dipole at one of these places leaves."""
        assert self.directions is not None
        offsets = self.directions - places[:, None]
        fields = offsets / norm(offsets, axis=2, keepdims=True) ** 3
        if self.kind == "mag":  # the radial field, by the law of Biot and Savart
            fields = np.cross(fields, self.directions)
        else:
            fields = fields - fields.mean(axis=1, keepdims=True)
            values = values - values.mean()
        moments = pinv(fields, 1e-6) @ values
        fitted = np.einsum("psk,pk->ps", fields, moments)
        return float(np.square(fitted - values).sum(axis=1).min() / (values @ values + 1e-300))

    def is_from_brain(self, pattern: Array) -> bool:
        """Whether a map is that of a source in the brain, rather than of the heart."""
        values = pattern[self.picks]
        count = len(self.picks)
        if count < _FEWEST_FOR_A_FIELD:
            return False
        if self.kind not in ("eeg", "mag"):
            values = values - np.median(values)
            return np.sort(values**2)[-(count // 5) :].sum() > _FOCAL * (values @ values)
        places = _grid(0.9, 0.15)
        radii = norm(places, axis=1)
        brain = places[(radii > 0.2) & (radii < 0.9) & (places[:, 2] > -0.2)]
        chest = _grid(1.0, 0.5) * (3, 3, 1.5) - (0, 0, 3.6)
        in_body = self._unexplained(values, np.vstack([chest, 10 * chest]))  # near, and far
        by_chance = 1 - 7 / count  # a dipole and a reference have seven parameters
        return self._unexplained(values, brain) < min(0.8 * in_body, 0.35 * by_chance)
