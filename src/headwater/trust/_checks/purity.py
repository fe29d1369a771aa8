"""What a component holds besides its own source. docs/audit.md explains each step."""

from dataclasses import dataclass, replace

import numpy as np

from headwater.core.arrays import Array, standardise
from headwater.trust._checks import patches
from headwater.trust._checks.noise import gaussian_part, sensor_noise
from headwater.trust._checks.surrogates import Excess, shifts

_BUMPS, _SHIFTS, _MOST_CELLS = np.array([-2.0, -0.7, 0.7, 2.0], np.float32), 8, 2**18
# Only part of a blend can be seen in the other components. These multiples of what is seen give
# the estimate and the upper limit; they were set on the benchmark's development families.
_OF_PATCHES, _OF_VALUES = (1.3, 4.0), (7.0, 16.0)
# Other sources can hide in the Gaussian part and beyond it, and a faint one may not show at all.
_OF_GAUSSIAN, _OF_LOSSES, _UNSEEN = 1.2, 2.0, 0.02
_MOST_COUNTED, _MOST_LEFT_OUT = 8, 3
ALL_NOISE = 0.98  # as near to 1 as a floor can be measured


@dataclass(frozen=True)
class Impurity:
    """Shares of each component's variance."""

    blend: Array  # other sources
    noise: Array  # for which there is evidence
    most: Array  # an upper limit on the two together
    gaussian: Array  # the part of that limit which could be either noise or the source's own
    delay: Excess
    partners: Array  # the other component that it has most in common with
    directions: int = 0  # how many sources were seen alone at some time and frequency

    @classmethod
    def of_views(cls, sharing: Array, views: Array) -> "Impurity":
        """The noise left in the views' mean, by Spearman and Brown's formula.

        `views` is how many have each component. The limit is for the worst case, in which all
        the noise is in one view of two.
        """
        r, none = sharing.clip(0, 1), np.zeros(len(sharing))
        noise = (1 - r) / (1 + (views - 1) * r)
        most = np.where(views == 2, 1 - r**2, np.minimum(1.5 * noise + 0.01, 1))
        return cls(none, noise, most, none, Excess(none, none), np.arange(len(r)))

    def with_losses(self, noise: Array, misfit: Array) -> "Impurity":
        """Noise shows as a Gaussian part too, so the upper limit does not count it again."""
        noise = noise.clip(0, ALL_NOISE)
        blend = np.minimum(np.maximum(self.blend - noise, misfit), 0.9 * (1 - noise))
        most = np.maximum(self.most, _OF_LOSSES * (noise + misfit) + _UNSEEN).clip(0, 1)
        return replace(self, blend=blend, noise=noise, most=most)


def _has_few_levels(source: Array) -> bool:
    counts = np.unique(np.round(4 * source), return_counts=True)[1]
    return bool(np.sort(counts)[-8:].sum() > 0.97 * len(source))


