"""One model, chosen by the user: `LiNGAM`, a preset of `discover`, and `fit_graph`."""

from collections.abc import Sequence
from itertools import combinations_with_replacement
from math import comb
from typing import Self, final

import networkx as nx
import numpy as np
import pandas as pd
from numpy.random import default_rng
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from headwater.causal._discovery.columns import column_name, numeric_frame
from headwater.causal._discovery.discover import discover
from headwater.causal._discovery.noise_models import dependent_noise
from headwater.causal._discovery.study import (
    MOST_VARIABLES,
    Pairs,
    check_acyclic,
    edge_mask,
    edge_names,
    named_pairs,
)
from headwater.causal._scm.sem import SEM
from headwater.causal.equations import linear_model, model_of, variable_names, written_sum
from headwater.causal.measurements import (
    check_independent,
    is_coarse,
    picked,
    quoted,
    unit_scale,
    varies,
)
from headwater.core.arrays import Array
from headwater.core.errors import InputError, listing, silenced, warn
from headwater.core.validation import Data, RandomState, check_choice, check_count

# `discover`'s method for each kind of noise.
_METHODS = {"non-gaussian": "lingam", "equal-variance": "equal-variance"}
_HIGHEST_DEGREE = 5


@final
class LiNGAM(BaseEstimator):
    """A linear acyclic causal model, x = adjacency_ @ x + intercept_ + independent noise.

    This is the model of Shimizu et al. (2006), as an estimator. It is `discover` held to straight
    lines and complete numeric rows, and has the same verdicts: curves, heteroscedasticity and
    hidden causes are tried as rival explanations of each edge.

    Parameters
    ----------
    noise : "non-gaussian" or "equal-variance"
        What makes directions identifiable. The second (Peters and Bühlmann, 2014) allows Gaussian
        noise, if it is equally large in every column's own units.
    required, forbidden : (cause, effect) pairs
        Direct edges, by column name or position.
    alpha : float
        About the chance of keeping any edge that is not there.
    n_bootstrap : int
        How many resamples to fit from scratch, for `confidence_`.
    random_state : int, Generator, RandomState or None

    Attributes
    ----------
    adjacency_ : (variables, variables)
        [i, j] is the direct effect of j on i, and exactly 0 where there is no edge.
    intercept_ : (variables,)
    order_ : (variables,)
        Column positions, with every cause before its effects.
    edges_ : tuple of CausalEdge
        Each with its standard error, confidence and verdict, in the order of the columns.
    confidence_ : (variables, variables) or None
        The share of resamples that have the edge from j to i.
    variables_, notes_ : tuple of str
        The columns' names, and the warnings that were given.
    discovery_ : Discovery
        The whole result, to print or draw.

    Examples
    --------
    >>> import headwater as hw
    >>> truth = hw.causal.SEM.linear([[0, 2], [0, 0]], "uniform(-1, 1)")
    >>> model = hw.causal.LiNGAM().fit(truth.sample(1000, random_state=0))
    >>> model.adjacency_.round(1).tolist(), model.edges_[0].verdict
    ([[0.0, 2.0], [0.0, 0.0]], 'supported')
    """

    def __init__(
        self,
        *,
        noise: str = "non-gaussian",
        required: Pairs = (),
        forbidden: Pairs = (),
        alpha: float = 0.01,
        n_bootstrap: int = 0,
        random_state: RandomState = 0,
    ) -> None:
        self.noise = noise
        self.required = required
        self.forbidden = forbidden
        self.alpha = alpha
        self.n_bootstrap = n_bootstrap
        self.random_state = random_state

    def fit(self, X: Data, y: None = None) -> Self:
        """Find the graph, its effects and their verdicts.

        Parameters
        ----------
        X : array or DataFrame of (samples, variables)
        y : None
            Ignored.

        Returns
        -------
        LiNGAM
            This estimator.
        """
        frame = numeric_frame(X, MOST_VARIABLES)
        names = tuple(frame.columns)
        result = discover(
            frame,
            variables=names,
            method=_METHODS[check_choice("noise", self.noise, list(_METHODS))],
            required=named_pairs(edge_mask(self.required, names, "required"), names),
            forbidden=named_pairs(edge_mask(self.forbidden, names, "forbidden"), names),
            alpha=self.alpha,
            n_bootstrap=self.n_bootstrap,
            random_state=self.random_state,
        )

        def over_all_columns(matrix: Array) -> Array:
            labelled = pd.DataFrame(matrix, result.variables, result.variables)
            return labelled.reindex(index=names, columns=names, fill_value=0.0).to_numpy(copy=True)

        self.discovery_ = result
        self.variables_ = names
        self.n_features_in_ = len(names)
        self.adjacency_ = over_all_columns(result.adjacency)
        values = frame.to_numpy().T
        self._residuals = values - self.adjacency_ @ values
        self.intercept_ = self._residuals.mean(axis=1)
        self.confidence_ = None if result.bootstrap is None else over_all_columns(result.bootstrap)
        self.order_ = np.array([names.index(name) for name in (*result.left_out, *result.order)])
        self.edges_ = tuple(
            sorted(result.edges, key=lambda e: (names.index(e.cause), names.index(e.effect)))
        )
        self.notes_ = result.notes
        if result.confounded:
            pairs = listing(f"{one} ~ {other}" for one, other in result.confounded)
            self.notes_ += (f"A hidden common cause links {pairs}, which this model cannot hold.",)
            warn(self.notes_[-1])
        return self

    def to_sem(self) -> SEM:
        """The fitted model, to sample or intervene on.

        Returns
        -------
        SEM
            With a distribution of noise fitted to each residual.
        """
        check_is_fitted(self)
        return linear_model(self.variables_, self.adjacency_, self._residuals)


