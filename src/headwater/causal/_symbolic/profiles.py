"""Whether one map from micro noise to macro noise serves under every intervention at once."""

from collections.abc import Sequence
from itertools import pairwise

from headwater.causal._scm.interventions import Family
from headwater.causal._scm.transformation import Transformation
from headwater.causal._symbolic import polynomials as pl
from headwater.causal._symbolic.coupling import MicroSide, Pairing
from headwater.causal._symbolic.points import nonzero, scattered
from headwater.causal._symbolic.polynomials import Poly
from headwater.causal._symbolic.terms import Terms

# Whether the micro profiles are among the macro ones, and whether they are all of them.
Profiles = tuple[bool | None, bool | None]


def _serves(pairings: Sequence[Pairing], values: dict[int, Poly]) -> bool:
    for pairing in pairings:
        for block in pairing.blocks:
            for key, mechanism in zip(block, pairing.mechanisms(block, values)[0], strict=True):
                gap = pl.subtract(pairing.micro.as_effects[key], mechanism)
                if not nonzero(pairing.terms, gap, pairing.micro.bounds).impossible:
                    return False
    return True


def _onto(terms: Terms, values: dict[int, Poly], needed: set[int]) -> bool | None:
    """It is if each macro noise in turn has a micro noise added to it that the rest lack."""
    left = [values[atom] for atom in needed & values.keys()]
    while left:
        others = (left[:k] + left[k + 1 :] for k in range(len(left)))
        for poly, rest in zip(left, others, strict=True):
            if set(terms.additive(poly, "micro")) - terms.leaves(*rest):
                left = rest
                break
        else:
            return None
    return True if needed <= values.keys() else None


def _surely_nonzero(pairing: Pairing, gap: Poly) -> bool:
    """At a random point, so that a difference only at ties does not count."""
    points = scattered(pairing.terms, pairing.terms.leaves(gap), pairing.micro.bounds)
    return bool((abs(pairing.terms.evaluate([gap], points)[0]) > 1e-8).any())


def symbolic_profiles(problem: Transformation, pairs: Sequence[tuple[Family, Family]]) -> Profiles:
    terms = Terms()
    if any(model._structure.has_table_equations for model in (problem.micro, problem.macro)):
        return None, None
    pairings = [Pairing(problem, MicroSide(terms, problem, a, True), b, True) for a, b in pairs]
    needed = {atom for pairing in pairings for atom in pairing.translation.noise.values()}
    values: dict[int, Poly] = {}
    residuals: dict[int, list[tuple[Pairing, Poly]]] = {}
    for pairing in pairings:
        for key, *others in pairing.blocks:
            mechanism = pairing.mechanisms([key, *others], {})[0][0]
            atoms = terms.of_kind("macro", mechanism)
            if not others and len(atoms) < 2 and atoms == terms.additive(mechanism, "macro"):
                gap = pl.subtract(mechanism, pairing.micro.as_effects[key])
                if atoms:
                    residuals.setdefault(atoms[0], []).append(
                        (pairing, pl.solved_for(atoms[0], gap))
                    )
                elif _surely_nonzero(pairing, gap):
                    return False, False
    # Noise that is added to an equation has no choice: it is that equation's residual.
    for atom, found in residuals.items():
        for (_, a), (pairing, b) in pairwise(found):
            if not terms.of_kind("parameter", a) and _surely_nonzero(pairing, pl.subtract(a, b)):
                return False, False
        if not terms.of_kind("parameter", found[0][1]):
            values[atom] = found[0][1]
    # Other noise is tried as the micro noise that is met at the same turn.
    guessed: dict[int, Poly] = {}
    for pairing in pairings:
        ours, theirs = pairing.micro.translation.noise, pairing.translation.noise
        for u, e in zip(theirs.values(), ours.values(), strict=False):
            guessed.setdefault(u, pl.single(e))
    for candidate in (guessed | values, guessed):
        if _serves(pairings, candidate):
            return True, _onto(terms, candidate, needed)
    return None, None
