"""Figures of nonlinear models: sensor curves, autoencoders and views."""

from collections.abc import Sequence
from math import ceil
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from headwater.core.arrays import Array, Shape, standardise
from headwater.core.errors import InputError
from headwater.core.validation import Data, Observed
from headwater.plot import panels
from headwater.plot.scene import Scene
from headwater.plot.style import FAINT, INK, blank, label, label_ticks, tidy
from headwater.separate.contract import Decoding, Separator, ViewSeparator
from headwater.separate.images import image_layout
from headwater.trust import Audit

# How much fits in one figure.
MOST_UNITS = 16
_COLUMNS = 4  # of small panels
_MOST_SENSORS = 12
_IMAGES = 12
_STEPS = 11  # along a traversal
_CHANNELS = 8
_MOST_VIEWS = 5
_MOST_COMPONENTS = 12
_ROWS = 120  # of a long signal
_WHOLE = 512  # rows of a signal that is drawn whole
_WHOLE_IF_SMOOTH = 5000


def _values_and_names(model: Separator, X: Data) -> tuple[Array, list[str]]:
    observed = model.read(X)
    names = observed.names or [f"channel {k}" for k in range(observed.values.shape[1])]
    return observed.usable_values(), names


def _panels(figure: Figure | None, count: int, sharey: bool = False) -> tuple[Figure, list[Axes]]:
    """So many small ones, row by row."""
    rows = ceil(count / _COLUMNS)
    figure = blank(figure, 10, 2.6 * rows)
    grid = figure.subplots(rows, min(count, _COLUMNS), sharey=sharey, squeeze=False)
    for spare in grid.flat[count:]:
        spare.remove()
    return figure, list(grid.flat[:count])


def sensors(model: Any, X: Data, *, figure: Figure | None = None) -> Figure:
    """The curve that a `PostNonlinearICA` found for each sensor, over the range of `X`.

    Parameters
    ----------
    model : PostNonlinearICA
    X : (samples, channels)
    figure : Figure, optional
        To draw on. By default a new one is made through pyplot.

    Returns
    -------
    Figure
    """
    model = getattr(model, "best_estimator_", model)
    if not hasattr(model, "straighten"):
        raise InputError(
            f"Only a PostNonlinearICA has sensor curves, not a {type(model).__name__}."
        )
    values, names = _values_and_names(model, X)
    values = _some(values, 20_000)
    arrived = standardise(model.straighten(Observed(values, None)))
    drawn = _some(np.arange(len(names)), _MOST_SENSORS)
    figure, grid = _panels(figure, len(drawn))
    ends = len(values) // 1000  # rows that are left out at either end
    for axes, k in zip(grid, drawn, strict=True):
        shown = np.argsort(values[:, k])[ends : len(values) - ends]
        x = arrived[shown, k]
        y = values[shown, k]
        axes.plot(x[[0, -1]], y[[0, -1]], color=FAINT, linestyle="--", linewidth=0.8)
        axes.plot(x, y, color=INK)
        tidy(axes, label(names[k], 30), "input (standard deviations)", "reading")
    return figure


