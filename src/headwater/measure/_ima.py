"""How independent a mixing's mechanisms are: the IMA contrast and the IGCI criterion.

The gap between a VAE's ELBO and its likelihood is here too, since it tends to that contrast.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike
from scipy import stats
from scipy.optimize import minimize
from scipy.special import logsumexp, ndtri

from headwater.core.arrays import Array, ArrayFunction, extremes
from headwater.core.errors import InputError, silenced, warn
from headwater.core.pytorch import evaluating
from headwater.core.result import Result, Section
from headwater.core.validation import (
    Data,
    RandomState,
    as_real,
    as_table,
    check_choice,
    check_count,
    check_positive,
    generator,
)
from headwater.measure._estimate import Estimate, estimate_sections
from headwater.measure._mixture.components import LOG_2PI
from headwater.measure._tables import outlying_rows, robust_score

_BLOCK = 4096  # rows whose Jacobians are computed at once
_DIFFERENCE_STEP = 1e-4  # for the prior's derivatives, in float64
_PAIRS = 16  # of cubature draws for each dimension, in fitting a posterior
_CELLS = 2**22  # decoded values held at once
_WIDE = 2.5  # the wide proposal's scale, over that of the Laplace approximation
_FEWEST_EFFECTIVE = 10  # importance samples, below which the likelihood is noticeably low
_SETTLED = 0.2  # a gradient that leaves about 0.02 nats to gain


@dataclass(frozen=True)
class Contrast(Estimate):
    """An `Estimate` that is a mean over rows.

    Attributes
    ----------
    pointwise : (rows,) array
        Each row's own value, even that of an outlier which `notes` says the mean leaves out.
    """

    pointwise: Array = field(default_factory=lambda: np.empty(0), repr=False, compare=False)


def _log_volume(jacobians: Array) -> Array:
    """½ log det(JᵀJ), which for a square J is log |det J|."""
    with np.errstate(divide="ignore"):
        sides = np.linalg.diagonal(np.linalg.qr(jacobians, mode="r"))
        return np.log(np.abs(sides)).sum(axis=1)


def pointwise_contrast(jacobians: Array) -> Array:
    """For mixing Jacobians of shape (rows, outputs, sources)."""
    if not jacobians.shape[2]:
        return np.zeros(len(jacobians))
    lengths = np.linalg.norm(jacobians, axis=1, keepdims=True)
    return np.maximum(-_log_volume(jacobians / np.where(lengths > 0, lengths, 1.0)), 0.0)


def _over_rows(f: Callable[..., Any], jacobian: bool = False) -> ArrayFunction:
    """A JAX function of one sample, or its Jacobian, compiled for many samples in float64."""
    import jax

    def flat(sample: jax.Array) -> jax.Array:
        return jax.numpy.asarray(f(sample)).ravel()

    compiled = jax.jit(jax.vmap(jax.jacfwd(flat) if jacobian else flat))

    def evaluate(samples: Array) -> Array:
        with jax.enable_x64(True):
            return np.asarray(compiled(samples))

    return evaluate


def _differentiated(f: Callable[..., Any], sources: Array) -> Array:
    import jax

    blocks = np.split(sources, range(_BLOCK, len(sources), _BLOCK))
    with evaluating(f):
        try:
            return np.concatenate(list(map(_over_rows(f, jacobian=True), blocks)))
        except (AttributeError, TypeError, jax.errors.TracerIntegerConversionError) as error:
            raise InputError(
                f"f cannot be differentiated at a sample of shape ({sources.shape[1]},): "
                f"{str(error).splitlines()[0]} Write it with jax.numpy, for one sample."
            ) from error


def _jacobians(f: Any, sources: Array) -> Array:
    model = getattr(f, "best_estimator_", f)
    if hasattr(model, "_mixing_jacobian"):
        jacobians = model._mixing_jacobian(sources)
    elif hasattr(model, "mixing_"):
        matrix = as_table("mixing_", model.mixing_, 1)
        jacobians = np.broadcast_to(matrix, (len(sources), *matrix.shape))
    elif callable(f):
        jacobians = _differentiated(f, sources)
    else:
        raise InputError(
            f"f is a {type(f).__name__}. It must be a JAX function from one sample of the sources "
            "to the observed, or a fitted model of one view."
        )
    _, outputs, inputs = jacobians.shape
    if inputs != sources.shape[1] or outputs < inputs:
        raise InputError(
            f"f makes {outputs} outputs of {inputs} sources, and `sources` has {sources.shape[1]} "
            "columns. Pass the mixing, which has no fewer outputs than sources, and its sources."
        )
    finite = np.isfinite(jacobians).all(axis=(1, 2))
    if not finite.all():
        raise InputError(
            f"The Jacobian of f is not finite at {sources[finite.argmin()]}. Use only points where "
            "f is smooth."
        )
    return np.asarray(jacobians)


def _mean_of_rows(
    quantity: str, pointwise: Array, rows: Array, extra_error: float = 0.0
) -> Contrast:
    values = pointwise[rows]
    mean = float(values.mean())
    contrast = partial(Contrast, quantity, mean, n_samples=len(values), pointwise=pointwise)
    if not np.isfinite(mean):
        note = "The Jacobian is singular at some points, so f is not invertible."
        return contrast((mean, mean), notes=(note,))
    error = float(stats.sem(values)) if len(values) > 1 else np.inf
    reach = 1.96 * math.hypot(error, extra_error)
    return contrast((mean - reach, mean + reach), extra_error, error)


def _robustly(estimate: Callable[[Array], Contrast], points: Array) -> Contrast:
    with silenced() as notes:
        contrast = robust_score(estimate, outlying_rows(points), float)
    for note in notes:  # not the contrast's own, since a singular Jacobian already shows as inf
        warn(f"{contrast.quantity}: {note}")
    return replace(contrast, notes=(*contrast.notes, *notes))


def ima_contrast(f: Any, sources: ArrayLike) -> Contrast:
    """The mean of Σ log |∂f/∂s_i| - ½ log det(JᵀJ), where J is the Jacobian of the mixing f.

    It is 0 exactly when J has orthogonal columns (Gresele et al., 2021). Permuting the sources or
    mapping each on its own leaves it alone; scaling channels separately does not.

    Parameters
    ----------
    f : callable or fitted model
        A JAX function of one sample, with at least as many outputs as inputs. Of an autoencoder,
        the collapsed units are left out.
    sources : (rows, d) array
        For a model, what its `transform` returns. The error bar takes the rows to be independent.
        Outlying rows that would move the mean are left out, with a warning.

    Returns
    -------
    Contrast

    Examples
    --------
    >>> import jax.numpy as jnp
    >>> import headwater as hw
    >>> shear = lambda s: jnp.array([s[0] + s[1], s[1]])
    >>> round(hw.measure.ima_contrast(shear, [[0.0, 0.0], [1.0, 2.0]]).value, 4)  # ½ log 2
    0.3466
    """
    points = as_table("sources", sources, 1)
    if hasattr(f, "_pointwise_contrast"):
        values = f._pointwise_contrast(points)
    else:
        values = pointwise_contrast(_jacobians(f, points))
    return _robustly(lambda rows: _mean_of_rows("IMA contrast", values, rows), points)


def igci(
    f: Any, sources: ArrayLike, *, bounds: ArrayLike | None = None, random_state: RandomState = 0
) -> Contrast:
    """The mean of log |det J| over the sources, less its mean over a uniform box.

    It is 0 when the mixing f is not tuned to the sources' density (Janzing et al., 2012). It is
    also 0 for any f of uniform sources, so unlike `ima_contrast` it cannot expose a Darmois
    solution.

    Parameters
    ----------
    f : callable or fitted model
    sources : (rows, d) array
        Both as for `ima_contrast`.
    bounds : (low, high), optional
        The box: each a number, or one a source. By default the sources' range.
    random_state : int or Generator

    Returns
    -------
    Contrast
    """
    points = as_table("sources", sources, 2)
    uniform = generator(random_state).random((max(len(points), _BLOCK), points.shape[1]))
    log_volumes = _log_volume(_jacobians(f, points))

    def estimate(rows: Array) -> Contrast:
        box = as_real("bounds", extremes(points[rows]) if bounds is None else bounds)
        if box.shape not in ((2,), (2, points.shape[1])) or (box[0] >= box[1]).any():
            raise InputError(
                f"The bounds are {box.tolist()}. They must be (low, high) with low below high, "
                "each a number or one for every source."
            )
        reference = _log_volume(_jacobians(f, box[0] + (box[1] - box[0]) * uniform))
        with np.errstate(invalid="ignore"):
            error = float(reference.std() / np.sqrt(len(reference)))
            return _mean_of_rows("IGCI criterion", log_volumes - reference.mean(), rows, error)

    return _robustly(estimate, points)


class Decoder(Protocol):
    """A decoder with Gaussian noise and a factorised prior, and the rows `x` to explain."""

    x: Array
    precision: float
    log_scale: float  # turns a log-density of `x` into one in the user's units
    active: Array

    def decode(self, z: Array, /) -> Array: ...

    def jacobian(self, z: Array, /) -> Array: ...

    def encoded(self) -> tuple[Array, Array]:
        """Each row's posterior mean and standard deviation."""

    def log_prior(self, z: Array, rows: Array) -> Array:
        """For each coordinate of points that belong to these rows."""


