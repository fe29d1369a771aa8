"""Prove that two models' distributions are equal, or that they differ, from their equations.

**Equal.** A coupling equates some weighted sums of macro noise with expressions in micro noise that
have the same joint distribution. If each macro equation then gives τ of the micro variables, given
τ for its causes, the distributions are equal. Couplings are guessed, and each is checked in full.

**Different.** That two equations differ under one coupling is not enough, since another might
serve. These two arguments are enough, however rare the difference is.

1. Residuals. If a macro equation adds noise, the variable less the rest of its equation must have
   that noise's distribution in the micro model too. Suppose that it is R + D there, with R of that
   distribution and independent of D. A characteristic function is not 0 near 0, so the distribution
   is kept only if D is always 0.
2. Dominance. If a coupling makes some variables agree, and the gap in another has one sign at each
   value of those, then one model's variable is stochastically larger, unless the gap is always 0.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import permutations, product
from typing import NamedTuple

import numpy as np

from headwater.causal._scm.arithmetic import ROUNDING, Rounded
from headwater.causal._scm.finite import Outcomes
from headwater.causal._scm.geometry import FINE, TOLERANCE, close
from headwater.causal._scm.interventions import Family
from headwater.causal._scm.linear import Difference, Noise, contrast
from headwater.causal._scm.structure import Block
from headwater.causal._scm.syntax import names_in
from headwater.causal._scm.transformation import Transformation
from headwater.causal._symbolic.polynomials import (
    ONE,
    ZERO,
    Atom,
    Poly,
    additive,
    check_time,
    constant,
    group,
    has_continuous,
    leaves,
    nested,
    of_kind,
    only_adds,
    single,
    total,
    values_at,
)
from headwater.causal._symbolic.solver import Point, keeps_sign, nonzero
from headwater.causal._symbolic.translation import Expressions, Translation
from headwater.core.errors import listing

_MOST_FAILURES = 32  # couplings that are tried to their end
_MOST_EXPANDED = 8  # terms of a nonlinear value that its effects see
_MOST_COMBINATIONS = 4096  # of discrete noise that are listed
_MOST_TRIED = 4  # failed couplings that are tried for dominance
_MOST_SHOWN = 6  # variables in an example

NoiseValues = Mapping[Atom, Poly]  # macro noise in terms of micro noise


def _is_affine(poly: Poly) -> bool:
    """Whether it is a weighted sum of draws, plus a constant."""
    return len(poly.slopes) == len(poly.without(ONE)) and all(k.distribution for k in poly.slopes)


def _mean(poly: Poly) -> Poly:
    """Of an affine polynomial."""
    means = (constant(k.label[1].moments()[0]) * w for k, w in poly.slopes.items())
    return total(means) + ONE * poly.offset


def centred(*polys: Poly) -> Noise:
    """The noise of affine polynomials."""
    draws = sorted(leaves(*polys))
    loadings = [[float(poly.get(((k, 1),), 0)) for k in draws] for poly in polys]
    return Noise.of(np.array(loadings), [k.label[1] for k in draws])


def _enumerated(polys: Sequence[Poly]) -> Outcomes | None:
    draws = sorted(leaves(*polys))
    supports = [k.support for k in draws if k.support]
    if len(supports) < len(draws) or math.prod(len(x) for x, _ in supports) > _MOST_COMBINATIONS:
        return None
    values, chances = (np.array(list(product(*(s[k] for s in supports)))) for k in range(2))
    rows = np.array(values_at(dict(zip(draws, values.T, strict=True)), *polys))
    columns = ([Rounded(row, ROUNDING * abs(row))] for row in rows)
    return Outcomes.merged(columns, chances.prod(axis=1)) if np.isfinite(rows).all() else None


class Link(NamedTuple):
    macro: Poly  # a weighted sum of macro noise
    micro: Poly


def _difference(links: Sequence[Link], names: Sequence[str]) -> Difference:
    """How the links' two sides provably differ in their joint distribution."""
    macro, micro = zip(*links, strict=True)
    if all(map(_is_affine, micro + macro)):
        noise = centred(*micro)
        for link, name, deviation in zip(links, names, noise.deviation, strict=True):
            theirs, ours = map(_mean, link)
            allowed = max(FINE * abs(ours.offset.value), TOLERANCE * deviation)
            if abs((ours - theirs).offset.value) > allowed:
                return f"the mean of {name} is {contrast(float(ours.offset), float(theirs.offset))}"
        difference = noise.difference(centred(*macro), names)
        # However slight, continuous noise changes what a test of equality gives.
        if difference == "" and any(has_continuous(a) != has_continuous(b) for a, b in links):
            return None
        if difference is not None:
            return difference
    first = _enumerated(micro)
    second = first and _enumerated(macro)
    return "" if first and second and close(*first.beside(second).chances) else None


