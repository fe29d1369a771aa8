"""What is removed from a session's components, and whether that did its job without harm.

A component is rarely an artefact and nothing else. So only the artefact's own part of it goes: its
events, or its band. Rhythms that stand out of its spectrum are spared.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from numpy.linalg import norm, pinv, svd
from scipy import ndimage, signal
from scipy.interpolate import make_interp_spline

from headwater.core.arrays import Array
from headwater.eeg._evidence import (
    BLINK_SECONDS,
    HIGHPASS,
    MAINS,
    QRS_BAND,
    Beats,
    Events,
    Sources,
    Stretches,
    find_beats,
)
from headwater.eeg._labels import Label

# The part that goes of a component with each label. Other labels take all of it.
_PARTS = {
    "eye": "slow waves",
    "muscle": "high band",
    "heart": "heartbeats",
    "line": "mains",
    "channel": "all but rhythms",
}
PART_NAMES = ("all", "blinks", *_PARTS.values())
_EVENTS_PROBABILITY = 0.95  # what events with the right timing, shape and field count as

_EYE_BAND = 3.0  # Hz: below it an eye component is the eyes' position, and above it mostly brain
_MUSCLE_BAND = 18.0  # Hz: far enough above the alpha band to spare it
_DEFLECTION = 3.0  # standard deviations of an eye component
_TAPER_SECONDS = 0.1
_BEAT_WINDOW = (0.3, 0.6)  # shares of the interval before and after the R peak: the P to T waves
_BELIEVED = 0.75  # of how a beat seems to differ from the average; the rest is taken for brain
_HEART_RANK = 3  # the heart's field is that of a dipole that turns
_FAINTEST = 0.005  # of some channel's variance; a fainter pulse or hum is left alone


class Artefacts(Sources):
    """The artefacts of a session, which may be spread over its components."""

    def _is_far(self, beats: Beats) -> bool:
        """Whether their field shows that they come from outside the head."""
        fast = self.time.band(self.highpassed, *QRS_BAND)
        field = self._field(self.time.average(fast, beats.rows))
        return self.sensors.tell_depth and not self.sensors.is_from_brain(field)

    @cached_property
    def beats(self) -> Events | None:
        """An ECG lead's heartbeats, or else a component's or the synthetic ECG's, if they show."""
        in_leads = (find_beats(lead, self.time, 0.5) for lead in self.leads["ecg"].values())
        # MNE's synthetic ECG is the mean of the sensors.
        mean = self.highpassed @ self.maps[self.sensors.picks].mean(axis=0)
        regular = filter(None, (*self.regular_peaks, find_beats(mean, self.time)))
        far = filter(self._is_far, sorted(regular, key=lambda beats: -beats.steadiness))
        beats = next(filter(None, in_leads), None) or next(far, None)
        if beats is None:
            return None
        window = [share * beats.interval for share in _BEAT_WINDOW]
        pulse = self._pulse(self.highpassed, Events(beats.rows, 0, window))
        if not self._shows(np.square(pulse @ self.maps.T).mean(axis=0)):
            return None
        return Events(beats.rows, self._main_component(pulse), window)

    def _shows(self, power: Array) -> bool:
        """Whether so much power in each channel is worth removing."""
        variances = np.square(self.maps) @ self.highpassed[self.time.usable].var(axis=0)
        return (power > _FAINTEST * variances).any()

    @cached_property
    def _hum(self) -> Array:
        """(hertz, components): the share of the power that is a line at the mains or a harmonic."""
        hertz = self.spectra[0].hertz[:, None]
        excess = np.column_stack([spectrum.excess for spectrum in self.spectra])
        lines = (excess * ((hertz + 2.5) % mains < 5) * (hertz > 5) for mains in MAINS)
        return max(lines, key=np.sum)

    @cached_property
    def hum(self) -> Events | None:
        """The mains, if they show in the channels."""
        hum = self._hum * np.column_stack([spectrum.power for spectrum in self.spectra])
        if not self._shows(np.square(self.maps) @ hum.sum(axis=0)):
            return None
        return Events(np.empty(0, int), self._main_component(np.sqrt(hum)))

    def events(self, kinds: Sequence[str], threshold: float) -> dict[str, Events]:
        """Those that are to go, by the name of their part."""
        kinds = kinds if threshold <= _EVENTS_PROBABILITY else ()
        events = {
            "blinks": self.blinks if "eye" in kinds else None,
            "heartbeats": self.beats if "heart" in kinds else None,
            "mains": self.hum if "line" in kinds else None,
        }
        return {part: each for part, each in events.items() if each}

    def _pulse(self, sources: Array, beats: Events) -> Array:
        """(lags, components): the beat-locked average, in the directions that rise above noise."""
        even, odd = (self.time.average(sources, beats.rows[k::2], *beats.window) for k in (0, 1))
        waveforms, sizes, maps = svd((even + odd) / 2, full_matrices=False)
        # The halves share the pulse and not the noise, so their difference shows the noise.
        noise = norm((even - odd) / 2, 2)
        rank = min(int((sizes > 1.5 * noise).sum()), _HEART_RANK)
        pulse = waveforms[:, :rank] * sizes[:rank] @ maps[:rank]
        return pulse * signal.windows.tukey(len(pulse), 0.2)[:, None]

    def _heartbeats(self, highpassed: Array, beats: Events) -> Array:
        """The average beat at every beat, fitted to that beat's size and timing."""
        pulse = self._pulse(highpassed, beats)
        rows, inside = self.time.windows(beats.rows, *beats.window)
        shapes = np.stack([pulse, np.gradient(pulse, axis=0)])
        # Differences weigh the QRS complex, and not the slower waves, where the brain is louder.
        scale = np.diff(highpassed[self.time.usable], axis=0).std(axis=0)
        solver = pinv((np.diff(shapes, axis=1) / scale).reshape(2, -1))
        weights = [(np.diff(highpassed[at], axis=0) / scale).ravel() @ solver for at in rows]
        changes = _BELIEVED * np.clip(weights - np.median(weights, axis=0), -1, 1)
        part = np.zeros_like(highpassed)
        for at, kept, change in zip(rows, inside, changes, strict=True):
            part[at[kept]] += (pulse + np.tensordot(change, shapes, 1))[kept]
        return part

    def _gate(self, mask: Array) -> Array:
        """1 within the mask, falling smoothly to 0 outside it."""
        wide = self.time.near(mask, _TAPER_SECONDS / 2).astype(float)
        return ndimage.gaussian_filter1d(wide, self.time.rate * _TAPER_SECONDS / 5)

    def _blinks(self, sources: Array, blinks: Events) -> Array:
        """The main component during the blinks, and what the others hold of that."""
        source = sources[:, blinks.component]
        gate = self._gate(self.time.near(blinks.rows, BLINK_SECONDS))
        # The level from which each blink rises is drawn across it from either side.
        outside = np.flatnonzero(gate < 0.5)
        level = np.interp(np.arange(len(source)), outside, source[outside])
        course = gate * (source - self.time.band(level, 0, _EYE_BAND))
        shares = (self.time.band(course, HIGHPASS) * self.time.usable) @ self.highpassed
        return np.outer(course, shares / shares[blinks.component])

    def _mains(self, sources: Array) -> Array:
        """In every component, what stands out within 2 Hz of the mains and its harmonics."""
        return self.time.filtered(sources, make_interp_spline(self.spectra[0].hertz, self._hum, 1))

    def _band_part(self, source: Array, k: int, part: str) -> Array:
        """A part that is a band of the source, less any rhythm in it."""
        time = self.time
        spectrum = self.spectra[k]
        rhythms = spectrum.rhythms()
        source = time.filtered(source, lambda hertz: np.interp(hertz, spectrum.hertz, ~rhythms))
        if part == "slow waves":  # and at every frequency while the eyes move far
            slow = time.band(source, 0, _EYE_BAND)
            moving = abs(time.scores(self.highpassed[:, k], 0, 10)) > _DEFLECTION
            return slow + self._gate(moving) * (source - slow)
        return time.band(source, _MUSCLE_BAND) if part == "high band" else source

    def removal(self, sources: Array, parts: Mapping[int, Sequence[str]]) -> tuple[Array, Array]:
        """What goes from the unfiltered and centred sources; and the heartbeats' share of that."""
        wanted = {part for chosen in parts.values() for part in chosen}
        removed = np.zeros_like(sources)
        pulse = np.zeros_like(self.highpassed)
        if "blinks" in wanted and self.blinks:
            removed += self._blinks(sources, self.blinks)
        if "heartbeats" in wanted and self.beats:
            pulse = self._heartbeats(
                self.highpassed - self.time.band(removed, HIGHPASS), self.beats
            )
            removed += pulse
        if "mains" in wanted:
            removed += self._mains(sources - removed)
        for k, chosen in parts.items():
            for part in chosen:
                if part not in ("blinks", "heartbeats", "mains"):
                    left = sources[:, k] - removed[:, k]
                    removed[:, k] += left if part == "all" else self._band_part(left, k, part)
        return removed, pulse


