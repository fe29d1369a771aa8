"""Coverage and order of families: by linear algebra where that can tell, and else by Z3."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from headwater.causal._scm import geometry
from headwater.causal._scm.interventions import Family, NonlinearFamily
from headwater.causal._symbolic.solver import Answer, Scope, solve
from headwater.causal._symbolic.terms import Terms, time_limited
from headwater.causal._symbolic.translation import Expressions

_MOST_PIECES = 64


def _nonlinear(*families: Family) -> bool:
    return any(isinstance(family, NonlinearFamily) for family in families)


class _Member:
    """An unknown member of a family."""

    def __init__(self, family: Family, congruent: bool = False) -> None:
        self.family, self.terms = family, Terms()
        bounds = dict(zip(family.parameters, family.bounds.tolist(), strict=True))
        self.scope = Scope(self.terms, bounds, congruent)
        for key in family.parameters:
            self.scope(self.terms.atom("parameter", key))
        self.values, self.undefined = self.of(family)

    def of(self, family: Family) -> tuple[dict[str, Any], list[Any]]:
        """The values of a family in the same parameters, and where they are undefined."""
        into = Expressions(self.terms)
        with time_limited(math.inf):  # once the time is up, Z3 answers "unknown"
            settings = into.settings(family)
        values = {key: self.scope(poly) for key, poly in settings.items()}
        return values, [self.scope(where) != 0 for where in into.undefined]

    def point(self, answer: Answer) -> Any:
        if answer.point is None:
            return None
        return np.array([answer.point[k] for k in range(len(self.family.parameters))])


def _outside(family: Family, pieces: Sequence[Family]) -> tuple[Answer, Any]:
    """Whether a member can lie in none of the pieces, and its parameters."""
    if len(pieces) > _MOST_PIECES:
        return Answer(False), None
    member, others = _Member(family), [_Member(piece) for piece in pieces]
    conditions = []
    for other in others:
        same = [other.values[key] == value for key, value in member.values.items()]
        defined = other.scope.z3.Not(other.scope.any(other.undefined))
        conditions.append(other.scope.never(other.scope.all([*same, defined])))
    answer = solve(conditions, member.scope, *(other.scope for other in others))
    return answer, member.point(answer)


def _needs_solver(family: Family, pieces: Sequence[Family]) -> bool:
    several = len(family.parameters) > 1 and sum(bool(p.parameters) for p in pieces) > 1
    return bool(pieces) and (several or _nonlinear(family, *pieces))


def covered(family: Family, pieces: Sequence[Family]) -> bool:
    """Whether the pieces surely include all of the family, alone or together."""
    pieces = [piece for piece in pieces if piece.targets == family.targets]
    if _nonlinear(family):
        whole = (p for p in pieces if not _nonlinear(p) and not np.isfinite(p.bounds).any())
        if any(np.linalg.matrix_rank(p.slope) == len(p.targets) for p in whole if p.parameters):
            return True
    elif geometry.covered(family, [piece for piece in pieces if not _nonlinear(piece)]):
        return True
    if not _needs_solver(family, pieces):
        return False
    # One piece alone makes a much easier question.
    alone = [[piece] for piece in pieces if _nonlinear(piece)][:_MOST_PIECES] * (len(pieces) > 1)
    return any(_outside(family, some)[0].impossible for some in [*alone, pieces])


def gap(family: Family, pieces: Sequence[Family]) -> Any:
    """Parameters at which the family seems to lie in none of the pieces, or None."""
    pieces = [piece for piece in pieces if piece.targets == family.targets]
    if not family.parameters or not family.targets:
        return None
    if _needs_solver(family, pieces):
        return None if covered(family, pieces) else _outside(family, pieces)[1]
    linear = len(family.parameters) == 1 and not _nonlinear(family)
    return geometry.gap(family, pieces) if linear else None


def may_include(family: Family, single: Family) -> bool:
    """False only if it is certain that the intervention is no member of the family."""
    if not _nonlinear(family) or family.targets != single.targets:
        return geometry.locate(family, single) is not None
    member, near = _Member(family), []
    for key, value in single.settings.items():
        slack = geometry.FINE * abs(value)
        near += [member.values[key] >= member.scope.number(value - slack)]
        near += [member.values[key] <= member.scope.number(value + slack)]
    return not solve(near, member.scope).impossible


def keeps_order(lower: Family, upper: Family, lower_image: Family, upper_image: Family) -> bool:
    """Whether the images are surely in order wherever the two families' members are."""
    if not set(lower_image.targets) <= set(upper_image.targets):
        return False
    if not lower_image.targets:
        return True
    upper_image = upper_image.restricted(lower_image.targets)
    if not _nonlinear(lower_image, upper_image):
        return geometry.keeps_order(lower, upper, lower_image, upper_image)
    a, b = _Member(lower, congruent=True), _Member(upper, congruent=True)
    first, second = a.of(lower_image)[0], b.of(upper_image)[0]
    extends = [b.values[key] == value for key, value in a.values.items()]
    apart = a.scope.any([second[key] != value for key, value in first.items()])
    return solve([*extends, apart], a.scope, b.scope).impossible
