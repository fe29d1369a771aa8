"""Models of one variable given another, and tests of whether noise is independent of its causes."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy import linalg, optimize, stats
from scipy.interpolate import BSpline

from headwater.causal.measurements import POINT_MASS
from headwater.core.arrays import Array, standardise
from headwater.core.stats.marginals import normal_scores, ranks
from headwater.measure.independence import hsic, negentropy, negentropy_gradient

FEWEST_PAIRED_ROWS = 30
# The roughness penalties among which cross-validation chooses.
_PENALTIES = 10.0 ** np.arange(-3.0, 6.5, 0.5)
_WARP_KNOTS = 10
# The chance that independent noises test as dependent anywhere in a graph.
_DEPENDENCE_LEVEL = 0.005
# At which the reverse of an edge is rejected. The fitted curves make that test conservative.
_REVERSE_LEVEL = 0.05
# Dependence that is weaker than these does no harm, however many rows show it: as HSIC, from 0 to
# 1, and as a correlation between the noises' sizes.
_LEAST_HSIC = 0.001
_LEAST_SIZE_CORRELATION = 0.04
_MOST_ROWS_TESTED = 20_000


def untied(values: Array, rng: Generator) -> Array:
    """The values, with ties spread over the interval that rounding would have emptied."""
    levels, level, counts = np.unique(values, return_inverse=True, return_counts=True)
    gaps = np.diff(levels)
    cell = np.minimum(np.append(gaps, np.inf), np.append(np.inf, gaps))
    cell = np.maximum(cell, np.median(gaps)) * (counts > 1)
    shift = np.full(len(levels), -0.5)
    # A point mass at a sensor's floor or ceiling stands for a tail that was cut off.
    for end, beside, outward in ((0, 1, -1.0), (-1, -2, 0.0)):
        if len(levels) > 2 * POINT_MASS and counts[end] > POINT_MASS * counts[beside]:
            nearest = np.sort(np.abs(values - levels[end]))
            cell[end] = nearest[min(2 * counts[end], len(values) - 1)]
            shift[end] = outward
    return values + cell[level] * (shift[level] + rng.random(len(values)))


def dithered(residuals: Array, rng: Generator, level: float | Array) -> Array:
    """Ranks would magnify the faintest error of a fit wherever its noise has an atom or an edge."""
    return standardise(residuals) + level * rng.normal(size=residuals.shape)


def independence_p_value(x: Array, y: Array) -> float:
    """Of `hsic`, for two single columns."""
    return hsic(x[:, None], y[:, None]).p_value.item()


def dependent_noise(data: Array, residuals: Array, mask: Array, rng: Generator) -> Array:
    """[i, j]: whether i's residual depends on j's, or on j itself where the mask has that edge."""
    if len(data) > _MOST_ROWS_TESTED:
        rows = rng.choice(len(data), _MOST_ROWS_TESTED, replace=False)
        data = data[rows]
        residuals = residuals[rows]
    # The more of a residual's variance lies in its tails, the more a leak upsets its bulk.
    bulk = stats.iqr(standardise(residuals), axis=0, scale="normal")
    count = len(mask)
    noise = dithered(residuals, rng, np.clip(0.9 - 0.7 * bulk, 0.15, 0.6))
    level = _DEPENDENCE_LEVEL / max(count * (count - 1) / 2 + mask.sum(), 1)
    others = np.hstack([noise, data])
    size, p_value = hsic(noise, others)
    dependent = (p_value < level) & (size > _LEAST_HSIC)
    # A hidden cause mostly ties the sizes of two noises, which a narrow test sees much sooner.
    sizes = standardise(np.exp(-(others**2) / 4))
    chance = 1.1 * stats.norm.isf(level / 2) / np.sqrt(len(data))
    correlation = np.abs(sizes[:, :count].T @ sizes) / len(data)
    dependent |= correlation > max(chance, _LEAST_SIZE_CORRELATION)
    return (dependent[:, :count] & ~np.eye(count, dtype=bool)) | (dependent[:, count:] & mask)


class PairNoise(NamedTuple):
    values: Array
    log_stretch: float  # the mean of log |d effect / d noise|


class Smoother:
    """Penalised cubic splines of one variable. The stiffest is the straight line."""

    def __init__(self, x: Array) -> None:
        # Knots even in this blend follow the bulk of the rows, and still reach into the tails.
        place = (ranks(x) - 0.5) / len(x) * 0.7 + (x - x.min()) / np.ptp(x) * 0.3
        pieces = int(np.clip(round(len(x) ** 0.4), 3, 20))
        knots = np.arange(-3, pieces + 4) / pieces
        splines = BSpline.design_matrix(place, knots, 3).toarray()
        self.basis = np.column_stack([x, splines])
        steps = [np.diff(np.eye(pieces + 3), order, axis=0) for order in (1, 2)]
        self.roughness = np.pad(0.02 * steps[0].T @ steps[0] + steps[1].T @ steps[1], (1, 0))

    def modes(self, weights: Array) -> tuple[Array, Array]:
        """Functions that are orthonormal under the weights, and the penalty on each."""
        gram = self.basis.T @ (weights[:, None] * self.basis)
        share, turn = linalg.eigh(gram, gram + self.roughness)
        share, turn = share[share > 1e-9], turn[:, share > 1e-9]
        return self.basis @ (turn / np.sqrt(share)), np.maximum(1 / share - 1, 0)

    def fit(self, y: Array, weights: Array | None = None) -> tuple[Array, Array]:
        """Each row's prediction from the other rows, and how much of each mode was kept."""
        weights = np.ones(len(y)) if weights is None else weights / weights.mean()
        modes, cost = self.modes(weights)
        kept = 1 / (1 + cost[:, None] * _PENALTIES)
        fitted = modes @ (kept * (modes.T @ (weights * y))[:, None])
        leverage = np.minimum(weights[:, None] * (modes**2 @ kept), 0.9)
        errors = (y[:, None] - fitted) / (1 - leverage)
        loss = np.log(weights @ errors**2 + 1e-300) + kept.sum(axis=0) / len(y)
        return y - errors[:, loss.argmin()], kept[:, loss.argmin()]


