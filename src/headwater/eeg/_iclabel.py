"""ICLabel (Pion-Tonachini et al., 2019), given the reference, band and units it was trained on.

The network is mne-icalabel's. Its inputs are computed here, since that package loops over the
pixels of every map; a test holds the two to the same values.
"""

from importlib.util import find_spec
from typing import Any

import numpy as np
from scipy import fft, signal
from scipy.spatial.distance import cdist
from scipy.special import xlogy

from headwater.core import eeg
from headwater.core.arrays import Array

CLASSES = ("brain", "muscle", "eye", "heart", "line", "channel", "other")  # in its order
_FEWEST_CHANNELS, _LOWEST_RATE, _FEWEST_SECONDS = 16, 100, 10
_PIXELS, _POINTS, _MAINS = 32, 100, (50, 60)


def obstacle(info: Any, seconds: float) -> str | None:
    """Why ICLabel cannot label components of these channels, if it cannot."""
    if set(info.get_channel_types()) != {"eeg"}:
        return "it knows only scalp EEG"
    if len(info["ch_names"]) < _FEWEST_CHANNELS:
        return f"it needs at least {_FEWEST_CHANNELS} channels"
    if eeg.placed(info) is None:
        return "some electrodes have no position"
    if info["sfreq"] < _LOWEST_RATE or seconds < _FEWEST_SECONDS:
        return f"it needs {_FEWEST_SECONDS} s at {_LOWEST_RATE} Hz or more"
    if not find_spec("mne_icalabel") or not (find_spec("onnxruntime") or find_spec("torch")):
        return "it is not installed; it comes with Headwater's study extra"
    return None


def _maps(places: Array, patterns: Array) -> Array:
    """(to the nose, to the right, components), by a biharmonic spline (Sandwell, 1987)."""

    def green(points: Array) -> Array:
        distances = cdist(points, places)
        return xlogy(distances**2, distances) - distances**2

    places = places[:, ::-1] / np.clip(2.04 * np.hypot(*places.T).max(), 2, 4)
    side = np.linspace(-0.5, 0.5, _PIXELS)
    grid = np.stack(np.meshgrid(side, side, indexing="ij"), axis=-1).reshape(-1, 2)
    maps = green(grid) @ np.linalg.lstsq(green(places), patterns)[0]
    maps[np.hypot(*grid.T) > 0.5] = 0
    return (maps / np.abs(maps).max(axis=0)).reshape(_PIXELS, _PIXELS, -1)


def _frames(source: Array, length: int) -> Array:
    """Half-overlapping, within a whole number of lengths."""
    starts = np.ceil(np.arange(2 * (len(source) // length) - 1) * length / 2).astype(int)
    return np.lib.stride_tricks.sliding_window_view(source, length)[starts]


def _spectrum(source: Array, rate: int) -> Array:
    """The median over seconds, at 1 to 100 Hz, with any notch at the mains filled in."""
    window, highest = np.hamming(rate), min(rate // 2, _POINTS)
    power = np.abs(fft.rfft(_frames(source, rate) * window)[:, 1 : highest + 1]) ** 2
    power = 2 * np.median(power, axis=0) / (rate * window @ window)
    power[-1] /= 1 + (highest == rate // 2)
    levels = np.pad(20 * np.log10(power + 1e-300), (0, _POINTS - highest), mode="edge")
    for hertz in _MAINS:
        if ((beside := levels[[hertz - 2, hertz]]) > levels[hertz - 1] + 5).all():
            levels[hertz - 1] = beside.mean()
    return levels / np.abs(levels).max()


def _autocorrelation(source: Array, rate: int) -> Array:
    """At lags of 0.01 to 1 s, from frames of 3 s."""
    length, size = 3 * rate, fft.next_fast_len(4 * rate, real=True)
    power = (np.abs(fft.rfft(_frames(source, length), size)) ** 2).mean(axis=0)
    products = fft.irfft(power, size)[: rate + 1] / (length - np.arange(rate + 1))
    return signal.resample_poly(products / (products[0] + 1e-300), _POINTS, rate)[1:]


def features(info: Any, patterns: Array, sources: Array) -> list[Array]:
    """The network's three inputs, of sources that have been filtered to 1-100 Hz."""
    patterns, rate = patterns - patterns.mean(axis=0), round(info["sfreq"])
    # As in EEGLAB, maps have a root mean square of 1 and time courses are in microvolts.
    courses = np.ascontiguousarray((1e6 * np.sqrt(np.mean(patterns**2, axis=0)) * sources).T)
    found = [_maps(eeg.flattened(eeg.placed(info)), patterns)]
    for kind in (_spectrum, _autocorrelation):
        found.append(np.column_stack([kind(own, rate) for own in courses])[None])
    return [(0.99 * own[:, :, None]).astype(np.float32) for own in found]


def probabilities(info: Any, patterns: Array, sources: Array) -> Array:
    """(components, classes)."""
    from mne_icalabel.iclabel import run_iclabel

    backend = "onnx" if find_spec("onnxruntime") else "torch"
    return np.asarray(run_iclabel(*features(info, patterns, sources), backend=backend), float)