def _clear_gap(a: Poly, b: Poly) -> Poly | None:
    """a - b, unless a coefficient differs by so little that it may be rounding."""
    gap = a - b
    slight = (abs(gap[m].value / a[m].value) <= TOLERANCE for m in gap.keys() & a)
    return None if any(slight) else gap


class MicroSide:
    """τ of the micro variables under an intervention or a family, in micro noise and parameters.

    `as_effects` has it expanded in full. In `as_causes` long values stay folded, as their effects
    see them, so that each equation is expanded alone.
    """

    def __init__(self, problem: Transformation, family: Family, any_noise: bool = False) -> None:
        self.problem = problem
        self.any_noise = any_noise
        self.pairings: dict[Family, Pairing] = {}  # with each image that has been tried
        readout = problem._readout
        wanted = dict.fromkeys(names_in(*readout.values()))
        structure = problem.micro._structure
        self.translation = Translation(structure, "micro", wanted, family.targets, any_noise)

        def passed_on(key: str, poly: Poly) -> Poly:
            is_long = len(poly) > max(_MOST_EXPANDED, len(poly.slopes) + 1)
            return group(poly) if is_long and key in wanted else poly

        into = Expressions()
        self.values = self.translation.run(wanted, into.settings(family), into, {}, passed_on)
        self.as_effects = {key: into.of(node, self.values) for key, node in readout.items()}
        causes = {key: passed_on(key, self.values[key]) for key in wanted}
        self.as_causes = {key: Expressions().of(node, causes) for key, node in readout.items()}
        self.undefined = into.undefined

    def example(self, key: str, gap: Poly, point: Point) -> str:
        """In words, the gap between a variable and its macro equation at a point."""
        shown = [
            name
            for name, poly in self.values.items()
            if name not in self.translation.structure.exogenous
            and set() < leaves(poly) <= point.keys()
        ][:_MOST_SHOWN]
        points = {leaf: np.array([x]) for leaf, x in point.items()}
        size, *values = np.ravel(values_at(points, gap, *(self.values[n] for n in shown)))
        places = [f"{n} = {x:.4g}" for n, x in zip(shown, values, strict=True) if np.isfinite(x)]
        side = "above" if size > 0 else "below"
        claim = f"the micro model's {key} is {abs(size):.4g} {side} what its macro equation gives"
        if places:
            return f"{claim} where {listing(places)}"
        return f"{claim} for some values of the noise" if point else claim


class Coupling(NamedTuple):
    """The first `done` blocks of macro variables are shown to agree under these links."""

    links: list[Link]
    values: NoiseValues
    done: int = 0
    undefined: tuple[Poly, ...] = ()

    def linked(self, link: Link) -> "Coupling":
        atom = min(link.macro.atoms)
        value = (link.macro - link.micro).solved_for(atom)
        values = {k: poly.replaced(atom, value) for k, poly in self.values.items()}
        return self._replace(links=[*self.links, link], values=values | {atom: value})


class Mismatch(NamedTuple):
    """Under a valid coupling, the variables in `agreeing` agree and `variable` is not shown to."""

    variable: str
    mechanism: Poly
    agreeing: list[str]
    point: Point | None


