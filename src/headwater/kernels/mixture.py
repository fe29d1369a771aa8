"""Log-densities of Gaussian mixtures, without a points-by-components matrix.

A component's log-density, in base 2, is `height - |A z + b|²`. Summing those squares directly
costs what a matrix product would, and keeps the digits that expanding them would lose. Components
lie across the vector lanes, in tiles of shape (coefficients, 2 vectors) that stay in cache while a
block of points passes by. A tile's first row is `height`; then comes, for each dimension, its
entry of `b` and its row of `A`: one number, or the lower triangle's for a full covariance.
"""

import math

import numpy as np
from numpy.typing import DTypeLike

from headwater.core.arrays import Array
from headwater.kernels import helper, kernel, simd
from headwater.kernels.simd import (
    Four,
    Vector,
    exp2,
    fma,
    four_times,
    lanes,
    load,
    maximum,
    splat,
    store,
)

# Stands for log 0, since the difference of two infinities would be NaN.
NOTHING = {np.dtype(np.float32): -1e37, np.dtype(np.float64): -1e307}
# These three are in steps of `condense`'s grid, and give it its stated accuracy.
NODE_WIDTH = 1.15  # the standard deviation of the Gaussian at each node
FEWEST_STEPS = 1.63  # the least standard deviation of a component on that grid
WINDOW = 48  # the nodes that one component reaches
_MOST_ADDED = 2**15  # components summed in float32 before the sum moves to float64
_BLOCK = 128  # points
_ROOT = math.sqrt(simd.LOG2_E / 2)


