"""Whether some views can be fitted together, and with how many components."""

from collections.abc import Sequence
from itertools import combinations
from math import ceil

import numpy as np
from scipy.sparse.csgraph import connected_components

from headwater.core.arrays import Array, standardise
from headwater.core.errors import InputError, counted, listing, warn
from headwater.core.validation import MAX_CHANNELS, check_count, check_shape
from headwater.separate._multiview.canonical import Directions
from headwater.separate.selection import warn_of_glitch
from headwater.separate.views import CHANCE, FEWEST_ROWS_IF_WIDE, MAX_VIEWS, View

MAX_WIDTH = 4096  # the views' components, all counted
_MOST_VALUES_IF_WIDE = 2**29  # such a view is decomposed in memory: 4 GB
_MOST_REMIXED = 128  # channels; wider views are only compared for being equal


def surveyed(view: View, name: str, refitting: bool = False) -> Directions:
    rows, channels = view.values.shape
    if rows < (2 if refitting else FEWEST_ROWS_IF_WIDE) and channels >= rows:
        try:
            check_shape(rows, channels)
        except InputError as error:
            raise InputError(f"In {name}: {error}") from None
    if channels > MAX_CHANNELS and rows * channels > _MOST_VALUES_IF_WIDE:
        raise InputError(
            f"{name.capitalize()} has {rows:,} rows of {channels:,} channels. With over "
            f"{MAX_CHANNELS:,} channels the limit is {_MOST_VALUES_IF_WIDE:,} values. Choose fewer."
        )
    directions = Directions.of(view.values)
    if directions.rank == 0:
        raise InputError(f"Every channel of {name} is constant. Leave that view out.")
    if directions.white:
        labels = [f"{label} of {name}" for label in view.observed.labels()]
        warn_of_glitch(view.values, directions.white, labels)
    return directions


def check_distinct(views: Sequence[View], names: Sequence[str]) -> None:
    """Refuse a view that is another one, or a linear remix of it."""
    some = np.arange(0, len(views[0].present), ceil(len(views[0].present) / 2000))
    rng = np.random.default_rng(0)
    for a, b in combinations(range(len(views)), 2):
        rows = some[views[a].present[some] & views[b].present[some]]
        if len(rows) < 4:
            continue
        narrow, wide = sorted((views[a].at(rows), views[b].at(rows)), key=lambda x: x.shape[1])
        same = np.array_equal(narrow, wide)
        if not same and len(rows) >= 2 * wide.shape[1] + 4 and wide.shape[1] <= _MOST_REMIXED:
            wide, probe = standardise(wide), standardise(narrow) @ rng.normal(size=narrow.shape[1])
            same = (probe - wide @ np.linalg.lstsq(wide, probe)[0]).var() < 1e-6 * probe.var()
        if same:
            raise InputError(
                f"{names[a].capitalize()} and {names[b]} are identical, or one is a linear remix "
                "of the other. Views must differ by noise of their own, so leave one out."
            )


def checked_count(asked: int | None, ranks: dict[str, int], channels: int) -> int:
    name = min(ranks, key=ranks.__getitem__)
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
    if views > MAX_VIEWS or views * count > MAX_WIDTH:
        raise InputError(
            f"There are {views:,} views of {counted(count, 'component')}. The limits are "
            f"{MAX_VIEWS} views, and {MAX_WIDTH:,} components in all. Ask for fewer."
        )


def check_overlap(name: str, overlap: int, count: int) -> None:
    if overlap < 2 * count + 8:
        raise InputError(
            f"{name.capitalize()} is present together with another view in "
            f"{counted(overlap, 'row')}, and aligning it takes at least {2 * count + 8}. Leave "
            "it out, or record the views together."
        )


def _check_linked(present: Array, count: int) -> None:
    groups, group = connected_components(present @ present.T >= 2 * count + 8)
    if groups > 1:
        raise InputError(
            f"Views {listing(np.flatnonzero(group == group[0]))} are hardly ever present "
            "together with the others, so nothing aligns the two groups. Fit each on its own."
        )


def warn_if_unshared(significance: Array, names: Sequence[str]) -> None:
    """From each view's held-out correlations with the others, (views, d), in standard errors."""
    significance = significance.max(axis=1)
    apart = [name for name, errors in zip(names, significance, strict=True) if errors < CHANCE]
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


def check_together(views: Sequence[View], count: int) -> int:
    """The number of rows in which two or more are present."""
    check_width(len(views), count)
    present = np.array([view.present for view in views], np.float64)
    together = present.sum(axis=0) > 1
    for k, overlap in enumerate(present @ together):
        check_overlap(f"view {k}", int(overlap), count)
    _check_linked(present, count)
    return int(together.sum())
