"""Objectives for noisy channels that lie near a surface of fewer dimensions.

An encoder gives each row a code, and a decoder maps codes onto the surface. A batch holds the
channels "x" and standard normal "noise".
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from headwater.nets.algebra import Batch, Losses, Params, Tensor, identity_for, invert, jacobians
from headwater.nets.coders import Coder, Dense, drawn, posterior
from headwater.nets.objectives import Contrastive, Likelihood

# What to freeze to keep a coder linear, once these weights are 0.
NONLINEAR_PARTS = ("['exit']['weight']", "['last']")
_POOLED_SHARE = 0.1  # of the channels' mean noise, in each channel's own
_LEAST_VARIANCE = 1e-6  # of standardised channels; about what float32 resolves
_TEMPERATURE = 0.5  # of InfoNCE on codes in the unit ball; chosen on two rats' place cells


def noise_variance(squares: Tensor) -> Tensor:
    """From each channel's mean squared error. With no floor, a code would copy one channel."""
    return (1 - _POOLED_SHARE) * squares + _POOLED_SHARE * squares.mean() + _LEAST_VARIANCE


def _misfit(decoded: Tensor, x: Tensor) -> Tensor:
    """Minus the log-density under Gaussian noise, with the batch's level for each channel."""
    squares = (decoded - x) ** 2
    variance = stop_gradient(noise_variance(squares.mean(axis=1, keepdims=True)))
    return (squares / variance + jnp.log(variance)).sum(axis=0) / 2


def encoded(coder: Coder, params: Params, batch: Batch) -> Tensor:
    return coder.encode(params, batch["x"])[: coder.latent]


def decoded(coder: Coder, params: Params, batch: Batch) -> Tensor:
    return coder.decode(params, batch["z"])


def tangents(coder: Coder, params: Params, batch: Batch) -> Tensor:
    """The decoder's Jacobian, (units, features, samples)."""
    return jacobians(lambda z: coder.decode(params, z), batch["z"])


@dataclass(frozen=True)
class Reduced:
    """Minus the ELBO of a decoder whose prior on the codes is `inner`'s flow and density.

    The flow can bend the codes at no cost in reconstruction, so the sources are free to leave the
    axes that the encoder happened on. A contrastive `inner` is added to a normal prior's ELBO.
    The parameter "units" gives each channel's scale, in which IMA measures angles.
    """

    coder: Coder
    inner: Likelihood | Contrastive

    def __call__(self, params: Params, batch: Batch) -> Losses:
        x = batch["x"]
        inner = self.inner
        mean, logvar = posterior(self.coder, params, x)
        z = drawn(mean, logvar, batch)
        given = {**batch, "x": z}
        if "past" in batch:
            past = encoded(self.coder, params, {"x": batch["past"].reshape(len(x), -1)})
            given["past"] = past.reshape(len(z), -1, z.shape[1])
        loss = _misfit(self.coder.decode(params, z), x) - logvar.sum(axis=0) / 2
        if isinstance(inner, Contrastive):
            loss += (z * z).sum(axis=0) / 2
        elif inner.distortion:
            given["channels"] = stop_gradient(params["units"]) * x
        elif inner.penalised:
            columns = stop_gradient(params["units"] * tangents(self.coder, params, {"z": z}))
            gram = (columns[:, None] * columns).sum(axis=2)
            given["metric"] = invert(gram + 1e-6 * identity_for(z)[..., None])[0]
        prior_loss, penalty = inner(params, given)
        return loss + prior_loss, penalty


@dataclass(frozen=True)
class Completed:
    """Minus the ELBO where the first units are "known", and the rest have a normal prior."""

    coder: Coder

    def __call__(self, params: Params, batch: Batch) -> Losses:
        known = batch["known"]
        mean, logvar = (part[len(known) :] for part in posterior(self.coder, params, batch["x"]))
        z = jnp.concatenate([known, drawn(mean, logvar, batch)])
        kl = (mean**2 + jnp.exp(logvar) - logvar - 1).sum(axis=0) / 2
        return _misfit(self.coder.decode(params, z), batch["x"]) + kl, 0 * kl


def ball_codes(coder: Dense, params: Params, batch: Batch) -> Tensor:
    """Codes inside the unit ball, which keeps a contrastive loss from pushing them apart."""
    z = 3 * encoded(coder, params, batch)
    return z * jax.lax.rsqrt(1 + (z * z).sum(axis=0))


def log_shares(coder: Dense, params: Params, batch: Batch) -> Tensor:
    """For the codes "z", the logarithm of each cell's share of the events, (cells, samples)."""
    return jax.nn.log_softmax(coder.decode(params, batch["z"]) + params["log_rates"], axis=0)


@dataclass(frozen=True)
class SplitCells:
    """Encode the counts of many cells, so that two random halves of the cells agree.

    One half is seen in the row "x" and the other in its "partner". The loss is InfoNCE between the
    two codes. The penalty is the cross-entropy of which unseen cells fired, in the "counts".
    """

    coder: Dense

    def __call__(self, params: Params, batch: Batch) -> Losses:
        seen = batch["noise"] > 0
        windows = jnp.tile(seen, (len(batch["x"]) // len(seen), 1))
        first = ball_codes(self.coder, params, {"x": 2 * batch["x"] * windows})
        second = ball_codes(self.coder, params, {"x": 2 * batch["partner"] * ~windows})
        logits = (first.T @ second - (second * second).sum(axis=0) / 2) / _TEMPERATURE
        contrast = jax.nn.logsumexp(logits, axis=1, b=1 / len(logits)) - jnp.diag(logits)
        unseen = batch["counts"] * ~seen
        gained = log_shares(self.coder, params, {"z": first}) - params["log_rates"]
        return contrast, -(unseen * gained).sum(axis=0) / (unseen.sum(axis=0).mean() + 1e-6)
