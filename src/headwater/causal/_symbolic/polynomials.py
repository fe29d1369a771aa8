"""Polynomials with exact coefficients, over atoms.

An atom is a draw, a parameter, or anything else that a polynomial cannot express, such as
tanh(x + 1). Each is kept once, so equal expressions mostly come out as equal polynomials. Every
rule here holds wherever its expression is defined; `translation` keeps track of where that is.
"""

import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from fractions import Fraction
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from headwater.causal._scm.arithmetic import FUNCTIONS, ROUNDING, allowance
from headwater.causal._scm.distributions import Distribution
from headwater.causal._scm.finite import IntractableError
from headwater.core.arrays import Array

INDICATORS = ("positive", "zero")
_DISCRETE = ("binomial", "categorical", "poisson")
_ODD = ("sin", "tan", "sinh", "tanh", "asin", "atan", "round")
_EVEN = ("cos", "cosh")
_MOST_BITS = 2000  # of a fraction, before it is rounded
_MOST_PRODUCTS = 4000  # pairs of terms in a product, before its factors are left unexpanded
_MOST_TERMS = 600  # the same for a power
_MOST_CASES = 4  # indicators whose every combination is tried

_deadline = ContextVar[float]("deadline")
_atoms = ContextVar[dict[object, "Atom"]]("atoms")


@contextmanager
def proving(seconds: float) -> Iterator[None]:
    """All work with atoms goes inside this. They last until the outermost one ends.

    The limit is on this thread's CPU time, so that other work on the machine changes no verdict.
    """
    deadline = _deadline.set(time.thread_time() + seconds)
    atoms = _atoms.set(_atoms.get({}))
    try:
        yield
    finally:
        _deadline.reset(deadline)
        _atoms.reset(atoms)


def seconds_left() -> float:
    return _deadline.get() - time.thread_time()


def check_time() -> None:
    if seconds_left() <= 0:
        raise IntractableError("The time limit was reached.")


class Ball(NamedTuple):
    """A rational number, and how far the rounding of the models' constants may have moved it.

    The arithmetic itself is exact, so (x - 1e9)**2 + 1 keeps its 1 when it is expanded.
    """

    value: Fraction
    radius: float = 0.0

    @staticmethod
    @lru_cache(maxsize=4096)
    def of(number: float) -> "Ball":
        if not math.isfinite(number):
            raise OverflowError
        return Ball(Fraction(str(number)), allowance(number))

    def __float__(self) -> float:
        return float(self.value)

    def times(self, other: "Ball") -> "Ball":
        value = self.value * other.value
        radius = 0.0
        if self.radius or other.radius:
            radius = self.radius * abs(float(other)) + other.radius * abs(float(self))
        if value.denominator.bit_length() + value.numerator.bit_length() <= _MOST_BITS:
            return Ball(value, radius)
        if not float(value):
            raise OverflowError
        return Ball(Fraction(float(value)), radius + ROUNDING * abs(value))

    def inverse(self) -> "Ball":
        return Ball(1 / self.value, self.radius and self.radius / self.value / self.value)

    def simplest(self) -> Fraction:
        """A fraction within the radius that has few digits, so that 0.333... is 1/3."""
        for digits in range(1, 40, 2) if self.radius else ():
            near = self.value.limit_denominator(10**digits)
            if abs(near - self.value) <= self.radius:
                return near
        return self.value


class Atom(int):
    """Atoms are numbered as they are made, so each sorts after those in its arguments.

    `kind` is a function's name, or one of these.

    - "micro", "macro": that model's noise, labelled by its name and its distribution, if any.
    - "parameter": labelled by its name and its range.
    - "member": a variable of a cycle, inside that cycle's equations.
    - "positive", "zero": an indicator, which is 1 where its argument is so, and otherwise 0.
    - "group": its argument, left unexpanded.
    - "inverse", "power", "table", "python"; "solution": one member of a cycle's solution.
    """

    kind: str
    label: Any
    args: tuple["Poly", ...]
    leaves: frozenset["Atom"]  # the atoms without arguments that it depends on

    @property
    def distribution(self) -> Distribution | None:
        return self.label[1] if self.kind in ("micro", "macro") else None

    @property
    def range(self) -> Iterable[float]:
        """The least and the most that a leaf can be."""
        if self.distribution:
            return map(float, self.distribution.scipy().support())
        return self.label[1:] if self.kind == "parameter" else (-math.inf, math.inf)

    @property
    def support(self) -> tuple[Array, Array] | None:
        """The values and probabilities of a draw that has finitely many."""
        return self.distribution.support() if self.distribution else None

    @property
    def is_continuous(self) -> bool:
        return bool(self.distribution and self.distribution.family not in _DISCRETE)


