"""A masked network (Germain et al., 2015): each column's distribution, given those before it.

Its shapes are part of the model format.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from numpy.random import Generator
from scipy.special import ndtri

from headwater.core.arrays import Array
from headwater.nets.algebra import Batch, Losses, Params, Tensor
from headwater.nets.coders import _apply, _bend, _first, _layer, _residual, _stack
from headwater.nets.flows import evaluate
from headwater.nets.training import Plan, Rows, train

_NARROWEST = 1e-3  # of a column's standard deviation
_FARTHEST = 64.0  # in standard deviations: where a bisection starts
RowMap = Callable[[Tensor], Tensor]


def _masked(layer: Params, mask: Array) -> Params:
    gain = np.sqrt(mask.shape[1] / np.maximum(mask.sum(axis=1, keepdims=True), 1))
    return layer | {"weight": layer["weight"] * (mask * gain).astype(np.float32)}


@dataclass(frozen=True)
class Masked:
    """Each conditional is a mixture of Gaussians. Called, it is minus the log-likelihood."""

    features: int
    width: int
    gaussians: int

    def init(self, rng: Generator) -> Params:
        d = self.features
        w = self.width
        k = self.gaussians
        bias = np.zeros((d, 3, k))
        bias[:, 1] = ndtri((np.arange(k) + 0.5) / k)
        bias[:, 2] = -np.log(k) / 2
        return {
            "first": _first(w, d, rng),
            "stack": _stack(w, 2, rng),
            "last": _layer(3 * k * d, w, rng, 0.05) | {"bias": bias.reshape(-1, 1)},
            "skip": _layer(d, d, rng, 0),
        }

    def mixtures(self, params: Params, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Log-weights, means and standard deviations, each (features, gaussians, samples)."""
        columns = np.arange(self.features)
        seen = np.arange(self.width) % max(self.features - 1, 1)  # the last column that a unit sees
        hidden = _bend(_apply(_masked(params["first"], seen[:, None] >= columns), x))
        hidden = _residual([_masked(p, seen[:, None] >= seen) for p in params["stack"]], hidden)
        last = _masked(params["last"], np.repeat(columns, 3 * self.gaussians)[:, None] > seen)
        out = _apply(last, hidden).reshape(self.features, 3, self.gaussians, -1)
        shift = _apply(_masked(params["skip"], columns[:, None] > columns), x)
        std = _NARROWEST + jax.nn.softplus(out[:, 2])
        return jax.nn.log_softmax(out[:, 0], axis=1), out[:, 1] + shift[:, None], std

    def __call__(self, params: Params, batch: Batch) -> Losses:
        log_weight, mean, std = self.mixtures(params, batch["x"])
        terms = log_weight + jax.scipy.stats.norm.logpdf(batch["x"][:, None], mean, std)
        loss = -jax.nn.logsumexp(terms, axis=1).sum(axis=0)
        return loss, 0 * loss

    def levels(self, params: Params, batch: Batch) -> Tensor:
        """Each column's conditional distribution function."""
        log_weight, mean, std = self.mixtures(params, batch["x"])
        below = jax.scipy.stats.norm.cdf(batch["x"][:, None], mean, std)
        return (jnp.exp(log_weight) * below).sum(axis=1)

    def sample(self, params: Params, batch: Batch) -> Tensor:
        """From "normal" and "uniform" draws, one of each for each column."""

        def fill(j: int, x: Tensor) -> Tensor:
            log_weight, mean, std = (part[j] for part in self.mixtures(params, x))
            choice = (jnp.cumsum(jnp.exp(log_weight), axis=0)[:-1] < batch["uniform"][j]).sum(0)
            drawn = mean + std * batch["normal"][j]
            return x.at[j].set(jnp.take_along_axis(drawn, choice[None], axis=0)[0])

        return jax.lax.fori_loop(0, self.features, fill, jnp.zeros_like(batch["normal"]))


def learn_darmois(x: Array, rng: Generator) -> tuple[Array, RowMap, RowMap]:
    """Darmois's sources of the rows; then the mixing and the unmixing, as functions of one row."""
    mean = x.mean(axis=0)
    scale = x.std(axis=0)
    model = Masked(x.shape[1], 96, 8)
    standard = (x - mean) / scale
    params = train(model, model.init(rng), Rows.of(standard, rng), Plan(3000, 0.03), rng).params

    def levels(point: Tensor) -> Tensor:
        return model.levels(params, {"x": point[:, None]})[:, 0]

    def mixing(target: Tensor) -> Tensor:
        target = jnp.asarray(target)
        wanted = jax.lax.stop_gradient(target)

        def halve(step: int, point: Tensor) -> Tensor:
            k = step // 40
            reach = _FARTHEST / 2.0 ** (step % 40 + 1)
            return point.at[k].add(jnp.where(levels(point)[k] < wanted[k], reach, -reach))

        point = jax.lax.fori_loop(0, 40 * len(target), halve, jnp.zeros_like(wanted))
        # A Newton step that moves nothing, and gives the bisection its first derivative.
        change = jnp.linalg.solve(jax.jacfwd(levels)(point), target - wanted)
        return (point + change) * scale + mean

    sources = evaluate(Masked.levels, model, params, {"x": standard.T}).T
    return sources, mixing, lambda row: levels((row - mean) / scale)
