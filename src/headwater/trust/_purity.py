"""What a component may hold besides its own source, and the calibration that gives its purity.

The audit measures a few *signs* of impurity, each a share of a component's variance or near to
one. A sign shows only part of what is there, so each has two weights: one for the estimate of
1 - purity², and one for its upper limit. `python -m benchmarks.separate.calibration fit` finds the
weights on problems whose sources are known, and writes them to calibration.json.
"""

import json
from collections.abc import Mapping
from functools import cache
from importlib.resources import files

import numpy as np
from numpy.random import Generator
from scipy import fft

from headwater.core.arrays import Array, ArrayFunction, Arrays, standardise
from headwater.core.stats.marginals import ranked
from headwater.core.stats.whitening import whitener
from headwater.trust._dependence import SHIFTS, Excess, shifts

# The characteristic function comes from a histogram of so many cells, each this wide.
_CELLS = 4096
_CELL_WIDTH = 0.01
_HIGHEST_FREQUENCY = 64.0
_BLOCKS = 16
_DIRECTIONS = 2000  # drawn for the unknown direction of the noise
_COVERED = 0.99  # the share of those for which the shared bound holds
_BUMPS = np.array([-2.0, -0.7, 0.7, 2.0], np.float32)  # in standard deviations
_MOST_CELLS = 2**18  # rows times components, for `predicted`
_MOST_LEFT_OUT = 3  # directions


@cache
def calibration() -> dict[str, dict[str, dict[str, float]]]:
    """[table]["estimate" or "limit"][sign]: the weights."""
    text = files(__package__).joinpath("calibration.json").read_text(encoding="utf-8")
    return json.loads(text)["weights"]


def weighted(table: str, purpose: str, signs: Mapping[str, Array]) -> Arrays:
    """Each sign's part of a component's impurity. A sign that was not measured has none."""
    weights = calibration()[table][purpose]
    return {name: weights.get(name, 0.0) * values for name, values in signs.items()}


def gaussian_part(sources: Array, alpha: float) -> Array:
    """An upper limit on the share of each standardised column that is added Gaussian noise.

    Noise of variance v multiplies the characteristic function by exp(-v t² / 2), so wherever that
    function is measurably above 0, it bounds v.
    """
    t = 2 * np.pi * fft.rfftfreq(_CELLS, _CELL_WIDTH)[1:]
    t = t[t < _HIGHEST_FREQUENCY]
    rows = len(sources)
    offsets = np.arange(rows) * _BLOCKS // rows * _CELLS
    bounds = []
    for source in sources.T:
        cells = np.round(source / _CELL_WIDTH).astype(np.int64) % _CELLS + offsets
        histograms = np.bincount(cells, minlength=_BLOCKS * _CELLS).reshape(_BLOCKS, -1)
        functions = fft.rfft(histograms * (_BLOCKS / rows))[:, 1 : len(t) + 1]
        # Slow noise, such as a drift, has few independent values, which the blocks' scatter shows.
        variance = np.maximum(functions.var(axis=0) / _BLOCKS, 1 / rows)
        # Chance must stay under this at every frequency, since a single peak would set the bound.
        margin = np.sqrt(variance * np.log(len(t) / alpha))
        least = np.abs(functions.mean(axis=0)) - margin
        bounds.append(np.min(-2 * np.log(least[least > 0]) / t[least > 0] ** 2, initial=1.0))
    return np.array(bounds)


