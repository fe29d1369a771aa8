"""How many sources lie behind noisy channels: the dimension of the surface that they are near.

A network learns to remove added noise. It leaves alone what lies along the surface and shrinks
the rest, so its Jacobian has one eigenvalue near 1 for each source (Stanczuk et al., 2024).
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from math import ceil

import jax
import jax.numpy as jnp
import numpy as np
from numpy.random import Generator, default_rng
from sklearn.utils.extmath import randomized_svd

from headwater.core.arrays import Array, every, standardise
from headwater.core.stats.marginals import looks_gaussian
from headwater.nets.algebra import Batch, Losses, Params, Tensor, jacobians
from headwater.nets.coders import Dense
from headwater.nets.flows import evaluate
from headwater.nets.training import Plan, Rows, train

_FEWEST_ROWS = 1000  # for the denoiser to learn from
_MOST_CELLS = 2**23  # of the data that are looked at
_MOST_DIRECTIONS = 32  # principal ones that are searched, as a flow has no more sources
_FEWEST_SPARE = 2  # directions of noise, without which no gap can be seen
_LEVELS = (0.05, 0.1, 0.2, 0.35)  # of added noise, where the strongest direction has size 1
_STEPS = 1200
_ROWS_PROBED = 256  # at each level
_FAINT = 1e-5  # a direction this much weaker than the strongest is rounding
# A clear gap in the spectrum is this many times any other, and this many times the next.
_OVER_OTHERS = 1.3
_OVER_NEXT = 2.0
_EVEN = 1.15  # the most by which directions of white noise differ in size


@dataclass(frozen=True)
class Dimension:
    count: int  # the best guess
    clear: bool  # whether the directions beyond it stand apart as noise
    even: int  # how many of the weakest principal directions are as even as white noise


@dataclass(frozen=True)
class _Denoising:
    """The network corrects the best linear filter, on principal components of this "variance"."""

    network: Dense

    def cleaned(self, params: Params, x: Tensor, level: Tensor) -> Tensor:
        variance = jax.lax.stop_gradient(params["variance"])
        total = variance + level**2
        inputs = jnp.concatenate([x * jax.lax.rsqrt(total), jnp.log(level) + 1])
        correction = self.network.decode(params, inputs) * level * jnp.sqrt(variance / total)
        return x * variance / total + correction

    def __call__(self, params: Params, batch: Batch) -> Losses:
        x = batch["x"]
        level = batch["level"]
        error = (self.cleaned(params, x + level * batch["noise"], level) - x) / level
        return (error**2).sum(axis=0), jnp.zeros_like(x[0])

    def jacobian(self, params: Params, batch: Batch) -> Tensor:
        return jacobians(lambda x: self.cleaned(params, x, batch["level"]), batch["x"])


@lru_cache(maxsize=1)  # a search, its fit and the audit all ask about the same rows
def _spectra(contents: bytes, d: int) -> Array:
    """(levels, directions): the median eigenvalues of the denoiser's Jacobian, largest first."""
    x = np.frombuffer(contents).reshape(-1, d)
    rng = default_rng(0)
    model = _Denoising(Dense(d, d + 1, 96))

    def noise(count: int, draws: Generator) -> Batch:
        level = np.exp(draws.uniform(np.log(0.04), np.log(0.4), (1, count)))
        return {"noise": draws.standard_normal((d, count), np.float32), "level": level}

    rows = replace(Rows.of(x, rng), noise=noise)
    start = {"decoder": model.network.init(rng)["decoder"], "variance": x.var(axis=0)[:, None]}
    params = train(model, start, rows, Plan(_STEPS, 0.04), rng).params
    level = np.repeat(_LEVELS, _ROWS_PROBED)[None]
    probes = x[rng.integers(len(x), size=level.size)].T + level * rng.normal(size=(d, level.size))
    slopes = evaluate(_Denoising.jacobian, model, params, {"x": probes, "level": level}).T
    values = np.linalg.eigvalsh(slopes + slopes.mT)[:, ::-1] / 2
    return np.median(values.reshape(len(_LEVELS), -1, d), axis=1)


def dimension(values: Array, one_unit: bool = False) -> Dimension | None:
    """None if there are too few rows or channels to tell. Pixels have `one_unit`."""
    values = np.asarray(every(values, ceil(values.size / _MOST_CELLS)), np.float64)
    if len(values) < _FEWEST_ROWS or values.shape[1] <= _FEWEST_SPARE + 1:
        return None
    values = values - values.mean(axis=0) if one_unit else standardise(values)
    count = min(_MOST_DIRECTIONS, values.shape[1])
    left, strength, _ = randomized_svd(values, count, random_state=0)
    strength = strength[strength > _FAINT * strength[0]] / max(strength[0], 1e-300)
    if len(strength) <= _FEWEST_SPARE + 1:
        return None
    x = left[:, : len(strength)] * strength * np.sqrt(len(left))
    spectra = _spectra(x.tobytes(), len(strength))
    gaps = -np.diff(spectra.sum(axis=0))
    k = int(gaps.argmax())
    clear = k + 1 + _FEWEST_SPARE <= len(strength)
    clear = clear and gaps[k] > max(
        _OVER_OTHERS * np.delete(gaps, k).max(), _OVER_NEXT * gaps[k + 1]
    )
    # On a flat surface, weak sources leave the same gap as noise does. Only their shape differs.
    linear = strength[k + 1] ** 2 / (strength[k + 1] ** 2 + np.square(_LEVELS))
    flat = (linear - spectra[:, k + 1]).max() < 0.1
    if clear and flat and not looks_gaussian(standardise(x[:, k + 1 : k + 3])).any():
        clear = False
    even = int((strength < _EVEN * strength[-1]).sum())
    floor = even > _FEWEST_SPARE and strength[-1] < 0.5 and count == values.shape[1]
    return Dimension(k + 1, bool(clear), even * floor)
