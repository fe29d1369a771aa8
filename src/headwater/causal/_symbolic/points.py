"""Whether a polynomial is always 0, and if not, a point at which it surely is not."""

from collections.abc import Iterable, Sequence
from itertools import product

import numpy as np

from headwater.causal._scm.laws import scipy_law
from headwater.causal._symbolic import polynomials as pl
from headwater.causal._symbolic.polynomials import Poly
from headwater.causal._symbolic.solver import Answer, Bounds, Scope, solve
from headwater.causal._symbolic.terms import Terms
from headwater.core.arrays import Array

_SPREADS = np.repeat([1.0, 3.0, 10.0], 100)
_JITTERS = np.repeat([1e-2, 1e-4, 1e-6, 1e-8], 64)

Points = dict[int, Array]


def scattered(terms: Terms, leaves: Iterable[int], bounds: Bounds) -> Points:
    """Points that the leaves can take, first typical and then far out in the tails."""
    rng, points = np.random.default_rng(0), {}
    for atom in sorted(leaves):
        law, (kind, label, *_) = terms.law(atom), terms.atoms[atom]
        x = rng.normal(size=len(_SPREADS)) * _SPREADS
        if law and (support := law.support()):
            points[atom] = rng.choice(support[0], len(x))
            continue
        low, high = scipy_law(law).support() if law else (-np.inf, np.inf)
        if kind == "parameter":
            low, high = bounds[label]
        if np.isfinite(high - low):
            x = rng.uniform(low, high, len(x))
        elif np.isfinite(low) or np.isfinite(high):
            x = low + np.abs(x) if np.isfinite(low) else high - np.abs(x)
        if kind == "parameter":
            x = np.clip(x.round(2), low, high)
        points[atom] = x.round() if law and not terms.is_continuous(atom) else x
    return points


def _around(terms: Terms, point: dict[int, float]) -> Points:
    """Random points nearby. What holds at one of those holds with a positive probability."""
    rng, points = np.random.default_rng(0), {}
    for atom, value in point.items():
        x = np.full(len(_JITTERS), value)
        if law := terms.law(atom):
            if terms.is_continuous(atom):
                x += (1 + abs(value)) * _JITTERS * rng.normal(size=len(x))
            else:
                x = x.round()
            low, high = scipy_law(law).support()
            possible = np.isin(x, s[0]) if (s := law.support()) else (x >= low) & (x <= high)
            x[~possible] = np.nan
        points[atom] = x
    return points


def _nonzero(terms: Terms, poly: Poly, points: Points) -> dict[int, float] | None:
    (value,) = terms.evaluate([poly], points)
    found = np.flatnonzero((np.abs(value) > 0) & np.isfinite(sum(points.values(), value)))
    return {atom: float(x[found[0]]) for atom, x in points.items()} if len(found) else None


def nonzero(terms: Terms, poly: Poly, bounds: Bounds) -> Answer:
    """Whether the polynomial can be other than 0, with a positive probability."""
    if pl.is_constant(poly):
        return Answer(not poly, {} if poly else None)
    if (point := _nonzero(terms, poly, scattered(terms, terms.leaves(poly), bounds))) is not None:
        return Answer(False, point)
    has_groups = any(terms.atoms[k].kind == "group" for k in terms.closure(poly))
    rounded = any(ball.radius for part in terms.nested(poly) for ball in part.values())
    for folded, tidy in product([True] * has_groups + [False], [False] + [True] * rounded):
        scope = Scope(terms, bounds, folded=folded, tidy=tidy)
        if (answer := solve([scope(poly) != 0], scope)).impossible:
            return answer
        if answer.point is None and not folded:
            break
        near = _around(terms, answer.point) if answer.point and not folded else None
        if near and (point := _nonzero(terms, poly, near)):
            return Answer(False, point)
    return Answer(False)


def keeps_sign(terms: Terms, poly: Poly, given: Sequence[Poly]) -> bool:
    """Whether it is proven that `poly` never takes both signs at one value of `given`."""
    (value,) = terms.evaluate([poly], scattered(terms, terms.leaves(poly), {}))
    both = (value > 0).any() and (value < 0).any()
    leaves = terms.leaves(poly)
    shared = [other for other in given if terms.leaves(other) & leaves]
    tries: list[list[Poly]] = [] if both else [[]]
    for held in tries + [shared] * bool(shared):
        first, second = (Scope(terms, {}, folded=not held, tidy=False) for _ in range(2))
        conditions = [first(poly) > 0, second(poly) < 0, *(first(w) == second(w) for w in held)]
        if solve(conditions, first, second).impossible:
            return True
    return False
