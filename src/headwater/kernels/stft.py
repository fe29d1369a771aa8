"""The short-time Fourier transform, to and from the planes that `bins` works on.

Frames have a Hann window and overlap by three quarters. Frame t ends at sample (t + 1) hops.
"""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from headwater.core.arrays import Array
from headwater.core.parallel import run_ranges
from headwater.kernels.bins import FRAMES

OVERLAP = 4
_OVERLAPPED = 1.5  # the sum of the squared windows over any sample


def frame_near(samples: float) -> int:
    """A frame length close to this that transforms quickly."""
    return OVERLAP * int(fft.next_fast_len(max(round(samples / OVERLAP), 2), real=True))


@cache
def _window(frame: int) -> Array:
    return (np.sin(np.pi * np.arange(frame) / frame) ** 2).astype(np.float32)


def _as_planes(spectra: Array) -> Array:
    """A view of complex (frames, bins) as (bins, 2, frames)."""
    return spectra.view(np.float32).reshape(FRAMES, -1, 2).transpose(1, 2, 0)


def stft(signals: Array, frame: int) -> Array:
    """The spectra of (channels, samples), with silence before and after."""
    channels, samples = signals.shape
    hop = frame // OVERLAP
    groups = -(-(samples + frame - hop) // (hop * FRAMES))
    padded = np.zeros((channels, groups * FRAMES * hop + frame - hop), np.float32)
    padded[:, frame - hop : frame - hop + samples] = signals
    frames = sliding_window_view(padded, frame, axis=1)[:, ::hop]
    planes = np.empty((frame // 2 + 1, channels, 2, groups * FRAMES), np.float32)

    def work(first: int, last: int) -> None:
        for channel, group in (divmod(k, groups) for k in range(first, last)):
            times = slice(group * FRAMES, (group + 1) * FRAMES)
            planes[:, channel, :, times] = _as_planes(
                fft.rfft(frames[channel, times] * _window(frame))
            )

    run_ranges(work, channels * groups)
    return planes


def istft(planes: Array, samples: int) -> Array:
    """The (channels, samples) whose spectra are nearest to these."""
    bins, channels, _, count = planes.shape
    frame = 2 * (bins - 1)
    hop = frame // OVERLAP
    window = _window(frame) / np.float32(_OVERLAPPED)
    hops = np.zeros((channels, count + OVERLAP - 1, hop), np.float32)

    def work(first: int, last: int) -> None:
        spectra = np.empty((FRAMES, bins), np.complex64)
        for channel in range(first, last):
            for start in range(0, count, FRAMES):
                _as_planes(spectra)[:] = planes[:, channel, :, start : start + FRAMES]
                parts = (fft.irfft(spectra) * window).reshape(FRAMES, OVERLAP, hop)
                for k in range(OVERLAP):
                    hops[channel, start + k : start + k + FRAMES] += parts[:, k]

    run_ranges(work, channels)
    return hops.reshape(channels, -1)[:, frame - hop : frame - hop + samples]


def power(planes: Array) -> Array:
    """(bins, channels, frames) squared magnitudes."""
    return np.einsum("fcpt,fcpt->fct", planes, planes)


def impulse_responses(w: Array, lags: tuple[int, ...], reach: int) -> Array:
    """The time-invariant filter that `bins.filtered(w, ..., lags)` amounts to.

    It is (outputs, inputs, 2 reach + 1), with no delay at the middle tap.
    """
    frame = 2 * (len(w) - 1)
    circular = fft.irfft(w.transpose(1, 2, 0)).reshape(w.shape[1], len(lags), -1, frame)
    overlap = fft.irfft(np.abs(fft.rfft(_window(frame), 2 * frame)) ** 2)
    delays = np.arange(1 - frame, frame)
    taps = np.zeros((*circular.shape[::2], 2 * reach + 1))
    for k, lag in enumerate(lags):
        at = delays + lag * frame // OVERLAP
        kept = np.abs(at) <= reach
        near = delays[kept]
        taps[..., at[kept] + reach] += circular[:, k][..., near] * overlap[near] / overlap[0]
    return taps
