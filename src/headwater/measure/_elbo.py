"""The gap between a VAE's ELBO and its likelihood, and what theory says it should be."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import minimize
from scipy.special import logsumexp, ndtri

from headwater.core.arrays import Array
from headwater.core.errors import InputError, warn
from headwater.core.result import Result, Section
from headwater.core.validation import (
    Data,
    RandomState,
    as_table,
    check_choice,
    check_count,
    check_positive,
    generator,
)
from headwater.measure._estimate import estimate_sections
from headwater.measure._ima import (
    Contrast,
    differentiated,
    mean_of_rows,
    over_rows,
    pointwise_contrast,
)
from headwater.measure._mixture.components import LOG_2PI
from headwater.measure._tables import outlying_rows, robust_score

_DIFFERENCE_STEP = 1e-4  # for the prior's derivatives, in float64
_PAIRS = 16  # of cubature draws for each dimension, in fitting a posterior
_CELLS = 2**22  # decoded values held at once
_WIDE = 2.5  # the wide proposal's scale, over that of the Laplace approximation
_FEWEST_EFFECTIVE = 10  # importance samples, below which the likelihood is noticeably low
_SETTLED = 0.2  # a gradient that leaves about 0.02 nats to gain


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


def cubature_draws(rows: int, pairs: int, d: int, rng: np.random.Generator) -> Array:
    """Nearly normal draws, (rows, 2 pairs, d), whose mean is exact for any cubic function."""
    half = np.linalg.qr(rng.normal(size=(rows, pairs, d)))[0] * np.sqrt(pairs)
    return np.concatenate([half, -half], axis=1)


def log_joint(decoder: Decoder, x: Array, z: Array, rows: Array) -> Array:
    """log p(x, z) at several points a row, (rows, points, d)."""
    flat = z.reshape(-1, z.shape[2])
    level = np.log(decoder.precision)
    error = ((decoder.decode(flat).reshape(*z.shape[:2], -1) - x[:, None]) ** 2).sum(axis=2)
    prior = decoder.log_prior(flat, np.repeat(rows, z.shape[1])).reshape(z.shape).sum(axis=2)
    return prior - (decoder.precision * error + x.shape[1] * (LOG_2PI - level)) / 2


def curvature(decoder: Decoder, z: Array, rows: Array) -> Array:
    """-∂² log p / ∂z_k², or 0 where that is negative."""
    below, at, above = (decoder.log_prior(z + k * _DIFFERENCE_STEP, rows) for k in (-1, 0, 1))
    return np.maximum(2 * at - below - above, 0) / _DIFFERENCE_STEP**2


def _slope(decoder: Decoder, x: Array, z: Array, rows: Array) -> tuple[Array, Array]:
    """The gradient of log p(x, z), and the decoder's Jacobian."""
    jacobian = decoder.jacobian(z)
    prior = (
        decoder.log_prior(z + _DIFFERENCE_STEP, rows)
        - decoder.log_prior(z - _DIFFERENCE_STEP, rows)
    ) / (2 * _DIFFERENCE_STEP)
    pull = np.einsum("nfi,nf->ni", jacobian, x - decoder.decode(z))
    return decoder.precision * pull + prior, jacobian


def inverse(decoder: Decoder, rows: Array, z: Array, steps: int = 12) -> tuple[Array, Array]:
    """The posterior's mode, by Gauss-Newton steps from `z`, and the Jacobian there."""
    x = decoder.x[rows]
    sizes = np.array([0, 1, 0.3, 0.1, 0.01])[:, None]
    for _ in range(steps):
        slope, jacobian = _slope(decoder, x, z, rows)
        information = decoder.precision * (jacobian.mT @ jacobian)
        information += np.maximum(curvature(decoder, z, rows), 0.1)[:, None] * np.eye(z.shape[1])
        tried = z[:, None] + sizes * np.linalg.solve(information, slope[..., None]).mT
        values = np.nan_to_num(log_joint(decoder, x, tried, rows), nan=-np.inf)
        z = tried[np.arange(len(z)), values.argmax(axis=1)]
        if (values.max(axis=1) - values[:, 0]).max() < 1e-6:
            break
    return z, decoder.jacobian(z)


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
        rng: np.random.Generator,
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
        shape = len(self._start), differentiated(f, self._start[:1]).shape[1]
        if shape != self.x.shape:
            raise InputError(
                f"The decoder makes data of shape {shape} from the sources, and X has shape "
                f"{self.x.shape}. Pass sources= with a row for each row of X."
            )
        self.decode = over_rows(f)
        self.jacobian = over_rows(f, jacobian=True)

    def log_prior(self, z: Array, rows: Array) -> Array:
        from headwater.nets.densities import log_prior

        return log_prior(self._prior, {}, z, {})

    def encoded(self) -> tuple[Array, Array]:
        rows = np.arange(len(self.x))
        n, d = self._start.shape
        mode, jacobian = inverse(self, rows, self._start, 100)
        prior_curvature = np.maximum(curvature(self, mode, rows), 0.3)
        width = (self.precision * (jacobian**2).sum(axis=1) + prior_curvature) ** -0.5
        noise = cubature_draws(n, _PAIRS * d, d, self._rng)
        each = np.repeat(rows, noise.shape[1])

        def moved(vector: Array) -> tuple[Array, Array]:
            shift, stretch = vector.reshape(2, n, d)
            return mode + width * shift, width * np.exp(stretch)

        def loss(vector: Array) -> tuple[float, Array]:
            mean, std = moved(vector)
            z = mean[:, None] + std[:, None] * noise
            slope = _slope(self, self.x[each], z.reshape(-1, d), each)[0].reshape(z.shape)
            gradient = [width * slope.mean(axis=1), std * (slope * noise).mean(axis=1) + 1]
            value = log_joint(self, self.x, z, rows).mean(axis=1).sum() + np.log(std).sum()
            return -value, -np.ravel(gradient)

        limits = {"maxiter": 100, "ftol": 1e-12}
        optimum = minimize(loss, np.zeros(2 * n * d), jac=True, method="L-BFGS-B", options=limits)
        misfit = self.precision * ((self.x - self.decode(mode)) ** 2).sum(axis=1)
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


