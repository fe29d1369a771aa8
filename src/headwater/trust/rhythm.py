"""Count a source's beats, where it has any."""

import numpy as np
from scipy import signal

from headwater.core.arrays import Array, blocks_of, column_means, column_variances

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
