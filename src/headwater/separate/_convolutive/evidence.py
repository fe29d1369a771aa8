"""What the spectrograms of sources in a room show of their purity, for the audit."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
from scipy.ndimage import uniform_filter1d
from scipy.signal import lfilter
from scipy.special import expit

from headwater.core.arrays import Array
from headwater.core.result import LimitCheck
from headwater.kernels.stft import OVERLAP, frame_near, power, stft
from headwater.separate.contract import Cause, Measured, Premise
from headwater.separate.spectrograms import (
    CROWDED,
    band_powers,
    centred_unit,
    heard_bins,
    merged,
    shares_of,
    togetherness,
    unexplained,
    without_pauses,
)

_QUIETEST = 0.1  # the quantile that stands for a source's pauses
_DECAY = 0.85  # of an echo's power in a frame
_DOUBT = 0.1  # the lead in correlation at which a band's owner is still in doubt
_DIRECTION_FRAME = 0.256  # seconds
_BLOCKS = 12  # of time, between which a source's direction is compared
_DROWNED = 0.8  # the share of a point's power from which it is taken to be one source's
_IN_BOTH = 0.05  # the least share of a source in either part; a silent one has no direction
# Well separated sources that stay in place, and are all there, kept below these in the scenes of
# benchmarks/separate/scenes.py.
_TOGETHER = 0.17  # a correlation of envelopes
_MOVED = 0.04  # a squared sine
_MOVED_BY_CHANCE = 0.11  # the same, times the seconds recorded
_MISSING = 0.012  # a share of the sound's power
_STEPS: dict[Cause, str] = {
    "noise": "Reduce the noise, or move the microphones nearer to the sources.",
    "blend": "Record for longer, add microphones, or move them nearer to the sources.",
    "dependence": "Fit fewer components. If the number is right, record for longer.",
}


def _leak(powers: Array) -> Array:
    """The power of each source that follows the others' echoes, as measured in its own pauses."""
    others = powers.sum(axis=1, keepdims=True) - powers + 1e-12 * powers.mean()
    others = lfilter([1 - _DECAY], [1, -_DECAY], others)
    gains = np.quantile(
        powers / others, _QUIETEST, axis=2, weights=np.sqrt(others), method="inverted_cdf"
    )
    return np.minimum(gains * others.sum(axis=2), powers.sum(axis=2)).sum(axis=0)


def _swapped(powers: Array) -> Array:
    """The power of each source in bands that come and go with another source, and not with it."""
    bands = merged(powers, 2)
    activity = centred_unit(shares_of(bands))
    voting = activity * (np.arange(len(bands)) < 0.75 * len(bands))[:, None, None]
    match = activity @ centred_unit(voting.sum(axis=0) - voting).mT
    rival = np.where(np.eye(bands.shape[1]), -np.inf, match).max(axis=2)
    return (bands.sum(axis=2) * expit((rival - np.einsum("fkk->fk", match)) / _DOUBT)).sum(axis=0)


