"""Figures of measured latent spaces."""

from collections.abc import Iterable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from headwater.core.arrays import Array, standardise
from headwater.measure import Comparison, Curve, Estimate, SampleComparison
from headwater.plot.style import FAINT, INK, blank, label_ticks, legend_above, thinned, tidy

_BAND = "#c9d8ea"
_MARKED = "#c0392b"
_COPIED = "#b36b00"
_MOST_POINTS = 5000  # more would only cover each other


def _limits(estimates: Sequence[Estimate]) -> Array:
    """Their values, lower limits and upper limits, as three rows, with gaps for infinity."""
    values = np.array([(e.value, *e.interval) for e in estimates])
    return np.where(np.isfinite(values), values, np.nan).T


def curve(result: Curve, *, figure: Figure | None = None) -> Figure:
    """An estimate and its interval against the number of components.

    Parameters
    ----------
    result : Curve
        From `hw.measure.curve`.
    figure : Figure, optional
        To draw in; by default a new one.

    Returns
    -------
    Figure
    """
    figure = blank(figure, 10, 3)
    _draw_curve(result, figure.subplots())
    return figure


def _draw_curve(result: Curve, axes: Axes) -> None:
    value, low, high = _limits(result.estimates)
    axes.fill_between(result.sizes, low, high, color=_BAND, label="95% interval for the population")
    axes.plot(result.sizes, value, "o-", color=INK, markersize=4, label="value for these rows")
    axes.set_xscale("log")
    tidy(axes, result.estimates[-1].quantity, "rows used")
    legend_above(axes)


def dimensions(estimate: Estimate, *, figure: Figure | None = None) -> Figure:
    """Each dimension's part of an estimate, with its interval.

    Parameters
    ----------
    estimate : Estimate
        From `hw.measure.dimension_wise_kl` or `active_units`.
    figure : Figure, optional
        To draw in; by default a new one.

    Returns
    -------
    Figure
    """
    figure = blank(figure, 10, 2.4)
    _draw_dimensions(estimate, figure.subplots())
    return figure


def _draw_dimensions(estimate: Estimate, axes: Axes) -> None:
    value, low, high = _limits(estimate.dimensions)
    places = range(len(value))
    axes.bar(places, value, color=_BAND)
    axes.vlines(places, low, high, color=INK)
    axes.axhline(0, color=FAINT, linewidth=0.6)
    label_ticks(axes.xaxis, places)
    counts = estimate.quantity == "active units"
    title = "Variance of the posterior mean" if counts else "KL divergence from the prior"
    tidy(axes, f"{title}, with 95% intervals", "dimension")


def draw_latent_space(against_rows: Curve, estimates: Iterable[Estimate], figure: Figure) -> None:
    """The curve, and below it each estimate that has a part for each dimension."""
    by_dimension = [estimate for estimate in estimates if estimate.dimensions]
    top, *others = blank(figure, 10, 3 + 2.2 * len(by_dimension)).subplots(1 + len(by_dimension))
    _draw_curve(against_rows, top)
    for estimate, axes in zip(by_dimension, others, strict=True):
        _draw_dimensions(estimate, axes)


def comparison(
    result: Comparison,
    *,
    names: Sequence[Sequence[str]] | None = None,
    figure: Figure | None = None,
) -> Figure:
    """How each dimension of one representation correlates with each of the other.

    Parameters
    ----------
    result : Comparison
        From `hw.measure.compare`.
    names : two sequences of str, optional
        The columns of the first and of the second; by default the result's `names`.
    figure : Figure, optional
        To draw in; by default a new one.

    Returns
    -------
    Figure
    """
    names = names or result.names
    figure = blank(figure, 10, 5)
    axes = figure.subplots()
    order = []
    for side, matched in enumerate(zip(*result.matching, strict=True)):
        varying = np.flatnonzero(result.correlation.any(axis=1 - side))
        order.append([*matched, *np.setdiff1d(varying, matched)])
    shown = np.abs(result.correlation[np.ix_(*order)])
    image = axes.imshow(shown, cmap="Blues", vmin=0, vmax=1, interpolation="nearest", aspect="auto")
    figure.colorbar(image, ax=axes, shrink=0.8).ax.tick_params(labelsize=8)
    for axis, side_names, columns in zip((axes.yaxis, axes.xaxis), names, order, strict=True):
        label_ticks(axis, [side_names[k] for k in columns])
    tidy(axes, "Absolute Spearman correlation; matches are on the diagonal", "second", "first")
    axes.tick_params("x", labelrotation=90 if sum(map(len, names[1])) > 80 else 0)
    return figure


def draw_samples(result: SampleComparison, real: Array, fake: Array, figure: Figure) -> None:
    """With those missed, invented or copied marked; wide rows along the real principal axes."""
    tables = [real, fake]
    names = ["first column", "second column"]
    if real.shape[1] > 2:
        from sklearn.decomposition import PCA

        tables = np.split(standardise(np.vstack(tables)), [len(real)])
        tables = list(map(PCA(2, random_state=0).fit(tables[0]).transform, tables))
        names = ["first principal axis", "second principal axis"]
    elif real.shape[1] == 1:
        tables = [np.column_stack([t, np.linspace(0, 1, len(t))]) for t in tables]
        names[1] = "place in the file"
    marks = [
        [("missed", result.recall, _MARKED)],
        [("invented", result.precision, _MARKED), ("copied", result.copied, _COPIED)],
    ]
    panels = blank(figure, 10, 4.6).subplots(1, 2, sharex=True, sharey=True)
    for axes, table, shares, title in zip(panels, tables, marks, ("Real", "Samples"), strict=True):
        axes.scatter(*thinned(table, _MOST_POINTS).T, 4, INK, alpha=0.3, linewidths=0)
        for name, share, colour in shares:
            if share.flagged:
                marked = thinned(table[list(share.rows)], _MOST_POINTS)
                axes.scatter(*marked.T, 6, colour, linewidths=0, label=name)
                legend_above(axes, markerscale=2)
        tidy(axes, title, *names)
