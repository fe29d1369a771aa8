"""`hw.causal.exact_groupings`: the ways to average a linear model's variables exactly.

Averaging is exact when a group's members have equal total effects on each group. Such partitions
form a lattice, and any partition has one coarsest refinement in it. So splitting a group in two
and refining, again and again, reaches them all (Neuberger, Sieben and Swift, 2020).
"""

import heapq
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from headwater.causal._abstraction.building import average, direct_effects, linear_system
from headwater.causal._abstraction.check import check
from headwater.causal._abstraction.result import Check
from headwater.causal._scm.geometry import TOLERANCE
from headwater.causal._scm.sem import SEM
from headwater.causal._scm.transformation import Transformation
from headwater.causal.measurements import fresh
from headwater.core.arrays import Array
from headwater.core.errors import InputError, counted, listing, silenced, warn
from headwater.core.result import Result, Section, plain
from headwater.core.validation import check_count

MAX_VARIABLES = 300
_MOST_SPLITS = 5000
# With no more groups than this, every set of them is intervened on.
_EVERY_SET = 4

Labels = tuple[int, ...]  # each variable's group, numbered as they first appear


class Grouping(NamedTuple):
    """Each macro variable's members, the transformation to their means, and the check of it."""

    groups: dict[str, tuple[str, ...]]
    transformation: Transformation
    check: Check


class Groupings(tuple[Grouping, ...], Result):
    """The result of `exact_groupings`: a tuple of them, with the fewest groups first.

    Each has `groups`, which lists the members of each macro variable; the `transformation` to
    their means; and the `check` that proves it exact.
    """

    @property
    def summary(self) -> str:
        """How many groupings are exact."""
        if self:
            variables = self[0].transformation.micro.variables
            return f"Found {counted(len(self), 'exact grouping')} of {len(variables)} variables."
        return (
            "No grouping is exact. A group's members need equal total effects on every group, and "
            "each allowed intervention must set all of them or none."
        )

    def sections(self) -> list[Section]:
        return [
            Section(
                f"Grouping {k}: {counted(len(groups), 'variable')}",
                proof.summary,
                [("variable", "is the mean of"), *((key, listing(groups[key])) for key in groups)],
                transformation._draw,
            )
            for k, (groups, transformation, proof) in enumerate(self, 1)
        ]

    def to_dict(self) -> dict[str, Any]:
        entries = [
            {"groups": g.groups, "tau": g.transformation.tau, "check": g.check} for g in self
        ]
        return {"summary": self.summary, "groupings": plain(entries)}


def _numbered(keys: Sequence[object]) -> Labels:
    seen: dict[object, int] = {}
    return tuple(seen.setdefault(key, len(seen)) for key in keys)


def _refined(labels: Labels, effects: Array) -> Labels:
    """The coarsest refinement in which members have equal total effects on each group."""
    while True:
        members = np.arange(max(labels) + 1)[:, None] == labels
        totals, sizes = members @ effects, members @ np.abs(effects)
        order = totals.argsort(axis=1)
        totals, sizes = (np.take_along_axis(x, order, axis=1) for x in (totals, sizes))
        apart = np.diff(totals) > TOLERANCE * np.maximum(sizes[:, 1:], sizes[:, :-1])
        levels = np.zeros(totals.shape, int)
        np.put_along_axis(levels, order[:, 1:], apart.cumsum(axis=1), axis=1)
        finer = _numbered([(k, c.tobytes()) for k, c in zip(labels, levels.T, strict=True)])
        if finer == labels:
            return labels
        labels = finer


