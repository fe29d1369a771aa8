"""A model as one graph of named expressions: its variables, noise and definitions alike."""

import inspect
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import networkx as nx
import numpy as np

from headwater.causal._scm import syntax
from headwater.causal._scm.algebra import FUNCTIONS, ONE_NUMBER, Affine, affine
from headwater.causal._scm.laws import SIGNATURES, standardise
from headwater.causal._scm.states import state_number, warn_of_arithmetic, warn_of_numbers
from headwater.causal._scm.syntax import Node
from headwater.causal._scm.tables import Table
from headwater.core.errors import InputError, listing, suggestion

MAX_EXPONENT = 1000
CONSTANTS = {"pi": math.pi, "true": 1.0, "false": 0.0, "True": 1.0, "False": 0.0}


def to_node(given: Any, place: str) -> Node:
    """From text, a number, a table, or a function whose parameters are named after its inputs."""
    if isinstance(given, Node):
        return given
    if isinstance(given, str):
        return syntax.parse(given, place)
    if isinstance(given, Table):
        table = given._checked(place)
        return Node("table", tuple(map(syntax.name, table.parents)), table)
    if isinstance(given, int | float | np.number) and -1e308 < given < 1e308:
        return syntax.number(float(given))
    if not callable(given):
        raise InputError(
            f"{place} is {given!r:.60}; it must be an expression in quotes, or a number."
            + (f" {ONE_NUMBER}" if isinstance(given, list | tuple | np.ndarray) else "")
        )
    inputs = [p.name for p in inspect.signature(given).parameters.values() if p.default is p.empty]
    return Node("python", tuple(map(syntax.name, inputs)), given)


class Resolver:
    """Checks names and calls, and gives each law that is written a node of its own in `laws`."""

    def __init__(
        self, known: Collection[str], states: Mapping[str, Sequence[str]], random: bool
    ) -> None:
        self.known, self.states, self.random = known, states, random
        self.laws: dict[str, Node] = {}

    def resolve(self, node: Node, owner: str, place: str) -> Node:
        if node.op == "number":
            return node
        if node.op == "name" and node.value in self.known:
            warn_of_arithmetic(node.value, self.states, place)
            return node
        if node.op == "name":
            if node.value in CONSTANTS:
                return syntax.number(CONSTANTS[node.value])
            raise InputError(
                f"{place} uses {node.value!r}, which is not defined there."
                + (
                    suggestion(node.value, self.known)
                    or f" Known are {listing(self.known) or 'none'}."
                )
            )
        if node.op == "text":
            raise InputError(
                f"{place}: {node.value!r} can only be compared with a table's variable."
            )
        if node.op == "compare" and (resolved := self._state_test(node, place)):
            return resolved
        if node.op == "table" and all(arg.value in self.known for arg in node.args):
            return node
        node = node._replace(args=tuple(self.resolve(arg, owner, place) for arg in node.args))
        if (
            node.op == "power"
            and (form := affine(node.args[1]))
            and not abs(form[1]) <= MAX_EXPONENT
        ):
            raise InputError(
                f"{place} has the power {form[1]:g}, and the limit is ±{MAX_EXPONENT}."
            )
        return self._call(node, owner, place) if node.op == "call" else node

    def _state_test(self, node: Node, place: str) -> Node | None:
        """A comparison of a name with a state, or a test of its equality with a number."""
        names = [arg.value for arg in node.args if arg.op == "name" and arg.value in self.known]
        if len(node.args) != 2 or len(names) != 1:
            return None
        (other,) = (arg for arg in node.args if arg != syntax.name(names[0]))
        if other.op == "text":
            position = state_number(names[0], other.value, self.states, place)
            return node._replace(args=tuple(position if a is other else a for a in node.args))
        if other.op == "number" and node.value[1] in ("==", "!="):
            warn_of_numbers(names[0], [other.value], self.states, place)
            return node
        return None

    def _call(self, node: Node, owner: str, place: str) -> Node:
        if node.value in FUNCTIONS:
            needed = FUNCTIONS[node.value][1]
            if len(node.args) != needed and (needed or len(node.args) < 2):
                raise InputError(
                    f"{place}: {node.value} takes {needed or '2 or more'} argument(s), not "
                    f"{len(node.args)}."
                )
            return node
        if node.value not in SIGNATURES:
            known = [*FUNCTIONS, *SIGNATURES]
            hint = suggestion(node.value, known) or f" There are {listing(known, 60)}."
            raise InputError(f"{place}: there is no function or law {node.value!r}.{hint}")
        if not self.random:
            raise InputError(f"{place} cannot be random, so it cannot use {node.value}.")
        law, location, scale = standardise(node, place)
        self.laws[key := f"{owner} (draw {len(self.laws)})"] = Node("law", (), law)
        # uniform's `low` is in both location and scale, and must not double at each nesting.
        if (form := affine(scale)) and not form[0]:
            scale = syntax.number(form[1])
        elif law.family == "uniform" and node.value == "uniform" and location.args:
            rest = Node("sum", (syntax.number(1), syntax.name(key)), ("+", "-"))
            location, scale = Node("product", (location, rest), ("*", "*")), scale.args[0]
        scaled = Node("product", (scale, syntax.name(key)), ("*", "*"))
        return Node("sum", (location, scaled), ("+", "+"))