def _cubature_draws(rows: int, pairs: int, d: int, rng: Generator) -> Array:
    """Nearly normal draws, (rows, 2 pairs, d), whose mean is exact for any cubic function."""
    half = np.linalg.qr(rng.normal(size=(rows, pairs, d)))[0] * np.sqrt(pairs)
    return np.hstack([half, -half])


def _log_joint(decoder: Decoder, z: Array, rows: Array) -> Array:
    """log p(x, z) at several points a row, (rows, points, d)."""
    x = decoder.x[rows]
    flat = z.reshape(-1, z.shape[2])
    level = np.log(decoder.precision)
    error = ((decoder.decode(flat).reshape(*z.shape[:2], -1) - x[:, None]) ** 2).sum(axis=2)
    prior = decoder.log_prior(flat, np.repeat(rows, z.shape[1])).reshape(z.shape).sum(axis=2)
    return prior - (decoder.precision * error + x.shape[1] * (LOG_2PI - level)) / 2


class _Expansion:
    """The derivatives of log p(x, z), at one point `z` for each of `rows`."""

    def __init__(self, decoder: Decoder, z: Array, rows: Array) -> None:
        below, at, above = (decoder.log_prior(z + k * _DIFFERENCE_STEP, rows) for k in (-1, 0, 1))
        self.z = z
        self.jacobian = decoder.jacobian(z)
        pull = np.einsum("nfi,nf->ni", self.jacobian, decoder.x[rows] - decoder.decode(z))
        self.slope = decoder.precision * pull + (above - below) / (2 * _DIFFERENCE_STEP)
        # The negative second derivatives: the likelihood's by Gauss-Newton, and the prior's.
        self.information = decoder.precision * (self.jacobian.mT @ self.jacobian)
        self.curvature = np.maximum(2 * at - below - above, 0) / _DIFFERENCE_STEP**2

    def precision(self, floor: Array | float) -> Array:
        """Of the Laplace approximation, with the prior's part at least `floor`."""
        prior = np.maximum(self.curvature, floor)
        return self.information + prior[:, None] * np.eye(self.z.shape[1])


