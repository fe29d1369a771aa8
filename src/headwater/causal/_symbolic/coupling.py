"""Prove two distributions equal by coupling the models' noise.

A coupling equates some weighted sums of macro noise with expressions in micro noise that have the
same joint law. If each macro equation then gives τ of the micro variables, given τ for its causes,
the distributions are equal. Couplings are only guessed here; each is checked in full.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from headwater.causal._scm import syntax
from headwater.causal._scm.interventions import Family
from headwater.causal._scm.transformation import Transformation
from headwater.causal._symbolic import noise
from headwater.causal._symbolic import polynomials as pl
from headwater.causal._symbolic.points import nonzero
from headwater.causal._symbolic.polynomials import Poly
from headwater.causal._symbolic.terms import Terms, check_time
from headwater.causal._symbolic.translation import Expressions, Translation

_MOST_FAILURES, _MOST_EXPANDED = 32, 8


class MicroSide:
    """τ of the micro variables under an intervention or a family, in micro noise and parameters."""

    def __init__(
        self, terms: Terms, problem: Transformation, family: Family, lawless: bool = False
    ) -> None:
        self.terms, self.family, readout = terms, family, problem._readout
        self.bounds = dict(zip(family.parameters, family.bounds.tolist(), strict=True))
        wanted = dict.fromkeys(key for node in readout.values() for key in syntax.names_in(node))
        structure, into = problem.micro._structure, Expressions(terms)
        self.translation = Translation(terms, structure, "micro", wanted, family.targets, lawless)

        def passed_on(key: str, poly: Poly) -> Poly:
            """Long values stay folded in their effects, so each equation is expanded alone."""
            linear = len(pl.linear_terms(poly)) >= len(poly) - 1
            folded = key in wanted and len(poly) > _MOST_EXPANDED and not linear
            return terms.group(poly) if folded else poly

        self.values = self.translation.run(wanted, into.settings(family), into, {}, passed_on)
        self.as_effects = {key: into.of(node, self.values) for key, node in readout.items()}
        causes = {key: passed_on(key, self.values[key]) for key in wanted}
        self.as_causes = {key: Expressions(terms).of(node, causes) for key, node in readout.items()}
        self.undefined = into.undefined


class Link(NamedTuple):
    macro: Poly  # a weighted sum of macro noise
    micro: Poly


@dataclass(frozen=True)
class Coupling:
    """The first `done` blocks of macro variables are shown to agree under these links."""

    done: int = 0
    links: tuple[Link, ...] = ()
    values: Mapping[int, Poly] = field(default_factory=dict)  # of macro noise, given the links
    undefined: tuple[Poly, ...] = ()

    def linked(self, link: Link) -> "Coupling":
        atom = min(pl.atoms_in(link.macro))
        value = pl.solved_for(atom, pl.subtract(link.macro, link.micro))
        values = {k: pl.replaced(poly, atom, value) for k, poly in self.values.items()}
        return Coupling(self.done, (*self.links, link), values | {atom: value}, self.undefined)


class Mismatch(NamedTuple):
    """Under a valid coupling, the variables in `agreeing` agree and `variable` is not shown to."""

    variable: str
    micro: Poly
    macro: Poly
    agreeing: tuple[str, ...]
    point: dict[int, float] | None


class Pairing:
    """A micro intervention or family, beside one macro image in the same parameters."""

    def __init__(
        self, problem: Transformation, micro: MicroSide, image: Family, lawless: bool = False
    ) -> None:
        self.terms, self.micro, macro = micro.terms, micro, problem.macro
        self.variables, self._into = macro._equations, Expressions(self.terms)
        self.settings = self._into.settings(image)
        self.translation = Translation(
            self.terms, macro._structure, "macro", macro.variables, image.targets, lawless
        )
        blocks = ([key for key in b if key in self.variables] for b in self.translation.blocks)
        self.blocks = [[key] for key in image.targets] + [block for block in blocks if block]
        self.mismatches: list[Mismatch] = []
        self.unmatched: list[Poly] = []  # where only one model may be undefined
        self.partial = False  # whether both may be undefined somewhere

    def mechanisms(
        self, block: Sequence[str], values: Mapping[int, Poly]
    ) -> tuple[list[Poly], list[Poly]]:
        """The block's macro equations, with τ for their causes; and where they are undefined."""
        if block[0] in self.settings:
            return [self.settings[block[0]]], self._into.undefined
        known, into = dict(self.micro.as_causes), Expressions(self.terms)
        for key in block:
            del known[key]
        found = self.translation.run(block, known, into, values)
        return [found[key] for key in block], into.undefined

    def namesakes(self) -> Iterator[list[Link]]:
        """For a macro model copied from the micro one: noise met in one order, or named alike."""
        law, ours, theirs = self.terms.law, self.micro.translation.noise, self.translation.noise
        if list(map(law, ours.values())) == list(map(law, theirs.values())):
            pairs = zip(theirs.values(), ours.values(), strict=True)
            yield [Link(pl.single(u), pl.single(e)) for u, e in pairs]
        owned = [{key.partition(" (")[0]: k for key, k in s.items()} for s in (theirs, ours)]
        alike = [(u, owned[1][key]) for key, u in owned[0].items() if key in owned[1]]
        if links := [Link(pl.single(u), pl.single(e)) for u, e in alike if law(u) == law(e)]:
            yield links

    def _directions(self, effects: Sequence[Poly], fresh: Sequence[int]) -> Iterator[Poly]:
        """Weighted sums of unused micro noise, through which it may be acting."""
        for poly in self.terms.nested(*effects):
            yield pl.linear_part(poly, fresh)
            for atom in sorted(pl.atoms_in(poly).intersection(fresh)):
                # The gradient's coefficients along one monomial that holds this noise.
                held = max((m for m in poly if atom in dict(m)), key=lambda m: dict(m)[atom])
                rest = {k: n - (k == atom) for k, n in held if (k, n) != (atom, 1)}
                raised = {k: tuple(sorted((rest | {k: rest.get(k, 0) + 1}).items())) for k in fresh}
                slopes = ((k, m) for k, m in raised.items() if m in poly)
                yield pl.add(*(pl.scaled({((k, 1),): poly[m]}, dict(m)[k]) for k, m in slopes))
        yield from map(pl.single, fresh)

    def _guesses(
        self, effects: Sequence[Poly], mechanisms: Sequence[Poly], links: Sequence[Link]
    ) -> Iterator[Link]:
        """Links for the innermost macro noise that has none."""
        terms = self.terms
        own = next(p for p in terms.nested(*mechanisms) if terms.of_kind("macro", p))
        atoms = terms.of_kind("macro", own)
        inner = sorted(set(atoms) - set(terms.additive(own, "macro")))
        unknown = pl.single(inner[0]) if inner else pl.linear_part(own, atoms)
        centre = noise.mean(terms, unknown)

        def shifted(poly: Poly) -> Link:
            return Link(unknown, pl.add(poly, pl.subtract(centre, noise.mean(terms, poly))))

        rest = pl.subtract(own, unknown)
        for poly in () if inner else reversed(terms.nested(*effects)):
            for signed in (poly, pl.negative(poly)):
                gap = pl.subtract(signed, rest)
                if noise.is_affine(terms, gap) or any(poly is effect for effect in effects):
                    yield Link(unknown, gap)
                    yield shifted(pl.linear_part(gap, terms.of_kind("micro", gap)))
        used = terms.leaves(*(link.micro for link in links))
        fresh = [k for k in terms.of_kind("micro", *effects) if k not in used]
        spread = noise.centred(terms, [unknown]).spread[0]
        for direction in filter(None, self._directions(effects, fresh)):
            if size := noise.centred(terms, [direction]).spread[0]:
                yield from (shifted(pl.scaled(direction, s * spread / size)) for s in (1, -1))

    def _fits(self, link: Link, links: Sequence[Link]) -> bool:
        """Whether the link keeps the joint law, with all those that it shares noise with."""
        tied, reach, others = [link], self.terms.leaves(*link), list(links)
        while near := [other for other in others if self.terms.leaves(*other) & reach]:
            others = [other for other in others if not self.terms.leaves(*other) & reach]
            tied, reach = tied + near, reach | self.terms.leaves(*(p for n in near for p in n))
        micro, macro = [one.micro for one in tied], [one.macro for one in tied]
        return noise.law_difference(self.terms, micro, macro, [""] * len(tied)) == ""

    def _next(self, coupling: Coupling) -> Iterator[Coupling]:
        block = self.blocks[coupling.done]
        effects = [self.micro.as_effects[key] for key in block]
        mechanisms, undefined = self.mechanisms(block, coupling.values)
        if self.terms.of_kind("macro", *mechanisms):
            tried: list[Poly] = []
            for link in self._guesses(effects, mechanisms, coupling.links):
                check_time()
                if not any(pl.equal(link.micro, other) for other in tried):
                    tried.append(link.micro)
                    if self._fits(link, coupling.links):
                        yield coupling.linked(link)
            return
        for key, effect, mechanism in zip(block, effects, mechanisms, strict=True):
            answer = nonzero(self.terms, pl.subtract(effect, mechanism), self.micro.bounds)
            if not answer.impossible:
                agreeing = tuple(key for done in self.blocks[: coupling.done] for key in done)
                self.mismatches.append(Mismatch(key, effect, mechanism, agreeing, answer.point))
                return
        undefined = [*coupling.undefined, *undefined]
        yield Coupling(coupling.done + 1, coupling.links, coupling.values, tuple(undefined))

    def _equally_defined(self, coupling: Coupling) -> bool:
        """Whether both models are always defined, or else undefined in the same places."""
        sides = self.micro.undefined, coupling.undefined
        self.unmatched, self.partial = [], False
        for own, other in (sides, sides[::-1]):
            for where in own:
                shared = any(pl.equal(where, there) for there in other)
                if shared and self.partial:
                    continue
                if not nonzero(self.terms, where, self.micro.bounds).impossible:
                    self.partial = True
                    self.unmatched += [] if shared else [where]
        return not self.unmatched

    @cached_property
    def proven(self) -> bool:
        """A depth-first search for a coupling under which all the macro variables agree."""
        starts = [
            Coupling(0, tuple(links), {min(pl.atoms_in(u)): e for u, e in links})
            for links in (*self.namesakes(), [])
        ]
        stack = [iter(starts)]
        while stack and len(self.mismatches) < _MOST_FAILURES:
            check_time()
            if (coupling := next(stack[-1], None)) is None:
                stack.pop()
            elif coupling.done < len(self.blocks):
                stack.append(self._next(coupling))
            else:
                return self._equally_defined(coupling)
        return False
