"""What cleaning did to a recording: to its channels, and to each component.

A study has dozens of these figures, and Matplotlib's axes are slow to make. So the layouts are
fixed, and curves go straight on the figure. A pair is (2, points, curves): before, and after.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from headwater.core.arrays import Array
from headwater.core.stats.filtering import mean_power
from headwater.plot.panels import busiest
from headwater.plot.scalp import Scalp
from headwater.plot.style import INK, label

if TYPE_CHECKING:
    from headwater.eeg import Change, Component

Box = tuple[float, float, float, float]  # left, bottom, width and height, as shares of a figure

_BEFORE = "#c8372d"
_FAINT = "#d9dde2"
_COLUMNS = 10  # of maps
_SECONDS = 12  # of a trace
_TRACES = 6
_MOST_ROWS = 100_000  # from which a spectrum is taken
_HIGHEST = 100  # Hz, in a spectrum


def _curves(
    figure: Figure, box: Box, title: str, x: Array, pair: Array, marks: Sequence[float] = ()
) -> Array:
    """Fill the box, with faint upright lines at the `marks`. Returns each curve's mean height."""
    left, bottom, width, height = box
    figure.text(left, bottom + height, title, size=8, va="bottom")
    across = partial(np.interp, xp=x[[0, -1]], fp=(left, left + width))
    for mark in marks:
        place = across(mark)
        figure.add_artist(Line2D([place] * 2, (bottom, bottom + height), color=_FAINT, lw=0.6))
        figure.text(place, bottom, f"{mark:g}", size=7, ha="center", va="top")
    heights = np.interp(pair, (pair.min(), pair.max()), (bottom, bottom + height))
    for curves, colour in zip(heights, (_BEFORE, INK), strict=True):
        for curve in curves.T:
            figure.add_artist(Line2D(across(x), curve, color=colour, lw=0.7))
    return heights[1].mean(axis=0)


def _lanes(figure: Figure, box: Box, pair: Array, names: Iterable[str], rate: float) -> None:
    """Traces one above the other and on one scale, where the first of them changed most."""
    rows = busiest(pair[0, :, 0] - pair[1, :, 0], round(_SECONDS * rate))
    title = f"{rows.start / rate:.0f} to {rows.stop / rate:.0f} s of the usable data"
    pair = pair[:, rows]
    step = max(np.ptp(pair, axis=1).max() / 1.5, 6 * pair[1].std())
    pair = pair - step * np.arange(pair.shape[2])
    heights = _curves(figure, box, title, np.arange(pair.shape[1]), pair)
    for height, name in zip(heights, names, strict=True):
        figure.text(box[0], height, f"{label(name, 12)} ", size=8, ha="right", va="center")


def _spectra(figure: Figure, box: Box, pair: Array, rate: float) -> None:
    """The mean over the traces, down to a tenth of the least that there was."""
    length = min(round(2 * rate), pair.shape[1])
    (hertz, old), (_, new) = (mean_power(x[:_MOST_ROWS].T.ravel(), rate, length) for x in pair)
    band = (hertz >= 1) & (hertz <= min(_HIGHEST, hertz[-2]))
    levels = np.log(np.maximum([old[band], new[band]], old[band].min() / 10 + 1e-300))
    marks = [mark for mark in (10, 30, 50, 80) if mark < hertz[-2]]
    _curves(figure, box, "Log power, by Hz", hertz[band], levels[..., None], marks)


def _draw_map(axes: Axes, scalp: Scalp | None, weights: Array, x: float, y: float) -> None:
    """On the head if there is one, and otherwise as a bar for each channel."""
    if scalp:
        scalp.draw(axes, weights, (x, y))
    else:
        edges = x + np.linspace(-1, 1, len(weights) + 1)
        axes.stairs(y + weights / abs(weights).max(), edges, baseline=y, fill=True, color=INK)


def maps(change: "Change", components: "Sequence[Component]", figure: Figure) -> None:
    """Every component's map, with those that were removed named in bold red."""
    rows = -(-len(components) // _COLUMNS)
    figure.set_size_inches(10, 10.4 / _COLUMNS * rows)
    axes = figure.add_axes((0, 0, 1, 1))
    scalp = Scalp.of(change.sources.info)
    cell = 2.5 * (scalp.reach if scalp else 1)
    for k, each in enumerate(components):
        x = cell * (k % _COLUMNS)
        y = -1.04 * cell * (k // _COLUMNS)
        colour, weight = (_BEFORE, "bold") if each.part else (INK, "normal")
        _draw_map(axes, scalp, change.sources.maps[:, k], x, y)
        axes.text(x, y + 0.43 * cell, each.title, size=7, color=colour, weight=weight, ha="center")
    axes.set_xlim(-cell / 2, (_COLUMNS - 0.5) * cell)
    axes.set_ylim((0.58 - 1.04 * rows) * cell, 0.58 * cell)
    axes.set_axis_off()


def channels(change: "Change", figure: Figure) -> None:
    """Traces from the most changed channel to the least, and spectra."""
    figure.set_size_inches(10, 3.4)
    sources = change.sources
    pair = change.pair[:, change.time.usable] @ sources.maps.T
    order = np.argsort(-np.subtract(*pair).var(axis=0), kind="stable")
    shown = order[np.unique(np.geomspace(1, len(order), _TRACES).round().astype(int) - 1)]
    names = np.take(sources.info["ch_names"], shown)
    _lanes(figure, (0.09, 0.02, 0.63, 0.92), pair[..., shown], names, change.time.rate)
    _spectra(figure, (0.75, 0.06, 0.24, 0.88), pair, change.time.rate)


def component(change: "Change", component: "Component", figure: Figure) -> None:
    """Its map, trace, spectrum and event-locked average; and the channels where it is largest.

    For one that is kept, "without it" shows what removing all of it would do.
    """
    figure.set_size_inches(10, 2.6)
    sources = change.sources
    time = change.time
    k = component.component
    pattern = sources.maps[:, k]
    axes = figure.add_axes((0, 0.2, 0.15, 0.6))
    axes.set_axis_off()
    _draw_map(axes, Scalp.of(sources.info), pattern, 0, 0)

    pair = change.pair[..., [k]]
    pair[1] *= bool(component.part)
    name, events = change.events(component)
    averages = np.array([time.average(trace, events, 0.4, 0.4) for trace in pair])
    lags = np.linspace(-0.4, 0.4, averages.shape[1])
    title = f"Mean of {len(events)} {name}, by s"
    _curves(figure, (0.8, 0.08, 0.18, 0.34), title, lags, averages, (-0.3, 0, 0.3))

    pair = pair[:, time.usable]
    _spectra(figure, (0.8, 0.6, 0.18, 0.32), pair, time.rate)
    shown = np.argsort(-abs(pattern))[:3]
    traces = sources.highpassed[time.usable] @ sources.maps[shown].T
    lanes = np.dstack([pair * pattern[shown[0]], traces + (pair - pair[0]) * pattern[shown]])
    names = "component", *np.take(sources.info["ch_names"], shown)
    _lanes(figure, (0.25, 0.02, 0.52, 0.9), lanes, names, time.rate)
