"""Interventions and whole families of them, and how users write them."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations, product
from typing import Any

import numpy as np
from numpy.linalg import matrix_rank
from numpy.typing import ArrayLike

from headwater.causal._scm.arithmetic import Rounded, compute, constant_value
from headwater.causal._scm.refusals import check_known, check_limit
from headwater.causal._scm.structure import (
    CONSTANTS,
    Equations,
    Names,
    Resolver,
    States,
    checked_affine,
    state_number,
    to_node,
    warn_of_arithmetic,
    warn_of_numbers,
)
from headwater.causal._scm.syntax import (
    Node,
    Nodes,
    is_name,
    names_in,
    number,
    parse_do,
    show,
    spell,
    substitute_all,
    weighted_sum,
)
from headwater.core.arrays import Array
from headwater.core.errors import InputError, listing

MAX_INTERVENTIONS = 10_000
_MOST_FOR_ALL = 8  # variables, of which "all" sets every subset
_MOST_SLOPES = 10**8  # targets times parameters

Intervention = str | Equations
Ranges = Mapping[str, Sequence[float] | Mapping[str, float]]
Bounds = Mapping[str, Sequence[float]]  # the least and the most of each parameter
Targets = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Family:
    """do(targets = offset + slope @ parameters), for parameters within bounds.

    Without parameters it is a single intervention. Targets are sorted. Two families are equal if
    they differ only by rounding, or in the names of their parameters.
    """

    targets: Targets
    offset: Array
    slope: Array
    parameters: tuple[str, ...] = ()
    bounds: Array = field(default_factory=lambda: np.zeros((0, 2)))

    @staticmethod
    def single(targets: Targets, values: ArrayLike) -> "Family":
        return Family(targets, np.asarray(values, float), np.zeros((len(targets), 0)))

    @staticmethod
    def of(settings: Nodes, bounds: Bounds, parameters: Names = ()) -> "Family":
        """From each target's expression. By default the parameters are those that matter."""
        targets = tuple(sorted(settings))
        nodes = tuple(settings[target] for target in targets)
        forms = [checked_affine(settings[target], f"The value of {target}") for target in targets]
        linear = [form for form in forms if form]
        is_linear = len(linear) == len(forms)
        used = [key for form in linear for key in form.weights] if is_linear else names_in(*nodes)
        index = {key: k for k, key in enumerate(dict.fromkeys(parameters or used))}
        check_limit(
            "An intervention has",
            len(targets) * len(index),
            "pairs of a target and a parameter,",
            _MOST_SLOPES,
            "Use fewer parameters.",
        )
        slope = np.zeros((len(targets), len(index)))
        limits = np.reshape([bounds.get(key, (-np.inf, np.inf)) for key in index], (-1, 2))
        if not is_linear:
            unknown = np.full(len(targets), np.nan)
            return NonlinearFamily(targets, unknown, slope + np.nan, tuple(index), limits, nodes)
        for row, (weights, _) in zip(slope, linear, strict=True):
            row[[index[key] for key in weights]] = list(weights.values())
        offset = np.array([form.constant for form in linear])
        return Family(targets, offset, slope, tuple(index), limits)

    @property
    def is_linear(self) -> bool:
        return not isinstance(self, NonlinearFamily)

    @property
    def settings(self) -> dict[str, float]:
        """The values that a single intervention sets."""
        return dict(zip(self.targets, self.offset.tolist(), strict=True))

    @property
    def named_bounds(self) -> Bounds:
        return dict(zip(self.parameters, self.bounds.tolist(), strict=True))

    def expressions(self) -> dict[str, Node]:
        return {
            target: weighted_sum(zip(self.parameters, row, strict=True), offset)
            for target, row, offset in zip(self.targets, self.slope, self.offset, strict=True)
        }

    def at(self, point: ArrayLike) -> "Family":
        """The member that has these parameters."""
        values = self.offset + self.slope @ point
        values[abs(values) < 1e-13 * abs(self.offset)] = 0.0
        return Family.single(self.targets, values)

    def nearest(self, point: ArrayLike) -> Array:
        """The parameters within bounds that are nearest to these."""
        return np.clip(point, *self.bounds.T)

    def mapped(self, settings: Nodes) -> "Family":
        """The family with these settings, which are expressions in the same parameters."""
        return Family.of(settings, self.named_bounds, self.parameters)

    def restricted(self, targets: Iterable[str]) -> "Family":
        """Without the other targets."""
        index = {target: k for k, target in enumerate(self.targets)}
        targets = tuple(sorted(targets))
        rows = [index[target] for target in targets]
        return replace(self, targets=targets, offset=self.offset[rows], slope=self.slope[rows])

    @cached_property
    def _key(self) -> tuple[object, ...]:
        offset = " ".join(spell(x, 12) for x in self.offset.tolist())
        return self.targets, offset, (self.slope + 0.0).tobytes(), self.bounds.tobytes()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Family) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


