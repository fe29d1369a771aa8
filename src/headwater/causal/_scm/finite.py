"""Exact inference in finite models: variable elimination, or listing the noise if that is less."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple, cast

import numpy as np

from headwater.causal._scm.algebra import evaluate
from headwater.causal._scm.solving import check_defined, solve_exactly
from headwater.causal._scm.structure import Structure
from headwater.causal._scm.syntax import Node, name, names_in
from headwater.causal._scm.tables import table_rows
from headwater.core.arrays import Array
from headwater.core.errors import InputError, listing

MAX_STATES = 2**24
_MOST_LISTED = 2**26  # combinations of the noise, times names
_WHOLE = 1024  # an expression with more combinations of inputs is split into its parts

Factor = tuple[list[str], Array]


class IntractableError(InputError):
    """Exact inference cannot be done here; the message says why."""


def _check_size(sizes: Sequence[int], limit: int = MAX_STATES) -> None:
    if (states := math.prod(sizes)) > limit:
        raise IntractableError(
            f"Exact inference needs a table of {states:.3g} states, and the limit is "
            f"{MAX_STATES:,}. Ask about fewer variables, or sample."
        )


def distinct(values: Array) -> tuple[Array, Array]:
    """The values that differ by more than rounding, and which of them each given one is."""
    unique, inverse = np.unique(np.where(np.isfinite(values), values, np.nan), return_inverse=True)
    reach = np.maximum(
        np.abs(unique[1:]), 1e-3 * np.abs(unique[np.isfinite(unique)]).max(initial=0)
    )
    new = np.concatenate([[True], ~(np.diff(unique) <= 3e-14 * reach)])
    tidy = np.array([float(f"{x:.15g}") for x in unique[new]])
    return tidy, (np.cumsum(new) - 1)[inverse]


@dataclass(frozen=True, eq=False)
class FiniteDistribution:
    """`probabilities[i, j, ...]` is the chance of `values[0][i]`, `values[1][j]`, and so on."""

    variables: tuple[str, ...]
    values: tuple[Array, ...]
    probabilities: Array

    def marginal(self, variable: str) -> dict[float, float]:
        """The chance of each value of one variable."""
        if variable not in self.variables:
            raise InputError(f"{variable!r} is not among {listing(self.variables)}.")
        k = self.variables.index(variable)
        chances = np.moveaxis(self.probabilities, k, 0).reshape(len(self.values[k]), -1).sum(axis=1)
        return dict(zip(self.values[k].tolist(), chances.tolist(), strict=True))


def _merged(codes: Array, chances: Array) -> tuple[Array, Array]:
    """The first of each set of equal columns, and each set's total in each row of `chances`."""
    kinds = np.zeros(codes.shape[1], np.int64)
    for row in codes:
        if kinds.max() >= 2**36:
            kinds = np.unique(kinds, return_inverse=True)[1]
        kinds = kinds * (row.max() + 1) + row
    _, first, inverse = np.unique(kinds, return_index=True, return_inverse=True)
    return first, np.array([np.bincount(inverse, row) for row in chances])


class Outcomes(NamedTuple):
    """The joint values that can occur: variable k is `values[k][codes[k, i]]` in outcome i."""

    values: tuple[Array, ...]
    codes: Array
    chances: Array

    @classmethod
    def merged(cls, rows: Any, chances: Array) -> "Outcomes":
        values, codes = zip(*map(distinct, rows), strict=True)
        first, totals = _merged(np.array(codes), chances[None])
        return cls(values, np.array(codes)[:, first], totals[0])

    def at(self, outcome: Any) -> list[Any]:
        return [x[row[outcome]] for x, row in zip(self.values, self.codes, strict=True)]


