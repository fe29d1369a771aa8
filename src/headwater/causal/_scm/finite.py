"""Exact inference in finite models: variable elimination, or listing the noise if that is less.

Elimination is a contraction of the model's tables, whose order opt_einsum plans.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import opt_einsum
from scipy.linalg import block_diag

from headwater.causal._scm.arithmetic import Rounded, Values, compute
from headwater.causal._scm.refusals import check_known
from headwater.causal._scm.solving import Cycle, check_defined
from headwater.causal._scm.structure import Block, Structure, written_name
from headwater.causal._scm.syntax import Node, combine, name, names_in
from headwater.core.arrays import Array
from headwater.core.errors import InputError, listing

MAX_STATES = 2**24
_MOST_LISTED = 2**26  # combinations of the noise, times names
_MOST_WORK = 512  # operations in all, for each state that the largest table may have
_MOST_AXES = 60  # NumPy's arrays have at most 64
_MOST_UNSPLIT = 1024  # an expression with more combinations of inputs is split into its parts


class IntractableError(InputError):
    """A method cannot be used here; the message says why."""


def _check_size(sizes: Sequence[float], limit: float = MAX_STATES) -> None:
    if math.prod(sizes) > limit:
        raise IntractableError(
            f"Exact inference needs a table of {math.prod(sizes):.3g} states, and the limit is "
            f"{MAX_STATES:,}. Ask about fewer variables, or sample."
        )
    if len(sizes) > _MOST_AXES:
        raise IntractableError(
            f"Exact inference gives the joint of at most {_MOST_AXES} variables."
        )


def distinct(*parts: Rounded) -> tuple[Rounded, Array]:
    """The values that differ by more than rounding, and which of them each given one is."""
    values = np.hstack([part.value for part in parts])
    unique, inverse = np.unique(np.where(np.isinf(values), np.nan, values), return_inverse=True)
    error = np.zeros(len(unique))
    np.fmax.at(error, inverse, np.hstack([part.error for part in parts]))
    new = np.append(True, ~(np.diff(unique) <= error[1:] + error[:-1]))
    return Rounded(unique, error)[new], (new.cumsum() - 1)[inverse]


@dataclass(frozen=True, eq=False)
class FiniteDistribution:
    """`probabilities[i, j, ...]` is the chance of `values[0][i]`, `values[1][j]`, and so on."""

    variables: tuple[str, ...]
    values: tuple[Array, ...]
    probabilities: Array

    def marginal(self, variable: str) -> dict[float, float]:
        """The chance of each value of one variable."""
        check_known([variable], self.variables, "The distribution has no variable")
        k = self.variables.index(variable)
        chances = map(float, map(np.sum, np.moveaxis(self.probabilities, k, 0)))
        return dict(zip(self.values[k].tolist(), chances, strict=True))


class Outcomes(NamedTuple):
    """Joint values and their chances: variable k is `values[k][codes[k, i]]` in outcome i."""

    values: Sequence[Rounded]
    codes: Array
    chances: Array  # (outcomes,), or (distributions, outcomes)

    @classmethod
    def merged(cls, columns: Iterable[Iterable[Rounded]], chances: Array) -> "Outcomes":
        """From outcomes that may repeat. Each variable's values may come in several parts."""
        values, rows = zip(*(distinct(*parts) for parts in columns), strict=True)
        order = np.lexsort(rows[::-1])
        codes = np.array(rows)[:, order]
        first = np.flatnonzero(np.diff(codes, prepend=-1).any(axis=0))
        return cls(values, codes[:, first], np.add.reduceat(chances[..., order], first, axis=-1))

    def at(self, outcome: int) -> list[float]:
        codes = self.codes[:, outcome]
        return [float(x[code].tidied()) for x, code in zip(self.values, codes, strict=True)]

    def beside(self, other: "Outcomes") -> "Outcomes":
        """The outcomes of either, with a row of chances for each of the two."""
        columns = (map(Rounded.__getitem__, side.values, side.codes) for side in (self, other))
        chances = block_diag(self.chances, other.chances)
        return Outcomes.merged(zip(*columns, strict=True), chances)

    def table(self, variables: tuple[str, ...]) -> FiniteDistribution:
        shape = [len(x.value) for x in self.values]
        _check_size(shape)
        probabilities = np.zeros(shape)
        probabilities[*self.codes] = self.chances
        return FiniteDistribution(variables, tuple(x.tidied() for x in self.values), probabilities)


