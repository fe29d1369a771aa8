"""Whether an integral is infinite, and so which proven rates of RAM apply.

The rates are theorems 2 and 3 of Rubenstein et al. (2019). An integral is judged by its integrand
far out, where no draw would ever fall.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import logsumexp

from headwater.core.arrays import Array
from headwater.core.errors import InputError
from headwater.core.result import Result, Section
from headwater.measure._estimate import json_ready
from headwater.measure._generators import log_integrals, make_generator
from headwater.measure._mixture import Mixture, Posteriors, as_mixture
from headwater.measure._mixture.priors import OUTSIDE, Prior, PriorDensity, prior_of

_RADII = 2.0 ** np.arange(4, 18)  # in units of the mixture's own scale


def _along_axes(q: Mixture, prior: PriorDensity) -> tuple[Array, Array] | None:
    """log q and log p as (2, rays), at the two furthest radii before either underflows or ends."""
    if q._parts.space != "real":
        return None
    draws = q.sample(64, random_state=0)
    rays = np.diag(np.abs(draws - np.median(draws, axis=0)).mean(axis=0))
    points = np.vstack([draws[0] + sign * r * rays for r in _RADII for sign in (1, -1)])
    try:
        with np.errstate(all="ignore"):
            logs = np.stack([q.log_prob(points), prior.log_prob(points)])
    except InputError:  # a network may overflow there
        return None
    logs = logs.reshape(2, len(_RADII), -1)
    reach = np.cumprod((logs > OUTSIDE).all(axis=0), axis=0).sum(axis=0)
    live = np.flatnonzero(reach >= 2)
    log_q, log_p = logs[:, reach[live] + np.array([[-2], [-1]]), live]
    return log_q, log_p


def _grows(log_integrand: Array) -> bool:
    """It falls no faster than 1 / distance."""
    return bool((log_integrand[1] - log_integrand[0] > -1.01 * np.log(2)).any())


def power_diverges(q: Mixture, prior: PriorDensity, a: float) -> bool:
    """Whether ∫ q^a p^(1-a) is infinite, for a above 1."""
    if prior.log_prob(q.sample(1000, random_state=0)).min() <= OUTSIDE:
        return True
    logs = _along_axes(q, prior)
    return logs is not None and _grows(a * logs[0] + (1 - a) * logs[1])


def kl_diverges(q: Mixture, prior: PriorDensity) -> bool:
    """Whether ∫ q log p is infinite."""
    logs = _along_axes(q, prior)
    return logs is not None and _grows(logs[0] + np.log(np.abs(logs[1]) + 1))


# The bias, and the random error.
_PROVEN = {
    "kl": ("N^(-1/3) log N", "N^(-1/6) log N"),
    "tv": ("N^(-1/2)", "N^(-1/2)"),
    "chi2": ("N^(-1)", "N^(-1/2)"),
    "hellinger": ("N^(-1/5)", None),
    "js": ("N^(-1/3) log N", "N^(-1/6) log N"),
}


@dataclass(frozen=True)
class Rates(Result):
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

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON, with null for infinity.

        Returns
        -------
        dict
        """
        return {
            name: json_ready(value)
            for name, value in {"summary": self.summary, **vars(self)}.items()
        }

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

    def sections(self) -> list[Section]:
        return [Section("", points=self.notes)]


def _proven(f: str, alpha: Any, beta: Any) -> tuple[str | None, str | None]:
    if f == "alpha":
        spread = f"N^({(1 - 3 * alpha) / (alpha + 5):.3g})" if alpha > 1 / 3 else None
        return f"N^({-(alpha + 1) / (alpha + 5):.3g})", spread
    if f != "beta":
        return _PROVEN[f]
    named = {0.5: "hellinger", 1.0: "js"}.get(beta, "tv" if beta > 1 else None)
    if named:
        return _PROVEN[named]
    return ("N^(-1/3)", "N^(-1/6)") if beta > 0.5 else (None, None)


def _log_integrals(q: Mixture, prior: PriorDensity, a: float) -> Array | None:
    """log ∫ q(z|x)^a p^(1-a) of each row that has weight; None if only known to be finite."""
    normal = prior.gaussian
    if normal is None or not q._gaussian:
        return np.array([math.inf]) if power_diverges(q, prior, a) else None
    return log_integrals(q._parts.subset(np.flatnonzero(q.weights)), normal, a)


def _condition(logs: Array | None, bounded: bool) -> str:
    """Finitely many rows always have a mean and a maximum, so their tail must vouch for more."""
    if logs is None:
        return "holds"
    if logs.max() == math.inf:
        return "fails"
    ordered = np.sort(logs)[::-1]
    count = min(max(math.isqrt(len(logs)), 5), len(logs) - 1)
    if count < 1:
        return "holds"
    if bounded:  # against a bound, the largest values crowd together
        return "holds" if ordered[0] - ordered[count] < math.log(2) else "doubtful"
    return "holds" if (ordered[:count] - ordered[count]).mean() < 1 else "doubtful"  # Hill's index


def measure_rates(
    q: Mixture, prior: PriorDensity, f: str, alpha: float | None, beta: float | None
) -> Rates:
    name = make_generator(f, alpha, beta).name
    bias, spread = _proven(f, alpha, beta)
    fourth, second = (_log_integrals(q, prior, a) for a in (4.0, 2.0))
    first_holds = _condition(fourth, False)
    second_holds = _condition(second, True)
    log_mean = None
    if fourth is not None:
        weights = q.weights[q.weights > 0] if first_holds != "fails" else None
        log_mean = float(logsumexp(fourth, b=weights))
    notes = []
    if "fails" in (first_holds, second_holds):
        notes.append(
            "Some posterior's tails are too heavy for the prior's. For Gaussians, the variance "
            "must stay below 4/3 of the prior's for the bias, and below twice it for the "
            "random error."
        )
    elif "doubtful" in (first_holds, second_holds):
        notes.append("A few rows dominate the condition, so further rows may well break it.")
    if fourth is None or second is None:
        notes.append("The tails were checked along each axis, for these rows alone.")
    elif log_mean is not None and 2 * math.log(len(q)) < log_mean < math.inf:
        notes.append(f"The bias's constant is exp({log_mean:.0f}), too large to bind at this N.")
    return Rates(
        name,
        first_holds,
        bias if first_holds != "fails" else None,
        second_holds,
        spread if second_holds != "fails" else None,
        log_mean,
        None if second is None else float(second.max()),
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
    return measure_rates(q, prior_of(q, prior), f, alpha, beta)