def _read_graph(graph: nx.DiGraph, X: Data) -> tuple[pd.DataFrame, Array]:
    """The columns that the graph names, in their own order, and its edges as [effect, cause]."""
    if not isinstance(graph, nx.DiGraph) or not len(graph):
        raise InputError(
            f"The graph is a {type(graph).__name__}; it must be a NetworkX DiGraph with nodes. For "
            "causal-learn's result, call to_nx_graph() and pass its nx_graph."
        )
    for cause, effect, colour in graph.edges(data="color"):
        if colour == "r" and graph.has_edge(effect, cause):  # causal-learn's mark for <->
            raise InputError(
                f"{cause!r} <-> {effect!r} stands for a hidden common cause, which regression "
                "cannot fit. Remove that edge, or give it one direction."
            )
    if isinstance(X, pd.DataFrame) and all(isinstance(n, str) and n in X for n in graph):
        X = X.loc[:, X.columns.isin(list(graph))]
    frame = numeric_frame(X, MOST_VARIABLES)
    columns = {node: column_name(node, frame.columns, "The graph") for node in graph}
    frame = frame.loc[:, frame.columns.isin(list(columns.values()))]
    named = nx.relabel_nodes(graph, columns)
    return frame, nx.to_numpy_array(named, list(frame.columns), weight=None).T > 0


def _oriented(frame: pd.DataFrame, mask: Array) -> Array:
    """The graph with one direction for each edge that was given both ways."""
    names = list(frame.columns)
    both = mask & mask.T & ~np.eye(len(mask), dtype=bool)
    advice = "Regression would get its effects wrong: remove an edge, or use cyclic_models."
    directed = named_pairs(mask & ~both, names)
    check_acyclic(nx.DiGraph(directed), "The graph has", advice)
    if not both.any():
        return mask
    with silenced():
        finder = LiNGAM(required=directed, forbidden=named_pairs(~mask, names)).fit(frame)
    rank = np.argsort(finder.order_)
    mask = mask & (rank[:, None] > rank)
    guessed = (
        both
        & mask
        & ~edge_mask([(e.cause, e.effect) for e in finder.edges_ if e.directed], names, "")
    )
    warn(
        f"Edges given both ways were directed by LiNGAM: {edge_names(both & mask, names)}. Of "
        f"those, these are guesses that you should direct: {edge_names(guessed, names) or 'none'}."
    )
    return mask