@dataclass(frozen=True, eq=False)
class NonlinearFamily(Family):
    """The image of a family under a nonlinear ω. `nodes` stand in for `offset` and `slope`."""

    nodes: tuple[Node, ...] = ()

    def expressions(self) -> dict[str, Node]:
        return dict(zip(self.targets, self.nodes, strict=True))

    def at(self, point: ArrayLike) -> Family:
        values = dict(zip(self.parameters, map(Rounded.of, np.asarray(point)), strict=True))
        single = Family.single(self.targets, [compute(n, values).tidied() for n in self.nodes])
        for k in np.flatnonzero(~np.isfinite(single.offset)):
            where = listing(f"{key}={x.value:g}" for key, x in values.items())
            raise InputError(
                f"omega leaves {self.targets[k]} undefined at {where}. Bound that in ranges."
            )
        return single

    def restricted(self, targets: Iterable[str]) -> Family:
        return self.mapped({target: self.expressions()[target] for target in targets})

    @cached_property
    def _key(self) -> tuple[object, ...]:
        return self.targets, self.nodes, self.parameters, self.bounds.tobytes()


@dataclass
class Vocabulary:
    """A model's variables and their named states, by which interventions are read and written."""

    variables: Names
    states: States

    def write(self, settings: Nodes, digits: int | None = None) -> str:
        parts = []
        for target, node in settings.items():
            states = self.states.get(target, ())
            if node.op == "number" and node.value in range(len(states)):
                state = states[int(node.value)]
                node = Node("name" if is_name(state) else "text", (), state)
            parts.append(f"{target}={show(node, digits)}")
        return f"do({', '.join(parts)})"

    def assignments(self, given: Intervention, place: str) -> dict[str, Node]:
        """From `do(X=1)` or a mapping, as written; but a state's name is always a "text" node."""
        if not isinstance(given, str | Mapping):
            raise InputError(f'{place} is {given!r:.60}; write an intervention as "do(X=1)".')
        written = parse_do(given, place) if isinstance(given, str) else given
        check_known(
            written, self.variables, f"{place} sets", ", which is not a variable of that model"
        )
        assigned = {}
        for target, value in written.items():
            word = value.value if isinstance(value, Node) and value.op == "name" else value
            is_state = isinstance(word, str) and word in self.states.get(target, ())
            assigned[target] = Node("text", (), word) if is_state else to_node(value, place)
        return assigned

    def settings(self, given: Intervention, place: str) -> dict[str, Node]:
        """A hard intervention. Any name that is not a state is a parameter."""
        settings = self.assignments(given, place)
        for target, node in settings.items():
            if node.op == "text":
                settings[target] = state_number(target, node.value, self.states, place)
                continue
            parameters = [key for key in names_in(node) if key not in CONSTANTS]
            if clash := [key for key in parameters if key in self.variables]:
                raise InputError(
                    f"{place} sets {target} to the variable {listing(clash)}. An intervention "
                    "sets constants; for a parameter, use a name that is not a variable's."
                )
            settings[target] = Resolver(parameters).resolve(node, place)
            value = constant_value(settings[target])
            if value is None:
                warn_of_arithmetic(target, self.states, place)
            else:
                warn_of_numbers(target, [value], self.states, place)
        return settings

    def allowed(self, given: Iterable[Intervention | Family], ranges: Ranges) -> list[Family]:
        """A model's allowed interventions, with listed ranges written out."""
        if isinstance(given, str) and given == "all":
            if len(self.variables) > _MOST_FOR_ALL:
                raise InputError(
                    f'interventions="all" is for at most {_MOST_FOR_ALL} variables, and there are '
                    f"{len(self.variables):,}. List them."
                )
            given = [{key: f"{key}_" for key in targets} for targets in subsets(self.variables)]
        is_list = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
        if not is_list or not isinstance(ranges, Mapping):
            raise InputError(
                'interventions must be a list, as in ["do()", "do(X=a)"], and ranges a table.'
            )
        listed, bounds = _read_ranges(ranges)
        allowed: dict[Family, None] = {}
        numbers: dict[tuple[Family, ...], int] = {}
        used = set()
        for k, item in enumerate(given, 1):
            if isinstance(item, Family):
                allowed[item] = None
                continue
            place = f"intervention {item!r:.80}"
            settings = self.settings(item, place)
            for target in settings.keys() & self.states:
                if names_in(settings[target]) - listed.keys():
                    raise InputError(
                        f"{place}: {target} has the states {listing(self.states[target])}. Name "
                        "one, or list their numbers, from 0, in ranges."
                    )
            used.update(names_in(*settings.values()))
            families = tuple(expand(settings, listed, bounds, place))
            if numbers.setdefault(families, k) != k:
                raise InputError(
                    f"{place} repeats number {numbers[families]} of the list. Remove one."
                )
            allowed |= dict.fromkeys(families)
            _check_count(len(allowed))
        check_known(ranges, sorted(used), "ranges has", ", which no intervention uses")
        if not allowed:
            raise InputError('No intervention is allowed. List at least "do()".')
        return list(allowed)


