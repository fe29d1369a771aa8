"""Densities and objectives for several views of the same sources.

A batch holds "x", (views, d, samples), and "present", (views, samples), which is 0 where a view is
missing. Every view has a flow of the same shape, with its parameters stacked along a first axis.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from headwater.nets import NOISE_FLOOR
from headwater.nets.algebra import Params, Tensor
from headwater.nets.coders import Coder
from headwater.nets.densities import Batch
from headwater.nets.layers import Layer
from headwater.nets.objectives import logistic_loss

_LOG_ROOT_TAU = np.log(2 * np.pi).item() / 2


def _log_sum_exp(terms: Tensor) -> Tensor:
    top = jax.lax.stop_gradient(terms.max(axis=0))
    return jnp.log(jnp.exp(terms - top).sum(axis=0)) + top


@dataclass(frozen=True)
class Paired:
    """For each component, a mixture of two-dimensional Gaussians over its two views."""

    count: int = 8

    def init(self, views: int, d: int, rng: np.random.Generator) -> Params:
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
        a, b = y[0] - params["centre"][0], y[1] - params["centre"][1]
        variance = across**2 + (1 - first) * (params["slope"] * scale) ** 2
        terms = jax.nn.log_softmax(params["weight"], axis=0)
        terms -= first * ((a / scale) ** 2 / 2 + jnp.log(scale))
        terms -= (
            second * ((b - first * params["slope"] * a) ** 2 / variance + jnp.log(variance)) / 2
        )
        return _log_sum_exp(terms) - (first + second) * _LOG_ROOT_TAU


@dataclass(frozen=True)
class Shared:
    """Each view is one source, of a Gaussian mixture law, plus Gaussian noise of its own size.

    An "anchor" with its "anchor_precision", if given, is one more view that is already fitted.
    """

    count: int

    def init(self, views: int, d: int, rng: np.random.Generator) -> Params:
        shape, place = (self.count, d, 1), np.linspace(-1, 1, self.count)[:, None, None]
        law = {
            "weight": np.zeros(shape),
            "centre": 0.3 * rng.normal(size=shape),
            "spread": np.zeros(shape) + 0.5 * place - 0.4,
        }
        return {"law": law, "noise": np.full((views, d, 1), -0.5)}

    def log_prob(self, params: Params, y: Tensor, given: Batch) -> Tensor:
        """(d, samples). A missing view is integrated out."""
        noise, present = jnp.exp(params["noise"]) + NOISE_FLOOR, given["present"][:, None]
        precision = present / noise**2
        constant = (present * (jnp.log(noise) + _LOG_ROOT_TAU)).sum(axis=0)
        if "anchor" in given:
            y = jnp.concatenate([y, given["anchor"][None]])
            precision = jnp.concatenate([precision, given["anchor_precision"][None]])
        total = precision.sum(axis=0)
        mean = (precision * y).sum(axis=0) / total
        law = params["law"]
        variance = jnp.exp(2 * law["spread"]) + 1 / total
        terms = ((mean - law["centre"]) ** 2 / variance + jnp.log(variance)) / 2
        scatter = (precision * (y - mean) ** 2).sum(axis=0) + jnp.log(total)
        return _log_sum_exp(jax.nn.log_softmax(law["weight"], 0) - terms) - scatter / 2 - constant


def stacked(each: list[Params]) -> Params:
    return jax.tree.map(lambda *values: np.stack(values), *each)


def _unmix(flow: Layer, params: Params, batch: Batch) -> tuple[Tensor, Tensor]:
    def one(view: tuple[Params, Tensor]) -> tuple[Tensor, Tensor]:
        value, logdet, _ = flow.apply(*view)
        return value, logdet + jnp.zeros_like(value[0])

    return jax.lax.map(one, (params, batch["x"]))


@dataclass(frozen=True)
class JointLikelihood:
    """Minus the log-likelihood of all the views that are present."""

    flow: Layer
    density: Paired | Shared

    def __call__(self, params: Params, batch: Batch) -> tuple[Tensor, Tensor]:
        y, logdet = _unmix(self.flow, params["flow"], batch)
        loss = -self.density.log_prob(params["density"], y, batch).sum(axis=0)
        return loss - (logdet * batch["present"]).sum(axis=0), jnp.zeros_like(loss)


@dataclass(frozen=True)
class Matching:
    """For each component, a small network that scores how well two values go together.

    If `one_sided`, a component meets any function of the whole second view, not one component.
    """

    width: int = 8
    one_sided: bool = False

    def init(self, views: int, d: int, rng: np.random.Generator) -> Params:
        shape = (self.width, d, 1)
        mixer = {
            "into": rng.normal(size=(32, d)) / np.sqrt(d),
            "offset": rng.normal(size=(32, 1)),
            "out": np.zeros((d, 32 + d)),
        }
        return {
            **(mixer if self.one_sided else {}),
            "inner": 0.7 * rng.normal(size=(2, *shape)),
            "bias": rng.normal(size=shape),
            "outer": np.zeros(shape),
            "closeness": np.full((d, 1), 0.5),
        }

    def partner(self, params: Params, y: Tensor) -> Tensor:
        if not self.one_sided:
            return y
        hidden = jnp.tanh(params["into"] @ y + params["offset"])
        return y + params["out"] @ jnp.concatenate([hidden, y]) / 4

    def score(self, params: Params, a: Tensor, b: Tensor) -> Tensor:
        """Σ ψ_i(a_i, b_i), for each sample."""
        ridges = params["inner"][0] * a + params["inner"][1] * b + params["bias"]
        bent = (params["outer"] * jnp.sqrt(1 + ridges**2)).sum(axis=0)
        return (bent - params["closeness"] * 2 * (jnp.sqrt(1 + (a - b) ** 2) - 1.4)).sum(axis=0)


@dataclass(frozen=True)
class JointContrastive:
    """Logistic regression of true pairs of two views against pairs from different rows.

    The logit is Σ ψ_i(h_1i(x_1), h_2i(x_2)).
    """

    flow: Layer
    density: Matching
    draws: int = 3

    def __call__(self, params: Params, batch: Batch) -> tuple[Tensor, Tensor]:
        y, present = _unmix(self.flow, params["flow"], batch)[0], batch["present"]
        complete, shifts = present[0] * present[1], range(self.draws + 1)
        partner = self.density.partner(params["density"], y[1])
        partners = jnp.concatenate([jnp.roll(partner, k, -1) for k in shifts], -1)
        logits = self.density.score(params["density"], jnp.tile(y[0], len(shifts)), partners)
        logits = logits.reshape(len(shifts), -1)
        usable = jnp.stack([jnp.roll(complete, k) for k in shifts[1:]])
        loss = complete * logistic_loss(logits[0], jnp.where(usable, logits[1:], -30))
        return loss, jnp.zeros_like(loss)


def _standard(y: Tensor, present: Tensor) -> Tensor:
    """Along the last axis, over the rows that are present; 0 in the others."""
    count = jnp.maximum(present.sum(axis=-1, keepdims=True), 1)
    y = (y - (y * present).sum(axis=-1, keepdims=True) / count) * present
    return y * jax.lax.rsqrt((y * y).sum(axis=-1, keepdims=True) / count + 1e-8)


@dataclass(frozen=True)
class Agreement:
    """Each view is a noisy copy of the others' weighted mean, but for a correction of low rank."""

    width: int = 8
    rank: int = 4

    def init(self, views: int, d: int, rng: np.random.Generator) -> Params:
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
        level, features = (
            features[:, :, 0].sum(axis=1),
            features[:, :, 1:].reshape(views, -1, count),
        )
        features *= present[:, None]
        own = jnp.exp(2 * params["closeness"])
        weight, others = own * present[:, None], present.sum(axis=0) - present
        apart = 1 - jnp.eye(views, dtype=y.dtype)
        rest = jnp.tensordot(apart, weight, 1) + 1e-12
        mean, precision = jnp.tensordot(apart, weight * y, 1) / rest, own * rest / (own + rest)
        partners = (features.sum(axis=0) - features) / jnp.maximum(others, 1)[:, None]
        keys = jnp.concatenate([y, -y * y / 2, features, (level - 30 * (1 - present))[:, None]], 1)
        asks = jnp.concatenate([precision * mean, precision, partners, 1 + 0 * level[:, None]], 1)

        def one(view: tuple[Tensor, Tensor]) -> Tensor:
            ask, key = view
            return jax.nn.logsumexp(ask.T @ key, axis=1) - (ask * key).sum(axis=0)

        chance = jnp.log(jnp.maximum(present.sum(axis=1, keepdims=True), 1))
        return ((jax.lax.map(one, (asks, keys)) - chance) * present * (others > 0)).mean(axis=0)


