"""Small complex linear systems, solved one in each lane of a vector.

Alone, such a system is a chain of dependent scalar steps. A buffer is float64 of shape
(entries, 2, lanes), real and then imaginary, and matrices lie in it row by row.
"""

import numpy as np

from headwater.core.arrays import Array
from headwater.kernels import borrower, helper
from headwater.kernels.simd import Vector, fma, lanes, load, maximum, splat, sqrt, store

TINY = 1e-30  # keeps the factor of a matrix of zeros finite
Complex = tuple[Vector, Vector]  # the real and the imaginary parts


@helper
def buffer(entries: int) -> Array:
    return np.zeros((entries, 2, lanes(np.zeros(1))))


@borrower
def put_lane(b: Array, entry: int, lane: int, value: complex) -> None:
    b[entry, 0, lane] = value.real
    b[entry, 1, lane] = value.imag


@borrower
def get_lane(b: Array, entry: int, lane: int) -> complex:
    return complex(b[entry, 0, lane], b[entry, 1, lane])


@borrower
def get(b: Array, entry: int) -> Complex:
    return load(b, 2 * entry * lanes(b)), load(b, (2 * entry + 1) * lanes(b))


@borrower
def put(b: Array, entry: int, value: Complex, scale: Vector | float) -> None:
    store(b, 2 * entry * lanes(b), value[0] * scale)
    store(b, (2 * entry + 1) * lanes(b), value[1] * scale)


@borrower
def constant(b: Array, value: float) -> Complex:
    return splat(b, value), splat(b, 0.0)


@borrower
def conjugate(a: Complex) -> Complex:
    return a[0], 0.0 - a[1]  # type: ignore[return-value]


@borrower
def plus(total: Complex, a: Complex, b: Complex) -> Complex:
    """total + a b."""
    return fma(a[0], b[0], total[0]) - a[1] * b[1], fma(a[0], b[1], fma(a[1], b[0], total[1]))


@borrower
def minus(total: Complex, a: Complex, b: Complex) -> Complex:
    """total - a b."""
    return plus(total, (0.0 - a[0], 0.0 - a[1]), b)


@borrower
def factor(c: Array, d: int, loading: float) -> None:
    """Cholesky's factor of c + loading times its mean diagonal, with its own diagonal inverted.

    It reads and writes the lower triangle.
    """
    floor = splat(c, TINY)
    for i in range(d):
        floor = fma(get(c, i * d + i)[0], loading / d, floor)
    for i in range(d):
        for j in range(i + 1):
            total = get(c, i * d + j)
            for k in range(j):
                total = minus(total, get(c, i * d + k), conjugate(get(c, j * d + k)))
            if j < i:
                put(c, i * d + j, total, get(c, j * d + j)[0])
            else:
                put(c, i * d + i, constant(c, 1.0), 1.0 / sqrt(maximum(total[0], 0.0) + floor))


@borrower
def forward(c: Array, d: int, v: Array) -> None:
    """Divide v by the factor."""
    for i in range(d):
        total = get(v, i)
        for k in range(i):
            total = minus(total, get(c, i * d + k), get(v, k))
        put(v, i, total, get(c, i * d + i)[0])


@borrower
def solve(c: Array, d: int, v: Array) -> None:
    """Divide v by the matrix that was factored."""
    forward(c, d, v)
    for i in range(d - 1, -1, -1):
        total = get(v, i)
        for k in range(i + 1, d):
            total = minus(total, conjugate(get(c, k * d + i)), get(v, k))
        put(v, i, total, get(c, i * d + i)[0])
