"""From a model's expression trees to polynomials, with the places where they are undefined."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import pairwise

import numpy as np
from numpy.random import default_rng

from headwater.causal._scm import syntax
from headwater.causal._scm.arithmetic import FUNCTIONS, evaluate
from headwater.causal._scm.distributions import Distribution
from headwater.causal._scm.finite import IntractableError
from headwater.causal._scm.interventions import Family
from headwater.causal._scm.structure import MAX_EXPONENT, Block, Names, Structure
from headwater.causal._scm.syntax import Node, number, parse
from headwater.causal._symbolic.polynomials import (
    ONE,
    Atom,
    Poly,
    applied,
    atom,
    closure,
    constant,
    inverse,
    of_kind,
    only_adds,
    raised,
    relu,
    single,
    total,
    where_nonzero,
    where_positive,
    where_zero,
)

_MOST_WRITTEN = 40  # atoms in an expression for ω

# Each function's arguments are x, y and z. These are rewritten, to leave few kinds of atom.
_MEANINGS = {
    "abs": "max(x, -x)",
    "ceil": "-floor(-x)",
    "clip": "min(max(x, y), z)",
    "log1p": "log(1 + x)",
    "log2": "log(x)/log(2)",
    "log10": "log(x)/log(10)",
    "sigmoid": "1/(1 + exp(-x))",
    "sign": "(x > 0) - (x < 0)",
    "softplus": "log(1 + exp(x))",
}
_UNDEFINED_WHERE = {
    "acos": "x*x > 1",
    "asin": "x*x > 1",
    "log": "x <= 0",
    "log1p": "x <= -1",
    "log2": "x <= 0",
    "log10": "x <= 0",
    "sqrt": "x < 0",
}
# The atoms that are no function of the language, as it would write them.
_WRITTEN = {"group": "x", "inverse": "1/x", "positive": "x > 0", "power": "x**y", "zero": "x == 0"}

Polys = Mapping[str, Poly]


@dataclass
class Expressions:
    """Translates expressions, inside the branches whose conditions are `guard`.

    `undefined` gathers indicators of a division by 0, a root of a negative number and so on.
    """

    undefined: list[Poly] = field(default_factory=list)
    guard: tuple[Poly, ...] = ()

    def _given(self, condition: Poly) -> "Expressions":
        return replace(self, guard=(*self.guard, condition))

    def _fails(self, where: Poly) -> None:
        where = math.prod(self.guard, start=where)
        if where:
            self.undefined.append(where)

    def _inverse(self, x: Poly) -> Poly:
        self._fails(where_zero(x))
        return inverse(x)

    def _power(self, base: Poly, exponent: Poly) -> Poly:
        power = exponent.offset.simplest()
        if exponent.is_constant and power.denominator <= 2 and abs(power) <= MAX_EXPONENT:
            if power.denominator == 2:
                base = self._call("sqrt", base)
            return raised(self._inverse(base) if power < 0 else base, abs(power.numerator))
        if base.is_constant and base.offset.value > 0:
            return applied("exp", exponent * applied("log", base))
        self._fails(where_positive(-base))
        if not exponent.is_constant or power < 0:
            self._fails(where_zero(base))
        return atom("power", base, exponent)

    def _call(self, title: str, *args: Poly) -> Poly:

        def formula(text: str) -> Poly:
            return Expressions().of(parse(text, title), dict(zip("xyz", args, strict=False)))

        if title in _UNDEFINED_WHERE:
            self._fails(formula(_UNDEFINED_WHERE[title]))
        if title in _MEANINGS:
            return formula(_MEANINGS[title])
        match title:
            case "max":
                return reduce(lambda a, b: b + relu(a - b), args)
            case "min":
                return reduce(lambda a, b: a - relu(a - b), args)
            case "xor":
                return reduce(lambda a, b: a + b - a * b * 2, map(where_nonzero, args))
            case "relu":
                return relu(*args)
        return applied(title, *args)

    def _compared(self, symbol: str, sides: tuple[Poly, Poly]) -> Poly:
        a, b = sides
        gap = b - a if symbol in ("<", ">=") else a - b
        test = where_zero(gap) if symbol in ("==", "!=") else where_positive(gap)
        return test if symbol in ("<", ">", "==") else ONE - test

    def _logic(self, node: Node, values: Polys) -> Poly:
        """A term counts only while the answer is open, so an earlier one can guard it."""
        is_open = ONE
        for arg in node.args:
            false = where_zero(self._given(is_open).of(arg, values))
            is_open *= false if node.op == "or" else ONE - false
        return ONE - is_open if node.op == "or" else is_open

    def opaque(self, kind: str, label: object, args: list[Poly]) -> Poly:
        """A function about which nothing is known, not even where it is defined."""
        self._fails(atom("undefined", *args, label=(kind, label)))
        return atom(kind, *args, label=label)

    def of(self, node: Node, values: Polys) -> Poly:
        op, operands, label = node
        if op in ("and", "or"):
            return self._logic(node, values)
        if op == "call" and label == "where":
            false = where_zero(self.of(operands[0], values))
            branches = zip((ONE - false, false), operands[1:], strict=True)
            return total(c * self._given(c).of(arg, values) for c, arg in branches if c)
        args = [self.of(arg, values) for arg in operands]
        match op:
            case "number":
                return constant(label)
            case "name":
                return values[label]
            case "call":
                return self._call(label, *args)
            case "python":
                _check_repeatable(node)
                if not args:
                    return constant(float(evaluate(node, {})))
                return self.opaque("python", id(label), args)
            case "not":
                return where_zero(*args)
            case "power":
                return self._power(*args)
            case "compare":
                return math.prod(map(self._compared, label[1:], pairwise(args)), start=ONE)
            case "sum":
                return total(-x if s == "-" else x for s, x in zip(label, args, strict=True))
        left = args[0]
        for symbol, right in zip(label[1:], args[1:], strict=True):
            result = left * (right if symbol == "*" else self._inverse(right))
            if symbol == "%":
                result = left - right * applied("floor", result)
            left = result
        return left

    def settings(self, family: Family) -> dict[str, Poly]:
        values = parameters(family)
        return {target: self.of(node, values) for target, node in family.expressions().items()}


def parameters(family: Family) -> dict[str, Poly]:
    return {key: atom("parameter", label=(key, *ends)) for key, ends in family.named_bounds.items()}


def _check_repeatable(node: Node) -> None:
    """A function that draws noise of its own does not give equal values for equal inputs."""
    names = syntax.names_in(node)
    draws = default_rng(0).uniform(0, 2, (len(names), 256))
    draws[:, ::2] = draws[:, ::2] > 1
    values = dict(zip(names, draws, strict=True))
    with suppress(ValueError):
        if np.array_equal(evaluate(node, values), evaluate(node, values), equal_nan=True):
            return
    raise IntractableError("A Python function is random, or fails on trial inputs.")


class Translation:
    """One model under one set of targets, as far as it bears on the `wanted` names.

    `side` is "micro" or "macro". With `any_noise`, each noise that the equations read is a free
    variable without a distribution. `noise` gives the atom of each noise, in the order met.
    """

    def __init__(
        self,
        structure: Structure,
        side: str,
        wanted: Names,
        targets: Names,
        any_noise: bool,
    ) -> None:
        self.structure = structure
        self.free = set(structure.inputs if any_noise else ())
        fixed = self.free.union(targets)
        # Copies of a model meet their names in one order, whatever those are called.
        rank = {key: k for k, key in enumerate(structure.ancestors(wanted, fixed))}
        blocks = [[key] for key in rank if key in self.free] + structure.blocks(fixed)
        self.blocks = [sorted(block, key=rank.__getitem__) for block in blocks if block[0] in rank]
        self.place = {key: k for k, block in enumerate(self.blocks) for key in block}
        self.noise: dict[str, Atom] = {}
        for key in filter(self.place.__contains__, rank):
            op, _, value = structure.nodes[key]
            if key in self.free or op in ("draw", "table"):
                distribution = value if op == "draw" else Distribution("uniform")
                label = key, None if key in self.free else distribution
                (self.noise[key],) = atom(side, label=label).atoms

    def _cycle(self, block: Block, values: Polys, into: Expressions) -> list[Poly]:
        """Solved by elimination if it is linear in its members, and otherwise left as atoms."""
        solution = [atom("member", label=k) for k in range(len(block))]
        values = {**values, **dict(zip(block, solution, strict=True))}
        inner = Expressions()
        equations = [inner.of(self.structure.nodes[key], values) for key in block]
        rows = list(map(Poly.__sub__, equations, solution))
        is_linear = all(only_adds(row, "member") for row in rows)
        while is_linear and not of_kind("member", *inner.undefined):
            row = rows.pop()
            sizes = {k: abs(row.slopes[k].value) for k in of_kind("member", row)}
            if not sizes:
                break
            pivot = max(sizes, key=sizes.__getitem__)
            value = row.solved_for(pivot)
            rows = [poly.replaced(pivot, value) for poly in rows]
            solution = [poly.replaced(pivot, value) for poly in solution]
            if not rows:
                into.undefined += inner.undefined
                return solution
        return [into.opaque("solution", k, equations + inner.undefined) for k in range(len(block))]

    def _table(self, key: str, values: Polys, draw: Poly, into: Expressions) -> Poly:
        """A function of its parents and a uniform draw, which is defined if they are tables."""
        names = self.structure.parents[key]
        table = self.structure.nodes[key].value.probabilities
        label = table.shape, table.round(15).tobytes()
        parents = [values[name] for name in names]
        kinds = {k.kind for parent in parents for k in parent.atoms}
        if kinds.union(self.structure.nodes[name].op for name in names) <= {"table"}:
            return atom("table", *parents, draw, label=label)
        return into.opaque("table", label, [*parents, draw])

    def run(
        self,
        keys: Iterable[str],
        known: Polys,
        into: Expressions,
        noise: Mapping[Atom, Poly],
        passed_on: Callable[[str, Poly], Poly] = lambda _, poly: poly,
    ) -> dict[str, Poly]:
        """The values of `keys`, and of their ancestors short of the known ones.

        `noise` replaces some noise atoms, and `passed_on` is what its effects see of a value.
        """
        needed = set()
        results = {}
        stack = list(keys)
        while stack:
            key = stack.pop()
            if key in known:
                results[key] = known[key]
            elif self.place[key] not in needed:
                needed.add(self.place[key])
                members = set(self.blocks[self.place[key]]) - self.free
                stack += [p for member in sorted(members) for p in self.structure.parents[member]]
        values = dict(results)
        for place in sorted(needed):
            block = self.blocks[place]
            key = block[0]
            node = self.structure.nodes[key]
            if key in self.noise:
                draw = noise.get(self.noise[key], single(self.noise[key]))
                is_table = node.op == "table" and key not in self.free
                polys = [self._table(key, values, draw, into) if is_table else draw]
            elif self.structure.is_cycle(block):
                polys = self._cycle(block, values, into)
            else:
                polys = [into.of(node, values)]
            for key, poly in zip(block, polys, strict=True):
                results[key] = poly
                values[key] = passed_on(key, poly)
        return results


def as_node(poly: Poly) -> Node | None:
    """A polynomial in parameters as an expression; None if it holds what text cannot."""
    nodes: dict[Atom, Node] = {}

    def written(poly: Poly) -> Node:
        products = []
        for monomial in sorted(filter(None, poly)):
            factors = [
                Node("power", (nodes[k], number(n))) if n > 1 else nodes[k] for k, n in monomial
            ]
            product = Node("product", tuple(factors), ("*",) * len(factors))
            products.append(
                (product if factors[1:] else factors[0], float(poly[monomial].simplest()))
            )
        return syntax.weighted_sum(products, float(poly.offset))

    atoms = closure(poly)
    if len(atoms) > _MOST_WRITTEN:
        return None
    for k in atoms:
        kind = k.kind
        inner = tuple(map(written, k.args))
        if kind == "parameter":
            nodes[k] = syntax.name(k.label[0])
        elif kind in FUNCTIONS:
            nodes[k] = Node("call", inner, kind)
        elif kind in _WRITTEN:
            arguments = dict(zip("xy", inner, strict=False))
            nodes[k] = syntax.substitute(parse(_WRITTEN[kind], kind), arguments)
        else:
            return None
    return written(poly)
