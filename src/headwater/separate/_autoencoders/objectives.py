"""What the autoencoders minimise, and running a fitted one on NumPy rows.

A batch holds the data "x" and standard normal "noise". While "guided" is 1, the encoder learns to
give the "guide" and the decoder learns from that, which starts both from a simpler model's sources.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from headwater.core.arrays import Array
from headwater.measure.terms import (
    LOG_2PI,
    TV,
    Generator,
    checked_generator,
    correlation_terms,
    critic_terms,
    divergence_terms,
    log_aggregate,
)
from headwater.nets.algebra import Batch, Losses, Params, Tensor
from headwater.nets.coders import Coder, Critic, drawn, posterior
from headwater.nets.densities import Conditioned, Density, log_prior, scale_of
from headwater.nets.flows import evaluate
from headwater.nets.reduction import decoded, tangents

_LOG_2PI = float(LOG_2PI)
_KERNEL_WIDTHS = (0.1, 0.5, 2.0)  # in mean squared distances between draws from the prior
_ACTIVE_SHARE = 0.01  # a unit has collapsed if its mean holds less of its variance


def _guided(coder: Coder, params: Params, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """The mean to decode from, the log-variance, and the squared distance from any guide."""
    mean, logvar = posterior(coder, params, batch["x"])
    gap = batch["guided"] * (batch["guide"] - mean)
    return mean + gap, logvar, (gap**2).sum(axis=0)


def paired_terms(
    coder: Coder, prior: Density, params: Params, mean: Tensor, logvar: Tensor, batch: Batch
) -> tuple[Tensor, Tensor]:
    """The expected squared error, and each unit's KL to the prior, from two opposite draws.

    Pairing cancels the part of the gradient's noise that grows with the precision, which would
    drown the weak pull towards orthogonal columns.
    """
    x = batch["x"]
    step = jnp.exp(logvar / 2) * batch["noise"]
    sides = mean + step, mean - step
    decoded = coder.decode(params, jnp.concatenate(sides, axis=1)).reshape(len(x), 2, -1)
    cross = sum(prior.log_prob(params["prior"], z, batch) for z in sides) / 2
    return ((decoded - x[:, None]) ** 2).sum(axis=(0, 1)) / 2, -cross - (logvar + _LOG_2PI + 1) / 2


def gaussian_misfit(error: Tensor, level: Tensor, features: int) -> Tensor:
    """Minus the decoder's log-density, from the squared error and the log-precision."""
    return (np.e**level * error + features * (_LOG_2PI - level)) / 2


@dataclass(frozen=True)
class Variational:
    """Minus the ELBO, its KL weighted by "beta"; the penalty is the total correlation.

    The decoder's log-precision is the best for the batch between "lowest" and "highest".
    """

    coder: Coder
    prior: Density
    penalised: bool = False

    def init(self, rng: np.random.Generator) -> Params:
        return self.coder.init(rng) | {"prior": self.prior.init(self.coder.latent, rng)}

    def __call__(self, params: Params, batch: Batch) -> Losses:
        mean, logvar, pull = _guided(self.coder, params, batch)
        error, kl = paired_terms(self.coder, self.prior, params, mean, logvar, batch)
        features = len(batch["x"])
        level = jnp.clip(jnp.log(features / error.mean()), batch["lowest"], batch["highest"])
        misfit = gaussian_misfit(error, stop_gradient(level), features)
        loss = misfit + batch["beta"] * kl.sum(axis=0) + 100 * pull
        if not self.penalised:
            return loss, 0 * loss
        return loss, correlation_terms(drawn(mean, logvar, batch).T, mean.T, logvar.T)


def mmd_terms(z: Tensor, reference: Tensor) -> Tensor:
    """Their mean is the unbiased MMD², under a mean of inverse multiquadric kernels."""
    d, count = z.shape

    def kernel(a: Tensor, b: Tensor) -> Tensor:
        square = jnp.maximum((a * a).sum(0)[:, None] + (b * b).sum(0) - 2 * a.T @ b, 0) / (2 * d)
        return sum(width / (width + square) for width in _KERNEL_WIDTHS) / len(_KERNEL_WIDTHS)

    within = (kernel(z, z) + kernel(reference, reference)).sum(axis=1) - 2
    return within / (count - 1) - 2 * kernel(z, reference).mean(axis=1)