def _polynomial(
    y: Array, parents: Array, names: Sequence[str], labels: Sequence[str], degree: int
) -> tuple[str, Array]:
    """The least-squares polynomial less its constant, and what it leaves of y."""
    standard, scale = unit_scale(parents)
    check_independent(standard, labels)
    if degree == 1:  # a line reads better in the columns' own units
        weights = np.linalg.lstsq(standard, y - y.mean())[0] / scale
        return written_sum(zip(names, weights, strict=True)), y - parents @ weights
    levels = [len(np.unique(column)) for column in parents.T]
    terms = [
        term
        for power in range(1, degree + 1)
        for term in combinations_with_replacement(range(len(names)), power)
        if all(term.count(k) < levels[k] for k in term)
    ]
    products = np.column_stack([standard[:, term].prod(axis=1) for term in terms])
    weights = np.linalg.lstsq(products - products.mean(axis=0), y - y.mean())[0]
    units = list(map("(({} - {})/{})".format, names, parents.mean(axis=0), scale))
    texts = ("*".join(units[k] for k in term) for term in terms)
    return written_sum(zip(texts, weights, strict=True)), y - products @ weights


def _check_sizes(frame: pd.DataFrame, mask: Array, degree: int) -> None:
    if degree > _HIGHEST_DEGREE:
        raise InputError(f"degree is {degree} and the limit is {_HIGHEST_DEGREE}. Lower it.")
    terms = comb(int(mask.sum(axis=1).max()) + degree, degree)
    rows = len(frame)
    most = min(rows // 5, 2000)
    if degree > 1 and terms > most:
        raise InputError(
            f"An equation would have {terms:,} terms, and {rows:,} rows allow {most:,}. "
            "Lower degree."
        )
    still = ~varies(frame.to_numpy()) & mask.any(axis=0)
    if still.any():
        raise InputError(
            f"The effects of {quoted(picked(frame.columns, still))} cannot be "
            "fitted, because of no variation in the data. Remove those edges."
        )


def fit_graph(graph: nx.DiGraph, X: Data, *, degree: int = 1) -> SEM:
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
        Over the graph's nodes, with a distribution of noise fitted to each residual.

    Examples
    --------
    >>> import headwater as hw, networkx as nx
    >>> truth = hw.causal.SEM({"a": "normal(0, 1)", "b": "2*a + normal(0, 1)"})
    >>> model = hw.causal.fit_graph(nx.DiGraph([("a", "b")]), truth.sample(2000, random_state=0))
    >>> round(model.do(a=3).sample(2000, random_state=0).b.mean())
    6
    """
    frame, mask = _read_graph(graph, X)
    _check_sizes(frame, mask, check_count("degree", degree))
    values = frame.to_numpy()
    labels = list(frame.columns)
    mask = _oriented(frame, mask)
    names = variable_names(labels)
    parts = ["0"] * len(names)
    residuals = values.copy()
    for child in np.flatnonzero(mask.any(axis=1)):
        at = mask[child]
        parts[child], residuals[:, child] = _polynomial(
            values[:, child], values[:, at], picked(names, at), picked(labels, at), degree
        )
    noise, size = unit_scale(residuals)
    data, scale = unit_scale(values)
    exact = size <= 1e-9 * scale
    residuals[:, exact] = np.median(residuals[:, exact], axis=0)
    linked = dependent_noise(data, noise * ~exact, mask, default_rng(0))
    linked = np.tril(linked | linked.T)
    if linked.any():
        warn(
            f"The noise is still dependent between {edge_names(linked, labels, ' ~ ')}, so the "
            "model does not match the data. Add missing edges or common causes, or raise degree."
        )
    effects = np.flatnonzero(mask.any(axis=1) & ~exact)
    coarse = [labels[k] for k in effects if is_coarse(values[:, k])]
    if coarse:
        warn(
            f"Discrete or heavily tied: {quoted(coarse)}. Added noise will give them "
            "values that the data never have. Write such an equation yourself, or use a Table."
        )
    return model_of(names, parts, residuals.T)
