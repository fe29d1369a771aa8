"""The Gaussian components of a mixture, and their log-densities through the Numba kernels.

`Components` are in memory. `ShardedComponents` stay on Dask's workers: points go to every shard,
and one log-sum-exp for each point comes back.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import attrgetter
from types import ModuleType
from typing import TypeVar

import numpy as np
from numpy.random import Generator
from numpy.typing import DTypeLike

from headwater.core.arrays import Array, row_blocks
from headwater.core.parallel import run_ranges, thread_count
from headwater.core.progress import progress
from headwater.core.shards import Shards

R = TypeVar("R")

LOG_2PI = float(np.log(2 * np.pi))
_FLOAT32_ERROR = 5e-4  # half of the error that `Mixture.log_prob` is documented to stay within
_FEWEST_POINTS = 64  # for which condensing the components saves more than it costs
_TRUSTED_TAIL = 1e-7  # of the summed peaks; what condensing cuts off is 1e-11 of them
_STEP_OPERATIONS = 2e10  # between chances to show progress or be interrupted


def namespace(array: object) -> ModuleType:
    """NumPy, `jax.numpy` or PyTorch: the library that an array belongs to."""
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        return torch
    return array.__array_namespace__() if hasattr(array, "__array_namespace__") else np


def _times(matrices: Array, vectors: Array) -> Array:
    """Each matrix times its vector. Matrices of shape (n, d) are diagonal."""
    return (matrices @ vectors[..., None])[..., 0] if matrices.ndim == 3 else matrices * vectors


class Weighted:
    """What every kind of components has."""

    weights: Array
    space = "real"  # or "discrete", or "surface" for a simplex or a sphere
    has_marginals = True

    @property
    def log_weights(self) -> Array:
        """The inner `where` keeps JAX's gradient at a weight of 0 from being NaN."""
        xp = namespace(self.weights)
        live = self.weights > 0
        return xp.where(live, xp.log(xp.where(live, self.weights, 1.0)), -np.inf)


def log_rest(weights: Array, without: Array) -> Array:
    """The log of the weight that is left without each of these components."""
    xp = namespace(weights)
    heaviest = xp.arange(len(weights)) == weights.argmax()  # 1 - w would lose its digits
    rest = xp.where(heaviest, weights @ ~heaviest, 1 - weights)
    with np.errstate(divide="ignore"):
        return xp.log(rest[without])