def _splits(labels: Labels) -> Iterator[Labels]:
    """Each way to cut one group in two; the smallest cuts first."""
    groups = [np.flatnonzero(np.equal(labels, k)).tolist() for k in range(max(labels) + 1)]
    for size in range(1, max(map(len, groups)) // 2 + 1):
        for group in (group for group in groups if len(group) >= 2 * size):
            for cut in combinations(group, size):
                yield _numbered([-1 if k in cut else label for k, label in enumerate(labels)])


class _Lattice:
    """Yields partitions with the fewest groups first, for as long as the search is `complete`."""

    def __init__(self, start: Labels, effects: Array) -> None:
        self.effects, self.top, self.complete = effects, _refined(start, effects), True

    def __iter__(self) -> Iterator[Labels]:
        waiting, seen = [(max(self.top), self.top)], {self.top}
        budget = min(_MOST_SPLITS, 10**7 // len(self.top) ** 2)
        while waiting:
            labels = heapq.heappop(waiting)[1]
            if max(labels) + 1 < len(labels):
                yield labels
            for split in _splits(labels):
                if (budget := budget - 1) < 0:
                    self.complete = False
                    break
                if (found := _refined(split, self.effects)) not in seen:
                    seen.add(found)
                    heapq.heappush(waiting, (max(found), found))


def _named(labels: Labels, variables: Sequence[str]) -> dict[str, tuple[str, ...]]:
    groups, taken = {}, set(variables)
    for k in range(max(labels) + 1):
        members = tuple(name for name, label in zip(variables, labels, strict=True) if label == k)
        stem = (
            "_".join(members) if len(members) <= 3 else f"{members[0]}_and_{len(members) - 1}_more"
        )
        groups[fresh(stem, taken) if len(members) > 1 else stem] = members
    return groups


def _setting_groups(groups: dict[str, tuple[str, ...]]) -> list[str]:
    """Interventions that give any values to whole groups."""
    count = len(groups)
    sizes = range(count + 1) if count <= _EVERY_SET else (0, 1, count)
    return [
        f"do({', '.join(f'{name}=v_{name}' for members in chosen for name in members)})"
        for size in sizes
        for chosen in combinations(groups.values(), size)
    ]


def exact_groupings(model: SEM, *, limit: int = 10) -> tuple[Grouping, ...]:
    """The ways to replace a linear model's variables by group means, fewest groups first.

    Each is built by `average` and proven by `check`. If the model allows interventions, a grouping
    must be exact under them, and each must set whole groups. If it allows only do(), a grouping
    must be exact when any values are given to whole groups.

    A warning says if there are more than `limit`, or if the search was cut short. The coarsest is
    always found. Leaving every variable on its own does not count.

    Parameters
    ----------
    model : SEM
        Linear, with at most 300 variables.
    limit : int
        The most groupings to give.

    Returns
    -------
    tuple of Grouping
        Each has `groups`, `transformation` and `check`.

    Examples
    --------
    >>> import headwater as hw
    >>> noise = "normal(0, 1)"
    >>> model = hw.causal.SEM({"a": noise, "b": noise, "y": f"2*a + 2*b + {noise}"})
    >>> [grouping.groups for grouping in hw.causal.exact_groupings(model)]
    [{'a_b': ('a', 'b'), 'y': ('y',)}]
    """
    limit = check_count("limit", limit)
    if not isinstance(model, SEM):
        raise InputError(f"The model is a {type(model).__name__}; it must be a hw.causal.SEM.")
    if len(names := model.variables) > MAX_VARIABLES:
        raise InputError(
            f"There are {len(names):,} variables and the limit is {MAX_VARIABLES}. Marginalise "
            "first, or give the groups yourself to hw.causal.average."
        )
    effects = direct_effects(model, linear_system(model, "Grouping"), names)[0]
    targets = [set(family.targets) for family in model._allowed if family.targets]
    lattice = _Lattice(_numbered([tuple(n in t for t in targets) for n in names]), effects)
    found: list[Grouping] = []
    failures: list[str] = []
    more = False
    for labels in lattice:
        if more := (len(found) == limit or len(failures) == 10 * limit):
            break
        groups = _named(labels, names)
        try:
            with silenced():
                micro = model if targets else model.allowing(_setting_groups(groups))
                result = check(transformation := average(micro, groups))
        except InputError as error:
            failures.append(str(error))
            continue
        if result.verdict == "exact":
            found.append(Grouping(groups, transformation, result))
        else:
            failures.append(result.reason)
    if failures:
        warn(
            f"Left out: {counted(len(failures), 'grouping')} with equal effects that the check "
            f"did not prove exact. For the first: {failures[0]}"
        )
    if more:
        warn(f"There are more groupings than the {len(found)} given. Raise the limit to see them.")
    elif not lattice.complete:
        warn(
            "The groups are too large to try every split of them, so finer groupings may be "
            "missing. Give a grouping to hw.causal.average to test it."
        )
    return tuple(found)
