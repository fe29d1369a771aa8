"""Whether polynomials in micro noise have the joint law of polynomials in macro noise."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np

from headwater.causal._scm.finite import Outcomes, aligned
from headwater.causal._scm.geometry import FINE, TOLERANCE
from headwater.causal._scm.laws import Law, moments
from headwater.causal._scm.sums import Noise, contrast, noise_difference
from headwater.causal._symbolic import polynomials as pl
from headwater.causal._symbolic.polynomials import Poly
from headwater.causal._symbolic.terms import Terms
from headwater.core.arrays import Array

_MOST_COMBINATIONS = 4096


def _law(terms: Terms, atom: int) -> Law:
    law = terms.law(atom)
    assert law is not None
    return law


def is_affine(terms: Terms, poly: Poly) -> bool:
    """Whether it is a weighted sum of noise, plus a constant."""
    linear = pl.linear_terms(poly)
    return len(linear) == len(poly) - (() in poly) and all(map(terms.law, linear))


def mean(terms: Terms, poly: Poly) -> Poly:
    weights = pl.linear_terms(poly).items()
    parts = [pl.scaled(pl.constant(moments(_law(terms, k))[0]), w) for k, w in weights]
    return pl.add(*parts, {(): poly[()]} if () in poly else {})


def centred(terms: Terms, polys: Sequence[Poly]) -> Noise:
    atoms = sorted(terms.leaves(*polys))
    weights = [pl.linear_terms(poly) for poly in polys]
    loadings = np.array([[float(row.get(k, 0.0)) for k in atoms] for row in weights])
    return Noise.of(loadings, [_law(terms, k) for k in atoms])


def _enumerated(terms: Terms, polys: Sequence[Poly]) -> Outcomes | None:
    atoms = sorted(terms.leaves(*polys))
    supports = [s for k in atoms if (law := terms.law(k)) and (s := law.support())]
    if len(supports) < len(atoms) or math.prod(len(s[0]) for s in supports) > _MOST_COMBINATIONS:
        return None
    values, chances = (np.array(list(product(*(s[k] for s in supports)))) for k in range(2))
    rows: Array = np.array(terms.evaluate(polys, dict(zip(atoms, values.T, strict=True))))
    return Outcomes.merged(rows, chances.prod(axis=1)) if np.isfinite(rows).all() else None


def law_difference(
    terms: Terms, micro: Sequence[Poly], macro: Sequence[Poly], names: Sequence[str]
) -> str | None:
    """How the two provably differ; empty if they are proven equal, and None if neither is."""
    difference = None
    if all(is_affine(terms, poly) for poly in (*micro, *macro)):
        ours, theirs = centred(terms, micro), centred(terms, macro)
        for a, b, name, spread in zip(micro, macro, names, ours.spread, strict=True):
            x, y = mean(terms, a), mean(terms, b)
            allowed = max(FINE * abs(pl.offset(x)), TOLERANCE * spread)
            if abs(pl.offset(pl.subtract(x, y))) > allowed:
                return f"the mean of {name} is {contrast(pl.offset(x), pl.offset(y))}"
        difference = noise_difference(ours, theirs, names)
        # However slight, continuous noise changes what a test of equality gives.
        smooth = (
            [any(map(terms.is_continuous, terms.leaves(p))) for p in s] for s in (micro, macro)
        )
        if difference == "" and next(smooth) != next(smooth):
            return None
    if (
        difference is None
        and (one := _enumerated(terms, micro))
        and (other := _enumerated(terms, macro))
    ):
        _, p, q = aligned(one, other)
        return "" if (np.abs(p - q) <= TOLERANCE * np.maximum(p, q)).all() else None
    return difference
