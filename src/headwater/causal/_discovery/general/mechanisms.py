"""One variable given its parents, and the cost of that: its penalised negative log-likelihood.

A numeric variable is mean(parents) + size(parents) * noise, with noise of any law. A categorical
one has a table of chances, or a multinomial logit where a parent is numeric.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import special, stats

from headwater.causal._discovery.general.terms import Kind, Model, Regressors, spread_features
from headwater.core.arrays import Array
from headwater.kernels.graphs import FREE, stepwise
from headwater.measure.independence import negentropy

Rows = Array | slice

# Each blur of a noise's histogram, and the gain in nats that Gaussian noise seldom passes under it.
_BLURS = ((0.3, 4.0), (0.1, 16.0), (0.03, 45.0))
_SPREAD_COST = 2.0  # of a term in a noise's size, once the data have shown that sizes change
_PRIOR_ROWS = 1.0  # BDeu's equivalent sample size
_MOST_CELLS = 2**20
_LEAST_VARIANCE = 1e-14


class Spread(NamedTuple):
    """A noise's size is exp(constant + weights @ features)."""

    constant: float
    weights: Array
    mean: Array  # the standardised mean, as a constant and then weights on the terms


@dataclass(frozen=True, eq=False)
class Numeric:
    """In standard units: intercept + weights @ terms + size * noise."""

    cost: float
    terms: Array
    weights: Array
    intercept: float
    residual: Array
    noise: Array
    shape_gain: float
    features: tuple[tuple[int, int], ...] = ()  # (term, 0 odd or 1 even or 2 itself); -1: the index
    spread: Spread | None = None


@dataclass(frozen=True, eq=False)
class Categorical:
    cost: float
    terms: Array  # empty for a table
    weights: Array  # the table as (parents' states, states), or the logit's (1 + terms, states)
    chances: Array | None  # (rows, states)


def _variance(centred: Array) -> float:
    """Of values whose mean is small beside their spread."""
    return max(float(centred @ centred / len(centred) - (centred.sum() / len(centred)) ** 2), 0.0)


def shape_gain(noise: Array) -> float:
    """What a free law gains over the Gaussian, in nats, less what chance would."""
    standard, best = noise / (np.sqrt(_variance(noise)) + 1e-300), 0.0
    for blur, chance in _BLURS:
        gain = len(noise) * negentropy(standard, blur) - chance
        if gain <= best + (best > 0) * 1.0:
            break
        best = gain
    return best


def covariance(columns: Array) -> Array:
    """Of rows of about unit size."""
    means = columns.sum(axis=1) / columns.shape[1]
    # With few rows, BLAS is far quicker at a product with a vector than with a matrix.
    products = (
        np.array([columns @ row for row in columns]) if len(columns) < 8 else columns @ columns.T
    )
    return products / columns.shape[1] - means[:, None] * means


def selected(columns: Array, y: Array, costs: Array, start: Array) -> tuple[Array, Array]:
    """A mask of the columns that stepwise regression keeps, and their covariance with y last."""
    cov, chosen = covariance(np.vstack([columns, y])), np.append(start, False)
    owners, state = np.full((len(cov), 2), -1), np.array([0, FREE], np.int8)
    owners[-1, 0] = 0
    stepwise(cov, len(columns), float(len(y)), owners, np.append(costs, 0.0), 0.0, state, chosen)
    return chosen[:-1], cov


@cache
def penalty(level: float, freedom: int) -> float:
    """The gain in log-likelihood that so many useless parameters pass with chance `level`."""
    return float(stats.chi2.isf(level, freedom) / 2) if freedom else 0.0


