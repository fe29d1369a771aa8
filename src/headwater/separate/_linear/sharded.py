"""Linear ICA of a Dask array. Each shard runs the local code, and its small results are summed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from headwater.core.arrays import Array
from headwater.core.errors import InputError, silenced, warn
from headwater.core.shards import Shards, from_row, with_known_shape
from headwater.core.stats.whitening import GRID_SAMPLE, Whitening, centred_triangle, whitening_from
from headwater.core.validation import Observed, as_observed, check_shape
from headwater.separate.survey import warn_of_glitch


def _table(X: Any) -> Any:
    X = with_known_shape(X)
    if X.ndim != 2 or 0 in X.shape:
        raise InputError(f"X has shape {X.shape}, where (samples, channels) is needed. Reshape it.")
    return X


def _checked(block: Array) -> Array:
    return as_observed(block).values


def _limits(block: Array) -> Array:
    return np.stack([block.sum(axis=0, dtype=np.float64), block.min(axis=0), block.max(axis=0)])


def _joined_triangle(first: Array, second: Array) -> Array:
    return centred_triangle(np.vstack([first, second]), np.zeros(len(first)))


def _glitches(block: Array, rows: int, white: Whitening, labels: list[str]) -> list[str]:
    with silenced() as messages:  # a short shard is repeated, so as not to pass for short data
        warn_of_glitch(np.resize(block, (rows, block.shape[1])), white, labels)
    return messages


class _ShardPasses:
    """One shard's part of a pass. Its whitened tiles stay with it, and never travel."""

    def __init__(self, block: Array, mean: Array, forward: Array) -> None:
        from headwater.separate._linear.fitting import Passes  # Numba

        self.recipe, self.passes = (block, mean, forward), Passes(block, mean, forward)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ShardPasses, self.recipe

    def __sizeof__(self) -> int:
        block, _, forward = self.recipe
        return block.nbytes + 4 * len(block) * len(forward)

    def sums(self, unmixing: Array, precise: bool) -> Array:
        return len(self.recipe[0]) * np.vstack(self.passes(unmixing, precise))


@dataclass(frozen=True, eq=False)
class ShardedTable:
    """Finite rows that are held on the workers."""

    shards: Shards
    shape: tuple[int, int]
    dtype: Any
    limits: Array  # (shards, 3, channels): sums, least and greatest values

    def __len__(self) -> int:
        return self.shape[0]

    def lazily(self, rows: Array) -> Any:
        """These ascending rows, as a Dask array."""
        return self.shards.select(partial(np.take, axis=0), rows).array(self.shape[1], self.dtype)

    def __getitem__(self, rows: Array) -> Array:
        """Bring these ascending rows here."""
        return self.lazily(rows).compute()

    def whiten(self) -> Whitening:
        """Besides each shard's triangle, it takes under 8,192 rows, to see how they are rounded."""
        rows, (sums, lows, highs) = len(self), self.limits.swapaxes(0, 1)
        mean = sums.sum(axis=0) / rows
        triangle = self.shards.map(partial(centred_triangle, mean=mean)).reduce(_joined_triangle)
        sample = self[np.arange(0, rows, max(rows // GRID_SAMPLE, 1))]
        return whitening_from(sample, rows, mean, lows.min(axis=0), highs.max(axis=0), triangle)

    def warn_of_glitch(self, white: Whitening, labels: list[str]) -> None:
        k = white.peak_share.argmax()
        worst = int(np.abs(self.limits[:, 1:, k] - white.mean[k]).max(axis=1).argmax())
        rows = min(len(self), max(self.shards.lengths[worst], 1000))
        look = partial(_glitches, rows=rows, white=white, labels=labels)
        for message in self.shards.only([worst]).map(look).collect()[0]:
            warn(from_row(int(self.shards.edges[worst]), message))

    def passes(self, mean: Array, forward: Array) -> Callable[[Array, bool], Any]:
        """What the solver calls: an unmixing goes out, and two matrices and two vectors return."""
        from headwater.kernels.ica import Sums

        d = len(forward)
        held = self.shards.map(partial(_ShardPasses, mean=mean, forward=forward)).kept()

        def evaluate(unmixing: Array, precise: bool) -> Sums:
            parts = held.map(partial(_ShardPasses.sums, unmixing=unmixing, precise=precise))
            means = parts.reduce(np.add) / len(self)
            return Sums(means[0], means[1], means[2 : 2 + d], means[2 + d :])

        return evaluate


def sharded_observed(X: Any) -> Observed:
    """Compute a Dask array once, check it where it lies, and keep it there."""
    X = _table(X)
    check_shape(*X.shape)
    shards = Shards.of(_checked, X).kept()
    limits = np.stack(shards.map(_limits).collect())
    table: Any = ShardedTable(shards, X.shape, _checked(np.zeros((1, 1), X.dtype)).dtype, limits)
    return Observed(table, None)
