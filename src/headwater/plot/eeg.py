"""What cleaning did to one recording: the components' maps, and traces and spectra."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from headwater.core import eeg
from headwater.core.arrays import Array
from headwater.core.stats.filtering import mean_power
from headwater.core.validation import Observed
from headwater.plot import panels
from headwater.plot.scalp import Scalp
from headwater.plot.style import FAINT, INK, blank, label, tidy

_REMOVED, _COLUMNS, _SECONDS, _TRACES = "#b3261e", 8, 15, 8


@dataclass(frozen=True)
class Change:
    """Of the high-passed rows that were fitted."""

    before: Array
    after: Array
    patterns: Array
    info: Any

    @classmethod
    def of(cls, model: Any, data: Observed, removed: list[int], info: Any) -> "Change":
        """Channels of different types are made comparable."""
        before = data.usable_values()
        part = before @ model.components_[removed].T @ model.mixing_[:, removed].T
        scale = eeg.scale_by_kind(model.scale_, data.kinds or [])
        patterns = model.mixing_ / scale[:, None]
        return cls(
            before / scale, (before - part) / scale, patterns, eeg.sub_info(info, data.names or [])
        )

    @property
    def rate(self) -> float:
        return float(self.info["sfreq"])

    @property
    def share(self) -> float:
        """Of the variance, that was removed."""
        return float(np.square(self.before - self.after).sum() / np.square(self.before).sum())

    def draw_maps(self, titles: Sequence[str], removed: list[int], figure: Figure | None) -> Figure:
        rows = -(-len(titles) // _COLUMNS)
        figure = blank(figure, 10, 1.3 * rows)
        figure.set_layout_engine("none")
        axes, scalp = figure.add_axes((0, 0, 1, 1)), Scalp.of(eeg.placed(self.info))
        cell = 2.5 * (scalp.reach if scalp else 1)
        for k, (title, weights) in enumerate(zip(titles, self.patterns.T, strict=True)):
            x, y = cell * (k % _COLUMNS), -1.04 * cell * (k // _COLUMNS)
            colour, weight = (_REMOVED, "bold") if k in removed else (INK, "normal")
            if scalp:
                scalp.draw(axes, weights, (x, y))
            else:
                edges = x + np.linspace(-1, 1, len(weights) + 1)
                heights = y + weights / np.abs(weights).max()
                axes.stairs(heights, edges, baseline=y, fill=True, color=colour)
            axes.text(x, y + 0.43 * cell, title, size=8, color=colour, weight=weight, ha="center")
        axes.set_xlim(-cell / 2, (_COLUMNS - 0.5) * cell)
        axes.set_ylim((0.58 - 1.04 * rows) * cell, 0.58 * cell)
        axes.set_axis_off()
        return figure

    def draw_traces(self, figure: Figure | None) -> Figure:
        """Where most was removed, in channels from the most changed to the least."""
        change = self.before - self.after
        order = np.argsort(-change.var(axis=0), kind="stable")
        shown = order[np.unique(np.geomspace(1, len(order), _TRACES).round().astype(int) - 1)]
        rows = panels.busiest(change[:, order[0]], round(_SECONDS * self.rate))
        figure = blank(figure, 10, 0.8 + 0.5 * len(shown))
        axes, times = figure.subplots(), np.arange(rows.start, rows.stop) / self.rate
        lanes = -max(6, np.ptp(self.before[rows, shown], axis=0).max() / 2) * np.arange(len(shown))
        for values, colour, name in ((self.before, _REMOVED, "before"), (self.after, INK, "after")):
            axes.plot(times, values[rows, shown] + lanes, color=colour, lw=0.6)[0].set_label(name)
        axes.set_yticks(lanes, [label(self.info["ch_names"][k]) for k in shown])
        axes.margins(x=0)
        figure.legend(frameon=False, ncols=2, fontsize=8, loc="outside upper right")
        tidy(axes, xlabel="seconds of usable data")
        return figure

    def draw_spectra(self, figure: Figure | None) -> Figure:
        figure = blank(figure, 10, 2.8)
        top, length = (self.before - self.after).var(axis=0).argmax(), round(2 * self.rate)
        titles = "Mean of the channels", f"{label(self.info['ch_names'][top])}, the most changed"
        spectra = [
            [mean_power(own, self.rate, min(length, len(own))) for own in values.T]
            for values in (self.before, self.after)
        ]
        hertz = spectra[0][0][0]
        band = (hertz >= 1) & (hertz <= min(100, hertz[-2]))
        powers = np.array([[power[band] for _, power in own] for own in spectra]) + 1e-30
        for axes, title, own in zip(
            figure.subplots(1, 2), titles, (powers.mean(axis=1), powers[:, top]), strict=True
        ):
            for values, colour, name in zip(own, (_REMOVED, INK), ("before", "after"), strict=True):
                axes.plot(hertz[band], 10 * np.log10(values), color=colour, lw=0.9, label=name)
            axes.grid(color=FAINT, alpha=0.3)
            tidy(axes, title, "Hz", "dB")
        axes.legend(frameon=False, fontsize=8)
        return figure
