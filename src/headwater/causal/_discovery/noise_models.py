"""Models of one variable given another, each with noise that should not depend on the cause."""

from typing import NamedTuple

import numpy as np
from scipy import optimize, stats
from scipy.interpolate import BSpline

from headwater.core.arrays import Array
from headwater.measure.independence import negentropy, negentropy_gradient

_PENALTIES = 10.0 ** np.arange(-3.0, 6.5, 0.5)
_WARP_KNOTS = 10


class PairNoise(NamedTuple):
    values: Array
    log_stretch: float  # the mean of log |d effect / d noise|


class Smoother:
    """Penalised cubic splines of one variable. The stiffest is the straight line."""

    def __init__(self, x: Array) -> None:
        # Knots even in this blend follow the bulk of the rows, and still reach into the tails.
        place = (stats.rankdata(x) - 0.5) / len(x) * 0.7 + (x - x.min()) / np.ptp(x) * 0.3
        pieces = int(np.clip(round(len(x) ** 0.4), 3, 20))
        knots = np.arange(-3, pieces + 4) / pieces
        splines = BSpline.design_matrix(place, knots, 3).toarray()
        self.basis = np.column_stack([x, splines])
        steps = [np.diff(np.eye(pieces + 3), order, axis=0) for order in (1, 2)]
        self.roughness = np.pad(0.02 * steps[0].T @ steps[0] + steps[1].T @ steps[1], (1, 0))

    def modes(self, weights: Array) -> tuple[Array, Array]:
        """Functions that are orthonormal under the weights, and the penalty on each."""
        gram = self.basis.T @ (weights[:, None] * self.basis)
        values, vectors = np.linalg.eigh(gram + self.roughness)
        whitener = vectors / np.sqrt(np.maximum(values, 1e-12 * values[-1]))
        share, turn = np.linalg.eigh(whitener.T @ gram @ whitener)
        share, turn = share[share > 1e-9], turn[:, share > 1e-9]
        return self.basis @ (whitener @ turn / np.sqrt(share)), np.maximum(1 / share - 1, 0)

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

    The first round takes the noise to be Gaussian, which has one optimum. The second frees its law.
    """
    warps, slopes = _warps(y)
    modes = smoother.modes(np.ones(len(y)))[0]

    def loss(logs: Array, left: Array, free: bool) -> tuple[float, Array]:
        weights, bend = np.exp(logs), np.diff(logs)
        residual, slope = left @ weights, slopes @ weights
        scale = np.sqrt(residual @ residual / len(y)) + 1e-9 * weights.max()
        noise = residual / scale
        value, pull = np.log(scale) - np.log(slope).mean(), noise / len(y)
        if free:
            along = negentropy_gradient(noise)
            value, pull = value - negentropy(noise), pull * (1 + along @ noise) - along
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
