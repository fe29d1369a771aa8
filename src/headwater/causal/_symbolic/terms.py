"""Atoms: noise, parameters, and whatever a polynomial cannot express, each kept once.

Equal expressions mostly come out as equal polynomials. Every rule here holds wherever its
expression is defined; `translation` keeps track of where that is.
"""

import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from fractions import Fraction
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from headwater.causal._scm.algebra import FUNCTIONS
from headwater.causal._scm.finite import IntractableError
from headwater.causal._scm.laws import Law
from headwater.causal._symbolic import polynomials as pl
from headwater.causal._symbolic.polynomials import ONE, Ball, Monomial, Poly
from headwater.core.arrays import Array

INDICATORS = ("positive", "zero")
DISCRETE = ("binomial", "categorical", "poisson")
_ODD, _EVEN = ("sin", "tan", "sinh", "tanh", "asin", "atan", "round"), ("cos", "cosh")
_MOST_PRODUCTS, _MOST_TERMS, _MOST_CASES = 4000, 600, 4

_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)


@contextmanager
def time_limited(seconds: float) -> Iterator[None]:
    token = _deadline.set(time.monotonic() + seconds)
    try:
        yield
    finally:
        _deadline.reset(token)


def seconds_left() -> float:
    return _deadline.get() - time.monotonic()


def check_time() -> None:
    if seconds_left() <= 0:
        raise IntractableError("The time limit was reached.")


class Atom(NamedTuple):
    """`kind` is a function's name, or one of these.

    - "micro", "macro": that model's noise, labelled by its name and its law, if it has one.
    - "parameter"; "member": a variable of a cycle, inside that cycle's equations.
    - "positive", "zero": 1 where the argument is so, and otherwise 0.
    - "group": its argument, left unexpanded.
    - "inverse", "power", "table", "python"; "solution": one member of a cycle's solution.
    """

    kind: str
    label: Any
    args: tuple[Poly, ...]
    leaves: frozenset[int]  # the atoms without arguments that it depends on


