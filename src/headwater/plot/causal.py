"""Figures of causal models, of macro variables, and of a network's alignment with a model."""

import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.random import default_rng

from headwater.causal import SEM, Alignment, Check, EffectCheck, NonlinearMacroFit, Transformation
from headwater.core.arrays import Array
from headwater.core.errors import InputError
from headwater.core.result import VERDICT_COLOURS
from headwater.core.validation import Data
from headwater.plot.style import FAINT, INK, blank, label, thinned, tidy

MOST_NODES = 60
_MOST_POINTS = 3000
_MOST_NAMED = 10  # interventions with a colour of their own
_MOST_MAPPED = 6  # entries of ω, where some break the pair
_MOST_GROUPS = 6
_MAP = "#1b5fa8"
_BROKEN = "#c2272d"
_COLOURS = VERDICT_COLOURS | {"exact": VERDICT_COLOURS["supported"], "not exact": _BROKEN}

Box = tuple[int, str]  # the number of a graph, and one of its nodes


def _layers(graph: nx.DiGraph) -> list[list[str]]:
    """Causes above effects; each layer is ordered to lie under its parents."""
    if len(graph) > MOST_NODES:
        raise InputError(
            f"There are {len(graph):,} things to draw and the limit is {MOST_NODES}. "
            "Marginalise first."
        )
    merged = nx.condensation(graph)
    layers = []
    places: dict[str, float] = {}

    def under_parents(node: str) -> float:
        return fmean([places[parent] for parent in graph.pred[node] if parent in places] or [0.5])

    for generation in nx.topological_generations(merged):
        nodes = [node for node in graph if merged.graph["mapping"][node] in generation]
        layers.append(sorted(nodes, key=under_parents))
        places |= {node: (k + 0.5) / len(nodes) for k, node in enumerate(layers[-1])}
    return layers


class Sheet:
    """Graphs side by side, as labelled boxes and the arrows between them."""

    def __init__(
        self, figure: Figure | None, graphs: Sequence[nx.DiGraph], titles: Sequence[str]
    ) -> None:
        layered = list(map(_layers, graphs))
        self.figure = blank(figure, 10, min(1.0 + 0.95 * max(map(len, layered)), 12))
        self.axes = self.figure.add_subplot(xlim=(0, len(graphs)))
        self.axes.axis("off")
        self.boxes: dict[Box, Any] = {}
        for side, (graph, layers, title) in enumerate(zip(graphs, layered, titles, strict=True)):
            self.axes.text(side + 0.5, 1.0, title, ha="center", va="bottom", weight="bold")
            levels = {}
            for level, layer in enumerate(layers):
                crowded = len(layer) * len(graphs) > 6
                for k, node in enumerate(layer):
                    levels[node] = level
                    self.boxes[side, node] = self.axes.text(
                        side + 0.04 + 0.92 * (k + 0.5) / len(layer),
                        1 - (level + 0.5 + 0.2 * crowded * (-1) ** k) / len(layers),
                        label(node, 40),
                        ha="center",
                        va="center",
                        fontsize=7 if crowded else 9,
                        bbox={"boxstyle": "round,pad=0.35", "facecolor": "white", "edgecolor": INK},
                    )
            for a, b, colour in graph.edges(data="colour", default=INK):
                bend = 0.0 if levels[b] - levels[a] == 1 else 0.3
                if a != b:
                    self.arrow((side, a), (side, b), colour, bend)
            for shared in graph.graph.get("confounded", ()):
                for a, b in pairwise(shared):
                    self.arrow(
                        (side, a), (side, b), FAINT, -0.35, arrowstyle="<|-|>", linestyle="--"
                    )

    def arrow(self, start: Box, end: Box, colour: str, bend: float, **style: Any) -> None:
        a = self.boxes[start]
        b = self.boxes[end]
        properties = {
            "arrowstyle": "-|>",
            "color": colour,
            "patchA": a.get_bbox_patch(),
            "patchB": b.get_bbox_patch(),
            "connectionstyle": f"arc3,rad={bend}",
        }
        self.axes.annotate(
            "", b.get_position(), a.get_position(), arrowprops=properties | style, zorder=4
        )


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
    witness = (result.witness.micro, result.witness.macro) if result.witness else ((), ())
    # A label that was cut short cannot be read back, and so cannot be placed.
    pairs = [pair for pair in result.omega.items() if " more)" not in "".join(pair)]
    if result.witness:
        pairs = sorted(pairs, key=lambda pair: pair[0] not in witness[0])[:_MOST_MAPPED]
    marked = [(side, text) for side in (0, 1) for text in witness[side] if " more)" not in text]
    orders = []
    for side, model in enumerate((problem.micro, problem.macro)):
        texts = [pair[side] for pair in pairs] + [text for k, text in marked if k == side]
        orders.append(model.order(list(dict.fromkeys(texts))))
    sheet = Sheet(figure, orders, ["Micro interventions", "Macro interventions"])
    for micro, macro in pairs:
        sheet.arrow(
            (0, micro), (1, macro), _BROKEN if micro in witness[0] else _MAP, -0.12, linestyle=":"
        )
    for box in marked:
        sheet.boxes[box].get_bbox_patch().set(edgecolor=_BROKEN, linewidth=2)
    return sheet.figure


