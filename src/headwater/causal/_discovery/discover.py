"""`hw.causal.discover`: from a table to a causal graph, with the evidence for each edge."""

import io
from collections.abc import Hashable, Iterable
from contextlib import redirect_stdout
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

import networkx as nx
import numpy as np
from numpy.random import Generator

from headwater.causal._discovery import feedback
from headwater.causal._discovery.direction import FEWEST_PAIRED_ROWS, Direction, direction
from headwater.causal._discovery.result import Discovery, Proposal
from headwater.causal._discovery.study import (
    CausalStudy,
    Knowledge,
    Pairs,
    Targets,
    Tiers,
    arranged,
    read_knowledge,
    read_study,
)
from headwater.causal._discovery.verdicts import EdgeEvidence, Link, links_of
from headwater.causal._scm.refusals import check_known
from headwater.causal.measurements import unit_scale
from headwater.core.arrays import Array
from headwater.core.errors import InputError
from headwater.core.parallel import fan_out, serial_blas
from headwater.core.validation import Data, RandomState, check_count, generator

if TYPE_CHECKING:
    from headwater.causal._discovery.evidence import GraphEvidence
    from headwater.separate import CausalICA

_LINEAR_METHODS = ("lingam", "equal-variance")
_CONSTRAINT_METHODS = ("pc", "fci")
METHODS = ("auto", *_LINEAR_METHODS, "cyclic", *_CONSTRAINT_METHODS)
# The share of bootstrap refits that must have an edge.
_LEAST_SHARE = 0.8
# causal-learn's marks for the ends of an edge.
_TAIL = -1
_ARROW = 1


def _check_applicable(method: str, study: CausalStudy, has_options: bool) -> None:
    """`has_options` is whether there is knowledge or a bootstrap."""
    if method != "auto" and study.lags:
        raise InputError(f"The method {method} fits no lags. Use the method auto.")
    if method in ("cyclic", *_CONSTRAINT_METHODS) and has_options:
        raise InputError(
            f"The method {method} takes no required or forbidden edges, tiers or bootstrap. "
            "Remove them, or use the method auto."
        )
    has_conditions = len(study.conditions) > 1
    if method not in ("auto", "cyclic") and has_conditions:
        raise InputError(f"The method {method} cannot use conditions. Use the method auto.")
    lacks_targets = has_conditions and study.targets.any(axis=0).sum() < 2
    if method == "cyclic" and (lacks_targets or not feedback.can_have_feedback(study)):
        raise InputError(
            f"The method cyclic takes up to {feedback.MOST_CYCLIC_VARIABLES} numeric columns and "
            "no categories. Conditions, if there are any, need at least 2 known targets."
        )
    scale = unit_scale(study.values)[1]
    if method == "equal-variance" and (any(study.states) or scale.min() < 1e-12 * scale.max()):
        raise InputError(
            "Equal variances take numeric columns in the same units, with no categories, and with "
            f"deviations within a factor of 1e12; these run from {scale.min():.2g} to "
            f"{scale.max():.2g}. Use another method."
        )


def _marks(evidence: "GraphEvidence", method: str) -> Array:
    """causal-learn's graph: [i, j] is the mark at i's end of its link with j, or 0 for no link."""
    terms = evidence.terms
    alpha = evidence.search.knowledge.alpha
    try:
        module = import_module(f"causallearn.search.ConstraintBased.{method.upper()}")
    except ImportError:
        raise InputError(
            f"The method {method} needs causal-learn. Run pip install causal-learn, or "
            'pip install ".[causal]" in Headwater\'s checkout.'
        ) from None
    if not terms.levels.all() and (terms.levels > 2).any():
        raise InputError(
            f"{method.upper()} has no test for numbers together with categories of over 2 states, "
            f"such as {evidence.study.names[terms.levels.argmax()]!r}. Use the method auto."
        )
    data, test = (terms.codes.T, "chisq") if terms.levels.all() else (terms.standard.T, "fisherz")
    with redirect_stdout(io.StringIO()):  # FCI prints some of its edges
        if method == "pc":
            return module.pc(data, alpha, test, show_progress=False).G.graph
        return module.fci(data, test, alpha, show_progress=False)[0].graph