class _BayesianNetwork:
    def __init__(self, fixed: Mapping[str, float], limit: int) -> None:
        self.limit = limit
        self.domains = {key: np.array([value], float) for key, value in fixed.items()}
        self.factors: list[Factor] = []
        self.serial = count()

    def add(self, scope: list[str], table: Any) -> None:
        varying = [key for key in scope if len(self.domains[key]) > 1]
        self.factors.append((varying, table.reshape([len(self.domains[key]) for key in varying])))

    def grid(self, names: list[str]) -> tuple[dict[str, Array], int]:
        """Every combination of the names' values, flattened."""
        sizes = [len(self.domains[key]) for key in names]
        _check_size(sizes, self.limit)
        total, columns = math.prod(sizes), {}
        for k, key in enumerate(names):
            columns[key] = np.resize(np.repeat(self.domains[key], math.prod(sizes[k + 1 :])), total)
        return columns, total

    def add_function(self, key: str, inputs: list[str], values: Array) -> None:
        self.domains[key], index = distinct(values)
        _check_size([len(values), len(self.domains[key])], self.limit)
        self.add([*inputs, key], index[:, None] == np.arange(len(self.domains[key])))

    def _named(self, node: Node) -> Node:
        if node.op in ("name", "number"):
            return node
        self.add_expression(key := f" part {next(self.serial)}", node)
        return name(key)

    def _split(self, node: Node) -> Node:
        """The same value from few inputs, with a long chain folded two terms at a time."""
        args = [self._named(arg) for arg in node.args]
        if node.op in ("sum", "product", "and", "or") and len(args) > 2:
            total, first = args[0], node.value[0]
            for symbol, arg in zip(node.value[1:], args[1:], strict=True):
                total = self._named(Node(node.op, (total, arg), (first, symbol)))
                first = "+" if node.op == "sum" else first
            return total
        if node.op == "call" and node.value in ("min", "max", "xor"):
            while len(args) > 2:
                args[-2:] = [self._named(node._replace(args=tuple(args[-2:])))]
        return node._replace(args=tuple(args))

    def add_expression(self, key: str, node: Node) -> None:
        if math.prod(len(self.domains[parent]) for parent in names_in(node)) > _WHOLE:
            node = self._split(node)
        columns, total = self.grid(inputs := names_in(node))
        self.add_function(key, inputs, np.broadcast_to(evaluate(node, columns), total))

    def add_node(self, key: str, node: Node) -> None:
        if node.op == "law":
            if (support := node.value.support()) is None:
                raise IntractableError(f"The noise {key.partition(' (')[0]} has endless values.")
            self.domains[key] = support[0]
            self.add([key], support[1])
        elif node.op == "table":
            columns, total = self.grid(inputs := names_in(node))
            row, invalid = table_rows(node.value, [columns[parent] for parent in inputs])
            states = node.value.probabilities.shape[-1]
            rows = node.value.probabilities.reshape(-1, states)[np.broadcast_to(row, total)]
            self.domains[key] = np.arange(states, dtype=float)
            self.add([*inputs, key], rows * ~np.reshape(invalid, (-1, 1)))
        else:
            self.add_expression(key, node)

    def add_cycle(self, structure: Structure, block: list[str], label: str) -> None:
        inputs = list(
            dict.fromkeys(p for key in block for p in structure.parents[key] if p not in block)
        )
        columns, total = self.grid(inputs)
        if (solution := solve_exactly(structure, block, columns, total, label)) is None:
            raise IntractableError(f"The cycle of {listing(block)} is neither linear nor Boolean.")
        self.add(inputs, np.isfinite(solution).all(axis=0))
        for key, values in zip(block, solution, strict=True):
            self.add_function(key, inputs, values)

    def _combine(self, factors: Sequence[Factor], keep: list[str]) -> Array:
        axis = {
            key: k for k, key in enumerate(dict.fromkeys(n for scope, _ in factors for n in scope))
        }
        _check_size([len(self.domains[key]) for key in axis], self.limit)
        scope: list[int] = []
        table, einsum = np.ones(()), cast(Any, np.einsum)
        for names, other in sorted(factors, key=lambda factor: factor[1].size):
            ids = [axis[key] for key in names]
            merged = list(dict.fromkeys([*scope, *ids]))
            scope, table = merged, einsum(table, scope, other.astype(float), ids, merged)
        return einsum(table, scope, [axis[key] for key in keep])

    def eliminate(self, keep: list[str]) -> Array:
        """Sum out all else, always taking next the name whose product is smallest."""
        factors = dict(enumerate(self.factors))
        holders: dict[str, set[int]] = {}
        for k, (scope, _) in factors.items():
            for key in scope:
                holders.setdefault(key, set()).add(k)

        def around(key: str) -> list[str]:
            return list(dict.fromkeys(n for k in sorted(holders[key]) for n in factors[k][0]))

        def cost(key: str) -> int:
            return math.prod(len(self.domains[n]) for n in around(key) if n != key)

        costs, serial = {key: cost(key) for key in holders if key not in keep}, count(len(factors))
        while costs:
            del costs[key := min(costs, key=costs.__getitem__)]
            scope, used, new = [n for n in around(key) if n != key], holders.pop(key), next(serial)
            factors[new] = scope, self._combine([factors.pop(k) for k in sorted(used)], scope)
            for other in scope:
                holders[other] = holders[other] - used | {new}
            costs.update({other: cost(other) for other in scope if other in costs})
        return self._combine(list(factors.values()), [k for k in keep if len(self.domains[k]) > 1])


def _ill_posed(label: str, chance: float) -> InputError:
    return InputError(
        f"Under {label}, with probability {chance:.3g}, a cycle has no unique solution or a table "
        "lacks its parents' values. Change the equations, or do not allow that."
    )


