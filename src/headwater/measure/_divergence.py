"""RAM-MC (Rubenstein et al., 2019), with lower bounds that bracket its bias.

The integral is taken by importance sampling from the mixture, the prior, and what lies between
or beyond them.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.linalg import eigvalsh
from scipy.special import logsumexp, softmax

from headwater.core.arrays import Array
from headwater.core.errors import InputError, silenced
from headwater.core.result import Result, Section
from headwater.core.validation import RandomState, check_choice, check_count, generator
from headwater.measure._estimate import Estimate, with_warnings
from headwater.measure._generators import (
    KL,
    USER_RANGE,
    Divergence,
    Generator,
    from_log_integral,
    kl_diverges,
    log_expm1,
    log_integrals,
    make_generator,
    power_integrals,
    tilt,
)
from headwater.measure._mixture import Mixture, Posteriors, as_mixture
from headwater.measure._mixture.components import AnyComponents, Components
from headwater.measure._mixture.monte_carlo import (
    DEFAULT_SAMPLES,
    Average,
    MonteCarlo,
    heavy_tailed,
    within,
)
from headwater.measure._mixture.priors import OUTSIDE, Prior, PriorDensity

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PARTS = {
    "mixture": ("mixture",),
    "prior": ("prior",),
    "blend": ("mixture", "prior"),
    "tilted": ("mixture", "prior", "tilted"),
}


def _chosen_proposal(asked: str, f: Generator, prior: PriorDensity) -> str:
    can_tilt = f.power and prior.gaussian
    if check_choice("proposal", asked, ["auto", *PARTS]) == "auto":
        if can_tilt:
            return "tilted"
        return "mixture" if f is KL or not prior.can_sample else "blend"
    if asked == "tilted" and not can_tilt:
        raise InputError(
            'proposal="tilted" needs Gaussian posteriors and prior, and chi2, hellinger or alpha.'
        )
    if asked != "mixture" and not prior.can_sample:
        raise InputError(
            f'proposal="{asked}" draws from the prior, which has no sample or rvs method. '
            'Use proposal="mixture".'
        )
    return asked


def _tilted_mixture(q: Mixture, prior: Components, a: float) -> Mixture:
    """Where q^a p^(1-a) has its mass, which may be far from both q and p.

    Half of the weight suits components that do not overlap, and half those that do.
    """
    kept = q._parts.subset(np.flatnonzero(q.weights))
    logs = log_integrals(kept, prior, a)
    tilted = kept.mapped(partial(tilt, prior=prior, a=a))
    apart = a * kept.log_weights + logs
    together = kept.log_weights + logs / a
    return Mixture._of(tilted.reweighted((softmax(apart) + softmax(together)) / 2), q.backend)


class ImportanceSample:
    """As many draws from each part of the proposal as `mc` has, weighted against the whole blend.

    `log_q` and `log_p` are less the proposal's log-density, and of shape (parts, draws).
    """

    def __init__(
        self, mc: MonteCarlo, f: Generator, prior: PriorDensity, log_prior: Array, proposal: str
    ) -> None:
        self.mc = mc
        self.parts = PARTS[proposal]
        self.log_q, self.log_p = np.empty((2, len(self.parts), len(mc)))
        sources: dict[str, Mixture | PriorDensity] = {"prior": prior}
        if proposal == "tilted" and prior.gaussian and f.power:
            sources["tilted"] = _tilted_mixture(mc.q, prior.gaussian, f.power)
        for k, name in enumerate(self.parts):
            if name == "mixture":
                points = mc.points
                densities = {"mixture": mc.joint.high, "prior": log_prior}
            else:
                points = sources[name].sample(len(mc), random_state=mc.rng)
                at_q = np.maximum(mc.q.log_prob(points), OUTSIDE)
                densities = {"mixture": at_q, "prior": prior.log_prob(points)}
            if proposal == "tilted":
                densities["tilted"] = sources["tilted"].log_prob(points)
            blend = logsumexp([densities[part] for part in self.parts], 0, 1 / len(self.parts))
            self.log_q[k] = densities["mixture"] - blend
            self.log_p[k] = densities["prior"] - blend

    def average(self, terms: Array, influence: Array) -> Average:
        """The mean term. `influence` is at the draws from the mixture, even if none is a term."""
        variances = terms.var(axis=1) / len(self.mc)
        if self.parts[0] == "mixture":  # whose draws come in pairs
            variances[0] = self.mc.average(terms[0]).monte_carlo
        data = self.mc.average(influence)
        return replace(data, value=float(terms.mean()), monte_carlo=variances.mean() / len(terms))

    def terms(self, f: Generator) -> Array:
        """p f(q/p) over the proposal, in the form of f that stays bounded where it can."""
        terms = f.term(self.log_q, self.log_p)
        controls: dict[tuple[str, ...], float] = {
            ("mixture",): f.at_zero,
            ("prior",): -f.at_infinity,
        }
        control = controls.get(self.parts, math.inf)
        if math.isfinite(control):  # a control variate: q - p has mean 0
            terms += control * (np.exp(self.log_q) - np.exp(self.log_p))
        return terms


_LOWEST_LOG_RATIO = -8.0  # a floor that keeps the variational bound's terms bounded
_TWICE_AS_WIDE = "a component's variance is at least twice the prior's"
_HEAVIER_TAILS = "a posterior's tails are too heavy for the prior's"
_HEAVY = (
    "so the variance may be infinite: the standard error is unreliable, and no upper limit holds."
)


def _infinite(f: Generator, reason: str) -> Estimate:
    limits = (math.inf, math.inf)
    estimate = Estimate(f.name, math.inf, limits, notes=(f"It is infinite: {reason}.",))
    return replace(estimate, log_value=math.inf, log_interval=limits) if f.power else estimate


def _variational(mc: MonteCarlo, f: Generator, at_q: Array, at_r: Array, paired: bool) -> float:
    """The lower limit of E_q f'(ρ) - E_p f*(f'(ρ)), where ρ is r/p with a floor.

    `at_q` and `at_r` are log r/p at draws from q and from r; `paired` if those are the same
    draws. The second mean is taken over r, since draws from p may never reach where ρ is large.
    """
    floor = np.array(_LOWEST_LOG_RATIO)
    top = USER_RANGE if f.at_infinity < math.inf else 20.0
    at_floor = f.conjugate(floor)
    excess = f.conjugate(np.clip(at_r, floor, top)) - at_floor
    cost = at_floor + excess * np.exp(-np.maximum(at_r, floor))
    gain = f.slope(np.clip(at_q, floor, top))
    if paired:
        return mc.average(gain - cost, influence=gain).low
    bound = mc.average(gain - cost.mean())
    return replace(bound, monte_carlo=bound.monte_carlo + cost.var() / len(cost)).low


def _lower_limit(mc: MonteCarlo, f: Generator, prior: PriorDensity, log_prior: Array) -> float:
    """The best lower limit for the population, from densities that have not seen the draw."""
    if f is KL:
        return mc.average(mc.joint_low - log_prior).low
    left_out = mc.joint.left_out - log_prior
    if f.power == 2:  # as log(1 + χ²), which is at least KL; leaving one out is unbiased here
        top = float(left_out.max())
        ratios = np.exp(left_out - top)
        direct = mc.average(ratios, influence=2 * ratios).low
        kl = _lower_limit(mc, KL, prior, log_prior)
        return max(kl, top + math.log(direct) if direct > 0 else 0.0)
    unseen = _variational(mc, f, left_out, mc.joint.high - log_prior, paired=True)
    if not mc.can_fit:
        return unseen
    fit, at_q = mc.fitted
    points = fit.sample(mc.rng)
    at_r = fit.log_prob(points) - prior.log_prob(points)
    return max(unseen, _variational(mc, f, at_q - log_prior, at_r, paired=False))


def _too_wide(parts: AnyComponents, prior: Components) -> bool:
    """Whether, were q Gaussian, ∫ q³/p² would be infinite or nearly, and so χ²'s variance."""
    centre = parts.total(lambda shard: shard.weights @ shard.mean)

    def covariance(shard: Components) -> Array:
        offsets = shard.mean - centre
        return shard.mean_covariance(shard.weights) + (offsets.T * shard.weights) @ offsets

    return eigvalsh(parts.total(covariance), prior.mean_covariance(prior.weights))[-1] > 1.35