@dataclass(frozen=True, eq=False)
class Components(Weighted):
    mean: Array  # (n, d)
    root: Array  # standard deviations (n, d), or lower Cholesky factors (n, d, d)
    weights: Array  # (n,), summing to 1; in a shard, to its share

    def __sizeof__(self) -> int:
        """What Dask weighs before it moves a shard to another worker."""
        return self.mean.nbytes + self.root.nbytes + self.weights.nbytes

    def __reduce__(self) -> tuple[object, ...]:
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
        return -np.log(diagonal).sum(axis=1) - self.dim * LOG_2PI / 2

    def mean_covariance(self, shares: Array) -> Array:
        """(..., d, d): the components' own covariances, summed with (..., n) `shares`."""
        if self.full:
            return np.tensordot(shares, self.root @ self.root.mT, 1)
        return (shares @ self.root**2)[..., None] * np.eye(self.dim)

    def take(self, rows: Array) -> "Components":
        return _rows_of(self, rows, self.weights[rows].sum())

    subset = take

    def reweighted(self, weights: Array) -> "Components":
        return replace(self, weights=weights)

    def mapped(self, function: Callable[["Components"], R]) -> R:
        return function(self)

    per_row = total = mapped  # they differ only in how they combine shards

    def log_prob(self, points: Array, marginal: bool = False) -> Array:
        return self.log_sum(points, np.full(len(points), -1), marginal, "numba")

    def log_sum(self, points: Array, without: Array, marginal: bool, backend: str) -> Array:
        """The log-density at each point, less its component `without`, if that is not -1."""
        if backend == "numba" or not len(points):
            return (_marginal_log_sums if marginal else _joint_log_sum)(self, points, without)
        from headwater.measure._mixture.jax_densities import evaluate

        return evaluate(self, points, without, marginal, backend)

    def draw(self, rows: Array, rng: Generator) -> tuple[Array, Array]:
        """A point from each of these components, and its log-density under that one alone."""
        noise = rng.standard_normal((len(rows), self.dim))
        points = self.mean[rows]
        for block in row_blocks(len(rows), self.root[0].size):
            points[block] += _times(self.root[rows[block]], noise[block])
        return points, self.log_peak[rows] - np.vecdot(noise, noise) / 2

    def own_log_prob(self, points: Array) -> Array:
        """Of point k under component k alone, or under the only component."""
        return self.log_peak - (_times(self.whitener, points - self.mean) ** 2).sum(axis=1) / 2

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
    def precision(self) -> DTypeLike:
        """float32, unless its rounding could move a log-density by more than 5e-4.

        A whitened coordinate is the difference of two numbers as large as |μ|/σ, and its error
        is multiplied by the whitened distance. That distance is bounded where absolute error
        matters, because further out the log-density is so low that relative error does.
        """
        if not 1e-30 < self.std.min() <= self.std.max() < 1e30:
            return np.float64
        extent = self.mean - self.centre
        np.abs(extent, out=extent)
        if self.full:
            reach = _times(np.abs(self.whitener), extent + 3 * self.std)
        else:
            reach = np.multiply(self.whitener, extent, out=extent)
        squared = 2 * max(float(self.log_peak.max()), 0.0) + self.dim + 200
        largest = np.sqrt(np.einsum("ij,ij->i", reach, reach).max())
        error = 2.0**-24 * (largest * np.sqrt(squared) + squared * np.sqrt(self.dim) / 4)
        return np.float32 if error < _FLOAT32_ERROR else np.float64

    def is_near(self, centred: Array) -> bool:
        """Whether the squared distances of points, less `centre`, are within float32's range."""
        return np.abs(centred).max(initial=0) < 1e15 * self.std.min()

    def packed(self, dtype: DTypeLike) -> Array:
        from headwater.kernels.mixture import pack

        height = self.log_weights + self.log_peak
        return pack(height, self.mean - self.centre, self.whitener, dtype)

    @cached_property
    def tiles(self) -> Array:
        return self.packed(self.precision)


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


def _log_sum(parts: Components, points: Array, without: Array) -> Array:
    """By the kernel."""
    from headwater.kernels.mixture import log_sum

    centred = points - parts.centre
    tiles = parts.tiles if parts.is_near(centred) else parts.packed(np.float64)
    return log_sum(tiles, centred, parts.full, without)


def _joint_log_sum(parts: Components, points: Array, without: Array) -> Array:
    """log Σ_k w_k q_k(point), over all k but `without[point]`."""
    out = np.empty(len(points))

    def work(start: int, stop: int) -> None:
        for block in row_blocks(stop - start, parts.dim):
            rows = slice(start + block.start, start + block.stop)
            out[rows] = _log_sum(parts, points[rows], without[rows])

    _in_steps(work, len(points), parts.tiles.size + 20 * len(parts.mean))
    return out


def _one_marginal(parts: Components, points: Array, without: Array) -> Array:
    """From fewer components that stand for them all, except at points where that loses digits."""
    from headwater.kernels.mixture import condense

    mean = parts.mean[:, 0]
    std = parts.std[:, 0]
    nodes = condense(mean, std, np.array(parts.weights)) if len(points) >= _FEWEST_POINTS else None
    if nodes is None:
        return _log_sum(parts, points, without)
    places, widths, weights = nodes
    condensed = Components(places[:, None], widths[:, None], weights)
    total = np.exp(_log_sum(condensed, points, np.full_like(without, -1)))
    density = np.exp(parts.own_marginals(points, without)[:, 0])
    rest = total - parts.weights[without] * density * (without >= 0)
    redo = rest <= np.maximum(total / 2, _TRUSTED_TAIL * parts.weights @ (1 / std))
    out = np.log(np.where(redo, 1.0, rest))
    if redo.any():
        out[redo] = _log_sum(parts, points[redo], without[redo])
    return out


