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
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from itertools import compress, product
from typing import NamedTuple

import numpy as np
from numpy.linalg import lstsq, matrix_rank
from numpy.random import default_rng

from headwater.causal._scm import syntax
from headwater.causal._scm.arithmetic import Rounded, affine, evaluate
from headwater.causal._scm.finite import IntractableError, distinct, finite_outcomes
from headwater.causal._scm.geometry import Families, close, row_sizes
from headwater.causal._scm.interventions import Family, Targets, subsets
from headwater.causal._scm.linear import Response
from headwater.causal._scm.sem import SEM
from headwater.causal._scm.solving import solve
from headwater.causal._scm.structure import Names, Structure
from headwater.causal._scm.transformation import Side, Transformation
from headwater.causal._symbolic.coupling import MicroSide, NoiseValues, Pairing
from headwater.causal._symbolic.polynomials import (
    Atom,
    Poly,
    additive,
    leaves,
    of_kind,
    proving,
    single,
    values_at,
)
from headwater.causal._symbolic.solver import nonzero, scattered
from headwater.core.arrays import Array, Arrays
from headwater.core.errors import InputError
from headwater.core.pytorch import evaluating

# Beyond these limits the answer is "unknown".
_MOST_CONTEXTS = 2**16
_MOST_CELLS = 2**24  # contexts times interventions times variables
_MOST_STATES = 4096  # of all the variables of a finite micro model
_MOST_INTERVENTIONS = 3**8  # all those of eight binary variables
_MOST_VARIABLES = 10  # of a continuous model whose every subset is set
_MOST_LINEAR = 500  # variables under a linear τ
_SECONDS = 10.0

Pairs = list[tuple[Family, Family]]  # micro interventions or families, each with its image
# Whether the micro profiles are among the macro ones, and whether they are all of them.
Profiles = tuple[bool | None, bool | None]


def _linear_profiles(problem: Transformation, pairs: Pairs) -> Profiles:
    """Stacked over interventions, the micro outcomes must lie in the span of the macro ones."""

    @cache
    def respond(side: Side, targets: Targets) -> Response:
        """With the noise set too, so that its columns of `gain` follow the targets'."""
        side.system.check_cycles(targets, "")  # these may be interventions that are not allowed
        return side.respond((*targets, *side.structure.inputs))

    rng = default_rng(0)
    # Of the micro noise's many directions, a few more at random than the macro noise has will do.
    micro_count, macro_count = (len(side.structure.inputs) for side in problem._sides)
    directions = rng.normal(size=(micro_count, macro_count + 3)), np.eye(macro_count)
    stacks: tuple[list[Array], list[Array]] = [], []
    for pair in pairs:
        for point in rng.normal(size=(2 if pair[0].parameters else 1, len(pair[0].parameters))):
            for side, item, mix, stack in zip(
                problem._sides, pair, directions, stacks, strict=True
            ):
                response = respond(side, item.targets)
                gain, drive = np.hsplit(response.gain, [len(item.targets)])
                stack.append(np.c_[response.mean + gain @ item.at(point).offset, drive @ mix])
    scale = row_sizes(np.hstack([*stacks[0], *stacks[1]]))
    micro, macro = (np.concatenate(stack / scale) for stack in stacks)
    micro[:, 0] -= macro[:, 0]

    def within(some: Array, others: Array) -> bool:
        others = others / row_sizes(others.T).T
        return np.allclose(others @ lstsq(others, some)[0], some, rtol=0, atol=1e-7)

    return within(micro, macro[:, 1:]), within(macro[:, 1:], micro[:, 1:])


def _in_every_context(structure: Structure, names: Names, singles: Families) -> list[Rounded]:
    """Each name under each intervention in turn, with one entry for each value of the noise."""
    if structure.has_table_equations:
        raise IntractableError("A table does not say how its noise acts across interventions.")
    for family, shape in structure.distributions(structure.nodes):
        if (
            family == "binomial"
            and 0 < shape[1] < 1
            and min(shape[1], 1 - shape[1]) ** shape[0] < 1e-100
        ):
            raise IntractableError("Some values of the noise are too rare to be listed.")
    domains = [
        finite_outcomes(structure, {}, [key], "").values[0].tidied() for key in structure.inputs
    ]
    count = math.prod(map(len, domains))
    if count > _MOST_CONTEXTS or count * len(singles) * len(names) > _MOST_CELLS:
        raise IntractableError("The noise has too many values.")
    noise = dict(zip(structure.inputs, np.transpose(list(product(*domains))), strict=True))
    solutions = (solve(structure, noise | single.settings, names, count, "") for single in singles)
    return [values[key] for values in solutions for key in names]


