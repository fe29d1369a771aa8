"""What the spectrograms of sources in a room show of their purity. See docs/rooms.md."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.ndimage import uniform_filter1d
from scipy.signal import lfilter
from scipy.special import expit, logit
from sklearn.base import clone

from headwater.core.arrays import Array
from headwater.core.errors import InputError, silenced
from headwater.core.result import LimitCheck
from headwater.kernels.stft import OVERLAP, frame_near, power, stft
from headwater.separate.spectrograms import (
    CROWDED,
    band_powers,
    centred_unit,
    crowding,
    heard_bins,
    merged,
    togetherness,
    unexplained,
    without_pauses,
)
from headwater.trust._checks.dependence import Dependence
from headwater.trust._checks.purity import Impurity
from headwater.trust._checks.surrogates import Excess

_QUIETEST = 0.1  # the quantile that stands for a source's pauses
_DECAY = 0.85  # of an echo's power in a frame
_DOUBT = 0.1  # the lead in correlation at which a band's owner is still in doubt
_DIRECTION_FRAME, _BLOCKS, _DROWNED = 0.256, 12, 0.8
_IN_BOTH = 0.05  # the least share of a source in either part; a silent one has no direction
# Sources that are well separated, in place and all there stay below these.
_TOGETHER, _MOVED, _MOVED_BY_CHANCE, _MISSING = 0.17, 0.04, 0.11, 0.012
# Least squares from the signs in `Heard.impurity` to the log odds of a source's impure share, for
# filters and for masks, on the development scenes of benchmarks/separate/scenes.py.
_WEIGHTS = ((0.4, 0.51, 0.25, 0.28, 2.15, 0.5, 3.26), (0, 0, 0.64, 0, 2.15, 0.2, 0.19))
_UNLUCKY, _WHEN_VIOLATED, _OF_FLOOR, _OF_MOVEMENT = 1.5, 0.35, 5, 50


def _leak(powers: Array) -> Array:
    """The share of each source that follows the others' echoes, as measured in its own pauses."""
    others = powers.sum(axis=1, keepdims=True) - powers + 1e-12 * powers.mean()
    others = lfilter([1 - _DECAY], [1, -_DECAY], others)
    gains = np.quantile(
        powers / others, _QUIETEST, axis=2, weights=np.sqrt(others), method="inverted_cdf"
    )
    return np.minimum(gains * others.sum(axis=2), powers.sum(axis=2)).sum(axis=0)


def _swapped(powers: Array) -> Array:
    """The power of each source in bands that come and go with another source, and not with it."""
    bands = merged(powers, 2)
    own = centred_unit(bands / bands.sum(axis=1, keepdims=True))
    voting = own * (np.arange(len(own)) < 0.75 * len(own))[:, None, None]
    match = own @ centred_unit(voting.sum(axis=0) - voting).swapaxes(1, 2)
    lead = np.einsum("fkk->fk", match) - (match - 9 * np.eye(own.shape[1])).max(axis=2)
    return (bands.sum(axis=2) * expit(-lead / _DOUBT)).sum(axis=0)


