"""From fitted effects and their residuals to a model that can be sampled and written."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np
from scipy import stats

from headwater.causal._scm import syntax
from headwater.causal._scm.distributions import Distribution
from headwater.causal._scm.sem import SEM
from headwater.causal._scm.syntax import Node, spell
from headwater.causal.measurements import fresh, identifiers, unit_scale
from headwater.core.arrays import Array
from headwater.core.errors import listing, warn

_MOST_STEPS = 24  # of a quantile function that is written out
_MOST_ROWS = 20_000  # that are compared with each named distribution
# A distribution is kept within this Kolmogorov distance, or within chance where that is more.
_CLOSE = 0.015


def written_sum(
    terms: Iterable[tuple[str, float]], constant: float = 0.0, digits: int | None = None
) -> str:
    """A weighted sum of texts, each of which is a name, a call, a product or in brackets."""
    return syntax.show(syntax.weighted_sum(terms, constant), digits)


def added(first: str, second: str) -> str:
    return f"{first} + {second}".removeprefix("0 + ").replace("+ -", "- ")


def _candidates(noise: Array) -> Iterator[Distribution]:
    """Distributions with the tails of the noise, or with the size of its skew."""
    yield from map(Distribution, ("normal", "uniform", "laplace", "logistic"))
    excess = stats.kurtosis(noise)
    if excess > 0.1:
        for freedom in (3.0, 4 + 6 / excess):
            yield Distribution("student_t", (round(freedom, 1),))
    skew = abs(stats.skew(noise))
    if skew > 0.1:
        for shape in (1.0, 4 / skew**2):
            yield Distribution("gamma", (float(f"{shape:.3g}"),))
        variation = 2 * np.sinh(np.arcsinh(skew / 2) / 3)  # a lognormal's deviation over its mean
        yield Distribution("lognormal", (float(f"{np.sqrt(np.log1p(variation**2)):.3g}"),))


def _named_distribution(noise: Array) -> tuple[Distribution, float] | None:
    """For standardised noise, the normal distribution if it fits, or else the closest fit.

    With it comes the factor that gives it the noise's variance and the direction of its skew.
    """
    ordered = np.sort(noise)[:: -(-len(noise) // _MOST_ROWS)]
    shares = (np.arange(len(ordered)) + 0.5) / len(ordered)
    chance = 1.3 / np.sqrt(len(ordered))
    best = None
    least = max(_CLOSE, chance)
    for distribution in _candidates(noise):
        mean, variance = distribution.moments()
        is_mirrored = distribution.family in ("gamma", "lognormal") and stats.skew(noise) < 0
        factor = (-1 if is_mirrored else 1) / np.sqrt(variance)
        distance = abs(np.sort(distribution.scipy().cdf(mean + ordered / factor)) - shares).max()
        if distance < least:
            best = distribution, factor
            least = distance
        if distribution.family == "normal" and distance < chance:
            break
    return best


def _quantile_function(noise: Array, uniform: str) -> str:
    """Steps for noise with few values. For other noise, straight pieces with the same mean."""
    levels, counts = np.unique(noise, return_counts=True)
    if len(levels) <= _MOST_STEPS:
        text = spell(levels[0])
        for share, level in zip(np.cumsum(counts) / len(noise), levels[1:], strict=False):
            text = f"where({uniform} > {spell(share)}, {spell(level)}, {text})"
        return text
    ends = np.sin(np.linspace(0, np.pi / 2, _MOST_STEPS + 1)) ** 2
    ends = np.unique(np.r_[ends, 0.001, 0.999].round(4))
    heights = np.quantile(noise, np.clip(ends, 1e-4, 1 - 1e-4))
    heights += noise.mean() - np.trapezoid(heights, ends)
    ramps = (
        f"clip(({uniform} - {start})/{end - start:.4g}, 0, 1)" for start, end in pairwise(ends)
    )
    return written_sum(zip(ramps, np.diff(heights), strict=True), heights[0])


def variable_names(names: Sequence[str]) -> list[str]:
    usable = identifiers(names)
    changed = [f"{a!r} is {b}" for a, b in zip(names, usable, strict=True) if a != b]
    if changed:
        warn(f"A name in an equation is letters, digits and underscores, so {listing(changed)}.")
    return usable


def noise_like(key: str, residual: Array, taken: set[str], noise: dict[str, Node | str]) -> str:
    """An expression distributed as the residual, mean included. Its draws go into `noise`."""
    symbol = fresh(f"E_{key}", taken)
    if np.ptp(residual) == 0:
        return spell(residual[0])
    standard, scale = unit_scale(residual)
    has_few_values = len(np.unique(residual)) <= min(_MOST_STEPS, len(residual) // 4)
    named = None if has_few_values else _named_distribution(standard)
    if named:
        distribution, factor = named
        family, shape = distribution
        noise[symbol] = distribution.expression() if shape else f"{family}(0, 1)"
        weight = factor * float(scale)
        return written_sum([(symbol, weight)], residual.mean() - weight * distribution.moments()[0])
    uniform = fresh(f"U_{key}", taken)
    noise[uniform] = "uniform(0, 1)"
    noise[symbol] = _quantile_function(residual, uniform)
    return symbol


def model_of(names: Sequence[str], parts: Sequence[str], residuals: Sequence[Array]) -> SEM:
    """Each variable is its part plus independent noise like its residual, constant included."""
    taken = set(names)
    noise: dict[str, Node | str] = {}
    equations = {
        key: added(part, noise_like(key, residual, taken, noise))
        for key, part, residual in zip(names, parts, residuals, strict=True)
    }
    return SEM(equations, noise)


def linear_model(names: Sequence[str], effects: Array, residuals: Sequence[Array]) -> SEM:
    """`effects[i, j]` is that of j on i, and `residuals[i]` is what they leave of i."""
    usable = variable_names(names)
    parts = [written_sum(zip(usable, row, strict=True)) for row in effects]
    return model_of(usable, parts, residuals)
