"""What cleaning did to a recording: to its channels, and to each component.

A study has dozens of these figures, so they have fixed layouts and few ticks, which draw quickly.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import signal

from headwater.core.arrays import Array
from headwater.plot.panels import busiest
from headwater.plot.scalp import Scalp
from headwater.plot.style import INK, label

if TYPE_CHECKING:
    from headwater.eeg import Change, Component

_BEFORE = "#c8372d"
_COLUMNS = 10  # of maps
_SECONDS = 12  # of a trace
_TRACES = 6
_MOST_ROWS = 100_000  # from which a spectrum is taken
_HIGHEST = 100  # Hz, in a spectrum


def _panel(figure: Figure, box: tuple[float, float, float, float], title: str) -> Axes:
    axes = figure.add_axes(box, frameon=False)
    axes.set(xticks=[], yticks=[], xmargin=0)
    axes.tick_params(length=0, labelsize=7.5)
    figure.text(box[0], box[1] + box[3], title, size=8, va="bottom")
    return axes


def _compare(axes: Axes, x: Array, before: Array, after: Array) -> None:
    axes.plot(x, before, color=_BEFORE, lw=0.7)
    axes.plot(x, after, color=INK, lw=0.7)


def _marks(axes: Axes, places: Sequence[float]) -> None:
    axes.set_xticks(places)
    axes.grid(axis="x", color="#d9dde2", lw=0.6)


def _lanes(axes: Axes, before: Array, after: Array, names: Sequence[str]) -> None:
    """Traces one above the other, on one scale."""
    offsets = -max(np.ptp(before, axis=0).max() / 1.5, 6 * after.std()) * np.arange(len(names))
    _compare(axes, np.arange(len(before)), before + offsets, after + offsets)
    axes.set_yticks(offsets, [label(name, 12) for name in names])


def _spectra(axes: Axes, before: Array, after: Array, rate: float) -> None:
    """The mean over the columns, in decibels, down to 10 below the least that there was."""
    hertz, powers = signal.welch(
        np.stack([before.T, after.T])[..., :_MOST_ROWS],
        rate,
        nperseg=min(round(2 * rate), len(before)),
    )
    band = (hertz >= 1) & (hertz <= min(_HIGHEST, hertz[-2]))
    old, new = 10 * np.log10(powers.mean(axis=1)[:, band] + 1e-300)
    _compare(axes, hertz[band], old, np.maximum(new, old.min() - 10))
    _marks(axes, [mark for mark in (10, 30, 50, 80) if mark < hertz[-1]])


def _stretch(change: Array, rate: float) -> tuple[slice, str]:
    rows = busiest(change, round(_SECONDS * rate))
    return rows, f"{rows.start / rate:.0f} to {rows.stop / rate:.0f} s of the usable data"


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
    rate = change.time.rate
    before = sources.highpassed[change.time.usable] @ sources.maps.T
    taken = change.removed[change.time.usable] @ sources.maps.T
    after = before - taken
    order = np.argsort(-taken.var(axis=0), kind="stable")
    shown = order[np.unique(np.geomspace(1, len(order), _TRACES).round().astype(int) - 1)]
    names = [sources.info["ch_names"][k] for k in shown]
    rows, when = _stretch(taken[:, order[0]], rate)
    axes = _panel(figure, (0.09, 0.02, 0.63, 0.92), f"Before in red and after in black, {when}")
    _lanes(axes, before[rows, shown], after[rows, shown], names)
    axes = _panel(figure, (0.75, 0.06, 0.24, 0.88), "Spectrum of all the channels, in dB by Hz")
    _spectra(axes, before, after, rate)


def component(change: "Change", component: "Component", figure: Figure) -> None:
    """Its map, trace, spectrum and event-locked average; and the channels where it is largest.

    For one that is kept, "without it" shows what removing all of it would do.
    """
    figure.set_size_inches(10, 2.6)
    sources = change.sources
    time = change.time
    k = component.component
    pattern = sources.maps[:, k]
    _draw_map(_panel(figure, (0, 0.2, 0.15, 0.6), ""), Scalp.of(sources.info), pattern, 0, 0)

    source = sources.highpassed[:, [k]]
    both = np.hstack([source, source - (change.removed[:, [k]] if component.part else source)])
    name, events = change.events(component)
    averages = time.average(both, events, 0.4, 0.4)
    axes = _panel(figure, (0.8, 0.08, 0.18, 0.34), f"Mean of {len(events)} {name}, in s")
    _compare(axes, np.linspace(-0.4, 0.4, len(averages)), *averages.T)
    _marks(axes, [-0.3, 0, 0.3])

    source, left = np.hsplit(both[time.usable], 2)
    axes = _panel(figure, (0.8, 0.6, 0.18, 0.32), "Spectrum, in dB by Hz")
    _spectra(axes, source, left, time.rate)
    rows, when = _stretch((source - left)[:, 0], time.rate)
    axes = _panel(figure, (0.23, 0.62, 0.54, 0.3), f"Its trace, {when}")
    _lanes(axes, source[rows], left[rows], [""])

    shown = np.argsort(-abs(pattern))[:3]
    traces = sources.highpassed[time.usable][rows] @ sources.maps[shown].T
    without = traces - (source - left)[rows] * pattern[shown]
    axes = _panel(figure, (0.23, 0.02, 0.54, 0.52), "The channels with and without it")
    _lanes(axes, traces, without, [sources.info["ch_names"][k] for k in shown])
