"""Densities of sources, fixed and learned.

`log_prob` gives one value for each component of each sample. In saved parameters, "spread" is
the logarithm of a scale.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from numpy.random import Generator

from headwater.core.arrays import Array
from headwater.nets.algebra import Batch, Params, Tensor
from headwater.nets.flows import evaluate

# Limits on how narrow a density can get, so that tied values cannot take all the likelihood.
_SHARPEST_EDGE = 2e-3
_NARROWEST_SCALE = 1e-3
_HALF_WIDTH = 3**0.5  # of a uniform distribution with variance 1
_BLUR = 0.03  # the logistic noise on its edges
_LAPLACE_SCALE = 0.5**0.5  # which gives variance 1


class Density(Hashable, Protocol):
    def init(self, d: int, rng: Generator) -> Params: ...

    def log_prob(self, params: Params, y: Tensor, given: Batch) -> Tensor: ...


class _FixedDensity:
    """One with no parameters to learn."""

    def init(self, d: int, rng: Generator) -> Params:
        return {}


@dataclass(frozen=True)
class Normal(_FixedDensity):
    """The standard normal."""

    def log_prob(self, params: Params, y: Tensor, given: Batch) -> Tensor:
        return -(y**2 + np.log(2 * np.pi).item()) / 2

    def sample(self, params: Params, d: int, n: int, rng: Generator) -> Array:
        return rng.normal(size=(d, n))


@dataclass(frozen=True)
class Plateaus:
    """A mixture of uniform distributions, each blurred by a logistic one.

    A narrow plateau is a bell with exponential tails, and a sharp one follows a hard edge.
    """

    count: int = 4

    def init(self, d: int, rng: Generator) -> Params:
        shape = (d, self.count, 1)
        place = np.linspace(-1, 1, self.count)[:, None]
        return {
            "weight": np.zeros(shape),
            "centre": 0.1 * rng.normal(size=shape),
            "width": np.zeros(shape) - 0.3 * place**2,
            "blur": np.zeros(shape) - 0.55 + 0.2 * place,
        }

    def log_prob(self, params: Params, y: Tensor, given: Batch) -> Tensor:
        half = jnp.exp(params["width"])
        blur = jnp.exp(2 * params["blur"]) + _SHARPEST_EDGE
        # The difference of two logistic curves, as a product that cannot overflow.
        beyond = (jnp.abs(y[:, None] - params["centre"]) - half) / blur
        level = jax.nn.softmax(params["weight"], axis=1) * -jnp.expm1(-2 * half / blur) / (2 * half)
        outside = jnp.maximum(beyond, 0)
        least = jax.lax.stop_gradient(outside.min(axis=1))
        near = jnp.exp(beyond - outside)
        far = jnp.exp(-outside)
        divisor = (near + far) * (1 + jnp.exp(-beyond - 2 * half / blur))
        return jnp.log((level * jnp.exp(least[:, None] - outside) / divisor).sum(axis=1)) - least

    def sample(self, params: Params, d: int, n: int, rng: Generator) -> Array:
        which = (params["weight"] + rng.gumbel(size=(d, self.count, n))).argmax(axis=1)
        centre, width, blur = (
            np.take_along_axis(params[name][..., 0], which, 1)
            for name in ("centre", "width", "blur")
        )
        flat = np.exp(width) * rng.uniform(-1, 1, (d, n))
        return centre + flat + rng.logistic(0, np.exp(2 * blur) + _SHARPEST_EDGE)


def scale_of(log_scale: Tensor) -> Tensor:
    return jnp.exp(log_scale) + _NARROWEST_SCALE


class _Modulated:
    """A base density that is shifted and scaled by what it is given."""

    base: Density

    def modulation(self, params: Params, given: Batch) -> Tensor:
        """Every location, then every log-scale."""
        raise NotImplementedError

    def log_prob(self, params: Params, y: Tensor, given: Batch) -> Tensor:
        both = self.modulation(params, given)
        shift = both[: len(y)]
        scale = scale_of(both[len(y) :])
        return self.base.log_prob(params["base"], (y - shift) / scale, {}) - jnp.log(scale)


@dataclass(frozen=True)
class Conditioned(_Modulated):
    """A base density whose location and scale follow "label" and the real "covariates"."""

    base: Density
    labels: int
    covariates: int
    width: int = 32

    def init(self, d: int, rng: Generator) -> Params:
        params = {"base": self.base.init(d, rng), "table": np.zeros((2 * d, self.labels))}
        if self.covariates:
            params |= {
                "inner": rng.normal(size=(self.width, self.covariates)) / np.sqrt(self.covariates),
                "by_label": np.zeros((self.width, self.labels)),
                "bias": rng.normal(size=(self.width, 1)),
                "outer": np.zeros((2 * d, self.width + self.covariates)),
            }
        return params

    def modulation(self, params: Params, given: Batch) -> Tensor:
        chosen = jax.nn.one_hot(given["label"], self.labels, axis=0, dtype=params["table"].dtype)
        both = params["table"] @ chosen
        if self.covariates:
            u = given["covariates"]
            hidden = jnp.tanh(
                2 * params["inner"] @ u + params["by_label"] @ chosen + params["bias"]
            )
            both += params["outer"] @ jnp.concatenate([hidden, u]) / 4
        return both


@dataclass(frozen=True)
class GivenPast(_Modulated):
    """A base density whose location and scale follow the same component's "past" (d, lags, n)."""

    base: Density
    lags: int
    width: int = 6

    def init(self, d: int, rng: Generator) -> Params:
        return {
            "base": self.base.init(d, rng),
            "slope": np.zeros((d, self.lags, 1)),
            "level": np.zeros((2, d, 1)),
            "inner": rng.normal(size=(self.lags, d, self.width, 1)) / np.sqrt(self.lags),
            "bias": rng.normal(size=(d, self.width, 1)),
            "outer": np.zeros((2, d, self.width, 1)),
        }

    def modulation(self, params: Params, given: Batch) -> Tensor:
        past = given["past"]
        total = sum(params["inner"][k] * past[:, k, None] for k in range(self.lags))
        hidden = jnp.tanh(total + params["bias"])
        shift, log_scale = (
            params["level"][k] + (params["outer"][k] * hidden).sum(axis=1) / 2 for k in (0, 1)
        )
        return jnp.concatenate([shift + (params["slope"] * past).sum(axis=1), log_scale])


