"""Linear ICA as a function: whitened passes for the solver."""

from collections.abc import Callable
from typing import Any

import numpy as np

from headwater.core.arrays import Array, mapping_of, project, row_blocks, take
from headwater.core.parallel import device_for, run_ranges
from headwater.core.progress import progress
from headwater.core.stats.whitening import Whitening
from headwater.kernels.ica import TILE, Sums, fill_tiles, ica_sums, make_tiles
from headwater.separate._linear import wide
from headwater.separate._linear.quasi_newton import Evaluate, Solution, solve

_ROWS_A_COMPONENT = 160  # in the sample that a wide fit starts on
# The whitened data are made in stretches of this many cells.
_STRETCH_CELLS = 2**24
# Bytes of them kept between passes: always up to the first, and of a memory map up to the second.
_ALWAYS_KEPT, _MOST_KEPT_OF_A_MAP = 2**28, 2**30


class Passes:
    """Passes over the whitened data, which are held in one precision at a time.

    Long data get the room of one float32 copy, which serves the many float32 passes. Stretches
    beyond it are whitened anew in each pass, which changes the speed and not the sums.
    """

    def __init__(self, data: Array, mean: Array, forward: Array) -> None:
        self.data, self.mean, self.forward = data, mean, forward
        self.step = max(_STRETCH_CELLS // len(forward) // TILE, 1) * TILE
        room = 4 * len(data) * len(forward)
        if mapping_of(data) is not None:
            room = min(room, _MOST_KEPT_OF_A_MAP)
        self.room = max(room, _ALWAYS_KEPT)
        self.precise = False
        self.kept: dict[int, Array] = {}

    def _tiles(self, start: int) -> Array:
        if start in self.kept:
            return self.kept[start]
        stretch = self.data[start : start + self.step]
        dtype = np.float64 if self.precise else np.float32
        tiles = make_tiles(len(stretch), len(self.forward), dtype)
        blocks = list(row_blocks(len(stretch), stretch.shape[1], multiple=TILE))

        def fill(first: int, last: int) -> None:
            for block in blocks[first:last]:
                fill_tiles(tiles, block.start, project(stretch[block], self.mean, self.forward))

        run_ranges(fill, len(blocks))
        if (start + len(stretch)) * len(self.forward) * tiles.itemsize <= self.room:
            self.kept[start] = tiles
        return tiles

    def __call__(self, unmixing: Array, precise: bool) -> Sums:
        rows = len(self.data)
        if precise != self.precise:
            self.precise, self.kept = precise, {}
        sums = [
            ica_sums(self._tiles(start), min(self.step, rows - start), unmixing)
            for start in range(0, rows, self.step)
        ]
        return Sums(*(np.add.reduce(parts) / rows for parts in zip(*sums, strict=True)))


def _passes(data: Any, white: Whitening, backend: str) -> tuple[Evaluate, Callable[..., Any]]:
    """What takes a whole pass, and what takes a minibatch step."""
    if hasattr(data, "passes"):  # held elsewhere
        return data.passes(white.mean, white.forward), wide.numpy_step
    if backend == "numba":
        return Passes(data, white.mean, white.forward), wide.numpy_step
    from headwater.separate._linear.jax_passes import JaxPasses, jax_step

    return JaxPasses(data, white.mean, white.forward, device_for(backend)), jax_step


def fit_linear(
    data: Any,
    white: Whitening,
    tol: float,
    max_iter: int,
    rng: np.random.Generator,
    backend: str = "numba",
    settle: bool = False,
) -> Solution:
    """Find the sources in the whitened directions, from a random rotation.

    Wide, heavy-tailed data start with minibatches. If their sources share magnitudes, the
    likelihood has long shallow valleys, and `settle` stops within sampling error of a floor.
    """
    rows, d = len(data), len(white.forward)
    start = np.linalg.qr(rng.normal(size=(d, d)))[0]
    evaluate, step = _passes(data, white, backend)
    with progress("Separating") as advance:
        if d >= wide.WIDE:
            chosen = np.sort(rng.choice(rows, min(rows, _ROWS_A_COMPONENT * d), replace=False))
            sample = project(take(data, chosen), white.mean, white.forward).astype(np.float32)
            start, density = wide.head_start(sample, start, step, rng, advance)
            del sample
            if density is not None:
                return solve(evaluate, start, rows, tol, max_iter, advance, density, settle)
        return solve(evaluate, start, rows, tol, max_iter, advance)
