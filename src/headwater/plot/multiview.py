"""Figures of a multi-view model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from headwater.core.arrays import Array
from headwater.core.errors import InputError
from headwater.plot import panels
from headwater.plot.scene import Scene
from headwater.plot.style import FAINT, blank, label, tidy
from headwater.separate.contract import ViewSeparator
from headwater.trust import Audit

_MOST_VIEWS, _MOST_COMPONENTS, _ROWS = 5, 12, 120
_WHOLE, _WHOLE_IF_SMOOTH = 512, 5000


def _shown(sources: Array) -> int:
    """How many rows to draw. An evoked response is short and smooth, and is drawn whole."""
    if not 1 < len(sources) <= _WHOLE_IF_SMOOTH:
        return _ROWS
    first = np.nan_to_num(sources[:, 0])
    return len(first) if len(first) <= _WHOLE or np.diff(first).var() < first.var() / 2 else _ROWS


def draw_views(
    scene: Scene, each: Sequence[Array], titles: Sequence[str], figure: Figure | None
) -> Figure:
    d, views = min(scene.sources.shape[1], _MOST_COMPONENTS), min(len(each), _MOST_VIEWS)
    figure = blank(figure, 10, 0.7 + 1.1 * d)
    grid = figure.subplots(d, 1 + views, sharey="row", squeeze=False)
    for k, row in enumerate(grid):
        rows = panels.busiest(scene.sources[:, k], _shown(scene.sources))
        for place, axes in enumerate(row):
            colour = FAINT if place else scene.colour(k)
            panels.line(axes, scene.sources[rows, k], scene.rate, colour, rows.start)
            if place:
                own = each[place - 1][rows, k]
                panels.line(axes, own, scene.rate, scene.colour(k), rows.start)
            title = label(titles[place - 1]) if place else "shared"
            across = panels.time_label(scene.rate) if k == d - 1 else ""
            tidy(axes, "" if k else title, across, "" if place else f"component {k}")
            axes.locator_params(nbins=3)
    if (views, d) != (len(each), scene.sources.shape[1]):
        shown = f"{views} of {len(each)} views, {d} of {scene.sources.shape[1]} components"
        figure.suptitle(f"The first {shown}", fontsize=9)
    return figure


def draw_noise(noise: Array, titles: Sequence[str], figure: Figure | None) -> Figure:
    views, d = noise.shape
    figure = blank(figure, 10, 1.0 + min(0.28 * views, 8))
    axes = figure.subplots()
    top = float(np.nanquantile(noise, 0.95)) * 1.6
    axes.imshow(noise, cmap="Blues", vmin=0, vmax=top, aspect="auto", interpolation="nearest")
    if views <= 28 and d <= 20:
        for (v, k), value in np.ndenumerate(noise):
            colour = "white" if value > 0.7 * top else "black"
            text = "not seen" if np.isnan(value) else f"{value:.2f}"
            axes.text(k, v, text, ha="center", va="center", fontsize=7, color=colour)
    else:
        figure.colorbar(axes.images[0], ax=axes, extend="max")
    step = -(-views // 28)
    axes.set_yticks(range(0, views, step), [label(title) for title in titles[::step]])
    axes.set_xticks(range(0, d, -(-d // 32)))
    tidy(axes, xlabel="component")
    return figure


def views(
    model: Any,
    views: Any,
    *,
    audit: Audit | None = None,
    rate: float | None = None,
    figure: Figure | None = None,
) -> Figure:
    """Each component's shared response, and beside it each view's own estimate.

    Parameters
    ----------
    model : MultiViewICA
    views : list of (samples, channels)
    audit : Audit, optional
        Colours each source by its verdict.
    rate : float, optional
        In Hz.
    figure : Figure, optional
        To draw on. By default a new one is made through pyplot.

    Returns
    -------
    Figure
    """
    if not isinstance(model, ViewSeparator):
        raise InputError(f"Only a MultiViewICA has views, not a {type(model).__name__}.")
    verdicts = None if audit is None else audit.verdicts
    rows = model.read(views).values
    stack, scene = (
        model.by_view(rows),
        Scene(model.unmixed(rows), np.empty(0), (), rate, None, verdicts),
    )
    each = list(np.where(stack.present[:, None], stack.values, np.nan).swapaxes(1, 2))
    return draw_views(scene, each, [f"view {k}" for k in range(len(each))], figure)
