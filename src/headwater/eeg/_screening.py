"""Channels and spans too damaged to learn from, by the criteria of PREP (Bigdely-Shamlo, 2015).

Blinks and other artefacts that a component can take must not count.
"""

import numpy as np
from scipy.ndimage import binary_dilation

from headwater.core.arrays import Array, cross_correlation

_MOST_WINDOWS, _FEWEST_CHANNELS = 120, 8
_FLAT, _LOUD, _UNRELATED, _MOST_UNRELATED = 1e-3, 8.0, 0.4, 0.25
_WILD, _OFTEN = 4.0, 0.1


def _windows(values: Array, length: int) -> Array:
    length = min(length, len(values))
    return values[: len(values) // length * length].reshape(-1, length, values.shape[1])


def _live(sizes: Array) -> Array:
    """From (windows, channels), the windows in which most channels are not flat."""
    typical = np.median(sizes, axis=1)
    return typical >= _FLAT * np.quantile(typical, 0.9)


def _add_often(bad: dict[int, str], failing: Array, reason: str) -> None:
    for k in np.flatnonzero((share := failing.mean(axis=0)) > _OFTEN).tolist():
        bad.setdefault(k, f"{reason} for {share[k]:.0%} of the time")


def bad_channels(values: Array, rate: float) -> dict[int, str]:
    """Of high-passed channels of one type, each bad one with the reason."""
    windows = _windows(values, max(round(2 * rate), 32))
    windows = windows[:: -(-len(windows) // _MOST_WINDOWS)]
    windows = windows[_live(windows.std(axis=1))]
    level = np.median(levels := windows.std(axis=1), axis=0)
    usual = np.median(level)
    bad = dict.fromkeys(np.flatnonzero(level <= _FLAT * usual).tolist(), "flat")
    relative = levels / (np.median(levels, axis=1, keepdims=True) + 1e-300)
    _add_often(bad, relative <= _FLAT, "flat")
    if values.shape[1] < _FEWEST_CHANNELS or not usual:
        return bad
    apart = 1 - np.eye(values.shape[1])
    related = np.array([(np.abs(cross_correlation(w, w)) * apart).max(axis=1) for w in windows])
    best = np.median(related, axis=0)
    # Where many are unrelated, the electrodes are just far apart.
    if (best < _UNRELATED).mean() <= _MOST_UNRELATED:
        for k in np.flatnonzero(best < _UNRELATED).tolist():
            bad.setdefault(k, f"unrelated to the others, at r = {best[k]:.2f}")
    for k in np.flatnonzero(level > _LOUD * usual).tolist():
        bad.setdefault(k, f"{level[k] / usual:.0f} times as loud as the others")
    _add_often(bad, (relative > _LOUD) & (related < _UNRELATED), "loud and unrelated to the others")
    return bad


def bad_spans(values: Array, length: int, ringing: bool = True) -> Array:
    """A mask of the rows in windows of that length in which most channels are wild or flat.

    With `ringing`, as from a filter, the windows to either side of a wild one count too.
    """
    starts = np.arange(0, max(len(values) - length // 2, 1), length)
    ranges = np.maximum.reduceat(values, starts) - np.minimum.reduceat(values, starts)
    usual = np.median(ranges[_live(ranges)], axis=0)
    typical = np.median(ranges / np.where(usual > 0, usual, 1), axis=1)
    wild = binary_dilation(typical > _WILD) if ringing else typical > _WILD
    return (wild | (typical < 0.05)).repeat(np.diff(starts, append=len(values)))