def _tail_warning(
    mc: MonteCarlo, f: Generator, weighted: ImportanceSample, terms: Array, ratio: Array
) -> str | None:
    """Why the terms' average cannot be trusted from above, if it cannot."""
    if f.ceiling < math.inf:
        return None
    reach = math.log(len(ratio) / 10)
    if weighted.parts == ("prior",) and f.at_infinity == math.inf and (ratio > reach).mean() > 1e-3:
        return f'Draws from the prior miss part of q (use proposal="blend"), {_HEAVY}'
    if (
        f.at_zero == math.inf
        and "prior" not in weighted.parts
        and np.exp(weighted.log_p).mean() < 0.95
    ):
        return f"Draws from q miss part of the prior, {_HEAVY}"
    if f.custom and np.abs(weighted.log_q - weighted.log_p).max() > USER_RANGE:
        return f"Density ratios pass exp(±{USER_RANGE:g}), where f is no longer evaluated, {_HEAVY}"
    bounded_terms = "tilted" in weighted.parts or (
        f is KL and "mixture" in weighted.parts and mc.q._gaussian
    )
    if not bounded_terms and heavy_tailed(terms.ravel()):
        return f"A few draws dominate the average, {_HEAVY}"
    if mc.population and f is not KL:
        slopes = softmax(ratio) if f.power else f.slope(ratio)
        if heavy_tailed(mc.row_means(slopes / np.abs(slopes).mean())):
            return f"A few rows dominate the divergence, {_HEAVY}"
    return None


