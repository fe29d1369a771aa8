"""`hw.causal.exact_groupings`: the ways to average a linear model's variables exactly.

Averaging is exact when a group's members have equal total effects on each group. Such partitions
form a lattice, and any partition has one coarsest refinement in it. So splitting a group in two
and refining, again and again, reaches them all (Neuberger, Sieben and Swift, 2020).
"""

import heapq
from collections.abc import Iterable, Iterator
from itertools import combinations, islice
from typing import NamedTuple

import numpy as np

from headwater.causal._abstraction.check import check
from headwater.causal._abstraction.constructions import LinearEquations, average
from headwater.causal._abstraction.result import Check
from headwater.causal._scm.geometry import TOLERANCE
from headwater.causal._scm.interventions import subsets
from headwater.causal._scm.refusals import check_limit
from headwater.causal._scm.sem import SEM
from headwater.causal._scm.transformation import Transformation
from headwater.causal.measurements import fresh
from headwater.core.arrays import Array
from headwater.core.errors import InputError, counted, listing, silenced, warn
from headwater.core.result import Plain, Result, Section, plain
from headwater.core.validation import check_count

MAX_VARIABLES = 300
_MOST_SPLITS = 5000
_MOST_WORK = 10**7  # splits times the square of the number of variables
_EVERY_SET = 4  # with no more groups than this, every set of them is intervened on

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

    def to_dict(self) -> Plain:
        entries = [
            {"groups": g.groups, "tau": g.transformation.tau, "check": g.check} for g in self
        ]
        return {"summary": self.summary, "groupings": plain(entries)}


def _numbered(keys: Iterable[object]) -> Labels:
    seen: dict[object, int] = {}
    return tuple(seen.setdefault(key, len(seen)) for key in keys)


def _refined(labels: Labels, effects: Array) -> Labels:
    """The coarsest refinement in which members have equal total effects on each group."""
    members = np.arange(max(labels) + 1)[:, None] == labels
    totals = members @ effects
    order = np.arange(len(totals))[:, None], totals.argsort()
    sizes = (members @ abs(effects))[order]
    apart = np.diff(totals[order]) > TOLERANCE * np.maximum(sizes[:, 1:], sizes[:, :-1])
    levels = np.zeros(totals.shape, int)
    levels[order[0], order[1][:, 1:]] = apart.cumsum(axis=1)
    finer = _numbered(zip(labels, map(np.ndarray.tobytes, levels.T), strict=True))
    return labels if finer == labels else _refined(finer, effects)


def _members(labels: Labels) -> list[Array]:
    return [np.flatnonzero(np.equal(labels, k)) for k in range(max(labels) + 1)]


def _splits(labels: Labels) -> Iterator[Labels]:
    """Each way to cut one group in two; the smallest cuts first."""
    groups = _members(labels)
    for size in range(1, len(labels)):
        for group in groups:
            if len(group) >= 2 * size:
                for cut in combinations(group, size):
                    yield _numbered(-1 if k in cut else label for k, label in enumerate(labels))


def _partitions(start: Labels, effects: Array) -> Iterator[Labels]:
    """Those with equal total effects, the fewest groups first. It warns if it cannot try all."""
    top = _refined(start, effects)
    waiting = [(max(top), top)]
    seen = {top}
    budget = min(_MOST_SPLITS, _MOST_WORK // len(top) ** 2)
    while waiting:
        highest, labels = heapq.heappop(waiting)
        if highest + 1 < len(labels):
            yield labels
        for split in islice(_splits(labels), budget):
            budget -= 1
            finer = _refined(split, effects)
            if finer not in seen:
                seen.add(finer)
                heapq.heappush(waiting, (max(finer), finer))
    if not budget:
        warn(
            "The groups are too large to try every split of them, so finer groupings may be "
            "missing. Give a grouping to hw.causal.average to test it."
        )


def _grouping(model: SEM, labels: Labels) -> Grouping:
    """A model that allows only do() is checked with any values given to whole groups."""
    groups = {}
    taken = set(model.variables)
    for positions in _members(labels):
        members = tuple(model.variables[k] for k in positions)
        title = f"{members[0]}_and_{len(members) - 1}_more" if members[3:] else "_".join(members)
        groups[fresh(title, taken) if members[1:] else title] = members
    if not any(family.targets for family in model._allowed):
        sets = subsets(groups) if len(groups) <= _EVERY_SET else [(), *zip(groups), groups]
        model = model.allowing(
            {m: f"v_{m}" for title in some for m in groups[title]} for some in sets
        )
    transformation = average(model, groups)
    proof = check(transformation)
    if proof.verdict != "exact":
        raise InputError(proof.reason)
    return Grouping(groups, transformation, proof)


def exact_groupings(model: SEM, *, limit: int = 10) -> Groupings:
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
    Groupings
        A tuple, in which each has `groups`, `transformation` and `check`.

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
    names = model.variables
    check_limit(
        "There are",
        len(names),
        "variables",
        MAX_VARIABLES,
        "Marginalise first, or give the groups yourself to hw.causal.average.",
    )
    start = _numbered(tuple(key in f.targets for f in model._by_targets()) for key in names)
    exact: list[Grouping] = []
    failures: list[InputError] = []
    for labels in _partitions(start, LinearEquations.of(model, names).effects):
        if len(exact) == limit or len(failures) == 10 * limit:
            warn(f"There are more groupings than the {len(exact)} given. Raise the limit.")
            break
        try:
            with silenced():
                exact.append(_grouping(model, labels))
        except InputError as error:
            failures.append(error)
    if failures:
        warn(
            f"Left out: {counted(len(failures), 'grouping')} with equal effects that the check "
            f"did not prove exact. For the first: {failures[0]}"
        )
    return Groupings(exact)
