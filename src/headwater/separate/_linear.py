"""Linear ICA as a function: whitened passes for the solver, and sources in a standard form."""

from dataclasses import dataclass

import numpy as np

from headwater.core.arrays import Array, project, row_blocks
from headwater.core.progress import progress
from headwater.core.whitening import Whitening
from headwater.kernels.ica import TILE, Sums, fill_tiles, ica_sums, make_tiles
from headwater.separate._quasi_newton import Evaluate, Solution, solve


@dataclass(frozen=True)
class LinearFit:
    unmixing: Array  # (sources, channels)
    mixing: Array  # (channels, sources)
    solution: Solution


class _Passes:
    """Passes over the whitened data, which are held in one precision at a time."""

    def __init__(self, data: Array, mean: Array, forward: Array) -> None:
        self.data, self.mean, self.forward = data, mean, forward
        self.tiles = np.empty(0, np.int8)

    def __call__(self, unmixing: Array, precise: bool) -> Sums:
        rows, dtype = len(self.data), np.float64 if precise else np.float32
        if self.tiles.dtype != dtype:
            self.tiles = make_tiles(rows, len(self.forward), dtype)
            for block in row_blocks(rows, self.data.shape[1], multiple=TILE):
                white = project(self.data[block], self.mean, self.forward)
                fill_tiles(self.tiles, block.start, white)
        return Sums(*(total / rows for total in ica_sums(self.tiles, rows, unmixing)))


def fit_linear(
    data: Array,
    white: Whitening,
    count: int,
    tol: float,
    max_iter: int,
    rng: np.random.Generator,
    passes: Evaluate | None = None,  # for data that are held elsewhere
) -> LinearFit:
    """Find `count` sources in the leading whitened directions, from a random rotation.

    The sources have unit variance, are ordered by the variance that they explain, and are
    signed so that each one's largest channel weight is positive.
    """
    forward, backward = white.forward[:count], white.backward[:, :count]
    start = np.linalg.qr(rng.normal(size=(count, count)))[0]
    with progress("Separating") as advance:
        passes = passes or _Passes(data, white.mean, forward)
        solution = solve(passes, start, len(data), tol, max_iter, advance)
    rotation = solution.unmixing / np.linalg.norm(solution.unmixing, axis=1, keepdims=True)
    mixing = backward @ np.linalg.inv(rotation)
    order = np.argsort(-np.linalg.norm(mixing, axis=0), kind="stable")
    sign = np.sign(mixing[np.abs(mixing).argmax(axis=0), np.arange(count)])
    unmixing = sign[:, None] * rotation @ forward
    return LinearFit(unmixing[order], (mixing * sign)[:, order], solution)
