"""A model as one checked graph of named expressions: its variables, noise and definitions alike."""

import copy
import inspect
import math
from collections.abc import Collection, Iterable, KeysView, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import networkx as nx
import numpy as np

from headwater.causal._scm.arithmetic import (
    FUNCTIONS,
    ONE_NUMBER,
    Affine,
    Function,
    affine,
    constant_value,
)
from headwater.causal._scm.distributions import SIGNATURES, Distribution, Table, standardise
from headwater.causal._scm.refusals import check_known
from headwater.causal._scm.syntax import Node, Nodes, combine, name, names_in, number, parse
from headwater.core.errors import InputError, listing, suggestion, warn

MAX_EXPONENT = 1000
CONSTANTS = {"pi": math.pi, "true": 1.0, "false": 0.0, "True": 1.0, "False": 0.0}

Equation = str | float | Table | Function | Node
Equations = Mapping[str, Equation]
Names = Collection[str]
Block = list[str]  # one name, or the members of a cycle
# The names of each variable's states. A number is always a state's position among them, even
# where the states are named by numbers.
States = Mapping[str, Sequence[str]]


def state_number(target: str, state: str, states: States, place: str) -> Node:
    known = states.get(target, ())
    check_known([state], known, f"{place}: {target} has no state")
    return number(known.index(state))


@lru_cache(maxsize=256)
def _misplaced(names: tuple[str, ...]) -> dict[float, str]:
    """The states whose names are numbers other than their positions, by those numbers."""
    misplaced = {}
    for position, state in enumerate(names):
        with suppress(ValueError):
            if float(state) != position:
                misplaced[float(state)] = state
    return misplaced


def warn_of_numbers(target: str, numbers: Iterable[float], states: States, place: str) -> None:
    """Warn if a value given for `target` is also the name of a state at another position."""
    names = states.get(target, ())
    misplaced = _misplaced(names)
    for value in sorted(misplaced.keys() & numbers)[:1]:
        meant = f"the state {names[int(value)]!r}" if value in range(len(names)) else "no state"
        warn(
            f"{place}: {value:g} is a position among the states of {target}, counted from 0, and "
            f"so means {meant}. For the state of that name, write '{misplaced[value]}' in quotes."
        )


def warn_of_arithmetic(target: str, states: States, place: str) -> None:
    """Warn if `target` is used as a number, while its states' names are other numbers."""
    names = states.get(target, ())
    if _misplaced(names):
        warn(
            f"{place} uses {target} as a number. That is its state's position, from 0, and not its "
            f"name ({listing(names, 5)}). To go by name, compare with it in quotes, as in "
            f"{target} == '{names[-1]}'."
        )


def to_node(given: Equation, place: str) -> Node:
    """From text, a number, a table, or a function whose parameters are named after its inputs."""
    if isinstance(given, Node):
        return given
    if isinstance(given, str):
        return parse(given, place)
    if isinstance(given, Table):
        table = given._checked(place)
        return Node("table", tuple(map(name, table.parents)), table)
    if isinstance(given, int | float | np.number) and abs(given) < 1e308:
        return number(given)
    if not callable(given):
        hint = f" {ONE_NUMBER}" if isinstance(given, list | tuple | np.ndarray) else ""
        raise InputError(
            f"{place} is {given!r:.60}; it must be an expression in quotes, or a number.{hint}"
        )
    parameters = inspect.signature(given).parameters.values()
    return Node("python", tuple(name(p.name) for p in parameters if p.default is p.empty), given)


