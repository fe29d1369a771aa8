"""One variable given its parents, and the cost of that: its penalised negative log-likelihood.

A numeric variable is mean(parents) + scale(parents) * noise, with noise of any distribution. A
categorical one has a table of probabilities, or a multinomial logit where a parent is numeric.
Means and scales are sums of terms, which `Regressors` holds.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from numpy.random import default_rng
from scipy import linalg, special, stats

from headwater.causal._discovery.noise_models import untied
from headwater.causal._discovery.study import CausalStudy
from headwater.causal.measurements import unit_scale
from headwater.core.arrays import Array, standardise
from headwater.kernels.graphs import BARRED, FREE, stepwise
from headwater.measure.independence import negentropy

Rows = Array | slice

# A variable with no more values than this can have any effect at each.
_SATURATED = 12
# With more nodes than this, curves are cubic and not of degree 6, to keep the search quick.
_MANY_NODES = 60
# Each blur of a noise's histogram, and the gain in nats that Gaussian noise seldom passes under it.
_BLURS = ((0.3, 4.0), (0.1, 16.0), (0.03, 45.0))
# In nats, for each term in a noise's scale, once the data have shown heteroscedasticity.
_SCALE_TERM_COST = 2.0
# BDeu's equivalent sample size.
_PRIOR_ROWS = 1.0
# On the weights of a logit, which would otherwise grow without end for separable states.
_RIDGE = 0.01
_MOST_CELLS = 2**20
_LEAST_VARIANCE = 1e-14


class Kind(IntEnum):
    LINEAR = 0
    STATE = 1  # one state of a categorical node
    SHIFT = 2  # one condition
    POWER = 3
    PRODUCT = 4


class Term(NamedTuple):
    kind: Kind
    node: int  # -1 for a shift
    detail: int  # the state, the condition, the power's position, or the other node


@dataclass(frozen=True)
class Model:
    """What mechanisms may be like, beyond linear ones with noise of any distribution."""

    nonlinear: bool = False
    heteroscedastic: bool = False  # the scale of the noise may depend on the causes
    batches: bool = False  # every condition may shift every variable
    least_gain: float = 0.0  # in nats a row, that an edge must gain however many rows there are
    logged: tuple[int, ...] = ()  # the variables that are taken as logarithms
    products: tuple[tuple[int, int], ...] = ()
    scale_links: tuple[tuple[int, int], ...] = ()  # pairs that may be linked by the scale alone
    equal_variance: bool = False  # all noise is Gaussian, with one variance in the columns' units


def squashed(z: Array) -> Array:
    """Near z within two deviations, and bounded, so that its powers stay tame in the tails."""
    return z / np.sqrt(1 + z**2 / 9)


def scale_features(z: Array) -> Array:
    """(columns, 2, rows): an odd and an even function, for the logarithm of a noise's scale."""
    return np.stack([squashed(z), np.log1p(z**2 / 3)], axis=1)


def log_offset(values: Array) -> float | None:
    """What to add before taking logarithms of a column that they make far more symmetric."""
    if values.min() < 0:
        return None
    offset = 0.0 if values.min() > 0 else float(values[values > 0].min())
    before = stats.skew(values / values.max())
    return offset if before > 1 and abs(stats.skew(np.log(values + offset))) < before / 2 else None


def _powers(z: Array, degree: int) -> tuple[Array, Array]:
    """Orthonormal polynomials beyond the line, and their weights on 1, z and squashed(z)**2..."""
    raw = np.vander(squashed(z), degree + 1, increasing=True)
    raw[:, 1] = z
    triangle = np.linalg.qr(raw, mode="r") / np.sqrt(len(z))
    distinct = np.abs(triangle.diagonal()) > 1e-6 * np.sqrt((raw**2).mean(axis=0))
    kept = int(np.minimum.accumulate(distinct).sum())
    recipe = np.linalg.inv(triangle[:kept, :kept])[:, 2:]
    return (raw[:, :kept] @ recipe).T, recipe.T


