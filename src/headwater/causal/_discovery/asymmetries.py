"""The ways in which a pair of variables looks different from its two ends."""

from typing import NamedTuple

import numpy as np
from scipy import special

from headwater.causal._discovery.noise_models import (
    Smoother,
    additive,
    location_scale,
    post_nonlinear,
)
from headwater.causal.measurements import POINT_MASS
from headwater.core.arrays import Array, standardise
from headwater.core.stats.marginals import normal_scores
from headwater.measure.independence import dithered, entropy, hsic, negentropy

MODELS = {"additive": additive, "location-scale": location_scale, "post-nonlinear": post_nonlinear}


class Variable(NamedTuple):
    values: Array  # standardised
    spread: Array  # the same, with ties spread over the cell that rounding would have emptied

    @staticmethod
    def untied(values: Array, rng: np.random.Generator) -> Array:
        levels, level, counts = np.unique(values, return_inverse=True, return_counts=True)
        gaps = np.diff(levels)
        cell = np.minimum(np.append(gaps, np.inf), np.append(np.inf, gaps))
        cell = np.maximum(cell, np.median(gaps)) * (counts > 1)
        shift = np.full(len(levels), -0.5)
        # A point mass at a sensor's floor or ceiling stands for a tail that was cut off.
        for end, beside, outward in ((0, 1, -1.0), (-1, -2, 0.0)):
            if len(levels) > 2 * POINT_MASS and counts[end] > POINT_MASS * counts[beside]:
                nearest = np.sort(np.abs(values - levels[end]))
                cell[end], shift[end] = nearest[min(2 * counts[end], len(values) - 1)], outward
        return values + cell[level] * (shift[level] + rng.random(len(values)))

    @classmethod
    def of(cls, values: Array, rng: np.random.Generator) -> "Variable":
        spread = cls.untied(values, rng)
        return cls((values - spread.mean()) / spread.std(), standardise(spread[:, None])[:, 0])


class OneWay(NamedTuple):
    """What speaks against one direction. Only differences from the other direction have meaning."""

    costs: dict[str, float]
    p_values: dict[str, float]  # for each model, of its noise being independent of the cause
    unexplained: float  # the deviation of the additive noise, as a share of the effect's


def one_way(cause: Variable, effect: Variable, seed: int) -> OneWay:
    x, y, rows = cause.values, effect.spread, len(cause.values)
    smoother, own = Smoother(x), entropy(cause.spread)
    noises = [fit(smoother, y) for fit in MODELS.values()]
    residuals = np.column_stack([noise.values for noise in noises])
    found = hsic(x[:, None], dithered(residuals, np.random.default_rng(seed), 0.05))
    costs = {}
    for name, noise, size in zip(MODELS, noises, found.size[0], strict=True):
        costs[f"{name} dependence"] = np.log(size + 4 / rows)
        costs[f"{name} likelihood"] = own + entropy(noise.values) + noise.log_stretch
    error, reach = noises[0].values, np.ptp(np.quantile(y, [0.002, 0.998]))
    costs["igci"] = np.log(np.ptp(cause.spread)) - own
    costs["regression error"] = np.log(error.std() / reach + 1e-3)
    scaled = noises[1]
    ranked = location_scale(Smoother(normal_scores(x, 0.5)), normal_scores(y, 0.5))
    costs["local error"] = np.log(np.abs(scaled.values).mean() + 1e-3) + scaled.log_stretch
    costs["noise shape"] = -negentropy(standardise(scaled.values[:, None])[:, 0])
    costs["rank likelihood"] = entropy(ranked.values) + ranked.log_stretch
    p_values = dict(zip(MODELS, found.p_value[0].tolist(), strict=True))
    return OneWay({name: float(cost) for name, cost in costs.items()}, p_values, float(error.std()))


# Each asymmetry, and its usual size among synthetic pairs.
SCALES = {
    "additive dependence": 0.9,
    "additive likelihood": 0.08,
    "location-scale dependence": 0.3,
    "location-scale likelihood": 0.04,
    "post-nonlinear dependence": 0.16,
    "post-nonlinear likelihood": 0.03,
    "igci": 0.25,
    "regression error": 0.19,
    "local error": 0.1,
    "noise shape": 0.03,
    "rank likelihood": 0.02,
}


def evidence(forward: OneWay, backward: OneWay) -> Array:
    """(kinds of pair, asymmetries): each asymmetry, times how far the pair is of each kind.

    The kinds are: additive noise fits one way or the other; it does not; there is little noise.
    """
    gaps = [(backward.costs[name] - forward.costs[name]) / size for name, size in SCALES.items()]
    p_value = max(forward.p_values["additive"], backward.p_values["additive"])
    fits = p_value / (p_value + 0.02)
    quiet = special.expit(-3 * np.log(min(forward.unexplained, backward.unexplained) / 0.2 + 1e-9))
    return np.outer([fits * (1 - quiet), (1 - fits) * (1 - quiet), quiet], np.arcsinh(gaps))
