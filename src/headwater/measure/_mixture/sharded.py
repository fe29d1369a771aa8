"""The components of a mixture, in shards that stay on Dask's workers.

Points go to every shard, and one log-sum-exp for each point comes back. The weights are kept here
too, so that draws are chosen exactly as they are for a mixture in memory.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from headwater.core.arrays import Array, row_blocks
from headwater.core.progress import progress
from headwater.core.shards import Shards
from headwater.measure._mixture.components import Components, R


def _rows_of(parts: Components, rows: Array, total: float = 1.0) -> Components:
    return Components(parts.mean[rows], parts.root[rows], parts.weights[rows] / total)


def _partial_sum(parts: Components, start: int, points: Array, own: Any, **options: Any) -> Array:
    if own is not None:
        own = np.where((start <= own) & (own < start + len(parts.mean)), own - start, -1)
    return parts.log_sum(points, own, **options)


@dataclass(frozen=True, eq=False)
class ShardedComponents:
    """Stands in for `Components`, of which each shard is one."""

    shards: Shards
    weights: Array
    dim: int

    @property
    def mean(self) -> Any:
        return self.shards.map(attrgetter("mean")).array(self.dim)

    @property
    def std(self) -> Any:
        return self.shards.map(attrgetter("std")).array(self.dim)

    @cached_property
    def log_weights(self) -> Array:
        with np.errstate(divide="ignore"):
            return np.log(self.weights)

    def take(self, rows: Array) -> Components:
        """Bring these components here. Callers ask for no more than they have draws."""
        unique, inverse = np.unique(rows, return_inverse=True)
        found = self.shards.select(_rows_of, unique).collect()
        mean, root = (
            np.concatenate([getattr(p, name) for p in found]) for name in ("mean", "root")
        )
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

    def each_shard(self, function: Callable[[Components], R]) -> list[R]:
        return self.shards.map(function).collect()

    def changed(
        self, change: Callable[[Components], tuple[Components, Array] | None]
    ) -> tuple["ShardedComponents", Array] | None:
        """`change` of the whole: new components and a number for each, or None if a shard's is."""
        results = self.shards.map(change).kept()
        numbers = results.map(lambda result: result and result[1]).collect()
        if any(own is None for own in numbers):
            return None
        return replace(self, shards=results.map(itemgetter(0))), np.concatenate(numbers)

    def log_sum(self, points: Array, own: Array | None, marginal: bool, backend: str) -> Array:
        edges = self.shards.edges
        live = np.flatnonzero(np.add.reduceat(self.weights, edges[:-1])).tolist()
        shards, starts = self.shards.only(live), edges[live].tolist()
        work = partial(_partial_sum, marginal=marginal, backend=backend)
        out = np.empty(points.shape if marginal else len(points))
        blocks = list(row_blocks(len(points), self.dim + 1))
        with progress("Measuring", len(blocks)) as advance:
            for rows in blocks:
                asked = partial(work, points=points[rows], own=None if own is None else own[rows])
                out[rows] = shards.map(asked, starts).reduce(np.logaddexp)
                advance()
        return out

    def draw(self, rows: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        return self.take(rows).draw(np.arange(len(rows)), rng)

    def own_marginals(self, points: Array, rows: Array) -> Array:
        return self.take(rows).own_marginals(points, np.arange(len(rows)))


AnyComponents = Components | ShardedComponents
