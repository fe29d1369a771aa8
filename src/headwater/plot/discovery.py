"""Figures of discovered graphs, and of the hidden variables in them."""

from collections.abc import Sequence

import networkx as nx
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.typing import LineStyleType

from headwater.causal import CausalEdge, LatentDiscovery
from headwater.core.arrays import Array
from headwater.core.result import VERDICT_COLOURS
from headwater.plot.causal import Sheet
from headwater.plot.nonlinear import image_sheet
from headwater.plot.style import FAINT, INK, blank, label, tidy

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
    graph = nx.DiGraph()
    shown = []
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


def _heat_map(
    axes: Axes, values: Array, rows: Sequence[str], columns: Sequence[str], title: str
) -> None:
    limit = max(np.abs(values).max(), 1)
    image = axes.imshow(values, "RdBu_r", aspect="auto", vmin=-limit, vmax=limit)
    for axis, names in ((axes.yaxis, rows), (axes.xaxis, columns)):
        shown = range(0, len(names), -(-len(names) // _MOST_DRAWN))
        axis.set_ticks(shown, [label(names[k]) for k in shown])
    tidy(axes, title)
    axes.tick_params("x", rotation=90 * (len(columns) > 10))
    axes.figure.colorbar(image, ax=axes, aspect=30).ax.tick_params(labelsize=8)


def patterns(result: LatentDiscovery, figure: Figure) -> None:
    """How each variable shows in the channels; or for images, what moving it alone does."""
    encoder = result.encoder
    names = result.variables
    if len(encoder.sample_shape) > 1:
        points = np.eye(len(names))[:, None] * np.linspace(-2, 2, 9)[:, None]
        paths = np.array([encoder.mixed(path) for path in points])
        image_sheet(encoder.sample_shape, paths, paths, names, figure)
        return
    channels = getattr(encoder, "feature_names_in_", range(len(encoder.scale_)))
    axes = blank(figure, 10, 1.4 + 0.25 * min(len(names), _MOST_DRAWN)).subplots()
    title = "Each channel's change with one variable alone, in standard deviations"
    _heat_map(
        axes,
        encoder.patterns_.T / (encoder.scale_ + 1e-300),
        names,
        list(map(str, channels)),
        title,
    )


def condition_effects(result: LatentDiscovery, figure: Figure) -> None:
    """Each condition's change in the variables' means and spreads, with a dot on its target."""
    control, *others = result.conditions
    shifts = np.array([list(c.shifts.values()) for c in others])
    ratios = np.array([list(c.spreads.values()) for c in others]) / list(control.spreads.values())
    panels = {
        "Shift in the mean, in standard deviations; a dot marks the target": shifts,
        "Change in the spread, in doublings": np.log2(ratios.clip(1 / 16)),
    }
    figure = blank(figure, 10, 1.2 + 0.25 * min(len(others), _MOST_DRAWN))
    for axes, (title, values) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        _heat_map(axes, values, [c.name for c in others], result.variables, title)
        targets = np.array([c.target for c in others])[:, None] == np.array(result.variables)
        axes.plot(*np.nonzero(targets.T), "o", color="white", markeredgecolor=INK)
