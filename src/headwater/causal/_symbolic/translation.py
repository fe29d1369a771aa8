"""From a model's expression trees to polynomials, with the places where they are undefined."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np

from headwater.causal._scm import syntax
from headwater.causal._scm.algebra import FUNCTIONS, evaluate
from headwater.causal._scm.finite import IntractableError
from headwater.causal._scm.interventions import Family
from headwater.causal._scm.laws import Law
from headwater.causal._scm.structure import MAX_EXPONENT, Structure
from headwater.causal._scm.syntax import Node
from headwater.causal._symbolic import polynomials as pl
from headwater.causal._symbolic.polynomials import ONE, Poly
from headwater.causal._symbolic.terms import Terms

_UNIFORM = Law("uniform")  # the noise behind a table
_MOST_WRITTEN = 40  # atoms

Values = Mapping[str, Poly]
Guard = tuple[Poly, ...]  # the conditions under which a branch is taken


class Expressions:
    """`undefined` gathers indicators of a division by 0, a root of a negative number and so on."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.undefined: list[Poly] = []

    def _fails(self, where: Poly, guard: Guard) -> None:
        if where and (where := self.terms.product([where, *guard])):
            self.undefined.append(where)

    def _inverse(self, x: Poly, guard: Guard) -> Poly:
        self._fails(self.terms.zero(x), guard)
        return self.terms.inverse(x)

    def _log(self, x: Poly, guard: Guard) -> Poly:
        self._fails(pl.subtract(ONE, self.terms.positive(x)), guard)
        return self.terms.function("log", x)

    def _power(self, base: Poly, exponent: Poly, guard: Guard) -> Poly:
        terms = self.terms
        power = exponent[()].simplest() if exponent.keys() == {()} else None
        if not exponent:
            return ONE
        if power is not None and power.denominator <= 2 and abs(power) <= MAX_EXPONENT:
            if power.denominator == 2:
                base = self._call("sqrt", [base], guard)
            if power < 0:
                base = self._inverse(base, guard)
            return terms.raised(base, abs(power.numerator))
        if pl.is_constant(base) and pl.offset(base) > 0:
            return terms.function("exp", terms.times(exponent, terms.function("log", base)))
        self._fails(terms.positive(pl.negative(base)), guard)
        if power is None or power < 0:
            self._fails(terms.zero(base), guard)
        return terms.atom("power", None, base, exponent)

    def _call(self, title: str, args: list[Poly], guard: Guard) -> Poly:
        terms, x = self.terms, args[0]

        def larger(a: Poly, b: Poly) -> Poly:
            return pl.add(b, terms.relu(pl.subtract(a, b)))

        def smaller(a: Poly, b: Poly) -> Poly:
            return pl.subtract(a, terms.relu(pl.subtract(a, b)))

        def unlike(a: Poly, b: Poly) -> Poly:
            return pl.add(a, b, pl.scaled(terms.times(a, b), -2))

        match title:
            case "max" | "min":
                return reduce(larger if title == "max" else smaller, args)
            case "clip":
                return smaller(larger(x, args[1]), args[2])
            case "abs":
                return larger(x, pl.negative(x))
            case "relu" | "sign":
                return terms.relu(x) if title == "relu" else terms.sign(x)
            case "xor":
                return reduce(unlike, map(terms.truth, args))
            case "ceil":
                return pl.negative(terms.function("floor", pl.negative(x)))
            case "sigmoid":
                return terms.inverse(pl.add(ONE, terms.function("exp", pl.negative(x))))
            case "softplus":
                return terms.function("log", pl.add(ONE, terms.function("exp", x)))
            case "log" | "log1p":
                return self._log(x if title == "log" else pl.add(ONE, x), guard)
            case "log2" | "log10":
                return pl.scaled(self._log(x, guard), 1 / np.log(int(title[3:])))
            case "sqrt":
                self._fails(terms.positive(pl.negative(x)), guard)
            case "asin" | "acos":
                self._fails(terms.positive(pl.subtract(terms.times(x, x), ONE)), guard)
        return terms.function(title, x)

    def _compared(self, symbol: str, a: Poly, b: Poly) -> Poly:
        gap = pl.subtract(b, a) if symbol in ("<", ">=") else pl.subtract(a, b)
        test = self.terms.zero(gap) if symbol in ("==", "!=") else self.terms.positive(gap)
        return test if symbol in ("<", ">", "==") else pl.subtract(ONE, test)

    def _logic(self, node: Node, values: Values, guard: Guard) -> Poly:
        """A term counts only while the answer is open, so an earlier one can guard it."""
        still_open = ONE
        for arg in node.args:
            false = self.terms.zero(self.of(arg, values, (*guard, still_open)))
            goes_on = false if node.op == "or" else pl.subtract(ONE, false)
            still_open = self.terms.times(still_open, goes_on)
        return pl.subtract(ONE, still_open) if node.op == "or" else still_open

    def opaque(self, kind: str, label: Any, args: list[Poly], guard: Guard = ()) -> Poly:
        """A function about which nothing is known, not even where it is defined."""
        self._fails(self.terms.atom("undefined", (kind, label), *args), guard)
        return self.terms.atom(kind, label, *args)

    def of(self, node: Node, values: Values, guard: Guard = ()) -> Poly:
        terms = self.terms
        if node.op in ("number", "name"):
            return pl.constant(node.value) if node.op == "number" else values[node.value]
        if node.op in ("and", "or"):
            return self._logic(node, values, guard)
        if (node.op, node.value) == ("call", "where"):
            false = terms.zero(self.of(node.args[0], values, guard))
            branches = zip((pl.subtract(ONE, false), false), node.args[1:], strict=True)
            return pl.add(
                *(terms.times(c, self.of(arg, values, (*guard, c))) for c, arg in branches if c)
            )
        args = [self.of(arg, values, guard) for arg in node.args]
        match node.op:
            case "call":
                return self._call(node.value, args, guard)
            case "python":
                _check_repeatable(node)
                if not args:
                    return pl.constant(float(evaluate(node, {})))
                return self.opaque("python", id(node.value), args, guard)
            case "not":
                return terms.zero(args[0])
            case "power":
                return self._power(args[0], args[1], guard)
            case "compare":
                pairs = zip(node.value[1:], pairwise(args), strict=True)
                return terms.product(self._compared(symbol, *pair) for symbol, pair in pairs)
            case "sum":
                signed = zip(node.value, args, strict=True)
                return pl.add(*(pl.negative(arg) if s == "-" else arg for s, arg in signed))
        total = args[0]
        for symbol, arg in zip(node.value[1:], args[1:], strict=True):
            result = terms.times(total, arg if symbol == "*" else self._inverse(arg, guard))
            if symbol == "%":
                result = pl.subtract(total, terms.times(arg, terms.function("floor", result)))
            total = result
        return total

    def settings(self, family: Family) -> dict[str, Poly]:
        parameters = {key: self.terms.atom("parameter", key) for key in family.parameters}
        return {target: self.of(node, parameters) for target, node in family.expressions().items()}