def shared_bound(bounds: Array, unmixings: Array, rng: Generator) -> Array:
    """Tighten each component's bound on noise with the bounds of the others.

    Noise, or a source that the model lacks, enters the channels in some direction a, and reaches
    component k with the variance (wₖ·a)². So a component with sharp edges, which can hold little
    of it, limits what the rest can hold. The direction is unknown, and the bound that is returned
    holds for nearly all. Noise from several directions at once is spread more evenly still.

    `unmixings` is (units, channels, components), for each unit in which the directions are even.
    """
    directions = rng.normal(size=(len(unmixings), _DIRECTIONS // 2, unmixings.shape[1]))
    reach = (directions @ unmixings).reshape(_DIRECTIONS, -1) ** 2 + 1e-300
    strongest = (bounds / reach).min(axis=1, keepdims=True)
    return np.quantile(strongest * reach, _COVERED, axis=0)


def unmixings(sources: Array, channels: Array) -> Array:
    """(2, channels, sources): the weights, for the channels as they are and at equal variance."""
    x = standardise(channels)
    scale = channels.std(axis=0)[:, None]
    weights = np.linalg.lstsq(x.T @ x, x.T @ sources, rcond=1e-12)[0]
    return np.stack([weights / np.where(scale > 0, scale / scale.max(), np.inf), weights])


def left_out(sources: Array, channels: Array) -> Array:
    """The strongest directions of the channels that the sources lack, standardised.

    A blend shows there too. And where they are faint, so is the noise.
    """
    x = standardise(channels)
    left = x - sources @ np.linalg.lstsq(sources.T @ sources, sources.T @ x, rcond=1e-12)[0]
    strengths, axes = np.linalg.eigh(left.T @ left / len(left))
    return standardise(left @ axes[:, strengths > 1e-3][:, -_MOST_LEFT_OUT:])


def only_noise(sources: Array, channels: Array, gaussian: Array) -> Array:
    """Which components are nothing but the sensors' own noise.

    Such a one is Gaussian and white. It lies in channels that no source reaches, or else in the
    channels' weakest principal directions, if those are about equally faint.
    """
    white = np.abs((sources[1:] * sources[:-1]).mean(axis=0)) < 4 / np.sqrt(len(sources))
    featureless = gaussian & white
    if featureless.all() or not featureless.any():
        return np.zeros_like(featureless)
    patterns = (channels - channels.mean(axis=0)).T @ sources / len(sources)
    shares = patterns**2 / (channels.var(axis=0)[:, None] + 1e-300)
    idle = shares[:, ~featureless].sum(axis=1) < 0.05
    _, strengths, axes = np.linalg.svd(patterns, full_matrices=False)
    first = -featureless.sum()  # of the weakest directions, one for each such component
    faint_and_even = strengths[first] < min(strengths[first - 1] / 1.5, 2 * strengths[-1])
    weakest = faint_and_even & (np.square(axes[first:, featureless]).sum(axis=0) > 0.95).all()
    return featureless & (weakest | (shares[idle].sum(axis=0) > 0.9 * shares.sum(axis=0)))


def _has_few_levels(source: Array) -> bool:
    counts = np.unique(np.round(4 * source), return_counts=True)[1]
    return bool(np.sort(counts)[-8:].sum() > 0.97 * len(source))


def _explained(features: Array, targets: Array, alpha: float, rng: Generator) -> Array:
    """The share of each target that the other components' features explain, beyond chance.

    `features` is (components, features, rows), and each component's are orthonormal.
    """
    d, count, rows = features.shape
    others = np.repeat(1 - np.eye(d), count, axis=0) / rows
    shares = [
        ((features.reshape(-1, rows) @ np.roll(targets, shift, axis=0)) ** 2 * others).sum(axis=0)
        for shift in shifts(rows, SHIFTS, rng)
    ]
    return Excess.of(shares, alpha / d).certain


def predicted(sources: Array, alpha: float, rng: Generator) -> tuple[Array, Array]:
    """How far the other components predict each one's value, and how far its size.

    The first is the share of its variance that smooth functions of the others explain. The second
    is a correlation of sizes. A source that lies in two components makes them loud together; but so
    may a common cause of two pure ones, so that is no evidence of a blend. It only leaves room.
    """
    y = sources[:: -(-len(sources) // max(_MOST_CELLS // sources.shape[1], 10_000))]
    y = y.astype(np.float32)
    columns = np.ascontiguousarray(y.T)[:, None]
    basis = np.concatenate([np.exp(-((columns - _BUMPS[:, None]) ** 2)), np.tanh(columns / 2)], 1)
    basis -= basis.mean(axis=2, keepdims=True)
    # Within each level of a discrete source, the faintest leak is all that varies.
    floor = np.where([_has_few_levels(source) for source in y.T], 0.1, 4e-4)[:, None]
    whitening = whitener((basis @ basis.mT).astype(np.float64) + 1e-12, floor)
    values = _explained(whitening.mT.astype(np.float32) @ basis, y, alpha, rng)

    sizes = np.zeros_like(values)
    for size in (np.minimum(y**2, 16), np.log(y**2 + 0.05)):  # the tails, and the quiet moments
        # The size of a source with two levels hardly varies, and only by the faintest leaks.
        scores = (size - size.mean(axis=0)) / np.maximum(size.std(axis=0), 0.5)
        sizes += _explained(scores.T[:, None] / len(y) ** 0.5, scores, alpha, rng)
    return values, np.sqrt(sizes)


def lost_in_reduction(unmixed: ArrayFunction, x: Array, rebuilt: Array, rng: Generator) -> Array:
    """(2, components): the shares that a nonlinear model with channels to spare loses.

    The rebuilt rows are given noise as large as the residual, twice, and their sources are
    compared. The first row is the part of the loss that is as even as the sensors' own noise. The
    second is from structure that the reduction leaves out.
    """
    live = x.std(axis=0) > 0
    residual = x - rebuilt
    count = unmixed(rebuilt).shape[1]
    spare = int(live.sum()) - count
    if spare < 1:
        return np.zeros((2, count))
    # The part of the noise that lies along the surface is in the sources, not in the residual.
    level = residual.std(axis=0) * np.sqrt(live.sum() / spare) * live
    first, second = (ranked(unmixed(rebuilt + level * rng.normal(size=x.shape))) for _ in range(2))
    lost = (1 - (first * second).mean(axis=0)).clip(0, 1) * first.any(axis=0)
    strengths = np.linalg.svd(standardise(residual[:, live]), compute_uv=False)[:spare] ** 2 + 1e-30
    even = min(np.median(strengths) / strengths.mean(), 1.0)
    return np.outer([even, 1 - even], lost)
