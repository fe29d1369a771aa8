"""The stronger notions of Beckers and Halpern (2019), for a pair that is exact.

A context is a value of a model's noise, and its profile is its outcome under every intervention at
once. Each named noise is free here, even if it is written in terms of others.

- Uniform: every micro profile is a macro profile, so the pair is exact whatever the micro noise.
- τ-abstraction: the profiles are the same, τ is onto, and ω is the map that τ induces. That sends
  an intervention to the one that leaves open just the τ of the states that it leaves open.
- Strong: that holds of all interventions for which τ induces one, and these reach every macro one.
- Constructive: besides, no two macro variables depend on one micro variable.

In a finite model a variable ranges over the values that it can take; otherwise, over the reals.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from headwater.causal._abstraction.comparing import MACRO, MICRO, Algebra, Comparator
from headwater.causal._scm import syntax
from headwater.causal._scm.algebra import evaluate
from headwater.causal._scm.finite import IntractableError, distinct, finite_distribution
from headwater.causal._scm.geometry import close
from headwater.causal._scm.interventions import Family, NonlinearFamily
from headwater.causal._scm.linear import LinearSystem, Response
from headwater.causal._scm.sem import SEM
from headwater.causal._scm.solving import solve
from headwater.causal._scm.syntax import Node
from headwater.causal._scm.transformation import Transformation
from headwater.causal._symbolic.profiles import Profiles, symbolic_profiles
from headwater.causal._symbolic.terms import time_limited
from headwater.core.arrays import Array
from headwater.core.errors import InputError

_MOST_CONTEXTS, _MOST_CELLS = 2**16, 2**24
_MOST_STATES, _MOST_INTERVENTIONS, _MOST_VARIABLES, _MOST_LINEAR = 4096, 6561, 10, 500
_SECONDS = 10.0

Pairs = Sequence[tuple[Family, Family]]


def _readouts(problem: Transformation) -> tuple[dict[str, Node], dict[str, Node]]:
    return problem._readout, {key: syntax.name(key) for key in problem.macro.variables}


def _members(pairs: Pairs) -> Pairs:
    """Single interventions that stand for linear families."""
    rng, found = np.random.default_rng(0), []
    for item, image in pairs:
        points = rng.normal(size=(2, len(item.parameters)))
        found += [(item.at(x), image.at(x)) for x in points] if item.parameters else [(item, image)]
    return found


def _linear(pairs: Pairs, respond: Callable[[int, tuple[str, ...]], Response]) -> Profiles:
    """Stacked over interventions, the micro outcomes must lie in the span of the macro ones."""
    stacks, pairs = [], _members(pairs)
    for side in (MICRO, MACRO):
        blocks = []
        for single in (pair[side] for pair in pairs):
            found = respond(side, single.targets)
            blocks.append(
                np.column_stack([found.baseline + found.gain @ single.offset, found.drive])
            )
        stacks.append(np.vstack(blocks))
    wanted, span = stacks[MICRO].copy(), stacks[MACRO][:, 1:]
    wanted[:, 0] -= stacks[MACRO][:, 0]
    scale = np.abs(np.hstack(stacks)).reshape(len(pairs), len(found.mean), -1).max(axis=(0, 2))
    scale = np.tile(np.where(scale > 0, scale, 1.0), len(pairs))[:, None]
    wanted, span = wanted / scale, span / scale

    def within(some: Array, others: Array) -> bool:
        others = others / np.maximum(np.abs(others).max(axis=0, initial=0.0), 1e-300)
        left = others @ np.linalg.lstsq(others, some)[0] - some
        return bool(np.abs(left).max(initial=0.0) < 1e-7)

    return within(wanted, span), within(span, wanted[:, 1:])


def _outcomes(model: SEM, readout: dict[str, Node], singles: Sequence[Family]) -> Array:
    """One column for each value of the noise: the outcomes of all the interventions."""
    structure = model._structure
    if structure.has_table_equations:
        raise IntractableError("A table does not say how its noise acts across interventions.")
    laws = (node.value for node in structure.nodes.values() if node.op == "law")
    binomials = (law.shape for law in laws if law.family == "binomial")
    if any(0 < p < 1 and min(p, 1 - p) ** n < 1e-100 for n, p in binomials):
        raise IntractableError("Some values of the noise are too rare to be listed.")
    domains = [
        finite_distribution(structure, {k: syntax.name(k)}, {}, "do()").values[0]
        for k in structure.inputs
    ]
    count = math.prod(map(len, domains))
    if count > _MOST_CONTEXTS or count * len(singles) * len(readout) > _MOST_CELLS:
        raise IntractableError("The noise has too many values.")
    noise = dict(zip(structure.inputs, np.array(list(product(*domains))).T, strict=True))
    wanted, rows = [key for node in readout.values() for key in syntax.names_in(node)], []
    for single in singles:
        values = solve(
            structure, noise | single.settings, wanted, count, np.random.default_rng(0), ""
        )
        rows += [np.broadcast_to(evaluate(node, values), count) for node in readout.values()]
    return np.array(rows)


def _finite(problem: Transformation, pairs: Pairs) -> Profiles:
    micro, macro = (
        _outcomes(model, _readouts(problem)[side], [pair[side] for pair in pairs])
        for side, model in enumerate((problem.micro, problem.macro))
    )
    codes = np.array([distinct(row)[1] for row in np.hstack([micro, macro])]).T
    columns = [code.tobytes() for code in codes]
    ours, theirs = set(columns[: micro.shape[1]]), set(columns[micro.shape[1] :])
    return ours <= theirs, theirs <= ours


def _continuous(problem: Transformation, pairs: Pairs) -> Profiles:
    models = problem.micro, problem.macro
    systems = [LinearSystem.of(m._structure, m.variables, ignore_noise=True) for m in models]
    nonlinear = any(isinstance(image, NonlinearFamily) for _, image in pairs)
    if nonlinear or not (all(systems) and all(problem._forms)):
        return symbolic_profiles(problem, pairs)
    forms = problem._forms, [({key: 1.0}, 0.0) for key in problem.macro.variables]

    def respond(side: int, targets: tuple[str, ...]) -> Response:
        system = systems[side]
        assert system
        system.check_cycles(targets, "")
        return system.respond(*system.matrix(list(filter(None, forms[side]))), targets)

    return _linear(pairs, respond)


def is_uniform(problem: Transformation, pairs: Pairs, method: Comparator) -> bool | None:
    """Given every allowed intervention or family with its image; None if it is unknown."""
    if isinstance(method, Algebra):
        return _linear(pairs, lambda side, targets: method.response(side, targets)[0])[0]
    # A model may be too large, or unsolvable for noise that has no probability.
    with suppress(InputError, OverflowError):
        return (_finite if method.is_conclusive else _continuous)(problem, pairs)[0]
    return None


class _Induced(NamedTuple):
    """What τ alone says."""

    onto: bool
    disjoint: bool
    image: Callable[[Family], Family | None]
    everything: list[Family] | None  # all micro interventions, if there are few enough
    macro_count: int  # of all macro interventions, or of their sets of targets


def _subsets(names: Sequence[str]) -> Iterator[tuple[str, ...]]:
    return (s for k in range(len(names) + 1) for s in combinations(sorted(names), k))


def _linear_tau(problem: Transformation) -> _Induced:
    names, titles = problem.micro.variables, problem.macro.variables
    if len(names) > _MOST_LINEAR or not all(problem._forms):
        raise IntractableError("τ is nonlinear, or too large.")
    forms = list(filter(None, problem._forms))
    matrix = np.array([[weights.get(key, 0.0) for key in names] for weights, _ in forms])

    def rank(rows: Array) -> int:
        rows = rows[rows.any(axis=1)]
        return np.linalg.matrix_rank(rows / np.abs(rows).max(axis=1)[:, None]) if rows.size else 0

    def image(family: Family) -> Family | None:
        free = matrix[:, ~np.isin(names, family.targets)]
        if rank(free) < (moves := free.any(axis=1)).sum():
            return None
        fixed = (titles[k] for k in np.flatnonzero(~moves))
        values = dict.fromkeys(names, syntax.number(0)) | family.expressions()
        return family.mapped({k: syntax.substitute(problem._readout[k], values) for k in fixed})

    everything = None
    if len(names) <= _MOST_VARIABLES:
        settings = ({key: syntax.name(key) for key in some} for some in _subsets(names))
        everything = list(filter(None, (Family.of(each, {}) for each in settings)))
    disjoint = bool(((matrix != 0).sum(axis=0) <= 1).all())
    return _Induced(rank(matrix) == len(titles), disjoint, image, everything, 2 ** len(titles))


def _ranges(model: SEM) -> list[Array]:
    rows = _outcomes(model, {key: syntax.name(key) for key in model.variables}, model._allowed)
    by_variable = rows.reshape(len(model._allowed), len(model.variables), -1).swapaxes(0, 1)
    return [distinct(values.ravel())[0] for values in by_variable]


def _finite_tau(problem: Transformation) -> _Induced:
    names, titles = problem.micro.variables, problem.macro.variables
    low, high = _ranges(problem.micro), _ranges(problem.macro)
    if math.prod(map(len, low)) > _MOST_STATES or len(low) > 32:
        raise IntractableError("There are too many states.")
    grid = dict(zip(names, np.array(list(product(*low))).T, strict=True))
    count, rows, inside = len(grid[names[0]]), [], True
    for node, own in zip(problem._readout.values(), high, strict=True):
        values = np.broadcast_to(evaluate(node, grid), count)
        rows.append(np.abs(values[:, None] - own).argmin(axis=1))
        inside &= close(values, own[rows[-1]], np.abs(own).max())
    codes, sizes = np.array(rows), np.array([len(own) for own in high])
    if not inside:
        raise IntractableError("τ leaves the macro ranges at a state that cannot occur.")

    def image(single: Family) -> Family | None:
        kept = np.ones(count, bool)
        for key, value in single.settings.items():
            kept &= np.isclose(grid[key], value, rtol=1e-12, atol=0)
        left = codes[:, kept]
        fixed = (left == left[:, :1]).all(axis=1)
        if np.unique(left, axis=1).shape[1] != math.prod(sizes[~fixed].tolist()):
            return None
        return Family.single({titles[k]: high[k][left[k, 0]] for k in np.flatnonzero(fixed)})

    everything = None
    if math.prod(len(own) + 1 for own in low) <= _MOST_INTERVENTIONS:
        choices = product(*([None, *own] for own in low))
        settings = (zip(names, choice, strict=True) for choice in choices)
        everything = [Family.single({k: x for k, x in s if x is not None}) for s in settings]
    if sizes.min() < 2:
        raise IntractableError("A constant may count as set or as free.")
    shaped = codes.reshape(len(titles), *map(len, low))
    reads = [
        np.ptp(shaped, axis=k + 1).reshape(len(titles), -1).any(axis=1) for k in range(len(low))
    ]
    onto = np.unique(codes, axis=1).shape[1] == math.prod(sizes.tolist())
    return _Induced(
        onto, np.sum(reads, axis=1).max() <= 1, image, everything, math.prod((sizes + 1).tolist())
    )


def _both(first: bool | None, second: bool | None) -> bool | None:
    return False if False in (first, second) else first and second


def _notions(problem: Transformation, pairs: Pairs) -> Iterator[bool | None]:
    models = problem.micro, problem.macro
    laws = (n.value for m in models for n in m._structure.nodes.values() if n.op == "law")
    finite = all(law.support() for law in laws) and not any(i.parameters for i, _ in pairs)
    tau, profiles = (
        (_finite_tau(problem), _finite) if finite else (_linear_tau(problem), _continuous)
    )
    images = [tau.image(item) for item, _ in pairs]
    induced = [(item, image) for (item, _), image in zip(pairs, images, strict=True) if image]
    if not tau.onto or len(induced) < len(pairs):
        yield False
        return
    if any(
        ours.targets != image.targets for (_, ours), (_, image) in zip(pairs, induced, strict=True)
    ):
        return  # another ω than the one that was proven
    yield (holds := _both(*profiles(problem, pairs)))
    if holds and tau.everything:
        induced = [(item, image) for item in tau.everything if (image := tau.image(item))]
        reached = {image.key if finite else image.targets for _, image in induced}
        yield (holds := len(reached) == tau.macro_count and _both(*profiles(problem, induced)))
        yield _both(holds, bool(tau.disjoint))


def stronger_notions(problem: Transformation, pairs: Pairs) -> tuple[bool | None, ...]:
    """Whether it is a τ-abstraction, a strong one and a constructive one; None if unknown."""
    found: list[bool | None] = []
    with suppress(InputError, OverflowError), time_limited(_SECONDS):
        for holds in _notions(problem, pairs):
            found.append(holds)
    return (*found, *[False if False in found else None] * (3 - len(found)))
