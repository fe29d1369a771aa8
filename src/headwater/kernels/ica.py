"""One fused pass of linear ICA: unmix, apply tanh, and accumulate what the solver needs.

The data are held as tiles of shape (channels, TILE), so that all the steps run on one tile while
it is in cache, and the sources are never stored. Sums within a tile use the data's precision;
sums across tiles use float64. Wide tiles outgrow the cache, and go through BLAS instead.
"""

import math
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from headwater.core.arrays import Array
from headwater.core.parallel import run_ranges
from headwater.kernels import helper, kernel, simd
from headwater.kernels.simd import (
    Four,
    add_products,
    fma,
    four_times,
    lane_sum,
    lanes,
    load,
    splat,
    sqrt,
    store,
)

# A multiple of two vectors, but no power of two, whose rows would collide in the cache.
TILE = 480
# Partial sums depend on the data's size alone, so any number of threads gives the same bits.
_MAX_PARTS = 16
_CELLS_A_PART = 60_000
_MOST_FUSED_CHANNELS = 320  # beyond this, tiles outgrow the cache
_TILES_A_PRODUCT = 4  # enough rows for BLAS to reach its speed
_MAX_WIDE_PARTS = 8  # fewer, since each holds two large matrices


class Sums(NamedTuple):
    """Sums over rows, where y = W x, t = tanh y and t' = 1 - t²."""

    log_cosh: Array  # [i]: log cosh y_i
    slope: Array  # [i]: t'_i
    score: Array  # [i, j]: t_i y_j
    curvature: Array  # [i, j]: t'_i y_j²


def make_tiles(rows: int, channels: int, dtype: DTypeLike) -> Array:
    """Empty tiles, padded with zeros to whole tiles and to a multiple of four channels."""
    return simd.aligned_zeros((math.ceil(rows / TILE), math.ceil(channels / 4) * 4, TILE), dtype)


