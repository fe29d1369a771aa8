"""Whether a polynomial is always 0, or keeps its sign: by trial points, and by the SMT solver Z3.

A function that Z3 does not know is an unknown with a few true facts. So "impossible" is a proof,
while a point that it finds may be spurious, and must be checked.
"""

import math
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import product
from typing import NamedTuple

import numpy as np
import z3
from numpy.random import default_rng
from z3 import ExprRef

from headwater.causal._symbolic.polynomials import (
    INDICATORS,
    Atom,
    Ball,
    Poly,
    closure,
    has_continuous,
    leaves,
    nested,
    never_zero,
    seconds_left,
    values_at,
)
from headwater.core.arrays import Array

_RESOURCE_LIMIT = 1_000_000  # Z3's own count of work in one call: a second or two, but repeatable
_MOST_TERMS = 3000
_MOST_DEGREE = 16
_MOST_LISTED = 32  # values of a discrete draw that Z3 is told one by one
_SCALES = np.repeat([1.0, 3.0, 10.0], 100)  # of trial points: typical, and then far out
_JITTERS = np.repeat([1e-2, 1e-4, 1e-6, 1e-8], 64)  # of trial points around one from Z3

Point = dict[Atom, float]  # a value for each leaf
Points = dict[Atom, Array]
Conditions = list[ExprRef]


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.context = z3.Context()


_thread = _PerThread()  # a Z3 context must stay in one thread


def real(value: Fraction | float) -> ExprRef:
    exact = Ball.of(value).simplest() if isinstance(value, float) else value
    return z3.RealVal(str(exact), _thread.context)


def every(conditions: Iterable[ExprRef]) -> ExprRef:
    return z3.And(*conditions, _thread.context)


class Answer(NamedTuple):
    impossible: bool
    point: Point | None = None  # if Z3 found one


@dataclass
class Scope:
    """One copy of the variables, with the facts that hold of them.

    With `congruent`, an unknown function has equal values for equal arguments across copies. With
    `folded`, a group is an unknown too. With `tidy`, 0.333... is read as 1/3.
    """

    congruent: bool = False
    folded: bool = False
    tidy: bool = True
    values: dict[Atom, ExprRef] = field(default_factory=dict)
    facts: Conditions = field(default_factory=list)
    size: int = 0

    def _leaf_facts(self, leaf: Atom, x: ExprRef) -> Conditions:
        low, high = leaf.range
        support = high < _MOST_LISTED and leaf.support
        if support:
            return [z3.Or([x == int(value) for value in support[0]])]
        ends = [(side, real(end)) for side, end in ((1, low), (-1, high)) if math.isfinite(end)]
        if leaf.is_continuous:
            return [side * (x - end) > 0 for side, end in ends]
        return [side * (x - end) >= 0 for side, end in ends]

    def _function_facts(self, kind: str, y: ExprRef, x: ExprRef) -> Conditions:
        match kind:
            case "inverse":
                return [z3.Implies(x != 0, x * y == 1)]
            case "sqrt":
                return [y >= 0, z3.Implies(x >= 0, y * y == x)]
            case "exp":
                return [y > 0, (y > 1) == (x > 0), (y < 1) == (x < 0)]
            case "log":
                return [z3.Implies(x > 0, every([(y > 0) == (x > 1), (y < 0) == (x < 1)]))]
            case "tanh":
                return [y > -1, y < 1, (y > 0) == (x > 0), (y < 0) == (x < 0)]
            case "sin" | "cos":
                return [y >= -1, y <= 1]
            case "floor":
                return [y <= x, x < y + 1]
        return [y >= 1] if kind == "cosh" else []

    def _indicator(self, kind: str, poly: Poly, x: ExprRef) -> ExprRef:
        """Where all the noise is discrete, a gap within the constants' rounding is a tie."""
        draws = (leaf.distribution for leaf in leaves(poly))
        slack = sum(ball.radius for ball in poly.values())
        if slack and all(draws) and not has_continuous(poly):
            x = z3.If(z3.Abs(x) <= real(slack), 0, x)
        return x > 0 if kind == "positive" else x == 0

    def _atom(self, atom: Atom) -> ExprRef:
        kind = atom.kind
        polys = atom.args
        value = z3.FreshReal(ctx=_thread.context)
        if kind == "group":
            return value if self.folded else self._sum(polys[0])
        args = list(map(self._sum, polys))
        if kind in (*INDICATORS, "inverse") and never_zero(polys[0]):
            self.facts.append(args[0] != 0)
        if kind in INDICATORS:
            return self._indicator(kind, polys[0], args[0])
        if args and self.congruent and atom.label is None:
            value = z3.Function(kind, *[value.sort()] * (len(args) + 1))(*args)
        self.facts += (
            self._function_facts(kind, value, args[0]) if args else self._leaf_facts(atom, value)
        )
        return value

    def _sum(self, poly: Poly) -> ExprRef:
        zero = real(0.0)
        parts = []
        for monomial, ball in poly.items():
            tests = [k for k, _ in monomial if k.kind in INDICATORS]
            factors = [self.values[k] for k, n in monomial if k not in tests for _ in range(n)]
            self.size += 1 if len(factors) <= _MOST_DEGREE else _MOST_TERMS
            if self.size > _MOST_TERMS:
                return zero
            term = real(ball.simplest() if self.tidy else ball.value)
            term = z3.Product(term, *factors) if factors else term
            parts.append(z3.If(every(map(self.values.get, tests)), term, zero) if tests else term)
        return z3.Sum(parts) if parts else zero

    def __call__(self, poly: Poly) -> ExprRef:
        for atom in closure(poly, folded=self.folded):
            if atom not in self.values:
                self.values[atom] = self._atom(atom)
        return self._sum(poly)

    def never(self, condition: ExprRef) -> ExprRef:
        """That no values of this copy's variables meet the condition."""
        unknowns = [k for k in self.values if k.kind not in (*INDICATORS, "group")]
        # That proves something only if the facts say all that there is to say.
        if {k.kind for k in unknowns} - {"parameter", "inverse", "sqrt"}:
            self.size = _MOST_TERMS + 1
        denial = z3.Not(every([*self.facts, condition]))
        self.facts = []
        return z3.ForAll([self.values[k] for k in unknowns], denial) if unknowns else denial