class Pairing:
    """A micro intervention or family, beside one macro image in the same parameters."""

    def __init__(self, micro: MicroSide, image: Family) -> None:
        macro = micro.problem.macro
        self.micro = micro
        self._image = Expressions()
        self.settings = self._image.settings(image)
        self.translation = Translation(
            macro._structure, "macro", macro.variables, image.targets, micro.any_noise
        )
        blocks = ([k for k in block if k in macro._equations] for block in self.translation.blocks)
        self.blocks = [[key] for key in image.targets] + list(filter(None, blocks))
        self.mismatches: list[Mismatch] = []
        self.unmatched: list[Poly] = []  # where only one model may be undefined
        self.is_partial = False  # whether both may be undefined somewhere

    def mechanisms(self, block: Block, values: NoiseValues) -> tuple[dict[str, Poly], list[Poly]]:
        """The block's macro equations, with τ for their causes; and where they are undefined."""
        if block[0] in self.settings:
            return {block[0]: self.settings[block[0]]}, self._image.undefined
        known = {key: poly for key, poly in self.micro.as_causes.items() if key not in block}
        into = Expressions()
        results = self.translation.run(block, known, into, values)
        return {key: results[key] for key in block}, into.undefined

    def additive_mechanisms(self) -> Iterator[tuple[str, Poly, list[Atom]]]:
        """Each macro variable whose equation only adds its noise, that equation and that noise."""
        for key, *others in self.blocks:
            mechanism = self.mechanisms([key, *others], {})[0][key]
            if not others and only_adds(mechanism, "macro"):
                yield key, mechanism, of_kind("macro", mechanism)

    def _starts(self) -> Iterator[Coupling]:
        """A macro model that was copied from the micro one meets its noise in the same order."""
        theirs = self.translation.noise.values()
        ours = self.micro.translation.noise.values()
        if ours and [e.distribution for e in ours] == [u.distribution for u in theirs]:
            values = dict(zip(theirs, map(single, ours), strict=True))
            yield Coupling([Link(single(u), e) for u, e in values.items()], values)
        yield Coupling([], {})

    def _directions(self, effects: list[Poly], unused: list[Atom]) -> Iterator[Poly]:
        """Weighted sums of unused micro noise, through which it may be acting."""
        for poly in nested(*effects):
            yield poly.linear_part(unused)
            for atom in sorted(poly.atoms.intersection(unused)):
                # The gradient's coefficients along one monomial that holds this noise.
                held = max((Counter(dict(m)) for m in poly), key=lambda powers: powers[atom])
                held[atom] -= 1
                raised = {k: tuple(sorted((held + Counter([k])).items())) for k in unused}
                yield total(
                    single(k) * poly[m] * dict(m)[k] for k, m in raised.items() if m in poly
                )
        yield from map(single, unused)

    def _guesses(
        self, effects: list[Poly], mechanisms: list[Poly], links: list[Link]
    ) -> Iterator[Link]:
        """Links for the innermost macro noise that has none."""
        innermost = next(p for p in nested(*mechanisms) if of_kind("macro", p))
        draws = of_kind("macro", innermost)
        not_added = set(draws) - set(additive(innermost, "macro"))
        unknown = single(min(not_added)) if not_added else innermost.linear_part(draws)

        def shifted(poly: Poly) -> Link:
            return Link(unknown, poly + _mean(unknown) - _mean(poly))

        # Noise that is added may be whatever a part of the micro equation has beyond the macro one.
        parts = [] if not_added else nested(*effects)
        for poly in reversed(parts):
            for signed in (poly, -poly):
                gap = signed - (innermost - unknown)
                if _is_affine(gap) or poly in effects:
                    yield Link(unknown, gap)
                    yield shifted(gap.linear_part(of_kind("micro", gap)))
        # Otherwise it may be a sum of micro noise that no link has yet, scaled to its deviation.
        used = leaves(*(link.micro for link in links))
        unused = [k for k in of_kind("micro", *effects) if k not in used]
        wanted = centred(unknown).deviation[0]
        for direction in filter(None, self._directions(effects, unused)):
            deviation = centred(direction).deviation[0]
            if deviation:
                yield shifted(direction * (wanted / deviation))
                yield shifted(direction * (-wanted / deviation))

    def _fits(self, link: Link, others: list[Link]) -> bool:
        """Whether the link keeps the joint distribution, with all that it shares noise with."""
        tied = [link]
        for member in tied:  # the list grows meanwhile
            reach = leaves(*member)
            tied += [other for other in others if leaves(*other) & reach]
            others = [other for other in others if not leaves(*other) & reach]
        return _difference(tied, [""] * len(tied)) == ""

    def _next(self, coupling: Coupling) -> Iterator[Coupling]:
        """With one more link, or else with one more block shown to agree."""
        mechanisms, undefined = self.mechanisms(self.blocks[coupling.done], coupling.values)
        effects = [self.micro.as_effects[key] for key in mechanisms]
        if of_kind("macro", *mechanisms.values()):
            tried: list[Poly] = []
            for link in self._guesses(effects, list(mechanisms.values()), coupling.links):
                check_time()
                if not any(map(link.micro.equals, tried)):
                    tried.append(link.micro)
                    if self._fits(link, coupling.links):
                        yield coupling.linked(link)
            return
        for key, mechanism in mechanisms.items():
            answer = nonzero(self.micro.as_effects[key] - mechanism)
            if not answer.impossible:
                agreeing = [key for block in self.blocks[: coupling.done] for key in block]
                self.mismatches.append(Mismatch(key, mechanism, agreeing, answer.point))
                return
        yield coupling._replace(done=coupling.done + 1, undefined=(*coupling.undefined, *undefined))

    def _equally_defined(self, coupling: Coupling) -> bool:
        """Whether both models are always defined, or else undefined in the same places."""
        for side, other in permutations([self.micro.undefined, coupling.undefined]):
            for where in side:
                is_shared = any(map(where.equals, other))
                if is_shared and self.is_partial:
                    continue
                if not nonzero(where).impossible:
                    self.is_partial = True
                    if not is_shared:
                        self.unmatched.append(where)
        return not self.unmatched

    @cached_property
    def proven(self) -> bool:
        """A depth-first search for a coupling under which all the macro variables agree."""
        stack = [self._starts()]
        while stack and len(self.mismatches) < _MOST_FAILURES:
            check_time()
            coupling = next(stack[-1], None)
            if coupling is None:
                stack.pop()
            elif coupling.done < len(self.blocks):
                stack.append(self._next(coupling))
            else:
                return self._equally_defined(coupling)
        return False

    def refuted_by_residuals(self) -> str:
        """For a single intervention, how the first argument shows a difference, if it does."""
        residuals = {}
        for key, mechanism, draws in self.additive_mechanisms():
            effect = self.micro.as_effects[key]
            macro_noise = mechanism.linear_part(draws)
            explained = mechanism - macro_noise
            residual = effect - explained
            micro_noise = residual.linear_part(additive(residual, "micro"))
            shift = _mean(macro_noise) - _mean(micro_noise)
            gap = _clear_gap(effect - micro_noise, explained + shift)
            if gap is None or _clear_gap(effect, explained) is None:
                continue
            link = Link(macro_noise, micro_noise + shift)
            theirs, ours = map(centred, link)
            if _difference([link], [key]) == "":
                point = nonzero(gap).point
                is_slight = (
                    gap.is_constant and abs(gap.offset.value) <= TOLERANCE * ours.deviation[0]
                )
                if point is not None and not is_slight:
                    return self.micro.example(key, gap, point)
            is_wider = ours.deviation[0] > (1 + 1e-6) * theirs.deviation[0]
            if _is_affine(residual):
                residuals[f"the noise in {key}"] = link
            elif is_wider and ours.has_variance and theirs.has_variance:
                return f"{key} varies more about its macro equation than that equation's noise does"
        return (residuals and _difference([*residuals.values()], [*residuals])) or ""

    def refuted_by_dominance(self) -> str:
        """The same by the second argument, once the search for a proof has failed."""
        effects = self.micro.as_effects
        placed = [mismatch for mismatch in self.mismatches if mismatch.point is not None]
        placed.sort(key=lambda m: (-len(m.agreeing), len(effects[m.variable] - m.mechanism)))
        for key, mechanism, agreeing, point in placed[:_MOST_TRIED]:
            gap = _clear_gap(effects[key], mechanism) or ZERO
            size = max((abs(ball.value) for ball in effects[key].values()), default=0)
            is_slight = gap.is_constant and abs(gap.offset.value) <= TOLERANCE * size
            if not is_slight and keeps_sign(gap, [effects[k] for k in agreeing]):
                return self.micro.example(key, gap, point or {})
        return ""