@dataclass
class Resolver:
    """Checks the names and calls in expressions.

    If they may be `random`, each distribution that is written gets a node of its own in `draws`.
    """

    known: Names
    states: States = field(default_factory=dict)
    random: bool = False
    draws: dict[str, Node] = field(default_factory=dict)

    def resolve(self, node: Node, place: str) -> Node:
        if node.op == "name":
            key = node.value
            if key in CONSTANTS and key not in self.known:
                return number(CONSTANTS[key])
            check_known([key], self.known, f"{place} uses", ", which is not defined there")
            warn_of_arithmetic(key, self.states, place)
            return node
        if node.op == "text":
            raise InputError(
                f"{place}: {node.value!r} can only be compared with a table's variable."
            )
        if node.op == "compare" and (test := self._state_test(node, place)):
            return test
        if node.op == "table" and all(arg.value in self.known for arg in node.args):
            return node
        node = node._replace(args=tuple(self.resolve(arg, place) for arg in node.args))
        if node.op == "power":
            power = constant_value(node.args[1]) or 0
            if not abs(power) <= MAX_EXPONENT:
                raise InputError(
                    f"{place} has the power {power:g}, and the limit is ±{MAX_EXPONENT}."
                )
        return self._call(node, place) if node.op == "call" else node

    def _state_test(self, node: Node, place: str) -> Node | None:
        """A comparison of a name with a state, or a test of its equality with a number."""
        match sorted(node.args, key=lambda arg: arg.op):
            case [Node("name", _, key), Node("text", _, state)] if key in self.known:
                position = state_number(key, state, self.states, place)
                args = (position if arg.op == "text" else arg for arg in node.args)
                return node._replace(args=tuple(args))
            case [Node("name", _, key), Node("number", _, value)] if key in self.known:
                if node.value[1] in ("==", "!="):
                    warn_of_numbers(key, [value], self.states, place)
                    return node
        return None

    def _call(self, node: Node, place: str) -> Node:
        title = node.value
        if title in FUNCTIONS:
            needed = FUNCTIONS[title][1]
            given = len(node.args)
            if given != (needed or max(given, 2)):
                raise InputError(
                    f"{place}: {title} takes {needed or '2 or more'} argument(s), not {given}."
                )
            return node
        if title not in SIGNATURES:
            known = [*FUNCTIONS, *SIGNATURES]
            hint = suggestion(title, known) or f" There are {listing(known, 60)}."
            raise InputError(f"{place}: there is no function or distribution {title!r}.{hint}")
        if not self.random:
            raise InputError(f"{place} cannot be random, so it cannot use {title}.")
        distribution, location, scale = standardise(node, place)
        key = f"{place.rpartition('.')[2]} (draw {len(self.draws)})"
        self.draws[key] = Node("draw", (), distribution)
        if title == "uniform" and scale.args and location.args:
            # As low*(1 - u) + high*u, so that `low` does not double at each nesting.
            location = combine(location, "*", combine(number(1), "-", name(key)))
            scale = scale.args[0]
        return combine(location, "+", combine(scale, "*", name(key)))


def written_name(key: str) -> str:
    """For a draw, the name in whose expression it was written."""
    return key.partition(" (")[0]


def checked_affine(node: Node, place: str) -> Affine | None:
    form = affine(node)
    if form and not all(map(math.isfinite, (*form.weights.values(), form.constant))):
        raise InputError(f"{place} overflows or is undefined. Numbers must stay below 1e308.")
    return form


