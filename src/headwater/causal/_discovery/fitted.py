"""A graph with its mechanisms fitted: the noise that they leave, and their equations as an SEM."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
from numpy.random import Generator, default_rng
from scipy import special

from headwater.causal._discovery.columns import State
from headwater.causal._discovery.mechanisms import (
    CategoricalFit,
    Kind,
    NumericFit,
    Rows,
    covariance,
)
from headwater.causal._discovery.search import Graph, GraphSearch, Regimes
from headwater.causal._scm import syntax
from headwater.causal._scm.distributions import Table
from headwater.causal._scm.sem import SEM
from headwater.causal.equations import added, noise_like, variable_names, written_sum
from headwater.causal.measurements import fresh, is_coarse, z_scores
from headwater.core.arrays import Array


def _noise(fit: NumericFit | CategoricalFit, states: Array, rng: Generator) -> Array:
    """A category's noise is a random point within its share of probability, as a normal score."""
    if isinstance(fit, NumericFit):
        return z_scores(fit.noise)
    if fit.probabilities is None:
        return rng.normal(size=len(states))
    at = np.arange(len(states)), states
    share = fit.probabilities.cumsum(axis=1)[at] - rng.random(len(states)) * fit.probabilities[at]
    return special.ndtri(np.clip(share, 1e-9, 1 - 1e-9))


class FittedGraph:
    def __init__(self, search: GraphSearch, graph: Graph) -> None:
        self.search = search
        self.graph = graph
        self.study = search.study
        self.terms = search.terms

    @cached_property
    def regimes(self) -> list[Regimes]:
        return [self.search.regimes(*family) for family in enumerate(self.graph.parents)]

    def apart(self, child: int) -> tuple[int, ...]:
        """The conditions in which the variable's usual mechanism does not hold."""
        return self.search.unless_all(self.regimes[child].apart)

    def rows(self, child: int) -> Rows:
        """Those in which it does."""
        return self.search.rows(self.apart(child))

    @cached_property
    def fits(self) -> list[NumericFit | CategoricalFit]:
        """Each variable's usual mechanism."""
        return [
            self.search.mechanisms.fit(child, parents, self.rows(child))
            for child, parents in enumerate(self.graph.parents)
        ]

    @cached_property
    def numeric(self) -> dict[int, NumericFit]:
        return {child: fit for child, fit in enumerate(self.fits) if isinstance(fit, NumericFit)}

    def residual(self, child: int) -> Array:
        """What a numeric variable's usual mean leaves, on every row; NaN where it was set."""
        residual = np.full(len(self.study.values), np.nan)
        residual[self.rows(child)] = self.numeric[child].residual
        return residual

    @cached_property
    def noise(self) -> Array:
        """(rows, variables), standardised within each regime."""
        search = self.search
        rng = default_rng([self.search.seed, 1])
        noise = np.zeros((search.count, len(self.study.values)))
        for child, parents in enumerate(self.graph.parents):
            states = search.terms.codes[child]
            rows = self.rows(child)
            noise[child, rows] = _noise(self.fits[child], states[rows], rng)
            for k in self.apart(child):
                rows = search.members[k]
                kept = k not in self.regimes[child].hard
                if len(rows) > 3:
                    fit = search.mechanisms.fit(child, parents if kept else (), rows)
                    noise[child, rows] = _noise(fit, states[rows], rng)
        return noise.T

    @cached_property
    def mask(self) -> Array:
        """[effect, cause], with the earlier rows among the causes."""
        mask = np.zeros_like(self.search.allowed)
        for child, parents in enumerate(self.graph.parents):
            mask[child, list(parents)] = True
        return mask

    @property
    def instantaneous(self) -> Array:
        """The mask without the earlier rows."""
        return self.mask[:, : self.search.count]

    @cached_property
    def shifted(self) -> Array:
        """(conditions, variables): where a condition moves a mechanism's level or scale."""
        shifted = np.zeros_like(self.study.targets)
        for child, fit in self.numeric.items():
            shifted[:, child] = self.terms.shifts(fit)
        return shifted

    @cached_property
    def acted_on(self) -> Array:
        """(conditions, variables): the mechanisms that each condition is found to change."""
        acted_on = self.shifted & (not self.search.model.batches)
        for child, regimes in enumerate(self.regimes):
            acted_on[list(regimes.apart), child] = True
        return acted_on

    def nonlinear(self, child: int) -> bool:
        fit = self.numeric.get(child)
        return fit is not None and bool((self.terms.kinds[fit.terms] >= Kind.POWER).any())

    def heteroscedastic(self, child: int) -> bool:
        fit = self.numeric.get(child)
        kinds = self.terms.kinds
        return fit is not None and any(t < 0 or kinds[t] != Kind.SHIFT for t, _ in fit.features)