def _antithetic(rows: int, count: int, d: int, rng: np.random.Generator) -> Array:
    """Standard normal draws in opposite pairs, (rows, count, d), and stratified along each axis."""
    strata = rng.random((rows, count // 2, d)).argsort(axis=1)
    half = ndtri(np.clip((strata + rng.random(strata.shape)) / (count // 2), 1e-16, 1 - 1e-16))
    return np.concatenate([half, -half], axis=1)


def _log_normal(white: Array, log_volume: Array) -> Array:
    return -(white**2 + LOG_2PI).sum(axis=2) / 2 - log_volume[:, None]


def _measured(
    decoder: Decoder, rows: Array, mean: Array, std: Array, draws: int, rng: np.random.Generator
) -> list[Array]:
    """The proposal is the Laplace approximation, with a wider one and the encoder's as guards."""
    n, d = mean.shape
    x = decoder.x[rows]
    mode, jacobian = inverse(decoder, rows, mean)
    prior_curvature = curvature(decoder, mode, rows)
    information = decoder.precision * (jacobian.mT @ jacobian)
    # Inside a flat prior, a unit that the decoder ignores would have no width to draw from.
    floor = np.maximum(prior_curvature, np.minimum(0.3 / std**2, 0.3))
    root = np.linalg.cholesky(information + floor[:, None] * np.eye(d))
    log_volume = -np.log(np.linalg.diagonal(root)).sum(axis=1)

    quarter = max(draws // 8, 1) * 2
    from_encoder = mean[:, None] + std[:, None] * _antithetic(n, quarter, d, rng)
    white = [_antithetic(n, 2 * quarter, d, rng), _WIDE * _antithetic(n, quarter, d, rng)]
    z = np.concatenate(
        [from_encoder, mode[:, None] + np.concatenate(white, 1) @ np.linalg.inv(root)], 1
    )
    from_mode = (z - mode[:, None]) @ root
    proposals = [
        _log_normal((z - mean[:, None]) / std[:, None], np.log(std).sum(axis=1)),
        _log_normal(from_mode, log_volume),
        _log_normal(from_mode / _WIDE, log_volume + d * np.log(_WIDE)),
    ]
    joint = log_joint(decoder, x, z, rows) + decoder.log_scale
    weights = joint - logsumexp(proposals, axis=0, b=np.array([0.25, 0.5, 0.25])[:, None, None])
    total = logsumexp(weights, axis=1)
    # Cubature draws would bias the weights, but they take most of the noise out of the ELBO.
    even = mean[:, None] + std[:, None] * cubature_draws(n, max(quarter // 2, 4 * d), d, rng)
    entropy = (np.log(std) + (LOG_2PI + 1) / 2).sum(axis=1)
    return [
        log_joint(decoder, x, even, rows).mean(axis=1) + decoder.log_scale + entropy,
        total - np.log(z.shape[1]),
        pointwise_contrast(jacobian[..., decoder.active]),
        np.exp(2 * total - logsumexp(2 * weights, axis=1)),
        1 / np.maximum(np.linalg.diagonal(information) + prior_curvature, 1e-300),
        mean - mode,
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
        lambda rows: [mean_of_rows(name, values, rows) for name, values in named.items()],
        outlying_rows(elbo[:, None]),
        lambda means: [mean.value for mean in means],
    )
    precision = decoder.precision * float(np.exp(2 * decoder.log_scale / features))
    return ElboGap(a, b, c, d, precision, usual, std**2, predicted, offset)
