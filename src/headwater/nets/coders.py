"""Encoders and decoders. Their shapes are part of the model format.

`encode` gives each latent unit's mean and then its log-variance, unbounded.
"""

from dataclasses import dataclass
from math import ceil, prod

import jax
import jax.numpy as jnp
import numpy as np
from numpy.random import Generator

from headwater.core.arrays import Array
from headwater.nets.algebra import Batch, Params, Tensor


def _layer(outputs: int, inputs: int, rng: Generator, gain: float = 1.0) -> Params:
    """Weights are kept at the scale of 1 whatever the fan-in, so that one rate suits them all."""
    return {"weight": gain * rng.normal(size=(outputs, inputs)), "bias": np.zeros((outputs, 1))}


def _apply(layer: Params, x: Tensor) -> Tensor:
    return (layer["weight"] / len(x) ** 0.5) @ x + layer["bias"]


def _bend(x: Tensor) -> Tensor:
    """A smooth rectifier, so that Jacobians are continuous. It needs no exponential."""
    return x * (1 + x * jax.lax.rsqrt(1 + x * x)) / 2


def _stack(width: int, depth: int, rng: Generator) -> list[Params]:
    return [_layer(width, width, rng) for _ in range(depth)]


def _residual(layers: list[Params], hidden: Tensor) -> Tensor:
    for layer in layers:
        hidden = hidden + _bend(_apply(layer, hidden))
    return hidden


def _first(width: int, inputs: int, rng: Generator) -> Params:
    return _layer(width, inputs, rng) | {"bias": rng.normal(size=(width, 1))}


@dataclass(frozen=True)
class Dense:
    """Residual networks for rows of a table, each beside a linear map."""

    features: int
    latent: int
    width: int = 64
    depth: int = 2

    @property
    def batch(self) -> int:
        """How many rows a step takes."""
        return 256 if self.features <= 512 else 64

    def init(self, rng: Generator) -> Params:
        d = self.latent
        w = self.width
        return {
            "encoder": {
                "first": _first(w, self.features, rng),
                "stack": _stack(w, self.depth, rng),
                "exit": _layer(2 * d, w, rng, 0.1),
                "skip": _layer(d, self.features, rng, 0.1),
            },
            "decoder": {
                "entry": _first(w, d, rng),
                "stack": _stack(w, self.depth, rng),
                "last": _layer(self.features, w, rng, 0.1),
                "skip": _layer(self.features, d, rng, 0.1),
            },
        }

    def encode(self, params: Params, x: Tensor) -> Tensor:
        p = params["encoder"]
        both = _apply(p["exit"], _residual(p["stack"], _bend(_apply(p["first"], x))))
        return both.at[: self.latent].add(_apply(p["skip"], x))

    def decode(self, params: Params, z: Tensor) -> Tensor:
        p = params["decoder"]
        hidden = _residual(p["stack"], _bend(_apply(p["entry"], z)))
        return _apply(p["last"], hidden) + _apply(p["skip"], z)


