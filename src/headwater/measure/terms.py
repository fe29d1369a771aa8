"""RAM-MC on a minibatch, as a loss, and the per-sample terms that the autoencoders train with.

One source serves JAX and PyTorch, and imports neither. Users reach only the two `_loss`
functions, through `hw.measure`.
"""

import math
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from headwater.core.arrays import Array
from headwater.core.errors import InputError
from headwater.core.pytorch import evaluating
from headwater.core.validation import check_count
from headwater.measure._generators import (
    NAMED,
    TV,
    Divergence,
    Generator,
    make_generator,
)
from headwater.measure._ima import pointwise_contrast as pointwise_contrast
from headwater.measure._mixture.components import LOG_2PI, namespace

if TYPE_CHECKING:
    from jax import Array as JaxArray
    from torch import Tensor as TorchTensor

Tensor = TypeVar("Tensor", "JaxArray", "TorchTensor", Array)

_MOST_CELLS = 2**29  # 2 GB of float32
_GUESSED_NEIGHBOURS = 0.2  # how many near posteriors the fitted Gaussian counts as, in a batch
_CRITIC_RANGE = 5.0  # the largest log-ratio that a critic may claim
# Draws from q almost never fall where p is e^12 times larger, and there float32 cancels to noise.
_LOWEST_LOG_RATIO = -12.0
_HIGHEST_FOR_A_FUNCTION = 40.0  # the square of this ratio still fits in float32


def _log_mean(values: Tensor) -> Tensor:
    """Over axis 1."""
    xp = namespace(values)
    total = xp.logsumexp if xp.__name__ == "torch" else sys.modules["jax"].nn.logsumexp
    return total(values, 1) - math.log(values.shape[1])


def pair_terms(z: Tensor, mean: Tensor, logvar: Tensor) -> Tensor:
    """[point, component, dimension]: each point's log-density under each posterior's marginals."""
    white = (z[:, None] - mean) * namespace(z).exp(-logvar / 2)
    return -(white * white + logvar + LOG_2PI) / 2


def log_aggregate(z: Tensor, mean: Tensor, logvar: Tensor) -> Tensor:
    return _log_mean(pair_terms(z, mean, logvar).sum(2))


def correlation_terms(z: Tensor, mean: Tensor, logvar: Tensor) -> Tensor:
    """log q(z) - Σ log q(z_i), where q gives each of the batch's N posteriors the weight 1/N."""
    terms = pair_terms(z, mean, logvar)
    return _log_mean(terms.sum(2)) - _log_mean(terms).sum(1)


def _log_gaussian(zz: Tensor, zc: Tensor, cc: Tensor, log_det: Tensor, batch: int) -> Tensor:
    """A fitted Gaussian's log-density, from whitened products of the point z and its own mean c.

    Half of that mean is taken out of the fit: the density errs high with it, and low without.
    """
    share = 0.5 / (batch - 1)
    rest = 1 - share * cc
    return -(zz + share * zc * zc / rest + log_det + namespace(zz).log(rest)) / 2


def _log_data_set(
    terms: Tensor, is_own: Tensor, gaussian: Tensor, typical: Tensor, rows: int
) -> Tensor:
    """The log-density of all `rows` rows, from `terms` over the batch's along axis 1.

    The point's own posterior, marked by `is_own`, has the weight 1 / rows, and the others stand
    for all the rest. Where they add up to less than a `typical` near one, `gaussian` takes over.
    """
    xp = namespace(terms)
    batch = terms.shape[1]
    others = _log_mean(xp.where(is_own, -1e30, terms)) + math.log(batch / (batch - 1))
    guess = typical + math.log(_GUESSED_NEIGHBOURS / (batch - 1))
    rest = xp.logaddexp(others, guess) - xp.logaddexp(0 * guess, guess - gaussian)
    return xp.logaddexp((terms * is_own).sum(1), rest + math.log(rows - 1)) - math.log(rows)