def _choices(key: str, node: Node, values: Values, count: int) -> tuple[Rounded, Array]:
    """The values of a draw or a table, and their chances in each of `count` cases."""
    if node.op == "table":
        rows, row = node.value._select([values[arg.value] for arg in node.args])
        support = np.arange(rows.shape[1]), rows[row]
    elif not (support := node.value.support()):
        raise IntractableError(f"The noise {written_name(key)} has endless values.")
    states, chances = support
    return Rounded.of(states), np.broadcast_to(chances, (count, len(states)))


def _solved(cycle: Cycle) -> tuple[list[Rounded], Array]:
    """A cycle's solution, and a mask of the cases in which it is unique."""
    solution = cycle.solve_exactly()
    if not solution:
        raise IntractableError(
            f"The cycle of {listing(cycle.block)} is neither linear nor Boolean."
        )
    return solution, np.isfinite(solution[0].value)


class _SmallestFirst(opt_einsum.paths.PathOptimizer):
    """The next two tables to multiply are always those whose result is smallest."""

    __call__ = staticmethod(partial(opt_einsum.paths.greedy, cost_fn=lambda size, *_: size))


class _Factors:
    """A Bayesian network as tables over named axes. `domains` holds the values along each axis.

    A name with one value gets no axis. An equation becomes a table of 0 and 1, and a long one
    several small tables, through names for its parts.
    """

    def __init__(self, fixed: Values, limit: float) -> None:
        self.limit = limit
        self.domains = dict(fixed)
        self.factors = [np.ones(()), []]  # each table and then its axes, as `einsum` takes them

    def sizes(self, names: Iterable[str]) -> list[int]:
        return [len(self.domains[key].value) for key in names]

    def varying(self, names: list[str]) -> list[str]:
        return [key for key in names if len(self.domains[key].value) > 1]

    def add(self, scope: list[str], table: Array) -> None:
        scope = self.varying(scope)
        self.factors += 1.0 * table.reshape(self.sizes(scope)), scope

    def grid(self, names: list[str]) -> tuple[Values, int]:
        """Every combination of the names' values, and how many there are."""
        axes = self.varying(names)
        sizes = self.sizes(axes)
        _check_size(sizes, self.limit)
        count = math.prod(sizes)
        indices = dict(zip(axes, np.indices(sizes), strict=True))
        return {k: self.domains[k][np.resize(indices.get(k, 0), count)] for k in names}, count

    def add_function(self, key: str, inputs: list[str], values: Rounded) -> None:
        self.domains[key], index = distinct(values)
        _check_size([len(index), index.max() + 1], self.limit)
        self.add([*inputs, key], index[:, None] == np.arange(index.max() + 1))

    def _named(self, node: Node) -> Node:
        if node.op in ("name", "number"):
            return node
        key = f"part {len(self.domains)}"
        self.domains[key] = Rounded(np.nan)  # reserves the name, while its own parts get theirs
        self.add_expression(key, node)
        return name(key)

    def _split(self, node: Node) -> Node:
        """The same value from few inputs, with a long chain folded two terms at a time."""
        args = list(map(self._named, node.args))
        if node.op in ("sum", "product", "and", "or") and args[2:]:
            total = self._named(Node(node.op, tuple(args[:2]), node.value[:2]))
            for symbol, arg in zip(node.value[2:], args[2:], strict=True):
                total = self._named(combine(total, symbol, arg))
            return total
        while node.value in ("min", "max", "xor") and args[2:]:
            args[-2:] = [self._named(node._replace(args=tuple(args[-2:])))]
        return node._replace(args=tuple(args))

    def add_expression(self, key: str, node: Node) -> None:
        if math.prod(self.sizes(names_in(node))) > _MOST_UNSPLIT:
            node = self._split(node)
        values, count = self.grid(names_in(node))
        self.add_function(key, list(values), compute(node, values).filled(count))

    def add_block(self, structure: Structure, block: Block, label: str) -> None:
        key = block[0]
        node = structure.nodes[key]
        inputs = [p for p in names_in(*(structure.nodes[k] for k in block)) if p not in block]
        if structure.is_cycle(block):
            solution, is_unique = _solved(Cycle(structure, block, *self.grid(inputs), label))
            self.add(inputs, is_unique)
            for member, values in zip(block, solution, strict=True):
                self.add_function(member, inputs, values)
        elif node.op in ("draw", "table"):
            self.domains[key], chances = _choices(key, node, *self.grid(inputs))
            self.add([*inputs, key], chances)
        else:
            self.add_expression(key, node)

    def eliminate(self, keep: list[str]) -> Outcomes:
        """Multiply the tables and sum out all other names, in an order that keeps them small."""
        _check_size(self.sizes(keep), self.limit)
        operands = *self.factors, self.varying(keep)
        for order in (_SmallestFirst(), "greedy"):  # on some networks either is far the better
            path, plan = opt_einsum.contract_path(*operands, optimize=order)
            size = float(max(plan.largest_intermediate, plan.opt_cost / _MOST_WORK))
            if size <= self.limit:
                break
        _check_size([size], self.limit)
        table = opt_einsum.contract(*operands, optimize=path).reshape(self.sizes(keep))
        possible = [np.unique(row, return_inverse=True) for row in table.nonzero()]
        values = [self.domains[key][kept] for key, (kept, _) in zip(keep, possible, strict=True)]
        return Outcomes(values, np.array([codes for _, codes in possible]), table[table != 0])


