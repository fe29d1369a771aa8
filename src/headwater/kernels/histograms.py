"""Histograms: of one variable on a fine grid, and of every pair of binned variables."""

import numpy as np

from headwater.core.arrays import Array
from headwater.core.parallel import run_ranges
from headwater.kernels import kernel


@kernel
def _count(codes: Array, shifted: Array, pairs: Array, out: Array, start: int, stop: int) -> None:
    for pair in range(start, stop):
        a, b, counts = codes[pairs[pair, 0]], shifted[pairs[pair, 1]], out[pair]
        for t in range(len(a)):
            counts[a[t], b[t]] += 1


def pair_histograms(codes: Array, bins: int, shift: int = 0) -> Array:
    """Counts of shape (pairs, bins, bins), with the pairs in the order of `np.triu_indices`.

    `codes` is (variables, rows) of uint8 below `bins`. One of each pair is rotated by `shift`.
    """
    pairs = np.column_stack(np.triu_indices(len(codes), 1))
    out, shifted = np.zeros((len(pairs), bins, bins), np.int32), np.roll(codes, shift, axis=1)
    run_ranges(lambda start, stop: _count(codes, shifted, pairs, out, start, stop), len(pairs))
    return out


@kernel
def linear_bins(values: Array, step: float) -> Array:
    """Linear binning: each value is shared between the two nearest points of a grid.

    The grid starts at the least value. Each finite value has a mass of 1 / len(values).
    """
    low, high = np.inf, -np.inf
    for value in values:
        if abs(value) < np.inf:
            low, high = min(low, value), max(high, value)
    mass = np.zeros(int((high - low) / step) + 2 if high >= low else 2)
    for value in values:
        if abs(value) < np.inf:
            place = (value - low) / step
            cell = int(place)
            mass[cell] += 1 - (place - cell)
            mass[cell + 1] += place - cell
    for cell in range(len(mass)):
        mass[cell] /= len(values)
    return mass
