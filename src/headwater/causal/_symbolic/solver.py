"""Questions about polynomials and thresholds, put to the SMT solver Z3.

A function that Z3 does not know is an unknown with a few true facts. So "impossible" is a proof,
while a point that it finds may be spurious, and must be checked.
"""

import math
import threading
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from headwater.causal._scm.laws import scipy_law
from headwater.causal._symbolic.polynomials import Ball, Poly
from headwater.causal._symbolic.terms import INDICATORS, Terms, seconds_left

_SECONDS, _MOST_TERMS, _MOST_DEGREE, _MOST_LISTED = 2.0, 3000, 16, 32
_local = threading.local()  # a Z3 context must stay in one thread

Bounds = Mapping[str, Sequence[float]]


class Answer(NamedTuple):
    impossible: bool
    point: dict[int, float] | None = None  # the leaves' values, if Z3 found some


class Scope:
    """One copy of the variables, with the facts that hold of them.

    With `congruent`, an unknown function has equal values for equal arguments across copies. With
    `folded`, a group is an unknown too. With `tidy`, 0.333... is read as 1/3.
    """

    def __init__(
        self,
        terms: Terms,
        bounds: Bounds,
        congruent: bool = False,
        folded: bool = False,
        tidy: bool = True,
    ) -> None:
        import z3

        if not hasattr(_local, "context"):
            _local.context = z3.Context()
        self.z3, self.context = z3, _local.context
        self.terms, self.bounds, self.congruent = terms, bounds, congruent
        self.folded, self.tidy = folded, tidy
        self.values: dict[int, Any] = {}
        self.facts: list[Any] = []
        self.algebraic = True  # whether the facts say all that there is to say
        self.size = 0

    def number(self, value: Fraction | float) -> Any:
        exact = Ball.of(value).simplest() if isinstance(value, float) else value
        return self.z3.RealVal(str(exact), self.context)

    def all(self, conditions: Sequence[Any]) -> Any:
        return self.z3.And(*conditions, self.context)

    def any(self, conditions: Sequence[Any]) -> Any:
        return self.z3.Or(*conditions, self.context)

    def _leaf(self, atom: int, x: Any) -> list[Any]:
        kind, label, *_ = self.terms.atoms[atom]
        if law := self.terms.law(atom):
            low, high = map(float, scipy_law(law).support())
            if self.terms.is_continuous(atom):
                return [x > 0] * (low == 0) + [x < 1] * (high == 1)
            if high < _MOST_LISTED and (support := law.support()):
                return [self.any([x == int(value) for value in support[0]])]
        else:
            low, high = self.bounds[label] if kind == "parameter" else (-math.inf, math.inf)
        below = [x >= self.number(low)] if math.isfinite(low) else []
        return below + ([x <= self.number(high)] if math.isfinite(high) else [])

    def _function(self, kind: str, y: Any, x: Any) -> list[Any]:
        implies = self.z3.Implies
        self.algebraic &= kind in ("inverse", "sqrt")
        match kind:
            case "inverse":
                return [implies(x != 0, x * y == 1)]
            case "sqrt":
                return [y >= 0, implies(x >= 0, y * y == x)]
            case "exp":
                return [y > 0, (y > 1) == (x > 0), (y < 1) == (x < 0)]
            case "log":
                return [implies(x > 0, self.all([(y > 0) == (x > 1), (y < 0) == (x < 1)]))]
            case "tanh":
                return [y > -1, y < 1, (y > 0) == (x > 0), (y < 0) == (x < 0)]
            case "sin" | "cos":
                return [y >= -1, y <= 1]
            case "floor":
                return [y <= x, x < y + 1]
        return [y >= 1] if kind == "cosh" else []

    def _atom(self, atom: int) -> Any:
        z3, (kind, label, polys, _) = self.z3, self.terms.atoms[atom]
        args = [self._sum(poly) for poly in polys]
        if kind in (*INDICATORS, "inverse") and self.terms.never_zero(polys[0]):
            self.facts.append(args[0] != 0)
        if kind in INDICATORS:
            return args[0] > 0 if kind == "positive" else args[0] == 0
        if kind == "group":
            return args[0]
        value = z3.FreshReal(ctx=self.context)
        if args and self.congruent and label is None:
            value = z3.Function(kind, *[value.sort()] * (len(args) + 1))(*args)
        self.facts += self._function(kind, value, args[0]) if args else self._leaf(atom, value)
        return value

    def _sum(self, poly: Poly) -> Any:
        z3, zero, parts = self.z3, self.number(0.0), []
        for monomial, ball in poly.items():
            tests = [k for k, _ in monomial if self.terms.atoms[k].kind in INDICATORS]
            factors = [self.values[k] for k, n in monomial if k not in tests for _ in range(n)]
            self.size += 1 if len(factors) <= _MOST_DEGREE else _MOST_TERMS
            if self.size > _MOST_TERMS:
                return zero
            term = self.number(ball.simplest() if self.tidy else ball.value)
            term = z3.Product(term, *factors) if factors else term
            parts.append(
                z3.If(self.all([self.values[k] for k in tests]), term, zero) if tests else term
            )
        return z3.Sum(parts) if parts else zero

    def __call__(self, poly: Poly) -> Any:
        for atom in self.terms.closure(poly, folded=self.folded):
            if atom not in self.values:
                unknown = self.folded and self.terms.atoms[atom].kind == "group"
                self.values[atom] = (
                    self.z3.FreshReal(ctx=self.context) if unknown else self._atom(atom)
                )
        return self._sum(poly)

    def never(self, condition: Any) -> Any:
        """That no values of this copy's variables meet the condition."""
        if not self.algebraic:
            self.size = _MOST_TERMS + 1
        denial = self.z3.Not(self.all([*self.facts, condition]))
        variables = [
            x
            for k, x in self.values.items()
            if self.terms.atoms[k].kind not in (*INDICATORS, "group")
        ]
        self.facts = []
        return self.z3.ForAll(variables, denial) if variables else denial


def solve(conditions: Sequence[Any], *scopes: Scope) -> Answer:
    """Whether the conditions can hold together. The point is that of the first scope."""
    first, seconds = scopes[0], min(_SECONDS, seconds_left())
    if seconds <= 0.001 or any(scope.size > _MOST_TERMS for scope in scopes):
        return Answer(False)
    z3 = first.z3
    solver = z3.Solver(ctx=first.context)
    solver.set(timeout=int(1000 * seconds))
    solver.add(*conditions, *(fact for scope in scopes for fact in scope.facts))
    if (verdict := solver.check()) != z3.sat:
        return Answer(verdict == z3.unsat)
    model, point = solver.model(), {}
    for atom, variable in first.values.items():
        if not first.terms.atoms[atom].args:
            value = model.eval(variable, model_completion=True)
            value = value.approx(20) if z3.is_algebraic_value(value) else value
            if abs(exact := value.as_fraction()) > 1e100:
                return Answer(False)
            point[atom] = float(exact)
    return Answer(False, point)
