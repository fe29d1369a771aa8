"""Densities and objectives for several views of the same sources.

A batch holds "x", (views, d, samples), and "present", (views, samples), which is 0 where a view is
missing. Views whose networks have one shape have their parameters stacked along a first axis.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from numpy.random import Generator

from headwater.nets import NOISE_FLOOR
from headwater.nets.algebra import Batch, Losses, Params, Tensor, identity_for
from headwater.nets.coders import Coder, Dense
from headwater.nets.layers import Layer

_LOG_ROOT_TAU = np.log(2 * np.pi).item() / 2


@dataclass(frozen=True)
class PairedMixture:
    """For each component, a mixture of two-dimensional Gaussians over its two views."""

    count: int = 8

    def init(self, views: int, d: int, rng: Generator) -> Params:
        shape = (self.count, d, 1)
        centres = np.linspace(-1.3, 1.3, self.count)[:, None, None] + 0.1 * rng.normal(size=shape)
        return {
            "weight": -(centres**2) / 2,
            "centre": np.stack([centres, 0.8 * centres]),
            "spread": 0.2 * rng.normal(size=(2, *shape)) - 0.5,
            "slope": np.full(shape, 0.5),
        }

    def log_prob(self, params: Params, y: Tensor, given: Batch) -> Tensor:
        """(d, samples). A missing view is integrated out."""
        first, second = given["present"]
        scale, across = jnp.exp(params["spread"]) + NOISE_FLOOR
        a = y[0] - params["centre"][0]
        b = y[1] - params["centre"][1]
        variance = across**2 + (1 - first) * (params["slope"] * scale) ** 2
        terms = jax.nn.log_softmax(params["weight"], axis=0)
        terms -= first * ((a / scale) ** 2 / 2 + jnp.log(scale))
        terms -= (
            second * ((b - first * params["slope"] * a) ** 2 / variance + jnp.log(variance)) / 2
        )
        return jax.nn.logsumexp(terms, axis=0) - (first + second) * _LOG_ROOT_TAU


@dataclass(frozen=True)
class Shared:
    """Each view is one source, from a Gaussian mixture, plus Gaussian noise of its own size.

    An "anchor" with its "anchor_precision", if given, is one more view that is already fitted.
    """

    count: int

    def init(self, views: int, d: int, rng: Generator) -> Params:
        shape = (self.count, d, 1)
        logits = np.zeros(shape)
        log_deviations = logits + np.linspace(-0.9, 0.1, self.count)[:, None, None]
        mixture = np.stack([logits, 0.3 * rng.normal(size=shape), log_deviations])
        return {"law": mixture, "noise": np.full((views, d, 1), -0.5)}

    def log_prob(self, params: Params, y: Tensor, given: Batch) -> Tensor:
        """(d, samples). A missing view is integrated out."""
        noise = jnp.exp(params["noise"]) + NOISE_FLOOR
        present = given["present"][:, None]
        precision = present / noise**2
        constant = (present * (jnp.log(noise) + _LOG_ROOT_TAU)).sum(axis=0)
        if "anchor" in given:
            y = jnp.concatenate([y, given["anchor"][None]])
            precision = jnp.concatenate([precision, given["anchor_precision"][None]])
        total = precision.sum(axis=0)
        mean = (precision * y).sum(axis=0) / total
        logits, means, log_deviations = params["law"]
        variance = jnp.exp(2 * log_deviations) + 1 / total
        terms = ((mean - means) ** 2 / variance + jnp.log(variance)) / 2
        scatter = (precision * (y - mean) ** 2).sum(axis=0) + jnp.log(total)
        log_prior = jax.nn.logsumexp(jax.nn.log_softmax(logits, 0) - terms, axis=0)
        return log_prior - scatter / 2 - constant


@dataclass(frozen=True)
class JointLikelihood:
    """Minus the log-likelihood of all the views that are present."""

    flow: Layer
    density: PairedMixture | Shared

    def __call__(self, params: Params, batch: Batch) -> Losses:
        def unmix(view: tuple[Params, Tensor]) -> tuple[Tensor, Tensor]:
            value, logdet, _ = self.flow.apply(*view)
            return value, logdet + jnp.zeros_like(value[0])

        y, logdet = jax.lax.map(unmix, (params["flow"], batch["x"]))
        loss = -self.density.log_prob(params["density"], y, batch).sum(axis=0)
        return loss - (logdet * batch["present"]).sum(axis=0), jnp.zeros_like(loss)


def _standard(y: Tensor, present: Tensor) -> Tensor:
    """Along the last axis, over the rows that are present; 0 in the others."""
    count = jnp.maximum(present.sum(axis=-1, keepdims=True), 1)
    y = (y - (y * present).sum(axis=-1, keepdims=True) / count) * present
    return y * jax.lax.rsqrt((y * y).sum(axis=-1, keepdims=True) / count + 1e-8)


@dataclass(frozen=True)
class Agreement:
    """InfoNCE: each view's row must be picked out of the batch, given the other views.

    The critic is a sum over components, as identifying them asks (Gresele, Rubenstein et al.,
    2019). It takes a view for a noisy copy of the others' weighted mean, and learns a correction
    of low rank. So corruption need not be additive, and a view need not see every source.
    """

    width: int = 8
    rank: int = 4

    def init(self, views: int, d: int, rng: Generator) -> Params:
        shape = (views, d, self.width)
        outer = rng.normal(size=(views, d, self.rank + 1, self.width))
        return {
            "closeness": np.zeros((views, d, 1)),
            "inner": 1.5 * rng.normal(size=(*shape, 1)),
            "bias": 1.5 * rng.normal(size=(*shape, 1)),
            "outer": 0.1 * outer,
        }

    def losses(self, params: Params, y: Tensor, present: Tensor) -> Tensor:
        """For each row, from standardised components, (views, d, rows). Chance gives about 0."""
        views, _, count = y.shape
        ridges = params["inner"] * y[:, :, None] + params["bias"]
        features = params["outer"] @ (ridges * jax.lax.rsqrt(1 + ridges**2))
        level = features[:, :, 0].sum(axis=1)
        features = features[:, :, 1:].reshape(views, -1, count)
        features *= present[:, None]
        closeness = jnp.exp(2 * params["closeness"])
        weight = closeness * present[:, None]
        others = present.sum(axis=0) - present
        apart = 1 - identity_for(y)
        rest = jnp.tensordot(apart, weight, 1) + 1e-12
        mean = jnp.tensordot(apart, weight * y, 1) / rest
        precision = closeness * rest / (closeness + rest)
        partners = (features.sum(axis=0) - features) / jnp.maximum(others, 1)[:, None]
        keys = jnp.concatenate([y, -y * y / 2, features, (level - 30 * (1 - present))[:, None]], 1)
        queries = jnp.concatenate(
            [precision * mean, precision, partners, 1 + 0 * level[:, None]], 1
        )

        def one(view: tuple[Tensor, Tensor]) -> Tensor:
            query, key = view
            return jax.nn.logsumexp(query.T @ key, axis=1) - (query * key).sum(axis=0)

        chance = jnp.log(jnp.maximum(present.sum(axis=1, keepdims=True), 1))
        return ((jax.lax.map(one, (queries, keys)) - chance) * present * (others > 0)).mean(axis=0)


def entanglement(y: Tensor, present: Tensor) -> Tensor:
    """The squared correlations between different components' values and sizes, a view."""
    d = y.shape[1]
    both = jnp.concatenate([y, _standard(jnp.sqrt(y * y + 0.25), present[:, None])], axis=1)
    count = jnp.maximum(present.sum(axis=1), 1)[:, None, None]
    apart = np.tile(1 - np.eye(d, dtype=np.float32), (2, 2))
    return ((both @ both.mT / count * apart) ** 2).sum() / (2 * len(y))