class Structure:
    """`nodes` maps each name to its expression, and `exogenous` are the names that are noise."""

    def __init__(self, nodes: dict[str, Node], exogenous: set[str]) -> None:
        self.nodes = nodes
        self.exogenous = exogenous
        self.parents = {key: names_in(node) for key, node in nodes.items()}
        self.forms = {key: checked_affine(node, key) for key, node in nodes.items()}

    @classmethod
    def checked(cls, source: Mapping[str, Nodes], states: States) -> "Structure":
        """From a model's noise, definitions and equations, as they were written."""
        known = {key: None for nodes in source.values() for key in nodes}
        resolver = Resolver(known, states, random=True)
        nodes = {
            key: resolver.resolve(node, f"{section}.{key}")
            for section, written in source.items()
            for key, node in written.items()
        }
        structure = cls(resolver.draws | nodes, {*source["noise"], *resolver.draws})
        for key in source["noise"]:
            if others := [p for p in structure.parents[key] if p not in structure.exogenous]:
                raise InputError(
                    f"noise.{key} uses {listing(others)}, but noise can depend only on noise."
                )
        shapes = {
            k: node.value.probabilities.shape for k, node in nodes.items() if node.op == "table"
        }
        for block in structure.cycles():
            if block[0] in structure.exogenous or shapes.keys() & block:
                raise InputError(
                    f"{listing(block)}: noise and tables cannot be defined in a circle."
                )
        for key, shape in shapes.items():
            for parent, size in zip(structure.parents[key], shape, strict=False):
                if parent in shapes and shapes[parent][-1] != size:
                    raise InputError(
                        f"The table of {key} has {size} entries for {parent}, not one a state."
                    )
        return structure

    def extended(self, effects: dict[str, Node]) -> "Structure":
        """With more names, on which nothing depends."""
        added = Structure(effects, set())
        whole = copy.copy(self)
        whole.nodes = self.nodes | effects
        whole.parents = self.parents | added.parents
        whole.forms = self.forms | added.forms
        whole._blocks = self._blocks + [[key] for key in effects]
        return whole

    def _sorted_blocks(self, names: Names) -> list[Block]:
        """Causes first, and otherwise in the order given."""
        place = {key: k for k, key in enumerate(names)}
        graph = nx.DiGraph({key: filter(place.__contains__, self.parents[key]) for key in names})
        merged = nx.condensation(graph.reverse(copy=False))
        blocks = {k: sorted(merged.nodes[k]["members"], key=place.__getitem__) for k in merged}
        order = nx.lexicographical_topological_sort(merged, key=lambda k: place[blocks[k][0]])
        return [blocks[k] for k in order]

    @cached_property
    def _blocks(self) -> list[Block]:
        return self._sorted_blocks(self.nodes)

    def blocks(self, fixed: Names = ()) -> list[Block]:
        """The names that are not fixed, causes first."""
        fixed = set(fixed)
        blocks = []
        for block in self._blocks:
            if fixed.isdisjoint(block):
                blocks.append(block)
            elif block[1:]:
                blocks += self._sorted_blocks([key for key in block if key not in fixed])
        return blocks

    def is_cycle(self, block: Block) -> bool:
        return len(block) > 1 or block[0] in self.parents[block[0]]

    def cycles(self, fixed: Names = ()) -> list[Block]:
        return list(filter(self.is_cycle, self.blocks(fixed)))

    def ancestors(self, names: Iterable[str], fixed: Names = ()) -> KeysView[str]:
        """The names and all that they depend on, depth first, and no further than fixed ones."""
        reached: dict[str, None] = {}
        stack = list(names)[::-1]
        while stack:
            key = stack.pop()
            if key not in reached and key not in fixed:
                stack += self.parents[key][::-1]
            reached[key] = None
        return reached.keys()

    def blocks_behind(self, names: Names, fixed: Names) -> list[Block]:
        """The blocks that must be solved to get these names."""
        needed = self.ancestors(names, fixed)
        return [block for block in self.blocks(fixed) if block[0] in needed]

    def distributions(self, names: Names) -> list[Distribution]:
        """Of the draws that these names depend on."""
        nodes = map(self.nodes.__getitem__, self.ancestors(names))
        return [node.value for node in nodes if node.op == "draw"]

    @property
    def has_table_equations(self) -> bool:
        """Such a table does not say how its noise acts across interventions."""
        return any(self.nodes[key].op == "table" for key in self.nodes.keys() - self.exogenous)

    @cached_property
    def inputs(self) -> list[str]:
        """The noise that the rest of the model reads directly."""
        inner = (node for key, node in self.nodes.items() if key not in self.exogenous)
        return [key for key in names_in(*inner) if key in self.exogenous]