def data_set_correlation_terms(z: Tensor, mean: Tensor, logvar: Tensor, rows: int) -> Tensor:
    """As `correlation_terms`, where q is that of the `rows` rows that the batch came from."""
    xp = namespace(z)
    batch = len(mean)
    terms = pair_terms(z, mean, logvar)
    source = np.arange(len(z)) % batch
    is_own = source[:, None] == np.arange(batch)
    is_own = xp.as_tensor(is_own, device=z.device) if xp.__name__ == "torch" else is_own
    z = z - mean.mean(0)
    centred = mean - mean.mean(0)
    within = xp.exp(logvar).mean(0)
    variance = (centred * centred).sum(0) / (batch - 1) + within
    z = z / xp.sqrt(variance)
    centred = centred / xp.sqrt(variance)
    cov = centred.T @ centred / (batch - 1) + xp.diag(within / variance + 1e-5)
    c = centred[source]
    precision = xp.linalg.inv(cov)
    constant = xp.log(variance) + LOG_2PI
    zz, zc, cc = ((a @ precision * b).sum(1) for a, b in ((z, z), (z, c), (c, c)))
    joint = _log_gaussian(zz, zc, cc, xp.linalg.slogdet(cov)[1] + constant.sum(), batch)
    marginal = _log_gaussian(z * z, z * c, c * c, constant, batch)
    typical = -(logvar[source] + math.log(4 * math.pi)) / 2
    whole = _log_data_set(terms.sum(2), is_own, joint, typical.sum(1), rows)
    return whole - _log_data_set(terms, is_own[:, :, None], marginal, typical, rows).sum(1)


def divergence_terms(
    generator: Generator, log_ratio: Tensor, f: Callable[..., Any] | None = None
) -> Tensor:
    """Their mean over draws from q is the divergence. `f` is the generator's own function, if any.

    Each is (f(x) + f(0) (x - 1)) / x at x = q/p. That f is 0 at 0, so nothing is lost by drawing
    no points where q is nearly 0.
    """
    if generator is NAMED["kl"]:
        return log_ratio
    xp = namespace(log_ratio)
    r = xp.clip(log_ratio, _LOWEST_LOG_RATIO, None)
    if not f:
        return generator.term(0 * r, -r) - generator.at_zero * xp.expm1(-r)

    def term(r: Tensor) -> Tensor:
        return f(xp.exp(r)) * xp.exp(-r) - f(0 * r + 1e-30) * xp.expm1(-r)

    # Further on the ratio overflows. A straight line is exact for KL and bounded divergences.
    top = 0 * r + _HIGHEST_FOR_A_FUNCTION
    return term(xp.minimum(r, top)) + xp.clip(r - top, 0, None) * (term(top) - term(top - 1))


def critic_terms(
    generator: Generator, at_q: Any, at_p: Any, f: Callable[..., Any] | None = None
) -> Any:
    """f-GAN, in JAX: from any critic's scores at draws from q and p, a mean below the divergence.

    The critic guesses the log of the density ratio x, and T = f'(x), so f*(T) = x f'(x) - f(x).
    """
    jax = sys.modules["jax"]
    xp = namespace(at_q)
    if generator.term is TV.term:  # whose f' is a step; a hinge keeps its slope where it errs
        return (xp.minimum(at_q, 1) - xp.maximum(at_p, -1)) / 2

    def value(x: Any) -> Any:
        return f(x) if callable(f) else generator.term(xp.log(x), 0 * x)

    x, y = (xp.exp(_CRITIC_RANGE * xp.tanh(raw / _CRITIC_RANGE)) for raw in (at_q, at_p))
    slope = jax.grad(lambda ratio: value(ratio).sum())
    return slope(x) - y * slope(y) + value(y)


def check_finite_at_zero(generator: Generator) -> None:
    if math.isinf(generator.at_zero):
        raise InputError(
            "f grows without limit towards 0, so the divergence lies where the posteriors have no "
            "draws, and RAM-MC's loss would miss it. Use an f with a finite f(0), such as "
            '"kl" or "js".'
        )


def checked_generator(
    f: Any, alpha: float | None, beta: float | None, torch: ModuleType | None = None
) -> Generator:
    """As `make_generator`, where a function is written for JAX, or for `torch` if that is given."""
    if not callable(f):
        return make_generator(f, alpha, beta)
    if torch:
        return make_generator(lambda x: f(torch.as_tensor(x)).numpy(), alpha, beta)
    import jax

    def concrete(x: Array) -> Array:
        with jax.enable_x64(True), jax.ensure_compile_time_eval():
            return np.asarray(f(jax.numpy.asarray(x)))

    return make_generator(concrete, alpha, beta)


