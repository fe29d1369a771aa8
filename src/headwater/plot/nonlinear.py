"""Figures of nonlinear models: sensor curves, autoencoders and views."""

from collections.abc import Sequence
from math import ceil
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from headwater.core.arrays import Array, standardise
from headwater.core.errors import InputError
from headwater.core.validation import Data, Observed
from headwater.plot import panels
from headwater.plot.scene import Scene
from headwater.plot.style import FAINT, INK, blank, label, tidy
from headwater.separate.contract import Decoding, Separator, ViewSeparator
from headwater.separate.images import image_layout
from headwater.trust import Audit

# How much fits in one figure.
MOST_UNITS = 16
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


def draw_sensors(model: Any, values: Array, names: Sequence[str], figure: Figure | None) -> Figure:
    values = values[:: ceil(len(values) / 20_000)]
    arrived = standardise(model.straighten(Observed(values, None)))
    drawn = _some(np.arange(len(names)), _MOST_SENSORS)
    columns = min(len(drawn), 4)
    rows = ceil(len(drawn) / columns)
    figure = blank(figure, 10, 2.6 * rows)
    for place, k in enumerate(drawn):
        axes, order = figure.add_subplot(rows, columns, place + 1), np.argsort(values[:, k])
        shown = order[len(order) // 1000 : len(order) - len(order) // 1000]
        x, y = arrived[shown, k], values[shown, k]
        axes.plot(x[[0, -1]], y[[0, -1]], color=FAINT, linestyle="--", linewidth=0.8)
        axes.plot(x, y, color=INK)
        tidy(axes, label(names[k], 30), "input (standard deviations)", "reading")
    return figure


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
    return draw_sensors(model, *_values_and_names(model, X), figure)


def image_sheet(
    shape: tuple[int, ...], rows: Array, like: Array, names: Sequence[str], figure: Figure | None
) -> Figure:
    """Flat images, (rows, columns, values), side by side and shaded over the range of `like`."""
    (height, width, colours), first = image_layout(shape)
    low, high = np.quantile(like, [0.0005, 0.9995])
    shades = np.clip((rows - low) / ((high - low) or 1), 0, 1)
    tiles = shades.reshape(
        *rows.shape[:2], *((colours, height, width) if first else (height, width, colours))
    )
    tiles = np.moveaxis(tiles, 2, 4) if first else tiles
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


def draw_reconstructions(
    model: Decoding, values: Array, names: Sequence[str], figure: Figure | None
) -> Figure:
    values = _some(values, _IMAGES if len(model.sample_shape) > 1 else 1500)
    rebuilt = model.mixed(model.unmixed(values))
    if len(model.sample_shape) > 1:
        return image_sheet(
            model.sample_shape, np.stack([values, rebuilt]), values, ["data", "rebuilt"], figure
        )
    shown = np.sort(np.argsort(-model.scale_, kind="stable")[:_CHANNELS])
    columns = min(len(shown), 4)
    rows = ceil(len(shown) / columns)
    figure = blank(figure, 10, 2.5 * rows)
    for place, k in enumerate(shown):
        axes = figure.add_subplot(rows, columns, place + 1)
        axes.plot(values[:, k], rebuilt[:, k], ".", color=INK, markersize=2, alpha=0.4)
        axes.axline((model.mean_[k],) * 2, slope=1, color=FAINT, linewidth=0.8)
        tidy(axes, label(names[k], 30), "data", "rebuilt")
    return figure


def draw_traversals(
    model: Decoding, values: Array, names: Sequence[str], figure: Figure | None
) -> Figure:
    values, count = _some(values, 1024), int(np.clip(model.n_active_, 1, MOST_UNITS))
    codes = model.unmixed(values)
    levels = np.quantile(codes, np.linspace(0.02, 0.98, _STEPS), axis=0)
    points = np.where(
        np.eye(count, codes.shape[1], dtype=bool)[:, None], levels, levels[_STEPS // 2]
    )
    paths = model.mixed(points.reshape(-1, codes.shape[1])).reshape(count, _STEPS, -1)
    if len(model.sample_shape) > 1:
        return image_sheet(
            model.sample_shape, paths, values, [f"unit {k}" for k in range(count)], figure
        )
    paths -= paths[:, [_STEPS // 2]]
    shown = np.sort(np.argsort(-np.abs(paths).max(axis=(0, 1)), kind="stable")[:_CHANNELS])
    columns = min(count, 4)
    rows = ceil(count / columns)
    figure = blank(figure, 10, 2.4 * rows + 0.4)
    grid = figure.subplots(rows, columns, sharey=True, squeeze=False).ravel()
    for k, axes in enumerate(grid):
        axes.set_visible(k < count)
        if k < count:
            lines = axes.plot(levels[:, k], paths[k][:, shown])
            tidy(axes, "", f"unit {k}", "" if k % columns else "change in the channel")
    labels = [label(names[k], 12) for k in shown]
    figure.legend(lines, labels, loc="outside upper left", ncols=8, fontsize=8, frameon=False)
    return figure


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
    return draw_reconstructions(_decoding(model), *_values_and_names(model, X), figure)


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
    return draw_traversals(_decoding(model), *_values_and_names(model, X), figure)


def _shown(sources: Array) -> int:
    """How many rows to draw. An evoked response is short and smooth, and is drawn whole."""
    if not 1 < len(sources) <= _WHOLE_IF_SMOOTH:
        return _ROWS
    first = np.nan_to_num(sources[:, 0])
    return len(first) if len(first) <= _WHOLE or np.diff(first).var() < first.var() / 2 else _ROWS


def draw_views(
    scene: Scene, each: Sequence[Array], titles: Sequence[str], figure: Figure | None
) -> Figure:
    count = scene.sources.shape[1]
    d, views = min(count, _MOST_COMPONENTS), min(len(each), _MOST_VIEWS)
    figure = blank(figure, 10, 0.7 + 1.1 * d)
    grid = figure.subplots(d, 1 + views, sharey="row", squeeze=False)
    for k, row in enumerate(grid):
        rows = panels.busiest(scene.sources[:, k], _shown(scene.sources))
        for place, axes in enumerate(row):
            colour = FAINT if place else scene.colour(k)
            panels.line(axes, scene.sources[rows, k], scene.rate, colour, rows.start)
            if place:
                estimate = each[place - 1][rows, k]
                panels.line(axes, estimate, scene.rate, scene.colour(k), rows.start)
            title = label(titles[place - 1]) if place else "shared"
            across = panels.time_label(scene.rate) if k == d - 1 else ""
            tidy(axes, "" if k else title, across, "" if place else f"component {k}")
            axes.locator_params(nbins=3)
    if (views, d) != (len(each), count):
        shown = f"{views} of {len(each)} views, {d} of {count} components"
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
    step = ceil(views / 28)
    axes.set_yticks(range(0, views, step), [label(title) for title in titles[::step]])
    axes.set_xticks(range(0, d, ceil(d / 32)))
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
    verdicts = None if audit is None else audit.verdicts
    rows = model.read(views).values
    stack = model.by_view(rows)
    scene = Scene(model.unmixed(rows), np.empty(0), (), rate, None, verdicts)
    each = list(np.where(stack.present[:, None], stack.values, np.nan).swapaxes(1, 2))
    return draw_views(scene, each, [f"view {k}" for k in range(len(each))], figure)
