"""A register of floats as a Numba type, so that kernels are vectorised by construction.

LLVM will not vectorise `exp`, and keeps no block of accumulators in registers on its own. With
this type a kernel states both. The same source serves float32 and float64, on any processor.
Indices are flat offsets into C-contiguous arrays, and are not checked.

Numba's cache does not notice edits to this file: delete `__pycache__` after changing it.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

import numba
import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.codegen import get_host_cpu_features
from numba.core.datamodel import DataModelManager
from numba.core.types import Type
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, lower_cast, models, overload, register_model
from numpy.typing import DTypeLike

from headwater.core.arrays import Array, Shape
from headwater.kernels import helper

_FEATURES = (
    get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
)
REGISTER_BYTES = 64 if "+avx512f" in _FEATURES else 32 if "+avx" in _FEATURES else 16
LOG2_E = math.log2(math.e)
_INDEX = ir.IntType(32)  # of a lane

# What defines an intrinsic: its signature, and the function that emits its instructions.
Definition = tuple[Signature, Callable[..., Value]]


class Vector(Type):
    def __init__(self, dtype: Type) -> None:
        self.dtype = dtype
        self.lanes = REGISTER_BYTES * 8 // dtype.bitwidth
        super().__init__(f"Vector({dtype} x {self.lanes})")

    @property
    def llvm(self) -> ir.VectorType:
        element = ir.FloatType() if self.dtype == types.float32 else ir.DoubleType()
        return ir.VectorType(element, self.lanes)


Four = tuple[Vector, Vector, Vector, Vector]


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


def aligned_zeros(shape: Shape, dtype: DTypeLike) -> Array:
    """Zeros that start on a cache line, so that no vector load straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


@lower_cast(types.Boolean, Vector)
@lower_cast(types.Number, Vector)
def _in_every_lane(
    context: BaseContext, builder: IRBuilder, kind: Type, vector: Vector, value: Value
) -> Value:
    """Numba calls this for a scalar that is passed where a signature below has a vector."""
    blank = vector.llvm(ir.Undefined)
    scalar = context.cast(builder, value, kind, vector.dtype)
    first = builder.insert_element(blank, scalar, _INDEX(0))
    return builder.shuffle_vector(first, blank, ir.VectorType(_INDEX, vector.lanes)(None))


def _on_values(signature: Signature, emit: Callable[..., Value]) -> Definition:
    """An intrinsic whose instructions come from `emit(builder, *arguments)`."""
    return signature, lambda context, builder, signature, args: emit(builder, *args)


def _on_memory(signature: Signature, emit: Callable[..., Value]) -> Definition:
    """Likewise, where the first two arguments, an array and an index, become one address."""

    def addressed(
        context: BaseContext, builder: IRBuilder, signature: Signature, args: Sequence[Value]
    ) -> Value:
        data = context.make_array(signature.args[0])(context, builder, args[0]).data
        return emit(builder, builder.gep(data, [args[1]]), *args[2:])

    return signature, addressed


def _lanewise(emit: Callable[..., Value], *kinds: Type) -> Definition:
    """Likewise, for an operation on vectors, all but one of which may be given as scalars."""
    vector = next(kind for kind in kinds if isinstance(kind, Vector))
    return _on_values(vector(*[vector] * len(kinds)), emit)


def _llvm(name: str, builder: IRBuilder, *args: Value) -> Value:
    """Call one of LLVM's own functions on vectors."""
    kind = args[0].type
    declared = ir.FunctionType(kind, [kind] * len(args))
    full_name = f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}"
    return builder.call(cgutils.get_or_insert_function(builder.module, declared, full_name), args)


@intrinsic
def lanes(typing: Context, array: Type) -> Definition:
    """How many of the array's elements fill a vector."""
    return _on_values(types.intp(array), lambda *_: cgutils.intp_t(Vector(array.dtype).lanes))


@intrinsic
def splat(typing: Context, array: Type, value: Type) -> Definition:
    """A vector of the array's precision with `value` in every lane."""
    vector = Vector(array.dtype)
    return _on_values(vector(array, vector), lambda builder, array, value: value)


@intrinsic
def element(typing: Context, array: Type, index: Type) -> Definition:
    """The one element at `index`."""
    return _on_memory(array.dtype(array, types.intp), IRBuilder.load)


@intrinsic
def load(typing: Context, array: Type, index: Type) -> Definition:
    """The consecutive elements that start at `index`."""
    vector = Vector(array.dtype)

    def emit(builder: IRBuilder, address: Value) -> Value:
        return builder.load(builder.bitcast(address, vector.llvm.as_pointer()), align=4)

    return _on_memory(vector(array, types.intp), emit)


@intrinsic
def store(typing: Context, array: Type, index: Type, value: Type) -> Definition:
    """Write a vector to the consecutive elements that start at `index`."""

    def emit(builder: IRBuilder, address: Value, vector: Value) -> None:
        builder.store(vector, builder.bitcast(address, vector.type.as_pointer()), align=4)

    return _on_memory(types.void(array, types.intp, Vector(array.dtype)), emit)


def _binary(emit: Callable[..., Value]) -> Callable[..., Vector]:
    return intrinsic(lambda typing, a, b: _lanewise(emit, a, b))


