"""Fit the simplest model, test what it assumes, and widen it where a test fails."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np
from scipy import stats

from headwater.causal._discovery.general.fitted import FittedGraph
from headwater.causal._discovery.general.review import LEAST_GAIN, Review
from headwater.causal._discovery.general.search import MechanismSearch
from headwater.causal._discovery.general.study import Study
from headwater.causal._discovery.general.terms import (
    Kind,
    Model,
    Regressors,
    log_offset,
    spread_features,
)
from headwater.causal._discovery.knowledge import Knowledge
from headwater.causal._discovery.orders import MARGIN, Graph
from headwater.causal._discovery.roots import ByStraightness
from headwater.core.arrays import Array, standardise
from headwater.measure.independence import GAUSSIAN_ENTROPY, entropy

_LEVEL = 0.01
_SMALL, _MEDIUM = 12, 40  # numbers of variables up to which more starts are tried
_MOST_PRODUCTS = 60
_LOG_GAIN = 0.01  # in nats for each value, that logarithms must gain
_SIZE_ALONE = 0.15  # the correlation with a noise's size that can make an edge by itself


def _searched(
    study: Study, model: Model, knowledge: Knowledge, orders: Sequence[list[int]], seed: int
) -> tuple[FittedGraph, list[Graph]]:
    """The best graph, and the other local optima."""
    search, rng = MechanismSearch(study, model, knowledge, seed), np.random.default_rng(seed)
    count, tables = study.count, bool(search.terms.levels.any())
    kept = 4 if count <= _SMALL else 2 if count <= _MEDIUM else 1
    starts = [*map(search.obeying, orders), *(search.linear_order(rng) for _ in range(kept))]
    if count <= _MEDIUM and not tables and not orders:
        columns = standardise(search.terms.response[:, :5000].T).T
        starts.append(ByStraightness(columns).order(knowledge.required))
    if tables:  # the Gaussian score is a poor guide to them, and they are quick to score
        extra = 8 if count <= _SMALL else 2
        starts += [search.obeying(rng.permutation(count).tolist()) for _ in range(extra)]
        kept += extra
    best, *others = search.best_of(starts, kept)
    return FittedGraph(search, best), others


def _description_length(fitted: FittedGraph) -> float:
    """In the columns' own units, so that models of logarithms and of values can be compared."""
    search = fitted.search
    rows = len(search.study.values)
    total = fitted.graph.cost + rows * search.terms.log_stretch
    for fit in fitted.numeric.values():  # a blurred histogram is unfair to a very skewed law
        noise = standardise(fit.noise[:, None])[:, 0]
        if noise.any():
            total += fit.shape_gain + len(noise) * (entropy(noise) - GAUSSIAN_ENTROPY)
    return total


def _robust_scores(noise: Array, features: Array) -> Array:
    """z for each (variable, feature), whatever the noise's spread does."""
    return (features @ noise).T / np.sqrt((features**2 @ noise**2).T + 1e-12)


def _not_descendants(fitted: FittedGraph) -> Array:
    mask = fitted.search.allowed.copy()
    for child in range(len(mask)):
        mask[child, list(fitted.graph.descendants(child))] = False
    mask[fitted.search.terms.levels[: len(mask)] > 0] = False
    return mask


def _limit(tests: int) -> float:
    return float(stats.norm.isf(_LEVEL / 2 / max(tests, 1)))


def _nonlinear(fitted: FittedGraph, possible: Array) -> bool:
    """Whether some noise follows a nonlinear function of a variable that could be its cause."""
    search = fitted.search
    terms = Regressors(search.study, replace(search.model, nonlinear=True), 0)
    powers = np.flatnonzero(terms.kinds == Kind.POWER)
    tested = possible[:, terms.owners[powers, 0]]
    scores = np.abs(_robust_scores(fitted.noise, terms.columns[powers])) * tested
    parents = fitted.mask[:, terms.owners[powers, 0]] & tested
    found = scores > np.where(parents, _limit(2 * parents.sum()), _limit(2 * tested.sum()))
    return bool(found.any())


def _products(fitted: FittedGraph) -> tuple[tuple[int, int], ...]:
    """The pairs of parents whose product would explain some of an effect's noise."""
    terms, near, count = fitted.search.terms, fitted.mask.copy(), fitted.search.count
    if count <= _SMALL:  # a product that was missed may have turned edges round
        near[:, :count] |= fitted.graph.mask().T
    trios = [
        (child, pair)
        for child in fitted.numeric
        for pair in combinations(np.flatnonzero(near[child])[:20].tolist(), 2)
        if min(terms.levels[list(pair)]) <= 2 >= max(terms.levels[list(pair)])
    ]
    scores: dict[tuple[int, int], float] = {}
    for child, pair in trios:
        product = terms.product(*pair)
        score = _robust_scores(fitted.noise[:, child], product - product.mean())
        scores[pair] = max(scores.get(pair, 0), abs(float(score)))
    limit = _limit(len(trios))
    found = [
        pair for pair in sorted(scores, key=lambda pair: -scores[pair]) if scores[pair] > limit
    ]
    return tuple(sorted(found[:_MOST_PRODUCTS]))


