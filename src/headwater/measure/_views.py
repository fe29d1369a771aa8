"""The Sufficiently Distinct Views condition of Gresele, Rubenstein et al. (2019)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import minimize
from scipy.special import chdtrc, expit

from headwater.core.arrays import Array
from headwater.core.errors import InputError
from headwater.core.result import Result
from headwater.core.stats.marginals import normal_scores
from headwater.core.validation import RandomState, as_table, generator
from headwater.measure._tables import outlying_rows

_LEVEL = 0.01  # of each test for one more product
_PARTNERS = 8  # rows with which each is paired
_POINTS = 1000  # rows at which a given density is examined
_BLOCK = 50  # of them at once
_FEWEST_TO_FIT = 400  # rows, which leaves about 100 in each window
_MOST_TO_FIT = 20_000


def _basis(x: Array, knots: int) -> Array:
    """Quadratic splines, centred and orthonormal over the rows."""
    inner = np.quantile(x, np.linspace(0, 1, knots)[1:-1])
    powers = np.column_stack([x, x**2, np.maximum(x[:, None] - inner, 0) ** 2])
    axes, strength, _ = np.linalg.svd(powers - powers.mean(axis=0), full_matrices=False)
    return axes[:, strength > 1e-6 * np.sqrt(len(x))]


def _one_product(left: Array, right: Array, weights: Array) -> tuple[Array, Array]:
    """Each pair's log-odds (left a)(right b), and their Jacobian. `weights` is a, and then b."""
    a, b = np.split(weights, [left.shape[1]])
    u = left @ a
    v = right @ b
    return u * v, np.hstack([left * v[:, None], right * u[:, None]])


def interaction_rank(y: Array, t: Array) -> int:
    """0, 1 or 2: how many products these shuffled rows show, each at the 1% level.

    In log p(t | y) = Σ_k a_k(y) b_k(t) + c(y) + d(t), one product makes an exponential family of
    order 1, as additive Gaussian noise is however y and t are warped. Exactly then are ∂/∂y and
    ∂²/∂y² proportional, up to a constant. The odds that two rows have not had their t swapped are
    free of c and d, so a logistic regression on pairs of rows fits the products.
    """
    if len(y) < 50:
        return 0
    bases = _basis(y, 2), _basis(t, 6)
    rows, p = bases[0].shape
    q = bases[1].shape[1]
    cross = bases[0].T @ bases[1]
    if not p * q or chdtrc(p * q, rows * (cross**2).sum()) > _LEVEL:
        return 0
    if min(p, q) == 1:
        return 1
    shifts = range(1, _PARTNERS + 1)
    left, right = (
        np.vstack([x - np.roll(x, k, axis=0) for k in shifts]) * rows**0.5 for x in bases
    )
    a, _, b = np.linalg.svd(cross)

    def loss(weights: Array) -> tuple[float, Array]:
        odds, jacobian = _one_product(left, right, weights)
        return np.logaddexp(0, -odds).sum(), -expit(-odds) @ jacobian

    best = minimize(loss, np.r_[a[:, 0], b[0]], jac=True, method="L-BFGS-B", tol=1e-5)
    odds, fitted = _one_product(left, right, best.x)
    # A score test of the remaining products. Pairs that share a row are not independent.
    miss = expit(-odds)
    products = (left[:, :, None] * right[:, None]).reshape(len(left), -1)
    root = np.sqrt(miss * (1 - miss))[:, None]
    products -= fitted @ np.linalg.lstsq(root * fitted, root * products, rcond=1e-8)[0]
    free = (p - 1) * (q - 1)
    scores = products @ np.linalg.eigh(products.T @ products)[1][:, -free:] * miss[:, None]
    by_shift = zip(shifts, np.split(scores, _PARTNERS), strict=True)
    by_row = np.sum([part + np.roll(part, -k, axis=0) for k, part in by_shift], axis=0)
    total = scores.sum(axis=0)
    covariance = by_row.T @ by_row - scores.T @ scores
    statistic = total @ np.linalg.lstsq(covariance, total)[0]
    return 2 if chdtrc(free, max(statistic, 0)) < _LEVEL else 1


# In normal scores, each with 28 to 38% of the rows. Beyond ±2.3, ranks are too rough.
_WINDOWS = np.array([(-2.3, -0.55), (-1.2, -0.05), (-0.5, 0.5), (0.05, 1.2), (0.55, 2.3)])


@dataclass(frozen=True)
class DistinctViews(Result):
    """The result of `distinct_views`.

    Attributes
    ----------
    rank : int
        The lowest that was found at any value of the first view.
    needed : int
        Twice the number of sources.
    fitted : bool
        Whether the rank was estimated from the rows, and not computed from a given density.
    failing : float
        The share of the rows at which the rank falls short.
    """

    rank: int
    needed: int
    fitted: bool
    failing: float = 0.0

    @property
    def verdict(self) -> str:
        """Either "holds" or "not guaranteed", since the condition is sufficient only."""
        return "holds" if self.rank == self.needed else "not guaranteed"

    @property
    def summary(self) -> str:
        """The verdict and its grounds."""
        grounds = "the rows show rank" if self.fitted else "the density has rank"
        if self.rank == self.needed:
            return (
                "The second view is sufficiently distinct to identify the first's sources: "
                f"{grounds} {self.rank} of {self.needed} throughout."
            )
        return (
            f"Identifiability is not guaranteed by the Sufficiently Distinct Views condition: "
            f"{grounds} {self.rank} of {self.needed} at worst, and too low a rank at "
            f"{100 * self.failing:.3g}% of the rows. The condition is sufficient only, so the "
            "sources may still be right."
        )


