"""What a fit and its audit both read from spectrograms, which are (bands, sources, frames)."""

import numpy as np
from scipy.ndimage import binary_opening, uniform_filter1d

from headwater.core.arrays import Array
from headwater.kernels.stft import OVERLAP, frame_near, power, stft

_FRAME = 0.064  # seconds
_SPEECH_BAND = 8000  # Hz, above which nothing is decided
_BINS_A_BAND = 4
_ECHO_LAGS = range(0, 10, 2)  # frames
_STEP = 0.02  # seconds, in which pauses are sought
_STEPS_SMOOTHED = 5
_SHORTEST_PAUSE = 10  # steps
# A pause is near the floor or faint, and well below the loud steps. All are ratios of powers.
_OVER_FLOOR = 1.6
_FAINT = 2e-3
_BELOW = 0.2
# A source sounds above these shares of its usual power, and of the sources' mean at the time.
_SOUNDING = 0.03
_OVER_LEAKS = 0.2
_SHORTEST_GAP = 15  # steps
# The limit of `crowding` and its weights, set on scenes with 2 to 4 microphones.
CROWDED = 0.1
_OF_PURER = 0.4
_A_SOURCE = 0.08


def heard_bins(frame: int, rate: float) -> int:
    """How many of a frame's bins lie in the speech band."""
    return min(frame // 2, max(round(_SPEECH_BAND * frame / rate), 1)) + 1


def centred_unit(values: Array) -> Array:
    """Along the last axis, so that inner products are correlations."""
    centred = values - values.mean(axis=-1, keepdims=True)
    return centred / (np.sqrt(np.einsum("...t,...t->...", centred, centred))[..., None] + 1e-12)


def nearby(values: Array, reach: int) -> Array:
    """The mean of the rows within `reach` of each, with the ends mirrored."""
    return uniform_filter1d(values, 2 * reach + 1, axis=0)


def shares_of(powers: Array) -> Array:
    """Each source's share of each point."""
    return powers / powers.sum(axis=1, keepdims=True)


def merged(powers: Array, count: int) -> Array:
    """In bands that are so many times as wide."""
    return np.add.reduceat(powers, np.arange(0, len(powers), count))


def without_pauses(heard: Array, rate: float, *alike: Array) -> list[Array]:
    """Centred (channels, samples), and any others, less the stretches in which nothing sounds.

    The noise there has a direction of its own, and would be taken for a source.
    """
    step = max(round(_STEP * rate), 8)
    steps = heard.shape[1] // step
    if steps < 4 * _SHORTEST_PAUSE:
        return [heard, *alike]
    blocks = heard[:, : steps * step].reshape(len(heard), steps, step)
    level = uniform_filter1d(blocks.var(axis=2).sum(axis=0, dtype=float), _STEPS_SMOOTHED)
    loud = np.median(level[level >= min(level.mean(), np.quantile(level, 0.9))])
    floor = np.quantile(level[level >= _FAINT * loud], 0.02)
    limit = np.clip(_OVER_FLOOR * floor, _FAINT * loud, _BELOW * loud)
    pauses = binary_opening(level < limit, np.ones(_SHORTEST_PAUSE, bool))
    if not pauses.any():
        return [heard, *alike]
    kept = np.pad(~pauses.repeat(step), (0, heard.shape[1] % step), "edge")
    fade = uniform_filter1d(kept.astype(np.float32), step)[kept] * 2 - 1  # so that no join clicks
    return [np.ascontiguousarray(signals[:, kept] * fade) for signals in (heard, *alike)]


def turns(sources: Array, rate: float) -> list[Array]:
    """For each of (samples, sources), the seconds at which it starts and stops sounding."""
    step = int(np.clip(_STEP * rate, 1, len(sources)))
    blocks = sources[: len(sources) // step * step].T.reshape(sources.shape[1], -1, step)
    level = np.nan_to_num(np.vecdot(blocks, blocks)).astype(float)
    level = uniform_filter1d(level, _STEPS_SMOOTHED).clip(0)
    # Above its mean a source is mostly in a turn, however few it has.
    level /= np.array([[np.median(row[row >= 0.99 * row.mean()]) or 1] for row in level])
    sounding = level > np.maximum(_SOUNDING, _OVER_LEAKS * level.mean(axis=0))
    quiet = np.pad(~sounding, ((0, 0), (_SHORTEST_GAP, _SHORTEST_GAP)), constant_values=True)
    sounding = ~binary_opening(quiet, np.ones((1, _SHORTEST_GAP), bool))
    edges = np.diff(binary_opening(sounding, np.ones((1, _SHORTEST_PAUSE), bool)))
    return [(np.flatnonzero(row) + 1 - _SHORTEST_GAP).reshape(-1, 2) * step / rate for row in edges]


def band_powers(signals: Array, rate: float) -> Array:
    """Of (sources, samples) in the speech band, about every 16 ms and 60 Hz. None is quite 0."""
    frame = frame_near(min(max(_FRAME * rate, 64), signals.shape[1] / 8))
    spectra = stft(signals, frame)[: heard_bins(frame, rate) - 1]
    powers = power(spectra)[..., : OVERLAP * signals.shape[1] // frame + 2].astype(float)
    return merged(powers, _BINS_A_BAND) + 1e-12 * (powers.mean() or 1)


def togetherness(powers: Array) -> Array:
    """[i, j]: how far two sources' envelopes correlate, if need be with one as the other's echo."""
    bands = merged(powers, 2)
    sizes = np.sqrt(bands[: max(len(bands) // 2, 1)])
    weights = np.exp(np.log(sizes.mean(axis=2)).mean(axis=1))
    envelopes = centred_unit(sizes)
    lagged = (envelopes @ np.roll(envelopes, lag, axis=2).mT for lag in _ECHO_LAGS)
    most = np.max([np.average(pairs, axis=0, weights=weights) for pairs in lagged], axis=0)
    return np.maximum(most, most.T).clip(0) * (1 - np.eye(len(most)))


def closest(sources: Array, rate: float) -> float:
    """The most togetherness of any two of (sources, samples)."""
    return float(togetherness(band_powers(sources, rate)).max())


def crowding(filtered: Array, masked: Array, rate: float) -> float:
    """The evidence of one more source, from as many as there are microphones and from one more.

    Such filters explain all that was heard, whatever it holds. If their number is right, masks
    split one of them and find the others again. If not, masks find purer sources than any of them.
    """
    found_again = np.abs(centred_unit(filtered) @ centred_unit(masked).T).max(axis=1).min()
    purer = closest(filtered, rate) - closest(masked, rate)
    return max(float(1 - found_again + _OF_PURER * purer - _A_SOURCE * (len(filtered) - 2)), 0.0)


def unexplained(rest: Array, whole: Array, rate: float) -> float:
    """The share of the whole's power that is in the rest, not counting steady noise."""
    left, heard = (band_powers(part, rate).sum(axis=1) for part in (rest, whole))
    return float(
        (left.mean(axis=1) - 1.5 * np.median(left, axis=1)).clip(0).sum() / heard.mean(1).sum()
    )
