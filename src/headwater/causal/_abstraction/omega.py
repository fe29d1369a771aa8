"""The search for ω: an image for each micro intervention, so that ω keeps the order and is onto.

Questions about whole families go to linear algebra where that can tell, and otherwise to Z3.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import chain, product

import numpy as np
from z3 import Abs, ExprRef, Not

from headwater.causal._scm import geometry
from headwater.causal._scm.geometry import Families
from headwater.causal._scm.interventions import Family
from headwater.causal._scm.syntax import identity
from headwater.causal._symbolic.polynomials import (
    proving,
)
from headwater.causal._symbolic.solver import Answer, Scope, every, real, solve
from headwater.causal._symbolic.translation import Expressions, parameters

_MOST_PIECES = 64  # families that Z3 is asked to put together
_MOST_STEPS = 50_000  # of one search

# For each item, the images that are still open. None stands for leaving the item out.
Domains = Sequence[Sequence[Family | None]]


class _Member:
    """An unknown member of a family. Its parameters are the only leaves of its scope, in order."""

    def __init__(self, family: Family, congruent: bool = False) -> None:
        self.scope = Scope(congruent)
        for parameter in parameters(family).values():
            self.scope(parameter)
        self.values, self.is_defined = self.of(family)

    def of(self, family: Family) -> tuple[dict[str, ExprRef], ExprRef]:
        """The values of a family in the same parameters, and the condition that they exist."""
        into = Expressions()
        with proving(math.inf):  # once the time is up, Z3 answers "unknown"
            values = {key: self.scope(poly) for key, poly in into.settings(family).items()}
        return values, every(self.scope(where) == 0 for where in into.undefined)


def _agree(some_values: dict[str, ExprRef], others: dict[str, ExprRef]) -> ExprRef:
    return every(others[key] == value for key, value in some_values.items())


def _outside(family: Family, pieces: Families) -> Answer:
    """Whether a member can lie in none of the pieces."""
    if not 0 < len(pieces) <= _MOST_PIECES:
        return Answer(False)
    member = _Member(family)
    others = list(map(_Member, pieces))
    conditions = [
        x.scope.never(every([_agree(member.values, x.values), x.is_defined])) for x in others
    ]
    return solve(conditions, member.scope, *(other.scope for other in others))


def _relevant(family: Family, pieces: Families) -> list[Family]:
    """The pieces that can help to cover the family. For a linear one, single ones cannot."""
    any_size = not (family.is_linear and family.parameters)
    return [p for p in pieces if p.targets == family.targets and (any_size or p.parameters)]


def covered(family: Family, pieces: Families) -> bool:
    """Whether the pieces surely include all of the family, alone or together."""
    # A nonlinear family lies within the one that gives its targets any values.
    hull = family if family.is_linear else Family.of(identity(family.targets), {})
    if any(piece.is_linear and geometry.contains(piece, hull) for piece in pieces):
        return True
    pieces = _relevant(family, pieces)
    # One piece alone makes a much easier question.
    groups = [[piece] for piece in pieces[:_MOST_PIECES] if not piece.is_linear]
    if (family.parameters and pieces[1:]) or not (family.is_linear or groups):
        groups.append(pieces)
    return any(_outside(family, group).impossible for group in groups)


def gap(family: Family, pieces: Families) -> list[float] | None:
    """Parameters at which the family seems to lie in none of the pieces."""
    if not (family.parameters and family.targets) or covered(family, pieces):
        return None
    point = _outside(family, _relevant(family, pieces)).point
    return list(point.values()) if point else None


def may_include(family: Family, single: Family) -> bool:
    """False only if it is certain that the intervention is no member of the family."""
    if family.is_linear or family.targets != single.targets:
        return geometry.has_member(family, single)
    member = _Member(family)
    near = [
        Abs(member.values[key] - real(value)) <= real(geometry.FINE * abs(value))
        for key, value in single.settings.items()
    ]
    return not solve(near, member.scope).impossible


def _keeps_order(lower: Family, upper: Family, lower_image: Family, upper_image: Family) -> bool:
    """Whether the images are surely in order wherever the two families' members are."""
    if not set(lower_image.targets) <= set(upper_image.targets):
        return False
    if not lower_image.targets:
        return True
    upper_image = upper_image.restricted(lower_image.targets)
    if lower_image.is_linear and upper_image.is_linear:
        is_kept = geometry.keeps_order(lower, upper, lower_image, upper_image)
        if is_kept or not np.isfinite([*lower.bounds, *upper.bounds]).any():
            return is_kept
    a = _Member(lower, congruent=True)
    b = _Member(upper, congruent=True)
    broken = Not(_agree(a.of(lower_image)[0], b.of(upper_image)[0]))
    return solve([_agree(a.values, b.values), broken], a.scope, b.scope).impossible


