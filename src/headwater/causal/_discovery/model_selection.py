"""Fit the simplest model, test what it assumes, and widen it where a test fails."""

from dataclasses import replace
from itertools import combinations

import numpy as np
from scipy import stats

from headwater.causal._discovery.evidence import LEAST_GAIN, GraphEvidence
from headwater.causal._discovery.fitted import FittedGraph
from headwater.causal._discovery.mechanisms import (
    Kind,
    Model,
    Regressors,
    log_offset,
    scale_features,
)
from headwater.causal._discovery.search import MARGIN, Graph, GraphSearch, Parents
from headwater.causal._discovery.study import CausalStudy, Knowledge
from headwater.core.arrays import Array, standardise
from headwater.core.progress import progress
from headwater.measure.independence import GAUSSIAN_ENTROPY, entropy

# The chance that each kind of test widens a model that is right.
_LEVEL = 0.01
# Up to these numbers of variables, more starting orders are affordable.
_SMALL = 12
_MEDIUM = 40
_MOST_PRODUCTS = 60
# In nats for each value, what logarithms must gain.
_LOG_GAIN = 0.01
# The correlation with the size of a noise that can make an edge by itself.
_SCALE_ALONE = 0.15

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
    elif model.equal_variance:
        orders.insert(0, search.equal_variance_order())
    elif not search.terms.levels.any():
        orders.insert(0, search.non_gaussian_order())
    if search.terms.levels.mean() > 1:  # the Gaussian score is a poor guide to categories
        extra = 8 if study.count <= _SMALL else 2
        orders += [search.obeying(search.shuffled(rng)) for _ in range(extra)]
        tried += extra

    def cost(graph: Graph) -> float:
        return round(graph.cost, 3)  # so that rounding does not choose among equivalent graphs

    with progress("Searching for a graph") as advance:
        starts: dict[tuple[Parents, ...], Graph] = {}
        for order in dict.fromkeys(map(tuple, orders)):
            if not (starts and search.is_spent):
                graph = search.along(list(order))
                starts[tuple(graph.parents)] = graph
        optima: list[Graph] = []
        for graph in sorted(starts.values(), key=cost)[:tried]:
            if not (optima and search.is_spent):
                optima.append(search.optimise(graph, advance))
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


def _robust_scores(noise: Array, features: Array) -> Array:
    """z for each (variable, feature), even under heteroscedasticity."""
    return (features @ noise).T / np.sqrt((features**2 @ noise**2).T + 1e-12)


def _possible_causes(fitted: FittedGraph) -> Array:
    """[effect, cause]: for each numeric variable, all that are allowed and not its descendants."""
    mask = np.zeros_like(fitted.search.allowed)
    for child in fitted.numeric:
        mask[child] = fitted.search.allowed[child]
        mask[child, list(fitted.graph.descendants(child))] = False
    return mask


def _z_limit(tests: int) -> float:
    return float(stats.norm.isf(_LEVEL / 2 / max(tests, 1)))


def _has_curves(fitted: FittedGraph) -> bool:
    """Whether some noise follows a nonlinear function of a variable that could be its cause."""
    search = fitted.search
    terms = Regressors(search.study, replace(search.model, nonlinear=True), 0)
    powers = np.flatnonzero(terms.kinds == Kind.POWER)
    tested = _possible_causes(fitted)[:, terms.owners[powers, 0]]
    scores = np.abs(_robust_scores(fitted.noise, terms.columns[powers])) * tested
    parents = fitted.mask[:, terms.owners[powers, 0]] & tested
    limits = np.where(parents, _z_limit(2 * parents.sum()), _z_limit(2 * tested.sum()))
    return bool((scores > limits).any())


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
        score = _robust_scores(fitted.noise[:, child], product - product.mean())
        scores[pair] = max(scores.get(pair, 0), abs(float(score)))
    strongest = sorted(scores, key=lambda pair: -scores[pair])[:_MOST_PRODUCTS]
    limit = _z_limit(len(tests))
    return [pair for pair in strongest if scores[pair] > limit]


