"""The model `view = source + Gaussian noise` in NumPy, and fitting linear views by it.

It is `nets.views.Shared` with the gradient written out, so that linear fits compile nothing. The
model is that of Richard et al. (2021), with a mixture of Gaussians for each source.
"""

from typing import TYPE_CHECKING

import numpy as np
from numpy.random import Generator
from scipy.optimize import OptimizeResult, minimize
from scipy.special import log_softmax, softmax

from headwater.core.arrays import Array, row_blocks
from headwater.core.progress import progress
from headwater.nets import NOISE_FLOOR
from headwater.separate.views import PooledViews, ViewStack

if TYPE_CHECKING:
    from headwater.nets.algebra import Params

# The sources' mixtures are one array, (3, MIXTURE_SIZE, d, 1), of logits, means and log standard
# deviations.
MIXTURE_SIZE = 4  # Gaussians; part of the model format
_PATIENCE = 50  # iterations, in which the fit must gain
_LEAST_PROGRESS = 0.3  # nats over all the rows
# A prior that the sources' distributions are alike, which a few thousand rows overrule.
_STIFFNESS = 1500.0


def noise_of(raw: Array) -> Array:
    """The standard deviations, (views, d), that these parameters stand for."""
    return np.exp(raw[..., 0]) + NOISE_FLOOR


def raw_noise(noise: Array) -> Array:
    """Undo `noise_of`."""
    return np.log(np.maximum(noise - NOISE_FLOOR, 1e-3))[..., None]


def gaussian_density(noise: Array) -> "Params":
    """The parameters for standard normal sources that are seen with this noise, (views, d)."""
    return {"law": np.zeros((3, MIXTURE_SIZE, noise.shape[1], 1)), "noise": raw_noise(noise)}


def first_mixture(d: int, rng: Generator) -> Array:
    """Heavy-tailed, and a little lopsided, so that it can also part into two modes."""
    logits = [0.0] * MIXTURE_SIZE
    means = [-0.25, 0.25, 0.05, -0.05]
    log_deviations = [-0.9, -0.8, 0.0, 0.5]
    mixture = np.multiply.outer([logits, means, log_deviations], np.ones((d, 1)))
    mixture[1] += 0.02 * rng.normal(size=mixture[1].shape)
    return mixture


def _posterior(mixture: Array, seen: PooledViews) -> tuple[Array, Array, Array, Array]:
    """The mean's log-density less ½ log 2π, each Gaussian's share, and its slope and variance."""
    logits, means, log_deviations = mixture
    variance = np.exp(2 * log_deviations) + 1 / seen.precision
    slope = (seen.mean - means) / variance
    terms = log_softmax(logits, axis=0) - (slope**2 * variance + np.log(variance)) / 2
    top = terms.max(axis=0)
    shares = np.exp(terms - top)
    total = shares.sum(axis=0)
    return np.log(total) + top, shares / total, slope, variance


def expected_sources(mixture: Array, seen: PooledViews) -> Array:
    with np.errstate(divide="ignore", invalid="ignore"):
        _, shares, slope, _ = _posterior(mixture, seen)
        return seen.mean - (shares * slope).sum(axis=0) / seen.precision


def log_density(mixture: Array, noise: Array, stack: ViewStack) -> Array:
    """For each row, in which some view must be present."""
    seen = PooledViews.of(stack, noise)
    present = stack.present[:, None]
    terms = ((stack.values - seen.mean) / noise[..., None]) ** 2 + np.log(
        2 * np.pi * noise[..., None] ** 2
    )
    scatter = (terms * present).sum(axis=0) + np.log(seen.precision)
    return (_posterior(mixture, seen)[0] - scatter / 2).sum(axis=0)


