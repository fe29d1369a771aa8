"""The types that all networks share, and linear algebra on one small matrix a sample.

Matrices have the shape (d, d, samples), so that the work vectorises over the samples. The
gradients are written out: those that JAX derives run many times slower on a CPU.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp

# JAX gives no static type to what may be a NumPy array, a JAX array or a tracer, nor to a tree.
Tensor = Any
Params = Any  # nested dictionaries and lists of tensors
Batch = Mapping[str, Tensor]  # arrays by name, with samples along the last axis of each
Losses = tuple[Tensor, Tensor]  # each sample's loss, and its penalty


class Objective(Hashable, Protocol):
    def __call__(self, params: Params, batch: Batch) -> Losses:
        """For each sample: the loss, and its penalty, which is weighted and then added to it."""


def identity_for(x: Tensor) -> Tensor:
    """The identity matrix with the length and the type of `x`."""
    return jnp.eye(len(x), dtype=x.dtype)


@jax.custom_vjp
def _product(first: Tensor, second: Tensor) -> Tensor:
    def add(k: int, total: Tensor) -> Tensor:
        return total + first[:, k, None] * second[k]

    # Unrolled, long products are fused into each other, and then computed many times over.
    return jax.lax.fori_loop(1, len(second), add, first[:, :1] * second[0], unroll=len(second) < 4)


def _product_gradient(factors: tuple[Tensor, Tensor], change: Tensor) -> tuple[Tensor, Tensor]:
    first, second = factors
    return _product(change, second.swapaxes(0, 1)), _product(first.swapaxes(0, 1), change)


_product.defvjp(lambda *factors: (_product(*factors), factors), _product_gradient)


def product(first: Tensor, second: Tensor) -> Tensor:
    """Each sample's matrix product. Either may have one sample, to stand for all."""
    if first.shape[2] == 1:
        return (first[..., 0] @ second.reshape(len(second), -1)).reshape(second.shape)
    return _product(first, jnp.broadcast_to(second, first.shape))


def jacobians(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """(inputs, outputs, samples), of a function that treats each sample alone."""
    along = jax.linearize(function, x)[1]
    return jax.lax.map(lambda unit: along(unit[:, None] + 0 * x), identity_for(x))


def _sweep(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Gauss-Jordan elimination, which needs no pivoting for positive definite matrices."""
    identity = identity_for(matrices)[..., None]

    def step(k: int, state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        # The pivot's row is carried apart, so that the matrices can be updated in place.
        swept, row, pivot, logdet = state
        swept = swept - row[:, None] * (row / pivot)
        return swept, swept[k + 1] - identity[k + 1], swept[k + 1, k + 1], logdet + jnp.log(pivot)

    corner = matrices[0, 0]
    start = (matrices, matrices[0] - identity[0], corner, jnp.zeros_like(corner))
    swept, _, _, logdet = jax.lax.fori_loop(0, len(matrices), step, start)
    return 2 * identity - swept, logdet


@jax.custom_vjp
def invert(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """The inverses and log-determinants of symmetric positive definite matrices."""
    return _sweep(matrices)


def _invert_forward(
    matrices: jax.custom_derivatives.CustomVJPPrimal,
) -> tuple[tuple[Tensor, Tensor], Tensor]:
    result = _sweep(matrices.value)
    return result, result[0]


def _invert_gradient(inverse: Tensor, changes: tuple[Tensor, Tensor]) -> tuple[Tensor]:
    of_inverse, of_logdet = changes
    total = jnp.zeros_like(inverse)
    if not isinstance(of_logdet, jax.custom_derivatives.SymbolicZero):
        total += inverse * of_logdet
    if not isinstance(of_inverse, jax.custom_derivatives.SymbolicZero):
        total -= _product(_product(inverse, of_inverse), inverse)
    return (total,)


invert.defvjp(_invert_forward, _invert_gradient, symbolic_zeros=True)


def ima_contrast(unmixing: Tensor, metric: Tensor = None) -> Tensor:
    """The IMA contrast of the mixing Jacobians, from the Jacobians that undo them.

    On a surface, `metric` is the inverse of its tangents' Gram matrices.
    """
    rows = unmixing if metric is None else product(unmixing, metric)
    identity = identity_for(rows)[..., None]
    loaded = 1 + 16 * jnp.finfo(rows.dtype).eps * identity
    columns, logdet = invert(product(rows, unmixing.swapaxes(0, 1)) * loaded)
    return (jnp.log((columns * identity).sum(axis=1)).sum(axis=0) + logdet) / 2
