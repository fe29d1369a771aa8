"""Fit the simplest model, test what it assumes, and widen it where a test fails."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from typing import TypeVar

import numpy as np
from scipy import stats

from headwater.causal._discovery.evidence import GraphEvidence
from headwater.causal._discovery.fitted import FittedGraph
from headwater.causal._discovery.mechanisms import (
    Model,
    log_offset,
)
from headwater.causal._discovery.search import MARGIN, Graph, GraphSearch
from headwater.causal._discovery.study import CausalStudy, Knowledge
from headwater.causal._discovery.verdicts import links_of
from headwater.core.arrays import Array, cross_correlation, standardise
from headwater.core.progress import progress
from headwater.measure.independence import GAUSSIAN_ENTROPY, entropy

# The chance that each kind of test widens a model that is right.
_LEVEL = 0.01
# Up to these numbers of variables, more starting orders are affordable.
_SMALL = 12
_MEDIUM = 40
_MOST_PRODUCTS = 60
# In nats a row, or 2% of the variance left: what an edge must gain where no model fits.
_LEAST_GAIN = 0.01
# In nats for each value, what logarithms must gain.
_LOG_GAIN = 0.01
# The correlation with the size of a noise that can make an edge by itself.
_SCALE_ALONE = 0.15

T = TypeVar("T")
Searched = tuple[FittedGraph, list[Graph]]  # the best graph, and the other local optima


def _searched(
    study: CausalStudy,
    model: Model,
    knowledge: Knowledge,
    seed: int,
    earlier: Searched | None = None,
) -> Searched:
    """Search from several orders, among them those of an earlier search's optima."""
    search, rng = GraphSearch(study, model, knowledge, seed), np.random.default_rng(seed)
    tried = 4 if study.count <= _SMALL else 2 if study.count <= _MEDIUM else 1
    orders = [search.gaussian_order(rng) for _ in range(tried)]
    if earlier is not None:
        orders[:0] = [graph.order for graph in (earlier[0].graph, *earlier[1])]
    elif model.equal_variance:  # an effect then tends to vary more than its causes
        orders.insert(0, search.obeying(np.argsort(search.terms.scale).tolist()))
    if search.terms.levels.mean() > 1:  # the Gaussian score is a poor guide to categories
        extra = 8 if study.count <= _SMALL else 2
        orders += [search.obeying(search.shuffled(rng)) for _ in range(extra)]
        tried += extra

    def cost(graph: Graph) -> float:
        return round(graph.cost, 3)  # so that rounding does not choose among equivalent graphs

    def affordable(items: list[T]) -> Iterator[T]:
        return (item for k, item in enumerate(items) if not (k and search.is_spent))

    with progress("Searching for a graph") as advance:
        starts = {tuple(graph.parents): graph for graph in map(search.along, affordable(orders))}
        ranked = sorted(starts.values(), key=cost)[:tried]
        optima = [search.optimise(graph, advance) for graph in affordable(ranked)]
    best, *others = sorted(optima, key=cost)
    return FittedGraph(search, best), others


def resampled(study: CausalStudy, model: Model, knowledge: Knowledge, seed: int) -> Array:
    """The edges of a resample, found from scratch under the same kind of model."""
    rng = np.random.default_rng(seed)
    groups = (np.flatnonzero(study.condition == k) for k in range(len(study.conditions)))
    rows = np.concatenate([rng.choice(group, len(group)) for group in groups])
    return _searched(study.taking(rows), model, knowledge, seed)[0].mask


def _description_length(fitted: FittedGraph) -> float:
    """In the columns' own units, so that models of logarithms and of values can be compared."""
    total = fitted.graph.cost + len(fitted.noise) * fitted.search.terms.log_stretch
    for fit in fitted.numeric.values():  # a blurred histogram is unfair to very skewed noise
        noise = standardise(fit.noise[:, None])[:, 0]
        if noise.any():
            total += fit.shape_gain + len(noise) * (entropy(noise) - GAUSSIAN_ENTROPY)
    return total


def _z_limit(tests: int) -> float:
    return float(stats.norm.isf(_LEVEL / 2 / max(tests, 1)))


def _products(fitted: FittedGraph) -> list[tuple[int, int]]:
    """The pairs of parents whose product would explain some of an effect's noise."""
    terms, near, count = fitted.search.terms, fitted.mask.copy(), fitted.search.count
    if count <= _SMALL:  # a product that was missed may have turned edges round
        near[:, :count] |= fitted.instantaneous.T
    near[:, terms.levels > 2] = False
    tests = [
        (child, pair)
        for child in fitted.numeric
        for pair in combinations(np.flatnonzero(near[child])[:20].tolist(), 2)
    ]
    scores: dict[tuple[int, int], float] = {}
    for child, pair in tests:
        product = terms.product(*pair)
        along = fitted.noise[:, child] * (product - product.mean())
        score = along.sum() / np.sqrt(along @ along + 1e-12)  # z, even under heteroscedasticity
        scores[pair] = max(scores.get(pair, 0), abs(score))
    strongest = sorted(scores, key=lambda pair: -scores[pair])[:_MOST_PRODUCTS]
    limit = _z_limit(len(tests))
    return [pair for pair in strongest if scores[pair] > limit]