def _check_repeatable(node: Node) -> None:
    """A function that draws noise of its own does not give equal values for equal inputs."""
    draws = np.random.default_rng(0).uniform(0, 2, (len(node.args), 256))
    draws[:, ::2] = draws[:, ::2] > 1
    names = [str(k) for k in range(len(draws))]
    call, values = (
        node._replace(args=tuple(map(syntax.name, names))),
        dict(zip(names, draws, strict=True)),
    )
    try:
        repeats = np.array_equal(evaluate(call, values), evaluate(call, values), equal_nan=True)
    except ValueError:
        repeats = False
    if not repeats:
        raise IntractableError("A Python function is random, or fails on trial inputs.")


class Translation:
    """One model under one set of targets, as far as it bears on the `wanted` names.

    With `lawless`, each noise that the equations read is a free variable without a law.
    """

    def __init__(
        self,
        terms: Terms,
        structure: Structure,
        side: str,
        wanted: Iterable[str],
        targets: Collection[str],
        lawless: bool = False,
    ) -> None:
        self.terms, self.structure, self.side = terms, structure, side
        self.free = set(structure.inputs) if lawless else set()
        fixed = self.free | set(targets)
        # Copies of a model meet their names in one order, whatever those are called.
        self.rank: dict[str, int] = {}
        stack = list(wanted)[::-1]
        while stack:
            if (key := stack.pop()) not in self.rank:
                self.rank[key] = len(self.rank)
                stack += [] if key in fixed else structure.parents[key][::-1]
        blocks = [[key] for key in self.rank if key in self.free] + structure.blocks(fixed)
        self.blocks = [sorted(b, key=self.rank.__getitem__) for b in blocks if b[0] in self.rank]
        self.place = {key: k for k, block in enumerate(self.blocks) for key in block}
        self.noise: dict[str, int] = {}
        for key in filter(self.place.__contains__, self.rank):
            node = structure.nodes[key]
            if key in self.free or node.op in ("law", "table"):
                law = None if key in self.free else node.value if node.op == "law" else _UNIFORM
                (self.noise[key],) = pl.atoms_in(terms.atom(side, (key, law)))

    def _cycle(self, block: list[str], values: dict[str, Poly], into: Expressions) -> list[Poly]:
        """Solved by elimination if it is linear in its members, and otherwise left as atoms."""
        members = [self.terms.atom("member", k) for k in range(len(block))]
        local, inner = values | dict(zip(block, members, strict=True)), Expressions(self.terms)
        equations = [inner.of(self.structure.nodes[key], local) for key in block]
        rows, solution = list(map(pl.subtract, equations, members)), members
        while rows and not self.terms.of_kind("member", *inner.undefined):
            free = self.terms.additive(row := rows.pop(), "member")
            if not free or free != self.terms.of_kind("member", row):
                break
            if any(
                self.terms.additive(r, "member") != self.terms.of_kind("member", r) for r in rows
            ):
                break
            pivot = max(free, key=lambda k: abs(pl.linear_terms(row)[k].value))
            value = pl.solved_for(pivot, row)
            rows, solution = ([pl.replaced(p, pivot, value) for p in ps] for ps in (rows, solution))
            if not rows:
                into.undefined += inner.undefined
                return solution
        return [into.opaque("solution", k, equations + inner.undefined) for k in range(len(block))]

    def _table(self, key: str, values: Values, draw: Poly, into: Expressions) -> Poly:
        node = self.structure.nodes[key]
        table = node.value.probabilities
        label, parents = (
            (table.shape, table.round(15).tobytes()),
            [values[a.value] for a in node.args],
        )
        kinds = (self.terms.atoms[k].kind for parent in parents for k in pl.atoms_in(parent))
        sources = (self.structure.nodes[arg.value].op for arg in node.args)
        if {*kinds, *sources} <= {"table"}:
            return self.terms.atom("table", label, *parents, draw)
        return into.opaque("table", label, [*parents, draw])

    def run(
        self,
        keys: Iterable[str],
        known: Values,
        into: Expressions,
        noise: Mapping[int, Poly],
        passed_on: Callable[[str, Poly], Poly] = lambda _, poly: poly,
    ) -> dict[str, Poly]:
        """The values of `keys`, and of their ancestors short of the known ones.

        `noise` replaces some noise atoms, and `passed_on` is what its effects see of a value.
        """
        needed: set[int] = set()
        stack, values = list(keys), {}
        while stack:
            if (key := stack.pop()) in known:
                values[key] = known[key]
            elif (place := self.place[key]) not in needed:
                needed.add(place)
                inner = (key for key in self.blocks[place] if key not in self.free)
                stack += [parent for key in inner for parent in self.structure.parents[key]]
        found = dict(values)
        for block in (self.blocks[place] for place in sorted(needed)):
            node, atom = self.structure.nodes[key := block[0]], self.noise.get(key)
            if atom is not None:
                draw = noise.get(atom, pl.single(atom))
                is_table = node.op == "table" and key not in self.free
                polys = [self._table(key, values, draw, into) if is_table else draw]
            elif self.structure.is_cycle(block):
                polys = self._cycle(block, values, into)
            else:
                polys = [into.of(node, values)]
            for key, poly in zip(block, polys, strict=True):
                found[key], values[key] = poly, passed_on(key, poly)
        return found


