"""What marks an artefact, whatever a classifier says: its events, its field and its spectrum."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.linalg import lstsq, norm, pinv
from scipy import fft, ndimage, signal

from headwater.core import eeg
from headwater.core.arrays import Array, ArrayFunction, Arrays, cross_correlation
from headwater.core.stats.filtering import mean_power
from headwater.core.validation import Observed

HIGHPASS = 1.0  # Hz; slower drift spoils a fit, and hides the evidence
MAINS = (50, 60)  # Hz
QRS_BAND = (8.0, 35.0)  # Hz: above the T wave and blinks, and below the mains
BLINK_SECONDS = 0.25  # to either side of its peak

_BLINK_BAND = 10.0  # Hz: a blink has next to no power above it
_TALL = 4.0  # standard deviations of a trace between its peaks
_BLINK_WIDTHS = (0.05, 0.6)  # seconds, at half height
_MOST_BLINKS_A_SECOND = 1.0
_MOST_OPPOSITE = 0.3  # the share of the tall peaks that may point the other way
_MOST_SPIKE = 0.018  # of a blink's energy, above 15 Hz; real blinks had 0.003 and 0.007
_SHARP_WAVE = 0.12  # seconds at half height, at most: a sharp wave lasts up to 0.2 s in all
_AFTER_WAVE = 0.2  # of a peak's height, how much deeper it dips after than before; blinks had 0.11
FEWEST_BLINKS = 3  # fewer count only if they are twice as tall, and known to be frontal
_FEWEST_BEATS = 8
_BEAT_INTERVALS = (0.33, 1.7)  # seconds: 180 to 35 beats a minute
_STEADY = 0.75  # the least share of the time in which a heart's interval is like the one before
_STEP = 0.2  # the most by which a heart's interval changes from one beat to the next, as a share
_CLOCKWORK = 0.01  # a stimulator's intervals vary by less than this share, and a heart's by more
_FEWEST_FOR_A_FIELD = 8  # sensors; with fewer, a dipole fits anything
_FRONT = 0.35  # radii ahead of the head's centre, between the FC and F rows of electrodes
# Where the eyes' potential peaks on the scalp: to the right, forward and up, in radii.
_EYES = np.array([[-0.3, 0.95, -0.1], [0.3, 0.95, -0.1]])
_FALL_OFFS = (0.2, 0.4, 0.8)  # radii from there, over which it may fall by 1 / e
_LIKE_BLINKS = 0.85  # a map's correlation with that; real blinks had 0.93 or more in any 8 channels
_LIKE_EYES = 0.7  # the same for either eye or a glance aside; real ones had 0.76 or more
# Of a map's range, how far its median may lie above its least value. Real blinks had about 0.12.
_MOST_MEDIAN = 0.25
_FOCAL = 0.8  # of a map's energy, in a fifth of the sensors; a heart's field puts half there


@dataclass(frozen=True)
class Stretches:
    """When the rows of some recordings were taken. No filter or window crosses a break."""

    rate: float
    starts: Array  # the first row of each unbroken stretch
    usable: Array  # a mask of the rows to take evidence from

    def rows(self, seconds: float) -> int:
        return max(round(seconds * self.rate), 1)

    def filtered(self, values: Array, gain: ArrayFunction) -> Array:
        """With a gain that is a function of frequency, and no shift of phase."""
        parts = []
        for part in np.split(values, self.starts[1:]):
            size = fft.next_fast_len(len(part), real=True)
            spectrum = fft.dct(np.concatenate([part, part[::-1][: size - len(part)]]).T)
            spectrum *= gain(np.arange(size) * self.rate / (2 * size)).T
            parts.append(fft.idct(spectrum).T[: len(part)])
        return np.concatenate(parts)

    def band(self, values: Array, low: float, high: float = np.inf) -> Array:
        return self.filtered(values, lambda hertz: below(hertz, high) - below(hertz, low))

    def scores(self, trace: Array, low: float, high: float) -> Array:
        """A band of a trace with its largest peaks upwards, in standard deviations between them."""
        trace = self.band(trace, low, high)
        kept = trace[self.usable]
        sample = kept[:: len(kept) // 10_000 + 1]  # enough for a median
        centre = np.median(sample)
        noise = 1.48 * np.median(abs(sample - centre)) + 1e-30
        kept = kept - centre
        return (trace - centre) / np.copysign(noise, (kept * kept) @ kept)

    def stretch_of(self, rows: Array) -> Array:
        return np.searchsorted(self.starts, rows, "right")

    def windows(self, events: Array, before: float, after: float) -> tuple[Array, Array]:
        """The (events, lags) rows around events, and which of them lie in the event's stretch."""
        wanted = events[:, None] + np.arange(-self.rows(before), self.rows(after) + 1)
        rows = wanted.clip(0, len(self.usable) - 1)
        return rows, (rows == wanted) & (self.stretch_of(rows) == self.stretch_of(events)[:, None])

    def average(
        self, values: Array, events: Array, before: float = 0.05, after: float = 0.05
    ) -> Array:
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
    return 1 / (1 + (((hertz / edge) ** 2) ** 2) ** 2) if edge else 0 * hertz  # ** 8 is slow