def _define_operator(symbol: Callable[..., object], emit: Callable[..., Value]) -> None:
    apply = _binary(emit)

    @overload(symbol, jit_options={"forceinline": True}, strict=False)
    def _(a: Type, b: Type) -> Callable[..., Vector] | None:
        if isinstance(a, Vector) or isinstance(b, Vector):
            return lambda a, b: apply(a, b)
        return None


_define_operator(operator.add, IRBuilder.fadd)
_define_operator(operator.sub, IRBuilder.fsub)
_define_operator(operator.mul, IRBuilder.fmul)
_define_operator(operator.truediv, IRBuilder.fdiv)


def _pick(comparison: str, builder: IRBuilder, a: Value, b: Value) -> Value:
    """In each lane, `a` if it compares so with `b`, and otherwise `b`."""
    return builder.select(builder.fcmp_ordered(comparison, a, b), a, b)


maximum = _binary(partial(_pick, ">"))
minimum = _binary(partial(_pick, "<"))
copysign = _binary(partial(_llvm, "copysign"))


@intrinsic
def fma(typing: Context, a: Type, b: Type, c: Type) -> Definition:
    """a * b + c, fused where the processor can."""
    return _lanewise(partial(_llvm, "fmuladd"), a, b, c)


@intrinsic
def sqrt(typing: Context, a: Type) -> Definition:
    return _lanewise(partial(_llvm, "sqrt"), a)


@intrinsic
def any_above(typing: Context, a: Type, b: Type) -> Definition:
    """Whether any lane of `a` exceeds that of `b`."""

    def emit(builder: IRBuilder, *args: Value) -> Value:
        bits = builder.bitcast(builder.fcmp_ordered(">", *args), ir.IntType(a.lanes))
        return cgutils.is_not_null(builder, bits)

    return _on_values(types.boolean(a, b), emit)


@helper
def four_elements(array: Array, at: int, step: int) -> Four:
    """Four evenly spaced elements. As scalars, each stands for a vector that is full of it."""
    return (
        element(array, at),
        element(array, at + step),
        element(array, at + 2 * step),
        element(array, at + 3 * step),
    )


@helper
def four_times(vector: Vector) -> Four:
    return vector, vector, vector, vector


@helper
def add_products(a: Vector, b: Four, c: Four) -> Four:
    """c + a b, where b and c are four vectors each."""
    return fma(a, b[0], c[0]), fma(a, b[1], c[1]), fma(a, b[2], c[2]), fma(a, b[3], c[3])


def _exp2_coefficients(bits: int) -> list[float]:
    """A polynomial for 2^x on [-1/2, 1/2], lowest power first, good to the format's precision."""
    if bits == 64:
        return [math.log(2) ** k / math.factorial(k) for k in range(14)]
    # Interpolating (2^x - 1) / x keeps 2^0 exactly 1.
    nodes = np.polynomial.chebyshev.chebpts1(6) / 2
    return [1.0, *np.polynomial.polynomial.polyfit(nodes, (2**nodes - 1) / nodes, 5).tolist()]


@intrinsic
def exp2(typing: Context, x: Type) -> Definition:
    """2^x for x up to the largest exponent; exactly 0 where it would underflow."""
    bits = x.dtype.bitwidth
    mantissa, bias = (23, 127) if bits == 32 else (52, 1023)
    integers = ir.VectorType(ir.IntType(bits), x.lanes)

    def emit(builder: IRBuilder, value: Value) -> Value:
        constant = value.type  # it puts a number in every lane
        value = _pick(">", builder, value, constant(-bias))
        # Adding this rounds to an integer and leaves the biased exponent in the lowest bits.
        shifter = constant(2**mantissa + bias)
        shifted = builder.fadd(value, shifter)
        fraction = builder.fsub(value, builder.fsub(shifted, shifter))
        *lower, result = map(constant, _exp2_coefficients(bits))
        for coefficient in reversed(lower):
            result = _llvm("fmuladd", builder, result, fraction, coefficient)
        power = builder.shl(builder.bitcast(shifted, integers), integers(mantissa))
        return builder.fmul(result, builder.bitcast(power, value.type))

    return _lanewise(emit, x)


def _reduction(combine: Callable[..., Value], widen: bool = False) -> Callable[..., Vector]:
    """Fold the lanes pairwise into one float64; `widen` converts them before folding."""

    def emit(builder: IRBuilder, value: Value) -> Value:
        count = value.type.count
        if widen:
            value = builder.fpext(value, ir.VectorType(ir.DoubleType(), count))
        while count > 1:
            count //= 2
            indices = ir.VectorType(_INDEX, count)
            low = builder.shuffle_vector(value, value, indices(list(range(count))))
            high = builder.shuffle_vector(value, value, indices(list(range(count, 2 * count))))
            value = combine(builder, low, high)
        return builder.fpext(builder.extract_element(value, _INDEX(0)), ir.DoubleType())

    return intrinsic(lambda typing, vector: _on_values(types.float64(vector), emit))


lane_sum = _reduction(IRBuilder.fadd)
lane_product = _reduction(IRBuilder.fmul, widen=True)
lane_max = _reduction(partial(_pick, ">"))
