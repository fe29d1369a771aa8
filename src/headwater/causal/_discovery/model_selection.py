"""Fit the simplest model, test what it assumes, and widen it where a test fails."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from typing import TypeVar

import numpy as np
from numpy.random import default_rng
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
from headwater.causal.measurements import z_scores
from headwater.core.arrays import Array, cross_correlation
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


def _searched(search: GraphSearch, earlier: GraphEvidence | None = None) -> GraphEvidence:
    """Search from several orders, among them those of an earlier search's optima."""
    rng = default_rng(search.seed)
    tried = 4 if search.count <= _SMALL else 2 if search.count <= _MEDIUM else 1
    orders = [search.gaussian_order(rng) for _ in range(tried)]
    if earlier is not None:
        orders[:0] = [graph.order for graph in (earlier.fitted.graph, *earlier.optima)]
    if search.terms.levels.mean() > 1:  # the Gaussian score is a poor guide to categories
        extra = 8 if search.count <= _SMALL else 2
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
    return GraphEvidence(FittedGraph(search, best), others)


def resampled(study: CausalStudy, model: Model, knowledge: Knowledge, seed: int) -> Array:
    """The edges of a resample, found from scratch under the same kind of model."""
    rng = default_rng(seed)
    groups = (np.flatnonzero(study.condition == k) for k in range(len(study.conditions)))
    rows = np.concatenate([rng.choice(group, len(group)) for group in groups])
    return _searched(GraphSearch(study.taking(rows), model, knowledge, seed)).fitted.mask


def _description_length(fitted: FittedGraph) -> float:
    """In the columns' own units, so that models of logarithms and of values can be compared."""
    total = fitted.graph.cost + len(fitted.noise) * fitted.terms.log_stretch
    for fit in fitted.numeric.values():  # a blurred histogram is unfair to very skewed noise
        noise = z_scores(fit.noise)
        if noise.any():
            total += fit.shape_gain + len(noise) * (entropy(noise) - GAUSSIAN_ENTROPY)
    return total


def _z_limit(tests: int) -> float:
    return float(stats.norm.isf(_LEVEL / 2 / max(tests, 1)))


def _products(fitted: FittedGraph) -> list[tuple[int, int]]:
    """The pairs of parents whose product would explain some of an effect's noise."""
    terms = fitted.terms
    near = fitted.mask.copy()
    count = fitted.search.count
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
    terms = fitted.terms
    possible = fitted.search.allowed & ~fitted.mask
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
    study = fitted.study
    shifts = int(fitted.shifted.sum())
    others = len(study.conditions) - 1
    return shifts > (1 if study.declared else max(0.4 * others * len(fitted.numeric), others, 3))


def _gains(fitted: FittedGraph, model: Model) -> bool:
    """Whether a wider model beats chance, once each variable has chosen its parents again."""
    search = fitted.search.under(model)
    graph = fitted.graph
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


def _against_widest(narrow: GraphEvidence, may_widen: bool) -> GraphEvidence:
    """With its edges reversed, a nonlinear or heteroscedastic model can pass the tests as a linear
    one whose noise is not Gaussian. So where shape may have decided, the widest model has its say.
    """
    fitted = narrow.fitted
    search = narrow.search
    widest = replace(search.model, nonlinear=True, heteroscedastic=True)
    if widest == search.model or not narrow.shaped.any():
        return narrow
    wide = _searched(search.under(widest), narrow)
    # The search's blurred histograms undervalue sharp noise, so a sharper measure must agree.
    gains = (
        fitted.graph.cost - wide.fitted.graph.cost,
        _description_length(fitted) - _description_length(wide.fitted),
    )
    if may_widen and min(gains) > MARGIN + search.count / 2:
        return GraphEvidence(wide.fitted, [*wide.optima, fitted.graph])
    return GraphEvidence(fitted, narrow.optima, wide.fitted)


def linear_graph(
    study: CausalStudy,
    knowledge: Knowledge,
    seed: int,
    equal_variance: bool = False,
    is_inexact: bool = False,
) -> GraphEvidence:
    """The best graph under one linear model. Wider models are only its rivals.

    `is_inexact` says that the variables are estimates, whose errors would make faint edges.
    """
    model = Model(equal_variance=equal_variance, least_gain=_LEAST_GAIN * is_inexact)
    search = GraphSearch(study, model, knowledge, seed)
    return _against_widest(_searched(search), may_widen=False)


def best_graph(study: CausalStudy, knowledge: Knowledge, seed: int) -> GraphEvidence:
    """The best graph under the simplest model that the tests leave."""
    best = _searched(GraphSearch(study, Model(), knowledge, seed))
    numeric = best.fitted.numeric
    skewed = tuple(
        k for k in numeric if log_offset(study.values[:, k :: study.count].ravel()) is not None
    )
    if skewed:
        logged = _searched(best.search.under(Model(logged=skewed)))
        gain = _description_length(best.fitted) - _description_length(logged.fitted)
        if gain > _LOG_GAIN * len(skewed) * len(study.values):
            best = logged
    for _ in range(2 if numeric else 0):  # a wider model can bring other products to light
        wider = _widened(best.fitted)
        if wider == best.search.model:
            break
        best = _searched(best.search.under(wider), best)
        if best.search.is_spent:
            break
    best = _against_widest(best, may_widen=True)
    if _LEAST_GAIN * len(study.values) > 2 * best.search.edge_cost and best.approximate:
        model = replace(best.search.model, least_gain=_LEAST_GAIN)
        strict = _searched(best.search.under(model), best)
        return GraphEvidence(strict.fitted, strict.optima, best.wider)
    return best