class Mechanisms:
    def __init__(self, terms: Regressors, model: Model, shift_cost: float, temper: float) -> None:
        """`temper` multiplies the evidence that a nonlinear term or a change of size needs."""
        self.terms, self.model, self.spread_cost = terms, model, _SPREAD_COST * temper
        bic = temper * np.log(terms.columns.shape[1]) / 2
        costs = {Kind.LINEAR: 0.0, Kind.STATE: 0.0, Kind.SHIFT: shift_cost}
        self.costs = np.array([costs.get(kind, bic) for kind in terms.kinds])
        self._features: dict[int, Array] = {}

    def fit(self, child: int, parents: Sequence[int], rows: Rows) -> Numeric | Categorical:
        if self.terms.levels[child]:
            return self.categorical(child, parents, rows, True)
        return self.numeric(child, parents, rows)

    def cost(self, child: int, parents: Sequence[int], rows: Rows) -> float:
        if self.terms.levels[child]:
            return self.categorical(child, parents, rows, False).cost
        return self.numeric(child, parents, rows).cost

    def _plain(self, residual: Array) -> tuple[float, float]:
        gain = shape_gain(residual)
        return len(residual) / 2 * np.log(_variance(residual) + _LEAST_VARIANCE) - gain, gain

    def numeric(self, child: int, parents: Sequence[int], rows: Rows) -> Numeric:
        at, y = self.terms.owned(parents), self.terms.response[child, rows]
        offered = self.terms.columns[at][:, rows]
        kept, cov = selected(offered, y, self.costs[at], self.costs[at] == 0)
        columns = offered[kept]
        weights = np.linalg.solve(cov[:-1, :-1][kept][:, kept], cov[-1, :-1][kept])
        residual = y - np.dot(weights, columns)
        residual -= (intercept := float(residual.sum() / len(y)))
        cost, gain = self._plain(residual)
        cost += self.costs[at[kept]].sum()
        fit = Numeric(cost, at[kept], weights, intercept, residual, residual, gain)
        if self.model.spread and len(at) and residual.var() > _LEAST_VARIANCE:
            return self._with_spread(fit, at, rows, columns, y)
        return fit

    def size_features(self, fit: Numeric, at: Array, rows: Rows) -> tuple[list, Array, Array]:
        """What a noise's size could depend on: their names, their values and the mean's index."""
        names, features = [], []
        for term in at[self.terms.kinds[at] < Kind.POWER].tolist():
            if self.terms.kinds[term] != Kind.LINEAR:
                names.append((term, 2))
                features.append(self.terms.columns[term : term + 1, rows])
                continue
            if term not in self._features:
                self._features[term] = spread_features(self.terms.columns[term])
            names += [(term, 0), (term, 1)]
            features.append(self._features[term][:, rows])
        mean = fit.weights @ self.terms.columns[fit.terms][:, rows]
        index = np.r_[-mean.mean(), fit.weights] / (mean.std() + 1e-300)
        if len(fit.terms) > 1 and mean.std() > 0:
            names += [(-1, 0), (-1, 1)]
            features.append(spread_features((mean - mean.mean()) / mean.std()))
        return names, np.vstack(features), index

    def _with_spread(
        self, fit: Numeric, at: Array, rows: Rows, columns: Array, y: Array
    ) -> Numeric:
        names, offered, index = self.size_features(fit, at, rows)
        costs = np.array([self.spread_cost + self.costs[t] * (t >= 0) for t, _ in names])
        size = np.abs(fit.residual)
        size = np.minimum(size / size.mean(), 6) ** 1.3
        kept = selected(offered, size, costs * 0.7, np.zeros(len(names), bool))[0]
        if not kept.any():
            return fit
        features = offered[kept] - offered[kept].mean(axis=1, keepdims=True)
        project = np.linalg.solve(features @ features.T, features)
        size_weights, residual = np.zeros(len(features)), fit.residual
        weights, design = np.r_[fit.intercept, fit.weights], np.vstack([np.ones(len(y)), columns])
        inverse = np.ones(len(y))
        for step in range(4):  # Fisher scoring, for noise between Laplace's and the Gaussian
            size = np.abs(residual * inverse)
            size *= np.sqrt(size)
            size_weights += project @ (np.minimum(size / size.mean(), 12) - 1) / 1.5
            inverse = np.exp(-(size_weights @ features))
            if step == 1:
                weighted = design * np.minimum(inverse, 20) ** 2
                weights = np.linalg.lstsq(weighted @ design.T, weighted @ y)[0]
                residual = y - weights @ design
        cost, gain = self._plain(noise := residual * inverse)
        cost += self.costs[fit.terms].sum() + costs[kept].sum()
        if not cost < fit.cost:
            return fit
        chosen = tuple(name for name, keep in zip(names, kept, strict=True) if keep)
        spread = Spread(-float(size_weights @ offered[kept].mean(axis=1)), size_weights, index)
        return Numeric(
            cost, fit.terms, weights[1:], weights[0], residual, noise, gain, chosen, spread
        )

    def categorical(
        self, child: int, parents: Sequence[int], rows: Rows, whole: bool
    ) -> Categorical:
        """The BDeu score of its categorical parents, less what the numeric ones add to a logit."""
        levels, codes = self.terms.levels, self.terms.codes
        y, states, cells = codes[child, rows], int(levels[child]), 1
        discrete, cell = [k for k in parents if levels[k]], np.zeros(len(y), np.intp)
        for parent in discrete:
            cell, cells = cell * levels[parent] + codes[parent, rows], cells * int(levels[parent])
            if cells * states > _MOST_CELLS:
                return Categorical(np.inf, np.arange(0), np.zeros(0), None)
        counts = np.bincount(cell * states + y, minlength=cells * states).reshape(cells, states)
        totals, prior = counts.sum(axis=1), _PRIOR_ROWS / cells
        cost = (special.gammaln(totals[totals > 0] + prior) - special.gammaln(prior)).sum()
        cost -= (
            special.gammaln(counts[counts > 0] + prior / states) - special.gammaln(prior / states)
        ).sum()
        if len(discrete) == len(parents):
            if not whole:
                return Categorical(cost, np.arange(0), counts, None)
            table = (counts + prior / states) / (totals[:, None] + prior)
            return Categorical(cost, np.arange(0), table, table[cell])
        at = self.terms.owned(parents)
        at = at[self.terms.kinds[at] <= Kind.STATE]
        columns, states_only = self.terms.columns[at][:, rows], self.terms.kinds[at] == Kind.STATE
        loss, weights, chances = _logit(columns, y, states)
        cost += loss - _logit(columns[states_only], y, states)[0]
        return Categorical(cost, at, weights, chances)


