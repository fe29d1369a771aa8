"""`hw.causal.fit_graph`: equations for a graph that came from elsewhere."""

from collections.abc import Sequence
from itertools import combinations_with_replacement
from math import comb
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd

from headwater.causal._discovery.edges import dependent_noise
from headwater.causal._discovery.lingam import MAX_VARIABLES, LiNGAM
from headwater.causal._scm import syntax
from headwater.causal._scm.sem import SEM
from headwater.causal._scm.syntax import Node
from headwater.causal.equations import linear_part, model_of, variable_names
from headwater.causal.measurements import (
    Measurements,
    check_independent,
    is_coarse,
    links,
    picked,
    quoted,
    unit_scale,
    varies,
)
from headwater.core.arrays import Array
from headwater.core.errors import InputError, listing, silenced, warn
from headwater.core.validation import check_count

_HIGHEST_DEGREE = 5


def _read_graph(graph: Any, X: Any) -> tuple[Measurements, Array]:
    """The columns that the graph names, in their own order, and its edges as [effect, cause]."""
    if not isinstance(graph, nx.DiGraph) or not len(graph):
        raise InputError(
            f"The graph is a {type(graph).__name__}; it must be a NetworkX DiGraph with nodes. For "
            "causal-learn's result, call to_nx_graph() and pass its nx_graph."
        )
    if isinstance(X, pd.DataFrame) and all(isinstance(n, str) and n in X for n in graph):
        X = X.loc[:, X.columns.isin(list(graph))]
    table = Measurements.of(X, MAX_VARIABLES)
    place = {node: table.position(node, "The graph") for node in graph}
    mask = np.zeros((len(table.names),) * 2, bool)
    for cause, effect, colour in graph.edges(data="color"):
        mask[place[effect], place[cause]] = True
        if colour == "r" and graph.has_edge(effect, cause):  # causal-learn's mark for <->
            raise InputError(
                f"{cause!r} <-> {effect!r} stands for a hidden common cause, which regression "
                "cannot fit. Remove that edge, or give it one direction."
            )
    kept = sorted(set(place.values()))
    names = tuple(table.names[k] for k in kept)
    return Measurements(table.values[:, kept], names), mask[np.ix_(kept, kept)]


def _oriented(table: Measurements, mask: Array) -> Array:
    """The graph with one direction for each edge that was given both ways."""
    both = mask & mask.T & ~np.eye(len(mask), dtype=bool)
    if not nx.is_directed_acyclic_graph(sure := nx.DiGraph((mask & ~both).T)):
        circle = [table.names[cause] for cause, _ in nx.find_cycle(sure)]
        raise InputError(
            f"The graph has the cycle {' -> '.join([*circle, circle[0]])}, whose effects "
            "regression would get wrong. Remove an edge, or use hw.causal.cyclic_models."
        )
    if not both.any():
        return mask
    finder = LiNGAM(required=np.argwhere((mask & ~both).T), forbidden=np.argwhere(~mask.T))
    with silenced():
        finder.fit(table.values)
    rank = np.argsort(finder.order_)
    mask, told = mask & (rank[:, None] > rank), np.zeros_like(mask)
    for edge in finder.edges_:
        at = finder.variables_.index(edge.effect), finder.variables_.index(edge.cause)
        told[at] = edge.verdict == "supported"
    text = "Edges given both ways were read as undirected, and given a direction by LiNGAM."
    if (both & told).any():
        text += f" The data support {links(both & told, table.names)}."
    if (guessed := both & mask & ~told).any():
        text += f" These are guesses: {links(guessed, table.names)}. Direct them yourself."
    warn(text)
    return mask


