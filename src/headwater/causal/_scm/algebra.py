"""What an expression's value is, and whether it is linear."""

from collections.abc import Callable, Mapping
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import special

from headwater.causal._scm.syntax import Node
from headwater.core.errors import InputError

Affine = tuple[dict[str, float], float]  # coefficients by name, and a constant
ONE_NUMBER = (
    "A variable holds one number, so give each entry of a vector its own. For a PyTorch network, "
    "use hw.causal.align."
)


def _truth(test: Any, *operands: Any) -> Any:
    """1 or 0, but NaN where an operand is, so that an undefined value never passes for false."""
    return np.where(reduce(np.logical_or, map(np.isnan, operands)), np.nan, test)


_UNARY: tuple[str, ...] = (
    "sqrt",
    "exp",
    "log",
    "log2",
    "log10",
    "log1p",
    "sin",
    "cos",
    "tan",
    "sinh",
    "cosh",
)
_UNARY += ("tanh", "asin", "acos", "atan", "abs", "sign", "floor", "ceil", "round")
# Each function with its number of arguments; None means two or more.
FUNCTIONS: dict[str, tuple[Callable[..., Any], int | None]] = {
    **{title: (getattr(np, title), 1) for title in _UNARY},
    "sigmoid": (special.expit, 1),
    "softplus": (lambda x: np.logaddexp(0, x), 1),
    "relu": (lambda x: np.maximum(x, 0), 1),
    "min": (lambda *xs: reduce(np.minimum, xs), None),
    "max": (lambda *xs: reduce(np.maximum, xs), None),
    "xor": (lambda *xs: _truth(sum(1.0 * (x != 0) for x in xs) % 2, *xs), None),
    "clip": (np.clip, 3),
    "where": (lambda test, a, b: _truth(np.where(test != 0, a, b), test), 3),
}
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "%": np.mod,
    # Once the answer is settled the right side does not count, so it can guard a division.
    "and": lambda a, b: np.where(a == 0, 0.0, _truth(b != 0, a, b)),
    "or": lambda a, b: np.where(np.abs(a) > 0, 1.0, _truth(b != 0, a, b)),
}
_TESTS = {"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal}
_TESTS |= {"==": np.equal, "!=": np.not_equal}


def _called(node: Node, args: list[Any]) -> Any:
    """A user's function, which must give one number for each sample."""
    title = f"The function of ({', '.join(str(arg.value) for arg in node.args)})"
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


def _value(node: Node, values: Mapping[str, Any]) -> Any:
    if node.op in ("number", "name"):
        return node.value if node.op == "number" else values[node.value]
    args = [_value(arg, values) for arg in node.args]
    match node.op:
        case "call":
            return FUNCTIONS[node.value][0](*args)
        case "python":
            return _called(node, args)
        case "not":
            return _truth(args[0] == 0, *args)
        case "power":
            return np.float_power(*args)
        case "compare":
            tests = (
                _TESTS[s](*pair) for s, pair in zip(node.value[1:], pairwise(args), strict=True)
            )
            return _truth(reduce(np.logical_and, tests), *args)
    total = -args[0] if node.value[0] == "-" else args[0]
    for symbol, arg in zip(node.value[1:], args[1:], strict=True):
        total = _OPERATORS[symbol](total, arg)
        if node.op == "sum":  # so that 0.1 + 0.2 - 0.3 is 0
            total = np.where(np.abs(total) < 2e-15 * np.abs(arg), 0.0, total)
    return total


def evaluate(node: Node, values: Mapping[str, Any]) -> Any:
    """The value, for floats or arrays of them. What is undefined comes out as NaN or infinity."""
    with np.errstate(all="ignore"):
        return _value(node, values)


def is_boolean(node: Node) -> bool:
    return node.op in ("and", "or", "not", "compare") or (node.op, node.value) == ("call", "xor")


def _scaled(form: Affine, factor: float) -> Affine:
    return {key: weight * factor for key, weight in form[0].items()}, form[1] * factor


def _add(a: float, b: float) -> float:
    """A sum in which what cancels to within rounding is exactly 0."""
    return 0.0 if abs(a + b) <= 1e-14 * abs(a) < np.inf else a + b


def affine(node: Node) -> Affine | None:
    """The expression as a weighted sum of names plus a constant, if it is one."""
    if node.op in ("number", "name"):
        return ({}, node.value) if node.op == "number" else ({node.value: 1.0}, 0.0)
    if node.op in ("python", "table", "law", "text"):
        return None
    forms = []
    for arg in node.args:
        if (form := affine(arg)) is None:
            return None
        forms.append(form)
    if node.op == "sum":
        weights: dict[str, float] = {}
        constant = 0.0
        for symbol, form in zip(node.value, forms, strict=True):
            terms, shift = _scaled(form, -1.0) if symbol == "-" else form
            constant = _add(constant, shift)
            for key, weight in terms.items():
                weights[key] = _add(weights.get(key, 0.0), weight)
        return {key: weight for key, weight in weights.items() if weight}, constant
    if not any(terms for terms, _ in forms):
        constants = tuple(Node("number", (), constant) for _, constant in forms)
        return {}, float(evaluate(node._replace(args=constants), {}))
    if node.op == "power" and forms[1] == ({}, 1.0):
        return forms[0]
    if node.op != "product":
        return None
    # The factors are gathered first, so that a long sum is scaled once.
    total, factor = forms[0], 1.0
    for symbol, form in zip(node.value[1:], forms[1:], strict=True):
        if symbol == "*" and not total[0]:
            total, factor = form, factor * total[1]
        elif form[0] or symbol == "%" or (symbol == "/" and form[1] == 0):
            return None
        else:
            factor *= form[1] if symbol == "*" else 1 / form[1]
    return _scaled(total, factor)
