"""A learned map from noisy channels to a few codes and back, and when one is needed."""

from dataclasses import dataclass, field, replace
from math import ceil, prod
from typing import TYPE_CHECKING

import numpy as np
from numpy.random import Generator, default_rng

from headwater.core.arrays import (
    Array,
    Arrays,
    Shape,
    every,
    means_and_scales,
    row_blocks,
    standardise,
)
from headwater.core.errors import InputError
from headwater.core.stats.whitening import Whitening
from headwater.separate._flows.frames import principal_frame
from headwater.separate.contract import State
from headwater.separate.images import check_features, image_layout

if TYPE_CHECKING:
    from headwater.nets.algebra import Params
    from headwater.nets.coders import Coder

_MOST_ROWS = 20_000  # by which a fit is summarised
_MOST_CELLS = 2**23  # likewise
_MOST_UNITS = 64  # 32 shared sources and 32 private ones
# Limits on what the principal subspace leaves out, for that to be noise.
_CURVED = 0.03  # the share of it that follows from what is kept
_APART = 0.1  # its strongest variance, over the weakest that is kept
_EVEN = 1.3  # its strongest variance over its weakest, beyond what sampling gives


def is_flat(data: Array, white: Whitening, count: int) -> bool:
    """Whether the leading principal subspace leaves out nothing but noise."""
    if count == white.rank:
        return True
    some = sample_of(data)
    frame = principal_frame(white, count)
    kept = frame.apply(some)
    left = some - frame.undo(kept)
    y = standardise(kept).clip(-4, 4)
    first, second = np.triu_indices(count)
    basis = standardise(np.hstack([y[:, first] * y[:, second], np.abs(y), y**3]))
    explained = (basis @ np.linalg.lstsq(basis, left)[0]).var(axis=0).sum() / left.var(axis=0).sum()
    variances = np.linalg.svd(white.backward, compute_uv=False) ** 2
    edge = min(np.sqrt(white.rank / len(data)), 0.9)  # of Marchenko and Pastur's distribution
    even = variances[count] < _EVEN * ((1 + edge) / (1 - edge)) ** 2 * variances[-1]
    noise = (even and white.rank > count + 1) or variances[count] < _APART * variances[count - 1]
    return bool(noise and explained < _CURVED + 2 * basis.shape[1] / len(some))


def coder_for(shape: Shape, latent: int) -> "Coder":
    """The networks for samples of this shape. These sizes are part of the model format."""
    from headwater.nets.coders import Dense, Patches

    if len(shape) > 1:
        return Patches(*image_layout(shape), latent)
    return Dense(shape[0], latent, 64 if shape[0] <= 48 else 128)