def _polynomial(
    y: Array, parents: Array, names: Sequence[str], labels: Sequence[str], degree: int
) -> tuple[Node, Array]:
    """The least-squares polynomial less its constant, and what it leaves of y."""
    standard, scale = unit_scale(parents)
    check_independent(standard, labels)
    if degree == 1:
        weights = np.linalg.lstsq(standard, y - y.mean())[0] / scale
        return linear_part(names, weights), y - parents @ weights
    levels = [len(np.unique(column)) for column in parents.T]
    terms = [
        term
        for power in range(1, degree + 1)
        for term in combinations_with_replacement(range(len(names)), power)
        if all(term.count(k) < levels[k] for k in term)
    ]
    products = np.column_stack([standard[:, term].prod(axis=1) for term in terms])
    weights = np.linalg.lstsq(products - products.mean(axis=0), y - y.mean())[0]
    ends = zip(names, parents.mean(axis=0).tolist(), scale.tolist(), strict=True)
    units = [f"(({name} - {mean!r})/{size!r})" for name, mean, size in ends]
    text = " + ".join(
        "*".join([repr(weight), *(units[k] for k in term)])
        for weight, term in zip(weights.tolist(), terms, strict=True)
    )
    return syntax.parse(text, "the fitted equation"), y - products @ weights


def _check_sizes(table: Measurements, mask: Array, degree: int) -> None:
    if degree > _HIGHEST_DEGREE:
        raise InputError(f"degree is {degree} and the limit is {_HIGHEST_DEGREE}. Lower it.")
    terms, rows = comb(int(mask.sum(axis=1).max()) + degree, degree), len(table.values)
    if degree > 1 and terms > (most := min(rows // 5, 2000)):
        raise InputError(
            f"An equation would have {terms:,} terms, and {rows:,} rows allow {most:,}. "
            "Lower degree."
        )
    if (still := ~varies(table.values) & mask.any(axis=0)).any():
        raise InputError(
            f"The effects of {quoted(picked(table.names, still))} cannot be "
            "fitted, because of no variation in the data. Remove those edges."
        )


def fit_graph(graph: Any, X: Any, *, degree: int = 1) -> SEM:
    """Fit each variable as a polynomial in its parents, plus independent noise.

    Parameters
    ----------
    graph : networkx.DiGraph
        Its nodes are names or positions of columns; other columns are not used. An edge given both
        ways is undirected, as in causal-learn. It gets a direction from `LiNGAM`, with a warning.
    X : (samples, variables)
    degree : int
        From 1 to 5. Above 1, products of parents are included.

    Returns
    -------
    SEM
        Over the graph's nodes, with a law of noise fitted to each residual.

    Examples
    --------
    >>> import headwater as hw, networkx as nx
    >>> truth = hw.causal.SEM({"a": "normal(0, 1)", "b": "2*a + normal(0, 1)"})
    >>> model = hw.causal.fit_graph(nx.DiGraph([("a", "b")]), truth.sample(2000, random_state=0))
    >>> round(model.do(a=3).sample(2000, random_state=0).b.mean())
    6
    """
    degree, (table, mask) = check_count("degree", degree), _read_graph(graph, X)
    _check_sizes(table, mask, degree)
    mask, names = _oriented(table, mask), variable_names(table.names)
    parts, residuals = [syntax.number(0)] * len(names), table.values.copy()
    for child in np.flatnonzero(mask.any(axis=1)):
        at = np.flatnonzero(mask[child])
        called = [names[k] for k in at], [table.names[k] for k in at]
        parts[child], residuals[:, child] = _polynomial(
            table.values[:, child], table.values[:, at], *called, degree
        )
    (noise, size), (data, scale) = unit_scale(residuals), unit_scale(table.values)
    exact = size <= 1e-9 * scale
    residuals[:, exact] = np.median(residuals[:, exact], axis=0)
    linked = dependent_noise(data, noise * ~exact, mask, np.random.default_rng(0))
    if (linked := np.tril(linked | linked.T)).any():
        warn(
            f"The noise is still dependent between {links(linked, table.names, '~')}, so the model "
            "does not match the data. Add missing edges or common causes, or raise degree."
        )
    effects = np.flatnonzero(mask.any(axis=1) & ~exact)
    if coarse := [table.names[k] for k in effects if is_coarse(table.values[:, k])]:
        warn(
            f"Discrete or heavily tied: {listing(map(repr, coarse))}. Added noise will give them "
            "values that the data never have. Write such an equation yourself, or use a Table."
        )
    return model_of(names, parts, list(residuals.T))
