"""The one-page report of `hw.causal.align`."""

import textwrap
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from headwater.causal.inspection import Alignment
from headwater.core.result import VERDICT_COLOURS
from headwater.plot.style import FAINT, INK, blank, label, tidy

_COLOURS = VERDICT_COLOURS | {"exact": VERDICT_COLOURS["supported"], "not exact": "#c2272d"}


def _accuracies(result: Alignment, axes: Any) -> None:
    bars = {
        "swaps that change the answer": (result.accuracy, _COLOURS[result.verdict]),
        **{f"control: {title}": (x, FAINT) for title, x in result.controls.items()},
        "swaps that keep it": (result.unchanged, INK),
        "inputs without a swap": (result.plain, INK),
    }
    values, colours = zip(*bars.values(), strict=True)
    axes.barh(list(bars), values, 0.6, color=colours)
    axes.plot(result.interval, [0, 0], color="black", marker="|", linewidth=1.2)
    for k, x in enumerate(values):
        axes.text(1.04, k, f"{x:.3f}", va="center", fontsize=8)
    axes.set(xlim=(0, 1.16), xticks=np.linspace(0, 1, 5))
    axes.invert_yaxis()
    sizes = " + ".join(map(str, result.dimensions))
    tidy(
        axes, f"{label(result.layer, 30)}: {sizes} of {len(result.basis):,} dimensions", "accuracy"
    )


def _sweep(result: Alignment, axes: Any) -> None:
    layers = list(dict.fromkeys(layer for layer, _ in result.sweep))
    sizes = sorted({size for _, size in result.sweep})
    grid = np.array([[result.sweep.get((a, b), np.nan) for b in sizes] for a in layers])
    picture = axes.imshow(grid, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for (i, j), x in np.ndenumerate(grid):
        if np.isfinite(x):
            chosen = (layers[i], sizes[j]) == (result.layer, max(result.dimensions))
            style = {"color": "white" if x > 0.6 else INK, "weight": "bold" if chosen else "normal"}
            text = f"[{x:.2f}]" if chosen else f"{x:.2f}"
            axes.text(j, i, text, ha="center", va="center", fontsize=8, **style)
    axes.set_xticks(range(len(sizes)), map(str, sizes))
    axes.set_yticks(range(len(layers)), [label(layer, 30) for layer in layers])
    tidy(axes, "Validation accuracy; the choice is in brackets", "dimensions", "layer")
    axes.figure.colorbar(picture, ax=axes).ax.tick_params(labelsize=8)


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
    lead = f"{', '.join(result.variables)}: {result.verdict}. {result.reason}"
    said = [lead, *([str(result.witness)] if result.witness else []), *result.notes]
    lines = [line for text in said for line in textwrap.wrap(label(text, 600), 130)]
    rows = len({layer for layer, _ in result.sweep})
    figure = blank(figure, 10, max(2.6, 1 + 0.3 * rows) + 0.2 * len(lines))
    figure.suptitle("\n".join(lines), x=0.01, ha="left", fontsize=9)
    panels = figure.subplots(1, 1 + (len(result.sweep) > 1), squeeze=False)[0]
    _accuracies(result, panels[0])
    for axes in panels[1:]:
        _sweep(result, axes)
    return figure