def entanglement(y: Tensor, present: Tensor) -> Tensor:
    """The squared correlations between different components' values and sizes, a view."""
    d = y.shape[1]
    both = jnp.concatenate([y, _standard(jnp.sqrt(y * y + 0.25), present[:, None])], axis=1)
    count = jnp.maximum(present.sum(axis=1), 1)[:, None, None]
    apart = np.tile(1 - np.eye(d, dtype=np.float32), (2, 2))
    return ((both @ both.swapaxes(1, 2) / count * apart) ** 2).sum() / (2 * len(y))


@dataclass(frozen=True)
class EncodedViews:
    """An encoder for each view, with `entanglement` as the penalty.

    Views with equal coders form a group, whose parameters and rows "x0", "x1"... are stacked. A
    coder of None passes on sources that are already known. The objective is nearly flat along a
    rotation of all views at once, and steep along that of one, so "turn" mixes all alike.
    """

    coders: tuple[Coder | None, ...]
    density: Agreement = Agreement()

    def __call__(self, params: Params, batch: Batch) -> tuple[Tensor, Tensor]:
        def through(coder: Coder | None, own: Params, x: Tensor) -> Tensor:
            if coder is None:
                return x
            return jax.lax.map(lambda view: coder.encode(*view)[: coder.latent], (own, x))

        groups = enumerate(zip(self.coders, params["views"], strict=True))
        y = jnp.concatenate([through(coder, own, batch[f"x{k}"]) for k, (coder, own) in groups])
        present = batch["present"]
        y = _standard(y + params["turn"] @ y, present[:, None])
        loss = self.density.losses(params["density"], y, present)
        return loss, entanglement(y, present) + 0 * loss


@dataclass(frozen=True)
class UnmixedViews:
    """A flow for each view, with the batch and the parameters of `nets.views`."""

    flow: Layer
    density: Agreement = Agreement()

    def __call__(self, params: Params, batch: Batch) -> tuple[Tensor, Tensor]:
        y = jax.lax.map(lambda view: self.flow.apply(*view).value, (params["flow"], batch["x"]))
        present = batch["present"]
        loss = self.density.losses(params["density"], _standard(y, present[:, None]), present)
        return loss, jnp.zeros_like(loss)