def _finite_profiles(problem: Transformation, pairs: Pairs) -> Profiles:
    micro, macro = (
        _in_every_context(side.structure, side.outputs, singles)
        for side, singles in zip(problem._sides, zip(*pairs, strict=True), strict=True)
    )
    profiles = [
        row.tobytes() for row in np.transpose([codes for _, codes in map(distinct, micro, macro)])
    ]
    count = len(micro[0].value)
    ours = set(profiles[:count])
    theirs = set(profiles[count:])
    return ours <= theirs, theirs <= ours


def _serves(pairing: Pairing, values: NoiseValues) -> bool:
    """Whether each macro equation gives τ, with these values for the macro noise."""
    gaps = (
        pairing.micro.as_effects[key] - mechanism
        for block in pairing.blocks
        for key, mechanism in pairing.mechanisms(block, values)[0].items()
    )
    return all(nonzero(gap).impossible for gap in gaps)


def _is_onto(values: list[Poly]) -> bool:
    """It surely is if each macro noise in turn has a micro noise added to it that the rest lack."""
    left = dict(enumerate(values))
    for _ in values:
        for k, poly in left.items():
            if set(additive(poly, "micro")) - leaves(*(left[j] for j in left if j != k)):
                del left[k]
                break
        else:
            return False
    return True


def _surely_nonzero(gap: Poly) -> bool:
    """At a random point, so that a difference only at ties does not count."""
    return bool((abs(values_at(scattered(gap), gap)[0]) > 1e-8).any())


def _symbolic_profiles(problem: Transformation, pairs: Pairs) -> Profiles:
    """Look for one map from micro to macro noise that serves under every intervention at once."""
    if any(side.structure.has_table_equations for side in problem._sides):
        return None, None
    pairings = [Pairing(MicroSide(problem, a, any_noise=True), b) for a, b in pairs]
    residuals: dict[Atom, Poly] = {}
    guesses: dict[Atom, Poly] = {}
    for pairing in pairings:
        for key, mechanism, noises in pairing.additive_mechanisms():
            gap = mechanism - pairing.micro.as_effects[key]
            if len(noises) == 1:  # noise that is added has no choice: it is the equation's residual
                residual = gap.solved_for(*noises)
                if not of_kind("parameter", residual):
                    residuals.setdefault(noises[0], residual)
                gap = residual - residuals.get(noises[0], residual)
            if not noises[1:] and _surely_nonzero(gap):
                return False, False
        # Other noise is tried as the micro noise that is met at the same turn.
        micro_noise = map(single, pairing.micro.translation.noise.values())
        guesses = dict(zip(pairing.translation.noise.values(), micro_noise, strict=False)) | guesses
    needed = {atom for pairing in pairings for atom in pairing.translation.noise.values()}
    for values in (guesses | residuals, guesses):
        if all(_serves(pairing, values) for pairing in pairings):
            return True, (needed <= values.keys() and _is_onto([*values.values()])) or None
    return None, None


def _continuous_profiles(problem: Transformation, pairs: Pairs) -> Profiles:
    is_linear = all(side.system.is_linear(side.outputs, any_noise=True) for side in problem._sides)
    if is_linear and all(image.is_linear for _, image in pairs):
        return _linear_profiles(problem, pairs)
    return _symbolic_profiles(problem, pairs)


def is_uniform(problem: Transformation, pairs: Pairs, is_finite: bool) -> bool | None:
    """For a pair that is proven exact; None if it is unknown."""
    profiles = _finite_profiles if is_finite else _continuous_profiles
    # A model may be too large, or unsolvable for noise that has no probability.
    with suppress(InputError, OverflowError):
        return profiles(problem, pairs)[0]
    return None


class _Induced(NamedTuple):
    """What τ alone says."""

    is_onto: bool
    is_disjoint: bool
    image: Callable[[Family], Family | None]
    everything: list[Family]  # all micro interventions, if there are few enough
    macro_count: int  # of all macro interventions, or of their sets of targets


def _linear_tau(problem: Transformation) -> _Induced:
    names = problem.micro.variables
    titles = problem.macro.variables
    forms = list(filter(None, map(affine, problem._readout.values())))
    if len(names) > _MOST_LINEAR or len(forms) < len(titles):
        raise IntractableError("τ is nonlinear, or too large.")
    matrix = np.array([[form.weights.get(key, 0.0) for key in names] for form in forms])

    def rank(rows: Array) -> int:
        return matrix_rank(rows / row_sizes(rows)) if rows.size else 0

    def image(family: Family) -> Family | None:
        free = matrix[:, ~np.isin(names, family.targets)]
        moves = np.count_nonzero(free, axis=1) > 0
        fixed = {key: problem._readout[key] for key in compress(titles, ~moves)}
        values = dict.fromkeys(names, syntax.number(0)) | family.expressions()
        return (
            family.mapped(syntax.substitute_all(fixed, values))
            if rank(free) == moves.sum()
            else None
        )

    sets = subsets(names) if len(names) <= _MOST_VARIABLES else ()
    everything = [Family.of(syntax.identity(targets), {}) for targets in sets]
    is_disjoint = np.count_nonzero(matrix, axis=0).max() <= 1
    return _Induced(rank(matrix) == len(titles), is_disjoint, image, everything, 2 ** len(titles))


