"""The search for ω: an image for each micro intervention, so that ω keeps the order and is onto.

Questions about whole families go to linear algebra where that can tell, and otherwise to Z3.
"""

import math
from collections.abc import Iterator
from functools import cache
from itertools import product

import numpy as np
from z3 import Abs, ExprRef, Not

from headwater.causal._scm import geometry
from headwater.causal._scm.geometry import Families
from headwater.causal._scm.interventions import Family
from headwater.causal._scm.syntax import identity
from headwater.causal._symbolic.polynomials import Terms, time_limited
from headwater.causal._symbolic.solver import Answer, Scope, every, real, solve
from headwater.causal._symbolic.translation import Expressions

_MOST_PIECES = 64  # families that Z3 is asked to put together
_MOST_STEPS = 50_000  # of one search

Domains = list[list[int]]  # for each item, the options that are still open


class _Member:
    """An unknown member of a family. Its parameters are the first atoms of its scope."""

    def __init__(self, family: Family, congruent: bool = False) -> None:
        self.scope = Scope(Terms(), family.named_bounds, congruent)
        for key in family.parameters:
            self.scope(self.scope.terms.atom("parameter", label=key))
        self.values, self.is_defined = self.of(family)

    def of(self, family: Family) -> tuple[dict[str, ExprRef], ExprRef]:
        """The values of a family in the same parameters, and the condition that they exist."""
        into = Expressions(self.scope.terms)
        with time_limited(math.inf):  # once the time is up, Z3 answers "unknown"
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
    pieces = [piece for piece in pieces if piece.targets == family.targets]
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
    return [point[k] for k in range(len(family.parameters))] if point else None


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

    `links[i][j]` holds the pairs of their options that keep the order between items i and j.
    """

    def __init__(self, items: Families, options: list[list[Family]]) -> None:
        self.items = items
        self.options = options
        self.pairs = geometry.order_pairs(items)
        self.links: list[dict[int, set[tuple[int, int]]]] = [{} for _ in items]
        self._open = [list(range(len(images))) for images in options]
        self._covered = cache(covered)
        for i, j in self.pairs:
            fitting = {
                (a, b)
                for a, b in self.links[i].get(j, product(self._open[i], self._open[j]))
                if _keeps_order(items[i], items[j], options[i][a], options[j][b])
            }
            self.links[i][j] = fitting
            self.links[j][i] = {(b, a) for a, b in fitting}

    def _propagate(self, domains: Domains, changed: list[int]) -> bool:
        """Close the options that fit none of a neighbour's; False if an item has none left."""
        while changed:
            i = changed.pop()
            if not domains[i]:
                return False
            for j, fitting in self.links[i].items():
                kept = [b for b in domains[j] if any((a, b) in fitting for a in domains[i])]
                if kept != domains[j]:
                    domains[j] = kept
                    changed.append(j)
        return True

    def missed(self, required: Families, domains: Domains | None = None) -> Family | None:
        """A required macro intervention or family that the open images do not surely cover."""
        rows = zip(self.options, domains or self._open, strict=True)
        images = dict.fromkeys(options[a] for options, domain in rows for a in domain)
        for family in required:
            pieces = (image for image in images if image.targets == family.targets)
            if family not in images and not self._covered(family, tuple(pieces)):
                return family
        return None

    def solve(self, required: Families) -> list[Family] | None:
        """Images that keep the order and cover all that is required, or None if there are none."""
        stack = [(self._open.copy(), list(range(len(self.items))))]
        for _ in range(_MOST_STEPS):
            if not stack:
                return None
            domains, changed = stack.pop()
            if not self._propagate(domains, changed) or self.missed(required, domains):
                continue
            i = next((i for i, domain in enumerate(domains) if domain[1:]), None)
            if i is None:
                return [options[a] for options, (a,) in zip(self.options, domains, strict=True)]
            stack += [([*domains[:i], [a], *domains[i + 1 :]], [i]) for a in domains[i][::-1]]
        raise SearchLimitError

    def _extensions(self, chosen: dict[int, int], i: int) -> Iterator[dict[int, int]]:
        yield chosen
        for a in self._open[i][::-1]:
            if all((a, chosen[j]) in self.links[i][j] for j in self.links[i].keys() & chosen):
                yield chosen | {i: a}

    def largest(self) -> tuple[list[int], bool]:
        """The most items that have images in order, and whether the search was complete."""
        sizes = list(map(len, self.options))
        contested = [
            i
            for i, links in enumerate(self.links)
            if any(len(fitting) < sizes[i] * sizes[j] for j, fitting in links.items())
        ]
        best: dict[int, int] = {}
        stack = [(0, best)]
        for _ in range(_MOST_STEPS):
            if not stack:
                break
            depth, chosen = stack.pop()
            best = max(best, chosen, key=len)
            if len(chosen) + len(contested) - depth > len(best):
                stack += [(depth + 1, more) for more in self._extensions(chosen, contested[depth])]
        return sorted(
            set(np.flatnonzero(sizes).tolist()).difference(contested).union(best)
        ), not stack
