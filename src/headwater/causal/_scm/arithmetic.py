"""The value of an expression, and whether it is linear.

Constants mean the decimals that were typed, so 0.1 + 0.2 > 0.3 is false. The prover gets that from
fractions. Here every float carries a bound on its rounding error, and a difference within that
bound is 0. So sampling, enumeration and the prover put each threshold in the same place.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from headwater.causal._scm.syntax import Node, names_in
from headwater.core.arrays import Array
from headwater.core.errors import InputError, listing

TYPED_DIGITS = 12  # a number with more was computed, by a person or a program
ROUNDING = 1e-13  # such a number stands for any within this share of it
_EPSILON = 2.0**-51  # the relative error of one operation: two units in the last place
# Worst-case bounds grow exponentially along a chain of variables, where real errors do not.
_MOST_RELATIVE_ERROR = 1e-5

ONE_NUMBER = (
    "A variable holds one number, so give each entry of a vector its own. For a PyTorch network, "
    "use hw.causal.align."
)

Function = Callable[..., Array]


def allowance(number: float) -> float:
    """How far a constant may lie from the number that it stands for."""
    is_whole = number % 1 == 0 and abs(number) < 2**53
    is_typed = is_whole or float(f"{number:.{TYPED_DIGITS}g}") == number
    return 0.0 if is_typed else ROUNDING * abs(number)


@dataclass(frozen=True)
class Rounded:
    """Floats, each with a bound on how far it lies from what exact arithmetic gives."""

    value: Any
    error: Any = 0.0

    @staticmethod
    def of(given: ArrayLike) -> "Rounded":
        """A constant, or numbers that were computed elsewhere."""
        value = np.asarray(given, np.float64)
        if value.ndim:
            return Rounded(value, ROUNDING * abs(value) * (value != np.rint(value)))
        return _constant(float(value))

    def __getitem__(self, index: Any) -> "Rounded":
        return Rounded(self.value[index], self.error[index])

    def filled(self, count: int) -> "Rounded":
        return Rounded(np.broadcast_to(self.value, count), np.broadcast_to(self.error, count))

    @np.errstate(all="ignore")
    def tidied(self) -> Array:
        """The values, each replaced by a short decimal if one lies within its error."""
        if not np.any(self.error):
            return self.value
        # The decimal must be so short that hardly any other value lies that near one by chance.
        step = np.maximum(1000 * self.error, abs(self.value) / 10**TYPED_DIGITS)
        scale = 10 ** np.floor(-np.log10(step))
        short = np.rint(self.value * scale) / scale
        return np.where(abs(short - self.value) <= self.error, short, self.value)


Values = Mapping[str, Rounded]


def settled(value: Array, error: Array | float) -> Rounded:
    """The result of an operation, given the error that its inputs pass on. What may be 0 is 0."""
    size = abs(value)
    error = error + _EPSILON * size * ((value != np.rint(value)) | (size > 2**53))
    cancelled = size < error
    return Rounded(np.where(cancelled, 0.0, value), np.where(cancelled, 0.0, error))


@lru_cache(maxsize=4096)
def _constant(number: float) -> Rounded:
    return settled(np.array(number), allowance(number))


def _apply(function: Function, *args: Rounded) -> Rounded:
    """Each argument's error is passed on by moving that argument so far."""
    values = [arg.value for arg in args]
    result = function(*values)
    error = 0.0
    for k, arg in enumerate(args):
        if np.count_nonzero(arg.error):
            error += np.abs(function(*values[:k], arg.value + arg.error, *values[k + 1 :]) - result)
    return settled(result, error)


def _truth(test: Any, *operands: Array) -> Array:
    """1 or 0, but NaN where an operand is, so that an undefined value never passes for false."""
    return np.where(reduce(np.logical_or, map(np.isnan, operands)), np.nan, test)


_NUMPY_NAMES = (
    "sqrt exp log log2 log10 log1p sin cos tan sinh cosh tanh asin acos atan abs sign floor ceil "
    "round"
)
# Each function with its number of arguments; None means two or more.
FUNCTIONS: dict[str, tuple[Function, int | None]] = {
    **{title: (getattr(np, title), 1) for title in _NUMPY_NAMES.split()},
    "sigmoid": (special.expit, 1),
    "softplus": (lambda x: np.logaddexp(0, x), 1),
    "relu": (lambda x: np.maximum(x, 0), 1),
    "min": (lambda *xs: reduce(np.minimum, xs), None),
    "max": (lambda *xs: reduce(np.maximum, xs), None),
    "xor": (lambda *xs: _truth(sum(x != 0 for x in xs) % 2, *xs), None),
    "clip": (np.clip, 3),
    "where": (lambda test, a, b: _truth(np.where(test != 0, a, b), test), 3),
}
_JUMPS = ("floor", "ceil", "round", "asin", "acos")  # these jump or end at a number other than 0
_OPERATORS: dict[str, Function] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    # Once the answer is settled the right side does not count, so it can guard a division.
    "and": lambda a, b: np.where(a == 0, 0.0, _truth(b != 0, a, b)),
    "or": lambda a, b: np.where(abs(a) > 0, 1.0, _truth(b != 0, a, b)),
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
}


