"""Interventions, whole families of them, and their partial order."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations, product
from typing import Any

import numpy as np

from headwater.causal._scm import syntax
from headwater.causal._scm.algebra import evaluate
from headwater.causal._scm.states import state_number, warn_of_arithmetic, warn_of_numbers
from headwater.causal._scm.structure import CONSTANTS, Resolver, checked_affine, to_node
from headwater.causal._scm.syntax import Node
from headwater.core.arrays import Array
from headwater.core.errors import InputError, listing, suggestion

MAX_INTERVENTIONS = 10_000
_MOST_FOR_ALL, _MOST_SLOPES = 8, 10**8
UNBOUNDED = (-math.inf, math.inf)


@dataclass(frozen=True, eq=False)
class Family:
    """do(targets = offset + slope @ parameters), for parameters within bounds.

    Without parameters it is a single intervention. Targets are sorted.
    """

    targets: tuple[str, ...]
    offset: Array
    slope: Array
    parameters: tuple[str, ...] = ()
    bounds: Array = field(default_factory=lambda: np.zeros((0, 2)))

    @classmethod
    def single(cls, settings: Mapping[str, float]) -> "Family":
        targets = tuple(sorted(settings))
        return cls(
            targets, np.array([settings[t] for t in targets], float), np.zeros((len(targets), 0))
        )

    @classmethod
    def of(
        cls, settings: Mapping[str, Node], bounds: Mapping[str, tuple[float, float]]
    ) -> "Family | None":
        """None unless every setting is linear in the parameters."""
        targets = tuple(sorted(settings))
        forms = [
            form for t in targets if (form := checked_affine(settings[t], f"The value of {t}"))
        ]
        if len(forms) < len(targets):
            return None
        index = {p: k for k, p in enumerate(dict.fromkeys(p for form in forms for p in form[0]))}
        if len(targets) * len(index) > _MOST_SLOPES:
            raise InputError(
                f"An intervention sets {len(targets):,} variables from {len(index):,} parameters, "
                f"and the limit on their product is {_MOST_SLOPES:,}. Use fewer parameters."
            )
        slope = np.zeros((len(targets), len(index)))
        for row, (weights, _) in zip(slope, forms, strict=True):
            row[[index[p] for p in weights]] = list(weights.values())
        limits = np.array([bounds.get(p, UNBOUNDED) for p in index], float).reshape(-1, 2)
        return cls(
            targets, np.array([form[1] for form in forms], float), slope, tuple(index), limits
        )

    @property
    def settings(self) -> dict[str, float]:
        return dict(zip(self.targets, self.offset.tolist(), strict=True))

    def expressions(self) -> dict[str, Node]:
        rows = zip(self.targets, self.slope.tolist(), self.offset.tolist(), strict=True)
        return {
            t: syntax.weighted_sum(zip(self.parameters, row, strict=True), c) for t, row, c in rows
        }

    def at(self, point: Array) -> "Family":
        values = self.offset + self.slope @ point
        values[np.abs(values) < 1e-13 * np.abs(self.offset)] = 0.0
        return Family(self.targets, values, self.slope[:, :0])

    def mapped(self, values: Mapping[str, Node]) -> "Family":
        """The family that sets these values, which are expressions in the same parameters."""
        if (found := Family.of(values, {})) is None:
            return NonlinearFamily.over(self, values)
        slope = np.zeros((len(found.targets), len(self.parameters)))
        slope[:, [self.parameters.index(p) for p in found.parameters]] = found.slope
        return Family(found.targets, found.offset, slope, self.parameters, self.bounds)

    def restricted(self, targets: Sequence[str]) -> "Family":
        index = {target: k for k, target in enumerate(self.targets)}
        rows = [index[target] for target in targets]
        return replace(
            self, targets=tuple(targets), offset=self.offset[rows], slope=self.slope[rows]
        )

    @cached_property
    def key(self) -> tuple[Any, ...]:
        """Equal for interventions that differ only by rounding."""
        offset = tuple(f"{x + 0.0:.11e}" for x in self.offset.tolist())
        return self.targets, offset, (self.slope + 0.0).tobytes(), self.bounds.tobytes()


@dataclass(frozen=True, eq=False)
class NonlinearFamily(Family):
    """The image of a family under a nonlinear ω. `nodes` stand in for `offset` and `slope`."""

    nodes: tuple[Node, ...] = ()

    @classmethod
    def over(cls, source: Family, values: Mapping[str, Node]) -> "NonlinearFamily":
        targets = tuple(sorted(values))
        unused = np.full((len(targets), len(source.parameters)), np.nan)
        nodes = tuple(values[target] for target in targets)
        return cls(targets, unused[:, 0], unused, source.parameters, source.bounds, nodes)

    def expressions(self) -> dict[str, Node]:
        return dict(zip(self.targets, self.nodes, strict=True))

    def at(self, point: Array) -> Family:
        values = dict(zip(self.parameters, point, strict=True))
        settings = {t: evaluate(node, values) for t, node in self.expressions().items()}
        if undefined := [t for t, x in settings.items() if not np.isfinite(x)]:
            raise InputError(
                f"omega leaves {listing(undefined)} undefined at "
                f"{listing(f'{key}={x:g}' for key, x in values.items())}. Bound that in ranges."
            )
        return Family.single(settings)

    def restricted(self, targets: Sequence[str]) -> Family:
        return self.mapped({target: self.expressions()[target] for target in targets})

    @cached_property
    def key(self) -> tuple[Any, ...]:
        return self.targets, self.nodes, self.parameters, self.bounds.tobytes()


def do_text(
    settings: Mapping[str, Node], states: Mapping[str, Sequence[str]], digits: int | None = None
) -> str:
    def value(target: str, node: Node) -> str:
        named = states.get(target, ())
        if node.op == "number" and node.value in range(len(named)):
            state = named[int(node.value)]
            plain = syntax.NAME.fullmatch(state) and state not in syntax.KEYWORDS
            return state if plain else syntax.show(Node("text", (), state))
        return syntax.show(node, digits)

    return f"do({', '.join(f'{t}={value(t, node)}' for t, node in settings.items())})"


def read_assignments(
    given: Any, variables: Mapping[str, Any], states: Mapping[str, Sequence[str]], place: str
) -> dict[str, Node]:
    """From `do(X=1)` or a mapping, as written; but a state's name is always a "text" node."""
    if isinstance(given, str):
        settings = syntax.parse_do(given, place)
    elif isinstance(given, Mapping):
        settings = {
            t: Node("text", (), x)
            if isinstance(x, str) and x in states.get(t, ())
            else to_node(x, place)
            for t, x in given.items()
        }
    else:
        raise InputError(f'{place} is {given!r:.60}; write an intervention as "do(X=1)".')
    for target, node in settings.items():
        if target not in variables:
            raise InputError(
                f"{place} sets {target!r}, which is not a variable of that model."
                + suggestion(str(target), variables)
            )
        if node.op == "name" and node.value in states.get(target, ()):
            settings[target] = Node("text", (), node.value)
    return settings