def _at_mode(decoder: Decoder, z: Array, rows: Array, steps: int = 12) -> _Expansion:
    """At the posterior's mode, found by Gauss-Newton steps from `z`."""
    sizes = np.array([0, 1, 0.3, 0.1, 0.01])[:, None]
    for _ in range(steps):
        here = _Expansion(decoder, z, rows)
        tried = z[:, None] + sizes * np.linalg.solve(here.precision(0.1), here.slope[..., None]).mT
        values = np.nan_to_num(_log_joint(decoder, tried, rows), nan=-np.inf)
        z = tried[np.arange(len(z)), values.argmax(axis=1)]
        if (values.max(axis=1) - values[:, 0]).max() < 1e-6:
            break
    return _Expansion(decoder, z, rows)


class FunctionDecoder:
    """A JAX function as the decoder, with the best factorised Gaussian posterior for each row."""

    log_scale = 0.0

    def __init__(
        self,
        f: Callable[..., Any],
        X: Data,
        precision: float | None,
        prior: str,
        start: ArrayLike | None,
        rng: Generator,
    ) -> None:
        from headwater.nets.densities import FIXED_PRIORS

        self.x = as_table("X", X, 1)
        self.precision = check_positive("precision", precision)
        self._prior = FIXED_PRIORS[check_choice("prior", prior, list(FIXED_PRIORS))]
        self._rng = rng
        # Not exactly 0, where many decoders are flat.
        start = 0.1 * rng.normal(size=self.x.shape) if start is None else start
        self._start = as_table("sources", start, 1)
        self.active = np.ones(self._start.shape[1], bool)
        shape = len(self._start), _differentiated(f, self._start[:1]).shape[1]
        if shape != self.x.shape:
            raise InputError(
                f"The decoder makes data of shape {shape} from the sources, and X has shape "
                f"{self.x.shape}. Pass sources= with a row for each row of X."
            )
        self.decode = _over_rows(f)
        self.jacobian = _over_rows(f, jacobian=True)

    def log_prior(self, z: Array, rows: Array) -> Array:
        from headwater.nets.densities import log_prior

        return log_prior(self._prior, {}, z, {})

    def encoded(self) -> tuple[Array, Array]:
        rows = np.arange(len(self.x))
        n, d = self._start.shape
        mode = _at_mode(self, self._start, rows, 100)
        width = np.linalg.diagonal(mode.precision(0.3)) ** -0.5
        noise = _cubature_draws(n, _PAIRS * d, d, self._rng)
        each = np.repeat(rows, noise.shape[1])

        def moved(vector: Array) -> tuple[Array, Array]:
            shift, stretch = vector.reshape(2, n, d)
            return mode.z + width * shift, width * np.exp(stretch)

        def loss(vector: Array) -> tuple[float, Array]:
            mean, std = moved(vector)
            z = mean[:, None] + std[:, None] * noise
            slope = _Expansion(self, z.reshape(-1, d), each).slope.reshape(z.shape)
            gradient = [width * slope.mean(axis=1), std * (slope * noise).mean(axis=1) + 1]
            value = _log_joint(self, z, rows).mean(axis=1).sum() + np.log(std).sum()
            return -value, -np.ravel(gradient)

        limits = {"maxiter": 100, "ftol": 1e-12}
        optimum = minimize(loss, np.zeros(2 * n * d), jac=True, method="L-BFGS-B", options=limits)
        misfit = self.precision * ((self.x - self.decode(mode.z)) ** 2).sum(axis=1)
        lost = ~(misfit < 2 * self.x.shape[1] + 50)
        lost |= ~(np.abs(optimum.jac).reshape(2, n, d).max(axis=(0, 2)) < _SETTLED)
        if lost.any():
            warn(
                f"No good posterior was found for {lost.sum():,} of {n:,} rows, the first being "
                f"row {lost.argmax()}, so the ELBO and its gap are wrong there. Pass sources= "
                "nearer to the true ones, and check that the decoder can make these rows."
            )
        return moved(optimum.x)