Monomial = tuple[tuple[Atom, int], ...]  # atoms in rising order, each with its power


class Poly(dict[Monomial, Ball]):
    """Each monomial's coefficient. None is 0, so the empty one is 0. It is never changed."""

    @staticmethod
    def collect(terms: Iterable[tuple[Monomial, Ball]]) -> "Poly":
        """The sum of these terms. A coefficient that is within its radius of 0 is 0."""
        sums: dict[Monomial, Ball] = {}
        for monomial, ball in terms:
            old = sums.get(monomial)
            sums[monomial] = Ball(old.value + ball.value, old.radius + ball.radius) if old else ball
        return Poly(
            (monomial, ball)
            for monomial, ball in sums.items()
            if ball.value and (not ball.radius or abs(float(ball)) > ball.radius)
        )

    def __add__(self, other: "Poly") -> "Poly":
        return total([self, other])

    def __neg__(self) -> "Poly":
        return Poly((monomial, Ball(-ball.value, ball.radius)) for monomial, ball in self.items())

    def __sub__(self, other: "Poly") -> "Poly":
        return self + -other

    def __mul__(self, factor: "Poly | Ball | float") -> "Poly":
        if isinstance(factor, Poly):
            return _product(self, factor)
        by = factor if isinstance(factor, Ball) else Ball.of(factor)
        return Poly((monomial, ball.times(by)) for monomial, ball in self.items() if by.value)

    def equals(self, other: "Poly") -> bool:
        return self.keys() == other.keys() and not self - other

    def without(self, monomials: Iterable[Monomial]) -> "Poly":
        dropped = set(monomials)
        return Poly(term for term in self.items() if term[0] not in dropped)

    @property
    def is_constant(self) -> bool:
        return not any(self)

    @property
    def offset(self) -> Ball:
        return self.get((), Ball(Fraction()))

    @property
    def atoms(self) -> set[Atom]:
        return {atom for monomial in self for atom, _ in monomial}

    @property
    def leading(self) -> Ball:
        """The coefficient by which equal polynomials are brought to one scale and sign."""
        return self[min(filter(None, self))]

    @property
    def monic(self) -> "Poly":
        return self * self.leading.inverse()

    @property
    def slopes(self) -> dict[Atom, Ball]:
        """The coefficient of each atom that has a term of the first degree to itself."""
        return {m[0][0]: ball for m, ball in self.items() if len(m) == 1 == m[0][1]}

    def linear_part(self, atoms: Iterable[Atom]) -> "Poly":
        return Poly((m, self[m]) for atom in atoms for m in single(atom) if m in self)

    def solved_for(self, atom: Atom) -> "Poly":
        """The value of an atom at which this is 0. It must be linear in the atom."""
        return -self.without(single(atom)) * self[((atom, 1),)].inverse()

    def replaced(self, atom: Atom, value: "Poly") -> "Poly":
        """With a value in the place of an atom, in which it must be linear."""
        slope = self.get(((atom, 1),))
        return self.without(single(atom)) + value * slope if slope else self


def total(polys: Iterable[Poly]) -> Poly:
    return Poly.collect(term for poly in polys for term in poly.items())


def constant(number: float) -> Poly:
    return Poly.collect([((), Ball.of(number))])


ZERO = Poly()
ONE = constant(1)


def single(atom: Atom) -> Poly:
    return Poly({((atom, 1),): ONE[()]})


def atom(kind: str, *args: Poly, label: object = None) -> Poly:
    """The atom that is equal to this one within rounding, which is made if there is none."""
    made = _atoms.get()
    for attempt in count():  # atoms that differ only in coefficients share the rest of a key
        key = kind, label, *map(frozenset, args), attempt
        if key not in made:
            new = made[key] = Atom(len(made))
            new.kind = kind
            new.label = label
            new.args = args
            new.leaves = leaves(*args) if args else frozenset([new])
            break
        if all(map(Poly.equals, args, made[key].args)):
            break
    return single(made[key])


def leaves(*polys: Poly) -> frozenset[Atom]:
    return frozenset().union(*(k.leaves for poly in polys for k in poly.atoms))


def of_kind(kind: str, *polys: Poly) -> list[Atom]:
    return sorted(k for k in leaves(*polys) if k.kind == kind)