@dataclass(frozen=True)
class Patches:
    """Networks for images, which treat each patch of a grid alike and are told where it lies.

    The encoder pools over patches, and the decoder draws each from the code and its place, as in
    the spatial broadcast decoder of Watters et al. (2019). So position is easy to represent.
    """

    shape: tuple[int, int, int]  # height, width, colours
    colours_first: bool
    latent: int
    width: int = 64
    depth: int = 2

    @property
    def batch(self) -> int:
        return int(np.clip(2048 // (prod(self.grid)), 32, 256))

    @property
    def side(self) -> int:
        """Of a patch, in pixels: the grid has at most 8 x 8."""
        return max(ceil(max(self.shape[:2]) / 8), 2)

    @property
    def grid(self) -> tuple[int, int]:
        return ceil(self.shape[0] / self.side), ceil(self.shape[1] / self.side)

    def _places(self) -> Array:
        """(2, patches), of variance near 1."""
        offsets = np.indices(self.grid).reshape(2, -1) - (np.array(self.grid)[:, None] - 1) / 2
        return offsets * (12**0.5 / max(self.grid))

    def init(self, rng: Generator) -> Params:
        d = self.latent
        w = self.width
        pixels = self.side**2 * self.shape[2]
        return {
            "encoder": {
                "patch": _layer(w // 2, pixels, rng),
                "first": _first(2 * w, 6 * (w // 2), rng),
                "stack": _stack(2 * w, self.depth, rng),
                "exit": _layer(2 * d, 2 * w, rng, 0.1),
            },
            "decoder": {
                "entry": _first(w, d, rng),
                "wide": _layer(w, w, rng, 0.1),
                "place": _layer(w, 2, rng),
                "own": np.zeros((w, prod(self.grid))),
                "stack": _stack(w, self.depth, rng),
                "last": _layer(pixels, w, rng, 0.1),
            },
        }

    def _cut(self, x: Tensor) -> Tensor:
        """(pixels of a patch, patches * samples)."""
        rows, columns = self.grid
        side = self.side
        height, width, colours = self.shape
        spare = ((0, rows * side - height), (0, columns * side - width), (0, 0), (0, 0))
        if self.colours_first:
            x = jnp.moveaxis(x.reshape(colours, height, width, -1), 0, 2)
        padded = jnp.pad(x.reshape(*self.shape, -1), spare)
        tiles = padded.reshape(rows, side, columns, side, colours, -1)
        return tiles.transpose(1, 3, 4, 0, 2, 5).reshape(side * side * colours, -1)

    def _joined(self, patches: Tensor) -> Tensor:
        rows, columns = self.grid
        side = self.side
        height, width, colours = self.shape
        tiles = patches.reshape(side, side, colours, rows, columns, -1).transpose(3, 0, 4, 1, 2, 5)
        whole = tiles.reshape(rows * side, columns * side, colours, -1)[:height, :width]
        whole = jnp.moveaxis(whole, 2, 0) if self.colours_first else whole
        return whole.reshape(height * width * colours, -1)

    def encode(self, params: Params, x: Tensor) -> Tensor:
        p = params["encoder"]
        count = x.shape[-1]
        features = _bend(_apply(p["patch"], self._cut(x))).reshape(self.width // 2, -1, count)
        down, across = self._places()
        moments = np.array([1 + 0 * down, down, across, down * across, down**2 - 1, across**2 - 1])
        weights = jnp.asarray(2 * moments / len(down), x.dtype)
        pooled = jnp.einsum("mp,fpn->fmn", weights, features).reshape(-1, count)
        return _apply(p["exit"], _residual(p["stack"], _bend(_apply(p["first"], pooled))))

    def decode(self, params: Params, z: Tensor) -> Tensor:
        p = params["decoder"]
        code = _residual([p["wide"]], _apply(p["entry"], z))
        place = _apply(p["place"], jnp.asarray(self._places(), z.dtype)) + p["own"]
        hidden = _bend(code[:, None] + place[:, :, None]).reshape(self.width, -1)
        return self._joined(_apply(p["last"], _residual(p["stack"], hidden)))


Coder = Dense | Patches


def posterior(coder: Coder, params: Params, x: Tensor) -> tuple[Tensor, Tensor]:
    """Mean and log-variance. The second stays within what float32 can train."""
    both = coder.encode(params, x)
    return both[: coder.latent], 26 * jax.nn.sigmoid(both[coder.latent :] / 2 + 1.5) - 24


def drawn(mean: Tensor, logvar: Tensor, batch: Batch) -> Tensor:
    """A draw from the posterior, by the batch's standard normal "noise"."""
    return mean + jnp.exp(logvar / 2) * batch["noise"]


@dataclass(frozen=True)
class Critic:
    """One number for each latent point."""

    width: int = 64

    def init(self, d: int, rng: Generator) -> Params:
        w = self.width
        return {
            "first": _first(w, d, rng),
            "stack": _stack(w, 2, rng),
            "last": _layer(1, w, rng, 0),
        }

    def score(self, params: Params, z: Tensor) -> Tensor:
        # Larger weights in effect make it learn faster than the encoder that it has to follow.
        hidden = _residual(params["stack"], _bend(_apply(params["first"], z)))
        return 3 * _apply(params["last"], hidden)[0]
