"""Macro models that are exact by construction (Rubenstein, Weichwald et al., 2017)."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import compress
from typing import NamedTuple

import networkx as nx
import numpy as np
import scipy.linalg
from numpy.linalg import matrix_rank, norm
from scipy import sparse

from headwater.causal._scm.arithmetic import FUNCTIONS, Function
from headwater.causal._scm.geometry import TOLERANCE, Families
from headwater.causal._scm.interventions import Family
from headwater.causal._scm.refusals import check_limit
from headwater.causal._scm.sem import SEM
from headwater.causal._scm.structure import CONSTANTS, Names
from headwater.causal._scm.syntax import (
    Node,
    Nodes,
    identity,
    name,
    number,
    renamed,
    substitute,
    substitute_all,
    weighted_sum,
)
from headwater.causal._scm.transformation import Transformation
from headwater.causal.measurements import fresh, spectral_radius
from headwater.core.arrays import Array
from headwater.core.errors import InputError, listing

_MOST_DYNAMICS = 3000  # variables, of whose dense matrix the eigenvalues are needed

Source = Mapping[str, Nodes]  # a model's "equations", "noise" and perhaps "definitions"


def _as_allowed(image: Family, serial: int) -> Family:
    """The same set of interventions, with no more parameters than it needs."""
    slope = image.slope
    used = np.flatnonzero(slope.any(axis=0))
    rank = matrix_rank(slope) if len(used) else 0
    is_bounded = np.isfinite(image.bounds[used]).any()
    if rank < len(used) and is_bounded:
        if np.count_nonzero(slope, axis=0).max() > 1:
            raise InputError(
                "A bounded family's image is not a box. Give each group its own parameters."
            )
        rows = np.flatnonzero(slope.any(axis=1))
        ends = np.sort(slope[..., None] * np.where(slope[..., None], image.bounds, 0)).sum(axis=1)
        names = tuple(f"{image.targets[k]}_{serial}" for k in rows)
        return Family(image.targets, image.offset, np.eye(len(slope))[:, rows], names, ends[rows])
    if rank < len(used):
        used = np.sort(scipy.linalg.qr(slope, mode="r", pivoting=True)[1][:rank])
    names = tuple(image.parameters[k] for k in used)
    if rank == len(slope) and not is_bounded:
        return Family(image.targets, np.zeros(rank), np.eye(rank), names, image.bounds[used])
    return Family(image.targets, image.offset, slope[:, used], names, image.bounds[used])


def _assemble(model: SEM, source: Source, tau: Nodes, images: Families) -> Transformation:
    allowed = [_as_allowed(image, k) for k, image in enumerate(images)]
    macro = SEM(interventions=allowed, ranges=None, **source)
    return Transformation(model, macro, tau)._with_omega(model._allowed, images)


def relabel(model: SEM, names: Mapping[str, str]) -> Transformation:
    """The same model with variables renamed or permuted.

    Parameters
    ----------
    model : SEM
    names : mapping
        Old names to new ones. Other variables keep theirs.

    Returns
    -------
    Transformation
    """
    model._known(names)
    new = {key: names.get(key, key) for key in model.variables}
    if len(set(new.values())) < len(new):
        raise InputError("Two variables would get the same name. Give each its own.")
    # A variable that takes a constant's name must not capture that constant's uses.
    captured = (CONSTANTS.keys() & new.values()) - model._structure.nodes.keys()
    constants = {key: number(CONSTANTS[key]) for key in captured}
    source = {
        section: {
            new.get(key, key): renamed(substitute(node, constants), names)
            for key, node in nodes.items()
        }
        for section, nodes in model._source.items()
    }
    images = [replace(f, targets=tuple(new[t] for t in f.targets)) for f in model._allowed]
    images = [image.restricted(image.targets) for image in images]  # sorted again
    return _assemble(model, source, {new[key]: name(key) for key in new}, images)


def compose(first: Transformation, second: Transformation) -> Transformation:
    """From `first`'s micro model to `second`'s macro model, by way of the one that they share.

    Parameters
    ----------
    first, second : Transformation
        `second.micro` must be `first.macro`.

    Returns
    -------
    Transformation
    """
    if first.macro is not second.micro:
        raise InputError("The second transformation must start from the first one's macro model.")
    tau = substitute_all(second._readout, first._readout)
    composed = Transformation(first.micro, second.macro, tau)
    if first._rules and second._rules:
        middle = list(map(first._image, first._items()))
        if all(image.is_linear for image in middle):
            return composed._with_omega(first._items(), list(map(second._image, middle)))
    return composed


class LinearEquations(NamedTuple):
    """x = effects @ x + loadings @ (the model's named noise) + constants."""

    effects: Array
    loadings: Array
    constants: Array

    @staticmethod
    def of(model: SEM, names: Names, weights: Array | None = None) -> "LinearEquations":
        """The equations of `names`, or weighted sums of them, in terms of `names` and noise."""
        system = model._system
        if not system.is_linear(names, any_noise=True):
            forms = model._structure.forms
            nonlinear = [
                key for key in forms if not forms[key] and key not in model._structure.exogenous
            ]
            raise InputError(
                f"This needs linear equations, and those of {listing(nonlinear)} are not."
            )
        system.check_cycles(names, "marginalisation")
        mix = sparse.eye_array(len(names)) if weights is None else sparse.csr_array(weights)
        rows = system.effects[system.rows(names)]
        sums = (mix @ rows).multiply(abs(mix @ rows) > 1e-13 * (mix @ abs(rows)))
        response = system.respond_to_sums(sums, [*names, *model._structure.inputs])
        constants = response.mean + mix @ system.constants[system.rows(names)]
        effects, loadings = np.hsplit(response.gain, [len(names)])
        return LinearEquations(effects, loadings, constants)

    def source(self, model: SEM, names: Sequence[str]) -> Source:
        """Free of self-loops where possible, each with one noise that is a sum of the old."""
        structure = model._structure
        written = model._source["noise"]
        used = structure.ancestors(compress(structure.inputs, map(any, self.loadings.T)))
        taken = {*names, *structure.nodes}
        # Draws that were written inside an equation need names, as does noise whose name is taken.
        new: dict[str, str] = {}
        for key in filter(used.__contains__, structure.nodes):
            new[key] = key if key in written and key not in names else fresh(f"E_{len(new)}", taken)
        noise = {
            new[key]: renamed(written.get(key) or structure.nodes[key].value.expression(), new)
            for key in new
            if key in written or key in structure.inputs
        }
        equations = {}
        for k, (key, effects, loadings, constant) in enumerate(zip(names, *self, strict=True)):
            share = 1.0
            if abs(1 - effects[k]) > 1e-6:
                share -= effects[k]
                effects = effects * (np.arange(len(names)) != k)
            terms = [(new[structure.inputs[j]], loadings[j] / share) for j in loadings.nonzero()[0]]
            if terms[1:]:
                total = fresh(f"E_{key}", taken)
                noise[total] = weighted_sum(terms)
                terms = [(total, 1.0)]
            causes = zip(names, (effects / share).tolist(), strict=True)
            equations[key] = weighted_sum([*causes, *terms], constant / share)
        return {"noise": noise, "equations": equations}


def marginalise(model: SEM, keep: Iterable[str]) -> Transformation:
    """The model of the variables `keep` alone.

    Each other variable must either affect none of them, or never be intervened on. A dropped
    common cause leaves its effects with dependent noise. In a model that is not linear, dropped
    causes live on as definitions.

    Parameters
    ----------
    model : SEM
    keep : iterable of str

    Returns
    -------
    Transformation
    """
    kept = list(dict.fromkeys(model._known(keep)))
    causes = model._structure.ancestors(kept)
    for family in model._allowed:
        if blocked := [key for key in family.targets if key in causes and key not in kept]:
            raise InputError(
                f"{listing(blocked)} cannot be dropped: {model._label(family)} sets it, and it "
                "affects the variables kept. Keep it too, or do not allow that intervention."
            )
    if model._system.is_linear(kept, any_noise=True):
        source = LinearEquations.of(model, kept).source(model, kept)
    else:
        noise, definitions, equations = (
            {key: node for key, node in nodes.items() if key in causes}
            for nodes in model._source.values()
        )
        variables = {key: equations.pop(key) for key in kept}
        source = {"noise": noise, "equations": variables, "definitions": definitions | equations}
    images = [family.restricted(causes & family.targets) for family in model._allowed]
    return _assemble(model, source, identity(kept), images)


def average(model: SEM, groups: Mapping[str, Sequence[str]]) -> Transformation:
    """The model of group means.

    The model must be linear, every member of a group must have the same total effect on each
    group, and interventions must set whole groups. There may be any number of layers, or cycles.

    Parameters
    ----------
    model : SEM
    groups : mapping
        Each macro variable to its micro variables.

    Returns
    -------
    Transformation
    """
    members = {title: model._known(group) for title, group in groups.items()}
    titles = tuple(members)
    names = [key for group in members.values() for key in group]
    if not all(members.values()) or sorted(names) != sorted(model.variables):
        odd = [key for key in model.variables if names.count(key) != 1] or ["an empty group"]
        raise InputError(
            f"Each variable must be in exactly one group: see {listing(odd)}. Marginalise "
            "others first."
        )
    weights = scipy.linalg.block_diag(*(np.full(len(g), 1 / len(g)) for g in members.values()))
    means = LinearEquations.of(model, names, weights)
    for target, effects in zip(titles, means.effects, strict=True):
        for title, row in zip(titles, weights, strict=True):
            totals = effects[row > 0] * len(members[target])
            if np.ptp(totals) > TOLERANCE * abs(totals).max():
                raise InputError(
                    f"The members of {title} must have equal total effects on {target}, but "
                    f"{members[title][totals.argmin()]} has {totals.min():.10g} and "
                    f"{members[title][totals.argmax()]} has {totals.max():.10g}: "
                    f"{np.ptp(totals):.3g} apart. Split the group."
                )
    place = {key: k for k, key in enumerate(names)}
    images = []
    for family in model._allowed:
        block = weights[:, [place[key] for key in family.targets]]
        shares = block.sum(axis=1)
        for k in np.flatnonzero((shares > 0) & (shares < 1 - 1e-9)):
            raise InputError(
                f"{model._label(family)} sets {shares[k]:.0%} of the group {titles[k]}, and must "
                "set all of it or none."
            )
        whole = replace(
            family, targets=titles, offset=block @ family.offset, slope=block @ family.slope
        )
        images.append(whole.restricted(compress(titles, shares)))
    source = means._replace(effects=means.effects @ (weights > 0).T).source(model, titles)
    tau = {t: weighted_sum((key, 1 / len(group)) for key in group) for t, group in members.items()}
    return _assemble(model, source, tau, images)


class _Interval(NamedTuple):
    """All the numbers from `low` to `high`, for bounding an expression over all its inputs."""

    low: float
    high: float

    @staticmethod
    def around(*values: float) -> "_Interval":
        return _REALS if np.isnan(values).any() else _Interval(min(values), max(values))

    def __add__(self, other: "_Interval") -> "_Interval":  # type: ignore[override]
        return self.around(self.low + other.low, self.high + other.high)

    def __mul__(self, other: Iterable[float]) -> "_Interval":  # type: ignore[override]
        return self.around(*(x and y and x * y for x in self for y in other))

    def __abs__(self) -> "_Interval":
        return _Interval(max(self.low, -self.high, 0.0), max(-self.low, self.high))

    @np.errstate(all="ignore")
    def under(self, monotone: Function) -> "_Interval":
        return self.around(*map(float, map(monotone, self)))

    def __pow__(self, power: float) -> "_Interval":
        if power < 0 and self.low <= 0 <= self.high:
            return _REALS
        return (self if power % 2 else abs(self)).under(lambda x: np.float_power(x, power))


_REALS = _Interval(-math.inf, math.inf)
_ZERO = _Interval(0, 0)
_UNIT = _Interval(0, 1)
_RISING = ("tanh", "sigmoid", "atan", "softplus", "relu", "exp", "sqrt", "log", "log1p", "sinh")


class _Bounded(NamedTuple):
    """An expression's value, and its derivative in each variable, over all states."""

    value: _Interval
    slopes: dict[str, _Interval]


def _chain(value: _Interval, *parts: tuple[Iterable[float], _Bounded]) -> _Bounded:
    """The chain rule, from the derivative with respect to each argument."""
    slopes: dict[str, _Interval] = {}
    for derivative, arg in parts:
        for key, slope in arg.slopes.items():
            slopes[key] = slopes.get(key, _ZERO) + slope * derivative
    return _Bounded(value, slopes)


def _either(choose: Callable[[float, float], float], a: _Bounded, b: _Bounded) -> _Bounded:
    """The minimum or maximum, which always follows one of its arguments."""
    slopes = {
        key: _Interval.around(*a.slopes.get(key, _ZERO), *b.slopes.get(key, _ZERO))
        for key in a.slopes | b.slopes
    }
    return _Bounded(_Interval(*map(choose, a.value, b.value)), slopes)


def _raised(x: _Bounded, power: float) -> _Bounded:
    return _chain(x.value**power, (x.value ** (power - 1) * [power], x))


def _bound(node: Node, known: Mapping[str, _Bounded]) -> _Bounded:
    args = [_bound(arg, known) for arg in node.args]
    op, _, label = node
    match label if op == "call" else op, args:
        case "number", _:
            return _Bounded(_Interval(label, label), {})
        case "name", _:
            return known[label]
        case "draw", _:
            return _Bounded(_Interval(*map(float, label.scipy().support())), {})
        case "sum", _:
            parts = [([-1 if s == "-" else 1], x) for s, x in zip(label, args, strict=True)]
            return _chain(sum((x.value * sign for sign, x in parts), _ZERO), *parts)
        case "product", [a, *others] if "%" not in label:
            for symbol, x in zip(label[1:], others, strict=True):
                b = x if symbol == "*" else _raised(x, -1)
                a = _chain(a.value * b.value, (b.value, a), (a.value, b))
            return a
        case "power", [x, power] if power.value.low == power.value.high:
            return _raised(x, power.value.low)
        case "min" | "max", _:
            return reduce(partial(_either, min if label == "min" else max), args)
        case "clip", [x, lowest, highest]:
            return _either(min, _either(max, x, lowest), highest)
        case "where", [test, a, b] if not test.slopes:
            return _either(min, a, b)._replace(value=_Interval.around(*a.value, *b.value))
        case "sin" | "cos" | "abs", [x]:
            return _chain(abs(x.value) if label == "abs" else _Interval(-1, 1), ([-1, 1], x))
        case title, [x] if title in _RISING:
            value = x.value.under(FUNCTIONS[title][0])
            of_log = value.under(np.exp) ** -1
            derivatives = {
                "sigmoid": _UNIT * [0.25],
                "exp": value,
                "sinh": abs(x.value).under(np.cosh),
                "sqrt": value**-1 * [0.5],
                "log": of_log,
                "log1p": of_log,
            }
            return _chain(value, (derivatives.get(title, _UNIT), x))
    value = _UNIT if node.op in ("compare", "and", "or", "not") else _REALS
    return _chain(value, *((_REALS, x) for x in args))


def _check_contraction(dynamics: SEM) -> None:
    """Each loop must contract under each allowed intervention; what lies between loops follows.

    If no derivative exceeds L[i, j] in size and L has spectral radius below 1, the update contracts
    in a weighted maximum norm. It then has one fixed point, which every start leads to.
    """
    structure = dynamics._structure
    known = {key: _Bounded(_REALS, {key: _Interval(1, 1)}) for key in dynamics.variables}
    for block in structure.blocks(dynamics.variables):
        if structure.is_cycle(block):
            raise InputError(
                f"The definitions {listing(block)} form a circle. Make them variables."
            )
        known[block[0]] = _bound(structure.nodes[block[0]], known)
    slopes = {key: _bound(structure.nodes[key], known).slopes for key in dynamics.variables}
    graph = nx.DiGraph({key: list(causes) for key, causes in slopes.items()})
    for family in dynamics._by_targets():
        free = nx.restricted_view(graph, family.targets, [])
        for block in map(sorted, nx.strongly_connected_components(free)):
            ends = np.array([[list(slopes[i].get(j, _ZERO)) for j in block] for i in block])
            factor = math.inf
            if np.isfinite(ends).all():  # the better of that bound and one in the Euclidean norm
                middle = norm(ends.mean(axis=2), 2)
                euclidean = middle + norm(np.ptp(ends, axis=2), 2) / 2
                factor = min(spectral_radius(abs(ends).max(axis=2)), euclidean)
            if factor >= 1 - TOLERANCE:
                size = f"by a factor of {factor:.6g}" if factor < math.inf else "without bound"
                raise InputError(
                    f"Under {dynamics._label(family)} the dynamics cannot be shown to settle: an "
                    f"update of {listing(block)} may stretch a difference {size}, and that must be "
                    "below 1. Damp or bound the dynamics, or do not allow that intervention."
                )


def equilibrium(dynamics: SEM) -> Transformation:
    """Where dynamics settle: the equations are read as updates, x ← f(x, noise).

    The noise is the same at every step, and an intervention holds its targets for all time.

    Parameters
    ----------
    dynamics : SEM
        Linear updates must be stable, and others provably contracting, in the variables that each
        allowed intervention leaves free.

    Returns
    -------
    Transformation
        Its micro model stands for the limit of the process. Its macro model is x = f(x, noise),
        which in the linear case is rewritten without self-loops.
    """
    names = dynamics.variables
    check_limit(
        "Stability would be checked for",
        len(names),
        "variables",
        _MOST_DYNAMICS,
        "Marginalise first.",
    )
    if not dynamics._system.is_linear(names, any_noise=True):
        _check_contraction(dynamics)
        return marginalise(dynamics, names)
    effects = LinearEquations.of(dynamics, names).effects
    for family in dynamics._by_targets():
        free = ~np.isin(names, family.targets)
        radius = spectral_radius(effects[free][:, free])
        if radius >= 1 - TOLERANCE:
            raise InputError(
                f"Under {dynamics._label(family)} the dynamics do not settle: the block of "
                f"{listing(compress(names, free))} has spectral radius {radius:.6g}, and it must "
                "be below 1. Damp the dynamics, or do not allow that intervention."
            )
    return marginalise(dynamics, names)  # this drops no variable, but solves for the self-loops