def find_waves(trace: Array, time: Stretches) -> Array:
    """The rows of a high-passed trace's peaks, if they are tall, smooth and all on one side."""
    slow = time.scores(trace, 0, _BLINK_BAND)
    apart = time.rows(BLINK_SECONDS)
    widths = [time.rate * seconds for seconds in _BLINK_WIDTHS]
    peaks = signal.find_peaks(slow, _TALL, None, apart, _TALL, widths, wlen=6 * apart)[0]
    sure = peaks[time.usable[peaks]]
    if not len(sure):
        return sure
    tall = np.quantile(slow[sure], 0.75)
    peaks = peaks[slow[peaks] > 0.3 * tall]
    sure = sure[slow[sure] > 0.3 * tall]
    # The dip beside a tall peak is the high-pass's doing, so only the taller of the two counts.
    extremes = signal.find_peaks(abs(slow) * time.usable, 0.6 * tall, distance=3 * apart)[0]
    two_sided = np.mean(slow[extremes] < 0) > _MOST_OPPOSITE
    too_many = len(sure) > _MOST_BLINKS_A_SECOND * time.usable.sum() / time.rate
    too_few = len(sure) < FEWEST_BLINKS and tall < 2 * _TALL
    return peaks[:0] if too_many or too_few or two_sided else peaks


class Beats(NamedTuple):
    rows: Array
    interval: float  # the median, in seconds
    steadiness: float  # the share of the time in which an interval is like the one before


def find_beats(trace: Array, time: Stretches, steadiness: float = _STEADY) -> Beats | None:
    """The brief peaks of a high-passed trace, if they come as a heart's do."""
    fast = time.scores(trace, *QRS_BAND)
    starts = np.arange(0, len(fast), time.rows(_BEAT_INTERVALS[1]))
    tall = np.median(np.maximum.reduceat(fast, starts)[time.usable[starts]])
    if not tall > 3:
        return None
    peaks = signal.find_peaks(fast, 0.55 * tall, distance=time.rows(0.25))[0]
    sure = peaks[time.usable[peaks]]
    gaps = np.diff(time.usable.cumsum()[sure])[np.diff(time.stretch_of(sure)) == 0]
    if len(gaps) < _FEWEST_BEATS:
        return None
    usual = np.median(gaps)
    # Pauses count by their length, since discharges come in runs and a heart never stops.
    steady = np.average(abs(np.diff(np.log(gaps))) < _STEP, weights=gaps[1:])
    varied = np.ptp(np.quantile(gaps, [0.1, 0.9])) > max(1, _CLOCKWORK * usual)
    shape = abs(time.average(trace, sure))
    brief = min(shape[0], shape[-1]) < 0.5 * shape.max()  # blinks can be regular too
    paced = _BEAT_INTERVALS[0] <= usual / time.rate <= _BEAT_INTERVALS[1]
    if steady >= steadiness and varied and brief and paced:
        return Beats(peaks, usual / time.rate, steady)
    return None


