"""The comparison of nonlinear models: by proof where there is one, and else by another method."""

from typing import Any

import numpy as np

from headwater.causal._abstraction import coverage
from headwater.causal._abstraction.comparing import MACRO, MICRO, Comparator, Outcome, Summary
from headwater.causal._scm.interventions import Family, NonlinearFamily
from headwater.causal._scm.transformation import Transformation
from headwater.causal._symbolic import noise
from headwater.causal._symbolic import polynomials as pl
from headwater.causal._symbolic.coupling import MicroSide, Pairing
from headwater.causal._symbolic.points import nonzero
from headwater.causal._symbolic.refutation import by_dominance, by_residuals
from headwater.causal._symbolic.terms import Terms
from headwater.causal._symbolic.translation import as_node

_MOST_SUSPECTS = 4


class Symbolic(Comparator):
    name, proves_families = "symbolic algebra", True

    def __init__(self, problem: Transformation, fallback: Comparator) -> None:
        super().__init__(problem)
        self.fallback, self.metric, self.terms = fallback, fallback.metric, Terms()
        self._sides: dict[Any, MicroSide] = {}
        self._pairings: dict[Any, Pairing] = {}

    def _side(self, family: Family) -> MicroSide:
        if (key := (family.key, family.parameters)) not in self._sides:
            self._sides[key] = MicroSide(self.terms, self.problem, family)
        return self._sides[key]

    def pairing(self, family: Family, image: Family) -> Pairing:
        if (key := (family.key, family.parameters, image.key)) not in self._pairings:
            self._pairings[key] = Pairing(self.problem, self._side(family), image)
        return self._pairings[key]

    def _law(self, side: int, single: Family) -> Summary:
        return self.fallback.law(side, single)

    def describe(self, side: int, single: Family) -> str:
        return self.fallback.describe(side, single)

    def distance(self, micro: Family, macro: Family) -> float:
        return self.fallback.distance(micro, macro)

    def _compare(self, micro: Family, macro: Family) -> Outcome:
        if self.fallback.is_conclusive:
            return self.fallback.compare(micro, macro)
        pairing = self.pairing(micro, macro)
        proven = not (found := by_residuals(pairing)) and pairing.proven
        if not proven or pairing.partial:
            # A model that is visibly undefined is bad input, whatever the algebra says.
            self.law(MICRO, micro), self.law(MACRO, macro)
        if proven or (found := found or by_dominance(pairing)):
            return Outcome(found)
        return self.fallback.compare(micro, macro)

    def images(self, family: Family, targets: tuple[str, ...]) -> Family | None:
        values = [self._side(family).as_effects[key] for key in targets]
        nodes = [as_node(self.terms, poly) for poly in values]
        settings = {key: node for key, node in zip(targets, nodes, strict=True) if node}
        return family.mapped(settings) if len(settings) == len(targets) else None

    def serves(self, family: Family, image: Family) -> bool:
        return self.pairing(family, image).proven

    def may_reach(self, family: Family, macro: Family) -> bool:
        """Not if one of the targets is sure to vary, or cannot take its value."""
        for key in macro.targets:
            value = self._side(family).as_effects[key]
            own = pl.linear_part(value, self.terms.additive(value, "micro"))
            if own and noise.centred(self.terms, [own]).spread[0]:
                return False
        image = self.images(family, macro.targets)
        return image is None or coverage.may_include(image, macro)

    def suspects(self, family: Family) -> list[Family]:
        """Members at which the algebra differs, or at which a model may be undefined."""
        side, points = self._side(family), []
        for pairing in (p for p in self._pairings.values() if p.micro is side):
            mismatches = sorted(pairing.mismatches, key=lambda m: -len(m.agreeing))
            points += [m.point for m in mismatches[:_MOST_SUSPECTS]]
            unsure = (pairing.unmatched or side.undefined)[:_MOST_SUSPECTS]
            points += [nonzero(self.terms, where, side.bounds).point for where in unsure]
        members, usual = [], np.clip(0.37, *family.bounds.T)
        for point in filter(None, points):
            atoms = ((self.terms.atoms[k], x) for k, x in point.items())
            given = {atom.label: x for atom, x in atoms if atom.kind == "parameter"}
            at = [given.get(key, x) for key, x in zip(family.parameters, usual, strict=True)]
            members += [family.at(np.array(at))] * bool(given)
        return members

    def is_partial(self, family: Family, image: Family) -> bool:
        """Whether a proof left open that both models are undefined in the same places."""
        used = family.parameters or isinstance(image, NonlinearFamily)
        return bool(used or not self.fallback.is_conclusive) and self.pairing(family, image).partial
