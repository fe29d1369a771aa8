"""Linear filters that separate sources, and those that say how the microphones hear each one.

Filters are (outputs, inputs, taps) of float32, with no delay at the middle tap.
"""

import numpy as np
from scipy import fft, signal

from headwater.core.arrays import Array
from headwater.kernels import bins
from headwater.kernels.stft import OVERLAP, impulse_responses, power, stft
from headwater.separate._convolutive.spectra import Sound, Spectra
from headwater.separate.spectrograms import nearby

_LONGEST_FRAME = 1.024  # seconds
_NO_WORSE = 1.05  # the ratio of errors up to which a shorter frame is preferred
_SMOOTHING = 16.0  # Hz to either side, over which a source's variance is averaged
_FLOOR = 0.003  # of a source's mean power in a bin, which is added to its variance
_AROUND = (-1, 0, 1, 2)  # the lags, in frames, of a response
# Dereverberation predicts frames of 64 ms from those 48 to 270 ms earlier.
_ECHO_FRAME = 0.064
_ECHO_LAGS = range(3, 18)
_MOST_ECHO_ROWS = 48  # lags times microphones


def convolved(filters: Array, signals: Array) -> Array:
    """(outputs, samples) from (inputs, samples), by overlap and add."""
    outputs, _, taps = filters.shape
    samples = signals.shape[1]
    size = fft.next_fast_len(min(samples, 7 * taps) + taps - 1, real=True)
    gains = fft.rfft(filters, size)
    step = size - taps + 1
    made = np.zeros((outputs, samples + size), np.result_type(filters, signals))
    for start in range(0, samples, step):
        spectrum = fft.rfft(signals[:, start : start + step], size)
        made[:, start : start + size] += fft.irfft((gains * spectrum).sum(axis=1), size)
    return made[:, taps // 2 : taps // 2 + samples]


def _in_turn(second: Array, first: Array, reach: int) -> Array:
    """One filter for two, cut to `reach` taps on either side."""
    both = signal.fftconvolve(second[:, :, None], first[None], axes=-1).sum(axis=1)
    middle = both.shape[2] // 2
    return both[..., middle - reach : middle + reach + 1].astype(np.float32)


def _spectra_for(sound: Sound, estimates: Array) -> tuple[Spectra, Array]:
    """Those in the shortest frames that hold the room's echoes, and their regression matrices.

    Frames are halved while a linear filter of that length comes as near to the estimates, by
    generalised cross-validation.
    """
    count = len(estimates)
    least = np.inf
    # With spare microphones, a longer filter could cancel a source itself.
    top = sound.frame(_LONGEST_FRAME / (1 + (sound.width(count) > count)), count) / sound.rate
    for halvings in range(5):
        spectra = sound.spectra(top / 2**halvings, count)
        target = stft(estimates, spectra.frame)
        w = bins.regression(spectra.white, target)
        missed = power(target - bins.filtered(w, spectra.white)).sum()
        spent = min(w.shape[2] * spectra.frame / (2 * spectra.samples), 0.9)
        error = missed / (power(target).sum() + 1e-30) / (1 - spent) ** 2
        if error > _NO_WORSE * least:
            break
        chosen = (spectra, w)
        least = min(error, least)
    return chosen


def _refine(spectra: Spectra, w: Array, rate: float, sweeps: int) -> None:
    """Raise the likelihood of Gaussian sources whose variance is smooth in frequency."""
    reach = max(round(_SMOOTHING * spectra.frame / rate), 1)
    powers = power(bins.filtered(w, spectra.white))
    for _ in range(sweeps):
        powers /= powers.mean(axis=2, keepdims=True) + 1e-30
        powers = bins.project(w, spectra.white, 1 / (nearby(powers, reach) + _FLOOR))


def responses(sources: Array, heard: Array, frame: int) -> Array:
    """The filters from the sources whose outputs are nearest to what was heard."""
    w = bins.regression(stft(sources, frame), stft(heard, frame), _AROUND)
    return impulse_responses(w, _AROUND, frame + frame // 4).astype(np.float32)


def separating(sound: Sound, estimates: Array, sweeps: int) -> tuple[Array, int]:
    """The filters from the microphones to each source's image at the first, and their frame.

    Spare microphones cancel a source's own late echoes along with the other sources. Regressing
    the first microphone on several frames of each source puts them back.
    """
    spectra, w = _spectra_for(sound, estimates)
    _refine(spectra, w, sound.rate, sweeps)
    gains = bins.regression(bins.filtered(w, spectra.white), spectra.first)[:, 0, :, None]
    frame = spectra.frame
    filters = impulse_responses((gains * w) @ spectra.whitening, bins.NOW, frame).astype(np.float32)
    if len(filters) < len(sound.signals):
        back = responses(convolved(filters, sound.signals), sound.signals[:1], frame)
        filters = _in_turn(back * np.eye(len(filters))[..., None], filters, frame + frame // 2)
    return filters, frame


def dereverberating(sound: Sound, filters: Array) -> Array:
    """The filters, less what the microphones' past predicts of each output.

    This is weighted prediction error (Nakatani et al., 2010), which keeps the first 50 ms or so.
    """
    count, _, taps = filters.shape
    spectra = sound.spectra(_ECHO_FRAME, count)
    _, width, _, frames = spectra.white.shape
    lags = tuple(_ECHO_LAGS[: max(min(_MOST_ECHO_ROWS, frames // 8) // width, 1)])
    wet = stft(convolved(filters, sound.signals), spectra.frame)
    rows = []
    for k in range(count):
        dry = output = np.ascontiguousarray(wet[:, k : k + 1])
        for _ in range(3):
            variance = nearby(power(dry)[:, 0], 1)
            weights = 1 / (variance + _FLOOR * variance.mean(axis=1, keepdims=True) + 1e-20)
            w = bins.regression(spectra.white, output, lags, weights)
            dry = output - bins.filtered(w, spectra.white, lags)
        rows.append(w.reshape(len(w), len(lags), -1) @ spectra.whitening)
    reach = max(taps // 2, spectra.frame + lags[-1] * spectra.frame // OVERLAP)
    echoes = impulse_responses(np.stack(rows, 1).reshape(len(w), count, -1), lags, reach)
    margin = reach - taps // 2
    return (np.pad(filters, ((0, 0), (0, 0), (margin, margin))) - echoes).astype(np.float32)