class Regressors:
    """Term j is node j itself: its standardised values, or the indicator of its second state."""

    def __init__(self, study: CausalStudy, model: Model, seed: int) -> None:
        count = study.count
        values = study.values.copy("F")
        self.nodes = nodes = values.shape[1]
        self.conditions = len(study.conditions)
        self.levels = np.array([len(study.states[node % count]) for node in range(nodes)])
        self.offsets = {k: log_offset(values[:, k::count].ravel()) or 0.0 for k in model.logged}
        # The response has its ties spread, so that a density fitted to it bounds its probability.
        response = values[:, :count].copy("F")
        rng = default_rng(seed)
        for k in np.flatnonzero(study.numeric).tolist():
            column = values[:, k]
            if len(np.unique(column)) < 0.9 * len(column):
                response[:, k] = untied(column, rng)
        self.log_stretch = 0.0  # of the map from the responses back to their own units
        for k, offset in self.offsets.items():
            least = (values[:, k].min() + offset) / 2
            values[:, k::count] = np.log(values[:, k::count] + offset)
            response[:, k] = np.log(np.maximum(response[:, k] + offset, least))
            self.log_stretch += response[:, k].mean()
        standard, scale = unit_scale(values)
        self.mean = values.mean(axis=0)
        self.scale = np.where(scale > 0, scale, 1.0)
        self.log_stretch += np.log(self.scale[:count]).sum()
        self.response = ((response - self.mean[:count]) / self.scale[:count]).T
        self.standard = standard.T
        self.codes = np.ascontiguousarray((study.values * (self.levels > 0)).T, np.intp)
        self.recipes: dict[int, Array] = {}
        terms, columns = zip(*self._all(study, model), strict=True)
        self.terms: Sequence[Term] = terms
        self.columns = np.array(columns, np.float64)
        self.kinds, first, self.details = np.array(terms).T
        self.owners = np.c_[first, np.where(self.kinds == Kind.PRODUCT, self.details, -1)]

    def _all(self, study: CausalStudy, model: Model) -> list[tuple[Term, Array]]:
        terms = [
            (Term(Kind.STATE, node, 1), self.codes[node] == 1)
            if self.levels[node]
            else (Term(Kind.LINEAR, node, 0), self.standard[node])
            for node in range(self.nodes)
        ]
        for node, levels in enumerate(self.levels):
            terms += [(Term(Kind.STATE, node, k), self.codes[node] == k) for k in range(2, levels)]
        # Of two conditions, the second is shifted against the first.
        shifted = range(int(self.conditions <= 2), self.conditions)
        terms += [(Term(Kind.SHIFT, -1, k), study.condition == k) for k in shifted]
        for node in np.flatnonzero((self.levels == 0) & model.nonlinear).tolist():
            z = self.standard[node]
            values = len(np.unique(z))
            degree = 3 if self.nodes > _MANY_NODES or len(z) < 200 else 6
            columns, self.recipes[node] = _powers(z, values - 1 if values <= _SATURATED else degree)
            terms += [(Term(Kind.POWER, node, k), column) for k, column in enumerate(columns)]
        return terms + [(Term(Kind.PRODUCT, *pair), self.product(*pair)) for pair in model.products]

    @cached_property
    def scale_features(self) -> Array:
        """For each term that is no curve or product."""
        return scale_features(self.columns[self.kinds < Kind.POWER])

    def product(self, first: int, second: int) -> Array:
        return self.standard[first] * self.standard[second]

    def shifts(self, fit: "NumericFit") -> Array:
        """A mask of the conditions that move a mechanism's level or scale."""
        used = [*fit.terms, *(term for term, _ in fit.features if term >= 0)]
        shifted = [self.details[term] for term in used if self.kinds[term] == Kind.SHIFT]
        return np.isin(np.arange(self.conditions), shifted)

    def owned(self, parents: Sequence[int]) -> Array:
        """The terms that need no node but these."""
        known = np.zeros(self.nodes + 1, bool)
        known[[*parents, -1]] = True
        return np.flatnonzero(known[self.owners].all(axis=1))


@dataclass(frozen=True, eq=False)
class NumericFit:
    """In standard units: intercept + weights @ terms + scale * noise."""

    cost: float
    terms: Array
    weights: Array
    intercept: float
    residual: Array
    noise: Array
    shape_gain: float
    # The scale is exp(scale_constant + scale_weights @ features), for these (term, form).
    # Term -1 is the standardised mean.
    features: Sequence[Sequence[int]] = ()
    scale_weights: Sequence[float] = ()
    scale_constant: float = 0.0


@dataclass(frozen=True, eq=False)
class CategoricalFit:
    cost: float
    terms: Array  # empty for a table
    weights: Array  # the table as (parents' states, states), or the logit's (1 + terms, states)
    probabilities: Array | None  # (rows, states)


