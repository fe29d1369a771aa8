"""The priors of autoencoders. The fixed ones have mean 0 and variance near 1."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from headwater.core.arrays import Array
from headwater.nets.algebra import Params, Tensor
from headwater.nets.densities import Batch, Density, Normal, Plateaus
from headwater.nets.flows import evaluate

_HALF_WIDTH, _BLUR = 3**0.5, 0.03
_LAPLACE_SCALE = 0.5**0.5


@dataclass(frozen=True)
class Laplace:
    def init(self, d: int, rng: np.random.Generator) -> Params:
        return {}

    def log_prob(self, params: Params, y: Tensor, given: Batch) -> Tensor:
        return -jnp.abs(y) / _LAPLACE_SCALE - np.log(2 * _LAPLACE_SCALE).item()

    def sample(self, params: Params, d: int, n: int, rng: np.random.Generator) -> Array:
        return rng.laplace(scale=_LAPLACE_SCALE, size=(d, n))


@dataclass(frozen=True)
class Box:
    """A uniform law plus a little logistic noise, so that a Gaussian's KL to it is finite."""

    def init(self, d: int, rng: np.random.Generator) -> Params:
        return {}

    def log_prob(self, params: Params, y: Tensor, given: Batch) -> Tensor:
        walls = (jax.nn.log_sigmoid((_HALF_WIDTH + side) / _BLUR) for side in (y, -y))
        return sum(walls) - np.log(2 * _HALF_WIDTH).item()

    def sample(self, params: Params, d: int, n: int, rng: np.random.Generator) -> Array:
        return rng.uniform(-_HALF_WIDTH, _HALF_WIDTH, (d, n)) + rng.logistic(0, _BLUR, (d, n))


Prior = Normal | Laplace | Box | Plateaus
FIXED: dict[str, Prior] = {"normal": Normal(), "laplace": Laplace(), "uniform": Box()}


def _log_prob(prior: Density, params: Params, batch: Batch) -> Tensor:
    return prior.log_prob(params, batch["z"], batch)


def log_prior(prior: Density, params: Params, z: Array, given: Batch) -> Array:
    """For each coordinate of NumPy rows, in float64."""
    return evaluate(_log_prob, prior, params, {"z": z.T, **given}).T
