"""Which macro interventions could stand for a micro one.

An intervention makes its targets constant. So for each set of macro targets there is at most one
candidate: the one that sets them to the constants that τ has under the micro intervention.
"""

import numpy as np

from headwater.causal._abstraction.comparing import MICRO, Algebra, Comparator, Sampling
from headwater.causal._abstraction.coverage import covered, gap, may_include
from headwater.causal._scm.geometry import FINE, close, locate
from headwater.causal._scm.interventions import Family
from headwater.causal._scm.transformation import Transformation
from headwater.core.arrays import Array

_FEW = 64


class Matcher:
    def __init__(self, problem: Transformation, method: Comparator) -> None:
        self.problem, self.method, self.given = problem, method, problem._rules is not None
        self.groups: dict[tuple[str, ...], list[Family]] = {}
        for family in sorted(problem.macro._allowed, key=lambda family: len(family.targets)):
            self.groups.setdefault(family.targets, []).append(family)
        index = {key: k for k, key in enumerate(problem.macro.variables)}
        self.columns = {targets: [index[key] for key in targets] for targets in self.groups}
        self.singles = {f.key: f for f in problem.macro._allowed if not f.parameters}
        self._allowed: dict[object, bool] = {}

    def allowed(self, single: Family, size: Array | float = 0.0) -> Family | None:
        """The allowed macro intervention that this is, to within rounding."""
        if single.key in self.singles:
            return self.singles[single.key]
        group = self.groups.get(single.targets, [])
        listed = (
            f
            for f in group
            if not f.parameters and close(f.offset, single.offset, 100 * size, FINE)
        )
        members = (single for f in group if f.parameters and locate(f, single) is not None)
        return next(listed, None) or next(members, None)

    def given_image(self, single: Family) -> Family:
        image = self.problem._image(single)
        return self.allowed(image, 1e-4 * np.abs(single.offset).max(initial=0.0)) or image

    def candidates(self, single: Family) -> list[Family]:
        if self.given:
            return [image] if self.allowed(image := self.given_image(single)) else []
        law = self.method.law(MICRO, single)
        found = (
            self.allowed(Family(targets, law.mean[at], np.zeros((len(at), 0))), law.size[at])
            for targets, at in self.columns.items()
            if not law.spread[at].any()
        )
        return list(filter(None, found))

    def options(self, item: Family) -> list[Family]:
        """The images under which the distributions match; for a family, provably and throughout."""
        if not item.parameters:
            return [c for c in self.candidates(item) if not self.method.compare(item, c).difference]
        images = self._images(item) if self.method.proves_families else []
        return [i for i in images if self._is_allowed(i) and self.method.serves(item, i)]

    def _images(self, family: Family) -> list[Family]:
        if self.given:
            return [self.problem._image(family)]
        return list(filter(None, (self.method.images(family, targets) for targets in self.groups)))

    def gaps(self, families: list[Family]) -> tuple[list[Family], list[Family]]:
        """Micro and macro interventions in the stretches where the two models' ranges part."""
        pairs = [(family, image) for family in families for image in self._images(family)]
        allowed, images = self.problem.macro._allowed, [image for _, image in pairs]
        lines = [(family, image, allowed) for family, image in pairs if image.targets]
        sides = lines, [(family, family, images) for family in allowed]
        micro, macro = (
            [f.at(x) for f, line, pieces in side if (x := gap(line, pieces)) is not None]
            for side in sides
        )
        return micro, macro

    def _is_allowed(self, image: Family) -> bool:
        if image.key not in self._allowed:
            self._allowed[image.key] = covered(image, self.groups.get(image.targets, []))
        return self._allowed[image.key]

    def nearest(self, single: Family) -> tuple[Family, float]:
        """ω's image, or else the allowed macro intervention whose distribution is closest."""
        if self.given:
            choices = [self.given_image(single)]
        elif self.method.metric == Sampling.metric and any(
            c.targets or not single.targets for c in self.candidates(single)
        ):  # each distance costs a sample, so the one that fixes the same values will do
            choices = self.candidates(single)[-1:]
        else:
            mean, choices = self.method.law(MICRO, single).mean, self.candidates(single)
            for targets, group in self.groups.items():
                wanted = mean[self.columns[targets]]
                points = (
                    np.clip(np.linalg.lstsq(f.slope, wanted - f.offset)[0], *f.bounds.T)
                    for f in group
                )
                members = sorted(
                    map(Family.at, group, points), key=lambda m: np.abs(m.offset - wanted).sum()
                )
                choices += members if len(self.singles) <= _FEW else members[:1]
        if not isinstance(self.method, Algebra) and len(choices) > _FEW:
            choices = choices[:_FEW]
        distances = [self.method.distance(single, choice) for choice in choices]
        return choices[int(np.argmin(distances))], min(distances)

    def may_reach(self, family: Family, macro: Family) -> bool:
        """False only if it is certain that no member of the micro family can map to `macro`."""
        if self.given:
            return may_include(self.problem._image(family), macro)
        return self.method.may_reach(family, macro)
