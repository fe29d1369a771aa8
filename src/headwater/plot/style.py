"""Colours, blank figures and safe labels."""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from numpy.random import default_rng

from headwater.core.arrays import Array
from headwater.core.text import printable

INK = "#27364a"
FAINT = "#a9b2bd"
_MOST_TICKS = 32


def blank(figure: Figure | None, width: float, height: float) -> Figure:
    if figure is None:
        import matplotlib.pyplot as plt

        figure = plt.figure()
    figure.set_size_inches(width, height)
    figure.set_layout_engine("constrained")
    return figure


def fixed_layout(figure: Figure, **margins: float) -> None:
    """Set the margins by hand, since working them out takes as long as drawing the figure."""
    figure.set_layout_engine("none")
    figure.subplotpars.update(**margins)
    for axes in figure.axes:
        axes.set_position(axes.get_subplotspec().get_position(figure))  # type: ignore[union-attr]


def thinned(rows: Array, most: int) -> Array:
    """No more points than are worth drawing, and the same ones each time."""
    return rows[default_rng(0).permutation(len(rows))[:most]]


def tidy(axes: Axes, title: str = "", xlabel: str = "", ylabel: str = "") -> None:
    if axes.spines["top"].get_visible():  # not yet done, on axes that are drawn on again
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=8, length=2)
    axes.set_title(title, fontsize=9, loc="left", y=1)  # a place saves measuring the ticks
    axes.set_xlabel(xlabel, fontsize=8)
    axes.set_ylabel(ylabel, fontsize=8)


def legend_above(axes: Axes, **style: float) -> None:
    """In one row, to the right of the title."""
    axes.legend(
        fontsize=8, frameon=False, ncols=9, loc="lower right", bbox_to_anchor=(1, 1), **style
    )


def label_ticks(axis: Axis, names: Sequence[object], **style: Any) -> None:
    """Name the places 0, 1, 2 and so on; or if there are too many, every so many of them."""
    step = math.ceil(len(names) / _MOST_TICKS)
    axis.set_ticks(
        range(0, len(names), step), [label(str(name)) for name in names[::step]], **style
    )


def label(text: str, limit: int = 18) -> str:
    """A user's name, shortened, and with no dollar sign left to be read as mathematics."""
    text = printable(" ".join(text.split()))
    return (text if len(text) <= limit else text[: limit - 1] + "…").replace("$", r"\$")
