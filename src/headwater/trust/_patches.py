"""Time-frequency patches, in which a sparse source such as a voice is often alone.

A pure component has one direction among the components, the same in every patch. Whatever a
beamformer that keeps that direction can cancel, patch by patch, belongs to other sources (Capon,
1969). Whatever it can cancel only with complex weights reaches the channels with a delay.
"""

import numpy as np
from numpy.random import Generator
from scipy import fft, signal
from scipy.special import gammaincinv

from headwater.core.arrays import Array
from headwater.core.parallel import run_ranges
from headwater.trust._dependence import Excess, shifts

FEWEST_ROWS = 1024
_SIDE = 4  # a patch is so many frequencies by so many frames
_POINTS = 9.0  # how many independent values its overlapping ones are worth
_LONGEST_FRAME = 1024
_FEWEST_FRAMES = 96
_NEIGHBOURS = 3  # the other components that a beamformer uses
_SHIFTS = 6
_MOST_PATCHES = 2000  # the loudest of each component, which hold nearly all its energy
_SEARCHED = 300  # of those, for the component's direction
# Added to the other components' energy, as a share of this one's, so that a leak or a delayed copy
# that is this faint cancels nothing.
_FAINT_LEAK = 0.01
_FAINT_COPY = 0.03


def patches(values: Array) -> Array:
    """(times, bands, columns, points): short-time spectra, whose squares sum to the variance."""
    length = int(min(2 ** np.floor(np.log2(2 * len(values) / _FEWEST_FRAMES)), _LONGEST_FRAME))
    columns = np.ascontiguousarray(values.T, np.float32)
    frames = np.lib.stride_tricks.sliding_window_view(columns, length, axis=1)[:, :: length // 2]
    frames = frames[:, : frames.shape[1] // _SIDE * _SIDE]
    window = signal.get_window("hann", length).astype(np.float32)
    window *= np.sqrt(2 / (length * frames.shape[1] * (window @ window)))
    spectra = fft.rfft((frames - frames.mean(axis=2, keepdims=True)) * window)[..., :-1]
    tiles = spectra.reshape(len(columns), -1, _SIDE, length // 2 // _SIDE, _SIDE)
    return tiles.transpose(1, 3, 0, 2, 4).reshape(*tiles.shape[1::2], len(columns), -1)


def _cross_spectra(points: Array) -> Array:
    return points @ points.conj().mT


def energy(points: Array) -> Array:
    return np.vecdot(points, points).real


def _direction(covariances: Array) -> Array:
    """The direction, with first entry 1, in which the patches' beamformers keep most energy."""
    d = covariances.shape[1]
    loudness = covariances[:, 0, :1]
    loading = _FAINT_LEAK * loudness[..., None] * np.diag(np.arange(d) > 0)
    inverses = np.linalg.inv(covariances + loading).reshape(len(covariances), -1)

    def kept(directions: Array) -> Array:
        return 1 / ((directions[:, :, None] * directions[:, None]).reshape(-1, d * d) @ inverses.T)

    # Start from the best of the loudest patches' own directions; then minorise and maximise.
    starts = np.vstack([np.eye(d)[0], (covariances[:, 0] / loudness)[: _SEARCHED // 5]])
    best = starts[np.argsort(-kept(starts).sum(axis=1))[:3]]
    for _ in range(8):
        best = np.linalg.inv((kept(best) ** 2 @ inverses).reshape(-1, d, d))[:, 0]
        best /= best[:, :1]
    return best[kept(best).sum(axis=1).argmax()]


def _explained(gram: Array, cross: Array, loading: Array) -> Array:
    """The energy that ridge regression explains, by elimination on all the patches at once."""
    gram, cross = gram.copy(), cross.copy()
    total = np.zeros(cross.shape[1:])
    for k in range(len(gram)):
        pivot = np.maximum(gram[k, k].real, 0) + loading
        total += (cross[k].real ** 2 + cross[k].imag ** 2) / pivot
        factor = gram[k + 1 :, k] / pivot
        cross[k + 1 :] -= factor * cross[k]
        gram[k + 1 :, k + 1 :] -= factor[:, None] * gram[k, k + 1 :]
    return total.sum(axis=-1)


def _coherence(tiles: Array) -> Array:
    """[i, j]: the energy of i that j alone explains, patch by patch."""
    total = np.zeros((tiles.shape[2],) * 2)
    for tile in tiles:
        cross = _cross_spectra(tile)
        power = energy(tile)[:, None] + np.float32(1e-20)
        total += (np.abs(cross) ** 2 / (power + _FAINT_LEAK * power.mT)).sum(axis=0)
    np.fill_diagonal(total, -1)
    return total


def _cancel(points: Array, chosen: Array, offsets: Array) -> Array:
    """(2, offsets): the energy of the first component that the rest cancel in the chosen patches.

    The first row is by real weights, and the second is what complex weights add.
    """
    target = points[0, chosen]
    loudness = energy(target).astype(np.float64) + 1e-20
    searched = points[:, chosen[loudness > 1e-9][:_SEARCHED]].swapaxes(0, 1)
    if not len(searched):
        return np.zeros((2, len(offsets)))
    leak = _direction(_cross_spectra(searched).real.astype(np.float64))[1:]
    others = points[1:] - leak.astype(np.float32)[:, None, None] * points[0]
    places = (chosen + offsets[:, None]) % points.shape[1]
    gram = np.vecdot(others[None], others[:, None])[:, :, places].astype(np.complex128)
    cross = np.vecdot(target, others[:, places]).astype(np.complex128)
    # A surrogate patch is made as loud as the one it stands for, or sources that merely grow loud
    # together would seem to cancel each other.
    levels = np.sqrt(np.einsum("kk...->k...", gram).real + 1e-30)
    gains = levels[:, :1] / levels
    gram = gram * gains * gains[:, None]
    cross = cross * gains
    real, faint = (
        _explained(gram.real, cross.real, share * loudness) for share in (_FAINT_LEAK, _FAINT_COPY)
    )
    return np.array([real, np.maximum(_explained(gram, cross, _FAINT_COPY * loudness) - faint, 0)])


def cancelled(tiles: Array, alpha: float, rng: Generator) -> tuple[Excess, Excess]:
    """The share of each of two or more components that the others cancel: as it is, and delayed."""
    times, bands, d, _ = tiles.shape
    points = np.ascontiguousarray(tiles.reshape(times * bands, d, -1).swapaxes(0, 1))
    offsets = shifts(times, _SHIFTS, rng) * bands
    most = int(np.clip(_MOST_PATCHES * 8 // d, _MOST_PATCHES // 4, _MOST_PATCHES))
    # The neighbours are chosen at even times and tried at odd ones, and the reverse.
    coherence = np.array([_coherence(tiles[k::2]) for k in (1, 0)])
    neighbours = np.sort(np.argsort(-coherence)[..., : min(_NEIGHBOURS, d - 1)])
    shares = np.zeros((2, len(offsets), d))

    def work(first: int, last: int) -> None:
        for i in range(first, last):
            energies = energy(points[i])
            loudest = np.argsort(-energies)[:most]
            fold = loudest // bands % 2 * (neighbours[0, i] != neighbours[1, i]).any()
            for k in np.unique(fold):
                members = [i, *neighbours[k, i]]
                shares[..., i] += _cancel(points[members], loudest[fold == k], offsets)
            shares[..., i] *= energies.sum() / (energies[loudest].sum() + 1e-20)

    run_ranges(work, d)
    # As shares of what chance leaves to be explained.
    shares /= 1 - shares[:, 1:].mean(axis=1, keepdims=True).clip(0, 0.9)
    return Excess.of(shares[0], alpha), Excess.of(shares[1], alpha)


def sensor_noise(tiles: Array, gains: Array) -> Array:
    """Each source's share of sensor noise, as far as its pauses show it.

    Each row of `gains` is how much the unmixing amplifies noise that is equally strong in every
    channel, in some unit. The evidence is that some source rises out of a floor that stays level,
    and that at many frequencies all the sources' floors are in proportion to their gains.
    """
    energies = energy(tiles)
    energies = energies[energies.sum(axis=(1, 2)) > 1e-6 * energies.sum() / len(energies)]
    levels = np.array([0.1, 0.4])
    steady = gammaincinv(_POINTS, levels) / _POINTS  # the same quantiles of steady noise
    floor, above = np.quantile(energies, levels, axis=0) / steady[:, None, None] + 1e-30
    rises = (energies * (energies > 5 * above)).sum(axis=(0, 1)) > 0.02
    level = np.median(above / floor, axis=0) < 1.2
    implied = floor / gains[:, None]
    even = (implied.max(axis=2) < 3 * implied.min(axis=2)).any(axis=0)
    if not (rises & level).any() or even.mean() < 0.25:
        return np.zeros(energies.shape[2])
    # Where a source never pauses, the noise is taken to be as in the other bands.
    floor[~even] = np.minimum(floor[~even], np.median(floor[even], axis=0))
    return len(energies) * floor.sum(axis=0)


def count_directions(tiles: Array) -> int:
    """How many directions the patches that hold one source alone fall into."""
    covariances = _cross_spectra(tiles).real.reshape(-1, *(tiles.shape[2],) * 2)
    total = np.trace(covariances, axis1=1, axis2=2)
    loudest = np.argsort(-total)[:_MOST_PATCHES]
    strengths, axes = np.linalg.eigh(covariances[loudest])
    alone = strengths[:, -1] > 0.97 * total[loudest]
    if alone.sum() < 50:
        return 0
    directions = axes[alone, :, -1]
    weights = np.sqrt(strengths[alone, -1])
    angles = np.arccos(np.abs(directions @ directions.T).clip(0, 1))
    weights = weights / weights.sum()
    count = 0
    # Take the fullest narrow cone, and clear a wider one around it, until none holds 2%.
    cones = angles < 0.06
    while (cones @ weights).max() > 0.02:
        fullest = np.argmax(cones @ weights)
        weights = weights * (angles[fullest] > 0.2)
        count += 1
    return count
