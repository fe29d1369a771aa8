"""Entropy, total correlation, mutual information, active units, and all of them at once."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from headwater.core.arrays import Array
from headwater.core.errors import InputError, counted, listing, warn
from headwater.core.parallel import serial_blas
from headwater.core.result import Notes, Plain, Result, Section
from headwater.core.validation import RandomState, as_sequence, check_positive, generator
from headwater.measure._divergence import Curve, curve, measure_divergence
from headwater.measure._estimate import Estimate, estimate_sections, with_warnings
from headwater.measure._generators import (
    KL,
    Generator,
    Rates,
    component_kl,
    kl_diverges,
    make_generator,
    measure_rates,
)
from headwater.measure._mixture import Mixture, Posteriors, as_mixture
from headwater.measure._mixture.components import AnyComponents, Components
from headwater.measure._mixture.monte_carlo import (
    DEFAULT_SAMPLES,
    MonteCarlo,
    Z,
    effective_count,
    within,
)
from headwater.measure._mixture.priors import OUTSIDE, Prior, PriorDensity
from headwater.measure._tables import outlying_rows

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ACTIVE_VARIANCE = 0.01  # the threshold of Burda et al. (2016)
_LARGE = 250_000  # rows times dimensions, from which total correlation tries fewer draws
_FEW_SAMPLES = 500  # the draws that it then tries


def measure_entropy(mc: MonteCarlo) -> Estimate:
    value = mc.average(-mc.joint.high)
    return mc.estimate("entropy", value, high=mc.average(-mc.joint_low).high)


def measure_mutual_information(mc: MonteCarlo, control: Array | None = None) -> Estimate:
    value = mc.controlled(mc.log_own - mc.joint.high, control)
    high = mc.controlled(mc.log_own - mc.joint_low, control).high
    estimate = within(mc.estimate("mutual information", value, high=high), 0.0)
    ceiling = float(special.entr(mc.q.weights).sum())
    if mc.population and value.value > max(ceiling - 1, 0.8 * ceiling):
        note = (
            f"Mutual information is at or near its ceiling of log N = {ceiling:.2f}, the most that "
            f"{len(mc.q):,} rows can show. The value is only a lower bound."
        )
        return replace(estimate, notes=(*estimate.notes, note))
    return estimate


def measure_total_correlation(mc: MonteCarlo, control: Array | None = None) -> Estimate:
    if mc.q.dim == 1:
        return Estimate("total correlation", 0.0, (0.0, 0.0))
    product = mc.marginals.high.sum(axis=1)
    value = mc.controlled(mc.joint.high - product, control)
    low = mc.controlled(mc.joint_low - product, control).low
    high = mc.controlled(mc.joint.high - mc.marginals_low.sum(axis=1), control).high
    return within(mc.estimate("total correlation", value, low, high), 0.0)


def _total_correlation_alone(mc: MonteCarlo) -> Estimate:
    """With a control variate of its own, if the components barely overlap.

    A term is then nearly log q(z|x) - log N(z), for a diagonal Gaussian N, and that mean is known.
    """
    if not isinstance(mc.parts, Components) or len(mc.q) == 1 or mc.own_share < 0.5:
        return measure_total_correlation(mc)
    normal = mc.parts.diagonal
    known = mc.q.weights @ component_kl(mc.parts, normal)
    return measure_total_correlation(mc, mc.log_own - normal.log_prob(mc.points) - known)


def _from_few_draws(q: Mixture, population: bool, rng: np.random.Generator) -> Estimate | None:
    """Total correlation from few draws, if a control variate makes that as precise as all."""
    with serial_blas():
        if MonteCarlo(q, 16, population, rng).own_share < 0.9:
            return None
        mc = MonteCarlo(q, _FEW_SAMPLES, population, rng)
        plain = mc.average(mc.joint.high - mc.marginals.high.sum(1))
        estimate = _total_correlation_alone(mc)
    usual = plain.monte_carlo * _FEW_SAMPLES / DEFAULT_SAMPLES
    return estimate if estimate.monte_carlo_stderr**2 <= usual else None


def measure_dimension_wise_kl(
    mc: MonteCarlo, prior: PriorDensity, control: Array | None = None
) -> Estimate:
    log_prior = prior.coordinate_log_probs(mc.points)
    prior.check_normalised((log_prior - mc.marginals.high).ravel())
    if log_prior.min() <= OUTSIDE or (not mc.q._gaussian and kl_diverges(mc.q, prior)):
        raise InputError(
            "q has mass where the prior has none, or far heavier tails, so KL is infinite. Widen "
            "the prior."
        )
    high = mc.marginals.high - log_prior
    low = mc.marginals_low - log_prior

    def summed(quantity: str, columns: slice) -> Estimate:
        value, bound = (mc.controlled(x[:, columns].sum(axis=1), control) for x in (high, low))
        return within(mc.estimate(quantity, value, bound.low, joint=False), 0.0)

    each = (summed(f"KL of dimension {j}", slice(j, j + 1)) for j in range(mc.q.dim))
    return replace(summed("dimension-wise KL", slice(None)), dimensions=tuple(each))


@dataclass(frozen=True)
class KLSplit(Result):
    """The ELBO's KL term, E_x KL(q(z|x) ‖ p), and three parts whose values add up to it.

    Attributes
    ----------
    total, mutual_information, total_correlation, dimension_wise_kl : Estimate
        In nats.
    """

    total: Estimate
    mutual_information: Estimate
    total_correlation: Estimate
    dimension_wise_kl: Estimate

    @property
    def summary(self) -> str:
        """The total and its three parts, in a sentence."""
        total, *parts = (estimate.cells[0] for estimate in vars(self).values())
        return (
            f"The ELBO's KL term is {total} nats: {parts[0]} of mutual information, {parts[1]} of "
            f"total correlation and {parts[2]} of dimension-wise KL."
        )

    def sections(self) -> list[Section]:
        return estimate_sections(list(vars(self).values()))


def measure_split(mc: MonteCarlo, prior: PriorDensity) -> KLSplit:
    terms = mc.log_own - prior.log_prob(mc.points)
    total = mc.average(terms)
    control = None
    if prior.gaussian:
        # The total is known exactly, so the draws' error in it is a control variate for each part.
        # The parts' slopes on it sum to 1, so they add up to the exact total.
        total = mc.exact_average(component_kl(mc.parts, prior.gaussian))
        control = terms - total.value
    by_dimension = measure_dimension_wise_kl(mc, prior, control)  # first, since it may refuse
    return KLSplit(
        within(mc.estimate("KL term of the ELBO", total, joint=False), 0.0),
        measure_mutual_information(mc, control),
        measure_total_correlation(mc, control),
        by_dimension,
    )


def entropy(
    q: Posteriors,
    *,
    n_samples: int = DEFAULT_SAMPLES,
    target_stderr: float | None = None,
    population: bool = True,
    random_state: RandomState = None,
) -> Estimate:
    """The differential entropy -E log q(z). The value is biased low.

    Parameters
    ----------
    q : Mixture
    n_samples, target_stderr, population, random_state
        As for `divergence`.

    Returns
    -------
    Estimate
        In nats.
    """
    mc = MonteCarlo(q, n_samples, population, random_state)
    return with_warnings(mc.to_target(measure_entropy, target_stderr)[0])


def total_correlation(
    q: Posteriors,
    *,
    n_samples: int | None = None,
    target_stderr: float | None = None,
    population: bool = True,
    random_state: RandomState = None,
) -> Estimate:
    """KL(q ‖ Π_j q_j), which is 0 for independent dimensions.

    Where components barely overlap the value is far too high, and only the interval is of use.

    Parameters
    ----------
    q : Mixture
    n_samples : int, optional
        10,000 by default. A large mixture takes 500 where a control variate makes up for that.
    target_stderr, population, random_state
        As for `divergence`.

    Returns
    -------
    Estimate
        In nats.
    """
    q = as_mixture(q)
    rng = generator(random_state)
    if n_samples is None and target_stderr is None and q._gaussian and len(q) * q.dim >= _LARGE:
        estimate = _from_few_draws(q, population, rng)
        if estimate:
            return with_warnings(estimate)
    mc = MonteCarlo(q, DEFAULT_SAMPLES if n_samples is None else n_samples, population, rng)
    return with_warnings(mc.to_target(_total_correlation_alone, target_stderr)[0])


def mutual_information(
    q: Posteriors,
    *,
    n_samples: int = DEFAULT_SAMPLES,
    target_stderr: float | None = None,
    population: bool = True,
    random_state: RandomState = None,
) -> Estimate:
    """I(x; z) = E_x KL(q(z|x) ‖ q(z)). The value is at most log N.

    Parameters
    ----------
    q : Mixture
    n_samples, target_stderr, population, random_state
        As for `divergence`.

    Returns
    -------
    Estimate
        In nats. A note says when it is near log N, and so only a lower bound.

    Examples
    --------
    >>> import headwater as hw
    >>> q = hw.measure.Mixture([[-1.0], [1.0]], std=1.0)
    >>> e = hw.measure.mutual_information(q, population=False, target_stderr=1e-3, random_state=0)
    >>> round(e.value, 2)
    0.34
    """
    mc = MonteCarlo(q, n_samples, population, random_state)
    return with_warnings(mc.to_target(measure_mutual_information, target_stderr)[0])


def dimension_wise_kl(
    q: Posteriors,
    *,
    prior: Prior = None,
    n_samples: int = DEFAULT_SAMPLES,
    target_stderr: float | None = None,
    population: bool = True,
    random_state: RandomState = None,
) -> Estimate:
    """Σ_j KL(q_j ‖ p_j): how far each dimension alone is from the prior.

    Parameters
    ----------
    q : Mixture
    prior : optional
        As for `divergence`, with independent coordinates.
    n_samples, target_stderr, population, random_state
        As for `divergence`.

    Returns
    -------
    Estimate
        The sum in nats, with each of the d terms in `dimensions`.
    """
    mc = MonteCarlo(q, n_samples, population, random_state)
    measure = partial(measure_dimension_wise_kl, prior=PriorDensity(mc.q, prior))
    return with_warnings(mc.to_target(measure, target_stderr)[0])


def kl_split(
    q: Posteriors,
    *,
    prior: Prior = None,
    n_samples: int = DEFAULT_SAMPLES,
    population: bool = True,
    random_state: RandomState = None,
) -> KLSplit:
    """The ELBO's KL term as mutual information + total correlation + dimension-wise KL.

    This is the split of Chen et al. (2018), without their estimator's constant offsets. With a
    Gaussian prior the total is the closed form.

    Parameters
    ----------
    q : Mixture
    prior : optional
        As for `divergence`, with independent coordinates.
    n_samples, population, random_state
        As for `divergence`.

    Returns
    -------
    KLSplit
    """
    mc = MonteCarlo(q, n_samples, population, random_state)
    with serial_blas():
        split = measure_split(mc, PriorDensity(mc.q, prior))
    for note in dict.fromkeys(note for part in vars(split).values() for note in part.notes):
        warn(note)
    return split


def _unit_variances(parts: AnyComponents) -> tuple[Array, Array]:
    """Each mean's variance over the data, and its standard error."""
    rows = effective_count(parts.weights)
    centre = parts.total(lambda p: p.weights @ p.mean)
    variance = parts.total(lambda p: p.weights @ (p.mean - centre) ** 2)
    spread = parts.total(lambda p: p.weights**2 @ ((p.mean - centre) ** 2 - variance) ** 2)
    return variance, np.sqrt(spread * rows / max(rows - 1, 1))