@kernel
def _fill(tiles: Array, height: Array, mean: Array, whitener: Array) -> None:
    width = tiles.shape[2]
    for k in range(len(mean)):
        column = tiles[k // width, :, k % width]
        column[0] = max(height[k] * simd.LOG2_E, column[0])
        at = 1
        for i in range(mean.shape[1]):
            first = 0 if whitener.shape[2] > 1 else i  # the first entry of this row of A
            offset = 0.0
            for j in range(first, i + 1):
                slope = _ROOT * whitener[k, i, j - first]
                column[at + 1 + j - first] = slope
                offset -= slope * mean[k, j]
            column[at] = offset
            at += 2 + i - first


def pack(height: Array, mean: Array, whitener: Array, dtype: DTypeLike) -> Array:
    """Tiles for components whose natural log-density is `height - |whitener (z - mean)|² / 2`.

    `whitener` is (components, d) for diagonal ones, or (components, d, d) and lower triangular.
    """
    count, d = mean.shape
    width = 2 * simd.REGISTER_BYTES // np.dtype(dtype).itemsize
    depth = 1 + d + (d * (d + 1) // 2 if whitener.ndim == 3 else d)
    tiles = simd.aligned_zeros((math.ceil(count / width), depth, width), dtype)
    tiles[:, 0] = NOTHING[tiles.dtype]
    _fill(tiles, height, mean, np.ascontiguousarray(whitener).reshape(count, d, -1))
    return tiles


@helper
def _add_squares(t: Four, c: Four) -> Four:
    return (
        fma(t[0], t[0], c[0]),
        fma(t[1], t[1], c[1]),
        fma(t[2], t[2], c[2]),
        fma(t[3], t[3], c[3]),
    )


@helper
def _distances(tile: Array, points: Array, first: int, full: bool) -> tuple[Four, Four]:
    """|A z + b|² of four points, for the tile's two vectors of components."""
    d = points.shape[1]
    half = lanes(tile)
    left = right = four_times(splat(tile, 0.0))
    at = 2 * half
    if full:
        for i in range(d):
            a = four_times(load(tile, at))
            b = four_times(load(tile, at + half))
            for j in range(i + 1):
                at += 2 * half
                z = simd.four_elements(points, first * d + j, d)
                a = simd.add_products(load(tile, at), z, a)
                b = simd.add_products(load(tile, at + half), z, b)
            left = _add_squares(a, left)
            right = _add_squares(b, right)
            at += 2 * half
    else:
        for i in range(d):
            z = simd.four_elements(points, first * d + i, d)
            a = simd.add_products(load(tile, at + 2 * half), z, four_times(load(tile, at)))
            left = _add_squares(a, left)  # before `b`, or 16 registers are too few
            b = simd.add_products(load(tile, at + 3 * half), z, four_times(load(tile, at + half)))
            right = _add_squares(b, right)
            at += 4 * half
    return left, right


@helper
def _fold(
    tile: Array, left: Vector, right: Vector, skip: int, state: Array, at: int, mask: Array
) -> None:
    """Add the tile, less its component `skip`, to one point's running maximum and sum."""
    half = lanes(tile)
    left = load(tile, 0) - left
    right = load(tile, half) - right
    if 0 <= skip < 2 * half:
        left = left + load(mask, 2 * half - skip)
        right = right + load(mask, 3 * half - skip)
    top = load(state, at)
    total = load(state, at + half)
    larger = maximum(left, right)
    if simd.any_above(larger, top):  # ever rarer, as the maximum settles
        raised = maximum(larger, top)
        total = total * exp2(top - raised)
        top = raised
        store(state, at, top)
    store(state, at + half, total + (exp2(left - top) + exp2(right - top)))


@kernel
def _log_sum(
    tiles: Array, points: Array, without: Array, full: bool, mask: Array, state: Array, out: Array
) -> None:
    half = lanes(tiles)
    width = 2 * half
    for start in range(0, len(points), _BLOCK):
        count = min(_BLOCK, len(points) - start)
        state[:, :half] = mask[width]
        state[:, half:] = 0.0
        for k in range(len(tiles)):
            tile = tiles[k]
            base = k * width
            for p in range(0, count, 4):
                row = start + p
                at = p * width
                a, b = _distances(tile, points, row, full)
                for r in range(4):
                    _fold(tile, a[r], b[r], without[row + r] - base, state, at + r * width, mask)
        for p in range(count):
            tops = load(state, p * width)
            sums = load(state, p * width + half)
            top = simd.lane_max(tops)
            total = simd.lane_sum(sums * exp2(tops - top))
            out[start + p] = (top + math.log2(total)) / simd.LOG2_E


def log_sum(tiles: Array, points: Array, full: bool, without: Array) -> Array:
    """The log of the components' summed densities at each point, less component `without[point]`.

    With -1 there, none is left out. Where the sum is beyond the range of the tiles' precision,
    it is -inf.
    """
    width = tiles.shape[2]
    nothing = NOTHING[tiles.dtype]
    padded = np.zeros((math.ceil(len(points) / 4) * 4, points.shape[1]), tiles.dtype)
    with np.errstate(over="ignore"):
        padded[: len(points)] = points
    skipped = np.full(len(padded), -1, np.int64)
    skipped[: len(points)] = without
    mask = np.zeros(2 * width, tiles.dtype)  # any window on it leaves out one lane
    mask[width] = nothing
    state = simd.aligned_zeros((_BLOCK, width), tiles.dtype)
    out = np.empty(len(padded))
    _log_sum(tiles, padded, skipped, full, mask, state, out)
    return np.where(out > nothing / 10, out, -np.inf)[: len(points)]


@kernel
def _deposit(
    mean: Array, std: Array, weights: Array, steps: Array, origins: Array, ramp: Array, out: Array
) -> None:
    """Add each component, less a node's own variance, to the nodes of its octave's grid."""
    for k in range(len(mean)):
        level = 0
        while level + 1 < len(steps) and std[k] >= FEWEST_STEPS * steps[level + 1]:
            level += 1
        inverse = 1 / math.sqrt((std[k] / steps[level]) ** 2 - NODE_WIDTH**2)
        position = (mean[k] - origins[level]) / steps[level]
        first = int(position) - WINDOW // 2 + 1
        slope = _ROOT * inverse
        offset = slope * (first - position)
        height = weights[k] * inverse / math.sqrt(2 * math.pi)
        for i in range(0, WINDOW, lanes(out)):
            t = fma(load(ramp, i), slope, offset)
            at = level * out.shape[1] + first + i
            store(out, at, fma(exp2(0.0 - t * t), height, load(out, at)))


def condense(mean: Array, std: Array, weights: Array) -> tuple[Array, Array, Array] | None:
    """A one-dimensional mixture as one of fewer components, or None if they would not be fewer.

    A Gaussian is a narrower one blurred by another, and the blur's integral can be a sum over a
    grid. So all the components of one octave of widths share that grid's nodes as components.
    Each is reproduced within 1e-5 of itself as far as 7 standard deviations, and is too low beyond.
    """
    narrowest = std.min()
    steps = narrowest / FEWEST_STEPS * 2.0 ** np.arange(int(np.log2(std.max() / narrowest)) + 1)
    nodes = np.ptp(mean) / steps[0] + 2 * WINDOW + 2
    if not 2 * nodes + WINDOW * len(steps) < len(mean) / 2:
        return None
    origins = mean.min() - WINDOW * steps
    total = np.zeros((len(steps), int(nodes)))
    ramp = np.arange(WINDOW, dtype=np.float32)
    for at in range(0, len(mean), _MOST_ADDED):
        some = slice(at, at + _MOST_ADDED)
        part = np.zeros(total.shape, np.float32)
        _deposit(mean[some], std[some], weights[some], steps, origins, ramp, part)
        total += part
    level, node = np.nonzero(total)
    return origins[level] + node * steps[level], NODE_WIDTH * steps[level], total[level, node]
