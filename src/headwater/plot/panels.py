"""One view of one signal, drawn on one set of axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from headwater.core.arrays import (
    Array,
    blocks_of,
    column_means,
    column_variances,
    release,
    row_blocks,
)
from headwater.core.stats.filtering import mean_power
from headwater.plot.scalp import Scalp
from headwater.plot.style import FAINT, INK, label, tidy

_MOST_POINTS = 6000  # of a trace that is drawn as a line


def time_label(rate: float | None) -> str:
    return "time (s)" if rate else "row"


def line(
    axes: Axes,
    values: Array,
    rate: float | None,
    colour: str,
    start: int = 0,
    lane: float | None = None,
    **style: Any,
) -> Artist:
    """A trace; a long one as the band between its extremes, so that no spike is lost.

    With a `lane`, it is scaled to fit the strip of height 1 around that level.
    """
    long = len(values) > _MOST_POINTS
    if long:
        rows = np.linspace(0, len(values), 1000, endpoint=False).astype(int)
        band = np.stack([np.fmin.reduceat(values, rows), np.fmax.reduceat(values, rows)])
        release(values)
    else:
        rows = np.arange(len(values))
        band = values[None]
    if lane is not None:
        low = np.nanmin(band)
        high = np.nanmax(band)
        band = 0.9 * (band - (low + high) / 2) / (high - low or 1.0) + lane
    rate = rate or 1
    times = (start + rows) / rate
    axes.set_xlim(start / rate, (start + len(values)) / rate)
    if long:
        return axes.fill_between(times, *band, color=colour, lw=0.5, **style)
    return axes.plot(times, band[0], color=colour, linewidth=0.7, **style)[0]


def busiest(values: Array, length: int) -> slice:
    """The stretch of `length` rows with the most energy."""
    length = min(length, len(values))
    start = 0
    most = -np.inf
    for starts in row_blocks(len(values) - length + 1, 1, multiple=max(length, 1)):
        squares = np.square(values[starts.start : starts.stop + length - 1], dtype=np.float64)
        total = np.concatenate([[0.0], np.nancumsum(squares)])
        energy = total[length:] - total[:-length]
        if energy.max() > most:
            start = starts.start + int(energy.argmax())
            most = energy.max()
        release(values)
    return slice(start, start + length)


def finite(values: Array) -> Array:
    """Without the gaps; no copy if there are none."""
    whole = all(np.isfinite(block).all() for block in blocks_of(values))
    return values if whole else values[np.isfinite(values)]


def spectrum(values: Array, rate: float | None) -> tuple[Array, Array]:
    """Frequencies and decibels."""
    length = int(np.clip(len(values) // 8, min(len(values), 32), 1024))
    frequency, power = mean_power(values, rate or 1.0, length)
    floor = max(power.max() * 1e-12, np.finfo(np.float64).tiny)
    return frequency[1:-1], 10 * np.log10(np.maximum(power[1:-1], floor))


def distribution(axes: Axes, values: Array, colour: str) -> list[Artist]:
    """In standard deviations, with a dashed Gaussian."""
    density, edges = np.histogram(values, bins=60, density=True)
    release(values)
    size = np.sqrt(column_variances(values, column_means(values))) or 1.0
    density = density * size
    edges = edges / size
    grid = np.linspace(min(edges[0], -3) - 0.5, max(edges[-1], 3) + 0.5, 300)
    axes.set_xlim(grid[0], grid[-1])
    heights = np.maximum(np.append(density, density[-1]), 1e-30)
    return [
        axes.fill_between(edges, 1e-30, heights, step="post", color=colour, alpha=0.75, lw=0),
        *axes.plot(grid, np.exp(-(grid**2) / 2) / np.sqrt(2 * np.pi), "--", color=INK, lw=0.8),
    ]


class Pattern:
    """How strongly a source shows in each channel: a scalp map, or else bars."""

    def __init__(self, axes: Axes, names: Sequence[str], info: Any) -> None:
        self.axes = axes
        self.scalp = Scalp.of(info)
        if self.scalp:
            self.map = self.scalp.draw(axes, np.zeros(len(names)))
            place = axes.inset_axes((1.12, 0.05, 0.06, 0.9))
            axes.figure.colorbar(axes.images[0], cax=place, ticks=[-1, 0, 1])
            place.tick_params(labelsize=8, length=2)
            axes.set_title("Scalp map, over its largest weight", fontsize=9, y=1)
            return
        self.bars = axes.bar(np.arange(len(names)), 0)
        axes.axhline(0, color=FAINT, linewidth=0.6)
        shown = range(0, len(names), -(-len(names) // 16))
        labels = [label(names[k], 10) for k in shown]
        upright = sum(map(len, labels)) < 36
        axes.set_xticks(
            list(shown), labels, rotation=0 if upright else 45, ha="center" if upright else "right"
        )
        tidy(axes, "Channel pattern")

    def show(self, weights: Array, colour: str) -> list[Artist]:
        """The artists that change from one source to the next."""
        if self.scalp:
            self.axes.images[0].set_data(self.scalp.pixels(weights))
            return self.map
        for bar, weight in zip(self.bars, weights, strict=True):
            bar.set_height(weight)
            bar.set_facecolor(colour)
        self.axes.relim()
        self.axes.autoscale_view(scalex=False)
        return [*self.bars, *self.axes.lines, self.axes.yaxis]
