"""Everything about one posterior, from one set of draws. For the commands; not public."""

from collections.abc import Sequence

from headwater.core.errors import InputError
from headwater.core.parallel import serial_blas
from headwater.measure._divergence import information
from headwater.measure._divergence.divergence import measure_divergence
from headwater.measure._divergence.generators import KL, make_generator
from headwater.measure._divergence.information import ACTIVE_VARIANCE
from headwater.measure._divergence.proposals import choose_proposal
from headwater.measure._divergence.rates import Rates, measure_rates
from headwater.measure._estimate import Estimate
from headwater.measure._mixture.mixture import Mixture
from headwater.measure._mixture.monte_carlo import MonteCarlo, to_target_stderr
from headwater.measure._mixture.priors import PriorDensity

__all__ = ["ACTIVE_VARIANCE", "measure_posterior", "posterior_rates"]


def _parsed(name: str) -> tuple[str, float | None, float | None]:
    """The family, alpha and beta of a name such as kl, or alpha=0.5."""
    family, _, order = name.partition("=")
    if family not in ("alpha", "beta"):
        return name, None, None
    try:
        value = float(order)
    except ValueError:
        raise InputError(f"--f is {name!r}; give its order too, as in --f {family}=0.7.") from None
    return (family, value, None) if family == "alpha" else (family, None, value)


def posterior_rates(q: Mixture, prior: Mixture | None, names: Sequence[str]) -> dict[str, Rates]:
    density = PriorDensity(prior, q.dim)
    return {name: measure_rates(q, density, *_parsed(name)) for name in ("kl", *names)}


def measure_posterior(
    q: Mixture,
    prior: Mixture | None,
    divergences: Sequence[str],
    n_samples: int,
    target_stderr: float | None,
    population: bool,
    seed: int,
) -> dict[str, Estimate]:
    """Each estimate under its JSON key. `target_stderr` is that of the KL divergence."""
    generators = {name: make_generator(*_parsed(name)) for name in divergences if name != "kl"}
    density = PriorDensity(prior, q.dim)
    latest: list[MonteCarlo] = []

    def kl(mc: MonteCarlo) -> Estimate:
        latest[:] = [mc]
        return measure_divergence(mc, KL, density, "mixture")

    found, mc = (
        {"kl": to_target_stderr(kl, q, n_samples, target_stderr, population, seed)},
        latest[0],
    )
    with serial_blas():
        for name, f in generators.items():
            proposal = choose_proposal("auto", f, density, q)
            found[name] = measure_divergence(mc, f, density, proposal)
        found["entropy"] = information.measure_entropy(mc)
        try:
            split = information.measure_split(mc, density)
        except InputError:  # only a prior with independent coordinates splits
            found["mutual_information"] = information.measure_mutual_information(mc)
            found["total_correlation"] = information.measure_total_correlation(mc)
        else:
            found |= vars(split)
            found["elbo_kl"] = found.pop("total")
    return found | {"active_units": information.measure_active_units(q)}
