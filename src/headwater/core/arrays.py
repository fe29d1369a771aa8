"""The array type used in signatures, and walking over an array in blocks of rows."""

import mmap
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import scipy.fft
from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = dict[str, Array]  # by name
Shape = tuple[int, ...]
ArrayFunction = Callable[[Array], Array]

_BLOCK_CELLS = 1 << 19  # 4 MiB of float64


def row_blocks(rows: int, columns: int, multiple: int = 1) -> Iterator[slice]:
    """Slices that cover `rows` a few megabytes at a time, each a multiple of `multiple` long."""
    step = max(_BLOCK_CELLS // max(columns, 1) // multiple, 1) * multiple
    for start in range(0, rows, step):
        yield slice(start, min(start + step, rows))


def mapping_of(data: Any) -> mmap.mmap | None:
    """The read-only memory map that an array is a view of, if there is one."""
    while isinstance(data, np.ndarray):
        data = data.base
    if not isinstance(data, mmap.mmap):
        return None
    with memoryview(data) as view:
        return data if view.readonly else None


def release(*arrays: Array) -> None:
    """Hand back the pages read from memory maps, which would otherwise accumulate in the process.

    Only from read-only ones: a copy-on-write map would lose its changes.
    """
    for array in arrays:
        mapping = mapping_of(array)
        if mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
            with suppress(OSError):  # the pages are locked
                mapping.madvise(mmap.MADV_DONTNEED)


def walk(data: Array) -> Iterator[slice]:
    """The `row_blocks` of a vector or table, each released once the next is asked for."""
    for rows in row_blocks(len(data), data.size // max(len(data), 1)):
        yield rows
        release(data)


def blocks_of(data: Array) -> Iterator[Array]:
    return (data[rows] for rows in walk(data))


def column_means(data: Array) -> Array:
    return np.add.reduce([b.sum(axis=0, dtype=np.float64) for b in blocks_of(data)]) / len(data)


def column_variances(data: Array, mean: Array) -> Array:
    return np.add.reduce([((b - mean) ** 2).sum(axis=0) for b in blocks_of(data)]) / len(data)


def extremes(data: Array) -> tuple[Array, Array]:
    """Each column's least and greatest value, in float64."""
    lows, highs = zip(*((b.min(axis=0), b.max(axis=0)) for b in blocks_of(data)), strict=True)
    return np.min(lows, axis=0).astype(np.float64), np.max(highs, axis=0).astype(np.float64)


def means_and_scales(data: Array) -> tuple[Array, Array]:
    """Each column's mean and standard deviation, which is exactly 0 for a constant one."""
    mean = column_means(data)
    low, high = extremes(data)
    span = np.where(high > low, high - low, 1.0)  # so that no square overflows
    squares = sum((((block - mean) / span) ** 2).sum(axis=0) for block in blocks_of(data))
    return mean, np.sqrt(squares / len(data)) * (high - low)


def peaks(data: Array) -> Array:
    """Each column's greatest magnitude."""
    return np.abs(extremes(data)).max(axis=0)


def every(data: Array, step: int) -> Array:
    """A copy of `data[::step]`. Read at once, that would bring in most of a memory map."""
    return take(data, np.arange(0, len(data), step))


def column(data: Array, k: int) -> Array:
    """A copy of `data[:, k]`, likewise."""
    return np.concatenate([block[:, k].copy() for block in blocks_of(data)])


def take(data: Array, rows: Array) -> Array:
    """`data[rows]` for ascending rows, holding only a block of a memory map at a time."""
    if mapping_of(data) is None:
        return data[rows]
    taken = np.empty((len(rows), *data.shape[1:]), data.dtype)
    for block in walk(data):
        first, last = np.searchsorted(rows, (block.start, block.stop))
        taken[first:last] = data[rows[first:last]]
    return taken


def project(data: Array, mean: Array, matrix: Array) -> Array:
    """`(data - mean) @ matrix.T` in float64, without a centred copy of all the data."""
    out = np.empty((len(data), len(matrix)))
    for rows in walk(data):
        np.matmul(data[rows] - mean, matrix.T, out=out[rows])
    return out


def covariances(data: Array, mean: Array, sources: Array) -> Array:
    """(channels, sources): the covariance of each channel with each source."""
    total = sum((data[rows] - mean).T @ sources[rows] for rows in walk(data))
    return np.asarray(total) / len(data)


def standardise(data: Array) -> Array:
    """Columns of mean 0 and variance 1, in float64; a constant column becomes 0."""
    centred = data - data.mean(axis=0, dtype=np.float64)
    scale = np.sqrt(np.einsum("ij,ij->j", centred, centred) / len(centred))
    centred /= np.where(scale > 0, scale, 1.0)
    return centred


def cross_correlation(first: Array, second: Array) -> Array:
    """Pearson correlation of each column of `first` with each column of `second`."""
    return np.clip(standardise(first).T @ standardise(second) / len(first), -1.0, 1.0)


def autocorrelation(data: Array) -> Array:
    """Each column's correlation with itself at lags 0, 1, 2 and so on, as rows."""
    size = scipy.fft.next_fast_len(2 * len(data), real=True)
    power = np.abs(scipy.fft.rfft(standardise(data), size, axis=0)) ** 2
    return scipy.fft.irfft(power, size, axis=0)[: len(data)] / len(data)
