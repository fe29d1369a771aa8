"""The model `view = source + Gaussian noise` in NumPy, and fitting linear views by it.

It is `nets.views.Shared` with the gradient written out, so that linear fits compile nothing. The
model is that of Richard et al. (2021), with a mixture of Gaussians for each source.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from scipy.optimize import OptimizeResult, minimize
from scipy.special import softmax

from headwater.core.arrays import Array, row_blocks
from headwater.core.progress import progress
from headwater.nets import NOISE_FLOOR
from headwater.separate.views import PooledViews, ViewStack

if TYPE_CHECKING:
    from headwater.nets.algebra import Params

MIXTURE_PARTS = ("weight", "centre", "spread")  # logits, means and log standard deviations
MIXTURE_SIZE = 4  # Gaussians; part of the model format
_PATIENCE = 50  # iterations, in which the fit must gain
_LEAST_PROGRESS = 0.3  # nats over all the rows
# A prior that the sources' distributions are alike, which a few thousand rows overrule.
_STIFFNESS = 1500.0

Mixtures = dict[str, Array]  # each (MIXTURE_SIZE, d, 1)


def noise_of(raw: Array) -> Array:
    """The standard deviations, (views, d), that these parameters stand for."""
    return np.exp(raw[..., 0]) + NOISE_FLOOR


def raw_noise(noise: Array) -> Array:
    """Undo `noise_of`."""
    return np.log(np.maximum(noise - NOISE_FLOOR, 1e-3))[..., None]


def gaussian_density(noise: Array) -> "Params":
    """The parameters for standard normal sources that are seen with this noise, (views, d)."""
    mixture = {part: np.zeros((MIXTURE_SIZE, noise.shape[1], 1)) for part in MIXTURE_PARTS}
    return {"law": mixture, "noise": raw_noise(noise)}


def first_mixture(d: int, rng: np.random.Generator) -> Mixtures:
    """Heavy-tailed, and a little lopsided, so that it can also part into two modes."""
    zeros = np.zeros((MIXTURE_SIZE, d, 1))
    centre, spread = np.array([[-0.25, 0.25, 0.05, -0.05], [-0.9, -0.8, 0.0, 0.5]])[..., None, None]
    return {
        "weight": zeros,
        "centre": centre + 0.02 * rng.normal(size=zeros.shape),
        "spread": zeros + spread,
    }


def _posterior(mixture: Mixtures, seen: PooledViews) -> tuple[Array, Array, Array, Array]:
    """The mean's log-density less ½ log 2π, each Gaussian's share, and its slope and variance."""
    variance = np.exp(2 * mixture["spread"]) + 1 / seen.precision
    slope = (seen.mean - mixture["centre"]) / variance
    terms = (
        np.log(softmax(mixture["weight"], axis=0)) - (slope**2 * variance + np.log(variance)) / 2
    )
    top = terms.max(axis=0)
    shares = np.exp(terms - top)
    total = shares.sum(axis=0)
    return np.log(total) + top, shares / total, slope, variance


def expected_sources(mixture: Mixtures, seen: PooledViews) -> Array:
    with np.errstate(divide="ignore", invalid="ignore"):
        _, shares, slope, _ = _posterior(mixture, seen)
        return seen.mean - (shares * slope).sum(axis=0) / seen.precision


def log_density(mixture: Mixtures, noise: Array, stack: ViewStack) -> Array:
    """For each row, in which some view must be present."""
    seen, present = PooledViews.of(stack, noise), stack.present[:, None]
    terms = ((stack.values - seen.mean) / noise[..., None]) ** 2 + np.log(
        2 * np.pi * noise[..., None] ** 2
    )
    scatter = (terms * present).sum(axis=0) + np.log(seen.precision)
    return (_posterior(mixture, seen)[0] - scatter / 2).sum(axis=0)


class _Loss:
    """Minus the mean log-likelihood of linearly unmixed views, up to a constant."""

    def __init__(self, stack: ViewStack, anchor: PooledViews | None) -> None:
        views, d, self.rows = stack.values.shape
        self.flat, self.anchor = stack.values.reshape(views * d, -1), anchor
        self.present = stack.present.astype(np.float64)
        self.share = self.present.mean(axis=1)
        self.second = stack.values @ stack.values.swapaxes(1, 2) / self.rows
        self.complete = bool(stack.present.all()) and anchor is None

    def __call__(
        self, unmixing: Array, noise: Array, mixture: Mixtures
    ) -> tuple[float, Array, Array, Mixtures]:
        """The loss and its gradient in each argument."""
        views, d, _ = unmixing.shape
        precision = noise**-2.0
        weights = np.hstack(list(precision[..., None] * unmixing))
        loss, by_weights, by_precision = 0.0, np.zeros_like(weights), np.zeros_like(precision)
        by_mixture = {name: np.zeros_like(mixture[name]) for name in MIXTURE_PARTS}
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
            pull, stretch = shares * slope, shares * (1 / variance - slope**2) / 2
            net = pull.sum(axis=0) / weight
            by_weights += (net - mean) @ self.flat[:, rows].T
            by_weight = mean * (mean / 2 - net) + (0.5 - stretch.sum(axis=0) / weight) / weight
            by_precision += present @ by_weight.T
            for name, part in zip(MIXTURE_PARTS, (-shares, -pull, stretch), strict=True):
                by_mixture[name] += part.sum(axis=2, keepdims=True) / self.rows
        by_mixture["weight"] += softmax(mixture["weight"], axis=0)
        by_mixture["spread"] *= 2 * np.exp(2 * mixture["spread"])

        moved = unmixing @ self.second
        squares = (moved * unmixing).sum(axis=2)
        loss = loss / self.rows + (precision * squares).sum() / 2
        loss += self.share @ (np.log(noise).sum(axis=1) - np.linalg.slogdet(unmixing)[1])
        across = by_weights.reshape(d, views, d).swapaxes(0, 1) / self.rows
        by_precision = by_precision / self.rows + squares / 2 + (across * unmixing).sum(axis=2)
        by_unmixing = precision[..., None] * (across + moved)
        by_unmixing -= self.share[:, None, None] * np.linalg.inv(unmixing).swapaxes(1, 2)
        return (
            loss,
            by_unmixing,
            self.share[:, None] / noise - 2 * by_precision / noise**3,
            by_mixture,
        )


@dataclass(frozen=True)
class LinearViews:
    unmixing: Array  # (views, d, d)
    density: "Params"  # the parameters of `nets.views.Shared`
    iterations: int


def first_noise(correlation: Array) -> tuple[Array, Array]:
    """The scale and noise of unit-variance views, if equally noisy ones correlate this much."""
    shared = np.clip(correlation, 0.05, 0.999)
    return shared**-0.5, np.sqrt(1 / shared - 1)


def fit_linear_views(
    stack: ViewStack,
    correlation: Array,
    mixture: Mixtures,
    anchor: PooledViews | None,
    max_iter: int,
) -> LinearViews:
    """Maximise the likelihood by L-BFGS, from views that are aligned and have unit variance.

    `correlation`, (views, d), is each one's with the others. With an `anchor`, the mixture is kept.
    Each view's step is scaled by its noise, and a rotation of all views has parameters of its
    own, since the likelihood is far flatter along it.
    """
    views, d, _ = stack.values.shape
    scale, noise = first_noise(correlation)
    loss = _Loss(ViewStack(stack.values * scale[..., None], stack.present), anchor)
    step, free = np.minimum(noise, 1.0)[..., None] / scale[:, None], float(anchor is None)
    ends = np.cumsum([views * d * d, d * d, views * d])

    def unpack(vector: Array) -> tuple[Array, Array, Mixtures]:
        separate, common, raw, shape = np.split(vector, ends)
        turn = common.reshape(d, d) - common.reshape(d, d).T
        parts = zip(MIXTURE_PARTS, shape.reshape(3, MIXTURE_SIZE, d, 1), strict=True)
        return (
            np.eye(d) + turn + step * separate.reshape(views, d, d),
            np.log(noise) + np.clip(raw.reshape(views, d), -20, 20),
            {name: mixture[name] + np.clip(2 * change, -20, 20) for name, change in parts},
        )

    def objective(vector: Array) -> tuple[float, Array]:
        unmixing, raw, shape = unpack(vector)
        value, by_unmixing, by_noise, by_mixture = loss(unmixing, np.exp(raw) + NOISE_FLOOR, shape)
        common = by_unmixing.sum(axis=0)
        parts = [step * by_unmixing, free * (common - common.T), by_noise * np.exp(raw)]
        parts += [2 * free * by_mixture[name] for name in MIXTURE_PARTS]
        pull = np.zeros_like(vector)
        changes = vector[ends[-1] :].reshape(-1, d)
        pull[ends[-1] :] = (
            _STIFFNESS * (changes - 0.98 * changes.mean(axis=1, keepdims=True)).ravel()
        )
        pull /= loss.rows
        return value + pull @ vector / 2, np.concatenate([part.ravel() for part in parts]) + pull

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
        start = np.zeros(ends[-1] + 3 * MIXTURE_SIZE * d)
        best = minimize(
            objective,
            start,
            jac=True,
            method="L-BFGS-B",
            options=options,
            callback=watch,
        )
    unmixing, raw, shape = unpack(best.x)
    return LinearViews(unmixing * scale[:, None], {"law": shape, "noise": raw[..., None]}, best.nit)