def _integral(weighted: ImportanceSample, a: float, ratio: Array) -> tuple[float, Average, Array]:
    """log ∫ q^a p^(1-a), and its terms and their average as multiples of the integral."""
    log_terms = a * weighted.log_q + (1 - a) * weighted.log_p
    terms = softmax(log_terms) * log_terms.size
    influence = a * softmax((a - 1) * ratio) * len(ratio)
    log_integral = float(logsumexp(log_terms) - math.log(log_terms.size))
    return log_integral, weighted.average(terms, influence), terms


def _scaled(f: Generator, log_integral: float, relative: Average) -> Average:
    """The divergence from the integral; past float64's range, only its logarithm means anything."""
    square = (f.scale * math.exp(min(log_integral, 300.0))) ** 2
    value = from_log_integral(f, log_integral)
    return Average(
        value, square * relative.monte_carlo, square * relative.data, relative.data_quantile
    )


def _chi_squared(
    estimate: Estimate, log_integral: float, relative: Average, log_low: float
) -> Estimate:
    """Add the logarithms. `log_low` is a lower limit for log(1 + χ²)."""
    if log_integral < 0.5:
        value, low, high = (
            math.log(x) if x > 0 else -math.inf for x in (estimate.value, *estimate.interval)
        )
        return replace(estimate, log_value=value, log_interval=(low, high))
    low = log_expm1(min(log_low, log_integral + math.log(max(relative.low, 1e-300))))
    high = log_expm1(log_integral + relative.margin)
    with np.errstate(over="ignore", divide="ignore"):
        interval = tuple(np.exp([low, high]).tolist())
        errors = np.exp(log_integral + np.log([relative.monte_carlo, relative.data]) / 2).tolist()
    return replace(
        estimate,
        interval=interval,
        monte_carlo_stderr=errors[0],
        data_stderr=errors[1],
        log_value=log_expm1(log_integral),
        log_interval=(low, high),
    )