def read_settings(
    given: Any, variables: Mapping[str, Any], states: Mapping[str, Sequence[str]], place: str
) -> dict[str, Node]:
    """Hard interventions. Any name that is not a state is a parameter."""
    settings = read_assignments(given, variables, states, place)
    for target, node in settings.items():
        if node.op == "text":
            settings[target] = state_number(target, node.value, states, place)
            continue
        names = set(syntax.names_in(node)) - CONSTANTS.keys()
        if clash := names & variables.keys():
            raise InputError(
                f"{place} sets {target} to the variable {listing(sorted(clash))}. An intervention "
                "sets constants; for a parameter, use a name that is not a variable's."
            )
        settings[target] = Resolver(names, {}, random=False).resolve(node, target, place)
        if target in states and names:
            warn_of_arithmetic(target, states, place)
        elif target in states and (form := checked_affine(settings[target], place)):
            warn_of_numbers(target, [form[1]], states, place)
    return settings


def read_ranges(
    ranges: Mapping[str, Any],
) -> tuple[dict[str, list[float]], dict[str, tuple[float, float]]]:
    """The parameters that have a list of values, and those that have bounds."""

    def real(x: Any) -> bool:
        return isinstance(x, int | float | np.number) and bool(-1e308 < x < 1e308 or x in UNBOUNDED)

    values, bounds = {}, {}
    for key, given in ranges.items():
        if (
            isinstance(given, Mapping)
            and given.keys() <= {"min", "max"}
            and all(map(real, given.values()))
        ):
            low, high = float(given.get("min", -math.inf)), float(given.get("max", math.inf))
            if not low <= high or math.inf in (low, -high):
                raise InputError(
                    f"The range of {key} runs from {low:g} to {high:g}. Swap its ends."
                )
            if low < high:
                bounds[key] = low, high
            else:
                values[key] = [low]
        elif (
            isinstance(given, list | tuple | range)
            and given
            and all(real(x) and math.isfinite(x) for x in given)
        ):
            values[key] = [float(x) for x in given]
        else:
            raise InputError(
                f"The range of {key} is {given!r:.60}. Give values, as in [0, 1], or bounds, as in "
                "{ min = 0, max = 5 }."
            )
    return values, bounds


