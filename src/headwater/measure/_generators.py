"""The generators of f-divergences, D = E_p f(q/p), and their closed forms between Gaussians.

Each generator is written for log-densities, in the form with f(1) = f'(1) = 0. Adding c (x - 1)
would leave the divergence as it is and change only the variance of its estimates.
"""

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logsumexp

from headwater.core.arrays import Array, ArrayFunction
from headwater.core.errors import InputError, listing, suggestion
from headwater.core.result import Notes
from headwater.measure._estimate import Estimate, Noted
from headwater.measure._mixture import Mixture, Posteriors, as_mixture
from headwater.measure._mixture.components import AnyComponents, Components, namespace
from headwater.measure._mixture.monte_carlo import upper_tail
from headwater.measure._mixture.priors import OUTSIDE, Prior, PriorDensity

# What users pass as `f`: a name, or the generator itself.
Divergence = str | Callable[..., ArrayLike]

LOG_2 = math.log(2)
USER_RANGE = 300.0  # the largest |log q/p| at which a user's f is evaluated


def _exp(x: Array) -> Array:
    return namespace(x).exp(x)


@dataclass(frozen=True)
class Generator:
    name: str
    term: Callable[..., Any]  # (log q, log p) to p f(q/p), in any library
    slope: ArrayFunction  # log x to f'(x)
    at_zero: float  # f(0)
    at_infinity: float  # f'(∞)
    # How fast RAM's bias and its random error fall with the rows N, where that is proven
    # (Rubenstein et al., 2019, theorems 2 and 3).
    proven: Sequence[str | None] = (None, None)
    power: float | None = None  # a, if D = scale (1 - ∫ q^a p^(1-a))
    scale: float = 0.0
    custom: bool = False

    @property
    def ceiling(self) -> float:
        return self.at_zero + self.at_infinity

    def conjugate(self, log_ratio: Array) -> Array:
        """f*(f'(x)), which is x f'(x) - f(x)."""
        return np.exp(log_ratio) * (self.slope(log_ratio) - self.term(0 * log_ratio, -log_ratio))


KL = Generator(
    "KL divergence",
    lambda q, p: _exp(q) * (q - p - 1) + _exp(p),
    lambda r: r,
    1.0,
    math.inf,
    ("N^(-1/3) log N", "N^(-1/6) log N"),
)
TV = Generator(
    "total variation",
    lambda q, p: abs(_exp(q) - _exp(p)) / 2,
    lambda r: np.sign(r) / 2,
    0.5,
    0.5,
    ("N^(-1/2)", "N^(-1/2)"),
)


def _power(name: str, a: float, scale: float, *proven: str | None) -> Generator:
    return Generator(
        name,
        lambda q, p: scale * (a * _exp(q) + (1 - a) * _exp(p) - _exp(a * q + (1 - a) * p)),
        lambda r: -scale * a * np.expm1((a - 1) * r),
        scale * (1 - a),
        scale * a if a < 1 else math.inf,
        proven,
        a,
        scale,
    )


def _jensen_shannon(name: str, times: float) -> Generator:
    def term(q: Array, p: Array) -> Array:
        middle = namespace(q).logaddexp(q, p) - LOG_2
        return times / 2 * (_exp(q) * (q - middle) + _exp(p) * (p - middle))

    half = times * LOG_2 / 2
    return Generator(
        name, term, lambda r: times / 2 * (LOG_2 - np.logaddexp(0, -r)), half, half, KL.proven
    )


def _beta(b: float) -> Generator:
    name = f"β-divergence (β = {b:g})"
    if b == math.inf:
        return replace(TV, name=name)
    if abs(b - 1) < 1e-6:
        return _jensen_shannon(name, 2.0)
    factor = 1 / (1 - 1 / b)
    level = 2 ** (1 / b - 1)

    def term(q: Array, p: Array) -> Array:
        norm = _exp(namespace(q).logaddexp(b * q, b * p) / b)
        return factor * (norm - level * (_exp(q) + _exp(p)))

    def slope(r: Array) -> Array:
        return factor * (np.exp((1 / b - 1) * np.logaddexp(0, -b * r)) - level)

    generator = Generator(name, term, slope, factor * (1 - level), factor * (1 - level))
    if b > 0.5:
        return replace(generator, proven=TV.proven if b > 1 else ("N^(-1/3)", "N^(-1/6)"))
    return replace(generator, proven=NAMED["hellinger"].proven) if b == 0.5 else generator


NAMED = {
    "kl": KL,
    "tv": TV,
    "chi2": _power("χ² divergence", 2.0, -1.0, "N^(-1)", "N^(-1/2)"),
    "hellinger": _power("squared Hellinger distance", 0.5, 2.0, "N^(-1/5)", None),
    "js": _jensen_shannon("Jensen-Shannon divergence", 1.0),
}


