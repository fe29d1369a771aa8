"""Long signals by frequency: their spectrum, their beats, and slow drift and filtering it out."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import fft, signal

from headwater.core.arrays import (
    Array,
    blocks_of,
    column_means,
    column_variances,
    release,
    row_blocks,
)
from headwater.core.errors import InputError
from headwater.core.storage.scratch import Spool, working_type

DRIFTING = 0.25  # the `drift_share` above which fits tend to suffer


def _both_ways(sections: Array, data: Array, padding: int) -> Iterator[tuple[int, Array]]:
    """SciPy's `sosfiltfilt` with even padding, as blocks and their first rows, last block first.

    The way forward keeps only the filter's state at each block, and is redone on the way back.
    """
    # Without its first value, a dead channel is exactly zero rather than rounding noise.
    level = data[0].astype(np.float64)
    parts = (data[padding:0:-1], data, data[-2 : -padding - 2 : -1])
    blocks = [
        (part[rows], rows.start if part is data else None)
        for part in parts
        for rows in row_blocks(*part.shape)
    ]

    def forward(block: Array, state: Array) -> tuple[Array, Array]:
        result = signal.sosfilt(sections, block - level, 0, state)
        release(data)
        return result

    steady = signal.sosfilt_zi(sections)[:, :, None]
    states = [steady * (data[padding] - level)]
    for block, _ in blocks[:-1]:
        states.append(forward(block, states[-1])[1])
    back = None
    for block, start in reversed(blocks):
        once = forward(block, states.pop())[0][::-1]
        twice, back = signal.sosfilt(sections, once, 0, steady * once[0] if back is None else back)
        if start is not None:
            yield start, twice[::-1]


def highpass(data: Array, cutoff: float, rate: float, pieces: Sequence[slice]) -> Array:
    """The `pieces` of the data, end to end, after a zero-phase fourth-order Butterworth filter.

    Each piece is filtered alone, so that no join or bad stretch rings into its neighbours.
    """
    if not 0 < cutoff < rate / 2:
        raise InputError(
            f"The high-pass cutoff is {cutoff:g} Hz; it must lie between 0 and half the sampling "
            f"rate, {rate / 2:g} Hz."
        )
    sections = signal.butter(4, cutoff, "highpass", fs=rate, output="sos")
    runs = [data[piece] for piece in pieces]
    shape = (sum(map(len, runs)), data.shape[1])
    filtered = Spool(shape, working_type(shape, data.dtype))
    done = 0
    for values in runs:
        padding = min(len(values) - 1, round(3 * rate / cutoff))
        for start, block in _both_ways(sections, values, padding):
            filtered.put(done + start, block)
        done += len(values)
    return filtered.finish()


def drift_share(data: Array, window: int) -> float:
    """In the median channel, the share of variance in changes slower than `window` rows."""
    count = len(data) // window
    kept = np.linspace(0, count - 1, min(count, 500)).astype(int)
    windows = [data[k * window : (k + 1) * window] for k in kept]
    means = [column_means(values) for values in windows]
    slow = np.var(means, axis=0)
    fast = np.mean(list(map(column_variances, windows, means)), axis=0)
    live = slow + fast > 0
    return float(np.median(slow[live] / (slow + fast)[live])) if live.any() else 0.0


def mean_power(values: Array, rate: float, length: int) -> tuple[Array, Array]:
    """SciPy's `welch`, taken over a block of its half-overlapping segments at a time."""
    hop = length - length // 2
    window = signal.get_window("hann", length)
    segments = np.lib.stride_tricks.sliding_window_view(values, length)[::hop]
    power = np.zeros(length // 2 + 1)
    for rows in row_blocks(*segments.shape):
        centred = segments[rows] - segments[rows].mean(axis=1, keepdims=True, dtype=np.float64)
        power += (np.abs(fft.rfft(centred * window)) ** 2).sum(axis=0)
        release(values)
    power[1 : (length + 1) // 2] *= 2  # for the negative frequencies
    return fft.rfftfreq(length, 1 / rate), power / (len(segments) * rate * (window @ window))


_FEWEST_BEATS = 8


def _spiky(source: Array) -> bool:
    """Whether the excess kurtosis is above 1.5."""
    mean = column_means(source)
    fourth = sum(np.square((block - mean) ** 2).sum() for block in blocks_of(source)) / len(source)
    return bool(fourth > 4.5 * column_variances(source, mean) ** 2)


def beats(source: Array) -> Array | None:
    """The rows of a spiky source's peaks if they come regularly, as a heart's do; else None."""
    if not _spiky(source):
        return None
    side = np.subtract(source, np.median(source), dtype=np.float64)
    regular: dict[float, Array] = {}  # by the peaks' height
    for sign in (1, -1):
        side *= sign
        tall = np.quantile(side, 0.998)
        peaks = signal.find_peaks(side, height=0.55 * tall, prominence=0.55 * tall)[0]
        if len(peaks) < _FEWEST_BEATS:
            continue
        gaps = np.diff(peaks) / np.median(np.diff(peaks))
        if np.mean(np.abs(gaps - 1) < 0.25) >= 0.95:
            regular.setdefault(tall, peaks)
    return regular[max(regular)] if regular else None
