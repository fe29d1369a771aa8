"""The mixture's log-densities in JAX: differentiable, and on whatever device JAX has."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array as JaxArray

from headwater.core.arrays import Array
from headwater.core.parallel import device_for
from headwater.measure._mixture.components import LOG_2PI, Components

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
    if marginal and root.ndim == 3:
        root = jnp.linalg.norm(root, axis=2)
    full = root.ndim == 3
    whitener = jnp.linalg.inv(root) if full else 1 / root
    peak = -jnp.log(jnp.linalg.diagonal(root) if full else root) - LOG_2PI / 2

    @jax.checkpoint
    def at_point(item: tuple[JaxArray, JaxArray]) -> JaxArray:
        point, skipped = item
        offset = point - mean
        white = (whitener * offset[:, None]).sum(2) if full else whitener * offset
        weights = jnp.where(jnp.arange(len(mean)) == skipped, -jnp.inf, log_weights)
        if marginal:
            return jax.nn.logsumexp(weights[:, None] + peak - white**2 / 2, axis=0)
        return jax.nn.logsumexp(weights + peak.sum(1) - (white**2).sum(1) / 2)

    batch = min(max(_CELLS_A_BATCH // root.size, 1), len(points))
    return jax.lax.map(at_point, (points, without), batch_size=batch)


def evaluate(
    parts: Components, points: Array, without: Array, marginal: bool, backend: str
) -> Array:
    """`log_sum` of NumPy arrays, in float32 where that is precise enough."""
    centred = points - parts.centre
    dtype = parts.precision if parts.is_near(centred) else np.float64
    arrays = [parts.mean - parts.centre, parts.root, parts.log_weights, centred]
    with jax.enable_x64(dtype == np.float64):  # for this thread alone
        placed = jax.device_put([*(a.astype(dtype) for a in arrays), without], device_for(backend))
        return np.asarray(log_sum(*placed, marginal=marginal), dtype=np.float64)