def _by_constraints(evidence: "GraphEvidence", method: str) -> Proposal:
    """The graph of PC or FCI. An edge has the search's evidence, if the search has it too."""
    from headwater.causal._discovery.fitted import FittedGraph
    from headwater.causal._discovery.reporting import proposal

    marks = _marks(evidence, method)
    search = evidence.search
    heads = marks == _ARROW
    order = evidence.fitted.graph.order
    arrows = nx.DiGraph((heads & ~heads.T).T)
    if nx.is_directed_acyclic_graph(arrows):
        order = list(nx.lexicographical_topological_sort(arrows, order.index))
    rank = np.argsort(order)
    mask = (marks != 0) & ~(heads & heads.T) & (rank[:, None] > rank)
    searched = evidence.edges()
    edges = {}
    for effect, cause in links_of(mask):
        edge = searched.get((effect, cause), EdgeEvidence(0.25, doubts=("unconfirmed",)))
        directed = bool(heads[effect, cause] and marks[cause, effect] == _TAIL)
        if not directed:
            edge = edge.doubting("hidden" if heads[effect, cause] else "open")
        edges[effect, cause] = edge._replace(directed=directed)
    graph = search.graph(order, [tuple(np.flatnonzero(row).tolist()) for row in mask])
    confounded = links_of(np.tril(heads & heads.T))
    fitted = proposal(evidence, FittedGraph(search, graph), edges, confounded)
    return fitted._replace(model=f"the graph of {method.upper()}, fitted as {fitted.model}")


def _with_pair(edges: dict[Link, EdgeEvidence], pair: Direction) -> None:
    """Between two columns alone, the noise supports an edge only if `direction` agrees."""
    for link, evidence in edges.items():
        if pair.verdict == "undecided":
            edges[link] = evidence._replace(grounds="")
        elif evidence.directed and (pair.score > 0) != (link == (1, 0)):
            edges[link] = evidence.doubting("pair")._replace(directed=False, confidence=0.5)


def _with_shares(edges: dict[Link, EdgeEvidence], shares: Array) -> None:
    for link, evidence in edges.items():
        doubts = evidence.doubts + (("refits",) if shares[link] < _LEAST_SHARE else ())
        edges[link] = evidence._replace(confidence=shares[link], doubts=doubts)


def _discover(
    study: CausalStudy, knowledge: Knowledge, method: str, resamples: int, rng: Generator
) -> Discovery:
    # These need Numba, which is slow to import.
    from headwater.causal._discovery import model_selection, reporting

    is_told = knowledge.required.any() or knowledge.ruled_out.any()
    is_observed = len(study.conditions) == 1
    _check_applicable(method, study, bool(is_told or resamples))
    if method == "cyclic" and is_observed:
        graph = feedback.from_observations(study, knowledge.alpha, rng)
        return reporting.discovery(study, knowledge, graph, None, None)

    seed = int(rng.integers(2**31))
    if method in _LINEAR_METHODS:
        evidence = model_selection.linear_graph(study, knowledge, seed, method == "equal-variance")
    else:
        evidence = model_selection.best_graph(study, knowledge, seed)
    if method in _CONSTRAINT_METHODS:
        graph = _by_constraints(evidence, method)
    else:
        graph = reporting.proposal(evidence, evidence.kept, evidence.edges(), evidence.confounded)

    has_instruments = study.targets.any(axis=0).sum() > 1 and feedback.can_have_feedback(study)
    if has_instruments and not (is_told or resamples):
        graph = feedback.from_interventions(study, graph, evidence.search.level, method == "cyclic")
    pair = None
    shares = None
    is_pair = study.values.shape[1] == 2 and not any(study.states)
    if is_pair and is_observed and not is_told and len(study.values) >= FEWEST_PAIRED_ROWS:
        pair = direction(study.values[:, 0], study.values[:, 1], random_state=seed)
        _with_pair(graph.edges, pair)
    if resamples:
        refit = partial(model_selection.resampled, study, evidence.search.model, knowledge)
        masks = fan_out(refit, rng.integers(2**31, size=resamples).tolist(), "Resampling")
        shares = np.mean(masks, axis=0)
        _with_shares(graph.edges, shares)
    return reporting.discovery(study, knowledge, graph, shares, pair)