class SearchLimitError(Exception):
    """There were too many choices to try them all."""


class OmegaSearch:
    """A constraint problem: `options[i]` are the images that `items[i]` may have.

    `clashes[i][j]` holds the pairs of their options that break the order between items i and j.
    `disordered` lists the (lower, upper) items for which every pair does.
    """

    def __init__(self, items: Families, options: list[list[Family]]) -> None:
        self.items = items
        self.options = options
        self.clashes: list[dict[int, set[object]]] = [defaultdict(set) for _ in items]
        self.disordered = []
        self._covered = cache(covered)
        for i, j in geometry.order_pairs(items):
            for a, b in product(options[i], options[j]):
                if not _keeps_order(items[i], items[j], a, b):
                    self.clashes[i][j].add((a, b))
                    self.clashes[j][i].add((b, a))
            if self.clashes[i].get(j) == set(product(options[i], options[j])):
                self.disordered.append((i, j))

    def _narrowed(self, domains: Domains, changed: list[int]) -> Domains | None:
        """Without images that clash with all of a neighbour's; None if an item has none left."""
        domains = list(domains)
        while changed:
            i = changed.pop()
            if not domains[i]:
                return None
            for j, clashes in self.clashes[i].items():
                kept = [b for b in domains[j] if any((a, b) not in clashes for a in domains[i])]
                if len(kept) < len(domains[j]):
                    domains[j] = kept
                    changed.append(j)
        return domains

    def _maps(self, start: Domains, is_hopeless: Callable[[Domains], object]) -> Iterator[Domains]:
        """Depth first, each way to leave every item one image, so that none of them clash."""
        stack = [self._narrowed(start, list(range(len(start))))]
        for _ in range(_MOST_STEPS):
            if not stack:
                return
            domains = stack.pop()
            if not domains or is_hopeless(domains):
                continue
            i = next((i for i, domain in enumerate(domains) if domain[1:]), None)
            if i is None:
                yield domains
                continue
            for image in reversed(domains[i]):
                stack.append(self._narrowed([*domains[:i], [image], *domains[i + 1 :]], [i]))
        raise SearchLimitError

    def missed(self, required: Families, domains: Domains) -> Family | None:
        """A required macro intervention or family that the open images do not surely cover."""
        images = dict.fromkeys(filter(None, chain(*domains)))
        for family in required:
            pieces = (image for image in images if image.targets == family.targets)
            if family not in images and not self._covered(family, tuple(pieces)):
                return family
        return None

    def solve(self, required: Families) -> list[Family]:
        """Images that keep the order and cover all that is required; none if there are none."""
        maps = self._maps(self.options, partial(self.missed, required))
        return list(filter(None, chain(*next(maps, ()))))

    def largest(self) -> tuple[list[int], bool]:
        """The most items that have images in order, and whether the search was complete."""

        def kept(domains: Domains) -> list[int]:
            return [i for i, domain in enumerate(domains) if domain[0]]

        # An item without clashes has nothing to gain from another image, or from being left out.
        start: list[Sequence[Family | None]] = [
            [*images, None] if clashes or not images else images[:1]
            for images, clashes in zip(self.options, self.clashes, strict=True)
        ]
        best: list[int] = []
        with suppress(SearchLimitError):
            for domains in self._maps(start, lambda domains: len(kept(domains)) <= len(best)):
                best[:] = kept(domains)
            return best, True
        return best, False