def subsets(names: Names) -> Iterator[Targets]:
    """The smallest first."""
    return (some for size in range(len(names) + 1) for some in combinations(names, size))


def _read_ranges(ranges: Mapping[str, Any]) -> tuple[Bounds, Bounds]:
    """The parameters that have a list of values, and those that have bounds."""

    def are_numbers(values: Iterable[object]) -> bool:
        return all(isinstance(x, int | float | np.number) and -1e308 < x < 1e308 for x in values)

    listed = {}
    bounds = {}
    for key, given in ranges.items():
        if isinstance(given, list | tuple | range) and given and are_numbers(given):
            listed[key] = list(given)
            continue
        ends = {"min": -math.inf, "max": math.inf}
        has_ends = isinstance(given, Mapping) and given.keys() <= ends.keys()
        if not has_ends or not are_numbers(given[end] for end in given if given[end] != ends[end]):
            raise InputError(
                f"The range of {key} is {given!r:.60}. Give values, as in [0, 1], or bounds, as in "
                "{ min = 0, max = 5 }."
            )
        low, high = map(float, {**ends, **given}.values())
        if low > high:
            raise InputError(f"The range of {key} runs from {low:g} to {high:g}. Swap its ends.")
        if low == high:
            listed[key] = [low]
        bounds[key] = low, high
    return listed, bounds


def _is_one_to_one(slope: Array) -> bool:
    """Parameters that have a target to themselves are set aside, as the rank takes cubic time."""
    used = slope != 0
    rest = slope[:, ~used[used.sum(axis=1) == 1].any(axis=0)]
    return not rest.size or matrix_rank(rest) == rest.shape[1]


def _check_count(count: int) -> None:
    check_limit(
        "There are",
        count,
        "interventions or more,",
        MAX_INTERVENTIONS,
        "Use families, such as do(X=a), in place of long lists of values.",
    )


def expand(settings: Nodes, listed: Bounds, bounds: Bounds, place: str) -> Iterator[Family]:
    """One family for each combination of the parameters that have listed values."""
    values = {key: listed[key] for key in names_in(*settings.values()) if key in listed}
    _check_count(math.prod(map(len, values.values())))
    for combination in product(*values.values()):
        chosen = dict(zip(values, map(number, combination), strict=True))
        family = Family.of(substitute_all(settings, chosen), bounds)
        if not family.is_linear or not _is_one_to_one(family.slope):
            raise InputError(
                f"{place} must be linear in its parameters, and different parameters must give "
                "different interventions. Write each as in do(X=a), or list its values in ranges."
            )
        yield family
