"""ICA's passes over the data in JAX, for a GPU. The whitened rows stay on the device."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from headwater.core.arrays import Array, project, row_blocks
from headwater.kernels.ica import Sums, dense_sums
from headwater.separate._linear.fitting import minibatch_step

# A GPU would otherwise multiply in ten bits, which is too coarse for the line search.
_product: Callable[..., Any] = partial(jnp.matmul, precision="highest")
_sums = jax.jit(lambda rows, unmixing: dense_sums(jnp, _product, rows.T, unmixing))
jax_step = jax.jit(partial(minibatch_step, jnp, operator.matmul))


@dataclass(eq=False)
class JaxPasses:
    """As `Passes`, with all the rows held in one precision at a time."""

    data: Array
    mean: Array
    forward: Array
    device: jax.Device | None
    held: dict[bool, list[jax.Array]] = field(default_factory=dict)

    def __call__(self, unmixing: Array, precise: bool) -> Sums:
        def place(array: Array) -> jax.Array:
            return jax.device_put(array.astype(np.float64 if precise else np.float32), self.device)

        with jax.enable_x64(True):
            if precise not in self.held:
                self.held.clear()
                blocks = row_blocks(len(self.data), len(unmixing) // 16)
                self.held[precise] = [
                    place(project(self.data[rows], self.mean, self.forward)) for rows in blocks
                ]
            placed = place(unmixing)
            sums = zip(*(_sums(block, placed) for block in self.held[precise]), strict=True)
            totals = (sum(part.astype(jnp.float64) for part in parts) for parts in sums)
            return Sums(*(np.asarray(total) / len(self.data) for total in totals))
