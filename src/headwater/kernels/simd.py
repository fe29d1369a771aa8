"""A register of floats as a Numba type, so that kernels are vectorised by construction.

LLVM will not vectorise `exp`, and keeps no block of accumulators in registers on its own. With
this type a kernel states both. The same source serves float32 and float64, on any processor.
Indices are flat offsets into C-contiguous arrays, and are not checked.

Numba's cache does not notice edits to this file: delete `__pycache__` after changing it.
"""

import math
import operator
from collections.abc import Callable, Sequence

import llvmlite.binding
import numba
import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.types import Type
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, models, overload, register_model
from numpy.typing import DTypeLike

from headwater.core.arrays import Array
from headwater.kernels import helper


def _register_bytes() -> int:
    features = numba.config.CPU_FEATURES
    if features is None:
        try:
            features = llvmlite.binding.get_host_cpu_features().flatten()
        except RuntimeError:
            features = ""
    return 64 if "+avx512f" in features else 32 if "+avx" in features else 16


REGISTER_BYTES = _register_bytes()
LOG2_E = math.log2(math.e)

# What defines an intrinsic: its signature, and the function that emits its instructions.
Definition = tuple[Signature, Callable[..., Value]]


class Vector(Type):
    def __init__(self, dtype: Type) -> None:
        self.dtype = dtype
        self.lanes = REGISTER_BYTES * 8 // dtype.bitwidth
        super().__init__(f"Vector({dtype} x {self.lanes})")


Four = tuple[Vector, Vector, Vector, Vector]


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Zeros that start on a cache line, so that no vector load straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


def _as_vector(
    context: BaseContext, builder: IRBuilder, value: Value, kind: Type, vector: Vector
) -> Value:
    """`value` as a vector: itself if it is one, otherwise copied into every lane."""
    if isinstance(kind, Vector):
        return value
    blank = context.get_value_type(vector)(ir.Undefined)
    scalar = context.cast(builder, value, kind, vector.dtype)
    first = builder.insert_element(blank, scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, blank, ir.VectorType(ir.IntType(32), vector.lanes)(None))


def _address(
    context: BaseContext, builder: IRBuilder, signature: Signature, args: Sequence[Value]
) -> Value:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.gep(data, [args[1]])


def _llvm(builder: IRBuilder, name: str, *args: Value) -> Value:
    kind = args[0].type
    suffix = f"v{kind.count}f{32 if isinstance(kind.element, ir.FloatType) else 64}"
    declared = ir.FunctionType(kind, [kind] * len(args))
    function = cgutils.get_or_insert_function(builder.module, declared, f"llvm.{name}.{suffix}")
    return builder.call(function, args)


@intrinsic
def lanes(typing: Context, array: Type) -> Definition:
    """How many of the array's elements fill a vector."""
    count = Vector(array.dtype).lanes
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, count)


@intrinsic
def splat(typing: Context, array: Type, value: Type) -> Definition:
    """A vector of the array's precision with `value` in every lane."""
    vector = Vector(array.dtype)

    def emit(
        context: BaseContext, builder: IRBuilder, signature: Signature, args: Sequence[Value]
    ) -> Value:
        return _as_vector(context, builder, args[1], value, vector)

    return vector(array, value), emit


@intrinsic
def load(typing: Context, array: Type, index: Type) -> Definition:
    """The consecutive elements that start at `index`."""
    vector = Vector(array.dtype)

    def emit(
        context: BaseContext, builder: IRBuilder, signature: Signature, args: Sequence[Value]
    ) -> Value:
        pointer = context.get_value_type(vector).as_pointer()
        address = builder.bitcast(_address(context, builder, signature, args), pointer)
        return builder.load(address, align=4)

    return vector(array, types.intp), emit


@intrinsic
def broadcast(typing: Context, array: Type, index: Type) -> Definition:
    """The element at `index`, in every lane."""
    vector = Vector(array.dtype)

    def emit(
        context: BaseContext, builder: IRBuilder, signature: Signature, args: Sequence[Value]
    ) -> Value:
        value = builder.load(_address(context, builder, signature, args))
        return _as_vector(context, builder, value, array.dtype, vector)

    return vector(array, types.intp), emit


@intrinsic
def store(typing: Context, array: Type, index: Type, value: Type) -> Definition:
    """Write a vector to the consecutive elements that start at `index`."""

    def emit(
        context: BaseContext, builder: IRBuilder, signature: Signature, args: Sequence[Value]
    ) -> Value:
        address = _address(context, builder, signature, args)
        builder.store(args[2], builder.bitcast(address, args[2].type.as_pointer()), align=4)
        return context.get_dummy_value()

    return types.void(array, types.intp, Vector(array.dtype)), emit