def _scale_links(fitted: FittedGraph) -> list[tuple[int, int]]:
    """The unlinked pairs in which the size of one's noise clearly follows the other."""
    terms, possible = fitted.search.terms, fitted.search.allowed & ~fitted.mask
    for child in range(len(possible)):
        possible[child, list(fitted.graph.descendants(child))] = False
    sizes = np.minimum(np.abs(fitted.noise), 4)
    correlation = cross_correlation(
        sizes, terms.scale_features[: terms.nodes].reshape(-1, len(sizes)).T
    )
    strongest = np.abs(correlation).reshape(len(possible), -1, 2).max(axis=2)
    limit = max(_z_limit(2 * possible.size) / np.sqrt(len(sizes)), _SCALE_ALONE)
    clear = possible & (strongest > limit) & (terms.levels[: len(possible), None] == 0)
    return links_of(clear)


def _has_batches(fitted: FittedGraph) -> bool:
    """Whether conditions shift more variables than interventions would account for."""
    study, shifts = fitted.search.study, int(fitted.shifted.sum())
    others = len(study.conditions) - 1
    return shifts > (1 if study.declared else max(0.4 * others * len(fitted.numeric), others, 3))


def _gains(fitted: FittedGraph, model: Model) -> bool:
    """Whether a wider model beats chance, once each variable has chosen its parents again."""
    narrow, graph = fitted.search, fitted.graph
    search = GraphSearch(narrow.study, model, narrow.knowledge, narrow.seed)
    # Each edge offers a few more terms, and each fitted shape is uncertain by a nat or so.
    shapes = sum(fit.shape_gain > 0 for fit in fitted.numeric.values())
    chance = MARGIN / 2 + fitted.mask.sum() / 4 + shapes
    return search.refreshed(search.graph(graph.order, graph.parents)).cost < graph.cost - chance


def _widened(fitted: FittedGraph) -> Model:
    """The model, with whatever the data show that it lacks."""
    model = fitted.search.model
    products = tuple(sorted({*model.products, *_products(fitted)}))
    links = tuple(sorted({*model.scale_links, *_scale_links(fitted)}))
    return replace(
        model,
        nonlinear=model.nonlinear
        or bool(products)
        or _gains(fitted, replace(model, nonlinear=True)),
        heteroscedastic=model.heteroscedastic
        or bool(links)
        or _gains(fitted, replace(model, heteroscedastic=True)),
        batches=model.batches or _has_batches(fitted),
        products=products,
        scale_links=links,
    )


def _against_widest(best: Searched, may_widen: bool) -> GraphEvidence:
    """With its edges reversed, a nonlinear or heteroscedastic model can pass the tests as a linear
    one whose noise is not Gaussian. So where shape may have decided, the widest model has its say.
    """
    (fitted, others), search = best, best[0].search
    widest = replace(search.model, nonlinear=True, heteroscedastic=True)
    narrow = GraphEvidence(fitted, others, None)
    if widest == search.model or not narrow.shaped.any():
        return narrow
    wide, rivals = _searched(search.study, widest, search.knowledge, search.seed, best)
    # The search's blurred histograms undervalue sharp noise, so a sharper measure must agree.
    gains = (
        fitted.graph.cost - wide.graph.cost,
        _description_length(fitted) - _description_length(wide),
    )
    if may_widen and min(gains) > MARGIN + search.count / 2:
        return GraphEvidence(wide, [*rivals, fitted.graph], None)
    return GraphEvidence(fitted, others, wide)


def linear_graph(
    study: CausalStudy, knowledge: Knowledge, seed: int, equal_variance: bool
) -> GraphEvidence:
    """The best graph under one linear model. Wider models are only its rivals."""
    best = _searched(study, Model(equal_variance=equal_variance), knowledge, seed)
    return _against_widest(best, may_widen=False)


def best_graph(study: CausalStudy, knowledge: Knowledge, seed: int) -> GraphEvidence:
    """The best graph under the simplest model that the tests leave."""
    best = _searched(study, Model(), knowledge, seed)
    skewed = tuple(
        k
        for k in best[0].numeric
        if log_offset(study.values[:, k :: study.count].ravel()) is not None
    )
    if skewed:
        logged = _searched(study, Model(logged=skewed), knowledge, seed)
        gain = _description_length(best[0]) - _description_length(logged[0])
        if gain > _LOG_GAIN * len(skewed) * len(study.values):
            best = logged
    for _ in range(2 if best[0].numeric else 0):  # a wider model can bring other products to light
        wider = _widened(best[0])
        if wider == best[0].search.model:
            break
        best = _searched(study, wider, knowledge, seed, best)
        if best[0].search.is_spent:
            break
    evidence = _against_widest(best, may_widen=True)
    if _LEAST_GAIN * len(study.values) > 2 * evidence.search.edge_cost and evidence.approximate:
        strict = replace(evidence.search.model, least_gain=_LEAST_GAIN)
        best = evidence.fitted, list(evidence.optima)
        return GraphEvidence(*_searched(study, strict, knowledge, seed, best), evidence.wider)
    return evidence