@dataclass(frozen=True)
class ElboGap(Result):
    """The result of `elbo_gap`. Each mean over rows has the rows' own values in `pointwise`.

    Attributes
    ----------
    elbo, log_likelihood, gap, contrast : Contrast
        With little noise and a good encoder, `gap` tends to the decoder's IMA `contrast`.
    variance, predicted_variance : (rows, d)
        The posterior's, and 1 / (γ² |∂f/∂z_k|² - ∂² log p / ∂z_k²) at the posterior's mode.
    offset : (rows, d)
        The posterior mean less that mode, which is the decoder's inverse when there is no noise.
    precision : float
        The decoder's γ², in the data's units.
    effective_draws : float
        Of the importance samples, the median number that count. With few, the likelihood is low.
    """

    elbo: Contrast
    log_likelihood: Contrast
    gap: Contrast
    contrast: Contrast
    precision: float
    effective_draws: float
    variance: Array = field(repr=False)
    predicted_variance: Array = field(repr=False)
    offset: Array = field(repr=False)

    @property
    def summary(self) -> str:
        """The gap beside what theory predicts."""
        ratio = np.median(self.variance / self.predicted_variance)
        return (
            f"The ELBO is {self.gap.cells[0]} nats below the log-likelihood, and the decoder's IMA "
            f"contrast is {self.contrast.cells[0]}. The posterior's variance is typically "
            f"{ratio:.3g} times the predicted one."
        )

    def sections(self) -> list[Section]:
        return estimate_sections([self.log_likelihood, self.elbo, self.gap, self.contrast])


