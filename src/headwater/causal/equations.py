"""From fitted effects and their residuals to a model that can be sampled and written."""

from collections.abc import Iterator, Sequence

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


def _candidates(noise: Array) -> Iterator[tuple[Distribution, float]]:
    """Distributions with the skew or tails of the noise, each with the sign that it needs."""
    skew, excess = stats.skew(noise), stats.kurtosis(noise)
    for family in ("uniform", "laplace", "logistic"):
        yield Distribution(family), 1.0
    if excess > 0.1:
        for freedom in (3.0, 4 + 6 / excess):
            yield Distribution("student_t", (round(freedom, 1),)), 1.0
    if abs(skew) > 0.1:
        for shape in (1.0, float(f"{4 / skew**2:.3g}")):
            yield Distribution("gamma", (shape,)), np.sign(skew)
        root = 2 * np.sinh(np.arcsinh(abs(skew) / 2) / 3)
        yield (
            Distribution("lognormal", (float(f"{np.sqrt(np.log1p(root**2)):.3g}"),)),
            np.sign(skew),
        )


def _named_distribution(noise: Array) -> tuple[Distribution, float] | None:
    """For standardised noise, the normal distribution if it fits, or else the closest fit."""
    ordered = np.sort(noise)[:: -(-len(noise) // _MOST_ROWS)]
    shares = (np.arange(len(ordered)) + 0.5) / len(ordered)

    def distance(entry: tuple[Distribution, float]) -> float:
        mean, variance = entry[0].moments()
        below = entry[0].scipy().cdf(mean + entry[1] * np.sqrt(variance) * ordered)
        return float(np.abs((below if entry[1] > 0 else 1 - below) - shares).max())

    chance, normal = 1.3 / np.sqrt(len(ordered)), (Distribution("normal"), 1.0)
    if distance(normal) < chance:
        return normal
    best = min([normal, *_candidates(noise)], key=distance)
    return best if distance(best) < max(_CLOSE, chance) else None


def _quantile_function(noise: Array, uniform: str) -> str:
    """Steps for noise with few values. For other noise, straight pieces with the same mean."""
    levels, counts = np.unique(noise, return_counts=True)
    if len(levels) <= _MOST_STEPS:
        text = spell(float(levels[0]))
        for share, level in zip(np.cumsum(counts) / len(noise), levels[1:], strict=False):
            text = f"where({uniform} > {spell(float(share))}, {spell(float(level))}, {text})"
        return text
    ends = np.sin(np.linspace(0, np.pi / 2, _MOST_STEPS + 1)) ** 2
    ends = np.unique(np.r_[ends, 0.001, 0.999].round(4))
    heights = np.quantile(noise, np.clip(ends, 1e-4, 1 - 1e-4))
    heights += noise.mean() - np.trapezoid(heights, ends)
    pieces = zip(ends.tolist(), np.diff(ends).tolist(), np.diff(heights).tolist(), strict=False)
    return spell(float(heights[0])) + "".join(
        f" + {rise:.8g}*clip(({uniform} - {start})/{width:.4g}, 0, 1)"
        for start, width, rise in pieces
        if rise
    )


def variable_names(names: Sequence[str]) -> list[str]:
    usable = identifiers(names)
    changed = [f"{a!r} is {b}" for a, b in zip(names, usable, strict=True) if a != b]
    if changed:
        warn(f"A name in an equation is letters, digits and underscores, so {listing(changed)}.")
    return usable


def linear_part(names: Sequence[str], weights: Array) -> Node:
    return syntax.weighted_sum(zip(names, weights.tolist(), strict=True))


def noise_like(key: str, residual: Array, taken: set[str], noise: dict[str, Node | str]) -> str:
    """An expression distributed as the residual, mean included. Its draws go into `noise`."""
    symbol, constant = fresh(f"E_{key}", taken), float(residual[0])
    if np.ptp(residual) == 0:
        return spell(constant)
    standard, scale = unit_scale(residual[:, None])
    few = len(np.unique(residual)) <= min(_MOST_STEPS, len(residual) // 4)
    named = None if few else _named_distribution(standard[:, 0])
    if named:
        mean, variance = named[0].moments()
        weight = float(named[1] * scale[0] / np.sqrt(variance))
        noise[symbol] = named[0].expression() if named[0].shape else f"{named[0].family}(0, 1)"
        return syntax.show(
            syntax.weighted_sum([(symbol, weight)], float(residual.mean() - weight * mean))
        )
    uniform = fresh(f"U_{key}", taken)
    noise[uniform] = "uniform(0, 1)"
    noise[symbol] = _quantile_function(residual, uniform)
    return symbol


def model_of(names: Sequence[str], parts: Sequence[Node], residuals: Sequence[Array]) -> SEM:
    """Each variable is its part plus independent noise like its residual, constant included."""
    taken, equations = set(names), {}
    noise: dict[str, Node | str] = {}
    for key, part, residual in zip(names, parts, residuals, strict=True):
        text = f"{syntax.show(part)} + {noise_like(key, residual, taken, noise)}"
        equations[key] = text.removeprefix("0 + ").replace("+ -", "- ")
    return SEM(equations, noise)


def linear_model(
    names: Sequence[str], effects: Array, values: Array, free: Array | None = None
) -> SEM:
    """`free` is a mask of the values that followed their equations, if not all did."""
    usable, residuals = variable_names(names), list((values - values @ effects.T).T)
    if free is not None:
        residuals = [
            x[rows] if rows.any() else x for x, rows in zip(residuals, free.T, strict=True)
        ]
    return model_of(usable, [linear_part(usable, row) for row in effects], residuals)
