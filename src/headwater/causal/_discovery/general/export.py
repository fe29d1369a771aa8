"""Fitted mechanisms, written as the equations of an `SEM`."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from headwater.causal._discovery.general.fitted import FittedGraph
from headwater.causal._discovery.general.mechanisms import Categorical, Numeric
from headwater.causal._discovery.general.terms import Kind
from headwater.causal._scm import syntax
from headwater.causal._scm.distributions import Table
from headwater.causal._scm.sem import SEM
from headwater.causal.equations import noise_like, variable_names
from headwater.causal.measurements import fresh, is_coarse
from headwater.core.arrays import Array


def _sum(terms: Iterable[tuple[str, Any]], constant: Any = 0.0) -> str:
    """Each text is a name, or in brackets."""
    parts = [f"{syntax.spell(float(weight))}*{text}" for text, weight in terms if weight]
    parts += [syntax.spell(float(constant))] * bool(constant or not parts)
    return " + ".join(parts).replace("+ -", "- ")


def _squashed(z: str) -> str:
    return f"({z}/sqrt(1 + {z}**2/9))"


def _spread_feature(z: str, even: int) -> str:
    return f"log1p({z}**2/3)" if even else _squashed(z)


class _Writer:
    def __init__(self, fitted: FittedGraph) -> None:
        self.fitted, self.study, self.terms = fitted, fitted.search.study, fitted.search.terms
        self.names = variable_names(self.study.names)
        self.taken, count = set(self.names), self.study.count
        for node in range(count, self.terms.nodes):
            self.names.append(fresh(f"{self.names[node % count]}_lag{node // count}", self.taken))
        self.equations: dict[str, Any] = {}
        self.noise: dict[str, Any] = {}
        self.definitions: dict[str, Any] = {}
        self.defined: dict[str, str] = {}
        self.shocks: dict[int, tuple[str, Array]] = {}  # each noise, as text and on every row

    def define(self, stem: str, value: Any) -> str:
        if stem not in self.defined:
            self.defined[stem] = fresh(stem, self.taken)
            self.definitions[self.defined[stem]] = value
        return self.defined[stem]

    def states(self, node: int) -> tuple[Any, ...]:
        return self.study.states[node % self.study.count]

    def keeps_codes(self, node: int) -> bool:
        states = self.states(node)
        return isinstance(states[0], str) or states == tuple(range(len(states)))

    def code(self, node: int) -> str:
        """A categorical node's state, as its number from 0."""
        name, states = self.names[node], self.states(node)
        if self.keeps_codes(node):
            return name
        middles = np.add(states[1:], states[:-1]) / 2
        return self.define(
            f"code_{name}", " + ".join(f"({name} > {syntax.spell(float(x))})" for x in middles)
        )

    def working(self, node: int) -> str:
        offset = self.terms.offsets.get(node % self.study.count)
        name = self.names[node]
        return (
            name if offset is None else f"log({name}{f' + {syntax.spell(offset)}' * bool(offset)})"
        )

    def standard(self, node: int) -> str:
        value, scale = (
            self.code(node) if self.states(node) else self.working(node),
            self.terms.scale[node],
        )
        return self.define(
            f"z_{self.names[node]}", _sum([(value, 1 / scale)], -self.terms.mean[node] / scale)
        )

    def combination(self, at: Sequence[int], weights: Array, constant: float) -> str:
        """A weighted sum of terms, under the reference condition."""
        parts: dict[str, float] = {}
        for term, weight in zip(at, weights, strict=True):
            kind, node, detail = self.terms.terms[term]
            pieces: list[tuple[str, Any]] = []
            if kind == Kind.LINEAR:
                pieces = [(self.working(node), 1 / self.terms.scale[node])]
                constant -= weight * self.terms.mean[node] / self.terms.scale[node]
            elif kind == Kind.SHIFT:
                constant += weight * (detail == self.fitted.reference)
            elif kind == Kind.STATE:
                pieces = [(f"({self.code(node)} == {detail})", 1)]
            elif kind == Kind.PRODUCT:
                pieces = [(f"({self.standard(node)}*{self.standard(detail)})", 1)]
            else:
                z, (level, slope, *powers) = self.standard(node), self.terms.recipes[node][detail]
                w = self.define(f"w_{self.names[node]}", _squashed(z))
                pieces = [(z, slope), *((f"{w}**{k}", x) for k, x in enumerate(powers, 2))]
                constant += weight * level
            for text, share in pieces:
                parts[text] = parts.get(text, 0.0) + weight * share
        return _sum(parts.items(), constant)

    def size(self, child: int, fit: Numeric) -> str:
        if fit.spread is None:
            return ""
        parts, constant = [], fit.spread.constant
        for (term, form), weight in zip(fit.features, fit.spread.weights, strict=True):
            if term < 0:
                index = self.combination(
                    fit.terms.tolist(), fit.spread.mean[1:], fit.spread.mean[0]
                )
                parts.append(
                    (_spread_feature(self.define(f"m_{self.names[child]}", index), form), weight)
                )
            elif form == 2:
                parts.append((f"({self.combination([term], np.ones(1), 0.0)})", weight))
            else:
                parts.append((_spread_feature(self.standard(term), form), weight))
        return f"exp({_sum(parts, constant)})*"

    def shock(self, child: int, fit: Numeric, partners: Sequence[int]) -> str:
        """Its noise, of which a hidden cause shares a part with each earlier partner."""
        rows = self.fitted.search.rows(self.fitted.apart(child))
        whole, parts = np.zeros(len(self.study.values)), []
        whole[rows] = left = fit.noise * self.terms.scale[child]
        if known := [self.shocks[k] for k in partners if k in self.shocks]:
            design = np.column_stack([values[rows] for _, values in known])
            weights = np.linalg.lstsq(design, left)[0]
            parts, left = (
                [(f"({text})", x) for (text, _), x in zip(known, weights, strict=True)],
                left - design @ weights,
            )
        text = syntax.show(noise_like(self.names[child], left, self.taken, self.noise))
        text = f"{_sum(parts)} + {text}" if parts else text
        self.shocks[child] = text, whole
        return text

    def set_numeric(self, node: int, text: str) -> None:
        column, offset = self.study.values[:, node], self.terms.offsets.get(node % self.study.count)
        if offset is not None:
            text = f"max(exp({text}) - {syntax.spell(offset)}, 0)" if offset else f"exp({text})"
        if is_coarse(column) and (column == column.round()).all():
            text = f"max(round({text}), 0)" if column.min() >= 0 else f"round({text})"
        self.equations[self.names[node]] = text

    def numeric(self, child: int, fit: Numeric, partners: Sequence[int]) -> None:
        scale, size = self.terms.scale[child], self.size(child, fit)
        constant = fit.intercept * scale + self.terms.mean[child]
        mean, shock = (
            self.combination(fit.terms.tolist(), fit.weights * scale, constant),
            self.shock(child, fit, partners),
        )
        self.set_numeric(
            child, f"{mean} + {size}({shock})" if size else f"{mean} + {shock}".replace("+ -", "- ")
        )

    def set_categorical(self, node: int, table: Table) -> None:
        name, states = self.names[node], self.states(node)
        if self.keeps_codes(node):
            named = states if isinstance(states[0], str) else ()
            self.equations[name] = Table(table.probabilities, table.parents, named)
        else:
            drawn = self.define(f"state_{name}", table)
            self.equations[name] = _sum((f"({drawn} == {k})", x) for k, x in enumerate(states))

    def categorical(self, child: int, fit: Categorical) -> None:
        parents, name = self.fitted.graph.parents[child], self.names[child]
        if not len(fit.terms):
            shape = self.terms.levels[[*parents, child]]
            self.set_categorical(
                child, Table(fit.weights.reshape(shape), [self.code(k) for k in parents])
            )
            return
        utilities = [  # the state with the greatest is a draw from the logit
            self.define(
                f"u{k}_{name}",
                f"{self.combination(fit.terms.tolist(), x[1:], x[0])} + gumbel(0, 1)",
            )
            for k, x in enumerate(fit.weights.T)
        ]
        most = self.define(f"most_{name}", f"max({', '.join(utilities)})")
        drawn = self.define(
            f"drawn_{name}", _sum((f"({u} == {most})", k) for k, u in enumerate(utilities))
        )
        self.set_categorical(child, Table(np.eye(len(utilities)), [drawn]))

    def past(self) -> None:
        """The earlier values that are causes. Numbers keep their covariance."""
        count = self.study.count
        nodes = (count + np.flatnonzero(self.fitted.mask[:, count:].any(axis=0))).tolist()
        numeric = [node for node in nodes if not self.states(node)]
        standard = self.terms.standard[numeric]
        factor = np.linalg.cholesky(
            standard @ standard.T / standard.shape[1] + 1e-10 * np.eye(len(numeric))
        )
        draws = [fresh(f"E_{self.names[node]}", self.taken) for node in numeric]
        self.noise |= dict.fromkeys(draws, "normal(0, 1)")
        for node, row in zip(numeric, factor, strict=True):
            self.set_numeric(
                node,
                _sum(zip(draws, row * self.terms.scale[node], strict=True), self.terms.mean[node]),
            )
        for node in sorted({*nodes} - {*numeric}):
            counts = np.bincount(self.terms.codes[node], minlength=self.terms.levels[node])
            self.set_categorical(node, Table(counts / counts.sum()))


def fitted_model(fitted: FittedGraph, confounded: Sequence[tuple[int, int]]) -> SEM:
    writer = _Writer(fitted)
    writer.past()
    for child in fitted.graph.order:
        if isinstance(fit := fitted.fits[child], Numeric):
            partners = [sum(pair) - child for pair in confounded if child in pair]
            writer.numeric(child, fit, partners)
        else:
            writer.categorical(child, fit)
    equations = {name: writer.equations[name] for name in writer.names if name in writer.equations}
    return SEM(equations, writer.noise, definitions=writer.definitions)