def _squashed(z: str) -> str:
    return f"({z}/sqrt(1 + {z}**2/9))"


class _Writer:
    """Collects the equations, noises and definitions of an SEM, as text."""

    def __init__(self, fitted: FittedGraph) -> None:
        self.fitted = fitted
        self.study = fitted.study
        self.terms = fitted.terms
        self.names = variable_names(self.study.names)
        self.taken = set(self.names)
        count = self.study.count
        for node in range(count, self.terms.nodes):
            self.names.append(fresh(f"{self.names[node % count]}_lag{node // count}", self.taken))
        self.equations: dict[str, str | Table] = {}
        self.noise: dict[str, syntax.Node | str] = {}
        self.definitions: dict[str, str | Table] = {}
        self.defined: dict[str, str] = {}
        self.shocks = np.zeros(self.study.values.shape)  # each variable's noise, in its own units
        self.shock_texts: dict[int, str] = {}

    def define(self, prefix: str, node: int, value: str | Table) -> str:
        """The name of a definition that belongs to a node, such as z_age. Each is made once."""
        stem = f"{prefix}_{self.names[node]}"
        if stem not in self.defined:
            self.defined[stem] = fresh(stem, self.taken)
            self.definitions[self.defined[stem]] = value
        return self.defined[stem]

    def states(self, node: int) -> tuple[State, ...]:
        return self.study.states[node % self.study.count]

    def keeps_codes(self, node: int) -> bool:
        states = self.states(node)
        return isinstance(states[0], str) or states == tuple(range(len(states)))

    def code(self, node: int) -> str:
        """A categorical node's state, as its number from 0."""
        name = self.names[node]
        states = self.states(node)
        if self.keeps_codes(node):
            return name
        middles = np.add(states[1:], states[:-1]) / 2
        return self.define(
            "code", node, " + ".join(f"({name} > {syntax.spell(x)})" for x in middles)
        )

    def working(self, node: int) -> str:
        """A numeric node on the scale that it was fitted on."""
        offset = self.terms.offsets.get(node % self.study.count)
        name = self.names[node]
        return name if offset is None else f"log({written_sum([(name, 1)], offset)})"

    def standard(self, node: int) -> str:
        value = self.code(node) if self.states(node) else self.working(node)
        scale = self.terms.scale[node]
        return self.define(
            "z",
            node,
            written_sum([(value, 1 / scale)], -self.terms.mean[node] / scale),
        )

    def combination(self, at: Iterable[int], weights: Array, constant: float) -> str:
        """A weighted sum of terms, under the first condition that acts on fewest variables."""
        parts: list[tuple[str, float]] = []
        for term, weight in zip(at, weights, strict=True):
            kind, node, detail = self.terms.terms[term]
            if kind == Kind.LINEAR:
                parts.append((self.working(node), weight / self.terms.scale[node]))
                constant -= weight * self.terms.mean[node] / self.terms.scale[node]
            elif kind == Kind.SHIFT:
                constant += weight * (detail == self.fitted.acted_on.sum(axis=1).argmin())
            elif kind == Kind.STATE:
                parts.append((f"({self.code(node)} == {detail})", weight))
            elif kind == Kind.PRODUCT:
                parts.append((f"({self.standard(node)}*{self.standard(detail)})", weight))
            else:
                z = self.standard(node)
                level, slope, *powers = self.terms.recipes[node][detail]
                w = self.define("w", node, _squashed(z))
                curve = written_sum(
                    [(z, slope), *((f"{w}**{k}", x) for k, x in enumerate(powers, 2))], level
                )
                parts.append((self.define(f"curve{detail}", node, curve), weight))
        return written_sum(parts, constant)

    def size(self, child: int, fit: NumericFit) -> str:
        """The factor before a heteroscedastic noise, or nothing."""
        parts = []
        for term, form in fit.features:
            if term < 0:
                mean = fit.weights @ self.terms.columns[fit.terms][:, self.fitted.rows(child)]
                index = self.combination(
                    fit.terms, fit.weights / mean.std(), -mean.mean() / mean.std()
                )
                z = self.define("m", child, index)
            else:
                z = f"({self.combination([term], np.ones(1), 0.0)})"
            parts.append(f"log1p({z}**2/3)" if form else _squashed(z))
        logarithm = written_sum(zip(parts, fit.scale_weights, strict=True), fit.scale_constant)
        return f"exp({logarithm})*" if parts else ""

    def shock(self, child: int, fit: NumericFit, partners: Sequence[int]) -> str:
        """Its noise, of which a hidden cause shares a part with each earlier partner."""
        rows = self.fitted.rows(child)
        noise = self.shocks[rows, child] = fit.noise * self.terms.scale[child]
        earlier = [k for k in partners if k in self.shock_texts]
        design = self.shocks[rows][:, earlier]
        weights = np.linalg.lstsq(design, noise)[0]
        shared = written_sum(zip([self.shock_texts[k] for k in earlier], weights, strict=True))
        rest = noise_like(self.names[child], noise - design @ weights, self.taken, self.noise)
        text = added(shared, rest)
        # Written out in each later partner, a chain of such sums would double at every step.
        self.shock_texts[child] = self.define("noise", child, text) if earlier else f"({text})"
        return text

    def set_numeric(self, node: int, text: str) -> None:
        column = self.study.values[:, node]
        offset = self.terms.offsets.get(node % self.study.count)
        if offset is not None:
            text = f"max(exp({text}) - {syntax.spell(offset)}, 0)" if offset else f"exp({text})"
        if is_coarse(column) and (column == column.round()).all():
            text = f"max(round({text}), 0)" if column.min() >= 0 else f"round({text})"
        self.equations[self.names[node]] = text

    def numeric(self, child: int, fit: NumericFit, partners: Sequence[int]) -> None:
        scale = self.terms.scale[child]
        size = self.size(child, fit)
        constant = fit.intercept * scale + self.terms.mean[child]
        mean = self.combination(fit.terms, fit.weights * scale, constant)
        shock = self.shock(child, fit, partners)
        self.set_numeric(child, added(mean, f"{size}({shock})" if size else shock))

    def set_categorical(self, node: int, probabilities: Array, parents: Sequence[str] = ()) -> None:
        states = self.states(node)
        equation: str | Table = Table(
            probabilities, parents, [s for s in states if isinstance(s, str)]
        )
        if not self.keeps_codes(node):
            drawn = self.define("state", node, equation)
            equation = written_sum((f"({drawn} == {k})", float(x)) for k, x in enumerate(states))
        self.equations[self.names[node]] = equation

    def categorical(self, child: int, fit: CategoricalFit) -> None:
        parents = self.fitted.graph.parents[child]
        if not len(fit.terms):
            table = fit.weights.reshape(self.terms.levels[[*parents, child]])
            self.set_categorical(child, table, list(map(self.code, parents)))
            return
        # The state with the greatest utility is a draw from the logit.
        utilities = [
            self.define(
                f"u{k}", child, f"{self.combination(fit.terms, x[1:], x[0])} + gumbel(0, 1)"
            )
            for k, x in enumerate(fit.weights.T)
        ]
        most = self.define("most", child, f"max({', '.join(utilities)})")
        position = written_sum((f"({u} == {most})", k) for k, u in enumerate(utilities))
        self.set_categorical(child, np.eye(len(utilities)), [self.define("drawn", child, position)])

    def past(self) -> None:
        """The earlier values that are causes. Numbers keep their covariance."""
        count = self.study.count
        nodes = count + np.flatnonzero(self.fitted.mask[:, count:].any(axis=0))
        numeric = nodes[self.terms.levels[nodes] == 0]
        cov = covariance(self.terms.standard[numeric])
        factor = np.linalg.cholesky(cov + 1e-10 * np.eye(len(cov)))
        draws = [fresh(f"E_{self.names[node]}", self.taken) for node in numeric]
        self.noise |= dict.fromkeys(draws, "normal(0, 1)")
        for node, row in zip(numeric, factor, strict=True):
            parts = zip(draws, row * self.terms.scale[node], strict=True)
            self.set_numeric(node, written_sum(parts, self.terms.mean[node]))
        for node in np.setdiff1d(nodes, numeric):
            counts = np.bincount(self.terms.codes[node], minlength=self.terms.levels[node])
            self.set_categorical(node, counts / counts.sum())


def fitted_model(fitted: FittedGraph, confounded: Sequence[tuple[int, int]]) -> SEM:
    """The mechanisms without interventions. Each confounded pair shares a part of its noise."""
    writer = _Writer(fitted)
    writer.past()
    for child in fitted.graph.order:
        fit = fitted.fits[child]
        if isinstance(fit, NumericFit):
            partners = [sum(pair) - child for pair in confounded if child in pair]
            writer.numeric(child, fit, partners)
        else:
            writer.categorical(child, fit)
    equations = {name: writer.equations[name] for name in writer.names if name in writer.equations}
    return SEM(equations, writer.noise, definitions=writer.definitions)