@dataclass(frozen=True)
class EncodedViews:
    """An encoder for each view, with `entanglement` as the penalty.

    Neighbouring views with equal coders form a group, whose parameters and rows "x0", "x1"... are
    stacked. An "anchor" is a last view that holds known sources. The objective is nearly flat along
    a rotation of all views at once, and steep along that of one, so "turn" mixes all alike.
    """

    coders: tuple[Coder, ...]
    density: Agreement = Agreement()

    def __call__(self, params: Params, batch: Batch) -> Losses:
        def encoded(k: int, coder: Coder) -> Tensor:
            group = (params["views"][k], batch[f"x{k}"])
            return jax.lax.map(lambda view: coder.encode(*view)[: coder.latent], group)

        y = jnp.concatenate([encoded(k, coder) for k, coder in enumerate(self.coders)])
        y += params["turn"] @ y
        if "anchor" in batch:
            y = jnp.concatenate([y, batch["anchor"][None]])
        present = batch["present"]
        y = _standard(y, present[:, None])
        loss = self.density.losses(params["density"], y, present)
        return loss, entanglement(y, present) + 0 * loss


@dataclass(frozen=True)
class UnmixedViews:
    """A flow for each view, under InfoNCE.

    With a `partner`, the second of two views also passes through that network, which need not be
    invertible. The first view then meets any function of the second, and alone is unmixed.
    """

    flow: Layer
    partner: Dense | None = None
    density: Agreement = Agreement()

    def __call__(self, params: Params, batch: Batch) -> Losses:
        y = jax.lax.map(lambda view: self.flow.apply(*view).value, (params["flow"], batch["x"]))
        if self.partner:
            y = y.at[1].add(self.partner.decode(params["partner"], y[1]))
        present = batch["present"]
        loss = self.density.losses(params["density"], _standard(y, present[:, None]), present)
        return loss, jnp.zeros_like(loss)