def _antithetic(rows: int, count: int, d: int, rng: Generator) -> Array:
    """Standard normal draws in opposite pairs, (rows, count, d), and stratified along each axis."""
    strata = rng.random((rows, count // 2, d)).argsort(axis=1)
    half = ndtri(np.clip((strata + rng.random(strata.shape)) / (count // 2), 1e-16, 1 - 1e-16))
    return np.hstack([half, -half])


def _log_normal(white: Array, log_volume: Array) -> Array:
    return -(white**2 + LOG_2PI).sum(axis=2) / 2 - log_volume[:, None]


def _measured(
    decoder: Decoder, rows: Array, mean: Array, std: Array, draws: int, rng: Generator
) -> list[Array]:
    """The proposal is the Laplace approximation, with a wider one and the encoder's as guards."""
    n, d = mean.shape
    mode = _at_mode(decoder, mean, rows)
    # Inside a flat prior, a unit that the decoder ignores would have no width to draw from.
    root = np.linalg.cholesky(mode.precision(np.minimum(0.3 / std**2, 0.3)))
    log_volume = -np.log(np.linalg.diagonal(root)).sum(axis=1)

    quarter = max(draws // 8, 1) * 2
    from_encoder = mean[:, None] + std[:, None] * _antithetic(n, quarter, d, rng)
    white = [_antithetic(n, 2 * quarter, d, rng), _WIDE * _antithetic(n, quarter, d, rng)]
    z = np.hstack([from_encoder, mode.z[:, None] + np.hstack(white) @ np.linalg.inv(root)])
    from_mode = (z - mode.z[:, None]) @ root
    proposals = [
        _log_normal((z - mean[:, None]) / std[:, None], np.log(std).sum(axis=1)),
        _log_normal(from_mode, log_volume),
        _log_normal(from_mode / _WIDE, log_volume + d * np.log(_WIDE)),
    ]
    joint = _log_joint(decoder, z, rows) + decoder.log_scale
    weights = joint - logsumexp(proposals, axis=0, b=np.array([0.25, 0.5, 0.25])[:, None, None])
    total = logsumexp(weights, axis=1)
    # Cubature draws would bias the weights, but they take most of the noise out of the ELBO.
    even = mean[:, None] + std[:, None] * _cubature_draws(n, max(quarter // 2, 4 * d), d, rng)
    entropy = (np.log(std) + (LOG_2PI + 1) / 2).sum(axis=1)
    return [
        _log_joint(decoder, even, rows).mean(axis=1) + decoder.log_scale + entropy,
        total - np.log(z.shape[1]),
        pointwise_contrast(mode.jacobian[..., decoder.active]),
        np.exp(2 * total - logsumexp(2 * weights, axis=1)),
        1 / np.maximum(np.linalg.diagonal(mode.precision(0)), 1e-300),
        mean - mode.z,
    ]


def elbo_gap(
    model: Any,
    X: Data,
    u: ArrayLike | None = None,
    *,
    precision: float | None = None,
    prior: str | None = None,
    sources: ArrayLike | None = None,
    n_draws: int = 512,
    random_state: RandomState = 0,
) -> ElboGap:
    """Measure the ELBO, the likelihood by importance sampling, and the decoder's IMA contrast.

    The likelihood is low on average, and misses any mode of the posterior far from the encoder's.

    Parameters
    ----------
    model : VAE or callable
        A fitted `hw.VAE`; or a decoder, as a JAX function of one sample of the sources. Then each
        row gets the factorised Gaussian posterior with the highest ELBO.
    X : (rows, channels) array
        A few hundred rows are plenty.
    u : (rows,) or (rows, k) array, optional
        A conditional prior's auxiliary variable.
    precision, prior, sources
        For a function: γ², the prior's name ("normal" by default), and for each row a point near
        its sources to search from (near 0 by default, with as many sources as channels).
    n_draws : int
        For each row.
    random_state : int or Generator

    Returns
    -------
    ElboGap
        Rows whose ELBO is an outlier are left out of its means, with a warning.

    Examples
    --------
    >>> import jax.numpy as jnp
    >>> import headwater as hw
    >>> shear = lambda s: jnp.array([s[0] + s[1], s[1]])
    >>> result = hw.measure.elbo_gap(shear, [[0.3, -1.0]] * 50, precision=100.0**2)
    >>> round(result.gap.value, 2), round(result.contrast.value, 2)
    (0.35, 0.35)
    """
    rng = generator(random_state)
    draws = check_count("n_draws", n_draws, 8)
    if hasattr(model, "_decoding"):
        if any(value is not None for value in (precision, prior, sources)):
            raise InputError("A VAE has its own precision, prior and sources. Leave those out.")
        decoder: Decoder = model._decoding(X, u)
    elif callable(model):
        decoder = FunctionDecoder(model, X, precision, prior or "normal", sources, rng)
    else:
        raise InputError(
            f"The model is a {type(model).__name__}. Only a fitted hw.VAE, or a decoder given as a "
            "JAX function, has an ELBO."
        )
    mean, std = decoder.encoded()
    count, features = decoder.x.shape
    step = max(_CELLS // (draws * features), 1)
    blocks = np.split(np.arange(count), range(step, count, step))
    parts = [_measured(decoder, rows, mean[rows], std[rows], draws, rng) for rows in blocks]
    elbo, likelihood, contrast, effective, predicted, offset = map(
        np.concatenate, zip(*parts, strict=True)
    )
    usual = float(np.median(effective))
    if usual < min(_FEWEST_EFFECTIVE, draws / 4):
        warn(
            f"Only {usual:.1f} of {draws} importance samples count for a typical row, and "
            f"{_FEWEST_EFFECTIVE} are needed. So the likelihood is too low: raise n_draws."
        )
    named = {
        "ELBO": elbo,
        "log-likelihood": likelihood,
        "ELBO gap": likelihood - elbo,
        "IMA contrast": contrast,
    }
    a, b, c, d = robust_score(
        lambda rows: [_mean_of_rows(name, values, rows) for name, values in named.items()],
        outlying_rows(elbo[:, None]),
        lambda means: [mean.value for mean in means],
    )
    precision = decoder.precision * float(np.exp(2 * decoder.log_scale / features))
    return ElboGap(a, b, c, d, precision, usual, std**2, predicted, offset)