def discover(
    data: Data,
    by: Data = None,
    targets: Targets | None = None,
    lags: int | None = None,
    *,
    tiers: Tiers | None = None,
    groups: Data = None,
    time: Hashable = None,
    variables: Iterable[Hashable] | None = None,
    method: str = "auto",
    required: Pairs = (),
    forbidden: Pairs = (),
    alpha: float = 0.01,
    n_bootstrap: int = 0,
    latent: "bool | CausalICA" = False,
    random_state: RandomState = 0,
) -> Discovery:
    """Find what causes what, under the simplest model that the data allow.

    The data are tested for groups, dependence in time, nonlinear effects, heteroscedasticity,
    Gaussian noise and hidden causes, and the model is chosen by what holds. An edge is "supported"
    only if no hidden cause could stand behind it, and "plausible" if it holds provided none does.

    Parameters
    ----------
    data : DataFrame or array of (samples, variables), or a mapping from conditions to such tables
        Columns may be numbers, counts or categories. Rows with missing values are left out.
    by : str or array of (samples,), optional
        The column that names each row's condition, or the labels themselves.
    targets : mapping, optional
        For a condition, the variables that it set, wholly or in part. A condition that it leaves
        out is observational. Without it, the targets are estimated.
    lags : int, optional
        How many earlier rows can be causes; above 0, it also says that the rows are a time series.
        By default none, unless the rows test as a time series, and then as many as the data need.
    tiers : list of lists of columns, optional
        A known order, earliest first. No column causes one of an earlier tier in the same row.
    groups : str or array of (samples,), optional
        The column that names each row's school, family or subject, or the labels themselves.
        Rows are compared within their groups.
    time : str, optional
        The column of times. By default a column of dates, or of even steps under a name like "day".
    variables : list of columns, optional
        The columns to use. By default all but times, row numbers and free text.
    method : "auto", "lingam", "equal-variance", "cyclic", "pc" or "fci"
        The second and third are the models of `LiNGAM`. "cyclic" fits a linear model with
        feedback, which "auto" does only if interventions show a cycle. "pc" and "fci" need
        causal-learn. Only "auto" and "cyclic" take conditions, and only "auto" takes lags.
    required, forbidden : (cause, effect) pairs
        Direct edges, in which "*" is every other column. A required edge is instantaneous, and a
        forbidden one is so at every lag.
    alpha : float
        About the chance of keeping any edge that is not there. For PC and FCI, each test's level.
    n_bootstrap : int
        If above 0, an edge's confidence is its share among so many refits to resampled rows.
    latent : bool or CausalICA
        Whether the columns are only mixtures of hidden variables, each condition changing one.
        Then `CausalICA` finds those first, and the graph is among them. Pass one to name the
        control or set their number. The data may be images, with `by` as a label for each.
    random_state : int, Generator, RandomState or None

    Returns
    -------
    Discovery
        Its `edges` have `cause`, `effect`, `lag`, `verdict` and `confidence`. Pairs that only share
        a hidden cause are in `confounded`, and `to_sem()` gives the fitted model. With `latent`
        it is a `LatentDiscovery`, whose `latents` hold the variables that the edges name.

    Examples
    --------
    >>> import headwater as hw
    >>> truth = hw.causal.SEM({"dose": "normal(0, 1)", "pain": "-dose + normal(0, 1)"})
    >>> seen = truth.sample(500, random_state=0)
    >>> hw.causal.discover(seen).edges[0].verdict
    'ambiguous'
    >>> hw.causal.discover(seen, tiers=[["dose"], ["pain"]]).edges[0].verdict
    'plausible'
    >>> trial = {"seen": seen, "trial": truth.do(dose=2).sample(500, random_state=1)}
    >>> (edge,) = hw.causal.discover(trial, targets={"trial": ["dose"]}).edges
    >>> edge.cause, edge.effect, edge.verdict
    ('dose', 'pain', 'supported')
    """
    check_known([method], METHODS, "There is no method")
    if lags is not None or method != "auto":
        lags = check_count("lags", lags or 0, least=0)
    resamples = check_count("n_bootstrap", n_bootstrap, least=0)
    rng = generator(random_state)
    if latent:
        of_columns = (targets, lags, tiers, required, forbidden, resamples, method != "auto")
        if any(of_columns):
            raise InputError(
                "Hidden variables have no names beforehand, so latent takes no targets, lags, "
                "tiers, required or forbidden edges, method or bootstrap. Leave those out."
            )
        from headwater.causal._discovery.latent import discover_latent, read_measurements  # Numba

        with serial_blas():
            given = read_measurements(data, by, groups, time, variables)
            return discover_latent(given, latent, alpha, rng)
    with serial_blas():
        study = arranged(read_study(data, by, targets, groups, time, variables), lags)
        knowledge = read_knowledge(study, required, forbidden, tiers, alpha)
        return _discover(study, knowledge, method, resamples, rng)
