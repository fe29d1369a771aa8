"""Whether some views can be fitted together, and with how many components."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.sparse.csgraph import connected_components

from headwater.core.arrays import Array
from headwater.core.errors import InputError, counted, listing, warn
from headwater.core.stats.whitening import Whitening, whiten
from headwater.core.validation import check_count, check_shape
from headwater.separate._multiview import aligning
from headwater.separate.selection import warn_of_glitch
from headwater.separate.views import CHANCE, View

MAX_VIEWS = 512


def surveyed(view: View, name: str) -> Whitening:
    try:
        check_shape(*view.values.shape)
    except InputError as error:
        raise InputError(f"In {name}: {error}") from None
    white = whiten(view.values)
    if white.rank == 0:
        raise InputError(f"Every channel of {name} is constant. Leave that view out.")
    warn_of_glitch(view.values, white, [f"{own} of {name}" for own in view.observed.labels()])
    return white


def checked_count(asked: Any, ranks: dict[str, int], channels: int) -> int:
    name = min(ranks, key=lambda own: ranks[own])
    count = ranks[name] if asked is None else check_count("n_components", asked)
    if count > ranks[name]:
        raise InputError(
            f"{count} components were asked for, but {name} has rank {ranks[name]}, and no view "
            "can show more sources than that. Ask for fewer, or leave that view out."
        )
    if asked is None and count < channels:
        warn(
            f"{name.capitalize()} has rank {count}, as some channels are constant or combine "
            f"others. Fitting {counted(count, 'component')} instead of {channels}."
        )
    return count


def check_width(views: int, count: int) -> None:
    if views > MAX_VIEWS or views * count > aligning.MAX_WIDTH:
        raise InputError(
            f"There are {views:,} views of {counted(count, 'component')}. The limits are "
            f"{MAX_VIEWS} views, and {aligning.MAX_WIDTH:,} components in all. Ask for fewer."
        )


def check_overlap(name: str, overlap: int, count: int) -> None:
    if overlap < 2 * count + 8:
        raise InputError(
            f"{name.capitalize()} is present together with another view in "
            f"{counted(overlap, 'row')}, and aligning it takes at least {2 * count + 8}. Leave "
            "it out, or record the views together."
        )


def check_linked(views: Sequence[View], count: int) -> None:
    present = np.array([view.present for view in views], np.float64)
    groups, group = connected_components(present @ present.T >= 2 * count + 8)
    if groups > 1:
        raise InputError(
            f"Views {listing(np.flatnonzero(group == group[0]))} are hardly ever present "
            "together with the others, so nothing aligns the two groups. Fit each on its own."
        )


def warn_if_unshared(significance: Array, names: Sequence[str]) -> None:
    """From each view's best held-out correlation with the others, in standard errors."""
    apart = [name for name, own in zip(names, significance, strict=True) if own < CHANCE]
    if apart:
        who = (
            "The views"
            if len(apart) == len(names)
            else f"{listing(apart).capitalize()}, and the rest,"
        )
        warn(
            f"{who} seem to share nothing: held-out correlations reach {significance.min():.1f} "
            f"standard errors, and chance reaches {CHANCE}. Check that row i is the same moment in "
            "every view, or leave out those that share nothing."
        )


def check_together(views: Sequence[View], names: Sequence[str], count: int) -> int:
    """The number of rows in which two or more are present."""
    check_width(len(views), count)
    together = np.sum([view.present for view in views], axis=0) > 1
    for view, name in zip(views, names, strict=True):
        check_overlap(name, int((view.present & together).sum()), count)
    check_linked(views, count)
    return int(together.sum())