def _predicted(sources: Array, alpha: float, rng: np.random.Generator) -> tuple[Excess, Array]:
    """The share of each component that the others' values predict, and the one that does most.

    Sources whose sizes merely rise and fall together do not predict each other's values.
    """
    d = sources.shape[1]
    y = sources[:: -(-len(sources) // max(_MOST_CELLS // d, 10_000))].astype(np.float32)
    columns = np.ascontiguousarray(y.T)[:, None]
    basis = np.concatenate([np.exp(-((columns - _BUMPS[:, None]) ** 2)), np.tanh(columns / 2)], 1)
    basis -= basis.mean(axis=2, keepdims=True)
    strengths, axes = np.linalg.eigh((basis @ basis.swapaxes(1, 2)).astype(np.float64))
    # Within each level of a discrete source, the faintest leak is all that varies.
    floor = np.where([_has_few_levels(own) for own in y.T], 5e-2, 1e-4)[:, None] * len(y)
    whitener = axes / np.sqrt(np.maximum(strengths, floor))[:, None]
    basis = (whitener.swapaxes(1, 2).astype(np.float32) @ basis).reshape(-1, len(y))
    offsets = (0, *shifts(len(y), _SHIFTS, rng))
    pairs = np.array([(basis @ np.roll(y, s, axis=0)) ** 2 for s in offsets], np.float64)
    pairs = pairs.reshape(len(offsets), d, -1, d).sum(axis=2) * (1 - np.eye(d)) / len(y)
    return Excess.of(pairs[0].sum(axis=0), pairs[1:].sum(axis=1), alpha), pairs[0].argmax(axis=0)


def _noise(tiles: Array, sources: Array, channels: Array) -> tuple[Array, Array]:
    """Each source's share of sensor noise, and the fraction of it that the others share."""
    x, scale = standardise(channels), channels.std(axis=0)[:, None]
    weights = np.linalg.lstsq(x.T @ x, x.T @ sources, rcond=1e-12)[0]
    raw = weights / np.where(scale > 0, scale / scale.max(), np.inf)
    gains = np.stack([(own**2).sum(axis=0) for own in (raw, weights)]) + 1e-30
    correlation = raw.T @ raw / np.sqrt(np.outer(gains[0], gains[0])) + 1e-9 * np.eye(len(raw.T))
    return sensor_noise(patches.energy(tiles), gains), 1 - 1 / np.diag(np.linalg.inv(correlation))


def _left_out(sources: Array, channels: Array) -> Array:
    """The strongest directions of the channels that the sources lack. A blend shows there too."""
    x = standardise(channels)
    left = x - sources @ np.linalg.lstsq(sources.T @ sources, sources.T @ x, rcond=1e-12)[0]
    strengths, axes = np.linalg.eigh(left.T @ left / len(left))
    return standardise(left @ axes[:, -_MOST_LEFT_OUT:][:, strengths[-_MOST_LEFT_OUT:] > 1e-3])


def measure_impurity(
    sources: Array, channels: Array | None, alpha: float, rng: np.random.Generator
) -> Impurity:
    """Of standardised sources in consecutive rows; with their channels, if mixing is linear."""
    count = sources.shape[1]
    if channels is not None and channels.shape[1] > count:
        sources = np.hstack([sources, _left_out(sources, channels)])
    rows, d = sources.shape
    none, long = np.zeros(d), rows >= patches.FEWEST_ROWS
    gaussian = gaussian_part(sources, alpha)
    noise = shared = none
    predicted = local = delay = Excess(none, none)
    partners, directions = np.arange(d), 0
    if d > 1:
        predicted, partners = _predicted(sources, alpha / d, rng)
    if d > 1 and long:
        tiles = patches.patches(sources)
        if channels is not None:
            noise, fraction = _noise(tiles, sources, channels)
            noise = np.minimum(noise, gaussian).clip(0, ALL_NOISE)
            shared = noise * fraction.clip(0, 1)
        local, delay, coherent = patches.cancelled(tiles, alpha, rng)
        partners = np.where(local.above(0) | delay.above(0), coherent, partners)
        if d <= _MOST_COUNTED and local.above(0.01).any():
            directions = patches.count_directions(tiles)
    # Noise that two components share can be cancelled and predicted too, and must count once.
    seen = np.maximum(local.certain - shared, 0)
    by_values = np.maximum(predicted.value - predicted.chance, 0)
    blend = np.maximum(_OF_PATCHES[0] * seen, np.minimum(_OF_VALUES[0] * by_values, 0.5) - noise)
    most = np.maximum(
        _OF_PATCHES[1] * np.maximum(local.value - shared, 0), _OF_VALUES[1] * predicted.value
    )
    blend = np.minimum(blend, 0.9 * (1 - noise))
    most = np.minimum(most + _OF_GAUSSIAN * gaussian + _UNSEEN, 1)
    delay = Excess(delay.value[:count], delay.chance[:count])
    return Impurity(
        blend[:count],
        noise[:count],
        most[:count],
        gaussian[:count],
        delay,
        partners[:count],
        directions,
    )
