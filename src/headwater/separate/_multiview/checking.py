"""Whether some views can be fitted together, and with how many components."""

from collections.abc import Sequence
from itertools import combinations, compress
from math import ceil

import numpy as np
from numpy.random import default_rng
from scipy.sparse.csgraph import connected_components

from headwater.core.arrays import Array, extremes, standardise
from headwater.core.errors import InputError, counted, inside, listing, warn
from headwater.core.validation import MAX_CHANNELS, check_count, check_shape
from headwater.separate._multiview.canonical import Directions
from headwater.separate.selection import warn_of_glitch
from headwater.separate.views import CHANCE, FEWEST_ROWS_IF_WIDE, MAX_VIEWS, View

MAX_WIDTH = 4096  # the views' components, all counted
_MOST_VALUES_IF_WIDE = 2**29  # such a view is decomposed in memory: 4 GB
_ROWS_COMPARED = 2000
_MOST_REMIXED = 128  # channels; wider views are only compared for being equal


def surveyed(view: View, refitting: bool = False) -> Directions:
    rows, channels = view.values.shape
    if rows < (2 if refitting else FEWEST_ROWS_IF_WIDE) and channels >= rows:
        with inside(f"In {view.name}"):
            check_shape(rows, channels)
    if channels > MAX_CHANNELS and rows * channels > _MOST_VALUES_IF_WIDE:
        raise InputError(
            f"{view.name.capitalize()} has {rows:,} rows of {channels:,} channels. With over "
            f"{MAX_CHANNELS:,} channels the limit is {_MOST_VALUES_IF_WIDE:,} values. Choose fewer."
        )
    directions = Directions.of(view.values)
    if directions.rank == 0:
        raise InputError(f"Every channel of {view.name} is constant. Leave that view out.")
    if directions.white:
        labels = [f"{label} of {view.name}" for label in view.observed.labels()]
        warn_of_glitch(view.values, directions.white, labels)
    return directions


def rank_of(view: View) -> int:
    """Images are not whitened, so their pixels that change are counted."""
    if not view.image:
        return surveyed(view).rank
    changing = len(view.values) and np.count_nonzero(np.subtract(*extremes(view.values)))
    if not changing:
        raise InputError(f"Every image of {view.name} is the same. Leave that view out.")
    return int(changing)


def check_distinct(views: Sequence[View]) -> None:
    """Refuse a view that is another one, or a linear remix of it."""
    length = len(views[0].present)
    some = np.arange(0, length, ceil(length / _ROWS_COMPARED))
    rng = default_rng(0)
    for a, b in combinations(views, 2):
        rows = some[a.present[some] & b.present[some]]
        if len(rows) < 4:
            continue
        narrow, wide = sorted((a.at(rows), b.at(rows)), key=lambda x: x.shape[1])
        same = np.array_equal(narrow, wide)
        if not same and len(rows) >= 2 * wide.shape[1] + 4 and wide.shape[1] <= _MOST_REMIXED:
            wide = standardise(wide)
            probe = standardise(narrow) @ rng.normal(size=narrow.shape[1])
            same = (probe - wide @ np.linalg.lstsq(wide, probe)[0]).var() < 1e-6 * probe.var()
        if same:
            raise InputError(
                f"{a.name.capitalize()} and {b.name} are identical, or one is a linear remix "
                "of the other. Views must differ by noise of their own, so leave one out."
            )


def checked_count(asked: int | None, views: Sequence[View], ranks: Sequence[int]) -> int:
    """How many components to fit: by default, the lowest of the views' `ranks`."""
    rank = min(ranks)
    name = views[ranks.index(rank)].name
    channels = min(view.values.shape[1] for view in views)
    count = rank if asked is None else check_count("n_components", asked)
    if count > rank:
        raise InputError(
            f"{count} components were asked for, but {name} has rank {rank}, and no view "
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


def check_together(views: Sequence[View], count: int) -> int:
    """Refuse views that nothing aligns. Return the number of rows that have two or more."""
    check_width(len(views), count)
    needed = 2 * count + 8
    present = np.array([view.present for view in views], np.float64)
    together = present.sum(axis=0) > 1
    for view, overlap in zip(views, present @ together, strict=True):
        if overlap < needed:
            raise InputError(
                f"{view.name.capitalize()} is present together with another view in "
                f"{counted(int(overlap), 'row')}, and aligning it takes at least {needed}. Leave "
                "it out, or record the views together."
            )
    groups, group = connected_components(present @ present.T >= needed)
    if groups > 1:
        raise InputError(
            f"Views {listing(np.flatnonzero(group == group[0]))} are hardly ever present "
            "together with the others, so nothing aligns the two groups. Fit each on its own."
        )
    return int(together.sum())


def warn_if_unshared(views: Sequence[View], significance: Array) -> None:
    """From each view's best held-out correlation with the others, in standard errors."""
    apart = [view.name for view in compress(views, significance < CHANCE)]
    if apart:
        some = f"{listing(apart).capitalize()}, and the rest,"
        warn(
            f"{'The views' if len(apart) == len(views) else some} seem to share nothing: held-out "
            f"correlations reach {significance.min():.1f} standard errors, and chance reaches "
            f"{CHANCE}. Check that row i is the same moment in every view, or leave out those that "
            "share nothing."
        )