def _ranks(tables: Array) -> Array:
    """Of (points, values of t, 2d). No far-out t, and no column's size, outweighs the others."""
    sizes = np.linalg.norm(tables, axis=2, keepdims=True)
    tables = tables / np.maximum(sizes, np.median(sizes, axis=1, keepdims=True) + 1e-300)
    lengths = np.linalg.norm(tables, axis=1, keepdims=True)
    lengths[lengths <= 1e-11 * lengths.max(axis=2, keepdims=True)] = np.inf
    return np.linalg.matrix_rank(tables / lengths, tol=1e-8)


def _given_ranks(log_density: Callable[..., Any], y: Array, t: Array) -> Array:
    """At up to 1,000 of the shuffled rows, and at the ends of each source's range."""
    import jax
    import jax.numpy as jnp

    def row(y: jax.Array, t: jax.Array) -> jax.Array:
        slope = jax.grad(lambda y: jnp.sum(log_density(y, t)))
        return jnp.concatenate([jax.jacfwd(slope)(y).diagonal(), slope(y)])

    d = y.shape[1]
    order = y.argsort(axis=0)
    spread = y.std(axis=0)
    derivatives = jax.jit(jax.vmap(jax.vmap(row, (None, 0))))
    places = order.argsort(axis=0)
    units = np.concatenate([spread**2, spread])

    def at(points: Array, rows: Array) -> Array:
        # The t of each source's nearest rows, which matter if noise is small, and then any t.
        near = np.clip(places[rows, :, None] + np.arange(-5, 5), 0, len(y) - 1)
        partners = order[near, np.arange(d)[:, None]].reshape(len(rows), -1)
        partners = np.hstack([partners, np.tile(np.arange(min(30 * d, len(y))), (len(rows), 1))])
        ranks = []
        for start in range(0, len(rows), _BLOCK):
            block = np.arange(start, start + _BLOCK) % len(rows)  # one shape, compiled once
            with jax.enable_x64(True):
                tables = np.asarray(derivatives(points[block], t[partners[block]]))
            if not np.isfinite(tables).all():
                raise InputError(
                    "The derivatives of log_density are not finite at some pairs of rows. It must "
                    "be smooth for every row of `first` with every row of `second`."
                )
            ranks.append(_ranks(tables * units))
        return np.concatenate(ranks)[: len(rows)]

    rows = np.union1d(np.arange(min(len(y), _POINTS)), order[[0, -1]])
    ranks = at(y[rows], rows)
    low = ranks < 2 * d
    short = rows[low]
    if 0 < len(short) <= max(len(rows) // 100, 1):  # a set of measure zero is left by a small step
        ranks[low] = at(0.99 * y[short] + 0.01 * y[short - 1], short)
    return ranks


def _fitted_ranks(first: Array, second: Array) -> Array:
    """At each row. Each source adds the rank of its interaction, in the nearest window.

    Where that is 1, a combination of the source's two derivatives is a constant other than 0. All
    such constants together add one more dimension.
    """
    each = []
    for y, t in zip(normal_scores(first).T, normal_scores(second).T, strict=True):
        inside = (_WINDOWS[:, :1] < y) & (y < _WINDOWS[:, 1:])
        ranks = np.array([interaction_rank(y[rows], t[rows]) for rows in inside])
        each.append(ranks[np.abs(y[:, None] - _WINDOWS.mean(axis=1)).argmin(axis=1)])
    return np.sum(each, axis=0) + np.equal(each, 1).any(axis=0)


def distinct_views(
    first: ArrayLike,
    second: ArrayLike,
    log_density: Callable[..., Any] | None = None,
    *,
    random_state: RandomState = 0,
) -> DistinctViews:
    """Whether a second view is guaranteed to identify the sources of the first.

    With α(y, t) = log p(t | y), the vectors (∂²α/∂y_i², ∂α/∂y_i) must span all 2d dimensions as t
    varies, at almost every y. To identify and align the sources of *both* views, that must hold in
    both directions: call this again with the views swapped, and with log p(y | t) if any.

    Parameters
    ----------
    first, second : (rows, d) arrays
        Aligned sources, such as `MultiViewICA.transform` returns. Outlying rows are left out.
    log_density : callable, optional
        α(y, t), as a JAX function of one row of each. It is examined at up to 1,000 rows. Without
        it, the rank is tested in five overlapping windows of each source. That needs thousands of
        independent rows, and errs towards a low rank. But it can miss a failure on under 30% of
        the rows, and takes additive Laplace noise for smooth noise, which would pass.
    random_state : int or Generator

    Returns
    -------
    DistinctViews

    Examples
    --------
    >>> import numpy as np
    >>> import headwater as hw
    >>> y, t = np.random.default_rng(0).normal(size=(2, 100, 3))
    >>> result = hw.measure.distinct_views(y, t, lambda y, t: -((t - y) ** 2).sum() / 2)
    >>> result.rank, result.needed, result.verdict
    (4, 6, 'not guaranteed')
    """
    fewest = _FEWEST_TO_FIT if log_density is None else 2
    first = as_table("first", first, fewest)
    second = as_table("second", second, fewest)
    needed = 2 * first.shape[1]
    if first.shape != second.shape or len(first) < needed:
        raise InputError(
            f"first has shape {first.shape} and second {second.shape}. They must be alike, with "
            "at least twice as many rows as columns."
        )
    rows = generator(random_state).permutation(len(first))[:_MOST_TO_FIT]
    outliers = outlying_rows(first[rows], second[rows])
    if outliers.mean() < 0.5:
        rows = rows[~outliers]
    y = first[rows]
    t = second[rows]
    ranks = _fitted_ranks(y, t) if log_density is None else _given_ranks(log_density, y, t)
    failing = float((ranks < needed).mean())
    return DistinctViews(int(ranks.min()), needed, log_density is None, failing)
