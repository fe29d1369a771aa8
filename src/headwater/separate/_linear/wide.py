"""A quick start for ICA in hundreds of dimensions: minibatch descent under a nearly Laplace law.

Far from the optimum, a tenth of the rows give nearly as good a direction as all of them. Steps
are relative and preconditioned as in `descent`, with momentum in place of a line search.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from headwater.core.arrays import Array, cross_correlation
from headwater.core.parallel import run_ranges
from headwater.separate._linear.descent import solve_pairs
from headwater.separate._linear.quasi_newton import FLAT, SPARSE

WIDE = 100  # components
_STEPS, _MOMENTUM, _DAMPING = 200, 0.8, 0.5
# The standard deviation at which a Gaussian source fits each density best.
_SPARSE_SCALE, _FLAT_SCALE = 2.65, 1.35
_PIECES = 4
_SHARED_MAGNITUDE = 0.004  # independent sources give about 0, and word embeddings 0.02 to 0.08
_CLEARLY_HEAVY = 3.5  # kurtosis


def _product(a: Array, b: Array) -> Array:
    """a b, in pieces that do not depend on the number of threads."""
    out, step = np.empty((len(a), b.shape[1]), a.dtype), -(-len(a) // _PIECES)

    def work(start: int, stop: int) -> None:
        for at in range(start * step, stop * step, step):
            np.matmul(a[at : at + step], b, out=out[at : at + step])

    run_ranges(work, _PIECES)
    return out


def step(xp: Any, product: Any, unmixing: Any, velocity: Any, batch: Any, rate: Any) -> Any:
    """The next unmixing and velocity, in NumPy or JAX."""
    (rows, d), weight = batch.shape, SPARSE[1]
    y = product(batch, unmixing.T)
    t = xp.tanh(y)
    gradient = product(t.T, y) * (weight / rows) - xp.eye(d, dtype=y.dtype)
    slope = weight * (1 - xp.einsum("ij,ij->j", t, t) / rows)
    hessian = xp.outer(slope, xp.einsum("ij,ij->i", unmixing, unmixing))
    move = solve_pairs(hessian, gradient, _DAMPING, xp)
    velocity = _MOMENTUM * velocity - rate * xp.clip(move, -1, 1)
    return unmixing + product(velocity, unmixing), velocity


numpy_step = partial(step, np, _product)


def _descend(
    white: Array,
    start: Array,
    take_step: Callable[..., Any],
    rng: np.random.Generator,
    advance: Callable[[], None],
) -> Array:
    """The unmixing that a fixed number of steps reach from the rotation `start`."""
    rows, d = white.shape
    size = min(8 * d, -(-rows // 10))
    rate = min(0.1 * (size / d) ** 0.5, 0.058 * size / d)  # a batch's noise grows with d / size
    unmixing = (_SPARSE_SCALE * start).astype(np.float32)
    velocity, batches = np.zeros_like(unmixing), rows // size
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
    take_step: Callable[..., Any],
    rng: np.random.Generator,
    advance: Callable[[], None],
) -> tuple[Array, Array | None]:
    """Where the solver should start, and each source's density if they share magnitudes.

    Flat sources would be led astray, so where there may be some, `start` comes back as it is.
    """
    if not _share_magnitudes(white @ start[:WIDE].T.astype(np.float32)):
        return start, None
    with np.errstate(all="ignore"):
        unmixing = _descend(white, start, take_step, rng, advance)
    if not np.abs(unmixing).max() < 1e6:  # the steps were too long for these data
        return start, None
    y = white @ unmixing.T.astype(np.float32)
    squares, t = y * y, np.tanh(y)
    variance = squares.mean(axis=0, dtype=np.float64)
    if not _share_magnitudes(y):
        heavy = ((squares * squares).mean(axis=0) > _CLEARLY_HEAVY * variance**2).all()
        return (unmixing / np.sqrt(variance)[:, None] if heavy else start), None
    flat = (1 - t * t).mean(axis=0) * variance < (t * y).mean(axis=0)
    scale = np.where(flat, _FLAT_SCALE / np.sqrt(variance), 1.0)
    return scale[:, None] * unmixing, np.where(flat[:, None], FLAT, SPARSE)