def choose(
    label: Label, events: Mapping[str, Events], kinds: Sequence[str], threshold: float
) -> tuple[str, str]:
    """The parts of a component that the evidence justifies removing, if any; and the reason."""
    parts = [part for part in events if events[part].component == label.component]
    reasons = [f"It holds most of the {part}." for part in parts]
    said = f"It is {label.label} with probability {label.probability:.2f}"
    if label.label in kinds:
        if label.probability < threshold:
            reasons.append(f"{said}, under {threshold:g}.")
        elif label.label not in ("heart", "line"):
            parts.append(_PARTS.get(label.label, "all"))
            reasons.append(f"{said}.")
        elif not parts:
            reasons.append(f"{said}; that goes with the component that holds most of it.")
    return ", ".join(parts), " ".join(reasons)


def share_left(before: Array, after: Array, events: Events, time: Stretches) -> float | None:
    """How much of the channels' event-locked average is left, or None if it is too faint to say.

    The averages of alternate events are multiplied, so that the brain's noise adds nothing.
    """
    rows = events.rows[time.usable[events.rows]]
    if len(rows) < 4:
        return None
    even, odd, even_after, odd_after = (
        time.average(values, rows[k::2]) for values in (before, after) for k in (0, 1)
    )
    size = np.vdot(even, odd)
    if size < np.sum((even - odd) ** 2) / 2:
        return None
    return max(float(np.vdot(even_after, odd) + np.vdot(odd_after, even)) / (2 * size), 0.0)
