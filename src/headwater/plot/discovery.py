"""Figures of discovered graphs."""

from collections.abc import Sequence

import networkx as nx
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.typing import LineStyleType

from headwater.causal import CausalEdge
from headwater.core.result import VERDICT_COLOURS
from headwater.plot.causal import Sheet
from headwater.plot.style import FAINT, INK

_DASHES: dict[str, LineStyleType] = {
    "required": "-",
    "supported": "-",
    "plausible": "-.",
    "ambiguous": "--",
    "dependent": ":",
}
# Beyond this many variables, a graph cannot be read.
_MOST_DRAWN = 40


def judged_graph(
    edges: Sequence[CausalEdge], confounded: Sequence[tuple[str, str]], figure: Figure
) -> None:
    """Arrows in their verdicts' colours and dashes. The edges come most confident first."""
    graph, shown = nx.DiGraph(), []
    for edge in edges:
        ends = edge.cause, edge.effect
        if not graph.has_edge(*ends) and len({*graph, *ends}) <= _MOST_DRAWN:
            graph.add_edge(*ends, colour="none")  # it only sets the layout
            shown.append(edge)
    pairs = [pair for pair in confounded if len({*graph, *pair}) <= _MOST_DRAWN]
    graph.add_nodes_from(end for pair in pairs for end in pair)
    sheet = Sheet(figure, [graph], [""])
    place = {node: box.get_position() for (_, node), box in sheet.boxes.items()}
    for edge in reversed(shown):
        low, high = sorted((place[edge.cause][1], place[edge.effect][1]))
        is_clear = low < high and not any(low + 0.05 < y < high - 0.05 for _, y in place.values())
        colour = VERDICT_COLOURS.get(edge.verdict, INK)
        sheet.arrow(
            (0, edge.cause),
            (0, edge.effect),
            colour,
            0.0 if is_clear else 0.18,
            linestyle=_DASHES[edge.verdict],
            linewidth=0.5 + 2.5 * edge.confidence**2,
            alpha=0.3 + 0.7 * edge.confidence,
            arrowstyle="-|>" if edge.directed else "-",
            mutation_scale=14,
        )
        if edge.lag:
            weights = (1, 1) if is_clear else (1, 5)
            x, y = np.average([place[edge.cause], place[edge.effect]], axis=0, weights=weights)
            box = {"facecolor": "white", "edgecolor": "none", "pad": 1}
            text = f"lag {edge.lag}"
            sheet.axes.text(x, y, text, size=7, color=colour, ha="center", bbox=box, zorder=5)
    for first, second in pairs:
        sheet.arrow((0, first), (0, second), FAINT, -0.25, arrowstyle="<|-|>", linewidth=1.5)
    keys = [
        Line2D([], [], color=VERDICT_COLOURS.get(verdict, INK), linestyle=dashes, label=verdict)
        for verdict, dashes in _DASHES.items()
        if any(edge.verdict == verdict for edge in shown)
    ]
    if pairs:
        keys.append(Line2D([], [], color=FAINT, label="a hidden cause"))
    hint = "Heavier is surer; without an arrowhead, the direction is open"
    if len(shown) < len({(edge.cause, edge.effect) for edge in edges}):
        hint += f"; only the {len(shown)} surest are drawn"
    title = {"title": hint, "title_fontsize": 8, "fontsize": 9}
    figure.legend(handles=keys, loc="outside lower center", ncols=6, frameon=False, **title)