def _one_to_one(slope: Array) -> bool:
    """Parameters that have a target to themselves are set aside, as the rank takes cubic time."""
    used = slope != 0
    rest = slope[:, ~used[used.sum(axis=1) == 1].any(axis=0)]
    return not rest.size or bool(np.linalg.matrix_rank(rest) == rest.shape[1])


def expand(
    settings: Mapping[str, Node],
    values: Mapping[str, list[float]],
    bounds: Mapping[str, tuple[float, float]],
    place: str,
) -> Iterator[Family]:
    """One family for each combination of the parameters that have listed values."""
    listed = list(
        dict.fromkeys(n for node in settings.values() for n in syntax.names_in(node) if n in values)
    )
    if (count := math.prod(len(values[key]) for key in listed)) > MAX_INTERVENTIONS:
        raise too_many(count)
    for combination in product(*(values[key] for key in listed)):
        chosen = dict(zip(listed, map(syntax.number, combination), strict=True))
        family = Family.of({t: syntax.substitute(n, chosen) for t, n in settings.items()}, bounds)
        if family is None or not _one_to_one(family.slope):
            raise InputError(
                f"{place} must be linear in its parameters, and different parameters must give "
                "different interventions. Write each as in do(X=a), or list its values in ranges."
            )
        yield family


def too_many(count: int) -> InputError:
    return InputError(
        f"There are {count:,} interventions or more, and the limit is {MAX_INTERVENTIONS:,}. "
        "Use families, such as do(X=a), in place of long lists of values."
    )


def read_allowed(
    given: Iterable[Any],
    ranges: Mapping[str, Any],
    variables: Mapping[str, Any],
    states: Mapping[str, Sequence[str]],
) -> list[Family]:
    if isinstance(given, str) and given == "all":
        if len(variables) > _MOST_FOR_ALL:
            raise InputError(
                f'interventions="all" is for at most {_MOST_FOR_ALL} variables, and there are '
                f"{len(variables):,}. List them."
            )
        sizes = range(len(variables) + 1)
        given = [{t: f"{t}_" for t in s} for k in sizes for s in combinations(variables, k)]
    if (
        isinstance(given, str | Mapping)
        or not isinstance(given, Iterable)
        or not isinstance(ranges, Mapping)
    ):
        raise InputError(
            'interventions must be a list, as in ["do()", "do(X=a)"], and ranges a table.'
        )
    values, bounds = read_ranges(ranges)
    found: dict[Any, Family] = {}
    written: dict[Any, int] = {}
    used: set[str] = set()
    for k, item in enumerate(given):
        if isinstance(item, Family):
            found[item.key] = item
            continue
        settings = read_settings(item, variables, states, place := f"intervention {item!r:.80}")
        for target, node in settings.items():
            if target in states and set(syntax.names_in(node)) - values.keys():
                raise InputError(
                    f"{place}: {target} has the states {listing(states[target])}. Name "
                    "one, or list their numbers, from 0, in ranges."
                )
        used.update(key for node in settings.values() for key in syntax.names_in(node))
        families = {family.key: family for family in expand(settings, values, bounds, place)}
        if written.setdefault(tuple(families), k) != k:
            raise InputError(
                f"{place} repeats number {written[tuple(families)] + 1} of the list. Remove one."
            )
        found.update(families)
        if len(found) > MAX_INTERVENTIONS:
            raise too_many(len(found))
    if unused := [key for key in ranges if key not in used]:
        raise InputError(
            f"ranges has {unused[0]!r}, which no intervention uses." + suggestion(unused[0], used)
        )
    if not found:
        raise InputError('No intervention is allowed. List at least "do()".')
    return list(found.values())