def measure_active_units(q: Mixture, threshold: float = ACTIVE_VARIANCE) -> Estimate:
    if not q._gaussian:
        q = Mixture(q.mean, std=1.0, weights=q.weights)  # only the means count
    variance, error = robust = _unit_variances(q._parts)
    outliers = q._parts.per_row(lambda p: outlying_rows(p.mean))
    notes = []
    kept = q.weights * ~outliers
    if outliers.any() and kept.sum() > 0.5:
        robust = _unit_variances(q._parts.reweighted(kept / kept.sum()))
    spurious = (variance > threshold) & (robust[0] <= threshold)
    if spurious.any():
        variance, error = np.where(spurious, robust, (variance, error))
        notes.append(
            f"Only a few outlying rows make dimension {listing(np.flatnonzero(spurious))} active, "
            "so they were left out there. Check for codes of missing values, such as -9999."
        )
    each = tuple(
        Estimate(f"variance of mean {j}", v, (max(v - Z * e, 0.0), v + Z * e), data_stderr=e)
        for j, (v, e) in enumerate(zip(variance.tolist(), error.tolist(), strict=True))
    )
    count, surely, maybe = (float((variance + k * Z * error > threshold).sum()) for k in (0, -1, 1))
    chance = special.ndtr((variance - threshold) / np.maximum(error, 1e-100))
    stderr = math.sqrt(chance @ (1 - chance)) if surely < maybe else 0.0
    return Estimate("active units", count, (surely, maybe), 0.0, stderr, 0, tuple(notes), each)


