"""Smooth densities fitted to half of a mixture's components, to be scored on the other half.

For any density r that has not seen a point's own component, E log r is at most E log q. That
bound stays useful where components barely overlap and leaving one out leaves nothing nearby.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax
from sklearn.cluster import kmeans_plusplus

from headwater.core.arrays import Array, row_blocks
from headwater.core.parallel import run_ranges
from headwater.measure._mixture.components import Components, joint_log_sum, marginal_log_sums
from headwater.measure._mixture.sharded import AnyComponents

_CLUSTERS = (4, 12, 32)
_ROWS_A_CLUSTER = 15
_MOST_ROWS, _MOST_SEEDING_ROWS = 10_000, 2_000
_MOST_FULL_DIMENSIONS = 256
_OPERATIONS = 2e8  # for the steps of one fit; at least two are taken
_STEPS = (2, 25)


def _moments(parts: Components, shares: Array) -> Components:
    """The Gaussians that match the components' moments, given their (rows, clusters) shares.

    A cluster with few rows borrows the average covariance, as if from d more rows.
    """
    (rows, d), mass = parts.mean.shape, shares * parts.weights[:, None]
    mass = mass[:, mass.sum(axis=0) > 0.5 / rows]
    weights = mass.sum(axis=0)
    mass = mass / weights
    means = mass.T @ parts.mean
    if parts.full:
        cov = np.tensordot(mass.T, parts.covariances(), 1)
    else:
        cov = (mass.T @ parts.root**2)[:, :, None] * np.eye(d)
    for k, mean in enumerate(means):
        members = np.flatnonzero(mass[:, k] > 1e-4 * mass[:, k].max())
        for block in row_blocks(len(members), 16 * d):
            scaled = parts.mean[members[block]]
            scaled -= mean
            scaled *= np.sqrt(mass[members[block], k, None])
            cov[k] += scaled.T @ scaled
    own = (rows * weights / (rows * weights + d))[:, None, None]
    cov = own * cov + (1 - own) * np.tensordot(weights / weights.sum(), cov, 1)
    cov *= 1 + 1e-10 * np.eye(d)
    return Components(means, np.linalg.cholesky(cov), weights / weights.sum())


def single_gaussian(parts: Components) -> Components:
    return _moments(parts, np.ones((len(parts.mean), 1)))


def _pooled(shard: Components) -> Components | None:
    """One Gaussian with the moments and the whole weight of these components."""
    if not (weight := shard.weights.sum()):
        return None
    return single_gaussian(shard.reweighted(shard.weights / weight)).reweighted(weight[None])


def overall_gaussian(parts: AnyComponents) -> Components:
    """`single_gaussian`, from that of each shard."""
    pooled = [(p.mean, p.root, p.weights) for p in parts.each_shard(_pooled) if p is not None]
    return single_gaussian(Components(*map(np.concatenate, zip(*pooled, strict=True))))


def _clustered(parts: Components, count: int, rng: np.random.Generator) -> Components:
    """Expectation-maximisation. scikit-learn's would ignore each component's own spread."""
    rows, d = parts.mean.shape
    if count == 1:
        return single_gaussian(parts)
    scale = parts.diagonal.std[0]
    x = ((parts.mean - parts.centre) / scale).astype(np.float32)
    seeds = kmeans_plusplus(x[:_MOST_SEEDING_ROWS], count, random_state=int(rng.integers(2**31)))[0]
    nearest = (x @ seeds.T - (seeds**2).sum(axis=1) / 2).argmax(axis=1)
    fitted = _moments(parts, np.eye(count)[nearest])
    for _ in range(int(np.clip(_OPERATIONS / (rows * count * (d * d + 200)), *_STEPS))):
        scores = np.empty((rows, len(fitted.mean)))
        stacked = (fitted.whitener * scale).reshape(-1, d).T.astype(np.float32)
        offsets = (fitted.whitener @ (fitted.mean - parts.centre)[:, :, None]).astype(np.float32)
        for block in row_blocks(rows, 8 * stacked.shape[1]):
            white = (x[block] @ stacked).reshape(-1, *offsets.shape[:2]) - offsets[:, :, 0]
            scores[block] = -np.einsum("ikj,ikj->ik", white, white) / 2
        fitted = _moments(parts, softmax(scores + fitted.log_peak + fitted.log_weights, axis=1))
    return fitted


def _each_clustered(
    halves: list[Components], count: int, rng: np.random.Generator
) -> list[Components]:
    fitted, rngs = list(halves), rng.spawn(len(halves))

    def work(start: int, stop: int) -> None:
        fitted[start:stop] = [_clustered(halves[k], count, rngs[k]) for k in range(start, stop)]

    run_ranges(work, len(halves))
    return fitted


@dataclass(frozen=True)
class CrossFit:
    """Two densities; a point is scored by the one that did not see its component."""

    densities: tuple[Components, Components]
    scorer: Array  # for each point, 0 or 1

    def log_prob(self, points: Array, marginal: bool = False) -> Array:
        evaluate = marginal_log_sums if marginal else joint_log_sum
        out = np.empty(points.shape if marginal else len(points))
        for half, density in enumerate(self.densities):
            out[self.scorer == half] = evaluate(density, points[self.scorer == half], None)
        return out

    def sample(self, rng: np.random.Generator) -> Array:
        """For each point, a draw from the density that scores it."""
        out = np.empty((len(self.scorer), self.densities[0].mean.shape[1]))
        for half, density in enumerate(self.densities):
            mine = self.scorer == half
            rows = rng.choice(len(density.mean), mine.sum(), p=density.weights)
            out[mine] = density.draw(rows, rng)[0]
        return out


def cross_fit(
    parts: AnyComponents, rows: Array, points: Array, rng: np.random.Generator
) -> tuple[CrossFit, Array]:
    """The best of ever richer fits, and its log-density at `points`, drawn from `rows`."""
    order = rng.permutation(np.flatnonzero(parts.weights))
    halves = [parts.take(order[k::2][:_MOST_ROWS]) for k in range(2)]
    scorer = np.isin(rows, order[::2]).astype(int)

    def scored(first: Components, second: Components) -> tuple[CrossFit, Array]:
        fit = CrossFit((first, second), scorer)
        return fit, fit.log_prob(points)

    best, size = scored(*(half.diagonal for half in halves)), len(halves[1].mean)
    for count in (1, *_CLUSTERS):
        if count * _ROWS_A_CLUSTER > size or points.shape[1] > _MOST_FULL_DIMENSIONS:
            break
        found = scored(*_each_clustered(halves, count, rng))
        if found[1].mean() > best[1].mean():
            best = found
        elif count > 1:
            break
    return best