def _legend(figure: Figure, handles: list[Any], names: Sequence[str]) -> None:
    texts = [" " + label(name, 30) for name in names]  # a leading underscore would hide an entry
    figure.legend(handles, texts, loc="outside lower center", ncols=4, frameon=False, fontsize=8)


def effects(result: EffectCheck, tables: Mapping[str, Array], figure: Figure) -> None:
    """The effect against each cause. A large dot is an intervention's mean."""
    witness = (result.witness.first, result.witness.second) if result.witness else ()
    named = list(dict.fromkeys([*witness, *tables]))[:_MOST_NAMED]
    rows = math.ceil(len(result.causes) / 2)
    blank(figure, 10, 0.8 + 3.8 * rows)
    handles = {}
    for k, cause in enumerate(result.causes):
        axes = figure.add_subplot(rows, min(len(result.causes), 2), k + 1)
        for name, table in tables.items():
            colour = f"C{named.index(name)}" if name in named else FAINT
            points = thinned(table, _MOST_POINTS // len(tables))
            axes.scatter(points[:, k], points[:, -1], s=6, c=colour, alpha=0.4, lw=0)
            means = table.mean(axis=0)
            marker = "D" if name in witness else "o"
            handles[name] = axes.scatter(
                means[k], means[-1], 70, colour, marker=marker, ec="black", zorder=3
            )
        tidy(axes, "", label(cause, 40), label(result.effect, 40))
    _legend(figure, [handles[name] for name in named], named)


def held_out(predictions: pd.DataFrame, figure: Figure) -> None:
    """Predicted and observed means under each held-out intervention, for up to four variables."""
    predictions["row"], names = predictions.intervention.factorize()
    variables = list(predictions.groupby("variable", sort=False))[-4:]
    blank(figure, 10, 1.3 + 0.28 * len(names))
    panels = figure.subplots(1, len(variables), sharey=True, squeeze=False)[0]
    for (variable, rows), axes in zip(variables, panels, strict=True):
        axes.scatter(rows.observed, rows.row, s=45, c=FAINT)
        axes.scatter(rows.predicted, rows.row, s=45, c=INK, marker="|")
        tidy(axes, "", f"mean of {label(variable, 30)}")
    axes.set_yticks(range(len(names)), [label(name, 30) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    _legend(figure, axes.collections[:], ["observed", "predicted"])


def _image_shape(names: list[str]) -> tuple[int, ...] | None:
    """Height and width: from names such as x_27_27, or else from a square number of columns."""
    last = re.search(r"_(\d+)_(\d+)(_\d)?$", names[-1])
    shape = (int(last[1]) + 1, int(last[2]) + 1) if last else (math.isqrt(len(names)),) * 2
    channels = int(last[3][1]) + 1 if last and last[3] else 1
    return shape if math.prod(shape) * channels == len(names) > (4 if last else 35) else None


def _bands(values: Array, count: int) -> Array:
    """Which of so many equal parts of the sample each value lies in."""
    return values.argsort().argsort() * count // len(values)


def _examples(images: Array, bands: Array, title: str, axes: Axes) -> None:
    """A row for each band of the variable: some of its images, and then their mean."""
    levels = np.unique(bands)
    framed = np.pad(images, [(0, 0), (0, 1), (0, 1)], constant_values=np.nan)
    height, width = framed.shape[1:]
    gaps = [np.nan * framed[0]] * 6
    sheet = []
    for level in levels:
        members = framed[bands == level]
        examples = [*members, *gaps][:6]
        sheet.append([*examples, members.mean(axis=0)])
    colours = colormaps["gray"].with_extremes(bad="lightsteelblue")  # no pixel has that colour
    axes.imshow(np.block(sheet), colours, interpolation="nearest")
    axes.set_yticks((np.arange(len(levels)) + 0.5) * height - 1, map("{:g}".format, levels))
    axes.set_xticks([3 * width, 6.5 * width - 1], ["examples", "mean"])
    tidy(axes, "", "", title)


def _over_columns(
    columns: Array, values: Array, names: list[str], count: int, title: str, axes: Axes
) -> None:
    """The variable over the two columns that tell most about it."""
    if len(names) == 1:
        axes.scatter(columns, values, s=5, c=INK, lw=0)
        tidy(axes, "", label(names[0], 30), title)
        return
    explained = [
        pd.Series(values).groupby(_bands(x, 10)).transform("mean").var() for x in columns.T
    ]
    a, b = sorted(np.argsort(explained)[-2:])
    points = axes.scatter(columns[:, a], columns[:, b], s=9, c=values, lw=0)
    if count:
        points.set(cmap=points.cmap.resampled(count), clim=(-0.5, count - 0.5))
    bar = axes.figure.colorbar(points, ticks=range(count) or None)
    bar.set_label(title, fontsize=8)
    bar.ax.tick_params(labelsize=8)
    tidy(axes, "", label(names[a], 30), label(names[b], 30))


def macro_variables(fit: NonlinearMacroFit, rows: Data, *, figure: Figure | None = None) -> Figure:
    """Each learned macro variable over its columns or images, and the target against it.

    Parameters
    ----------
    fit : NonlinearMacroFit
        From `hw.causal.learn_macro` in the nonlinear or discrete form. Up to six groups are drawn.
    rows : DataFrame or mapping of arrays
        One table, with the groups' columns and the target.
    figure : Figure, optional

    Returns
    -------
    Figure
    """
    *macro, y = thinned(fit.transform(rows), _MOST_POINTS).T
    shown = min(len(macro), _MOST_GROUPS)
    figure = blank(figure, 10, 0.3 + 3.1 * shown)
    panels = figure.subplots(shown, 2, squeeze=False)
    for key, columns, values, (left, right) in zip(
        fit.groups, fit.inputs(rows), macro, panels, strict=False
    ):
        columns = thinned(columns, _MOST_POINTS)
        title = label(key, 30)
        count = fit.states.get(key, 0)
        if shape := _image_shape(fit.groups[key]):
            images = columns.reshape(len(y), *shape, -1).mean(axis=3)
            bands, band = (values, "state") if count else (_bands(values, 5), "fifth")
            _examples(images, bands, f"{band} of {title}", left)
        else:
            _over_columns(columns, values, fit.groups[key], count, title, left)
        means = (
            pd.DataFrame({"x": values, "y": y})
            .groupby(values if count else _bands(values, 12))
            .mean()
        )
        if count:
            values = values + default_rng(0).uniform(-0.2, 0.2, len(y))
            right.set_xticks(range(count))
        right.scatter(values, y, s=5, c=FAINT, alpha=0.5, lw=0)
        right.plot(means.x, means.y, "o" if count else "o-", color=INK, markersize=4)
        tidy(right, "Dark dots are means", title, label(fit.target, 30))
    return figure


def _accuracies(result: Alignment, axes: Axes) -> None:
    colours = [_COLOURS[result.verdict], *[FAINT] * len(result.controls), INK, INK]
    axes.barh(list(result.accuracies), list(result.accuracies.values()), 0.6, color=colours)
    axes.plot(result.interval, [0, 0], color="black", marker="|", linewidth=1.2)
    for k, share in enumerate(result.accuracies.values()):
        axes.text(1.04, k, f"{share:.3f}", va="center", fontsize=8)
    axes.set(xlim=(0, 1.16), xticks=np.linspace(0, 1, 5))
    axes.invert_yaxis()
    size = f"{sum(result.dimensions)} of {len(result.basis):,} dimensions"
    tidy(axes, f"{label(result.layer, 30)}: {size}", "accuracy")


def _sweep(result: Alignment, axes: Axes) -> None:
    grid = pd.Series(result.sweep).unstack(sort=False).sort_index(axis=1)
    axes.imshow(grid, "Blues", vmin=0, vmax=1, aspect="auto")
    for (layer, size), share in result.sweep.items():
        is_chosen = (layer, size) == (result.layer, max(result.dimensions))
        text = f"[{share:.2f}]" if is_chosen else f"{share:.2f}"
        place = grid.columns.get_loc(size), grid.index.get_loc(layer)
        axes.text(*place, text, ha="center", va="center", size=8, c="white" if share > 0.6 else INK)
    axes.set_xticks(range(grid.shape[1]), grid.columns)
    axes.set_yticks(range(len(grid)), [label(layer, 30) for layer in grid.index])
    tidy(axes, "Validation accuracy; the choice is in brackets", "dimensions", "layer")


def alignment(result: Alignment, *, figure: Figure | None = None) -> Figure:
    """The verdict, the accuracies beside their controls, and a heat map of a sweep.

    Parameters
    ----------
    result : Alignment
        From `hw.causal.align`.
    figure : Figure, optional

    Returns
    -------
    Figure
    """
    remarks = filter(None, (result.summary, result.witness, *result.notes))
    lines = [line for text in remarks for line in textwrap.wrap(label(str(text), 600), 130)]
    layers = len({layer for layer, _ in result.sweep})
    figure = blank(figure, 10, max(2.6, 1 + 0.3 * layers) + 0.2 * len(lines))
    figure.suptitle("\n".join(lines), x=0.01, ha="left", fontsize=9)
    has_sweep = len(result.sweep) > 1
    _accuracies(result, figure.add_subplot(1, 1 + has_sweep, 1))
    if has_sweep:
        _sweep(result, figure.add_subplot(1, 2, 2))
    return figure