def measure_divergence(
    mc: MonteCarlo, f: Generator, prior: PriorDensity, proposal: str = "auto"
) -> Estimate:
    """The divergence from these draws: whether it is infinite, its value, and then its limits."""
    proposal = _chosen_proposal(proposal, f, prior)
    log_prior = prior.log_prob(mc.points)
    ratio = mc.joint.high - log_prior
    prior.check_normalised(-ratio)
    if f.at_infinity == math.inf and log_prior.min() <= OUTSIDE:
        return _infinite(f, "q has mass where the prior has none")
    if f.power == 2 and math.inf in power_integrals(mc.q, prior, 2):
        return _infinite(f, _TWICE_AS_WIDE if prior.gaussian else _HEAVIER_TAILS)
    if f is KL and not prior.gaussian and kl_diverges(mc.q, prior):
        return _infinite(f, _HEAVIER_TAILS)

    weighted = ImportanceSample(mc, f, prior, log_prior, proposal)
    log_integral = 0.0
    relative = Average(1.0, 0.0, 0.0)
    if f.power is not None:
        log_integral, relative, terms = _integral(weighted, f.power, ratio)
    if abs(log_integral) >= 0.5:
        value = _scaled(f, log_integral, relative)
    else:  # near q = p, the terms of f itself vanish, and so vary least
        terms = weighted.terms(f)
        value = weighted.average(terms, f.slope(ratio))
    if math.isnan(value.value + value.margin):
        return _infinite(f, "its terms overflow")

    bound = _lower_limit(mc, f, prior, log_prior) if mc.population else math.inf
    low = from_log_integral(f, bound) if f.power == 2 else bound
    if f.ceiling < math.inf and (mc.population or proposal != "tilted"):
        low = min(low, f.ceiling * (1 - 3 / len(ratio)))  # overlap that no draw happened to hit
    if f.power is not None and f.power < 1 and len(weighted.parts) == 1:
        # By Hölder's inequality, the most of q^a p^(1-a) that lies where no draw fell.
        exponent = f.power if proposal == "mixture" else 1 - f.power
        low = min(low, value.low - f.scale * (3 / len(ratio)) ** exponent)
    estimate = within(mc.estimate(f.name, value, low), 0.0, f.ceiling)
    if f.power == 2:
        estimate = _chi_squared(estimate, log_integral, relative, bound)
    elif f.power and log_integral > -0.5:
        estimate = replace(estimate, log_gap=math.log(f.ceiling - estimate.value))
    elif f.power and (proposal == "tilted" or relative.monte_carlo < 0.01):  # draws found its mass
        estimate = replace(estimate, log_gap=math.log(f.scale) + log_integral)

    warning = _tail_warning(mc, f, weighted, terms, ratio)
    if f.power == 2 and mc.population and prior.gaussian and _too_wide(mc.parts, prior.gaussian):
        warning = warning or f"In some direction q is much wider than the prior, {_HEAVY}"
    if warning:
        logs = estimate.log_interval and (estimate.log_interval[0], math.inf)
        limits = (estimate.interval[0], math.inf)
        return replace(
            estimate, interval=limits, log_interval=logs, notes=(*estimate.notes, warning)
        )
    return estimate


