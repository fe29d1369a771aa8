"""`hw.measure.Mixture`: checking what users pass, and choosing how to evaluate it."""

import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, final

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from headwater.core.arrays import Array, Shape
from headwater.core.errors import InputError, listing
from headwater.core.parallel import BACKENDS, device_for
from headwater.core.shards import Shards, is_sharded, with_known_shape
from headwater.core.validation import RandomState, as_real, check_choice, check_count, generator
from headwater.measure._mixture.components import (
    AnyComponents,
    Components,
    ShardedComponents,
    log_rest,
    namespace,
)
from headwater.measure._mixture.encoders import (
    EncodedComponents,
    Encoder,
    as_encoder,
    gaussian_arrays,
    is_distribution,
    plain,
)

if TYPE_CHECKING:
    from torch.distributions import Distribution

# What the estimators take as `q`.
Posteriors: TypeAlias = "Mixture | Distribution"

_LOGVAR_LIMIT = 600  # exp(709) is the largest float64


def _traced(*values: object) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and any(isinstance(value, jax.core.Tracer) for value in values)


def _check_shapes(mean: Array, kind: str, spread: Array) -> None:
    if mean.ndim != 2 or 0 in mean.shape:
        raise InputError(
            f"mean has shape {mean.shape}, where (components, dimensions) is needed. Use "
            "mean[None] for one Gaussian, mean[:, None] for one dimension, or flatten each row."
        )
    n, d = mean.shape
    allowed: list[tuple[int, ...]] = [(n, d), (n, 1), (1, d), (d,), (), (1,), (1, 1)]
    if kind == "cov":
        allowed = [(n, d, d), (1, d, d), (d, d)]
    if spread.shape not in allowed:
        raise InputError(
            f"{kind} has shape {spread.shape} and mean has {(n, d)}. "
            f"It must be one of {listing(dict.fromkeys(allowed))}."
        )


def _first(name: str, values: Array, wrong: Array) -> str:
    index = tuple(np.argwhere(wrong)[0].tolist())
    return f"{name}{list(index) if index else ''} is {values[index]:g}"


def _cholesky(cov: Array) -> Array:
    stack = cov.reshape(-1, *cov.shape[-2:])
    scale = np.sqrt(np.abs(np.einsum("kii->ki", stack)))
    skew = np.abs(stack - stack.mT) > 1e-4 * scale[:, :, None] * scale[:, None]
    if skew.any():
        raise InputError(
            f"cov of component {np.argwhere(skew)[0, 0]} is not symmetric. "
            "If it is a Cholesky factor L, pass L @ L.T."
        )
    try:
        return np.linalg.cholesky(stack)
    except np.linalg.LinAlgError:
        lowest = np.linalg.eigvalsh(stack)[:, 0]
        raise InputError(
            f"cov of component {lowest.argmin()} has the eigenvalue {lowest.min():.3g}, and all "
            "must be above 0. Add a small variance to its diagonal."
        ) from None


def _check_variances(kind: str, spread: Array) -> None:
    logvar = np.array([spread.min(), spread.max()])
    if kind != "logvar":
        if spread.min() <= 0:
            raise InputError(
                f"{_first(kind, spread, spread <= 0)}; every {kind} must be above 0. "
                "If these are log-variances, pass them as logvar."
            )
        logvar = np.log(logvar) * (2 if kind == "std" else 1)
    if np.abs(logvar).max() > _LOGVAR_LIMIT:
        raise InputError(
            f"The log-variances run from {logvar[0]:g} to {logvar[1]:g}, and must lie within "
            f"±{_LOGVAR_LIMIT}. Check that the spread really is a {kind}."
        )


def _root(kind: str, spread: Array, shape: Shape) -> Array:
    """As `Components` holds it, for means of this shape. Values that JAX traces are unchecked."""
    xp = namespace(spread)
    if kind == "cov":
        root = _cholesky(spread) if xp is np else xp.linalg.cholesky(spread)
        return xp.broadcast_to(root, (*shape, shape[1]))
    if xp is np:
        _check_variances(kind, spread)
    root = xp.exp(spread / 2) if kind == "logvar" else spread ** (0.5 if kind == "var" else 1.0)
    return xp.broadcast_to(root, shape)


def _weights(weights: Any, count: int) -> Array:
    if weights is None:
        return np.full(count, 1 / count)
    weights = _given("weights", weights.compute() if is_sharded(weights) else weights)
    if weights.shape != (count,):
        raise InputError(
            f"weights has shape {weights.shape}; it must be {(count,)}, one a component."
        )
    if not _traced(weights) and (weights.min() < 0 or weights.max() == 0):
        raise InputError(
            f"{_first('weights', weights, weights == weights.min())}; weights must be 0 or more, "
            "and not all 0. If they are logarithms, exponentiate them."
        )
    scaled = weights / weights.max()
    return scaled / scaled.sum()


def _shard(mean: Array, spread: Array, kind: str, count: int) -> Components:
    mean = as_real("mean", mean).copy()
    root = _root(kind, as_real(kind, spread), mean.shape)
    return Components(mean, root, np.full(len(mean), 1 / count))


