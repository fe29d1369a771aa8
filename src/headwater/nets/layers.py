"""Maps that are invertible whatever their parameters are.

Each has `apply`, which gives the output, log-determinant and Jacobian (the compiler drops what is
not used), and `inverse`. `init` gives parameters at which it is the identity.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from numpy.random import Generator

from headwater.nets.algebra import Params, Tensor, identity_for, invert, product


class Mapped(NamedTuple):
    value: Tensor  # (d, samples)
    logdet: Tensor  # (samples,), or one value for all
    jacobian: Tensor  # (d, d, samples), or (d, d, 1) for all


class Layer(Protocol):
    def init(self, d: int, rng: Generator) -> Params: ...

    def apply(self, params: Params, x: Tensor) -> Mapped: ...

    def inverse(self, params: Params, y: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Fixed:
    """An affine map that training leaves alone: where a simpler solution goes."""

    def init(self, d: int, rng: Generator) -> Params:
        return self.of(np.eye(d), np.zeros(d))

    @staticmethod
    def of(matrix: Tensor, centre: Tensor) -> Params:
        return {"matrix": matrix, "centre": centre, "logdet": np.linalg.slogdet(matrix)[1]}

    def apply(self, params: Params, x: Tensor) -> Mapped:
        p = stop_gradient(params)
        return Mapped(p["matrix"] @ (x - p["centre"][:, None]), p["logdet"], p["matrix"][..., None])

    def inverse(self, params: Params, y: Tensor) -> Tensor:
        return jnp.linalg.solve(params["matrix"], y) + params["centre"][:, None]


@dataclass(frozen=True)
class Linear:
    """An affine map, held as triangular factors with a positive diagonal."""

    def init(self, d: int, rng: Generator) -> Params:
        return {"factors": np.zeros((d, d)), "shift": np.zeros(d)}

    def _matrix(self, params: Params) -> Tensor:
        factors = params["factors"]
        identity = identity_for(params["shift"])
        unit = (jnp.tril(factors, -1) + identity) @ (jnp.triu(factors, 1) + identity)
        return jnp.exp((factors * identity).sum(axis=1, keepdims=True)) * unit

    def apply(self, params: Params, x: Tensor) -> Mapped:
        matrix = self._matrix(params)
        value = matrix @ x + params["shift"][:, None]
        return Mapped(value, jnp.trace(params["factors"]), matrix[..., None])

    def inverse(self, params: Params, y: Tensor) -> Tensor:
        return jnp.linalg.solve(self._matrix(params), y - params["shift"][:, None])


@dataclass(frozen=True)
class Monotone:
    """A rising quadratic spline for each coordinate, straight beyond its fixed knots.

    The middle knot stays where it is, and the slope runs linearly from each knot to the next.
    """

    knots: int = 25

    def init(self, d: int, rng: Generator) -> Params:
        return self.at(np.tile(np.linspace(-3, 3, self.knots), (d, 1)))

    @staticmethod
    def at(knots: Tensor, slopes: Tensor = 1.0) -> Params:
        """The curves with these slopes at these rising knots, (d, knots)."""
        logs = np.log(slopes) + np.zeros_like(knots)
        middle = knots.shape[1] // 2
        steps = np.diff(logs)
        bends = np.hstack([-steps[:, :middle], logs[:, middle, None], steps[:, middle:]])
        return {"knots": knots, "bends": bends}

    def _pieces(self, params: Params) -> tuple[Tensor, ...]:
        """Each piece's start, width, first slope and change in slope, as (d, pieces, 1)."""
        # Bends add up from the middle outwards, so that thinly covered tails follow the bulk.
        place = np.arange(self.knots)
        middle = self.knots // 2
        bend = place[:, None]
        outwards = (np.minimum(place, middle) <= bend) & (bend <= np.maximum(place, middle))
        slopes = jnp.exp(params["bends"] @ outwards.astype(params["bends"].dtype))[..., None]
        knots = stop_gradient(params["knots"])[..., None]
        return knots[:, :-1], jnp.diff(knots, axis=1), slopes[:, :-1], jnp.diff(slopes, axis=1)

    def apply(self, params: Params, x: Tensor) -> Mapped:
        start, width, first, change = self._pieces(params)
        part = jnp.clip((x[:, None] - start) / width, 0, 1)
        middle = self.knots // 2
        left = (np.arange(self.knots - 1) < middle)[:, None].astype(x.dtype)
        value = (width * (first * (part - left) + change * (part**2 - left) / 2)).sum(axis=1)
        slope = first[:, middle] + (change * (part - left)).sum(axis=1)
        beyond = x - jnp.clip(x, start[:, 0], (start + width)[:, -1])
        value += start[:, middle] + slope * beyond
        return Mapped(value, jnp.log(slope).sum(axis=0), identity_for(x)[..., None] * slope)

    def inverse(self, params: Params, y: Tensor) -> Tensor:
        start, width, first, change = self._pieces(params)
        low = self.apply(params, start[..., 0]).value[..., None]
        height = width * (first + change / 2)
        rise = jnp.clip(y[:, None] - low, 0, height)
        end_slope = jnp.sqrt(jnp.maximum(first**2 + 2 * change * rise / width, 0))
        x = start[:, 0] + (2 * rise / (first + end_slope)).sum(axis=1)
        below = jnp.minimum(y - low[:, 0], 0)
        above = jnp.maximum(y - (low + height)[:, -1], 0)
        return x + below / first[:, 0] + above / (first + change)[:, -1]


