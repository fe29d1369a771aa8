"""Figures of a model's sources, and of their audit."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator
from sklearn.base import BaseEstimator

from headwater.core import eeg
from headwater.core.arrays import Array, covariances, standardise
from headwater.core.errors import InputError, listing, suggestion
from headwater.core.result import VERDICT_COLOURS
from headwater.core.shards import gathered
from headwater.core.validation import Data, Observed, check_components
from headwater.plot import panels
from headwater.plot.style import (
    FAINT,
    INK,
    blank,
    fixed_layout,
    label,
    label_ticks,
    legend_above,
    tidy,
)
from headwater.separate.contract import Separator, ViewSeparator, cleaned, sources_of
from headwater.separate.foreign import as_separator
from headwater.trust import Audit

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
        axes = figure.subplots()
        height = figure.get_figheight()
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
        long = len(self.sources) > 4 * CLOSE_UP_ROWS
        across = panels.time_label(self.rate)
        figure.set_size_inches(10, 3.9)
        fixed_layout(figure, left=0.06, right=0.975, bottom=0.14, top=0.94, hspace=0.62, wspace=0.6)
        grid = figure.add_gridspec(2, 6, height_ratios=[1, 1.3])
        places = [grid[0, :3], grid[0, 3:]] if long else [grid[0, :]]
        traces = list(map(figure.add_subplot, places))  # all the rows, and then a close-up
        power, histogram, weights = (figure.add_subplot(grid[1, k : k + 2]) for k in (0, 2, 4))
        for axes in traces:
            tidy(axes, xlabel=across)
        titles = [axes.set_title("", fontsize=9, loc="left", y=1) for axes in traces]
        spectra = [panels.spectrum(panels.finite(self.sources[:, k]), self.rate) for k in shown]
        power.update_datalim(np.hstack(spectra).T)
        power.autoscale_view()
        power.set(xlim=(0, (self.rate or 1) / 2), autoscale_on=False)
        tidy(power, "Spectrum", "Hz" if self.rate else "cycles a row", "dB")
        histogram.set(yscale="log", ylim=(0.5 / len(self.sources), 10))
        histogram.yaxis.set_major_formatter("{x:g}")
        histogram.yaxis.set_major_locator(LogLocator(numticks=4))
        histogram.minorticks_off()
        tidy(histogram, "Distribution (dashed: Gaussian)", "standard deviations")
        histogram.xaxis.set_label_coords(0.5, -0.17)
        histogram.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        traces[0].yaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
        traces[0].yaxis.set_label_coords(0, 0)  # or it would be placed anew each time
        traces[-1].yaxis.set_visible(not long)
        pattern = panels.Pattern(weights, self.channels, self.info)
        drawn = list[Artist]()
        for k, spectrum in zip(shown, spectra, strict=True):
            for artist in drawn:
                artist.remove()
            source = self.sources[:, k]
            colour = self.colour(k)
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
            drawn += power.plot(*spectrum, color=colour, lw=0.9)
            drawn += panels.distribution(histogram, panels.finite(source), colour)
            patterned = pattern.show(self.mixing[:, k], colour)
            yield [*drawn, *titles, *patterned, traces[0].yaxis, histogram.xaxis]

    def draw_component(self, k: int, figure: Figure | None) -> Figure:
        figure = blank(figure, 10, 3.9)
        next(self.draw_components([k], figure))
        return figure


def _scene(
    model: BaseEstimator, X: Data, rate: float | None, audit: Audit | None
) -> tuple[Separator, Observed, Scene]:
    if isinstance(model, ViewSeparator):
        raise InputError("This figure is of one view. For a MultiViewICA, use hw.plot.views.")
    model, data = as_separator(model, gathered(X))
    separated = sources_of(model, data)
    patterns = getattr(model, "patterns_", None)
    if patterns is None:
        values = data.usable_values()
        usable = separated if data.usable is None else separated[data.usable]
        patterns = covariances(values, values.mean(axis=0), standardise(usable))
    channels = data.names or [str(k) for k in range(len(patterns))]
    info = None
    if eeg.is_mne(X):
        info = eeg.sub_info(X.info, channels)
        rate = rate or X.info["sfreq"]
    verdicts = audit.verdicts if audit else None
    return model, data, Scene(separated, patterns, channels, rate, info, verdicts)


def sources(
    model: BaseEstimator,
    X: Data,
    *,
    audit: Audit | None = None,
    rate: float | None = None,
    figure: Figure | None = None,
) -> Figure:
    """Every source's trace, one above another, coloured by verdict if an `audit` is given.

    Parameters
    ----------
    model
        A fitted estimator or scikit-learn transformer.
    X : (samples, channels)
    audit : Audit, optional
        Colours each source by its verdict.
    rate : float, optional
        In Hz. An MNE recording has its own.
    figure : Figure, optional
        To draw on. By default a new one is made through pyplot.

    Returns
    -------
    Figure
    """
    scene = _scene(model, X, rate, audit)[2]
    return scene.draw_overview(range(scene.sources.shape[1]), figure)


def component(
    model: BaseEstimator,
    X: Data,
    index: int,
    *,
    audit: Audit | None = None,
    rate: float | None = None,
    figure: Figure | None = None,
) -> Figure:
    """One source's trace, spectrum, distribution and pattern (a scalp map for MNE data).

    Parameters
    ----------
    model
        A fitted estimator or scikit-learn transformer.
    X : (samples, channels)
    index : int
    audit : Audit, optional
        Colours each source by its verdict.
    rate : float, optional
        In Hz. An MNE recording has its own.
    figure : Figure, optional
        To draw on. By default a new one is made through pyplot.

    Returns
    -------
    Figure
    """
    scene = _scene(model, X, rate, audit)[2]
    return scene.draw_component(check_components(index, scene.sources.shape[1])[0], figure)


def cleaning(
    model: BaseEstimator,
    X: Data,
    components: int | Iterable[int],
    *,
    channel: str | int | None = None,
    rate: float | None = None,
    figure: Figure | None = None,
) -> Figure:
    """A channel with and without `components`; by default the one that changes most.

    Parameters
    ----------
    model
        A fitted estimator or scikit-learn transformer.
    X : (samples, channels)
    components : int or iterable of int
    channel : str or int, optional
    rate : float, optional
        In Hz. An MNE recording has its own.
    figure : Figure, optional
        To draw on. By default a new one is made through pyplot.

    Returns
    -------
    Figure
    """
    model, data, scene = _scene(model, X, rate, None)
    picks = check_components(components, scene.sources.shape[1])
    names = list(scene.channels)
    if channel is None:
        channel = int(np.linalg.norm(scene.mixing[:, picks], axis=1).argmax())
    elif channel in names:
        channel = names.index(str(channel))
    if isinstance(channel, str) or not 0 <= channel < len(names):
        raise InputError(
            f"The model has no channel {channel!r}; it has {listing(names)}."
            + suggestion(str(channel), names)
        )
    before = data.values[:, channel]
    removed = before - cleaned(model, data, picks)[:, channel]
    figure = blank(figure, 10, 4)
    stretches = (slice(0, len(before)), panels.busiest(removed, CLOSE_UP_ROWS))
    for axes, rows in zip(figure.subplots(2, 1), stretches, strict=True):
        panels.line(axes, before[rows], scene.rate, FAINT, rows.start, label="before")
        panels.line(axes, (before - removed)[rows], scene.rate, INK, rows.start, label="after")
        title = f"{label(names[channel], 40)} without component {listing(picks)}"
        whole = rows is stretches[0]
        tidy(axes, title if whole else "Where it changes most", panels.time_label(scene.rate))
    legend_above(figure.axes[0])
    return figure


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