class Terms:
    def __init__(self) -> None:
        self.atoms: list[Atom] = []  # each after its arguments' atoms
        self._similar: dict[Any, list[int]] = {}

    def atom(self, kind: str, label: Any = None, *args: Poly) -> Poly:
        similar = self._similar.setdefault((kind, label, *map(frozenset, args)), [])
        for k in similar:
            if all(map(pl.equal, args, self.atoms[k].args)):
                return pl.single(k)
        similar.append(k := len(self.atoms))
        self.atoms.append(Atom(kind, label, args, self.leaves(*args) if args else frozenset([k])))
        return pl.single(k)

    def leaves(self, *polys: Poly) -> frozenset[int]:
        return frozenset().union(*(self.atoms[k].leaves for p in polys for k in pl.atoms_in(p)))

    def of_kind(self, kind: str, *polys: Poly) -> list[int]:
        return sorted(k for k in self.leaves(*polys) if self.atoms[k].kind == kind)

    def closure(self, *polys: Poly, folded: bool = False) -> list[int]:
        """All the atoms in the polynomials, the innermost first; if `folded`, short of groups'."""
        found: set[int] = set()
        stack = list(polys)
        while stack:
            new = pl.atoms_in(stack.pop()) - found
            found |= new
            opened = (k for k in new if not folded or self.atoms[k].kind != "group")
            stack += [arg for k in opened for arg in self.atoms[k].args]
        return sorted(found)

    def nested(self, *polys: Poly) -> list[Poly]:
        """Every argument within the polynomials, the innermost first, and then they themselves."""
        return [*(arg for k in self.closure(*polys) for arg in self.atoms[k].args), *polys]

    def law(self, atom: int) -> Law | None:
        kind, label, *_ = self.atoms[atom]
        return label[1] if kind in ("micro", "macro") else None

    def is_continuous(self, atom: int) -> bool:
        return (law := self.law(atom)) is not None and law.family not in DISCRETE

    def additive(self, poly: Poly, kind: str) -> list[int]:
        """The leaves of one kind that are in one linear term, and nowhere else."""
        own = {k for k in pl.linear_terms(poly) if self.atoms[k].kind == kind}
        alone = pl.linear_part(poly, own)
        return sorted(own - self.leaves({m: c for m, c in poly.items() if m not in alone}))

    def group(self, poly: Poly) -> Poly:
        return self.atom("group", None, poly) if len(poly) > 1 else poly

    def _product(self, a: Monomial, b: Monomial) -> Monomial:
        if not a or not b:
            return a or b
        powers = dict(a)
        for atom, power in b:
            idempotent = self.atoms[atom].kind in INDICATORS
            powers[atom] = 1 if idempotent else powers.get(atom, 0) + power
        exponentials = [k for k in powers if self.atoms[k].kind == "exp"]
        if sum(powers[k] for k in exponentials) > 1:
            parts = [pl.scaled(self.atoms[k].args[0], powers.pop(k)) for k in exponentials]
            if exponent := pl.add(*parts):
                powers |= dict.fromkeys(pl.atoms_in(self.atom("exp", None, exponent)), 1)
        return tuple(sorted(powers.items()))

    def times(self, a: Poly, b: Poly) -> Poly:
        check_time()
        if len(a) * len(b) > _MOST_PRODUCTS and min(len(a), len(b)) > 1:
            a, b = self.group(a), self.group(b)
        return pl.collect(
            (self._product(m, n), x.times(y)) for m, x in a.items() for n, y in b.items()
        )

    def product(self, polys: Iterable[Poly]) -> Poly:
        return reduce(self.times, polys, ONE)

    def raised(self, base: Poly, power: int) -> Poly:
        if power < 0:
            return self.raised(self.inverse(base), -power)
        if base and math.comb(len(base) + power - 1, power) > _MOST_TERMS:
            base = self.group(base)
        return self.product([base] * power)

    def inverse(self, poly: Poly) -> Poly:
        if pl.is_constant(poly):
            return {(): poly[()].inverse()} if poly else {}
        scale = pl.leading(poly).inverse()
        return pl.scaled(self.atom("inverse", None, pl.scaled(poly, scale)), scale)

    def _is_atomless(self, atom: int, others: set[int]) -> bool:
        """Whether no value of the atom has a positive probability, given the other atoms."""
        kind, _, args, _ = self.atoms[atom]
        own = self.additive(args[0], "micro") if kind == "group" else [atom]
        taken = frozenset().union(*(self.atoms[k].leaves for k in others - {atom}))
        return any(self.is_continuous(k) and k not in taken for k in own)

    def never_zero(self, poly: Poly) -> bool:
        """Almost surely: whatever its indicators are, it is a polynomial in continuous noise that
        has a constant coefficient. Macro noise does not count: a coupling can tie it to anything.
        """
        if pl.is_constant(poly) or self.of_kind("macro", poly):
            return bool(poly) and pl.is_constant(poly)
        atoms = pl.atoms_in(poly)
        tests = sorted(k for k in atoms if self.atoms[k].kind in INDICATORS)
        if 0 < len(tests) <= _MOST_CASES:
            on = ((tuple(f for f in m if f[0] != tests[0]), c) for m, c in poly.items())
            off = {m: c for m, c in poly.items() if (tests[0], 1) not in m}
            return self.never_zero(off) and self.never_zero(pl.collect(on))
        free = {k for k in atoms if self._is_atomless(k, atoms)}
        parts = Counter(tuple(f for f in monomial if f[0] in free) for monomial in poly)
        return any(part and count == 1 and part in poly for part, count in parts.items())

    def zero(self, poly: Poly) -> Poly:
        if pl.is_constant(poly) or self.never_zero(poly):
            return {} if poly else ONE
        if self._is_boolean(poly):
            return pl.subtract(ONE, poly)
        return self.atom("zero", None, pl.scaled(poly, pl.leading(poly).inverse()))

    def _is_boolean(self, poly: Poly) -> bool:
        if len(poly) > 16 or any(self.atoms[k].kind not in INDICATORS for k in pl.atoms_in(poly)):
            return False
        return pl.equal(self.times(poly, poly), poly)

    def truth(self, poly: Poly) -> Poly:
        return pl.subtract(ONE, self.zero(poly))

    def positive(self, poly: Poly) -> Poly:
        if pl.is_constant(poly):
            return ONE if poly and poly[()].value > 0 else {}
        above = self.atom("positive", None, pl.scaled(poly, pl.leading(poly).inverse()))
        return above if pl.leading(poly).value > 0 else pl.subtract(self.truth(poly), above)

    def sign(self, poly: Poly) -> Poly:
        return pl.subtract(self.positive(poly), self.positive(pl.negative(poly)))

    def relu(self, poly: Poly) -> Poly:
        """Written so that a tie, at which either branch gives 0, needs no atom."""
        if not pl.is_constant(poly) and pl.leading(poly).value < 0:
            return pl.add(poly, self.relu(pl.negative(poly)))
        return self.times(poly, self.positive(poly))

    def _of_constant(self, kind: str, ball: Ball) -> Poly:
        if kind in ("floor", "round"):
            whole = math.floor(ball.simplest()) if kind == "floor" else round(ball.simplest())
            return {(): Ball(Fraction(whole))} if whole else {}
        x = float(ball)
        spread = ball.radius + (0.0 if Fraction(x) == ball.value else 2e-16 * abs(x))
        with np.errstate(all="ignore"):
            values = FUNCTIONS[kind][0](np.array([x, x - spread, x + spread]))
        if np.isnan(values[0]) or (kind == "log" and not x):
            return {}  # undefined, which the caller has noted
        if np.isinf(values[0]) or (kind == "exp" and not values[0]):
            raise OverflowError
        error = np.nanmax(np.abs(values - values[0])) + pl.ROUNDING * abs(values[0])
        return pl.collect([((), Ball(Ball.of(values[0]).value, float(error)))])

    def function(self, kind: str, poly: Poly) -> Poly:
        if pl.is_constant(poly):
            return self._of_constant(kind, poly.get((), Ball(Fraction(0))))
        if kind in _ODD + _EVEN and pl.leading(poly).value < 0:
            mirrored = self.atom(kind, None, pl.negative(poly))
            return mirrored if kind in _EVEN else pl.negative(mirrored)
        if kind == "exp" and 0 < abs(pl.offset(poly)) < 100:
            rest = self.atom(kind, None, {m: c for m, c in poly.items() if m})
            return self.times(self._of_constant(kind, poly[()]), rest)
        if kind == "log" and len(poly) == 1 and (ball := pl.leading(poly)).value > 0:
            (k, power), *others = next(iter(poly))
            if self.atoms[k].kind == "exp" and power == 1 and not others:
                return pl.add(self._of_constant(kind, ball), self.atoms[k].args[0])
        return self.atom(kind, None, poly)

    def evaluate(self, polys: Iterable[Poly], leaves: Mapping[int, Array]) -> list[Array]:
        """Each polynomial at some points; NaN where floating point cannot be trusted to tell."""
        values, polys = dict(leaves), list(polys)
        count = max(map(len, leaves.values()), default=1)
        inexact: set[int] = set()

        def total(poly: Poly, at_ties: float = 0.0) -> Array:
            value, size = np.zeros((2, count))
            for monomial, ball in poly.items():
                term, off = np.full(count, float(ball)), np.zeros(count, bool)
                for k, power in monomial:
                    term *= values[k] ** power
                    if self.atoms[k].kind in INDICATORS:
                        off |= values[k] == 0
                term[off] = 0.0
                value, size = value + term, size + np.abs(term)
            value[(np.abs(value) <= 1e-10 * size) & (size > 0)] = at_ties
            return np.where(np.isfinite(size), value, np.nan)

        with np.errstate(all="ignore"):
            for k in self.closure(*polys):
                kind, _, args, _ = self.atoms[k]
                if k in values:
                    continue
                # Continuous noise never ties, so there a value near 0 has an unknown sign.
                smooth = any(map(self.is_continuous, self.atoms[k].leaves))
                x = total(args[0], np.nan if smooth else 0.0) if args else np.full(count, np.nan)
                doubtful = bool(args and pl.atoms_in(args[0]) & inexact)
                if kind in INDICATORS:
                    # Where tanh saturates or exp underflows, a tie is only rounding.
                    unknown = np.isnan(x) | (doubtful & (x == 0))
                    values[k] = np.where(unknown, np.nan, x > 0 if kind == "positive" else x == 0)
                elif kind in ("floor", "round"):
                    low, high = (FUNCTIONS[kind][0](x + s * 1e-9 * (1 + abs(x))) for s in (-1, 1))
                    values[k] = np.where(low == high, low, np.nan)
                elif kind in ("group", "inverse"):
                    values[k] = x if kind == "group" else 1 / x
                elif kind in ("sin", "cos", "tan"):
                    values[k] = FUNCTIONS[kind][0](np.where(np.abs(x) < 1e4, x, np.nan))
                elif kind == "power":
                    values[k] = np.float_power(x, total(args[1]))
                else:
                    values[k] = FUNCTIONS[kind][0](x) if kind in FUNCTIONS else x * np.nan
                if kind not in INDICATORS and (doubtful or kind != "group"):
                    inexact.add(k)
            return [total(poly) for poly in polys]
