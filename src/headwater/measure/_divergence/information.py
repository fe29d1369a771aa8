"""Entropy, total correlation, mutual information, and the split of the ELBO's KL term."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import special

from headwater.core.arrays import Array
from headwater.core.errors import InputError, listing, warn
from headwater.core.parallel import serial_blas
from headwater.core.validation import check_positive, generator
from headwater.measure._divergence.gaussians import component_kl
from headwater.measure._divergence.tails import kl_diverges
from headwater.measure._estimate import Estimate, with_warnings
from headwater.measure._mixture.components import Components
from headwater.measure._mixture.draws import Average, Z, effective_count
from headwater.measure._mixture.mixture import Mixture, as_mixture
from headwater.measure._mixture.monte_carlo import (
    DEFAULT_SAMPLES,
    MonteCarlo,
    draw_from,
    to_target_stderr,
    within,
)
from headwater.measure._mixture.priors import OUTSIDE, PriorDensity, prior_of
from headwater.measure._mixture.sharded import AnyComponents
from headwater.measure.tables import outlying_rows

ACTIVE_VARIANCE = 0.01
_FEW_SAMPLES = 500
_LARGE = 250_000  # rows times dimensions


def measure_entropy(mc: MonteCarlo) -> Estimate:
    average = mc.draws.average
    value = average(-mc.joint.high)
    return mc.estimate("entropy", value, value.low, average(-mc.joint_low).high)


def measure_mutual_information(mc: MonteCarlo) -> Estimate:
    own, average = mc.draws.log_own, mc.draws.average
    value = average(own - mc.joint.high)
    high = average(own - mc.joint_low).high
    found = within(mc.estimate("mutual information", value, value.low, high), 0.0)
    ceiling = float(special.entr(mc.q.weights).sum())
    if mc.population and value.value > max(ceiling - 1, 0.8 * ceiling):
        note = (
            f"Mutual information is at or near its ceiling of log N = {ceiling:.2f}, the most that "
            f"{len(mc.q):,} rows can show. The value is only a lower bound."
        )
        return replace(found, notes=(*found.notes, note))
    return found


def _control(mc: MonteCarlo, terms: Array) -> Array:
    """What to subtract from total correlation's terms: of mean 0, and most of their noise.

    Where components do not overlap, a term is nearly log q(z|x) - log N(z), whose mean is known.
    """
    if not isinstance(mc.parts, Components) or len(mc.q) == 1 or mc.own_share < 0.5:
        return np.zeros(len(terms))
    normal = mc.parts.diagonal
    control = mc.draws.log_own - normal.log_sum(mc.points, None, False, "numba")
    centred = control - control.mean()
    slope = centred @ terms / max(centred @ centred, 1e-20)
    return slope * (control - mc.q.weights @ component_kl(mc.parts, normal))


def _controlled_average(mc: MonteCarlo, terms: Array, control: Array) -> Average:
    return mc.draws.average(terms - control, influence=terms)


def measure_total_correlation(mc: MonteCarlo, controlled: bool = False) -> Estimate:
    if mc.q.dim == 1:
        return Estimate("total correlation", 0.0, (0.0, 0.0))
    joint, product = mc.joint.high, mc.marginals.high.sum(1)
    control = _control(mc, joint - product) if controlled else np.zeros(len(joint))
    value = _controlled_average(mc, joint - product, control)
    low = mc.draws.average(mc.joint_low - product).low
    high = _controlled_average(mc, joint - mc.marginals_low.sum(axis=1), control).high
    return within(mc.estimate("total correlation", value, low, high), 0.0)


def _from_few_draws(q: Mixture, population: bool, rng: np.random.Generator) -> Estimate | None:
    """Total correlation from few draws, if a control variate makes that as precise as all."""
    with serial_blas():
        if draw_from(q, 16, population, rng).own_share < 0.9:
            return None
        mc = draw_from(q, _FEW_SAMPLES, population, rng)
        plain = mc.draws.average(mc.joint.high - mc.marginals.high.sum(1))
        found = measure_total_correlation(mc, controlled=True)
    usual = plain.monte_carlo * _FEW_SAMPLES / DEFAULT_SAMPLES
    return found if found.monte_carlo_stderr**2 <= usual else None


def measure_dimension_wise_kl(mc: MonteCarlo, prior: PriorDensity) -> Estimate:
    log_prior = prior.coordinate_log_probs(mc.points)
    prior.check_normalised((log_prior - mc.marginals.high).ravel())
    if log_prior.min() <= OUTSIDE or (not mc.q._gaussian and kl_diverges(mc.q, prior)):
        raise InputError(
            "q has mass where the prior has none, or far heavier tails, so KL is infinite. Widen "
            "the prior."
        )
    high, low = mc.marginals.high - log_prior, mc.marginals_low - log_prior

    def summed(quantity: str, columns: slice) -> Estimate:
        value, bound = (mc.draws.average(x[:, columns].sum(axis=1)) for x in (high, low))
        return within(mc.estimate(quantity, value, bound.low, value.high, joint=False), 0.0)

    each = (summed(f"KL of dimension {j}", slice(j, j + 1)) for j in range(mc.q.dim))
    return replace(summed("dimension-wise KL", slice(None)), dimensions=tuple(each))


@dataclass(frozen=True)
class KLSplit:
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

    def _estimates(self) -> list[Estimate]:
        return [getattr(self, field.name) for field in fields(self)]

    def to_dict(self) -> dict[str, Any]:
        """Each estimate's `to_dict`, by name.

        Returns
        -------
        dict
        """
        return {field.name: getattr(self, field.name).to_dict() for field in fields(self)}

    def __str__(self) -> str:
        return "\n".join(map(str, self._estimates()))


def _shifted(estimate: Estimate, shift: float) -> Estimate:
    low, high = (limit + shift for limit in estimate.interval)
    low = min(low, 0.0) if estimate.interval[0] == 0 else low
    return within(replace(estimate, value=estimate.value + shift, interval=(low, high)), 0.0)


def measure_split(mc: MonteCarlo, prior: PriorDensity) -> KLSplit:
    by_dimension = measure_dimension_wise_kl(mc, prior)
    parts = [measure_mutual_information(mc), measure_total_correlation(mc)]
    own, joint, log_prior = mc.draws.log_own, mc.joint.high, prior.log_prob(mc.points)
    total = mc.draws.average(own - log_prior)
    if prior.gaussian is not None and mc.q._gaussian:
        # The total is known exactly, so each part is corrected by its regression on the draws'
        # error in it. The slopes sum to 1, which makes the parts add up.
        exact = np.concatenate(mc.parts.each_shard(partial(component_kl, prior=prior.gaussian)))
        total = mc.draws.exact_average(exact, mc.q.weights)
        whole = own - log_prior
        error, whole = total.value - whole.mean(), whole - whole.mean()
        marginals = mc.marginals.high - prior.coordinate_log_probs(mc.points)
        product = mc.marginals.high.sum(axis=1)
        terms = np.column_stack([own - joint, joint - product, marginals])
        shifts = (error * (whole @ terms) / max(whole @ whole, 1e-20)).tolist()
        if mc.q.dim == 1:
            shifts[1] = 0.0
        parts = list(map(_shifted, parts, shifts))
        each = tuple(map(_shifted, by_dimension.dimensions, shifts[2:]))
        rest = total.value - sum(part.value for part in parts) - by_dimension.value
        by_dimension = replace(_shifted(by_dimension, rest), dimensions=each)
    whole_term = mc.estimate("KL term of the ELBO", total, total.low, total.high, joint=False)
    return KLSplit(within(whole_term, 0.0), parts[0], parts[1], by_dimension)


def entropy(
    q: Any,
    *,
    n_samples: int = DEFAULT_SAMPLES,
    target_stderr: float | None = None,
    population: bool = True,
    random_state: Any = None,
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
    options = n_samples, target_stderr, population, random_state
    return with_warnings(to_target_stderr(measure_entropy, q, *options))


def total_correlation(
    q: Any,
    *,
    n_samples: int | None = None,
    target_stderr: float | None = None,
    population: bool = True,
    random_state: Any = None,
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
    rng, found = generator(random_state), None
    if n_samples is None and target_stderr is None and q._gaussian and len(q) * q.dim >= _LARGE:
        found = _from_few_draws(q, population, rng)
    options = DEFAULT_SAMPLES if n_samples is None else n_samples, target_stderr, population, rng
    measure = partial(measure_total_correlation, controlled=True)
    return with_warnings(found or to_target_stderr(measure, q, *options))


def mutual_information(
    q: Any,
    *,
    n_samples: int = DEFAULT_SAMPLES,
    target_stderr: float | None = None,
    population: bool = True,
    random_state: Any = None,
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
    options = n_samples, target_stderr, population, random_state
    return with_warnings(to_target_stderr(measure_mutual_information, q, *options))


def dimension_wise_kl(
    q: Any,
    *,
    prior: Any = None,
    n_samples: int = DEFAULT_SAMPLES,
    target_stderr: float | None = None,
    population: bool = True,
    random_state: Any = None,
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
    q = as_mixture(q)
    measure = partial(measure_dimension_wise_kl, prior=prior_of(q, prior))
    return with_warnings(
        to_target_stderr(measure, q, n_samples, target_stderr, population, random_state)
    )


def kl_split(
    q: Any,
    *,
    prior: Any = None,
    n_samples: int = DEFAULT_SAMPLES,
    population: bool = True,
    random_state: Any = None,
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
    q = as_mixture(q)
    with serial_blas():
        mc = draw_from(q, n_samples, population, random_state)
        split = measure_split(mc, prior_of(q, prior))
    for note in dict.fromkeys(note for part in split._estimates() for note in part.notes):
        warn(note)
    return split


def _unit_variances(parts: AnyComponents) -> tuple[Array, Array]:
    """Each mean's variance over the data, and its standard error."""

    def total(term: Callable[[Components], Array]) -> Array:
        return np.sum(parts.each_shard(term), axis=0)

    rows, centre = effective_count(parts.weights), total(lambda p: p.weights @ p.mean)
    variance = total(lambda p: p.weights @ (p.mean - centre) ** 2)
    spread = total(lambda p: p.weights**2 @ ((p.mean - centre) ** 2 - variance) ** 2)
    return variance, np.sqrt(spread * rows / max(rows - 1, 1))


def measure_active_units(q: Mixture, threshold: float = ACTIVE_VARIANCE) -> Estimate:
    if not q._gaussian:
        q = Mixture(q.mean, std=1.0, weights=q.weights)  # only the means count
    variance, error = robust = _unit_variances(q._parts)
    outliers, notes = np.concatenate(q._parts.each_shard(lambda p: outlying_rows(p.mean))), []
    if outliers.any() and (kept := q.weights * ~outliers).sum() > 0.5:
        robust = _unit_variances(q._parts.reweighted(kept / kept.sum()))
    if (spurious := (variance > threshold) & (robust[0] <= threshold)).any():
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


def active_units(q: Mixture, *, threshold: float = ACTIVE_VARIANCE) -> Estimate:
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
    q = as_mixture(q)
    return with_warnings(measure_active_units(q, check_positive("threshold", threshold)))