@dataclass(frozen=True)
class Conformal:
    """The Möbius map (x - c|x|²) / (1 - 2c·x + |c|²|x|²), which has one pole, at c / |c|²."""

    def init(self, d: int, rng: Generator) -> Params:
        return {"bend": np.zeros(d)}

    def apply(self, params: Params, x: Tensor) -> Mapped:
        c = params["bend"][:, None]
        square = (x**2).sum(axis=0)
        divisor = 1 - 2 * (c * x).sum(axis=0) + (c**2).sum() * square
        value = (x - c * square) / divisor
        growth = 2 * ((c**2).sum() * x - c)
        jacobian = identity_for(x)[..., None] - 2 * c[:, None] * x - value[:, None] * growth
        return Mapped(value, -len(x) * jnp.log(divisor), jacobian / divisor)

    def inverse(self, params: Params, y: Tensor) -> Tensor:
        return self.apply({"bend": -params["bend"]}, y).value


@dataclass(frozen=True)
class Ridges:
    """A residual block: x + M⁻¹ Σ g w √(1 + t²) / s, where t = s (w·x - b), over `width` ridges.

    With M = I + Σ |g| w wᵀ, M times the block is the gradient of a strongly convex function. So
    it is invertible with no limit on the gains g, and a ridge of large sharpness s is a crease.
    """

    width: int = 32

    def init(self, d: int, rng: Generator) -> Params:
        return {
            "direction": rng.normal(size=(self.width, d)) / np.sqrt(d),
            "offset": 0.7 * rng.normal(size=self.width),
            "sharpness": np.zeros(self.width),
            "gain": np.zeros(self.width),
        }

    def _parts(self, params: Params, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The sum over the ridges, M, and the Hessian of the convex function."""
        w = params["direction"]
        w = w * jax.lax.rsqrt((w**2).sum(axis=1, keepdims=True) + 1e-12)
        gain = params["gain"][:, None]
        offset = params["offset"][:, None]
        softness = jnp.exp(-4 * params["sharpness"][:, None]) + 1e-8
        outer = (w[:, :, None] * w[:, None]).reshape(self.width, -1)
        along = w @ x - offset
        reciprocal = jax.lax.rsqrt(along**2 + softness)
        bent = (along**2 + softness) * reciprocal - jnp.sqrt(offset**2 + softness)
        shape = (len(x), len(x), -1)
        mean = identity_for(x)[..., None] + (outer.T @ jnp.sqrt(gain**2 + 1e-6)).reshape(shape)
        hessian = mean + ((gain * outer).T @ (along * reciprocal)).reshape(shape)
        return (gain * w).T @ bent, mean, hessian

    def apply(self, params: Params, x: Tensor) -> Mapped:
        total, mean, hessian = self._parts(params, x)
        inverse, logdet = invert(mean)
        jacobian = product(inverse, hessian)
        return Mapped(x + inverse[..., 0] @ total, invert(hessian)[1] - logdet, jacobian)

    def inverse(self, params: Params, y: Tensor) -> Tensor:
        """Newton's method, with each sample's step halved until it brings that sample nearer."""

        def miss(x: Tensor) -> tuple[Tensor, Tensor]:
            total, mean, hessian = self._parts(params, x)
            error = mean[..., 0] @ (x - y) + total
            return (error**2).sum(axis=0), (invert(hessian)[0] * error).sum(axis=1)

        def step(state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            x, size, direction, length, count = state
            trial = x - length * direction
            new_size, new_direction = miss(trial)
            better = new_size < size * (1 - length / 4)
            return (
                jnp.where(better, trial, x),
                jnp.where(better, new_size, size),
                jnp.where(better, new_direction, direction),
                jnp.where(better, jnp.minimum(2 * length, 1), length / 2),
                count + 1,
            )

        def unsettled(state: tuple[Tensor, ...]) -> Tensor:
            x, _, direction, length, count = state
            tolerance = 16 * jnp.finfo(y.dtype).eps * (1 + jnp.abs(x))
            return (length * jnp.abs(direction) > tolerance).any() & (count < 400)

        return jax.lax.while_loop(unsettled, step, (y, *miss(y), jnp.ones_like(y[0]), 0))[0]


@dataclass(frozen=True)
class Chain:
    """Layers applied one after another."""

    layers: tuple[Layer, ...]

    def init(self, d: int, rng: Generator) -> Params:
        return [layer.init(d, rng) for layer in self.layers]

    def apply(self, params: Params, x: Tensor) -> Mapped:
        total = self.layers[0].apply(params[0], x)
        for layer, layer_params in zip(self.layers[1:], params[1:], strict=True):
            value, logdet, jacobian = layer.apply(layer_params, total.value)
            total = Mapped(value, total.logdet + logdet, product(jacobian, total.jacobian))
        return total

    def inverse(self, params: Params, y: Tensor) -> Tensor:
        for layer, layer_params in zip(self.layers[::-1], params[::-1], strict=True):
            y = layer.inverse(layer_params, y)
        return y
