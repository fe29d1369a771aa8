"""The fit of `ICA`: maximum likelihood by `descent`, on passes over the whitened data.

Source i has the density exp(-a_i y²/2 - b_i log cosh y), heavy-tailed or flat, so its score is
a_i y + b_i tanh y. Fits in hundreds of dimensions get a head start from minibatches.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from headwater.core.arrays import Array, cross_correlation, mapping_of, project, row_blocks, take
from headwater.core.parallel import device_for, map_on_threads
from headwater.core.progress import progress
from headwater.core.stats.whitening import Whitening
from headwater.kernels.ica import TILE, Sums, fill_tiles, ica_sums, make_tiles
from headwater.separate._linear.descent import Descent, Point, solve_pairs

# The pass over the whitened data: (unmixing, in float64?) to sums divided by the row count.
Evaluate = Callable[[Array, bool], Sums]
TakeStep = Callable[..., tuple[Array, Array]]

# Densities, as (a, b). The first two are those of extended Infomax (Lee et al., 1999).
HEAVY = (1.0, 1.0)
FLAT = (1.0, -1.0)
SPARSE = (0.0, 0.5)  # nearly Laplace

_SETTLED = 0.15  # an entry's standard error is about 1.2 / √rows
# What a float32 pass can resolve; measured errors are a fifth of these or less.
_GRADIENT_FLOOR_32 = 3e-7


@dataclass(frozen=True)
class Solution:
    unmixing: Array  # of the whitened data
    gradient: float  # the largest entry of the relative gradient, from a float64 pass
    iterations: int
    settled: bool  # whether it stopped because the gradient was lost in sampling error


class _Point(Point):
    """For one choice of densities."""

    def __init__(self, unmixing: Array, sums: Sums, density: Array) -> None:
        a, b = density.T
        covariance = unmixing @ unmixing.T  # the data are white
        self.sums = sums
        self.density = density
        self.variance = np.diag(covariance)
        super().__init__(
            unmixing,
            a @ self.variance / 2 + b @ sums.log_cosh - np.linalg.slogdet(unmixing)[1],
            a[:, None] * covariance + b[:, None] * sums.score - np.eye(len(a)),
            a[:, None] * self.variance + b[:, None] * sums.curvature,
        )

    def tail_weight(self) -> Array:
        """Above 0 for a heavy-tailed source, below for a flat one, 0 for a Gaussian."""
        return self.sums.slope * self.variance - np.diag(self.sums.score)


class _DensityDescent(Descent[_Point]):
    def __init__(self, evaluate: Evaluate, start: Array, rows: int, density: ArrayLike) -> None:
        self.evaluate = evaluate
        self.rows = rows
        self.precise = False
        self.switches = np.zeros(len(start))
        density = np.broadcast_to(density, (len(start), 2))
        super().__init__(_Point(start, evaluate(start, False), density))

    def at(self, unmixing: Array) -> _Point:
        return _Point(unmixing, self.evaluate(unmixing, self.precise), self.point.density)

    def use_float64(self) -> None:
        self.precise = True
        self.point = self.at(self.point.unmixing)

    def choose_densities(self) -> None:
        """Give each source the density that suits its tails.

        A near-Gaussian source could switch for ever, so each switch doubles the evidence that
        the next one needs, starting far below sampling noise.
        """
        point = self.point
        weight = point.tail_weight()
        needed = 1e-3 * 2**self.switches / np.sqrt(self.rows)
        wrong = weight * np.sign(point.density[:, 1]) < -needed
        if wrong.any():
            self.switches += wrong
            suited = np.where(weight[:, None] > 0, HEAVY, FLAT)
            density = np.where(wrong[:, None], suited, point.density)
            self.point = _Point(point.unmixing, point.sums, density)
            self.history.clear()


def solve(
    evaluate: Evaluate,
    start: Array,
    rows: int,
    tol: float,
    max_iter: int,
    advance: Callable[[], None],
    density: ArrayLike = HEAVY,
    settle: bool = False,
) -> Solution:
    """Descend in float32 as far as it can see, then check and finish in float64.

    With `settle`, it also stops once the gradient is a small part of its own sampling error.
    """
    search = _DensityDescent(evaluate, start, rows, density)
    iterations = 0
    settled = False
    while iterations < max_iter:
        search.choose_densities()
        settled = bool(settle and search.point.gradient.std() < _SETTLED / rows**0.5)
        if settled:
            break
        floor = _GRADIENT_FLOOR_32 * max(search.point.variance.max() / 3, 1)
        goal = tol if search.precise else max(0.9 * tol, floor)
        if search.point.short_of(goal):
            iterations += 1
            advance()
            if search.step(search.at, search.precise):
                continue
        if search.precise:
            break
        search.use_float64()
    if not search.precise:
        search.use_float64()
    return Solution(search.point.unmixing, search.point.size, iterations, settled)


WIDE = 100  # components
_STEPS = 200  # of minibatch descent
_MOMENTUM = 0.8
_DAMPING = 0.5  # high, since a minibatch's gradient is noisy
# The standard deviation at which a Gaussian source fits each density best.
_SPARSE_SCALE = 2.65
_FLAT_SCALE = 1.35
_PIECES = 4  # of a matrix product, for the threads
_SHARED_MAGNITUDE = 0.004  # independent sources give about 0, and word embeddings 0.02 to 0.08
_CLEARLY_HEAVY = 3.5  # kurtosis


def _product(a: Array, b: Array) -> Array:
    """a b, in pieces that do not depend on the number of threads."""
    out = np.empty((len(a), b.shape[1]), a.dtype)
    step = -(-len(a) // _PIECES)

    def fill(at: int) -> None:
        np.matmul(a[at : at + step], b, out=out[at : at + step])

    map_on_threads(fill, range(0, len(a), step))
    return out


def minibatch_step(
    xp: ModuleType,
    product: Callable[..., Array],
    unmixing: Array,
    velocity: Array,
    batch: Array,
    rate: float,
) -> tuple[Array, Array]:
    """The next unmixing and velocity under the `SPARSE` density, in NumPy or JAX.

    Far from the optimum, a tenth of the rows give nearly as good a direction as all of them. Steps
    are relative and preconditioned as in `descent`, with momentum in place of a line search.
    """
    rows, d = batch.shape
    weight = SPARSE[1]
    y = product(batch, unmixing.T)
    t = xp.tanh(y)
    gradient = product(t.T, y) * (weight / rows) - xp.eye(d, dtype=y.dtype)
    slope = weight * (1 - xp.einsum("ij,ij->j", t, t) / rows)
    hessian = xp.outer(slope, xp.einsum("ij,ij->i", unmixing, unmixing))
    move = solve_pairs(hessian, gradient, _DAMPING, xp)
    velocity = _MOMENTUM * velocity - rate * xp.clip(move, -1, 1)
    return unmixing + product(velocity, unmixing), velocity


numpy_step = partial(minibatch_step, np, _product)


def _minibatch_descent(
    white: Array,
    start: Array,
    take_step: TakeStep,
    rng: Generator,
    advance: Callable[[], None],
) -> Array:
    """The unmixing that a fixed number of steps reach from the rotation `start`."""
    rows, d = white.shape
    size = min(8 * d, -(-rows // 10))
    rate = min(0.1 * (size / d) ** 0.5, 0.058 * size / d)  # a batch's noise grows with d / size
    unmixing = (_SPARSE_SCALE * start).astype(np.float32)
    velocity = np.zeros_like(unmixing)
    batches = rows // size
    for k in range(_STEPS):
        if k % batches == 0:
            order = rng.permutation(rows)[: batches * size].reshape(batches, size)
        now = np.float32(rate * min(2 * (1 - k / _STEPS), 1))
        unmixing, velocity = take_step(unmixing, velocity, white[order[k % batches]], now)
        advance()
    return np.asarray(unmixing, np.float64)


def _share_magnitudes(sources: Array) -> bool:
    """Whether a typical pair of sources is loud together, which no unmixing can undo."""
    size = np.abs(sources[:, :WIDE])
    correlation = cross_correlation(size, size)
    return bool(np.median(correlation[np.triu_indices_from(correlation, 1)]) > _SHARED_MAGNITUDE)


def head_start(
    white: Array,
    start: Array,
    take_step: TakeStep,
    rng: Generator,
    advance: Callable[[], None],
) -> tuple[Array, Array | None]:
    """Where the solver should start, and each source's density if they share magnitudes.

    Flat sources would be led astray, so where there may be some, `start` comes back as it is.
    """
    if not _share_magnitudes(white @ start[:WIDE].T.astype(np.float32)):
        return start, None
    with np.errstate(all="ignore"):
        unmixing = _minibatch_descent(white, start, take_step, rng, advance)
    if not np.abs(unmixing).max() < 1e6:  # the steps were too long for these data
        return start, None
    y = white @ unmixing.T.astype(np.float32)
    squares = y * y
    t = np.tanh(y)
    variance = squares.mean(axis=0, dtype=np.float64)
    if not _share_magnitudes(y):
        heavy = ((squares * squares).mean(axis=0) > _CLEARLY_HEAVY * variance**2).all()
        return (unmixing / np.sqrt(variance)[:, None] if heavy else start), None
    flat = (1 - t * t).mean(axis=0) * variance < (t * y).mean(axis=0)
    scale = np.where(flat, _FLAT_SCALE / np.sqrt(variance), 1.0)
    return scale[:, None] * unmixing, np.where(flat[:, None], FLAT, SPARSE)


_ROWS_A_COMPONENT = 160  # in the sample that a wide fit starts on
# The whitened data are made in stretches of this many cells.
_STRETCH_CELLS = 2**24
_ALWAYS_KEPT = 2**28  # bytes of them that are kept between passes, whatever the data's size
_MOST_KEPT_OF_A_MAP = 2**30  # and the most, where the data are a memory map


class Passes:
    """Passes over the whitened data, which are held in one precision at a time.

    Long data get the room of one float32 copy, which serves the many float32 passes. Stretches
    beyond it are whitened anew in each pass, which changes the speed and not the sums.
    """

    def __init__(self, data: Array, mean: Array, forward: Array) -> None:
        self.data = data
        self.mean = mean
        self.forward = forward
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

        def fill(block: slice) -> None:
            fill_tiles(tiles, block.start, project(stretch[block], self.mean, self.forward))

        map_on_threads(fill, blocks)
        if (start + len(stretch)) * len(self.forward) * tiles.itemsize <= self.room:
            self.kept[start] = tiles
        return tiles

    def __call__(self, unmixing: Array, precise: bool) -> Sums:
        rows = len(self.data)
        if precise != self.precise:
            self.precise = precise
            self.kept = {}
        sums = [
            ica_sums(self._tiles(start), min(self.step, rows - start), unmixing)
            for start in range(0, rows, self.step)
        ]
        return Sums(*(np.add.reduce(parts) / rows for parts in zip(*sums, strict=True)))


def _passes(data: Any, white: Whitening, backend: str) -> tuple[Evaluate, TakeStep]:
    """What takes a whole pass, and what takes a minibatch step."""
    if hasattr(data, "passes"):  # held elsewhere
        return data.passes(white.mean, white.forward), numpy_step
    if backend == "numba":
        return Passes(data, white.mean, white.forward), numpy_step
    from headwater.separate._linear.jax_passes import JaxPasses, jax_step

    return JaxPasses(data, white.mean, white.forward, device_for(backend)), jax_step


def fit_linear(
    data: Any,
    white: Whitening,
    tol: float,
    max_iter: int,
    rng: Generator,
    backend: str = "numba",
    settle: bool = False,
) -> Solution:
    """Find the sources in the whitened directions, from a random rotation.

    Wide, heavy-tailed data start with minibatches. If their sources share magnitudes, the
    likelihood has long shallow valleys, and `settle` stops within sampling error of a floor.
    """
    rows = len(data)
    d = len(white.forward)
    start = np.linalg.qr(rng.normal(size=(d, d)))[0]
    evaluate, step = _passes(data, white, backend)
    with progress("Separating") as advance:
        if d >= WIDE:
            chosen = np.sort(rng.choice(rows, min(rows, _ROWS_A_COMPONENT * d), replace=False))
            sample = project(take(data, chosen), white.mean, white.forward).astype(np.float32)
            start, density = head_start(sample, start, step, rng, advance)
            del sample
            if density is not None:
                return solve(evaluate, start, rows, tol, max_iter, advance, density, settle)
        return solve(evaluate, start, rows, tol, max_iter, advance)