def shape_gain(noise: Array) -> float:
    """What a free distribution gains over the Gaussian, in nats, less what chance would."""
    standard = noise / (noise.std() + 1e-300)
    best = 0.0
    for blur, chance in _BLURS:
        gain = len(noise) * negentropy(standard, blur) - chance
        if gain <= best + (best > 0):
            break
        best = gain
    return best


def covariance(columns: Array) -> Array:
    """Of rows of about unit size."""
    means = columns.mean(axis=1)
    return columns @ columns.T / columns.shape[1] - means[:, None] * means


def selected(cov: Array, rows: int, costs: Array, start: Array) -> tuple[Array, Array]:
    """A mask of the columns that stepwise regression of the last one keeps, and their weights."""
    chosen = np.append(start, False)
    owners = np.full((len(cov), 2), -1)
    state = np.array([BARRED, FREE], np.int8)
    owners[-1, 0] = 0
    stepwise(cov, len(start), float(rows), owners, np.append(costs, 0.0), 0.0, state, chosen)
    return chosen[:-1], np.linalg.solve(cov[chosen][:, chosen], cov[-1, chosen])


@cache
def penalty(level: float, freedom: int) -> float:
    """The gain in log-likelihood that so many useless parameters pass with chance `level`."""
    return float(stats.chi2.isf(level, freedom) / 2)


