"""The flows that the estimators use, and running a fitted one on NumPy rows in float64.

Their shapes are part of the model format: change one, and saved models stop opening.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import TypeVar

import jax
import numpy as np
from numpy.random import Generator

from headwater.core.arrays import Array, Arrays
from headwater.nets.algebra import Batch, Objective, Params, Tensor
from headwater.nets.layers import Chain, Conformal, Fixed, Layer, Linear, Monotone, Ridges

# XLA takes a fifth less time to compile with these, and the code runs as fast.
QUICK_COMPILE = {"xla_backend_optimization_level": 1, "xla_llvm_disable_expensive_passes": True}

Network = TypeVar("Network")

_FREE_FORM: tuple[Layer, ...] = (Fixed(), *(Linear(), Ridges(32)) * 4, Linear(), Fixed())

FREE_FORM = Chain(_FREE_FORM)
CONFORMAL = Chain((Conformal(), Fixed(), Linear()))
CONFORMAL_FREE_FORM = Chain((Conformal(), *_FREE_FORM))
POST_NONLINEAR = Chain((Monotone(25), Fixed(), Linear()))

# Of a free-form flow, what to freeze to keep it linear.
NONLINEAR_PARTS = ("gain",)


def scrambled(params: Params, rng: Generator) -> Params:
    """A free-form flow that bends at random."""
    return [
        layer | {"gain": 0.1 * rng.normal(size=layer["gain"].shape)} if "gain" in layer else layer
        for layer in params
    ]


@partial(jax.jit, static_argnums=(0, 1), compiler_options=QUICK_COMPILE)
def _call(
    function: Callable[..., Tensor], network: Hashable, params: Params, batch: Batch
) -> Tensor:
    return function(network, params, batch)


def evaluate(
    function: Callable[[Network, Params, Batch], Tensor],
    network: Network,
    params: Params,
    batch: Batch,
    size: int = 1024,
) -> Array:
    """`function(network, params, batch)` in blocks of one size, so that it compiles once.

    Samples are along the last axis of the batch's arrays and of the result.
    """
    count = next(iter(batch.values())).shape[-1]
    parts = []
    with jax.enable_x64(True):
        params = jax.device_put(params)
        for start in range(0, count, size):
            rows = np.minimum(np.arange(start, start + size), count - 1)
            block = {name: values[..., rows] for name, values in batch.items()}
            parts.append(np.asarray(_call(function, network, params, block))[..., : count - start])
    return np.concatenate(parts, axis=-1)


def _forward(flow: Layer, params: Params, batch: Batch) -> Tensor:
    return flow.apply(params, batch["x"]).value


def _inverse(flow: Layer, params: Params, batch: Batch) -> Tensor:
    return flow.inverse(params, batch["y"])


def _jacobian(flow: Layer, params: Params, batch: Batch) -> Tensor:
    return flow.apply(params, batch["x"]).jacobian + 0 * batch["x"]


def _loss(objective: Objective, params: Params, batch: Batch) -> Tensor:
    return objective(params, batch)[0]


def forward(flow: Layer, params: Params, x: Array) -> Array:
    return evaluate(_forward, flow, params, {"x": x.T}).T


def inverse(flow: Layer, params: Params, y: Array) -> Array:
    return evaluate(_inverse, flow, params, {"y": y.T}).T


def jacobian(flow: Layer, params: Params, x: Array) -> Array:
    """(rows, d, d)."""
    return np.moveaxis(evaluate(_jacobian, flow, params, {"x": x.T}), -1, 0)


def losses(objective: Objective, params: Params, batch: Batch) -> Array:
    return evaluate(_loss, objective, params, batch)


def _name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def named(params: Params) -> Arrays:
    """Every array by its path, such as "flow.2.gain"."""
    return {_name(path): np.asarray(leaf) for path, leaf in jax.tree.flatten_with_path(params)[0]}


def restored(template: Params, read: Callable[[str, tuple[int, ...]], Array]) -> Params:
    """Undo `named`, where `read(name, shape)` gives an array in place of the template's."""
    return jax.tree.map_with_path(lambda path, leaf: read(_name(path), np.shape(leaf)), template)


def stacked(each: list[Params]) -> Params:
    """The parameters of several networks of one shape, along a new first axis."""
    return jax.tree.map(lambda *values: np.stack(values), *each)


def unstacked(params: Params, index: int | Array) -> Params:
    """Some of the networks that `stacked` joined."""
    return jax.tree.map(lambda values: values[index], params)