def _operate(a: Rounded, symbol: str, b: Rounded) -> Rounded:
    if symbol != "%":
        return _apply(_OPERATORS[symbol], a, b)
    quotient = Rounded(np.floor(_operate(a, "/", b).tidied()))
    return _operate(a, "-", _operate(b, "*", quotient))


def _called(node: Node, args: list[Array]) -> Array:
    """A user's function, which must give one number for each sample."""
    title = f"The function of {listing(names_in(node)) or 'nothing'}"
    shape = np.broadcast_shapes(*map(np.shape, args))
    try:
        value = np.asarray(node.value(*args), dtype=np.float64)
    except (ValueError, TypeError, IndexError) as error:
        raise InputError(
            f"{title} fails on inputs of shape {shape}, with one entry a sample: {error} "
            f"It must work entry by entry, as NumPy's functions do. {ONE_NUMBER}"
        ) from error
    if value.shape not in ((), shape):
        raise InputError(f"{title} gives shape {value.shape} for inputs of {shape}. {ONE_NUMBER}")
    return value


def _value(node: Node, values: Values) -> Rounded:
    op, operands, label = node
    args = [_value(arg, values) for arg in operands]
    match op:
        case "number":
            return Rounded.of(label)
        case "name":
            return values[label]
        case "call":
            if label in _JUMPS:
                args = [Rounded(args[0].tidied())]
            return _apply(FUNCTIONS[label][0], *args)
        case "python":
            return Rounded.of(_called(node, [arg.tidied() for arg in args]))
        case "not":
            return Rounded(_truth(args[0].value == 0, args[0].value))
        case "power":
            base, exponent = args
            power = exponent.tidied()
            # A negative base has only whole powers, so those must not be moved.
            return _apply(np.float_power, base, Rounded(power, exponent.error * (power % 1 > 0)))
        case "compare":
            gaps = [_operate(a, "-", b).value for a, b in pairwise(args)]
            tests = (_OPERATORS[s](gap, 0) for s, gap in zip(label[1:], gaps, strict=True))
            return Rounded(_truth(reduce(np.logical_and, tests), *gaps))
    total, *others = args
    if label[0] == "-":
        total = Rounded(-total.value, total.error)
    for symbol, arg in zip(label[1:], others, strict=True):
        total = _operate(total, symbol, arg)
    return total


@np.errstate(all="ignore")
def compute(node: Node, values: Values) -> Rounded:
    """The value with its error. What is undefined comes out as NaN or infinity."""
    result = _value(node, values)
    return Rounded(result.value, np.fmin(result.error, _MOST_RELATIVE_ERROR * abs(result.value)))


def evaluate(node: Node, values: Mapping[str, ArrayLike]) -> Array:
    """The same for plain floats, or arrays of them."""
    return compute(node, {key: Rounded.of(x) for key, x in values.items()}).value


class Affine(NamedTuple):
    """A weighted sum of names, plus a constant."""

    weights: dict[str, float]
    constant: float


def _add(a: float, b: float) -> float:
    """A sum in which what cancels to within rounding is exactly 0."""
    return 0.0 if abs(a + b) <= 1e-14 * abs(a) < np.inf else a + b


def affine(node: Node) -> Affine | None:
    """The expression in that form, if it has it."""
    op, args, label = node
    if op == "number":
        return Affine({}, label)
    if op == "name":
        return Affine({label: 1.0}, 0.0)
    forms = [form for form in map(affine, args) if form]
    if op in ("python", "table", "draw", "text") or len(forms) < len(args):
        return None
    varying = [form for form in forms if form.weights]
    if not varying:  # any names in it cancel, so their values do not matter
        return Affine({}, float(compute(node, defaultdict(lambda: Rounded(0.0))).tidied()))
    if op == "sum":
        factors = [-1.0 if symbol == "-" else 1.0 for symbol in label]
    elif op == "product" and len(varying) == 1 and "%" not in label:
        factors = [1.0]
        for symbol, form in zip(label, forms, strict=True):
            if symbol == "/" and (form.weights or not form.constant):
                return None
            if not form.weights:
                factors[0] *= form.constant if symbol == "*" else 1 / form.constant
        forms = varying
    else:
        return forms[0] if op == "power" and forms[1] == ({}, 1.0) else None
    weights: dict[str, float] = {}
    constant = 0.0
    for factor, form in zip(factors, forms, strict=True):
        constant = _add(constant, factor * form.constant)
        for key, weight in form.weights.items():
            weights[key] = _add(weights.get(key, 0.0), factor * weight)
    return Affine({key: weight for key, weight in weights.items() if weight}, constant)


def constant_value(node: Node) -> float | None:
    form = affine(node)
    return form.constant if form and not form.weights else None
