"""ICLabel (Pion-Tonachini et al., 2019), given the reference, band and units it was trained on.

The network is mne-icalabel's. Its inputs are computed here, since that package loops over the
pixels of every map; a test holds the two to the same values.
"""

from collections.abc import Iterable
from importlib.util import find_spec
from itertools import product

import numpy as np
from numpy.linalg import lstsq, norm
from scipy import fft, signal
from scipy.spatial.distance import cdist
from scipy.special import xlogy

from headwater.core import eeg
from headwater.core.arrays import Array
from headwater.eeg._evidence import MAINS, Sources
from headwater.separate.runs import stretches

CLASSES = ("brain", "muscle", "eye", "heart", "line", "channel", "other")  # in its order
MOST_SECONDS = 300  # of a recording, which it is shown
_FEWEST_ELECTRODES = 16
_LOWEST_RATE = 100  # Hz
_FEWEST_SECONDS = 10
_PIXELS = 32  # along each side of a map
_POINTS = 100  # of a spectrum, and of an autocorrelation
# The size of a typical electrode's EEG, in volts: as usual, and the range that is believed.
_USUAL_VOLTS = 1e-5
_PLAUSIBLE_VOLTS = (2e-7, 1e-3)


def _obstacle(info: "eeg.Info", electrodes: Array, seconds: float) -> str | None:
    """Why ICLabel cannot label components of these channels, if it cannot."""
    if set(info.get_channel_types()) != {"eeg"}:
        return "it knows only scalp EEG"
    if len(electrodes) < _FEWEST_ELECTRODES:
        return f"it needs {_FEWEST_ELECTRODES} electrodes with positions, and has {len(electrodes)}"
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
    grid = np.array(list(product(side, side)))
    maps = green(grid) @ lstsq(green(places), patterns)[0]
    maps[np.hypot(*grid.T) > 0.5] = 0
    return (maps / abs(maps).max(axis=0)).reshape(_PIXELS, _PIXELS, -1)


def _frames(source: Array, length: int) -> Array:
    """Half-overlapping, within a whole number of lengths."""
    starts = np.ceil(np.arange(2 * (len(source) // length) - 1) * length / 2).astype(int)
    return np.lib.stride_tricks.sliding_window_view(source, length)[starts]


def _spectrum(source: Array, rate: int) -> Array:
    """The median over seconds, at 1 to 100 Hz, with any notch at the mains filled in."""
    window = np.hamming(rate)
    highest = min(rate // 2, _POINTS)
    power = abs(fft.rfft(_frames(source, rate) * window)[:, 1 : highest + 1]) ** 2
    power = 2 * np.median(power, axis=0) / (rate * window @ window)
    power[-1] /= 1 + (highest == rate // 2)
    levels = np.pad(20 * np.log10(power + 1e-300), (0, _POINTS - highest), mode="edge")
    for hertz in MAINS:
        beside = levels[[hertz - 2, hertz]]
        if (beside > levels[hertz - 1] + 5).all():
            levels[hertz - 1] = beside.mean()
    return levels / abs(levels).max()


def _autocorrelation(source: Array, rate: int) -> Array:
    """At lags of 0.01 to 1 s, from frames of 3 s."""
    length = 3 * rate
    size = fft.next_fast_len(4 * rate, real=True)
    power = (abs(fft.rfft(_frames(source, length), size)) ** 2).mean(axis=0)
    products = fft.irfft(power, size)[: rate + 1] / (length - np.arange(rate + 1))
    return signal.resample_poly(products / (products[0] + 1e-300), _POINTS, rate)[1:]


def features(info: "eeg.Info", patterns: Array, sources: Array) -> list[Array]:
    """The network's three inputs, of sources that have been filtered to 1-100 Hz."""
    patterns = patterns - patterns.mean(axis=0)
    rate = round(info["sfreq"])
    # As in EEGLAB, maps have a root mean square of 1 and time courses are in microvolts.
    courses = np.ascontiguousarray((1e6 * np.sqrt(np.mean(patterns**2, axis=0)) * sources).T)
    inputs = [_maps(eeg.flattened(info), patterns)]
    for kind in (_spectrum, _autocorrelation):
        inputs.append(np.column_stack([kind(course, rate) for course in courses])[None])
    return [(0.99 * values[:, :, None]).astype(np.float32) for values in inputs]


def beliefs(sources: Sources) -> tuple[Iterable[Array | None], str]:
    """Each component's probabilities of the classes, or None; and a sentence on the method."""
    info = sources.info
    time = sources.time
    electrodes = eeg.placed_channels(info)
    obstacle = _obstacle(info, electrodes, time.usable.sum() / time.rate)
    if obstacle:
        return [None] * sources.maps.shape[1], (
            "Labels are from plain signal features, so their probabilities are rules of thumb. "
            f"ICLabel was not used, since {obstacle}."
        )
    from mne_icalabel.iclabel import run_iclabel

    courses = time.band(sources.highpassed, 0, _POINTS)[time.usable]
    courses = courses[stretches(len(courses), round(MOST_SECONDS * time.rate))]
    patterns = sources.maps[electrodes]
    volts = np.median(norm(patterns * courses.std(axis=0), axis=1))
    if not _PLAUSIBLE_VOLTS[0] < volts < _PLAUSIBLE_VOLTS[1]:  # the file's unit is wrong
        patterns = patterns * _USUAL_VOLTS / volts
    inputs = features(eeg.placed_part(info), patterns, courses)
    network = run_iclabel(*inputs, backend="onnx" if find_spec("onnxruntime") else "torch")
    return np.asarray(network, float), (
        f"Labels are from ICLabel on {len(electrodes)} electrodes, with each component's own "
        "events, field and spectrum."
    )