@dataclass(frozen=True)
class WassersteinLoss:
    """The mean squared error; the penalty is a divergence between the codes and the prior.

    The batch also holds "reference" draws from the prior.
    """

    coder: Coder
    prior: Density
    penalty: str
    f: str | Callable[[Tensor], Tensor] | None
    alpha: float | None
    beta: float | None

    @cached_property
    def generator(self) -> Generator:
        return checked_generator(self.f, self.alpha, self.beta)

    def __repr__(self) -> str:
        """Checkpoints are found by this, so a function is described by its values."""
        grid = np.linspace(-5, 5, 41)
        f = self.generator.term(grid, 0 * grid).tolist() if callable(self.f) else self.f
        return repr((self.coder, self.prior, self.penalty, f, self.alpha, self.beta))

    def init(self, rng: np.random.Generator) -> Params:
        critic = Critic().init(self.coder.latent, rng) if self.penalty == "adversarial" else {}
        return self.coder.init(rng) | {"prior": {}, "critic": critic}

    def bound_terms(self, critic: Params, z: Tensor, reference: Tensor) -> Tensor:
        """f-GAN: for any critic T, the mean of T(z) - f*(T(reference)) is below the divergence."""
        raw, raw_reference = (Critic().score(critic, points) for points in (z, reference))
        if self.generator.term is TV.term:  # whose f' is a step
            return (jnp.tanh(raw) - jnp.tanh(raw_reference)) / 2
        return critic_terms(
            self.generator, raw, raw_reference, self.f if callable(self.f) else None
        )

    def __call__(self, params: Params, batch: Batch) -> Losses:
        mean, logvar, pull = _guided(self.coder, params, batch)
        z = drawn(mean, logvar, batch)
        loss = ((self.coder.decode(params, z) - batch["x"]) ** 2).mean(axis=0) + pull
        if self.penalty == "mmd":
            return loss, mmd_terms(z, batch["reference"])
        if self.penalty == "ram-mc":
            log_prior = self.prior.log_prob({}, z, {}).sum(axis=0)
            ratio = log_aggregate(z.T, mean.T, logvar.T) - log_prior
            custom = self.f if callable(self.f) else None
            return loss, divergence_terms(self.generator, ratio, custom)
        # One step serves both players: the critic's gradient is reversed, so that it ascends.
        rival = jax.tree.map(lambda p: 2 * stop_gradient(p) - p, params["critic"])
        return loss, self.bound_terms(rival, z, batch["reference"])


def _encode(coder: Coder, params: Params, batch: Batch) -> Tensor:
    return jnp.stack(posterior(coder, params, batch["x"]))


def _modulation(prior: Conditioned, params: Params, batch: Batch) -> Tensor:
    location, log_scale = jnp.split(prior.modulation(params["prior"], batch), 2)
    return jnp.stack([location, scale_of(log_scale)], axis=1)


def _terms(parts: tuple[Coder, Density], params: Params, batch: Batch) -> Tensor:
    error, kl = paired_terms(*parts, params, *posterior(parts[0], params, batch["x"]), batch)
    return jnp.concatenate([error[None], kl])


def is_active(mean: Array, logvar: Array) -> Array:
    variance = mean.var(axis=0)
    return variance > _ACTIVE_SHARE * (variance + np.exp(logvar).mean(axis=0))


@dataclass(frozen=True)
class Network:
    """A fitted autoencoder, on rows in standard units."""

    coder: Coder
    prior: Density
    params: Params
    order: Sequence[int]  # in which the coder's units are given and taken

    def _run(self, function: Callable[..., Tensor], network: Hashable, batch: Batch) -> Array:
        return evaluate(function, network, self.params, batch, 2 * self.coder.batch).T

    def _unordered(self, z: Array) -> Array:
        return z[:, np.argsort(self.order)]

    def encode(self, x: Array) -> Array:
        """The means and the log-variances, (2, rows, units)."""
        return np.moveaxis(self._run(_encode, self.coder, {"x": x.T})[:, self.order], 2, 0)

    def decode(self, z: Array) -> Array:
        return self._run(decoded, self.coder, {"z": self._unordered(z).T})

    def jacobian(self, z: Array) -> Array:
        """(rows, features, units)."""
        return self._run(tangents, self.coder, {"z": self._unordered(z).T})[..., self.order]

    def log_prior(self, z: Array, given: Batch) -> Array:
        """For each coordinate."""
        return log_prior(self.prior, self.params["prior"], self._unordered(z), given)[:, self.order]

    def modulations(self, given: Batch) -> Array:
        """A conditional prior's location for each row, and below those its scale for each."""
        both = self._run(_modulation, self.prior, given).swapaxes(0, 1)
        return np.concatenate(both)[:, self.order]

    def terms(self, x: Array, given: Batch, rng: np.random.Generator) -> tuple[Array, Array]:
        """Each row's squared error and each of its units' KL, at one pair of draws."""
        batch = {"x": x.T, "noise": rng.normal(size=(self.coder.latent, len(x))), **given}
        both = self._run(_terms, (self.coder, self.prior), batch)
        return both[:, 0], both[:, 1:][:, self.order]
