"""What `hw.causal.discover` returns, and how it reads."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import networkx as nx

from headwater.causal._discovery.direction import Direction
from headwater.causal._discovery.verdicts import CausalEdge, EdgeEvidence, Link
from headwater.causal._scm.sem import SEM
from headwater.causal.measurements import rounded
from headwater.core.arrays import Array
from headwater.core.errors import counted, listing
from headwater.core.result import VERDICTS, Notes, Result, Section

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from headwater.causal._discovery.feedback import CyclicModel

_VERDICTS = ("required", *VERDICTS)
_MOST_SHOWN = 6


@dataclass(frozen=True)
class AssumptionCheck:
    """What a test of the data found, and what the model does about it.

    Attributes
    ----------
    name : str
        Such as "time", "nonlinearity", "spread", "noise" or "hidden causes".
    found : bool
        Whether the data depart from independent rows of a linear Gaussian model in this way.
    text : str
    """

    name: str
    found: bool
    text: str


class Proposal(NamedTuple):
    """What any method finds, by the numbers of the study's nodes, before its edges are judged."""

    model: str
    edges: dict[Link, EdgeEvidence]
    slopes: Mapping[Link, tuple[float, float]]  # each weight and its standard error
    order: Sequence[int]
    to_sem: Callable[[], SEM]
    confounded: Sequence[Link] = ()
    targets: Mapping[str, Mapping[str, str]] = {}
    checks: tuple[AssumptionCheck, ...] = ()
    notes: Notes = ()
    models: "tuple[CyclicModel, ...]" = ()


def _draw_graph(result: "Discovery", figure: "Figure") -> None:
    from headwater.plot.discovery import judged_graph

    judged_graph(result.edges, result.confounded, figure)


