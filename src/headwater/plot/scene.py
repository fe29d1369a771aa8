"""A model's sources, ready to be drawn."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from headwater.core.arrays import Array
from headwater.core.result import VERDICT_COLOURS
from headwater.plot import panels
from headwater.plot.style import INK, blank, fixed_layout, tidy

CLOSE_UP_ROWS = 1500


@dataclass(frozen=True)
class Scene:
    """What the figures show, computed once."""

    sources: Array
    mixing: Array
    channels: Sequence[str]
    rate: float | None = None
    info: Any = None
    verdicts: Sequence[str] | None = None

    def colour(self, k: int) -> str:
        return INK if self.verdicts is None else VERDICT_COLOURS[self.verdicts[k]]

    def draw_overview(self, shown: Sequence[int], figure: Figure | None) -> Figure:
        figure = blank(figure, 10, 0.7 + len(shown) * (0.55 if len(shown) <= 12 else 0.3))
        axes, height = figure.subplots(), figure.get_figheight()
        fixed_layout(figure, left=0.11, right=0.985, bottom=0.45 / height, top=1 - 0.1 / height)
        for place, k in enumerate(shown):
            panels.line(axes, self.sources[:, k], self.rate, self.colour(k), lane=-place)
        names = [f"{k} {self.verdicts[k]}" if self.verdicts else str(k) for k in shown]
        axes.set_yticks(-np.arange(len(shown)), names)
        axes.set_ylim(0.4 - len(shown), 0.6)
        tidy(axes, xlabel=panels.time_label(self.rate))
        return figure

    def draw_components(self, shown: Sequence[int], figure: Figure) -> Iterator[list[Artist]]:
        """Put each component in turn on one set of axes, and give the artists that change."""
        long, across = len(self.sources) > 4 * CLOSE_UP_ROWS, panels.time_label(self.rate)
        figure.set_size_inches(10, 3.9)
        fixed_layout(figure, left=0.06, right=0.975, bottom=0.14, top=0.94, hspace=0.62, wspace=0.6)
        grid = figure.add_gridspec(2, 6, height_ratios=[1, 1.3])
        traces = [figure.add_subplot(grid[0, k : k + 6 - 3 * long]) for k in (0, 3)[: 1 + long]]
        first, second, third = (figure.add_subplot(grid[1, k : k + 2]) for k in (0, 2, 4))
        for axes in traces:
            tidy(axes, xlabel=across)
        titles = [axes.set_title("", fontsize=9, loc="left", y=1) for axes in traces]
        spectra = [panels.spectrum(panels.finite(self.sources[:, k]), self.rate) for k in shown]
        first.update_datalim(np.hstack(spectra).T)
        first.set(xlim=(0, (self.rate or 1) / 2))
        first.autoscale_view(scalex=False)
        first.set_autoscale_on(False)
        tidy(first, "Spectrum", "Hz" if self.rate else "cycles a row", "dB")
        second.set(yscale="log", ylim=(0.5 / len(self.sources), 10))
        second.yaxis.set_major_formatter("{x:g}")
        second.yaxis.set_major_locator(LogLocator(numticks=4))
        second.minorticks_off()
        tidy(second, "Distribution (dashed: Gaussian)", "standard deviations")
        second.xaxis.set_label_coords(0.5, -0.17)
        second.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        traces[0].yaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
        traces[0].yaxis.set_label_coords(0, 0)  # or it would be placed anew each time
        traces[-1].yaxis.set_visible(not long)
        pattern, drawn = panels.Pattern(third, self.channels, self.info), list[Artist]()
        for k, spectrum in zip(shown, spectra, strict=True):
            for artist in drawn:
                artist.remove()
            source, colour = self.sources[:, k], self.colour(k)
            traces[0].relim()
            drawn = [panels.line(traces[0], source, self.rate, colour)]
            traces[0].autoscale_view(scalex=False)
            titles[0].set_text(f"Component {k}")
            if long:
                rows = panels.busiest(source, CLOSE_UP_ROWS)
                drawn.append(panels.line(traces[1], source[rows], self.rate, colour))
                traces[1].set_ylim(traces[0].get_ylim())
                start = f"{rows.start / self.rate:.1f} s" if self.rate else f"row {rows.start}"
                titles[1].set_text(f"Its most active stretch, from {start} on")
            drawn += first.plot(*spectrum, color=colour, lw=0.9)
            drawn += panels.distribution(second, panels.finite(source), colour)
            patterned = pattern.show(self.mixing[:, k], colour)
            yield [*drawn, *titles, *patterned, traces[0].yaxis, second.xaxis]

    def draw_component(self, k: int, figure: Figure | None) -> Figure:
        figure = blank(figure, 10, 3.9)
        next(self.draw_components([k], figure))
        return figure
