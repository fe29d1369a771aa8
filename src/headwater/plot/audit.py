"""Figures of an audit."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from headwater.core.arrays import Array
from headwater.core.result import VERDICT_COLOURS
from headwater.plot.style import FAINT, blank, fixed_layout, label_ticks, legend_above, tidy
from headwater.trust import Audit


def draw_ranked(
    audit: Audit,
    order: Sequence[int],
    title: str,
    span: tuple[Array | float, Array],
    limit: float,
    figure: Figure | None,
) -> Figure:
    """For each component a line over its `span`, with a dot at the top in its verdict's colour."""
    figure = blank(figure, 10, 2.6)
    axes = figure.subplots()
    verdicts = np.take(audit.verdicts, order)
    low, high = np.take(np.broadcast_arrays(*span), order, axis=1)
    for verdict, colour in VERDICT_COLOURS.items():
        places = np.flatnonzero(verdicts == verdict)
        if len(places):
            axes.vlines(places, low[places], high[places], color=colour, linewidth=1)
            axes.plot(places, high[places], "o", color=colour, markersize=4, label=verdict)
    axes.axhline(limit, color=FAINT, linestyle="--", label=f"limit, {limit:g}")
    label_ticks(axes.xaxis, order)
    tidy(axes, title, "component, most trustworthy first")
    legend_above(axes)
    fixed_layout(figure, left=0.06, right=0.99, bottom=0.17, top=0.87)
    return figure


def stability(audit: Audit, *, figure: Figure | None = None) -> Figure:
    """The stability scores in ranked order, with the limit that a component must meet.

    Parameters
    ----------
    audit : Audit
    figure : Figure, optional
        To draw on. By default a new one is made through pyplot.

    Returns
    -------
    Figure
    """
    span = min(0.9, audit.stability.min() - 0.05), audit.stability
    return draw_ranked(audit, audit.ranking, "Stability", span, audit.criteria.stability, figure)


def dependence(audit: Audit, *, figure: Figure | None = None) -> Figure:
    """For every pair of components, their dependence, and how much refits mix them.

    Parameters
    ----------
    audit : Audit
    figure : Figure, optional
        To draw on. By default a new one is made through pyplot.

    Returns
    -------
    Figure
    """
    figure = blank(figure, 10, 4.4)
    count = len(audit.findings)
    limits = audit.criteria
    order = [k for group in audit.groups for k in group.members]
    order = [k for k in range(count) if k not in order] + order
    panels = (
        (audit.dependence, "Dependence beyond chance (nats)", "Purples", limits.dependence),
        (audit.leakage, "Mixing in refits (share of variance)", "Oranges", limits.leakage),
    )
    grid = figure.subplots(1, 2)
    fixed_layout(figure, left=0.06, right=0.96, bottom=0.12, top=0.92, wspace=0.25)
    for axes, (matrix, title, colours, limit) in zip(grid, panels, strict=True):
        shown = np.ma.masked_array(matrix[np.ix_(order, order)], np.eye(count, dtype=bool))
        axes.set_facecolor("#d9dde2")  # shows through on the diagonal
        image = axes.imshow(shown, cmap=colours, vmin=0, vmax=5 * limit, interpolation="nearest")
        bar = figure.colorbar(image, ax=axes, shrink=0.8, extend="max")
        bar.set_ticks(
            [0, limit, 5 * limit], labels=["0", f"{limit} limit", f"{5 * limit:g}"], size=8
        )
        tidy(axes, title, "component", "component")
        label_ticks(axes.xaxis, order, size=6, rotation=90 if count > 20 else 0)
        label_ticks(axes.yaxis, order, size=6)
    return figure