def _drawn(mean: Any, logvar: Any, noise: Any) -> tuple[Any, Any, Any]:
    """Points (draws * n, d), with the mean and log-variance in at least single precision."""
    xp = namespace(mean)
    if xp.__name__ == "torch":
        kind = xp.promote_types(mean.dtype, xp.float32)
        noise = xp.randn_like(mean, dtype=kind) if noise is None else noise
        mean, logvar, noise = (xp.as_tensor(a).to(mean.device, kind) for a in (mean, logvar, noise))
    else:
        import jax.numpy as jnp

        if noise is None:
            raise InputError(
                "Unless the arrays are PyTorch tensors, pass the standard normal draws, as in "
                "noise=jax.random.normal(key, mean.shape)."
            )
        kind = jnp.promote_types(jnp.asarray(mean).dtype, jnp.float32)
        mean, logvar, noise = (jnp.asarray(a, kind) for a in (mean, logvar, noise))
    shape = tuple(mean.shape)
    shapes = tuple(logvar.shape), tuple(noise.shape[-2:])
    if len(shape) != 2 or 0 in shape or shapes != (shape, shape):
        raise InputError(
            f"mean has shape {shape}, logvar {shapes[0]} and noise {tuple(noise.shape)}. The first "
            "two must be (batch, dimensions), and noise that or (draws, batch, dimensions)."
        )
    cells = math.prod(noise.shape) * shape[0]
    if cells > _MOST_CELLS:
        raise InputError(
            f"This loss would compare {cells:,} pairs of numbers, and the limit is "
            f"{_MOST_CELLS:,}. Pass a minibatch; for a whole data set, use hw.measure.Mixture."
        )
    return (mean + namespace(mean).exp(logvar / 2) * noise).reshape(-1, shape[1]), mean, logvar


def _log_prior(prior: Any, z: Tensor) -> Tensor:
    if prior is None:
        return -(z * z + LOG_2PI).sum(1) / 2
    density = getattr(prior, "log_prob", prior)
    with evaluating(density):
        values = density(z) if callable(density) else None
    if values is None or tuple(values.shape) not in (tuple(z.shape), (len(z),)):
        raise InputError(
            "The prior must be a function, or have a log_prob, that maps points (m, d) to one "
            "log-density a point or one a coordinate."
        )
    return values.sum(1) if values.ndim == 2 else values


def divergence_loss(
    mean: Tensor,
    logvar: Tensor,
    f: Divergence = "kl",
    *,
    prior: Any = None,
    noise: Tensor | None = None,
    alpha: float | None = None,
    beta: float | None = None,
) -> Tensor:
    """RAM-MC's D_f(aggregate posterior ‖ prior) on a minibatch: a differentiable scalar.

    On average it is above the population's divergence, by more the narrower the posteriors and the
    smaller the batch. Train with it, and report `hw.measure.divergence`, which brackets the bias.

    Parameters
    ----------
    mean, logvar : (batch, d) PyTorch tensors or JAX arrays
    f, alpha, beta
        As for `divergence`. A function of your own must suit the same library, and have a finite
        f(0).
    prior : optional
        A function or an object with `log_prob`, such as a PyTorch distribution, that is finite
        everywhere. By default N(0, I). A network in it runs in evaluation mode, and gets gradients.
    noise : (batch, d) or (draws, batch, d)
        Standard normal draws. JAX needs them; with PyTorch, one is drawn for each row if absent.

    Returns
    -------
    scalar tensor or array
        Of the library that `mean` belongs to.

    Examples
    --------
    >>> import headwater as hw
    >>> round(float(hw.measure.divergence_loss([[1.0]], [[0.0]], noise=[[[1.0]], [[-1.0]]])), 4)
    0.5
    """
    z, mean, logvar = _drawn(mean, logvar, noise)
    xp = namespace(z)
    generator = checked_generator(f, alpha, beta, xp if xp.__name__ == "torch" else None)
    check_finite_at_zero(generator)
    log_ratio = log_aggregate(z, mean, logvar) - _log_prior(prior, z)
    return divergence_terms(generator, log_ratio, f if callable(f) else None).mean()


def total_correlation_loss(
    mean: Tensor, logvar: Tensor, *, noise: Tensor | None = None, dataset_size: int | None = None
) -> Tensor:
    """The total correlation of the aggregate posterior, from a minibatch: a differentiable scalar.

    Parameters
    ----------
    mean, logvar : (batch, d) PyTorch tensors or JAX arrays
    noise : (batch, d) or (draws, batch, d)
        As for `divergence_loss`.
    dataset_size : int, optional
        The rows that the batch was drawn from. With it, the loss estimates their total correlation,
        by the stratified weights of Chen et al. (2018), leaning on a Gaussian where the batch is
        too sparse. Without, it is the batch's own, which is higher the smaller the batch.

    Returns
    -------
    scalar tensor or array
        Of the library that `mean` belongs to.
    """
    z, mean, logvar = _drawn(mean, logvar, noise)
    if dataset_size is None:
        return correlation_terms(z, mean, logvar).mean()
    rows = check_count("dataset_size", dataset_size, len(mean))
    check_count("The batch's size", len(mean), 2)
    return data_set_correlation_terms(z, mean, logvar, rows).mean()