def solve(conditions: Conditions, *scopes: Scope) -> Answer:
    """Whether the conditions can hold together. The point is that of the first scope."""
    milliseconds = int(1000 * min(seconds_left(), 1e6))
    if milliseconds < 1 or any(scope.size > _MOST_TERMS for scope in scopes):
        return Answer(False)
    solver = z3.Solver(ctx=_thread.context)
    solver.set(rlimit=_RESOURCE_LIMIT, timeout=milliseconds)
    solver.add(*conditions, *(fact for scope in scopes for fact in scope.facts))
    verdict = solver.check()
    if verdict != z3.sat:
        return Answer(verdict == z3.unsat)
    point = {}
    for atom, variable in scopes[0].values.items():
        if not atom.args:
            value = solver.model().eval(variable, model_completion=True)
            exact = (value.approx(20) if z3.is_algebraic_value(value) else value).as_fraction()
            if abs(exact) > 1e100:
                return Answer(False)
            point[atom] = float(exact)
    return Answer(False, point)


def scattered(poly: Poly) -> Points:
    """Values that the polynomial's leaves can take, first typical and then far out in the tails."""
    rng = default_rng(0)
    points = {}
    for leaf in sorted(leaves(poly)):
        low, high = leaf.range
        x = rng.normal(0, _SCALES)
        if leaf.support:
            x = rng.choice(leaf.support[0], len(x))
        elif math.isfinite(high - low):
            x = rng.uniform(low, high, len(x))
        elif math.isfinite(low):
            x = low + abs(x)
        elif math.isfinite(high):
            x = high - abs(x)
        if leaf.kind == "parameter":
            x = np.clip(x.round(2), low, high)
        points[leaf] = x.round() if leaf.distribution and not leaf.is_continuous else x
    return points


def _around(point: Point) -> Points:
    """Random points nearby. What holds at one of those holds with a positive probability."""
    rng = default_rng(0)
    points = {}
    for leaf, value in point.items():
        x = np.full(len(_JITTERS), value)
        if leaf.is_continuous:
            x += (1 + abs(value)) * rng.normal(0, _JITTERS)
            low, high = leaf.range
            x[(x < low) | (x > high)] = np.nan
        elif leaf.distribution:
            x = np.where(leaf.distribution.scipy().logpmf(x.round()) > -np.inf, x.round(), np.nan)
        points[leaf] = x
    return points


def _nonzero_among(poly: Poly, points: Points) -> Point | None:
    (value,) = values_at(points, poly)
    for k in np.flatnonzero((value != 0) & np.isfinite(sum(points.values(), value))):
        return {leaf: float(x[k]) for leaf, x in points.items()}
    return None


def nonzero(poly: Poly) -> Answer:
    """Whether the polynomial can be other than 0, with a positive probability."""
    if poly.is_constant:
        return Answer(not poly, {} if poly else None)
    point = _nonzero_among(poly, scattered(poly))
    # The easiest question first: with groups folded, and constants as they stand.
    has_groups = any(k.kind == "group" for k in closure(poly))
    is_rounded = any(ball.radius for part in nested(poly) for ball in part.values())
    for folded, tidy in product((True, False), (False, True)):
        if point or (folded and not has_groups) or (tidy and not is_rounded):
            continue
        scope = Scope(folded=folded, tidy=tidy)
        answer = solve([scope(poly) != 0], scope)
        if answer.impossible:
            return answer
        if not folded:  # a point at which a folded group is free shows nothing
            if not answer.point:
                return answer
            point = _nonzero_among(poly, _around(answer.point))
    return Answer(False, point)


def keeps_sign(poly: Poly, given: list[Poly]) -> bool:
    """Whether it is proven that `poly` never takes both signs at one value of `given`."""

    def proven(held: list[Poly]) -> bool:
        first, second = (Scope(folded=not held, tidy=False) for _ in range(2))
        conditions = [first(poly) > 0, second(poly) < 0, *(first(x) == second(x) for x in held)]
        return solve(conditions, first, second).impossible

    (value,) = values_at(scattered(poly), poly)
    takes_both = (value > 0).any() and (value < 0).any()
    related = [other for other in given if leaves(other) & leaves(poly)]
    return (not takes_both and proven([])) or (bool(related) and proven(related))
