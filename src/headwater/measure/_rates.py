"""Whether an integral is infinite, and so which proven rates of RAM apply.

The rates are theorems 2 and 3 of Rubenstein et al. (2019). An integral is judged by its integrand
far out, where no draw would ever fall.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from headwater.core.arrays import Array
from headwater.core.errors import InputError
from headwater.measure._estimate import Noted
from headwater.measure._generators import Generator, log_integrals, make_generator
from headwater.measure._mixture import Mixture, Posteriors, as_mixture
from headwater.measure._mixture.monte_carlo import upper_tail
from headwater.measure._mixture.priors import OUTSIDE, Prior, PriorDensity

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
    notes: tuple[str, ...]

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