def active_units(q: Posteriors, *, threshold: float = ACTIVE_VARIANCE) -> Estimate:
    """How many dimensions have a posterior mean that varies over the data.

    Parameters
    ----------
    q : Mixture
    threshold : float
        The variance to exceed. The default suits a prior of variance 1.

    Returns
    -------
    Estimate
        Its interval runs from the number that surely exceed it to the number that may, and its
        `dimensions` hold the variances. One that only outliers make active does not count.
    """
    return with_warnings(
        measure_active_units(as_mixture(q), check_positive("threshold", threshold))
    )


@dataclass(frozen=True)
class LatentSpace(Result):
    """The result of `latent_space`.

    Attributes
    ----------
    rows, dimensions : int
    estimates : dict
        An `Estimate` for "kl" and each other divergence, "entropy", "mutual_information",
        "total_correlation" and "active_units". If the prior's coordinates are independent, also
        for "dimension_wise_kl" and "elbo_kl".
    rates : dict
        The `Rates` of each divergence, where the rows are a sample.
    notes : tuple of str
        What concerns them all. Each estimate has its own too.
    """

    rows: int
    dimensions: int
    estimates: dict[str, Estimate]
    rates: dict[str, Rates]
    notes: Notes
    _curve: Callable[[], Curve] = field(repr=False, compare=False)  # run only for a figure

    @property
    def summary(self) -> str:
        """The main intervals, in words."""

        def between(key: str) -> str:
            low, _, high = self.estimates[key].cells[2].partition(" to ")
            return low if low == high else f"between {low} and {high}"

        active = counted(int(self.estimates["active_units"].value), "active dimension")
        return (
            f"The aggregate posterior's KL divergence from the prior is {between('kl')} nats. "
            f"Its total correlation (0 if independent) is {between('total_correlation')}, and its "
            f"mutual information with the data is {between('mutual_information')}. "
            f"It has {active} of {self.dimensions}."
        )

    def sections(self) -> list[Section]:
        def draw(figure: "Figure") -> None:
            from headwater.plot.latent import draw_latent_space

            draw_latent_space(self._curve(), self.estimates.values(), figure)

        reading = (
            "A value describes these rows. Its interval is for the population that they came "
            "from, and includes the bias of having finitely many. Logarithms are natural."
        )
        caption = "If the line has not levelled off, the value is still biased: add rows."
        proven = [rate.summary for rate in self.rates.values()]
        proven += dict.fromkeys(note for rate in self.rates.values() for note in rate.notes)
        return [
            *estimate_sections(list(self.estimates.values()), reading),
            Section("", points=self.notes),
            Section("More rows, and each dimension", caption, draw=draw, html_only=True),
            Section("Proven rates in the number of rows N" if proven else "", points=proven),
        ]

    def to_dict(self) -> Plain:
        """Ready for JSON, with each estimate under its own key.

        Returns
        -------
        dict
        """
        data = super().to_dict()
        estimates = data.pop("estimates")
        return data | estimates


