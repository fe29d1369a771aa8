"""Wrong solutions that fit the data as well as the true one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr

from headwater.core.arrays import Array
from headwater.core.errors import InputError
from headwater.core.validation import RandomState, as_real, as_table, check_choice, generator

_MOST_LEARNED = 16  # columns, for which conditional distributions can still be learned
_EDGE = 1e-12  # keeps uniform values off 0 and 1, whose normal quantiles are infinite

# A JAX function of one row.
RowMap = Callable[..., Any]


class Spurious(NamedTuple):
    """A wrong solution.

    Attributes
    ----------
    sources : (n, d) array
        Distributed as the model asks, though not the true ones.
    mixing : callable
        The JAX function from a row of them to that row of the input.
    """

    sources: Array
    mixing: RowMap


def _gaussian_darmois(x: Array, cov: ArrayLike) -> tuple[Array, RowMap, RowMap]:
    import jax

    matrix = as_real("cov", cov)
    d = x.shape[1]
    if (
        matrix.shape != (d, d)
        or not np.allclose(matrix, matrix.T)
        or np.linalg.eigvalsh(matrix)[0] <= 0
    ):
        raise InputError(f"cov must be a symmetric positive definite matrix of shape {(d, d)}.")
    root = np.linalg.cholesky(matrix)
    mean = x.mean(axis=0)
    whitener = np.linalg.inv(root)
    return (
        ndtr((x - mean) @ whitener.T),
        lambda s: root @ jax.scipy.special.ndtri(s) + mean,
        lambda v: jax.scipy.special.ndtr(whitener @ (v - mean)),
    )


def _darmois(
    name: str, rows: ArrayLike, cov: ArrayLike | None, random_state: RandomState
) -> tuple[Array, RowMap, RowMap]:
    """The uniform components, and JAX functions of one row: from them, and to them."""
    x = as_table(name, rows, 2 if cov is not None else 100)
    if cov is not None:
        return _gaussian_darmois(x, cov)
    if x.shape[1] > _MOST_LEARNED or not np.ptp(x, axis=0).all():
        raise InputError(
            f"{name} has {x.shape[1]} columns, of which {(np.ptp(x, axis=0) == 0).sum()} are "
            f"constant. Pass at most {_MOST_LEARNED}, all varying."
        )
    from headwater.nets.autoregressive import learn_darmois

    return learn_darmois(x, generator(random_state))


def darmois(
    observed: ArrayLike, *, cov: ArrayLike | None = None, random_state: RandomState = None
) -> Spurious:
    """Darmois's construction: source i is the distribution function of x_i given x_1 ... x_(i-1).

    The result is uniform and independent whatever the data are, so independence alone cannot
    identify nonlinear mixing.

    Parameters
    ----------
    observed : (n, d) array
    cov : (d, d) array, optional
        Take the rows to be Gaussian with this covariance, which makes the result exact. Otherwise
        the conditional distributions are learned, from at least 100 rows of at most 16 columns.
    random_state : int or Generator, optional

    Returns
    -------
    Spurious

    Examples
    --------
    >>> import headwater as hw
    >>> wrong = hw.datasets.darmois([[0.0, 1.0], [1.0, 0.0]], cov=[[1, 0.6], [0.6, 1]])
    >>> round(hw.measure.ima_contrast(wrong.mixing, wrong.sources).value, 3)
    0.154
    """
    return Spurious(*_darmois("observed", observed, cov, random_state)[:2])


def rotated_gaussian(sources: ArrayLike, rotation: ArrayLike, *, law: str = "uniform") -> Spurious:
    """Make the sources Gaussian, rotate them, and give them their own distribution again.

    That changes no distribution and yet mixes them (Locatello et al., 2019).

    Parameters
    ----------
    sources : (n, d) array
    rotation : (d, d) array or float
        An orthogonal matrix, or an angle in radians for the first two sources.
    law : "uniform", "normal" or "laplace"
        The sources' distribution: uniform on (0, 1), or the standard form of the others.

    Returns
    -------
    Spurious
        Its `mixing` leads back to `sources`.
    """
    import jax
    import jax.numpy as jnp
    from jax.scipy import special

    s = as_table("sources", sources, 1)
    check_choice("law", law, ("uniform", "normal", "laplace"))
    turn = as_real("rotation", rotation)
    d = s.shape[1]
    if turn.ndim == 0 and d > 1:
        cosine = np.cos(turn)
        sine = np.sin(turn)
        turn = np.eye(d)
        turn[:2, :2] = [[cosine, -sine], [sine, cosine]]
    if turn.shape != (d, d) or not np.allclose(turn @ turn.T, np.eye(d), atol=1e-6):
        raise InputError(f"rotation must be an angle, or an orthogonal matrix of shape {(d, d)}.")
    if law == "uniform" and not ((s > 0) & (s < 1)).all():
        raise InputError(
            f"The sources run from {s.min():g} to {s.max():g}, and uniform ones must lie inside "
            "(0, 1). Rescale them, or name another law."
        )

    def to_normal(v: jax.Array) -> jax.Array:
        if law == "laplace":
            return -jnp.sign(v) * special.ndtri(jnp.exp(-jnp.abs(v)) / 2)
        return special.ndtri(v) if law == "uniform" else v

    def from_normal(z: jax.Array) -> jax.Array:
        if law == "laplace":
            return -jnp.sign(z) * (special.log_ndtr(-jnp.abs(z)) + np.log(2))
        return special.ndtr(z) if law == "uniform" else z

    with jax.enable_x64(True):
        moved = np.asarray(jax.jit(lambda v: from_normal(to_normal(v) @ turn.T))(s))
    return Spurious(moved, lambda v: from_normal(to_normal(v) @ turn))


def rotated_darmois(
    sources: ArrayLike,
    rotation: ArrayLike,
    *,
    cov: ArrayLike | None = None,
    random_state: RandomState = None,
) -> Spurious:
    """`rotated_gaussian` for sources that depend on each other.

    Darmois's construction makes them independent. They are then rotated as Gaussians, and the
    construction is undone. The result has the sources' joint distribution, so no prior on them,
    however dependent, identifies nonlinear mixing (Khemakhem et al., 2020).

    Parameters
    ----------
    sources : (n, d) array
    rotation : (d, d) array or float
        An orthogonal matrix, or an angle in radians for the first two sources.
    cov, random_state
        As for `darmois`.

    Returns
    -------
    Spurious
        Its `mixing` leads back to `sources`.
    """
    import jax

    levels, from_levels, to_levels = _darmois("sources", sources, cov, random_state)
    turned = rotated_gaussian(levels.clip(_EDGE, 1 - _EDGE), rotation)
    with jax.enable_x64(True):
        moved = np.asarray(jax.jit(jax.vmap(from_levels))(turned.sources))
    return Spurious(moved, lambda v: from_levels(turned.mixing(to_levels(v))))