def _eliminated(
    structure: Structure,
    readout: Mapping[str, Node],
    fixed: Mapping[str, float],
    label: str,
    limit: int,
) -> Outcomes:
    if len(readout) > 60:
        raise IntractableError("Exact inference gives the joint of at most 60 variables.")
    wanted = [key for node in readout.values() for key in names_in(node)]
    needed, network = structure.ancestors(wanted, fixed), _BayesianNetwork(fixed, limit)
    for block in structure.blocks(fixed):
        if block[0] in needed and structure.is_cycle(block):
            network.add_cycle(structure, block, label)
        elif block[0] in needed:
            network.add_node(block[0], structure.nodes[block[0]])
    keep: list[str] = []
    for key, node in readout.items():
        if node.op == "name" and node.value not in keep:
            keep.append(node.value)
        else:
            network.add_expression(f" {key}", node)
            keep.append(f" {key}")
    values = [network.domains[key] for key in keep]
    table = network.eliminate(keep).reshape([len(domain) for domain in values])
    if abs(table.sum() - 1) > 1e-11:
        raise _ill_posed(label, 1 - table.sum())
    used = [np.unique(row, return_inverse=True) for row in np.nonzero(table)]
    possible = tuple(x[kept] for x, (kept, _) in zip(values, used, strict=True))
    return Outcomes(possible, np.array([codes for _, codes in used]), table[table != 0])


def _branches(node: Node) -> float:
    if node.op == "table":
        return int((node.value.probabilities > 0).sum(axis=-1).max())
    if node.op != "law":
        return 1
    return len(support[0]) if (support := node.value.support()) else math.inf


def _listed(
    structure: Structure,
    readout: Mapping[str, Node],
    fixed: Mapping[str, float],
    label: str,
    blocks: Sequence[list[str]],
) -> Outcomes:
    """Every combination of the noise, carried through the equations."""
    values = {key: np.array([x], float) for key, x in fixed.items()}
    chances = np.ones(1)

    def tidied(x: Any) -> Array:
        unique, index = distinct(np.broadcast_to(x, len(chances)))
        return unique[index]

    for block in blocks:
        node = structure.nodes[key := block[0]]
        if structure.is_cycle(block):
            if (solution := solve_exactly(structure, block, values, len(chances), label)) is None:
                raise IntractableError(
                    f"The cycle of {listing(block)} is neither linear nor Boolean."
                )
            if (unsolved := ~np.isfinite(solution).all(axis=0)).any():
                raise _ill_posed(label, chances[unsolved].sum())
            values.update(zip(block, map(tidied, solution), strict=True))
        elif node.op in ("law", "table"):
            if node.op == "law":
                (states, table), row = node.value.support(), 0
            else:
                row, invalid = table_rows(node.value, [values[arg.value] for arg in node.args])
                if invalid.any():
                    raise _ill_posed(label, chances[invalid].sum())
                table = node.value.probabilities
                states = np.arange(table.shape[-1], dtype=float)
            rows = table.reshape(-1, len(states))[np.broadcast_to(row, len(chances))]
            old, state = np.nonzero(rows)
            values = {name: x[old] for name, x in values.items()} | {key: states[state]}
            chances = chances[old] * rows[old, state]
        else:
            values[key] = tidied(evaluate(node, values))
    rows = [np.broadcast_to(evaluate(node, values), len(chances)) for node in readout.values()]
    return Outcomes.merged(rows, chances)


def finite_outcomes(
    structure: Structure, readout: Mapping[str, Node], fixed: Mapping[str, float], label: str
) -> Outcomes:
    """The joint distribution of the readout's expressions when some names are fixed."""
    needed = structure.ancestors([k for node in readout.values() for k in names_in(node)], fixed)
    blocks = [block for block in structure.blocks(fixed) if block[0] in needed]
    sizes = [_branches(structure.nodes[block[0]]) for block in blocks]
    combinations = math.prod(sizes) if math.inf not in sizes else math.inf
    can_list = combinations * max(len(needed), len(readout), 4) <= _MOST_LISTED
    try:
        limit = int(combinations) if can_list else MAX_STATES
        found = _eliminated(structure, readout, fixed, label, limit)
    except IntractableError:
        if not can_list:
            raise
        found = _listed(structure, readout, fixed, label, blocks)
    for key, values in zip(readout, found.values, strict=True):
        check_defined(key, values, label)
    return found


def finite_distribution(
    structure: Structure, readout: Mapping[str, Node], fixed: Mapping[str, float], label: str
) -> FiniteDistribution:
    """The same as a table with an axis for each expression."""
    values, codes, chances = finite_outcomes(structure, readout, fixed, label)
    if len(values) > 60:
        raise IntractableError("Exact inference gives the joint of at most 60 variables.")
    _check_size(shape := [len(own) for own in values])
    table = np.zeros(shape)
    table[tuple(codes)] = chances
    return FiniteDistribution(tuple(readout), values, table)


def aligned(a: Outcomes, b: Outcomes) -> tuple[Outcomes, Array, Array]:
    """The outcomes of either, and the chances that each of the two gives them."""
    merged = [distinct(np.concatenate(pair)) for pair in zip(a.values, b.values, strict=True)]
    both = zip(merged, a.values, a.codes, b.codes, strict=True)
    codes = np.array([index[np.r_[i, len(own) + j]] for (_, index), own, i, j in both])
    chances = np.r_[a.chances, 0 * b.chances], np.r_[0 * a.chances, b.chances]
    first, (p, q) = _merged(codes, np.array(chances))
    return Outcomes(tuple(values for values, _ in merged), codes[:, first], p), p, q