def _named_generator(name: str) -> Generator:
    """From a name such as kl, or alpha=0.5."""
    family, _, order = name.partition("=")
    if family not in ("alpha", "beta"):
        return make_generator(name)
    try:
        value = float(order)
    except ValueError:
        raise InputError(f"The divergence {name!r} needs an order, as in {family}=0.7.") from None
    return make_generator(family, **{family: value})


def latent_space(
    q: Posteriors,
    divergences: Sequence[str] = ("hellinger",),
    *,
    prior: Prior = None,
    n_samples: int = DEFAULT_SAMPLES,
    target_stderr: float | None = None,
    population: bool = True,
    random_state: RandomState = None,
) -> LatentSpace:
    """Every measure of a posterior from one set of draws, as `headwater measure` gives them.

    Parameters
    ----------
    q : Mixture or PyTorch distribution
        Whose means and marginal densities are known.
    divergences : sequence of str
        Those to report beside KL, such as "js" or "alpha=0.5".
    prior, n_samples, target_stderr, population, random_state
        As for `divergence`. The target applies to KL.

    Returns
    -------
    LatentSpace
        Its notes are printed with it, and are not raised as warnings.
    """
    mc = MonteCarlo(q, n_samples, population, random_state)
    q = mc.q
    generators = {name: _named_generator(name) for name in ("kl", *as_sequence(divergences))}
    density = PriorDensity(q, prior)
    notes = []
    kl, mc = mc.to_target(partial(measure_divergence, f=KL, prior=density), target_stderr)
    estimates = {"kl": kl}
    with serial_blas():
        for name, f in generators.items():
            if f is not KL:
                estimates[name] = measure_divergence(mc, f, density)
        estimates["entropy"] = measure_entropy(mc)
        try:
            estimates |= vars(measure_split(mc, density))
            estimates["elbo_kl"] = estimates.pop("total")
        except InputError as error:
            notes.append(f"KL is not split. {error}")
            estimates["mutual_information"] = measure_mutual_information(mc)
            estimates["total_correlation"] = measure_total_correlation(mc)
    estimates["active_units"] = measure_active_units(q)
    rates = {name: measure_rates(q, density, f) for name, f in generators.items() if mc.population}
    if not mc.population:
        notes.append("The intervals are for this mixture itself, not for a population.")
    seed = int(mc.rng.integers(2**31))
    against_rows = partial(curve, q, prior=prior, population=population, random_state=seed)
    return LatentSpace(len(q), q.dim, estimates, rates, tuple(notes), against_rows)
