"""Prove that two distributions differ, however rarely, from how the equations differ.

That two equations differ under one coupling is not enough: another might serve. These are.

1. If a macro equation adds noise, the variable less the rest of its equation must have that noise's
   law in the micro model too. Suppose that it is R + D there, with R of that law and independent of
   D. A characteristic function is not 0 near 0, so the law is kept only if D is always 0.
2. If a coupling makes some variables agree, and the gap in another has one sign at each value of
   those, then one model's variable is stochastically larger there, unless the gap is always 0.
"""

from collections.abc import Mapping

import numpy as np

from headwater.causal._scm.geometry import TOLERANCE
from headwater.causal._symbolic import noise
from headwater.causal._symbolic import polynomials as pl
from headwater.causal._symbolic.coupling import Pairing
from headwater.causal._symbolic.points import keeps_sign, nonzero
from headwater.causal._symbolic.polynomials import Poly
from headwater.core.errors import listing

_MOST_TRIED, _MOST_SHOWN = 4, 6


def _clear_gap(a: Poly, b: Poly) -> Poly | None:
    """a - b, unless a coefficient differs by so little that it may be rounding."""
    gap = pl.subtract(a, b)
    slight = (abs(float(c)) <= TOLERANCE * abs(float(a[m])) for m, c in gap.items() if m in a)
    return None if any(slight) else gap


def _example(pairing: Pairing, key: str, gap: Poly, point: Mapping[int, float]) -> str:
    terms, micro = pairing.terms, pairing.micro
    nodes = micro.translation.structure
    shown = {
        name: poly
        for name, poly in micro.values.items()
        if name not in nodes.exogenous and set() < terms.leaves(poly) <= point.keys()
    }
    shown = dict(list(shown.items())[:_MOST_SHOWN])
    at = {atom: np.array([x]) for atom, x in point.items()}
    size, *values = (float(x[0]) for x in terms.evaluate([gap, *shown.values()], at))
    places = [f"{n} = {x:.4g}" for n, x in zip(shown, values, strict=True) if np.isfinite(x)]
    where = f" where {listing(places)}" if places else " for some values of the noise" * bool(point)
    side = "above" if size > 0 else "below"
    return f"the micro model's {key} is {abs(size):.4g} {side} what its macro equation gives{where}"


def by_residuals(pairing: Pairing) -> str:
    """For a single intervention, how the first argument shows a difference, if it does."""
    terms, laws = pairing.terms, {}
    for key, *others in pairing.blocks:
        mechanism = pairing.mechanisms([key, *others], {})[0][0]
        atoms = terms.of_kind("macro", mechanism)
        if others or atoms != terms.additive(mechanism, "macro"):
            continue
        added = pl.linear_part(mechanism, atoms)
        effect, explained = pairing.micro.as_effects[key], pl.subtract(mechanism, added)
        residual = pl.subtract(effect, explained)
        own = pl.linear_part(residual, terms.additive(residual, "micro"))
        shift = pl.subtract(noise.mean(terms, added), noise.mean(terms, own))
        if _clear_gap(effect, explained) is None:
            continue
        if (gap := _clear_gap(pl.subtract(effect, own), pl.add(explained, shift))) is None:
            continue
        title = f"the noise in {key}"
        spreads = [noise.centred(terms, [poly]) for poly in (own, added)]
        if noise.law_difference(terms, [pl.add(own, shift)], [added], [title]) == "":
            point = nonzero(terms, gap, {}).point
            size = abs(pl.offset(gap)) if pl.is_constant(gap) else np.inf
            if point is not None and size > TOLERANCE * spreads[0].spread[0]:
                return _example(pairing, key, gap, point)
        wider = spreads[0].spread[0] > (1 + 1e-6) * spreads[1].spread[0]
        if noise.is_affine(terms, residual):
            laws[title] = pl.add(own, shift), added
        elif all(one.has_variance for one in spreads) and wider:
            return f"{key} varies more about its macro equation than that equation's noise does"
    if not laws:
        return ""
    micro, macro = zip(*laws.values(), strict=True)
    return noise.law_difference(terms, micro, macro, list(laws)) or ""


def by_dominance(pairing: Pairing) -> str:
    """The same by the second argument, once the search for a proof has failed."""
    found = [m for m in pairing.mismatches if m.point is not None]
    found.sort(key=lambda m: (-len(m.agreeing), len(pl.subtract(m.micro, m.macro))))
    for key, micro, macro, agreeing, point in found[:_MOST_TRIED]:
        given = [pairing.micro.as_effects[other] for other in agreeing]
        if (gap := _clear_gap(micro, macro)) and pl.is_constant(gap):
            spread = np.abs([float(c) for c in micro.values()]).max(initial=0.0)
            gap = gap if abs(pl.offset(gap)) > TOLERANCE * spread else None
        if gap and keeps_sign(pairing.terms, gap, given):
            return _example(pairing, key, gap, point or {})
    return ""
