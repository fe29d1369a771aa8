"""The mixture's log-densities in JAX: differentiable, and on whatever device JAX has."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array as JaxArray
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike
from numpy.typing import DTypeLike

from headwater.core.arrays import Array
from headwater.core.parallel import device_for
from headwater.measure._mixture.components import LOG_2PI

_CELLS_A_BATCH = 1 << 22  # 16 MB of float32


@partial(jax.jit, static_argnames="marginal")
def log_sum(
    mean: JaxArray,
    root: JaxArray,
    log_weights: JaxArray,
    points: JaxArray,
    without: JaxArray,
    marginal: bool,
) -> JaxArray:
    """log Σ_k w_k q_k(point) over k other than `without[point]`; for each dimension if `marginal`.

    Points go through in batches that are recomputed for the gradient, so memory stays bounded.
    """
    count, d = mean.shape
    if marginal and root.ndim == 3:
        root = jnp.linalg.norm(root, axis=2)
    if root.ndim == 3:
        whitener = solve_triangular(
            root, jnp.broadcast_to(jnp.eye(d, dtype=root.dtype), root.shape), lower=True
        )
        peak = -jnp.log(jnp.linalg.diagonal(root)) - LOG_2PI / 2
    else:
        whitener = 1 / root
        peak = -jnp.log(root) - LOG_2PI / 2

    @jax.checkpoint
    def at_point(item: tuple[JaxArray, JaxArray]) -> JaxArray:
        point, skipped = item
        offset = point - mean
        white = (whitener * offset[:, None]).sum(2) if root.ndim == 3 else whitener * offset
        weights = jnp.where(jnp.arange(count) == skipped, -jnp.inf, log_weights)
        if marginal:
            return jax.nn.logsumexp(weights[:, None] + peak - white**2 / 2, axis=0)
        return jax.nn.logsumexp(weights + peak.sum(1) - (white**2).sum(1) / 2)

    batch = min(max(_CELLS_A_BATCH // root.size, 1), len(points))
    return jax.lax.map(at_point, (points, without), batch_size=batch)


def evaluate(
    arrays: list[Array], without: Array | None, marginal: bool, dtype: DTypeLike, backend: str
) -> Array:
    """`log_sum` of its first four arguments as NumPy arrays, computed in `dtype`."""
    skipped = (
        np.full(len(arrays[-1]), -1, np.int32) if without is None else without.astype(np.int32)
    )
    with jax.enable_x64(dtype == np.float64):  # for this thread alone
        placed = jax.device_put([*(a.astype(dtype) for a in arrays), skipped], device_for(backend))
        return np.asarray(log_sum(*placed, marginal=marginal), dtype=np.float64)


def traced_components(
    mean: ArrayLike, kind: str, spread: ArrayLike, weights: ArrayLike | None
) -> tuple[JaxArray, ...]:
    """Mean, root and log-weights of a mixture whose values are not known yet."""
    mean = jnp.asarray(mean) * 1.0
    root = jnp.asarray(spread) * 1.0
    if kind == "logvar":
        root = jnp.exp(root / 2)
    elif kind == "var":
        root = jnp.sqrt(root)
    elif kind == "cov":
        root = jnp.linalg.cholesky(root)
    shape = (*mean.shape, mean.shape[1]) if kind == "cov" else mean.shape
    weights = jnp.ones(len(mean), mean.dtype) if weights is None else jnp.asarray(weights)
    # The inner `where` keeps the gradient at a weight of 0 from being NaN.
    logs = jnp.where(weights > 0, jnp.log(jnp.where(weights > 0, weights, 1.0)), -jnp.inf)
    return mean, jnp.broadcast_to(root, shape), logs - jnp.log(weights.sum())


def traced_log_prob(
    parts: Sequence[ArrayLike], points: ArrayLike, without: ArrayLike | None, marginal: bool
) -> JaxArray:
    mean, root, log_weights = map(jnp.asarray, parts)
    points = jnp.asarray(points)
    if without is None:
        return log_sum(mean, root, log_weights, points, jnp.full(len(points), -1), marginal)
    heaviest = jnp.arange(len(mean)) == log_weights.argmax()  # 1 - w would lose its digits
    others = jnp.where(heaviest, -jnp.inf, log_weights)
    rest = jnp.where(heaviest, jax.nn.logsumexp(others), jnp.log1p(-jnp.exp(others)))[without]
    total = log_sum(mean, root, log_weights, points, jnp.asarray(without), marginal)
    return total - (rest[:, None] if marginal else rest)