def checked_affine(node: Node, place: str) -> Affine | None:
    form = affine(node)
    if form and not all(map(math.isfinite, (*form[0].values(), form[1]))):
        raise InputError(f"{place} overflows or is undefined. Numbers must stay below 1e308.")
    return form


class Structure:
    """`nodes` maps each name to its expression; `exogenous` are those that are noise."""

    def __init__(self, nodes: dict[str, Node], exogenous: set[str]) -> None:
        self.nodes, self.exogenous = nodes, exogenous
        self.parents = {key: syntax.names_in(node) for key, node in nodes.items()}
        self.forms = {key: checked_affine(node, key) for key, node in nodes.items()}

    @cached_property
    def graph(self) -> Any:
        graph = nx.DiGraph()
        graph.add_nodes_from(self.nodes)
        graph.add_edges_from((p, key) for key, parents in self.parents.items() for p in parents)
        return graph

    @cached_property
    def _blocks(self) -> list[list[str]]:
        return self._sorted_blocks(self.graph)

    def _sorted_blocks(self, graph: Any) -> list[list[str]]:
        place = {key: k for k, key in enumerate(self.nodes)}
        merged = nx.condensation(graph)
        blocks = {k: sorted(merged.nodes[k]["members"], key=place.__getitem__) for k in merged}
        order = nx.lexicographical_topological_sort(merged, key=lambda k: place[blocks[k][0]])
        return [blocks[k] for k in order]

    @property
    def has_table_equations(self) -> bool:
        """Such a table does not say how its noise acts across interventions."""
        return any(n.op == "table" and key not in self.exogenous for key, n in self.nodes.items())

    def is_cycle(self, block: Sequence[str]) -> bool:
        return len(block) > 1 or block[0] in self.parents[block[0]]

    @cached_property
    def _cycles(self) -> list[list[str]]:
        return [block for block in self._blocks if self.is_cycle(block)]

    def _without(self, block: list[str], fixed: Collection[str]) -> list[list[str]]:
        free = [key for key in block if key not in fixed]
        if len(free) == len(block):
            return [block]
        return self._sorted_blocks(self.graph.subgraph(free)) if free else []

    def blocks(self, fixed: Collection[str] = ()) -> list[list[str]]:
        """The names that are not fixed, causes first; a cycle's members are one block."""
        return [part for block in self._blocks for part in self._without(block, fixed)]

    def cycles(self, fixed: Collection[str] = ()) -> list[list[str]]:
        parts = (part for block in self._cycles for part in self._without(block, fixed))
        return [part for part in parts if self.is_cycle(part)]

    def ancestors(self, names: Iterable[str], fixed: Collection[str] = ()) -> set[str]:
        """The names and all that they depend on, going no further than fixed ones."""
        found, stack = set(names), list(names)
        while stack:
            if (key := stack.pop()) not in fixed:
                stack += (new := [p for p in self.parents[key] if p not in found])
                found.update(new)
        return found

    @cached_property
    def inputs(self) -> list[str]:
        """The noise that the rest of the model reads directly."""
        inner = (key for key in self.nodes if key not in self.exogenous)
        return list(
            dict.fromkeys(p for key in inner for p in self.parents[key] if p in self.exogenous)
        )