def additive(smoother: Smoother, y: Array) -> PairNoise:
    """y = f(x) + noise (Hoyer et al., 2009)."""
    return PairNoise(y - smoother.fit(y)[0], 0.0)


def location_scale(smoother: Smoother, y: Array) -> PairNoise:
    """y = f(x) + s(x) noise (Immer et al., 2023), by fitting f and log s in turn."""
    residual = additive(smoother, y).values
    log_scale = np.full(len(y), np.log(np.abs(residual).mean() + 1e-12))
    for step in range(6):
        ratio = np.minimum(np.abs(residual) * np.exp(-log_scale), 8.0)
        log_scale = smoother.fit(log_scale + ratio - 1)[0]  # a step of Fisher scoring
        log_scale = np.maximum(log_scale, np.median(log_scale) - 3)
        if step % 2:
            residual = y - smoother.fit(y, np.exp(-2 * log_scale))[0]
    return PairNoise(residual * np.exp(-log_scale), float(log_scale.mean()))


def _warps(y: Array) -> tuple[Array, Array]:
    """Rising functions of y, whose slopes are hats at its quantiles; and those slopes."""
    knots = np.unique(np.quantile(y, np.sin(np.linspace(0, np.pi / 2, _WARP_KNOTS)) ** 2))
    hats = BSpline(np.r_[knots[0], knots, knots[-1]], np.eye(len(knots)), 1)
    warps = hats.antiderivative()(y)
    return warps - warps.mean(axis=0), hats(y)


def post_nonlinear(smoother: Smoother, y: Array) -> PairNoise:
    """g(y) = f(x) + noise with g rising (Zhang and Hyvärinen, 2009), by maximum likelihood.

    The first round takes the noise to be Gaussian, which has one optimum. The second does not.
    """
    warps, slopes = _warps(y)
    modes = smoother.modes(np.ones(len(y)))[0]

    def loss(logs: Array, left: Array, free: bool) -> tuple[float, Array]:
        weights = np.exp(logs)
        bend = np.diff(logs)
        residual = left @ weights
        slope = slopes @ weights
        scale = np.sqrt(residual @ residual / len(y)) + 1e-9 * weights.max()
        noise = residual / scale
        value = np.log(scale) - np.log(slope).mean()
        pull = noise / len(y)
        if free:
            along = negentropy_gradient(noise)
            value = value - negentropy(noise)
            pull = pull * (1 + along @ noise) - along
        gradient = weights * (pull @ left / scale - (1 / slope) @ slopes / len(y))
        return value + bend @ bend / len(y), gradient - 2 * np.diff(np.pad(bend, 1)) / len(y)

    logs = np.zeros(warps.shape[1])
    for free in (False, True):
        kept = smoother.fit(warps @ np.exp(logs))[1]
        left = warps - modes @ (kept[:, None] * (modes.T @ warps))
        logs = optimize.minimize(
            loss,
            logs,
            (left, free),
            "L-BFGS-B",
            jac=True,
            bounds=[(-9, 9)] * len(logs),
            options={"maxiter": 40, "ftol": 1e-7},
        ).x
    warped = warps @ np.exp(logs)
    scale = warped.std()
    noise = additive(smoother, warped / scale).values
    return PairNoise(noise, float(np.log(scale) - np.log(slopes @ np.exp(logs)).mean()))


def reverse_fits(pair: Array, rng: Generator) -> bool:
    """Whether the reverse leaves independent noise, once either sensor is allowed any rising curve.

    It does for a linear Gaussian pair however that is read, though additive noise may then fit one
    way only. The pair's rows are the cause and the effect.
    """
    if pair.shape[1] < FEWEST_PAIRED_ROWS:
        return True
    y, x = normal_scores(pair.T, 0.5).T
    noise = dithered(post_nonlinear(Smoother(x), y).values[:, None], rng, 0.05)
    return independence_p_value(x, noise.ravel()) > _REVERSE_LEVEL
