"""What single-view models minimise. Parameters are {"flow": ..., "density": ...}.

A batch holds the observed "x", and whatever the density is given. Its "past", if any, is of the
observed too, and goes through the flow first.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from numpy.random import Generator

from headwater.nets.algebra import (
    Batch,
    Losses,
    Params,
    Tensor,
    identity_for,
    ima_contrast,
    invert,
)
from headwater.nets.densities import Density, Plateaus
from headwater.nets.layers import Chain, Layer, Mapped


def unmix(flow: Layer, params: Params, batch: Batch) -> tuple[Mapped, Batch]:
    """The flow at "x", and the batch as a density needs it."""
    if "past" not in batch:
        return flow.apply(params, batch["x"]), batch
    d, n = batch["x"].shape
    both = jnp.concatenate([batch["x"], batch["past"].reshape(d, -1)], axis=1)
    value, logdet, jacobian = flow.apply(params, both)
    present = Mapped(value[:, :n], jnp.atleast_1d(logdet)[:n], jacobian[..., :n])
    return present, {**batch, "past": value[:, n:].reshape(d, -1, n)}


def nonlinear_distortion(x: Tensor, y: Tensor) -> Tensor:
    """The squared error of the best affine map from sources to channels (Zhang and Chan, 2008).

    Its mean is the share of the batch's variance that the map misses, times the number of sources.
    """
    x, y = (part - part.mean(axis=1, keepdims=True) for part in (x, y))
    gram = y @ y.T + 1e-6 * identity_for(y)
    # The error is least at this map, so holding it fixed changes no gradient.
    mixing = jax.lax.stop_gradient(x @ y.T @ invert(gram[..., None])[0][..., 0])
    return len(y) * ((x - mixing @ y) ** 2).sum(axis=0) / (x**2).sum(axis=0).mean()


@dataclass(frozen=True)
class Likelihood:
    """Minus the log-likelihood. If `penalised`, the penalty is the IMA contrast or `distortion`.

    Where "x" holds codes, the batch also has the surface's "metric", or the "channels".
    """

    flow: Chain
    density: Density
    penalised: bool = False
    distortion: bool = False

    def init(self, d: int, rng: Generator) -> Params:
        return {"flow": self.flow.init(d, rng), "density": self.density.init(d, rng)}

    def __call__(self, params: Params, batch: Batch) -> Losses:
        (y, logdet, jacobian), given = unmix(self.flow, params["flow"], batch)
        loss = -self.density.log_prob(params["density"], y, given).sum(axis=0) - logdet
        if not self.penalised:
            return loss, jnp.zeros_like(loss)
        if self.distortion:
            return loss, nonlinear_distortion(batch.get("channels", batch["x"]), y)
        return loss, ima_contrast(jacobian, batch.get("metric"))


@dataclass(frozen=True)
class LowRank:
    """Minus the log-likelihood where `curves(x) = mixing @ sources + centre + noise`.

    The noise is Gaussian, of one level, and is seen only outside the span of the
    mixing. This is probabilistic PCA, with learned densities of the sources and learned curves.
    """

    curves: Layer
    density: Density

    def __call__(self, params: Params, batch: Batch) -> Losses:
        y, logdet, _ = self.curves.apply(params["curves"], batch["x"])
        y = y - params["centre"]
        mixing = params["mixing"]
        inverse, log_volume = invert((mixing.T @ mixing)[..., None])
        sources = inverse[..., 0] @ mixing.T @ y
        squares = ((y - mixing @ sources) ** 2).sum(axis=0)
        log_noise = params["log_noise"]
        loss = squares * jnp.exp(-2 * log_noise) / 2 + (len(y) - len(sources)) * log_noise
        loss -= self.density.log_prob(params["density"], sources, {}).sum(axis=0)
        return loss + log_volume / 2 - logdet, jnp.zeros_like(loss)


@dataclass(frozen=True)
class Contrastive:
    """Logistic regression of true pairs (x, u) against pairs with another row's u.

    The logit is Σ ψ_i(h_i(x), u) + a(x), as in Hyvärinen, Sasaki and Turner (2019). Each ψ_i is
    written as a conditional log-density, and no Jacobian enters.
    """

    flow: Chain
    density: Density
    draws: int = 4
    width: int = 32

    def init(self, d: int, rng: Generator) -> Params:
        return {
            "flow": self.flow.init(d, rng),
            "density": self.density.init(d, rng),
            "marginal": Plateaus().init(d, rng),
            "inner": rng.normal(size=(self.width, 2 * d)) / np.sqrt(2 * d),
            "bias": rng.normal(size=(self.width, 1)),
            "outer": np.zeros(self.width),
        }

    def __call__(self, params: Params, batch: Batch) -> Losses:
        (y, _, _), given = unmix(self.flow, params["flow"], batch)
        marginal = Plateaus().log_prob(params["marginal"], y, {})
        hidden = jnp.tanh(params["inner"] @ jnp.concatenate([y, marginal + 1]) + params["bias"])
        offset = params["outer"] @ hidden - marginal.sum(axis=0)
        # Row k of the batch meets the u of rows k, k + 1, ..., which were drawn independently.
        both = jnp.concatenate([y, offset[None]])
        pairs = jnp.concatenate([jnp.roll(both, k, -1) for k in range(self.draws + 1)], -1)
        tiled = {name: jnp.tile(values, self.draws + 1) for name, values in given.items()}
        terms = self.density.log_prob(params["density"], pairs[:-1], tiled)
        logits = (terms.sum(axis=0) + pairs[-1]).reshape(self.draws + 1, -1)
        logits -= np.log(self.draws).item()  # the odds against a true pair
        loss = jax.nn.softplus(-logits[0]) + jax.nn.softplus(logits[1:]).sum(axis=0)
        return loss, jnp.zeros_like(loss)


FlowObjective = Likelihood | Contrastive