def _lanewise(operation: Callable[..., Value], *kinds: Type) -> Definition:
    """The signature and code of an operation on vectors, any of which may be a scalar."""
    vector = next(kind for kind in kinds if isinstance(kind, Vector))

    def emit(
        context: BaseContext, builder: IRBuilder, signature: Signature, args: Sequence[Value]
    ) -> Value:
        pairs = zip(args, kinds, strict=True)
        return operation(builder, *(_as_vector(context, builder, a, k, vector) for a, k in pairs))

    return vector(*kinds), emit


def _binary(operation: Callable[..., Value]) -> Callable[..., Vector]:
    return intrinsic(lambda typing, a, b: _lanewise(operation, a, b))


def _define_operator(symbol: Callable[..., object], instruction: str) -> None:
    apply = _binary(lambda builder, a, b: getattr(builder, instruction)(a, b))

    @overload(symbol, jit_options={"forceinline": True}, strict=False)
    def _(a: Type, b: Type) -> Callable[..., Vector] | None:
        if isinstance(a, Vector) or isinstance(b, Vector):
            return lambda a, b: apply(a, b)
        return None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def _larger(builder: IRBuilder, a: Value, b: Value) -> Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _smaller(builder: IRBuilder, a: Value, b: Value) -> Value:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


maximum, minimum = _binary(_larger), _binary(_smaller)
copysign = _binary(lambda builder, a, b: _llvm(builder, "copysign", a, b))


@intrinsic
def fma(typing: Context, a: Type, b: Type, c: Type) -> Definition:
    """a * b + c, fused where the processor can."""
    return _lanewise(lambda builder, *args: _llvm(builder, "fmuladd", *args), a, b, c)


@intrinsic
def any_above(typing: Context, a: Type, b: Type) -> Definition:
    """Whether any lane of `a` exceeds that of `b`."""

    def emit(
        context: BaseContext, builder: IRBuilder, signature: Signature, args: Sequence[Value]
    ) -> Value:
        bits = builder.bitcast(builder.fcmp_ordered(">", *args), ir.IntType(a.lanes))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(a, b), emit


@intrinsic
def sqrt(typing: Context, a: Type) -> Definition:
    return _lanewise(lambda builder, value: _llvm(builder, "sqrt", value), a)


@helper
def broadcast_four(array: Array, at: int, step: int) -> Four:
    """Four evenly spaced elements, each in every lane of its own vector."""
    return (
        broadcast(array, at),
        broadcast(array, at + step),
        broadcast(array, at + 2 * step),
        broadcast(array, at + 3 * step),
    )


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

    def operation(builder: IRBuilder, value: Value) -> Value:
        def constant(number: float) -> Value:
            return value.type([float(number)] * x.lanes)

        value = _larger(builder, value, constant(-bias))
        # Adding this rounds to an integer and leaves the biased exponent in the lowest bits.
        shifter = constant(2**mantissa + bias)
        shifted = builder.fadd(value, shifter)
        fraction = builder.fsub(value, builder.fsub(shifted, shifter))
        *lower, result = map(constant, _exp2_coefficients(bits))
        for coefficient in reversed(lower):
            result = _llvm(builder, "fmuladd", result, fraction, coefficient)
        power = builder.shl(builder.bitcast(shifted, integers), integers([mantissa] * x.lanes))
        return builder.fmul(result, builder.bitcast(power, value.type))

    return _lanewise(operation, x)


def _reduction(combine: Callable[..., Value], widen: bool = False) -> Callable[..., Vector]:
    """Fold the lanes pairwise into one float64; `widen` converts them before folding."""

    def define(typing: Context, vector: Type) -> Definition:
        def emit(
            context: BaseContext, builder: IRBuilder, signature: Signature, args: Sequence[Value]
        ) -> Value:
            value, count, kind = args[0], vector.lanes, vector.dtype
            if widen and kind != types.float64:
                value = builder.fpext(value, ir.VectorType(ir.DoubleType(), count))
                kind = types.float64
            while count > 1:
                count //= 2
                mask = ir.VectorType(ir.IntType(32), count)
                low = builder.shuffle_vector(value, value, mask(list(range(count))))
                high = builder.shuffle_vector(value, value, mask(list(range(count, 2 * count))))
                value = combine(builder, low, high)
            only = builder.extract_element(value, ir.IntType(32)(0))
            return context.cast(builder, only, kind, types.float64)

        return types.float64(vector), emit

    return intrinsic(define)


lane_sum = _reduction(lambda builder, a, b: builder.fadd(a, b))
lane_product = _reduction(lambda builder, a, b: builder.fmul(a, b), widen=True)
lane_max = _reduction(_larger)
