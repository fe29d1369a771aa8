"""Histograms: of one variable on a fine grid, and of every pair of binned variables."""

import numpy as np

from headwater.core.arrays import Array
from headwater.core.parallel import run_ranges
from headwater.kernels import kernel


@kernel
def _count(first: Array, second: Array, pairs: Array, out: Array) -> None:
    for pair in range(len(pairs)):
        a = first[pairs[pair, 0]]
        b = second[pairs[pair, 1]]
        counts = out[pair]
        for t in range(len(a)):
            counts[a[t], b[t]] += 1


def pair_histograms(codes: Array, bins: int, shift: int = 0) -> Array:
    """Counts of shape (pairs, bins, bins), with the pairs in the order of `np.triu_indices`.

    `codes` is (variables, rows) of uint8 below `bins`. One of each pair is rotated by `shift`.
    """
    pairs = np.column_stack(np.triu_indices(len(codes), 1))
    shifted = np.roll(codes, shift, axis=1)
    out = np.zeros((len(pairs), bins, bins), np.int32)
    run_ranges(lambda a, b: _count(codes, shifted, pairs[a:b], out[a:b]), len(pairs))
    return out


@kernel
def linear_bins(values: Array, step: float) -> Array:
    """Linear binning: each value is shared between the two nearest points of a grid.

    The grid starts at the least value. Each finite value has a mass of 1 / len(values).
    """
    low = np.inf
    high = -np.inf
    for value in values:
        if abs(value) < np.inf:
            low = min(low, value)
            high = max(high, value)
    mass = np.zeros(int((high - low) / step) + 2 if high >= low else 2)
    for value in values:
        if abs(value) < np.inf:
            place = (value - low) / step
            cell = int(place)
            mass[cell] += 1 - (place - cell)
            mass[cell + 1] += place - cell
    return mass / len(values)