def moved(sources: Array, channels: Array, rate: float) -> Array:
    """How much more a source's direction differs between earlier and later than between odd and
    even blocks, as a squared sine. It is measured where that source has the others drowned.
    """
    frame = frame_near(min(_DIRECTION_FRAME * rate, sources.shape[1] / (2 * _BLOCKS)))
    low = slice(heard_bins(frame, rate) // 2 + 1)
    y = stft(sources, frame)[low]
    x = stft(channels, frame)[low]
    powers = power(y) + 1e-20
    frames = OVERLAP * sources.shape[1] / frame
    alone = (powers > _DROWNED * powers.sum(axis=1, keepdims=True)) / np.sqrt(powers)
    weighted = (y[:, :, 0] - 1j * y[:, :, 1]) * alone
    edges = np.linspace(0, frames, _BLOCKS + 1).astype(int)
    x = (x[:, :, 0] + 1j * x[:, :, 1]).mT
    cross = np.array([weighted[..., a:b] @ x[:, a:b] for a, b in pairwise(edges)])

    def apart(first: Array) -> Array:
        a = cross[first].sum(axis=0)
        b = cross[~first].sum(axis=0)
        sizes = np.linalg.norm([a, b], axis=3) + 1e-30
        sines = 1 - (np.abs(np.vecdot(a, b)) / sizes[0] / sizes[1]) ** 2
        weights = sizes.min(axis=0)
        heard = weights.sum(axis=0) > _IN_BOTH * sizes.sum(axis=(0, 1))
        return heard * np.average(sines, axis=0, weights=weights)

    block = np.arange(_BLOCKS)
    by_chance = np.maximum(apart(block % 2 == 0), apart(block % 4 < 2))
    changes = [apart(block < cut) for cut in range(_BLOCKS // 4, 3 * _BLOCKS // 4 + 1)]
    return (np.max(changes, axis=0) - by_chance - _MOVED_BY_CHANCE * rate / sources.shape[1]).clip(
        0
    )


def measure(
    sources: Array,
    channels: Array,
    rest: Array,
    *,
    rate: float,
    masked: bool,
    crowding: Callable[[Array], float],
) -> Measured:
    """The arrays are (rows, columns), and sources have the sizes that a microphone hears.

    `crowding` gives the evidence in those channels of one more source than microphones.
    """
    centred = (channels - channels.mean(axis=0)).T
    unit = centred.std() or 1.0
    count = sources.shape[1]
    centred, sources, explained = without_pauses(
        centred / unit, rate, sources.T / unit, (channels - rest).T / unit
    )
    powers = band_powers(sources, rate)
    total = powers.sum(axis=(0, 2))
    smooth = uniform_filter1d(powers, 3, axis=2).clip(powers.min())
    alone = (smooth * shares_of(smooth)).sum(axis=(0, 2)) / total
    floor = np.quantile(smooth, _QUIETEST, axis=2).min(axis=1).sum() * powers.shape[2]
    together = togetherness(powers)
    movement = moved(sources, centred, rate)
    swapped = _swapped(powers)
    signs: dict[str, tuple[Array, Cause | None]] = {
        "leak": (_leak(smooth) / total, "blend"),
        # A band that is swapped is missing from another source too.
        "swapped": (swapped / total, "blend"),
        "swapped elsewhere": ((swapped.sum() - swapped) / total / max(count - 1, 1), "blend"),
        "overlap": (1 - alone, "blend"),
        "together": (together.max(axis=1) ** 2, "blend"),
        "floor": (floor / total, "noise"),
        "movement": (np.full(count, movement.max()), "blend"),
    }

    # The other microphones hear echoes that the first does not, and that no source can explain.
    # But a lone source is the first microphone itself.
    first = int((centred - sources.sum(axis=0)).var(axis=1).argmin())
    judged = [first] if count > 1 else slice(None)
    missing = unexplained((centred - explained)[judged], centred[judged], rate)
    # These are of the whole scene: a source that moves or is missed leaks into the others.
    in_place = Premise(
        LimitCheck.at_most("movement", movement.max(), _MOVED),
        f"Component {movement.argmax()} comes from one direction early in the recording, and from "
        "another later. Fixed filters cannot follow that, so it leaks into the rest.",
        "Cut the recording where the source or the microphones moved, and separate each part.",
        "changing mixing",
    )
    complete = Premise(
        LimitCheck.at_most("unexplained", missing, _MISSING),
        f"The sources leave {missing:.0%} of the sound unexplained, and it is not steady noise. A "
        "further source is probably spread over them.",
        "Fit more components, or let their number be estimated.",
        "blend",
    )
    uncrowded = Premise(
        LimitCheck.at_most("crowding", crowding(channels), CROWDED),
        f"There seem to be more sources than the {count} microphones, or strong noise or echoes "
        "that act as one. Filters cannot cancel it, so it is spread over the others.",
        f"Add a microphone, or fit {count + 1} components, which then come out less cleanly.",
        "blend",
    )
    # The nats that Gaussian envelopes with these correlations would share.
    nats = np.log((1 - _TOGETHER**2) / (1 - 0.999 * together**2)).clip(0) / 2
    return Measured(
        "masks" if masked else "filters",
        signs,
        nats,
        (in_place, complete, uncrowded),
        _STEPS,
        None if complete.check.passed and uncrowded.check.passed else count + 1,
    )