def _spreading(fitted: FittedGraph, possible: Array) -> tuple[bool, tuple[tuple[int, int], ...]]:
    """Whether the size of some noise changes, and with which variables that are not its parents."""
    terms, rows = fitted.search.terms, len(fitted.noise)
    sizes = standardise(np.minimum(np.abs(fitted.noise), 4))
    features = np.vstack(list(spread_features(terms.standard)))
    correlation = (sizes.T @ standardise(features.T) / rows).reshape(len(possible), 2, -1)
    strongest = np.abs(correlation).max(axis=1) * possible
    clear = strongest * np.sqrt(rows) > _limit(2 * possible.sum())
    pooled = []
    for child, fit in fitted.numeric.items():
        if fitted.graph.parents[child]:
            usual = fitted.search.rows(fitted.apart(child))
            mean = standardise((terms.response[child, usual] - fit.residual)[:, None])[:, 0]
            along = sizes[usual, child] @ standardise(spread_features(mean).T)
            pooled += (along**2 / len(mean)).tolist()
    changing = clear.any() or (pooled and stats.chi2.sf(sum(pooled), len(pooled)) < _LEVEL)
    alone = np.argwhere(clear & (strongest > _SIZE_ALONE) & ~fitted.mask).tolist()
    return bool(changing), tuple((i, j) for i, j in alone)


def _conditions_change_sizes(fitted: FittedGraph) -> bool:
    members, sizes = fitted.search.members, standardise(np.minimum(np.abs(fitted.noise), 4))
    scores = [
        sizes[rows].sum(axis=0) / np.sqrt(len(rows) * (1 - len(rows) / len(sizes)))
        for rows in members
        if 0 < len(rows) < len(sizes)
    ]
    return bool(scores) and bool(np.abs(scores).max() > _limit(np.size(scores)))


def _batches(fitted: FittedGraph) -> bool:
    """Whether conditions shift more variables than interventions would account for."""
    study, shifts = fitted.search.study, int(fitted.shifted.sum())
    others = len(study.conditions) - 1
    return shifts > (1 if study.declared else max(0.4 * others * len(fitted.numeric), others, 3))


def resampled(study: Study, model: Model, knowledge: Knowledge, seed: int) -> Array:
    """The edges of a resample, found from scratch under the same kind of model."""
    rng = np.random.default_rng(seed)
    groups = (np.flatnonzero(study.condition == k) for k in range(len(study.conditions)))
    rows = np.concatenate([rng.choice(group, len(group)) for group in groups])
    return _searched(study.taking(rows), model, knowledge, [], seed)[0].mask


def _shape_counts(fitted: FittedGraph) -> bool:
    """Among many variables, chance alone gives some noise a slight shape."""
    gains = [fit.shape_gain for fit in fitted.numeric.values()]
    if len(gains) <= _MEDIUM:
        return any(gains)
    return max(gains) > 3 * MARGIN or sum(gain > MARGIN for gain in gains) > 2


def best_model(
    study: Study, knowledge: Knowledge, orders: Sequence[list[int]], seed: int
) -> Review:
    """The best graph under the simplest model that the tests leave."""
    fitted, others = _searched(study, Model(), knowledge, orders, seed)
    skewed = [
        k
        for k in fitted.numeric
        if log_offset(study.values[:, k :: study.count].ravel()) is not None
    ]
    if skewed:
        logged = _searched(study, Model(logged=tuple(skewed)), knowledge, orders, seed)
        gain = _description_length(fitted) - _description_length(logged[0])
        if gain > _LOG_GAIN * len(skewed) * len(study.values):
            fitted, others = logged
    for _ in range(2):  # a wider model can bring other products to light
        if not fitted.numeric:
            break
        model, possible = fitted.search.model, _not_descendants(fitted)
        spread, alone = _spreading(fitted, possible)
        products = tuple(sorted({*model.products, *_products(fitted)}))
        wider = replace(
            model,
            nonlinear=model.nonlinear or bool(products) or _nonlinear(fitted, possible),
            spread=model.spread or spread or _conditions_change_sizes(fitted),
            batches=model.batches or _batches(fitted),
            products=products,
            size_links=tuple(sorted({*model.size_links, *alone})),
        )
        if wider == model:
            break
        starts = [graph.order for graph in (fitted.graph, *others)]
        fitted, others = _searched(study, wider, knowledge, starts, seed)
    review = _with_widest(fitted, others, seed)
    strict = replace(review.fitted.search.model, least_gain=LEAST_GAIN)
    if LEAST_GAIN * len(study.values) > 2 * fitted.search.edge_cost and review.approximate:
        starts = [graph.order for graph in (review.fitted.graph, *review.optima)]
        return Review(*_searched(study, strict, knowledge, starts, seed), review.wider, seed)
    return review


def _with_widest(fitted: FittedGraph, others: list[Graph], seed: int) -> Review:
    study, knowledge = fitted.search.study, fitted.search.knowledge
    # With its edges reversed, a nonlinear or spreading model can pass the tests as a linear one
    # whose noise is not Gaussian. So where shape may have decided, the widest model has its say.
    widest = replace(fitted.search.model, nonlinear=True, spread=True)
    if widest == fitted.search.model or not _shape_counts(fitted):
        return Review(fitted, others, None, seed)
    starts = [graph.order for graph in (fitted.graph, *others)]
    wide, rivals = _searched(study, widest, knowledge, starts, seed)
    if wide.graph.cost < fitted.graph.cost - MARGIN - study.count / 2:
        return Review(wide, [*rivals, fitted.graph], None, seed)
    return Review(fitted, others, wide, seed)
