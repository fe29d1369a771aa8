"""Time-frequency patches, in which a sparse source such as a voice is often alone.

A pure component has one direction among the components, the same in every patch. Whatever a
beamformer that keeps that direction can cancel, patch by patch, belongs to other sources (Capon,
1969). Whatever it can cancel only with complex weights reaches the channels with a delay.
"""

from typing import NamedTuple

import numpy as np
from scipy import fft, signal

from headwater.core.arrays import Array
from headwater.core.parallel import run_ranges
from headwater.trust._checks.surrogates import Excess, shifts

FEWEST_ROWS = 1024
_BINS, _FRAMES, _LONGEST_FRAME, _FEWEST_FRAMES = 4, 4, 1024, 96
_NEIGHBOURS, _SHIFTS = 3, 6
_SEARCHED, _CANDIDATES, _MOST_PATCHES = 300, 60, 2000
# Added to the other components' energy, as a share of this one's, so that a leak or a delayed copy
# that is this faint cancels nothing.
_LEAK, _FAINT_COPY = 1e-2, 3e-2


def patches(values: Array) -> Array:
    """(times, bands, columns, points): short-time spectra, whose squares sum to the variance."""
    length = int(min(2 ** np.floor(np.log2(2 * len(values) / _FEWEST_FRAMES)), _LONGEST_FRAME))
    columns = np.ascontiguousarray(values.T, np.float32)
    frames = np.lib.stride_tricks.sliding_window_view(columns, length, axis=1)[:, :: length // 2]
    frames = frames[:, : frames.shape[1] // _FRAMES * _FRAMES]
    window = signal.get_window("hann", length).astype(np.float32)
    window *= np.sqrt(2 / (length * frames.shape[1] * (window @ window)))
    spectra = fft.rfft((frames - frames.mean(axis=2, keepdims=True)) * window)[..., :-1]
    tiles = spectra.reshape(len(columns), -1, _FRAMES, length // 2 // _BINS, _BINS)
    return tiles.transpose(1, 3, 0, 2, 4).reshape(*tiles.shape[1::2], len(columns), -1)


def cross_spectra(first: Array, second: Array) -> Array:
    return first @ second.conj().swapaxes(-1, -2)


def energy(points: Array) -> Array:
    return (points.real**2 + points.imag**2).sum(axis=-1)


def _direction(covariances: Array) -> Array:
    """The direction, with first entry 1, in which the patches' beamformers keep most energy."""
    d, own = covariances.shape[1], covariances[:, 0, 0]
    loading = _LEAK * own[:, None, None] * np.diag(np.arange(d) > 0)
    inverses = np.linalg.inv(covariances + loading).reshape(len(own), -1)

    def kept(directions: Array) -> Array:
        return 1 / ((directions[:, :, None] * directions[:, None]).reshape(-1, d * d) @ inverses.T)

    found = np.vstack([np.eye(d)[0], covariances[:_CANDIDATES, 0] / own[:_CANDIDATES, None]])
    found = found[np.argsort(-kept(found).sum(axis=1))[:3]]
    for _ in range(8):  # minorise and maximise
        found = np.linalg.inv((kept(found) ** 2 @ inverses).reshape(-1, d, d))[:, 0]
        found /= found[:, :1]
    return found[kept(found).sum(axis=1).argmax()]


def _explained(gram: Array, cross: Array, loading: Array) -> Array:
    """The energy that ridge regression explains, by elimination on all the patches at once."""
    gram, cross, total = gram.copy(), cross.copy(), np.zeros(cross.shape[1:])
    for k in range(len(gram)):
        pivot = np.maximum(gram[k, k].real, 0) + loading
        total += (cross[k].real ** 2 + cross[k].imag ** 2) / pivot
        factor = gram[k + 1 :, k] / pivot
        cross[k + 1 :] -= factor * cross[k]
        gram[k + 1 :] -= factor[:, None] * gram[k]
    return total.sum(axis=-1)


class Cancelled(NamedTuple):
    """For each component, the share of its variance that the others cancel locally."""

    real: Excess
    delayed: Excess  # what complex weights add
    partners: Array  # the other component that is most coherent with it


def _coherence(tiles: Array) -> Array:
    """[i, j]: the energy of i that j alone explains, patch by patch."""
    total = np.zeros((tiles.shape[2],) * 2)
    for tile in tiles:
        cross, own = cross_spectra(tile, tile), energy(tile) + np.float32(1e-20)
        total += ((cross.real**2 + cross.imag**2) / (own[:, None] + _LEAK * own[..., None])).sum(0)
    np.fill_diagonal(total, -1)
    return total


def _cancel(flat: Array, members: list[int], chosen: Array, offsets: Array) -> Array:
    """(2, offsets): the energy of the first member that the rest cancel in the chosen patches."""
    own = flat[members[0], chosen]
    loud = energy(own).astype(np.float64) + 1e-20
    some = flat[np.ix_(np.array(members), chosen[:_SEARCHED][loud[:_SEARCHED] > 1e-9])].swapaxes(
        0, 1
    )
    if not len(some):
        return np.zeros((2, len(offsets)))
    leak = _direction(cross_spectra(some, some).real.astype(np.float64))[1:]
    others = flat[members[1:]] - leak.astype(np.float32)[:, None, None] * flat[members[0]]
    places = (chosen + offsets[:, None]) % flat.shape[1]
    gram = np.vecdot(others[None], others[:, None])[:, :, places].astype(np.complex128)
    cross = np.vecdot(own, others[:, places]).astype(np.complex128)
    real, faint = (_explained(gram.real, cross.real, s * loud) for s in (_LEAK, _FAINT_COPY))
    return np.array([real, np.maximum(_explained(gram, cross, _FAINT_COPY * loud) - faint, 0)])


def cancelled(tiles: Array, alpha: float, rng: np.random.Generator) -> Cancelled:
    """Of the `patches` of two or more standardised sources."""
    times, bands, d, _ = tiles.shape
    flat = np.ascontiguousarray(tiles.reshape(times * bands, d, -1).swapaxes(0, 1))
    offsets = np.append(0, shifts(times, _SHIFTS, rng)) * bands
    most = int(np.clip(_MOST_PATCHES * 8 // d, 500, _MOST_PATCHES))
    # Of many components, a few are used. They are chosen at other times than they are tried at.
    coherence = [_coherence(tiles[k::2]) for k in (1, 0)]
    shares = np.zeros((2, len(offsets), d))

    def work(first: int, last: int) -> None:
        for i in range(first, last):
            energies = energy(flat[i])
            loudest = np.argsort(-energies)[:most]
            near = [sorted(np.argsort(-own[i])[: min(_NEIGHBOURS, d - 1)]) for own in coherence]
            fold = loudest // bands % 2 * (near[0] != near[1])
            for k in np.unique(fold):
                shares[..., i] += _cancel(flat, [i, *near[k]], loudest[fold == k], offsets)
            shares[..., i] *= energies.sum() / (energies[loudest].sum() + 1e-20)

    def excess(found: Array) -> Excess:
        """As a share of what chance leaves to be explained."""
        own, left = Excess.of(found[0], found[1:], alpha), 1 - found[1:].mean(axis=0).clip(0, 0.9)
        return Excess(own.value / left, own.chance / left)

    run_ranges(work, d)
    return Cancelled(excess(shares[0]), excess(shares[1]), np.add(*coherence).argmax(axis=1))


def count_directions(tiles: Array) -> int:
    """How many directions the patches that hold one source alone fall into."""
    covariances = cross_spectra(tiles, tiles).real.reshape(-1, *(tiles.shape[2],) * 2)
    total = np.trace(covariances, axis1=1, axis2=2)
    loudest = np.argsort(-total)[:_MOST_PATCHES]
    strengths, axes = np.linalg.eigh(covariances[loudest])
    alone = strengths[:, -1] > 0.97 * total[loudest]
    if alone.sum() < 50:
        return 0
    directions, weights = axes[alone, :, -1], np.sqrt(strengths[alone, -1])
    angles = np.arccos(np.abs(directions @ directions.T).clip(0, 1))
    weights, count = weights / weights.sum(), 0
    while (near := (angles < 0.06) @ weights).max() > 0.02:
        weights, count = weights * (angles[near.argmax()] > 0.2), count + 1
    return count