def closure(*polys: Poly, folded: bool = False) -> list[Atom]:
    """All the atoms in the polynomials, the innermost first; if `folded`, short of groups'."""
    reached: set[Atom] = set()
    stack = list(polys)
    while stack:
        for k in stack.pop().atoms - reached:
            reached.add(k)
            if not folded or k.kind != "group":
                stack += k.args
    return sorted(reached)


def nested(*polys: Poly) -> list[Poly]:
    """Every argument within the polynomials, the innermost first, and then they themselves."""
    return [*(arg for k in closure(*polys) for arg in k.args), *polys]


def has_continuous(poly: Poly) -> bool:
    return any(k.is_continuous for k in leaves(poly))


def additive(poly: Poly, kind: str) -> list[Atom]:
    """The leaves of one kind that are in one linear term, and nowhere else."""
    linear = {k for k in poly.slopes if k.kind == kind}
    return sorted(linear - leaves(poly.without(poly.linear_part(linear))))


def only_adds(poly: Poly, kind: str) -> bool:
    return additive(poly, kind) == of_kind(kind, poly)


def group(poly: Poly) -> Poly:
    return atom("group", poly) if len(poly) > 1 else poly


def _monomial_product(a: Monomial, b: Monomial) -> Monomial:
    if not a or not b:
        return a or b
    powers = dict(a)
    for k, power in b:
        powers[k] = 1 if k.kind in INDICATORS else powers.get(k, 0) + power
    exponentials = [k for k in powers if k.kind == "exp"]
    if sum(map(powers.__getitem__, exponentials)) > 1:
        exponent = total(k.args[0] * powers.pop(k) for k in exponentials)
        if exponent:
            powers[min(atom("exp", exponent).atoms)] = 1
    return tuple(sorted(powers.items()))


def _product(a: Poly, b: Poly) -> Poly:
    check_time()
    if len(a) * len(b) > _MOST_PRODUCTS and min(len(a), len(b)) > 1:
        a = group(a)
        b = group(b)
    return Poly.collect(
        (_monomial_product(m, n), x.times(y)) for m, x in a.items() for n, y in b.items()
    )


def raised(base: Poly, power: int) -> Poly:
    if base and math.comb(len(base) + power - 1, power) > _MOST_TERMS:
        base = group(base)
    return math.prod([base] * power, start=ONE)


def inverse(poly: Poly) -> Poly:
    if poly.is_constant:
        return poly and ONE * poly.offset.inverse()
    return atom("inverse", poly.monic) * poly.leading.inverse()


def _is_atomless(k: Atom, others: set[Atom]) -> bool:
    """Whether no value of the atom has a positive probability, given the other atoms."""
    draws = additive(k.args[0], "micro") if k.kind == "group" else [k]
    taken = leaves(*map(single, others - {k}))
    return any(draw.is_continuous for draw in set(draws) - taken)


def never_zero(poly: Poly) -> bool:
    """Whether it is 0 with probability 0.

    That holds if, whatever its indicators are, it is a polynomial in continuous noise that has a
    constant coefficient. Macro noise does not count: a coupling can tie it to anything.
    """
    if poly.is_constant or of_kind("macro", poly):
        return bool(poly) and poly.is_constant
    atoms = poly.atoms
    tests = [k for k in atoms if k.kind in INDICATORS]
    if 0 < len(tests) <= _MOST_CASES:
        test = min(tests), 1
        if_true = Poly.collect((tuple(f for f in m if f != test), c) for m, c in poly.items())
        return never_zero(poly.without(m for m in poly if test in m)) and never_zero(if_true)
    free = {k for k in atoms if _is_atomless(k, atoms)}
    parts = Counter(tuple(f for f in monomial if f[0] in free) for monomial in poly)
    return any(part and times == 1 and part in poly for part, times in parts.items())


def where_zero(poly: Poly) -> Poly:
    """The indicator of poly = 0."""
    if poly.is_constant or never_zero(poly):
        return ZERO if poly else ONE
    of_indicators = len(poly) <= 16 and all(k.kind in INDICATORS for k in poly.atoms)
    if of_indicators and (poly * poly).equals(poly):  # then it is 0 or 1
        return ONE - poly
    return atom("zero", poly.monic)


def where_nonzero(poly: Poly) -> Poly:
    return ONE - where_zero(poly)


def where_positive(poly: Poly) -> Poly:
    """The indicator of poly > 0."""
    if poly.is_constant:
        return ONE if poly.offset.value > 0 else ZERO
    above = atom("positive", poly.monic)
    return above if poly.leading.value > 0 else where_nonzero(poly) - above