def _ranges(model: SEM) -> Arrays:
    """The values that each variable of a finite model can take."""
    names = model.variables
    rows = _in_every_context(model._structure, names, model._allowed)
    return {key: distinct(*rows[k :: len(names)])[0].tidied() for k, key in enumerate(names)}


def _finite_tau(problem: Transformation) -> _Induced:
    micro = _ranges(problem.micro)
    macro = _ranges(problem.macro)
    shape = list(map(len, micro.values()))
    sizes = np.array(list(map(len, macro.values())), object)
    if math.prod(shape) > _MOST_STATES or len(shape) > 32 or sizes.min() < 2:
        raise IntractableError("There are too many states, or a constant may count as set or free.")
    grid = dict(zip(micro, np.transpose(list(product(*micro.values()))), strict=True))
    codes = np.empty((len(macro), math.prod(shape)), int)  # τ of each micro state, by position
    for row, (key, levels) in zip(codes, macro.items(), strict=True):
        values = evaluate(problem._readout[key], grid)
        row[:] = abs(np.subtract.outer(values, levels)).argmin(axis=-1)
        if not close(values, levels[row], abs(levels).max()):
            raise IntractableError("τ leaves the macro ranges at a state that cannot occur.")

    def image(single: Family) -> Family | None:
        kept = np.ones(codes.shape[1], bool)
        for key, value in single.settings.items():
            kept &= np.isclose(grid[key], value, rtol=1e-12, atol=0)
        left = np.unique(codes[:, kept], axis=1)
        moves = np.ptp(left, axis=1) > 0
        if left.shape[1] != sizes[moves].prod():
            return None
        fixed = compress(zip(macro, left[:, 0], strict=True), ~moves)
        return Family.of({key: syntax.number(macro[key][code]) for key, code in fixed}, {})

    few = math.prod(size + 1 for size in shape) <= _MOST_INTERVENTIONS
    everything = [
        Family.single(targets, values)
        for targets in (subsets(sorted(micro)) if few else ())
        for values in product(*map(micro.__getitem__, targets))
    ]
    by_axis = codes.T.reshape(*shape, -1)
    reads = [np.ptp(by_axis, axis=k).reshape(-1, len(macro)).any(axis=0) for k in range(len(shape))]
    is_onto = np.unique(codes, axis=1).shape[1] == sizes.prod()
    return _Induced(is_onto, max(map(sum, reads)) <= 1, image, everything, (sizes + 1).prod())


def _notions(problem: Transformation, pairs: Pairs) -> Iterator[bool | None]:
    draws = (
        d for side in problem._sides for d in side.structure.distributions(side.structure.nodes)
    )
    is_finite = all(d.support() for d in draws) and not any(item.parameters for item, _ in pairs)
    tau = _finite_tau(problem) if is_finite else _linear_tau(problem)

    def same_profiles(pairs: Pairs) -> bool | None:
        among, onto = (_finite_profiles if is_finite else _continuous_profiles)(problem, pairs)
        return False if onto is False else among and onto

    def induced(items: Families) -> Pairs:
        return [(item, image) for item in items if (image := tau.image(item))]

    allowed = induced([item for item, _ in pairs])
    if not tau.is_onto or len(allowed) < len(pairs):
        yield False
    # If τ induces another ω than the one that was proven, nothing is known.
    elif all(a.targets == b.targets for (_, a), (_, b) in zip(pairs, allowed, strict=True)):
        holds = same_profiles(pairs)
        yield holds
        if holds and tau.everything:
            pairs = induced(tau.everything)
            reached = {image if is_finite else image.targets for _, image in pairs}
            holds = len(reached) == tau.macro_count and same_profiles(pairs)
            yield holds
            yield holds if tau.is_disjoint else False


def stronger_notions(problem: Transformation, pairs: Pairs) -> list[bool | None]:
    """Whether it is a τ-abstraction, a strong one and a constructive one, as far as is known."""
    answers: list[bool | None] = []
    with suppress(InputError, OverflowError), evaluating(), proving(_SECONDS):
        answers.extend(_notions(problem, pairs))
    return answers