def as_node(terms: Terms, poly: Poly) -> Node | None:
    """A polynomial in parameters as an expression; None if it holds what text cannot."""
    nodes: dict[int, Node] = {}

    def written(poly: Poly) -> Node:
        products = {}
        for monomial in sorted(filter(None, poly)):
            factors = [
                nodes[k] if n == 1 else Node("power", (nodes[k], syntax.number(n)))
                for k, n in monomial
            ]
            product = Node("product", tuple(factors), ("*",) * len(factors))
            products[str(monomial)] = (product if factors[1:] else factors[0]), poly[monomial]
        weights = [(key, float(ball.simplest())) for key, (_, ball) in products.items()]
        total = syntax.weighted_sum(weights, pl.offset(poly))
        return syntax.substitute(total, {key: node for key, (node, _) in products.items()})

    if len(closure := terms.closure(poly)) > _MOST_WRITTEN:
        return None
    for k in closure:
        kind, label, args, _ = terms.atoms[k]
        inner = tuple(map(written, args))
        match kind:
            case "parameter":
                nodes[k] = syntax.name(label)
            case "group":
                nodes[k] = inner[0]
            case "positive" | "zero":
                symbol = ">" if kind == "positive" else "=="
                nodes[k] = Node("compare", (*inner, syntax.number(0)), ("<", symbol))
            case "inverse":
                nodes[k] = Node("product", (syntax.number(1), *inner), ("*", "/"))
            case "power":
                nodes[k] = Node("power", inner)
            case _ if kind in FUNCTIONS:
                nodes[k] = Node("call", inner, kind)
            case _:
                return None
    return written(poly)