def _moved(sources: Array, channels: Array, rate: float) -> Array:
    """How much more a source's direction differs between earlier and later than between odd and
    even blocks, as a squared sine. It is measured where that source has the others drowned.
    """
    frame = frame_near(min(_DIRECTION_FRAME * rate, sources.shape[1] / (2 * _BLOCKS)))
    y, x = (stft(own, frame)[: heard_bins(frame, rate) // 2 + 1] for own in (sources, channels))
    powers, frames = power(y) + 1e-20, OVERLAP * sources.shape[1] / frame
    alone = (powers > _DROWNED * powers.sum(axis=1, keepdims=True)) / np.sqrt(powers)
    weighted = (y[:, :, 0] - 1j * y[:, :, 1]) * alone
    edges = np.linspace(0, frames, _BLOCKS + 1).astype(int)
    x = (x[:, :, 0] + 1j * x[:, :, 1]).swapaxes(1, 2)
    cross = np.array([weighted[..., a:b] @ x[:, a:b] for a, b in pairwise(edges)])

    def apart(first: Array) -> Array:
        a, b = cross[first].sum(axis=0), cross[~first].sum(axis=0)
        sizes = np.linalg.norm([a, b], axis=3) + 1e-30
        sines = 1 - (np.abs((a * b.conj()).sum(axis=2)) / sizes[0] / sizes[1]) ** 2
        weights = sizes.min(axis=0)
        heard = weights.sum(axis=0) > _IN_BOTH * sizes.sum(axis=(0, 1))
        return heard * np.average(sines, axis=0, weights=weights)

    block = np.arange(_BLOCKS)
    by_chance = np.maximum(apart(block % 2 == 0), apart(block % 4 < 2))
    changes = [apart(block < cut) for cut in range(_BLOCKS // 4, 3 * _BLOCKS // 4 + 1)]
    return (np.max(changes, axis=0) - by_chance).clip(0)


def _crowding(model: Any, channels: Array, rate: float) -> float:
    """The evidence of more sources than microphones, if the model has just as many.

    Both numbers are fitted afresh, since dereverberated sources would differ from masked ones.
    """
    if (count := model.n_components_) != model.rank_:
        return 0.0
    probe = clone(model).set_params(rate=rate, dereverberate=False)
    try:
        with silenced():
            fits = [
                probe.set_params(n_components=count + k).fit_transform(channels) for k in (0, 1)
            ]
    except InputError:  # the model has the most that can be fitted, or microphones have died since
        return 0.0
    _, filtered, masked = without_pauses(
        (channels - channels.mean(0)).T, rate, fits[0].T, fits[1].T
    )
    return crowding(filtered, masked, rate)


@dataclass(frozen=True)
class Heard:
    leak: Array  # this and the next three are shares of each source's power
    swapped: Array
    overlap: Array  # in which the others are as loud
    floor: Array  # steady noise that all the sources have
    missing: float  # the share of what was heard that no source explains
    together: Array  # [i, j]: the correlation of their envelopes
    moved: Array
    seconds: float
    masked: bool  # the sources outnumber the microphones
    crowding: float

    @classmethod
    def of(
        cls, model: Any, sources: Array, channels: Array, explained: Array, rate: float
    ) -> "Heard":
        """The arrays are (rows, columns), and sources have the sizes that a microphone hears."""
        centred = (channels - channels.mean(axis=0)).T
        unit = centred.std() or 1.0
        centred, sources, explained = without_pauses(
            centred / unit, rate, sources.T / unit, explained.T / unit
        )
        powers = band_powers(sources, rate)
        total = powers.sum(axis=(0, 2))
        smooth = uniform_filter1d(powers, 3, axis=2).clip(powers.min())
        mine = (smooth**2 / smooth.sum(axis=1, keepdims=True)).sum(axis=(0, 2))
        floor = np.quantile(smooth, _QUIETEST, axis=2).min(axis=1).sum() * powers.shape[2]
        # The other microphones hear echoes that the first does not, and that no source can explain.
        # But a lone source is the first microphone itself.
        first = int((centred - sources.sum(axis=0)).var(axis=1).argmin())
        judged = [first] if len(sources) > 1 else slice(None)
        return cls(
            _leak(smooth) / total,
            _swapped(powers) / total,
            (1 - mine / total).clip(0),
            floor / total,
            unexplained((centred - explained)[judged], centred[judged], rate),
            togetherness(powers),
            _moved(sources, centred, rate),
            centred.shape[1] / rate,
            model.n_components_ > model.rank_,
            _crowding(model, channels, rate),
        )

    @property
    def movement(self) -> float:
        """The most that any source has moved, beyond chance."""
        return max(float(self.moved.max()) - _MOVED_BY_CHANCE / self.seconds, 0.0)

    def checks(self) -> list[LimitCheck]:
        """These are of the whole scene: a source that moves or is missed leaks into the others."""
        return [
            LimitCheck.at_most("movement", self.movement, _MOVED),
            LimitCheck.at_most("unexplained", self.missing, _MISSING),
            LimitCheck.at_most("crowding", self.crowding, CROWDED),
        ]

    def dependence(self) -> Dependence:
        """The nats that Gaussian envelopes with these correlations would share."""
        nats, usual = (-np.log1p(-np.square(r)) / 2 for r in (0.999 * self.together, _TOGETHER))
        none = np.zeros_like(nats)
        return Dependence(Excess((nats - usual).clip(0), none), Excess(none[0], none[0]), none)

    def impurity(self, stability: Array | float = 1.0) -> Impurity:
        """A fit to half of a short recording is far worse than one to the whole. So refits are one
        sign among several here, and set no limit of their own.
        """
        signs = np.broadcast_arrays(
            np.log(self.leak + 0.001),
            np.log(self.swapped + 0.02),
            np.log(self.overlap + 0.01),
            np.log(self.floor + 0.003),
            self.together.max(axis=1),
            np.log(1.02 - np.square(stability)),
            1.0,
        )
        odds = np.dot(_WEIGHTS[self.masked], signs) + _OF_MOVEMENT * min(self.movement, _MOVED)
        # Bands that are swapped are wrong outright, and of two sources both have lost them.
        swapped = self.swapped.max() if len(odds) == 2 else self.swapped
        odds = np.maximum(odds, logit(np.clip(swapped, 1e-9, 0.5)))
        impure, most = expit(odds), expit(odds + _UNLUCKY)
        if not all(check.passed for check in self.checks()):
            impure, most = np.maximum(impure, _WHEN_VIOLATED), np.ones_like(most)
        noise, none = np.minimum(_OF_FLOOR * self.floor, 0.8 * impure), np.zeros_like(most)
        partners = self.together.argmax(axis=1)
        return Impurity(impure - noise, noise, most, none, Excess(none, none), partners)
