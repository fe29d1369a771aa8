"""Prove that nonlinear updates contract, from bounds on their derivatives over all states.

If no derivative exceeds L[i, j] in size and L has spectral radius below 1, the update contracts in
a weighted maximum norm. It then has one fixed point, which every start leads to.
"""

import math
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, NamedTuple

import networkx as nx
import numpy as np

from headwater.causal._scm.algebra import FUNCTIONS, affine
from headwater.causal._scm.geometry import TOLERANCE
from headwater.causal._scm.laws import scipy_law
from headwater.causal._scm.sem import SEM
from headwater.causal._scm.syntax import Node
from headwater.core.errors import InputError, listing

Interval = tuple[float, float]

_ANY: Interval = -math.inf, math.inf
_RISING = ("tanh", "sigmoid", "atan", "softplus", "relu", "exp", "sqrt", "log", "log1p", "sinh")


class Bounded(NamedTuple):
    value: Interval
    slopes: Mapping[str, Interval]  # with respect to the variables that it depends on


def _hull(*intervals: Interval) -> Interval:
    ends = [end for interval in intervals for end in interval]
    return _ANY if any(map(math.isnan, ends)) else (min(ends), max(ends))


def _plus(a: Interval, b: Interval) -> Interval:
    return _hull((a[0] + b[0], a[1] + b[1]))


def _times(a: Interval, b: Interval) -> Interval:
    return _hull(*((x * y,) * 2 if x and y else (0.0, 0.0) for x in a for y in b))


def _size(a: Interval) -> Interval:
    return max(a[0], -a[1], 0.0), max(-a[0], a[1])


def _image(function: Callable[[Any], Any], a: Interval) -> Interval:
    """Of a monotone function."""
    with np.errstate(all="ignore"):
        return _hull(tuple(function(np.array(a)).tolist()))


def _power(a: Interval, n: float) -> Interval:
    if n < 0 and a[0] <= 0 <= a[1]:
        return _ANY
    return _image(lambda x: np.float_power(x, n), _size(a) if n % 2 == 0 else a)


def _chain(value: Interval, *parts: tuple[Interval, Bounded]) -> Bounded:
    """The chain rule, from the derivative with respect to each argument."""
    slopes: dict[str, Interval] = {}
    for derivative, arg in parts:
        for key, slope in arg.slopes.items():
            slopes[key] = _plus(slopes.get(key, (0.0, 0.0)), _times(derivative, slope))
    return Bounded(value, slopes)


def _either(value: Interval, *args: Bounded) -> Bounded:
    """A continuous function that always follows one of its arguments."""
    keys = {key for arg in args for key in arg.slopes}
    return Bounded(value, {k: _hull(*(a.slopes.get(k, (0.0, 0.0)) for a in args)) for k in keys})


def _raised(x: Bounded, n: float) -> Bounded:
    return _chain(_power(x.value, n), (_times((n, n), _power(x.value, n - 1)), x))


def _call(title: str, args: list[Bounded]) -> Bounded | None:
    x = args[0]
    if title == "clip":
        return _call("min", [_call("max", args[:2]) or x, args[2]])
    if title in ("min", "max"):
        ends = zip(*(arg.value for arg in args), strict=True)
        return _either(_hull(tuple(map(min if title == "min" else max, ends))), *args)
    if title == "where" and not x.slopes:
        return _either(_hull(args[1].value, args[2].value), *args[1:])
    if title in ("sin", "cos", "abs"):
        return _chain(_size(x.value) if title == "abs" else (-1.0, 1.0), ((-1.0, 1.0), x))
    if title not in _RISING:
        return None
    value = _image(FUNCTIONS[title][0], x.value)
    derivative = {
        "sigmoid": (0.0, 0.25),
        "exp": value,
        "sinh": _image(np.cosh, _size(x.value)),
        "sqrt": _times((0.5, 0.5), _power(value, -1)),
        "log": _power(x.value, -1) if x.value[0] > 0 else _ANY,
        "log1p": _power(_plus(x.value, (1.0, 1.0)), -1) if x.value[0] > -1 else _ANY,
    }.get(title, (0.0, 1.0))
    return _chain(value, (derivative, x))


def _bound(node: Node, known: Mapping[str, Bounded]) -> Bounded:
    if node.op in ("number", "name"):
        return Bounded((node.value, node.value), {}) if node.op == "number" else known[node.value]
    if node.op == "law":
        return Bounded(_hull(tuple(map(float, scipy_law(node.value).support()))), {})  # type: ignore[arg-type]
    args = [_bound(arg, known) for arg in node.args]
    if node.op == "sum":
        signs = [(-1.0, -1.0) if symbol == "-" else (1.0, 1.0) for symbol in node.value]
        value = reduce(_plus, (_times(s, arg.value) for s, arg in zip(signs, args, strict=True)))
        return _chain(value, *zip(signs, args, strict=True))
    if node.op == "product" and "%" not in node.value:
        a = args[0]
        for symbol, arg in zip(node.value[1:], args[1:], strict=True):
            b = arg if symbol == "*" else _raised(arg, -1)
            a = _chain(_times(a.value, b.value), (b.value, a), (a.value, b))
        return a
    if node.op == "power" and (form := affine(node.args[1])) and not form[0]:
        return _raised(args[0], form[1])
    if node.op == "call" and (found := _call(node.value, args)):
        return found
    value = (0.0, 1.0) if node.op in ("compare", "and", "or", "not") else _ANY
    return _chain(value, *((_ANY, arg) for arg in args))


def _factor(updates: Mapping[str, Bounded], block: list[str]) -> float:
    """The better of two bounds on how much one update can stretch a difference."""
    slopes = np.array([[updates[i].slopes.get(j, (0.0, 0.0)) for j in block] for i in block])
    if not np.isfinite(slopes).all():
        return math.inf
    middle, radius = slopes.mean(axis=2), np.ptp(slopes, axis=2) / 2
    euclidean = np.linalg.norm(middle, 2) + np.linalg.norm(radius, 2)
    return float(min(np.abs(np.linalg.eigvals(np.abs(slopes).max(axis=2))).max(), euclidean))


def check_contraction(dynamics: SEM) -> None:
    """Each loop must contract under each allowed intervention; what lies between them follows."""
    structure = dynamics._structure
    known = {key: Bounded(_ANY, {key: (1.0, 1.0)}) for key in dynamics.variables}
    for block in structure.blocks(dynamics._equations):
        if structure.is_cycle(block):
            raise InputError(
                f"The definitions {listing(block)} form a circle. Make them variables."
            )
        known[block[0]] = _bound(structure.nodes[block[0]], known)
    updates = {key: _bound(structure.nodes[key], known) for key in dynamics.variables}
    graph = nx.DiGraph([(j, i) for i, update in updates.items() for j in update.slopes])
    for family in {family.targets: family for family in dynamics._allowed}.values():
        free = graph.subgraph(set(graph) - set(family.targets))
        for block in map(sorted, nx.strongly_connected_components(free)):
            if (factor := _factor(updates, block)) >= 1 - TOLERANCE:
                size = f"by a factor of {factor:.6g}" if factor < math.inf else "without bound"
                raise InputError(
                    f"Under {dynamics._label(family)} the dynamics cannot be shown to settle: an "
                    f"update of {listing(block)} may stretch a difference {size}, and that must be "
                    "below 1. Damp or bound the dynamics, or do not allow that intervention."
                )