def has_discharges(trace: Array, time: Stretches) -> bool:
    """Whether its sharp peaks repeat one waveform, as epileptic spikes do and muscle does not."""
    fast = time.scores(trace, 5, 45)
    peaks = signal.find_peaks(fast * time.usable, _TALL, distance=time.rows(0.2))[0]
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
        power = self.power + 1e-300
        power[:3] = power[:3].max()  # which the high-pass lowered
        floor = ndimage.grey_opening(power, 9)  # without peaks under 9 Hz wide
        chance = 4 * np.sqrt(time.rate / len(trace))
        # The share of each frequency's power that stands out as a peak, or 0.
        self.excess = (1 - floor / power) * (power > (1.5 + chance) * floor)

    def share(self, low: float, high: float) -> float:
        inside = (self.hertz >= low) & (self.hertz <= high)
        return float(self.power[inside].sum() / self.power.sum())

    def slope(self) -> float:
        """Of log power on log frequency from 7 to 45 Hz; the usual -2 if that band is missing."""
        inside = (self.hertz >= 7) & (self.hertz <= 45) & (self.power > 1e-4 * self.power.max())
        if inside.sum() < 8 or self.hertz[inside][-1] < 21:
            return -2.0
        return float(np.polyfit(np.log(self.hertz[inside]), np.log(self.power[inside]), 1)[0])

    def rhythms(self) -> Array:
        """A mask of the peaks from 4 to 30 Hz."""
        return ndimage.binary_dilation(self.excess * (self.hertz > 3.5) * (self.hertz < 30.5))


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
        self.directions = places[self.picks]  # from the head's centre; NaN if there is no `kind`
        if placed:
            self.directions -= sphere_centre(self.directions)
            self.directions /= norm(self.directions, axis=1, keepdims=True) + 1e-300
        self.magnetic = kinds[self.picks[0]] in ("mag", "grad")
        # Whether they can tell a source in the head from the heart. Unlike a potential, the
        # brain's magnetic field is focal, which shows without positions.
        self.tell_depth = (bool(placed) or self.magnetic) and len(self.picks) >= _FEWEST_FOR_A_FIELD

    def posterior(self) -> Array:
        """The hindmost third of the channels, or all if their places are unknown."""
        if not self.kind:
            return self.picks
        return self.picks[np.argsort(self.directions[:, 1])[: len(self.picks) // 3]]

    def _likeness(self, field: Array, moves: Sequence[tuple[int, ...]]) -> float:
        """Its best correlation with the potential of the left and right eye, with such weights."""
        distances = norm(self.directions[:, None] - _EYES, axis=2, keepdims=True)
        expected = moves @ np.exp(-distances / _FALL_OFFS)
        return cross_correlation(field[self.picks, None], expected.reshape(len(expected), -1)).max()

    def could_be_eyes(self, pattern: Array) -> bool:
        """Whether some movement of the eyes has this map, as far as electrodes can tell."""
        moves = list(product((-1, 0, 1), repeat=2))
        return self.kind != "eeg" or self._likeness(pattern, moves) > _LIKE_EYES

    def is_from_blinks(self, field: Array) -> bool:
        """Whether the channels' values at a peak are those of a blink.

        The cornea is positive, and the lid carries that to the forehead. So the potential is
        positive, alike on both sides, and falls off quickly. Discharges are mostly negative.
        """
        values = field[self.picks]
        if not self.kind:  # a few electrodes are high and the rest level; a magnetometer has no up
            return self.magnetic or np.median(values) - values.min() <= _MOST_MEDIAN * np.ptp(
                values
            )
        _, forward, up = self.directions.T
        if self.kind == "eeg":
            return forward.max() > _FRONT and self._likeness(field, [(1, 1)]) > _LIKE_BLINKS
        # Its magnetic field is about largest low at the front. A mere gradient is as large behind.
        sizes = abs(values)
        at_eyes = sizes.max(initial=0, where=(forward > 0) & (up < 0.4))
        return at_eyes > max(0.75 * sizes.max(), 1.2 * sizes.max(initial=0, where=forward < -0.3))

    def _unexplained(self, values: Array, places: Array) -> float:
        """The share of a map that the best dipole at one of these places leaves."""
        offsets = self.directions - places[:, None]
        fields = offsets / norm(offsets, axis=2, keepdims=True) ** 3
        if self.kind == "mag":  # the radial field, by the law of Biot and Savart
            fields = np.cross(fields, self.directions)
        else:
            fields = fields - fields.mean(axis=1, keepdims=True)
            values = values - values.mean()
        moments = pinv(fields, 1e-6) @ values
        fitted = np.einsum("psk,pk->ps", fields, moments)
        return float(np.square(fitted - values).sum(axis=1).min() / (values @ values))

    def is_from_brain(self, pattern: Array) -> bool:
        """Whether a map is that of a source in the brain, rather than of the heart."""
        values = pattern[self.picks]
        count = len(self.picks)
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


class Events(NamedTuple):
    """The blinks or the heartbeats of a session; or its hum, which has no rows."""

    rows: Array
    component: int  # which holds most of them
    window: Sequence[float] = ()  # the seconds that a beat lasts before its row, and after it


class Sources:
    """A linear model's components over some recordings, end to end, and the events in each.

    `data` are the high-passed channels of `info`. Each lead has a name, the type eog or ecg, and
    its samples.
    """

    def __init__(
        self, model: Any, info: "eeg.Info", data: Observed, leads: Iterable[tuple[str, str, Array]]
    ) -> None:
        assert data.usable is not None
        time = self.time = Stretches(info["sfreq"], data.starts, data.usable)
        self.info = info
        self.sensors = Sensors(info)
        self.leads: dict[str, Arrays] = {"eog": {}, "ecg": {}}
        for name, kind, trace in leads:
            self.leads[kind][name] = time.band(np.nan_to_num(trace), HIGHPASS)
        # (channels, components), with every type of channel scaled like the first.
        scale = eeg.scale_by_kind(model.scale_, info.get_channel_types())
        self.maps = model.mixing_ * scale[0] / scale[:, None]
        # (rows, components), in single precision, which filters twice as fast.
        self.highpassed = np.asfortranarray(data.values @ model.components_.T, np.float32)
        self.spectra = [Spectrum(source, time) for source in self.highpassed.T]
        self.waves = [find_waves(source, time) for source in self.highpassed.T]
        self.regular_peaks = [find_beats(source, time) for source in self.highpassed.T]

    def _main_component(self, average: Array) -> int:
        """That which holds most of an event-locked average of the sources."""
        return int((np.square(average).sum(axis=0) * np.square(self.maps).sum(axis=0)).argmax())

    def _field(self, average: Array) -> Array:
        """The map of an event-locked average of the sources, where that is largest."""
        channels = average @ self.maps.T
        return channels[norm(channels, axis=1).argmax()]

    @cached_property
    def blinks(self) -> Events | None:
        """From the component in which they are largest. Their field is that of all together."""
        best = None
        most = 0.0
        for rows in filter(len, self.waves):
            average = self.time.average(self.highpassed, rows)
            field = self._field(average)
            size = len(rows) * field @ field
            main = self._main_component(average)
            if size > most and not self.unlike_blinks(main, rows, field):
                best = Events(rows, main)
                most = size
        return best

    def unlike_blinks(self, k: int, waves: Array, field: Array) -> str:
        """Why a component's waves may be no blinks, if so. `field` is the channels at the peak."""
        source = self.highpassed[:, k]
        time = self.time
        if not self.sensors.is_from_blinks(field):
            return "their field is not a blink's, which is positive at the eyes and fades behind"
        # A spike has little power above 40 Hz, where the lid's muscle has as much as below.
        fast = time.band(source, 15, 40) ** 2 - time.band(source, 40, 65) ** 2
        during = time.near(waves, BLINK_SECONDS) & time.usable
        excess = fast[during].mean() - fast[time.usable].mean()
        if excess >= _MOST_SPIKE * (1 - during.mean()) * np.mean(source[during] ** 2):
            return "they come with spikes"
        shape = time.average(source, waves, BLINK_SECONDS, BLINK_SECONDS)
        middle = len(shape) // 2
        shape /= shape[middle]
        brief = (shape > 0.5).sum() < _SHARP_WAVE * time.rate
        sharp = brief and shape[:middle].min() - shape[middle:].min() > _AFTER_WAVE
        if not self.sensors.kind and (sharp or len(waves) < FEWEST_BLINKS):
            return "only --montage can show that they come from the eyes"
        return ""
