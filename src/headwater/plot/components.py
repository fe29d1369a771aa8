"""Figures of a model's sources."""

from collections.abc import Iterable

import numpy as np
from matplotlib.figure import Figure
from sklearn.base import BaseEstimator

from headwater.core import eeg
from headwater.core.arrays import covariances, standardise
from headwater.core.errors import InputError, listing, suggestion
from headwater.core.shards import gathered
from headwater.core.validation import Data, Observed, check_components
from headwater.plot import panels
from headwater.plot.scene import CLOSE_UP_ROWS, Scene
from headwater.plot.style import FAINT, INK, blank, label, tidy
from headwater.separate.contract import Separator, ViewSeparator, cleaned, sources_of
from headwater.separate.foreign import as_separator
from headwater.trust import Audit


def _scene(
    model: BaseEstimator, X: Data, rate: float | None, audit: Audit | None
) -> tuple[Separator, Observed, Scene]:
    if isinstance(model, ViewSeparator):
        raise InputError("This figure is of one view. For a MultiViewICA, use hw.plot.views.")
    model, data = as_separator(model, gathered(X))
    separated = sources_of(model, data)
    patterns = getattr(model, "patterns_", None)
    if patterns is None:
        values, rows = data.usable_values(), slice(None) if data.usable is None else data.usable
        patterns = covariances(values, values.mean(axis=0), standardise(separated[rows]))
    channels, info = data.names or [str(k) for k in range(len(patterns))], None
    if eeg.is_mne(X):
        info = eeg.sub_info(X.info, data.names) if data.names else None
        rate = rate or X.info["sfreq"]
    return (
        model,
        data,
        Scene(separated, patterns, channels, rate, info, audit.verdicts if audit else None),
    )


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
    picks, names = check_components(components, scene.sources.shape[1]), list(scene.channels)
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
    figure.axes[0].legend(
        fontsize=8, frameon=False, ncols=2, loc="lower right", bbox_to_anchor=(1, 1)
    )
    return figure