def _listed(
    structure: Structure, blocks: list[Block], values: dict[str, Rounded], label: str
) -> Array:
    """Carry every combination of the noise through the blocks into `values`; give their chances."""
    chances = np.ones(1)
    for block in blocks:
        key = block[0]
        node = structure.nodes[key]
        if structure.is_cycle(block):
            solution, is_unique = _solved(Cycle(structure, block, values, len(chances), label))
            values.update(zip(block, solution, strict=True))
            chances = chances * is_unique
        elif node.op in ("draw", "table"):
            states, rows = _choices(key, node, values, len(chances))
            case, state = rows.nonzero()
            values.update({other: x[case] for other, x in values.items()})
            values[key] = states[state]
            chances = chances[case] * rows[case, state]
        else:
            values[key] = compute(node, values).filled(len(chances))
    return chances


def _branches(node: Node) -> float:
    """The most values that it can take, once its inputs are known."""
    if node.op == "table":
        return float((node.value.probabilities > 0).sum(axis=-1).max())
    if node.op != "draw":
        return 1.0
    support = node.value.support()
    return len(support[0]) if support else math.inf


def finite_outcomes(
    structure: Structure, settings: dict[str, float], wanted: list[str], label: str
) -> Outcomes:
    """The joint distribution of the wanted names, under an intervention."""
    values = {key: Rounded.of(x).filled(1) for key, x in settings.items()}
    blocks = structure.blocks_behind(wanted, settings)
    combinations = math.prod((_branches(structure.nodes[block[0]]) for block in blocks), start=1.0)
    can_list = combinations * max(len(blocks), len(wanted), 4) <= _MOST_LISTED
    try:
        factors = _Factors(values, combinations if can_list else MAX_STATES)
        for block in blocks:
            factors.add_block(structure, block, label)
        outcomes = factors.eliminate(wanted)
        chances = outcomes.chances
    except IntractableError:
        if not can_list:
            raise
        chances = _listed(structure, blocks, values, label)
        if len(chances):
            outcomes = Outcomes.merged(([values[key]] for key in wanted), chances)
    if chances.sum() < 1 - 1e-11:
        raise InputError(
            f"Under {label}, with probability {1 - chances.sum():.3g}, a cycle has no unique "
            "solution or a table lacks its parents' values. Change the equations, or do not allow "
            "that."
        )
    for key, x in zip(wanted, outcomes.values, strict=True):
        check_defined(key, x, label)
    return outcomes
