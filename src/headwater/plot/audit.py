"""Figures of an audit."""

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from headwater.core.result import VERDICT_COLOURS
from headwater.plot.style import FAINT, blank, tidy
from headwater.trust import Audit


def _every(count: int) -> slice:
    return slice(None, None, -(-count // 32))


def stability(audit: Audit, *, figure: Figure | None = None) -> Figure:
    """The stability scores in ranked order, with the limit that a supported component meets.

    Parameters
    ----------
    audit : Audit
    figure : Figure, optional
        To draw on. By default a new one is made through pyplot.

    Returns
    -------
    Figure
    """
    figure = blank(figure, 10, 2.6)
    axes, order = figure.subplots(), np.array(audit.ranking)
    scores, verdicts = audit.stability[order], np.array(audit.verdicts)[order]
    floor = min(0.9, scores.min() - 0.05)
    for verdict, colour in VERDICT_COLOURS.items():
        if len(places := np.flatnonzero(verdicts == verdict)):
            axes.vlines(places, floor, scores[places], color=colour, linewidth=1)
            axes.plot(places, scores[places], "o", color=colour, label=verdict)
    limit = audit.criteria.stability
    axes.axhline(limit, color=FAINT, linestyle="--", label=f"limit, {limit:g}")
    axes.set_xticks(np.arange(len(order))[_every(len(order))], order[_every(len(order))])
    axes.set_ylim(floor, 1 + 0.06 * (1 - floor))
    tidy(axes, "Stability", "component, most trustworthy first")
    axes.legend(fontsize=8, frameon=False, ncols=4, loc="lower right", bbox_to_anchor=(1, 1))
    return figure


def draw_purity(audit: Audit, figure: Figure | None) -> Figure:
    """What each component's variance is made of, and the least that its own source may hold."""
    figure = blank(figure, 10, 2.8)
    axes, order = figure.subplots(), np.array(audit.ranking)
    findings, places, below = [audit.findings[k] for k in order], np.arange(len(order)), 0.0
    parts = {
        "its own source (purity²)": ("#4f86b5", [f.purity**2 for f in findings]),
        "other sources": ("#e0a14b", [f.other_sources for f in findings]),
        "noise": ("#b5524f", [f.noise for f in findings]),
        "estimation error": ("#d9dde2", [f.estimation_error for f in findings]),
    }
    for name, (colour, shares) in parts.items():
        axes.bar(places, shares, bottom=below, color=colour, label=name)
        below = below + np.array(shares)
    lower = audit.purity_lower[order] ** 2
    axes.hlines(lower, places - 0.4, places + 0.4, color="black", label="lower limit")
    axes.set_xticks(places[_every(len(order))], order[_every(len(order))])
    axes.set_ylim(0, 1)
    tidy(axes, "Shares of the variance", "component, most trustworthy first")
    axes.legend(fontsize=8, frameon=False, ncols=5, loc="lower right", bbox_to_anchor=(1, 1))
    return figure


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
    count, limits = len(audit.findings), audit.criteria
    order = [k for group in audit.groups for k in group.members]
    order = [k for k in range(count) if k not in order] + order
    panels = (
        (audit.dependence, "Dependence beyond chance (nats)", "Purples", limits.dependence),
        (audit.leakage, "Mixing in refits (share of variance)", "Oranges", limits.leakage),
    )
    for axes, (matrix, title, colours, limit) in zip(figure.subplots(1, 2), panels, strict=True):
        shown = np.ma.masked_array(matrix[np.ix_(order, order)], np.eye(count, dtype=bool))
        palette = colormaps[colours].with_extremes(bad="#d9dde2")
        image = axes.imshow(shown, cmap=palette, vmin=0, vmax=5 * limit, interpolation="nearest")
        bar = figure.colorbar(image, ax=axes, shrink=0.8, extend="max")
        bar.set_ticks([0, limit, 5 * limit], labels=["0", f"{limit} limit", f"{5 * limit:g}"])
        bar.ax.tick_params(labelsize=8)
        for set_ticks in (axes.set_xticks, axes.set_yticks):
            set_ticks(np.arange(count)[_every(count)], order[_every(count)])
        tidy(axes, title, "component", "component")
        if count > 20:
            axes.tick_params(labelsize=6)
            axes.tick_params("x", labelrotation=90)
    return figure
