"""The game between a generator and its critic, as one objective for the training loop."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from numpy.random import Generator

from headwater.measure.terms import checked_generator, critic_terms
from headwater.nets.algebra import Batch, Losses, Params, Tensor
from headwater.nets.coders import Critic, Dense
from headwater.nets.reduction import decoded

_STEEP = 1200.0  # an f is steep if f(e⁵) exceeds this, which is twice KL's
_STEEP_SHARE = 0.02  # of the critic's loss that is then the bound itself


@dataclass(frozen=True)
class Game:
    """Each player's loss, with the other held still, so that one step serves both.

    Both samples are blurred by "blur" times their "noise", which fades: while they overlap, the
    critic can point to a mode that the generator has missed. The penalty steadies the critic.
    """

    coder: Dense
    f: str | Callable[[Tensor], Tensor]
    alpha: float | None
    beta: float | None

    def __repr__(self) -> str:
        """Checkpoints are found by this, so a function is described by its values."""
        f = np.asarray(self.f(jnp.linspace(0.1, 9, 41))).tolist() if callable(self.f) else self.f
        return repr((self.coder, f, self.alpha, self.beta))

    @property
    def critic(self) -> Critic:
        return Critic(self.coder.width)

    def init(self, rng: Generator) -> Params:
        critic = self.critic.init(self.coder.features, rng)
        return {"decoder": self.coder.init(rng)["decoder"], "critic": critic}

    def __call__(self, params: Params, batch: Batch) -> Losses:
        real_noise, fake_noise = jnp.split(batch["blur"] * batch["noise"], 2)
        real = batch["x"] + real_noise
        fake = decoded(self.coder, params, batch) + fake_noise
        both = jnp.concatenate([real, stop_gradient(fake)], axis=1)
        scores, back = jax.vjp(lambda x: self.critic.score(params["critic"], x), both)
        at_real, at_fake = jnp.split(scores, 2)
        (slopes,) = back(jnp.ones_like(scores))
        squares = (slopes**2).sum(axis=0).reshape(2, -1)
        # The generator climbs the critic, which does not saturate where it is far from the data.
        climb = (stop_gradient(jnp.split(slopes, 2, axis=1)[1]) * fake).sum(axis=0)
        if self.f == "wasserstein":
            bound = at_real - at_fake
            penalty = jax.nn.relu(jnp.sqrt(squares + 1e-12) - 1) ** 2
        else:
            custom = self.f if callable(self.f) else None
            kind = checked_generator(self.f, self.alpha, self.beta)
            bound = critic_terms(kind, at_real, at_fake, custom)
            penalty = squares
            if kind.term(np.array(5.0), np.array(0.0)) > _STEEP:
                # The bound has no slope where the critic is far too low. This loss has, and the
                # same optimum.
                logistic = jax.nn.softplus(-at_real) + jax.nn.softplus(at_fake)
                bound = _STEEP_SHARE * bound - logistic
        return -bound - (climb - stop_gradient(climb)), penalty.mean(axis=0)
