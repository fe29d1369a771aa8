"""The sets of columns to adjust for, in every graph that is left open."""

from collections.abc import Collection, Iterator, Mapping

import networkx as nx
import numpy as np

from headwater.causal._discovery.result import Discovery
from headwater.causal._discovery.study import (
    Pairs,
    check_acyclic,
)
from headwater.causal._scm.interventions import subsets
from headwater.causal._scm.refusals import check_known
from headwater.core.errors import InputError, listing, suggestion

# With more undirected edges than this at the cause, there are too many graphs to try them all.
_MOST_OPEN_EDGES = 4

Adjustment = tuple[str, ...] | None  # None where the outcome is a cause of the cause


class NotIdentifiedError(Exception):
    """Its message says what would identify the effect."""


def as_digraph(given: Discovery | nx.DiGraph | Pairs, tier: Mapping[str, int]) -> nx.DiGraph:
    """An edge whose direction is open runs both ways, and each hidden cause is a node."""
    try:
        source = given.graph() if isinstance(given, Discovery) else nx.MultiDiGraph(given)
    except nx.NetworkXError:
        raise InputError(
            f"graph is {given!r:.60}; it must be a NetworkX DiGraph, a list of (cause, effect) "
            "pairs, or the result of discover."
        ) from None
    source = nx.relabel_nodes(source, str)
    graph = nx.empty_graph(source, nx.DiGraph)
    for cause, effect, edge in source.edges(data=True):
        if not edge.get("lag"):
            graph.add_edge(cause, effect)
            is_told = tier.get(cause, np.nan) < tier.get(effect, np.nan)
            if edge.get("verdict") in ("ambiguous", "dependent") and not is_told:
                graph.add_edge(effect, cause)
    for pair in source.graph.get("confounded", ()):
        graph.add_edges_from((f"the hidden cause of {listing(pair)}", end) for end in pair)
    return graph


def _one_way(graph: nx.DiGraph) -> nx.DiGraph:
    """Only the edges whose direction is known."""
    return nx.restricted_view(graph, [], [e for e in graph.edges if graph.has_edge(*e[::-1])])


def _adjustment(
    graph: nx.DiGraph, cause: str, outcome: str, measured: Collection[str]
) -> Adjustment:
    """The measured ancestors of either end that could descend from neither.

    These block every back-door path if any measured set does (Perković et al., 2018). The cause's
    own edges must all be directed.
    """
    if outcome in nx.ancestors(_one_way(graph), cause):
        return None
    beyond_parents = nx.restricted_view(graph, list(graph.predecessors(cause)), [])
    below = {cause, outcome}.union(*(nx.descendants(beyond_parents, k) for k in (cause, outcome)))
    above = (nx.ancestors(graph, cause) | nx.ancestors(graph, outcome)) - below
    chosen = tuple(name for name in measured if name in above)
    if above - set(chosen):
        order = list(nx.lexicographical_topological_sort(_one_way(graph), below.__contains__))
        closed = [(a, b) for a, b in graph.edges if a == cause or order.index(a) > order.index(b)]
        back_doors = nx.DiGraph(nx.restricted_view(graph, [], closed))
        if not nx.is_d_separator(back_doors, cause, outcome, set(chosen)):
            enough = nx.find_minimal_d_separator(
                back_doors, cause, outcome, included=set(chosen), restricted=above
            )
            lacking = sorted((enough or above) - set(chosen))
            raise NotIdentifiedError(
                f"No measured columns block every back-door path. Measuring {listing(lacking)} "
                f"would identify it, and so would randomising {cause}."
                + suggestion(lacking[0], measured)
            )
    return chosen


def adjustment_sets(
    graph: nx.DiGraph, cause: str, outcome: str, measured: Collection[str]
) -> Iterator[Adjustment]:
    """One for each way to direct the cause's open edges, as in IDA (Maathuis et al., 2009)."""
    check_known([cause, outcome], graph, "The graph has no node")
    advice = "Adjustment cannot undo feedback: randomise the cause, or remove an edge."
    check_acyclic(_one_way(graph), "The graph has", advice)
    neighbours = [k for k in graph.successors(cause) if graph.has_edge(k, cause)]
    if len(neighbours) > _MOST_OPEN_EDGES:
        raise NotIdentifiedError(
            f"The data leave open which of {listing(neighbours)} come before {cause}. Tiers that "
            f"say so would identify it, and so would randomising {cause}."
        )
    for parents in subsets(neighbours):
        directed = graph.copy()
        directed.remove_edges_from((cause, k) if k in parents else (k, cause) for k in neighbours)
        if nx.is_directed_acyclic_graph(_one_way(directed)):
            yield _adjustment(directed, cause, outcome, measured)
