"""The components of a mixture, and their log-densities through the Numba kernels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from headwater.core.arrays import Array, row_blocks
from headwater.core.parallel import run_ranges, thread_count
from headwater.core.progress import progress

R = TypeVar("R")

LOG_2PI = float(np.log(2 * np.pi))
_FLOAT32_ERROR = 5e-4
_FEWEST_CELLS, _FEWEST_POINTS = 250, 64
_TRUSTED_TAIL = 1e-7  # of the summed peaks; what condensing cuts off is 1e-11 of them
_STEP_OPERATIONS = 2e10  # between chances to show progress or be interrupted


@dataclass(frozen=True, eq=False)
class Components:
    mean: Array  # (n, d)
    root: Array  # standard deviations (n, d), or lower Cholesky factors (n, d, d)
    weights: Array  # (n,), summing to 1; in a shard, to its share

    def __sizeof__(self) -> int:
        """What Dask weighs before it moves a shard to another worker."""
        return self.mean.nbytes + self.root.nbytes + self.weights.nbytes

    def __reduce__(self) -> tuple[Any, ...]:
        """Without what is cached: tiles suit only the processor that they were packed for."""
        return Components, (self.mean, self.root, self.weights)

    @property
    def dim(self) -> int:
        return self.mean.shape[1]

    @property
    def full(self) -> bool:
        return self.root.ndim == 3

    @cached_property
    def std(self) -> Array:
        return np.linalg.norm(self.root, axis=2) if self.full else self.root

    @cached_property
    def whitener(self) -> Array:
        return np.tril(np.linalg.inv(self.root)) if self.full else 1 / self.root

    @cached_property
    def log_peak(self) -> Array:
        """Each component's log-density at its mean, before weighting."""
        diagonal = np.einsum("kii->ki", self.root) if self.full else self.root
        return -np.log(diagonal).sum(axis=1) - self.mean.shape[1] * LOG_2PI / 2

    @cached_property
    def log_weights(self) -> Array:
        with np.errstate(divide="ignore"):
            return np.log(self.weights)

    def covariances(self) -> Array:
        """(n, d, d), whichever way they are held."""
        if self.full:
            return self.root @ self.root.transpose(0, 2, 1)
        return self.root[:, :, None] ** 2 * np.eye(self.mean.shape[1])

    def take(self, rows: Array) -> "Components":
        weights = self.weights[rows]
        return Components(self.mean[rows], self.root[rows], weights / weights.sum())

    subset = take

    def reweighted(self, weights: Array) -> "Components":
        return replace(self, weights=weights)

    def each_shard(self, function: Callable[["Components"], R]) -> list[R]:
        return [function(self)]

    def log_sum(self, points: Array, own: Array | None, marginal: bool, backend: str) -> Array:
        """The log-density without each point's component `own`, if that is not -1."""
        if backend == "numba" or not len(points):
            return (marginal_log_sums if marginal else joint_log_sum)(self, points, own)
        from headwater.measure._mixture.jax_densities import evaluate

        centred = points - self.centre
        near = np.abs(centred).max() < 1e15 * self.std.min()
        arrays = [self.mean - self.centre, self.root, self.log_weights, centred]
        return evaluate(arrays, own, marginal, self.precision if near else np.float64, backend)

    def draw(self, rows: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """A point from each of these components, and its log-density under that one alone."""
        noise = rng.standard_normal((len(rows), self.mean.shape[1]))
        points = self.mean[rows]
        for block in row_blocks(len(rows), self.root[0].size):
            root = self.root[rows[block]]
            points[block] += (
                (root @ noise[block, :, None])[..., 0] if self.full else root * noise[block]
            )
        return points, self.log_peak[rows] - np.einsum("ij,ij->i", noise, noise) / 2

    def own_marginals(self, points: Array, rows: Array) -> Array:
        """Each coordinate's log-density under its row's component alone."""
        std = self.std[rows]
        return -(((points - self.mean[rows]) / std) ** 2 + LOG_2PI) / 2 - np.log(std)

    def marginal(self, j: int) -> "Components":
        return Components(self.mean[:, j, None].copy(), self.std[:, j, None].copy(), self.weights)

    @cached_property
    def centre(self) -> Array:
        return self.mean.mean(axis=0)

    @cached_property
    def diagonal(self) -> "Components":
        """The diagonal Gaussian with the mixture's means and variances."""
        mean = self.weights @ self.mean
        spreads = (self.mean - mean, self.std)
        variance = sum(np.einsum("k,kj,kj->j", self.weights, x, x) for x in spreads)
        return Components(mean[None], np.sqrt(variance)[None], np.ones(1))

    @cached_property
    def precision(self) -> Any:
        """float32, unless its rounding could move a log-density by more than 5e-4.

        A whitened coordinate is the difference of two numbers as large as |μ|/σ, and its error
        is multiplied by the whitened distance. That distance is bounded where absolute error
        matters, because further out the log-density is so low that relative error does.
        """
        d, size = self.mean.shape[1], np.abs(self.whitener) if self.full else self.whitener
        if not 1e-30 < self.std.min() <= self.std.max() < 1e30:
            return np.float64
        extent = self.mean - self.centre
        np.abs(extent, out=extent)
        if self.full:
            reach = np.einsum("kij,kj->ki", size, extent + 3 * self.std)
        else:
            reach = np.multiply(size, extent, out=extent)
        squared = 2 * max(float(self.log_peak.max()), 0.0) + d + 200
        largest = np.sqrt(np.einsum("ij,ij->i", reach, reach).max())
        error = 2.0**-24 * (largest * np.sqrt(squared) + squared * np.sqrt(d) / 4)
        return np.float32 if error < _FLOAT32_ERROR else np.float64

    def tiles(self, dtype: Any, lowered: float = 0.0) -> Array:
        from headwater.kernels.mixture import pack

        height = self.log_weights + self.log_peak - lowered
        return pack(height, self.mean, self.centre, self.whitener, dtype)

    @cached_property
    def _own_tiles(self) -> Array:
        return self.tiles(self.precision)


def _in_steps(work: Callable[[int, int], object], count: int, cost: float) -> None:
    """Run `work(start, stop)` over `count` items of `cost` operations each, on all threads."""
    if count * cost < 1e6:
        work(0, count)
        return
    step = max(int(_STEP_OPERATIONS / cost), 1) * thread_count()
    with progress("Measuring", -(-count // step)) as advance:
        for at in range(0, count, step):
            run_ranges(lambda a, b, at=at: work(at + a, at + b), min(step, count - at))  # type: ignore[misc]
            advance()


def _log_sum(parts: Components, tiles: Array, points: Array, own: Array | None) -> Array:
    from headwater.kernels.mixture import log_sum

    out = log_sum(tiles, points - parts.centre, parts.full, own)
    if tiles.dtype == np.float32 and (lost := np.isinf(out)).any():
        wide = parts.tiles(np.float64)
        out[lost] = _log_sum(parts, wide, points[lost], None if own is None else own[lost])
    return out


def joint_log_sum(parts: Components, points: Array, own: Array | None) -> Array:
    """log Σ_k w_k q_k(point), over all k but `own[point]`."""
    tiles, out = parts._own_tiles, np.empty(len(points))

    def work(start: int, stop: int) -> None:
        for block in row_blocks(stop - start, points.shape[1]):
            rows = slice(start + block.start, start + block.stop)
            out[rows] = _log_sum(parts, tiles, points[rows], None if own is None else own[rows])

    _in_steps(work, len(points), tiles.size + 20 * len(parts.mean))
    return out


def _densities(parts: Components, z: Array, top: float) -> Array:
    """A one-dimensional mixture's density over exp(top), or 0 where it must be redone.

    It has no detail finer than its narrowest component, so where there are many points, a grid
    at a quarter of that width or less and interpolation give the same result sooner.
    """
    from headwater.kernels.mixture import interpolate, plain_sum

    tiles, span = parts.tiles(parts.precision, top), float(np.ptp(z)) if len(z) else 0.0
    step = min(float(parts.std.min()) / 4, span / _FEWEST_CELLS)
    if not span or not (cells := span / step) < len(z) / 2:
        return plain_sum(tiles, z)
    grid = z.min() + step * np.arange(-3, int(cells) + 7)
    return interpolate(plain_sum(tiles, grid), (z - z.min()) / step + 3)


def _condensed(parts: Components, count: int) -> tuple[Components, float]:
    """Fewer components for `count` points, and the least density that they can be trusted for."""
    from headwater.kernels.mixture import condense

    mean, std = parts.mean[:, 0], parts.std[:, 0]
    if count < _FEWEST_POINTS or (found := condense(mean, std, np.array(parts.weights))) is None:
        return parts, 0.0
    floor = _TRUSTED_TAIL * float(parts.weights @ (1 / std))
    return Components(found[0][:, None], found[1][:, None], found[2]), floor


def _one_marginal(parts: Components, points: Array, own: Array | None) -> Array:
    """Sum without a running maximum, and redo the points at which that loses digits."""
    fewer, floor = _condensed(parts, len(points))
    top = float((fewer.log_weights + fewer.log_peak).max())
    total = rest = _densities(fewer, points[:, 0] - fewer.centre, top)
    if own is not None:
        with np.errstate(divide="ignore"):
            log_own = np.log(parts.weights[own]) + parts.own_marginals(points, own)[:, 0]
        rest = total - np.exp(log_own - top) * (own >= 0)
    redo = ~(rest > np.maximum(total / 2, max(1e-25, floor and floor / np.exp(top))))
    out = np.log(np.where(redo, 1.0, rest)) + top
    if redo.any():
        own = None if own is None else own[redo]
        out[redo] = _log_sum(parts, parts._own_tiles, points[redo], own)
    return out


def marginal_log_sums(parts: Components, points: Array, own: Array | None) -> Array:
    """As `joint_log_sum`, for each dimension alone: (points, d)."""
    out, columns = np.empty(points.shape[::-1]), np.ascontiguousarray(points.T)

    def work(start: int, stop: int) -> None:
        for j in range(start, stop):
            out[j] = _one_marginal(parts.marginal(j), columns[j, :, None], own)

    _in_steps(work, len(out), 15 * min(len(points), 1000) * len(parts.mean))
    return out.T