def _sharded(mean: Array, spread: Array, kind: str, weights: ArrayLike | None) -> AnyComponents:
    """Check the components where they lie. A spread that they all share goes to every shard."""
    count = len(mean)
    build = partial(_shard, kind=kind, count=count)
    if spread.ndim == (3 if kind == "cov" else 2) and len(spread) == count:
        shards = Shards.of(build, mean, spread)
    else:
        shards = Shards.of(partial(build, spread=np.asarray(spread)), mean)
    parts = ShardedComponents(shards.kept(), _weights(None, count), mean.shape[1])
    parts.shards.map(bool).collect()  # waits for the checks
    return parts if weights is None else parts.reweighted(_weights(weights, count))


def _given(name: str, value: Any, stays: bool = False) -> Any:
    """As finite numbers; unless JAX is tracing it, or it is a Dask array that `stays` one."""
    if stays and is_sharded(value):
        return with_known_shape(value)
    return value if _traced(value) else as_real(name, value)


def _read_only(array: Array) -> Array:
    return array if is_sharded(array) else np.broadcast_to(array, array.shape)


@final
class Mixture:
    """A mixture of Gaussians, q(z) = Σ_k w_k N(z; mean_k, Σ_k), such as an aggregate posterior.

    Arrays may come from NumPy, JAX or PyTorch. Inside `jax.grad` or `jax.jit`, the log-densities
    are differentiable JAX arrays, and only shapes are checked. Dask arrays stay sharded on their
    workers, and `mean` and `var` are then Dask arrays too. `from_distribution` and
    `from_functions` make mixtures of other posteriors.

    Parameters
    ----------
    mean : (components, d)
    logvar, std, var : (components, d), or (components, 1), (d,) or a scalar
    cov : (components, d, d) or (d, d)
        The spread. Give exactly one, by name.
    weights : (components,), optional
        Normalised to sum to 1; equal by default.
    backend : "numba", "jax" or "gpu"
        What evaluates it: the CPU kernels, JAX on its default device, or JAX on a GPU.

    Examples
    --------
    >>> import headwater as hw
    >>> q = hw.measure.Mixture([[-1.0], [1.0]], std=1.0)
    >>> q.log_prob([[0.0]]).round(4)
    array([-1.4189])
    """

    _is_traced = False  # whether its arrays are JAX's stand-ins, whose values are not known yet

    def __init__(
        self,
        mean: Any,
        *,
        logvar: ArrayLike | None = None,
        std: ArrayLike | None = None,
        var: ArrayLike | None = None,
        cov: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        backend: str = "numba",
    ) -> None:
        spreads = {"logvar": logvar, "std": std, "var": var, "cov": cov}
        given = [name for name, value in spreads.items() if value is not None]
        if len(given) != 1:
            raise InputError(
                "Give the spread as exactly one of logvar=, std=, var= and cov=; "
                f"{listing(given) + ' were' if given else 'none was'} given."
            )
        kind = given[0]
        self.backend = check_choice("backend", backend, BACKENDS)
        self._is_traced = _traced(mean, spreads[kind], weights)
        mean = _given("mean", mean, stays=not self._is_traced)
        spread = _given(kind, spreads[kind], stays=not self._is_traced)
        _check_shapes(mean, kind, spread)
        if is_sharded(mean) or is_sharded(spread):
            self._known: AnyComponents | EncodedComponents = _sharded(mean, spread, kind, weights)
        else:
            device_for(backend)
            root = _root(kind, spread, mean.shape)
            self._known = Components(mean.copy(), root, _weights(weights, len(mean)))

    @classmethod
    def from_distribution(
        cls, posterior: "Distribution", *, weights: ArrayLike | None = None
    ) -> "Mixture":
        """The mixture of a batch of PyTorch distributions. The estimators also take one as it is.

        Parameters
        ----------
        posterior : torch.distributions.Distribution
            With the rows as its first batch dimension: Laplace, Student-t, categorical, a flow or
            any other. One-hot codes become category numbers.
        weights : (rows,), optional

        Returns
        -------
        Mixture
        """
        if not is_distribution(posterior):
            raise InputError(
                f"The posteriors are a {type(posterior).__name__}, and no PyTorch distribution. "
                "Use hw.measure.Mixture(mean, logvar=logvar) for Gaussians, or "
                "Mixture.from_functions(log_prob, sample, rows)."
            )
        posterior = plain(posterior)
        arrays = gaussian_arrays(posterior)
        if arrays:
            return cls(**arrays, weights=weights)
        encoder = as_encoder(posterior)
        return cls._of(EncodedComponents.of(encoder, _weights(weights, encoder.count)))

    @classmethod
    def from_functions(
        cls,
        log_prob: Callable[[Array], ArrayLike],
        sample: Callable[[Array, Generator], ArrayLike],
        rows: int,
        *,
        weights: ArrayLike | None = None,
    ) -> "Mixture":
        """The mixture of any posteriors that can be evaluated and drawn from.

        Parameters
        ----------
        log_prob : callable
            From (m, d) points to their normalised log-density under each row's posterior,
            (m, rows). For independent coordinates give (m, rows, d), as total correlation needs.
        sample : callable
            From (m,) row numbers and a NumPy `Generator` to a draw for each, (m, d). If the draws
            are whole numbers, the code is discrete and `log_prob` gives log-probabilities.
        rows : int
        weights : (rows,), optional

        Returns
        -------
        Mixture
        """
        encoder = Encoder(log_prob, sample, check_count("rows", rows))
        parts = EncodedComponents.of(encoder, _weights(weights, rows))
        parts.check_normalised()
        return cls._of(parts)

    @classmethod
    def _of(cls, parts: AnyComponents | EncodedComponents, backend: str = "numba") -> "Mixture":
        """Wrap components that need no checking."""
        mixture = cls.__new__(cls)
        mixture._known = parts
        mixture.backend = backend
        return mixture

    @property
    def _gaussian(self) -> bool:
        return not isinstance(self._known, EncodedComponents)

    @property
    def _parts(self) -> Any:
        """`AnyComponents`, or `EncodedComponents` unless `_gaussian`."""
        if self._is_traced:
            raise InputError(
                "Inside jax.grad or jax.jit, a Mixture offers only log_prob and marginal_log_prob."
            )
        return self._known

    @property
    def mean(self) -> Array:
        """The components' means, (components, d)."""
        return _read_only(self._parts.mean)

    @property
    def var(self) -> Array:
        """The components' variances in each dimension, (components, d)."""
        return self._parts.std**2

    @property
    def weights(self) -> Array:
        """The components' weights, (components,), which sum to 1."""
        return _read_only(self._parts.weights)

    @property
    def dim(self) -> int:
        """The number of dimensions, d."""
        return self._known.dim

    def __len__(self) -> int:
        return len(self._known.weights)

    def __repr__(self) -> str:
        kind = "Gaussians" if self._gaussian else "posteriors"
        return f"<Mixture of {len(self):,} {kind} in {self.dim} dimensions>"

    def log_prob(self, points: ArrayLike, *, leave_out: ArrayLike | None = None) -> Array:
        """log q at each point.

        Parameters
        ----------
        points : (m, d) array
        leave_out : (m,) array of int, optional
            For each point, a component to do without; the others' weights are scaled to sum to 1.

        Returns
        -------
        (m,) array
        """
        return self._log_prob(points, leave_out, marginal=False)

    def marginal_log_prob(self, points: ArrayLike, *, leave_out: ArrayLike | None = None) -> Array:
        """The log-density of each coordinate under its own marginal of q.

        Parameters
        ----------
        points : (m, d) array
        leave_out : (m,) array of int, optional
            As for `log_prob`.

        Returns
        -------
        (m, d) array
        """
        return self._log_prob(points, leave_out, marginal=True)

    def sample(self, n: int, *, random_state: RandomState = None) -> Array:
        """Independent draws.

        Parameters
        ----------
        n : int
        random_state : int or Generator, optional

        Returns
        -------
        (n, d) array
        """
        rng = generator(random_state)
        return self._parts.draw(rng.choice(len(self), check_count("n", n), p=self.weights), rng)[0]

    def _checked_leave_out(self, leave_out: Any, count: int) -> Any:
        if leave_out is None:
            return np.full(count, -1, np.int32)
        if _traced(leave_out):
            return leave_out
        without = as_real("leave_out", leave_out)
        if without.shape != (count,) or (without != without.round().clip(0, len(self) - 1)).any():
            raise InputError(
                f"leave_out must hold one whole number from 0 to {len(self) - 1} for each of the "
                f"{count} points."
            )
        return without.astype(np.int64)

    def _log_prob(self, points: Any, leave_out: Any, marginal: bool) -> Any:
        points = _given("points", points)
        if points.ndim != 2 or points.shape[1] != self.dim:
            raise InputError(
                f"points has shape {points.shape}, where (points, {self.dim}) is needed."
            )
        without = self._checked_leave_out(leave_out, len(points))
        parts = self._known
        weights: Any = parts.weights
        traced = self._is_traced or _traced(points, without)
        if not traced:
            total = parts.log_sum(points, without, marginal, self.backend)
        elif isinstance(parts, Components):
            import jax.numpy as jnp

            from headwater.measure._mixture.jax_densities import log_sum

            log_weights = jnp.asarray(parts.log_weights, jnp.result_type(parts.mean, parts.root))
            weights = jnp.exp(log_weights)
            total = log_sum(parts.mean, parts.root, log_weights, points, without, marginal)
        else:
            raise InputError(
                "Only a Mixture of Gaussians in memory can be used inside jax.grad or jax.jit. "
                "For Dask arrays, build it from mean.compute() and the spread's, or from a sample "
                "of the rows."
            )
        if leave_out is None:
            return total
        rest = log_rest(weights, without)
        if not traced and np.isinf(rest).any():
            raise InputError("Leaving out the only component with any weight leaves no mixture.")
        return (total.T - rest).T


def as_mixture(q: Posteriors) -> Mixture:
    return q if isinstance(q, Mixture) else Mixture.from_distribution(q)