@dataclass(frozen=True, eq=False)
class Discovery(Result):
    """The result of `discover`.

    Attributes
    ----------
    variables : tuple of str
    edges : tuple of CausalEdge
        Most confident first. A link whose direction is open appears once, and is ambiguous.
    confounded : tuple of (str, str)
        The pairs that seem to share a hidden cause, and have no edge.
    autoregressive : tuple of CausalEdge
        The effects of a variable's past on itself, which are not in `edges`.
    model : str
        The kind of model that was chosen.
    checks : tuple of AssumptionCheck
        Why it was chosen. Each has a `name`, whether something was `found`, and a `text`.
    targets : dict
        For each condition, the variables that it acts on, each "hard" or "soft".
    next_intervention : str or None
        The variable to set next.
    settles : tuple of CausalEdge
        The edges that this would direct, or test against hidden causes.
    lags : int
    rows, rows_given : int
        How many rows were used, and how many there were.
    order : tuple of str
        Causes before their instantaneous effects, as far as any cycle allows.
    adjacency : (variables, variables)
        [i, j] is the weight of the instantaneous edge from j to i, or 0 if it has none.
    intercept : (variables,)
        What those weights leave of each variable's mean.
    bootstrap : (variables, variables × steps) or None
        [i, j + lag × variables] is the share of bootstrap refits with that edge from j to i.
    direction : Direction or None
        For two numeric columns, the result of `direction` with the first as x.
    models : tuple of CyclicModel
        With `method="cyclic"` on observations, all that fit. The edges are those of the first.
    left_out : dict
        The columns that were not used, each with the reason.
    notes : tuple of str
        The warnings that were given.
    """

    variables: tuple[str, ...]
    edges: tuple[CausalEdge, ...]
    confounded: tuple[tuple[str, str], ...]
    autoregressive: tuple[CausalEdge, ...]
    model: str
    checks: tuple[AssumptionCheck, ...]
    targets: Mapping[str, Mapping[str, str]]
    next_intervention: str | None
    settles: tuple[CausalEdge, ...]
    lags: int
    rows: int
    rows_given: int
    order: tuple[str, ...]
    adjacency: Array
    intercept: Array
    bootstrap: Array | None
    direction: Direction | None
    models: "tuple[CyclicModel, ...]"
    left_out: Mapping[str, str]
    notes: Notes
    _sem: Callable[[], SEM] = field(repr=False)

    def to_sem(self) -> SEM:
        """The fitted mechanisms, without interventions, groups, trends or seasons.

        Returns
        -------
        SEM
            An open direction is taken as it is listed. Confounded pairs share noise. A time series
            gives one step, in which `x_lag1` is `x` a row earlier.
        """
        return self._sem()

    def graph(self) -> nx.MultiDiGraph:
        """The edges as a graph.

        Returns
        -------
        networkx.MultiDiGraph
            An edge's key is its lag, and it has the fields of its `CausalEdge`.
            `graph.graph["confounded"]` lists the pairs that share a hidden cause.
        """
        graph = nx.MultiDiGraph(confounded=list(self.confounded))
        graph.add_nodes_from(self.variables)
        graph.add_edges_from((e.cause, e.effect, e.lag, asdict(e)) for e in self.edges)
        return graph

    @property
    def summary(self) -> str:
        """The finding, in a few sentences."""
        counts = Counter[str](edge.verdict for edge in self.edges)
        supported = [edge for edge in self.edges if edge.verdict == "supported"]
        among = f"among {len(self.variables)} variables"
        if not self.edges:
            sentences = [f"No direct effect {among} is beyond chance, though weak ones may exist."]
        else:
            tally = listing(f"{counts[word]} {word}" for word in _VERDICTS if counts[word])
            lead = (
                f"The data support {listing(supported, _MOST_SHOWN)}"
                if supported
                else "No edge is supported"
            )
            sentences = [
                f"{lead}.",
                f"The graph has {counted(counts.total(), 'edge')} {among}: {tally}.",
            ]
        if self.confounded:
            sentences.append(
                f"A hidden cause may link {counted(len(self.confounded), 'other pair')}."
            )
        if counts["dependent"]:
            sentences.append("The model does not fit where edges are dependent.")
        if self.notes:
            sentences.append("Read the warnings before relying on this.")
        return " ".join(sentences)

    def _edge_table(self) -> list[Sequence[str]]:
        table: list[Sequence[str]] = [("edge", "weight", "±", "confidence", "verdict", "why")]
        for edge in sorted(self.edges, key=lambda edge: _VERDICTS.index(edge.verdict)):
            weight = "" if edge.weight is None else rounded(edge.weight)
            error = "" if edge.stderr is None else rounded(edge.stderr, 2)
            why = edge.reason or edge.grounds
            table.append((str(edge), weight, error, f"{edge.confidence:.2f}", edge.verdict, why))
        return table

    def _sections(self) -> Iterator[Section]:
        if self.edges or self.confounded:
            text = (
                "A weight is the change in the effect for one unit of the cause, along the best "
                "straight line, and ± is one standard error. Without an arrow, either end could be "
                "the cause. A missing edge is not a zero effect; "
                "'headwater effect' measures its size."
            )
            if self.autoregressive:
                names = dict.fromkeys(edge.cause for edge in self.autoregressive)
                text += f" These also depend on their own past: {listing(names)}."
            yield Section("The graph", text, self._edge_table(), partial(_draw_graph, self))
        if self.confounded:
            text = (
                "Each pair may share an unmeasured cause, or one may act on the other in a way "
                "that the model does not fit."
            )
            yield Section("Hidden causes", text, [("one", "other"), *self.confounded])
        if self.direction is not None:
            x, y = self.variables
            yield Section("The pair", f"With {x} as x and {y} as y: {self.direction.summary}")
        if len(self.models) > 1:
            text = "These fit equally well, and the edges above are those of the first."
            yield Section(
                "Cyclic models", text, points=[m.summary for m in self.models[:_MOST_SHOWN]]
            )
        if self.next_intervention is not None:
            text = (
                f"Set {self.next_intervention}, and record the rest. That would test "
                f"{counted(len(self.settles), 'edge')}, the most of any variable: "
                f"{listing(self.settles)}."
            )
            yield Section("The next experiment", text)
        if self.targets:
            table = [("condition", "acts directly on")]
            for condition, targets in self.targets.items():
                acts = listing(f"{name} ({kind})" for name, kind in targets.items())
                table.append((condition, acts or "no target was found"))
            text = (
                "A hard intervention cuts a variable off from its causes; a soft one does not. "
                "Only large changes show here; 'headwater effect' measures a condition's effect."
            )
            yield Section("The conditions", text, table)
        text = f"It is {self.model}, from {self.rows:,} of {self.rows_given:,} rows."
        yield Section("The model", text, points=[check.text for check in self.checks])

    def sections(self) -> Sequence[Section]:
        return list(self._sections())

    def __repr__(self) -> str:
        edges = counted(len(self.edges), "edge")
        return f"<Discovery of {edges} among {listing(self.variables, 6)}; {self.model}>"