@dataclass(frozen=True)
class Reduction:
    """An encoder and a decoder of standardised channels. It takes the place of a `Frame`."""

    shape: Shape  # of one sample
    latent: int
    centre: Array
    scale: Array  # 0 for a dead channel
    params: "Params" = None
    # Each standardised channel's variance about the decoder's surface.
    noise: Array = field(default_factory=lambda: np.ones(0))

    @classmethod
    def blank(cls, data: Array, shape: Shape) -> "Reduction":
        """Untrained. Channels are standardised each on its own, and pixels all together."""
        mean, scale = means_and_scales(data)
        if len(shape) > 1:
            scale[:] = np.sqrt(np.mean(scale**2))
        return cls(shape, 1, mean, scale * (scale > 1e-12 * np.abs(mean)))

    @property
    def coder(self) -> "Coder":
        return coder_for(self.shape, self.latent)

    def standard(self, x: Array) -> Array:
        inverse = 1 / np.where(self.scale > 0, self.scale, np.inf)
        kind = np.float32 if len(self.shape) > 1 and x.dtype != np.float64 else np.float64
        return (x - self.centre.astype(kind)) * inverse.astype(kind)

    def _run(self, name: str, batch: Arrays) -> Array:
        from headwater.nets import flows, reduction

        size = 4 * self.coder.batch
        return flows.evaluate(getattr(reduction, name), self.coder, self.params, batch, size).T

    def apply(self, x: Array) -> Array:
        blocks = row_blocks(len(x), x.shape[1], 4 * self.coder.batch)
        inputs = (self.standard(x[rows].astype(np.float64)).T for rows in blocks)
        parts = [self._run("encoded", {"x": block}) for block in inputs]
        return np.concatenate([np.empty((0, self.latent)), *parts])

    def undo(self, z: Array) -> Array:
        if not len(z):
            return np.empty((0, len(self.centre)))
        return self._run("decoded", {"z": z.T}) * self.scale + self.centre

    def jacobian(self, z: Array) -> Array:
        """The decoder's, (rows, channels, codes)."""
        return self._run("tangents", {"z": z.T}) * self.scale[:, None]

    def fitted(self, params: "Params", x: Array, z: Array | None = None) -> "Reduction":
        """With these networks, and the noise that they leave in the rows `x`, of codes `z`."""
        from headwater.nets.reduction import noise_variance

        new = replace(self, params={part: params[part] for part in ("encoder", "decoder")})
        squares = (new.standard(x) - new.standard(new.undo(new.apply(x) if z is None else z))) ** 2
        spare = max(1 - self.latent / np.count_nonzero(self.scale), 0.1)
        return replace(new, noise=noise_variance(squares.mean(axis=0) / spare))

    def linear_params(self, weights: Array, x: Array, rng: Generator) -> "Params":
        """Networks that encode the standard rows `x` by `weights`, and decode by least squares."""
        params = self.coder.init(rng)
        d = self.latent
        encoder = params["encoder"]
        decoder = params["decoder"]
        encoder["exit"]["weight"] *= 0
        decoder["last"]["weight"] *= 0
        encoder["exit"]["bias"][d:] = -0.3
        encoder["skip"]["weight"] = weights * np.sqrt(x.shape[1])
        decoder["skip"]["weight"] = np.linalg.lstsq(x @ weights.T, x)[0].T * np.sqrt(d)
        return params

    def log_volume(self, x: Array, z: Array) -> Array:
        """What to add to the codes' log-density for the channels', by Laplace's approximation."""
        live = self.scale > 0
        parts = []
        deviation = (np.sqrt(self.noise) * self.scale)[live]
        constant = np.log(deviation).sum() + (live.sum() - self.latent) * np.log(2 * np.pi) / 2
        for rows in row_blocks(len(x), x.shape[1] * self.latent, 4 * self.coder.batch):
            errors = (x[rows] - self.undo(z[rows]))[:, live] / deviation
            columns = self.jacobian(z[rows])[:, live] / deviation[:, None]
            curvature = columns.swapaxes(1, 2) @ columns + np.eye(self.latent)
            parts.append(-((errors**2).sum(axis=1) + np.linalg.slogdet(curvature)[1]) / 2)
        return np.concatenate(parts) - constant

    def arrays(self, name: str) -> Arrays:
        from headwater.nets.flows import named

        levels = {"centre": self.centre, "scale": self.scale, "noise": self.noise}
        return named({name: levels | self.params})

    @classmethod
    def read(cls, state: State, name: str, shape: Shape, latent: int) -> "Reduction":
        from headwater.nets.flows import restored

        if not all(type(k) is int and k > 0 for k in (*shape, latent)) or latent > _MOST_UNITS:
            raise InputError(f"it claims {latent} codes for samples of shape {shape}")
        size = prod(shape)
        check_features(size)
        template = {name: coder_for(shape, latent).init(default_rng(0))}
        params = restored(template, state.array)[name]
        centre, scale, noise = (
            state.array(f"{name}.{part}", (size,)) for part in ("centre", "scale", "noise")
        )
        if (noise <= 0).any():
            raise InputError(f"{name}.noise is not positive")
        return cls(shape, latent, centre, scale, params, noise)


def sample_of(data: Array) -> Array:
    """Enough rows to summarise a fit by."""
    return every(data, ceil(max(len(data) / _MOST_ROWS, data.size / _MOST_CELLS)))