class _Loss:
    """Minus the mean log-likelihood of linearly unmixed views, up to a constant."""

    def __init__(self, stack: ViewStack, anchor: PooledViews | None) -> None:
        views, d, self.rows = stack.values.shape
        self.flat = stack.values.reshape(views * d, -1)
        self.anchor = anchor
        self.present = stack.present.astype(np.float64)
        self.share = self.present.mean(axis=1)
        self.second = stack.values @ stack.values.mT / self.rows
        self.complete = bool(stack.present.all()) and anchor is None

    def __call__(
        self, unmixing: Array, noise: Array, mixture: Array
    ) -> tuple[float, Array, Array, Array]:
        """The loss and its gradient in each argument."""
        views, d, _ = unmixing.shape
        precision = noise**-2.0
        weights = np.concatenate(precision[..., None] * unmixing, axis=1)
        loss = 0.0
        by_weights = np.zeros_like(weights)
        by_precision = np.zeros_like(precision)
        by_mixture = np.zeros_like(mixture)
        for rows in row_blocks(self.rows, 32 * d):
            present = self.present[:, rows]
            total = weights @ self.flat[:, rows]
            weight = precision.T @ (present[:, :1] if self.complete else present)
            if self.anchor is not None:
                total += (self.anchor.mean * self.anchor.precision)[:, rows]
                weight += self.anchor.precision[:, rows]
            mean = total / weight
            log_prior, shares, slope, variance = _posterior(mixture, PooledViews(mean, weight))
            loss += float((np.log(weight) / 2 - mean * total / 2 - log_prior).sum())
            pull = shares * slope
            stretch = shares * (1 / variance - slope**2) / 2
            net = pull.sum(axis=0) / weight
            by_weights += (net - mean) @ self.flat[:, rows].T
            by_weight = mean * (mean / 2 - net) + (0.5 - stretch.sum(axis=0) / weight) / weight
            by_precision += present @ by_weight.T
            by_mixture += [part.sum(axis=2, keepdims=True) for part in (-shares, -pull, stretch)]
        by_mixture /= self.rows
        by_mixture[0] += softmax(mixture[0], axis=0)
        by_mixture[2] *= 2 * np.exp(2 * mixture[2])

        moved = unmixing @ self.second
        squares = (moved * unmixing).sum(axis=2)
        loss = loss / self.rows + (precision * squares).sum() / 2
        loss += self.share @ (np.log(noise).sum(axis=1) - np.linalg.slogdet(unmixing)[1])
        across = by_weights.reshape(d, views, d).swapaxes(0, 1) / self.rows
        by_precision = by_precision / self.rows + squares / 2 + (across * unmixing).sum(axis=2)
        by_unmixing = precision[..., None] * (across + moved)
        by_unmixing -= self.share[:, None, None] * np.linalg.inv(unmixing).mT
        by_noise = self.share[:, None] / noise - 2 * by_precision / noise**3
        return loss, by_unmixing, by_noise, by_mixture


def first_noise(correlation: Array) -> tuple[Array, Array]:
    """The scale and noise of unit-variance views, if equally noisy ones correlate this much."""
    shared = np.clip(correlation, 0.05, 0.999)
    return shared**-0.5, np.sqrt(1 / shared - 1)


def fit_linear_views(
    stack: ViewStack,
    correlation: Array,
    mixture: Array,
    anchor: PooledViews | None,
    max_iter: int,
) -> tuple[Array, "Params", int]:
    """Maximise the likelihood by L-BFGS, from views that are aligned and have unit variance.

    `correlation`, (views, d), is each one's with the others. With an `anchor`, the mixture is kept.
    Each view's step is scaled by its noise, and a rotation of all views has parameters of its
    own, since the likelihood is far flatter along it.

    Returned are the unmixings, (views, d, d), the density's parameters and the iterations taken.
    """
    views, d, _ = stack.values.shape
    scale, noise = first_noise(correlation)
    loss = _Loss(ViewStack(stack.values * scale[..., None], stack.present), anchor)
    step = np.minimum(noise, 1.0)[..., None] / scale[:, None]
    free = float(anchor is None)
    ends = np.cumsum([views * d * d, d * d, views * d])

    def unpack(vector: Array) -> tuple[Array, Array, Array]:
        separate, common, raw, shape = np.split(vector, ends)
        turn = common.reshape(d, d) - common.reshape(d, d).T
        return (
            np.eye(d) + turn + step * separate.reshape(views, d, d),
            np.log(noise) + raw.reshape(views, d).clip(-20, 20),
            mixture + 2 * shape.reshape(mixture.shape).clip(-10, 10),
        )

    def objective(vector: Array) -> tuple[float, Array]:
        unmixing, raw, shape = unpack(vector)
        value, by_unmixing, by_noise, by_mixture = loss(unmixing, np.exp(raw) + NOISE_FLOOR, shape)
        common = by_unmixing.sum(axis=0)
        change = vector[ends[-1] :].reshape(mixture.shape)
        pull = _STIFFNESS / loss.rows * (change - 0.98 * change.mean(axis=2, keepdims=True))
        gradient = [
            step * by_unmixing,
            free * (common - common.T),
            by_noise * np.exp(raw),
            2 * free * by_mixture + pull,
        ]
        return value + (pull * change).sum() / 2, np.concatenate(gradient, axis=None)

    # A gradient this small moves the answer by a small part of its sampling error.
    options = {"maxiter": max_iter, "gtol": 0.05 / np.sqrt(loss.rows), "ftol": 1e-12}
    history: list[float] = []

    def watch(intermediate_result: OptimizeResult) -> None:
        advance()
        history.append(intermediate_result.fun * loss.rows)
        # Components that nothing shares drift for ever, so ever more progress is asked for.
        least = _LEAST_PROGRESS * max(len(history) / 200, 1) ** 2
        if len(history) > _PATIENCE and history[-_PATIENCE] - history[-1] < least:
            raise StopIteration

    with progress("Separating") as advance:
        start = np.zeros(ends[-1] + mixture.size)
        best = minimize(
            objective, start, jac=True, method="L-BFGS-B", options=options, callback=watch
        )
    unmixing, raw, shape = unpack(best.x)
    return unmixing * scale[:, None], {"law": shape, "noise": raw[..., None]}, best.nit