def _logit(columns: Array, y: Array, states: int) -> tuple[float, Array, Array]:
    """Multinomial regression by Newton's method, with a faint ridge for separable states."""
    design, wanted = np.vstack([np.ones(len(y)), columns]), np.eye(states)[y]
    weights, size = np.zeros((len(design), states)), len(design) * (states - 1)
    weights[0] = np.log((wanted.sum(axis=0) + 0.01) / (wanted[:, 0].sum() + 0.01))
    step, last = np.zeros_like(weights), np.inf
    for _ in range(30):
        logs = design.T @ weights
        logs -= logs.max(axis=1, keepdims=True)
        chances = np.exp(logs)
        totals = chances.sum(axis=1)
        chances /= totals[:, None]
        loss = float(
            np.log(totals).sum() - np.vdot(logs, wanted) + 0.005 * (weights[1:] ** 2).sum()
        )
        if loss > last + 1e-3:
            step /= 2
            weights -= step
            continue
        if last - loss < 0.05 or not len(columns):
            break
        spread = (chances.T[1:, None] * design).reshape(size, -1)
        hessian = 0.01 * np.eye(size) - spread @ spread.T
        for k in range(0, size, len(design)):
            hessian[k : k + len(design), k : k + len(design)] += (
                spread[k : k + len(design)] @ design.T
            )
        gradient = design @ (wanted - chances)
        gradient[1:] -= 0.01 * weights[1:]
        step[:, 1:] = np.linalg.solve(hessian, gradient[:, 1:].T.ravel()).reshape(states - 1, -1).T
        weights, last = weights + step, loss
    return loss, weights, chances