@dataclass(frozen=True)
class Laplace(_FixedDensity):
    def log_prob(self, params: Params, y: Tensor, given: Batch) -> Tensor:
        return -jnp.abs(y) / _LAPLACE_SCALE - np.log(2 * _LAPLACE_SCALE).item()

    def sample(self, params: Params, d: int, n: int, rng: Generator) -> Array:
        return rng.laplace(scale=_LAPLACE_SCALE, size=(d, n))


@dataclass(frozen=True)
class Box(_FixedDensity):
    """Uniform, plus a little logistic noise so that a Gaussian's KL to it is finite."""

    def log_prob(self, params: Params, y: Tensor, given: Batch) -> Tensor:
        walls = (jax.nn.log_sigmoid((_HALF_WIDTH + side) / _BLUR) for side in (y, -y))
        return sum(walls) - np.log(2 * _HALF_WIDTH).item()

    def sample(self, params: Params, d: int, n: int, rng: Generator) -> Array:
        return rng.uniform(-_HALF_WIDTH, _HALF_WIDTH, (d, n)) + rng.logistic(0, _BLUR, (d, n))


@dataclass(frozen=True)
class WithNoise:
    """A base density for the first `sources` components. The rest are standard normal noise."""

    base: Density
    sources: int

    def init(self, d: int, rng: Generator) -> Params:
        return self.base.init(self.sources, rng)

    def log_prob(self, params: Params, y: Tensor, given: Batch) -> Tensor:
        signal = self.base.log_prob(params, y[: self.sources], given)
        return jnp.concatenate([signal, Normal().log_prob({}, y[self.sources :], given)])


Prior = Normal | Laplace | Box | Plateaus
FIXED_PRIORS: dict[str, Prior] = {"normal": Normal(), "laplace": Laplace(), "uniform": Box()}


def _log_prob(prior: Density, params: Params, batch: Batch) -> Tensor:
    return prior.log_prob(params, batch["z"], batch)


def log_prior(prior: Density, params: Params, z: Array, given: Batch) -> Array:
    """For each coordinate of NumPy rows, in float64."""
    return evaluate(_log_prob, prior, params, {"z": z.T, **given}).T
