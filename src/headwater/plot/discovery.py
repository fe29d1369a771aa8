"""Figures of discovered graphs, and of pairs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import networkx as nx
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from headwater.core.arrays import Array
from headwater.core.result import VERDICT_COLOURS
from headwater.plot.causal import Sheet
from headwater.plot.style import FAINT, INK, blank, label, thinned, tidy

_STYLES: dict[str, Any] = {"supported": "-", "required": "-", "ambiguous": "--", "dependent": ":"}
_MOST_DRAWN = 40
_MOST_POINTS = 3000


class Arrow(NamedTuple):
    cause: str
    effect: str
    verdict: str = ""
    confidence: float | None = None
    directed: bool = True
    lag: int = 0


def _strongest(arrows: Sequence[Arrow]) -> list[Arrow]:
    """One arrow for each cause and effect, and no more than can be read."""
    kept: dict[tuple[str, str], Arrow] = {}
    for arrow in sorted(arrows, key=lambda arrow: -(arrow.confidence or 0)):
        if len({end for ends in (*kept, arrow[:2]) for end in ends}) <= _MOST_DRAWN:
            kept.setdefault((arrow.cause, arrow.effect), arrow)
    return list(kept.values())


def judged_graph(
    arrows: Sequence[Arrow], confounded: Sequence[tuple[str, str]], figure: Figure
) -> None:
    """Arrows in their verdicts' colours and dashes, heavier as their confidence is higher."""
    shown, graph = _strongest(arrows), nx.DiGraph()
    graph.add_edges_from((arrow[:2] for arrow in shown), colour="none")  # they set the layout
    ends = {end for pair in confounded for end in pair}
    graph.add_nodes_from(sorted(ends) if len(ends | {*graph}) <= _MOST_DRAWN else ())
    sheet = Sheet(figure, [graph], [""])
    height = {node: box.get_position()[1] for (_, node), box in sheet.boxes.items()}
    for arrow in reversed(shown):
        share = 0.7 if arrow.confidence is None else arrow.confidence
        low, high = sorted((height[arrow.cause], height[arrow.effect]))
        clear = low < high and not any(low + 0.05 < y < high - 0.05 for y in height.values())
        style = {
            "linestyle": _STYLES.get(arrow.verdict, "-"),
            "linewidth": 0.5 + 2.5 * share**2,
            "alpha": 0.3 + 0.7 * share,
            "arrowstyle": "-|>" if arrow.directed else "-",
            "mutation_scale": 14,
        }
        colour, bend = VERDICT_COLOURS.get(arrow.verdict, INK), 0.0 if clear else 0.18
        sheet.arrow((0, arrow.cause), (0, arrow.effect), colour, bend, **style)
        if arrow.lag:
            places = [sheet.boxes[0, end].get_position() for end in (arrow.cause, arrow.effect)]
            box = {"facecolor": "white", "edgecolor": "none", "pad": 1}
            near = np.average(places, axis=0, weights=(1, 1) if clear else (1, 5))
            sheet.axes.text(
                near[0],
                near[1],
                f"lag {arrow.lag}",
                size=7,
                color=colour,
                ha="center",
                bbox=box,
                zorder=5,
            )
    for first, second in confounded:
        if first in graph and second in graph:
            sheet.arrow((0, first), (0, second), FAINT, -0.25, arrowstyle="<|-|>", linewidth=1.5)
    keys = [
        Line2D([], [], color=VERDICT_COLOURS.get(verdict, INK), linestyle=dashes, label=verdict)
        for verdict, dashes in _STYLES.items()
        if any(arrow.verdict == verdict for arrow in shown)
    ]
    keys += [Line2D([], [], color=FAINT, label="a hidden cause")] * bool(confounded)
    hints = ["heavier is surer"] * any(arrow.confidence is not None for arrow in shown)
    hints += ["no arrowhead: the direction is open"] * any(not arrow.directed for arrow in shown)
    hints += [f"the {len(shown)} surest are drawn"] * (len(shown) < len({a[:2] for a in arrows}))
    if keys:
        title = {"title": "; ".join(hints).capitalize(), "title_fontsize": 8, "fontsize": 9}
        figure.legend(handles=keys, loc="outside lower center", ncols=5, frameon=False, **title)


def pair(values: Array, names: Sequence[str], figure: Figure) -> None:
    """Each of two columns against the other."""
    points = thinned(values, _MOST_POINTS)
    for k, axes in enumerate(blank(figure, 10, 3.6).subplots(1, 2)):
        axes.scatter(points[:, k], points[:, 1 - k], s=5, color=INK, alpha=0.35, linewidths=0)
        tidy(axes, "", label(names[k], 40), label(names[1 - k], 40))
