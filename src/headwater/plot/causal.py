"""Figures of causal models and of the maps between them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import networkx as nx
import numpy as np
from matplotlib.figure import Figure

from headwater.causal import SEM, Check, Transformation
from headwater.core.errors import InputError
from headwater.plot.style import FAINT, INK, blank, label

MOST_NODES = 60
_MAP, _BROKEN = "#1b5fa8", "#c2272d"


def _layers(graph: Any) -> list[list[Any]]:
    """Causes above effects; each layer is ordered to lie under its parents."""
    if len(graph) > MOST_NODES:
        raise InputError(
            f"There are {len(graph):,} things to draw and the limit is {MOST_NODES}. "
            "Marginalise first."
        )
    merged, layers = nx.condensation(graph), []
    place: dict[Any, float] = {}
    order = {node: k for k, node in enumerate(graph)}
    for generation in nx.topological_generations(merged):
        nodes = [node for block in generation for node in merged.nodes[block]["members"]]
        above = {n: [place[p] for p in graph.predecessors(n) if p in place] or [0.5] for n in nodes}
        layers.append(sorted(nodes, key=lambda n, above=above: (np.mean(above[n]), order[n])))  # type: ignore[misc]
        place |= {node: (k + 0.5) / len(nodes) for k, node in enumerate(layers[-1])}
    return layers


class Sheet:
    """Labelled boxes and the arrows between them."""

    def __init__(self, figure: Figure | None, graphs: Sequence[Any], titles: Sequence[str]) -> None:
        layered = [_layers(graph) for graph in graphs]
        depth = max(map(len, layered))
        self.figure = blank(figure, 10, min(1.0 + 0.95 * depth, 12))
        self.axes = self.figure.subplots()
        self.boxes: dict[Any, Any] = {}
        self.axes.set(xlim=(0, len(graphs)), ylim=(0, 1))
        self.axes.axis("off")
        for side, (layers, title) in enumerate(zip(layered, titles, strict=True)):
            self.axes.text(
                side + 0.5, 1.0, title, ha="center", va="bottom", fontsize=10, weight="bold"
            )
            for level, layer in enumerate(layers):
                for k, node in enumerate(layer):
                    crowded = len(layer) * len(graphs) > 6
                    y = 1 - (level + 0.5 + 0.2 * crowded * (-1) ** k) / len(layers)
                    box = {"boxstyle": "round,pad=0.35", "facecolor": "white", "edgecolor": INK}
                    text = label(graphs[side].nodes[node].get("label", str(node)), 40)
                    self.boxes[side, node] = self.axes.text(
                        side + 0.04 + 0.92 * (k + 0.5) / len(layer),
                        y,
                        text,
                        ha="center",
                        va="center",
                        fontsize=7 if crowded else 9,
                        bbox=box,
                        zorder=3,
                    )
            row = {node: k for k, layer in enumerate(layers) for node in layer}
            for a, b, style in graphs[side].edges(data=True):
                if a != b:
                    bend, dashes = 0.0 if row[b] - row[a] == 1 else 0.3, style.get("dashes", "-")
                    self.arrow(
                        (side, a), (side, b), style.get("colour", INK), bend, linestyle=dashes
                    )
            for shared in graphs[side].graph.get("confounded", ()):
                for a, b in pairwise(shared):
                    self.arrow(
                        (side, a), (side, b), FAINT, -0.35, arrowstyle="<|-|>", linestyle="--"
                    )

    def arrow(self, start: Any, end: Any, colour: str, bend: float, **style: Any) -> None:
        a, b = self.boxes[start], self.boxes[end]
        ends = {
            "patchA": a.get_bbox_patch(),
            "patchB": b.get_bbox_patch(),
            "connectionstyle": f"arc3,rad={bend}",
        }
        props = {"arrowstyle": "-|>", "color": colour, "linewidth": 1.0, **ends, **style}
        self.axes.annotate("", b.get_position(), a.get_position(), arrowprops=props, zorder=4)


def graph(model: SEM | Transformation, *, figure: Figure | None = None) -> Figure:
    """A model's graph, with dashed links for shared noise; or both graphs, joined by τ in blue.

    Parameters
    ----------
    model : SEM or Transformation
        Of at most 60 variables a side.
    figure : Figure, optional

    Returns
    -------
    Figure
    """
    if isinstance(model, SEM):
        return Sheet(figure, [model.graph()], [""]).figure
    sheet = Sheet(figure, [model.micro.graph(), model.macro.graph()], ["Micro", "Macro"])
    for key, sources in model.inputs.items():
        for source in sources:
            sheet.arrow((0, source), (1, key), _MAP, -0.12, linestyle=":")
    return sheet.figure


def interventions(
    problem: Transformation, result: Check, *, figure: Figure | None = None
) -> Figure:
    """The two orders of interventions, joined by ω in blue; the witness is in red.

    Parameters
    ----------
    problem : Transformation
    result : Check
        From `hw.causal.check(problem)`.
    figure : Figure, optional

    Returns
    -------
    Figure
    """
    sides = []
    witness = (result.witness.micro, result.witness.macro) if result.witness else ((), ())
    omega = {a: b for a, b in result.omega.items() if " more)" not in a + b}
    if len(omega) > 12 and result.witness:
        omega = dict(sorted(omega.items(), key=lambda pair: pair[0] not in witness[0])[:12])
    for model, texts, marked in zip(
        (problem.micro, problem.macro), (omega, omega.values()), witness, strict=True
    ):
        shown = [text for text in dict.fromkeys([*texts, *marked]) if " more)" not in text]
        sides.append(model.order(shown))
    sheet = Sheet(figure, sides, ["Micro interventions", "Macro interventions"])
    for micro, macro in omega.items():
        sheet.arrow(
            (0, micro), (1, macro), _BROKEN if micro in witness[0] else _MAP, -0.12, linestyle=":"
        )
    for side, marked in enumerate(witness):
        for text in marked:
            if (side, text) in sheet.boxes:
                sheet.boxes[side, text].get_bbox_patch().set(edgecolor=_BROKEN, linewidth=2)
    return sheet.figure
