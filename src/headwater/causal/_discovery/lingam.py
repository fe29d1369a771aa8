"""`hw.causal.LiNGAM`: a linear acyclic model from observations."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Self, final

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from headwater.causal._discovery.edges import CONFIDENCE_LIMIT, Doubts, Edge, doubt, estimate
from headwater.causal._discovery.knowledge import Knowledge, read_knowledge
from headwater.causal._discovery.linear import LinearSearch, Rules
from headwater.causal._scm.sem import SEM
from headwater.causal.equations import linear_model
from headwater.causal.measurements import (
    Measurements,
    links,
    picked,
    quoted,
    unit_scale,
)
from headwater.core.arrays import Array
from headwater.core.errors import InputError, warn
from headwater.core.parallel import fan_out, serial_blas
from headwater.core.validation import check_count, generator

MAX_VARIABLES = 200
_NOISES = ("non-gaussian", "equal-variance")
_IN_TIME = (
    "Each row depends on earlier ones, as in a time series, so an edge may stand in for lagged "
    "effects. Use hw.causal.discover, which fits those."
)
_REASONS = {
    "coarse": "a discrete or heavily tied column does not fit the model",
    "serial": "neighbouring rows are alike, so chance could give this edge",
    "unequal": "the noise variances are not equal, and the direction rests on that",
    "gaussian": "the noise looks Gaussian, so the reverse fits as well",
    "close": "the reverse fits nearly as well",
}


def _second_opinion(
    search: LinearSearch, order: list[int], seed: int
) -> tuple[dict[Any, Any], bool]:
    """What `discover` makes of each edge, and whether it finds a time series."""
    from headwater.causal._discovery.general.choosing import best_model
    from headwater.causal._discovery.general.lags import in_time
    from headwater.causal._discovery.general.study import plain_study

    study, rules = in_time(plain_study(search.data), None)[0], search.rules
    knowledge = Knowledge(rules.required, ~rules.allowed, rules.alpha)
    return best_model(study, knowledge, [order], seed).judgements, bool(study.lags)


def _guarded(found: Any, own_direction: bool) -> tuple[Any, str]:
    """The verdict on an edge that passed LiNGAM's own checks, given `discover`'s judgement."""
    if found is None:
        return "ambiguous", "a model with lags, curves or changing spread does not have it"
    if own_direction and not found.directed:
        return "supported", ""
    return found.verdict, found.reason


def _refit(data: Array, rules: Rules, seed: int) -> Array:
    """The edges of a resample, found from scratch. A collinear one has only those required."""
    rng = np.random.default_rng(seed)
    drawn, scale = unit_scale(data[rng.integers(len(data), size=len(data))])
    if np.linalg.eigvalsh(drawn.T @ drawn / len(drawn))[0] < 1e-13:
        return rules.required
    units = None if rules.units is None else rules.units * scale
    search = LinearSearch(drawn, Rules(rules.allowed, rules.required, rules.alpha, units))
    return estimate(search, search.run(seed)[0]).weights != 0


def _notes(doubts: Doubts, names: Sequence[str]) -> Iterator[str]:
    if (pairs := np.tril(doubts.dependent | doubts.dependent.T)).any():
        yield (
            f"The noise is still dependent between {links(pairs, names, '~')}. A hidden common "
            "cause, a nonlinear effect or a cycle would do that, and any of them can make edges "
            "wrong in direction and size. Measure the common cause, transform the columns, or "
            "try a cyclic model."
        )
    if doubts.variance_ratio > 1:
        yield (
            f"The noise variances differ by a factor of {doubts.variance_ratio:.3g}, but the model "
            "takes them to be equal, so its directions may be wrong. Put the columns in the same "
            "units, or use the non-Gaussian model."
        )
    if doubts.coarse.any():
        touched = doubts.coarse_columns & (doubts.coarse | doubts.coarse.T).any(axis=1)
        yield (
            f"Discrete or heavily tied: {quoted(picked(names, touched))}. Such "
            "a column looks like a cause even when it is an effect, so its edges are ambiguous. "
            "If it is known to be a cause, forbid the edges into it."
        )
    if doubts.serial.any():
        yield (
            "Neighbouring rows are alike, as in a time series, so chance could give "
            f"{links(doubts.serial, names)}. Remove trends, or fit the changes from row to row."
        )
    if doubts.gaussian.any():
        yield (
            f"The noise looks Gaussian, so these directions cannot be told: "
            f"{links(doubts.gaussian, names, '-')}. Require those that you know, or intervene."
        )
    if (close := doubts.close & ~doubts.gaussian).any():
        yield (
            f"There are too few rows to tell these directions: {links(close, names, '-')}. "
            "Record more, or require those that you know."
        )


def _verdict(doubts: Doubts, at: tuple[int, int], confidence: float | None) -> tuple[Any, str]:
    if doubts.dependent[at[0]].any():
        return "dependent", "the effect's noise is not independent"
    if doubts.tainted[at]:
        return "dependent", "the noise of one of the effect's causes is not independent"
    for field, reason in _REASONS.items():
        if getattr(doubts, field)[at]:
            return "ambiguous", reason
    if confidence is not None and confidence < CONFIDENCE_LIMIT:
        return "ambiguous", f"only {confidence:.0%} of bootstrap refits have it"
    return "supported", ""


@final
class LiNGAM(BaseEstimator):
    """A linear acyclic causal model, x = adjacency_ @ x + intercept_ + independent noise.

    ICA gives a causal order (Shimizu et al., 2006), and a search over sparse graphs refines it.
    The model assumes that no hidden variable causes two columns. It warns where the residuals
    say otherwise, and where directions cannot be told. An edge is supported only if `discover`,
    which also tries lags, curves, changing spread and hidden causes, supports it too.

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
    edges_ : tuple of Edge
        Each with its standard error, confidence and verdict.
    confidence_ : (variables, variables) or None
        The share of resamples that have the edge from j to i.
    variables_, notes_ : tuple of str
        The columns' names, and the warnings that were given.

    Examples
    --------
    >>> import headwater as hw
    >>> truth = hw.causal.SEM.linear([[0, 2], [0, 0]], "uniform(-1, 1)")
    >>> model = hw.causal.LiNGAM().fit(truth.sample(5000, random_state=0))
    >>> model.adjacency_.round(1).tolist(), model.edges_[0].verdict
    ([[0.0, 2.0], [0.0, 0.0]], 'supported')
    """

    def __init__(
        self,
        *,
        noise: str = "non-gaussian",
        required: Any = (),
        forbidden: Any = (),
        alpha: float = 0.01,
        n_bootstrap: int = 0,
        random_state: Any = 0,
    ) -> None:
        self.noise = noise
        self.required = required
        self.forbidden = forbidden
        self.alpha = alpha
        self.n_bootstrap = n_bootstrap
        self.random_state = random_state

    def _rules(self, table: Measurements) -> Rules:
        if self.noise not in _NOISES:
            raise InputError(f"noise is {self.noise!r}; it must be one of {quoted(_NOISES)}.")
        known = read_knowledge(self.required, self.forbidden, self.alpha, table)
        inner, scale = np.ix_(*[table.standard.columns] * 2), np.abs(table.standard.scale)
        units = scale / scale.max() if self.noise == "equal-variance" else None
        if units is not None and units.min() < 1e-12:
            raise InputError(
                f"The columns' deviations run from {scale.min():.2g} to {scale.max():.2g}, which "
                "is too far apart for equal noise: the limit is a factor of 1e12. Put them in the "
                "same units, or use the non-Gaussian model."
            )
        return Rules(~known.forbidden[inner], known.required[inner], known.alpha, units)

    def fit(self, X: Any, y: Any = None) -> Self:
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
        resamples = check_count("n_bootstrap", self.n_bootstrap, least=0)
        rng, table = generator(self.random_state), Measurements.of(X, MAX_VARIABLES)
        rules, standard, count = self._rules(table), table.standard, len(table.names)
        with serial_blas():
            search = LinearSearch(standard.data, rules)
            graph, close = search.run(seed := int(rng.integers(2**31)))
            effects = estimate(search, graph)
            doubts = doubt(search, effects, close, rng)
            passed = [
                (i, j)
                for i, j in np.argwhere((effects.weights != 0) & ~rules.required).tolist()
                if _verdict(doubts, (i, j), None)[0] == "supported"
            ]
            opinions, in_time = (
                _second_opinion(search, graph.order, seed) if passed else ({}, False)
            )
        shares = None
        if resamples:
            seeds = rng.integers(2**31, size=resamples).tolist()
            refits = fan_out(partial(_refit, standard.data, rules), seeds, "Resampling")
            shares = np.mean(refits, axis=0)

        self.variables_, self.n_features_in_, self._values = table.names, count, table.values
        self.adjacency_ = standard.in_units(effects.weights, count)
        self.intercept_ = (np.eye(count) - self.adjacency_) @ table.values.mean(axis=0)
        self.confidence_ = None if shares is None else standard.placed(shares, count)
        order = standard.columns[graph.order]
        self.order_ = np.r_[np.setdiff1d(np.arange(count), order), order]
        stderr, edges = np.abs(standard.in_units(effects.stderr, count)), {}
        names = [table.names[k] for k in standard.columns]
        for i, j in np.argwhere(effects.weights).tolist():
            at = standard.columns[i], standard.columns[j]
            share = None if shares is None else float(shares[i, j])
            verdict, reason = _verdict(doubts, (i, j), share)
            if verdict == "supported" and (i, j) in passed:
                equal = rules.units is not None
                found = opinions.get((i, j)) or (opinions.get((j, i)) if equal else None)
                turned = found is not None and (i, j) not in opinions and found.directed
                verdict, reason = _guarded(None if turned else found, equal)
            if rules.required[i, j]:
                unseen = abs(self.adjacency_[at]) < 2 * stderr[at]
                verdict, reason = "required", "the data show no effect" if unseen else reason
            sizes = float(self.adjacency_[at]), float(stderr[at])
            edges[at[::-1]] = Edge(names[j], names[i], *sizes, share, verdict, reason)
        self.edges_ = tuple(edges[at] for at in sorted(edges))
        self.notes_ = (*table.notes(), *_notes(doubts, names), *[_IN_TIME] * in_time)
        for note in self.notes_:
            warn(note)
        return self

    def to_sem(self) -> SEM:
        """The fitted model, to sample or intervene on.

        Returns
        -------
        SEM
            With a law of noise fitted to each residual.
        """
        check_is_fitted(self)
        return linear_model(self.variables_, self.adjacency_, self._values)
