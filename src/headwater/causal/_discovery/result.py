"""What `hw.causal.discover` returns."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import networkx as nx

from headwater.causal._scm.sem import SEM
from headwater.core.arrays import Array
from headwater.core.errors import counted, listing

Verdict = Literal["supported", "ambiguous", "dependent", "required"]


@dataclass(frozen=True)
class CausalEdge:
    """One direct effect.

    Attributes
    ----------
    cause, effect : str
    lag : int
        How many rows the effect takes to arrive.
    verdict : "supported", "ambiguous", "dependent" or "required"
    confidence : float
        From 0 to 1. It ranks the edges by their evidence, and is not a probability.
    directed : bool
        If false, the data leave open which end is the cause, and the order given is a guess.
    weight, stderr : float or None
        The slope of the best straight line, in the columns' units, with the effect's other causes
        held. None where an end is text with more than two states.
    reason : str
        Why it is not supported.
    """

    cause: str
    effect: str
    lag: int
    verdict: Verdict
    confidence: float
    directed: bool
    weight: float | None
    stderr: float | None
    reason: str

    def __str__(self) -> str:
        lag = f" (lag {self.lag})" * bool(self.lag)
        return f"{self.cause} {'->' if self.directed else '-'} {self.effect}{lag}"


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


@dataclass(frozen=True, eq=False)
class Discovery:
    """The result of `discover`.

    Attributes
    ----------
    variables : tuple of str
    edges : tuple of CausalEdge
        Most confident first. A link whose direction is open appears once, and is ambiguous.
    confounded : tuple of (str, str)
        The pairs that share a hidden cause, and have no edge.
    autoregressive : tuple of CausalEdge
        The effects of a variable's past on itself, which are not in `edges`.
    model : str
        The kind of model that was chosen.
    checks : tuple of AssumptionCheck
        Why it was chosen.
    targets : dict
        For each condition, the variables that it acts on, each "hard" or "soft".
    next_intervention : str or None
        The variable to set next.
    settles : tuple of CausalEdge
        The unsettled edges whose direction that would show.
    lags : int
    rows, rows_given : int
        How many rows were used, and how many there were.
    order : tuple of str
        Causes before their instantaneous effects, as far as any cycle allows.
    adjacency : (variables, variables)
        [i, j] is the weight of the instantaneous edge from j to i, or 0 if it has none.
    intercept : (variables,)
        What those weights leave of each variable's mean.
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
    left_out: Mapping[str, str]
    notes: tuple[str, ...]
    _sem: Callable[[], SEM] = field(repr=False)

    def to_sem(self) -> SEM:
        """The fitted mechanisms, without interventions.

        Returns
        -------
        SEM
            An open direction is taken as it is listed. Confounded pairs share noise. A time series
            gives one step, in which `x_lag1` is `x` a row earlier.
        """
        return self._sem()

    def graph(self) -> Any:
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

    def to_dict(self) -> dict[str, Any]:
        """The attributes, ready for JSON.

        Returns
        -------
        dict
        """
        plain = {key: value for key, value in vars(self).items() if key != "_sem"}
        for key in ("edges", "autoregressive", "checks", "settles"):
            plain[key] = [asdict(entry) for entry in plain[key]]
        for key in ("variables", "order", "notes"):
            plain[key] = list(plain[key])
        arrays = {"adjacency": self.adjacency.tolist(), "intercept": self.intercept.tolist()}
        return plain | arrays | {"confounded": [list(pair) for pair in self.confounded]}

    def summary(self) -> str:
        """The result in a few sentences.

        Returns
        -------
        str
        """
        verdicts = [edge.verdict for edge in self.edges]
        words = (w for w in ("supported", "required", "ambiguous", "dependent") if w in verdicts)
        text = (
            f"The model is {self.model}. From {self.rows:,} of {self.rows_given:,} rows, it has "
            f"{counted(len(verdicts), 'edge')} among {len(self.variables)} variables"
        )
        text += f": {listing(f'{verdicts.count(w)} {w}' for w in words)}." if verdicts else "."
        if self.confounded:
            text += f" A hidden cause links {counted(len(self.confounded), 'other pair')}."
        if "dependent" in verdicts:
            text += " The model does not fit where edges are dependent, so do not rely on those."
        if self.next_intervention is not None:
            text += (
                f" Setting {self.next_intervention} would settle most: "
                f"{counted(len(self.settles), 'edge')}."
            )
        return text

    def __repr__(self) -> str:
        edges = counted(len(self.edges), "edge")
        return f"<Discovery of {edges} among {listing(self.variables, 6)}; {self.model}>"

    def __str__(self) -> str:
        lines = [
            f"{edge}: {edge.verdict}, {edge.confidence:.2f}"
            + f"; {edge.reason}" * bool(edge.reason)
            for edge in self.edges
        ]
        hidden = [f"{first} <-> {second}: a hidden cause" for first, second in self.confounded]
        return "\n".join([self.summary(), *lines, *hidden])