def divergence(
    q: Posteriors,
    f: Divergence = "kl",
    *,
    prior: Prior = None,
    alpha: float | None = None,
    beta: float | None = None,
    proposal: str = "auto",
    n_samples: int = DEFAULT_SAMPLES,
    target_stderr: float | None = None,
    population: bool = True,
    random_state: RandomState = None,
) -> Estimate:
    """The f-divergence E_p f(q/p) of a mixture from a prior, by RAM-MC.

    The value is an upper bound, in expectation, on the divergence of the population that the
    components were drawn from (Rubenstein et al., 2019). The interval adds a lower bound.

    Parameters
    ----------
    q : Mixture or PyTorch distribution
    f : str or callable
        "kl", "tv", "chi2", "hellinger" (squared, 0 to 2), "js" (0 to log 2), "alpha" with
        `alpha=`, "beta" with `beta=`, or a convex function of an array with f(1) = 0.
    prior : optional
        N(0, I) by default, or uniform for categories. A `Mixture`, a SciPy or PyTorch
        distribution, or a function that gives the log-density of (m, d) points.
    alpha, beta : float, optional
        The order of those two families: α between -1 and 1, and β from 0.01.
    proposal : str
        Where points are drawn: "mixture", "prior", "blend" (both) or "tilted" (both, and where
        q^a p^(1-a) has its mass). "auto" suits `f` and the prior.
    n_samples : int
        Draws from each part of the proposal.
    target_stderr : float, optional
        Draw more until the standard error is below this, or say why it cannot be.
    population : bool
        True if the components are a sample, such as the posteriors of some rows of data. False
        if the mixture itself is what you measure, as it always is with one component.
    random_state : int or Generator, optional

    Returns
    -------
    Estimate
        Each of its `notes` is also raised as a warning.

    Examples
    --------
    >>> import headwater as hw
    >>> code = hw.datasets.linear_encoder(d=1, n=2000, random_state=0)
    >>> e = hw.measure.divergence(hw.measure.Mixture(code.mean, logvar=code.logvar), random_state=0)
    >>> e.interval[0] < code.kl < e.interval[1]
    True
    """
    generator = make_generator(f, alpha, beta)
    mc = MonteCarlo(q, n_samples, population, random_state)
    measure = partial(
        measure_divergence, f=generator, prior=PriorDensity(mc.q, prior), proposal=proposal
    )
    return with_warnings(mc.to_target(measure, target_stderr)[0])


@dataclass(frozen=True)
class Curve(Result):
    """An estimate for each number of components. `hw.plot.curve` draws it.

    Attributes
    ----------
    sizes : tuple of int
        Ascending.
    estimates : tuple of Estimate
        One for each size.
    """

    sizes: tuple[int, ...]
    estimates: tuple[Estimate, ...]

    @property
    def summary(self) -> str:
        """The estimate from the most rows."""
        return f"From {self.sizes[-1]:,} rows, {self.estimates[-1].summary}"

    def sections(self) -> list[Section]:
        def draw(figure: "Figure") -> None:
            from headwater.plot import latent

            latent.curve(self, figure=figure)

        rows = [(f"{n:,}", *e.cells) for n, e in zip(self.sizes, self.estimates, strict=True)]
        table = [("rows", "value", "standard error", "95% interval"), *rows]
        text = "If the value has not levelled off, it is still biased."
        return [Section("The estimate against the number of rows", text, table, draw)]


def curve(
    q: Posteriors,
    estimator: Callable[..., Estimate] = divergence,
    *,
    sizes: Iterable[int] | None = None,
    random_state: RandomState = None,
    **options: Any,
) -> Curve:
    """An estimate on nested random subsets of the components.

    A curve that has not levelled off by the last size shows that the value is still biased.

    Parameters
    ----------
    q : Mixture
    estimator : callable
        Such as `divergence` or `entropy`. Its notes are kept but not warned of.
    sizes : iterable of int, optional
        By default up to eight, from 8 to all.
    random_state : int or Generator, optional
    **options
        Passed to the estimator.

    Returns
    -------
    Curve
    """
    q = as_mixture(q)
    rng = generator(random_state)
    order = rng.permutation(np.flatnonzero(q.weights))
    if sizes is None:
        sizes = np.geomspace(min(8, len(order)), len(order), 8).round().astype(int).tolist()
    sizes = sorted({check_count("a size", size) for size in sizes})
    if not sizes or sizes[-1] > len(order):
        raise InputError(
            f"sizes is {sizes}; each must be from 1 to {len(order):,}, the components."
        )
    with silenced():
        subsets = (Mixture._of(q._parts.subset(order[:size]), q.backend) for size in sizes)
        estimates = tuple(estimator(subset, random_state=rng, **options) for subset in subsets)
    return Curve(tuple(sizes), estimates)