def _custom(f: Callable[[Array], ArrayLike]) -> Generator:
    def value(x: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(f(x), dtype=np.float64)

    grid = np.exp(np.linspace(-5, 5, 41))
    try:
        sampled = np.broadcast_to(value(grid), grid.shape)
    except (TypeError, ValueError) as error:
        raise InputError(f"f must map a NumPy array of ratios to an array: {error}") from error
    if not abs(sampled[20]) < 1e-9:
        raise InputError(f"f(1) is {sampled[20]:g}, and must be 0. Subtract that from f.")
    slopes = np.diff(sampled) / np.diff(grid)
    if not (np.diff(slopes) >= -1e-7 * (1 + np.abs(slopes[1:]))).all():
        raise InputError("f must be convex and finite for all ratios above 0. Check its sign.")

    def raw_slope(r: Array) -> Array:
        x = np.exp(np.clip(r, -20, USER_RANGE))
        step = x * np.clip(1e-6 / np.sqrt(x), 1e-6, 0.1)
        return (value(x + step) - value(x - step)) / (2 * step)

    tilt = float(raw_slope(np.zeros(1))[0])

    def term(q: Array, p: Array) -> Array:
        x = np.exp(np.clip(q - p, -USER_RANGE, USER_RANGE))
        return np.exp(np.maximum(q, p)) * ((value(x) - tilt * (x - 1)) / np.maximum(x, 1))

    def limit(q: Array, p: Array) -> float:
        near, far = term(q, p)
        return float(far) if abs(far - near) < 1e-9 * (1 + abs(near)) else math.inf

    away = np.array([-USER_RANGE / 2, -USER_RANGE])
    ends = limit(away, np.zeros(2)), limit(np.zeros(2), away)
    return Generator("f-divergence", term, lambda r: raw_slope(r) - tilt, *ends, custom=True)


def _order(name: str, value: float | None, allowed: Callable[[float], bool], rule: str) -> float:
    if value is None or not isinstance(value, numbers.Real) or not allowed(value):
        raise InputError(f'{name} is {value!r}; f="{name}" needs {name}= {rule}.')
    return float(value)


def make_generator(
    f: Divergence, alpha: float | None = None, beta: float | None = None
) -> Generator:
    for name, value in (("alpha", alpha), ("beta", beta)):
        if value is not None and f != name:
            raise InputError(f'{name}= goes with f="{name}", and f is {f!r}.')
    if callable(f):
        return _custom(f)
    if f == "alpha":
        a = _order(f, alpha, lambda x: -1 < x < 1, "between -1 and 1")
        bias = f"N^({-(a + 1) / (a + 5):.3g})"
        error = f"N^({(1 - 3 * a) / (a + 5):.3g})" if a > 1 / 3 else None
        return _power(f"α-divergence (α = {a:g})", (1 + a) / 2, 4 / (1 - a * a), bias, error)
    if f == "beta":
        return _beta(_order(f, beta, lambda x: x >= 0.01, "of at least 0.01"))
    if not isinstance(f, str) or f not in NAMED:
        known = [*NAMED, "alpha", "beta"]
        raise InputError(
            f"f is {f!r}; it must be a function or one of {listing(known)}."
            + suggestion(str(f), known)
        )
    return NAMED[f]


def _precision(parts: Components) -> Array:
    if parts.full:
        return parts.whitener.mT @ parts.whitener
    return parts.whitener[:, :, None] ** 2 * np.eye(parts.dim)


def component_kl(parts: AnyComponents, prior: Components) -> Array:
    """KL from each component to one Gaussian."""

    def of_shard(shard: Components) -> Array:
        if shard.full and prior.full:
            trace = ((prior.whitener @ shard.root) ** 2).sum(axis=(1, 2))
        else:
            trace = shard.std**2 @ np.diag(_precision(prior)[0])
        return shard.log_peak - prior.own_log_prob(shard.mean) + (trace - shard.dim) / 2

    return parts.per_row(of_shard)


def tilt(parts: Components, prior: Components, a: float) -> Components | None:
    """Each q_k^a p^(1-a), normalised, which is Gaussian; None if one has no finite integral."""
    gap = prior.mean - parts.mean
    if parts.full or prior.full:
        pull = (1 - a) * _precision(prior)
        try:
            precision_root = np.linalg.cholesky(a * _precision(parts) + pull)
        except np.linalg.LinAlgError:
            return None
        inverse = np.linalg.inv(precision_root)
        cov = inverse.mT @ inverse
        shift = (cov @ pull @ gap[:, :, None])[:, :, 0]
        root = np.linalg.cholesky(cov)
    else:
        pull = (1 - a) / prior.root**2
        precision = a / parts.root**2 + pull
        if (precision <= 0).any():
            return None
        shift = pull * gap / precision
        root = precision**-0.5
    return Components(parts.mean + shift, root, parts.weights)


def log_integrals(parts: AnyComponents, prior: Components, a: float) -> Array:
    """log ∫ q_k^a p^(1-a) of each component. If one is infinite, so are those of its shard."""

    def of_shard(shard: Components) -> Array:
        tilted = tilt(shard, prior, a)
        if tilted is None:
            return np.full(len(shard.mean), math.inf)
        height = a * shard.own_log_prob(tilted.mean) + (1 - a) * prior.own_log_prob(tilted.mean)
        return height - tilted.log_peak

    return parts.per_row(of_shard)


def log_expm1(x: float) -> float:
    return x + math.log(-math.expm1(-x)) if x > 0 else -math.inf


def from_log_integral(f: Generator, log_integral: float) -> float:
    """The divergence, given log ∫ q^a p^(1-a)."""
    return -f.scale * math.expm1(log_integral) if log_integral < 709 else math.inf


def gaussian_divergence(
    q: Posteriors, f: str = "kl", *, prior: Mixture | None = None, alpha: float | None = None
) -> Estimate:
    """The exact divergence of one Gaussian from another.

    Parameters
    ----------
    q : Mixture
        Of one component.
    f : "kl", "chi2", "hellinger" or "alpha"
        χ² is infinite unless twice the prior's covariance exceeds q's.
    prior : Mixture, optional
        Of one component; N(0, I) by default.
    alpha : float, optional
        Between -1 and 1.

    Returns
    -------
    Estimate
        With no error.

    Examples
    --------
    >>> import headwater as hw
    >>> round(hw.measure.gaussian_divergence(hw.measure.Mixture([[1.0]], var=1.0)).value, 6)
    0.5
    """
    q = as_mixture(q)
    generator = make_generator(f, alpha)
    normal = PriorDensity(q, prior).gaussian
    if len(q) != 1 or normal is None or not (generator is KL or generator.power):
        raise InputError(
            "A closed form needs q and the prior to be one Gaussian each, and f to be kl, "
            "chi2, hellinger or alpha. Otherwise use hw.measure.divergence."
        )
    if generator.power is None:
        value = max(component_kl(q._parts, normal).item(), 0.0)
        return Estimate(generator.name, value, (value, value))
    log_integral = log_integrals(q._parts, normal, generator.power).item()
    value = max(from_log_integral(generator, log_integral), 0.0)
    exact = Estimate(generator.name, value, (value, value))
    if generator.power < 1:
        return replace(exact, log_gap=math.log(generator.scale) + log_integral)
    log_value = log_expm1(log_integral)
    return replace(exact, log_value=log_value, log_interval=(log_value, log_value))


# Whether an integral is infinite, and so which proven rates of RAM apply: theorems 2 and 3 of
# Rubenstein et al. (2019). An integral is judged by its integrand far out, where no draw falls.


_RADII = 2.0 ** np.arange(4, 18)  # in units of the mixture's own scale


def _grows(q: Mixture, prior: PriorDensity, integrand: Callable[[Array, Array], Array]) -> bool:
    """Whether an integrand falls no faster than 1 / distance, along some axis.

    It is given as a logarithm, and as a function of log q and log p. It is judged at the two
    furthest radii before either of those underflows or ends.
    """
    if q._parts.space != "real":
        return False
    draws = q.sample(64, random_state=0)
    rays = np.diag(np.abs(draws - np.median(draws, axis=0)).mean(axis=0))
    points = np.vstack([draws[0] + sign * r * rays for r in _RADII for sign in (1, -1)])
    try:
        with np.errstate(all="ignore"):
            logs = np.stack([q.log_prob(points), prior.log_prob(points)])
    except InputError:  # a network may overflow there
        return False
    logs = logs.reshape(2, len(_RADII), -1)
    reach = np.cumprod((logs > OUTSIDE).all(axis=0), axis=0).sum(axis=0)
    live = np.flatnonzero(reach >= 2)
    near = integrand(*logs[:, reach[live] - 2, live])
    far = integrand(*logs[:, reach[live] - 1, live])
    return bool((far - near > -1.01 * np.log(2)).any())


def power_integrals(q: Mixture, prior: PriorDensity, a: float) -> Array:
    """log ∫ q(z|x)^a p^(1-a) of each row that has weight.

    Without a closed form, `a` must be above 1, and all that is known is whether some row's is
    infinite. The result is then that one infinity, or else empty.
    """
    if prior.gaussian:
        return log_integrals(q._parts.subset(np.flatnonzero(q.weights)), prior.gaussian, a)
    outside = prior.log_prob(q.sample(1000, random_state=0)).min() <= OUTSIDE
    infinite = outside or _grows(q, prior, lambda log_q, log_p: a * log_q + (1 - a) * log_p)
    return np.array([math.inf] if infinite else [])


def kl_diverges(q: Mixture, prior: PriorDensity) -> bool:
    """Whether ∫ q log p is infinite."""
    return _grows(q, prior, lambda log_q, log_p: log_q + np.log(np.abs(log_p) + 1))


@dataclass(frozen=True)
class Rates(Noted):
    """The result of `rates`. A condition "holds", "fails" or is "doubtful".

    Attributes
    ----------
    quantity : str
    bias_condition, concentration_condition : str
        That E q(z|x)⁴/p(z)⁴ is finite, and that χ²(q(z|x), p) is bounded over x.
    bias, concentration : str or None
        How fast the bias and the random error fall with the rows N, where that is
        proven and the condition does not fail.
        With M draws the variance is O(1/M) + concentration².
    log_fourth_moment, log_largest_chi2 : float or None
        The logarithms of the two constants over these rows, the second of 1 + χ². They are
        known for Gaussians only.
    notes : tuple of str
    """

    quantity: str
    bias_condition: str
    bias: str | None
    concentration_condition: str
    concentration: str | None
    log_fourth_moment: float | None
    log_largest_chi2: float | None
    notes: Notes

    @property
    def summary(self) -> str:
        """Both rates, in a sentence."""

        def told(what: str, rate: str | None, condition: str) -> str:
            if condition == "fails":
                return f"no rate is proven for the {what} here"
            if rate is None:
                return f"no rate is proven for the {what}"
            if condition == "doubtful":
                return f"the {what} falls as {rate} if a doubtful condition holds"
            return f"the {what} falls as {rate}"

        bias = told("bias", self.bias, self.bias_condition)
        error = told("random error", self.concentration, self.concentration_condition)
        return f"For the {self.quantity}, {bias}, and {error}."


def _condition(logs: Array, bounded: bool) -> str:
    """Finitely many rows always have a mean and a maximum, so their tail must vouch for more."""
    if math.inf in logs:
        return "fails"
    if len(logs) < 2:
        return "holds"
    largest = upper_tail(logs)
    excess = largest[1:] - largest[0]
    # Against a bound, the largest values crowd together. For a mean, this is Hill's index.
    holds = excess[-1] < math.log(2) if bounded else excess.mean() < 1
    return "holds" if holds else "doubtful"


def measure_rates(q: Mixture, prior: PriorDensity, f: Generator) -> Rates:
    fourth = power_integrals(q, prior, 4)
    second = power_integrals(q, prior, 2)
    first_holds = _condition(fourth, bounded=False)
    second_holds = _condition(second, bounded=True)
    log_mean = float(logsumexp(fourth + np.log(q.weights[q.weights > 0]))) if len(fourth) else None
    notes = []
    if "fails" in (first_holds, second_holds):
        notes.append(
            "Some posterior's tails are too heavy for the prior's. For Gaussians, the variance "
            "must stay below 4/3 of the prior's for the bias, and below twice it for the "
            "random error."
        )
    elif "doubtful" in (first_holds, second_holds):
        notes.append("A few rows dominate the condition, so further rows may well break it.")
    if log_mean is None or not len(second):
        notes.append("The tails were checked along each axis, for these rows alone.")
    elif 2 * math.log(len(q)) < log_mean < math.inf:
        notes.append(f"The bias's constant is exp({log_mean:.0f}), too large to bind at this N.")
    return Rates(
        f.name,
        first_holds,
        f.proven[0] if first_holds != "fails" else None,
        second_holds,
        f.proven[1] if second_holds != "fails" else None,
        log_mean,
        float(second.max()) if len(second) else None,
        tuple(notes),
    )


def rates(
    q: Posteriors,
    f: str = "kl",
    *,
    prior: Prior = None,
    alpha: float | None = None,
    beta: float | None = None,
) -> Rates:
    """Check whether RAM's bias and random error are proven to fall, and how fast.

    The conditions (Rubenstein et al., 2019) are about every possible row, so rows at hand can
    refute them but only suggest that they hold. `divergence`'s interval relies on neither.

    Parameters
    ----------
    q : Mixture
    f, prior, alpha, beta
        As for `divergence`, with `f` a name.

    Returns
    -------
    Rates

    Examples
    --------
    >>> import headwater as hw
    >>> hw.measure.rates(hw.measure.Mixture([[-0.5], [0.5]], std=0.8), "tv").bias
    'N^(-1/2)'
    """
    if callable(f):
        raise InputError('Rates are proven for named divergences only. Pass one, such as f="kl".')
    q = as_mixture(q)
    return measure_rates(q, PriorDensity(q, prior), make_generator(f, alpha, beta))