class Mechanisms:
    def __init__(self, terms: Regressors, model: Model, shift_cost: float, temper: float) -> None:
        """`temper` multiplies the evidence that a nonlinear term or a changing scale needs."""
        self.terms = terms
        self.model = model
        self.scale_term_cost = _SCALE_TERM_COST * temper
        bic = temper * np.log(terms.columns.shape[1]) / 2
        costs = {Kind.LINEAR: 0.0, Kind.STATE: 0.0, Kind.SHIFT: shift_cost}
        self.costs = np.array([costs.get(kind, bic) for kind in terms.kinds])
        self.effort = 0  # rows, summed over the fits that take several passes

    @cached_property
    def _equal_variances(self) -> Array:
        """Of the standardised noises. In any order, their product is the data's determinant."""
        logs = 2 * np.log(self.terms.scale)
        shared = np.linalg.slogdet(np.cov(self.terms.response))[1] / len(logs) + logs.mean()
        return np.exp(shared - logs)

    def fit(self, child: int, parents: Sequence[int], rows: Rows) -> NumericFit | CategoricalFit:
        mechanism = self.categorical if self.terms.levels[child] else self.numeric
        return mechanism(child, parents, rows)

    def _plain(self, residual: Array) -> tuple[float, float]:
        """The cost of a noise, and how much of that its shape has saved."""
        gain = shape_gain(residual)
        return len(residual) / 2 * np.log(residual.var() + _LEAST_VARIANCE) - gain, gain

    def numeric(self, child: int, parents: Sequence[int], rows: Rows) -> NumericFit:
        at = self.terms.owned(parents)
        y = self.terms.response[child, rows]
        offered = self.terms.columns[at][:, rows]
        cov = covariance(np.vstack([offered, y]))
        kept, weights = selected(cov, len(y), self.costs[at], self.costs[at] == 0)
        residual = y - weights @ offered[kept]
        intercept = residual.mean()
        residual -= intercept
        if self.model.equal_variance:
            cost = residual @ residual / self._equal_variances[child] / 2
            gain = 0.0
        else:
            cost, gain = self._plain(residual)
        cost += self.costs[at[kept]].sum()
        fit = NumericFit(cost, at[kept], weights, intercept, residual, residual, gain)
        if self.model.heteroscedastic and len(at) and residual.var() > _LEAST_VARIANCE:
            return self._with_scale(fit, at, rows, y - residual)
        return fit

    def _with_scale(self, fit: NumericFit, at: Array, rows: Rows, mean: Array) -> NumericFit:
        """The fit with a scale that follows some terms or the mean itself, if that costs less."""
        self.effort += len(mean)
        at = at[self.terms.kinds[at] < Kind.POWER]
        index = scale_features(standardise(mean[:, None]).T * (len(fit.terms) > 1))
        offered = np.vstack([self.terms.scale_features[at][:, :, rows], index])
        offered = offered.reshape(-1, len(mean))
        costs = self.scale_term_cost + np.append(self.costs[at], 0).repeat(2)
        size = np.abs(fit.residual)
        # Least squares on this power of the sizes only screens the features, and so charges less.
        cov = covariance(np.vstack([offered, np.minimum(size / size.mean(), 6) ** 1.3]))
        kept = selected(cov, len(mean), costs * 0.7, np.zeros(len(costs), bool))[0]
        if not kept.any():
            return fit
        means = offered[kept].mean(axis=1)
        features = offered[kept] - means[:, None]
        inverse_gram = np.linalg.inv(cov[:-1, :-1][kept][:, kept] * len(mean))
        weights = np.zeros(len(features))
        noise = fit.residual
        for _ in range(4):  # Fisher scoring, for noise between Laplace's and the Gaussian
            size = np.abs(noise) * np.sqrt(np.abs(noise))
            weights += inverse_gram @ (features @ np.minimum(size / size.mean(), 12)) / 1.5
            noise = fit.residual * np.exp(-(weights @ features))
        cost, gain = self._plain(noise)
        cost += self.costs[fit.terms].sum() + costs[kept].sum()
        if not cost < fit.cost:
            return fit
        owners = [*at, -1]
        return replace(
            fit,
            cost=cost,
            noise=noise,
            shape_gain=gain,
            features=[(owners[k // 2], k % 2) for k in np.flatnonzero(kept).tolist()],
            scale_weights=weights.tolist(),
            scale_constant=-weights @ means,
        )

    def categorical(self, child: int, parents: Sequence[int], rows: Rows) -> CategoricalFit:
        """The BDeu score of its categorical parents, less what the numeric ones add to a logit."""
        levels = self.terms.levels
        codes = self.terms.codes
        y = codes[child, rows]
        states = int(levels[child])
        cells = 1
        discrete = [k for k in parents if levels[k]]
        cell = np.zeros(len(y), np.intp)
        for parent in discrete:
            cell = cell * levels[parent] + codes[parent, rows]
            cells = cells * int(levels[parent])
            if cells * states > _MOST_CELLS:
                return CategoricalFit(np.inf, np.arange(0), np.zeros(0), None)
        counts = np.bincount(cell * states + y, minlength=cells * states).reshape(cells, states)
        totals = counts.sum(axis=1)
        prior = _PRIOR_ROWS / cells
        cost = _log_rising(prior, totals) - _log_rising(prior / states, counts)
        if len(discrete) == len(parents):
            table = (counts + prior / states) / (totals[:, None] + prior)
            return CategoricalFit(cost, np.arange(0), table, table[cell])
        self.effort += len(y)
        at = self.terms.owned(parents)
        at = at[self.terms.kinds[at] <= Kind.STATE]
        columns = self.terms.columns[at][:, rows]
        states_only = self.terms.kinds[at] == Kind.STATE
        loss, weights, probabilities = _logit(columns, y, states)
        cost += loss - _logit(columns[states_only], y, states)[0]
        return CategoricalFit(cost, at, weights, probabilities)


def _log_rising(start: float, counts: Array) -> float:
    """The logarithm of a product of rising factorials, of which a Dirichlet score is made."""
    return (special.gammaln(counts[counts > 0] + start) - special.gammaln(start)).sum()


def _logit(columns: Array, y: Array, states: int) -> tuple[float, Array, Array]:
    """Multinomial regression by Newton's method, with a faint ridge for separable states.

    Returns the loss, the weights as (1 + columns, states), and each row's probabilities.
    """
    design = np.vstack([np.ones(len(y)), columns])
    wanted = y == np.arange(states)[:, None]
    weights = np.zeros((states, len(design)))
    size = len(design) * (states - 1)
    weights[:, 0] = np.log((wanted.sum(axis=1) + _RIDGE) / (wanted[0].sum() + _RIDGE))
    step = np.zeros_like(weights)
    last = np.inf
    for _ in range(30):
        logs = special.log_softmax(weights @ design, axis=0)
        probabilities = np.exp(logs)
        loss = _RIDGE / 2 * (weights[:, 1:] ** 2).sum() - np.vdot(wanted, logs)
        if loss > last + 1e-3:  # the step was too long
            step /= 2
            weights -= step
            continue
        if last - loss < 0.05 or not len(columns):
            break
        weighted = (probabilities[1:, None] * design).reshape(size, -1)
        blocks = np.split(weighted @ design.T, states - 1)
        hessian = linalg.block_diag(*blocks) - weighted @ weighted.T + _RIDGE * np.eye(size)
        gradient = (wanted - probabilities) @ design.T
        gradient[:, 1:] -= _RIDGE * weights[:, 1:]
        step[1:] = np.linalg.solve(hessian, gradient[1:].ravel()).reshape(states - 1, -1)
        weights = weights + step
        last = loss
    return float(loss), weights.T, probabilities.T