def _marginal_log_sums(parts: Components, points: Array, without: Array) -> Array:
    """As `_joint_log_sum`, for each dimension alone: (points, d)."""
    out = np.empty(points.shape[::-1])
    columns = np.ascontiguousarray(points.T)

    def work(start: int, stop: int) -> None:
        for j in range(start, stop):
            out[j] = _one_marginal(parts.marginal(j), columns[j, :, None], without)

    _in_steps(work, len(out), 15 * min(len(points), 1000) * len(parts.mean))
    return out.T


def _rows_of(parts: Components, rows: Array, total: float = 1.0) -> Components:
    return Components(parts.mean[rows], parts.root[rows], parts.weights[rows] / total)


def _partial_sum(
    points: Array, without: Array, marginal: bool, backend: str, parts: Components, start: int
) -> Array:
    """A shard's `log_sum`, where `without` counts the whole mixture's components."""
    within = without - start
    here = (within >= 0) & (within < len(parts.mean))
    return parts.log_sum(points, np.where(here, within, -1), marginal, backend)


@dataclass(frozen=True, eq=False)
class ShardedComponents(Weighted):
    """Stands in for `Components`, of which each shard is one.

    The weights are kept here too, so that draws are chosen as for a mixture in memory.
    """

    shards: Shards
    weights: Array
    dim: int

    @property
    def mean(self) -> Array:
        return self.shards.map(attrgetter("mean")).array(self.dim)

    @property
    def std(self) -> Array:
        return self.shards.map(attrgetter("std")).array(self.dim)

    def take(self, rows: Array) -> Components:
        """Bring these components here. Callers ask for no more than they have draws."""
        unique, inverse = np.unique(rows, return_inverse=True)
        pieces = self.shards.select(_rows_of, unique).collect()
        mean = np.concatenate([piece.mean for piece in pieces])
        root = np.concatenate([piece.root for piece in pieces])
        return Components(mean, root, self.weights[unique]).take(inverse)

    def subset(self, rows: Array) -> "ShardedComponents":
        """These distinct components, still sharded, and so in their present order."""
        if len(rows) == len(self.weights):
            return self
        rows = np.sort(rows)
        total = float(self.weights[rows].sum())
        shards = self.shards.select(partial(_rows_of, total=total), rows)
        return ShardedComponents(shards.kept(), self.weights[rows] / total, self.dim)

    def reweighted(self, weights: Array) -> "ShardedComponents":
        shards = self.shards.map(Components.reweighted, np.split(weights, self.shards.edges[1:-1]))
        return ShardedComponents(shards.kept(), weights, self.dim)

    def per_row(self, function: Callable[[Components], Array]) -> Array:
        """The shards' values of `function`, end to end."""
        return np.concatenate(self.shards.map(function).collect())

    def total(self, function: Callable[[Components], Array]) -> Array:
        """Their sum."""
        return self.shards.map(function).reduce(np.add)

    def mapped(self, change: Callable[[Components], object]) -> "ShardedComponents":
        """With each shard replaced by its `change`, which keeps the weights."""
        return replace(self, shards=self.shards.map(change))

    def log_sum(self, points: Array, without: Array, marginal: bool, backend: str) -> Array:
        edges = self.shards.edges
        live = np.flatnonzero(np.add.reduceat(self.weights, edges[:-1])).tolist()
        shards = self.shards.only(live)
        starts = edges[live].tolist()
        out = np.empty(points.shape if marginal else len(points))
        blocks = list(row_blocks(len(points), self.dim + 1))
        with progress("Measuring", len(blocks)) as advance:
            for rows in blocks:
                asked = partial(_partial_sum, points[rows], without[rows], marginal, backend)
                out[rows] = shards.map(asked, starts).reduce(np.logaddexp)
                advance()
        return out

    def draw(self, rows: Array, rng: Generator) -> tuple[Array, Array]:
        return self.take(rows).draw(np.arange(len(rows)), rng)

    def own_marginals(self, points: Array, rows: Array) -> Array:
        return self.take(rows).own_marginals(points, np.arange(len(rows)))


AnyComponents = Components | ShardedComponents