def image_sheet(
    shape: Shape, rows: Array, like: Array, names: Sequence[str], figure: Figure | None
) -> Figure:
    """Flat images, (rows, columns, values), side by side and shaded over the range of `like`."""
    (height, width, colours), first = image_layout(shape)
    low, high = np.quantile(like, [0.0005, 0.9995])
    shades = np.clip((rows - low) / ((high - low) or 1), 0, 1)
    if first:
        shades = shades.reshape(*rows.shape[:2], colours, -1).mT
    tiles = shades.reshape(*rows.shape[:2], height, width, colours)
    tiles = tiles[..., {1: [0, 0, 0], 2: [0, 1, 1]}.get(colours, [0, 1, 2])]
    gap = max(height // 16, 1)
    tiles = np.pad(tiles, ((0, 0), (0, 0), (0, gap), (0, gap), (0, 0)), constant_values=1)
    sheet = tiles.swapaxes(1, 2).reshape(len(rows) * (height + gap), -1, 3)
    figure = blank(figure, 10, min(8.8 * sheet.shape[0] / sheet.shape[1] + 0.5, 18))
    axes = figure.subplots()
    axes.imshow(sheet, interpolation="nearest")
    axes.set_yticks((np.arange(len(rows)) + 0.5) * (height + gap) - gap, names, fontsize=8)
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return figure


def _some(values: Array, count: int) -> Array:
    return values[np.unique(np.linspace(0, len(values) - 1, count).astype(int))]


def _strongest(sizes: Array) -> Array:
    """The channels to draw, in their own order."""
    return np.sort(np.argsort(-sizes, kind="stable")[:_CHANNELS])


def _decoding(model: Separator) -> Decoding:
    if not isinstance(model, Decoding):
        raise InputError(f"This figure is of a VAE or a WAE, not a {type(model).__name__}.")
    return model


def reconstructions(model: Separator, X: Data, *, figure: Figure | None = None) -> Figure:
    """Some images, or the strongest channels, beside what an autoencoder rebuilds of them.

    Parameters
    ----------
    model : VAE or WAE
    X : (samples, channels) or (images, height, width[, colours])
    figure : Figure, optional
        To draw on. By default a new one is made through pyplot.

    Returns
    -------
    Figure
    """
    model = _decoding(model)
    values, names = _values_and_names(model, X)
    shape = model.sample_shape
    values = _some(values, _IMAGES if len(shape) > 1 else 1500)
    rebuilt = model.mixed(model.unmixed(values))
    if len(shape) > 1:
        return image_sheet(shape, np.stack([values, rebuilt]), values, ["data", "rebuilt"], figure)
    shown = _strongest(model.scale_)
    figure, grid = _panels(figure, len(shown))
    for axes, k in zip(grid, shown, strict=True):
        axes.plot(values[:, k], rebuilt[:, k], ".", color=INK, markersize=2, alpha=0.4)
        axes.axline((model.mean_[k],) * 2, slope=1, color=FAINT, linewidth=0.8)
        tidy(axes, label(names[k], 30), "data", "rebuilt")
    return figure


def traversals(model: Separator, X: Data, *, figure: Figure | None = None) -> Figure:
    """What the decoder makes as each active unit crosses its range, with the rest at the median.

    Parameters
    ----------
    model : VAE or WAE
    X : (samples, channels) or (images, height, width[, colours])
    figure : Figure, optional
        To draw on. By default a new one is made through pyplot.

    Returns
    -------
    Figure
    """
    model = _decoding(model)
    values, names = _values_and_names(model, X)
    values = _some(values, 1024)
    codes = model.unmixed(values)
    count = int(np.clip(model.n_active_, 1, MOST_UNITS))
    levels = np.quantile(codes, np.linspace(0.02, 0.98, _STEPS), axis=0)
    moving = np.eye(count, codes.shape[1], dtype=bool)[:, None]
    points = np.where(moving, levels, levels[_STEPS // 2])
    paths = model.mixed(np.concatenate(points)).reshape(count, _STEPS, -1)
    units = [f"unit {k}" for k in range(count)]
    if len(model.sample_shape) > 1:
        return image_sheet(model.sample_shape, paths, values, units, figure)
    paths -= paths[:, [_STEPS // 2]]
    shown = _strongest(np.abs(paths).max(axis=(0, 1)))
    figure, grid = _panels(figure, count, sharey=True)
    for k, axes in enumerate(grid):
        lines = axes.plot(levels[:, k], paths[k][:, shown])
        tidy(axes, "", units[k], "" if k % _COLUMNS else "change in the channel")
    labels = [label(names[k], 12) for k in shown]
    figure.legend(lines, labels, loc="outside upper left", ncols=8, fontsize=8, frameon=False)
    return figure


def _shown(sources: Array) -> int:
    """How many rows to draw. An evoked response is short and smooth, and is drawn whole."""
    if not 1 < len(sources) <= _WHOLE_IF_SMOOTH:
        return _ROWS
    first = np.nan_to_num(sources[:, 0])
    return len(first) if len(first) <= _WHOLE or np.diff(first).var() < first.var() / 2 else _ROWS


def draw_views(
    model: Any,
    views: Data,
    titles: Sequence[str],
    rate: float | None,
    audit: Audit | None,
    figure: Figure | None,
) -> Figure:
    response = model.shared_response(views)
    each = model.transform(views)[:_MOST_VIEWS]
    scene = Scene(response, np.empty(0), (), verdicts=audit.verdicts if audit else None)
    d = min(model.n_components_, _MOST_COMPONENTS)
    figure = blank(figure, 10, 0.7 + 1.1 * d)
    grid = figure.subplots(d, 1 + len(each), sharey="row", squeeze=False)
    for k, row in enumerate(grid):
        rows = panels.busiest(response[:, k], _shown(response))
        across = panels.time_label(rate) if k == d - 1 else ""
        for axes, sources, title in zip(row, [response, *each], ["shared", *titles], strict=False):
            if sources is not response:
                panels.line(axes, response[rows, k], rate, FAINT, rows.start)
            panels.line(axes, sources[rows, k], rate, scene.colour(k), rows.start)
            tidy(axes, "" if k else label(title), across)
            axes.locator_params(nbins=3)
        row[0].set_ylabel(f"component {k}", fontsize=8)
    if len(each) < len(titles) or d < model.n_components_:
        shown = f"{len(each)} of {len(titles)} views, {d} of {model.n_components_} components"
        figure.suptitle(f"The first {shown}", fontsize=9)
    return figure


def draw_noise(noise: Array, titles: Sequence[str], figure: Figure | None) -> Figure:
    views, d = noise.shape
    figure = blank(figure, 10, 1.0 + min(0.28 * views, 8))
    axes = figure.subplots()
    top = float(np.nanquantile(noise, 0.95)) * 1.6
    image = axes.imshow(
        noise, cmap="Blues", vmin=0, vmax=top, aspect="auto", interpolation="nearest"
    )
    if views <= 28 and d <= 20:
        for (v, k), value in np.ndenumerate(noise):
            colour = "white" if value > 0.7 * top else "black"
            text = "not seen" if np.isnan(value) else f"{value:.2f}"
            axes.text(k, v, text, ha="center", va="center", fontsize=7, color=colour)
    else:
        figure.colorbar(image, ax=axes, extend="max")
    label_ticks(axes.yaxis, titles)
    label_ticks(axes.xaxis, range(d))
    tidy(axes, xlabel="component")
    return figure


def draw_maps(volumes: Sequence[Array], titles: Sequence[str], figure: Figure | None) -> Figure:
    """From each subject's maps, (x, y, z, components): a row for each component."""
    count = min(volumes[0].shape[3], _MOST_COMPONENTS)
    figure = blank(figure, 10, 0.5 + 1.3 * count)
    grid = figure.subplots(count, len(volumes), squeeze=False)
    for (k, view), axes in np.ndenumerate(grid):
        volume = volumes[view][..., k]
        plane = volume[..., (volume**2).sum(axis=(0, 1)).argmax()].T
        shown = axes.imshow(np.ma.masked_equal(plane, 0), "RdBu_r", vmin=-1, vmax=1, origin="lower")
        axes.set(xticks=[], yticks=[])
        tidy(axes, "" if k else label(titles[view]), "", "" if view else f"component {k}")
    figure.colorbar(shown, ax=grid[0], label="correlation")
    return figure


def views(
    model: Separator,
    views: Data,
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
    titles = [f"view {k}" for k in range(model.n_views_)]
    return draw_views(model, views, titles, rate, audit, figure)