def fill_tiles(tiles: Array, start: int, block: Array) -> None:
    """Copy a block of rows into the tiles, from a row that is a multiple of TILE."""
    whole, rest = divmod(len(block), TILE)
    channels = block.shape[1]
    target = tiles[start // TILE :, :channels]
    target[:whole] = block[: whole * TILE].reshape(whole, TILE, channels).mT
    if rest:
        target[whole, :, :rest] = block[-rest:].T


@helper
def _four_rows(tile: Array, at: int) -> Four:
    return (
        load(tile, at),
        load(tile, at + TILE),
        load(tile, at + 2 * TILE),
        load(tile, at + 3 * TILE),
    )


@helper
def _unmix(transposed: Array, x: Array, y: Array) -> None:
    """y = W x, four sources by two vectors at a time."""
    d = len(x)
    width = lanes(x)
    for t in range(0, TILE, 2 * width):
        for i in range(0, d, 4):
            left = right = four_times(splat(x, 0.0))
            for k in range(d):
                weights = simd.four_elements(transposed, k * d + i, 1)
                left = add_products(load(x, k * TILE + t), weights, left)
                right = add_products(load(x, k * TILE + t + width), weights, right)
            for r in range(4):
                store(y, (i + r) * TILE + t, left[r])
                store(y, (i + r) * TILE + t + width, right[r])


@helper
def _tanh(y: Array, tanh: Array, log_cosh: Array, slope: Array) -> None:
    # log cosh y = |y| + log(1 + e) - log 2, with e = exp(-2|y|). The factors 1 + e are at
    # most 2, so a tile's can be multiplied, and one logarithm serves the whole row.
    for i in range(len(y)):
        size = squares = splat(y, 0.0)
        product = splat(y, 1.0)
        for at in range(i * TILE, (i + 1) * TILE, lanes(y)):
            value = load(y, at)
            magnitude = simd.copysign(value, 1.0)
            e = simd.exp2(magnitude * (-2 * simd.LOG2_E))
            t = (1.0 - e) / (1.0 + e)
            store(tanh, at, simd.copysign(t, value))
            size = size + magnitude
            squares = fma(t, t, squares)
            product = product * (1.0 + e)
        log_cosh[i] += lane_sum(size) + math.log(simd.lane_product(product) * 0.5**TILE)
        slope[i] += TILE - lane_sum(squares)


@helper
def _add_gram(a: Array, b: Array, out: Array) -> None:
    """out += a bᵀ, in blocks of four by four."""
    for i in range(0, len(a), 4):
        for j in range(0, len(a), 4):
            r0 = r1 = r2 = r3 = four_times(splat(a, 0.0))
            for t in range(0, TILE, lanes(a)):
                left = _four_rows(a, i * TILE + t)
                right = _four_rows(b, j * TILE + t)
                r0 = add_products(left[0], right, r0)
                r1 = add_products(left[1], right, r1)
                r2 = add_products(left[2], right, r2)
                r3 = add_products(left[3], right, r3)
            for c in range(4):
                out[i, j + c] += lane_sum(r0[c])
                out[i + 1, j + c] += lane_sum(r1[c])
                out[i + 2, j + c] += lane_sum(r2[c])
                out[i + 3, j + c] += lane_sum(r3[c])


@kernel
def _accumulate(tiles: Array, transposed: Array, y: Array, tanh: Array, sums: Array) -> None:
    """Add to `sums`, whose rows are the fields of `Sums` in turn. `y` and `tanh` are scratch."""
    d = len(y)
    for tile in tiles:
        _unmix(transposed, tile, y)
        _tanh(y, tanh, sums[0], sums[1])
        for order in range(2):
            if order:  # the second product is of t' and y²
                for at in range(0, y.size, lanes(y)):
                    value = load(y, at)
                    t = load(tanh, at)
                    store(y, at, value * value)
                    store(tanh, at, 1.0 - t * t)
            _add_gram(tanh, y, sums[2 + order * d :])


def dense_sums(
    xp: ModuleType, product: Callable[..., Array], columns: Array, unmixing: Array
) -> Sums:
    """The pass over (channels, rows) as matrix products, in NumPy or JAX."""
    y = product(unmixing, columns)
    t = xp.tanh(y)
    log_cosh = xp.abs(y) - xp.log1p(xp.abs(t))
    slope = 1 - t * t
    sizes, slopes = (x.sum(axis=1, dtype=xp.float64) for x in (log_cosh, slope))
    return Sums(sizes, slopes, product(t, y.T), product(slope, (y * y).T))


def _add_wide(tiles: Array, transposed: Array, sums: Array) -> None:
    """As `_accumulate`, through BLAS."""
    for first in range(0, len(tiles), _TILES_A_PRODUCT):
        columns = np.hstack(list(tiles[first : first + _TILES_A_PRODUCT]))
        sums += np.vstack(dense_sums(np, np.matmul, columns, transposed.T))


def ica_sums(tiles: Array, rows: int, unmixing: Array) -> Sums:
    """Run the pass over `tiles`, which hold `rows` rows, in the tiles' precision."""
    d = len(unmixing)
    width = tiles.shape[1]
    transposed = np.zeros((width, width), tiles.dtype)
    transposed[:d, :d] = unmixing.T
    is_wide = d > _MOST_FUSED_CHANNELS
    if is_wide:
        count = min(_MAX_WIDE_PARTS, math.ceil(len(tiles) / _TILES_A_PRODUCT))
    else:
        count = min(_MAX_PARTS, len(tiles), tiles.size // _CELLS_A_PART) or 1
    sums = np.zeros((count, 2 + 2 * width, width))

    def work(start: int, stop: int) -> None:
        y, tanh = simd.aligned_zeros((2, width, TILE), tiles.dtype)
        for k in range(start, stop):
            part = tiles[k * len(tiles) // count : (k + 1) * len(tiles) // count]
            if is_wide:
                _add_wide(part, transposed, sums[k])
            else:
                _accumulate(part, transposed, y, tanh, sums[k])

    run_ranges(work, count)
    total = sums.sum(axis=0)[:, :d]
    padding = len(tiles) * TILE - rows  # a row of zeros adds to the slope and nothing else
    return Sums(total[0], total[1] - padding, total[2:][:d], total[2 + width :][:d])


# `scores` is for sources whose density is a sum of hyperbolas, and whose variance changes from
# one block of rows to the next. Source i has the penalty Σₖ c[i, k] √((y - KNOTS[k])² + ROUNDING).
BLOCK = 32
KNOTS = (0.0, -0.8, 0.8, -1.6, 1.6)
ROUNDING = 0.2


@kernel
def _scores(y: Array, c: Array, gains: Array, score: Array, slope: Array, sums: Array) -> None:
    rows = y.shape[1]
    for i in range(len(y)):
        for block in range(rows // BLOCK):
            total = splat(y, 0.0)
            for t in range(i * rows + block * BLOCK, i * rows + (block + 1) * BLOCK, lanes(y)):
                value = load(y, t)
                second = splat(y, gains[i, block])
                first = value * second
                for k in range(c.shape[1]):
                    offset = value - KNOTS[k]
                    square = fma(offset, offset, splat(y, ROUNDING))
                    weight = c[i, k] / sqrt(square)
                    total = fma(weight, square, total)
                    first = fma(weight, offset, first)
                    second = fma(weight, ROUNDING / square, second)
                store(score, t, first)
                store(slope, t, second)
            sums[i] += lane_sum(total)


def scores(y: Array, c: Array, gains: Array) -> tuple[Array, Array, Array]:
    """Each source's summed penalty, and its first and second derivatives in each row.

    `y` is (sources, whole blocks of rows). The derivatives include those of `gains` y² / 2, where
    `gains` is (sources, blocks).
    """
    y, c, gains = (np.ascontiguousarray(array, np.float32) for array in (y, c, gains))
    score = np.empty_like(y)
    slope = np.empty_like(y)
    sums = np.zeros(len(y))
    _scores(y, c, gains, score, slope, sums)
    return sums, score, slope