def _heteroscedasticity(fitted: FittedGraph) -> tuple[bool, list[tuple[int, int]]]:
    """Whether the scale of some noise changes, and with which variables that are not its parents.

    It may follow a possible cause, the variable's own mean, or the condition.
    """
    search, rows, possible = fitted.search, len(fitted.noise), _possible_causes(fitted)
    sizes = standardise(np.minimum(np.abs(fitted.noise), 4))
    features = np.vstack(list(scale_features(search.terms.standard)))
    correlation = (sizes.T @ standardise(features.T) / rows).reshape(len(possible), 2, -1)
    strongest = np.abs(correlation).max(axis=1) * possible
    clear = strongest * np.sqrt(rows) > _z_limit(2 * possible.sum())
    squares = []
    for child, fit in fitted.numeric.items():
        if fitted.graph.parents[child]:
            usual = search.rows(fitted.apart(child))
            mean = standardise((search.terms.response[child, usual] - fit.residual)[:, None])[:, 0]
            along = sizes[usual, child] @ standardise(scale_features(mean).T)
            squares += (along**2 / len(mean)).tolist()
    with_mean = bool(squares) and stats.chi2.sf(sum(squares), len(squares)) < _LEVEL
    by_condition = [
        sizes[members].sum(axis=0) / np.sqrt(len(members) * (1 - len(members) / rows))
        for members in search.members
        if 0 < len(members) < rows
    ]
    with_condition = np.abs(by_condition).max(initial=0) > _z_limit(np.size(by_condition))
    alone = np.argwhere(clear & (strongest > _SCALE_ALONE) & ~fitted.mask).tolist()
    return bool(clear.any() or with_mean or with_condition), [(i, j) for i, j in alone]


def _has_batches(fitted: FittedGraph) -> bool:
    """Whether conditions shift more variables than interventions would account for."""
    study, shifts = fitted.search.study, int(fitted.shifted.sum())
    others = len(study.conditions) - 1
    return shifts > (1 if study.declared else max(0.4 * others * len(fitted.numeric), others, 3))


def _widened(fitted: FittedGraph) -> Model:
    """The model, with whatever its noise shows that it lacks."""
    model = fitted.search.model
    heteroscedastic, scale_links = _heteroscedasticity(fitted)
    products = tuple(sorted({*model.products, *_products(fitted)}))
    return replace(
        model,
        nonlinear=model.nonlinear or bool(products) or _has_curves(fitted),
        heteroscedastic=model.heteroscedastic or heteroscedastic,
        batches=model.batches or _has_batches(fitted),
        products=products,
        scale_links=tuple(sorted({*model.scale_links, *scale_links})),
    )


def _shape_counts(fitted: FittedGraph) -> bool:
    """Among many variables, chance alone gives some noise a slight shape."""
    gains = [fit.shape_gain for fit in fitted.numeric.values()]
    if len(gains) <= _MEDIUM:
        return any(gains)
    return max(gains) > 3 * MARGIN or sum(gain > MARGIN for gain in gains) > 2


def _against_widest(best: Searched, may_widen: bool) -> GraphEvidence:
    """With its edges reversed, a nonlinear or heteroscedastic model can pass the tests as a linear
    one whose noise is not Gaussian. So where shape may have decided, the widest model has its say.
    """
    (fitted, others), search = best, best[0].search
    widest = replace(search.model, nonlinear=True, heteroscedastic=True)
    if widest == search.model or not _shape_counts(fitted):
        return GraphEvidence(fitted, others, None)
    wide, rivals = _searched(search.study, widest, search.knowledge, search.seed, best)
    if may_widen and wide.graph.cost < fitted.graph.cost - MARGIN - search.count / 2:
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
    if LEAST_GAIN * len(study.values) > 2 * evidence.search.edge_cost and evidence.approximate:
        strict = replace(evidence.search.model, least_gain=LEAST_GAIN)
        best = evidence.fitted, list(evidence.optima)
        return GraphEvidence(*_searched(study, strict, knowledge, seed, best), evidence.wider)
    return evidence