def relu(poly: Poly) -> Poly:
    """Written so that a tie, at which either branch gives 0, needs no atom."""
    if not poly.is_constant and poly.leading.value < 0:
        return poly + relu(-poly)
    return poly * where_positive(poly)


@np.errstate(all="ignore")
def _of_constant(kind: str, ball: Ball) -> Poly:
    if kind in ("floor", "round"):
        return ONE * Ball(Fraction((math.floor if kind == "floor" else round)(ball.simplest())))
    x = float(ball)
    reach = ball.radius + 2e-16 * abs(x) * (x != ball.value)
    value, *ends = FUNCTIONS[kind][0](np.array([x, x - reach, x + reach]))
    if np.isnan(value) or (kind == "log" and not x):
        return ZERO  # undefined, which the caller has noted
    if kind == "exp" and not value:
        raise OverflowError
    radius = np.nanmax([0, *abs(ends - value)]) + ROUNDING * abs(value)
    return Poly.collect([((), Ball(Ball.of(value).value, float(radius)))])


def applied(kind: str, poly: Poly) -> Poly:
    """A function of one argument, in the form that its equals have."""
    if poly.is_constant:
        return _of_constant(kind, poly.offset)
    if kind in _ODD + _EVEN and poly.leading.value < 0:
        return atom(kind, -poly) * (1 if kind in _EVEN else -1)
    if kind == "exp" and 0 < abs(poly.offset.value) < 100:
        return _of_constant(kind, poly.offset) * atom(kind, poly.without(ONE))
    if kind == "log" and len(poly) == 1 and poly.leading.value > 0:
        for k in poly.slopes:
            if k.kind == "exp":
                return _of_constant(kind, poly.leading) + k.args[0]
    return atom(kind, poly)


@np.errstate(all="ignore")
def values_at(points: Mapping[Atom, Array], *polys: Poly) -> list[Array]:
    """Each polynomial at some points; NaN where floating point cannot be trusted to tell."""
    values = dict(points)
    zeros = np.zeros(max(map(len, points.values()), default=1))
    inexact: set[Atom] = set()  # atoms whose floats have an error of unknown size

    def summed(poly: Poly, near_zero: float | None) -> Array:
        """Terms that nearly cancel give `near_zero`; if that is None, their sum or 0."""
        terms = [zeros]
        for monomial, ball in poly.items():
            term = math.prod((values[k] ** power for k, power in monomial), start=float(ball))
            off = (values[k] == 0 for k, _ in monomial if k.kind in INDICATORS)
            terms.append(np.where(sum(off, zeros), 0.0, term))
        value = sum(terms, zeros)
        sizes = np.abs(terms)
        if near_zero is None:
            error = np.dot([0, *(2e-15 + b.radius / abs(b.value) for b in poly.values())], sizes)
            is_lost = ((sizes > 0) & (sizes <= error)).any(axis=0)
            value = np.where(abs(value) <= error, np.where(is_lost, np.nan, 0.0), value)
        else:
            value[abs(value) < 1e-10 * sizes.sum(axis=0)] = near_zero
        return np.where(np.isfinite(sizes).all(axis=0), value, np.nan)

    for k in closure(*polys):
        kind = k.kind
        if not k.args:
            values.setdefault(k, zeros + np.nan)
            continue
        arg, *others = k.args
        is_doubtful = bool(arg.atoms & inexact)
        # Continuous noise never ties, so there a value near 0 has an unknown sign.
        x = summed(arg, np.nan if is_doubtful or has_continuous(arg) else None)
        if kind in INDICATORS:
            # Where tanh saturates or exp underflows, a tie is only rounding.
            unknown = np.isnan(x) | (is_doubtful & (x == 0))
            x = np.where(unknown, np.nan, x > 0 if kind == "positive" else x == 0)
        elif kind in ("floor", "round"):
            low, high = FUNCTIONS[kind][0](x + (1 + abs(x)) * [[-1e-9], [1e-9]])
            x = np.where(low == high, low, np.nan)
        elif kind in ("inverse", "power"):
            x = np.float_power(x, summed(others[0], 0.0) if others else -1)
        elif kind in ("sin", "cos", "tan"):
            x = FUNCTIONS[kind][0](np.where(abs(x) < 1e4, x, np.nan))
        elif kind != "group":
            x = FUNCTIONS[kind][0](x) if kind in FUNCTIONS else x * np.nan
        values[k] = x
        if kind not in INDICATORS and (is_doubtful or kind != "group"):
            inexact.add(k)
    return [summed(poly, 0.0) for poly in polys]
